//! Resolves one SenML record against the base fields before it (RFC 8428, section 4).

use std::borrow::Cow;
use std::cell::RefCell;

use hourglass_model::json::pick_fields;
use hourglass_model::{Timestamp, excerpt, json_string};

const BASE_LABELS: usize = 7;
const LABELS: usize = 18;
/// The RFC's own version, which is also the default.
const VERSION: u8 = 10;
/// The same with secondary units, such as `kWh` (RFC 9100).
const WITH_SECONDARY_UNITS: u8 = 26;
/// A time below this many seconds is counted from now.
const FIRST_ABSOLUTE_TIME: f64 = (1 << 28) as f64;
/// The year 5138 in seconds. Such a time was surely written in milliseconds.
const MAX_SECONDS: f64 = 1e11;
/// Some 1,900 years. Counted from now, a time much earlier would be before the year 0.
const MIN_SECONDS: f64 = -6e10;

#[derive(Default)]
pub(super) struct Bases {
    name: String,
    time: f64,
    /// The base unit, as JSON text.
    unit: Option<String>,
    /// The base content format of `vd` (RFC 9193), as JSON text.
    content_format: Option<String>,
    value: Option<f64>,
    sum: Option<f64>,
    /// Fixed by the first record.
    version: Option<u8>,
}

/// What is wrong with a pack.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SenmlError {
    #[error("a pack is an array of records; put `[` and `]` around them")]
    NoPack,
    #[error("a record is a JSON object, such as {{\"n\":\"temp\",\"v\":21.5}}")]
    NoRecord,
    #[error("`{label}` is `{found}`; it must be {wanted}")]
    Type { label: &'static str, found: String, wanted: &'static str },
    #[error("the label `{0}` ends in `_`, so it must be understood, and it is not; remove it")]
    MustUnderstand(String),
    #[error("the record has no name; give it `n`, or give the pack `bn`")]
    Nameless,
    #[error(
        "the name `{0}` must start with a letter, a digit or `/`, and go on with only those and `-`, `:`, `.`, `/`, `_`"
    )]
    Name(String),
    #[error("the record must have one of `v`, `vs`, `vb`, `vd` and `vlo`, or none of them and a sum; it has {0}")]
    Values(usize),
    #[error(
        "`bver` is {0}, and only versions up to {VERSION}, and {WITH_SECONDARY_UNITS}, are known; send one of those"
    )]
    Version(u8),
    #[error("`bver` changes from {0} to {1}; a pack has one version")]
    VersionChange(u8, u8),
    #[error("the time `bt` + `t` is out of range; give it in seconds")]
    Time,
    #[error("`{0}` and its base add up to more than a number can hold")]
    Overflow(&'static str),
    #[error("the time is counted from now, which is not known here; give the pack a `bt` in Unix seconds")]
    NoClock,
}

/// The JSON of a record's fields.
struct Fields<'a> {
    known: [Option<&'a str>; LABELS],
    /// A label that is not SenML's. If some end in `_`, it is one of those.
    unknown: Option<String>,
}

/// A number, and how it was written.
type Number<'a> = (f64, &'a str);

