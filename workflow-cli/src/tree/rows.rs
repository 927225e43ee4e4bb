//! The tree laid out: each node before its children, with sums over them.

use super::work::{Status, call_numbers, is_turn, sum};
use super::{Item, Tree, What, site::Site};
use foldhash::{HashMap, HashMapExt};
use serde::Serialize;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use workflow_runtime::{Changes, Decision, Error, ErrorKind, Key, Question, QuestionKind};
use workflow_runtime::{Usd, Why};

/// A node of the tree.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Row {
    pub key: Arc<str>,
    pub depth: usize,
    /// How many of the rows that follow are under this one.
    pub descendants: usize,
    pub kind: Kind,
    /// Of a group, the most pressing state under it.
    pub state: State,
    pub label: Option<Arc<str>>,
    pub phase: Option<Arc<str>>,
    /// Of a step or a gate.
    pub origin: Option<Origin>,
    /// Why a step was executed, when it was.
    pub why: Option<Why>,
    /// Whether the step has the outcome of one that has changed since, or one that a person gave.
    pub kept: bool,
    pub kept_by: Option<String>,
    /// How often a finished step was tried. Its time, tokens and cost cover all tries.
    pub tries: u32,
    /// How often its last try had to ask for a corrected answer.
    pub repairs: u32,
    /// Whether its `model` is another than the one asked for.
    pub drifted: bool,
    pub started: Option<SystemTime>,
    /// Of a group, from the first start to the last end among what the latest attempt executed.
    pub duration: Option<Duration>,
    /// Those of an agent include its tool calls', but not those of a workflow that it has called.
    pub tokens: u64,
    pub cost: Option<Usd>,
    pub model: Option<String>,
    /// Of an agent that has recorded turns and has no outcome.
    pub agent: Option<Box<Status>>,
    /// The turns that an agent has recorded.
    pub turns: u32,
    /// Whether it went on from the turns of an earlier execution.
    pub went_on: bool,
    /// The branches of a fan-out.
    pub width: Option<u64>,
    /// What `Runner::transcript` and `Runner::step_output` know the step by.
    pub cursor: Option<u64>,
    pub error: Option<Error>,
    pub changes: Option<Box<Changes>>,
    /// What waits for a person here, or what a gate asked.
    pub question: Option<Box<Question>>,
    pub decision: Option<Box<Decided>>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Decided {
    /// `None` if nobody decided in time.
    pub decision: Option<Decision>,
    pub by: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    FanOut,
    Branch,
    /// A workflow that another one called.
    Call,
    Step,
    /// An agent's tool call.
    Tool,
    Gate,
}

/// From the least pressing to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    Done,
    Interrupted,
    Failed,
    Waiting,
    Running,
}

impl State {
    fn is_open(self) -> bool {
        !matches!(self, Self::Done | Self::Failed)
    }
}

/// What the latest attempt had to do with a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    Executed,
    Replayed,
    /// It is from an earlier attempt. The latest did not get here, or has not ended to say so.
    Earlier,
}

#[derive(Default)]
struct Node<'t> {
    key: &'t str,
    /// The last segment of its key.
    name: &'t str,
    fans_out: bool,
    is_call: bool,
    item: Option<&'t Item>,
    /// The start of the last attempt that made or reused the item, or the agent that it is in.
    used: u64,
    question: Option<&'t Question>,
    children: Vec<usize>,
}

struct Layout<'t> {
    tree: &'t Tree,
    running: bool,
    nodes: Vec<Node<'t>>,
    by_key: HashMap<&'t str, usize>,
}

impl Tree {
    /// The rows whose keys begin with `prefix` and those above them, in the order of their keys.
    /// `running` says whether the run has an owner, and `questions` are those that are undecided.
    pub fn rows(&self, prefix: &str, running: bool, questions: &[Question]) -> Vec<Row> {
        let is_wanted = |key: &str| key.starts_with(prefix) || prefix.starts_with(key);
        let items =
            self.items.iter().enumerate().filter(|(_, it)| it.is_placed && is_wanted(&it.key));
        let items = Vec::from_iter(items.filter_map(|(at, it)| Some((it, self.outermost(at)?))));
        let (nodes, by_key) = (vec![Node::default()], HashMap::with_capacity(items.len() * 2));
        let mut layout = Layout { tree: self, running, nodes, by_key };
        for (item, outermost) in items {
            let index = layout.node(&item.key);
            (layout.nodes[index].item, layout.nodes[index].used) =
                (Some(item), self.items[outermost].used);
        }
        for question in questions.iter().filter(|it| is_wanted(&it.key)) {
            let index = layout.node(&question.key);
            layout.nodes[index].question = Some(question);
        }
        let mut rows = Vec::with_capacity(layout.nodes.len());
        for child in layout.children(0, false) {
            layout.add(child, Kind::Call, 0, &mut rows);
        }
        rows
    }
}

