//! A simulated cluster: discovery and elections (`election`), one shard per index (`shards`), HTTP responses (`api`),
//! host commands (`operations`) and the expected diagnosis (`ground_truth`).

mod api;
mod election;
mod ground_truth;
mod operations;
mod shards;

use super::capabilities::{EsCapability, EsVersion};
use crate::simulator::{
    HostCommandResult, SimulatedHosts, SimulatedReplica, SimulationConstants, SimulationSpec, SimulationSpecError,
    SystemSimulation, WriteId,
    disk_operations::{self, DiskOperations},
};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone)]
pub struct EsSimulation {
    cluster_name: String,
    product: EsSimulatedProduct,
    nodes: Vec<EsSimulatedNode>,
    rng: fastrand::Rng,
    /// The successful and total shard counts of each snapshot, keyed by `master/name`.
    snapshots: BTreeMap<String, (usize, usize)>,
    disk_operations: DiskOperations<EsSimulatedDisk>,
}

#[derive(Clone)]
struct EsSimulatedProduct {
    is_opensearch: bool,
    version: String,
    parsed_version: EsVersion,
}

#[derive(Clone)]
struct EsSimulatedNode {
    can_vote: bool,
    can_lead: bool,
    is_data_node: bool,
    config: EsSimulatedConfig,
    disk: EsSimulatedDisk,
    process: Option<EsSimulatedProcess>,
}

#[derive(Clone)]
struct EsSimulatedConfig {
    /// Whether `cluster.initial_master_nodes` is set, with only this node's name.
    should_bootstrap: bool,
    minimum_master_nodes: usize,
}

#[derive(Clone, Default, PartialEq)]
struct EsSimulatedDisk {
    /// Empty until the node first starts with this data directory.
    node_id: String,
    state: Option<EsSimulatedState>,
    /// Keyed by index UUID.
    replicas: BTreeMap<String, EsSimulatedReplica>,
}

impl disk_operations::SimulatedDisk for EsSimulatedDisk {
    fn list_write_ids(&self) -> Vec<WriteId> {
        self.replicas.values().flat_map(|replica| replica.write_ids.clone()).collect()
    }
}

#[derive(Clone, PartialEq)]
struct EsSimulatedReplica {
    index_name: String,
    /// In order of sequence number.
    write_ids: Vec<WriteId>,
    /// Whether the replica was retained by `detach-cluster`, after which it can be mistaken for an up-to-date one.
    is_detached: bool,
}

#[derive(Clone)]
struct EsSimulatedProcess {
    pid: u32,
    config: EsSimulatedConfig,
    /// Whether the process has applied a cluster state since it started.
    has_joined: bool,
    master: Option<usize>,
    /// Seconds for which each monitored peer has been unresponsive, keyed by host index.
    unresponsive_seconds: BTreeMap<usize, u64>,
    leaderless_seconds: u64,
}

#[derive(Clone, Default, PartialEq)]
struct EsSimulatedState {
    cluster_uuid: String,
    state_uuid: String,
    term: u64,
    version: u64,
    /// The node id and process id of each member, keyed by host index.
    members: BTreeMap<usize, (String, u32)>,
    voters: BTreeSet<String>,
    indices: Vec<EsSimulatedIndex>,
    is_read_only: bool,
    is_forced: bool,
    minimum_master_nodes: Option<usize>,
    /// The location of each snapshot repository, keyed by name.
    repositories: BTreeMap<String, String>,
}

#[derive(Clone, Default, PartialEq)]
struct EsSimulatedIndex {
    name: String,
    uuid: String,
    created_at_seconds: u64,
    expected_replica_count: usize,
    primary: Option<usize>,
    /// The hosts with a started replica, including the primary.
    active_nodes: BTreeSet<usize>,
    /// The simulation second at which each replica's recovery ends, keyed by host index.
    recovery_end_times: BTreeMap<usize, u64>,
    /// The ids of the nodes whose replicas can be promoted to primary.
    in_sync_ids: BTreeSet<String>,
}

