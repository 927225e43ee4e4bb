//! What a script's agents and commands get, with the default executor and the real sandbox.

use crate::doctor::{Answer, says, serve, stream};
use crate::support::{Ended, Folder, Started, until};
use serde_json::{Value, json};
use std::fs;

const HEADER: &str = "export const meta = { name: 'job', phases: ['Draft', { title: 'Check' }] }\n";

/// A prompt of `TOOL JSON` has the model call that tool, and answer with the result. To any other it
/// answers with its tools and instructions.
fn obeys(request: &Value) -> Answer {
    let messages = request["messages"].as_array().unwrap();
    let last = messages.last().unwrap();
    let text = last["content"].as_str().unwrap();
    match text.split_once(" {") {
        _ if last["role"] == "tool" => says(text),
        _ if text == "fail" => (axum::http::StatusCode::BAD_REQUEST, "no".into()),
        Some((name, rest)) => {
            let function = json!({ "name": name, "arguments": format!("{{{rest}") });
            let call = json!({ "tool_calls": [{ "index": 0, "id": "c", "function": function }] });
            stream(call, Value::Null)
        }
        None => {
            let tools = request["tools"].as_array().into_iter().flatten();
            let names = Vec::from_iter(tools.map(|it| it["function"]["name"].as_str().unwrap()));
            says(&format!("{}\n{}", names.join(" "), messages[0]["content"].as_str().unwrap()))
        }
    }
}

struct Project {
    folder: Folder,
    url: String,
    requests: std::sync::mpsc::Receiver<()>,
    _server: tokio::runtime::Runtime,
}

impl Project {
    fn new(body: &str) -> Self {
        let (folder, (_server, url, requests)) = (Folder::new(), serve(obeys));
        let project = Self { folder, url, requests, _server };
        project.configure("");
        project.write("job.js", &format!("{HEADER}{body}"));
        project
    }

    fn configure(&self, more: &str) {
        let text = format!("model = 'lab/m'\nproviders.lab.base_url = '{}'\n{more}", self.url);
        self.write("workflow.toml", &text);
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.folder.path("work").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.folder.path("work").join(name)).ok()
    }

    fn start(&self, line: &str) -> Started {
        let mut command = self.folder.command(&Vec::from_iter(line.split(' ')));
        command.current_dir(self.folder.path("work")).env("HOME", self.folder.path("home"));
        Started::new(command.env("BARE", "1"))
    }

    fn line(&self, line: &str) -> Ended {
        self.start(line).wait()
    }

    /// The texts that the script returns.
    fn run(&self, options: &str) -> Vec<String> {
        serde_json::from_value(self.line(format!("run job.js {options}").trim()).json()).unwrap()
    }
}

/// A script that has its agent run each of these lines with that tool.
fn shells(tool: &str, lines: &[&str], options: &str) -> String {
    let prompts =
        Vec::from_iter(lines.iter().map(|it| format!("{tool} {}", json!({ "command": it }))));
    format!("return parallel({}.map(it => () => agent(it, {options})))", json!(prompts))
}

fn tools(answer: &str) -> &str {
    answer.lines().next().unwrap()
}

#[test]
fn the_default_agent_has_a_shell_that_only_reads() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let connect =
        format!("bash -c ': > /dev/tcp/127.0.0.1/{}'", server.local_addr().unwrap().port());
    let project =
        Project::new(&shells("read_only_shell", &["git diff", "touch new", &connect], "{}"));
    project.write("a.txt", "old\n");
    project.folder.paste("cd work; git init -q; git add a.txt; echo new > a.txt").exits(0);
    let said = project.run("");
    assert!(said[0].contains("-old\n+new") && said[0].ends_with("status: 0]"), "{said:?}");
    assert!(said[1].contains("Read-only") && said[2].ends_with("status: 1]"), "{said:?}");
    assert_eq!(project.read("new"), None);
    assert!(project.run("--no-sandbox")[1].contains("there is no tool named"));
}

#[test]
fn a_call_can_deny_tools_and_clamp_the_shell() {
    let project = Project::new(
        "return [await agent('a', { disallowedTools: ['Bash', 'Write'] }),
                 await agent('b', { disallowedTools: ['Bash(rm:*)', 'Wrte'] }),
                 await agent('c', { disallowedTools: ['*'] })]",
    );
    let ended = project.line("run job.js --allow-writes").says("`Bash(rm:*)` takes all of it away");
    let said = ended.says("`Wrte`: there is no such tool").json();
    let offered = [0, 1, 2].map(|at| tools(said[at].as_str().unwrap()));
    assert_eq!(offered, ["edit list read search", "edit list read search write", ""]);

    let clamp = "{ bashCommandClamp: ['Bash(touch:*)'] }";
    project.write(
        "job.js",
        &(HEADER.to_owned() + &shells("shell", &["touch a", "touch b; mkdir c"], clamp)),
    );
    assert!(project.run("--allow-writes")[1].contains("`mkdir c` is not among: touch:*"));
    assert_eq!([project.read("a"), project.read("b")], [Some(String::new()), None]);

    project.write("job.js", &format!("{HEADER}return agent('a', {clamp})"));
    for model in ["claude-code", "codex"] {
        project
            .line(&format!("run job.js --dry-run --model {model}"))
            .exits(1)
            .prints("cannot be kept");
    }
}

