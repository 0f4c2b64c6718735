//! Reads HCDL in one pass, with a stack of the open elements in place of recursion.
//!
//! Only an error in the XML itself, or a limit, ends the pass early.

use std::collections::BTreeMap;

use hourglass_expr::Condition;
use hourglass_formats::xml::{XmlError, XmlEvent, XmlReader, XmlTag};
use hourglass_model::diagnostic::{Locator, suggest};
use hourglass_model::{Diagnostics, Position, excerpt, format_size};

use super::attributes::{self, Attributes};
use super::draft::{self, Draft};
use super::report::Report;
use super::schemas::{Offered, Port, Schemas};
use super::{Circuit, Consumer, HcdlLimits, Node, NodeKind};

const NODES: [&str; 7] = ["producer", "operator", "filter", "buffer", "store", "query", "wasm"];
const OTHER_ELEMENTS: [&str; 6] = ["circuit", "consumer", "predicate", "sql", "outschema", "inschema0"];

pub(super) fn circuit(text: &str, limits: &HcdlLimits) -> Result<Circuit, Diagnostics> {
    let text = text.trim_start_matches('\u{feff}');
    let mut parser = Parser {
        text,
        locator: Locator::new(text),
        report: Report::default(),
        open: Vec::new(),
        ids: BTreeMap::new(),
        circuit: None,
    };
    if text.len() > limits.max_bytes {
        let limit = format_size(limits.max_bytes as u64);
        parser.report.add(0, format!("the HCDL is {} bytes long, over the limit of {limit}", text.len()));
    } else if text.trim().is_empty() {
        parser.report.add(0, "the HCDL is empty; it should hold a `<circuit>` element");
    } else if let Err(error) = parser.read(limits.max_depth) {
        parser.explain(&error);
    }
    parser.circuit.filter(|_| parser.report.is_empty()).ok_or_else(|| parser.report.into_errors(text))
}

struct Parser<'a> {
    text: &'a str,
    locator: Locator<'a>,
    report: Report,
    open: Vec<Frame<'a>>,
    /// The line of each id so far.
    ids: BTreeMap<String, u32>,
    circuit: Option<Circuit>,
}

/// An open element, and what its children have added to it.
struct Frame<'a> {
    name: &'a str,
    offset: usize,
    position: Position,
    draft: Draft,
    schemas: Schemas,
    inputs: Vec<Node>,
    /// The schemas of each input, including inputs that have errors.
    offered: Vec<Offered>,
    /// For each name, the `/` of the latest child that closed itself.
    slashes: BTreeMap<&'a str, usize>,
    has_consumer: bool,
    has_text: bool,
}

impl<'a> Parser<'a> {
    fn read(&mut self, max_depth: usize) -> Result<(), XmlError> {
        let mut reader = XmlReader::lenient(self.text);
        while let Some(event) = reader.read()?.filter(|_| !self.report.is_full()) {
            match event {
                XmlEvent::Open(tag) if reader.depth() - usize::from(is_leaf(tag.name)) > max_depth => {
                    self.report.add(tag.offset, format!("elements are nested deeper than the limit of {max_depth}"));
                    break;
                }
                XmlEvent::Open(tag) => self.open(&tag),
                XmlEvent::Close => self.close(),
                XmlEvent::Text(text, offset) => self.text(&text, offset),
                XmlEvent::Aside => {}
            }
        }
        Ok(())
    }

    fn explain(&mut self, error: &XmlError) {
        if self.open.last().is_some_and(|frame| frame.name == "sql") {
            return self
                .report
                .add(error.offset, format!("{error}; in SQL write `<` as `&lt;`, or use <![CDATA[ .. ]]>"));
        }
        let closed_twice = error.stray_end.as_deref().and_then(|name| self.open.last()?.slashes.get_key_value(name));
        let Some((name, &slash)) = closed_twice else {
            return self.report.add(error.offset, error.to_string());
        };
        // The elements between the `/>` and the end tag were read as children of the parent, so their errors would
        // mislead.
        self.report.retract_after(slash);
        let name = excerpt(name);
        let line = Position::of(self.text, slash).line;
        let message = format!("`</{name}>` closes an element that `/>` already closed on line {line}; remove that `/`");
        self.report.add(error.offset, message);
    }

