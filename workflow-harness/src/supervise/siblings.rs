//! What the branches of a plan's tasks tell each other.

use super::{context::Origin, lease::Status, plan::Task};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use tokio::sync::watch;
use workflow_runtime::{Changes, Result};

/// The work that a task builds on.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Inputs {
    /// That of the tasks that it names, and their answers.
    pub named: BTreeMap<String, Changes>,
    pub answers: BTreeMap<String, String>,
    /// All that it depends on, directly or not.
    pub chain: Vec<Arc<Changes>>,
}

impl Inputs {
    /// The part that is in one repository.
    pub fn beneath(&self, origin: &Origin) -> Vec<Changes> {
        within(origin, self.chain.iter().map(|it| &**it))
    }
}

pub(super) fn within<'a>(origin: &Origin, work: impl Iterator<Item = &'a Changes>) -> Vec<Changes> {
    work.filter(|work| work.repository == origin.root).cloned().collect()
}

/// A task's work, last, after all that it depends on; and its answer.
type Passed = (Vec<Arc<Changes>>, Option<String>);

/// A point that each task passes or fails to pass, such as acceptance.
pub(super) struct Milestone<'p>(HashMap<&'p str, watch::Sender<Option<Result<Option<Passed>>>>>);

impl<'p> Milestone<'p> {
    pub fn new(tasks: &'p [Task]) -> Self {
        Self(tasks.iter().map(|task| (task.id.as_str(), watch::Sender::new(None))).collect())
    }

    /// Says how a task has done. An error is one that a resume may mend.
    pub fn settle(&self, task: &Task, how: Result<Option<(&Inputs, &Status)>>) {
        let passed = |(inputs, status): (&Inputs, &Status)| {
            let chain = inputs.chain.iter().cloned().chain(status.work.clone().map(Arc::new));
            (chain.collect(), status.answer.clone())
        };
        self.0[task.id.as_str()].send_replace(Some(how.map(|it| it.map(passed))));
    }

    /// Waits for the tasks that `task` names. Gives their work, or one that has not passed.
    pub async fn inputs<'t>(&self, task: &'t Task) -> Result<Result<Inputs, &'t str>> {
        let mut inputs = Inputs::default();
        for id in &task.after {
            let mut input = self.0[id.as_str()].subscribe();
            let how = input.wait_for(Option::is_some).await?.clone();
            let Some((chain, answer)) = how.transpose()?.flatten() else { return Ok(Err(id)) };
            inputs.named.extend(chain.last().map(|work| (id.clone(), Changes::clone(work))));
            inputs.answers.extend(answer.map(|answer| (id.clone(), answer)));
            inputs.chain.extend(chain);
        }
        // Work that other work starts from is part of that, so a long line of tasks stays short here.
        let key = |work: &Changes, commit: &str| (work.repository.clone(), commit.to_owned());
        let changed = inputs.chain.iter().filter(|it| it.base != it.commit);
        let mut seen: BTreeSet<_> = changed.map(|it| key(it, &it.base)).collect();
        inputs.chain.retain(|it| seen.insert(key(it, &it.commit)));
        Ok(Ok(inputs))
    }
}

/// The tasks that `after` ties together, in either direction. None is published unless all are accepted.
pub(super) struct Groups<'p>(HashMap<&'p str, Arc<watch::Sender<Tally>>>);

#[derive(Default)]
struct Tally {
    open: usize,
    has_failed: bool,
}

impl<'p> Groups<'p> {
    pub fn new(tasks: &'p [Task]) -> Self {
        let mut ties = HashMap::<_, Vec<_>>::new();
        for (task, input) in
            tasks.iter().flat_map(|it| it.after.iter().map(|input| (&it.id, input)))
        {
            ties.entry(task.as_str()).or_default().push(input.as_str());
            ties.entry(input).or_default().push(task);
        }
        let mut groups = HashMap::new();
        for task in tasks {
            let (group, mut next) =
                (Arc::new(watch::Sender::<Tally>::default()), vec![task.id.as_str()]);
            while let Some(id) = next.pop() {
                groups.entry(id).or_insert_with(|| {
                    next.extend(ties.get(id).into_iter().flatten());
                    group.send_modify(|it| it.open += 1);
                    group.clone()
                });
            }
        }
        Self(groups)
    }

    pub fn settle(&self, task: &Task, is_accepted: bool) {
        self.0[task.id.as_str()].send_if_modified(|it| {
            (it.open, it.has_failed) = (it.open - 1, it.has_failed || !is_accepted);
            it.open == 0 || !is_accepted
        });
    }

    pub async fn is_accepted(&self, task: &Task) -> bool {
        let mut group = self.0[task.id.as_str()].subscribe();
        group.wait_for(|it| it.open == 0 || it.has_failed).await.is_ok_and(|it| !it.has_failed)
    }
}
