//! Tests diagnosis against mock etcd members, and membership changes, for states that the lab cannot reproduce reliably.

use crate::{
    mock::{MockPort, get_closed_port},
    support::{
        CommandOutput,
        drill_runner::{DrillRunner, block_on},
        run_quorate,
    },
};
use futures_util::{FutureExt, future::BoxFuture};
use itertools::Itertools;
use quorate::{
    app::{
        connection::ClusterConnection,
        session::{IncidentSession, SessionDriver, SessionOptions},
    },
    engine::runbook::Runbook,
    model::{
        address::Address,
        event::IncidentOutcome,
        request::{FailureStage, RequestOutcome, TransportRequest, UtcTime},
        view::NodeStatus,
    },
    simulator::{DrillOperation, SimulatedStoreProvider, SimulatedTransport},
    transport::Transport,
};
use serde_json::{Value, json};
use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

fn diagnose_members(get_position: fn(usize, u64) -> (u64, u64)) -> CommandOutput {
    diagnose_with_transform(get_position, |_, reply| Some(reply))
}

/// Diagnoses three mock members without hash support, led by member 0. `get_position` maps (member, request count)
/// to (applied index, revision). `transform_reply` edits each response, or returns `None` for HTTP 503.
fn diagnose_with_transform(
    get_position: fn(usize, u64) -> (u64, u64),
    transform_reply: fn(usize, Value) -> Option<Value>,
) -> CommandOutput {
    let (ports, member_names) = (MockPort::create_sorted_ports::<3>(), ["tern", "wren", "kite"]);
    let member_configs: Value = (0..3).map(|member_index| json!({ "ID": (u64::MAX - member_index as u64).to_string(), "name": member_names[member_index], "peerURLs": [], "clientURLs": [ports[member_index].get_url()] })).collect();
    let read_count = Arc::new(AtomicU64::new(0));
    for (member_index, port) in ports.iter().enumerate() {
        let (member_configs, read_count) = (member_configs.clone(), read_count.clone());
        port.serve_http(move |path| {
            let (applied_index, revision) = get_position(member_index, read_count.fetch_add(1, Ordering::Relaxed));
            let header = json!({ "cluster_id": "7", "member_id": member_configs[member_index]["ID"], "revision": revision.to_string() });
            let reply = match path {
                "/v3/maintenance/status" => json!({ "header": header, "version": "3.5.1", "leader": member_configs[0]["ID"], "dbSize": "20480", "raftTerm": "9", "raftIndex": applied_index.to_string(), "raftAppliedIndex": applied_index.to_string() }),
                "/v3/cluster/member/list" => json!({ "header": header, "members": member_configs }),
                _ => return (404, "Not Found".into()),
            };
            transform_reply(member_index, reply).map_or((503, "{}".into()), |reply| (200, reply.to_string()))
        });
    }
    run_quorate(&["diagnose", &ports.each_ref().map(MockPort::get_url).join(",").replace("http", "etcd")])
}

#[test]
fn reports_divergence_on_persistent_revision_mismatch_at_one_index() {
    diagnose_members(|member_index, read_index| {
        (900_000 + read_index, if member_index == 2 { 400_000 } else { 800_000 } + read_index)
    })
    .expect_output(2, "DIVERGED")
    .expect_output(2, "on kite")
    .expect_output(2, "Keep side A");
    diagnose_members(|member_index, read_index| {
        (900_000 + read_index, if member_index == 0 { 400_000 } else { 800_000 } + read_index)
    })
    .expect_output(2, "No side is recommended");
}

#[test]
fn reports_healthy_when_member_lags_under_load() {
    let get_position = |member_index, read_index: u64| {
        let lag = if member_index == 2 { 300 } else { 0 };
        (900_000 + read_index * 40 - lag, 800_000 + read_index * 40 - lag)
    };
    diagnose_members(get_position).expect_output(0, "HEALTHY").expect_output(0, "unchecked the hashes of the keys");
}

