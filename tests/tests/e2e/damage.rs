//! Stores whose bytes have been damaged. `DAMAGE_CASES` sets how many are tried.

use crate::support::*;
use futures_util::StreamExt;
use serde_json::json;
use std::{fs, path::Path};
use workflow_runtime::prelude::*;
use workflow_runtime::{RunError, RunFilter};

const PAGE: usize = 4096;
const RUNS: [&str; 3] = ["done", "answered", "interrupted"];

#[workflow]
async fn errand(ctx: &mut Ctx, note: String) -> Result<Vec<String>> {
    let mut seen = in_turn(ctx, list("a s1 rb w s2 c d e f s3 rh s4")).await?;
    let answers = parallel!(ctx, 0..2, async |ctx, _| ctx.ask::<u32>("How many?").await);
    seen.extend(answers.await?.all()?.iter().map(u32::to_string).chain([note]));
    read(ctx, "last").await.map(|_| seen)
}

fn runner(world: &World, store: Sqlite) -> Runner {
    world.builder().store(store).register(errand::workflow()).build().unwrap()
}

async fn resume(runner: &Runner, id: &str) -> Result<Vec<String>, RunError> {
    runner.resume(id).output().await
}

fn cap() -> Budget {
    Budget::new().agents(55)
}

/// The bytes of a store whose runs have had all their effects, and what each of them gives.
async fn sound_store() -> (Vec<u8>, Vec<Vec<String>>) {
    let folder = tempfile::tempdir().unwrap();
    let world = World::default();
    let open = || runner(&world, Sqlite::open(folder.path().join("runs.db")).unwrap());
    let first = open();
    for id in RUNS {
        first.run(errand::with(format!("12345 {id}"))).id(id).budget(cap()).await.unwrap_err();
        for (key, answer) in [("p1/0/g0", 1111), ("p1/1/g0", 2222)] {
            first.answer(id, key, json!(answer), "tester").await.unwrap();
        }
    }
    let done = resume(&first, "done").await.unwrap();
    world.hang(&["last"]);
    world.calls();
    let cut_off = first.resume("interrupted").background().await.unwrap();
    while world.calls().is_empty() {
        tokio::time::sleep(ms(1)).await;
    }
    first.shutdown(ms(0)).await.unwrap();
    world.hang(&[]);
    drop((first, cut_off));
    // The last connection to close, which may be the watcher's, folds the log into the file.
    while folder.path().join("runs.db-wal").exists() {
        tokio::time::sleep(ms(1)).await;
    }
    let bytes = fs::read(folder.path().join("runs.db")).unwrap();
    let second = open();
    let rest = [resume(&second, RUNS[1]).await.unwrap(), resume(&second, RUNS[2]).await.unwrap()];
    (bytes, [done].into_iter().chain(rest).collect())
}

/// Uses the store in every way. Gives what went wrong without a word, and else the errors.
async fn try_out(bytes: &[u8], sound: &[Vec<String>]) -> Result<Vec<RunError>, String> {
    let (world, folder) = (World::default(), tempfile::tempdir().unwrap());
    let path = folder.path().join("runs.db");
    fs::write(&path, bytes).unwrap();
    let runner = match Sqlite::open_existing(&path).and_then(Sqlite::relax_sync) {
        Ok(store) => runner(&world, store),
        Err(_) if fs::read(&path).unwrap() != bytes => return Err("a refusal changed it".into()),
        Err(error) => return Ok(vec![error]),
    };
    let mut errors = Vec::from_iter(runner.list(RunFilter::new()).await.err());
    errors.extend(runner.all_questions().await.err());
    for (id, sound) in RUNS.into_iter().zip(sound) {
        if runner.events_so_far(id, 0).take(10_000).count().await == 10_000 {
            return Err(format!("the events of {id} do not end"));
        }
        match runner.output::<Vec<String>>(id).await {
            Ok(output) if output != *sound => return Err(format!("{id} has {output:?}")),
            _ => {}
        }
        let (resumed, calls) = (resume(&runner, id).await, world.calls());
        if calls.iter().any(|call| call.starts_with(['s', 'w'])) {
            return Err(format!("{id} repeated an effect: {calls:?}"));
        }
        let is_new = |value: &String| calls.iter().any(|it| value.starts_with(&format!("{it}#")));
        match resumed {
            Ok(seen) if seen.iter().zip(sound).any(|(is, was)| is != was && !is_new(is)) => {
                return Err(format!("{id} gave {seen:?}"));
            }
            Ok(_) if runner.status(id).await.is_ok_and(|it| it.budget != cap()) => {
                return Err(format!("{id} went on under another cap"));
            }
            resumed => errors.extend(resumed.err()),
        }
    }
    Ok(errors)
}

fn names_a_cause(error: &RunError) -> bool {
    let causes = ["damaged", "not a database", "other program's", "format", "read-only"];
    matches!(error.kind(), ErrorKind::Waiting | ErrorKind::NotFound)
        || causes.iter().any(|cause| error.message().contains(cause))
}

