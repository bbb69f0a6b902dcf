use bincode::{Decode, Encode};
use bytes::Bytes;
use geminga_wire::checksum;
use geminga_wire::clock::Millis;
use geminga_wire::cluster::Protocol;

use crate::SegmentKey;
use crate::records::{Label, Mark, Stamp};

/// What `geminga bookie` serves.
pub struct BookieProtocol;

impl Protocol for BookieProtocol {
    const VERSION: u8 = 1;
    const KIND: u8 = b'B';
    type Request = Request;
    type Response = Result<Response, BookieError>;
}

/// A bookie looks into neither part, except to erase messages. Heads can be read without their bodies, and may outlast them on disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: u64,
    pub head: Bytes,
    pub body: Bytes,
    /// Of the body. It comes from the writer, and goes with every copy. A read from a segment's file checks it.
    pub sum: u32,
}

impl Entry {
    pub(crate) const HEAD_BYTES_MAX: usize = u16::MAX as usize;

    pub fn new(id: u64, head: Bytes, body: Bytes) -> Self {
        Self { id, head, sum: Self::sum_of(&body), body }
    }

    pub fn sum_of(body: &[u8]) -> u32 {
        checksum::crc32c(body)
    }

    pub fn size(&self) -> usize {
        self.head.len() + self.body.len()
    }

    /// Ids and sums for a header, and a head and a body blob for each.
    pub(crate) fn pack(entries: Vec<Self>) -> (Vec<(u64, u32)>, Vec<Bytes>) {
        (
            entries.iter().map(|entry| (entry.id, entry.sum)).collect(),
            entries.into_iter().flat_map(|entry| [entry.head, entry.body]).collect(),
        )
    }

    pub(crate) fn unpack(ids: Vec<(u64, u32)>, blobs: Vec<Bytes>) -> Result<Vec<Self>, BookieError> {
        let (count, mut blobs) = (ids.len(), blobs.into_iter());
        let entries =
            ids.into_iter().map_while(|(id, sum)| Some(Self { id, sum, head: blobs.next()?, body: blobs.next()? }));
        let entries: Vec<_> = entries.filter(|entry| entry.head.len() <= Self::HEAD_BYTES_MAX).collect();
        if entries.len() == count { Ok(entries) } else { Err(BookieError::Failed("malformed entries".into())) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Encode, Decode)]
pub enum BookieError {
    #[error("the segment is sealed off")]
    SealedOff,
    #[error("it does not hold the segment")]
    NoSegment,
    #[error("its disk is full")]
    Full,
    #[error("{0}")]
    Failed(String),
    /// Made by the client. A write may have been carried out.
    #[error("no answer: {0}")]
    Unreachable(String),
    /// It says nothing about the bookie's disk.
    #[error("{0}")]
    NoMetadata(String),
}

impl From<geminga_metadata::Error> for BookieError {
    fn from(error: geminga_metadata::Error) -> Self {
        Self::NoMetadata(error.to_string())
    }
}

/// Who writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Origin {
    /// The segment's one writer, until it is sealed off.
    Writer,
    /// Passes a seal-off, and the disk's reserve.
    Recovery,
    /// Passes a seal-off.
    Repair,
}

/// A log's fence, as it falls in one segment.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message, Encode, Decode)]
pub struct Fence {
    #[prost(uint64, tag = 1)]
    pub first_live: u64,
    /// Kept so that it can be given back to metadata that was restored from an older backup.
    #[prost(message, required, tag = 2)]
    pub stamp: Stamp,
}

#[derive(Clone, Copy, Debug, Encode, Decode)]
pub struct ReadRange {
    pub first: u64,
    pub last: u64,
    /// The entry that crosses this is the last one returned.
    pub bytes_max: u32,
    pub heads_only: bool,
}

/// What a bookie knows about the entries that it does not return, from most to least certain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Missing {
    /// It never acknowledged them.
    Absent,
    /// It gave up a tail that was either torn by a crash or damaged later.
    Cut,
    /// It met damage, or has trimmed them.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    /// In order.
    pub entries: Vec<Entry>,
    /// The last id that was looked for.
    pub through: u64,
    pub missing: Missing,
}

/// A [`Found`] without the entries' content.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Inventory {
    pub ids: Vec<u64>,
    pub through: u64,
    pub missing: Missing,
    /// How much was read to check them.
    pub bytes: u64,
}

impl From<Found> for Inventory {
    fn from(Found { entries, through, missing }: Found) -> Self {
        let bytes = entries.iter().map(|entry| entry.size() as u64).sum();
        Self { ids: entries.iter().map(|entry| entry.id).collect(), through, missing, bytes }
    }
}

impl Inventory {
    pub fn has(&self, entry: u64) -> bool {
        self.ids.binary_search(&entry).is_ok()
    }
}