#[test]
fn compares_followers_when_leader_is_unresponsive() {
    let get_position = |member_index, read_index| {
        (900_000 + read_index, if member_index == 2 { 400_000 } else { 800_000 } + read_index)
    };
    let output = diagnose_with_transform(get_position, |member_index, reply| (member_index > 0).then_some(reply))
        .expect_output(2, "DIVERGED");
    assert!(!output.stdout.contains("with the primary") && !output.stdout.contains("Keep side"), "{}", output.stdout);
}

#[test]
fn reports_unknown_for_unlisted_member_without_member_list() {
    let transform_reply = |member_index, mut reply: Value| {
        match (member_index, reply.get_mut("members").and_then(Value::as_array_mut)) {
            (2, Some(_)) => return None,
            (2, None) => reply["leader"] = "0".into(),
            (_, Some(members)) => members.truncate(2),
            _ => {}
        }
        Some(reply)
    };
    diagnose_with_transform(|_, _| (9, 9), transform_reply)
        .expect_output(3, "or else the leader was forced")
        .expect_output(3, "Do NOT delete");
}

#[test]
fn reports_status_without_required_field_as_unreadable() {
    fn remove_field<const FIELD_INDEX: usize>(member_index: usize, mut reply: Value) -> Option<Value> {
        let (parent_pointer, name) = [("/header", "revision"), ("", "raftIndex"), ("", "raftTerm")][FIELD_INDEX];
        if member_index == 2 {
            reply.pointer_mut(parent_pointer)?.as_object_mut()?.remove(name);
        }
        Some(reply)
    }
    for transform_reply in [remove_field::<0>, remove_field::<1>, remove_field::<2>] {
        diagnose_with_transform(|_, _| (9, 9), transform_reply).expect_output(1, "not a response from etcd 3.4");
    }
}

#[test]
fn reports_release_newer_than_tested() {
    let transform_reply = |_, mut reply: Value| {
        reply["version"] = "3.9.0".into();
        Some(reply)
    };
    diagnose_with_transform(|_, _| (9, 9), transform_reply).expect_output(0, "etcd 3.9.0 is newer than");
}

/// Diagnoses two of three voters, which deny the status and the member list. Member 1 has committed more entries.
/// With `has_swapped_peer_ports`, each member's flags name the other's peer port.
fn diagnose_denied_members(has_leader: bool, has_swapped_peer_ports: bool) -> Value {
    let (client_ports, peer_ports) = (MockPort::create_sorted_ports::<2>(), MockPort::create_sorted_ports::<2>());
    let stopped_urls = [0, 1].map(|index| format!("http://127.0.0.1:{}", get_closed_port(index)));
    let urls = (0..2).map(|index| [client_ports[index].get_url(), peer_ports[index].get_url()]).chain([stopped_urls]);
    let build_config = |([client_url, peer_url], id): ([String; 2], u64)| json!({ "id": id, "name": format!("m{id}"), "clientURLs": [client_url], "peerURLs": [peer_url] });
    let member_configs: Value = urls.zip(10..).map(build_config).collect();
    for (index, id) in [(0, 10), (1, 11)] {
        let member_list = member_configs.to_string();
        peer_ports[index]
            .serve_http(move |path| if path == "/members" { (200, member_list.clone()) } else { (404, String::new()) });
        let peer_url = peer_ports[index ^ usize::from(has_swapped_peer_ports)].get_url();
        client_ports[index].serve_http(move |path| match path {
            "/metrics" => {
                let metrics = [
                    format!("etcd_server_id{{server_id=\"{id:x}\"}} 1"),
                    format!("etcd_server_has_leader {}", u8::from(has_leader)),
                    format!("etcd_server_proposals_committed_total 1.2345{id}e+06"),
                    format!("etcd_server_proposals_applied_total 1.2345{id}e+06"),
                    "etcd_server_version{server_version=\"3.5.30\"} 1".into(),
                    "etcd_mvcc_db_total_size_in_bytes 20480".into(),
                    "etcd_server_is_learner 0".into(),
                ];
                (200, metrics.join("\n"))
            }
            "/v3/kv/txn" => (200, json!({ "header": { "cluster_id": "7", "member_id": id.to_string(), "revision": "5", "raft_term": "4" } }).to_string()),
            "/debug/vars" => (200, json!({ "cmdline": ["etcd", "--initial-advertise-peer-urls", peer_url] }).to_string()),
            _ => (400, json!({ "code": 3, "message": "etcdserver: user name is empty" }).to_string()),
        });
    }
    let targets = client_ports.each_ref().map(MockPort::get_url).join(",").replace("http", "etcd");
    run_quorate(&["diagnose", "--json", &targets]).parse_json()
}

