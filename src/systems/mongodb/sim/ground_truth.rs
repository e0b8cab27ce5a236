//! Computes the ground truth from simulated disk and process state, never from a response.

use super::MongoSimulation;
use crate::{
    model::diagnosis::Verdict,
    simulator::{GroundTruth, GroundTruthSource, SimulatedHosts, SystemSimulation, WriteLocations},
};
use itertools::Itertools;
use std::collections::BTreeSet;

impl MongoSimulation {
    /// Lists the primaries that a majority follows, in descending order of follower count.
    fn list_committing_leaders(&self, hosts: &SimulatedHosts) -> Vec<usize> {
        let is_following = |primary_index: usize, node: usize| {
            self.can_exchange_heartbeats(hosts, primary_index, node)
                && self.get_node_leader(node) == Some(primary_index)
        };
        let committing_leaders = hosts.list_host_indices().filter(|&node| {
            self.is_primary(node) && self.is_majority(node, |peer_index| is_following(node, peer_index))
        });
        committing_leaders
            .sorted_by_key(|&primary_index| {
                std::cmp::Reverse(hosts.list_host_indices().filter(|&node| is_following(primary_index, node)).count())
            })
            .collect()
    }

    fn has_committed_entries_missing_from(&self, node: usize, other_index: usize) -> bool {
        let peer_entry_ids: BTreeSet<u64> = self.nodes[other_index].disk.oplog.iter().map(|entry| entry.id).collect();
        self.nodes[node]
            .disk
            .oplog
            .iter()
            .any(|entry| self.committed_entry_ids.contains(&entry.id) && !peer_entry_ids.contains(&entry.id))
    }
}

impl GroundTruthSource for MongoSimulation {
    fn get_write_locations(&self, hosts: &SimulatedHosts) -> WriteLocations {
        let disks = self.nodes.iter().map(|node| &node.disk).collect_vec();
        self.disk_operations.locate_replicated_writes(&self.list_committing_leaders(hosts), &disks)
    }

    fn get_ground_truth(&self, hosts: &SimulatedHosts) -> GroundTruth {
        let running_nodes = self.list_live_nodes(hosts);
        let committing_leaders = self.list_committing_leaders(hosts);
        let primaries = running_nodes.iter().filter(|&&node| self.is_primary(node));
        let has_multiple_sets =
            !running_nodes.iter().filter_map(|&node| self.get_config(node)).map(|config| &config.set_id).all_equal();
        if has_multiple_sets
            || committing_leaders.len() > 1
            || !primaries.map(|&node| self.nodes[node].disk.term).all_unique()
        {
            return GroundTruth::from_verdict(Verdict::SplitBrain);
        }
        let Some(&primary_index) = committing_leaders.first() else {
            let is_split_brain = running_nodes.iter().array_combinations().any(|[&a, &b]| {
                self.has_committed_entries_missing_from(a, b) && self.has_committed_entries_missing_from(b, a)
            });
            let verdict = self.get_leaderless_verdict(&running_nodes);
            return GroundTruth::from_verdict(if is_split_brain { Verdict::SplitBrain } else { verdict });
        };
        let (quorum_nodes, non_quorum_nodes): (Vec<usize>, Vec<usize>) =
            running_nodes.iter().partition(|&&node| self.get_node_leader(node) == Some(primary_index));
        let get_oplog = |node: usize| &self.nodes[node].disk.oplog;
        let is_removed = |&node: &usize| self.get_config(node).is_some() && self.get_member_config(node).is_none();
        // A member outside the primary's config never rolls back, so even its uncommitted entries are a fork.
        let has_unreplicated_entries = |&node: &usize| {
            !self.get_config(primary_index).is_some_and(|config| config.member_configs.contains_key(&node))
                && !get_oplog(primary_index).starts_with(get_oplog(node))
        };
        let is_degraded = |&node: &usize| {
            self.get_process(node).is_some_and(|process| process.has_rolled_back)
                || !self.is_arbiter(node) && !self.is_readable(node)
        };
        let can_commit =
            self.is_write_majority(primary_index, |node| quorum_nodes.contains(&node) && self.is_readable(node));
        let is_every_node_running =
            running_nodes.len() == self.nodes.len() && !hosts.machines.iter().any(|host| host.is_blocked);
        GroundTruth::from_verdict(match () {
            () if non_quorum_nodes.iter().any(|node| {
                self.has_committed_entries_missing_from(*node, primary_index) || has_unreplicated_entries(node)
            }) =>
            {
                Verdict::SplitBrain
            }
            () if quorum_nodes.iter().any(|&node| !get_oplog(primary_index).starts_with(get_oplog(node))) => {
                Verdict::Diverged
            }
            () if !non_quorum_nodes.iter().all(is_removed) => Verdict::Partitioned,
            () if quorum_nodes.iter().array_combinations().any(|[&a, &b]| !hosts.can_connect(a, b)) => {
                Verdict::Unsettled
            }
            () if !is_every_node_running
                || !non_quorum_nodes.is_empty()
                || quorum_nodes.iter().any(is_degraded)
                || !can_commit =>
            {
                Verdict::Degraded
            }
            () => Verdict::Healthy,
        })
    }
}