impl<'t> Layout<'t> {
    fn node(&mut self, key: &'t str) -> usize {
        // A turn has no row: its calls stand right under their agent.
        let mut segments = Key::new(key).segments();
        let segments = std::iter::from_fn(|| match segments.next()? {
            turn if is_turn(&turn) => Some((segments.next()?, true)),
            other => Some((other, false)),
        });
        segments.fold(0, |parent, (segment, is_call)| {
            *self.by_key.entry(segment.key).or_insert_with(|| {
                let index = self.nodes.len();
                let (key, name) = (segment.key, segment.name);
                self.nodes.push(Node { key, name, is_call, ..Node::default() });
                self.nodes[parent].children.push(index);
                self.nodes[parent].fans_out = segment.is_branch && !is_call;
                index
            })
        })
    }

    /// Branches by index or name, and sites by number and visit.
    fn children(&mut self, index: usize, are_branches: bool) -> Vec<usize> {
        let mut children = std::mem::take(&mut self.nodes[index].children);
        if children.len() < 2 {
            return children;
        }
        if self.nodes[children[0]].is_call {
            children.sort_by_cached_key(|child| call_numbers(self.nodes[*child].key));
            return children;
        }
        let name = |child: &usize| self.nodes[*child].name;
        if !are_branches && children.iter().any(|child| Site::of(name(child)).is_in_other_macro()) {
            children.sort_by_cached_key(|child| self.first_cursor(*child));
            return children;
        }
        children.sort_by_cached_key(|child| match (name(child), are_branches) {
            (name, true) => ([name.parse().unwrap_or(u64::MAX), 0, 0], name),
            (name, false) => (Site::of(name).order(), name),
        });
        children
    }

    fn first_cursor(&self, index: usize) -> Option<u64> {
        let Node { item, question, children, .. } = &self.nodes[index];
        let own = item.map(|item| item.cursor).or(question.map(|question| question.id));
        children.iter().filter_map(|child| self.first_cursor(*child)).chain(own).min()
    }

    /// Adds a node and all under it, and gives their sums.
    fn add(&mut self, index: usize, kind: Kind, depth: usize, rows: &mut Vec<Row>) -> Sums {
        let (at, row) = (rows.len(), self.row(&self.nodes[index], kind, depth));
        let executed = row.started.filter(|_| row.origin == Some(Origin::Executed));
        let span = executed.map(|start| (start, start + row.duration.unwrap_or_default()));
        let mut sums = match row.kind {
            Kind::Tool => Sums { span, tokens: 0, cost: None },
            _ => Sums { span, tokens: row.tokens, cost: row.cost },
        };
        let (is_group, fans_out) = (row.is_group(), row.kind == Kind::FanOut);
        rows.push(row);
        // The row of the most pressing child, and among equals the last.
        let mut pressing = None::<usize>;
        for child in self.children(index, fans_out) {
            let (first, kind) = (rows.len(), if fans_out { Kind::Branch } else { Kind::Call });
            sums.add(self.add(child, kind, depth + 1, rows));
            // An agent is not at a call that has failed.
            let rank = |at: usize| (is_group || rows[at].state.is_open(), rows[at].state);
            pressing = pressing.filter(|it| rank(*it) > rank(first)).or(Some(first));
        }
        let inner = pressing.map(|it| (rows[it].state, rows[it].label.clone()));
        let descendants = rows.len() - at - 1;
        let row = &mut rows[at];
        row.descendants = descendants;
        match inner {
            Some((state, _)) if is_group => {
                (row.state, row.tokens, row.cost) = (state, sums.tokens, sums.cost);
            }
            Some((state, label)) => row.follow(state, label),
            None => {}
        }
        if let Some((start, end)) = sums.span.filter(|_| is_group) {
            (row.started, row.duration) = (Some(start), end.duration_since(start).ok());
        }
        sums
    }

    fn row(&self, node: &Node<'_>, kind: Kind, depth: usize) -> Row {
        let tree = self.tree;
        // A script's fan-outs have no entry of their own, so only their keys tell.
        let mut row = Row::new(node.key, if node.fans_out { Kind::FanOut } else { kind }, depth);
        if let Some(&Item { cursor, work, what: Some(ref what), .. }) = node.item {
            let origin = match (cursor > tree.began, node.used == tree.began) {
                (true, _) => Origin::Executed,
                (false, true) => Origin::Replayed,
                (false, false) => Origin::Earlier,
            };
            row.fill(what, self.running && origin == Origin::Executed);
            let has_ended = !matches!(**what, What::Started { .. });
            if !has_ended && tree.waits && origin == Origin::Executed {
                row.state = State::Waiting;
            }
            let work = work.map(|work| &tree.works[work]);
            (row.turns, row.went_on) = work.map_or((0, false), |it| (it.turns, it.went_on));
            if let Some(work) = work.filter(|_| !has_ended) {
                (row.tokens, row.cost) = (work.tokens, work.cost);
                row.agent = Some(work.status.clone().into());
            }
            let origin = match origin {
                // A kept outcome may have an entry of this attempt, but nothing was executed for it.
                Origin::Executed if row.kept => Origin::Replayed,
                // A call that was cut off, under an agent that has gone on.
                Origin::Replayed if !has_ended && node.is_call => Origin::Earlier,
                origin => origin,
            };
            (row.cursor, row.origin) = (Some(cursor), (!row.is_group()).then_some(origin));
        }
        if let Some(question) = node.question {
            if row.kind != Kind::Step {
                row =
                    Row { started: Some(question.asked), ..Row::new(node.key, Kind::Gate, depth) };
                row.label = node.is_call.then(|| label_of_call(question));
            }
            (row.state, row.question) = (State::Waiting, Some(question.clone().into()));
        }
        if node.is_call {
            row.kind = Kind::Tool;
        }
        row
    }
}

