//! The HTTP API of a simulated node. Responses have the format of real ones after `filter_path` is applied.

use super::{EsCapability, EsSimulatedIndex, EsSimulatedState, EsSimulation};
use crate::{
    model::request::{FailureStage, HttpMethod, HttpRequest, RequestOutcome, TransportRequest},
    simulator::{SimulatedApi, SimulatedHosts, SystemSimulation, count_records},
};
use serde_json::{Map, Value, json};

/// Unix time of simulation second 0, used for index creation dates.
const EPOCH_MS: u64 = 1_790_000_000_000;

fn build_error_response(status: u16, error_type: &str, reason: &str) -> (u16, Value) {
    (status, json!({ "error": { "type": error_type, "reason": reason }, "status": status }))
}

impl SimulatedApi for EsSimulation {
    fn handle_api_request(
        &mut self,
        hosts: &SimulatedHosts,
        node: usize,
        request: &TransportRequest,
    ) -> RequestOutcome {
        let TransportRequest::Http(request) = request else {
            return RequestOutcome::new_failure(FailureStage::Response, "this port accepts only HTTP");
        };
        let path = request.path.split('?').next().unwrap_or_default();
        let path_segments: Vec<&str> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let (status, body) = match (request.method, path_segments.as_slice()) {
            (HttpMethod::Get, []) => (
                if self.product.is_zen() && self.get_node_leader(node).is_none() { 503 } else { 200 },
                self.build_root_response(hosts, node),
            ),
            (HttpMethod::Get, ["_nodes", "_local", "stats", ..]) => (200, self.build_shard_stats_response(hosts, node)),
            (HttpMethod::Get, ["_nodes", "_local", ..]) => (
                200,
                json!({ "cluster_name": self.cluster_name, "nodes": { self.get_node_id(node): self.build_node_info(hosts, node) } }),
            ),
            (HttpMethod::Get, ["_nodes", ..]) => (200, self.build_nodes_response(hosts, node)),
            (HttpMethod::Get, ["_cluster", "state", metrics, index_filter @ ..]) => {
                (200, self.build_state_response(hosts, node, metrics, index_filter.is_empty()))
            }
            (HttpMethod::Get, ["_cluster", "settings"]) => (200, self.build_settings_response(node)),
            (HttpMethod::Get, ["_cluster", "health"]) => (200, self.build_health_response(node)),
            (HttpMethod::Get, ["_dangling"]) if self.product.has_capability(EsCapability::DanglingIndicesApi) => {
                (200, self.build_dangling_response(node))
            }
            (HttpMethod::Post, ["_refresh"]) => (200, json!({ "_shards": { "failed": 0 } })),
            _ => self.handle_master_request(hosts, node, request, &path_segments),
        };
        RequestOutcome::Response { status, body: body.to_string().into() }
    }
}

impl EsSimulation {
    fn get_node_id(&self, node: usize) -> &str {
        &self.nodes[node].disk.node_id
    }

    fn get_cluster_uuid(&self, node: usize) -> &str {
        let stored_state = self.nodes[node].disk.state.as_ref().filter(|_| self.product.is_stored_uuid_reported());
        self.get_applied_state(node).or(stored_state).map_or("_na_", |state| &state.cluster_uuid)
    }

    fn build_root_response(&self, hosts: &SimulatedHosts, node: usize) -> Value {
        let mut root = json!({ "name": hosts.machines[node].name, "cluster_name": self.cluster_name, "cluster_uuid": self.get_cluster_uuid(node), "version": { "number": self.product.version }, "tagline": "You Know, for Search" });
        if self.product.is_opensearch {
            (root["version"]["distribution"], root["tagline"]) =
                (json!("opensearch"), json!("The OpenSearch Project: https://opensearch.org/"));
        }
        root
    }

    fn list_roles(&self, node: usize) -> Vec<&str> {
        let (node, master_role) =
            (&self.nodes[node], if self.product.is_opensearch { "cluster_manager" } else { "master" });
        [(node.can_vote, master_role), (node.is_data_node, "data"), (node.can_vote && !node.can_lead, "voting_only")]
            .into_iter()
            .filter(|(has_role, _)| *has_role)
            .map(|(_, role)| role)
            .collect()
    }

