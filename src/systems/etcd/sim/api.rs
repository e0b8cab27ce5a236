//! The JSON gateway of a simulated member. Responses have the format of real ones.

use super::{EtcdSimulatedMemberConfig, EtcdSimulation};
use crate::{
    model::request::{FailureStage, RequestOutcome, STATUS_OK, TimeoutPhase, TransportFailure, TransportRequest},
    simulator::{
        SimulatedApi, SimulatedHost, SimulatedHosts, SystemSimulation, count_records, disk_operations::SimulatedDisk,
    },
    systems::etcd::{
        CLIENT_PORT, PEER_PORT, capabilities::EtcdCapability, gateway::HASH_PATH, replies::parse_endpoint,
    },
};
use itertools::Itertools;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

#[derive(Debug, thiserror::Error)]
pub(super) enum EtcdSimulatedError {
    #[error("rpc not supported for learner")]
    LearnerUnsupported,
    #[error("mvcc: required revision is a future revision")]
    FutureRevision,
    #[error("this request is not simulated")]
    NotSimulated,
    #[error("no leader")]
    NoLeader,
    #[error("Peer URLs already exists")]
    DuplicatePeerUrls,
    #[error("unhealthy cluster")]
    UnhealthyCluster,
    #[error("can only promote a learner member which is in sync with leader")]
    LearnerNotInSync,
    #[error("member not found")]
    MemberNotFound,
}

impl SimulatedApi for EtcdSimulation {
    fn handle_api_request(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        request: &TransportRequest,
    ) -> RequestOutcome {
        // A member with an empty disk opens its client port only after it has joined and has an id.
        let (TransportRequest::Http(http_request), Some(_)) = (request, self.nodes[node_index].id) else {
            return RequestOutcome::new_failure(FailureStage::Refused, "connection refused");
        };
        if !self.is_serving(node_index) && http_request.endpoint.address.port != PEER_PORT {
            let detail = "request: the port is open, but there was no response in 2.0 s".into();
            let (stage, timeout_phase) = (FailureStage::Timeout, Some(TimeoutPhase::Request));
            return RequestOutcome::Failed(TransportFailure { stage, detail, timeout_phase });
        }
        if http_request.path == HASH_PATH && !self.has_capability(EtcdCapability::GatewayHash) {
            return RequestOutcome::Response { status: 404, body: "Not Found".into() };
        }
        let body: Value =
            http_request.body.as_deref().and_then(|body| serde_json::from_str(body).ok()).unwrap_or_default();
        let (status, body) = match self.route_request(hosts, node_index, &http_request.path, &body) {
            Ok(Value::String(text)) => (STATUS_OK, text),
            Ok(response) => (STATUS_OK, response.to_string()),
            Err(reason) => (503, json!({ "message": format!("etcdserver: {reason}") }).to_string()),
        };
        RequestOutcome::Response { status, body: body.into() }
    }
}

impl EtcdSimulation {
    fn route_request(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        path: &str,
        body: &Value,
    ) -> Result<Value, EtcdSimulatedError> {
        let (disk, get_member_id) =
            (&self.nodes[node_index].disk, |node_index: usize| self.nodes[node_index].id.unwrap_or(0));
        let (writes, is_learner) = (
            disk.list_write_ids(),
            disk.member_configs.get(&get_member_id(node_index)).is_some_and(|config| config.is_learner),
        );
        let header = json!({ "cluster_id": self.cluster_id.to_string(), "member_id": get_member_id(node_index).to_string(), "revision": (writes.len() + 1).to_string() });
        Ok(match path {
            "/v3/maintenance/status" => {
                let (leader, raft_index) =
                    (self.get_node_leader(node_index).map_or(0, get_member_id).to_string(), disk.log.len().to_string());
                json!({ "header": header, "version": self.version, "dbSize": "20480", "leader": leader, "raftIndex": raft_index, "raftAppliedIndex": raft_index, "raftTerm": disk.term.to_string(), "isLearner": is_learner })
            }
            "/v3/cluster/member/list" | HASH_PATH if is_learner => return Err(EtcdSimulatedError::LearnerUnsupported),
            "/v3/cluster/member/list" => {
                let build_member_entry = |(id, config): (&u64, &EtcdSimulatedMemberConfig)| {
                    let host = &hosts.machines[config.node];
                    let format_urls = |port| [format!("http://{}", host.address.with_port(port))];
                    let mut entry = json!({ "ID": id.to_string(), "peerURLs": format_urls(PEER_PORT), "isLearner": config.is_learner });
                    if config.has_started {
                        (entry["name"], entry["clientURLs"]) = (json!(host.name), json!(format_urls(CLIENT_PORT)));
                    }
                    entry
                };
                json!({ "header": header, "members": disk.member_configs.iter().map(build_member_entry).collect::<Value>() })
            }
            "/v3/kv/range" => json!({ "header": header, "count": count_records(writes).to_string() }),
            HASH_PATH | "/members/hashkv" => {
                let write_count = body["revision"].as_u64().unwrap_or(1).saturating_sub(1) as usize;
                let hashed_writes = writes.get(..write_count).ok_or(EtcdSimulatedError::FutureRevision)?;
                json!({ "hash": xxh3_64(bytemuck::cast_slice(hashed_writes)) as u32, "compact_revision": "-1" })
            }
            "/debug/vars" => {
                let SimulatedHost { name, address, .. } = &hosts.machines[node_index];
                let peer = format!("http://{}", address.with_port(PEER_PORT));
                let mut arguments = vec!["etcd", "--name", name, "--initial-advertise-peer-urls", &peer];
                let process = self.nodes[node_index].process.as_ref();
                arguments.extend(process.filter(|process| process.has_force_flag).map(|_| "--force-new-cluster"));
                json!({ "cmdline": arguments })
            }
            "/metrics" => {
                self.metrics_read_count += 1;
                let format_metric = |(peer, config): (&u64, &EtcdSimulatedMemberConfig)| {
                    let is_sending =
                        hosts.can_connect(node_index, config.node) && self.has_member(config.node, node_index);
                    let byte_count = if is_sending { self.metrics_read_count * 900 } else { 0 };
                    format!("etcd_network_peer_received_bytes_total{{From=\"{peer:x}\"}} {byte_count}\n")
                };
                disk.member_configs.iter().map(format_metric).join("").into()
            }
            _ => {
                let operation = path.strip_prefix("/v3/cluster/member/").ok_or(EtcdSimulatedError::NotSimulated)?;
                let peer = body["peerURLs"][0].as_str().and_then(parse_endpoint).map(|peer| peer.address.format_host());
                let host = hosts.machines.iter().position(|host| Some(host.address.format_host()) == peer);
                let leader = self.find_accepting_leader(hosts, node_index, 0).ok_or(EtcdSimulatedError::NoLeader)?;
                self.change_membership(
                    hosts,
                    leader,
                    operation,
                    body["ID"].as_str().and_then(|id| id.parse().ok()),
                    host,
                )?;
                json!({ "header": header })
            }
        })
    }
}
