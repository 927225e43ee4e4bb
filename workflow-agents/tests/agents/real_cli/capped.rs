//! Caps on a CLI that would work for ever. What it costs is counted at the endpoint.

use super::*;
use workflow_runtime::RunState;

/// At these prices a request costs this much, and the most that one can cost is about $62.
const REQUEST: f64 = 1.1;

async fn endless(model: &str) -> (Bench, Runner, Job) {
    let bench = Bench::new(|_| vec![Shell("echo . >> effects; sleep 0.3".into())]).await;
    let models = bench.models().price(model, Price::per_million(1000.0, 0.0));
    let runner = builder(models).register(one::workflow()).build().unwrap();
    let job = bench.job(agent().model(model).permissions(Permissions::Write));
    (bench, runner, job)
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn a_runs_cap_stops_an_agent_that_goes_on_under_a_higher_one() {
    for model in BOTH {
        let (bench, runner, job) = endless(model).await;
        let run = runner.run(one::with(job)).id("r").budget(Budget::new().usd(78.0));
        assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Budget, "{model}");
        let requests = bench.requests().len();
        assert!(requests >= 5 && requests as f64 * REQUEST <= 78.0, "{model}: {requests}");
        assert!(runner.status("r").await.unwrap().summary.spent.usd <= Usd::new(78.0));

        *bench.turns.lock() = vec![Say("done")];
        runner.resume("r").budget(Budget::new().usd(200.0)).await.unwrap();
        assert!(logs(&runner, "r").await.contains("goes on in its session"), "{model}");
        assert_eq!(bench.requests().len(), requests + 1, "{model}");
        let summary = runner.status("r").await.unwrap().summary;
        assert!(summary.written_off.usd <= Usd::new(REQUEST), "{model}: {summary:?}");
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn so_does_a_cap_on_tokens() {
    for model in BOTH {
        let (bench, runner, job) = endless(model).await;
        let cap = if model.starts_with("codex") { 236_000 } else { 116_000 };
        let run = runner.run(one::with(job)).budget(Budget::new().tokens(cap));
        assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Budget, "{model}");
        let used = bench.requests().len() as u64 * USED.total();
        assert!((4_000..=cap).contains(&used), "{model}: {used}");
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn agents_that_work_at_once_do_not_go_on_in_what_the_others_have_reserved() {
    for model in BOTH {
        let (bench, runner, job) = endless(model).await;
        let run = runner.run(three::with(job)).budget(Budget::new().usd(160.0));
        assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Budget, "{model}");
        let paid = bench.requests().len() as f64 * REQUEST;
        assert!((10.0..=160.0).contains(&paid), "{model}: {paid}");
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn a_cap_that_one_call_could_pass_starts_no_cli() {
    for model in BOTH {
        let (bench, runner, job) = endless(model).await;
        let run = runner.run(one::with(job)).budget(Budget::new().usd(1.0));
        let error = run.await.unwrap_err();
        assert_eq!((error.kind(), bench.requests().len()), (ErrorKind::Budget, 0), "{model}");
    }
}

#[workflow]
async fn three(ctx: &mut Ctx, job: Job) -> Result<Vec<String>> {
    let cwd = job.cwd.unwrap_or_default();
    parallel!(ctx, 0..3, async |ctx, number| ctx.agent(&job.agent, number).cwd(&cwd).await)
        .await?
        .all()
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn the_agents_of_several_runs_keep_to_a_shared_budget() {
    for model in BOTH {
        let (bench, runner, job) = endless(model).await;
        // One call may cost $62, so each agent is stopped with about that much left.
        runner.budget("team").caps(Budget::new().usd(90.0)).await.unwrap();
        let runs = ["a", "b", "c"].map(|id| {
            let run = runner.run(one::with(job.clone())).id(id).charge_to("team");
            run.into_future()
        });
        futures_util::future::join_all(runs).await;
        for id in ["a", "b", "c"] {
            assert_eq!(runner.status(id).await.unwrap().state, RunState::Waiting, "{model}");
        }
        let paid = bench.requests().len() as f64 * REQUEST;
        assert!((15.0..90.0).contains(&paid), "{model}: {paid}");

        *bench.turns.lock() = vec![Say("done")];
        runner.budget("team").caps(Budget::new().usd(200.0)).await.unwrap();
        for id in ["a", "b", "c"] {
            assert_eq!(runner.run(one::with(job.clone())).id(id).await.unwrap().value, "done");
        }
    }
}
