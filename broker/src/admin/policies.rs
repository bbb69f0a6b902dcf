//! Pulsar's routes for policies, on namespaces and topics.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use geminga_ledger::policy::{PolicyError, Rules, Subject};
use geminga_wire::policy::{AppliedPolicies, DECLARATIONS, Level, PolicyKind, Route, SetBy};
use serde_json::Value;

use super::extract::{Body, Params};
use super::policy_bodies::{self, QUOTA_TYPES};
use super::routes::{Permission, get, post};
use super::{ApiError, Done, NAMESPACE, Outcome, PULSAR, Routes, Services, for_topics};
use crate::base::BrokerError;
use crate::catalog::no_partition_policies;

pub(super) fn routes() -> Routes {
    for_topics(PULSAR, routes_under).merge(routes_under(NAMESPACE))
}

/// What protects other tenants is not for a tenant's admins to lift.
pub(super) fn permission_to_change(kind: PolicyKind) -> Permission {
    if kind.is_limit() { Permission::Superuser } else { Permission::TenantAdmin }
}

fn routes_under(base: &str) -> Routes {
    let (mut routes, level) = (Routes::new(), if base == NAMESPACE { Level::Namespace } else { Level::Topic });
    for (kind, route) in DECLARATIONS.iter().filter_map(|declared| Some((declared.kind, declared.route(level)?))) {
        let (writer, set) =
            (permission_to_change(kind), move |services, params, body| set(services, params, body, route, kind));
        let handlers = get(Permission::TenantAdmin, move |services, params| show(services, params, kind))
            .delete(writer, move |services, params| store(services, params, Value::Null, kind));
        let handlers = if route.set_by == SetBy::Put { handlers.put(writer, set) } else { handlers.post(writer, set) };
        routes = routes.route(&format!("{base}/{}", route.path), handlers);
    }
    let quota = post(Permission::TenantAdmin, store_quota)
        .delete(Permission::TenantAdmin, |services, params| store_quota(services, params, Body(Value::Null)));
    routes
        .route(&format!("{base}/backlogQuota"), quota)
        .route(&format!("{base}/backlogQuotaMap"), get(Permission::TenantAdmin, show_quotas))
}

pub(super) fn subject_of(params: &Params) -> Outcome<Subject> {
    match params.subject()? {
        Subject::Topic(topic) if topic.as_partition().is_some() => Err(no_partition_policies(&topic).into()),
        subject => Ok(subject),
    }
}

/// Which value a request asks for.
#[derive(Clone, Copy, PartialEq)]
enum View {
    Own,
    Applied,
    /// No topic has global policies.
    Global,
}

fn view_of(params: &Params, subject: &Subject) -> Outcome<View> {
    Ok(match subject {
        Subject::Topic(_) if params.flag("applied")? => View::Applied,
        Subject::Topic(_) if params.flag("isGlobal")? => View::Global,
        _ => View::Own,
    })
}

async fn show(State(services): Services, params: Params, kind: PolicyKind) -> Outcome<Response> {
    let subject = subject_of(&params)?;
    let rules = services.catalog.current_rules(&subject).await?;
    let applied = || rules.applied().values.get(kind).or(policy_bodies::unset(kind));
    let policy = match (kind, view_of(&params, &subject)?) {
        // Pulsar has a value for these three whether they are set or not.
        (PolicyKind::SchemaAutoUpdate, _) | (_, View::Applied) => applied(),
        (PolicyKind::SchemaValidationEnforced, _) if params.flag("applied")? => applied(),
        (PolicyKind::SchemaValidationEnforced | PolicyKind::MaxTopics, _) => {
            rules.own().get(kind).or(policy_bodies::unset(kind))
        }
        (_, View::Own) => rules.own().get(kind),
        (_, View::Global) => None,
    };
    Ok(match (policy, kind, subject) {
        (Some(policy), ..) => Json(policy_bodies::show(policy)).into_response(),
        (_, PolicyKind::SchemaCompatibility, Subject::Namespace(_)) => Json(policy_bodies::UNDEFINED).into_response(),
        (_, PolicyKind::MaxMessageSize | PolicyKind::SchemaAutoUpdateStrategy, _) => Done.into_response(),
        (
            _,
            PolicyKind::PublishRate | PolicyKind::MaxSubscriptions | PolicyKind::MaxConsumersPerSubscription,
            Subject::Topic(_),
        ) => Done.into_response(),
        _ => ().into_response(),
    })
}

async fn show_quotas(State(services): Services, params: Params) -> Outcome<Json<Value>> {
    let subject = subject_of(&params)?;
    let (rules, view) = (services.catalog.current_rules(&subject).await?, view_of(&params, &subject)?);
    let AppliedPolicies { values, sources, .. } = rules.applied();
    // Pulsar gives those of the nearest level that has any, and tools take whatever else they find for a drift.
    let nearest = QUOTA_TYPES.iter().filter_map(|(_, kind)| sources.get(kind)).max();
    Ok(Json(policy_bodies::show_quotas(|kind| match (view, nearest) {
        (View::Own, _) => rules.own().get(kind),
        (View::Global, _) => None,
        (View::Applied, None | Some(Level::Cluster)) => values.get(kind).or(policy_bodies::unset(kind)),
        (View::Applied, _) => values.get(kind).filter(|_| sources.get(&kind) == nearest),
    })))
}

async fn set(
    services: Services,
    params: Params,
    Body(mut body): Body<Value>,
    route: Route,
    kind: PolicyKind,
) -> Outcome {
    // A malformed name is reported before anything else.
    params.subject()?;
    if route.set_by == SetBy::Query {
        body = params.get::<i64>(route.path)?.into();
    }
    store(services, params, body, kind).await
}

async fn store_quota(services: Services, params: Params, Body(body): Body<Value>) -> Outcome {
    let name = params.get::<String>("backlogQuotaType")?.unwrap_or(QUOTA_TYPES[0].0.into());
    let kind = QUOTA_TYPES.into_iter().find(|(known, _)| *known == name);
    let unknown =
        || ApiError::Malformed(format!("{name:?} is not a backlogQuotaType; use destination_storage or message_age"));
    store(services, params, body, kind.ok_or_else(unknown)?.1).await
}

async fn store(State(services): Services, params: Params, body: Value, kind: PolicyKind) -> Outcome {
    params.refuse_global()?;
    let subject = subject_of(&params)?;
    let read = |rules: &Rules| {
        let change = policy_bodies::read_at(subject.level(), kind, &body, &rules.applied().values)?;
        policy_bodies::keeping_hardness(change, rules.applied(), subject.level())
    };
    match services.policies.change(&subject, params.actor(), read).await {
        // By these words of Pulsar's, the Kubernetes operator knows to set the quota first.
        Err(ApiError::Refused(BrokerError::Policy(PolicyError::Clash(why)))) if kind == PolicyKind::Retention => {
            Err(PolicyError::Clash(format!("Retention Quota must exceed configured backlog quota: {why}")).into())
        }
        outcome => outcome.map(|()| Done),
    }
}
