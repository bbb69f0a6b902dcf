use std::sync::Arc;
use std::time::Duration;

use geminga_wire::Outbox;
use geminga_wire::pulsar::commands::Heartbeat;

use crate::base::Addresses;
use crate::ownership::Ownership;

const INTERVAL_MS: u32 = 500;

/// Lets a client notice within seconds that this broker is frozen or cut off, and tells it where else to turn.
pub(super) async fn beat(ownership: Arc<Ownership>, outbox: Outbox, names_brokers: bool) {
    let (mut changes, mut has_news) = (ownership.broker_changes(), true);
    loop {
        if has_news && names_brokers {
            let urls = |other: Addresses| [other.tcp_url(), other.quic_url()].into_iter().chain(other.tls_url());
            let broker_urls = ownership.live_brokers().into_iter().flat_map(urls).collect();
            outbox.send(Heartbeat { interval_ms: INTERVAL_MS, broker_urls });
        } else if outbox.queued_bytes() == 0 {
            outbox.send(Heartbeat { interval_ms: INTERVAL_MS, broker_urls: Vec::new() });
        }
        has_news = tokio::time::timeout(Duration::from_millis(INTERVAL_MS.into()), changes.recv()).await.is_ok();
    }
}
