//! Link bytes against the bound, with a panel for each query. Both axes are logarithmic.

pub struct Panel {
    pub title: &'static str,
    pub bounds: [f64; 4],
    pub lines: Vec<(&'static str, Vec<f64>)>,
}

/// A line's name, its label, its colour and its dashes.
const STYLES: [(&str, &str, &str, &str); 6] = [
    ("circuit", "A circuit of the readings", "#555", "none"),
    ("periodic", "Periodic summaries", "#555", "5 4"),
    ("static", "Static", "#e69f00", "none"),
    ("linear", "Linear growth", "#56b4e9", "none"),
    ("acceleration", "Velocity and acceleration", "#cc79a7", "none"),
    ("chosen", "Chosen by the sites", "#009e73", "2 3"),
];
const COLUMNS: usize = 4;
const CELL: (f64, f64) = (230.0, 230.0);
const AREA: (f64, f64) = (160.0, 160.0);
const DECADES: [&str; 5] = ["10 kB", "100 kB", "1 MB", "10 MB", "100 MB"];

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\">{words}</text>\n")
}

fn path(points: &[(f64, f64)], colour: &str, width: f64, dashes: &str) -> String {
    let points = Vec::from_iter(points.iter().map(|(x, y)| format!("{x:.0} {y:.1}"))).join("L");
    format!(
        "<path d=\"M{points}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"{width}\" stroke-dasharray=\"{dashes}\"/>\n"
    )
}

fn panel(Panel { title, bounds, lines }: &Panel) -> String {
    let x = |bound: f64| AREA.0 * (bound / bounds[0]).ln() / (bounds[3] / bounds[0]).ln();
    let y = |bytes: f64| AREA.1 * (1.0 - (bytes / 1e4).log10() / (DECADES.len() - 1) as f64);
    let mut svg = text(AREA.0 / 2.0, -12.0, "middle", &format!("<tspan font-weight=\"bold\">{title}</tspan>"));
    for (label, power) in DECADES.iter().zip(4..) {
        let level = y(10f64.powi(power));
        svg += &(path(&[(0.0, level), (AREA.0, level)], "#ddd", 1.0, "none") + &text(-6.0, level + 4.0, "end", label));
    }
    svg.extend(bounds.map(|bound| text(x(bound), AREA.1 + 16.0, "middle", &bound.to_string())));
    for (name, _, colour, dashes) in STYLES {
        for (_, bytes) in lines.iter().filter(|(own, _)| *own == name) {
            svg += &path(
                &Vec::from_iter(bounds.iter().zip(bytes).map(|(bound, it)| (x(*bound), y(*it)))),
                colour,
                2.0,
                dashes,
            );
        }
    }
    svg
}

fn key() -> String {
    let entry = |((_, label, colour, dashes), row): (&(&str, &str, &str, &str), u8)| {
        let y = 20.0 * f64::from(row);
        path(&[(-40.0, y), (-10.0, y)], colour, 2.0, dashes) + &text(-2.0, y + 4.0, "start", label)
    };
    text(-40.0, 4.0, "start", "Link bytes against the bound") + &String::from_iter(STYLES.iter().zip(1..).map(entry))
}

pub fn draw(panels: &[Panel]) -> String {
    let (width, height) = (CELL.0 * COLUMNS as f64 + 10.0, CELL.1 * (panels.len() / COLUMNS + 1) as f64);
    let cells = panels.iter().map(panel).chain([key()]).enumerate().map(|(at, cell)| {
        let (x, y) = (CELL.0 * (at % COLUMNS) as f64 + 60.0, CELL.1 * (at / COLUMNS) as f64 + 35.0);
        format!("<g transform=\"translate({x} {y})\">\n{cell}</g>\n")
    });
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
        String::from_iter(cells)
    )
}
