//! Parses the responses to four-letter commands and AdminServer requests.

use super::{
    capabilities::ZkCapability,
    server_list::{ZkServerId, ZkServerList},
};
use crate::{model::view::NodeStatus, systems::response::ResponseParseError, util::text::truncate_line};
use serde::Deserialize;
use std::collections::BTreeMap;

const NOT_SERVING_MESSAGE: &str = "not currently serving requests";
const NOT_ALLOWED_MESSAGE: &str = "not in the whitelist";

#[derive(Debug, thiserror::Error)]
pub enum ZkParseError {
    #[error("`srvr` is not allowed; add it to 4lw.commands.whitelist")]
    CommandNotAllowed,
    #[error("it closed the connection: the port may require TLS, or maxClientCnxns is reached")]
    ConnectionClosed,
    #[error("`{excerpt}` is not from ZooKeeper; check the port")]
    NotZooKeeper { excerpt: String },
    #[error("this is not ZooKeeper's AdminServer")]
    NotAdminServer,
    #[error("{0}")]
    AdminCommandFailed(String),
    #[error(transparent)]
    InvalidJson(#[from] serde_json::Error),
}

impl ResponseParseError for ZkParseError {
    fn get_node_status(&self) -> NodeStatus {
        if matches!(self, Self::CommandNotAllowed) { NodeStatus::Denied } else { NodeStatus::Unreadable }
    }
}

pub type ZkParseResult<T> = Result<T, ZkParseError>;

/// A transaction id: the epoch in the high 32 bits, and a counter in the low 32 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct Zxid(pub u64);

impl Zxid {
    pub fn get_epoch(self) -> u64 {
        self.0 >> 32
    }

    pub fn get_counter(self) -> u64 {
        self.0 & 0xffff_ffff
    }
}

impl std::fmt::Display for Zxid {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ZkMode {
    #[serde(rename = "leader")]
    Leader,
    Follower,
    Observer,
    Standalone,
    ReadOnly,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ZkStats {
    pub version: String,
    pub mode: ZkMode,
    pub zxid: Zxid,
    /// Excludes the built-in znodes.
    pub znode_count: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ZkConf {
    pub server_id: ZkServerId,
    pub client_port: i64,
    pub data_dir: String,
    pub data_log_dir: String,
    #[serde(skip)]
    pub server_list: Option<ZkServerList>,
}

/// A metric is `None` if the response omits it, or if its value is not a count.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ZkMonitor {
    #[serde(deserialize_with = "deserialize_count")]
    pub synced_followers: Option<usize>,
    /// Despite its name, the number of voters.
    #[serde(deserialize_with = "deserialize_count")]
    pub quorum_size: Option<usize>,
    #[serde(deserialize_with = "deserialize_count")]
    pub digest_mismatches_count: Option<usize>,
    #[serde(deserialize_with = "deserialize_count")]
    pub approximate_data_size: Option<usize>,
}

/// The `PrometheusMetricsProvider` reports every metric as a double, such as `2.0` or `1.2E7`.
fn convert_to_count(value: f64) -> Option<usize> {
    (value >= 0.0 && value.fract() == 0.0).then_some(value as usize)
}

fn deserialize_count<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    Ok(serde_json::Value::deserialize(deserializer)?.as_f64().and_then(convert_to_count))
}

/// The tree's digest at every 128th transaction since the server started.
pub type ZkDigests = BTreeMap<Zxid, i64>;

fn find_field<'a>(text: &'a str, name: &str, separator: char) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(separator)?.trim()))
}

/// Returns `Ok(None)` if the server is in leader election.
fn parse_four_letter_reply<T>(text: &str, parse_body: impl FnOnce() -> Option<T>) -> ZkParseResult<Option<T>> {
    if text.contains(NOT_SERVING_MESSAGE) {
        Ok(None)
    } else if text.contains(NOT_ALLOWED_MESSAGE) {
        Err(ZkParseError::CommandNotAllowed)
    } else if text.is_empty() {
        Err(ZkParseError::ConnectionClosed)
    } else {
        parse_body().map(Some).ok_or_else(|| ZkParseError::NotZooKeeper { excerpt: truncate_line(text, 40) })
    }
}

impl ZkStats {
    fn new(version: &str, mode: ZkMode, zxid: Zxid, node_count: u64) -> Self {
        let version = truncate_line(version.split(['-', ',']).next().unwrap_or_default(), 20);
        // The root counts twice, beside /zookeeper, /zookeeper/quota and /zookeeper/config.
        let built_in_count = if ZkCapability::DynamicConfig.is_absent_from(&version) { 4 } else { 5 };
        Self { version, mode, zxid, znode_count: node_count.saturating_sub(built_in_count) }
    }

    pub fn from_four_letter(text: &str) -> ZkParseResult<Option<Self>> {
        parse_four_letter_reply(text, || {
            let mode = serde_json::from_value(find_field(text, "Mode", ':')?.into()).ok()?;
            let zxid = u64::from_str_radix(find_field(text, "Zxid", ':')?.strip_prefix("0x")?, 16).ok()?;
            let node_count = find_field(text, "Node count", ':')?.parse().ok()?;
            Some(Self::new(find_field(text, "Zookeeper version", ':')?, mode, Zxid(zxid), node_count))
        })
    }

