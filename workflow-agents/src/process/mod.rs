//! Runs a program for a step, so that nothing that it starts outlives it.
//!
//! A process group is not enough: coding agents put each tool in its own, and daemons leave it. So
//! a `reaper` adopts what is orphaned, and a `sweep` finds the whole tree.

#[cfg_attr(not(unix), path = "direct.rs")]
mod reaper;
mod scratch;
mod sweep;

pub(crate) use scratch::Scratch;
pub(crate) use sweep::{Mark, end_earlier_workers};

use crate::{excerpt::Excerpt, keys::Keys, sandbox::Confinement};
use futures_util::{FutureExt, future::join};
use reaper::Reaper;
use std::{path::Path, process::Stdio, sync::Arc, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
    sync::oneshot,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use workflow_runtime::ext::{self, AGENT_MARKER};
use workflow_runtime::{Result, StepCtx};

/// How long a program has between SIGTERM and SIGKILL. A cancelled step has ten seconds in all.
const GRACE: Duration = Duration::from_secs(3);

/// How much of each end of standard error is kept.
const STDERR_END_BYTES: usize = 1000;

/// Git sets these for its hooks. They would point every git command at the hook's repository.
pub(crate) const GIT_VARIABLES: &[&str] =
    &["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"];

/// Windows's `CREATE_NEW_PROCESS_GROUP`: the console's Ctrl-C does not reach such a process.
#[cfg(windows)]
pub(crate) const NEW_PROCESS_GROUP: u32 = 0x200;

/// With these an agent could reach the store, and approve its own work there.
const STORE_VARIABLES: &[&str] = &["WORKFLOW_STORE", "PGPASSWORD", "TEMPORAL_API_KEY"];

/// A program that is ready to [run](Job::run).
pub(crate) struct Job {
    /// For its arguments, directory and environment.
    pub command: Command,
    sandbox: Option<Arc<Confinement>>,
}

pub(crate) struct Ended {
    /// `None` if it was told to stop. Death by a signal gives 128 and the signal's number.
    pub code: Option<i32>,
    pub stderr: String,
}

impl Job {
    /// Its standard input is the scratch folder's, if it has one.
    pub fn new(
        program: &Path,
        scratch: Option<&Scratch>,
        sandbox: Option<Arc<Confinement>>,
    ) -> Result<Self> {
        let words = sandbox.iter().flat_map(|it| it.words());
        let words = Vec::from_iter(words.chain([program.into()]));
        let mut command = reaper::command(Path::new(&words[0]), scratch)?;
        command.args(&words[1..]);
        GIT_VARIABLES.iter().chain(STORE_VARIABLES).for_each(|name| _ = command.env_remove(name));
        sandbox.iter().flat_map(|it| &it.hidden).for_each(|name| _ = command.env_remove(name));
        Ok(Self { command, sandbox })
    }

    /// Runs it until it exits or `stop` completes, and then ends whatever it has started. Dropping
    /// the future does that too, at once.
    pub async fn run(
        mut self,
        ctx: &StepCtx,
        stop: impl Future<Output = ()>,
        stdout: impl FnMut(&[u8]),
    ) -> Result<Ended> {
        if ext::epoch(ctx) > 1 {
            let (run, epoch) = (ext::run_fingerprint(ctx), ext::epoch(ctx));
            spawn_blocking(move || end_earlier_workers(&run, Some(epoch))).await??;
        }
        let mark = Mark::new(&ext::run_fingerprint(ctx), ext::epoch(ctx));
        self.command.env(AGENT_MARKER, ctx.key()).env(&mark.name, &mark.value);
        self.command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut reaper = Reaper::spawn(self.command)?;
        let pipes = (reaper.child.stdout.take(), reaper.child.stderr.take());
        let mut tree = Tree { mark: Some(mark), reaper, sandbox: self.sandbox };

        let mut stderr = Excerpt::new(STDERR_END_BYTES);
        let (gone, all_gone) = oneshot::channel();
        let live = async {
            let code = tokio::select! {
                biased;
                code = tree.reaper.exit() => Some(code),
                () = stop => {
                    tree.reaper.terminate();
                    let _ = timeout(GRACE, tree.reaper.exit()).await;
                    None
                }
            };
            tree.end().await.unwrap_or_else(|error| ctx.log(error));
            let _ = gone.send(());
            code
        };
        let read = async {
            let both = join(drain(pipes.0, stdout), drain(pipes.1, |bytes| stderr.push(bytes)));
            // A pipe can be handed to a process outside the tree, which might hold it for ever.
            tokio::select! { biased; _ = both => {}, () = all_gone.then(|_| sleep(GRACE)) => {} }
        };
        let (code, ()) = join(live, read).await;
        Ok(Ended { code, stderr: stderr.text() })
    }
}

/// Runs a command line with `sh` and without the keys. Gives its exit status, unless `stop` ended
/// it, and both ends of its output, to which its standard error is joined.
pub(crate) async fn run_shell(
    ctx: &StepCtx,
    sandbox: Option<Arc<Confinement>>,
    directory: &Path,
    line: &str,
    keys: &Keys,
    end_bytes: usize,
    stop: impl Future<Output = ()>,
) -> Result<(Option<i32>, String)> {
    let mut job = Job::new(Path::new("sh"), None, sandbox.clone())?;
    job.command.args(["-c", &format!("exec 2>&1\n{line}")]).current_dir(directory);
    let is_passed = |name: &&String| sandbox.as_ref().is_some_and(|it| it.passes(name));
    keys.variables()
        .iter()
        .filter(|name| !is_passed(name))
        .for_each(|name| _ = job.command.env_remove(name));
    let mut output = Excerpt::new(end_bytes);
    let ended = job.run(ctx, stop, |bytes| output.push(bytes)).await?;
    Ok((ended.code, keys.redact(output.text())))
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>, mut take: impl FnMut(&[u8])) {
    let Some(mut pipe) = pipe else { return };
    let mut buffer = vec![0; 16 * 1024];
    while let Ok(read @ 1..) = pipe.read(&mut buffer).await {
        take(&buffer[..read]);
    }
}

/// A reaper and all that descends from it.
struct Tree {
    reaper: Reaper,
    /// Taken once the tree has been ended.
    mark: Option<Mark>,
    sandbox: Option<Arc<Confinement>>,
}

impl Tree {
    async fn end(&mut self) -> Result<()> {
        let (mark, root) = (self.mark.clone(), self.reaper.child.id());
        let ended = spawn_blocking(move || mark.map_or(Ok(()), |mark| mark.end(root))).await?;
        self.mark = None;
        self.reaper.kill();
        let _ = self.reaper.child.wait().await;
        ended
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        if let Some(mark) = self.mark.take() {
            // This blocks for a few milliseconds, so that nothing is left when a stop returns.
            let _ = mark.end(self.reaper.child.id());
            self.reaper.kill();
        }
        self.sandbox.iter().for_each(|it| it.set_aside_new_settings());
    }
}