    fn text(&mut self, text: &str, offset: usize) {
        if let [.., parent, Frame { name: "sql", draft: Draft::Leaf, .. }] = &mut self.open[..]
            && let Draft::Node(Node { kind: NodeKind::Query(query), .. }) = &mut parent.draft
        {
            let wanted = if query.sql.is_empty() { text.trim_start() } else { text };
            if query.sql.is_empty() && !wanted.is_empty() {
                let rest = self.text.get(offset..).unwrap_or_default();
                let start = rest.strip_prefix("<![CDATA[").unwrap_or(rest).trim_start();
                query.position = self.locator.locate(self.text.len() - start.len());
            }
            return query.sql.push_str(wanted);
        }
        let Some(frame) = self.open.last_mut().filter(|_| !text.trim().is_empty()) else { return };
        if !frame.has_text && !matches!(frame.draft, Draft::Skipped) {
            frame.has_text = true;
            let indent = self.text.get(offset..).map_or(0, |rest| rest.len() - rest.trim_start().len());
            let name = excerpt(frame.name);
            let text = excerpt(text.trim());
            self.report.add(offset + indent, format!("`{name}` holds the text `{text}`; values go in attributes"));
        }
    }

    fn open(&mut self, tag: &XmlTag<'a>) {
        let position = self.locator.locate(tag.offset);
        let mut schemas = Schemas::default();
        let draft = match self.check_placement(tag) {
            Some(draft) => draft,
            None if is_leaf(tag.name) => self.leaf(tag, position.line),
            None => self.element(tag, position.line, &mut schemas),
        };
        if let Some(parent) = self.open.last_mut() {
            parent.slashes.extend(tag.slash.map(|slash| (tag.name, slash)));
            parent.has_consumer |= tag.name == "consumer" || matches!(draft, Draft::Invalid);
        }
        let name = tag.name;
        let offset = tag.offset;
        self.open.push(Frame {
            name,
            offset,
            position,
            draft,
            schemas,
            inputs: Vec::new(),
            offered: Vec::new(),
            slashes: BTreeMap::new(),
            has_consumer: false,
            has_text: false,
        });
    }

    /// Reports an element that is unknown or misplaced, and returns the draft that stands in for it.
    fn check_placement(&mut self, tag: &XmlTag<'_>) -> Option<Draft> {
        let name = excerpt(tag.name);
        let is_known = NODES.contains(&tag.name) || OTHER_ELEMENTS.contains(&tag.name) || is_leaf(tag.name);
        let (draft, message) = match self.open.last() {
            None if tag.name == "circuit" => return None,
            None => (Draft::Skipped, format!("HCDL starts with `<circuit>`, not `<{name}>`")),
            Some(Frame { draft: Draft::Skipped, .. }) => return Some(Draft::Skipped),
            Some(_) if !is_known => {
                let fix = suggest(tag.name, &[&NODES[..], &OTHER_ELEMENTS].concat());
                (Draft::Invalid, format!("HCDL has no element `{name}`; {fix}"))
            }
            Some(parent) => (
                Draft::Skipped,
                format!("`{name}` cannot stand in `{}`; {}", parent.name, parent.placement_error(tag.name)?),
            ),
        };
        self.report.add(tag.offset, message);
        Some(draft)
    }

    fn element(&mut self, tag: &XmlTag<'_>, line: u32, schemas: &mut Schemas) -> Draft {
        let mut attributes = Attributes::new(tag, &mut self.report);
        let mut draft = match tag.name {
            "circuit" => draft::circuit(&mut attributes),
            "consumer" => Draft::Consumer(attributes.get("endpoint")),
            element => draft::node(element, &mut attributes),
        };
        if NODES.contains(&tag.name) {
            let id = attributes.read("id", |id| match self.ids.get(id) {
                _ if id.is_empty() || id.contains(char::is_control) => Err("write a name such as `low-spo2`".into()),
                Some(earlier) => {
                    Err(format!("`{}` is already the id of the element on line {earlier}; rename one", excerpt(id)))
                }
                None => Ok(id.to_owned()),
            });
            self.ids.extend(id.clone().map(|id| (id, line)));
            if let Draft::Node(node) = &mut draft {
                node.id = id;
            }
            attributes.take("outschema");
        }
        if !matches!(tag.name, "circuit" | "producer") {
            attributes.take("inschema0");
        }
        let port_of = |name: &str| Port::named(name).filter(|port| has_port(tag.name, *port));
        attributes.finish(|name| port_of(name).is_some());
        for attribute in &tag.attributes {
            if let Some(port) = port_of(attribute.name) {
                let line = self.locator.locate(attribute.offset).line;
                schemas.state(port, &attribute.value, attribute.offset, line, &mut self.report);
            }
        }
        draft
    }

