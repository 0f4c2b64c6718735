//! Reading a program from a peer or a disk. Indexes in it are checked as they are used, and numbers here.

use hourglass_model::codec;
use serde::de::DeserializeOwned;

use super::{EngineProgram, FAR, LONGEST, MAX_NODES, Node, Rhythm, ScanProgram, Sift, Table, Trigger};
use crate::track::Span;

pub(crate) trait Program: DeserializeOwned {
    fn is_sane(&self) -> bool;

    fn read(bytes: &[u8]) -> Result<Self, String> {
        // A level of a term takes up to four of these.
        const MAX_DEPTH: usize = 400;
        let program = codec::decode_to_depth(bytes, MAX_DEPTH).ok().filter(Self::is_sane);
        program.ok_or_else(|| "a provider cannot read its part of the query; run the same version on all".to_owned())
    }
}

impl Rhythm {
    fn is_sane(self) -> bool {
        self.beat.is_none_or(is_length) && (0..=LONGEST).contains(&self.lateness)
    }
}

impl Sift {
    fn is_sane(&self) -> bool {
        self.summary.as_ref().is_none_or(|summary| is_length(summary.width))
    }
}

impl Program for ScanProgram {
    fn is_sane(&self) -> bool {
        let span = self.feeding.as_ref().and_then(|feeding| feeding.span);
        self.sift.is_sane() && self.rhythm.is_none_or(Rhythm::is_sane) && span.is_none_or(Span::is_sane)
    }
}

impl Program for EngineProgram {
    fn is_sane(&self) -> bool {
        let root = match self {
            EngineProgram::Merge { rhythm, .. } => return rhythm.is_sane(),
            EngineProgram::Site(site) => return site.is_sane(),
            EngineProgram::Coordinator(coordinator) => return coordinator.is_sane(),
            EngineProgram::Root(root) => root,
        };
        let is_sane = |(at, node): (usize, &Node)| {
            let is_table = |table: &Table| {
                table
                    .summary
                    .iter()
                    .map(|it| it.width)
                    .chain(table.top_of)
                    .chain([table.range.longest()])
                    .all(is_length)
            };
            let is_trigger = match &node.trigger {
                Trigger::Windows { slide, span, .. } => is_length(slide.longest()) && is_length(span.longest()),
                Trigger::Counts { slide, .. } => is_length(*slide),
                Trigger::Events { drivers, behind, ahead, .. } => {
                    let mut bounds = drivers.iter().flat_map(|driver| &driver.bounds);
                    is_reach(*behind) && is_reach(*ahead) && bounds.all(|it| is_reach(it.0) && is_reach(it.1))
                }
            };
            let leads_on = node.outlet.is_none_or(|(next, _)| next > at);
            is_trigger && leads_on && is_reach(node.lag) && node.sift.is_sane() && node.tables.iter().all(is_table)
        };
        root.nodes.len() <= MAX_NODES
            && root.nodes.iter().enumerate().all(is_sane)
            && root.rhythm.is_none_or(Rhythm::is_sane)
            && is_reach(root.tail)
    }
}

pub(crate) fn is_length(micros: i64) -> bool {
    (1..=LONGEST).contains(&micros)
}

/// Sums of lengths, as stacked nodes have them.
fn is_reach(micros: i64) -> bool {
    (-FAR / 8..=FAR / 8).contains(&micros)
}