    pub fn from_admin(json: &str) -> ZkParseResult<Option<Self>> {
        #[derive(Deserialize)]
        struct ZkStatsReply {
            version: String,
            node_count: u64,
            server_stats: ZkServerStats,
        }
        #[derive(Deserialize)]
        struct ZkServerStats {
            server_state: ZkMode,
            last_processed_zxid: Zxid,
        }
        Ok(parse_admin_reply(json)?.map(|ZkStatsReply { version, node_count, server_stats: stats }| {
            Self::new(&version, stats.server_state, stats.last_processed_zxid, node_count)
        }))
    }

    pub fn is_leader(&self) -> bool {
        matches!(self.mode, ZkMode::Leader | ZkMode::Standalone)
    }

    pub fn is_following(&self) -> bool {
        matches!(self.mode, ZkMode::Follower | ZkMode::Observer)
    }
}

impl ZkConf {
    pub fn from_four_letter(text: &str) -> ZkParseResult<Option<Self>> {
        parse_four_letter_reply(text, || {
            let get_field = |name| find_field(text, name, '=');
            Some(Self {
                server_id: get_field("serverId")?.parse().ok()?,
                client_port: get_field("clientPort")?.parse().ok()?,
                data_dir: get_field("dataDir")?.into(),
                data_log_dir: get_field("dataLogDir")?.into(),
                server_list: Some(ZkServerList::from_lines(text.lines()))
                    .filter(|server_list| !server_list.servers.is_empty()),
            })
        })
    }
}

impl ZkMonitor {
    pub fn from_four_letter(text: &str) -> ZkParseResult<Option<Self>> {
        parse_four_letter_reply(text, || {
            let parse_count = |name| convert_to_count(find_field(text, name, '\t')?.parse().ok()?);
            find_field(text, "zk_server_state", '\t')?;
            Some(Self {
                synced_followers: parse_count("zk_synced_followers"),
                quorum_size: parse_count("zk_quorum_size"),
                digest_mismatches_count: parse_count("zk_digest_mismatches_count"),
                approximate_data_size: parse_count("zk_approximate_data_size"),
            })
        })
    }
}

pub fn parse_hash_reply(text: &str) -> ZkParseResult<Option<ZkDigests>> {
    let parse_entry = |line: &str| {
        let (zxid, digest) = line.split_once(": ")?;
        Some((Zxid(u64::from_str_radix(zxid, 16).ok()?), digest.trim().parse().ok()?))
    };
    if text.is_empty() {
        Ok(Some(ZkDigests::new()))
    } else {
        parse_four_letter_reply(text, || text.lines().map(parse_entry).collect())
    }
}

pub fn parse_admin_digests(json: &str) -> ZkParseResult<Option<ZkDigests>> {
    #[derive(Deserialize)]
    struct ZkDigestsReply {
        digests: Vec<ZkDigestEntry>,
    }
    #[derive(Deserialize)]
    struct ZkDigestEntry {
        zxid: Zxid,
        digest: i64,
    }
    Ok(parse_admin_reply(json)?
        .map(|reply: ZkDigestsReply| reply.digests.iter().map(|entry| (entry.zxid, entry.digest)).collect()))
}

pub fn parse_host_name(text: &str) -> ZkParseResult<Option<String>> {
    parse_four_letter_reply(text, || find_field(text, "host.name", '=').map(Into::into))
}

#[derive(Deserialize)]
pub struct ZkLeaderReply {
    pub leader_id: ZkServerId,
}

/// Parses `voting_view`, which omits observers, groups and weights.
pub fn parse_admin_voters(json: &str) -> ZkParseResult<Option<ZkServerList>> {
    #[derive(Deserialize)]
    struct ZkVotingViewReply {
        current_config: BTreeMap<ZkServerId, ZkVoterEntry>,
    }
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum ZkVoterEntry {
        Line(String),
        Parts { server_addresses: Vec<String>, election_addresses: Vec<String> },
    }
    let format_line = |(id, voter): (ZkServerId, ZkVoterEntry)| match voter {
        ZkVoterEntry::Line(line) => Some(format!("server.{id}={line}")),
        ZkVoterEntry::Parts { server_addresses, election_addresses } => Some(format!(
            "server.{id}={}:{}",
            server_addresses.first()?,
            election_addresses.first()?.rsplit(':').next()?
        )),
    };
    let lines = parse_admin_reply(json)?
        .map(|reply: ZkVotingViewReply| reply.current_config.into_iter().filter_map(format_line).collect::<Vec<_>>());
    Ok(lines
        .map(|lines| ZkServerList::from_lines(lines.iter().map(String::as_str)))
        .filter(|server_list| !server_list.servers.is_empty()))
}

/// Checks the `error` field, because the AdminServer returns HTTP 200 for errors too.
pub fn parse_admin_reply<T: serde::de::DeserializeOwned>(json: &str) -> ZkParseResult<Option<T>> {
    #[derive(Deserialize)]
    struct ZkAdminEnvelope {
        #[expect(dead_code, reason = "distinguishes the AdminServer from other services on the port")]
        command: String,
        error: Option<String>,
    }
    match serde_json::from_str::<ZkAdminEnvelope>(json).map(|envelope| envelope.error) {
        Ok(None) => Ok(Some(serde_json::from_str(json)?)),
        Ok(Some(error)) if error.contains(NOT_SERVING_MESSAGE) => Ok(None),
        Ok(Some(error)) => Err(ZkParseError::AdminCommandFailed(truncate_line(&error, 100))),
        Err(_) => Err(ZkParseError::NotAdminServer),
    }
}
