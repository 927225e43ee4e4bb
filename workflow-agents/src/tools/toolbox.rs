//! Resolves an agent's tool names.

use super::{Body, DEFINITIONS, Origin, Tool, WEB_SEARCH, fetch, files, rules, search, shell};
use crate::{McpServer, error::invalid, keys::Keys};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use workflow_runtime::{Permissions, Request, Result, ext};

#[cfg(feature = "mcp")]
use super::mcp::Server;

/// The longest name that every provider takes.
pub(super) const NAME_BYTES: usize = 64;

static BUILT_IN: LazyLock<[Arc<Tool>; 8]> = LazyLock::new(|| {
    [
        files::read::tool(),
        search::list::tool(),
        search::search::tool(),
        files::write::tool(),
        files::edit::tool(),
        shell::shell::tool(),
        shell::read_only_shell::tool(),
        fetch::web_fetch::tool(),
    ]
    .map(|tool| Tool { origin: Origin::BuiltIn, ..tool }.into())
});

/// The tools that an executor offers.
#[derive(Default)]
pub(crate) struct Toolbox {
    own: BTreeMap<String, Arc<Tool>>,
    servers: BTreeMap<String, Server>,
}

impl Toolbox {
    pub fn add(&mut self, tool: Tool) {
        self.own.insert(tool.name.clone(), tool.into());
    }

    pub fn add_server(&mut self, name: String, settings: McpServer) {
        self.servers.insert(name.clone(), Server::new(name, settings));
    }

    /// Puts the definitions of the agent's tools, and the permissions they imply, in the request.
    pub async fn prepare(&self, request: &mut Request, keys: &Keys) -> Result<()> {
        let tools = self.select(request, keys).await?;
        let searches = request.agent.tools.iter().any(|name| self.is_web_search(name));
        if searches {
            request.extra.insert(WEB_SEARCH.into(), true.into());
            request.agent.permissions = request.agent.permissions.max(Permissions::Read);
        }
        // A question, or a nested step, needs the run itself.
        if tools.iter().any(|it| it.approve.is_some() || matches!(it.body, Body::Workflow(_))) {
            ext::keep_with_run(request);
        }
        let implied =
            |tool: &Arc<Tool>| if tool.read_only { Permissions::Read } else { Permissions::Write };
        let Some(needed) = tools.iter().map(implied).max() else {
            // With no tool it can read nothing, whatever it may.
            if request.agent.permissions == Permissions::Read && !searches {
                request.agent.permissions = Permissions::None;
            }
            return Ok(());
        };
        request.agent.permissions = request.agent.permissions.max(needed);
        let definitions = tools.iter().map(|tool| {
            let schema = checked_schema(tool)?;
            Ok(json!({ "name": tool.name, "description": tool.description, "parameters": schema }))
        });
        request.extra.insert(DEFINITIONS.into(), definitions.collect::<Result<_>>()?);
        Ok(())
    }

    /// The tools that a prepared request defines. A server may have gained or lost some since.
    pub async fn defined(&self, request: &Request, keys: &Keys) -> Result<Vec<Arc<Tool>>> {
        let Some(Value::Array(definitions)) = request.extra.get(DEFINITIONS) else {
            return Ok(Vec::new());
        };
        let mut tools = held_to_rules(&request.agent.tools);
        for name in request.agent.tools.iter().filter(|name| self.is_plain(name)) {
            match self.find(name)? {
                Found::Tool(tool) => tools.push(tool.clone()),
                Found::Server(server, only) => {
                    tools.extend(Box::pin(server.live(only, keys)).await?)
                }
            }
        }
        tools.retain(|tool| definitions.iter().any(|it| it["name"] == *tool.name));
        Ok(tools)
    }

    /// The agent's tools, each once and in the order of their own names.
    async fn select(&self, request: &mut Request, keys: &Keys) -> Result<Vec<Arc<Tool>>> {
        let held = held_to_rules(&request.agent.tools).into_iter();
        let mut chosen = BTreeMap::from_iter(held.map(|it| (it.name.clone(), (String::new(), it))));
        for name in request.agent.tools.clone().iter().filter(|name| self.is_plain(name)) {
            let tools = match self.find(name)? {
                Found::Tool(tool) => vec![(name.clone(), tool.clone())],
                Found::Server(server, only) => {
                    Box::pin(server.remembered(only, request, keys)).await?
                }
            };
            for (path, tool) in tools {
                let wire_name = tool.wire_name().into_owned();
                if let Some((other, tool)) = chosen.insert(wire_name, (path.clone(), tool))
                    && other != path
                {
                    let name = &tool.name;
                    return Err(invalid(format!("two of the agent's tools are named `{name}`")));
                }
            }
        }
        Ok(chosen.into_values().map(|(_, tool)| tool).collect())
    }

