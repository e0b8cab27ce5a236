//! Determines the intended voters. Each side of a split brain may report a different voter list.

use super::groups::{LeaderGroup, LeaderGroups, RespondingNode};
use crate::model::{
    address::Address,
    capture::DeclaredMembership,
    diagnosis::{Membership, MembershipSource},
    view::{ClusterNode, QuorumClause, QuorumRule},
};
use itertools::Itertools;
use std::collections::BTreeSet;

impl Membership {
    pub fn from_groups(leader_groups: &LeaderGroups, declared_membership: Option<&DeclaredMembership>) -> Self {
        Self {
            unlocated_count: super::rules::count_max_unlocated_voters(leader_groups),
            ..Self::resolve_intended_voters(leader_groups, declared_membership)
        }
    }

    fn resolve_intended_voters(leader_groups: &LeaderGroups, declared_membership: Option<&DeclaredMembership>) -> Self {
        if let Some(declared_membership) =
            declared_membership.filter(|declared_membership| !declared_membership.voters.is_empty())
        {
            let resolve_address = |address: &Address| {
                leader_groups
                    .nodes
                    .iter()
                    .find(|node| node.has_address(address))
                    .map_or(address, |node| &node.address)
                    .clone()
            };
            let voters: BTreeSet<Address> = declared_membership.voters.iter().map(resolve_address).collect();
            return Self {
                source: MembershipSource::Declared,
                voter_count: voters.len(),
                voters,
                source_description: "the cluster file",
                unlocated_count: 0,
            };
        }
        // With one history and one committing group, that group's voter list is current, whatever changed earlier.
        let has_single_history = leader_groups.groups.iter().filter_map(LeaderGroup::get_identity).all_equal();
        let committing_group = leader_groups.list_committing_groups().exactly_one().ok().filter(|group| {
            has_single_history
                && group.get_representative().view.term.is_some()
                && !is_forced_fork(group, leader_groups)
        });
        let trusted_groups: Vec<&LeaderGroup> = match committing_group {
            Some(committing_group) => vec![committing_group],
            None => leader_groups.groups.iter().filter(|group| !is_forced_fork(group, leader_groups)).collect(),
        };
        let eligible_nodes: Vec<&ClusterNode> = leader_groups
            .responding_nodes
            .iter()
            .map(|responder| responder.node)
            .filter(|node| node.profile.can_vote == Some(true))
            .collect();
        let reported_lists = trusted_groups.iter().filter_map(|group| {
            get_voter_list(
                group,
                leader_groups,
                &eligible_nodes,
                committing_group.is_some() || leader_groups.groups.len() == 1,
            )
        });
        let configured_lists =
            trusted_groups.iter().flat_map(|group| &group.members).map(|member| &member.view.configured_voters);
        let configured_lists = configured_lists
            .filter(|voters| !voters.is_empty() && eligible_nodes.iter().all(|node| voters.contains(&node.address)));
        let configured_lists = configured_lists.map(|voters| ((**voters).clone(), voters.len()));
        let infer_membership = |voter_lists: BTreeSet<(BTreeSet<Address>, usize)>, basis| {
            let (voters, voter_count) = voter_lists.into_iter().exactly_one().ok()?;
            Some(Self {
                source: MembershipSource::Inferred,
                voters,
                voter_count,
                source_description: basis,
                unlocated_count: 0,
            })
        };
        infer_membership(reported_lists.collect(), "the voter list that covers every side")
            .or_else(|| infer_membership(configured_lists.collect(), "the peers in the nodes' configuration"))
            .unwrap_or(Self { source_description: "no side's list covers the others", ..Self::default() })
    }

