//! Simulates leader election and follower synchronization.

use super::{ZkSimulatedDisk, ZkSimulatedProcess, ZkSimulation, Zxid};
use crate::simulator::{SimulatedHosts, SystemSimulation};
use itertools::Itertools;
use std::cmp::Reverse;

const ELECTION_DELAY_SECONDS: u64 = 2;

impl ZkSimulation {
    fn update_process(&mut self, node_index: usize, update: impl FnOnce(&mut ZkSimulatedProcess)) {
        if let Some(process) = &mut self.nodes[node_index].process {
            update(process);
        }
    }

    fn set_leader(&mut self, node_index: usize, leader: Option<usize>) {
        self.update_process(node_index, |process| {
            *process =
                ZkSimulatedProcess { leader, mismatch_count: process.mismatch_count, ..ZkSimulatedProcess::default() }
        });
    }

    /// Whether `node` considers `peer` connected. A refusal is detected at once, and a timeout after `syncLimit`.
    fn check_connection(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        peer_index: usize,
        is_expected_peer: bool,
    ) -> bool {
        let (timeout_seconds, has_response) = (
            self.nodes[node_index].sync_timeout_seconds,
            hosts.can_connect(node_index, peer_index) || hosts.is_connection_refused(node_index, peer_index),
        );
        let mut heartbeat_age = 0;
        self.update_process(node_index, |process| {
            let stored_age = process.heartbeat_ages.entry(peer_index).or_insert(timeout_seconds);
            *stored_age = match (has_response, is_expected_peer && hosts.is_running(peer_index)) {
                (true, true) => 0,
                (true, false) => timeout_seconds,
                (false, _) => *stored_age + 1,
            };
            heartbeat_age = *stored_age;
        });
        heartbeat_age < timeout_seconds
    }

    pub(super) fn tick_leader(&mut self, hosts: &SimulatedHosts, leader: usize) {
        let connected_nodes = hosts
            .list_host_indices()
            .filter(|&peer_index| {
                peer_index == leader
                    || self.check_connection(
                        hosts,
                        leader,
                        peer_index,
                        self.get_node_leader(peer_index) == Some(leader),
                    )
            })
            .collect_vec();
        if !self.is_quorum(leader, |node_index| connected_nodes.contains(&node_index)) {
            self.set_leader(leader, None);
        }
    }

    pub(super) fn is_synced(&self, leader: usize, follower_index: usize) -> bool {
        let heartbeat_age =
            self.nodes[leader].process.as_ref().and_then(|process| process.heartbeat_ages.get(&follower_index));
        heartbeat_age.is_some_and(|&heartbeat_age| heartbeat_age < self.nodes[leader].sync_timeout_seconds)
    }

    pub(super) fn tick_follower(&mut self, hosts: &SimulatedHosts, node_index: usize, leader: usize) {
        let is_leader_valid = self.is_leader(leader)
            && self.nodes[leader].disk.current_epoch == self.nodes[node_index].disk.current_epoch
            && !self.nodes[leader].server_list.is_empty();
        if !self.check_connection(hosts, node_index, leader, is_leader_valid) {
            self.set_leader(node_index, None);
        } else if hosts.can_connect(node_index, leader) {
            self.append_missing_entries(node_index, leader);
        }
    }

    pub(super) fn append_missing_entries(&mut self, node_index: usize, leader: usize) {
        let last_zxid = self.nodes[node_index].disk.get_last_zxid();
        let log = &self.nodes[leader].disk.log;
        let missing_entries = log[log.partition_point(|(zxid, _)| *zxid <= last_zxid)..].to_vec();
        self.update_process(node_index, |process| {
            process.mismatch_count += u64::from(process.is_divergent && !missing_entries.is_empty())
        });
        self.nodes[node_index].disk.log.extend(missing_entries);
    }

