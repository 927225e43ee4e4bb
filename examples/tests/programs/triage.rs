use futures_util::TryStreamExt;
use serde_json::Value;
use std::{
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};
use workflow_runtime::{Event, prelude::*};

fn triage(directory: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_triage"));
    command.current_dir(directory).env_remove("WORKFLOW_STORE").args(args);
    command
}

fn result(command: &mut Command) -> Result<Value> {
    let output = command.output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// The key of each step that executed with success, once for every time that it did.
async fn executed(runner: &Runner) -> Result<Vec<String>> {
    let keys = runner.events("t", 0).try_filter_map(async |(_, event)| match event {
        Event::StepFinished(report) if report.error.is_none() => {
            Ok(Some(report.step.key.to_string()))
        }
        _ => Ok(None),
    });
    Ok(keys.try_collect().await?)
}

#[tokio::test]
#[ignore = "needs a 724 MB model and a release build"]
async fn a_killed_run_resumes_and_pays_only_for_what_is_missing() -> Result<()> {
    // One listing, and then for each of four tickets a read and three agent calls.
    const STEPS: usize = 17;
    let directory = tempfile::tempdir()?;
    let here = directory.path();
    let runner = Runner::builder().store(Sqlite::open(here.join(Sqlite::DEFAULT_PATH))?).build()?;

    let mut child = triage(here, &["--id", "t"]).stdout(Stdio::null()).spawn()?;
    while runner.status("t").await.is_err() {
        assert_eq!(child.try_wait()?, None);
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let mut events = runner.events("t", 0);
    while let Some((_, event)) = events.try_next().await? {
        if matches!(event, Event::StepFinished(report) if report.attempts > 0) {
            break;
        }
    }
    child.kill()?;
    child.wait()?;
    let before = executed(&runner).await?.len();
    assert!((2..STEPS).contains(&before), "{before} steps finished before the kill");

    let reports = result(&mut triage(here, &["resume", "t"]))?;
    assert_eq!(runner.status("t").await?.summary.replayed, before as u64);
    assert_eq!(executed(&runner).await?.len(), STEPS, "no step executes twice");
    let expected = [("payment", true), ("feature", false), ("bug", false), ("password", false)];
    let rows = reports.as_array().unwrap().iter().zip(expected);
    let right = rows.filter(|(row, (topic, approve))| {
        row["topic"] == *topic && row["needs_approval"] == *approve
    });
    // Another CPU rounds differently, which can tip a close call.
    assert!(right.count() >= 3, "{reports:#}");

    // A full replay succeeds even where loading the model could only fail.
    std::fs::write(here.join("not-a-folder"), "")?;
    let mut replay = triage(here, &["fork", "t"]);
    assert_eq!(result(replay.env("HF_HUB_CACHE", here.join("not-a-folder")))?, reports);
    Ok(())
}
