//! Stores the catalog that a rebuild has found, and makes the tenants, namespaces and partitioned topics that it needs.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::stream::{self, StreamExt, TryStreamExt};
use geminga_ledger::Context;
use geminga_ledger::cluster::rebuild::{self, Fate};
use geminga_ledger::keys::{
    HIDDEN, HOLDS, KEPT, REBUILDING_KEY, SCHEMAS, TOMBSTONES, TOPICS, annotations_key, kept_prefix, tombstone_key,
};
use geminga_ledger::policy::{PolicyRecord, Subject};
use geminga_ledger::records::TopicRecord;
use geminga_ledger::restore::CatalogFile;
use geminga_ledger::tombstone::{Tombstone, TombstoneKind};
use geminga_metadata::record::{self, Record};
use geminga_metadata::{ABSENT, Error, Item, Metadata, Operation, Txn};
use geminga_wire::admin::{Policy, Retention};
use geminga_wire::{NamespaceName, TopicName};

use super::{LOGS_AT_ONCE, Plan, without_grants};
use crate::base::keys::{PARTITIONED, partitioned_key, tenant_key};
use crate::base::{BrokerError, TenantRecord};
use crate::catalog::{Catalog, Partitioning, change_tombstones, format};

async fn commit_all(metadata: &Metadata, txns: Vec<Txn>) -> Result<(), Error> {
    stream::iter(txns)
        .map(|txn| metadata.settle(txn))
        .buffer_unordered(LOGS_AT_ONCE)
        .try_for_each(|_| async { Ok(()) })
        .await
}

async fn put_if_absent(metadata: &Metadata, key: String, record: &impl Record) -> Result<(), Error> {
    match metadata.settle(Txn::default().replace(key, ABSENT, record)).await {
        Err(Error::Conflict) => Ok(()),
        outcome => outcome.map(drop),
    }
}

pub(super) async fn store(context: &Context, plan: &Plan, cluster_name: &str) -> Result<(), BrokerError> {
    let metadata = context.metadata();
    for bookie in &plan.unknown_bookies {
        rebuild::retire_unknown(context, bookie).await?;
    }
    let named = BTreeMap::from_iter(plan.logs.iter().filter_map(|(log, planned)| match &planned.fate {
        Fate::Topic(name) => Some((name, *log)),
        _ => None,
    }));
    commit_all(metadata, outdated_names(metadata, &named).await?).await?;
    commit_all(metadata, policies_of_undeleted(metadata, &named).await?).await?;
    follow_copy(metadata, plan).await?;
    geminga_ledger::restore::recall_erasures(context).await?;
    commit_all(metadata, outdated_partitionings(metadata, &named).await?).await?;
    let fates =
        Vec::from_iter(plan.logs.iter().map(|(log, planned)| rebuild::record_fate(context, *log, &planned.fate)));
    stream::iter(fates).buffer_unordered(LOGS_AT_ONCE).try_collect::<()>().await?;
    let mut counts = BTreeMap::new();
    for (whole, index) in named.keys().filter_map(|name| name.as_partition()) {
        counts.entry(whole).and_modify(|count: &mut u32| *count = (*count).max(index + 1)).or_insert(index + 1);
    }
    for (whole, count) in counts {
        put_if_absent(metadata, partitioned_key(&whole), &Partitioning::of(count)).await?;
    }
    // Without a retention, what no subscription holds would go as soon as deletion is resumed.
    let keeps_all = PolicyRecord::default().with(Policy::Retention(Retention::UNLIMITED));
    let tenant = TenantRecord { admin_roles: Vec::new(), allowed_clusters: vec![cluster_name.into()], created_at: 0 };
    let mut namespaces = BTreeSet::from_iter(named.keys().map(|name| name.namespace().clone()));
    let partitioned = metadata.names(PARTITIONED).await?;
    namespaces
        .extend(partitioned.iter().filter_map(|path| Vec::from_iter(path.split('/').take(2)).join("/").parse().ok()));
    // A deleted topic can come back only into its namespace.
    let tombstones = tombstones_in(metadata).await?;
    let is_deleted = |name: &NamespaceName| tombstones.iter().any(|it| it.name == name.as_str());
    let of_topics = BTreeSet::from_iter(tombstones.iter().filter_map(|it| it.subject().ok()?.namespace().cloned()));
    namespaces.extend(of_topics.into_iter().filter(|name| !is_deleted(name)));
    let mut tenants = BTreeSet::from_iter(
        metadata.names(TOMBSTONES).await?.iter().filter_map(|path| Some(path.split('/').next()?.to_owned())),
    );
    for namespace in namespaces.into_iter().filter(|namespace| !namespace.is_system()) {
        tenants.insert(namespace.tenant().into());
        put_if_absent(metadata, Subject::Namespace(namespace).key(), &keeps_all).await?;
    }
    for name in tenants {
        put_if_absent(metadata, tenant_key(&name), &tenant).await?;
    }
    Ok(())
}

