//! A provider whose journal has lost groups from its middle is salvaged, and goes on working.

use hourglass_storage::disk::Disk;
use hourglass_storage::{Salvage, salvage};

use crate::city::*;

#[test]
fn a_salvaged_provider_on_any_part_of_the_way_goes_on_working() {
    let seeds = 24 * std::env::var("HOURGLASS_FIELD_SEEDS").map_or(1, |count| count.parse().unwrap());
    let mut salvaged = 0;
    for seed in 0..seeds {
        let (mut city, mut random) = (City::with_seed(seed), fastrand::Rng::with_seed(seed));
        city.edge("amb", "hospital");
        city.core("clinic", "hospital");
        city.announce("amb", "oximeter", offer("vitals"));
        city.run_for(millis(100));
        let mut doctor = city.open("clinic", "", VITALS);
        city.open(
            "clinic",
            "",
            r#"<query lateness="0s"><sql>SELECT count(*) AS n FROM vitals [RANGE 1s]</sql></query>"#,
        );
        let host = ["amb", "hospital", "clinic"][seed as usize % 3];
        for first in (0..10).map(|batch| batch * 10) {
            city.publish("amb", "oximeter", first..first + 10);
            city.run_for(millis(random.u64(..300)));
        }
        city.cut_power(host);
        let mut disk = city.host(host).disk.clone();
        let (journal, length) = disk.list().unwrap().into_iter().rfind(|it| it.0.starts_with("journal")).unwrap();
        let written = disk.read_at(&journal, 0, length as usize).unwrap().iter().rposition(|byte| *byte != 0).unwrap();
        let lost = random.u64(..written as u64 / 4096 - 3) * 4096;
        println!("seed {seed}: {host} loses two blocks at {lost} of {written}");
        disk.write_at(&journal, lost, &[0; 2 * 4096]).unwrap();
        let outcome = salvage(Box::new(disk.clone()), seed, &mut |job| disk.sync(job)).unwrap();
        salvaged += u64::from(matches!(outcome, Salvage::Done { .. }));

        city.restart(host);
        city.announce("amb", "oximeter", offer("vitals"));
        city.run_for(seconds(5));
        let mut nurse = city.open("clinic", "", VITALS);
        city.publish("amb", "oximeter", 100..110);
        city.consume(&mut nurse, seconds(5));
        assert!(nurse.numbers().ends_with(&Vec::from_iter(100..110)), "{:?}", nurse.numbers());
        if city.circuits("clinic").iter().any(|circuit| circuit.id == doctor.id) {
            city.consume(&mut doctor, seconds(5));
            let is_whole = doctor.numbers() == Vec::from_iter(0..110);
            assert!(is_whole || !doctor.gaps().is_empty(), "{:?}", doctor.numbers());
        }
    }
    assert!(salvaged > seeds / 3, "{salvaged}");
}
