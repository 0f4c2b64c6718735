//! Every legal MQTT topic is accepted, and comes out as it was published.

use super::*;

fn next_topic(subscriber: &mut Raw) -> String {
    subscriber.receive().topic
}

#[test]
fn a_topic_with_a_space_at_its_end_is_accepted_and_escaped_only_inside_hourglass() {
    let node = gateway(&[]);
    let readings = numbers(0..10);
    let mut subscribers = ["home/Living Room ", "home/Living Room /#", "home/+"].map(|filter| {
        let mut subscriber = Connect::v3("").to(&node);
        assert_eq!(subscriber.subscribe(filter, 0), 0);
        subscriber
    });
    Connect::v3("device").to(&node).publish_all("home/Living Room ", &readings);
    assert_eq!(node.payloads("home/Living Room%20"), readings);
    for subscriber in &mut subscribers {
        let messages = Vec::from_iter((0..10).map(|_| subscriber.receive()));
        assert!(messages.iter().all(|it| it.topic == "home/Living Room "));
        assert!(messages.iter().map(raw::Message::text).eq(&readings));
    }
}

#[test]
fn odd_and_long_topics_cross_the_network_to_just_the_filters_that_match_them() {
    let node = gateway(&[]);
    let edge = node.add_edge_with("edge", &[], &ANY_PORT);
    let deep = |last: &str| format!("deep/{}/{last}", vec!["x".repeat(60); 5].join("/"));
    let mut topics = Vec::from([" ", "/", "//a//", ".", "..", " a", "a ", "a%20", "\u{3000}", "50%"].map(String::from));
    topics.extend(["y".repeat(256), "y".repeat(65_535), format!("long/{}/end", "é".repeat(30_000))]);
    topics.extend([deep("a"), deep("b"), "/".repeat(1000)]);
    let subscribe = |filter: &str| {
        let mut subscriber = Connect::v5("").to(&node);
        assert_eq!(subscriber.subscribe(filter, 0), 0);
        subscriber
    };
    let [mut all, mut middle, mut last] = ["#", "long/+/end", "deep/+/+/+/+/+/b"].map(subscribe);
    let mut exact = Vec::from_iter(topics.iter().map(|topic| subscribe(topic)));
    let mut device = Connect::v3("device").to(&edge);
    for (topic, exact) in topics.iter().zip(&mut exact) {
        device.publish_all(topic, &["1"]);
        assert!(next_topic(&mut all) == *topic && next_topic(exact) == *topic, "{topic:.100}");
    }
    assert!(next_topic(&mut middle) == topics[12] && next_topic(&mut last) == deep("b"));
    exact.iter_mut().chain([&mut all, &mut middle, &mut last]).for_each(Raw::ping);
    assert_eq!(edge.status().unwrap().rejected_items, 0);
}

#[test]
fn a_control_character_is_sent_as_it_is_only_to_a_subscriber_that_named_it() {
    let node = gateway(&[]);
    let mut all = Connect::v3("all").to(&node);
    let mut exact = Connect::v3("exact").to(&node);
    assert_eq!((all.subscribe("#", 0), exact.subscribe("line\r\n/#", 0)), (0, 0));
    Connect::v3("device").to(&node).publish_all("line\r\n/a", &["1"]);
    assert_eq!([next_topic(&mut all), next_topic(&mut exact)], ["line%0D%0A/a", "line\r\n/a"]);
    assert_eq!(node.payloads("line%0D%0A/a"), ["1"]);
}
