//! Builds the `ClusterSide` summaries that the operator compares.

use super::{
    groups::{CommitAbility, LeaderGroup, LeaderGroups, RespondingNode},
    membership::is_forced_fork,
};
use crate::model::{
    address::Address,
    diagnosis::{ClusterSide, Membership, SideOrigin},
    view::{NodeDataStats, ReplicaMismatch},
};
use itertools::Itertools;
use std::collections::{BTreeMap, BTreeSet};

/// Maps `index` to A through Z, then AA, AB and so on.
fn format_side_id(index: usize) -> String {
    let last_letter = char::from(b'A' + (index % 26) as u8);
    if index < 26 { last_letter.into() } else { format!("{}{last_letter}", format_side_id(index / 26 - 1)) }
}

fn build_side(
    index: usize,
    members: &[RespondingNode],
    group: &LeaderGroup,
    leader_groups: &LeaderGroups,
    membership: &Membership,
) -> ClusterSide {
    let view = group.get_representative().view;
    let nodes: Vec<Address> = members.iter().map(|member| member.node.address.clone()).collect();
    let data_stats = members.iter().map(|member| member.view.data_stats.as_ref());
    ClusterSide {
        id: format_side_id(index),
        leader_name: leader_groups.get_leader_name(group),
        node_names: members.iter().map(|member| member.get_name().into()).collect(),
        identity: view.identity.clone(),
        term: view.term,
        has_quorum: group.commit_ability == CommitAbility::Yes,
        vote_count: (membership.voter_count > 0).then(|| membership.count_votes(&nodes)),
        has_intended_quorum: membership.is_quorum(members, leader_groups),
        origin: SideOrigin::Shared,
        // A node without a cluster identity has not loaded its data.
        record_count: view.identity.as_ref().and(
            data_stats
                .clone()
                .map(|data_stats| data_stats.filter(|data_stats| !data_stats.is_uncounted))
                .collect::<Option<Vec<_>>>()
                .map(count_records),
        ),
        primary_count: data_stats.flatten().map(|data_stats| data_stats.primary_count).sum(),
        dataset_count: view.datasets.as_ref().map(|datasets| datasets.len()),
        exclusive_datasets: Vec::new(),
        is_write_blocked: view.is_write_blocked,
        has_missing_data: view.has_missing_data,
        nodes,
    }
}

fn count_records(data_stats: Vec<&NodeDataStats>) -> u64 {
    let max_counts = data_stats.into_iter().flat_map(|data_stats| &data_stats.record_counts).into_grouping_map().max();
    max_counts.into_values().fold(0, |sum, &record_count| sum.saturating_add(record_count))
}

pub fn list_sides_by_leader(
    leader_groups: &LeaderGroups,
    membership: &Membership,
    declared_identity: Option<&String>,
) -> Vec<ClusterSide> {
    let has_single_identity = leader_groups.groups.iter().filter_map(LeaderGroup::get_identity).all_equal();
    let has_forced_group = leader_groups.groups.iter().any(|group| is_forced_fork(group, leader_groups));
    // When a large cluster splits into many groups, they share one dataset list: deduplicate by pointer.
    let dataset_lists: Vec<_> = leader_groups
        .groups
        .iter()
        .filter_map(|group| group.get_representative().view.datasets.as_ref())
        .unique_by(|dataset_list| std::sync::Arc::as_ptr(dataset_list))
        .collect();
    let occurrence_counts = dataset_lists.iter().flat_map(|dataset_list| dataset_list.keys()).counts();
    let describe_group = |(index, group): (usize, &LeaderGroup)| {
        let origin = match group.get_identity() {
            None => SideOrigin::Unknown,
            Some(_) if has_single_identity && is_forced_fork(group, leader_groups) => SideOrigin::Forced,
            Some(_) if has_single_identity && has_forced_group => SideOrigin::Original,
            Some(_) if has_single_identity => SideOrigin::Shared,
            identity if identity == declared_identity => SideOrigin::Original,
            Some(_) if is_forced_fork(group, leader_groups) => SideOrigin::Forced,
            Some(_)
                if leader_groups.groups.iter().any(|other_group| {
                    is_created_later(group, other_group) || has_replaced_voters_of(group, other_group, leader_groups)
                }) =>
            {
                SideOrigin::CreatedLater
            }
            Some(_) if group.get_representative().view.is_forced.is_none() => SideOrigin::Unread,
            Some(_) if declared_identity.is_some() => SideOrigin::Unknown,
            Some(_) => SideOrigin::Original,
        };
        let local_datasets = group
            .get_representative()
            .view
            .datasets
            .iter()
            .filter(|_| dataset_lists.len() > 1)
            .flat_map(|datasets| datasets.iter());
        let exclusive_datasets = local_datasets
            .filter(|(id, _)| occurrence_counts.get(id) == Some(&1))
            .map(|(_, dataset)| dataset.name.clone())
            .sorted()
            .collect();
        ClusterSide {
            origin,
            exclusive_datasets,
            ..build_side(index, &group.members, group, leader_groups, membership)
        }
    };
    let mut sides: Vec<ClusterSide> = leader_groups.groups.iter().enumerate().map(describe_group).collect();
    // At most one identity can be the original.
    if !sides.iter().filter(|side| side.origin == SideOrigin::Original).map(|side| &side.identity).all_equal() {
        sides
            .iter_mut()
            .filter(|side| side.origin == SideOrigin::Original)
            .for_each(|side| side.origin = SideOrigin::Unknown);
    }
    sides
}

