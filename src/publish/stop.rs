//! SIGINT and SIGTERM ask `publish` to stop between two requests, so that it knows what was accepted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::failure::Failure;

#[derive(Default)]
pub(super) struct Stop(Arc<AtomicBool>);

impl Stop {
    /// Until this is called a signal kills as usual, and from then on a second one does.
    pub fn catch_signals(&self) -> Result<(), Failure> {
        let catch = |signal| {
            flag::register_conditional_shutdown(signal, 1, self.0.clone())?;
            flag::register(signal, self.0.clone()).map(drop)
        };
        catch(SIGINT)
            .and_then(|()| catch(SIGTERM))
            .map_err(|error| Failure::other(format!("cannot catch signals: {error}")))
    }

    pub fn is_asked(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// For input that has an end, and was not sent up to it.
    pub fn check(&self) -> Result<(), Failure> {
        if self.is_asked() { Err(Failure::other("stopped by a signal")) } else { Ok(()) }
    }
}
