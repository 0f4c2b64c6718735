//! A site's operator by itself, with no node around it.

use std::time::{Duration, Instant};

use hourglass_hcdl::Query;
use hourglass_model::entry::Run;
use hourglass_model::operator::{Emission, Engine, Input, MemoryArchive, Provenance, SitePosition, StepContext};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, Epoch, PayloadKind, Predicates, Timestamp};
use hourglass_query::{DEFAULT_MEMORY, OPERATORS, Scan};
use hourglass_sql::compile;

use crate::readings::{SITES, of_site, packed};
use crate::{Outcome, QUERIES};

const POSTS: usize = 500;
const READINGS_A_POST: usize = 10_000;

pub fn scans(sql: String) -> Outcome<Vec<Scan>> {
    let compiled = compile(&Query { sql, ..Query::default() }, None, DEFAULT_MEMORY);
    Ok(compiled.map_err(|diagnostics| diagnostics.to_string())?.plan.ok_or("no SELECT")?.scans)
}

/// One of four, with one producer.
pub struct Site<'a> {
    scan: &'a Scan,
    source: Endpoint,
    engine: Box<dyn Engine>,
}

impl<'a> Site<'a> {
    pub fn new(scan: &'a Scan) -> Outcome<Site<'a>> {
        let engine = (OPERATORS.engine)(scan.merge.as_ref().ok_or("the query has no site")?, None);
        let mut site = Site { scan, source: "edge/mote".parse()?, engine };
        let expect = Input::Expect { flow: 0, input: 0, producers: vec![site.source.clone()], is_merged: false };
        site.take(0, &[expect, Input::SitePosition(SitePosition { depth: 1, levels: 1, sites: SITES as u32 })]);
        Ok(site)
    }

    /// What its scan makes of these readings.
    pub fn updates(&self, readings: impl Iterator<Item = impl AsRef<[u8]>>) -> Input {
        let (source, predicates) = (&self.source, &Predicates::default());
        let provenance = Provenance::new(source, predicates, Timestamp::MAX);
        let mut scanner = (OPERATORS.new_scanner)(&self.scan.spec.program);
        for items in packed(PayloadKind::Json, readings) {
            scanner.take(&Run::new(Epoch(0), 1, Timestamp::default(), items), &provenance);
        }
        Input::PartialResult { flow: 0, bytes: scanner.partial_result(None, Duration::MAX).into() }
    }

    /// Gives the messages that it sends.
    pub fn take(&mut self, second: u64, inputs: &[Input]) -> Vec<Vec<u8>> {
        let (time, mut out) = (Time::ZERO + Duration::from_secs(second), Vec::new());
        let moment = StepContext::new(time, Timestamp::default(), DEFAULT_MEMORY);
        inputs.iter().for_each(|input| _ = self.engine.step(moment, input, &mut MemoryArchive::default(), &mut out));
        out.into_iter()
            .filter_map(|it| if let Emission::PartialResult(bytes) = it { Some(bytes) } else { None })
            .collect()
    }
}

/// Times keeping the summary, checking the drift and making the reports.
pub fn run() -> Outcome<()> {
    let readings = Vec::from_iter(of_site(0).take(POSTS * READINGS_A_POST));
    for (title, select, [_, bound, ..]) in QUERIES {
        let scans = scans(format!("{select} WITHIN {bound}"))?;
        let mut site = Site::new(scans.first().ok_or("no scan")?)?;
        let posts =
            Vec::from_iter(readings.chunks(READINGS_A_POST).map(|post| [site.updates(post.iter()), Input::Tick]));
        let start = Instant::now();
        let messages: usize = (1..).zip(&posts).map(|(second, post)| site.take(second, post).len()).sum();
        let rate = readings.len() as f64 / start.elapsed().as_secs_f64();
        if let Some(why) = site.engine.failure() {
            return Err(why.into());
        }
        println!("{title}: the site takes {rate:.0} updates a second, and sends {messages} messages (aim: 2,000,000)");
    }
    Ok(())
}
