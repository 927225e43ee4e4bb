//! `doctor`, against a Chat Completions server that behaves as each test says, and a real one.

use crate::support::{Ended, Folder, Started};
use axum::{Router, http::StatusCode};
use serde_json::{Value, json};
use std::sync::mpsc;
use tokio::runtime::Runtime;

const KEY: &str = "sk-test-0123456789";
const PRICE: &str = "models.'lab/m'.price = { input = 1, output = 10 }";

pub type Answer = (StatusCode, String);

pub fn stream(delta: Value, usage: Value) -> Answer {
    let choice = json!({ "index": 0, "delta": delta, "finish_reason": "stop" });
    let frame = json!({ "model": "m-2030", "choices": [choice], "usage": usage });
    (StatusCode::OK, format!("data: {frame}\n\ndata: [DONE]\n\n"))
}

fn tokens(output: &Value) -> Value {
    json!({ "prompt_tokens": 100, "completion_tokens": output })
}

pub fn says(text: &str) -> Answer {
    stream(json!({ "content": text }), tokens(&json!(10)))
}

/// What a model that can do everything says.
fn right(request: &Value) -> Value {
    let last = request["messages"].as_array().unwrap().last().unwrap();
    if last["role"] == "tool" {
        json!({ "content": last["content"] })
    } else if request["tools"].is_array() {
        let function = json!({ "name": "get_weather", "arguments": r#"{"city": "Paris"}"# });
        json!({ "tool_calls": [{ "index": 0, "id": "c", "function": function }] })
    } else {
        json!({ "content": r#"{"capital": "Paris"}"# })
    }
}

pub fn sound(request: &Value) -> Answer {
    stream(right(request), tokens(&json!(10)))
}

fn doctor_at(url: &str, settings: &str, args: &[&str]) -> Ended {
    let folder = Folder::new();
    let provider = format!("providers.lab.base_url = '{url}'\nproviders.lab.key_env = 'LAB_KEY'");
    folder.write("workflow.toml", format!("{provider}\n{settings}"));
    let mut command = folder.command(&[&["doctor"], args].concat());
    let ended = Started::new(command.env("BARE", "1").env("LAB_KEY", KEY)).wait();
    assert!(!folder.path(".workflow").exists());
    ended
}

/// A server that lasts as long as its runtime, with its URL and a message for each request.
pub fn serve(answer: fn(&Value) -> Answer) -> (Runtime, String, mpsc::Receiver<()>) {
    let (tokio, (sender, requests)) = (Runtime::new().unwrap(), mpsc::channel());
    let listener = tokio.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let respond = async move |body: String| {
        sender.send(()).unwrap();
        let (status, body) = answer(&serde_json::from_str(&body).unwrap());
        (status, [("content-type", "text/event-stream")], body)
    };
    tokio.spawn(axum::serve(listener, Router::new().fallback(respond)).into_future());
    (tokio, url, requests)
}

/// Also gives the number of requests.
fn doctor(answer: fn(&Value) -> Answer, settings: &str, args: &[&str]) -> (Ended, usize) {
    let (_server, url, requests) = serve(answer);
    (doctor_at(&url, settings, args), requests.try_iter().count())
}

#[test]
fn a_sound_model_passes_every_check() {
    let (ended, requests) = doctor(sound, PRICE, &["lab/m"]);
    ended.exits(0).prints(
        "text ok m-2030 answered
         schema ok the answer fit at once
         tools ok it called the tool and used the result
         usage ok 400 tokens in and 40 out, for $0.0008",
    );
    assert_eq!(requests, 4);
}

#[test]
fn each_failed_check_says_why_and_the_others_go_on() {
    let (ended, _) = doctor(|_| says("Paris."), PRICE, &["lab/m"]);
    let ended = ended.exits(1).prints("text ok").prints("usage ok");
    let ended = ended.prints("schema failed the answer does not fit its schema");
    ended.prints("tools failed the tool was not called, and the answer lacks \"43\": Paris.");
}

#[test]
fn an_estimate_does_not_pass_for_usage() {
    let (ended, _) = doctor(|request| stream(right(request), Value::Null), PRICE, &["lab/m"]);
    ended.exits(1).prints("tools ok").prints("usage failed it reports no tokens");
}

#[test]
fn a_rejected_key_is_tried_once_with_no_fallback_and_not_shown() {
    let refuse = |_: &Value| {
        let error = json!({ "error": { "message": format!("{KEY} is wrong") } });
        (StatusCode::UNAUTHORIZED, error.to_string())
    };
    let (ended, requests) = doctor(refuse, "fallback = ['lab/other']", &["lab/m"]);
    let ended = ended.exits(1).prints("text failed").prints("is wrong").prints("tools skipped");
    assert!(requests == 1 && !(ended.out + &ended.err).contains(KEY));
}

#[test]
fn all_checks_together_keep_to_the_cap() {
    let wordy = |request: &Value| stream(right(request), tokens(&request["max_tokens"]));
    let dear = "models.'lab/m'.price = { input = 1, output = 30 }";
    let (ended, requests) = doctor(wordy, dear, &["lab/m", "--json"]);
    let report: Value = serde_json::from_str(&ended.exits(1).out).unwrap();
    let spent = report["spent"]["usd"].as_f64().unwrap();
    assert!(requests >= 2 && (0.06..=0.10).contains(&spent), "{report}");

    let (ended, requests) = doctor(sound, PRICE, &["lab/m", "--max-usd", "0"]);
    ended.exits(1).prints("text failed");
    assert_eq!(requests, 0);
    doctor(sound, PRICE, &["lab/m", "--max-usd", "none"]).0.exits(2);
}

#[test]
fn a_model_with_no_price_is_tried_unless_dollars_were_capped_by_hand() {
    doctor(sound, "", &["lab/m"]).0.exits(0).prints("it has no price");
    let (ended, requests) = doctor(sound, "", &["lab/m", "--max-usd", "1"]);
    ended.exits(1).prints("has no price");
    assert_eq!(requests, 0);
}

#[test]
fn a_newer_price_table_is_read_from_the_settings() {
    let folder = Folder::new();
    let prices = json!({ "input_mtok": 2, "output_mtok": 20 });
    let model = json!({ "id": "m", "match": { "equals": "m" }, "prices": prices });
    let table = json!([{ "id": "lab", "name": "Lab", "api_pattern": "lab", "models": [model] }]);
    folder.write("good.json", format!("\u{feff}{table}"));
    folder.write("cut.json", &table.to_string()[..40]);
    let with = |name| {
        doctor(sound, &format!("price_table = '{}'", folder.path(name).display()), &["lab/m"]).0
    };
    with("good.json").exits(0).prints("for $0.0016");
    with("cut.json").exits(2).says("line 3: cannot use the price table").says("EOF");
    with("absent.json").exits(2).says("absent.json");
}

#[test]
#[ignore = "needs a model server"]
fn a_real_server_is_examined() {
    let url = std::env::var("WORKFLOW_TEST_MODEL_URL").expect("WORKFLOW_TEST_MODEL_URL is not set");
    let ended = doctor_at(&url, "providers.lab.body.temperature = 0", &["lab/smollm2"]);
    let ended = ended.prints("text ok smollm2 answered").prints("schema ok").prints("usage ok");
    // So small a model calls the tool, but may not use its result.
    match ended.code {
        Some(0) => ended.prints("tools ok"),
        _ => ended.exits(1).prints("tools failed the tool was called"),
    };
}

#[test]
fn a_fallback_answers_a_run_and_is_named_but_does_not_stand_in_for_the_model_on_trial() {
    let only_the_spare = |request: &Value| match request["model"].as_str() {
        Some("spare") => sound(request),
        _ => (StatusCode::UNAUTHORIZED, String::new()),
    };
    let (_server, url, _requests) = serve(only_the_spare);
    let fallback = "fallback = ['lab/spare']";
    doctor_at(&url, fallback, &["lab/m"]).exits(1).prints("text failed");

    let folder = Folder::new();
    folder.write("workflow.toml", format!("{fallback}\nproviders.lab.base_url = '{url}'"));
    folder.write("job.js", "export const meta = { name: 'j', description: 'J' }\nawait agent('a')");
    let mut run = folder.command(&["run", "job.js", "--id", "j", "--model", "lab/m"]);
    Started::new(run.env("BARE", "1")).wait().exits(0);
    folder.run(&["show", "j", "~a0"]).prints("lab/spare,").prints("takes over from lab/m");
}
