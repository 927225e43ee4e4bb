//! The parent of a supervised program: a shell that outlives it.
//!
//! On Linux the reaper adopts every orphan below it, so that even a daemon that has wiped its
//! environment is still its descendant. Its standard input is a socket to this process. It reports
//! the program's exit status there, and if this process is killed, it tells the program to stop,
//! removes its scratch folder, and after the [grace](super::GRACE) kills what is left.

use super::Scratch;
use rustix::process::{Pid, Signal, kill_process_group, setsid};
use std::{io, os::fd::OwnedFd, path::Path};
use tokio::{
    io::AsyncReadExt,
    net::UnixStream,
    process::{Child, Command},
};

/// `trap :` and not `trap ''` comes first, because a program inherits an ignored signal.
const SCRIPT: &str = r#"
trap : TERM PIPE
exec 3<&0 <"$1"
_scratch=$2
clean() { [ -z "$_scratch" ] || command -p rm -rf "$_scratch"; }
(trap '' TERM; read -r _ <&3; kill -s TERM 0; clean; command -p sleep 3; kill -s KILL 0) >/dev/null 2>&1 &
shift 2
(exec "$@" 3<&-)
set -- "$?"
trap '' TERM PIPE
echo "$1" >&3
read -r _ <&3
clean
kill -s KILL 0
"#;

pub(super) fn command(program: &Path, scratch: Option<&Scratch>) -> io::Result<Command> {
    let mut command = Command::new("/bin/sh");
    let folder = scratch.map(Scratch::path);
    let input = folder.map_or("/dev/null".into(), |folder| folder.join(Scratch::INPUT));
    command.args(["-c", SCRIPT, "workflow"]).args([
        &input,
        folder.unwrap_or(Path::new("")),
        program,
    ]);
    Ok(command)
}

pub(super) struct Reaper {
    pub child: Child,
    socket: UnixStream,
}

impl Reaper {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let (socket, theirs) = std::os::unix::net::UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let socket = UnixStream::from_std(socket)?;
        command.stdin(OwnedFd::from(theirs));
        let detach = || {
            // With no terminal, Ctrl-C does not reach it and a password prompt fails at once.
            setsid()?;
            #[cfg(target_os = "linux")]
            rustix::process::set_child_subreaper(Some(Pid::INIT))?;
            Ok(())
        };
        // SAFETY: `detach` only makes system calls. It neither allocates nor takes a lock.
        #[expect(unsafe_code)]
        unsafe {
            command.pre_exec(detach)
        };
        Ok(Self { child: command.spawn()?, socket })
    }

    /// The program's exit status.
    pub async fn exit(&mut self) -> i32 {
        const KILLED: i32 = 128 + Signal::KILL.as_raw();
        let mut line = [0; 8];
        let read = tokio::select! {
            biased;
            read = self.socket.read(&mut line) => read.unwrap_or(0),
            _ = self.child.wait() => 0,
        };
        String::from_utf8_lossy(&line[..read]).trim().parse().unwrap_or(KILLED)
    }

    /// Asks the program to stop, which lets a coding agent end its tools and close its session.
    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
    }

    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
    }

    fn signal(&self, signal: Signal) {
        if let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            // It fails only if the group is already gone.
            let _ = kill_process_group(group, signal);
        }
    }
}
