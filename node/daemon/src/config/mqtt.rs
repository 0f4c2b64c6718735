//! The `[mqtt]` table: where to listen, `[[mqtt.topic]]` rules, and `[[mqtt.bridge]]`s.

use std::num::NonZeroU8;

use hourglass_expr::Expr;
use hourglass_formats::{Charset, Dates, DecimalMark, Format, Precision, Separator, Spelling, UtcOffset};
use hourglass_hcdl::{Circuit, HcdlLimits};
use hourglass_model::{Predicates, ProviderName, Topic, TopicFilter, Value, excerpt};
use hourglass_mqtt::{Bridge, Direction, MqttConfig, Pattern, Rule, Secret, Template};
use hourglass_runtime::address::HostPort;
use hourglass_services::layer::REJECTED_TOPIC;
use hourglass_sinks::definition;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::Config;
use super::fields::{Text, exact, list, predicates, read_with, texts, trimmed};
use super::table::{Heading, KeyError, Table, Tables, TablesOrValue};
use super::values::{self, each};

/// With 128 messages in flight for each of this many subscriptions, a session still has packet ids to spare.
pub(super) const SUBSCRIPTIONS_CEILING: usize = 500;
/// A bridge's name is limited because it is part of its circuit's name and of its client id.
const MAX_NAME_BYTES: usize = 128;

/// The value of `mqtt`: an address to listen on, as after the flag, or in a file the `[mqtt]` table.
#[derive(Clone)]
pub(super) enum MqttKey {
    Address(Text),
    Table(Box<Table<MqttTable>>),
}

impl MqttKey {
    pub fn address(&self) -> Option<&str> {
        match self {
            MqttKey::Address(address) => Some(address),
            MqttKey::Table(_) => None,
        }
    }
}

impl From<String> for MqttKey {
    fn from(address: String) -> MqttKey {
        MqttKey::Address(address.into())
    }
}

