//! Decides what becomes of each log. The bookies' copy of the catalog counts first, then the backup, then the labels.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::stream::{self, StreamExt, TryStreamExt};
use geminga_ledger::cluster::rebuild::{self, Fate, Recorded};
use geminga_ledger::keys::{HOLDS, PENDING_DELETIONS, TOMBSTONES, TOPICS, topic_key};
use geminga_ledger::records::{LogRef, TopicRecord};
use geminga_ledger::restore::CatalogCopy;
use geminga_ledger::restore::forgotten::{self, Kind};
use geminga_ledger::tombstone::{Tombstone, TombstoneKind};
use geminga_ledger::{Amount, Context, scope_and_name};
use geminga_metadata::record::decode;
use geminga_wire::TopicName;

use super::{LOGS_AT_ONCE, RebuiltTopic, Report};
use crate::base::BrokerError;

/// Where a log goes whose files name no topic.
const UNNAMED: &str = "recovered/logs";

pub(super) struct Planned {
    pub(super) fate: Fate,
    segments: u64,
}

pub struct Plan {
    pub(super) copy: CatalogCopy,
    pub(super) logs: BTreeMap<u64, Planned>,
    pub(super) unknown_bookies: BTreeSet<String>,
    notes: Vec<String>,
}

/// Those that logs have been given. A name is of a partitioned topic or of a plain one, and never of both.
#[derive(Default)]
struct Names {
    given: BTreeSet<TopicName>,
    partitioned: BTreeSet<TopicName>,
}

impl Names {
    fn is_taken(&self, name: &TopicName) -> bool {
        self.given.contains(name) || self.given.contains(&name.whole()) || self.partitioned.contains(name)
    }

    fn claim(&mut self, name: &TopicName) -> bool {
        let is_free = !self.is_taken(name);
        if is_free {
            self.given.insert(name.clone());
            self.partitioned.extend(name.as_partition().map(|(whole, _)| whole));
        }
        is_free
    }
}

/// What catalog records say of logs. A log with a tombstone is in the queue of deletions too.
fn fates_in<'a>(records: impl Iterator<Item = (&'a String, &'a Vec<u8>)>) -> BTreeMap<u64, Fate> {
    let mut found = Vec::from_iter(records.filter_map(|(key, value)| {
        if let Some(name) = key.strip_prefix(TOPICS) {
            Some((decode::<TopicRecord>(key, value).ok()?.log, Fate::Topic(name.parse().ok()?)))
        } else if key.starts_with(TOMBSTONES) {
            let tombstone = decode::<Tombstone>(key, value).ok().filter(|it| it.kind() == TombstoneKind::Log)?;
            Some((tombstone.id, Fate::Tombstone(tombstone.name.parse().ok()?)))
        } else {
            let LogRef { log, topic } = decode(key, value).ok().filter(|_| key.starts_with(PENDING_DELETIONS))?;
            Some((log, Fate::Deleted(topic.parse().ok()?)))
        }
    }));
    // Files are written one by one, so two may disagree. Whatever keeps more counts.
    found.sort_by_key(|(_, fate)| (matches!(fate, Fate::Topic(_)), matches!(fate, Fate::Tombstone(_))));
    found.into_iter().collect()
}

