//! Parses an XPath by recursive descent. Runs of operators are flat, and nesting is bounded.

use std::ops::{Add, Div, Mul, Rem, Sub};

use hourglass_formats::xml::{is_name_part, is_name_start, is_space};
use hourglass_model::diagnostic::suggest;
use hourglass_model::excerpt;

use super::term::{Axis, FUNCTIONS, Function, Operator, Step, Term, Test};
use crate::{ExprError, MAX_DEPTH};

/// The binary operators, from the loosest to the tightest. Of two that start alike, the longer comes first.
const LEVELS: [&[(&str, Operator)]; 6] = [
    &[("or", Operator::Or)],
    &[("and", Operator::And)],
    &[("=", Operator::Equality(true)), ("!=", Operator::Equality(false))],
    &[
        ("<=", Operator::Order(f64::le)),
        ("<", Operator::Order(f64::lt)),
        (">=", Operator::Order(f64::ge)),
        (">", Operator::Order(f64::gt)),
    ],
    &[("+", Operator::Arithmetic(f64::add)), ("-", Operator::Arithmetic(f64::sub))],
    &[
        ("*", Operator::Arithmetic(f64::mul)),
        ("div", Operator::Arithmetic(f64::div)),
        ("mod", Operator::Arithmetic(f64::rem)),
    ],
];

pub(super) fn expression(text: &str) -> Result<Term, ExprError> {
    let mut parser = Parser { text, rest: text.trim_start_matches(is_space), depth: 0 };
    let term = parser.binary(0)?;
    if parser.rest.is_empty() { Ok(term) } else { Err(parser.expected("an operator such as `=`, `and` or `or`")) }
}

