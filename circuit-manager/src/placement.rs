//! Chooses a place for each operator of a tree, so that the slowest path from a sensor to the consumer costs least.
//!
//! Dynamic programming gives the best placement if every place has room. If that placement overfills a place, the search
//! branches on which of the operators there must go elsewhere. It takes the cheapest branch first, so the result is
//! still optimal.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

/// How many pairs of places the search may look at before it settles for a placement that merely fits.
const MAX_STEPS: usize = 12_000_000;
const MAX_BRANCHES: usize = 20_000;
/// Off an edge's link, bytes are cheap but not free: carrying them for this many microseconds costs one toll. So of two
/// places on one path, the place that shrinks the data sooner wins.
const TOLL_DISTANCE: u64 = 1 << 21;

/// Costs are in microseconds.
#[derive(Clone, Debug, Default)]
pub struct Problem {
    /// The delay from each place to each other place, row by row.
    pub delays: Vec<u32>,
    /// For each place, whether it is behind a link of its own. Crossing that link costs a toll.
    pub is_edge: Vec<bool>,
    pub consumer: usize,
    /// A task comes after the task that it feeds. A sensor is a task with one site.
    pub tasks: Vec<Task>,
    /// How many tasks each pool has room for.
    pub pools: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct Task {
    /// `None` is the consumer.
    pub feeds: Option<usize>,
    /// The cost of sending the task's output over an edge's link.
    pub toll: u32,
    /// The sum of the tolls of all tasks that feed the same task, since their outputs arrive over one link.
    pub joint_toll: u32,
    /// Where the task may run. Of sites that cost the same, the first is taken.
    pub sites: Vec<Site>,
}

#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub place: usize,
    pub work: u32,
    pub pool: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Solution {
    pub cost: u64,
    /// For each task, the index of the site that was chosen.
    pub sites: Vec<usize>,
}

/// Tasks, each with a pool that it is kept out of.
type Bans = BTreeSet<(usize, usize)>;

/// The cost of a banned site.
const NEVER: u64 = u64::MAX / 2;

impl Problem {
    #[inline]
    pub fn transit(&self, from: usize, to: usize, task: &Task) -> u64 {
        let delay = u64::from(self.delays[from * self.is_edge.len() + to]);
        let joint_toll = u64::from(task.joint_toll);
        let tolls = u64::from(self.is_edge[from]) * u64::from(task.toll) + u64::from(self.is_edge[to]) * joint_toll;
        if from == to { 0 } else { delay + tolls + delay * joint_toll / TOLL_DISTANCE }
    }

    pub fn cost_of(&self, sites: &[usize]) -> u64 {
        let mut slowest = vec![0; self.tasks.len()];
        let mut total = 0;
        for (at, task) in self.tasks.iter().enumerate().rev() {
            let site = task.sites[sites[at]];
            let to = task.feeds.map_or(self.consumer, |next| self.tasks[next].sites[sites[next]].place);
            let arrival = slowest[at] + u64::from(site.work) + self.transit(site.place, to, task);
            let waits = task.feeds.map_or(&mut total, |next| &mut slowest[next]);
            *waits = arrival.max(*waits);
        }
        total
    }

    /// The first pool that is overfilled, with one more of its tasks than it has room for.
    fn overfilled(&self, sites: &[usize]) -> Option<(usize, Vec<usize>)> {
        let mut users: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        self.tasks.iter().zip(sites).enumerate().find_map(|(at, (task, site))| {
            let pool = task.sites[*site].pool?;
            users.entry(pool).or_default().push(at);
            (users[&pool].len() > self.pools[pool]).then(|| (pool, users[&pool].clone()))
        })
    }

