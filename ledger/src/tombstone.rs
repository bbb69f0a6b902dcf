//! What is left of a deleted topic or namespace while it can come back.
//!
//! A log keeps its own records. Those that go by the name are copied under the tombstone's id, which frees the name.

use geminga_metadata::record::unreadable;
use geminga_metadata::{ABSENT, Error, Item, Metadata, Operation, Revision, Txn};
use geminga_wire::TopicName;
use geminga_wire::clock::Millis;
use geminga_wire::policy::{Level, PolicyKind, Retention};
use geminga_wire::units::format_duration;
use prost::Message;

use crate::gate::{Order, Permit};
use crate::keys::{self, epoch_key, kept_prefix};
use crate::policy::{Rules, Subject};
use crate::records::{DeletionOrder, EpochRecord, LogRef, TopicRecord};

const POLICIES: &str = "policies";
pub const ANNOTATIONS: &str = "annotations";
const SCHEMAS: &str = "schemas/";

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum TombstoneKind {
    /// Of a plain topic or a partition. Its id is the log's.
    Log = 0,
    Partitioned = 1,
    Namespace = 2,
}

#[derive(Clone, PartialEq, Message)]
pub struct Tombstone {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(enumeration = "TombstoneKind", tag = 2)]
    pub kind: i32,
    #[prost(string, tag = 3)]
    pub name: String,
    #[prost(message, required, tag = 4)]
    pub order: DeletionOrder,
    #[prost(string, optional, tag = 5)]
    pub role: Option<String>,
    /// The undo window at the deletion, and the level that it came from: 0 for the cluster, 2 for the topic.
    #[prost(uint64, tag = 6)]
    pub window_ms: Millis,
    #[prost(uint32, tag = 7)]
    pub window_level: u32,
    /// As [`Rules::undo_changes`] was then.
    #[prost(uint64, repeated, tag = 8)]
    pub undo_changes: Vec<u64>,
    #[prost(uint32, tag = 9)]
    pub partitions: u32,
    #[prost(uint64, tag = 10)]
    pub messages: u64,
    #[prost(uint64, tag = 11)]
    pub bytes: u64,
    /// Its partitions or topics are coming back under this name. None of them expires meanwhile.
    #[prost(string, optional, tag = 12)]
    pub undeleting_as: Option<String>,
    /// When its window began, which is later than the order if a hold or a crash has put the deletion off.
    #[prost(uint64, tag = 13)]
    pub deleted_at: Millis,
    /// What its log had hidden and still keeps, besides the messages above.
    #[prost(uint64, tag = 14)]
    pub hidden_messages: u64,
    #[prost(uint64, tag = 15)]
    pub hidden_bytes: u64,
    /// None of them is older.
    #[prost(uint64, tag = 16)]
    pub oldest_at: Millis,
    /// Its log had yet to store the outcome of some transaction.
    #[prost(bool, tag = 17)]
    pub has_transactions: bool,
}

/// Where a subject's policies, annotations and schemas are.
fn keys_of(subject: &Subject) -> [String; 3] {
    match subject {
        Subject::Topic(topic) => [subject.key(), keys::annotations_key(topic), keys::schemas_prefix(&topic.whole())],
        Subject::Namespace(name) => {
            [subject.key(), keys::annotations_prefix(name), format!("{}{name}/", keys::SCHEMAS)]
        }
        Subject::Cluster => Default::default(),
    }
}

fn put(txn: Txn, key: String, Item { value, .. }: Item) -> Txn {
    txn.with(Operation::Put { key, value, lease: None })
}

/// Copies the schemas under `from` to `to`, under `guards`. Returns what copies their index, which makes them count.
pub async fn copy_schemas(metadata: &Metadata, from: &str, to: &str, guards: &Txn) -> Result<Txn, Error> {
    let index = metadata.get(from).await?;
    let mut next = Some(from.to_owned());
    while let Some(after) = next {
        // Two of the largest fit one transaction.
        let page = metadata.list(from, &after, 2).await?;
        next = page.items.last().filter(|_| page.has_more).map(|last| last.key.clone());
        let copy = |txn, item: Item| put(txn, format!("{to}{}", &item.key[from.len()..]), item);
        if !page.items.is_empty() {
            metadata.commit(page.items.into_iter().fold(guards.clone(), copy)).await?;
        }
    }
    let txn = Txn::default().guard(from, index.as_ref().map_or(ABSENT, |index| index.revision));
    Ok(index.into_iter().fold(txn, |txn, index| put(txn, to.into(), index)))
}

