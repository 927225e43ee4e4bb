//! What a program in the sandbox sees, and what it may change.

use super::mounts::{Mount, Mounts};
use super::repository::{self, Worktree};
use super::{Sandbox, secrets};
use crate::error::invalid;
use std::{
    env, fs,
    path::{Path, PathBuf},
};
use workflow_runtime::{Error, Result};

/// Files in a project that say what this program, git or a coding agent runs outside any sandbox.
const SETTINGS: &[&str] = &[
    "workflow.toml",
    ".mcp.json",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".codex/config.toml",
    ".codex/hooks.json",
    ".git/commondir",
    ".git/config",
    ".git/config.worktree",
];
/// Folders of the same kind.
const SETTINGS_FOLDERS: &[&str] =
    &[".claude", ".codex", ".git/hooks", ".git/modules", ".git/worktrees", ".git/workflow"];

/// Hidden folders of the home directory that builds read, besides those that `PATH` leads into.
const TOOLCHAINS: &[&str] = &[
    ".rustup",
    ".tool-versions",
    ".local/lib",
    ".local/share/uv/python",
    ".local/share/uv/tools",
    ".local/share/pipx",
    ".local/share/mise",
    ".config/mise",
    ".config/git/ignore",
    ".config/git/attributes",
    ".cache/ms-playwright",
];
/// Settings in the home directory that name a registry or a person, and may have a login too.
const FILTERED: &[&str] = &[
    ".gitconfig",
    ".config/git/config",
    ".npmrc",
    ".yarnrc",
    ".yarnrc.yml",
    ".config/pip/pip.conf",
    ".pip/pip.conf",
    ".config/uv/uv.toml",
];
/// Where in the home directory builds keep their downloads.
const CACHES: &[&str] =
    &[".cache", ".npm", ".local/share/pnpm/store", ".m2/repository", ".gradle", "go/pkg"];
/// These are hidden with the other settings, unless they are links to a folder that is not.
const LOGINS: &[&str] = &[".ssh", ".gnupg", ".aws", ".netrc", ".git-credentials", ".config"];

/// What a step asks for.
#[derive(Default)]
pub(crate) struct Access {
    pub directory: PathBuf,
    pub writes: bool,
    pub role: Role,
    pub keeps: Keeps,
}

