//! Host name lookups that stay bounded, and useful, while DNS is down.
//!
//! The system's resolver blocks, cannot be cancelled, and may take half a minute to give up, while an edge dials several
//! times a second. So all callers share one lookup for a name, a few threads serve all names, and the last good answer
//! stands in for a lookup that is slow or fails.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::{timeout, timeout_at};

/// The most lookups at once. Further names are queued.
const MAX_THREADS: usize = 4;
/// Far more than a node has cores, brokers and gateways.
const MAX_NAMES: usize = 1024;
/// How long a lookup is waited for when there is an earlier answer. A later answer still serves the next caller.
const FRESH_ANSWER_WAIT: Duration = Duration::from_millis(250);

static SYSTEM: LazyLock<Resolver> =
    LazyLock::new(|| Resolver::new(|host| Ok((host, 0).to_socket_addrs()?.map(|address| address.ip()).collect())));

type Lookup = dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync;
type Outcome = Result<Vec<IpAddr>, String>;

#[derive(Clone)]
struct Resolver {
    lookup: Arc<Lookup>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    names: HashMap<String, Name>,
    /// The lookups that no thread has begun.
    queue: VecDeque<(String, watch::Sender<Option<Outcome>>)>,
    threads: usize,
}

#[derive(Clone)]
struct Name {
    last_good: Option<Vec<IpAddr>>,
    /// When the latest lookup was queued, and its outcome once it has one.
    started: Instant,
    outcome: watch::Receiver<Option<Outcome>>,
}

/// Returns at least one address. An IPv6 address may be in brackets.
pub async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let addresses = SYSTEM.resolve(host).await?;
    Ok(addresses.into_iter().map(|ip| SocketAddr::new(ip, port)).collect())
}

/// Looks a host up as the node does, from a thread that has no async runtime.
pub fn resolve_blocking(host: &str, port: u16, max_wait: Duration) -> io::Result<Vec<SocketAddr>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let outcome = runtime.block_on(async { timeout(max_wait, resolve(host, port)).await });
    outcome.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "the lookup of its name got no answer"))?
}

impl Resolver {
    fn new(lookup: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static) -> Resolver {
        Resolver { lookup: Arc::new(lookup), state: Arc::default() }
    }

    async fn resolve(&self, host: &str) -> io::Result<Vec<IpAddr>> {
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if let Ok(ip) = host.parse() {
            return Ok(vec![ip]);
        }
        let Name { last_good, started, mut outcome } = self.join_lookup(host)?;
        let fresh = async {
            let outcome = outcome.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
            outcome.unwrap_or_else(|| Err("the lookup was abandoned".into()))
        };
        let Some(last_good) = last_good else { return fresh.await.map_err(io::Error::other) };
        let fresh = timeout_at((started + FRESH_ANSWER_WAIT).into(), fresh).await;
        Ok(fresh.ok().and_then(Result::ok).unwrap_or(last_good))
    }

    /// Starts a lookup, unless one is under way.
    fn join_lookup(&self, host: &str) -> io::Result<Name> {
        let mut state = self.state();
        let known = state.names.get(host).cloned();
        match &known {
            Some(name) if name.is_pending() => return Ok(name.clone()),
            Some(_) => {}
            None => state.make_room()?,
        }
        if state.threads < MAX_THREADS {
            let resolver = self.clone();
            match std::thread::Builder::new().name("resolver".into()).spawn(move || resolver.work()) {
                Ok(_) => state.threads += 1,
                Err(_) if state.threads > 0 => {}
                Err(error) => return known.ok_or(error),
            }
        }
        let (sender, outcome) = watch::channel(None);
        let name = Name { last_good: known.and_then(|name| name.last_good), started: Instant::now(), outcome };
        state.queue.push_back((host.to_owned(), sender));
        state.names.insert(host.to_owned(), name.clone());
        Ok(name)
    }

