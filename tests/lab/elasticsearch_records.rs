//! Content comparison, salvage and restore on the Elasticsearch version that `ELASTICSEARCH_VERSION` selects.
//!
//! Two nodes share every index. Before 7.0, a network partition then gives each its own master, under one cluster UUID.
//! From 7.0, the loser is force-bootstrapped.

use crate::{
    cluster::{LabCluster, LabSystem},
    opensearch_records::{import_file, send_request},
    support::join_path,
};
use itertools::Itertools;
use serde_json::{Value, json};
use std::{
    thread,
    time::{Duration, Instant},
};

const WINNER_NODE: usize = 1;
const LOSER_NODE: usize = 2;
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(120);
const SHARED_INDICES: [&str; 6] = ["appended", "deleted", "reopened", "dropped", "blocked", "versioned"];
const TIMESTAMP_MS: u64 = 1_400_000_000_000;

struct VersionedCluster {
    cluster: LabCluster,
    major_version: u32,
}

impl VersionedCluster {
    fn start_two_nodes() -> Self {
        let cluster = LabCluster::start_healthy(LabSystem::Elasticsearch, 2);
        let nodes = cluster.get_json(WINNER_NODE, "_cat/nodes?h=version&format=json");
        let major_version = nodes[0]["version"].as_str().unwrap().split('.').next().unwrap().parse().unwrap();
        Self { cluster, major_version }
    }

    fn send_request(&self, node_number: usize, request: &str, body: impl ToString) -> Value {
        send_request(&self.cluster, node_number, request, body)
    }

