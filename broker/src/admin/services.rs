use std::sync::Arc;

use geminga_ledger::Context;
use geminga_wire::memory::Share;

use super::body::body_memory;
use crate::auth::AccessControl;
use crate::background::{BackgroundTasks, Backups};
use crate::base::SchedulerSignals;
use crate::catalog::{
    AnnotationStore, Catalog, Clusters, LegalHolds, Namespaces, PolicyEditor, ReplicationEditor, TenantLimitEditor,
    Tenants,
};
use crate::config::BrokerConfig;
use crate::connection::ClientServer;
use crate::erasure::Erasures;
use crate::monitoring::Monitor;
use crate::ownership::Ownership;
use crate::replication::Remotes;
use crate::routing::{NamespaceAdmin, Rankings, TenantAdmin, TopicAdmin, TopicRouter, UsageReporter};
use crate::schemas::SchemaRegistry;
use crate::topic::TopicRegistry;
use crate::transactions::Coordinator;
use crate::undo::{Restorer, Tombstones, Undeleter};
use crate::web::{Publisher, SocketPlace};

/// The services that routes call.
pub(crate) struct AdminServices {
    pub(super) config: Arc<BrokerConfig>,
    pub(super) context: Arc<Context>,
    pub(super) access: Arc<AccessControl>,
    pub(super) clients: Arc<ClientServer>,
    pub(super) ownership: Arc<Ownership>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) clusters: Arc<Clusters>,
    pub(super) tenants: Arc<Tenants>,
    pub(super) namespaces: Arc<Namespaces>,
    pub(super) policies: Arc<PolicyEditor>,
    pub(super) replication: Arc<ReplicationEditor>,
    pub(super) annotations: AnnotationStore,
    pub(super) schemas: Arc<SchemaRegistry>,
    pub(super) remotes: Arc<Remotes>,
    pub(super) topics: Arc<TopicRegistry>,
    pub(super) router: Arc<TopicRouter>,
    pub(super) transactions: Arc<Coordinator>,
    pub(super) topic_admin: TopicAdmin,
    pub(super) namespace_admin: NamespaceAdmin,
    pub(super) tenant_admin: TenantAdmin,
    pub(super) tenant_limits: TenantLimitEditor,
    pub(crate) erasures: Arc<Erasures>,
    pub(super) holds: LegalHolds,
    pub(super) tombstones: Arc<Tombstones>,
    pub(super) undeleter: Undeleter,
    pub(super) restorer: Restorer,
    pub(super) backups: Arc<Backups>,
    pub(super) usage: UsageReporter,
    pub(super) rankings: Rankings,
    pub(super) monitor: Monitor,
    /// From [`body_memory`].
    pub(super) bodies: Share,
    /// The same for REST produce, whose requests may wait for their topics.
    pub(super) message_bodies: Share,
    pub(super) publisher: Publisher,
}

impl AdminServices {
    /// Adds what only operators use to what clients do.
    pub(crate) fn new(
        clients: &Arc<ClientServer>,
        remotes: Arc<Remotes>,
        signals: &Arc<SchedulerSignals>,
        tasks: &Arc<BackgroundTasks>,
        router: Arc<TopicRouter>,
        backups: &Arc<Backups>,
    ) -> Self {
        SocketPlace::register();
        let shared = clients.services();
        let (config, context, access) = (shared.config(), shared.context(), shared.access());
        let (ownership, catalog, schemas, topics) =
            (shared.ownership(), shared.catalog(), shared.schemas(), shared.topics());
        let metadata = context.metadata();
        let clusters = Arc::new(Clusters::new(metadata.clone(), config.clone()));
        let tenants = Arc::new(Tenants::new(catalog.clone(), access.clone(), clusters.clone()));
        let policies = Arc::new(PolicyEditor::new(
            config.clone(),
            context.clone(),
            catalog.clone(),
            signals.clone(),
            topics.clone(),
        ));
        let replication = Arc::new(ReplicationEditor::new(
            config.clone(),
            context.clone(),
            catalog.clone(),
            clusters.clone(),
            tenants.clone(),
            policies.clone(),
        ));
        let namespaces = Arc::new(Namespaces::new(
            config.clone(),
            context.clone(),
            catalog.clone(),
            tenants.clone(),
            policies.clone(),
            replication.clone(),
            signals.clone(),
        ));
        let tombstones = Arc::new(Tombstones::new(context.clone(), catalog.clone(), signals.clone()));
        Self {
            tenant_admin: TenantAdmin::new(
                context.clone(),
                catalog.clone(),
                ownership.clone(),
                router.clone(),
                tombstones.clone(),
            ),
            tenant_limits: TenantLimitEditor::new(context.clone(), catalog.clone(), tenants.clone(), policies.clone()),
            erasures: Arc::new(Erasures::new(
                config.clone(),
                catalog.clone(),
                ownership.clone(),
                router.clone(),
                remotes.clone(),
            )),
            holds: LegalHolds::new(context.clone(), catalog.clone(), policies.clone()),
            undeleter: Undeleter::new(context.clone(), catalog.clone(), policies.clone(), tombstones.clone()),
            restorer: Restorer::new(context.clone(), catalog.clone(), policies.clone(), ownership.clone()),
            backups: backups.clone(),
            annotations: AnnotationStore::new(metadata.clone(), access.clone(), catalog.clone()),
            topic_admin: TopicAdmin::new(context.clone(), catalog.clone(), router.clone()),
            namespace_admin: NamespaceAdmin::new(
                catalog.clone(),
                namespaces.clone(),
                policies.clone(),
                replication.clone(),
                router.clone(),
                tombstones.clone(),
            ),
            usage: UsageReporter::new(context.clone(), catalog.clone(), router.clone()),
            rankings: Rankings::new(
                config.clone(),
                context.clone(),
                catalog.clone(),
                ownership.clone(),
                topics.clone(),
                router.clone(),
            ),
            monitor: Monitor::new(
                config.clone(),
                context.clone(),
                catalog.clone(),
                ownership.clone(),
                topics.clone(),
                tasks.clone(),
                backups.clone(),
            ),
            bodies: body_memory(),
            message_bodies: body_memory(),
            publisher: Publisher::new(clients.clone()),
            config: config.clone(),
            context: context.clone(),
            access: access.clone(),
            clients: clients.clone(),
            ownership: ownership.clone(),
            catalog: catalog.clone(),
            schemas: schemas.clone(),
            topics: topics.clone(),
            transactions: shared.transactions().clone(),
            clusters,
            tenants,
            namespaces,
            policies,
            replication,
            remotes,
            router,
            tombstones,
        }
    }
}
