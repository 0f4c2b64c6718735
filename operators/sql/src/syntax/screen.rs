//! Prepares a SELECT's tokens for sqlparser.
//!
//! Windows are taken out. A word stays a keyword only where it can be one of ours, so that `time`, `value` and `end`
//! are fields, and so that sqlparser never reads syntax which would then have to be refused by hand.

use std::collections::BTreeMap;

use hourglass_expr::{MAX_DEPTH, SqlError, fix_for};
use hourglass_model::excerpt;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Word};

use super::{TokenCursor, Window, is_word, window};

/// sqlparser makes a run of operators into a tree as deep as the run is long, and drops that recursively.
const MAX_WORDS: usize = 10_000;
/// sqlparser reads a SELECT twice for each `((` that it lies in.
const MAX_DOUBLED: usize = 6;

struct Screen {
    tokens: Vec<TokenWithSpan>,
    windows: BTreeMap<Location, Window>,
    /// For each open parenthesis, whether it came right after another.
    open: Vec<bool>,
    open_cases: usize,
    words: usize,
}

pub(super) fn screen(mut words: TokenCursor<'_>) -> Result<(Vec<TokenWithSpan>, BTreeMap<Location, Window>), SqlError> {
    let mut screen = Screen { tokens: Vec::new(), windows: BTreeMap::new(), open: Vec::new(), open_cases: 0, words: 0 };
    while let Some(token) = words.next() {
        screen.take(token.clone(), &mut words)?;
    }
    Ok((screen.tokens, screen.windows))
}

fn plain(name: &str) -> Token {
    Token::Word(Word { value: name.to_owned(), quote_style: None, keyword: Keyword::NoKeyword })
}

fn keyword_of(token: &Token) -> Keyword {
    if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword }
}

impl Screen {
    fn last(&self) -> &Token {
        self.tokens.last().map_or(&Token::EOF, |last| &last.token)
    }

    fn take(
        &mut self,
        TokenWithSpan { mut token, span }: TokenWithSpan,
        rest: &mut TokenCursor<'_>,
    ) -> Result<(), SqlError> {
        use Token::*;
        let refuse = |why: &str| Err(SqlError(span.start, why.to_owned()));
        // Constants do not count towards the limit, so that a static table or a list after IN may be long.
        let is_sign = token == Minus && matches!(self.last(), Comma | LParen);
        self.words += usize::from(!is_sign && !is_constant(&token) && !matches!(token, Comma | LParen | RParen));
        if self.words > MAX_WORDS {
            return refuse(&format!("it has more than {MAX_WORDS} names and operators; for many values use IN (..)"));
        }
        if self.take_interval(&token, span, rest) || (is_word(&token, "precision") && is_word(self.last(), "double")) {
            return Ok(());
        }
        match &mut token {
            LBracket => return self.take_window(span.start, rest),
            LParen if self.open.len() >= MAX_DEPTH => return Err(SqlError::too_deep(span.start)),
            LParen => self.open.push(*self.last() == LParen),
            RParen => _ = self.open.pop(),
            DoubleEq => token = Eq,
            Placeholder(name) if name.len() > 1 && name.starts_with('$') => token = plain(name),
            Word(word) => {
                if let Some(why) = self.unsupported(word, rest.peek()) {
                    return refuse(why);
                }
                if !self.is_keyword(word.keyword, *rest) {
                    word.keyword = Keyword::NoKeyword;
                }
                match word.keyword {
                    Keyword::CASE => self.open_cases += 1,
                    Keyword::END => self.open_cases -= 1,
                    Keyword::SELECT if self.open.iter().filter(|doubled| **doubled).count() > MAX_DOUBLED => {
                        return refuse("this SELECT lies in too many doubled parentheses; leave some out");
                    }
                    _ => {}
                }
            }
            Number(..) | SingleQuotedString(_) | Comma | Period | DoubleColon | StringConcat => {}
            Eq | Neq | Lt | LtEq | Gt | GtEq | Plus | Minus | Mul | Div | Mod => {}
            other => {
                let found = excerpt(&other.to_string());
                let fix =
                    fix_for(&found).unwrap_or("text goes in 'single quotes', and an odd name in \"double quotes\"");
                return refuse(&format!("`{found}` is not supported here; {fix}"));
            }
        }
        self.tokens.push(TokenWithSpan { token, span });
        Ok(())
    }

    /// Reads a window, and attaches it to the table's name or alias. A subquery without an alias is given an empty one.
    fn take_window(&mut self, at: Location, rest: &mut TokenCursor<'_>) -> Result<(), SqlError> {
        let window = window::read(rest, at)?;
        let owner = match self.tokens.last() {
            Some(last) if matches!(&last.token, Token::Word(word) if word.keyword == Keyword::NoKeyword) => {
                last.span.start
            }
            Some(last) if last.token == Token::RParen => {
                let mut after = *rest;
                after.take("as");
                let is_alias = |alias: &&TokenWithSpan| match &alias.token {
                    Token::Word(word) => !self.is_keyword(word.keyword, TokenCursor(&after.0[1..])),
                    _ => false,
                };
                after.0.first().filter(is_alias).map(|alias| alias.span.start).unwrap_or_else(|| {
                    self.tokens.push(TokenWithSpan::at(plain(""), at, at));
                    at
                })
            }
            _ => return Err(SqlError(at, "a window goes after a table in FROM".to_owned())),
        };
        match self.windows.insert(owner, window) {
            Some(_) => Err(SqlError(at, "a table has one window; to stack them, use a subquery or a view".to_owned())),
            None => Ok(()),
        }
    }

