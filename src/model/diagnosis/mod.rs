//! The result of diagnosing one capture.

mod finding;
mod verdict;

pub use finding::{Finding, FindingEvidence, Severity};
pub use verdict::Verdict;

use super::{
    address::{Address, Scheme},
    request::UtcTime,
    view::{ClusterNode, DataCheck, FactMap, NodeProfile, NodeStatus, ProductInfo},
};
use crate::util::text::truncate_line;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

pub const SCHEMA_VERSION: u32 = 1;

/// Serializes to the output of `diagnose --json`.
#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    #[serde(rename = "schema")]
    pub schema_version: u32,
    #[serde(flatten)]
    pub product: ProductInfo,
    #[serde(rename = "cluster")]
    pub cluster_name: Option<String>,
    #[serde(rename = "at")]
    pub polled_at: UtcTime,
    pub verdict: Verdict,
    pub summary: String,
    pub sides: Vec<ClusterSide>,
    #[serde(rename = "recommended")]
    pub recommendation: Option<Recommendation>,
    pub membership: Membership,
    pub nodes: Vec<NodeReport>,
    pub findings: Vec<Finding>,
    #[serde(rename = "data")]
    pub data_check: DataCheck,
    #[serde(rename = "unchecked")]
    pub unchecked_reasons: Vec<String>,
}

/// A node, with the side, role and connectivity that the diagnosis derived for it.
#[derive(Clone, Debug, Serialize)]
pub struct NodeReport {
    #[serde(flatten)]
    pub node: ClusterNode,
    pub host: String,
    #[serde(rename = "side")]
    pub side_id: Option<String>,
    pub role: Option<NodeRole>,
    /// The name of the leader that this node reports.
    #[serde(rename = "leader")]
    pub leader_name: Option<String>,
    /// Whether `leader` can commit.
    #[serde(rename = "in_quorum")]
    pub is_in_quorum: bool,
    pub identity: Option<String>,
    pub term: Option<u64>,
    #[serde(skip)]
    pub term_label: &'static str,
    pub version: Option<u64>,
    #[serde(rename = "writes_blocked")]
    pub is_write_blocked: bool,
    /// Whether a node with a working leader reached this node during the poll.
    #[serde(rename = "seen_by_peers")]
    pub is_reachable_by_peers: bool,
    #[serde(rename = "reaches")]
    pub reachable_peers: Vec<String>,
    #[serde(rename = "cannot_reach")]
    pub unreachable_peers: Vec<String>,
}

impl std::ops::Deref for NodeReport {
    type Target = ClusterNode;

    fn deref(&self) -> &ClusterNode {
        &self.node
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeRole {
    Leader,
    /// Reports itself as the leader, but a later leader has replaced it.
    StaleLeader,
    Follower,
    NoLeader,
}

impl NodeReport {
    /// Returns the label of `role`, or of `status` if the node has no role.
    pub fn get_state_label(&self) -> &'static str {
        match self.role {
            Some(NodeRole::Leader) => "leader",
            Some(NodeRole::StaleLeader) => "stale leader",
            Some(NodeRole::Follower) => "follower",
            Some(NodeRole::NoLeader) => "no leader",
            None => self.status.get_label(),
        }
    }

    /// Creates a report for `node` with no side, leader or connectivity data.
    pub(crate) fn from_unassigned_node(node: ClusterNode) -> Self {
        let view = node.view.as_ref();
        Self {
            host: node.address.format_host(),
            side_id: None,
            role: None,
            leader_name: None,
            is_in_quorum: false,
            identity: view.and_then(|view| view.identity.as_ref()).map(|identity| truncate_line(identity, 100)),
            term: view.and_then(|view| view.term),
            term_label: "",
            version: view.and_then(|view| view.version),
            is_write_blocked: view.is_some_and(|view| view.is_write_blocked),
            is_reachable_by_peers: false,
            reachable_peers: Vec::new(),
            unreachable_peers: Vec::new(),
            node,
        }
    }
}

impl Diagnosis {
    /// Builds a diagnosis with a placeholder value in every field, for the validation of templates.
    pub fn build_sample(facts: FactMap) -> Self {
        let node = Address::new("node", 0).map(|address| {
            ClusterNode::new(
                address,
                Scheme::HTTP,
                NodeProfile { facts, ..NodeProfile::default() },
                NodeStatus::Responded,
            )
        });
        Self {
            schema_version: SCHEMA_VERSION,
            product: ProductInfo::default(),
            cluster_name: None,
            polled_at: UtcTime::default(),
            verdict: Verdict::Unknown,
            summary: String::new(),
            sides: vec![ClusterSide::default()],
            recommendation: Some(Recommendation::default()),
            membership: Membership::default(),
            nodes: node.into_iter().map(NodeReport::from_unassigned_node).collect(),
            findings: vec![Finding::new(Severity::Info, "", "")],
            data_check: DataCheck::default(),
            unchecked_reasons: Vec::new(),
        }
    }

