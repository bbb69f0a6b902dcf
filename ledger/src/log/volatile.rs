//! The log of a non-persistent topic. It stores nothing: an entry lasts until its owner has dispatched once.

use std::sync::Arc;

use geminga_bookie::records::SegmentRecord;
use geminga_metadata::{ABSENT, Error};
use geminga_wire::TopicName;

use super::ManagedLog;
use super::segments::Segment;
use crate::history::DeletionRecord;
use crate::policy::Rules;
use crate::records::{EpochRecord, Mark, Place};
use crate::{Context, Entry};

impl ManagedLog {
    /// Its cursors must not be durable.
    pub fn volatile(context: Arc<Context>, topic: TopicName, rules: Result<Rules, Error>) -> Self {
        let mut log = Self::new(context, 0, topic, EpochRecord::default(), rules);
        log.is_volatile = true;
        log.segments.push_back(Segment::new(SegmentRecord::default(), ABSENT));
        log
    }

    pub fn is_volatile(&self) -> bool {
        self.is_volatile
    }

    pub(super) fn pass_through(&mut self, entry: Entry) {
        self.end = Mark { stamp: entry.head.stamp, place: Place { segment: 0, entry: entry.sequence() - 1 } };
        self.stamps.insert(entry.head);
        self.tail.extend(std::iter::once(entry));
    }

    /// Forgets every entry of a volatile log, delivered or not.
    pub fn shed(&mut self) {
        if self.is_volatile && self.fence().sequence < self.end.stamp.sequence {
            self.cursors.values_mut().for_each(|tracked| tracked.cursor.ack_through(self.end.stamp));
            self.history.deletions = vec![DeletionRecord { last: self.end, ..DeletionRecord::default() }];
            self.stamps.forget_through(self.end.stamp.sequence);
            self.tail.release_through(u64::MAX);
        }
    }
}
