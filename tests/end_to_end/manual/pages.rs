//! Reads the manual: its pages, their headings and their fenced blocks.

use std::fs;
use std::path::Path;

pub struct Page {
    /// From the root of the repository.
    pub path: String,
    /// All that is outside the blocks.
    pub prose: String,
    pub anchors: Vec<String>,
    pub blocks: Vec<Block>,
}

#[derive(Clone, Debug)]
pub struct Block {
    /// The page and the heading above the block, written as a link to it would be.
    pub place: String,
    pub language: String,
    /// Of a `console` block, only what is typed.
    pub text: String,
    /// The rest of a `console` block.
    pub shown: String,
}

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn pages() -> Vec<Page> {
    let paths = ["docs/guide", "docs/reference", "docs/internals"].into_iter().flat_map(|folder| {
        let entries = fs::read_dir(root().join(folder)).unwrap();
        entries.map(move |entry| format!("{folder}/{}", entry.unwrap().file_name().display()))
    });
    paths.filter(|path| path.ends_with(".md")).chain(["README.md".into()]).map(|path| Page::read(&path)).collect()
}

pub fn blocks() -> impl Iterator<Item = Block> {
    pages().into_iter().flat_map(|page| page.blocks)
}

/// The first block of that language in a place.
pub fn shown_in(place: &str, language: &str) -> String {
    blocks().find(|block| block.is_in(place) && block.language == language).expect(place).text
}

impl Page {
    pub fn read(path: &str) -> Page {
        let text = fs::read_to_string(root().join(path)).unwrap();
        let mut page = Page { path: path.into(), prose: String::new(), anchors: Vec::new(), blocks: Vec::new() };
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            if let Some((indent, language)) = line.split_once("```") {
                let place = format!("{path}#{}", page.anchors.last().unwrap());
                let inside = lines.by_ref().take_while(|line| line.trim() != "```");
                let inside = inside.map(|line| line.strip_prefix(indent).unwrap_or(line));
                page.blocks.push(Block::new(place, language, inside));
                continue;
            }
            if line.starts_with('#') {
                page.anchors.push(anchor(line));
            }
            page.prose.extend([line, "\n"]);
        }
        page
    }
}

/// As GitHub makes them.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&it| it.is_alphanumeric() || it == '-' || it == '_').collect()
}

impl Block {
    fn new<'a>(place: String, language: &str, lines: impl Iterator<Item = &'a str>) -> Block {
        let (mut text, mut shown) = (String::new(), String::new());
        for line in lines {
            match line.strip_prefix("$ ") {
                _ if language != "console" || text.ends_with("|\n") => text.extend([line, "\n"]),
                Some(typed) => text.extend([typed, "\n"]),
                None => shown.extend([line, "\n"]),
            }
        }
        Block { place, language: language.into(), text, shown }
    }

    /// A place is a page, or one heading of it.
    pub fn is_in(&self, place: &str) -> bool {
        self.place == place || self.place.split('#').next() == Some(place)
    }

    pub fn is_typed(&self) -> bool {
        self.language == "sh" || self.language == "console"
    }

    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.text.lines().filter(|line| !line.is_empty())
    }

    /// For a block whose commands are alternatives, or need a terminal each.
    #[track_caller]
    pub fn commands<const N: usize>(&self) -> [&str; N] {
        Vec::from_iter(self.lines()).try_into().expect("the block has another number of lines than its story")
    }
}

impl AsRef<str> for Block {
    fn as_ref(&self) -> &str {
        &self.text
    }
}