    pub fn find_node(&self, address: &Address) -> Option<&NodeReport> {
        // `nodes` is sorted by address, so only an alias needs the linear scan.
        let exact_match =
            self.nodes.binary_search_by(|node| node.address.cmp(address)).ok().map(|index| &self.nodes[index]);
        exact_match.or_else(|| self.nodes.iter().find(|node| node.has_address(address)))
    }

    pub fn get_node_name(&self, address: &Address) -> String {
        self.find_node(address).map_or_else(|| address.to_string(), |node| node.get_name().into())
    }

    pub fn is_recommended(&self, side: &ClusterSide) -> bool {
        self.recommendation.as_ref().is_some_and(|recommendation| recommendation.side_id == side.id)
    }

    /// Whether there is a single cluster, every reachable member responds, and all replicas are verified equal.
    pub fn has_verified_equal_data(&self) -> bool {
        let is_fully_read = !self.nodes.iter().any(|node| node.is_reachable_by_peers && node.status.is_unresponsive());
        self.verdict.is_single_cluster() && is_fully_read && self.data_check.is_every_replica_equal()
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct ClusterSide {
    pub id: String,
    /// The name of the leader that this side's nodes report.
    #[serde(rename = "leader")]
    pub leader_name: Option<String>,
    pub nodes: Vec<Address>,
    #[serde(rename = "names")]
    pub node_names: Vec<String>,
    pub identity: Option<String>,
    pub term: Option<u64>,
    /// Whether this side can commit under its own quorum rule.
    pub has_quorum: bool,
    /// The number of intended voters on this side; `None` if the membership is disputed.
    #[serde(rename = "votes")]
    pub vote_count: Option<usize>,
    #[serde(skip)]
    pub has_intended_quorum: bool,
    pub origin: SideOrigin,
    /// The user record count, from the largest replica of each shard; `None` if a node's count is unreadable.
    #[serde(rename = "records")]
    pub record_count: Option<u64>,
    #[serde(rename = "primaries")]
    pub primary_count: usize,
    #[serde(rename = "datasets")]
    pub dataset_count: Option<usize>,
    /// The names of the datasets that no other side has.
    #[serde(rename = "only_here")]
    pub exclusive_datasets: Vec<String>,
    #[serde(rename = "writes_blocked")]
    pub is_write_blocked: bool,
    /// Whether some of the cluster's data has no usable replica on this side.
    #[serde(rename = "lacks_data")]
    pub has_missing_data: bool,
}

/// How a side's history relates to that of the other sides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum SideOrigin {
    /// Has the same cluster identity as every other side.
    #[default]
    Shared,
    Original,
    Forced,
    /// Bootstrapped after another side, with none of that side's data.
    #[serde(rename = "younger")]
    CreatedLater,
    /// Has replicas that differ from those of the other nodes.
    #[serde(rename = "odd-copy")]
    DivergentReplica,
    /// The forced-quorum marker could not be read.
    Unread,
    Unknown,
}

impl SideOrigin {
    pub fn get_label(self) -> &'static str {
        match self {
            Self::Shared => "shared",
            Self::Original => "original",
            Self::Forced => "forced",
            Self::CreatedLater => "founded later",
            Self::DivergentReplica => "divergent",
            Self::Unread => "not read",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Recommendation {
    #[serde(rename = "side")]
    pub side_id: String,
    pub reasons: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Membership {
    pub source: MembershipSource,
    /// The intended voters that could be matched to a node.
    pub voters: BTreeSet<Address>,
    /// The number of intended voters, including unmatched ones; 0 if the membership is disputed.
    #[serde(rename = "total")]
    pub voter_count: usize,
    /// The number of voters that a node reports and that have no known address.
    #[serde(rename = "unlocated")]
    pub unlocated_count: usize,
    /// A human-readable description of the source of `voters`.
    #[serde(rename = "basis")]
    pub source_description: &'static str,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MembershipSource {
    Declared,
    Inferred,
    #[default]
    Disputed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    pub voters: BTreeSet<Address>,
    pub voter_count: usize,
    /// Set only for a split brain: which side has the quorum in a partition is irrelevant to a later fork.
    #[serde(rename = "recommended")]
    pub recommended_side: Option<RecommendedSide>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecommendedSide {
    pub nodes: Vec<Address>,
    pub identity: Option<String>,
}
