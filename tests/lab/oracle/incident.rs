//! One incident: the workloads of several seeds, a split, the guided recovery, and the checks on every node.

use super::{
    check::{EffectAccounting, LoserHistory, SeedChecker, SeedHistory, Violation},
    client::{NodeState, apply_operations, read_node_state},
    generator::{WorkloadPhase, generate_log, is_final_operation},
    operation::{ObjectState, OperationKind, OperationLog, WorkloadOperation, format_namespace},
    split::{SideAncestry, SplitScenario},
    statement::DataStatement,
};
use crate::{
    cluster::{ClosingOutcome, LabCluster, LabSystem},
    etcd::format_start_command,
    zookeeper::format_manual_relist_command,
};
use itertools::Itertools;
use std::{collections::BTreeMap, ops::Range, thread, time::Instant};

/// The number of setup attempts. An attempt fails if the server repairs the loser during the rejoin.
const MAX_SETUP_ATTEMPTS: usize = 3;
/// OpenSearch rebuilds a rejoining replica that lags by 10% of the shard. Padding keeps the lag below that ratio.
const REJOIN_PADDING_COUNT: usize = 1500;

pub struct OracleIncident {
    pub system: LabSystem,
    pub split: SplitScenario,
    pub seeds: Range<u32>,
}

#[derive(Default)]
pub struct IncidentResult {
    pub operation_count: usize,
    pub restored_count: usize,
    pub listed_count: usize,
    pub summarized_count: usize,
    pub failures: Vec<String>,
}

fn get_seed_state(node_state: &NodeState, seed: u32) -> ObjectState {
    node_state.get(&format_namespace(seed)).cloned().unwrap_or_default()
}

impl OracleIncident {
    pub fn format_replay_command(&self) -> String {
        let (seeds, split, system) = (&self.seeds, self.split.name, self.system.get_name());
        format!("SEEDS={seeds:?} SEEDS_PER_INCIDENT={} SPLIT={split} tests/lab/run oracle::{system}", seeds.len())
    }

    pub fn run_and_check_recovery(&self) -> IncidentResult {
        let started_at = Instant::now();
        let mut histories = self.seeds.clone().map(|seed| self.generate_history(seed)).collect_vec();
        let cluster = (0..MAX_SETUP_ATTEMPTS)
            .find_map(|_| self.build_split_cluster(&mut histories))
            .expect("the server repaired the loser during the rejoin in every setup attempt");
        let setup_duration = started_at.elapsed();
        let outcome = self.recover_cluster(&cluster);
        if self.split.name.starts_with("zen-") {
            crate::zen::assert_majority_required(&cluster);
        }
        let statement = DataStatement::read_from_incident(&cluster);
        let result = self.check_cluster(&cluster, &histories, &statement, outcome);
        println!(
            "{} {} seeds {:?}{}: {outcome:?} in {:.0?} (setup {setup_duration:.0?}); {result}",
            self.system.get_name(),
            self.split.name,
            self.seeds,
            if self.has_compaction() { " with compaction" } else { "" },
            started_at.elapsed(),
        );
        if !result.failures.is_empty() && std::env::var_os("KEEP_FAILED").is_some() {
            let mut cluster = cluster;
            cluster.home_directory.disable_cleanup(true);
            println!("The incident directory is {}", cluster.get_incident_directory());
        }
        result
    }

    /// Compaction affects every seed of the incident, so the first seed decides. ZooKeeper has none.
    fn has_compaction(&self) -> bool {
        self.seeds.start % 4 == 2 && self.system != LabSystem::ZooKeeper
    }

    /// Whether the side with `side_index` compacts; the winner is 0. At least one of the first two sides does.
    fn is_side_compacted(&self, side_index: usize) -> bool {
        let side_mask = fastrand::Rng::with_seed(self.seeds.start.into()).u8(1..=3);
        self.has_compaction() && side_mask & (1 << side_index) != 0
    }

