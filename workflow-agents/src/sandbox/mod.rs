//! The operating-system sandbox around every program that a model can make run.
//!
//! [`policy`] decides what a program sees, as a table of [`mounts`] that bubblewrap carries out.
//! [`secrets`] says which files and variables hold credentials, and [`repository`] gives an isolated
//! step a git directory of its own.

mod mounts;
mod policy;
pub(crate) mod repository;
pub(crate) mod secrets;

pub(crate) use policy::{Access, Keeps, Role, is_setting};

use crate::process::{Scratch, run_shell};
use crate::{Config, error::unavailable, keys::Keys};
use serde::Deserialize;
use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, LazyLock},
};
use workflow_runtime::{Result, StepCtx, ext};

/// What the programs of a run's steps may reach, in the shape of `[sandbox]` in `workflow.toml`.
///
/// A runner that is given none has the default, which is on.
///
/// ```
/// use workflow_agents::{Models, Sandbox};
/// use workflow_runtime::Runner;
///
/// let sandbox = Sandbox::new().writable("/srv/fixtures").env("TEST_DATABASE_PASSWORD");
/// let builder = Runner::builder().executor(Models::from_env()).provide(sandbox);
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    network: Option<bool>,
    readable: Vec<PathBuf>,
    writable: Vec<PathBuf>,
    env: Vec<String>,
    /// No file can set it, as an agent may have written the file.
    #[serde(skip)]
    is_off: bool,
}

impl Sandbox {
    /// The default policy.
    pub fn new() -> Self {
        Self::default()
    }

    /// No sandbox: a program can do all that this process can. It is what `--no-sandbox` gives.
    pub fn off() -> Self {
        Self { is_off: true, ..Self::default() }
    }

    /// The one that a step's runner was given.
    pub fn of(ctx: &StepCtx) -> &Self {
        static DEFAULT: LazyLock<Sandbox> = LazyLock::new(Sandbox::new);
        ctx.get().unwrap_or(&DEFAULT)
    }

    /// Whether it confines anything.
    pub fn is_on(&self) -> bool {
        !self.is_off
    }

    /// Gives all programs the network, or none. Unless this is set, only those of writing and
    /// isolated steps have it. Claude Code and Codex always reach their models.
    #[must_use]
    pub fn network(self, allowed: bool) -> Self {
        Self { network: Some(allowed), ..self }
    }

    /// Shows a file or a folder that would be hidden. A relative path is from the process's
    /// directory, and `~` is the home directory.
    #[must_use]
    pub fn readable(mut self, path: impl Into<PathBuf>) -> Self {
        self.readable.push(path.into());
        self
    }

    /// Lets every program change a file or a folder, which is named in the same way.
    #[must_use]
    pub fn writable(mut self, path: impl Into<PathBuf>) -> Self {
        self.writable.push(path.into());
        self
    }

