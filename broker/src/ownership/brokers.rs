//! The brokers as this one sees them, and what it tells them of itself.

use std::collections::BTreeMap;

use geminga_ledger::Context;
use geminga_metadata::{Error, Txn};
use geminga_wire::admin::{BrokerLoad, BrokerStatus};
use geminga_wire::stable_hash;

use super::Ownership;
use super::records::{BrokerRecord, Load, OwnerRecord, Report};
use crate::base::keys::{BROKERS, LOADS, OWNERS};
use crate::base::{Addresses, BrokerError};

/// The broker that all brokers would pick for `work`, by rendezvous hashing.
fn choose<'a>(ids: impl Iterator<Item = &'a String>, work: &str) -> Option<&'a String> {
    ids.max_by_key(|id| stable_hash(&[id.as_bytes(), work.as_bytes()]))
}

pub(super) fn prefer_those_with_bookies(brokers: &mut BTreeMap<String, Report>) {
    if brokers.values().any(|report| !report.lacks_bookies) {
        brokers.retain(|_, report| !report.lacks_bookies);
    }
}

impl Report {
    pub(super) fn takes_bundles(&self) -> bool {
        !self.is_draining && !self.is_stopping
    }

    /// Small changes of load are not worth a write.
    fn outdates(&self, stored: &Self) -> bool {
        let differs = |figure: fn(&Load) -> u64, floor: u64| {
            let (now, then) = (figure(&self.load), figure(&stored.load));
            now.abs_diff(then) > (then / 10).max(floor) || (now == 0 && then > 0)
        };
        *stored != Self { load: stored.load, ..*self }
            || differs(|load| load.bundles, 0)
            || differs(|load| load.topics, 0)
            || differs(|load| load.topics_with_clients, 0)
            || differs(|load| load.bytes_per_second, 4 << 10)
    }
}

impl Ownership {
    pub(super) fn records(&self) -> BTreeMap<String, BrokerRecord> {
        self.brokers.with(|copy| {
            copy.under(BROKERS)
                .filter_map(|item| Some((item.key[BROKERS.len()..].into(), item.decode().ok()?)))
                .collect()
        })
    }

    /// Whether such a broker could take a topic over, as during a rolling upgrade.
    pub(crate) fn has_first_release(&self) -> bool {
        self.records().values().any(|record| !record.sends_whole_messages)
    }

    /// The brokers of the first release, as metadata has it now.
    pub(crate) async fn outdated_brokers(&self) -> Result<Vec<String>, Error> {
        let mut items = self.metadata.list_all(BROKERS).await?.items;
        items.retain(|item| !item.decode().is_ok_and(|record: BrokerRecord| record.sends_whole_messages));
        Ok(items.iter().map(|item| item.key[BROKERS.len()..].into()).collect())
    }

    pub(crate) fn live_brokers(&self) -> Vec<Addresses> {
        self.records().into_values().map(|record| record.addresses).collect()
    }

    pub(crate) fn has_live_broker_at(&self, admin_address: &str) -> bool {
        self.live_brokers().iter().any(|broker| broker.http == admin_address)
    }

    /// Resolves once no live broker has that admin address. One that hangs loses its lease, but closes no connection.
    pub(crate) async fn until_gone(&self, admin_address: &str) {
        let mut changes = self.broker_changes();
        while self.has_live_broker_at(admin_address) {
            let _ = changes.recv().await;
        }
    }

    /// The live brokers, by id. It asks nobody, so it answers while metadata is unreachable.
    pub(crate) fn broker_statuses(&self, context: &Context) -> Vec<BrokerStatus> {
        let (reports, mut bundles) = (self.reports(), BTreeMap::<String, u64>::new());
        self.owners.with(|copy| {
            for owner in copy.under(OWNERS).filter_map(|item| item.decode::<OwnerRecord>().ok()) {
                *bundles.entry(owner.broker).or_default() += 1;
            }
        });
        let status = |(id, BrokerRecord { addresses, version, .. }): (String, BrokerRecord)| {
            let report = reports.get(&id).copied().unwrap_or_default();
            let Load { topics, topics_with_clients, bytes_per_second, .. } = report.load;
            BrokerStatus {
                url: addresses.tcp_url(),
                admin_url: format!("http://{}", addresses.http),
                version,
                is_draining: !report.takes_bundles(),
                bundles: bundles.get(&id).copied().unwrap_or(0),
                topics,
                doubts_clock: match id == self.id {
                    true => context.clock_doubt().is_some(),
                    false => report.doubts_clock,
                },
                is_unresponsive: false,
                load: BrokerLoad { topics_with_clients, bytes_per_second },
                id,
            }
        };
        self.records().into_iter().map(status).collect()
    }

