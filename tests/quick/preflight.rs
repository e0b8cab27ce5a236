//! Tests each `preflight` rule on a cluster that triggers it and on a valid cluster that must not.

use crate::{
    mock::{MockNode, MockPort, create_hosts, start_three_nodes},
    recordings::get_fixture_path,
    support::{create_temp_directory, join_path, run_quorate},
};
use itertools::Itertools;
use quorate::{
    app::session::RecordedIncident,
    engine::{
        poll::PollResult,
        preflight::{PreflightData, PreflightReport, connectivity::ConnectivityResult},
    },
    model::{
        diagnosis::{NodeReport, Severity},
        records::BackupSnapshot,
        view::{NodeStatus, QuorumClause},
    },
};
use serde_json::{Value, json};

const VALID_CONNECTION_STRING: &str = "mongodb://a,b,c/?w=majority&timeoutMS=20000&connectTimeoutMS=3000";

/// A recorded poll of a real cluster, which a test modifies to trigger a rule.
struct PreflightCase {
    recording: RecordedIncident,
    poll: PollResult,
    inputs: PreflightData,
}

impl PreflightCase {
    fn from_fixture(system: &str, state_name: &str) -> Self {
        let recording = RecordedIncident::from_path(get_fixture_path(system, state_name).as_ref()).unwrap();
        let poll = recording.replay_poll(&recording.list_observations().next().unwrap().1.capture).unwrap();
        let snapshot =
            BackupSnapshot { repository: "r".into(), name: "s".into(), finished_at: poll.diagnosis.polled_at };
        let inputs = PreflightData {
            snapshots: Some(vec![snapshot]),
            config_by_address: poll
                .diagnosis
                .nodes
                .iter()
                .map(|node| (node.address.clone(), "standaloneEnabled = false".into()))
                .collect(),
            ..PreflightData::default()
        };
        // Clear the bootstrap setting with which the lab's first node was started.
        Self { recording, poll, inputs }
            .with_fact(0, "bootstrap_nodes", json!([]))
            .with_connection_string(VALID_CONNECTION_STRING)
    }

    fn from_healthy_fixture(system: &str) -> Self {
        Self::from_fixture(system, "healthy")
    }

    fn with_nodes(mut self, configure_node: impl Fn(usize, &mut NodeReport)) -> Self {
        self.poll.diagnosis.nodes.iter_mut().enumerate().for_each(|(index, node)| configure_node(index, node));
        self
    }

    fn with_fact(self, node_index: usize, fact_name: &str, fact_value: Value) -> Self {
        self.with_nodes(|index, node| {
            node.node.profile.facts.extend((index == node_index).then(|| (fact_name.into(), fact_value.clone())))
        })
    }

    fn with_zones(self, zones: &str) -> Self {
        self.with_nodes(|index, node| node.node.profile.zone = Some(zones[index..=index].into()))
    }

    fn with_voters(mut self, voter_count: usize) -> Self {
        self.poll.diagnosis.nodes.truncate(voter_count);
        let voter_ids = self.poll.diagnosis.nodes.iter().filter_map(|node| node.profile.id.clone()).collect();
        let quorum_clause = QuorumClause::from_majority(voter_ids);
        self.with_nodes(|_, node| node.node.view.as_mut().unwrap().quorum = Some(quorum_clause.clone().into()))
    }

    fn with_inputs(mut self, configure_inputs: impl FnOnce(&mut PreflightData)) -> Self {
        configure_inputs(&mut self.inputs);
        self
    }

    fn with_connection_string(self, connection_string: &str) -> Self {
        self.with_inputs(|inputs| {
            inputs.connection_string =
                quorate::app::target::parse_targets(&[connection_string.into()]).unwrap().connection_string
        })
    }

    fn with_option(self, option: &str) -> Self {
        self.with_connection_string(&format!("{VALID_CONNECTION_STRING}&{option}"))
    }

    fn with_java_options(self, options: &str) -> Self {
        self.with_inputs(|inputs| inputs.java_options = Some(options.into()))
    }

    fn with_startup_timeout(self, timeout_seconds: u64) -> Self {
        self.with_inputs(|inputs| inputs.startup_timeout = Some(std::time::Duration::from_secs(timeout_seconds)))
    }

