//! Queues, cuts and losses, by when parcels arrive.

use super::*;

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Each parcel that arrives by `end`, and when, in milliseconds.
fn arrivals(network: &mut Network<u32>, end: Duration) -> Vec<(u32, u128)> {
    let mut arrivals = Vec::new();
    while let Some(now) = network.deadline().filter(|time| *time <= end) {
        arrivals.extend(std::iter::from_fn(|| network.poll(now)).map(|(_, parcel)| (parcel, now.as_millis())));
    }
    arrivals
}

fn delay(count: u64) -> Shape {
    Shape { latency: millis(count), ..Shape::default() }
}

#[test]
fn senders_share_a_receivers_link_in_the_order_in_which_they_reach_it() {
    let mut network = Network::with_seed(1);
    network.shape(Way::From(0), delay(500));
    network.shape(Way::Between(1, 2), delay(10));
    network.shape(Way::To(2), Shape { capacity: Capacity::BitsPerSecond(120_000), ..delay(1) });
    let far = network.open(0, 2);
    let near = network.open(1, 2);
    network.send(Duration::ZERO, far, 1448, 1);
    network.send(Duration::ZERO, near, 1448, 2);
    network.send(Duration::ZERO, near, 2 * 1448, 3);
    assert_eq!(arrivals(&mut network, millis(9000)), [(2, 111), (3, 311), (1, 601)]);
    assert_eq!(Vec::from_iter(network.carried().clone()), [((0, 2), 1500), ((1, 2), 4500)]);
}

#[test]
fn a_cut_swallows_what_is_on_its_way_and_tcp_backs_off() {
    let mut network = Network::with_seed(1);
    network.shape(Way::From(0), delay(50));
    let there = network.open(0, 1);
    let back = network.open(1, 0);
    network.send(Duration::ZERO, there, 10, 1);
    network.cut(Way::From(0));
    network.cut(Way::From(0));
    network.send(Duration::ZERO, back, 10, 2);
    network.heal(Way::From(0));
    assert_eq!(arrivals(&mut network, millis(1000)), [(2, 0)]);
    network.heal(Way::From(0));
    network.send(millis(1000), there, 10, 3);
    assert_eq!(arrivals(&mut network, millis(9000)), [(1, 2200), (3, 2200)]);
}

#[test]
fn loss_delays_about_its_share_of_packets_and_reorders_none() {
    let mut network = Network::with_seed(1);
    network.shape(Way::To(1), Shape { loss: 0.2, ..delay(10) });
    let stream = network.open(0, 1);
    let mut arrived = Vec::new();
    for parcel in 0..1000 {
        network.send(millis(u64::from(parcel) * 100_000), stream, 100, parcel);
        arrived.extend(arrivals(&mut network, millis(u64::from(parcel + 1) * 100_000)));
    }
    assert!((150..250).contains(&arrived.iter().filter(|(_, time)| time % 100_000 > 10).count()));
    for parcel in 1000..2000 {
        network.send(millis(100_000_000), stream, 5000, parcel);
    }
    arrived.extend(arrivals(&mut network, Duration::MAX));
    assert!(arrived.iter().map(|(parcel, _)| *parcel).eq(0..2000));
}