    /// Every way of writing an interval becomes a cast of its text.
    fn take_interval(&mut self, token: &Token, span: Span, rest: &mut TokenCursor<'_>) -> bool {
        let (Token::SingleQuotedString(length) | Token::Number(length, _)) = rest.peek() else { return false };
        if !is_word(token, "interval") {
            return false;
        }
        rest.next();
        let is_bare = length.trim().parse::<f64>().is_ok() && matches!(rest.peek(), Token::Word(_));
        let unit = is_bare.then(|| rest.next()).flatten().map(|unit| format!(" {unit}")).unwrap_or_default();
        let cast = [Token::SingleQuotedString(format!("{length}{unit}")), Token::DoubleColon, plain("interval")];
        self.tokens.extend(cast.map(|token| TokenWithSpan { token, span }));
        true
    }

    fn follows_a_value(&self) -> bool {
        use Keyword::*;
        let last = self.last();
        is_constant(last)
            || *last == Token::RParen
            || matches!(last, Token::Word(word) if matches!(word.keyword, NoKeyword | END | ASC | DESC | FIRST | LAST | UNKNOWN))
    }

    fn unsupported(&self, word: &Word, next: &Token) -> Option<&'static str> {
        use Keyword::*;
        Some(match (word.keyword, next) {
            _ if !self.follows_a_value() => return None,
            (WITHIN, Token::Number(..)) => {
                "WITHIN goes once, at the end of the whole query and outside any parentheses"
            }
            (WITHIN, _) if is_word(next, "group") => "WITHIN GROUP is not supported",
            (OVER, Token::LParen | Token::Word(_)) if *self.last() == Token::RParen => {
                "OVER is not supported; put a window after the table, as in FROM readings [ROWS 10, SLIDE 1]"
            }
            (WINDOW | QUALIFY, Token::Word(next)) if !matches!(next.keyword, FROM | WHERE | ON | JOIN | GROUP) => {
                "WINDOW and QUALIFY are not supported; put a window after the table, as in FROM readings [RANGE BY '1 min']"
            }
            (FETCH, _) if is_word(next, "first") || is_word(next, "next") => "FETCH is not supported; write LIMIT",
            (INTO, Token::Word(_)) => "INTO is not supported; use CREATE VIEW",
            (FOR, _) if is_word(next, "update") || is_word(next, "share") => {
                "FOR UPDATE and FOR SHARE are not supported"
            }
            (SIMILAR, _) if is_word(next, "to") => "SIMILAR TO is not supported; use LIKE",
            (AT, _) if is_word(next, "time") => "AT TIME ZONE is not supported; times are in UTC",
            _ => return None,
        })
    }

    fn is_keyword(&self, keyword: Keyword, rest: TokenCursor<'_>) -> bool {
        use Keyword::*;
        let last = self.last();
        let next = rest.peek();
        let before = keyword_of(last);
        let after = keyword_of(next);
        match keyword {
            _ if matches!(last, Token::Period | Token::DoubleColon) || *next == Token::Period => false,
            SELECT | FROM | WHERE | HAVING | AS | ON | JOIN | UNION | INTERSECT | EXCEPT | ALL | DISTINCT => true,
            AND | OR | NOT | IN | IS | NULL | TRUE | FALSE | BETWEEN | LIKE | ILIKE | CASE | WHEN | THEN | ELSE => true,
            END => self.open_cases > 0 && self.follows_a_value(),
            GROUP | ORDER => after == BY,
            BY => matches!(before, GROUP | ORDER),
            LEFT | RIGHT | FULL | INNER | CROSS | OUTER | NATURAL => {
                matches!(after, JOIN | OUTER | LEFT | RIGHT | INNER)
            }
            CAST | EXTRACT | POSITION | SUBSTRING | TRIM | FILTER | EXISTS | ANY | SOME | USING | VALUES | LATERAL => {
                *next == Token::LParen
            }
            LIMIT | OFFSET => {
                self.follows_a_value() && (matches!(next, Token::Number(..) | Token::Minus) || after == ALL)
            }
            ASC | DESC | ESCAPE | FOR => self.follows_a_value(),
            NULLS => matches!(after, FIRST | LAST),
            FIRST | LAST => before == NULLS,
            TOP => matches!(before, SELECT | DISTINCT) && matches!(next, Token::Number(..)),
            BOTH | LEADING | TRAILING => self.tokens.iter().nth_back(1).is_some_and(|it| keyword_of(&it.token) == TRIM),
            TIMESTAMP | TIMESTAMPTZ | DATE => matches!(next, Token::SingleQuotedString(_)),
            UNKNOWN => matches!(before, IS | NOT),
            WITH => matches!(last, Token::EOF | Token::LParen) && matches!(next, Token::Word(_)),
            RECURSIVE => before == WITH,
            _ => false,
        }
    }
}

fn is_constant(token: &Token) -> bool {
    matches!(token, Token::Number(..) | Token::SingleQuotedString(_))
        || matches!(keyword_of(token), Keyword::NULL | Keyword::TRUE | Keyword::FALSE)
}
