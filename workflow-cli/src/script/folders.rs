//! Where a script's agents, skills and project instructions are, as Claude Code lays them out.

use crate::file;
use serde_json::Value;
use std::path::{Component, Path, PathBuf};

/// The most that a skill or a `CLAUDE.md` may have.
const TEXT_MIB: u64 = 1;
const MOST_IMPORTS: usize = 50;

/// A folder that may have `agents/`, `skills/` and `commands/`.
#[derive(Clone, PartialEq)]
pub(super) struct Root {
    pub path: PathBuf,
    /// Set for a plugin; empty if it has no manifest.
    pub plugin: Option<String>,
}

/// The project's, the script's own project's, the person's, and then the plugins'.
pub(super) fn roots(scripts: &[PathBuf]) -> Vec<Root> {
    // A script in `.claude/workflows/` has its agents beside it, wherever it is run from.
    let own = scripts.iter().filter_map(|it| it.ancestors().find(|it| it.ends_with(".claude")));
    let home = std::env::home_dir().map(|home| home.join(".claude"));
    let plain =
        [PathBuf::from(".claude")].into_iter().chain(own.map(Into::into)).chain(home.clone());
    let mut roots = Vec::from_iter(plain.map(|path| Root { path, plugin: None }));
    roots.extend(scripts.iter().filter_map(|script| plugin_of(script)));
    roots.extend(home.iter().flat_map(|home| installed_plugins(home)));
    roots.retain(|root| root.path.is_dir());
    roots
}

fn json(path: &Path) -> Option<Value> {
    serde_json::from_str(&file::read(path, 16).ok()?).ok()
}

fn plugin_of(script: &Path) -> Option<Root> {
    let script = script.canonicalize().unwrap_or_else(|_| script.into());
    let named = script.ancestors().find_map(|folder| {
        let name = json(&folder.join(".claude-plugin/plugin.json"))?["name"].as_str()?.to_owned();
        Some(Root { path: folder.into(), plugin: Some(name) })
    });
    let unnamed = script.ancestors().nth(2).filter(|it| it.join("agents").is_dir());
    named.or(unnamed.map(|it| Root { path: it.into(), plugin: Some(String::new()) }))
}

fn installed_plugins(home: &Path) -> Vec<Root> {
    let listed = json(&home.join("plugins/installed_plugins.json")).unwrap_or_default();
    let root = |(id, installs): (&String, &Value)| {
        let path = installs.get(0).unwrap_or(installs)["installPath"].as_str()?;
        Some(Root { path: path.into(), plugin: id.split('@').next().map(Into::into) })
    };
    listed["plugins"].as_object().into_iter().flatten().filter_map(root).collect()
}

impl Root {
    /// The skills and slash commands in it, each with its file.
    pub fn skills(&self) -> Vec<(String, PathBuf)> {
        let entries = |name| self.path.join(name).read_dir().into_iter().flatten().flatten();
        let skills = entries("skills").map(|it| (it.file_name(), it.path().join("SKILL.md")));
        // `/group:name` is in a folder of its own.
        let groups =
            entries("commands").flat_map(|it| it.path().read_dir().into_iter().flatten().flatten());
        let commands = entries("commands")
            .chain(groups)
            .filter_map(|it| Some((it.path().file_stem()?.into(), it.path())));
        let named = skills
            .chain(commands)
            .filter_map(|(name, file)| Some((name.into_string().ok()?, file)));
        let mut all = Vec::from_iter(named.filter(|(_, file)| is_markdown(file)));
        all.sort();
        all
    }

    /// A plugin's texts name its other files by this variable.
    pub fn expand(&self, text: &str) -> String {
        match self.plugin {
            Some(_) => text.replace("${CLAUDE_PLUGIN_ROOT}", &self.path.to_string_lossy()),
            None => text.into(),
        }
    }
}

/// A link in a cloned repository could otherwise have any file sent to a model.
fn is_markdown(file: &Path) -> bool {
    file.canonicalize().is_ok_and(|it| it.is_file() && it.extension().is_some_and(|it| it == "md"))
}

/// The project's `CLAUDE.md` files, each with its text or why that cannot be read.
pub(super) fn project_instructions() -> Vec<Result<String, String>> {
    let (mut files, mut texts) =
        (Vec::from(["CLAUDE.md", ".claude/CLAUDE.md"].map(PathBuf::from)), Vec::new());
    files.retain(|file| is_markdown(file));
    while let Some(file) = files.get(texts.len()).cloned() {
        let text = text(&file);
        // `@AGENTS.md` brings in that file, if it is the project's own.
        let named =
            text.iter().flat_map(|it| it.split_whitespace()).filter_map(|it| it.strip_prefix('@'));
        for import in named.map(|name| file.with_file_name(name)) {
            let is_inside = import
                .components()
                .all(|it| matches!(it, Component::Normal(_) | Component::CurDir));
            if is_inside
                && is_markdown(&import)
                && !files.contains(&import)
                && files.len() < MOST_IMPORTS
            {
                files.push(import);
            }
        }
        texts.push(text);
    }
    texts
}

/// How the file was saved must not show in a request.
pub(super) fn text(file: &Path) -> Result<String, String> {
    let text = file::read(file, TEXT_MIB).map_err(|failure| failure.to_string())?;
    Ok(text.replace("\r\n", "\n").trim().into())
}
