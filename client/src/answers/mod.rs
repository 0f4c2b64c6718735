//! What a node answers. Unknown fields are skipped, and enumerations that may grow are kept as text, so that this
//! library goes on working with a newer node.

mod circuits;
mod node;
mod services;

pub use circuits::{Circuit, CircuitState, Drain, Hosted, Link, Operator, ReportedGap, SqlAnswer, View};
pub use node::{Buffer, Discarded, Holder, Limits, Loss, Peer, Status, Token};
pub use services::{Committed, Listing, Listings, ServiceInfo};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_nodes_fields_and_states_are_taken() {
        let json = r#"{"id":"c","manager":"m","state":"moving","operators":[],"links":[],"cost":3}"#;
        assert_eq!(serde_json::from_str::<Circuit>(json).unwrap().state.to_string(), "moving");
    }

    #[test]
    fn an_operators_state_comes_back_as_it_was_written() {
        let json = r#"{"name":"n","endpoint":"p/n","topics":[],"predicates":{"crew":2},"reachable":true,"ended":false,
            "lease":"1m","seq":0,"backlog_items":0,"offset":7,"state":{"z":1.50,"a":2}}"#;
        let service: ServiceInfo = serde_json::from_str(json).unwrap();
        assert_eq!(service.state.unwrap().get(), r#"{"z":1.50,"a":2}"#);
        assert_eq!(service.listing.predicates["crew"], 2);
    }
}
