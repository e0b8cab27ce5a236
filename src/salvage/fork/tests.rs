//! Tests `excludes_hidden_deletes` against generated histories in which every operation is known.

use super::{ForkBounds, find_forks};
use crate::salvage::{DatasetShard, ListingEntry, RecordVersion, ShardPosition, WriteCounters};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
};

#[derive(Clone, Copy, Debug)]
enum SimulatedWrite {
    Index(u8),
    IndexWithExternalVersion(u8, u64),
    /// Consumes a position even if the key is absent.
    Delete(u8),
    /// A failed write, which consumes a position and increments no counter.
    NoOp,
    /// Resets the counters.
    Restart,
}
use SimulatedWrite::*;

#[derive(Clone, Default)]
struct ForkTestReplica {
    records: BTreeMap<u8, ListingEntry>,
    position: u64,
    counters: WriteCounters,
}

impl ForkTestReplica {
    /// Returns the keys that existed at any time from the first operation on.
    fn apply_operations(&mut self, operations: &[SimulatedWrite], tag: u64) -> BTreeSet<u8> {
        let mut existing_keys: BTreeSet<u8> = self.records.keys().copied().collect();
        for &operation in operations {
            self.position += u64::from(!matches!(operation, Restart));
            let (key, write_count) = match operation {
                Index(key) => (key, self.records.get(&key).map_or(1, |entry| entry.write_count + 1)),
                IndexWithExternalVersion(key, write_count) => (key, write_count),
                Delete(key) => {
                    self.records.remove(&key);
                    self.counters.delete_count += 1;
                    continue;
                }
                Restart => {
                    self.counters = WriteCounters::default();
                    continue;
                }
                NoOp => continue,
            };
            let changed_version = RecordVersion { position: self.position, tag };
            let created_version = if write_count == 1 { changed_version } else { RecordVersion::default() };
            self.records
                .insert(key, ListingEntry { created_version, changed_version, write_count, ..ListingEntry::default() });
            self.counters.index_count += 1;
            existing_keys.insert(key);
        }
        existing_keys
    }

    fn build_shard(&self, has_counters: bool) -> DatasetShard {
        DatasetShard {
            position: Some(ShardPosition { newest_position: self.position, ..ShardPosition::default() }),
            write_counters: has_counters.then_some(self.counters),
            ..DatasetShard::default()
        }
    }
}

struct SplitHistory {
    replicas: [ForkTestReplica; 2],
    existing_keys: [BTreeSet<u8>; 2],
    fork: ForkBounds,
}

fn run_history(shared_operations: &[SimulatedWrite], side_operations: [&[SimulatedWrite]; 2]) -> SplitHistory {
    let mut base_replica = ForkTestReplica::default();
    base_replica.apply_operations(shared_operations, 2);
    let mut replicas = [base_replica.clone(), base_replica];
    let existing_keys =
        [0, 1].map(|side_index| replicas[side_index].apply_operations(side_operations[side_index], side_index as u64));
    let directory = tempfile::tempdir().unwrap();
    let paths = [0, 1].map(|side_index: usize| {
        let path = directory.path().join(side_index.to_string());
        let mut writer = grenad::Writer::new(File::create(&path).unwrap());
        for (key, entry) in &replicas[side_index].records {
            writer.insert([*key], bytemuck::bytes_of(entry)).unwrap();
        }
        writer.finish().unwrap();
        [path]
    });
    let fork = find_forks([&paths[0], &paths[1]], directory.path()).unwrap().remove(&0).unwrap_or_default();
    SplitHistory { replicas, existing_keys, fork }
}

fn generate_operations(rng: &mut fastrand::Rng, operation_count: usize) -> Vec<SimulatedWrite> {
    let generate_operation = |_| match (rng.u8(..16), rng.u8(..8)) {
        (0..9, key) => Index(key),
        (9, key) => IndexWithExternalVersion(key, u64::from(key % 4) + 1),
        (10..14, key) => Delete(key),
        (14, _) => NoOp,
        _ => Restart,
    };
    (0..operation_count).map(generate_operation).collect()
}

#[test]
fn yields_no_false_delete_proof_in_random_histories() {
    // `proof_counts` is indexed by `has_counters`.
    let (mut proof_counts, mut hidden_delete_count) = ([0; 2], 0);
    for seed in 0..5000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // With no shared operation, the datasets are unrelated.
        let operations = [10, 6, 6].map(|max_count| {
            let operation_count = rng.usize(..=max_count);
            generate_operations(&mut rng, operation_count)
        });
        let SplitHistory { replicas, existing_keys, fork } =
            run_history(&operations[0], [&operations[1], &operations[2]]);
        for (side_index, has_counters) in [(0, false), (0, true), (1, false), (1, true)] {
            let is_proven = fork.excludes_hidden_deletes(side_index, &replicas[side_index].build_shard(has_counters));
            for (key, entry) in &replicas[1 - side_index].records {
                if entry.changed_version.position > fork.shared_position
                    && !replicas[side_index].records.contains_key(key)
                {
                    let is_deleted = existing_keys[side_index].contains(key);
                    assert!(!(is_proven && is_deleted), "seed {seed}, side {side_index}, key {key}: {operations:?}");
                    proof_counts[usize::from(has_counters)] += usize::from(is_proven);
                    hidden_delete_count += usize::from(is_deleted);
                }
            }
        }
    }
    assert!(proof_counts[0] > 1000 && proof_counts[1] > proof_counts[0], "{proof_counts:?}");
    assert!(hidden_delete_count > 1000, "{hidden_delete_count}");
}

#[test]
fn evaluates_delete_proof_for_each_operation_kind() {
    let shared_operations = [Index(0), Index(1), Index(2)];
    let cases: [(&[SimulatedWrite], [bool; 2]); 8] = [
        (&[], [true, true]),
        (&[Index(5), Index(0)], [true, true]),
        (&[Delete(0), Index(5)], [true, true]),
        (&[Index(5), Index(5), Delete(0)], [false, true]),
        (&[Index(5), Restart, Index(5)], [false, false]),
        (&[Index(7), Delete(7)], [false, false]),
        (&[Index(7), Delete(7), Restart, Index(5)], [false, false]),
        (&[Delete(1), IndexWithExternalVersion(0, 3)], [false, false]),
    ];
    for (winner_operations, expected) in cases {
        let history = run_history(&shared_operations, [&[Index(7), Index(1)], winner_operations]);
        let proofs = [false, true].map(|has_counters| {
            history.fork.excludes_hidden_deletes(1, &history.replicas[1].build_shard(has_counters))
        });
        assert_eq!(proofs, expected, "{winner_operations:?}");
    }
}
