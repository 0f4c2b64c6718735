//! Draws lines and strips over a run's time axis, as SVG.
//!
//! A plot fills whatever width it is given, without a script. Its labels are placed by percentages and hang outside
//! it, so they keep their size on a phone; only an inner drawing, [`WIDTH`] units wide, is stretched.

use std::collections::BTreeSet;

use super::Report;
use super::scale::{Scale, peak};
use super::words::{NAME, SENTENCE, escaped};

pub(super) const STYLE: &str = include_str!("plot.css");
pub(super) const WIDTH: usize = 800;
/// A line has no more points than this, nor the shading more bands, however long the run.
const COLUMNS: usize = 400;
/// The shading darkens in this many steps with the number of faults under way.
const SHADES: usize = 4;
const STRIP_HEIGHT: usize = 26;

pub(super) struct Line {
    pub name: String,
    /// A class in `plot.css` or `page.css`.
    pub class: &'static str,
    /// One for each sample. The line breaks where there is none.
    pub values: Vec<Option<f64>>,
}

pub(super) struct Axis {
    pub caption: &'static str,
    pub scale: Scale,
    pub lines: Vec<Line>,
}

pub(super) struct Strip {
    pub label: String,
    /// The class of each sample.
    pub states: Vec<&'static str>,
}

/// What all the plots of a run share.
pub(super) struct Timeline<'a> {
    times: &'a [f64],
    scale: Scale,
    /// How many faults are under way in each column.
    depths: Vec<usize>,
    /// The columns of deaths, and of faults that take no time.
    instants: BTreeSet<usize>,
}

