//! Rules about leadership: committing groups, nodes outside the quorum, and undetected link failures.

use super::format_node_names;
use crate::{
    engine::diagnosis::groups::{CommitAbility, LeaderGroup, LeaderGroups, RespondingNode, list_connected_components},
    model::{
        capture::PollContext,
        diagnosis::{Finding, Severity, Verdict},
        request::UtcTime,
    },
    util::text::{format_duration, format_list, select_plural},
};
use itertools::Itertools;
use std::{collections::HashSet, time::Duration};

/// Longer than an election takes with default timeouts.
const MAX_ELECTION_DURATION: Duration = Duration::from_secs(60);
const WAIT_ADVICE: &str = "Change nothing. Watch for a minute: the cluster will converge by itself.";

pub fn check_missing_leader(leader_groups: &LeaderGroups, context: &PollContext, findings: &mut Vec<Finding>) {
    if leader_groups.responding_nodes.is_empty() || leader_groups.list_committing_groups().next().is_some() {
        return;
    }
    // `report_undetected_failures` covers a group that has enough votes but failed links.
    if leader_groups
        .groups
        .iter()
        .any(|group| group.has_quorum_votes() && !list_link_failures(leader_groups, group).is_empty())
    {
        return;
    }
    let get_elapsed_time = |time: UtcTime| (context.started_at - time).to_std().unwrap_or_default();
    let quorum_component = list_connected_components(&leader_groups.responding_nodes)
        .into_iter()
        .find(|component| can_elect_leader(component));
    let has_recent_leader = context
        .history
        .leader_observed_at
        .is_some_and(|observed_at| get_elapsed_time(observed_at) < MAX_ELECTION_DURATION);
    let nodes = leader_groups.responding_nodes.iter().map(|responder| responder.node);
    if let Some(component) = quorum_component
        .as_ref()
        .filter(|_| has_recent_leader || leader_groups.groups.iter().any(|group| group.leader_id.is_some()))
    {
        let message = format!(
            "An election is under way: {} can reach each other and hold a quorum.",
            format_node_names(component.iter().map(|responder| responder.node))
        );
        return findings.push(
            Finding::from_verdict(Verdict::Unsettled, "election", message).with_advice(WAIT_ADVICE).with_nodes(nodes),
        );
    }
    let rule = leader_groups.groups.iter().filter_map(LeaderGroup::get_quorum_rule).next();
    let reason = match (&quorum_component, rule) {
        (Some(component), _) => format!(
            "{} can reach each other and hold a quorum, yet have elected no leader",
            format_node_names(component.iter().map(|responder| responder.node))
        ),
        (None, Some(rule)) => {
            format!("a leader needs {} votes, and no group of connected nodes has that many", rule.get_required_count())
        }
        (None, None) => "no responding node reports a leader or a voter list".into(),
    };
    let leaderless_duration = context
        .history
        .leader_observed_at
        .or(context.history.observed_since)
        .map(get_elapsed_time)
        .filter(|&time| time >= MAX_ELECTION_DURATION);
    let duration_note = match leaderless_duration {
        Some(time) => format!("It has lasted {}, too long for an election.", format_duration(time)),
        None => "An election looks the same for up to a minute.".into(),
    };
    let finding = Finding::from_verdict(
        Verdict::NoQuorum,
        "no-quorum",
        format!("No side can commit: {reason}. This is an outage, not a split brain. {duration_note}"),
    )
    .with_advice(
        "Bring voters back, or repair the links between them. Forcing a quorum now could create a split brain.",
    );
    findings.push(finding.with_nodes(nodes).with_evidence(
        leader_groups.responding_nodes.iter().flat_map(|responder| responder.view.link_exchange_indices.clone()),
    ));
}

