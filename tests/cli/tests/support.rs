//! A folder to run the fixture program in.

use serde_json::{Value, json};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub const FIXTURE: &str = env!("CARGO_BIN_EXE_fixture");

pub struct Folder(tempfile::TempDir);

/// A program that has ended.
#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

/// A program that may still be running. Dropping it kills it.
pub struct Started {
    pub child: Child,
    files: [tempfile::NamedTempFile; 2],
}

pub fn goals(goals: &[&str]) -> String {
    json!({ "goals": goals }).to_string()
}

#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(300), "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("my runs é").tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// The lines of `calls.log` or `sent.log`, sorted.
    pub fn log(&self, name: &str) -> Vec<String> {
        let text = fs::read_to_string(self.path(&format!("{name}.log"))).unwrap_or_default();
        let mut lines: Vec<_> = text.lines().map(String::from).collect();
        lines.sort();
        lines
    }

    pub fn is_empty(&self) -> bool {
        fs::read_dir(&self.0).unwrap().next().is_none()
    }

    /// The program with nothing of the tester's environment, such as keys, but `PATH`.
    pub fn program(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(args).current_dir(&self.0).stdin(Stdio::null()).env_clear();
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        self.program(FIXTURE, args)
    }

    pub fn start(&self, args: &[&str]) -> Started {
        Started::new(&mut self.command(args))
    }

    pub fn run(&self, args: &[&str]) -> Ended {
        self.start(args).wait()
    }

    /// Runs arguments that need no quotes.
    pub fn line(&self, line: &str) -> Ended {
        self.run(&Vec::from_iter(line.split(' ')))
    }

    pub fn line_with(&self, variable: &str, line: &str) -> Ended {
        Started::new(self.command(&Vec::from_iter(line.split(' '))).env(variable, "1")).wait()
    }

    /// Runs arguments that need no quotes in a directory of this folder.
    pub fn line_in(&self, directory: &str, line: &str) -> Ended {
        let mut command = self.command(&Vec::from_iter(line.split(' ')));
        Started::new(command.current_dir(self.path(directory)).env("HOME", self.path(""))).wait()
    }

    /// Runs a printed command as a shell would.
    pub fn paste(&self, command: &str) -> Ended {
        Started::new(&mut self.program("sh", &["-c", command])).wait()
    }

    pub fn state(&self, id: &str) -> Value {
        self.run(&["show", id, "--json"]).json()["run"]["state"].clone()
    }

    /// The ids that `list` gives with these options.
    pub fn ids(&self, options: &str) -> Vec<String> {
        let runs = self.line(format!("list --json {options}").trim()).json();
        runs.as_array().unwrap().iter().map(|run| run["id"].as_str().unwrap().into()).collect()
    }
}

impl Started {
    pub fn new(command: &mut Command) -> Self {
        let files = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let [out, err]: [File; 2] = files.each_ref().map(|file| file.reopen().unwrap());
        Self { child: command.stdout(out).stderr(err).spawn().unwrap(), files }
    }

    #[track_caller]
    pub fn until_it_says(&self, text: &str) {
        until(|| self.said().contains(text));
    }

    /// Its stdout so far.
    #[cfg_attr(not(unix), allow(dead_code))]
    pub fn printed(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.files[0]).unwrap()).into()
    }

    /// Its stderr so far.
    pub fn said(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.files[1]).unwrap()).into()
    }

    #[cfg(unix)]
    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal)
            .unwrap();
    }

    pub fn wait(mut self) -> Ended {
        until(|| self.child.try_wait().unwrap().is_some());
        let [out, err] = self.files.each_ref().map(|file| fs::read_to_string(file).unwrap());
        Ended { code: self.child.wait().unwrap().code(), out, err }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.out, self.err);
        self
    }

    /// Checks stderr.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.err.contains(text), "no {text:?} in:\n{}", self.err);
        self
    }

    /// Checks stdout, however its columns are padded.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
        assert!(
            words(&self.out).contains(&words(text)),
            "no {text:?} in:\n{}{}",
            self.out,
            self.err
        );
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.exits(0).out).unwrap()
    }

    /// The first printed command that has this text.
    #[track_caller]
    pub fn hint(&self, text: &str) -> String {
        let lines = self.err.lines().filter(|line| line.contains(FIXTURE) && line.contains(text));
        let line = lines.into_iter().next().unwrap_or_else(|| panic!("no {text} in {}", self.err));
        line.split_once(": ").map_or(line, |(_, command)| command).trim().into()
    }
}
