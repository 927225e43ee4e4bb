//! Live progress on stderr.
//!
//! Events only update a [`Board`] in memory. The command's own thread writes it out ten times a
//! second, so a slow terminal never slows the run.

mod activity;
mod board;
mod keyboard;
mod panel;
mod prompt;
mod running;

pub(crate) use panel::against;
pub(crate) use prompt::Prompt;

use crate::output;
use board::Board;
use console::{Term, truncate_str};
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::{Duration, Instant};
use workflow_runtime::{Event, Runner, RuntimeId, Summary};

pub(crate) struct Progress {
    board: Arc<Mutex<Board>>,
    /// Set if stderr can be redrawn.
    terminal: Option<Term>,
    quiet: bool,
    /// The panel that is on the screen.
    drawn: Vec<String>,
    began: Instant,
    refreshed: Option<Instant>,
}

impl Progress {
    pub fn new(quiet: bool) -> Self {
        let terminal = Some(Term::stderr()).filter(|it| it.is_term() && !console::is_dumb());
        let board = Arc::new(Mutex::new(Board::new(quiet, terminal.is_some() && !quiet)));
        Self { board, terminal, quiet, drawn: Vec::new(), began: Instant::now(), refreshed: None }
    }

    pub fn observer(&self) -> impl Fn(&RuntimeId, &str, &Event) + Send + Sync + use<> {
        let board = self.board.clone();
        move |_, run, event| board.lock().apply(run, event)
    }

    /// The run's id, once it has begun.
    pub fn run_id(&self) -> Option<String> {
        self.board.lock().run.clone()
    }

    /// Another attempt is about to begin, unless another process gets there first.
    pub fn forget_run(&self) {
        self.board.lock().run = None;
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// Prints harmless text above the panel.
    pub fn say(&self, text: &str) {
        self.board.lock().say(text.trim_end());
    }

    /// Reads what events do not tell: the budget, and what earlier attempts spent.
    pub async fn refresh(&mut self, runner: &Runner, id: &str) {
        // The run stores its summary no more often than this.
        if self.terminal.is_some()
            && self.refreshed.is_none_or(|last| last.elapsed() >= Duration::from_secs(1))
            && let Ok(run) = runner.status(id).await
        {
            self.board.lock().learn(&run);
            self.refreshed = Some(Instant::now());
        }
    }

    /// Says why a run that the command stays for has gone quiet, unless that is only for a moment.
    pub async fn explain_wait(&self, runner: &Runner, id: &str) {
        let soon = std::time::SystemTime::now() + Duration::from_secs(5);
        if std::mem::take(&mut self.board.lock().has_begun_to_wait)
            && !self.quiet
            && let Ok(run) = runner.status(id).await
            && let Some(wait) = crate::commands::wait(&run).filter(|_| run.wakes > Some(soon))
        {
            self.say(&format!("  {wait}"));
        }
    }

    /// Makes the summary of the last attempt one of this whole command. Answering on the terminal
    /// starts another attempt, which replays what the same command has just paid for.
    pub fn join_attempts(&self, summary: &mut Summary) {
        let (steps, spend) = self.board.lock().carried;
        let steps = steps.min(summary.replayed);
        (summary.succeeded, summary.replayed) =
            (summary.succeeded + steps, summary.replayed - steps);
        summary.saved = summary.saved - spend;
    }

    /// Prints the new lines, and redraws the panel below them with `prompt` as its last line.
    pub fn draw(&mut self, prompt: Option<&str>) {
        let mut panel = Vec::new();
        if let Some((rows, columns)) = self.terminal.as_ref().map(Term::size) {
            let width = usize::from(columns).saturating_sub(1);
            if !self.quiet {
                // A panel that scrolls off the screen could not be erased.
                let rows = usize::from(rows) / 2;
                panel = panel::lines(&self.board.lock(), self.elapsed(), rows, width);
            }
            panel.iter_mut().for_each(|line| *line = truncate_str(line, width, "…").into_owned());
            panel.extend(prompt.map(|line| panel::tail(line, width)));
        }
        self.show(panel);
    }

    /// Prints the last lines and removes the panel.
    pub fn finish(&mut self) {
        self.show(Vec::new());
    }

    fn show(&mut self, panel: Vec<String>) {
        let mut text = self.board.lock().take_lines();
        if text.is_empty() && panel == self.drawn {
            return;
        }
        if !self.drawn.is_empty() {
            // One write, so that the panel does not flicker. The cursor is on its last line.
            text.insert_str(0, &format!("\r{}\x1b[J", "\x1b[A".repeat(self.drawn.len() - 1)));
        }
        output::progress(&(text + &panel.join("\n")));
        self.drawn = panel;
    }
}
