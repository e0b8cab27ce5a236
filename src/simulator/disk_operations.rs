//! The runbook's disk operations and checks, shared by all system simulations.

use super::{HostCommandError, HostCommandResult, HostState, NodeOperation, SimulatedHosts, WriteId, WriteLocations};
use std::collections::{BTreeMap, BTreeSet};

pub const WIPE_OPERATION: NodeOperation = NodeOperation {
    name: "wipe",
    label: "Delete the data on {} and restart it",
    is_user_selectable: true,
    recommended_action: "Salvage the writes that only that node has, then move its data aside. Never delete it.",
};

/// Creates the `force` operation, which makes one node a quorum.
pub const fn create_force_operation(label: &'static str) -> NodeOperation {
    NodeOperation {
        name: "force",
        label,
        is_user_selectable: true,
        recommended_action: "Force a quorum only when every other voter is stopped or fenced, and on one node only.",
    }
}

/// The host checks that `DiskOperations::run_operation` implements.
pub const DISK_CHECKS: [&str; 4] = ["keep-logs-check", "disk-check", "cold-copy-check", "set-aside-check"];

pub trait SimulatedDisk: Clone + Default + PartialEq {
    fn list_write_ids(&self) -> Vec<WriteId>;
}

#[derive(Clone, Default)]
pub struct DiskOperations<D> {
    /// The writes in a snapshot, a backup or a set-aside data directory.
    pub saved_writes: BTreeSet<WriteId>,
    /// The content of each node's disk at its last backup, by node index.
    backups: BTreeMap<usize, D>,
    quarantined_nodes: BTreeSet<usize>,
    log_archived_nodes: BTreeSet<usize>,
}

/// Returns a host check's output: `success_output` if `is_satisfied`, and otherwise an empty string.
pub fn format_check_output(is_satisfied: bool, success_output: &str) -> HostCommandResult {
    Some(Ok(if is_satisfied { success_output } else { "" }.into()))
}

impl<D: SimulatedDisk> DiskOperations<D> {
    pub fn locate_writes<'a>(
        &'a self,
        in_service_writes: impl Iterator<Item = WriteId>,
        disks: impl Iterator<Item = &'a D>,
    ) -> WriteLocations {
        WriteLocations {
            in_service_writes: in_service_writes.collect(),
            saved_writes: self.saved_writes.clone(),
            on_disk_writes: disks.flat_map(D::list_write_ids).collect(),
        }
    }

    /// Like `locate_writes`, where each node stores all data. The first of `leader_indices` serves it; they index
    /// `disks`.
    pub fn locate_replicated_writes(&self, leader_indices: &[usize], disks: &[&D]) -> WriteLocations {
        let in_service_writes =
            leader_indices.iter().take(1).flat_map(|&leader_index| disks[leader_index].list_write_ids());
        self.locate_writes(in_service_writes, disks.iter().copied())
    }

    /// Runs the operation or check `operation_name` on `disk`.
    pub fn run_operation(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        disk: &mut D,
        operation_name: &str,
    ) -> HostCommandResult {
        match operation_name {
            "keep-logs" => drop(self.log_archived_nodes.insert(node_index)),
            "keep-logs-check" => return format_check_output(self.log_archived_nodes.contains(&node_index), "packed"),
            // Simulated disks have unlimited capacity.
            "disk-check" => return format_check_output(true, "room"),
            "cold-copy" | "save" => {
                self.saved_writes.extend(disk.list_write_ids());
                self.backups.insert(node_index, disk.clone());
            }
            "cold-copy-check" => return format_check_output(self.backups.get(&node_index) == Some(disk), "identical"),
            "set-aside" if hosts.machines[node_index].state != HostState::Stopped => {
                return Some(Err(HostCommandError::DirectoryLocked));
            }
            "set-aside" => {
                self.saved_writes.extend(std::mem::take(disk).list_write_ids());
                self.quarantined_nodes.insert(node_index);
            }
            "set-aside-check" => {
                return format_check_output(
                    self.quarantined_nodes.contains(&node_index) && *disk == D::default(),
                    "aside",
                );
            }
            "wipe" => *disk = D::default(),
            _ => return None,
        }
        Some(Ok(String::new()))
    }
}
