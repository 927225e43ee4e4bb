//! All that was seen to happen from outside the store. `at` orders notes of different lists.

use super::case::{Cut, Kind, Start, Step, Tool};
use serde::{Deserialize, Serialize};
use std::{fmt, time::Duration};
use workflow_runtime::{Decision, ErrorKind, Question, QuestionKind};

#[derive(Default)]
pub struct Notes {
    pub processes: Vec<Process>,
    pub passes: Vec<Pass>,
    pub visits: Vec<Visit>,
    /// The ledger.
    pub executions: Vec<Execution>,
    /// The same for the model calls and the tools of agents that have tools.
    pub turns: Vec<Turn>,
    pub uses: Vec<Use>,
    pub heard: Vec<Heard>,
    /// What workflows have returned as tools, with the ids of their calls.
    pub returns: Vec<(String, Outcome)>,
    pub asked: Vec<Asked>,
    pub rulings: Vec<Ruling>,
    /// What the store says in the end that the run has emitted.
    pub published: Vec<String>,
    /// Broken rules that show on the spot, each with its detail.
    pub faults: Vec<(&'static str, String)>,
}

#[derive(Default)]
pub struct Process {
    pub at: u64,
    pub start: Start,
    /// Whether an entry of its run was damaged just before it began.
    pub damaged: bool,
    /// How many times the program has been edited by now.
    pub edition: u32,
    /// Whether the run's workflow had returned before it began.
    pub after_return: bool,
    /// How many questions were open when it began.
    pub open_questions: usize,
    /// How many points it came to.
    pub points: u32,
    /// The cut, if it came.
    pub cut: Option<Cut>,
    /// Whether it reported a damaged entry.
    pub saw_damage: bool,
    /// What the runner gave, unless it crashed.
    pub result: Option<Outcome>,
}

/// One call of the workflow's function.
pub struct Pass {
    pub at: u64,
    pub process: usize,
    pub result: Option<Outcome>,
}

/// A value, or an error's kind and message.
pub type Outcome = Result<String, (ErrorKind, String)>;

/// Where a step is in the program, in the program's own terms.
#[derive(Clone, Debug, Default)]
pub struct Place {
    /// The statement, with the items and tries around it. No two steps of a pass share it.
    pub name: String,
    /// The same without the tries.
    pub site: String,
    /// The branches around it: their fan-outs, items and positions.
    pub branch: String,
    /// Whether it is in a race, whose losers may be dropped anywhere.
    pub raced: bool,
    pub patched: bool,
    /// Whether it is in a workflow that an agent has called. Once that has returned, no pass comes here.
    pub nested: bool,
}

/// The program coming to a step.
#[derive(Clone, Debug, Default)]
pub struct Visit {
    pub at: u64,
    pub time: Duration,
    pub pass: usize,
    pub place: Place,
    pub step: Step,
    /// Its goal or arguments.
    pub text: String,
    pub once: Option<String>,
    /// A hash of the results before it on its path, apart from those of joined branches.
    pub history: u64,
    /// Whether it is the first step to write after an approval.
    pub approved: bool,
    /// Whether it is an agent without tools that a person has given another's conversation.
    pub is_given: bool,
    /// What the workflow was given, unless that was the end of the run or of a race.
    pub outcome: Option<Outcome>,
    pub ended_at: u64,
    pub ended: Duration,
}

/// A step's body being run once, or a value being emitted.
#[derive(Clone, Debug, Default)]
pub struct Execution {
    pub at: u64,
    pub visit: usize,
    pub idempotency_key: String,
    /// Its result, or its error's message. No other has it, unless a service saw a repeated key.
    pub token: String,
    pub fate: Fate,
    /// Whether it changed the world outside.
    pub acted: bool,
    /// Whether the body came to its end.
    pub returned: bool,
    /// When a commit of its own process first held its token, and the run and entry that did.
    pub stored: Option<(u64, u64, u64)>,
    pub damaged_at: Option<u64>,
    /// For an agent with tools: the token of its first turn, and whether that was replayed.
    pub conversation: Option<String>,
    pub went_on: bool,
}

/// A model being asked. Without calls, it ends its agent's execution.
pub struct Turn {
    pub work: Execution,
    /// The tokens of the turns before it, and what the model was told of their calls.
    pub earlier: Vec<String>,
    pub told: Vec<String>,
    pub calls: Vec<Call>,
}

/// What a model has asked for.
#[derive(Clone, Serialize, Deserialize)]
pub struct Call {
    /// No other has or contains it. It is the call's argument.
    pub id: String,
    pub tool: Tool,
    pub once: Option<String>,
    pub dice: u64,
}

/// A tool's body being run once.
pub struct Use {
    pub work: Execution,
    pub call: Call,
}

/// An agent being given the outcome of a call.
pub struct Heard {
    pub at: u64,
    pub visit: usize,
    pub call: Call,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fate {
    #[default]
    Succeeds,
    /// It fails, and says that it did nothing.
    Refuses,
    /// The same, and that trying again is of no use.
    RefusesForGood,
    /// This and the next two may have acted first.
    Fails,
    Panics,
    Hangs,
}

pub struct Asked {
    pub at: u64,
    pub question: Question,
}

/// What a person said.
pub struct Ruling {
    pub at: u64,
    pub question: QuestionKind,
    pub decision: Decision,
    /// A name that no other ruling has.
    pub by: String,
    /// Whether they were told that it is stored. After a crash it may be stored all the same.
    pub accepted: bool,
}

impl Visit {
    pub fn kind(&self) -> Kind {
        self.step.kind
    }

