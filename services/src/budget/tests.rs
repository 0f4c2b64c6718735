use hourglass_model::{LeaseTerm, WhenFull};

use super::*;
use crate::flow::{Ack, Lineage, Point};
use crate::outputs::ServiceWriter;
use crate::senders::SourceState;
use crate::testing::{Rig, circuit, flow_spec, items, offer, opening, provider, service};

/// A provider with a buffer of 1 MiB, whose producer `s` is read by a lossless flow. Nothing reads its producer `small`.
struct Gateway {
    rig: Rig,
    budget: Budget,
    catalog: Catalog,
    senders: Senders,
    receivers: Receivers,
    stages: Stages,
}

impl Gateway {
    fn new(when_full: WhenFull) -> Gateway {
        let mut rig = Rig::new("van");
        rig.cx.policy.when_full = when_full;
        let mut catalog = rig.catalog_with_producer();
        catalog.announce(&mut rig.cx, &service("small"), offer("u"), LeaseTerm::Forever, None);
        let mut senders = Senders::load(&rig.cx, &catalog).unwrap();
        rig.cx.links.add(&provider("hq"), rig.cx.now.time);
        senders.add_peer(&provider("hq"));
        let open = opening(&rig.cx, flow_spec(circuit(1), "van", "hq"), 0);
        senders.open(&mut rig.cx, catalog.existing_mut(&service("s")), SourceState::default(), &provider("hq"), open);
        let (receivers, stages) = (Receivers::load(&mut rig.cx).unwrap(), Stages::load(&mut rig.cx, &catalog).unwrap());
        Gateway { rig, budget: Budget::default(), catalog, senders, receivers, stages }
    }

    /// Offers one item of 10 kB.
    fn accept(&mut self, name: &str) -> Result<(), Full> {
        let Gateway { rig, budget, catalog, senders, receivers, stages } = self;
        let mut room =
            Room { budget, cx: &mut rig.cx, catalog, senders, receivers, stages, inboxes: &Inboxes::default() };
        room.make_room_for(&service(name), 10_000)?;
        ServiceWriter { cx: &mut rig.cx, catalog, senders }.append_items(
            &service(name),
            items(&[&"x".repeat(10_000)]),
            None,
        );
        rig.sync();
        Ok(())
    }

    /// Acknowledges all of `s`, as a relay or as the sink.
    fn acknowledge(&mut self, is_delivered: bool) {
        let (cx, log) = (&mut self.rig.cx, self.catalog[&service("s")].log());
        let held = Some(Point { steps: 1, mark: Lineage::of(&cx.storage, log).mark(cx.storage.head(log)) });
        let ack = Ack { handle: 7, credit: 0, held, delivered: held.filter(|_| is_delivered) };
        self.senders.on_ack(cx, &self.catalog, flow_spec(circuit(1), "van", "hq").id, ack);
    }

    fn freed(&self) -> u64 {
        self.rig.cx.storage.base(self.catalog[&service("s")].log())
    }
}

#[test]
fn under_refuse_only_delivery_makes_room_and_a_small_producer_is_still_accepted() {
    let mut gateway = Gateway::new(WhenFull::Refuse);
    let accepted = (0..200).take_while(|_| gateway.accept("s").is_ok()).count();
    assert!((85..=92).contains(&accepted), "a lone producer gets seven eighths, and this one got {accepted} items");
    assert!(gateway.budget.was_recently_full(gateway.rig.cx.now.time) && gateway.accept("small").is_ok());

    gateway.acknowledge(false);
    assert!(matches!(gateway.accept("s"), Err(Full::Buffer { .. })) && gateway.freed() == 0);
    gateway.acknowledge(true);
    assert!(gateway.accept("s").is_ok() && gateway.freed() > 0);
    assert_eq!(gateway.budget.dropped_items(), 0);
}

#[test]
fn under_drop_oldest_every_item_that_was_owed_and_is_freed_is_counted() {
    let mut gateway = Gateway::new(WhenFull::DropOldest);
    assert!((0..200).all(|_| gateway.accept("s").is_ok()));
    assert!(used_bytes(&gateway.rig.cx, &gateway.catalog, &gateway.stages) <= 1 << 20);
    assert_eq!(gateway.budget.recently_dropped(DropCause::BufferFull, gateway.rig.cx.now.time), Some(gateway.freed()));
}
