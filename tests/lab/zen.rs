//! End-to-end tests of the failures that only Zen discovery allows. They run on Elasticsearch 6.8, or on the older
//! version that `ELASTICSEARCH_VERSION` selects. `oracle` covers `zen-two-masters` and `zen-two-masters-healed`.

use crate::cluster::{LabCluster, LabSystem};
use std::fs;

const QUORUM_SETTING: &str = "discovery.zen.minimum_master_nodes";

/// Asserts that each of the three nodes requires a majority, both now and after a restart.
pub fn assert_majority_required(cluster: &LabCluster) {
    let expected_line = format!("{QUORUM_SETTING}: 2");
    for node_number in 1..=3 {
        let config_path = format!("{}/config/elasticsearch.yml", cluster.get_node_directory(node_number));
        let config = fs::read_to_string(config_path).unwrap();
        let quorum_lines: Vec<&str> = config.lines().filter(|line| line.starts_with(QUORUM_SETTING)).collect();
        assert_eq!(quorum_lines, [&expected_line], "node-{node_number}");
        let cluster_settings = cluster.get_json(node_number, "_cluster/settings?flat_settings=true");
        let node_info = cluster.get_json(node_number, "_nodes/_local/settings?flat_settings=true");
        let node_settings = &node_info["nodes"].as_object().unwrap().values().next().unwrap()["settings"];
        let scopes = [&cluster_settings["transient"], &cluster_settings["persistent"], node_settings];
        let effective_value = scopes.into_iter().find_map(|settings| settings[QUORUM_SETTING].as_str());
        assert_eq!(effective_value, Some("2"), "node-{node_number}");
    }
}

/// Asserts that the nodes form one cluster, with `expected_count` orders on each node.
fn assert_repaired_cluster(cluster: &LabCluster, expected_count: usize) {
    assert_majority_required(cluster);
    cluster.assert_equal_by_content();
    cluster.send_request(1, "POST", "orders/_refresh", "");
    for node_number in 1..=3 {
        let count_response = cluster.get_json(node_number, "orders/_count?preference=_only_local");
        assert_eq!(count_response["count"], expected_count, "node-{node_number}");
    }
}

fn recover_two_masters(scenario: &str) {
    let cluster = LabCluster::start_in_state(LabSystem::Elasticsearch, 3, scenario);
    cluster.finish_incident(cluster.start_executing_incident());
    assert_repaired_cluster(&cluster, 110);
}

#[test]
#[ignore = "needs the lab"]
fn recovers_paused_master() {
    recover_two_masters("zen-paused-master");
}

#[test]
#[ignore = "needs the lab"]
fn recovers_asymmetric_partition() {
    recover_two_masters("zen-asymmetric");
}

#[test]
#[ignore = "needs the lab"]
fn lowers_quorum_that_is_too_high() {
    let cluster = LabCluster::start_in_state(LabSystem::Elasticsearch, 3, "zen-quorum-too-high");
    let mut terminal = cluster.start_executing_incident();
    cluster.follow_runbook(&mut terminal, "Are these all the master-eligible nodes?");
    terminal.select_option("jj");
    cluster.finish_incident(terminal);
    assert_repaired_cluster(&cluster, 100);
}
