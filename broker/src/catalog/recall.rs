//! After a restore, learns from the bookies' copy of the catalog what must not be deleted when the pause ends.

use std::collections::{BTreeMap, BTreeSet};

use geminga_ledger::keys::{DRAFTS, HOLDS, SEARCH_KEY, TOMBSTONES, TOPICS};
use geminga_ledger::policy::Subject;
use geminga_ledger::records::TopicRecord;
use geminga_ledger::restore::{CatalogCopy, recall_erasures};
use geminga_ledger::scope_and_name;
use geminga_ledger::tombstone::{Tombstone, TombstoneKind};
use geminga_ledger::undo::{name_if_draft, unnamed_logs};
use geminga_metadata::{Operation, Txn, record};
use geminga_wire::TopicName;

use super::Catalog;
use super::windows::change_tombstones;
use crate::base::BrokerError;

/// Places the holds again that metadata has forgotten, and keeps the logs that have got a name since.
///
/// It happens once for each restore, so that a hold which is released during the pause stays released.
pub(crate) async fn recall(catalog: &Catalog) -> Result<(), BrokerError> {
    let metadata = catalog.context.metadata();
    let Some((false, revision)) = metadata.read::<bool>(SEARCH_KEY).await? else { return Ok(()) };
    if !catalog.fresh_rules(&Subject::Cluster).await?.has_format_2() {
        return Ok(());
    }
    recall_erasures(&catalog.context).await?;
    let (copy, guard) =
        (CatalogCopy::gather(&catalog.context, true).await?, Txn::default().guard(SEARCH_KEY, revision));
    for (key, value) in copy.under(HOLDS) {
        let (rules, (scope, name)) = (catalog.fresh_rules(&Subject::Cluster).await?, scope_and_name(key));
        if metadata.get(key).await?.is_none() {
            let put = Operation::Put { key: key.clone(), value: value.clone(), lease: None };
            let txn = rules.rewrite_cluster().and(guard.clone()).with(put);
            let detail = format!("{name}: restored metadata had forgotten it");
            metadata.commit(catalog.audited(txn, "hold_placed", scope, None, detail)).await?;
        }
    }
    let named = BTreeMap::from_iter(copy.under(TOPICS).filter_map(|(key, value)| {
        Some((record::decode::<TopicRecord>(key, value).ok()?.log, key[TOPICS.len()..].parse::<TopicName>().ok()?))
    }));
    for (log, name) in unnamed_logs(metadata).await?.iter().filter_map(|it| named.get_key_value(&it.log)) {
        let aside = format!("{}/restored-{log}", name.namespace()).parse()?;
        let name = if catalog.has_topic(name).await? { &aside } else { name };
        if let Some(txn) = name_if_draft(metadata, *log, name).await? {
            metadata.commit(txn.and(guard.clone())).await?;
        }
    }
    let stored = metadata.list_all(TOMBSTONES).await?.items;
    let stored = stored.iter().filter(|item| copy.lacks(&item.key)).filter_map(|item| item.decode::<Tombstone>().ok());
    let orders = BTreeSet::from_iter(stored.filter(|it| named.contains_key(&it.id)).map(|it| it.order.id));
    let keep = |it: &Tombstone, _: &_| {
        let has_come_back =
            orders.contains(&it.order.id) && (it.kind() != TombstoneKind::Log || named.contains_key(&it.id));
        has_come_back.then(|| Tombstone { undeleting_as: Some(it.name.clone()), ..it.clone() })
    };
    change_tombstones(catalog, "", keep).await?;
    let txn = guard.put(SEARCH_KEY, &true).delete_prefix(DRAFTS);
    metadata.commit(catalog.audited(txn, "metadata_restored", "", None, "all deletion is paused".into())).await?;
    Ok(())
}
