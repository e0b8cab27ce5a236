//! Response types of the JSON gateway, which encodes numbers as strings and omits zero, false and empty values.
//!
//! A field has a default only if a member that serves requests can have that value.

use crate::{
    model::{
        address::{Address, Endpoint, Scheme},
        view::{NodeId, NodeStatus},
    },
    systems::response::ResponseParseError,
    util::text::truncate_line,
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

pub fn deserialize_number<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + std::str::FromStr<Err = std::num::ParseIntError>,
{
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum EtcdJsonNumber<T> {
        Plain(T),
        Quoted(String),
    }
    match EtcdJsonNumber::deserialize(deserializer)? {
        EtcdJsonNumber::Plain(number) => Ok(number),
        EtcdJsonNumber::Quoted(text) => text.parse().map_err(serde::de::Error::custom),
    }
}

/// A cluster or member id: decimal in gateway responses, hexadecimal in user-facing output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct EtcdId(#[serde(deserialize_with = "deserialize_number")] pub u64);

impl EtcdId {
    pub fn to_node_id(self) -> NodeId {
        NodeId(format!("{:x}", self.0))
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct EtcdGatewayHeader {
    pub member_id: EtcdId,
}

/// The header of a response from the key-value store.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct EtcdStoreHeader {
    pub cluster_id: EtcdId,
    pub member_id: EtcdId,
    #[serde(deserialize_with = "deserialize_number")]
    pub revision: u64,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EtcdMemberStatus {
    pub header: EtcdStoreHeader,
    pub version: String,
    #[serde(deserialize_with = "deserialize_number")]
    pub db_size: u64,
    /// 0 if the member has no leader.
    #[serde(default)]
    pub leader: EtcdId,
    #[serde(deserialize_with = "deserialize_number")]
    pub raft_index: u64,
    #[serde(deserialize_with = "deserialize_number")]
    pub raft_term: u64,
    #[serde(deserialize_with = "deserialize_number")]
    pub raft_applied_index: u64,
    /// Error messages, which include the cluster's alarms.
    #[serde(default)]
    pub errors: Vec<String>,
    #[serde(default)]
    pub is_learner: bool,
}

impl EtcdMemberStatus {
    pub fn get_leader(&self) -> Option<EtcdId> {
        Some(self.leader).filter(|leader| leader.0 != 0)
    }

    pub fn has_alarm(&self, alarm_name: &str) -> bool {
        self.errors.iter().any(|error| error.contains(alarm_name))
    }
}

#[derive(Debug, Deserialize)]
pub struct EtcdMemberList {
    pub header: EtcdGatewayHeader,
    pub members: Vec<EtcdMemberConfig>,
}

#[derive(Debug, Deserialize)]
pub struct EtcdMemberConfig {
    /// The alias is the name in the peer port's response.
    #[serde(rename = "ID", alias = "id")]
    pub id: EtcdId,
    /// Empty until the member has started.
    #[serde(default)]
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(rename = "clientURLs", default)]
    pub client_urls: Vec<String>,
    #[serde(rename = "isLearner", default)]
    pub is_learner: bool,
}

impl EtcdMemberConfig {
    pub fn list_client_addresses(&self) -> impl Iterator<Item = Address> {
        self.client_urls.iter().filter_map(|url| Some(parse_endpoint(url)?.address))
    }

    pub fn list_peer_endpoints(&self) -> impl Iterator<Item = Endpoint> {
        self.peer_urls.iter().filter_map(|url| parse_endpoint(url))
    }
}

pub fn parse_endpoint(url: &str) -> Option<Endpoint> {
    let (scheme, address) = url.split_once("://")?;
    let scheme = [Scheme::HTTP, Scheme::HTTPS].into_iter().find(|candidate_scheme| candidate_scheme.0 == scheme)?;
    Some(Endpoint { scheme, address: address.trim_end_matches('/').parse().ok()? })
}

#[derive(Deserialize)]
pub struct EtcdCountResponse {
    pub header: EtcdGatewayHeader,
    #[serde(default, deserialize_with = "deserialize_number")]
    pub count: u64,
}

/// The command line from `/debug/vars`. It excludes settings from the environment or a configuration file.
#[derive(PartialEq, Deserialize)]
pub struct EtcdFlags {
    cmdline: Vec<String>,
}

impl EtcdFlags {
    pub fn get_value(&self, flag_name: &str) -> Option<&str> {
        let mut arguments = self.cmdline.iter().enumerate().rev();
        arguments.find_map(|(index, argument)| {
            match argument.strip_prefix('-')?.trim_start_matches('-').strip_prefix(flag_name)? {
                "" => Some(
                    self.cmdline
                        .get(index + 1)
                        .filter(|next_argument| !next_argument.starts_with('-'))
                        .map_or("true", String::as_str),
                ),
                suffix => suffix.strip_prefix('='),
            }
        })
    }

    pub fn is_flag_enabled(&self, flag_name: &str) -> bool {
        self.get_value(flag_name).is_some_and(|flag_value| flag_value != "false")
    }

    pub fn list_initial_peers(&self) -> Vec<Endpoint> {
        self.get_value("initial-cluster")
            .unwrap_or_default()
            .split(',')
            .filter_map(|entry| parse_endpoint(entry.split_once('=')?.1))
            .collect()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum EtcdParseError {
    #[error("/metrics (HTTP {status}) has no {name}")]
    MissingMetric { status: u16, name: &'static str },
    #[error("the member list is from another member's peer port")]
    WrongPeerPort,
    #[error("`{excerpt}` is not a response from etcd 3.4 or later; check the port")]
    NotEtcd { excerpt: String },
    #[error("TLS: this port requires TLS; give --ca, --cert and --key")]
    TlsRequired,
    #[error(
        "authentication: with etcd auth enabled, the gateway requires --user and a certificate without a common name"
    )]
    CommonNameRejected,
    #[error("authentication: {0}; give --user with the root role. A member with no leader cannot authenticate users")]
    Unauthenticated(String),
    #[error("it has no /v3 gateway; check the port, and --enable-grpc-gateway")]
    MissingGateway,
    #[error("{0}")]
    RequestFailed(String),
}

impl ResponseParseError for EtcdParseError {
    fn get_node_status(&self) -> NodeStatus {
        match self {
            Self::TlsRequired => NodeStatus::Unreachable,
            Self::CommonNameRejected | Self::Unauthenticated(_) => NodeStatus::Denied,
            _ => NodeStatus::Unreadable,
        }
    }
}

pub fn format_error(status: u16, body: &str) -> String {
    let message = serde_json::from_str::<serde_json::Value>(body)
        .ok()
        .and_then(|response| Some(response["message"].as_str()?.to_owned()));
    truncate_line(&message.unwrap_or_else(|| format!("HTTP {status} {body}")), 160)
}

pub fn parse_response<T: DeserializeOwned>(status: u16, body: &str) -> Result<T, EtcdParseError> {
    match status {
        200 => serde_json::from_str(body).map_err(|_| EtcdParseError::NotEtcd { excerpt: truncate_line(body, 40) }),
        _ if body.contains("HTTPS server") => Err(EtcdParseError::TlsRequired),
        _ if body.contains("CommonName") => Err(EtcdParseError::CommonNameRejected),
        _ if matches!(status, 401 | 403) || body.contains("user name is empty") => {
            Err(EtcdParseError::Unauthenticated(format_error(status, body)))
        }
        404 => Err(EtcdParseError::MissingGateway),
        _ => Err(EtcdParseError::RequestFailed(format_error(status, body))),
    }
}
