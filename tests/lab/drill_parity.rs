//! Applies the same operations to a drill's simulation and to a real cluster, and compares their stable verdicts.

use crate::{
    cluster::{LabCluster, LabSystem},
    support::drill_runner::{block_on, run_diagnosis},
    write_log,
};
use itertools::Itertools;
use quorate::{
    simulator::{DrillOperation, DrillScenario},
    systems,
};
use serde_json::{Value, json};
use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

/// A real cluster's verdict is stable once it has been unchanged for this duration.
const STABLE_DURATION: Duration = Duration::from_secs(25);
/// After a heal, TCP connections that survived the partition take up to two minutes to retransmit.
const STABLE_DURATION_AFTER_HEAL: Duration = Duration::from_secs(150);
const TIMEOUT: Duration = Duration::from_secs(300);
const SIMULATED_SETTLE_SECONDS: u64 = 90;

struct ParityCluster {
    cluster: LabCluster,
    client_targets: Vec<usize>,
    /// The node indices on each side of the latest partition.
    partition_sides: Vec<Vec<usize>>,
    total_write_count: usize,
}

impl ParityCluster {
    /// Maps the scenario index `node` to a lab node number, so that index 0 is the lab's initial leader.
    fn get_lab_node_number(&self, node_index: usize) -> usize {
        if [LabSystem::ZooKeeper, LabSystem::Etcd].contains(&self.cluster.system) {
            self.cluster.node_count - node_index
        } else {
            node_index + 1
        }
    }

    fn apply_operation(&mut self, operation: &DrillOperation) {
        let (cluster, format_node_number) =
            (&self.cluster, |node_index: &usize| self.get_lab_node_number(*node_index).to_string());
        let format_group = |nodes: &[usize]| nodes.iter().map(format_node_number).collect::<Vec<_>>().join(" ");
        let send_signal = |signal_name, node_index| {
            drop(cluster.run_shell(
                None,
                &format!(
                    "kill -{signal_name} $(cat {}/pid)",
                    cluster.get_node_directory(self.get_lab_node_number(node_index))
                ),
            ))
        };
        match operation {
            DrillOperation::Partition(first_side, second_side) => {
                cluster
                    .run_net_script(&["cut", &format_group(first_side), &format_group(second_side)])
                    .expect_output(0, "");
                self.partition_sides = [first_side, second_side].into_iter().cloned().collect();
            }
            DrillOperation::Block(node_index) => {
                drop(cluster.run_net_script(&["cut", &format_node_number(node_index), "ops"]).expect_output(0, ""))
            }
            DrillOperation::Heal => drop(cluster.run_net_script(&["heal"]).expect_output(0, "")),
            DrillOperation::RouteClients(nodes) => self.client_targets = nodes.clone(),
            DrillOperation::Stop(node_index) | DrillOperation::Destroy(node_index) => {
                cluster.run_script(&["stop", &format_node_number(node_index)])
            }
            DrillOperation::Start(node_index) => cluster.run_script(&["start", &format_node_number(node_index)]),
            DrillOperation::Restart(node_index) => {
                [DrillOperation::Stop(*node_index), DrillOperation::Start(*node_index)]
                    .iter()
                    .for_each(|operation| self.apply_operation(operation))
            }
            DrillOperation::Pause(node_index) => send_signal("STOP", *node_index),
            DrillOperation::Resume(node_index) => send_signal("CONT", *node_index),
            DrillOperation::NodeOperation("force", node_index)
                if [LabSystem::MongoDb, LabSystem::Etcd].contains(&cluster.system) =>
            {
                cluster.run_script(&["force", &format_node_number(node_index)])
            }
            DrillOperation::NodeOperation(operation_name, node_index) => {
                cluster.run_script(&["stop", &format_node_number(node_index)]);
                self.run_offline_operation(operation_name, *node_index);
                cluster.run_script(&["start", &format_node_number(node_index)]);
            }
            DrillOperation::Wait(_) => unreachable!("{operation:?}"),
        }
    }

