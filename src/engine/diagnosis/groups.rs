//! Groups nodes by the leader that each node reports, and determines which groups can commit.

use crate::model::view::{ClusterNode, NodeId, NodeView, QuorumRule};
use itertools::Itertools;
use std::collections::{BTreeMap, HashMap, HashSet};

/// A node that returned its view.
#[derive(Clone, Copy)]
pub struct RespondingNode<'a> {
    pub node: &'a ClusterNode,
    pub view: &'a NodeView,
    pub id: &'a NodeId,
}

impl<'a> RespondingNode<'a> {
    pub fn get_name(&self) -> &'a str {
        self.node.get_name()
    }

    pub fn can_reach(&self, id: &NodeId) -> Option<bool> {
        self.view.peer_reachability.get(id).copied()
    }

    fn has_compatible_identity(&self, other_node: &Self) -> bool {
        self.view
            .identity
            .as_ref()
            .zip(other_node.view.identity.as_ref())
            .is_none_or(|(local_identity, peer_identity)| local_identity == peer_identity)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitAbility {
    Yes,
    /// The result depends on unresponsive nodes.
    Unknown,
    No,
}

pub struct LeaderGroup<'a> {
    /// Never empty.
    pub members: Vec<RespondingNode<'a>>,
    /// The leader that the members report.
    pub leader_id: Option<&'a NodeId>,
    /// The node `leader_id`, if it responded and reports itself as leader.
    pub leader: Option<RespondingNode<'a>>,
    pub commit_ability: CommitAbility,
    /// A group with the same history reports another leader in a later term.
    pub is_superseded: bool,
}

impl<'a> LeaderGroup<'a> {
    /// The leader if it responded, otherwise the member with the highest term and version.
    pub fn get_representative(&self) -> RespondingNode<'a> {
        let find_latest_member =
            || self.members.iter().copied().max_by_key(|member| (member.view.term, member.view.version));
        self.leader.or_else(find_latest_member).unwrap_or(self.members[0])
    }

    pub fn get_identity(&self) -> Option<&'a String> {
        self.get_representative().view.identity.as_ref()
    }

    /// Whether both groups have the same identity and `voter_set_id`, which makes their terms comparable.
    pub fn has_same_history(&self, other_group: &Self) -> bool {
        self.get_identity() == other_group.get_identity()
            && self.get_representative().view.voter_set_id == other_group.get_representative().view.voter_set_id
    }

    pub fn is_forked(&self) -> bool {
        self.members.iter().any(|member| member.view.is_forked)
    }

    pub fn get_quorum_rule(&self) -> Option<&'a QuorumRule> {
        self.get_representative().view.quorum.as_ref()
    }

    pub fn list_nodes(&self) -> impl Iterator<Item = &'a ClusterNode> + Clone + '_ {
        self.members.iter().map(|member| member.node)
    }

    pub fn list_node_ids(&self) -> HashSet<&'a NodeId> {
        self.members.iter().map(|member| member.id).collect()
    }

    /// Whether the group would have a quorum if no network link had failed.
    pub fn has_quorum_votes(&self) -> bool {
        let member_ids = self.list_node_ids();
        self.get_quorum_rule()
            .is_some_and(|rule| rule.is_satisfied(|id| member_ids.contains(id) || self.leader_id == Some(id), 0))
    }
}

pub struct LeaderGroups<'a> {
    pub nodes: &'a [ClusterNode],
    pub responding_nodes: Vec<RespondingNode<'a>>,
    /// Sorted by descending member count.
    pub groups: Vec<LeaderGroup<'a>>,
    responding_by_id: HashMap<&'a NodeId, RespondingNode<'a>>,
}

