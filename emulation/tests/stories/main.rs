//! The provider's promises, each told as a story on the virtual network.

mod buffers;
mod circuits;
mod city;
mod disks;
mod members;
mod operators;
mod outages;
mod storms;