    /// The leader checks only the follower's last zxid, so it cannot detect a divergent history within one epoch.
    fn sync_follower(&mut self, node_index: usize, leader: usize) {
        let leader_disk = self.nodes[leader].disk.clone();
        let follower_disk = &mut self.nodes[node_index].disk;
        let shared_count = follower_disk
            .log
            .iter()
            .zip(&leader_disk.log)
            .take_while(|(follower_disk, leader_disk)| follower_disk == leader_disk)
            .count();
        let has_epoch_collision = leader_disk.log[shared_count..]
            .iter()
            .any(|(zxid, _)| zxid.get_epoch() == follower_disk.get_last_zxid().get_epoch());
        follower_disk.log.retain(|(zxid, _)| *zxid <= leader_disk.get_last_zxid());
        if !has_epoch_collision {
            follower_disk.log.truncate(shared_count);
        }
        (follower_disk.current_epoch, follower_disk.accepted_epoch) =
            (leader_disk.current_epoch, leader_disk.current_epoch);
        self.set_leader(node_index, Some(leader));
        self.append_missing_entries(node_index, leader);
        let is_divergent = self.nodes[node_index].disk.log != leader_disk.log;
        self.update_process(node_index, |process| {
            (process.is_divergent, process.heartbeat_ages) = (is_divergent, [(leader, 0)].into())
        });
        self.update_process(leader, |process| process.heartbeat_ages.extend([(node_index, 0)]));
    }

    pub(super) fn can_follow(&self, node_index: usize, leader: usize) -> bool {
        let (follower_node, leader_node) = (&self.nodes[node_index], &self.nodes[leader]);
        follower_node.server_list.contains(&leader)
            && leader_node.server_list.contains(&node_index)
            && follower_node.disk.accepted_epoch <= leader_node.disk.current_epoch
    }

    pub(super) fn run_election(&mut self, hosts: &SimulatedHosts, node_index: usize) {
        let can_join_leader = |leader: &usize| {
            let is_following_leader = |peer_index: usize| {
                peer_index == node_index
                    || hosts.can_connect(node_index, peer_index) && self.get_node_leader(peer_index) == Some(*leader)
            };
            self.can_commit(hosts, *leader)
                && hosts.can_connect(node_index, *leader)
                && self.can_follow(node_index, *leader)
                && self.is_quorum(node_index, is_following_leader)
        };
        if let Some(leader) = hosts.list_host_indices().find(can_join_leader) {
            return self.sync_follower(node_index, leader);
        }
        let mut has_delay_elapsed = false;
        self.update_process(node_index, |process| {
            process.leaderless_seconds += 1;
            has_delay_elapsed = process.leaderless_seconds >= ELECTION_DELAY_SECONDS;
        });
        let get_vote_key = |node_index: usize| {
            (
                self.nodes[node_index].disk.current_epoch,
                self.nodes[node_index].disk.get_last_zxid(),
                Reverse(node_index),
            )
        };
        let is_voter = |&peer_index: &usize| {
            let peer_node = &self.nodes[peer_index];
            hosts.can_connect(node_index, peer_index)
                && self.get_node_leader(peer_index).is_none()
                && !peer_node.is_observer
                && peer_node.server_list.contains(&node_index)
        };
        let voters = self.nodes[node_index].server_list.iter().copied().filter(is_voter).collect_vec();
        let has_quorum = |voter_index: &usize| self.is_quorum(*voter_index, |peer_index| voters.contains(&peer_index));
        let granted_votes = voters.iter().copied().filter(has_quorum).collect_vec();
        if has_delay_elapsed
            && voters.iter().copied().max_by_key(|&voter_index| get_vote_key(voter_index)) == Some(node_index)
            && self.is_quorum(node_index, |peer_index| granted_votes.contains(&peer_index))
        {
            let epoch =
                granted_votes.iter().map(|&voter_index| self.nodes[voter_index].disk.accepted_epoch).max().unwrap_or(0)
                    + 1;
            (self.nodes[node_index].disk.current_epoch, self.nodes[node_index].disk.accepted_epoch) = (epoch, epoch);
            self.set_leader(node_index, Some(node_index));
            granted_votes
                .into_iter()
                .filter(|&voter_index| voter_index != node_index)
                .for_each(|voter_index| self.sync_follower(voter_index, node_index));
        }
    }

    /// A leader reports its new epoch immediately; a standalone server continues from its last zxid.
    pub(super) fn get_zxid(&self, node_index: usize) -> Zxid {
        let ZkSimulatedDisk { current_epoch, .. } = &self.nodes[node_index].disk;
        let epoch_start = if self.is_leader(node_index) && !self.nodes[node_index].server_list.is_empty() {
            current_epoch << 32
        } else {
            0
        };
        self.nodes[node_index].disk.get_last_zxid().max(Zxid(epoch_start))
    }
}
