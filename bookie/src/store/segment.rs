//! One segment's file: a header in [`Slots`], then runs.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use geminga_wire::checksum;
use parking_lot::Mutex;
use prost::Message;

use super::Fsync;
use super::identity::Incidents;
use super::manifest::Reach;
use super::read::{View, held_ids};
use super::run::{self, Run};
use super::scan::scan;
use super::slots::{SLOTS_END, Slots, Soundness};
use super::volume::{self, Volume};
use crate::disk::{BLOCK, Blocks, DiskFile};
use crate::{Entry, Fence, Missing, Origin, ReadRange, SegmentKey};

const TORN_TAILS_MAX: usize = 64;
/// What a slot has room for beside that many.
const LABEL_BYTES_MAX: usize = 2400;
/// Up to this size, a copy into the page cache costs less than a wait for the device.
const CACHED_RUN_BYTES_MAX: usize = 64 << 10;

/// What makes a write durable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SyncedBy {
    Itself,
    /// A later sync of its file.
    File,
    /// A later sync of the whole disk, if the disk has such a thing, and else of its file.
    Disk,
}

#[derive(Clone, Message)]
pub(super) struct Header {
    /// The bookie's counts when the segment was made. Any later incident may have cost it entries.
    #[prost(message, required, tag = 1)]
    incidents: Incidents,
    #[prost(bool, tag = 2)]
    sealed_off: bool,
    /// The fence, as this bookie has adopted it.
    #[prost(message, required, tag = 3)]
    pub(super) fence: Fence,
    /// Where the first run with a live entry begins, or 0.
    #[prost(uint64, tag = 4)]
    start: u64,
    #[prost(message, repeated, tag = 5)]
    torn_tails: Vec<Span>,
    #[prost(bool, tag = 6)]
    is_damaged: bool,
    /// A [`Label`](crate::records::Label).
    #[prost(bytes = "bytes", tag = 7)]
    pub(super) label: Bytes,
    /// The file has nothing that the log's orders up to this number erase.
    #[prost(uint64, tag = 8)]
    pub(super) erased_under: u64,
}

/// What a new file begins with. Only its writer's segment starts open.
pub(crate) struct NewSegment {
    pub(crate) key: SegmentKey,
    pub(crate) origin: Origin,
    pub(crate) fence: Fence,
    pub(crate) label: Bytes,
}

#[derive(Clone, Copy, Message)]
struct Span {
    #[prost(uint64, tag = 1)]
    start: u64,
    #[prost(uint64, tag = 2)]
    end: u64,
}

impl Header {
    fn is_torn(&self, offset: u64) -> bool {
        self.torn_tails.iter().any(|span| (span.start..span.end).contains(&offset))
    }

    fn covers(&self, hole: &Range<u64>) -> bool {
        hole.clone().step_by(BLOCK).all(|offset| self.is_torn(offset))
    }
}

fn salt_of(secret: u64, key: SegmentKey) -> u32 {
    checksum::crc32c([secret, key.log, key.segment].map(u64::to_le_bytes).as_flattened())
}

fn reach_of(ids: impl Iterator<Item = u64>) -> u64 {
    ids.max().map_or(0, |id| id.saturating_add(1))
}

pub(super) struct Segment {
    pub(super) key: SegmentKey,
    pub(super) volume: Arc<Volume>,
    pub(super) salt: u32,
    /// Held across every change to the file. Readers take only `state`, and so never wait for the disk.
    writer: Mutex<Writer>,
    state: Mutex<State>,
}

struct Writer {
    end: u64,
    erased_to: u64,
    has_unsynced_runs: bool,
    is_deleted: bool,
}

struct State {
    header: Slots<Header>,
    runs: Vec<Run>,
    /// Entries that only the journal holds, in order of arrival.
    journaled: Vec<Entry>,
    committed: u64,
    missing: Missing,
    /// How often entries have been replaced since it was loaded.
    replacements: u64,
}

