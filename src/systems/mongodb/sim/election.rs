//! Simulates elections, and the heartbeats that propagate configs and terms.

use super::{MongoSimulatedConfig, MongoSimulation};
use crate::simulator::SimulatedHosts;

const ELECTION_TIMEOUT_SECONDS: u64 = 10;
/// Applies when a primary hands over on shutdown, or when the candidate is the only voter.
const FAST_ELECTION_TIMEOUT_SECONDS: u64 = 2;

impl MongoSimulatedConfig {
    /// A forced config has no term, so it is compared by version only.
    fn is_newer_than(&self, other: &Self) -> bool {
        match self.term.zip(other.term) {
            Some((local_term, other_term)) => (local_term, self.version) > (other_term, other.version),
            None => self.version > other.version,
        }
    }
}

impl MongoSimulation {
    pub(super) fn list_peers(&self, node_index: usize) -> Vec<usize> {
        let member_indices = self
            .get_config(node_index)
            .filter(|_| self.get_member_config(node_index).is_some())
            .into_iter()
            .flat_map(|config| config.member_configs.keys());
        member_indices.copied().filter(|&peer_index| peer_index != node_index).collect()
    }

    pub(super) fn is_healthy(&self, node_index: usize, peer_index: usize) -> bool {
        peer_index == node_index
            || self
                .get_process(node_index)
                .and_then(|process| process.heartbeat_ages.get(&peer_index))
                .is_some_and(|&heartbeat_age| heartbeat_age < ELECTION_TIMEOUT_SECONDS)
    }

    pub(super) fn send_heartbeats(&mut self, hosts: &SimulatedHosts, node_index: usize) {
        self.update_process(node_index, |process| {
            process.started_at =
                Some(process.started_at).filter(|&started_at| started_at > 0).unwrap_or(hosts.clock_seconds)
        });
        for peer_index in self.list_peers(node_index) {
            let is_reachable = self.can_exchange_heartbeats(hosts, node_index, peer_index);
            for (sender, receiver) in
                [(node_index, peer_index), (peer_index, node_index)].into_iter().filter(|_| is_reachable)
            {
                let newer_config = self
                    .get_config(sender)
                    .filter(|sender_config| {
                        self.get_config(receiver)
                            .is_none_or(|receiver_config| sender_config.is_newer_than(receiver_config))
                    })
                    .cloned();
                let term = self.nodes[sender].disk.term;
                if term > self.nodes[receiver].disk.term {
                    self.nodes[receiver].disk.term = term;
                    self.step_down(receiver);
                }
                if newer_config.is_some() {
                    self.nodes[receiver].disk.config = newer_config;
                }
            }
            let is_connection_refused =
                hosts.is_connection_refused(node_index, peer_index) || hosts.can_connect(node_index, peer_index);
            let is_peer_healthy = is_reachable && self.get_member_config(peer_index).is_some();
            self.update_process(node_index, |process| {
                let heartbeat_age = process.heartbeat_ages.entry(peer_index).or_insert(ELECTION_TIMEOUT_SECONDS);
                *heartbeat_age = if is_peer_healthy {
                    0
                } else {
                    (*heartbeat_age + 1).max(if is_connection_refused { ELECTION_TIMEOUT_SECONDS } else { 0 })
                };
            });
        }
    }

    pub(super) fn step_down(&mut self, node_index: usize) {
        self.update_process(node_index, |process| {
            if process.elected_at.take().is_some() {
                (process.primary, process.leaderless_seconds) = (None, 0);
            }
        });
    }

    pub(super) fn update_primary(&mut self, hosts: &SimulatedHosts, node_index: usize) {
        if !self.can_lead(node_index)
            || !self.is_majority(node_index, |peer_index| self.is_healthy(node_index, peer_index))
        {
            self.step_down(node_index);
        }
        let previous_primary = self.get_process(node_index).and_then(|process| process.primary);
        let is_known_primary = |&peer_index: &usize| {
            self.is_healthy(node_index, peer_index)
                && if hosts.can_connect(node_index, peer_index) {
                    self.is_primary(peer_index)
                } else {
                    previous_primary == Some(peer_index)
                }
        };
        let peer_primary = self
            .list_peers(node_index)
            .into_iter()
            .filter(is_known_primary)
            .max_by_key(|&peer_index| self.nodes[peer_index].disk.term);
        let primary = self.is_primary(node_index).then_some(node_index).or(peer_primary);
        // For an unresponsive primary, the election timeout has already elapsed when it is marked unhealthy.
        let is_primary_stopped = previous_primary
            .filter(|&former_primary| former_primary != node_index && primary.is_none())
            .map(|former_primary| hosts.is_connection_refused(node_index, former_primary));
        self.update_process(node_index, |process| {
            process.primary = primary;
            process.has_stepped_up = is_primary_stopped.unwrap_or(process.has_stepped_up);
            process.leaderless_seconds = match (primary, is_primary_stopped) {
                (Some(_), _) => 0,
                (None, Some(_)) => ELECTION_TIMEOUT_SECONDS - FAST_ELECTION_TIMEOUT_SECONDS,
                (None, None) => process.leaderless_seconds + 1,
            };
        });
    }

    pub(super) fn get_last_optime(&self, node_index: usize) -> Option<(u64, super::MongoTimestamp)> {
        self.nodes[node_index].disk.oplog.last().map(|entry| (entry.term, entry.timestamp))
    }

    pub(super) fn run_election(&mut self, hosts: &SimulatedHosts, node_index: usize) {
        let Some(process) = self
            .get_process(node_index)
            .filter(|process| process.primary.is_none() && process.frozen_until <= hosts.clock_seconds)
        else {
            return;
        };
        let timeout = if self.is_majority(node_index, |peer_index| peer_index == node_index) {
            FAST_ELECTION_TIMEOUT_SECONDS
        } else {
            ELECTION_TIMEOUT_SECONDS
        };
        let can_grant_vote = |peer_index: usize| {
            let is_leaderless = self.get_process(peer_index).is_some_and(|peer_process| peer_process.primary.is_none())
                && self.get_config(peer_index) == self.get_config(node_index);
            self.can_exchange_heartbeats(hosts, node_index, peer_index)
                && is_leaderless
                && (self.is_arbiter(peer_index) || self.get_last_optime(peer_index) <= self.get_last_optime(node_index))
        };
        if process.leaderless_seconds < timeout
            || !self.is_readable(node_index)
            || !self.can_lead(node_index)
            || !self.is_majority(node_index, can_grant_vote)
        {
            return;
        }
        let disk = &mut self.nodes[node_index].disk;
        disk.term += 1;
        disk.config.iter_mut().for_each(|config| config.term = config.term.and(Some(disk.term)));
        let elected_at = self.append_entry(node_index, hosts.clock_seconds, None);
        self.update_process(node_index, |process| {
            (process.elected_at, process.primary) = (Some(elected_at), Some(node_index))
        });
        self.send_heartbeats(hosts, node_index);
        self.list_peers(node_index)
            .into_iter()
            .filter(|&peer_index| hosts.can_connect(node_index, peer_index))
            .for_each(|peer_index| self.update_primary(hosts, peer_index));
        self.replicate_to_secondaries(hosts, node_index);
    }
}