    /// Adds a schema or a predicate to the element that holds it.
    fn leaf(&mut self, tag: &XmlTag<'_>, line: u32) -> Draft {
        let Some(parent) = self.open.last_mut() else { return Draft::Leaf };
        if tag.name == "sql" {
            Attributes::new(tag, &mut self.report).finish(|_| false);
            return Draft::Leaf;
        }
        if let Some(port) = Port::named(tag.name) {
            let mut attributes = Attributes::new(tag, &mut self.report);
            let schema = attributes.take("v");
            attributes.finish(|_| false);
            match schema {
                Some(schema) => parent.schemas.state(port, &schema.value, tag.offset, line, &mut self.report),
                None => self.report.add(tag.offset, format!("`{}` needs its schema in `v`", excerpt(tag.name))),
            }
            return Draft::Leaf;
        }
        if tag.attributes.iter().all(|attribute| attribute.is_namespace()) {
            self.report.add(tag.offset, "`predicate` says nothing; give it KEY=\"VALUE\" or where=\"..\"");
        }
        for attribute in tag.attributes.iter().filter(|attribute| !attribute.is_namespace()) {
            let condition = match attribute.name {
                "where" => attributes::expression(attribute, &mut self.report).map(Condition::Where),
                key => Some(Condition::Equals { key: key.into(), value: attribute.value.to_string() }),
            };
            if let Draft::Node(Node {
                kind: NodeKind::Producer { selector, .. } | NodeKind::Operator(selector), ..
            }) = &mut parent.draft
            {
                selector.conditions.extend(condition);
            }
        }
        Draft::Leaf
    }

    fn close(&mut self) {
        let Some(Frame { name, offset, position, mut draft, schemas, inputs, offered, has_consumer, .. }) =
            self.open.pop()
        else {
            return;
        };
        if let Draft::Node(Node { kind: NodeKind::Query(query), .. }) = &mut draft {
            query.sql.truncate(query.sql.trim_end().len());
            if query.sql.is_empty() {
                self.report.add(offset, "`query` has no SQL; put it inside, as <sql>SELECT ..</sql>");
            }
        }
        let needs_input = !matches!(name, "producer" | "query") && (name == "consumer" || NODES.contains(&name));
        if needs_input && offered.is_empty() && !matches!(draft, Draft::Skipped) {
            self.report.add(offset, format!("`{name}` has no input; put a `producer` inside it"));
        }
        let offers = schemas.check(offered, matches!(name, "filter" | "buffer" | "store"), &mut self.report);
        let (outschema, inschemas) = schemas.into_parts();
        match (draft, self.open.last_mut()) {
            (Draft::Circuit(_), _) if !has_consumer => {
                self.report.add(offset, "`circuit` needs a `consumer` inside it")
            }
            (Draft::Circuit(circuit), _) => self.circuit = Some(circuit),
            (Draft::Consumer(endpoint), Some(Frame { draft: Draft::Circuit(circuit), .. })) => {
                circuit.consumer = Consumer { endpoint, inschemas, inputs, position };
            }
            (Draft::Node(node), Some(parent)) => {
                parent.inputs.push(Node { outschema, inschemas, inputs, position, ..node });
                parent.offered.push(offers);
            }
            (Draft::Invalid | Draft::Skipped, Some(parent)) if !is_leaf(name) => parent.offered.push(offers),
            _ => {}
        }
    }
}

impl Frame<'_> {
    /// Why a known element may not be a child of this one, if it may not.
    fn placement_error(&self, child: &str) -> Option<&'static str> {
        Some(match (self.name, child) {
            ("circuit", "consumer") if self.has_consumer => "a circuit has only one consumer",
            ("circuit", "consumer") | ("producer" | "operator", "predicate") => return None,
            ("circuit", _) => "a circuit holds one `consumer`, and the rest goes inside that",
            ("query", "sql") => match &self.draft {
                Draft::Node(Node { kind: NodeKind::Query(query), .. }) if !query.sql.is_empty() => "it has its SQL",
                _ => return None,
            },
            ("sql", _) => "write `<` as `&lt;`, or put the SQL in <![CDATA[ .. ]]>",
            _ if is_leaf(self.name) => "end that element with `/>`",
            // An unknown element may have been meant as any other.
            (parent, _) if parent != "consumer" && !NODES.contains(&parent) => return None,
            (_, "circuit" | "consumer") => "only producers and operators can be inputs",
            (_, "sql") => "it belongs in a `query`",
            (_, "predicate") => "it belongs in a `producer` or an `operator`",
            (parent, _) if Port::named(child).is_some_and(|port| has_port(parent, port)) => return None,
            ("producer", _) => "a producer takes no inputs, so nest it inside the operator, or end it with `/>`",
            (_, "outschema") => "a consumer has no output",
            _ => return None,
        })
    }
}

fn is_leaf(element: &str) -> bool {
    matches!(element, "predicate" | "sql") || Port::named(element).is_some()
}

fn has_port(element: &str, port: Port) -> bool {
    !matches!((element, port), ("circuit", _) | ("consumer", Port::Out) | ("producer", Port::In(_)))
}
