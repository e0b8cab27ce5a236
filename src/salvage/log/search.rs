//! Skips the common prefix of two logs with a number of seeks that is logarithmic in its length.
//!
//! Bisection on equality alone is unsound: after a faulty rejoin, the newest entries agree while older ones
//! do not. But one leader writes one sequence, so the first fork directly follows the last entry of a term
//! on at least one side. The logs are therefore compared at the end of each term, oldest first.

use super::{LogCoordinate, LogInspector};
use crate::salvage::{OperationLogEntry, RecordStore};
use anyhow::{Context, Result};
use futures_util::{TryStreamExt, future::try_join};

/// A term's last entry plus several entries of the next term, because two leaders' first entries can be identical.
const WINDOW_SIZE: usize = 4;
/// A position has seconds in its high 32 bits and a counter in its low 32 bits. Each half is searched in turn.
const SEARCH_UNITS: [u64; 2] = [1 << 32, 1];

pub trait SeekableLog {
    async fn seek_entry(&self, start_position: u64) -> Result<Option<LogCoordinate>>;
    /// Returns the first `WINDOW_SIZE` entries at or after `start_position`.
    async fn read_window(&self, start_position: u64) -> Result<Vec<OperationLogEntry>>;
}

#[derive(Clone, Copy)]
pub struct StoreLog<'a> {
    pub store: &'a dyn RecordStore,
    pub inspector: &'a dyn LogInspector,
}

impl SeekableLog for StoreLog<'_> {
    async fn seek_entry(&self, start_position: u64) -> Result<Option<LogCoordinate>> {
        self.inspector.seek_entry(start_position).await
    }

    async fn read_window(&self, start_position: u64) -> Result<Vec<OperationLogEntry>> {
        let mut pages = self.store.stream_log(start_position).await?.context("the store has no log")?;
        let mut window = Vec::new();
        while window.len() < WINDOW_SIZE
            && let Some(page) = pages.try_next().await?
        {
            window.extend(page);
        }
        window.truncate(WINDOW_SIZE);
        Ok(window)
    }
}

/// The position of the last entry that has the term of the entry at `start_position`.
async fn find_term_end(log: &impl SeekableLog, start_position: u64) -> Result<u64> {
    let first_entry = log.seek_entry(start_position).await?.filter(|entry| entry.position == start_position);
    let term = first_entry.context("the log was truncated or rolled back while it was being searched")?.term;
    let mut last_position = start_position;
    for unit in SEARCH_UNITS {
        // No entry of `term` is at or after `upper_bound * unit`. `step` grows until `upper_bound` is found.
        let (mut upper_bound, mut step) = (None, 1_u64);
        loop {
            let lower_bound = last_position / unit;
            let probe_index = match upper_bound {
                Some(upper_bound) => lower_bound.midpoint(upper_bound),
                None => lower_bound.saturating_add(step).min(u64::MAX / unit),
            };
            if probe_index <= lower_bound {
                break;
            }
            match log.seek_entry(probe_index * unit).await? {
                Some(entry) if entry.term == term && entry.position >= probe_index * unit => {
                    last_position = entry.position
                }
                _ => upper_bound = Some(probe_index),
            }
            step = step.saturating_mul(8);
        }
    }
    Ok(last_position)
}

