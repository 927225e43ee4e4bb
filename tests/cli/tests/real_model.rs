//! Against a real model server, such as `.ci/model-server`.

use crate::support::*;

#[test]
#[ignore = "needs a model server"]
fn a_killed_run_on_a_real_model_pays_only_for_what_is_missing() {
    let url = std::env::var("WORKFLOW_TEST_MODEL_URL").expect("WORKFLOW_TEST_MODEL_URL is not set");
    let url = format!("{}/v1", url.trim_end_matches('/').trim_end_matches("/v1"));
    let folder = Folder::new();
    let start = |args: &[&str]| Started::new(folder.command(args).env("OPENAI_BASE_URL", &url));
    let output =
        |key: &str| folder.run(&["show", "capitals:1", key, "--json"]).json()["output"].clone();

    let input = r#"{"countries": ["France", "Italy", "Japan", "Spain", "Egypt", "Peru"]}"#;
    let model = ["--model", "openai/smollm2", "--concurrency", "1"];
    let run = start(&[&["run", "capitals", "--args", input], &model[..]].concat());
    until(|| folder.log("calls").len() >= 3);
    drop(run);
    assert_eq!(folder.state("capitals:1"), "interrupted");
    let before = [output("p0/0/a0"), output("p0/1/a0")];

    let answers = start(&["resume", "capitals:1"]).wait().says("↺ p0/1/a0").json();
    let answers = answers.as_array().unwrap();
    assert_eq!((answers.len(), &answers[..2]), (6, &before[..]));
    assert!(answers[0].as_str().unwrap().contains("Paris"), "{answers:?}");
    // At most the call in flight was made twice.
    assert!(folder.log("calls").len() <= 7);
    assert_eq!(folder.log("calls").iter().filter(|goal| goal.contains("France")).count(), 1);
}
