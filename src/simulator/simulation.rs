//! The simulation: hosts, one system's behaviour, clients, and the accounting of acknowledged writes.

use super::{
    DrillOperation, GroundTruth, HostState, SimulatedHost, SimulatedHosts, SimulatedSystem, SimulationSpec,
    SimulationSpecError, SystemSimulation, WriteId,
};
use crate::model::address::{Address, Endpoint, Scheme};
use itertools::Itertools;
use std::collections::BTreeSet;

const STARTUP_SECONDS: u64 = 6;
/// The minimum time for a new cluster to form and accept its first writes.
const WARM_UP_SECONDS: u64 = 40;
/// One in this many writes goes to a random node instead of `client_targets`.
const RANDOM_TARGET_ODDS: u8 = 6;

#[derive(Clone)]
pub struct Simulation {
    pub hosts: SimulatedHosts,
    pub(super) system: Box<dyn SystemSimulation>,
    scheme: Scheme,
    rng: fastrand::Rng,
    writes_per_second: u32,
    client_targets: Vec<usize>,
    acknowledged_count: WriteId,
    /// The writes that a salvage has exported.
    pub(super) exported_writes: BTreeSet<WriteId>,
    /// The `clock_seconds` at which the trainee started. The counters below start at that time.
    start_seconds: u64,
    pub split_brain_seconds: u64,
    pub unwritable_seconds: u64,
}

/// The acknowledged writes by outcome. Each write has exactly one outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WriteOutcomes {
    pub acknowledged_count: usize,
    pub in_service_count: usize,
    /// Out of service, but in a snapshot, a backup or a salvage.
    pub saved_count: usize,
    /// Out of service and unsaved, but still on a node's disk.
    pub unreplicated_count: usize,
    pub lost_count: usize,
}

impl Simulation {
    /// Creates a healthy cluster with some writes. Node `i` is named `name_prefix` followed by `node_indices[i] + 1`.
    pub fn new(
        (system, create_simulation): SimulatedSystem,
        simulation_spec: &SimulationSpec,
        name_prefix: &str,
        node_indices: &[usize],
    ) -> Result<Self, SimulationSpecError> {
        let system_simulation = create_simulation(simulation_spec)?;
        let constants = system_simulation.get_constants();
        let to_host = |(node_spec, name_index): (&super::SimulatedNodeSpec, &usize)| {
            // 192.0.2.0/24 is reserved for documentation, so the address never identifies a real host.
            let host_name = format!("{name_prefix}{}", name_index + 1);
            let host =
                if constants.has_node_names { format!("192.0.2.{}", 11 + name_index) } else { host_name.clone() };
            let address = Address::new(&host, constants.client_port)?;
            Ok(SimulatedHost {
                name: host_name,
                address,
                zone: node_spec.zone.clone(),
                state: HostState::Stopped,
                is_drained: false,
                is_blocked: false,
                is_stopped_by_runbook: false,
                fenced_peers: BTreeSet::new(),
            })
        };
        let machines =
            simulation_spec.nodes.iter().zip(node_indices).map(to_host).collect::<Result<_, SimulationSpecError>>()?;
        let mut rng = fastrand::Rng::with_seed(simulation_spec.seed);
        let (writes_per_second, warm_up_seconds) = (rng.u32(1..=3), WARM_UP_SECONDS + rng.u64(..WARM_UP_SECONDS));
        let hosts = SimulatedHosts { machines, broken_links: BTreeSet::new(), clock_seconds: 0 };
        let client_targets = hosts.list_host_indices().collect();
        let mut simulation = Self {
            hosts,
            system: system_simulation,
            scheme: system.spec.schemes[0].scheme,
            rng,
            writes_per_second,
            client_targets,
            acknowledged_count: 0,
            exported_writes: BTreeSet::new(),
            start_seconds: 0,
            split_brain_seconds: 0,
            unwritable_seconds: 0,
        };
        simulation.hosts.list_host_indices().for_each(|node_index| simulation.start_node(node_index));
        simulation.apply_operation(&DrillOperation::Wait(warm_up_seconds));
        Ok(simulation)
    }

    /// Resets the elapsed time and the counters that the debrief reports.
    pub fn start_scoring(&mut self) {
        (self.start_seconds, self.split_brain_seconds, self.unwritable_seconds) = (self.hosts.clock_seconds, 0, 0);
    }

    pub fn get_elapsed_seconds(&self) -> u64 {
        self.hosts.clock_seconds - self.start_seconds
    }

