mod annotations;
mod audit;
mod builder;
mod erasures;
mod holds;
mod messages;
mod schemas;
mod search;
mod topics;
mod transactions;
mod undo;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use geminga_wire::admin::{
    AppliedPolicies, BackupStatus, BookieAction, BookieUsage, BrokerStatus, Caller, Cluster, ClusterStatus, Config,
    ConfigPlan, ConfirmedClock, Deletion, Explanation, NamespaceAction, NamespaceExplanation, Policy, PolicyChange,
    PolicyKind, Preview, Rebalance, Recovery, Scope, StopVerdict, Tenant, TenantLimit, TenantLimits, TenantUsage,
    TopicAction, TopicStats,
};
use geminga_wire::http::{self, Call, Method, escape};
use geminga_wire::http_pool::HttpPool;
use geminga_wire::transport::{Dialer, TcpDialer};
use geminga_wire::{NamespaceName, TopicName, check_cluster_name, check_subscription_name, check_tenant_name};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub use self::audit::Audit;
pub use self::builder::AdminBuilder;
pub use self::erasures::Erasures;
pub use self::holds::LegalHolds;
pub use self::messages::StoredMessage;
pub use self::search::Messages;
pub use self::transactions::Transactions;
pub use self::undo::Undo;
use crate::credentials::Credentials;
use crate::{Error, ErrorKind, Result, Start};

const PULSAR: &str = "/admin/v2";
const GEMINGA: &str = "/admin/geminga/v1";
const TIMEOUT: Duration = Duration::from_secs(300);

/// A client of a broker's admin API.
///
/// ```no_run
/// # async fn example() -> geminga_client::Result<()> {
/// use geminga_client::Admin;
/// use geminga_client::admin::{Policy, Retention, Scope};
///
/// let admin = Admin::new("http://localhost:8080")?;
/// let newest_gibibyte = Retention::new(None, Some(1 << 30));
/// admin.set_policy(Scope::Namespace("public/default"), Policy::Retention(newest_gibibyte)).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Admin {
    /// At least one.
    urls: Vec<String>,
    credentials: Credentials,
    is_encrypted: bool,
    dialer: Arc<OnceCell<Box<dyn Dialer>>>,
    pool: Arc<HttpPool>,
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").field("urls", &self.urls).finish_non_exhaustive()
    }
}

fn tenant_path(name: &str) -> Result<String> {
    Ok(check_tenant_name(name).map(|()| format!("{PULSAR}/tenants/{name}"))?)
}

fn of_tenant(name: &str, rest: &str) -> Result<String> {
    Ok(check_tenant_name(name).map(|()| format!("{GEMINGA}/tenants/{name}/{rest}"))?)
}

fn cluster_path(name: &str) -> Result<String> {
    Ok(check_cluster_name(name).map(|()| format!("{PULSAR}/clusters/{name}"))?)
}

fn namespace_path(name: &str) -> Result<String> {
    Ok(format!("namespaces/{}", name.parse::<NamespaceName>()?))
}

fn topic_path(name: &str) -> Result<String> {
    Ok(http::topic_path(&name.parse::<TopicName>()?))
}

fn scope_path(scope: Scope<'_>) -> Result<String> {
    Ok(if let Scope::Namespace(name) = scope {
        namespace_path(name)?
    } else if let Scope::Topic(name) = scope {
        topic_path(name)?
    } else {
        "cluster".into()
    })
}

fn policies_path(scope: Scope<'_>) -> Result<String> {
    Ok(format!("{GEMINGA}/{}/policies", scope_path(scope)?))
}

