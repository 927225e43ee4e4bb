//! Handing the workspace to a new master, and the lineage that records it.

use super::error::{conflict, denied};
use super::state::{Edit, State};
use super::{Answers, Master, Notes, Ops, Presence, Result, Standing, TrackState};
use super::{bullets, joined, now, one_line};
use serde::{Deserialize, Serialize};

pub(super) const LINEAGE: &str = "lineage.md";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Succession {
    reason: String,
    requested: String,
    /// The questions that the successor has got wrong so far.
    missed: Vec<String>,
    pub passed: bool,
}

impl Ops {
    /// Freezes the master, brings the handoffs up to date and starts a successor, which takes over
    /// once it passes [`verify`](Self::verify). It takes a person. If a successor has passed but
    /// could not retire its predecessor, this tries that again.
    pub fn succeed(&self, reason: &str) -> Result<Master> {
        let mut edit = self.decide("start a succession")?;
        match &edit.succession {
            Some(it) if it.passed => return self.take_over(&mut edit),
            Some(_) => return Err(conflict("a succession is under way; wait for it, or abort it")),
            None => {}
        }
        let reason = one_line("a reason", reason)?;
        let place = edit.standing(Standing::InCharge);
        let place = place.ok_or_else(|| conflict("there is no master yet; use `ops start`"))?;
        if edit.masters[place].process.is_none() {
            return Err(conflict("it is not known whether the master runs; use `ops recover`"));
        }
        self.intact_lineage(&edit)?;
        let lacking = self.hand_off_all(&mut edit)?;
        if !lacking.is_empty() {
            return Err(conflict(format!("write these handoffs first: {}", lacking.join("; "))));
        }
        self.call_successor(&mut edit, format!("{reason} ({})", self.caller))
    }

    /// Checks the calling successor's answers. If all are right, its predecessor is retired.
    pub fn verify(&self, answers: &Answers) -> Result<Master> {
        let mut edit = self.hold()?;
        let place =
            edit.place(&self.caller).filter(|it| edit.masters[*it].standing == Standing::Candidate);
        let Some((place, mut succession)) = place.zip(edit.succession.clone()) else {
            return Err(denied("only the successor answers the challenge"));
        };
        let wrong = self.wrong(&edit, answers)?;
        succession.missed.extend(wrong.iter().cloned());
        succession.passed = wrong.is_empty();
        edit.succession = Some(succession);
        edit.save()?;
        if !wrong.is_empty() {
            let how = "the predecessor stays; read the handoffs and git, and answer again";
            return Err(conflict(format_args!("wrong or missing: {}; {how}", joined(wrong))));
        }
        // From a sandbox with its own list of processes, the predecessor would only seem gone.
        if edit.masters[place].presence()? == Presence::Gone {
            return Err(conflict(
                "you have passed, but see no processes; have a person run `ops succeed`",
            ));
        }
        self.take_over(&mut edit)
    }

    /// Ends the successor, records the failure and lets the predecessor act again. It takes a person.
    pub fn abort_succession(&self) -> Result<()> {
        let mut edit = self.decide("abort a succession")?;
        if edit.succession.is_none() {
            return Err(conflict("no succession is under way"));
        }
        if let Some(place) = edit.standing(Standing::Candidate) {
            self.end(&edit.masters, place)?;
        }
        self.conclude(&mut edit, false)
    }

    /// The lineage, for people to audit. No master is ever given it.
    pub fn lineage(&self) -> Result<String> {
        Ok(self.knowledge.read(LINEAGE)?.unwrap_or_default())
    }

    /// Appends a correction, or what only a reader of the transcripts can count. It takes a person.
    pub fn annotate(&self, note: &str) -> Result<()> {
        let mut edit = self.decide("add to the lineage")?;
        let entry =
            format!("## Note by {} at {}\n\n{}\n", self.caller, now(), one_line("a note", note)?);
        self.append(&mut edit, &entry)?;
        edit.save()
    }

    /// Updates the handoffs of the active tracks, and says what any of them lacks.
    pub(super) fn hand_off_all(&self, edit: &mut Edit) -> Result<Vec<String>> {
        let active = edit.tracks.values().filter(|it| it.state == TrackState::Active);
        let ids = Vec::from_iter(active.map(|it| it.id.clone()));
        let ids = Vec::from_iter(ids.iter().map(String::as_str));
        let lacks = self.hand_off(edit, &ids, &Notes::default())?;
        let lacking = ids.iter().zip(lacks).filter(|(_, lacks)| !lacks.is_empty());
        Ok(lacking.map(|(id, lacks)| format!("{id} lacks {}", joined(lacks))).collect())
    }

