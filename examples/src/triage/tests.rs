use super::*;
use serde_json::{Value, json};
use std::{fs, path::Path};
use workflow_runtime::{Executor, Reply, Request};

/// Its drafts repeat their goals, which shows what each stage was given.
struct Scripted;

impl Executor for Scripted {
    async fn execute(&self, request: &Request, _: &StepCtx) -> Result<Reply> {
        let (goal, refund) = (&request.goal, request.goal.contains("refund"));
        let answer = match &*request.agent.name {
            "classify" => json!({ "topic": if refund { "payment" } else { "other" } }),
            "draft" if goal.contains("outage") => return Err("the model is down".into()),
            "draft" => json!({ "reply": goal }),
            _ => json!({ "promise": if refund { "money" } else { "help" } }),
        };
        Ok(Reply::new(answer.to_string()))
    }
}

async fn run(folder: impl AsRef<Path>) -> Result<Value> {
    let runner = Runner::builder().executor(Scripted).store(Memory::new()).build()?;
    Ok(json!(runner.run(triage::with(folder.as_ref().into())).await?))
}

fn folder(files: &[(&str, &[u8])]) -> tempfile::TempDir {
    // The name starts with a dot: a hidden folder counts when it is the one asked for.
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

fn answered(ticket: &str, text: &str) -> Value {
    let reply = format!("Ticket: {text}\nPolicy: {}", Topic::Other.policy());
    json!({ "ticket": ticket, "topic": "other", "reply": reply, "needs_approval": false })
}

#[tokio::test]
async fn a_reply_that_promises_money_needs_approval() {
    let reports = run(SAMPLES).await.unwrap();
    let rows = reports.as_array().unwrap().iter();
    let rows =
        rows.map(|report| json!([report["ticket"], report["topic"], report["needs_approval"]]));
    let expected = json!([
        ["charged-twice.txt", "payment", true],
        ["dark-mode.txt", "other", false],
        ["export-crash.txt", "other", false],
        ["locked-out.txt", "other", false],
    ]);
    assert_eq!(Value::from_iter(rows), expected);
}

#[tokio::test]
async fn a_ticket_reads_the_same_however_it_was_saved() {
    let text = "로그인 😕\nمرحبا café";
    let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
    let (little, big): (Vec<_>, Vec<_>) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
    let mac = text.replace('\n', " \r");
    let files: [(_, &[u8]); _] = [
        ("a plain one", text.as_bytes()),
        ("big.txt", &big),
        ("little.TXT", &little),
        ("mac.md", mac.as_bytes()),
        ("문의 100%.txt", windows.as_bytes()),
    ];
    let expected = Value::from_iter(files.map(|(name, _)| answered(name, text)));
    assert_eq!(run(folder(&files)).await.unwrap(), expected);
}

#[tokio::test]
async fn subfolders_count_and_hidden_files_do_not() {
    let hidden = [".DS_Store", ".git/HEAD", "old/.a.txt.swp", "Thumbs.db", "~$a.txt"];
    let mut files: Vec<(_, &[u8])> = vec![("a.txt", b"new"), ("old/a.txt", b"old")];
    files.extend(hidden.map(|name| (name, &b"hidden"[..])));
    let folder = folder(&files);
    let old = Path::new("old").join("a.txt").display().to_string();
    let expected = json!([answered("a.txt", "new"), answered(&old, "old")]);
    assert_eq!(run(&folder).await.unwrap(), expected);
    assert_eq!(run(folder.path().join(old)).await.unwrap(), json!([answered("a.txt", "old")]));
}

#[tokio::test]
async fn a_bad_ticket_fails_only_itself() {
    let cases: [(&[u8], _); _] = [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0", "binary"),
        (b"h\0i\0", "save it as UTF-8"),
        (b"caf\xe9", "save it as UTF-8"),
        (&vec![b'a'; 100_001], "too large"),
        (b"an outage", "the model is down"),
    ];
    for (bytes, cause) in cases {
        let reports = run(folder(&[("bad", bytes), ("good", b"hi")])).await.unwrap();
        assert_eq!(reports[0]["ticket"], "bad");
        assert!(reports[0]["error"].as_str().unwrap().contains(cause), "{reports}");
        assert_eq!(reports[1], answered("good", "hi"));
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_entry_that_cannot_be_opened_fails_only_itself() {
    use std::{ffi::OsStr, os::unix};
    use unix::ffi::OsStrExt;

    let folder = folder(&[("a", b"hi")]);
    let at = |name: &[u8]| folder.path().join(OsStr::from_bytes(name));
    unix::fs::symlink("nowhere", at(b".#lock")).unwrap();
    unix::fs::symlink("nowhere", at(b"broken")).unwrap();
    unix::fs::symlink(".", at(b"cycle")).unwrap();
    unix::net::UnixListener::bind(at(b"socket")).unwrap();
    fs::write(at(b"\xfe"), "hi").unwrap();
    fs::write(at(b"\xff"), "hi").unwrap();

    let reports = run(&folder).await.unwrap();
    assert_eq!(reports[0], answered("a", "hi"));
    let failed = &reports.as_array().unwrap()[1..];
    let causes = ["No such file", "loop", "not a regular file", "Unicode", "Unicode"];
    assert_eq!(failed.len(), causes.len(), "{reports}");
    for (report, cause) in failed.iter().zip(causes) {
        assert!(report["error"].as_str().unwrap().contains(cause), "{report}");
    }
}

#[tokio::test]
async fn a_run_with_nothing_to_answer_fails_and_says_why() {
    let (hidden, bad) = (folder(&[(".hidden", b"hi")]), folder(&[("a.txt", b"")]));
    for (folder, cause) in [
        (hidden.path().into(), "has no tickets"),
        (hidden.path().join("missing"), "cannot open"),
        (bad.path().into(), "no ticket was answered: a.txt: it is empty"),
    ] {
        let error = run(folder).await.unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}