    pub fn value(&self) -> Option<&str> {
        self.outcome.as_ref()?.as_deref().ok()
    }

    pub fn failed(&self) -> bool {
        matches!(self.outcome, Some(Err(_)))
    }

    /// Whether it certainly came after `earlier` on one path, in the same pass.
    pub fn is_after(&self, earlier: &Self) -> bool {
        let (own, other) = (&self.place.branch, &earlier.place.branch);
        (self.pass == earlier.pass && earlier.outcome.is_some() && earlier.ended_at < self.at)
            && (own.starts_with(other) || (other.starts_with(own) && !earlier.place.raced))
    }

    /// What is asked, apart from an agent's instructions.
    pub fn request(&self) -> (Kind, bool, &str) {
        (self.step.kind, self.step.agent, &self.text)
    }

    /// Whether it was given what has this token: a result, an error or a decision.
    pub fn got(&self, token: &str) -> bool {
        match &self.outcome {
            Some(Ok(value)) => value == token,
            Some(Err((_, message))) => message.contains(token),
            None => false,
        }
    }
}

impl Execution {
    pub fn succeeded(&self) -> bool {
        self.returned && self.fate == Fate::Succeeds
    }
}

impl Turn {
    /// The token of its conversation's first turn.
    pub fn conversation(&self) -> &str {
        self.earlier.first().unwrap_or(&self.work.token)
    }
}

impl Call {
    pub fn is_in(&self, question: &QuestionKind) -> bool {
        self.is_approved_in(question) || self.is_doubted_in(question)
    }

    pub fn is_approved_in(&self, question: &QuestionKind) -> bool {
        matches!(question, QuestionKind::Approval { action, .. } if action["arguments"] == self.id)
    }

    pub fn is_doubted_in(&self, question: &QuestionKind) -> bool {
        let QuestionKind::InDoubt { label, once, .. } = question else { return false };
        label.contains(&self.id) || (once.is_some() && *once == self.once)
    }
}

impl Notes {
    /// The tool call that a question is about, if any.
    pub fn call_in(&self, question: &QuestionKind) -> Option<&Call> {
        self.turns.iter().flat_map(|it| &it.calls).find(|call| match question {
            QuestionKind::InDoubt { label, .. } => label.contains(&call.id),
            _ => call.is_approved_in(question),
        })
    }

    pub fn turn_of(&self, call: &Call) -> &Turn {
        let asks = |it: &&Turn| it.calls.iter().any(|it| it.id == call.id);
        self.turns.iter().find(asks).expect("a model has asked for each call")
    }

    /// What the tools have done in the conversation that began with the turn `first`.
    pub fn effects_in<'n>(&'n self, first: &'n str) -> impl Iterator<Item = &'n Execution> {
        let is_in = move |it: &&Turn| it.conversation() == first;
        self.turns.iter().filter(is_in).flat_map(|it| &it.calls).flat_map(move |call| {
            let own = self.uses.iter().filter(|it| it.call.id == call.id).map(|it| &it.work);
            let name = call.id.trim_matches(['#', ';']);
            let is_nested = move |it: &&Execution| {
                let by = self.visit(it);
                by.kind().writes() && by.place.name.starts_with(name) && self.completed(it)
            };
            own.chain(self.executions.iter().filter(is_nested)).filter(|it| it.acted)
        })
    }

    /// Whether the agent at this visit has had a tool change the world.
    pub fn has_used_a_tool(&self, visit: &Visit) -> bool {
        self.uses.iter().any(|it| it.work.acted && self.visit(&it.work).at == visit.at)
    }

    pub fn visit(&self, execution: &Execution) -> &Visit {
        &self.visits[execution.visit]
    }

    pub fn process(&self, visit: &Visit) -> &Process {
        &self.processes[self.passes[visit.pass].process]
    }

    /// Each execution, with the visit that caused it.
    pub fn ledger(&self) -> impl DoubleEndedIterator<Item = (&Execution, &Visit)> + Clone {
        self.executions.iter().map(|it| (it, self.visit(it)))
    }

    /// Whether an execution succeeded and was no longer in flight when its process ended.
    pub fn completed(&self, execution: &Execution) -> bool {
        let lost = matches!(self.process(self.visit(execution)).cut, Some(Cut::Crash | Cut::Fault));
        execution.succeeded() && (execution.stored.is_some() || !lost)
    }