/// Given identical entries at `start_position`, returns a position up to which the logs are identical. It is the last
/// such position if the fork is at the end of a term; otherwise a forward scan from it finds the fork.
pub async fn skip_common_prefix<L: SeekableLog>([loser, winner]: &[L; 2], start_position: u64) -> Result<u64> {
    let mut verified_position = start_position;
    loop {
        let term_end_positions =
            try_join(find_term_end(loser, verified_position), find_term_end(winner, verified_position)).await?;
        let boundary_position = term_end_positions.0.min(term_end_positions.1);
        let windows = try_join(loser.read_window(boundary_position), winner.read_window(boundary_position)).await?;
        let identical_count =
            windows.0.iter().zip(&windows.1).take_while(|(left, right)| left.bytes == right.bytes).count();
        match identical_count {
            0 => return Ok(verified_position),
            WINDOW_SIZE if windows.0[1].position > boundary_position => verified_position = windows.0[1].position,
            _ => return Ok(boundary_position),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;
    use std::cell::Cell;

    /// An entry's coordinate, and the id of the leader that wrote it, which substitutes for its content.
    type TestEntry = (LogCoordinate, u64);

    struct TestLog<'a> {
        entries: &'a [TestEntry],
        request_count: Cell<u32>,
    }

    impl TestLog<'_> {
        fn get_suffix(&self, start_position: u64) -> &[TestEntry] {
            self.request_count.update(|count| count + 1);
            &self.entries[self.entries.partition_point(|entry| entry.0.position < start_position)..]
        }
    }

    impl SeekableLog for TestLog<'_> {
        async fn seek_entry(&self, start_position: u64) -> Result<Option<LogCoordinate>> {
            Ok(self.get_suffix(start_position).first().map(|entry| entry.0))
        }

        async fn read_window(&self, start_position: u64) -> Result<Vec<OperationLogEntry>> {
            let encode_entry = |entry: &TestEntry| OperationLogEntry {
                position: entry.0.position,
                bytes: format!("{entry:?}").into(),
            };
            Ok(self.get_suffix(start_position).iter().take(WINDOW_SIZE).map(encode_entry).collect())
        }
    }

    /// Appends entries by the current leader, or by a new one in the next term.
    fn append_entries(log: &mut Vec<TestEntry>, entry_count: usize, is_election: bool, rng: &mut fastrand::Rng) {
        let (LogCoordinate { mut position, term }, leader_id) = *log.last().unwrap();
        let (term, leader_id) =
            if is_election { (Some(term.unwrap_or(0) + 1), rng.u64(..)) } else { (term, leader_id) };
        for _ in 0..entry_count {
            position = if rng.u8(..20) == 0 { ((position >> 32) + rng.u64(1..12)) << 32 | 1 } else { position + 1 };
            log.push((LogCoordinate { position, term }, leader_id));
        }
    }

    fn create_log() -> Vec<TestEntry> {
        vec![(LogCoordinate { position: 1_800_000_000 << 32 | 1, term: None }, 0)]
    }

    fn find_fork_by_scan(logs: &[Vec<TestEntry>; 2]) -> u64 {
        logs[0].iter().zip(&logs[1]).take_while(|(left, right)| left == right).last().unwrap().0.0.position
    }

    /// Returns the position and the number of requests to the first log.
    fn run_search(logs: &[Vec<TestEntry>; 2]) -> (u64, u32) {
        let start_position = logs[0][0].0.position;
        let logs = logs.each_ref().map(|entries| TestLog { entries, request_count: Cell::new(0) });
        (skip_common_prefix(&logs, start_position).now_or_never().unwrap().unwrap(), logs[0].request_count.get())
    }

    #[test]
    fn matches_forward_scan_on_random_logs() {
        let mut rejoin_count = 0;
        for seed in 0..3000 {
            let (rng, mut shared_log) = (&mut fastrand::Rng::with_seed(seed), create_log());
            for _ in 0..rng.usize(..5) {
                append_entries(&mut shared_log, rng.usize(1..60), true, rng);
            }
            let (mut logs, continuing_side) = ([shared_log.clone(), shared_log], rng.usize(..3));
            for (side_index, log) in logs.iter_mut().enumerate() {
                append_entries(log, if side_index == continuing_side { rng.usize(..40) } else { 0 }, false, rng);
                for _ in 0..rng.usize(..3) {
                    append_entries(log, rng.usize(1..40), true, rng);
                }
            }
            let expected = find_fork_by_scan(&logs);
            // A member whose last optime also exists in the other log rejoins without a rollback.
            let collision = logs[0].iter().enumerate().rev().find_map(|(index, entry)| {
                Some((index, logs[1].iter().position(|other| other.0 == entry.0 && other != entry)?))
            });
            if let Some((loser_index, winner_index)) = collision.filter(|_| rng.bool()) {
                let [loser, winner] = &mut logs;
                append_entries(winner, 30, rng.bool(), rng);
                loser.splice(loser_index + 1.., winner[winner_index + 1..].iter().copied());
                rejoin_count += 1;
            }
            assert_eq!(find_fork_by_scan(&logs), expected);
            let position = run_search(&logs).0;
            // The forward scan that follows covers at most the rest of one window.
            let remaining_count =
                logs[0].iter().filter(|entry| (position..expected).contains(&entry.0.position)).count();
            assert!(position <= expected && remaining_count < WINDOW_SIZE, "seed {seed}: {position} for {expected}");
        }
        assert!(rejoin_count > 100, "{rejoin_count}");
    }

    #[test]
    fn defers_fork_inside_a_term_to_forward_scan() {
        let mut log = create_log();
        append_entries(&mut log, 100, true, &mut fastrand::Rng::with_seed(1));
        let mut logs = [log.clone(), log];
        logs[0][50..].iter_mut().for_each(|entry| entry.1 = 0);
        assert_eq!(run_search(&logs).0, logs[0][1].0.position);
    }

    #[test]
    fn skips_a_million_common_entries_in_under_50_requests() {
        let (rng, mut log) = (&mut fastrand::Rng::with_seed(1), create_log());
        append_entries(&mut log, 1_000_000, true, rng);
        let mut logs = [log.clone(), log];
        logs.iter_mut().for_each(|log| append_entries(log, 100, true, rng));
        let (position, request_count) = run_search(&logs);
        assert!(position == find_fork_by_scan(&logs) && request_count < 50, "{request_count}");
    }
}
