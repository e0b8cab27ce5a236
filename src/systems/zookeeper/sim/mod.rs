//! A simulated ensemble: elections and syncing (`zab`), responses (`api`), and the expected verdict (`ground_truth`).

mod api;
mod ground_truth;
mod zab;

use super::{capabilities::is_supported_version, replies::Zxid};
use crate::simulator::{
    HostCommandResult, HostState, NodeOperation, SimulatedHosts, SimulatedNodeSpec, SimulatedReplica,
    SimulationConstants, SimulationSpec, SimulationSpecError, SystemSimulation, WriteId,
    disk_operations::{DiskOperations, SimulatedDisk, WIPE_OPERATION, create_force_operation},
};
use std::collections::{BTreeMap, BTreeSet};

/// `syncLimit` in seconds: the default, and the value for a node with the role `slow`.
const SYNC_TIMEOUT_SECONDS: u64 = 10;
const SLOW_SYNC_TIMEOUT_SECONDS: u64 = 600;

const NODE_OPERATIONS: [NodeOperation; 4] = [
    WIPE_OPERATION,
    create_force_operation("Truncate the list on {} to the servers that it reaches"),
    NodeOperation {
        name: "rejoin",
        label: "Restore the full list on {}, with its data",
        is_user_selectable: true,
        recommended_action: "Rejoin a loser empty. With its data it shows the right zxid, and keeps a different tree.",
    },
    NodeOperation {
        name: "standalone",
        label: "Restart {} with no server list",
        is_user_selectable: false,
        recommended_action: "Set standaloneEnabled=false, so that a lost list stops a server.",
    },
];

#[derive(Clone)]
pub struct ZkSimulation {
    version: String,
    /// Only `srvr` is allowed, and there is no AdminServer.
    is_srvr_only: bool,
    nodes: Vec<ZkSimulatedNode>,
    disk_operations: DiskOperations<ZkSimulatedDisk>,
}

#[derive(Clone)]
struct ZkSimulatedNode {
    is_observer: bool,
    sync_timeout_seconds: u64,
    /// Empty for a standalone server.
    server_list: BTreeSet<usize>,
    disk: ZkSimulatedDisk,
    process: Option<ZkSimulatedProcess>,
}

#[derive(Clone, Default, PartialEq)]
struct ZkSimulatedDisk {
    log: Vec<(Zxid, WriteId)>,
    current_epoch: u64,
    accepted_epoch: u64,
}

impl SimulatedDisk for ZkSimulatedDisk {
    fn list_write_ids(&self) -> Vec<WriteId> {
        self.log.iter().map(|(_, write_id)| *write_id).collect()
    }
}

impl ZkSimulatedDisk {
    fn get_last_zxid(&self) -> Zxid {
        self.log.last().map(|(zxid, _)| *zxid).unwrap_or_default()
    }
}

#[derive(Clone, Default)]
struct ZkSimulatedProcess {
    leader: Option<usize>,
    /// The seconds since the last successful heartbeat, by peer index.
    heartbeat_ages: BTreeMap<usize, u64>,
    leaderless_seconds: u64,
    /// Whether the tree differs from the leader's. If so, each replicated batch increments `mismatch_count`.
    is_divergent: bool,
    mismatch_count: u64,
}

impl ZkSimulation {
    pub fn new(simulation_spec: &SimulationSpec) -> Result<Self, SimulationSpecError> {
        let (version, version_numbers) = simulation_spec.parse_version("zookeeper");
        if version_numbers.len() != 3 || !is_supported_version(version) {
            return Err(simulation_spec.create_version_error("write zookeeper 3.4.0 to 3.10.x"));
        }
        simulation_spec.check_settings(&[("whitelist", "srvr")], "the only setting is whitelist: srvr")?;
        let build_node = |node_spec: &SimulatedNodeSpec| {
            let (is_observer, sync_timeout_seconds) = match node_spec.role.as_deref() {
                None => (false, SYNC_TIMEOUT_SECONDS),
                Some("observer") => (true, SYNC_TIMEOUT_SECONDS),
                Some("slow") => (false, SLOW_SYNC_TIMEOUT_SECONDS),
                Some(role) => return Err(SimulationSpecError::UnknownRole(role.into())),
            };
            Ok(ZkSimulatedNode {
                is_observer,
                sync_timeout_seconds,
                server_list: (0..simulation_spec.nodes.len()).collect(),
                disk: ZkSimulatedDisk::default(),
                process: None,
            })
        };
        let nodes: Vec<ZkSimulatedNode> = simulation_spec.nodes.iter().map(build_node).collect::<Result<_, _>>()?;
        if nodes.first().is_none_or(|node| node.is_observer) {
            return Err(SimulationSpecError::FirstNodeCannotLead);
        }
        Ok(Self {
            version: version.into(),
            is_srvr_only: !simulation_spec.settings.is_empty(),
            nodes,
            disk_operations: DiskOperations::default(),
        })
    }

