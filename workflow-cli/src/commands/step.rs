//! One step in full, for `show ID KEY`.

use super::show::{mark, remarks, table};
use crate::hint::Hints;
use crate::text::{self, line, number};
use crate::transcript;
use crate::tree::{Kind, Row, State, Tree};
use console::style;
use serde::Serialize;
use serde_json::Value;
use workflow_runtime::{RunError, Runner};

#[derive(Serialize)]
pub(crate) struct Detail<'a> {
    #[serde(flatten)]
    row: &'a Row,
    output: Option<Value>,
    /// An agent's request, repairs and reply, as `Runner::transcript` gives them.
    exchange: Option<Value>,
    /// What an agent that has not ended has written since its last turn.
    text: Option<&'a str>,
    logs: Vec<&'a str>,
    /// An agent's tool calls, and what is under those.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub steps: &'a [Row],
}

impl<'a> Detail<'a> {
    /// `known` is the cursor of a turn whose transcript the reader has already.
    pub async fn read(
        runner: &Runner,
        id: &str,
        tree: &'a Tree,
        row: &'a Row,
        known: Option<u64>,
    ) -> Result<Self, RunError> {
        let (mut output, mut exchange) = (None, None);
        if let Some(agent) = &row.agent {
            if let Some(turn) = agent.cursor.filter(|turn| Some(*turn) != known) {
                exchange = runner.transcript(id, turn).await?;
            }
        } else if let Some(cursor) = row.cursor.filter(|_| row.kind != Kind::Gate) {
            output = runner.step_output(id, cursor).await?;
            exchange = runner.transcript(id, cursor).await?;
        }
        let logs = tree.logs.iter().filter(|log| log.0 == row.key).map(|log| log.1.as_str());
        let text = tree.texts.get(&row.key).map(String::as_str);
        Ok(Self { row, output, exchange, text, logs: logs.collect(), steps: &[] })
    }

    pub fn text(&self, hints: &Hints, all: bool) -> String {
        let (row, exchange) = (self.row, self.exchange.as_ref().unwrap_or(&Value::Null));
        let mut facts: Vec<_> = row.label.iter().map(ToString::to_string).collect();
        facts.extend(row.model.clone());
        facts.extend(row.started.map(|at| humantime::format_rfc3339_seconds(at).to_string()));
        facts.extend(row.duration.map(text::duration));
        let turn = Some(row.turns).filter(|turns| *turns > 0 && row.agent.is_some());
        facts.extend(turn.map(|turn| format!("turn {}", number(turn.into()))));
        facts.extend(text::bill(row.tokens, row.cost.unwrap_or_default()));
        let (key, facts) = (style(line(&row.key, 999)).bold(), line(&facts.join(", "), 999));
        let mut page = format!("{} {key}  {facts}\n", mark(row.state));
        page += &text::block(&remarks(row).join("\n"), "  ");

        let mut section = |title: &str, value: &Value| {
            let body = match value {
                Value::Null if title != "Answer" => return,
                Value::Array(items) if items.is_empty() && title != "Answer" => return,
                Value::String(text) if text.is_empty() => return,
                Value::String(text) => text.clone(),
                value => format!("{value:#}"),
            };
            page += &format!("\n{}\n{}", style(title).bold(), text::block(&body, "  "));
        };
        if let Some(agent) = &row.agent {
            section("At", &agent.call.clone().into());
            section("Directory", &agent.directory.clone().into());
        }
        section("Instructions", &exchange["agent"]["instructions"]);
        section("Tools", &exchange["agent"]["tools"]);
        section("Directory", &exchange["cwd"]);
        section("Goal", &exchange["goal"]);
        section("Attachments", &exchange["attachments"]);
        section("Schema", &exchange["schema"]);
        for repair in exchange["repairs"].as_array().into_iter().flatten() {
            section("An answer that did not fit", &repair["reply"]["text"]);
            section("Repair", &repair["message"]);
        }
        if let Some(lines) = exchange["reply"]["transcript"].as_array() {
            section("Transcript", &transcript::text(lines).into());
        }
        section("Text so far", &self.text.into());
        section("Log", &self.logs.join("\n").into());
        match &self.output {
            Some(output) => section("Answer", output),
            None => section("Last reply", &exchange["reply"]["text"]),
        }
        if let Some(changes) = row.changes.as_ref().filter(|changes| !changes.is_empty()) {
            let files = changes.files.join("\n");
            section(
                "Changes",
                &format!("git diff {} {}\n{files}", changes.base, changes.commit).into(),
            );
        }
        if let Some(question) = row.question.as_deref().filter(|_| row.state != State::Waiting) {
            section("Question", &question.kind.to_string().into());
        }
        if !self.steps.is_empty() {
            let title = if row.kind == Kind::Tool { "Steps" } else { "Tool calls" };
            page += &format!("\n{}\n{}", style(title).bold(), table(self.steps, all));
        }
        let waiting = [row].into_iter().chain(self.steps).filter(|it| it.state == State::Waiting);
        let questions = Vec::from_iter(waiting.filter_map(|it| it.question.as_deref().cloned()));
        if !questions.is_empty() {
            page += &format!("\n{}", hints.questions(&questions));
        }
        page
    }
}
