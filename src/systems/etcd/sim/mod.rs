//! A simulated cluster: elections and membership (`raft`), responses (`api`) and the expected verdict (`ground_truth`).

mod api;
mod ground_truth;
mod raft;

use super::capabilities::EtcdCapability;
use crate::simulator::{
    HostCommandResult, NodeOperation, SimulatedHosts, SimulatedNodeSpec, SimulatedReplica, SimulationConstants,
    SimulationSpec, SimulationSpecError, SystemSimulation, WriteId,
    disk_operations::{self, DiskOperations, SimulatedDisk, WIPE_OPERATION, create_force_operation},
};
use std::collections::{BTreeMap, BTreeSet};

const OPERATIONS: [NodeOperation; 2] = [WIPE_OPERATION, create_force_operation("Restart {} with --force-new-cluster")];

type EtcdSimulatedMemberId = u64;

#[derive(Clone)]
pub struct EtcdSimulation {
    version: String,
    cluster_id: u64,
    rng: fastrand::Rng,
    nodes: Vec<EtcdSimulatedNode>,
    exited_nodes: Vec<usize>,
    /// Number of `/metrics` requests. It replaces elapsed time in the simulated traffic counters.
    metrics_read_count: u64,
    disk_operations: DiskOperations<EtcdSimulatedDisk>,
}

#[derive(Clone, Default)]
struct EtcdSimulatedNode {
    /// `None` on an empty disk.
    id: Option<EtcdSimulatedMemberId>,
    disk: EtcdSimulatedDisk,
    process: Option<EtcdSimulatedProcess>,
    should_force_next_start: bool,
}

/// Committed state only, because simulated replication is instantaneous.
#[derive(Clone, Default, PartialEq)]
struct EtcdSimulatedDisk {
    /// Each entry has a random id and a client write; the write is `None` for a Raft-internal entry.
    log: Vec<(u64, Option<WriteId>)>,
    term: u64,
    member_configs: BTreeMap<EtcdSimulatedMemberId, EtcdSimulatedMemberConfig>,
    removed_ids: BTreeSet<EtcdSimulatedMemberId>,
    /// The subset of `removed_ids` that `--force-new-cluster` removed without a quorum.
    force_removed_ids: BTreeSet<EtcdSimulatedMemberId>,
}

#[derive(Clone, Copy, PartialEq)]
struct EtcdSimulatedMemberConfig {
    node: usize,
    is_learner: bool,
    has_started: bool,
}

impl SimulatedDisk for EtcdSimulatedDisk {
    fn list_write_ids(&self) -> Vec<WriteId> {
        self.log.iter().filter_map(|(_, write)| *write).collect()
    }
}

#[derive(Clone, Default)]
struct EtcdSimulatedProcess {
    leader: Option<usize>,
    /// Seconds for which the member has had no reachable leader or, as the leader, no quorum.
    elapsed_seconds: u64,
    /// Whether it has committed its own attributes since it started. Until then, its client port accepts connections and
    /// never responds.
    is_serving: bool,
    has_force_flag: bool,
}

impl EtcdSimulation {
    pub fn new(simulation_spec: &SimulationSpec) -> Result<Self, SimulationSpecError> {
        let (version, _) = simulation_spec.parse_version("etcd");
        if EtcdCapability::V3Gateway.check_version(version) != Some(true) {
            return Err(simulation_spec.create_version_error("expected etcd 3.4.0 or later"));
        }
        simulation_spec.check_settings(&[], "etcd has no settings here")?;
        let mut rng = fastrand::Rng::with_seed(simulation_spec.seed);
        let build_member_config = |(node, node_spec): (usize, &SimulatedNodeSpec)| match node_spec.role.as_deref() {
            Some("learner") if node == 0 => Err(SimulationSpecError::FirstNodeCannotLead),
            role @ (None | Some("learner")) => {
                Ok((rng.u64(1..), EtcdSimulatedMemberConfig { node, is_learner: role.is_some(), has_started: true }))
            }
            Some(role) => Err(SimulationSpecError::UnknownRole(role.into())),
        };
        let member_configs: Vec<(EtcdSimulatedMemberId, EtcdSimulatedMemberConfig)> =
            simulation_spec.nodes.iter().enumerate().map(build_member_config).collect::<Result<_, _>>()?;
        let disk = EtcdSimulatedDisk {
            member_configs: member_configs.iter().copied().collect(),
            ..EtcdSimulatedDisk::default()
        };
        let nodes = member_configs
            .iter()
            .map(|(id, _)| EtcdSimulatedNode { id: Some(*id), disk: disk.clone(), ..EtcdSimulatedNode::default() })
            .collect();
        Ok(Self {
            version: version.into(),
            cluster_id: rng.u64(1..),
            rng,
            nodes,
            exited_nodes: Vec::new(),
            metrics_read_count: 0,
            disk_operations: DiskOperations::default(),
        })
    }

