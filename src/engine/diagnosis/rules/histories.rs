//! Rules that detect more than one history.

use super::format_node_names;
use crate::{
    engine::diagnosis::groups::{CommitAbility, LeaderGroup, LeaderGroups, RespondingNode},
    model::{
        capture::PollContext,
        diagnosis::{Finding, Severity, Verdict},
        view::{ClusterView, EMPTY_IDENTITY, NodeView, count_possible_voters},
    },
    util::text::{format_list, select_plural, truncate_line},
};
use itertools::Itertools;

const CHECK_LOGS_ADVICE: &str = "Do not heal yet. If the logs show two leaders at one time, this is a split brain.";

pub fn check_identities(leader_groups: &LeaderGroups, context: &PollContext, findings: &mut Vec<Finding>) {
    let identities: Vec<&String> = leader_groups.groups.iter().filter_map(LeaderGroup::get_identity).unique().collect();
    let list_matching_nodes = |identity: &String| {
        let responders = leader_groups
            .responding_nodes
            .iter()
            .filter(|responder| responder.view.identity.as_ref() == Some(identity));
        responders.map(|responder| responder.node).collect::<Vec<_>>()
    };
    let declared_identity =
        context.declared_membership.as_ref().and_then(|declared_identity| declared_identity.identity.as_ref());
    match identities.as_slice() {
        [_, _, ..] => {
            let clusters_text = identities
                .iter()
                .take(4)
                .map(|identity| format!("one on {}", format_node_names(list_matching_nodes(identity))))
                .join("; ");
            let message = format!(
                "There are {} separate clusters, with different identities: {clusters_text}.",
                identities.len()
            );
            let finding = Finding::from_verdict(Verdict::SplitBrain, "different-identities", message)
                .with_advice("They will never merge by themselves. Do not repair the network or restart anything until a side is chosen and the other is saved.");
            findings.push(
                finding.with_nodes(
                    identities.iter().flat_map(|identity| list_matching_nodes(identity).into_iter().take(3)),
                ),
            );
        }
        [single_identity]
            if *single_identity != EMPTY_IDENTITY
                && declared_identity.is_some_and(|declared_identity| declared_identity != *single_identity) =>
        {
            let verdict = if leader_groups.list_unresponsive_nodes().any(|node| !node.is_confirmed_down) {
                Verdict::Unknown
            } else {
                Verdict::Degraded
            };
            let message = format!(
                "The responding nodes have the identity {}, not the one in the cluster file.",
                truncate_line(single_identity, 40)
            );
            let finding = Finding::from_verdict(verdict, "undeclared-identity", message)
                .with_advice("The cluster was bootstrapped again or forced. If that was intended, regenerate the cluster file with `quorate init`.");
            findings.push(finding.with_nodes(list_matching_nodes(single_identity)));
        }
        _ => {}
    }
}

pub fn check_competing_leaders(leader_groups: &LeaderGroups, findings: &mut Vec<Finding>) {
    let get_leader_name = |group: &LeaderGroup| leader_groups.get_leader_name(group).unwrap_or_default();
    let groups_with_leader = leader_groups.groups.iter().filter(|group| group.leader_id.is_some());
    for (_, groups) in groups_with_leader
        .into_group_map_by(|group| group.get_identity())
        .into_iter()
        .sorted_by_key(|(identity, _)| *identity)
    {
        let committing_leaders: Vec<&LeaderGroup> = groups
            .iter()
            .copied()
            .filter(|group| {
                group.commit_ability == CommitAbility::Yes
                    || has_committed_in_partition(group, &groups)
                    || has_duplicate_term(group, &groups)
            })
            .collect();
        if committing_leaders.len() > 1 {
            let has_overlap = committing_leaders.iter().any(|group| {
                group.commit_ability != CommitAbility::Yes && group.get_representative().view.term.is_none()
            });
            let message = format!(
                "{} each act as leader, and each {}.{}",
                format_list(committing_leaders.iter().map(|group| get_leader_name(group))),
                if has_overlap || committing_leaders.iter().all(|group| group.commit_ability == CommitAbility::Yes) {
                    "counts a quorum by its own rule"
                } else {
                    "won a separate election"
                },
                if has_overlap {
                    " Their member lists overlap; a node is counted here for the leader that it reports."
                } else {
                    ""
                },
            );
            let finding = Finding::from_verdict(Verdict::SplitBrain, "rival-leaders", message)
                .with_advice("Do not heal or restart: when the sides reconnect, one side's writes are dropped, and you cannot choose which.");
            findings.push(finding.with_nodes(committing_leaders.iter().map(|group| group.get_representative().node)));
        }
    }
}

