//! A lease that is renewed often but seldom written to disk.

use std::time::Duration;

use crate::LeaseTerm;
use serde::{Deserialize, Serialize};

use crate::time::Time;

/// After a restart, a holder gets this long (or its whole term, if that is shorter) to find the provider again.
const RESTART_GRACE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Lease {
    term: LeaseTerm,
    /// The expiry on disk. It is a quarter of a term later than needed, so that most renewals write nothing.
    recorded: Time,
    #[serde(skip)]
    expires: Time,
}

impl Lease {
    pub fn new(term: LeaseTerm, now: Time) -> Lease {
        let mut lease = Lease { term, recorded: now, expires: now };
        lease.renew(now);
        lease
    }

    pub fn term(&self) -> LeaseTerm {
        self.term
    }

    pub fn expires(&self) -> Time {
        self.expires
    }

    /// Renews the lease, and returns whether it must be written to disk again.
    pub fn renew(&mut self, now: Time) -> bool {
        let length = self.length();
        self.expires = now + length;
        let stale = self.expires > self.recorded;
        if stale {
            self.recorded = self.expires + length / 4;
        }
        stale
    }

    /// Call on a lease that was read from disk.
    pub fn resume(&mut self, now: Time) {
        let length = self.length();
        self.expires = self.recorded.clamp(now + length.min(RESTART_GRACE), now + length);
    }

    fn length(&self) -> Duration {
        match self.term {
            LeaseTerm::For(length) => length,
            LeaseTerm::Forever => Duration::MAX,
        }
    }
}
