//! Parses text into sqlparser's trees. Windows and the statements around a SELECT are parsed here, since sqlparser has
//! neither.

mod screen;
mod window;
mod within;

use std::collections::BTreeMap;

use hourglass_expr::{PlainSql, SqlError};
use hourglass_model::{Topic, excerpt};
use sqlparser::ast::{Ident, Query};
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

pub(crate) use window::{Unit, Window};
pub(crate) use within::Within;

/// A SELECT with its windows, each keyed by the location of the table name or alias that it follows.
pub(crate) struct Tree {
    pub(crate) query: Box<Query>,
    pub(crate) windows: BTreeMap<Location, Window>,
    pub(crate) within: Option<Within>,
    pub(crate) start: Location,
}

pub(crate) enum Statement {
    Select(Tree),
    Create(Create),
    Drop { name: Ident, if_exists: bool },
    Show,
}

pub(crate) struct Create {
    pub(crate) name: Ident,
    pub(crate) columns: Vec<Ident>,
    pub(crate) kind: ViewKind,
    pub(crate) replaces: bool,
    pub(crate) tree: Tree,
    /// The whole statement, as it was written.
    pub(crate) text: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ViewKind {
    Temporary,
    Shared,
    Exported,
}

/// `levels` is how deep sqlparser may recurse. Every line of `text` ends with LF.
pub(crate) fn parse(text: &str, levels: usize) -> Result<Vec<Statement>, SqlError> {
    let mut tokens = Tokenizer::new(&PlainSql, text)
        .tokenize_with_location()
        .map_err(|error| SqlError(error.location, excerpt(&error.message.to_lowercase())))?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    let mut slicer = Slicer { rest: text, at: Location::new(1, 1) };
    let mut statements = Vec::new();
    for tokens in tokens.split(|token| token.token == Token::SemiColon) {
        let (Some(first), Some(last)) = (tokens.first(), tokens.last()) else { continue };
        slicer.up_to(first.span.start);
        let statement = statement(TokenCursor(tokens), slicer.up_to(last.span.end), levels);
        // Line 0 is sqlparser's mark for the end.
        statements
            .push(statement.map_err(|SqlError(at, why)| SqlError(if at.line == 0 { last.span.end } else { at }, why))?);
    }
    Ok(statements)
}

/// Cuts a text at increasing locations.
struct Slicer<'a> {
    rest: &'a str,
    at: Location,
}

impl<'a> Slicer<'a> {
    fn up_to(&mut self, place: Location) -> &'a str {
        let mut length = 0;
        for char in self.rest.chars() {
            if self.at >= place {
                break;
            }
            length += char.len_utf8();
            self.at = if char == '\n' {
                Location::new(self.at.line + 1, 1)
            } else {
                Location::new(self.at.line, self.at.column + 1)
            };
        }
        let taken;
        (taken, self.rest) = self.rest.split_at(length);
        taken
    }
}

fn is_word(token: &Token, wanted: &str) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted))
}

/// Tokens that have yet to be read.
#[derive(Clone, Copy)]
struct TokenCursor<'a>(&'a [TokenWithSpan]);

impl<'a> TokenCursor<'a> {
    fn next(&mut self) -> Option<&'a TokenWithSpan> {
        self.0.split_off_first()
    }

    fn peek(self) -> &'a Token {
        self.0.first().map_or(&Token::EOF, |token| &token.token)
    }

    fn take(&mut self, word: &str) -> bool {
        is_word(self.peek(), word) && self.next().is_some()
    }

    fn take_sign(&mut self, sign: &Token) -> bool {
        self.peek() == sign && self.next().is_some()
    }

    fn expected(self, what: &str) -> SqlError {
        match self.0.first() {
            Some(found) => {
                SqlError(found.span.start, format!("expected {what} but found `{}`", excerpt(&found.to_string())))
            }
            None => SqlError(Location::empty(), format!("expected {what} but found the end")),
        }
    }

    fn name(&mut self, what: &str) -> Result<Ident, SqlError> {
        match self.0.first() {
            Some(TokenWithSpan { token: Token::Word(word), span }) => {
                self.next();
                Ok(word.to_ident(*span))
            }
            _ => Err(self.expected(what)),
        }
    }

    fn end(self, statement: Statement) -> Result<Statement, SqlError> {
        if self.0.is_empty() { Ok(statement) } else { Err(self.expected("`;` or the end")) }
    }
}

fn statement(mut words: TokenCursor<'_>, text: &str, levels: usize) -> Result<Statement, SqlError> {
    if words.take("create") {
        create(words, text, levels).map(Statement::Create)
    } else if words.take("drop") {
        if !words.take("view") && !words.take("table") {
            return Err(words.expected("VIEW or TABLE"));
        }
        let if_exists = words.take("if") && words.take("exists");
        let name = words.name("the view's name")?;
        words.end(Statement::Drop { name, if_exists })
    } else if words.take("show") {
        if words.take("views") || words.take("tables") {
            words.end(Statement::Show)
        } else {
            Err(words.expected("VIEWS"))
        }
    } else {
        tree(words, levels).map(Statement::Select)
    }
}