    pub fn list_endpoints(&self) -> Vec<Endpoint> {
        self.hosts
            .machines
            .iter()
            .map(|host| Endpoint { scheme: self.scheme, address: host.address.clone() })
            .sorted_by_key(|endpoint| endpoint.address.clone())
            .collect()
    }

    pub fn list_node_operations(&self) -> &'static [super::NodeOperation] {
        self.system.get_constants().node_operations
    }

    pub fn find_node_operation(&self, operation_name: &str) -> Option<&'static super::NodeOperation> {
        self.list_node_operations().iter().find(|operation| operation.name == operation_name)
    }

    pub fn get_ground_truth(&self) -> GroundTruth {
        self.system.get_ground_truth(&self.hosts)
    }

    pub(crate) fn list_writes_in_service(&self) -> BTreeSet<WriteId> {
        self.system.get_write_locations(&self.hosts).in_service_writes
    }

    pub fn count_write_outcomes(&self) -> WriteOutcomes {
        let locations = self.system.get_write_locations(&self.hosts);
        let mut outcomes =
            WriteOutcomes { acknowledged_count: self.acknowledged_count as usize, ..WriteOutcomes::default() };
        for write_id in 0..self.acknowledged_count {
            *match write_id {
                _ if locations.in_service_writes.contains(&write_id) => &mut outcomes.in_service_count,
                _ if locations.saved_writes.contains(&write_id) || self.exported_writes.contains(&write_id) => {
                    &mut outcomes.saved_count
                }
                _ if locations.on_disk_writes.contains(&write_id) => &mut outcomes.unreplicated_count,
                _ => &mut outcomes.lost_count,
            } += 1;
        }
        outcomes
    }

    pub fn advance_tick(&mut self) {
        self.hosts.clock_seconds += 1;
        for node_index in self.hosts.list_host_indices() {
            if self.hosts.machines[node_index].state == HostState::Starting(self.hosts.clock_seconds) {
                self.hosts.machines[node_index].state = HostState::Running;
                self.system.handle_node_start(node_index);
            }
        }
        self.system.advance_tick(&self.hosts);
        self.system.take_exited_nodes().into_iter().for_each(|node_index| self.stop_node(node_index));
        let reachable_nodes: Vec<usize> = self
            .hosts
            .list_host_indices()
            .filter(|&node_index| {
                self.hosts.is_running(node_index)
                    && !self.hosts.machines[node_index].is_drained
                    && !self.hosts.machines[node_index].is_blocked
            })
            .collect();
        let writable_side_count = reachable_nodes
            .iter()
            .filter_map(|&node_index| self.system.find_accepting_leader(&self.hosts, node_index, 0))
            .unique()
            .count();
        self.split_brain_seconds += u64::from(writable_side_count > 1);
        self.unwritable_seconds += u64::from(writable_side_count == 0);
        for _ in 0..if self.client_targets.is_empty() { 0 } else { self.writes_per_second } {
            let is_random_target = self.rng.u8(..RANDOM_TARGET_ODDS) == 0;
            let mut candidates = reachable_nodes.clone();
            self.rng.shuffle(&mut candidates);
            candidates.sort_by_key(|node_index| !is_random_target && !self.client_targets.contains(node_index));
            // A client retries until a node accepts the write.
            if let Some(node_index) = candidates.into_iter().find(|&node_index| {
                self.system.find_accepting_leader(&self.hosts, node_index, self.acknowledged_count).is_some()
            }) {
                self.system.apply_client_write(&self.hosts, node_index, self.acknowledged_count);
                self.acknowledged_count += 1;
            }
        }
    }

    pub fn apply_operation(&mut self, operation: &DrillOperation) {
        let transition_state = |simulation: &mut Self, node_index: usize, from_state, to_state| {
            if simulation.hosts.machines[node_index].state == from_state {
                simulation.hosts.machines[node_index].state = to_state;
            }
        };
        match *operation {
            DrillOperation::Wait(seconds) => (0..seconds).for_each(|_| self.advance_tick()),
            DrillOperation::Partition(ref first_group, ref second_group) => self
                .hosts
                .broken_links
                .extend(first_group.iter().cartesian_product(second_group).map(|(&a, &b)| (a.min(b), a.max(b)))),
            DrillOperation::Heal => {
                self.hosts.broken_links.clear();
                self.hosts.machines.iter_mut().for_each(|host| host.is_blocked = false);
            }
            DrillOperation::Block(node_index) => self.hosts.machines[node_index].is_blocked = true,
            DrillOperation::RouteClients(ref node_indices) => self.client_targets = node_indices.clone(),
            DrillOperation::Stop(node_index) => self.stop_node(node_index),
            DrillOperation::Start(node_index) => self.start_node(node_index),
            DrillOperation::Restart(node_index) => {
                self.stop_node(node_index);
                self.start_node(node_index);
            }
            DrillOperation::Pause(node_index) => {
                transition_state(self, node_index, HostState::Running, HostState::Paused)
            }
            DrillOperation::Resume(node_index) => {
                transition_state(self, node_index, HostState::Paused, HostState::Running)
            }
            DrillOperation::Destroy(node_index) => {
                self.hosts.machines[node_index].state = HostState::Destroyed;
                self.system.handle_node_destroy(node_index);
            }
            DrillOperation::NodeOperation(operation_name, node_index) => {
                self.stop_node(node_index);
                self.system.run_node_operation(&self.hosts, node_index, operation_name);
                self.start_node(node_index);
            }
        }
    }

    pub(super) fn stop_node(&mut self, node_index: usize) {
        if self.hosts.machines[node_index].state != HostState::Destroyed {
            self.hosts.machines[node_index].state = HostState::Stopped;
            self.system.handle_node_stop(node_index);
        }
    }

    pub(super) fn start_node(&mut self, node_index: usize) {
        if self.hosts.machines[node_index].state == HostState::Stopped {
            self.hosts.machines[node_index].state = HostState::Starting(self.hosts.clock_seconds + STARTUP_SECONDS);
            self.hosts.machines[node_index].is_stopped_by_runbook = false;
        }
    }

    pub fn describe_operation(&self, operation: &DrillOperation) -> String {
        let get_node_name = |node_index: &usize| &self.hosts.machines[*node_index].name;
        let format_node_names =
            |node_indices: &[usize]| crate::util::text::format_list(node_indices.iter().map(get_node_name));
        match operation {
            DrillOperation::Wait(seconds) => {
                format!("Wait {}", crate::util::text::format_duration(std::time::Duration::from_secs(*seconds)))
            }
            DrillOperation::Partition(first_group, second_group) => {
                format!("Cut {} off from {}", format_node_names(first_group), format_node_names(second_group))
            }
            DrillOperation::Heal => "Repair the network now".into(),
            DrillOperation::Block(node_index) => {
                format!("Block the clients and this machine from {}", get_node_name(node_index))
            }
            DrillOperation::RouteClients(node_indices) => {
                format!("Send most writes to {}", format_node_names(node_indices))
            }
            DrillOperation::Stop(node_index) => format!("Stop {}", get_node_name(node_index)),
            DrillOperation::Start(node_index) if self.system.get_constants().has_node_names => {
                format!(
                    "Start {} ({})",
                    get_node_name(node_index),
                    self.hosts.machines[*node_index].address.format_host()
                )
            }
            DrillOperation::Start(node_index) => format!("Start {}", get_node_name(node_index)),
            DrillOperation::Restart(node_index) => format!("Restart {}", get_node_name(node_index)),
            DrillOperation::Pause(node_index) => format!("Freeze {}", get_node_name(node_index)),
            DrillOperation::Resume(node_index) => format!("Unfreeze {}", get_node_name(node_index)),
            DrillOperation::Destroy(node_index) => format!("Destroy {}", get_node_name(node_index)),
            DrillOperation::NodeOperation(operation_name, node_index) => self
                .find_node_operation(operation_name)
                .map_or(*operation_name, |node_operation| node_operation.label)
                .replace("{}", get_node_name(node_index)),
        }
    }

    /// Lists the operations that the trainee can apply outside the runbook.
    pub fn list_manual_operations(&self) -> Vec<DrillOperation> {
        let list_nodes = || {
            self.hosts
                .list_host_indices()
                .filter(|&node_index| self.hosts.machines[node_index].state != HostState::Destroyed)
                .sorted_by_key(|&node_index| &self.hosts.machines[node_index].address)
        };
        let start_operations = list_nodes().map(|node_index| {
            if self.hosts.machines[node_index].state == HostState::Stopped {
                DrillOperation::Start(node_index)
            } else {
                DrillOperation::Restart(node_index)
            }
        });
        let node_operations =
            self.list_node_operations().iter().filter(|node_operation| node_operation.is_user_selectable).flat_map(
                |node_operation| {
                    list_nodes().map(|node_index| DrillOperation::NodeOperation(node_operation.name, node_index))
                },
            );
        [DrillOperation::Heal].into_iter().chain(start_operations).chain(node_operations).collect()
    }
}
