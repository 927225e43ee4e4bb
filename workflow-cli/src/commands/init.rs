//! `init`.

use crate::exit::{Failure, Outcome};
use crate::{hint::Hints, output};
use std::io::{ErrorKind, Write};
use std::{fs, path::Path};

const FOLDER: &str = ".claude/workflows";

const EXAMPLE: &str = r#"export const meta = { name: "overview", description: "Says what a project is" };

const { output } = await sh("ls");
const notes = await parallel(
  output
    .split("\n")
    .filter(Boolean)
    .slice(0, 5)
    .map((name) => () => agent(`Look at ${name}, and say in one line what it is for.`)),
);
return await agent(`Say what this project is:\n\n${notes.filter(Boolean).join("\n")}`);
"#;

const TSCONFIG: &str = include_str!("init/tsconfig.json");

/// Leaves every file that is there as it is, but for the declarations, which are this program's.
pub(super) fn execute(hints: &Hints) -> Outcome {
    let mut text = String::new();
    for (name, content, is_ours) in [
        ("overview.js", EXAMPLE, false),
        ("tsconfig.json", TSCONFIG, false),
        ("workflow.d.ts", workflow_js::DECLARATIONS, true),
    ] {
        let path = Path::new(FOLDER).join(name);
        let write = || {
            fs::create_dir_all(FOLDER)?;
            // To write over a link would change whatever it leads to.
            if is_ours && path.symlink_metadata().is_ok() {
                fs::remove_file(&path)?;
            }
            fs::File::create_new(&path)?.write_all(content.as_bytes())
        };
        let done = match write() {
            Ok(()) => "Wrote",
            Err(error) if error.kind() == ErrorKind::AlreadyExists && path.exists() => "Kept",
            Err(error) => return Err(Failure::failed(format_args!("{}: {error}", path.display()))),
        };
        text += &format!("{done} {}\n", path.display());
    }
    let run = hints.command("run", &["overview"], "--model claude-code");
    text += &format!("\nTo run the example: {run}\n");
    if cfg!(feature = "mcp") {
        let server = hints.command("mcp", &[], "--max-usd 20 --model");
        text += &format!(
            "To let Claude Code run workflows: claude mcp add workflow -- {server} claude-code\n\
             To let Codex: codex mcp add workflow -- {server} codex/gpt-6.1-terra\n"
        );
    }
    output::print(&text)
}
