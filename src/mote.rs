//! `hourglass mote`, a proxy beside a node, and `hourglass simulate-motes`, something to try it on.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use hourglass_client::Client;
use hourglass_connector::{Failure, RemoteNode};
use hourglass_model::{ProviderName, ServiceName, Topic, parse_interval};
use hourglass_sensor_proxies::mote::{MoteProxy, MoteSettings, Platform, Sensor, SimulatedPort, Simulation, Source};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::arguments::{key_value, state_folder, typed_predicates};
use crate::node::start_log;
use crate::terminal::print;

pub(crate) const EXAMPLES: &str = "\
Sources:
  serial@DEVICE:BAUD    a TinyOS mote, or a capture of one; BAUD is a number or a platform, such as telosb
  sf@HOST:PORT          a SerialForwarder
  network@HOST:PORT     a serial line over TCP
  contiki@DEVICE|FILE   a Contiki collect-view sink, or its saved log
  sim@N                 N simulated motes

Examples:
  hourglass mote serial@/dev/ttyUSB0:telosb --topic greenhouse --sensor temperature -p site=roof
  hourglass mote sf@gateway:9002 --topic field --platform micaz
  hourglass mote sim@3 --topic demo --interval 100ms";

const SENSORS: &str = "voltage|temperature|humidity|light|solar|raw";

#[derive(Args, Debug)]
pub(crate) struct MoteArgs {
    /// Where the mote is attached [env: MOTECOM] [default: sf@localhost:9002]
    source: Option<Source>,
    /// The topic to publish on
    #[arg(long, value_name = "T")]
    topic: Topic,
    /// The producer's name [default: the topic]
    #[arg(long, value_name = "SERVICE")]
    name: Option<ServiceName>,
    /// A fact by which subscribers can choose this network; may be repeated
    #[arg(short = 'p', long = "predicate", value_name = "KEY=VALUE", value_parser = key_value)]
    predicates: Vec<(String, String)>,
    /// Let only these providers read it; repeat it, or use commas [default: every member]
    #[arg(long, value_name = "PROVIDER", value_delimiter = ',')]
    allow: Vec<ProviderName>,
    /// The motes' hardware, such as telosb or micaz; without it values stay raw [default: as the source names it]
    #[arg(long, value_name = "NAME")]
    platform: Option<Platform>,
    /// What Oscilloscope and RadioSense sample [default: voltage]
    #[arg(long, value_name = SENSORS)]
    sensor: Option<Sensor>,
    /// A TOML file that describes your own packet types
    #[arg(long, value_name = "FILE")]
    packets: Option<PathBuf>,
    /// Have the motes sample this often, unless a circuit asks for less
    #[arg(long, value_name = "DUR", value_parser = parse_interval)]
    interval: Option<Duration>,
    /// Give no circuit a shorter interval than this
    #[arg(long, value_name = "DUR", value_parser = parse_interval)]
    min_interval: Option<Duration>,
    /// Offer a SerialForwarder port to TinyOS's tools; a port alone is on loopback
    #[arg(long, value_name = "[HOST:]PORT")]
    forward: Option<String>,
}

#[derive(Args, Debug)]
pub(crate) struct SimulateArgs {
    /// How many motes there are
    #[arg(long, value_name = "N", default_value = "3", value_parser = motes)]
    motes: u16,
    /// How often they sample until they are told otherwise
    #[arg(long, value_name = "DUR", default_value = "250ms", value_parser = simulated_interval)]
    interval: Duration,
    /// What they sample [default: voltage]
    #[arg(long, value_name = SENSORS)]
    sensor: Option<Sensor>,
    /// The share of radio packets that are missed, as 0.1 or 10%
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = share)]
    loss: f64,
    /// Fixes the noise and the losses
    #[arg(long, value_name = "N", default_value = "1")]
    seed: u64,
    /// Make this a link to the port, so that its name is the same at each start
    #[arg(long, value_name = "PATH")]
    link: Option<PathBuf>,
}

pub(crate) fn run(client: &Client, args: MoteArgs) -> Result<(), Failure> {
    let mut settings = MoteSettings::new(args.source.map_or_else(motecom, Ok)?, args.topic);
    settings.predicates = typed_predicates(&args.predicates)?;
    settings.allow = (!args.allow.is_empty()).then(|| args.allow.into_iter().collect());
    settings.name = args.name;
    settings.platform = args.platform;
    settings.sensor = args.sensor;
    settings.interval = args.interval;
    settings.min_interval = args.min_interval;
    if let Some(path) = &args.packets {
        settings.read_packets(path).map_err(Failure::bad_input)?;
    }
    if let Some(address) = &args.forward {
        settings.forward_at(address).map_err(|cause| Failure::bad_input(format!("--forward: {cause}")))?;
    }
    start_log(false)?;
    let node = Arc::new(RemoteNode(client.clone()));
    Ok(MoteProxy::open(settings)?.run_beside_node(node, client.address(), state_folder("mote").as_deref())?)
}

pub(crate) fn simulate(args: SimulateArgs) -> Result<(), Failure> {
    let SimulateArgs { motes, interval, sensor, loss, seed, link } = args;
    let failed = |error| Failure::other(format!("cannot start the motes: {error}"));
    let mut signals = Signals::new([SIGINT, SIGTERM]).map_err(failed)?;
    let simulation = Simulation { motes, interval, sensor: sensor.unwrap_or_default(), loss, seed };
    let port = SimulatedPort::start(simulation).map_err(failed)?;
    let link = link.map(|path| Link::make(path, port.path())).transpose()?;
    print(&format!("serial@{}:telosb", link.as_ref().map_or(port.path(), |link| &link.0).display()))?;
    signals.forever().next();
    Ok(())
}

/// A symbolic link, which is removed on drop.
struct Link(PathBuf);

impl Link {
    /// Replaces only a link that an earlier run left behind: to nothing, or to the pty that is now ours.
    fn make(path: PathBuf, port: &Path) -> Result<Link, Failure> {
        if path.read_link().is_ok_and(|target| target == port || !path.exists()) {
            let _ = std::fs::remove_file(&path);
        }
        let refusal = |error| Failure::bad_input(format!("--link: cannot make {}: {error}", path.display()));
        symlink(port, &path).map_err(refusal)?;
        Ok(Link(path))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

fn motecom() -> Result<Source, Failure> {
    match std::env::var_os("MOTECOM").unwrap_or_default().to_string_lossy().trim() {
        "" => Ok(Source::default()),
        text => text.parse().map_err(|error| Failure::bad_input(format!("MOTECOM: {error}"))),
    }
}

fn motes(text: &str) -> Result<u16, String> {
    let motes = text.trim().parse().ok().filter(|motes| Simulation::MOTES.contains(motes));
    motes.ok_or_else(|| format!("write a number from 1 to {}", Simulation::MOTES.end()))
}

fn simulated_interval(text: &str) -> Result<Duration, String> {
    let interval = Some(parse_interval(text)?).filter(|interval| Simulation::INTERVALS.contains(interval));
    interval.ok_or_else(|| format!("a mote samples at least every {} s", Simulation::INTERVALS.end().as_secs()))
}

fn share(text: &str) -> Result<f64, String> {
    let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim().parse::<f64>().ok().map(|number| number / whole);
    share.filter(|share| (0.0..=1.0).contains(share)).ok_or_else(|| "write 0 to 1, or 0% to 100%".into())
}
