//! The directory that a step works in, and the confinement of the file tools to it.

use crate::keys::Keys;
use crate::sandbox::{self, Access, Confinement, Sandbox};
use cap_std::{ambient_authority, fs::Dir};
use std::{
    ffi::OsStr,
    io::{self, ErrorKind},
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tokio::sync::OnceCell;
use workflow_runtime::{Error, Result, StepCtx};

/// Larger files are not read, searched or edited.
const FILE_BYTES: u64 = 32 * 1024 * 1024;

/// Writing to these would run code through git's hooks, or change the record of a run.
const PRIVATE: &[&str] = &[".git", ".workflow"];

/// The directory that the calling step works in: its `.cwd`, its worktree, or the process's own.
/// A [`#[tool]`](macro@crate::tool) gets it by having a `&StepDir` parameter.
pub struct StepDir {
    path: PathBuf,
    pub(super) keys: Arc<Keys>,
    #[cfg_attr(not(feature = "mcp"), expect(dead_code))]
    pub(super) idle_timeout: Duration,
    policy: Sandbox,
    /// Laid out for the first command, so that the others find what it has left in `/tmp`. There is
    /// one for reading, and one for writing.
    sandboxes: [OnceCell<Option<Arc<Confinement>>>; 2],
}

impl StepDir {
    pub(crate) fn new(
        cwd: Option<&Path>,
        keys: Arc<Keys>,
        idle_timeout: Duration,
        policy: Sandbox,
    ) -> Self {
        let path = cwd.unwrap_or(Path::new(".")).to_owned();
        Self { path, keys, idle_timeout, policy, sandboxes: Default::default() }
    }

    pub(super) async fn sandbox(
        &self,
        ctx: &StepCtx,
        writes: bool,
    ) -> Result<Option<Arc<Confinement>>> {
        let access = Access::of_shell(&self.path, writes);
        self.sandboxes[usize::from(writes)]
            .get_or_try_init(|| Sandbox::of(ctx).enter(ctx, access))
            .await
            .cloned()
    }

    /// Its path. Nothing confines a tool of your own to it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Runs `work` off the async threads, on the real path inside the directory that `path` names.
    pub(super) async fn confined<T: Send + 'static>(
        &self,
        path: String,
        work: impl FnOnce(&Root, &Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (root, policy) = (self.path.clone(), self.policy.clone());
        tokio::task::spawn_blocking(move || {
            let root = Root::open(&root, policy)
                .map_err(|error| Error::from(error).context(root.display()))?;
            let done = root.resolve(Path::new(&path)).and_then(|real| work(&root, &real));
            done.map_err(|error| error.context(path))
        })
        .await?
    }
}

/// An open directory. No path through it leads outside, whatever is renamed or linked meanwhile.
pub(super) struct Root {
    pub dir: Dir,
    pub path: PathBuf,
    /// The path as it was given, which is how a goal would spell it.
    given: PathBuf,
    policy: Sandbox,
}

impl Root {
    fn open(given: &Path, policy: Sandbox) -> io::Result<Self> {
        let path = given.canonicalize()?;
        let dir = Dir::open_ambient_dir(&path, ambient_authority())?;
        Ok(Self { dir, path, given: std::path::absolute(given)?, policy })
    }

    /// Resolves the links in the part of `path` that exists.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let path = path.strip_prefix(&self.path).or(path.strip_prefix(&self.given)).unwrap_or(path);
        let outside = || Error::msg("it is outside the working directory");
        for known in path.ancestors() {
            let rest = path.strip_prefix(known)?;
            let known = Path::new(".").join(known);
            let mut real = match self.dir.canonicalize(&known) {
                Ok(real) => real,
                // A link to nothing could be made to create a file anywhere.
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && self.dir.symlink_metadata(&known).is_err() =>
                {
                    continue;
                }
                Err(error)
                    if error.kind() == ErrorKind::PermissionDenied
                        && error.raw_os_error().is_none() =>
                {
                    return Err(outside());
                }
                Err(error) => return Err(error.into()),
            };
            for part in rest.components() {
                let Component::Normal(part) = part else { return Err(outside()) };
                real.push(part);
            }
            if real.iter().any(is_private) || self.is_open_database(&real) {
                return Err(Error::msg(
                    "it belongs to git or to a database, and tools may not touch it",
                ));
            }
            if self.has_secrets(&real) {
                return Err(Error::msg("it may hold secrets, and tools may not touch it"));
            }
            return Ok(real);
        }
        Err(outside())
    }

    /// Whether the sandbox would hide this path from a program. A worktree has only what was
    /// committed, or copied for the step.
    pub fn has_secrets(&self, path: &Path) -> bool {
        let path: PathBuf = self.path.join(path).components().collect();
        self.policy.is_on()
            && sandbox::repository::around(&self.path).is_none()
            && (sandbox::secrets::is_secret_file(&path)
                || sandbox::secrets::is_in_home(&self.path, &path))
            && !self.policy.shows(&path)
    }

    /// Closing any handle on a SQLite file drops this process's locks on it, and it may be our store.
    pub fn is_open_database(&self, path: &Path) -> bool {
        let name = path.to_string_lossy();
        let stem = name.strip_suffix("-wal").or(name.strip_suffix("-shm")).unwrap_or(&name);
        self.dir.exists(format!("{stem}-shm"))
    }

    pub fn read(&self, path: &Path) -> Result<Vec<u8>> {
        // Opening a named pipe would block for ever.
        let metadata = self.dir.metadata(path)?;
        if !metadata.is_file() {
            return Err(Error::msg("it is not a file"));
        }
        if metadata.len() > FILE_BYTES {
            return Err(Error::msg(format_args!("it is larger than {} MiB", FILE_BYTES >> 20)));
        }
        Ok(self.dir.read(path)?)
    }

    /// A file's text, without its byte order mark.
    pub fn text(&self, path: &Path) -> Result<String> {
        let bytes = self.read(path)?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        if text.contains('\0') { Err(Error::msg("it is not text")) } else { Ok(text.into_owned()) }
    }

    /// Replaces a file in one move, so that a crash or a full disk leaves the old content.
    pub fn write(&self, path: &Path, content: &str) -> Result<()> {
        if self.policy.is_on() && sandbox::is_setting(&self.path, path) {
            return Err(Error::msg(
                "it decides what runs outside the sandbox, and tools may not change it",
            ));
        }
        let old = self.dir.metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file() || old.permissions().readonly()) {
            return Err(Error::msg("it is not a writable file"));
        }
        self.dir.create_dir_all(path.parent().unwrap_or(Path::new("")))?;
        let draft = path.with_file_name(format!(".draft-{:016x}", fastrand::u64(..)));
        let replace = || {
            let mut file = self
                .dir
                .open_with(&draft, cap_std::fs::OpenOptions::new().write(true).create_new(true))?;
            old.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
            io::Write::write_all(&mut file, content.as_bytes())?;
            file.sync_data()?;
            self.dir.rename(&draft, &self.dir, path)
        };
        Ok(replace().inspect_err(|_| drop(self.dir.remove_file(&draft)))?)
    }
}

pub(super) fn is_private(name: &OsStr) -> bool {
    PRIVATE.iter().any(|private| name.eq_ignore_ascii_case(private))
}
