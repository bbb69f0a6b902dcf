//! Simulated machines, and the processes that run on them.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use geminga_wire::clock::{Clock, Millis};
use geminga_wire::simulation::{Host, run_on};
use geminga_wire::transport::{Dialer, Stream};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::world::world;
use crate::{chance, trace};

const TRUE_TIME_AT_START: Millis = 1_800_000_000_000;
const POLLS_IN_AN_INSTANT_MAX: u64 = 1_000_000;

pub fn true_time() -> Millis {
    TRUE_TIME_AT_START + trace::now()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Metadata,
    Bookie,
    Broker,
    Client,
    /// Another cluster, whole.
    Abroad,
}

pub struct Machine {
    pub name: &'static str,
    pub role: Role,
    pub state: Mutex<MachineState>,
}

#[derive(Default)]
pub struct MachineState {
    /// It answers no packet, not even with a reset.
    pub is_off: bool,
    /// A fault has it, and will start it again.
    pub is_taken: bool,
    pub process: Option<Arc<Process>>,
    /// How far its clock is off: by so little that peers accept it, and by more.
    pub skew: i64,
    pub jump: i64,
    pub jump_at_start: i64,
    /// Until then it may not know that its lease has ended.
    pub deluded_until: u64,
}

impl Machine {
    pub fn new(name: String, role: Role) -> &'static Self {
        Box::leak(Box::new(Self { name: name.leak(), role, state: Mutex::default() }))
    }

    pub fn process(&self) -> Option<Arc<Process>> {
        self.state.lock().process.clone().filter(|process| !process.is_dead())
    }

    pub fn new_process(&'static self) -> Arc<Process> {
        let process = Arc::new_cyclic(|this| Process { machine: self, this: this.clone(), state: Mutex::default() });
        let mut state = self.state.lock();
        (state.is_off, state.process) = (false, Some(process.clone()));
        process
    }
}

pub struct Process {
    pub machine: &'static Machine,
    this: std::sync::Weak<Process>,
    state: Mutex<ProcessState>,
}

#[derive(Default)]
struct ProcessState {
    is_dead: bool,
    pauses: u32,
    resumed_at: Option<u64>,
    paused_tasks: Vec<Waker>,
    on_terminate: Option<BoxFuture<'static, ()>>,
}

impl Process {
    pub fn spawn<T: Send + 'static>(self: &Arc<Self>, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        tokio::spawn(run_on(self.clone(), work))
    }

    pub fn is_dead(&self) -> bool {
        self.state.lock().is_dead
    }

    /// Its tasks are never polled again, and no destructor runs.
    pub fn kill(&self, loses_power: bool) {
        self.machine.state.lock().is_off |= loses_power;
        if !std::mem::replace(&mut self.state.lock().is_dead, true) {
            world().network.drop_connections_of(self, loses_power);
        }
    }

    pub fn on_terminate(&self, stop: impl Future<Output = ()> + Send + 'static) {
        self.state.lock().on_terminate = Some(Box::pin(stop));
    }

    pub fn has_started(&self) -> bool {
        self.state.lock().on_terminate.is_some()
    }

    /// Begins what SIGTERM would.
    pub fn terminate(self: &Arc<Self>) -> Option<JoinHandle<()>> {
        let stop = self.state.lock().on_terminate.take();
        stop.map(|stop| self.spawn(stop))
    }

    pub fn pause(&self) {
        self.state.lock().pauses += 1;
    }

    pub fn resume(&self) {
        let mut state = self.state.lock();
        (state.pauses, state.resumed_at) = (state.pauses - 1, Some(trace::now()));
        fastrand::shuffle(&mut state.paused_tasks);
        state.paused_tasks.drain(..).for_each(Waker::wake);
    }

    /// What it sends now, it may have decided before a pause.
    pub fn has_just_resumed(&self) -> bool {
        self.state.lock().resumed_at == Some(trace::now())
    }
}

impl Host for Process {
    fn poll_running(&self, context: &mut Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        if state.is_dead {
            return Poll::Pending;
        } else if state.pauses > 0 {
            state.paused_tasks.push(context.waker().clone());
            return Poll::Pending;
        } else if world().plan.preemption.is_some_and(chance::one_in) {
            // Other tasks overtake this one, as on a runtime with many threads.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        thread_local!(static POLLS: Cell<(u64, u64)> = const { Cell::new((0, 0)) });
        let ((instant, polls), now) = (POLLS.get(), trace::now());
        ensure!(polls < POLLS_IN_AN_INSTANT_MAX, "no busy loop", "{} never waits", self.machine.name);
        POLLS.set((now, if instant == now { polls + 1 } else { 0 }));
        trace::set_speaker(self.machine.name);
        Poll::Ready(())
    }

    fn disk_latency(&self) -> Duration {
        let is_slow = world().plan.disk_latency_max > 0 && chance::one_in(3);
        Duration::from_millis(if is_slow { chance::spread(1, world().plan.disk_latency_max) } else { 0 })
    }
}

impl Dialer for Process {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(world().network.dial(self.this.upgrade().unwrap(), address))
    }
}

impl Clock for Process {
    fn now(&self) -> Millis {
        let state = self.machine.state.lock();
        true_time().saturating_add_signed(state.skew + state.jump)
    }

    fn host(&self) -> u64 {
        let is_shared = world().plan.is_one_host && self.machine.role != Role::Abroad;
        if is_shared { 1 } else { geminga_wire::stable_hash(&[self.machine.name.as_bytes()]) }
    }
}
