//! The requests and responses of one poll, which are the complete input of a diagnosis.

use super::{
    address::{Address, Endpoint},
    connection_options::ConnectionOptions,
    diagnosis::Baseline,
    records::ContentComparison,
    request::{RequestOutcome, SystemOptions, TransportRequest, UtcTime},
    view::NodeProfile,
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, time::Duration};

#[derive(Clone, Debug)]
pub struct Capture {
    pub context: PollContext,
    pub exchanges: Vec<Exchange>,
}

/// The inputs of a poll, fixed before its first request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PollContext {
    /// The registered name of the system that parses the responses.
    #[serde(rename = "system")]
    pub system_name: String,
    #[serde(rename = "began")]
    pub started_at: UtcTime,
    #[serde(rename = "deadline_ms")]
    pub timeout_ms: u64,
    #[serde(rename = "contacts")]
    pub targets: Vec<PollTarget>,
    #[serde(rename = "declared")]
    pub declared_membership: Option<DeclaredMembership>,
    /// The cluster's name; `None` until a node reports it.
    #[serde(rename = "cluster")]
    pub cluster_name: Option<String>,
    #[serde(rename = "watch")]
    pub history: PollHistory,
    #[serde(default, skip_serializing_if = "SystemOptions::is_empty")]
    pub options: SystemOptions,
    /// The latest content comparison, if it still applies to the cluster.
    #[serde(rename = "content", default, skip_serializing_if = "Option::is_none")]
    pub content_comparison: Option<ContentComparison>,
    /// The voters and the recommended side that earlier polls of the incident established.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
    #[serde(rename = "route", default, skip_serializing_if = "ConnectionOptions::is_default")]
    pub connection_options: ConnectionOptions,
    /// The captures that were merged into this one; empty for a single poll.
    #[serde(rename = "vantages", default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<CaptureSource>,
}

impl PollContext {
    pub fn get_timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PollTarget {
    pub endpoint: Endpoint,
    /// Whether the operator specified this target, as opposed to discovery.
    #[serde(rename = "given")]
    pub is_user_supplied: bool,
    /// Whether more than one node has responded at this address, as behind a load balancer.
    #[serde(rename = "shared")]
    pub is_load_balancer: bool,
    /// Whether the operator confirmed that the node is stopped or fenced, so that no response is expected.
    #[serde(rename = "accounted_for")]
    pub is_confirmed_down: bool,
    /// The profile from the node's last response.
    #[serde(rename = "remembered")]
    pub cached_profile: Option<NodeProfile>,
}

impl PollTarget {
    pub fn new(endpoint: Endpoint, is_user_supplied: bool) -> Self {
        Self { endpoint, is_user_supplied, is_load_balancer: false, is_confirmed_down: false, cached_profile: None }
    }

    /// Returns `members`, followed by each of `targets` whose address is not in `members`.
    pub fn merge_targets(mut members: Vec<Self>, targets: &[Endpoint]) -> Vec<Self> {
        let is_new_target =
            |target: &&Endpoint| !members.iter().any(|member| member.endpoint.address == target.address);
        let targets: Vec<Self> =
            targets.iter().filter(is_new_target).map(|target| Self::new(target.clone(), true)).collect();
        members.extend(targets);
        members
    }
}

/// The expected cluster, as declared in the cluster file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeclaredMembership {
    pub name: Option<String>,
    pub identity: Option<String>,
    pub voters: Vec<Address>,
}

/// State from earlier polls: a single poll cannot distinguish an election from an outage.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PollHistory {
    #[serde(rename = "since")]
    pub observed_since: Option<UtcTime>,
    #[serde(rename = "leader_last_seen")]
    pub leader_observed_at: Option<UtcTime>,
}

#[derive(Clone, Debug)]
pub struct Exchange {
    pub probe_request: ProbeRequest,
    pub sent_at: UtcTime,
    pub latency_ms: u64,
    pub outcome: RequestOutcome,
}

/// The probe name of the connectivity check to the `--reference` address, which is not a node.
pub const REFERENCE_PROBE: &str = "reference";

impl Exchange {
    pub fn is_response(&self) -> bool {
        matches!(self.outcome, RequestOutcome::Response { .. })
    }

    pub fn get_received_at(&self) -> UtcTime {
        let latency = chrono::Duration::from_std(Duration::from_millis(self.latency_ms)).unwrap_or_default();
        self.sent_at.checked_add_signed(latency).unwrap_or(self.sent_at)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProbeRequest {
    pub endpoint: Endpoint,
    /// The system-specific request name, which selects the response parser.
    #[serde(rename = "probe")]
    pub probe_name: String,
    /// Distinguishes repeated requests of one `probe_name`, or identifies the shared state that is requested.
    #[serde(rename = "about")]
    pub request_key: String,
    pub request: TransportRequest,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CaptureSource {
    #[serde(rename = "began")]
    pub started_at: UtcTime,
    /// The addresses whose responses were taken from this source capture.
    #[serde(rename = "gave")]
    pub addresses: BTreeSet<Address>,
    /// The nodes that reported a different state in a later capture.
    #[serde(rename = "changed")]
    pub changed_nodes: Vec<Address>,
}
