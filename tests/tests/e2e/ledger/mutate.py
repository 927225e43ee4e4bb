"""Breaks each replay rule in turn, and checks that the tests notice.

    python3 tests/tests/e2e/ledger/mutate.py SCRATCH_DIRECTORY [CASES [MUTANT...]]

It copies the workspace to the scratch directory and puts every mutation into the copy behind a
switch, so that one build serves them all. Each mutant meets the ledger check first, and if that
passes, the other end-to-end tests and the runtime's own. It fails if a mutant survives them all or
no longer applies. If mutants are named, it tries only those.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[4]
RULES = "replay/rules.rs"

# Besides these, each function in `RULES` is left out in turn.
# By file: what breaks, the code with the expression to replace in «», and the wrong expression.
MUTATIONS: dict[str, list[tuple[str, str, str]]] = {
    RULES: [
        ("any once step is idempotent", "if «facts.idempotent»", "true"),
        ("no once step is idempotent", "if «facts.idempotent»", "false"),
        ("a fork's once steps are unknown", "let answer = «facts.shared.as_ref()»", "None::<&Elsewhere>"),
        ("a new emit passes over effects", "«wanted.step.class == Class::Emit»", "false"),
        ("all code counts as patched", "«it.node(earlier).id > wanted.position.patched»", "false"),
        ("a begun agent passes over effects", "«before.contains(&it.node(index).id)»", "false"),
        ("no code counts as patched", "«it.node(earlier).id > wanted.position.patched»", "true"),
    ],
    "replay/verdicts.rs": [
        ("a changed step is redone unasked", "if «self.is_redone(wanted, id, is_once)»", "true"),
        ("a doubt is redone unasked", "if «self.is_redone(wanted, id, true)»", "true"),
        ("an old redo covers new outcomes", "«id < *asked»", "true"),
        ("an answer redoes the steps under its key", "«!self.history.asked_at.contains(order)»", "true"),
        ("a call releases another's session", "«self.history.is_session(node.id)» && !node.has", "false"),
        ("retries start again after a crash", "Withheld::Retried(made)) => «made»", "0"),
    ],
    "replay/matching.rs": [
        ("arguments are ignored", "place.fingerprint\n                && «node.has_arguments_of(wanted.step)»", "true"),
        ("the fingerprint is ignored", "«node.place.fingerprint == place.fingerprint»", "true"),
        ("an answer serves many steps", "(node.claimed, node.shared, node.moved) = («true», false, moves)", "node.class == Class::Mark"),
        ("no answer moves", "None => «self.find_moved(wanted)»", "Ok(None)"),
    ],
    "replay/past.rs": [
        ("steps wait for those inside tools", "binds && «node.is_beside(step)»", "true"),
        ("an edit rewrites the past", "_ => «node.rested_by > self.revised» || (node.is_effect", "false"),
    ],
    "replay/retry.rs": [
        ("going on retries failures", "if «!(retry.ended_branches || retry.handled || retry.redo_failed)»", "false"),
        ("no effect rests on a failure", "is_final = «node.rested_by > 0»", "false"),
        ("a gate's timeout is retried", "|| «node.is_decision()»", "false"),
    ],
    "replay/sessions.rs": [
        ("an edited agent forgets its effects", "(is_unchanged || «node.is_effect» ||", "false"),
        ("no edit applies to a begun agent", "&& («is_unchanged» ||", "true"),
    ],
    "engine/agent/tool_call.rs": [
        ("any tool is idempotent", "let idempotent = «call.is_idempotent» ||", "true"),
        ("no tool needs its approval", "risk.filter(|_| «!self.is_approved» &&", "false"),
        ("an approval covers a redo", "self.is_approved = «false»;", "true"),
        ("outcomes move out of a tool", "let salt = «step.step.place.request.short()»;", "0"),
    ],
    "engine/step/phases.rs": [
        ("a retry starts its agent over", "(«plan.session.or(session)»,", "plan.session"),
        ("an unknown outcome is an error", "(«may_have_acted» && !error.kind()", "false"),
    ],
    "engine/step/execution.rs": [
        ("a once step acts before its intent", "if «is_guarded» || is_fallback", "false"),
        ("a reservation is not synced", "&& «run.ledger.is_strict»)", "false"),
    ],
    "engine/journal.rs": [("a result is seen before its commit", "«stored.await?»;", "drop(stored)")],
    "engine/ledger.rs": [("reservations do not count", "«totals.spent + totals.reserved»", "totals.spent")],
    "record/codec.rs": [
        ("the checksum is ignored", "«checksum(number, body) == u32::from_le_bytes(*sum)»", "true"),
    ],
}

SWITCH = """
static MUTANT: std::sync::LazyLock<String> =
    std::sync::LazyLock::new(|| std::env::var("MUTANT").unwrap_or_default());