    fn run_offline_operation(&self, operation_name: &str, node_index: usize) {
        let (cluster, node_number) = (&self.cluster, self.get_lab_node_number(node_index).to_string());
        let node_directory = cluster.get_node_directory(self.get_lab_node_number(node_index));
        let write_server_list = |server_indices: Vec<usize>| {
            let (config_path, format_line) = (format!("{node_directory}/zoo.cfg"), |server_id| {
                format!("server.{server_id}=127.77.0.{server_id}:2888:3888\n")
            });
            let other_lines = fs::read_to_string(&config_path)
                .unwrap()
                .lines()
                .filter(|line| !line.starts_with("server."))
                .join("\n");
            fs::write(
                &config_path,
                format!(
                    "{other_lines}\n{}",
                    server_indices
                        .into_iter()
                        .map(|node_index| format_line(self.get_lab_node_number(node_index)))
                        .join("")
                ),
            )
            .unwrap();
        };
        match (cluster.system, operation_name) {
            (LabSystem::ZooKeeper, "force") => {
                write_server_list(self.partition_sides.iter().find(|side| side.contains(&node_index)).unwrap().clone())
            }
            (LabSystem::ZooKeeper, "rejoin") => write_server_list((0..cluster.node_count).collect()),
            (LabSystem::OpenSearch, "force") => cluster.run_script(&["force", &node_number, "unsafe-bootstrap"]),
            (LabSystem::OpenSearch, "detach") => cluster.run_script(&["force", &node_number, "detach-cluster"]),
            (LabSystem::OpenSearch, "rebuild") => {
                let yaml_path = format!("{node_directory}/config/opensearch.yml");
                fs::write(
                    &yaml_path,
                    format!(
                        "{}cluster.initial_master_nodes: [node-{node_number}]\n",
                        fs::read_to_string(&yaml_path).unwrap()
                    ),
                )
                .unwrap();
                cluster.run_script(&["wipe", &node_number]);
            }
            (LabSystem::OpenSearch, "wipe") => cluster.run_script(&["wipe", &node_number]),
            // Only one MongoDB version is installed, so an upgrade is just a restart.
            (LabSystem::MongoDb, "upgrade") => {}
            _ => unreachable!("{operation_name}"),
        }
    }

    fn wait_for_stable_verdict(&self, stable_duration: Duration) -> String {
        let (started_at, mut changed_at, mut verdict) = (Instant::now(), Instant::now(), String::new());
        while verdict == "unsettled"
            || changed_at.elapsed()
                < match verdict.as_str() {
                    "healthy" => STABLE_DURATION / 2,
                    "partitioned" => stable_duration,
                    _ => stable_duration.min(2 * STABLE_DURATION),
                }
        {
            assert!(started_at.elapsed() < TIMEOUT, "timed out waiting for a stable verdict; last: {verdict}");
            let current_verdict = self.cluster.get_diagnosis()["verdict"].as_str().unwrap().to_owned();
            if current_verdict != verdict {
                (verdict, changed_at) = (current_verdict, Instant::now());
            }
            sleep(Duration::from_secs(1));
        }
        verdict
    }

    /// Writes through the leader of every side that has a quorum, like the simulated clients.
    fn write_records(&mut self) {
        let diagnosis = self.cluster.get_diagnosis();
        // While nodes are down, a write can block for minutes on an unavailable shard.
        if diagnosis["verdict"] == "degraded" {
            return;
        }
        let list_nodes = || diagnosis["nodes"].as_array().unwrap().iter().zip(1..);
        for (leader, node_number) in
            list_nodes().filter(|(node, _)| node["in_quorum"] == true && node["role"] == "leader")
        {
            let is_on_leader_side = |node: &usize| {
                list_nodes().any(|(peer, peer_number)| {
                    peer_number == self.get_lab_node_number(*node) && peer["side"] == leader["side"]
                })
            };
            let write_count = if self.client_targets.iter().any(is_on_leader_side) { 60 } else { 5 };
            self.total_write_count += write_count;
            let steps = (self.total_write_count - write_count..self.total_write_count)
                .map(|key_index| json!({ format!("w{key_index}"): "twin" }))
                .collect::<Value>();
            if self.cluster.system == LabSystem::OpenSearch {
                let reply = self.cluster.send_request(
                    node_number,
                    "POST",
                    "orders/_bulk?refresh=true",
                    &"{\"index\":{}}\n{\"n\":1}\n".repeat(write_count),
                );
                assert_eq!(reply["errors"], false, "{leader}: {reply}");
            } else {
                write_log::write_records(&self.cluster, node_number, &steps, "");
            }
        }
    }
}

