//! Simulated Raft elections, replication and membership changes.

use super::{
    EtcdSimulatedDisk, EtcdSimulatedMemberConfig, EtcdSimulatedMemberId, EtcdSimulation, api::EtcdSimulatedError,
};
use crate::{
    simulator::{SimulatedHosts, SystemSimulation, WriteId},
    systems::etcd::capabilities::EtcdCapability,
};
use itertools::Itertools;
use std::cmp::Reverse;

const ELECTION_TIMEOUT_SECONDS: u64 = 2;

impl EtcdSimulation {
    pub(super) fn has_member(&self, node_index: usize, other_node: usize) -> bool {
        self.nodes[other_node].id.is_some_and(|id| self.nodes[node_index].disk.member_configs.contains_key(&id))
    }

    fn list_voters(
        &self,
        observer: usize,
    ) -> impl Iterator<Item = (&EtcdSimulatedMemberId, &EtcdSimulatedMemberConfig)> + Clone {
        self.nodes[observer].disk.member_configs.iter().filter(|(_, config)| !config.is_learner)
    }

    fn is_quorum(&self, observer: usize, predicate: impl Fn(usize) -> bool) -> bool {
        let matching_voters = self
            .list_voters(observer)
            .filter(|(id, config)| self.nodes[config.node].id == Some(**id) && predicate(config.node));
        matching_voters.count() * 2 > self.list_voters(observer).count()
    }

    pub(super) fn is_connected_to_leader(&self, hosts: &SimulatedHosts, leader: usize, node_index: usize) -> bool {
        self.get_node_leader(node_index) == Some(leader) && hosts.can_connect(leader, node_index)
    }

    pub(super) fn can_commit(&self, hosts: &SimulatedHosts, leader: usize) -> bool {
        self.is_leader(leader)
            && self.is_quorum(leader, |node_index| self.is_connected_to_leader(hosts, leader, node_index))
    }

    fn set_leader(&mut self, node_index: usize, leader: Option<usize>) {
        let process = self.nodes[node_index].process.get_or_insert_default();
        (process.leader, process.elapsed_seconds) = (leader, 0);
    }

    fn advance_election_timer(&mut self, node_index: usize) -> bool {
        self.nodes[node_index].process.as_mut().is_some_and(|process| {
            process.elapsed_seconds += 1;
            process.elapsed_seconds >= ELECTION_TIMEOUT_SECONDS
        })
    }

    pub(super) fn tick_nodes(&mut self, hosts: &SimulatedHosts) {
        for node_index in hosts.list_running_host_indices() {
            let Some(id) = self.nodes[node_index].id.or_else(|| self.join_as_new_member(hosts, node_index)) else {
                self.exited_nodes.push(node_index);
                continue;
            };
            let is_rejected_by = |peer_index: usize| {
                hosts.can_connect(node_index, peer_index)
                    && self.has_member(node_index, peer_index)
                    && self.nodes[peer_index].disk.removed_ids.contains(&id)
            };
            match self.get_node_leader(node_index) {
                _ if hosts.list_host_indices().any(is_rejected_by) => self.exited_nodes.push(node_index),
                Some(leader) if leader == node_index && self.can_commit(hosts, node_index) => {
                    self.set_leader(node_index, Some(node_index))
                }
                Some(leader)
                    if leader != node_index && self.is_leader(leader) && hosts.can_connect(node_index, leader) =>
                {
                    self.follow_leader(node_index, leader)
                }
                Some(_) if self.advance_election_timer(node_index) => self.set_leader(node_index, None),
                Some(_) => {}
                None => self.discover_leader(hosts, node_index),
            }
        }
    }

    /// Joins `node`, which has an empty disk. Returns `None` unless a leader has an unstarted membership entry for it.
    fn join_as_new_member(&mut self, hosts: &SimulatedHosts, node_index: usize) -> Option<EtcdSimulatedMemberId> {
        let (leader, id) = hosts
            .list_host_indices()
            .filter(|&leader| hosts.can_connect(node_index, leader) && self.can_commit(hosts, leader))
            .find_map(|leader| {
                let mut member_configs = self.nodes[leader].disk.member_configs.iter();
                Some((leader, *member_configs.find(|(_, config)| config.node == node_index && !config.has_started)?.0))
            })?;
        self.nodes[leader].disk.member_configs.get_mut(&id)?.has_started = true;
        self.nodes[node_index].id = Some(id);
        self.follow_leader(node_index, leader);
        self.commit_entry(hosts, leader, None);
        Some(id)
    }

    fn follow_leader(&mut self, node_index: usize, leader: usize) {
        let (local_disk, leader_disk) = (&self.nodes[node_index].disk, &self.nodes[leader].disk);
        if local_disk.log.len() != leader_disk.log.len() || local_disk.term != leader_disk.term {
            let missing_entries = leader_disk.log.get(local_disk.log.len()..).unwrap_or_default().to_vec();
            let updated_disk = EtcdSimulatedDisk {
                log: Vec::new(),
                term: leader_disk.term,
                member_configs: leader_disk.member_configs.clone(),
                removed_ids: leader_disk.removed_ids.clone(),
                force_removed_ids: leader_disk.force_removed_ids.clone(),
            };
            let mut log = std::mem::replace(&mut self.nodes[node_index].disk, updated_disk).log;
            log.extend(missing_entries);
            self.nodes[node_index].disk.log = log;
        }
        self.set_leader(node_index, Some(leader));
    }

