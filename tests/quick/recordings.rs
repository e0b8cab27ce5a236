//! Tests on responses recorded in each lab state from Elasticsearch 2.4 to 8.19, OpenSearch 2.19.1, ZooKeeper 3.8.0,
//! MongoDB 8.0 and etcd 3.4.23.

use crate::support::{drill_runner::block_on, run_quorate, states};
use futures_util::{FutureExt, future::BoxFuture};
use quorate::{
    app::poller::{DEFAULT_POLL_TIMEOUT, Poller},
    bundle::Bundle,
    engine::incident::Incident,
    model::{
        capture::Capture,
        request::{FailureStage, RequestOutcome, TransportRequest, UtcTime},
    },
    systems,
    transport::Transport,
};
use std::{sync::Arc, time::Duration};

pub fn get_fixture_path(system: &str, state: &str) -> String {
    format!("{}/tests/fixtures/{system}/{state}.tar.gz", env!("CARGO_MANIFEST_DIR"))
}

pub fn get_opensearch_fixture(state: &str) -> String {
    get_fixture_path("opensearch", state)
}

#[test]
fn reports_expected_verdict_side_and_evidence_for_every_fixture() {
    for (system, states) in states::STATES_BY_SYSTEM {
        for state in states {
            state.assert_diagnosis(
                &run_quorate(&["diagnose", "--json", &get_fixture_path(system, state.name)]).parse_json(),
            );
        }
    }
}

#[test]
fn reports_expected_verdict_for_each_elasticsearch_major_version() {
    for major_version in [2, 5, 6, 7, 8] {
        let expected_states = if major_version < 7 { states::ZEN_STATES } else { states::OPENSEARCH_STATES };
        let directory = format!("{}/tests/fixtures/elasticsearch-{major_version}", env!("CARGO_MANIFEST_DIR"));
        for entry in std::fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path().display().to_string();
            let state = expected_states.iter().find(|state| path.ends_with(&format!("/{}.tar.gz", state.name)));
            let diagnosis = run_quorate(&["diagnose", "--json", &path]).parse_json();
            assert!(diagnosis["product"].as_str().unwrap().starts_with(&format!("Elasticsearch {major_version}.")));
            state.unwrap_or_else(|| panic!("{path} is not a lab state")).assert_diagnosis(&diagnosis);
        }
    }
}

#[test]
fn distinguishes_restarted_node_from_new_node_by_disk_contents() {
    run_quorate(&["diagnose", &get_opensearch_fixture("restarted-without-quorum")])
        .expect_output(2, "Its disk holds events and orders");
    run_quorate(&["diagnose", &get_opensearch_fixture("never-bootstrapped")])
        .expect_output(2, "It reports no index on its disk");
}

#[test]
fn diagnoses_cases_from_public_incident_reports() {
    let diagnose_fixture = |system, state| run_quorate(&["diagnose", &get_fixture_path(system, state)]);
    diagnose_fixture("zookeeper", "replacements").expect_output(2, "No side is recommended");
    diagnose_fixture("zookeeper", "standalone").expect_output(2, "Do not just add the list");
    diagnose_fixture("mongodb", "second-set").expect_output(2, "Side B was bootstrapped later");
    diagnose_fixture("mongodb", "rolled-back")
        .expect_output(1, "has rolled back writes")
        .expect_output(1, "rollback directory");
}

/// Returns the recorded outcome of each request.
struct RecordedTransport(Capture);

impl Transport for RecordedTransport {
    fn send_request(&self, request: TransportRequest, _: Duration) -> BoxFuture<'static, RequestOutcome> {
        let matching_exchange = self.0.exchanges.iter().find(|exchange| exchange.probe_request.request == request);
        let outcome = matching_exchange
            .map_or(RequestOutcome::new_failure(FailureStage::Response, "not recorded"), |exchange| {
                exchange.outcome.clone()
            });
        std::future::ready(outcome).boxed()
    }

    fn get_current_time(&self) -> UtcTime {
        self.0.context.started_at
    }

    fn sleep_for(&self, _: Duration) -> BoxFuture<'static, ()> {
        std::future::ready(()).boxed()
    }
}

#[test]
fn discovers_other_side_through_seed_hosts() {
    for state in ["two-clusters", "unsafe-bootstrap"] {
        let bundle = Bundle::open_bundle_without_logs(get_opensearch_fixture(state).as_ref()).unwrap();
        let incident = Incident::from_entries(&bundle.parse_entries().unwrap()).unwrap();
        let transport =
            Arc::new(RecordedTransport(bundle.load_capture(incident.last_capture.as_ref().unwrap()).unwrap()));
        for target in &incident.header.targets {
            let mut poller = Poller::new(
                transport.clone(),
                systems::list_adapters()[0],
                std::slice::from_ref(target),
                &Default::default(),
                DEFAULT_POLL_TIMEOUT,
            );
            let diagnosis = block_on(poller.poll_cluster()).diagnosis;
            assert_eq!(
                (diagnosis.verdict.as_str(), diagnosis.nodes.len()),
                ("split-brain", 3),
                "{state} from {target}"
            );
        }
    }
}