    /// By id. This broker's own is as new as can be.
    pub(super) fn reports(&self) -> BTreeMap<String, Report> {
        let mut reports: BTreeMap<_, _> = self.loads.with(|copy| {
            copy.under(LOADS).filter_map(|item| Some((item.key[LOADS.len()..].into(), item.decode().ok()?))).collect()
        });
        reports.insert(self.id.clone(), *self.report.lock());
        reports
    }

    /// Whether its topics have published or delivered anything lately.
    pub(crate) fn has_traffic(&self) -> bool {
        self.report.lock().load.bytes_per_second > 0
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.report.lock().is_stopping
    }

    /// Whether work that one broker does for all falls to this one.
    pub(crate) fn is_chosen_for(&self, work: &str) -> bool {
        choose(self.records().keys(), work).is_none_or(|id| *id == self.id)
    }

    /// Those that may be given bundles. Drained brokers are the last resort, which is better than no service.
    pub(super) fn takers(&self) -> BTreeMap<String, Report> {
        let mut reports = self.reports();
        let has_willing = reports.values().any(Report::takes_bundles);
        reports.retain(|_, report| if has_willing { report.takes_bundles() } else { !report.is_stopping });
        reports
    }

    /// Who should take a bundle that has no owner.
    pub(super) fn taker_of(&self, bundle: &str, is_asked_to: bool) -> Result<String, BrokerError> {
        let mut takers = self.takers();
        prefer_those_with_bookies(&mut takers);
        let taker =
            if is_asked_to && takers.contains_key(&self.id) { Some(&self.id) } else { choose(takers.keys(), bundle) };
        taker.cloned().ok_or_else(|| BrokerError::NotReady("this broker is stopping".into()))
    }

    fn report_key(&self) -> String {
        format!("{LOADS}{}", self.id)
    }

    /// Writes this broker's report if the stored one is out of date. If that fails, the load manager tries again.
    pub(super) async fn publish_report(&self) {
        let _turn = self.reporting.lock().await;
        let Some(lease) = self.membership.lease() else { return };
        let (key, report) = (self.report_key(), Report { lease, ..*self.report.lock() });
        let stored = self.loads.with(|copy| copy.read::<Report>(&key)).ok().flatten();
        if stored.is_none_or(|(stored, _)| report.outdates(&stored))
            && let Err(error) = self.metadata.commit(Txn::default().put_leased(key, &report, lease)).await
        {
            tracing::debug!(%error, "this broker's load is not reported");
        }
    }

    /// Has the load manager hand every bundle over, unless no other broker takes them.
    pub(crate) async fn begin_draining(&self) -> Result<(), BrokerError> {
        let _turn = self.reporting.lock().await;
        for _ in 0..10 {
            let (key, lease) = (self.report_key(), self.lease()?);
            let mut others = self.metadata.list_all(LOADS).await?.items.into_iter().filter(|item| item.key != key);
            let Some(successor) = others.find(|item| item.decode().is_ok_and(|report: Report| report.takes_bundles()))
            else {
                let id = &self.id;
                return Err(BrokerError::Precondition(format!(
                    "{id} is the last broker that takes topics; start or resume another before you drain it"
                )));
            };
            // The guard keeps two brokers from each counting on the other.
            let report = Report { lease, is_draining: true, ..*self.report.lock() };
            let txn = Txn::default().guard(&successor.key, successor.revision).put_leased(key, &report, lease);
            match self.metadata.commit(txn).await {
                Err(Error::Conflict) => continue,
                outcome => outcome?,
            };
            self.report.lock().is_draining = true;
            self.load_manager_wakeup.notify_one();
            tracing::info!("draining");
            return Ok(());
        }
        Err(Error::Conflict.into())
    }

    pub(crate) async fn end_draining(&self) {
        if std::mem::take(&mut self.report.lock().is_draining) {
            tracing::info!("taking bundles again");
        }
        self.publish_report().await;
    }
}