    fn discover_leader(&mut self, hosts: &SimulatedHosts, node_index: usize) {
        let is_log_prefix = |node_index: usize, other_node: usize| {
            self.nodes[other_node].disk.log.starts_with(&self.nodes[node_index].disk.log)
        };
        let can_follow = |&leader: &usize| {
            self.can_commit(hosts, leader)
                && hosts.can_connect(node_index, leader)
                && self.has_member(leader, node_index)
                && is_log_prefix(node_index, leader)
        };
        if let Some(leader) = hosts.list_host_indices().find(can_follow) {
            return self.follow_leader(node_index, leader);
        }
        let can_grant_vote = |&peer_index: &usize| {
            hosts.can_connect(node_index, peer_index)
                && self.get_node_leader(peer_index).is_none()
                && self.has_member(node_index, peer_index)
                && is_log_prefix(peer_index, node_index)
        };
        let granting_nodes = hosts.list_host_indices().filter(can_grant_vote).collect_vec();
        let is_voter =
            |peer_index: usize| self.list_voters(node_index).any(|(id, _)| Some(*id) == self.nodes[peer_index].id);
        let preferred_candidate =
            granting_nodes.iter().copied().filter(|&peer_index| is_voter(peer_index)).max_by_key(|&peer_index| {
                (self.nodes[peer_index].disk.log.len(), peer_index == node_index, Reverse(peer_index))
            });
        if preferred_candidate == Some(node_index)
            && self.is_quorum(node_index, |peer_index| granting_nodes.contains(&peer_index))
            && self.advance_election_timer(node_index)
        {
            self.nodes[node_index].disk.term =
                granting_nodes.iter().map(|&peer_index| self.nodes[peer_index].disk.term).max().unwrap_or(0) + 1;
            granting_nodes.into_iter().for_each(|peer_index| self.set_leader(peer_index, Some(node_index)));
            self.commit_entry(hosts, node_index, None);
        }
    }

    pub(super) fn commit_entry(&mut self, hosts: &SimulatedHosts, leader: usize, write: Option<WriteId>) {
        self.nodes[leader].disk.log.push((self.rng.u64(..), write));
        for follower_index in hosts
            .list_host_indices()
            .filter(|&node_index| node_index != leader && self.is_connected_to_leader(hosts, leader, node_index))
            .collect_vec()
        {
            self.follow_leader(follower_index, leader);
        }
    }

    /// Simulates `--force-new-cluster`: `node` keeps its ids, and removes every other member without a quorum.
    pub(super) fn force_new_cluster(&mut self, node_index: usize) {
        let simulated_node = &mut self.nodes[node_index];
        let peer_ids = simulated_node
            .disk
            .member_configs
            .keys()
            .copied()
            .filter(|id| Some(*id) != simulated_node.id)
            .collect_vec();
        simulated_node.disk.member_configs.retain(|id, _| !peer_ids.contains(id));
        simulated_node.disk.removed_ids.extend(&peer_ids);
        simulated_node.disk.force_removed_ids.extend(peer_ids);
        simulated_node.disk.log.extend(simulated_node.id.map(|_| (self.rng.u64(..), None)));
    }

    pub(super) fn change_membership(
        &mut self,
        hosts: &SimulatedHosts,
        leader: usize,
        operation: &str,
        member_id: Option<EtcdSimulatedMemberId>,
        host_index: Option<usize>,
    ) -> Result<(), EtcdSimulatedError> {
        let is_connected = |config: &EtcdSimulatedMemberConfig| self.is_connected_to_leader(hosts, leader, config.node);
        let voter_count = self.list_voters(leader).count();
        let connected_count = self.list_voters(leader).filter(|(_, config)| is_connected(config)).count();
        let is_cluster_healthy = connected_count == voter_count
            || self.has_capability(EtcdCapability::AddWithVoterDown) && connected_count * 2 > voter_count + 1;
        let config =
            member_id.and_then(|member_id| Some((member_id, *self.nodes[leader].disk.member_configs.get(&member_id)?)));
        let is_in_sync = config.is_some_and(|(_, config)| is_connected(&config));
        let disk = &mut self.nodes[leader].disk;
        match (operation, config, host_index) {
            ("add", _, Some(node_index)) if disk.member_configs.values().any(|config| config.node == node_index) => {
                return Err(EtcdSimulatedError::DuplicatePeerUrls);
            }
            ("add", ..) if !is_cluster_healthy => return Err(EtcdSimulatedError::UnhealthyCluster),
            ("add", _, Some(node_index)) => {
                let config = EtcdSimulatedMemberConfig { node: node_index, is_learner: true, has_started: false };
                disk.member_configs.insert(self.rng.u64(1..), config);
            }
            ("promote", Some(_), _) if !is_in_sync => {
                return Err(EtcdSimulatedError::LearnerNotInSync);
            }
            ("promote", Some((member_id, config)), _) => {
                disk.member_configs.insert(member_id, EtcdSimulatedMemberConfig { is_learner: false, ..config });
            }
            ("remove", Some((member_id, _)), _) => {
                disk.member_configs.remove(&member_id);
                disk.removed_ids.insert(member_id);
            }
            _ => return Err(EtcdSimulatedError::MemberNotFound),
        }
        self.commit_entry(hosts, leader, None);
        Ok(())
    }
}
