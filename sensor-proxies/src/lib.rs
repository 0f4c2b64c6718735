//! Internal to Hourglass: the sources that turn what devices say into readings.

pub mod mote;
