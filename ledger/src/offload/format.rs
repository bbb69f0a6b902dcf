//! The bytes of one object: a header, a directory, and blocks of entries. `docs/formats.md` describes them.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use geminga_bookie::SegmentKey;
use geminga_bookie::records::Label;
use geminga_wire::checksum::crc32c;
use prost::Message;

use crate::{Entry, EntryHeader, Stamp};

const MAGIC: &[u8; 7] = b"GEMPART";
const VERSION: u8 = 1;
pub(crate) const HEADER_BYTES: usize = 16;
/// The least that is read, and checked, at a time.
const BLOCK_BYTES: usize = 64 << 10;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Directory {
    #[prost(uint64, tag = 1)]
    log: u64,
    #[prost(uint64, tag = 2)]
    segment: u64,
    #[prost(message, required, tag = 3)]
    pub(crate) before: Stamp,
    #[prost(message, required, tag = 4)]
    pub(crate) last: Stamp,
    /// It ends its segment.
    #[prost(bool, tag = 5)]
    pub(crate) is_last: bool,
    #[prost(message, repeated, tag = 6)]
    pub(crate) blocks: Vec<Block>,
    /// An object of format 1 has none.
    #[prost(message, optional, tag = 7)]
    pub(crate) label: Option<Label>,
}

/// The headers, each behind its length in one byte, and then the bodies. So headers can be read alone.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Block {
    #[prost(uint32, tag = 1)]
    pub(crate) entries: u32,
    #[prost(uint32, tag = 2)]
    pub(crate) head_bytes: u32,
    #[prost(uint32, tag = 3)]
    pub(crate) body_bytes: u32,
    #[prost(fixed32, tag = 4)]
    head_sum: u32,
    #[prost(fixed32, tag = 5)]
    body_sum: u32,
}

impl Directory {
    /// How many bytes the header and the directory take, by the header.
    pub(crate) fn extent(header: &[u8]) -> Option<u64> {
        let mut rest = header.strip_prefix(MAGIC)?.strip_prefix(&[VERSION])?;
        Some(HEADER_BYTES as u64 + u64::from(rest.try_get_u32().ok()?))
    }

    /// `None` unless `front` is the whole, sound header and directory of an object of `key`.
    pub(crate) fn parse(front: &[u8], key: SegmentKey) -> Option<Self> {
        let (header, encoded) = front.split_at_checked(HEADER_BYTES)?;
        if Self::extent(header)? != front.len() as u64 || header[12..] != crc32c(encoded).to_be_bytes() {
            return None;
        }
        let directory = Self::decode(encoded).ok()?;
        let entries: u64 = directory.blocks.iter().map(|block| u64::from(block.entries)).sum();
        let is_whole = directory.before.sequence.checked_add(entries) == Some(directory.last.sequence);
        (is_whole && entries > 0 && (directory.log, directory.segment) == (key.log, key.segment)).then_some(directory)
    }

    /// Each block with its entries' sequence numbers, and its offset behind the directory.
    pub(crate) fn placed_blocks(&self) -> impl Iterator<Item = (Range<u64>, u64, &Block)> {
        self.blocks.iter().scan((self.before.sequence + 1, 0), |(first, offset), block| {
            let placed = (*first..*first + u64::from(block.entries), *offset, block);
            (*first, *offset) = (placed.0.end, *offset + block.bytes());
            Some(placed)
        })
    }
}

impl Block {
    pub(crate) fn bytes(&self) -> u64 {
        u64::from(self.head_bytes) + u64::from(self.body_bytes)
    }

    /// `stored` begins with this block. `None` if it is damaged.
    pub(crate) fn parse(&self, stored: &Bytes, sequences: Range<u64>, heads_only: bool) -> Option<Vec<Entry>> {
        let mut headers = stored.get(..self.head_bytes as usize).filter(|headers| crc32c(headers) == self.head_sum)?;
        let mut bodies = Bytes::new();
        if !heads_only {
            let found = stored.get(self.head_bytes as usize..self.bytes() as usize)?;
            bodies = (crc32c(found) == self.body_sum).then(|| stored.slice_ref(found))?;
        }
        let entries = sequences.map(|sequence| {
            let (length, rest) = headers.split_first()?;
            let (header, rest) = rest.split_at_checked(usize::from(*length))?;
            headers = rest;
            let mut header = EntryHeader::load(header, sequence)?;
            let stored_bytes = Some(std::mem::take(&mut header.stored_bytes)).filter(|bytes| *bytes > 0);
            let body_bytes = if heads_only { 0 } else { stored_bytes.unwrap_or(header.bytes) as usize };
            (body_bytes <= bodies.len()).then(|| Entry { header, body: bodies.split_to(body_bytes) })
        });
        entries.collect()
    }
}

