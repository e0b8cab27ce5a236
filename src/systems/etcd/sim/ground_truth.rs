//! Computes the ground truth from the simulated disks and processes, never from API responses.

use super::EtcdSimulation;
use crate::{
    model::diagnosis::Verdict,
    simulator::{GroundTruth, GroundTruthSource, SimulatedHosts, SystemSimulation, WriteLocations},
};
use itertools::Itertools;

impl EtcdSimulation {
    fn list_committing_leaders(&self, hosts: &SimulatedHosts) -> Vec<usize> {
        self.rank_nodes_by_followers(hosts, &|leader_index| self.can_commit(hosts, leader_index))
    }

    fn compute_verdict(&self, hosts: &SimulatedHosts, running_nodes: &[usize]) -> Verdict {
        let leader_index = match self.list_committing_leaders(hosts).as_slice() {
            [leader_index] => *leader_index,
            [] => return self.get_leaderless_verdict(running_nodes),
            _ => return Verdict::SplitBrain,
        };
        let (leader_disk, list_non_quorum_nodes) = (&self.nodes[leader_index].disk, || {
            running_nodes.iter().filter(|&&node| self.get_node_leader(node) != Some(leader_index))
        });
        // `--force-new-cluster` commits a membership change that the removed members never commit.
        let has_competing_history = |&node: &usize| {
            let simulated_node = &self.nodes[node];
            !leader_disk.log.starts_with(&simulated_node.disk.log)
                || simulated_node.id.is_some_and(|id| leader_disk.force_removed_ids.contains(&id))
        };
        match () {
            () if list_non_quorum_nodes().any(has_competing_history) => Verdict::SplitBrain,
            () if list_non_quorum_nodes().any(|&node| self.has_member(leader_index, node)) => Verdict::Partitioned,
            () if list_non_quorum_nodes().next().is_some() || running_nodes.len() < self.nodes.len() => {
                Verdict::Degraded
            }
            () => Verdict::Healthy,
        }
    }
}

impl GroundTruthSource for EtcdSimulation {
    fn get_write_locations(&self, hosts: &SimulatedHosts) -> WriteLocations {
        let disks = self.nodes.iter().map(|node| &node.disk).collect_vec();
        self.disk_operations.locate_replicated_writes(&self.list_committing_leaders(hosts), &disks)
    }

    fn get_ground_truth(&self, hosts: &SimulatedHosts) -> GroundTruth {
        // A fenced member that has not served since its start is equivalent to a stopped one.
        let can_serve = |&node: &usize| self.is_serving(node) || hosts.machines[node].fenced_peers.is_empty();
        let running_nodes = hosts.list_running_host_indices().filter(can_serve).collect_vec();
        let serving_nodes = running_nodes.iter().copied().filter(|&node| self.is_serving(node)).collect_vec();
        let is_unobservable = serving_nodes != running_nodes;
        GroundTruth {
            verdict: self.compute_verdict(hosts, &running_nodes),
            is_unobservable,
            observable_verdict: is_unobservable.then(|| self.compute_verdict(hosts, &serving_nodes)),
        }
    }
}
