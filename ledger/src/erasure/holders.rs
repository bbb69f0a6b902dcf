//! Asks the bookies and the segments' records how far an erasure has come.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use geminga_bookie::records::{SegmentRecord, segment_key};
use geminga_bookie::{SegmentKey, Unerased};
use geminga_metadata::Error;

use super::takes_in;
use crate::keys::{epoch_key, segments_prefix};
use crate::offload::{OffloadError, name};
use crate::policy::Subject;
use crate::records::decode_segment;
use crate::restore::forgotten::{self, Forgotten, Kind};
use crate::{Context, LedgerError};

pub const ORPHANS: &str = "it keeps data that no record names; `geminga bookies erase-orphans` erases that";

pub enum BookieAnswer {
    Confirmed,
    Working,
    Failing(String),
}

/// Any of them may have a file that no record names.
pub fn serving_bookies(context: &Context) -> Vec<String> {
    let view = context.bookies().bookie_view();
    view.0.keys().filter(|id| !view.is_gone(id)).cloned().collect()
}

/// Those that were given up with their files, and may have `segment` or a later one.
pub fn abandoned_bookies(context: &Context, segment: u64) -> Vec<String> {
    let view = context.bookies().bookie_view();
    let may_have = |id: &str| context.bookies().describe(id).is_some_and(|(it, ..)| segment < it.abandoned_below);
    view.0.keys().filter(|id| view.is_gone(id) && may_have(id)).cloned().collect()
}

/// Whether one of these logs may be a topic's in `scope`, and has no record, so that it could not be given an order.
async fn has_forgotten(context: &Context, scope: &Subject, logs: Vec<(u64, Option<String>)>) -> Result<bool, Error> {
    for (log, topic) in logs {
        let may_be_meant = topic.and_then(|it| it.parse().ok()).is_none_or(|topic| takes_in(scope, &topic));
        if may_be_meant && context.metadata().get(&epoch_key(log)).await?.is_none() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The same for the logs of which a restore has left objects in the offload store.
pub async fn has_forgotten_objects(context: &Context, scope: &Subject) -> Result<bool, LedgerError> {
    if !context.store().exists() || !context.predates_restore(0) {
        return Ok(false);
    }
    for Forgotten { log, kind } in forgotten::find(context).await?.iter() {
        let topic = if let Kind::Topic(topic) = kind { Some(topic.to_string()) } else { None };
        if has_forgotten(context, scope, vec![(*log, topic)]).await? && has_orphans(context, *log).await.unwrap_or(true)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// `orders` are logs, each with the number of an order. Those that have `confirmed` are not asked again.
pub async fn ask_bookies(
    context: &Context,
    scope: &Subject,
    orders: &[(u64, u64)],
    confirmed: &BTreeSet<String>,
) -> BTreeMap<String, BookieAnswer> {
    let ask = async |id: String| {
        if confirmed.contains(&id) {
            return (id, BookieAnswer::Confirmed);
        }
        let answer = match async { context.bookies().client(&id)?.unerased(orders.into()).await }.await {
            Ok(Unerased { orphans: Some(logs), .. }) => match has_forgotten(context, scope, logs).await {
                Ok(false) => BookieAnswer::Confirmed,
                Ok(true) => BookieAnswer::Failing(ORPHANS.into()),
                Err(_) => BookieAnswer::Working,
            },
            Ok(Unerased { problem, .. }) => problem.map_or(BookieAnswer::Working, BookieAnswer::Failing),
            Err(_) => BookieAnswer::Failing("it does not answer".into()),
        };
        (id, answer)
    };
    join_all(serving_bookies(context).into_iter().map(ask)).await.into_iter().collect()
}

/// What the records of a log's segments say of an order.
#[derive(Default)]
pub struct Copies {
    pub is_in_store: bool,
    /// The segments whose objects may still have what the order takes.
    pub unerased_in_store: u64,
    pub may_keep_versions: bool,
    /// The store has objects of the log that no record names, as a restore can leave.
    pub has_orphans: bool,
    /// Holders that are retired or replaced.
    pub gone_bookies: BTreeSet<String>,
}

pub async fn copies_of(context: &Context, log: u64, number: u64) -> Result<Copies, OffloadError> {
    let (mut copies, view) = (Copies::default(), context.bookies().bookie_view());
    for item in context.metadata().list_all(&segments_prefix(log)).await?.items {
        let record = decode_segment(&item)?;
        copies.gone_bookies.extend(record.holders().into_iter().filter(|id| view.is_gone(id)).map(String::from));
        if let Some(offload) = record.offload.as_ref().filter(|_| record.is_in_store()) {
            copies.is_in_store = true;
            copies.unerased_in_store += u64::from(offload.erased_under < number || offload.has_erased_remains);
            copies.may_keep_versions |= offload.may_keep_erased;
        }
    }
    if copies.unerased_in_store == 0 && context.store().exists() && context.predates_restore(log) {
        copies.has_orphans = has_orphans(context, log).await?;
    }
    Ok(copies)
}

async fn has_orphans(context: &Context, log: u64) -> Result<bool, OffloadError> {
    for segment in context.store().list(name::log_folder(log)).await?.folders.iter().filter_map(|it| name::parse_id(it))
    {
        let key = SegmentKey { log, segment };
        let is_named = async || {
            let record = context.metadata().read::<SegmentRecord>(&segment_key(key)).await?;
            Ok::<_, OffloadError>(record.is_some_and(|(record, _)| record.is_in_store()))
        };
        // An upload may begin meanwhile.
        if !is_named().await?
            && !context.store().list(name::segment_folder(key)).await?.objects.is_empty()
            && !is_named().await?
        {
            return Ok(true);
        }
    }
    Ok(false)
}
