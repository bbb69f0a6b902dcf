//! An erasure's dry run, a page at a time. Nothing is kept between pages.

use std::sync::Arc;
use std::time::Duration;

use geminga_ledger::erasure::{Order, Survey};
use geminga_ledger::policy::Subject;
use geminga_wire::admin::{Erase, ErasePreview, ErasedIn};
use tokio::time::Instant;

use super::account::erased_in;
use super::placement::Terms;
use super::{Erasures, hashed};
use crate::base::BrokerError;

const PAGE_TIME: Duration = Duration::from_secs(1);

/// What a page's `next` stands for: a topic's log, that or its view, and the last entry that has been read there.
fn parse_place(text: &str) -> Option<[u64; 3]> {
    text.split('_').map(|number| number.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

pub(crate) async fn preview(erasures: &Erasures, scope: &Subject, erase: &Erase) -> Result<ErasePreview, BrokerError> {
    let Erasures { context, placer, catalog, .. } = erasures;
    let terms = Terms { targets: erasures.admit(scope, erase).await?, ..Terms::default() };
    let malformed = || BrokerError::invalid("`after` is not the `next` of a page of this dry run");
    let [first, first_part, after] = erase.after.as_deref().map_or(Some([0; 3]), parse_place).ok_or_else(malformed)?;
    let (keys, logs, began) =
        (Arc::new(hashed(&erasures.config, &erase.keys)?), placer.logs_in(scope).await?, Instant::now());
    let (mut page, mut found, mut clusters) =
        (ErasePreview { progress: 1.0, ..Default::default() }, Vec::new(), catalog.rules(scope)?.remote_names());
    'page: for (index, log) in logs.iter().enumerate().skip(logs.partition_point(|log| log.log < first)) {
        let (order, view) = (placer.draft(log, &terms).await?, log.view_in_use(context.metadata()).await?);
        clusters.extend(catalog.rules(&Subject::Topic(log.topic.clone()))?.remote_names());
        let mut parts = vec![(log.log, order.clone())];
        parts.extend(view.map(|view| (view, Order { view_of: Some(log.log), ..order })));
        parts.retain(|(part, _)| log.log != first || first_part == first || *part != first);
        for (part, order) in parts {
            let mut survey = Survey::new(part, 0, order, keys.clone());
            survey.after = if part == first_part { after } else { 0 };
            let mut has_ended = false;
            while !has_ended && page.next.is_none() {
                let worked_from = Instant::now();
                let bytes = survey.step(context, erasures.config.runner).await?;
                (has_ended, page.scanned_bytes) = (bytes.is_none(), page.scanned_bytes + bytes.unwrap_or(0));
                // The page before may have ended at this very place.
                if began.elapsed() >= PAGE_TIME && (!has_ended || part != first_part) {
                    page.next = Some(format!("{}_{part}_{}", log.log, survey.after));
                    page.progress =
                        (index as f64 + if part == log.log { survey.progress() } else { 1.0 }) / logs.len() as f64;
                } else if !has_ended && erasures.ownership.has_traffic() {
                    tokio::time::sleep(worked_from.elapsed()).await;
                }
            }
            found.push(erased_in(log.topic.to_string(), survey.tally));
            if page.next.is_some() {
                break 'page;
            }
        }
    }
    Ok(ErasePreview { topics: ErasedIn::totals(found), other_clusters: clusters.into_iter().collect(), ..page })
}
