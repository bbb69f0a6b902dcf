//! A new owner takes up the checkpoint, and reads the headers of the entries that it lacks.

use std::collections::BTreeMap;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use geminga_bookie::ReadRange;
use geminga_bookie::records::SegmentRecord;
use geminga_metadata::{Error, Item};

use super::{CheckpointStore, Enquiry, Transactions};
use crate::keys::{aborted_prefix, checkpoint_key, pending_acks_prefix};
use crate::log::core::LogCore;
use crate::log::cursors::Cursors;
use crate::log::read::after_hole;
use crate::log::write::{RESENT_ENTRIES_MAX, Resends};
use crate::model::outcome::Aborted;
use crate::transaction::Outcome;
use crate::transaction::checkpoint::{AbortedPage, Checkpoint};
use crate::{EntryHeader, LedgerError, Stamp, segment};

const HEADERS_BYTES_MAX: u32 = 4 << 20;
const ENQUIRIES_AT_ONCE: usize = 32;

/// Calls `visit` for each entry of a transaction after `start`, with the stamp before it.
async fn read_headers(
    core: &mut LogCore,
    start: Stamp,
    mut visit: impl FnMut(&mut LogCore, Stamp, &EntryHeader),
) -> Result<(), LedgerError> {
    // The stamps around a loss are estimates.
    let may_have_any = |record: &&SegmentRecord| {
        record.last.is_some_and(|last| {
            let is_touched = last.transactional != record.before.later(start).transactional;
            last.sequence > start.sequence && (is_touched || (last.transactional != 0 && !record.losses.is_empty()))
        })
    };
    for record in Vec::from_iter(core.segments().records().filter(may_have_any).cloned()) {
        let (mut before, end) = (record.before.later(start), record.last.map_or(0, |last| last.sequence));
        let mut follows_hole = false;
        while before.sequence < end {
            let (first, last) = (record.first_live(before.sequence), record.first_live(end - 1));
            let range = ReadRange { first, last, bytes_max: HEADERS_BYTES_MAX, heads_only: true };
            let entries = match segment::read(core.context(), core.id(), &record, range).await {
                Ok(entries) => entries,
                Err(error) => {
                    before.sequence = after_hole(core, before.sequence + 1).await?.ok_or(error)? - 1;
                    follows_hole = true;
                    continue;
                }
            };
            for entry in entries {
                if std::mem::take(&mut follows_hole) {
                    before = Stamp { time: before.time, ..entry.header.before() };
                }
                if entry.header.transaction != 0 {
                    visit(core, before, &entry.header);
                }
                before = entry.header.stamp;
            }
        }
    }
    Ok(())
}

impl Transactions {
    /// `items` are the log's records.
    pub(crate) fn checkpoint_in(core: &LogCore, items: &[Item]) -> Result<Checkpoint, Error> {
        let key = checkpoint_key(core.id());
        items.iter().find(|item| item.key == key && !core.is_deleted()).map_or(Ok(Checkpoint::default()), Item::decode)
    }

    /// Once the log has been recovered.
    pub(crate) async fn resume(
        core: &mut LogCore,
        checkpoint: Checkpoint,
        items: &[Item],
    ) -> Result<(Self, Resends), LedgerError> {
        let (mut this, mut resends) = (Self::default(), Resends::default());
        if core.is_deleted() {
            return Ok((this, resends));
        }
        let (mut aborted, mut pages, prefix) = (Aborted::default(), BTreeMap::new(), aborted_prefix(core.id()));
        for item in items.iter().filter(|item| item.key.starts_with(&prefix)) {
            let spans = item.decode::<AbortedPage>()?.spans;
            pages.insert(item.key.clone(), spans.iter().map(|span| span.through.sequence).max().unwrap_or(0));
            aborted.extend(spans);
        }
        let (floor, key) = (core.floor(), checkpoint_key(core.id()));
        this.store = CheckpointStore::load(&checkpoint, items.iter().find(|item| item.key == key), pages);
        let is_handed_over = checkpoint.closed_by > 0 && checkpoint.closed_by + 1 == core.epoch().epoch;
        this.acks.set_complete_since(if is_handed_over { checkpoint.has_acks_since } else { core.epoch().epoch });
        let (start, acks_prefix) = (checkpoint.through.later(floor), pending_acks_prefix(core.id()));
        *core.visibility_mut() = crate::log::core::Visibility::load(checkpoint, aborted, floor.sequence);

        let has_acks =
            |number: u64| items.binary_search_by(|it| it.key.cmp(&format!("{acks_prefix}{number:016x}"))).is_ok();
        read_headers(core, start, |core, before, header| {
            let (number, stamp) = (header.transaction, header.stamp);
            // A restore may have to read millions. Most are commits, and need nothing more.
            if header.outcome() == Some(Outcome::Committed) {
                core.visibility_mut().decide(
                    number,
                    Outcome::Committed,
                    &[],
                    (stamp.sequence, stamp.sequence),
                    stamp.time,
                );
            }
            core.visibility_mut().note(before, header);
            if let Some(outcome) = header.outcome().filter(|it| *it == Outcome::Aborted || has_acks(number)) {
                this.ending.insert(number, (outcome, Default::default()));
            }
        })
        .await?;

        if core.visibility().undecided().keys().any(|number| !this.ending.contains_key(number)) {
            let first = core.readable_end();
            let sequence = first.sequence.max(core.end().sequence.saturating_sub(RESENT_ENTRIES_MAX));
            let start = Stamp { sequence, transactional: first.transactional, ..Stamp::default() };
            read_headers(core, start, |_, _, header| resends.note(header)).await?;
        }
        Ok((this, resends))
    }

    /// Once the cursors are there. It then asks about every transaction that the log has a part in.
    pub(crate) async fn resume_acks(
        &mut self,
        core: &mut LogCore,
        cursors: &mut Cursors,
        items: &[Item],
    ) -> Result<(), Error> {
        if core.is_deleted() {
            return Ok(());
        }
        self.acks.load(core, cursors, items)?;
        let numbers = core.visibility().undecided().keys().copied().chain(self.acks.transactions());
        let enquiries = Vec::from_iter(numbers.filter(|number| !self.ending.contains_key(number)).map(|number| {
            let answer = Enquiry::new(core, number, None).run();
            async move { Ok::<_, Error>((number, answer.await?)) }
        }));
        let answers: Vec<_> = stream::iter(enquiries).buffered(ENQUIRIES_AT_ONCE).try_collect().await?;
        answers.into_iter().for_each(|(number, standing)| self.learn(number, standing));
        Ok(())
    }
}