struct Parser<'a> {
    text: &'a str,
    /// What is left to read. It never starts with a space.
    rest: &'a str,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn error_at(&self, rest: &str, message: impl Into<String>) -> ExprError {
        ExprError { position: self.text[..self.text.len() - rest.len()].chars().count() + 1, message: message.into() }
    }

    fn expected(&self, what: &str) -> ExprError {
        let message = match self.rest.chars().next() {
            None => format!("expected {what} but found the end"),
            Some('$') => "variables are not supported; write the value".into(),
            Some('‘' | '’' | '“' | '”') => "curly quotes do not delimit text; use straight quotes".into(),
            Some(_) => format!("expected {what} but found `{}`", excerpt(self.rest)),
        };
        self.error_at(self.rest, message)
    }

    fn advance(&mut self, bytes: usize) {
        self.rest = self.rest[bytes..].trim_start_matches(is_space);
    }

    fn take(&mut self, token: &str) -> bool {
        let is_word = token.starts_with(char::is_alphabetic);
        let found = self.rest.strip_prefix(token).is_some_and(|after| !is_word || !after.starts_with(is_name_start));
        if found {
            self.advance(token.len());
        }
        found
    }

    fn expect(&mut self, token: &str) -> Result<(), ExprError> {
        if self.take(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    /// The name that comes next, which may be empty, and whether a `(` follows it.
    fn peek_name(&self) -> (&'a str, bool) {
        let length = self.rest.find(|c| !is_name_part(c)).unwrap_or(self.rest.len());
        let (name, after) = self.rest.split_at(if self.rest.starts_with(is_name_start) { length } else { 0 });
        (name, after.trim_start_matches(is_space).starts_with('('))
    }

    fn nested(&mut self) -> Result<Term, ExprError> {
        if self.depth == MAX_DEPTH {
            return Err(
                self.error_at(self.rest, format!("it is nested more than {MAX_DEPTH} deep, which is the limit"))
            );
        }
        self.depth += 1;
        let term = self.binary(0);
        self.depth -= 1;
        term
    }

    fn binary(&mut self, level: usize) -> Result<Term, ExprError> {
        let Some(operators) = LEVELS.get(level) else { return self.unary() };
        let first = self.binary(level + 1)?;
        let mut rest = Vec::new();
        while let Some((_, operator)) = operators.iter().find(|(token, _)| self.take(token)) {
            rest.push((*operator, self.binary(level + 1)?));
        }
        Ok(if rest.is_empty() { first } else { Term::Chain(Box::new(first), rest) })
    }

    fn unary(&mut self) -> Result<Term, ExprError> {
        let mut signs = Vec::new();
        while self.take("-") {
            signs.push((Operator::Arithmetic(f64::mul), Term::Number(-1.0)));
        }
        let term = self.union()?;
        Ok(if signs.is_empty() { term } else { Term::Chain(Box::new(term), signs) })
    }

    fn union(&mut self) -> Result<Term, ExprError> {
        let start = self.rest;
        let first = self.path()?;
        if !self.rest.starts_with('|') {
            return Ok(first);
        }
        let mut paths = vec![first];
        while self.take("|") {
            paths.push(self.path()?);
        }
        if paths.iter().all(Term::is_node_set) {
            Ok(Term::Union(paths))
        } else {
            Err(self.error_at(start, "`|` joins paths; to join conditions write `or`"))
        }
    }

    fn path(&mut self) -> Result<Term, ExprError> {
        let mut steps = Vec::new();
        let origin = if let Some(primary) = self.primary()? {
            if self.rest.starts_with(['[', '/']) && !primary.is_node_set() {
                return Err(self.error_at(self.rest, "`[` and `/` may only follow a path; to divide write `div`"));
            }
            let predicates = self.predicates()?;
            if predicates.is_empty() { primary } else { Term::Filtered(Box::new(primary), predicates) }
        } else if let Some(after) = self.rest.strip_prefix('/') {
            let starts_step = |c| is_name_start(c) || "@*.".contains(c);
            if !after.starts_with('/') && !after.trim_start_matches(is_space).starts_with(starts_step) {
                self.advance(1);
                return Ok(Term::Root);
            }
            Term::Root
        } else {
            steps.push(self.step()?);
            Term::Context
        };
        loop {
            if self.take("//") {
                steps.push(Step { axis: Axis::DescendantOrSelf, test: Test::Node, predicates: Vec::new() });
            } else if !self.take("/") {
                return Ok(if steps.is_empty() { origin } else { Term::Path(Box::new(origin), steps) });
            }
            steps.push(self.step()?);
        }
    }

    fn step(&mut self) -> Result<Step, ExprError> {
        let (axis, test) = if self.take("..") {
            (Axis::Parent, Test::Node)
        } else if self.take(".") {
            (Axis::Itself, Test::Node)
        } else {
            (if self.take("@") { Axis::Attribute } else { Axis::Child }, self.test()?)
        };
        Ok(Step { axis, test, predicates: self.predicates()? })
    }

    fn test(&mut self) -> Result<Test, ExprError> {
        let start = self.rest;
        let (name, is_call) = self.peek_name();
        if let Some((axis, _)) = name.split_once("::") {
            let message = format!("the axis `{}::` is not supported; use `/`, `//`, `.`, `..` and `@`", excerpt(axis));
            return Err(self.error_at(start, message));
        }
        self.advance(name.len());
        match name {
            _ if (name.is_empty() || name.ends_with(':')) && self.take("*") => Ok(Test::Prefix(name.into())),
            "" => Err(self.expected("a path, a number or text in quotes")),
            "text" | "node" if is_call => {
                self.expect("(")?;
                self.expect(")")?;
                Ok(if name == "text" { Test::Text } else { Test::Node })
            }
            _ if is_call => {
                Err(self.error_at(start, format!("`{}()` is not supported as a step of a path", excerpt(name))))
            }
            _ => Ok(Test::Name(name.into())),
        }
    }

    fn predicates(&mut self) -> Result<Vec<Term>, ExprError> {
        let mut predicates = Vec::new();
        while self.take("[") {
            predicates.push(self.nested()?);
            self.expect("]")?;
        }
        Ok(predicates)
    }

    /// A constant, a call or a parenthesis, if one comes next.
    fn primary(&mut self) -> Result<Option<Term>, ExprError> {
        if self.take("(") {
            let inner = self.nested()?;
            return self.expect(")").map(|()| Some(inner));
        }
        if let Some(quote) = self.rest.chars().next().filter(|c| matches!(c, '"' | '\'')) {
            let closed = self.rest[1..].split_once(quote);
            let (text, _) = closed.ok_or_else(|| self.error_at(self.rest, "this quote is never closed"))?;
            self.advance(text.len() + 2);
            return Ok(Some(Term::Text(text.into())));
        }
        let digits = self.rest.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(self.rest.len());
        if let Ok(number) = self.rest[..digits].parse() {
            self.advance(digits);
            return Ok(Some(Term::Number(number)));
        }
        match self.peek_name() {
            (name, true) if !matches!(name, "text" | "node") && !name.contains("::") => self.call(name).map(Some),
            _ => Ok(None),
        }
    }

    fn call(&mut self, name: &str) -> Result<Term, ExprError> {
        let start = self.rest;
        let Some((_, function, counts)) = FUNCTIONS.iter().find(|(known, ..)| *known == name) else {
            let fix = suggest(name, &FUNCTIONS.map(|(known, ..)| known));
            return Err(self.error_at(start, format!("the function `{}` is not supported; {fix}", excerpt(name))));
        };
        self.advance(name.len());
        self.expect("(")?;
        let mut arguments = Vec::new();
        while !self.take(")") {
            if !arguments.is_empty() && !self.take(",") {
                return Err(self.expected("`,` or `)`"));
            }
            arguments.push(self.nested()?);
        }
        if !counts.contains(&arguments.len()) {
            let counts: Vec<_> = counts.clone().map(|count| count.to_string()).collect();
            return Err(
                self.error_at(start, format!("the number of arguments to `{name}` must be {}", counts.join(" or ")))
            );
        }
        let takes_nodes = matches!(function, Function::Count | Function::Sum | Function::Name | Function::LocalName);
        if takes_nodes && !arguments.iter().all(Term::is_node_set) {
            return Err(self.error_at(start, format!("`{name}` takes a path")));
        }
        if arguments.is_empty() && *counts.end() == 1 {
            arguments.push(Term::Context);
        }
        Ok(Term::Call(*function, arguments))
    }
}
