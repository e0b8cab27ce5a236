//! The responses of a simulated server, in the format of real responses.

use super::{super::capabilities::ZkCapability, ZkSimulation};
use crate::{
    model::request::{FailureStage, RequestOutcome, STATUS_OK, TransportRequest},
    simulator::{SimulatedApi, SimulatedHosts, SystemSimulation, count_records, disk_operations::SimulatedDisk},
};
use itertools::Itertools;
use serde_json::json;

const NOT_SERVING_MESSAGE: &str = "This ZooKeeper instance is not currently serving requests";
const DATA_DIRECTORY: &str = "/var/lib/zookeeper/version-2";
/// Excludes `/zookeeper/config`.
const BUILT_IN_ZNODE_COUNT: usize = 4;

fn compute_server_id(hosts: &SimulatedHosts, node_index: usize) -> usize {
    hosts
        .list_host_indices()
        .filter(|&other_index| hosts.machines[other_index].address <= hosts.machines[node_index].address)
        .count()
}

impl SimulatedApi for ZkSimulation {
    fn handle_api_request(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        request: &TransportRequest,
    ) -> RequestOutcome {
        let body = match request {
            TransportRequest::FourLetterCommand { command, .. } if self.is_srvr_only && command != "srvr" => {
                format!("{command} is not executed because it is not in the whitelist.\n")
            }
            TransportRequest::FourLetterCommand { command, .. } => {
                self.run_four_letter_command(hosts, node_index, command).unwrap_or(format!("{NOT_SERVING_MESSAGE}\n"))
            }
            TransportRequest::Http(http_request)
                if !self.is_srvr_only && ZkCapability::AdminServer.is_present_in(&self.version) =>
            {
                self.run_admin_command(hosts, node_index, http_request.path.trim_start_matches("/commands/"))
            }
            _ => return RequestOutcome::new_failure(FailureStage::Refused, "connection refused"),
        };
        RequestOutcome::Response { status: STATUS_OK, body: body.into() }
    }
}

impl ZkSimulation {
    fn get_mode(&self, node_index: usize) -> Option<&'static str> {
        Some(match self.get_node_leader(node_index)? {
            _ if self.nodes[node_index].server_list.is_empty() => "standalone",
            leader_index if leader_index == node_index => "leader",
            _ if self.nodes[node_index].is_observer => "observer",
            _ => "follower",
        })
    }

    fn get_reported_id(&self, hosts: &SimulatedHosts, node_index: usize) -> usize {
        if self.nodes[node_index].server_list.is_empty() { 0 } else { compute_server_id(hosts, node_index) }
    }

    fn run_four_letter_command(&self, hosts: &SimulatedHosts, node_index: usize, command: &str) -> Option<String> {
        let (local_node, mode) = (&self.nodes[node_index], self.get_mode(node_index)?);
        let (version, has_dynamic_config) = (&self.version, ZkCapability::DynamicConfig.is_present_in(&self.version));
        let znode_count =
            count_records(local_node.disk.list_write_ids()) + BUILT_IN_ZNODE_COUNT + usize::from(has_dynamic_config);
        Some(match command {
            "srvr" => format!(
                "Zookeeper version: {version}-sim, built on 2026-01-01 00:00 UTC\nZxid: {}\nMode: {mode}\nNode count: {znode_count}\n",
                self.get_zxid(node_index)
            ),
            "conf" => {
                let format_line = |&peer_index: &usize| {
                    let role = if self.nodes[peer_index].is_observer { "observer" } else { "participant" };
                    format!(
                        "server.{}={}:2888:3888:{role}\n",
                        compute_server_id(hosts, peer_index),
                        hosts.machines[peer_index].address.format_host()
                    )
                };
                let server_lines =
                    local_node.server_list.iter().filter(|_| has_dynamic_config).map(format_line).sorted().join("");
                format!(
                    "clientPort=2181\ndataDir={DATA_DIRECTORY}\ndataLogDir={DATA_DIRECTORY}\nserverId={}\n{server_lines}",
                    self.get_reported_id(hosts, node_index)
                )
            }
            "mntr" => {
                let list_voters =
                    || local_node.server_list.iter().filter(|&&peer_index| !self.nodes[peer_index].is_observer);
                let synced_count = list_voters()
                    .filter(|&&peer_index| peer_index != node_index && self.is_synced(node_index, peer_index))
                    .count();
                let has_quorum_size = ZkCapability::QuorumSizeMetric.is_present_in(version) && mode != "standalone";
                let mismatch_count = local_node.process.as_ref()?.mismatch_count as usize;
                let metrics = [
                    ("znode_count", znode_count, true),
                    ("approximate_data_size", local_node.disk.log.len() * 40, true),
                    ("quorum_size", list_voters().count(), has_quorum_size),
                    ("digest_mismatches_count", mismatch_count, ZkCapability::TreeDigests.is_present_in(version)),
                    ("synced_followers", synced_count, mode == "leader"),
                ];
                let metric_lines = metrics.iter().filter(|(_, _, is_reported)| *is_reported);
                let metric_lines = metric_lines.map(|(name, value, _)| format!("zk_{name}\t{value}\n")).join("");
                format!("zk_server_state\t{mode}\n{metric_lines}")
            }
            "envi" => format!("Environment:\nhost.name={}\n", hosts.machines[node_index].name),
            _ => String::new(),
        })
    }

    fn run_admin_command(&self, hosts: &SimulatedHosts, node_index: usize, command: &str) -> String {
        let mut reply = match (self.get_node_leader(node_index), command) {
            _ if command == "leader" && !ZkCapability::LeaderCommand.is_present_in(&self.version) => {
                json!({ "error": "Unknown command: leader" })
            }
            (None, _) => json!({ "error": NOT_SERVING_MESSAGE }),
            (Some(leader_index), "leader") => {
                json!({ "is_leader": leader_index == node_index, "leader_id": compute_server_id(hosts, leader_index) })
            }
            (_, "conf") => {
                json!({ "client_port": 2181, "data_dir": DATA_DIRECTORY, "data_log_dir": DATA_DIRECTORY, "server_id": self.get_reported_id(hosts, node_index) })
            }
            _ => json!({ "error": "this command is not simulated" }),
        };
        reply["command"] = command.into();
        reply.to_string()
    }
}