impl Access {
    pub fn of_shell(directory: &Path, writes: bool) -> Self {
        let role = if writes { Role::Command } else { Role::Reader };
        Self { directory: directory.into(), writes, role, ..Self::default() }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Role {
    /// A command line, or a program that is an agent.
    #[default]
    Command,
    /// A read-only shell, which does not get the network from being in a worktree.
    Reader,
    /// A coding agent, which must reach its model.
    Agent,
    /// One that has a sandbox of its own for its tools.
    Nesting,
}

/// What an agent's program needs besides.
#[derive(Default)]
pub(crate) struct Keeps {
    /// Its home directory and its `PATH`, if they are not this process's.
    pub home: Option<PathBuf>,
    pub path: Option<String>,
    /// It and the packages that it is installed with.
    pub program: Option<PathBuf>,
    /// Its arguments and the values of its own variables, which may name files.
    pub words: Vec<String>,
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// Files and folders within those that it may not change.
    pub protected: Vec<PathBuf>,
    /// Those of which it gets a copy, or for a folder an empty one.
    pub private: Vec<PathBuf>,
    /// How the names of its secrets begin.
    pub variables: Vec<String>,
}

impl Keeps {
    pub(super) fn has_variable(&self, name: &str) -> bool {
        self.variables.iter().any(|start| name.starts_with(start))
    }

    /// Whether the program is a file within this real folder, or is told of one.
    fn needs(&self, folder: &Path) -> bool {
        let inner = format!("{}/", folder.display());
        let paths = self.words.iter().map(Path::new).filter(|it| it.is_absolute());
        let mut real = paths.chain(self.program.as_deref()).filter_map(|it| it.canonicalize().ok());
        self.words.iter().any(|word| word.contains(&inner))
            || real.any(|it| it != folder && it.starts_with(folder))
    }
}

/// Whether a path from a step's directory is one of the settings, or a program on `PATH`.
pub(crate) fn is_setting(directory: &Path, path: &Path) -> bool {
    let inner = path.strip_prefix(".").unwrap_or(path).to_string_lossy().to_lowercase();
    let is_on_path = |folder: PathBuf| {
        let folder = folder.canonicalize().ok().filter(|it| it != directory);
        folder.is_some_and(|it| it.starts_with(directory) && directory.join(path).starts_with(it))
    };
    SETTINGS.iter().chain(SETTINGS_FOLDERS).any(|it| Path::new(&inner).starts_with(it))
        || search_path(None).into_iter().any(is_on_path)
}

fn search_path(given: Option<&String>) -> Vec<PathBuf> {
    let path = given.map(Into::into).or_else(|| env::var_os("PATH")).unwrap_or_default();
    env::split_paths(&path).filter(|it| it.is_absolute()).collect()
}

pub(super) fn expand(path: &Path) -> PathBuf {
    match path.strip_prefix("~").ok().zip(env::home_dir()) {
        Some((inner, home)) => home.join(inner),
        None => std::path::absolute(path).unwrap_or_else(|_| path.into()),
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute())
}

fn temporary_folders() -> [PathBuf; 3] {
    ["/tmp".into(), "/dev/shm".into(), env::temp_dir()]
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
}

pub(super) struct Layout<'a> {
    pub mounts: Mounts,
    pub directory: PathBuf,
    pub has_network: bool,
    /// See [`Confinement`](super::Confinement).
    pub absent: Vec<PathBuf>,
    access: &'a Access,
    temp: &'a Path,
    /// How many files and folders have been made in that.
    made: usize,
}

impl<'a> Layout<'a> {
    /// Later rules override earlier ones.
    pub fn new(
        sandbox: &Sandbox,
        access: &'a Access,
        temp: &'a Path,
        store: Option<&Path>,
    ) -> Result<Self> {
        let given = std::path::absolute(&access.directory)?;
        let directory =
            given.canonicalize().map_err(|error| Error::from(error).context(given.display()))?;
        let worktrees = repository::at(&directory);
        let is_isolated = !worktrees.is_empty();
        let has_network = matches!(access.role, Role::Agent | Role::Nesting)
            || sandbox
                .network
                .unwrap_or(access.writes || (is_isolated && access.role != Role::Reader));
        let (mounts, absent) = Default::default();
        let mut it = Self { mounts, directory, has_network, absent, access, temp, made: 0 };
        let (here, keeps) = (env::current_dir().unwrap_or_default(), &access.keeps);
        let home = keeps.home.clone().or_else(env::home_dir).and_then(|it| it.canonicalize().ok());
        let home = home.filter(|it| it.parent().is_some());
        if access.writes && home.as_ref() == Some(&it.directory) {
            return Err(invalid(
                "a step that may write cannot be confined to the whole home directory: run it in a \
                 project's folder",
            ));
        }

        it.hide_shared_folders(home.as_deref())?;
        let top = it.directory.ancestors().find(|it| it.join(".git").exists());
        let top = top.unwrap_or(&it.directory).to_owned();
        it.show_project(&here);
        if !is_isolated {
            it.show_project(&top);
        }
        worktrees.iter().for_each(|(_, worktree)| it.show_project(&worktree.checkout));
        worktrees.iter().try_for_each(|(root, worktree)| it.enter_worktree(root, worktree))?;
        it.show_tools(home.as_deref())?;
        it.mounts.open(&given, access.writes);

        let mut projects = vec![here];
        projects.extend(worktrees.iter().map(|(_, worktree)| worktree.checkout.clone()));
        projects.extend((!is_isolated).then(|| top.clone()));
        projects.dedup();
        projects.retain(|project| it.mounts.has(project) && project.parent().is_some());
        it.hide_secret_files(&projects, home.as_deref(), &worktrees, &top);
        home.iter().flat_map(|home| LOGINS.iter().map(|it| home.join(it))).for_each(|login| {
            it.mounts.hide(&login);
        });
        it.filter(&top.join(".git/config"))?;

        keeps.readable.iter().for_each(|path| it.mounts.open(path, false));
        keeps.writable.iter().for_each(|path| it.mounts.open(path, true));
        keeps.protected.iter().for_each(|path| it.mounts.protect(path));
        keeps.private.iter().try_for_each(|path| it.make_private(path))?;
        sandbox.readable.iter().for_each(|path| it.mounts.open(&expand(path), false));
        sandbox.writable.iter().for_each(|path| it.mounts.open(&expand(path), true));

        projects.extend([top, it.directory.clone()]);
        projects.iter().try_for_each(|project| it.protect_settings(project))?;
        search_path(keeps.path.as_ref()).iter().for_each(|folder| it.mounts.protect(folder));
        if let Some(store) = store.and_then(|it| it.canonicalize().ok()) {
            let is_its =
                |file: &PathBuf| file.to_string_lossy().starts_with(&*store.to_string_lossy());
            let beside = store.parent().into_iter().flat_map(entries);
            beside.filter(is_its).for_each(|file| it.mounts.hide(&file));
        }
        Ok(it)
    }