impl Admin {
    /// Places, lists and releases legal holds.
    pub fn legal_holds(&self) -> LegalHolds<'_> {
        LegalHolds(self)
    }

    /// Searches for messages, and sends dead letters back.
    pub fn messages(&self) -> Messages<'_> {
        Messages(self)
    }

    /// Erases keys and single messages, and gives the receipts.
    pub fn erasures(&self) -> Erasures<'_> {
        Erasures(self)
    }

    /// Lists open transactions, and ends them.
    pub fn transactions(&self) -> Transactions<'_> {
        Transactions(self)
    }

    /// Brings back what an undo window keeps.
    pub fn undo(&self) -> Undo<'_> {
        Undo(self)
    }

    /// Reads and checks the audit log.
    pub fn audit(&self) -> Audit<'_> {
        Audit(self)
    }

    /// A tenant's storage budget and maximum retention.
    pub async fn tenant_limits(&self, tenant: &str) -> Result<TenantLimits> {
        self.get(&of_tenant(tenant, "limits")?).await
    }

    /// Sets or removes one of them. It takes a superuser.
    pub async fn change_tenant_limit(&self, tenant: &str, change: TenantLimit) -> Result<()> {
        self.send(Method::POST, &of_tenant(tenant, "limits")?, json!(change)).await.map(drop)
    }

    /// What that would delete or refuse now.
    pub async fn preview_tenant_limit(&self, tenant: &str, change: TenantLimit) -> Result<Preview> {
        self.call(Method::POST, &of_tenant(tenant, "limits?dry_run=true")?, json!(change)).await
    }

    /// What a tenant stores. It opens each of its topics.
    pub async fn tenant_usage(&self, tenant: &str) -> Result<TenantUsage> {
        self.get(&of_tenant(tenant, "usage")?).await
    }

    /// The cluster's tenants, namespaces, topics, policies and grants.
    pub async fn export_config(&self) -> Result<Config> {
        self.get(&format!("{GEMINGA}/config")).await
    }

    /// How the cluster differs from `config`, what is wrong with that, and what applying it would delete.
    pub async fn plan_config(&self, config: &Config, prunes: bool) -> Result<ConfigPlan> {
        self.call(Method::POST, &format!("{GEMINGA}/config?dry_run=true&prune={prunes}"), json!(config)).await
    }

    /// Makes the cluster match `config`. Only with `prunes` is anything removed that it leaves out.
    pub async fn apply_config(&self, config: &Config, prunes: bool) -> Result<ConfigPlan> {
        self.call(Method::POST, &format!("{GEMINGA}/config?prune={prunes}"), json!(config)).await
    }

    /// A backup of metadata, as the file that `geminga metadata restore` takes. It holds other clusters' tokens.
    pub async fn backup_metadata(&self) -> Result<bytes::Bytes> {
        self.send(Method::GET, &format!("{GEMINGA}/metadata/backup"), Value::Null).await
    }

    /// How the scheduled backups stand.
    pub async fn backups(&self) -> Result<BackupStatus> {
        self.get(&format!("{GEMINGA}/metadata/backups")).await
    }

    /// Activates version 2 of the stored formats, for good. Earlier releases cannot join the cluster afterwards.
    pub async fn activate_format(&self) -> Result<()> {
        self.call(Method::POST, &format!("{GEMINGA}/cluster/activate-format"), Value::Null).await
    }

    async fn dialer(&self) -> Result<Box<dyn Dialer>> {
        if self.is_encrypted {
            return Ok(Box::new(TcpDialer::with_tls(self.credentials.tls().await?)));
        }
        Ok(self.credentials.plain_dialer())
    }

    /// The answer, whatever its status.
    async fn exchange(&self, method: Method, path: &str, body: Value) -> Result<http::Response<bytes::Bytes>> {
        self.exchange_in(None, method, path, body).await
    }

    async fn exchange_in(
        &self,
        pool: Option<&HttpPool>,
        method: Method,
        path: &str,
        body: Value,
    ) -> Result<http::Response<bytes::Bytes>> {
        let body = bytes::Bytes::from(if body.is_null() { String::new() } else { body.to_string() });
        let urls = self.urls.iter().map(|url| format!("{url}{path}")).collect();
        let (dialer, login) =
            (self.dialer.get_or_try_init(|| self.dialer()).await?, self.credentials.header(TIMEOUT).await?);
        let mut headers = vec![("content-type", http::JSON)];
        headers.extend(login.as_deref().map(|login| ("authorization", login)));
        let call = Call { method, headers: &headers, body, timeout: TIMEOUT, bytes_max: http::RESPONSE_BYTES_MAX };
        let answer = call.follow(&**dialer, pool, urls).await?;
        if answer.status() == 401 {
            self.credentials.doubt().await;
        }
        Ok(answer)
    }

    async fn send(&self, method: Method, path: &str, body: Value) -> Result<bytes::Bytes> {
        Ok(http::successful(self.exchange(method, path, body).await?)?.into_body())
    }

    async fn call<T: DeserializeOwned>(&self, method: Method, path: &str, body: Value) -> Result<T> {
        self.parse(&self.send(method, path, body).await?)
    }

    fn parse<T: DeserializeOwned>(&self, answer: &[u8]) -> Result<T> {
        serde_json::from_slice(if answer.is_empty() { b"null" } else { answer }).map_err(|error| {
            Error::new(
                ErrorKind::Malformed,
                format!("{} does not answer as a broker does: {error}", self.urls.join(" or ")),
            )
        })
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call(Method::GET, path, Value::Null).await
    }

    /// Calls any route, for `geminga import`. An answer of any status is `Ok`, and a null `body` is none.
    /// It keeps its connections, so a call may arrive twice.
    #[doc(hidden)]
    pub async fn raw_call(&self, method: Method, path: &str, body: Value) -> Result<http::Response<bytes::Bytes>> {
        self.exchange_in(Some(&self.pool), method, path, body).await
    }

    /// How people sign in, if the cluster has single sign-on. It needs no credentials.
    pub async fn sign_on(&self) -> Result<Option<geminga_wire::admin::SignOn>> {
        self.get(&format!("{GEMINGA}/sign-on")).await
    }

    /// Succeeds if the broker can serve: metadata answers, and some bookie takes writes.
    pub async fn check_health(&self) -> Result<()> {
        let path = format!("{PULSAR}/brokers/health");
        match self.send(Method::GET, &path, Value::Null).await {
            // The credentials may not cross in plain text, and a Geminga asks for none here.
            Err(error)
                if error.kind() == ErrorKind::Invalid && !self.is_encrypted && self.credentials.login.is_some() =>
            {
                Self::new(&self.urls.join(","))?.send(Method::GET, &path, Value::Null).await.map(drop)
            }
            outcome => outcome.map(drop),
        }
    }

    /// Who the broker takes this client for, and what it may do.
    pub async fn whoami(&self) -> Result<Caller> {
        self.get(&format!("{GEMINGA}/whoami")).await
    }

    /// The names of the clusters that the broker knows.
    pub async fn clusters(&self) -> Result<Vec<String>> {
        self.get(&format!("{PULSAR}/clusters")).await
    }

    /// Where a cluster is reached.
    pub async fn cluster(&self, name: &str) -> Result<Cluster> {
        self.get(&cluster_path(name)?).await
    }

    /// Records another cluster, which tenants may then be allowed, and namespaces replicate to.
    pub async fn create_cluster(&self, name: &str, cluster: &Cluster) -> Result<()> {
        self.call(Method::PUT, &cluster_path(name)?, json!(cluster)).await
    }

    /// Where clients are sent once the cluster or a namespace is migrated, and whether the whole cluster is.
    pub async fn migration(&self, this_cluster: &str) -> Result<(bool, Option<Cluster>)> {
        let mut state: Value = self.get(&format!("{}/migrate", cluster_path(this_cluster)?)).await?;
        Ok((state["migrated"] == true, serde_json::from_value(state["migratedClusterUrl"].take()).ok()))
    }

    /// Names the cluster that clients are sent to, by its URLs. With `is_migrated`, those of all namespaces are.
    pub async fn set_migration(&self, this_cluster: &str, is_migrated: bool, to: &Cluster) -> Result<()> {
        self.call(Method::POST, &format!("{}/migrate?migrated={is_migrated}", cluster_path(this_cluster)?), json!(to))
            .await
    }

    /// Sends a namespace's clients there, or ends that.
    pub async fn set_namespace_migrated(&self, namespace: &str, is_migrated: bool) -> Result<()> {
        let path = format!("{PULSAR}/{}/migration", scope_path(Scope::Namespace(namespace))?);
        self.call(Method::POST, &path, json!(is_migrated)).await
    }

    /// Replaces a cluster's whole record, with its credentials.
    pub async fn update_cluster(&self, name: &str, cluster: &Cluster) -> Result<()> {
        self.call(Method::POST, &cluster_path(name)?, json!(cluster)).await
    }

    /// Forgets another cluster.
    pub async fn delete_cluster(&self, name: &str) -> Result<()> {
        self.call(Method::DELETE, &cluster_path(name)?, Value::Null).await
    }

    /// The admin addresses of a cluster's live brokers.
    pub async fn brokers(&self, cluster: &str) -> Result<Vec<String>> {
        self.get(&format!("{PULSAR}/brokers/{}", escape(cluster))).await
    }

    /// The live brokers, with their releases and loads.
    pub async fn broker_statuses(&self) -> Result<Vec<BrokerStatus>> {
        self.get(&format!("{GEMINGA}/brokers")).await
    }

    /// Has a broker hand its topics to the others, and take no more until it is resumed or restarted.
    ///
    /// It returns at once; [`Admin::broker_statuses`] shows the progress. The last broker is refused.
    pub async fn drain_broker(&self, id: &str) -> Result<BrokerStatus> {
        self.call(Method::PUT, &format!("{GEMINGA}/brokers/{}/drain", escape(id)), Value::Null).await
    }

    /// Lets a drained broker take topics again.
    pub async fn resume_broker(&self, id: &str) -> Result<BrokerStatus> {
        self.call(Method::DELETE, &format!("{GEMINGA}/brokers/{}/drain", escape(id)), Value::Null).await
    }

    /// Stops counting a broker as absent that will not come back.
    pub async fn forget_broker(&self, id: &str) -> Result<()> {
        self.call(Method::DELETE, &format!("{GEMINGA}/brokers/{}", escape(id)), Value::Null).await
    }

    /// The names of all tenants.
    pub async fn tenants(&self) -> Result<Vec<String>> {
        self.get(&format!("{PULSAR}/tenants")).await
    }

    /// A tenant's settings.
    pub async fn tenant(&self, name: &str) -> Result<Tenant> {
        self.get(&tenant_path(name)?).await
    }

    /// Makes a tenant. One with no allowed clusters gets all.
    pub async fn create_tenant(&self, name: &str, mut tenant: Tenant) -> Result<()> {
        let path = tenant_path(name)?;
        if tenant.allowed_clusters.is_empty() {
            tenant.allowed_clusters = self.clusters().await?;
        }
        self.call(Method::PUT, &path, json!(tenant)).await
    }

    /// Replaces a tenant's settings.
    pub async fn update_tenant(&self, name: &str, tenant: &Tenant) -> Result<()> {
        self.call(Method::POST, &tenant_path(name)?, json!(tenant)).await
    }

    /// Deletes a tenant that has no namespaces.
    pub async fn delete_tenant(&self, name: &str) -> Result<()> {
        self.call(Method::DELETE, &tenant_path(name)?, Value::Null).await
    }

    /// A tenant's namespaces, each as `tenant/namespace`.
    pub async fn namespaces(&self, tenant: &str) -> Result<Vec<String>> {
        check_tenant_name(tenant)?;
        self.get(&format!("{PULSAR}/namespaces/{tenant}")).await
    }

    /// Makes `tenant/namespace`.
    pub async fn create_namespace(&self, name: &str) -> Result<()> {
        self.call(Method::PUT, &format!("{PULSAR}/{}", namespace_path(name)?), Value::Null).await
    }

    /// The clusters that a namespace spans, with this one. [`NamespaceAction::SetClusters`] changes them.
    pub async fn namespace_clusters(&self, name: &str) -> Result<Vec<String>> {
        self.get(&format!("{PULSAR}/{}/replication", namespace_path(name)?)).await
    }

    /// Closes all of a namespace's topics. Their clients connect again by themselves.
    pub async fn unload_namespace(&self, name: &str) -> Result<()> {
        self.call(Method::PUT, &format!("{PULSAR}/{}/unload", namespace_path(name)?), Value::Null).await
    }

    /// The hash ranges of a namespace's bundles, in order. Each is written as `0x10000000_0x20000000`.
    pub async fn bundles(&self, namespace: &str) -> Result<Vec<String>> {
        #[derive(serde::Deserialize)]
        struct Bundles {
            boundaries: Vec<String>,
        }
        let Bundles { boundaries } = self.get(&format!("{PULSAR}/{}/bundles", namespace_path(namespace)?)).await?;
        Ok(boundaries.windows(2).map(|ends| ends.join("_")).collect())
    }

    /// Halves one of [`Admin::bundles`], so that its topics can go to two brokers. Their clients connect again.
    pub async fn split_bundle(&self, namespace: &str, bundle: &str) -> Result<()> {
        let path = format!("{PULSAR}/{}/{}/split", namespace_path(namespace)?, escape(bundle));
        self.call(Method::PUT, &path, Value::Null).await
    }

    /// The full names of a namespace's topics, persistent or not, with partitions one by one.
    pub async fn topics(&self, namespace: &str) -> Result<Vec<String>> {
        self.get(&format!("{PULSAR}/{}/topics?mode=ALL", namespace_path(namespace)?)).await
    }

    /// Makes a topic, which its first producer or consumer would do too.
    pub async fn create_topic(&self, topic: &str) -> Result<()> {
        self.call(Method::PUT, &format!("{PULSAR}/{}", topic_path(topic)?), Value::Null).await
    }

    /// Closes a topic on its broker. Its clients connect again by themselves.
    pub async fn unload_topic(&self, topic: &str) -> Result<()> {
        self.call(Method::PUT, &format!("{PULSAR}/{}/unload", topic_path(topic)?), Value::Null).await
    }

    /// A topic's figures.
    pub async fn stats(&self, topic: &str) -> Result<TopicStats> {
        self.get(&format!("{PULSAR}/{}/stats", topic_path(topic)?)).await
    }

    /// The names of a topic's subscriptions and connected readers.
    pub async fn subscriptions(&self, topic: &str) -> Result<Vec<String>> {
        self.get(&format!("{PULSAR}/{}/subscriptions", topic_path(topic)?)).await
    }

    /// Makes a subscription, and its topic if need be. It starts at an entry's first message.
    pub async fn create_subscription(&self, topic: &str, name: &str, start: Start) -> Result<()> {
        check_subscription_name(name)?;
        let (id, excluded) = start.to_wire();
        let body = json!({"ledgerId": id.ledger_id as i64, "entryId": id.entry_id as i64, "excluded": excluded});
        self.call(Method::PUT, &format!("{PULSAR}/{}/subscription/{}", topic_path(topic)?, escape(name)), body).await
    }

    /// The policies in force, and the level that each comes from.
    pub async fn policies(&self, scope: Scope<'_>) -> Result<AppliedPolicies> {
        self.get(&policies_path(scope)?).await
    }

    /// Sets one policy.
    pub async fn set_policy(&self, scope: Scope<'_>, policy: Policy) -> Result<()> {
        self.call(Method::POST, &policies_path(scope)?, json!(PolicyChange::Set(policy))).await
    }

    /// Leaves one policy to the level above.
    pub async fn remove_policy(&self, scope: Scope<'_>, kind: PolicyKind) -> Result<()> {
        self.call(Method::POST, &policies_path(scope)?, json!(PolicyChange::Remove(kind))).await
    }

    /// What a change of policy would drop now. It changes nothing.
    pub async fn preview_policy(&self, scope: Scope<'_>, change: PolicyChange) -> Result<Preview> {
        self.call(Method::POST, &format!("{}?dry_run=true", policies_path(scope)?), json!(change)).await
    }

    /// Carries out an action, and returns what it dropped.
    pub async fn act_on_topic(&self, topic: &str, action: &TopicAction) -> Result<Preview> {
        self.call(Method::POST, &format!("{GEMINGA}/{}/actions", topic_path(topic)?), json!(action)).await
    }

    /// What an action would drop now. It changes nothing.
    pub async fn preview_on_topic(&self, topic: &str, action: &TopicAction) -> Result<Preview> {
        self.call(Method::POST, &format!("{GEMINGA}/{}/actions?dry_run=true", topic_path(topic)?), json!(action)).await
    }

    /// Carries out an action, and returns what it dropped.
    pub async fn act_on_namespace(&self, namespace: &str, action: &NamespaceAction) -> Result<Preview> {
        self.call(Method::POST, &format!("{GEMINGA}/{}/actions", namespace_path(namespace)?), json!(action)).await
    }

    /// What an action would drop now. It changes nothing.
    pub async fn preview_on_namespace(&self, namespace: &str, action: &NamespaceAction) -> Result<Preview> {
        self.call(
            Method::POST,
            &format!("{GEMINGA}/{}/actions?dry_run=true", namespace_path(namespace)?),
            json!(action),
        )
        .await
    }

    /// What holds a topic's data, and until when.
    pub async fn explain_topic(&self, topic: &str) -> Result<Explanation> {
        self.get(&format!("{GEMINGA}/{}/explain", topic_path(topic)?)).await
    }

    /// A namespace's topics, ranked by the disk that they take, each with what holds it.
    pub async fn explain_namespace(&self, namespace: &str) -> Result<NamespaceExplanation> {
        self.get(&format!("{GEMINGA}/{}/explain", namespace_path(namespace)?)).await
    }

    /// What has gone from a topic, oldest first. It still answers for a while after the topic is deleted.
    pub async fn deletions(&self, topic: &str) -> Result<Vec<Deletion>> {
        self.get(&format!("{GEMINGA}/{}/deletions", topic_path(topic)?)).await
    }

    /// Opens a topic if it can, and says what it has lost and what blocks it. It gives nothing up.
    pub async fn recover_topic(&self, topic: &str) -> Result<Recovery> {
        self.get(&format!("{GEMINGA}/{}/recovery", topic_path(topic)?)).await
    }

    /// Unblocks a topic by writing off, for good, whatever the bookies that answer now cannot supply.
    pub async fn accept_loss(&self, topic: &str) -> Result<Recovery> {
        self.call(Method::POST, &format!("{GEMINGA}/{}/recovery", topic_path(topic)?), Value::Null).await
    }

    /// The nodes, and what is amiss with the data. The broker reads every segment's record for it.
    pub async fn cluster_status(&self) -> Result<ClusterStatus> {
        self.get(&format!("{GEMINGA}/cluster/status")).await
    }

    /// Says that the clock of the broker that is asked is right, which ends its doubt. Rules of age then act on it.
    pub async fn confirm_clock(&self) -> Result<ConfirmedClock> {
        self.call(Method::POST, &format!("{GEMINGA}/cluster/confirm-clock"), Value::Null).await
    }

    /// Has the bookies erase the orphans that [`Admin::cluster_status`] counts, and the offload store its own.
    pub async fn erase_orphans(&self) -> Result<()> {
        self.call(Method::POST, &format!("{GEMINGA}/bookies/erase-orphans"), Value::Null).await
    }

    /// Whether a bookie can be stopped for a while.
    pub async fn can_stop_bookie(&self, id: &str) -> Result<StopVerdict> {
        self.get(&format!("{GEMINGA}/bookies/{}/can-stop", escape(id))).await
    }

    /// Changes a bookie's part in the cluster. It returns at once; [`Admin::cluster_status`] shows the progress.
    pub async fn act_on_bookie(&self, id: &str, action: BookieAction) -> Result<()> {
        self.call(Method::POST, &format!("{GEMINGA}/bookies/{}/actions", escape(id)), json!(action)).await
    }

    /// Begins to move copies, so that the disks fill alike. [`Admin::cluster_status`] shows the progress.
    pub async fn rebalance_bookies(&self) -> Result<Rebalance> {
        self.call(Method::POST, &format!("{GEMINGA}/bookies/rebalance"), Value::Null).await
    }

    /// What a rebalance would move. It changes nothing.
    pub async fn preview_rebalance(&self) -> Result<Rebalance> {
        self.call(Method::POST, &format!("{GEMINGA}/bookies/rebalance?dry_run=true"), Value::Null).await
    }

    /// What fills each bookie's disk.
    pub async fn bookie_usage(&self) -> Result<Vec<BookieUsage>> {
        self.get(&format!("{GEMINGA}/bookies/usage")).await
    }
}
