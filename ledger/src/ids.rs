use std::ops::Range;

use geminga_bookie::records::NEXT_ID_KEY;
use geminga_metadata::{Error, Metadata, Txn};
use tokio::sync::Mutex;

const BLOCK: u64 = 64;
const ATTEMPTS_MAX: usize = 100;

/// Hands out ids for logs and segments, none of them twice.
pub(crate) struct Ids {
    metadata: Metadata,
    reserved: Mutex<Range<u64>>,
}

impl Ids {
    pub(crate) fn new(metadata: Metadata) -> Self {
        Self { metadata, reserved: Mutex::new(0..0) }
    }

    /// `floor` is an id that was handed out before, perhaps by another broker, or 0.
    pub(crate) async fn next_above(&self, floor: u64) -> Result<u64, Error> {
        let mut reserved = self.reserved.lock().await;
        for _ in 0..ATTEMPTS_MAX {
            if let Some(id) = reserved.find(|id| *id > floor) {
                return Ok(id);
            }
            let (next, revision) = self.metadata.read::<u64>(NEXT_ID_KEY).await?.unwrap_or_default();
            // A block whose write has an unknown outcome is simply never used.
            match self.metadata.commit(Txn::default().replace(NEXT_ID_KEY, revision, &(next + BLOCK))).await {
                Ok(_) => *reserved = next..next + BLOCK,
                Err(Error::Conflict) => {}
                Err(error) => return Err(error),
            }
        }
        Err(Error::Unavailable("no id could be reserved".into()))
    }
}