    fn new_path(&mut self) -> PathBuf {
        self.made += 1;
        self.temp.join(self.made.to_string())
    }

    fn make_private(&mut self, path: &Path) -> Result<()> {
        let own = self.new_path();
        if path.is_file() {
            fs::copy(path, &own)?;
        } else if path.is_dir() {
            fs::create_dir(&own)?;
        } else {
            return Ok(());
        }
        // In a private folder a copy needs no mount, and can then be replaced as a whole.
        match path.parent().and_then(|it| self.mounts.private(it)).zip(path.file_name()) {
            Some((folder, name)) if path.is_file() => fs::rename(own, folder.join(name))?,
            _ => self.mounts.set(&path.canonicalize()?, Mount::Private(own)),
        }
        Ok(())
    }

    /// Shows a settings file without its logins.
    fn filter(&mut self, path: &Path) -> Result<()> {
        let Ok(text) = fs::read_to_string(path) else { return Ok(()) };
        let kept = secrets::without_logins(&text);
        let is_visible = path.canonicalize().ok().filter(|it| self.mounts.has(it));
        if is_visible.as_deref() == Some(path) && kept.trim() == text.trim() {
            return Ok(());
        }
        let copy = self.new_path();
        fs::write(&copy, kept)?;
        is_visible.iter().for_each(|real| self.mounts.set(real, Mount::Read(copy.clone())));
        if !path.is_symlink() || self.mounts.hider(path).is_some() {
            self.mounts.set(path, Mount::Read(copy));
        }
        Ok(())
    }

    /// Sockets are in the temporary folders and in `/run`, and logins among a home's hidden files.
    fn hide_shared_folders(&mut self, home: Option<&Path>) -> Result<()> {
        self.mounts.hide(Path::new("/run"));
        self.mounts.show(&Path::new("/etc/resolv.conf").canonicalize().unwrap_or_default());
        let sockets = ["SSH_AUTH_SOCK", "XDG_RUNTIME_DIR"].into_iter().filter_map(variable);
        temporary_folders().iter().try_for_each(|folder| self.make_private(folder))?;
        sockets.for_each(|socket| self.mounts.hide(&socket));
        for home in
            env::home_dir().and_then(|it| it.canonicalize().ok()).as_deref().into_iter().chain(home)
        {
            if home.parent().is_some() {
                self.make_private(home)?;
                let is_hidden =
                    |it: &Path| it.file_name().is_some_and(|it| it.as_encoded_bytes()[0] == b'.');
                entries(home).filter(|it| !is_hidden(it)).for_each(|it| self.mounts.show(&it));
            }
        }
        Ok(())
    }

    /// Those of the step's own projects, and of the others beside them and in the home directory.
    fn hide_secret_files(
        &mut self,
        projects: &[PathBuf],
        home: Option<&Path>,
        worktrees: &[(PathBuf, Worktree)],
        top: &Path,
    ) {
        let mut files = Vec::from_iter(projects.iter().flat_map(|it| secrets::files(it)));
        let own = worktrees.iter().map(|it| &*it.1.checkout);
        let own = own.chain(worktrees.is_empty().then_some(top));
        // The root and the temporary folders hold much else, and the latter are hidden.
        let is_shared =
            |it: &Path| it.parent().is_none() || temporary_folders().iter().any(|temp| temp == it);
        let around = own.map(|own| own.parent().filter(|it| !is_shared(it)).unwrap_or(own));
        let around =
            around.filter(|it| !is_shared(it) && home.is_none_or(|home| !it.starts_with(home)));
        for folder in around.chain(home) {
            files.extend_from_slice(&secrets::files_around(folder));
        }
        // What `copy` has put in a worktree is meant for its step.
        let is_given = |file: &Path| worktrees.iter().any(|(root, _)| file.starts_with(root));
        files.retain(|file| self.mounts.has(file) && !is_given(file));
        projects.iter().for_each(|project| secrets::drop_tracked(&mut files, project));
        files.iter().for_each(|file| self.mounts.hide(file));
    }

    /// Of a project in a temporary folder, that is all that was put there with it.
    fn show_project(&mut self, path: &Path) {
        let is_temporary = |it: &&Path| temporary_folders().iter().any(|folder| folder == it);
        let folder = self.mounts.hider(path).filter(is_temporary);
        let first =
            folder.and_then(|folder| path.ancestors().find(|it| it.parent() == Some(folder)));
        self.mounts.show(first.unwrap_or(path));
    }

