//! Which producers a scan reads. A producer that a condition excludes by its name or predicates is never asked, and so
//! never waited for.

use hourglass_expr::{Column, Comparison, Condition, Expr, Field, Operator, Scalar, Term};
use hourglass_hcdl::Selector;
use hourglass_model::Endpoint;

use super::ScanDraft;
use super::terms::sides;
use hourglass_query::program::Step;

pub(super) fn selector(draft: &ScanDraft) -> Selector {
    let mut selector = Selector { topic: Some(draft.topic.clone()), ..Selector::default() };
    let field = |term: &Term| match *term {
        Term::Column(Column { row, index }) if row == draft.filter_project.slot => draft.fields.get(index),
        _ => None,
    };
    for step in &draft.filter_project.steps {
        let Step::Keep(condition) = step else { continue };
        let (subject, test) = match (condition, sides(condition)) {
            (Term::In(subject, list), _) => (
                field(subject),
                list.iter().map(literal).collect::<Option<Vec<_>>>().map(|list| format!("IN ({})", list.join(", "))),
            ),
            (_, Some((left, Operator::Compare(comparison), right))) => {
                if let (Some(Field::Producer), Comparison::Equal, Term::Literal(Scalar::Text(name))) =
                    (field(&left), comparison, right)
                {
                    selector.endpoint = name.parse::<Endpoint>().ok().map(Into::into).or(selector.endpoint);
                }
                (field(&left), literal(right).map(|value| format!("{} {value}", sign(comparison))))
            }
            _ => continue,
        };
        if let (Some(Field::Predicate(key)), Some(test)) = (subject, test) {
            let text = format!("_meta.\"{}\" {test}", key.replace('"', "\"\""));
            selector.conditions.extend(Expr::parse(&text).ok().map(Condition::Where));
        }
    }
    selector
}

fn literal(term: &Term) -> Option<String> {
    match term {
        Term::Literal(Scalar::Text(text)) if !text.contains(char::is_control) => {
            Some(format!("'{}'", text.replace('\'', "''")))
        }
        Term::Literal(value @ (Scalar::Int(_) | Scalar::Float(_) | Scalar::Bool(_))) => {
            Some(value.borrowed().into_text()?.into_owned())
        }
        _ => None,
    }
}

fn sign(comparison: Comparison) -> &'static str {
    match comparison {
        Comparison::Equal => "=",
        Comparison::NotEqual => "<>",
        Comparison::Less => "<",
        Comparison::AtMost => "<=",
        Comparison::Greater => ">",
        Comparison::AtLeast => ">=",
    }
}