#[test]
fn ranks_leaderless_members_that_deny_status() {
    let diagnosis = diagnose_denied_members(false, false);
    let find_node =
        |name: &str| diagnosis["nodes"].as_array().unwrap().iter().find(|node| node["name"] == name).unwrap();
    let positions = ["m10", "m11"].map(|name| json!([find_node(name)["term"], find_node(name)["version"]]));
    assert_eq!(positions, [json!([4, 1_234_510]), json!([4, 1_234_511])], "{diagnosis:#}");
    assert_eq!(diagnosis["verdict"], "no-quorum", "{diagnosis:#}");
    assert!(diagnosis["unchecked"].to_string().contains("the alarms and keys of m10 and m11"), "{diagnosis:#}");
}

#[test]
fn reports_unknown_for_denied_members_with_leader() {
    let diagnosis = diagnose_denied_members(true, false);
    assert_eq!([&diagnosis["verdict"], &diagnosis["nodes"][0]["status"]], ["unknown", "denied"], "{diagnosis:#}");
}

#[test]
fn ignores_member_list_from_peer_port_of_another_member() {
    let diagnosis = diagnose_denied_members(false, true);
    let nodes = diagnosis["nodes"].as_array().unwrap();
    assert!(nodes.len() == 2 && nodes.iter().all(|node| node["facts"]["member_count"].is_null()), "{diagnosis:#}");
}

#[test]
fn simulates_unresponsive_member_after_restart_without_quorum() {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name("etcd-lost-quorum", 1).await;
        let count_responding_nodes = |runner: &DrillRunner| {
            let nodes = &runner.driver.session.get_diagnosis().unwrap().nodes;
            nodes.iter().filter(|node| node.status == NodeStatus::Responded).count()
        };
        assert_eq!(count_responding_nodes(&runner), 2);
        let host_index = runner.clone_simulation().hosts.list_running_host_indices().next().unwrap();
        let operations =
            [DrillOperation::Stop(host_index), DrillOperation::Start(host_index), DrillOperation::Wait(60)];
        runner.apply_manual_operations(&operations).await;
        assert_eq!(count_responding_nodes(&runner), 1);
    });
}

