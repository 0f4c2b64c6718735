//! Prints a circuit as indented HCDL. Attributes that have their default value are left out.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter, Write};

use hourglass_expr::Filter;
use hourglass_model::format_duration;
use hourglass_model::units::whole_units;

use super::{Circuit, Node, NodeKind};

impl Display for Circuit {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("<circuit")?;
        attribute(f, "lease", self.lease)?;
        attribute(f, "delivery", unless_default(self.delivery))?;
        attribute(f, "priority", unless_default(self.priority))?;
        attribute(f, "from", unless_default(self.from))?;
        attribute(f, "until", self.until)?;
        attribute(f, "notify", unless_default(self.notify))?;
        f.write_str(">\n  <consumer")?;
        attribute(f, "endpoint", self.consumer.endpoint.as_ref())?;
        f.write_str(">\n")?;
        inputs(f, 2, &self.consumer.inschemas, &self.consumer.inputs)?;
        f.write_str("  </consumer>\n</circuit>")
    }
}

fn inputs(f: &mut Formatter<'_>, depth: usize, schemas: &BTreeMap<usize, String>, nodes: &[Node]) -> fmt::Result {
    for (index, schema) in schemas {
        leaf(f, depth, &format!("inschema{index}"), "v", schema)?;
    }
    nodes.iter().try_for_each(|input| node(f, depth, input))
}

fn node(f: &mut Formatter<'_>, depth: usize, node: &Node) -> fmt::Result {
    let indent = "  ".repeat(depth);
    let name = node.kind.name();
    write!(f, "{indent}<{name}")?;
    node_attributes(f, node)?;
    let conditions = node.kind.selector().map_or(&[][..], |selector| &selector.conditions);
    let sql = if let NodeKind::Query(query) = &node.kind { Some(&query.sql) } else { None };
    if sql.is_none()
        && conditions.is_empty()
        && node.outschema.is_none()
        && node.inschemas.is_empty()
        && node.inputs.is_empty()
    {
        return f.write_str("/>\n");
    }
    f.write_str(">\n")?;
    if let Some(sql) = sql {
        write!(f, "{indent}  <sql>")?;
        escaped(f, sql, &['"', '\n', '\t'])?;
        f.write_str("</sql>\n")?;
    }
    for condition in conditions {
        let (key, value) = condition.as_attribute();
        leaf(f, depth + 1, "predicate", key, &value)?;
    }
    if let Some(schema) = &node.outschema {
        leaf(f, depth + 1, "outschema", "v", schema)?;
    }
    inputs(f, depth + 1, &node.inschemas, &node.inputs)?;
    writeln!(f, "{indent}</{name}>")
}

fn node_attributes(f: &mut Formatter<'_>, node: &Node) -> fmt::Result {
    attribute(f, "id", node.id.as_ref())?;
    if let Some(selector) = node.kind.selector() {
        attribute(f, "topic", selector.topic.as_ref())?;
        attribute(f, "endpoint", selector.endpoint.as_ref())?;
    }
    match &node.kind {
        NodeKind::Producer { matching, wait, .. } => {
            attribute(f, "match", unless_default(*matching))?;
            attribute(f, "interval", node.interval.map(format_duration))?;
            return attribute(f, "wait", unless_default(*wait));
        }
        NodeKind::Operator(_) => {}
        NodeKind::Filter(Filter::Where(expr)) => attribute(f, "where", Some(expr))?,
        NodeKind::Filter(Filter::XPath(path)) => attribute(f, "xpath", Some(path))?,
        NodeKind::Buffer { limit, when_full } => {
            let exactly =
                |bytes| whole_units(bytes).map_or(format!("{bytes}B"), |(count, unit)| format!("{count}{unit}"));
            attribute(f, "limit", limit.map(exactly))?;
            attribute(f, "when-full", *when_full)?;
        }
        NodeKind::Store { topic, retain } => {
            attribute(f, "topic", Some(topic))?;
            attribute(f, "retain", retain.map(format_duration))?;
        }
        NodeKind::Wasm { module, config } => {
            attribute(f, "module", Some(module))?;
            attribute(f, "config", Some(config).filter(|config| !config.is_empty()))?;
        }
        NodeKind::Query(query) => {
            for (name, duration) in [
                ("lateness", query.lateness),
                ("idle", query.idle),
                ("max-wait", query.max_wait),
                ("revise", query.revise),
            ] {
                attribute(f, name, duration.map(format_duration))?;
            }
            attribute(f, "wait", query.wait.then_some(true))?;
        }
    }
    attribute(f, "at", node.at.as_ref())
}

fn leaf(f: &mut Formatter<'_>, depth: usize, element: &str, name: &str, value: &str) -> fmt::Result {
    write!(f, "{}<{element}", "  ".repeat(depth))?;
    attribute(f, name, Some(value))?;
    f.write_str("/>\n")
}

fn unless_default<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

fn attribute(f: &mut Formatter<'_>, name: &str, value: Option<impl Display>) -> fmt::Result {
    let Some(value) = value else { return Ok(()) };
    write!(f, " {name}=\"")?;
    escaped(f, &value.to_string(), &[])?;
    f.write_char('"')
}

fn escaped(f: &mut Formatter<'_>, text: &str, spared: &[char]) -> fmt::Result {
    for character in text.chars() {
        match character {
            plain if spared.contains(&plain) => f.write_char(plain),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '&' => f.write_str("&amp;"),
            '"' => f.write_str("&quot;"),
            control if control.is_control() => write!(f, "&#{};", u32::from(control)),
            other => f.write_char(other),
        }?;
    }
    Ok(())
}
