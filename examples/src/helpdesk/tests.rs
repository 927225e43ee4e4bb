use super::*;
use serde_json::Value;
use tempfile::TempDir;
use workflow_runtime::testing::Kit;
use workflow_runtime::{Decision, QuestionKind, RunState, Usd};

struct Desk {
    kit: Kit,
    folder: TempDir,
}

impl Desk {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let kit = Kit::new().provide(Outbox(folder.path().join("outbox")));
        kit.price(0.01);
        kit.agent("sorter").goal("money").json(json!({"summary": "Refund.", "wants_refund": true}));
        kit.agent("sorter").json(json!({"summary": "Help.", "wants_refund": false}));
        kit.agent("writer").goal("$9.05 has been refunded").text("Refunded.");
        kit.agent("writer").text("Sorry.");
        Self { kit, folder }
    }

    /// What has gone out, sorted.
    fn sent(&self) -> Vec<String> {
        let lines = std::fs::read_to_string(self.folder.path().join("outbox")).unwrap_or_default();
        let brief = |line: &str| {
            let sent: Value = serde_json::from_str(line).unwrap();
            format!("{} {}", sent["to"], sent.get("mail").unwrap_or(&sent["refund_cents"]))
        };
        let mut sent: Vec<_> = lines.lines().map(|line| brief(line).replace('"', "")).collect();
        sent.sort();
        sent
    }
}

fn tickets() -> Vec<Ticket> {
    let ticket = |(id, text): (&str, &str)| Ticket {
        id: id.into(),
        from: id.into(),
        text: text.into(),
        paid_cents: 905,
    };
    [("a", "It crashes."), ("b", "My money, please."), ("c", "More money!")].map(ticket).into()
}

const ALL_SENT: [&str; 5] = ["a Sorry.", "b 905", "b Refunded.", "c 905", "c Refunded."];

#[tokio::test(start_paused = true)]
async fn a_refund_waits_for_a_person_and_holds_up_no_other_ticket() {
    let desk = Desk::new();
    let run = desk.kit.run(helpdesk::with(tickets())).await;
    assert_eq!((run.state(), run.emitted::<Outcome>().len()), (RunState::Waiting, 1));
    assert_eq!(desk.sent(), ["a Sorry."]);

    let run = run.reject("p0/c/c0/g1", "abuse").await.approve("p0/b/c0/g1").await;
    run.assert_executed(["pay", "writer", "mail"]);
    assert_eq!(desk.sent(), ["a Sorry.", "b 905", "b Refunded.", "c Sorry."]);
    let reply = "Refunded.".into();
    assert_eq!(
        run.output()[1],
        Outcome::Answered { ticket: "b".into(), reply, refunded_cents: 905 }
    );

    desk.kit.check_replay(helpdesk::with(tickets())).schedules(5).await;
}

#[tokio::test(start_paused = true)]
async fn a_batch_stops_at_its_cap_and_goes_on_under_a_higher_one() {
    let desk = Desk::new();
    let run = desk.kit.run(helpdesk::with(tickets())).budget(Budget::new().usd(0.025)).await;
    assert_eq!((run.error().kind(), desk.kit.requests().len()), (ErrorKind::Budget, 2));
    let failed = |outcome: &Outcome| matches!(outcome, Outcome::Failed { .. });
    assert!(!run.emitted().iter().any(failed), "a spent budget is no ticket's fault");

    let run = run.resume().budget(Budget::new().usd(1.0)).await.approve_all().await;
    assert_eq!(run.info().summary.spent.usd, Usd::new(0.06));
    assert_eq!(desk.sent(), ALL_SENT);
}

#[tokio::test(start_paused = true)]
async fn a_crash_after_any_step_repeats_no_mail_and_no_refund() {
    for steps in 1..=6 {
        let desk = Desk::new();
        let run = desk.kit.run(helpdesk::with(tickets())).await;
        let run = run.approve_all().shuffle(steps as u64).crash_after_steps(steps).await;
        assert_eq!(run.resume().await.state(), RunState::Completed);
        assert_eq!(desk.sent(), ALL_SENT);
    }
}

#[tokio::test(start_paused = true)]
async fn a_mail_that_a_crash_left_in_doubt_is_settled_by_a_person() {
    let desk = Desk::new();
    let run = desk.kit.run(helpdesk::with(tickets()[..1].into())).crash_during("mail").await;
    let run = run.resume().await;
    let [doubt] = run.questions() else { panic!("{run:?}") };
    assert!(matches!(doubt.kind, QuestionKind::InDoubt { .. }));
    assert_eq!(run.decide(&doubt.key, Decision::Keep).await.state(), RunState::Completed);
    assert_eq!(desk.sent(), ["a Sorry."]);
}

#[tokio::test(start_paused = true)]
async fn a_mail_that_certainly_did_not_go_out_is_tried_again_unasked() {
    let desk = Desk::new();
    let outbox = desk.folder.path().join("outbox");
    std::fs::create_dir(&outbox).unwrap();
    let run = desk.kit.run(helpdesk::with(tickets()[..1].into())).await;
    assert!(matches!(run.output()[..], [Outcome::Failed { .. }]));

    std::fs::remove_dir(&outbox).unwrap();
    run.resume().await.assert_executed(["mail"]);
    assert_eq!(desk.sent(), ["a Sorry."]);
}
