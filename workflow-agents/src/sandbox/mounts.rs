//! A sandbox's file system, as a table that becomes bubblewrap's arguments.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    path::{Path, PathBuf},
};

/// What is at a path. Most name the real file or folder that is shown there.
#[derive(Clone, PartialEq)]
pub(super) enum Mount {
    Read(PathBuf),
    Write(PathBuf),
    /// A folder of the step's own, in place of the real one.
    Private(PathBuf),
    Link(PathBuf),
    /// A read-only folder that has only what is mounted in it.
    Empty,
    /// A file that cannot be opened.
    Closed,
}

/// The whole machine, read-only, but for these. An inner path wins over an outer one.
#[derive(Default)]
pub(super) struct Mounts(BTreeMap<PathBuf, Mount>);

impl Mounts {
    pub fn set(&mut self, path: &Path, mount: Mount) {
        self.0.insert(path.into(), mount);
    }

    /// The innermost mount that has `path`.
    fn around<'p>(&self, path: &'p Path) -> Option<(&'p Path, &Mount)> {
        path.ancestors().find_map(|it| Some((it, self.0.get(it)?)))
    }

    /// The folder that hides `path`, if one does.
    pub fn hider<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        let (folder, mount) = self.around(path)?;
        matches!(mount, Mount::Private(_) | Mount::Empty).then_some(folder)
    }

    /// Where `path` really is, if it is in a private folder.
    pub fn private(&self, path: &Path) -> Option<PathBuf> {
        let (folder, Mount::Private(own)) = self.around(path)? else { return None };
        Some(own.join(path.strip_prefix(folder).ok()?))
    }

    /// Whether the real file at `path` is what a program finds there.
    pub fn has(&self, path: &Path) -> bool {
        self.around(path).is_none_or(|(at, mount)| match mount {
            Mount::Read(real) | Mount::Write(real) => real == at,
            _ => false,
        })
    }

    /// Makes a path readable if a folder hides it, with the links that lead there.
    pub fn show(&mut self, path: &Path) {
        let Ok(real) = path.canonicalize() else { return };
        self.link(path);
        if self.hider(&real).is_some_and(|folder| folder != real) {
            self.set(&real, Mount::Read(real.clone()));
        }
    }

    /// Makes a path writable, or else readable, whatever has been said of it so far.
    pub fn open(&mut self, path: &Path, writable: bool) {
        let Ok(real) = path.canonicalize() else { return };
        self.link(path);
        if writable {
            // What was only shown through a folder that hid it needs no mount any more.
            let is_shown = |(inner, mount): &(&PathBuf, &Mount)| {
                let outer = inner.parent().and_then(|it| self.around(it));
                let is_hidden =
                    outer.is_some_and(|(at, it)| at == real && matches!(it, Mount::Private(_)));
                is_hidden && **mount == Mount::Read(inner.into())
            };
            let shown = Vec::from_iter(self.0.iter().filter(is_shown).map(|it| it.0.clone()));
            shown.iter().for_each(|inner| _ = self.0.remove(inner));
            self.set(&real, Mount::Write(real.clone()));
        } else if !self.has(&real) {
            self.set(&real, Mount::Read(real.clone()));
        }
    }

    fn link(&mut self, path: &Path) {
        let is_hidden_link = |it: &&Path| it.is_symlink() && self.hider(it).is_some();
        let outermost = path.ancestors().filter(is_hidden_link).last();
        if let Some((link, Ok(target))) = outermost.map(|it| (it, it.canonicalize())) {
            self.set(link, Mount::Link(target));
        }
    }

    /// Makes a path read-only if it is inside a writable folder.
    pub fn protect(&mut self, path: &Path) {
        let Ok(real) = path.canonicalize() else { return };
        let Some((folder, Mount::Write(source))) = self.around(&real) else { return };
        if folder == source && folder != real {
            self.set(&real, Mount::Read(real.clone()));
        }
    }

    /// Takes a file or a folder out of reach, if it is within reach.
    pub fn hide(&mut self, path: &Path) {
        if let Some(real) = path.canonicalize().ok().filter(|it| self.has(it)) {
            self.set(&real, if real.is_dir() { Mount::Empty } else { Mount::Closed });
        }
    }

    /// The folders between a writable one and a mount inside it. A program that renamed one could
    /// put a copy in place of a protected file, or have its next command find a hidden one in view.
    fn folders_to_pin(&self) -> BTreeSet<&Path> {
        let mut folders = BTreeSet::new();
        for parent in self.0.keys().filter_map(|it| it.parent()) {
            if let Some((outer, Mount::Write(source))) = self.around(parent)
                && outer == source
            {
                folders.extend(parent.ancestors().take_while(|it| *it != outer));
            }
        }
        folders
    }

    /// They are for one command, as a file may be deleted between two commands of a step.
    pub fn arguments(&self) -> Vec<OsString> {
        let mut words = Vec::from_iter(["--ro-bind", "/", "/"].map(OsString::from));
        // Linux refuses to rename a mount point, even one that later mounts cover. Left uncovered,
        // these would also keep files from being moved in and out of them.
        for folder in self.folders_to_pin().into_iter().rev() {
            words.extend(["--ro-bind-try".into(), folder.into(), folder.into()]);
        }
        words.extend(["--dev", "/dev", "--proc", "/proc"].map(OsString::from));
        // Bubblewrap would create a missing file in order to hide it, or fail to.
        let is_needed = |(path, mount): &(&PathBuf, &Mount)| {
            !matches!(mount, Mount::Empty | Mount::Closed) || path.exists()
        };
        let mounts = Vec::from_iter(self.0.iter().filter(is_needed));
        for &(path, mount) in &mounts {
            let (option, source) = match mount {
                Mount::Read(source) => ("--ro-bind-try", Some(&**source)),
                Mount::Write(source) | Mount::Private(source) => ("--bind-try", Some(&**source)),
                Mount::Link(target) => ("--symlink", Some(&**target)),
                Mount::Empty => ("--tmpfs", None),
                Mount::Closed => ("--ro-bind", Some(Path::new("/dev/null"))),
            };
            words.push(option.into());
            words.extend(source.into_iter().chain([&**path]).map(Into::into));
        }
        // Only now do they have the places that others are mounted at.
        for (path, _) in mounts.into_iter().filter(|it| *it.1 == Mount::Empty) {
            words.extend(["--remount-ro".into(), path.into()]);
        }
        words
    }
}
