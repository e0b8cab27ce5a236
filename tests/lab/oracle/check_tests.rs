//! Tests, without a server, that the oracle reports each violation and accepts a correct recovery.

use super::{
    check::{LoserHistory, SeedChecker, SeedHistory, Violation},
    generator::{WorkloadPhase, generate_log, is_final_operation},
    operation::{ObjectChange, ObjectId, ObjectState, OperationKind, OperationLog, WorkloadDataset, WorkloadOperation},
    statement::{DataStatement, ListedRecord, StatementSalvage},
};
use crate::cluster::LabSystem;
use itertools::Itertools;

fn build_record_id(key: &str) -> ObjectId {
    ObjectId::Record { dataset: WorkloadDataset::Main, key: key.into() }
}

/// Parses operations that are separated by spaces: `a=1` writes, `a` deletes, and `a,b=1` is a transaction.
fn parse_log(initial_state: &ObjectState, text: &str) -> OperationLog {
    let mut log = OperationLog::from_state(initial_state.clone());
    for operation in text.split_whitespace() {
        let parse_change = |write: &str| {
            let (key, value) = write.split_once('=').map_or((write, None), |(key, value)| (key, Some(value.into())));
            ObjectChange::apply_write(&mut log.final_state, build_record_id(key), value)
        };
        let changes = operation.split(',').map(parse_change).collect_vec();
        let kind = if changes.len() > 1 { OperationKind::Transaction } else { OperationKind::Write };
        log.operations.push(WorkloadOperation { namespace: String::new(), kind, changes });
    }
    log
}

/// Builds a statement whose salvage of node 4 lists the space-separated `keys`.
fn build_statement(keys: &str, unsalvaged_nodes: &[usize]) -> DataStatement {
    let build_record = |key| ListedRecord { dataset: "/".into(), key: format!("/s000000/main/{key}"), cause: None };
    let salvage =
        StatementSalvage { loser_nodes: vec![4], records: keys.split_whitespace().map(build_record).collect() };
    DataStatement { salvages: vec![salvage], unsalvaged_nodes: unsalvaged_nodes.into(), ..DataStatement::default() }
}

/// Both sides start with `a=0`. The loser consists of nodes 4 and 5.
fn list_violations(
    winner_operations: &str,
    loser: &str,
    cluster_operations: &str,
    statement: &DataStatement,
) -> Vec<Violation> {
    let base_log = parse_log(&ObjectState::new(), "a=0");
    let loser =
        LoserHistory { node_numbers: &[4, 5], log: parse_log(&base_log.final_state, loser), surviving_state: None };
    let history = SeedHistory {
        seed: 0,
        winner_log: parse_log(&base_log.final_state, winner_operations),
        base_log,
        losers: vec![loser],
    };
    let cluster_state = &parse_log(&ObjectState::new(), cluster_operations).final_state;
    let checker =
        SeedChecker { system: LabSystem::Etcd, history: &history, statement, cluster_state, has_provable_fork: true };
    checker.check_seed().violations.into_iter().map(|(violation, _)| violation).collect()
}

#[test]
fn reports_exactly_the_expected_violations() {
    use Violation::*;
    // Columns: winner operations, loser operations, cluster state, keys in the statement, expected violations.
    let cases: [(&str, &str, &str, &str, &[Violation]); 17] = [
        ("", "b=1", "a=0 b=1", "", &[]),
        ("", "b=1", "a=0", "b", &[InsertNotRestored]),
        ("a", "b=1", "", "b", &[]),
        ("a", "b=1", "", "", &[Unaccounted]),
        ("", "a", "a=0", "", &[Unaccounted]),
        ("a=1", "a", "a=1", "", &[Unaccounted]),
        ("a a=1", "a", "a=1", "", &[]),
        ("", "b=1 b", "a=0", "", &[]),
        ("a=1", "a=2", "a=2", "a", &[WinnerOverwritten]),
        ("b=1", "", "a=0", "", &[WinnerOverwritten]),
        ("a", "", "a=0", "", &[DeleteUndone]),
        ("b=1 b", "b=2", "a=0 b=2", "", &[DeleteUndone]),
        ("", "b=1 b=2", "a=0 b=1", "b", &[UnexpectedValue]),
        ("", "a,b=1", "a=0 b=1", "a", &[PartialTransaction]),
        ("", "a,b=1 b=2", "a=0 b=2", "a", &[PartialTransaction]),
        ("", "a,b=1", "a=0", "a b", &[]),
        ("a", "a,b=1", "b=1", "", &[]),
    ];
    for (winner_operations, loser_operations, cluster_operations, listed_keys, expected_violations) in cases {
        let violations = list_violations(
            winner_operations,
            loser_operations,
            cluster_operations,
            &build_statement(listed_keys, &[]),
        );
        assert_eq!(
            violations, expected_violations,
            "winner {winner_operations:?}, loser {loser_operations:?}, cluster {cluster_operations:?}"
        );
    }
}

#[test]
fn covers_only_read_node_with_unsalvaged_entry() {
    let check_unsalvaged_node =
        |unsalvaged_node| list_violations("", "a=1", "a=0", &build_statement("", &[unsalvaged_node]));
    assert_eq!(check_unsalvaged_node(4), []);
    assert_eq!(check_unsalvaged_node(5), [Violation::Unaccounted]);
}

#[test]
fn generates_deterministic_log_with_mix_by_seed() {
    for system in [LabSystem::OpenSearch, LabSystem::ZooKeeper, LabSystem::MongoDb, LabSystem::Etcd] {
        for seed in 0..50 {
            let base_log = generate_log(system, seed, WorkloadPhase::BeforeSplit, ObjectState::new());
            let [first_log, second_log] =
                [(); 2].map(|()| generate_log(system, seed, WorkloadPhase::Winner, base_log.final_state.clone()));
            assert_eq!(serde_json::json!(first_log.operations), serde_json::json!(second_log.operations));
            assert_eq!(first_log.has_deletes(), seed % 3 != 1, "{system:?}, seed {seed}");
            assert!(first_log.operations.is_sorted_by_key(is_final_operation), "{system:?}, seed {seed}");
        }
    }
}
