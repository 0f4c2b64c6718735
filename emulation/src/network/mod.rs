//! Ordered byte streams over links that delay, limit, lose and cut. The network is told the time and is generic over
//! its parcels, so the virtual network and the real relays are shaped by the same code.
//!
//! A packet crosses its sender's access link, the path between the two hosts, and its receiver's access link. A lost
//! packet is retransmitted with backoff, as in TCP, and holds up what was sent after it. Neither end is told of a cut.

mod pipe;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use pipe::Pipe;
pub use pipe::{Capacity, Shape, Trace};

/// The payload that fits a packet of 1500 bytes, beside [`HEADER_BYTES`].
const SEGMENT_BYTES: u64 = 1448;
/// IPv4, and TCP with timestamps.
const HEADER_BYTES: u64 = 52;
/// Linux's minimum and maximum retransmission timeouts.
const MIN_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_TIMEOUT: Duration = Duration::from_secs(120);
/// With this many packets behind a lost one, TCP learns of the loss within a round trip.
const PACKETS_FOR_FAST_RETRANSMIT: u64 = 3;
/// A modem's buffer is deep, but a packet that would wait longer than this is dropped.
const LONGEST_QUEUE: Duration = Duration::from_secs(10);

/// Hosts are numbered by the caller, from 0.
pub type HostId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId(u64);

/// One direction of one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    From(HostId),
    Between(HostId, HostId),
    To(HostId),
}

impl Way {
    /// The directions away from a host and towards it: on its access link, or only between it and `other`.
    pub fn of(host: HostId, other: Option<HostId>) -> (Way, Way) {
        other.map_or((Way::From(host), Way::To(host)), |other| (Way::Between(host, other), Way::Between(other, host)))
    }
}

/// [`send`](Network::send), then [`poll`](Network::poll) at each [`deadline`](Network::deadline) until `None`.
pub(crate) struct Network<P> {
    random: fastrand::Rng,
    pipes: BTreeMap<Way, Pipe>,
    streams: BTreeMap<StreamId, Stream<P>>,
    /// By time, and then by the order in which they were scheduled.
    flights: BTreeMap<(Duration, u64), Flight>,
    arrived: VecDeque<(StreamId, P)>,
    carried: BTreeMap<(HostId, HostId), u64>,
    trace_origin: Option<Duration>,
    next_number: u64,
}

struct Stream<P> {
    from: HostId,
    to: HostId,
    /// The parcels that have been sent and not yet handed to the receiver, each with whether it has arrived.
    parcels: VecDeque<(P, bool)>,
    handed_over: u64,
}

#[derive(Clone, Copy)]
struct Flight {
    stream: StreamId,
    parcel: u64,
    /// Including headers. For a retransmission, only the bytes that were lost.
    bytes: u64,
    /// How many of its three links the parcel has crossed.
    crossed: usize,
    losses: u32,
}

impl<P> Network<P> {
    pub(crate) fn with_seed(seed: u64) -> Network<P> {
        Network {
            random: fastrand::Rng::with_seed(seed),
            pipes: BTreeMap::new(),
            streams: BTreeMap::new(),
            flights: BTreeMap::new(),
            arrived: VecDeque::new(),
            carried: BTreeMap::new(),
            trace_origin: None,
            next_number: 0,
        }
    }

    pub(crate) fn shape(&mut self, way: Way, shape: Shape) {
        self.pipes.entry(way).or_default().shape = shape;
    }

    /// Cuts nest: a way is open again once every cut of it has been healed.
    pub(crate) fn cut(&mut self, way: Way) {
        self.pipes.entry(way).or_default().cuts += 1;
    }

    pub(crate) fn heal(&mut self, way: Way) {
        let cuts = &mut self.pipes.entry(way).or_default().cuts;
        *cuts = cuts.saturating_sub(1);
    }

    /// A limit in bits a second, never zero, on top of the way's own capacity.
    pub(crate) fn throttle(&mut self, way: Way, limit: Option<u64>) {
        self.pipes.entry(way).or_default().throttle = limit;
    }

    /// Until this is called, a recorded trace limits nothing.
    pub(crate) fn start_traces(&mut self, now: Duration) {
        self.trace_origin = Some(now);
    }

    /// Opens one direction of a connection.
    pub(crate) fn open(&mut self, from: HostId, to: HostId) -> StreamId {
        let id = StreamId(self.number());
        self.streams.insert(id, Stream { from, to, parcels: VecDeque::new(), handed_over: 0 });
        id
    }

