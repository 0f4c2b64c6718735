//! What a core knows of the other providers: their backlogs while they are away, and their losses.

use hourglass_emulation::network::Way;
use hourglass_model::WhenFull;
use hourglass_provider::Role;
use hourglass_provider::api::{Answer, LossView, ProviderView, Request, WaitingView};

use crate::city::{ANY_VITALS, City, VITALS, accept, image, millis, nearby, offer, seconds};

impl City {
    fn providers(&mut self, host: &str) -> Vec<ProviderView> {
        let Answer::Providers(view) = self.must(host, Request::Providers) else { panic!() };
        view.providers
    }

    fn known_of(&mut self, host: &str, name: &str) -> ProviderView {
        self.providers(host).into_iter().find(|it| it.name.as_str() == name).unwrap()
    }

    fn losses(&mut self, host: &str) -> Vec<LossView> {
        let Answer::Losses(losses) = self.must(host, Request::Losses) else { panic!() };
        losses
    }

    /// The ambulance publishes `batch` readings every `period_ms`.
    fn publish_for(&mut self, duration_s: u64, batch: u64, period_ms: u64) {
        for _ in 0..duration_s * 1000 / period_ms {
            self.publish("amb", "oximeter", 0..batch);
            self.run_for(millis(period_ms));
        }
    }

    /// Returns the estimate, which must hold the ambulance's true backlog.
    #[track_caller]
    fn check_estimate(&mut self, host: &str) -> (u64, u64) {
        let truth = self.status("amb").backlog_items;
        let Some(WaitingView { low, high: Some(high), is_estimate: true, .. }) = self.known_of(host, "amb").waiting
        else {
            panic!("{:?}", self.known_of(host, "amb"));
        };
        assert!((low..=high).contains(&truth), "{truth} wait, and not {low} to {high}");
        (low, high)
    }
}

