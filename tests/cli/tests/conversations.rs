//! Agents that talk on, call tools and stream, from a script and from a run's handle.

use crate::support::*;
use futures_util::TryStreamExt;
use serde_json::json;
use workflow_runtime::prelude::*;
use workflow_runtime::{AgentRuntime, Event, Executor, Memory, Reply, Request, Runner};

fn with_script(body: &str) -> Folder {
    let folder = Folder::new();
    folder.write("s.js", format!("export const meta = {{ name: 's', description: 'd' }}\n{body}"));
    folder
}

#[test]
fn a_script_continues_a_conversation_across_an_approval() {
    let folder = with_script(
        "const clerk = { agentType: 'clerk', detailed: true }
        const history = [{ role: 'user', content: 'hi' }, { role: 'assistant', content: 'ho' }]
        const first = await agent('do look', { ...clerk, history })
        const second = await agent('do pay refund', { ...clerk, continuing: first })
        const [aside] = await pipeline([first], (it) => it, (continuing) => ({ goal: 'do', continuing }))
        const typed = await agent('do look', { schema: { type: 'array' }, detailed: true })
        return [first, second.value, aside, typed.value, await agent('do', { continuing: typed })]",
    );
    let waiting = folder.line("run s.js --id r").exits(3).says(r#""tool":"refund""#);
    folder.line("show r").prints("waiting; turn 2; refund");
    folder.paste(&waiting.hint("approve")).exits(0);
    let first = json!({ "value": "[hi ho 0]", "model": null, "tokens": 30, "cost": 0.02 });
    let before = "hi ho do look [hi ho 0]";
    let all =
        json!([first, format!("[{before} 1 1]"), format!("[{before}]"), [0], "[do look [0]]"]);
    for _ in 0..2 {
        assert_eq!(folder.line("resume r").json(), all);
        assert_eq!(folder.log("turns"), ["look", "look", "pay", "refund"]);
        assert_eq!(folder.log("sent"), ["pay", "refund"]);
    }
    folder.line("show r ~a1 --follow").prints(&format!("│ [{before} 1 1]"));
}

#[test]
fn a_scripts_agent_streams_and_goes_on_from_its_last_turn_after_a_kill() {
    let folder = with_script("return await agent('do pay think', { agentType: 'clerk' })");
    let run = folder.start(&["run", "s.js", "--id", "r"]);
    until(|| folder.line("show r ~a0").out.contains("<b>Well</b>"));
    drop(run);
    folder.write("think.go", "");
    assert_eq!(folder.line("resume r").json(), "[1 0]");
    assert_eq!(folder.log("turns"), ["pay", "think", "think"]);
    assert_eq!(folder.log("sent"), ["pay"]);
}

#[test]
fn a_conversation_that_is_not_one_is_refused_before_any_call() {
    for (options, problem) in [
        ("{ continuing: null }", "continuing is null"),
        ("{ continuing: 'text' }", "{ detailed: true }"),
        ("{ continuing: { value: 'a copy' } }", "{ detailed: true }"),
        ("{ history: 'hi' }", "history is a list"),
        ("{ history: [, ] }", "history is a list"),
        ("{ history: [{ role: 'system', content: '' }] }", "history is a list"),
    ] {
        let folder = with_script(&format!("await agent('do', {options})"));
        folder.line("run s.js").exits(1).says(problem).says("s.js:2");
        assert!(folder.log("calls").is_empty());
    }
}

#[test]
fn a_history_that_grows_in_each_goal_is_stored_once() {
    for call in
        ["agent(`brief\\n${said.join('')}`)", "agent(`brief\\n${said.at(-1)}`, { history })"]
    {
        let folder = with_script(&format!(
            "const [said, history] = [[], []]
            for (let n = 0; n < args; n++) {{
              said.push(Array.from({{ length: 625 }}, (_, i) => 1e6 + (n * 625 + i) * 7919 % 999983 + ' ').join(''))
              await {}
              history.push({{ role: 'user', content: said.at(-1) }})
            }}
            return said.join('')",
            call
        ));
        let said = folder.line("run s.js --id r --args 100 -q").json();
        let said = said.as_str().unwrap();
        assert_eq!(said.len(), 500_000);
        let files = std::fs::read_dir(folder.path(".workflow")).unwrap();
        let stored: u64 = files.map(|it| it.unwrap().metadata().unwrap().len()).sum();
        // The result has the text once more. Stored whole, the goals would take 25 MB.
        assert!(stored < 4 * 500_000, "{stored} bytes");
        let goal = folder.line("show r ~a99 --json").json()["exchange"]["goal"].take();
        let expected = if call.contains("history") { &said[495_000..] } else { said };
        assert!(goal == format!("brief\n{expected}"));
    }
}

/// Ends only once its text has been read.
struct Patient(std::sync::Arc<tokio::sync::Notify>);

impl Executor for Patient {
    async fn execute(&self, _: &Request, ctx: &StepCtx) -> Result<Reply> {
        ctx.stream("Once ");
        self.0.notified().await;
        Ok(Reply::new("Once upon a time"))
    }
}

#[workflow]
async fn tale(ctx: &mut Ctx) -> Result<String> {
    ctx.agent(&Agent::new("bard"), "A tale").await
}

#[tokio::test]
async fn a_runs_handle_gives_the_text_as_it_is_written() {
    let read = std::sync::Arc::default();
    let runtime = AgentRuntime::new().executor(Patient(std::sync::Arc::clone(&read)));
    let runner = Runner::builder().store(Memory::new()).runtime(runtime).build().unwrap();
    let run = runner.start(tale::with()).await.unwrap();
    let (mut events, mut pieces) = (run.events(0), Vec::new());
    while let Some((_, event)) = events.try_next().await.unwrap() {
        if let Event::Delta { text, .. } = event {
            pieces.push(text);
            read.notify_one();
        }
    }
    assert_eq!(pieces, ["Once ", "upon a time"]);
    assert_eq!(run.await.unwrap(), pieces.concat());
}