/// A call that has not begun is known only by its question.
fn label_of_call(question: &Question) -> Arc<str> {
    match &question.kind {
        QuestionKind::Approval { action, .. } => {
            let tool = action["tool"].as_str().unwrap_or_default();
            format!("{tool} {}", action["arguments"]).into()
        }
        QuestionKind::Rerun { label, .. } | QuestionKind::InDoubt { label, .. } => {
            (&**label).into()
        }
        QuestionKind::Answer { question, .. } | QuestionKind::Message { name: question } => {
            (&**question).into()
        }
    }
}

/// Over a row and all under it.
struct Sums {
    /// From the first start to the last end among what the latest attempt executed.
    span: Option<(SystemTime, SystemTime)>,
    tokens: u64,
    cost: Option<Usd>,
}

impl Sums {
    fn add(&mut self, Self { span, tokens, cost }: Self) {
        self.span = self.span.into_iter().chain(span).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        (self.tokens, self.cost) = (self.tokens.saturating_add(tokens), sum(self.cost, cost));
    }
}

impl Row {
    pub fn is_group(&self) -> bool {
        matches!(self.kind, Kind::FanOut | Kind::Branch | Kind::Call)
    }

    /// Whether it is a branch of one step, and so says nothing that the step does not. `under` are
    /// the rows that follow it.
    pub fn is_needless(&self, under: &[Row]) -> bool {
        let is_all = |it: &Row| !it.is_group() && it.descendants + 1 == self.descendants;
        self.kind == Kind::Branch && under.first().is_some_and(is_all)
    }

    /// An agent, or its call of a workflow, is at the most pressing thing under it until it ends.
    fn follow(&mut self, inner: State, label: Option<Arc<str>>) {
        if self.state.is_open() && inner == State::Waiting {
            self.state = State::Waiting;
        }
        if let Some(agent) = self.agent.as_mut().filter(|_| inner.is_open()) {
            agent.call = label.map(|label| label.to_string());
        }
    }

    fn new(key: &str, kind: Kind, depth: usize) -> Self {
        Self {
            key: key.into(),
            depth,
            descendants: 0,
            kind,
            state: State::Done,
            label: None,
            phase: None,
            origin: None,
            why: None,
            kept: false,
            kept_by: None,
            tries: 0,
            repairs: 0,
            drifted: false,
            started: None,
            duration: None,
            tokens: 0,
            cost: None,
            model: None,
            agent: None,
            turns: 0,
            went_on: false,
            width: None,
            cursor: None,
            error: None,
            changes: None,
            question: None,
            decision: None,
        }
    }

    fn fill(&mut self, what: &What, live: bool) {
        match what {
            What::FanOut { width, phase } => {
                (self.kind, self.width, self.phase) = (Kind::FanOut, Some(*width), phase.clone());
            }
            What::Started { step, at } => {
                (self.kind, self.started) = (Kind::Step, Some(*at));
                (self.label, self.phase) = (Some(step.label.clone()), step.phase.clone());
                self.state = if live { State::Running } else { State::Interrupted };
                self.duration = at.elapsed().ok().filter(|_| live);
            }
            What::Finished(it, tries) => {
                (self.kind, self.why) = (Kind::Step, (!it.kept).then_some(tries.why));
                (self.kept, self.kept_by, self.tries) = (it.kept, it.kept_by.clone(), tries.count);
                (self.repairs, self.drifted) = (it.attempts.saturating_sub(1), it.drifted);
                (self.label, self.phase) = (Some(it.step.label.clone()), it.step.phase.clone());
                let before = it.started.duration_since(tries.started).unwrap_or_default();
                (self.started, self.duration) = (Some(tries.started), Some(before + it.duration));
                (self.tokens, self.cost, self.model) = (tries.tokens, tries.cost, it.model.clone());
                (self.error, self.changes) = (it.error.clone(), it.changes.clone());
                self.state = match it.error.as_ref().map(Error::kind) {
                    None => State::Done,
                    Some(ErrorKind::Interrupted | ErrorKind::Stopped) => State::Interrupted,
                    Some(_) => State::Failed,
                };
            }
            What::Decided { question, decision, by, at } => {
                let asked = question.as_ref().map_or(*at, |question| question.asked);
                (self.kind, self.question) = (Kind::Gate, question.clone().map(Box::new));
                (self.started, self.duration) = (Some(asked), at.duration_since(asked).ok());
                if matches!(decision, None | Some(Decision::Reject(_))) {
                    self.state = State::Failed;
                }
                self.decision = Some(Decided { decision: decision.clone(), by: by.clone() }.into());
            }
        }
    }
}
