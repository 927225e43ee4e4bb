//! The steps in flight.

use foldhash::HashMap;
use std::{collections::VecDeque, sync::Arc, time::SystemTime};
use workflow_runtime::StepInfo;

type Text = Arc<str>;

/// Quick steps end in the order in which they began, and so pass through without being hashed.
#[derive(Default)]
pub(super) struct Running {
    /// Each with its key and its label.
    in_order: VecDeque<(SystemTime, Text, Text)>,
    overtaken: HashMap<Text, (SystemTime, Text)>,
}

impl Running {
    pub fn start(&mut self, step: &StepInfo, at: SystemTime) {
        self.in_order.push_back((at, step.key.clone(), step.label.clone()));
    }

    pub fn end(&mut self, ended: &Text) {
        if !self.overtaken.is_empty() && self.overtaken.remove(ended).is_some() {
            return;
        }
        while let Some((at, key, label)) = self.in_order.pop_front().filter(|it| it.1 != *ended) {
            self.overtaken.insert(key, (at, label));
        }
    }

    pub fn count(&self) -> usize {
        self.in_order.len() + self.overtaken.len()
    }

    /// The starts, keys and labels of those that began first.
    pub fn oldest(&self, most: usize) -> Vec<(SystemTime, &str, &str)> {
        let overtaken = self.overtaken.iter().map(|(key, (at, label))| (*at, &**key, &**label));
        let others =
            self.in_order.iter().take(most).map(|(at, key, label)| (*at, &**key, &**label));
        let mut oldest = Vec::from_iter(overtaken.chain(others));
        oldest.sort_unstable();
        oldest.truncate(most);
        oldest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_may_end_in_any_order() {
        let mut running = Running::default();
        running
            .in_order
            .extend(["a", "b", "c", "d"].map(|it| (SystemTime::UNIX_EPOCH, it.into(), it.into())));
        for (ended, left) in [("c", "abd"), ("never begun", "abd"), ("a", "bd"), ("d", "b")] {
            running.end(&ended.into());
            assert_eq!(String::from_iter(running.oldest(9).iter().map(|it| it.1)), left);
            assert_eq!(running.count(), left.len());
        }
    }
}
