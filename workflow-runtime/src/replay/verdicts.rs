//! The verdicts that several [rules](super::rules) give, with the entries that each appends.

use super::node::{Node, State};
use super::{Execute, Recorded, Replay, Unusable, Verdict, Wait, Wanted};
use crate::record::{Answer, Class, Entry, Place, Withheld};
use crate::types::{Error, ErrorKind, Key, QuestionKind, StepInfo, Why};

impl Replay {
    /// Whether a person has asked, since the entry `id`, for the step to execute again.
    pub(super) fn is_redone(&self, wanted: &Wanted, id: u64, exactly: bool) -> bool {
        let key = &*wanted.step.place.key;
        self.history.redo.iter().any(|(redo, asked)| id < *asked && self.covers(redo, key, exactly))
    }

    /// Whether a person has named the outcome at `index` for a redo. They go by the keys of the
    /// record, which an edit may since have given to other steps.
    pub(super) fn is_named(&self, wanted: &Wanted, index: usize, exactly: bool) -> bool {
        let node = self.node(index);
        self.history.redo.iter().any(|(redo, asked)| {
            // The order may be meant for the step that has the key now, as when it answers a
            // question. So only a failure follows it to another key, and only if nothing was asked.
            let follows = node.state == State::Failed && !self.history.asked_at.contains(&**redo);
            node.placed < *asked
                && self.covers(redo, &node.place.key, exactly)
                && (follows || self.covers(redo, &wanted.step.place.key, exactly))
        })
    }

    /// Whether a redo of `order` is one of the step at `key`. The answer to a step's question is for
    /// that step alone, although the steps of a helper function may have keys under its own.
    fn covers(&self, order: &str, key: &str, exactly: bool) -> bool {
        key == order
            || (!exactly && Key::new(key).is_under(order) && !self.history.asked_at.contains(order))
    }

    pub(super) fn reuse(
        &mut self,
        wanted: &Wanted,
        index: usize,
        kept: Option<String>,
    ) -> Option<Verdict> {
        let (recorded, node) = (self.history.recorded(index)?, self.node(index));
        let is_news = kept.as_ref().is_some_and(|by| !(node.kept && by.is_empty()));
        if self.orders.keeps()
            && node.id < self.history.code_changed
            && recorded.1.kept_by.is_none()
        {
            self.orders.unchanged.extend(site_of_items(wanted));
        }
        let node = self.node(index);
        // It keeps the request that it was executed for, which a revision compares again.
        let place = Place { request: node.place.request, ..wanted.step.place.clone() };
        self.claim(index, &place, wanted.step.links);
        if is_news {
            let by = kept.clone().filter(|by| !by.is_empty());
            self.entries.push(Entry::Kept { entry: recorded.0, by });
        }
        Some(Verdict::Reuse { recorded, kept })
    }

    /// Gives the step another's outcome. That one stays in the record, in case its own step is
    /// still to come. If it has no value that fits, a step that returns nothing needs none.
    pub(super) fn copy(
        &mut self,
        wanted: &mut Wanted,
        index: usize,
        by: String,
    ) -> Option<Verdict> {
        let source = self.history.recorded(index)?;
        let mut fits = |answer: &Answer| (wanted.accept)(answer).is_ok();
        let outcome = match source.1.outcome.clone() {
            Ok(answer) if !fits(&answer) => Ok(Some(Answer::new("null".into())).filter(fits)?),
            outcome => outcome,
        };
        self.go_past(index, wanted);
        Some(Verdict::Adopt { outcome, source: Some(source), by })
    }

    pub(super) fn execute(&mut self, wanted: &Wanted, why: Why, replaces: Option<u64>) -> Verdict {
        let step = wanted.step;
        let is_own =
            |index: usize, node: &Node| !node.claimed && self.history.name(index) == &*step.name;
        let last = self.at(&step.place.key).find(|(index, node)| is_own(*index, node));
        let is_moved =
            last.is_none() && self.has_unclaimed() && !self.history.generations.is_empty();
        let last =
            last.map(|(index, _)| index).or_else(|| is_moved.then(|| self.find_cut_off(wanted))?);
        let follows_up = replaces.or(last.map(|index| self.node(index).id));
        // Any entry after the last failed try is that of the try that was cut off.
        let ended =
            self.at(&step.place.key).find(|(_, it)| it.has_arguments_of(step) && !it.was_cut_off());
        let tries = match ended.and_then(|(_, node)| node.read()?.withheld) {
            Some(Withheld::Retried(made)) => made,
            _ => 0,
        };
        // What it began is behind the run now. So is its old effect, if it has become `read_only`.
        let is_behind = |node: &Node| {
            (node.state == State::None && !step.no_cache)
                || (node.has_written() && !step.class.writes())
        };
        // Another call's session is still wanted, wherever that call has moved.
        let is_anothers =
            |node: &Node| self.history.is_session(node.id) && !node.has_arguments_of(step);
        if let Some(index) =
            last.filter(|&it| is_behind(self.node(it)) && !is_anothers(self.node(it)))
        {
            self.release(index);
        }
        Verdict::Execute(Execute { replaces, follows_up, tries, ..Execute::because(why) })
    }

