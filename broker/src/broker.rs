//! Builds a broker's services, starts them and stops them.

use crate::routing::TopicRouter;
use crate::transactions::{Cleaner, Coordinator, Records};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use geminga_ledger::Context;
use geminga_ledger::keys::REBUILDING_KEY;
use geminga_ledger::policy::Subject;
use geminga_metadata::Mirror;
use geminga_wire::transport::Listener;

use crate::admin::AdminServices;
use crate::audit::AuditLog;
use crate::auth::AccessControl;
use crate::background::{
    BackgroundTasks, Backups, RestoreSearch, Scheduler, Upkeep, keep_audit_log, keep_cleaning, keep_erasing,
};
use crate::base::keys::CLUSTERS;
use crate::base::{BrokerError, SchedulerSignals, Traffic};
use crate::catalog::Catalog;
use crate::config::BrokerConfig;
use crate::connection::{ClientServer, ClientServices};
use crate::monitoring::Host;
use crate::ownership::{LoadManager, Ownership, Revoker, Roster};
use crate::replication::Remotes;
use crate::schemas::SchemaRegistry;
use crate::search::Searcher;
use crate::topic::{TopicContext, TopicRegistry};
use crate::{admin, catalog};

const STOP_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Broker {
    config: Arc<BrokerConfig>,
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    ownership: Arc<Ownership>,
    topics: Arc<TopicRegistry>,
    tasks: Arc<BackgroundTasks>,
    clients: Arc<ClientServer>,
    admin: Arc<AdminServices>,
}

impl Broker {
    /// It runs until [`Broker::stop`].
    pub async fn start(context: Arc<Context>, config: BrokerConfig) -> Result<Arc<Self>, BrokerError> {
        let config = Arc::new(config);
        let metadata = context.metadata().clone();
        if metadata.get(REBUILDING_KEY).await?.is_some() {
            let reason = "a rebuild of this store has not finished; run `geminga metadata rebuild` again";
            return Err(geminga_metadata::Error::Unfit(reason.into()).into());
        }
        catalog::found_cluster(&metadata, &config.cluster_name, config.default_copies).await?;
        let access = Arc::new(AccessControl::start(&metadata, config.authenticator.clone()).await?);
        let ownership = Arc::new(Ownership::join(context.clone(), config.id.clone(), &config.addresses).await?);
        let cluster_records = Mirror::start(metadata, CLUSTERS).await?;
        let catalog = Arc::new(Catalog::start(context.clone()).await?);
        if catalog.rules(&Subject::Cluster).is_ok_and(|rules| config.is_standalone || rules.wants_format_2())
            && let Err(error) = catalog::format::activate(
                &catalog,
                ownership.outdated_brokers().await?,
                None,
                catalog::format::audit_retention(),
            )
            .await
        {
            tracing::warn!(%error, "format 2 is not active");
        }
        let traffic = Traffic::register(&config.cluster_name);
        let run_id = context.new_id().await?;

        let signals = Arc::new(SchedulerSignals::new());
        let schemas = Arc::new(SchemaRegistry::new(config.clone(), context.clone(), catalog.clone()));
        let remotes =
            Arc::new(Remotes::new(config.clone(), context.clone(), catalog.clone(), schemas.clone(), cluster_records));
        let topic_context = TopicContext::new(
            config.clone(),
            context.clone(),
            catalog.clone(),
            ownership.clone(),
            remotes.clone(),
            signals.clone(),
            traffic,
        );
        let topics = Arc::new(TopicRegistry::new(topic_context));
        let tasks = Arc::new(BackgroundTasks::default());
        let audit = Arc::new(AuditLog::new(context.clone(), catalog.clone(), topics.clone()));
        let dialer = config.http_dialer.clone();
        let searcher =
            Searcher::new(config.runner, context.clone(), ownership.clone(), schemas.clone(), topics.clone());
        let router = Arc::new(TopicRouter::new(
            dialer,
            catalog.clone(),
            topics.clone(),
            context.clone(),
            audit.clone(),
            searcher,
        ));
        let records = Arc::new(Records::start(context.clone()).await?);
        let cleaner = Cleaner::new(catalog.clone(), ownership.clone(), router.clone(), records.clone());
        let services = ClientServices::new(
            config.clone(),
            access,
            ownership.clone(),
            catalog.clone(),
            schemas,
            topics.clone(),
            Arc::new(Coordinator::new(config.transactions, catalog.clone(), router.clone(), records)),
        );
        let backups = Arc::new(Backups::new(config.clone(), context.clone(), catalog.clone()));
        let clients = Arc::new(ClientServer::new(services, run_id));
        let admin = Arc::new(AdminServices::new(&clients, remotes, &signals, &tasks, router, &backups));

        let broker = Self { config, context, catalog, ownership, topics, tasks, clients, admin };
        broker.start_background(signals).await;
        broker.tasks.spawn(keep_audit_log(audit));
        broker.tasks.spawn(keep_cleaning(cleaner));
        broker.tasks.spawn(keep_erasing(broker.admin.erasures.clone()));
        if broker.config.backups.is_some() {
            broker.tasks.spawn(backups.run(broker.ownership.clone()));
        }
        Ok(Arc::new(broker))
    }