fn create(mut words: TokenCursor<'_>, text: &str, levels: usize) -> Result<Create, SqlError> {
    let replaces = words.take("or") && words.take("replace");
    let kind = if words.take("temp") || words.take("temporary") {
        ViewKind::Temporary
    } else if words.take("exported") {
        ViewKind::Exported
    } else {
        ViewKind::Shared
    };
    if !words.take("view") && !words.take("table") {
        return Err(words.expected("VIEW, EXPORTED VIEW, TEMP VIEW or TABLE"));
    }
    let name = words.name("the view's name")?;
    if let Err(why) = name.value.parse::<Topic>().map_err(|error| error.to_string()).and_then(check_view_name) {
        return Err(SqlError(name.span.start, format!("a view is named as a topic is: {why}")));
    }
    let mut columns = Vec::new();
    if words.take_sign(&Token::LParen) {
        while columns.is_empty() || words.take_sign(&Token::Comma) {
            columns.push(words.name("a column's name")?);
        }
        if !words.take_sign(&Token::RParen) {
            return Err(words.expected("`,` or `)`, since columns have no types,"));
        }
    }
    if !words.take("as") {
        return Err(words.expected("AS SELECT .., or AS VALUES (..), (..),"));
    }
    Ok(Create { name, columns, kind, replaces, tree: tree(words, levels)?, text: text.to_owned() })
}

fn check_view_name(name: Topic) -> Result<(), String> {
    const MAX_BYTES: usize = 200;
    match name.as_str() {
        _ if name.is_reserved() => Err("`$` is kept for Hourglass's own".to_owned()),
        name if name.len() > MAX_BYTES => Err(format!("it is longer than {MAX_BYTES} bytes")),
        _ => Ok(()),
    }
}

fn tree(words: TokenCursor<'_>, levels: usize) -> Result<Tree, SqlError> {
    let start = words.0.first().map_or(Location::empty(), |token| token.span.start);
    if *words.peek() != Token::LParen && !["select", "with", "values"].iter().any(|it| is_word(words.peek(), it)) {
        let refused =
            ["insert", "update", "delete", "alter", "explain"].into_iter().find(|it| is_word(words.peek(), it));
        return Err(match refused {
            Some("explain") => SqlError(start, "EXPLAIN is not supported; use `hourglass query --explain`".to_owned()),
            Some(word) => {
                SqlError(start, format!("{} is not supported; readings are only published", word.to_uppercase()))
            }
            None => words.expected("SELECT, CREATE VIEW, DROP VIEW or SHOW VIEWS"),
        });
    }
    let (tokens, within) = within::cut(words.0)?;
    let (tokens, windows) = screen::screen(TokenCursor(&tokens))?;
    let query = query(&tokens, levels).map_err(|error| innermost_error(&tokens, levels).unwrap_or(error))?;
    Ok(Tree { query, windows, within, start })
}

fn query(tokens: &[TokenWithSpan], levels: usize) -> Result<Box<Query>, SqlError> {
    let mut parser = Parser::new(&PlainSql).with_recursion_limit(levels).with_tokens_with_locations(tokens.to_vec());
    let query = parser.parse_query()?;
    let rest = parser.peek_token();
    let fix = match rest.token {
        Token::EOF => return Ok(query),
        Token::Div | Token::Minus | Token::Plus | Token::Sharp => "quote an odd topic, as in FROM \"ward/3\"",
        Token::Word(ref word) if word.keyword == Keyword::SELECT => "end each statement with `;`",
        Token::Word(ref word) if word.keyword != Keyword::NoKeyword => {
            "the order is SELECT, FROM, WHERE, GROUP BY, HAVING, ORDER BY, LIMIT"
        }
        _ => "is a word before it misspelt, or a comma missing?",
    };
    Err(SqlError(rest.span.start, format!("`{}` is not expected here; {fix}", excerpt(&rest.to_string()))))
}

/// Finds the error in the innermost subquery. sqlparser parses a subquery with a mistake as something else, and so
/// reports a misleading error.
fn innermost_error(tokens: &[TokenWithSpan], levels: usize) -> Option<SqlError> {
    let mut opened = Vec::new();
    tokens.iter().enumerate().find_map(|(at, token)| {
        if token.token == Token::LParen {
            opened.push(at + 1);
        }
        let from = (token.token == Token::RParen).then(|| opened.pop())??;
        let SqlError(place, why) =
            is_word(&tokens[from].token, "select").then(|| query(&tokens[from..at], levels).err())??;
        Some(SqlError(if place.line == 0 { token.span.start } else { place }, why))
    })
}
