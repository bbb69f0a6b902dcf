//! Geminga's routes for the audit log.

use axum::Json;
use axum::extract::State;
use geminga_ledger::policy::Subject;
use geminga_wire::admin::{AuditFilter, AuditPage, AuditVerdict, Policy, PolicyChange, Preview, Retention};

use super::extract::{Body, Params};
use super::native::BASE;
use super::routes::{Permission, get};
use super::{AdminServices, ApiError, Outcome, Routes, Services};
use crate::base::BrokerError;
use crate::catalog::format::{self, audit_topic};
use crate::routing::requests::{ReadAudit, VerifyAudit};

pub(super) fn routes() -> Routes {
    Routes::new()
        .route(&format!("{BASE}/audit"), get(Permission::Superuser, list))
        .route(&format!("{BASE}/audit/verify"), get(Permission::Superuser, verify))
        .route(
            &format!("{BASE}/audit/retention"),
            get(Permission::Superuser, retention).post(Permission::Superuser, set_retention),
        )
}

/// The namespace that has the log's policies.
async fn subject(services: &AdminServices) -> Outcome<Subject> {
    format::require(&services.catalog.fresh_rules(&Subject::Cluster).await?, "the audit log")?;
    Ok(Subject::Namespace(audit_topic().namespace().clone()))
}

async fn list(State(services): Services, params: Params) -> Outcome<Json<AuditPage>> {
    params.refuse_others(&["from", "to", "scope", "role", "after"])?;
    subject(&services).await?;
    let scope = params.get::<String>("scope")?.map(|scope| scope.trim_start_matches("persistent://").into());
    let filter = AuditFilter { from: params.get("from")?, to: params.get("to")?, scope, role: params.get("role")? };
    Ok(Json(services.router.ask(&audit_topic(), ReadAudit(filter, params.get("after")?.unwrap_or(0))).await?))
}

async fn verify(State(services): Services) -> Outcome<Json<AuditVerdict>> {
    subject(&services).await?;
    Ok(Json(services.router.ask(&audit_topic(), VerifyAudit).await?))
}

async fn retention(State(services): Services) -> Outcome<Json<Option<Retention>>> {
    Ok(Json(services.catalog.current_rules(&subject(&services).await?).await?.own().retention))
}

async fn set_retention(
    State(services): Services,
    params: Params,
    Body(retention): Body<Retention>,
) -> Outcome<Json<Preview>> {
    if retention.size_bytes.is_some() || retention.time_ms.is_some_and(|time| time < geminga_wire::units::DAY) {
        return Err(BrokerError::invalid("the audit log's retention is a time of a day or more, or no limit").into());
    }
    let (subject, change) =
        (subject(&services).await?, PolicyChange::Set(Policy::Retention(retention.with_hard(false))));
    if params.is_dry_run()? {
        return Ok(Json(services.namespace_admin.preview_policy(&subject, change, params.actor()).await?));
    }
    services.policies.change(&subject, params.actor(), |_| Ok::<_, ApiError>(change)).await?;
    Ok(Json(Preview::default()))
}
