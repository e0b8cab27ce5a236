//! Tests invalid targets, malformed responses and malicious text.

use crate::{
    mock::{MockPort, get_closed_port, start_three_nodes},
    support::{QUORATE, create_temp_directory, join_path, run_command, run_quorate},
};
use serde_json::json;
use std::process::Command;

#[test]
fn exits_64_with_hint_on_usage_error() {
    run_quorate(&["diagnose"]).expect_output(64, "no target given");
    run_quorate(&["diagnose", "es1"]).expect_output(64, "http://es1:9200");
    run_quorate(&["diagnose", "--jsn", "a:9200"]).expect_output(64, "--json");
    run_quorate(&["diagnose", "--timeout", "2", "a:9200"]).expect_output(64, "such as 500ms");
    run_quorate(&["diagnose", "no/such.tar.gz"]).expect_output(64, "cannot open no/such.tar.gz");
    run_quorate(&["run", "a:9200"]).expect_output(64, "ssh -t");
    run_quorate(&[]).expect_output(64, "quorate --help");
}

#[test]
fn describes_response_from_non_node_port() {
    let cases: [(&str, &str); 8] = [
        ("HTTP/1.1 502 Bad Gateway\r\n\r\n<html>nginx</html>", "HTTP 502 with an HTML page"),
        ("HTTP/1.1 200 OK\r\n\r\n{\"hello\":1}", "not Elasticsearch or OpenSearch"),
        ("HTTP/1.1 200 OK\r\n\r\n{\"name\":\"no", "the response is truncated"),
        ("HTTP/1.1 200 OK\r\nContent-Length: 900\r\n\r\n{}", "the response is truncated"),
        ("HTTP/1.1 401 No\r\n\r\n{\"error\":{\"reason\":\"missing credentials\"}}", "authentication: HTTP 401"),
        ("HTTP/1.1 302 Found\r\nLocation: /elsewhere\r\n\r\n", "a redirect, which is not followed"),
        ("SSH-2.0-OpenSSH_9.2\r\n", "no HTTP response"),
        ("", "it requires TLS"),
    ];
    for (reply, expected_message) in cases {
        let port = MockPort::new();
        port.serve_bytes(move |_| reply.into());
        run_quorate(&["diagnose", &port.get_url()]).expect_output(3, expected_message);
        assert!(!port.requests.lock().unwrap().iter().any(|request| request.contains("/elsewhere")));
    }
}

#[test]
fn distinguishes_refused_connection_timeout_and_tls_failure() {
    let (unresponsive_port, plaintext_port) = (MockPort::new(), MockPort::new());
    run_quorate(&["diagnose", &format!("http://127.0.0.1:{}", get_closed_port(0))])
        .expect_output(3, "connection refused");
    run_quorate(&["diagnose", "--timeout", "3s", &unresponsive_port.get_url()])
        .expect_output(3, "the port is open, but there was no response in");
    plaintext_port.serve_bytes(|_| b"HTTP/1.1 400 Bad Request\r\n\r\n".into());
    run_quorate(&["diagnose", "--insecure", &plaintext_port.get_url().replace("http", "https")])
        .expect_output(3, "TLS: this port does not use TLS");
}

