//! Operators' orders and previews that concern every topic of a namespace.

use std::collections::BTreeSet;
use std::sync::Arc;

use geminga_ledger::policy::Subject;
use geminga_metadata::Txn;
use geminga_wire::NamespaceName;
use geminga_wire::admin::{Level, NamespaceAction, PolicyChange, PolicyKind, Preview, TopicAction, TopicPreview};

use super::{TopicRouter, requests};
use crate::auth::Actor;
use crate::base::BrokerError;
use crate::catalog::format::audit_topic;
use crate::catalog::{Catalog, Namespaces, PolicyEditor, ReplicationEditor, not_empty};
use crate::undo::Tombstones;

pub(crate) struct NamespaceAdmin {
    catalog: Arc<Catalog>,
    namespaces: Arc<Namespaces>,
    policies: Arc<PolicyEditor>,
    replication: Arc<ReplicationEditor>,
    router: Arc<TopicRouter>,
    tombstones: Arc<Tombstones>,
}

impl NamespaceAdmin {
    pub(crate) fn new(
        catalog: Arc<Catalog>,
        namespaces: Arc<Namespaces>,
        policies: Arc<PolicyEditor>,
        replication: Arc<ReplicationEditor>,
        router: Arc<TopicRouter>,
        tombstones: Arc<Tombstones>,
    ) -> Self {
        Self { catalog, namespaces, policies, replication, router, tombstones }
    }

    pub(crate) async fn preview_policy(
        &self,
        subject: &Subject,
        change: PolicyChange,
        actor: &Actor,
    ) -> Result<Preview, BrokerError> {
        self.policies.await_recall(subject).await?;
        drop(self.policies.check_change(subject, &self.catalog.current_rules(subject).await?, change, actor)?);
        let level = subject.level();
        let mut previews = self.router.ask_all(subject, requests::PreviewPolicy { level, change }).await?;
        let is_pause = change.kind() == PolicyKind::DeletionPaused;
        if is_pause && level == Level::Cluster {
            previews.extend(self.router.ask(&audit_topic(), requests::PreviewPolicy { level, change }).await.ok());
        }
        if (change.kind() == PolicyKind::UndoWindow || is_pause) && level != Level::Topic {
            previews
                .extend(self.tombstones.preview(subject.scope(), |_, rules| rules.with_change(level, change)).await?);
        }
        Ok(previews.into_iter().collect())
    }

    pub(crate) async fn act(
        &self,
        name: &NamespaceName,
        action: NamespaceAction,
        is_dry_run: bool,
        actor: &Actor,
    ) -> Result<Preview, BrokerError> {
        let subject = Subject::Namespace(name.clone());
        if matches!(action, NamespaceAction::Delete { .. }) {
            self.catalog.check_unheld(&subject).await?;
        }
        let (request, force) = match action {
            NamespaceAction::ClearBacklog { subscription } => {
                (requests::Act::new(TopicAction::ClearBacklog { subscription }, is_dry_run, actor.role()), None)
            }
            NamespaceAction::SetClusters { clusters } => {
                return self.span_clusters(name, clusters.into_iter().collect(), is_dry_run, actor).await;
            }
            NamespaceAction::Delete { force: false } if self.catalog.has_topics(name).await? => {
                return Err(not_empty(name));
            }
            NamespaceAction::Delete { force } => {
                (requests::Act::new(TopicAction::Delete { force }, true, actor.role()), Some(force))
            }
        };
        let preview = self.router.ask_all(&subject, request).await?.into_iter().collect();
        if let Some(force) = force.filter(|_| !is_dry_run) {
            self.namespaces.delete(name, force, actor.role()).await?;
        }
        Ok(preview)
    }

    async fn span_clusters(
        &self,
        name: &NamespaceName,
        clusters: BTreeSet<String>,
        is_dry_run: bool,
        actor: &Actor,
    ) -> Result<Preview, BrokerError> {
        let (subject, mut previews) = (Subject::Namespace(name.clone()), Vec::<TopicPreview>::new());
        let rules = self.catalog.current_rules(&subject).await?;
        drop(self.replication.check_replication(name.tenant(), &clusters, Txn::default()).await?);
        if !self.replication.replication_clusters(&rules).is_subset(&clusters) {
            previews = self
                .router
                .ask_all(&subject, requests::PreviewRemotes(self.replication.remotes_among(&clusters)))
                .await?;
        }
        if !is_dry_run {
            self.replication.set_replication(name, &clusters, actor).await?;
        }
        Ok(previews.into_iter().collect())
    }
}
