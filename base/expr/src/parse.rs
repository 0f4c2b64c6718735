//! Runs sqlparser within a stack that is known to be large enough.

use hourglass_model::excerpt;
use sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use super::condition::Program;
use super::{MAX_DEPTH, SqlError};

/// One level of sqlparser's recursion was measured at about 100 KB in a build that is not optimised.
const BYTES_PER_LEVEL: usize = 128 << 10;
/// Enough for an everyday condition, and a modest share of the caller's stack.
const LEVELS_IN_PLACE: usize = 6;
/// Each pair of parentheses takes a level, and so do the operators around it.
pub(super) const MAX_LEVELS: usize = 4 * MAX_DEPTH;

/// Standard SQL with PostgreSQL's precedence. PostgreSQL's own tokenizer would read `<-` in `a<-1` as one operator.
#[derive(Debug)]
pub struct PlainSql;

impl Dialect for PlainSql {
    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_'
    }

    fn is_delimited_identifier_start(&self, c: char) -> bool {
        c == '"'
    }

    /// Screening has already told names from keywords; trying a failed `CASE` as a name would only hide its error.
    fn is_reserved_for_identifier(&self, _: Keyword) -> bool {
        true
    }

    fn supports_filter_during_aggregation(&self) -> bool {
        true
    }

    fn supports_comma_separated_trim(&self) -> bool {
        true
    }

    fn allow_extract_custom(&self) -> bool {
        true
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        PostgreSqlDialect {}.get_next_precedence(parser)
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        PostgreSqlDialect {}.prec_value(precedence)
    }
}

/// Parses on the caller's stack, or on a new thread's stack if the condition is too deep.
pub(super) fn program(tokens: Vec<TokenWithSpan>) -> Result<Program, SqlError> {
    let start = tokens.first().map_or(Location::empty(), |token| token.span.start);
    if let Some(outcome) = within(LEVELS_IN_PLACE, tokens.clone(), start) {
        return outcome;
    }
    on_deep_stack(|levels| within(levels, tokens, start).unwrap_or_else(|| Err(SqlError::too_deep(start))))
}

/// Runs `work` on a stack of its own, and tells it how many levels of sqlparser's recursion fit there.
pub fn on_deep_stack<T: Send>(work: impl FnOnce(usize) -> Result<T, SqlError> + Send) -> Result<T, SqlError> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(MAX_LEVELS * BYTES_PER_LEVEL)
            .spawn_scoped(scope, || work(MAX_LEVELS))
            .map_err(|error| SqlError(Location::new(1, 1), format!("there is no room to parse this ({error})")))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Returns `None` if parsing takes more than `levels` of recursion.
fn within(levels: usize, tokens: Vec<TokenWithSpan>, start: Location) -> Option<Result<Program, SqlError>> {
    let mut parser = Parser::new(&PlainSql).with_recursion_limit(levels).with_tokens_with_locations(tokens);
    Some(match (parser.parse_expr(), parser.peek_token()) {
        (Err(ParserError::RecursionLimitExceeded), _) => return None,
        (Err(error), _) => Err(error.into()),
        (Ok(tree), rest) if rest.token == Token::EOF => Program::of(&tree, start),
        (Ok(_), rest) => {
            let found = excerpt(&rest.to_string());
            Err(SqlError(rest.span.start, format!("`{found}` follows a whole condition; remove it, or add AND or OR")))
        }
    })
}

impl From<ParserError> for SqlError {
    fn from(error: ParserError) -> SqlError {
        match error {
            ParserError::ParserError(message) | ParserError::TokenizerError(message) => explain(&message),
            ParserError::RecursionLimitExceeded => SqlError::too_deep(Location::new(1, 1)),
        }
    }
}

/// sqlparser gives the place of an error only as the end of its message.
fn explain(message: &str) -> SqlError {
    let placed = message.rsplit_once(" at Line: ").and_then(|(cause, place)| {
        let (line, column) = place.split_once(", Column: ")?;
        Some((cause, Location::new(line.parse().ok()?, column.parse().ok()?)))
    });
    let (cause, location) = placed.unwrap_or((message, Location::empty()));
    let message = match cause.strip_prefix("Expected: ").and_then(|rest| rest.split_once(", found: ")) {
        Some((expected, "EOF")) => format!("expected {expected} but found the end"),
        Some((expected, found)) => format!("expected {expected} but found `{}`", excerpt(found)),
        None => excerpt(cause),
    };
    SqlError(location, message)
}
