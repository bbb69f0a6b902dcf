use std::collections::BTreeSet;

use geminga_ledger::policy::{Rules, Subject};
use geminga_wire::admin::{Config, NamespaceConfig, Policies, TenantConfig, TopicConfig};
use geminga_wire::{NamespaceName, TopicName};

use crate::admin::AdminServices;
use crate::base::BrokerError;

fn policies_in(rules: &Rules) -> Policies {
    Policies { deletion_paused: None, importing: None, ..rules.own().clone() }
}

pub(super) async fn export(services: &AdminServices) -> Result<Config, BrokerError> {
    let mut config =
        Config { policies: policies_in(&services.catalog.fresh_rules(&Subject::Cluster).await?), ..Config::default() };
    for name in services.tenants.names().await? {
        let ((tenant, _), limits) = (services.tenants.get(&name).await?, services.tenant_limits.get(&name).await?);
        let mut tenant = TenantConfig {
            admin_roles: tenant.admin_roles.into_iter().collect(),
            allowed_clusters: tenant.allowed_clusters.into_iter().collect(),
            storage_budget_bytes: limits.storage_budget_bytes,
            max_retention: limits.max_retention,
            ..TenantConfig::default()
        };
        for namespace in services.namespaces.names(&name).await? {
            tenant
                .namespaces
                .insert(namespace[name.len() + 1..].into(), export_namespace(services, &namespace.parse()?).await?);
        }
        config.tenants.insert(name, tenant);
    }
    Ok(config)
}

async fn export_namespace(services: &AdminServices, name: &NamespaceName) -> Result<NamespaceConfig, BrokerError> {
    let (catalog, subject) = (&services.catalog, Subject::Namespace(name.clone()));
    let (rules, annotations) = (catalog.current_rules(&subject).await?, services.annotations.get(&subject).await?);
    let mut namespace = NamespaceConfig {
        policies: policies_in(&rules),
        clusters: Some(services.replication.replication_clusters(&rules))
            .filter(|all| all.len() > 1)
            .unwrap_or_default(),
        grants: annotations.permissions(),
        subscription_roles: annotations.subscription_roles(),
        ..NamespaceConfig::default()
    };
    let mut topics =
        BTreeSet::from_iter(catalog.topics_of(&subject).await?.into_iter().filter(|it| it.as_partition().is_none()));
    let mut partitioned = BTreeSet::<TopicName>::new();
    for domain in crate::admin::DOMAINS {
        partitioned
            .extend(catalog.partitioned_topics(name, domain).await?.iter().filter_map(|topic| topic.parse().ok()));
    }
    topics.extend(partitioned.iter().cloned());
    let mut grants = services.annotations.topic_permissions(name).await?;
    for topic in topics {
        let rules = catalog.fresh_rules(&Subject::Topic(topic.clone())).await?;
        let config = TopicConfig {
            partitions: if partitioned.contains(&topic) { catalog.partition_count(&topic).await? } else { 0 },
            policies: policies_in(&rules),
            clusters: rules.own_clusters().unwrap_or_default().iter().cloned().collect(),
            grants: grants.remove(topic.as_str()).unwrap_or_default(),
        };
        let of_domain =
            if topic.is_persistent() { &mut namespace.topics } else { &mut namespace.non_persistent_topics };
        of_domain.insert(topic.local().into(), config);
    }
    Ok(namespace)
}
