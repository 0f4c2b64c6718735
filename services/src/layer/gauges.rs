//! What this provider can tell of one service to a manager that is choosing a host.

use std::time::Duration;

use hourglass_model::{CircuitId, ServiceName};
use serde::{Deserialize, Serialize};

use super::ServiceLayer;
use super::feed::Feed;

/// A producer's rate is that of this long.
const RATE_SPAN: Duration = Duration::from_secs(60);

/// What has been measured of one service.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Gauge {
    pub bytes_a_second: Option<u64>,
    /// How many other circuits have its items, and so could share the cost of sending them.
    pub readers: u32,
    /// Of a module: its bytes out for each byte in, and its fuel for each item.
    pub work: Option<(f32, u64)>,
    /// Of an application's operator: from an item's arrival to its commit.
    pub pace: Option<Duration>,
    pub memory: u64,
    /// It already does for another circuit just what this one wants.
    pub is_shared: bool,
}

impl ServiceLayer {
    pub fn gauge(&mut self, name: &ServiceName, asker: CircuitId, kin: Option<u64>) -> Option<Gauge> {
        let service = self.services.get(name)?;
        let is_kin = |flow| self.intakes.get(flow).is_some_and(|it| it.record.kin == kin && kin.is_some());
        let is_shared = (service.is_shared() && service.tenants.iter().any(|tenant| *tenant != asker))
            || service.intakes.iter().any(|flow| flow.circuit != asker && is_kin(flow));
        let others = service.feeds().filter(|flow| flow.circuit != asker).filter_map(|flow| self.feeds.get(flow));
        let could_share = |Feed { spec, .. }: &&Feed| {
            let target = self.intakes.get(&spec.id).and_then(|intake| self.services.get(intake.service()?));
            spec.digest.is_none()
                && (spec.sink != self.me || target.is_some_and(|it| self.keeps_image(&it.record.name)))
        };
        let readers = others.filter(could_share).count() as u32;
        let meter = self.machines.get(name).map(|machine| machine.meter).filter(|meter| meter.items > 0);
        let work = meter.map(|it| (it.bytes_out as f32 / it.bytes_in.max(1) as f32, it.fuel / it.items));
        let (log, pace, is_trimmed) = (service.record.log, service.pace, service.record.waypoint);
        let since = service.record.born.accepted.max(self.now.time - RATE_SPAN);
        let from = self.storage.seek(log, &|stamp| stamp.accepted >= since);
        let rate = self.storage.bytes_from(log, from) / self.now.time.since(since).as_secs().max(1);
        let bytes_a_second = (!is_trimmed && self.storage.head(log) > 0).then_some(rate);
        Some(Gauge { bytes_a_second, readers, work, pace, memory: self.memory_of(name), is_shared })
    }
}
