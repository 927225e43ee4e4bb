//! The built-in `list` and `search` tools.

use super::{
    StepDir,
    dir::{Root, is_private},
};
use crate::tool;
use ignore::{WalkBuilder, overrides::OverrideBuilder};
use std::path::{Path, PathBuf};
use workflow_runtime::Result;

const MOST_RESULTS: usize = 500;
/// A minified file is one line.
const LINE_BYTES: usize = 300;

/// Lists the files in a folder and below it, except those that git ignores.
#[tool(read_only, crate = crate)]
pub(super) async fn list(
    dir: &StepDir,
    /// The folder; the working directory if not given.
    path: Option<String>,
    /// Only files that match this glob, such as `*.rs` or `src/**/*.ts`.
    glob: Option<String>,
) -> Result<String> {
    dir.confined(path.unwrap_or(".".into()), move |root, path| {
        Ok(report(walk(root, path, glob)?.map(|file| file.display().to_string())))
    })
    .await
}

/// Finds the lines that match a regular expression, in files that git does not ignore.
#[tool(read_only, crate = crate)]
pub(super) async fn search(
    dir: &StepDir,
    /// The regular expression. Start it with `(?i)` to ignore case.
    pattern: String,
    /// A file or folder; the working directory if not given.
    path: Option<String>,
    /// Only files that match this glob, such as `*.rs`.
    glob: Option<String>,
) -> Result<String> {
    let pattern = regex::Regex::new(&pattern)?;
    dir.confined(path.unwrap_or(".".into()), move |root, path| {
        let files = walk(root, path, glob)?
            .filter(|it| !root.is_open_database(it) && !root.has_secrets(it));
        Ok(report(files.flat_map(|file| {
            // Binary and oversized files have no lines to match.
            let text = root.text(&file).unwrap_or_default();
            let found = text.lines().zip(1..).filter(|(line, _)| pattern.is_match(line));
            let found = found.take(MOST_RESULTS + 1).map(|(line, number)| {
                format!(
                    "{}:{number}:{}",
                    file.display(),
                    &line[..line.floor_char_boundary(LINE_BYTES)]
                )
            });
            found.collect::<Vec<_>>()
        })))
    })
    .await
}

/// The files at or below `path`, relative to the root. Links are not followed.
fn walk<'a>(
    root: &'a Root,
    path: &Path,
    glob: Option<String>,
) -> Result<impl Iterator<Item = PathBuf> + use<'a>> {
    root.dir.metadata(path)?;
    let start: PathBuf = root.path.join(path).components().collect();
    let mut wanted = OverrideBuilder::new(&start);
    if let Some(glob) = glob {
        wanted.add(&glob)?;
    }
    let wanted = wanted.build()?;
    // The walk starts at the root, so that its ignore files apply and those above it do not.
    let walk = WalkBuilder::new(&root.path)
        .hidden(false)
        .parents(false)
        .require_git(false)
        .git_global(false)
        .sort_by_file_name(Ord::cmp)
        .filter_entry(move |entry| {
            let on_the_way = entry.path().starts_with(&start) || start.starts_with(entry.path());
            on_the_way && !is_private(entry.file_name())
        })
        .build();
    let files = walk.flatten().filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file()));
    let files = files.filter(move |file| !wanted.matched(file.path(), false).is_ignore());
    Ok(files.filter_map(|file| Some(file.path().strip_prefix(&root.path).ok()?.to_owned())))
}

fn report(results: impl Iterator<Item = String>) -> String {
    let mut lines: Vec<_> = results.take(MOST_RESULTS + 1).collect();
    if let Some(extra) = lines.get_mut(MOST_RESULTS) {
        *extra = "[there are more; narrow the request]".into();
    }
    if lines.is_empty() { "nothing found".into() } else { lines.join("\n") }
}
