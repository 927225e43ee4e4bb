//! A track's one handoff: what people wrote, and what can be measured.

use super::error::{invalid, refuse_if};
use super::state::{Edit, State};
use super::{Ops, Progress, QUESTIONS, Result, Standing, Track, bullets, joined, now};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use workflow_agents::git::Git;

/// The sections that somebody must have written for a handoff to be live.
const REQUIRED: [&str; 2] = ["Objective", "Recovery Notes"];
/// Older accepted work is in the track.
const MOST_ACCEPTED: usize = 10;

/// The commit that each repository is at, or `none`.
pub(super) type Heads = BTreeMap<String, String>;

/// The written parts of a handoff. One that is `None` stays as the file has it.
#[derive(Clone, Debug, Default)]
pub struct Notes {
    /// The goal, and how to tell that it is met.
    pub objective: Option<String>,
    /// Where to go on, and what to check first.
    pub next: Option<String>,
    /// What is undecided.
    pub questions: Option<String>,
    /// What a successor must not take for a fact.
    pub cautions: Option<String>,
    /// How the last role was left.
    pub role: Option<String>,
}

/// Markdown as its opening lines and its `##` sections, in order.
#[derive(Default)]
pub(super) struct Handoff {
    head: Vec<String>,
    sections: Vec<(String, String)>,
}

pub(super) fn path(track: &str) -> String {
    format!("handoffs/{track}.md")
}

impl Handoff {
    pub fn parse(text: &str) -> Self {
        let mut handoff = Self::default();
        for line in text.lines().map(str::trim_end) {
            match (line.strip_prefix("## "), handoff.sections.last_mut()) {
                (Some(title), _) => handoff.sections.push((title.trim().into(), String::new())),
                (None, Some((_, body))) => body.extend([line, "\n"]),
                (None, None) => handoff.head.push(line.into()),
            }
        }
        handoff
    }

    /// The value of an opening line such as `- Status: live`.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.head.iter().find_map(|line| value(line, name))
    }

    pub fn is_live(&self) -> bool {
        self.field("Status").is_some_and(|it| it.eq_ignore_ascii_case("live"))
    }

    /// The required sections that are empty.
    pub fn lacks(&self) -> Vec<&'static str> {
        let written = || self.sections.iter().filter(|it| !it.1.trim().is_empty());
        let has = |title: &str| written().any(|it| it.0.eq_ignore_ascii_case(title));
        REQUIRED.into_iter().filter(|title| !has(title)).collect()
    }

    fn set_field(&mut self, name: &str, text: &str) {
        let line = format!("- {name}: {text}");
        match self.head.iter_mut().find(|it| value(it, name).is_some()) {
            Some(old) => *old = line,
            None => self.head.push(line),
        }
    }

    /// Makes sure of a section, and replaces its text if there is any to give.
    fn set(&mut self, title: &str, text: Option<&str>) -> Result<()> {
        let is_it = |it: &(String, String)| it.0.eq_ignore_ascii_case(title);
        match self.sections.iter().filter(|it| is_it(it)).count() {
            0 => self.sections.push((title.into(), String::new())),
            1 => {}
            _ => return Err(invalid(format_args!("it has two sections \"{title}\"; merge them"))),
        }
        if let Some((section, text)) = self.sections.iter_mut().find(|it| is_it(it)).zip(text) {
            // A heading in the text must not start a section.
            section.1 = format!("\n{}", text.trim().replace('\r', "")).replace("\n## ", "\n### ");
        }
        Ok(())
    }

    pub fn text(&self) -> String {
        let mut text = self.head.join("\n").trim_matches('\n').to_owned() + "\n";
        for (title, body) in &self.sections {
            let section = format!("## {title}\n\n{}", body.trim_matches('\n'));
            let _ = writeln!(text, "\n{}", section.trim_end());
        }
        text
    }
}

fn value<'l>(line: &'l str, name: &str) -> Option<&'l str> {
    let (found, value) = line.trim_start_matches(['-', '*', ' ', '\t']).split_once(':')?;
    found.trim().eq_ignore_ascii_case(name).then_some(value.trim())
}

