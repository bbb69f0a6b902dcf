//! The records of clusters: where each is reached, and with which credentials.

use std::sync::Arc;

use geminga_ledger::keys::{NAMESPACE_POLICIES, TOPIC_POLICIES};
use geminga_ledger::policy::PolicyRecord;
use geminga_metadata::{ABSENT, Error, Metadata, Revision, Txn};
use geminga_wire::admin::{Cluster, Level};
use geminga_wire::http;
use geminga_wire::transport::url::{Scheme, parse_url};
use prost::Message;

use super::HOW_TO_SECURE;
use super::dialing::check_exposure;
use crate::base::BrokerError;
use crate::base::keys::{CLUSTERS, cluster_key};
use crate::config::BrokerConfig;

const RECORD_BYTES_MAX: usize = 64 << 10;
/// Shown in the place of a token. Written back, it stands for the token that is stored.
const TOKEN_MASK: &str = "token:********";
const TOKEN_PLUGINS: [&str; 2] = ["token", "org.apache.pulsar.client.impl.auth.AuthenticationToken"];

macro_rules! record {
    ($($field:ident = $tag:literal,)*) => {
        #[derive(Clone, PartialEq, Message)]
        pub(crate) struct ClusterRecord {
            $(#[prost(string, optional, tag = $tag)] $field: Option<String>,)*
            #[prost(bool, tag = 5)]
            prefers_tls: bool,
        }

        impl From<ClusterRecord> for Cluster {
            fn from(record: ClusterRecord) -> Self {
                Self { $($field: record.$field,)* broker_client_tls_enabled: record.prefers_tls }
            }
        }

        impl From<Cluster> for ClusterRecord {
            fn from(cluster: Cluster) -> Self {
                let prefers_tls = cluster.broker_client_tls_enabled;
                Self { $($field: cluster.$field.filter(|text| !text.is_empty()),)* prefers_tls }
            }
        }
    };
}

record! {
    service_url = "1",
    service_url_tls = "2",
    broker_service_url = "3",
    broker_service_url_tls = "4",
    broker_client_trust_certs_file_path = "6",
    broker_client_certificate_file_path = "7",
    broker_client_key_file_path = "8",
    authentication_plugin = "9",
    // `geminga_metadata::inspect` hides it by this number.
    authentication_parameters = "10",
}

pub(crate) enum Token<'a> {
    Given(&'a str),
    File(&'a str),
}

impl<'a> Token<'a> {
    /// As Pulsar's plugin reads its parameters.
    pub(crate) fn of(cluster: &'a Cluster) -> Option<Self> {
        let text = cluster.authentication_parameters.as_deref()?.trim();
        Some(match text.strip_prefix("file:") {
            Some(path) => Self::File(path.strip_prefix("//").unwrap_or(path)),
            None => Self::Given(text.strip_prefix("token:").unwrap_or(text)),
        })
    }
}

/// A token's file is no secret.
fn masked(mut cluster: Cluster) -> Cluster {
    if let Some(Token::Given(_)) = Token::of(&cluster) {
        cluster.authentication_parameters = Some(TOKEN_MASK.into());
    }
    cluster
}

/// The inverse of [`masked`], for a record that was read and is written back over `stored`.
fn unmasked(mut cluster: Cluster, stored: Cluster) -> Result<Cluster, String> {
    if cluster.authentication_parameters.as_deref().map(str::trim) == Some(TOKEN_MASK) {
        let Some(Token::Given(_)) = Token::of(&stored) else {
            return Err(format!("{TOKEN_MASK} stands for a stored token, and this cluster has none; give the token"));
        };
        cluster.authentication_parameters = stored.authentication_parameters;
    }
    Ok(cluster)
}

fn check(cluster: &Cluster) -> Result<(), String> {
    let urls =
        [&cluster.service_url, &cluster.service_url_tls, &cluster.broker_service_url, &cluster.broker_service_url_tls];
    if urls.into_iter().flatten().any(|url| url.contains('@')) {
        return Err("a cluster's URL takes no user or password; give a token, or a certificate and its key".into());
    }
    let is_admin_url = |url: &str, scheme: &str| {
        let hosts = url.strip_prefix(scheme).and_then(|rest| rest.strip_prefix("://"));
        hosts.is_some_and(|hosts| hosts.split(',').all(|host| http::address_of(&format!("{scheme}://{host}")).is_ok()))
    };
    let is_broker_url = |url: &str, is_tls| parse_url(url).is_ok_and(|(scheme, _)| (scheme == Scheme::Tls) == is_tls);
    let faults = [
        (cluster.service_url.as_ref().filter(|url| !is_admin_url(url, "http")), "http"),
        (cluster.service_url_tls.as_ref().filter(|url| !is_admin_url(url, "https")), "https"),
        (
            cluster.broker_service_url.as_ref().filter(|url| !is_broker_url(url, false)),
            "pulsar://HOST:PORT or pulsar+quic",
        ),
        (cluster.broker_service_url_tls.as_ref().filter(|url| !is_broker_url(url, true)), "pulsar+ssl"),
    ];
    if let Some((url, scheme)) = faults.into_iter().find_map(|(url, scheme)| Some((url?, scheme))) {
        return Err(format!("{url:?} is invalid; write {scheme}://HOST:PORT"));
    }
    let is_plain = |plain: &Option<String>, encrypted: &Option<String>| {
        encrypted.is_none() && plain.as_ref().is_some_and(|url| !url.starts_with("pulsar+quic"))
    };
    if cluster.broker_client_tls_enabled
        && (is_plain(&cluster.service_url, &cluster.service_url_tls)
            || is_plain(&cluster.broker_service_url, &cluster.broker_service_url_tls))
    {
        Err("with TLS enabled, each plain URL needs its TLS URL beside it".into())
    } else if cluster.broker_client_certificate_file_path.is_some() != cluster.broker_client_key_file_path.is_some() {
        Err("a certificate and its key are given together".into())
    } else if let Some(plugin) = cluster.authentication_plugin.as_deref().filter(|it| !TOKEN_PLUGINS.contains(it)) {
        Err(format!("the authentication plugin {plugin} is not supported; give a token, or a certificate and its key"))
    } else {
        Ok(())
    }
}

pub(crate) struct Clusters {
    metadata: Metadata,
    config: Arc<BrokerConfig>,
}

impl Clusters {
    pub(crate) fn new(metadata: Metadata, config: Arc<BrokerConfig>) -> Self {
        Self { metadata, config }
    }

    /// This one comes first.
    pub(crate) async fn names(&self) -> Result<Vec<String>, BrokerError> {
        let own = &self.config.cluster_name;
        let others = self.metadata.names(CLUSTERS).await?.into_iter().filter(|name| name != own);
        Ok(std::iter::once(own.clone()).chain(others).collect())
    }

    /// With its token masked.
    pub(crate) async fn get(&self, name: &str) -> Result<(Cluster, Revision), BrokerError> {
        self.stored_cluster(name).await.map(|(cluster, revision)| (masked(cluster), revision))
    }

    async fn stored_cluster(&self, name: &str) -> Result<(Cluster, Revision), BrokerError> {
        let addresses = &self.config.addresses;
        let own = Cluster {
            service_url: Some(format!("http://{}", addresses.http)),
            broker_service_url: Some(addresses.tcp_url()),
            broker_service_url_tls: addresses.tls_url(),
            ..Cluster::default()
        };
        let found = self.metadata.read::<ClusterRecord>(&cluster_key(name)).await?;
        let missing = || BrokerError::NoCluster(name.into());
        let found = found.map(|(record, revision)| (record.into(), revision));
        found.or((name == self.config.cluster_name).then_some((own, ABSENT))).ok_or_else(missing)
    }

    pub(crate) async fn store(&self, name: &str, cluster: Cluster, is_new: bool) -> Result<(), BrokerError> {
        geminga_wire::check_cluster_name(name)?;
        let (record, invalid) =
            (ClusterRecord::from(cluster), |reason| BrokerError::WithStatus { status: 400, reason });
        if record.encoded_len() > RECORD_BYTES_MAX {
            return Err(invalid(format!("a cluster's record has {} KiB at most", RECORD_BYTES_MAX >> 10)));
        }
        check(&record.clone().into()).map_err(invalid)?;
        let exists = || BrokerError::Conflict(format!("cluster {name} already exists"));
        let (stored, revision) = match is_new {
            true if name == self.config.cluster_name => return Err(exists()),
            true => (Cluster::default(), ABSENT),
            false => self.stored_cluster(name).await?,
        };
        let cluster = unmasked(record.into(), stored).map_err(invalid)?;
        // No broker dials its own cluster by this record.
        if name != self.config.cluster_name {
            check_exposure(&cluster).map_err(|error| invalid(format!("{error}; {HOW_TO_SECURE}")))?;
        }
        let record = ClusterRecord::from(cluster);
        match self.metadata.commit(Txn::default().replace(cluster_key(name), revision, &record)).await {
            Err(Error::Conflict) if is_new => Err(exists()),
            outcome => Ok(outcome.map(drop)?),
        }
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<(), BrokerError> {
        if name == self.config.cluster_name {
            return Err(BrokerError::Precondition(format!("{name} is this cluster, and cannot be deleted")));
        }
        let (key, revision) = (cluster_key(name), self.get(name).await?.1);
        self.check_unreplicated("", |remote| remote == name).await?;
        Ok(self.metadata.commit(Txn::default().guard(&key, revision).delete(key)).await.map(drop)?)
    }

    /// Refuses if a namespace or topic whose key begins with `prefix` replicates to a cluster for which `is_gone` holds.
    pub(super) async fn check_unreplicated(
        &self,
        prefix: &str,
        is_gone: impl Fn(&str) -> bool,
    ) -> Result<(), BrokerError> {
        for (level, keys) in [(Level::Namespace, NAMESPACE_POLICIES), (Level::Topic, TOPIC_POLICIES)] {
            for item in self.metadata.list_all(&format!("{keys}{prefix}")).await?.items {
                if let Some(remote) = item.decode::<PolicyRecord>()?.remotes(level).find(|remote| is_gone(remote)) {
                    let name = &item.key[keys.len()..];
                    return Err(BrokerError::Precondition(format!(
                        "{level} {name} replicates to {remote}; end that first, with `geminga {level}s {}`",
                        if level == Level::Topic { "set-replication-clusters" } else { "set-clusters" }
                    )));
                }
            }
        }
        Ok(())
    }
}
