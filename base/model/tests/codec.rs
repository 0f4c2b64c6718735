//! Records are read back as they were written, and bad bytes are an error.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::codec::{decode, encode};
use hourglass_model::{CircuitId, Period};
use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Unit;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Wrapped(Box<Tree>),
    Pair(char, Option<f32>),
    Named { unit: Unit, nothing: () },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    id: CircuitId,
    unsigned: Vec<u64>,
    signed: Vec<i64>,
    wide: (i128, u128, f64, bool),
    texts: BTreeMap<String, Bytes>,
    trees: Vec<Tree>,
    untagged: [Period; 2],
    duration: Result<Duration, String>,
}

/// Holds every width of number and length, if `longest` is over 65,535.
fn record(longest: usize) -> Record {
    let lengths = [0, 31, 32, 256, longest].map(|length| length.min(longest));
    Record {
        id: CircuitId::from_bytes([7; 16]),
        unsigned: (0..64).map(|bits| u64::MAX >> bits).collect(),
        signed: (0..64).map(|bits| i64::MIN >> bits).chain(0..longest as i64).collect(),
        wide: (i128::MIN, u128::MAX, -0.1, true),
        texts: lengths.map(|length| ("a".repeat(length), vec![0xff; length].into())).into(),
        trees: vec![
            Tree::Wrapped(Tree::Leaf.into()),
            Tree::Pair('é', None),
            Tree::Pair('a', Some(0.1)),
            Tree::Named { unit: Unit, nothing: () },
        ],
        untagged: [Period::Fixed(5), Period::Months { months: 3 }],
        duration: Ok(Duration::MAX),
    }
}

#[test]
fn every_kind_of_value_is_read_back() {
    assert!(decode::<Record>(&encode(&record(70_000))).unwrap() == record(70_000));
}

#[test]
fn fields_from_a_later_version_are_skipped() {
    #[derive(Deserialize)]
    struct Earlier {
        duration: Result<Duration, String>,
    }
    assert_eq!(decode::<Earlier>(&encode(&record(300))).unwrap().duration, Ok(Duration::MAX));
}

#[test]
fn damaged_bytes_are_refused_or_read_as_rmp_serde_reads_them() {
    let bytes = encode(&record(3));
    for at in 0..bytes.len() {
        assert!(decode::<Record>(&bytes[..at]).is_err(), "cut at {at}");
        for byte in [0x00, 0x81, 0x92, 0xa1, 0xc0, 0xc1, 0xc6, 0xd4, 0xdd, 0xff] {
            let damaged = [&bytes[..at], &[byte], &bytes[at + 1..]].concat();
            if let Ok(read) = decode::<Record>(&damaged) {
                assert_eq!(encode(&read), encode(&rmp_serde::from_slice::<Record>(&damaged).unwrap()), "{at}");
            }
        }
    }
}

#[test]
fn deep_nesting_is_refused_before_it_exhausts_the_stack() {
    let arrays = [0x91].repeat(1 << 20);
    assert!(decode::<serde::de::IgnoredAny>(&arrays).unwrap_err().to_string().contains("nested too deeply"));
    let variants = b"\x81\xa7Wrapped".repeat(1 << 20);
    assert!(decode::<Tree>(&variants).unwrap_err().to_string().contains("nested too deeply"));
}
