//! Every command in the manual is run by a story, or is listed here with the reason why not.

use super::PLACES;
use super::pages::{Block, blocks};

/// A place, how the line begins, and the reason.
const EXCEPTIONS: &[(&str, &str, &str)] = &[
    ("README.md", "cargo run --release -- demo", "takes 35 s, and the tests in `demo` run it"),
    ("README.md", "cargo test", "is what runs this test"),
    ("README.md", "cargo install", "is the build itself, which `packaging/check` tries"),
    ("docs/reference/clients.md", "/usr/bin/python3", "needs a database, with which `clients::postgres` runs it"),
    (
        "docs/reference/emulation.md",
        "hourglass emulate examples/dispatch.toml --real",
        "takes 33 s, and is what the demo plays",
    ),
    ("docs/internals/testing.md", "HOURGLASS_SEEDS=", "is the test `search` of `hourglass-emulation`, with more seeds"),
    ("docs/reference/performance.md", "sudo apt install", "needs root and the internet"),
    ("docs/reference/performance.md", "cargo bench", "is a benchmark, and takes minutes"),
];

fn excepts(&(place, start, _): &(&str, &str, &str), block: &Block, line: &str) -> bool {
    block.is_in(place) && line.starts_with(start)
}

/// The lines of a block that a story must run.
pub fn owed(block: &Block) -> impl Iterator<Item = &str> {
    block.lines().filter(|line| block.is_typed() && !EXCEPTIONS.iter().any(|it| excepts(it, block, line)))
}

#[test]
fn every_command_is_run_or_excepted() {
    let unclaimed = blocks().filter(|block| !PLACES.iter().any(|place| block.is_in(place)));
    let left = Vec::from_iter(unclaimed.filter(|block| owed(block).count() > 0));
    assert!(left.is_empty(), "give these a story in `manual/mod.rs`, or an exception: {left:#?}");
}

#[test]
fn every_exception_is_needed() {
    let blocks = Vec::from_iter(blocks());
    for exception in EXCEPTIONS {
        let is_needed = blocks.iter().any(|block| block.lines().any(|line| excepts(exception, block, line)));
        assert!(is_needed, "no line is left for {exception:?}");
    }
}

/// Commands that were marked `bash`, or not at all, would be passed over.
#[test]
fn every_block_is_in_a_known_language() {
    for block in blocks() {
        assert!(
            block.is_typed() || ["js", "json", "sql", "text", "toml", "xml"].contains(&&*block.language),
            "{block:?}"
        );
    }
}