#[test]
fn every_core_estimates_a_steady_edges_backlog_closely_even_after_a_restart() {
    let mut city = City::with_ambulance(|_| {});
    city.core("clinic", "hospital");
    city.open("hospital", r#"lease="forever""#, VITALS);
    city.publish_for(120, 5, 500);
    city.cut("amb");
    for restarted in [None, Some("hospital"), Some("clinic")] {
        if let Some(core) = restarted {
            city.stop(core);
            city.publish_for(60, 5, 500);
            city.restart(core);
        }
        city.publish_for(60, 5, 500);
        for core in ["hospital", "clinic"] {
            let (low, high) = city.check_estimate(core);
            assert!(high <= low * 3 / 2, "{low} to {high}");
        }
    }
    city.heal("amb");
    city.time_until(|city| city.known_of("clinic", "amb").waiting.is_some_and(|it| it.high == Some(0)));
}

#[test]
fn the_range_holds_the_backlog_of_a_sender_that_batches_sleeps_or_has_stopped() {
    for (batch, period_ms, goes_on) in [(600, 60_000, true), (1, 45_000, true), (7, 3000, true), (50, 1000, false)] {
        let mut city = City::with_ambulance(|_| {});
        city.open("hospital", r#"lease="forever""#, VITALS);
        city.publish_for(900, batch, period_ms);
        city.run_for(seconds(if goes_on { 0 } else { 10 }));
        city.cut("amb");
        for outage_s in [180, 900] {
            if goes_on {
                city.publish_for(outage_s, batch, period_ms)
            } else {
                city.run_for(seconds(outage_s))
            }
            city.check_estimate("hospital");
        }
    }
}

#[test]
fn readings_that_no_other_provider_reads_are_no_backlog() {
    let mut city = City::with_ambulance(|_| {});
    city.publish_for(30, 10, 1000);
    city.cut("amb");
    city.publish_for(30, 10, 1000);
    assert_eq!(city.check_estimate("hospital"), (0, 0));
}

#[test]
fn an_edge_whose_home_is_out_of_reach_is_unknown() {
    let mut city = City::with_ambulance(|_| {});
    city.core("clinic", "hospital");
    assert_eq!(city.known_of("clinic", "amb").reachable, Some(true));
    city.cut("clinic");
    city.run_for(seconds(30));
    let edge = city.known_of("clinic", "amb");
    assert!(edge.reachable.is_none() && edge.waiting.is_none(), "{edge:?}");
}

#[test]
fn an_edge_that_has_moved_is_estimated_from_its_last_link() {
    let mut city = City::with_ambulance(|_| {});
    city.core("clinic", "hospital");
    city.core("office", "hospital");
    city.open("office", r#"lease="forever""#, VITALS);
    city.publish_for(60, 5, 500);
    let old_home = city.status("amb").home.unwrap();
    let (up, down) = Way::of(city.id("amb"), Some(city.id(old_home.as_str())));
    [up, down].into_iter().for_each(|way| city.cut_way(way));
    city.publish_for(600, 5, 500);
    assert_ne!(city.status("amb").home, Some(old_home));
    city.cut("amb");
    city.publish_for(60, 5, 500);
    for core in ["hospital", "clinic", "office"] {
        city.check_estimate(core);
    }
}

#[test]
fn readings_that_were_owed_are_a_loss_and_asking_for_them_later_is_not() {
    let mut city = City::with_ambulance(|settings| {
        settings.buffer_limit = 1 << 20;
        settings.when_full = WhenFull::DropOldest;
    });
    city.core("clinic", "hospital");
    let mut doctor = city.open("hospital", r#"from="start""#, VITALS);
    city.cut("amb");
    (0..300).for_each(|n| _ = city.must("amb", accept("oximeter", image(n, 10_000))));
    let dropped = city.status("amb").dropped_items;
    city.heal("amb");
    city.consume(&mut doctor, seconds(30));
    let mut auditor = city.open("clinic", r#"from="start""#, VITALS);
    city.consume(&mut auditor, seconds(30));

    assert_eq!((&auditor.lines[0]["history"], doctor.lines[0].get("history")), (&true.into(), None));
    let mut losses = Vec::from_iter(city.losses("clinic").into_iter().map(|it| (it.provider.to_string(), it.lost)));
    losses.sort();
    assert_eq!(losses, [("amb".into(), dropped), ("hospital".into(), dropped)]);
    for provider in ["amb", "hospital"] {
        city.must("clinic", Request::MarkLossesSeen { provider: provider.parse().ok(), shown: None });
    }
    city.run_for(seconds(1));
    assert!(city.losses("clinic").is_empty() && city.losses("amb")[0].seen);
}

#[test]
fn readings_that_expire_after_a_circuit_was_made_are_a_loss_though_it_asks_for_history() {
    let mut city = City::with_ambulance(|settings| settings.retain = seconds(5));
    city.core("clinic", "hospital");
    let mut doctor = city.open("clinic", r#"from="start""#, VITALS);
    city.stop("clinic");
    city.announce("amb", "ecg", offer("vitals"));
    city.publish("amb", "ecg", 0..5);
    city.run_for(seconds(60));
    city.restart("clinic");
    city.consume(&mut doctor, seconds(30));
    assert_eq!((doctor.gaps(), city.status("clinic").lost_items), (vec![(Some(5), "expired")], 5));
}

#[test]
fn a_core_knows_who_of_500_edges_is_away_and_how_much_waits_there() {
    let mut city = City::with_seed(7);
    let edges = Vec::from_iter((0..500).map(|n| format!("amb-{n}")));
    for name in &edges {
        let settings = city.invite(name, Role::Edge, "hospital");
        city.add(name, settings);
        city.shape(name, nearby());
        city.restart(name);
    }
    city.open("hospital", r#"lease="forever""#, ANY_VITALS);
    city.run_for(seconds(5));
    let away = Vec::from_iter(edges.iter().step_by(100));
    away.iter().for_each(|name| city.announce(name, "oximeter", offer("vitals")));
    for second in 0..50 {
        for name in &away {
            if second == 20 {
                city.cut(name);
            }
            city.publish(name, "oximeter", 0..10);
        }
        city.run_for(millis(950));
    }
    let providers = city.providers("hospital");
    assert_eq!(providers.len(), 501);
    for ProviderView { name, reachable, waiting, .. } in providers {
        let is_away = away.iter().any(|it| *it == name.as_str());
        let WaitingView { low, high, .. } = waiting.unwrap();
        assert_eq!(reachable, Some(!is_away));
        assert!((low..=high.unwrap()).contains(&if is_away { 300 } else { 0 }), "{name}: {low} to {high:?}");
    }
}
