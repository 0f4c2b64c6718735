//! Disks that fill, fail, are damaged, wiped or restored.

use hourglass_provider::api::{Answer, IdempotencyKey, Inbox, ProblemKind, Request};
use hourglass_storage::disk::Disk;
use hourglass_storage::memory_disk::MemoryDisk;

use crate::city::*;

#[test]
fn a_reader_is_told_when_a_restored_node_never_wrote_its_position() {
    let mut city = City::with_ambulance(|_| {});
    let mut doctor = city.open("hospital", "", VITALS);
    city.publish("amb", "oximeter", 0..10);
    city.run_for(seconds(1));
    city.stop("hospital");
    let backup = city.host("hospital").disk.backup();
    city.restart("hospital");
    city.publish("amb", "oximeter", 10..20);
    city.run_for(seconds(2));
    city.read(&mut doctor);

    city.host("hospital").disk = backup;
    city.restart("hospital");
    city.run_for(seconds(2));
    let mut read_after =
        |offset| city.page("hospital", Inbox::Circuit(doctor.id.clone()), Some(offset), doctor.log.clone());
    assert_eq!(read_after(20).unwrap_err().kind, ProblemKind::Conflict);
    assert_eq!(read_after(10).unwrap().0.len(), 10, "the producer gives again what the restore lost");
}

#[test]
fn a_core_whose_disk_is_nearly_full_says_so_and_has_nothing_sent_over_and_over() {
    let mut city = City::with_ambulance(|_| {});
    let mut doctor = city.open("hospital", "", VITALS);
    let disk = city.host("hospital").disk.clone();
    disk.set_capacity(Some(disk.used_bytes() + (2 << 20)));
    city.publish("amb", "oximeter", 0..30_000);
    city.run_for(seconds(10));
    let sent = city.sent_bytes("amb");
    city.run_for(seconds(30));
    assert!(city.sent_bytes("amb") - sent < 1000);
    assert!(city.status("hospital").warnings.iter().any(|warning| warning.contains("disk")));

    city.consume(&mut doctor, seconds(20));
    doctor.assert_whole(0..30_000);
}

#[test]
fn a_readers_log_name_stays_good_when_its_providers_disk_fails_and_recovers() {
    let mut city = City::with_ambulance(|_| {});
    let mut doctor = city.open("hospital", "", VITALS);
    city.read(&mut doctor);
    let first_name = doctor.log.clone();
    city.host("hospital").disk.fail_syncs(true);
    city.publish("amb", "oximeter", 0..10);
    city.run_for(seconds(3));
    city.host("hospital").disk.fail_syncs(false);
    city.run_for(seconds(3));
    city.read(&mut doctor);
    doctor.assert_whole(0..10);
    city.acknowledge(&Consumer { log: first_name, ..doctor }).unwrap();
}

#[test]
fn damage_in_a_log_costs_only_the_damaged_batch() {
    let mut city = City::with_ambulance(|_| {});
    let mut doctor = city.open("hospital", "", VITALS);
    city.cut("amb");
    (0..10).for_each(|batch| city.publish("amb", "oximeter", batch * 100..batch * 100 + 100));
    city.stop("amb");
    let mut disk = city.host("amb").disk.clone();
    let (segment, length) = disk.list().unwrap().into_iter().find(|(name, _)| name.starts_with("segment")).unwrap();
    disk.flip_bit(&segment, length * 45 / 100);

    city.restart("amb");
    city.heal("amb");
    city.consume(&mut doctor, seconds(6));
    assert_eq!(
        (doctor.numbers(), doctor.gaps()),
        (Vec::from_iter((0..400).chain(500..1000)), vec![(Some(100), "damaged")])
    );
}

#[test]
fn an_idempotency_key_holds_across_a_power_cut_and_is_not_used_up_by_a_refusal() {
    let mut city = City::with_ambulance(|settings| settings.retain = seconds(60));
    let mut doctor = city.open("hospital", "", VITALS);
    let post = |city: &mut City, fingerprint| {
        let key = Some(IdempotencyKey { key: b"first".to_vec(), fingerprint, is_numbered: false });
        let answer =
            city.ask("amb", Request::Accept { name: "oximeter".parse().unwrap(), batches: readings(0..10), key });
        answer.map(|answer| matches!(answer, Answer::Accepted { count: 10 })).map_err(|problem| problem.kind)
    };
    city.host("amb").disk.fail_syncs(true);
    assert_eq!(post(&mut city, 1), Err(ProblemKind::Full));
    city.host("amb").disk.fail_syncs(false);
    city.run_for(seconds(2));
    assert_eq!(post(&mut city, 1), Ok(true));
    city.cut_power("amb");
    city.restart("amb");
    assert_eq!((post(&mut city, 1), post(&mut city, 2)), (Ok(true), Err(ProblemKind::KeyReused)));
    city.consume(&mut doctor, seconds(2));
    doctor.assert_whole(0..10);

    city.run_for(seconds(70));
    assert_eq!(post(&mut city, 2), Ok(true), "a key is kept for --retain");
}

