//! `workflow.toml`: the executor's settings, `[sandbox]`, and defaults for new runs under `[run]`.

use crate::commands::Limits;
use crate::exit::{Failure, Outcome};
use crate::file;
use serde::Deserialize;
use std::path::Path;
use toml::de::{DeTable, Deserializer, Error, ValueDeserializer};

const FILE: &str = "workflow.toml";

#[derive(Clone, Default)]
pub(crate) struct Config {
    pub limits: Limits,
    #[cfg(feature = "models")]
    pub models: workflow_agents::Config,
    #[cfg(feature = "models")]
    pub sandbox: workflow_agents::Sandbox,
    /// The servers of `.mcp.json` that may be started.
    #[cfg(feature = "models")]
    pub trusted: Vec<String>,
}

impl Config {
    /// Reads the file in the current directory, if there is one.
    pub fn load() -> Outcome<Self> {
        if Path::new(FILE).symlink_metadata().is_err() {
            return Ok(Self::default());
        }
        let text = file::read(Path::new(FILE), 4)?;
        let config = Self::parse(&text).map_err(|error| {
            // The line itself is not quoted, as it may hold a key that was put there by mistake.
            let before = error.span().and_then(|span| text.as_bytes().get(..span.start));
            let line = before.unwrap_or_default().split(|byte| *byte == b'\n').count();
            let is_pasted = text.lines().nth(line - 1).is_some_and(|it| it.contains('\u{a0}'));
            let also = if is_pasted { "it has a no-break space; " } else { "" };
            // Nor is a string that stands where a table or a list belongs.
            let message = match error.message().rsplit_once(", expected ") {
                Some((found, expected)) if found.starts_with("invalid type: string") => {
                    format!("invalid type: string, expected {expected}")
                }
                _ => error.message().into(),
            };
            Failure::usage(format_args!("{FILE}, line {line}: {also}{message}"))
        });
        #[cfg(feature = "models")]
        let config = config.and_then(Self::with_trusted_servers);
        config
    }

    #[cfg(feature = "models")]
    fn with_trusted_servers(mut self) -> Outcome<Self> {
        let own = std::mem::replace(&mut self.models.mcp, crate::mcp_json::servers(&self.trusted)?);
        self.models.mcp.extend(own);
        Ok(self)
    }

    /// Splits the document by hand, because `serde(flatten)` would lose the errors' positions.
    fn parse(text: &str) -> Result<Self, Error> {
        let mut document = DeTable::parse(text)?;
        let limits = document.get_mut().remove("run").map(ValueDeserializer::from);
        let _sandbox = document.get_mut().remove("sandbox").map(ValueDeserializer::from);
        let _trusted = document.get_mut().remove("trust_mcp_json").map(ValueDeserializer::from);
        let _rest = Deserializer::from(document);
        Ok(Self {
            limits: limits.map(Limits::deserialize).transpose()?.unwrap_or_default(),
            #[cfg(feature = "models")]
            models: Deserialize::deserialize(_rest)?,
            #[cfg(feature = "models")]
            sandbox: _sandbox.map(Deserialize::deserialize).transpose()?.unwrap_or_default(),
            #[cfg(feature = "models")]
            trusted: _trusted.map(Deserialize::deserialize).transpose()?.unwrap_or_default(),
        })
    }

    /// The model of a new run that is given none.
    pub fn model(&self) -> Option<String> {
        #[cfg(feature = "models")]
        return self.models.model.clone();
        #[cfg(not(feature = "models"))]
        None
    }
}
