//! The clause that makes a query tracked: `WITHIN 0.02 [MODEL linear] [WEIGHT BY field]`.

use hourglass_expr::SqlError;
use sqlparser::ast::Ident;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use super::{TokenCursor, is_word};
use hourglass_query::track::Model;

const MODELS: [(&str, Model); 4] = [
    ("static", Model::Static),
    ("linear", Model::Linear),
    ("acceleration", Model::Acceleration),
    ("velocity", Model::Acceleration),
];

pub(crate) struct Within {
    /// The bound as it was written, which may be out of range.
    pub(crate) bound: f64,
    pub(crate) at: Location,
    pub(crate) model: Option<(Model, Location)>,
    /// The field that says how many times a reading counts.
    pub(crate) weight: Option<Ident>,
}

/// Takes the clause out of a query's tokens, wherever it stands outside the parentheses of its parts.
pub(super) fn cut(whole: &[TokenWithSpan]) -> Result<(Vec<TokenWithSpan>, Option<Within>), SqlError> {
    let tokens = unwrapped(whole);
    let mut depth = 0;
    let mut is_past_from = false;
    let begins = |pair: &[TokenWithSpan]| {
        depth += nesting(&pair[0]);
        is_past_from |= is_word(&pair[0].token, "from");
        depth == 0 && is_past_from && is_word(&pair[1].token, "within") && ends_a_clause(&pair[0].token)
    };
    let Some(at) = tokens.windows(2).position(begins) else { return Ok((whole.to_vec(), None)) };
    let mut words = TokenCursor(&tokens[at + 2..]);
    let within = read(&mut words)?;
    Ok(([&tokens[..=at], words.0].concat(), Some(within)))
}

fn nesting(token: &TokenWithSpan) -> isize {
    isize::from(token.token == Token::LParen) - isize::from(token.token == Token::RParen)
}

/// The tokens without any parentheses around the whole query.
fn unwrapped(tokens: &[TokenWithSpan]) -> &[TokenWithSpan] {
    let opening = tokens.iter().take_while(|it| it.token == Token::LParen).count();
    let closing = tokens.iter().rev().take_while(|it| it.token == Token::RParen).count();
    let depths = tokens[opening..tokens.len() - closing].iter().scan(opening, |depth, token| {
        *depth = depth.saturating_add_signed(nesting(token));
        Some(*depth)
    });
    let around = depths.fold(opening.min(closing), usize::min);
    &tokens[around..tokens.len() - around]
}

/// Whether a clause can end with this token. If not, a `within` after it is the name of a table or a field.
fn ends_a_clause(token: &Token) -> bool {
    const LEADING: [&str; 16] = [
        "from", "join", "as", "on", "where", "by", "having", "select", "and", "or", "not", "when", "then", "else",
        "between", "case",
    ];
    match token {
        Token::Word(_) => !LEADING.iter().any(|word| is_word(token, word)),
        _ => matches!(
            token,
            Token::RParen | Token::RBracket | Token::Number(..) | Token::SingleQuotedString(_) | Token::Placeholder(_)
        ),
    }
}

fn read(words: &mut TokenCursor<'_>) -> Result<Within, SqlError> {
    let at = words.0.first().map_or(Location::empty(), |token| token.span.start);
    let sign = if words.take_sign(&Token::Minus) { -1.0 } else { 1.0 };
    let number = if let Token::Number(text, _) = words.peek() { text.parse::<f64>().ok() } else { None };
    let number = number.ok_or_else(|| words.expected("a bound after WITHIN, such as 0.02 or 2%,"))?;
    words.next();
    if *words.peek() == Token::Comma {
        return Err(SqlError(at, "a bound is written with a point, as in WITHIN 0.02".to_owned()));
    }
    let bound =
        sign * if words.take_sign(&Token::Mod) { format!("{number}e-2").parse().unwrap_or(0.0) } else { number };
    let mut within = Within { bound, at, model: None, weight: None };
    loop {
        if within.model.is_none() && words.take("model") {
            let model = MODELS.iter().find(|(name, _)| is_word(words.peek(), name));
            let model = model.ok_or_else(|| words.expected("static, linear or acceleration"))?.1;
            within.model = words.next().map(|token| (model, token.span.start));
        } else if within.weight.is_none() && words.take("weight") {
            words.take("by");
            within.weight = Some(words.name("the field that has each reading's weight")?);
        } else {
            return Ok(within);
        }
    }
}
