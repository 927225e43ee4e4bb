//! What each kind of coding agent keeps in the sandbox: its login, its network and its sessions.

use super::{Kind, call::Call};
use crate::sandbox::{self, Access, Keeps, Role, Sandbox};
use std::{fs, path::Path};
use workflow_runtime::Result;

/// What in the folder of a CLI decides what the user's own sessions run or are told. One that is
/// missing is made empty, with this text or as a folder, since only what exists can be read-only.
type Settings = &'static [(&'static str, Option<&'static str>)];

const CLAUDE_SETTINGS: Settings = &[
    ("settings.json", Some("{}\n")),
    ("CLAUDE.md", Some("")),
    ("agents", None),
    ("commands", None),
    ("hooks", None),
    ("local", None),
    ("plugins", None),
    ("rules", None),
    ("skills", None),
];
const CODEX_SETTINGS: Settings = &[
    ("config.toml", Some("")),
    ("hooks.json", Some("{}\n")),
    ("AGENTS.md", Some("")),
    ("prompts", None),
    ("rules", None),
];

impl Call<'_> {
    /// `None` where Codex's own sandbox stands in for ours.
    pub fn role(&self) -> Option<Role> {
        let sandbox = Sandbox::of(self.ctx);
        match self.coder.kind {
            Kind::Command => Some(Role::Command),
            Kind::Claude => Some(Role::Agent),
            Kind::Codex if !sandbox.is_on() => None,
            Kind::Codex if self.may_write() && sandbox.allows_network() => {
                sandbox::is_available().then_some(Role::Agent)
            }
            // Only its own can keep its tools off the network while it calls its model.
            Kind::Codex => sandbox::CAN_NEST.then_some(Role::Nesting),
        }
    }

    pub fn access(&self, role: Role, found: &Path, directory: &Path) -> Result<Access> {
        let program = self.coder.program;
        // What follows a command's name in the model's may be a command line.
        let model = self.request.agent.model.as_deref().and_then(shlex::split).unwrap_or_default();
        let mut keeps = Keeps {
            words: program.args.iter().chain(program.env.values()).cloned().chain(model).collect(),
            home: program.variable("HOME").map(Into::into),
            path: program.variable("PATH"),
            program: Some(found.into()),
            readable: vec![self.scratch.path().into()],
            ..Keeps::default()
        };
        if Sandbox::of(self.ctx).is_on() {
            match self.coder.kind {
                Kind::Claude => self.keep_for_claude(&mut keeps)?,
                Kind::Codex => self.keep_for_codex(&mut keeps)?,
                Kind::Command => {}
            }
        }
        Ok(Access { directory: directory.into(), writes: self.may_write(), role, keeps })
    }

    fn keep_for_claude(&self, keeps: &mut Keeps) -> Result<()> {
        let program = self.coder.program;
        let home = keeps.home.clone().or_else(std::env::home_dir).unwrap_or_default();
        keeps.variables.extend(["ANTHROPIC_", "CLAUDE_"].map(Into::into));
        for (cloud, variables, logins) in [
            ("CLAUDE_CODE_USE_BEDROCK", "AWS_", ".aws"),
            ("CLAUDE_CODE_USE_VERTEX", "GOOGLE_", ".config/gcloud"),
            ("CLAUDE_CODE_USE_FOUNDRY", "AZURE_", ".azure"),
        ] {
            if program.variable(cloud).is_some() {
                keeps.variables.push(variables.into());
                keeps.readable.push(home.join(logins));
            }
        }
        let Some(folder) = program.home("CLAUDE_CONFIG_DIR", ".claude") else { return Ok(()) };
        keep_folder(keeps, &folder, CLAUDE_SETTINGS)?;
        // The first two name MCP servers, and the user's own sessions run what is in the others.
        keeps.private.extend([home.join(".claude.json"), folder.join(".claude.json")]);
        keeps.private.extend(["shell-snapshots", "session-env"].map(|name| folder.join(name)));
        Ok(())
    }

    fn keep_for_codex(&self, keeps: &mut Keeps) -> Result<()> {
        let program = self.coder.program;
        keeps.variables.extend(["OPENAI_", "CODEX_"].map(Into::into));
        let Some(folder) = program.home("CODEX_HOME", ".codex") else { return Ok(()) };
        // Its settings name the variables that hold the keys of its providers and MCP servers.
        let named = fs::read_to_string(folder.join("config.toml")).unwrap_or_default();
        let named = named + &program.args.concat();
        let secrets = sandbox::secrets::variables().filter_map(|it| it.into_string().ok());
        keeps.variables.extend(secrets.filter(|name| named.contains(name)));
        keeps.private.push(folder.join("shell_snapshots"));
        keep_folder(keeps, &folder, CODEX_SETTINGS)
    }
}

/// The folder itself is writable, as a CLI that renews its login replaces a file in it.
fn keep_folder(keeps: &mut Keeps, folder: &Path, settings: Settings) -> Result<()> {
    fs::create_dir_all(folder)?;
    keeps.writable.push(folder.into());
    for (name, empty) in settings {
        let path = folder.join(name);
        match empty {
            _ if path.symlink_metadata().is_ok() => {}
            Some(text) => fs::write(&path, text)?,
            None => fs::create_dir_all(&path)?,
        }
        keeps.protected.push(path);
    }
    Ok(())
}
