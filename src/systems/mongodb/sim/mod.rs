//! A simulated replica set: heartbeats and elections (`election`), oplogs (`replication`),
//! responses (`api`), reconfigs (`reconfig`), and the expected verdict (`ground_truth`).

mod api;
mod election;
mod ground_truth;
mod reconfig;
mod replication;

use super::{capabilities::MongoCapability, replies::MongoTimestamp};
use crate::simulator::{
    HostCommandResult, NodeOperation, SimulatedHosts, SimulatedNodeSpec, SimulatedReplica, SimulationConstants,
    SimulationSpec, SimulationSpecError, SystemSimulation, WriteId,
    disk_operations::{DiskOperations, SimulatedDisk, WIPE_OPERATION, create_force_operation},
};
use crate::systems::version::ServerVersion;
use std::collections::{BTreeMap, BTreeSet};

/// The Unix time at which the simulation starts.
const START_TIME_SECONDS: u64 = 1_790_000_000;

const NODE_OPERATIONS: [NodeOperation; 4] = [
    WIPE_OPERATION,
    create_force_operation("Force a single-member config on {}"),
    NodeOperation {
        name: "initiate",
        label: "Rebuild {} with a start script that initiates a set",
        is_user_selectable: false,
        recommended_action: "Initiate a set once, by hand, and never from a start script.",
    },
    NodeOperation {
        name: "upgrade",
        label: "Upgrade {} and restart it",
        is_user_selectable: false,
        recommended_action: "Upgrade one member at a time.",
    },
];

#[derive(Clone)]
pub struct MongoSimulation {
    set_name: String,
    /// Whether clients write with `w: 1` instead of `w: majority`.
    is_write_concern_one: bool,
    /// The `w` of the cluster-wide default write concern, if one is set.
    cluster_write_concern: Option<serde_json::Value>,
    nodes: Vec<MongoSimulatedNode>,
    /// The id of every entry that a primary has replicated to a majority.
    committed_entry_ids: BTreeSet<u64>,
    entry_count: u64,
    rng: fastrand::Rng,
    disk_operations: DiskOperations<MongoSimulatedDisk>,
}

#[derive(Clone)]
struct MongoSimulatedNode {
    version: ServerVersion,
    disk: MongoSimulatedDisk,
    process: Option<MongoSimulatedProcess>,
}

#[derive(Clone, Default, PartialEq)]
struct MongoSimulatedDisk {
    /// Empty until a process first starts on this data directory.
    first_startup_id: String,
    config: Option<MongoSimulatedConfig>,
    term: u64,
    oplog: Vec<MongoSimulatedOplogEntry>,
    rollback_count: u64,
}

