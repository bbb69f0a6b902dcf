//! Pulsar's routes for brokers, clusters, tenants and namespaces.

use axum::Json;
use axum::extract::State;
use geminga_metadata::ABSENT;
use geminga_wire::admin::{Cluster, NamespaceAction, Tenant};
use geminga_wire::pulsar::commands::TopicsMode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Params, malformed};
use super::routes::{Permission, get, post, put};
use super::{ApiError, DOMAINS, Done, NAMESPACE, Outcome, Routes, Services, absent, offload, policy_bodies};
use crate::base::BrokerError;
use crate::base::annotations::{Annotations, Permissions, SubscriptionRoles};

use crate::routing::requests;

pub(super) fn routes() -> Routes {
    let lists = DOMAINS.into_iter().fold(Routes::new(), |routes, domain| {
        let list = format!("/admin/v2/{domain}/{{tenant}}/{{namespace}}");
        // The same path is that of a topic named so.
        let named = |params: Params| params.with("topic", "partitioned");
        let partitioned = get(Permission::Lookup, partitioned_topics)
            .put(Permission::TenantAdmin, move |services, params, body| {
                super::topics::create(services, named(params), body)
            })
            .delete(Permission::TenantAdmin, move |services, params| {
                super::topics::delete_topic(services, named(params))
            });
        routes.route(&format!("{list}/partitioned"), partitioned).route(&list, get(Permission::Lookup, topics))
    });
    lists
        .route("/admin/v2/brokers", get(Permission::Superuser, brokers))
        .route("/admin/v2/brokers/version", get(Permission::Role, env!("CARGO_PKG_VERSION")))
        .route("/admin/v2/brokers/{cluster}", get(Permission::Superuser, brokers))
        .route("/admin/v2/clusters", get(Permission::Role, clusters))
        .route(
            "/admin/v2/clusters/{cluster}",
            get(Permission::Superuser, cluster)
                .put(Permission::Superuser, |services, params, body| store_cluster(services, params, body, true))
                .post(Permission::Superuser, |services, params, body| store_cluster(services, params, body, false))
                .delete(Permission::Superuser, delete_cluster),
        )
        .route("/admin/v2/tenants", get(Permission::Superuser, tenants))
        .route(
            "/admin/v2/tenants/{tenant}",
            get(Permission::Superuser, tenant)
                .put(Permission::Superuser, create_tenant)
                .post(Permission::Superuser, update_tenant)
                .delete(Permission::Superuser, delete_tenant),
        )
        .route("/admin/v2/namespaces/{tenant}", get(Permission::TenantAdmin, namespaces))
        .route(
            NAMESPACE,
            get(Permission::TenantAdmin, namespace)
                .put(Permission::TenantAdmin, create_namespace)
                .delete(Permission::TenantAdmin, delete_namespace),
        )
        .route(&format!("{NAMESPACE}/topics"), get(Permission::Lookup, topics))
        .route(&format!("{NAMESPACE}/unload"), put(Permission::Superuser, unload))
        .route(&format!("{NAMESPACE}/clearBacklog"), post(Permission::Consume, clear_backlog))
        .route(&format!("{NAMESPACE}/clearBacklog/{{subscription}}"), post(Permission::Consume, clear_backlog))
}

async fn brokers(State(services): Services, params: Params) -> Outcome<Json<Vec<String>>> {
    if let Some(name) = params.get::<String>("cluster")?.filter(|name| *name != services.config.cluster_name) {
        return Err(BrokerError::WithStatus { status: 404, reason: format!("this cluster is not {name}") }.into());
    }
    Ok(Json(services.ownership.live_brokers().into_iter().map(|addresses| addresses.http).collect()))
}

async fn clusters(State(services): Services) -> Outcome<Json<Vec<String>>> {
    Ok(Json(services.clusters.names().await?))
}

async fn cluster(State(services): Services, params: Params) -> Outcome<Json<Cluster>> {
    Ok(Json(services.clusters.get(params.text("cluster")).await?.0))
}

async fn store_cluster(
    State(services): Services,
    params: Params,
    Body(cluster): Body<Option<Cluster>>,
    is_new: bool,
) -> Outcome<()> {
    let missing = || BrokerError::WithStatus { status: 400, reason: "the body must give the cluster's URLs".into() };
    Ok(services.clusters.store(params.text("cluster"), cluster.ok_or_else(missing)?, is_new).await?)
}

async fn delete_cluster(State(services): Services, params: Params) -> Outcome {
    Ok(services.clusters.delete(params.text("cluster")).await.map(|()| Done)?)
}

async fn tenants(State(services): Services) -> Outcome<Json<Vec<String>>> {
    Ok(Json(services.tenants.names().await?))
}

async fn tenant(State(services): Services, params: Params) -> Outcome<Json<Tenant>> {
    Ok(Json(services.tenants.get(params.text("tenant")).await?.0))
}

async fn create_tenant(State(services): Services, params: Params, Body(tenant): Body<Option<Tenant>>) -> Outcome {
    Ok(services
        .tenants
        .store(params.text("tenant"), tenant.unwrap_or_default(), ABSENT, params.role())
        .await
        .map(|()| Done)?)
}

