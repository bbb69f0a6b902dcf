//! The bookies as one broker sees them: who they are, who is well, and where a new segment goes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use geminga_bookie::records::{BOOKIES, BookieRecord, KNOWN_BOOKIES, LIVE_BOOKIES};
use geminga_bookie::{BookieClient, BookieError, BookieProtocol};
use geminga_metadata::{Error, Metadata, Mirror};
use geminga_wire::Task;
use geminga_wire::admin::Persistence;
use geminga_wire::cluster::Service;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::LedgerError;
use crate::clock::{SteadyClock, TOLERANCE_MS};

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// How long a starting broker waits for the bookies to vouch for its clock.
const FIRST_PROBES_TIMEOUT: Duration = Duration::from_secs(1);

/// Makes the way to a bookie, from its id and address.
pub type Connector = Arc<dyn Fn(&str, &str) -> Arc<dyn Service<BookieProtocol>> + Send + Sync>;

pub struct BookiePool {
    shared: Arc<Shared>,
    _watcher: Task,
}

struct Shared {
    mirror: Mirror,
    connector: Connector,
    clock: Arc<SteadyClock>,
    allows_unsafe: bool,
    members: Mutex<Members>,
    /// Signals the end of each probe.
    probed: watch::Sender<()>,
}

#[derive(Default)]
struct Members {
    by_id: BTreeMap<String, Member>,
    placements: usize,
}

struct Member {
    record: BookieRecord,
    client: BookieClient,
    health: Health,
    /// Whether its clock agreed with ours when it last answered.
    agrees: Option<bool>,
    /// It was live when it became known, and its first probe has not ended.
    is_awaited: bool,
    _prober: Task,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Well,
    Full,
    Failing,
}

impl BookiePool {
    pub(crate) async fn start(
        metadata: Metadata,
        connector: Connector,
        clock: Arc<SteadyClock>,
        allows_unsafe: bool,
    ) -> Result<Self, Error> {
        let mirror = Mirror::start(metadata, BOOKIES).await?;
        let mut changes = mirror.changes();
        let (probed, mut probes) = watch::channel(());
        let shared = Arc::new(Shared { mirror, connector, clock, allows_unsafe, members: Mutex::default(), probed });
        shared.refresh();
        let watcher = Task::spawn({
            let shared = shared.clone();
            async move {
                loop {
                    let _ = changes.recv().await;
                    shared.refresh();
                }
            }
        });
        let first_probes = async {
            while shared.members.lock().by_id.values().any(|member| member.is_awaited) {
                let _ = probes.changed().await;
            }
        };
        let _ = tokio::time::timeout(FIRST_PROBES_TIMEOUT, first_probes).await;
        Ok(Self { shared, _watcher: watcher })
    }

    pub fn ids(&self) -> Vec<String> {
        self.shared.members.lock().by_id.keys().cloned().collect()
    }

    pub(crate) fn client(&self, id: &str) -> Result<BookieClient, BookieError> {
        let members = self.shared.members.lock();
        members
            .by_id
            .get(id)
            .map(|member| member.client.clone())
            .ok_or_else(|| BookieError::Unreachable("it is not known".into()))
    }

    pub(crate) fn is_failing(&self, id: &str) -> bool {
        self.shared.members.lock().by_id.get(id).is_none_or(|member| member.health == Health::Failing)
    }

    /// Keeps new segments off the bookie until it has answered a probe.
    pub(crate) fn report(&self, id: &str, error: &BookieError) {
        if let Some(member) = self.shared.members.lock().by_id.get_mut(id) {
            member.health = if *error == BookieError::Full { Health::Full } else { Health::Failing };
        }
    }

    pub fn writable_count(&self) -> usize {
        self.shared
            .members
            .lock()
            .by_id
            .values()
            .filter(|member| self.shared.is_usable(member) && member.health == Health::Well)
            .count()
    }