    /// Executes the step in place of a recorded outcome.
    pub(super) fn execute_instead(&mut self, wanted: &Wanted, index: usize, why: Why) -> Verdict {
        let node = self.node(index);
        let replaces = (node.is_effect && wanted.step.class.writes()).then_some(node.id);
        match node.has_arguments_of(wanted.step) {
            true => self.retire(index),
            false => self.go_past(index, wanted),
        }
        self.execute(wanted, why, replaces)
    }

    /// The outcome at `index` may yet be claimed by another branch, and then there is nothing to ask.
    pub(super) fn consult_once_settled(
        &mut self,
        wanted: &mut Wanted,
        index: usize,
        why: Why,
    ) -> Verdict {
        // Only a `once` step, or a call of the same function, can be the one that is in doubt.
        let is_candidate = wanted.once.is_some() || self.history.name(index) == &*wanted.step.name;
        match wanted.waited {
            Wait::No => Verdict::Wait(Wait::Replayed),
            Wait::Replayed | Wait::Idle => Verdict::Wait(Wait::Settled),
            Wait::Settled if self.node(index).state == State::InDoubt && is_candidate => {
                let cause = Error::msg("it began under another name or key, and has no outcome");
                let verdict = self.doubt(wanted, self.node(index).id, &cause, Why::Redo);
                if !matches!(verdict, Verdict::Ask { .. }) {
                    self.release(index);
                }
                verdict
            }
            Wait::Settled => self.consult(wanted, index, why),
        }
    }

    /// Redoes or keeps as a person has said, and otherwise asks.
    pub(super) fn consult(&mut self, wanted: &mut Wanted, index: usize, why: Why) -> Verdict {
        let (key, node) = (&wanted.step.place.key, self.node(index));
        let (id, is_same) = (node.id, node.has_arguments_of(wanted.step));
        let is_once = wanted.step.class == Class::Once;
        let has_its_name = self.history.name(index) == &*wanted.step.name;
        let is_elsewhere = !is_same && has_its_name && !self.is_namesake(index, wanted.step);
        // The code is the same for all items, so if others have their old arguments, this is a new one.
        let is_swapped =
            !is_same && site_of_items(wanted).is_some_and(|it| self.orders.unchanged.contains(&it));
        let items = [node.links.content, wanted.position.links.content];
        let has_other_item = !is_same && items[0] != items[1] && !items.contains(&0);
        let is_elsewhere = is_elsewhere || is_swapped || has_other_item;
        let is_other_item =
            !is_same && (self.will_be_reached(id) || self.may_be_another_item(index, wanted));
        let cannot_keep = !self.can_stand_for(index, wanted);
        // An answer to the step's own question stands, since that was checked when it was given.
        let is_answered = self.orders.kept.contains_key(key);
        // An order for many steps takes no other branch's result, and another function's only in
        // its place or once a person could see whose it is.
        let is_seen = self.orders.names(key)
            || (!is_elsewhere && (has_its_name || node.place.key == *key || wanted.listed));
        let keeper = self.orders.keeper(key, why);
        let keeper =
            keeper.filter(|_| !cannot_keep && (is_answered || (is_seen && !is_other_item)));
        let redoes_many =
            self.orders.redo_all || (self.orders.redo_changed && why == Why::RequestChanged);
        if self.is_redone(wanted, id, is_once)
            || (redoes_many && keeper.is_none() && (wanted.listed || !is_once))
        {
            let why = if why == Why::EffectNotReached { Why::New } else { Why::Redo };
            return self.execute_instead(wanted, index, why);
        }
        let kept = keeper.and_then(|by| {
            if self.history.is_session(id) {
                let verdict = self.go_on(wanted, index, None);
                self.history.nodes[index].shared = true;
                return Some(verdict);
            }
            if self.node(index).place.request != wanted.step.place.request {
                return self.copy(wanted, index, by);
            }
            let outcome = self.history.recorded(index)?.1.outcome.clone();
            let halt = outcome.ok().and_then(|answer| accept_or_halt(wanted, &answer));
            halt.or_else(|| self.reuse(wanted, index, Some(by)))
        });
        kept.unwrap_or_else(|| {
            self.history.nodes[index].held = is_same;
            let why = match why {
                _ if cannot_keep => Why::OtherEffect,
                _ if is_other_item => Why::ItemChanged,
                why => why,
            };
            ask_rerun(wanted, why, &self.node(index).place.key, id)
        })
    }

