//! Reads the producers and operators, and the hospitals and ambulances that stand for producers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hourglass_expr::Filter;
use hourglass_model::{Predicates, ServiceName, Topic, Value as Predicate, format_size};
use hourglass_sensor_proxies::mote::Simulation;

use super::files::{self, Files, Load, Recorded};
use super::groups::{Kind, Member, for_each_member};
use super::limits::{self, Total};
use super::table::Table;
use super::value::{Read, Value};
use super::{Context, line_of};
use crate::scenario::{Ambulance, Clocks, Feed, Hospital, Offer, Operator, OperatorKind, Producer, ProviderId};

const PRODUCER: Kind = Kind {
    name: "[[producer]]",
    keys: &[
        "name",
        "topic",
        "predicates",
        "every",
        "batch",
        "size",
        "file",
        "repeat",
        "motes",
        "sensor",
        "from",
        "until",
        "pause",
        "clocks",
        "disorder",
        "allow",
    ],
    total: Total::Services,
};
const OPERATOR: Kind =
    Kind { name: "[[operator]]", keys: &["name", "topic", "predicates", "kind", "where"], total: Total::Services };
const HOSPITAL: Kind =
    Kind { name: "[[hospital]]", keys: &["position", "beds", "treats", "every", "predicates"], total: Total::Services };
const AMBULANCE: Kind = Kind {
    name: "[[ambulance]]",
    keys: &["vitals", "every", "batch", "position_every", "predicates"],
    total: Total::Services,
};
const SECOND: Duration = Duration::from_secs(1);
/// The default size of a generated reading, and roughly the size of the town's readings.
const READING_BYTES: usize = 100;

pub(super) struct Services<'a> {
    pub(super) producers: Vec<Producer>,
    pub(super) operators: Vec<Operator>,
    pub(super) hospitals: Vec<Hospital>,
    pub(super) ambulances: Vec<Ambulance>,
    /// Whether every service was read without an error.
    pub(super) is_complete: bool,
    context: &'a Context,
    recordings: Files<'a, Recorded>,
    has_hospitals: bool,
    /// The offset of the table that took each name.
    names: BTreeMap<(ProviderId, ServiceName), usize>,
}

impl<'a> Services<'a> {
    pub(super) fn read(top: &mut Table<'_>, context: &'a Context, load: Load<'a>) -> Self {
        let has_hospitals =
            top.entry("hospital").is_some_and(|entry| !matches!(&entry.value, Value::List(list) if list.is_empty()));
        let mut all = Self {
            producers: Vec::new(),
            operators: Vec::new(),
            hospitals: Vec::new(),
            ambulances: Vec::new(),
            is_complete: true,
            context,
            recordings: Files::new(load, files::recording),
            has_hospitals,
            names: BTreeMap::new(),
        };
        type Add<'a> = fn(&mut Services<'a>, &Table<'_>, &Member<'_>) -> Option<()>;
        let kinds: [(Kind, Add<'a>); 4] = [
            (PRODUCER, Self::producer),
            (OPERATOR, Self::operator),
            (HOSPITAL, Self::hospital),
            (AMBULANCE, Self::ambulance),
        ];
        for (kind, add) in kinds {
            let provider_list = Some(&context.provider_list);
            all.is_complete &= for_each_member(top, &kind, provider_list, |table, member| add(&mut all, table, member));
        }
        all
    }

    fn producer(&mut self, table: &Table<'_>, member: &Member<'_>) -> Option<()> {
        let end = self.context.end;
        let offer = self.offer(table, member);
        let from = table.get_or("from", Duration::ZERO, |value| value.time(end));
        let until = table.get_or("until", end, |value| value.time(end));
        if from.zip(until).is_some_and(|(from, until)| from >= until) {
            let key = if table.has("until") { "until" } else { "from" };
            table.error(key, "the producer would never publish; `from` must be before `until` and the scenario's end");
        }
        let pause = table.get("pause", |value| {
            let [ends, returns] = value.pair("when it ends and when it returns, such as [\"10s\", \"25s\"]")?;
            match (ends.time(end)?, returns.time(end)?) {
                (ends, returns)
                    if from.is_none_or(|from| from < ends)
                        && ends < returns
                        && until.is_none_or(|until| returns <= until) =>
                {
                    Ok((ends, returns))
                }
                _ => Err("the two times must be in order, after `from` and no later than `until`".into()),
            }
        });
        let clocks = Clocks {
            errors: table.get("clocks", |all| all.list(|it| it.signed_micros(limits::CLOCK_ERROR))).unwrap_or_default(),
            disorder: table.get("disorder", |value| value.duration_in(limits::CLOCK_ERROR)).unwrap_or_default(),
        };
        if table.has("motes") {
            let simulation = motes(table)?;
            let every = simulation.interval * Simulation::READINGS as u32 / simulation.motes.into();
            let batch = Simulation::READINGS;
            let feed = Feed::Motes(simulation);
            return self.add(
                table,
                Producer { offer: offer?, feed, every, batch, from: from?, until: until?, pause, clocks },
                READING_BYTES,
            );
        }
        table.forbid(&["sensor"], "only `motes` have a sensor; say how many there are, or remove this");
        let every = period(table, "every", SECOND);
        let batch = batch(table);
        let (feed, bytes) = if table.has("file") {
            table.forbid(&["size"], "the readings of a `file` have their own size; keep one of the two");
            let repeats = table.get("repeat", Value::flag).unwrap_or(true);
            let Recorded { readings, longest } = table.get("file", |path| self.recordings.get(table, path))?;
            (Feed::Replay { recording: readings, repeats }, longest)
        } else {
            table.forbid(&["repeat"], "only a `file` is repeated; name one, or remove this");
            let bytes = table.get_or("size", READING_BYTES as u64, |value| value.size(limits::POST_BYTES))? as usize;
            (Feed::Generated { bytes }, bytes)
        };
        self.add(
            table,
            Producer { offer: offer?, feed, every: every?, batch: batch?, from: from?, until: until?, pause, clocks },
            bytes,
        )
    }

