//! A mock OpenSearch cluster of any size, healthy or split in two, and an HTTP server for it.

use serde_json::{Map, Value, json};
use std::{ops::Range, sync::Arc};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

pub const PORT: u16 = 9277;
const SHARDS_PER_NODE: usize = 50;
const SHARDS_PER_INDEX: usize = 5;

struct MockSide {
    node_range: Range<usize>,
    cluster_uuid: &'static str,
    /// Precomputed large responses, which are identical on every node of the side.
    members_response: String,
    addresses_response: String,
    node_stats_response: String,
    indices_response: String,
}

pub struct MockCluster {
    node_count: usize,
    sides: Vec<MockSide>,
}

pub fn format_host(node_index: usize) -> String {
    format!("127.78.{}.{}", node_index / 250, node_index % 250 + 1)
}

pub fn parse_node_index(host: &str) -> usize {
    let octets: Vec<usize> = host.split('.').map(|octet| octet.parse().unwrap()).collect();
    octets[2] * 250 + octets[3] - 1
}

pub fn list_urls(node_count: usize) -> Vec<String> {
    (0..node_count).map(|node_index| format!("http://{}:{PORT}", format_host(node_index))).collect()
}

fn format_id(node_index: usize) -> String {
    format!("{:022x}", (node_index as u128 + 1) * 0x9e37_79b9_7f4a_7c15)
}

impl MockSide {
    fn new(node_range: Range<usize>, cluster_uuid: &'static str, index_count: usize) -> Self {
        let map_nodes = |describe_node: &dyn Fn(usize) -> Value| -> Map<_, _> {
            node_range.clone().map(|node_index| (format_id(node_index), describe_node(node_index))).collect()
        };
        let format_name = |node_index| format!("node-{node_index}");
        let build_index_entry = |index_number| {
            let settings = json!({ "uuid": format_id(index_number + 9000), "creation_date": "1790000000000" });
            (format!("logs-{index_number}"), json!({ "settings": { "index": settings } }))
        };
        let members = map_nodes(
            &|node_index| json!({ "name": format_name(node_index), "ephemeral_id": format_id(node_index + 5000), "transport_address": format!("{}:9377", format_host(node_index)) }),
        );
        let addresses = map_nodes(
            &|node_index| json!({ "name": format_name(node_index), "roles": build_roles(&node_range, node_index), "http": { "publish_address": format!("{}:{PORT}", format_host(node_index)) } }),
        );
        Self {
            members_response: json!({ "cluster_name": "logs", "nodes": members }).to_string(),
            addresses_response: json!({ "nodes": addresses }).to_string(),
            node_stats_response: json!({ "_nodes": { "total": node_range.len(), "failed": 0 }, "nodes": map_nodes(&|node_index| json!({ "name": format_name(node_index) })) }).to_string(),
            indices_response: json!({ "cluster_name": "logs", "metadata": { "cluster_uuid": cluster_uuid, "indices": (0..index_count).map(build_index_entry).collect::<Map<_, _>>() } }).to_string(),
            node_range,
            cluster_uuid,
        }
    }
}

fn build_roles(side_range: &Range<usize>, node_index: usize) -> Value {
    if node_index < side_range.start + 3 { json!(["cluster_manager", "data"]) } else { json!(["data"]) }
}

impl MockCluster {
    pub fn new(node_count: usize, is_split: bool) -> Self {
        let index_count = node_count * SHARDS_PER_NODE / SHARDS_PER_INDEX / 2;
        let split_index = if is_split { node_count / 2 } else { node_count };
        let sides = [(0..split_index, "uuid-of-the-first-side"), (split_index..node_count, "uuid-of-the-other-side")];
        let sides = sides.into_iter().filter(|(node_range, _)| !node_range.is_empty());
        Self {
            node_count,
            sides: sides
                .map(|(node_range, cluster_uuid)| MockSide::new(node_range, cluster_uuid, index_count))
                .collect(),
        }
    }

