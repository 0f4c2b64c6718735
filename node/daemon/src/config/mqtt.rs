//! The `[mqtt]` section: where to listen, `[[mqtt.topic]]` rules, and `[[mqtt.bridge]]`s.

use hourglass_expr::Condition;
use hourglass_formats::Format;
use hourglass_hcdl::{Circuit, HcdlLimits, Selector};
use hourglass_model::{Predicates, ProviderName, Topic, TopicFilter, Value, excerpt};
use hourglass_mqtt::{Bridge, Direction, MqttConfig, Pattern, Rule, Secret, Template};
use hourglass_runtime::address::HostPort;
use hourglass_services::layer::REJECTED_TOPIC;

use super::section::Section;
use super::values::{self, each, parse};
use super::{Config, ConfigError};

/// With 128 messages in flight for each, the packet ids of one session still go round.
pub(super) const SUBSCRIPTIONS_CEILING: usize = 500;
/// A bridge's name goes into those of its circuit and its client.
const MAX_NAME_BYTES: usize = 128;

const KEYS: [&str; 3] = ["listen", "topic", "bridge"];
const RULE_KEYS: [&str; 8] = ["match", "topic", "service", "predicates", "allow", "time_field", "format", "columns"];
const BRIDGE_KEYS: [&str; 11] =
    ["broker", "name", "username", "password", "client_id", "read", "write", "predicates", "where", "hcdl", "prefix"];

pub(super) fn apply(config: &mut Config, top: &Section<'_>) -> Result<(), ConfigError> {
    let limits = config.hcdl_limits();
    let MqttConfig { listen, rules, bridges, .. } = &mut config.mqtt;
    for mqtt in top.sections("mqtt", "[mqtt]", &KEYS)? {
        *listen = mqtt.optional("listen", parse)?;
        for section in mqtt.sections("topic", "[[mqtt.topic]]", &RULE_KEYS)? {
            let rule = rule(&section, config.settings.max_predicates)?;
            if let Some(earlier) = rules.iter().find(|earlier| earlier.pattern.covers(&rule.pattern)) {
                let earlier = excerpt(earlier.pattern.as_str());
                let cause =
                    format!("the rule for `{earlier}` comes first and takes all of its topics; put this one before it");
                return Err(section.fault("match", cause));
            }
            rules.push(rule);
        }
        for section in mqtt.sections("bridge", "[[mqtt.bridge]]", &BRIDGE_KEYS)? {
            for bridge in directions(&section, &limits)? {
                check_apart(&bridge, bridges).map_err(|(key, cause)| section.fault(key, cause))?;
                check_reserved(&bridge, rules).map_err(|cause| section.fault("read", cause))?;
                bridges.push(bridge);
            }
        }
    }
    Ok(())
}

fn rule(section: &Section<'_>, max_predicates: usize) -> Result<Rule, ConfigError> {
    let pattern: Pattern = section.required("match", str::parse)?;
    let predicates = section.predicates("predicates")?;
    if predicates.len() > max_predicates {
        let cause = format!("there are more than the limit of {max_predicates}; raise max-predicates, or give fewer");
        return Err(section.fault("predicates", cause));
    }
    let (mut plain_predicates, mut text_predicates) = (Predicates::new(), Vec::new());
    for (key, value) in predicates {
        match value {
            Value::Text(text) => {
                let template = Template::parse(&text, &pattern).map_err(|cause| section.fault("predicates", cause))?;
                text_predicates.push((key, template));
            }
            plain => _ = plain_predicates.insert(key, plain),
        }
    }
    let columns = section.list("columns", |names| each(names, filled))?.unwrap_or_default();
    let format = section.optional("format", parse)?.or((!columns.is_empty()).then_some(Format::Csv));
    if !columns.is_empty() && format != Some(Format::Csv) {
        return Err(section.fault("columns", "they are for a table; remove them, or the `format`"));
    }
    let rule = Rule {
        topic: section.optional("topic", |text| Template::of_topic(text.trim(), &pattern))?,
        service: section.optional("service", |text| Template::of_service(text.trim(), &pattern))?,
        allow: section.list("allow", |names| each(names, parse::<ProviderName>))?.map(FromIterator::from_iter),
        time_field: section.optional("time_field", filled)?,
        format,
        columns,
        pattern,
        plain_predicates,
        text_predicates,
    };
    if rule.time_field.is_some() && rule.format == Some(Format::Lines) {
        return Err(section.fault("time_field", "lines of text have no fields; remove it, or choose another `format`"));
    }
    if rule.topic.is_none() && rule.pattern.as_str().starts_with('$') {
        return Err(
            section.fault("topic", "a topic that begins with `$` is kept for Hourglass itself; give it another")
        );
    }
    Ok(rule)
}

/// Without a rule that renames them, all the messages of such a filter would go to `$rejected`.
fn check_reserved(bridge: &Bridge, rules: &[Rule]) -> Result<(), String> {
    let Direction::Read(filters) = &bridge.direction else { return Ok(()) };
    let is_reserved =
        |filter: &str| filter.starts_with('$') && !["$share/", "$queue/"].iter().any(|it| filter.starts_with(it));
    let is_renamed = || rules.iter().any(|rule| rule.pattern.as_str().starts_with('$'));
    match filters.iter().map(Pattern::as_str).find(|filter| is_reserved(filter) && !is_renamed()) {
        Some(filter) => Err(format!(
            "`{}` begins with `$`, which no topic here may; add an [[mqtt.topic]] rule that gives it another `topic`",
            excerpt(filter)
        )),
        None => Ok(()),
    }
}