/// Applies the scenario's fault, then the operations from `build_followup`, and compares verdicts at every `Wait`.
fn assert_verdict_parity(
    scenario_name: &str,
    build_followup_operations: impl FnOnce(Vec<DrillOperation>) -> Vec<DrillOperation>,
    expected_verdicts: &[&str],
) {
    let (_, real_verdicts, simulated_verdicts) = run_on_both_clusters(scenario_name, build_followup_operations);
    assert_eq!(real_verdicts, simulated_verdicts);
    assert_eq!(real_verdicts, expected_verdicts);
}

fn run_on_both_clusters(
    scenario_name: &str,
    build_followup_operations: impl FnOnce(Vec<DrillOperation>) -> Vec<DrillOperation>,
) -> (LabCluster, Vec<String>, Vec<String>) {
    let (drill_script, _) = DrillScenario::load_scenario(scenario_name)
        .unwrap()
        .instantiate_drill(1, &systems::list_simulated_systems())
        .unwrap();
    let mut simulation = drill_script.healthy_simulation.clone();
    let system = [LabSystem::ZooKeeper, LabSystem::MongoDb, LabSystem::Etcd]
        .into_iter()
        .find(|system| system.get_name() == drill_script.system.spec.name);
    let cluster = LabCluster::start_healthy(system.unwrap_or(LabSystem::OpenSearch), simulation.hosts.machines.len());
    if scenario_name == "zk-old-leader" {
        cluster.run_script(&["scenario", "slow-to-notice"]);
    }
    let mut parity_cluster =
        ParityCluster { cluster, client_targets: Vec::new(), partition_sides: Vec::new(), total_write_count: 0 };
    let (mut simulated_verdicts, mut real_verdicts) = (Vec::new(), Vec::new());
    let mut stable_duration = STABLE_DURATION;
    for operation in drill_script
        .fault_operations
        .iter()
        .cloned()
        .chain(build_followup_operations(drill_script.mistake_operations.clone()))
    {
        if let DrillOperation::Wait(wait_seconds) = operation {
            simulation.apply_operation(&DrillOperation::Wait(wait_seconds.max(SIMULATED_SETTLE_SECONDS)));
            simulated_verdicts.push(block_on(run_diagnosis(drill_script.system, &simulation)).verdict.to_string());
            real_verdicts
                .push(parity_cluster.wait_for_stable_verdict(std::mem::replace(&mut stable_duration, STABLE_DURATION)));
            parity_cluster.write_records();
        } else {
            simulation.apply_operation(&operation);
            parity_cluster.apply_operation(&operation);
            if operation == DrillOperation::Heal {
                stable_duration = STABLE_DURATION_AFTER_HEAL;
            }
            // The simulated clients write continuously, so write to the real primary just after the partition too.
            if matches!(operation, DrillOperation::Partition(..)) && scenario_name == "mongo-cut-primary" {
                write_log::write_records(&parity_cluster.cluster, 1, &json!([{ "doomed": "twin" }]), "W=1");
            }
        }
    }
    (parity_cluster.cluster, real_verdicts, simulated_verdicts)
}