impl Segment {
    /// With its file's content. It may be used once that is durable. `is_damaged` if it takes the place of a lost file.
    pub(super) fn new(
        NewSegment { key, origin, fence, label }: NewSegment,
        volume: Arc<Volume>,
        (secret, incidents): (u64, Incidents),
        is_damaged: bool,
    ) -> (Self, Blocks) {
        let label = if label.len() <= LABEL_BYTES_MAX { label } else { Bytes::new() };
        let sealed_off = origin != Origin::Writer;
        let (header, content) =
            Slots::create(Header { incidents, sealed_off, fence, label, is_damaged, ..Header::default() });
        (Self::of(key, volume, (secret, incidents), header, Vec::new(), SLOTS_END), content)
    }

    fn of(
        key: SegmentKey,
        volume: Arc<Volume>,
        (secret, incidents): (u64, Incidents),
        header: Slots<Header>,
        runs: Vec<Run>,
        end: u64,
    ) -> Self {
        let record = &header.record;
        let missing = if record.is_damaged || record.incidents.damages != incidents.damages {
            Missing::Unknown
        } else if !record.torn_tails.is_empty() || record.incidents.cuts != incidents.cuts {
            Missing::Cut
        } else {
            Missing::Absent
        };
        let committed = runs.iter().map(|run| run.committed).max().unwrap_or(0);
        let writer = Writer { end, erased_to: SLOTS_END, has_unsynced_runs: false, is_deleted: false };
        let state = State { header, runs, journaled: Vec::new(), committed, missing, replacements: 0 };
        Self { key, volume, salt: salt_of(secret, key), writer: Mutex::new(writer), state: Mutex::new(state) }
    }

    /// Without a scan of the file.
    pub(super) fn header_on_disk(key: SegmentKey, volume: &Volume) -> io::Result<Option<Header>> {
        let header = volume.file(key)?.map(|file| Slots::<Header>::load(&*file)).transpose()?;
        Ok(header.map(|(slots, _)| slots.record))
    }

    pub(super) fn load(
        key: SegmentKey,
        volume: Arc<Volume>,
        secret: u64,
        incidents: Incidents,
    ) -> io::Result<Option<Self>> {
        let Some(file) = volume.file(key)? else { return Ok(None) };
        let (mut slots, mut soundness) = Slots::<Header>::load(&*file)?;
        let mut header = slots.record.clone();
        // Only a torn run reaches beyond its file. The next append must not go anywhere else.
        if !header.start.is_multiple_of(BLOCK as u64) || header.start > file.size()? + run::SIZE_MAX {
            header.start = 0;
            soundness = Soundness::Neither;
        }
        let found = scan(&*file, header.start.max(SLOTS_END), header.fence.first_live, salt_of(secret, key))?;
        // A killed process may have left a whole run unsynced, and it is about to count as held.
        if !found.runs.is_empty() {
            volume::sync(&*file)?;
        }

        let torn_tail = found.torn_tail.filter(|tail| !header.covers(tail));
        if let Some(tail) = &torn_tail {
            tracing::warn!(segment = %key, bytes = tail.end - tail.start, "the segment's tail is torn or damaged");
            match header.torn_tails.len() {
                TORN_TAILS_MAX.. => header.is_damaged = true,
                _ => header.torn_tails.push(Span { start: tail.start, end: tail.end }),
            }
        }
        // It is recorded, since a trim may take the evidence away.
        let has_new_damage = soundness == Soundness::Neither
            || (!header.is_damaged && found.holes.iter().any(|hole| !header.covers(hole)));
        if torn_tail.is_some() || has_new_damage || soundness != Soundness::Both {
            header.sealed_off = true;
            header.is_damaged |= has_new_damage;
            slots = slots.next(&*file, header)?;
        }
        if has_new_damage {
            volume.report_damage(key);
        }
        Ok(Some(Self::of(key, volume, (secret, incidents), slots, found.runs, found.end)))
    }

