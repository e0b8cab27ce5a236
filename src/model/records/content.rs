//! Selects the replicas for a content comparison, and applies its result to a cluster view.

use super::RecordSource;
use crate::{
    model::{
        address::Address,
        diagnosis::{Diagnosis, Finding, Verdict},
        view::{ClusterView, NodeView, ReplicaGroup, ReplicaMismatch},
    },
    util::text::{format_count, format_list},
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

fn is_comparable_replica(view: &NodeView) -> bool {
    !view.is_delayed_replica && !view.is_removed
}

/// The nodes to compare. `quorum_nodes` follow the single leader that can commit, and start with that leader.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaSelection {
    #[serde(rename = "inside")]
    pub quorum_nodes: Vec<RecordSource>,
    #[serde(rename = "outside")]
    pub non_quorum_nodes: Vec<RecordSource>,
    /// The names of members that may hold replicas, and whose state could not be read.
    #[serde(rename = "unobserved", default, skip_serializing_if = "Vec::is_empty")]
    pub unobserved_names: Vec<String>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("a replica comparison requires exactly one leader with a quorum")]
pub struct NoSingleLeaderError;

impl ReplicaSelection {
    pub fn from_diagnosis(diagnosis: &Diagnosis) -> Result<Self, NoSingleLeaderError> {
        let committing_leaders =
            diagnosis.nodes.iter().filter(|node| node.is_in_quorum).map(|node| (&node.leader_name, &node.identity));
        committing_leaders.unique().exactly_one().map_err(|_| NoSingleLeaderError)?;
        let data_nodes = diagnosis
            .nodes
            .iter()
            .filter(|node| node.is_possible_data_node() && node.view.as_ref().is_some_and(is_comparable_replica));
        let (quorum_nodes, non_quorum_nodes): (Vec<_>, Vec<_>) =
            data_nodes.sorted_by_key(|node| !node.is_self_reported_leader()).partition(|node| node.is_in_quorum);
        let unobserved_nodes = diagnosis.nodes.iter().filter(|node| match &node.view {
            Some(view) => node.is_in_quorum && view.identity.is_none() && is_comparable_replica(view),
            None => node.is_reachable_by_peers,
        });
        Ok(Self {
            unobserved_names: unobserved_nodes.map(|node| node.get_name().into()).collect(),
            quorum_nodes: quorum_nodes.into_iter().map(RecordSource::from_node).collect(),
            non_quorum_nodes: non_quorum_nodes.into_iter().map(RecordSource::from_node).collect(),
        })
    }

    pub fn describe_cost(&self, diagnosis: &Diagnosis) -> String {
        let nodes = self
            .quorum_nodes
            .iter()
            .chain(&self.non_quorum_nodes)
            .filter_map(|source| diagnosis.find_node(&source.endpoint.address));
        let data_stats = nodes.map(|node| node.get_data_stats().filter(|data_stats| !data_stats.is_uncounted));
        let record_count =
            data_stats.map(|data_stats| Some(data_stats?.record_counts.values().sum::<u64>())).sum::<Option<u64>>();
        format!(
            "This reads {} {} over the network from {}, one node at a time. It takes no lock.",
            record_count.map_or("all".into(), |record_count| format!("about {record_count}")),
            diagnosis.product.record_label,
            format_count(self.quorum_nodes.len() + self.non_quorum_nodes.len(), "node", "nodes")
        )
    }
}

/// The result of a content comparison. It is stored in bundles, so it contains no record keys or values.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ContentComparison {
    pub nodes: Vec<Address>,
    /// The number of shards whose replicas are equal.
    #[serde(rename = "equal")]
    pub equal_count: usize,
    #[serde(rename = "unchecked")]
    pub unchecked_reasons: Vec<String>,
    /// The label of each differing shard, and its groups of equal replicas. The reference replica's group is first.
    pub mismatches: Vec<(String, Vec<Vec<Address>>)>,
    /// The non-quorum nodes, each with a shard label, whose acknowledged writes collide with the cluster's writes.
    pub forks: Vec<(Address, String)>,
    /// The labels of the shards of closed datasets, whose records cannot be read. They do not count as equal.
    #[serde(rename = "closed", default, skip_serializing_if = "Vec::is_empty")]
    pub closed_shards: Vec<String>,
}

impl ContentComparison {
    pub fn is_equality_proven(&self) -> bool {
        self.unchecked_reasons.is_empty() && self.mismatches.is_empty() && self.forks.is_empty()
    }

    pub fn format_summary(&self) -> String {
        match (self.mismatches.first(), self.forks.first(), self.unchecked_reasons.first()) {
            (Some((shard_label, _)), ..) => format!("the replicas of {shard_label} differ"),
            (_, Some((node, shard_label)), _) => format!("{node} has another history of {shard_label}"),
            (.., Some(reason)) => reason.clone(),
            _ => format!(
                "{} equal in every record{}",
                format_count(self.equal_count, "replica group is", "replica groups are"),
                self.describe_closed_shards().map(|text| format!("; {text}")).unwrap_or_default()
            ),
        }
    }

