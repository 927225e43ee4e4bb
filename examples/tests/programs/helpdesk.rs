use crate::model::{MODEL, Model};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use ureq::http::{Request, Response, request::Builder};

const PATIENCE: Duration = Duration::from_secs(60);
const TOKEN: &str = "secret";
const TOKEN_SHA256: &str = "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b";

/// The real program. Dropping it kills the process without warning.
struct Service {
    child: Child,
    url: String,
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Service {
    fn start(model: &Model, folder: &Path, prompt: &str) -> Self {
        std::fs::write(folder.join("helpdesk.md"), prompt).unwrap();
        let mut command = model.command(env!("CARGO_BIN_EXE_helpdesk"));
        command.args(["serve", "--listen", "127.0.0.1:0", "--token-sha256", TOKEN_SHA256]);
        let mut child = command.current_dir(folder).stdout(Stdio::piped()).spawn().unwrap();
        let greeting = BufReader::new(child.stdout.take().unwrap()).lines().next();
        Self { child, url: greeting.unwrap().unwrap().replace("API: ", "") }
    }

    fn request(&self, line: &str) -> Builder {
        let (method, path) = line.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(format!("{}/{path}", self.url));
        let request = request.header("authorization", format!("Bearer {TOKEN}"));
        request.header("content-type", "application/json")
    }

    /// The status and the text of the response.
    fn ask(&self, line: &str, body: &Value) -> (u16, String) {
        let body = if line.starts_with("GET") { String::new() } else { body.to_string() };
        let mut response = fetch(self.request(line), &body);
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    #[track_caller]
    fn ok(&self, line: &str, body: Value) -> Value {
        let (status, text) = self.ask(line, &body);
        assert_eq!(status, 200, "{text}");
        text.parse().unwrap()
    }

    fn open(&self, order: u64, input: Value) -> Value {
        let id = order.to_string();
        let start = json!({"workflow": "helpdesk", "id": id, "input": input, "model": MODEL, "charge_to": "ann"});
        self.ok("POST start", start)
    }

    fn say(&self, text: &str) {
        self.ok("POST send?run=7&name=says", text.into());
    }

    /// Each event's id and data, as it arrives.
    fn events(&self, last: &str) -> impl Iterator<Item = (String, Value)> + use<> {
        let request = self.request("GET events?run=7").header("last-event-id", last);
        let lines = BufReader::new(fetch(request, "").into_body().into_reader()).lines();
        let mut id = String::new();
        lines.map(Result::unwrap).filter_map(move |line| {
            match line.split_once(": ")? {
                ("id", text) => id = text.into(),
                ("data", text) => return Some((id.clone(), text.parse().unwrap())),
                _ => {}
            }
            None
        })
    }

    /// The next reply, and the id of its event.
    fn reply(&self, last: &str) -> (String, Value) {
        let (id, delta) = self.events(last).find(|(_, it)| it["event"] == "delta").unwrap();
        (id, delta["text"].clone())
    }

    fn wait_until(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let status = || self.ok("GET status?run=7", Value::Null);
        wait(|| holds(&status()));
        status()
    }

    fn approval(&self) -> Value {
        let find = |run: &Value| {
            run["questions"].as_array()?.iter().find(|it| it["asks"]["kind"] == "approval").cloned()
        };
        find(&self.wait_until(|run| run["state"] == "waiting" && find(run).is_some())).unwrap()
    }
}

fn fetch(request: Builder, body: &str) -> Response<ureq::Body> {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
    agent.run(request.body(body).unwrap()).unwrap()
}

#[track_caller]
fn wait(done: impl Fn() -> bool) {
    let began = Instant::now();
    while !done() {
        assert!(began.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// It answers with its instructions, and hangs on "slow" for as long as the flag is set.
fn model() -> (Model, Arc<AtomicBool>) {
    let hangs = Arc::new(AtomicBool::new(true));
    let flag = hangs.clone();
    let model = Model::start(move |messages| {
        let messages: Vec<Value> = serde_json::from_str(messages).unwrap();
        let text = |message: &Value| message["content"].as_str().unwrap_or_default().to_owned();
        let last = text(messages.last().unwrap());
        match last.rsplit(": ").next().unwrap() {
            "slow" if hangs.load(SeqCst) => None,
            "money" => Some(r#"call refund {"order": 7}"#.into()),
            said => Some(format!("{}\n\ndata: {said}", text(&messages[0]))),
        }
    });
    (model, flag)
}

fn outbox(folder: &Path) -> Vec<Value> {
    let lines = std::fs::read_to_string(folder.join("outbox.jsonl")).unwrap_or_default();
    lines.lines().map(|line| line.parse().unwrap()).collect()
}

fn cap(service: &Service, usd: f64) {
    service.ok("PUT budget?name=ann", json!({"caps": {"usd": usd}, "per": "month"}));
}

#[test]
fn a_chat_outlives_two_kills_and_a_new_prompt_and_nothing_goes_out_twice() {
    let ((model, hangs), folder) = (model(), tempfile::tempdir().unwrap());
    let folder = folder.path();
    let service = Service::start(&model, folder, "Dear");
    cap(&service, 1.0);
    service.open(7, json!({"order": 7}));
    let paid =
        |service: &Service| service.ok("POST send?run=7&name=paid&id=h", json!({"cents": 900}));
    assert_eq!(paid(&service), json!({"is_new": true}));
    service.say("hello");
    let (seen, reply) = service.reply("0");
    assert_eq!(reply, "Dear\n\ndata: hello");

    // Killed at the model, with another message in the queue.
    service.say("slow");
    service.say("money");
    wait(|| model.calls("slow") == 1 && outbox(folder).len() == 1);
    drop(service);
    hangs.store(false, SeqCst);
    let service = Service::start(&model, folder, "Dear");
    let (seen, reply) = service.reply(&seen);
    assert_eq!(reply, "Dear\n\ndata: slow");

    // Killed while the refund waits for a person, and deployed with a new prompt.
    let asked = service.approval();
    assert_eq!(asked["asks"]["action"], json!({"tool": "refund", "arguments": {"order": 7}}));
    drop(service);
    let service = Service::start(&model, folder, "Hi");
    assert_eq!(
        (paid(&service), service.open(7, json!({"order": 7}))["state"].clone()),
        (json!({"is_new": false}), json!("waiting"))
    );
    let decide = format!("POST decide?run=7&key={}", asked["key"].as_str().unwrap());
    let verdict = json!({"question": asked["id"], "decision": "approve", "by": "lead"});
    let approve = || service.ask(&decide, &verdict).0;
    let mut statuses = std::thread::scope(|scope| {
        [scope.spawn(approve), scope.spawn(approve)].map(|click| click.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 409]);
    assert_eq!(service.reply(&seen).1, "Hi\n\ndata: It has been paid back.");

    service.ok("POST send?run=7&name=done", Value::Null);
    assert_eq!(service.events(&seen).last().unwrap().1["state"], "completed");
    assert_eq!(service.wait_until(|_| true)["output"], true);
    assert_eq!(outbox(folder), [json!({"ship": 7, "cents": 900}), json!({"refund": 7})]);
    assert_eq!(model.calls(""), 5, "four turns, and the one that was cut off");
}

#[test]
fn an_order_that_is_not_paid_is_cancelled_and_a_chat_keeps_to_its_customers_cap() {
    let ((model, _), folder) = (model(), tempfile::tempdir().unwrap());
    let service = Service::start(&model, folder.path(), "Dear");
    cap(&service, 0.000_01);
    service.open(7, json!({"order": 7, "pay_within_seconds": 1}));
    wait(|| outbox(folder.path()) == [json!({"cancel": 7})]);
    service.say("hello");
    let run = service.wait_until(|run| run["error"]["kind"] == "budget");
    let budget = &service.ok("GET budgets", Value::Null)[0];
    assert_eq!(
        (&run["state"], &run["wakes"], model.calls("")),
        (&json!("waiting"), &budget["renews"], 0)
    );

    cap(&service, 0.5);
    assert_eq!(service.reply("0").1, "Dear\n\ndata: hello");
    wait(|| service.ok("GET budgets", Value::Null)[0]["spent"]["tokens"] == 70);
}

#[test]
fn a_wrong_request_is_told_why_and_changes_nothing() {
    let ((model, _), folder) = (model(), tempfile::tempdir().unwrap());
    let service = Service::start(&model, folder.path(), "Dear");
    cap(&service, 1.0);
    service.open(7, json!({"order": 7}));
    service.say("money");
    let asked = service.approval();
    let decide = &format!("POST decide?run=7&key={}", asked["key"].as_str().unwrap());
    let start = |id: &str, input| json!({"workflow": "helpdesk", "id": id, "input": input});
    let verdict = |id: &Value, decision| json!({"question": id, "decision": decision, "by": "me"});
    for (line, body, status, says) in [
        ("POST start", start("7", json!({"order": 8})), 409, "other input"),
        ("POST start", start("8", json!({"order": "x"})), 400, "order"),
        ("POST start", start("a\nb", json!({"order": 8})), 400, "cannot be a run id"),
        ("POST start", json!({"workflow": "../x.js"}), 404, "no workflow"),
        ("POST start", json!({"workflow": "helpdesk", "colour": 1}), 422, "unknown field `colour`"),
        ("GET status?run=8", Value::Null, 404, "no run"),
        ("GET events?run=8", Value::Null, 404, "no run"),
        ("POST send?run=8&name=says", "a".into(), 404, "no run"),
        ("POST send?run=7", "a".into(), 400, "missing field `name`"),
        ("POST send?run=7&name=says", "a".repeat(8 << 20).into(), 413, "length limit"),
        ("POST resume?run=7", json!({"caps": {"usd": -1}}), 400, "negative"),
        ("PUT budget?name=ann", json!({"caps": {}, "per": "year"}), 422, "month"),
        (decide, verdict(&json!(1), "approve"), 409, "has changed"),
        (decide, verdict(&asked["id"], "keep"), 400, "approve or reject"),
    ] {
        let (got, text) = service.ask(line, &body);
        assert!(got == status && text.contains(says), "{line}: {got} {text}");
    }
    assert_eq!(
        fetch(service.request("GET events?run=7").header("last-event-id", "soon"), "").status(),
        400
    );
    for token in ["", "Bearer ", "Bearer secre", &format!("Bearer {TOKEN_SHA256}")] {
        let mut request = service.request(decide);
        request.headers_mut().unwrap().insert("authorization", token.parse().unwrap());
        assert_eq!(fetch(request, &verdict(&asked["id"], "approve").to_string()).status(), 401);
    }
    assert_eq!((service.approval(), model.calls(""), outbox(folder.path()).len()), (asked, 1, 0));
    assert_eq!(service.ok("POST stop?run=7", Value::Null)["state"], "stopped");
    assert_eq!(service.open(7, json!({"order": 7}))["state"], "stopped");
}
