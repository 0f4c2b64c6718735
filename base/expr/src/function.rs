//! The functions that an expression may call, by their names in PostgreSQL.

use std::cmp::Ordering;

use hourglass_model::diagnostic::suggest;
use hourglass_model::json_field;
use serde::{Deserialize, Serialize};

use super::text::{self, MAX_TEXT_BYTES};
use super::{Arithmetic, Scalar, calendar};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Function {
    Coalesce,
    NullIf,
    Greatest,
    Least,
    /// The field of an object, for `a.b` where `a` was computed.
    Member,
    ToBool,
    ToInt,
    ToFloat,
    ToText,
    ToTime,
    ToInterval,

    Abs,
    Sign,
    Ceil,
    Floor,
    Round,
    Trunc,
    Mod,
    Div,
    Power,
    Sqrt,
    Exp,
    Ln,
    Log,
    Pi,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Atan2,
    Radians,
    Degrees,

    Concat,
    Length,
    Lower,
    Upper,
    Reverse,
    Trim,
    TrimStart,
    TrimEnd,
    Left,
    Right,
    Substring,
    SplitPart,
    Replace,
    Find,
    StartsWith,

    DatePart,
    DateTrunc,
    DateBin,
}

const MANY: usize = usize::MAX;

/// The names of each function, and the fewest and the most arguments that it takes.
const FUNCTIONS: [(&[&str], Function, usize, usize); 46] = [
    (&["abs"], Function::Abs, 1, 1),
    (&["acos"], Function::Acos, 1, 1),
    (&["asin"], Function::Asin, 1, 1),
    (&["atan"], Function::Atan, 1, 1),
    (&["atan2"], Function::Atan2, 2, 2),
    (&["ceil", "ceiling"], Function::Ceil, 1, 1),
    (&["coalesce"], Function::Coalesce, 1, MANY),
    (&["concat"], Function::Concat, 1, MANY),
    (&["cos"], Function::Cos, 1, 1),
    (&["date_bin"], Function::DateBin, 2, 3),
    (&["date_part"], Function::DatePart, 2, 2),
    (&["date_trunc"], Function::DateTrunc, 2, 2),
    (&["degrees"], Function::Degrees, 1, 1),
    (&["div"], Function::Div, 2, 2),
    (&["exp"], Function::Exp, 1, 1),
    (&["floor"], Function::Floor, 1, 1),
    (&["greatest"], Function::Greatest, 1, MANY),
    (&["least"], Function::Least, 1, MANY),
    (&["left"], Function::Left, 2, 2),
    (&["length", "char_length"], Function::Length, 1, 1),
    (&["ln"], Function::Ln, 1, 1),
    (&["log", "log10"], Function::Log, 1, 2),
    (&["lower"], Function::Lower, 1, 1),
    (&["ltrim"], Function::TrimStart, 1, 2),
    (&["mod"], Function::Mod, 2, 2),
    (&["nullif"], Function::NullIf, 2, 2),
    (&["pi"], Function::Pi, 0, 0),
    (&["power", "pow"], Function::Power, 2, 2),
    (&["radians"], Function::Radians, 1, 1),
    (&["replace"], Function::Replace, 3, 3),
    (&["reverse"], Function::Reverse, 1, 1),
    (&["right"], Function::Right, 2, 2),
    (&["round"], Function::Round, 1, 2),
    (&["rtrim"], Function::TrimEnd, 1, 2),
    (&["sign"], Function::Sign, 1, 1),
    (&["sin"], Function::Sin, 1, 1),
    (&["split_part"], Function::SplitPart, 3, 3),
    (&["sqrt"], Function::Sqrt, 1, 1),
    (&["starts_with"], Function::StartsWith, 2, 2),
    (&["strpos"], Function::Find, 2, 2),
    (&["substring", "substr"], Function::Substring, 2, 3),
    (&["tan"], Function::Tan, 1, 1),
    (&["to_timestamp"], Function::ToTime, 1, 1),
    (&["trim", "btrim"], Function::Trim, 1, 2),
    (&["trunc"], Function::Trunc, 1, 2),
    (&["upper"], Function::Upper, 1, 1),
];

