//! Selects the nodes from which each side's records are read.

use crate::model::{
    address::{Address, Endpoint},
    diagnosis::{ClusterSide, Diagnosis, NodeReport, Verdict},
    view::NodeId,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordSource {
    /// The entry node, which receives the requests. `name` is its name.
    #[serde(rename = "entry")]
    pub endpoint: Endpoint,
    pub name: String,
    /// The nodes whose replicas may be read.
    pub nodes: Vec<Address>,
    #[serde(rename = "ids")]
    pub node_ids: Vec<NodeId>,
    /// Whether `nodes` form a working cluster, which should have a replica of every shard.
    pub is_cluster: bool,
    /// The cluster identity that the entry node reports.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<String>,
}

impl RecordSource {
    pub fn from_node(node: &NodeReport) -> Self {
        let node_ids = node.profile.id.iter().cloned().collect();
        Self {
            endpoint: node.get_endpoint(),
            name: node.get_name().into(),
            nodes: vec![node.address.clone()],
            node_ids,
            is_cluster: false,
            identity: node.identity.clone(),
        }
    }

    /// Selects the responding `nodes` that form a cluster with a quorum, or else the node with the latest data.
    pub fn from_nodes(diagnosis: &Diagnosis, nodes: &[Address]) -> Option<Self> {
        let list_responding_nodes =
            || nodes.iter().filter_map(|node| diagnosis.find_node(node)).filter(|node| node.view.is_some());
        let get_rank = |node: &&NodeReport| {
            (node.is_in_quorum, node.is_self_reported_leader(), node.is_possible_data_node(), node.term, node.version)
        };
        let entry_node = list_responding_nodes().rev().max_by_key(get_rank)?;
        if !entry_node.is_in_quorum {
            return Some(Self::from_node(entry_node));
        }
        let is_same_cluster = |node: &&NodeReport| {
            node.is_in_quorum && (&node.leader_name, &node.identity) == (&entry_node.leader_name, &entry_node.identity)
        };
        let list_cluster_nodes = || list_responding_nodes().filter(is_same_cluster);
        Some(Self {
            nodes: list_cluster_nodes().map(|node| node.address.clone()).collect(),
            node_ids: list_cluster_nodes().filter_map(|node| node.profile.id.clone()).collect(),
            is_cluster: list_cluster_nodes().count() == diagnosis.nodes.iter().filter(is_same_cluster).count(),
            ..Self::from_node(entry_node)
        })
    }

    /// Returns the cluster to restore into; `None` if there is no quorum or a split brain is possible.
    pub fn find_writable_cluster(diagnosis: &Diagnosis) -> Option<Self> {
        let quorum_nodes = diagnosis.nodes.iter().filter(|node| node.is_in_quorum).map(|node| node.address.clone());
        let is_split_brain_possible =
            diagnosis.verdict.has_competing_histories() || diagnosis.verdict == Verdict::Unknown;
        Self::from_nodes(diagnosis, &quorum_nodes.collect::<Vec<_>>()).filter(|_| !is_split_brain_possible)
    }

    pub fn has_common_node(&self, nodes: &[Address]) -> bool {
        self.nodes.iter().any(|node| nodes.contains(node))
    }
}

/// Selects the side that the other sides are compared with until the operator chooses a winner.
pub fn select_baseline_side(diagnosis: &Diagnosis) -> Option<&ClusterSide> {
    let get_rank = |side: &&ClusterSide| {
        let latest_state = side
            .nodes
            .iter()
            .filter_map(|node| diagnosis.find_node(node))
            .map(|node| (node.is_possible_data_node(), node.term, node.version))
            .max();
        (diagnosis.is_recommended(side), side.has_quorum, latest_state)
    };
    diagnosis.sides.iter().rev().max_by_key(get_rank)
}

/// Lists the sources to compare with `winners`, each with its side: one source for a side that is a working cluster,
/// and one source per data node otherwise.
pub fn list_loser_sources<'a>(diagnosis: &'a Diagnosis, winners: &[Address]) -> Vec<(&'a ClusterSide, RecordSource)> {
    let list_side_sources = |side: &'a ClusterSide| -> Vec<(&ClusterSide, RecordSource)> {
        let nodes =
            side.nodes.iter().filter(|node| !winners.contains(node)).filter_map(|node| diagnosis.find_node(node));
        match side.has_quorum && diagnosis.verdict != Verdict::Diverged && nodes.clone().count() == side.nodes.len() {
            true => RecordSource::from_nodes(diagnosis, &side.nodes).map(|source| (side, source)).into_iter().collect(),
            false => nodes
                .filter(|node| node.is_possible_data_node())
                .map(|node| (side, RecordSource::from_node(node)))
                .collect(),
        }
    };
    diagnosis.sides.iter().flat_map(list_side_sources).collect()
}

/// Lists the nodes that may have data and that are in neither `winners` nor the readable `losers`.
pub fn list_unreadable_nodes<'a>(
    diagnosis: &'a Diagnosis,
    winners: &[Address],
    losers: &[RecordSource],
) -> Vec<&'a NodeReport> {
    let is_node_covered = |node: &NodeReport| {
        winners.contains(&node.address)
            || node.is_reachable_by_peers
            || node.identity.is_some() && !node.is_possible_data_node()
            || losers.iter().any(|loser| loser.nodes.contains(&node.address))
    };
    let members = diagnosis.nodes.iter().filter(|node| node.profile.id.is_some() || node.status.is_unresponsive());
    members.filter(|node| !is_node_covered(node)).collect()
}
