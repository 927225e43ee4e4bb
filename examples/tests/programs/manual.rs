//! Checks the manual as text. Its code is compiled by `src/manual.rs`.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use std::collections::{BTreeMap, BTreeSet};
use std::{fs, path::Path, path::PathBuf};

#[derive(Default)]
struct Page {
    links: Vec<String>,
    anchors: BTreeSet<String>,
    rust: Vec<String>,
}

impl Page {
    fn parse(markdown: &str) -> Self {
        let (mut page, mut text, mut is_rust) = (Self::default(), String::new(), false);
        for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.to_string());
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) => {
                    is_rust = language.starts_with("rust");
                    text.clear();
                }
                Event::Text(part) | Event::Code(part) => text += &part,
                Event::End(TagEnd::Heading(_)) => _ = page.anchors.insert(anchor(&text)),
                Event::End(TagEnd::CodeBlock) if is_rust => page.rust.push(text.clone()),
                _ => {}
            }
        }
        page
    }
}

/// A heading's anchor, as GitHub makes it.
fn anchor(heading: &str) -> String {
    let words = heading.to_lowercase().replace(' ', "-");
    words.chars().filter(|c| c.is_alphanumeric() || matches!(c, '-' | '_')).collect()
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize().unwrap()
}

fn read(path: &str) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

fn pages() -> BTreeMap<PathBuf, Page> {
    let folders = [root(), root().join("docs"), root().join("bench")];
    let files =
        folders.iter().flat_map(|it| fs::read_dir(it).unwrap()).map(|it| it.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|it| it == "md"));
    files.map(|path| (path.clone(), Page::parse(&fs::read_to_string(path).unwrap()))).collect()
}

#[test]
fn every_relative_link_leads_somewhere() {
    let (pages, mut broken) = (pages(), Vec::new());
    for (path, page) in &pages {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let found = target.canonicalize().is_ok_and(|target| {
                anchor.is_empty()
                    || pages.get(&target).is_some_and(|it| it.anchors.contains(anchor))
            });
            if !found {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_page_is_listed_and_has_its_code_compiled() {
    let (readme, doctests) = (Page::parse(&read("README.md")), read("examples/src/manual.rs"));
    // The tutorial is an example, and these two are the `manual.md` of their own crates.
    let elsewhere = ["docs/tutorial.md", "docs/scripts.md", "docs/supervision.md"];
    for (path, page) in pages().iter().filter(|(path, _)| path.starts_with(root().join("docs"))) {
        let name = format!("docs/{}", path.file_name().unwrap().display());
        assert!(readme.links.contains(&name), "README.md does not list {name}");
        let compiled = doctests.contains(&name) || elsewhere.contains(&name.as_str());
        assert!(compiled || page.rust.is_empty(), "examples/src/manual.rs lacks {name}");
    }
}

#[test]
fn the_tutorial_is_its_example() {
    let example = read("examples/examples/tutorial.rs");
    let (_header, program) = example.split_once("\n\n").unwrap();
    assert_eq!(Page::parse(&read("docs/tutorial.md")).rust.join("\n"), program);
}