    fn is_quorum(&self, list_owner: usize, predicate: impl Fn(usize) -> bool) -> bool {
        let list_voters = || self.nodes[list_owner].server_list.iter().filter(|&&node| !self.nodes[node].is_observer);
        self.nodes[list_owner].server_list.is_empty()
            || list_voters().filter(|&&node| predicate(node)).count() * 2 > list_voters().count()
    }

    fn can_commit(&self, hosts: &SimulatedHosts, leader: usize) -> bool {
        self.is_leader(leader)
            && hosts.is_running(leader)
            && self
                .is_quorum(leader, |node| self.get_node_leader(node) == Some(leader) && hosts.can_connect(leader, node))
    }
}

impl SystemSimulation for ZkSimulation {
    fn get_constants(&self) -> SimulationConstants {
        SimulationConstants {
            client_port: super::CLIENT_PORT,
            has_node_names: false,
            node_operations: &NODE_OPERATIONS,
            host_checks: &["relist-check", "list-size-check"],
        }
    }

    fn handle_node_start(&mut self, node: usize) {
        let leader = self.nodes[node].server_list.is_empty().then_some(node);
        self.nodes[node].process = Some(ZkSimulatedProcess { leader, ..ZkSimulatedProcess::default() });
    }

    fn handle_node_stop(&mut self, node: usize) {
        self.nodes[node].process = None;
    }

    fn handle_node_destroy(&mut self, node: usize) {
        (self.nodes[node].process, self.nodes[node].disk) = (None, ZkSimulatedDisk::default());
    }

    fn advance_tick(&mut self, hosts: &SimulatedHosts) {
        for node in hosts.list_running_host_indices() {
            match self.get_node_leader(node) {
                Some(leader) if leader == node => self.tick_leader(hosts, node),
                Some(leader) => self.tick_follower(hosts, node, leader),
                None => self.run_election(hosts, node),
            }
        }
    }

    fn get_node_leader(&self, node: usize) -> Option<usize> {
        self.nodes[node].process.as_ref()?.leader
    }

    fn find_accepting_leader(&self, hosts: &SimulatedHosts, node: usize, _: WriteId) -> Option<usize> {
        self.get_node_leader(node).filter(|&leader| hosts.can_connect(node, leader) && self.can_commit(hosts, leader))
    }

    fn apply_client_write(&mut self, hosts: &SimulatedHosts, node: usize, write_id: WriteId) {
        let Some(leader) = self.get_node_leader(node) else { return };
        let zxid = Zxid(self.get_zxid(leader).0 + 1);
        self.nodes[leader].disk.log.push((zxid, write_id));
        for follower_index in hosts
            .list_host_indices()
            .filter(|&peer_index| peer_index != leader && hosts.can_connect(leader, peer_index))
        {
            if self.get_node_leader(follower_index) == Some(leader) {
                self.append_missing_entries(follower_index, leader);
            }
        }
    }

    fn list_node_replicas(&self, node: usize) -> Option<Vec<SimulatedReplica>> {
        let disk = self.get_node_leader(node).map(|_| &self.nodes[node].disk)?;
        let writes = Some(disk.log.iter().map(|(zxid, write_id)| (zxid.0, *write_id)).collect());
        Some(vec![SimulatedReplica {
            dataset_name: "/".into(),
            writes,
            newest_position: disk.get_last_zxid().0,
            ..SimulatedReplica::default()
        }])
    }

    fn run_node_operation(&mut self, hosts: &SimulatedHosts, node: usize, operation_name: &str) -> HostCommandResult {
        let build_server_list = |predicate: &dyn Fn(usize) -> bool| {
            hosts.list_host_indices().filter(|&peer_index| peer_index == node || predicate(peer_index)).collect()
        };
        self.nodes[node].server_list = match operation_name {
            "relist-check" => return Some(Ok(self.nodes[node].server_list.len().to_string())),
            "list-size-check" => {
                let is_complete = self.nodes[node].server_list.len() == self.nodes.len();
                return Some(Ok(if is_complete { "complete" } else { "short" }.into()));
            }
            "relist" | "rejoin" => build_server_list(&|_| true),
            "relist-by-hand" => {
                self.nodes[node].is_observer = false;
                build_server_list(&|_| true)
            }
            "force" => build_server_list(&|peer_index| {
                hosts.has_link(node, peer_index)
                    && matches!(hosts.machines[peer_index].state, HostState::Running | HostState::Starting(_))
            }),
            "force-quorum" | "shorten-list" => {
                build_server_list(&|peer_index| hosts.machines[peer_index].is_stopped_by_runbook)
            }
            "standalone" => BTreeSet::new(),
            "rebuild-by-hand" => {
                self.disk_operations.saved_writes.extend(std::mem::take(&mut self.nodes[node].disk).list_write_ids());
                self.nodes[node].process = Some(ZkSimulatedProcess::default());
                build_server_list(&|_| true)
            }
            _ => return self.disk_operations.run_operation(hosts, node, &mut self.nodes[node].disk, operation_name),
        };
        Some(Ok(String::new()))
    }
}
