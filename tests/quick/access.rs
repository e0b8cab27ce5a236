//! Secrets, proxies, the reference address, IPv6 and hosted services. TLS is tested in the lab.

use crate::{
    mock::{MockNode, MockPeer, MockPort, create_hosts, get_closed_port, start_three_nodes},
    support::{
        QUORATE, create_temp_directory, drill_runner::block_on, join_path, run_command, run_quorate, terminal::Terminal,
    },
};
use futures_util::{FutureExt, future::BoxFuture};
use quorate::{
    app::poller::{DEFAULT_POLL_TIMEOUT, Poller},
    model::request::{RequestOutcome, TransportRequest, UtcTime},
    transport::Transport,
};
use std::{process::Command, sync::Arc, time::Duration};

fn take_authorization_header(port: &MockPort) -> String {
    let requests = std::mem::take(&mut *port.requests.lock().unwrap());
    requests[0].lines().find_map(|line| line.strip_prefix("authorization: ")).unwrap_or_default().into()
}

#[test]
fn reads_secret_from_environment_file_command_or_hidden_prompt() {
    let (temp_directory, ports) = (create_temp_directory(), start_three_nodes("8.19.3", |_, _| ()));
    let (url, secret_path) = (ports[0].get_url(), join_path(&temp_directory, "a secret"));
    std::fs::write(&secret_path, "\u{feff}id:key\r\n").unwrap();
    for (options, expected_header) in [
        (&["--user", "u"][..], "Basic dTpmcm9tLWVudg=="),
        (&["--token", "bearer", "--password-env", "OTHER"], "Bearer other"),
        (&["--token", "api-key", "--password-file", &secret_path], "ApiKey aWQ6a2V5"),
        (&["--token", "bearer", "--password-command", "echo first; echo second"], "Bearer first"),
    ] {
        let mut command = Command::new(QUORATE);
        run_command(
            command.args(["diagnose", &url]).args(options).envs([("QUORATE_PASSWORD", "from-env"), ("OTHER", "other")]),
        )
        .expect_output(0, "HEALTHY");
        assert_eq!(take_authorization_header(&ports[0]), expected_header);
    }
    run_quorate(&["diagnose", &url, "--user", "u"]).expect_output(64, "there is no password for u");
    run_quorate(&["diagnose", &url, "--user", "u", "--password-command", "false"])
        .expect_output(64, "the password command failed");

    let mut terminal = Terminal::spawn_process(&[QUORATE, "diagnose", &url, "--token", "bearer"], &[]);
    terminal
        .wait_for_text("The Bearer token:")
        .wait_until("echo to be off", |_| (!terminal.is_echo_enabled()).then_some(()));
    terminal.send_keys("hunter2\r");
    assert!(!terminal.wait_for_text("HEALTHY").read_raw_output().contains("hunter2"));
    assert_eq!(take_authorization_header(&ports[0]), "Bearer hunter2");
}

#[test]
fn distinguishes_unreachable_proxy_from_refused_connection() {
    let (ports, proxy_port) = (start_three_nodes("8.19.3", |_, _| ()), get_closed_port(0).to_string());
    let diagnosis = run_quorate(&["diagnose", "--json", &ports[0].get_url(), "--proxy", &proxy_port])
        .expect_output(3, "is `ssh -D` running?")
        .parse_json();
    assert_eq!(diagnosis["nodes"][0]["status"], "unreachable");
    assert!(ports[0].requests.lock().unwrap().is_empty());
}

#[test]
fn uses_reference_to_distinguish_node_outage_from_local_isolation() {
    let (unresponsive_port, open_port) = (MockPort::new(), MockPort::new());
    let diagnose_with_reference = |reference_address: &str| {
        run_quorate(&["diagnose", "--timeout", "2s", &unresponsive_port.get_url(), "--reference", reference_address])
    };
    diagnose_with_reference(&format!("127.0.0.1:{}", open_port.get_port_number()))
        .expect_output(3, "so the local network is not the cause");
    // If the proxy is down, the reference address is unreachable too.
    run_quorate(&[
        "diagnose",
        "--timeout",
        "2s",
        &unresponsive_port.get_url(),
        "--proxy",
        "1",
        "--reference",
        "127.0.0.1:2",
    ])
    .expect_output(3, "may be the partitioned one");
}

#[test]
fn rejects_invalid_tls_file_before_connecting() {
    let temp_directory = create_temp_directory();
    std::fs::write(join_path(&temp_directory, "ca.pem"), "not a certificate").unwrap();
    run_quorate(&["diagnose", "127.0.0.1:9200", "--ca", &join_path(&temp_directory, "ca.pem")])
        .expect_output(64, "holds no certificate in PEM form");
    run_quorate(&["diagnose", "zk://127.0.0.1:1", "--cert", &join_path(&temp_directory, "none.pem")])
        .expect_output(64, "cannot read");
}

#[test]
fn matches_forwarded_ports_by_identity_including_ipv6() {
    let peers = [("a", 1), ("b", 3), ("c", 5)].map(|(name, index)| MockPeer::new(name, get_closed_port(index)));
    let (mut forwarded_ports, _) = create_hosts(["a", "b", "c"]);
    // Fall back to IPv4 if the machine has no IPv6.
    if let Ok(listener) = std::net::TcpListener::bind("[::1]:0") {
        forwarded_ports[0].listener = listener;
    }
    forwarded_ports
        .iter()
        .zip(&peers)
        .for_each(|(port, peer)| MockNode::new("8.19.3", peer, &peers.each_ref()).serve_on_port(port));
    let urls = forwarded_ports.each_ref().map(|port| format!("http://{}", port.listener.local_addr().unwrap()));
    let diagnosis =
        run_quorate(&["diagnose", "--json", &urls[0], &urls[1], &urls[2]]).expect_output(0, "healthy").parse_json();
    assert_eq!(diagnosis["nodes"].as_array().unwrap().len(), 3);
}

/// Returns one mock node's responses for every address, without network I/O.
struct FixedNodeTransport(MockNode);

impl Transport for FixedNodeTransport {
    fn send_request(&self, request: TransportRequest, _: Duration) -> BoxFuture<'static, RequestOutcome> {
        let TransportRequest::Http(http_request) = request else { unreachable!() };
        let (status, body) = self.0.handle_request(&http_request.path);
        std::future::ready(RequestOutcome::Response { status, body: body.into() }).boxed()
    }

    fn get_current_time(&self) -> UtcTime {
        UtcTime::default()
    }

    fn sleep_for(&self, _: Duration) -> BoxFuture<'static, ()> {
        std::future::ready(()).boxed()
    }
}

#[test]
fn reports_unknown_for_hosted_service_with_one_responding_node() {
    let (peer, targets) = (
        MockPeer::new("a", 9200),
        quorate::app::target::parse_targets(&["https://example.es.amazonaws.com".into()]).unwrap(),
    );
    let transport = Arc::new(FixedNodeTransport(MockNode::new("7.10.2", &peer, &[&peer])));
    let mut poller = Poller::new(
        transport,
        quorate::systems::list_adapters()[0],
        &targets.endpoints,
        &Default::default(),
        DEFAULT_POLL_TIMEOUT,
    );
    let diagnosis = block_on(poller.poll_cluster()).diagnosis;
    assert_eq!(
        (diagnosis.verdict.as_str(), diagnosis.findings[0].code, diagnosis.nodes.len()),
        ("unknown", "hosted", 1)
    );
}
