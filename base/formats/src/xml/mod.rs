//! One XML document as a stream of events, checked to be well-formed.
//!
//! quick-xml finds the markup; this adds the checks that it leaves to its caller, and an offset for everything.
//! Every `Open` is followed by its `Close` or by an error. Nothing that a DTD defines is ever expanded.

mod syntax;

use std::borrow::Cow;

use hourglass_model::excerpt;
use quick_xml::errors::{Error, IllFormedError, SyntaxError};
use quick_xml::events::Event;

pub use syntax::{is_name, is_name_part, is_name_start, is_space};

/// Reads one XML document.
pub struct XmlReader<'a> {
    text: &'a str,
    inner: quick_xml::Reader<&'a [u8]>,
    /// The length of the byte order mark, which `inner` does not see.
    skipped: usize,
    /// Whether a person typed the document, so that a bare `<` or `&` in an attribute stands for itself.
    lenient: bool,
    /// The names and offsets of the open elements.
    open: Vec<(&'a str, usize)>,
    close_is_due: bool,
    has_root: bool,
}

/// One step through a document. Offsets are in bytes.
#[derive(Debug)]
pub enum XmlEvent<'a> {
    Open(XmlTag<'a>),
    Close,
    /// A piece of text, with its offset. References and CDATA sections are pieces of their own.
    Text(Cow<'a, str>, usize),
    /// A comment or a processing instruction.
    Aside,
}

/// A start tag, or the tag of an empty element.
#[derive(Debug)]
pub struct XmlTag<'a> {
    pub name: &'a str,
    pub attributes: Vec<XmlAttribute<'a>>,
    pub offset: usize,
    /// The offset of the `/` with which the tag closes itself.
    pub slash: Option<usize>,
}

/// An attribute, with its references resolved.
#[derive(Debug)]
pub struct XmlAttribute<'a> {
    pub name: &'a str,
    pub value: Cow<'a, str>,
    pub offset: usize,
    raw_value: &'a str,
    value_offset: usize,
}

/// Why a text is not well-formed, and the byte at which that shows.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct XmlError {
    pub offset: usize,
    message: String,
    /// The name in an end tag that closes nothing.
    pub stray_end: Option<String>,
}

impl XmlError {
    /// Whether the error is a mismatched end tag, which no further text could fix.
    pub fn is_stray_end(&self) -> bool {
        self.stray_end.is_some()
    }

    fn new(offset: usize, message: impl Into<String>) -> Self {
        Self { offset, message: message.into(), stray_end: None }
    }
}

impl<'a> XmlReader<'a> {
    /// A reader that holds to the standard. It passes over a DOCTYPE that has no internal subset.
    pub fn new(text: &'a str) -> Self {
        let body = text.trim_start_matches('\u{feff}');
        let mut inner = quick_xml::Reader::from_str(body);
        inner.config_mut().check_end_names = false;
        inner.config_mut().allow_unmatched_ends = true;
        inner.config_mut().check_comments = true;
        let skipped = text.len() - body.len();
        Self { text, inner, skipped, lenient: false, open: Vec::new(), close_is_due: false, has_root: false }
    }

    /// A reader for HCDL. It accepts mistakes that have only one meaning, and refuses any DOCTYPE.
    pub fn lenient(text: &'a str) -> Self {
        let mut reader = Self { lenient: true, ..Self::new(text) };
        reader.inner.config_mut().check_comments = false;
        reader
    }

    /// How many elements are open, counting one that was just opened.
    pub fn depth(&self) -> usize {
        self.open.len()
    }

