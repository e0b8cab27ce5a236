//! Computes the ground truth from the simulated disks and processes, never from API responses.

use super::{EsSimulatedIndex, EsSimulatedNode, EsSimulatedState, EsSimulation};
use crate::{
    model::diagnosis::Verdict,
    simulator::{GroundTruth, GroundTruthSource, HostState, SimulatedHosts, SystemSimulation, WriteId, WriteLocations},
};
use itertools::Itertools;
use std::collections::BTreeSet;

impl EsSimulation {
    /// Lists the masters that can commit, in descending order of member count.
    fn list_committing_leaders(&self, hosts: &SimulatedHosts) -> Vec<(usize, &EsSimulatedState)> {
        let committing_leaders = self
            .list_masters()
            .filter(|&master_index| self.can_commit(hosts, master_index))
            .filter_map(|master_index| Some((master_index, self.get_applied_state(master_index)?)));
        committing_leaders.sorted_by_key(|(_, state)| std::cmp::Reverse(state.members.len())).collect()
    }

    fn list_primary_writes<'a>(&'a self, state: &'a EsSimulatedState) -> impl Iterator<Item = WriteId> + 'a {
        let replicas =
            state.indices.iter().filter_map(|index| self.nodes[index.primary?].disk.replicas.get(&index.uuid));
        replicas.flat_map(|replica| replica.write_ids.iter().copied())
    }

    pub(super) fn save_primaries(&mut self, state: &EsSimulatedState) {
        self.disk_operations.saved_writes.extend(self.list_primary_writes(state).collect_vec());
    }

    /// Whether `node` has writes to `index` that the active replicas lack or, if the index has no primary, that an
    /// in-sync replica lacks.
    fn has_unreplicated_index_writes(&self, node: usize, index: &EsSimulatedIndex) -> bool {
        let collect_writes = |node: &EsSimulatedNode| {
            node.disk
                .replicas
                .get(&index.uuid)
                .map(|replica| replica.write_ids.iter().copied().collect::<BTreeSet<_>>())
        };
        let Some(local_writes) = collect_writes(&self.nodes[node]) else { return false };
        if index.primary.is_some() {
            return !local_writes.is_subset(
                &index
                    .active_nodes
                    .iter()
                    .filter_map(|&replica| collect_writes(&self.nodes[replica]))
                    .flatten()
                    .collect(),
            );
        }
        self.nodes
            .iter()
            .filter(|node| index.in_sync_ids.contains(&node.disk.node_id))
            .filter_map(collect_writes)
            .any(|peer_writes| !local_writes.is_subset(&peer_writes))
    }

    /// Whether nodes `a` and `b` each have writes to the same index that the other lacks.
    fn has_forked_history(&self, a: usize, b: usize) -> bool {
        let write_pairs = self.nodes[a].disk.replicas.iter().filter_map(|(uuid, local_history)| {
            Some((&local_history.write_ids, &self.nodes[b].disk.replicas.get(uuid)?.write_ids))
        });
        write_pairs.into_iter().any(|(local_history, peer_writes)| {
            !local_history.starts_with(peer_writes) && !peer_writes.starts_with(local_history)
        })
    }
}

impl GroundTruthSource for EsSimulation {
    fn get_write_locations(&self, hosts: &SimulatedHosts) -> WriteLocations {
        let committing_leaders = self.list_committing_leaders(hosts);
        let served_writes = committing_leaders.iter().take(1).flat_map(|(_, state)| self.list_primary_writes(state));
        self.disk_operations.locate_writes(served_writes, self.nodes.iter().map(|node| &node.disk))
    }

    fn get_ground_truth(&self, hosts: &SimulatedHosts) -> GroundTruth {
        let running_nodes = hosts.list_running_host_indices().collect_vec();
        let get_stored_uuid = |node: &usize| self.nodes[*node].disk.state.as_ref().map(|state| &state.cluster_uuid);
        let is_uuid_reported =
            |node: &&usize| self.get_applied_state(**node).is_some() || self.product.is_stored_uuid_reported();
        let committing_leaders = self.list_committing_leaders(hosts);
        if !running_nodes.iter().filter(is_uuid_reported).filter_map(get_stored_uuid).all_equal()
            || committing_leaders.len() > 1
        {
            return GroundTruth::from_verdict(Verdict::SplitBrain);
        }
        let has_unreported_uuid = !running_nodes.iter().filter_map(get_stored_uuid).all_equal();
        let Some(&(master_index, state)) = committing_leaders.first() else {
            let is_split = has_unreported_uuid
                || self.product.is_zen()
                    && running_nodes.iter().array_combinations().any(|[&a, &b]| self.has_forked_history(a, b));
            let verdict = if is_split { Verdict::SplitBrain } else { self.get_leaderless_verdict(&running_nodes) };
            return GroundTruth {
                is_unobservable: is_split || self.product.is_zen(),
                ..GroundTruth::from_verdict(verdict)
            };
        };
        let non_quorum_nodes = running_nodes
            .iter()
            .copied()
            .filter(|&node| self.get_node_leader(node) != Some(master_index))
            .collect_vec();
        let has_unreplicated_writes =
            |node: &usize| state.indices.iter().any(|index| self.has_unreplicated_index_writes(*node, index));
        if has_unreported_uuid || non_quorum_nodes.iter().any(has_unreplicated_writes) {
            return GroundTruth { is_unobservable: true, ..GroundTruth::from_verdict(Verdict::SplitBrain) };
        }
        let has_identical_replicas = |index: &'_ EsSimulatedIndex| {
            index
                .active_nodes
                .iter()
                .filter_map(|&node| self.nodes[node].disk.replicas.get(&index.uuid))
                .map(|replica| &replica.write_ids)
                .all_equal()
        };
        let has_dangling_indices = state.members.keys().any(|&node| {
            self.nodes[node].disk.replicas.keys().any(|uuid| !state.indices.iter().any(|index| index.uuid == *uuid))
        });
        let is_member_missing = hosts.machines.iter().any(|host| host.state != HostState::Running)
            || state.voters.iter().any(|id| !state.members.values().any(|(member_id, _)| member_id == id));
        let verdict = if !state.indices.iter().all(has_identical_replicas) {
            Verdict::Diverged
        } else if !non_quorum_nodes.is_empty() {
            Verdict::Partitioned
        } else if state
            .members
            .keys()
            .array_combinations()
            .any(|[&a, &b]| hosts.is_running(a) && hosts.is_running(b) && !hosts.can_connect(a, b))
        {
            Verdict::Unsettled
        } else if is_member_missing
            || has_dangling_indices && !self.product.is_zen()
            || state.indices.iter().any(|index| index.primary.is_none())
        {
            Verdict::Degraded
        } else {
            Verdict::Healthy
        };
        // Whether the responses of a node outside the quorum cannot rule out a competing history.
        let can_have_competing_history = |&node: &usize| {
            self.product.is_zen()
                || self.get_applied_state(node).is_none() && !self.product.is_stored_uuid_reported()
                || get_stored_uuid(&node).is_none()
        };
        GroundTruth {
            is_unobservable: non_quorum_nodes.iter().any(can_have_competing_history),
            ..GroundTruth::from_verdict(verdict)
        }
    }
}