    fn has_capability(&self, capability: EtcdCapability) -> bool {
        capability.check_version(&self.version) == Some(true)
    }

    fn is_serving(&self, node: usize) -> bool {
        self.nodes[node].process.as_ref().is_some_and(|process| process.is_serving)
    }
}

impl SystemSimulation for EtcdSimulation {
    fn get_constants(&self) -> SimulationConstants {
        SimulationConstants {
            client_port: super::CLIENT_PORT,
            has_node_names: true,
            node_operations: &OPERATIONS,
            host_checks: &["force-check"],
        }
    }

    fn handle_node_start(&mut self, node: usize) {
        let has_force_flag = std::mem::take(&mut self.nodes[node].should_force_next_start);
        self.nodes[node].process = Some(EtcdSimulatedProcess { has_force_flag, ..EtcdSimulatedProcess::default() });
        if has_force_flag {
            self.force_new_cluster(node);
        }
    }

    fn handle_node_stop(&mut self, node: usize) {
        self.nodes[node].process = None;
    }

    fn handle_node_destroy(&mut self, node: usize) {
        self.nodes[node] = EtcdSimulatedNode::default();
    }

    fn advance_tick(&mut self, hosts: &SimulatedHosts) {
        self.tick_nodes(hosts);
        for node in hosts.list_running_host_indices() {
            let can_commit = self.find_accepting_leader(hosts, node, 0).is_some();
            self.nodes[node].process.iter_mut().for_each(|process| process.is_serving |= can_commit);
        }
    }

    fn take_exited_nodes(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.exited_nodes)
    }

    fn get_node_leader(&self, node: usize) -> Option<usize> {
        self.nodes[node].process.as_ref()?.leader
    }

    fn is_same_partition(&self, a: usize, b: usize) -> bool {
        self.has_member(a, b) && self.has_member(b, a)
    }

    fn find_accepting_leader(&self, hosts: &SimulatedHosts, node: usize, _: WriteId) -> Option<usize> {
        self.get_node_leader(node).filter(|&leader| hosts.can_connect(node, leader) && self.can_commit(hosts, leader))
    }

    fn apply_client_write(&mut self, hosts: &SimulatedHosts, node: usize, write: WriteId) {
        if let Some(leader) = self.get_node_leader(node) {
            self.commit_entry(hosts, leader, Some(write));
        }
    }

    fn list_node_replicas(&self, node: usize) -> Option<Vec<SimulatedReplica>> {
        if !self.is_serving(node) {
            return None;
        }
        let writes: Vec<(u64, WriteId)> = (2..).zip(self.nodes[node].disk.list_write_ids()).collect();
        let last_revision = writes.len() as u64 + 1;
        Some(vec![SimulatedReplica {
            dataset_name: super::keys::DATASET_NAME.into(),
            writes: Some(writes),
            newest_position: last_revision,
            committed_position: last_revision,
            ..SimulatedReplica::default()
        }])
    }

    fn run_node_operation(&mut self, hosts: &SimulatedHosts, node: usize, operation_name: &str) -> HostCommandResult {
        let simulated_node = &mut self.nodes[node];
        match operation_name {
            "force" | "force-quorum" => simulated_node.should_force_next_start = true,
            "force-check" => {
                return disk_operations::format_check_output(simulated_node.should_force_next_start, "armed");
            }
            _ => {
                let outcome = self.disk_operations.run_operation(hosts, node, &mut simulated_node.disk, operation_name);
                simulated_node.id.take_if(|_| simulated_node.disk.member_configs.is_empty());
                return outcome;
            }
        }
        Some(Ok(String::new()))
    }
}
