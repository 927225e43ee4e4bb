//! Step keys. Stored records depend on their spelling.
//!
//! ```text
//! key     = segment ("/" branch)? ("/" key)?     a branch follows each `p`, `q`, `r` or `t` segment
//! segment = site | site dynamic | dynamic
//! site    = letter number ("." visit)?           numbered by the macros
//! dynamic = "~" letter number                    numbered as the code runs
//! ```
//!
//! The tool calls of an agent's turn are the branches of a `t` segment: `a1/t3/0`.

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
    #[cfg(feature = "dynamic")]
    pub fn at(prefix: String, taken: u32) -> Self {
        Self { prefix, taken, ..Self::default() }
    }

    /// A prefix for code that does its own numbering: this level's, if nothing has used it.
    #[cfg(feature = "dynamic")]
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

/// A step's key, such as `q2/7/a0`, with the ways to take it apart.
///
/// ```
/// use workflow_runtime::Key;
///
/// assert!(Key::new("c3~g0").is_under("c3"));
/// assert_eq!(Vec::from_iter(Key::new("q2/7/p2/0/a0").fan_outs()), ["q2", "q2/7/p2"]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key<'a>(&'a str);

/// One part of a [`Key`], between slashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment<'a> {
    /// Its text.
    pub name: &'a str,
    /// The key up to its end.
    pub key: &'a str,
    /// Whether it names a branch of the fan-out before it, and not a place in the code.
    pub is_branch: bool,
}

impl<'a> Key<'a> {
    /// Any text will do, since people type keys too.
    pub fn new(key: &'a str) -> Self {
        Self(key)
    }

    /// Whether it is `ancestor`, or lies in that call, fan-out or branch.
    pub fn is_under(self, ancestor: &str) -> bool {
        let rest = self.0.strip_prefix(ancestor);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '~']))
    }

    /// Its parts, outermost first.
    pub fn segments(self) -> impl Iterator<Item = Segment<'a>> {
        let (mut after_fan_out, mut start) = (false, 0);
        self.0.split('/').map(move |name| {
            let (is_branch, end) = (after_fan_out, start + name.len());
            let construct = name.rsplit_once('~').map_or(name, |(_, last)| last);
            after_fan_out = !is_branch && construct.starts_with(['p', 'q', 'r', 't']);
            start = end + 1;
            Segment { name, key: &self.0[..end], is_branch }
        })
    }

    /// The keys of the fan-outs around it, outermost first.
    pub fn fan_outs(self) -> impl Iterator<Item = &'a str> {
        let pairs = self.segments().zip(self.segments().skip(1));
        pairs.filter(|(_, next)| next.is_branch).map(|(fan_out, _)| fan_out.key)
    }

    /// Which branch it is in, wherever the code has moved: `q2/7/p2/0/a0.1` gives `7/0/`.
    pub(crate) fn branch(self) -> String {
        self.segments().filter(|it| it.is_branch).flat_map(|it| [it.name, "/"]).collect()
    }

    /// Which code it comes from, in whichever branch or visit: `q2/7/p2/0/a0.1` gives `q2/p2/a0/`.
    pub(crate) fn site(self) -> String {
        let sites = self.segments().filter(|it| !it.is_branch);
        sites.flat_map(|it| it.name.split(['.', '~']).take(1).chain(["/"])).collect()
    }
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
            assert_eq!(Key(&key).branch(), format!("{escaped}/{escaped}/"));
            assert_eq!((Key(&key).site().as_str(), Key(&key).fan_outs().count()), ("p0/c1/a2/", 2));
            // People type keys too, after `--redo`.
            assert!(Key(name).fan_outs().all(|outer| Key(name).is_under(outer)));
        });
    }

    #[test]
    fn a_key_splits_into_its_code_and_its_branch() {
        assert_eq!(
            (Key("q2/7/p2/0/a0.1").site(), Key("q2/7/p2/0/a0.1").branch()),
            ("q2/p2/a0/".into(), "7/0/".into())
        );
        // A branch may be keyed like a fan-out, and a helper may fan out.
        assert_eq!(Key("p0/p1/c0.2~q1/q/~a0").branch(), "p1/q/");
        assert_eq!(Key("p0~c1/a0").branch(), "");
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
        assert!(
            Key("p1/1/a0").is_under("p1/1")
                && Key("c0~a0").is_under("c0")
                && Key("a0").is_under("a0")
        );
        assert!(!Key("p1/10/a0").is_under("p1/1") && !Key("a0.1").is_under("a0"));
    }
}