    /// Whether the outcome at `index` is of a kind and a type that the step could be given.
    fn can_stand_for(&self, index: usize, wanted: &mut Wanted) -> bool {
        let (node, step) = (self.node(index), wanted.step);
        let Some(Recorded(_, it)) = self.history.recorded(index) else {
            return self.history.is_session(node.id) && self.history.name(index) == &*step.name;
        };
        let is_alike = node.class == step.class || (node.class.is_step() && step.class.is_step());
        let mut fits = |answer: &Answer| !matches!((wanted.accept)(answer), Err(Unusable::Type(_)));
        let has_its_request = node.place.request == step.place.request;
        let is_usable = match &it.outcome {
            Ok(answer) => has_its_request || fits(answer) || fits(&Answer::new("null".into())),
            Err(_) => node.state == State::Failed,
        };
        is_alike && is_usable
    }

    /// Nobody knows whether the entry `id` had its effect. Orders for many steps cover only a doubt
    /// that a person could see when they gave them.
    pub(super) fn doubt(
        &mut self,
        wanted: &mut Wanted,
        id: u64,
        cause: &Error,
        why: Why,
    ) -> Verdict {
        let (step, nothing) = (wanted.step, Answer::new("null".into()));
        let was_seen = wanted.listed && id < self.began;
        if self.is_redone(wanted, id, true) || (self.orders.redo_all && was_seen) {
            return self.execute(wanted, why, None);
        }
        // Any tool's result can be empty, and an order for its agent says nothing of the call.
        let is_meant =
            step.call().is_none() || self.orders.keep.iter().any(|it| *it == *step.place.key);
        if let Some(by) =
            self.orders.keeper(&step.place.key, Why::Interrupted).filter(|_| was_seen && is_meant)
            && (wanted.accept)(&nothing).is_ok()
        {
            return Verdict::Adopt { outcome: Ok(nothing), source: None, by };
        }
        let once = step.once.as_deref().filter(|_| !step.has_private_key()).map(Into::into);
        let label = StepInfo::of(step).label.to_string();
        Verdict::Ask {
            kind: QuestionKind::InDoubt { label, once, cause: cause.to_string() },
            about: id,
        }
    }
}

/// What a step shares with the same step for the other items of its fan-out. The passes of a loop
/// count as items only for a step that writes, as the goals of a conversation differ in many ways.
fn site_of_items(wanted: &Wanted) -> Option<String> {
    let (key, writes) = (Key::new(&wanted.step.place.key), wanted.step.class.writes());
    let sites = key.segments().filter(|it| !it.is_branch).flat_map(|it| it.name.split('~'));
    let sites = sites.flat_map(|site| site.split('.').take(if writes { 1 } else { 2 }));
    let is_keyed = wanted.position.links.item != 0 && !wanted.position.unkeyed;
    (!is_keyed).then(|| Vec::from_iter(sites).join("/"))
}

pub(super) fn ask_rerun(wanted: &Wanted, why: Why, earlier: &str, about: u64) -> Verdict {
    let label = StepInfo::of(wanted.step).label.to_string();
    Verdict::Ask { kind: QuestionKind::Rerun { label, why, earlier_key: earlier.into() }, about }
}

/// Gives `None` if the answer is accepted.
pub(super) fn accept_or_halt(wanted: &mut Wanted, answer: &Answer) -> Option<Verdict> {
    match (wanted.accept)(answer) {
        Ok(()) | Err(Unusable::ChangesLost) => None,
        Err(Unusable::Type(cause)) => Some(halt(wanted, &cause)),
        Err(Unusable::Unknown(error)) => Some(Verdict::Halt(error)),
    }
}

pub(super) fn halt(wanted: &Wanted, cause: &str) -> Verdict {
    let message = format_args!(
        "the stored result of {} no longer fits its type ({cause}); make the type read it again, \
         as with `#[serde(alias)]` or `#[serde(default)]`, and resume",
        wanted.step.name
    );
    Verdict::Halt(Error::new(ErrorKind::Halted, message).at(&wanted.step.place.key))
}
