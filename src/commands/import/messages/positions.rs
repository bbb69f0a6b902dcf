//! Gives the target's subscriptions the positions that they have in the source.

use geminga_client::raw;
use geminga_wire::Position;
use geminga_wire::pulsar::acks::AckSet;
use geminga_wire::pulsar::commands::ShareAcks;

use super::partition::Partition;
use super::reader::{EntryReader, Start};
use super::state::Cursor;
use crate::commands::import::calls::Trouble;

/// It fits the smallest frames that brokers are usually set to.
const PAGE_BYTES: usize = 64 << 10;
/// How far beyond the last acknowledgement batches are looked at. By default, Pulsar lets consumers hold no more.
const BATCH_SEARCH_MESSAGES: i64 = 200_000;
const BATCH_SEARCH_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// Adds the acknowledgements, and takes some back only if the source's mark has gone back.
    Added,
    /// Each entry is as in the source, but a batch that is acknowledged in part comes whole.
    Entries,
    /// That too is as in the source, whose consumers must have stopped. What consumers have done in the target is undone.
    Messages,
}

pub async fn copy_position(
    partition: &Partition<'_>,
    name: &str,
    cursor: &Cursor,
    has_backlog: bool,
    precision: Precision,
) -> Result<(), Trouble> {
    let (mut acks, end) = cursor.acks(partition.origin())?;
    if precision == Precision::Messages && has_backlog {
        find_partial_batches(partition, name, end, &mut acks).await?;
    }
    let first_open = cursor.first_open()?;
    let has_gone_back = partition.marks.lock().insert(name.into(), first_open).is_none_or(|last| first_open < last);
    share(partition, name, acks, (precision != Precision::Added || has_gone_back).then_some(first_open), precision)
        .await
}

/// For a subscription that the source has deleted because it had no backlog left.
pub async fn acknowledge_all(partition: &Partition<'_>, name: &str, last: Position) -> Result<(), Trouble> {
    let mut acks = AckSet::default();
    acks.add_range(partition.origin(), Position::default()..last.next());
    share(partition, name, acks, Some(last.next()), Precision::Messages).await
}

async fn share(
    partition: &Partition<'_>,
    name: &str,
    mut acks: AckSet,
    mut reset_to: Option<Position>,
    precision: Precision,
) -> Result<(), Trouble> {
    let target = partition.target();
    loop {
        let (page, reset_to) = (acks.page(PAGE_BYTES), reset_to.take().map(Into::into));
        let share = |request_id| ShareAcks {
            request_id,
            topic: partition.name.to_string(),
            subscription: name.into(),
            acks: page.to_list(),
            start: None,
            is_imported: Some(true),
            reset_to,
            is_final: Some(precision == Precision::Messages),
        };
        raw::ask(target.client, &partition.name, share).await.map_err(|error| target.trouble(&error))?;
        acks.remove(&page);
        if acks.is_empty() {
            return Ok(());
        }
    }
}

/// No admin route shows these, so it reads the backlog as the subscription's consumer, and acknowledges nothing.
async fn find_partial_batches(
    partition: &Partition<'_>,
    name: &str,
    acked_before: Position,
    acks: &mut AckSet,
) -> Result<(), Trouble> {
    let mut reader =
        EntryReader::open(partition.source(), &partition.name, Start::Subscription(name), BATCH_SEARCH_BYTES).await?;
    let mut untouched = 0;
    while let Some(end) = reader.last.filter(|_| untouched < BATCH_SEARCH_MESSAGES)
        && let Some(stored) = reader.next(Some(end)).await?
    {
        acks.add_part(partition.origin().at(stored.position), &stored.ack_set);
        let is_untouched = stored.ack_set.is_empty() && stored.position >= acked_before;
        untouched =
            if is_untouched { untouched + i64::from(stored.routing.num_messages_in_batch.unwrap_or(1)) } else { 0 };
    }
    reader.close().await
}
