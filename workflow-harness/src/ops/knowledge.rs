//! Where lasting text is kept, with its history.

use super::Result;
use super::error::{at, invalid, refuse_if};
use crate::files;
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::{fs, fs::File};
use workflow_agents::git::Git;

const MOST_BYTES: u64 = 16 << 20;

/// Markdown files with a history. Paths are relative, with `/`; text has `\n` for line breaks.
pub trait Knowledge: Send + Sync {
    /// A file as it is now, committed or not.
    fn read(&self, path: &str) -> Result<Option<String>>;
    /// A file as it was in a revision.
    fn read_at(&self, revision: &str, path: &str) -> Result<String>;
    /// The paths of the Markdown files in a folder and below it, in order. `""` is the top.
    fn list(&self, folder: &str) -> Result<Vec<String>>;
    /// Replaces a file, all or nothing.
    fn write(&self, path: &str, text: &str) -> Result<()>;
    /// Records these files and no others, and gives the revision.
    fn commit(&self, paths: &[&str], message: &str) -> Result<String>;
    /// The files that differ from the latest revision.
    fn uncommitted(&self) -> Result<Vec<String>>;
}

/// A folder that is a git repository of its own.
pub(super) struct GitFolder(pub PathBuf);

impl Knowledge for GitFolder {
    fn read(&self, path: &str) -> Result<Option<String>> {
        let (path, mut bytes) = (self.0.join(path), Vec::new());
        match File::open(&path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(at(&path)(error)),
            Ok(_) => decode(&bytes).map(Some).map_err(|error| error.context(path.display())),
        }
    }

    fn read_at(&self, revision: &str, path: &str) -> Result<String> {
        decode(&Git::at(&self.0).bytes(&["cat-file", "blob", &format!("{revision}:{path}")])?)
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        markdown(&self.0, folder, &|_| false)
    }

    fn write(&self, path: &str, text: &str) -> Result<()> {
        let path = self.0.join(path);
        let draft = path.with_extension("md.new");
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(&self.0))?;
            let mut file = File::create(&draft)?;
            file.write_all(text.as_bytes()).and_then(|()| file.sync_all())?;
            fs::rename(&draft, &path)
        };
        write().map_err(at(&path))
    }

    fn commit(&self, paths: &[&str], message: &str) -> Result<String> {
        let git = Git::at(&self.0);
        if !self.0.join(".git").exists() {
            git.bytes(&["init", "--quiet"])?;
        }
        let on = |words: &[&'static str]| [words, &["--"], paths].concat();
        git.bytes(&on(&["add", "--force"]))?;
        if !git.ask(&on(&["diff", "--cached", "--quiet"]))?.0 {
            git.bytes(&[&["commit", "--no-gpg-sign", "-m", message, "--"], paths].concat())?;
        }
        Ok(git.require_commit("HEAD")?)
    }

    fn uncommitted(&self) -> Result<Vec<String>> {
        Ok(files::uncommitted(&Git::at(&self.0))?.into_iter().map(|(_, path)| path).collect())
    }
}

fn decode(bytes: &[u8]) -> Result<String> {
    refuse_if!(bytes.len() as u64 > MOST_BYTES, invalid, "it is larger than 16 MiB");
    files::decode(bytes).map_err(invalid)
}

/// The Markdown files below `root/folder`, leaving out what is hidden, linked or skipped.
pub(super) fn markdown(
    root: &Path,
    folder: &str,
    skip: &dyn Fn(&str) -> bool,
) -> Result<Vec<String>> {
    let (mut found, mut folders) = (Vec::new(), vec![folder.to_owned()]);
    while let Some(folder) = folders.pop() {
        let directory = root.join(&folder);
        let entries = match directory.read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            entries => entries.map_err(at(&directory))?,
        };
        for entry in entries {
            let entry = entry?;
            let (name, kind) =
                (entry.file_name().to_string_lossy().into_owned(), entry.file_type()?);
            let path = if folder.is_empty() { name.clone() } else { format!("{folder}/{name}") };
            if name.starts_with('.') || skip(&path) {
                continue;
            }
            if kind.is_dir() {
                folders.push(path);
            } else if kind.is_file() && name.ends_with(".md") {
                found.push(path);
            }
        }
    }
    found.sort();
    Ok(found)
}
