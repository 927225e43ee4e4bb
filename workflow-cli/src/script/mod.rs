//! Scripts as workflows: finding one by its file or by its run, and describing it.

mod agent_types;
mod folders;
mod shell;
mod tools;

use crate::config::Config;
use crate::exit::{Failure, Outcome};
use crate::text::{line, table};
use crate::{output, session::Session};
use agent_types::{AgentTypes, Listed};
use serde_json::Value;
use std::path::Path;
use tools::Toolset;
use workflow_js::{Meta, Script};
use workflow_runtime::{ErrorKind, RunInfo, Workflow};

/// The tags by which a resume finds its script, and knows whether it has changed.
pub(crate) const FILE: &str = "script";
pub(crate) const VERSION: &str = "script-version";
/// The tag that keeps a run's [`Toolset`].
pub(crate) const TOOLS: &str = "script-tools";

/// The script that `run` or `plan` names: a file, or one in `.claude/workflows/`.
pub(crate) fn named(session: &Session, name: &str) -> Outcome<Option<Script>> {
    if session.workflow(name).is_ok() {
        return Ok(None);
    }
    if is_file(name) {
        return Ok(Some(Script::load(name)?));
    }
    match Script::find(name) {
        Err(error) if error.kind() == ErrorKind::NotFound => match session.workflows() {
            [] => Err(Failure::usage(format_args!("{error}; a script's file ends in .js"))),
            _ => Ok(None),
        },
        found => Ok(Some(found?)),
    }
}

pub(crate) fn is_file(name: &str) -> bool {
    [".js", ".mjs"].iter().any(|end| name.to_lowercase().ends_with(end))
}

/// The script of a stored run: its file as it is now, or without one the text that last ran.
pub(crate) async fn of_run(session: &mut Session, run: &RunInfo) -> Outcome<Option<Script>> {
    let Some((file, version)) = run.tags.get(FILE).zip(run.tags.get(VERSION)) else {
        return Ok(None);
    };
    let present = workflow_agents::git::present_path(file);
    if present.exists() {
        return Ok(Some(Script::load(present)?));
    }
    let text = session.reader()?.remembered(&run.id).await?.remove(&format!("script/{version}"));
    let text = text.ok_or_else(|| Failure::usage(format_args!("the script {file} is gone")))?;
    output::note(format_args!("{} is gone; using the text that the run stored.", line(file, 999)));
    Ok(Some(Script::parse(file, &text)?))
}

/// How a worker or a server makes a workflow of the text that a run has stored.
#[cfg(any(feature = "temporal", feature = "ui"))]
pub(crate) fn interpreter(
    config: Config,
) -> impl Fn(&str, Option<&RunInfo>) -> Result<Workflow, workflow_runtime::RunError> {
    move |text, run| {
        let file = run.and_then(|run| run.tags.get(FILE)).map_or("script.js", String::as_str);
        let stored = Script::parse(file, text)?;
        // A script that knows its file can call the ones beside it.
        let same = Script::load(file).ok().filter(|it| it.version() == stored.version());
        Ok(equip(same.unwrap_or(stored), &config, run, None, None, true).0)
    }
}

/// The script as a run with this `model` executes it, and the tags to store with that run.
pub(crate) fn equip(
    script: Script,
    config: &Config,
    known: Option<&RunInfo>,
    model: Option<&str>,
    allow_writes: Option<bool>,
    quiet: bool,
) -> (Workflow, Vec<(String, String)>) {
    let file = script.path().map(|path| path.to_string_lossy().into_owned());
    let version = script.version();
    if known.and_then(|run| run.tags.get(VERSION)).is_some_and(|before| *before != version) {
        let file = line(file.as_deref().unwrap_or_default(), 999);
        output::note(format_args!("{file} has changed since this run last ran it."));
    }
    let model = model.or(known.and_then(|run| run.model.as_deref()));
    let writes = allow_writes.or(known.map(|run| run.allow_writes)).unwrap_or(false);
    if known.is_none() && !writes && !quiet {
        output::note(
            "Without --allow-writes, the built-in agents and those in files can change nothing here.",
        );
    }
    // A stored text has no path, and must keep the agents that were beside its file.
    let home = script.path().or(known.and_then(|run| run.tags.get(FILE)).map(Path::new));
    let toolset = match known.map(|run| run.tags.get(TOOLS)) {
        None => toolset_here(config),
        Some(None) => Toolset::First,
        Some(Some(name)) if name == "whole" => Toolset::Whole,
        Some(Some(_)) => Toolset::NoShell,
    };
    let agent_types = AgentTypes::new(config, model, writes, toolset, home.map(Into::into));
    let mut tags = Vec::from_iter(file.map(|file| (FILE.into(), file)));
    tags.push((VERSION.into(), version));
    if known.is_none() {
        let name = if toolset == Toolset::Whole { "whole" } else { "no-shell" };
        tags.push((TOOLS.into(), name.into()));
        let listed = agent_types.list(&script);
        if !quiet {
            output::progress(&agents(&listed));
        }
        listed.iter().for_each(|it| agent_types.warn(&it.name, &it.withheld));
    }
    let script = script.agents(move |role| agent_types.agent(role)).fail_without_an_answer();
    (script.shell(move |ctx, line| shell::run(ctx, line, writes)).workflow(), tags)
}