    /// Chooses an ensemble, in turns.
    ///
    /// While bookies are down, the stripe narrows to those that are well. Below Qw of them, the rest fill it up, so
    /// writing goes on as long as Qa answer.
    pub(crate) fn place(&self, quorum: &Persistence) -> Result<Vec<String>, LedgerError> {
        let mut members = self.shared.members.lock();
        members.placements += 1;
        let usable = members.by_id.iter().filter(|(_, member)| self.shared.is_usable(member));
        let (mut well, unwell): (Vec<_>, Vec<_>) = usable.partition(|(_, member)| member.health == Health::Well);
        let needed = match well.len() + unwell.len() < quorum.ensemble as usize {
            true => quorum.ensemble,
            false => quorum.ack_quorum,
        };
        if well.len() < needed as usize {
            let excuse = |(id, member): (&String, &Member)| match member.health {
                _ if !self.shared.is_usable(member) => Some(format!("; {id} runs with --unsafe-dev")),
                Health::Full => Some(format!("; the disk of {id} is full")),
                Health::Failing => Some(format!("; {id} does not answer")),
                Health::Well => None,
            };
            let why = members.by_id.iter().filter_map(excuse).take(5).collect();
            return Err(LedgerError::TooFewBookies { needed, available: well.len(), why });
        }
        let (turn, width) =
            (members.placements % well.len(), well.len().clamp(quorum.write_quorum as usize, quorum.ensemble as usize));
        well.rotate_left(turn);
        Ok(well.into_iter().chain(unwell).take(width).map(|(id, _)| id.clone()).collect())
    }
}

impl Shared {
    fn is_usable(&self, member: &Member) -> bool {
        self.allows_unsafe || !member.record.is_unsafe
    }

    fn refresh(self: &Arc<Self>) {
        let known: BTreeMap<String, (BookieRecord, bool)> = self.mirror.with(|copy| {
            let known = copy.under(KNOWN_BOOKIES).filter_map(|item| {
                let id = &item.key[KNOWN_BOOKIES.len()..];
                Some((id.into(), (item.decode().ok()?, copy.get(&format!("{LIVE_BOOKIES}{id}")).is_some())))
            });
            known.collect()
        });
        let members = &mut self.members.lock().by_id;
        members.retain(|id, member| known.get(id).is_some_and(|(record, _)| *record == member.record));
        for (id, (record, is_live)) in known {
            members.entry(id).or_insert_with_key(|id| {
                let client = BookieClient::new(id, (self.connector)(id, &record.address));
                let prober = Task::spawn(probe(Arc::downgrade(self), id.clone(), client.clone()));
                Member {
                    record,
                    client,
                    health: if is_live { Health::Well } else { Health::Failing },
                    agrees: None,
                    is_awaited: is_live,
                    _prober: prober,
                }
            });
        }
    }
}

async fn probe(pool: std::sync::Weak<Shared>, id: String, client: BookieClient) {
    let mut was_failing = false;
    while let Some(asked_at) = pool.upgrade().map(|pool| pool.clock.wall()) {
        let status = client.status().await;
        let Some(pool) = pool.upgrade() else { return };
        match &status {
            Err(error) if !was_failing => tracing::warn!(bookie = id, %error, "a bookie does not answer"),
            Ok(_) if was_failing => tracing::info!(bookie = id, "a bookie answers again"),
            _ => {}
        }
        was_failing = status.is_err();
        let plausible = asked_at.saturating_sub(TOLERANCE_MS)..=pool.clock.wall() + TOLERANCE_MS;
        {
            let members = &mut pool.members.lock().by_id;
            let Some(member) = members.get_mut(&id) else { return };
            member.is_awaited = false;
            member.agrees = status.as_ref().ok().map(|status| plausible.contains(&status.now));
            member.health = match status {
                Ok(status) if status.is_full && !status.has_failed => Health::Full,
                Ok(status) if !status.has_failed => Health::Well,
                _ => Health::Failing,
            };
            let votes = |agrees| members.values().filter(|member| member.agrees == Some(agrees)).count();
            // Silence does not overturn the last verdict.
            if votes(true) + votes(false) > 0 {
                pool.clock.set_peers_agree(votes(true) >= votes(false));
            }
        }
        pool.probed.send_replace(());
        drop(pool);
        tokio::time::sleep(PROBE_INTERVAL).await;
    }
}
