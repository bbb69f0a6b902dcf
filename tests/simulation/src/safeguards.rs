//! The operator's holds, undeletes, restores and tenant limits, and how they are wound up after the storm.

use geminga_client::admin::{HoldScope, Policy, Scope, TenantLimit, TopicAction, Undelete};
use geminga_client::{Admin, ErrorKind, Result};
use geminga_wire::units::{GIB, MIB};

use crate::chance::{one_in, pick};
use crate::operator::{PARTITIONS_MAX, admin};
use crate::plan;
use crate::trace::{self, sleep};
use crate::world::world;

pub const TENANT: &str = "public";
/// In the name of a topic that a restore fills.
pub const COPY: &str = "-copy-";
const AMPLE_BUDGET: u64 = 100 * GIB;

/// Places a hold, or releases one.
pub async fn change_hold(admin: &Admin, topic: usize) -> Result<()> {
    let standing = world().oracle().any_hold();
    if let Some(name) = standing.filter(|_| !one_in(3)) {
        return admin.legal_holds().release(&name).await;
    }
    let (plan, name) = (&world().plan.topics[topic], format!("hold-{}", trace::now()));
    let scopes = [
        HoldScope::Tenant(TENANT.into()),
        HoldScope::Namespace(plan.namespace.clone()),
        HoldScope::Topic(plan.name.clone()),
    ];
    let hold = admin.legal_holds().place(&name, fastrand::choice(scopes).unwrap(), "a dispute").await?;
    if hold.unconfirmed.is_empty() {
        world().oracle().hold_confirmed(&name);
    }
    Ok(())
}

pub async fn set_undo_window(admin: &Admin, topic: usize) -> Result<()> {
    let window = pick(&[0, 1, 1, 1]) * plan::undo_window();
    world().oracle().permits[topic].allow_window(window);
    admin.set_policy(Scope::Namespace(&world().plan.topics[topic].namespace), Policy::UndoWindow(window)).await
}

/// Its clients mostly make the topic anew before that, and it then takes another name.
pub async fn undelete(admin: &Admin, topic: usize) -> Result<()> {
    let name = &world().plan.topics[topic].name;
    if one_in(8) {
        world().oracle().permits[topic].allow_window(0);
        return admin.undo().purge(Scope::Topic(name), None).await.map(drop);
    }
    match admin.undo().undelete(Scope::Topic(name), &Undelete::default()).await {
        Err(error) if error.kind() == ErrorKind::Conflict => {
            let aside = Undelete { id: None, new_name: Some(format!("{name}-back-{}", trace::now())) };
            admin.undo().undelete(Scope::Topic(name), &aside).await.map(drop)
        }
        outcome => outcome.map(drop),
    }
}

pub async fn restore(admin: &Admin, topic: usize) -> Result<()> {
    let name = &world().plan.topics[topic].name;
    let copy = format!("{name}{COPY}{}", trace::now());
    world().oracle().restoring(&copy);
    admin.undo().restore(name, &copy).await.map(drop)
}

pub async fn set_tenant_limit(admin: &Admin) -> Result<()> {
    let cap = Some(plan::retention()).filter(|cap| cap.time_ms.or(cap.size_bytes).is_some_and(|limit| limit > 0));
    let limit = match cap.filter(|_| one_in(3)).map(|cap| cap.with_hard(true)) {
        Some(cap) => {
            world().oracle().permits.iter_mut().for_each(|permits| permits.allow_cap(cap));
            TenantLimit::MaxRetention(Some(cap))
        }
        None if one_in(3) => TenantLimit::MaxRetention(None),
        None => TenantLimit::StorageBudget(pick(&[None, Some(MIB), Some(MIB), Some(AMPLE_BUDGET)])),
    };
    admin.change_tenant_limit(TENANT, limit).await
}

/// Releases every hold and lifts the limits, also those that a late request brings. A budget stays, to be compared.
pub async fn keep_lifting() {
    loop {
        let (hold, undecided, (budget, is_capped)) = {
            let oracle = world().oracle();
            (oracle.any_hold(), oracle.any_undecided(), oracle.tenant_limits())
        };
        let outcome = match (hold, undecided) {
            (Some(name), _) => admin().legal_holds().release(&name).await,
            (_, Some(name)) => admin().undo().purge(Scope::Topic(&name), None).await.map(drop),
            _ if is_capped => admin().change_tenant_limit(TENANT, TenantLimit::MaxRetention(None)).await,
            _ if budget.is_some_and(|budget| budget < AMPLE_BUDGET) => {
                admin().change_tenant_limit(TENANT, TenantLimit::StorageBudget(Some(AMPLE_BUDGET))).await
            }
            _ => {
                sleep(2000).await;
                continue;
            }
        };
        note!(info, "the operator lifts a hold or a limit: {outcome:?}");
        sleep(200).await;
    }
}

/// Decides each transaction that a restore has left in doubt as it was decided before.
pub async fn keep_deciding() {
    loop {
        let in_doubt = world().oracle().transactions_in_doubt();
        for (id, was_committed) in in_doubt {
            let admin = admin();
            let outcome = if was_committed {
                admin.transactions().commit(id).await
            } else {
                admin.transactions().abort(id).await
            };
            note!(info, "the operator decides {id}: {outcome:?}");
        }
        sleep(1000).await;
    }
}

/// Gives the command again that was filling the partitions of `name`. If its source is gone, it is deleted.
pub async fn finish_filling(topic: usize, name: &str) -> Result<()> {
    let (admin, source) = (admin(), &world().plan.topics[topic].name);
    let outcome = match name.contains(COPY) {
        true => admin.undo().restore(source, name).await,
        false => admin.undo().undelete(Scope::Topic(source), &Undelete { id: None, new_name: Some(name.into()) }).await,
    };
    let may_be_stranded = name.contains(COPY) && world().oracle().was_ever_deleted(topic);
    if outcome.is_err() && (may_be_stranded || world().oracle().permits[topic].has_gone_back) {
        world().oracle().permits[topic].deletions += PARTITIONS_MAX;
        return admin.act_on_topic(name, &TopicAction::Delete { force: true }).await.map(drop);
    }
    outcome.map(drop)
}