impl Bases {
    /// Appends the resolved record and gives its time, unless it has only base fields.
    pub(super) fn resolve(
        &mut self,
        record: &str,
        now: Option<Timestamp>,
        json: &mut Vec<u8>,
    ) -> Result<Option<Timestamp>, SenmlError> {
        let fields = Fields::of(record).ok_or(SenmlError::NoRecord)?;
        if let Some(label) = fields.unknown.as_ref().filter(|label| label.ends_with('_')) {
            return Err(SenmlError::MustUnderstand(excerpt(label)));
        }
        let version = self.update(&fields)?;
        if fields.has_base() && fields.known[BASE_LABELS..].iter().all(Option::is_none) {
            return Ok(None);
        }
        let name = self.name(&fields)?;
        let micros = self.micros(&fields, now)?;
        let is_base64 = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let is_data = |json: &str| json_string(json).is_some_and(|text| text.len() % 4 != 1 && is_base64(&text));
        let values = [
            ("v", fields.number("v")?.map(|own| add("v", self.value, own)).transpose()?),
            ("vs", fields.string("vs")?.map(Cow::from)),
            ("vb", fields.get("vb", "true or false", |json| matches!(json, "true" | "false"))?.map(Cow::from)),
            ("vd", fields.get("vd", "URL-safe base64 without padding", is_data)?.map(Cow::from)),
            // LwM2M's link to an object.
            ("vlo", fields.string("vlo")?.map(Cow::from)),
        ];
        let sum =
            fields.number("s")?.or(self.sum.map(|_| (0.0, "0"))).map(|own| add("s", self.sum, own)).transpose()?;
        match values.iter().filter(|(_, value)| value.is_some()).count() {
            1 => {}
            0 if sum.is_some() => {}
            count => return Err(SenmlError::Values(count)),
        }
        let unit = fields.string("u")?.or(self.unit.as_deref());
        let before = [("u", unit.map(Cow::from)), ("t", Some(seconds(micros).into()))];
        let content_format =
            fields.string("ct")?.or(self.content_format.as_deref().filter(|_| fields.json("vd").is_some()));
        let after = [
            ("ct", content_format.map(Cow::from)),
            ("s", sum),
            ("ut", fields.number("ut")?.map(|(_, json)| json.into())),
            ("bver", (version != VERSION).then(|| version.to_string().into())),
        ];
        // A valid name needs no escapes.
        for piece in [r#"{"n":""#, &name, "\""] {
            json.extend_from_slice(piece.as_bytes());
        }
        for (label, value) in [&before[..], &values, &after].into_iter().flatten() {
            if let Some(value) = value {
                for piece in [",\"", label, "\":", value] {
                    json.extend_from_slice(piece.as_bytes());
                }
            }
        }
        json.push(b'}');
        Ok(Some(Timestamp::from_micros(micros)))
    }

    /// Applies the record's base fields, and returns the pack's version.
    fn update(&mut self, fields: &Fields<'_>) -> Result<u8, SenmlError> {
        if let Some(name) = fields.string("bn")?.and_then(json_string) {
            self.name = name.into_owned();
        }
        if let Some(unit) = fields.string("bu")? {
            self.unit = Some(unit.into());
        }
        if let Some(format) = fields.string("bct")? {
            self.content_format = Some(format.into());
        }
        let base = |label| Ok::<_, SenmlError>(fields.number(label)?.map(|(number, _)| number));
        self.time = base("bt")?.unwrap_or(self.time);
        self.value = base("bv")?.or(self.value);
        self.sum = base("bs")?.or(self.sum);
        let version = |json: &str| json.parse().ok().filter(|version| *version > 0);
        let given = fields.get("bver", "a version such as 10", |json| version(json).is_some())?.and_then(version);
        match (*self.version.get_or_insert(given.unwrap_or(VERSION)), given) {
            (version, _) if version > VERSION && version != WITH_SECONDARY_UNITS => Err(SenmlError::Version(version)),
            (version, Some(other)) if other != version => Err(SenmlError::VersionChange(version, other)),
            (version, _) => Ok(version),
        }
    }

    fn name(&self, fields: &Fields<'_>) -> Result<String, SenmlError> {
        let name = [&self.name, &*fields.string("n")?.and_then(json_string).unwrap_or_default()].concat();
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-:./_".contains(&byte);
        match name.bytes().next() {
            None => Err(SenmlError::Nameless),
            // LwM2M names a resource by its path, such as `/3303/0/5700`.
            Some(first) if (first.is_ascii_alphanumeric() || first == b'/') && name.bytes().all(is_allowed) => Ok(name),
            Some(_) => Err(SenmlError::Name(excerpt(&name))),
        }
    }

    fn micros(&self, fields: &Fields<'_>, now: Option<Timestamp>) -> Result<i64, SenmlError> {
        let seconds = self.time + fields.number("t")?.map_or(0.0, |(seconds, _)| seconds);
        if !(MIN_SECONDS..MAX_SECONDS).contains(&seconds) {
            return Err(SenmlError::Time);
        }
        let origin = if seconds < FIRST_ABSOLUTE_TIME { now.ok_or(SenmlError::NoClock)?.as_micros() } else { 0 };
        Ok(origin.saturating_add((seconds * 1e6).round() as i64))
    }
}

