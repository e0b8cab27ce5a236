//! The traits that a system implements to support drills.

use super::{HostCommandResult, SimulatedHosts, SimulatedReplica, SimulationSpecError};
use crate::{
    engine::system::SystemAdapter,
    model::{
        diagnosis::Verdict,
        request::{RequestOutcome, TransportRequest},
    },
};
use itertools::Itertools;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

/// The 0-based index of a write among all acknowledged writes.
pub type WriteId = u32;

#[derive(Clone, Debug, Default)]
pub struct SimulatedNodeSpec {
    pub zone: Option<String>,
    /// The system-specific role name. `None` for a voter that stores data.
    pub role: Option<String>,
}

/// The cluster to simulate. The first node is the initial leader.
#[derive(Clone, Debug, Default)]
pub struct SimulationSpec {
    pub cluster_name: String,
    /// The product and its version, such as `opensearch 2.19.1`.
    pub version: String,
    pub nodes: Vec<SimulatedNodeSpec>,
    pub settings: BTreeMap<String, String>,
    pub seed: u64,
}

impl SimulationSpec {
    /// Returns the text and the numbers of `version`, without the optional `product_name` prefix.
    pub fn parse_version(&self, product_name: &str) -> (&str, Vec<u32>) {
        let text = self.version.trim().trim_start_matches(product_name).trim();
        (text, text.split('.').flat_map(str::parse).collect())
    }

    pub fn create_version_error(&self, hint: &'static str) -> SimulationSpecError {
        SimulationSpecError::UnsupportedVersion { version: self.version.clone(), hint }
    }

    /// Returns an error with `hint` for the first setting that is not a key-value pair in `supported_settings`.
    pub fn check_settings(
        &self,
        supported_settings: &[(&str, &str)],
        hint: &'static str,
    ) -> Result<(), SimulationSpecError> {
        match self.settings.iter().find(|(key, value)| !supported_settings.contains(&(key.as_str(), value.as_str()))) {
            Some((key, _)) => Err(SimulationSpecError::UnsupportedSetting { key: key.clone(), hint }),
            None => Ok(()),
        }
    }
}

/// A system-specific operation on one node, other than stop and start.
pub struct NodeOperation {
    pub name: &'static str,
    /// The description, with `{}` as the placeholder for the node name.
    pub label: &'static str,
    /// Whether the trainee can apply the operation. If `false`, only a scenario can.
    pub is_user_selectable: bool,
    /// The safe alternative, which the debrief shows.
    pub recommended_action: &'static str,
}

/// The actual state of the simulated cluster, independent of the nodes' responses.
#[derive(Clone, Copy, Debug)]
pub struct GroundTruth {
    pub verdict: Verdict,
    /// Whether the evidence for `verdict` may be absent from all responses, so that `Unknown` is also correct.
    pub is_unobservable: bool,
    /// If no request can reveal one history, the verdict for the observable nodes.
    pub observable_verdict: Option<Verdict>,
}

impl GroundTruth {
    pub fn from_verdict(verdict: Verdict) -> Self {
        Self { verdict, is_unobservable: false, observable_verdict: None }
    }

    /// A split brain whose only evidence is on the disk of a node that does not report its data.
    pub fn from_unobservable_split(observable_verdict: Verdict) -> Self {
        Self { verdict: Verdict::SplitBrain, is_unobservable: true, observable_verdict: Some(observable_verdict) }
    }
}

#[derive(Default)]
pub struct WriteLocations {
    /// Served by the largest working cluster.
    pub in_service_writes: BTreeSet<WriteId>,
    /// In a snapshot, a backup or a set-aside data directory.
    pub saved_writes: BTreeSet<WriteId>,
    /// On some node's disk.
    pub on_disk_writes: BTreeSet<WriteId>,
}

/// The properties of a simulated system that never change during a drill.
pub struct SimulationConstants {
    pub client_port: u16,
    /// Whether nodes report their names. If `false`, the host name is used as the node's address.
    pub has_node_names: bool,
    /// Includes `wipe` and `force`. Each is applied to a stopped node.
    pub node_operations: &'static [NodeOperation],
    /// The host checks that `run_node_operation` implements, in addition to `DISK_CHECKS`.
    pub host_checks: &'static [&'static str],
}

