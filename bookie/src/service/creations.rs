//! Makes writers' files. When many wait for the disk, as after a broker's start, they share their syncs.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::BookieCore;
use crate::BookieError;
use crate::store::NewSegment;

/// Fewer are made side by side, since one sync of the whole disk also waits for other programs' writes.
const TOGETHER_MIN: usize = 64;
const TOGETHER_MAX: usize = 512;

type Waiting = (NewSegment, oneshot::Sender<Result<(), BookieError>>);

/// Bounded by the bookie's gates, of which each holds one.
#[derive(Default)]
pub(super) struct Creations(Mutex<VecDeque<Waiting>>);

impl Creations {
    /// Whoever gets a turn at the disk makes the oldest files, until its own is made.
    pub(super) async fn create(&self, core: &BookieCore, new: NewSegment) -> Result<(), BookieError> {
        let (sender, mut outcome) = oneshot::channel();
        self.0.lock().push_back((new, sender));
        let outcome = loop {
            let _turn = tokio::select! {
                biased;
                outcome = &mut outcome => break outcome,
                turn = core.disk_jobs.acquire() => turn,
            };
            let (all, callers) = self.take_oldest();
            if all.is_empty() {
                drop(_turn);
                break outcome.await;
            }
            let store = core.store.clone();
            let made = core.runner.run(move || store.create_all(all)).await;
            callers.into_iter().for_each(|caller| _ = caller.send(made.clone()));
        };
        outcome.unwrap_or_else(|_| Err(BookieError::Failed("it has stopped".into())))
    }

    fn take_oldest(&self) -> (Vec<NewSegment>, Vec<oneshot::Sender<Result<(), BookieError>>>) {
        let mut waiting = self.0.lock();
        let count = waiting.len().min(if waiting.len() < TOGETHER_MIN { 1 } else { TOGETHER_MAX });
        waiting.drain(..count).unzip()
    }
}
