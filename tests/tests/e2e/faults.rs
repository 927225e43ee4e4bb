//! The manual's list of faults names real tests.

use std::{fs, path::Path};

fn sources(folder: &Path, all: &mut String) {
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if name.ends_with(".rs") {
            *all += &fs::read_to_string(path).unwrap();
        } else if path.is_dir() && !name.starts_with('.') && name != "target" {
            sources(&path, all);
        }
    }
}

#[test]
fn every_fault_in_the_manual_has_its_test() {
    let (root, mut code) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), String::new());
    sources(&root, &mut code);
    let page = fs::read_to_string(root.join("docs/faults.md")).unwrap();
    let rows = page.lines().filter(|line| line.matches(" | ").count() == 2);
    let tests = rows.filter_map(|row| row.rsplit(" | ").next()?.strip_suffix(" |"));
    let tests = Vec::from_iter(tests.filter(|it| *it != "Test").map(|it| it.trim_matches('`')));
    let missing = Vec::from_iter(tests.iter().filter(|it| !code.contains(&format!("fn {it}()"))));
    assert!(tests.len() > 40 && missing.is_empty(), "{missing:?}");
}
