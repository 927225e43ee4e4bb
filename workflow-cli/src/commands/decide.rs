//! `questions`, `approve`, `reject`, `answer`, `request-changes` and `stop`.

use super::{Format, closing::paint};
use crate::exit::{Exit, Failure, Outcome};
use crate::hint::{self, Hints};
use crate::text::{count, line, number};
use crate::{file, output, session::Session};
use futures_util::future::join_all;
use workflow_runtime::ext::AGENT_MARKER;
use workflow_runtime::{
    Decision, ErrorKind, Key, Question, QuestionKind, RunInfo, RunState, Runner,
};

/// Decisions that are sent together, so that they share commits.
const BATCH: usize = 256;

#[derive(clap::Args)]
pub(crate) struct Approve {
    #[command(flatten)]
    target: Target,
    /// The gate or its task, if the run asks more than one thing
    key: Option<String>,
    /// Approve every action that waits, or those under KEY; with --question N, those up to N
    #[arg(long)]
    all: bool,
}

#[derive(clap::Args)]
pub(crate) struct Reject {
    #[command(flatten)]
    target: Target,
    /// The gate, its task or the step in doubt, if the run asks more than one thing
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

#[cfg(feature = "harness")]
#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub(crate) struct RequestChanges {
    #[command(flatten)]
    target: Target,
    /// The task or its gate, if more than one waits
    key: Option<String>,
    /// What the worker is to change
    #[arg(required = true)]
    text: String,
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
pub(crate) fn require_person() -> Outcome<()> {
    match std::env::var_os(AGENT_MARKER) {
        Some(_) => Err(Failure::usage("this shell belongs to an agent; only a person may decide")),
        None => Ok(()),
    }
}

/// Whether a gate is about the work of the supervised task with this id.
fn is_of_task(_gate: &Question, _id: Option<&str>) -> bool {
    #[cfg(feature = "harness")]
    return workflow_harness::supervise::Submission::of(_gate)
        .is_some_and(|it| Some(&*it.task) == _id);
    #[cfg(not(feature = "harness"))]
    false
}

/// JSON from an argument, a file or stdin.
pub(super) fn value(what: &str, argument: &str) -> Outcome<serde_json::Value> {
    serde_json::from_str(&file::json(argument)?).map_err(|error| {
        Failure::usage(format_args!("{what} is not JSON ({error}); write text as '\"text\"'"))
    })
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
        match self.all {
            true => self.target.approve_all(session, self.key).await,
            false => self.target.decide(session, self.key, Decision::Approve, "Approved").await,
        }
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
        let answer = value("the answer", &self.answer)?;
        self.target.decide(session, Some(self.key), Decision::Answer(answer), "Answered").await
    }
}

