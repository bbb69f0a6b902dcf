//! Reads a segment's file as `docs/formats.md` describes it, with none of the bookie's code.

use std::ops::Range;

use bytes::Buf;
use geminga_bookie::SegmentKey;
use geminga_wire::checksum;
use prost::Message;

const BLOCK: usize = 4096;
const RUN_HEADER_BYTES: usize = 64;
pub const RUNS_START: u64 = 2 * BLOCK as u64;

pub struct StoredEntry {
    pub id: u64,
    pub body: Range<u64>,
}

#[derive(Clone, Copy, Message)]
pub struct Header {
    #[prost(bool, tag = 2)]
    pub is_sealed_off: bool,
    #[prost(message, required, tag = 3)]
    pub fence: AdoptedFence,
}

#[derive(Clone, Copy, Message)]
pub struct AdoptedFence {
    #[prost(uint64, tag = 1)]
    pub first_live: u64,
}

pub fn name_of(key: SegmentKey) -> String {
    format!("{}-{}.segment", key.log, key.segment)
}

pub fn key_of(name: &str) -> Option<SegmentKey> {
    let (log, segment) = name.strip_suffix(".segment")?.split_once('-')?;
    Some(SegmentKey { log: log.parse().ok()?, segment: segment.parse().ok()? })
}

/// The record in the newer of the sound slots.
pub fn header(slots: &[u8]) -> Option<Header> {
    let sound = slots.chunks(BLOCK).filter_map(|mut slot| {
        (slot.get_u32_le() == checksum::crc32c(slot)).then_some(())?;
        slot.advance(8);
        let (generation, size) = (slot.get_u64_le(), slot.get_u32_le() as usize);
        Some((generation, Header::decode(&slot[..size]).ok()?))
    });
    sound.max_by_key(|(generation, _)| *generation).map(|(_, header)| header)
}

/// A run's header has a salted checksum, so `is_damaged` has to vouch for it.
pub fn sound_entries(file: &[u8], is_damaged: impl Fn(Range<u64>) -> bool) -> Vec<StoredEntry> {
    let mut entries = Vec::new();
    for run in (RUNS_START as usize..file.len()).step_by(BLOCK) {
        let start = run + RUN_HEADER_BYTES;
        let Some(mut header) = file.get(run..start).filter(|header| &header[4..8] == b"GRUN") else { continue };
        header.advance(16);
        let (mut body_start, checksum) = (start + header.get_u32_le() as usize, header.get_u32_le());
        let is_sound =
            |directory: &&[u8]| checksum::crc32c(directory) == checksum && !is_damaged(run as u64..start as u64);
        let mut directory = file.get(start..body_start).filter(is_sound).unwrap_or_default();
        while !directory.is_empty() {
            let (id, head_size) = (directory.get_u64_le(), directory.get_u16_le());
            let (body, checksum) = (body_start..body_start + directory.get_u32_le() as usize, directory.get_u32_le());
            directory.advance(head_size.into());
            body_start = body.end;
            // A marker has no body, so a file that is cut after the directory still has it.
            if body.is_empty() || file.get(body.clone()).is_some_and(|body| checksum::crc32c(body) == checksum) {
                entries.push(StoredEntry { id, body: body.start as u64..body.end as u64 });
            }
        }
    }
    entries
}
