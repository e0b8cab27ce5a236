//! Simulated failure detection, joins and elections, for Zen discovery and for 7.0+ cluster coordination.

use super::{EsSimulatedProcess, EsSimulatedState, EsSimulation};
use crate::simulator::{SimulatedHosts, SystemSimulation};
use itertools::Itertools;
use std::collections::BTreeSet;

/// In seconds: three failed checks of 10 s each, or of 30 s each under Zen discovery.
const FAILURE_TIMEOUT_SECONDS: u64 = 30;
const ZEN_FAILURE_TIMEOUT_SECONDS: u64 = 90;
const ELECTION_DELAY_SECONDS: u64 = 3;

impl EsSimulation {
    fn get_process_mut(&mut self, node_index: usize) -> Option<&mut EsSimulatedProcess> {
        self.nodes[node_index].process.as_mut()
    }

    fn clear_master(&mut self, node_index: usize) {
        if let Some(process) = self.get_process_mut(node_index) {
            (process.master, process.leaderless_seconds) = (None, 0);
            process.unresponsive_seconds.clear();
        }
    }

    /// Whether `node` marks `peer` failed: immediately on an invalid response or refused connection, else on timeout.
    fn detect_peer_failure(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        peer_index: usize,
        is_response_valid: bool,
    ) -> bool {
        let timeout_seconds = if self.product.is_zen() { ZEN_FAILURE_TIMEOUT_SECONDS } else { FAILURE_TIMEOUT_SECONDS };
        let Some(process) = self.get_process_mut(node_index) else { return true };
        if hosts.can_connect(node_index, peer_index) || hosts.is_connection_refused(node_index, peer_index) {
            process.unresponsive_seconds.remove(&peer_index);
            return !hosts.can_connect(node_index, peer_index) || !is_response_valid;
        }
        let unresponsive_seconds = process.unresponsive_seconds.entry(peer_index).or_default();
        *unresponsive_seconds += 1;
        *unresponsive_seconds >= timeout_seconds
    }

    pub(super) fn tick_follower(&mut self, hosts: &SimulatedHosts, node_index: usize, master_index: usize) {
        let is_member = self.is_leader(master_index)
            && self.get_applied_state(master_index).is_some_and(|state| self.is_listed_member(state, node_index));
        if self.detect_peer_failure(hosts, node_index, master_index, is_member) {
            self.clear_master(node_index);
        } else if hosts.can_connect(node_index, master_index)
            && let Some(state) = self.get_applied_state(master_index).cloned()
        {
            self.apply_state(node_index, &state);
        }
    }

    pub(super) fn tick_master(&mut self, hosts: &SimulatedHosts, master_index: usize) {
        let Some(mut state) = self.get_applied_state(master_index).cloned() else { return };
        let previous_state = state.clone();
        for &peer_index in previous_state.members.keys().filter(|&&peer_index| peer_index != master_index) {
            let is_follower = self.is_listed_member(&previous_state, peer_index)
                && self.get_node_leader(peer_index) == Some(master_index);
            if self.detect_peer_failure(hosts, master_index, peer_index, is_follower) {
                state.members.remove(&peer_index);
            }
        }
        let has_removed_member = state != previous_state;
        self.allocate_shards(hosts, &mut state);
        if state != previous_state && !self.publish_state(hosts, master_index, state) && has_removed_member {
            self.clear_master(master_index);
        }
    }

    /// Lists the members that would acknowledge `state` from `master`.
    fn list_reachable_members(
        &self,
        hosts: &SimulatedHosts,
        master_index: usize,
        state: &EsSimulatedState,
    ) -> Vec<usize> {
        let can_accept_state =
            |peer_index: usize| self.get_node_leader(peer_index).is_none_or(|peer_master| peer_master == master_index);
        state
            .members
            .keys()
            .copied()
            .filter(|&peer_index| {
                hosts.can_connect(master_index, peer_index)
                    && self.is_listed_member(state, peer_index)
                    && can_accept_state(peer_index)
            })
            .collect()
    }

