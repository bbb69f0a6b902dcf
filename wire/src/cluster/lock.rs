use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("the directory {} is locked by {holder}; stop it, or choose another directory", .directory.display())]
    Held { directory: PathBuf, holder: String },
    #[error("cannot use the directory {}: {reason}", .directory.display())]
    Unusable { directory: PathBuf, reason: io::Error },
}

/// Keeps other processes out of a data directory until it is dropped or the process ends.
#[derive(Debug)]
pub struct DirectoryLock(#[expect(dead_code, reason = "held for its lock")] File);

impl DirectoryLock {
    /// Makes the directory if need be.
    pub fn acquire(directory: &Path) -> Result<Self, LockError> {
        let unusable = |reason| LockError::Unusable { directory: directory.into(), reason };
        let path = directory.join("lock");
        fs::create_dir_all(directory).map_err(unusable)?;
        let mut file = File::options().create(true).truncate(false).write(true).open(&path).map_err(unusable)?;
        match file.try_lock() {
            Ok(()) => {
                // The number only helps the next comer's message, so a full disk must not stop us here.
                let _ = file.write_all(format!("{:<10}\n", std::process::id()).as_bytes());
                Ok(Self(file))
            }
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(&path).ok().and_then(|text| text.trim().parse::<u32>().ok());
                let holder = pid.map_or("another process".into(), |pid| format!("process {pid}"));
                Err(LockError::Held { directory: directory.into(), holder })
            }
            Err(TryLockError::Error(reason)) => Err(unusable(reason)),
        }
    }
}
