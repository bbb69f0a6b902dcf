#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CursorId(u64);

impl CursorId {
    pub(crate) const FIRST: Self = Self(0);

    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub(crate) fn number(self) -> u64 {
        self.0
    }
}

/// Stands for a change that is on its way to metadata.
#[derive(Clone, Copy, Debug)]
pub struct Ticket(Awaited);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Awaited {
    /// With a version of the cursor.
    Cursor(CursorId, u64),
    Fence(u64),
    /// The id of a compacted view, and a sequence number in it.
    ViewFence(u64, u64),
    State(u64),
    /// With a version of the checkpoint of transactions.
    Checkpoint(u64),
}

impl Ticket {
    pub(crate) fn new(awaited: Awaited) -> Self {
        Self(awaited)
    }

    pub(crate) fn awaited(self) -> Awaited {
        self.0
    }
}