#[test]
fn a_plugins_script_and_its_child_find_their_agents_and_skills() {
    let project = Project::new(
        "return [await agent('Run /tidy now.', { agentType: 'other:poet' }),
                 await workflow({ scriptPath: 'scan/workflows/scan.js' }),
                 await agent('See docs/tidy or /tidying.', { agentType: 'Explore' })]",
    );
    let child = format!("{HEADER}return agent('Go.', {{ agentType: 'scan:finder' }})");
    project.write("scan/workflows/scan.js", &child);
    project.write("scan/.claude-plugin/plugin.json", r#"{"name": "scan"}"#);
    project.write("scan/agents/finder.md", "---\ntools: '*'\nskills: [owasp]\n---\nFind flaws.");
    project.write("scan/skills/owasp/SKILL.md", "Know the top ten.");
    project.write(".claude/agents/finder.md", "Find keys.");
    project.write(".claude/commands/tidy.md", "Sort the imports.");
    project.write("CLAUDE.md", "\u{feff}@AGENTS.md\r\n");
    project.write("AGENTS.md", "Use tabs. @CLAUDE.md");
    project.write("../other/agents/poet.md", "---\ntools: Read\n---\nRhyme.");
    let installed =
        json!({ "plugins": { "other@shop": [{ "installPath": project.folder.path("other") }] } });
    project.write("../home/.claude/plugins/installed_plugins.json", &installed.to_string());

    let said = project.run("");
    let has = |at: usize, texts: &[&str]| texts.iter().all(|it| said[at].contains(it));
    assert!(has(0, &["read\nRhyme.", "Use tabs.", "Sort the imports."]), "{said:?}");
    assert!(has(1, &["read_only_shell search\nFind flaws.", "Know the top ten."]), "{said:?}");
    assert!(!has(2, &["Sort the imports."]) && !has(2, &["Use tabs."]), "{said:?}");
    project.line("run scan/workflows/scan.js").exits(0).prints("Find flaws.");
}

