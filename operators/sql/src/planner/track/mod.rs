//! Planning a query with WITHIN.

mod calls;
mod programs;
mod sets;
mod tables;

use hourglass_expr::{Function, Lowering, SqlError, Term};
use hourglass_model::{Period, excerpt, format_size};

use self::calls::{Call, one};
use self::sets::SetDraft;
use self::tables::Layout;
use super::node::gcd;
use super::terms::Parts;
use super::{Lowered, Origin, Planner};
use crate::syntax::{Tree, Unit, Window, Within};
use hourglass_query::Plan;
use hourglass_query::program::Heading;
use hourglass_query::track::{Measure, Model, Span, SummaryKind};

/// A site keeps about this many copies of a summary, and the coordinator up to three for each site.
const COPIES: u64 = 16;
const MAX_SLICES: i64 = 100;
const LOOSEST: f64 = 0.99;

/// The extra state for planning a tracked query's outermost SELECT.
#[derive(Default)]
pub(super) struct Tracked {
    calls: Vec<Call>,
    set: Option<SetDraft>,
}

impl Planner<'_> {
    pub(super) fn track(&mut self, tree: &Tree, within: &Within) -> Result<Plan, SqlError> {
        self.context.tracked = Some(Tracked::default());
        let mut lowered = self.in_statement(tree, |planner| planner.lone_select(&tree.query))?;
        let Tracked { calls, set } = self.context.tracked.take().unwrap_or_default();
        self.place.location = lowered.at;
        self.check_form(&lowered, &calls)?;
        check_summaries(&calls, set.is_some(), within)?;
        let windows = self.context.tables.iter().map(|table| table.window);
        let span = match &set {
            Some(set) if self.context.tables[0].window.is_none() => span_of(&set.windows),
            _ => span_of(&Vec::from_iter(
                windows.chain(set.iter().flat_map(|it| &it.windows).flatten().map(|it| Some(*it))),
            )),
        }?;
        if let Some(at) = self.context.names_window.filter(|_| span.is_none()) {
            return Err(SqlError(
                at,
                "these rows belong to no window; give the table one, as in [RANGE BY '1 min']".into(),
            ));
        }
        let keys = lowered.select.grouping.as_ref().map(|grouping| grouping.keys.clone()).unwrap_or_default();
        let mut layout = match (self.steps_after_stream(&lowered), &set) {
            (None, None) => self.lay_out_join(&mut lowered, keys, calls)?,
            (None, Some(_)) => return Err(self.error("a set cannot be joined with a stream and tracked")),
            (Some((_, steps)), _) => {
                self.context.tables[0].steps = steps;
                match &set {
                    Some(_) if lowered.joins.len() > 1 => {
                        return Err(self.error("join the static table inside the set"));
                    }
                    Some(set) => self.lay_out_set(keys, &calls, set)?,
                    None => self.lay_out_one(keys, calls),
                }
            }
        };
        self.check_reads(&lowered, &layout)?;
        self.apply_weights(&mut layout, within)?;
        let copies = set.as_ref().map_or(1, |set| set.windows.len() as u64)
            * span.map_or(1, |it| it.range / it.width + 1) as u64;
        check_bound(&layout, within, self.catalog.memory, copies)?;
        self.programs(lowered, layout, set.map(|set| set.arms), span, within)
    }

    fn check_form(&mut self, lowered: &Lowered, calls: &[Call]) -> Result<(), SqlError> {
        let select = &lowered.select;
        let tables = &self.context.tables;
        let mut origins = tables.iter().flat_map(|table| &table.stream.branches).map(|branch| branch.origin);
        let why = if tables.is_empty() {
            "this reads no topic, so it has nothing to track; name one after FROM"
        } else if calls.is_empty() || lowered.outputs.iter().any(|output| output.heading == Heading::Spread) {
            "WITHIN tracks aggregates; select one, such as count(*) or quantile(x, 0.5)"
        } else if select.grouping.as_ref().is_some_and(|grouping| grouping.having.is_some()) {
            "HAVING cannot be tracked, since no row is ever taken back; leave it out, and filter the rows"
        } else if select.is_distinct || !select.order.is_empty() || select.limit.is_some() || select.offset > 0 {
            "a tracked query gives each group's row as it changes, so it takes no DISTINCT, ORDER BY or LIMIT"
        } else if tables.len() > lowered.tables().count() {
            "a subquery over a stream can be tracked only in FROM"
        } else if origins.any(|origin| matches!(origin, Origin::Node(_))) {
            "only readings can be tracked, and not the rows of a window or a join; export those as a view, and track that"
        } else {
            return Ok(());
        };
        Err(self.error(why))
    }

    fn check_reads(&mut self, lowered: &Lowered, layout: &Layout) -> Result<(), SqlError> {
        let slots = Vec::from_iter(lowered.joins.iter().map(|join| join.slot));
        let mut steps = Vec::from_iter(self.context.tables.iter().flat_map(|table| table.steps.clone()));
        let conditions = Parts::of_steps(&mut steps).terms.into_iter().map(|term| &*term);
        let needs = layout.tables.iter().flat_map(|table| &table.needs).flat_map(|need| need.parts.iter().flatten());
        let mut terms = layout.tables.iter().flat_map(|table| &table.keys).chain(needs).chain(conditions);
        if terms.all(|term| self.reads(term).is_within(&slots)) {
            Ok(())
        } else {
            Err(self.error("a tracked query can only select `_window_start` and `_window_end` by themselves"))
        }
    }

    /// Applies WEIGHT BY. A reading without the field has weight 1, and so has each row of a table that lacks the
    /// column.
    fn apply_weights(&mut self, layout: &mut Layout, within: &Within) -> Result<(), SqlError> {
        let Some(field) = &within.weight else { return Ok(()) };
        let mut is_found = false;
        for (number, table) in layout.tables.iter_mut().enumerate() {
            let weight = self.resolve(self.context.tables[number].shape, &[&field.value]);
            is_found |= weight.is_some();
            for need in &mut table.needs {
                need.factors.extend(weight.clone().map(|weight| Term::Call(Function::Coalesce, vec![weight, one()])));
                if let SummaryKind::Totals { is_whole } = &mut need.kind {
                    *is_whole = false;
                }
            }
        }
        if !is_found {
            return Err(SqlError(
                field.span.start,
                format!("there is no column `{}`; select it", excerpt(&field.value)),
            ));
        }
        Ok(())
    }
}

