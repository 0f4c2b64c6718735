//! UNION ALL. Its streams stay separate and each fills the same slot, so the steps that follow still run at every
//! producer.

use hourglass_expr::{Column, Lowering, SqlError};

use super::shape::{Output, PRODUCER, Shape, TIME};
use super::{Planner, Relation, Stream, column};
use hourglass_query::program::{Body, Heading, Step};

impl Planner<'_> {
    pub(super) fn union(&mut self, arms: Vec<Relation>) -> Result<Relation, SqlError> {
        let mut streams = Vec::new();
        let mut blocks = Vec::new();
        let mut headings = Vec::<Vec<Heading>>::new();
        for arm in arms {
            match arm {
                Relation::Static { block, names } => {
                    blocks.push(block);
                    headings.push(names.into_iter().map(Heading::Named).collect());
                }
                Relation::Stream(stream) => {
                    let outputs = self.all_of(stream.shape);
                    headings.push(outputs.iter().map(|output| output.heading.clone()).collect());
                    streams.push((stream, Vec::from_iter(outputs.into_iter().map(|output| output.term))));
                }
            }
        }
        let form = |headings: &[Heading]| Vec::from_iter(headings.iter().map(|heading| *heading == Heading::Spread));
        if headings.iter().any(|own| form(own) != form(&headings[0])) {
            return Err(self.error(
                "the SELECTs of a UNION ALL must have the same number of columns, and any `*` in the same place",
            ));
        }
        let headings = headings.swap_remove(0);
        if streams.is_empty() {
            let names = headings
                .into_iter()
                .filter_map(|it| if let Heading::Named(name) = it { Some(name) } else { None })
                .collect();
            return Ok(Relation::Static { block: self.add_block(Body::Union(blocks)), names });
        }
        if !blocks.is_empty() {
            return Err(self.error("UNION ALL of a stream and a static table is not supported"));
        }

        let slot = self.new_slot();
        let mut outputs = Vec::new();
        let mut hidden = Vec::new();
        for name in [TIME, PRODUCER] {
            let Some(own) = streams.iter().map(|(stream, _)| self.own(stream.shape, name)).collect::<Option<Vec<_>>>()
            else {
                continue;
            };
            let is_selected = |index: &usize| streams.iter().zip(&own).all(|((_, terms), own)| terms[*index] == *own);
            let index = (0..headings.len()).find(is_selected).unwrap_or_else(|| {
                for ((_, terms), own) in streams.iter_mut().zip(own) {
                    terms.push(own);
                }
                streams[0].1.len() - 1
            });
            if name == TIME {
                self.times.insert(Column { row: slot, index });
            }
            hidden.push(Output::named(name, column(slot, index)));
        }
        outputs.extend(headings.into_iter().enumerate().map(|(index, heading)| Output {
            heading,
            term: column(slot, index),
            fields: None,
        }));
        let source_window = streams[0]
            .0
            .source_window
            .filter(|first| streams.iter().all(|(stream, _)| stream.source_window == Some(*first)));
        let mut branches = Vec::new();
        for (mut stream, terms) in streams {
            for branch in &mut stream.branches {
                branch.steps.push(Step::Let(slot, terms.clone()));
            }
            branches.extend(stream.branches);
        }
        let hidden = Some(self.add_shape(Shape::Listed { outputs: hidden, hidden: None }));
        Ok(Relation::Stream(Stream {
            branches,
            shape: self.add_shape(Shape::Listed { outputs, hidden }),
            source_window,
        }))
    }
}
