use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use geminga_wire::cluster::{DirectoryLock, LockError};
use parking_lot::Mutex;

use super::file_system::FileSystem;
use super::read_pacing::ReadPacing;
use super::{BLOCK, Blocks, Disk, DiskFile, Space, failed_sync};

const DRAFT_SUFFIX: &str = ".new";
const RECOUNT_INTERVAL: Duration = Duration::from_millis(500);

/// A locked directory on a real file system.
pub struct OsDisk {
    directory: PathBuf,
    limit: Option<u64>,
    /// What the files took at the last count, plus everything written since.
    used: Arc<AtomicU64>,
    counted_at: Mutex<Option<Instant>>,
    pacing: Arc<ReadPacing>,
    /// `None` unless it can be synced as a whole.
    file_system: Option<FileSystem>,
    _lock: DirectoryLock,
}

impl OsDisk {
    /// With a `limit`, the directory counts as full once its files take that much.
    pub fn open(directory: &Path, limit: Option<u64>) -> Result<Self, LockError> {
        let lock = DirectoryLock::acquire(directory)?;
        let unusable = |reason| LockError::Unusable { directory: directory.into(), reason };
        let disk = Self {
            directory: directory.into(),
            limit,
            used: Arc::default(),
            counted_at: Mutex::default(),
            pacing: Arc::default(),
            file_system: FileSystem::of(directory).map_err(unusable)?,
            _lock: lock,
        };
        disk.tidy().map_err(unusable)?;
        Ok(disk)
    }

    fn tidy(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().ends_with(&format!(".segment{DRAFT_SUFFIX}")) {
                fs::remove_file(entry.path())?;
            }
        }
        File::open(self.directory.join(".."))?.sync_all()?;
        self.sync_directory()
    }

    fn draft_of(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{name}{DRAFT_SUFFIX}"))
    }

    fn sync_directory(&self) -> io::Result<()> {
        File::open(&self.directory)?.sync_all()
    }

    fn used_bytes(&self) -> io::Result<u64> {
        let mut counted_at = self.counted_at.lock();
        if counted_at.is_none_or(|at| at.elapsed() >= RECOUNT_INTERVAL) {
            self.used.store(self.list()?.iter().map(|(_, bytes)| bytes).sum(), Ordering::Relaxed);
            *counted_at = Some(Instant::now());
        }
        Ok(self.used.load(Ordering::Relaxed))
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl Disk for OsDisk {
    fn install(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let draft = self.draft_of(name);
        let mut file = File::create(&draft)?;
        if let Err(error) = file.write_all(content).and_then(|()| file.sync_all()) {
            let _ = fs::remove_file(&draft);
            return Err(error);
        }
        fs::rename(draft, self.directory.join(name))?;
        self.sync_directory()
    }

    fn install_all(&self, files: &[(String, Blocks)]) -> io::Result<()> {
        if let [(name, content)] = files {
            return self.install(name, content);
        }
        let drafts = Vec::from_iter(files.iter().map(|(name, _)| self.draft_of(name)));
        let write = |(draft, (_, content)): (_, &(_, Blocks))| fs::write(draft, &**content);
        let sync_each = || drafts.iter().try_for_each(|draft| File::open(draft)?.sync_all());
        let file_system = FileSystem::of(&self.directory)?;
        file_system.iter().for_each(|whole| whole.note_cached(drafts.clone()));
        let sync = || file_system.map_or_else(sync_each, |whole| whole.sync().map_err(failed_sync));
        let rename = |(draft, (name, _)): (_, &(String, _))| fs::rename(draft, self.directory.join(name));
        let written = drafts.iter().zip(files).try_for_each(write).and_then(|()| sync());
        if let Err(error) = written.and_then(|()| drafts.iter().zip(files).try_for_each(rename)) {
            drafts.iter().for_each(|draft| _ = fs::remove_file(draft));
            return Err(error);
        }
        self.sync_directory()
    }

    fn open(&self, name: &str) -> io::Result<Option<Arc<dyn DiskFile>>> {
        let path = self.directory.join(name);
        let Some(file) = unless_missing(File::options().read(true).write(true).open(&path))? else { return Ok(None) };
        // Filling the page cache costs ten times the CPU of a direct write. File systems without direct I/O refuse.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::DIRECT);
        Ok(Some(Arc::new(OsFile { file, path, used: self.used.clone(), pacing: self.pacing.clone() })))
    }

    fn open_cached(&self, name: &str) -> io::Result<Option<Arc<dyn DiskFile>>> {
        let path = self.directory.join(name);
        let file = unless_missing(File::options().read(true).write(true).open(&path))?;
        // It is overwritten in place, so its writes take no more of the limit.
        Ok(file.map(|file| Arc::new(OsFile { file, path, used: Arc::default(), pacing: Arc::default() }) as _))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        unless_missing(fs::remove_file(self.directory.join(name)))?;
        self.sync_directory()
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            if let Some(status) = unless_missing(entry.metadata())? {
                files.push((entry.file_name().to_string_lossy().into_owned(), status.blocks() * 512));
            }
        }
        Ok(files)
    }

    fn sync_all(&self) -> Option<io::Result<()>> {
        self.file_system.as_ref().map(FileSystem::sync)
    }

    fn write_cached(&self, name: &str, offset: u64, buffer: &[u8]) -> bool {
        let Some(whole) = &self.file_system else { return false };
        let path = self.directory.join(name);
        let written = File::options().write(true).open(&path).and_then(|file| file.write_all_at(buffer, offset));
        whole.note_cached([path]);
        written.map(|()| self.used.fetch_add(buffer.len() as u64, Ordering::Relaxed)).is_ok()
    }

    fn space(&self) -> io::Result<Space> {
        let status = rustix::fs::statvfs(&self.directory)?;
        let (total_bytes, free_bytes) = (status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize);
        let Some(limit) = self.limit else { return Ok(Space { total_bytes, free_bytes }) };
        Ok(Space {
            total_bytes: total_bytes.min(limit),
            free_bytes: free_bytes.min(limit.saturating_sub(self.used_bytes()?)),
        })
    }
}

