//! A run's progress, on stderr: lines of news and, for real nodes on a terminal, a table beneath them that is drawn
//! afresh. A virtual run says nothing unless it takes a while.
//!
//! Each frame leaves the terminal as it found it, so there is nothing to restore however the run ends.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hourglass_emulation::play::{Progress, ProgressListener};
use hourglass_emulation::report::Mode;
use hourglass_emulation::scenario::Scenario;

use crate::terminal;

/// The time between progress lines, when there is no live table.
const PLAIN_INTERVAL: Duration = Duration::from_secs(2);
/// With the other columns, the chart fills a terminal of 80.
const CHART_COLUMNS: usize = 40;
const NAME_COLUMNS: usize = 18;
/// With its heading and some news, the table fits a terminal of 24.
const MAX_ROWS: usize = 16;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// This many items are in flight on a healthy link, and are not drawn as a backlog.
const IN_FLIGHT: u64 = 4;

pub(super) struct Display<'a> {
    scenario: &'a Scenario,
    mode: Mode,
    is_live: bool,
    has_colour: bool,
    screen: Mutex<Screen>,
}

struct Screen {
    next_line: Instant,
    news: Vec<String>,
    lines_drawn: usize,
    /// For each provider, its greatest backlog in each column of the chart.
    backlogs: Vec<Vec<u64>>,
}

impl<'a> Display<'a> {
    pub(super) fn new(scenario: &'a Scenario, mode: Mode, is_headless: bool) -> Display<'a> {
        let is_terminal = io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        let backlogs = vec![Vec::new(); scenario.providers.len()];
        Display {
            scenario,
            mode,
            is_live: mode == Mode::Real && !is_headless && is_terminal && backlogs.len() <= MAX_ROWS,
            has_colour: std::env::var_os("NO_COLOR").is_none(),
            screen: Screen { next_line: Instant::now() + PLAIN_INTERVAL, news: Vec::new(), lines_drawn: 0, backlogs }
                .into(),
        }
    }

    fn screen(&self) -> MutexGuard<'_, Screen> {
        self.screen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn totals(&self, Progress { time, accepted, deliveries, providers }: &Progress) -> String {
        let time = time.as_secs_f64();
        let duration = self.scenario.duration.as_secs_f64();
        let waiting: u64 = providers.iter().flatten().map(|(backlog, _)| backlog).sum();
        format!("{time:4.1} s of {duration}: {accepted} accepted, {deliveries} read by consumers, {waiting} waiting")
    }

    fn frame(&self, screen: &mut Screen, progress: &Progress) -> String {
        let share = progress.time.div_duration_f64(self.scenario.duration);
        let column = ((share * CHART_COLUMNS as f64) as usize).min(CHART_COLUMNS - 1);
        for (chart, status) in screen.backlogs.iter_mut().zip(&progress.providers) {
            chart.resize(column + 1, 0);
            chart[column] = chart[column].max(status.map_or(0, |(backlog, _)| backlog));
        }
        let top = screen.backlogs.iter().flatten().max().map_or(1, |top| top + 1);
        let heading = format!("{:NAME_COLUMNS$}  LINK     BACKLOG  OVER TIME", "PROVIDER");
        let mut lines = vec![String::new(), self.paint("1", &heading)];
        for ((provider, chart), status) in self.scenario.providers.iter().zip(&screen.backlogs).zip(&progress.providers)
        {
            let (colour, link, backlog) = match status {
                None => ("31", "stopped", String::new()),
                Some((backlog, false)) => ("33", "dialing", backlog.to_string()),
                Some((backlog, true)) => ("32", "up", backlog.to_string()),
            };
            let bar = |it: &u64| if *it <= IN_FLIGHT { '·' } else { BARS[(it * BARS.len() as u64 / top) as usize] };
            let link = self.paint(colour, &format!("{link:7}"));
            let chart = String::from_iter(chart.iter().map(bar));
            lines
                .push(format!("{:NAME_COLUMNS$.NAME_COLUMNS$}  {link}  {backlog:>7}  {chart}", provider.name.as_str()));
        }
        lines.push(self.totals(progress));
        // Up to the last table; then, with wrapping off so that each line stays one, write over it and clear the rest.
        let mut frame = format!("\r{}", "\x1b[A".repeat(screen.lines_drawn));
        frame.extend(
            screen.news.drain(..).map(|line| format!("{}\x1b[K\n", hourglass_sinks::terminal::printable(&line))),
        );
        frame.push_str("\x1b[?7l");
        frame.extend(lines.iter().map(|line| format!("{line}\x1b[K\n")));
        screen.lines_drawn = lines.len();
        frame + "\x1b[?7h\x1b[J"
    }

    fn paint(&self, style: &str, text: &str) -> String {
        if self.has_colour { format!("\x1b[{style}m{text}\x1b[0m") } else { text.into() }
    }
}

impl ProgressListener for Display<'_> {
    fn progress(&self, progress: &Progress) {
        let mut screen = self.screen();
        if self.is_live {
            // If stderr is closed, the error has nowhere to go.
            drop(io::stderr().write_all(self.frame(&mut screen, progress).as_bytes()));
        } else if Instant::now() >= screen.next_line {
            screen.next_line = Instant::now() + PLAIN_INTERVAL;
            terminal::say(self.totals(progress));
        }
    }

    fn news(&self, time: Duration, text: &str) {
        let line = || format!("{:4.1} s  {text}", time.as_secs_f64());
        match self.mode {
            Mode::Real if self.is_live => self.screen().news.push(line()),
            Mode::Real => terminal::say(line()),
            Mode::Virtual => {}
        }
    }
}
