//! What the two ends of one hop of a flow say to each other. The receiver picks a handle each time that it opens the
//! flow, so whatever was on its way from an earlier opening is ignored.
//!
//! ```text
//! message   = 0, step, count, recipient*  |  1, count, ack*  |  2, a signal in MessagePack
//! step      = mark, items still behind it, change
//! change    = 0, count, topic*, count, entry*  |  1, length, a gap in MessagePack
//!             |  2 began  |  3 ended  |  4 complete  |  5 retired
//! recipient = handle, length, mask of the positions that are its own (none: all of them)
//! ack       = handle, (0, credit | 1, credit, held | 2, credit, held, delivered | 3, credit, held and delivered
//!             | 4, how much more credit and how many more steps than in the ack before, which has the same marks)
//! point     = steps, mark          mark = epoch (4 bytes), position
//! ```

use std::collections::BTreeMap;

use bytes::Bytes;
use hourglass_model::codec::{COUNT_LIMIT, Corrupt, Reader, put_bytes, put_signed, put_varint};
use hourglass_model::entry::{Entry, Gap, GapReason};
use hourglass_model::{Epoch, Topic, codec};
use serde::{Deserialize, Serialize};

use super::{Birth, Cursor, FlowSpec, Mark, Point, Refusal};
use crate::regroup::Mask;

/// The topic of a partial result that has only a watermark, and stands for no item.
pub(crate) const PROGRESS_TOPIC: &str = "$progress";

