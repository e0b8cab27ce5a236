//! Tests verdicts on mock nodes: cases from public incident reports, and similar cases with a different verdict.

mod versions;

use crate::{
    mock::{MockNode, MockPeer, MockPort, MockShard, create_hosts, get_closed_port, start_three_nodes},
    support::{create_temp_directory, join_path, run_quorate},
};
use serde_json::{Value, json};
use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering},
    mpsc,
};

struct DiagnosisJson(Value);

fn diagnose_ports<'a>(ports: impl IntoIterator<Item = &'a MockPort>) -> DiagnosisJson {
    let urls: Vec<String> = ports.into_iter().map(MockPort::get_url).collect();
    DiagnosisJson(run_quorate(&["diagnose", "--json", &urls.join(",")]).parse_json())
}

impl DiagnosisJson {
    #[track_caller]
    fn assert_verdict(&self, expected_verdict: &str, expected_code: &str) -> &Self {
        assert!(
            self.0["verdict"] == expected_verdict
                && (expected_code.is_empty() || self.get_finding_message(expected_code).is_some()),
            "expected verdict {expected_verdict} with finding {expected_code}: {:#}",
            self.0
        );
        self
    }

    fn get_finding_message(&self, code: &str) -> Option<&str> {
        self.0["findings"].as_array()?.iter().find(|finding| finding["code"] == code)?["message"].as_str()
    }