    fn operator(&mut self, table: &Table<'_>, member: &Member<'_>) -> Option<()> {
        let offer = self.offer(table, member);
        let dispatches =
            table.get_or("kind", false, |value| value.choice(&[("forward", false), ("dispatch", true)]))?;
        let kind = if dispatches {
            table.forbid(&["where"], "only a `forward` operator takes a condition; remove this");
            self.need_hospitals(table, "kind");
            OperatorKind::Dispatch
        } else {
            OperatorKind::Forward(table.get("where", |value| match value.condition()? {
                condition if Filter::Where(condition.clone()).reads_predicates() => Err(
                    "an operator is not told its producers' predicates; test `_meta` in the circuit's filter".into(),
                ),
                condition => Ok(condition),
            }))
        };
        let offer = offer?;
        self.claim(table, &offer)?;
        self.operators.push(Operator { offer, kind });
        Some(())
    }

    fn hospital(&mut self, table: &Table<'_>, member: &Member<'_>) -> Option<()> {
        let position = table.need("position", "[42.3632, -71.0686]", |value| {
            let [latitude, longitude] = value.pair("a latitude and a longitude, such as [42.3632, -71.0686]")?;
            Ok([latitude.number(-90.0..=90.0)?, longitude.number(-180.0..=180.0)?])
        });
        let beds = table.need("beds", "3", |value| value.whole(limits::BEDS));
        let treats = table.need("treats", "[\"cardiac\", \"trauma\"]", |value| value.list(speciality));
        let every = period(table, "every", 5 * SECOND);
        let provider = member.provider;
        let treats = treats?;
        let predicates = with(table, [("hospital", self.name_of(provider)), ("treats", treats.join(","))])?;
        let feed = Feed::Beds(self.hospitals.len());
        self.hospitals.push(Hospital { provider, position: position?, beds: beds? as u32, treats });
        self.add(table, self.of_the_town(provider, ["beds", "beds"], predicates, feed, every?), READING_BYTES)
    }

    fn ambulance(&mut self, table: &Table<'_>, member: &Member<'_>) -> Option<()> {
        table.spend(Total::Services, 1)?;
        self.need_hospitals(table, "ambulance");
        let vitals =
            table.need("vitals", "[\"vitals.csv\"]", |value| value.list(|path| self.recordings.get(table, path)));
        let [every, position_every] = ["every", "position_every"].map(|key| period(table, key, SECOND));
        let batch = batch(table);
        let provider = member.provider;
        let index = self.ambulances.len();
        let predicates = with(table, [("ambulance", self.name_of(provider))])?;
        let vitals = vitals?;
        let longest = vitals.iter().map(|recorded| recorded.longest).max()?;
        let recordings = vitals.into_iter().map(|recorded| recorded.readings).collect();
        self.ambulances.push(Ambulance { provider, recordings });
        let gps =
            self.of_the_town(provider, ["gps", "position"], predicates.clone(), Feed::Position(index), position_every?);
        self.add(table, gps, READING_BYTES)?;
        let monitor = self.of_the_town(provider, ["monitor", "vitals"], predicates, Feed::Vitals(index), every?);
        self.add(table, Producer { batch: batch?, ..monitor }, longest)
    }

