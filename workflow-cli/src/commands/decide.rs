//! `questions`, `approve`, `reject`, `answer` and `stop`.

use super::{Format, closing::paint};
use crate::exit::{Exit, Failure, Outcome};
use crate::{file, hint, output, session::Session, text::line};
use workflow_runtime::{AGENT_MARKER, Decision, ErrorKind, Question, RunState};

#[derive(clap::Args)]
pub(crate) struct Approve {
    #[command(flatten)]
    target: Target,
    /// The gate, if the run asks more than one thing
    key: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Reject {
    #[command(flatten)]
    target: Target,
    /// The gate, if the run asks more than one thing
    key: Option<String>,
    /// Tell the workflow why
    #[arg(long)]
    reason: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Answer {
    #[command(flatten)]
    target: Target,
    /// The gate, or the step in doubt
    key: String,
    /// The answer, a file that holds it, or @- for stdin
    #[arg(value_name = "JSON|@FILE", allow_negative_numbers = true)]
    answer: String,
}

#[derive(clap::Args)]
struct Target {
    /// The run
    id: String,
    /// Refuse unless this is still the question with this number
    #[arg(long, value_name = "N")]
    question: Option<u64>,
    #[command(flatten)]
    person: Person,
}

#[derive(clap::Args)]
pub(crate) struct Person {
    /// The name to record with your decisions [default: your user name]
    #[arg(long, value_name = "NAME")]
    pub(super) by: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Questions {
    /// Only this run's
    id: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct Stop {
    /// The run
    id: String,
    /// Let the steps in flight finish, and leave the run interrupted
    #[arg(long)]
    drain: bool,
    #[command(flatten)]
    format: Format,
}

/// The runtime checks this for gates. Delegating, redoing and keeping are decisions too.
pub(super) fn require_person() -> Outcome<()> {
    match std::env::var_os(AGENT_MARKER) {
        Some(_) => Err(Failure::usage("this shell belongs to an agent; only a person may decide")),
        None => Ok(()),
    }
}

impl Person {
    pub fn name(&self) -> Outcome<String> {
        require_person()?;
        let name = self.by.clone().or_else(|| whoami::username().ok());
        name.filter(|name| !name.trim().is_empty())
            .ok_or_else(|| Failure::usage("a decision needs a name: add --by NAME"))
    }
}

impl Approve {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        self.target.decide(session, self.key, Decision::Approve, "Approved").await
    }
}

impl Reject {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let decision = Decision::Reject(self.reason.unwrap_or_default());
        self.target.decide(session, self.key, decision, "Rejected").await
    }
}

impl Answer {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let answer = serde_json::from_str(&file::json(&self.answer)?).map_err(|error| {
            Failure::usage(format_args!(
                "the answer is not JSON ({error}); write text as '\"text\"'"
            ))
        })?;
        self.target.decide(session, Some(self.key), Decision::Answer(answer), "Answered").await
    }
}

impl Target {
    async fn decide(
        self,
        session: &mut Session,
        key: Option<String>,
        decision: Decision,
        done: &str,
    ) -> Outcome {
        let (id, by, runner) = (&self.id, self.person.name()?, session.reader()?);
        let question = runner.question(id, key.as_deref().map(|key| session.key(id, key))).await?;
        let hints = &session.hints;
        if self.question.is_some_and(|number| number != question.id) {
            let now = hints.questions(&[question]);
            return Err(Failure::failed(format_args!("the question has changed:\n{}", now.trim())));
        }
        runner.decide(&question, decision, &by).await?;
        output::note(format_args!("{}{done} by {}.", hint::describe(&question), line(&by, 200)));

        let left = runner.questions(id).await?.len();
        if left > 0 {
            output::note(format_args!("{left} more: {}", hints.command("questions", &[id], "")));
        }
        let run = runner.status(id).await?;
        #[cfg(feature = "temporal")]
        if run.state == RunState::Waiting
            && run.tags.contains_key(workflow_agents::temporal::QUEUE_TAG)
        {
            output::note("A worker will go on with it.");
            return Ok(Exit::Done);
        }
        if !run.state.is_owned() {
            output::note(format_args!("To go on: {}", hints.command("resume", &[id], "")));
        }
        Ok(Exit::Done)
    }
}

impl Questions {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let questions = match (session.reader(), &self.id) {
            (reader, Some(id)) => reader?.questions(id).await?,
            (Err(error), None) if error.kind() == ErrorKind::NotFound => Vec::new(),
            (reader, None) => reader?.all_questions().await?,
        };
        if questions.is_empty() && !self.format.json {
            output::note("Nothing waits for a person.");
        }
        let describe = |it: &Question| session.hints.questions(std::slice::from_ref(it));
        self.format.print(&questions, || questions.iter().map(describe).collect())
    }
}

impl Stop {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let runner = session.reader()?;
        let run = match self.drain {
            true => runner.drain(&self.id).await?,
            false => runner.stop(&self.id).await?,
        };
        let ended = matches!(run.state, RunState::Completed | RunState::Failed);
        let verb = if ended { "had already" } else { "is" };
        self.format.print(&run, || format!("{} {verb} {}\n", line(&run.id, 256), paint(run.state)))
    }
}
