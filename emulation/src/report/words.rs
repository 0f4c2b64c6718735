//! Numbers with their units, and users' text made safe to show.

/// Shown in place of a missing figure.
pub(super) const ABSENT: &str = "–";
/// The most characters that are shown of a name, and of a sentence.
pub(super) const NAME: usize = 100;
pub(super) const SENTENCE: usize = 400;

/// Users' text on one line, clipped, and with nothing that a terminal would obey or that XML forbids.
pub(super) fn plain(text: &str, most: usize) -> String {
    let mut characters = text.trim().chars();
    let mut shown = String::new();
    for character in characters.by_ref().take(most) {
        match character {
            _ if character.is_whitespace() => shown.push(' '),
            // The first two ranges reorder the text around them.
            '\u{202a}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}'
            | '\u{fffe}'
            | '\u{ffff}'
            | '\0'..='\x1f'
            | '\x7f'..='\u{9f}' => {
                shown.extend(character.escape_default());
            }
            _ => shown.push(character),
        }
    }
    shown.extend(characters.next().map(|_| '…'));
    shown
}

/// Like [`plain`], for an element or a double-quoted attribute of HTML or SVG.
pub(super) fn escaped(text: &str, most: usize) -> String {
    plain(text, most).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// `12,345`.
pub(super) fn number(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", number(count / 1000), count % 1000),
    }
}

/// `1 edge`, `2 edges`.
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", number(count as u64), if count == 1 { "" } else { "s" })
}

/// About three significant figures, without trailing zeros.
pub(super) fn decimal(value: f64) -> String {
    let decimals = match value.abs() {
        ..10.0 => 2,
        ..100.0 => 1,
        size if size.is_finite() => return format!("{value:.0}"),
        _ => return ABSENT.into(),
    };
    format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').into()
}

/// `1.5 MB`, in powers of 1000.
pub(super) fn bytes(count: f64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    let (size, unit) = units.into_iter().find(|(size, _)| count >= size * 0.9995).unwrap_or((1.0, "B"));
    format!("{} {unit}", decimal(count / size))
}

/// Times up to this are given in seconds, as the paper's figures give them.
pub(super) const MAX_SECONDS: f64 = 600.0;

/// `850 ms`, `242 s`, `1 h 5 min`.
pub(super) fn time(seconds: f64) -> String {
    match seconds {
        _ if !seconds.is_finite() => ABSENT.into(),
        ..=0.0 => "0 s".into(),
        ..0.9995 => format!("{} ms", decimal(seconds * 1000.0)),
        ..=MAX_SECONDS => format!("{} s", decimal(seconds)),
        _ => {
            let whole = seconds.round() as u64;
            let parts = [(whole / 3600, "h"), (whole / 60 % 60, "min"), (whole % 60, "s")];
            let parts = parts.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count} {unit}"));
            parts.collect::<Vec<_>>().join(" ")
        }
    }
}

pub(super) fn millis(millis: f64) -> String {
    time(millis / 1000.0)
}

pub(super) fn or_absent<T>(value: Option<T>, write: impl Fn(T) -> String) -> String {
    value.map_or(ABSENT.into(), write)
}
