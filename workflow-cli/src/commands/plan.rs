//! `plan`.

use super::Format;
use crate::exit::{Failure, Outcome};
use crate::{session::Session, text::line, text::table};
use std::fmt::Write;
use workflow_runtime::{Plan, Site, SiteKind};

#[derive(clap::Args)]
pub(crate) struct Draw {
    /// The workflow, or a script's file
    name: String,
    /// Print a Mermaid flowchart
    #[arg(long, conflicts_with = "json")]
    mermaid: bool,
    /// List a script's agents as they would be on this model
    #[cfg(feature = "js")]
    #[arg(long)]
    model: Option<String>,
    /// List them as they would be in a run that allows writing
    #[cfg(feature = "js")]
    #[arg(long)]
    allow_writes: bool,
    #[command(flatten)]
    format: Format,
}

impl Draw {
    pub fn execute(self, session: &Session) -> Outcome {
        #[cfg(feature = "js")]
        if let Some(script) = crate::script::named(session, &self.name)? {
            let (meta, mut config) = (script.meta(), crate::config::Config::load()?);
            config.sandbox = session.sandbox(&config)?;
            let agents =
                crate::script::list(&script, &config, self.model.as_deref(), self.allow_writes);
            let text =
                || if self.mermaid { phases(meta) } else { crate::script::describe(meta, &agents) };
            let mut report = serde_json::json!(meta);
            report["agents"] = serde_json::json!(agents);
            return self.format.print(&report, text);
        }
        let plan = session.workflow(&self.name)?.plan().ok_or_else(|| {
            Failure::usage(format_args!("{} has no plan: it finds its steps as it runs", self.name))
        })?;
        self.format.print(plan, || if self.mermaid { mermaid(plan) } else { tree(plan) })
    }
}

fn kind(site: &Site) -> &'static str {
    match site.kind {
        SiteKind::Agent => "agent",
        SiteKind::Parallel => "parallel",
        SiteKind::Pipeline => "pipeline",
        SiteKind::Race => "race",
        SiteKind::Gate => "gate",
        SiteKind::Call => "call",
    }
}

fn key(prefix: &str, site: &Site) -> String {
    format!("{prefix}{}{}", site.kind.letter(), site.number)
}

/// A fan-out's levels, each with the start of its keys.
fn levels<'s>(key: &'s str, site: &'s Site) -> impl Iterator<Item = (String, &'static [Site])> {
    site.branches.iter().enumerate().map(move |(index, level)| match site.branches.len() {
        1 => (format!("{key}/*/"), *level),
        _ => (format!("{key}/{index}/"), *level),
    })
}

fn tree(plan: &Plan) -> String {
    fn add(rows: &mut Vec<[String; 4]>, prefix: &str, sites: &[Site], depth: usize) {
        for site in sites {
            let key = key(prefix, site);
            let (indented, place) = ("  ".repeat(depth) + &key, format!("line {}", site.line));
            rows.push([indented, kind(site).into(), line(site.label, 60), place]);
            levels(&key, site).for_each(|(prefix, level)| add(rows, &prefix, level, depth + 1));
        }
    }
    let mut rows = Vec::new();
    add(&mut rows, "", plan.sites, 1);
    let params: Vec<_> = plan.params.iter().map(|it| format!("{}: {}", it.name, it.ty)).collect();
    format!("{}({})  {}\n{}", plan.name, params.join(", "), plan.file, table(&rows))
}

fn mermaid(plan: &Plan) -> String {
    fn add(text: &mut String, prefix: &str, sites: &[Site], depth: usize) {
        let (indent, mut previous) = ("  ".repeat(depth), None);
        for site in sites {
            let key = key(prefix, site);
            let node = key.replace('*', "n").replace('/', "_");
            let label = escape(&format!("{} {}", key_name(&key), site.label));
            let _ = match site.kind {
                SiteKind::Agent => writeln!(text, "{indent}{node}([\"{label}\"])"),
                SiteKind::Gate => writeln!(text, "{indent}{node}{{\"{label}\"}}"),
                SiteKind::Call => writeln!(text, "{indent}{node}[\"{label}\"]"),
                SiteKind::Parallel | SiteKind::Pipeline | SiteKind::Race => {
                    let _ = writeln!(text, "{indent}subgraph {node}[\"{label} ({})\"]", kind(site));
                    levels(&key, site).for_each(|(prefix, it)| add(text, &prefix, it, depth + 1));
                    writeln!(text, "{indent}end")
                }
            };
            if let Some(previous) = previous.replace(node.clone()) {
                let _ = writeln!(text, "{indent}{previous} --> {node}");
            }
        }
    }
    let mut text = String::from("flowchart TD\n");
    add(&mut text, "", plan.sites, 1);
    text
}

#[cfg(feature = "js")]
fn phases(meta: &workflow_js::Meta) -> String {
    let nodes = meta.phases.iter().enumerate().map(|(index, phase)| {
        let from = index.checked_sub(1).map(|it| format!("s{it} --> ")).unwrap_or_default();
        format!("  {from}s{index}[\"{}\"]\n", escape(&phase.title))
    });
    format!("flowchart TD\n{}", nodes.collect::<String>())
}

fn key_name(key: &str) -> &str {
    workflow_runtime::Key::new(key).segments().last().map_or(key, |it| it.name)
}

/// A label is source code, and Mermaid would read HTML and Markdown in it.
fn escape(label: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || " .,".contains(c);
    label.chars().map(|c| if plain(c) { c.into() } else { format!("#{};", c as u32) }).collect()
}
