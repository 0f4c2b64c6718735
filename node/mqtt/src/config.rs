//! The settings of the broker and the bridges.

use hourglass_runtime::address::HostPort;

use crate::{Bridge, Rule};

#[derive(Clone, Debug)]
pub struct MqttConfig {
    pub listen: Option<HostPort>,
    pub rules: Vec<Rule>,
    pub bridges: Vec<Bridge>,
    pub max_clients: usize,
    pub max_topics: usize,
    pub max_subscriptions: usize,
}

impl Default for MqttConfig {
    fn default() -> MqttConfig {
        MqttConfig {
            listen: None,
            rules: Vec::new(),
            bridges: Vec::new(),
            max_clients: 10_000,
            max_topics: 10_000,
            max_subscriptions: 256,
        }
    }
}