    /// `None` if nothing fits.
    pub fn solve(&self) -> Option<Solution> {
        let sites = |task: Option<usize>| task.map_or(1, |task| self.tasks[task].sites.len());
        let steps: usize = self.tasks.iter().map(|task| task.sites.len() * sites(task.feeds)).sum();
        let mut left = (MAX_STEPS / steps.max(1)).min(MAX_BRANCHES);
        let mut tried = BTreeSet::new();
        let first = self.best_despite(&Bans::new())?;
        // Of branches that cost the same, the deepest is the nearest to fitting.
        let mut branches = BinaryHeap::from([(Reverse(first.cost), 0, Bans::new(), first.sites)]);
        while let Some((Reverse(cost), _, bans, sites)) = branches.pop() {
            let Some((pool, users)) = self.overfilled(&sites) else { return Some(Solution { cost, sites }) };
            if left < users.len() {
                return self.fit_greedily(sites);
            }
            left -= users.len();
            for bans in users.into_iter().map(|task| &bans | &Bans::from([(task, pool)])) {
                let best = tried.insert(bans.clone()).then(|| self.best_despite(&bans)).flatten();
                branches.extend(best.map(|best| (Reverse(best.cost), bans.len(), bans, best.sites)));
            }
        }
        None
    }

    fn best_despite(&self, bans: &Bans) -> Option<Solution> {
        let is_banned = |task: usize, site: &Site| site.pool.is_some_and(|pool| bans.contains(&(task, pool)));
        // For each task and site, first when its slowest input would arrive, and then when its output would leave.
        let mut ready = Vec::from_iter(self.tasks.iter().map(|task| vec![0; task.sites.len()]));
        let best_for = |task: &Task, ready: &[u64], to: usize| {
            let arrivals = task.sites.iter().zip(ready).map(|(site, ready)| ready + self.transit(site.place, to, task));
            arrivals.zip(0..).min().filter(|(arrival, _)| *arrival < NEVER).unwrap_or((NEVER, 0))
        };
        for (at, task) in self.tasks.iter().enumerate().rev() {
            let (earlier, own) = ready.split_at_mut(at);
            for (site, ready) in task.sites.iter().zip(&mut own[0]) {
                *ready = if is_banned(at, site) { NEVER } else { *ready + u64::from(site.work) };
            }
            if let Some(next) = task.feeds {
                for (site, waits) in self.tasks[next].sites.iter().zip(&mut earlier[next]) {
                    *waits = best_for(task, &own[0], site.place).0.max(*waits);
                }
            }
        }
        let mut solution = Solution { cost: 0, sites: Vec::with_capacity(self.tasks.len()) };
        for (task, ready) in self.tasks.iter().zip(&ready) {
            let to = task.feeds.map_or(self.consumer, |next| self.tasks[next].sites[solution.sites[next]].place);
            let (arrival, site) = Some(best_for(task, ready, to)).filter(|(arrival, _)| *arrival < NEVER)?;
            solution.cost = solution.cost.max(arrival);
            solution.sites.push(site);
        }
        Some(solution)
    }

