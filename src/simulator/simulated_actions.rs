//! Simulates the responses to transport requests, and to the runbook's actions and checks.

use super::{DrillOperation, HostCommandError, HostState, SimulatedHosts, Simulation};
use crate::{
    engine::runbook::STOP_CHECK_NAME,
    model::{
        action::ActionKind,
        address::Address,
        request::{FailureStage, RequestOutcome, SimulatedAction, TransportRequest},
    },
};

impl Simulation {
    pub fn list_host_checks(&self) -> Vec<&'static str> {
        self.system
            .get_constants()
            .host_checks
            .iter()
            .copied()
            .chain(super::disk_operations::DISK_CHECKS)
            .chain([STOP_CHECK_NAME, "separate-check", "separate-undo-check"])
            .collect()
    }

    pub fn handle_request(&mut self, request: &TransportRequest) -> RequestOutcome {
        let find_host_index = |hosts: &SimulatedHosts, address: &Address| {
            hosts.machines.iter().position(|host| host.address.format_host() == address.format_host())
        };
        match request {
            TransportRequest::Simulated(action) => {
                let node_indices: Vec<usize> =
                    action.nodes.iter().filter_map(|address| find_host_index(&self.hosts, address)).collect();
                let (status, body) = self
                    .apply_action(action, &node_indices)
                    .map_or_else(|error| (1, error.to_string()), |output| (0, output));
                RequestOutcome::Response { status, body: body.into() }
            }
            TransportRequest::Command { .. } => {
                RequestOutcome::new_failure(FailureStage::Unreachable, "a drill runs no real command")
            }
            _ => match request
                .get_address()
                .and_then(|address| find_host_index(&self.hosts, address))
                .filter(|&node_index| !self.hosts.machines[node_index].is_blocked)
                .map(|node_index| (node_index, self.hosts.machines[node_index].state))
            {
                Some((node_index, HostState::Running)) => {
                    self.system.handle_api_request(&self.hosts, node_index, request)
                }
                Some((_, HostState::Stopped | HostState::Starting(_))) => {
                    RequestOutcome::new_failure(FailureStage::Refused, "connection refused")
                }
                _ => RequestOutcome::new_failure(FailureStage::Timeout, "no response in 2.0 s"),
            },
        }
    }

    /// Applies `action` to `nodes`: by its name if the system simulation implements that, and otherwise by its kind.
    fn apply_action(&mut self, action: &SimulatedAction, node_indices: &[usize]) -> Result<String, HostCommandError> {
        if action.kind == Some(ActionKind::Heal) {
            self.apply_operation(&DrillOperation::Heal);
            // `bring-back` also resumes and starts the nodes that the runbook did not stop.
            for node_index in self.hosts.list_host_indices().filter(|_| action.name == "bring-back") {
                if !self.hosts.machines[node_index].is_stopped_by_runbook {
                    self.apply_operation(&DrillOperation::Resume(node_index));
                    self.start_node(node_index);
                }
            }
        }
        if action.name == "stop-clients" {
            self.hosts.machines.iter_mut().for_each(|host| host.is_drained = !action.is_undo);
        }
        // A cluster-wide action has no target nodes, so run it on any node that has a leader.
        let fallback_index = self.hosts.list_host_indices().find(|&node_index| {
            matches!(action.kind, Some(ActionKind::Other | ActionKind::ChangeMembership))
                && node_indices.is_empty()
                && self.system.get_node_leader(node_index).is_some()
        });
        let mut output = String::new();
        for node_index in node_indices.iter().copied().chain(fallback_index) {
            let host = &mut self.hosts.machines[node_index];
            match (action.kind, action.name.as_str()) {
                (Some(ActionKind::Fence), _) => host.is_drained = !action.is_undo,
                (Some(ActionKind::PartitionFence), _) => {
                    // Fence `node_index` from every peer outside its side, which is all peers if it is not running.
                    let fenced_peers = self
                        .hosts
                        .list_host_indices()
                        .filter(|&peer_index| !action.is_undo && !self.is_same_side(node_index, peer_index));
                    self.hosts.machines[node_index].fenced_peers = fenced_peers.collect();
                    self.hosts.machines[node_index].is_drained = !action.is_undo && !self.hosts.is_running(node_index);
                }
                (Some(ActionKind::Decommission), _) => self.stop_node(node_index),
                _ if host.state == HostState::Destroyed => {
                    return Err(HostCommandError::HostUnreachable(host.name.clone()));
                }
                (Some(ActionKind::Stop), _) => {
                    host.is_stopped_by_runbook = true;
                    self.stop_node(node_index);
                }
                (Some(ActionKind::Start), _) | (_, "start") => self.start_node(node_index),
                (Some(ActionKind::StartWithData), action_name) => {
                    match self.system.run_node_operation(&self.hosts, node_index, action_name) {
                        Some(result) => output = result?,
                        None => self.start_node(node_index),
                    }
                }
                (None, STOP_CHECK_NAME) => {
                    output = if host.state == HostState::Stopped { "stopped" } else { "running" }.into()
                }
                (None, "separate-check") => output = if host.fenced_peers.is_empty() { "" } else { "apart" }.into(),
                (None, "separate-undo-check") => output = host.fenced_peers.len().to_string(),
                (kind, action_name) => {
                    let operation_result = self.system.run_node_operation(&self.hosts, node_index, action_name);
                    output = operation_result
                        .or_else(|| self.system.run_node_operation(&self.hosts, node_index, kind?.as_str()))
                        .unwrap_or(Ok(String::new()))?;
                }
            }
        }
        Ok(output)
    }

    fn is_same_side(&self, node_index: usize, peer_index: usize) -> bool {
        let leader_index = self.system.get_node_leader(node_index);
        self.hosts.can_connect(node_index, peer_index)
            && leader_index == self.system.get_node_leader(peer_index)
            && (leader_index.is_some() || self.system.is_same_partition(node_index, peer_index))
    }
}