    /// The next event, or `None` at the end of a whole document.
    pub fn read(&mut self) -> Result<Option<XmlEvent<'a>>, XmlError> {
        if std::mem::take(&mut self.close_is_due) {
            self.open.pop();
            return Ok(Some(XmlEvent::Close));
        }
        let offset = self.offset();
        let event = self.inner.read_event().map_err(|error| self.explain(&error, offset))?;
        let raw = self.text.get(offset..self.offset()).unwrap_or_default();
        if !self.lenient {
            syntax::check_characters(raw, offset)?;
        }
        let fail = |message: &str| Err(XmlError::new(offset, message));
        Ok(Some(match event {
            Event::Start(_) => self.open_element(raw, offset, false)?,
            Event::Empty(_) => self.open_element(raw, offset, true)?,
            Event::End(name) => self.close_element(&name, offset)?,
            Event::Eof => return self.finish().map(|()| None),
            Event::DocType(_) if self.lenient => return fail("a DOCTYPE is not allowed; remove it"),
            Event::DocType(_) if raw.trim_end_matches(|c| c == '>' || is_space(c)).ends_with(']') => {
                return fail(
                    "a DOCTYPE with an internal subset is not supported; remove it and write out its entities",
                );
            }
            Event::DocType(_) | Event::Decl(_) if self.has_root => {
                return fail("a declaration belongs before the first element; move or remove it");
            }
            Event::DocType(_) | Event::Decl(_) | Event::Comment(_) | Event::PI(_) => XmlEvent::Aside,
            _ if self.open.is_empty() => match raw.find(|c| !is_space(c)) {
                None => XmlEvent::Aside,
                Some(start) => {
                    let message = format!("`{}` is outside any element; XML starts with `<`", excerpt(raw.trim()));
                    return Err(XmlError::new(offset + start, message));
                }
            },
            Event::Text(_) if raw.contains("]]>") => return fail("text may not hold `]]>`; write `]]&gt;`"),
            Event::Text(text) => XmlEvent::Text(text.xml10_content(), offset),
            Event::CData(text) => XmlEvent::Text(text.xml10_content(), offset),
            Event::GeneralRef(_) => XmlEvent::Text(syntax::resolve(raw, offset, false)?.0.to_string().into(), offset),
        }))
    }

    /// The offset just after the latest event.
    pub fn offset(&self) -> usize {
        self.skipped + self.inner.buffer_position() as usize
    }

    fn open_element(&mut self, raw: &'a str, offset: usize, is_empty: bool) -> Result<XmlEvent<'a>, XmlError> {
        let (name, attributes) = syntax::read_tag(raw, offset, self.lenient)?;
        if self.has_root && self.open.is_empty() {
            let message = format!("`<{}>` follows the end of the document, which has one root element", excerpt(name));
            return Err(XmlError::new(offset, message));
        }
        self.has_root = true;
        self.open.push((name, offset));
        self.close_is_due = is_empty;
        let slash = is_empty.then(|| offset + raw.len() - "/>".len());
        Ok(XmlEvent::Open(XmlTag { name, attributes, offset, slash }))
    }

    fn close_element(&mut self, name: &str, offset: usize) -> Result<XmlEvent<'a>, XmlError> {
        let found = excerpt(name);
        let message = match self.open.pop() {
            Some((open, _)) if open == name => return Ok(XmlEvent::Close),
            Some((open, _)) => {
                format!("found `</{found}>` while `<{0}>` is open; close that with `</{0}>`", excerpt(open))
            }
            None => format!("`</{found}>` closes nothing; remove it"),
        };
        Err(XmlError { offset, message, stray_end: Some(name.into()) })
    }

    fn finish(&self) -> Result<(), XmlError> {
        match self.open.last() {
            Some((name, offset)) => {
                Err(XmlError::new(*offset, format!("`<{0}>` is never closed; add `</{0}>`", excerpt(name))))
            }
            None if self.has_root => Ok(()),
            None => Err(XmlError::new(0, "there is no XML element here")),
        }
    }

    fn explain(&self, error: &Error, offset: usize) -> XmlError {
        let rest = self.text.get(offset..).unwrap_or_default();
        match error {
            Error::IllFormed(IllFormedError::UnclosedReference) => XmlError::new(offset, syntax::BARE_AMPERSAND),
            Error::Syntax(
                SyntaxError::UnclosedTag
                | SyntaxError::UnclosedSingleQuotedAttributeValue
                | SyntaxError::UnclosedDoubleQuotedAttributeValue,
            ) => match syntax::read_tag(rest, offset, self.lenient) {
                Err(cause) if !rest.starts_with("</") => cause,
                _ => XmlError::new(offset, syntax::UNCLOSED_TAG),
            },
            other => XmlError::new(offset, other.to_string()),
        }
    }
}

impl XmlAttribute<'_> {
    pub fn is_namespace(&self) -> bool {
        self.name == "xmlns" || self.name.starts_with("xmlns:")
    }

    /// The offset in the document of the character that has this index in the value.
    pub fn offset_of(&self, index: usize) -> usize {
        let mut at = 0;
        for _ in 0..index {
            match syntax::next_in_value(&self.raw_value[at..], 0, true) {
                Ok(Some((_, length))) => at += length,
                _ => break,
            }
        }
        self.value_offset + at
    }
}
