//! Evaluates an XPath with the conversions and comparisons of the standard.
//!
//! Every loop spends steps from one budget. Once the budget is spent, each function returns `None`.

use std::borrow::Cow;

use hourglass_formats::xml::is_space;

use super::document::{Document, Kind};
use super::term::{Axis, Function, Operator, Step, Term, Test};

/// Enough to visit each node of a 1 MiB item some forty times, in well under a second.
const MAX_STEPS: usize = 10_000_000;
/// Text is scanned and copied much faster than nodes are visited.
const BYTES_PER_STEP: usize = 8;

pub(super) fn holds(term: &Term, document: &Document<'_>) -> bool {
    let mut evaluator = Evaluator { document, steps_left: MAX_STEPS };
    evaluator.value(term, Context { node: 0, position: 1, size: 1 }).is_none_or(|value| value.truth())
}

enum Value<'a> {
    /// Distinct, and in document order.
    Nodes(Vec<usize>),
    Atom(Atom<'a>),
}

enum Atom<'a> {
    Bool(bool),
    Number(f64),
    Text(Cow<'a, str>),
}

#[derive(Clone, Copy)]
struct Context {
    node: usize,
    position: usize,
    size: usize,
}

struct Evaluator<'a> {
    document: &'a Document<'a>,
    steps_left: usize,
}

impl<'a> Evaluator<'a> {
    fn spend(&mut self, steps: usize) -> Option<()> {
        self.steps_left = self.steps_left.checked_sub(steps)?;
        Some(())
    }

    fn value(&mut self, term: &'a Term, context: Context) -> Option<Value<'a>> {
        self.spend(1)?;
        Some(match term {
            Term::Number(number) => Value::Atom(Atom::Number(*number)),
            Term::Text(text) => {
                self.spend(text.len() / BYTES_PER_STEP).map(|()| Value::Atom(Atom::Text(text.into())))?
            }
            Term::Root => Value::Nodes(vec![0]),
            Term::Context => Value::Nodes(vec![context.node]),
            Term::Path(origin, steps) => {
                let origin = self.nodes(origin, context)?;
                Value::Nodes(steps.iter().try_fold(origin, |nodes, step| self.step(&nodes, step))?)
            }
            Term::Filtered(origin, predicates) => {
                let nodes = self.nodes(origin, context)?;
                Value::Nodes(self.filter(nodes, predicates)?)
            }
            Term::Union(paths) => {
                let mut nodes = Vec::new();
                for path in paths {
                    nodes.append(&mut self.nodes(path, context)?);
                }
                Value::Nodes(in_order(nodes))
            }
            Term::Chain(first, rest) => {
                let mut value = self.value(first, context)?;
                for (operator, right) in rest {
                    value = Value::Atom(self.combine(value, *operator, right, context)?);
                }
                value
            }
            Term::Call(function, arguments) => Value::Atom(self.call(*function, arguments, context)?),
        })
    }

    fn nodes(&mut self, term: &'a Term, context: Context) -> Option<Vec<usize>> {
        if let Value::Nodes(nodes) = self.value(term, context)? { Some(nodes) } else { None }
    }

    fn atom(&mut self, term: &'a Term, context: Context) -> Option<Atom<'a>> {
        let value = self.value(term, context)?;
        self.first(value)
    }

    /// Where one value is needed, a set of nodes stands for the text of its first.
    fn first(&mut self, value: Value<'a>) -> Option<Atom<'a>> {
        match value {
            Value::Atom(atom) => Some(atom),
            Value::Nodes(nodes) => nodes.first().map_or(Some(Atom::Text("".into())), |node| self.text_of(*node)),
        }
    }

    fn text_of(&mut self, node: usize) -> Option<Atom<'a>> {
        let text = self.document.string_value(node);
        self.spend(self.document.0[node].end - node + text.len() / BYTES_PER_STEP)?;
        Some(Atom::Text(text))
    }

    fn step(&mut self, origins: &[usize], step: &'a Step) -> Option<Vec<usize>> {
        let all = &self.document.0;
        let mut reached = Vec::new();
        self.spend(1)?;
        for &origin in origins {
            let mut nodes: Vec<usize> = match step.axis {
                Axis::Child | Axis::Attribute => self.document.members(origin).collect(),
                Axis::Itself => vec![origin],
                Axis::Parent => (origin > 0).then_some(all[origin].parent).into_iter().collect(),
                Axis::DescendantOrSelf => (origin..all[origin].end).collect(),
            };
            self.spend(1 + nodes.len())?;
            nodes.retain(|&index| {
                let node = &all[index];
                let is_on_axis = index == origin || (node.kind == Kind::Attribute) == (step.axis == Axis::Attribute);
                is_on_axis
                    && match &step.test {
                        Test::Node => true,
                        Test::Text => node.kind == Kind::Text,
                        Test::Prefix(prefix) => node.kind != Kind::Text && node.name.starts_with(prefix),
                        Test::Name(name) => node.name == name,
                    }
            });
            reached.append(&mut self.filter(nodes, &step.predicates)?);
        }
        Some(in_order(reached))
    }

    fn filter(&mut self, mut nodes: Vec<usize>, predicates: &'a [Term]) -> Option<Vec<usize>> {
        self.spend(predicates.len())?;
        for predicate in predicates {
            let size = nodes.len();
            for (node, position) in std::mem::take(&mut nodes).into_iter().zip(1..) {
                let keep = match self.value(predicate, Context { node, position, size })? {
                    Value::Atom(Atom::Number(wanted)) => wanted == position as f64,
                    other => other.truth(),
                };
                if keep {
                    nodes.push(node);
                }
            }
        }
        Some(nodes)
    }

    fn combine(&mut self, left: Value<'a>, operator: Operator, right: &'a Term, context: Context) -> Option<Atom<'a>> {
        self.spend(1)?;
        Some(match operator {
            Operator::Or => Atom::Bool(left.truth() || self.value(right, context)?.truth()),
            Operator::And => Atom::Bool(left.truth() && self.value(right, context)?.truth()),
            Operator::Arithmetic(apply) => {
                Atom::Number(apply(self.first(left)?.number(), self.atom(right, context)?.number()))
            }
            Operator::Equality(wanted) => {
                let right = self.value(right, context)?;
                Atom::Bool(self.any_pair(left, right, |a, b| a.equals(b) == wanted)?)
            }
            Operator::Order(holds) => {
                let right = self.value(right, context)?;
                Atom::Bool(self.any_pair(left, right, |a, b| holds(&a.number(), &b.number()))?)
            }
        })
    }

    /// A comparison holds for a set of nodes if it holds for any of them. Against a boolean, the set counts as true
    /// unless it is empty.
    fn any_pair(&mut self, left: Value<'a>, right: Value<'a>, holds: impl Fn(&Atom, &Atom) -> bool) -> Option<bool> {
        let as_boolean = [&left, &right].iter().any(|value| matches!(value, Value::Atom(Atom::Bool(_))));
        let mut atoms = |value: Value<'a>| match value {
            Value::Atom(atom) => Some(vec![atom]),
            Value::Nodes(nodes) if as_boolean => Some(vec![Atom::Bool(!nodes.is_empty())]),
            Value::Nodes(nodes) => nodes.into_iter().map(|node| self.text_of(node)).collect(),
        };
        let left = atoms(left)?;
        let right = atoms(right)?;
        for a in &left {
            for b in &right {
                self.spend(1 + (a.bytes() + b.bytes()) / BYTES_PER_STEP)?;
                if holds(a, b) {
                    return Some(true);
                }
            }
        }
        Some(false)
    }