impl EsSimulation {
    pub fn new(simulation_spec: &SimulationSpec) -> Result<Self, SimulationSpecError> {
        let product = EsSimulatedProduct::parse_version(&simulation_spec.version)?;
        if let Some(key) =
            simulation_spec.settings.keys().find(|key| *key != "minimum_master_nodes" || !product.is_zen())
        {
            return Err(SimulationSpecError::SettingNotInVersion(key.clone()));
        }
        let build_node = |(node_index, node_spec): (usize, &crate::simulator::SimulatedNodeSpec)| {
            let (can_vote, can_lead, is_data_node) = match node_spec.role.as_deref() {
                None => (true, true, true),
                Some("master") => (true, true, false),
                Some("data") => (false, false, true),
                Some("voting-only") if product.has_capability(EsCapability::VotingOnlyRole) => (true, false, false),
                Some(role) => return Err(SimulationSpecError::RoleNotInVersion(role.into())),
            };
            let config =
                EsSimulatedConfig { should_bootstrap: node_index == 0 && !product.is_zen(), minimum_master_nodes: 1 };
            Ok(EsSimulatedNode {
                can_vote,
                can_lead,
                is_data_node,
                config,
                disk: EsSimulatedDisk::default(),
                process: None,
            })
        };
        let mut nodes = simulation_spec.nodes.iter().enumerate().map(build_node).collect::<Result<Vec<_>, _>>()?;
        if !nodes.first().is_some_and(|node| node.can_lead) || !nodes.iter().any(|node| node.is_data_node) {
            return Err(SimulationSpecError::MissingLeaderOrDataNode);
        }
        let voter_count = nodes.iter().filter(|node| node.can_vote).count();
        let minimum_master_nodes = match simulation_spec.settings.get("minimum_master_nodes") {
            Some(setting_value) => setting_value
                .parse()
                .ok()
                .filter(|minimum_master_nodes| (1..=voter_count).contains(minimum_master_nodes))
                .ok_or(SimulationSpecError::SettingOutOfRange {
                    key: "minimum_master_nodes",
                    max_value: voter_count,
                })?,
            None => voter_count / 2 + 1,
        };
        nodes.iter_mut().for_each(|node| node.config.minimum_master_nodes = minimum_master_nodes);
        let rng = fastrand::Rng::with_seed(simulation_spec.seed);
        Ok(Self {
            cluster_name: simulation_spec.cluster_name.clone(),
            product,
            nodes,
            rng,
            snapshots: BTreeMap::new(),
            disk_operations: DiskOperations::default(),
        })
    }

    fn generate_uuid(&mut self) -> String {
        std::iter::repeat_with(|| self.rng.alphanumeric()).take(22).collect()
    }

    /// Returns the cluster state of `node`, or `None` unless it is running and has joined a cluster.
    fn get_applied_state(&self, node: usize) -> Option<&EsSimulatedState> {
        let node = &self.nodes[node];
        node.disk.state.as_ref().filter(|_| node.process.as_ref().is_some_and(|process| process.has_joined))
    }

    fn list_masters(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|&node| self.is_leader(node))
    }

    /// Whether `state` lists the current process of `node`, compared by process id.
    fn is_listed_member(&self, state: &EsSimulatedState, node: usize) -> bool {
        state
            .members
            .get(&node)
            .zip(self.nodes[node].process.as_ref())
            .is_some_and(|((_, pid), process)| *pid == process.pid)
    }
}

impl EsSimulatedProduct {
    fn parse_version(text: &str) -> Result<Self, SimulationSpecError> {
        let (product_name, version) = text.trim().split_once(' ').unwrap_or(("elasticsearch", text.trim()));
        let version_parts: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
        let is_opensearch = product_name == "opensearch";
        let is_supported = matches!(
            (product_name, version_parts.as_slice()),
            ("opensearch", [1..=3, _, _]) | ("elasticsearch", [6..=9, _, _])
        );
        let Some(parsed_version) = EsVersion::parse(version, is_opensearch).filter(|_| is_supported) else {
            let hint = "expected elasticsearch 6.0.0 to 9.x.y, or opensearch 1.0.0 to 3.x.y";
            return Err(SimulationSpecError::UnsupportedVersion { version: text.into(), hint });
        };
        Ok(Self { is_opensearch, version: version.into(), parsed_version })
    }

    fn has_capability(&self, capability: EsCapability) -> bool {
        self.parsed_version.has_capability(capability)
    }

    fn is_zen(&self) -> bool {
        !self.has_capability(EsCapability::ClusterCoordination)
    }

