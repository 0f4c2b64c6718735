//! `[[mqtt.topic]]` rules: what an MQTT topic's producer is announced as, and how its payloads are read.

use std::collections::BTreeSet;
use std::str::FromStr;

use hourglass_formats::{Format, Spelling};
use hourglass_model::{NameError, Predicates, ProviderName, ServiceName, Topic, Value, excerpt};
use hourglass_services::layer::{Description, Offer};

use super::spelling::{self, FULL_TOPIC, spell};

#[derive(Clone, Debug)]
pub struct Rule {
    pub pattern: Pattern,
    pub topic: Option<Template>,
    pub service: Option<Template>,
    /// The predicates that are numbers or booleans.
    pub plain_predicates: Predicates,
    pub text_predicates: Vec<(String, Template)>,
    pub allow: Option<BTreeSet<ProviderName>>,
    pub time_field: Option<String>,
    pub spelling: Spelling,
    pub format: Option<Format>,
    /// Empty unless the messages are rows with no header.
    pub columns: Vec<String>,
}

/// How the rules say that one MQTT topic is to be announced and decoded.
#[derive(Debug)]
pub(super) struct TopicPlan {
    pub(super) has_rule: bool,
    pub(super) offer: Offer,
    pub(super) service: Option<ServiceName>,
    pub(super) time_field: Option<String>,
    pub(super) spelling: Spelling,
    pub(super) format: Option<Format>,
    pub(super) columns: Vec<String>,
}

/// An MQTT topic filter. It may match topics that are not valid in Hourglass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(String);

/// Text in which `{1}` stands for what the first wildcard matched, and `{{` for `{`.
#[derive(Clone, Debug)]
pub struct Template(Vec<Piece>);

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    Wildcard(usize),
}

impl TopicPlan {
    /// The first rule that matches counts.
    pub(super) fn of(rules: &[Rule], topic: &str) -> Result<TopicPlan, String> {
        if topic.contains('\0') {
            return Err("the topic holds U+0000, which MQTT forbids".into());
        }
        if topic.contains(['+', '#']) {
            return Err("the topic holds `+` or `#`, which only a subscription may".into());
        }
        let Some((rule, levels)) = rules.iter().find_map(|rule| Some((rule, rule.pattern.wildcards_in(topic)?))) else {
            let offer = offer(topic, Predicates::new(), None)?;
            return Ok(TopicPlan {
                has_rule: false,
                offer,
                service: None,
                time_field: None,
                spelling: Spelling::default(),
                format: None,
                columns: Vec::new(),
            });
        };
        let mut predicates = rule.plain_predicates.clone();
        predicates
            .extend(rule.text_predicates.iter().map(|(key, text)| (key.clone(), Value::Text(text.fill(&levels)))));
        let own_topic = rule.topic.as_ref().map_or_else(|| topic.to_owned(), |topic| topic.fill(&levels));
        Ok(TopicPlan {
            has_rule: true,
            offer: offer(&own_topic, predicates, rule.allow.clone())?,
            service: rule.service.as_ref().map(|service| service_name(&service.fill(&levels))).transpose()?,
            time_field: rule.time_field.clone(),
            spelling: rule.spelling,
            format: rule.format,
            columns: rule.columns.clone(),
        })
    }

    /// The producer's name, and a second to use if the first is taken. `ingress` is where the topic's messages come in.
    pub(super) fn names(&self, ingress: &str, topic: &str) -> impl Iterator<Item = ServiceName> + use<> {
        let first = self.service.clone().or_else(|| service_name(topic).ok());
        first.into_iter().chain(service_name(&format!("{ingress}/{topic}")).ok())
    }
}

fn offer(topic: &str, mut predicates: Predicates, allow: Option<BTreeSet<ProviderName>>) -> Result<Offer, String> {
    if !spelling::is_reversible(topic) {
        predicates.insert(FULL_TOPIC.to_owned(), Value::Text(topic.to_owned()));
    }
    let description = Description { topics: vec![topic_name(topic)?], predicates };
    Ok(Offer { description, allow, ..Offer::default() })
}

fn topic_name(text: &str) -> Result<Topic, String> {
    unreserved(text, "topics")
}

fn service_name(text: &str) -> Result<ServiceName, String> {
    unreserved(text, "services")
}

fn unreserved<T: FromStr<Err = NameError>>(text: &str, what: &str) -> Result<T, String> {
    if text.starts_with('$') {
        return Err(format!("`{}` begins with `$`, which is kept for Hourglass's own {what}", excerpt(text)));
    }
    spell(text).parse().map_err(|error: NameError| error.to_string())
}

