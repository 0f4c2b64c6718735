//! Windows, as in `[RANGE BY '5 min', SLIDE BY '1 min']` and `[ROWS 10, SLIDE 5]`.

use hourglass_expr::SqlError;
use hourglass_model::{Period, parse_duration};
use sqlparser::tokenizer::{Location, Token};

use super::{TokenCursor, is_word};
use hourglass_query::program::{MAX_LENGTH, micros};

/// Each reading is in at most this many windows, which bounds the rows that it can cause.
const MAX_SLIDES: i64 = 100_000;
/// The limit is lower for a window of rows, which is recomputed at each slide.
const MAX_ROW_SLIDES: i64 = 10_000;
const SHORTEST: i64 = 1000;
const EXAMPLE: &str = "write [RANGE BY '5 min', SLIDE BY '1 min'] or [ROWS 10, SLIDE 5]";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) unit: Unit,
    pub(crate) range: Period,
    pub(crate) slide: Period,
    pub(crate) at: Location,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Micros,
    Rows,
}

/// Reads what follows a `[`, through its `]`.
pub(super) fn read(words: &mut TokenCursor<'_>, at: Location) -> Result<Window, SqlError> {
    let by_rows = words.take("rows");
    if !by_rows && !words.take("range") {
        let refused = ["now", "unbounded", "partition"].into_iter().find(|word| is_word(words.peek(), word));
        return Err(match refused {
            Some("partition") => {
                SqlError(at, "PARTITION BY is not supported; a window of rows is always for each producer".into())
            }
            Some(word) => SqlError(at, format!("[{}] is not supported; {EXAMPLE}", word.to_uppercase())),
            None => SqlError(at, format!("this is no window, and arrays are not supported; {EXAMPLE}")),
        });
    }
    let (unit, range) = length(words, by_rows)?;
    words.take_sign(&Token::Comma);
    let (slide_unit, slide) = if words.take("slide") { length(words, unit == Unit::Rows)? } else { (unit, range) };
    if !words.take_sign(&Token::RBracket) {
        return Err(words.expected("SLIDE BY or `]`"));
    }
    let most = if unit == Unit::Rows { MAX_ROW_SLIDES } else { MAX_SLIDES };
    if slide_unit != unit {
        Err(SqlError(at, "a window's range and its slide are both times, or both rows".into()))
    } else if range.longest() / slide.longest() > most {
        Err(SqlError(at, format!("the range is more than {most} slides; slide by more")))
    } else {
        Ok(Window { unit, range, slide, at })
    }
}

fn length(words: &mut TokenCursor<'_>, is_in_rows: bool) -> Result<(Unit, Period), SqlError> {
    words.take("by");
    words.take("interval");
    let (mut text, at) = match words.0.first().map(|token| (&token.token, token.span.start)) {
        Some((Token::SingleQuotedString(text) | Token::Number(text, _), at)) => (text.trim().to_owned(), at),
        Some((token, at)) if is_word(token, "unbounded") => {
            return Err(SqlError(at, format!("an UNBOUNDED window is not supported; {EXAMPLE}")));
        }
        _ => return Err(words.expected("a length in straight single quotes, such as '5 min',")),
    };
    words.next();
    if let Token::Word(unit) = words.peek()
        && !is_word(words.peek(), "slide")
    {
        text = format!("{text} {}", unit.value);
        words.next();
    }
    let lower = text.to_lowercase();
    let rows = lower.strip_suffix("rows").or(lower.strip_suffix("row")).or(is_in_rows.then_some(&lower));
    match rows.map(|count| count.trim().parse::<i64>()) {
        Some(Ok(count @ 1..=1_000_000_000)) => Ok((Unit::Rows, Period::Fixed(count))),
        Some(_) => Err(SqlError(at, "a number of rows is a whole number from 1 to a billion".into())),
        None => {
            let fixed = || parse_duration(&text).map(|length| Period::Fixed(micros(length)));
            match Period::of_calendar(&text).map_or_else(fixed, Ok).map_err(|error| SqlError(at, error.to_string()))? {
                period if (SHORTEST..MAX_LENGTH).contains(&period.longest()) => Ok((Unit::Micros, period)),
                _ => Err(SqlError(at, "a window's range and slide are from 1 ms to 100 years".into())),
            }
        }
    }
}
