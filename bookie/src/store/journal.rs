//! The journal, which gives small appends to many segments one sync.
//!
//! Two files take turns, one generation each, and are overwritten in place, which makes a sync cheaper. A commit is a
//! whole number of blocks. Each block is a CRC32C of the rest of it, the format version, its generation, its commit's
//! first block and size in bytes, and a share of the commit. So each can be judged alone: live, stale or bad.

use std::io;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use geminga_wire::checksum;

use super::volume::{self, Volume};
use super::{Append, FORMAT_VERSION, check_version};
use crate::disk::{BLOCK, Blocks, Disk, DiskFile};
use crate::{Entry, Origin, SegmentKey};

pub(super) const FILE_NAMES: [&str; 2] = ["journal-0", "journal-1"];
const BLOCK_HEADER_BYTES: usize = 24;
const SHARE_BYTES: usize = BLOCK - BLOCK_HEADER_BYTES;
const APPEND_HEADER_BYTES: usize = 28;
const ENTRY_HEADER_BYTES: usize = 14;

pub(super) struct Journal {
    files: [Arc<dyn DiskFile>; 2],
    generation: u64,
    /// What the active generation has written.
    size: u64,
    /// Whether the files may hold payloads of earlier generations.
    has_remains: bool,
}

/// What a restart finds after the last whole commit of a generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict {
    /// Nothing, or stale blocks.
    Clean,
    /// Bad blocks, or part of a commit: either torn, and so never acknowledged, or damaged since.
    Cut,
    /// A later commit, so the one before it was acknowledged.
    Damaged,
}

pub(super) struct Replay {
    pub(super) appends: Vec<Append>,
    pub(super) verdict: Verdict,
}

impl Journal {
    /// Finds the commits of the generations after `checkpointed`. Nothing may be committed until a checkpoint is done.
    pub(super) fn open(disk: &dyn Disk, checkpointed: u64) -> io::Result<(Self, Replay)> {
        let open = |name| disk.open(name)?.ok_or_else(|| io::Error::other(format!("its file {name} is missing")));
        let files = [open(FILE_NAMES[0])?, open(FILE_NAMES[1])?];
        let mut replay = Replay { appends: Vec::new(), verdict: Verdict::Clean };
        for generation in [checkpointed + 1, checkpointed + 2] {
            let found = read_generation(&*files[generation as usize % 2], generation)?;
            // The journal turns only from a generation that has commits.
            let is_earlier_short =
                replay.verdict == Verdict::Cut || (generation > checkpointed + 1 && replay.appends.is_empty());
            let follows_a_cut = is_earlier_short && !found.appends.is_empty();
            replay.verdict = if follows_a_cut { Verdict::Damaged } else { replay.verdict.max(found.verdict) };
            replay.appends.extend(found.appends);
        }
        Ok((Self { files, generation: checkpointed + 2, size: 0, has_remains: true }, replay))
    }

    pub(super) fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn active_file(&self) -> Arc<dyn DiskFile> {
        self.files[self.generation as usize % 2].clone()
    }

    pub(super) fn commit<'a>(
        &mut self,
        appends: impl Iterator<Item = &'a Append> + Clone,
        volume: &Volume,
    ) -> io::Result<()> {
        let entry_bytes =
            |append: &Append| append.entries.iter().map(|entry| ENTRY_HEADER_BYTES + entry.size()).sum::<usize>();
        let size: usize = appends.clone().map(|append| APPEND_HEADER_BYTES + entry_bytes(append)).sum();
        let file = self.active_file();
        let mut blocks = volume.buffer();
        blocks.reuse(size.div_ceil(SHARE_BYTES) * BLOCK);
        let mut shares = Shares { blocks: &mut blocks, at: 0 };
        for append in appends {
            shares.put([append.key.log, append.key.segment, append.committed].map(u64::to_le_bytes).as_flattened());
            shares.put(&(append.entries.len() as u32).to_le_bytes());
            for entry in &append.entries {
                shares.put(&entry.id.to_le_bytes());
                shares.put(&(entry.head.len() as u16).to_le_bytes());
                shares.put(&(entry.body.len() as u32).to_le_bytes());
                shares.put(&entry.head);
                shares.put(&entry.body);
            }
        }
        let end = shares.at;
        blocks[end..].fill(0);
        let label = Label { generation: self.generation, first_block: self.size as usize / BLOCK, commit_size: size };
        blocks.chunks_mut(BLOCK).for_each(|block| label.stamp(block));
        let written = file.write_at(self.size, &blocks).map(|()| blocks.len() as u64);
        drop(blocks);
        self.has_remains = true;
        if written.is_err() {
            file.truncate(self.size)?;
        }
        volume.sync_for_receipt(&*file)?;
        self.size += written?;
        Ok(())
    }

    /// Turns to the other file, whose generation must be checkpointed. Returns the generation that has ended.
    pub(super) fn rotate(&mut self) -> io::Result<u64> {
        let file = self.active_file();
        // What this generation did not overwrite must not outlive it.
        if self.size > 0 && file.size()? > self.size {
            file.truncate(self.size)?;
        }
        self.size = 0;
        self.generation += 1;
        Ok(self.generation - 1)
    }

    /// Leaves nothing but the active generation. All earlier ones must be checkpointed.
    pub(super) fn wipe_checkpointed(&mut self) -> io::Result<()> {
        let (active, other) = (self.active_file(), &self.files[(self.generation as usize + 1) % 2]);
        for (file, size) in [(other, 0), (&active, self.size)] {
            file.truncate(size)?;
            volume::sync(&**file)?;
        }
        Ok(())
    }

    /// Empties the files, if nothing was committed since the last checkpoint.
    pub(super) fn wipe_if_idle(&mut self) -> io::Result<()> {
        if self.size == 0 && self.has_remains {
            for file in &self.files {
                file.truncate(0)?;
                volume::sync(&**file)?;
            }
            self.has_remains = false;
        }
        Ok(())
    }
}