    fn is_quorum(&self, leader_index: usize, state: Option<&EsSimulatedState>, nodes: &[usize]) -> bool {
        if self.product.is_zen() {
            let static_quorum_size =
                self.nodes[leader_index].process.as_ref().map_or(1, |process| process.config.minimum_master_nodes);
            let dynamic_quorum_size = state
                .filter(|_| self.get_applied_state(leader_index).is_some())
                .and_then(|state| state.minimum_master_nodes);
            return nodes.iter().filter(|&&node_index| self.nodes[node_index].can_vote).count()
                >= dynamic_quorum_size.unwrap_or(static_quorum_size);
        }
        state.is_some_and(|state| {
            nodes.iter().filter(|&&node_index| state.voters.contains(&self.nodes[node_index].disk.node_id)).count() * 2
                > state.voters.len()
        })
    }

    pub(super) fn can_commit(&self, hosts: &SimulatedHosts, master_index: usize) -> bool {
        self.get_applied_state(master_index).is_some_and(|state| {
            self.is_quorum(master_index, Some(state), &self.list_reachable_members(hosts, master_index, state))
        })
    }

    /// Commits `state` if `master` reaches a quorum. Returns whether it was committed.
    pub(super) fn publish_state(
        &mut self,
        hosts: &SimulatedHosts,
        master_index: usize,
        mut state: EsSimulatedState,
    ) -> bool {
        let reachable_nodes = self.list_reachable_members(hosts, master_index, &state);
        if !self.is_quorum(master_index, Some(&state), &reachable_nodes) {
            return false;
        }
        let voters = self.select_voters(master_index, &state);
        if self.is_quorum(
            master_index,
            Some(&EsSimulatedState { voters: voters.clone(), ..EsSimulatedState::default() }),
            &reachable_nodes,
        ) {
            state.voters = voters;
        }
        (state.version, state.state_uuid) = (state.version + 1, self.generate_uuid());
        for node_index in reachable_nodes {
            self.apply_state(node_index, &state);
            if let Some(process) = self.get_process_mut(node_index) {
                (process.master, process.has_joined) = (Some(master_index), true);
            }
        }
        true
    }

    /// Selects the largest odd number of master-eligible members. A set of 3 or more voters never shrinks below 3.
    fn select_voters(&self, master_index: usize, state: &EsSimulatedState) -> BTreeSet<String> {
        let members = state.members.iter().filter(|(node_index, _)| self.nodes[**node_index].can_vote);
        let live_ids: Vec<&String> = members
            .sorted_by_key(|(node_index, (id, _))| (**node_index != master_index, !state.voters.contains(id)))
            .map(|(_, (id, _))| id)
            .collect();
        let voter_count =
            (live_ids.len().saturating_sub(1) / 2 * 2 + 1).max(if state.voters.len() >= 3 { 3 } else { 1 });
        live_ids.into_iter().chain(&state.voters).unique().take(voter_count).cloned().collect()
    }

    fn add_member(&self, state: &mut EsSimulatedState, node_index: usize) {
        let pid = self.nodes[node_index].process.as_ref().map_or(0, |process| process.pid);
        state.members.insert(node_index, (self.nodes[node_index].disk.node_id.clone(), pid));
        // The replicas of a previous process on this host are no longer active.
        for index in &mut state.indices {
            index.active_nodes.remove(&node_index);
            index.recovery_end_times.remove(&node_index);
        }
    }

    /// A node with a stored state can join only a cluster with the same UUID, except under Zen discovery.
    fn can_join(&self, node_index: usize, cluster_uuid: &str) -> bool {
        self.product.is_zen()
            || self.nodes[node_index].disk.state.as_ref().is_none_or(|state| state.cluster_uuid == cluster_uuid)
    }