    fn of_the_town(
        &self,
        provider: ProviderId,
        [name, topic]: [&'static str; 2],
        predicates: Predicates,
        feed: Feed,
        every: Duration,
    ) -> Producer {
        let name = name.parse().expect("a plain word");
        let topic = topic.parse().expect("a plain word");
        let offer = Offer { provider, name, topic, predicates, time_field: None, allow: None };
        Producer {
            offer,
            feed,
            every,
            batch: 1,
            from: Duration::ZERO,
            until: self.context.end,
            pause: None,
            clocks: Clocks::default(),
        }
    }

    fn name_of(&self, provider: ProviderId) -> String {
        self.context.provider_list.providers[provider].name.to_string()
    }

    fn need_hospitals(&self, table: &Table<'_>, key: &str) {
        if !self.has_hospitals {
            table.error(key, "there is no hospital to take a patient to; add a `[[hospital]]`");
        }
    }

    fn offer(&self, table: &Table<'_>, member: &Member<'_>) -> Option<Offer> {
        let topic = table.need("topic", "\"vitals\"", |value| unreserved(value)?.parse::<Topic>());
        let name = table.get("name", |value| unreserved(value)?.parse());
        let predicates = with(table, []);
        let name = if table.has("name") { name } else { topic.as_ref().and_then(|_| table.get("topic", Value::parse)) };
        let provider_list = &self.context.provider_list;
        let allowed = |value: &Value| match provider_list.id(value.as_str()?.trim()) {
            Some(id) => Ok(provider_list.providers[id].name.clone()),
            None => Err(provider_list.unknown(value.as_str()?).unwrap_or_else(|| "there is no such provider".into())),
        };
        let allow = table.get("allow", |value| value.list(allowed)).map(BTreeSet::from_iter);
        Some(Offer {
            provider: member.provider,
            name: name?,
            topic: topic?,
            predicates: predicates?,
            time_field: None,
            allow,
        })
    }

    fn claim(&mut self, table: &Table<'_>, Offer { provider, name, .. }: &Offer) -> Option<()> {
        let Some(earlier) = self.names.insert((*provider, name.clone()), table.offset) else { return Some(()) };
        let provider = self.name_of(*provider);
        let line = line_of(table, earlier);
        let fix = if table.has("topic") { "give each its own `name`" } else { "keep one" };
        table.error("name", format!("the table on line {line} already gives `{provider}` a service `{name}`; {fix}"));
        None
    }

    /// `bytes` is the size of its largest reading.
    fn add(&mut self, table: &Table<'_>, producer: Producer, bytes: usize) -> Option<()> {
        self.claim(table, &producer.offer)?;
        let provider = &self.context.provider_list.providers[producer.offer.provider];
        let limit = provider.max_item_bytes.unwrap_or(limits::ITEM_BYTES);
        let size = |bytes| format_size(bytes as u64);
        if bytes > limit {
            let key = ["file", "vitals"].into_iter().find(|key| table.has(key)).unwrap_or("size");
            let bytes = size(bytes);
            let limit = size(limit);
            let name = &provider.name;
            table.error(
                key,
                format!("a reading of {bytes} is over the {limit} that `{name}` takes; raise its `max_item_size`"),
            );
        } else if (bytes as u64) * (producer.batch as u64) > limits::POST_BYTES {
            let batch = producer.batch;
            let bytes = size(bytes);
            let limit = format_size(limits::POST_BYTES);
            table.error("batch", format!("{batch} readings of {bytes} are over the limit of {limit} a post; lower it"));
        } else if self.context.end != Duration::MAX {
            let readings = producer.readings();
            table.spend(Total::Readings, readings)?;
            table.spend(Total::ReadingBytes, readings.saturating_mul(bytes as u64))?;
        }
        self.producers.push(producer);
        Some(())
    }
}

fn period(table: &Table<'_>, key: &str, default: Duration) -> Option<Duration> {
    table.get_or(key, default, |value| value.duration_in(limits::PERIOD))
}

fn motes(table: &Table<'_>) -> Option<Simulation> {
    table.forbid(&["file", "repeat", "size", "batch"], "`motes` send their own readings, ten in a packet; remove this");
    let (least, most) = Simulation::MOTES.into_inner();
    let stock = Simulation::of(table.get("motes", |value| value.whole(least.into()..=most.into()))? as u16);
    let interval = table.get_or("every", stock.interval, |value| value.duration_in(Simulation::INTERVALS));
    let sensor = table.get_or("sensor", stock.sensor, Value::parse);
    Some(Simulation { interval: interval?, sensor: sensor?, ..stock })
}

fn batch(table: &Table<'_>) -> Option<usize> {
    table.get_or("batch", 1, |value| Ok(value.whole(limits::BATCH)? as usize))
}

/// The table's `predicates`, with those that its kind of service always has.
fn with<const N: usize>(table: &Table<'_>, fixed: [(&str, String); N]) -> Option<Predicates> {
    let mut predicates = table.get_or("predicates", Predicates::new(), Value::predicates)?;
    for (key, text) in fixed {
        if predicates.insert(key.into(), Predicate::Text(text)).is_some() {
            table.error("predicates", format_args!("{} sets `{key}` itself; remove that predicate", table.name));
        }
    }
    if predicates.len() > limits::PREDICATES {
        table.error("predicates", format_args!("a service has at most {}; remove some", limits::PREDICATES));
    }
    Some(predicates)
}

pub(super) fn unreserved(value: &Value) -> Read<&Value> {
    match value.as_str()?.trim().starts_with('$') {
        true => Err("a leading `$` is kept for Hourglass's own names; remove it".into()),
        false => Ok(value),
    }
}

fn speciality(value: &Value) -> Read<String> {
    match value.as_str()?.trim() {
        word if !word.is_empty() && !word.contains(|c: char| c == ',' || c.is_control()) => Ok(word.into()),
        _ => value.is_not("each speciality by itself, as in [\"cardiac\", \"trauma\"]"),
    }
}