impl<'a> LeaderGroups<'a> {
    pub fn new(nodes: &'a [ClusterNode]) -> Self {
        let to_responding_node = |node: &'a ClusterNode| {
            Some(RespondingNode { node, view: node.view.as_ref()?, id: node.profile.id.as_ref()? })
        };
        let responding_nodes: Vec<RespondingNode> = nodes.iter().filter_map(to_responding_node).collect();
        let responding_by_id = responding_nodes.iter().map(|responder| (responder.id, *responder)).collect();
        let mut leader_groups =
            Self { nodes, groups: group_nodes_by_leader(&responding_nodes), responding_nodes, responding_by_id };
        leader_groups.compute_commit_abilities();
        leader_groups
    }

    pub fn get_responding_node(&self, id: &NodeId) -> Option<RespondingNode<'a>> {
        self.responding_by_id.get(id).copied()
    }

    pub fn list_committing_groups(&self) -> impl Iterator<Item = &LeaderGroup<'a>> + Clone {
        self.groups.iter().filter(|group| group.commit_ability == CommitAbility::Yes)
    }

    pub fn list_unresponsive_nodes(&self) -> impl Iterator<Item = &'a ClusterNode> + Clone + use<'a> {
        self.nodes.iter().filter(|node| node.status.is_unresponsive())
    }

    /// The ids of the nodes that a member of a committing group reached during this poll.
    pub fn list_reachable_ids(&self) -> HashSet<&'a NodeId> {
        let members = self.list_committing_groups().flat_map(|group| &group.members);
        members
            .flat_map(|member| &member.view.peer_reachability)
            .filter(|(_, is_reachable)| **is_reachable)
            .map(|(id, _)| id)
            .collect()
    }

    pub fn get_node_name(&self, id: &NodeId) -> String {
        let find_known_name =
            || self.nodes.iter().find(|node| node.profile.id.as_ref() == Some(id)).map(ClusterNode::get_name);
        let find_listed_name =
            || self.responding_nodes.iter().find_map(|responder| responder.view.members.get(id)).map(String::as_str);
        let name = self
            .get_responding_node(id)
            .map(|responder| responder.get_name())
            .or_else(find_known_name)
            .or_else(find_listed_name);
        name.map_or_else(|| format!("node {}", crate::util::text::truncate_line(&id.0, 40)), Into::into)
    }

    pub fn get_leader_name(&self, group: &LeaderGroup) -> Option<String> {
        group.leader.map(|leader| leader.get_name().into()).or_else(|| Some(self.get_node_name(group.leader_id?)))
    }

    fn compute_commit_abilities(&mut self) {
        let list_newer_groups = |group: &LeaderGroup| -> Vec<usize> {
            let is_newer = |other_group: &LeaderGroup| {
                other_group.leader_id.is_some()
                    && other_group.has_same_history(group)
                    && other_group.get_representative().view.term > group.get_representative().view.term
            };
            self.groups.iter().positions(is_newer).filter(|_| group.leader_id.is_some()).collect()
        };
        let newer_groups: Vec<Vec<usize>> = self.groups.iter().map(list_newer_groups).collect();
        let isolated_abilities: Vec<CommitAbility> = self
            .groups
            .iter()
            .zip(&newer_groups)
            .map(|(group, newer_groups)| self.evaluate_commit_ability(group, !newer_groups.is_empty()))
            .collect();
        for ((group, newer_groups), &commit_ability) in
            self.groups.iter_mut().zip(&newer_groups).zip(&isolated_abilities)
        {
            group.is_superseded = !newer_groups.is_empty();
            // Unless a newer leader also has a quorum, this group's voters were polled just before they changed leader.
            let is_replaced = group.is_superseded
                && newer_groups.iter().all(|&index| isolated_abilities[index] != CommitAbility::Yes);
            group.commit_ability = if is_replaced { CommitAbility::No } else { commit_ability };
        }
    }

    fn evaluate_commit_ability(&self, group: &LeaderGroup, is_superseded: bool) -> CommitAbility {
        let Some(leader_id) = group.leader_id else { return CommitAbility::No };
        if group.leader.is_none() && self.responding_by_id.contains_key(leader_id) {
            return CommitAbility::No;
        }
        let Some(rule) = group.get_quorum_rule() else { return CommitAbility::Unknown };
        let members: HashMap<&NodeId, &RespondingNode> =
            group.members.iter().map(|member| (member.id, member)).collect();
        // Whether the group reaches node `id`. The leader's link check takes precedence over those of the members.
        let get_reachability = |id: &NodeId| match group.leader.and_then(|leader_id| leader_id.can_reach(id)) {
            None => group
                .members
                .iter()
                .filter_map(|member| member.can_reach(id))
                .max()
                .filter(|_| !members.contains_key(id)),
            reachability => reachability,
        };
        let is_following = |id: &NodeId| {
            members
                .get(id)
                .is_some_and(|member| member.can_reach(leader_id) != Some(false) && get_reachability(id) != Some(false))
        };
        // A superseded leader may still reach nodes that no longer follow it.
        let is_unobserved = |id: &NodeId| !is_superseded && !self.responding_by_id.contains_key(id);
        let is_leader_reachable = if group.leader.is_some() { Some(true) } else { get_reachability(leader_id) };
        if is_leader_reachable == Some(true)
            && rule.is_satisfied(|id| is_following(id) || is_unobserved(id) && get_reachability(id) == Some(true), 0)
        {
            CommitAbility::Yes
        } else if is_leader_reachable != Some(false)
            && rule.is_satisfied(|id| is_following(id) || is_unobserved(id) && get_reachability(id) != Some(false), 0)
        {
            CommitAbility::Unknown
        } else {
            CommitAbility::No
        }
    }
}