/// The base labels come first.
#[inline(always)]
fn slot_of(label: &[u8]) -> Option<usize> {
    Some(match label {
        b"bn" => 0,
        b"bt" => 1,
        b"bu" => 2,
        b"bv" => 3,
        b"bs" => 4,
        b"bver" => 5,
        b"bct" => 6,
        b"n" => 7,
        b"u" => 8,
        b"t" => 9,
        b"v" => 10,
        b"vs" => 11,
        b"vb" => 12,
        b"vd" => 13,
        b"vlo" => 14,
        b"s" => 15,
        b"ut" => 16,
        b"ct" => 17,
        _ => return None,
    })
}

impl<'a> Fields<'a> {
    /// `None` if the record is not an object.
    fn of(record: &'a str) -> Option<Self> {
        let unknown = RefCell::new(None::<String>);
        let slot_or_note = |label: &[u8]| {
            let slot = slot_of(label);
            if slot.is_none() && (label.ends_with(b"_") || unknown.borrow().is_none()) {
                unknown.replace(Some(String::from_utf8_lossy(label).into_owned()));
            }
            slot
        };
        let mut known = [None; LABELS];
        pick_fields(record, slot_or_note, &mut known);
        record.starts_with('{').then(|| Self { known, unknown: unknown.into_inner() })
    }

    fn has_base(&self) -> bool {
        self.known[..BASE_LABELS].iter().any(Option::is_some)
    }

    #[inline(always)]
    fn json(&self, label: &str) -> Option<&'a str> {
        self.known[slot_of(label.as_bytes()).expect("the label is SenML's")]
    }

    /// The field's JSON, if it is there. Inlining turns the label into its slot at compile time.
    #[inline(always)]
    fn get(
        &self,
        label: &'static str,
        wanted: &'static str,
        is_valid: impl Fn(&str) -> bool,
    ) -> Result<Option<&'a str>, SenmlError> {
        match self.json(label) {
            Some(json) if !is_valid(json) => Err(SenmlError::Type { label, found: excerpt(json), wanted }),
            json => Ok(json),
        }
    }

    #[inline(always)]
    fn string(&self, label: &'static str) -> Result<Option<&'a str>, SenmlError> {
        self.get(label, "a string", |json| json_string(json).is_some())
    }

    #[inline(always)]
    fn number(&self, label: &'static str) -> Result<Option<Number<'a>>, SenmlError> {
        let parse = |json: &'a str| match json.parse::<f64>() {
            Ok(number) if number.is_finite() => Ok((number, json)),
            _ => Err(SenmlError::Type { label, found: excerpt(json), wanted: "a number" }),
        };
        self.json(label).map(parse).transpose()
    }
}

/// A number with no base keeps its spelling.
fn add<'a>(label: &'static str, base: Option<f64>, (own, json): Number<'a>) -> Result<Cow<'a, str>, SenmlError> {
    let Some(base) = base else { return Ok(json.into()) };
    let total = serde_json::Number::from_f64(base + own).ok_or(SenmlError::Overflow(label))?.to_string();
    Ok(total.strip_suffix(".0").unwrap_or(&total).to_owned().into())
}

fn seconds(micros: i64) -> String {
    if micros % 1_000_000 == 0 {
        return (micros / 1_000_000).to_string();
    }
    let sign = if micros < 0 { "-" } else { "" };
    let micros = micros.unsigned_abs();
    let text = format!("{sign}{}.{:06}", micros / 1_000_000, micros % 1_000_000);
    text.trim_end_matches('0').trim_end_matches('.').into()
}

/// Whether some JSON values are almost certainly SenML records. The keys `n`, `t` and `v` alone are too common to tell.
pub(crate) fn is_unmistakable(records: &[String]) -> bool {
    let all: Option<Vec<_>> = records.iter().map(|record| Fields::of(record)).collect();
    let is_telling = |fields: &Fields<'_>| {
        let name = |label| fields.string(label).ok().flatten();
        name("bn").is_some()
            || name("n").is_some_and(|name| name.starts_with("\"urn:") || is_lwm2m_path(name) || fields.has_base())
    };
    all.is_some_and(|all| all.iter().all(|fields| fields.unknown.is_none()) && all.iter().any(is_telling))
}

/// `json` is a name in its quotes.
fn is_lwm2m_path(json: &str) -> bool {
    json.starts_with("\"/") && json.trim_matches('"').bytes().all(|byte| byte.is_ascii_digit() || byte == b'/')
}
