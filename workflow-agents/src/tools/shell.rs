//! The built-in `shell` tool. Nothing confines it.

use super::{RESULT_BYTES, StepDir};
use crate::tool;
use std::{collections::VecDeque, process::Stdio, time::Duration};
use tokio::{io::AsyncReadExt, process::Command};
use workflow_runtime::{AGENT_MARKER, Result, StepCtx};

const DEFAULT_SECONDS: u64 = 600;

/// Runs a command with `sh` in the working directory, and returns its output and exit status.
/// Whatever it leaves running is ended.
#[tool(crate = crate)]
pub(super) async fn shell(
    ctx: &StepCtx,
    dir: &StepDir,
    /// The command line.
    command: String,
    /// How many seconds it may take; 600 if not given.
    timeout: Option<u64>,
) -> Result<String> {
    let mut sh = Command::new("sh");
    sh.args(["-c", &format!("exec 2>&1\n{command}")]).current_dir(dir.path());
    sh.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    sh.env(AGENT_MARKER, ctx.key());
    for variable in dir.keys.variables() {
        sh.env_remove(variable);
    }
    #[cfg(unix)]
    sh.process_group(0);
    let mut child = sh.spawn()?;
    let group = Group(child.id());
    let mut pipe = child.stdout.take().ok_or("the shell has no output")?;

    let mut output = Output::default();
    let seconds = timeout.unwrap_or(DEFAULT_SECONDS);
    let exit = async {
        let status = child.wait().await;
        // A background job would hold the pipe open.
        drop(group);
        status
    };
    let read = async {
        let mut buffer = vec![0; 8192];
        while let Ok(read @ 1..) = pipe.read(&mut buffer).await {
            output.push(&buffer[..read]);
        }
    };
    let ended =
        tokio::time::timeout(Duration::from_secs(seconds), async { tokio::join!(exit, read).0 })
            .await;
    let verdict = match ended {
        Ok(status) => status?.to_string(),
        Err(_) => format!("ended after {seconds} s"),
    };
    Ok(format!("{}\n[{verdict}]", output.text().trim_end()))
}

/// Kills a process group when dropped, which a stop or a timeout of the step also does.
struct Group(Option<u32>);

impl Drop for Group {
    fn drop(&mut self) {
        #[cfg(unix)]
        if let Some(id) = self.0.and_then(|id| rustix::process::Pid::from_raw(id.try_into().ok()?))
        {
            // It fails only if the group is already gone.
            let _ = rustix::process::kill_process_group(id, rustix::process::Signal::KILL);
        }
    }
}

/// Both ends of an output of any length.
#[derive(Default)]
struct Output {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: usize,
}

impl Output {
    const END_BYTES: usize = RESULT_BYTES / 4;

    fn push(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(Self::END_BYTES - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        let extra = self.tail.len().saturating_sub(Self::END_BYTES);
        self.tail.drain(..extra);
        self.left_out += extra;
    }

    fn text(mut self) -> String {
        if self.left_out > 0 {
            self.head.extend(format!("\n[{} bytes left out]\n", self.left_out).bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).into_owned()
    }
}
