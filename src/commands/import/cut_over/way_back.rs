//! Keeps the source up to date after a cut-over, so that the clients can return to it.
//!
//! Both clusters replicate the namespace to each other, and the target's subscriptions become replicated ones.

use std::collections::BTreeSet;

use geminga_wire::NamespaceName;
use geminga_wire::admin::{Caller, Cluster, Tenant};
use geminga_wire::http::{Method, escape};
use serde_json::{Value, json};

use crate::commands::import::calls::{GEMINGA, PULSAR, Subject, Trouble};
use crate::commands::import::messages::Partition;
use crate::commands::import::source::{Clients, Ends};
use crate::commands::import::subscriptions::replicated_status;

pub struct WayBack<'a> {
    pub ends: &'a Ends<'a>,
    pub clients: &'a Clients,
    pub namespace: &'a NamespaceName,
}

fn record(admin_url: &str, url: &str) -> Value {
    let given = |url: &str, is_tls| {
        Some(url.to_owned()).filter(|it| (it.starts_with("https") || it.contains("+ssl")) == is_tls)
    };
    let cluster = Cluster {
        service_url: given(admin_url, false),
        service_url_tls: given(admin_url, true),
        broker_service_url: given(url, false),
        broker_service_url_tls: given(url, true),
        ..Cluster::default()
    };
    json!(cluster)
}

impl WayBack<'_> {
    /// Whether the source has a record of the target, and the target one of the source.
    async fn records(&self) -> Result<[bool; 2], Trouble> {
        let known: BTreeSet<String> = self.ends.source.get(&format!("{PULSAR}/clusters")).await?;
        Ok([known.contains(self.ends.target_name()), self.ends.target_clusters.contains(&self.clients.source_name)])
    }

    /// What the operator has to do first.
    pub async fn obstacle(&self) -> Result<Option<String>, Trouble> {
        let (old, new) = (&self.clients.source_name, self.ends.target_name());
        let caller = self.ends.target.find::<Caller>(&format!("{GEMINGA}/whoami")).await?;
        let is_guarded =
            caller.is_some_and(|caller| caller.authentication) || !self.clients.target_url.starts_with("pulsar://");
        Ok(match self.records().await? {
            _ if old == new => Some(format!("both clusters are named {old}; give Geminga another --cluster-name")),
            [false, _] if is_guarded => {
                Some(format!("the source needs a record of {new} with credentials and trust for it"))
            }
            [_, false] if self.ends.has_source_token() || !self.clients.source_url.starts_with("pulsar://") => {
                Some(format!(
                    "Geminga needs a record of {old} with credentials and trust for it; see `geminga clusters create`"
                ))
            }
            _ => None,
        })
    }

    /// What is published in the source from now on reaches the target too, once that is open.
    pub async fn link(&self, target_admin_url: &str) -> Result<(), Trouble> {
        let (Ends { source, target, .. }, [knows_target, knows_source]) = (self.ends, self.records().await?);
        let (old, new) = (&self.clients.source_name, self.ends.target_name());
        if !knows_target {
            let record = record(target_admin_url, &self.clients.target_url);
            source.write(Method::PUT, &format!("{PULSAR}/clusters/{}", escape(new)), &record).await?;
        }
        if !knows_source {
            let record = record(self.ends.source_admin_url, &self.clients.source_url);
            target.create(&format!("{PULSAR}/clusters/{}", escape(old)), &record).await?;
        }
        let (tenant, spanned) = (
            format!("{PULSAR}/tenants/{}", self.namespace.tenant()),
            Subject::namespace(self.namespace).route("replication"),
        );
        let with_both = |names: Vec<String>| BTreeSet::from_iter(names.into_iter().chain([old.clone(), new.into()]));
        let allowing = |tenant: Tenant| {
            json!(Tenant { allowed_clusters: with_both(tenant.allowed_clusters).into_iter().collect(), ..tenant })
        };
        target.write(Method::POST, &tenant, &allowing(target.find(&tenant).await?.unwrap_or_default())).await?;
        target
            .write(Method::POST, &spanned, &json!(with_both(target.find(&spanned).await?.unwrap_or_default())))
            .await?;
        source.write(Method::POST, &tenant, &allowing(source.get(&tenant).await?)).await?;
        source.write(Method::POST, &spanned, &json!(with_both(source.get(&spanned).await?))).await
    }

    pub async fn replicate_subscriptions(&self, partition: &Partition<'_>) -> Result<(), Trouble> {
        for (name, _) in partition.source_stats.subscriptions() {
            let route = Subject::topic(&partition.name).route(&replicated_status(name));
            // A Geminga takes acknowledgements only for a subscription that is replicated there too.
            if self.ends.is_source_geminga {
                self.ends.source.write(Method::POST, &route, &true.into()).await?;
            }
            self.ends.target.write(Method::POST, &route, &true.into()).await?;
        }
        Ok(())
    }
}
