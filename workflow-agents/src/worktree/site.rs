//! What one run has in one repository: its refs, and a note for each worktree that is in use.
//!
//! A note is written before its worktree is made and deleted after it is removed, so the notes are
//! all that a later attempt needs in order to go on in one, or to clear up after a crash.

use crate::git::{self, Git, Repository};
use crate::process::Mark;
use serde::{Deserialize, Serialize};
use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};
use workflow_runtime::ext;
use workflow_runtime::{Changes, Error, Result, StepCtx};

/// How the name of a remembered site begins.
const REMEMBERED: &str = "git site ";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Site {
    pub run: String,
    pub run_fingerprint: String,
    pub top: String,
    pub common: String,
    /// The attempt at the run that is using it, if any is.
    #[serde(skip)]
    pub epoch: Option<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Note {
    /// The name of the worktree's directory, and of this note.
    pub name: String,
    pub key: String,
    pub epoch: u64,
    pub path: String,
    pub start: Changes,
    /// The worktree's own git directory, while the worktree may hold work. One that is half made or
    /// half removed must not be mistaken for files that an agent deleted.
    pub in_use: Option<PathBuf>,
    /// The [session](ext::Session) of the agent that works in it.
    #[serde(default)]
    pub session: Option<String>,
    /// Whether an earlier execution of the step may have saved work.
    #[serde(default)]
    pub has_gone_on: bool,
    /// Whether nothing is running in it, and its work is saved.
    #[serde(default)]
    pub is_at_rest: bool,
    /// If it was made in place of a lost one: after how many turns, and what the agent is told.
    #[serde(default)]
    pub notice: Option<(u32, String)>,
    /// The first line of its commit's message.
    #[serde(default)]
    pub subject: String,
    /// The untracked files and folders that were there before the agent.
    #[serde(default)]
    pub provided: Vec<String>,
}

impl Note {
    /// Its notice, until a turn shows that the model has read it.
    pub fn notice_for(&self, session: &ext::Session) -> Option<String> {
        self.notice.clone().filter(|(turns, _)| session.turns <= *turns).map(|(_, text)| text)
    }

    /// Its git directory, if it may hold work and is still there.
    pub fn git_dir(&self) -> Option<PathBuf> {
        self.in_use.as_ref().filter(|_| Path::new(&self.path).is_dir()).map(git::present_path)
    }
}

impl Site {
    /// The own sites of a run that remembers these values. A fork also remembers those of the runs
    /// that it descends from.
    pub fn all<'a>(
        run: &str,
        remembered: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Vec<Self> {
        let sites = remembered.into_iter().filter(|(name, _)| name.starts_with(REMEMBERED));
        let sites = sites.filter_map(|(_, site)| serde_json::from_str::<Self>(site).ok());
        let present = |path: &str| git::present_path(path).to_string_lossy().into_owned();
        let sites = sites.map(|site| Self {
            top: present(&site.top),
            common: present(&site.common),
            ..site
        });
        let mut seen = HashSet::new();
        // One that has moved is remembered under both of its paths.
        let mut is_new =
            |site: &Self| seen.insert((site.run_fingerprint.clone(), site.common.clone()));
        sites.filter(|it| it.run == run && Path::new(&it.common).exists() && is_new(it)).collect()
    }

    /// The run remembers it, so that it can be pruned from any directory.
    pub async fn enter(repository: &Repository, ctx: &StepCtx) -> Result<Self> {
        let (run, run_fingerprint) = (ctx.run_id().to_owned(), ext::run_fingerprint(ctx));
        let (top, common) = (repository.top.clone(), repository.common.clone());
        let site = Self { run, run_fingerprint, top, common, epoch: Some(ext::epoch(ctx)) };
        let name = format!("{REMEMBERED}{} {}", site.run_fingerprint, site.common);
        ctx.remember(&name, &serde_json::to_string(&site)?).await?;
        Ok(site)
    }

    pub fn git(&self) -> Git {
        Git::at(&self.common)
    }

    /// Git's list of worktrees is not safe to change from two processes at once.
    pub fn lock(&self) -> Result<File> {
        git::lock(&self.common, "worktrees")
    }

    pub fn mark(&self) -> Mark {
        Mark::new(&self.run_fingerprint, self.epoch.unwrap_or_default())
    }

    pub fn refs(&self) -> String {
        format!("refs/workflow/{}", self.name())
    }

    /// The ref of a worktree's work while its step is unfinished. Each save replaces the last.
    pub fn unfinished_ref(&self, note: &Note) -> String {
        format!("{}/{}", self.refs(), note.name)
    }

    /// Saves a finished step's work. Until the store has the result, only the ref's log says whose it is.
    pub fn save_result(&self, note: &Note, commit: &str) -> Result<String> {
        // With the commit in its name, a step that runs again never overwrites its work.
        let reference = format!("{}/{}-{}", self.refs(), slug(&note.key), &commit[..12]);
        let whose = format!("{} {}", note.name, note.session.as_deref().unwrap_or_default());
        let update = ["update-ref", "--create-reflog", "-m", whose.trim_end(), &reference, commit];
        self.git().bytes(&update).map(|_| reference)
    }

    /// The refs of the results that a session has had in the worktree at this path, the latest first.
    pub fn results(&self, path: &Path, session: &str) -> Result<Vec<String>> {
        let Some((site, name)) = names(path) else { return Ok(Vec::new()) };
        let glob = format!("--glob=refs/workflow/{site}");
        let log = ["log", "--walk-reflogs", "--no-show-signature", "--format=%gD %gs", &glob];
        let (lines, whose) = (self.git().text(&log)?, format!("}} {name} {session}"));
        let own = lines.lines().filter(|line| line.ends_with(&whose));
        Ok(own.filter_map(|line| Some(line.split_once("@{")?.0.to_owned())).collect())
    }

    /// Plans a worktree for the step of `ctx`.
    /// It takes the place of a `lost` one, if that was this run's.
    pub fn note(&self, start: Changes, lost: Option<&Path>, ctx: &StepCtx) -> Result<Note> {
        let (key, epoch) = (ctx.key().to_owned(), ext::epoch(ctx));
        let folder = self.folder()?;
        let lost = lost.and_then(names).filter(|(site, _)| *site == self.name());
        let wanted = match lost {
            Some((_, name)) => name.to_owned(),
            None => format!("{}-{}-{epoch}", slug(&key), &ctx.idempotency_key()[..8]),
        };
        let (mut name, mut number) = (wanted.clone(), 1);
        let _lock = self.lock()?;
        fs::create_dir_all(&folder).map_err(|it| Error::from(it).context(folder.display()))?;
        // Only a folder that was made here is ever removed.
        while let Err(error) = fs::create_dir(folder.join(&name)) {
            if error.kind() != io::ErrorKind::AlreadyExists {
                return Err(Error::from(error).context(folder.display()));
            }
            number += 1;
            name = format!("{wanted}-{number}");
        }
        let path = folder.join(&name).into_os_string().into_string();
        let path = path.map_err(|path| format!("the path {path:?} is not UTF-8"))?;
        Ok(Note { name, key, epoch, path, start, ..Note::default() })
    }

    /// The note of the worktree at this path, and the ref of its unfinished work. It may be that of
    /// another run, of which this one is a fork.
    pub fn trace(&self, path: &Path) -> Option<(Option<Note>, String)> {
        let (site, name) = names(path)?;
        let note = Path::new(&self.common).join(format!("workflow/{site}/{name}.json"));
        Some((read(&note), format!("refs/workflow/{site}/{name}")))
    }

    pub fn write(&self, note: &Note) -> Result<()> {
        // One draft for all notes, so that crashes leave no pile of them.
        let _lock = self.lock()?;
        let draft = Path::new(&self.common).join("workflow/note.draft");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(note)?)?;
        if note.in_use.is_some() {
            file.sync_data()?;
        }
        fs::create_dir_all(self.notes_directory())?;
        Ok(fs::rename(draft, self.path_of(note))?)
    }

    pub fn notes(&self) -> Result<Vec<Note>> {
        let files = match fs::read_dir(self.notes_directory()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            files => files?.flatten().map(|file| file.path()),
        };
        let files = files.filter(|path| path.extension().is_some_and(|it| it == "json"));
        // A sibling may delete its note at any time.
        Ok(files.filter_map(|path| read(&path)).collect())
    }

    /// Removes a worktree whose work is saved. If that fails, the worktree is left alone for good.
    pub fn remove(&self, note: &Note) -> Result<()> {
        let path = Path::new(&note.path);
        let removed = || -> Result<()> {
            if let Some(git_dir) = &note.in_use {
                if git::present_path(git_dir).join("locked").exists() {
                    return Err("it is locked".into());
                }
                self.write(&Note { in_use: None, ..note.clone() })?;
            }
            // Outside the lock: build output can take long to delete.
            let existed = path.exists();
            if existed {
                fs::remove_dir_all(path)?;
            }
            let git = self.git().holding(self.lock()?);
            let forgotten = git.bytes(&["worktree", "remove", "-f", "-f", &note.path]);
            forgotten.map(drop).or_else(|error| if existed { Err(error) } else { Ok(()) })
        };
        let removed = removed();
        self.forget(note)?;
        removed.map_err(|error| error.context(format_args!("the worktree {} is left", note.path)))
    }

    pub fn forget(&self, note: &Note) -> Result<()> {
        let _lock = self.lock()?;
        let _ = fs::remove_file(self.path_of(note));
        // These fail for as long as the run has another worktree.
        let _ = fs::remove_dir(self.notes_directory());
        let _ = Path::new(&note.path).parent().map(fs::remove_dir);
        Ok(())
    }

    /// Where its worktrees are.
    pub fn folder(&self) -> Result<PathBuf> {
        Ok(self.root()?.join(self.name()))
    }

    /// Not under the checkout, where tools would find the user's own files by looking upwards; not
    /// under `.git`, where coding agents refuse to write; and not where a restart would clear it.
    fn root(&self) -> Result<PathBuf> {
        let setting = ["config", "--type=path", "--get", "workflow.worktrees"];
        if let Some(root) = self.git().look_up(&setting)? {
            return Ok(Path::new(&self.top).join(root));
        }
        let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
        let state = state.filter(|it| it.is_absolute());
        let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let message = "there is no home directory; run `git config workflow.worktrees DIRECTORY`";
        Ok(state.ok_or_else(|| Error::msg(message))?.join("workflow/worktrees"))
    }

    fn name(&self) -> String {
        format!("{}-{}", slug(&self.run), self.run_fingerprint.get(..12).unwrap_or_default())
    }

    fn notes_directory(&self) -> PathBuf {
        Path::new(&self.common).join("workflow").join(self.name())
    }

    fn path_of(&self, note: &Note) -> PathBuf {
        self.notes_directory().join(format!("{}.json", note.name))
    }
}

fn read(note: &Path) -> Option<Note> {
    serde_json::from_slice(&fs::read(note).ok()?).ok()
}

/// The names of a site and of a note, from the path of its worktree.
fn names(path: &Path) -> Option<(&str, &str)> {
    let mut names = path.iter().rev().map(|name| name.to_str());
    let (name, site) = (names.next()??, names.next()??);
    let is_plain = |name: &str| name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    Some((site, name)).filter(|_| is_plain(site) && is_plain(name))
}

/// A short form of any text that every file system and git accept as part of a name.
pub(super) fn slug(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut slug = Vec::from_iter(words).join("-").to_ascii_lowercase();
    slug.truncate(48);
    if slug.is_empty() { "run".into() } else { slug }
}
