//! Snapshots of an instance. A snapshot is a series of pieces, each of which is applied to a freshly started instance.
//!
//! ```text
//! piece = 0, bytes of memory (8), global (8)*  |  1, (number of a page (4), the page (4,096))*      little-endian
//! ```

use wasmi::{F32, F64, Val};
use xxhash_rust::xxh3::xxh3_128;

use crate::Instance;
use crate::module::WASM_PAGE;

const PAGE: usize = 4096;
const PIECE_BYTES: usize = 64 << 10;
const HEADER: u8 = 0;
const PAGES: u8 = 1;

/// For each page, its hash at the last save, and whether it has ever been saved. Hashes find the changed pages, since
/// the interpreter does not track writes.
pub(crate) struct Pages(Vec<(u128, bool)>);

impl Pages {
    pub(crate) fn of(memory: &[u8]) -> Pages {
        Pages(memory.chunks(PAGE).map(|page| (xxh3_128(page), false)).collect())
    }

    fn cover(&mut self, memory: &[u8]) {
        self.0.resize(memory.len().div_ceil(PAGE), (xxh3_128(&[0; PAGE]), false));
    }
}

impl Instance {
    /// Returns the pieces for what changed since the last save or load. With `is_whole`, returns a full snapshot that
    /// replaces all earlier pieces.
    pub fn save(&mut self, is_whole: bool) -> Vec<Vec<u8>> {
        let globals = self.globals.iter().map(|global| match global.get(&self.store) {
            Val::I32(value) => value as u64,
            Val::I64(value) => value as u64,
            Val::F32(value) => value.to_bits().into(),
            Val::F64(value) => value.to_bits(),
            _ => 0,
        });
        let numbers = [self.memory_bytes()].into_iter().chain(globals).flat_map(u64::to_le_bytes);
        let mut pieces = vec![Vec::from_iter([HEADER].into_iter().chain(numbers))];
        let memory = self.memory.data(&self.store);
        let mut piece = vec![PAGES];
        self.pages.cover(memory);
        for (number, (page, (hash, is_saved))) in (0u32..).zip(memory.chunks(PAGE).zip(&mut self.pages.0)) {
            let new_hash = xxh3_128(page);
            if new_hash != *hash || (is_whole && *is_saved) {
                *hash = new_hash;
                *is_saved = true;
                piece.extend(number.to_le_bytes());
                piece.extend(page);
            }
            if piece.len() >= PIECE_BYTES {
                pieces.push(std::mem::replace(&mut piece, vec![PAGES]));
            }
        }
        if piece.len() > 1 {
            pieces.push(piece);
        }
        pieces
    }

    /// The approximate size of a full snapshot, as of the last save.
    pub fn saved_bytes(&self) -> u64 {
        (self.pages.0.iter().filter(|(_, is_saved)| *is_saved).count() * PAGE) as u64
    }

    pub fn load(&mut self, piece: &[u8]) -> Result<(), String> {
        let corrupt = || "its saved state does not fit this module".to_owned();
        match piece.split_first() {
            Some((&HEADER, numbers)) if numbers.len() == 8 * (1 + self.globals.len()) => {
                let mut numbers = numbers.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
                let more = numbers.next().unwrap_or(0).checked_sub(self.memory_bytes()).ok_or_else(corrupt)?;
                self.memory
                    .grow(&mut self.store, more / WASM_PAGE)
                    .map_err(|error| self.store.data_mut().explain(&error.into()))?;
                self.pages.cover(self.memory.data(&self.store));
                self.globals.iter().zip(numbers).try_for_each(|(global, bits)| {
                    let value = match global.get(&self.store) {
                        Val::I32(_) => Val::I32(bits as i32),
                        Val::F32(_) => Val::F32(F32::from_bits(bits as u32)),
                        Val::F64(_) => Val::F64(F64::from_bits(bits)),
                        _ => Val::I64(bits as i64),
                    };
                    global.set(&mut self.store, value).map_err(|_| corrupt())
                })
            }
            Some((&PAGES, pages)) => pages.chunks(4 + PAGE).try_for_each(|page| {
                let (number, page) = page.split_first_chunk().filter(|it| it.1.len() == PAGE).ok_or_else(corrupt)?;
                let number = u32::from_le_bytes(*number) as usize;
                *self.pages.0.get_mut(number).ok_or_else(corrupt)? = (xxh3_128(page), true);
                self.memory.write(&mut self.store, number * PAGE, page).map_err(|_| corrupt())
            }),
            _ => Err(corrupt()),
        }
    }
}