async fn update_tenant(State(services): Services, params: Params, Body(tenant): Body<Option<Tenant>>) -> Outcome {
    let name = params.text("tenant");
    Ok(services
        .tenants
        .store(name, tenant.unwrap_or_default(), services.tenants.get(name).await?.1, params.role())
        .await
        .map(|()| Done)?)
}

async fn delete_tenant(State(services): Services, params: Params) -> Outcome {
    if params.flag("force")? {
        return Err(
            BrokerError::NotAllowed("a tenant cannot be deleted by force; delete its namespaces first".into()).into()
        );
    }
    Ok(services.tenants.delete(params.text("tenant"), params.role()).await.map(|()| Done)?)
}

async fn namespaces(State(services): Services, params: Params) -> Outcome<Json<Vec<String>>> {
    Ok(Json(services.namespaces.names(params.text("tenant")).await?))
}

async fn namespace(State(services): Services, params: Params) -> Outcome<Json<Value>> {
    let subject = params.subject()?;
    let rules = services.catalog.current_rules(&subject).await?;
    let mut body = policy_bodies::show_namespace(rules.own(), &services.config.cluster_name);
    offload::show_in_namespace(rules.own(), &mut body);
    let annotations = services.annotations.get(&subject).await?;
    body["auth_policies"] = json!({
        "namespace_auth": annotations.permissions(),
        "destination_auth": services.annotations.topic_permissions(&params.namespace()?).await?,
        "subscription_auth_roles": annotations.subscription_roles(),
    });
    body["properties"] = json!(annotations.properties);
    body["bundles"] = super::bundles::show(&services, &params.namespace()?);
    body["replication_clusters"] = json!(services.replication.replication_clusters(&rules));
    body["migrated"] = json!(rules.namespace().is_some_and(|record| record.is_migrated()));
    Ok(Json(body))
}

async fn create_namespace(State(services): Services, params: Params, Body(body): Body<Value>) -> Outcome {
    absent::check_namespace_body(&body)?;
    let clusters = Option::deserialize(&body["replication_clusters"]).map_err(malformed)?.unwrap_or_default();
    let mut annotations = Annotations::default();
    annotations.properties = Option::deserialize(&body["properties"]).map_err(malformed)?.unwrap_or_default();
    let permissions =
        Option::<Permissions>::deserialize(&body["auth_policies"]["namespace_auth"]).map_err(malformed)?;
    permissions.iter().flatten().for_each(|(role, granted)| annotations.grant(role, granted));
    let reserved = Option::<SubscriptionRoles>::deserialize(&body["auth_policies"]["subscription_auth_roles"]);
    for (name, roles) in reserved.map_err(malformed)?.unwrap_or_default() {
        geminga_wire::check_subscription_name(&name)?;
        annotations.reserve(&name, &roles);
    }
    let mut policies = policy_bodies::read_namespace(&body, &services.config.cluster_name)?;
    policies.extend(offload::read_namespace(&body, services.catalog.check_offload_store().is_ok())?);
    for change in &policies {
        params.require(&services, super::policies::permission_to_change(change.kind())).await?;
    }
    Ok(services
        .namespaces
        .create(&params.namespace()?, &policies, &clusters, &annotations, params.actor())
        .await
        .map(|()| Done)?)
}

async fn delete_namespace(State(services): Services, params: Params) -> Outcome {
    Ok(services.namespaces.delete(&params.namespace()?, params.flag("force")?, params.role()).await.map(|()| Done)?)
}

async fn topics(State(services): Services, params: Params) -> Outcome<Json<Vec<String>>> {
    let mode = match params.get::<String>("mode")?.as_deref() {
        _ if params.domain() != "persistent" => TopicsMode::NonPersistent,
        None | Some("PERSISTENT") => TopicsMode::Persistent,
        Some("NON_PERSISTENT") => TopicsMode::NonPersistent,
        Some("ALL") => TopicsMode::All,
        Some(mode) => {
            return Err(ApiError::Malformed(format!("{mode:?} is not a mode; use PERSISTENT, NON_PERSISTENT or ALL")));
        }
    };
    Ok(Json(services.catalog.list_topics(&params.namespace()?, mode).await?.iter().map(ToString::to_string).collect()))
}

async fn partitioned_topics(State(services): Services, params: Params) -> Outcome<Json<Vec<String>>> {
    Ok(Json(services.catalog.partitioned_topics(&params.namespace()?, params.domain()).await?))
}

async fn unload(State(services): Services, params: Params) -> Outcome {
    let topics = services.catalog.list_topics(&params.namespace()?, TopicsMode::All).await?;
    Ok(services.router.ask_each(topics, requests::Unload).await.map(|_| Done)?)
}

async fn clear_backlog(State(services): Services, params: Params) -> Outcome {
    let action = NamespaceAction::ClearBacklog { subscription: params.get("subscription")? };
    super::topics::permit_on_namespace(&services, &params, &action).await?;
    Ok(services.namespace_admin.act(&params.namespace()?, action, false, params.actor()).await.map(|_| Done)?)
}