impl<'de> Deserialize<'de> for MqttKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<MqttKey, D::Error> {
        match TablesOrValue::deserialize(deserializer)? {
            TablesOrValue::One(table) => Ok(MqttKey::Table(Box::new(table))),
            TablesOrValue::Many(_) => {
                Err(D::Error::custom("it cannot be a TOML array; write `[mqtt]`, with one bracket"))
            }
            TablesOrValue::Value(value) => Text::try_from(value).map(MqttKey::Address).map_err(D::Error::custom),
        }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct MqttTable {
    #[serde(deserialize_with = "trimmed")]
    listen: Option<HostPort>,
    topic: Tables<RuleTable>,
    bridge: Tables<BridgeTable>,
}

impl Heading for MqttTable {
    const HEADING: &str = "[mqtt]";
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct RuleTable {
    #[serde(deserialize_with = "exact")]
    r#match: Option<Pattern>,
    topic: Option<Text>,
    service: Option<Text>,
    #[serde(deserialize_with = "predicates")]
    predicates: Predicates,
    #[serde(deserialize_with = "list")]
    allow: Option<Vec<ProviderName>>,
    #[serde(deserialize_with = "mqtt_string")]
    time_field: Option<String>,
    #[serde(deserialize_with = "trimmed")]
    format: Option<Format>,
    #[serde(deserialize_with = "texts")]
    columns: Option<Vec<Text>>,
    #[serde(deserialize_with = "exact")]
    dates: Option<Dates>,
    #[serde(deserialize_with = "exact")]
    utc_offset: Option<UtcOffset>,
    #[serde(deserialize_with = "exact")]
    decimal: Option<DecimalMark>,
    #[serde(deserialize_with = "exact")]
    separator: Option<Separator>,
    header_rows: Option<NonZeroU8>,
    #[serde(deserialize_with = "exact")]
    precision: Option<Precision>,
    #[serde(deserialize_with = "exact")]
    charset: Option<Charset>,
}

impl Heading for RuleTable {
    const HEADING: &str = "[[mqtt.topic]]";
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct BridgeTable {
    #[serde(deserialize_with = "broker")]
    broker: Option<HostPort>,
    #[serde(deserialize_with = "name")]
    name: Option<String>,
    #[serde(deserialize_with = "mqtt_string")]
    username: Option<String>,
    #[serde(deserialize_with = "mqtt_string")]
    password: Option<String>,
    #[serde(deserialize_with = "mqtt_string")]
    client_id: Option<String>,
    #[serde(deserialize_with = "texts")]
    read: Option<Vec<Text>>,
    #[serde(deserialize_with = "trimmed")]
    write: Option<TopicFilter>,
    #[serde(deserialize_with = "predicates")]
    predicates: Predicates,
    #[serde(deserialize_with = "trimmed")]
    r#where: Option<Expr>,
    hcdl: Option<Text>,
    #[serde(deserialize_with = "trimmed")]
    prefix: Option<Topic>,
}

impl Heading for BridgeTable {
    const HEADING: &str = "[[mqtt.bridge]]";
}

pub(super) fn apply(config: &mut Config, mqtt: &MqttTable) -> Result<(), KeyError> {
    let limits = config.hcdl_limits();
    let MqttConfig { listen, rules, bridges, .. } = &mut config.mqtt;
    listen.clone_from(&mqtt.listen);
    for table in &mqtt.topic.0 {
        let rule = rule(table, config.settings.max_predicates)?;
        if let Some(earlier) = rules.iter().find(|earlier| earlier.pattern.covers(&rule.pattern)) {
            let earlier = excerpt(earlier.pattern.as_str());
            let cause =
                format!("the rule for `{earlier}` comes first and takes all of its topics; put this one before it");
            return Err(table.error("match", cause));
        }
        rules.push(rule);
    }
    for table in &mqtt.bridge.0 {
        for bridge in directions(table, &limits)? {
            check_apart(&bridge, bridges).map_err(|(key, cause)| table.error(key, cause))?;
            check_reserved(&bridge, rules).map_err(|cause| table.error("read", cause))?;
            bridges.push(bridge);
        }
    }
    Ok(())
}

fn rule(table: &Table<RuleTable>, max_predicates: usize) -> Result<Rule, KeyError> {
    let pattern = table.required("match", &table.r#match)?;
    let predicates = table.predicates.clone();
    if predicates.len() > max_predicates {
        let cause = format!("there are more than the limit of {max_predicates}; raise max-predicates, or give fewer");
        return Err(table.error("predicates", cause));
    }
    let mut plain_predicates = Predicates::new();
    let mut text_predicates = Vec::new();
    for (key, value) in predicates {
        match value {
            Value::Text(text) => {
                let template = Template::parse(&text, &pattern).map_err(|cause| table.error("predicates", cause))?;
                text_predicates.push((key, template));
            }
            plain => _ = plain_predicates.insert(key, plain),
        }
    }
    let columns = each(table.columns.as_deref().unwrap_or_default(), check_string)
        .map_err(|cause| table.error("columns", cause))?;
    let format = table.format.or((!columns.is_empty()).then_some(Format::Csv));
    if !columns.is_empty() && format != Some(Format::Csv) {
        return Err(table.error("columns", "they are for a table; remove them, or the `format`"));
    }
    let template = |key, text: &Option<Text>, parse: fn(&str, &Pattern) -> Result<Template, String>| {
        text.as_ref().map(|text| parse(text.trim(), &pattern)).transpose().map_err(|cause| table.error(key, cause))
    };
    let RuleTable { dates, utc_offset, decimal, separator, header_rows, precision, charset, .. } = **table;
    let rule = Rule {
        spelling: Spelling { dates, utc_offset, decimal, separator, header_rows, precision, charset },
        topic: template("topic", &table.topic, Template::of_topic)?,
        service: template("service", &table.service, Template::of_service)?,
        allow: table.allow.clone().map(FromIterator::from_iter),
        time_field: table.time_field.clone(),
        format,
        columns,
        pattern,
        plain_predicates,
        text_predicates,
    };
    if rule.time_field.is_some() && rule.format == Some(Format::Lines) {
        return Err(table.error("time_field", "lines of text have no fields; remove it, or choose another `format`"));
    }
    let is_table = rule.format == Some(Format::Csv);
    let needs = [
        ("dates", dates.is_some() && rule.time_field.is_none(), "a `time_field`"),
        ("utc_offset", utc_offset.is_some() && rule.time_field.is_none(), "a `time_field`"),
        ("decimal", decimal.is_some() && !is_table, "`format = \"csv\"`"),
        ("separator", separator.is_some() && !is_table, "`format = \"csv\"`"),
        ("header_rows", header_rows.is_some() && !is_table, "`format = \"csv\"`"),
        ("precision", precision.is_some() && rule.format != Some(Format::Influx), "`format = \"influx\"`"),
        ("charset", charset.is_some() && rule.format.is_none(), "a `format`"),
    ];
    if let Some((key, _, needed)) = needs.into_iter().find(|(_, is_missing, _)| *is_missing) {
        return Err(table.error(key, format!("it needs {needed}; add that, or remove this")));
    }
    if rule.format == Some(Format::Workbook) {
        return Err(table.error("format", "a message cannot be a workbook; choose another format"));
    }
    if rule.time_field.is_some() && matches!(rule.format, Some(Format::Influx | Format::Bytes)) {
        return Err(table.error("time_field", "this format has no use for it; remove it, or choose another `format`"));
    }
    if rule.topic.is_none() && rule.pattern.as_str().starts_with('$') {
        return Err(table.error("topic", "a topic that begins with `$` is kept for Hourglass itself; give it another"));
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

/// One table may both read and write, and then gives two bridges.
fn directions(table: &Table<BridgeTable>, limits: &HcdlLimits) -> Result<Vec<Bridge>, KeyError> {
    let broker = table.required("broker", &table.broker)?;
    let read = table
        .read
        .as_deref()
        .map(filters)
        .transpose()
        .map_err(|cause| table.error("read", cause))?
        .map(Direction::Read);
    let directions = Vec::from_iter(read.into_iter().chain(written(table, limits)?));
    if directions.is_empty() {
        let cause = r#"this bridge does nothing; add `read = "FILTER"`, `write = "TOPIC"` or `hcdl`"#;
        return Err(table.error("read", cause));
    }
    if directions.len() > 1 && table.has("client_id") {
        let cause = "reading and writing are two clients of the broker; give each an [[mqtt.bridge]] of its own";
        return Err(table.error("client_id", cause));
    }
    if table.has("password") && !table.has("username") {
        return Err(table.error("password", "a broker takes one only with a `username`; add that"));
    }
    let name = table.name.clone().unwrap_or_else(|| excerpt(&broker.to_string()));

    let bridge = |direction| Bridge {
        name: name.clone(),
        broker: broker.clone(),
        client_id: table.client_id.clone(),
        username: table.username.clone(),
        password: table.password.clone().map(Secret),
        direction,
    };
    Ok(directions.into_iter().map(bridge).collect())
}

fn written(table: &Table<BridgeTable>, limits: &HcdlLimits) -> Result<Option<Direction>, KeyError> {
    let circuit = match &table.write {
        Some(topic) => {
            table.forbid(&["hcdl"], "`write` already says what is written; keep one of the two")?;
            let predicates = table.predicates.iter().map(|(key, value)| (key.clone(), value.to_string()));
            definition::of_topic(Some(topic.clone()), predicates, table.r#where.clone(), None)
        }
        None => {
            let cause = "it narrows `write`, which is not set; for what is read, use an [[mqtt.topic]] rule";
            table.forbid(&["predicates", "where"], cause)?;
            let Some(text) = &table.hcdl else {
                table.forbid(&["prefix"], "it goes before what is written; add `write` or `hcdl`")?;
                return Ok(None);
            };
            hcdl(text, limits).map_err(|cause| table.error("hcdl", cause))?
        }
    };
    if circuit.to_string().contains(REJECTED_TOPIC) {
        let cause =
            format!("`{REJECTED_TOPIC}` never leaves this node; read it here, with a token of the scope `admin`");
        return Err(table.error(if table.has("write") { "write" } else { "hcdl" }, cause));
    }
    let prefix = table.prefix.as_ref().map(Topic::to_string).unwrap_or_default();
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

fn broker<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<HostPort>, D::Error> {
    read_with(deserializer, broker_address)
}

/// No error quotes an address that may hold a password.
fn broker_address(text: &str) -> Result<HostPort, String> {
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
fn filters(texts: &[Text]) -> Result<Vec<Pattern>, String> {
    if texts.is_empty() {
        return Err(r##"it is empty; name a topic filter, such as "sensors/#""##.into());
    }
    texts.iter().map(|text| text.parse()).collect()
}

fn hcdl(text: &str, limits: &HcdlLimits) -> Result<Circuit, String> {
    if !text.trim_start().starts_with('<') {
        return Err("it takes the circuit itself and not a file's name; put the HCDL between ''' and '''".into());
    }
    Circuit::parse(text, limits).map_err(|diagnostics| {
        let first =
            diagnostics.0.first().map(|error| format!("in its line {}, {}", error.position.line, error.message));
        first.unwrap_or_default()
    })
}

fn name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    read_with(deserializer, |text| {
        let is_valid = (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.contains(char::is_control);
        is_valid
            .then(|| text.to_owned())
            .ok_or_else(|| format!("it must be 1 to {MAX_NAME_BYTES} bytes of printable text"))
    })
}

fn mqtt_string<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    read_with(deserializer, check_string)
}

/// The text may be a password, so the error does not quote it.
fn check_string(text: &str) -> Result<String, String> {
    let is_valid = (1..=usize::from(u16::MAX)).contains(&text.len());
    is_valid.then(|| text.to_owned()).ok_or_else(|| "it is empty, or is over 64 KiB long".into())
}