    fn get_mapping_type(&self) -> &'static str {
        if self.major_version < 6 { "doc" } else { "_doc" }
    }

    /// Only an explicit refresh makes a write to the index searchable.
    fn create_index(&self, node_number: usize, index_name: &str, mut definition: Value) {
        let shard_count = if index_name == "appended" { 2 } else { 1 };
        definition["settings"] =
            json!({ "number_of_shards": shard_count, "number_of_replicas": 1, "refresh_interval": -1 });
        self.send_request(node_number, &format!("PUT {index_name}"), definition);
    }

    /// `target` is a document id, optionally followed by a query string.
    fn write_document(&self, node_number: usize, index_name: &str, target: &str) {
        let request = format!("PUT {index_name}/{}/{target}", self.get_mapping_type());
        self.send_request(node_number, &request, json!({ "node": node_number }));
    }

    fn delete_on_winner(&self, index_name: &str, id: &str) {
        self.send_request(WINNER_NODE, &format!("DELETE {index_name}/{}/{id}", self.get_mapping_type()), "");
    }

    fn wait_for_status(&self, node_number: usize, status: &str) {
        self.send_request(node_number, &format!("GET _cluster/health?wait_for_status={status}&timeout=80s"), "");
    }

    fn search_winner(&self, index_name: &str) -> Vec<Value> {
        self.send_request(WINNER_NODE, &format!("POST {index_name}/_refresh"), "");
        let response = self.send_request(WINNER_NODE, &format!("GET {index_name}/_search?size=100"), "");
        response["hits"]["hits"].as_array().unwrap().clone()
    }

    fn write_shared_history(&self) {
        SHARED_INDICES.iter().for_each(|index_name| self.create_index(WINNER_NODE, index_name, json!({})));
        if self.major_version < 6 {
            let mappings = json!({ "person": {}, "pet": { "_parent": { "type": "person" } } });
            self.create_index(WINNER_NODE, "family", json!({ "mappings": mappings }));
        }
        if self.major_version == 2 {
            let mapping = json!({ "_timestamp": { "enabled": true }, "_ttl": { "enabled": true } });
            self.create_index(WINNER_NODE, "expiring", json!({ "mappings": { "doc": mapping } }));
        }
        self.wait_for_status(WINNER_NODE, "green");
        for (index_name, id) in SHARED_INDICES.iter().cartesian_product(["old-1", "old-2", "old-3", "old-4"]) {
            self.write_document(WINNER_NODE, index_name, id);
        }
    }

    fn split_cluster(&self) {
        // By default, the replicas of a node that left stay unassigned for a minute.
        self.send_request(WINNER_NODE, "PUT _settings", json!({ "index.unassigned.node_left.delayed_timeout": "0s" }));
        if self.major_version < 7 {
            let settings = json!({ "transient": { "discovery.zen.minimum_master_nodes": 1 } });
            self.send_request(WINNER_NODE, "PUT _cluster/settings", settings);
        } else {
            self.cluster.run_script(&["stop", "2"]);
            self.cluster.run_script(&["force", "2", "unsafe-bootstrap"]);
        }
        self.change_unreachable_routes("add");
        self.cluster.run_script(&["start", "2"]);
        self.wait_for_cluster(WINNER_NODE, 1);
        self.wait_for_cluster(LOSER_NODE, 1);
    }

    /// Rejoins the loser without its data.
    fn rejoin_loser(&self) {
        self.cluster.run_script(&["wipe", "2"]);
        self.change_unreachable_routes("delete");
        self.cluster.run_script(&["start", "2"]);
        self.wait_for_cluster(LOSER_NODE, 2);
    }

    /// Unlike dropped packets, an unreachable route and closed sockets cause no timeout.
    fn change_unreachable_routes(&self, action: &str) {
        for (node, peer_address) in [("1", "127.77.0.2"), ("2", "127.77.0.1")] {
            let output =
                self.cluster.run_net_script(&["run", node, "ip", "route", action, "unreachable", peer_address]);
            assert_eq!(output.exit_code, 0, "{}", output.stderr);
            self.cluster.run_net_script(&["run", node, "ss", "-K", "dst", peer_address]);
        }
    }

    fn wait_for_cluster(&self, node_number: usize, node_count: usize) {
        let (started_at, status) = (Instant::now(), if node_count == 1 { "yellow" } else { "green" });
        loop {
            let health = self.cluster.get_json(node_number, "_cluster/health?master_timeout=1s");
            if health["number_of_nodes"] == node_count
                && health["status"] == status
                && health["initializing_shards"] == 0
            {
                return;
            }
            assert!(
                started_at.elapsed() < CLUSTER_TIMEOUT,
                "node {node_number}, {node_count} nodes expected: {health}"
            );
            thread::sleep(Duration::from_millis(500));
        }
    }

    fn write_on_loser(&self) {
        self.create_index(LOSER_NODE, "created", json!({ "aliases": { "current": {} } }));
        for index_name in SHARED_INDICES.into_iter().chain(["created", "logs", "daily"]) {
            self.write_document(LOSER_NODE, index_name, "new");
        }
        self.write_document(LOSER_NODE, "appended", "routed?routing=r");
        self.write_document(LOSER_NODE, "appended", "conflict");
        self.write_document(LOSER_NODE, "versioned", "external?version=1700000000&version_type=external");
        if self.major_version < 6 {
            self.send_request(LOSER_NODE, "PUT family/person/1", json!({}));
            self.send_request(LOSER_NODE, "PUT family/pet/1?parent=1", json!({}));
        }
        match self.major_version {
            2 => {
                self.write_document(LOSER_NODE, "expiring", &format!("stamped?timestamp={TIMESTAMP_MS}"));
                self.write_document(LOSER_NODE, "expiring", "temporary?ttl=1d");
            }
            6 => {
                self.create_index(LOSER_NODE, "frozen", json!({}));
                self.write_document(LOSER_NODE, "frozen", "new");
                self.send_request(LOSER_NODE, "POST frozen/_freeze", "");
            }
            8.. => {
                let properties = json!({ "vector": { "type": "dense_vector", "dims": 2 } });
                self.create_index(LOSER_NODE, "vectors", json!({ "mappings": { "properties": properties } }));
                self.send_request(LOSER_NODE, "PUT vectors/_doc/new", json!({ "vector": [0.5, 1.5] }));
            }
            _ => {}
        }
        self.wait_for_status(LOSER_NODE, "yellow");
        self.send_request(LOSER_NODE, "POST _flush", "");
    }

    fn write_on_winner(&self) {
        self.write_document(WINNER_NODE, "appended", "conflict");
        self.write_document(WINNER_NODE, "daily", "other");
        self.write_document(WINNER_NODE, "deleted", "new");
        self.delete_on_winner("deleted", "new");
        // Reopening the index resets its delete counter.
        self.delete_on_winner("reopened", "old-1");
        for request in ["POST reopened/_close", "POST reopened/_open", "DELETE dropped"] {
            self.send_request(WINNER_NODE, request, "");
        }
        self.send_request(WINNER_NODE, "PUT blocked/_settings", json!({ "index.blocks.write": true }));
        self.create_index(WINNER_NODE, "logs-1", json!({ "aliases": { "logs": {} } }));
        self.wait_for_status(WINNER_NODE, "yellow");
    }

    /// Returns each index with the expected number of restored documents, and the reason that holds another back.
    fn list_expected_outcomes(&self) -> Vec<(&'static str, u32, &'static str)> {
        let (has_seq_nos, has_graveyard) = (self.major_version >= 6, self.major_version >= 5);
        let mut outcomes = vec![
            ("appended", 2, ""),
            ("versioned", 1, "external version"),
            ("deleted", 0, ""),
            ("dropped", 0, ""),
            ("blocked", 0, "HTTP 403"),
            ("reopened", has_seq_nos.into(), ""),
            ("created", has_graveyard.into(), ""),
            ("daily", has_graveyard.into(), ""),
            ("logs", 0, if has_graveyard { "alias or a data stream" } else { "" }),
        ];
        outcomes.extend(match self.major_version {
            2 => vec![("family", 2, ""), ("expiring", 1, "_ttl")],
            5 => vec![("family", 2, "")],
            6 => vec![("frozen", 1, "")],
            7 => vec![],
            _ => vec![("vectors", 1, "")],
        });
        outcomes
    }

    fn assert_restored_content(&self) {
        let list_values = |index_name: &str, pointer: &str| {
            let hits = self.search_winner(index_name);
            hits.iter().filter_map(|hit| hit.pointer(pointer)).map(Value::to_string).sorted().join(" ")
        };
        assert_eq!(list_values("appended", "/_routing"), r#""r""#);
        assert!(!list_values("deleted", "/_id").contains("new") && !list_values("reopened", "/_id").contains("old-1"));
        if self.major_version < 6 {
            assert_eq!(list_values("family", "/_type"), r#""person" "pet""#);
            assert_eq!(list_values("family", "/_parent"), r#""1""#);
        }
        match self.major_version {
            2 => assert_eq!(list_values("expiring", "/_timestamp"), TIMESTAMP_MS.to_string()),
            8 => assert_eq!(list_values("vectors", "/_source/vector"), "[0.5,1.5]"),
            _ => {}
        }
    }
}

#[test]
#[ignore = "needs the lab"]
fn restores_only_proven_documents() {
    let versioned_cluster = VersionedCluster::start_two_nodes();
    let cluster = &versioned_cluster.cluster;
    versioned_cluster.write_shared_history();
    versioned_cluster.send_request(WINNER_NODE, "POST events/_close", "");
    versioned_cluster.wait_for_status(WINNER_NODE, "green");
    cluster
        .run_against_nodes(&["diagnose", "--deep", "--json", "--timeout", "20s"])
        .expect_output(0, "closed, and not read: events[0]");
    versioned_cluster.send_request(WINNER_NODE, "DELETE events", "");

    versioned_cluster.split_cluster();
    versioned_cluster.write_on_loser();
    versioned_cluster.write_on_winner();
    let output_directory = join_path(&cluster.home_directory, "output");
    let salvage_arguments = ["salvage", "--keep", "node-1", "--timeout", "20s", "--json", "--dir", &output_directory];
    let salvage_output = cluster.run_against_nodes(&salvage_arguments);
    let summary = &salvage_output.parse_json()["salvages"][0];
    assert_eq!((salvage_output.exit_code, &summary["gaps"]), (1, &json!([])), "{}", salvage_output.stdout);
    let notes = summary["notes"].to_string();
    assert_eq!(notes.contains("no sequence numbers"), versioned_cluster.major_version < 6, "{notes}");
    assert_eq!(notes.contains("no record of deleted indices"), versioned_cluster.major_version == 2, "{notes}");

    versioned_cluster.rejoin_loser();
    let salvage_directory = format!("{output_directory}/salvage/{}", summary["folder"].as_str().unwrap());
    let winner_url = cluster.system.get_url(WINNER_NODE);
    let restore_output = cluster.run_on_operator_host(&[
        "restore",
        &salvage_directory,
        "--json",
        "--timeout",
        "20s",
        "--to",
        &winner_url,
    ]);
    let outcomes = &restore_output.parse_json()["restores"][0]["datasets"];
    for (index_name, expected_restored_count, expected_reason) in versioned_cluster.list_expected_outcomes() {
        let outcome = &outcomes[index_name];
        assert!(
            outcome["restored"] == expected_restored_count && outcome["reasons"].to_string().contains(expected_reason),
            "{index_name}: {outcomes:#}{}",
            restore_output.stderr
        );
    }
    versioned_cluster.assert_restored_content();
    for file_name in ["conflicts/appended.bulk", "review/versioned.bulk"] {
        import_file(cluster, WINNER_NODE, summary, &format!("{salvage_directory}/{file_name}"));
    }
}
