//! The manager's solver beside three simpler ways to place a tree, on measured round trips.

use std::time::{Duration, Instant};

use fastrand::Rng;
use hourglass_circuit_manager::placement::{Problem, Site, Task};

use crate::Outcome;

const OPERATORS: usize = 10;
const TREES: usize = 200;

pub fn run(matrices: &[String]) -> Outcome<()> {
    if matrices.is_empty() {
        println!("placement: name matrices of round trips, such as those of github.com/uofa-rzhu3/NetLatency-Data");
        return Ok(());
    }
    println!("mean delay in ms of {TREES} trees of {OPERATORS} operators, and as a multiple of the solver's");
    println!("matrix\tproviders\toffer each\tsolver\tgreedy\trandom\tall at the consumer\tslowest solve");
    for path in matrices {
        let delays = one_way(path)?;
        for offering in [10, 100] {
            let (mut random, mut totals, mut slowest) = (Rng::with_seed(1), [0; 4], Duration::ZERO);
            for _ in 0..TREES {
                let problem = drawn(&delays, offering, &mut random);
                let start = Instant::now();
                let best = problem.solve().ok_or("nothing fits")?;
                slowest = slowest.max(start.elapsed());
                let by_chance = Vec::from_iter(problem.tasks.iter().map(|task| random.usize(..task.sites.len())));
                let placements = [best.sites, greedy(&problem), by_chance, vec![0; problem.tasks.len()]];
                totals.iter_mut().zip(placements).for_each(|(total, sites)| *total += problem.cost_of(&sites));
            }
            let cell =
                |total| format!("{:.0} ({:.2})", total as f64 / 1e3 / TREES as f64, total as f64 / totals[0] as f64);
            let (name, cells) = (path.rsplit('/').next().unwrap_or(path), totals.map(cell).join("\t"));
            println!("{name}\t{}\t{offering}%\t{cells}\t{slowest:.1?}", delays.len().isqrt());
        }
    }
    Ok(())
}

/// In microseconds. A pair that was not measured is given the median.
fn one_way(path: &str) -> Outcome<Vec<u32>> {
    let text = std::fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))?;
    let trips = text.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let mut known = Vec::from_iter(trips.iter().copied().filter(|trip| *trip > 0.0));
    if known.is_empty() || trips.len().isqrt().pow(2) != trips.len() {
        return Err(format!("{path} is no square matrix of round trips").into());
    }
    known.sort_by(f64::total_cmp);
    let median = known[known.len() / 2];
    let unit = if median < 1.0 { 1e6 } else { 1e3 };
    Ok(trips.iter().map(|trip| (if *trip > 0.0 { trip } else { &median } * unit / 2.0) as u32).collect())
}

/// An operator takes 1 to 20 ms on the median provider, and providers are from half as fast as that to twice. The first
/// site of each is the consumer, and so many in a hundred of the others offer it.
fn drawn(delays: &[u32], offering: u8, random: &mut Rng) -> Problem {
    let places = delays.len().isqrt();
    let (consumer, slowness) =
        (random.usize(..places), Vec::from_iter((0..places).map(|_| (random.f64() * 2.0 - 1.0).exp2())));
    let task = |feeds, sites| Task { feeds, toll: 0, joint_toll: 0, sites };
    let mut tasks = Vec::new();
    for at in 0..OPERATORS {
        let (feeds, work) = ((at > 0).then(|| random.usize(at.saturating_sub(3)..at)), random.u32(1000..20_000));
        let others = (0..places).filter(|place| *place != consumer && random.u8(..100) < offering);
        let site = |place: usize| Site { place, work: (f64::from(work) * slowness[place]) as u32, pool: None };
        tasks.push(task(feeds, [consumer].into_iter().chain(others).map(site).collect()));
    }
    for at in 0..OPERATORS {
        if tasks.iter().all(|other| other.feeds != Some(at)) {
            tasks.push(task(Some(at), vec![Site { place: random.usize(..places), work: 0, pool: None }]));
        }
    }
    Problem { delays: delays.to_vec(), is_edge: vec![false; places], consumer, tasks, pools: Vec::new() }
}

/// As the fuselet paper's nodes do before they optimize: from the consumer on, each picks what is best as it sees it.
fn greedy(problem: &Problem) -> Vec<usize> {
    let mut sites: Vec<usize> = Vec::new();
    for task in &problem.tasks {
        let to = task.feeds.map_or(problem.consumer, |next| problem.tasks[next].sites[sites[next]].place);
        let cost = |site: &Site| u64::from(site.work) + problem.transit(site.place, to, task);
        sites.push(task.sites.iter().map(cost).zip(0..).min().map_or(0, |(_, site)| site));
    }
    sites
}
