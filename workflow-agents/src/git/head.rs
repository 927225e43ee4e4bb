//! Reads HEAD from git's files. Every run does this as it starts, which is too often to start git.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
};

/// Git follows no more symbolic refs than this either.
const MOST_LINKS: usize = 5;

/// The root of the checkout that a directory is in, and its commit. A repository that keeps its
/// refs in a reftable gives nothing.
pub(crate) fn read(directory: &Path) -> Option<(&Path, String)> {
    let top = directory.ancestors().find(|top| top.join(".git").exists())?;
    let own = match line(top.join(".git")) {
        // A linked worktree or a submodule.
        Some(link) => top.join(link.strip_prefix("gitdir: ")?),
        None => top.join(".git"),
    };
    let common = own.join(line(own.join("commondir")).unwrap_or_default());
    let mut value = line(own.join("HEAD"))?;
    for _ in 0..MOST_LINKS {
        let Some(name) = value.strip_prefix("ref: ") else { break };
        value = line(common.join(name)).or_else(|| packed(&common, name))?;
    }
    let is_id = matches!(value.len(), 40 | 64) && value.bytes().all(|it| it.is_ascii_hexdigit());
    is_id.then_some((top, value))
}

fn line(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim_end_matches(['\r', '\n']).to_owned())
}

fn packed(common: &Path, name: &str) -> Option<String> {
    let lines = BufReader::new(File::open(common.join("packed-refs")).ok()?).split(b'\n');
    lines.map_while(Result::ok).find_map(|line| {
        let id = line.strip_suffix(name.as_bytes())?.strip_suffix(b" ")?;
        String::from_utf8(id.to_vec()).ok()
    })
}

#[cfg(test)]
mod tests {
    use crate::git::Git;

    #[test]
    fn it_agrees_with_git() {
        for format in ["--object-format=sha1", "--object-format=sha256"] {
            let temp = tempfile::tempdir().unwrap();
            let (main, linked) = (temp.path().join("my 저장소"), temp.path().join("linked"));
            std::fs::create_dir_all(main.join("inner")).unwrap();
            let git = |at, line: &str| {
                let settings = ["-c", "commit.gpgsign=false", "-c", "init.defaultRefFormat=files"];
                Git::at(at)
                    .text(&Vec::from_iter(settings.into_iter().chain(line.split(' '))))
                    .unwrap()
            };
            git(&main, &format!("init -b feature/é {format}"));
            assert_eq!(super::read(&main), None);
            for (at, line) in [
                (&main, "commit --allow-empty -m one"),
                (&main, "pack-refs --all"),
                (&main, "commit --allow-empty -m two"),
                (&main, "worktree add ../linked"),
                (&linked, "commit --allow-empty -m three"),
                (&linked, "pack-refs --all"),
                (&main, "checkout --detach HEAD^"),
            ] {
                git(at, line);
                let expected = Some((at.as_path(), git(at, "rev-parse HEAD")));
                assert_eq!(super::read(&at.join("inner")), expected, "after {line}");
            }
        }
    }
}