#[test]
#[ignore = "needs the lab"]
fn matches_forced_node_drill() {
    // Retry if OpenSearch has rebuilt the diverged replica, which happens intermittently.
    let is_replica_rebuilt = |cluster: &LabCluster| cluster.list_local_orders(1) == cluster.list_local_orders(2);
    let mut attempts =
        std::iter::repeat_with(|| run_on_both_clusters("forced-node", |mistake_operations| mistake_operations)).take(3);
    let (_, real_verdicts, simulated_verdicts) =
        attempts.find(|(cluster, ..)| !is_replica_rebuilt(cluster)).expect("the replica was rebuilt in all 3 attempts");
    assert_eq!(real_verdicts, simulated_verdicts);
    assert_eq!(real_verdicts, ["partitioned", "split-brain", "diverged"]);
}

#[test]
#[ignore = "needs the lab"]
fn matches_firewall_drill() {
    assert_verdict_parity(
        "firewall",
        |_| vec![DrillOperation::Heal, DrillOperation::Wait(0)],
        &["partitioned", "healthy"],
    );
}

#[test]
#[ignore = "needs the lab"]
fn matches_second_cluster_drill() {
    assert_verdict_parity("second-cluster", |mistake_operations| mistake_operations, &["split-brain", "split-brain"]);
}

#[test]
#[ignore = "needs the lab"]
fn matches_rolling_restart_drill() {
    assert_verdict_parity(
        "rolling-restart",
        |mistake_operations| [mistake_operations, vec![DrillOperation::Start(0), DrillOperation::Wait(0)]].concat(),
        &["healthy", "degraded", "degraded", "healthy"],
    );
}

#[test]
#[ignore = "needs the lab"]
fn matches_zk_two_rooms_drill() {
    assert_verdict_parity("zk-two-rooms", |mistake_operations| mistake_operations, &["no-quorum", "split-brain"]);
}

#[test]
#[ignore = "needs the lab"]
fn matches_zk_three_two_drill() {
    assert_verdict_parity(
        "zk-three-two",
        |_| vec![DrillOperation::Heal, DrillOperation::Wait(0)],
        &["partitioned", "healthy"],
    );
}

#[test]
#[ignore = "needs the lab"]
fn matches_zk_old_leader_drill() {
    assert_verdict_parity(
        "zk-old-leader",
        |_| vec![DrillOperation::Heal, DrillOperation::Wait(0)],
        &["partitioned", "partitioned", "healthy"],
    );
}

#[test]
#[ignore = "needs the lab"]
fn matches_zk_two_ensembles_drill() {
    assert_verdict_parity(
        "zk-two-ensembles",
        |mistake_operations| mistake_operations,
        &["partitioned", "split-brain", "diverged"],
    );
}

#[test]
#[ignore = "needs the lab"]
fn matches_mongo_deploy_drill() {
    assert_verdict_parity(
        "mongo-deploy",
        |_| vec![DrillOperation::Heal, DrillOperation::Wait(0)],
        &["degraded", "degraded", "degraded", "healthy"],
    );
}

#[test]
#[ignore = "needs the lab"]
fn matches_mongo_cut_primary_drill() {
    assert_verdict_parity("mongo-cut-primary", |mistake_operations| mistake_operations, &["partitioned", "degraded"]);
}

#[test]
#[ignore = "needs the lab"]
fn matches_mongo_forced_drill() {
    assert_verdict_parity(
        "mongo-forced",
        |mistake_operations| mistake_operations,
        &["partitioned", "split-brain", "split-brain"],
    );
}

#[test]
#[ignore = "needs the lab"]
fn matches_etcd_forced_drill() {
    assert_verdict_parity(
        "etcd-forced",
        |mistake_operations| mistake_operations,
        &["partitioned", "split-brain", "unknown"],
    );
}

#[test]
#[ignore = "needs the lab"]
fn matches_etcd_lost_quorum_drill() {
    assert_verdict_parity("etcd-lost-quorum", |mistake_operations| mistake_operations, &["unknown", "split-brain"]);
}
