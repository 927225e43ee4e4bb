//! The ladder from "the master seems to be missing" to the least that has to be done about it.

use super::process::Table;
use super::state::Edit;
use super::{Link, Master, Ops, Presence::*, Process, Result, Standing, now};
use Recovered::{HumanRequired, Reattached, Reconstructed, Resumed, SuccessorSpawned};
use serde::{Deserialize, Serialize};

/// How a recovery ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recovered {
    /// The master lives, and can be reached.
    Reattached,
    /// It was gone, and its session has been resumed.
    Resumed,
    /// A successor has been started, and has the challenge to pass.
    SuccessorSpawned,
    /// Draft handoffs have been made from the store and git, for a person to complete.
    Reconstructed,
    /// There is doubt, so nothing has been started.
    HumanRequired,
}

/// What a recovery found and did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Recovery {
    /// How it ended.
    pub outcome: Recovered,
    /// The rung that settled it, from 0 to 6.
    pub rung: u8,
    /// What each probe found.
    pub findings: Vec<String>,
    /// The shell command that gets to the master, if one runs.
    pub attach: Option<String>,
    /// Who asked.
    pub by: String,
    /// When.
    pub at: String,
}

impl Ops {
    /// Finds the master, or replaces one that is proven gone. It takes a person, who with
    /// `is_gone` vouches for a master whose process cannot be identified.
    pub fn recover(&self, is_gone: bool) -> Result<Recovery> {
        let mut edit = self.decide("recover the master")?;
        let mut findings = Vec::new();
        let (outcome, rung, master) = self.climb(&mut edit, is_gone, &mut findings)?;
        let attach = master.and_then(|it| self.attach(&it));
        match outcome {
            HumanRequired => edit.save()?,
            _ => self.tend_monitors(&mut edit)?,
        }
        Ok(Recovery { outcome, rung, findings, attach, by: self.caller.to_string(), at: now() })
    }

    fn climb(
        &self,
        edit: &mut Edit,
        is_gone: bool,
        found: &mut Vec<String>,
    ) -> Result<(Recovered, u8, Option<Master>)> {
        let place = edit.in_charge()?;
        for standing in [Standing::Candidate, Standing::InCharge] {
            let Some(at) = edit.standing(standing) else { continue };
            let master = edit.masters[at].clone();
            if let Some((outcome, rung)) = self.look(&edit.masters, at, is_gone, found)? {
                return Ok((outcome, rung, (outcome == Reattached).then_some(master)));
            }
            if master.presence()? == Unclear {
                // On a person's word. Whatever has that id now must never be signalled.
                edit.masters[at].process = None;
            }
            if standing == Standing::Candidate {
                found.push("the successor is gone, so its succession has failed".into());
                self.conclude(edit, false)?;
            }
        }

        let master = edit.masters[place].clone();
        let is_stored = master.transcript.as_ref().is_some_and(|it| self.root.join(it).is_file());
        // A resume that works takes the place of its master, so a later one has failed.
        if edit.masters[place + 1..].iter().any(|it| it.resumed) {
            found.push("R4: its session could not be resumed".into());
        } else if !is_stored || edit.charter.master.resume.is_empty() {
            found.push("R4: there is no stored session, or no command to resume one".into());
        } else {
            match self.launch(edit, Standing::InCharge, Some(place)) {
                Ok(resumed) => {
                    found.push(format!("R4: the session {} is resumed", resumed.session));
                    return Ok((Resumed, 4, Some(resumed)));
                }
                Err(error) => {
                    // A launcher that ends at once may have left the agent running.
                    found.push(format!("R4: {error}; recover again to go on"));
                    return Ok((HumanRequired, 4, None));
                }
            }
        }

        let lacking = self.hand_off_all(edit)?;
        if lacking.is_empty() {
            found.push("R5: each active track has a live handoff".into());
            let successor = self.call_successor(edit, format!("recovery ({})", self.caller))?;
            return Ok((SuccessorSpawned, 5, Some(successor)));
        }
        found.extend(lacking.iter().map(|it| format!("R5: the handoff of {it}")));
        found.push("R6: drafts are in ops/handoffs; complete them, and recover again".into());
        Ok((Reconstructed, 6, None))
    }

    /// R0 to R3, which start and end nothing. `None` says that the master is proven gone.
    fn look(
        &self,
        all: &[Master],
        place: usize,
        is_gone: bool,
        found: &mut Vec<String>,
    ) -> Result<Option<(Recovered, u8)>> {
        let master = &all[place];
        let (who, mut link) = (format!("generation {}", master.generation), self.link(master)?);
        if let Some(Process { pid, .. }) = master.doubles(all, &Table::all()?).first() {
            found.push(format!("R3: process {pid} runs the session {} unrecorded", master.session));
            return Ok(Some((HumanRequired, 3)));
        }
        let was_unreachable = link == Link::Unreachable;
        if let Some(handle) = master.handle.as_ref().filter(|_| was_unreachable) {
            self.terminal_named(&master.terminal)?.reconnect(handle)?;
            link = self.link(master)?;
        }
        let pid = master.process.as_ref().map_or("unknown".into(), |it| it.pid.to_string());
        let (outcome, rung, finding) = match (link, master.presence()?) {
            (Link::Attached | Link::Detached, _) if was_unreachable => {
                (Reattached, 2, format!("the daemon of {who} answers again"))
            }
            (Link::Attached, _) => (Reattached, 0, format!("a client is attached to {who}")),
            (Link::Detached, _) => (Reattached, 1, format!("the terminal of {who} lives")),
            (Link::Headless, Alive) => (Reattached, 3, format!("{who} lives as process {pid}")),
            (_, Alive) => {
                let how = "end it, or succeed it";
                (HumanRequired, 3, format!("{who} lives as process {pid} with no terminal; {how}"))
            }
            (_, Unclear) if !is_gone => {
                let how = "if it is not, add --gone";
                (HumanRequired, 3, format!("process {pid} may or may not be {who}; {how}"))
            }
            _ => {
                found.push(format!("R0-R3: {who} has no terminal and no process"));
                found.extend(self.last_words(&master.id).map(|it| format!("it last said: {it}")));
                return Ok(None);
            }
        };
        found.push(format!("R{rung}: {finding}"));
        Ok(Some((outcome, rung)))
    }
}
