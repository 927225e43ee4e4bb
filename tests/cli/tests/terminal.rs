//! Progress and questions on a terminal.

use crate::support::*;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, tcgetattr};
use std::io::{Read, Write};
use std::process::{Child, Stdio};
use std::{fs::File, sync::Arc};

/// The fixture with a terminal of its own as stdin and stderr.
struct Terminal {
    child: Child,
    keys: File,
    device: File,
    screen: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    fn start(folder: &Folder, args: &[&str]) -> Self {
        let keys = File::from(pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap());
        pty::grantpt(&keys).and_then(|()| pty::unlockpt(&keys)).unwrap();
        let (name, flags) = (pty::ptsname(&keys, []).unwrap(), OFlags::RDWR | OFlags::NOCTTY);
        let device =
            File::from(rustix::fs::open(name, flags | OFlags::CLOEXEC, Mode::empty()).unwrap());
        let mut command = folder.command(args);
        command.envs([("TERM", "xterm"), ("NO_COLOR", "1"), ("OWN_TERMINAL", "1")]);
        command.stdin(device.try_clone().unwrap()).stderr(device.try_clone().unwrap());
        let child = command.stdout(Stdio::piped()).spawn().unwrap();

        let (screen, mut output) = (Arc::<Mutex<Vec<u8>>>::default(), keys.try_clone().unwrap());
        let shown = screen.clone();
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(read @ 1..) = output.read(&mut bytes) {
                shown.lock().extend(&bytes[..read]);
            }
        });
        Self { child, keys, device, screen }
    }

    /// Waits for the text, and forgets what came before it.
    #[track_caller]
    fn shows(&mut self, text: &str) -> &mut Self {
        until(|| {
            let mut screen = self.screen.lock();
            let at = screen.windows(text.len()).position(|window| window == text.as_bytes());
            at.map(|at| drop(screen.drain(..at + text.len()))).is_some()
        });
        self
    }

    fn types(&mut self, keys: &str) -> &mut Self {
        self.keys.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Gives stdout, and checks that the terminal is left as it was found.
    #[track_caller]
    fn exits(&mut self, code: i32) -> String {
        until(|| self.child.try_wait().unwrap().is_some());
        assert_eq!(self.child.wait().unwrap().code(), Some(code));
        // Some systems revoke a terminal when its session ends.
        if let Ok(settings) = tcgetattr(&self.device) {
            assert!(settings.local_modes.contains(LocalModes::ECHO | LocalModes::ICANON));
        }
        std::io::read_to_string(self.child.stdout.take().unwrap()).unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn the_panel_has_bars_running_steps_and_the_budget() {
    let (folder, input) = (Folder::new(), goals(&["a", "hold x"]));
    let mut run = Terminal::start(&folder, &["run", "shout", "--args", &input, "--max-usd", "1"]);
    run.shows("Shout  ━━━━━━━━━━──────────  1/2  1 step").shows("crier  p0/1/a0");
    run.shows("1 running  $0.01 of $1.00, 15 tokens");
    folder.write("x.go", "");
    assert_eq!(run.exits(0), "[\"A\",\"HOLD X\"]\n");
}

#[test]
fn a_gate_is_approved_in_place_while_other_branches_run() {
    let folder = Folder::new();
    let input = r#"{"to": ["ann", "hold x"]}"#;
    let mut run = Terminal::start(&folder, &["run", "mail", "--args", input, "--by", "Kim"]);
    run.shows("p0/0/g1 (yes, no").types("yes please\n").shows("not one of the choices");
    run.shows("p0/0/g1 (yes, no").types("y\ny\n");
    until(|| folder.log("sent") == ["ann"]);
    folder.write("x.go", "");
    // The second `y` was typed before this was asked, and does not count.
    run.shows("p0/1/g1 (yes, no").types("no too late\n").shows("rejected by Kim: too late");
    run.shows("3 succeeded, 0 failed, 0 replayed").exits(1);
    assert_eq!(folder.log("sent"), ["ann"]);
}

#[test]
fn answers_are_typed_plainly_and_can_be_put_off() {
    let folder = Folder::new();
    let mut run = Terminal::start(&folder, &["run", "quiz"]);
    run.shows("g0 (your answer").types("many\n").shows("does not fit");
    run.shows("g0 (your answer").types("4é\x7f2\n").shows("g1 (your answer").types("\n");
    run.shows("answer quiz:1 g1 JSON").exits(3);

    let mut run = Terminal::start(&folder, &["resume", "quiz:1"]);
    assert_eq!(run.shows("g1 (your answer").types("7\n").exits(0), "[42,\"7\"]\n");
}

#[test]
fn a_prompt_gives_way_to_ctrl_c_and_to_a_decision_from_elsewhere() {
    let folder = Folder::new();
    Terminal::start(&folder, &["run", "quiz", "--no-input"]).exits(3);
    let mut run = Terminal::start(&folder, &["resume", "quiz:1"]);
    run.shows("g0 (your answer");
    folder.line("answer quiz:1 g0 1").exits(0);
    run.shows("g1 (your answer").types("\x03").shows("quiz:1 waiting").exits(3);
}

#[test]
fn a_doubt_is_rejected_in_place() {
    let folder = Folder::new();
    let mut run = Terminal::start(&folder, &["run", "mail", "--args", r#"{"to": ["void"]}"#]);
    run.shows("p0/0/g1 (yes, no").types("y\n");
    run.shows("p0/0/m0~c0 (its result, reject [REASON], redo").types("reject it bounced\n");
    run.shows("mail:1 failed").exits(1);
    assert_eq!(folder.log("sent"), ["void"]);
}

#[test]
fn the_panel_has_an_agents_text_and_turn_and_its_call_is_approved_in_place() {
    let (folder, input) = (Folder::new(), goals(&["do pay think refund stall"]));
    let mut run = Terminal::start(&folder, &["run", "desk", "--args", &input]);
    run.shows("turn 1, $0.01").shows(r"  │ <b>Well</b>\u{1b}[2J\u{1b}]0;title\u{7}");
    run.shows("  │ ✓ a0 done");
    folder.write("think.go", "");
    run.shows("p0/0/a1/t3/0 (yes, no").types("y\n");
    run.shows(r#"turn 4, $0.05, stall {"order":7}"#).shows("1 running");
    folder.write("stall.go", "");
    run.shows("90 tokens, $0.06").shows("spent: $0.06, 90 tokens, 1 agent call").exits(0);
}

#[test]
fn the_panel_counts_an_agents_earlier_turns_once() {
    let (folder, input) = (Folder::new(), goals(&["do look pay slip", "hold x"]));
    let mut run = Terminal::start(&folder, &["run", "desk", "--args", &input]);
    run.shows("✓ p0/0/a1").shows("1 running  $0.06, 90 tokens");
    folder.write("x.go", "");
    run.exits(0);
}

#[test]
fn a_wide_fan_out_keeps_its_text_within_the_panel() {
    let (folder, input) = (Folder::new(), goals(&["do think"; 40]));
    let mut run = Terminal::start(&folder, &["run", "desk", "--args", &input, "--concurrency=40"]);
    until(|| folder.log("turns").len() == 40);
    run.shows("│ ✓ a0 done").shows("40 running").shows("\x1b[J");
    let end = || {
        String::from_utf8_lossy(&run.screen.lock())
            .split_once("40 running")
            .map(|it| it.0.to_owned())
    };
    until(|| end().is_some());
    let panel = end().unwrap();
    assert!(panel.lines().count() <= 12 && panel.contains("│ ✓ a0 done"), "{panel}");
    folder.write("think.go", "");
    run.exits(0);
}

#[test]
fn a_terminal_that_is_stopped_holds_up_no_agent() {
    let (folder, input) = (Folder::new(), goals(&["do think flood pay"]));
    let mut run = Terminal::start(&folder, &["run", "desk", "--id", "r", "--args", &input]);
    // Ctrl-S, and later Ctrl-Q.
    run.shows("│ ✓ a0 done").types("\x13");
    folder.write("think.go", "");
    until(|| folder.state("r") == "completed");
    assert!(run.child.try_wait().unwrap().is_none());
    run.types("\x11").exits(0);
}
