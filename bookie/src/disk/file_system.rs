//! One sync for all the files of a file system, where that can be trusted.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

/// Its sync reports every write that has failed since it was opened, or last synced. So it is opened before them.
pub(super) struct FileSystem {
    directory: File,
    /// The files with writes in the page cache that wait for a sync.
    cached: Mutex<BTreeSet<PathBuf>>,
}

impl FileSystem {
    #[cfg(target_os = "linux")]
    pub(super) fn of(directory: &Path) -> io::Result<Option<Self>> {
        let directory = File::open(directory)?;
        // ext4 and XFS. Others, such as those that work through FUSE, may not pass the sync on.
        let is_trusted = matches!(rustix::fs::fstatfs(&directory)?.f_type as u32, 0xef53 | 0x5846_5342)
            && syncfs_reports_errors(&rustix::system::uname().release().to_string_lossy());
        Ok(is_trusted.then_some(Self { directory, cached: Mutex::default() }))
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn of(_: &Path) -> io::Result<Option<Self>> {
        Ok(None)
    }

    /// The next sync takes them out of the page cache, since reads pass that by, and fresh pages are dear.
    pub(super) fn note_cached(&self, files: impl IntoIterator<Item = PathBuf>) {
        self.cached.lock().extend(files);
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        let cached = std::mem::take(&mut *self.cached.lock());
        #[cfg(target_os = "linux")]
        rustix::fs::syncfs(&self.directory)?;
        // Without a journal, ext4 writes its last blocks after it has flushed the device's cache.
        self.directory.sync_all()?;
        cached.into_iter().flat_map(File::open).for_each(forget_pages);
        Ok(())
    }
}

fn forget_pages(_file: File) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(_file, 0, None, rustix::fs::Advice::DontNeed);
}

/// Before Linux 5.8 it succeeds although a write has failed.
#[cfg(target_os = "linux")]
fn syncfs_reports_errors(release: &str) -> bool {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|number| number.parse::<u32>().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|version| version >= (5, 8))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    #[test]
    fn syncfs_is_trusted_only_where_it_reports_errors() {
        let releases = ["4.18.0-553.el8_10.x86_64", "5.4.0-150-generic", "5.8.0", "5.10.0-28-amd64", "6.1-rc1", "odd"];
        assert_eq!(releases.map(super::syncfs_reports_errors), [false, false, true, true, true, false]);
    }
}