impl Plan {
    /// Asks every bookie that metadata knows of, and the offload store. It changes nothing.
    pub async fn make(context: &Context) -> Result<Self, BrokerError> {
        let (copy, mut stored) = (CatalogCopy::gather(context, false).await?, Vec::new());
        for prefix in [TOPICS, TOMBSTONES, PENDING_DELETIONS] {
            stored.extend(context.metadata().list_all(prefix).await?.items);
        }
        let (copied, mut fates) =
            (fates_in(copy.under("/")), fates_in(stored.iter().map(|item| (&item.key, &item.value))));
        let (mut notes, mut views) = (Vec::new(), BTreeSet::new());
        for one in forgotten::find(context).await?.iter() {
            let nameless = || format!("{UNNAMED}/log-{}", one.log).parse();
            let fate = match &one.kind {
                Kind::Topic(name) => Fate::Topic(name.clone()),
                Kind::Unlabelled => Fate::Topic(nameless()?),
                // Its topic takes it up if it needs it, and the brokers erase the others.
                Kind::View(_) | Kind::Deleted => {
                    views.extend(matches!(one.kind, Kind::View(_)).then_some(one.log));
                    continue;
                }
            };
            fates.insert(one.log, fate);
        }
        fates.extend(copied.iter().map(|(log, fate)| (*log, fate.clone())));
        let looks = fates.into_iter().filter(|(log, _)| !views.contains(log)).map(|(log, fate)| async move {
            Ok::<_, BrokerError>((
                log,
                fate,
                rebuild::remains_of(context, log).await?,
                rebuild::recorded_as(context, log).await?,
            ))
        });
        let mut found: Vec<_> = stream::iter(Vec::from_iter(looks)).buffered(LOGS_AT_ONCE).try_collect().await?;
        let mut unknown_bookies =
            BTreeSet::from_iter(found.iter().flat_map(|(_, _, it, _)| it.unknown_bookies.clone()));
        for view in &views {
            unknown_bookies.extend(rebuild::remains_of(context, *view).await?.unknown_bookies);
        }
        notes.extend(unknown_bookies.iter().map(|id| format!("segments name bookie {id}, which counts as retired")));
        // The newest has the best claim to a name, unless the copy gives it to another.
        found.sort_by_key(|(log, ..)| std::cmp::Reverse((copied.contains_key(log), *log)));
        let (mut logs, mut names) = (BTreeMap::new(), Names::default());
        for (log, fate, remains, recorded) in found.into_iter().filter(|(.., recorded)| *recorded != Recorded::View) {
            let is_spent = !copied.contains_key(&log) && remains.segments == 0;
            let fate = match fate {
                // An earlier try has taken its name, and was cut short.
                Fate::Deleted(name) if recorded == Recorded::Topic && !copied.contains_key(&log) => Fate::Topic(name),
                fate => fate,
            };
            let fate = match fate {
                Fate::Topic(name) | Fate::Tombstone(name) if remains.is_deleted => Fate::Deleted(name),
                Fate::Topic(name) if is_spent && (copy.lacks(&topic_key(&name)) || names.is_taken(&name)) => {
                    Fate::Deleted(name)
                }
                Fate::Topic(name) if !names.claim(&name) => {
                    let other: TopicName = format!("{}/restored-{log}", name.namespace()).parse()?;
                    notes.push(format!("an earlier topic named {name} comes back as {other}"));
                    Fate::Topic(other)
                }
                fate => fate,
            };
            if let Fate::Topic(name) = &fate
                && name.namespace().as_str() == UNNAMED
            {
                notes.push(format!("the files of log {log} name no topic, so it comes back as {name}"));
            }
            logs.insert(log, Planned { fate, segments: remains.segments });
        }
        if forgotten::lacks_store(context).await? {
            return Err(BrokerError::Precondition("some segments were offloaded; give the --offload-url too".into()));
        }
        if notes.iter().any(|note| note.contains(UNNAMED)) {
            notes.push(match context.offload().objects {
                Some(_) => {
                    "an offloaded segment of format 1 may bring back messages that were deleted from its front".into()
                }
                None => {
                    "format 1 does not say what was offloaded; if anything was, rebuild with the --offload-url".into()
                }
            });
        }
        if !views.is_empty() {
            notes.push("a compacted view whose topic still has all its messages; run `geminga topics compact`".into());
        }
        Ok(Self { copy, logs, unknown_bookies, notes })
    }

    pub fn dry_run(&self) -> Report {
        self.report(|_| None)
    }

    pub(super) fn report(&self, amount_of: impl Fn(u64) -> Option<Amount>) -> Report {
        let mut topics = Vec::from_iter(self.logs.iter().filter_map(|(log, Planned { fate, segments })| {
            let (Fate::Topic(name) | Fate::Tombstone(name)) = fate else { return None };
            let (amount, is_deleted) = (amount_of(*log), matches!(fate, Fate::Tombstone(_)));
            let (messages, bytes) = (amount.map(|amount| amount.messages), amount.map(|amount| amount.bytes));
            let topic = RebuiltTopic { topic: name.to_string(), is_deleted, segments: *segments, messages, bytes };
            (!name.namespace().is_system()).then_some(topic)
        }));
        topics.sort_by(|a, b| a.topic.cmp(&b.topic));
        let legal_holds = BTreeSet::from_iter(self.copy.under(HOLDS).map(|(key, _)| scope_and_name(key).1.to_owned()));
        Report { topics, legal_holds: legal_holds.into_iter().collect(), missing: self.notes.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_topic_and_partitions_never_share_a_name() {
        let mut names = Names::default();
        let claims = ["a", "a", "a-partition-0", "b-partition-1", "b-partition-0", "b"];
        assert_eq!(claims.map(|name| names.claim(&name.parse().unwrap())), [true, false, false, true, true, false]);
    }
}
