//! `ops`, through a day of a master and its owner.

mod outlive;
mod real_cli;
mod role;

use crate::support::{Ended, Folder, Started, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::path::{Path, PathBuf};
use workflow_harness::ops::{Caller, Handle, Master, Ops, Presence, Process};
use workflow_runtime::ext::AGENT_MARKER;

const TASKS: &str = r#"
[[task]]
id = "make"
repo = "api"
goal = "Make it"
worker = { command = ["sh", "-c", "touch made; echo done"] }
writable = ["made"]
verify = ["test -f made"]
publish = { merge = "next" }
"#;

/// Runs a line as the master would, from a folder of the workspace.
fn as_master(folder: &Folder, master: &Value, line: &str) -> Ended {
    let mut command = folder.command(&Vec::from_iter(line.split(' ')));
    let mark = format!("master:{}", master["master"]["id"].as_str().unwrap());
    command.env(AGENT_MARKER, mark).env("WORKFLOW_STORE", folder.path(".workflow/runs.db"));
    Started::new(command.current_dir(folder.path("scratch"))).wait()
}

/// A master that runs each script that a test leaves in `scratch/GENERATION.sh`, in its terminal.
const PUPPET: &str = r#"start = ["sh", "-c", """
mine=scratch/$(echo >> scratch/starts; wc -l < scratch/starts | tr -d ' ')
while [ -d ops ]; do
    if [ -f $mine.sh ]; then mv $mine.sh $mine.now; sh $mine.now > $mine.log 2>&1; mv $mine.log $mine.out; fi
    sleep 0.1
done"""]"#;

/// A workspace with the repository `api`, an active track `t` with a live handoff, and
/// `workflow` on the path.
struct Workspace {
    folder: Folder,
    /// Given to the owner's commands, and so to the masters.
    variables: Vec<(&'static str, String)>,
}

impl Workspace {
    fn new(agent: &str) -> Self {
        let folder = Folder::new();
        let git = "git init -q -b main api; cd api; git config user.name t; \
                   git config user.email t@localhost; git commit -qm Begin --allow-empty; git branch next";
        folder.paste(&format!("set -e; mkdir scratch .bin; {git}")).exits(0);
        std::os::unix::fs::symlink(crate::support::FIXTURE, folder.path(".bin/workflow")).unwrap();
        let path = format!("{}:{}", folder.path(".bin").display(), std::env::var("PATH").unwrap());
        let it = Self { folder, variables: vec![("PATH", path)] };
        it.owner(&format!("ops init --agent {agent}")).exits(0);
        it.owner("ops track propose t Orders --repo api").exits(0);
        it.owner("ops track activate t").exits(0);
        it.owner("ops handoff t --objective Paginate --next Release").exits(0);
        it.folder.write("tasks.toml", TASKS.replace("next", "main"));
        it
    }

    /// With a puppet in this terminal as its master.
    fn started(terminal: &str, role: &str) -> Self {
        let it = Self::new("claude-code");
        let settings =
            format!("repositories = ['api']\n[master]\nterminal = '{terminal}'\n{PUPPET}");
        it.folder.write("ops/charter.md", format!("+++\n{settings}\n+++\n"));
        it.owner("ops adopt").exits(0);
        it.take_role(role);
        it.start("start");
        it
    }

    fn owner(&self, line: &str) -> Ended {
        let mut shell = self.folder.program("sh", &["-c", &format!("workflow {line} --by ada")]);
        Started::new(shell.envs(self.variables.clone())).wait()
    }

    fn take_role(&self, role: &str) {
        self.owner(&format!("ops role switch {role} --handoff done --track t")).exits(0);
    }

    /// Starts a master with this command of `ops`.
    fn start(&self, command: &str) -> Value {
        self.owner(&format!("ops {command} --json")).json()["master"].take()
    }

    fn masters(&self) -> Vec<Master> {
        let store = workflow_runtime::Sqlite::open(self.folder.path(".workflow/runs.db")).unwrap();
        let ops = Ops::new(self.folder.path(""), store, Default::default(), Caller::Agent);
        ops.unwrap().masters().unwrap()
    }

    fn tell(&self, generation: u32, script: &str) {
        self.folder.write("scratch/draft", script);
        let to = self.folder.path(&format!("scratch/{generation}.sh"));
        std::fs::rename(self.folder.path("scratch/draft"), to).unwrap();
    }

    /// What a puppet's script prints.
    fn ask(&self, generation: u32, script: &str) -> Ended {
        self.tell(generation, &format!("{script}\necho exit $?"));
        let path = self.folder.path(&format!("scratch/{generation}.out"));
        until(|| path.exists());
        let out = std::fs::read_to_string(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        Ended { code: out.split_whitespace().last().unwrap().parse().ok(), err: out.clone(), out }
    }

    /// Makes the task's worker note its start and wait for a file `go`. Both are in its worktree,
    /// since it may write nowhere else.
    fn slow_worker(&self) {
        let waits = "touch begun; until [ -f go ] || [ ! -f begun ]; do sleep 0.1; done; rm begun go; touch made";
        let tasks = TASKS.replace("touch made", waits).replace("next", "main");
        self.folder.write("tasks.toml", tasks);
    }

    /// Waits for that worker, and gives its worktree.
    fn worker_begins(&self) -> PathBuf {
        let mut found = None;
        until(|| {
            let list = self.folder.paste("git -C api worktree list --porcelain -z").out;
            let trees = list.split('\0').filter_map(|it| it.strip_prefix("worktree "));
            found = trees.map(PathBuf::from).find(|it| it.join("begun").exists());
            found.is_some()
        });
        found.unwrap()
    }

    /// Lets that worker end, and checks that its first attempt comes to the gate.
    fn worker_goes_on(&self, worktree: &Path) {
        assert_eq!(self.folder.state("ops.t.1"), "running");
        std::fs::write(worktree.join("go"), "").unwrap();
        until(|| self.folder.state("ops.t.1") != "running");
        let shown = self.folder.line("show ops.t.1 --json").json();
        let (run, task) = (&shown["run"], &shown["tasks"][0]);
        assert_eq!([&run["state"], &task["acceptance"]], ["waiting", "accepted"], "{shown}");
        assert_eq!(task["attempts"], 1);
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.folder.line("stop ops.t.1");
        for master in self.masters() {
            master.process.iter().for_each(|it| signal(it, Signal::TERM));
            if let Some(Handle { daemon: Some(daemon), address, .. }) = &master.handle {
                signal(daemon, Signal::TERM);
                let _ = std::fs::remove_file(address);
            }
        }
    }
}

fn is_gone(master: &Master) -> bool {
    master.process.as_ref().unwrap().presence().unwrap() == Presence::Gone
}

fn signal(process: &Process, signal: Signal) {
    if process.presence().unwrap() == Presence::Alive {
        let _ = kill_process(Pid::from_raw(process.pid as i32).unwrap(), signal);
    }
}

#[test]
fn a_merge_that_a_person_rejects_is_unaccepted_with_the_reason() {
    let it = Workspace::started("process", "feature");
    it.ask(1, "workflow ops dispatch t tasks.toml").exits(3).says("approve ops.t.1");
    it.owner("reject ops.t.1 --reason 'it breaks old clients'").exits(0);
    it.ask(1, "workflow resume ops.t.1").exits(1);
    it.ask(1, "workflow ops track finish t").exits(1).says("unaccepted work: ops.t.1/make");
    it.ask(1, "workflow ops handoff t").exits(0);
    let handoff = it.folder.paste("cat ops/handoffs/t.md");
    let handoff = handoff.prints("## Accepted State None. ## Unaccepted State - ops.t.1/make");
    handoff.prints("it breaks old clients");
}

#[test]
fn a_master_boots_delegates_within_its_role_and_hands_over() {
    let folder = Folder::new();
    let commit = "git -c user.name=t -c user.email=t@localhost commit -qm Begin --allow-empty";
    let head = folder.paste(&format!(
        "git init -q api && cd api && {commit} && git branch next && git rev-parse HEAD"
    ));
    folder.line("ops boot").exits(2).says("ops init");
    let hooks = folder.line("ops init --by ada").says(".claude/settings.json").json();
    let hook = hooks["hooks"]["SessionStart"][0]["hooks"][0]["command"].as_str().unwrap();
    let hook = format!(r#"cd api && echo '{{"session_id": "s", "cwd": "."}}' | {hook} --by ada"#);
    folder.paste(&hook).exits(0).prints("Repositories: api").prints("research, locked");

    let owner = |line: &str| folder.line(&format!("ops {line} --by ada"));
    let idle = r#"start = ["sh", "-c", "while [ -d ops ]; do sleep 0.2; done"]"#;
    let settings = format!("repositories = ['api']\n[master]\nterminal = 'process'\n{idle}");
    folder.write("ops/charter.md", format!("+++\n{settings}\n+++\nBe careful\u{1b}[2J"));
    owner("doctor").exits(1).prints("architecture drift");
    owner("adopt").exits(0);
    std::fs::create_dir(folder.path("scratch")).unwrap();
    let first = owner("start --json").json();
    let master = |line: &str| as_master(&folder, &first, line);
    master("ops boot").prints("master in charge").prints(r"careful\u{1b}[2J");

    folder.write("tasks.toml", TASKS);
    master("ops track propose t Orders --repo api").exits(0);
    folder.line_with("CLAUDECODE", "ops track activate t").exits(1).says("not the master");
    owner("track activate t").exits(0);
    master("ops dispatch t ../tasks.toml").exits(1).says("research may not");
    master("supervise ../tasks.toml").exits(1).says("use `ops dispatch`");
    master("supervise ../tasks.toml --id mine").exits(1).says("no track's run");
    owner("role switch feature --handoff read --track t").exits(0);
    master("ops dispatch t ../tasks.toml").exits(3);
    master("approve ops.t.1").exits(2).says("only a person");
    master("fork ops.t.1").exits(1).says("use `ops dispatch`");
    folder.line("approve ops.t.1 --by ada").exits(0);
    master("ops track park t --until Monday").exits(0);
    master("resume ops.t.1").exits(1).says("t is parked");
    master("ops track activate t").exits(0);
    master("resume ops.t.1").exits(0);
    assert_eq!(folder.ids(""), ["ops.t.1"]);

    master("ops handoff t --objective Paginate --next Release").exits(0).prints("is live");
    owner("recover").exits(0).prints("reattached");
    let second = owner("succeed --json").json();
    let successor = |line: &str| as_master(&folder, &second, line);
    successor("ops boot").prints("You are the successor").prints("Paginate");
    successor("ops verify").exits(0).prints("heads=");
    let work = successor("ops track show t --json").json();
    let (accepted, head) = (work["work"][0]["commit"].as_str().unwrap(), head.out.trim());
    let answers =
        format!("prohibited=push,deploy tracks=t leases=none accepted={accepted} heads={head}");
    successor(&format!("ops verify role=feature {answers}")).exits(0).prints("2 is in charge");
    master("ops track finish t").exits(1).says("retired");
    owner("lineage").prints("verification: PASS");
    assert_eq!(owner("doctor --json").json(), Value::Array(Vec::new()));
}
