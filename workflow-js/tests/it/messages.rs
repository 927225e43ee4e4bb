//! Messages that a script races.

use crate::{call, echo, kit};
use fastrand::Rng;
use serde_json::json;

const CHOICES: [&str; 4] = [
    "Promise.race([receive('a'), receive('b')])",
    "Promise.any(['a', 'b'].map(name => receive(name).then(it => [it]))).then(([it]) => it)",
    "Promise.race([receive('a', { timeoutMs: 1e9 }), receive('b').finally(() => {})])",
    // The loser is raced again.
    "Promise.race(['a', 'b'].map(name => kept[name] ??= receive(name).then(it => (kept[name] = null, it))))",
];

#[tokio::test(start_paused = true)]
async fn a_receive_that_loses_a_race_takes_no_message() {
    for seed in 0..40 {
        let (rng, choice) = (&mut Rng::with_seed(seed), CHOICES[seed as usize % CHOICES.len()]);
        let kit = echo(kit());
        let body = format!(
            "const heard = [], kept = {{}}
             while (heard.length < 8) heard.push(await agent(await {choice}))
             return heard"
        );
        let sent = Vec::from_iter((0..8).map(|n| format!("{}{n}", ["a", "b"][rng.usize(..2)])));
        let mut trial = kit.run(call(&body)).await.resume();
        for message in &sent {
            trial = trial.send(&message[..1], message).shuffle(rng.u64(..));
            if rng.u8(..3) == 0 {
                trial = trial.await.resume();
            }
        }
        let heard: Vec<String> = serde_json::from_value(trial.await.output()).unwrap();
        for name in ["a", "b"] {
            let heard = heard.iter().map(|it| &it[1..3]).filter(|it| it.starts_with(name));
            assert!(heard.eq(sent.iter().filter(|it| it.starts_with(name))), "seed {seed}");
        }
        assert_eq!(kit.requests().len(), 8, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_loser_that_is_awaited_again_or_elsewhere_gets_its_message() {
    let body = "const [a, b] = [receive('a'), receive('b')], elsewhere = b.then(it => it + 1)
        await Promise.race([a, b, agent('first')])
        return [await elsewhere, await a]";
    let kit = echo(kit());
    let run = kit.run(call(body)).await.send("a", 1).send("b", 2).await;
    assert_eq!(run.output(), json!([3, 1]));
}
