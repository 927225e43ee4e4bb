//! The tools, and what they tell the agent. None of them decides a question or sends a message.

use super::{Server, Told, execute, told};
use crate::commands::{closing, wait};
use crate::{hint, script};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::{ServerHandler, tool, tool_handler, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{fmt::Write, fs};
use workflow_js::Script;
use workflow_runtime::{RunFilter, RunInfo, RunState};

/// Where the scripts that agents submit are kept.
const SCRIPTS: &str = ".workflow/scripts";
/// The longest wait of `status`, which is under what clients allow a call by default.
const LONGEST_WAIT: u64 = 50;
/// The characters of a result that one call gives.
const PAGE: usize = 40_000;

const EXAMPLE: &str = r#"export const meta = { name: "review", description: "Reviews each file" };
const notes = await parallel(args.files.map((file) => () => agent(`Review ${file}`)));
return notes.filter(Boolean);"#;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Start {
    /// The name of a workflow that `workflows` lists, or of a script in .claude/workflows.
    workflow: Option<String>,
    /// In place of that, the text of a JavaScript workflow. `workflows` says how to write one.
    script: Option<String>,
    /// The input: an object that names the workflow's parameters, or the script's `args`.
    args: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Status {
    /// The run's id.
    id: String,
    /// Waits up to this many seconds, at most 50, for the run to end or to need a person.
    wait_seconds: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Output {
    /// The run's id.
    id: String,
    /// The character to begin at, for a result that is too long for one call.
    from: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Resume {
    /// The run's id.
    id: String,
    /// A corrected text of the script that the run was started with.
    script: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Run {
    /// The run's id.
    id: String,
}

#[tool_router]
impl Server {
    /// Lists the workflows that can be started and the recent runs, and says how to write a script.
    #[tool(annotations(read_only_hint = true))]
    async fn workflows(&self) -> Told<String> {
        let mut text = String::new();
        for workflow in &self.workflows {
            let about = workflow.plan().map(crate::args::description).unwrap_or_default();
            let _ = writeln!(
                text,
                "## Workflow {}\n{}\n",
                workflow.name(),
                about.replace("--args", "args")
            );
        }
        let own = RunFilter::new().tag(super::TAG.0, super::TAG.1).limit(20);
        for run in self.runner.list(own).await.map_err(told)? {
            let _ = writeln!(text, "Run {} is {}.", run.id, run.state);
        }
        let globals = workflow_js::DECLARATIONS;
        Ok(format!("{text}\n## A script\n```js\n{EXAMPLE}\n```\n\n```ts\n{globals}```"))
    }

    /// Starts a durable multi-agent run and gives its id. The run goes on if this session ends.
    /// A script is checked first, and nothing is spent if it has a mistake.
    #[tool]
    async fn start(&self, Parameters(start): Parameters<Start>) -> Told<String> {
        let target = match (start.workflow, start.script) {
            (Some(name), None) if self.workflows.iter().any(|it| it.name() == name) => name,
            (Some(name), None) => {
                let found = Script::find(&name).map_err(told)?;
                found.path().unwrap_or(Path::new(&name)).to_string_lossy().into()
            }
            (None, Some(text)) => save(&text, &new_file()?)?,
            _ => return Err("give either `workflow` or `script`".into()),
        };
        let input = start.args.map(|args| args.to_string());
        let run = async |option: &str| {
            let mut command = self.launch("run").await?;
            command
                .args(input.is_some().then_some("--args=@-"))
                .args([option, "--json", "--", &target]);
            execute(command, input.as_deref().unwrap_or_default()).await
        };
        let report: Value = serde_json::from_str(&run("--dry-run").await?).map_err(told)?;
        let mut warning = String::new();
        if let Some(error) = report["error"]["message"].as_str() {
            // After a made-up answer, a sound script may fail too.
            if report["would_run"][0].is_null() || error.contains("ReferenceError") {
                return Err(format!("Nothing was started, as a trial run has failed: {error}"));
            }
            warning = format!(" A trial with made-up answers has failed, so this may too: {error}");
        }
        let id: String = serde_json::from_str(&run("--detach").await?).map_err(told)?;
        Ok(format!("Started run {id}. Call `status` with `wait_seconds` to follow it.{warning}"))
    }

    /// Says how a run stands: its state, steps, spend and what it waits for.
    #[tool(annotations(read_only_hint = true))]
    async fn status(
        &self,
        Parameters(Status { id, wait_seconds }): Parameters<Status>,
    ) -> Told<String> {
        let (began, patience) =
            (Instant::now(), wait_seconds.unwrap_or_default().min(LONGEST_WAIT));
        loop {
            let run = self.own(&id).await?;
            let asked = self.runner.questions(&id).await.map_err(told)?;
            // One that has just been decided waits for nothing but its process.
            let will_wake = run.wakes.is_some() || run.summary.error.is_none();
            let goes_on = run.state.is_owned()
                || (run.state == RunState::Waiting && asked.is_empty() && will_wake);
            if goes_on && began.elapsed().as_secs() < patience {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
            let mut text = describe(&run);
            if !asked.is_empty() {
                text += "Only a person can settle this, in their own terminal. Tell them:\n";
                text.extend(asked.iter().take(10).map(hint::describe));
                text += &self.hints.command("questions", &[&id], "");
            }
            return Ok(text);
        }
    }

    /// Gives the result of a completed run, as JSON.
    #[tool(annotations(read_only_hint = true))]
    async fn result(&self, Parameters(Output { id, from }): Parameters<Output>) -> Told<String> {
        let run = self.own(&id).await?;
        if run.state != RunState::Completed {
            return Err(describe(&run));
        }
        let output: Box<RawValue> = self.runner.output(&id).await.map_err(told)?;
        let from = from.unwrap_or_default();
        let mut rest = output.get().chars().skip(from);
        let mut page = String::from_iter(rest.by_ref().take(PAGE));
        if rest.next().is_some() {
            let _ = write!(page, "\n[There is more: call again with from = {}]", from + PAGE);
        }
        Ok(page)
    }

    /// Goes on with a run that has failed, was stopped or was interrupted. What it has finished is
    /// not paid for again, also with a corrected script.
    #[tool]
    async fn resume(&self, Parameters(Resume { id, script }): Parameters<Resume>) -> Told<String> {
        let run = self.own(&id).await?;
        if run.state.is_owned() {
            return Err(format!("run {id} is running; stop it first"));
        }
        if let Some(text) = script {
            let folder = Path::new(SCRIPTS).canonicalize().ok();
            let file = run.tags.get(script::FILE).map(Path::new);
            let file =
                file.filter(|it| it.parent().and_then(|it| it.canonicalize().ok()) == folder);
            let file = file.ok_or("this run was not started with the text of a script")?;
            if Script::parse("script.js", &text).map_err(told)?.meta().name != run.workflow {
                return Err(format!("`meta.name` must stay {:?}", run.workflow));
            }
            save(&text, file)?;
        }
        let mut command = self.launch("resume").await?;
        command.args(["--detach", "--", &id]);
        execute(command, "").await.map(|_| format!("Resumed run {id}."))
    }

    /// Stops a run. It can be resumed.
    #[tool]
    async fn stop(&self, Parameters(Run { id }): Parameters<Run>) -> Told<String> {
        self.own(&id).await?;
        Ok(describe(&self.runner.stop(&id).await.map_err(told)?))
    }
}

#[tool_handler(
    name = "workflow",
    instructions = "Durable multi-agent workflows, which outlive this session and pay for nothing twice. Call `workflows` first."
)]
impl ServerHandler for Server {}

fn describe(run: &RunInfo) -> String {
    let mut text = format!("Run {} is {}.\n", run.id, run.state);
    let error = run.summary.error.as_ref().filter(|_| run.state == RunState::Failed);
    text.extend(error.map(closing::reason).into_iter().chain(wait(run)).map(|line| line + "\n"));
    console::strip_ansi_codes(&(text + &closing::summary(&run.summary, run.budget))).into()
}

fn new_file() -> Told<PathBuf> {
    fs::create_dir_all(SCRIPTS)
        .and_then(|()| fs::write(format!("{SCRIPTS}/.gitignore"), "*\n"))
        .map_err(told)?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    Ok(format!("{SCRIPTS}/{now:x}-{}.js", std::process::id()).into())
}

/// Gives the file's name, unless the text is no script.
fn save(text: &str, file: &Path) -> Told<String> {
    let hint = |error| format!("{error}\nA script looks like this:\n{EXAMPLE}");
    Script::parse("script.js", text).map_err(hint)?;
    fs::write(file, text).map_err(told)?;
    Ok(file.to_string_lossy().into())
}