    /// Whether `members` form a quorum under the intended quorum rule, which may be weighted.
    pub(super) fn is_quorum(&self, members: &[RespondingNode], leader_groups: &LeaderGroups) -> bool {
        let is_intended_rule = |rule: &&QuorumRule| {
            let located_voters = rule.list_voters().into_iter().filter_map(|id| leader_groups.get_responding_node(id));
            rule.clauses.iter().any(QuorumClause::is_weighted)
                && rule.list_voters().len() == self.voter_count
                && located_voters.into_iter().all(|voter| self.voters.contains(&voter.node.address))
        };
        match leader_groups.groups.iter().filter_map(LeaderGroup::get_quorum_rule).find(is_intended_rule) {
            Some(rule) => rule.is_satisfied(|id| members.iter().any(|member| member.id == id), 0),
            None => {
                self.voter_count > 0
                    && self.count_votes(members.iter().map(|member| &member.node.address)) * 2 > self.voter_count
            }
        }
    }

    pub fn count_votes<'a>(&self, nodes: impl IntoIterator<Item = &'a Address>) -> usize {
        nodes.into_iter().filter(|address| self.voters.contains(address)).count()
    }
}

/// The addresses and count of the voters of `group`, if they cover all `eligible_nodes` outside it. A node that
/// restarted with a new id is covered by a membership entry that matches no responding node.
fn get_voter_list(
    group: &LeaderGroup,
    leader_groups: &LeaderGroups,
    eligible_nodes: &[&ClusterNode],
    is_uncontested: bool,
) -> Option<(BTreeSet<Address>, usize)> {
    let voter_ids = group
        .get_quorum_rule()
        .filter(|_| is_uncontested || !group.get_representative().view.is_quorum_assumed)?
        .list_voters();
    let is_voter = |node: &ClusterNode| node.profile.id.as_ref().is_some_and(|id| voter_ids.contains(id));
    let member_ids = group.list_node_ids();
    let is_outside_group = |node: &ClusterNode| node.profile.id.as_ref().is_none_or(|id| !member_ids.contains(id));
    let unlisted_nodes: Vec<&ClusterNode> =
        eligible_nodes.iter().copied().filter(|node| !is_voter(node) && is_outside_group(node)).collect();
    let missing_count = voter_ids.iter().filter(|id| leader_groups.get_responding_node(id).is_none()).count();
    let replacement_nodes =
        if unlisted_nodes.len() <= missing_count { unlisted_nodes } else { is_uncontested.then(Vec::new)? };
    let voters = leader_groups.nodes.iter().filter(|node| is_voter(node)).chain(replacement_nodes);
    Some((voters.map(|node| node.address.clone()).collect(), voter_ids.len()))
}

fn has_all_voters_of(group: &LeaderGroup, other_group: &LeaderGroup) -> bool {
    group
        .get_quorum_rule()
        .zip(other_group.get_quorum_rule())
        .is_some_and(|(local_rule, peer_rule)| local_rule.list_voters().is_superset(&peer_rule.list_voters()))
}

/// Whether `group` has `is_forced` set and was forked from another group in `leader_groups`.
/// `is_forced` alone is insufficient, because the flag may be years old.
pub fn is_forced_fork(group: &LeaderGroup, leader_groups: &LeaderGroups) -> bool {
    let local_view = group.get_representative().view;
    let is_origin = |other_group: &LeaderGroup| {
        let peer_view = other_group.get_representative().view;
        let has_shared_data = local_view.datasets.as_ref().zip(peer_view.datasets.as_ref()).is_some_and(
            |(local_datasets, peer_datasets)| local_datasets.keys().any(|id| peer_datasets.contains_key(id)),
        );
        let has_shared_member = other_group
            .get_quorum_rule()
            .is_some_and(|rule| group.members.iter().any(|member| rule.list_voters().contains(member.id)));
        let is_removed_fork =
            other_group.is_forked() && !group.is_forked() && other_group.get_representative().view.is_removed;
        let has_separate_history = other_group.get_identity().is_some() && !other_group.has_same_history(group);
        match other_group.get_identity() == group.get_identity() {
            true => {
                is_removed_fork || has_separate_history && has_shared_member && !has_all_voters_of(group, other_group)
            }
            false => has_separate_history && (has_shared_data || has_shared_member),
        }
    };
    local_view.is_forced == Some(true) && leader_groups.groups.iter().any(is_origin)
}