#[cfg(feature = "harness")]
impl RequestChanges {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        use workflow_harness::supervise::Submission;
        let Self { target, key, text } = self;
        let (id, key) = (&target.id, key.as_deref().map(|key| session.key(&target.id, key)));
        let open = session.reader()?.questions(id).await?;
        let mut open = Vec::from_iter(
            open.into_iter().filter_map(|it| Some((Submission::of(&it)?.task, it.key))),
        );
        if let Some((task, _)) = open.iter().find(|(task, _)| key.is_none() && *task == text) {
            return Err(Failure::usage(format_args!("say what is to change in {task}")));
        }
        open.retain(|(task, at)| key.is_none_or(|key| task == key || Key::new(at).is_under(key)));
        let gate = match &open[..] {
            _ if text.trim().is_empty() => Err("say what is to change".into()),
            [(_, gate)] => Ok(gate.clone()),
            [] => Err(format!("run {id} has no such task whose work waits for a person")),
            all => Err(format!(
                "name one of {}",
                Vec::from_iter(all.iter().map(|it| &*it.0)).join(", ")
            )),
        };
        let gate = gate.map_err(Failure::usage)?;
        target.decide(session, Some(gate), Submission::request_changes(&text), "Sent back").await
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
        let key = key.as_deref().map(|key| session.key(id, key));
        let question = match runner.question(id, key).await {
            Err(unknown) if key.is_some() => {
                let open = runner.questions(id).await?;
                open.into_iter().find(|it| is_of_task(it, key)).ok_or(unknown)?
            }
            found => found?,
        };
        let hints = &session.hints;
        if self.question.is_some_and(|number| number != question.id) {
            let now = hints.questions(&[question]);
            return Err(Failure::failed(format_args!("the question has changed:\n{}", now.trim())));
        }
        runner.decide(&question, decision, &by).await?;
        output::note(format_args!("{}{done} by {}.", hint::describe(&question), line(&by, 200)));
        self.say_what_is_next(&runner, hints).await
    }

    async fn approve_all(self, session: &mut Session, key: Option<String>) -> Outcome {
        let (id, by, runner) = (&self.id, &self.person.name()?, &session.reader()?);
        let key = key.as_deref().map(|key| session.key(id, key));
        let mut open = runner.questions(id).await?;
        open.retain(|it| {
            matches!(it.kind, QuestionKind::Approval { .. })
                && self.question.is_none_or(|last| it.id <= last)
                && (key.is_none_or(|key| Key::new(&it.key).is_under(key)) || is_of_task(it, key))
        });
        if open.is_empty() {
            return Err(Failure::usage(format_args!("run {id} waits for no such approval")));
        }
        let (mut text, mut approved) = (String::new(), 0);
        for batch in open.chunks(BATCH) {
            let decided = join_all(batch.iter().map(|it| runner.decide(it, Decision::Approve, by)));
            for (question, decided) in batch.iter().zip(decided.await) {
                approved += u64::from(decided.is_ok());
                text += &match decided {
                    Ok(()) => hint::describe(question),
                    Err(error) => line(&format!("! {}: {error}", question.key), 999) + "\n",
                };
            }
            output::progress(&std::mem::take(&mut text));
        }
        let all = open.len() as u64;
        let (some, of) = (number(approved), count(all, "action"));
        output::note(format_args!("{some} of {of} approved by {}.", line(by, 200)));
        self.say_what_is_next(runner, &session.hints).await?;
        Ok(if approved == all { Exit::Done } else { Exit::Failed })
    }

    async fn say_what_is_next(&self, runner: &Runner, hints: &Hints) -> Outcome {
        let id = &self.id;
        let left = runner.questions(id).await?.len();
        if left > 0 {
            output::note(format_args!("{left} more: {}", hints.command("questions", &[id], "")));
        }
        say_who_goes_on(runner, hints, id).await
    }
}

pub(super) async fn say_who_goes_on(runner: &Runner, hints: &Hints, id: &str) -> Outcome {
    let run = runner.status(id).await?;
    #[cfg(feature = "temporal")]
    if run.state == RunState::Waiting && run.tags.contains_key(workflow_agents::temporal::QUEUE_TAG)
    {
        output::note("A worker will go on with it.");
        return Ok(Exit::Done);
    }
    if !run.state.is_owned() {
        let resume = hints.command("resume", &[id], "");
        output::note(format_args!("To go on, unless it is hosted or detached: {resume}"));
    }
    Ok(Exit::Done)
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
        let runs = questions.chunk_by(|a, b| a.run == b.run);
        self.format.print(&questions, || runs.map(|run| session.hints.in_full(run)).collect())
    }
}

impl Stop {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let runner = session.reader()?;
        let halt = async {
            if self.drain { runner.drain(&self.id).await } else { runner.stop(&self.id).await }
        };
        let explain = async {
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
            if let Ok(RunInfo { process: Some(id), .. }) = runner.status(&self.id).await {
                output::note(format_args!(
                    "Waiting for process {id}, which owns the run. If it is suspended, as by Ctrl-Z, \
                     let it go on: kill -CONT {id}"
                ));
            }
            std::future::pending().await
        };
        let run = tokio::select! { run = halt => run?, never = explain => never };
        let ended = matches!(run.state, RunState::Completed | RunState::Failed);
        let verb = if ended { "had already" } else { "is" };
        self.format.print(&run, || format!("{} {verb} {}\n", line(&run.id, 256), paint(run.state)))
    }
}
