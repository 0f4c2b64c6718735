//! Internal to Hourglass: the sources that turn files and motes into readings.

pub mod file;
pub mod mote;
