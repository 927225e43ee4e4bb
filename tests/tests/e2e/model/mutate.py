"""Breaks each replay rule in turn, and checks that the model test notices.

    python3 tests/tests/e2e/model/mutate.py SCRATCH_DIRECTORY [CASES]

It copies the runtime to the scratch directory and puts every mutation into the copy behind a
switch, so that one build serves them all. It fails if a mutant survives or no longer applies.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[3]

# By file: what breaks, the code with the expression to replace in «», and the wrong expression.
MUTATIONS: dict[str, list[tuple[str, str, str]]] = {
    "record/replay.rs": [
        ("the request is ignored", "&& «node.place.request == place.request»\n                && (any", "true"),
        ("reads ignore the fingerprint", "(«anywhere» || unaided", "anywhere || *class == Class::Reading"),
        ("writes ignore the fingerprint", "«node.place.after == place.after»", "*class == Class::Writing || node.place.after == place.after"),
        ("gates need the fingerprint", "let anywhere = «matches!(class, Class::Pure | Class::Value | Class::Emit | Class::Gate)»", "matches!(class, Class::Pure | Class::Value | Class::Emit)"),
        ("no_cache is loaded", "if «*no_cache» {", "false"),
        ("an answer serves many steps", "node.claimed = «true»;", "node.class == Class::Mark"),
        ("an edit is never noticed", "if «leads.contains(place.after, nodes)» {", "false"),
        ("every miss counts as an edit", "«self.at(&place.key).any(|it| known(it.1))» {", "self.at(&place.key).any(|it| known(it.1)) || { self.diverge(journal); true }"),
        ("a move is not stored", "dated || «node.place != *place» {", "false"),
        ("twins swap samples after an edit", "«generation(twin) == generation(index)»", "false"),
        ("values move between branches", "if «*class != Class::Value» {", "true"),
        ("a shifted list robs any branch", "«self.history.nodes[index].placed < changed»", "true"),
        ("a shifted list finds no twin", "«wanted.resized || self.is_displaced(place)»", "false"),
        ("a shifted writer is taken for new", "(«unseen» || wanted", "false"),
        ("a changed writer is taken for new", "(«here.or_else(moved)», Why", "{ let _ = moved; None }"),
        ("a sibling is asked about a held writer", "«own.is_none() && *class == Class::Writing»", "false"),
        ("a kept writer forgets its request", "«node.is_some_and(|node| node.place.request == place.request)»", "true"),
        ("a resume replays failures", "(«self.keep_failures» &&", "true"),
        ("a wake replays old failures", "«node.placed > self.history.began_before»", "true"),
        ("redo is ignored", "«!self.is_redone(&place.key, recorded.0, false)»", "true"),
        ("damage hides a moved writer", "«other.request == place.request»;", "false"),
        ("a failure is called new", "=> «Why::FailedBefore»,", "Why::New"),
        ("a changed request is called new", "=> «Why::RequestChanged»,\n            None => Why::New", "Why::New"),
    ],
    "record/load.rs": [
        ("a cut-off once step is forgotten", "«Some(Once::InDoubt(id, \"it was cut off\".into()))»", "None"),
        ("a failed once step is retried", "if «error.is_not_performed()» =>", "true"),
        ("spend is forgotten on resume", "«self.spent + spend»", "self.spent"),
        ("a cut-off call is free", "«self.spent + owed»", "self.spent"),
    ],
    "record/journal.rs": [
        ("a result is seen before its commit", "«stored.await?»;", "drop(stored)"),
        ("notes outlive a failed commit", "if «self.acks.control.error().is_some_and(|error| error.kind() == ErrorKind::Store)» {", "false"),
    ],
    "record/entry.rs": [
        ("the checksum is ignored", "«checksum(number, body) == u32::from_le_bytes(*sum)»", "true"),
    ],
    "step/leaf.rs": [
        ("outcomes are not in the fingerprint", "«answer.json.as_bytes()»", "&[][..]"),
        ("no_cache is saved", "«self.step.no_cache && finished.outcome.is_ok()»", "false"),
    ],
    "step/recall.rs": [
        ("a writer repeats unasked", "«self.run.replay.lock().is_redone(key, earlier.0, once)»", "true"),
    ],
    "step/once.rs": [
        ("a wake retries a once step", "«replay.find_failure(&place, &run.journal)»", "None"),
    ],
    "step/flight.rs": [
        ("a once step acts before its intent", "«self.once.is_some()» ||", "false"),
        ("a reservation is not synced", "«run.ledger.is_strict»", "false"),
    ],
    "gate/grant.rs": [
        ("an approval covers many executions", "tried || «spent»", "false"),
    ],
    "fanout/drive.rs": [
        ("the width is not in the fingerprint", "«&self.place.request.0»]),", "&[][..]"),
        ("a join forgets its branches", "«end.0»).collect()", "Hash::default().0"),
        ("fail_fast forgets what waited", "«self.ends.len() > self.started_before»", "false"),
        ("a fan-out may not always run one", "(«taken == 0» ||", "false"),
    ],
    "budget.rs": [
        ("reservations do not count", "«totals.spent + totals.reserved»", "totals.spent"),
    ],
}

CRATE = """[package]
name = "model"
edition = "2024"
[lib]
path = "lib.rs"
[dependencies]
workflow-runtime = { path = "../workflow-runtime", default-features = false, features = ["testing"] }
fastrand.workspace = true
futures-util.workspace = true
serde.workspace = true
serde_json.workspace = true
tokio = { workspace = true, features = ["macros", "test-util"] }
"""

SWITCH = """
static MUTANT: std::sync::LazyLock<String> =
    std::sync::LazyLock::new(|| std::env::var("MUTANT").unwrap_or_default());
