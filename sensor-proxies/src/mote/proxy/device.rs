//! The attached mote: a serial port or a TCP connection, which is waited for and opened again for as long as it takes.

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::time::{Duration, SystemTime};

use hourglass_runtime::error::NodeError;
use hourglass_runtime::resolver::resolve;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_serial::SerialStream;

use super::forwarder::Forwarder;
use super::{MoteSettings, Shared, SimulatedPort};
use crate::mote::{Event, ForwarderError, MoteSession, Protocol, Simulation, Source};

/// The pause between tries to open a device. It is shorter than a mote takes to start and fill its first packet.
const REOPEN_PAUSE: Duration = Duration::from_millis(200);
/// How long udev may take to set the permissions of a device that has just been plugged in.
const SETTLING: Duration = Duration::from_secs(2);
const CONNECT_WAIT: Duration = Duration::from_secs(5);
/// Keepalives detect a gateway that has lost its power, since silence alone may only mean that the motes are idle.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(2)).with_retries(5);
/// The most bytes that are queued for a device that has stopped reading. What does not fit is not sent.
const MAX_UNWRITTEN_BYTES: usize = 16 << 10;
/// A pty has no speed, but must be given one.
const ANY_BAUD: u32 = 115_200;

trait Line: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Line for T {}

pub(super) struct Device<'a> {
    settings: &'a MoteSettings,
    simulated: Option<SimulatedPort>,
    forwarder: Option<Forwarder>,
    dialogue: &'a mut MoteSession,
    shared: &'a Shared,
    /// What has been logged about the current outage. It is cleared only by a good frame, so that a port which opens
    /// and fails at once is logged once.
    outage: Option<Outage>,
    /// The bad frames that have been reported.
    reported: u64,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Outage {
    Absent,
    /// The device exists, but the user has to fix something before it can be used.
    Unusable,
}

pub(super) fn simulate(settings: &MoteSettings) -> io::Result<Option<SimulatedPort>> {
    let Source::Simulated(motes) = settings.source else { return Ok(None) };
    SimulatedPort::start(Simulation { sensor: settings.sensor(), ..Simulation::of(motes) }).map(Some)
}

