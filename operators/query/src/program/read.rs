//! Reads a program from a peer or a disk. Its numbers are validated here, and its indexes when they are used.

use hourglass_model::codec;
use serde::de::DeserializeOwned;

use super::{
    EngineProgram, FilterProject, MAX_LENGTH, MAX_NODES, MAX_TIME, Node, ScanProgram, Table, Trigger, WindowTiming,
};
use crate::track::Span;

pub trait Program: DeserializeOwned {
    fn is_valid(&self) -> bool;

    /// Each type has its own, so that the planner does not compile the decoder a second time.
    fn can_read(bytes: &[u8]) -> bool;

    fn read(bytes: &[u8]) -> Result<Self, String> {
        // Each level of a term takes up to four levels of MessagePack.
        const MAX_DEPTH: usize = 400;
        let program = codec::decode_to_depth(bytes, MAX_DEPTH).ok().filter(Self::is_valid);
        program.ok_or_else(|| "a provider cannot read its part of the query; run the same version on all".to_owned())
    }
}

impl WindowTiming {
    fn is_valid(self) -> bool {
        self.boundary_step.is_none_or(is_length) && (0..=MAX_LENGTH).contains(&self.lateness)
    }
}

impl FilterProject {
    fn is_valid(&self) -> bool {
        self.summary.as_ref().is_none_or(|summary| is_length(summary.width))
    }
}

impl Program for ScanProgram {
    fn can_read(bytes: &[u8]) -> bool {
        Self::read(bytes).is_ok()
    }

    fn is_valid(&self) -> bool {
        let span = self.update_spec.as_ref().and_then(|update_spec| update_spec.span);
        self.filter_project.is_valid()
            && self.timing.is_none_or(WindowTiming::is_valid)
            && span.is_none_or(Span::is_valid)
    }
}

impl Program for EngineProgram {
    fn can_read(bytes: &[u8]) -> bool {
        Self::read(bytes).is_ok()
    }

    fn is_valid(&self) -> bool {
        let root = match self {
            EngineProgram::Merge { timing, .. } => return timing.is_valid(),
            EngineProgram::Site(site) => return site.is_valid(),
            EngineProgram::Coordinator(coordinator) => return coordinator.is_valid(),
            EngineProgram::Root(root) => root,
        };
        let is_valid = |(at, node): (usize, &Node)| {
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
            is_trigger
                && leads_on
                && is_reach(node.lag)
                && node.filter_project.is_valid()
                && node.tables.iter().all(is_table)
        };
        root.nodes.len() <= MAX_NODES
            && root.nodes.iter().enumerate().all(is_valid)
            && root.timing.is_none_or(WindowTiming::is_valid)
            && is_reach(root.tail)
    }
}

pub(crate) fn is_length(micros: i64) -> bool {
    (1..=MAX_LENGTH).contains(&micros)
}

/// Whether this is a plausible sum of lengths, as stacked nodes have them.
fn is_reach(micros: i64) -> bool {
    (-MAX_TIME / 8..=MAX_TIME / 8).contains(&micros)
}
