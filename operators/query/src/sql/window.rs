//! Windows, as in `[RANGE BY '5 min', SLIDE BY '1 min']` and `[ROWS 10, SLIDE 5]`.

use hourglass_expr::Flaw;
use hourglass_model::{Period, parse_duration};
use sqlparser::tokenizer::{Location, Token};

use super::{Words, is_word};
use crate::program::{LONGEST, micros};

/// Each reading is in this many windows at most, so it cannot cost more rows than that.
const MAX_SLIDES: i64 = 100_000;
/// A window of rows is worked out afresh at each slide.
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
pub(super) fn read(words: &mut Words<'_>, at: Location) -> Result<Window, Flaw> {
    let by_rows = words.take("rows");
    if !by_rows && !words.take("range") {
        let refused = ["now", "unbounded", "partition"].into_iter().find(|word| is_word(words.peek(), word));
        return Err(match refused {
            Some("partition") => {
                Flaw(at, "PARTITION BY is not supported; a window of rows is always for each producer".into())
            }
            Some(word) => Flaw(at, format!("[{}] is not supported; {EXAMPLE}", word.to_uppercase())),
            None => Flaw(at, format!("this is no window, and arrays are not supported; {EXAMPLE}")),
        });
    }
    let (unit, range) = length(words, by_rows)?;
    words.take_sign(&Token::Comma);
    let (slide_unit, slide) = if words.take("slide") { length(words, unit == Unit::Rows)? } else { (unit, range) };
    if !words.take_sign(&Token::RBracket) {
        return Err(words.expected("SLIDE BY or `]`"));
    }
    let most = if unit == Unit::Rows { MAX_ROW_SLIDES } else { MAX_SLIDES };
    match () {
        () if slide_unit != unit => Err(Flaw(at, "a window's range and its slide are both times, or both rows".into())),
        () if range.longest() / slide.longest() > most => {
            Err(Flaw(at, format!("the range is more than {most} slides; slide by more")))
        }
        () => Ok(Window { unit, range, slide, at }),
    }
}

fn length(words: &mut Words<'_>, is_in_rows: bool) -> Result<(Unit, Period), Flaw> {
    words.take("by");
    words.take("interval");
    let (mut text, at) = match words.0.first().map(|token| (&token.token, token.span.start)) {
        Some((Token::SingleQuotedString(text) | Token::Number(text, _), at)) => (text.trim().to_owned(), at),
        Some((token, at)) if is_word(token, "unbounded") => {
            return Err(Flaw(at, format!("an UNBOUNDED window is not supported; {EXAMPLE}")));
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
        Some(_) => Err(Flaw(at, "a number of rows is a whole number from 1 to a billion".into())),
        None => {
            let fixed = || parse_duration(&text).map(|length| Period::Fixed(micros(length)));
            match Period::of_calendar(&text).map_or_else(fixed, Ok).map_err(|error| Flaw(at, error.to_string()))? {
                period if (SHORTEST..LONGEST).contains(&period.longest()) => Ok((Unit::Micros, period)),
                _ => Err(Flaw(at, "a window's range and slide are from 1 ms to 100 years".into())),
            }
        }
    }
}
