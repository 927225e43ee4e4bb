//! A store that an earlier `workflow` wrote. It pins what the library's own fixture cannot: scripts'
//! keys, the requests that the default executor prepares, and the state of `ops`.
//!
//! `WRITE_FIXTURE=1` makes it anew, which is right only until its format is released.

use crate::support::{Ended, Folder, Started};
use serde_json::json;
use std::io::{BufRead, BufReader, Read, Write};
use std::{fs, net::TcpListener};

const STORE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/commands-1.db");

const SCRIPT: &str = "export const meta = { name: 'job', description: 'Does a job' }
phase('First')
const typed = await agent('Count.', { schema: { type: 'object', properties: { n: { type: 'integer' } } } })
const staged = await pipeline(args, it => agent(`Look at ${it}.`, { agentType: 'Explore' }), it => it.length)
const raced = await Promise.all(['one', 'two'].map(it => agent(it, { effort: 'low', model: 'openai/gpt-5-mini' })))
await new Promise(done => setTimeout(done, 1))
await emit(typed)
return [typed, staged, raced, await approve('G3', 'ship'), Date.now() > 0]";

fn workflow(folder: &Folder, url: &str, line: &str) -> Ended {
    let mut command = folder.command(&Vec::from_iter(line.split(' ')));
    command.env("BARE", "1").env("OPENAI_BASE_URL", url).env("OPENAI_API_KEY", "none");
    Started::new(&mut command).wait()
}

/// A model that always gives the same answer.
fn model() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let choice = json!({ "delta": { "content": r#"{"n":1}"# }, "finish_reason": "stop" });
        let usage = json!({ "prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10 });
        let body =
            format!("data: {}\n\ndata: [DONE]\n\n", json!({ "choices": [choice], "usage": usage }));
        for stream in listener.incoming() {
            let mut request = BufReader::new(stream.unwrap());
            let head = request.by_ref().lines().map(Result::unwrap).take_while(|it| !it.is_empty());
            let length = head
                .filter_map(|it| it.strip_prefix("content-length: ")?.parse::<usize>().ok())
                .sum();
            request.read_exact(&mut vec![0; length]).unwrap();
            let head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close";
            write!(request.get_mut(), "{head}\r\n\r\n{body}").unwrap();
        }
    });
    url
}

fn write_fixture() {
    let (folder, url) = (Folder::new(), model());
    folder.write("job.js", SCRIPT);
    let run = r#"run job.js --id job --args ["a","é"] --model openai/gpt-5 --max-usd 5"#;
    workflow(&folder, &url, run).exits(3);
    folder.paste("git init -q api").exits(0);
    for line in ["init", "track propose t Orders --repo api", "track activate t"] {
        workflow(&folder, &url, &format!("ops {line} --by tester")).exits(0);
    }
    fs::copy(folder.path(".workflow/runs.db"), STORE).unwrap();
}

#[test]
fn a_stored_release_resumes_without_a_call() {
    if std::env::var_os("WRITE_FIXTURE").is_some() {
        write_fixture();
    }
    let (folder, url) = (Folder::new(), model());
    fs::create_dir(folder.path(".workflow")).unwrap();
    fs::copy(STORE, folder.path(".workflow/runs.db")).unwrap();
    let workflow = |line| workflow(&folder, &url, line);

    workflow("approve job --by tester").exits(0);
    let answer = r#"{"n":1}"#;
    assert_eq!(
        workflow("resume job").json(),
        json!([{ "n": 1 }, [7, 7], [answer, answer], "ship", true])
    );
    let summary = &workflow("show job --json").json()["run"]["summary"];
    assert_eq!([&summary["replayed"], &summary["succeeded"]], [5, 0], "{summary}");
    fs::create_dir(folder.path("ops")).unwrap();
    folder.write("ops/charter.md", "");
    let tracks = workflow("ops track list --json").json();
    assert_eq!([&tracks[0]["title"], &tracks[0]["state"]], ["Orders", "active"], "{tracks}");
}