#[tokio::test]
async fn damage_anywhere_gives_no_wrong_value_and_repeats_no_effect() {
    let (bytes, sound) = sound_store().await;
    assert_eq!(try_out(&bytes, &sound).await, Ok(vec![]));
    let used = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at] != 0));
    let mut faults = 0;
    for seed in 0..std::env::var("DAMAGE_CASES").map_or(300, |it| it.parse().unwrap()) {
        let (rng, mut bytes) = (&mut fastrand::Rng::with_seed(seed), bytes.clone());
        let at = used[rng.usize(..used.len())];
        let (page, end) = (at / PAGE * PAGE, bytes.len());
        let what = match seed % 10 {
            0 => ("cut", bytes.truncate(if rng.bool() { at } else { page })),
            1 => ("zeroed", bytes[at / 512 * 512..][..512].fill(0)),
            2 => ("garbled", rng.fill(&mut bytes[at..end.min(at + 40)])),
            3 => (
                "another page",
                bytes.copy_within(page..page + PAGE, rng.usize(1..end / PAGE) * PAGE),
            ),
            // What a page begins with says which rows it has.
            4 | 5 => ("a page's head", bytes[page + rng.usize(..40)] ^= 1 << rng.u8(..8)),
            _ => ("a bit", bytes[at] ^= 1 << rng.u8(..8)),
        };
        let fault = match tokio::time::timeout(ms(120_000), try_out(&bytes, &sound)).await {
            Ok(Ok(errors)) => errors.iter().find(|it| !names_a_cause(it)).map(RunError::to_string),
            Ok(Err(fault)) => Some(fault),
            Err(_) => Some("it hangs".into()),
        };
        if let Some(fault) = fault {
            println!("case {seed}, {} at {at}: {fault}", what.0);
            faults += 1;
        }
    }
    assert_eq!(faults, 0);
}

#[tokio::test]
async fn a_changed_digit_outside_the_record_is_noticed() {
    let (bytes, sound) = sound_store().await;
    for (text, said) in [
        (r#""agents":55"#, "the stored details of run done are damaged"),
        (r#"{"note":"12345"#, "the stored input of run done is damaged"),
        (r#"{"answer":1111"#, "run answered is waiting for a person or a message"),
    ] {
        let mut bytes = bytes.clone();
        for at in 0..bytes.len() {
            if bytes[..=at].ends_with(text.as_bytes()) {
                bytes[at] = b'9';
            }
        }
        let errors = try_out(&bytes, &sound).await.unwrap();
        assert!(errors.iter().any(|error| error.message() == said), "{text}: {errors:?}");
    }
}

#[tokio::test]
async fn a_damaged_question_or_decision_is_asked_again_and_hides_no_other() {
    for damage in ["body = 'x' || body", "decision = 'x'", "key = 'p1/1/g0'"] {
        let (world, folder) = (World::default(), tempfile::tempdir().unwrap());
        let path = folder.path().join("runs.db");
        let runner = runner(&world, Sqlite::open(&path).unwrap().relax_sync().unwrap());
        runner.run(errand::with("".into())).id("r").await.unwrap_err();
        let sql = format!("UPDATE questions SET {damage} WHERE key = 'p1/0/g0'");
        assert_eq!(rusqlite::Connection::open(&path).unwrap().execute(&sql, []), Ok(1));

        assert_eq!(runner.all_questions().await.unwrap().len(), 1);
        assert_eq!(resume(&runner, "r").await.unwrap_err().kind(), ErrorKind::Waiting);
        for (key, answer) in [("p1/0/g0", 1), ("p1/1/g0", 2)] {
            runner.answer("r", key, json!(answer), "tester").await.unwrap();
        }
        assert!(resume(&runner, "r").await.unwrap().ends_with(&["1", "2", ""].map(String::from)));
    }
}

/// What `kill -9` would leave of a store that is open.
fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name())),
            false => _ = fs::copy(entry.path(), to.join(entry.file_name())).unwrap(),
        }
    }
}

#[tokio::test]
async fn a_store_that_has_lost_its_newest_writes_runs_nothing_until_a_person_accepts_that() {
    let (world, folder) = (World::default(), tempfile::tempdir().unwrap());
    let open = |name: &str| Sqlite::open(folder.path().join(name).join("runs.db")).unwrap();
    let run = |runner: &Runner| runner.run(in_turn::with(list("s1 s2"))).id("r");
    drop(open("live"));
    let live = runner(&world, open("live"));
    let sent = run(&live).await.unwrap();
    world.calls();

    for harm in ["none", "log removed", "log cut", "log flipped", "emptied", "deleted"] {
        let file = |name| folder.path().join(harm).join(name);
        copy_folder(&folder.path().join("live"), &file(""));
        let mut log = fs::read(file("runs.db-wal")).unwrap();
        match harm {
            "log removed" => fs::remove_file(file("runs.db-wal")).unwrap(),
            "log cut" => fs::write(file("runs.db-wal"), &log[..log.len() / 2]).unwrap(),
            "log flipped" => {
                log[100] ^= 1;
                fs::write(file("runs.db-wal"), log).unwrap();
            }
            "emptied" => fs::write(file("runs.db"), "").unwrap(),
            "deleted" => fs::remove_file(file("runs.db")).unwrap(),
            _ => {}
        }
        let runner = runner(&world, open(harm));
        runner.list(RunFilter::new()).await.unwrap();
        match (harm, run(&runner).await) {
            ("none", resumed) => {
                assert_eq!((resumed.unwrap(), world.calls().len()), (sent.clone(), 0))
            }
            ("deleted", anew) => assert!(anew.is_ok() && world.calls().len() == 2),
            (_, refused) => {
                let message = refused.unwrap_err().to_string();
                assert!(message.contains("newest writes are missing"), "{harm}: {message}");
                assert_eq!(world.calls().len(), 0);
                fs::remove_file(message.split_once("delete ").unwrap().1).unwrap();
                runner.run(in_turn::with(list("a"))).await.unwrap();
                world.calls();
            }
        }
    }

    live.delete(&live.list(RunFilter::new()).await.unwrap()).await.unwrap();
    run(&runner(&world, open("live"))).await.expect("a run that was deleted is not missing");
}