    /// Counts it as damaged if it lacks an entry that it acknowledged. Those lie below `reach`.
    pub(super) fn check_reach(&self, reach: Reach) -> io::Result<()> {
        if !self.state.lock().header.record.is_damaged && self.has_lost_entries(reach)? {
            let _writer = self.writer.lock();
            self.change_header(|header| (header.is_damaged, header.sealed_off) = (true, true))?;
            self.state.lock().missing = Missing::Unknown;
            self.volume.report_damage(self.key);
        }
        Ok(())
    }

    /// Of what it holds outside a torn tail.
    pub(super) fn sound_reach(&self) -> Reach {
        let state = self.state.lock();
        let in_runs = state.runs.iter().filter(|run| !state.header.record.is_torn(run.offset)).map(|run| run.last);
        let in_file = reach_of(in_runs);
        Reach { acknowledged: reach_of(state.journaled.iter().map(|entry| entry.id)).max(in_file), in_file }
    }

    fn has_lost_entries(&self, reach: Reach) -> io::Result<bool> {
        let Reach { acknowledged: reach, in_file } = reach;
        let live = self.first_live()..reach;
        if live.is_empty() {
            return Ok(false);
        }
        let View { runs, journaled, .. } =
            self.view(&ReadRange { first: live.start, last: u64::MAX, bytes_max: 0, heads_only: true });
        let in_runs = reach_of(runs.iter().map(|(run, _)| run.last)).max(live.start);
        if in_runs < in_file || in_runs.max(reach_of(journaled.iter().map(|entry| entry.id))) < reach {
            return Ok(true);
        }
        // What a checkpoint was writing when the power went is still in the journal.
        for (run, _) in runs.into_iter().filter(|(run, is_torn)| *is_torn && run.first < reach) {
            let held = held_ids(self, run.first..=run.last)?;
            let listed: Vec<u64> = match run.listings(Blocks::read(&*self.file()?, run.directory())?) {
                Some(listings) => listings.map(|listing| listing.id).collect(),
                None => vec![run.first, run.last.min(reach - 1)],
            };
            if listed.iter().any(|id| live.contains(id) && !held.contains(id)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn file(&self) -> io::Result<Arc<dyn DiskFile>> {
        self.volume.file(self.key)?.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// A segment that may have lost entries takes none from its old writer either.
    pub(super) fn is_sealed_off(&self) -> bool {
        let state = self.state.lock();
        state.header.record.sealed_off || state.missing != Missing::Absent
    }

    /// Returns the highest count of committed entries that a writer has sent.
    pub(super) fn seal_off(&self) -> io::Result<u64> {
        let writer = self.writer.lock();
        if !writer.is_deleted && !self.state.lock().header.record.sealed_off {
            self.change_header(|header| header.sealed_off = true)?;
        }
        Ok(self.state.lock().committed)
    }

    fn change_header(&self, change: impl FnOnce(&mut Header)) -> io::Result<()> {
        let slots = self.state.lock().header.clone();
        let mut header = slots.record.clone();
        change(&mut header);
        let slots = slots.next(&*self.file()?, header)?;
        self.state.lock().header = slots;
        Ok(())
    }

    pub(super) fn first_live(&self) -> u64 {
        self.state.lock().header.record.fence.first_live
    }

    /// Takes entries that are durable in the journal.
    pub(super) fn add_journaled(&self, entries: Vec<Entry>, committed: u64) {
        let mut state = self.state.lock();
        state.committed = state.committed.max(committed);
        state.journaled.extend(entries);
    }

    pub(super) fn journaled_bytes(&self) -> u64 {
        self.state.lock().journaled.iter().map(Entry::size).sum::<usize>() as u64
    }

    /// Writes the journaled entries and `new` ones to the file, and syncs them if receipts wait for that.
    pub(super) fn write(&self, new: Vec<Entry>, committed: u64) -> io::Result<()> {
        let synced_by = if self.volume.fsync == Fsync::Always { SyncedBy::Itself } else { SyncedBy::File };
        self.write_runs(new, committed, usize::MAX, synced_by)
    }

    /// For a checkpoint, which sees to the sync.
    pub(super) fn write_journaled(&self, run_bytes: usize, synced_by: SyncedBy) -> io::Result<()> {
        self.write_runs(Vec::new(), 0, run_bytes, synced_by)
    }

    fn write_runs(&self, new: Vec<Entry>, committed: u64, run_bytes: usize, synced_by: SyncedBy) -> io::Result<()> {
        let mut writer = self.writer.lock();
        if writer.is_deleted {
            return Err(io::ErrorKind::NotFound.into());
        }
        let (mut entries, committed, first_live) = {
            let state = self.state.lock();
            (state.journaled.clone(), state.committed.max(committed), state.header.record.fence.first_live)
        };
        let journaled = entries.len();
        entries.extend(new);
        entries.retain(|entry| entry.id >= first_live);
        entries.sort_by_key(|entry| entry.id);
        entries.dedup_by_key(|entry| entry.id);

        let mut rest = &entries[..];
        while !rest.is_empty() {
            let (next, later) = rest.split_at(Run::capacity_for(rest, run_bytes));
            // A crash may tear only the last run.
            if self.volume.fsync == Fsync::Always {
                self.sync_runs(&mut writer)?;
            }
            let run = self.write_run(next, writer.end, committed, synced_by)?;
            writer.end = run.end();
            writer.has_unsynced_runs = synced_by != SyncedBy::Itself && self.volume.fsync != Fsync::Never;
            self.state.lock().runs.push(run);
            rest = later;
        }
        let mut state = self.state.lock();
        state.committed = state.committed.max(committed);
        state.journaled = state.journaled.split_off(journaled);
        Ok(())
    }

    fn write_run(&self, entries: &[Entry], offset: u64, committed: u64, synced_by: SyncedBy) -> io::Result<Run> {
        let mut blocks = self.volume.buffer();
        let run = Run::encode(entries, offset, committed, self.salt, &mut blocks);
        let may_cache = synced_by == SyncedBy::Disk && blocks.len() <= CACHED_RUN_BYTES_MAX;
        if may_cache && self.volume.disk.write_cached(&volume::file_name(self.key), offset, &blocks) {
            return Ok(run);
        }
        let file = self.file()?;
        let written = file.write_at(offset, &blocks);
        drop(blocks);
        if written.is_err() {
            file.truncate(offset)?;
        }
        if synced_by == SyncedBy::Itself || written.is_err() {
            self.volume.sync_for_receipt(&*file)?;
        }
        written.map(|()| run)
    }

    fn sync_runs(&self, writer: &mut Writer) -> io::Result<()> {
        if writer.has_unsynced_runs && !writer.is_deleted {
            volume::sync(&*self.file()?)?;
            writer.has_unsynced_runs = false;
        }
        Ok(())
    }

    /// Syncs what a checkpoint, or a weaker `--fsync`, left unsynced.
    pub(super) fn sync(&self) -> io::Result<()> {
        self.sync_runs(&mut self.writer.lock())
    }

    /// The whole disk has been synced since its last write that was not.
    pub(super) fn count_as_synced(&self) {
        self.writer.lock().has_unsynced_runs = false;
    }

    /// Adopts the fence durably. Returns the span of whole runs that is then to be erased, which no write touches.
    pub(super) fn adopt(&self, fence: Fence) -> io::Result<Option<Range<u64>>> {
        let writer = self.writer.lock();
        if writer.is_deleted {
            return Ok(None);
        }
        let fence = std::cmp::max_by_key(fence, self.state.lock().header.record.fence, |fence| fence.first_live);
        let first_live = fence.first_live;
        let start =
            self.state.lock().runs.iter().find(|run| run.last >= first_live).map_or(writer.end, |run| run.offset);
        self.change_header(|header| (header.fence, header.start) = (fence, start))?;
        let mut state = self.state.lock();
        state.journaled.retain(|entry| entry.id >= first_live);
        state.runs.retain(|run| run.offset >= start);
        Ok(Some(writer.erased_to..start))
    }

    /// Erases the dead entries of the runs that the fence has entered, once all before `start` is erased.
    pub(super) fn finish_trim(&self, start: u64) -> io::Result<()> {
        let mut writer = self.writer.lock();
        if writer.is_deleted {
            return Ok(());
        }
        let (file, first_live) = (self.file()?, self.first_live());
        let entered: Vec<Run> = self.state.lock().runs.iter().filter(|run| run.first < first_live).copied().collect();
        for run in entered {
            let listings = run.listings(Blocks::read(&*file, run.directory())?);
            // Without its directory, nothing in a run can be read.
            let end = listings.map_or(Some(run.end()), |listings| {
                listings.take_while(|listing| listing.id < first_live).last().map(|listing| listing.body.end)
            });
            file.erase(run.directory().end..end.unwrap_or(0))?;
        }
        // This also syncs the erasure. With the fence in one slot only, damage to it would let the journal undo the trim.
        self.change_header(|_| ())?;
        writer.erased_to = start;
        Ok(())
    }

    pub(super) fn erased_under(&self) -> u64 {
        self.state.lock().header.record.erased_under
    }

    pub(super) fn set_erased_under(&self, number: u64) -> io::Result<()> {
        let writer = self.writer.lock();
        if writer.is_deleted { Ok(()) } else { self.change_header(|header| header.erased_under = number) }
    }

    pub(super) fn replacements(&self) -> u64 {
        self.state.lock().replacements
    }

    /// Its runs, and the spans between them that no read can use.
    pub(super) fn layout(&self) -> (Vec<Run>, Vec<Range<u64>>) {
        let (writer, runs) = (self.writer.lock(), self.state.lock().runs.clone());
        let starts = [writer.erased_to].into_iter().chain(runs.iter().map(Run::end));
        let gaps = starts.zip(runs.iter().map(|run| run.offset).chain([writer.end])).map(|(start, end)| start..end);
        let gaps = gaps.filter(|gap| !gap.is_empty()).collect();
        (runs, gaps)
    }

    /// Makes `entries` durable in a run of their own, and only then zeroes `spans`, which have their earlier bodies.
    pub(super) fn replace(&self, entries: Vec<Entry>, spans: &[Range<u64>]) -> io::Result<()> {
        self.write_runs(entries, 0, usize::MAX, SyncedBy::File)?;
        let mut writer = self.writer.lock();
        if writer.is_deleted {
            return Ok(());
        }
        let file = self.file()?;
        volume::sync(&*file)?;
        writer.has_unsynced_runs = false;
        self.state.lock().replacements += 1;
        spans.iter().try_for_each(|span| file.erase(span.clone()))?;
        volume::sync(&*file)
    }

    /// Returns how far it was erased.
    pub(super) fn mark_deleted(&self) -> u64 {
        let mut writer = self.writer.lock();
        writer.is_deleted = true;
        let mut state = self.state.lock();
        // As after a trim, a read that is under way takes its vanishing bytes for no damage.
        state.journaled = Vec::new();
        state.header.record.fence.first_live = u64::MAX;
        writer.erased_to
    }

    /// What a read of `range` has to look at.
    pub(super) fn view(&self, range: &ReadRange) -> View {
        let state = self.state.lock();
        let header = &state.header.record;
        let wanted = range.first.max(header.fence.first_live)..=range.last;
        let overlapping = state.runs.iter().filter(|run| run.last >= *wanted.start() && run.first <= range.last);
        View {
            runs: overlapping.map(|run| (*run, header.is_torn(run.offset))).collect(),
            journaled: state.journaled.iter().filter(|entry| wanted.contains(&entry.id)).cloned().collect(),
            missing: if range.first < header.fence.first_live { Missing::Unknown } else { state.missing },
            wanted,
            replacements: state.replacements,
        }
    }
}
