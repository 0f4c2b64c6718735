//! Appending what a query engine gives to its service's log.

use std::iter::Peekable;

use hourglass_model::entry::{Content, Entry, NoticeEvent, Origin, Run};
use hourglass_model::items::{PackedItem, Packer};
use hourglass_model::operator::{Emission, Row};
use hourglass_model::{Epoch, PayloadKind, ServiceName};

use crate::outputs::ServiceWriter;
use crate::senders::PARTIAL_RESULT_TOPIC;

const ROW_TOPIC: &str = "$query";

pub(super) fn append(out: &mut ServiceWriter<'_>, name: &ServiceName, emissions: Vec<Emission>) {
    if emissions.is_empty() {
        return;
    }
    let service = &out.catalog[name];
    let log = service.log();
    let used_before_moving = service.used_sequence_numbers();
    let producer = service.output_endpoint(out.cx);
    let own_origin =
        |topic: &str| Origin { producer: producer.clone(), topic: topic.parse().expect("it is a valid topic") };
    let mut emissions = emissions.into_iter().peekable();
    while let Some(emission) = emissions.next() {
        let epoch = out.cx.storage.next_epoch(log);
        let next_number = used_before_moving + out.cx.storage.head(log) + 1;
        match emission {
            Emission::Notice(mut notice) => {
                if let NoticeEvent::Revised(revision) = &mut notice.event {
                    revision.origin.get_or_insert_with(|| own_origin(ROW_TOPIC));
                    // The rows of each revision are numbered from 1, so each needs an epoch of its own.
                    revision.epoch = Epoch(epoch.0.wrapping_add(next_number as u32));
                }
                out.append(name, &Entry { recipients: None, content: Content::Notice(notice) });
            }
            Emission::PartialResult(result) => {
                out.append(
                    name,
                    &Run { origin: Some(own_origin(PARTIAL_RESULT_TOPIC)), ..Run::opaque(&result) }.into(),
                );
                // A partial result may stand for any number of items, as a notice may.
                out.catalog.note_notice(out.cx, name);
            }
            Emission::Row(first) => {
                // A row that stands for one item keeps that item's identity.
                let (origin, epoch, first_seq) =
                    first.item.clone().unwrap_or_else(|| (own_origin(ROW_TOPIC), epoch, next_number));
                let marks = Some(first.marks.clone());
                let accepted = first.time;
                let items = pack(first, &mut emissions).finish().expect("it has packed a row");
                out.append(
                    name,
                    &Run { origin: Some(origin), marks, epoch, first_seq, accepted, suspect: false, items }.into(),
                );
            }
        }
    }
}

/// Packs a row, and as many of the following rows as can share its run.
fn pack(first: Row, rest: &mut Peekable<impl Iterator<Item = Emission>>) -> Packer {
    let accepted = first.time;
    let mut packer = Packer::default();
    let mut row = first;
    let mut skipped = 0;
    loop {
        let time = Some(row.time).filter(|time| *time != accepted);
        packer.push(PackedItem { skipped, kind: PayloadKind::Json, time, suspect: false, payload: &row.json });
        let Some(Emission::Row(next)) = rest.peek() else { return packer };
        let Some(gap) = numbers_between(&row, next).filter(|_| packer.has_room_for(&next.json)) else { return packer };
        let Some(Emission::Row(next)) = rest.next() else { unreachable!("it has just been peeked at") };
        skipped = gap;
        row = next;
    }
}

/// How many sequence numbers lie between two rows. `None` if they cannot share a run.
fn numbers_between(row: &Row, next: &Row) -> Option<u64> {
    match (&row.item, &next.item) {
        _ if next.marks != row.marks => None,
        (None, None) => Some(0),
        (Some((origin, epoch, seq)), Some((next_origin, next_epoch, next_seq)))
            if (origin, epoch) == (next_origin, next_epoch) =>
        {
            next_seq.checked_sub(seq.checked_add(1)?)
        }
        _ => None,
    }
}