    fn describe_closed_shards(&self) -> Option<String> {
        (!self.closed_shards.is_empty()).then(|| format!("closed, and not read: {}", format_list(&self.closed_shards)))
    }

    /// Merges this result into `cluster_view`. Differences on unresponsive nodes are reported as unchecked.
    pub fn apply_to_view(&self, cluster_view: &mut ClusterView) {
        let is_responding =
            |address: &&Address| cluster_view.nodes.iter().any(|node| node.address == **address && node.view.is_some());
        let mut unchecked_reasons = self.list_unobserved_differences(|address| is_responding(&address));
        let has_unobserved_difference = !unchecked_reasons.is_empty();
        unchecked_reasons.extend(self.unchecked_reasons.iter().cloned());
        let mismatches = self.mismatches.iter().map(|(shard_label, groups)| {
            let groups = groups
                .iter()
                .map(|nodes| nodes.iter().filter(is_responding).cloned().collect_vec())
                .filter(|nodes| !nodes.is_empty());
            let build_group = |(index, nodes)| ReplicaGroup {
                nodes,
                description: if index == 0 { "one content" } else { "other content" }.into(),
            };
            ReplicaMismatch {
                shard_label: shard_label.clone(),
                groups: groups.enumerate().map(build_group).collect(),
                exchange_indices: Vec::new(),
                is_from_cached_stats: false,
            }
        });
        let mismatches = mismatches.filter(|mismatch| mismatch.groups.len() > 1).collect_vec();
        let forks = self.forks.iter().filter(|(node, _)| is_responding(&node)).collect_vec();
        if !forks.is_empty() {
            let nodes =
                cluster_view.nodes.iter_mut().filter(|node| forks.iter().any(|(address, _)| *address == node.address));
            let node_names = nodes.map(|node| {
                node.view.iter_mut().for_each(|view| view.is_forked = true);
                node.get_name().to_owned()
            });
            let shard_labels = format_list(forks.iter().map(|(_, shard_label)| shard_label).unique());
            let message = format!(
                "Two histories were both committed: acknowledged writes to {shard_labels} on {} are not in the cluster, which has other writes at those positions.",
                format_list(node_names)
            );
            let finding = Finding::from_verdict(Verdict::SplitBrain, "forked-content", message)
                .with_advice("Do not heal yet: a rejoin overwrites them. Salvage first.");
            cluster_view.findings.push(finding.with_addresses(forks.iter().map(|(node, _)| node).unique()));
        }
        let is_uncompared_node = |node: &&crate::model::view::ClusterNode| {
            node.is_possible_data_node()
                && node.view.as_ref().is_some_and(is_comparable_replica)
                && !self.nodes.contains(&node.address)
        };
        if self.is_equality_proven() && !cluster_view.nodes.iter().any(|node| is_uncompared_node(&node)) {
            (
                cluster_view.data_check.equal_count,
                cluster_view.data_check.unchecked_count,
                cluster_view.data_check.is_content_verified,
            ) = (self.equal_count, 0, true);
            cluster_view.findings.retain(|finding| !finding.is_cleared_by_comparison);
            cluster_view.data_check.mismatches.retain(|mismatch| !mismatch.is_from_cached_stats);
        }
        // Groups derived from content are more reliable than groups derived from statistics.
        if !mismatches.is_empty() {
            cluster_view.data_check.mismatches = mismatches;
        }
        let data_check = &mut cluster_view.data_check;
        data_check.is_content_verified &= !has_unobserved_difference;
        // Equal counts and positions do not substitute for a comparison of content that did not finish.
        if !unchecked_reasons.is_empty() && !data_check.is_content_verified {
            let unproven_count = data_check.equal_count.saturating_sub(self.equal_count);
            (data_check.equal_count, data_check.unchecked_count) =
                (data_check.equal_count - unproven_count, (data_check.unchecked_count + unproven_count).max(1));
        }
        unchecked_reasons.extend(self.describe_closed_shards());
        cluster_view.unchecked_reasons.extend(unchecked_reasons.iter().map(|reason| format!("content: {reason}")));
    }

    /// Describes each difference that cannot be observed because `is_responding` is false for a node.
    fn list_unobserved_differences(&self, is_responding: impl Fn(&Address) -> bool) -> Vec<String> {
        let mismatches = self
            .mismatches
            .iter()
            .filter(|(_, groups)| groups.iter().filter(|addresses| addresses.iter().any(&is_responding)).count() < 2);
        let mismatches = mismatches.map(|(shard_label, groups)| {
            let addresses = groups.iter().flatten().filter(|address| !is_responding(address));
            format!("the replicas of {shard_label} differed, and there is no response from {}", format_list(addresses))
        });
        let forks = self.forks.iter().filter(|(address, _)| !is_responding(address));
        let forks = forks.map(|(address, shard_label)| {
            format!("{address} had another history of {shard_label}, and does not respond")
        });
        mismatches.chain(forks).collect()
    }
}
