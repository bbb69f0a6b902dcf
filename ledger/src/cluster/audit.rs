//! Finds the logs that have repairs to make, and calls for them to be opened. An open log finds its own.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use geminga_bookie::SegmentKey;
use geminga_bookie::records::{BookieLifecycle, RepairRequest, SegmentRecord};
use geminga_metadata::{Error, Metadata, Txn};

use super::bookies;
use crate::Context;
use crate::bookies::bookie_view::{BookieView, Health};
use crate::cluster::census::{SegmentInfo, Walk};
use crate::keys::due_key;
use crate::records::{LogRef, topic_of};
use crate::repair::next_repair;

/// The files of each bookie that answers.
type Files = BTreeMap<String, BTreeSet<SegmentKey>>;

async fn list_files(context: &Context, bookie_view: &BookieView) -> Files {
    let listings = bookie_view.0.iter().filter(|(_, info)| info.answers()).map(async |(id, _)| {
        let usage = context.bookies().client(id).ok()?.usage().await.ok()?;
        Some((id.clone(), usage.segments.into_iter().map(|(key, _)| key).collect()))
    });
    join_all(listings).await.into_iter().flatten().collect()
}

/// A bookie's scrub cannot miss a file that is not there.
fn members_without_file<'a>(files: &Files, log: u64, record: &'a SegmentRecord) -> Vec<&'a str> {
    let key = SegmentKey { log, segment: record.id };
    let lacks_file =
        |member: &&str| !record.doubts(member) && files.get(*member).is_some_and(|keys| !keys.contains(&key));
    record.members().into_iter().filter(|_| record.last.is_some()).filter(lacks_file).collect()
}

/// Returns whether it found anything that can be repaired now.
pub async fn run(context: &Context) -> Result<bool, Error> {
    let (metadata, bookie_view) = (context.metadata(), context.bookies().bookie_view());
    let files = list_files(context, &bookie_view).await;
    let (mut walk, mut last_woken, mut has_reported) = (Walk::new(metadata), None, false);
    let mut idle_leavers: BTreeSet<_> = bookie_view
        .0
        .iter()
        .filter(|(_, it)| it.lifecycle == BookieLifecycle::Leaving && it.health == Health::Lost)
        .map(|(id, _)| id.as_str())
        .collect();
    let leavers = idle_leavers.clone();
    let of_interest = |log, record: &SegmentRecord| {
        next_repair(record, &bookie_view, false).is_some()
            || !members_without_file(&files, log, record).is_empty()
            || record.holders().iter().any(|holder| leavers.contains(holder))
    };
    while let Some(page) = walk.next_page(of_interest).await? {
        idle_leavers.retain(|leaver| !page.iter().any(|segment_info| segment_info.record.holders().contains(leaver)));
        for SegmentInfo { log, record, .. } in page.into_iter().filter(SegmentInfo::is_live) {
            for member in members_without_file(&files, log, &record) {
                has_reported |=
                    report_if_still_missing(context, SegmentKey { log, segment: record.id }, member).await?;
            }
            if last_woken != Some(log)
                && next_repair(&record, &bookie_view, false).is_some()
                && let Some(topic) = topic_unless_unreadable(metadata, log).await?
            {
                metadata.commit(Txn::default().put(due_key(0, log), &LogRef { log, topic })).await?;
                last_woken = Some(log);
            }
        }
    }
    // Decommissioned, and since stopped.
    for leaver in idle_leavers {
        bookies::set_lifecycle(context, leaver, true, |lifecycle| {
            (lifecycle == BookieLifecycle::Leaving).then_some(BookieLifecycle::Retired)
        })
        .await?;
    }
    Ok(last_woken.is_some() || has_reported)
}

/// A record that cannot be read stops the repair of its own topic alone.
async fn topic_unless_unreadable(metadata: &Metadata, log: u64) -> Result<Option<String>, Error> {
    match topic_of(metadata, log).await {
        Err(error @ Error::Unreadable { .. }) => {
            tracing::warn!(%error, "a topic cannot be called for its repair");
            Ok(None)
        }
        outcome => outcome,
    }
}

/// The listing is older than the record.
async fn report_if_still_missing(context: &Context, key: SegmentKey, bookie: &str) -> Result<bool, Error> {
    let is_missing = async { context.bookies().client(bookie)?.adopted(vec![key]).await }
        .await
        .is_ok_and(|holding| holding.files == [None]);
    if is_missing {
        let request = RepairRequest::for_damage(key, bookie);
        context.metadata().commit(Txn::default().put(request.key(), &request)).await?;
    }
    Ok(is_missing)
}
