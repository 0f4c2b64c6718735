//! What is plotted: the page's four sections of plots, and the figure for docs.

use super::plot::{Axis, Line, STYLE, Strip, Timeline, WIDTH};
use super::scale::{Scale, peak};
use super::tables::{left_out, note, worst};
use super::words::{NAME, SENTENCE, bytes, counted, decimal, escaped, millis};
use super::{LinkReport, ProviderSeries, Report};

/// A plot has no more lines than there are colours that are easy to tell apart.
const COLOURS: [&str; 5] = ["c0", "c1", "c2", "c3", "c4"];
const MAX_STRIPS: usize = 20;
const TALL: usize = 220;
const SHORT: usize = 130;

impl Report {
    /// A standalone SVG file: the total backlog and the number of edges connected, as the paper's figures plot them.
    pub fn figure(&self) -> String {
        let timeline = Timeline::new(self);
        let backlog = self.total_backlog();
        let edges = self.connected_edges();
        let plot = timeline.plot(&backlog_label(&backlog), 240, &backlog, edges.as_ref());
        let title = escaped(self.heading(), 70);
        let comparison = escaped(&self.comparison().unwrap_or_default(), SENTENCE);
        let lines = backlog.lines.iter().chain(edges.iter().flat_map(|axis| &axis.lines));
        let legend = lines.zip([0, 170]).map(|(Line { name, class, .. }, x)| {
            format!(r#"<path class="line {class}" d="M{x} 281h22"/><text x="{}" y="285">{name}</text>"#, x + 28)
        });
        let legend = legend.collect::<String>();
        let key = timeline.key();
        let width = WIDTH + 110;
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="410" viewBox="0 0 {width} 410" role="img">
<title>{title}</title>
<style>{STYLE}</style>
<rect width="100%" height="100%" fill="#fff"/>
<text x="64" y="28" style="font-size:17px;font-weight:600;fill:#1b2733">{title}</text>
<text x="64" y="50" style="font-size:14px;fill:#1b2733">{comparison}</text>
<svg x="64" y="90" width="{WIDTH}" height="240" overflow="visible">
{plot}{legend}<text y="305">{key}</text>
</svg>
</svg>
"##
        )
    }

    pub(super) fn backlog_plots(&self, timeline: &Timeline) -> String {
        let total = self.total_backlog();
        let mut html = note(&format!(
            "Items that are owed to a circuit and not yet safe at the next provider. A provider counts none while it is \
             not running. {}",
            timeline.key()
        ));
        html += &chart(timeline, &backlog_label(&total), TALL, &total, self.connected_edges().as_ref());
        let most = |provider: &ProviderSeries| provider.backlog.iter().flatten().max().map_or(0.0, |most| *most as f64);
        let holders: Vec<_> = self.series.providers.iter().filter(|provider| most(provider) > 0.0).collect();
        if holders.is_empty() {
            return html;
        }
        let lines = worst(&holders, COLOURS.len(), |provider| most(provider)).into_iter().zip(COLOURS);
        let lines = lines.map(|(provider, class)| {
            let values = provider.backlog.iter().map(|items| items.map(|items| items as f64)).collect();
            Line { name: provider.name.clone(), class, values }
        });
        let each = axis("Items queued at each provider", Scale::count, lines.collect());
        html += &chart(timeline, "Each provider's backlog over time", SHORT, &each, None);
        html + &left_out(COLOURS.len(), holders.len(), "providers whose backlogs grew largest")
    }

    pub(super) fn connectivity_plots(&self, timeline: &Timeline) -> String {
        let mut html = note("A provider is connected while it has a link to any peer, by its own account.");
        if let Some(edges) = self.connected_edges() {
            let fewest = values(&edges.lines).fold(f64::INFINITY, f64::min);
            let label = format!("Edges connected over time: {} at the fewest", decimal(fewest));
            html += &format!("<figure>{}</figure>\n", timeline.plot(&label, SHORT, &edges, None));
        }
        let providers = &self.series.providers;
        if providers.is_empty() {
            return html;
        }
        let lapses = |provider: &ProviderSeries| provider.connected.iter().filter(|is| !**is).count() as f64;
        let strips = worst(providers, MAX_STRIPS, lapses).into_iter().map(|provider| {
            let state = |(is_connected, backlog): (&bool, &Option<u64>)| match (is_connected, backlog) {
                (true, _) => "up",
                (false, Some(_)) => "cut",
                (false, None) => "off",
            };
            // Rounded down, so that 100% means always.
            let percent = (100.0 - 100.0 * lapses(provider) / provider.connected.len().max(1) as f64).floor();
            Strip {
                label: format!("{}{} · {percent}%", provider.name, if provider.is_core { " (core)" } else { "" }),
                states: provider.connected.iter().zip(&provider.backlog).map(state).collect(),
            }
        });
        html += &format!(
            "<figure>{}{}</figure>\n",
            timeline.strips("When each provider was connected", &strips.collect::<Vec<_>>()),
            legend([("up", "connected (% of the time)"), ("cut", "cut off"), ("off", "not running")].into_iter(), "")
        );
        html + &left_out(MAX_STRIPS, providers.len(), "providers that were connected least")
    }

