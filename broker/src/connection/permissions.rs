//! What each command needs, and how it is refused.

use geminga_wire::pulsar::Command;
use geminga_wire::pulsar::commands::{
    self, GetOrCreateSchemaResponse, GetSchemaResponse, LookupResponse, LookupType, Outcome,
    PartitionedMetadataResponse,
};
use geminga_wire::pulsar::replica::replicated_cluster;

use super::layouts;
use crate::auth::Permission;
use crate::base::BrokerError;
use crate::topic::NO_REQUEST;

/// What a command needs, and the name that it needs it on. Every command is named, so that a new one must be too.
pub(super) fn permissions_for(command: &Command) -> Option<(&'static [Permission], &str)> {
    use Command::*;
    Some(match command {
        Lookup(request) => (&[Permission::Lookup], &request.topic),
        PartitionedMetadata(request) => (&[Permission::Lookup], &request.topic),
        GetTopicsOfNamespace(request) => (&[Permission::Lookup], &request.namespace),
        WatchTopicList(request) => (&[Permission::Lookup], &request.namespace),
        WatchLayout(request) => (&[Permission::Lookup], &request.topic),
        GetSchema(request) => (&[Permission::Lookup], &request.topic),
        GetOrCreateSchema(request) => (&[Permission::Produce], &request.topic),
        // It says which of another cluster's messages are here already.
        Producer(request) if replicated_cluster(request.producer_name()).is_some() || request.importer.is_some() => {
            (&[Permission::TenantAdmin], &request.topic)
        }
        Producer(request) if request.initial_subscription_name().is_empty() => (&[Permission::Produce], &request.topic),
        Producer(request) => (&[Permission::Produce, Permission::Consume], &request.topic),
        ShareAcks(request) => (&[Permission::TenantAdmin], &request.topic),
        Subscribe(request) => (&[Permission::Consume], &request.topic),
        // These name a producer or consumer of this connection, which lasts only as long as its grant.
        Send(_) | CloseProducer(_) | Flow(_) | Ack(_) | Redeliver(_) | GapSeen(_) | Seek(_) | GetLastMessageId(_)
        | ConsumerStats(_) | Unsubscribe(_) | CloseConsumer(_) => return None,
        Ping(_) | Pong(_) | AuthResponse(_) | CloseWatcher(_) => return None,
        CloseLayout(_) | CloseNamespace(_) | CloseCoordinators(_) | LeaveGroup(_) => return None,
        // These are refused, whoever asks.
        JoinGroup(_) | WatchNamespace(_) => return None,
        // Any role may open a transaction. The grants are checked for each topic that is added to it.
        WatchCoordinators(_) | ConnectCoordinator(_) | NewTxn(_) | AddPartition(_) | AddSubscription(_) | EndTxn(_) => {
            return None;
        }
        // These are served to nobody.
        Connect(_)
        | Connected(_)
        | SendReceipt(_)
        | SendError(_)
        | Delivery(_)
        | Success(_)
        | Error(_)
        | ProducerSuccess(_)
        | PartitionedMetadataResponse(_)
        | LookupResponse(_)
        | ConsumerStatsResponse(_)
        | ReachedEndOfTopic(_)
        | GetLastMessageIdResponse(_)
        | ActiveConsumerChange(_)
        | GetTopicsOfNamespaceResponse(_)
        | WatchTopicListSuccess(_)
        | TopicListUpdate(_)
        | LayoutUpdate(_)
        | JoinGroupResponse(_)
        | NamespaceUpdate(_)
        | CoordinatorsUpdate(_)
        | GetSchemaResponse(_)
        | AuthChallenge(_)
        | AckResponse(_)
        | GetOrCreateSchemaResponse(_)
        | GapNotice(_)
        | TopicMigrated(_)
        | ConnectCoordinatorResponse(_)
        | NewTxnResponse(_)
        | AddPartitionResponse(_)
        | AddSubscriptionResponse(_)
        | EndTxnResponse(_)
        | Heartbeat(_)
        | Other { .. } => return None,
    })
}

/// The subscription that a command uses or makes.
pub(super) fn subscription_of(command: &Command) -> Option<&str> {
    match command {
        Command::Subscribe(request) => Some(&request.subscription),
        Command::Producer(request) => Some(request.initial_subscription_name()).filter(|name| !name.is_empty()),
        _ => None,
    }
}

/// In the form in which clients await the answer to `command`.
pub(super) fn refusal_of(command: &Command, why: &BrokerError) -> Command {
    let (error, message) = (Some(why.code().into()), Some(why.to_string()));
    let plain = |request_id| commands::Error { request_id, ..dismissal(why) }.into();
    match command {
        Command::Lookup(commands::Lookup { request_id, .. }) => {
            let response = Some(LookupType::Failed.into());
            LookupResponse { request_id: *request_id, response, error, message, ..Default::default() }.into()
        }
        Command::PartitionedMetadata(commands::PartitionedMetadata { request_id, .. }) => {
            let response = Some(Outcome::Failed.into());
            PartitionedMetadataResponse { request_id: *request_id, response, error, message, partitions: None }.into()
        }
        Command::GetSchema(commands::GetSchema { request_id, .. }) => GetSchemaResponse {
            request_id: *request_id,
            error_code: error,
            error_message: message,
            ..Default::default()
        }
        .into(),
        Command::GetOrCreateSchema(commands::GetOrCreateSchema { request_id, .. }) => GetOrCreateSchemaResponse {
            request_id: *request_id,
            error_code: error,
            error_message: message,
            schema_version: None,
        }
        .into(),
        Command::WatchLayout(request) => layouts::refusal(request.watcher_id, why).into(),
        Command::GetTopicsOfNamespace(request) => plain(request.request_id),
        Command::WatchTopicList(request) => plain(request.request_id),
        Command::Producer(request) => plain(request.request_id),
        Command::Subscribe(request) => plain(request.request_id),
        Command::ShareAcks(request) => plain(request.request_id),
        _ => plain(NO_REQUEST),
    }
}

/// Refuses the connection as a whole.
pub(super) fn dismissal(error: &BrokerError) -> commands::Error {
    commands::Error { request_id: NO_REQUEST, error: error.code().into(), message: error.to_string() }
}