impl Function {
    /// Looks a function up, with the fewest and the most arguments that it takes. The error suggests a known name,
    /// which may be one of `others`.
    pub(super) fn named(name: &str, others: &[&str]) -> Result<(Self, usize, usize), String> {
        let found = FUNCTIONS.iter().find(|(names, ..)| names.iter().any(|known| known.eq_ignore_ascii_case(name)));
        found.map(|(_, function, fewest, most)| (*function, *fewest, *most)).ok_or_else(|| {
            let known = Vec::from_iter(others.iter().chain(FUNCTIONS.iter().flat_map(|(names, ..)| *names)).copied());
            let fix = if name.eq_ignore_ascii_case("now") {
                "a reading's own time is `_time`".to_owned()
            } else {
                suggest(name, &known)
            };
            format!("the function `{}` is not supported; {fix}", hourglass_model::excerpt(name))
        })
    }

    /// The function that casts to a type.
    pub(super) fn casting_to(name: &str) -> Option<Self> {
        Some(match name.split(['(', ' ']).next()?.to_ascii_lowercase().as_str() {
            "bool" | "boolean" => Self::ToBool,
            "int" | "integer" | "smallint" | "bigint" | "int4" | "int8" => Self::ToInt,
            "float" | "float8" | "real" | "double" | "numeric" | "decimal" => Self::ToFloat,
            "text" | "varchar" | "string" => Self::ToText,
            "timestamp" | "timestamptz" => Self::ToTime,
            "interval" => Self::ToInterval,
            _ => return None,
        })
    }

