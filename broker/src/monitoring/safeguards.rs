//! The metrics of legal holds, erasures, budgets, backups and the audit log. Every broker reports the same.

use std::time::Duration;

use geminga_ledger::keys::AUDIT_QUEUE;
use tokio::time::timeout;

use super::{Exposition, Monitor};
use crate::erasure;

/// A scrape must not wait for metadata that is down.
const METADATA_TIMEOUT: Duration = Duration::from_secs(1);

impl Monitor {
    pub(super) async fn add_safeguards(&self, page: &mut Exposition, cluster: &String) {
        page.add("geminga_legal_holds", "Legal holds in force", [(cluster, self.catalog.count_holds() as f64)]);
        let (pending, oldest) = erasure::pending(&self.context);
        page.add("geminga_erasures_pending", "Erasures that have not ended", [(cluster, pending as f64)]);
        let age = oldest.map_or(0, |ordered_at| self.context.now().saturating_sub(ordered_at));
        page.add(
            "geminga_erasure_age_seconds",
            "Since the oldest of those was ordered",
            [(cluster, age as f64 / 1000.0)],
        );
        let budgets = Vec::from_iter(self.catalog.budgets().into_iter().map(|(tenant, budget)| {
            let labels = Exposition::labels([("cluster", self.config.cluster_name.as_str()), ("tenant", &tenant)]);
            (labels, budget as f64, self.context.budgets().used_by(&tenant) as f64)
        }));
        let (limits, used) = (budgets.iter().map(|it| (&it.0, it.1)), budgets.iter().map(|it| (&it.0, it.2)));
        page.add("geminga_tenant_budget_bytes", "A tenant's storage budget", limits);
        page.add("geminga_tenant_stored_bytes", "One copy of all that a tenant with a budget stores", used);
        let (backup, queued) = tokio::join!(
            timeout(METADATA_TIMEOUT, self.backups.age()),
            timeout(METADATA_TIMEOUT, self.context.metadata().list(AUDIT_QUEUE, "", 1))
        );
        let seconds = |millis: u64| [(cluster, millis as f64 / 1000.0)];
        if let Ok(Some((age, interval))) = backup {
            page.add("geminga_backup_age_seconds", "Since the latest scheduled backup", seconds(age));
            page.add("geminga_backup_interval_seconds", "The --backup-interval", seconds(interval));
        }
        if let Ok(Ok(queued)) = queued {
            let oldest = queued.items.first().and_then(|item| geminga_ledger::audit::decode(item).ok());
            let age = oldest.map_or(0, |record| self.context.now().saturating_sub(record.time));
            page.add(
                "geminga_audit_lag_seconds",
                "The age of the oldest record that the audit log lacks",
                seconds(age),
            );
        }
    }
}
