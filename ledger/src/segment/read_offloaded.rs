use std::sync::Arc;

use futures_util::future::join_all;
use geminga_bookie::records::{Part, SegmentRecord};
use geminga_bookie::{ReadRange, SegmentKey};

use crate::offload::format::Directory;
use crate::offload::{OffloadError, Store, name};
use crate::restore::check_store;
use crate::{Context, Entry};

/// Bodies lie between the headers of two blocks, so a read of headers alone is kept short.
const HEADS_READ_BYTES: u64 = 256 << 10;
/// A read this large that enters a part is probably one of many, so the next parts' directories are fetched beside it.
const LONG_READ_BYTES: u32 = 1 << 20;
const DIRECTORIES_AHEAD: usize = 2;

async fn directory_of(store: &Store, key: SegmentKey, part: &Part) -> Result<Arc<Directory>, OffloadError> {
    let name = &name::path_of(key, &name::leaf_of(part));
    if let Some(known) = store.known_directory(name) {
        return Ok(known);
    }
    let found = Directory::parse(&store.get(name, 0..part.directory_bytes).await?, key);
    let found = found.filter(|directory| directory.before.sequence == part.before.sequence);
    let directory = Arc::new(found.ok_or_else(|| OffloadError::Damaged(name.into()))?);
    store.remember_directory(name, directory.clone());
    Ok(directory)
}

/// Reads entries from `range.first` on, at least one, out of one object.
pub(crate) async fn read(
    context: &Context,
    log: u64,
    record: &SegmentRecord,
    range: ReadRange,
) -> Result<Vec<Entry>, OffloadError> {
    let error = match read_segment(context.store(), log, record, range).await {
        Ok(entries) => return Ok(entries),
        // It may be that the whole store is missing.
        Err(missing @ OffloadError::Missing(_)) => check_store(context).await.err().unwrap_or(missing),
        Err(error) => error,
    };
    error.count();
    Err(error)
}

async fn read_segment(
    store: &Store,
    log: u64,
    record: &SegmentRecord,
    range: ReadRange,
) -> Result<Vec<Entry>, OffloadError> {
    let (key, parts) = (SegmentKey { log, segment: record.id }, record.parts());
    let (first, last) = (record.sequence_of(range.first), record.sequence_of(range.last));
    let index = parts.partition_point(|part| part.before.sequence < first).checked_sub(1);
    let (part, later) = index.and_then(|index| parts[index..].split_first()).ok_or(OffloadError::Uncovered)?;
    let looks_ahead = !range.heads_only && range.bytes_max >= LONG_READ_BYTES && first == part.before.sequence + 1;
    let look_ahead = async {
        let next = later.iter().take(if looks_ahead { DIRECTORIES_AHEAD } else { 0 });
        // Whoever needs one of them meets its failure again.
        join_all(next.map(|part| directory_of(store, key, part))).await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        entries = read_part(store, key, part, (first, last), range) => entries,
        never = look_ahead => never,
    }
}

async fn read_part(
    store: &Store,
    key: SegmentKey,
    part: &Part,
    (first, last): (u64, u64),
    range: ReadRange,
) -> Result<Vec<Entry>, OffloadError> {
    let name = name::path_of(key, &name::leaf_of(part));
    let damaged = || OffloadError::Damaged(name.clone());
    let directory = directory_of(store, key, part).await?;

    let bytes_max = if range.heads_only { HEADS_READ_BYTES } else { range.bytes_max.into() };
    let mut blocks = directory.placed_blocks().skip_while(|(sequences, ..)| sequences.end <= first);
    let mut wanted = vec![blocks.next().ok_or_else(damaged)?];
    let start = wanted[0].1;
    wanted.extend(
        blocks.take_while(|(it, offset, block)| it.start <= last && offset + block.bytes() - start <= bytes_max),
    );
    let (_, offset, block) = wanted[wanted.len() - 1];
    let end = offset + if range.heads_only { block.head_bytes.into() } else { block.bytes() };
    let stored = store.get(&name, part.directory_bytes + start..part.directory_bytes + end).await?;
    metrics::counter!("geminga_offload_read_bytes_total").increment(stored.len() as u64);

    let mut entries = Vec::new();
    for (sequences, offset, block) in wanted {
        match block.parse(&stored.slice((offset - start) as usize..), sequences, range.heads_only) {
            Some(found) => entries.extend(found.into_iter().filter(|it| (first..=last).contains(&it.sequence()))),
            None if entries.is_empty() => return Err(damaged()),
            None => break,
        }
    }
    Ok(entries)
}