struct OsFile {
    file: File,
    path: PathBuf,
    used: Arc<AtomicU64>,
    pacing: Arc<ReadPacing>,
}

impl DiskFile for OsFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let mut done = 0;
        while done < buffer.len() {
            let end = buffer.len().min(done.saturating_add(self.pacing.read_bytes_max(Instant::now())));
            match self.file.read_at(&mut buffer[done..end], offset + done as u64) {
                Ok(count) if count == 0 || count % BLOCK != 0 => return Ok(done + count),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(done)
    }

    fn write_at(&self, offset: u64, buffer: &[u8]) -> io::Result<()> {
        self.used.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        self.pacing.note_write(buffer.len(), Instant::now());
        self.file.write_all_at(buffer, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.file.set_len(size)
    }

    fn erase(&self, range: Range<u64>) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{FallocateFlags, fallocate};
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            match fallocate(&self.file, punch, range.start, range.end - range.start) {
                Err(rustix::io::Errno::OPNOTSUPP) => {}
                punched => return Ok(punched?),
            }
        }
        // Without holes the payload still goes now, and the space with the segment.
        let (buffered, zeros) = (File::options().write(true).open(&self.path)?, vec![0; 1 << 20]);
        for start in range.clone().step_by(zeros.len()) {
            buffered.write_all_at(&zeros[..zeros.len().min((range.end - start) as usize)], start)?;
        }
        Ok(())
    }
}

/// Whether `path`, which need not exist yet, lies on a file system that a reboot empties.
#[cfg(target_os = "linux")]
pub fn is_in_memory(path: &Path) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let status = path.ancestors().find_map(|ancestor| rustix::fs::statfs(ancestor).ok());
    status.is_some_and(|status| matches!(status.f_type as u32, TMPFS | RAMFS))
}

#[cfg(not(target_os = "linux"))]
pub fn is_in_memory(_: &Path) -> bool {
    false
}
