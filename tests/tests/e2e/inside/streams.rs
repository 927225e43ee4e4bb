use super::*;
use crate::support::events;
use futures_util::StreamExt;
use workflow_runtime::Event;

fn text(events: &[Event]) -> String {
    events.iter().fold(String::new(), |so_far, event| match event {
        Event::Delta { text, .. } => so_far + text,
        Event::Reset { .. } => String::new(),
        _ => so_far,
    })
}

#[tokio::test(start_paused = true)]
async fn text_comes_as_it_is_written_and_a_late_reader_ends_with_the_answer() {
    let it = Looper::default();
    it.world.hang(&["turn2"]);
    let run = it.runner().start(task::with("w1".into())).id("r").await.unwrap();
    let mut deltas =
        run.events(0).filter(|it| std::future::ready(matches!(it, Ok((_, Event::Delta { .. })))));
    assert_eq!(text(&[deltas.next().await.unwrap().unwrap().1]), "Well, ");
    run.stop().await.unwrap();
    assert_eq!(text(&events(run.runner(), "r").await), "");

    it.world.crash(&["turn2"], it.runner().resume("r")).await;
    let runner = it.runner();
    assert_eq!(runner.resume("r").await.unwrap(), "Well, w1#2");
    assert_eq!(text(&events(&runner, "r").await), "Well, w1#2");
}
