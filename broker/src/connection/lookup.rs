use geminga_wire::TopicName;
use geminga_wire::pulsar::commands::{
    Lookup, LookupResponse, LookupType, Outcome, PartitionedMetadata, PartitionedMetadataResponse,
};

use super::Connection;
use crate::BrokerError;
use crate::ownership::Location;

impl Connection {
    pub(super) fn look_up(&mut self, request: Lookup) {
        let (broker, request_id) = (self.broker.clone(), request.request_id);
        let located = async move {
            if !request.advertised_listener_name().is_empty() {
                return Err(BrokerError::NotReady(format!(
                    "there is no listener named {:?}",
                    request.advertised_listener_name()
                )));
            }
            broker.locate(&request.topic.parse()?, request.authoritative()).await
        };
        self.start(located, move |connection, located| {
            let (config, mut response) =
                (&connection.broker.config, LookupResponse { request_id, ..LookupResponse::default() });
            let (kind, addresses) = match &located {
                Ok(Location::Here(_)) => (LookupType::Connect, Some(&config.addresses)),
                Ok(Location::Elsewhere(addresses)) => (LookupType::Redirect, Some(addresses)),
                Err(error) => {
                    (response.error, response.message) = (Some(error.code().into()), Some(error.to_string()));
                    (LookupType::Failed, None)
                }
            };
            response.set_response(kind);
            if let Some(addresses) = addresses {
                response.broker_service_url = Some(addresses.tcp_url());
                response.broker_service_url_tls = addresses.tls_url();
                response.broker_service_url_quic = connection.peer.is_geminga.then(|| addresses.quic_url());
                (response.authoritative, response.proxy_through_service_url) = (Some(true), Some(config.is_standalone));
            }
            connection.peer.outbox.send(response);
        });
    }

    /// No topic has partitions, so this only tells whether it can exist.
    pub(super) fn count_partitions(&mut self, request: PartitionedMetadata) {
        let (broker, request_id) = (self.broker.clone(), request.request_id);
        let checked = async move {
            let topic: TopicName = request.topic.parse()?;
            broker.check_namespace(topic.namespace()).await?;
            if request.metadata_auto_creation_enabled == Some(false) {
                broker.log_of(&topic).await.map(drop)
            } else {
                Ok(())
            }
        };
        self.start(checked, move |connection, checked| {
            let error = checked.err();
            connection.peer.outbox.send(PartitionedMetadataResponse {
                request_id,
                partitions: error.is_none().then_some(0),
                response: Some(if error.is_some() { Outcome::Failed } else { Outcome::Success }.into()),
                error: error.as_ref().map(|error| error.code().into()),
                message: error.map(|error| error.to_string()),
            });
        });
    }
}