"""


def mutate(file: str, code: str) -> tuple[str, list[str]]:
    """Gives the code with its switches, and their names."""
    insertions, names = [], []
    if file == RULES:
        listed = " ".join(re.findall(r"const \w*RULES[^=]*=\s*\[([^]]*)]", code))
        for rule in dict.fromkeys(re.findall(r"\w+", listed)):
            body = re.search(rf"fn {rule}\([^{{]*{{", code).end()
            insertions.append((body, f'if *crate::MUTANT == "{rule}" {{ return None; }}'))
            names.append(rule)
    for name, marked, wrong in MUTATIONS[file]:
        before, right, after = re.split("[«»]", marked)
        if code.count(before + right + after) != 1:
            sys.exit(f"{file} no longer has exactly one place for: {name}")
        start = code.index(before + right + after) + len(before)
        insertions.append((start, f'(if *crate::MUTANT == "{name}" {{ {wrong} }} else {{ '))
        insertions.append((start + len(right), " })"))
        names.append(name)
    for at, text in sorted(insertions, reverse=True):
        code = code[:at] + text + code[at:]
    return code, names


def prepare(scratch: Path) -> list[str]:
    """Makes the mutated copy, and gives the names of the mutants."""
    files = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    mutants = []
    for file in files.strip("\0").split("\0"):
        content, copy = (ROOT / file).read_bytes(), scratch / file
        module = file.removeprefix("workflow-runtime/src/")
        if module == "lib.rs":
            content = b"#![allow(unused)]\n" + content + SWITCH.encode()
        elif module in MUTATIONS:
            code, names = mutate(module, content.decode())
            content, mutants = code.encode(), mutants + names
        # A file that is left alone is not built again.
        if not copy.exists() or copy.read_bytes() != content:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    return mutants


def build(scratch: Path) -> dict[str, str]:
    """Gives the test programs by name."""
    command = "cargo test --no-run --message-format=json-render-diagnostics --lib --test e2e"
    command += " -p workflow-tests -p workflow-runtime --config profile.dev.opt-level=1"
    built = subprocess.check_output(command.split(), cwd=scratch, text=True)
    messages = map(json.loads, built.splitlines())
    return {it["target"]["name"]: it["executable"] for it in messages if it.get("executable")}


def main() -> None:
    """Prints what catches each mutant."""
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    scratch, cases = Path(sys.argv[1]).resolve(), (sys.argv[2:] or ["3000"])[0]
    mutants, named = prepare(scratch), sys.argv[3:]
    if unknown := set(named) - set(mutants):
        sys.exit(f"There are no such mutants: {sorted(unknown)}")
    programs = build(scratch)
    suites = [
        ("ledger", "tests", [programs["e2e"], "ledger::"]),
        # The switch is at the crate's root, which no layer may import from.
        ("end to end", "tests", [programs["e2e"], "--skip", "ledger::", "--skip", "layers::"]),
        ("unit", "workflow-runtime", [programs["workflow_runtime"]]),
    ]

    def catch(mutant: str) -> str | None:
        settings = {**os.environ, "MUTANT": mutant, "LEDGER_CASES": cases, "LEDGER_TRIES": "0"}
        for suite, folder, command in suites:
            try:
                ran = subprocess.run(
                    command, cwd=scratch / folder, env=settings, capture_output=True, text=True, timeout=600, check=False
                )
            except subprocess.TimeoutExpired:
                return f"{suite}: it hangs"
            if ran.returncode:
                seeds = re.findall(r'LEDGER_SEED=(\d+) breaks ("[^"]+")', ran.stdout)
                first = min(seeds, key=lambda it: int(it[0]), default=None)
                tests = re.findall(r"test (\S+) \.\.\. FAILED", ran.stdout) or ["it aborts"]
                return f"{suite}: " + (f"seed {first[0]} breaks {first[1]}" if first else tests[0])
        return None

    if failure := catch(""):
        sys.exit(f"The tests fail without any mutation. {failure}")
    survivors = 0
    for mutant in named or mutants:
        caught = catch(mutant)
        survivors += caught is None
        print(f"{mutant:42}{caught or 'SURVIVES'}", flush=True)
    sys.exit(f"{survivors} survived" if survivors else 0)


if __name__ == "__main__":
    main()
