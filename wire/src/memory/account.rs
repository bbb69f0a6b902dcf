use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::Notify;

use super::{Charge, Share};

/// What other accounts give back is not announced.
const ROOM_POLL: Duration = Duration::from_millis(100);

/// What one connection has of a [`Share`], in pieces that other tasks give back.
#[derive(Clone, Debug)]
pub struct Account(Arc<Balance>);

#[derive(Debug)]
struct Balance {
    share: Share,
    held: AtomicUsize,
    refunded: Notify,
}

/// One piece of an [`Account`], which goes back when this is dropped.
#[derive(Debug)]
pub struct Debit {
    account: Account,
    charge: Charge,
}

impl Account {
    pub fn new(share: &Share) -> Self {
        Self(Arc::new(Balance { share: share.clone(), held: 0.into(), refunded: Notify::new() }))
    }

    /// By the rule of [`Charge::room`]. An empty account always has room, so nobody waits for another to finish.
    pub fn has_room(&self) -> bool {
        self.0.held.load(SeqCst) <= self.0.share.free()
    }

    pub async fn room(&self) {
        while !self.has_room() {
            let refunded = self.0.refunded.notified();
            if !self.has_room() {
                let _ = tokio::time::timeout(ROOM_POLL, refunded).await;
            }
        }
    }

    /// For what is in memory already.
    pub fn charge(&self, bytes: usize) -> Debit {
        self.enter(self.0.share.charge(bytes))
    }

    pub fn try_take(&self, bytes: usize) -> Option<Debit> {
        self.0.share.try_take(bytes).map(|charge| self.enter(charge))
    }

    /// Waits for room in the account, and then in the share.
    pub async fn take(&self, bytes: usize) -> Debit {
        self.room().await;
        self.enter(self.0.share.take(bytes).await)
    }

    fn enter(&self, charge: Charge) -> Debit {
        self.0.held.fetch_add(charge.bytes(), SeqCst);
        Debit { account: self.clone(), charge }
    }
}

impl Debit {
    /// Moves up to that many of its bytes to a new piece.
    pub fn split_off(&mut self, bytes: usize) -> Self {
        Self { account: self.account.clone(), charge: self.charge.split_off(bytes) }
    }
}

impl Drop for Debit {
    fn drop(&mut self) {
        self.account.0.held.fetch_sub(self.charge.bytes(), SeqCst);
        self.charge.set(0);
        self.account.0.refunded.notify_waiters();
    }
}
