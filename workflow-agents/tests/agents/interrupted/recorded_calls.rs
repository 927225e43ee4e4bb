//! Isolated agents whose tool calls replay without running.

use super::*;
use serde_json::json;
use workflow_agents::worktree::Worktrees;
use workflow_runtime::{Executor, Isolation, Reply, Request, ToolCall};

/// Writes two files, asks to ship them, and answers with what it finds and is told.
struct Shipper;

impl Executor for Shipper {
    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        let path = |name: &str| request.cwd.as_ref().unwrap().join(name);
        for name in ["new.txt", "out.log", "shipped"] {
            if ctx.next_turn::<String>().await?.is_none() {
                ctx.transcribe("call", Some("write"), name);
                ctx.record_turn(name).await?;
            }
            let write = |_| async move { Ok(json!(fs::write(path(name), "x")?)) };
            let call = ToolCall::new("write", json!(name), write).if_cut_off(json!("cut off"));
            let call = if name == "shipped" { call.approve(Risk::G2) } else { call };
            ctx.call_tools(vec![call]).await?;
        }
        let found = ["new.txt", "out.log"].map(|name| path(name).exists());
        Ok(Reply::new(json!([found, request.notice.is_some()]).to_string()))
    }

    fn isolation(&self) -> Option<&dyn Isolation> {
        Some(&Worktrees)
    }
}

#[tokio::test]
async fn a_worktree_waits_for_an_approval_with_its_agent() {
    for (lost, answer) in [
        ("nothing", "[[true,true],false]"),
        ("directory", "[[true,false],true]"),
        ("all", "[[false,false],true]"),
    ] {
        let repo = Repo::new();
        let runner = Runner::builder().executor(Shipper).store(Memory::new()).build().unwrap();
        let run = || runner.run(one::with(job(&repo.path, coder()))).id("r");
        assert_eq!(run().await.unwrap_err().kind(), ErrorKind::Waiting);
        if lost != "nothing" {
            repo.sh("rm -r ../trees");
        }
        if lost == "all" {
            repo.git(&format!("update-ref -d {}", repo.refs()[0]));
        }
        let question = runner.question("r", None).await.unwrap();
        runner.approve("r", &question.key, "kim").await.unwrap();
        assert_eq!(run().await.unwrap().value, answer, "{lost}");
        assert_eq!(repo.refs().len(), 1, "{lost}");
        repo.assert_no_worktree_is_left();
    }
}

#[tokio::test]
async fn a_model_is_told_once_that_its_worktree_is_lost() {
    use crate::mock::{Mock, calls, refuses, says};
    let mock = Mock::new(|seen| match seen.number {
        0 => calls(&[("write", json!({ "path": "new.txt", "content": "x" }))]),
        1 | 2 | 4 => refuses(401, json!("no")),
        3 => calls(&[("read", json!({ "path": "new.txt" }))]),
        _ => says("done"),
    })
    .await;
    let repo = Repo::new();
    let runner = crate::support::builder(mock.models()).build().unwrap();
    let writer = agent().tools(["write", "read"]).isolate();
    let run = || runner.run(one::with(job(&repo.path, writer.clone()))).id("r");
    assert_eq!(run().await.unwrap_err().kind(), ErrorKind::Quota);
    repo.sh("rm -r ../trees");
    for _ in 0..2 {
        assert_eq!(run().await.unwrap_err().kind(), ErrorKind::Quota);
    }
    assert_eq!(run().await.unwrap().value, "done");
    let seen = mock.seen();
    let told = seen.iter().map(|it| it.body.to_string().matches("checkout is lost").count());
    assert_eq!(Vec::from_iter(told), [0, 0, 1, 1, 1, 1]);
    assert!(seen[5].last().contains('x'), "{}", seen[5].last());
    repo.assert_no_worktree_is_left();
}
