use std::io;
use std::ops::{Deref, DerefMut, Range};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{BLOCK, DiskFile};

const SPARES_MAX: usize = 4;
const SPARE_BYTES: Range<usize> = 256 << 10..5 << 20;

/// The memory of large reads that are over. Fresh memory has to be zeroed first, which costs as much as a copy.
static SPARES: Mutex<Vec<Blocks>> = Mutex::new(Vec::new());

/// Whole blocks at an address that direct I/O accepts.
#[derive(Default)]
pub struct Blocks {
    memory: Vec<u8>,
    range: Range<usize>,
}

impl Blocks {
    /// Zeroed, and at least `size` long.
    pub fn new(size: usize) -> Self {
        let mut blocks = Self::default();
        blocks.reuse(size);
        blocks
    }

    /// Becomes at least `size` long, with any content.
    pub fn reuse(&mut self, size: usize) {
        let size = size.next_multiple_of(BLOCK);
        if self.memory.len() < size + BLOCK {
            // With some to spare, so that slowly rising sizes do not each need new memory.
            self.memory = vec![0; size + size / 4 + BLOCK];
        }
        let start = self.memory.as_ptr().addr().wrapping_neg() % BLOCK;
        self.range = start..start + size;
    }

    /// Any range of a file, with zeros beyond its end.
    pub fn read(file: &dyn DiskFile, range: Range<u64>) -> io::Result<Bytes> {
        let skipped = range.start as usize % BLOCK;
        let size = skipped + (range.end - range.start) as usize;
        let mut blocks = Lent::of_about(size);
        blocks.0.reuse(size);
        let count = file.read_at(range.start - skipped as u64, &mut blocks.0)?;
        blocks.0[count..].fill(0);
        Ok(Bytes::from_owner(blocks).slice(skipped..size))
    }

    pub(crate) fn release_spares() {
        SPARES.lock().clear();
    }
}

struct Lent(Blocks);

impl Lent {
    fn of_about(size: usize) -> Self {
        let mut spares = SPARES.lock();
        let fitting = spares.iter().rposition(|spare| (size + 2 * BLOCK..2 * size).contains(&spare.memory.len()));
        Self(fitting.map(|index| spares.remove(index)).unwrap_or_default())
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if SPARE_BYTES.contains(&self.0.memory.len()) {
            let mut spares = SPARES.lock();
            if spares.len() == SPARES_MAX {
                spares.remove(0);
            }
            spares.push(std::mem::take(&mut self.0));
        }
    }
}

impl Deref for Blocks {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }
}

impl DerefMut for Blocks {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.range.clone()]
    }
}
