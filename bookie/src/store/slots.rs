//! A small record that is changed in place, in the first two blocks of a file.
//!
//! Writes alternate between the blocks, so a torn one leaves the other, and a full disk does not stop them. A block is
//! a CRC32C of the rest of it, a magic number, the format version, a generation, the record's length, and the record.

use std::io;

use bytes::{Buf, BufMut};
use geminga_wire::checksum;
use prost::Message;

use super::{FORMAT_VERSION, check_version, volume};
use crate::disk::{BLOCK, Blocks, DiskFile};

pub(super) const SLOTS_END: u64 = 2 * BLOCK as u64;
const MAGIC: u32 = u32::from_le_bytes(*b"GSLT");

#[derive(Clone, Default)]
pub(super) struct Slots<R> {
    generation: u64,
    pub(super) record: R,
}

/// How many of the two blocks were sound.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Soundness {
    Both,
    /// The record may lack its latest change.
    One,
    /// The record is the default.
    Neither,
}

impl<R: Message + Default> Slots<R> {
    /// The slots of a new file, and that file's content.
    pub(super) fn create(record: R) -> (Self, Blocks) {
        let mut blocks = Blocks::new(2 * BLOCK);
        for (generation, block) in (0..).zip(blocks.chunks_mut(BLOCK)) {
            encode(generation, &record, block);
        }
        (Self { generation: 1, record }, blocks)
    }

    pub(super) fn load(file: &dyn DiskFile) -> io::Result<(Self, Soundness)> {
        let blocks = Blocks::read(file, 0..SLOTS_END)?;
        Ok(match (decode(&blocks[..BLOCK])?, decode(&blocks[BLOCK..])?) {
            (Some(a), Some(b)) => (if a.generation > b.generation { a } else { b }, Soundness::Both),
            (Some(only), None) | (None, Some(only)) => (only, Soundness::One),
            (None, None) => (Self::default(), Soundness::Neither),
        })
    }

    /// Returns once `record` is durable.
    pub(super) fn next(&self, file: &dyn DiskFile, record: R) -> io::Result<Self> {
        let (generation, mut block) = (self.generation + 1, Blocks::new(BLOCK));
        encode(generation, &record, &mut block);
        file.write_at(generation % 2 * BLOCK as u64, &block)?;
        volume::sync(file)?;
        Ok(Self { generation, record })
    }
}

fn encode(generation: u64, record: &impl Message, block: &mut [u8]) {
    let (mut sum, checked) = block.split_at_mut(4);
    let mut fields = &mut *checked;
    fields.put_u32_le(MAGIC);
    fields.put_u32_le(FORMAT_VERSION);
    fields.put_u64_le(generation);
    fields.put_u32_le(record.encoded_len() as u32);
    record.encode_raw(&mut fields);
    sum.put_u32_le(checksum::crc32c(checked));
}

fn decode<R: Message + Default>(mut block: &[u8]) -> io::Result<Option<Slots<R>>> {
    if block.get_u32_le() != checksum::crc32c(block) || block.get_u32_le() != MAGIC {
        return Ok(None);
    }
    check_version(block.get_u32_le())?;
    let (generation, size) = (block.get_u64_le(), block.get_u32_le() as usize);
    Ok(block.get(..size).and_then(|record| R::decode(record).ok()).map(|record| Slots { generation, record }))
}