/// Gathers consecutive entries into one object.
pub(crate) struct Builder {
    directory: Directory,
    blocks: Vec<Bytes>,
    headers: BytesMut,
    bodies: BytesMut,
    arena: BytesMut,
    open_entries: u32,
    bytes: usize,
}

impl Builder {
    pub(crate) fn labelled(mut self, label: Label) -> Self {
        self.directory.label = Some(label);
        self
    }

    pub(crate) fn after(key: SegmentKey, before: Stamp) -> Self {
        Self {
            directory: Directory { log: key.log, segment: key.segment, before, last: before, ..Directory::default() },
            blocks: Vec::new(),
            headers: BytesMut::new(),
            bodies: BytesMut::new(),
            arena: BytesMut::new(),
            open_entries: 0,
            bytes: 0,
        }
    }

    pub(crate) fn last(&self) -> Stamp {
        self.directory.last
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn push(&mut self, Entry { header, body }: &Entry) {
        let mut header = *header;
        header.stored_bytes = Some(body.len() as u32).filter(|bytes| *bytes != header.bytes).unwrap_or(0);
        let stored = header.store(&mut self.arena);
        // A header is a dozen numbers at most.
        self.headers.put_u8(stored.len() as u8);
        self.headers.put_slice(&stored);
        self.bodies.put_slice(body);
        self.bytes += 1 + stored.len() + body.len();
        self.open_entries += 1;
        self.directory.last = header.stamp.raised_to(&self.directory.last);
        if self.headers.len() + self.bodies.len() >= BLOCK_BYTES {
            self.close_block();
        }
    }

    fn close_block(&mut self) {
        self.directory.blocks.push(Block {
            entries: std::mem::take(&mut self.open_entries),
            head_bytes: self.headers.len() as u32,
            body_bytes: self.bodies.len() as u32,
            head_sum: crc32c(&self.headers),
            body_sum: crc32c(&self.bodies),
        });
        self.blocks.push([&self.headers[..], &self.bodies[..]].concat().into());
        self.headers.clear();
        self.bodies.clear();
    }

    /// The header with the directory, and then each block.
    pub(crate) fn finish(mut self, is_last: bool) -> Vec<Bytes> {
        if self.open_entries > 0 {
            self.close_block();
        }
        let encoded = Directory { is_last, ..self.directory }.encode_to_vec();
        let (length, sum) = ((encoded.len() as u32).to_be_bytes(), crc32c(&encoded).to_be_bytes());
        self.blocks.insert(0, [MAGIC, &[VERSION][..], &length, &sum, &encoded].concat().into());
        self.blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::stamps::tests::headers;

    const KEY: SegmentKey = SegmentKey { log: 3, segment: 9 };

    fn parse(object: &Bytes, key: SegmentKey) -> Option<Vec<(EntryHeader, Bytes)>> {
        let extent = Directory::extent(object)? as usize;
        let (directory, mut entries) = (Directory::parse(object.get(..extent)?, key)?, Vec::new());
        for (sequences, offset, block) in directory.placed_blocks() {
            entries.extend(block.parse(&object.slice(extent + offset as usize..), sequences, false)?);
        }
        Some(entries.into_iter().map(|entry| (entry.header, entry.body)).collect())
    }

    #[test]
    fn an_object_gives_back_its_entries_and_no_flipped_bit_goes_unnoticed() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let sizes: Vec<_> = (0..random.u64(1..60)).map(|time| (time, random.usize(..20_000))).collect();
            let entries: Vec<_> = headers(&sizes)
                .into_iter()
                .map(|it| (it, Bytes::from(vec![random.u8(..); it.bytes as usize])))
                .collect();
            let mut builder = Builder::after(KEY, Stamp::default());
            entries.iter().cloned().for_each(|(header, body)| builder.push(&Entry { header, body }));
            let object = builder.finish(true).concat();
            assert_eq!(parse(&object.clone().into(), KEY), Some(entries));
            assert_eq!(parse(&object.clone().into(), SegmentKey { segment: 8, ..KEY }), None);
            for at in (0..60).chain((0..40).map(|_| random.usize(..object.len()))) {
                let mut damaged = object.clone();
                damaged[at] ^= 1 << (at % 8);
                assert_eq!(parse(&damaged.into(), KEY), None, "seed {seed}, byte {at}");
            }
        }
    }
}