/// Refuses weights and models that a summary does not support.
fn check_summaries(calls: &[Call], is_set: bool, within: &Within) -> Result<(), SqlError> {
    for call in calls {
        let is_sample = is_set || matches!(call.kind, SummaryKind::Sample { .. });
        let what = if is_sample { "a distinct count".to_owned() } else { format!("`{}`", call.name) };
        if within.weight.is_some()
            && (is_sample || matches!(call.kind, SummaryKind::Ranks | SummaryKind::Counts { .. }))
        {
            let others = "counts, sums, joins, frequency, range_count, histogram2d and wavelets can";
            return Err(SqlError(
                call.at,
                format!("{what} cannot take weights or deletions; {others}, or use a window"),
            ));
        }
        if let Some((_, at)) = within.model.filter(|(model, _)| is_sample && *model != Model::Static) {
            return Err(SqlError(
                at,
                "no model can foresee new values, so a distinct count is static; leave MODEL out".into(),
            ));
        }
    }
    Ok(())
}

fn span_of(windows: &[Option<Window>]) -> Result<Option<Span>, SqlError> {
    let Some(Window { unit, range, slide, at }) = windows.iter().flatten().next().copied() else { return Ok(None) };
    let (Period::Fixed(range), Period::Fixed(slide)) = (range, slide) else {
        return Err(SqlError(at, "a tracked window cannot follow the calendar; give it in days, as in '7d'".into()));
    };
    let width = gcd(range, slide);
    let why = if unit == Unit::Rows {
        "a window of rows cannot be tracked; use one of time".to_owned()
    } else if windows.iter().any(|it| {
        it.is_none_or(|it| (it.unit, it.range, it.slide) != (unit, Period::Fixed(range), Period::Fixed(slide)))
    }) {
        "all tables of a tracked query have the same window, or none".to_owned()
    } else if range / width > MAX_SLICES {
        format!("a tracked window has at most {MAX_SLICES} slices; slide by more, and by a whole part of the range")
    } else {
        return Ok(Some(Span { range, slide, width }));
    };
    Err(SqlError(at, why))
}

/// `copies` is how many of each summary one group has.
fn check_bound(layout: &Layout, within: &Within, memory: u64, copies: u64) -> Result<(), SqlError> {
    let kinds = || layout.tables.iter().flat_map(|table| &table.needs).map(|need| &need.kind);
    let fits = |bound: &f64| {
        let bytes = kinds().map(|kind| Measure::new(kind.clone(), *bound).bytes());
        bytes.fold(0, u64::saturating_add).saturating_mul(COPIES + copies) <= memory
    };
    let shares = kinds().filter_map(|kind| if let SummaryKind::Counts { share } = kind { Some(*share) } else { None });
    let bound = within.bound;
    let loosest = shares.fold(1.0, f64::min);
    if bound > 0.0 && bound < 1.0 && bound <= loosest && fits(&bound) {
        return Ok(());
    }
    let limit = format_size(memory);
    let ladder = (2..=16)
        .rev()
        .flat_map(|places| (10..100).filter_map(move |digits| format!("{digits}e-{places}").parse().ok()));
    let Some(tightest) = ladder.take_while(|it| *it <= loosest).chain([loosest.min(LOOSEST)]).find(fits) else {
        let why =
            format!("no bound lets this query's summaries fit --max-query-memory of {limit}; ask less, or raise it");
        return Err(SqlError(within.at, why));
    };
    let (why, nearest) = if bound >= 1.0 {
        ("a bound is a fraction between 0 and 1, so that 2% is 0.02".to_owned(), loosest.min(LOOSEST))
    } else if bound > loosest {
        ("the bound must not be above the share that makes a heavy hitter".to_owned(), loosest)
    } else if bound <= 0.0 {
        ("a bound is a fraction between 0 and 1".to_owned(), tightest)
    } else {
        (format!("the summaries for this bound would not fit --max-query-memory of {limit}"), tightest)
    };
    Err(SqlError(within.at, format!("{why}; the nearest that works is WITHIN {nearest}")))
}
