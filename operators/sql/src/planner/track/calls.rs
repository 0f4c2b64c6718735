//! The aggregates of a tracked query.

use hourglass_expr::{Arithmetic, Function as Builtin, Lowering, Operator, Scalar, SqlError, Term};
use sqlparser::ast::{DuplicateTreatment, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident};
use sqlparser::tokenizer::Location;

use crate::planner::{Planner, aggregates, column};
use hourglass_query::program::{Aggregate, Fold};
use hourglass_query::track::{Set, Statistic, SummaryKind};

/// Each aggregate's name, with the usage that its error shows.
const FORMS: [(&str, &str); 10] = [
    ("quantile", "quantile(x, 0.9), with a share from 0 to 1"),
    ("median", "median(x)"),
    ("histogram", "histogram(x, buckets), or histogram(x, low, high, buckets) for equal widths"),
    ("heavy_hitters", "heavy_hitters(x, 0.05), with a share above 0 and up to 1"),
    ("frequency", "frequency(x, value)"),
    ("range_count", "range_count(x, first, last), between two whole numbers"),
    ("histogram2d", "histogram2d(x, low, high, buckets, y, low, high, buckets)"),
    ("wavelets", "wavelets(x, first, last, how_many), over whole numbers"),
    ("count", "count(*), count(x) or count(DISTINCT x)"),
    ("sum", "sum(x)"),
];
const MAX_BUCKETS: usize = 1000;

/// An aggregate, as it applies to one table. In a join or a set expression, `count` and `sum` are planned differently.
pub(in crate::planner) struct Call {
    pub(super) name: &'static str,
    pub(super) at: Location,
    /// The number of its measure is filled in later.
    pub(super) statistic: Statistic,
    pub(super) kind: SummaryKind,
    pub(super) key: Vec<Term>,
}

pub(super) fn one() -> Term {
    Term::Literal(Scalar::Int(1))
}

fn when(condition: Term, value: Term) -> Term {
    Term::Case { subject: None, arms: vec![(condition, value)], otherwise: Term::Literal(Scalar::Null).into() }
}

fn whole_part(value: &Term) -> Term {
    Term::Call(Builtin::Floor, vec![value.clone()])
}

fn number(term: &Term) -> Option<f64> {
    if let Term::Literal(value) = term { value.float().filter(|it| it.abs() < 1e30) } else { None }
}

fn whole(term: &Term) -> Option<i64> {
    if let Term::Literal(Scalar::Int(number)) = term { i64::try_from(*number).ok() } else { None }
}

fn count_up_to(term: &Term, most: usize) -> Option<usize> {
    usize::try_from(whole(term)?).ok().filter(|count| (1..=most).contains(count))
}

fn ends(low: &Term, high: &Term) -> Option<(f64, f64)> {
    number(low).zip(number(high)).filter(|(low, high)| low < high)
}

/// The first whole number of an inclusive range, and the range's length.
fn whole_numbers(first: &Term, last: &Term) -> Option<(i64, usize)> {
    let length =
        usize::try_from(whole(last)?.checked_sub(whole(first)?)?).ok().filter(|it| *it < Statistic::MAX_CELLS)?;
    Some((whole(first)?, length + 1))
}

/// A term for the number of a value's bucket, which is NULL outside the buckets, and the number of buckets.
fn axis([value, low, high, buckets]: &[Term; 4]) -> Option<(Term, usize)> {
    let (low, high) = ends(low, high)?;
    let buckets = count_up_to(buckets, MAX_BUCKETS)?;
    let float = |number: f64| Term::Literal(Scalar::Float(number));
    let steps = [(Arithmetic::Subtract, low), (Arithmetic::Multiply, buckets as f64), (Arithmetic::Divide, high - low)];
    let steps = steps.map(|(operator, number)| (Operator::Arithmetic(operator), float(number)));
    let bucket = Term::Call(Builtin::Floor, vec![Term::Chain(value.clone().into(), steps.into())]);
    let is_inside = Term::Between(Box::new([bucket.clone(), float(0.0), float(buckets as f64 - 1.0)]));
    Some((when(is_inside, bucket), buckets))
}