    fn build_node_info(&self, hosts: &SimulatedHosts, node: usize) -> Value {
        let (host, Some(process)) = (&hosts.machines[node], &self.nodes[node].process) else {
            return Value::Null;
        };
        let (program_name, property_prefix) =
            if self.product.is_opensearch { ("opensearch", "opensearch") } else { ("elasticsearch", "es") };
        let seeds: Vec<String> = hosts
            .list_host_indices()
            .filter(|&peer_index| self.nodes[peer_index].can_vote)
            .map(|peer_index| hosts.machines[peer_index].address.format_host())
            .collect();
        let mut settings = json!({
            "cluster.name": self.cluster_name, "node.name": host.name, "path.home": format!("/usr/share/{program_name}"),
            "path.data": [format!("/var/lib/{program_name}")], "path.logs": format!("/var/log/{program_name}"), "path.repo": ["/mnt/backups"],
        });
        if self.product.is_zen() {
            settings["discovery.zen.ping.unicast.hosts"] = json!(seeds);
            settings["discovery.zen.minimum_master_nodes"] = json!(process.config.minimum_master_nodes.to_string());
        } else {
            settings["discovery.seed_hosts"] = json!(seeds);
        }
        // Omit the setting if it has been removed since the process started, as after the initial cluster bootstrap.
        if self.nodes[node].config.should_bootstrap && process.config.should_bootstrap {
            settings["cluster.initial_master_nodes"] = json!([host.name]);
        }
        let config_argument = (!self.product.has_capability(EsCapability::ConfigDirectoryOnStdin))
            .then(|| format!("-D{property_prefix}.path.conf=/etc/{program_name}"));
        json!({
            "name": host.name, "transport_address": host.address.with_port(9300), "version": self.product.version, "build_type": "deb",
            "roles": self.list_roles(node), "attributes": host.zone.iter().map(|zone| ("zone".to_owned(), json!(zone))).collect::<Map<_, _>>(),
            "settings": settings, "http": { "publish_address": host.address },
            "jvm": { "pid": process.pid, "input_arguments": config_argument.as_slice() },
        })
    }

    /// Lists the members in the applied state of `node`, or only `node` if it has not joined a cluster.
    fn list_members(&self, node: usize) -> Vec<(usize, &str)> {
        self.get_applied_state(node).map_or(vec![(node, self.get_node_id(node))], |state| {
            state.members.iter().map(|(member_index, (id, _))| (*member_index, id.as_str())).collect()
        })
    }

    fn build_nodes_response(&self, hosts: &SimulatedHosts, node: usize) -> Value {
        let is_reachable = |(peer_index, _): &(usize, &str)| {
            hosts.can_connect(node, *peer_index)
                && self.get_applied_state(node).is_none_or(|state| self.is_listed_member(state, *peer_index))
        };
        let (reachable_members, unreachable_members): (Vec<_>, Vec<_>) =
            self.list_members(node).into_iter().partition(is_reachable);
        let build_entry = |&(peer_index, id): &(usize, &str)| {
            (
                id.into(),
                json!({ "name": hosts.machines[peer_index].name, "roles": self.list_roles(peer_index), "http": { "publish_address": hosts.machines[peer_index].address } }),
            )
        };
        let mut response = json!({ "_nodes": { "total": reachable_members.len() + unreachable_members.len(), "successful": reachable_members.len(), "failed": unreachable_members.len() }, "nodes": reachable_members.iter().map(build_entry).collect::<Map<_, _>>() });
        if !unreachable_members.is_empty() {
            let build_failure = |(_, id): &(usize, &str)| json!({ "type": "failed_node_exception", "reason": format!("Failed node [{id}]"), "node_id": id, "caused_by": { "type": "receive_timeout_transport_exception" } });
            response["_nodes"]["failures"] = unreachable_members.iter().map(build_failure).collect();
        }
        response
    }

