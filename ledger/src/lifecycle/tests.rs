use std::time::Duration;

use geminga_wire::policy::Policy;
use geminga_wire::units::DAY;

use super::*;
use crate::model::stamps::HeaderSource;
use crate::model::stamps::tests::{headers, load};

/// Ten entries of 100 bytes, one a day from day 1.
struct Topic {
    stamps: StampIndex,
    all: Vec<Stamp>,
    cursors: Vec<Cursor>,
    readers: Vec<u64>,
    now: Now,
}

fn topic(marks: &[usize]) -> Topic {
    let mut stamps = StampIndex::default();
    let mut all = vec![Stamp::default()];
    for header in headers(&(1..=10).map(|day| (day * DAY, 100)).collect::<Vec<_>>()) {
        stamps.insert(header, HeaderSource::Search);
        all.push(header.stamp);
    }
    let cursors = marks.iter().map(|mark| Cursor::at(all[*mark])).collect();
    Topic { stamps, all, cursors, readers: Vec::new(), now: Now { time: 10 * DAY, ..Now::default() } }
}

fn retention(days: Option<u64>, bytes: Option<u64>) -> Retention {
    Retention::new(days.map(|days| Duration::from_millis(days * DAY)), bytes)
}

impl Topic {
    fn under_levels(&self, levels: [&[Policy]; 3]) -> Decision {
        self.try_under(levels).unwrap()
    }

    fn try_under(&self, levels: [&[Policy]; 3]) -> Result<Decision, MissingHeader> {
        let input = RetentionInput {
            rules: Some(&Rules::of(levels)),
            allowances: Allowances::default(),
            stamps: &self.stamps,
            unreadable: Vec::new(),
            fence: self.all[0],
            end: self.all[self.all.len() - 1],
            subscriptions: self.cursors.iter().collect(),
            readers: self.readers.iter().map(|mark| (self.all[*mark as usize], false)).collect(),
            stable: None,
            releases: &[],
            compacted_through: None,
            durable_floor: self.cursors.iter().map(Cursor::mark).reduce(Stamp::earlier),
            order: None,
            idle_since: None,
            now: self.now,
        };
        decide(&input)
    }

    fn under(&self, policies: &[Policy]) -> Decision {
        self.under_levels([&[], policies, &[]])
    }
}

fn moves(decision: &Decision) -> Vec<(usize, u64, Cause, u64)> {
    decision.moves.iter().map(|one| (one.subscription, one.through.sequence, one.cause, one.loss.messages)).collect()
}

fn holds(decision: &Decision) -> Vec<(HoldReason, u64)> {
    decision.holds.iter().map(|hold| (hold.reason, hold.after.sequence)).collect()
}

#[test]
fn data_goes_when_either_retention_limit_lets_go() {
    let cases = [
        (retention(None, None), 0, None),
        (retention(Some(0), Some(0)), 10, Some(Cause::NoRetention)),
        (retention(Some(7), None), 3, Some(Cause::RetentionTime)),
        (retention(None, Some(300)), 7, Some(Cause::RetentionSize)),
        (retention(None, Some(301)), 6, Some(Cause::RetentionSize)),
        (retention(Some(7), Some(200)), 8, Some(Cause::RetentionSize)),
        (retention(Some(2), Some(900)), 8, Some(Cause::RetentionTime)),
    ];
    for (retention, fence, cause) in cases {
        let decision = topic(&[10]).under(&[Policy::Retention(retention)]);
        assert_eq!((decision.safe.sequence, decision.cause), (fence, cause), "{retention}");
    }
}

#[test]
fn the_next_look_is_when_the_oldest_entry_comes_of_age() {
    assert_eq!(topic(&[]).under(&[Policy::Retention(retention(Some(7), None))]).next_due, Some(11 * DAY));
    assert_eq!(topic(&[]).under(&[Policy::Retention(retention(None, Some(1)))]).next_due, None);
}

#[test]
fn retention_never_takes_what_is_unacknowledged() {
    let decision = topic(&[9, 2]).under(&[Policy::Retention(retention(None, Some(300)))]);
    assert_eq!(decision.safe.sequence, 2);
    assert_eq!(
        holds(&decision),
        [(HoldReason::Subscription, 2), (HoldReason::Retention, 7), (HoldReason::Subscription, 9)]
    );
}

#[test]
fn grace_applies_only_where_no_retention_is_set() {
    let decision = topic(&[]).under(&[]);
    assert_eq!((holds(&decision), decision.cause), (vec![(HoldReason::Grace, 9)], Some(Cause::GraceOver)));
}

#[test]
fn ttl_moves_cursors_deletes_nothing_and_restarts_at_a_seek() {
    let mut topic = topic(&[1, 1, 9]);
    topic.cursors[1].set_last_seek(9 * DAY);
    let decision = topic.under(&[Policy::MessageTtl(3 * DAY), Policy::Retention(Retention::UNLIMITED)]);
    assert_eq!((moves(&decision), decision.candidate.sequence), (vec![(0, 7, Cause::Ttl, 6)], 0));
}