fn toolset_here(config: &Config) -> Toolset {
    let has_sandbox = config.sandbox.is_on() && config.sandbox.require().is_ok();
    if has_sandbox { Toolset::Whole } else { Toolset::NoShell }
}

/// The agents that a new run of the script would have.
pub(crate) fn list(
    script: &Script,
    config: &Config,
    model: Option<&str>,
    writes: bool,
) -> Vec<Listed> {
    AgentTypes::new(config, model, writes, toolset_here(config), script.path().map(Into::into))
        .list(script)
}

fn agents(listed: &[Listed]) -> String {
    let row = |it: &Listed| {
        let tools = if it.tools.is_empty() { "no tools".into() } else { it.tools.join(", ") };
        let model = it.model.as_deref().unwrap_or("the run's model");
        [format!("  {}", line(&it.name, 60)), line(model, 60), line(&tools, 400)]
    };
    format!("Agents:\n{}", table(&Vec::from_iter(listed.iter().map(row))))
}

/// Refuses a new input with a number that JavaScript would round.
pub(crate) fn check_input(json: &str) -> Result<(), workflow_runtime::RunError> {
    fn find(value: &Value) -> Option<String> {
        match value {
            Value::Number(number) => {
                // Past 64 bits it has been rounded already, which leaves it with many digits.
                let is_long = |it: f64| it.abs() > 9e18 && format!("{it:e}").find('e') > Some(15);
                let whole = number.as_i128().map(i128::unsigned_abs);
                whole
                    .map_or(number.as_f64().is_some_and(is_long), |it| it > 1 << 53)
                    .then(String::new)
            }
            Value::Array(items) => items
                .iter()
                .enumerate()
                .find_map(|(at, it)| find(it).map(|rest| format!("[{at}]{rest}"))),
            Value::Object(fields) => {
                fields.iter().find_map(|(name, it)| find(it).map(|rest| format!(".{name}{rest}")))
            }
            _ => None,
        }
    }
    let has_long_number = json.as_bytes().split(|it| !it.is_ascii_digit()).any(|it| it.len() > 15);
    let value = has_long_number.then(|| serde_json::from_str(json).ok()).flatten();
    value.as_ref().and_then(find).map_or(Ok(()), |place| {
        let message =
            format_args!("args{place} has more digits than JavaScript keeps; give it as a string");
        Err(workflow_runtime::RunError::new(ErrorKind::Invalid, message))
    })
}

pub(crate) fn describe(meta: &Meta, listed: &[Listed]) -> String {
    let about = [Some(&meta.description), meta.when_to_use.as_ref()].into_iter().flatten();
    let about: String = about.map(|text| format!("{}\n", line(text, 999))).collect();
    let phases = meta.phases.iter().enumerate().map(|(index, phase)| {
        let [detail, model] = [&phase.detail, &phase.model].map(|it| it.as_deref().unwrap_or(""));
        [format!("  {}", index + 1), line(&phase.title, 60), line(detail, 200), line(model, 60)]
    });
    let lacks = listed.iter().flat_map(|it| it.withheld.iter().map(|lack| (&it.name, lack)));
    let lacks = lacks.map(|(name, lack)| line(&format!("{name} will not get {lack}"), 999) + "\n");
    let (name, phases) = (line(&meta.name, 200), table(&phases.collect::<Vec<_>>()));
    format!("{name}\n{about}{phases}{}{}", agents(listed), String::from_iter(lacks))
}
