//! Simulated shard allocation and write routing.

use super::{EsSimulatedIndex, EsSimulatedReplica, EsSimulatedState, EsSimulation};
use crate::simulator::{SimulatedHosts, SystemSimulation, WriteId};
use itertools::Itertools;

const RECOVERY_SECONDS: u64 = 4;
/// Simulation second at which the indices are created, so that all nodes can join first.
const INDEX_CREATION_DELAY_SECONDS: u64 = 15;

/// Routes three of every four writes to `orders`.
fn select_index_name(write: WriteId) -> &'static str {
    if write % 4 == 3 { "events" } else { "orders" }
}

impl EsSimulation {
    pub(super) fn allocate_shards(&self, hosts: &SimulatedHosts, state: &mut EsSimulatedState) {
        let data_nodes = state.members.keys().copied().filter(|&node| self.nodes[node].is_data_node).collect_vec();
        if state.indices.is_empty()
            && !data_nodes.is_empty()
            && !state.is_read_only
            && hosts.clock_seconds >= INDEX_CREATION_DELAY_SECONDS
        {
            let data_node_count = self.nodes.iter().filter(|node| node.is_data_node).count();
            for (name, expected_replica_count) in [("orders", data_node_count), ("events", data_node_count.min(2))] {
                let uuid = format!("{}{}", &name[..2], state.state_uuid.get(2..).unwrap_or(&state.cluster_uuid));
                let primary_index = data_nodes[state.indices.len() % data_nodes.len()];
                let in_sync_ids = [self.nodes[primary_index].disk.node_id.clone()].into();
                state.indices.push(EsSimulatedIndex {
                    name: name.into(),
                    uuid,
                    created_at_seconds: hosts.clock_seconds,
                    expected_replica_count,
                    primary: Some(primary_index),
                    active_nodes: [primary_index].into(),
                    in_sync_ids,
                    ..EsSimulatedIndex::default()
                });
            }
        }
        for index in &mut state.indices {
            self.allocate_index(hosts, index, &data_nodes);
        }
    }

    fn allocate_index(&self, hosts: &SimulatedHosts, index: &mut EsSimulatedIndex, data_nodes: &[usize]) {
        let get_node_id = |node: usize| self.nodes[node].disk.node_id.clone();
        let has_replica = |node: usize| self.nodes[node].disk.replicas.contains_key(&index.uuid);
        index.active_nodes.retain(|node| data_nodes.contains(node));
        index.recovery_end_times.retain(|node, _| data_nodes.contains(node));
        if index.primary.is_none_or(|primary_index| !index.active_nodes.contains(&primary_index)) {
            index.recovery_end_times.clear();
            let in_sync_node = data_nodes
                .iter()
                .copied()
                .find(|&node| has_replica(node) && index.in_sync_ids.contains(&get_node_id(node)));
            index.primary = index.active_nodes.first().copied().or(in_sync_node);
            index.active_nodes.extend(index.primary);
        }
        let Some(primary_index) = index.primary else { return };
        let recovered_nodes = index
            .recovery_end_times
            .iter()
            .filter(|(node, end_time)| **end_time <= hosts.clock_seconds && hosts.can_connect(primary_index, **node))
            .map(|(node, _)| *node)
            .collect_vec();
        index.recovery_end_times.retain(|node, _| !recovered_nodes.contains(node));
        index.active_nodes.extend(recovered_nodes);
        let candidate_nodes = data_nodes.iter().copied().filter(|node| {
            !index.active_nodes.contains(node)
                && !index.recovery_end_times.contains_key(node)
                && hosts.can_connect(primary_index, *node)
        });
        let missing_replica_count =
            index.expected_replica_count.saturating_sub(index.active_nodes.len() + index.recovery_end_times.len());
        let is_in_primary_zone = |node: usize| {
            hosts.machines[node].zone.is_some() && hosts.machines[node].zone == hosts.machines[primary_index].zone
        };
        let selected_nodes = candidate_nodes
            .sorted_by_key(|&node| (!has_replica(node), is_in_primary_zone(node)))
            .take(missing_replica_count)
            .collect_vec();
        index
            .recovery_end_times
            .extend(selected_nodes.into_iter().map(|node| (node, hosts.clock_seconds + RECOVERY_SECONDS)));
        index.in_sync_ids = index.active_nodes.iter().map(|&node| get_node_id(node)).collect();
    }