    /// Runs on a thread of its own, until the queue is empty.
    fn work(&self) {
        let mut state = self.state();
        while let Some((host, sender)) = state.queue.pop_front() {
            drop(state);
            let outcome = match (self.lookup)(&host) {
                Ok(addresses) if addresses.is_empty() => Err("the name has no address".into()),
                outcome => outcome.map_err(|error| error.to_string()),
            };
            state = self.state();
            let name = state.names.get_mut(&host).expect("a name is not evicted during its lookup");
            name.last_good = outcome.clone().ok().or(name.last_good.take());
            sender.send_replace(Some(outcome));
        }
        state.threads -= 1;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn make_room(&mut self) -> io::Result<()> {
        if self.names.len() >= MAX_NAMES {
            let idle = self.names.iter().filter(|(_, name)| !name.is_pending());
            let oldest = idle.min_by_key(|(_, name)| name.started).map(|(host, _)| host.clone());
            self.names.remove(&oldest.ok_or_else(|| io::Error::other("too many names are being looked up"))?);
        }
        Ok(())
    }
}

impl Name {
    fn is_pending(&self) -> bool {
        self.outcome.borrow().is_none()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;
    use futures::future::join_all;

    use super::*;

    const OLD: [IpAddr; 1] = [IpAddr::V4(std::net::Ipv4Addr::new(127, 0, 0, 2))];
    const NEW: [IpAddr; 1] = [IpAddr::V4(std::net::Ipv4Addr::new(127, 0, 0, 3))];

    /// Each lookup hangs until it is sent an answer.
    fn scripted() -> (Resolver, mpsc::Sender<io::Result<Vec<IpAddr>>>) {
        let (sender, answers) = mpsc::channel();
        let answers = Mutex::new(answers);
        (Resolver::new(move |_| answers.lock().unwrap().recv().map_err(io::Error::other)?), sender)
    }

    async fn finish_lookup(resolver: &Resolver, host: &str) {
        let mut outcome = resolver.state().names[host].outcome.clone();
        outcome.wait_for(Option::is_some).await.unwrap();
    }

    #[tokio::test]
    async fn the_last_good_answer_serves_until_a_lookup_succeeds_again() {
        let (resolver, answers) = scripted();
        answers.send(Err(io::Error::other("no such name"))).unwrap();
        assert_eq!(resolver.resolve("core").await.unwrap_err().to_string(), "no such name");
        for answer in [Ok(OLD.to_vec()), Err(io::Error::other("refused"))] {
            answers.send(answer).unwrap();
            assert_eq!(resolver.resolve("core").await.unwrap(), OLD);
            finish_lookup(&resolver, "core").await;
        }

        for _ in 0..100 {
            assert_eq!(resolver.resolve("core").await.unwrap(), OLD);
        }
        // Had each caller started a lookup, one answer would not end the latest.
        answers.send(Ok(NEW.to_vec())).unwrap();
        finish_lookup(&resolver, "core").await;
        assert_eq!(resolver.resolve("core").await.unwrap(), NEW);
    }

    #[tokio::test]
    async fn many_names_share_a_few_threads_and_each_gets_its_turn() {
        let (resolver, answers) = scripted();
        let hosts = Vec::from_iter((0..MAX_NAMES).map(|n| format!("core-{n}")));
        for host in hosts.iter() {
            resolver.join_lookup(host).unwrap();
        }
        assert_eq!(resolver.state().threads, MAX_THREADS);
        assert!(resolver.resolve("one-more").await.unwrap_err().to_string().contains("too many"));
        assert_eq!(resolver.resolve("127.0.0.3").now_or_never().unwrap().unwrap(), NEW);

        for _ in 0..=MAX_NAMES {
            answers.send(Ok(OLD.to_vec())).unwrap();
        }
        join_all(hosts.iter().map(|host| finish_lookup(&resolver, host))).await;
        assert_eq!(resolver.resolve("one-more").await.unwrap(), OLD);
        assert_eq!(resolver.state().names.len(), MAX_NAMES);
    }
}
