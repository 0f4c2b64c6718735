//! The warnings about a buffer, or a store of idempotency keys, that is filling up: what fills it, and how long is
//! left.

use std::time::Duration;

use hourglass_model::{format_duration, format_size};

use crate::api::{BufferView, HolderView, KeysView, UnreadView};

/// `is_refusing` is whether a producer has recently been refused.
pub(crate) fn buffer_warning(buffer: &BufferView, is_refusing: bool) -> Option<String> {
    if !is_refusing && buffer.held_bytes < buffer.limit_bytes / 2 {
        return None;
    }
    let limit = format_size(buffer.limit_bytes);
    let state = if is_refusing || buffer.full_in_s == Some(0) {
        format!("the buffer is at or near its limit of {limit}")
    } else {
        let percent = buffer.held_bytes.saturating_mul(100) / buffer.limit_bytes.max(1);
        format!("the buffer of {limit} is {percent}% full, {}", time_left(buffer.full_in_s))
    };
    let unread = buffer.unread.first();
    let circuit = buffer.held_by.first().filter(|circuit| unread.is_none_or(|unread| circuit.bytes >= unread.bytes));
    let cause = circuit.map(circuit_cause).or_else(|| unread.map(unread_cause));
    // If no circuit or producer holds anything and the buffer is under half full, it has drained since the refusal.
    let operators = || {
        (buffer.held_bytes >= buffer.limit_bytes / 2)
            .then(|| "operators' state holds it; raise --buffer-limit".to_owned())
    };
    Some(format!("{state}: {}", cause.or_else(operators)?))
}

pub(crate) fn keys_warning(keys: &KeysView) -> Option<String> {
    if keys.count == 0 || keys.count < keys.limit / 2 {
        return None;
    }
    let state = match keys.full_in_s {
        Some(0) => "and the producer that has the most is refused".to_owned(),
        full_in_s => time_left(full_in_s),
    };
    let holder = keys.largest_holder.as_ref().map_or(String::new(), |name| format!("`{name}` has the most; "));
    Some(format!(
        "{} of the {} idempotency keys that can be remembered are in use, {state}: {holder}send larger bodies, number the \
         keys, shorten --retain or raise --max-idempotency-keys",
        keys.count, keys.limit
    ))
}

/// A clause for a warning about something that is filling up.
pub fn time_left(seconds: Option<u64>) -> String {
    let Some(seconds) = seconds else { return "and has not grown lately".to_owned() };
    let unit = [86_400, 3600, 60].into_iter().find(|unit| seconds >= 2 * unit).unwrap_or(1);
    format!("with about {} left at the recent rate", format_duration(Duration::from_secs(seconds / unit * unit)))
}

fn circuit_cause(HolderView { circuit, name, manager, bytes }: &HolderView) -> String {
    let name = name.as_ref().map_or(String::new(), |name| format!(" (`{name}`)"));
    format!(
        "circuit {circuit}{name} of `{manager}` holds {}; have it read and acknowledge, or delete it there, or revoke a \
         provider that is gone for good",
        format_size(*bytes)
    )
}

fn unread_cause(UnreadView { service, topic, store, bytes }: &UnreadView) -> String {
    let size = format_size(*bytes);
    match store {
        true => format!("the store of `{topic}` holds {size}; shorten its `retain`, or raise --buffer-limit"),
        false => format!(
            "{size} of `{service}` on the topic `{topic}` wait for a first circuit; subscribe from the start, or shorten \
             --retain"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn buffer(held_bytes: u64, circuit_bytes: u64) -> BufferView {
        let holder = HolderView {
            circuit: "c1".into(),
            name: Some("audit".into()),
            manager: "hospital".parse().unwrap(),
            bytes: circuit_bytes,
        };
        let service = "cam".parse().unwrap();
        let topic = "video".parse().unwrap();
        BufferView {
            used_bytes: 1000,
            limit_bytes: 1000,
            held_bytes,
            full_in_s: Some(7500),
            when_full: "refuse".into(),
            held_by: vec![holder],
            unread: vec![UnreadView { service, topic, store: false, bytes: held_bytes - circuit_bytes }],
        }
    }

    #[test]
    fn the_warning_begins_at_half_and_names_the_largest_cause_and_the_time_left() {
        assert_eq!(buffer_warning(&buffer(499, 400), false), None);
        let of_circuit = buffer_warning(&buffer(500, 400), false).unwrap();
        assert!(of_circuit.contains("50% full, with about 2h left") && of_circuit.contains("`audit`"), "{of_circuit}");
        let of_topic = buffer_warning(&buffer(880, 80), true).unwrap();
        assert!(of_topic.contains("near its limit") && of_topic.contains("`video`"), "{of_topic}");
    }
}