    pub(super) fn delay_plot(&self, timeline: &Timeline) -> String {
        let lines = vec![
            Line { name: "median".into(), class: "c0", values: self.series.delay_median_ms.clone() },
            Line { name: "maximum".into(), class: "c1", values: self.series.delay_max_ms.clone() },
        ];
        let Some(least) = values(&lines).reduce(f64::min) else { return note("No reading arrived.") };
        let label = format!("Median and maximum delay over time: {} at most", millis(peak(values(&lines))));
        let delay = axis("Delay", |most| Scale::delay(least, most), lines);
        note(
            "Plotted at the time of arrival, so an outage shows as a peak at its end. A break means that nothing arrived.",
        ) + &chart(timeline, &label, TALL, &delay, None)
    }

    pub(super) fn link_plots(&self, timeline: &Timeline) -> String {
        let times = &self.series.time_s;
        let rates = |bytes: &dyn Fn(usize) -> f64| {
            let intervals = times.iter().zip([&0.0].into_iter().chain(times)).map(|(end, start)| end - start);
            intervals.enumerate().map(|(at, seconds)| (seconds > 0.0).then(|| bytes(at) / seconds)).collect()
        };
        let carried = |link: &LinkReport, at: usize| link.bytes.get(at).map_or(0.0, |bytes| *bytes as f64);
        let draw = |caption, height, lines: Vec<Line>| {
            let label = format!("{caption}, over time: {} at most", bytes(peak(values(&lines))));
            chart(timeline, &label, height, &axis(caption, Scale::rate, lines), None)
        };
        let lines = worst(&self.links, COLOURS.len(), LinkReport::both_ways).into_iter().zip(COLOURS);
        let lines = lines.map(|(link, class)| Line {
            name: format!("{} ↔ {}", link.from, link.to),
            class,
            values: rates(&|at| carried(link, at)),
        });
        let mut html = draw("Bytes a second on each link", TALL, lines.collect());
        if self.links.len() > COLOURS.len() {
            html += &left_out(COLOURS.len(), self.links.len(), "links that carried most");
            let values = rates(&|at| self.links.iter().map(|link| carried(link, at)).sum());
            html +=
                &draw("Bytes a second in all", SHORT, vec![Line { name: "all links".into(), class: "total", values }]);
        }
        html
    }

    fn total_backlog(&self) -> Axis {
        let total = |at| self.series.providers.iter().filter_map(|p| *p.backlog.get(at)?).map(|n| n as f64).sum();
        let values = (0..self.series.time_s.len()).map(|at| Some(total(at))).collect();
        axis("Items queued", Scale::count, vec![Line { name: "total backlog (left)".into(), class: "total", values }])
    }

    fn connected_edges(&self) -> Option<Axis> {
        let edges: Vec<_> = self.series.providers.iter().filter(|provider| !provider.is_core).collect();
        let count = |at| edges.iter().filter(|edge| edge.connected.get(at) == Some(&true)).count() as f64;
        let values = (0..self.series.time_s.len()).map(|at| Some(count(at))).collect();
        let lines = vec![Line { name: "edges connected (right)".into(), class: "edges", values }];
        (!edges.is_empty()).then(|| Axis { caption: "Edges connected", scale: Scale::out_of(edges.len()), lines })
    }
}

impl LinkReport {
    pub(super) fn both_ways(&self) -> f64 {
        self.sent_bytes as f64 + self.received_bytes as f64
    }
}

fn values(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().flat_map(|line| line.values.iter().flatten().copied()).filter(|value| value.is_finite())
}

fn axis(caption: &'static str, scale_up_to: impl Fn(f64) -> Scale, lines: Vec<Line>) -> Axis {
    Axis { caption, scale: scale_up_to(peak(values(&lines))), lines }
}

fn backlog_label(total: &Axis) -> String {
    let most = counted(peak(values(&total.lines)) as usize, "item");
    format!("The total backlog over time, {most} at most, and the number of edges connected")
}

fn chart(timeline: &Timeline, label: &str, height: usize, left: &Axis, right: Option<&Axis>) -> String {
    let lines = [left].into_iter().chain(right).flat_map(|axis| &axis.lines);
    let legend = legend(lines.map(|line| (line.class, line.name.as_str())), "line ");
    format!("<figure>{}{legend}</figure>\n", timeline.plot(label, height, left, right))
}

fn legend<'a>(entries: impl Iterator<Item = (&'a str, &'a str)>, kind: &str) -> String {
    let entries = entries.map(|(class, name)| {
        let swatch = format!(r#"<path d="M1 5h20" class="{kind}{class}"/>"#);
        format!(r#"<span><svg width="22" height="10" aria-hidden="true">{swatch}</svg>{}</span>"#, escaped(name, NAME))
    });
    format!("<figcaption>{}</figcaption>", entries.collect::<String>())
}
