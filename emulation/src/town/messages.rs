//! What hospitals, ambulances and the dispatch service say to each other.

use serde::{Deserialize, Serialize};

const METRES_A_DEGREE: f64 = 111_195.0;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) lat: f64,
    pub(super) lon: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Beds {
    #[serde(flatten)]
    pub(super) place: Place,
    pub(super) treats: Vec<String>,
    /// Negative when the hospital is over capacity.
    pub(super) free: i64,
    /// How many patients have ever arrived.
    pub(super) admitted: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Position {
    #[serde(flatten)]
    pub(super) place: Place,
    /// Present until the crew has heard where to go.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) call: Option<Call>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Call {
    pub(super) patient: u32,
    pub(super) need: String,
    pub(super) cannot_wait: bool,
}

/// The reading also has a field `signs`, which is a row of a recording.
#[derive(Deserialize)]
pub(super) struct Vitals {
    pub(super) patient: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub(super) patient: u32,
    pub(super) hospital: String,
    pub(super) over_capacity: bool,
}

/// The earth is treated as flat, which across a city is wrong by a few metres.
impl Place {
    pub(super) fn metres_to(self, other: Place) -> f64 {
        (other.lat - self.lat).hypot((other.lon - self.lon) * self.lat.to_radians().cos()) * METRES_A_DEGREE
    }

    pub(super) fn moved(self, metres: f64, bearing: f64) -> Place {
        let degrees = metres / METRES_A_DEGREE;
        let east = degrees * bearing.sin() / self.lat.to_radians().cos().max(0.01);
        Place { lat: self.lat + degrees * bearing.cos(), lon: self.lon + east }
    }

    /// The point this share of the way to `other`, rounded to about a metre as a GPS receiver would give it.
    pub(super) fn towards(self, other: Place, share: f64) -> Place {
        let between = |from: f64, to: f64| ((from + (to - from) * share) * 1e5).round() / 1e5;
        Place { lat: between(self.lat, other.lat), lon: between(self.lon, other.lon) }
    }
}
