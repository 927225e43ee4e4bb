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
    fn start(model: &Model, data: &Path, max_usd: &str) -> Self {
        let mut command = model.command(env!("CARGO_BIN_EXE_helpdesk"));
        command.args(["--model", MODEL, "--listen", "127.0.0.1:0", "--max-usd", max_usd]);
        command.arg("--data").arg(data).env("HELPDESK_TOKEN", "secret").stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let greeting = BufReader::new(child.stdout.take().unwrap()).lines().next();
        let url = greeting.unwrap().unwrap().rsplit(' ').next().unwrap().into();
        Self { child, url }
    }

    fn request(&self, method: &str, path: &str) -> Builder {
        let request = Request::builder().method(method).uri(format!("{}/batches/{path}", self.url));
        request.header("authorization", "Bearer secret").header("content-type", "application/json")
    }

    /// The status and the text of the response.
    fn send(&self, method: &str, path: &str, body: &Value) -> (u16, String) {
        let mut response = fetch(self.request(method, path), &body.to_string());
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    fn get(&self, path: &str) -> Value {
        let mut response = fetch(self.request("GET", path), "");
        serde_json::from_reader(response.body_mut().as_reader()).unwrap()
    }

    /// Each event's id, name and data, as it arrives.
    fn events(
        &self,
        batch: &str,
        last: &str,
    ) -> impl Iterator<Item = (String, String, Value)> + use<> {
        let request = self.request("GET", &format!("{batch}/events")).header("last-event-id", last);
        let lines = BufReader::new(fetch(request, "").into_body().into_reader()).lines();
        let (mut id, mut name) = (String::new(), String::new());
        lines.map(Result::unwrap).filter_map(move |line| {
            match line.split_once(": ")? {
                ("id", text) => id = text.into(),
                ("event", text) => name = text.into(),
                ("data", text) => return Some((id.clone(), name.clone(), text.parse().unwrap())),
                _ => {}
            }
            None
        })
    }

    fn wait_until(&self, batch: &str, state: &str) -> Value {
        wait(|| self.get(batch)["state"] == state);
        self.get(batch)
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

/// It hangs on a ticket that says "slow" for as long as the flag is set.
fn model() -> (Model, Arc<AtomicBool>) {
    let hangs = Arc::new(AtomicBool::new(true));
    let flag = hangs.clone();
    let model = Model::start(move |messages| match messages.contains("Triage") {
        _ if messages.contains("slow") && hangs.load(SeqCst) => None,
        true => {
            Some(json!({"summary": "", "wants_refund": messages.contains("money")}).to_string())
        }
        false => Some("Dear customer,\n\ndata: \"é\"".into()),
    });
    (model, flag)
}

fn tickets(texts: &[&str]) -> Value {
    let ticket = |text| json!({"id": text, "from": text, "text": text, "paid_cents": 900});
    texts.iter().map(ticket).collect()
}

fn outbox(data: &Path) -> Vec<Value> {
    let lines = std::fs::read_to_string(data.join("outbox.jsonl")).unwrap_or_default();
    lines.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_batch_outlives_two_kills_and_sends_everything_once() {
    let ((model, hangs), folder) = (model(), tempfile::tempdir().unwrap());
    let data = folder.path().join("help desk");
    let batch = tickets(&["quick", "money back", "slow"]);

    // Killed with one ticket answered, one at its gate and one at the model.
    let service = Service::start(&model, &data, "1");
    assert_eq!(service.send("PUT", "b", &batch).0, 202);
    let mut seen: Vec<_> = service.events("b", "0").take(2).collect();
    wait(|| model.calls("slow") == 1);
    assert_eq!(service.send("POST", "b/resume", &json!({"max_usd": 0.1})).0, 409);
    drop(service);

    // Nobody asks it to go on. Killed again while it waits for a person.
    hangs.store(false, SeqCst);
    let service = Service::start(&model, &data, "1");
    seen.extend(service.events("b", &seen[1].0).take(2));
    assert_eq!((&seen[2].2["ticket"], &seen[3].2), (&json!("slow"), &json!("waiting")));
    drop(service);

    let service = Service::start(&model, &data, "1");
    let rest = service.events("b", &seen[3].0);
    let question = &service.get("b/questions")[0];
    assert!(seen.iter().any(|(_, name, data)| name == "question" && data == question));
    assert_eq!(question["action"]["ticket"], batch[1]);
    assert_eq!(outbox(&data).len(), 2, "no refund before its approval");
    let path = format!("b/questions/{}", question["id"]);
    let approve = || service.send("POST", &path, &json!({"by": "lead", "decision": "approve"})).0;
    let mut statuses = std::thread::scope(|scope| {
        [scope.spawn(approve), scope.spawn(approve)].map(|click| click.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [204, 409]);
    seen.extend(rest);
    assert_eq!((&seen[4].2["refunded_cents"], &seen[5].2), (&json!(900), &json!("completed")));
    assert_eq!(seen, Vec::from_iter(service.events("b", "0")), "none lost, and none twice");

    // A client that never heard the first answer sends the batch again.
    assert_eq!(service.send("PUT", "b", &batch).0, 202);
    service.wait_until("b", "completed");
    let mail = |to| json!({"to": to, "mail": "Dear customer,\n\ndata: \"é\""});
    let refund = json!({"to": "money back", "refund_cents": 900, "approved_by": "lead"});
    assert_eq!(outbox(&data), [mail("quick"), mail("slow"), refund, mail("money back")]);
    assert_eq!(model.calls(""), 7, "two calls a ticket, and the one that was cut off");
}

#[test]
fn a_batch_keeps_to_its_cap_until_it_is_raised() {
    let ((model, _), data) = (model(), tempfile::tempdir().unwrap());
    let service = Service::start(&model, data.path(), "0.00001");
    service.send("PUT", "b", &tickets(&["one", "two"]));
    assert_eq!(service.wait_until("b", "failed")["summary"]["error"]["kind"], "budget");
    assert_eq!(model.calls(""), 0);

    assert_eq!(service.send("POST", "b/resume", &json!({"max_usd": 0.5})).0, 202);
    let spent = service.wait_until("b", "completed")["summary"]["spent"]["usd"].as_f64().unwrap();
    assert!(spent > 0.0 && spent <= 0.5, "{spent}");
    service.send("PUT", "b", &tickets(&["one", "two"]));
    assert_eq!(service.wait_until("b", "completed")["budget"]["usd"], 0.5);
    assert_eq!(outbox(data.path()).len(), 2);
}

#[test]
fn a_wrong_request_is_told_why_and_changes_nothing() {
    let ((model, _), data) = (model(), tempfile::tempdir().unwrap());
    let service = Service::start(&model, data.path(), "1");
    service.send("PUT", "b", &tickets(&["money"]));
    service.wait_until("b", "waiting");
    let asked = service.get("b/questions");
    let question = &format!("b/questions/{}", asked[0]["id"]);

    for (method, path, body, status, says) in [
        ("PUT", "b", tickets(&["other"]), 409, "other input"),
        ("PUT", "new", tickets(&["x", "x"]), 422, "two tickets have the id"),
        ("PUT", "new", tickets(&["x", " "]), 422, "[1] needs"),
        ("PUT", "new", json!([{"id": "1", "from": "a"}]), 422, "missing field `text`"),
        ("PUT", "a%0Ab", tickets(&["x"]), 422, "cannot be a run id"),
        ("GET", "new", json!({}), 404, "no run"),
        ("GET", "new/events", json!({}), 404, "no run"),
        ("POST", "new/resume", json!({}), 404, "no run"),
        ("POST", "b/resume", json!({"max_usd": -1}), 422, "above zero"),
        ("POST", "b/questions/1", json!({"by": "me", "decision": "approve"}), 409, "never asked"),
        ("POST", question, json!({"by": " ", "decision": "approve"}), 422, "who decides"),
        ("POST", question, json!({"by": "me", "decision": "keep"}), 422, "approve or reject"),
    ] {
        let (got, text) = service.send(method, path, &body);
        assert!(got == status && text.contains(says), "{method} {path}: {got} {text}");
    }
    let cursor = service.request("GET", "b/events").header("last-event-id", "soon");
    assert_eq!(fetch(cursor, "").status(), 422);
    for token in ["", "Bearer ", "Bearer secre", "Bearer secrets"] {
        let mut request = service.request("POST", question);
        request.headers_mut().unwrap().insert("authorization", token.parse().unwrap());
        assert_eq!(fetch(request, r#"{"by": "me", "decision": "approve"}"#).status(), 401);
    }
    assert_eq!((service.get("b/questions"), model.calls("")), (asked, 1));

    let reject = json!({"by": "me", "decision": {"reject": "Out of warranty."}});
    assert_eq!(service.send("POST", question, &reject).0, 204);
    service.wait_until("b", "completed");
    assert_eq!((outbox(data.path()).len(), model.calls("No money is refunded")), (1, 1));
    assert_eq!(service.events("b", &u64::MAX.to_string()).count(), 0);
}
