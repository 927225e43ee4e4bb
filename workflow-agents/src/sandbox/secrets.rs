//! Which files and variables hold credentials.

use crate::{git::Git, process::Scratch};
use regex::Regex;
use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::LazyLock,
};

/// How many folders deep a checkout is searched. A monorepo's `apps/web/.env` is at 3.
const DEPTH: usize = 5;
/// Large folders that tools make.
const GENERATED: &[&str] = &["node_modules", "target", "vendor", "venv", "__pycache__"];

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
        || [".env", ".pem", ".key", ".p12", ".tfstate"].iter().any(|end| name.ends_with(end));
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

/// Those in a folder and below it.
pub(super) fn files(folder: &Path) -> Vec<PathBuf> {
    let is_searched = |entry: &ignore::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_folder = entry.file_type().is_some_and(|it| it.is_dir());
        // Another process's `TMPDIR` may be here, whose steps end before their files can be hidden.
        let is_scratch = Scratch::attempt(entry.file_name()).is_some();
        !(is_folder && (name.starts_with('.') || GENERATED.contains(&&*name) || is_scratch))
    };
    let mut walk = ignore::WalkBuilder::new(folder);
    walk.standard_filters(false).max_depth(Some(DEPTH)).filter_entry(is_searched);
    let named = walk.build().flatten().filter(|it| has_secret_name(it.file_name()));
    let mut found =
        Vec::from_iter(named.map(ignore::DirEntry::into_path).filter(|it| it.is_file()));
    if !found.is_empty() {
        let tracked = Git::at(folder).fields(&["ls-files", "-z"]).unwrap_or_default();
        let tracked: std::collections::HashSet<_> =
            tracked.iter().map(|it| folder.join(it)).collect();
        found.retain(|it| !tracked.contains(it));
    }
    found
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