impl<'a> Timeline<'a> {
    pub(super) fn new(report: &'a Report) -> Timeline<'a> {
        let times = &report.series.time_s;
        let end = peak(times.iter().copied().chain([report.duration_s, report.settled_s]));
        let scale = Scale::time(end);
        let column = |time: f64| (scale.share(time) * COLUMNS as f64).round() as usize;
        let mut depths = vec![0; COLUMNS];
        let mut instants = BTreeSet::new();
        for fault in report.faults.iter().filter(|fault| fault.from_s <= end) {
            let first = column(fault.from_s).min(COLUMNS - 1);
            match fault.lasted_until() {
                Some(until) => {
                    for depth in &mut depths[first..column(until).max(first + 1)] {
                        *depth += 1;
                    }
                }
                None => drop(instants.insert(first)),
            }
        }
        Timeline { times, scale, depths, instants }
    }

    /// The legend for the marks of faults, if there are any.
    pub(super) fn key(&self) -> String {
        let shading = match self.depths.iter().max() {
            None | Some(0) => "",
            Some(1) => "Shaded: an outage or other fault. ",
            Some(_) => "Shaded: outages and other faults, darker where more overlap. ",
        };
        let ticks = if self.instants.is_empty() { "" } else { "Ticks on top: sudden faults, such as a crash." };
        format!("{shading}{ticks}").trim_end().into()
    }

    /// `label` is for screen readers.
    pub(super) fn plot(&self, label: &str, height: usize, left: &Axis, right: Option<&Axis>) -> String {
        let mut labels = String::new();
        let mut drawing = self.faults(height);
        let y = |scale: &Scale, value: f64| (1.0 - scale.share(value)) * height as f64;
        let grid: String =
            left.scale.ticks.iter().map(|(at, _)| format!("M0 {:.0}h{WIDTH}", y(&left.scale, *at))).collect();
        drawing += &path("grid", &grid);
        let sides = [
            (right, r#"x="100%" dx="7""#, r#"x="100%" text-anchor="end""#),
            (Some(left), r#"x="-7" text-anchor="end""#, r#"x="0""#),
        ];
        for (axis, tick_place, caption_place) in sides {
            let Some(Axis { caption, scale, lines }) = axis else { continue };
            let log = if scale.is_log() { " (log scale)" } else { "" };
            labels += &format!(r#"<text {caption_place} y="-12">{caption}{log}</text>"#);
            for (at, name) in &scale.ticks {
                labels += &format!(r#"<text {tick_place} y="{:.0}">{name}</text>"#, y(scale, *at) + 4.0);
            }
            // The first line matters most, so it is drawn on top.
            drawing.extend(lines.iter().rev().map(|line| self.line(line, |value| y(scale, value))));
        }
        self.frame(label, height, &drawing, &labels)
    }

    pub(super) fn strips(&self, label: &str, strips: &[Strip]) -> String {
        let mut labels = String::new();
        let mut drawing = String::new();
        let last = self.times.len().saturating_sub(1);
        let stride = self.times.len().div_ceil(COLUMNS).max(1);
        let x = |column: usize| self.times.get((column * stride).min(last)).map_or(0.0, |time| self.x(*time));
        for (row, strip) in strips.iter().enumerate() {
            let top = row * STRIP_HEIGHT;
            labels += &format!(r#"<text y="{}">{}</text>"#, top + 11, escaped(&strip.label, NAME));
            // Where samples share a column, a lapse in any of them shows.
            let states = strip.states.chunks(stride).map(|chunk| *chunk.iter().find(|s| **s != "up").unwrap_or(&"up"));
            let runs = runs(states);
            for class in ["up", "cut", "off"] {
                let bars = runs.iter().filter(|run| run.0 == class);
                let bar = |&(_, from, to)| format!("M{} {}h{}", x(from), top + 19, (x(to) - x(from)).max(2.0));
                drawing += &path(class, &bars.map(bar).collect::<String>());
            }
        }
        self.frame(label, strips.len() * STRIP_HEIGHT + 4, &drawing, &labels)
    }

    fn x(&self, time: f64) -> f64 {
        (self.scale.share(time) * WIDTH as f64).round()
    }

    fn frame(&self, label: &str, height: usize, drawing: &str, labels: &str) -> String {
        let mut marks = format!("M0 {height}h{WIDTH}");
        let mut times = String::new();
        for (index, (at, name)) in self.scale.ticks.iter().enumerate() {
            marks += &format!("M{} {height}v4", self.x(*at));
            let x = self.scale.share(*at) * 100.0;
            let y = height + 18;
            // A phone has no room for these.
            let class = if index % 2 == 1 && self.scale.ticks.len() > 4 { r#" class="spare""# } else { "" };
            times += &format!(r#"<text{class} x="{x:.2}%" y="{y}" text-anchor="middle">{name}</text>"#);
        }
        format!(
            "<svg class=\"plot\" role=\"img\" aria-label=\"{}\" width=\"100%\" height=\"{height}\" overflow=\"visible\">\
             <svg viewBox=\"0 0 {WIDTH} {height}\" preserveAspectRatio=\"none\" overflow=\"visible\">{drawing}{}</svg>\
             {labels}{times}</svg>\n",
            escaped(label, SENTENCE),
            path("axis", &marks)
        )
    }

    fn faults(&self, height: usize) -> String {
        let unit = WIDTH / COLUMNS;
        let deepest = self.depths.iter().copied().max().unwrap_or(0).max(1);
        let runs = runs(self.depths.iter().map(|depth| (depth * SHADES).div_ceil(deepest)));
        let mut drawing = String::new();
        for shade in (1..=SHADES).filter(|shade| runs.iter().any(|run| run.0 == *shade)) {
            // A band is a horizontal stroke as thick as the plot is high, which takes half the bytes of a rectangle.
            let mut bands = format!("M0 {}", height / 2);
            let mut pen = 0;
            for &(_, from, to) in runs.iter().filter(|run| run.0 == shade) {
                bands += &format!("m{} 0h{}", (from - pen) * unit, (to - from) * unit);
                pen = to;
            }
            let opacity = 0.04 + 0.04 * shade as f64;
            drawing += &format!(r#"<path class="shade" stroke-width="{height}" opacity="{opacity:.2}" d="{bands}"/>"#);
        }
        // Ticks closer than this would merge anyway.
        let ticks: BTreeSet<_> = self.instants.iter().map(|column| column / 3 * 3 * unit + 2).collect();
        drawing + &path("instant", &ticks.iter().map(|x| format!("M{x} 0v-7")).collect::<String>())
    }

    fn line(&self, line: &Line, y: impl Fn(f64) -> f64) -> String {
        // A count of edges holds until it changes. Its steps need no fractions, but a slope would wobble without them.
        let is_stepped = line.class == "edges";
        let round = |at: f64| if is_stepped { at.round() } else { (at * 10.0).round() / 10.0 };
        let point = |time: f64, value: f64| (round(self.scale.share(time) * WIDTH as f64), round(y(value)));
        let samples = self.times.iter().zip(&line.values);
        let points = samples.map(|(time, value)| value.filter(|v| v.is_finite()).map(|v| point(*time, v)));
        let mut strokes = String::new();
        let mut dots = String::new();
        for stretch in thinned(points.collect()).split(Option::is_none) {
            let mut points = stretch.iter().flatten().peekable();
            let Some(&(x, mut level)) = points.next() else { continue };
            if points.peek().is_none() {
                dots += &format!("M{x} {level}h0");
                continue;
            }
            strokes += &format!("M{x} {level}");
            while let Some(&(x, y)) = points.next() {
                if y != level {
                    strokes += &if is_stepped { format!("H{x}V{y}") } else { format!("L{x} {y}") };
                } else if points.peek().is_none_or(|next| next.1 != level && !is_stepped) {
                    strokes += &format!("H{x}");
                }
                level = y;
            }
        }
        path(&format!("line {}", line.class), &strokes) + &path(&format!("line {} dots", line.class), &dots)
    }
}

fn path(class: &str, data: &str) -> String {
    if data.is_empty() { String::new() } else { format!(r#"<path class="{class}" d="{data}"/>"#) }
}

/// Each run of equal values, with the index of its first and the index after its last.
fn runs<T: PartialEq>(values: impl Iterator<Item = T>) -> Vec<(T, usize, usize)> {
    let mut runs: Vec<(T, usize, usize)> = Vec::new();
    for (index, value) in values.enumerate() {
        match runs.last_mut() {
            Some(run) if run.0 == value => run.2 = index + 1,
            _ => runs.push((value, index, index + 1)),
        }
    }
    runs
}

/// At most [`COLUMNS`] of the points, with every peak and trough among them.
fn thinned(points: Vec<Option<(f64, f64)>>) -> Vec<Option<(f64, f64)>> {
    if points.len() <= COLUMNS {
        return points;
    }
    let extremes = |chunk: &[Option<(f64, f64)>]| {
        let present = || chunk.iter().flatten().copied();
        let top = present().min_by(|a, b| a.1.total_cmp(&b.1));
        let bottom = present().max_by(|a, b| a.1.total_cmp(&b.1));
        if top <= bottom { [top, bottom] } else { [bottom, top] }
    };
    points.chunks(points.len().div_ceil(COLUMNS / 2)).flat_map(extremes).collect()
}