    fn generate_history(&self, seed: u32) -> SeedHistory {
        let base_log = generate_log(self.system, seed, WorkloadPhase::BeforeSplit, ObjectState::new());
        let loser_state =
            if self.split.ancestry == SideAncestry::Shared { &base_log.final_state } else { &ObjectState::new() };
        let losers = self.split.loser_sides.iter().enumerate().map(|(index, &nodes)| LoserHistory {
            node_numbers: nodes,
            log: generate_log(self.system, seed, WorkloadPhase::Loser(index), loser_state.clone()),
            surviving_state: None,
        });
        let winner_log = generate_log(self.system, seed, WorkloadPhase::Winner, base_log.final_state.clone());
        SeedHistory { seed, winner_log, losers: losers.collect(), base_log }
    }

    /// Returns `None` if the rejoin left the loser equal to the winner, so that there is no incident.
    fn build_split_cluster(&self, histories: &mut [SeedHistory]) -> Option<LabCluster> {
        let split = self.split;
        let cluster = LabCluster::start_for_scenario(self.system, split.node_count, split.name);
        if self.system.is_search_engine() {
            // No node has every shard of `events`, so each salvage would be incomplete, which would mask any omission.
            assert_eq!(cluster.send_request(1, "DELETE", "events", "")["acknowledged"], true);
        }
        let base_operations = histories.iter().flat_map(|history| &history.base_log.operations).collect_vec();
        let write_concern = (self.system == LabSystem::MongoDb).then_some("3");
        let padding_count = if split.has_lossy_rejoin { REJOIN_PADDING_COUNT } else { 0 };
        apply_operations(&cluster, 1, &base_operations, write_concern, padding_count);
        if !self.system.is_search_engine() {
            // A read blocks until the node has applied every write, so the fork point follows the last base write.
            for node_number in 1..=split.node_count {
                let node_state = read_node_state(&cluster, node_number);
                for history in histories.iter() {
                    assert_eq!(
                        get_seed_state(&node_state, history.seed),
                        history.base_log.final_state,
                        "node {node_number}"
                    );
                }
            }
        }
        cluster.run_script(&["scenario", split.scenario_before_rejoin.unwrap_or(split.name)]);
        thread::scope(|scope| {
            let (cluster, histories) = (&cluster, &*histories);
            for (index, nodes) in split.loser_sides.iter().enumerate() {
                let logs = histories.iter().map(move |history| &history.losers[index].log);
                scope.spawn(move || self.write_side(cluster, index + 1, nodes[0], logs, split.loser_write_concern));
            }
            self.write_side(cluster, 0, split.winner_node, histories.iter().map(|history| &history.winner_log), None);
        });
        if split.scenario_before_rejoin.is_some() {
            cluster.run_script(&["rejoin"]);
        }
        if split.has_lossy_rejoin {
            let loser_state = read_node_state(&cluster, split.loser_sides[0][0]);
            if loser_state == read_node_state(&cluster, split.winner_node) {
                return None;
            }
            for history in histories {
                history.losers[0].surviving_state = Some(get_seed_state(&loser_state, history.seed));
            }
        }
        Some(cluster)
    }

