//! The seam for disks: one flat directory of files that are read and written in whole blocks.

mod blocks;
mod file_system;
mod os;
mod read_pacing;

use std::io;
use std::ops::Range;
use std::sync::Arc;

pub use blocks::Blocks;
pub use os::{OsDisk, is_in_memory};
use rustix::io::Errno;

pub const BLOCK: usize = 4096;

pub(crate) fn is_lack_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// A failed sync is never a passing lack of space: the kernel may have dropped the pages.
pub(crate) fn failed_sync(error: io::Error) -> io::Error {
    if is_lack_of_descriptors(&error) { error } else { io::Error::other(format!("a sync failed: {error}")) }
}

pub trait Disk: Send + Sync + 'static {
    /// Makes a file atomically and durably.
    fn install(&self, name: &str, content: &[u8]) -> io::Result<()>;
    /// The same for each of several. After a failure, any of them may exist.
    fn install_all(&self, files: &[(String, Blocks)]) -> io::Result<()> {
        files.iter().try_for_each(|(name, content)| self.install(name, content))
    }
    fn open(&self, name: &str) -> io::Result<Option<Arc<dyn DiskFile>>>;
    /// For small writes that are seldom synced. Their buffers need not be aligned.
    fn open_cached(&self, name: &str) -> io::Result<Option<Arc<dyn DiskFile>>> {
        self.open(name)
    }
    /// Durable, and content if there is no such file.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Every file, with the disk space that it takes.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;
    fn space(&self) -> io::Result<Space>;
    /// Makes the changes to all files durable at once, for one caller at a time. `None` if each has to be synced by itself.
    fn sync_all(&self) -> Option<io::Result<()>> {
        None
    }
    /// Leaves a write in the page cache, so that many go to the device together. Only [`Disk::sync_all`] is sure to
    /// report a later failure, so a disk without that refuses. After `false`, the caller has to write it the usual way.
    fn write_cached(&self, _name: &str, _offset: u64, _buffer: &[u8]) -> bool {
        false
    }
}

/// Changes are durable only after [`DiskFile::sync`].
pub trait DiskFile: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Returns how much of the buffer the file filled. The offset and buffer are aligned.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize>;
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
