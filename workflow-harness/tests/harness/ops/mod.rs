//! Operations, on real repositories, a real store and real processes.

mod adapters;
mod knowledge;
mod masters;
mod rules;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt::Debug, fs, process::Command};
use workflow_agents::Models;
use workflow_harness::ops::*;
use workflow_harness::supervise::{Plan, Task, Worker, equip, supervise};
use workflow_runtime::{Runner, RuntimeId, Sqlite};

/// Stands for an agent or a monitor. It notes each start, and ends with its workspace.
const IDLE: &str = r#"echo \"$0 $1\" >> .workflow/starts; while [ -d ops ]; do sleep 0.2; done;"#;

/// A workspace with the repositories `api` and `web`, and an active track `t` in `api`.
struct Workspace {
    root: PathBuf,
    _folder: tempfile::TempDir,
}

fn git(directory: &Path, words: &[&str]) -> String {
    let mut git = Command::new("git");
    git.current_dir(directory).args(["-c", "user.name=t", "-c", "user.email=t@localhost"]);
    let output = git.args(["-c", "commit.gpgsign=false"]).args(words).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[track_caller]
fn until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(120), "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
fn refused<T: Debug>(result: Result<T>, text: &str) -> ErrorKind {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(text), "no {text:?} in: {error}");
    error.kind()
}

fn is_alive(master: &Master) -> bool {
    master.process.as_ref().unwrap().presence().unwrap() == Presence::Alive
}

fn kill(process: &Process) {
    if process.presence().unwrap() == Presence::Alive {
        Command::new("sh").args(["-c", &format!("kill -9 {}", process.pid)]).status().unwrap();
        until(|| process.presence().unwrap() == Presence::Gone);
    }
}

fn notes() -> Notes {
    Notes {
        objective: Some("Ship it".into()),
        next: Some("Run the tests".into()),
        ..Notes::default()
    }
}

impl Workspace {
    fn new() -> Self {
        Self::with("process", "")
    }

    fn with(terminal: &str, settings: &str) -> Self {
        let folder = tempfile::Builder::new().prefix("my #work é").tempdir().unwrap();
        let it = Self { root: folder.path().canonicalize().unwrap(), _folder: folder };
        it.repository("api");
        it.repository("web");
        let command = |how| format!(r#"["sh", "-c", "{IDLE}", "{how}", "{{session}}"]"#);
        let (start, resume) = (command("start"), command("resume"));
        let master =
            format!("terminal = '{terminal}'\nmodel = 'opus'\nstart = {start}\nresume = {resume}");
        let settings = format!("repositories = ['api', 'web']\n{settings}\n[master]\n{master}");
        it.write("ops/charter.md", format!("+++\n{settings}\n+++\n\nNever touch production.\n"));
        let owner = it.owner();
        owner.init(Flavor::ClaudeCode).unwrap();
        owner.propose("t", "The track", &["api".into()]).unwrap();
        owner.advance("t", TrackState::Active, None).unwrap();
        it
    }

    fn repository(&self, name: &str) {
        self.write(&format!("{name}/RULES.md"), format!("The long rules of {name}.\n"));
        for words in [&["init", "-q"][..], &["add", "."], &["commit", "-qm", "Begin"]] {
            git(&self.root.join(name), words);
        }
    }

    fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.root.join(path)).unwrap()
    }

    fn replace(&self, path: &str, from: &str, to: &str) {
        assert!(self.read(path).contains(from));
        self.write(path, self.read(path).replacen(from, to, 1));
    }

    fn store(&self) -> Sqlite {
        Sqlite::open(self.root.join(".workflow/runs.db")).unwrap()
    }

    fn ops(&self, caller: Caller) -> Ops {
        Ops::new(&self.root, self.store(), RuntimeId::default(), caller).unwrap()
    }

    fn owner(&self) -> Ops {
        self.ops(Caller::Person("ada".into()))
    }

    fn acting(&self, master: &Master) -> Ops {
        self.ops(Caller::Master(master.id.clone()))
    }

    fn master(&self) -> Ops {
        self.acting(&self.owner().start().unwrap())
    }

    fn take_role(&self, role: &str) {
        let switch = Switch { to: Some(role.into()), handoff: "done".into(), ..Switch::default() };
        self.owner().switch(switch).unwrap();
    }

    fn alerts(&self) -> Vec<AlertKind> {
        self.owner().doctor().unwrap().iter().map(|it| it.kind).collect()
    }

    /// One task that must leave a file `made` in the repository.
    fn plan(&self, repository: &str, script: &str) -> Plan {
        let worker = Worker::Command { command: ["sh", "-c", script].map(String::from).into() };
        let mut task = Task::new("make", self.root.join(repository), "Make it", worker);
        (task.writable, task.verify, task.attempts) =
            (vec!["**".into()], vec!["test -f made".into()], 1);
        Plan::new([task])
    }

    fn with_runner<T>(&self, work: impl AsyncFnOnce(Runner) -> T) -> T {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let runner = Runner::builder().store(self.store()).executor(equip(Models::from_env()));
            let sandbox = workflow_agents::Sandbox::new().writable(self.root.join("out"));
            work(runner.provide(sandbox).build().unwrap()).await
        })
    }

    fn run(&self, (id, plan): (String, Plan)) -> bool {
        self.with_runner(async |runner| {
            runner.run(supervise::with(plan)).id(id).await.unwrap().is_success()
        })
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        for master in self.owner().masters().unwrap_or_default() {
            master.process.iter().for_each(kill);
            if let Some(Handle { daemon: Some(daemon), address, .. }) = &master.handle {
                kill(daemon);
                let _ = fs::remove_file(address);
            }
        }
    }
}
