//! By default etcd keeps every old value, until it is full.

use std::sync::Arc;
use std::time::Duration;

use super::failure::Failure;
use super::messages::{Compact, Range};
use super::router::Router;
use crate::Revision;

/// Drops what is older than `kept`, once in each such span. No clock but our own is needed.
pub(super) async fn compact_history(router: Arc<Router>, probe: Range, kept: Duration) {
    // The store's revision two rounds ago, and one round ago.
    let (mut older, mut newer, mut has_warned) = (None, None, false);
    loop {
        if let Some(revision) = newer.filter(|_| newer != older) {
            match compact_unless_done(&router, &probe, older, revision).await {
                Err(failure @ Failure::Refused(_)) if !std::mem::replace(&mut has_warned, true) => {
                    tracing::warn!(
                        "etcd does not let us compact its history ({failure}); \
                         start it with --auto-compaction-retention, and set --etcd-history off"
                    );
                }
                Err(failure) => tracing::debug!("etcd's history was not compacted: {failure}"),
                Ok(()) => {}
            }
        }
        (older, newer) = (newer, router.ask(&probe).await.ok().map(|response| response.header.revision));
        tokio::time::sleep(kept).await;
    }
}

/// Every node runs this. One that finds `older` gone knows that another is at it, and spares etcd the work.
async fn compact_unless_done(
    router: &Router,
    probe: &Range,
    older: Option<Revision>,
    revision: Revision,
) -> Result<(), Failure> {
    if let Some(at_revision) = older {
        router.ask(&Range { at_revision, ..probe.clone() }).await?;
    }
    router.ask(&Compact { revision }).await
}