#[test]
fn rejects_malformed_response_without_panic() {
    let malformed_bodies =
        ["null", "[]", "{}", "-1", &"[".repeat(100_000), r#"{"nodes":{"":{}},"cluster_name":"","version":-9}"#]
            .map(String::from);
    for body in malformed_bodies {
        let port = MockPort::new();
        let exit_code = run_quorate(&["diagnose", &port.serve_http(move |_| (200, body.clone())).get_url()]).exit_code;
        assert!(matches!(exit_code, 2 | 3), "{exit_code}");
    }
}

#[test]
fn strips_escape_sequences_from_node_text() {
    let ports = start_three_nodes("8.19.3", |_, node| node.local_peer.name.push_str("\x1b]0;owned\x07\u{9b}2J"));
    for arguments in [&["diagnose"][..], &["diagnose", "--json"]] {
        let output = run_quorate(&[arguments, &[&ports[0].get_url()]].concat()).expect_output(0, "owned");
        assert!(!output.stdout.contains(['\x1b', '\x07', '\u{9b}']));
    }
}

#[test]
fn authenticates_without_leaking_password_to_output_or_files() {
    let ports = start_three_nodes("8.19.3", |_, node| {
        node.settings = json!({ "s3.client.secret_key": "hunter2", "url": "https://u:hunter2@h/" })
    });
    let (temp_directory, url) = (create_temp_directory(), ports[0].get_url().replace("//", "//elastic:hunter2@"));
    let collect_output =
        run_quorate(&["collect", &url, "--dir", &join_path(&temp_directory, "bundle")]).expect_output(0, "HEALTHY");
    let init_output =
        run_quorate(&["init", &url, "-o", &join_path(&temp_directory, "quorate.toml")]).expect_output(0, "3 nodes");
    assert!(ports[2].requests.lock().unwrap().iter().all(|request| request.contains("Basic ZWxhc3RpYzpodW50ZXIy")));
    assert!(!collect_output.stdout.contains("hunter2") && !init_output.stdout.contains("hunter2"));
    run_command(Command::new("grep").args(["-rE", "hunter2|ZWxhc3RpYzpodW50ZXIy", &join_path(&temp_directory, "")]))
        .expect_output(1, "");

    let arguments = ["diagnose", "--cluster", &join_path(&temp_directory, "quorate.toml")];
    run_command(Command::new(QUORATE).args(arguments).env_remove("QUORATE_PASSWORD"))
        .expect_output(64, "$QUORATE_PASSWORD is not set");
    run_command(Command::new(QUORATE).args(arguments).env("QUORATE_PASSWORD", "hunter2")).expect_output(0, "HEALTHY");
}

#[test]
fn refuses_init_for_unhealthy_cluster_or_existing_file() {
    let (temp_directory, leaderless_ports, healthy_ports) = (
        create_temp_directory(),
        start_three_nodes("8.19.3", |_, node| node.master_id = None),
        start_three_nodes("8.19.3", |_, _| ()),
    );
    let cluster_path = join_path(&temp_directory, "quorate.toml");
    run_quorate(&["init", &leaderless_ports[0].get_url(), "-o", &cluster_path]).expect_output(2, "nothing was written");
    run_quorate(&["init", &healthy_ports[0].get_url(), "-o", &cluster_path]).expect_output(0, "Wrote");
    run_quorate(&["init", &healthy_ports[0].get_url(), "-o", &cluster_path]).expect_output(64, "may hold your edits");
}

#[test]
fn parses_cluster_file_in_any_encoding_and_reports_error_lines() {
    let (temp_directory, ports) = (create_temp_directory(), start_three_nodes("8.19.3", |_, _| ()));
    let cluster_path = join_path(&temp_directory, "my cluster.toml");
    let text = format!("name = \"shop\"\n[[nodes]]\nname = \"узел\"\nurl = \"{}\"\n", ports[0].get_url());
    let utf16_bytes: Vec<u8> =
        "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(), utf16_bytes] {
        std::fs::write(&cluster_path, bytes).unwrap();
        run_quorate(&["diagnose", "--cluster", &cluster_path]).expect_output(0, "HEALTHY");
    }
    std::fs::write(&cluster_path, text.replace("url", "uri")).unwrap();
    run_quorate(&["diagnose", "--cluster", &cluster_path]).expect_output(64, "my cluster.toml:4: unknown field `uri`");
    std::fs::write(&cluster_path, format!("[commands]\nstpo = \"x\"\n{}", text.split_once('\n').unwrap().1)).unwrap();
    run_quorate(&["collect", "--cluster", &cluster_path, "--dir", &join_path(&temp_directory, "bundle")])
        .expect_output(64, "did you mean `stop`?");
}