    fn call(&mut self, function: Function, arguments: &'a [Term], context: Context) -> Option<Atom<'a>> {
        let mut argument = |index: usize| self.atom(arguments.get(index)?, context);
        Some(match function {
            Function::True => Atom::Bool(true),
            Function::False => Atom::Bool(false),
            Function::Position => Atom::Number(context.position as f64),
            Function::Last => Atom::Number(context.size as f64),
            Function::Number => Atom::Number(argument(0)?.number()),
            Function::Floor => Atom::Number(argument(0)?.number().floor()),
            Function::Ceiling => Atom::Number(argument(0)?.number().ceil()),
            Function::Round => Atom::Number((argument(0)?.number() + 0.5).floor()),
            Function::String => Atom::Text(argument(0)?.text()),
            Function::StringLength => Atom::Number(argument(0)?.text().chars().count() as f64),
            Function::Contains => Atom::Bool(argument(0)?.text().contains(&*argument(1)?.text())),
            Function::StartsWith => Atom::Bool(argument(0)?.text().starts_with(&*argument(1)?.text())),
            Function::NormalizeSpace => {
                let text = argument(0)?.text();
                Atom::Text(text.split(is_space).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ").into())
            }
            Function::Boolean => Atom::Bool(self.value(arguments.first()?, context)?.truth()),
            Function::Not => Atom::Bool(!self.value(arguments.first()?, context)?.truth()),
            Function::Count => Atom::Number(self.nodes(arguments.first()?, context)?.len() as f64),
            Function::Sum => {
                let nodes = self.nodes(arguments.first()?, context)?;
                Atom::Number(nodes.into_iter().try_fold(0.0, |sum, node| Some(sum + self.text_of(node)?.number()))?)
            }
            Function::Name | Function::LocalName => {
                let name =
                    self.nodes(arguments.first()?, context)?.first().map_or("", |node| self.document.0[*node].name);
                self.spend(name.len() / BYTES_PER_STEP)?;
                let local = name.split_once(':').filter(|_| matches!(function, Function::LocalName));
                Atom::Text(local.map_or(name, |(_, local)| local).into())
            }
        })
    }
}

fn in_order(mut nodes: Vec<usize>) -> Vec<usize> {
    nodes.sort_unstable();
    nodes.dedup();
    nodes
}

impl Value<'_> {
    fn truth(&self) -> bool {
        match self {
            Self::Nodes(nodes) => !nodes.is_empty(),
            Self::Atom(atom) => atom.truth(),
        }
    }
}

impl<'a> Atom<'a> {
    fn truth(&self) -> bool {
        match self {
            Self::Bool(truth) => *truth,
            Self::Number(number) => *number != 0.0 && !number.is_nan(),
            Self::Text(text) => !text.is_empty(),
        }
    }

    fn number(&self) -> f64 {
        match self {
            Self::Bool(truth) => f64::from(*truth),
            Self::Number(number) => *number,
            Self::Text(text) => {
                let digits = text.trim_matches(is_space);
                let is_plain = digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'-'));
                digits.parse().ok().filter(|_| is_plain).unwrap_or(f64::NAN)
            }
        }
    }

    fn text(self) -> Cow<'a, str> {
        match self {
            Self::Bool(truth) => truth.to_string().into(),
            // Adding zero turns a negative zero into a plain one.
            Self::Number(number) => (number + 0.0).to_string().replace("inf", "Infinity").into(),
            Self::Text(text) => text,
        }
    }

    fn bytes(&self) -> usize {
        if let Self::Text(text) = self { text.len() } else { 0 }
    }

    fn equals(&self, other: &Atom<'_>) -> bool {
        match (self, other) {
            (Self::Bool(_), _) | (_, Atom::Bool(_)) => self.truth() == other.truth(),
            (Self::Text(a), Atom::Text(b)) => a == b,
            _ => self.number() == other.number(),
        }
    }
}
