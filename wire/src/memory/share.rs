use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Mutex, Notify};

/// [`Charge::cover`] moves in these steps, so that a holder whose needs waver seldom touches the shared count.
const STEP_BYTES: usize = 16 << 10;

/// One part of the memory budget.
#[derive(Clone, Debug)]
pub struct Share(Arc<Books>);

#[derive(Debug)]
struct Books {
    limit: usize,
    used: AtomicUsize,
    /// The bytes that those in line wait for.
    awaited: AtomicUsize,
    /// Held by the first in line.
    turn: Mutex<()>,
    refunded: Notify,
}

/// Bytes of a [`Share`], which go back when this is dropped.
#[derive(Debug)]
pub struct Charge {
    share: Share,
    bytes: usize,
}

struct InLine<'a>(&'a Books, usize);

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        self.0.awaited.fetch_sub(self.1, SeqCst);
    }
}

impl Share {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Books {
            limit,
            used: 0.into(),
            awaited: 0.into(),
            turn: Mutex::new(()),
            refunded: Notify::new(),
        }))
    }

    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub fn used(&self) -> usize {
        self.0.used.load(SeqCst)
    }

    pub fn free(&self) -> usize {
        self.limit().saturating_sub(self.used())
    }

    /// Whether those who sit on it have to give way.
    pub fn is_scarce(&self) -> bool {
        self.free() < self.limit() / 4
    }

    pub(crate) fn awaited(&self) -> usize {
        self.0.awaited.load(SeqCst)
    }

    /// For what is in memory already. It may take the share beyond its limit.
    pub fn charge(&self, bytes: usize) -> Charge {
        let mut charge = Charge { share: self.clone(), bytes: 0 };
        charge.set(bytes);
        charge
    }

    /// `None` if there is no room, or others are waiting. More than the whole share costs the whole share.
    pub fn try_take(&self, bytes: usize) -> Option<Charge> {
        if self.awaited() == 0 { self.take_if_free(bytes) } else { None }
    }

    /// Waits for room, in turn.
    pub async fn take(&self, bytes: usize) -> Charge {
        // No refund would wake one that waits for nothing.
        if let Some(charge) = if bytes == 0 { Some(self.charge(0)) } else { self.try_take(bytes) } {
            return charge;
        }
        self.0.awaited.fetch_add(bytes, SeqCst);
        let _in_line = InLine(&self.0, bytes);
        let _turn = self.0.turn.lock().await;
        loop {
            if let Some(charge) = self.take_if_free(bytes) {
                return charge;
            }
            self.0.refunded.notified().await;
        }
    }

    fn take_if_free(&self, bytes: usize) -> Option<Charge> {
        let (bytes, mut used) = (bytes.min(self.limit()), self.used());
        while used + bytes <= self.limit() {
            match self.0.used.compare_exchange_weak(used, used + bytes, SeqCst, SeqCst) {
                Ok(_) => return Some(Charge { share: self.clone(), bytes }),
                Err(now) => used = now,
            }
        }
        None
    }
}

impl Charge {
    pub fn share(&self) -> &Share {
        &self.share
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// What it may grow by: a holder may have as much as is still free.
    ///
    /// One greedy holder thus gets half of a share, and n of them leave 1/(n + 1) of it to the modest.
    pub fn room(&self) -> usize {
        self.share.free().saturating_sub(self.bytes) / 2
    }

    pub fn set(&mut self, bytes: usize) {
        let (books, before) = (&self.share.0, std::mem::replace(&mut self.bytes, bytes));
        if bytes > before {
            books.used.fetch_add(bytes - before, SeqCst);
        } else if bytes < before {
            books.used.fetch_sub(before - bytes, SeqCst);
            if books.awaited.load(SeqCst) > 0 {
                books.refunded.notify_one();
            }
        }
    }

    /// Like [`Charge::set`], in whole steps.
    pub fn cover(&mut self, bytes: usize) {
        self.set(bytes / STEP_BYTES * STEP_BYTES);
    }

    /// Moves up to that many of its bytes to a new charge.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { share: self.share.clone(), bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn those_who_wait_are_served_in_turn() {
        let share = Share::new(100);
        let held = share.take(60).await;
        let (mut large, mut small) = (Box::pin(share.take(500)), Box::pin(share.take(10)));
        assert!((&mut large).now_or_never().is_none() && (&mut small).now_or_never().is_none());
        assert!(share.try_take(1).is_none());
        drop(held);
        assert_eq!(large.await.bytes(), 100);
        drop(small);
        assert_eq!((share.used(), share.awaited()), (0, 0));
    }

    #[test]
    fn nothing_can_be_taken_at_once_from_a_share_that_is_overdrawn() {
        let share = Share::new(100);
        let _held = share.charge(150);
        assert_eq!(share.take(0).now_or_never().map(|charge| charge.bytes()), Some(0));
    }

    #[test]
    fn greedy_holders_leave_room_for_a_modest_one() {
        let share = Share::new(1 << 20);
        let mut greedy: Vec<_> = (0..7).map(|_| share.charge(0)).collect();
        for _ in 0..1000 {
            greedy.iter_mut().for_each(|charge| charge.set(charge.bytes() + charge.room().min(1000)));
        }
        assert!((120_000..140_000).contains(&share.free()), "{}", share.free());
    }
}
