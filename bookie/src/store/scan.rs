//! Finds a segment file's runs, and judges what is not one.
//!
//! A run is synced before the next is begun, so a crash can tear only the last.
//!
//! | Found | Followed by a run | Verdict |
//! |---|---|---|
//! | Blocks that are no run | yes | Damage, unless an earlier scan recorded them as torn |
//! | Blocks that are no run | no | Torn |
//! | A run with a bad directory or body | yes | Damage, which a read finds |
//! | A run with a bad directory or body | no | Torn. Its sound entries stay readable |

use std::io;
use std::ops::Range;

use super::run::Run;
use crate::disk::{BLOCK, Blocks, DiskFile};

const SEARCH_BYTES: u64 = 256 << 10;

pub(super) struct Scan {
    pub(super) runs: Vec<Run>,
    /// Where the next run goes.
    pub(super) end: u64,
    /// Blocks that are no run, between runs.
    pub(super) holes: Vec<Range<u64>>,
    pub(super) torn_tail: Option<Range<u64>>,
}

/// Entries before `first_live` have been erased, and are not checked.
pub(super) fn scan(file: &dyn DiskFile, start: u64, first_live: u64, salt: u32) -> io::Result<Scan> {
    let size = file.size()?.next_multiple_of(BLOCK as u64);
    let mut scan = Scan { runs: Vec::new(), end: start, holes: Vec::new(), torn_tail: None };
    while let Some(run) = next_run(file, scan.end..size, salt)? {
        if run.offset > scan.end {
            scan.holes.push(scan.end..run.offset);
        }
        scan.end = run.end();
        scan.runs.push(run);
    }
    if scan.end < size {
        scan.torn_tail = Some(scan.end..size);
        scan.end = size;
    } else if let Some(last) = scan.runs.last()
        && !is_whole(file, last, first_live)?
    {
        scan.torn_tail = Some(last.offset..last.end());
    }
    Ok(scan)
}

fn next_run(file: &dyn DiskFile, mut within: Range<u64>, salt: u32) -> io::Result<Option<Run>> {
    let mut step = BLOCK as u64;
    while !within.is_empty() {
        let blocks = Blocks::read(file, within.start..within.end.min(within.start + step))?;
        for block in blocks.chunks(BLOCK) {
            if let Some(run) = Run::decode(block, within.start, salt)? {
                return Ok(Some(run));
            }
            within.start += BLOCK as u64;
        }
        step = SEARCH_BYTES;
    }
    Ok(None)
}

fn is_whole(file: &dyn DiskFile, run: &Run, first_live: u64) -> io::Result<bool> {
    let bytes = Blocks::read(file, run.offset..run.end())?;
    let part = |range: &Range<u64>| bytes.slice((range.start - run.offset) as usize..(range.end - run.offset) as usize);
    let listings = run.listings(part(&run.directory()));
    Ok(listings.is_some_and(|mut listings| {
        listings.all(|listing| listing.id < first_live || listing.matches(&part(&listing.body)))
    }))
}
