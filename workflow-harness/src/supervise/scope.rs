//! What a worker may change.

use super::plan::invalid;
use super::{DESCRIPTOR, context::Descriptor};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};
use workflow_runtime::Result;

pub(super) struct Globs(GlobSet);

impl Globs {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a String>) -> Result<Self> {
        Self::build(patterns, false)
    }

    fn build<'a>(patterns: impl IntoIterator<Item = &'a String>, any_case: bool) -> Result<Self> {
        let mut set = GlobSetBuilder::new();
        for written in patterns {
            let pattern = written.trim_start_matches("./").trim_end_matches('/');
            let pattern = if pattern == "." || written == "./" { "**" } else { pattern };
            let strays = pattern.split('/').any(|part| matches!(part, "" | "." | ".."));
            if strays || pattern.starts_with('!') || pattern.contains('\\') {
                return Err(invalid(format_args!(
                    "{written:?} is not a glob from the repository's root, such as \"src/**\""
                )));
            }
            // Brackets and braces may be part of a name, as in `app/[id]`.
            let mut forms = vec![pattern.to_owned()];
            forms.push(pattern.split('*').map(globset::escape).collect::<Vec<_>>().join("*"));
            if written.ends_with('/') || !pattern.contains('*') {
                forms = forms.into_iter().flat_map(|form| [format!("{form}/**"), form]).collect();
            }
            for form in forms {
                let mut glob = GlobBuilder::new(&form);
                let glob = glob.literal_separator(true).case_insensitive(any_case).build();
                set.add(glob.map_err(invalid)?);
            }
        }
        Ok(Self(set.build().map_err(invalid)?))
    }
}

/// The intersection of what a task asks for and what its repository allows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Scope {
    pub writable: Vec<String>,
    pub protected: Vec<String>,
}

impl Scope {
    pub fn new(writable: &[String], descriptor: &Descriptor) -> Self {
        let protected = descriptor.rules.iter().chain(&descriptor.protected).cloned();
        let protected = [DESCRIPTOR.to_owned()].into_iter().chain(protected).collect();
        Self { writable: writable.into(), protected }
    }

    pub fn matcher(&self) -> Result<Matcher> {
        // On some file systems another spelling is the same file.
        let protected = Globs::build(&self.protected, true)?;
        Ok(Matcher { writable: Globs::new(&self.writable)?, protected })
    }
}

pub(super) struct Matcher {
    writable: Globs,
    protected: Globs,
}

impl Matcher {
    /// Why `path` may not be changed, if it may not.
    pub fn objection(&self, path: &str) -> Option<&'static str> {
        if self.protected.0.is_match(path) {
            Some("is protected by the repository")
        } else {
            (!self.writable.0.is_match(path)).then_some("is outside the task's scope")
        }
    }

    /// Whether a link at `path` leads to what the worker could have changed anyway.
    pub fn allows_link(&self, path: &str, target: &str) -> bool {
        let mut parts: Vec<_> = path.split('/').collect();
        parts.pop();
        let mut descended = false;
        for part in target.split('/').filter(|part| !matches!(*part, "" | ".")) {
            if part != ".." {
                descended = true;
                parts.push(part);
            // After a name, which may itself be a link, there is no telling where `..` leads.
            } else if descended || parts.pop().is_none() {
                return false;
            }
        }
        !target.starts_with('/')
            && parts.first().is_some_and(|first| !first.eq_ignore_ascii_case(".git"))
            && self.objection(&parts.join("/")).is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_protected_path_is_protected_whatever_its_name() {
        workflow_fuzz::text(300, &["app/[id]/a?.{c,h}", "src/**/*.rs"], |path| {
            let scope = Scope { writable: vec!["**".into()], protected: vec![path.into()] };
            if let Ok(matcher) = scope.matcher()
                && !path.starts_with("./")
            {
                assert!(matcher.objection(path.trim_end_matches('/')).is_some());
            }
        });
    }

    fn matcher(writable: &str) -> Matcher {
        Scope::new(&[writable.into()], &Descriptor::default()).matcher().unwrap()
    }

    #[test]
    fn globs_match_from_the_root() {
        for (glob, path, allowed) in [
            ("src/**", "src/a/b.rs", true),
            ("src/**", "src2/a.rs", false),
            ("src/**", "lib/src/a.rs", false),
            ("./src/", "src/a/b.rs", true),
            ("src", "src/a.rs", true),
            ("*.md", "README.md", true),
            ("*.md", "docs/a.md", false),
            ("*", "docs/a.md", false),
            ("src/*.{c,h}", "src/a.h", true),
            ("app/[id]/**", "app/[id]/page.tsx", true),
            (".", "문서/a b.md", true),
            ("**", "Workflow-Repo.toml", false),
        ] {
            assert_eq!(matcher(glob).objection(path).is_none(), allowed, "{glob} {path}");
        }
        for glob in ["", "/etc/**", "../x", "src/../x", "!src", "src\\a", "src/{a"] {
            assert!(Globs::new(&[glob.into()]).is_err(), "{glob}");
        }
    }

    #[test]
    fn a_link_must_stay_in_scope() {
        assert!(matcher("src/**").allows_link("src/a/link", "../b.rs"));
        assert!(!matcher("src/**").allows_link("src/link", "../README.md"));
        for target in ["/src/a", "../../x", "..", "../.git/config", "other/../a"] {
            assert!(!matcher("**").allows_link("src/link", target), "{target}");
        }
    }
}
