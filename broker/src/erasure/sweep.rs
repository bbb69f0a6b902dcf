//! Removes what ended erasures no longer need.
//!
//! An order that has found something stays for as long as an old copy could bring that back, such as a bookie's directory
//! from a snapshot (R8).

use std::collections::BTreeSet;

use geminga_ledger::Context;
use geminga_ledger::erasure::{
    HASHED_KEYS, ORDERS, Order, Placed, Tally, hashed_keys_key, is_spent, job_key, parse_order_key,
};
use geminga_ledger::policy::Subject;
use geminga_metadata::{ABSENT, Txn};
use geminga_wire::admin::{ErasureId, ErasureState};
use geminga_wire::clock::Millis;
use geminga_wire::units::DAY;

use super::Erasures;

use crate::base::BrokerError;

/// With up to 1,000 targets each, a write stays within etcd's limit.
const ORDERS_PER_WRITE: usize = 8;
/// For how long a replica may still arrive that was sent before its cluster knew of the erasure.
const REPLICA_PATIENCE: Millis = DAY;

fn has_found(order: &Order) -> bool {
    !order.targets.is_empty() || order.has_matched()
}

/// Marks the orders as ended or removes them, and then removes the job.
pub(super) async fn end_orders(context: &Context, id: u64, orders: Vec<Placed>) -> Result<(), BrokerError> {
    let is_needed = |order: &Order| has_found(order) || !order.sources.is_empty();
    let needed = BTreeSet::from_iter(orders.iter().filter(|it| is_needed(&it.order)).map(|it| it.log));
    // A view that is being built may not have written its match yet.
    let stays = |it: &Placed| is_needed(&it.order) || it.order.view_of.is_some_and(|topic| needed.contains(&topic));
    let unended = Vec::from_iter(orders.iter().filter(|placed| placed.order.ended_at.is_none()));
    for some in unended.chunks(ORDERS_PER_WRITE) {
        let txn = some.iter().fold(Txn::default(), |txn, placed| match stays(placed) {
            true => txn.replace(
                placed.key(),
                placed.revision,
                &Order { ended_at: Some(context.now()), ..placed.order.clone() },
            ),
            false => txn.guard(placed.key(), placed.revision).delete(placed.key()),
        });
        context.metadata().commit(txn).await?;
    }
    let is_used = orders.iter().any(|placed| stays(placed) || placed.order.ended_at.is_some());
    let txn = Txn::default().delete(job_key(id));
    context.metadata().commit(if is_used { txn } else { txn.delete(hashed_keys_key(id)) }).await?;
    Ok(())
}

/// Ends an erasure of which a restore or a rebuild has found only some records. Its orders stay in force. Returns the
/// scope of one that goes on.
pub(super) async fn end_if_broken(erasures: &Erasures, id: u64) -> Result<Option<Subject>, BrokerError> {
    let Erasures { context, jobs, receipts, .. } = erasures;
    let Some((job, _)) = jobs.read(id).await? else { return Ok(None) };
    let receipt = match receipts.read(id).await {
        Err(error) if error.status() == 404 => None,
        found => Some(found?),
    };
    if receipt.is_some() && job.scope().is_ok() && context.metadata().get(&hashed_keys_key(id)).await?.is_some() {
        return Ok(job.scope().ok());
    }
    if let Some((mut receipt, revision)) = receipt.filter(|(receipt, _)| !receipt.state.has_ended()) {
        (receipt.state, receipt.ended_at, receipt.problem) = (ErasureState::Incomplete, Some(context.now()), None);
        receipt.out_of_reach.push("whatever was left when metadata was lost; give the command again".into());
        context.metadata().settle(receipts.store(Txn::default(), receipt, revision).await?).await?;
    }
    let mut orders = context.erasures().placed_by(id, None)?;
    orders
        .iter_mut()
        .for_each(|it| _ = it.order.tally.get_or_insert(Tally { first_segment: Some(0), ..Tally::default() }));
    end_orders(context, id, orders).await.map(|()| None)
}

pub(super) async fn forget_spent(Erasures { context, catalog, receipts, .. }: &Erasures) -> Result<(), BrokerError> {
    if catalog.check_may_delete(&Subject::Cluster).await.is_err() || context.clock_doubt().is_some() {
        return Ok(());
    }
    let (metadata, now) = (context.metadata(), context.now());
    for placed in context.erasures().placed(|placed| placed.order.ended_at.is_some()) {
        let Order { view_of, ended_at, .. } = placed.order;
        let is_idle = !has_found(&placed.order) && view_of.is_none();
        if ended_at < Some(now.saturating_sub(REPLICA_PATIENCE)) && (is_idle || is_spent(metadata, &placed).await?) {
            metadata.commit(Txn::default().guard(placed.key(), placed.revision).delete(placed.key())).await?;
        }
    }
    let unused = context.erasures().mirror().with(|copy| {
        let used = BTreeSet::from_iter(copy.under(ORDERS).filter_map(|item| Some(parse_order_key(&item.key)?[2])));
        let all = copy.under(HASHED_KEYS).filter_map(|item| item.key[HASHED_KEYS.len()..].parse().ok());
        Vec::from_iter(all.filter(|ErasureId(id)| !used.contains(id) && copy.get(&job_key(*id)).is_none()))
    });
    for ErasureId(id) in unused {
        metadata.commit(Txn::default().guard(job_key(id), ABSENT).delete(hashed_keys_key(id))).await?;
    }
    Ok(receipts.forget_old(now).await?)
}
