//! Power cuts, full disks, wipes and restores.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_provider::api::ProblemKind;
use hourglass_storage::disk::Disk;

use super::*;

/// What some file systems leave: a file that grew and never got its bytes, or got only some.
fn leave_debris(city: &mut City, host: &str, random: &mut fastrand::Rng) {
    let disk = &mut city.host(host).disk;
    // Just after a checkpoint there is no journal.
    let journal = disk.list().unwrap().into_iter().rfind(|(name, _)| name.starts_with("journal"));
    let mut tail = vec![0; random.usize(1..10_000)];
    if random.bool() {
        random.fill(&mut tail);
    }
    if let Some((journal, length)) = journal {
        disk.write_at(&journal, length, &tail).unwrap();
    }
    disk.write_at("snapshot.tmp", 0, &[]).unwrap();
}

#[test]
fn a_power_cut_keeps_what_was_accepted_and_all_or_none_of_a_body_in_flight() {
    let mut outcomes = [0, 0];
    for staging in stagings() {
        let (mut city, mut doctor) = staging.set_with("", |settings| settings.buffer_limit = 4 << 20);
        let (mut random, mut expected) = (fastrand::Rng::with_seed(staging.seed), Vec::new());
        for first in (0..12).map(|round| round * 20) {
            city.publish("amb", "oximeter", first..first + 10);
            let body = (first + 10..first + 13).flat_map(|n| image(n, 40_000)).collect();
            let in_flight = city.request("amb", accept("oximeter", body));
            city.run_for(Duration::from_micros(random.u64(..2000)));
            let was_accepted = city.take_reply(in_flight).is_some_and(|reply| reply.is_ok());
            for host in ["amb", staging.sink].into_iter().take(random.usize(1..=2)) {
                city.cut_power(host);
                leave_debris(&mut city, host, &mut random);
                city.restart(host);
            }
            city.time_until(|city| city.undelivered("amb") == 0);
            city.read(&mut doctor);
            let survived = was_accepted || doctor.numbers().contains(&(first + 10));
            outcomes[usize::from(survived)] += 1;
            expected.extend(first..first + if survived { 13 } else { 10 });
            assert_eq!((doctor.numbers(), doctor.gaps()), (expected.clone(), vec![]));
        }
    }
    assert!(outcomes.iter().all(|count| *count > 0), "{outcomes:?}");
}

#[test]
fn a_full_or_failing_disk_refuses_goes_on_delivering_and_recovers_by_itself() {
    for (staging, fault) in stagings().flat_map(|it| ["fills", "is filled", "fails"].map(|fault| (it.clone(), fault))) {
        let (mut city, mut doctor) = staging.set("");
        city.cut("amb");
        let disk = city.host("amb").disk.clone();
        disk.set_capacity(Some(disk.used_bytes() + (1 << 20)));
        let mut accepted = 0;
        let refusal = loop {
            match (accepted, fault) {
                (10, "is filled") => disk.set_capacity(Some(0)),
                (10, "fails") => disk.fail_syncs(true),
                _ => assert!(accepted < 100, "a megabyte cannot hold so much"),
            }
            match city.ask("amb", accept("oximeter", image(accepted, 10_500))) {
                Ok(_) => accepted += 1,
                Err(refusal) => break refusal,
            }
        };
        assert!(refusal.kind == ProblemKind::Full && accepted >= 10, "{fault}: {refusal} after {accepted}");
        city.assert_warns("amb", &["disk"]);

        // Whatever the node frees is taken by something else.
        disk.set_capacity(Some(0));
        for has_power in [true, false] {
            if !has_power {
                city.cut_power("amb");
            }
            city.restart("amb");
            assert_eq!(city.try_publish("amb", "oximeter", 9000..9010).unwrap_err().kind, ProblemKind::Full);
            city.run_for(seconds(1));
        }
        city.heal("amb");
        city.receive(&mut doctor, accepted, seconds(10));

        disk.set_capacity(None);
        disk.fail_syncs(false);
        let resumed = city.time_until(|city| city.try_publish("amb", "oximeter", accepted..accepted + 10).is_ok());
        assert!(resumed < seconds(2), "{fault}: {resumed:?}");
        city.assert_drains_whole(&mut doctor, accepted + 10, seconds(3));
    }
}

#[test]
fn a_full_disk_on_the_way_loses_nothing() {
    let on_the_way =
        |it: Staging| BTreeSet::from(["hospital", it.sink]).into_iter().map(move |host| (it.clone(), host));
    for (staging, host) in stagings_over(nearby()).flat_map(on_the_way) {
        let (mut city, mut doctor) = staging.set("");
        city.publish("amb", "oximeter", 0..100);
        city.host(host).disk.set_capacity(Some(0));
        for first in [100, 200] {
            city.publish("amb", "oximeter", first..first + 100);
            city.run_for(seconds(5));
            city.assert_warns(host, &["disk"]);
            city.restart(host);
        }
        city.run_for(seconds(5));
        city.host(host).disk.set_capacity(None);
        city.run_for(seconds(1));
        city.assert_drains_whole(&mut doctor, 300, seconds(5));
    }
}

#[test]
fn items_after_a_wipe_or_a_restore_are_not_taken_for_repeats() {
    // With the backup made after so many items, or with none.
    for (staging, backed_up) in stagings().flat_map(|it| [None, Some(1), Some(995)].map(|count| (it.clone(), count))) {
        let (mut city, mut doctor) = staging.set("");
        let before = backed_up.unwrap_or(500);
        city.publish("amb", "oximeter", 0..before);
        city.stop("amb");
        let backup = city.host("amb").disk.backup();
        city.restart("amb");
        city.publish("amb", "oximeter", before..1000);
        city.receive(&mut doctor, 1000, seconds(5));

        if backed_up.is_some() {
            city.host("amb").disk = backup;
        } else {
            let invited = city.invite("amb", Role::Edge, "hospital");
            city.add("amb", invited);
        }
        city.restart("amb");
        city.announce("amb", "oximeter", offer("vitals"));
        city.publish("amb", "oximeter", 1000..1010);
        let took = city.time_until(|city| {
            let status = city.status("amb");
            city.read(&mut doctor);
            let (has_all, shown) = (doctor.numbers().len() >= 1010, status.backlog_items + status.relayed_items);
            assert!(has_all || shown + status.unclaimed_items >= 10, "they are in no count: {status:?}");
            has_all
        });
        assert!(took < seconds(5), "{backed_up:?}: {took:?}");
        city.consume(&mut doctor, seconds(2));
        assert_eq!((doctor.numbers(), doctor.gaps()), (Vec::from_iter(0..1010), vec![(None, "wiped or restored")]));
    }
}
