//! An instance's state as a series of pieces, each of which changes what a freshly started one has.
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
const SHAPE: u8 = 0;
const PAGES: u8 = 1;

/// For each page, its hash when it was last saved, and whether it ever has been. An interpreter cannot say what it wrote.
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
    /// What has changed since it was last saved or loaded; or, if `is_whole`, all that stands in for the earlier pieces.
    pub fn save(&mut self, is_whole: bool) -> Vec<Vec<u8>> {
        let globals = self.globals.iter().map(|global| match global.get(&self.store) {
            Val::I32(value) => value as u64,
            Val::I64(value) => value as u64,
            Val::F32(value) => value.to_bits().into(),
            Val::F64(value) => value.to_bits(),
            _ => 0,
        });
        let numbers = [self.memory_bytes()].into_iter().chain(globals).flat_map(u64::to_le_bytes);
        let mut pieces = vec![Vec::from_iter([SHAPE].into_iter().chain(numbers))];
        let (memory, mut piece) = (self.memory.data(&self.store), vec![PAGES]);
        self.pages.cover(memory);
        for (number, (page, (hash, is_saved))) in (0u32..).zip(memory.chunks(PAGE).zip(&mut self.pages.0)) {
            if std::mem::replace(hash, xxh3_128(page)) != *hash || (is_whole && *is_saved) {
                *is_saved = true;
                piece.extend(number.to_le_bytes());
                piece.extend(page);
            }
            if piece.len() >= PIECE_BYTES {
                pieces.push(std::mem::replace(&mut piece, vec![PAGES]));
            }
        }
        pieces.extend((piece.len() > 1).then_some(piece));
        pieces
    }

    /// About what a whole save comes to, as of the last one.
    pub fn saved_bytes(&self) -> u64 {
        (self.pages.0.iter().filter(|(_, is_saved)| *is_saved).count() * PAGE) as u64
    }

    pub fn load(&mut self, piece: &[u8]) -> Result<(), String> {
        let garbled = || "its saved state is not of this module".to_owned();
        match piece.split_first() {
            Some((&SHAPE, numbers)) if numbers.len() == 8 * (1 + self.globals.len()) => {
                let mut numbers = numbers.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
                let more = numbers.next().unwrap_or(0).checked_sub(self.memory_bytes()).ok_or_else(garbled)?;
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
                    global.set(&mut self.store, value).map_err(|_| garbled())
                })
            }
            Some((&PAGES, pages)) => pages.chunks(4 + PAGE).try_for_each(|page| {
                let (number, page) = page.split_first_chunk().filter(|it| it.1.len() == PAGE).ok_or_else(garbled)?;
                let number = u32::from_le_bytes(*number) as usize;
                *self.pages.0.get_mut(number).ok_or_else(garbled)? = (xxh3_128(page), true);
                self.memory.write(&mut self.store, number * PAGE, page).map_err(|_| garbled())
            }),
            _ => Err(garbled()),
        }
    }
}
