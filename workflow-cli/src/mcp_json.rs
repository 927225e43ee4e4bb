//! The servers in a project's `.mcp.json` that `workflow.toml` trusts.

use crate::exit::{Failure, Outcome};
use serde::Deserialize;
use std::{collections::BTreeMap, path::Path};
use workflow_agents::McpServer;

const FILE: &str = ".mcp.json";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    mcp_servers: BTreeMap<String, serde_json::Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Server {
    command: Option<String>,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    url: Option<String>,
    headers: BTreeMap<String, String>,
}

pub(crate) fn servers(trusted: &[String]) -> Outcome<BTreeMap<String, McpServer>> {
    if trusted.is_empty() {
        return Ok(BTreeMap::new());
    }
    let text = crate::file::read(Path::new(FILE), 4)?;
    let listed: Listed = serde_json::from_str(&text)
        .map_err(|error| Failure::usage(format_args!("{FILE}: {error}")))?;
    let read = |name: &String| {
        let entry =
            listed.mcp_servers.get(name).ok_or_else(|| "there is no such server".to_owned());
        let server = entry.and_then(|it| Server::deserialize(it).map_err(|it| it.to_string()));
        let refuse = |why| Failure::usage(format_args!("{FILE}, server {name:?}: {why}"));
        Ok((name.clone(), server.and_then(Server::settings).map_err(refuse)?))
    };
    trusted.iter().map(read).collect()
}

impl Server {
    fn settings(self) -> Result<McpServer, String> {
        let mut server = McpServer::default();
        server.command = self.command.as_deref().map(expand);
        server.url = self.url.as_deref().map(expand);
        server.args = self.args.iter().map(|it| expand(it)).collect();
        server.env = self.env.into_iter().map(|(name, value)| (name, expand(&value))).collect();
        for (name, value) in self.headers {
            let variable = value.strip_prefix("Bearer ${").and_then(|it| it.strip_suffix('}'));
            let variable = variable.filter(|_| name.eq_ignore_ascii_case("authorization"));
            let refusal =
                "the only header that it can have is \"Authorization\": \"Bearer ${NAME}\"";
            server.key_env = Some(variable.ok_or(refusal)?.into());
        }
        Ok(server)
    }
}

/// Puts in `${NAME}` and `${NAME:-DEFAULT}`. Like Claude Code, it leaves one that is not set as it is.
fn expand(text: &str) -> String {
    let mut parts = text.split("${");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |done, part| {
        let expanded = part.split_once('}').and_then(|(variable, rest)| {
            let (name, default) =
                variable.split_once(":-").map_or((variable, None), |it| (it.0, Some(it.1)));
            Some(std::env::var(name).ok().or(default.map(Into::into))? + rest)
        });
        done + &expanded.unwrap_or_else(|| format!("${{{part}"))
    })
}
