//! Progress reporting and rate limiting for long reads.

use std::{
    num::NonZeroU64,
    sync::{Mutex, PoisonError},
    time::Duration,
};
use tokio::time::Instant;

#[derive(Default)]
pub struct ReadProgress {
    state: Mutex<ReadProgressState>,
    /// The maximum number of records per second, over all reads.
    rate_limit: Option<NonZeroU64>,
}

#[derive(Default)]
struct ReadProgressState {
    stage: &'static str,
    completed_count: u64,
    total_count: u64,
    /// The earliest time at which `rate_limit` permits the next read.
    next_read_at: Option<Instant>,
}

impl ReadProgress {
    pub fn with_rate_limit(rate_limit: Option<NonZeroU64>) -> Self {
        Self { rate_limit, ..Self::default() }
    }

    fn access_state<T>(&self, accessor: impl FnOnce(&mut ReadProgressState) -> T) -> T {
        accessor(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn begin_stage(&self, stage: &'static str, total_count: u64) {
        self.access_state(|state| (state.stage, state.completed_count, state.total_count) = (stage, 0, total_count));
    }

    pub fn add_completed_records(&self, record_count: u64) {
        self.access_state(|state| state.completed_count += record_count);
    }

    /// Adds `record_count` to the progress, and sleeps as long as `rate_limit` requires.
    pub async fn add_records_and_throttle(&self, record_count: u64) {
        self.add_completed_records(record_count);
        if let Some(rate_limit) = self.rate_limit {
            let delay = Duration::from_secs_f64(record_count as f64 / rate_limit.get() as f64);
            let next_read_at = self.access_state(|state| {
                *state
                    .next_read_at
                    .insert(state.next_read_at.max(Some(Instant::now())).unwrap_or_else(Instant::now) + delay)
            });
            tokio::time::sleep_until(next_read_at).await;
        }
    }

    /// Caps `requested_count` at half of `rate_limit`, so that one page cannot exceed the per-second limit.
    pub fn get_page_size(&self, requested_count: usize) -> usize {
        self.rate_limit.map_or(requested_count, |rate_limit| {
            requested_count.min(usize::try_from(rate_limit.get().div_ceil(2)).unwrap_or(requested_count))
        })
    }

    /// Returns the stage, its completed record count, and its expected record count (0 if unknown).
    pub fn get_status(&self) -> (&'static str, u64, u64) {
        self.access_state(|state| (state.stage, state.completed_count, state.total_count))
    }

    pub fn format_status(&self) -> String {
        match self.get_status() {
            ("", ..) => "Connecting".into(),
            (stage, completed_count, 0) => format!("{stage}: {completed_count}"),
            (stage, completed_count, total_count) => format!("{stage}: {completed_count} of about {total_count}"),
        }
    }
}