    fn is_stored_uuid_reported(&self) -> bool {
        self.has_capability(EsCapability::StoredUuidBeforeJoin)
    }
}

impl SystemSimulation for EsSimulation {
    fn get_constants(&self) -> SimulationConstants {
        SimulationConstants {
            client_port: 9200,
            has_node_names: true,
            node_operations: if self.product.is_zen() { &operations::ZEN_OPERATIONS } else { &operations::OPERATIONS },
            host_checks: &operations::CHECK_NAMES,
        }
    }

    fn handle_node_start(&mut self, node: usize) {
        let (node_id, pid) = (self.generate_uuid(), self.rng.u32(1000..4_000_000));
        let node = &mut self.nodes[node];
        if node.disk.node_id.is_empty() {
            node.disk.node_id = node_id;
        }
        node.process = Some(EsSimulatedProcess {
            pid,
            config: node.config.clone(),
            has_joined: false,
            master: None,
            unresponsive_seconds: BTreeMap::new(),
            leaderless_seconds: 0,
        });
    }

    fn handle_node_stop(&mut self, node: usize) {
        self.nodes[node].process = None;
    }

    fn handle_node_destroy(&mut self, node: usize) {
        (self.nodes[node].process, self.nodes[node].disk) = (None, EsSimulatedDisk::default());
    }

    fn advance_tick(&mut self, hosts: &SimulatedHosts) {
        for node in hosts.list_running_host_indices() {
            match self.get_node_leader(node) {
                Some(master) if master == node => self.tick_master(hosts, node),
                Some(master) => self.tick_follower(hosts, node, master),
                None => self.discover_master(hosts, node),
            }
        }
    }

    fn get_node_leader(&self, node: usize) -> Option<usize> {
        self.nodes[node].process.as_ref()?.master
    }

    /// Returns the master of `node` if every active replica can accept `write`, which an acknowledgement requires.
    fn find_accepting_leader(&self, hosts: &SimulatedHosts, node: usize, write: WriteId) -> Option<usize> {
        let (master, state, index) =
            (self.get_node_leader(node)?, self.get_applied_state(node)?, self.get_target_index(node, write)?);
        let primary = index.primary?;
        let can_accept_write = |replica: &usize| {
            hosts.can_connect(primary, *replica)
                && self.get_node_leader(*replica) == Some(master)
                && self
                    .get_applied_state(*replica)
                    .is_some_and(|replica_state| replica_state.state_uuid == state.state_uuid)
        };
        (!state.is_read_only && hosts.can_connect(node, primary) && index.active_nodes.iter().all(can_accept_write))
            .then_some(master)
    }

    fn apply_client_write(&mut self, _: &SimulatedHosts, node: usize, write: WriteId) {
        let Some(EsSimulatedIndex { uuid, active_nodes, primary: Some(primary), .. }) =
            self.get_target_index(node, write).cloned()
        else {
            return;
        };
        let position = self.nodes[primary].disk.replicas.get(&uuid).map_or(0, |replica| replica.write_ids.len());
        for replica in active_nodes {
            // A replica that has already used this sequence number discards the write as a duplicate.
            if let Some(replica) =
                self.nodes[replica].disk.replicas.get_mut(&uuid).filter(|replica| replica.write_ids.len() <= position)
            {
                replica.write_ids.push(write);
            }
        }
    }

    fn list_node_replicas(&self, node: usize) -> Option<Vec<SimulatedReplica>> {
        let build_replica = |index: &EsSimulatedIndex| {
            let replica =
                self.nodes[node].disk.replicas.get(&index.uuid).filter(|_| index.active_nodes.contains(&node));
            let last_position = replica.map_or(0, |replica| replica.write_ids.len() as u64);
            SimulatedReplica {
                dataset_name: index.name.clone(),
                dataset_id: index.uuid.clone(),
                writes: replica.map(|replica| (1..).zip(replica.write_ids.iter().copied()).collect()),
                newest_position: last_position,
                committed_position: last_position,
                is_primary: index.primary == Some(node),
            }
        };
        Some(self.get_applied_state(node)?.indices.iter().map(build_replica).collect())
    }

    fn run_node_operation(&mut self, hosts: &SimulatedHosts, node: usize, operation_name: &str) -> HostCommandResult {
        self.execute_operation(hosts, node, operation_name)
    }
}