/// Fills blocks, leaving room for their headers.
struct Shares<'a> {
    blocks: &'a mut [u8],
    at: usize,
}

impl Shares<'_> {
    fn put(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.at.is_multiple_of(BLOCK) {
                self.at += BLOCK_HEADER_BYTES;
            }
            let (now, later) = bytes.split_at(bytes.len().min(BLOCK - self.at % BLOCK));
            self.blocks[self.at..self.at + now.len()].copy_from_slice(now);
            self.at += now.len();
            bytes = later;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Label {
    generation: u64,
    first_block: usize,
    commit_size: usize,
}

impl Label {
    fn stamp(&self, block: &mut [u8]) {
        let (mut sum, checked) = block.split_at_mut(4);
        let mut fields = &mut *checked;
        fields.put_u32_le(FORMAT_VERSION);
        fields.put_u64_le(self.generation);
        fields.put_u32_le(self.first_block as u32);
        fields.put_u32_le(self.commit_size as u32);
        sum.put_u32_le(checksum::crc32c(checked));
    }

    fn of(mut block: &[u8]) -> io::Result<Option<Self>> {
        if block.get_u32_le() != checksum::crc32c(block) {
            return Ok(None);
        }
        check_version(block.get_u32_le())?;
        Ok(Some(Self {
            generation: block.get_u64_le(),
            first_block: block.get_u32_le() as usize,
            commit_size: block.get_u32_le() as usize,
        }))
    }
}

fn read_generation(file: &dyn DiskFile, generation: u64) -> io::Result<Replay> {
    let bytes = Blocks::read(file, 0..file.size()?.next_multiple_of(BLOCK as u64))?;
    let labels = bytes.chunks(BLOCK).map(Label::of).collect::<io::Result<Vec<_>>>()?;
    let mut replay = Replay { appends: Vec::new(), verdict: Verdict::Clean };
    let (mut at, mut expected) = (0, 0);
    while at < labels.len() {
        let Some(label) = labels[at].filter(|label| label.generation >= generation) else {
            replay.verdict = replay.verdict.max(if labels[at].is_some() { Verdict::Clean } else { Verdict::Cut });
            at += 1;
            continue;
        };
        if label.first_block > expected {
            replay.verdict = Verdict::Damaged;
        }
        let span = at..at + label.commit_size.div_ceil(SHARE_BYTES).max(1);
        if label.first_block == at
            && labels.get(span.clone()).is_some_and(|all| all.iter().all(|other| *other == Some(label)))
        {
            let mut commit = Vec::with_capacity(span.len() * SHARE_BYTES);
            span.clone().for_each(|block| {
                commit.extend_from_slice(&bytes[block * BLOCK + BLOCK_HEADER_BYTES..][..SHARE_BYTES])
            });
            commit.truncate(label.commit_size);
            if decode_commit(commit.into(), &mut replay.appends).is_none() {
                replay.verdict = Verdict::Damaged;
            }
            (at, expected) = (span.end, span.end);
        } else {
            replay.verdict = replay.verdict.max(Verdict::Cut);
            at += 1;
        }
    }
    Ok(replay)
}

fn decode_commit(mut commit: Bytes, appends: &mut Vec<Append>) -> Option<()> {
    let split = |commit: &mut Bytes, size: usize| (size <= commit.len()).then(|| commit.split_to(size));
    while !commit.is_empty() {
        let mut header = split(&mut commit, APPEND_HEADER_BYTES)?;
        let key = SegmentKey { log: header.get_u64_le(), segment: header.get_u64_le() };
        let mut append = Append { key, committed: header.get_u64_le(), entries: Vec::new(), origin: Origin::Recovery };
        for _ in 0..header.get_u32_le() {
            let mut header = split(&mut commit, ENTRY_HEADER_BYTES)?;
            let (id, head_size, body_size) = (header.get_u64_le(), header.get_u16_le(), header.get_u32_le());
            let (head, body) = (split(&mut commit, head_size.into())?, split(&mut commit, body_size as usize)?);
            append.entries.push(Entry::new(id, head, body));
        }
        appends.push(append);
    }
    Some(())
}