impl Pattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// What each wildcard matched, if the topic matches.
    pub(super) fn wildcards_in<'a>(&self, topic: &'a str) -> Option<Vec<&'a str>> {
        if topic.starts_with('$') && self.0.starts_with(['+', '#']) {
            return None;
        }
        let mut matched = Vec::new();
        let mut rest = Some(topic);
        for wanted in self.as_str().split('/') {
            if wanted == "#" {
                matched.push(rest.take().unwrap_or_default());
                break;
            }
            let (level, after) = rest?.split_once('/').map_or((rest?, None), |(level, after)| (level, Some(after)));
            match wanted {
                "+" => matched.push(level),
                _ if wanted != level => return None,
                _ => {}
            }
            rest = after;
        }
        rest.is_none().then_some(matched)
    }

    /// Whether this matches every topic that `other` does.
    pub fn covers(&self, other: &Pattern) -> bool {
        // A wildcard, read as a level, is matched only by another; but `+` must not pass for `#`.
        let is_as_open = self.as_str().ends_with('#') && self.depth() <= other.depth();
        self.wildcards_in(other.as_str()).is_some() && (is_as_open || !other.as_str().ends_with('#'))
    }

    fn depth(&self) -> usize {
        self.as_str().split('/').count()
    }

    fn wildcards(&self) -> usize {
        self.as_str().matches(['+', '#']).count()
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Pattern, String> {
        let error = match () {
            () if text.is_empty() || text.len() > u16::MAX.into() => "it is empty, or is over 65,535 bytes long",
            () if text.contains('\0') => "it holds U+0000",
            () if text.split('/').any(|level| level.len() > 1 && level.contains(['+', '#'])) => {
                "a wildcard stands for a whole level, as in `ward/+/pulse` or `ward/#`"
            }
            () if text.contains("#/") => "`#` may only be the last level; use `+` for one level",
            () => return Ok(Pattern(text.to_owned())),
        };
        Err(format!("`{}` is not a valid topic: {error}", excerpt(text)))
    }
}

impl Template {
    pub fn parse(text: &str, pattern: &Pattern) -> Result<Template, String> {
        let mut pieces = Vec::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('{') {
            pieces.push(Piece::Text(before.into()));
            if let Some(after) = after.strip_prefix('{') {
                pieces.push(Piece::Text("{".into()));
                rest = after;
                continue;
            }
            let number = after.split_once('}').and_then(|(number, after)| Some((number.parse::<usize>().ok()?, after)));
            let Some((number, after)) = number.filter(|(number, _)| (1..=pattern.wildcards()).contains(number)) else {
                return Err(format!(
                    "`{}` names a wildcard that `{}` does not have; `{{1}}` is its first `+` or `#`, and \
                     `{{{{` is a brace",
                    excerpt(text),
                    excerpt(pattern.as_str())
                ));
            };
            pieces.push(Piece::Wildcard(number - 1));
            rest = after;
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(Template(pieces))
    }

    pub fn of_topic(text: &str, pattern: &Pattern) -> Result<Template, String> {
        let template = Template::parse(text, pattern)?;
        topic_name(&template.fill(&[])).map(|_| template)
    }

    pub fn of_service(text: &str, pattern: &Pattern) -> Result<Template, String> {
        let template = Template::parse(text, pattern)?;
        service_name(&template.fill(&[])).map(|_| template)
    }

    /// What a device sent is put in as it is, and never read as a template. A wildcard that is not given stays itself.
    fn fill(&self, matched: &[&str]) -> String {
        let mut filled = String::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(text) => filled += text,
                Piece::Wildcard(at) => match matched.get(*at) {
                    Some(level) => filled += level,
                    None => filled += &format!("{{{}}}", at + 1),
                },
            }
        }
        filled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> Pattern {
        text.parse().unwrap()
    }

    #[test]
    fn wildcards_match_as_a_subscriptions_do_and_give_their_levels() {
        assert_eq!(pattern("a/+/#").wildcards_in("a/b/c/d"), Some(vec!["b", "c/d"]));
        assert_eq!(pattern("a/#").wildcards_in("a"), Some(vec![""]));
        let names = ["a", "a/", "/a", "a/b", "a/b/c", "b/b", "$a/b"];
        for filter in names.into_iter().chain(["#", "+", "+/+", "a/+", "a/#", "+/b/#", "$a/#"]) {
            for topic in names {
                let expected = filter.parse::<hourglass_model::TopicFilter>().unwrap().matches(&topic.parse().unwrap());
                assert_eq!(pattern(filter).wildcards_in(topic).is_some(), expected, "{filter} and {topic}");
            }
        }
    }

    #[test]
    fn a_pattern_covers_only_what_it_matches_all_of() {
        for (wide, narrow) in [("#", "a/#"), ("a/+", "a/b"), ("+/#", "a/+/c"), ("a/#", "a/#")] {
            assert!(pattern(wide).covers(&pattern(narrow)), "{wide} and {narrow}");
        }
        for (one, other) in [("a/+", "a/#"), ("a/b", "a/+"), ("a/+/#", "a/#"), ("#", "$SYS/a")] {
            assert!(!pattern(one).covers(&pattern(other)), "{one} and {other}");
        }
    }

    #[test]
    fn a_devices_text_is_never_read_as_a_template() {
        let template = Template::parse("{{{2}-{1}}", &pattern("+/+")).unwrap();
        assert_eq!(template.fill(&["{2}", "007"]), "{007-{2}}");
    }
}
