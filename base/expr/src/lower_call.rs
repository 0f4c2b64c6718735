//! Lowers function calls, and syntax such as CAST and EXTRACT that is evaluated as a call.

use hourglass_model::diagnostic::suggest;
use hourglass_model::{Timestamp, excerpt, parse_duration};
use sqlparser::ast::{Expr as Sql, Function as Call, FunctionArg, FunctionArgExpr, FunctionArguments, TrimWhereField};

use super::lower::literal;
use super::{Function, Lowering, Names, Scalar, SqlError, Term, calendar, undotted};

pub(super) fn lower(names: &mut impl Names, sql: &Sql) -> Result<Term, SqlError> {
    let (function, arguments): (Function, Vec<&Sql>) = match sql {
        Sql::Function(call) => return named(names, call),
        Sql::Cast { expr, data_type, format: None, .. } => {
            let value = names.term(expr)?;
            return cast(names, value, &data_type.to_string());
        }
        Sql::TypedString(typed) => {
            let value = literal(names, &typed.value)?;
            return cast(names, value, &typed.data_type.to_string());
        }
        Sql::Extract { field, expr, .. } => {
            let arguments = vec![Term::Literal(Scalar::Text(field.to_string().into())), names.term(expr)?];
            return checked(names, Function::DatePart, arguments);
        }
        Sql::Position { expr, r#in } => (Function::Find, vec![r#in, expr]),
        Sql::Substring { expr, substring_from: Some(from), substring_for: count, .. } => {
            (Function::Substring, [&**expr, from].into_iter().chain(count.as_deref()).collect())
        }
        Sql::Trim { expr, trim_where, trim_what, trim_characters } => {
            let function = match trim_where {
                Some(TrimWhereField::Leading) => Function::TrimStart,
                Some(TrimWhereField::Trailing) => Function::TrimEnd,
                Some(TrimWhereField::Both) | None => Function::Trim,
            };
            (
                function,
                [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten()).collect(),
            )
        }
        _ => return Err(names.error(format!("`{}` is not supported", excerpt(&sql.to_string())))),
    };
    Ok(Term::Call(function, arguments.into_iter().map(|argument| names.term(argument)).collect::<Result<_, _>>()?))
}

fn named<N: Names>(names: &mut N, call: &Call) -> Result<Term, SqlError> {
    let name =
        undotted(&call.name).ok_or_else(|| names.error("a function's name has no dot; write it as in abs(a.b)"))?;
    names.place().location = name.span.start;
    let (function, fewest, most) = Function::named(&name.value, N::OWN_FUNCTIONS).map_err(|why| names.error(why))?;
    let misused = || {
        let word = |count: usize| ["no", "one", "two", "three"].get(count).copied().unwrap_or("more");
        let count = if fewest == most { word(most).to_owned() } else { format!("{} or {}", word(fewest), word(most)) };
        SqlError(
            name.span.start,
            format!("`{}` takes {count} argument{}", name.value, if most == 1 { "" } else { "s" }),
        )
    };
    let list = match &call.args {
        FunctionArguments::List(list) if list.clauses.is_empty() && list.duplicate_treatment.is_none() => &list.args,
        _ => return Err(misused()),
    };
    if !(fewest..=most).contains(&list.len()) || call.filter.is_some() || call.over.is_some() {
        return Err(misused());
    }
    let arguments = list.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => names.term(argument),
        _ => Err(misused()),
    });
    let arguments = arguments.collect::<Result<_, _>>()?;
    names.place().location = name.span.start;
    checked(names, function, arguments)
}

/// Checks the name of a time part, because a misspelt one would give NULL for every reading.
fn checked(names: &mut impl Names, function: Function, arguments: Vec<Term>) -> Result<Term, SqlError> {
    let known: &[&str] = match function {
        Function::DatePart => &calendar::PARTS,
        Function::DateTrunc => &calendar::UNITS,
        _ => return Ok(Term::Call(function, arguments)),
    };
    match arguments.first() {
        Some(Term::Literal(Scalar::Text(part))) if !known.contains(&&*part.to_ascii_lowercase()) => Err(
            names.error(format!("`{}` is not supported as a part of a time; {}", excerpt(part), suggest(part, known)))
        ),
        _ => Ok(Term::Call(function, arguments)),
    }
}

/// Lowers a cast. A constant is converted at compile time, so that a mistake in it is an error.
fn cast(names: &mut impl Names, value: Term, type_name: &str) -> Result<Term, SqlError> {
    if type_name.eq_ignore_ascii_case("date") {
        let time = cast(names, value, "timestamp")?;
        return Ok(Term::Call(Function::DateTrunc, vec![Term::Literal(Scalar::Text("day".into())), time]));
    }
    let function = Function::casting_to(type_name).ok_or_else(|| {
        let known = "integer, float, numeric, text, boolean, timestamp, date and interval";
        names.error(format!("the type `{}` is not supported; there are {known}", excerpt(type_name)))
    })?;
    let term = match value {
        Term::Literal(constant) if !constant.is_null() => {
            Term::Literal(function.apply(vec![constant.clone()]).ok_or_else(|| {
                let text = constant.into_text().unwrap_or_default();
                let cause = match function {
                    Function::ToTime => text.parse::<Timestamp>().err().map(|error| error.to_string()),
                    Function::ToInterval => parse_duration(&text).err().map(|error| error.to_string()),
                    _ => None,
                };
                names.error(cause.unwrap_or_else(|| format!("`{}` cannot be cast to {type_name}", excerpt(&text))))
            })?)
        }
        value => Term::Call(function, vec![value]),
    };
    // The decimal places of a type such as NUMERIC(5, 2).
    let places = type_name.strip_suffix(')').and_then(|rest| rest.split_once(',')?.1.trim().parse().ok());
    Ok(match places.filter(|_| function == Function::ToFloat) {
        Some(places) => Term::Call(Function::Round, vec![term, Term::Literal(Scalar::Int(places))]),
        None => term,
    })
}
