//! Step keys. Stored records depend on their spelling.
//!
//! ```text
//! key     = segment ("/" branch)? ("/" key)?     a branch follows each `p` or `q` segment
//! segment = site | site dynamic | dynamic
//! site    = letter number ("." visit)?           numbered by the macros
//! dynamic = "~" letter number                    numbered as the code runs
//! ```

use std::fmt::Write;

/// The numbering of one level: a workflow's body, or a branch.
#[derive(Default)]
pub(crate) struct Level {
    /// Empty, or a key and a slash.
    pub prefix: String,
    visits: Vec<u32>,
    /// The site last tagged: its letter, number and visit.
    site: Option<(char, u32, u32)>,
    /// How many constructs have begun since.
    taken: u32,
}

impl Level {
    pub fn under(key: impl Into<String>) -> Self {
        Self { prefix: key.into() + "/", ..Self::default() }
    }

    /// A level at which `taken` constructs have begun.
    pub fn at(prefix: String, taken: u32) -> Self {
        Self { prefix, taken, ..Self::default() }
    }

    /// A prefix for code that does its own numbering: this level's, if nothing has used it.
    pub fn hand_over(&mut self) -> String {
        if self.site.is_some() || self.taken > 0 {
            return self.next('c') + "/";
        }
        // What follows here is numbered under a site, apart from the keys handed over.
        self.tag('m', 0);
        self.prefix.clone()
    }

    pub fn tag(&mut self, letter: char, number: u32) {
        // Opaque macros have a counter of their own, so that they shift no other key.
        let slot = number as usize * 2 + usize::from(letter == 'm');
        if self.visits.len() <= slot {
            self.visits.resize(slot + 1, 0);
        }
        (self.site, self.taken) = (Some((letter, number, self.visits[slot])), 0);
        self.visits[slot] += 1;
    }

    /// The key of the next construct. Whatever a helper does is numbered under the site that
    /// called it, so that one helper cannot shift another.
    pub fn next(&mut self, letter: char) -> String {
        let mut key = String::with_capacity(self.prefix.len() + 16);
        key += &self.prefix;
        let mut digits = itoa::Buffer::new();
        if let Some((letter, number, visit)) = self.site {
            key.push(letter);
            key += digits.format(number);
            if visit > 0 {
                key.extend([".", digits.format(visit)]);
            }
        }
        if self.taken > 0 || self.site.is_none_or(|site| site.0 != letter) {
            key.extend(['~', letter]);
            key += digits.format(self.taken);
        }
        self.taken += 1;
        key
    }
}

/// A `.key` as one segment that is safe to print and to paste into a shell.
pub(crate) fn escape(key: &str) -> String {
    if key.is_empty() {
        return "%".into();
    }
    let mut escaped = String::with_capacity(key.len());
    for c in key.chars() {
        if c.is_alphanumeric() || "-_.:@+=,".contains(c) {
            escaped.push(c);
        } else {
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                let _ = write!(escaped, "%{byte:02X}");
            }
        }
    }
    escaped
}

pub(crate) fn is_under(key: &str, ancestor: &str) -> bool {
    key.strip_prefix(ancestor).is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '~']))
}

/// The segments of a key, each with whether it names a branch.
fn segments(key: &str) -> impl Iterator<Item = (&str, bool)> {
    key.split('/').scan(false, |after_fan_out, segment| {
        let is_branch = *after_fan_out;
        *after_fan_out =
            !is_branch && segment.rsplit('~').take(1).all(|it| it.starts_with(['p', 'q']));
        Some((segment, is_branch))
    })
}

/// Which branch a key is in, wherever the code has moved: `q2/7/p2/0/a0.1` gives `7/0/`.
pub(crate) fn branches(key: &str) -> String {
    segments(key).filter(|it| it.1).flat_map(|(branch, _)| [branch, "/"]).collect()
}

/// The keys of the fan-outs around a key, outermost first: `q2/7/p2/0/a0` gives `q2` and `q2/7/p2`.
pub(crate) fn fan_outs(key: &str) -> impl Iterator<Item = &str> {
    let ends = key.match_indices('/').map(|(at, _)| at);
    ends.zip(segments(key).skip(1)).filter(|(_, next)| next.1).map(|(end, _)| &key[..end])
}

/// Which code a key comes from, in whichever branch or visit: `q2/7/p2/0/a0.1` gives `q2/p2/a0/`.
pub(crate) fn site(key: &str) -> String {
    let sites = segments(key).filter(|it| !it.1);
    sites.flat_map(|(site, _)| site.split(['.', '~']).take(1).chain(["/"])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_any_branch_key_stays_one_segment_of_its_own() {
        let mut seen = std::collections::HashMap::new();
        workflow_fuzz::text(2000, &["p1/2~q0", "%2F%25", "q"], |name| {
            let escaped = escape(name);
            assert!(
                !escaped.contains(|c: char| c.is_control() || " /~'\"$`\\;&|*?<>()".contains(c))
            );
            if name.len() < 8 {
                assert_eq!(seen.entry(escaped.clone()).or_insert(name.to_owned()), name);
            }
            let key = format!("p0/{escaped}/c1~q0/{escaped}/a2.1");
            assert_eq!(branches(&key), format!("{escaped}/{escaped}/"));
            assert_eq!((site(&key).as_str(), fan_outs(&key).count()), ("p0/c1/a2/", 2));
            // People type keys too, after `--redo`.
            assert!(fan_outs(name).all(|outer| is_under(name, outer)));
        });
    }

    #[test]
    fn a_key_splits_into_its_code_and_its_branch() {
        assert_eq!(
            (site("q2/7/p2/0/a0.1"), branches("q2/7/p2/0/a0.1")),
            ("q2/p2/a0/".into(), "7/0/".into())
        );
        // A branch may be keyed like a fan-out, and a helper may fan out.
        assert_eq!(branches("p0/p1/c0.2~q1/q/~a0"), "p1/q/");
        assert_eq!(branches("p0~c1/a0"), "");
    }

    #[test]
    fn escaped_keys_are_distinct_single_segments() {
        let keys = ["", "%", "%25", "a/b", "a%2Fb", "~a0", "é 日本", "\u{1b}[2J", "$(x)"];
        let escaped = keys.map(escape);
        assert_eq!(
            escaped,
            [
                "%",
                "%25",
                "%2525",
                "a%2Fb",
                "a%252Fb",
                "%7Ea0",
                "é%20日本",
                "%1B%5B2J",
                "%24%28x%29"
            ]
        );
    }

    #[test]
    fn only_whole_segments_are_ancestors() {
        assert!(is_under("p1/1/a0", "p1/1") && is_under("c0~a0", "c0") && is_under("a0", "a0"));
        assert!(!is_under("p1/10/a0", "p1/1") && !is_under("a0.1", "a0"));
    }
}