    async fn start_background(&self, signals: Arc<SchedulerSignals>) {
        let Self { config, context, catalog, ownership, topics, tasks, .. } = self;
        let restore = RestoreSearch::new(context.clone(), catalog.clone(), ownership.clone());
        restore.at_start().await;
        let scheduler = Scheduler::new(
            config.clone(),
            context.clone(),
            catalog.clone(),
            ownership.clone(),
            topics.clone(),
            signals.clone(),
        );
        let upkeep =
            Upkeep::new(config.clone(), context.clone(), catalog.clone(), ownership.clone(), topics.clone(), restore);
        tasks.spawn(catalog.clone().announce_changes(topics.clone()));
        tasks.spawn(scheduler.run());
        tasks.spawn(upkeep.run());
        tasks.spawn(ownership.clone().follow_owners(signals));
        tasks.spawn(self.load_manager().run());
        if !config.is_standalone {
            tasks.spawn(Revoker::new(ownership.clone(), config.http_dialer.clone()).run());
        }
        tasks.spawn(self.roster().enrol(config.id.clone(), ownership.clone()));
    }

    fn roster(&self) -> Roster {
        Roster::new(self.context.metadata().clone())
    }

    fn load_manager(&self) -> LoadManager {
        LoadManager::new(self.config.clone(), self.catalog.clone(), self.ownership.clone(), self.topics.clone())
    }

    /// Hands every topic over in good order, so that the next owner has nothing to recover. Lookups go on meanwhile.
    pub async fn stop(self: &Arc<Self>) {
        self.tasks.stop();
        if tokio::time::timeout(STOP_TIMEOUT, self.load_manager().retire()).await.is_err() {
            tracing::warn!(
                topics = self.topics.open_count(),
                "some topics did not close in time; their next owner recovers them"
            );
        }
        self.context.store_trusted_time().await;
        self.roster().leave(&self.config.id).await;
        self.ownership.leave().await;
    }

    /// Hands its topics to other brokers and takes no more. It fails if no other would take them.
    pub async fn drain(&self) -> Result<(), BrokerError> {
        self.ownership.begin_draining().await
    }

    pub async fn resume(&self) {
        self.ownership.end_draining().await;
    }
}

/// Serves every connection of `listener`.
pub async fn serve_clients(broker: Arc<Broker>, listener: Listener) {
    broker.clients.serve(listener).await;
}

/// The admin API. A request that came over TLS must carry its connection's `Security` as an extension, and any may carry
/// its peer's `SocketAddr`. The server must allow upgrades.
pub fn router(broker: Arc<Broker>, host: Arc<dyn Host>) -> Router {
    admin::router(broker.admin.clone(), host)
}
