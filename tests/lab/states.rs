//! Checks the verdict for each lab state.
//!
//! `STATES='NAME...'` selects states, and `KEEP_ARCHIVES=DIR` also exports each state's archive to DIR.

use crate::{
    cluster::{LabCluster, LabSystem},
    support::{
        join_path, run_quorate,
        states::{self, ExpectedState},
    },
};
use std::{
    panic::{self, AssertUnwindSafe},
    time::Instant,
};

/// Pairs of an OpenSearch or Elasticsearch state and one that extends it. Reusing the cluster saves a minute each time.
const EXTENDED_STATES: [(&str, &str); 9] = [
    ("healthy", "just-cut"),
    ("just-cut", "minority-isolated"),
    ("minority-isolated", "no-quorum"),
    ("no-quorum", "restarted-without-quorum"),
    ("two-clusters", "rejoined-dangling"),
    ("frozen-node", "never-bootstrapped"),
    ("frozen-node", "zen-quorum-too-high"),
    ("zen-two-masters", "zen-two-masters-healed"),
    ("zen-paused-master", "zen-asymmetric"),
];

fn build_state(system: LabSystem, state: &ExpectedState, previous_state: Option<(&str, LabCluster)>) -> LabCluster {
    match previous_state.filter(|(name, _)| system.is_search_engine() && EXTENDED_STATES.contains(&(name, state.name)))
    {
        Some((_, cluster)) => {
            cluster.run_script(&["scenario", state.name]);
            cluster
        }
        None => LabCluster::start_in_state(system, state.node_count, state.name),
    }
}

fn check_verdict(cluster: &LabCluster, state: &ExpectedState) {
    if let Ok(archive_directory) = std::env::var("KEEP_ARCHIVES") {
        let bundle_directory = join_path(&cluster.home_directory, state.name);
        cluster.run_against_nodes(&["collect", "--dir", &bundle_directory]);
        let archive_path = format!("{archive_directory}/{}/{}.tar.gz", cluster.system.get_name(), state.name);
        run_quorate(&["export", &bundle_directory, "-o", &archive_path]).expect_output(0, "Wrote");
    }
    state.assert_diagnosis(&cluster.get_diagnosis());
}

/// Checks every state that the server version can reach, even after a failure. `tests/lab/matrix` counts the output lines.
fn check_verdicts(system: LabSystem, states: impl IntoIterator<Item = &'static ExpectedState>) {
    let selected_names = std::env::var("STATES").ok();
    let is_selected = |state: &&ExpectedState| {
        selected_names.as_ref().is_none_or(|selected_names| selected_names.split(' ').any(|name| name == state.name))
    };
    let (mut failed_names, mut previous_state) = (Vec::new(), None);
    for state in states.into_iter().filter(is_selected).filter(|state| system.supports_scenario(state.name)) {
        let started_at = Instant::now();
        let run_check = || {
            let cluster = build_state(system, state, previous_state.take());
            check_verdict(&previous_state.insert((state.name, cluster)).1, state);
        };
        let has_passed = panic::catch_unwind(AssertUnwindSafe(run_check)).is_ok();
        println!(
            "state {} {} in {:.0?}",
            state.name,
            if has_passed { "passed" } else { "FAILED" },
            started_at.elapsed()
        );
        failed_names.extend((!has_passed).then_some(state.name));
    }
    assert!(failed_names.is_empty(), "failed states: {failed_names:?}");
}

#[test]
#[ignore = "needs the lab"]
fn checks_opensearch_verdicts() {
    check_verdicts(LabSystem::OpenSearch, states::OPENSEARCH_STATES);
}

#[test]
#[ignore = "needs the lab"]
fn checks_elasticsearch_verdicts() {
    let has_zen = LabSystem::Elasticsearch.supports_scenario("zen-two-masters");
    check_verdicts(LabSystem::Elasticsearch, if has_zen { states::ZEN_STATES } else { states::OPENSEARCH_STATES });
}

#[test]
#[ignore = "needs the lab"]
fn checks_zookeeper_verdicts() {
    check_verdicts(LabSystem::ZooKeeper, states::ZOOKEEPER_STATES);
}

#[test]
#[ignore = "needs the lab"]
fn checks_mongodb_verdicts() {
    check_verdicts(LabSystem::MongoDb, states::MONGODB_STATES);
}

#[test]
#[ignore = "needs the lab"]
fn checks_etcd_verdicts() {
    check_verdicts(LabSystem::Etcd, states::ETCD_STATES);
}