    pub(super) fn discover_master(&mut self, hosts: &SimulatedHosts, node_index: usize) {
        let Some(process) = self.get_process_mut(node_index) else { return };
        process.leaderless_seconds += 1;
        let (should_bootstrap, is_election_due) =
            (process.config.should_bootstrap, process.leaderless_seconds >= ELECTION_DELAY_SECONDS);
        if should_bootstrap && self.nodes[node_index].disk.state.is_none() && self.nodes[node_index].can_lead {
            let state = EsSimulatedState {
                cluster_uuid: self.generate_uuid(),
                voters: [self.nodes[node_index].disk.node_id.clone()].into(),
                ..EsSimulatedState::default()
            };
            self.nodes[node_index].disk.state = Some(state);
            // Simulates the operator, who removes the bootstrap setting once the initial cluster has formed.
            self.nodes[node_index].config.should_bootstrap &= self.has_other_initialized_node(node_index);
            return self.run_election(hosts, node_index);
        }
        for master_index in
            self.list_masters().filter(|&master_index| hosts.can_connect(node_index, master_index)).collect_vec()
        {
            let Some(mut state) = self
                .get_applied_state(master_index)
                .cloned()
                .filter(|state| self.can_join(node_index, &state.cluster_uuid))
            else {
                continue;
            };
            if !self.product.is_zen()
                && self.nodes[node_index].disk.state.as_ref().is_some_and(|local_state| local_state.term > state.term)
            {
                self.clear_master(master_index);
                continue;
            }
            self.add_member(&mut state, node_index);
            self.allocate_shards(hosts, &mut state);
            if self.publish_state(hosts, master_index, state) {
                return;
            }
        }
        if is_election_due && self.nodes[node_index].can_lead {
            self.run_election(hosts, node_index);
        }
    }

    fn has_other_initialized_node(&self, node_index: usize) -> bool {
        self.nodes
            .iter()
            .enumerate()
            .any(|(other_index, other_node)| other_index != node_index && other_node.disk.state.is_some())
    }

    /// Requests votes from the reachable masterless nodes. A peer with a newer state than `node` does not vote for it.
    fn run_election(&mut self, hosts: &SimulatedHosts, node_index: usize) {
        let get_state_version =
            |node_index: usize| self.nodes[node_index].disk.state.as_ref().map(|state| (state.term, state.version));
        let local_state = self.nodes[node_index].disk.state.clone();
        let cluster_uuid = local_state.as_ref().map(|state| state.cluster_uuid.as_str()).unwrap_or_default();
        let peers = hosts
            .list_host_indices()
            .filter(|&peer_index| {
                hosts.can_connect(node_index, peer_index)
                    && self.get_node_leader(peer_index).is_none()
                    && self.can_join(peer_index, cluster_uuid)
            })
            .collect_vec();
        let has_newer_state = |peer_index: &usize| get_state_version(*peer_index) > get_state_version(node_index);
        if self.product.is_zen()
            && peers.iter().any(|peer_index| has_newer_state(peer_index) && self.nodes[*peer_index].can_lead)
        {
            return;
        }
        let voters = peers.iter().copied().filter(|peer_index| !has_newer_state(peer_index)).collect_vec();
        if !self.is_quorum(node_index, local_state.as_ref(), &voters) {
            return;
        }
        let highest_term =
            peers.iter().filter_map(|&peer_index| Some(get_state_version(peer_index)?.0)).max().unwrap_or(0);
        let mut state = local_state
            .unwrap_or_else(|| EsSimulatedState { cluster_uuid: self.generate_uuid(), ..EsSimulatedState::default() });
        state.term = if self.product.is_zen() { 0 } else { highest_term + 1 };
        let is_retained_member = |peer_index: &usize| {
            self.is_listed_member(&state, *peer_index)
                && self
                    .get_applied_state(*peer_index)
                    .is_some_and(|peer_state| peer_state.state_uuid == state.state_uuid)
        };
        let (retained_nodes, joining_nodes): (Vec<usize>, Vec<usize>) =
            voters.into_iter().partition(is_retained_member);
        state.members.retain(|member_index, _| retained_nodes.contains(member_index));
        joining_nodes.into_iter().for_each(|peer_index| self.add_member(&mut state, peer_index));
        self.allocate_shards(hosts, &mut state);
        self.publish_state(hosts, node_index, state);
    }
}