/// One section may both read and write.
fn directions(section: &Section<'_>, limits: &HcdlLimits) -> Result<Vec<Bridge>, ConfigError> {
    let broker = section.required("broker", broker)?;
    let read = section.list("read", filters)?.map(Direction::Read);
    let directions = Vec::from_iter(read.into_iter().chain(written(section, limits)?));
    if directions.is_empty() {
        let cause = r#"this bridge does nothing; add `read = "FILTER"`, `write = "TOPIC"` or `hcdl`"#;
        return Err(section.fault("read", cause));
    }
    if directions.len() > 1 && section.has("client_id") {
        let cause = "reading and writing are two clients of the broker; give each an [[mqtt.bridge]] of its own";
        return Err(section.fault("client_id", cause));
    }
    if section.has("password") && !section.has("username") {
        return Err(section.fault("password", "a broker takes one only with a `username`; add that"));
    }
    let name = section.optional("name", name)?.unwrap_or_else(|| excerpt(&broker.to_string()));
    let [client_id, username, password] =
        ["client_id", "username", "password"].map(|key| section.optional(key, filled));
    let (client_id, username, password) = (client_id?, username?, password?.map(Secret));
    let bridge = |direction| Bridge {
        name: name.clone(),
        broker: broker.clone(),
        client_id: client_id.clone(),
        username: username.clone(),
        password: password.clone(),
        direction,
    };
    Ok(directions.into_iter().map(bridge).collect())
}

fn written(section: &Section<'_>, limits: &HcdlLimits) -> Result<Option<Direction>, ConfigError> {
    let needs = |keys: &[&str], cause: &str| match keys.iter().find(|key| section.has(key)) {
        Some(key) => Err(section.fault(key, cause)),
        None => Ok(()),
    };
    let circuit = match section.optional("write", parse::<TopicFilter>)? {
        Some(topic) => {
            needs(&["hcdl"], "`write` already says what is written; keep one of the two")?;
            let predicates = section.predicates("predicates")?.into_iter();
            let conditions =
                predicates.map(|(key, value)| Condition::Equals { key, value: value.to_string() }).collect();
            let filter = section.optional("where", parse)?;
            Circuit::of_producers(Selector { topic: Some(topic), conditions, endpoint: None }, None, filter)
        }
        None => {
            let cause = "it narrows `write`, which is not set; for what is read, use an [[mqtt.topic]] rule";
            needs(&["predicates", "where"], cause)?;
            match section.optional("hcdl", |text| hcdl(text, limits))? {
                Some(circuit) => circuit,
                None => {
                    return needs(&["prefix"], "it goes before what is written; add `write` or `hcdl`").map(|()| None);
                }
            }
        }
    };
    if circuit.to_string().contains(REJECTED_TOPIC) {
        let cause =
            format!("`{REJECTED_TOPIC}` never leaves this node; read it here, with a token of the scope `admin`");
        return Err(section.fault(if section.has("write") { "write" } else { "hcdl" }, cause));
    }
    let prefix = section.optional("prefix", prefix)?.unwrap_or_default();
    Ok(Some(Direction::Write { circuit: Box::new(circuit), prefix }))
}

fn check_apart(bridge: &Bridge, earlier: &[Bridge]) -> Result<(), (&'static str, &'static str)> {
    let reads = |bridge: &Bridge| matches!(bridge.direction, Direction::Read(_));
    for other in earlier {
        if other.name == bridge.name && reads(other) == reads(bridge) {
            return Err(("name", "an earlier bridge goes the same way under the same name; give each its own `name`"));
        }
        if other.broker == bridge.broker && other.client_id.is_some() && other.client_id == bridge.client_id {
            return Err(("client_id", "an earlier bridge has it too, and the broker would drop each for the other"));
        }
    }
    Ok(())
}

/// No fault quotes an address that may hold a password.
fn broker(text: &str) -> Result<HostPort, String> {
    if text.contains('@') {
        return Err("write only HOST:PORT here, and the rest as `username` and `password`".into());
    }
    let text = text.trim();
    match text.split_once("://") {
        Some(("mqtt" | "tcp", address)) => values::dialable(address.trim_end_matches('/')),
        Some(_) => {
            Err("TLS and WebSocket are not supported; write HOST:PORT, of the broker or of a tunnel to it".into())
        }
        None => values::dialable(text),
    }
}

/// A filter may hold a comma, so these are never split.
fn filters(texts: &[String]) -> Result<Vec<Pattern>, String> {
    if texts.is_empty() {
        return Err(r##"it is empty; name a topic filter, such as "sensors/#""##.into());
    }
    texts.iter().map(|text| text.parse()).collect()
}

fn hcdl(text: &str, limits: &HcdlLimits) -> Result<Circuit, String> {
    if !text.trim_start().starts_with('<') {
        return Err("it takes the circuit itself and not a file's name; put the HCDL between ''' and '''".into());
    }
    Circuit::parse(text, limits).map_err(|faults| {
        let first = faults.0.first().map(|fault| format!("in its line {}, {}", fault.position.line, fault.message));
        first.unwrap_or_default()
    })
}

fn prefix(text: &str) -> Result<String, String> {
    text.trim().parse::<Topic>().map(|_| text.trim().to_owned()).map_err(|error| error.to_string())
}

fn name(text: &str) -> Result<String, String> {
    let is_fit = (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.contains(char::is_control);
    is_fit.then(|| text.to_owned()).ok_or_else(|| format!("it must be 1 to {MAX_NAME_BYTES} bytes of printable text"))
}

/// It may be a password, so no fault quotes it.
fn filled(text: &str) -> Result<String, String> {
    let is_fit = (1..=usize::from(u16::MAX)).contains(&text.len());
    is_fit.then(|| text.to_owned()).ok_or_else(|| "it is empty, or is over 64 KiB long".into())
}
