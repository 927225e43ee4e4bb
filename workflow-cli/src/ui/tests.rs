//! The inspector's server, over a real socket. The page is tested in `tests/browser`.

use super::{Guard, api, site};
use crate::{args::Place, hint::Hints};
use serde_json::{Value, json};
use std::{net::SocketAddr, sync::Arc};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use workflow_runtime::prelude::*;

#[workflow]
async fn pay(ctx: &mut Ctx, amount: u32) -> Result<String> {
    Ok(ctx.approve(Risk::G3, amount).await?.by().into())
}

struct Server {
    address: SocketAddr,
    runner: Runner,
    invitation: String,
}

impl Server {
    /// With one run, `bill`, that waits at `g0`.
    async fn start(person: Result<&str, &str>) -> Self {
        let runner = Runner::builder().store(Memory::new()).register(pay::workflow());
        let runner = runner.build().unwrap();
        runner.run(pay::with(5)).id("bill").await.unwrap_err();
        let hints = Hints::new(
            None,
            &Place { store: "runs.db".into(), runtime: <_>::default(), no_sandbox: false },
        );
        let app = api::App {
            runner: runner.clone(),
            hints,
            workflows: Vec::new(),
            person: person.map(Into::into).map_err(Into::into),
            defaults: None,
            cache: <_>::default(),
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let guard = Arc::new(Guard::new(None).unwrap());
        let invitation = guard.invite(address).unwrap().split_once("#token=").unwrap().1.into();
        tokio::spawn(axum::serve(listener, site(app, guard, true)).into_future());
        Self { address, runner, invitation }
    }

    /// Gives the status, and the whole response.
    async fn raw(&self, line: &str, headers: &str, body: &str) -> (u16, String) {
        let mut socket = TcpStream::connect(self.address).await.unwrap();
        let request = format!(
            "{line} HTTP/1.1\r\n{headers}connection: close\r\ncontent-type: application/json\r\n\
             content-length: {}\r\n\r\n{body}",
            body.len()
        );
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).await.unwrap();
        (response[9..12].parse().unwrap(), response)
    }

    async fn ask(&self, line: &str, token: &str, body: &str) -> (u16, String) {
        let headers = format!("host: {}\r\nauthorization: Bearer {token}\r\n", self.address);
        let (status, response) = self.raw(line, &headers, body).await;
        (status, response.split_once("\r\n\r\n").unwrap().1.into())
    }

    async fn session(&self) -> String {
        serde_json::from_str(&self.ask("POST /api/session", &self.invitation, "").await.1).unwrap()
    }

    async fn approve(&self, token: &str, question: u64) -> (u16, String) {
        let verdict = json!({"question": question, "decision": "approve"}).to_string();
        self.ask("POST /api/decide?run=bill&key=g0", token, &verdict).await
    }

    async fn question(&self) -> u64 {
        self.runner.question("bill", None).await.unwrap().id
    }
}

#[tokio::test]
async fn a_link_opens_one_session_and_nothing_else() {
    let server = Server::start(Ok("kim")).await;
    let reads = [
        "runs",
        "run",
        "plan",
        "values",
        "steps",
        "step",
        "diff",
        "log",
        "status",
        "events",
        "budgets",
        "openapi.json",
    ];
    let lines = reads.map(|path| format!("GET /api/{path}?run=bill&key=g0&limit=1"));
    let writes = ["decide", "stop", "start", "send", "resume"]
        .map(|path| format!("POST /api/{path}?run=bill&key=g0"));
    for line in lines.iter().chain(&writes) {
        for token in ["", &"0".repeat(64), &server.invitation] {
            assert_eq!(server.ask(line, token, "").await.0, 401, "{line}");
        }
    }
    assert_eq!(server.ask("POST /api/session", &"0".repeat(64), "").await.0, 401);

    let session = server.session().await;
    assert_eq!(server.ask(&lines[0], &session, "").await.0, 200);
    for token in [&server.invitation, &session, ""] {
        assert_eq!(server.ask("POST /api/session", token, "").await.0, 401);
    }
}

