//! Dollar caps on a CLI that uses a model which is newer than the price table.

use super::*;

fn endless() -> Vec<Turn> {
    vec![Unpriced(Shell("echo > began; sleep 600".into()).into())]
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn a_cap_is_refused_as_soon_as_the_model_is_known() {
    for (model, most_requests) in [("claude-code/claude-next-9", 0), (CLAUDE, 1), (CODEX, 2)] {
        let bench = Bench::new(|_| endless()).await;
        let job = bench.job(agent().model(model).permissions(Permissions::Write));
        let run = bench.runner().run(one::with(job)).budget(Budget::new().usd(5.0));
        let error = run.await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Budget, "{model}: {error}");
        assert!(error.message().contains("next-9") && error.message().contains("has no price"));
        assert!(bench.requests().len() <= most_requests, "{model}");
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn claude_code_with_a_limit_costs_its_own_figure_or_if_stopped_the_limit() {
    let writer = agent().model("claude-code/claude-next-9").permissions(Permissions::Write);
    let bench = Bench::new(|_| endless()).await;
    let (runner, job) = (bench.runner(), bench.job(writer.max_usd(2.0)));
    let start = |id| runner.start(one::with(job.clone())).id(id).budget(Budget::new().usd(5.0));
    let spent = async |id| runner.status(id).await.unwrap().summary.spent.usd;

    let run = start("stopped").await.unwrap();
    crate::repo::written(&bench.repo.path.join("began")).await;
    runner.stop("stopped").await.unwrap();
    assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Stopped);
    assert_eq!(spent("stopped").await, Usd::new(2.0));

    *bench.turns.lock() = vec![Unpriced(Say("done").into())];
    start("finished").await.unwrap().await.unwrap();
    assert!((Usd::new(1e-6)..Usd::new(0.1)).contains(&spent("finished").await));
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn the_table_has_what_claude_codes_aliases_stand_for() {
    let bench = Bench::new(|_| vec![Say("done")]).await;
    for alias in ["", "/haiku", "/sonnet", "/opus", "/opus[1m]", "/opusplan", "/fable", "/best"] {
        let job = bench.job(agent().model(format!("claude-code{alias}")));
        let run = bench.runner().run(one::with(job)).budget(Budget::new().usd(5.0));
        assert_eq!(run.await.unwrap().value, "done", "{alias}");
    }
    // What a cap reserves for a call rests on this.
    let limits = bench.mock.seen().into_iter().filter_map(|it| it.body["max_tokens"].as_u64());
    assert_eq!(limits.max(), Some(32_000));
}