    /// Passes on a variable that looks like a secret.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>) -> Self {
        self.env.push(name.into());
        self
    }

    /// Ends the run if programs are to be confined, and this machine cannot do that.
    ///
    /// # Errors
    ///
    /// `Unavailable`, with what is missing.
    pub fn require(&self) -> Result<()> {
        let Some(why) = BUBBLEWRAP.as_ref().err().filter(|_| self.is_on()) else { return Ok(()) };
        Err(unavailable(format_args!(
            "this step starts programs, and there is no sandbox for them: {why}. To let them do all \
             that you can, add --no-sandbox, or provide Sandbox::off()"
        )))
    }

    /// What [`network`](Self::network) has set, if anything.
    pub fn network_allowed(&self) -> Option<bool> {
        self.network
    }

    pub(crate) fn allows_network(&self) -> bool {
        self.network != Some(false)
    }

    /// Whether the settings open this real path, which would be hidden.
    pub(crate) fn shows(&self, path: &Path) -> bool {
        let opened = self.readable.iter().chain(&self.writable);
        opened.filter_map(|it| policy::expand(it).canonicalize().ok()).any(|it| {
            it == path || (path.starts_with(&it) && secrets::is_in_home(Path::new("/"), &it))
        })
    }

    /// Runs a `sh` line in a directory under this policy, as a writing step's, until it exits or
    /// `stop` completes. Gives its exit status, unless `stop` ended it, and its output.
    ///
    /// [`worktree::shell`](crate::worktree::shell) does that under the run's own policy.
    pub async fn shell(
        &self,
        ctx: &StepCtx,
        directory: &Path,
        command: &str,
        stop: impl Future<Output = ()>,
    ) -> Result<(Option<i32>, String)> {
        self.run_line(ctx, Access::of_shell(directory, true), command, END_BYTES, stop).await
    }

    /// Runs a line as a step that `writes` or only reads, and gives its exit status and its whole
    /// output. Only a sandbox that [is on](Self::is_on) keeps it from writing.
    ///
    /// # Errors
    ///
    /// If the step is cancelled, or the output is over 16 MiB.
    pub async fn capture(
        &self,
        ctx: &StepCtx,
        directory: &Path,
        command: &str,
        writes: bool,
    ) -> Result<(i32, String)> {
        let access = Access::of_shell(directory, writes);
        let (code, output) =
            self.run_line(ctx, access, command, WHOLE_BYTES / 2, ctx.cancelled()).await?;
        if output.len() > WHOLE_BYTES {
            return Err(format!("its output is over {} MiB", WHOLE_BYTES >> 20).into());
        }
        Ok((code.ok_or("the command was stopped")?, output))
    }

    async fn run_line(
        &self,
        ctx: &StepCtx,
        access: Access,
        command: &str,
        end_bytes: usize,
        stop: impl Future<Output = ()>,
    ) -> Result<(Option<i32>, String)> {
        let keys = Keys::gather(&Config::default(), &BTreeMap::new(), true);
        let directory = access.directory.clone();
        let sandbox = self.enter(ctx, access).await?;
        run_shell(ctx, sandbox, &directory, command, &keys, end_bytes, stop).await
    }

    /// Lays out the sandbox of one step, which all of its programs then share.
    pub(crate) async fn enter(
        &self,
        ctx: &StepCtx,
        access: Access,
    ) -> Result<Option<Arc<Confinement>>> {
        let sandbox = self.clone();
        if sandbox.is_off {
            return Ok(None);
        }
        let (temp, store, ctx) = (Scratch::new(ctx)?, ext::store_path(ctx), ctx.clone());
        let lay_out = move || {
            sandbox.require()?;
            let layout = policy::Layout::new(&sandbox, &access, temp.path(), store.as_deref())?;
            let mut start = bubblewrap(BUBBLEWRAP.as_deref().unwrap_or(Path::new("")), &access);
            if !layout.has_network {
                start.push("--unshare-net".into());
            }
            start.extend(["--chdir".into(), layout.directory.into()]);
            let is_kept = |name: &str| {
                sandbox.env.iter().any(|it| it == name) || access.keeps.has_variable(name)
            };
            let hidden = secrets::variables().filter(|name| !is_kept(&name.to_string_lossy()));
            let (hidden, mounts, absent) = (hidden.collect(), layout.mounts, layout.absent);
            let it = Confinement { start, mounts, hidden, absent, sandbox, ctx, _temp: temp };
            Ok(Some(Arc::new(it)))
        };
        tokio::task::spawn_blocking(lay_out).await?
    }
}

/// How much of each end of a command's output is kept.
const END_BYTES: usize = 32 * 1024;
const WHOLE_BYTES: usize = 16 << 20;
const ENV: &str = "/usr/bin/env";
const EXEC: &str = r#"exec "$0" "$@""#;

/// The path of a bubblewrap that works here, or else what is wrong.
static BUBBLEWRAP: LazyLock<Result<PathBuf, String>> = LazyLock::new(|| {
    if !cfg!(target_os = "linux") {
        return Err("it needs Linux".into());
    }
    let program = which::which("bwrap").map_err(|_| "install bubblewrap")?;
    try_out(&program, &Access::default(), &[]).map(|()| program)
});

