//! The simulated machines and the network between them.

use crate::model::address::Address;
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostState {
    Stopped,
    /// The process has started, and opens its port when `clock_seconds` reaches this value.
    Starting(u64),
    Running,
    /// Suspended, as in a long garbage collection: accepts connections but never responds.
    Paused,
    /// Permanently lost, including the disk.
    Destroyed,
}

#[derive(Clone, Debug)]
pub struct SimulatedHost {
    pub name: String,
    pub address: Address,
    pub zone: Option<String>,
    pub state: HostState,
    /// Removed from the clients' load balancer.
    pub is_drained: bool,
    /// Reachable from its peers, but not from the clients or the trainee.
    pub is_blocked: bool,
    /// Stopped by a runbook action, so the `bring-back` action does not start it.
    pub is_stopped_by_runbook: bool,
    /// The indices of the hosts that the trainee's firewall rules block for this host.
    pub fenced_peers: BTreeSet<usize>,
}

#[derive(Clone, Debug)]
pub struct SimulatedHosts {
    pub machines: Vec<SimulatedHost>,
    /// Pairs of host indices with no link, lower index first.
    pub broken_links: BTreeSet<(usize, usize)>,
    /// Simulated seconds since the cluster was built.
    pub clock_seconds: u64,
}

impl SimulatedHosts {
    pub fn list_host_indices(&self) -> std::ops::Range<usize> {
        0..self.machines.len()
    }

    pub fn is_running(&self, host_index: usize) -> bool {
        self.machines[host_index].state == HostState::Running
    }

    pub fn list_running_host_indices(&self) -> impl Iterator<Item = usize> {
        self.list_host_indices().filter(|&host_index| self.is_running(host_index))
    }

    pub fn has_link(&self, first_index: usize, second_index: usize) -> bool {
        !self.broken_links.contains(&(first_index.min(second_index), first_index.max(second_index)))
            && !self.machines[first_index].fenced_peers.contains(&second_index)
            && !self.machines[second_index].fenced_peers.contains(&first_index)
    }

    /// Whether hosts `first_index` and `second_index` are both running and have a link.
    pub fn can_connect(&self, first_index: usize, second_index: usize) -> bool {
        self.is_running(first_index)
            && self.is_running(second_index)
            && (first_index == second_index || self.has_link(first_index, second_index))
    }

    /// Whether `target_index` refuses connections from `source_index`. A refusal is detected at once, unlike a timeout.
    pub fn is_connection_refused(&self, source_index: usize, target_index: usize) -> bool {
        self.has_link(source_index, target_index)
            && matches!(self.machines[target_index].state, HostState::Stopped | HostState::Starting(_))
    }
}