    /// Takes tasks out of overfilled pools one at a time, each time the task that costs least to move.
    fn fit_greedily(&self, mut sites: Vec<usize>) -> Option<Solution> {
        while let Some((_, users)) = self.overfilled(&sites) {
            let mut room = self.pools.clone();
            for pool in self.tasks.iter().zip(&sites).filter_map(|(task, site)| task.sites[*site].pool) {
                room[pool] = room[pool].saturating_sub(1);
            }
            let moves = users.iter().flat_map(|task| (0..self.tasks[*task].sites.len()).map(move |site| (*task, site)));
            let open =
                moves.filter(|(task, site)| self.tasks[*task].sites[*site].pool.is_none_or(|pool| room[pool] > 0));
            let (task, site) = open.min_by_key(|(task, site)| {
                let before = std::mem::replace(&mut sites[*task], *site);
                let cost = self.cost_of(&sites);
                sites[*task] = before;
                cost
            })?;
            sites[task] = site;
        }
        Some(Solution { cost: self.cost_of(&sites), sites })
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Delays need not be the same both ways, nor any shorter than a detour.
    fn random_problem(random: &mut Rng, tasks: usize, places: usize) -> Problem {
        let task = |at: usize, random: &mut Rng| {
            let sites = (0..random.usize(1..=places.min(4))).map(|_| {
                let place = random.usize(..places);
                Site { place, work: random.u32(..3000), pool: (random.u8(..5) > 0).then_some(place) }
            });
            let sites = sites.collect();
            Task {
                feeds: random.usize(..=at).checked_sub(1),
                toll: random.u32(..4000),
                joint_toll: random.u32(..8000),
                sites,
            }
        };
        Problem {
            delays: (0..places * places).map(|_| random.u32(..10000)).collect(),
            is_edge: (0..places).map(|_| random.bool()).collect(),
            consumer: random.usize(..places),
            pools: (0..places).map(|_| random.usize(..4)).collect(),
            tasks: (0..tasks).map(|at| task(at, random)).collect(),
        }
    }

    /// Written from the definition, without the solver's help: the cost of the most expensive path from any task.
    fn cost_by_definition(problem: &Problem, sites: &[usize]) -> Option<u64> {
        let site = |task: usize| problem.tasks[task].sites[sites[task]];
        let path = |first: usize| {
            let costs = std::iter::successors(Some(first), |task| problem.tasks[*task].feeds).map(|task| {
                let (from, to) =
                    (site(task).place, problem.tasks[task].feeds.map_or(problem.consumer, |it| site(it).place));
                let Task { toll, joint_toll, .. } = problem.tasks[task];
                let delay = problem.delays[from * problem.is_edge.len() + to];
                let tolls = toll * u32::from(problem.is_edge[from]) + joint_toll * u32::from(problem.is_edge[to]);
                site(task).work + if from == to { 0 } else { delay + tolls + ((delay * joint_toll) >> 21) }
            });
            costs.map(u64::from).sum::<u64>()
        };
        let fits =
            |(pool, room): (usize, &usize)| (0..sites.len()).filter(|it| site(*it).pool == Some(pool)).count() <= *room;
        (0..sites.len()).map(path).max().filter(|_| problem.pools.iter().enumerate().all(fits))
    }

    #[test]
    fn the_solver_equals_brute_force() {
        let (mut solved, mut constrained) = (0, 0);
        for seed in 0..4000 {
            let mut random = Rng::with_seed(seed);
            let problem = random_problem(&mut random, 1 + seed as usize % 7, 2 + seed as usize % 5);
            let every = (0..problem.tasks.iter().map(|task| task.sites.len()).product()).map(|mut number: usize| {
                let digit = |task: &Task| {
                    let site = number % task.sites.len();
                    number /= task.sites.len();
                    site
                };
                Vec::from_iter(problem.tasks.iter().map(digit))
            });
            let (best, found) = (every.filter_map(|sites| cost_by_definition(&problem, &sites)).min(), problem.solve());
            assert_eq!(
                found.as_ref().map(|it| (Some(it.cost), cost_by_definition(&problem, &it.sites))),
                best.map(|_| (best, best)),
                "seed {seed}"
            );
            solved += usize::from(best.is_some());
            constrained += usize::from(best > problem.best_despite(&Bans::new()).map(|it| it.cost));
        }
        assert!((2000..3900).contains(&solved) && constrained > 500, "{solved} {constrained}");
    }

    #[test]
    fn a_case_too_large_to_search_is_still_given_a_placement_that_fits() {
        let mut problem = random_problem(&mut Rng::with_seed(1), 12, 200);
        problem.pools = vec![1; 200];
        for (at, task) in problem.tasks.iter_mut().enumerate() {
            let sites = (0..200).map(|place| Site { place, work: 1, pool: Some(place) });
            (task.feeds, task.sites) = (at.checked_sub(1), sites.collect());
        }
        let found = problem.solve().unwrap();
        assert_eq!(cost_by_definition(&problem, &found.sites), Some(found.cost));
    }
}