    /// Each shard has its primary in the first half of the nodes and its replica in the second.
    fn build_shard_stats(&self, node_index: usize, elapsed_seconds: u64) -> Value {
        let (first_shard_number, mut indices) = (node_index % (self.node_count / 2) * SHARDS_PER_NODE, json!({}));
        for shard_number in first_shard_number..first_shard_number + SHARDS_PER_NODE {
            let is_primary = node_index < self.node_count / 2 || self.sides.len() > 1;
            // The first index of each node receives one write per second.
            let write_count = 1000
                + shard_number as u64
                + if shard_number < first_shard_number + SHARDS_PER_INDEX { elapsed_seconds } else { 0 };
            let replica = json!({ (shard_number % SHARDS_PER_INDEX).to_string(): {
                "routing": { "state": "STARTED", "primary": is_primary }, "docs": { "count": write_count + 1 },
                "seq_no": { "max_seq_no": write_count, "local_checkpoint": write_count, "global_checkpoint": write_count },
            } });
            match &mut indices[format!("logs-{}", shard_number / SHARDS_PER_INDEX)] {
                Value::Array(replicas) => replicas.push(replica),
                empty_entry => *empty_entry = json!([replica]),
            }
        }
        json!({ "nodes": { format_id(node_index): { "name": format!("node-{node_index}"), "indices": { "shards": indices } } } })
    }

    pub fn handle_request(&self, node_index: usize, path: &str, elapsed_seconds: u64) -> String {
        let side = self.sides.iter().find(|side| side.node_range.contains(&node_index)).unwrap();
        let (has_prefix, node_name, master_index) =
            (|prefix| path.starts_with(prefix), format!("node-{node_index}"), side.node_range.start);
        let response = match path {
            "/" => {
                json!({ "name": node_name, "cluster_name": "logs", "cluster_uuid": side.cluster_uuid, "version": { "distribution": "opensearch", "number": "2.19.1" } })
            }
            _ if has_prefix("/_nodes/_local/stats") => self.build_shard_stats(node_index, elapsed_seconds),
            _ if has_prefix("/_nodes/_local") => json!({ "cluster_name": "logs", "nodes": { format_id(node_index): {
                "name": node_name, "transport_address": format!("{}:9377", format_host(node_index)), "version": "2.19.1", "roles": build_roles(&side.node_range, node_index),
                "settings": { "node.name": node_name, "path.data": ["/var/lib/opensearch"], "discovery.seed_hosts": ([0, 1, 2].map(|seed_index| format!("{}:9377", format_host(seed_index)))) },
                "http": { "publish_address": format!("{}:{PORT}", format_host(node_index)) }, "jvm": { "pid": 1000 + node_index },
            } } }),
            _ if has_prefix("/_nodes/_all") => return side.addresses_response.clone(),
            _ if has_prefix("/_nodes/stats") => return side.node_stats_response.clone(),
            _ if has_prefix("/_cluster/state/nodes") => return side.members_response.clone(),
            _ if has_prefix("/_cluster/state/metadata") => return side.indices_response.clone(),
            _ if has_prefix("/_cluster/state") => {
                let voters = [0, 1, 2].map(|voter_index| format_id(master_index + voter_index));
                json!({
                    "cluster_name": "logs", "cluster_uuid": side.cluster_uuid, "version": 900, "state_uuid": format_id(master_index + 7000), "master_node": format_id(master_index),
                    "metadata": { "cluster_coordination": { "term": 4, "last_committed_config": voters, "last_accepted_config": voters } },
                })
            }
            _ if has_prefix("/_cluster/settings") => json!({ "persistent": {}, "transient": {} }),
            _ if has_prefix("/_cluster/health") => {
                json!({ "status": if self.sides.len() > 1 { "yellow" } else { "green" } })
            }
            _ if has_prefix("/_dangling") => json!({ "dangling_indices": [] }),
            _ => json!({}),
        };
        response.to_string()
    }
}

/// `state` is `whole` (healthy), `split` or `hung` (unresponsive). Prints `ready` once every node is listening.
pub async fn serve_cluster(node_count: usize, cluster_state: &str) {
    let (cluster, is_unresponsive, started_at) = (
        Arc::new(MockCluster::new(node_count, cluster_state == "split")),
        cluster_state == "hung",
        std::time::Instant::now(),
    );
    for node_index in 0..node_count {
        let (listener, cluster) = (TcpListener::bind((format_host(node_index), PORT)).await.unwrap(), cluster.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let cluster = cluster.clone();
                tokio::spawn(async move {
                    let (mut lines, mut path) = (BufReader::new(stream).lines(), String::new());
                    while let Ok(Some(line)) = lines.next_line().await {
                        if let Some(request_line) = line.strip_prefix("GET ") {
                            path = request_line.split(' ').next().unwrap().into();
                        } else if line.is_empty() && !is_unresponsive {
                            let body = cluster.handle_request(node_index, &path, started_at.elapsed().as_secs());
                            let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
                            let _ = lines.get_mut().write_all(response.as_bytes()).await;
                        }
                    }
                });
            }
        });
    }
    println!("ready");
    std::future::pending().await
}
