//! The files in which a bookie keeps its copy of the catalog. A key's hash decides which file has it.
//!
//! A file is a CRC32C and then protobuf, and is replaced whole.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use geminga_metadata::record;
use geminga_wire::checksum::crc32c;
use geminga_wire::stable_hash;
use prost::Message;

use crate::disk::{Blocks, Disk};
use crate::keys::HIDDEN;
use crate::records::Mark;

pub const CATALOG_FILES: u8 = 16;

#[derive(Clone, PartialEq, Message)]
pub struct CatalogFile {
    /// Of two bookies' files with one number, the later counts.
    #[prost(uint64, tag = 1)]
    pub written_at: u64,
    #[prost(btree_map = "string, bytes", tag = 2)]
    pub records: BTreeMap<String, Vec<u8>>,
}

fn name_of(number: u8) -> String {
    format!("catalog-{number:02}")
}

impl CatalogFile {
    pub fn number_for(key: &str) -> u8 {
        (stable_hash(&[key.as_bytes()]) % u64::from(CATALOG_FILES)) as u8
    }

    /// A fence never falls, although metadata that has gone back, or a copy that lags, says so.
    pub fn lowers_fence(key: &str, old: &[u8], new: &[u8]) -> bool {
        let position = |value| record::decode::<Mark>(key, value).ok()?.position();
        key.starts_with(HIDDEN) && position(new) < position(old)
    }

    /// `None` if it is missing or damaged.
    pub(crate) fn parse(content: &[u8]) -> Option<Self> {
        let (sum, body) = content.split_first_chunk()?;
        Self::decode(body).ok().filter(|_| u32::from_le_bytes(*sum) == crc32c(body))
    }

    /// Up to `limit` of its bytes from `offset` on.
    pub(crate) fn content(disk: &dyn Disk, number: u8, offset: u64, limit: u64) -> io::Result<Bytes> {
        let Some(file) = disk.open(&name_of(number))? else { return Ok(Bytes::new()) };
        match offset..file.size()?.min(offset.saturating_add(limit)) {
            range if range.is_empty() => Ok(Bytes::new()),
            range => Blocks::read(&*file, range),
        }
    }

    pub(crate) fn read(disk: &dyn Disk, number: u8) -> io::Result<Option<Self>> {
        Ok(Self::parse(&Self::content(disk, number, 0, u64::MAX)?))
    }

    pub(crate) fn write(&self, disk: &dyn Disk, number: u8) -> io::Result<()> {
        let body = self.encode_to_vec();
        disk.install(&name_of(number), &[&crc32c(&body).to_le_bytes()[..], &body].concat())
    }
}