    /// Returns `None` if an argument is NULL or has a type that the function does not take.
    pub(super) fn apply(self, arguments: Vec<Scalar<'_>>) -> Option<Scalar<'_>> {
        use Function::*;
        match self {
            Coalesce => arguments.into_iter().find(|value| !value.is_null()),
            Greatest | Least => {
                let better = if self == Greatest { Ordering::Greater } else { Ordering::Less };
                let mut values = arguments.into_iter().filter(|value| !value.is_null());
                let first = values.next()?;
                values.try_fold(first, |best, value| {
                    Some(if value.compare_size(&best)? == better { value } else { best })
                })
            }
            NullIf if arguments.first()?.compare(arguments.get(1)?) == Some(Ordering::Equal) => Some(Scalar::Null),
            NullIf => arguments.into_iter().next(),
            Member => {
                let [Scalar::Json(json), Scalar::Text(name)] = &arguments[..] else { return None };
                Some(json_field(json, name).map_or(Scalar::Null, |member| Scalar::from_json(member).owned()))
            }
            Concat => {
                let parts = Vec::from_iter(arguments.into_iter().filter_map(Scalar::into_text));
                let fits = parts.iter().map(|part| part.len()).sum::<usize>() <= MAX_TEXT_BYTES;
                Some(if fits { Scalar::Text(parts.concat().into()) } else { Scalar::Null })
            }
            ToBool | ToInt | ToFloat | ToText | ToTime | ToInterval => self.cast(arguments.into_iter().next()?),
            DatePart | DateTrunc | DateBin => calendar::apply(self, &arguments),
            Length | Lower | Upper | Reverse | Trim | TrimStart | TrimEnd | Left | Right | Substring | SplitPart
            | Replace | Find | StartsWith => text::apply(self, &arguments),
            Pi => Some(Scalar::Float(std::f64::consts::PI)),
            _ => {
                let [first, second] = [0, 1].map(|at| arguments.get(at).map(|it| it.number().unwrap_or(it.borrowed())));
                self.calculate(&first?, second.as_ref())
            }
        }
    }

    fn cast(self, value: Scalar<'_>) -> Option<Scalar<'_>> {
        Some(match (self, value) {
            (Self::ToText, Scalar::Json(text)) => Scalar::Text(text),
            (Self::ToText, value) => Scalar::Text(value.into_text()?),
            (Self::ToTime, value) => Scalar::Time(value.time()?),
            (Self::ToInterval, value) => Scalar::Interval(value.interval()?),
            (Self::ToBool, Scalar::Text(text)) => match text.trim().to_ascii_lowercase().as_str() {
                "true" | "t" | "yes" | "y" | "on" | "1" => Scalar::Bool(true),
                "false" | "f" | "no" | "n" | "off" | "0" => Scalar::Bool(false),
                _ => return None,
            },
            (Self::ToBool, value) => Scalar::Bool(value.truth().or_else(|| Some(value.int()? != 0))?),
            (Self::ToInt, Scalar::Text(text)) if let Some(whole) = prefixed_integer(text.trim()) => Scalar::Int(whole),
            (_, Scalar::Text(text)) => return self.cast(Scalar::from_number(text.trim())),
            (Self::ToInt, Scalar::Bool(truth)) => Scalar::Int(truth.into()),
            (Self::ToInt, whole @ Scalar::Int(_)) => whole,
            (Self::ToInt, value) => Scalar::Int(value.float().filter(|it| it.abs() < 1e38)?.round() as i128),
            (_, value) => Scalar::finite(value.float()?),
        })
    }

    fn calculate(self, first: &Scalar<'_>, second: Option<&Scalar<'_>>) -> Option<Scalar<'static>> {
        use Function::*;
        let places = || second.map_or(Some(0), Scalar::int);
        match (self, first) {
            (Mod, _) => return first.calculate(Arithmetic::Remainder, second?),
            (Div, Scalar::Int(a)) if let Some(Scalar::Int(b)) = second => {
                return Some(a.checked_div(*b).map_or(Scalar::Null, Scalar::Int));
            }
            (Div, _) => {
                let quotient = Scalar::finite(cut_to(first.float()? / second?.float()?, 0, false));
                return Some(quotient.int().map_or(quotient, |whole| Scalar::Int(whole.into())));
            }
            (Abs, Scalar::Interval(micros)) => return Some(Scalar::Interval(micros.saturating_abs())),
            (Abs, Scalar::Int(number)) => return Some(number.checked_abs().map_or(Scalar::Null, Scalar::Int)),
            (Sign, Scalar::Int(number)) => return Some(Scalar::Int(number.signum())),
            (Ceil | Floor | Round | Trunc, Scalar::Int(number)) if places()? >= 0 => return Some(Scalar::Int(*number)),
            _ => {}
        }
        let x = first.float()?;
        let y = || second?.float();
        Some(Scalar::finite(match self {
            Round | Trunc => cut_to(x, places()?.clamp(-300, 300) as i32, self == Round),
            Abs => x.abs(),
            Sign if x == 0.0 => 0.0,
            Sign => x.signum(),
            Ceil => x.ceil(),
            Floor => x.floor(),
            Power => x.powf(y()?),
            Sqrt => x.sqrt(),
            Exp => x.exp(),
            Ln => x.ln(),
            Log if second.is_some() => y()?.log(x),
            Log => x.log10(),
            Sin => x.sin(),
            Cos => x.cos(),
            Tan => x.tan(),
            Asin => x.asin(),
            Acos => x.acos(),
            Atan => x.atan(),
            Atan2 => x.atan2(y()?),
            Radians => x.to_radians(),
            Degrees => x.to_degrees(),
            _ => return None,
        }))
    }
}

/// Rounds or truncates a float by its decimal spelling. Otherwise 1.005 would round down, since the nearest float is a
/// little less.
fn cut_to(number: f64, places: i32, rounds: bool) -> f64 {
    let shifted = |number: f64, by: i32| {
        let text = format!("{number:e}");
        let (digits, exponent) = text.split_once('e')?;
        format!("{digits}e{}", exponent.parse::<i32>().ok()? + by).parse::<f64>().ok()
    };
    let cut = if rounds { f64::round } else { f64::trunc };
    let scale = 10f64.powi(places);
    let scaled = number * scale;
    let is_far_from_edge = cut(scaled * (1.0 - 1e-14)) == cut(scaled * (1.0 + 1e-14));
    match places {
        0 => cut(number),
        1..=22 if is_far_from_edge && scaled.is_finite() => cut(scaled) / scale,
        _ => shifted(number, places).and_then(|scaled| shifted(cut(scaled), -places)).unwrap_or(number),
    }
}

/// Reads `0x1F`, `0o17` and `0b11`, with or without a sign, as PostgreSQL does.
fn prefixed_integer(text: &str) -> Option<i128> {
    let (prefix, digits) = text.strip_prefix(['-', '+']).unwrap_or(text).split_at_checked(2)?;
    let radix = match prefix {
        "0x" | "0X" => 16,
        "0o" | "0O" => 8,
        "0b" | "0B" => 2,
        _ => return None,
    };
    let size = i128::from(u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?);
    Some(if text.starts_with('-') { -size } else { size })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_with_a_radix_prefix_is_an_integer() {
        let read = ["0x27ab", "-0o17", "0B11", "0x", "0x+1", "0é", "17"].map(prefixed_integer);
        assert_eq!(read, [Some(10155), Some(-15), Some(3), None, None, None, None]);
    }
}
