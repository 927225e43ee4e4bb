//! What a path carries from one step to the next, for the rules to read.

use super::Recorded;
use crate::record::{Answer, Class, Finished, Link, Links};
use crate::types::{Hash, Why};

#[derive(Clone, Default)]
pub(crate) struct Position {
    /// Of all that has happened on the path.
    pub fingerprint: Hash,
    pub links: Links,
    /// Whether the last link was made in this branch, and not before it began.
    pub has_own_link: bool,
    /// The last link that the record had, or that a step has executed again in place of.
    pub last_recorded: Link,
    /// Whether a fan-out around it knows its branches only by their indexes.
    pub unkeyed: bool,
    /// The entry since which the fan-outs around it have had their present items, or 0 if they have
    /// had no others.
    pub reshaped: u64,
    /// Whether it is a branch of an open fan-out that is new to the record. That began once all that
    /// the record leads to had taken its own answers, so it may take any that is left.
    pub unrecorded: bool,
    /// The entry of the last step that a person had executed again. What follows it is revised.
    pub redone: u64,
    /// The entry of the last effect that executed in place of another, and that other's.
    pub replaced: Option<(u64, u64)>,
    /// The entry of the last `patched` that was true.
    pub patched: u64,
    /// The entry of the newest outcome of a step that writes.
    pub last_write: u64,
    /// Whether there is a failure on the path that no write has made final yet.
    pub has_open_failure: bool,
    /// The entry of the newest effect that damage had nothing to do with.
    undamaged: u64,
    /// How many effects a person has settled because of damage.
    settled: u32,
}

impl Position {
    pub fn start() -> Self {
        Self { has_own_link: true, ..Self::default() }
    }

    /// Takes in an outcome that is on another path.
    pub fn see(&mut self, Recorded(number, finished): &Recorded) {
        let in_place = finished.step.place.fingerprint == self.fingerprint;
        let known = finished.leads_to.filter(|_| in_place);
        self.fingerprint =
            known.unwrap_or_else(|| fingerprint_after(self.fingerprint, *number, finished));
    }

    /// Goes past an outcome. One with the number 0 is only imagined.
    pub fn advance(&mut self, recorded: &Recorded, replayed: bool) {
        let Recorded(number, finished) = recorded;
        self.see(recorded);
        if *number == 0 {
            return;
        }
        (self.links.follows, self.has_own_link) = (*number, true);
        if replayed {
            self.last_recorded = *number;
        }
        if finished.why == Why::Redo && finished.step.links.is_some() {
            self.redone = self.redone.max(*number);
        }
        self.replaced = self.replaced.max(finished.replaces.map(|old| (*number, old)));
        self.has_open_failure |= finished.outcome.is_err();
        if !finished.step.class.writes() {
            return;
        }
        self.has_open_failure = finished.outcome.is_err();
        self.last_write = self.last_write.max(*number);
        match finished.why {
            Why::Unreadable => self.settled += 1,
            // What a person has said of this step does not tell whose the damaged entry was.
            _ if finished.kept_by.is_some() => {}
            _ => self.undamaged = self.undamaged.max(*number),
        }
    }

    /// The start of a branch, which has this fingerprint and perhaps a `.key`.
    pub fn branch(&self, fingerprint: Hash, key: Option<&str>) -> Self {
        let mut branch = Self { fingerprint, has_own_link: false, ..self.clone() };
        match key {
            Some(key) => {
                let parts = [&self.links.item.to_le_bytes(), key.as_bytes()];
                branch.links.item = Hash::default().then(&parts).short();
            }
            None => branch.unkeyed = true,
        }
        branch
    }

    /// Its branch has no `.key`, and an item with this hash.
    pub fn hold(&mut self, item: u32) {
        if item != 0 {
            self.links.content = (self.links.content.rotate_left(13) ^ item).max(1);
        }
    }

    /// Takes in what has happened on a branch that is being joined, but for its fingerprint and link.
    pub fn absorb(&mut self, end: &Self) {
        self.redone = self.redone.max(end.redone);
        self.replaced = self.replaced.max(end.replaced);
        self.last_write = self.last_write.max(end.last_write);
        self.patched = self.patched.max(end.patched);
        self.has_open_failure |= end.has_open_failure;
        self.settled = self.settled.max(end.settled);
    }

    /// Goes on from a [join](super::Replay::join), which the record may have had.
    pub fn joined(&mut self, (link, is_recorded): (Link, bool)) {
        self.has_own_link |= link != self.links.follows;
        self.links.follows = link;
        if is_recorded {
            self.last_recorded = link;
        }
    }

    /// Whether none of `lost` damaged entries, up to the number `last`, can be the next step's.
    pub(super) fn is_past_damage(&self, last: u64, lost: usize) -> bool {
        self.undamaged > last || self.settled as usize >= lost
    }
}

/// The fingerprint of a path after the outcome with this entry number.
pub(crate) fn fingerprint_after(before: Hash, number: u64, finished: &Finished) -> Hash {
    // A message often holds a time or a request id, which should not count as a change.
    let outcome: [&[u8]; 2] = match &finished.outcome {
        Ok(answer) => [&[], answer.json.as_bytes()],
        Err(error) => [&[error.kind() as u8], &[]],
    };
    let (request, execution) = match finished.step.class {
        // Doing it again changes the world even if it says the same.
        Class::Writing => (finished.step.place.request, number),
        // It happened as it happened, whatever is asked now.
        Class::Once => (Hash::default(), number),
        _ => (finished.step.place.request, 0),
    };
    let after = before.then(&[&request.0[..], &execution.to_le_bytes(), outcome[0], outcome[1]]);
    match &finished.outcome {
        Ok(Answer { changes, conversation, .. }) if changes.is_some() || conversation.is_some() => {
            let ids = [changes.as_ref().map(|it| &it.commit), conversation.as_ref()];
            after.then(&ids.map(|id| id.map_or(&[][..], String::as_bytes)))
        }
        _ => after,
    }
}
