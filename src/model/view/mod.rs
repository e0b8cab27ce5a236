//! The state that each node reports, in a system-independent form.

mod quorum;

pub use quorum::{QuorumClause, QuorumRule, VoterWeights};

use super::{
    address::{Address, Endpoint, Scheme},
    diagnosis::Finding,
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// The identity of a cluster that has none or does not expose it.
pub const EMPTY_IDENTITY: &str = "";

#[derive(Clone, Debug, Default)]
pub struct ClusterView {
    pub product: ProductInfo,
    pub cluster_name: Option<String>,
    pub nodes: Vec<ClusterNode>,
    pub data_check: DataCheck,
    /// The findings of system-specific rules.
    pub findings: Vec<Finding>,
    /// Checks that could not be made, each with its reason.
    pub unchecked_reasons: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct ProductInfo {
    /// The product identifier, such as "opensearch".
    #[serde(rename = "system")]
    pub system_name: &'static str,
    /// The product name and version, such as "OpenSearch 2.19.1".
    #[serde(rename = "product")]
    pub title: String,
    /// The system's plural noun for records, such as "documents".
    #[serde(skip)]
    pub record_label: &'static str,
    /// The system's noun for a leader's election number, such as "term".
    #[serde(skip)]
    pub term_label: &'static str,
}

/// The id that a node's peers use to refer to it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeId(pub String);

#[derive(Clone, Debug, Serialize)]
pub struct ClusterNode {
    pub address: Address,
    pub scheme: Scheme,
    /// Other addresses at which the same process responded.
    pub aliases: Vec<Address>,
    #[serde(flatten)]
    pub profile: NodeProfile,
    pub status: NodeStatus,
    /// The reason why `view` is `None`, and a suggested fix.
    #[serde(rename = "problem")]
    pub error_message: Option<String>,
    pub latency_ms: Option<u64>,
    #[serde(skip)]
    pub is_user_supplied: bool,
    /// Whether the operator confirmed that the node is stopped or fenced.
    #[serde(skip)]
    pub is_confirmed_down: bool,
    /// The ids of the nodes that responded at this address, if it is a load balancer.
    #[serde(skip)]
    pub backend_node_ids: BTreeSet<NodeId>,
    #[serde(skip)]
    pub view: Option<NodeView>,
    /// The indices of the exchanges that returned, or failed to return, the node's view.
    #[serde(skip)]
    pub exchange_indices: Vec<usize>,
}

impl ClusterNode {
    pub fn new(address: Address, scheme: Scheme, profile: NodeProfile, status: NodeStatus) -> Self {
        let (
            aliases,
            error_message,
            latency_ms,
            is_user_supplied,
            is_confirmed_down,
            backend_node_ids,
            view,
            exchange_indices,
        ) = Default::default();
        Self {
            address,
            scheme,
            aliases,
            profile,
            status,
            error_message,
            latency_ms,
            is_user_supplied,
            is_confirmed_down,
            backend_node_ids,
            view,
            exchange_indices,
        }
    }

    pub fn get_name(&self) -> &str {
        &self.profile.name
    }

    /// Also true if `may_vote` is unknown.
    pub fn is_possible_voter(&self) -> bool {
        self.profile.can_vote != Some(false)
    }

    pub fn get_data_stats(&self) -> Option<&NodeDataStats> {
        self.view.as_ref()?.data_stats.as_ref()
    }

    pub fn has_member(&self, other: &Self) -> bool {
        self.view.as_ref().zip(other.profile.id.as_ref()).is_some_and(|(view, id)| view.members.contains_key(id))
    }

    /// Whether the node reports data, or may have data that it did not count.
    pub fn is_possible_data_node(&self) -> bool {
        self.view.as_ref().is_some_and(|view| view.identity.is_some())
            && self
                .get_data_stats()
                .is_none_or(|data_stats| data_stats.is_uncounted || !data_stats.record_counts.is_empty())
    }

    pub fn get_endpoint(&self) -> Endpoint {
        Endpoint { scheme: self.scheme, address: self.address.clone() }
    }

    pub fn has_address(&self, address: &Address) -> bool {
        self.address == *address || self.aliases.contains(address)
    }

    pub fn is_self_reported_leader(&self) -> bool {
        self.view.as_ref().is_some_and(|view| view.leader.is_some() && view.leader == self.profile.id)
    }
}

/// Counts the possible voters. If `can_vote` is unknown, a node counts if `configured_voters` contains it or is empty.
pub fn count_possible_voters<'a>(nodes: impl Iterator<Item = &'a ClusterNode> + Clone) -> usize {
    let configured_voters: BTreeSet<&Address> =
        nodes.clone().filter_map(|node| node.view.as_ref()).flat_map(|view| view.configured_voters.iter()).collect();
    nodes
        .filter(|node| {
            node.profile.can_vote.unwrap_or(configured_voters.is_empty() || configured_voters.contains(&node.address))
        })
        .count()
}

/// The attributes of a node that stay cached after it becomes unresponsive.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeProfile {
    pub name: String,
    pub id: Option<NodeId>,
    /// Changes when the node starts on an empty data directory.
    #[serde(rename = "data_id")]
    pub data_directory_id: Option<String>,
    /// Whether the node may vote; `None` until the node or a peer reports that.
    #[serde(rename = "may_vote")]
    pub can_vote: Option<bool>,
    /// Whether the node may become leader. False for a voting-only node.
    #[serde(rename = "may_lead")]
    pub can_lead: bool,
    pub zone: Option<String>,
    /// System-specific values for runbook commands, such as paths, process id and version.
    pub facts: FactMap,
}

