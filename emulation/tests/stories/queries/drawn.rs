//! Random queries, each in our dialect and in SQLite's.
//!
//! Topics `a` and `b` have a whole number `k`, a text `tag`, a float `x` and a whole number `y`, any of which may be
//! missing. The static table `kinds` has `k` and `label`.

use fastrand::Rng;

pub const KINDS: &str = "VALUES (0, 'zero'), (1, 'one'), (1, 'uno'), (3, NULL), (NULL, 'none')";

pub struct Drawn {
    pub ours: String,
    pub theirs: Theirs,
}

pub enum Theirs {
    /// Over whole tables, whose `_time` is in milliseconds.
    Whole(String),
    /// Over `wa` and `wb`, one window's rows, for every multiple of the slide.
    Windows { sql: String, slide: i64, ranges: [i64; 2] },
    /// Over `wa`, for every so many rows of each producer.
    Counts { sql: String, slide: i64, range: i64 },
    /// `inner` is as for windows, and fills the table `a` for `outer`, whose windows tumble.
    Stacked { inner: Box<Theirs>, outer: String, slide: i64 },
}

/// A piece of SQL. `{OURS¦THEIRS}` stands for what the dialects write differently.
fn dialect(sql: &str, is_ours: bool) -> String {
    let mut parts = sql.split(['{', '}']);
    let mut text = parts.next().unwrap().to_owned();
    while let (Some(choice), Some(rest)) = (parts.next(), parts.next()) {
        let (ours, theirs) = choice.split_once('¦').unwrap();
        text.extend([if is_ours { ours } else { theirs }, rest]);
    }
    text
}

struct Drawer(Rng);

pub fn draw(seed: u64) -> Drawn {
    Drawer(Rng::with_seed(seed)).query()
}

impl Drawer {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    fn number(&mut self, of: &str, depth: u8) -> String {
        match self.0.u8(..if depth == 0 { 4 } else { 12 }) {
            0 | 1 => format!("{of}.x"),
            2 => format!("{of}.y"),
            3 => format!("{of}.k"),
            4 => format!(
                "({} {} {})",
                self.number(of, depth - 1),
                self.pick(&["+", "-", "*"]),
                self.number(of, depth - 1)
            ),
            5 => format!("abs({} - 30)", self.number(of, depth - 1)),
            6 => format!("coalesce({}, -1)", self.number(of, depth - 1)),
            7 => format!("CASE WHEN {} THEN {} ELSE 2 END", self.condition(of, depth - 1), self.number(of, depth - 1)),
            8 if self.0.bool() => format!("({of}.y {{¦* 1.0}} / ({of}.k - 1))"),
            8 => format!("{{div({of}.y, {of}.k - 1)¦({of}.y / ({of}.k - 1))}}"),
            9 => format!("length({})", self.text(of)),
            10 => format!("nullif({of}.y % 3, 0)"),
            _ => format!("floor({of}.x / 4.0)"),
        }
    }

    fn text(&mut self, of: &str) -> String {
        self.pick(&[
            "T.tag",
            "upper(T.tag)",
            "substr(T.tag, 2, 2)",
            "(T.tag || ':' || T.k)",
            "replace(T.tag, 'a', 'oo')",
            "T._producer",
        ])
        .replace("T.", &format!("{of}."))
    }

    fn condition(&mut self, of: &str, depth: u8) -> String {
        match self.0.u8(..if depth == 0 { 6 } else { 9 }) {
            0 | 1 => format!(
                "{} {} {}",
                self.number(of, depth.min(1)),
                self.pick(&["<", ">=", "<>", ">"]),
                self.pick(&[1, 2, 28, 45, 90])
            ),
            2 => format!("{of}.k {}", self.pick(&["IN (0, 1, 3)", "NOT IN (2, 4)", "IN (1, NULL)", "BETWEEN 1 AND 3"])),
            3 => format!("{of}.y IS {}NULL", self.pick(&["NOT ", "NOT ", ""])),
            4 => format!("{} {}LIKE '%{}%'", self.text(of), self.pick(&["", "NOT "]), self.pick(&["a", "1", "e_"])),
            5 => format!(
                "{of}.k {}IN (SELECT k FROM kinds WHERE {})",
                self.pick(&["", "NOT "]),
                self.pick(&["k < 2", "label <> 'one'"])
            ),
            6 => format!("({} AND {})", self.condition(of, depth - 1), self.condition(of, depth - 1)),
            7 => format!("({} OR {})", self.condition(of, depth - 1), self.condition(of, depth - 1)),
            _ => format!("NOT ({})", self.condition(of, depth - 1)),
        }
    }

