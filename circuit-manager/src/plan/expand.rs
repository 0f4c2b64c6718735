//! Gives each query the inputs that the tables in its SQL stand for.

use hourglass_hcdl::{Circuit, Node, NodeKind, Query};
use hourglass_model::{Match, TopicFilter, excerpt};
use hourglass_query::Scan;

use super::Compiled;
use crate::SetupError;
use crate::need::MAX_NEEDS;

/// Returns the circuit with one child under each query for each of its scans: a bare buffer around that scan's sources.
pub(crate) fn expand(request: &Circuit, queries: &[Compiled]) -> Result<Circuit, SetupError> {
    let mut circuit = request.clone();
    circuit.consumer.inputs.iter_mut().try_for_each(|node| expand_node(node, queries))?;
    Ok(circuit)
}

pub(super) fn compiled<'a>(element: &Query, queries: &'a [Compiled]) -> Result<&'a Compiled, SetupError> {
    let found = queries.iter().find(|query| query.element == *element);
    found.ok_or_else(|| SetupError::Contradiction("a `query` has no SELECT".to_owned()))
}

fn expand_node(node: &mut Node, queries: &[Compiled]) -> Result<(), SetupError> {
    node.inputs.iter_mut().try_for_each(|input| expand_node(input, queries))?;
    let NodeKind::Query(element) = &node.kind else { return Ok(()) };
    let plan = &compiled(element, queries)?.plan;
    let children = std::mem::take(&mut node.inputs);
    let has_one_topic = plan.topics().all(|topic| plan.topics().next() == Some(topic));
    let is_read = |child: &&Node| has_one_topic || plan.topics().any(|topic| is_named(child, topic));
    if let Some(unread) = children.iter().find(|child| !is_read(child)) {
        let name = unread.kind.name();
        let line = unread.position.line;
        return Err(SetupError::Contradiction(format!(
            "the query reads nothing from the `{name}` in line {line}; give it an `id` that is a table's name"
        )));
    }
    let mut size = 0;
    for Scan { selector, .. } in &plan.scans {
        let feeds =
            |child: &&Node| has_one_topic || selector.topic.as_ref().is_some_and(|topic| is_named(child, topic));
        let mut sources = Vec::from_iter(children.iter().filter(feeds).cloned());
        if sources.is_empty() {
            let kind = NodeKind::Producer { selector: selector.clone(), matching: Match::All, wait: element.wait };
            sources.push(Node::new(kind, Vec::new()));
        }
        size += sources.iter().flat_map(Node::with_all_below).count();
        if size > 4 * MAX_NEEDS {
            let sql = excerpt(&element.sql);
            return Err(SetupError::Contradiction(format!(
                "`{sql}` reads its inputs too many times over; store them, and read the store"
            )));
        }
        node.inputs.push(Node::new(NodeKind::Buffer { limit: None, when_full: None }, sources));
    }
    Ok(())
}

/// Whether a query's child stands for a table: by its id, or by the topic of a producer or a store inside it.
fn is_named(child: &Node, table: &TopicFilter) -> bool {
    child.id.as_deref() == Some(table.as_str())
        || match &child.kind {
            NodeKind::Producer { selector, .. } => selector.topic.as_ref() == Some(table),
            NodeKind::Store { topic, .. } if table.matches(topic) => true,
            NodeKind::Query(_) | NodeKind::Operator(_) | NodeKind::Wasm { .. } => false,
            _ => child.inputs.iter().any(|input| is_named(input, table)),
        }
}