    pub(super) fn call_successor(&self, edit: &mut Edit, reason: String) -> Result<Master> {
        edit.succession =
            Some(Succession { reason, requested: now(), missed: Vec::new(), passed: false });
        let started = self.launch(edit, Standing::Candidate, None);
        if started.is_err() && edit.standing(Standing::Candidate).is_none() {
            edit.succession = None;
            edit.save()?;
        }
        started
    }

    pub(super) fn take_over(&self, edit: &mut Edit) -> Result<Master> {
        let places = edit.standing(Standing::InCharge).zip(edit.standing(Standing::Candidate));
        let (old, new) = places.ok_or_else(|| conflict("no succession is under way"))?;
        if edit.masters[new].presence()? == Presence::Gone {
            return Err(conflict("the successor has ended; abort the succession"));
        }
        self.intact_lineage(edit)?;
        let unretired = "the predecessor is not retired; a person can try again with `ops succeed`";
        self.end(&edit.masters, old).map_err(|error| error.context(unretired))?;
        self.conclude(edit, true)?;
        self.tend_monitors(edit).map(|()| edit.masters[new].clone())
    }

    /// Appends the lineage record, and leaves one master in charge.
    pub(super) fn conclude(&self, edit: &mut Edit, passed: bool) -> Result<()> {
        let places = edit.standing(Standing::InCharge).zip(edit.standing(Standing::Candidate));
        if let Some(((old, new), succession)) = places.zip(edit.succession.take()) {
            let (parent, successor) = (&edit.masters[old], &edit.masters[new]);
            let open = Vec::from_iter(
                edit.tracks.values().filter(|it| it.state.is_open()).map(|it| &it.id),
            );
            let verification = match (passed, succession.missed.is_empty()) {
                (true, true) => "PASS",
                (true, false) => "PARTIAL",
                (false, _) => "FAILED",
            };
            let retired = if passed { now() } else { "never".into() };
            let fields = [
                ("generation", successor.generation.to_string()),
                ("parent_session", parent.session.clone()),
                ("successor_session", successor.session.clone()),
                (
                    "timestamp",
                    format!("requested {}, predecessor retired {retired}", succession.requested),
                ),
                ("inherited_role", edit.role.name.clone()),
                ("succession_reason", succession.reason),
                (
                    "recovery_sources",
                    format!("charter {:.12}, live handoffs, store, git", edit.revision),
                ),
                ("inherited_open_tracks", format!("{} ({})", open.len(), joined(&open))),
                ("verification", verification.into()),
                ("context_loss_summary", format!("wrong answers: {}", joined(&succession.missed))),
                ("predecessor_retirement_verified", passed.to_string()),
            ];
            let title = format!("## Generation {} ({})", successor.generation, successor.id);
            let fields = bullets(fields.iter().map(|(name, value)| format!("{name}: {value}")));
            self.append(edit, &format!("{title}\n\n{fields}\n"))?;
            edit.masters[new].standing =
                if passed { Standing::InCharge } else { Standing::Retired };
            edit.masters[old].standing =
                if passed { Standing::Retired } else { Standing::InCharge };
        }
        edit.save()
    }

    fn append(&self, edit: &mut Edit, entry: &str) -> Result<()> {
        let text = self.intact_lineage(edit)?;
        // A crash may have come between the file and the store.
        if !entry.starts_with("## Generation")
            || !text.lines().any(|it| entry.lines().next() == Some(it))
        {
            let text = if text.is_empty() { "# Lineage\n" } else { &text };
            self.knowledge.write(LINEAGE, &format!("{text}\n{entry}"))?;
        }
        edit.lineage = Some(self.knowledge.commit(&[LINEAGE], "Append to the lineage")?);
        Ok(())
    }

    /// The lineage, if it still begins with all that was recorded.
    pub(super) fn intact_lineage(&self, state: &State) -> Result<String> {
        let text = self.lineage()?;
        match &state.lineage {
            Some(revision) if !text.starts_with(&self.knowledge.read_at(revision, LINEAGE)?) => {
                Err(conflict(format!(
                    "ops/{LINEAGE} has been edited; restore it from {revision:.12}"
                )))
            }
            _ => Ok(text),
        }
    }
}
