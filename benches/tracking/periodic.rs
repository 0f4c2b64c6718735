//! The baseline of whole summaries on a timer. The product's own sites make them, and a plain circuit carries them.
//!
//! No period keeps a relative bound from the first reading. This one keeps it once a tenth of the stream has passed: it
//! is the mean time between a static site's reports in the second tenth.

use hourglass_model::PayloadKind;
use hourglass_model::operator::Input;
use hourglass_query::Scan;

use crate::links::{Pace, link_bytes};
use crate::operator::{Site, scans};
use crate::readings::{SITES, of_site, packed};
use crate::{Outcome, SHIPPED};

/// What a site sends after each post: what it must or, given a period in posts, all that it has at those times.
fn messages(scan: &Scan, site: usize, pace: Pace, period: Option<u64>) -> Outcome<Vec<Vec<Vec<u8>>>> {
    let (mut readings, mut site) = (of_site(site), Site::new(scan)?);
    let after_post = |post: u64| {
        let mut inputs = vec![site.updates(readings.by_ref().take(pace.readings))];
        match period {
            Some(period) if post.is_multiple_of(period) => inputs.extend([Input::Resend, Input::Tick]),
            Some(_) => {}
            None => inputs.push(Input::Tick),
        }
        site.take(post, &inputs)
    };
    Ok((1..=pace.posts).map(after_post).collect())
}

pub fn bytes(sql: &str, pace: Pace) -> Outcome<f64> {
    let scans = scans(format!("{sql} MODEL static"))?;
    let (mut schedules, tenth) = (Vec::new(), pace.posts / 10);
    for site in 0..SITES {
        let mut posts = vec![Vec::new(); pace.posts as usize];
        for scan in &scans {
            let early = messages(scan, site, Pace { posts: 2 * tenth, ..pace }, None)?;
            let reports = early[tenth as usize..].iter().filter(|sent| !sent.is_empty()).count() as u64;
            let own = messages(scan, site, pace, Some(tenth / reports.max(1)))?;
            posts.iter_mut().zip(own).for_each(|(post, own)| post.extend(own));
        }
        schedules.push(posts.into_iter());
    }
    link_bytes(SHIPPED, pace, |site| packed(PayloadKind::Bytes, schedules[site].next().into_iter().flatten()))
}