    fn filter(&mut self, of: &str) -> String {
        if self.0.bool() { self.condition(of, 2) } else { "1 = 1".to_owned() }
    }

    fn key(&mut self, of: &str) -> String {
        match self.0.u8(..4) {
            0 => format!("{of}.k"),
            1 => format!("{of}.y % 2"),
            2 => format!("{of}._producer"),
            _ => self.text(of),
        }
    }

    fn aggregate(&mut self, of: &str) -> String {
        let number = self.number(of, 1);
        match self.0.u8(..9) {
            0 => "count(*)".to_owned(),
            1 => format!("count(DISTINCT {})", self.key(of)),
            2 => format!("{}(DISTINCT {of}.y)", self.pick(&["sum", "avg"])),
            3 => format!("{}({})", self.pick(&["min", "max"]), self.text(of)),
            4 => format!("count(*) FILTER (WHERE {})", self.condition(of, 1)),
            5 => format!(
                "{{stddev({of}.x)¦sqrt(max(0, sum({of}.x * {of}.x) - 1.0 * sum({of}.x) * avg({of}.x)) / (count({of}.x) - 1))}}"
            ),
            _ => format!("{}({number})", self.pick(&["sum", "avg", "min", "max", "count"])),
        }
    }

    /// Whatever follows FROM and its tables, with the SELECT before it.
    fn grouped(&mut self, from: &str, of: &str) -> String {
        let keys = Vec::from_iter((0..self.0.usize(..3)).map(|_| self.key(of)));
        let aggregates = Vec::from_iter((0..self.0.usize(1..4)).map(|_| self.aggregate(of)));
        let columns = keys.iter().chain(&aggregates).enumerate().map(|(at, column)| format!("{column} AS c{at}"));
        let mut sql = format!("SELECT {} FROM {from}", Vec::from_iter(columns).join(", "));
        if keys.is_empty() {
            // A window with no rows gives none.
            return sql + "{¦ HAVING count(*) > 0}";
        }
        sql += &format!(" GROUP BY {}", keys.join(", "));
        if self.0.u8(..4) == 0 {
            sql += &format!(" HAVING count({of}.x) > {}", self.0.u8(..3));
        }
        if self.0.u8(..4) == 0 {
            let ties = String::from_iter((0..keys.len()).map(|at| format!(", c{at} DESC{{¦ NULLS FIRST}}")));
            sql += &format!(" ORDER BY count(*) DESC{ties} LIMIT 2{}", self.pick(&["", " OFFSET 1"]));
        }
        sql
    }