fn can_elect_leader(component: &[RespondingNode]) -> bool {
    let member_ids: HashSet<_> = component.iter().map(|responder| responder.id).collect();
    component
        .iter()
        .filter(|responder| responder.node.profile.can_lead)
        .filter_map(|responder| responder.view.quorum.as_ref())
        .any(|rule| rule.is_satisfied(|id| member_ids.contains(id), 0))
}

pub fn report_non_quorum_nodes(leader_groups: &LeaderGroups, term_label: &str, findings: &mut Vec<Finding>) {
    let Ok(committing_group) = leader_groups.list_committing_groups().exactly_one() else { return };
    let leader = leader_groups.get_leader_name(committing_group).unwrap_or_default();
    let is_same_cluster = |group: &&LeaderGroup| {
        group.get_identity().is_none() || group.get_identity() == committing_group.get_identity()
    };
    let other_groups: Vec<&LeaderGroup> = leader_groups
        .groups
        .iter()
        .filter(|group| group.commit_ability != CommitAbility::Yes)
        .filter(is_same_cluster)
        .collect();
    // If a member shares its id with a quorum member (a clone), the leader's link check refers to the quorum member.
    let quorum_ids = committing_group.list_node_ids();
    let is_joining = |responder: &&RespondingNode| {
        committing_group.get_representative().can_reach(responder.id) == Some(true)
            && !quorum_ids.contains(responder.id)
    };
    let (joining_nodes, partitioned_nodes): (Vec<&RespondingNode>, Vec<&RespondingNode>) = other_groups
        .iter()
        .flat_map(|group| &group.members)
        .filter(|member| !member.view.is_removed)
        .partition(is_joining);
    if !partitioned_nodes.is_empty() {
        let partitioned_nodes = partitioned_nodes.iter().map(|responder| responder.node);
        let message = format!(
            "{} {} partitioned. {leader} leads {} with a quorum, and only that side can commit.",
            format_node_names(partitioned_nodes.clone()),
            select_plural(partitioned_nodes.len(), "is", "are"),
            format_node_names(committing_group.list_nodes()),
        );
        let finding = Finding::from_verdict(Verdict::Partitioned, "cut-off", message)
            .with_advice("Keep clients off the partitioned nodes. Save any writes that only they hold, and then repair the link. Wipe nothing.");
        findings.push(finding.with_nodes(partitioned_nodes).with_nodes([committing_group.get_representative().node]));
    }
    if !joining_nodes.is_empty() {
        let joining_nodes = joining_nodes.iter().map(|responder| responder.node);
        let message = format!(
            "{leader} reaches {}, which {} not follow it yet.",
            format_node_names(joining_nodes.clone()),
            select_plural(joining_nodes.len(), "does", "do")
        );
        findings.push(
            Finding::from_verdict(Verdict::Unsettled, "joining", message)
                .with_advice(WAIT_ADVICE)
                .with_nodes(joining_nodes),
        );
    }
    for stale_leader in other_groups.iter().filter_map(|group| group.leader) {
        let terms_text = stale_leader.view.term.zip(committing_group.get_representative().view.term).map(
            |(local_term, peer_term)| {
                format!(" in {term_label} {local_term}, against {leader} in {term_label} {peer_term}")
            },
        );
        let message = format!(
            "{} still claims to lead{}, but it has no quorum.",
            stale_leader.get_name(),
            terms_text.unwrap_or_default()
        );
        let finding = Finding::new(Severity::Warning, "stale-leader", message)
            .with_advice("It steps down by itself. Until then its health and member list look better than they are.");
        findings.push(finding.with_nodes([stale_leader.node, committing_group.get_representative().node]));
    }
}

