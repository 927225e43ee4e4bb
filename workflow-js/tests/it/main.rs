//! Scripts as their authors meet them, on the real runtime with scripted agents.

mod children;
mod dialect;
mod faults;
mod generate;
mod messages;
mod past;
mod replay;
mod text;

use serde_json::Value;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use workflow_js::Script;
use workflow_runtime::testing::{Attempt, Kit};
use workflow_runtime::{Agent, AgentRuntime, Event, Invocation, Permissions, Reply, Usage};

const HEADER: &str = "export const meta = { name: 'test', description: 'A test' }\n";

/// A script whose `body` begins on line 2.
fn script(body: &str) -> Script {
    Script::parse("test.js", &format!("{HEADER}{body}")).unwrap()
}

fn call(body: &str) -> Invocation<Value> {
    script(body).workflow().with_json("null")
}

/// A kit that has a `reader` and a `writer`, and no rules yet.
fn kit() -> Kit {
    Kit::new().configure(|runner| {
        let reader = Agent::new("reader").permissions(Permissions::Read);
        let writer = Agent::new("writer").permissions(Permissions::Write);
        runner.runtime(AgentRuntime::new().agent(reader).agent(writer))
    })
}

/// Answers what no earlier rule does with its own prompt in brackets.
fn echo(kit: Kit) -> Kit {
    kit.any().usage(Usage::new(30, 10)).with(|it| Ok(Reply::new(format!("<{}>", it.goal))));
    kit
}

/// Answers what no earlier rule does with a number that no other answer has.
fn sample(kit: Kit) -> Kit {
    let count = AtomicU64::new(0);
    kit.any().with(move |_| Ok(Reply::new(count.fetch_add(1, Relaxed).to_string())));
    kit
}

fn logs(run: &Attempt<Value>) -> Vec<&str> {
    let lines = run.events().iter().filter_map(|event| match event {
        Event::Log { text, .. } => Some(text.as_str()),
        _ => None,
    });
    lines.collect()
}