async fn tombstones_in(metadata: &Metadata) -> Result<Vec<Tombstone>, Error> {
    Ok(metadata.list_all(TOMBSTONES).await?.items.iter().filter_map(|item| item.decode().ok()).collect())
}

/// What the backup has under a name that has passed to another log is not that log's.
async fn outdated_names(metadata: &Metadata, named: &BTreeMap<&TopicName, u64>) -> Result<Vec<Txn>, BrokerError> {
    let (mut outdated, mut surviving) = (Vec::new(), BTreeSet::new());
    for item in metadata.list_all(TOPICS).await?.items {
        let name: TopicName = item.key[TOPICS.len()..].parse()?;
        let TopicRecord { log } = item.decode()?;
        match named.get(&name) == Some(&log) {
            true => drop(surviving.insert(name.whole())),
            false => outdated.push((log, name)),
        }
    }
    let removal = |(log, name): (u64, TopicName)| {
        let (txn, whole) = (rebuild::unname(log, &name), name.whole());
        let txn = if whole == name { txn } else { txn.delete(annotations_key(&name)) };
        match surviving.contains(&whole) {
            true => txn,
            false => txn.delete(annotations_key(&whole)).delete(Subject::Topic(whole).key()),
        }
    };
    Ok(outdated.into_iter().map(removal).collect())
}

/// The copy may still have a partitioned topic whose name has passed to a plain one.
async fn outdated_partitionings(metadata: &Metadata, named: &BTreeMap<&TopicName, u64>) -> Result<Vec<Txn>, Error> {
    let stored = BTreeSet::from_iter(metadata.list_all(PARTITIONED).await?.items.into_iter().map(|item| item.key));
    let outdated = named.keys().map(|name| partitioned_key(name)).filter(|key| stored.contains(key));
    Ok(outdated.map(|key| Txn::default().delete(key)).collect())
}

/// The backup has the policies of a topic that was undeleted since under its tombstone.
async fn policies_of_undeleted(metadata: &Metadata, named: &BTreeMap<&TopicName, u64>) -> Result<Vec<Txn>, Error> {
    let (tombstones, names) =
        (tombstones_in(metadata).await?, BTreeMap::from_iter(named.iter().map(|(name, log)| (log, name))));
    let mut puts = BTreeMap::new();
    for (tombstone, name) in tombstones.iter().filter_map(|it| Some((it, names.get(&it.id)?))) {
        let whole = tombstone.partition_of_whole().and_then(|(whole, _)| {
            tombstones.iter().find(|it| it.order.id == tombstone.order.id && it.name == whole.as_str())
        });
        let kept = whole.unwrap_or(tombstone).kept_policies(metadata).await?;
        puts.extend(kept.map(|kept| (Subject::Topic(name.whole()).key(), kept.value)));
    }
    Ok(puts.into_iter().map(|(key, value)| Txn::default().with(Operation::Put { key, value, lease: None })).collect())
}

