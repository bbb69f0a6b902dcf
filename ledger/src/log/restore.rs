//! A restored log's first owner learns from the bookies what happened after the backup.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use geminga_bookie::records::{SegmentRecord, SegmentState};
use geminga_bookie::{BookieError, Fence, SegmentKey};
use geminga_wire::admin::Cause;

use super::ManagedLog;
use crate::records::{EpochRecord, epoch_key};
use crate::roster::Standing;
use crate::{LedgerError, Stamp};

const KEYS_PER_CALL: usize = 1024;

/// For each bookie that answered, what it has of each segment.
type Holdings = BTreeMap<String, Vec<Option<Fence>>>;

/// Whether the fence has passed the `index`th segment. A deletion leaves nothing behind but the lack of a file.
fn was_deleted(index: usize, record: &SegmentRecord, holdings: &Holdings) -> bool {
    let members = record.members();
    let was_moved =
        holdings.iter().any(|(bookie, files)| files[index].is_some() && !record.holders().contains(&bookie.as_str()));
    let is_held = holdings.values().any(|files| files[index].is_some());
    let mut lacking = members
        .iter()
        .filter(|member| !record.doubts(member))
        .filter_map(|member| holdings.get(*member))
        .filter(|files| files[index].is_none());
    match record.last {
        _ if was_moved => false,
        // A bookie deletes in order, so one that has an earlier segment has lost this one in another way.
        Some(_) => lacking.any(|files| !is_held || files[..index].iter().all(Option::is_none)),
        // Some may never have made the file.
        None => lacking.count() > members.len() - record.ack_quorum as usize,
    }
}

impl ManagedLog {
    /// `acked` is the furthest that any cursor had come.
    pub(super) async fn catch_up_with_bookies(&mut self, acked: Stamp, accepts_loss: bool) -> Result<(), LedgerError> {
        let holdings = self.ask_for_holdings(accepts_loss).await?;
        let (mut fence, mut deleted_end) = (self.fence(), None);
        for index in 0..self.segments.len() {
            let record = self.segments[index].record.clone();
            if record.is_spent(self.fence().sequence) {
                continue;
            }
            let adopted = holdings.values().filter_map(|files| files[index]).map(|adopted| adopted.stamp);
            let unknown_end = std::cmp::max_by_key(record.before, acked, |stamp| stamp.sequence);
            let passed = was_deleted(index, &record, &holdings).then(|| record.last.unwrap_or(unknown_end));
            deleted_end = passed.filter(|_| record.last.is_none());
            // An open segment that no bookie has made a file for says nothing about those before it.
            let passed = passed.filter(|passed| passed.sequence > record.before.sequence);
            // A copy made by repair starts with the fence of that time, which may lie in a later segment by now.
            let within = |stamp: &Stamp| record.last.is_none_or(|last| stamp.sequence <= last.sequence);
            fence =
                adopted.filter(within).chain(passed).chain([fence]).max_by_key(|stamp| stamp.sequence).unwrap_or(fence);
            self.find_moved_copies(index, &holdings).await?;
        }
        let metadata = self.context.metadata.clone();
        if let Some(history) = self.history_through(fence, Cause::Restore) {
            self.deleter.fence_revision = metadata.settle(self.record_history(&history)).await?;
            self.history = history;
        }
        // A bookie that missed the deletion must not bring the entries back through a recovery.
        if let Some((end, open)) = deleted_end.zip(self.segments.back()) {
            let last = Some(std::cmp::max_by_key(end, fence, |stamp| stamp.sequence));
            self.store_seal(
                SegmentRecord { state: SegmentState::Sealed.into(), last, ..open.record.clone() },
                open.revision,
            )
            .await?;
        }
        let epoch = EpochRecord { is_restored: false, ..self.epoch.clone() };
        self.epoch_revision = metadata.settle(self.guarded().put(epoch_key(self.id), &epoch)).await?;
        self.epoch = epoch;
        Ok(())
    }

    async fn ask_for_holdings(&mut self, accepts_loss: bool) -> Result<Holdings, LedgerError> {
        let (pool, fence) = (&self.context.bookies, self.fence().sequence);
        let keys: Vec<_> =
            self.segments.iter().map(|segment| SegmentKey { log: self.id, segment: segment.record.id }).collect();
        let live = self.segments.iter().map(|segment| &segment.record).filter(|record| !record.is_spent(fence));
        let members: BTreeMap<String, u64> =
            live.flat_map(|record| record.members().into_iter().map(|id| (id.into(), record.id))).collect();
        let roster = pool.roster();
        let asked = roster
            .0
            .keys()
            .filter(|id| !roster.is_gone(id) && (members.contains_key(*id) || roster.is(id, Standing::answers)));
        let answers = join_all(asked.map(async |bookie| {
            let files = async {
                let mut files = Vec::new();
                for keys in keys.chunks(KEYS_PER_CALL) {
                    files.extend(pool.client(bookie)?.adopted(keys.into()).await?);
                }
                files.resize(keys.len(), None);
                Ok::<_, BookieError>(files)
            };
            (bookie, files.await)
        }));
        let mut holdings = Holdings::new();
        for (bookie, answer) in answers.await {
            match (answer, members.get(bookie)) {
                (Ok(files), _) => drop(holdings.insert(bookie.clone(), files)),
                (Err(error), Some(segment)) if !accepts_loss => {
                    let reason =
                        format!("after a restore {bookie} has to say what it has deleted, or be retired: {error}");
                    return Err(LedgerError::Unrecovered { segment: *segment, reason });
                }
                (Err(_), _) => {}
            }
        }
        Ok(holdings)
    }

    /// Records the copies that repair made after the backup, and doubts those that it took away.
    async fn find_moved_copies(&mut self, index: usize, holdings: &Holdings) -> Result<(), LedgerError> {
        let earlier = self.segments[index].record.clone();
        let mut record = earlier.clone();
        for (bookie, files) in holdings {
            let is_member = earlier.members().contains(&bookie.as_str());
            if files[index].is_some() && !earlier.wants_copy_on(bookie) {
                record.former_holders.retain(|former| former != bookie);
                record.other_holders.push(bookie.clone());
            } else if files[index].is_none() && is_member && earlier.last.is_some() && !earlier.doubts(bookie) {
                record.lagging.push(bookie.clone());
            }
        }
        if record != earlier {
            self.replace_segment(index, record, self.guarded()).await?;
        }
        Ok(())
    }
}