    fn format_side_names(side: &Value) -> String {
        let mut names: Vec<&str> = side["names"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
        names.sort_unstable();
        names.join(" ")
    }

    #[track_caller]
    fn assert_recommended_side(&self, expected_names: Option<&str>) -> &Self {
        let side = self.0["sides"].as_array().unwrap().iter().find(|side| side["id"] == self.0["recommended"]["side"]);
        assert_eq!(side.map(Self::format_side_names).as_deref(), expected_names, "{:#}", self.0);
        self
    }
}

fn build_zen_settings(minimum_master_nodes: u32) -> Value {
    json!({ "discovery.zen.minimum_master_nodes": minimum_master_nodes.to_string() })
}

#[test]
fn assigns_node_listed_by_two_zen_masters_to_its_reported_master() {
    let (ports, [first_peer, second_peer, third_peer]) = create_hosts(["alder", "birch", "cedar"]);
    for (port, peer, master) in [
        (&ports[0], &first_peer, &second_peer),
        (&ports[1], &second_peer, &second_peer),
        (&ports[2], &third_peer, &third_peer),
    ] {
        MockNode { settings: build_zen_settings(2), ..MockNode::new("2.4.6", peer, &[master, &first_peer]) }
            .serve_on_port(port);
    }
    let diagnosis = diagnose_ports(&ports);
    diagnosis.assert_verdict("split-brain", "rival-leaders");
    let sides: Vec<String> =
        diagnosis.0["sides"].as_array().unwrap().iter().map(DiagnosisJson::format_side_names).collect();
    assert_eq!(sides, ["alder birch", "cedar"]);
    assert!(diagnosis.get_finding_message("rival-leaders").unwrap().contains("overlap"));
}

/// `elm` was master until it paused. `fir` and `gum` then elected `fir`.
fn diagnose_paused_master(minimum_master_nodes: u32, is_resumed: bool) -> DiagnosisJson {
    let (ports, [old_master, new_master, follower]) = create_hosts(["elm", "fir", "gum"]);
    if is_resumed {
        MockNode {
            settings: build_zen_settings(minimum_master_nodes),
            ..MockNode::new("6.8.23", &old_master, &[&old_master, &new_master, &follower])
        }
        .serve_on_port(&ports[0]);
    }
    MockNode {
        settings: build_zen_settings(minimum_master_nodes),
        state_version: 12,
        ..MockNode::new("6.8.23", &new_master, &[&new_master, &follower])
    }
    .serve_on_port(&ports[1]);
    MockNode {
        settings: build_zen_settings(minimum_master_nodes),
        state_version: 12,
        ..MockNode::new("6.8.23", &follower, &[&new_master, &follower])
    }
    .serve_on_port(&ports[2]);
    diagnose_ports(&ports)
}

#[test]
fn reports_split_brain_when_zen_master_resumes_with_low_quorum() {
    diagnose_paused_master(1, true)
        .assert_verdict("split-brain", "quorum-too-low")
        .assert_recommended_side(Some("fir gum"));
}

#[test]
fn reports_timeout_and_low_quorum_while_master_is_paused() {
    diagnose_paused_master(1, false)
        .assert_verdict("degraded", "timed-out")
        .assert_verdict("degraded", "quorum-too-low");
}

#[test]
fn reports_resumed_master_as_stale_when_majority_is_required() {
    diagnose_paused_master(2, true)
        .assert_verdict("partitioned", "stale-leader")
        .assert_recommended_side(Some("fir gum"));
}

fn diagnose_wiped_master(configure_node: impl Fn(&mut MockNode)) -> DiagnosisJson {
    let (ports, [master_peer, data_peer]) = create_hosts(["ctl-0", "store-0"]);
    let (master_peer, data_peer) =
        (MockPeer { roles: vec!["master"], ..master_peer }, MockPeer { roles: vec!["data"], ..data_peer });
    let previous_master = MockPeer { id: "old".into(), ..master_peer.clone() };
    MockNode { cluster_uuid: "uuid-b", index_identity: None, ..MockNode::new("8.5.0", &master_peer, &[&master_peer]) }
        .serve_on_port(&ports[0]);
    let shard = Some(MockShard { is_primary: true, document_count: 100, seq_no: 99, buffered_bytes: 0 });
    let mut node = MockNode {
        master_id: None,
        unreachable_names: vec!["ctl-0"],
        shard,
        ..MockNode::new("8.5.0", &data_peer, &[&previous_master, &data_peer])
    };
    configure_node(&mut node);
    node.serve_on_port(&ports[1]);
    diagnose_ports(&ports)
}

#[test]
fn omits_recommendation_when_master_restarts_empty() {
    let diagnosis = diagnose_wiped_master(|_| ());
    diagnosis.assert_verdict("split-brain", "different-identities").assert_recommended_side(None);
    assert!(diagnosis.get_finding_message("no-recommendation").unwrap().contains("none of the older data"));
}

#[test]
fn reports_unknown_when_data_node_has_no_cluster_uuid() {
    let restart_node = |node: &mut MockNode| {
        *node = MockNode {
            cluster_uuid: "_na_",
            master_id: None,
            term: 0,
            voter_ids: Vec::new(),
            index_identity: None,
            shard: None,
            dangling_uuid: Some("orders-a"),
            ..MockNode::new("8.5.0", &node.local_peer, &[&node.local_peer])
        };
    };
    diagnose_wiped_master(restart_node).assert_verdict("unknown", "stranded-data").assert_recommended_side(None);
}

#[test]
fn counts_one_vote_for_nodes_with_cloned_data_directory() {
    let (ports, [original_peer, cloned_peer]) = create_hosts(["hazel", "hazel"]);
    for (port, peer) in ports.iter().zip([&original_peer, &cloned_peer]) {
        MockNode {
            cluster_uuid: "_na_",
            master_id: None,
            settings: build_zen_settings(2),
            index_identity: None,
            shard: None,
            ..MockNode::new("6.8.23", peer, &[peer])
        }
        .serve_on_port(port);
    }
    let diagnosis = diagnose_ports(&ports);
    diagnosis.assert_verdict("no-quorum", "cloned-node-id").assert_recommended_side(None);
    let message = diagnosis.get_finding_message("cloned-node-id").unwrap();
    assert!(
        ports.iter().all(|port| message.contains(&format!("hazel at 127.0.0.1:{}", port.get_port_number()))),
        "{message}"
    );
}

#[test]
fn detects_load_balancer_from_changing_responses() {
    let (load_balancer, master) = (MockPort::new(), MockPeer::new("master", get_closed_port(0)));
    let coordinators = [("gate-a", 2), ("gate-b", 4)]
        .map(|(name, index)| MockPeer { roles: vec![], ..MockPeer::new(name, get_closed_port(index)) });
    let [a, b] = [0, 1].map(|coordinator_index| {
        MockNode::new("6.8.23", &coordinators[coordinator_index], &[&master, &coordinators[0], &coordinators[1]])
    });
    let diagnosis = diagnose_ports([load_balancer.serve_round_robin(&[&a, &b])]);
    diagnosis.assert_verdict("unknown", "load-balancer").assert_recommended_side(None);
    assert_eq!(diagnosis.0["sides"], json!([]));
}

#[test]
fn polls_nodes_behind_load_balancer_directly() {
    let (ports, [a, b, c]) = create_hosts(["a", "b", "c"]);
    let nodes = [&a, &b, &c].map(|peer| MockNode::new("8.19.3", peer, &[&a, &b, &c]));
    let load_balancer = MockPort::new();
    load_balancer.serve_round_robin(&nodes.each_ref());
    nodes.into_iter().zip(&ports).for_each(|(node, port)| node.serve_on_port(port));
    diagnose_ports([&load_balancer]).assert_verdict("healthy", "load-balancer").assert_recommended_side(Some("a b c"));
}

#[test]
fn discovers_every_version_from_one_address() {
    for version in ["2.4.6", "5.6.16", "6.8.23", "7.6.0", "8.19.3", "9.3.3"] {
        let ports = start_three_nodes(version, |_, node| node.settings = build_zen_settings(2));
        diagnose_ports([&ports[2]]).assert_verdict("healthy", "").assert_recommended_side(Some("a b c"));
    }
}

#[test]
fn counts_two_addresses_of_one_node_once() {
    let (ports, [a, _]) = create_hosts(["a", "forwarded"]);
    ports.iter().for_each(|port| MockNode::new("8.19.3", &a, &[&a]).serve_on_port(port));
    let diagnosis = diagnose_ports(&ports);
    assert_eq!(diagnosis.assert_verdict("healthy", "").0["nodes"].as_array().unwrap().len(), 1);
}

#[test]
fn reports_degraded_when_leader_is_unreachable_only_locally() {
    let (ports, [b, c]) = create_hosts(["b", "c"]);
    let a = MockPeer::new("a", get_closed_port(0));
    ports
        .iter()
        .zip([&b, &c])
        .for_each(|(port, peer)| MockNode::new("8.19.3", peer, &[&a, &b, &c]).serve_on_port(port));
    diagnose_ports(&ports).assert_verdict("degraded", "seen-by-peers");
}

#[test]
fn reports_unknown_when_only_the_leader_responds() {
    let (ports, [forced_peer]) = create_hosts(["rogue"]);
    let seeds = [
        forced_peer.get_transport_address(),
        MockPeer::new("", get_closed_port(0)).get_transport_address(),
        MockPeer::new("", get_closed_port(2)).get_transport_address(),
    ];
    MockNode {
        settings: json!({ "discovery.seed_hosts": seeds }),
        ..MockNode::new("8.19.3", &forced_peer, &[&forced_peer])
    }
    .serve_on_port(&ports[0]);
    diagnose_ports(&ports).assert_verdict("unknown", "too-few-answers").assert_recommended_side(None);
}

#[test]
fn reports_election_when_follower_names_unconfirmed_leader() {
    let ports = start_three_nodes("7.17.0", |index, node| {
        node.master_id = (index == 2).then(|| "id-b".into());
        node.unreachable_names = if index == 0 { vec!["b", "c"] } else { vec!["a"] };
    });
    diagnose_ports(&ports).assert_verdict("unsettled", "election");
}

#[test]
fn reports_no_quorum_when_only_voting_only_nodes_are_connected() {
    let ports = start_three_nodes("8.19.3", |index, node| {
        node.local_peer.roles.extend((index > 0).then_some("voting_only"));
        (node.master_id, node.unreachable_names) = (None, if index == 0 { vec!["b", "c"] } else { vec!["a"] });
    });
    let diagnosis = diagnose_ports(&ports);
    assert!(
        !diagnosis
            .assert_verdict("no-quorum", "voting-only")
            .get_finding_message("no-quorum")
            .unwrap()
            .contains("hold a quorum, yet")
    );
}

#[test]
fn omits_recommendation_when_recreated_nodes_outvote_original() {
    let ports = start_three_nodes("8.19.3", |index, node| {
        if index == 0 {
            (node.master_id, node.unreachable_names) = (None, vec!["b", "c"]);
        } else {
            let recreated_peers: Vec<MockPeer> = node.members[1..]
                .iter()
                .map(|peer| MockPeer { id: format!("new-{}", peer.name), ..peer.clone() })
                .collect();
            *node = MockNode {
                cluster_uuid: "uuid-b",
                index_identity: Some(("orders-b", 1000)),
                ..MockNode::new("8.19.3", &recreated_peers[index - 1], &[&recreated_peers[0], &recreated_peers[1]])
            };
        }
    });
    diagnose_ports(&ports).assert_verdict("split-brain", "no-recommendation").assert_recommended_side(None);
}

fn diagnose_modified_replica(node_index: usize, configure_shard: impl Fn(&mut MockShard)) -> DiagnosisJson {
    diagnose_ports(&start_three_nodes("8.19.3", |index, node| {
        node.shard.iter_mut().filter(|_| index == node_index).for_each(&configure_shard)
    }))
}

#[test]
fn reports_divergence_on_count_mismatch_at_same_position() {
    diagnose_modified_replica(2, |shard| shard.document_count = 99)
        .assert_verdict("diverged", "copies-differ")
        .assert_recommended_side(Some("a b"));
}

#[test]
fn reports_unrefreshed_count_as_unchecked() {
    let diagnosis = diagnose_modified_replica(2, |shard| (shard.document_count, shard.buffered_bytes) = (99, 4096));
    assert_eq!(diagnosis.assert_verdict("healthy", "").0["data"]["unchecked"], 1);
}

#[test]
fn omits_recommendation_when_primary_is_divergent() {
    diagnose_modified_replica(0, |shard| (shard.document_count, shard.seq_no) = (120, 130))
        .assert_verdict("diverged", "no-recommendation")
        .assert_recommended_side(None);
}

fn advance_replica(index: usize, node: &mut MockNode) {
    node.shard.iter_mut().filter(|_| index == 2).for_each(|shard| (shard.document_count, shard.seq_no) = (129, 131));
}

#[track_caller]
fn assert_replicas_unchecked(diagnosis: &DiagnosisJson, expected_reason: &str) {
    let (data_summary, unchecked_reasons) = (&diagnosis.0["data"], diagnosis.0["unchecked"].to_string());
    assert!(
        data_summary["equal"] == 0 && data_summary["unchecked"] == 1 && unchecked_reasons.contains(expected_reason),
        "{:#}",
        diagnosis.0
    );
}

#[test]
fn reports_unknown_when_difference_confirmation_fails() {
    // Fail the confirming statistics request, then the index list request that rules out segment replication.
    for failing_path in ["docs,segments", "settings.index.uuid"] {
        let diagnosis = diagnose_ports(&start_three_nodes("8.19.3", |index, node| {
            advance_replica(index, node);
            node.injected_failure = Some((failing_path, 504));
        }));
        assert_replicas_unchecked(diagnosis.assert_verdict("unknown", "unconfirmed-difference"), "1 replica group");
    }
}

#[test]
fn reports_replicas_unchecked_while_data_node_is_unread() {
    for failing_path in ["stats/indices", "/"] {
        let diagnosis = diagnose_ports(&start_three_nodes("8.19.3", |index, node| {
            advance_replica(index, node);
            node.injected_failure = (index == 2).then_some((failing_path, 504));
        }));
        assert_replicas_unchecked(&diagnosis, "no statistics from c");
    }
}

#[test]
fn reports_replicas_unchecked_when_statistics_omit_active_replica() {
    let (ports, [a, b, c]) = create_hosts(["a", "b", "c"]);
    for (port, peer) in ports.iter().zip([&a, &b, &c]) {
        let mut node = MockNode::new("8.19.3", peer, &[&a, &b, &c]);
        node.shard.take_if(|_| peer.name == "c");
        port.serve_http(move |path| match path.starts_with("/_cluster/health") {
            true => (200, json!({ "status": "green", "active_shards": 3 }).to_string()),
            false => node.handle_request(path),
        });
    }
    assert_replicas_unchecked(&diagnose_ports(&ports), "2 of 3 active replicas");
}

#[test]
fn reports_divergence_when_replica_responds_after_last_primary_read() {
    let (ports, [a, b, c]) = create_hosts(["a", "b", "c"]);
    let (sender, receiver) = mpsc::channel();
    let receiver = Arc::new(Mutex::new(receiver));
    for (index, peer) in [&a, &b, &c].into_iter().enumerate() {
        let (mut node, sender, receiver) =
            (MockNode::new("8.19.3", peer, &[&a, &b, &c]), sender.clone(), receiver.clone());
        advance_replica(index, &mut node);
        let read_count = AtomicUsize::new(0);
        ports[index].serve_http(move |path| {
            match path.contains("docs,segments").then(|| (index, read_count.fetch_add(1, Ordering::SeqCst))) {
                Some((0, 1)) => sender.send(()).unwrap(),
                Some((2, 0)) => receiver.lock().unwrap().recv().unwrap(),
                _ => {}
            }
            node.handle_request(path)
        });
    }
    diagnose_ports(&ports).assert_verdict("diverged", "copies-differ");
}

/// Serves a newly bootstrapped cluster with one index, and a data node that restarted without a quorum.
fn serve_restarted_node(configure_node: impl Fn(&mut MockNode)) -> [MockPort; 2] {
    let (ports, [new_peer, restarted_peer]) = create_hosts(["fresh", "restarted"]);
    MockNode {
        cluster_uuid: "uuid-b",
        index_identity: Some(("orders-b", 2000)),
        ..MockNode::new("8.19.3", &new_peer, &[&new_peer])
    }
    .serve_on_port(&ports[0]);
    let mut node = MockNode {
        master_id: None,
        term: 0,
        state_version: 0,
        voter_ids: Vec::new(),
        index_identity: None,
        shard: None,
        dangling_uuid: Some("orders-a"),
        is_state_loaded: false,
        ..MockNode::new("8.19.3", &restarted_peer, &[&restarted_peer])
    };
    configure_node(&mut node);
    node.serve_on_port(&ports[1]);
    ports
}

#[test]
fn distinguishes_unloaded_cluster_state_from_empty_cluster() {
    let ports = serve_restarted_node(|_| ());
    let diagnosis = diagnose_ports(&ports);
    diagnosis.assert_verdict("split-brain", "state-not-loaded").assert_recommended_side(None);
    assert!(diagnosis.get_finding_message("state-not-loaded").unwrap().contains("Its disk holds orders"));
    assert!(diagnosis.0["nodes"][1]["term"].is_null() && diagnosis.0["nodes"][1]["version"].is_null());
    let (temp_directory, urls) = (create_temp_directory(), ports.each_ref().map(MockPort::get_url).join(","));
    run_quorate(&["salvage", "--keep", "fresh", "--dir", &join_path(&temp_directory, "output"), &urls])
        .expect_output(3, "has not loaded its cluster state");
}

#[test]
fn reports_unknown_and_privilege_when_disk_listing_is_denied() {
    let ports =
        serve_restarted_node(|node| (node.cluster_uuid, node.injected_failure) = ("_na_", Some(("/_dangling", 403))));
    let diagnosis = diagnose_ports(&ports);
    diagnosis.assert_verdict("unknown", "stranded-data").assert_recommended_side(None);
    assert!(diagnosis.get_finding_message("stranded-data").unwrap().contains("cluster:admin/indices/dangling/list"));
}

#[test]
fn reports_degraded_when_master_delays_state_recovery() {
    let ports = start_three_nodes("7.17.0", |_, node| {
        (node.is_state_loaded, node.index_identity, node.shard, node.dangling_uuid) =
            (false, None, None, Some("orders-a"))
    });
    assert_eq!(
        diagnose_ports(&ports).assert_verdict("degraded", "state-not-loaded").get_finding_message("dangling-indices"),
        None
    );
}

#[test]
fn reports_split_brain_for_writes_only_on_isolated_node() {
    let ports = start_three_nodes("8.19.3", |index, node| {
        if index == 2 {
            (node.master_id, node.unreachable_names, node.shard) = (
                None,
                vec!["a", "b"],
                Some(MockShard { is_primary: true, document_count: 150, seq_no: 149, buffered_bytes: 0 }),
            );
        } else {
            node.members.pop();
            node.term = 2;
        }
    });
    diagnose_ports(&ports).assert_verdict("split-brain", "forked-shard");
}

#[test]
fn reports_node_of_other_cluster_as_wrong_target() {
    let (ports, [a, b]) = create_hosts(["a", "b"]);
    MockNode::new("8.19.3", &a, &[&a]).serve_on_port(&ports[0]);
    MockNode { cluster_name: "logs", cluster_uuid: "uuid-b", ..MockNode::new("8.19.3", &b, &[&b]) }
        .serve_on_port(&ports[1]);
    diagnose_ports(&ports).assert_verdict("unknown", "other-cluster");
}

fn diagnose_single_node(configure_node: impl Fn(&mut MockNode)) -> DiagnosisJson {
    let (ports, [peer]) = create_hosts(["a"]);
    let mut node = MockNode::new("7.17.0", &peer, &[&peer]);
    configure_node(&mut node);
    node.serve_on_port(&ports[0]);
    diagnose_ports(&ports)
}

#[test]
fn reports_narrow_view_for_single_node_that_may_have_peers() {
    diagnose_single_node(|_| ()).assert_verdict("healthy", "");
    diagnose_single_node(|node| (node.cluster_uuid, node.master_id, node.voter_ids) = ("_na_", None, Vec::new()))
        .assert_verdict("unknown", "narrow-view");
    diagnose_single_node(|node| node.cluster_settings = json!({ "cluster.metadata.unsafe-bootstrap": "true" }))
        .assert_verdict("unknown", "narrow-view");
    diagnose_single_node(|node| node.settings = json!({ "cluster.initial_master_nodes": ["a", "b", "c"] }))
        .assert_verdict("unknown", "narrow-view");
}

#[test]
fn omits_recommendation_when_forced_marker_is_unreadable() {
    let (ports, [a, b, c]) = create_hosts(["a", "b", "c"]);
    for (port, peer) in ports.iter().zip([&a, &b]) {
        let node = MockNode { cluster_uuid: "uuid-b", ..MockNode::new("8.19.3", peer, &[&a, &b]) };
        port.serve_http(move |path| {
            if path.starts_with("/_cluster/settings") { (503, String::new()) } else { node.handle_request(path) }
        });
    }
    MockNode { master_id: None, unreachable_names: vec!["a", "b"], ..MockNode::new("8.19.3", &c, &[&a, &b, &c]) }
        .serve_on_port(&ports[2]);
    let diagnosis = diagnose_ports(&ports);
    assert!(
        diagnosis
            .assert_verdict("split-brain", "")
            .assert_recommended_side(None)
            .get_finding_message("no-recommendation")
            .unwrap()
            .contains("could not be read")
    );
}

#[test]
fn evaluates_unresponsive_nodes_against_latest_voter_list() {
    let (ports, [c, d, e]) = create_hosts(["c", "d", "e"]);
    let (a, b) = (MockPeer::new("a", get_closed_port(0)), MockPeer::new("b", get_closed_port(2)));
    MockNode {
        master_id: None,
        unreachable_names: vec!["a", "b"],
        state_version: 20,
        ..MockNode::new("8.19.3", &c, &[&a, &b, &c])
    }
    .serve_on_port(&ports[0]);
    for (port, peer) in ports[1..].iter().zip([&d, &e]) {
        MockNode {
            master_id: None,
            unreachable_names: vec!["a", "b", "c"],
            ..MockNode::new("8.19.3", peer, &[&a, &b, &c, &d, &e])
        }
        .serve_on_port(port);
    }
    diagnose_ports(&ports).assert_verdict("unknown", "too-few-answers");
}

#[test]
fn reports_degraded_when_follower_lags_leader() {
    diagnose_ports(&start_three_nodes("8.19.3", |index, node| {
        node.state_version = if index == 2 { 100 } else { 5000 }
    }))
    .assert_verdict("degraded", "behind");
}