    fn build_state_response(
        &self,
        hosts: &SimulatedHosts,
        node: usize,
        metrics: &str,
        should_include_indices: bool,
    ) -> Value {
        let empty_state =
            EsSimulatedState { state_uuid: format!("local-{}", self.get_node_id(node)), ..EsSimulatedState::default() };
        let (state, master) = (self.get_applied_state(node).unwrap_or(&empty_state), self.get_node_leader(node));
        let mut response = json!({ "cluster_name": self.cluster_name, "cluster_uuid": self.get_cluster_uuid(node) });
        if metrics.contains("version") {
            (response["version"], response["state_uuid"]) = (json!(state.version), json!(state.state_uuid));
            response["master_node"] = json!(master.and_then(|master| state.members.get(&master)).map(|(id, _)| id));
            let global_blocks = [
                (self.get_applied_state(node).is_none(), "1", "state not recovered / initialized"),
                (master.is_none(), "2", "no master"),
                (state.is_read_only, "6", "cluster read-only (api)"),
            ];
            for (_, id, description) in global_blocks.into_iter().filter(|(is_set, ..)| *is_set) {
                response["blocks"]["global"][id] = json!({ "description": description });
            }
            if !self.product.is_zen() {
                response["metadata"]["cluster_coordination"] = json!({ "term": state.term, "last_committed_config": state.voters, "last_accepted_config": state.voters });
            }
        }
        if metrics.starts_with("nodes") {
            let build_entry = |(peer_index, id): (usize, &str)| {
                (
                    id.into(),
                    json!({ "name": hosts.machines[peer_index].name, "transport_address": hosts.machines[peer_index].address.with_port(9300) }),
                )
            };
            response["nodes"] = self.list_members(node).into_iter().map(build_entry).collect::<Map<_, _>>().into();
        }
        for index in state.indices.iter().filter(|_| should_include_indices && metrics.contains("metadata")) {
            let settings = json!({ "uuid": index.uuid, "creation_date": (EPOCH_MS + index.created_at_seconds * 1000).to_string() });
            response["metadata"]["indices"][&index.name] = json!({ "settings": { "index": settings } });
        }
        response
    }

