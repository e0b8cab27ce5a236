//! Parses the Prometheus text of `/metrics`, which needs no login.

use super::replies::{EtcdId, EtcdMemberStatus, EtcdParseError, EtcdStoreHeader, deserialize_number};
use crate::model::view::NodeId;
use serde::Deserialize;
use std::collections::BTreeMap;

/// Parses the number of bytes received from each peer.
pub fn parse_received_bytes(metrics: &str) -> BTreeMap<NodeId, f64> {
    let parse_line = |line: &str| {
        let (peer_id, byte_count) =
            line.strip_prefix("etcd_network_peer_received_bytes_total{From=\"")?.split_once("\"} ")?;
        Some((NodeId(peer_id.into()), byte_count.parse().ok()?))
    };
    metrics.lines().filter_map(parse_line).collect()
}

/// Returns the value of the metric `name`, or the value of its label if it has one.
fn find_metric<'a>(metrics: &'a str, name: &str) -> Option<&'a str> {
    metrics.lines().find_map(|line| match line.strip_prefix(name)?.split_at_checked(1)? {
        (" ", value) => Some(value),
        ("{", labels) => labels.split('"').nth(1),
        _ => None,
    })
}

/// Parses `process_start_time_seconds`. The value distinguishes processes with equal ids.
pub fn parse_start_time(status: u16, metrics: &str) -> Result<String, EtcdParseError> {
    let name = "process_start_time_seconds";
    find_metric(metrics, name).map(Into::into).ok_or(EtcdParseError::MissingMetric { status, name })
}

/// The part of a member's status that its metrics have.
pub struct EtcdRaftMetrics {
    pub member_id: EtcdId,
    pub has_leader: bool,
    version: String,
    db_size: u64,
    committed_index: u64,
    applied_index: u64,
    is_learner: bool,
}

/// The response to a transaction without operations. Its header has the rest of the status.
#[derive(Deserialize)]
pub struct EtcdHeaderResponse {
    pub header: EtcdTermHeader,
}

#[derive(Deserialize)]
pub struct EtcdTermHeader {
    #[serde(flatten)]
    pub store_header: EtcdStoreHeader,
    #[serde(deserialize_with = "deserialize_number")]
    raft_term: u64,
}

impl EtcdRaftMetrics {
    pub fn parse_text(status: u16, metrics: &str) -> Result<Self, EtcdParseError> {
        let create_error = |name| EtcdParseError::MissingMetric { status, name };
        let parse_number = |name| {
            // A large value has an exponent.
            let number = find_metric(metrics, name).and_then(|value| value.parse::<f64>().ok());
            number.filter(|number| *number >= 0.0).map(|number| number as u64).ok_or(create_error(name))
        };
        let (id_name, version_name) = ("etcd_server_id", "etcd_server_version");
        let member_id = find_metric(metrics, id_name).and_then(|id| u64::from_str_radix(id, 16).ok());
        Ok(Self {
            member_id: EtcdId(member_id.ok_or(create_error(id_name))?),
            has_leader: parse_number("etcd_server_has_leader")? != 0,
            version: find_metric(metrics, version_name).ok_or(create_error(version_name))?.into(),
            db_size: parse_number("etcd_mvcc_db_total_size_in_bytes")?,
            committed_index: parse_number("etcd_server_proposals_committed_total")?,
            applied_index: parse_number("etcd_server_proposals_applied_total")?,
            is_learner: parse_number("etcd_server_is_learner")? != 0,
        })
    }

    /// Builds a status without alarms. `None` if the member has a leader, because the metrics do not identify it.
    pub fn build_leaderless_status(&self, header: &EtcdTermHeader) -> Option<EtcdMemberStatus> {
        (!self.has_leader).then(|| EtcdMemberStatus {
            header: header.store_header,
            version: self.version.clone(),
            db_size: self.db_size,
            leader: EtcdId::default(),
            raft_index: self.committed_index,
            raft_term: header.raft_term,
            raft_applied_index: self.applied_index,
            errors: Vec::new(),
            is_learner: self.is_learner,
        })
    }
}
