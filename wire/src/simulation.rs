//! The seam through which a simulation runs many nodes on one runtime.
//!
//! A task belongs to the host of the task that spawned it. It runs only while that host does, and it dials through it.

use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::Either;

use crate::transport::Dialer;

/// One run of a simulated process.
pub trait Host: Dialer {
    /// Pending while the process is paused, and for ever once it has crashed.
    fn poll_running(&self, context: &mut Context<'_>) -> Poll<()>;
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<dyn Host>>> = const { RefCell::new(None) };
}

pub(crate) fn current_host() -> Option<Arc<dyn Host>> {
    CURRENT.with_borrow(Clone::clone)
}

/// Makes `work`, and every task that descends from it, a part of `host`.
pub fn run_on<F: Future>(host: Arc<dyn Host>, work: F) -> impl Future<Output = F::Output> {
    Hosted { host, work: Some(Box::pin(work)) }
}

pub(crate) fn on_current_host<F: Future>(work: F) -> impl Future<Output = F::Output> {
    match current_host() {
        Some(host) => Either::Left(run_on(host, work)),
        None => Either::Right(work),
    }
}

struct Hosted<F> {
    host: Arc<dyn Host>,
    work: Option<Pin<Box<F>>>,
}

impl<F> Hosted<F> {
    fn enter<T>(&mut self, step: impl FnOnce(&mut Option<Pin<Box<F>>>) -> T) -> T {
        let outer = CURRENT.replace(Some(self.host.clone()));
        let output = step(&mut self.work);
        CURRENT.set(outer);
        output
    }
}

impl<F: Future> Future for Hosted<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        ready!(self.host.poll_running(context));
        self.enter(|work| work.as_mut().map_or(Poll::Pending, |work| work.as_mut().poll(context)))
    }
}

impl<F> Drop for Hosted<F> {
    /// Destructors spawn tasks too.
    fn drop(&mut self) {
        self.enter(|work| *work = None);
    }
}
