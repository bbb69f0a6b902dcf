//! Finds every name that the copies of one message go by.

use geminga_bookie::erasure::{ClusterPlace, Target};
use geminga_wire::pulsar::replica::ReplicaMetadata;
use geminga_wire::pulsar::{MessageMetadata, Payload};
use geminga_wire::{Position, StoredId};

use super::stored::StoredLog;
use super::view_in_use;
use crate::records::Place;
use crate::{Chunk, Context, Entry, LedgerError, SingleRefusal};

async fn in_view(context: &Context, log: u64, position: Position) -> Result<Option<Entry>, LedgerError> {
    let Some(view) = view_in_use(context.metadata(), log).await? else { return Ok(None) };
    let view = StoredLog::load(context.metadata(), view, None).await?;
    let (mut low, mut high) = (view.floor.stamp.sequence + 1, view.last + 1);
    while low < high {
        let entry = view.entry(context, low.midpoint(high)).await?;
        match entry.header.origin.map(Position::from) {
            Some(origin) if origin == position => return Ok(Some(entry)),
            Some(origin) if origin > position => high = entry.sequence(),
            _ => low = entry.sequence() + 1,
        }
    }
    Ok(None)
}

/// For each of `ids`, in a log that reaches up to `end`. An erased message is found again, so an order can be repeated.
pub async fn find_targets(
    context: &Context,
    (log, end): (u64, Place),
    cluster: &str,
    ids: &[StoredId],
) -> Result<Vec<Result<Target, SingleRefusal>>, LedgerError> {
    let (stored, mut targets) = (StoredLog::load(context.metadata(), log, Some(end)).await?, Vec::new());
    for id in ids {
        let sequence = stored.sequence_of(id.position);
        let entry = match sequence.filter(|sequence| *sequence > stored.floor.stamp.sequence) {
            Some(sequence) => Some(stored.entry(context, sequence).await?),
            None => in_view(context, log, id.position).await?,
        };
        // Nobody can tell any more where the other chunks and the replicas of a deleted or lost message are.
        let entry = entry.filter(|entry| !entry.header.is_lost()).ok_or(SingleRefusal::Missing(*id));
        targets.push(entry.and_then(|entry| describe(*id, cluster, entry)));
    }
    Ok(targets)
}

fn describe(id: StoredId, cluster: &str, entry: Entry) -> Result<Target, SingleRefusal> {
    let (chunk, Entry { header, body }, index) = (Chunk::in_entry(&entry), entry, id.batch_index.unwrap_or(0));
    if header.is_early_chunk() {
        return Err(SingleRefusal::EarlyChunk(id.position));
    } else if header.messages > 1 && id.batch_index.is_none() {
        return Err(SingleRefusal::WholeBatch(id.position, header.messages));
    } else if index >= header.messages {
        return Err(SingleRefusal::Missing(id));
    }
    let send =
        Payload::stored(body.clone()).and_then(|it| it.metadata::<MessageMetadata>()).map_or(0, |it| it.send_hash());
    let metadata: ReplicaMetadata = Payload::stored(body).and_then(|it| it.metadata()).unwrap_or_default();
    let (cluster, first_place) = match metadata.source().filter(|_| !metadata.replicated_from.is_empty()) {
        Some(source) => (metadata.replicated_from, source.position()),
        None => (cluster.into(), id.position),
    };
    Ok(Target {
        place: Some(id.position.into()),
        index,
        sequence: if header.origin.is_some() { 0 } else { header.stamp.sequence },
        time: header.stamp.time,
        send,
        chunked_message: chunk.map_or(0, |chunk| chunk.message),
        source: Some(ClusterPlace { cluster, place: first_place.into() }),
    })
}
