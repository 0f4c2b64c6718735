//! The manual's links lead somewhere, and the README leads to every page.

use std::path::Path;

use super::pages::{Page, pages, root};

fn targets(page: &Page) -> impl Iterator<Item = &str> {
    page.prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap())
}

fn resolves(page: &Page, target: &str) -> bool {
    let (file, anchor) = target.split_once('#').map_or((target, None), |(file, anchor)| (file, Some(anchor)));
    let path = if file.is_empty() { page.path.clone().into() } else { Path::new(&page.path).with_file_name(file) };
    let has = |anchor| Page::read(path.to_str().unwrap()).anchors.iter().any(|it| it == anchor);
    root().join(&path).exists() && anchor.is_none_or(has)
}

#[test]
fn every_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in pages() {
        let local = targets(&page).filter(|target| !target.contains("://"));
        broken.extend(local.filter(|it| !resolves(&page, it)).map(|target| format!("{}: {target}", page.path)));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readmes_table_has_every_page() {
    let readme = Page::read("README.md");
    for page in pages().iter().filter(|page| page.path != readme.path) {
        assert!(readme.prose.contains(&format!("]({}) |", page.path)), "{}", page.path);
    }
}
