//! Which broker serves a topic. Topics hash into a namespace's bundles, and a bundle is held under a broker's lease.

use std::time::Duration;

use geminga_metadata::{ABSENT, Error, LeaseId, Membership, Metadata, Mirror, Txn};
use geminga_wire::cluster::stable_hash;
use geminga_wire::{NamespaceName, TopicName};
use prost::Message;

use crate::BrokerError;

const BROKERS: &str = "/brokers/";
const OWNERS: &str = "/owners/";
const BUNDLES: u64 = 16;
const LEASE: Duration = Duration::from_secs(4);

/// Where clients reach a broker. QUIC is at the TCP address, over UDP.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Addresses {
    #[prost(string, tag = 1)]
    pub tcp: String,
    #[prost(string, optional, tag = 2)]
    pub tls: Option<String>,
    #[prost(string, tag = 3)]
    pub http: String,
}

#[derive(Clone, PartialEq, Message)]
struct OwnerRecord {
    #[prost(string, tag = 1)]
    broker: String,
    #[prost(uint64, tag = 2)]
    lease: LeaseId,
}

pub(crate) enum Location {
    Here(Title),
    /// That broker owns the topic, or should take it.
    Elsewhere(Addresses),
}

/// This broker's right to a topic.
pub(crate) struct Title {
    pub(crate) lease: LeaseId,
    pub(crate) guard: Txn,
}

pub(crate) struct Ownership {
    id: String,
    metadata: Metadata,
    pub(crate) membership: Membership,
    pub(crate) brokers: Mirror,
    pub(crate) owners: Mirror,
}

pub(crate) fn bundles_prefix(namespace: &NamespaceName) -> String {
    format!("{OWNERS}{namespace}/")
}

impl Ownership {
    pub(crate) async fn join(metadata: Metadata, id: String, addresses: &Addresses) -> Result<Self, Error> {
        let membership = Membership::join(metadata.clone(), format!("{BROKERS}{id}"), addresses, LEASE).await?;
        let (brokers, owners) =
            (Mirror::start(metadata.clone(), BROKERS).await?, Mirror::start(metadata.clone(), OWNERS).await?);
        Ok(Self { id, metadata, membership, brokers, owners })
    }

    pub(crate) fn live_brokers(&self) -> Vec<Addresses> {
        self.brokers.with(|copy| copy.under(BROKERS).filter_map(|item| item.decode().ok()).collect())
    }

    /// The broker that all brokers would pick for `work`, by rendezvous hashing.
    fn chosen_for(&self, work: &str) -> String {
        self.brokers.with(|copy| {
            let ids = copy.under(BROKERS).map(|item| &item.key[BROKERS.len()..]);
            ids.max_by_key(|id| stable_hash(&[id.as_bytes(), work.as_bytes()])).unwrap_or(&self.id).to_owned()
        })
    }

    pub(crate) fn is_chosen_for(&self, work: &str) -> bool {
        self.chosen_for(work) == self.id
    }

    /// Takes an ownerless bundle if this broker is the chosen one, or if another has sent the client here to do so.
    pub(crate) async fn locate(&self, topic: &TopicName, is_authoritative: bool) -> Result<Location, BrokerError> {
        let key =
            format!("{}{:02}", bundles_prefix(topic.namespace()), stable_hash(&[topic.as_str().as_bytes()]) % BUNDLES);
        for _ in 0..3 {
            let lease = self
                .membership
                .lease()
                .ok_or_else(|| BrokerError::NotReady("this broker has lost touch with metadata".into()))?;
            let owner = self.owners.with(|copy| copy.read::<OwnerRecord>(&key))?;
            let broker = match &owner {
                Some((owner, revision)) if owner.lease == lease => {
                    return Ok(Location::Here(Title { lease, guard: Txn::default().guard(key, *revision) }));
                }
                Some((owner, _)) => owner.broker.clone(),
                None if is_authoritative => self.id.clone(),
                None => self.chosen_for(&key),
            };
            if broker != self.id {
                let broker_key = format!("{BROKERS}{broker}");
                match self.brokers.with(|copy| copy.read(&broker_key))? {
                    Some((addresses, _)) => return Ok(Location::Elsewhere(addresses)),
                    None => self.brokers.catch_up(&broker_key).await?,
                }
            } else if owner.is_none() {
                let claim = Txn::default().guard(&key, ABSENT).put_leased(&key, &OwnerRecord { broker, lease }, lease);
                match self.metadata.commit(claim).await {
                    Ok(_) | Err(Error::Conflict) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            self.owners.catch_up(&key).await?;
        }
        Err(BrokerError::NotReady("the topic's owner is changing".into()))
    }
}
