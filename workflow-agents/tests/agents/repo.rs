//! A real repository in a temporary directory, and an agent whose goal is a shell script.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};
use tempfile::TempDir;
use workflow_agents::{Models, Program, Sandbox};
use workflow_runtime::{Changes, prelude::*};

pub struct Repo {
    _temp: TempDir,
    pub path: PathBuf,
}

impl Repo {
    /// Its one commit has `a.txt`, `b.txt` and `pkg/c.txt`, and ignores `*.log`.
    pub fn new() -> Self {
        let temp = tempfile::tempdir().unwrap();
        let path = temp.path().canonicalize().unwrap().join("my 저장소");
        fs::create_dir_all(path.join("pkg")).unwrap();
        let repo = Self { _temp: temp, path };
        repo.git("init -q -b main");
        repo.git(&format!("config workflow.worktrees '{}'", repo.beside("trees").display()));
        repo.sh("echo a > a.txt; echo b > b.txt; echo c > pkg/c.txt; echo '*.log' > .gitignore");
        repo.commit();
        repo
    }

    pub fn sh(&self, script: &str) -> String {
        let mut sh = Command::new("sh");
        sh.args(["-ec", script]).current_dir(&self.path).env("GIT_CONFIG_GLOBAL", "/dev/null");
        let output = sh.env_remove("GIT_DIR").env_remove("GIT_INDEX_FILE").output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
    }

    pub fn git(&self, args: &str) -> String {
        self.sh(&format!("{GIT} {args}"))
    }

    pub fn commit(&self) -> String {
        self.git("add -A");
        self.git("commit -q -m work");
        self.git("rev-parse HEAD")
    }

    /// A path outside the repository.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.path.with_file_name(name)
    }

    pub fn file(&self, changes: &Changes, path: &str) -> String {
        self.git(&format!("show '{}:{path}'", changes.reference.as_ref().unwrap()))
    }

    pub fn refs(&self) -> Vec<String> {
        self.git("for-each-ref --format='%(refname)' refs/workflow")
            .lines()
            .map(Into::into)
            .collect()
    }

    pub fn assert_no_worktree_is_left(&self) {
        assert_eq!(self.git("worktree list").lines().count(), 1);
        assert_eq!(fs::read_dir(self.beside("trees")).into_iter().flatten().count(), 0);
    }

    /// Scripts find the directory outside the repository in `$OUT`.
    pub fn models(&self) -> Models {
        models(self.path.parent().unwrap())
    }

    /// It lets scripts write in `$OUT`.
    pub fn sandbox(&self) -> Sandbox {
        Sandbox::new().writable(self.beside(""))
    }

    pub fn runner(&self) -> Runner {
        crate::support::builder(self.models())
            .provide(self.sandbox())
            .register(isolated::workflow())
            .build()
            .unwrap()
    }

    /// Runs each script as an isolated step, all at once.
    pub async fn change(&self, scripts: &[&str]) -> Vec<Changes> {
        let run = self.runner().run(self.steps(scripts)).await.unwrap();
        run.into_iter().map(Result::unwrap).collect()
    }

    pub fn steps(&self, scripts: &[&str]) -> workflow_runtime::Invocation<Vec<Result<Changes>>> {
        isolated::with(self.path.clone(), scripts.iter().map(|&it| it.into()).collect())
    }
}

pub const GIT: &str =
    "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false";

pub fn models(out: &Path) -> Models {
    let sh = Program::new("sh", ["-s"]).env("OUT", out.to_str().unwrap());
    Models::new().command("sh", sh).default_model("sh")
}

pub fn script() -> Agent {
    Agent::new("script")
}

#[workflow]
pub async fn isolated(
    ctx: &mut Ctx,
    cwd: PathBuf,
    scripts: Vec<String>,
) -> Result<Vec<Result<Changes>>> {
    let steps = parallel!(ctx, scripts, async |ctx, goal| {
        ctx.agent(&script(), goal).cwd(&cwd).isolate().detailed().await?.changes().cloned()
    });
    Ok(steps.await?.into_iter().collect())
}

/// Waits for a script to finish a line in a file, and gives what is in it.
pub async fn written(path: &Path) -> String {
    for _ in 0..6000 {
        match fs::read_to_string(path) {
            Ok(text) if text.ends_with('\n') => return text.trim_end().to_owned(),
            _ => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
    panic!("nothing was written to {}", path.display());
}

/// A script names a process as `$(readlink /proc/self/ns/pid)$$`, since a sandbox has its own ids.
pub fn is_alive(process: &str) -> bool {
    let (namespace, id) = process.split_at(process.find(']').unwrap() + 1);
    let is_it = |folder: PathBuf| {
        let status = fs::read_to_string(folder.join("status")).unwrap_or_default();
        let ids = status.lines().find(|it| it.starts_with("NSpid")).unwrap_or_default();
        fs::read_link(folder.join("ns/pid")).is_ok_and(|it| it == Path::new(namespace))
            && ids.rsplit('\t').next() == Some(id)
            && !status.contains("zombie")
    };
    fs::read_dir("/proc").unwrap().flatten().any(|it| is_it(it.path()))
}

pub async fn logs(runner: &Runner, id: &str) -> String {
    use futures_util::StreamExt;
    let events = runner.events(id, 0).collect::<Vec<_>>().await;
    let lines = events.into_iter().filter_map(|event| match event.unwrap().1 {
        workflow_runtime::Event::Log { text, .. } => Some(text + "\n"),
        _ => None,
    });
    lines.collect()
}
