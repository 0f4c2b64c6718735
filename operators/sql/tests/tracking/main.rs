//! Tracked queries on their own operators, with no network, against exact answers. Links, faults and levels of real
//! providers are in the emulator's stories.

mod bounds;
mod costs;
mod exact;
mod language;
mod streams;
mod tree;
