//! What the start tag of each HCDL element says.

use hourglass_expr::Filter;
use hourglass_model::{EndpointRef, Start, Topic, Until, parse_duration, parse_interval, parse_size};

use super::attributes::Attributes;
use super::{Circuit, Node, NodeKind, Query, Selector};

/// An element whose start tag has been read, and whose children are still to come.
pub(super) enum Draft {
    Circuit(Circuit),
    Consumer(Option<EndpointRef>),
    Node(Node),
    /// An element that should have been a node, but has an error. Its children are still checked.
    Invalid,
    /// A predicate, a schema or a query's SQL, which has no children.
    Leaf,
    /// An element that is refused with all that is in it.
    Skipped,
}

pub(super) fn circuit(attributes: &mut Attributes<'_, '_>) -> Draft {
    let circuit = Circuit {
        lease: attributes.get("lease"),
        delivery: attributes.get("delivery").unwrap_or_default(),
        priority: attributes.get("priority").unwrap_or_default(),
        from: attributes.get("from").unwrap_or_default(),
        until: attributes.get("until"),
        notify: attributes.flag("notify"),
        ..Circuit::default()
    };
    if let (Start::At(from), Some(Until::At(until))) = (circuit.from, circuit.until)
        && until < from
    {
        attributes.report_error(format!("`until` ({until}) is before `from` ({from}); swap them"));
    }
    Draft::Circuit(circuit)
}

/// Reads a `producer`, `operator`, `filter`, `buffer`, `query`, `wasm` or `store`, except for its id and schemas.
pub(super) fn node(element: &str, attributes: &mut Attributes<'_, '_>) -> Draft {
    let kind = match element {
        "producer" => Some(NodeKind::Producer {
            selector: selector(element, attributes),
            matching: attributes.get("match").unwrap_or_default(),
            wait: attributes.flag("wait"),
        }),
        "operator" => Some(NodeKind::Operator(selector(element, attributes))),
        "filter" => filter(attributes).map(NodeKind::Filter),
        "buffer" => Some(NodeKind::Buffer {
            limit: attributes.read("limit", buffer_limit),
            when_full: attributes.get("when-full"),
        }),
        "query" => Some(NodeKind::Query(Query {
            lateness: attributes.read("lateness", parse_duration),
            idle: attributes.read("idle", parse_duration),
            max_wait: attributes.read("max-wait", parse_duration),
            revise: attributes.read("revise", parse_duration),
            wait: attributes.flag("wait"),
            ..Query::default()
        })),
        "wasm" => wasm(attributes),
        _ => store(attributes),
    };
    let at = if element == "producer" { None } else { attributes.get("at") };
    let interval = if element == "producer" { attributes.read("interval", parse_interval) } else { None };
    kind.map_or(Draft::Invalid, |kind| Draft::Node(Node { at, interval, ..Node::new(kind, Vec::new()) }))
}

fn selector(element: &str, attributes: &mut Attributes<'_, '_>) -> Selector {
    if !attributes.has("endpoint") && !attributes.has("topic") {
        attributes.report_error(format!("`{element}` needs a `topic` or an `endpoint`"));
    }
    Selector { endpoint: attributes.get("endpoint"), topic: attributes.get("topic"), conditions: Vec::new() }
}

fn filter(attributes: &mut Attributes<'_, '_>) -> Option<Filter> {
    match (attributes.has("where"), attributes.has("xpath")) {
        (false, false) => attributes.report_error("`filter` needs `where` (for JSON items) or `xpath` (for XML items)"),
        (true, true) => attributes.report_error("`filter` takes `where` or `xpath`, not both; nest two filters"),
        _ => {}
    }
    attributes.expression("where").map(Filter::Where).or(attributes.expression("xpath").map(Filter::XPath))
}

fn buffer_limit(text: &str) -> Result<u64, String> {
    match parse_size(text) {
        Ok(0) => Err("a buffer of no bytes could hold nothing; write a size such as `64MB`".into()),
        other => other.map_err(|error| error.to_string()),
    }
}

fn wasm(attributes: &mut Attributes<'_, '_>) -> Option<NodeKind> {
    let [module, config] = ["module", "config"].map(|name| attributes.take(name).map(|it| it.value.to_string()));
    let module = module.map(|module| module.trim().to_owned()).filter(|module| !module.is_empty());
    if module.is_none() {
        attributes.report_error(
            "`wasm` needs a `module`: a file on the command line, or over HTTP the hash of an uploaded one",
        );
    }
    Some(NodeKind::Wasm { module: module?, config: config.unwrap_or_default() })
}

fn store(attributes: &mut Attributes<'_, '_>) -> Option<NodeKind> {
    if !attributes.has("topic") {
        attributes.report_error("`store` needs a `topic`, under which it announces what it keeps");
    }
    let topic = attributes.read("topic", |text| match text.parse::<Topic>() {
        Ok(topic) if topic.is_reserved() => Err("topics that start with `$` are reserved; choose another".into()),
        other => other.map_err(|error| error.to_string()),
    });
    let retain = attributes.read("retain", parse_duration);
    Some(NodeKind::Store { topic: topic?, retain })
}
