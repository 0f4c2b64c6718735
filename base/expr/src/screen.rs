//! Screens the tokens of a condition before sqlparser parses them.
//!
//! Only the syntax that we evaluate gets through, and the rest is refused by name. A word where a value belongs is
//! marked as a plain name, so that `time` or `user` is a field. The count of operators is bounded, since sqlparser
//! builds a run of them into a tree as deep as the run is long, and drops that tree recursively.

use hourglass_model::excerpt;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer, Whitespace, Word};

use super::{Function, MAX_DEPTH, PlainSql, SqlError};

/// More than anyone writes, and few enough that the tree drops in a small part of a 2 MB stack.
const MAX_OPERATORS: usize = 2000;

/// What may come next.
#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Value,
    /// The part of a name after a dot.
    Name,
    Operator,
}

pub(super) fn tokens(text: &str) -> Result<Vec<TokenWithSpan>, SqlError> {
    let mut tokens = Tokenizer::new(&PlainSql, text)
        .tokenize_with_location()
        .map_err(|error| SqlError(error.location, excerpt(&error.message)))?;
    // XML turns the line breaks of an attribute into spaces, so such a comment would swallow the lines after it.
    let is_comment =
        |token: &&TokenWithSpan| matches!(token.token, Token::Whitespace(Whitespace::SingleLineComment { .. }));
    if let Some(comment) = tokens.iter().find(is_comment) {
        return Err(SqlError(comment.span.start, "`--` comments are not supported; write /* .. */".into()));
    }
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));

    let mut screened: Vec<TokenWithSpan> = Vec::with_capacity(tokens.len());
    let mut expect = Expect::Value;
    let mut operators = 0;
    let mut depth = 0;
    let mut tokens = tokens.into_iter().peekable();
    while let Some(TokenWithSpan { mut token, span }) = tokens.next() {
        let next = tokens.peek().map_or(&Token::EOF, |next| &next.token);
        if expect == Expect::Value && is_time_prefix(&token, next) {
            continue;
        }
        depth = (depth + usize::from(token == Token::LParen)).saturating_sub(usize::from(token == Token::RParen));
        if depth > MAX_DEPTH {
            return Err(SqlError::too_deep(span.start));
        }
        // Constants do not count towards the limit, so that a list after IN may be long.
        let is_free = match token {
            Token::Number(..) | Token::SingleQuotedString(_) | Token::Comma | Token::LParen | Token::RParen => true,
            Token::Minus => expect == Expect::Value && matches!(next, Token::Number(..)),
            _ => false,
        };
        operators += usize::from(!is_free);
        if operators > MAX_OPERATORS {
            let message = format!("it has more than {MAX_OPERATORS} names and operators; for many values use IN (..)");
            return Err(SqlError(span.start, message));
        }
        if token == Token::RParen && screened.last().is_some_and(|last| last.token == Token::LParen) {
            // As in `pi()`. The parser refuses any other empty parentheses.
            expect = Expect::Operator;
        }
        let step = if expect == Expect::Operator { operator(&mut token) } else { value(&mut token, next, expect) };
        expect = step.map_err(|message| SqlError(span.start, message))?;
        screened.push(TokenWithSpan { token, span });
    }
    match screened.last() {
        None => Err(SqlError(Location::new(1, 1), "the condition is empty; write one such as `spo2 < 90`".into())),
        Some(last) if expect != Expect::Operator => {
            Err(SqlError(Location::empty(), format!("a value is missing after `{}`", last.token)))
        }
        Some(_) => Ok(screened),
    }
}

/// In `TIMESTAMP '..'` the keyword can be dropped, since the quoted time alone means the same.
fn is_time_prefix(token: &Token, next: &Token) -> bool {
    matches!(token, Token::Word(Word { keyword: Keyword::TIMESTAMP | Keyword::TIMESTAMPTZ | Keyword::DATE, .. }))
        && matches!(next, Token::SingleQuotedString(_))
}

fn value(token: &mut Token, next: &Token, expect: Expect) -> Result<Expect, String> {
    use Keyword::*;
    let Token::Word(word) = token else {
        return match token {
            _ if expect == Expect::Name => Err(unexpected(token, "a field's name")),
            Token::Number(..) | Token::SingleQuotedString(_) => Ok(Expect::Operator),
            Token::LParen | Token::Minus | Token::Plus => Ok(Expect::Value),
            _ => Err(unexpected(token, "a value")),
        };
    };
    let keyword = if expect == Expect::Name || *next == Token::Period { NoKeyword } else { word.keyword };
    match (keyword, next) {
        (NOT | CASE | WHEN, _) => Ok(Expect::Value),
        (NULL | TRUE | FALSE, _) => Ok(Expect::Operator),
        (AND | OR | THEN | ELSE, _) => Err(unexpected(token, "a value")),
        (SELECT, Token::Word(_) | Token::Mul | Token::Number(..)) | (EXISTS, Token::LParen) => {
            Err("SELECT is not supported in a condition; write only what would follow WHERE".into())
        }
        (WHERE, Token::Word(_) | Token::LParen) => Err("leave out the word WHERE".into()),
        (INTERVAL, Token::SingleQuotedString(_) | Token::Number(..)) => {
            Err("INTERVAL is not supported in a condition; write the length alone, as in `_time + '10 sec'`".into())
        }
        (_, Token::LParen) if expect == Expect::Name => {
            Err("a function's name has no dot; write it as in abs(a.b)".into())
        }
        (_, Token::LParen) if let Err(unknown) = Function::named(&word.value, &[]) => Err(unknown),
        _ => {
            word.keyword = NoKeyword;
            word.quote_style = Some('"');
            Ok(if *next == Token::LParen { Expect::Value } else { Expect::Operator })
        }
    }
}

fn operator(token: &mut Token) -> Result<Expect, String> {
    use Keyword::*;
    use Token::*;
    if *token == DoubleEq {
        *token = Eq;
    }
    match token {
        Eq | Neq | Lt | LtEq | Gt | GtEq | Plus | Minus | Mul | Div | Mod | StringConcat | Comma => Ok(Expect::Value),
        RParen => Ok(Expect::Operator),
        Period => Ok(Expect::Name),
        Word(word) => match word.keyword {
            AND | OR | IN | BETWEEN | LIKE | ILIKE | ESCAPE | WHEN | THEN | ELSE | FROM => Ok(Expect::Value),
            IS | NOT | NULL | TRUE | FALSE | UNKNOWN | DISTINCT | END => Ok(Expect::Operator),
            _ => Err(unexpected(token, "an operator, AND or OR")),
        },
        _ => Err(unexpected(token, "an operator, AND or OR")),
    }
}

fn unexpected(token: &Token, wanted: &str) -> String {
    let found = excerpt(&token.to_string());
    let fix = match found.as_str() {
        "::" => "casts are not supported in a condition",
        "[" => "arrays are not supported, and a list after IN goes in parentheses",
        other => {
            fix_for(other).unwrap_or("text goes in 'single quotes', and a field with an odd name in \"double quotes\"")
        }
    };
    format!("expected {wanted}, but `{found}` is not supported here; {fix}")
}

/// Suggests a replacement for a symbol from another language, or from a word processor.
pub fn fix_for(sign: &str) -> Option<&'static str> {
    Some(match sign {
        "‘" | "’" | "“" | "”" | "`" => "use straight quotes: 'text' or \"field name\"",
        "&&" | "&" => "write AND",
        "|" => "write OR",
        "!" => "write NOT",
        "^" => "write power(a, b)",
        "->" | "->>" => "write a nested field as a.b",
        _ => return None,
    })
}