#[test]
fn a_restored_stage_host_repeats_nothing() {
    let mut city = City::with_ambulance(|_| {});
    city.core("archive", "hospital");
    let mut ward = city.open("hospital", "", &format!(r#"<store topic="kept" at="archive">{VITALS}</store>"#));
    city.publish("amb", "oximeter", 0..5);
    city.consume(&mut ward, seconds(2));
    city.stop("archive");
    let backup = city.host("archive").disk.backup();
    city.restart("archive");
    city.publish("amb", "oximeter", 5..10);
    city.consume(&mut ward, seconds(3));
    city.host("archive").disk = backup;
    city.restart("archive");
    city.publish("amb", "oximeter", 10..15);
    city.consume(&mut ward, seconds(5));
    assert_eq!(ward.numbers(), Vec::from_iter(0..15));
}

#[test]
fn readings_that_never_left_a_restored_or_damaged_edge_are_a_gap_in_their_place() {
    type DataLoss = fn(&mut City, MemoryDisk);
    let data_losses: [(DataLoss, &str); 4] = [
        (|city, backup| city.host("amb").disk = backup, "wiped or restored"),
        (|city, _| assert!(city.host("amb").disk.delete_newest_journal()), "damaged"),
        (|city, _| assert!(city.host("amb").disk.shorten_newest_journal(|_| 0)), "damaged"),
        (|city, _| assert!(city.host("amb").disk.shorten_newest_journal(|length| length / 2)), "damaged"),
    ];
    for (data_loss, reason) in data_losses {
        let mut city = City::with_ambulance(|_| {});
        let mut doctor = city.open("hospital", "", VITALS);
        city.publish("amb", "oximeter", 0..10);
        city.consume(&mut doctor, seconds(2));
        city.stop("amb");
        let backup = city.host("amb").disk.backup();
        city.cut("amb");
        city.restart("amb");
        (10..510).step_by(50).for_each(|first| city.publish("amb", "oximeter", first..first + 50));
        city.kill("amb");
        data_loss(&mut city, backup);
        city.restart("amb");
        city.publish("amb", "oximeter", 1000..1010);
        city.heal("amb");
        city.consume(&mut doctor, seconds(5));
        let kept = doctor.numbers().len() - 10;
        assert!(kept < 510);
        assert_eq!(doctor.numbers(), Vec::from_iter((0..kept as u64).chain(1000..1010)));
        assert_eq!((doctor.gaps(), &doctor.lines[kept]["notice"]), (vec![(None, reason)], &"gap".into()));
    }
}

#[test]
fn a_disk_image_that_is_rolled_back_in_place_is_a_gap_once_a_peer_names_a_later_start() {
    let mut city = City::with_ambulance(|_| {});
    let mut doctor = city.open("hospital", "", VITALS);
    city.publish("amb", "oximeter", 0..10);
    city.consume(&mut doctor, seconds(2));
    city.stop("amb");
    let image = city.host("amb").disk.image();
    city.restart("amb");
    city.run_for(seconds(2));
    city.cut("amb");
    city.run_for(seconds(60));
    city.publish("amb", "oximeter", 10..510);
    city.kill("amb");
    city.host("amb").disk = image;
    city.heal("amb");
    for first in [1000, 1010] {
        city.restart("amb");
        city.run_for(seconds(5));
        city.publish("amb", "oximeter", first..first + 10);
        city.consume(&mut doctor, seconds(5));
    }
    assert_eq!(doctor.numbers(), Vec::from_iter((0..10).chain(1000..1020)));
    assert_eq!(doctor.gaps(), [(None, "wiped or restored")]);
}

#[test]
fn a_producer_that_a_restore_erased_before_any_circuit_knew_it_is_a_gap_too() {
    let mut city = City::with_seed(1);
    city.edge("amb", "hospital");
    let mut doctor = city.open("hospital", "", ANY_VITALS);
    let mut elsewhere = city.open("hospital", "", r#"<producer endpoint="hospital/door" wait="true"/>"#);
    city.stop("amb");
    let backup = city.host("amb").disk.backup();
    city.cut("amb");
    city.restart("amb");
    city.announce("amb", "oximeter", offer("vitals"));
    city.publish("amb", "oximeter", 0..500);
    city.host("amb").disk = backup;
    city.restart("amb");
    city.heal("amb");
    city.run_for(seconds(5));
    let mut later = city.open("hospital", "", ANY_VITALS);
    for host in ["amb", "hospital"] {
        city.restart(host);
        city.consume(&mut doctor, seconds(5));
    }
    assert_eq!(
        (doctor.gaps(), &doctor.lines[0]["producer"]),
        (vec![(None, "wiped or restored")], &"amb/$unknown".into())
    );
    for unaffected in [&mut elsewhere, &mut later] {
        city.read(unaffected);
        unaffected.assert_whole(0..0);
    }
}

#[test]
fn a_new_circuit_waits_up_to_a_minute_for_a_failing_disk_to_record_it_and_a_range_does_not() {
    for does_disk_recover in [true, false] {
        let mut city = City::with_ambulance(|_| {});
        city.publish("amb", "oximeter", 0..10);
        city.host("amb").disk.fail_syncs(true);
        assert!(city.try_publish("amb", "oximeter", 10..11).is_err());
        city.run_for(seconds(5));
        let mut doctor = city.open("hospital", r#"from="start""#, VITALS);
        let mut rescue = city.open("hospital", r#"from="start" until="now""#, VITALS);
        city.consume(&mut doctor, seconds(30));
        city.read(&mut rescue);
        rescue.assert_whole(0..10);
        doctor.assert_whole(0..0);
        city.host("amb").disk.fail_syncs(!does_disk_recover);
        city.consume(&mut doctor, seconds(if does_disk_recover { 3 } else { 35 }));
        doctor.assert_whole(0..10);
    }
}