    fn build_settings_response(&self, node: usize) -> Value {
        let mut persistent_settings = Map::new();
        if let Some(state) = self.get_applied_state(node) {
            let flags = [
                ("cluster.metadata.unsafe-bootstrap", state.is_forced),
                ("cluster.blocks.read_only", state.is_read_only),
            ];
            persistent_settings
                .extend(flags.into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| (key.into(), json!("true"))));
            persistent_settings.extend(
                state
                    .minimum_master_nodes
                    .map(|quorum_size| ("discovery.zen.minimum_master_nodes".into(), json!(quorum_size.to_string()))),
            );
        }
        json!({ "persistent": persistent_settings, "transient": {} })
    }

    fn list_indices(&self, node: usize) -> &[EsSimulatedIndex] {
        self.get_applied_state(node).map_or(&[], |state| &state.indices)
    }

    fn build_health_response(&self, node: usize) -> Value {
        let indices = self.list_indices(node);
        let initializing_count: usize = indices.iter().map(|index| index.recovery_end_times.len()).sum();
        let unassigned_count: usize = indices
            .iter()
            .map(|index| {
                index.expected_replica_count.saturating_sub(index.active_nodes.len() + index.recovery_end_times.len())
            })
            .sum();
        let status = match unassigned_count + initializing_count {
            _ if indices.iter().any(|index| index.primary.is_none()) => "red",
            0 => "green",
            _ => "yellow",
        };
        json!({ "cluster_name": self.cluster_name, "status": status, "initializing_shards": initializing_count, "relocating_shards": 0, "unassigned_shards": unassigned_count })
    }

    fn build_dangling_response(&self, node: usize) -> Value {
        let stored_replicas = self.list_members(node).into_iter().flat_map(|(peer_index, id)| {
            self.nodes[peer_index].disk.replicas.iter().map(move |(uuid, replica)| (id, uuid, replica))
        });
        let dangling_replicas =
            stored_replicas.filter(|(_, uuid, _)| !self.list_indices(node).iter().any(|index| index.uuid == **uuid));
        let build_entry = |(id, uuid, replica): (&str, &String, &super::EsSimulatedReplica)| json!({ "index_name": replica.index_name, "index_uuid": uuid, "node_ids": [id] });
        json!({ "cluster_name": self.cluster_name, "dangling_indices": dangling_replicas.map(build_entry).collect::<Value>() })
    }

    fn build_shard_stats_response(&self, hosts: &SimulatedHosts, node: usize) -> Value {
        let mut node_stats = json!({ "name": hosts.machines[node].name });
        for index in self.list_indices(node).iter().filter(|index| index.active_nodes.contains(&node)) {
            let writes = self.nodes[node].disk.replicas.get(&index.uuid).map_or(&[][..], |replica| &replica.write_ids);
            let max_seq_no = writes.len() as i64 - 1;
            node_stats["indices"]["shards"][&index.name] = json!([{ "0": {
                "routing": { "state": "STARTED", "primary": index.primary == Some(node) },
                "docs": { "count": count_records(writes.iter().copied()) },
                "segments": { "index_writer_memory_in_bytes": 0 },
                "seq_no": { "max_seq_no": max_seq_no, "local_checkpoint": max_seq_no, "global_checkpoint": max_seq_no },
            } }]);
        }
        json!({ "nodes": { self.get_node_id(node): node_stats } })
    }

    /// Handles the settings and snapshot requests, which require a master.
    fn handle_master_request(
        &mut self,
        hosts: &SimulatedHosts,
        node: usize,
        request: &HttpRequest,
        path_segments: &[&str],
    ) -> (u16, Value) {
        let no_master_error = build_error_response(503, "master_not_discovered_exception", "no master");
        let master = self.get_node_leader(node).filter(|&master| hosts.can_connect(node, master));
        let Some((master, mut state)) =
            master.and_then(|master| Some((master, self.get_applied_state(master)?.clone())))
        else {
            return no_master_error;
        };
        let body: Value = request.body.as_deref().and_then(|body| serde_json::from_str(body).ok()).unwrap_or_default();
        match (request.method, path_segments) {
            (HttpMethod::Put, ["_cluster", "settings"]) => {
                for (key, setting_value) in
                    ["persistent", "transient"].iter().filter_map(|scope| body[scope].as_object()).flatten()
                {
                    match key.as_str() {
                        "cluster.blocks.read_only" => {
                            state.is_read_only = setting_value == true || setting_value == "true"
                        }
                        "discovery.zen.minimum_master_nodes" => {
                            state.minimum_master_nodes = setting_value.as_u64().map(|quorum_size| quorum_size as usize)
                        }
                        _ => {}
                    }
                }
            }
            (HttpMethod::Put, ["_snapshot", _]) if state.is_read_only => {
                return build_error_response(
                    403,
                    "cluster_block_exception",
                    "blocked by: [FORBIDDEN/6/cluster read-only (api)];",
                );
            }
            (HttpMethod::Put, ["_snapshot", repository]) => drop(
                state
                    .repositories
                    .insert((*repository).into(), body["settings"]["location"].as_str().unwrap_or_default().into()),
            ),
            (_, ["_snapshot", repository, ..]) if !state.repositories.contains_key(*repository) => {
                return build_error_response(404, "repository_missing_exception", &format!("[{repository}] missing"));
            }
            (HttpMethod::Get, ["_snapshot", repository]) => {
                return (
                    200,
                    json!({ *repository: { "type": "fs", "settings": { "location": state.repositories.get(*repository) } } }),
                );
            }
            (HttpMethod::Put, ["_snapshot", _, snapshot_name]) => {
                let successful_shard_count = state.indices.iter().filter(|index| index.primary.is_some()).count();
                self.snapshots
                    .insert(format!("{master}/{snapshot_name}"), (successful_shard_count, state.indices.len()));
                self.save_primaries(&state);
                return (200, json!({ "accepted": true }));
            }
            (HttpMethod::Get, ["_snapshot", _, snapshot_name]) => {
                let Some(&(successful_shard_count, total_shard_count)) =
                    self.snapshots.get(&format!("{master}/{snapshot_name}"))
                else {
                    return build_error_response(
                        404,
                        "snapshot_missing_exception",
                        &format!("[{snapshot_name}] is missing"),
                    );
                };
                let shards = json!({ "total": total_shard_count, "failed": total_shard_count - successful_shard_count, "successful": successful_shard_count });
                return (
                    200,
                    json!({ "snapshots": [{ "snapshot": snapshot_name, "state": if successful_shard_count == total_shard_count { "SUCCESS" } else { "PARTIAL" }, "shards": shards }] }),
                );
            }
            _ => return build_error_response(400, "illegal_argument_exception", "this request is not simulated"),
        }
        if self.publish_state(hosts, master, state) { (200, json!({ "acknowledged": true })) } else { no_master_error }
    }
}