    fn query(&mut self) -> Drawn {
        let slide = self.pick(&[2, 5, 10]);
        let ranges = [(); 2].map(|()| self.pick(&[slide, slide, 3 * slide, slide + 1, slide / 2]));
        let [a, b] = [("a", ranges[0]), ("b", ranges[1])]
            .map(|(topic, range)| format!("{{{topic} [RANGE BY '{range} sec', SLIDE BY '{slide} sec']¦w{topic}}}"));
        let (filter, other) = (self.filter("r"), self.filter("s"));
        let windows =
            |sql: String| Theirs::Windows { sql, slide: slide * 1000, ranges: ranges.map(|range| range * 1000) };
        let [before, after] = [self.0.u8(..4), self.0.u8(..4)];
        let near = format!(
            "s._time >= r._time - {{INTERVAL '{before} sec'¦{before}000}} AND s._time - r._time < {{'{after}s'¦{after}000}}"
        );
        let near = if self.0.u8(..4) == 0 { format!("{near} AND s._producer = r._producer") } else { near };
        let kind = self.0.u8(..20);
        let sql = match kind {
            0 => format!("SELECT {} AS n, {} AS t FROM a r WHERE {filter}", self.number("r", 2), self.text("r")),
            1 => format!("SELECT r.x, r.tag FROM a r WHERE {filter} UNION ALL SELECT s.y, 'b' FROM b s WHERE {other}"),
            2 => format!(
                "SELECT r.y, kinds.label FROM a r {}JOIN kinds ON kinds.k = r.k WHERE {filter}",
                self.pick(&["", "LEFT "])
            ),
            3 => format!(
                "SELECT r.x, s.y FROM a r {}JOIN b s ON s.k = r.k AND {near} AND {other} WHERE {filter}",
                self.pick(&["", "LEFT "])
            ),
            4 => format!(
                "SELECT r.x FROM a r WHERE {filter} AND {}EXISTS (SELECT * FROM {} s WHERE s.k = r.k AND {near} AND {other})",
                self.pick(&["", "NOT "]),
                self.pick(&["a", "b"])
            ),
            5 => format!("SELECT r.x, (SELECT sum(s.y) FROM b s WHERE {near}) AS around FROM a r WHERE {filter}"),
            6..=9 => self.grouped(&format!("{a} r WHERE {filter}"), "r"),
            10 => {
                self.grouped(&format!("{a} r JOIN kinds ON kinds.k = r.k WHERE {filter} AND kinds.label <> 'uno'"), "r")
            }
            11 => {
                let join = self.pick(&["JOIN", "LEFT JOIN"]);
                self.grouped(&format!("{a} r {join} {b} s ON s.k = r.k AND {other} WHERE {filter}"), "s")
            }
            12 => format!("SELECT DISTINCT {} AS c FROM {a} r WHERE {filter}", self.key("r")),
            13 => format!(
                "SELECT r.k, r.x FROM {a} r WHERE r.y {} (SELECT s.y FROM {b} s WHERE {other})",
                self.pick(&["IN", "NOT IN"])
            ),
            14 => format!(
                "SELECT r.x FROM {a} r WHERE r.y > (SELECT avg(s.y) FROM {b} s WHERE {other} AND {})",
                self.pick(&["1 = 1", "s.k = r.k"])
            ),
            15 => {
                let rivals = format!("SELECT count(*) AS n FROM {a} s WHERE s.tag = r.tag GROUP BY s.k");
                let (ours, theirs) = (dialect(&rivals, true), dialect(&rivals, false));
                format!(
                    "SELECT r.k, r.tag FROM {a} r GROUP BY r.k, r.tag HAVING count(*) >= {{ALL ({ours})¦(SELECT coalesce(max(n), 0) FROM ({theirs}))}}"
                )
            }
            16 => {
                let (both, window) =
                    ("SELECT k, tag, x, y, _producer FROM", format!("[RANGE {}s, SLIDE {slide}s]", ranges[0]));
                let sql = self.grouped(
                    &format!(
                        "({both} {{a¦wa}} s WHERE {other} UNION ALL {both} {{b¦wb}}) r {{{window}¦}} WHERE {filter}"
                    ),
                    "r",
                );
                let theirs =
                    Theirs::Windows { sql: dialect(&sql, false), slide: slide * 1000, ranges: [ranges[0] * 1000; 2] };
                return Drawn { ours: dialect(&sql, true), theirs };
            }
            17 => {
                let (slide, range) = (self.0.i64(1..6), self.0.i64(1..9));
                let sql = self.grouped(&format!("{{a [ROWS {range}, SLIDE {slide}]¦wa}} r WHERE {filter}"), "r");
                return Drawn {
                    ours: dialect(&sql, true),
                    theirs: Theirs::Counts { sql: dialect(&sql, false), slide, range },
                };
            }
            _ => {
                let inner = format!(
                    "SELECT r.k, max(r.tag) AS tag, max(r.x) AS x, count(*) AS y, 'all' AS _producer FROM {a} r WHERE {filter} GROUP BY r.k"
                );
                let (ours, is_implied) = (dialect(&inner, true), kind == 19);
                let window = if is_implied { String::new() } else { format!("[RANGE {}s]", 4 * slide) };
                let outer = self.grouped(&format!("{{({ours}) {window}¦wa}} s WHERE {other}"), "s");
                let (inner, slide) =
                    (windows(dialect(&inner, false)).into(), if is_implied { slide * 1000 } else { slide * 4000 });
                return Drawn {
                    ours: dialect(&outer, true),
                    theirs: Theirs::Stacked { inner, outer: dialect(&outer, false), slide },
                };
            }
        };
        let theirs = if kind < 6 { Theirs::Whole(dialect(&sql, false)) } else { windows(dialect(&sql, false)) };
        Drawn { ours: dialect(&sql, true), theirs }
    }
}