    fn run_preflight(&self) -> PreflightReport {
        PreflightReport::from_poll(self.recording.system, &self.poll, Some(&self.inputs))
    }

    #[track_caller]
    fn assert_warnings(self, expected_codes: &str) {
        let findings = self.run_preflight().findings;
        assert!(findings.iter().all(|finding| finding.advice.is_some()));
        let warnings = findings.iter().filter(|finding| finding.severity != Severity::Info).map(|finding| finding.code);
        assert_eq!(warnings.sorted().join(" "), expected_codes, "{findings:#?}");
    }

    fn has_finding(self, code: &str) -> bool {
        self.run_preflight().findings.iter().any(|finding| finding.code == code)
    }
}

#[test]
fn reports_no_warning_for_valid_cluster() {
    for system in ["opensearch", "zookeeper", "mongodb", "etcd"] {
        PreflightCase::from_healthy_fixture(system).with_zones("abcab").assert_warnings("");
    }
}

#[test]
fn checks_quorum_design() {
    let create_etcd_case = || PreflightCase::from_healthy_fixture("etcd");
    create_etcd_case().with_voters(1).assert_warnings("one-voter");
    create_etcd_case().with_voters(2).assert_warnings("two-voters");
    create_etcd_case().with_voters(3).assert_warnings("");
    create_etcd_case().with_voters(4).assert_warnings("even-voters");
    create_etcd_case()
        .with_nodes(|index, node| node.node.profile.can_lead = index == 0)
        .assert_warnings("single-point");
    assert!(
        create_etcd_case().with_nodes(|index, node| node.node.profile.can_lead = index > 0).has_finding("votes-only")
            && !create_etcd_case().has_finding("votes-only")
    );
    create_etcd_case().with_zones("aaabb").assert_warnings("zone-loss");
    let summarize_fault_tolerance = |case: PreflightCase| {
        let fault_tolerance = case.run_preflight().fault_tolerance.unwrap();
        let zone_results = fault_tolerance
            .scenarios
            .iter()
            .filter(|scenario| scenario.kind == "zone")
            .map(|scenario| scenario.can_elect_leader)
            .collect_vec();
        (fault_tolerance.quorum_size, fault_tolerance.tolerated_failure_count, zone_results)
    };
    assert_eq!(summarize_fault_tolerance(create_etcd_case().with_zones("aaabb")), (3, 2, vec![false, true]));
    assert_eq!(
        summarize_fault_tolerance(create_etcd_case().with_voters(4).with_zones("aabb")),
        (3, 1, vec![false, false])
    );
    PreflightCase::from_fixture("etcd", "full").assert_warnings("not-healthy");
}

#[test]
fn checks_elasticsearch_rules() {
    let create_es_case = || PreflightCase::from_healthy_fixture("opensearch");
    let create_zen_case = |minimum_master_nodes: u8| {
        create_es_case().with_fact(0, "zen", json!(true)).with_fact(
            0,
            "minimum_master_nodes",
            json!(minimum_master_nodes),
        )
    };
    create_zen_case(1).assert_warnings("quorum-too-low");
    create_zen_case(2).with_fact(0, "zen_settings", json!(["discovery.zen.minimum_master_nodes"])).assert_warnings("");
    create_zen_case(3).assert_warnings("quorum-too-high");
    create_es_case()
        .with_fact(1, "zen_settings", json!(["discovery.zen.minimum_master_nodes"]))
        .assert_warnings("zen-settings");
    create_es_case().with_fact(1, "bootstrap_nodes", json!(["node-1"])).assert_warnings("bootstrap-setting");
    create_es_case()
        .with_fact(1, "bootstrap_nodes", json!(["node-1.example.com"]))
        .assert_warnings("bootstrap-names bootstrap-setting");
    create_es_case().with_fact(1, "seeds", json!(["127.77.0.1:9300"])).assert_warnings("seeds-differ");
    create_es_case().with_fact(1, "seeds", json!(["127.77.0.1:9300", "127.77.0.3:9300"])).assert_warnings("");
    create_es_case()
        .with_fact(1, "seeds", json!([]))
        .with_fact(1, "seeds_are_provided", json!(true))
        .assert_warnings("");
    create_es_case()
        .with_nodes(|index, node| node.node.status = if index == 2 { NodeStatus::Foreign } else { node.status })
        .assert_warnings("cluster-names-differ");
    let create_large_case = |has_data_on_masters: bool| {
        let mut case =
            create_es_case().with_nodes(|_, node| node.node.profile.facts["holds_data"] = has_data_on_masters.into());
        let mut data_node = case.poll.diagnosis.nodes[2].clone();
        (data_node.node.profile.id, data_node.node.profile.can_lead, data_node.node.profile.can_vote) =
            (None, false, Some(false));
        case.poll.diagnosis.nodes.extend(vec![data_node; 9]);
        case
    };
    create_large_case(true).assert_warnings("masters-not-dedicated");
    create_large_case(false).assert_warnings("");
    create_es_case().with_inputs(|inputs| inputs.snapshots = Some(Vec::new())).assert_warnings("no-snapshot");
    create_es_case()
        .with_inputs(|inputs| inputs.snapshots.as_mut().unwrap()[0].finished_at -= chrono::Duration::days(3))
        .assert_warnings("no-snapshot");
    create_es_case().with_inputs(|inputs| inputs.snapshots = None).assert_warnings("");
}

