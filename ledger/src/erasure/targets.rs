//! Finds every name that the copies of one message go by.

use geminga_bookie::erasure::{ClusterPlace, Target};
use geminga_wire::pulsar::Payload;
use geminga_wire::pulsar::replica::ReplicaMetadata;
use geminga_wire::{Position, StoredId};

use super::stored::StoredLog;
use super::view_in_use;
use crate::records::Place;
use crate::{Context, Entry, LedgerError, SingleRefusal};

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
        let (place, index) = (id.position.into(), id.batch_index.unwrap_or(0));
        let source = Some(ClusterPlace { cluster: cluster.into(), place });
        let bare = Target { place: Some(place), index, source, ..Target::default() };
        targets.push(match entry.filter(|entry| !entry.header.is_lost()) {
            Some(entry) => describe(*id, bare, entry),
            // It is deleted or lost, and yet a holder may have it.
            None => sequence.map(|_| bare).ok_or(SingleRefusal::Missing(*id)),
        });
    }
    Ok(targets)
}

fn describe(id: StoredId, bare: Target, Entry { header, body }: Entry) -> Result<Target, SingleRefusal> {
    if header.is_early_chunk() {
        return Err(SingleRefusal::EarlyChunk(id.position));
    } else if header.messages > 1 && id.batch_index.is_none() {
        return Err(SingleRefusal::WholeBatch(id.position, header.messages));
    } else if bare.index >= header.messages {
        return Err(SingleRefusal::Missing(id));
    }
    let metadata: ReplicaMetadata = Payload::stored(body).and_then(|it| it.metadata()).unwrap_or_default();
    let replica = metadata.source().filter(|_| !metadata.replicated_from.is_empty());
    let source =
        replica.map(|source| ClusterPlace { cluster: metadata.replicated_from, place: source.position().into() });
    Ok(Target {
        sequence: if header.origin.is_some() { 0 } else { header.stamp.sequence },
        time: header.stamp.time,
        chunked_message: header.chunked_message,
        source: source.or(bare.source),
        ..bare
    })
}