/// Whether there is a sandbox, inside which Codex can set up its own.
pub(crate) static CAN_NEST: LazyLock<bool> = LazyLock::new(|| {
    let access = Access { role: Role::Nesting, ..Access::default() };
    BUBBLEWRAP.as_ref().is_ok_and(|program| {
        let inner = [&*program.to_string_lossy(), "--unshare-user", "--ro-bind", "/", "/"];
        try_out(program, &access, &inner).is_ok()
    })
});

pub(crate) fn is_available() -> bool {
    BUBBLEWRAP.is_ok()
}

fn try_out(program: &Path, access: &Access, inner: &[&str]) -> Result<(), String> {
    let mut trial = Command::new(ENV);
    trial.args(&bubblewrap(program, access)[1..]).arg("--unshare-net");
    trial.args(mounts::Mounts::default().arguments()).args(inner).args([ENV, "true"]);
    let output = trial.output().map_err(|error| format!("{ENV}: {error}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    output.status.success().then_some(()).ok_or(format!("bubblewrap fails ({})", said.trim()))
}

/// The start of a command line. A stop signals the whole process group, and bubblewrap must outlive
/// it, or the program would be killed before it has saved its session.
fn bubblewrap(program: &Path, access: &Access) -> Vec<OsString> {
    let mut words = vec![ENV.into(), "--ignore-signal=TERM".into(), program.into()];
    // With its own list of processes, a program cannot read ours, whose environment has the keys.
    let apart = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--die-with-parent"];
    words.extend(apart.into_iter().chain(["--cap-drop", "ALL"]).map(Into::into));
    #[cfg(unix)]
    if access.role == Role::Nesting && rustix::process::getuid().is_root() {
        // Linux asks it of root for making a user namespace.
        words.extend(["--cap-add", "CAP_SETFCAP"].map(Into::into));
    }
    words
}

/// Git in a folder whose configuration an agent may have written, so that it can only read.
pub(crate) fn untrusted_git(git_dir: &Path) -> Command {
    let own = repository::path(git_dir);
    let Some(program) = BUBBLEWRAP.as_ref().ok().filter(|_| own.is_dir()) else {
        return Command::new("git");
    };
    let (mut git, mut mounts) = (Command::new(ENV), mounts::Mounts::default());
    mounts.set(git_dir, mounts::Mount::Read(own));
    mounts.hide(Path::new("/run"));
    git.args(&bubblewrap(program, &Access::default())[1..]).arg("--unshare-net");
    git.args(mounts.arguments()).arg("git");
    git
}

/// The sandbox of one step.
pub(crate) struct Confinement {
    /// Bubblewrap and its options, apart from the mounts.
    start: Vec<OsString>,
    mounts: mounts::Mounts,
    /// The variables that a program must not inherit.
    pub hidden: Vec<OsString>,
    /// Settings files that the step could create. Only a file that exists can be made read-only.
    absent: Vec<PathBuf>,
    sandbox: Sandbox,
    ctx: StepCtx,
    _temp: Scratch,
}

impl Confinement {
    /// What goes before a program and its arguments.
    pub fn words(&self) -> Vec<OsString> {
        // `env` would take a program with `=` in its path for a variable.
        let end = ["--", ENV, "--default-signal=TERM", "/bin/sh", "-c", EXEC].map(Into::into);
        [&self.start[..], &self.mounts.arguments(), &end].concat()
    }

    pub fn passes(&self, variable: &str) -> bool {
        self.sandbox.env.iter().any(|it| it == variable)
    }

    /// Takes the effect out of the settings files that a program has created.
    pub fn set_aside_new_settings(&self) {
        for path in self.absent.iter().filter(|it| it.symlink_metadata().is_ok()) {
            let aside = path.with_added_extension("refused");
            match fs::rename(path, &aside) {
                Ok(()) => self.ctx.log(format_args!(
                    "a step may not create settings, so they are now {}",
                    aside.display()
                )),
                Err(error) => self.ctx.log(format_args!("remove {}: {error}", path.display())),
            }
        }
    }
}
