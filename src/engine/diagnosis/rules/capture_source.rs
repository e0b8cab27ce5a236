//! Rules about the source of a capture: the polling host, its connection options, and merged captures.

use crate::{
    model::{
        capture::{Capture, REFERENCE_PROBE},
        diagnosis::{Finding, Severity, Verdict},
        request::{FailureStage, RequestOutcome},
        view::{ClusterView, NodeStatus},
    },
    util::text::{format_duration, format_list},
};
use itertools::Itertools;

pub fn apply_source_rules(cluster_view: &mut ClusterView, capture: &Capture) {
    if capture.context.connection_options.is_insecure {
        let message =
            "Certificates were not verified, so an intermediary could have forged responses and read the credentials.";
        cluster_view.findings.push(
            Finding::new(Severity::Warning, "unverified-tls", message)
                .with_advice("Pass the CA with --ca, and omit --insecure.")
                .with_evidence([0]),
        );
    }
    let local_failure = capture.exchanges.iter().enumerate().find_map(|(index, exchange)| match &exchange.outcome {
        RequestOutcome::Failed(failure) if failure.stage == FailureStage::Local => Some((index, failure)),
        _ => None,
    });
    if let Some((index, failure)) = local_failure {
        let message = format!("This machine could not send every request: {failure}.");
        cluster_view
            .findings
            .push(Finding::from_verdict(Verdict::Unknown, "not-asked", message).with_evidence([index]));
    }
    check_reference(cluster_view, capture);
    if !capture.context.sources.is_empty() {
        check_merged_captures(cluster_view, capture);
    }
}

fn check_reference(cluster_view: &mut ClusterView, capture: &Capture) {
    let Some((index, exchange)) =
        capture.exchanges.iter().find_position(|exchange| exchange.probe_request.probe_name == REFERENCE_PROBE)
    else {
        return;
    };
    if !cluster_view.nodes.iter().any(|node| matches!(node.status, NodeStatus::TimedOut | NodeStatus::Unreachable)) {
        return;
    }
    let address = &exchange.probe_request.endpoint.address;
    // A refused connection also proves a round trip, unless the refusal came from a proxy.
    let is_response = |stage| stage == FailureStage::Refused && capture.context.connection_options.proxy.is_none();
    let finding = match &exchange.outcome {
        RequestOutcome::Failed(failure) if !is_response(failure.stage) => {
            let message =
                format!("This machine may be the partitioned one: it cannot reach the reference, {address}, either.");
            let has_no_views = cluster_view.nodes.iter().all(|node| node.view.is_none());
            let finding = Finding {
                implied_verdict: has_no_views.then_some(Verdict::Unknown),
                ..Finding::new(Severity::Critical, "cut-off-here", message)
            };
            finding
                .with_advice("Check your VPN or bastion, or poll from another host. The cluster may be healthy.")
                .into_root_cause()
        }
        _ => Finding::new(
            Severity::Info,
            "reference-answers",
            format!("This machine reaches the reference, {address}, so the local network is not the cause."),
        ),
    };
    cluster_view.findings.push(finding.with_evidence([index]));
}

/// Data changes between captures, so a mismatch is kept only if one capture covers all of its replicas.
fn check_merged_captures(cluster_view: &mut ClusterView, capture: &Capture) {
    let capture_sources = &capture.context.sources;
    let mismatch_count = cluster_view.data_check.mismatches.len();
    cluster_view.data_check.mismatches.retain(|mismatch| {
        let list_nodes = || mismatch.groups.iter().flat_map(|group| &group.nodes);
        capture_sources.iter().any(|source| list_nodes().all(|node| source.addresses.contains(node)))
    });
    cluster_view.data_check.unchecked_count += mismatch_count - cluster_view.data_check.mismatches.len();
    let time_range = capture_sources.iter().map(|source| source.started_at).minmax().into_option();
    let capture_interval = time_range
        .and_then(|(first_started_at, last_started_at)| (last_started_at - first_started_at).to_std().ok())
        .unwrap_or_default();
    let message = format!(
        "This merges {} captures, taken {} apart by their machines' clocks.",
        capture_sources.len(),
        format_duration(capture_interval)
    );
    cluster_view.findings.push(Finding::new(Severity::Info, "joined-captures", message).with_evidence([0]));
    let changed_nodes = capture_sources.iter().flat_map(|source| &source.changed_nodes).unique().collect_vec();
    if !changed_nodes.is_empty() {
        let changed_cluster_nodes = cluster_view
            .nodes
            .iter()
            .filter(|node| changed_nodes.iter().any(|address| node.has_address(address)))
            .collect_vec();
        let message = format!(
            "The captures disagree on {}: the cluster changed between them, or one address reached two nodes.",
            format_list(changed_cluster_nodes.iter().map(|node| node.get_name()))
        );
        let finding = Finding::from_verdict(Verdict::Unknown, "changed-between-captures", message)
            .with_advice("Collect again, at the same time.");
        cluster_view.findings.push(finding.with_nodes(changed_cluster_nodes));
    }
}