    fn write_side<'a>(
        &self,
        cluster: &LabCluster,
        side_index: usize,
        node_number: usize,
        logs: impl Iterator<Item = &'a OperationLog>,
        write_concern: Option<&str>,
    ) {
        let compaction =
            WorkloadOperation { namespace: String::new(), kind: OperationKind::Compact, changes: Vec::new() };
        let (final_operations, mut operations): (Vec<_>, Vec<_>) =
            logs.flat_map(|log| &log.operations).partition(|operation| is_final_operation(operation));
        operations.extend(self.is_side_compacted(side_index).then_some(&compaction));
        operations.extend(final_operations);
        apply_operations(cluster, node_number, &operations, write_concern, 0);
    }

    fn recover_cluster(&self, cluster: &LabCluster) -> ClosingOutcome {
        let commands = match self.system {
            LabSystem::Etcd => format_start_command(),
            LabSystem::ZooKeeper => format_manual_relist_command(),
            _ => String::new(),
        };
        let mut terminal = cluster.start_incident_with_commands(&commands);
        if self.split.has_tied_votes {
            cluster.follow_runbook(&mut terminal, "Which side is kept?");
            terminal.send_keys("\x1b[C");
            terminal.wait_for_text("▶ A");
        }
        cluster.finish_incident(terminal)
    }

    fn check_cluster(
        &self,
        cluster: &LabCluster,
        histories: &[SeedHistory],
        statement: &DataStatement,
        outcome: ClosingOutcome,
    ) -> IncidentResult {
        let has_provable_fork = self.split.ancestry == SideAncestry::Shared
            && !self.split.has_lossy_rejoin
            && !(self.system == LabSystem::Etcd && self.has_compaction());
        let node_states =
            (1..=cluster.node_count).map(|node_number| read_node_state(cluster, node_number)).collect_vec();
        let (mut result, mut has_unaccounted_effect) = (IncidentResult::default(), false);
        for history in histories {
            let seed_states = node_states.iter().map(|state| get_seed_state(state, history.seed)).collect_vec();
            let check_node = |cluster_state| {
                SeedChecker { system: self.system, history, statement, cluster_state, has_provable_fork }.check_seed()
            };
            let accountings: Vec<EffectAccounting> = seed_states.iter().map(check_node).collect();
            let mut nodes_by_violation = BTreeMap::<_, Vec<usize>>::new();
            for (node_number, accounting) in (1..).zip(&accountings) {
                accounting
                    .violations
                    .iter()
                    .for_each(|entry| nodes_by_violation.entry(entry).or_default().push(node_number));
            }
            for ((violation, object), nodes) in nodes_by_violation {
                has_unaccounted_effect |= *violation == Violation::Unaccounted;
                result.failures.push(format!(
                    "seed {}: {violation:?}: {object} is {} on nodes {nodes:?}\n{}",
                    history.seed,
                    seed_states[nodes[0] - 1].get(object).map_or("absent", String::as_str),
                    history.format_operations(object),
                ));
            }
            if !seed_states.iter().all_equal() {
                result.failures.push(format!("seed {}: the nodes have different data", history.seed));
            }
            result.operation_count += history.count_operations();
            result.restored_count += accountings[0].restored_count;
            result.listed_count += accountings[0].listed_count;
            result.summarized_count += accountings[0].summarized_count;
        }
        result.check_statement(statement, outcome, has_unaccounted_effect);
        result
    }
}

impl IncidentResult {
    /// `statement` also counts the lab scenario's writes, so the oracle's counts are lower bounds.
    fn check_statement(&mut self, statement: &DataStatement, outcome: ClosingOutcome, has_unaccounted_effect: bool) {
        let mut has_outstanding_data = has_unaccounted_effect || self.listed_count + self.summarized_count > 0;
        if let Some(counts) = &statement.counts {
            has_outstanding_data |=
                counts.waiting_count + counts.rejected_count > 0 || !statement.unsalvaged_nodes.is_empty();
            if counts.waiting_count + counts.rejected_count < self.listed_count
                || counts.restored_count + counts.already_present_count < self.restored_count
            {
                self.failures.push(format!("the data statement has {counts:?}, but the oracle has {self}"));
            }
        }
        let expected_json_outcome = match outcome {
            ClosingOutcome::Recovered => "recovered",
            ClosingOutcome::DataOutstanding => "data-outstanding",
        };
        if let Some(json_outcome) = statement.outcome.as_ref().filter(|text| *text != expected_json_outcome) {
            self.failures.push(format!("the outcome is {outcome:?} on screen, but {json_outcome:?} in the report"));
        }
        if outcome == ClosingOutcome::Recovered && has_outstanding_data {
            self.failures.push("the incident closed as recovered while data is outstanding".into());
        }
    }

    pub fn add_result(&mut self, other: Self) {
        self.operation_count += other.operation_count;
        self.restored_count += other.restored_count;
        self.listed_count += other.listed_count;
        self.summarized_count += other.summarized_count;
        self.failures.extend(other.failures);
    }
}

impl std::fmt::Display for IncidentResult {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            formatter,
            "{} operations, {} restored, {} named, {} covered by a dataset or node, {} failures",
            self.operation_count,
            self.restored_count,
            self.listed_count,
            self.summarized_count,
            self.failures.len()
        )
    }
}
