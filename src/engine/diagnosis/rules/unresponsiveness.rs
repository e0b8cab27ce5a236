//! Rules about missing responses. An unresponsive node may still be running.

use super::format_node_names;
use crate::{
    engine::diagnosis::groups::{CommitAbility, LeaderGroups},
    model::{
        capture::PollContext,
        diagnosis::{Finding, Severity, Verdict},
        view::{ClusterNode, ClusterView, NodeStatus, QuorumRule},
    },
    util::text::{format_count, format_list, select_plural},
};
use itertools::Itertools;

const UNRESPONSIVE_ADVICE: &str = "Poll them from a host that reaches them, or check the processes on their hosts.";

pub fn check_addresses(cluster_view: &ClusterView, leader_groups: &LeaderGroups, findings: &mut Vec<Finding>) {
    let is_explained = |node: &ClusterNode| {
        cluster_view
            .findings
            .iter()
            .any(|finding| finding.implied_verdict == Some(Verdict::Unknown) && finding.nodes.contains(&node.address))
    };
    for node in leader_groups.nodes.iter().filter(|node| node.status == NodeStatus::Shared && !is_explained(node)) {
        let is_fully_polled = node.backend_node_ids.iter().all(|id| leader_groups.get_responding_node(id).is_some())
            && leader_groups.list_unresponsive_nodes().next().is_none();
        let message = format!("{} is a load balancer: more than one node responds there", node.address);
        let finding = if is_fully_polled && !leader_groups.responding_nodes.is_empty() {
            Finding::new(
                Severity::Info,
                "load-balancer",
                format!("{message}. The nodes were polled at their own addresses instead."),
            )
        } else {
            Finding::from_verdict(
                Verdict::Unknown,
                "load-balancer",
                format!("{message}, so its responses mix the views of several nodes."),
            )
            .with_advice("Give each node's own address, or one port-forward per node.")
        };
        findings.push(finding.with_nodes([node]));
    }
    for node in leader_groups.nodes.iter().filter(|node| node.status == NodeStatus::Foreign) {
        let message = format!(
            "{} at {} is excluded: {}.",
            node.get_name(),
            node.address,
            node.error_message.as_deref().unwrap_or_default()
        );
        let verdict = if node.is_user_supplied { Verdict::Unknown } else { Verdict::Degraded };
        findings.push(
            Finding::from_verdict(verdict, "other-cluster", message)
                .with_advice("Check the address, and that node's cluster name.")
                .with_nodes([node]),
        );
    }
}

/// Counts the possible voters in `nodes`. A user-supplied hostname with no known node id may be an alias of a
/// discovered node, so only the larger of those two counts is added.
fn count_voters<'a>(nodes: impl Iterator<Item = &'a ClusterNode>) -> usize {
    let (mut confirmed_count, mut supplied_count, mut discovered_count) = (0, 0, 0);
    for node in nodes.filter(|node| node.is_possible_voter()) {
        match (node.is_user_supplied, node.profile.id.is_some()) {
            (true, true) => confirmed_count += 1,
            (true, false) if !node.address.is_ip() => supplied_count += 1,
            (true, false) => confirmed_count += 1,
            (false, _) => discovered_count += 1,
        }
    }
    confirmed_count + usize::max(supplied_count, discovered_count)
}

/// Counts the voters of `rule` that match no node: neither an unresponsive node nor one restarted with a new id.
fn count_unlocated_voters(leader_groups: &LeaderGroups, rule: &QuorumRule) -> usize {
    let voters = rule.list_voters();
    let missing_count = voters.iter().filter(|id| leader_groups.get_responding_node(id).is_none()).count();
    let unlisted_voters = leader_groups
        .responding_nodes
        .iter()
        .filter(|responder| responder.node.profile.can_vote == Some(true) && !voters.contains(responder.id));
    missing_count.saturating_sub(count_voters(leader_groups.list_unresponsive_nodes()) + unlisted_voters.count())
}

/// The maximum count of voters with no known address, over the state and configuration of every responding node.
pub fn count_max_unlocated_voters(leader_groups: &LeaderGroups) -> usize {
    let located_count = leader_groups.nodes.iter().filter(|node| node.is_possible_voter()).count();
    let expected_counts = leader_groups
        .responding_nodes
        .iter()
        .map(|responder| responder.view.expected_voter_count.saturating_sub(located_count));
    list_quorum_rules(leader_groups)
        .map(|rule| count_unlocated_voters(leader_groups, rule))
        .chain(expected_counts)
        .max()
        .unwrap_or(0)
}

