//! A piece of an operator's state that caches its JSON. The state is saved after every batch, and most of it seldom
//! changes.

use std::cell::OnceCell;
use std::ops::{Deref, DerefMut};

use serde::ser::Error;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

#[derive(Default, Deserialize)]
#[serde(transparent)]
pub(super) struct Cached<T> {
    value: T,
    #[serde(skip)]
    json: OnceCell<Box<RawValue>>,
}

impl<T> Deref for Cached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Cached<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.json.take();
        &mut self.value
    }
}

impl<T: Serialize> Serialize for Cached<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Some(json) = self.json.get() {
            return json.serialize(serializer);
        }
        let json = to_raw_value(&self.value).map_err(S::Error::custom)?;
        self.json.get_or_init(|| json).serialize(serializer)
    }
}
