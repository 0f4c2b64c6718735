//! An XML item as XPath sees it: its nodes in document order, so that a subtree is a range of indices.

use std::borrow::Cow;

use hourglass_formats::xml::{XmlEvent, XmlReader};

/// The root is at index 0, and an element is followed by its attributes and then its children.
pub(super) struct Document<'a>(pub(super) Vec<Node<'a>>);

pub(super) struct Node<'a> {
    pub(super) kind: Kind,
    pub(super) name: &'a str,
    /// The content of a text node or an attribute.
    pub(super) value: Cow<'a, str>,
    pub(super) parent: usize,
    /// The first index after this node's subtree.
    pub(super) end: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Root,
    Element,
    Attribute,
    Text,
}

impl<'a> Document<'a> {
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let mut document = Self(Vec::new());
        let mut open = document.push(Kind::Root, "", "".into(), 0);
        let mut unfinished_text: Option<usize> = None;
        let mut reader = XmlReader::new(text);
        while let Some(event) = reader.read().ok()? {
            let text_before = unfinished_text.take();
            match event {
                XmlEvent::Open(tag) => {
                    open = document.push(Kind::Element, tag.name, "".into(), open);
                    for attribute in tag.attributes.into_iter().filter(|attribute| !attribute.is_namespace()) {
                        document.push(Kind::Attribute, attribute.name, attribute.value, open);
                    }
                }
                XmlEvent::Close => {
                    document.0[open].end = document.0.len();
                    open = document.0[open].parent;
                }
                XmlEvent::Text(piece, _) => {
                    unfinished_text = text_before;
                    match text_before {
                        Some(index) => document.0[index].value.to_mut().push_str(&piece),
                        None if piece.is_empty() => {}
                        None => unfinished_text = Some(document.push(Kind::Text, "", piece, open)),
                    }
                }
                XmlEvent::Aside => {}
            }
        }
        document.0[0].end = document.0.len();
        Some(document)
    }

    fn push(&mut self, kind: Kind, name: &'a str, value: Cow<'a, str>, parent: usize) -> usize {
        let index = self.0.len();
        self.0.push(Node { kind, name, value, parent, end: index + 1 });
        index
    }

    /// The attributes and children of a node.
    pub(super) fn members(&self, index: usize) -> impl Iterator<Item = usize> {
        let inside = move |member: usize| (member < self.0[index].end).then_some(member);
        std::iter::successors(inside(index + 1), move |member| inside(self.0[*member].end))
    }

    /// The standard's string-value: for an element, all the text inside it.
    pub(super) fn string_value(&self, index: usize) -> Cow<'_, str> {
        let node = &self.0[index];
        let inside = self.0[index + 1..node.end].iter().filter(|node| node.kind == Kind::Text);
        inside.fold(Cow::Borrowed(&*node.value), |text, node| text + &*node.value)
    }
}
