//! The Markdown files: handoffs, knowledge and memory.

use super::*;

const TEXT: &str = "Writes to the production database go through the app, and never through psql.";

fn promotion(id: &str, text: &str, replaces: Replaces) -> Promotion {
    let (evidence, summary) = ("the outage in run 7".into(), Some("No direct writes".into()));
    Promotion { id: id.into(), text: text.into(), evidence, summary, replaces }
}

fn pointer(key: &str, path: &str, summary: &str) -> Pointer {
    Pointer { key: key.into(), path: path.into(), summary: summary.into() }
}

#[test]
fn contract_knowledge_duplication() {
    let it = Workspace::new();
    let owner = it.owner();
    owner.promote(promotion("db", TEXT, Replaces::Nothing)).unwrap();
    refused(owner.promote(promotion("DB", "Something else", Replaces::Nothing)), "exists");
    let reworded = format!("# Rule\n\n{}", TEXT.to_uppercase().replace(' ', "\n"));
    refused(
        owner.promote(promotion("twin", &reworded, Replaces::Nothing)),
        "db.md says this already",
    );
    owner.promote(promotion("db", &format!("{TEXT} Reads may."), Replaces::Itself)).unwrap();
    owner.promote(promotion("db-2", TEXT, Replaces::Other("db".into()))).unwrap();
    assert_eq!(it.read("ops/knowledge/db.md"), "Superseded by [db-2](db-2.md).\n");
    assert_eq!(
        owner.pointers().unwrap(),
        [pointer("db-2", "ops/knowledge/db-2.md", "No direct writes")]
    );
    assert_eq!(git(&it.root.join("ops"), &["rev-list", "--count", "HEAD", "knowledge/db.md"]), "3");
    it.write("scratch/thoughts.md", TEXT);
    assert_eq!(it.alerts(), []);

    it.write("ops/knowledge/copy.md", it.read("ops/knowledge/db-2.md"));
    it.write("notes/rules.md", TEXT);
    let evidence = Vec::from_iter(owner.doctor().unwrap().into_iter().map(|it| it.evidence));
    let expected = [
        "notes/rules.md is not where knowledge is kept",
        "ops/knowledge/copy.md is not committed",
        "ops/knowledge/db-2.md is a copy of ops/knowledge/copy.md",
    ];
    assert_eq!(evidence, expected);
}

#[test]
fn contract_memory_pointer() {
    let it = Workspace::with("process", "pointers = 2");
    let owner = it.owner();
    it.write("api/loose.md", "Not committed");
    refused(owner.point(pointer("a", "api/RULES.md", &TEXT.repeat(3))), "over 200 characters");
    for path in ["api/gone.md", "api/loose.md", "ops/charter.md"] {
        refused(owner.point(pointer("a", path, "Short")), "neither promoted");
    }
    owner.point(pointer("a", "api/RULES.md", "Short")).unwrap();
    refused(owner.point(pointer("b", "api/RULES.md", "Again")), "two pointers");
    owner.point(pointer("b", "web/RULES.md#top", "See [this](x): 규칙")).unwrap();
    refused(owner.promote(promotion("c", TEXT, Replaces::Nothing)), "at most 2");
    assert!(!it.root.join("ops/knowledge/c.md").exists());

    git(&it.root.join("web"), &["mv", "RULES.md", "moved.md"]);
    git(&it.root.join("web"), &["commit", "-qm", "Move"]);
    assert_eq!(it.alerts(), [AlertKind::MemoryBloat]);
    owner.forget("b").unwrap();
    assert_eq!(it.alerts(), []);
    it.write("ops/memory.md", it.read("ops/memory.md") + TEXT);
    refused(owner.boot(), "memory.md: line 4");
    assert!(it.alerts().contains(&AlertKind::MemoryBloat));
}

#[test]
fn contract_handoff_singularity() {
    let it = Workspace::new();
    let owner = it.owner();
    it.take_role("feature");
    assert_eq!(owner.handoff("t", &Notes::default()).unwrap(), ["Objective", "Recovery Notes"]);
    it.replace(
        "ops/handoffs/t.md",
        "## Objective\n",
        "## Mine\n\nKeep me\n\n## Objective\nBy hand\n",
    );
    let next = Some("Go on\n## Objective\nStatus: draft".into());
    assert!(owner.handoff("t", &Notes { next, ..Notes::default() }).unwrap().is_empty());
    owner.handoff("t", &Notes::default()).unwrap();
    let (text, head) =
        (it.read("ops/handoffs/t.md"), git(&it.root.join("api"), &["rev-parse", "HEAD"]));
    for kept in ["Keep me", "By hand", "- Status: live", &format!("api at {head}")] {
        assert!(text.contains(kept), "no {kept} in {text}");
    }

    it.write("ops/handoffs/2027-01-02.md", &text);
    refused(owner.handoff("t", &notes()), "second live handoff");
    refused(owner.dispatch("t", it.plan("api", "true")), "stale handoff");
    fs::remove_file(it.root.join("ops/handoffs/2027-01-02.md")).unwrap();
    it.replace("ops/handoffs/t.md", "Measured: 2", "Measured: 2001-01-01T00:00:00Z\n");
    assert!(it.alerts().contains(&AlertKind::StaleHandoff));
    owner.handoff("t", &notes()).unwrap();
    assert_eq!(it.alerts(), []);
}

#[test]
fn files_saved_on_windows_read_like_clean_ones() {
    let it = Workspace::new();
    let owner = it.owner();
    owner.handoff("t", &notes()).unwrap();
    owner.point(pointer("규칙", "api/RULES.md", "Règles")).unwrap();
    let clean = owner.boot().unwrap();
    for path in ["ops/charter.md", "ops/handoffs/t.md", "ops/memory.md"] {
        let text = format!("\u{feff}{}", it.read(path).replace('\n', "\r\n"));
        it.write(path, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)));
        assert_eq!(owner.boot().unwrap(), clean);
        it.write(path, text);
        assert_eq!(owner.boot().unwrap(), clean);
    }
    it.replace("ops/charter.md", "[master]", "boot_byte = 1\r\n[master]");
    refused(owner.adopt(None), "ops/charter.md: line 4: unknown field `boot_byte`");
}
