//! Moves records from their queue in metadata to the log, each exactly once.

use bytes::Bytes;
use geminga_ledger::audit::{self, hourly_group, hours_before};
use geminga_ledger::keys::{AUDIT_HEAD_KEY, AUDIT_HOURLY, AUDIT_QUEUE};
use geminga_metadata::{Item, Revision, Txn};
use geminga_wire::admin::AuditRecord;
use geminga_wire::clock::Millis;

use super::{AuditLog, Head, Stored};
use crate::base::BrokerError;
use crate::catalog::format::audit_topic;
use crate::ownership::Location;

const RECORDS_PER_WRITE: u32 = 100;
const BYTES_PER_WRITE: usize = 1 << 20;
/// An hour counts as over this much later, for brokers whose clocks are behind.
const HOUR_MARGIN: Millis = 15_000;

/// One that cannot be read still leaves a trace, and holds up no other.
pub(super) fn record_in(item: &Item, now: Millis) -> AuditRecord {
    audit::decode(item).unwrap_or_else(|error| AuditRecord {
        time: now,
        action: "record_unreadable".into(),
        detail: error.to_string(),
        ..AuditRecord::default()
    })
}

impl AuditLog {
    /// Writes all that is queued, if this broker owns the log. Mostly that takes one look at metadata.
    pub(crate) async fn catch_up(&self) -> Result<(), BrokerError> {
        let (metadata, due_before) =
            (self.context.metadata(), hours_before(self.context.now().saturating_sub(HOUR_MARGIN)));
        let hourly = metadata.list_before(AUDIT_HOURLY, "", &due_before, 1);
        let (hourly, queued) = tokio::try_join!(hourly, metadata.list(AUDIT_QUEUE, "", 1))?;
        let has_work = !hourly.items.is_empty() || !queued.items.is_empty();
        if !has_work || !matches!(self.topics.locate(&audit_topic(), false).await?, Location::Here(_)) {
            return Ok(());
        }
        let _turn = self.writing.lock().await;
        while self.queue_hourly(&due_before).await? {}
        while self.write_queued().await? {}
        Ok(())
    }

    /// Returns whether more may be due.
    async fn queue_hourly(&self, due_before: &str) -> Result<bool, BrokerError> {
        let page = self.context.metadata().list_before(AUDIT_HOURLY, "", due_before, RECORDS_PER_WRITE / 2).await?;
        let mut groups = Vec::from_iter(page.items.chunk_by(|a, b| hourly_group(&a.key) == hourly_group(&b.key)));
        // The last may go on in the next page.
        if page.has_more && groups.len() > 1 {
            groups.pop();
        }
        let mut txn = Txn::default();
        for group in &groups {
            txn = group.iter().fold(txn, |txn, item| txn.guard(&item.key, item.revision).delete(&item.key));
            txn = self.catalog.with_record(txn, &self.merged(group));
        }
        Ok(!groups.is_empty() && self.context.metadata().commit(txn).await.map(|_| true)?)
    }

    pub(super) fn merged(&self, group: &[Item]) -> AuditRecord {
        let records = group.iter().map(|item| record_in(item, self.context.now()));
        records.fold(AuditRecord::default(), |earlier, later| audit::merge(&earlier, later))
    }

    /// Returns whether more is queued.
    async fn write_queued(&self) -> Result<bool, BrokerError> {
        let ((mut head, mut revision), (mut scan, topic)) = (self.head().await?, self.open().await?);
        let (expired, last) = (scan.rest().start() - 1, *scan.rest().end());
        // Metadata may have forgotten records, by a crash just after their append, or by a restore.
        head.number += expired.saturating_sub(head.sequence);
        scan.skip_through(head.sequence);
        while let Some(entries) = scan.next_batch(&self.context).await? {
            for part in entries.chunks(RECORDS_PER_WRITE as usize) {
                let stored = part.iter().filter_map(|(_, entry)| Some((entry.sequence(), Stored::of(entry)?)));
                revision = self.advance(&mut head, revision, stored.collect()).await?;
            }
        }
        let (page, mut bytes) = (self.context.metadata().list(AUDIT_QUEUE, "", RECORDS_PER_WRITE).await?, 0);
        let (mut new, mut previous) = (Vec::new(), head.hash.clone());
        for (index, item) in (1..).zip(&page.items) {
            let mut record =
                AuditRecord { number: Some(head.number + index), previous, ..record_in(item, self.context.now()) };
            record.hash = record.digest();
            previous = record.hash.clone();
            new.push((last + index, Stored { key: item.key.clone(), record }));
            bytes += item.value.len();
            if bytes >= BYTES_PER_WRITE {
                break;
            }
        }
        let bodies = Vec::from_iter(new.iter().map(|(_, stored)| Bytes::from(serde_json::json!(stored).to_string())));
        let count = new.len();
        topic.look(move |topic| topic.append_after(last, &bodies)).await?;
        topic.look(move |topic| topic.await_stored(last + count as u64)).await?;
        self.advance(&mut head, revision, new).await?;
        Ok(page.has_more || count < page.items.len())
    }

    /// Takes records that the log has off the queue.
    async fn advance(
        &self,
        head: &mut Head,
        revision: Revision,
        stored: Vec<(u64, Stored)>,
    ) -> Result<Revision, BrokerError> {
        let Some((sequence, Stored { record, .. })) = stored.last() else { return Ok(revision) };
        *head = Head { sequence: *sequence, number: record.number.unwrap_or(head.number), hash: record.hash.clone() };
        let keys = stored.iter().map(|(_, stored)| &stored.key).filter(|key| key.starts_with(AUDIT_QUEUE));
        let txn = keys.fold(Txn::default().replace(AUDIT_HEAD_KEY, revision, head), Txn::delete);
        Ok(self.context.metadata().commit(txn).await?)
    }
}
