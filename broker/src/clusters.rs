//! The addresses of clusters, which tenants name. Nothing is sent to another cluster.

use geminga_metadata::{ABSENT, Error, Revision, Txn};
use geminga_wire::admin::Cluster;
use prost::Message;

use crate::{Broker, BrokerError};

/// Then a cluster's name: a [`ClusterRecord`]. This cluster has one only if its addresses were set.
const CLUSTERS: &str = "/clusters/";

#[derive(Clone, PartialEq, Message)]
struct ClusterRecord {
    #[prost(string, optional, tag = 1)]
    service_url: Option<String>,
    #[prost(string, optional, tag = 2)]
    service_url_tls: Option<String>,
    #[prost(string, optional, tag = 3)]
    broker_service_url: Option<String>,
    #[prost(string, optional, tag = 4)]
    broker_service_url_tls: Option<String>,
}

fn checked(url: Option<String>, scheme: &str) -> Result<Option<String>, BrokerError> {
    let address = |url: &str| url.strip_prefix(scheme)?.strip_prefix("://").map(str::len);
    match url.filter(|url| !url.is_empty()) {
        Some(url) if !matches!(address(&url), Some(1..4096)) => {
            Err(BrokerError::Relayed { status: 400, reason: format!("{url:?} is invalid; write {scheme}://HOST:PORT") })
        }
        url => Ok(url),
    }
}

impl Broker {
    /// This one comes first.
    pub(crate) async fn clusters(&self) -> Result<Vec<String>, BrokerError> {
        let own = &self.config.cluster_name;
        let others = self.metadata().names(CLUSTERS).await?.into_iter().filter(|name| name != own);
        Ok(std::iter::once(own.clone()).chain(others).collect())
    }

    pub(crate) async fn cluster(&self, name: &str) -> Result<(Cluster, Revision), BrokerError> {
        let addresses = &self.config.addresses;
        let own = ClusterRecord {
            service_url: Some(format!("http://{}", addresses.http)),
            service_url_tls: None,
            broker_service_url: Some(addresses.tcp_url()),
            broker_service_url_tls: addresses.tls_url(),
        };
        let found = self.metadata().read(&format!("{CLUSTERS}{name}")).await?;
        let missing = || BrokerError::Relayed { status: 404, reason: format!("cluster {name} does not exist") };
        let (ClusterRecord { service_url, service_url_tls, broker_service_url, broker_service_url_tls }, revision) =
            found.or((name == self.config.cluster_name).then_some((own, ABSENT))).ok_or_else(missing)?;
        Ok((Cluster { service_url, service_url_tls, broker_service_url, broker_service_url_tls }, revision))
    }

    pub(crate) async fn store_cluster(&self, name: &str, cluster: Cluster, is_new: bool) -> Result<(), BrokerError> {
        geminga_wire::check_cluster_name(name)?;
        let record = ClusterRecord {
            service_url: checked(cluster.service_url, "http")?,
            service_url_tls: checked(cluster.service_url_tls, "https")?,
            broker_service_url: checked(cluster.broker_service_url, "pulsar")?,
            broker_service_url_tls: checked(cluster.broker_service_url_tls, "pulsar+ssl")?,
        };
        let exists = || BrokerError::Conflict(format!("cluster {name} already exists"));
        let revision = match is_new {
            true if name == self.config.cluster_name => return Err(exists()),
            true => ABSENT,
            false => self.cluster(name).await?.1,
        };
        match self.metadata().commit(Txn::default().replace(format!("{CLUSTERS}{name}"), revision, &record)).await {
            Err(Error::Conflict) if is_new => Err(exists()),
            outcome => Ok(outcome.map(drop)?),
        }
    }

    pub(crate) async fn delete_cluster(&self, name: &str) -> Result<(), BrokerError> {
        if name == self.config.cluster_name {
            return Err(BrokerError::Precondition(format!("{name} is this cluster, and cannot be deleted")));
        }
        let (key, revision) = (format!("{CLUSTERS}{name}"), self.cluster(name).await?.1);
        Ok(self.metadata().commit(Txn::default().guard(&key, revision).delete(key)).await.map(drop)?)
    }
}