/// In a system without terms, a leaderless node may have followed a competing leader just before the poll.
pub fn check_former_leaders(leader_groups: &LeaderGroups, findings: &mut Vec<Finding>) {
    let voter_count = count_possible_voters(leader_groups.nodes.iter());
    let has_unsafe_quorum =
        |view: &NodeView| view.quorum.as_ref().is_some_and(|rule| rule.get_required_count() * 2 <= voter_count);
    let unsafe_nodes: Vec<&RespondingNode> = leader_groups
        .responding_nodes
        .iter()
        .filter(|responder| {
            responder.view.term.is_none() && responder.view.identity.is_some() && has_unsafe_quorum(responder.view)
        })
        .collect();
    if leader_groups.list_committing_groups().next().is_none()
        && !unsafe_nodes.is_empty()
        && !leader_groups
            .responding_nodes
            .iter()
            .filter(|responder| responder.view.identity.is_some())
            .map(|responder| &responder.view.members)
            .all_equal()
    {
        let message = "No side can commit now, but their last member lists differ and the quorum is below a majority, so two may have had leaders.";
        findings.push(
            Finding::from_verdict(Verdict::Unknown, "former-rival", message)
                .with_advice(CHECK_LOGS_ADVICE)
                .with_nodes(unsafe_nodes.iter().map(|responder| responder.node)),
        );
    }
    for group in leader_groups.list_committing_groups().filter(|group| group.get_representative().view.term.is_none()) {
        let leader = group.get_representative();
        let has_possible_commits = |RespondingNode { view, .. }: &&RespondingNode| {
            let is_partitioned =
                (has_unsafe_quorum(view) || has_unsafe_quorum(leader.view)) && !view.members.contains_key(leader.id);
            view.leader.is_none()
                && (is_partitioned || view.identity == leader.view.identity && view.version > leader.view.version)
        };
        let nodes: Vec<_> = leader_groups
            .responding_nodes
            .iter()
            .filter(has_possible_commits)
            .map(|responder| responder.node)
            .collect();
        if !nodes.is_empty() {
            let message = format!(
                "{} leads, but {} may have had another leader, and accepted writes under it.",
                leader.get_name(),
                format_node_names(nodes.clone())
            );
            let finding =
                Finding::from_verdict(Verdict::Unknown, "former-rival", message).with_advice(CHECK_LOGS_ADVICE);
            findings.push(finding.with_nodes(nodes).with_nodes([leader.node]));
        }
    }
}

/// One voter set elects at most one leader per term, so two leaders in one term imply separate elections.
fn has_duplicate_term(group: &LeaderGroup, groups: &[&LeaderGroup]) -> bool {
    let get_term = |group: &LeaderGroup| group.leader?.view.term;
    get_term(group).is_some()
        && groups.iter().filter(|other_group| get_term(other_group) == get_term(group)).count() > 1
}

/// Without terms, nothing fences a leader. A leader that has published a member list without a competing leader
/// has committed since the partition; a leader that still lists it has not yet detected the partition.
fn has_committed_in_partition(group: &LeaderGroup, groups: &[&LeaderGroup]) -> bool {
    let Some(leader) = group.leader.filter(|leader| leader.view.term.is_none()) else { return false };
    let members = &leader.view.members;
    let mut competing_leaders =
        groups.iter().filter_map(|other_group| other_group.leader_id).filter(|leader_id| *leader_id != leader.id);
    group.get_quorum_rule().is_some_and(|rule| rule.is_satisfied(|id| members.contains_key(id), 0))
        && competing_leaders.any(|leader_id| !members.contains_key(leader_id))
}