"""

PROFILE = "\n[profile.release]\nopt-level = 1\nincremental = true\noverflow-checks = true\n"


def prepare(scratch: Path) -> None:
    """Makes a workspace of the mutated runtime and the model test."""
    for crate in ("workflow-macros", "workflow-runtime", "tests/fuzz"):
        shutil.copytree(ROOT / crate, scratch / crate, dirs_exist_ok=True, copy_function=shutil.copy)
    shutil.copy(ROOT / "Cargo.lock", scratch)
    manifest = (ROOT / "Cargo.toml").read_text()
    manifest = re.sub(r"members = \[[^]]*]", 'members = ["model"]', manifest)
    (scratch / "Cargo.toml").write_text(manifest.split("\n[profile.")[0] + PROFILE)
    (scratch / "model").mkdir(exist_ok=True)
    (scratch / "model/Cargo.toml").write_text(CRATE)
    (scratch / "model/lib.rs").write_text(f'#![cfg(test)]\n#[path = r"{HERE}/mod.rs"]\nmod model;\n')

    source = scratch / "workflow-runtime/src"
    lib = source / "lib.rs"
    lib.write_text("#![allow(unused_parens)]\n" + lib.read_text() + SWITCH)
    for file, mutations in MUTATIONS.items():
        code = (source / file).read_text()
        spots = []
        for name, marked, wrong in mutations:
            before, right, after = re.split("[«»]", marked)
            if code.count(before + right + after) != 1:
                sys.exit(f"{file} no longer has exactly one place for: {name}")
            start = code.index(before + right + after) + len(before)
            switch = f'(if *crate::MUTANT == "{name}" {{ {wrong} }} else {{ {right} }})'
            spots.append((start, start + len(right), switch))
        for start, end, switch in sorted(spots, reverse=True):
            code = code[:start] + switch + code[end:]
        (source / file).write_text(code)


def main() -> None:
    """Prints the first seed that catches each mutant."""
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    scratch, cases = Path(sys.argv[1]).resolve(), (sys.argv[2:] or ["20000"])[0]
    prepare(scratch)
    build = ["cargo", "test", "--release", "-p", "model", "--lib", "--no-run", "--message-format=json"]
    built = subprocess.run(build, cwd=scratch, stdout=subprocess.PIPE, text=True, check=False)
    if built.returncode:
        subprocess.run(build[:-1], cwd=scratch, check=True)
    binary = re.findall(r'"executable":"([^"]+)"', built.stdout)[-1]

    def test(mutant: str, *arguments: str) -> str:
        settings = {**os.environ, "MUTANT": mutant, "MODEL_CASES": cases, "MODEL_TRIES": "0"}
        ran = subprocess.run([binary, *arguments], env=settings, capture_output=True, text=True, check=False)
        return ran.stdout if ran.returncode else ""

    if failure := test(""):
        sys.exit(f"The test fails without any mutation:\n{failure}")
    survivors = 0
    for name in (name for mutations in MUTATIONS.values() for name, _, _ in mutations):
        seed = re.search(r"MODEL_SEED=(\d+) breaks rule (\w+)", test(name, "generated"))
        verdict = f"seed {seed[1]}, rule {seed[2]}" if seed else "no seed"
        # Only what the default number of cases misses needs a case of its own.
        if not seed or int(seed[1]) >= 400:
            named = re.findall(r"regressions::(\w+) \.\.\. FAILED", test(name, "regressions"))
            verdict += f"; {named[0]}" if named else "; no regression test"
            survivors += not (seed or named)
        print(f"{name:42}{verdict}", flush=True)
    sys.exit(f"{survivors} survived" if survivors else 0)


if __name__ == "__main__":
    main()
