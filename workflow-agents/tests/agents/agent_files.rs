//! Agents from Markdown files.

use std::fs;
use workflow_agents::agent_file::{load, load_all, parse};
use workflow_runtime::{Agent, Effort, Permissions};

const REVIEWER: &str = "---
name: reviewer
description: Use it like this: user: \"review\"
  and goes on: here
tools: Read, Grep Bash(git log:*, git diff:*), Edit
disallowedTools: [Edit]
model: sonnet
color: blue
effort: high
maxTurns: 9
max_usd: 0.5
---

검토하세요.

---
Be brief.
";

#[test]
fn a_claude_code_file_is_the_same_agent_however_it_was_saved() {
    let expected = Agent::new("reviewer")
        .instructions("검토하세요.\n\n---\nBe brief.")
        .tools(["read", "search", "Bash(git log:*, git diff:*)"])
        .model("claude-code/sonnet")
        .effort(Effort::High)
        .max_turns(9)
        .max_usd(0.5);
    let utf16 = format!("\u{feff}{REVIEWER}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let temp = tempfile::tempdir().unwrap();
    for bytes in [
        REVIEWER.into(),
        format!("\u{feff}{}", REVIEWER.replace('\n', "\r\n")).into_bytes(),
        format!("\n\n{}", REVIEWER.replacen("---", "--- ", 2).trim_end()).into_bytes(),
        utf16,
    ] {
        fs::write(temp.path().join("my agent.md"), bytes).unwrap();
        assert_eq!(load(temp.path().join("my agent.md")).unwrap(), expected);
    }
}

#[test]
fn what_a_file_leaves_out_grants_nothing() {
    assert_eq!(
        parse("Just prose.", "plain").unwrap(),
        Agent::new("plain").instructions("Just prose.")
    );
    assert_eq!(parse("---\n---", "bare").unwrap(), Agent::new("bare"));
    let front = |line: &str| parse(&format!("---\n{line}\n---\n"), "it").unwrap();
    assert_eq!(front("model: inherit\npermissionMode: bypassPermissions"), Agent::new("it"));
    assert_eq!(front("disallowedTools: Write").permissions, Permissions::Read);
    assert_eq!(front("permissions: write").permissions, Permissions::Write);
    for model in ["claude-code", "anthropic/claude-haiku-4-5", "codex", "fast"] {
        assert_eq!(front(&format!("model: {model}")).model.unwrap(), model);
    }
}

#[test]
fn a_mistake_is_named() {
    for (text, cause) in [
        ("---\nname: x\n", "no closing `---`"),
        ("---\nmax_uds: 1\n---", "no field `max_uds`"),
        ("---\nname: x\nmax_turns: many\n---", "line 3"),
        ("---\nmax_usd: -1\n---", "zero or more"),
        ("---\ntools: {a: b}\n---", "a list of tools"),
        ("---\npermissions: all\n---", "`all`"),
        ("---\npermissions: write\ndisallowedTools: Bash\n---", "needs a list of `tools`"),
    ] {
        let error = parse(text, "it").unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}

#[test]
fn a_directory_gives_each_agent_once() {
    let temp = tempfile::tempdir().unwrap();
    let agents = temp.path().join(".claude/agents");
    fs::create_dir_all(agents.join("team")).unwrap();
    for name in ["b.md", "team/a.MD", "README.md", "notes.txt", "._b.md"] {
        fs::write(agents.join(name), "Go.").unwrap();
    }
    let names: Vec<_> = load_all(&agents).unwrap().into_iter().map(|agent| agent.name).collect();
    assert_eq!(names, ["a", "b"]);

    fs::write(agents.join("c.md"), "---\nname: a\n---").unwrap();
    assert!(load_all(&agents).unwrap_err().message().contains("both define `a`"));
    fs::write(agents.join("c.md"), b"caf\xe9").unwrap();
    assert!(load_all(&agents).unwrap_err().message().contains("c.md: it is not UTF-8"));
    fs::write(agents.join("c.md"), "").unwrap();
    assert!(load_all(&agents).unwrap_err().message().ends_with("c.md: it is empty"));
}

#[test]
fn no_restriction_in_a_file_is_dropped() {
    let front = |front: &str| parse(&format!("---\n{front}\n---\n"), "it");
    let agent = front("isolation: worktree").unwrap();
    assert!(workflow_runtime::Request::new(agent, "Go.").isolated);
    assert!(front("isolation: container").unwrap_err().message().contains("worktree"));

    assert_eq!(front("tools: Read, Bash(ls:*)\ndisallowedTools: Bash").unwrap().tools, ["read"]);
    let error = front("tools: Bash\ndisallowedTools: Bash(rm:*)").unwrap_err();
    assert!(error.message().contains("cannot take `Bash(rm:*)` out"), "{error}");
    assert_eq!(front("tools: []").unwrap().permissions, Permissions::Read);
}

#[test]
fn a_pasted_file_is_read_or_refused_but_not_taken_for_prose() {
    let pasted = REVIEWER.replace("tools: ", "tools:\u{a0}");
    assert_eq!(parse(&pasted, "it").unwrap(), parse(REVIEWER, "it").unwrap());
    for above in ["```markdown", "# Reviewer\n", "<!-- A comment -->"] {
        let error = parse(&format!("{above}\n{REVIEWER}"), "it").unwrap_err();
        assert!(error.message().contains("must come first"), "{error}");
    }
}