    fn enter_worktree(&mut self, root: &Path, worktree: &Worktree) -> Result<()> {
        let Worktree { git_dir, common, checkout } = worktree;
        if !self.access.keeps.needs(checkout) && self.mounts.has(checkout) {
            // An editable install or a linked package leads to the checkout, and would have the
            // user's code tested in place of the step's. So that path shows the step's files.
            let side = Path::new("/run/workflow").join(root.file_name().unwrap_or_default());
            self.mounts.set(checkout, Mount::Empty);
            self.mounts.set(&side, Mount::Read(root.into()));
            // By this time of access, `setup` is known to have listed the folder or not.
            let accessed = fs::FileTimes::new().set_accessed(root.metadata()?.accessed()?);
            for name in entries(root).filter_map(|it| Some(it.file_name()?.to_owned())) {
                if name != ".git" {
                    self.mounts.set(&checkout.join(&name), Mount::Link(side.join(name)));
                }
            }
            fs::File::open(root)?.set_times(accessed)?;
        }
        self.mounts.show(common);
        self.filter(&common.join("config"))?;
        let own = repository::prepare(worktree)?;
        let mount = if self.access.writes { Mount::Write } else { Mount::Read };
        self.mounts.set(git_dir, mount(own));
        self.mounts.open(root, self.access.writes);
        self.mounts.protect(&root.join(".git"));
        Ok(())
    }

    fn show_tools(&mut self, home: Option<&Path>) -> Result<()> {
        let keeps = &self.access.keeps;
        let mut tools = search_path(keeps.path.as_ref());
        tools.extend(
            keeps.program.iter().flat_map(|it| [it.clone(), it.canonicalize().unwrap_or_default()]),
        );
        for tool in tools {
            // What it is installed with: `~/.pyenv` for `~/.pyenv/shims`, but not all of `~/.local`.
            let is_shared = |it: &Path| {
                [".local", ".local/share", ".config", ".cache"]
                    .iter()
                    .any(|name| it.ends_with(name))
            };
            let Some(folder) = self.mounts.hider(&tool) else { continue };
            let inner = tool.ancestors().take_while(|it| *it != folder && !is_shared(it));
            inner.last().inspect(|package| self.mounts.show(package));
        }
        for (name, value) in env::vars_os() {
            let name = name.to_string_lossy();
            if ["CERT", "CA_BUNDLE", "CAINFO", "RUSTUP_HOME"].iter().any(|it| name.contains(it)) {
                self.mounts.show(Path::new(&value));
            }
        }
        let Some(home) = home else { return Ok(()) };
        TOOLCHAINS.iter().for_each(|name| self.mounts.show(&home.join(name)));
        FILTERED.iter().try_for_each(|name| self.filter(&home.join(name)))?;

        let cargo = variable("CARGO_HOME").unwrap_or_else(|| home.join(".cargo"));
        if self.access.writes {
            // Steps share caches that the user's own builds never read.
            let own = variable("XDG_CACHE_HOME").unwrap_or_else(|| home.join(".cache"));
            let moved = ["XDG_CACHE_HOME", "npm_config_cache", "PIP_CACHE_DIR"].map(variable);
            let caches = CACHES.iter().map(|it| home.join(it)).chain(moved.into_iter().flatten());
            for cache in caches.chain([cargo.clone()]) {
                let name = cache.file_name().unwrap_or_default();
                let shared = own.join("workflow/sandbox").join(name);
                let can_mount = self.mounts.private(&cache).is_some()
                    || (cache.is_dir() && !cache.is_symlink());
                if can_mount && fs::create_dir_all(&shared).is_ok() {
                    self.mounts.set(&cache, Mount::Write(shared));
                }
            }
            self.mounts.open(&cargo.join("bin"), false);
        }
        for name in ["credentials", "credentials.toml"] {
            self.mounts.hide(&cargo.join(name));
        }
        ["config", "config.toml"].iter().try_for_each(|name| self.filter(&cargo.join(name)))
    }

    fn protect_settings(&mut self, project: &Path) -> Result<()> {
        self.mounts.hide(&project.join(".workflow"));
        let is_worktree = repository::around(project).is_some();
        if self.access.writes && (is_worktree || project == self.directory) {
            if project.join(".git").is_dir() {
                fs::create_dir_all(project.join(".git/hooks"))?;
            }
            let all = SETTINGS.iter().map(|name| project.join(name));
            self.absent.extend(all.filter(|it| it.symlink_metadata().is_err()));
        }
        for name in SETTINGS_FOLDERS.iter().chain(SETTINGS) {
            self.mounts.protect(&project.join(name));
        }
        Ok(())
    }
}
