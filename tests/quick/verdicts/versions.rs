//! Tests the facts and findings that depend on the Elasticsearch version.

use super::{DiagnosisJson, build_zen_settings, diagnose_ports};
use crate::{
    mock::{MockNode, MockPort, create_hosts, start_three_nodes},
    support::run_quorate,
};
use serde_json::{Value, json};

/// Diagnoses a single node whose JSON responses pass through `edit_response`.
fn diagnose_edited_node(
    version: &'static str,
    settings: Value,
    edit_response: impl Fn(&mut Value) + Send + Sync + 'static,
) -> DiagnosisJson {
    let ([port], [peer]) = create_hosts(["a"]);
    let node = MockNode { settings, ..MockNode::new(version, &peer, &[&peer]) };
    port.serve_http(move |path| {
        let (status, body) = node.handle_request(path);
        let mut response = serde_json::from_str(&body).unwrap();
        edit_response(&mut response);
        (status, response.to_string())
    });
    diagnose_ports([&port])
}

fn get_facts(diagnosis: &DiagnosisJson) -> &Value {
    &diagnosis.0["nodes"][0]["facts"]
}

#[test]
fn reports_config_directory_only_where_it_is_known() {
    for (version, build_type, expected_directory) in [
        ("7.17.29", "tar", json!("/opt/es/config")),
        ("8.19.21", "deb", json!("/etc/elasticsearch")),
        ("8.19.21", "tar", Value::Null),
    ] {
        let diagnosis = diagnose_edited_node(version, json!({ "path.home": "/opt/es" }), move |response| {
            if let Some(node_info) = response.pointer_mut("/nodes/id-a") {
                node_info["build_type"] = build_type.into();
            }
        });
        assert_eq!(get_facts(&diagnosis)["config_dir"], expected_directory, "{version} {build_type}");
    }
}

#[test]
fn reads_default_paths_of_5x_packages() {
    let settings = json!({
        "path.home": "/usr/share/elasticsearch",
        "default.path.data": "/var/lib/elasticsearch",
        "default.path.conf": "/etc/elasticsearch",
    });
    let diagnosis = diagnose_edited_node("5.6.16", settings, |_| ());
    let facts = get_facts(&diagnosis);
    assert_eq!(
        json!([facts["data_dirs"], facts["config_dir"]]),
        json!([["/var/lib/elasticsearch"], "/etc/elasticsearch"])
    );
}

#[test]
fn does_not_assume_zen_when_coordination_state_is_missing() {
    let diagnosis = diagnose_edited_node("8.19.21", json!({}), |response| {
        response.pointer_mut("/metadata").and_then(Value::as_object_mut).map(|map| map.remove("cluster_coordination"));
    });
    assert_eq!(get_facts(&diagnosis)["zen"], false);
    assert_ne!(diagnosis.0["verdict"], "healthy");
}

#[test]
fn audits_file_quorum_behind_correct_cluster_setting() {
    let ports = start_three_nodes("6.8.23", |_, node| node.cluster_settings = build_zen_settings(2));
    let diagnosis = diagnose_ports(&ports);
    let facts = get_facts(&diagnosis);
    assert_eq!(
        json!([facts["minimum_master_nodes"], facts["file_quorum"], facts["persistent_quorum"]]),
        json!([2, 1, 2])
    );
    let output = run_quorate(&["preflight", "--json", &ports.each_ref().map(MockPort::get_url).join(",")]);
    assert!(output.stdout.contains("quorum-too-low"), "{}", output.stdout);
}

#[test]
fn reports_high_quorum_only_if_a_majority_cannot_reach_it() {
    for (quorum_size, is_expected) in [(4, true), (3, false)] {
        let ports = start_three_nodes("6.8.23", |_, node| {
            (node.settings, node.master_id) = (build_zen_settings(quorum_size), None);
        });
        assert_eq!(diagnose_ports(&ports).get_finding_message("quorum-too-high").is_some(), is_expected);
    }
}

#[test]
fn detects_failed_link_from_omitted_node_on_2x() {
    let ports = start_three_nodes("2.4.6", |index, node| {
        node.settings = build_zen_settings(2);
        node.unreachable_names = if index == 0 { vec!["b", "c"] } else { vec!["a"] };
    });
    diagnose_ports(&ports).assert_verdict("unsettled", "link-down");
}

#[test]
fn advises_admin_certificate_before_security_index_is_loaded() {
    let port = MockPort::new();
    port.serve_http(|_| (503, "OpenSearch Security not initialized.".into()));
    let node = &diagnose_ports([&port]).0["nodes"][0];
    assert!(node["status"] == "denied" && node.to_string().contains("admin certificate"), "{node}");
}

#[test]
fn adds_notice_for_version_newer_than_tested() {
    diagnose_edited_node("9.6.0", json!({}), |_| ()).assert_verdict("healthy", "untested-version");
}