    /// Whatever is still on its way is lost.
    pub(crate) fn close(&mut self, stream: StreamId) {
        self.streams.remove(&stream);
    }

    /// `length` is the parcel's size as TCP payload.
    pub(crate) fn send(&mut self, now: Duration, id: StreamId, length: usize, parcel: P) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let number = stream.handed_over + stream.parcels.len() as u64;
        stream.parcels.push_back((parcel, false));
        let bytes = length as u64 + HEADER_BYTES * (length as u64).div_ceil(SEGMENT_BYTES).max(1);
        self.advance(now, Flight { stream: id, parcel: number, bytes, crossed: 0, losses: 0 });
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.flights.first_key_value().map(|((time, _), _)| *time)
    }

    /// The next parcel that has arrived by `now`.
    pub(crate) fn poll(&mut self, now: Duration) -> Option<(StreamId, P)> {
        while self.arrived.is_empty() {
            let ((time, _), flight) = self.flights.first_entry().filter(|due| due.key().0 <= now)?.remove_entry();
            self.advance(time, flight);
        }
        self.arrived.pop_front()
    }

    /// The bytes that have arrived from one host at another, with their TCP/IP headers.
    pub(crate) fn carried(&self) -> &BTreeMap<(HostId, HostId), u64> {
        &self.carried
    }

    /// Advances a flight as far as its timing is certain: to the next queue, which others may reach first, or to its
    /// end.
    fn advance(&mut self, now: Duration, mut flight: Flight) {
        let Some(&Stream { from, to, .. }) = self.streams.get(&flight.stream) else { return };
        let ways = [Way::From(from), Way::Between(from, to), Way::To(to)];
        if ways.iter().any(|way| self.pipes.get(way).is_some_and(|pipe| pipe.cuts > 0)) {
            return self.send_again(now, flight, &ways, false);
        }
        if flight.crossed == ways.len() {
            return self.land(now, flight, &ways);
        }
        let mut time = now;
        while let Some(way) = ways.get(flight.crossed) {
            if let Some(pipe) = self.pipes.get_mut(way) {
                if pipe.has_queue() && time > now {
                    break;
                }
                if pipe.wait(now) > LONGEST_QUEUE {
                    return self.send_again(now, flight, &ways, false);
                }
                time = pipe.pass(time, flight.bytes, self.trace_origin);
            }
            flight.crossed += 1;
        }
        self.schedule(time, flight);
    }

    fn land(&mut self, now: Duration, flight: Flight, ways: &[Way]) {
        let survival: f64 = self.shapes(ways).map(|shape| 1.0 - shape.loss).product();
        let packets = flight.bytes.div_ceil(SEGMENT_BYTES + HEADER_BYTES);
        let lost = if survival < 1.0 { (0..packets).filter(|_| self.random.f64() >= survival).count() } else { 0 };
        let lost_bytes = flight.bytes * lost as u64 / packets;

        let Some(stream) = self.streams.get_mut(&flight.stream) else { return };
        *self.carried.entry((stream.from, stream.to)).or_default() += flight.bytes - lost_bytes;
        let place = (flight.parcel - stream.handed_over) as usize;
        if lost > 0 {
            let behind = packets - lost as u64 + (stream.parcels.len() - place - 1) as u64;
            let is_fast = flight.losses == 0 && behind >= PACKETS_FOR_FAST_RETRANSMIT;
            return self.send_again(now, Flight { bytes: lost_bytes, ..flight }, ways, is_fast);
        }
        stream.parcels[place].1 = true;
        while let Some((parcel, _)) = stream.parcels.pop_front_if(|(_, has_arrived)| *has_arrived) {
            stream.handed_over += 1;
            self.arrived.push_back((flight.stream, parcel));
        }
    }

    fn send_again(&mut self, now: Duration, flight: Flight, ways: &[Way], is_fast: bool) {
        let one_way: Duration = self.shapes(ways).map(|shape| shape.latency).sum();
        let timeout = (MIN_TIMEOUT + one_way * 2).saturating_mul(1 << flight.losses.min(16)).min(MAX_TIMEOUT);
        let wait = if is_fast { one_way } else { timeout };
        self.schedule(now + wait, Flight { crossed: 0, losses: flight.losses + 1, ..flight });
    }

    fn shapes(&self, ways: &[Way]) -> impl Iterator<Item = &Shape> {
        ways.iter().filter_map(|way| self.pipes.get(way)).map(|pipe| &pipe.shape)
    }

    fn schedule(&mut self, time: Duration, flight: Flight) {
        let number = self.number();
        self.flights.insert((time, number), flight);
    }

    fn number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }
}
