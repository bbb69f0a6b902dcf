//! Files that hold keys and certificates: kept private, and read again when they change.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::Task;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Makes a file that only its owner can read. It never replaces one.
pub fn create_private(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(content)?;
    file.sync_all()
}

/// Only a warning, since a container's secrets are often mounted with a mode that its user cannot change.
pub fn warn_unless_private(path: &Path) {
    if fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o007 != 0) {
        tracing::warn!("{0} holds a secret, and is open to every user; run: chmod 600 {0}", path.display());
    }
}

/// Calls `load` now, and again whenever the files have changed and come to rest. It may block.
///
/// Their content is compared, not their times, so that a swapped symbolic link counts too.
pub fn follow<E: Display + Send + 'static>(
    what: &'static str,
    paths: Vec<PathBuf>,
    load: impl Fn() -> Result<(), E> + Send + Sync + 'static,
) -> Task {
    let (paths, load) = (Arc::<[PathBuf]>::from(paths), Arc::new(load));
    Task::spawn(async move {
        let (mut loaded, mut seen) = (None, None);
        loop {
            let (paths, load) = (paths.clone(), load.clone());
            let read = move || paths.iter().map(|path| fs::read(path).ok()).collect::<Vec<_>>();
            let contents = tokio::task::spawn_blocking(read).await.ok();
            if loaded.is_none() || (contents != loaded && contents == seen) {
                match tokio::task::spawn_blocking(move || load()).await {
                    Ok(Ok(())) if loaded.is_some() => tracing::info!("reloaded {what}"),
                    Ok(Err(error)) => tracing::warn!(%error, "cannot reload {what}; what was loaded before stays"),
                    _ => {}
                }
                loaded = contents.clone();
            }
            seen = contents;
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    })
}
