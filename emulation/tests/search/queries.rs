//! Draws the parents and the queries, in one seed of three.

use crate::Draft;

/// `A` and `B` are topics, and `W` is a window.
const QUERIES: [&str; 11] = [
    "SELECT value % 3 AS k, count(*) AS n, sum(value) AS s, max(n) AS last FROM A W WHERE value >= 10 GROUP BY k",
    "SELECT count(DISTINCT value) AS kinds, avg(value) AS mean, stddev(value) AS spread FROM A W",
    "SELECT _producer, count(*) AS n, min(n) AS first FROM A W GROUP BY _producer",
    "SELECT _producer, n, value FROM A W ORDER BY value DESC, 1, 2 LIMIT 2",
    "SELECT _producer, n FROM A WHERE value < 20",
    "SELECT _producer, sum(value) AS s FROM A [ROWS 6, SLIDE 3] GROUP BY _producer",
    "SELECT max(n) AS most FROM (SELECT value % 4 AS k, count(*) AS n FROM A W GROUP BY k) [RANGE 6s]",
    "SELECT a.n, b.n FROM A a JOIN B b ON a.value = b.value AND b._time BETWEEN a._time - '1s' AND a._time + '1s' WHERE a.value < 9",
    "SELECT n FROM A a WHERE value < 30 AND NOT EXISTS (SELECT * FROM B b WHERE b.value = a.value + 1 AND abs(b._time - a._time) < '2s')",
    "SELECT a._producer, a.n FROM A a WHERE value < 30 AND NOT EXISTS (SELECT * FROM B b WHERE b._producer = a._producer AND b.value > 80 AND b._time > a._time AND b._time < a._time + '1s')",
    "SELECT _producer, max(s) AS most FROM (SELECT _producer, sum(value) AS s FROM A W GROUP BY _producer) [RANGE 6s] GROUP BY _producer",
];

const TRACKED: [&str; 6] = [
    "SELECT count(*) AS n, sum(value) AS s, median(value) AS m, histogram(value, 0, 100, 5) AS h FROM A WITHIN 0.05",
    "SELECT value % 3 AS k, count(*) AS n, heavy_hitters(value / 10, 0.1) AS top FROM A GROUP BY k WITHIN 0.1",
    "SELECT count(*) AS n, count(DISTINCT n) AS kinds FROM A W WITHIN 0.2",
    "SELECT count(*) AS n FROM (SELECT n, value FROM A EXCEPT SELECT n, value FROM B ) WITHIN 0.2",
    "SELECT count(*) AS n, sum(a.value) AS s FROM A a JOIN B b USING (value) WITHIN 0.3",
    "SELECT count(*) AS n, frequency(value / 10, 3) AS f FROM A WITHIN 0.2 MODEL acceleration WEIGHT BY value",
];

impl Draft {
    /// Always an earlier core, so that chains of any length come about.
    pub fn parent(&mut self, index: usize) -> String {
        match self.has_queries && index > 0 && self.chance(70) {
            true => format!("parent = 'core-{}'", self.random.usize(..index.min(self.cores))),
            false => String::new(),
        }
    }

    /// A producer's `clocks` and `disorder`: one device or a gateway of several, which may run fast or slow.
    pub fn device_clocks(&mut self) -> String {
        let Some(random) = &mut self.clocks else { return String::new() };
        let errors = ["0s", "0s", "0s", "+500ms", "+8s", "+30s", "-2s", "-9s", "-25s", "-11m"];
        let devices = random.choice([1, 1, 2, 3]).unwrap();
        let clocks = Vec::from_iter((0..devices).map(|_| random.choice(errors).unwrap()));
        format!("clocks = {clocks:?}\ndisorder = '{}'", random.choice(["0s", "0s", "1s", "12s"]).unwrap())
    }

    pub fn queries(&mut self, topics: &[&str]) {
        for index in 0..if self.has_queries && !topics.is_empty() { self.random.usize(1..=3) } else { 0 } {
            let window = self.pick(&["[RANGE 1s]", "[RANGE 5s]", "[RANGE 6s, SLIDE 2s]", "[RANGE 3s, SLIDE 2s]"]);
            let (a, b) = (if self.chance(60) { "ward/+" } else { self.pick(topics) }, self.pick(topics));
            let sql = if self.chance(35) { self.pick(&TRACKED) } else { self.pick(&QUERIES) };
            let sql = sql.replace(" A ", &format!(" \"{a}\" ")).replace(" B ", &format!(" \"{b}\" "));
            let sql = format!("{sql} ").replace(" W ", &format!(" {window} "));
            let at = if self.chance(25) { self.any_time() } else { 0 };
            let (provider, name) = (self.any_provider(), format!("query-{index}"));
            let lines = [
                format!("provider = '{provider}'\nname = '{name}'\nat = '{at}ms'\nsql = '''{sql}'''"),
                self.maybe(70, "lateness", &["0s", "500ms", "2s"]),
                self.maybe(30, "idle", &["1s", "5s"]),
                self.maybe(20, "max_wait", &["2s", "10s"]),
                self.consumer_pause(at),
            ];
            self.note_event(at);
            self.table("circuit", &lines);
            self.movable = ["query-1", "query-1", "merge-1"].map(str::to_owned).into();
            self.moves(&provider, &name, at);
        }
    }
}