/// The quorum rules of all responding nodes. A node that was partitioned early has an outdated rule.
fn list_quorum_rules<'a>(leader_groups: &LeaderGroups<'a>) -> impl Iterator<Item = &'a QuorumRule> {
    leader_groups.responding_nodes.iter().filter_map(|responder| responder.view.quorum.as_ref()).dedup()
}

/// Reports responding nodes that list no peers although there is evidence of a larger cluster.
pub fn check_partial_view(leader_groups: &LeaderGroups, context: &PollContext, findings: &mut Vec<Finding>) {
    /// A cluster with fewer voters cannot tolerate the failure of one.
    const MIN_FAULT_TOLERANT_VOTERS: usize = 3;
    let list_views = || leader_groups.responding_nodes.iter().map(|responder| responder.view);
    let voter_count = leader_groups.nodes.iter().filter(|node| node.is_possible_voter()).count();
    if leader_groups.responding_nodes.is_empty()
        || context.declared_membership.is_some()
        || leader_groups.nodes.iter().any(|node| node.is_confirmed_down)
    {
        return;
    }
    let has_no_peers = list_views().all(|view| view.configured_voters.len() < 2);
    let has_no_cluster = list_views().all(|view| view.identity.is_none())
        && voter_count
            < list_quorum_rules(leader_groups)
                .map(QuorumRule::get_required_count)
                .max()
                .unwrap_or(MIN_FAULT_TOLERANT_VOTERS);
    let reason =
        if list_views().any(|view| view.expected_voter_count >= 2 * voter_count && view.expected_voter_count > 0) {
            "their configuration lists at least twice as many voters as could be found"
        } else if has_no_peers && has_no_cluster {
            "they report no cluster and no peers to poll"
        } else if has_no_peers
            && voter_count < MIN_FAULT_TOLERANT_VOTERS
            && list_views().any(|view| view.is_forced == Some(true))
        {
            "it was split from a cluster by a forced quorum, and reports no peers to poll"
        } else {
            return;
        };
    let nodes = leader_groups.responding_nodes.iter().map(|responder| responder.node);
    let message =
        format!("The view from {} may be only part of the cluster: {reason}.", format_node_names(nodes.clone()));
    findings.push(
        Finding::from_verdict(Verdict::Unknown, "narrow-view", message)
            .with_advice("Give the other nodes' addresses.")
            .with_nodes(nodes),
    );
}

/// Reports when the unresponsive nodes could form a separate cluster with a quorum.
pub fn check_unobserved_quorum(leader_groups: &LeaderGroups, findings: &mut Vec<Finding>) {
    let reachable_ids = leader_groups.list_reachable_ids();
    let (peer_reachable_nodes, unobserved_nodes): (Vec<&ClusterNode>, Vec<&ClusterNode>) = leader_groups
        .list_unresponsive_nodes()
        .partition(|node| node.profile.id.as_ref().is_some_and(|id| reachable_ids.contains(id)));
    let unobserved_voter_count = count_voters(unobserved_nodes.iter().copied().filter(|node| !node.is_confirmed_down));
    let known_voter_count = leader_groups
        .responding_nodes
        .iter()
        .map(|responder| responder.node)
        .chain(peer_reachable_nodes)
        .filter(|node| node.is_possible_voter())
        .count();
    let node_names = if unobserved_nodes.is_empty() {
        "voters with no known address".into()
    } else {
        format_node_names(unobserved_nodes.iter().copied())
    };
    let message = if leader_groups.responding_nodes.is_empty() {
        let Some(first_node) = unobserved_nodes.first() else { return };
        let sample_error =
            format!("{}: {}", first_node.address, first_node.error_message.as_deref().unwrap_or_default());
        let finding =
            Finding::from_verdict(Verdict::Unknown, "no-answer", format!("No node returned its view. {sample_error}."));
        return findings.push(
            finding
                .with_advice("Check the address and port, and try from a host that reaches the nodes.")
                .with_nodes(unobserved_nodes),
        );
    } else if leader_groups.list_committing_groups().next().is_some() {
        if unobserved_voter_count == 0 || unobserved_voter_count < known_voter_count {
            return;
        }
        format!("Too few nodes respond: nothing is known of {node_names}, so this may be the smaller side of a split.")
    } else if let Some(group) = leader_groups.groups.iter().find(|group| group.commit_ability == CommitAbility::Unknown)
    {
        format!(
            "Whether {} has a quorum depends on {node_names}.",
            leader_groups.get_leader_name(group).unwrap_or_default()
        )
    } else {
        let can_commit = match list_quorum_rules(leader_groups).next() {
            Some(_) => list_quorum_rules(leader_groups).any(|rule| {
                rule.is_satisfied(|_| false, unobserved_voter_count + count_unlocated_voters(leader_groups, rule))
            }),
            None => unobserved_voter_count > 0 && unobserved_voter_count >= known_voter_count,
        };
        if !can_commit {
            return;
        }
        format!(
            "No responding node has a working leader, and {node_names} could hold an unobserved quorum. If they are down, this is lost quorum."
        )
    };
    findings.push(
        Finding::from_verdict(Verdict::Unknown, "too-few-answers", message)
            .with_advice(UNRESPONSIVE_ADVICE)
            .with_nodes(unobserved_nodes),
    );
}

