//! The scripts of one engine: the one that was started, and those that `workflow()` finds.

use crate::Script;
use crate::source::Source;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use workflow_runtime::Result;

pub(crate) struct Library {
    pub sources: Vec<Arc<Source>>,
    /// By the asking script and what it asked for. A run sees one version of each file.
    found: HashMap<(usize, Wanted), Result<usize, String>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Wanted {
    Name(String),
    Path(String),
}

impl Library {
    pub fn new(main: Arc<Source>) -> Self {
        Self { sources: vec![main], found: HashMap::new() }
    }

    /// The index of the script that the one at `from` means, or what to say if no workflow of the
    /// host's has the name either.
    pub fn find(&mut self, from: usize, wanted: Wanted) -> Result<Result<usize, String>> {
        let key = (from, wanted);
        if let Some(found) = self.found.get(&key) {
            return Ok(found.clone());
        }
        let beside = self.sources.get(from).and_then(|from| from.path.as_deref()?.parent());
        let file = match &key.1 {
            Wanted::Name(name) => by_name(beside, name).map_err(|it| it + ", or in this program"),
            Wanted::Path(path) => {
                let beside = beside.map(|folder| folder.join(path));
                Ok(beside
                    .filter(|it| it.exists() && !Path::new(path).exists())
                    .unwrap_or(path.into()))
            }
        };
        let found = match file {
            Ok(file) => Ok(self.add(&file)?),
            Err(missing) => Err(missing),
        };
        self.found.insert(key, found.clone());
        Ok(found)
    }

    fn add(&mut self, file: &Path) -> Result<usize> {
        let path = std::path::absolute(file).ok();
        if let Some(known) = self.sources.iter().position(|it| path.is_some() && it.path == path) {
            return Ok(known);
        }
        self.sources.push(Script::check(Source::read(file)?)?.source);
        Ok(self.sources.len() - 1)
    }
}

/// `NAME.js`, or else a script whose `meta` has the name, in the first folder that holds either.
pub(crate) fn by_name(beside: Option<&Path>, name: &str) -> Result<PathBuf, String> {
    let shared = Path::new(".claude").join("workflows");
    let home = std::env::home_dir().map(|home| home.join(&shared));
    let folders: Vec<_> =
        [beside.map(Path::to_owned), Some(shared), home].into_iter().flatten().collect();
    let is_called = |file: &&PathBuf| {
        let source = Source::read(file).ok().filter(|source| source.text.contains(name));
        source.and_then(|it| Script::check(it).ok()).is_some_and(|it| it.meta().name == name)
    };
    for folder in &folders {
        let files = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let mut files: Vec<_> =
            files.filter(|it| it.extension().is_some_and(|it| it == "js")).collect();
        files.sort();
        let named = files.iter().find(|file| file.file_stem().is_some_and(|stem| stem == name));
        if let Some(file) = named.or_else(|| files.iter().find(is_called)) {
            return Ok(file.clone());
        }
    }
    let folders: Vec<_> = folders.iter().map(|folder| folder.display().to_string()).collect();
    Err(format!("there is no workflow {name:?} in {}", folders.join(", ")))
}