    /// Applies `state` to the disk of `node`: recovers newly active replicas and deletes obsolete ones.
    pub(super) fn apply_state(&mut self, node: usize, state: &EsSimulatedState) {
        let previous_state = self.get_applied_state(node).cloned();
        if previous_state.as_ref().is_some_and(|previous_state| previous_state.state_uuid == state.state_uuid) {
            return;
        }
        for index in &state.indices {
            let was_active = previous_state
                .iter()
                .flat_map(|previous_state| &previous_state.indices)
                .any(|previous_index| previous_index.uuid == index.uuid && previous_index.active_nodes.contains(&node));
            let primary_writes = index
                .primary
                .and_then(|primary_index| self.nodes[primary_index].disk.replicas.get(&index.uuid))
                .map(|replica| replica.write_ids.clone())
                .unwrap_or_default();
            let replicas = &mut self.nodes[node].disk.replicas;
            if index.active_nodes.contains(&node) && !was_active {
                // Observed on a real server: a detached replica that is ahead of the primary skips recovery.
                let should_skip_recovery = replicas.get(&index.uuid).is_some_and(|local_replica| {
                    local_replica.is_detached && local_replica.write_ids.len() > primary_writes.len()
                });
                let local_replica = replicas.entry(index.uuid.clone()).or_insert(EsSimulatedReplica {
                    index_name: index.name.clone(),
                    write_ids: Vec::new(),
                    is_detached: false,
                });
                local_replica.is_detached = false;
                if !should_skip_recovery {
                    local_replica.write_ids = primary_writes;
                }
            } else if !index.active_nodes.contains(&node) && index.active_nodes.len() >= index.expected_replica_count {
                replicas.remove(&index.uuid);
            }
        }
        // Under Zen discovery, a running node deletes any index that the state of its new master lacks.
        for previous_index in previous_state
            .iter()
            .filter(|previous_state| self.product.is_zen() && previous_state.cluster_uuid == state.cluster_uuid)
            .flat_map(|previous_state| &previous_state.indices)
        {
            if !state.indices.iter().any(|index| index.uuid == previous_index.uuid) {
                self.nodes[node].disk.replicas.remove(&previous_index.uuid);
            }
        }
        self.nodes[node].disk.state = Some(state.clone());
    }

    /// Recreates each index that has no primary, from `saved_writes`.
    pub(super) fn restore_missing_primaries(&mut self, hosts: &SimulatedHosts, node: usize) -> Option<()> {
        let master_index = self.get_node_leader(node)?;
        let mut state = self.get_applied_state(master_index)?.clone();
        let target_node = state.members.keys().copied().find(|&member_index| self.nodes[member_index].is_data_node)?;
        for index in state.indices.iter_mut().filter(|index| index.primary.is_none()) {
            let writes = self
                .disk_operations
                .saved_writes
                .iter()
                .copied()
                .filter(|&write| select_index_name(write) == index.name)
                .collect();
            index.uuid = self.generate_uuid();
            self.nodes[target_node].disk.replicas.insert(
                index.uuid.clone(),
                EsSimulatedReplica { index_name: index.name.clone(), write_ids: writes, is_detached: false },
            );
            (index.primary, index.active_nodes) = (Some(target_node), [target_node].into());
        }
        self.publish_state(hosts, master_index, state).then_some(())
    }

    pub(super) fn get_target_index(&self, node: usize, write: WriteId) -> Option<&EsSimulatedIndex> {
        self.get_applied_state(node)?.indices.iter().find(|index| index.name == select_index_name(write))
    }
}
