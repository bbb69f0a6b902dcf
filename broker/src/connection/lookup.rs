use geminga_ledger::transaction::COORDINATORS;
use geminga_wire::TopicName;
use geminga_wire::pulsar::commands::{
    GetTopicsOfNamespace, GetTopicsOfNamespaceResponse, Lookup, LookupResponse, LookupType, Outcome,
    PartitionedMetadata, PartitionedMetadataResponse,
};

use super::Connection;
use crate::base::names_coordinators;
use crate::ownership::Location;

impl Connection {
    pub(super) fn look_up(&mut self, request: Lookup) {
        let (services, request_id) = (self.services.clone(), request.request_id);
        // A listener is an address of one broker, which its clients can reach.
        let is_proxied = self.stays_on_one_address() && request.advertised_listener_name().is_empty();
        let located = async move {
            let (listener, own) = (request.advertised_listener_name(), &services.config.addresses);
            match request.topic.parse()? {
                // Every broker coordinates transactions.
                topic if names_coordinators(&topic) => Ok((own.urls(listener)?, true)),
                topic => match services.topics.locate(&topic, request.authoritative()).await? {
                    Location::Here(_) => Ok((own.urls(listener)?, true)),
                    Location::Elsewhere(owner) => Ok((owner.urls(listener)?, false)),
                },
            }
        };
        self.start(located, move |connection, located| {
            let is_geminga = connection.peer.is_geminga();
            let response = match located {
                Ok((urls, is_here)) => LookupResponse {
                    // Java and C++ would follow a redirect past the balancer.
                    response: Some(
                        if is_here || is_proxied { LookupType::Connect } else { LookupType::Redirect }.into(),
                    ),
                    broker_service_url: urls.tcp,
                    broker_service_url_tls: urls.tls,
                    broker_service_url_quic: urls.quic.filter(|_| is_geminga),
                    authoritative: Some(true),
                    proxy_through_service_url: Some(is_proxied),
                    is_here: (is_geminga && is_proxied && is_here).then_some(true),
                    ..LookupResponse::default()
                },
                Err(error) => LookupResponse {
                    response: Some(LookupType::Failed.into()),
                    error: Some(error.code().into()),
                    message: Some(error.to_string()),
                    ..LookupResponse::default()
                },
            };
            connection.peer.outbox().send(LookupResponse { request_id, ..response });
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
