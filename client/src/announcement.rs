//! A service's announcement to the registry.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

/// A service's topics and predicates, and the terms on which it is offered.
///
/// ```
/// # use hourglass_client::Announcement;
/// let oximeter = Announcement::new("vitals").predicate("crew", 2).time_field("taken").allow(["hospital"]);
/// ```
#[derive(Clone, Debug, Default, Serialize)]
#[must_use]
pub struct Announcement {
    topics: Vec<String>,
    predicates: BTreeMap<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    schema: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    qos: BTreeMap<String, Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    units: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time_field: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allow: Option<Vec<String>>,
}

impl Announcement {
    /// A producer on one topic.
    pub fn new(topic: impl Into<String>) -> Self {
        Self::default().topic(topic)
    }

    /// Adds a topic.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.topics.push(topic.into());
        self
    }

    /// Adds a fact by which circuits may choose this service: a string, a number or a boolean.
    pub fn predicate(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.predicates.insert(key.into(), value.into());
        self
    }

    /// Gives the unit of a field, such as `°C`.
    pub fn unit(mut self, field: impl Into<String>, unit: impl Into<String>) -> Self {
        self.units.insert(field.into(), unit.into());
        self
    }

    /// Adds a quality of service, such as a rate: a string, a number or a boolean.
    pub fn qos(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.qos.insert(key.into(), value.into());
        self
    }

    /// How long the service lasts without being announced again or publishing. The node's default is a minute.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(format!("{}ms", lease.as_millis())), ..self }
    }

    /// Makes the service last until it is ended.
    pub fn lease_forever(self) -> Self {
        Self { lease: Some("forever".into()), ..self }
    }

    /// Makes it an operator, which has input as well as output.
    pub fn operator(self) -> Self {
        Self { role: Some("operator"), ..self }
    }

    /// Names the schema of its items.
    pub fn schema(self, schema: impl Into<String>) -> Self {
        Self { schema: Some(schema.into()), ..self }
    }

    /// Names the field that holds each item's event time. Without one, that is the time of acceptance.
    pub fn time_field(self, field: impl Into<String>) -> Self {
        Self { time_field: Some(field.into()), ..self }
    }

    /// Lets only these providers' circuits read the service. Further calls add to the list.
    pub fn allow(mut self, providers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.allow.get_or_insert_default().extend(providers.into_iter().map(Into::into));
        self
    }
}