/// What a bookie has of some segments.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Holding {
    /// For each, the fence that it has adopted, or `None` if there is no file.
    pub files: Vec<Option<Fence>>,
    /// No segment with a higher id has ever been moved off it.
    pub highest_moved: u64,
}

/// What a bookie remembers of the files that it has deleted of one log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Deletion {
    /// The highest id among them.
    pub segment: u64,
    /// The log's fence at the time.
    pub fence: Mark,
    /// The whole log was being deleted.
    pub is_of_topic: bool,
}

impl Deletion {
    pub fn merge(self, other: Self) -> Self {
        Self {
            segment: self.segment.max(other.segment),
            fence: self.fence.later(other.fence),
            is_of_topic: self.is_of_topic || other.is_of_topic,
        }
    }
}

/// What a bookie has, and has had, of one log.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Copies {
    /// In order.
    pub files: Vec<FileCopy>,
    pub has_more: bool,
    pub deletion: Option<Deletion>,
    /// The last entry that it has left to the offload store.
    pub offloaded: Option<Mark>,
    /// The fence that its copy of the catalog has. The bytes behind that may still be there.
    pub hidden: Option<Mark>,
    /// As in [`Holding`].
    pub highest_moved: u64,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct FileCopy {
    pub segment: u64,
    /// The fence that it has adopted, or `None` if the file is lost.
    pub fence: Option<Fence>,
    pub(crate) label: Vec<u8>,
}

impl FileCopy {
    /// A file of format 1 has none.
    pub fn label(&self) -> Option<Label> {
        <Label as prost::Message>::decode(&self.label[..]).ok().filter(|label| label.record.id == self.segment)
    }
}

/// Goes beside a [`Status`] as a blob, which a node that does not know it passes over. Any blob beside the request asks
/// the bookie to raise its mark first.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Witness {
    /// As [`geminga_wire::clock::Clock::host`].
    #[prost(fixed64, tag = 1)]
    pub host: u64,
    /// What appends may still take of the disk, and its size. The first release gives neither.
    #[prost(uint64, tag = 2)]
    pub writable_bytes: u64,
    #[prost(uint64, tag = 3)]
    pub capacity_bytes: u64,
}

/// Files that metadata does not account for, and that are kept for lack of proof.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Orphans {
    pub files: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Encode, Decode)]
pub struct Status {
    pub now: Millis,
    pub is_full: bool,
    pub has_failed: bool,
    pub free_bytes: u64,
    pub orphans: Orphans,
}

/// What is left to do of some orders.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Unerased {
    /// Once all are carried out: the logs of which it keeps orphans, each with the topic in their label, if any.
    pub orphans: Option<Vec<(u64, Option<String>)>>,
    /// Why one of them has failed.
    pub problem: Option<String>,
}

/// The disk space that a bookie's files take.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Usage {
    pub segments: Vec<(SegmentKey, u64)>,
    pub journal_bytes: u64,
    pub other_bytes: u64,
}

#[derive(Debug, Encode, Decode)]
pub struct Request {
    /// A hash of the bookie's id. Another bookie that took over its address must not answer "absent" for it.
    pub addressee: u64,
    pub operation: Operation,
}

#[derive(Debug, Encode, Decode)]
pub enum Operation {
    Create {
        key: SegmentKey,
        origin: Origin,
    },
    /// `committed` counts the segment's entries that the writer knows to be committed.
    Append {
        key: SegmentKey,
        ids: Vec<(u64, u32)>,
        committed: u64,
        origin: Origin,
    },
    SealOff {
        key: SegmentKey,
    },
    Read {
        key: SegmentKey,
        range: ReadRange,
        seal_off: bool,
    },
    Trim {
        key: SegmentKey,
        fence: Fence,
    },
    Delete {
        key: SegmentKey,
    },
    /// Deletes a copy that repair has moved, if metadata still says so.
    Discard {
        key: SegmentKey,
    },
    Verify {
        key: SegmentKey,
        range: ReadRange,
    },
    Adopted {
        keys: Vec<SegmentKey>,
    },
    Status,
    Usage,
    /// The log's files from segment `first` on.
    Describe {
        log: u64,
        first: u64,
    },
    /// Waits for the erasures in flight, and until its copy of the catalog has these keys as they are now.
    Settle {
        keys: Vec<String>,
    },
    /// The next part of one file of that copy, as a blob. It is empty at the end.
    Catalog {
        number: u8,
        offset: u64,
    },
    /// Asks whether it has carried out the orders of these logs, each up to a number.
    Unerased {
        orders: Vec<(u64, u64)>,
    },
}

#[derive(Debug, Encode, Decode)]
pub enum Response {
    Done,
    SealedOff { committed: u64 },
    Found { ids: Vec<(u64, u32)>, through: u64, missing: Missing },
    Inventory(Inventory),
    Adopted(Holding),
    Status(Status),
    Usage(Usage),
    Copies(Box<Copies>),
    Unerased(Unerased),
}