/// Each member of `group` that cannot reach peers it still lists, with the names of those peers.
fn list_link_failures<'a>(
    leader_groups: &LeaderGroups,
    group: &LeaderGroup<'a>,
) -> Vec<(RespondingNode<'a>, Vec<String>)> {
    let (Some(leader_id), member_ids) = (group.leader_id, group.list_node_ids()) else { return Vec::new() };
    // An unresponsive follower is not a link failure while the group can commit without it.
    let is_relevant = |id| {
        member_ids.contains(id)
            || id == leader_id
            || group.commit_ability != CommitAbility::Yes && leader_groups.get_responding_node(id).is_none()
    };
    let list_unreachable_peers = |member: &RespondingNode<'a>| -> Vec<String> {
        member
            .view
            .peer_reachability
            .iter()
            .filter(|(id, is_reachable)| !**is_reachable && is_relevant(id))
            .map(|(id, _)| leader_groups.get_node_name(id))
            .sorted()
            .collect()
    };
    group
        .members
        .iter()
        .map(|member| (*member, list_unreachable_peers(member)))
        .filter(|(_, unreachable_peers)| !unreachable_peers.is_empty())
        .collect()
}

pub fn report_undetected_failures(leader_groups: &LeaderGroups, findings: &mut Vec<Finding>) {
    for group in leader_groups.groups.iter().filter(|group| {
        group.leader_id.is_some() && (group.commit_ability == CommitAbility::Yes || group.has_quorum_votes())
    }) {
        let failures = list_link_failures(leader_groups, group);
        if !failures.is_empty() {
            let failures_text = failures
                .iter()
                .take(3)
                .map(|(member, unreachable_peers)| {
                    format!("{} cannot reach {}", member.get_name(), format_list(unreachable_peers))
                })
                .join("; ");
            let finding = Finding::from_verdict(
                Verdict::Unsettled,
                "link-down",
                format!("Links have failed and the cluster has not detected it yet: {failures_text}."),
            );
            let evidence = failures.iter().flat_map(|(member, _)| member.view.link_exchange_indices.clone());
            findings.push(
                finding
                    .with_advice(WAIT_ADVICE)
                    .with_addresses(failures.iter().map(|(member, _)| &member.node.address))
                    .with_evidence(evidence),
            );
        }
        let Some(leader) = group.leader.filter(|leader| !leader.view.members.is_empty()) else { continue };
        let unlisted_nodes: Vec<_> = group
            .members
            .iter()
            .filter(|member| !leader.view.members.contains_key(member.id))
            .map(|member| member.node)
            .collect();
        if !unlisted_nodes.is_empty() {
            let message = format!(
                "{} is followed by {}, which it does not list as a member.",
                leader.get_name(),
                format_node_names(unlisted_nodes.clone())
            );
            findings.push(
                Finding::from_verdict(Verdict::Unsettled, "not-listed", message)
                    .with_advice(WAIT_ADVICE)
                    .with_nodes(unlisted_nodes)
                    .with_nodes([leader.node]),
            );
        }
    }
}

pub fn report_lagging_nodes(leader_groups: &LeaderGroups, findings: &mut Vec<Finding>) {
    /// Exceeds the state changes that a busy cluster makes between two responses of one poll.
    const MAX_VERSION_LAG: u64 = 50;
    for (group, leader) in leader_groups.list_committing_groups().filter_map(|group| Some((group, group.leader?))) {
        let is_lagging = |member: &&RespondingNode| {
            let version_lag = leader
                .view
                .version
                .zip(member.view.version)
                .map_or(0, |(leader_version, member_version)| leader_version.saturating_sub(member_version));
            member.view.term < leader.view.term || version_lag > MAX_VERSION_LAG
        };
        let lagging_nodes: Vec<_> = group.members.iter().filter(is_lagging).map(|member| member.node).collect();
        if !lagging_nodes.is_empty() {
            let message = format!(
                "The cluster state on {} lags far behind that of its leader, {}.",
                format_node_names(lagging_nodes.clone()),
                leader.get_name()
            );
            let finding = Finding::from_verdict(Verdict::Degraded, "behind", message)
                .with_advice("Check for a slow disk or long pauses there.");
            findings.push(finding.with_nodes(lagging_nodes).with_nodes([leader.node]));
        }
    }
}
