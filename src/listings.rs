//! `services`, `circuits` and `status`: tables for people, or the node's own JSON.

use std::time::Duration;

use clap::Args;
use hourglass_client::{Circuit, Client, Listing, Status};
use hourglass_connector::{Failure, counted};
use hourglass_expr::Expr;
use hourglass_model::{TopicFilter, format_duration, format_size};
use hourglass_sinks::terminal::{printable, printable_lines, table};

use crate::losses::count_in_words;
use crate::terminal::{print, say};

#[derive(Args, Debug)]
pub(crate) struct ServicesArgs {
    /// Only services on this topic; `+` matches one level and a final `#` any number
    topic: Option<TopicFilter>,
    /// Only services whose predicates meet this SQL condition, such as "crew >= 2"
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    condition: Option<Expr>,
    /// Print the node's JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn services(client: &Client, args: ServicesArgs) -> Result<(), Failure> {
    let topic = args.topic.as_ref().map(TopicFilter::as_str);
    let condition = args.condition.as_ref().map(Expr::as_str);
    let found = client.find_services(topic, condition)?;
    if found.partial {
        say("warning: this node cannot reach all of the registry, so services may be missing");
    }
    if args.json {
        let query = [("topic", topic), ("where", condition)];
        let query: Vec<_> = query.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        return print(&client.get_raw(&["services"], &query)?);
    }
    let rows = found.listings.into_iter().map(service_row);
    print(&table(["ENDPOINT", "TOPICS", "ROLE", "STATE", "PREDICATES"], rows))
}

fn service_row(service: Listing) -> [String; 5] {
    let state = match (service.ended, service.reachable) {
        (false, true) => "live",
        (false, false) => "unreachable",
        (true, true) => "ended",
        (true, false) => "ended, unreachable",
    };
    let predicates = service.predicates.iter().map(|(key, value)| format!("{key}={value}"));
    [service.endpoint, service.topics.join(", "), service.role, state.into(), predicates.collect::<Vec<_>>().join(" ")]
}

#[derive(Args, Debug)]
pub(crate) struct CircuitsArgs {
    /// Show this circuit's operators, links and HCDL; its id or its name
    id: Option<String>,
    /// Take the circuit down, with whatever it has not delivered
    #[arg(long, requires = "id", conflicts_with = "json")]
    delete: bool,
    /// Print the node's JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn circuits(client: &Client, args: CircuitsArgs) -> Result<(), Failure> {
    match args.id.as_deref() {
        Some(id) if args.delete => {
            client.delete_circuit(id)?;
            say(format!("the circuit {id} is deleted"));
            Ok(())
        }
        Some(id) if args.json => print(&client.get_raw(&["circuits", id], &[])?),
        Some(id) => print(&describe_circuit(client.circuit(id)?)),
        None if args.json => print(&client.get_raw(&["circuits"], &[])?),
        None => {
            let rows = client.circuits()?.into_iter().map(circuit_row);
            print(&table(["ID", "NAME", "MANAGER", "STATE", "BACKLOG", "UNACKED", "WAITING FOR"], rows))
        }
    }
}

fn circuit_row(circuit: Circuit) -> [String; 7] {
    let backlog = circuit.links.iter().map(|link| link.backlog).fold(0, u64::saturating_add);
    let unacked = circuit.last_offset.saturating_sub(circuit.acked_offset);
    [
        circuit.id,
        circuit.name.unwrap_or_default(),
        circuit.manager,
        circuit.state.to_string(),
        backlog.to_string(),
        // Only the manager has the HCDL, and only it knows what was acknowledged.
        if circuit.hcdl.is_empty() { String::new() } else { unacked.to_string() },
        [circuit.waiting_for, circuit.unreachable].concat().join(", "),
    ]
}