pub fn report_unresponsive_nodes(leader_groups: &LeaderGroups, findings: &mut Vec<Finding>) {
    let reachable_ids = leader_groups.list_reachable_ids();
    let get_grouping_key = |node: &&ClusterNode| {
        (node.profile.id.as_ref().is_some_and(|id| reachable_ids.contains(id)), node.status, node.error_message.clone())
    };
    let (confirmed_down_nodes, unexplained_nodes): (Vec<&ClusterNode>, Vec<&ClusterNode>) =
        leader_groups.list_unresponsive_nodes().partition(|node| node.is_confirmed_down);
    for ((is_peer_reachable, status, error_message), nodes) in
        unexplained_nodes.into_iter().into_group_map_by(get_grouping_key).into_iter().sorted_by(|a, b| a.0.cmp(&b.0))
    {
        let message = format!(
            "The view of {} is unknown: {}.",
            format_node_names(nodes.iter().copied()),
            error_message.unwrap_or_default()
        );
        let pronoun = select_plural(nodes.len(), "it", "them");
        let finding = match status {
            _ if is_peer_reachable => Finding::from_verdict(
                Verdict::Degraded,
                "seen-by-peers",
                format!("{message} The cluster still reaches {pronoun}."),
            )
            .with_advice("The fault is between this machine and the node, not inside the cluster."),
            NodeStatus::Denied => Finding::from_verdict(Verdict::Unknown, "denied", message)
                .with_advice("A node that denies access is running, and may have a leader of its own."),
            NodeStatus::Refused => Finding::from_verdict(Verdict::Degraded, "refused", message)
                .with_advice("A closed port is not proof of a stopped process: check on the host."),
            NodeStatus::TimedOut => Finding::from_verdict(Verdict::Degraded, "timed-out", message)
                .with_advice("A paused or partitioned node is still running: check on the host."),
            NodeStatus::Unreachable => Finding::from_verdict(Verdict::Degraded, "unreachable", message),
            _ => Finding::from_verdict(Verdict::Degraded, "unreadable", message),
        };
        findings.push(finding.with_nodes(nodes));
    }
    if !confirmed_down_nodes.is_empty() {
        let message = format!(
            "{} {} stopped or fenced intentionally.",
            format_node_names(confirmed_down_nodes.iter().copied()),
            select_plural(confirmed_down_nodes.len(), "is", "are")
        );
        findings
            .push(Finding::from_verdict(Verdict::Degraded, "accounted-for", message).with_nodes(confirmed_down_nodes));
    }
    for group in leader_groups.list_committing_groups() {
        let Some(rule) = group.get_quorum_rule().filter(|rule| count_unlocated_voters(leader_groups, rule) > 0) else {
            continue;
        };
        let missing_names = rule
            .list_voters()
            .into_iter()
            .filter(|id| leader_groups.get_responding_node(id).is_none())
            .map(|id| leader_groups.get_node_name(id));
        let count_text = format_count(count_unlocated_voters(leader_groups, rule), "voter is", "voters are");
        let finding = Finding::from_verdict(
            Verdict::Degraded,
            "absent-voter",
            format!("{count_text} missing, with no known address: {}.", format_list(missing_names)),
        );
        findings.push(
            finding
                .with_advice("Give every node's address, so that each can be polled.")
                .with_nodes([group.get_representative().node]),
        );
    }
}
