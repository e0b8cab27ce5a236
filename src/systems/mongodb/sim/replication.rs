//! Simulates oplog replication, commits and rollbacks.

use super::{MongoSimulatedOplogEntry, MongoSimulation, MongoTimestamp, START_TIME_SECONDS};
use crate::simulator::{SimulatedHosts, SystemSimulation, WriteId};

const NOOP_INTERVAL_SECONDS: u64 = 10;
const INITIAL_SYNC_SECONDS: u64 = 5;

impl MongoSimulation {
    pub(super) fn append_entry(
        &mut self,
        node_index: usize,
        clock_seconds: u64,
        write_id: Option<WriteId>,
    ) -> MongoTimestamp {
        self.entry_count += 1;
        let disk = &mut self.nodes[node_index].disk;
        let timestamp = MongoTimestamp::from_packed(
            disk.oplog
                .last()
                .map_or(0, |last_entry| last_entry.timestamp.to_packed())
                .max((START_TIME_SECONDS + clock_seconds) << 32)
                + 1,
        );
        disk.oplog.push(MongoSimulatedOplogEntry { id: self.entry_count, timestamp, term: disk.term, write_id });
        timestamp
    }

    /// Whether `predicate` holds for a majority of the voters, or for all data-bearing voters if those are fewer.
    pub(super) fn is_write_majority(&self, primary_index: usize, predicate: impl Fn(usize) -> bool) -> bool {
        let mut data_bearing_voters = self
            .get_config(primary_index)
            .into_iter()
            .flat_map(|config| &config.member_configs)
            .filter(|(_, member_config)| member_config.is_voter && !member_config.is_arbiter);
        self.is_majority(primary_index, &predicate) || data_bearing_voters.all(|(node_index, _)| predicate(*node_index))
    }

    /// Replicates the new entries of `primary` to its secondaries, and advances the commit point.
    pub(super) fn replicate_to_secondaries(&mut self, hosts: &SimulatedHosts, primary_index: usize) {
        let mut synced_nodes = vec![primary_index];
        for peer_index in self.list_peers(primary_index) {
            if self.can_exchange_heartbeats(hosts, primary_index, peer_index)
                && self.get_node_leader(peer_index) == Some(primary_index)
                && self.is_readable(peer_index)
                && self.sync_oplog(peer_index, primary_index)
            {
                synced_nodes.push(peer_index);
            }
        }
        if self.is_write_majority(primary_index, |node_index| synced_nodes.contains(&node_index)) {
            let (oplog, committed_count) = (
                &self.nodes[primary_index].disk.oplog,
                self.get_process(primary_index).map_or(0, |process| process.committed_count),
            );
            self.committed_entry_ids.extend(oplog[committed_count..].iter().map(|entry| entry.id));
            let commit_point = oplog.last().copied();
            for peer_index in self.list_peers(primary_index) {
                if self.is_arbiter(peer_index) && self.can_exchange_heartbeats(hosts, primary_index, peer_index) {
                    self.update_process(peer_index, |process| process.learned_commit_point = commit_point);
                }
            }
            for node_index in synced_nodes {
                let oplog_length = self.nodes[node_index].disk.oplog.len();
                self.update_process(node_index, |process| process.committed_count = oplog_length);
            }
        }
    }

    pub(super) fn run_replication(&mut self, hosts: &SimulatedHosts, node_index: usize) {
        if self.is_primary(node_index) {
            if self.get_last_optime(node_index).is_some_and(|(_, timestamp)| {
                u64::from(timestamp.parts.t) + NOOP_INTERVAL_SECONDS <= START_TIME_SECONDS + hosts.clock_seconds
            }) {
                self.append_entry(node_index, hosts.clock_seconds, None);
            }
            return self.replicate_to_secondaries(hosts, node_index);
        }
        let is_source = |&peer_index: &usize| {
            self.can_exchange_heartbeats(hosts, node_index, peer_index)
                && self.is_readable(peer_index)
                && self.get_last_optime(peer_index) > self.get_last_optime(node_index)
        };
        let source = self
            .list_peers(node_index)
            .into_iter()
            .filter(is_source)
            .max_by_key(|&peer_index| (self.is_primary(peer_index), self.get_last_optime(peer_index)));
        let Some(source) = source
            .filter(|_| self.get_member_config(node_index).is_some_and(|member_config| !member_config.is_arbiter))
        else {
            return;
        };
        self.update_process(node_index, |process| process.sync_seconds += 1);
        if self.is_readable(node_index)
            || self.get_process(node_index).is_some_and(|process| process.sync_seconds >= INITIAL_SYNC_SECONDS)
        {
            self.sync_oplog(node_index, source);
        }
    }

    /// Syncs `node` from the last optime that it shares with `source`, ignoring content. Returns false if it aborts.
    fn sync_oplog(&mut self, node_index: usize, source: usize) -> bool {
        let (local_oplog, source_oplog) = (&self.nodes[node_index].disk.oplog, &self.nodes[source].disk.oplog);
        let find_source_index = |entry: &MongoSimulatedOplogEntry| {
            source_oplog
                .binary_search_by_key(&entry.timestamp, |source_entry| source_entry.timestamp)
                .ok()
                .filter(|&source_index| source_oplog[source_index].term == entry.term)
        };
        let (retained_count, next_index) = local_oplog
            .iter()
            .enumerate()
            .rev()
            .find_map(|(index, entry)| Some((index + 1, find_source_index(entry)? + 1)))
            .unwrap_or((0, 0));
        let (is_rollback, missing_entries) = (retained_count < local_oplog.len(), source_oplog[next_index..].to_vec());
        if is_rollback && local_oplog[retained_count..].iter().any(|entry| self.committed_entry_ids.contains(&entry.id))
        {
            self.update_process(node_index, |process| process.has_aborted = true);
            return false;
        }
        let disk = &mut self.nodes[node_index].disk;
        disk.oplog.truncate(retained_count);
        disk.oplog.extend(missing_entries);
        disk.rollback_count += u64::from(is_rollback);
        self.update_process(node_index, |process| process.has_rolled_back |= is_rollback);
        true
    }
}