    /// How often the case came to the things that it is meant to try.
    pub fn counts(&self) -> [(&'static str, u64); 16] {
        let visits = |is: &dyn Fn(&Visit) -> bool| self.visits.iter().filter(|it| is(it)).count();
        let earlier = |visit: &Visit, is: &dyn Fn(&Visit) -> bool| {
            self.ledger().any(|(it, by)| by.pass < visit.pass && visit.got(&it.token) && is(by))
        };
        let edition = |visit: &Visit| self.process(visit).edition;
        let is_doubt = |it: &&Asked| matches!(it.question.kind, QuestionKind::InDoubt { .. });
        let late = |it: &Visit| matches!(it.outcome, Some(Err((ErrorKind::Timeout, _))));
        let cut_off = self.executions.iter().filter(|it| it.acted && it.stored.is_none());
        let tools_cut_off = self.uses.iter().filter(|it| it.work.acted && it.work.stored.is_none());
        let went_on = |is: &dyn Fn(&Visit, &Execution, &Visit) -> bool| {
            let follows = |it: &Execution, visit: &Visit| {
                let mut earlier = self.ledger().filter(|old| old.0.at < it.at);
                earlier.any(|(old, by)| old.conversation == it.conversation && is(visit, old, by))
            };
            self.ledger().filter(|(it, visit)| it.went_on && follows(it, visit)).count()
        };
        let approves =
            |it: &&Ruling| it.decision == Decision::Approve && self.call_in(&it.question).is_some();
        [
            ("tool effects", self.uses.iter().filter(|it| it.work.acted).count()),
            ("tool effects cut off", tools_cut_off.count()),
            ("calls approved", self.rulings.iter().filter(approves).count()),
            ("steps inside tools", visits(&|it| it.place.nested)),
            ("agents gone on after an error", went_on(&|_, old, _| old.returned)),
            ("agents gone on after an edit", went_on(&|it, _, by| edition(by) < edition(it))),
            ("plays", 1),
            ("processes", self.processes.len()),
            ("cuts", self.processes.iter().filter(|it| it.cut.is_some()).count()),
            ("effects", self.executions.iter().filter(|it| it.acted).count()),
            ("effects cut off", cut_off.filter(|it| self.visit(it).outcome.is_none()).count()),
            ("doubts", self.asked.iter().filter(is_doubt).count()),
            ("gates timed out", visits(&|it| it.kind().is_gate() && late(it))),
            ("failures replayed", visits(&|it| it.failed() && earlier(it, &|_| true))),
            (
                "answers given after an edit",
                visits(&|it| earlier(it, &|by| edition(by) < edition(it))),
            ),
            ("steps kept", self.rulings.iter().filter(|it| it.decision == Decision::Keep).count()),
        ]
        .map(|(name, count)| (name, count as u64))
    }
}

impl fmt::Display for Visit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}({})", self.place.name, self.kind(), self.text)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tool = self.once.clone().unwrap_or_else(|| format!("{:?}", self.tool));
        write!(f, "{tool}({})", self.id)
    }
}

impl fmt::Display for Execution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.fate, self.token)?;
        let flags = [
            (self.went_on, ", goes on"),
            (self.acted, ", ACTS"),
            (!self.returned, ", cut off"),
            (self.stored.is_some(), ", stored"),
            (self.damaged_at.is_some(), ", later damaged"),
        ];
        flags.iter().filter(|it| it.0).try_for_each(|it| f.write_str(it.1))
    }
}

impl fmt::Display for Notes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        for (number, Process { at, start, cut, result, .. }) in self.processes.iter().enumerate() {
            lines.push((*at, format!("process {number}: {start:?}, cut {cut:?}, gave {result:?}")));
        }
        lines.extend(self.passes.iter().map(|it| (it.at, "  the workflow is called".into())));
        for visit in &self.visits {
            lines.push(match &visit.outcome {
                Some(outcome) => (visit.ended_at, format!("    {visit} gets {outcome:?}")),
                None => (visit.at, format!("    {visit} is reached, and gets nothing")),
            });
        }
        for (it, visit) in self.ledger() {
            lines.push((it.at, format!("    {visit} EXECUTES: {it}")));
        }
        for Turn { work, earlier, calls, .. } in &self.turns {
            let (name, calls) = (&self.visit(work).place.name, calls.iter().map(Call::to_string));
            let calls = Vec::from_iter(calls).join(" ");
            lines.push((work.at, format!("      {name} after {earlier:?} MODEL: {work} {calls}")));
        }
        for Use { work, call } in &self.uses {
            lines.push((work.at, format!("      {call} EXECUTES: {work}")));
        }
        for Heard { at, call, outcome, .. } in &self.heard {
            lines.push((*at, format!("      {call} gives {outcome:?}")));
        }
        for Asked { at, question: Question { key, kind, .. } } in &self.asked {
            lines.push((*at, format!("    asked at {key}: {kind}")));
        }
        for Ruling { at, question, decision, by, accepted, .. } in &self.rulings {
            let refused = if *accepted { "" } else { " (not acknowledged)" };
            lines.push((*at, format!("  {by} says {decision:?}{refused} to: {question}")));
        }
        lines.sort_by_key(|line| line.0);
        lines.iter().take(120).try_for_each(|line| writeln!(f, "{}", line.1))
    }
}