/// Whether `other_group` lists no voter of `group` and is missing at least as many voters, which means that those nodes
/// were wiped and bootstrapped as a new cluster. Creation times cannot show this, because restored data keeps them.
fn has_replaced_voters_of(group: &LeaderGroup, other_group: &LeaderGroup, leader_groups: &LeaderGroups) -> bool {
    let count_missing_voters = |group: &LeaderGroup| {
        group.get_quorum_rule().map_or(0, |rule| {
            rule.list_voters().iter().filter(|id| leader_groups.get_responding_node(id).is_none()).count()
        })
    };
    let Some(peer_voter_ids) = other_group
        .get_quorum_rule()
        .map(|rule| rule.list_voters())
        .filter(|_| other_group.get_identity().is_some() && other_group.get_identity() != group.get_identity())
    else {
        return false;
    };
    let voters: Vec<&RespondingNode> =
        group.members.iter().filter(|member| member.node.profile.can_vote == Some(true)).collect();
    count_missing_voters(group) == 0
        && (1..=count_missing_voters(other_group)).contains(&voters.len())
        && !voters.iter().any(|voter| peer_voter_ids.contains(voter.id))
}

fn is_created_later(group: &LeaderGroup, other_group: &LeaderGroup) -> bool {
    let (Some(local_datasets), Some(peer_datasets)) =
        (&group.get_representative().view.datasets, &other_group.get_representative().view.datasets)
    else {
        return false;
    };
    let get_min_created_ms = |datasets: &BTreeMap<_, crate::model::view::DatasetDescriptor>| {
        datasets.values().filter_map(|dataset| dataset.created_at_ms).min()
    };
    let is_newer = get_min_created_ms(peer_datasets).is_some_and(|peer_created_ms| {
        get_min_created_ms(local_datasets).is_none_or(|local_created_ms| local_created_ms > peer_created_ms)
    });
    group.get_identity() != other_group.get_identity()
        && is_newer
        && !local_datasets.keys().any(|id| peer_datasets.contains_key(id))
}

/// Returns the sides formed by identical replicas, and the reason, if any, that no side can be recommended.
pub fn list_sides_by_replica(
    mismatches: &[ReplicaMismatch],
    leader_groups: &LeaderGroups,
    membership: &Membership,
) -> (Vec<ClusterSide>, Option<String>) {
    let mut divergent_nodes: BTreeSet<&Address> = BTreeSet::new();
    let mut uncertainty = None;
    let list_max_sizes =
        |mismatch: &'_ ReplicaMismatch| mismatch.groups.iter().map(|group| group.nodes.len()).max_set();
    let (majority_mismatches, tied_mismatches): (Vec<&ReplicaMismatch>, Vec<&ReplicaMismatch>) =
        mismatches.iter().partition(|mismatch| list_max_sizes(mismatch).len() == 1);
    for mismatch in majority_mismatches {
        let max_group_size = list_max_sizes(mismatch)[0];
        divergent_nodes.extend(
            mismatch.groups.iter().filter(|group| group.nodes.len() < max_group_size).flat_map(|group| &group.nodes),
        );
    }
    for mismatch in tied_mismatches {
        let unexplained_nodes = mismatch
            .groups
            .iter()
            .filter(|group| !group.nodes.iter().any(|node| divergent_nodes.contains(node)))
            .skip(1);
        let unexplained_nodes: Vec<&Address> = unexplained_nodes.flat_map(|group| &group.nodes).collect();
        if !unexplained_nodes.is_empty() {
            uncertainty = Some(format!("the replicas of {} tie, so there is no majority", mismatch.shard_label));
        }
        divergent_nodes.extend(unexplained_nodes);
    }
    let is_primary_divergent = |mismatch: &&ReplicaMismatch| {
        mismatch.groups.iter().take(1).flat_map(|group| &group.nodes).all(|node| divergent_nodes.contains(node))
    };
    if let Some(mismatch) = mismatches.iter().find(is_primary_divergent) {
        uncertainty = Some(format!(
            "the primary of {} is the divergent replica: it has the newest writes but is in the minority",
            mismatch.shard_label
        ));
    }
    let list_nodes = || leader_groups.groups.iter().flat_map(LeaderGroup::list_nodes);
    if let Some(mismatch) = mismatches.iter().find(|mismatch| !mismatch.includes_primary(list_nodes())) {
        uncertainty =
            Some(format!("the primary replica of {} could not be compared with the others", mismatch.shard_label));
    }
    let has_divergent_node =
        |group: &&LeaderGroup| group.list_nodes().any(|node| divergent_nodes.contains(&node.address));
    let Some(group) = leader_groups.groups.iter().find(has_divergent_node) else { return (Vec::new(), uncertainty) };
    // Divergent replicas can also differ from each other.
    let get_grouping_key = |member: &RespondingNode| {
        let group_indices = mismatches
            .iter()
            .map(|mismatch| mismatch.groups.iter().position(|group| group.nodes.contains(&member.node.address)));
        divergent_nodes.contains(&member.node.address).then(|| group_indices.collect_vec())
    };
    let mut sides = Vec::new();
    for (grouping_key, members) in
        group.members.iter().copied().into_group_map_by(get_grouping_key).into_iter().sorted_by(|a, b| a.0.cmp(&b.0))
    {
        let origin = if grouping_key.is_some() { SideOrigin::DivergentReplica } else { SideOrigin::Shared };
        let member_ids: BTreeSet<_> = members.iter().map(|member| member.id).collect();
        let has_quorum = group.get_quorum_rule().is_some_and(|rule| rule.is_satisfied(|id| member_ids.contains(id), 0));
        // Each side stores only part of one cluster's data, so record totals are not comparable.
        sides.push(ClusterSide {
            origin,
            has_quorum,
            record_count: None,
            ..build_side(sides.len(), &members, group, leader_groups, membership)
        });
    }
    (sides, uncertainty)
}
