//! The agent loop, `#[tool]` and the built-in tools.

use crate::{mock::*, support::*};
use serde_json::{Value, json};
use std::{fs, path::Path};
use workflow_agents::{Models, StepDir, tool};
use workflow_runtime::{Error, ErrorKind, Executor, Permissions, Request, Result, StepCtx};

/// Adds to the provided number.
///
/// Whole numbers only.
#[tool(read_only)]
async fn add(
    ctx: &StepCtx,
    /// What to add.
    amounts: &[u32],
    r#type: Option<String>,
) -> Result<Value> {
    Ok(json!({ "sum": ctx.get::<u32>()? + amounts.iter().sum::<u32>(), "type": r#type }))
}

/// Fails in the way that it is asked to.
#[tool(name = "web_search")]
async fn fail(arguments: &str, _dir: &StepDir) -> Result<()> {
    Err(Error::new(
        if arguments == "fatally" { ErrorKind::Quota } else { ErrorKind::Failed },
        "no luck",
    ))
}

fn offer(models: Models) -> Models {
    models.tool(add::tool()).tool(fail::tool())
}

async fn in_folder(folder: &Path, made: Vec<(&'static str, Value)>) -> Vec<String> {
    let agent = agent().tools(["read", "list", "search", "write", "edit", "shell"]);
    use_tools(offer, Job { cwd: Some(folder.into()), ..Job::by(agent) }, made).await
}

fn folder(files: &[(&str, &[u8])]) -> tempfile::TempDir {
    let folder = tempfile::Builder::new().prefix("작업 folder").tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

async fn prepared(tools: &[&str]) -> Result<Request> {
    let mut request = Request::new(agent().model("openai/m").tools(tools.iter().copied()), "Go.");
    offer(Models::new()).prepare(&mut request).await.map(|()| request)
}

#[tokio::test]
async fn a_functions_types_and_comments_are_its_definition() {
    let definition = &prepared(&["add"]).await.unwrap().extra["tools"][0];
    assert_eq!(definition["description"], "Adds to the provided number.\n\nWhole numbers only.");
    let parameters = &definition["parameters"];
    assert_eq!(parameters["required"], json!(["amounts"]));
    assert_eq!(parameters["properties"]["amounts"]["description"], "What to add.");
    assert_eq!(parameters["properties"]["type"]["type"], json!(["string", "null"]));
}

#[tokio::test]
async fn tools_decide_the_kind_of_step() {
    for (tools, permissions) in [
        (&[][..], Permissions::None),
        (&["read", "list", "search", "add", "add"], Permissions::Read),
        (&["read", "write"], Permissions::Write),
        (&["edit"], Permissions::Write),
        (&["shell"], Permissions::Write),
        (&["web_search"], Permissions::Write),
    ] {
        assert_eq!(prepared(tools).await.unwrap().agent.permissions, permissions, "{tools:?}");
    }
    let mut reader = Request::new(agent().model("openai/m").permissions(Permissions::Read), "Go.");
    Models::new().prepare(&mut reader).await.unwrap();
    assert_eq!(reader.agent.permissions, Permissions::None);
}

#[tokio::test]
async fn an_unknown_tool_is_refused_before_any_call() {
    let mock = Mock::new(|_| says("hi")).await;
    let error = ask(mock.models(), Job::by(agent().tools(["raed"]))).await.unwrap_err();
    assert!(
        error.message().starts_with("there is no tool named `raed`: use one of read, "),
        "{error}"
    );
    assert!(mock.seen().is_empty());
}

#[tokio::test]
async fn the_model_is_told_of_results_and_of_its_mistakes() {
    let made = vec![
        ("add", json!({ "amounts": [1, 2], "type": "t" })),
        ("add", json!({ "amounts": [1, "two"] })),
        ("add", json!("{\"amounts\": [")),
        ("web_search_", json!({ "arguments": "mildly" })),
        ("shell", json!({ "command": "true" })),
    ];
    let results = use_tools(offer, Job::by(agent().tools(["add", "web_search"])), made).await;
    assert_eq!(results[0], r#"{"sum":45,"type":"t"}"#);
    assert!(
        results[1].starts_with("Error: wrong arguments: amounts[1]: invalid type"),
        "{}",
        results[1]
    );
    assert_eq!(results[2], "Error: the arguments are not a JSON object");
    assert_eq!(results[3..], ["Error: no luck", "Error: there is no tool named `shell`"]);
}

#[tokio::test]
async fn a_run_fatal_error_in_a_tool_ends_the_run() {
    let mock = Mock::new(|_| calls(&[("web_search_", json!({ "arguments": "fatally" }))])).await;
    let error =
        ask(offer(mock.models()), Job::by(agent().tools(["web_search"]))).await.unwrap_err();
    assert_eq!((error.kind(), mock.seen().len()), (ErrorKind::Quota, 1));
}

#[tokio::test]
async fn calls_in_a_conclusion_or_in_a_truncated_turn_are_not_run() {
    for (finish, requests, files) in [("tool_calls", 4, 3), ("length", 1, 0)] {
        let mock = Mock::new(move |seen| {
            let write = ("write", json!({ "path": seen.number.to_string(), "content": "" }));
            chat(tool_calls(&[write]), finish, usage(1, 1))
        })
        .await;
        let folder = folder(&[]);
        let job = Job {
            cwd: Some(folder.path().into()),
            ..Job::by(agent().tools(["write"]).max_turns(3))
        };
        assert_eq!(ask(mock.models(), job).await.unwrap_err().kind(), ErrorKind::Truncated);
        assert_eq!((mock.seen().len(), fs::read_dir(&folder).unwrap().count()), (requests, files));
    }
}

#[tokio::test]
async fn files_are_listed_searched_and_read() {
    let utf16: Vec<u8> = "\u{feff}két needle".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let folder = folder(&[
        (".gitignore", b"built\n"),
        (".git/config", b"needle"),
        ("built/out.rs", b"needle"),
        ("src/a b.rs", b"\xef\xbb\xbfone\r\nneedle\r\nthree\r\n"),
        ("src/built/x.rs", b"needle"),
        ("wide.txt", &utf16),
        ("x.bin", b"needle\0"),
    ]);
    let made = vec![
        ("list", json!({})),
        ("list", json!({ "path": "src", "glob": "*.rs" })),
        ("search", json!({ "pattern": "ne+dle$" })),
        ("search", json!({ "pattern": "^one", "path": "src/a b.rs" })),
        ("read", json!({ "path": folder.path().join("src/a b.rs") })),
        ("read", json!({ "path": "src/../src/a b.rs", "from_line": 2, "lines": 1 })),
        ("read", json!({ "path": "x.bin" })),
        ("read", json!({ "path": "src" })),
    ];
    let expected = [
        ".gitignore\nsrc/a b.rs\nwide.txt\nx.bin",
        "src/a b.rs",
        "src/a b.rs:2:needle\nwide.txt:1:két needle",
        "src/a b.rs:1:one",
        "one\r\nneedle\r\nthree\r\n",
        "needle\r\n[the file goes on at line 3]",
        "Error: x.bin: it is not text",
        "Error: src: it is not a file",
    ];
    assert_eq!(in_folder(folder.path(), made).await, expected);
}

#[tokio::test]
async fn an_edit_changes_only_what_it_names() {
    let folder =
        folder(&[("a.txt", b"\xef\xbb\xbfone\r\ntwo\r\ntwo\r\n"), ("latin.txt", b"caf\xe9")]);
    let made = vec![
        ("edit", json!({ "path": "a.txt", "old": "two", "new": "2" })),
        ("edit", json!({ "path": "a.txt", "old": "one\ntwo", "new": "1\n1.5\n2" })),
        ("edit", json!({ "path": "latin.txt", "old": "caf", "new": "tea" })),
        ("write", json!({ "path": "new/deep/b.txt", "content": "b b" })),
        ("edit", json!({ "path": "new/deep/b.txt", "old": "b", "new": "c", "all": true })),
    ];
    let results = in_folder(folder.path(), made).await;
    assert!(
        results[0].contains("occurs 2 times") && results[2].contains("only UTF-8"),
        "{results:?}"
    );
    let read = |name| fs::read(folder.path().join(name)).unwrap();
    assert_eq!(read("a.txt"), b"\xef\xbb\xbf1\r\n1.5\r\n2\r\ntwo\r\n");
    assert_eq!(read("latin.txt"), b"caf\xe9");
    assert_eq!(read("new/deep/b.txt"), b"c c");
}

#[cfg(unix)]
#[tokio::test]
async fn no_path_leaves_the_directory_or_reaches_gits_files_or_a_store() {
    let outer = folder(&[
        ("secret", b"outer"),
        ("work/.git/config", b"outer"),
        ("work/runs.db", b"outer"),
        ("work/runs.db-shm", b""),
    ]);
    let work = outer.path().join("work");
    for (link, target) in
        [("up", ".."), ("file", "../secret"), ("dangling", "../made"), ("git", ".git")]
    {
        std::os::unix::fs::symlink(target, work.join(link)).unwrap();
    }
    let absolute = outer.path().join("secret");
    let paths = [
        "../secret",
        "../made",
        "up/secret",
        "up/made",
        "file",
        "dangling",
        "new/../../secret",
        ".git/config",
        ".GIT/hooks/new",
        "git/config",
        ".workflow/new",
        "runs.db",
        absolute.to_str().unwrap(),
    ];
    let made = paths.iter().flat_map(|path| {
        [
            ("read", json!({ "path": path })),
            ("list", json!({ "path": path })),
            ("write", json!({ "path": path, "content": "changed" })),
            ("edit", json!({ "path": path, "old": "outer", "new": "changed" })),
        ]
    });
    let mut results =
        in_folder(&work, made.chain([("search", json!({ "pattern": "outer" }))]).collect()).await;
    assert_eq!(results.pop().unwrap(), "nothing found");
    assert!(results.iter().all(|result| result.starts_with("Error: ")), "{results:#?}");
    assert_eq!(results[0], "Error: ../secret: it is outside the working directory");
    assert_eq!(fs::read_to_string(absolute).unwrap(), "outer");
    assert_eq!(
        (fs::read_dir(&outer).unwrap().count(), fs::read_dir(work).unwrap().count()),
        (2, 7)
    );
}

#[cfg(unix)]
#[tokio::test]
async fn a_write_keeps_links_and_modes() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = folder(&[("run.sh", b"old")]);
    let script = folder.path().join("run.sh");
    fs::set_permissions(&script, fs::Permissions::from_mode(0o750)).unwrap();
    symlink("run.sh", folder.path().join("link")).unwrap();
    in_folder(folder.path(), vec![("write", json!({ "path": "link", "content": "new" }))]).await;
    assert_eq!(fs::read_to_string(&script).unwrap(), "new");
    assert_eq!(fs::metadata(&script).unwrap().permissions().mode() & 0o777, 0o750);
}

#[tokio::test]
async fn results_are_bounded_and_hold_no_key() {
    let long = "é".repeat(100_000);
    let folder = folder(&[("notes", format!("KEY={KEY}").as_bytes()), ("long", long.as_bytes())]);
    let made = vec![("read", json!({ "path": "notes" })), ("read", json!({ "path": "long" }))];
    let results = in_folder(folder.path(), made).await;
    assert_eq!(results[0], "KEY=[key]");
    assert!(results[1].len() < 66_000 && results[1].contains("bytes left out"));
}

#[cfg(unix)]
#[tokio::test]
async fn the_shell_reports_output_and_status_and_leaves_nothing_running() {
    let folder = folder(&[("here", b"found\n")]);
    let made = vec![
        ("shell", json!({ "command": "cat here; echo bad >&2; exit 3" })),
        ("shell", json!({ "command": "sleep 300 & echo started" })),
        ("shell", json!({ "command": "sleep 300", "timeout": 1 })),
        ("shell", json!({ "command": "yes | head -n 2000000; echo end" })),
    ];
    let results = in_folder(folder.path(), made).await;
    assert_eq!(results[0], "found\nbad\n[exit status: 3]");
    // The pipe closes only when the background job has died.
    assert_eq!(results[1], "started\n[exit status: 0]");
    assert_eq!(results[2], "\n[ended after 1 s]");
    assert!(results[3].len() < 40_000 && results[3].ends_with("end\n[exit status: 0]"));
}

#[tokio::test]
async fn calls_that_come_in_pieces_run_once_each_however_they_are_numbered() {
    for indexes in
        [json!([0, 1]), json!([1, 4_000_000_000_u32]), json!([0, 0]), json!([null, null])]
    {
        let mock = Mock::new(move |seen| {
            let piece = |call: usize, id: Value, function: Value| {
                let piece = json!({ "index": indexes[call], "id": id, "function": function });
                frame(&delta(json!({ "tool_calls": [piece] })))
            };
            let pieces = [
                piece(0, "a".into(), json!({ "name": "add", "arguments": "{\"amounts\":[1]}" })),
                piece(1, "b".into(), json!({ "name": "add" })),
                piece(1, Value::Null, json!({ "arguments": "{\"amou" })),
                piece(1, "".into(), json!({ "name": null, "arguments": "nts\":[2]}" })),
            ];
            match seen.number {
                0 => odd(events(pieces.concat() + &ending("tool_calls", usage(1, 1)))),
                _ => says("done"),
            }
        })
        .await;
        let runner = builder(offer(mock.models())).provide(0_u32).build().unwrap();
        runner.run(one::with(Job::by(agent().tools(["add"])))).await.unwrap();
        let result = |id, sum| {
            let content = json!({ "sum": sum, "type": null }).to_string();
            json!({ "role": "tool", "content": content, "tool_call_id": id })
        };
        assert_eq!(
            mock.seen()[1].body["messages"].as_array().unwrap()[2..],
            [result("a", 1), result("b", 2)]
        );
    }
}

#[tokio::test]
async fn a_loop_that_ends_badly_keeps_its_transcript() {
    for (ending, kind) in
        [("server", ErrorKind::Failed), ("fatally", ErrorKind::Quota), ("stop", ErrorKind::Stopped)]
    {
        let mock = Mock::slow(move |seen| async move {
            match (seen.number, ending) {
                (0, _) => calls(&[("web_search_", json!({ "arguments": ending }))]),
                (_, "server") => refuses(400, json!("no")),
                _ => std::future::pending().await,
            }
        })
        .await;
        let runner = builder(offer(mock.models())).build().unwrap();
        let job = Job::by(agent().tools(["web_search"]));
        let run = runner.start(one::with(job)).id("r").await.unwrap();
        if ending == "stop" {
            while mock.seen().len() < 2 {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
            runner.stop("r").await.unwrap();
        }
        assert_eq!(run.await.unwrap_err().kind(), kind);

        let mut expected = vec![format!(r#"call: {{"arguments":"{ending}"}}"#)];
        expected.extend((ending != "fatally").then(|| "tool: Error: no luck".into()));
        assert_eq!(transcript(&runner, "r").await, expected);
    }
}
