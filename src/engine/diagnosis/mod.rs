//! Computes a verdict from the node views. Pure: the same capture always produces the same diagnosis.

mod baseline;
mod groups;
mod membership;
mod recommend;
mod rules;
mod sides;

use crate::{
    model::{
        address::Address,
        capture::Capture,
        diagnosis::{
            ClusterSide, Diagnosis, Finding, Membership, NodeReport, NodeRole, SCHEMA_VERSION, Severity, Verdict,
        },
        view::{ClusterNode, ClusterView, ProductInfo},
    },
    util::text::format_count,
};
use groups::{CommitAbility, LeaderGroups};
use itertools::Itertools;
use std::collections::HashMap;

pub fn diagnose_cluster(mut cluster_view: ClusterView, capture: &Capture) -> Diagnosis {
    capture.context.content_comparison.iter().for_each(|comparison| comparison.apply_to_view(&mut cluster_view));
    rules::capture_source::apply_source_rules(&mut cluster_view, capture);
    let declared_membership = capture.context.declared_membership.as_ref();
    let leader_groups = LeaderGroups::new(&cluster_view.nodes);
    // Root causes go first, because the first finding that implies the verdict becomes the summary.
    let (mut findings, other_findings): (Vec<_>, Vec<_>) =
        cluster_view.findings.iter().cloned().partition(|finding| finding.is_root_cause);
    findings
        .extend(rules::apply_rules(&cluster_view, &leader_groups, &capture.context).into_iter().chain(other_findings));
    let decisive_finding = findings
        .iter()
        .filter_map(|finding| Some((finding.implied_verdict?, finding)))
        .min_by_key(|(verdict, _)| *verdict);
    let (verdict, summary) = match (
        decisive_finding,
        leader_groups.list_committing_groups().next().and_then(|group| leader_groups.get_leader_name(group)),
    ) {
        (Some((verdict, finding)), _) => (verdict, finding.message.clone()),
        (None, Some(leader)) => {
            (Verdict::Healthy, format!("Every member responds and follows {leader}, and all available checks pass."))
        }
        (None, None) => (Verdict::Unknown, "No node returned its view.".into()),
    };
    let membership = Membership::from_groups(&leader_groups, declared_membership);
    let baseline = capture
        .context
        .baseline
        .as_ref()
        .filter(|baseline| baseline.is_applicable(verdict, &leader_groups, &membership));
    let membership = match baseline {
        Some(baseline) => baseline.restore_membership(membership),
        None => membership,
    };
    let (sides, uncertainty) = match verdict {
        Verdict::Diverged => {
            sides::list_sides_by_replica(&cluster_view.data_check.mismatches, &leader_groups, &membership)
        }
        _ => (
            sides::list_sides_by_leader(
                &leader_groups,
                &membership,
                declared_membership.and_then(|declared_membership| declared_membership.identity.as_ref()),
            ),
            None,
        ),
    };
    let recommendation = recommend::recommend_side(verdict, &sides, &membership, uncertainty);
    let (recommendation, baseline_finding) = match baseline {
        Some(baseline) => baseline.restore_recommendation(recommendation, verdict, &sides, &leader_groups),
        None => (recommendation, None),
    };
    findings.extend(baseline_finding);
    if let Err(Some(reason)) = &recommendation {
        let finding =
            Finding::new(Severity::Critical, "no-recommendation", format!("No side is recommended: {reason}."));
        findings.push(
            finding
                .with_advice("Ask the owner of the data which history matters.")
                .with_nodes(leader_groups.groups.iter().map(|group| group.get_representative().node)),
        );
    }
    findings.sort_by_key(|finding| (finding.implied_verdict != Some(verdict), finding.severity));
    findings.iter_mut().for_each(|finding| finding.resolve_evidence(capture));
    Diagnosis {
        schema_version: SCHEMA_VERSION,
        polled_at: capture.context.started_at,
        verdict,
        summary,
        nodes: build_node_reports(&leader_groups, &sides, &cluster_view.product),
        sides,
        recommendation: recommendation.ok(),
        membership,
        findings,
        unchecked_reasons: list_skipped_checks(&cluster_view),
        product: cluster_view.product,
        cluster_name: cluster_view.cluster_name,
        data_check: cluster_view.data_check,
    }
}

fn list_skipped_checks(cluster_view: &ClusterView) -> Vec<String> {
    let mut skipped_checks: Vec<String> = cluster_view.unchecked_reasons.iter().unique().cloned().collect();
    if cluster_view.data_check.unchecked_count > 0 {
        let count_text = format_count(cluster_view.data_check.unchecked_count, "replica group", "replica groups");
        skipped_checks.push(format!("{count_text}: receiving writes, not yet refreshed, or not read"));
    }
    if cluster_view.data_check.equal_count > 0 && !cluster_view.data_check.is_content_verified {
        skipped_checks.push(format!(
            "the content of {}: replicas were compared by count and position; --deep reads them",
            cluster_view.product.record_label
        ));
    }
    skipped_checks
}

fn build_node_reports(leader_groups: &LeaderGroups, sides: &[ClusterSide], product: &ProductInfo) -> Vec<NodeReport> {
    let side_by_address: HashMap<&Address, &ClusterSide> =
        sides.iter().flat_map(|side| side.nodes.iter().map(move |node| (node, side))).collect();
    let group_by_address: HashMap<&Address, _> = leader_groups
        .groups
        .iter()
        .flat_map(|group| group.list_nodes().map(move |node| (&node.address, group)))
        .collect();
    let reachable_ids = leader_groups.list_reachable_ids();
    let build_report = |node: &ClusterNode| {
        let group = group_by_address.get(&node.address);
        let list_peer_names = |expected_reachability| {
            let links = node.view.iter().flat_map(|view| &view.peer_reachability);
            links
                .filter(|(_, is_reachable)| **is_reachable == expected_reachability)
                .map(|(id, _)| leader_groups.get_node_name(id))
                .sorted()
                .collect()
        };
        NodeReport {
            side_id: side_by_address.get(&node.address).map(|side| side.id.clone()),
            role: group.map(|group| match group.leader_id {
                None => NodeRole::NoLeader,
                Some(_) if !node.is_self_reported_leader() => NodeRole::Follower,
                Some(_) if group.is_superseded && group.commit_ability != CommitAbility::Yes => NodeRole::StaleLeader,
                Some(_) => NodeRole::Leader,
            }),
            leader_name: group.and_then(|group| leader_groups.get_leader_name(group)),
            is_in_quorum: group.is_some_and(|group| group.commit_ability == CommitAbility::Yes),
            is_reachable_by_peers: node.profile.id.as_ref().is_some_and(|id| reachable_ids.contains(id)),
            term_label: product.term_label,
            reachable_peers: list_peer_names(true),
            unreachable_peers: list_peer_names(false),
            ..NodeReport::from_unassigned_node(node.clone())
        }
    };
    leader_groups.nodes.iter().map(build_report).collect()
}