impl<'a> Device<'a> {
    pub(super) fn new(
        settings: &'a MoteSettings,
        simulated: Option<SimulatedPort>,
        forwarder: Option<Forwarder>,
        dialogue: &'a mut MoteSession,
        shared: &'a Shared,
    ) -> Device<'a> {
        Device { settings, simulated, forwarder, dialogue, shared, outage: None, reported: 0 }
    }

    /// Reads the device, and reopens it after every error. It never returns.
    pub(super) async fn run(mut self) -> Result<(), NodeError> {
        let source = &self.settings.source;
        let mut unusable_since = None;
        loop {
            let (state, error) = match self.open().await {
                Ok(line) => ("is gone", self.run_connection(line).await),
                Err(error) => ("cannot be opened", error),
            };
            self.dialogue.closed(self.shared.started.elapsed());
            self.shared.take_from(self.dialogue, false, |_| {});
            self.reported = self.dialogue.counts().bad;
            let is_there = error.kind() == io::ErrorKind::InvalidData
                || matches!(source, Source::Path { path, .. } if path.exists());
            unusable_since = unusable_since.or(Some(Instant::now())).filter(|_| is_there);
            let is_unusable = unusable_since.is_some_and(|since| self.outage.is_none() || since.elapsed() > SETTLING);
            let outage = Some(if is_unusable { Outage::Unusable } else { Outage::Absent });
            if outage > self.outage {
                self.outage = outage;
                let is_forbidden = error.kind() == io::ErrorKind::PermissionDenied;
                let fix = if is_forbidden { "; its group is often `dialout`" } else { "" };
                tracing::warn!("{source} {state} ({error}{fix}); waiting for it");
            }
            // What tools send while there is no mote would be stale by the time that there is.
            let discard = async {
                while Forwarder::next_packet(self.forwarder.as_mut()).await.is_some() {}
                std::future::pending::<()>().await
            };
            let _ = timeout(REOPEN_PAUSE, discard).await;
        }
    }

    async fn open(&self) -> io::Result<Pin<Box<dyn Line>>> {
        let serial = |path: &Path, baud| -> io::Result<Pin<Box<dyn Line>>> {
            Ok(Box::pin(SerialStream::open(&tokio_serial::new(path.to_string_lossy(), baud))?))
        };
        match (&self.settings.source, &self.simulated) {
            (Source::Path { path, baud, .. }, _) => serial(path, *baud),
            (Source::Simulated(_), port) => serial(port.as_ref().ok_or(io::ErrorKind::NotFound)?.path(), ANY_BAUD),
            (Source::Tcp { host, port, .. }, _) => {
                let connect = async { TcpStream::connect(&*resolve(host, *port).await?).await };
                let stream = timeout(CONNECT_WAIT, connect).await??;
                stream.set_nodelay(true)?;
                SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
                Ok(Box::pin(stream))
            }
        }
    }

    /// Reads and writes the open device until it fails, and returns the error.
    async fn run_connection(&mut self, line: Pin<Box<dyn Line>>) -> io::Error {
        let source = &self.settings.source;
        let started = self.shared.started;
        let (mut reader, mut writer) = tokio::io::split(line);
        let mut buffer = [0; 1024];
        let mut unwritten = Vec::new();
        let mut asked = self.shared.asked.subscribe();
        let good = self.dialogue.counts().good;
        if self.outage.is_none() {
            tracing::info!("reading {source}");
        }
        let mut is_stopping = self.shared.is_stopping.subscribe();
        let opened = Instant::now();
        let mut awaits_greeting = source.protocol() == Protocol::Forwarder;
        self.dialogue.opened(started.elapsed());
        loop {
            let unix_seconds = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
            let requested = asked.borrow_and_update().filter(|_| !*is_stopping.borrow_and_update());
            self.dialogue.want_interval(started.elapsed(), self.settings.interval_given(requested));
            self.dialogue.advance(started.elapsed(), unix_seconds);
            self.carry_out(&mut unwritten);
            if self.dialogue.counts().good > good && self.outage.take().is_some() {
                tracing::info!("reading {source}");
            }
            let deadline = self.dialogue.deadline();
            let has_room = unwritten.is_empty() && self.dialogue.can_send();
            tokio::select! {
                read = reader.read(&mut buffer) => match read {
                    Ok(0) => return io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up"),
                    Ok(length) => {
                        awaits_greeting = false;
                        if let Err(error) = self.dialogue.feed(started.elapsed(), &buffer[..length]) {
                            self.carry_out(&mut unwritten);
                            return io::Error::new(io::ErrorKind::InvalidData, error);
                        }
                        // A burst must leave the service and the forwarder's clients their turns.
                        yield_now().await;
                    }
                    Err(error) => return error,
                },
                written = writer.write(&unwritten), if !unwritten.is_empty() => match written {
                    Ok(length @ 1..) => drop(unwritten.drain(..length)),
                    // What it sent before it went is still to be read, and the read will tell the cause.
                    _ => unwritten.clear(),
                },
                Some(packet) = Forwarder::next_packet(self.forwarder.as_mut()), if has_room => {
                    self.dialogue.send_packet(packet);
                }
                _ = asked.changed() => {}
                _ = is_stopping.changed() => {}
                () = sleep_until(opened + CONNECT_WAIT), if awaits_greeting => {
                    return io::Error::new(io::ErrorKind::InvalidData, ForwarderError::Stranger);
                }
                () = sleep_until(started + deadline.unwrap_or_default()), if deadline.is_some() => {}
            }
        }
    }

    fn carry_out(&mut self, unwritten: &mut Vec<u8>) {
        self.shared.take_from(self.dialogue, true, |event| match event {
            Event::Write(bytes) if unwritten.len() < MAX_UNWRITTEN_BYTES => unwritten.extend(bytes),
            Event::Packet(packet) if let Some(forwarder) = &self.forwarder => forwarder.pass_on(&packet),
            _ => {}
        });
        // Only the first, tenth, hundredth and so on are logged, so that a noisy line does not fill the log.
        let counts = self.dialogue.counts();
        if counts.bad.checked_ilog10() > self.reported.checked_ilog10() {
            let source = &self.settings.source;
            let all = counts.bad + counts.good;
            tracing::warn!("{source}: {} of {all} frames so far were damaged, and are skipped", counts.bad);
        }
        self.reported = counts.bad;
    }
}
