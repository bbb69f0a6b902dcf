use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use geminga_wire::{Backoff, Task};
use tokio::sync::{broadcast, watch};
use tokio::time::Instant;

use crate::record::{self, Record};
use crate::{Change, Error, Item, Metadata, Page, Revision};

const CHANGES_QUEUED_MAX: usize = 1024;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// A local copy of the keys under one prefix, which follows the store and may lag behind it.
#[derive(Clone)]
pub struct Mirror {
    metadata: Metadata,
    state: Arc<MirrorState>,
    _follower: Arc<Task>,
}

struct MirrorState {
    snapshot: watch::Sender<Snapshot>,
    changed_keys: broadcast::Sender<String>,
}

#[derive(Default)]
pub struct Snapshot {
    items: BTreeMap<String, Item>,
    /// The copy is at least this new.
    revision: Revision,
    /// Counts its changes. Unlike the revision, it never goes back.
    version: u64,
}

impl Snapshot {
    pub fn get(&self, key: &str) -> Option<&Item> {
        self.items.get(key)
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn count(&self) -> usize {
        self.items.len()
    }

    pub fn read<R: Record>(&self, key: &str) -> Result<Option<(R, Revision)>, Error> {
        self.get(key).map(|item| Ok((record::decode(key, &item.value)?, item.revision))).transpose()
    }

    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Item> {
        let from = self.items.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.map(|(_, item)| item).take_while(move |item| item.key.starts_with(prefix))
    }
}

impl Mirror {
    pub async fn start(metadata: Metadata, prefix: &'static str) -> Result<Self, Error> {
        let state = Arc::new(MirrorState {
            snapshot: watch::Sender::default(),
            changed_keys: broadcast::Sender::new(CHANGES_QUEUED_MAX),
        });
        state.replace(metadata.list_all(prefix).await?);
        let follower = Task::spawn(follow(metadata.clone(), prefix, state.clone()));
        Ok(Self { metadata, state, _follower: Arc::new(follower) })
    }

    pub fn with<T>(&self, read: impl FnOnce(&Snapshot) -> T) -> T {
        read(&self.state.snapshot.borrow())
    }

    /// The keys that change from now on. A receiver that lags must assume that all did.
    pub fn changes(&self) -> broadcast::Receiver<String> {
        self.state.changed_keys.subscribe()
    }

    /// Waits until the copy of `key` is as new as the store's is now.
    pub async fn catch_up(&self, key: &str) -> Result<(), Error> {
        const TIMEOUT: Duration = Duration::from_secs(10);
        let page = self.metadata.list(key, "", 1).await?;
        let stored = page.items.first().filter(|item| item.key == key).map(|item| item.revision);
        let is_current = |snapshot: &Snapshot| {
            let copied = snapshot.get(key).map(|item| item.revision);
            copied == stored || snapshot.revision >= page.revision
        };
        match tokio::time::timeout(TIMEOUT, self.state.snapshot.subscribe().wait_for(is_current)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(Error::Unavailable("its changes do not arrive".into())),
        }
    }
}

impl MirrorState {
    fn replace(&self, page: Page) {
        let items: BTreeMap<_, _> = page.items.into_iter().map(|item| (item.key.clone(), item)).collect();
        let version = self.snapshot.borrow().version + 1;
        let earlier = self.snapshot.send_replace(Snapshot { items, revision: page.revision, version }).items;
        let later = &self.snapshot.borrow().items;
        let added = later.keys().filter(|key| !earlier.contains_key(*key));
        for key in earlier.keys().chain(added).filter(|key| earlier.get(*key) != later.get(*key)) {
            let _ = self.changed_keys.send(key.clone());
        }
    }

    fn apply(&self, changes: Vec<Change>) {
        let keys: Vec<_> = changes.iter().map(|change| change.key.clone()).collect();
        self.snapshot.send_modify(|snapshot| {
            snapshot.version += 1;
            for Change { key, value, revision, .. } in changes {
                snapshot.revision = revision;
                // A later page of the listing may already be ahead of this change.
                if snapshot.get(&key).is_some_and(|item| item.revision > revision) {
                    continue;
                }
                match value {
                    Some(value) => snapshot.items.insert(key.clone(), Item { key, value, revision }),
                    None => snapshot.items.remove(&key),
                };
            }
        });
        keys.into_iter().for_each(|key| drop(self.changed_keys.send(key)));
    }
}

async fn follow(metadata: Metadata, prefix: &'static str, state: Arc<MirrorState>) {
    let mut warned_at = None::<Instant>;
    let mut report = |error: Error| {
        // A watcher that fell behind only has to list again.
        if error != Error::Compacted && warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            warned_at = Some(Instant::now());
            tracing::warn!(prefix, %error, "this node's copy of the metadata misses changes until it is read again");
        }
    };
    loop {
        let revision = state.snapshot.borrow().revision;
        let mut watch = metadata.watch(prefix, revision);
        while let Some(Ok(changes)) = watch.next().await.map(|next| next.map_err(&mut report)) {
            state.apply(changes);
        }
        let mut backoff = Backoff::from_millis(20, 1000);
        loop {
            backoff.wait().await;
            match metadata.list_all(prefix).await {
                Ok(page) => break state.replace(page),
                Err(error) => report(error),
            }
        }
    }
}
