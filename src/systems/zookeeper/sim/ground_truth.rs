//! Computes the ground truth from simulated disk and process state, never from a response.

use super::ZkSimulation;
use crate::{
    model::diagnosis::Verdict,
    simulator::{
        GroundTruth, GroundTruthSource, SimulatedHosts, SystemSimulation, WriteLocations,
        disk_operations::SimulatedDisk,
    },
};
use itertools::Itertools;
use std::collections::BTreeSet;

impl ZkSimulation {
    fn list_committing_leaders(&self, hosts: &SimulatedHosts) -> Vec<usize> {
        self.rank_nodes_by_followers(hosts, &|leader_index| self.can_commit(hosts, leader_index))
    }

    fn has_extra_writes(&self, node: usize, peer_index: usize) -> bool {
        let peer_writes: BTreeSet<_> = self.nodes[peer_index].disk.list_write_ids().into_iter().collect();
        self.nodes[node].disk.list_write_ids().iter().any(|write_id| !peer_writes.contains(write_id))
    }
}

impl GroundTruthSource for ZkSimulation {
    fn get_write_locations(&self, hosts: &SimulatedHosts) -> WriteLocations {
        let disks = self.nodes.iter().map(|node| &node.disk).collect_vec();
        self.disk_operations.locate_replicated_writes(&self.list_committing_leaders(hosts), &disks)
    }

    fn get_ground_truth(&self, hosts: &SimulatedHosts) -> GroundTruth {
        let running_nodes = hosts.list_running_host_indices().collect_vec();
        let leader_index = match self.list_committing_leaders(hosts).as_slice() {
            [leader_index] => *leader_index,
            [] => {
                let is_split_brain = running_nodes
                    .iter()
                    .array_combinations()
                    .any(|[&a, &b]| self.has_extra_writes(a, b) && self.has_extra_writes(b, a));
                let verdict = self.get_leaderless_verdict(&running_nodes);
                return if is_split_brain {
                    GroundTruth::from_unobservable_split(verdict)
                } else {
                    GroundTruth::from_verdict(verdict)
                };
            }
            _ => return GroundTruth::from_verdict(Verdict::SplitBrain),
        };
        let (quorum_nodes, non_quorum_nodes): (Vec<usize>, Vec<usize>) =
            running_nodes.iter().partition(|&&node| self.get_node_leader(node) == Some(leader_index));
        let get_log = |node: usize| &self.nodes[node].disk.log;
        let has_differing_lists = !quorum_nodes.iter().map(|&node| &self.nodes[node].server_list).all_equal();
        let verdict = match () {
            () if quorum_nodes.iter().any(|&node| !get_log(leader_index).starts_with(get_log(node))) => {
                Verdict::Diverged
            }
            () if !non_quorum_nodes.is_empty() => Verdict::Partitioned,
            () if running_nodes.len() < self.nodes.len() || has_differing_lists => Verdict::Degraded,
            () => Verdict::Healthy,
        };
        // A leaderless server does not report its tree, epoch or server list.
        let has_competing_history = |&node: &usize| {
            self.has_extra_writes(node, leader_index)
                || !self.can_follow(node, leader_index)
                || self.nodes[node].server_list != self.nodes[leader_index].server_list
        };
        let has_mismatches = quorum_nodes
            .iter()
            .any(|&node| self.nodes[node].process.as_ref().is_some_and(|process| process.mismatch_count > 0));
        if non_quorum_nodes.iter().any(has_competing_history) {
            GroundTruth::from_unobservable_split(verdict)
        } else {
            GroundTruth { is_unobservable: has_mismatches, ..GroundTruth::from_verdict(verdict) }
        }
    }
}
