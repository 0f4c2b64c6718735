//! The page: the verdict and the headline figures, then the plots, then the tables.

use super::Report;
use super::findings::{columns, delays};
use super::plot::{STYLE, Timeline};
use super::tables::{left_out, note};
use super::words::{NAME, SENTENCE, escaped, number, time};

const MAX_PROBLEMS: usize = 10;
const LONGEST_DESCRIPTION: usize = 4000;

impl Report {
    /// One page that needs no script and no other file. Equal reports give equal bytes.
    pub fn html(&self) -> String {
        let mut links = String::new();
        let mut sections = String::new();
        for (id, heading, body) in self.sections() {
            links += &format!("<a href=\"#{id}\">{heading}</a>");
            sections += &format!("<section id=\"{id}\"><h2>{heading}</h2>\n{body}</section>\n");
        }
        let description: String = self.description.chars().take(LONGEST_DESCRIPTION + 1).collect();
        let paragraphs = description.replace('\r', "");
        let paragraphs = paragraphs.split("\n\n").filter(|paragraph| !paragraph.trim().is_empty());
        format!(
            r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8"/>
<meta name="viewport" content="width=device-width, initial-scale=1"/>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'"/>
<title>{title} · Hourglass</title>
<style>
{STYLE}{page_style}</style>
</head>
<body>
<h1>{title}</h1>
{description}{setting}{verdict}{headlines}<nav>{links}</nav>
{sections}</body>
</html>
"#,
            title = escaped(self.heading(), 2 * NAME),
            page_style = include_str!("page.css"),
            description =
                paragraphs.map(|text| format!("<p>{}</p>\n", escaped(text, LONGEST_DESCRIPTION))).collect::<String>(),
            setting = note(&format!("{}. {}.", self.setting(), self.extent())),
            verdict = self.banner(),
            headlines = self.headlines(),
        )
    }

    fn banner(&self) -> String {
        let (verdict, reason) = self.verdict();
        let (class, sign) = if self.balanced { ("verdict", '✓') } else { ("verdict wrong", '✗') };
        let refusals = self.refusals().unwrap_or_default();
        let mut html = format!("<div class=\"{class}\"><p><strong>{sign} {verdict}</strong> {reason} {refusals}</p>\n");
        if !self.problems.is_empty() {
            let problems = self.problems.iter().take(MAX_PROBLEMS);
            let items: String = problems.map(|problem| format!("<li>{}</li>\n", escaped(problem, SENTENCE))).collect();
            html +=
                &format!("<ul>{items}</ul>{}", left_out(MAX_PROBLEMS, self.problems.len(), "problems that come first"));
        }
        let warnings = self.warnings.iter().take(MAX_PROBLEMS);
        html.extend(warnings.map(|warning| format!("<p>Warning: {}</p>\n", escaped(warning, SENTENCE))));
        html + "</div>\n"
    }

    fn headlines(&self) -> String {
        let ledger = columns(&[self.ledger]).into_iter().map(|column| {
            let count = (column.of)(&self.ledger);
            tile(column.name, &number(count), column.meaning, column.is_wrong && count > 0)
        });
        let mut html =
            format!("<h2>Ledger of readings</h2>\n{}<h2>Delay from posting to reading</h2>\n", tiles(ledger));
        html += &match self.delay {
            Some(delay) => {
                note(&format!(
                    "Deliveries: {}. A reading that two circuits got counts twice.",
                    number(self.ledger.deliveries)
                )) + &tiles(delays(delay).iter().map(|(name, value)| tile(name, value, "", false)))
            }
            None => note("No reading arrived."),
        };
        if let Some(reference) = &self.reference {
            let ours = match self.last_outage() {
                Some(last) => tile("this run", &last.recovery(), &last.place_and_time(), last.never_recovered()),
                None => tile("this run", "no outage", "", false),
            };
            let theirs = tile(&reference.source, &time(reference.recovery_s), "", false);
            html += "<h2>Recovery from the last outage</h2>\n";
            html += &note("From the end of the outage until everything that was waiting had arrived.");
            html += &tiles([ours, theirs].into_iter());
        }
        html
    }

    /// The id, heading and body of each section that has something to show.
    fn sections(&self) -> Vec<(&'static str, &'static str, String)> {
        let timeline = Timeline::new(self);
        let has_samples = !self.series.time_s.is_empty();
        let mut sections = Vec::new();
        if has_samples {
            sections.push(("backlog", "Backlog", self.backlog_plots(&timeline)));
            sections.push(("connectivity", "Connectivity", self.connectivity_plots(&timeline)));
            sections.push(("delay", "Delivery delay", self.delay_plot(&timeline)));
        } else {
            sections.push(("plots", "Plots", note("The run took no samples, so there is nothing to plot.")));
        }
        if !self.links.is_empty() {
            let about =
                note("What arrived, both ways, with encryption and TCP/IP headers but not TCP's acknowledgements.");
            let plots = if has_samples { self.link_plots(&timeline) } else { String::new() };
            sections.push(("links", "Bytes on each link", about + &plots + &self.link_table()));
        }
        if !self.faults.is_empty() {
            let about = note(&format!(
                "{}. Waiting counts the deliveries from or to the provider that were outstanding when the fault ended. \
                 It resumed with the first of them, and recovered with the last.",
                self.fault_summary()
            ));
            let comparison = self.comparison().map(|text| format!("<p><b>{}.</b></p>\n", escaped(&text, SENTENCE)));
            sections.push(("faults", "Faults", comparison.unwrap_or_default() + &about + &self.fault_table()));
        }
        if !self.patients.is_empty() {
            sections.push(("patients", "Patients", note(&(self.patient_summary() + ".")) + &self.patient_table()));
        }
        if !self.circuits.is_empty() {
            sections.push(("circuits", "Circuits", self.circuit_table()));
        }
        if !self.producers.is_empty() {
            sections.push(("producers", "Producers", self.producer_table()));
        }
        sections
    }
}

fn tile(name: &str, value: &str, remark: &str, is_wrong: bool) -> String {
    let class = if is_wrong { r#" class="wrong""# } else { "" };
    let name = escaped(name, NAME);
    let remark = escaped(remark, SENTENCE);
    format!("<div{class}><dt>{name}</dt><dd><b>{value}</b><small>{remark}</small></dd></div>\n")
}

fn tiles(tiles: impl Iterator<Item = String>) -> String {
    format!("<dl class=\"tiles\">\n{}</dl>\n", tiles.collect::<String>())
}