/// Interprets a call's arguments, or returns `None` if they are wrong. The `*` of a count is not among `arguments`.
fn interpret(name: &str, is_distinct: bool, arguments: &[Term]) -> Option<(Statistic, SummaryKind, Vec<Term>)> {
    let share = |term| number(term).filter(|it| (0.0..=1.0).contains(it));
    let sketch = SummaryKind::Sketch { edges: vec![0], tables: 1 };
    let (statistic, kind) = match (name, arguments) {
        ("count", [_, ..]) if is_distinct => {
            return Some((Statistic::Distinct(Set::Of(0)), SummaryKind::Sample { sets: 1 }, arguments.to_vec()));
        }
        _ if is_distinct => return None,
        ("count", [] | [_]) => {
            let is_null = |value: &Term| Term::pair(value.clone(), Operator::Is, Term::Literal(Scalar::Null));
            let key = arguments.first().map_or(one(), |value| when(Term::Not(is_null(value).into()), one()));
            return Some((Statistic::Total(0), SummaryKind::Totals { is_whole: true }, vec![key]));
        }
        ("sum", [_]) => (Statistic::Total(0), SummaryKind::Totals { is_whole: false }),
        ("median", [_]) => (Statistic::Quantile(0, 0.5), SummaryKind::Ranks),
        ("quantile", [_, at]) => (Statistic::Quantile(0, share(at)?), SummaryKind::Ranks),
        ("histogram", [_, buckets]) => {
            (Statistic::Histogram(0, count_up_to(buckets, MAX_BUCKETS)?, None), SummaryKind::Ranks)
        }
        ("histogram", [_, low, high, buckets]) => {
            (Statistic::Histogram(0, count_up_to(buckets, MAX_BUCKETS)?, Some(ends(low, high)?)), SummaryKind::Ranks)
        }
        ("heavy_hitters", [_, least]) => {
            let share = share(least).filter(|share| *share > 0.0)?;
            (Statistic::HeavyHitters(0, share), SummaryKind::Counts { share })
        }
        ("frequency", [_, Term::Literal(value)]) if !value.is_null() => {
            (Statistic::Frequency(0, value.clone()), sketch)
        }
        ("range_count", [_, first, last]) => {
            let is_inside = Term::Between(Box::new([arguments[0].clone(), first.clone(), last.clone()]));
            let (first, length) = whole_numbers(first, last)?;
            return Some((
                Statistic::RangeCount(0, first, length),
                sketch,
                vec![when(is_inside, whole_part(&arguments[0]))],
            ));
        }
        ("wavelets", [_, first, last, top]) => {
            let (first, length) = whole_numbers(first, last)?;
            let statistic = Statistic::Wavelets(0, first, length.next_power_of_two(), count_up_to(top, MAX_BUCKETS)?);
            return Some((statistic, sketch, vec![whole_part(&arguments[0])]));
        }
        ("histogram2d", _) => {
            let ([across, down], []) = arguments.as_chunks() else { return None };
            let (x, columns) = axis(across)?;
            let (y, rows) = axis(down)?;
            return (columns * rows <= Statistic::MAX_CELLS)
                .then(|| (Statistic::Grid(0, columns, rows), sketch, vec![x, y]));
        }
        _ => return None,
    };
    Some((statistic, kind, arguments[..1].to_vec()))
}

impl Planner<'_> {
    /// Lowers a call of a tracked aggregate. Returns `None` if the call is not one.
    pub(in crate::planner) fn tracked_call(&mut self, name: &Ident, call: &Function) -> Result<Option<Term>, SqlError> {
        let lower = name.value.to_lowercase();
        let at = name.span.start;
        let misused = |why: &str| SqlError(at, format!("`{}` {why}", name.value));
        let form = FORMS.iter().find(|it| it.0 == lower);
        let is_exact = aggregates::NAMES.contains(&lower.as_str());
        let is_tracked = self.context.tracked.is_some() && self.context.scopes.len() == 1;
        let (name, form) = match (form, lower.as_str()) {
            (Some(form), _) if is_tracked => *form,
            (Some(_), _) if !is_exact => {
                return Err(misused(
                    "is tracked: use it in the outermost SELECT, and end that with a bound, as in WITHIN 0.02",
                ));
            }
            _ if !is_tracked || !is_exact => return Ok(None),
            (_, "min" | "max") => {
                return Err(misused("cannot be tracked; quantile(x, 0) and quantile(x, 1) come near"));
            }
            (_, "avg") => return Err(misused("cannot be tracked; select sum(x) / count(x), each of which can")),
            _ => return Err(misused("cannot be tracked; leave WITHIN out, and give the table a window")),
        };
        let Some(mut grouping) = self.scope().grouping.take() else {
            return Err(misused("is an aggregate, which goes in SELECT, and not inside another"));
        };
        let usage_error = || {
            let limits = match name {
                "histogram" | "histogram2d" | "range_count" | "wavelets" => {
                    format!(
                        ", with at most {MAX_BUCKETS} buckets or coefficients, and {} values or cells",
                        Statistic::MAX_CELLS
                    )
                }
                _ => String::new(),
            };
            misused(&format!("is written {form}{limits}"))
        };
        let FunctionArguments::List(list) = &call.args else { return Err(usage_error()) };
        let mut arguments = Vec::new();
        for argument in &list.args {
            match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => arguments.push(self.term(argument)?),
                FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if name == "count" && list.args.len() == 1 => {}
                _ => return Err(usage_error()),
            }
        }
        let is_distinct = list.duplicate_treatment == Some(DuplicateTreatment::Distinct);
        let interpreted =
            interpret(name, is_distinct, &arguments).filter(|_| list.clauses.is_empty() && !list.args.is_empty());
        let (statistic, kind, mut key) = interpreted.ok_or_else(usage_error)?;
        if let Some(filter) = &call.filter {
            key[0] = when(self.term(filter)?, key[0].clone());
        }
        // The aggregate that is added to the grouping is a placeholder, which only reserves a column.
        let term = column(grouping.slot, grouping.keys.len() + grouping.aggregates.len());
        grouping.aggregates.push(Aggregate { fold: Fold::Count, argument: one(), is_distinct });
        self.scope().grouping = Some(grouping);
        self.context.tracked.get_or_insert_default().calls.push(Call { name, at, statistic, kind, key });
        Ok(Some(term))
    }
}
