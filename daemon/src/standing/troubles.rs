//! What is wrong with the standing producers and circuits, for the status and the log.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

/// By the title of each errand.
#[derive(Clone, Default)]
pub(crate) struct Troubles(Arc<Mutex<BTreeMap<String, String>>>);

impl Troubles {
    pub(crate) fn warnings(&self) -> Vec<String> {
        let troubles = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        troubles.iter().map(|(title, trouble)| format!("{title}: {trouble}")).collect()
    }

    pub(super) fn has(&self, title: &str) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).contains_key(title)
    }

    /// Logs a change.
    pub(super) fn set(&self, title: &str, trouble: Option<&str>) {
        let mut troubles = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match trouble {
            Some(trouble) if troubles.insert(title.into(), trouble.into()).as_deref() != Some(trouble) => {
                tracing::warn!("{title}: {trouble}");
            }
            None if troubles.remove(title).is_some() => tracing::info!("{title} works again"),
            _ => {}
        }
    }
}
