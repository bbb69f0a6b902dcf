//! A device may finish the reads that it has before a sync, so a writer's receipts wait for large ones.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const READ_BYTES_MIN: usize = 256 << 10;
/// After this long without a write, reads are whole again, which takes less CPU.
const QUIET_SPAN: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct ReadPacing {
    /// Its time and size.
    last_write: Mutex<Option<(Instant, usize)>>,
}

impl ReadPacing {
    pub(super) fn note_write(&self, bytes: usize, now: Instant) {
        *self.last_write.lock() = Some((now, bytes));
    }

    /// Twice the last write. That keeps up with any writer, and delays it only in proportion.
    pub(super) fn read_bytes_max(&self, now: Instant) -> usize {
        let recent = self.last_write.lock().filter(|(at, _)| now < *at + QUIET_SPAN);
        recent.map_or(usize::MAX, |(_, bytes)| READ_BYTES_MIN.max(2 * bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_are_small_only_beside_small_writes() {
        let (pacing, now) = (ReadPacing::default(), Instant::now());
        assert_eq!(pacing.read_bytes_max(now), usize::MAX);
        pacing.note_write(4096, now);
        assert_eq!([now, now + QUIET_SPAN].map(|at| pacing.read_bytes_max(at)), [256 << 10, usize::MAX]);
        pacing.note_write(1 << 20, now);
        assert_eq!(pacing.read_bytes_max(now), 2 << 20);
    }
}
