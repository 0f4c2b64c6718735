//! Takes a date apart as people write one, without deciding which number is the day.
//!
//! A list of `strptime` patterns would not do: the parts vary independently, and trying patterns in turn hides the
//! very ambiguity that has to be reported.

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const FILLERS: [&str; 7] = ["t", "at", "of", "st", "nd", "rd", "th"];
/// In minutes ahead of UTC. Names that several zones share, such as IST and BST, are left out.
#[rustfmt::skip]
const ZONES: [(&str, i16); 30] = [
    ("z", 0), ("ut", 0), ("utc", 0), ("gmt", 0), ("wet", 0), ("west", 60), ("cet", 60), ("cest", 120), ("mez", 60),
    ("mesz", 120), ("eet", 120), ("eest", 180), ("sast", 120), ("hkt", 480), ("sgt", 480), ("awst", 480), ("jst", 540),
    ("kst", 540), ("aest", 600), ("aedt", 660), ("nzst", 720), ("nzdt", 780), ("est", -300), ("edt", -240),
    ("cdt", -300), ("mst", -420), ("mdt", -360), ("pst", -480), ("pdt", -420), ("hst", -600),
];
/// What RFC 2822 means by CST. Elsewhere it is as likely to be China's.
const MAIL_CST: i16 = -360;

#[derive(Default)]
pub(super) struct DateParts {
    parts: [Part; 3],
    count: usize,
    clock_follows_day: bool,
    pub(super) clock: Option<Clock>,
    pub(super) zone: Option<Zone>,
}

/// A day, a month or a year.
#[derive(Clone, Copy)]
pub(super) enum Part {
    /// Of one or two digits.
    Short(i16),
    Year(i16),
    MonthName(i16),
}

#[derive(Default, Clone, Copy)]
pub(super) struct Clock {
    pub(super) hour: i16,
    pub(super) minute: i16,
    pub(super) second: i16,
    pub(super) micros: i64,
    pub(super) is_afternoon: Option<bool>,
}

#[derive(Clone, Copy)]
pub(super) enum Zone {
    Minutes(i16),
    Unknown,
}

impl Default for Part {
    fn default() -> Self {
        Self::Short(0)
    }
}

impl DateParts {
    /// `None` if anything in the text is no part of a date.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let bracketed = text.strip_prefix('[').and_then(|text| text.strip_suffix(']'));
        let mut written = Self::default();
        let mut rest = Cursor(bracketed.unwrap_or(text));
        let mut after_space = false;
        while let Some(next) = rest.0.chars().next() {
            let is_offset = matches!(next, '+' | '-') && rest.0[1..].starts_with(|c: char| c.is_ascii_digit());
            match next {
                '0'..='9' => written.number(&mut rest, after_space)?,
                'a'..='z' | 'A'..='Z' => written.word(&mut rest)?,
                _ if is_offset && written.awaits_offset(next) => written.zone = Some(Zone::Minutes(rest.offset()?)),
                // JavaScript and Java name the zone after its offset.
                '(' | '[' if matches!(written.zone, Some(Zone::Minutes(_))) && rest.0.ends_with([')', ']']) => break,
                '-' | '/' | '.' | ',' | ':' | '_' | '年' | '月' | '日' => rest.0 = &rest.0[next.len_utf8()..],
                _ if next.is_whitespace() => rest.0 = &rest.0[next.len_utf8()..],
                _ => return None,
            }
            after_space = next.is_whitespace();
        }
        Some(written)
    }

    pub(super) fn parts(&self) -> &[Part] {
        &self.parts[..self.count]
    }

    fn push(&mut self, part: Part) -> Option<()> {
        *self.parts.get_mut(self.count)? = part;
        self.count += 1;
        Some(())
    }

    /// Whether a sign here starts a UTC offset. A minus sign also separates the parts of a date, and a date from its
    /// clock.
    fn awaits_offset(&self, sign: char) -> bool {
        let is_placed = if self.clock.is_some() { self.clock_follows_day } else { self.count == 3 && sign == '+' };
        self.zone.is_none() && (is_placed || (self.count == 3 && self.clock.is_some()))
    }

    fn has_month_name(&self) -> bool {
        self.parts().iter().any(|part| matches!(part, Part::MonthName(_)))
    }

    fn number(&mut self, rest: &mut Cursor<'_>, after_space: bool) -> Option<()> {
        let digits = rest.digits();
        // The clock may come first, or before the year as `date` prints it.
        let may_be_early = self.count == 0 || (self.count == 2 && after_space && self.has_month_name());
        if self.clock.is_none() && (self.count == 3 || (may_be_early && digits.len() <= 2 && rest.0.starts_with(':'))) {
            self.clock = Some(rest.clock(digits, self.count == 3)?);
            self.clock_follows_day = self.count > 0;
            return Some(());
        }
        match digits.len() {
            1 | 2 => self.push(Part::Short(value(digits))),
            4 => self.push(Part::Year(value(digits))),
            8 | 10 | 12 | 14 | 17 if self.count == 0 && self.clock.is_none() => {
                self.push(Part::Year(value(&digits[..4])))?;
                self.push(Part::Short(value(&digits[4..6])))?;
                self.push(Part::Short(value(&digits[6..8])))?;
                if digits.len() > 8 {
                    self.clock = Some(rest.clock(&digits[8..], true)?);
                }
                Some(())
            }
            _ => None,
        }
    }

    fn word(&mut self, rest: &mut Cursor<'_>) -> Option<()> {
        let word = rest.take_while(|byte| byte.is_ascii_alphabetic());
        let is = |name: &&str| word.eq_ignore_ascii_case(name);
        let shortens = |name: &&str| word.len() >= 3 && name.get(..word.len()).is_some_and(|start| is(&start));
        if let Some(month) = MONTHS.iter().position(shortens) {
            return self.push(Part::MonthName(month as i16 + 1));
        }
        if WEEKDAYS.iter().any(shortens) || FILLERS.iter().any(is) {
            return Some(());
        }
        let minutes = match ZONES.iter().find(|(name, _)| is(name)) {
            Some((_, 0)) if rest.0.starts_with(['+', '-']) => Some(rest.offset()?),
            None if is(&"cst") && matches!(self.parts(), [Part::Short(_), Part::MonthName(_), Part::Year(_)]) => {
                Some(MAIL_CST)
            }
            known => known.map(|(_, minutes)| *minutes),
        };
        let is_a_name = self.clock.is_some() && (3..=5).contains(&word.len()) && !word.contains(char::is_lowercase);
        self.zone = Some(match (self.zone, minutes) {
            (None, Some(minutes)) => Zone::Minutes(minutes),
            (None, None) if is_a_name => Zone::Unknown,
            // Go names the zone after its offset.
            (Some(offset @ Zone::Minutes(_)), _) if is_a_name => offset,
            _ => return None,
        });
        Some(())
    }
}