impl SimulatedDisk for MongoSimulatedDisk {
    fn list_write_ids(&self) -> Vec<WriteId> {
        self.oplog.iter().filter_map(|entry| entry.write_id).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
struct MongoSimulatedOplogEntry {
    id: u64,
    timestamp: MongoTimestamp,
    term: u64,
    write_id: Option<WriteId>,
}

#[derive(Clone, PartialEq)]
struct MongoSimulatedConfig {
    set_id: String,
    version: u64,
    /// `None` for a forced config.
    term: Option<u64>,
    member_configs: BTreeMap<usize, MongoSimulatedMemberConfig>,
}

#[derive(Clone, Copy, PartialEq)]
struct MongoSimulatedMemberConfig {
    id: u64,
    is_voter: bool,
    can_lead: bool,
    is_arbiter: bool,
}

const VOTER_CONFIG: MongoSimulatedMemberConfig =
    MongoSimulatedMemberConfig { id: 0, is_voter: true, can_lead: true, is_arbiter: false };

#[derive(Clone, Default)]
struct MongoSimulatedProcess {
    id: u64,
    started_at: u64,
    /// The election timestamp; `None` unless this process is primary.
    elected_at: Option<MongoTimestamp>,
    has_stepped_up: bool,
    primary: Option<usize>,
    /// The seconds since the last successful heartbeat, by peer index.
    heartbeat_ages: BTreeMap<usize, u64>,
    leaderless_seconds: u64,
    frozen_until: u64,
    /// The seconds spent on the initial sync so far.
    sync_seconds: u64,
    /// The number of oplog entries that this process knows to be committed.
    committed_count: usize,
    /// On an arbiter, the last committed entry that a heartbeat reported.
    learned_commit_point: Option<MongoSimulatedOplogEntry>,
    has_rolled_back: bool,
    /// Whether the process aborted because it had to roll back a committed entry.
    has_aborted: bool,
}

impl MongoSimulation {
    pub fn new(simulation_spec: &SimulationSpec) -> Result<Self, SimulationSpecError> {
        let version = ServerVersion::parse(simulation_spec.parse_version("mongodb").0)
            .filter(|version| version.has_capability(MongoCapability::ImplicitWriteConcern))
            .ok_or_else(|| simulation_spec.create_version_error("write mongodb 5.0.0 or later"))?;
        simulation_spec.check_settings(
            &[("w", "1"), ("w", "majority"), ("default_write_concern", "implicit")],
            "the settings are w: 1 or w: majority, and default_write_concern: implicit",
        )?;
        let build_member_config = |(node, node_spec): (usize, &SimulatedNodeSpec)| {
            let member_config = match node_spec.role.as_deref() {
                None => VOTER_CONFIG,
                Some("arbiter") => MongoSimulatedMemberConfig { can_lead: false, is_arbiter: true, ..VOTER_CONFIG },
                Some("passive") => MongoSimulatedMemberConfig { can_lead: false, ..VOTER_CONFIG },
                Some("non-voting") => MongoSimulatedMemberConfig { can_lead: false, is_voter: false, ..VOTER_CONFIG },
                Some(role) => return Err(SimulationSpecError::UnknownRole(role.into())),
            };
            Ok((node, MongoSimulatedMemberConfig { id: node as u64, ..member_config }))
        };
        let member_configs: BTreeMap<usize, MongoSimulatedMemberConfig> =
            simulation_spec.nodes.iter().enumerate().map(build_member_config).collect::<Result<_, _>>()?;
        if member_configs.get(&0).is_none_or(|member_config| !member_config.can_lead) {
            return Err(SimulationSpecError::FirstNodeCannotLead);
        }
        let mut simulation = Self {
            set_name: simulation_spec.cluster_name.clone(),
            is_write_concern_one: simulation_spec.settings.get("w").is_some_and(|write_concern| write_concern == "1"),
            cluster_write_concern: (!simulation_spec.settings.contains_key("default_write_concern"))
                .then(|| "majority".into()),
            nodes: vec![
                MongoSimulatedNode { version, disk: MongoSimulatedDisk::default(), process: None };
                member_configs.len()
            ],
            committed_entry_ids: BTreeSet::new(),
            entry_count: 0,
            rng: fastrand::Rng::with_seed(simulation_spec.seed),
            disk_operations: DiskOperations::default(),
        };
        simulation.initiate_set(0, 0, member_configs);
        let initial_disk = simulation.nodes[0].disk.clone();
        simulation.nodes.iter_mut().for_each(|node| node.disk = initial_disk.clone());
        Ok(simulation)
    }

    fn initiate_set(
        &mut self,
        node: usize,
        clock_seconds: u64,
        member_configs: BTreeMap<usize, MongoSimulatedMemberConfig>,
    ) {
        let set_id = format!("{:08x}{:016x}", START_TIME_SECONDS + clock_seconds, self.rng.u64(..));
        self.nodes[node].disk = MongoSimulatedDisk {
            config: Some(MongoSimulatedConfig { set_id, version: 1, term: Some(0), member_configs }),
            ..MongoSimulatedDisk::default()
        };
        self.append_entry(node, clock_seconds, None);
    }

    fn force_config(&mut self, node: usize, member_configs: BTreeMap<usize, MongoSimulatedMemberConfig>) {
        let version_increment = self.rng.u64(10_000..110_000);
        if let Some(config) = &mut self.nodes[node].disk.config {
            *config = MongoSimulatedConfig {
                version: config.version + version_increment,
                term: None,
                member_configs,
                set_id: config.set_id.clone(),
            };
        }
    }

    fn get_process(&self, node: usize) -> Option<&MongoSimulatedProcess> {
        self.nodes[node].process.as_ref().filter(|process| !process.has_aborted)
    }

    fn update_process(&mut self, node: usize, update: impl FnOnce(&mut MongoSimulatedProcess)) {
        if let Some(process) = &mut self.nodes[node].process {
            update(process);
        }
    }

    fn get_config(&self, node: usize) -> Option<&MongoSimulatedConfig> {
        self.nodes[node].disk.config.as_ref()
    }

    /// `None` for a member that is REMOVED, or has no config.
    fn get_member_config(&self, node: usize) -> Option<MongoSimulatedMemberConfig> {
        self.get_config(node)?.member_configs.get(&node).copied()
    }

    fn is_arbiter(&self, node: usize) -> bool {
        self.get_member_config(node).is_some_and(|member_config| member_config.is_arbiter)
    }

    fn can_lead(&self, node: usize) -> bool {
        self.get_member_config(node).is_some_and(|member_config| member_config.can_lead)
    }

    /// Lists the running nodes whose process has not aborted.
    fn list_live_nodes(&self, hosts: &SimulatedHosts) -> Vec<usize> {
        hosts.list_running_host_indices().filter(|&node| self.get_process(node).is_some()).collect()
    }

    fn is_primary(&self, node: usize) -> bool {
        self.get_process(node).is_some_and(|process| process.elected_at.is_some())
    }

    fn is_readable(&self, node: usize) -> bool {
        self.get_process(node).is_some()
            && self.get_member_config(node).is_some_and(|member_config| !member_config.is_arbiter)
            && !self.nodes[node].disk.oplog.is_empty()
    }

    /// Whether a heartbeat from `node` to `peer` succeeds.
    fn can_exchange_heartbeats(&self, hosts: &SimulatedHosts, node: usize, peer_index: usize) -> bool {
        let is_same_set = self.get_config(peer_index).is_none_or(|peer_config| {
            self.get_config(node).is_some_and(|local_config| local_config.set_id == peer_config.set_id)
        });
        hosts.can_connect(node, peer_index)
            && self.get_process(node).is_some()
            && self.get_process(peer_index).is_some()
            && is_same_set
    }

    fn is_majority(&self, config_owner: usize, predicate: impl Fn(usize) -> bool) -> bool {
        let list_voters = || {
            self.get_config(config_owner)
                .into_iter()
                .flat_map(|config| &config.member_configs)
                .filter(|(_, member_config)| member_config.is_voter)
        };
        list_voters().filter(|(node, _)| predicate(**node)).count() * 2 > list_voters().count()
    }
}

impl SystemSimulation for MongoSimulation {
    fn get_constants(&self) -> SimulationConstants {
        SimulationConstants {
            client_port: super::DEFAULT_PORT,
            has_node_names: false,
            node_operations: &NODE_OPERATIONS,
            host_checks: &[],
        }
    }

    fn handle_node_start(&mut self, node: usize) {
        let process_id = self.rng.u64(..);
        let node = &mut self.nodes[node];
        if node.disk.first_startup_id.is_empty() {
            node.disk.first_startup_id = format!("host-{process_id}");
        }
        node.process = Some(MongoSimulatedProcess { id: process_id, ..MongoSimulatedProcess::default() });
    }

    fn handle_node_stop(&mut self, node: usize) {
        self.nodes[node].process = None;
    }

    fn handle_node_destroy(&mut self, node: usize) {
        (self.nodes[node].process, self.nodes[node].disk) = (None, MongoSimulatedDisk::default());
    }

    fn advance_tick(&mut self, hosts: &SimulatedHosts) {
        let running_nodes = self.list_live_nodes(hosts);
        running_nodes.iter().for_each(|&node| self.send_heartbeats(hosts, node));
        running_nodes.iter().for_each(|&node| self.update_primary(hosts, node));
        running_nodes.iter().for_each(|&node| self.run_replication(hosts, node));
        running_nodes.iter().for_each(|&node| self.run_election(hosts, node));
    }

    fn get_node_leader(&self, node: usize) -> Option<usize> {
        self.get_process(node)?.primary
    }

    fn is_same_partition(&self, a: usize, b: usize) -> bool {
        let get_partition_key =
            |node| (self.get_config(node).map(|config| &config.set_id), self.get_member_config(node).is_some());
        get_partition_key(a) == get_partition_key(b)
    }

    fn find_accepting_leader(&self, hosts: &SimulatedHosts, node: usize, _: WriteId) -> Option<usize> {
        let can_replicate = |peer_index: usize| {
            peer_index == node
                || self.can_exchange_heartbeats(hosts, node, peer_index)
                    && self.get_node_leader(peer_index) == Some(node)
                    && self.is_readable(peer_index)
        };
        (self.is_primary(node) && (self.is_write_concern_one || self.is_write_majority(node, can_replicate)))
            .then_some(node)
    }

    fn apply_client_write(&mut self, hosts: &SimulatedHosts, node: usize, write_id: WriteId) {
        self.append_entry(node, hosts.clock_seconds, Some(write_id));
        self.replicate_to_secondaries(hosts, node);
    }

    fn list_node_replicas(&self, node: usize) -> Option<Vec<SimulatedReplica>> {
        let (disk, config) = (&self.nodes[node].disk, self.get_config(node).filter(|_| self.is_readable(node))?);
        // Sequential positions are equivalent to oplog timestamps for the comparison.
        let writes: Vec<_> = (1..).zip(disk.list_write_ids()).collect();
        let (dataset, set_id, last_position) =
            (format!("{}.orders", self.set_name), config.set_id.clone(), writes.len() as u64);
        Some(vec![SimulatedReplica {
            dataset_name: dataset,
            dataset_id: set_id,
            writes: Some(writes),
            newest_position: last_position,
            ..SimulatedReplica::default()
        }])
    }

    fn run_node_operation(&mut self, hosts: &SimulatedHosts, node: usize, operation_name: &str) -> HostCommandResult {
        match operation_name {
            "force" if !self.nodes[node].disk.oplog.is_empty() && !self.is_arbiter(node) => {
                self.force_config(node, [(node, MongoSimulatedMemberConfig { id: node as u64, ..VOTER_CONFIG })].into())
            }
            "initiate" => self.initiate_set(node, hosts.clock_seconds, [(node, VOTER_CONFIG)].into()),
            "upgrade" => self.nodes[node].version = ServerVersion(self.nodes[node].version.0.saturating_add(1), 0, 4),
            _ => {
                return self.disk_operations.run_operation(
                    hosts,
                    node,
                    &mut self.nodes[node].disk,
                    if operation_name == "dump-oplog" { "save" } else { operation_name },
                );
            }
        }
        Some(Ok(String::new()))
    }
}
