use super::*;
use serde_json::json;
use tempfile::TempDir;
use workflow_runtime::testing::Kit;

const MEAN: &str =
    "fn mean(xs: &[u32]) -> u32 {\n    xs.iter().sum::<u32>() / xs.len() as u32\n}\n";

fn save(folder: &TempDir, name: &str, bytes: impl AsRef<[u8]>) -> String {
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    path.to_str().unwrap().into()
}

fn kit() -> Kit {
    let kit = Kit::new();
    kit.agent("finder").goal("fn mean").json(json!([
        {"line": 2, "problem": "An empty slice divides by zero."},
        {"line": 1, "problem": "The slice is copied."},
        {"line": 2, "problem": "The sum can overflow."},
    ]));
    kit.agent("finder").json(json!([]));
    kit.agent("skeptic").goal("is copied").json(json!({"reason": "Borrowed.", "refuted": true}));
    kit.agent("skeptic").goal("can overflow").times(2).truncated(r#"{"reason": "Well"#);
    kit.agent("skeptic").json(json!({"reason": "It can.", "refuted": false}));
    kit
}

fn problems(findings: &[Finding]) -> Vec<&str> {
    findings.iter().map(|finding| finding.bug.problem.as_str()).collect()
}

#[tokio::test(start_paused = true)]
async fn only_bugs_that_survive_are_confirmed_and_a_resume_settles_the_rest() {
    let (kit, folder) = (kit(), TempDir::new().unwrap());
    let files = vec![save(&folder, "mean.rs", MEAN), save(&folder, "fine.rs", "fn main() {}")];

    let run = kit.run(review::with(files.clone())).await;
    let report = run.output();
    assert_eq!(problems(&report.confirmed), ["An empty slice divides by zero."]);
    assert_eq!(problems(&report.unsettled), ["The sum can overflow."]);
    assert_eq!(problems(&report.refuted), ["The slice is copied."]);
    assert_eq!(report.confirmed[0].file, files[0]);
    assert!(kit.goals("skeptic").iter().all(|goal| goal.contains("   2     xs.iter()")));

    let run = run.resume().await;
    run.assert_executed(["skeptic"; 2]);
    assert_eq!(run.output().confirmed.len(), 2);
    kit.check_replay(review::with(files)).await;
}

#[tokio::test(start_paused = true)]
async fn a_file_that_cannot_be_read_fails_the_run_and_is_all_that_a_resume_pays_for() {
    let (kit, folder) = (Kit::new(), TempDir::new().unwrap());
    kit.agent("finder").json(json!([]));
    for (bytes, why) in [(vec![0; 9], "it is binary"), (vec![b'x'; 200_001], "it is too large")] {
        let files = vec![save(&folder, "bad.rs", bytes), save(&folder, "mean.rs", MEAN)];
        let run = kit.run(review::with(files)).await;
        assert!(run.error().message().contains(&format!("bad.rs: {why}")), "{run:?}");

        save(&folder, "bad.rs", "fn main() {}");
        run.resume().await.assert_executed(["read", "finder"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_reads_the_same_however_it_was_saved() {
    let (kit, folder) = (kit(), TempDir::new().unwrap());
    let windows = format!("\u{feff}{}", MEAN.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [MEAN.into(), windows.into_bytes(), utf16] {
        kit.run(review::with(vec![save(&folder, "평균 1.rs", bytes)])).await.output();
    }
    let goals = kit.goals("finder");
    assert_eq!(goals, [&*goals[0]; 3]);
}