impl Tombstone {
    /// `None` if the subject has no undo window.
    pub fn new(
        id: u64,
        kind: TombstoneKind,
        subject: &Subject,
        rules: &Rules,
        order: DeletionOrder,
        role: Option<&str>,
        now: Millis,
    ) -> Option<Self> {
        let level = rules.applied().sources.get(&PolicyKind::UndoWindow).filter(|_| rules.undo_window() > 0)?;
        Some(Self {
            id,
            kind: kind.into(),
            name: subject.to_string(),
            order,
            deleted_at: now,
            role: role.map(String::from),
            window_ms: rules.undo_window(),
            window_level: *level as u32,
            undo_changes: rules.undo_changes().into(),
            ..Self::default()
        })
    }

    /// For the audit log.
    pub fn describe(tombstone: Option<&Self>) -> String {
        tombstone.map_or("for good".into(), |it| format!("it can be undeleted for {}", format_duration(it.window_ms)))
    }

    pub fn subject(&self) -> Result<Subject, Error> {
        match self.kind() {
            TombstoneKind::Namespace => self.name.parse().map(Subject::Namespace),
            _ => self.name.parse().map(Subject::Topic),
        }
        .map_err(|error| unreadable(&kept_prefix(self.id), error))
    }

    pub fn key(&self) -> Result<String, Error> {
        Ok(self.subject()?.namespace().map(|namespace| keys::tombstone_key(namespace, self.id)).unwrap_or_default())
    }

    /// It follows a level only once an operator changes the window there. A namespace that is merely gone, or has
    /// been made anew, must not end it.
    pub fn window(&self, of_namespace: &Rules) -> Millis {
        let now = of_namespace.undo_changes();
        let has_changed = |level: usize| now[level] != 0 && Some(&now[level]) != self.undo_changes.get(level);
        match self.window_level {
            level if level == Level::Topic as u32 => self.window_ms,
            _ if has_changed(1) => of_namespace.undo_window(),
            level if level == Level::Cluster as u32 && has_changed(0) => of_namespace.cluster_undo_window(),
            _ => self.window_ms,
        }
    }

    /// With the window that it has under these rules, which it keeps if the namespace's record goes.
    pub fn settled_under(&self, of_namespace: &Rules) -> Self {
        let (window_ms, undo_changes) = (self.window(of_namespace), of_namespace.undo_changes().into());
        let source = of_namespace.applied().sources.get(&PolicyKind::UndoWindow).map_or(0, |level| *level as u32);
        let window_level = if window_ms == self.window_ms { self.window_level } else { source };
        Self { window_ms, window_level, undo_changes, ..self.clone() }
    }

    /// Rules from before it was made say nothing of it, so it follows only their later changes.
    pub fn regardless_of(&self, of_namespace: &Rules) -> Self {
        Self { undo_changes: of_namespace.undo_changes().into(), ..self.clone() }
    }

    /// No change of any level's window reaches it any more.
    pub fn fixed(&self, of_namespace: &Rules) -> Self {
        Self { window_level: Level::Topic as u32, ..self.settled_under(of_namespace) }
    }

    /// Whether `cap` may take something that its log keeps.
    pub fn is_reached_by(&self, cap: Retention, now: Millis) -> bool {
        let bytes = self.bytes + self.hidden_bytes;
        bytes > 0
            && (cap.time_ms.is_some_and(|time| self.oldest_at.saturating_add(time) <= now)
                || cap.size_bytes.is_some_and(|size| bytes > size))
    }

    pub fn kept_policies_key(&self) -> String {
        format!("{}{POLICIES}", kept_prefix(self.id))
    }

    /// Whether it is a partition that went with its whole topic, which has the policies and schemas.
    pub fn partition_of_whole(&self) -> Option<(TopicName, u32)> {
        self.name.parse::<TopicName>().ok().filter(|_| self.order.id != self.id)?.as_partition()
    }

