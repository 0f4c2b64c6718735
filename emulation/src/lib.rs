//! Internal to Hourglass: providers on a virtual network, or as real processes behind relays.

pub mod simulated;

pub mod real;