#[tokio::test]
async fn other_hosts_and_origins_are_refused_even_with_the_token() {
    let server = Server::start(Ok("kim")).await;
    let session = server.session().await;
    for (headers, expected) in [
        ("host: localhost:9000\r\n", 200),
        ("host: 127.0.0.1:9000\r\norigin: http://127.0.0.1:9000\r\n", 200),
        ("host: 127.0.0.1:9000\r\norigin: http://127.0.0.1:9001\r\n", 403),
        ("host: 127.0.0.1:9000\r\norigin: null\r\n", 403),
        ("host: site.example\r\norigin: http://site.example\r\n", 403),
        ("host: localhost.site.example\r\n", 403),
        ("", 403),
    ] {
        let headers = format!("{headers}authorization: Bearer {session}\r\n");
        for line in ["GET /", "GET /api/run?run=bill"] {
            let (status, response) = server.raw(line, &headers, "").await;
            assert_eq!(status, expected, "{headers}");
            assert!(response.contains("content-security-policy: default-src 'none'"));
            assert!(response.contains("referrer-policy: no-referrer"));
        }
    }
}

#[tokio::test]
async fn a_decision_is_for_the_question_that_was_shown() {
    let server = Server::start(Ok("kim")).await;
    let (session, shown) = (server.session().await, server.question().await);
    server.runner.resume("bill").input_json(r#"{"amount": 5000}"#).await.unwrap_err();

    let (status, message) = server.approve(&session, shown).await;
    assert_eq!((status, &*message), (409, "the question at g0 has changed; read it again"));
    let now = server.question().await;
    assert_eq!(server.approve(&session, now).await.0, 200);
    let (status, message) = server.approve(&session, now).await;
    assert_eq!((status, &*message), (409, "g0 has been decided already, by kim"));
    assert_eq!(server.runner.resume("bill").await.unwrap(), "kim");
}

#[tokio::test]
async fn without_a_person_it_shows_and_does_not_decide() {
    let server = Server::start(Err("only a person may decide")).await;
    let session = server.session().await;
    assert_eq!(server.approve(&session, server.question().await).await.0, 403);
    assert_eq!(server.ask("GET /api/step?run=bill&key=g0", &session, "").await.0, 200);
}

#[tokio::test]
async fn the_inspector_starts_no_run_and_a_service_can_mount_the_api_that_does() {
    let mut server = Server::start(Ok("kim")).await;
    let start = json!({"workflow": "pay", "id": "new", "input": {"amount": 7}}).to_string();
    assert_eq!(server.ask("POST /api/start", &server.session().await, &start).await.0, 403);

    let token = "a token of enough bytes";
    assert!(crate::api(server.runner.clone(), "short").is_err());
    let service =
        axum::Router::new().nest("/v1", crate::api(server.runner.clone(), token).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    server.address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, service).into_future());
    assert_eq!(server.ask("POST /v1/start", "another token, as long", &start).await.0, 401);
    assert_eq!(server.ask("POST /v1/start", token, &start).await.0, 200);
    assert_eq!(server.runner.input("new").await.unwrap(), json!({"amount": 7}));
}

#[tokio::test]
async fn without_the_code_it_has_the_plan_and_offers_no_resume() {
    let server = Server::start(Ok("kim")).await;
    let session = server.session().await;
    assert!(
        server.ask("GET /api/run?run=bill", &session, "").await.1.contains(r#""resumable":false"#)
    );
    let (_, plan) = server.ask("GET /api/plan?run=bill", &session, "").await;
    assert_eq!(serde_json::from_str::<Value>(&plan).unwrap(), json!(pay::PLAN));
    assert_eq!(server.ask("GET /api/step?run=bill&key=a9", &session, "").await.0, 404);
}

#[tokio::test]
async fn steps_are_sent_again_only_once_they_change() {
    let server = Server::start(Ok("kim")).await;
    let session = server.session().await;
    let steps = async |known: &str| {
        let line = format!("GET /api/steps?run=bill&known={known}");
        serde_json::from_str::<Value>(&server.ask(&line, &session, "").await.1).unwrap()
    };
    let first = steps("").await;
    let version = first[0].as_str().unwrap();
    assert_eq!((&first[3][0][3], steps(version).await), (&json!("waiting"), Value::Null));

    server.approve(&session, server.question().await).await;
    server.runner.resume("bill").await.unwrap();
    assert_eq!(steps(version).await[3][0][3], "done");
}
