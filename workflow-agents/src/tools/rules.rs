//! Rules such as `Bash(git log:*)`, which hold a built-in tool to some commands or addresses.

use super::{Body, Tool, fetch};
use regex::Regex;
use reqwest::Url;
use std::future::ready;
use workflow_runtime::{Error, Result};

/// The tool that a rule is about, and what it allows.
pub(super) fn split(name: &str) -> Option<(&str, &str)> {
    let (tool, rule) = name.strip_suffix(')')?.split_once('(')?;
    let tool = if tool == "Bash" { "shell" } else { tool };
    ["shell", super::READ_ONLY_SHELL, fetch::NAME].contains(&tool).then_some((tool, rule))
}

impl Tool {
    /// The same tool, which refuses what none of the `rules` allows.
    pub(super) fn held_to(&self, rules: Vec<String>) -> Self {
        let (mut tool, is_fetch) = (self.clone(), self.name == fetch::NAME);
        let Body::Function(run) = self.body.clone() else { return tool };
        if !is_fetch {
            tool.description += &format!(" It runs only these commands: {}", rules.join("; "));
        }
        tool.body = Body::function(move |arguments, ctx, dir| {
            let text = |name: &str| arguments[name].as_str().unwrap_or_default();
            let checked = match is_fetch {
                true => check_address(text("url"), &rules),
                false => check_line(text("command"), &rules),
            };
            match checked {
                Ok(()) => run(arguments, ctx, dir),
                Err(refusal) => Box::pin(ready(Err(refusal))),
            }
        });
        tool
    }
}

fn check_address(address: &str, rules: &[String]) -> Result<()> {
    let url = crate::http::parse_url(address)?;
    let allows = |rule: &String| match rule.strip_prefix("domain:") {
        Some(host) => url.host_str().is_some_and(|it| it.eq_ignore_ascii_case(host)),
        None => Url::parse(rule).is_ok_and(|it| it == url),
    };
    let refusal = || Error::msg(format_args!("only these may be fetched: {}", rules.join(" ")));
    rules.iter().any(allows).then_some(()).ok_or_else(refusal)
}

fn check_line(line: &str, rules: &[String]) -> Result<()> {
    let pattern = |rule: &str| {
        let prefix = rule.strip_suffix(":*").or(rule.strip_suffix(" *"));
        let start = regex::escape(prefix.unwrap_or(rule)).replace(r"\*", ".*");
        Regex::new(&format!("(?s)^{start}{}$", if prefix.is_some() { "( .*)?" } else { "" }))
    };
    let rules = Vec::from_iter(rules.iter().flat_map(|rule| rule.split(',')).map(str::trim));
    for command in commands(line)? {
        if !rules.iter().any(|rule| pattern(rule).is_ok_and(|it| it.is_match(command))) {
            let allowed = rules.join("; ");
            return Err(Error::msg(format_args!("`{command}` is not among: {allowed}")));
        }
    }
    Ok(())
}

/// The simple commands of a line. Whatever could hide another command or write a file is refused.
fn commands(line: &str) -> Result<Vec<&str>> {
    let (mut commands, mut start, mut quote) = (Vec::new(), 0, None);
    let mut letters = line.char_indices();
    while let Some((at, letter)) = letters.next() {
        match (quote, letter) {
            (Some(open), _) if letter == open => quote = None,
            (Some('\''), _) => {}
            (_, '\\') => _ = letters.next(),
            (_, '$' | '`') | (None, '<' | '>' | '(' | ')' | '#') => {
                let message = format_args!("this shell takes `{letter}` only in single quotes");
                return Err(Error::msg(message));
            }
            (None, '\'' | '"') => quote = Some(letter),
            (None, ';' | '&' | '|' | '\n') => {
                commands.push(line[start..at].trim());
                start = at + 1;
            }
            _ => {}
        }
    }
    commands.push(line[start..].trim());
    commands.retain(|command| !command.is_empty());
    Ok(commands)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_of_a_line_must_be_allowed() {
        let rules = ["git log:*, ls", "npm run test*", "grep *"].map(String::from);
        for line in ["ls", "git log", "git log -3 | grep 'a|$b' && ls", "npm run test:unit"] {
            assert!(check_line(line, &rules).is_ok(), "{line}");
        }
        for line in [
            "ls -a",
            "git logs",
            "ls; rm a",
            "ls\nrm a",
            "ls & rm a",
            "git log $(rm a)",
            "git log \"`rm a`\"",
            "git log > a",
            r"git log \'; rm a; \'",
            "git log #'\nrm a #'",
            "A=1 ls",
        ] {
            assert!(check_line(line, &rules).is_err(), "{line}");
        }
    }

    #[test]
    fn an_address_must_be_the_very_one_or_on_its_domain() {
        let rules = ["https://a.example/page", "domain:b.example"].map(String::from);
        let allows = |address| check_address(address, &rules).is_ok();
        assert!(allows("https://A.example/page") && allows("http://b.example/any?q=1"));
        assert!(
            !allows("https://a.example/page?secret") && !allows("https://b.example.c.example/")
        );
        assert!(!allows("https://b.example@c.example/"));
    }
}