    pub async fn close(&self) -> Result<()> {
        let closed = futures_util::future::join_all(self.servers.values().map(Server::close));
        closed.await.into_iter().collect()
    }

    fn is_plain(&self, name: &str) -> bool {
        !self.is_web_search(name) && rules::split(name).is_none()
    }

    /// The provider runs that tool, unless the program has one of the same name.
    fn is_web_search(&self, name: &str) -> bool {
        name == WEB_SEARCH && !self.own.contains_key(name) && !self.servers.contains_key(name)
    }

    fn find<'a>(&'a self, name: &'a str) -> Result<Found<'a>> {
        if let Some(tool) = self.own.get(name) {
            return Ok(Found::Tool(tool));
        }
        let (server, only) = name.split_once('/').map_or((name, None), |(a, b)| (a, Some(b)));
        if let Some(server) = self.servers.get(server) {
            return Ok(Found::Server(server, only));
        }
        if let Some(tool) = BUILT_IN.iter().find(|tool| tool.name == name) {
            return Ok(Found::Tool(tool));
        }
        let built_in = BUILT_IN.iter().map(|tool| tool.name.as_str()).chain([WEB_SEARCH]);
        let added = self.own.keys().chain(self.servers.keys()).map(String::as_str);
        let known: Vec<_> = built_in.chain(added).collect();
        Err(invalid(format!("there is no tool named `{name}`: use one of {}", known.join(", "))))
    }
}

/// The built-in tools of which these names have only rules.
fn held_to_rules(names: &[String]) -> Vec<Arc<Tool>> {
    let mut by_tool = BTreeMap::<_, Vec<_>>::new();
    for (tool, rule) in names.iter().filter_map(|name| rules::split(name)) {
        by_tool.entry(tool).or_default().push(rule.to_owned());
    }
    let held = |tool: &Arc<Tool>| Some(tool.held_to(by_tool.remove(&*tool.name)?).into());
    BUILT_IN.iter().filter(|tool| !names.contains(&tool.name)).filter_map(held).collect()
}

enum Found<'a> {
    Tool(&'a Arc<Tool>),
    /// All of its tools, or only one.
    Server(&'a Server, Option<&'a str>),
}

pub(super) fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-')
}

fn checked_schema(tool: &Tool) -> Result<&Value> {
    let name = &tool.name;
    if !(1..=NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name_char) {
        return Err(invalid(format!(
            "the tool name `{name}` must be 1 to {NAME_BYTES} ASCII letters, digits, `_` or `-`"
        )));
    }
    if tool.read_only && tool.once.is_some() {
        return Err(invalid(format!(
            "the tool `{name}` is either `read_only` (it has no effect) or `once` (it has one that \
             must not repeat); remove one"
        )));
    }
    let schema = tool.schema.as_ref().map_err(Clone::clone)?;
    if schema["type"] != "object" {
        return Err(invalid(format!(
            "the arguments of tool `{name}` must be a struct with named fields"
        )));
    }
    Ok(schema)
}

/// Keeps a configured server's name, so that using it gives an error that says what to do.
#[cfg(not(feature = "mcp"))]
struct Server(String);

#[cfg(not(feature = "mcp"))]
impl Server {
    fn new(name: String, _: McpServer) -> Self {
        Self(name)
    }

    async fn remembered(
        &self,
        _: Option<&str>,
        _: &mut Request,
        _: &Keys,
    ) -> Result<Vec<(String, Arc<Tool>)>> {
        self.refuse()
    }

    async fn live(&self, _: Option<&str>, _: &Keys) -> Result<Vec<Arc<Tool>>> {
        self.refuse()
    }

    fn refuse<T>(&self) -> Result<T> {
        Err(crate::error::unavailable(format_args!(
            "the MCP server `{}` needs the `mcp` feature of workflow-agents",
            self.0
        )))
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}
