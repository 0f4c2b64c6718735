//! What tracked queries cost: `cargo bench --bench tracking`, or with `-- curves`, `rates`, `operator` or `site` just that
//! trial. `docs/reference/performance.md` has the method and the figures.

mod links;
mod operator;
mod periodic;
mod plot;
mod readings;
mod site;

use links::{Pace, query, tracked_bytes};
use plot::Panel;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Each with four bounds. The second is the one that the tables are for.
const QUERIES: [(&str, &str, [f64; 4]); 7] = [
    ("Median", "SELECT median(temperature) FROM r", [0.01, 0.02, 0.05, 0.1]),
    ("Heavy hitters", "SELECT heavy_hitters(tag, 0.1) FROM r", [0.01, 0.02, 0.05, 0.1]),
    ("Distinct count", "SELECT count(DISTINCT tag) FROM r", [0.05, 0.1, 0.2, 0.3]),
    ("Intersection", "SELECT count(*) FROM (SELECT tag FROM r INTERSECT SELECT tag + 1 FROM r)", [0.05, 0.1, 0.2, 0.3]),
    ("Self-join size", "SELECT count(*) FROM r a JOIN r b USING (temperature)", [0.05, 0.1, 0.2, 0.3]),
    ("Two-way join size", "SELECT count(*) FROM r a JOIN r b ON a.tag = b.tag + 1", [0.05, 0.1, 0.2, 0.3]),
    ("Wavelets", "SELECT wavelets(round(temperature * 10), 0, 1023, 10) FROM r", [0.05, 0.1, 0.2, 0.3]),
];
const SHIPPED: &str = r#"<producer topic="r"/>"#;

fn main() -> Outcome<()> {
    let chosen = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    let trials =
        [("curves", curves as fn() -> Outcome<()>), ("rates", rates), ("operator", operator::run), ("site", site::run)];
    trials.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|it| it == name)).try_for_each(|it| it.1())
}

fn curves() -> Outcome<()> {
    let pace = Pace { posts: 1000, readings: 200, millis: 100 };
    let (shipped, mut panels) = (tracked_bytes(SHIPPED, pace)?, Vec::new());
    println!("link kB for 800,000 readings at four sites; a circuit of them takes {:.0}", shipped / 1e3);
    for (title, select, bounds) in QUERIES {
        let (mut lines, is_static) = (Vec::new(), select.contains("DISTINCT") || select.contains("INTERSECT"));
        let mut line = |name, measure: &dyn Fn(String) -> Outcome<f64>| {
            let bytes = Outcome::<Vec<_>>::from_iter(bounds.map(|bound| measure(format!("{select} WITHIN {bound}"))))?;
            println!("{title}, {name}, within {bounds:?}: {:.0?}", Vec::from_iter(bytes.iter().map(|it| it / 1e3)));
            lines.push((name, bytes));
            Outcome::Ok(())
        };
        line("circuit", &|_| Ok(shipped))?;
        line("periodic", &|sql| periodic::bytes(&sql, pace))?;
        for model in &["static", "linear", "acceleration"][..if is_static { 1 } else { 3 }] {
            line(model, &|sql| tracked_bytes(&query(&format!("{sql} MODEL {model}")), pace))?;
        }
        if !is_static {
            line("chosen", &|sql| tracked_bytes(&query(&sql), pace))?;
        }
        panels.push(Panel { title, bounds, lines });
    }
    let file = format!("{}/tracking.svg", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&file, plot::draw(&panels))?;
    println!("the plot is {file}");
    Ok(())
}

fn rates() -> Outcome<()> {
    const HOUR: u64 = 3600;
    let paces = [(HOUR / 10, 1, 10_000), (HOUR, 1, 1000), (HOUR, 10, 1000), (HOUR, 100, 1000)];
    let paces = paces.map(|(posts, readings, millis)| Pace { posts, readings, millis });
    let costs = |input: &str| Outcome::<Vec<_>>::from_iter(paces.map(|pace| tracked_bytes(input, pace)));
    let (shipped, idle) = (costs(SHIPPED)?, tracked_bytes(SHIPPED, Pace { readings: 0, ..paces[0] })?);
    println!("link bytes in the first hour over a circuit's, at 0.1, 1, 10 and 100 readings a second from each site");
    let ratios = |own: Vec<f64>| Vec::from_iter(own.iter().zip(&shipped).map(|(own, shipped)| own / shipped));
    println!("An idle link: {:.2?}", ratios(vec![idle; paces.len()]));
    for (title, select, [_, bound, ..]) in QUERIES {
        println!("{title} within {bound}: {:.2?}", ratios(costs(&query(&format!("{select} WITHIN {bound}")))?));
    }
    Ok(())
}
