use std::time::Duration;

use bytes::Bytes;
use geminga_ledger::{Blocked, CursorId, Cut, Fetched, ManagedLog, NewEntry, ReadLane};
use geminga_wire::admin::{Cause, Target};
use tokio::time::{Instant, timeout_at};

const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a log as a broker's topic task does. Dropping it is a crash.
pub struct Owner {
    pub log: ManagedLog,
}

impl Owner {
    /// What [`Owner::append`] stores as the entry numbered `sequence`.
    pub fn body(sequence: u64) -> Bytes {
        format!("{:-<100}", format!("entry {sequence:08}")).into()
    }

    /// `None` if `look` has found nothing within `span`.
    pub async fn within<T>(&mut self, span: Duration, mut look: impl FnMut(&mut ManagedLog) -> Option<T>) -> Option<T> {
        let deadline = Instant::now() + span;
        loop {
            self.log.drive();
            let found = look(&mut self.log);
            self.log.drive();
            if found.is_some() {
                return found;
            }
            timeout_at(deadline, self.log.progress()).await.ok()?;
        }
    }

    pub async fn get<T>(&mut self, what: &str, look: impl FnMut(&mut ManagedLog) -> Option<T>) -> T {
        let found = self.within(PATIENCE, look).await;
        found.unwrap_or_else(|| panic!("waited in vain for {what}; the log's failure is {:?}", self.log.failure()))
    }

    pub async fn until(&mut self, what: &str, mut has_come: impl FnMut(&mut ManagedLog) -> bool) {
        self.get(what, |log| has_come(log).then_some(())).await;
    }

    pub async fn run_for(&mut self, span: Duration) {
        self.within(span, |_| None::<()>).await;
    }

    /// Repeats a call for as long as it is told to wait.
    pub async fn call<T>(&mut self, mut call: impl FnMut(&mut ManagedLog) -> Result<T, Blocked>) -> T {
        let outcome = self.get("a call", |log| Some(call(log)).filter(|done| !matches!(done, Err(Blocked::Wait))));
        outcome.await.unwrap()
    }

    pub fn append(&mut self, sequences: impl IntoIterator<Item = u64>) {
        for sequence in sequences {
            let entry = NewEntry { body: Self::body(sequence), messages: 1, is_batch: false, ..NewEntry::default() };
            assert_eq!(self.log.writer().append(entry), sequence);
        }
    }

    /// Appends up to the entry numbered `last`, and waits until that is committed.
    pub async fn publish_through(&mut self, last: u64) {
        self.append(self.log.committed().sequence + 1..=last);
        self.commit_through(last).await;
    }

    pub async fn commit_through(&mut self, last: u64) {
        self.until("a commit", |log| {
            assert_eq!(log.writer().take_refusal(), None);
            log.committed().sequence >= last
        })
        .await;
    }

    pub async fn delete_through(&mut self, sequence: u64) {
        let permit = self.get("the gate's permit", |log| log.gate().order().ok()).await;
        let through = self.call(|log| log.reader().header(sequence)).await.stamp;
        let ticket = self.log.cut(permit, None, Cut::Log(through, Cause::Operator));
        self.until("the fence", |log| log.is_durable(ticket)).await;
    }

    pub async fn connect(&mut self, name: &str, is_durable: bool) -> CursorId {
        let id = self.call(|log| log.cursor_control().create(name, is_durable, Target::Earliest, false)).await;
        self.log.cursor_control().set_has_consumers(id, true);
        id
    }

    /// Whether the cursor gets the entry, or is moved past it.
    pub async fn is_delivered(&mut self, id: CursorId, sequence: u64) -> bool {
        let fetch = |log: &mut ManagedLog| match log.reader().fetch(id, ReadLane::Redelivered, sequence) {
            Fetched::Pending => Err(Blocked::Wait),
            fetched => Ok(matches!(fetched, Fetched::Entry(..))),
        };
        self.call(fetch).await
    }

    pub async fn save(&mut self, id: CursorId) {
        let ticket = self.log.cursor_control().ticket_for(id);
        self.until("a cursor to be saved", |log| log.is_durable(ticket)).await;
    }

    /// Checks that the log ends at `last`, and that all from its fence on reads back intact and in order.
    pub async fn assert_holds_through(&mut self, last: u64) {
        assert_eq!(self.log.committed().sequence, last);
        let (reader, mut previous) = (self.connect("checker", false).await, None);
        for sequence in self.log.fence().sequence + 1..=last {
            let fetch = |log: &mut ManagedLog| match log.reader().fetch(reader, ReadLane::New, sequence) {
                Fetched::Entry(entry, _) => Some(entry),
                _ => None,
            };
            let entry = self.get(&format!("entry {sequence}"), fetch).await;
            assert_eq!((entry.sequence(), entry.body), (sequence, Self::body(sequence)));
            let position = self.log.position_of(sequence);
            assert!(position > previous, "entry {sequence} is at {position:?}, after {previous:?}");
            previous = position;
        }
        self.log.cursor_control().delete(reader);
    }
}
