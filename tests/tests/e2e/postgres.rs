//! The Postgres store on a real server, with lost connections, restarts and paused owners.
#![cfg(all(unix, feature = "postgres"))]

use crate::crash::{VICTIM, Witness};
use crate::support::*;
use std::io::{BufRead, BufReader, Read, Write as _};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{sync::Arc, thread};
use workflow_runtime::prelude::*;
use workflow_runtime::store::{Change, Postgres, RunQuery, Store, Write, Written, conformance};
use workflow_tests::PostgresServer;

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_keeps_the_contract() {
    let server = PostgresServer::start();
    conformance::check(|| {
        server.sql("DROP SCHEMA IF EXISTS workflow CASCADE");
        || Postgres::connect(&server.url()).unwrap()
    });
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn a_host_hears_of_runs_by_notification_and_behind_a_pooler_too() {
    let server = PostgresServer::start();
    let store = Arc::new(Postgres::connect(&server.url()).unwrap());
    let mut news = store.news(None).unwrap();
    let mut until_told = |runs: &[u64]| {
        for _ in 0..10_000 {
            news = store.news(news.cursor).unwrap();
            if news.runs.as_deref() == Some(runs) {
                return;
            }
            thread::sleep(ms(5));
        }
        panic!("the store never told of {runs:?}");
    };
    until_told(&[]);
    let runner =
        Runner::builder().store(Postgres::connect(&server.url()).unwrap()).build().unwrap();
    runner.run(in_turn::with(list("g"))).id("r").await.unwrap_err();
    until_told(&[1]);
    runner.send("r", "any", "thing").await.unwrap();
    until_told(&[1]);
    crate::waits::check_host(|| Postgres::connect(&server.url()).unwrap()).await;

    server.sql("DROP SCHEMA workflow CASCADE");
    let pooler = server.pooler("");
    crate::waits::check_host(|| Postgres::connect(&pooler.url).unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_shared_budget_holds_across_connections() {
    let server = PostgresServer::start();
    crate::shared_budgets::check_cap(|| Postgres::connect(&server.url()).unwrap()).await;
}

#[test]
#[ignore = "needs PostgreSQL and openssl"]
fn connecting_is_safe_and_tells_no_secrets() {
    let server = PostgresServer::start();
    let url = server.url();
    let refusal = |url: &str| {
        let error = Postgres::connect(url).err().unwrap().to_string();
        assert!(!error.contains("s3c"), "{error}");
        error
    };
    assert_eq!(Postgres::connect_existing(&url).err().unwrap().kind(), ErrorKind::NotFound);
    thread::scope(|scope| {
        (0..8).for_each(|_| drop(scope.spawn(|| Postgres::connect(&url).unwrap())))
    });
    assert!(refusal(&url.replace("s3cret", "s3cwrong")).contains("password authentication failed"));
    for password in ["s3c/ret", "s3c#ret", "s3c?ret", "1/s3c"] {
        assert!(refusal(&url.replace("s3cret", password)).contains("percent-encode"), "{password}");
    }
    assert!(refusal(&format!("{url}?sslmode=require")).contains("does not support TLS"));

    let request = "req -x509 -newkey rsa:2048 -nodes -keyout data/server.key -out data/server.crt \
                   -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    assert!(server.as_owner("openssl").args(request.split(' ')).output().unwrap().status.success());
    server.control("restart", "-c ssl=on");
    let untrusted = refusal(&format!("{url}?sslmode=require"));
    assert!(untrusted.contains("UnknownIssuer") && untrusted.contains("sslrootcert=FILE"));
    let root = server.folder().join("data/server.crt");
    Postgres::connect(&format!("{url}?sslmode=verify-full&sslrootcert={}", root.display()))
        .unwrap();

    server.sql("UPDATE workflow.format SET version = 99");
    assert!(refusal(&url).contains("format 99"));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_set_up_that_another_session_blocks_gives_up_and_says_why() {
    let server = PostgresServer::start();
    let mut holder = server.as_owner("psql");
    let mut holder = holder
        .args([&server.url(), "-XAt"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    writeln!(holder.stdin.as_ref().unwrap(), "SELECT pg_advisory_lock({});", 0x576b_466c).unwrap();
    holder.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let blocked = Postgres::connect(&format!("{}?connect_timeout=3", server.url()));
    let error = blocked.err().unwrap().to_string();
    assert!(error.contains("another session is setting the store up"), "{error}");
    holder.wait().unwrap();
    Postgres::connect(&server.url()).unwrap();
}

/// Forwards to the server, but hangs up in place of every third commit's answer.
fn lossy_proxy(url: &str, lost: Arc<AtomicUsize>) -> String {
    let server = url.split(['@', '/']).nth(3).unwrap().to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = url.replace(&server, &listener.local_addr().unwrap().to_string());
    let answers = Arc::new(AtomicUsize::new(0));
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(&server).unwrap();
            let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
            let (answers, lost, mut buffer) = (answers.clone(), lost.clone(), [0; 65536]);
            thread::spawn(move || {
                while let Ok(size @ 1..) = server.read(&mut buffer) {
                    let has = |text: &[u8]| buffer[..size].windows(text.len()).any(|it| it == text);
                    // Plain appends, and the function's answers for all other writes.
                    let is_commit = has(b"INSERT 0 ") || has(b"done") || has(b"stored_state");
                    if is_commit && answers.fetch_add(1, SeqCst) % 3 == 2 {
                        lost.fetch_add(1, SeqCst);
                        break;
                    }
                    let _ = client.write_all(&buffer[..size]);
                }
                client.shutdown(Shutdown::Both)
            });
        }
    });
    url
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_whose_answer_is_lost_is_applied_once() {
    let (server, world, lost) = (PostgresServer::start(), World::default(), Arc::default());
    let store = Postgres::connect(&lossy_proxy(&server.url(), Arc::clone(&lost))).unwrap();
    let runner = world.builder().store(store).build().unwrap();
    let goals: Vec<_> = (0..20).map(|n| format!("s{n}")).collect();
    runner.run(in_turn::with(goals.clone())).await.unwrap();
    assert_eq!(
        (world.calls(), server.sql("SELECT id FROM workflow.runs WHERE runtime <> 'once'")),
        (goals, "in_turn:1".into())
    );
    assert!(lost.load(SeqCst) >= 5);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_claim_is_refused_if_the_late_owner_has_appended_since_the_record_was_read() {
    let server = PostgresServer::start();
    let url = format!("{}?lease=3600", server.url());
    let [late, claimant] = [(); 2].map(|()| Postgres::connect(&url).unwrap());
    let write = |store: &Postgres, write| store.commit(&[write]).unwrap().remove(0);
    let entry = |number| vec![Change::Append(number, Vec::new())];
    let Written::Owner(row) = write(&late, create(entry(1))) else { panic!("it was refused") };
    server.sql("UPDATE workflow.owners SET seen = now() - interval '1 day', lease = '0'");

    assert_eq!(write(&late, Write::Change(row.lease, entry(2))), Written::Done);
    assert_eq!(write(&claimant, Write::Claim(row.lease, entry(2))), Written::Refused);
    assert!(matches!(write(&claimant, Write::Claim(row.lease, entry(3))), Written::Owner(_)));
    assert_eq!(write(&late, Write::Change(row.lease, entry(3))), Written::Refused);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_restart_of_the_server_loses_and_repeats_nothing() {
    let server = PostgresServer::start();
    let mut victim = Command::new(VICTIM).arg(server.url()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut witness, mut executed) = (Witness::default(), 0);
    for (index, line) in
        BufReader::new(victim.stdout.take().unwrap()).lines().map(Result::unwrap).enumerate()
    {
        witness.hear(&line);
        executed += usize::from(!line.starts_with("saw"));
        if index == 5 {
            server.control("restart", "");
        }
    }
    assert!(victim.wait().unwrap().success());
    assert_eq!((witness.seen.len(), executed), (120, 120));
}

fn create(changes: Vec<Change>) -> Write {
    Write::Create { runtime: "agent:default".into(), workflow: "w".into(), id: None, changes }
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer"]
fn a_commit_survives_a_crash_of_a_server_whose_commits_are_asynchronous() {
    let server = PostgresServer::start();
    let crash = || server.control("restart", "-c synchronous_commit=off -c wal_writer_delay=10s");
    crash();
    let entry = |number| vec![Change::Append(number, Vec::new())];
    for is_pooled in [false, true] {
        let pooler = is_pooled.then(|| server.pooler(""));
        let url = pooler.as_ref().map_or(server.url(), |it| it.url.clone());
        let store = Postgres::connect(&format!("{url}?lease=3600")).unwrap();
        let Written::Owner(row) = store.commit(&[create(entry(1))]).unwrap().remove(0) else {
            panic!("it was refused")
        };
        crash();
        assert_eq!(store.last_entry(row.lease.run).unwrap(), 1);
        // Appends alone are sent as another statement.
        assert_eq!(store.commit(&[Write::Change(row.lease, entry(2))]).unwrap(), [Written::Done]);
        crash();
        assert_eq!(store.last_entry(row.lease.run).unwrap(), 2);
    }
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer"]
fn postgres_keeps_the_contract_behind_a_transaction_pooler() {
    let server = PostgresServer::start();
    let pooler = server.pooler("");
    let hosted = format!("{}?pgbouncer=true&connection_limit=1", pooler.url);
    let victim = || Command::new(VICTIM).arg(&hosted).output().unwrap();
    for ended in [victim(), victim()] {
        assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
    }
    // A lock that outlived its transaction would stay with the pooler's connection.
    assert_eq!(server.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"), "0");

    server.sql("DROP SCHEMA workflow CASCADE");
    thread::scope(|scope| {
        (0..8).for_each(|_| drop(scope.spawn(|| Postgres::connect(&pooler.url).unwrap())))
    });
    conformance::check(|| {
        server.sql("DROP SCHEMA IF EXISTS workflow CASCADE");
        || Postgres::connect(&pooler.url).unwrap()
    });
    assert!(!has_met_another_session(&server));
}

fn has_met_another_session(server: &PostgresServer) -> bool {
    std::fs::read_to_string(server.folder().join("log")).unwrap().contains("prepared statement")
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer"]
fn a_pooler_that_passes_for_a_server_is_found_out() {
    let server = PostgresServer::start();
    let pooler = server.pooler("application_name=same");
    let store = Postgres::connect(&format!("{}?application_name=same", pooler.url)).unwrap();
    for runs in 1..4 {
        store.commit(&[create(Vec::new())]).unwrap();
        assert_eq!(store.runs(&RunQuery::default()).unwrap().len(), runs);
        // It ends the pooler's sessions, and with them their prepared statements.
        server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'same'");
    }
    assert!(has_met_another_session(&server));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn fifty_busy_stores_fit_on_a_default_server() {
    let server = PostgresServer::start();
    // Each takes all the connections that it can get before the next one comes.
    let busy = |_| {
        let store = Postgres::connect(&server.url()).unwrap();
        store.commit(&[create(Vec::new())]).unwrap();
        let read = || (0..5).for_each(|_| drop(store.runs(&RunQuery::default()).unwrap()));
        thread::scope(|scope| (0..6).for_each(|_| drop(scope.spawn(read))));
        store
    };
    let stores = Vec::from_iter((0..50).map(busy));
    let pending = "SELECT count(*) FROM workflow.live_runs WHERE state = 'pending'";
    assert_eq!(server.sql(pending), stores.len().to_string());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_full_server_is_waited_for_and_then_named() {
    let server = PostgresServer::start();
    server.control("restart", "-c max_connections=4");
    let connect = || Postgres::connect(&server.url());
    let mut stores = Vec::from_iter((0..4).map(|_| connect().unwrap()));
    let refusal = connect().err().unwrap().to_string();
    assert!(refusal.contains("raise `max_connections`"), "{refusal}");
    thread::scope(|scope| {
        scope.spawn(|| connect().unwrap());
        thread::sleep(ms(300));
        stores.pop();
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn an_owner_paused_past_its_lease_starts_no_other_step() {
    let server = PostgresServer::start();
    let url = format!("{}?lease=2", server.url());
    // The pause comes in a sleep, where no write is due that would give the takeover away.
    let mut paused = Command::new(VICTIM)
        .args([&url, "nap"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let signal = |name: &str, id: u32| {
        assert!(Command::new("kill").args([name, &id.to_string()]).status().unwrap().success())
    };
    let mut lines = BufReader::new(paused.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "napping");
    signal("-STOP", paused.id());

    let successor = || Command::new(VICTIM).arg(&url).output().unwrap();
    while server.sql("SELECT state FROM workflow.live_runs") == "running" {
        thread::sleep(ms(100));
    }
    assert!(successor().status.success());
    signal("-CONT", paused.id());
    assert_eq!(lines.collect::<Vec<_>>(), [""; 0]);
    let errors = paused.wait_with_output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&errors).contains("another owner has taken over"));
}