#[test]
fn checks_zookeeper_and_etcd_rules() {
    let create_zk_case = || PreflightCase::from_healthy_fixture("zookeeper");
    create_zk_case().with_fact(4, "servers", json!(["server.5=a:2888:3888"])).assert_warnings("lists-differ");
    create_zk_case()
        .with_inputs(|inputs| {
            *inputs.config_by_address.values_mut().next().unwrap() = "#standaloneEnabled=false".into()
        })
        .assert_warnings("standalone-enabled");
    create_zk_case().with_inputs(|inputs| inputs.config_by_address.clear()).assert_warnings("");
    PreflightCase::from_fixture("zookeeper", "default-whitelist").assert_warnings("whitelist");
    let multi_address_case =
        create_zk_case().with_nodes(|_, node| node.node.profile.facts["servers"] = json!(["server.1=a:1:2|b:1:2"]));
    assert!(create_zk_case().has_finding("single-address") && !multi_address_case.has_finding("single-address"));

    let create_etcd_case = || PreflightCase::from_healthy_fixture("etcd");
    create_etcd_case().with_fact(0, "has_force_flag", json!(true)).assert_warnings("force-flag");
    create_etcd_case().with_fact(0, "version", json!("3.5.1")).assert_warnings("inconsistent-version");
    let corruption_check_case =
        create_etcd_case().with_nodes(|_, node| node.node.profile.facts["checks_for_corruption"] = true.into());
    assert!(
        create_etcd_case().has_finding("no-corruption-check")
            && !corruption_check_case.has_finding("no-corruption-check")
    );
}

