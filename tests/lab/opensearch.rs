//! End-to-end tests: the binary runs the runbook in a pseudo-terminal against a real OpenSearch cluster.

use crate::{
    cluster::{LabCluster, LabSystem, get_lab_home},
    support::{join_path, run_command, run_quorate},
    write_log::AcknowledgedWriteLog,
};
use serde_json::Value;
use std::{fs, process::Command};

fn start_opensearch_in_state(scenario: &str) -> LabCluster {
    LabCluster::start_in_state(LabSystem::OpenSearch, 3, scenario)
}

/// Asserts that `nodes` form one cluster, with identical replicas of `orders` that include `expected_orders`.
fn assert_single_cluster_with_orders(cluster: &LabCluster, node_numbers: &[usize], expected_orders: &[Value]) {
    let orders = cluster.list_local_orders(node_numbers[0]);
    assert!(expected_orders.iter().all(|order| orders.contains(order)));
    let read_cluster_state = |node_number: usize| {
        cluster.get_json(
            node_number,
            "_cluster/state/master_node,nodes?local=true&filter_path=cluster_uuid,master_node,nodes.*.name",
        )
    };
    assert_eq!(read_cluster_state(node_numbers[0])["nodes"].as_object().unwrap().len(), node_numbers.len());
    for &node_number in node_numbers {
        assert_eq!(
            (&read_cluster_state(node_number)["cluster_uuid"], &read_cluster_state(node_number)["master_node"]),
            (&read_cluster_state(node_numbers[0])["cluster_uuid"], &read_cluster_state(node_numbers[0])["master_node"])
        );
        assert!(cluster.list_local_orders(node_number) == orders, "the replica on node-{node_number} differs");
    }
}

/// Counts the Lucene commit files of `node` under directories whose name contains `directory_name`.
fn count_shard_commits(cluster: &LabCluster, node_number: usize, directory_name: &str) -> usize {
    run_command(Command::new("find").args([
        &cluster.get_node_directory(node_number),
        "-path",
        &format!("*{directory_name}*/indices/*/index/segments_*"),
    ]))
    .stdout
    .lines()
    .count()
}

#[test]
#[ignore = "needs the lab"]
fn recovers_unsafe_bootstrap_with_execute() {
    let (cluster, mut write_log) = AcknowledgedWriteLog::start_scenario(LabSystem::OpenSearch, 3, "unsafe-bootstrap");
    write_log.write_to_both_sides(&cluster, 1, 2);
    // The forced node has only some of the shards of `events`.
    cluster
        .run_against_nodes(&["salvage", "--dir", &join_path(&cluster.home_directory, "all")])
        .expect_output(3, "has no replica on node-1");
    write_log.check_salvage(&cluster, &["--only", "*ledger,orders"]);
    let (orders, shard_count) = (cluster.list_local_orders(2), count_shard_commits(&cluster, 1, "data"));
    cluster.finish_incident(cluster.start_executing_incident());
    assert_single_cluster_with_orders(&cluster, &[1, 2, 3], &orders);
    write_log.check_recovery(&cluster);
    assert!(shard_count > 0 && count_shard_commits(&cluster, 1, "quorate-aside") == shard_count);

    let archive_path = join_path(&cluster.home_directory, "incident.tar.gz");
    run_quorate(&["verify", &archive_path]).expect_output(0, "is intact");
    run_quorate(&["diagnose", &archive_path]).expect_output(2, "SPLIT BRAIN");
    let validate_command = format!(
        "mkdir out && cd out && tar xzf {archive_path} && cd incident && sha256sum -c *manifest-sha256.txt && python3 {}/bagit/bagit.py --validate .",
        get_lab_home()
    );
    run_command(Command::new("sh").args(["-c", &validate_command]).current_dir(cluster.home_directory.path()))
        .expect_output(0, "is valid");
}

#[test]
#[ignore = "needs the lab"]
fn recovers_two_clusters_with_pasted_commands() {
    let (cluster, mut write_log) = AcknowledgedWriteLog::start_scenario(LabSystem::OpenSearch, 3, "two-clusters");
    write_log.clear_loser_records();
    write_log.write_to_both_sides(&cluster, 3, 1);
    write_log.check_salvage(&cluster, &[]);
    let (orders, loser_orders) = (cluster.list_local_orders(1), cluster.list_local_orders(3));
    let mut terminal = cluster.start_read_only_incident(3);
    cluster.follow_runbook(&mut terminal, "Restore a snapshot under another name");
    cluster.run_shell(None, &terminal.copy_to_clipboard());
    terminal.wait_until("the restore", |_| {
        (cluster.get_json(1, "salvaged-1-orders/_count")["count"] == loser_orders.len()).then_some(())
    });
    cluster.finish_incident(terminal);
    assert_single_cluster_with_orders(&cluster, &[1, 2, 3], &orders);
    write_log.check_recovery(&cluster);
    assert!(count_shard_commits(&cluster, 3, "quorate-aside") > 0);
    if let Ok(archive_path) = std::env::var("KEEP_ARCHIVE") {
        fs::copy(join_path(&cluster.home_directory, "incident.tar.gz"), archive_path).unwrap();
    }
}

#[test]
#[ignore = "needs the lab"]
fn recovers_isolated_minority_without_wiping_data() {
    let cluster = start_opensearch_in_state("minority-isolated");
    let read_process_id = || cluster.get_json(1, "_nodes/_local/process?filter_path=nodes.*.process.id");
    let (orders, initial_process_id) = (cluster.list_local_orders(2), read_process_id());
    let mut terminal = cluster.start_read_only_incident(1);
    cluster.follow_runbook(&mut terminal, "Let the nodes reach each other");
    cluster.run_net_script(&["heal"]);
    cluster.finish_incident(terminal);
    assert_single_cluster_with_orders(&cluster, &[1, 2, 3], &orders);
    assert_eq!((read_process_id(), count_shard_commits(&cluster, 1, "quorate-")), (initial_process_id, 0));
}

#[test]
#[ignore = "needs the lab"]
fn salvages_and_rebuilds_diverged_replica() {
    let cluster = start_opensearch_in_state("diverged-replica");
    let orders = cluster.list_local_orders(2);
    cluster.finish_incident(cluster.start_executing_incident());
    assert_single_cluster_with_orders(&cluster, &[1, 2, 3], &orders);
    assert!(count_shard_commits(&cluster, 1, "quorate-aside") > 0);
}

#[test]
#[ignore = "needs the lab"]
fn forces_quorum_on_one_node_and_rejoins_other_nodes() {
    let cluster = start_opensearch_in_state("no-quorum");
    let orders = cluster.list_local_orders(1);
    let mut terminal = cluster.start_executing_incident();
    cluster.follow_runbook(&mut terminal, "Can the voters come back?");
    terminal.select_option("jj");
    cluster.finish_incident(terminal);
    assert_single_cluster_with_orders(&cluster, &[1, 2, 3], &orders);
}