    /// Copies the subject's records, under `guards`. Returns what stores the tombstone, unless they have changed.
    pub async fn keep(&self, metadata: &Metadata, guards: Txn) -> Result<Txn, Error> {
        let ([policies, annotations, schemas], kept) = (keys_of(&self.subject()?), kept_prefix(self.id));
        // An earlier try may have left some.
        if !metadata.list(&kept, "", 1).await?.items.is_empty() {
            metadata.commit(guards.clone().guard(self.key()?, ABSENT).delete_prefix(&kept)).await?;
        }
        let (mut txn, mut singles) =
            (Txn::default().replace(self.key()?, ABSENT, self), vec![(ANNOTATIONS, annotations)]);
        if self.partition_of_whole().is_none() {
            txn = txn.and(copy_schemas(metadata, &schemas, &format!("{kept}{SCHEMAS}"), &guards).await?);
            singles.push((POLICIES, policies));
        }
        for (name, key) in singles {
            let item = metadata.get(&key).await?;
            txn = txn.guard(key, item.as_ref().map_or(ABSENT, |item| item.revision));
            txn = item.into_iter().fold(txn, |txn, item| put(txn, format!("{kept}{name}"), item));
        }
        Ok(txn)
    }

    pub async fn kept_policies(&self, metadata: &Metadata) -> Result<Option<Item>, Error> {
        metadata.get(&self.kept_policies_key()).await
    }

    /// Copies its schemas to `subject`, under `guards`. Returns what gives that all other records, too.
    pub async fn put_back(&self, metadata: &Metadata, subject: &Subject, guards: Txn) -> Result<Txn, Error> {
        let ([policies, annotations, schemas], kept) = (keys_of(subject), kept_prefix(self.id));
        let (mut txn, mut singles) = (guards, vec![(ANNOTATIONS, annotations)]);
        if !matches!(subject, Subject::Topic(topic) if topic.as_partition().is_some()) {
            txn = txn.guard(&schemas, ABSENT);
            txn = copy_schemas(metadata, &format!("{kept}{SCHEMAS}"), &schemas, &txn).await?.and(txn);
            // A namespace's are put back with a mark.
            singles.extend((subject.level() == Level::Topic).then_some((POLICIES, policies)));
        }
        for (name, key) in singles {
            let item = metadata.get(&format!("{kept}{name}")).await?;
            txn = item.into_iter().fold(txn, |txn, item| put(txn, key.clone(), item));
        }
        Ok(txn)
    }

    /// What removes the tombstone and its records, and leaves its log alone.
    pub fn remove(&self, revision: Revision) -> Result<Txn, Error> {
        Ok(Txn::default().guard(self.key()?, revision).delete(self.key()?).delete_prefix(kept_prefix(self.id)))
    }

    /// What makes its log the topic `name` again.
    pub async fn name_log(&self, metadata: &Metadata, name: &TopicName, now: Millis) -> Result<Txn, Error> {
        let (epoch, revision) = metadata.read::<EpochRecord>(&epoch_key(self.id)).await?.ok_or(Error::Conflict)?;
        let topic = name.to_string();
        let named = EpochRecord {
            topic: topic.clone(),
            has_tombstone: false,
            deleted_by: None,
            idle_since: None,
            undeleted_at: now,
            ..epoch
        };
        let mut txn = Txn::default()
            .replace(epoch_key(self.id), revision, &named)
            .replace(keys::topic_key(name), ABSENT, &TopicRecord { log: self.id })
            .put(keys::due_key(0, self.id), &LogRef { log: self.id, topic: topic.clone() })
            .delete(keys::pending_deletion_key(self.id));
        let Some(old) = self.name.parse().ok().filter(|old| old != name) else { return Ok(txn) };
        if let Some(history) = metadata.get(&keys::history_key(&old, self.id)).await? {
            txn = put(txn.delete(&history.key), keys::history_key(name, self.id), history);
        }
        for item in metadata.list_all(&keys::views_prefix(self.id)).await?.items {
            let key = epoch_key(item.decode()?);
            if let Some((view, revision)) = metadata.read::<EpochRecord>(&key).await? {
                txn = txn.replace(key, revision, &EpochRecord { topic: topic.clone(), ..view });
            }
        }
        Ok(txn)
    }

    /// What ends it for good, and has its log erased. The caller adds the guards of the rules behind the permit.
    pub async fn expire(&self, _: Permit<Order>, metadata: &Metadata, revision: Revision) -> Result<Txn, Error> {
        let (txn, key) = (self.remove(revision)?, epoch_key(self.id));
        Ok(match metadata.read::<EpochRecord>(&key).await?.filter(|(epoch, _)| epoch.has_tombstone) {
            Some((epoch, revision)) => txn
                .put(keys::pending_deletion_key(self.id), &LogRef { log: self.id, topic: epoch.topic.clone() })
                .replace(key, revision, &EpochRecord { has_tombstone: false, is_deleted: true, ..epoch }),
            None => txn,
        })
    }
}
