//! Random bytes from the operating system, for values that must differ from run to run.

use crate::error::{NodeError, cannot_start};

pub fn bytes<const N: usize>() -> Result<[u8; N], NodeError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(cannot_start)?;
    Ok(bytes)
}

/// 128 random bits, in hexadecimal.
pub fn hex_id() -> Result<String, NodeError> {
    Ok(format!("{:032x}", u128::from_le_bytes(bytes()?)))
}
