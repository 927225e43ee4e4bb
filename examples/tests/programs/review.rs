use crate::model::{MODEL, Model};
use serde_json::{Value, json};

#[test]
fn a_review_prints_its_report_and_replays_for_nothing() {
    let model = Model::start(|messages| {
        let reply = match messages.contains("refute") {
            true => json!({"reason": "Traced.", "refuted": messages.contains("Too slow")}),
            false => json!({"value": [
                {"line": 1, "problem": "Divides by zero."},
                {"line": 1, "problem": "Too slow."},
            ]}),
        };
        Some(reply.to_string())
    });
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.py"), "print(1 / 0)\n").unwrap();
    let review = |args: &[&str]| {
        let mut command = model.command(env!("CARGO_BIN_EXE_review"));
        let output = command.current_dir(&folder).args(args).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };

    let files = r#"{"files": ["a.py"]}"#;
    let report = review(&["run", "review", "--args", files, "--model", MODEL, "--max-usd", "1"]);
    assert_eq!(report["confirmed"][0]["bug"]["problem"], "Divides by zero.");
    assert_eq!(report["refuted"][0]["bug"]["problem"], "Too slow.");
    assert_eq!(review(&["resume", "review:1"]), report);
    assert_eq!(model.calls(""), 7);
}
