//! Typed access to the attributes of one element. Whatever was not asked for is reported as unknown.

use std::fmt::Display;
use std::str::FromStr;

use hourglass_expr::ExprError;
use hourglass_formats::xml::{XmlAttribute, XmlTag};
use hourglass_model::diagnostic::suggest;
use hourglass_model::excerpt;

use super::report::Report;

pub(super) struct Attributes<'a, 'r> {
    tag: &'a XmlTag<'a>,
    report: &'r mut Report,
    asked_for: Vec<&'static str>,
}

impl<'a, 'r> Attributes<'a, 'r> {
    pub(super) fn new(tag: &'a XmlTag<'a>, report: &'r mut Report) -> Self {
        Self { tag, report, asked_for: Vec::new() }
    }

    fn find(&self, name: &str) -> Option<&'a XmlAttribute<'a>> {
        self.tag.attributes.iter().find(|attribute| attribute.name == name)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// Marks the attribute's name as known, and returns the attribute if it is present.
    pub(super) fn take(&mut self, name: &'static str) -> Option<&'a XmlAttribute<'a>> {
        self.asked_for.push(name);
        self.find(name)
    }

    /// Reports an error in the element as a whole.
    pub(super) fn report_error(&mut self, message: impl Into<String>) {
        self.report.add(self.tag.offset, message);
    }

    pub(super) fn get<T: FromStr<Err: Display>>(&mut self, name: &'static str) -> Option<T> {
        self.read(name, str::parse)
    }

    /// Returns `None` if the attribute is absent, or if it is invalid, which is reported.
    pub(super) fn read<T, E: Display>(
        &mut self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Option<T> {
        let attribute = self.take(name)?;
        parse(attribute.value.trim())
            .map_err(|error| self.report.add(attribute.offset, format!("`{name}`: {error}")))
            .ok()
    }

    pub(super) fn flag(&mut self, name: &'static str) -> bool {
        let parse = |text: &str| {
            text.to_ascii_lowercase().parse().map_err(|_| format!("write `true` or `false`, not `{}`", excerpt(text)))
        };
        self.read(name, parse).unwrap_or(false)
    }

    pub(super) fn expression<T: FromStr<Err = ExprError>>(&mut self, name: &'static str) -> Option<T> {
        expression(self.take(name)?, self.report)
    }

    /// Reports the attributes that are left, other than those that `is_known` accepts.
    pub(super) fn finish(self, is_known: impl Fn(&str) -> bool) {
        for attribute in &self.tag.attributes {
            let name = attribute.name;
            let is_for_other_readers = attribute.is_namespace() || name.starts_with("xsi:") || name.starts_with("xml:");
            if !(self.asked_for.contains(&name) || is_known(name) || is_for_other_readers || self.report.is_full()) {
                let fix = suggest(name, &self.asked_for);
                self.report
                    .add(attribute.offset, format!("`{}` has no attribute `{}`; {fix}", self.tag.name, excerpt(name)));
            }
        }
    }
}

/// Parses a condition or an XPath, and reports an error at its exact position inside the value.
pub(super) fn expression<T: FromStr<Err = ExprError>>(attribute: &XmlAttribute<'_>, report: &mut Report) -> Option<T> {
    let report_in_value = |error: ExprError| {
        report.add(
            attribute.offset_of(error.position.saturating_sub(1)),
            format!("`{}`: {}", attribute.name, error.message),
        );
    };
    attribute.value.parse().map_err(report_in_value).ok()
}
