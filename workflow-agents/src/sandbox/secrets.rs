//! Which files and variables hold credentials.

use crate::{git::Git, process::Scratch};
use parking_lot::Mutex;
use regex::Regex;
use std::{
    collections::{BTreeMap, HashSet},
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

/// How many folders deep a checkout is searched. A monorepo's `apps/web/.env` is at 3.
const DEPTH: usize = 5;
/// The same for the folders around it. `~/code/team/shop/apps/web/.env` is at 6.
const WIDE_DEPTH: usize = 8;
/// How long that search is good for. It can take a second, and so is not made for each step.
const WIDE_SEARCH_LASTS: Duration = Duration::from_secs(60);
/// Large folders that tools make.
const GENERATED: &[&str] =
    &[".git", "node_modules", "target", "vendor", "venv", "site-packages", "__pycache__"];
const KEY_FILES: &[&str] = &[".pem", ".key", ".p12"];

fn has_ending(name: &str, endings: &[&str]) -> bool {
    endings.iter().any(|end| name.ends_with(end))
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is sound")
}

/// The user and password of a URL. An SSH user is no secret.
static LOGIN: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(https?://)[^/@\s]+@|(://)[^/@:\s]*:[^/@\s]+@"));

/// The variables of this process that look like secrets, or lead to a service that has some.
pub(crate) fn variables() -> impl Iterator<Item = OsString> {
    let is_hidden = |(name, value): &(OsString, OsString)| {
        is_secret_variable(&name.to_string_lossy().to_uppercase(), &value.to_string_lossy())
    };
    std::env::vars_os().filter(is_hidden).map(|(name, _)| name)
}

fn is_secret_variable(name: &str, value: &str) -> bool {
    const PARTS: &[&str] =
        &["TOKEN", "SECRET", "PASSW", "PASSPHRASE", "CREDENTIAL", "APIKEY", "ASKPASS", "WEBHOOK"];
    const WORDS: &[&str] = &["KEY", "PASS", "AUTH", "PAT", "DSN", "COOKIE"];
    // Git's come as a set, which it refuses in part.
    const STARTS: &[&str] = &["GIT_CONFIG_COUNT", "GIT_CONFIG_VALUE_", "DOCKER_HOST", "DBUS_"];
    PARTS.iter().any(|part| name.contains(part))
        || name.split('_').any(|word| WORDS.contains(&word))
        || name.ends_with("_PWD")
        || STARTS.iter().any(|start| name.starts_with(start))
        // Without its proxy a program has no network.
        || (LOGIN.is_match(value) && !name.ends_with("_PROXY"))
}

/// A settings file's text without its logins, so that a registry's address still applies.
pub(super) fn without_logins(text: &str) -> String {
    static SETTING: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"(?i)^[^=\[]*(_auth|token|password|extraheader|npmAuth\w*|smtppass)[\s\x22]*[=: ]")
    });
    let kept = text.lines().filter(|line| !SETTING.is_match(line));
    kept.map(|line| LOGIN.replace_all(line, "$1$2").into_owned() + "\n").collect()
}

fn has_secret_name(name: &OsStr) -> bool {
    const NAMES: &[&str] = &[".envrc", ".netrc", ".npmrc", ".pypirc", ".pgpass", ".dev.vars"];
    const SAMPLES: &[&str] = &["example", "sample", "template", "dist"];
    let name = name.to_string_lossy().to_lowercase();
    let is_sample = name.split('.').any(|part| SAMPLES.contains(&part));
    let is_key = ["id_rsa", "id_ecdsa", "id_ed25519"].contains(&&*name)
        || has_ending(&name, &[".env", ".tfstate"])
        || has_ending(&name, KEY_FILES);
    !is_sample && (is_key || name.starts_with(".env.") || NAMES.contains(&&*name))
}

/// Whether a file is named like one with secrets. What a repository has committed is none.
pub(crate) fn is_secret_file(path: &Path) -> bool {
    let Some((folder, name)) = path.parent().zip(path.file_name()) else { return false };
    let is_tracked = || {
        let name = format!(":(literal){}", name.to_string_lossy());
        Git::at(folder).bytes(&["ls-files", "--", &name]).is_ok_and(|it| !it.is_empty())
    };
    has_secret_name(name) && path.is_file() && !is_tracked()
}