#[derive(Clone, Debug, PartialEq)]
pub struct FlowMessage(pub(crate) Body);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Body {
    /// One transmission, for every flow that is at this place in the source's log.
    Step(Step, Vec<Recipient>),
    Acks(Vec<Ack>),
    Signal(Signal),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Signal {
    Open(Box<Open>),
    /// With `finished`, the flow is over and nothing more is owed. Without, it is only leaving this hop.
    Close {
        handle: u32,
        finished: bool,
    },
    /// Whether the sender is in touch with the source.
    #[serde(rename = "Reach")]
    Reachability {
        handle: u32,
        reachable: bool,
        /// The source keeps every item that follows until it is delivered, so a relay's copy is only a cache.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        source_keeps: bool,
    },
    Refused {
        handle: u32,
        refusal: Refusal,
    },
    /// The steps before this one, in its lane, are all that the source had.
    #[serde(rename = "Level")]
    CaughtUp {
        handle: u32,
    },
    /// The steps before this one, in its lane, are all that the relays had.
    Flushed {
        handle: u32,
    },
    /// All that the flow's filters could not judge since its source last started.
    Unjudged {
        handle: u32,
        tally: super::Tally,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Open {
    pub(crate) handle: u32,
    pub spec: FlowSpec,
    /// In the clock of the provider that gets it.
    pub birth: Birth,
    /// The circuit is still being set up, so its creation is simply now.
    pub(crate) setting_up: bool,
    /// False from a relay that has nobody to pass the flow on to, and so may no longer be on its way.
    pub(crate) attended: bool,
    pub(crate) cursor: Cursor,
    pub(crate) credit: u64,
    #[serde(default, skip_serializing_if = "IfFreed::is_gap")]
    pub(crate) freed: IfFreed,
}

/// What an opening asks for, in case the source has freed items that a relay holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum IfFreed {
    #[default]
    Gap,
    /// The source refuses, and the opener then looks for that relay.
    Refuse,
    /// The opener is looking: a core refuses unless it is that relay.
    Seek,
}

impl IfFreed {
    fn is_gap(&self) -> bool {
        *self == IfFreed::Gap
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Step {
    pub(crate) to: Mark,
    pub(crate) behind: u64,
    pub(crate) change: Change,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Change {
    /// `topics` are those that the source had when it took these in.
    Entries {
        topics: Vec<Topic>,
        entries: Vec<Entry>,
    },
    Gap(Gap),
    Began,
    Ended,
    Complete,
    Retired,
}

impl Change {
    /// A gap of unknown size.
    pub(crate) fn gap(reason: GapReason) -> Change {
        Change::Gap(Gap::new(None, reason))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Recipient {
    pub(crate) handle: u32,
    pub(crate) mask: Option<Mask>,
}

/// Cumulative, so any one of them stands for all before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ack {
    pub(crate) handle: u32,
    /// The sender may go on while the cost of all its steps on this handle is lower.
    pub(crate) credit: u64,
    /// Synced at the receiver.
    pub(crate) held: Option<Point>,
    /// Synced at the sink, though its consumer may not have read it yet.
    pub(crate) delivered: Option<Point>,
}

impl FlowMessage {
    /// Flows that share their steps come together, where each takes the same few bytes in every message.
    pub(crate) fn of_acks(mut acks: Vec<Ack>) -> FlowMessage {
        acks.sort_unstable_by_key(|ack| (ack.marks(), ack.handle));
        FlowMessage(Body::Acks(acks))
    }

    /// One message of acknowledgements that stands for this one and an `earlier` one.
    pub fn after(self, earlier: FlowMessage) -> FlowMessage {
        match (self.0, earlier.0) {
            (Body::Acks(later), Body::Acks(earlier)) => {
                let latest = BTreeMap::from_iter(earlier.into_iter().chain(later).map(|ack| (ack.handle, ack)));
                FlowMessage::of_acks(latest.into_values().collect())
            }
            (body, _) => FlowMessage(body),
        }
    }

    /// An opening needs its sender's right checked, and its birth converted, by whoever knows the link.
    pub fn as_open(&mut self) -> Option<&mut Open> {
        match &mut self.0 {
            Body::Signal(Signal::Open(open)) => Some(open),
            _ => None,
        }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        match &self.0 {
            Body::Step(step, recipients) => {
                out.push(0);
                step.write(out);
                put_varint(out, recipients.len() as u64);
                for recipient in recipients {
                    put_varint(out, recipient.handle.into());
                    write_mask(recipient.mask.as_ref(), out);
                }
            }
            Body::Acks(acks) => {
                out.push(1);
                put_varint(out, acks.len() as u64);
                let before = [None].into_iter().chain(acks.iter().map(Some));
                acks.iter().zip(before).for_each(|(ack, before)| ack.write(before, out));
            }
            Body::Signal(signal) => {
                out.push(2);
                out.extend(codec::encode(signal));
            }
        }
    }

    pub fn read(bytes: &Bytes) -> Result<FlowMessage, Corrupt> {
        let mut reader = Reader::new(bytes);
        let body = match reader.byte()? {
            0 => Body::Step(
                Step::read(&mut reader, bytes)?,
                reader.list(|reader| Ok(Recipient { handle: reader.small()?, mask: read_mask(reader)? }))?,
            ),
            1 => {
                let mut before = None;
                Body::Acks(reader.list(|reader| Ack::read(before, reader).inspect(|ack| before = Some(*ack)))?)
            }
            2 => Body::Signal(codec::decode(reader.rest())?),
            kind => return Err(Corrupt(format!("{kind} is no kind of flow message"))),
        };
        match &body {
            Body::Signal(Signal::Open(open)) if !open.cursor.is_sane() => Err(Corrupt::new("a cursor is out of range")),
            _ => Ok(FlowMessage(body)),
        }
    }
}

impl From<Signal> for FlowMessage {
    fn from(signal: Signal) -> FlowMessage {
        FlowMessage(Body::Signal(signal))
    }
}

impl Step {
    pub(crate) fn entries(&self) -> &[Entry] {
        match &self.change {
            Change::Entries { entries, .. } => entries,
            _ => &[],
        }
    }

    /// Only items show that a producer which had ended is back. An operator's log also gets notices.
    pub(crate) fn has_items(&self) -> bool {
        let is_progress = |topics: &[Topic]| topics.first().is_some_and(|topic| topic.as_str() == PROGRESS_TOPIC);
        matches!(&self.change, Change::Entries { topics, .. } if !is_progress(topics))
            && self.entries().iter().any(|entry| entry.run().is_some())
    }

    /// What it uses of a credit: about what it takes to store.
    pub(crate) fn cost(&self) -> u64 {
        const OVERHEAD: usize = 96;
        self.entries().iter().map(|entry| entry.item_bytes() + OVERHEAD).sum::<usize>().max(OVERHEAD) as u64
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.reserve(self.cost() as usize);
        self.to.write(out);
        put_varint(out, self.behind);
        match &self.change {
            Change::Entries { topics, entries } => {
                out.push(0);
                put_varint(out, topics.len() as u64);
                topics.iter().for_each(|topic| put_bytes(out, topic.as_str().as_bytes()));
                put_varint(out, entries.len() as u64);
                entries.iter().for_each(|entry| entry.write(out));
            }
            Change::Gap(gap) => {
                out.push(1);
                put_bytes(out, &codec::encode(gap));
            }
            Change::Began => out.push(2),
            Change::Ended => out.push(3),
            Change::Complete => out.push(4),
            Change::Retired => out.push(5),
        }
    }

    pub(crate) fn read(reader: &mut Reader<'_>, whole: &Bytes) -> Result<Step, Corrupt> {
        let (to, behind) = (Mark::read(reader)?, reader.count()?);
        let change = match reader.byte()? {
            0 => {
                let topics: Vec<Topic> = reader.list(Reader::parsed)?;
                let entries = reader.list(|reader| Entry::read(reader, whole))?;
                if topics.is_empty() && entries.iter().filter_map(Entry::run).any(|run| run.origin.is_none()) {
                    return Err(Corrupt::new("items have no topic"));
                }
                Change::Entries { topics, entries }
            }
            1 => Change::Gap(codec::decode(reader.bytes()?)?),
            2 => Change::Began,
            3 => Change::Ended,
            4 => Change::Complete,
            5 => Change::Retired,
            kind => return Err(Corrupt(format!("{kind} is no kind of step"))),
        };
        Ok(Step { to, behind, change })
    }
}

pub(crate) fn write_mask(mask: Option<&Mask>, out: &mut Vec<u8>) {
    // A mask that selects nothing still needs a byte, to differ from no mask.
    put_bytes(out, mask.map_or(&[], |mask| if mask.is_empty() { &[0] } else { &mask.0 }));
}

pub(crate) fn read_mask(reader: &mut Reader<'_>) -> Result<Option<Mask>, Corrupt> {
    Ok(Some(Mask(reader.bytes()?.to_vec())).filter(|mask| !mask.0.is_empty()))
}

impl Ack {
    fn marks(&self) -> [Option<Mark>; 2] {
        [self.held, self.delivered].map(|point| point.map(|point| point.mark))
    }

    fn shifted(self, handle: u32, credit: i64, steps: i64) -> Ack {
        let shift = |point: Point| Point { steps: point.steps.wrapping_add_signed(steps), ..point };
        let (held, delivered) = (self.held.map(shift), self.delivered.map(shift));
        Ack { handle, credit: self.credit.wrapping_add_signed(credit), held, delivered }
    }

    fn write(&self, before: Option<&Ack>, out: &mut Vec<u8>) {
        put_varint(out, self.handle.into());
        if let Some(before) = before {
            let steps = self.held.zip(before.held).map_or(0, |(own, other)| own.steps.wrapping_sub(other.steps) as i64);
            let credit = self.credit.wrapping_sub(before.credit) as i64;
            if before.shifted(self.handle, credit, steps) == *self {
                out.push(4);
                return [credit, steps].into_iter().for_each(|more| put_signed(out, more));
            }
        }
        let (form, points) = match (self.held, self.delivered) {
            (None, _) => (0, [None, None]),
            (held, None) => (1, [held, None]),
            (held, delivered) if held != delivered => (2, [held, delivered]),
            (held, _) => (3, [held, None]),
        };
        out.push(form);
        put_varint(out, self.credit);
        for point in points.into_iter().flatten() {
            put_varint(out, point.steps);
            point.mark.write(out);
        }
    }

    fn read(before: Option<Ack>, reader: &mut Reader<'_>) -> Result<Ack, Corrupt> {
        let (handle, form) = (reader.small()?, reader.byte()?);
        if let (4, Some(before)) = (form, before) {
            let ack = before.shifted(handle, reader.signed()?, reader.signed()?);
            let mut counts =
                [ack.held, ack.delivered].into_iter().flatten().map(|point| point.steps).chain([ack.credit]);
            return counts
                .all(|count| count < COUNT_LIMIT)
                .then_some(ack)
                .ok_or_else(|| Corrupt::new("a count is out of range"));
        }
        let credit = reader.count()?;
        let mut point = || Ok::<_, Corrupt>(Some(Point { steps: reader.count()?, mark: Mark::read(reader)? }));
        let (held, delivered) = match form {
            0 => (None, None),
            1 => (point()?, None),
            2 => (point()?, point()?),
            3 => point().map(|point| (point, point))?,
            _ => return Err(Corrupt(format!("{form} is no form of acknowledgement"))),
        };
        Ok(Ack { handle, credit, held, delivered })
    }
}

impl Mark {
    pub(crate) fn write(self, out: &mut Vec<u8>) {
        out.extend(self.epoch.0.to_le_bytes());
        put_varint(out, self.position);
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Result<Mark, Corrupt> {
        Ok(Mark { epoch: Epoch(u32::from_le_bytes(reader.array()?)), position: reader.count()? })
    }
}

#[cfg(test)]
mod tests {
    use hourglass_model::{PayloadKind, Timestamp};

    use super::*;
    use hourglass_model::entry::{Content, Run};
    use hourglass_model::items::ItemsBuilder;

    fn one_reading() -> FlowMessage {
        let mut builder = ItemsBuilder::default();
        builder.push(PayloadKind::Json, None, b"88");
        let (items, accepted) = (builder.finish().remove(0), Timestamp::from_micros(5));
        let run = Run::new(Epoch(7), 42, accepted, items);
        let entries = vec![Entry { recipients: None, content: Content::Run(run) }];
        let change = Change::Entries { topics: vec!["v".parse().unwrap()], entries };
        let step = Step { to: Mark { epoch: Epoch(7), position: 42 }, behind: 0, change };
        FlowMessage(Body::Step(step, vec![Recipient { handle: 3, mask: None }]))
    }

    const ONE_READING: &[u8] =
        &[0, 7, 0, 0, 0, 42, 0, 0, 1, 1, b'v', 1, 0, 7, 0, 0, 0, 42, 10, 4, 0, 2, 56, 56, 1, 3, 0];

    #[test]
    fn a_step_has_the_documented_bytes() {
        let mut out = Vec::new();
        one_reading().write(&mut out);
        assert_eq!(out, ONE_READING);
        assert_eq!(FlowMessage::read(&out.into()), Ok(one_reading()));
    }

    #[test]
    fn later_acknowledgements_replace_earlier_ones_and_like_ones_take_four_bytes() {
        let ack = |handle, steps, position| {
            let point = Some(Point { steps, mark: Mark { epoch: Epoch(7), position } });
            Ack { handle, credit: 100_000 - steps, held: point, delivered: point }
        };
        let earlier = FlowMessage::of_acks(vec![ack(1, 9, 41), ack(2, 5, 3)]);
        let merged = FlowMessage::of_acks(vec![ack(3, 4, 42), ack(1, 10, 42)]).after(earlier);
        assert_eq!(merged.0, Body::Acks(vec![ack(2, 5, 3), ack(1, 10, 42), ack(3, 4, 42)]));
        let mut out = Vec::new();
        merged.write(&mut out);
        assert_eq!((out.len(), FlowMessage::read(&out.into())), (2 + 11 + 11 + 4, Ok(merged)));
    }

    #[test]
    fn a_step_that_is_cut_short_is_refused() {
        for length in 0..ONE_READING.len() {
            assert!(FlowMessage::read(&Bytes::from_static(&ONE_READING[..length])).is_err(), "{length} bytes");
        }
    }
}