pub trait SimulatedApi {
    /// Returns the response of `node_index`, which must be running.
    fn handle_api_request(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        request: &TransportRequest,
    ) -> RequestOutcome;
}

/// Reads the simulated disks and processes, never an API response.
pub trait GroundTruthSource {
    fn get_ground_truth(&self, hosts: &SimulatedHosts) -> GroundTruth;
    fn get_write_locations(&self, hosts: &SimulatedHosts) -> WriteLocations;
}

pub trait CloneSimulation {
    fn clone_simulation(&self) -> Box<dyn SystemSimulation>;
}

impl<T: SystemSimulation + Clone + 'static> CloneSimulation for T {
    fn clone_simulation(&self) -> Box<dyn SystemSimulation> {
        Box::new(self.clone())
    }
}

impl Clone for Box<dyn SystemSimulation> {
    fn clone(&self) -> Self {
        self.as_ref().clone_simulation()
    }
}

pub trait SystemSimulation: SimulatedApi + GroundTruthSource + CloneSimulation + Send {
    fn get_constants(&self) -> SimulationConstants;

    fn handle_node_start(&mut self, node_index: usize);
    fn handle_node_stop(&mut self, node_index: usize);
    fn handle_node_destroy(&mut self, node_index: usize);
    /// Advances the simulation by one second.
    fn advance_tick(&mut self, hosts: &SimulatedHosts);
    /// Returns the nodes whose processes exited during the last tick.
    fn take_exited_nodes(&mut self) -> Vec<usize> {
        Vec::new()
    }
    fn get_node_leader(&self, node_index: usize) -> Option<usize>;
    fn is_leader(&self, node_index: usize) -> bool {
        self.get_node_leader(node_index) == Some(node_index)
    }
    /// Returns the verdict when no leader can commit: `Unsettled` while one of `running_nodes` still has a leader.
    fn get_leaderless_verdict(&self, running_nodes: &[usize]) -> Verdict {
        let has_leader = running_nodes.iter().any(|&node_index| self.get_node_leader(node_index).is_some());
        if has_leader { Verdict::Unsettled } else { Verdict::NoQuorum }
    }
    /// Lists the nodes that match `predicate`, in descending order of follower count.
    fn rank_nodes_by_followers(&self, hosts: &SimulatedHosts, predicate: &dyn Fn(usize) -> bool) -> Vec<usize> {
        let count_followers = |leader_index| {
            hosts
                .list_host_indices()
                .filter(|&node_index| self.get_node_leader(node_index) == Some(leader_index))
                .count()
        };
        hosts
            .list_host_indices()
            .filter(|&node_index| predicate(node_index))
            .sorted_by_key(|&leader_index| Reverse(count_followers(leader_index)))
            .collect()
    }
    /// Whether two connected nodes that have no leader belong to the same side.
    fn is_same_partition(&self, _first_index: usize, _second_index: usize) -> bool {
        true
    }
    /// Returns the leader that would acknowledge a write sent to `node_index`, if any.
    fn find_accepting_leader(&self, hosts: &SimulatedHosts, node_index: usize, write_id: WriteId) -> Option<usize>;
    /// Precondition: `find_accepting_leader` returns `Some` for the same arguments.
    fn apply_client_write(&mut self, hosts: &SimulatedHosts, node_index: usize, write_id: WriteId);
    /// Lists the replicas that a client can read on the running `node_index`. Returns `None` if it serves no reads.
    fn list_node_replicas(&self, node_index: usize) -> Option<Vec<SimulatedReplica>>;
    /// Runs the node operation, runbook action or check `name`.
    fn run_node_operation(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        operation_name: &str,
    ) -> HostCommandResult;
}

pub type SimulationFactory = fn(&SimulationSpec) -> Result<Box<dyn SystemSimulation>, SimulationSpecError>;

/// A system that a drill file can name, with the factory of its simulation.
pub type SimulatedSystem = (&'static SystemAdapter, SimulationFactory);
