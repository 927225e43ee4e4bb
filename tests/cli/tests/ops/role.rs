//! A master is held to its role, by hooks and by an alert.

use super::*;
use serde_json::json;

impl Workspace {
    /// What the master's hook prints for this event.
    fn hook(&self, event: Value) -> String {
        self.folder.write("scratch/event", event.to_string());
        let out = self.ask(1, "workflow ops boot --hook < scratch/event").exits(0).out;
        out.strip_suffix("exit 0\n").unwrap().into()
    }

    fn refuses(&self, tool: &str, input: Value) -> bool {
        let (event, cwd) = ("PreToolUse", self.folder.path(""));
        let event =
            json!({ "hook_event_name": event, "cwd": cwd, "tool_name": tool, "tool_input": input });
        let said = self.hook(event);
        assert!(said.is_empty() || said.contains(r#""permissionDecision":"deny""#), "{said}");
        !said.is_empty()
    }

    fn refuses_line(&self, line: &str) -> bool {
        self.refuses("Bash", json!({ "command": line }))
    }
}

#[test]
fn the_hook_refuses_what_the_role_prohibits_and_nothing_else() {
    let it = Workspace::started("process", "research");
    let file = |path: &str| json!({ "file_path": it.folder.path(path) });
    let patch =
        |path: &str| json!({ "command": format!("*** Begin Patch\n*** Add File: {path}\n+x") });
    assert!(
        it.refuses("Write", file("api/src/new")) && it.refuses("Edit", file("scratch/../api/a"))
    );
    assert!(it.refuses("apply_patch", patch("api/new")));
    assert!(!it.refuses("Read", file("api/a")) && !it.refuses("Write", file("api-notes/a")));
    assert!(
        !it.refuses("apply_patch", patch("scratch/tasks.toml"))
            && !it.refuses("Write", file("new"))
    );
    for line in [
        "cd api && git commit -m 'a; b'",
        "(cd api; A=1 git -c a.b=c --no-pager commit)",
        "git -C api merge next",
        "git commit",
        "git -C api status\ngit -C api push",
    ] {
        assert!(it.refuses_line(line), "{line}");
    }
    for line in
        ["git -C api log --grep commit", "cd api; echo git commit", "git -C ops commit", "'"]
    {
        assert!(!it.refuses_line(line), "{line}");
    }
    let prompt = json!({ "hook_event_name": "UserPromptSubmit" });
    assert!(it.hook(prompt.clone()).contains("research. Prohibited: write, merge, push, deploy"));
    it.folder.write("scratch/event", prompt.to_string());
    assert_eq!(it.owner("ops boot --hook < scratch/event").exits(0).out, "");

    it.take_role("feature");
    assert!(!it.refuses("Write", file("api/a")) && !it.refuses_line("git -C api commit"));
    assert!(it.refuses_line("git -C api push"));
    it.start("succeed");
    assert!(it.refuses("Write", file("api/a")), "it is frozen");
}

#[test]
fn a_commit_by_a_master_that_only_reads_is_an_alert() {
    const COMMIT: &str = "git -C api commit -qm Mine --allow-empty";
    let it = Workspace::started("process", "research");
    it.folder.paste(COMMIT).exits(0);
    it.owner("ops doctor").exits(0).prints("no alerts");

    it.ask(1, COMMIT).exits(0);
    let head = it.folder.paste("git -C api rev-parse --short HEAD").out;
    let alert = format!("write as research, and moved main of api to {}", head.trim());
    it.owner("ops doctor").exits(1).prints("gate bypass").prints(&alert);
    it.take_role("feature");
    it.ask(1, COMMIT).exits(0);
    let alerts = it.owner("ops doctor").exits(1).prints(&alert).out;
    assert_eq!(alerts.matches("gate bypass").count(), 1, "{alerts}");
}

#[test]
fn after_a_compaction_the_master_answers_from_memory_before_it_acts() {
    let it = Workspace::started("process", "feature");
    let told = it
        .hook(json!({ "hook_event_name": "SessionStart", "session_id": "s", "source": "compact" }));
    assert!(told.contains("workflow ops recall") && !told.contains("feature"), "{told}");
    assert_eq!(it.hook(json!({ "hook_event_name": "UserPromptSubmit" })), told);
    it.ask(1, "workflow ops boot").prints(&told);
    it.ask(1, "workflow ops dispatch t tasks.toml").exits(1).says("answer `ops recall` first");
    it.ask(1, "workflow ops recall role=research tracks=t")
        .prints("20% recalled")
        .prints("ops succeed");
    it.ask(1, "workflow ops boot").prints("feature, locked");
    it.ask(1, "workflow ops handoff t").exits(0);
}

#[test]
fn the_task_file_that_boot_shows_is_sound_and_init_keeps_the_owners_settings() {
    let it = Workspace::new("claude-code");
    let boot = it.owner("ops boot").exits(0).out;
    let example =
        boot.split_once("# Task files").unwrap().1.lines().filter(|it| it.starts_with("    "));
    it.folder
        .write("scratch/tasks.toml", Vec::from_iter(example).join("\n").replace("backend", "api"));
    it.owner("supervise scratch/tasks.toml --dry-run").exits(0).prints("cargo test");

    it.folder.write(".claude/settings.json", "{}");
    it.owner("ops init").exits(0).says("is left as it is").prints("PreToolUse");
    assert_eq!(it.folder.paste("cat .claude/settings.json").out, "{}");
}
