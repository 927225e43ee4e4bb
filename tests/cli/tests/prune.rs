//! `prune`.

use crate::support::*;

#[test]
fn it_deletes_only_when_told_and_only_what_is_finished() {
    let folder = Folder::new();
    folder.line("run build").exits(0);
    folder.line("run build --max-agents 1").exits(1);
    folder.line("run quiz").exits(3);
    folder.line("prune").prints("build:1").prints("Add --yes to delete 1 run.");
    folder.line("prune --yes --older-than 1h").prints("nothing to delete");
    folder.line("prune --yes --state waiting").exits(2).says("unfinished");
    assert_eq!(folder.ids("").len(), 3);

    folder.line("prune --yes").prints("Deleted 1 run.");
    assert_eq!(folder.ids(""), ["quiz:1", "build:2"]);
    folder.line("prune --yes --state failed,stopped").exits(0);
    assert_eq!(folder.ids(""), ["quiz:1"]);
}

#[test]
fn it_spares_the_ancestors_of_a_fork_that_stays() {
    let folder = Folder::new();
    folder.line("run build --id a").exits(0);
    folder.line("fork a --id b").exits(0);
    folder.line_with("EDITED", "fork b --id c").exits(3);
    folder.line("prune --yes").prints("Spared b: a fork").prints("Spared a: a fork");
    folder.line_with("EDITED", "resume c --keep all").exits(0);
    folder.line("prune --yes").prints("Deleted 3 runs.");
}

#[test]
fn it_spares_work_until_that_is_merged_or_thrown_away() {
    for settle in [&["merge", "--ff-only"], &["update-ref", "-d"]] {
        let folder = Folder::new();
        let git = |args: &[&str]| {
            let person = ["-c", "user.name=Test", "-c", "user.email=test@example.com"];
            Started::new(&mut folder.program("git", &[&person, args].concat())).wait().exits(0);
        };
        git(&["init"]);
        git(&["commit", "--allow-empty", "-m", "Begin"]);
        let reference = folder.line("run patch").json();
        let reference = reference.as_str().unwrap();
        folder.line("show patch:1 a0").prints("patch.txt");
        folder.line("prune --yes").prints(&format!("Spared patch:1: {reference} is not merged"));
        git(&[settle[0], settle[1], reference]);
        folder.line("prune --yes").prints("Deleted 1 run.");
    }
}
