use geminga_ledger::transaction::COORDINATORS;
use geminga_wire::TopicName;
use geminga_wire::pulsar::commands::{
    GetTopicsOfNamespace, GetTopicsOfNamespaceResponse, Lookup, LookupResponse, LookupType, Outcome,
    PartitionedMetadata, PartitionedMetadataResponse,
};

use super::Connection;
use crate::base::{BrokerError, names_coordinators};
use crate::ownership::Location;

impl Connection {
    pub(super) fn look_up(&mut self, request: Lookup) {
        let (services, request_id) = (self.services.clone(), request.request_id);
        let located = async move {
            if !request.advertised_listener_name().is_empty() {
                // Clients would retry ServiceNotReady until they time out.
                return Err(BrokerError::NotAllowed(format!(
                    "there is no listener named {:?}",
                    request.advertised_listener_name()
                )));
            }
            match request.topic.parse()? {
                // Every broker coordinates transactions.
                topic if names_coordinators(&topic) => Ok(None),
                topic => services.topics.locate(&topic, request.authoritative()).await.map(Some),
            }
        };
        self.start(located, move |connection, located| {
            let (config, mut response) =
                (&connection.services.config, LookupResponse { request_id, ..LookupResponse::default() });
            let (kind, addresses) = match &located {
                Ok(None | Some(Location::Here(_))) => (LookupType::Connect, Some(&config.addresses)),
                Ok(Some(Location::Elsewhere(addresses))) => (LookupType::Redirect, Some(addresses)),
                Err(error) => {
                    response.error = Some(error.code().into());
                    response.message = Some(error.to_string());
                    (LookupType::Failed, None)
                }
            };
            response.set_response(kind);
            if let Some(addresses) = addresses {
                response.broker_service_url = Some(addresses.tcp_url());
                response.broker_service_url_tls = addresses.tls_url();
                response.broker_service_url_quic = connection.peer.is_geminga().then(|| addresses.quic_url());
                response.authoritative = Some(true);
                response.proxy_through_service_url = Some(config.is_standalone);
            }
            connection.peer.outbox().send(response);
        });
    }

    /// The list is never filtered: clients match their patterns themselves.
    pub(super) fn list_topics(&mut self, request: GetTopicsOfNamespace) {
        let (services, request_id) = (self.services.clone(), request.request_id);
        let listed = async move { services.catalog.list_topics(&request.namespace.parse()?, request.mode()).await };
        self.start(listed, move |connection, listed| match listed {
            Ok(topics) => {
                let topics = topics.iter().map(ToString::to_string).collect();
                connection.peer.outbox().send(GetTopicsOfNamespaceResponse {
                    request_id,
                    topics,
                    filtered: Some(false),
                });
            }
            Err(error) => connection.refuse(request_id, &error),
        });
    }

    pub(super) fn count_partitions(&mut self, request: PartitionedMetadata) {
        let (services, request_id) = (self.services.clone(), request.request_id);
        let may_create = request.metadata_auto_creation_enabled != Some(false);
        let counted = async move {
            match request.topic.parse::<TopicName>()? {
                topic if names_coordinators(&topic) => {
                    Ok(if topic.as_partition().is_some() { 0 } else { COORDINATORS as u32 })
                }
                topic => services.catalog.partitions_for_client(&topic, may_create).await,
            }
        };
        self.start(counted, move |connection, counted| {
            let error = counted.as_ref().err();
            connection.peer.outbox().send(PartitionedMetadataResponse {
                request_id,
                partitions: counted.as_ref().ok().copied(),
                response: Some(if error.is_some() { Outcome::Failed } else { Outcome::Success }.into()),
                error: error.map(|error| error.code().into()),
                message: error.map(|error| error.to_string()),
            });
        });
    }
}