#[test]
fn the_fence_waits_until_a_moved_cursor_is_durable() {
    let decision = topic(&[1]).under(&[Policy::MessageTtl(3 * DAY), Policy::Retention(Retention::NONE)]);
    assert_eq!((decision.candidate.sequence, decision.safe.sequence), (7, 1));
    assert_eq!(decision.holds[0].reason, HoldReason::CursorNotDurable);
}

#[test]
fn eviction_takes_only_from_those_over_the_limit_and_down_to_nine_tenths() {
    let evict = QuotaAction::ConsumerBacklogEviction;
    assert_eq!(
        moves(&topic(&[0, 5, 6]).under(&[Policy::size_quota(Some(500), evict)])),
        [(0, 6, Cause::SizeQuota, 6), (1, 6, Cause::SizeQuota, 1)]
    );
    let age = Policy::age_quota(Some(Duration::from_millis(4 * DAY + DAY / 3)), evict);
    assert_eq!(moves(&topic(&[0, 5]).under(&[age])), [(0, 6, Cause::AgeQuota, 6)]);
}

#[test]
fn hard_retention_outranks_cursors_readers_and_a_topics_override() {
    let mut topic = topic(&[0]);
    topic.readers = vec![0];
    let hard = Policy::Retention(retention(None, Some(100)).with_hard(true));
    let decision = topic.under_levels([&[], &[hard], &[Policy::Retention(Retention::UNLIMITED)]]);
    assert_eq!((moves(&decision), decision.candidate.sequence), (vec![(0, 9, Cause::HardRetentionSize, 9)], 9));
}

#[test]
fn a_reader_holds_only_what_is_recent() {
    let mut topic = topic(&[]);
    topic.readers = vec![0];
    assert_eq!(holds(&topic.under(&[Policy::Retention(Retention::NONE)])), [(HoldReason::Reader, 9)]);
}

#[test]
fn a_doubtful_clock_stops_every_rule_that_rests_on_time() {
    let mut topic = topic(&[1]);
    topic.now.is_doubtful = true;
    let decision = topic.under(&[Policy::MessageTtl(DAY), Policy::Retention(retention(Some(1), None).with_hard(true))]);
    assert_eq!((moves(&decision), decision.candidate.sequence), (vec![], 0));
    assert_eq!(decision.holds[0].reason, HoldReason::DoubtfulClock);
}

#[test]
fn a_pause_at_any_level_stops_everything() {
    let policies = [Policy::MessageTtl(DAY), Policy::Retention(Retention::NONE), Policy::DeletionPaused(false)];
    let decision = topic(&[5]).under_levels([&[Policy::DeletionPaused(true)], &policies, &[]]);
    assert_eq!((moves(&decision), holds(&decision)[0]), (vec![], (HoldReason::DeletionPaused, 0)));
}

#[test]
fn an_order_to_delete_everything_needs_no_header_although_a_message_is_unfinished() {
    let end = Stamp { unfinished_from: 5, ..topic(&[]).all[10] };
    let input = RetentionInput {
        rules: None,
        allowances: Allowances::default(),
        stamps: &StampIndex::default(),
        unreadable: Vec::new(),
        fence: Stamp::default(),
        end,
        subscriptions: Vec::new(),
        readers: Vec::new(),
        stable: None,
        releases: &[],
        compacted_through: None,
        durable_floor: None,
        order: Some((end, Cause::TopicDeleted)),
        idle_since: None,
        now: Now::default(),
    };
    let decision = decide(&input).unwrap();
    assert_eq!((decision.safe, decision.cause), (end, Some(Cause::TopicDeleted)));
}

#[test]
fn a_ttl_moves_subscriptions_that_are_far_apart_among_delayed_entries() {
    let mut all = headers(&vec![(DAY, 1); 200_000]);
    all.iter_mut().for_each(|header| header.stamp.delayed = header.stamp.sequence);
    let mut topic = topic(&[]);
    topic.stamps = StampIndex::default();
    topic.all = [Stamp::default()].into_iter().chain(all.iter().map(|header| header.stamp)).collect();
    topic.cursors = (0..5).map(|number| Cursor::at(topic.all[number * 40_000])).collect();
    for _ in 0..3000 {
        match topic.try_under([&[], &[Policy::MessageTtl(DAY)], &[]]) {
            Err(missing) => load(&mut topic.stamps, &all, missing),
            Ok(decision) if decision.moves.is_empty() => break,
            Ok(decision) => {
                decision.moves.iter().for_each(|it| topic.cursors[it.subscription] = Cursor::at(it.through))
            }
        }
    }
    assert_eq!(Vec::from_iter(topic.cursors.iter().map(|cursor| cursor.mark().sequence)), [200_000; 5]);
}
