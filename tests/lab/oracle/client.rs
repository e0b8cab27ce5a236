//! Runs `tests/lab/workload` on the operator's host.

use super::operation::{ObjectId, ObjectState, WorkloadOperation};
use crate::{
    cluster::{LAB_NAME, LAB_SOURCE_DIRECTORY, LabCluster, NET_SCRIPT, get_lab_home},
    support::{join_path, run_command},
};
use serde::Deserialize;
use std::{collections::BTreeMap, fs, process::Command};

/// The state of each namespace on one node.
pub type NodeState = BTreeMap<String, ObjectState>;

fn build_command(cluster: &LabCluster, node_number: usize, arguments: &[&str]) -> Command {
    let mut command = Command::new(NET_SCRIPT);
    // With `-E`, `PYTHONPATH` cannot replace a pinned library. A lab host has no route to a proxy.
    command
        .args([LAB_NAME, "run", "ops", &format!("{}/workload/bin/python", get_lab_home()), "-B", "-E"])
        .args([
            &format!("{LAB_SOURCE_DIRECTORY}/workload"),
            cluster.system.get_name(),
            &format!("127.77.0.{node_number}"),
        ])
        .args(arguments)
        .env("no_proxy", "*");
    command
}

/// Sends `operations` to `node` in order, and panics unless the server acknowledges each one.
/// OpenSearch adds `padding_count` documents to each `main` dataset that it creates.
pub fn apply_operations(
    cluster: &LabCluster,
    node_number: usize,
    operations: &[&WorkloadOperation],
    write_concern: Option<&str>,
    padding_count: usize,
) {
    let input_path = join_path(&cluster.home_directory, &format!("operations-{node_number}.json"));
    fs::write(&input_path, serde_json::to_vec(operations).unwrap()).unwrap();
    let mut command = build_command(cluster, node_number, &["apply"]);
    command.env("PADDING_COUNT", padding_count.to_string());
    let output = run_command(command.args(write_concern).stdin(fs::File::open(input_path).unwrap()));
    let acknowledged_count = output.stdout.lines().count();
    assert!(
        output.exit_code == 0 && acknowledged_count == operations.len(),
        "the workload failed on node {node_number}, at {:?}:\n{}",
        operations.get(acknowledged_count),
        output.stderr
    );
}

pub fn read_node_state(cluster: &LabCluster, node_number: usize) -> NodeState {
    #[derive(Deserialize)]
    struct StoredObject {
        namespace: String,
        #[serde(flatten)]
        object: ObjectId,
        value: String,
    }

    let output = run_command(&mut build_command(cluster, node_number, &["dump"]));
    assert_eq!(output.exit_code, 0, "cannot read node {node_number}:\n{}", output.stderr);
    let mut state = NodeState::new();
    for StoredObject { namespace, object, value } in serde_json::from_str::<Vec<_>>(&output.stdout).unwrap() {
        let previous_value = state.entry(namespace.clone()).or_default().insert(object.clone(), value);
        assert_eq!(previous_value, None, "node {node_number} has {object} of {namespace} twice");
    }
    state
}