#[test]
fn checks_mongodb_rules() {
    let create_mongo_case = || PreflightCase::from_healthy_fixture("mongodb");
    create_mongo_case().with_fact(2, "state", json!("ARBITER")).assert_warnings("arbiter");
    let psa_case = PreflightCase::from_fixture("mongodb", "psa-secondary-down");
    assert!(psa_case.poll.diagnosis.nodes[0].profile.facts["needs_arbiter"] == true);
    create_mongo_case().with_fact(0, "needs_arbiter", json!(true)).assert_warnings("implicit-write-concern");
    create_mongo_case()
        .with_fact(0, "default_write_concern", json!(1))
        .with_connection_string(&VALID_CONNECTION_STRING.replace("w=majority&", ""))
        .assert_warnings("write-concern");
    create_mongo_case()
        .with_connection_string(&VALID_CONNECTION_STRING.replace("a,b,c", "a"))
        .assert_warnings("single-seed");
    create_mongo_case()
        .with_connection_string(&VALID_CONNECTION_STRING.replace("://a,b,c", "+srv://a.example.com"))
        .assert_warnings("");
    create_mongo_case().with_connection_string("mongodb://a,b").assert_warnings("socket-timeout write-time-limit");
    create_mongo_case().with_option("serverSelectionTimeoutMS=5000").assert_warnings("selection-timeout");
    create_mongo_case().with_option("connectTimeoutMS=30000").assert_warnings("connect-timeout");
    create_mongo_case().with_option("w=1").assert_warnings("write-concern");
    create_mongo_case().with_option("readpreference=primaryPreferred").assert_warnings("read-preference");
    create_mongo_case().with_option("readPreference=primary&apiStrict=false").assert_warnings("");
    create_mongo_case().with_option("apiStrict=true").assert_warnings("strict-api");
    create_mongo_case().with_startup_timeout(10).assert_warnings("startup-budget");
    create_mongo_case().with_startup_timeout(15).assert_warnings("startup-budget");
    create_mongo_case().with_startup_timeout(60).assert_warnings("");
    for options in [
        "-Dsun.net.inetaddr.ttl=-1",
        "-Dsun.net.inetaddr.ttl=3600",
        "-Dnetworkaddress.cache.ttl=30",
        "-Djava.security.manager",
    ] {
        create_mongo_case().with_java_options(options).assert_warnings("jvm-dns-cache");
    }
    create_mongo_case().with_java_options("-Xmx1g").assert_warnings("");
    create_mongo_case().with_java_options("-Djava.security.manager -Dsun.net.inetaddr.ttl=30").assert_warnings("");
    for (error, expected_codes) in [(Some("TCP".into()), "unreachable-electable"), (None, "")] {
        create_mongo_case()
            .with_inputs(|inputs| {
                inputs.connectivity_results =
                    vec![ConnectivityResult { address: "a:1".parse().unwrap(), stages: Vec::new(), error }]
            })
            .assert_warnings(expected_codes);
    }
}

#[test]
fn detects_drift_from_cluster_file() {
    let (temp_directory, (ports, peers)) = (create_temp_directory(), create_hosts(["a", "b", "c"]));
    for (port, peer) in ports.iter().zip(&peers) {
        let node = MockNode::new("8.19.3", peer, &peers.each_ref());
        let zone_attribute = format!(r#""attributes":{{"zone":"zone-{}"}},"roles""#, peer.name);
        port.serve_http(move |path| {
            (node.handle_request(path).0, node.handle_request(path).1.replace("\"roles\"", &zone_attribute))
        });
    }
    let cluster_path = join_path(&temp_directory, "quorate.toml");
    run_quorate(&["init", &ports[0].get_url(), "-o", &cluster_path]).expect_output(0, "Wrote");
    let original_text = std::fs::read_to_string(&cluster_path).unwrap();
    let list_drift_codes = |text: String| {
        std::fs::write(&cluster_path, text).unwrap();
        let findings =
            run_quorate(&["preflight", "--json", "--cluster", &cluster_path]).parse_json()["findings"].clone();
        findings
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|finding| finding["code"].as_str()?.strip_prefix("drift-"))
            .join(" ")
    };
    assert_eq!(list_drift_codes(original_text.clone()), "");
    assert_eq!(list_drift_codes(original_text.replace("uuid-a", "uuid-z")), "identity");
    assert_eq!(list_drift_codes(original_text.replacen("votes = 1", "votes = 0", 1)), "votes");
    assert_eq!(list_drift_codes(original_text.replace("zone-b", "zone-z")), "zone");
    assert_eq!(list_drift_codes(original_text[..original_text.rfind("[[nodes]]").unwrap()].into()), "member");
    assert_eq!(list_drift_codes(format!("{original_text}\n[[nodes]]\nname = 'd'\nurl = 'http://127.0.0.1:1'")), "gone");
}

#[test]
fn checks_single_node_for_leader_without_contacting_peers() {
    let ports = start_three_nodes("8.19.3", |index, node| drop(node.master_id.take_if(|_| index == 2)));
    run_quorate(&["preflight", "--node", &ports[1].get_url()]).expect_output(0, "has a leader");
    run_quorate(&["preflight", "--node", &ports[2].get_url()]).expect_output(2, "has no leader");
    assert!(ports[0].requests.lock().unwrap().is_empty());
    let unresponsive_port = MockPort::new();
    run_quorate(&["preflight", "--deadline", "300ms", "--node", &unresponsive_port.get_url()])
        .expect_output(3, "no response");
    run_quorate(&["preflight", "--deadline", "1s", &unresponsive_port.get_url()]).expect_output(3, "CANNOT TELL");
}
