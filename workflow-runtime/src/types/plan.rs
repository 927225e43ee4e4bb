//! A workflow's shape, known at compile time.

use serde::Serialize;
use std::fmt;

/// The sites of a workflow, as `review::PLAN` gives them.
///
/// Its `Display` form has no line numbers, so a snapshot of it changes only when keys or labels do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Plan {
    /// The workflow's name.
    pub name: &'static str,
    /// Its doc comment.
    pub doc: &'static str,
    /// Its source file.
    pub file: &'static str,
    /// Its parameters, apart from the context.
    pub params: &'static [Param],
    /// The sites of its body, in source order.
    pub sites: &'static [Site],
}

/// A parameter of a workflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Param {
    /// Its name.
    pub name: &'static str,
    /// Its type as written.
    pub ty: &'static str,
}

/// A numbered place in a workflow's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Site {
    /// What stands there.
    pub kind: SiteKind,
    /// Its number within its level.
    pub number: u32,
    /// What is called, or fanned out over.
    pub label: &'static str,
    /// Its source line.
    pub line: u32,
    /// A fan-out's levels: one, or one for each branch of a tuple.
    pub branches: &'static [&'static [Site]],
}

/// What stands at a [`Site`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SiteKind {
    /// `ctx.agent`.
    Agent,
    /// `parallel!`.
    Parallel,
    /// `pipeline!`.
    Pipeline,
    /// `race!`.
    Race,
    /// `ctx.approve` or `ctx.ask`.
    Gate,
    /// Any other call that is handed the context.
    Call,
}

impl SiteKind {
    /// Its letter in keys.
    pub fn letter(self) -> char {
        match self {
            Self::Agent => 'a',
            Self::Parallel => 'p',
            Self::Pipeline => 'q',
            Self::Race => 'r',
            Self::Gate => 'g',
            Self::Call => 'c',
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        write_sites(f, "", self.sites)
    }
}

fn write_sites(f: &mut fmt::Formatter<'_>, prefix: &str, sites: &[Site]) -> fmt::Result {
    for site in sites {
        let key = format!("{prefix}{}{}", site.kind.letter(), site.number);
        write!(f, "\n  {}", format!("{key} {}", site.label).trim_end())?;
        for (index, level) in site.branches.iter().enumerate() {
            let branch = if site.branches.len() == 1 { "*".into() } else { index.to_string() };
            write_sites(f, &format!("{key}/{branch}/"), level)?;
        }
    }
    Ok(())
}
