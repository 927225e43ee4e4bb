//! Tools from Model Context Protocol servers.

use super::{
    Body, Origin, Output, StepDir, Tool, mcp_result,
    toolbox::{NAME_BYTES, is_name_char},
};
use crate::{
    McpServer,
    error::{invalid, unavailable},
    http,
    keys::{Keys, variable},
};
use rmcp::{
    Peer, RoleClient, ServiceError,
    model::{CallToolRequestParams, ProtocolVersion},
    service::{ClientLifecycleMode, ClientServiceExt, RunningService},
    transport::{
        StreamableHttpClientTransport, TokioChildProcess,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::{sync::Arc, time::Duration};
use tokio::{
    process::Command,
    sync::{Mutex, OnceCell},
    time::timeout,
};
use workflow_runtime::ext::AGENT_MARKER;
use workflow_runtime::{Error, Request, Result, Risk};

/// `npx` and `uvx` may have to download the server first.
const START_TIMEOUT: Duration = Duration::from_secs(120);

type Session = RunningService<RoleClient, ()>;

pub(super) struct Server {
    link: Arc<Link>,
    /// Listed once, so that every step hashes the same definitions.
    tools: OnceCell<Vec<Listed>>,
}

/// What a server says of a tool. Runs store it.
#[derive(Serialize, Deserialize)]
struct Listed {
    name: String,
    description: String,
    schema: Map<String, Value>,
    read_only: bool,
}

impl Server {
    pub fn new(name: String, settings: McpServer) -> Self {
        Self {
            link: Arc::new(Link { name, settings, session: Mutex::default() }),
            tools: OnceCell::new(),
        }
    }

    /// All of the server's tools, or `only` one, as the request's run first saw them. So a step
    /// replays while the server is down, or has changed. Each comes with its `SERVER/TOOL`.
    pub async fn remembered(
        &self,
        only: Option<&str>,
        request: &mut Request,
        keys: &Keys,
    ) -> Result<Vec<(String, Arc<Tool>)>> {
        let server = &self.link.name;
        let adopt = |tool: &Listed| (format!("{server}/{}", tool.name), self.adopt(tool));
        let name = format!("mcp {server}/{}", only.unwrap_or_default());
        if let Some(json) = request.recall(&name) {
            return Ok(serde_json::from_str::<Vec<Listed>>(&json)?.iter().map(adopt).collect());
        }
        let all = self.list(keys).await?;
        let chosen =
            Vec::from_iter(all.iter().filter(|it| only.is_none_or(|name| name == it.name)));
        if let Some(only) = only.filter(|_| chosen.is_empty()) {
            let known = names(all);
            return Err(invalid(format!(
                "the MCP server `{server}` has no tool `{only}`: use one of {known}"
            )));
        }
        request.remember(&name, &serde_json::to_string(&chosen)?);
        Ok(chosen.into_iter().map(adopt).collect())
    }

    /// All of the tools that the server has now, or `only` one.
    pub async fn live(&self, only: Option<&str>, keys: &Keys) -> Result<Vec<Arc<Tool>>> {
        let all = self.list(keys).await?.iter();
        Ok(all
            .filter(|it| only.is_none_or(|name| name == it.name))
            .map(|it| self.adopt(it))
            .collect())
    }

    pub async fn close(&self) -> Result<()> {
        if let Some(session) = self.link.session.lock().await.take() {
            session.cancel().await?;
        }
        Ok(())
    }

    async fn list(&self, keys: &Keys) -> Result<&Vec<Listed>> {
        let list = async || {
            let peer = self.link.peer(keys).await?;
            let listed = async { Ok(timeout(START_TIMEOUT, peer.list_all_tools()).await??) }.await;
            let listed = listed.map_err(|error| self.link.unusable(&error, keys))?;
            let tools = Vec::from_iter(listed.into_iter().map(|tool| Listed {
                name: tool.name.into(),
                description: tool.description.unwrap_or_default().into(),
                schema: Arc::unwrap_or_clone(tool.input_schema),
                read_only: tool.annotations.is_some_and(|it| it.read_only_hint == Some(true)),
            }));
            // With a slip of the pen, the tool that was meant would run unasked.
            let is_unknown = |name: &&String| tools.iter().all(|tool| tool.name != **name);
            if let Some(name) = self.link.settings.approve.iter().find(is_unknown) {
                let known = names(&tools);
                let error = format!("`approve` names `{name}`, but its tools are {known}");
                return Err(self.link.unusable(&error.into(), keys));
            }
            Ok(tools)
        };
        self.tools.get_or_try_init(list).await
    }

    fn adopt(&self, tool: &Listed) -> Arc<Tool> {
        let name = format!("{}__{}", self.link.name, tool.name);
        let name = name.chars().map(|c| if is_name_char(c) { c } else { '_' }).take(NAME_BYTES);
        let mut schema = tool.schema.clone();
        schema.entry("type").or_insert("object".into());
        schema.entry("properties").or_insert(Value::Object(Default::default()));
        let (link, own_name) = (self.link.clone(), tool.name.clone());
        let body = Body::function(move |arguments, _, dir| {
            let mut call = CallToolRequestParams::new(own_name.clone());
            call.arguments = serde_json::from_value(arguments).ok();
            Box::pin(link.clone().call(call, dir))
        });
        let McpServer { read_only, approve, .. } = &self.link.settings;
        Arc::new(Tool {
            origin: Origin::Server,
            read_only: tool.read_only || read_only.contains(&tool.name),
            approve: approve.contains(&tool.name).then_some(Risk::G3),
            ..Tool::of(name.collect(), tool.description.clone(), Ok(schema.into()), body)
        })
    }
}

fn names(tools: &[Listed]) -> String {
    Vec::from_iter(tools.iter().map(|tool| tool.name.as_str())).join(", ")
}

/// The connection to a server, which its tools share.
struct Link {
    name: String,
    settings: McpServer,
    session: Mutex<Option<Session>>,
}

impl Link {
    /// A call is never repeated here: one that got no answer may have had its effect. Any other
    /// error is marked as not performed, which leaves it to the model.
    async fn call(self: Arc<Self>, call: CallToolRequestParams, dir: &StepDir) -> Result<Output> {
        let peer = self.peer(&dir.keys).await.map_err(Error::not_performed)?;
        let result = timeout(dir.idle_timeout, peer.call_tool(call)).await;
        let result = match result.map_err(|_| format!("no answer within {:?}", dir.idle_timeout))? {
            Err(error @ ServiceError::McpError(_)) => Err(Error::from(error).not_performed()),
            result => result.map_err(|error| Error::from(error).context("no answer")),
        }?;
        let (is_error, output) = (result.is_error == Some(true), mcp_result::output(result));
        if is_error { Err(Error::msg(output.text).not_performed()) } else { Ok(output) }
    }

    /// Starts the server if it is not running: at first, and again if it has died.
    async fn peer(&self, keys: &Keys) -> Result<Peer<RoleClient>> {
        let mut session = self.session.lock().await;
        if let Some(live) = session.as_ref().filter(|session| !session.is_transport_closed()) {
            return Ok(live.peer().clone());
        }
        let started = async { timeout(START_TIMEOUT, self.start(keys)).await? }.await;
        let started = started.map_err(|error| self.unusable(&error, keys))?;
        Ok(session.insert(started).peer().clone())
    }

    /// The protocol of 2026-07-28 has no handshake. It is tried second, and on a new connection,
    /// because its probe crashes servers on older SDKs, such as Python's 1.6.
    async fn start(&self, keys: &Keys) -> Result<Session> {
        let first = match self.connect(keys, ClientLifecycleMode::Initialize).await {
            Err(error) => error,
            session => return session,
        };
        let preferred_versions = vec![ProtocolVersion::V_2026_07_28];
        let second = self.connect(keys, ClientLifecycleMode::Discover { preferred_versions }).await;
        second.map_err(|second| match second.message() == first.message() {
            true => first,
            false => Error::msg(format_args!("{first}; and without a handshake: {second}")),
        })
    }

    async fn connect(&self, keys: &Keys, mode: ClientLifecycleMode) -> Result<Session> {
        let McpServer { command, args, env, url, key_env, .. } = &self.settings;
        match (command, url) {
            (Some(program), None) => {
                // Windows finds `npx.cmd` and its like only by their full names.
                #[cfg(windows)]
                let mut command = Command::new(which::which(program).unwrap_or(program.into()));
                #[cfg(not(windows))]
                let mut command = Command::new(program);
                for name in keys.variables().iter().filter(|name| Some(*name) != key_env.as_ref()) {
                    command.env_remove(name);
                }
                command.args(args).envs(env).env(AGENT_MARKER, &self.name).kill_on_drop(true);
                let child = TokioChildProcess::new(command)
                    .map_err(|error| Error::from(error).context(program))?;
                Ok(().serve_with_lifecycle(child, mode).await?)
            }
            (None, Some(url)) => {
                let url =
                    http::parse_url(url).map_err(|error| error.context("its `url` is wrong"))?;
                let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
                if let Some(name) = key_env {
                    config =
                        config.auth_header(variable(name).ok_or(format!("set {name} to its key"))?);
                }
                let transport =
                    StreamableHttpClientTransport::with_client(http::client(&url)?, config);
                // The rest of the URL may hold a token.
                let hide = |error| {
                    Error::from(error)
                        .to_string()
                        .replace(url.as_str(), &url.origin().ascii_serialization())
                };
                Ok(().serve_with_lifecycle(transport, mode).await.map_err(hide)?)
            }
            _ => Err(Error::msg("give it either a `command` or a `url`")),
        }
    }

    fn unusable(&self, error: &Error, keys: &Keys) -> Error {
        unavailable(keys.redact(format!("cannot use the MCP server `{}`: {error}", self.name)))
    }
}
