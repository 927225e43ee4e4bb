//! Lists whose items have had effects, and which then gain, lose or reorder items.

use super::prelude::*;

fn items(names: &str) -> serde_json::Value {
    json!({"items": names.split_whitespace().collect::<Vec<_>>()})
}

/// The ways to post each of a list's items side by side.
fn fan_outs() -> [(&'static str, Code); 4] {
    let code = |keyed, width| {
        let flow = workflow_runtime::Workflow::dynamic("flow", b"", move |ctx, input| {
            Box::pin(async move {
                let items = serde_json::from_value(input["items"].clone())?;
                post_each(ctx, items, keyed, width).await.map(Into::into)
            })
        });
        flow.output()
    };
    [
        ("unkeyed", code(false, 9)),
        ("unkeyed, one at a time", code(false, 1)),
        ("keyed", code(true, 9)),
        ("keyed, one at a time", code(true, 1)),
    ]
}

#[workflow]
async fn post_each(ctx: &mut Ctx, items: Vec<String>, keyed: bool, width: usize) -> Result<()> {
    let all = parallel!(ctx, &items, async |ctx, item| {
        post(ctx, item).await?;
        post(ctx, &item.to_uppercase()).await
    });
    let all = if keyed { all.key(|it| it.to_string()) } else { all };
    all.concurrency(width).await?.all().map(drop)
}

#[tokio::test(start_paused = true)]
async fn only_the_new_items_of_a_changed_list_are_posted() {
    for (name, code) in fan_outs() {
        for (after, line) in [
            ("a b c d", "d D | done"),
            ("d a b c", "d D | done"),
            ("a d b c", "d D | done"),
            ("c d b a", "d D | done"),
            ("c a b", "| done"),
            ("b c", "| done"),
            ("", "| done"),
        ] {
            let rig = Rig::new("");
            assert!(rig.start_with(&code, items("a b c")).await.ends_with("C | done"));
            assert_eq!(rig.resume(&code).input(items(after)).await, line, "{name}: {after}");
            assert_eq!(rig.resume(&code).await, "| done", "{name}: {after}");
            let back = rig.resume(&code).input(items("a b c"));
            assert_eq!(back.await, "| done", "{name}: back from {after}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_over_a_list_that_grows_posts_only_the_new_item() {
    let code = code!(async |ctx, items: Vec<String>| {
        for item in &items {
            post(ctx, item).await?;
        }
        Ok(())
    });
    let rig = Rig::new("");
    assert_eq!(rig.start_with(&code, items("a b c")).await, "a b c | done");
    assert_eq!(rig.resume(&code).input(items("a b c d")).await, "d | done");
    assert_eq!(rig.resume(&code).input(items("e a b c d")).await, "| redo?");
}

#[tokio::test(start_paused = true)]
async fn a_list_that_changes_across_a_crash_finishes_each_item_once() {
    for (name, code) in fan_outs() {
        let rig = Rig::new("C:crash");
        assert!(rig.start_with(&code, items("a b c")).await.ends_with("C | crashed"));
        assert_eq!(rig.resume(&code).input(items("c b a")).await, "C | done", "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_item_that_is_listed_once_more_is_posted_once_more() {
    for (name, code) in &fan_outs()[..2] {
        let rig = Rig::new("");
        assert!(rig.start_with(code, items("a a")).await.ends_with("A | done"));
        assert_eq!(rig.resume(code).input(items("a a a")).await, "a A | done", "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_item_that_replaces_another_is_new_under_a_key_and_asks_without() {
    for (name, code) in fan_outs() {
        let rig = Rig::new("");
        assert!(rig.start_with(&code, items("a b c")).await.ends_with("C | done"));
        let line = rig.resume(&code).input(items("a d c")).await;
        let expected = if name.starts_with("keyed") { "d D | done" } else { "| redo?" };
        assert_eq!(line, expected, "{name}");
    }
}

#[step]
async fn book(ctx: &StepCtx, guest: &str) -> Result<String> {
    act(ctx, guest).await
}

#[tokio::test(start_paused = true)]
async fn keep_never_gives_one_items_result_to_another() {
    let code = code!(async |ctx, items: Vec<String>| {
        let all = parallel!(ctx, &items, async |ctx, guest| {
            let booking = book(ctx, guest).await?;
            assert!(booking.starts_with(guest), "{guest} has {booking}");
            Ok(())
        });
        all.await?.all().map(drop)
    });
    for after in ["a d c", "d a", "b c d", "d e f"] {
        for keep in ["all", "changed", "p0"] {
            let rig = Rig::new("");
            assert_eq!(rig.start_with(&code, items("a b c")).await, "a b c | done");
            let line = rig.resume(&code).input(items(after)).with(|it| it.keep(keep)).await;
            assert!(line.ends_with("redo?") || line.contains("d "), "{after}, {keep}: {line}");
            for question in rig.desk().questions("r").await.unwrap() {
                rig.desk().decide(&question, Decision::Keep, "ann").await.unwrap_err();
            }
            let line = rig.resume(&code).with(Launch::redo_all).await;
            assert!(line.ends_with("done"), "{after}, {keep}: {line}");
            for guest in after.split(' ') {
                assert_eq!(rig.idempotency_keys(guest).len(), 1, "{after}, {keep}: {guest}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn keep_gives_no_result_to_an_item_of_a_list_that_an_edit_has_lengthened() {
    let before = code!(async |ctx| {
        parallel!(ctx, ["ann"], async |ctx, guest| book(ctx, guest).await).await?.all()?;
        look(ctx, "end").await
    });
    let after = code!(async |ctx| {
        let all = parallel!(ctx, ["bob", "eve"], async |ctx, guest| book(ctx, guest).await);
        let all = all.await?.all()?;
        look(ctx, &all[0]).await
    });
    let rig = Rig::new("end:crash");
    assert_eq!(rig.start(&before).await, "ann end | crashed");
    assert_eq!(rig.resume(&after).with(Launch::keep_changed).await, "| redo? redo?");
}

#[tokio::test(start_paused = true)]
async fn keep_tells_a_swapped_item_from_an_edit_to_all_items() {
    let before = code!(async |ctx| {
        parallel!(ctx, ["ann", "bob"], async |ctx, guest| book(ctx, guest).await).await?.all()?;
        look(ctx, "end").await
    });
    let swapped = code!(async |ctx| {
        parallel!(ctx, ["ann", "eve"], async |ctx, guest| book(ctx, guest).await).await?.all()?;
        look(ctx, "end").await
    });
    let all_swapped = code!(async |ctx| {
        parallel!(ctx, ["eve", "joe"], async |ctx, guest| book(ctx, guest).await).await?.all()?;
        look(ctx, "end").await
    });
    let reworded = code!(async |ctx| {
        let all =
            parallel!(ctx, ["ann", "bob"], async |ctx, guest| book(ctx, &guest.to_uppercase())
                .await);
        all.await?.all()?;
        look(ctx, "end").await
    });
    let rig = Rig::new("end:crash");
    rig.start(&before).await;
    assert_eq!(rig.resume(&all_swapped).with(|it| it.keep("p0")).await, "end | done");
    for (after, line) in
        [(swapped, "| redo?"), (all_swapped, "| redo? redo?"), (reworded, "end | done")]
    {
        for keep in ["all", "changed"] {
            let rig = Rig::new("end:crash");
            assert_eq!(rig.start(&before).await, "ann bob end | crashed");
            assert_eq!(rig.resume(&after).with(|it| it.keep(keep)).await, line);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_retried_fetch_does_not_repeat_a_post() {
    let per_item = code!(async |ctx| {
        let all = parallel!(ctx, ["a", "b"], async |ctx, item| {
            look(ctx, item).await?;
            post(ctx, &item.to_uppercase()).await
        });
        all.await?.all().map(drop)
    });
    let rig = Rig::new("a:fail");
    assert_eq!(rig.start(&per_item).await, "a! b B | failed");
    assert_eq!(rig.resume(&per_item).await, "a A | done");

    let in_stages = code!(async |ctx| {
        let fetched = parallel!(ctx, ["a", "b"], async |ctx, item| {
            look(ctx, item).await.map(|()| item.to_uppercase())
        });
        let fetched = fetched.await?.successes();
        parallel!(ctx, &fetched, async |ctx, item| post(ctx, item).await).await?.all().map(drop)
    });
    let rig = Rig::new("a:fail");
    assert_eq!(rig.start(&in_stages).await, "a! b B | done");
    assert_eq!(rig.resume(&in_stages).await, "| done");
    assert_eq!(rig.resume(&in_stages).with(Launch::redo_failed).await, "a A | done");
}

/// A loop over a list that an edit has changed.
fn booking(guests: &'static str) -> Code {
    #[workflow]
    async fn book_all(ctx: &mut Ctx, guests: Vec<String>) -> Result<()> {
        for guest in &guests {
            let booking = book(ctx, guest).await?;
            ctx.log(booking);
        }
        look(ctx, "end").await
    }
    let flow = workflow_runtime::Workflow::dynamic("flow", guests.as_bytes(), move |ctx, _| {
        let guests = guests.split(' ').map(Into::into).collect();
        Box::pin(async move { book_all(ctx, guests).await.map(Into::into) })
    });
    flow.output()
}

#[tokio::test(start_paused = true)]
async fn keep_gives_a_new_item_of_a_loop_no_other_items_result() {
    for after in ["z a b c", "y z a b c", "a z c", "z b c"] {
        for keep in ["all", "changed"] {
            let rig = Rig::new("end:crash");
            assert_eq!(rig.start(&booking("a b c")).await, "a b c end | crashed");
            let line = rig.resume(&booking(after)).with(|it| it.keep(keep)).await;
            assert_eq!(line, "| redo?", "{after}, {keep}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn new_items_in_front_of_a_loop_repeat_none_of_the_old() {
    let rig = Rig::new("end:crash");
    assert_eq!(rig.start(&booking("a b c")).await, "a b c end | crashed");
    assert_eq!(
        rig.resume(&booking("x y z a b c")).with(Launch::redo_all).await,
        "x y z end | done"
    );
}

#[tokio::test(start_paused = true)]
async fn keep_gives_an_inserted_call_no_result_whose_own_call_is_still_there() {
    let before = code!(async |ctx| {
        book(ctx, "ann").await?;
        look(ctx, "end").await
    });
    let after = code!(async |ctx| {
        book(ctx, "bob").await?;
        book(ctx, "ann").await?;
        look(ctx, "end").await
    });
    for keep in ["all", "changed", "c0"] {
        let rig = Rig::new("end:crash");
        assert_eq!(rig.start(&before).await, "ann end | crashed");
        assert_eq!(rig.resume(&after).with(|it| it.keep(keep)).await, "| redo?");
        assert_eq!(rig.resume(&after).with(Launch::redo_all).await, "bob end | done");
    }
}
