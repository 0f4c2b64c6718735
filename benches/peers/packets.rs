//! Single IP packets: watching those that cross the link, and carrying them slowly.

use std::collections::VecDeque;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Protocol, Socket, Type};

use crate::Outcome;
use crate::network::{CORE, EDGE};

/// Ethernet's numbers for all traffic, and for IP that arrives; and IP's for packets that bring their own header.
const EVERYTHING: u16 = 0x0003;
const ARRIVING_IP: u16 = 0x0800;
const WHOLE_PACKETS: i32 = 255;
const TCP: u8 = 6;
const ETHERNET_HEADER_BYTES: usize = 14;
/// What the modem's buffer holds. A packet that would wait longer is dropped.
const LONGEST_QUEUE: Duration = Duration::from_secs(1);

/// Sees the link's packets from the host that it is opened on.
pub struct Tap(Socket);

/// It forwards between the edge and the core until it is dropped.
pub struct SlowLink {
    is_ended: Arc<AtomicBool>,
}

fn packet_socket(protocol: u16) -> Outcome<Socket> {
    let socket = Socket::new(Domain::PACKET, Type::DGRAM, Some(Protocol::from(i32::from(protocol.to_be()))))?;
    socket.set_nonblocking(true)?;
    socket.set_recv_buffer_size(4 << 20)?;
    Ok(socket)
}

/// The next TCP packet between the two hosts, with where it goes and where its TCP header starts.
fn receive(mut socket: &Socket) -> Option<(Vec<u8>, Ipv4Addr, usize)> {
    let mut buffer = [0; 2048];
    loop {
        let length = socket.read(&mut buffer).ok()?;
        let destination = Ipv4Addr::new(buffer[16], buffer[17], buffer[18], buffer[19]);
        if length >= 40 && buffer[9] == TCP && [EDGE, CORE].contains(&destination) {
            return Some((buffer[..length].to_vec(), destination, usize::from(buffer[0] & 15) * 4));
        }
    }
}

impl Tap {
    pub fn open() -> Outcome<Tap> {
        packet_socket(EVERYTHING).map(Tap)
    }

    /// What each packet since the last call carried beyond its TCP/IP headers, for those that carried anything.
    pub fn payloads(&self) -> Vec<usize> {
        let payload =
            |(packet, _, tcp): (Vec<u8>, _, usize)| packet.len() - tcp - usize::from(packet[tcp + 12] >> 4) * 4;
        std::iter::from_fn(|| receive(&self.0)).map(payload).filter(|bytes| *bytes > 0).collect()
    }
}

impl SlowLink {
    pub fn start(bits_a_second: f64, one_way: Duration) -> Outcome<SlowLink> {
        let (incoming, is_ended) = (packet_socket(ARRIVING_IP)?, Arc::new(AtomicBool::new(false)));
        let (outgoing, flag) = (Socket::new(Domain::IPV4, Type::RAW, Some(WHOLE_PACKETS.into()))?, is_ended.clone());
        thread::spawn(move || {
            let mut ways = [EDGE, CORE].map(|to| (to, Instant::now(), VecDeque::<(Instant, Vec<u8>)>::new()));
            while !flag.load(Ordering::Relaxed) {
                let next = ways.iter().filter_map(|(.., queue)| queue.front()).map(|(due, _)| *due).min();
                let wait = next.map_or(one_way, |due| due.saturating_duration_since(Instant::now()));
                let _ = poll(&mut [PollFd::new(&incoming, PollFlags::IN)], Timespec::try_from(wait).ok().as_ref());
                let now = Instant::now();
                while let Some((mut packet, destination, tcp)) = receive(&incoming) {
                    let (_, busy_until, queue) = &mut ways[usize::from(destination == CORE)];
                    if *busy_until < now + LONGEST_QUEUE {
                        let bits = (packet.len() + ETHERNET_HEADER_BYTES) as f64 * 8.0;
                        *busy_until = now.max(*busy_until) + Duration::from_secs_f64(bits / bits_a_second);
                        fill_checksum(&mut packet, tcp);
                        queue.push_back((*busy_until + one_way, packet));
                    }
                }
                for (to, _, queue) in &mut ways {
                    while let Some((_, packet)) = queue.pop_front_if(|(due, _)| *due <= now) {
                        let _ = outgoing.send_to(&packet, &SocketAddr::from((*to, 0)).into());
                    }
                }
            }
        });
        Ok(SlowLink { is_ended })
    }
}

impl Drop for SlowLink {
    fn drop(&mut self) {
        self.is_ended.store(true, Ordering::Relaxed);
    }
}

/// A veth leaves TCP's checksum to hardware that is not there.
fn fill_checksum(packet: &mut [u8], tcp: usize) {
    packet[tcp + 16..tcp + 18].fill(0);
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(pair.get(1).copied().unwrap_or(0));
    let words = packet[12..20].chunks(2).chain(packet[tcp..].chunks(2)).map(word);
    let sum = words.sum::<u32>() + u32::from(TCP) + (packet.len() - tcp) as u32;
    let sum = (sum & 0xffff) + (sum >> 16);
    packet[tcp + 16..tcp + 18].copy_from_slice(&(!((sum + (sum >> 16)) as u16)).to_be_bytes());
}
