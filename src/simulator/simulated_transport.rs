//! Implements `Transport` for a simulation.

use super::Simulation;
use crate::{
    model::request::{RequestOutcome, TransportRequest, UtcTime},
    transport::Transport,
};
use futures_util::{FutureExt, future::BoxFuture};
use std::{
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

pub struct SimulatedTransport {
    simulation: Mutex<Simulation>,
    started_at: UtcTime,
    /// Unlike the simulation's clock, this is never rewound, so journal timestamps stay monotonic.
    elapsed_seconds: AtomicI64,
    /// The maximum wall-clock duration of `sleep_for`. It does not affect simulated time.
    tick_interval: Duration,
}

impl SimulatedTransport {
    pub fn new(simulation: Simulation, started_at: UtcTime, tick_interval: Duration) -> Self {
        Self { simulation: Mutex::new(simulation), started_at, elapsed_seconds: AtomicI64::new(0), tick_interval }
    }

    pub fn with_simulation<T>(&self, callback: impl FnOnce(&mut Simulation) -> T) -> T {
        callback(&mut self.simulation.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn advance_tick(&self) {
        self.with_simulation(Simulation::advance_tick);
        self.elapsed_seconds.fetch_add(1, Ordering::Relaxed);
    }
}

impl Transport for SimulatedTransport {
    fn send_request(&self, request: TransportRequest, _: Duration) -> BoxFuture<'static, RequestOutcome> {
        std::future::ready(self.with_simulation(|simulation| simulation.handle_request(&request))).boxed()
    }

    fn get_current_time(&self) -> UtcTime {
        self.started_at + chrono::Duration::seconds(self.elapsed_seconds.load(Ordering::Relaxed))
    }

    fn sleep_for(&self, duration: Duration) -> BoxFuture<'static, ()> {
        if self.tick_interval.is_zero() {
            tokio::task::yield_now().boxed()
        } else {
            tokio::time::sleep(duration.min(self.tick_interval)).boxed()
        }
    }
}