/// Parses an offset alone, into minutes. The plus sign may be missing, because decoding a URL turns it into a space.
pub(crate) fn read_offset(text: &str) -> Option<i16> {
    let mut rest = Cursor(text);
    rest.offset().filter(|_| rest.0.is_empty())
}

/// The offset of a zone's usual abbreviation, in minutes.
pub(super) fn abbreviated_offset(word: &str) -> Option<i16> {
    ZONES.iter().find(|(name, _)| word.eq_ignore_ascii_case(name)).map(|(_, minutes)| *minutes)
}

struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    /// `wanted` takes only ASCII.
    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'a str {
        let (taken, rest) = self.0.split_at(self.0.bytes().take_while(|byte| wanted(*byte)).count());
        self.0 = rest;
        taken
    }

    fn digits(&mut self) -> &'a str {
        self.take_while(|byte| byte.is_ascii_digit())
    }

    /// Takes one of `marks` and the digits after it, if `count` accepts their number. Otherwise takes nothing.
    fn digits_after(&mut self, marks: &[char], count: impl Fn(usize) -> bool) -> Option<&'a str> {
        let mut ahead = Self(self.0.strip_prefix(marks)?);
        let digits = Some(ahead.digits()).filter(|digits| count(digits.len()))?;
        *self = ahead;
        Some(digits)
    }

    /// The rest of a time of day that starts with these digits. After a whole date, two digits alone are an hour.
    fn clock(&mut self, first: &str, is_after_date: bool) -> Option<Clock> {
        let (hour, minute, second, millis) = match first.len() {
            1 | 2 => {
                let mark = self.0.chars().next().filter(|mark| ":.-_h".contains(*mark)).unwrap_or(':');
                let is_pair = |count| count == 2 || (count == 1 && mark == ':');
                let minute = self.digits_after(&[mark], is_pair);
                let second = minute.and_then(|_| self.digits_after(&[mark], is_pair));
                // `08-05` may as well be an hour and an offset.
                if mark == '-' && second.is_none() {
                    return None;
                }
                (first, minute, second, None)
            }
            4 | 6 | 9 => (&first[..2], first.get(2..4), first.get(4..6), first.get(6..9)),
            _ => return None,
        };
        let fraction = millis.or_else(|| {
            second?;
            self.digits_after(&['.', ','], |count| count > 0).or_else(|| self.digits_after(&[':'], |count| count == 3))
        });
        let places = fraction.unwrap_or_default().bytes().chain(std::iter::repeat(b'0')).take(6);
        let is_afternoon = self.half_of_day();
        let is_hour_stamp = is_after_date && first.len() == 2 && matches!(self.0, "" | "Z");
        (minute.is_some() || is_afternoon.is_some() || is_hour_stamp).then(|| Clock {
            hour: value(hour),
            minute: minute.map_or(0, value),
            second: second.map_or(0, value),
            micros: places.fold(0, |micros, digit| micros * 10 + i64::from(digit - b'0')),
            is_afternoon,
        })
    }

    /// Takes `AM`, `pm`, `p.m.` or `p`, and says whether it is after noon.
    fn half_of_day(&mut self) -> Option<bool> {
        let mut ahead = Self(self.0.trim_start());
        // As Windows writes it in Spanish.
        let spaced = ["a. m.", "a.\u{a0}m.", "p. m.", "p.\u{a0}m."];
        if let Some((at, rest)) = (0..).zip(spaced).find_map(|(at, half)| Some((at, ahead.0.strip_prefix(half)?))) {
            self.0 = rest;
            return Some(at >= 2);
        }
        let word = ahead.take_while(|byte| byte.is_ascii_alphabetic() || byte == b'.').trim_end_matches('.');
        let at = ["am", "a.m", "a", "pm", "p.m", "p"].iter().position(|half| word.eq_ignore_ascii_case(half))?;
        *self = ahead;
        Some(at >= 3)
    }

    fn offset(&mut self) -> Option<i16> {
        let sign = if self.0.starts_with('-') { -1 } else { 1 };
        self.0 = self.0.strip_prefix(['+', '-']).unwrap_or(self.0);
        let digits = self.digits();
        let (hours, minutes) = match digits.len() {
            1 | 2 => (value(digits), self.digits_after(&[':'], |count| count == 2).map_or(0, value)),
            4 => (value(&digits[..2]), value(&digits[2..])),
            _ => return None,
        };
        (hours < 24 && minutes < 60).then_some(sign * (hours * 60 + minutes))
    }
}

/// `digits` has at most four digits.
fn value(digits: &str) -> i16 {
    digits.bytes().fold(0, |value, digit| value * 10 + i16::from(digit - b'0'))
}
