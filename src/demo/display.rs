//! The demo's progress, on stderr: its news as lines and, on a terminal, a table beneath them that is drawn afresh.
//!
//! Each frame leaves the terminal as it found it, so there is nothing to restore however the demo ends.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use super::ambulance::FLEET;
use super::board::{Board, Link, Row};
use crate::terminal;

pub(super) const FRAME: Duration = Duration::from_millis(100);
/// Between the lines of progress where there is no table.
const PLAIN_INTERVAL: Duration = Duration::from_secs(2);
/// With the other columns, the chart fills a terminal of 80.
const CHART_COLUMNS: usize = 30;
/// The backlog that a full bar stands for: about the longest outage's.
const CHART_TOP: u64 = 256;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// What is on its way over a healthy link, and is drawn as no backlog.
const IN_FLIGHT: u64 = 8;

pub(super) enum Display {
    Plain { next: Duration },
    Live(Table),
}

#[derive(Default)]
pub(super) struct Table {
    has_colour: bool,
    lines_drawn: usize,
    /// For each ambulance, its backlog at the end of each column of the chart.
    backlogs: [Vec<u64>; FLEET.len()],
}

impl Display {
    pub(super) fn new(headless: bool) -> Display {
        if headless || !io::stderr().is_terminal() || std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
            return Display::Plain { next: PLAIN_INTERVAL };
        }
        Display::Live(Table { has_colour: std::env::var_os("NO_COLOR").is_none(), ..Table::default() })
    }

    pub(super) fn show(&mut self, board: &Board) {
        let news = std::mem::take(&mut board.sheet().news);
        match self {
            // With stderr closed there is nobody to show.
            Display::Live(table) => drop(io::stderr().write_all(table.frame(board, &news).as_bytes())),
            Display::Plain { next } => {
                news.iter().for_each(terminal::say);
                if board.elapsed() >= *next {
                    *next = board.elapsed() + PLAIN_INTERVAL;
                    terminal::say(progress(board));
                }
            }
        }
    }
}

fn progress(board: &Board) -> String {
    let rows = &board.sheet().rows;
    let accepted: usize = rows.iter().map(|row| row.account.accepted.len()).sum();
    let delivered: usize = rows.iter().map(|row| row.account.delivered.len()).sum();
    let backlogs = rows.each_ref().map(|row| row.backlog.to_string()).join(", ");
    format!("{:4.1} s  {accepted} accepted, {delivered} delivered; backlogs {backlogs}", board.elapsed().as_secs_f64())
}

impl Table {
    fn frame(&mut self, board: &Board, news: &[String]) -> String {
        let share = board.elapsed().div_duration_f64(board.replay);
        let column = ((share * CHART_COLUMNS as f64) as usize).min(CHART_COLUMNS - 1);
        let heading =
            format!("{:4.1} s  LINK     ACCEPTED  DELIVERED  BACKLOG  OVER TIME", board.elapsed().as_secs_f64());
        let mut lines = vec![String::new(), self.paint("1", &heading)];
        for (index, row) in board.sheet().rows.iter().enumerate() {
            self.backlogs[index].resize(column + 1, row.backlog);
            self.backlogs[index][column] = row.backlog;
            lines.push(self.line(index, row));
        }
        // Up to the last table; then, with wrapping off so that each line stays one, write over it and clear the rest.
        let mut frame = format!("\r{}", "\x1b[A".repeat(self.lines_drawn));
        frame.extend(news.iter().map(|line| format!("{}\x1b[K\n", terminal::printable(line))));
        frame.push_str("\x1b[?7l");
        frame.extend(lines.iter().map(|line| format!("{line}\x1b[K\n")));
        self.lines_drawn = lines.len();
        frame + "\x1b[?7h\x1b[J"
    }

    fn line(&self, index: usize, row: &Row) -> String {
        let (colour, link) = match row.link {
            Link::Killed => ("31", "killed"),
            Link::Cut => ("33", "cut"),
            Link::Up if row.is_disconnected => ("33", "dialing"),
            Link::Up => ("32", "up"),
        };
        let bar = |backlog: &u64| match *backlog {
            0..=IN_FLIGHT => '·',
            backlog => BARS[(backlog.min(CHART_TOP - 1) * BARS.len() as u64 / CHART_TOP) as usize],
        };
        format!(
            "{:6}  {}  {:8}  {:9}  {:7}  {}",
            FLEET[index].name,
            self.paint(colour, &format!("{link:7}")),
            row.account.accepted.len(),
            row.account.delivered.len(),
            row.backlog,
            self.backlogs[index].iter().map(bar).collect::<String>()
        )
    }

    fn paint(&self, style: &str, text: &str) -> String {
        if self.has_colour { format!("\x1b[{style}m{text}\x1b[0m") } else { text.into() }
    }
}
