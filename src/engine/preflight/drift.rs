//! Detects differences between the cluster and the cluster file, which is authoritative during an incident.

use super::PreflightReport;
use crate::{
    engine::poll::PollResult,
    model::{
        capture::DeclaredMembership,
        diagnosis::{NodeReport, Severity::*},
        view::{EMPTY_IDENTITY, NodeStatus},
    },
};

const REGENERATE_ADVICE: &str = "If that was intended, regenerate the file with `quorate init`.";

pub fn audit_drift(poll: &PollResult, declared_membership: &DeclaredMembership, report: &mut PreflightReport) {
    let list_nodes = || poll.diagnosis.nodes.iter();
    let find_declared_profile = |node: &NodeReport| {
        poll.capture
            .context
            .targets
            .iter()
            .find(|target| node.has_address(&target.endpoint.address))?
            .cached_profile
            .as_ref()
    };
    let list_responding_nodes = || list_nodes().filter(|node| node.status == NodeStatus::Responded);
    let has_different_identity = |node: &&NodeReport| {
        node.identity
            .as_ref()
            .zip(declared_membership.identity.as_ref())
            .is_some_and(|(actual, expected)| actual != expected && actual != EMPTY_IDENTITY)
    };
    report.add_node_finding(
        Critical,
        "drift-identity",
        list_responding_nodes().filter(has_different_identity),
        "The cluster on {} has another identity than the cluster file, so it would not count as the original in a split.",
        REGENERATE_ADVICE,
    );
    report.add_node_finding(
        Warning,
        "drift-member",
        list_responding_nodes().filter(|node| find_declared_profile(node).is_none()),
        "The cluster file lacks {}, which no command could then reach.",
        REGENERATE_ADVICE,
    );
    report.add_node_finding(
        Warning,
        "drift-gone",
        list_nodes()
            .filter(|node| node.view.is_none() && !node.is_reachable_by_peers && find_declared_profile(node).is_some()),
        "The cluster file has {}, which neither this machine nor the cluster can reach.",
        REGENERATE_ADVICE,
    );
    let is_declared_voter = |node: &NodeReport| declared_membership.voters.iter().any(|voter| node.has_address(voter));
    let vote_mismatches = list_responding_nodes().filter(|node| {
        find_declared_profile(node).is_some()
            && node.profile.can_vote.is_some_and(|can_vote| can_vote != is_declared_voter(node))
    });
    report.add_node_finding(
        Warning,
        "drift-votes",
        vote_mismatches,
        "The vote of {} differs from the cluster file, so votes would be miscounted in a split.",
        REGENERATE_ADVICE,
    );
    let has_changed_zone = |node: &&NodeReport| {
        find_declared_profile(node)
            .and_then(|profile| profile.zone.as_ref())
            .zip(node.profile.zone.as_ref())
            .is_some_and(|(declared_zone, current_zone)| declared_zone != current_zone)
    };
    report.add_node_finding(
        Warning,
        "drift-zone",
        list_responding_nodes().filter(has_changed_zone),
        "The zone of {} is not the one in the cluster file.",
        REGENERATE_ADVICE,
    );
}