pub type FactMap = serde_json::Map<String, serde_json::Value>;

/// A system-specific struct that converts to and from a `FactMap`.
pub trait SystemFacts: Default + Serialize + serde::de::DeserializeOwned {
    fn from_map(map: &FactMap) -> Self {
        Self::deserialize(map).unwrap_or_default()
    }

    fn into_map(self) -> FactMap {
        match serde_json::to_value(self) {
            Ok(serde_json::Value::Object(map)) => map,
            _ => FactMap::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeStatus {
    #[serde(rename = "answered")]
    Responded,
    Refused,
    TimedOut,
    /// No route to the host, a DNS failure, or a failed TLS handshake.
    Unreachable,
    Denied,
    /// The response was not that of a working node of this system.
    Unreadable,
    /// More than one node responds at this address, as behind a load balancer.
    Shared,
    /// A node of a cluster with another name.
    Foreign,
}

impl NodeStatus {
    pub fn get_label(self) -> &'static str {
        match self {
            Self::Responded => "answered",
            Self::Refused => "refused",
            Self::TimedOut => "timed out",
            Self::Unreachable => "unreachable",
            Self::Denied => "denied",
            Self::Unreadable => "unreadable",
            Self::Shared => "load balancer",
            Self::Foreign => "other cluster",
        }
    }

    /// Whether the node is, or may be, a cluster member whose view is missing.
    pub fn is_unresponsive(self) -> bool {
        !matches!(self, Self::Responded | Self::Shared | Self::Foreign)
    }
}

/// The cluster state that one node reports.
#[derive(Clone, Debug, Default)]
pub struct NodeView {
    /// The cluster's identity; `None` when the node does not know it.
    pub identity: Option<String>,
    pub leader: Option<NodeId>,
    /// `None` on a system without terms, where nothing fences an old leader.
    pub term: Option<u64>,
    /// Terms are comparable only if this id is equal: disjoint voter sets increment their terms independently.
    pub voter_set_id: Option<String>,
    /// The version of the last cluster-wide change that the node applied.
    pub version: Option<u64>,
    /// The names of the members that the node lists, by id. A listed member is not necessarily reachable.
    pub members: Arc<BTreeMap<NodeId, String>>,
    pub quorum: Option<QuorumRule>,
    /// Whether `quorum` is an assumption, because the node does not expose its rule.
    pub is_quorum_assumed: bool,
    /// The voters in the node's configuration file, if all of them could be matched to nodes.
    pub configured_voters: Arc<BTreeSet<Address>>,
    /// The minimum number of voters that the node's configuration implies.
    pub expected_voter_count: usize,
    /// Whether the node reached each member over the node-to-node port during this poll.
    pub peer_reachability: BTreeMap<NodeId, bool>,
    pub link_exchange_indices: Vec<usize>,
    /// Whether the node's cluster has a forced-quorum marker; `None` if the marker could not be read.
    pub is_forced: Option<bool>,
    /// Whether the node has acknowledged writes that are missing from its cluster's later history.
    pub is_forked: bool,
    /// Leaderless nodes with the same key are grouped into one side, even without an observed link between them.
    pub partition_key: Option<String>,
    /// Whether the configuration excludes the node, so that a network repair cannot make it rejoin.
    pub is_removed: bool,
    /// Whether the node's responses do not identify its history.
    pub is_history_unknown: bool,
    /// Whether the stored state is not loaded. The disk may then have unreported data, even if `identity` is set.
    pub is_state_unloaded: bool,
    /// Whether the replica is delayed by configuration. If so, it is not compared.
    pub is_delayed_replica: bool,
    pub is_write_blocked: bool,
    /// Whether some of the cluster's data has no usable replica on the node's side.
    pub has_missing_data: bool,
    /// The user datasets of the node's cluster, by unique id; `None` if they could not be read.
    pub datasets: Option<Arc<BTreeMap<String, DatasetDescriptor>>>,
    pub data_stats: Option<NodeDataStats>,
}

#[derive(Clone, Debug)]
pub struct DatasetDescriptor {
    pub name: String,
    pub created_at_ms: Option<u64>,
}

/// Statistics of the data on one node.
#[derive(Clone, Debug, Default)]
pub struct NodeDataStats {
    /// The user record count of each shard that has a replica on the node.
    pub record_counts: BTreeMap<String, u64>,
    /// Whether `record_counts` is empty because it could not be read.
    pub is_uncounted: bool,
    /// The number of primary replicas on the node.
    pub primary_count: usize,
    /// Changes with every write that the node applies.
    pub fingerprint: String,
}

/// The result of comparing the replicas under one leader.
#[derive(Clone, Debug, Default, Serialize)]
pub struct DataCheck {
    /// The number of shards whose replicas were equal at a stable position.
    #[serde(rename = "equal")]
    pub equal_count: usize,
    /// The number of shards, or whole nodes, that could not be compared.
    #[serde(rename = "unchecked")]
    pub unchecked_count: usize,
    /// The number of replicas that are being initialized or relocated.
    #[serde(rename = "rebuilding")]
    pub rebuilding_count: usize,
    /// The number of shards with no usable replica.
    #[serde(rename = "missing")]
    pub missing_count: usize,
    /// Whether equality was verified by content, and not only by counts and positions.
    #[serde(rename = "by_content")]
    pub is_content_verified: bool,
    #[serde(skip)]
    pub mismatches: Vec<ReplicaMismatch>,
}

impl DataCheck {
    pub fn is_every_replica_equal(&self) -> bool {
        self.mismatches.is_empty() && self.unchecked_count + self.rebuilding_count + self.missing_count == 0
    }
}

/// A shard whose replicas differ.
#[derive(Clone, Debug)]
pub struct ReplicaMismatch {
    /// The shard label, such as "orders[0]".
    pub shard_label: String,
    /// Groups of equal replicas. The primary, if it was read, is in the first group.
    pub groups: Vec<ReplicaGroup>,
    /// Whether the mismatch is based on cached statistics, so that a content comparison can override it.
    pub is_from_cached_stats: bool,
    pub exchange_indices: Vec<usize>,
}

impl ReplicaMismatch {
    /// Whether the first group has a primary. A primary that is unreachable or moved between reads is in no group.
    pub fn includes_primary<'a>(&self, mut nodes: impl Iterator<Item = &'a ClusterNode>) -> bool {
        let is_primary = |node: &ClusterNode| {
            node.is_self_reported_leader()
                || node.get_data_stats().is_some_and(|data_stats| data_stats.primary_count > 0)
        };
        self.groups
            .first()
            .is_some_and(|group| nodes.any(|node| group.nodes.contains(&node.address) && is_primary(node)))
    }
}

#[derive(Clone, Debug)]
pub struct ReplicaGroup {
    pub nodes: Vec<Address>,
    /// The state of these replicas, such as "129 documents at seq_no 131".
    pub description: String,
}
