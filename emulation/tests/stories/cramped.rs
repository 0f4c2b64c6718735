//! Random faults with small buffers, short retention, stages, `until` and best-effort. Nothing is wiped, so nothing may
//! be repeated, and nothing may go missing without a gap.

use hourglass_provider::{Role, Settings};

use crate::city::*;
use crate::triage::{THROUGH_TRIAGE, pass_on, triage};

const HOSTS: [&str; 5] = ["hospital", "clinic", "dispatch", "amb", "phone"];
const BEST_EFFORT: &str = r#"delivery="best-effort""#;
const FOR_A_MINUTE: &str = r#"until="2026-06-01T00:01:00Z""#;

fn gather(seed: u64, random: &mut fastrand::Rng) -> City {
    let (limit, retain) = (random.choice([256 << 10, 1 << 30]).unwrap(), seconds(random.choice([3, 86_400]).unwrap()));
    let cramp = |settings: &mut Settings| (settings.buffer_limit, settings.retain) = (limit, retain);
    let mut city = City::founded(seed, cramp);
    city.join("clinic", Role::Core, "hospital", cramp);
    city.join("dispatch", Role::Core, "hospital", cramp);
    city.join("amb", Role::Edge, "clinic", cramp);
    city.join("phone", Role::Edge, "dispatch", cramp);
    city.announce("amb", "oximeter", offer("vitals"));
    city
}

fn weather(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut city = gather(seed, &mut random);
    let (at, sink) = (random.choice(HOSTS).unwrap(), random.choice(HOSTS).unwrap());
    city.announce(at, "triage", triage());
    let inputs = [
        VITALS.to_owned(),
        format!(r#"<buffer at="{at}" limit="64KiB">{VITALS}</buffer>"#),
        format!(r#"<store topic="kept" retain="2s" at="{at}">{VITALS}</store>"#),
        format!(r#"<filter at="{at}" where="n >= 0">{VITALS}</filter>"#),
        THROUGH_TRIAGE.to_owned(),
    ];
    let (input, attributes) = (random.choice(inputs).unwrap(), random.choice(["", FOR_A_MINUTE, BEST_EFFORT]).unwrap());
    let mut doctor = city.open(sink, attributes, &input);

    let mut accepted = 0;
    for _ in 0..40 {
        let host = random.choice(HOSTS).unwrap();
        match random.u8(..10) {
            0 => city.cut(host),
            1 | 2 => HOSTS.iter().for_each(|host| city.heal(host)),
            3 => city.restart(host),
            4 => {
                city.cut_power(host);
                city.restart(host);
            }
            5 => drop(pass_on(&mut city, at)),
            6 => city.consume(&mut doctor, millis(100)),
            _ => {}
        }
        let count = random.u64(1..300);
        if city.now() < seconds(55) && city.try_publish("amb", "oximeter", accepted..accepted + count).is_ok() {
            accepted += count;
        }
        city.run_for(millis(random.u64(..2500)));
    }
    HOSTS.iter().for_each(|host| city.heal(host));
    for _ in 0..60 {
        drop(pass_on(&mut city, at));
        city.consume(&mut doctor, millis(100));
        city.run_for(seconds(1));
    }

    let (numbers, gaps) = (doctor.numbers(), doctor.gaps());
    let story =
        format!("with seed {seed}, at {sink}, {attributes} {input}: {} of {accepted}, and {gaps:?}", numbers.len());
    let lost: Option<u64> = gaps.iter().map(|(lost, _)| *lost).sum();
    assert!(numbers.is_sorted_by(|one, other| one < other), "repeats {story}");
    assert!(lost.is_none_or(|lost| numbers.len() as u64 + lost == accepted), "miscounted {story}");
    assert!(gaps.is_empty() || attributes == BEST_EFFORT, "gaps {story}");
    assert_eq!(doctor.complete, attributes == FOR_A_MINUTE, "{story}");
}

#[test]
fn in_cramped_quarters_nothing_is_repeated_or_lost_unsaid() {
    (0..25).for_each(weather);
}
