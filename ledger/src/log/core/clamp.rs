//! The one clamp that every read of an entry's body goes through (R3).

use crate::model::outcome::Aborted;

/// The sequence number of an entry that may be read now. Only [`Clamp::check`] makes one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Readable(u64);

impl Readable {
    pub(crate) fn sequence(self) -> u64 {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hidden {
    /// A fence that is being written may already hide it.
    Undecided,
    Deleted,
    /// It lies beyond the readable end.
    NotYet,
    Aborted,
}

#[derive(Clone, Copy)]
pub(crate) struct Clamp<'a> {
    pub(super) fence: u64,
    pub(super) proposed_fence: Option<u64>,
    pub(super) end: u64,
    pub(super) aborted: Option<&'a Aborted>,
}

impl Clamp<'_> {
    pub(crate) fn check(self, sequence: u64) -> Result<Readable, Hidden> {
        match sequence {
            _ if self.proposed_fence.is_some_and(|fence| sequence <= fence) => Err(Hidden::Undecided),
            _ if sequence <= self.fence => Err(Hidden::Deleted),
            _ if sequence > self.end => Err(Hidden::NotYet),
            _ if self.aborted.is_some_and(|aborted| aborted.span_at(sequence).is_some()) => Err(Hidden::Aborted),
            _ => Ok(Readable(sequence)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lies_between_every_possible_fence_and_the_end_is_readable() {
        let readable = |proposed_fence| {
            let clamp = Clamp { fence: 2, proposed_fence, end: 6, aborted: None };
            Vec::from_iter((0..9).filter_map(|sequence| clamp.check(sequence).ok()).map(Readable::sequence))
        };
        assert_eq!(readable(None), [3, 4, 5, 6]);
        assert_eq!(readable(Some(4)), [5, 6]);
    }
}