pub fn report_divergent_replicas(cluster_view: &ClusterView, findings: &mut Vec<Finding>) {
    const MAX_DETAILED_MISMATCHES: usize = 5;
    let mismatches = &cluster_view.data_check.mismatches;
    for mismatch in mismatches.iter().take(MAX_DETAILED_MISMATCHES) {
        let groups = mismatch.groups.iter().map(|group| {
            format!(
                "{} on {}",
                group.description,
                format_node_names(cluster_view.nodes.iter().filter(|node| group.nodes.contains(&node.address)))
            )
        });
        let has_primary = mismatch.includes_primary(cluster_view.nodes.iter());
        let groups = groups
            .enumerate()
            .map(|(index, text)| if index == 0 && has_primary { format!("{text} (with the primary)") } else { text })
            .join("; ");
        let message =
            format!("One cluster, but the replicas of {} differ: {groups}.", truncate_line(&mismatch.shard_label, 100));
        let finding = Finding::from_verdict(Verdict::Diverged, "copies-differ", message).with_advice(
            "Reads depend on which replica responds, and this will not repair itself. Save the divergent replica, then rebuild it.",
        );
        findings.push(
            finding
                .with_addresses(mismatch.groups.iter().flat_map(|group| &group.nodes))
                .with_evidence(mismatch.exchange_indices.iter().copied()),
        );
    }
    if let Some(remaining_mismatches) =
        mismatches.get(MAX_DETAILED_MISMATCHES..).filter(|remaining_mismatches| !remaining_mismatches.is_empty())
    {
        let message = format!(
            "Replicas also differ in {}.",
            format_list(remaining_mismatches.iter().map(|mismatch| truncate_line(&mismatch.shard_label, 100)))
        );
        findings.push(
            Finding::from_verdict(Verdict::Diverged, "copies-differ", message)
                .with_evidence(remaining_mismatches.iter().flat_map(|mismatch| mismatch.exchange_indices.clone())),
        );
    }
}

pub fn check_duplicate_node_ids(leader_groups: &LeaderGroups, findings: &mut Vec<Finding>) {
    let nodes_by_id = leader_groups.responding_nodes.iter().into_group_map_by(|responder| responder.id).into_iter();
    for (id, duplicates) in nodes_by_id.filter(|(_, duplicates)| duplicates.len() > 1).sorted_by_key(|(id, _)| *id) {
        let message = format!(
            "{} are separate processes with one node id ({}): a data directory was cloned. They count as one vote, and cannot both join.",
            format_list(duplicates.iter().map(|duplicate| format!(
                "{} at {}",
                duplicate.get_name(),
                duplicate.node.address
            ))),
            truncate_line(&id.0, 40),
        );
        let finding = Finding::from_verdict(Verdict::Degraded, "cloned-node-id", message).with_advice(
            "Identify the clone, stop it, move its data aside and start it empty. Do not lower the quorum.",
        );
        findings.push(
            Finding { severity: Severity::Critical, ..finding }
                .with_nodes(duplicates.iter().map(|duplicate| duplicate.node)),
        );
    }
}

pub fn report_state_flags(leader_groups: &LeaderGroups, findings: &mut Vec<Finding>) {
    for group in &leader_groups.groups {
        let (representative, node_names) = (group.get_representative(), format_node_names(group.list_nodes()));
        if representative.view.is_forced == Some(true) {
            let message = format!("The cluster on {node_names} was created by a forced quorum at an unknown time.");
            findings.push(Finding::new(Severity::Warning, "forced-quorum", message).with_nodes([representative.node]));
        }
        if representative.view.is_write_blocked {
            let message = format!(
                "{node_names} {} writes: a block or a lock is set.",
                select_plural(group.members.len(), "refuses", "refuse")
            );
            findings.push(Finding::new(Severity::Info, "writes-blocked", message).with_nodes([representative.node]));
        }
    }
}
