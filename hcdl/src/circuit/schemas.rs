//! Checks that schemas agree along each link where both ends state one.
//!
//! A filter, a buffer and a store pass items on unchanged, so the check looks through them.

use std::collections::BTreeMap;

use hourglass_model::excerpt;

use super::report::Report;

/// The schemas that items on a link are stated to have, each with a line that states it.
pub(super) type Offered = BTreeMap<String, u32>;

/// One end of a link.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Port {
    In(usize),
    Out,
}

impl Port {
    /// The port that an element or attribute such as `outschema` or `inschema0` is about.
    pub(super) fn named(name: &str) -> Option<Self> {
        if name == "outschema" { Some(Self::Out) } else { name.strip_prefix("inschema")?.parse().ok().map(Self::In) }
    }
}

struct Stated {
    schema: String,
    offset: usize,
    line: u32,
}

/// The schemas that one element states.
#[derive(Default)]
pub(super) struct Schemas(BTreeMap<Port, Stated>);

impl Schemas {
    pub(super) fn state(&mut self, port: Port, schema: &str, offset: usize, line: u32, report: &mut Report) {
        if schema.trim().is_empty() {
            report.add(offset, "the schema is empty; name one, or leave it out");
        } else if let Some(earlier) = self.0.insert(port, Stated { schema: schema.trim().into(), offset, line }) {
            report.add(offset, format!("this schema is already stated on line {}; remove one", earlier.line));
        }
    }

    /// Checks what each input offers, and returns what this element offers in turn.
    pub(super) fn check(&self, mut inputs: Vec<Offered>, passes_through: bool, report: &mut Report) -> Offered {
        let count = inputs.len();
        for (port, stated) in &self.0 {
            let Port::In(index) = port else { continue };
            match inputs.get_mut(*index) {
                Some(offered) => stated.impose(offered, report),
                None => report.add(
                    stated.offset,
                    format!("`inschema{index}` has no input: inputs are numbered from 0, and this element has {count}"),
                ),
            }
        }
        let mut offered = if passes_through { inputs.into_iter().flatten().collect() } else { Offered::new() };
        if let Some(stated) = self.0.get(&Port::Out) {
            stated.impose(&mut offered, report);
        }
        offered
    }

    /// The outschema, and the inschemas by input.
    pub(super) fn into_parts(self) -> (Option<String>, BTreeMap<usize, String>) {
        let mut outschema = None;
        let mut inschemas = BTreeMap::new();
        for (port, stated) in self.0 {
            match port {
                Port::Out => outschema = Some(stated.schema),
                Port::In(index) => _ = inschemas.insert(index, stated.schema),
            }
        }
        (outschema, inschemas)
    }
}

impl Stated {
    /// Reports each offered schema that differs from this one. Then only this schema is passed on, so that a
    /// disagreement is reported once.
    fn impose(&self, offered: &mut Offered, report: &mut Report) {
        for (other, line) in offered.iter().filter(|(other, _)| **other != self.schema) {
            let here = excerpt(&self.schema);
            let there = excerpt(other);
            report.add(
                self.offset,
                format!("the schema `{here}` disagrees with `{there}`, which its input has on line {line}; make them the same"),
            );
        }
        *offered = Offered::from([(self.schema.clone(), self.line)]);
    }
}
