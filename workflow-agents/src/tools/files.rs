//! The built-in `read`, `write` and `edit` tools.

use super::{RESULT_BYTES, StepDir};
use crate::tool;
use workflow_runtime::{Error, Result};

/// Reads a text file. A long one comes in parts.
#[tool(read_only, crate = crate)]
pub(super) async fn read(
    dir: &StepDir,
    /// The file, relative to the working directory.
    path: String,
    /// The line to start at, counted from 1.
    from_line: Option<usize>,
    /// The most lines to return.
    lines: Option<usize>,
) -> Result<String> {
    let text = dir.confined(path, |root, path| root.text(path)).await?;
    let skipped = from_line.unwrap_or(1).saturating_sub(1);
    let mut part = String::new();
    for (taken, line) in text.split_inclusive('\n').skip(skipped).enumerate() {
        // Half of the limit leaves room for the note, and a single longer line is shortened later.
        if taken > 0 && (Some(taken) == lines || part.len() + line.len() > RESULT_BYTES / 2) {
            return Ok(format!("{part}[the file goes on at line {}]", skipped + taken + 1));
        }
        part.push_str(line);
    }
    Ok(part)
}

/// Creates or replaces a text file, and any folders that lead to it.
#[tool(crate = crate)]
pub(super) async fn write(
    dir: &StepDir,
    /// The file, relative to the working directory.
    path: String,
    /// Its whole new content.
    content: String,
) -> Result<&'static str> {
    dir.confined(path, move |root, path| root.write(path, &content)).await?;
    Ok("written")
}

/// Replaces exact text in a file.
#[tool(crate = crate)]
pub(super) async fn edit(
    dir: &StepDir,
    /// The file, relative to the working directory.
    path: String,
    /// The text to replace. It must occur exactly once, unless `all` is true.
    old: String,
    /// The text to put in its place.
    new: String,
    /// Whether to replace every occurrence.
    all: Option<bool>,
) -> Result<&'static str> {
    dir.confined(path, move |root, path| {
        let text =
            String::from_utf8(root.read(path)?).map_err(|_| "only UTF-8 text can be edited")?;
        root.write(path, &replace(&text, &old, &new, all == Some(true))?)
    })
    .await?;
    Ok("edited")
}

fn replace(text: &str, old: &str, new: &str, all: bool) -> Result<String> {
    // Models write `\n` whatever the file has.
    let crlf = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
    let keeps_crlf = text.contains("\r\n") && text.contains(&crlf(old));
    let (old, new) = if keeps_crlf { (crlf(old), crlf(new)) } else { (old.into(), new.into()) };
    match text.matches(&old).count() {
        _ if old.is_empty() => Err(Error::msg("`old` is empty")),
        0 => Err(Error::msg("`old` does not occur in it")),
        count if count > 1 && !all => Err(Error::msg(format_args!(
            "`old` occurs {count} times; give more context or set `all`"
        ))),
        _ => Ok(text.replace(&old, &new)),
    }
}