/// Sees to it that nothing goes for want of what only a later backup would have had. Returns what it has done.
pub(super) async fn keep_what_no_policy_covers(
    context: &Context,
    catalog: &Catalog,
) -> Result<Vec<String>, BrokerError> {
    let (metadata, mut notes) = (context.metadata(), Vec::new());
    if format::activate(catalog, Vec::new(), None, Retention::UNLIMITED).await? {
        notes.push("the audit log's retention, so it keeps everything until `geminga audit set-retention`".into());
    }
    let (taken_at, _) = metadata.read::<u64>(REBUILDING_KEY).await?.unwrap_or_default();
    change_tombstones(catalog, "", |it, rules| (it.deleted_at > taken_at).then(|| it.regardless_of(rules))).await?;
    // Their subscriptions, which may have been all that kept their messages, are lost or out of date.
    let mut pauses = Vec::new();
    for tombstone in tombstones_in(metadata).await?.iter().filter(|it| it.deleted_at > taken_at) {
        if tombstone.kind() != TombstoneKind::Namespace && tombstone.partition_of_whole().is_none() {
            let key = tombstone.kept_policies_key();
            let (record, _) = metadata.read::<PolicyRecord>(&key).await?.unwrap_or_default();
            pauses.push(Txn::default().put(key, &record.with(Policy::DeletionPaused(true))));
        }
    }
    if !pauses.is_empty() {
        notes.push("the subscriptions of deleted topics, which therefore come back with their deletion paused".into());
    }
    commit_all(metadata, pauses).await?;
    Ok(notes)
}

/// The backup's holds and fences stay although the copy lacks them, since the loss of either cannot be made good.
async fn follow_copy(metadata: &Metadata, plan: &Plan) -> Result<(), Error> {
    // Only the backup has grants that an operator has confirmed, and only for a deletion that it knows of.
    let (mut txns, copied) = (Vec::new(), BTreeMap::from_iter(plan.copy.under(TOMBSTONES)));
    let is_same = |it: &&Tombstone| {
        let copy = it.key().ok().and_then(|key| record::decode::<Tombstone>(&key, copied.get(&key)?).ok());
        copy.is_some_and(|copy| copy.deleted_at == it.deleted_at)
    };
    let known = BTreeSet::from_iter(tombstones_in(metadata).await?.iter().filter(is_same).map(|it| kept_prefix(it.id)));
    let is_known = |key: &str| key.get(..kept_prefix(0).len()).is_some_and(|prefix| known.contains(prefix));
    // A log that only the backup has as deleted would have no end without its tombstone.
    let needed = BTreeSet::from_iter(plan.logs.iter().flat_map(|(log, planned)| match &planned.fate {
        Fate::Tombstone(name) if !copied.contains_key(&tombstone_key(name.namespace(), *log)) => {
            vec![tombstone_key(name.namespace(), *log), kept_prefix(*log)]
        }
        _ => Vec::new(),
    }));
    let is_needed =
        |key: &str| needed.contains(key) || key.get(..kept_prefix(0).len()).is_some_and(|it| needed.contains(it));
    // Tombstones come after their records, so that a second try knows the same.
    for prefix in [PARTITIONED, SCHEMAS, KEPT, TOMBSTONES, HIDDEN, HOLDS] {
        let stored =
            BTreeMap::from_iter(metadata.list_all(prefix).await?.items.into_iter().map(|it| (it.key, it.value)));
        let stays = |key: &str, copied: &[u8]| {
            stored
                .get(key)
                .is_some_and(|old| (prefix == KEPT && is_known(key)) || CatalogFile::lowers_fence(key, old, copied))
        };
        for (key, value) in plan.copy.under(prefix).filter(|(key, value)| !stays(key, value)) {
            let Item { key, value, .. } =
                without_grants(Item { key: key.clone(), value: value.clone(), revision: ABSENT })?;
            txns.push(Txn::default().with(Operation::Put { key, value, lease: None }));
        }
        txns.extend(
            stored
                .into_keys()
                .filter(|key| ![HOLDS, HIDDEN].contains(&prefix) && plan.copy.lacks(key) && !is_needed(key))
                .map(|key| Txn::default().delete(key)),
        );
        commit_all(metadata, std::mem::take(&mut txns)).await?;
    }
    Ok(())
}
