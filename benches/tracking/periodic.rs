//! The baseline of whole summaries on a timer. The product's own sites make them, and a plain circuit carries them.
//!
//! No period keeps a relative bound from the first reading. This one keeps it once a tenth of the stream has passed: it
//! is the mean time between a static site's reports in the second tenth.

use std::time::Duration;

use hourglass_hcdl::{PayloadKind, Predicates, Query, Timestamp};
use hourglass_query::{DEFAULT_MEMORY, MACHINERY, Scan, compile};
use hourglass_services::compute::{Allotment, Emission, Input, Moment, Provenance};
use hourglass_services::entry::Run;
use hourglass_services::storage::Epoch;
use hourglass_services::time::Time;

use crate::links::{Pace, link_bytes};
use crate::readings::{SITES, of_site, packed};
use crate::{Outcome, SHIPPED};

/// What a site sends after each post: what it must or, given a period in posts, all that it has at those times.
fn messages(scan: &Scan, site: usize, pace: Pace, period: Option<u64>) -> Outcome<Vec<Vec<Vec<u8>>>> {
    let mut engine = (MACHINERY.engine)(scan.merge.as_ref().ok_or("the query has no site")?, None);
    let (source, predicates, mut readings) = (&"edge/mote".parse()?, &Predicates::default(), of_site(site));
    let provenance = Provenance { source, topic: None, predicates, wall: Timestamp::MAX, stride: 1, vouches: true };
    let mut inputs = vec![
        Input::Expect { flow: 0, input: 0, producers: vec![source.clone()], is_merged: false },
        Input::Allot(Allotment { depth: 1, levels: 1, sites: SITES as u32 }),
    ];
    let after_post = |post: u64| {
        let mut digester = (MACHINERY.digester)(&scan.digest.program);
        for items in packed(PayloadKind::Json, readings.by_ref().take(pace.readings)) {
            digester.take(&Run::new(Epoch(0), 1, Timestamp::default(), items), &provenance);
        }
        inputs.push(Input::Digest { flow: 0, bytes: digester.digest(None, Duration::MAX).into() });
        match period {
            Some(period) if post.is_multiple_of(period) => inputs.extend([Input::Resend, Input::Tick]),
            Some(_) => {}
            None => inputs.push(Input::Tick),
        }
        let (time, mut out) = (Time::ZERO + Duration::from_secs(post), Vec::new());
        let moment = Moment { time, wall: Timestamp::default(), memory: DEFAULT_MEMORY, grace: Duration::MAX };
        inputs.drain(..).for_each(|input| _ = engine.step(moment, &input, &mut out));
        out.into_iter().filter_map(|it| if let Emission::Digest(bytes) = it { Some(bytes) } else { None }).collect()
    };
    Ok((1..=pace.posts).map(after_post).collect())
}

pub fn bytes(sql: &str, pace: Pace) -> Outcome<f64> {
    let query = Query { sql: format!("{sql} MODEL static"), ..Query::default() };
    let plan = compile(&query, None, DEFAULT_MEMORY).map_err(|faults| faults.to_string())?.plan.ok_or("no SELECT")?;
    let (mut schedules, tenth) = (Vec::new(), pace.posts / 10);
    for site in 0..SITES {
        let mut posts = vec![Vec::new(); pace.posts as usize];
        for scan in &plan.scans {
            let early = messages(scan, site, Pace { posts: 2 * tenth, ..pace }, None)?;
            let reports = early[tenth as usize..].iter().filter(|sent| !sent.is_empty()).count() as u64;
            let own = messages(scan, site, pace, Some(tenth / reports.max(1)))?;
            posts.iter_mut().zip(own).for_each(|(post, own)| post.extend(own));
        }
        schedules.push(posts.into_iter());
    }
    link_bytes(SHIPPED, pace, |site| packed(PayloadKind::Bytes, schedules[site].next().into_iter().flatten()))
}
