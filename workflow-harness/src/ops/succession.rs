//! Handing the workspace to a new master, and the lineage that records it.

use super::error::{conflict, denied, refuse_if};
use super::state::{Edit, State};
use super::{Answers, Master, Notes, Ops, Presence, Result, Standing};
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
        let is_known = edit.masters[edit.in_charge()?].process.is_some();
        refuse_if!(!is_known, conflict, "the master may or may not run; use `ops recover`");
        self.intact_lineage(&edit)?;
        let lacking = self.hand_off_all(&mut edit)?;
        refuse_if!(!lacking.is_empty(), conflict, "write handoffs first: {}", lacking.join("; "));
        self.call_successor(&mut edit, format!("{reason} ({})", self.caller))
    }

    /// Checks the calling successor's answers. If all are right, its predecessor is retired.
    pub fn verify(&self, answers: &Answers) -> Result<Master> {
        let mut edit = self.hold()?;
        let is_it = edit.master(&self.caller).is_some_and(|it| it.standing == Standing::Candidate);
        let succession = edit.succession.clone().filter(|_| is_it);
        let mut succession = succession.ok_or_else(|| denied("only the successor answers this"))?;
        let wrong = self.wrong(&edit, answers)?;
        succession.missed.extend(wrong.iter().cloned());
        succession.passed = wrong.is_empty();
        edit.succession = Some(succession);
        edit.save()?;
        let how = "the predecessor stays; read the handoffs and git, and answer again";
        refuse_if!(!wrong.is_empty(), conflict, "wrong or missing: {}; {how}", joined(wrong));
        // From a sandbox with its own list of processes, the predecessor would only seem gone.
        let how = "but see no processes; have a person run `ops succeed`";
        refuse_if!(edit.is_sandboxed(&self.caller)?, conflict, "you have passed, {how}");
        self.take_over(&mut edit)
    }

    /// Ends the successor, records the failure and lets the predecessor act again. It takes a person.
    pub fn abort_succession(&self) -> Result<()> {
        let mut edit = self.decide("abort a succession")?;
        refuse_if!(edit.succession.is_none(), conflict, "no succession is under way");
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
        let ids = Vec::from_iter(edit.active().map(|it| it.id.clone()));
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
        let has_ended = edit.masters[new].presence()? == Presence::Gone;
        refuse_if!(has_ended, conflict, "the successor has ended; abort the succession");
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
            let open = edit.tracks.values().filter(|it| it.state.is_open());
            let open = Vec::from_iter(open.map(|it| &it.id));
            let verification = match (passed, succession.missed.is_empty()) {
                (true, true) => "PASS",
                (true, false) => "PARTIAL",
                (false, _) => "FAILED",
            };
            let retired = if passed { now() } else { "never".into() };
            let time = format!("requested {}, predecessor retired {retired}", succession.requested);
            let sources = format!("charter {:.12}, live handoffs, store, git", edit.revision);
            let fields = [
                ("generation", successor.generation.to_string()),
                ("parent_session", parent.session.clone()),
                ("successor_session", successor.session.clone()),
                ("timestamp", time),
                ("inherited_role", edit.role.name.clone()),
                ("succession_reason", succession.reason),
                ("recovery_sources", sources),
                ("inherited_open_tracks", format!("{} ({})", open.len(), joined(&open))),
                ("verification", verification.into()),
                ("context_loss_summary", format!("wrong answers: {}", joined(&succession.missed))),
                ("predecessor_retirement_verified", passed.to_string()),
            ];
            let title = format!("## Generation {} ({})", successor.generation, successor.id);
            let fields = bullets(fields.iter().map(|(name, value)| format!("{name}: {value}")));
            self.append(edit, &format!("{title}\n\n{fields}\n"))?;
            let (stays, goes) = if passed { (new, old) } else { (old, new) };
            edit.masters[stays].standing = Standing::InCharge;
            edit.masters[goes].standing = Standing::Retired;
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
        if let Some(at) = &state.lineage {
            let is_cut = !text.starts_with(&self.knowledge.read_at(at, LINEAGE)?);
            refuse_if!(is_cut, conflict, "ops/{LINEAGE} has been edited; restore it from {at:.12}");
        }
        Ok(text)
    }
}
