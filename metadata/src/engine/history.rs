use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::protocol::Response;
use crate::{Change, Error, Revision};

const KEPT_BYTES_MAX: usize = 4 << 20;
const POLL_TIMEOUT: Duration = Duration::from_secs(5);

/// The latest durable changes, for watchers.
pub(super) struct History {
    recent: Mutex<Recent>,
    grown: Notify,
}

struct Recent {
    changes: VecDeque<Change>,
    bytes: usize,
    /// Every change later than this is kept.
    complete_after: Revision,
    revision: Revision,
}

fn weight(change: &Change) -> usize {
    size_of::<Change>() + change.key.len() + change.value.as_ref().map_or(0, Vec::len)
}

impl History {
    pub(super) fn starting_after(revision: Revision) -> Self {
        let recent = Recent { changes: VecDeque::new(), bytes: 0, complete_after: revision, revision };
        Self { recent: Mutex::new(recent), grown: Notify::new() }
    }

    pub(super) fn publish(&self, changes: Vec<Change>, revision: Revision) {
        let mut recent = self.recent.lock();
        if recent.revision == revision {
            return;
        }
        recent.revision = revision;
        recent.bytes += changes.iter().map(weight).sum::<usize>();
        recent.changes.extend(changes);
        while recent.bytes > KEPT_BYTES_MAX
            && let Some(oldest) = recent.changes.pop_front()
        {
            recent.bytes -= weight(&oldest);
            recent.complete_after = oldest.revision;
        }
        drop(recent);
        self.grown.notify_waiters();
    }

    pub(super) async fn wait_for_changes(&self, prefix: &str, mut after: Revision) -> Result<Response, Error> {
        let deadline = Instant::now() + POLL_TIMEOUT;
        loop {
            let grown = self.grown.notified();
            let changes: Vec<Change> = {
                let recent = self.recent.lock();
                if after < recent.complete_after {
                    return Err(Error::Compacted);
                }
                let first = recent.changes.partition_point(|change| change.revision <= after);
                after = after.max(recent.revision);
                recent.changes.range(first..).filter(|change| change.key.starts_with(prefix)).cloned().collect()
            };
            if !changes.is_empty() || tokio::time::timeout_at(deadline, grown).await.is_err() {
                return Ok(Response::Changes { changes, through: after });
            }
        }
    }
}
