//! Other adapters keep the same rules, and a failing one is never worked around.

use super::*;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

/// Every adapter at once: files in memory, a log of what was mirrored, and a terminal that is down.
#[derive(Clone, Default)]
struct Mock(Arc<Mutex<BTreeMap<String, String>>>);

impl Knowledge for Mock {
    fn read(&self, path: &str) -> Result<Option<String>> {
        Ok(self.0.lock().unwrap().get(path).cloned())
    }
    fn read_at(&self, _: &str, path: &str) -> Result<String> {
        Ok(self.read(path)?.unwrap())
    }
    fn list(&self, folder: &str) -> Result<Vec<String>> {
        Ok(self.0.lock().unwrap().keys().filter(|it| it.starts_with(folder)).cloned().collect())
    }
    fn write(&self, path: &str, text: &str) -> Result<()> {
        self.0.lock().unwrap().insert(path.into(), text.into());
        Ok(())
    }
    fn commit(&self, _: &[&str], _: &str) -> Result<String> {
        Ok("1".into())
    }
    fn uncommitted(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

impl Ledger for Mock {
    fn mirror(&self, track: &Track) -> Result<()> {
        self.write(
            "mirror",
            &format!("{}{} ", self.read("mirror")?.unwrap_or_default(), track.state),
        )
    }
}

impl Terminal for Mock {
    fn open(&self, _: &Launch) -> Result<Handle> {
        Err(Error::new(ErrorKind::AuthenticationRequired, "log in first"))
    }
    fn inspect(&self, _: &Handle) -> Result<Link> {
        Err(Error::new(ErrorKind::Unavailable, "no answer"))
    }
    fn attach(&self, _: &Handle) -> String {
        String::new()
    }
}

impl Archive for Mock {
    fn search(&self, _: &str, _: usize) -> Result<Vec<Hit>> {
        Err(Error::new(ErrorKind::Timeout, "too slow"))
    }
}

#[test]
fn contract_adapter_substitution() {
    let (folder, mock) = (tempfile::tempdir().unwrap(), Mock::default());
    let (store, caller) = (workflow_runtime::Memory::new(), Caller::Person("ada".into()));
    let ops =
        Ops::new(&folder, store, RuntimeId::default(), caller).unwrap().knowledge(mock.clone());
    let ops = ops.ledger(mock.clone()).terminal("tmux", mock.clone()).archive(mock.clone());
    ops.init(Flavor::Codex).unwrap();
    ops.propose("t", "The track", &[]).unwrap();
    refused(ops.advance("t", TrackState::Closed, None), "cannot become");
    ops.advance("t", TrackState::Active, None).unwrap();
    ops.handoff("t", &notes()).unwrap();
    assert!(ops.boot().unwrap().contains("Ship it") && !folder.path().join("ops").exists());
    assert_eq!(mock.read("mirror").unwrap().unwrap(), "proposed active ");
    assert_eq!(refused(ops.start(), "log in"), ErrorKind::AuthenticationRequired);
    assert!(ops.masters().unwrap().iter().all(|it| it.standing == Standing::Retired));
    assert_eq!(refused(ops.search("x", 1), "too slow"), ErrorKind::Timeout);

    let it = Workspace::new();
    kill(&it.owner().start().unwrap().process.unwrap());
    refused(it.owner().terminal("process", mock).recover(true), "no answer");
    assert_eq!(it.owner().masters().unwrap().len(), 1);
}

#[test]
fn a_ledger_command_gets_state_and_pointers_and_can_refuse() {
    let it = Workspace::with("process", "ledger = ['sh', '-c', 'ls login || exit 0; exit 67']");
    it.replace("ops/charter.md", "exit 0", "exec tee mirror");
    it.owner().adopt(None).unwrap();
    it.owner().advance("t", TrackState::Blocked, Some("the \"key\"")).unwrap();
    let entry: serde_json::Value = serde_json::from_str(&it.read("mirror")).unwrap();
    assert_eq!(
        [&entry["state"], &entry["reason"], &entry["handoff"]],
        ["blocked", "the \"key\"", "ops/handoffs/t.md"]
    );

    it.write("login", "");
    let kind = refused(it.owner().advance("t", TrackState::Active, None), "nothing changed");
    assert_eq!(kind, ErrorKind::AuthenticationRequired);
    assert_eq!(it.owner().tracks().unwrap()[0].state, TrackState::Blocked);
}
