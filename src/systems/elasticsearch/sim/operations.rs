//! Simulated host commands: drill scenario operations, and the runbook's commands and checks.

use super::{EsSimulatedDisk, EsSimulation};
use crate::simulator::{
    HostCommandError, HostCommandResult, HostState, NodeOperation, SimulatedHosts,
    disk_operations::{WIPE_OPERATION, create_force_operation, format_check_output},
};

pub const ZEN_OPERATIONS: [NodeOperation; 2] =
    [WIPE_OPERATION, create_force_operation("Lower the quorum to 1 on {} and restart it")];

pub const OPERATIONS: [NodeOperation; 4] = [
    WIPE_OPERATION,
    create_force_operation("Force a quorum on {} with unsafe-bootstrap"),
    NodeOperation {
        name: "detach",
        label: "Run detach-cluster on {} and restart it",
        is_user_selectable: true,
        recommended_action: "Rejoin a loser empty. With its old shards it can turn green and still hold different documents.",
    },
    NodeOperation {
        name: "rebuild",
        label: "Rebuild {} from a template that has the bootstrap setting",
        is_user_selectable: false,
        recommended_action: "Remove the bootstrap setting from the template once the cluster has formed.",
    },
];

pub const CHECK_NAMES: [&str; 2] = ["remove-bootstrap-check", "require-majority-check"];

impl EsSimulation {
    pub(super) fn execute_operation(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        operation_name: &str,
    ) -> HostCommandResult {
        if operation_name == "restore-missing" {
            return Some(
                self.restore_missing_primaries(hosts, node_index)
                    .map(|()| String::new())
                    .ok_or(HostCommandError::MissingMasterOrDataNode),
            );
        }
        let (uuid, is_zen) = (self.generate_uuid(), self.product.is_zen());
        let majority_count = self.nodes.iter().filter(|node| node.can_vote).count() / 2 + 1;
        let node = &mut self.nodes[node_index];
        match operation_name {
            "remove-bootstrap-check" => return Some(Ok(u8::from(node.config.should_bootstrap).to_string())),
            "require-majority-check" => {
                return format_check_output(node.config.minimum_master_nodes >= majority_count, "enough");
            }
            "remove-bootstrap" => node.config.should_bootstrap = false,
            "require-majority" => node.config.minimum_master_nodes = majority_count,
            "force" | "force-quorum" | "detach" if hosts.machines[node_index].state != HostState::Stopped => {
                return Some(Err(HostCommandError::DirectoryLocked));
            }
            // Simulates a new host, built from a template that still has the bootstrap setting.
            "rebuild" => (node.disk, node.config.should_bootstrap) = (EsSimulatedDisk::default(), true),
            "force" | "force-quorum" if is_zen => node.config.minimum_master_nodes = 1,
            "force" | "force-quorum" => {
                let Some(state) = node.disk.state.as_mut().filter(|_| node.can_lead) else {
                    return Some(Err(HostCommandError::NotMasterEligible));
                };
                (state.cluster_uuid, state.voters, state.is_forced) = (uuid, [node.disk.node_id.clone()].into(), true);
                return Some(Ok("Master node was successfully bootstrapped".into()));
            }
            "detach" => {
                node.disk.state = None;
                node.disk.replicas.values_mut().for_each(|replica| replica.is_detached = true);
                return Some(Ok("Node was successfully detached from the cluster".into()));
            }
            _ => return self.disk_operations.run_operation(hosts, node_index, &mut node.disk, operation_name),
        }
        Some(Ok(String::new()))
    }
}