/// Diagnoses two addresses that each report a one-member cluster, with equal cluster and member ids.
fn diagnose_equal_ids(start_times: [Option<&'static str>; 2]) -> CommandOutput {
    let ports = MockPort::create_sorted_ports::<2>();
    for (port, start_time) in ports.iter().zip(start_times) {
        port.serve_http(move |path| {
            let header = json!({ "cluster_id": "7", "member_id": "8", "revision": "5" });
            let response = match (path, start_time) {
                ("/v3/maintenance/status", _) => json!({ "header": header, "version": "3.5.1", "leader": "8", "dbSize": "20480", "raftTerm": "2", "raftIndex": "9", "raftAppliedIndex": "9" }),
                ("/v3/cluster/member/list", _) => json!({ "header": header, "members": [{ "ID": "8", "name": "default", "peerURLs": [] }] }),
                ("/metrics", Some(start_time)) => return (200, format!("process_start_time_seconds {start_time}\n")),
                _ => return (404, "Not Found".into()),
            };
            (200, response.to_string())
        });
    }
    run_quorate(&["diagnose", &ports.each_ref().map(MockPort::get_url).join(",").replace("http", "etcd")])
}

#[test]
fn merges_addresses_with_equal_ids_only_for_same_process() {
    diagnose_equal_ids([Some("1.79e+09"), Some("1.79e+09")]).expect_output(0, "HEALTHY");
    diagnose_equal_ids([Some("1.79e+09"), Some("1.78e+09")]).expect_output(2, "each act as leader");
    diagnose_equal_ids([Some("1.79e+09"), None]).expect_output(3, "has no process_start_time_seconds");
}

/// Rejects each membership change at the first member that receives it, and refuses the connection at the second.
struct RejectingTransport {
    simulated_transport: Arc<SimulatedTransport>,
    /// The path and the destination of each membership request.
    membership_requests: Mutex<Vec<(String, Address)>>,
}

impl RejectingTransport {
    fn list_destinations(&self, expected_path: &str) -> Vec<Address> {
        let requests = self.membership_requests.lock().unwrap();
        requests.iter().filter(|(path, _)| path == expected_path).map(|(_, address)| address.clone()).unique().collect()
    }
}

impl Transport for RejectingTransport {
    fn send_request(&self, request: TransportRequest, timeout: Duration) -> BoxFuture<'static, RequestOutcome> {
        if let TransportRequest::Http(http_request) = &request
            && http_request.path.strip_prefix("/v3/cluster/member/").is_some_and(|operation| operation != "list")
        {
            let (path, address) = (&http_request.path, &http_request.endpoint.address);
            self.membership_requests.lock().unwrap().push((path.clone(), address.clone()));
            let rejections = [
                RequestOutcome::Response { status: 503, body: r#"{"message":"etcdserver: unhealthy cluster"}"#.into() },
                RequestOutcome::new_failure(FailureStage::Refused, "connection refused"),
            ];
            let mut rejections_by_destination = self.list_destinations(path).into_iter().zip(rejections);
            if let Some((_, rejection)) = rejections_by_destination.find(|(destination, _)| destination == address) {
                return std::future::ready(rejection).boxed();
            }
        }
        self.simulated_transport.send_request(request, timeout)
    }

    fn get_current_time(&self) -> UtcTime {
        self.simulated_transport.get_current_time()
    }

    fn sleep_for(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.simulated_transport.sleep_for(duration)
    }
}

#[test]
fn retries_rejected_membership_changes_on_other_voters() {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name("etcd-forced", 1).await;
        let simulated_transport = runner.drill.transport.clone();
        let store_provider = Arc::new(SimulatedStoreProvider(simulated_transport.clone()));
        let transport = Arc::new(RejectingTransport { simulated_transport, membership_requests: Mutex::default() });
        let options = SessionOptions {
            targets: runner.clone_simulation().list_endpoints(),
            cluster_file_path: None,
            poll_timeout: Duration::from_secs(2),
            drill_metadata: None,
        };
        let session = IncidentSession::create_incident(
            &runner.temp_directory.path().join("incident"),
            options,
            Runbook::load_built_in_runbook(runner.drill.script.system).unwrap(),
            std::mem::take(&mut runner.driver.session.config),
            ClusterConnection { transport: transport.clone(), store_provider },
        );
        runner.driver = SessionDriver::new(session.unwrap());
        runner.advance_time(0).await;
        runner.run_until(|job| job.title.ends_with("from the member list")).await.unwrap();
        let loser = runner.driver.session.incident.list_losers().next().unwrap().clone();
        runner.run_to_completion().await.unwrap();

        assert_eq!(runner.build_debrief().outcome, Some(IncidentOutcome::Recovered));
        for operation in ["remove", "add", "promote"] {
            let destinations = transport.list_destinations(&format!("/v3/cluster/member/{operation}"));
            assert!(destinations.len() >= 3 && !destinations.contains(&loser), "{operation}: {destinations:?}");
        }
    });
}
