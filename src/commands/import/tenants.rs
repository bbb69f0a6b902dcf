//! Copies a tenant, and goes through its namespaces.

use std::collections::BTreeSet;

use geminga_wire::admin::Tenant;
use geminga_wire::check_tenant_name;
use geminga_wire::http::Method;
use serde_json::json;

use super::calls::{PULSAR, Trouble};
use super::report::{Kind, Outcome, Verdict};
use super::{Importer, system};

/// `old` in its order, and then what it lacks of `more`.
fn joined<'a>(old: &[String], more: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let lacking: BTreeSet<_> = more.into_iter().filter(|name| !old.contains(name)).collect();
    old.iter().chain(lacking).cloned().collect()
}

impl Importer<'_> {
    pub(super) async fn copy_tenant(&self, tenant: &str, chosen: Option<BTreeSet<String>>) {
        let verdict = match check_tenant_name(tenant) {
            Ok(()) if system::is_tenant(tenant) => Verdict::left_out(),
            Ok(()) => self.copy_tenant_settings(tenant).await.into(),
            Err(error) => Verdict::not_carried(error),
        };
        // Only a superuser may read a tenant's settings, but its admins may copy its namespaces.
        let goes_on = verdict.is_copied() || verdict.0 == Outcome::Failed;
        self.report.add(Kind::Tenant, tenant, "", verdict);
        if !goes_on {
            return;
        }
        let namespaces = match chosen {
            Some(namespaces) => Ok(namespaces),
            None => self.ends.source.get(&format!("{PULSAR}/namespaces/{tenant}")).await,
        };
        for namespace in self.report.unless_failed(Kind::Namespace, tenant, "all", namespaces).unwrap_or_default() {
            self.copy_namespace(&namespace).await;
        }
    }

    async fn copy_tenant_settings(&self, tenant: &str) -> Result<Verdict, Trouble> {
        let path = format!("{PULSAR}/tenants/{tenant}");
        let wanted: Tenant = self.ends.source.get(&path).await?;
        let found: Option<Tenant> = self.ends.target.find(&path).await?;
        let (old, known) = (found.clone().unwrap_or_default(), &self.ends.target_clusters);
        let shared = wanted.allowed_clusters.iter().filter(|name| known.contains(name));
        let new = Tenant {
            admin_roles: joined(&old.admin_roles, &wanted.admin_roles),
            allowed_clusters: joined(&old.allowed_clusters, known.first().into_iter().chain(shared)),
        };
        for unknown in wanted.allowed_clusters.iter().filter(|name| !known.contains(name)) {
            let reason = "the target does not know this cluster of the tenant's; create it, and import again";
            self.report.add(Kind::Cluster, tenant, unknown, Verdict::not_carried(reason));
        }
        let outcome = match found {
            None => self.ends.target.create(&path, &json!(new)).await.map(|()| Outcome::Created)?,
            Some(old) if old == new => Outcome::Unchanged,
            Some(_) => self.ends.target.write(Method::POST, &path, &json!(new)).await.map(|_| Outcome::Updated)?,
        };
        Ok(Verdict(outcome, json!(new).to_string()))
    }
}