impl Ops {
    /// Updates and commits a track's handoff. Gives the sections that must still be written for
    /// it to be live; until then it is a draft.
    pub fn handoff(&self, id: &str, notes: &Notes) -> Result<Vec<&'static str>> {
        let mut edit = self.edit()?;
        edit.check_open(id)?;
        let lacks = self.hand_off(&mut edit, &[id], notes)?.concat();
        edit.save().map(|()| lacks)
    }

    /// Gives the sections that each of these tracks' handoffs lacks.
    pub(super) fn hand_off(
        &self,
        edit: &mut Edit,
        ids: &[&str],
        notes: &Notes,
    ) -> Result<Vec<Vec<&'static str>>> {
        let mut tracks: Vec<_> =
            ids.iter().map(|id| edit.track(id).cloned()).collect::<Result<_>>()?;
        let live = self.live_handoffs()?;
        for id in ids {
            for (file, _) in live.get(*id).into_iter().flatten() {
                let twin = format!("ops/{file} is a second live handoff of {id}");
                refuse_if!(*file != path(id), conflict, "{twin}; mark it superseded");
            }
        }
        self.measure(&mut tracks)?;
        let (heads, mut handoffs) = (self.heads(&tracks)?, Vec::new());
        for (id, track) in ids.iter().zip(tracks) {
            handoffs.push((*id, self.compose(edit, &track, notes, &heads)?));
            edit.tracks.insert(track.id.clone(), track);
        }
        self.file(&handoffs).map(|()| handoffs.iter().map(|it| it.1.lacks()).collect())
    }

    /// Writes and commits handoffs, each with the id of its track.
    pub(super) fn file(&self, handoffs: &[(&str, Handoff)]) -> Result<()> {
        // As many paths as fit on any command line.
        for some in handoffs.chunks(200) {
            let paths = Vec::from_iter(some.iter().map(|it| path(it.0)));
            for (path, (_, handoff)) in paths.iter().zip(some) {
                self.knowledge.write(path, &handoff.text())?;
            }
            let message = match some {
                [(id, _)] => format!("Update the handoff of {id}"),
                _ => format!("Update the handoffs of {} tracks", some.len()),
            };
            self.knowledge.commit(&Vec::from_iter(paths.iter().map(String::as_str)), &message)?;
        }
        Ok(())
    }

    /// The file's handoff with the notes, and with the measurable parts as they are now.
    pub(super) fn compose(
        &self,
        state: &State,
        track: &Track,
        notes: &Notes,
        heads: &Heads,
    ) -> Result<Handoff> {
        let (id, role, is) = (&track.id, &state.role.name, track.state);
        let text =
            self.knowledge.read(&path(id))?.unwrap_or_else(|| format!("# {}\n\n", track.title));
        let mut handoff = Handoff::parse(&text);
        let master = state.standing(Standing::InCharge).map(|it| &state.masters[it]);
        let master =
            master.map(|it| format!("generation {}, session {}", it.generation, it.session));
        let identity = format!("Master: {}. Role: {role}. Track: {is}.", joined(master));
        let accepted = track.those(Progress::Accepted);
        let earlier = accepted.len().saturating_sub(MOST_ACCEPTED);
        let more = (earlier > 0).then(|| format!("{earlier} earlier: `ops track show {id}`"));
        let accepted = more.into_iter().chain(accepted[earlier..].iter().map(|it| it.to_string()));
        let references = track.repositories.iter().map(|name| format!("{name} at {}", heads[name]));
        let challenge = format!("`ops verify` asks for: {}.", joined(QUESTIONS.map(|it| it.0)));
        let mut sections = vec![
            ("Identity", Some(identity)),
            ("Objective", notes.objective.clone()),
            ("Accepted State", Some(bullets(accepted))),
            ("Unaccepted State", Some(bullets(track.those(Progress::Unaccepted)))),
            ("Active Leases", Some(bullets(track.those(Progress::Open)))),
            ("Open Questions", notes.questions.clone()),
            ("Blockers", Some(bullets(track.reason.iter().map(|it| format!("{is}: {it}"))))),
            ("Canonical References", Some(bullets(references))),
            ("Recovery Notes", notes.next.clone()),
            ("Prohibited Assumptions", notes.cautions.clone()),
            ("Verification Challenge", Some(challenge)),
        ];
        sections.extend(notes.role.clone().map(|note| ("Role Handoff", Some(note))));
        let in_file = |error: super::Error| error.context(format!("ops/{}", path(id)));
        for (title, text) in sections {
            handoff.set(title, text.as_deref()).map_err(in_file)?;
        }
        let status = match (track.state.is_open(), handoff.lacks().is_empty()) {
            (false, _) => "superseded",
            (true, false) => "draft",
            (true, true) => "live",
        };
        for (name, text) in [("Track", id.as_str()), ("Status", status), ("Measured", &now())] {
            handoff.set_field(name, text);
        }
        Ok(handoff)
    }

    /// The live handoffs with their paths, by the track that each claims to be of.
    pub(super) fn live_handoffs(&self) -> Result<BTreeMap<String, Vec<(String, Handoff)>>> {
        let mut live = BTreeMap::<_, Vec<_>>::new();
        for path in self.knowledge.list("handoffs")? {
            let handoff = Handoff::parse(&self.knowledge.read(&path)?.unwrap_or_default());
            if let Some(track) = handoff.field("Track").filter(|_| handoff.is_live()) {
                live.entry(track.to_owned()).or_default().push((path, handoff));
            }
        }
        Ok(live)
    }

    pub(super) fn heads<'t>(&self, tracks: impl IntoIterator<Item = &'t Track>) -> Result<Heads> {
        let head = |name: &String| {
            let path = self.root.join(name);
            let commit =
                if path.join(".git").exists() { Git::at(path).commit("HEAD")? } else { None };
            Ok((name.clone(), commit.unwrap_or_else(|| "none".into())))
        };
        let names = BTreeSet::from_iter(tracks.into_iter().flat_map(|it| &it.repositories));
        names.into_iter().map(head).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_writing_a_section_changes_no_other() {
        let example =
            "# T\n\n- Status: live\n\n## Objective\n\nDo.\n### a\n\n## Mine \n\n    code\n";
        workflow_fuzz::text(2000, &[example, " ## Objective\nIndented, so no section."], |text| {
            let outline = |it: &Handoff| {
                let others = it.sections.iter().filter(|it| it.0 != "Note");
                let others = others.map(|(title, body)| (title.clone(), body.trim().to_owned()));
                (it.is_live(), it.lacks(), Vec::from_iter(others))
            };
            let mut handoff = Handoff::parse(text);
            let before = outline(&handoff);
            if handoff.set("Note", Some(text)).is_ok() {
                assert_eq!(outline(&Handoff::parse(&handoff.text())), before);
            }
        });
    }
}