/// Whether a step that works in the home directory, or above it, has come to a hidden entry of it.
pub(crate) fn is_in_home(directory: &Path, path: &Path) -> bool {
    let home = std::env::home_dir().and_then(|it| it.canonicalize().ok());
    let inner =
        home.filter(|it| it.starts_with(directory)).and_then(|it| path.strip_prefix(it).ok());
    inner.is_some_and(|it| it.to_string_lossy().starts_with('.'))
}

/// Those in a project, outside its hidden folders.
pub(super) fn files(project: &Path) -> Vec<PathBuf> {
    search(project, DEPTH, is_hidden)
}

/// Those in a folder that holds projects, such as the home directory, and in their hidden folders.
/// It leaves out [`KEY_FILES`], of which toolchains and test suites have thousands.
pub(super) fn files_around(folder: &Path) -> Arc<[PathBuf]> {
    type Found = (Instant, Arc<[PathBuf]>);
    static FOUND: Mutex<BTreeMap<PathBuf, Found>> = Mutex::new(BTreeMap::new());
    let mut found = FOUND.lock();
    found.retain(|_, (at, _)| at.elapsed() < WIDE_SEARCH_LASTS);
    let search = || {
        let is_left_out = |it: &ignore::DirEntry| {
            // The hidden folders of a home directory are large, and out of reach anyway.
            let home = || std::env::home_dir().and_then(|it| it.canonicalize().ok());
            (is_hidden(it) && it.path().parent() == home().as_deref())
                // Listing a worktree would look as if its `setup` had done so.
                || super::repository::around(it.path()).is_some()
        };
        let mut files = search(folder, WIDE_DEPTH, is_left_out);
        files.retain(|file| !has_ending(&file.to_string_lossy().to_lowercase(), KEY_FILES));
        (Instant::now(), files.into())
    };
    found.entry(folder.into()).or_insert_with(search).1.clone()
}

/// Takes out the files that a project's repository has committed, which are no secrets.
pub(super) fn drop_tracked(files: &mut Vec<PathBuf>, project: &Path) {
    if files.iter().any(|it| it.starts_with(project)) {
        let tracked = Git::at(project).fields(&["ls-files", "-z"]).unwrap_or_default();
        let tracked: HashSet<_> = tracked.iter().map(|it| project.join(it)).collect();
        files.retain(|it| !tracked.contains(it));
    }
}

fn is_hidden(entry: &ignore::DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(b".")
}

fn search(folder: &Path, depth: usize, is_left_out: fn(&ignore::DirEntry) -> bool) -> Vec<PathBuf> {
    let is_searched = move |entry: &ignore::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_folder = entry.file_type().is_some_and(|it| it.is_dir());
        // Another process's `TMPDIR` may be here, whose steps end before their files can be hidden.
        let is_scratch = Scratch::attempt(entry.file_name()).is_some();
        !(is_folder && (is_left_out(entry) || GENERATED.contains(&&*name) || is_scratch))
    };
    let mut walk = ignore::WalkBuilder::new(folder);
    walk.standard_filters(false).max_depth(Some(depth)).filter_entry(is_searched);
    let named = walk.build().flatten().filter(|it| has_secret_name(it.file_name()));
    named.map(ignore::DirEntry::into_path).filter(|it| it.is_file()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_known_by_their_names_and_logins() {
        for name in [
            "GH_TOKEN",
            "AWS_SECRET_ACCESS_KEY",
            "PGPASSWORD",
            "SSH_AUTH_SOCK",
            "DB_PASS",
            "MYSQL_PWD",
        ] {
            assert!(is_secret_variable(name, "x"), "{name}");
        }
        for name in ["PATH", "PWD", "GIT_AUTHOR_NAME", "KEYBOARD", "SSL_CERT_FILE"] {
            assert!(!is_secret_variable(name, "x"), "{name}");
        }
        assert!(is_secret_variable("DATABASE_URL", "postgres://kim:pw@db/shop"));
        assert!(!is_secret_variable("DATABASE_URL", "postgres://kim@db/shop"));
        for (name, is_secret) in
            [(".env", true), (".env.local", true), ("prod.env", true), (".env.example", false)]
        {
            assert_eq!(has_secret_name(name.as_ref()), is_secret, "{name}");
        }
    }

    #[test]
    fn a_settings_file_keeps_its_addresses() {
        let text = "registry=https://kim:pw@npm.example/\n//npm.example/:_authToken=abc\n\
                    [remote \"a\"]\n\turl = ssh://git@example/a\n\textraheader = bearer abc\n";
        let kept = "registry=https://npm.example/\n[remote \"a\"]\n\turl = ssh://git@example/a\n";
        assert_eq!(without_logins(text), kept);
    }
}
