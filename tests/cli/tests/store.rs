//! `--store` with a URL.

use crate::support::Folder;

#[test]
fn a_url_that_cannot_be_used_is_refused_without_its_password() {
    let folder = Folder::new();
    let (code, cause) = match cfg!(feature = "postgres") {
        true => (1, "percent-encode"),
        false => (2, "feature `postgres`"),
    };
    for (url, code, cause) in [
        ("postgres://me:s3cret/s3cret@127.0.0.1:1/db", code, cause),
        ("mysql://me:s3cret@127.0.0.1:1/db", 2, "a path or a postgres:// URL"),
    ] {
        let ended = folder.run(&["run", "quiz", "--store", url]).exits(code).says(cause);
        assert!(!ended.err.contains("s3cret"), "{}", ended.err);
    }
    assert!(folder.is_empty());
}

#[cfg(feature = "postgres")]
#[test]
#[ignore = "needs Postgres"]
fn runs_are_shared_through_postgres_and_no_password_is_printed() {
    use crate::support::Started;

    let (server, here, there) =
        (crate::server::PostgresServer::start(), Folder::new(), Folder::new());
    let url = server.url() + "?lease=20&password=s3cret";
    let run = |folder: &Folder, line: &str| {
        let ended = folder.line(&format!("{line} --store {url}"));
        assert!(!format!("{ended:?}").contains("s3cret"), "{ended:?}");
        ended
    };
    run(&here, "list").exits(0);
    run(&here, "show r").exits(2).says("there is no store at postgres://tester@");
    assert_eq!(server.sql("SELECT count(*) FROM pg_namespace WHERE nspname = 'workflow'"), "0");

    let waiting = run(&here, r#"run mail --id r --args {"to":["ann"]}"#).exits(3);
    let approve = waiting.hint("approve") + " --by bo";
    assert!(approve.contains("/postgres?lease=20"), "{approve}");
    there.paste(&approve).exits(1).says("password");
    there.paste(&format!("PGPASSWORD=s3cret {approve}")).exits(0);
    assert_eq!(run(&there, "resume r").json(), serde_json::json!(["1 by bo"]));
    assert_eq!((here.log("calls").len(), there.log("calls").len()), (1, 0));

    let asked = Started::new(here.command(&["run", "quiz"]).env("WORKFLOW_STORE", &url)).wait();
    assert!(!asked.exits(3).err.contains("postgres://"));

    let inspector = there.start(&["ui", "--store", &url]);
    crate::support::until(|| inspector.printed().ends_with('\n'));
    let link = inspector.printed();
    let (origin, invitation) = link.trim().split_once("/#token=").unwrap();
    let token = request(origin, "POST /api/session", invitation);
    let runs = request(origin, "GET /api/runs?limit=9", token.trim_matches('"'));
    assert!(runs.contains("quiz:1") && !runs.contains("s3cret"), "{runs}");
}

/// The body of the inspector's answer.
#[cfg(feature = "postgres")]
fn request(origin: &str, line: &str, token: &str) -> String {
    use std::io::Write;

    let host = origin.trim_start_matches("http://");
    let mut stream = std::net::TcpStream::connect(host).unwrap();
    let headers = format!("Host: {host}\r\nOrigin: {origin}\r\nAuthorization: Bearer {token}");
    stream.write_all(format!("{line} HTTP/1.0\r\n{headers}\r\n\r\n").as_bytes()).unwrap();
    std::io::read_to_string(stream).unwrap().split_once("\r\n\r\n").unwrap().1.into()
}
