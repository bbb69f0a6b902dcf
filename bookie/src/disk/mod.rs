//! The seam for disks: one flat directory of files that are read and written in whole blocks.

mod memory;
mod os;

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use bytes::Bytes;
pub use memory::MemoryDisk;
pub use os::{OsDisk, is_in_memory};

pub const BLOCK: usize = 4096;

pub trait Disk: Send + Sync + 'static {
    /// Makes a file atomically and durably.
    fn install(&self, name: &str, content: &[u8]) -> io::Result<()>;
    fn open(&self, name: &str) -> io::Result<Option<Arc<dyn DiskFile>>>;
    /// Durable, and content if there is no such file.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Every file, with the disk space that it takes.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;
    fn space(&self) -> io::Result<Space>;
}

/// Changes are durable only after [`DiskFile::sync`].
pub trait DiskFile: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Leaves what lies beyond the end of the file as it is. The offset and buffer are aligned.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    /// The offset and buffer are aligned.
    fn write_at(&self, offset: u64, buffer: &[u8]) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Zeroes any range, and frees its whole blocks.
    fn erase(&self, range: Range<u64>) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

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
            self.memory = vec![0; size + BLOCK];
        }
        let start = self.memory.as_ptr().addr().wrapping_neg() % BLOCK;
        self.range = start..start + size;
    }

    /// Any range of a file, with zeros beyond its end.
    pub fn read(file: &dyn DiskFile, range: Range<u64>) -> io::Result<Bytes> {
        let skipped = range.start as usize % BLOCK;
        let size = skipped + (range.end - range.start) as usize;
        let mut blocks = Self::new(size);
        file.read_at(range.start - skipped as u64, &mut blocks)?;
        Ok(Bytes::from(blocks.memory).slice(blocks.range.start + skipped..blocks.range.start + size))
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
