//! Work that goes on without a client: deadlines, deletions, repairs, backups, the audit log, and the search after a restore.

mod audit;
mod backups;
mod deletions;
mod failures;
mod restore;
mod scheduler;
mod settings;
mod upkeep;

use std::sync::Arc;

use geminga_wire::Task;
use parking_lot::Mutex;

pub(crate) use self::audit::keep_audit_log;
pub(crate) use self::backups::Backups;
pub(crate) use self::restore::RestoreSearch;
pub(crate) use self::scheduler::Scheduler;
pub(crate) use self::upkeep::Upkeep;

pub(crate) async fn keep_cleaning(cleaner: crate::transactions::Cleaner) {
    let failures = failures::FailureLog::default();
    cleaner.run(|work, error| failures.report(work, error)).await;
}

pub(crate) async fn keep_erasing(erasures: Arc<crate::erasure::Erasures>) {
    let failures = failures::FailureLog::default();
    crate::erasure::keep_erasing(erasures, |work, error| failures.report(work, error)).await;
}

/// The tasks that run for as long as a broker does.
#[derive(Default)]
pub(crate) struct BackgroundTasks(Mutex<Vec<Task>>);

impl BackgroundTasks {
    /// It runs until [`BackgroundTasks::stop`], even if nobody else keeps the list.
    pub(crate) fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let list = self.clone();
        self.0.lock().push(Task::spawn(async move {
            let _list = list;
            work.await;
        }));
    }

    pub(crate) fn stop(&self) {
        self.0.lock().clear();
    }

    pub(crate) fn has_lost_a_task(&self) -> bool {
        self.0.lock().iter().any(Task::has_ended)
    }
}