#[test]
fn a_missing_agent_ends_the_run_and_so_does_a_lack_of_any_answer() {
    let project = Project::new("return parallel([() => agent('a', { agentType: 'scan:finder' })])");
    project
        .line("plan job.js")
        .exits(0)
        .prints("1 Draft 2 Check")
        .prints("scan:finder will not get anything");
    project.line("run job.js --dry-run").exits(1).prints("\"scan:finder\" is not");
    project.line("run job.js").exits(1).says("\"scan:finder\" is not");
    assert_eq!(project.requests.try_iter().count(), 0);

    let body = "return (await parallel(args.map(it => () => agent(it)))).filter(Boolean).length";
    project.write("job.js", &format!("{HEADER}{body}"));
    project
        .line(r#"run job.js --args ["fail","fail"]"#)
        .exits(1)
        .says("every agent call has failed");
    assert_eq!(project.line(r#"run job.js --args ["fail","a"]"#).json(), 1);
    assert_eq!(project.line("run job.js --args []").json(), 0);
}

#[test]
fn what_an_agent_will_not_get_is_named_before_any_spend() {
    let project = Project::new("return [await agent('a', { agentType: 'scout' })]");
    let tools = "Bash(git log:*), Write, WebSearch, WebFetch, Task, mcp__db__query";
    project
        .write(".claude/agents/scout.md", &format!("---\ntools: {tools}\nskills: maps\n---\nGo."));
    let listed = |options: &str| {
        project.line(&format!("plan job.js --json{options}")).json()["agents"][1].clone()
    };
    let withheld = |agent: &Value| {
        let lacks = agent["withheld"].as_array().unwrap().iter();
        Vec::from_iter(lacks.map(|it| it.as_str().unwrap().split(": ").next().unwrap().to_owned()))
            .join(", ")
    };
    let safe = listed("");
    assert_eq!(
        (&safe["model"], &safe["tools"]),
        (&json!("lab/m"), &json!(["read_only_shell(git log:*)"]))
    );
    assert_eq!(
        withheld(&safe),
        "Bash(git log:*), write, WebSearch, WebFetch, Task, mcp__db__query, the skill maps"
    );
    let free = listed(" --allow-writes --model anthropic/claude-haiku-4-5");
    assert_eq!(free["tools"], json!(["Bash(git log:*)", "write", "WebSearch", "WebFetch"]));
    assert_eq!(withheld(&listed(" --allow-writes --model claude-code")), "the skill maps");
    assert_eq!(listed(" --model claude-code")["tools"], json!(["read_only_shell", "WebSearch"]));

    let said = project.line("run job.js").exits(0).err;
    assert!(said.find("scout will not get WebFetch").unwrap() < said.find("Running").unwrap());
    assert_eq!(said.matches("will not get WebFetch").count(), 1);
}

#[test]
fn an_agent_fetches_only_addresses_that_a_person_has_given_and_no_private_one() {
    // The prompt has the given address, and the model's call the last one.
    let project = Project::new(
        "const fetch = url => agent(`WebFetch {\"url\": \"${args}\", \"url\": \"${url}\"}`)
         return [await fetch(args + '?secret'), await fetch(args),
                 await agent('Search the web for cats.'), await agent('Say hello.')]",
    );
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let args = format!("--args \"http://{}/page\"", server.local_addr().unwrap());
    let said = project.run(&args);
    assert!(
        said[0].contains("only these may be fetched") && said[1].contains("private address"),
        "{said:?}"
    );
    assert!(!said[2].contains("WebFetch"));

    project.configure("sandbox.network = true");
    let said = project.run(&args);
    assert!(said[0].contains("private address") && said[2].contains("WebFetch"), "{said:?}");
    assert!(!said[3].contains("WebFetch"));
    server.set_nonblocking(true).unwrap();
    assert!(server.accept().is_err());
}

#[test]
fn a_server_of_the_project_is_given_only_once_it_is_trusted() {
    let project = Project::new("");
    project.write(".mcp.json", r#"{"mcpServers": {"db": {"command": "${ABSENT:-db-server}"}}}"#);
    let tools = || {
        project.line("plan job.js --json --allow-writes").json()["agents"][0]["tools"].to_string()
    };
    assert!(!tools().contains("db"));
    project.configure("trust_mcp_json = ['db']");
    assert!(tools().ends_with(r#""shell","db"]"#));
    project.configure("trust_mcp_json = ['other']");
    project.line("plan job.js").exits(2).says("there is no such server");
}

#[test]
fn sh_is_recorded_and_only_reads_unless_it_and_the_run_say_otherwise() {
    let project = Project::new(
        "const read = await sh('cat name; touch new || exit 7', { cwd: 'sub' })
         await sh('echo once >> log', { writes: true })
         await sh('until test -e go; do sleep 0.01; done')
         const late = await sh('sleep 600', { timeoutMs: 50 }).catch(error => error.kind)
         return [read.status, read.output.split('\\n')[0], late]",
    );
    project.write("sub/name", "first\n");
    project.line("run job.js --id j").exits(1).says("needs --allow-writes");
    project.write("sub/name", "second\n");
    let running = project.start("resume j --allow-writes");
    until(|| project.line("show j").out.contains("until test"));
    drop(running);
    project.write("go", "");
    assert_eq!(project.line("resume j").json(), json!([7, "first", "timeout"]));
    assert_eq!([project.read("log"), project.read("sub/new")], [Some("once\n".into()), None]);
    assert_eq!(project.requests.try_iter().count(), 0);
}

#[test]
fn sh_gives_all_of_its_output_or_throws() {
    let project = Project::new(
        "const print = bytes => sh(`yes | head -c ${bytes}`).then(it => it.output.length, it => it.message)
         return [await print(999_999), await print(20e6)]",
    );
    assert_eq!(project.line("run job.js").json(), json!([999_999, "its output is over 16 MiB"]));
}

#[test]
fn a_writer_waits_for_an_approval_that_is_not_awaited() {
    let project = Project::new(
        r#"approve('G3', 'deploy')
           await agent('look', { agentType: 'Explore' })
           await Promise.all([agent('shell {"command": "echo a >> log"}'), sh('echo b >> log', { writes: true })])"#,
    );
    for id in ["yes", "no"] {
        project.line(&format!("run job.js --allow-writes --id {id}")).exits(3);
    }
    project.line("reject no").exits(0);
    project.line("resume no").exits(1).says("rejected");
    assert_eq!((project.requests.try_iter().count(), project.read("log")), (2, None));
    project.line("approve yes").exits(0);
    project.line("resume yes").exits(0);
    project.line("resume yes").exits(0);
    assert_eq!(project.read("log").unwrap().lines().count(), 2);
}

#[test]
fn so_does_one_that_runs_past_an_approval_but_not_one_beside_it() {
    let write = "await sh('echo >> log', { writes: true })";
    for gate in [
        "approve('G3', 1).catch(() => {})",
        "approve('G3', 1).then(() => log('yes')); await sh('true')",
        ";[1].forEach(async it => await approve('G3', it))",
    ] {
        let project = Project::new(&format!("{gate}; {write}"));
        project.line("run job.js --allow-writes").exits(3);
        assert_eq!(project.read("log"), None, "{gate}");
    }
    let each = format!("async risky => {{ if (risky) await approve('G3', 1); {write} }}");
    for all in [format!("Promise.all([1, 0].map({each}))"), format!("pipeline([1, 0], {each})")] {
        let project = Project::new(&format!("await {all}"));
        project.line("run job.js --allow-writes").exits(3);
        assert_eq!(project.read("log").unwrap(), "\n", "{all}");
    }
}

#[test]
fn a_once_command_that_is_cut_off_waits_for_a_person() {
    let project = Project::new("return sh('echo >> log; sleep 600', { writes: true, once: 7 })");
    let running = project.start("run job.js --id j --allow-writes");
    until(|| project.read("log").is_some_and(|it| !it.is_empty()));
    drop(running);
    project.line("resume j").exits(3).says("in doubt");
    project.line(r#"answer j ~c0 {"status":0,"output":"paid"}"#).exits(0);
    assert_eq!(project.line("resume j").json()["output"], "paid");
    assert_eq!(project.read("log").unwrap(), "\n");
}

#[test]
fn a_command_that_is_inserted_does_not_take_the_output_of_the_next() {
    let rest = "const old = await sh('cat name'); await sh('echo new > name', { writes: true }); await ask('On?')";
    let project = Project::new(rest);
    project.write("name", "old");
    project.line("run job.js --id j --allow-writes").exits(3);
    project.line(r#"answer j ~g2 "yes""#).exits(0);
    let edited =
        format!("const first = await sh('echo first'); {rest}; return [first.output, old.output]");
    project.write("job.js", &format!("{HEADER}{edited}"));
    project.line("resume j").exits(3);
    assert_eq!(project.line("resume j --keep changed").json(), json!(["first", "old"]));
}

#[test]
fn what_json_or_javascript_would_lose_is_refused_with_its_place() {
    let project = Project::new("return args");
    for number in ["1234567890123456789", "-9007199254740993", "123456789012345678901234"] {
        project
            .line(&format!(r#"run job.js --args {{"ids":[1,{number}]}}"#))
            .exits(2)
            .says("args.ids[1]");
    }
    let exact = r#"[9007199254740992,"1234567890123456789",6.02e23,0.12345678901234568]"#;
    assert_eq!(
        project.line(&format!("run job.js --args {exact}")).json(),
        exact.parse::<Value>().unwrap()
    );
    for (body, said) in [
        ("return { a: [null, { b: 0 / 0 }] }", "result.a[1].b is NaN"),
        ("await approve('G3', { remove: new Set([1]) })", "the action.remove is a Set"),
        ("emit([new Map()])", "the value[0] is a Map"),
    ] {
        project.write("job.js", &format!("{HEADER}{body}"));
        project.line("run job.js").exits(1).says(said);
    }
}

#[test]
fn init_writes_an_example_that_runs_and_keeps_what_is_there() {
    let project = Project::new("");
    project.line("init").exits(0).prints("Wrote .claude/workflows/overview.js");
    project.line("run overview").exits(0).says("4 succeeded");
    project.write(".claude/workflows/overview.js", "mine");
    project.line("init").exits(0).prints("Kept .claude/workflows/overview.js");
    assert_eq!(project.read(".claude/workflows/overview.js").unwrap(), "mine");
    assert!(project.read(".claude/workflows/workflow.d.ts").unwrap().contains("function sh("));
}

#[cfg(unix)]
#[test]
fn a_projects_folders_may_be_links() {
    let project = Project::new("");
    project.write("../dotfiles/agents/poet.md", "---\nname: bard\n---\nRhyme.");
    let body = format!(
        "{HEADER}return [await agent('read {{\"path\": \"job.js\"}}', {{ agentType: 'bard' }})]"
    );
    project.write("../dotfiles/workflows/linked.js", &body);
    project.folder.paste("ln -s ../dotfiles work/.claude; mv work real; ln -s real work").exits(0);
    project.line("run linked").exits(0).prints("export const meta");
    project.line("run ../work/.claude/workflows/linked.js").exits(0).prints("export const meta");
}