fn group_nodes_by_leader<'a>(responding_nodes: &[RespondingNode<'a>]) -> Vec<LeaderGroup<'a>> {
    let leaders: Vec<RespondingNode> =
        responding_nodes.iter().copied().filter(|responder| responder.node.is_self_reported_leader()).collect();
    let mut groups_by_leader = BTreeMap::new();
    for &responder in responding_nodes {
        let Some(reported_leader_id) = &responder.view.leader else { continue };
        // Clones share an id: prefer the candidate with the responder's address, then the one with its state version.
        let candidates = leaders
            .iter()
            .filter(|leader| leader.id == reported_leader_id && leader.has_compatible_identity(&responder));
        let leader = candidates
            .max_by_key(|leader| {
                (leader.node.address == responder.node.address, leader.view.version == responder.view.version)
            })
            .copied();
        let key = (
            leader.map(|leader| &leader.node.address),
            reported_leader_id,
            leader.unwrap_or(responder).view.identity.as_ref(),
        );
        groups_by_leader.entry(key).or_insert_with(|| (Some(reported_leader_id), leader, Vec::new())).2.push(responder);
    }
    let leaderless_nodes: Vec<RespondingNode> =
        responding_nodes.iter().copied().filter(|responder| responder.view.leader.is_none()).collect();
    let (keyed_nodes, unkeyed_nodes): (Vec<RespondingNode>, Vec<RespondingNode>) =
        leaderless_nodes.into_iter().partition(|responder| responder.view.partition_key.is_some());
    let partitions = keyed_nodes
        .into_iter()
        .into_group_map_by(|responder| (&responder.view.identity, &responder.view.partition_key));
    let components = list_connected_components(&unkeyed_nodes).into_iter().chain(partitions.into_values());
    let raw_groups = groups_by_leader.into_values().chain(components.map(|members| (None, None, members)));
    raw_groups
        .map(|(leader_id, leader, members)| LeaderGroup {
            members,
            leader_id,
            leader,
            commit_ability: CommitAbility::No,
            is_superseded: false,
        })
        .sorted_by_key(|group| {
            (std::cmp::Reverse(group.members.len()), group.leader_id.is_none(), &group.members[0].node.address)
        })
        .collect()
}

/// Splits `responding_nodes` into the connected components of their observed reachability graph.
pub fn list_connected_components<'a>(responding_nodes: &[RespondingNode<'a>]) -> Vec<Vec<RespondingNode<'a>>> {
    let index_by_id: HashMap<&NodeId, usize> =
        responding_nodes.iter().enumerate().map(|(index, responder)| (responder.id, index)).collect();
    let mut adjacency_lists = vec![Vec::new(); responding_nodes.len()];
    for (source_index, responder) in responding_nodes.iter().enumerate() {
        let reachable_indices = responder
            .view
            .peer_reachability
            .iter()
            .filter(|(_, is_reachable)| **is_reachable)
            .filter_map(|(id, _)| index_by_id.get(id).copied());
        for target_index in
            reachable_indices.filter(|&target_index| responder.has_compatible_identity(&responding_nodes[target_index]))
        {
            adjacency_lists[source_index].push(target_index);
            adjacency_lists[target_index].push(source_index);
        }
    }
    let mut visited_flags = vec![false; responding_nodes.len()];
    let mut components = Vec::new();
    for start_index in 0..responding_nodes.len() {
        let (mut component, mut stack) = (Vec::new(), vec![start_index]);
        while let Some(index) = stack.pop() {
            if !std::mem::replace(&mut visited_flags[index], true) {
                component.push(index);
                stack.extend(&adjacency_lists[index]);
            }
        }
        if !component.is_empty() {
            components.push(component.into_iter().sorted().map(|index| responding_nodes[index]).collect());
        }
    }
    components
}