fn describe_circuit(circuit: Circuit) -> String {
    let offsets = format!("{} delivered, {} acknowledged", circuit.last_offset, circuit.acked_offset);
    let mut sections = vec![facts([
        ("id", circuit.id),
        ("name", circuit.name.unwrap_or_default()),
        ("manager", circuit.manager),
        ("state", circuit.state.to_string()),
        ("lease", circuit.lease),
        ("lines", if circuit.hcdl.is_empty() { String::new() } else { offsets }),
        ("delay", circuit.predicted_delay_ms.map(|delay| format!("{delay:.1} ms, as predicted")).unwrap_or_default()),
        ("waiting for", circuit.waiting_for.join(", ")),
        ("unreachable", circuit.unreachable.join(", ")),
    ])];
    if !circuit.operators.is_empty() {
        let rows = circuit.operators.into_iter().map(|it| [it.id, it.kind, it.provider, it.reason.unwrap_or_default()]);
        sections.push(table(["OPERATOR", "KIND", "PROVIDER", "REASON"], rows));
    }
    if !circuit.links.is_empty() {
        let rows = circuit.links.into_iter();
        let rows = rows
            .map(|link| [link.from, link.to, link.state, link.backlog.to_string(), link.detail.unwrap_or_default()]);
        sections.push(table(["FROM", "TO", "STATE", "BACKLOG", "DETAIL"], rows));
    }
    if circuit.gaps > 0 {
        let rows = circuit.last_gaps.into_iter().map(|gap| {
            let lost = gap.lost.map_or("unknown".into(), |lost| lost.to_string());
            let reason = if gap.history { format!("{}, before the circuit", gap.reason) } else { gap.reason };
            [gap.time, gap.producer.unwrap_or_default(), reason, lost]
        });
        sections.push(table([&format!("LATEST GAPS, OF {}", circuit.gaps), "PRODUCER", "REASON", "MISSING"], rows));
    }
    sections.extend(circuit.plan.as_deref().map(printable_lines));
    sections.extend(circuit.warnings.iter().map(|warning| format!("warning: {}\n", printable(warning))));
    sections.push(printable_lines(&circuit.hcdl));
    sections.join("\n")
}

#[derive(Args, Debug)]
pub(crate) struct StatusArgs {
    /// Print the node's JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn status(client: &Client, args: StatusArgs) -> Result<(), Failure> {
    print(&if args.json { client.get_raw(&["status"], &[])? } else { describe_status(client.status()?) })
}

fn describe_status(status: Status) -> String {
    let buffer = status.buffer;
    let used = format_size(buffer.used_bytes);
    let limit = format_size(buffer.limit_bytes);
    let held = format_size(buffer.held_bytes);
    let mut sections = vec![facts([
        ("name", status.name),
        ("role", if status.member { status.role } else { format!("{}, not yet admitted", status.role) }),
        ("version", status.version),
        ("addresses", status.addresses.join(", ")),
        ("home", status.home.unwrap_or_default()),
        ("backlog", format!("{} (owed to a circuit, and not yet at the next provider)", status.backlog_items)),
        ("oldest", format!("{:.0} s (how long the backlog has waited)", status.backlog_age_s)),
        ("relayed", format!("{} (at a relaying core, and not yet at the consumer)", status.relayed_items)),
        ("unclaimed", format!("{} (retained, and not yet asked for)", status.unclaimed_items)),
        ("unacked", format!("{} (delivered here, and not yet acknowledged)", status.unacked_items)),
        ("dropped", format!("{} (given up here, at the buffer's limit)", status.dropped_items)),
        ("rejected", format!("{} (MQTT messages stored on $rejected)", status.rejected_items)),
        ("discarded", format!("{} (dropped, skipped or given up by proxies)", status.discarded_items)),
        (
            "gaps",
            format!(
                "{} (at least {} missed, summed over its circuits)",
                status.gaps,
                counted(status.lost_items, "reading")
            ),
        ),
        ("buffer", format!("{used} of {limit}, {held} of it still needed; when full, {}", buffer.when_full)),
    ])];
    if !buffer.held_by.is_empty() {
        let rows = buffer.held_by.into_iter();
        let rows =
            rows.map(|held| [held.circuit, held.name.unwrap_or_default(), held.manager, format_size(held.bytes)]);
        sections.push(table(["BUFFER HELD FOR", "NAME", "MANAGER", "SIZE"], rows));
    }
    if !status.discarded.is_empty() {
        let rows = status
            .discarded
            .into_iter()
            .map(|it| [it.source, it.reason, count_in_words(it.items, it.uncounted > 0), it.time]);
        sections.push(table(["DISCARDED BY", "REASON", "READINGS", "LATEST"], rows));
    }
    if !status.peers.is_empty() {
        let rows = status.peers.into_iter().map(|peer| {
            let away = peer.away_s.map(|it| format!(" for {}", format_duration(Duration::from_secs(it))));
            let link =
                if peer.connected { "connected".into() } else { format!("disconnected{}", away.unwrap_or_default()) };
            let rtt = peer.rtt_ms.map(|rtt| format!("{rtt:.1} ms")).unwrap_or_default();
            [peer.name, peer.role, link, rtt, format_size(peer.sent_bytes), format_size(peer.received_bytes)]
        });
        sections.push(table(["PEER", "ROLE", "LINK", "RTT", "SENT", "RECEIVED"], rows));
    }
    sections.push(status.warnings.iter().map(|warning| format!("warning: {}\n", printable(warning))).collect());
    sections.join("\n")
}

/// One line for each fact that has a value.
fn facts<const N: usize>(facts: [(&str, String); N]) -> String {
    let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
    known.map(|(label, value)| format!("{label:<12} {}\n", printable(&value))).collect()
}
