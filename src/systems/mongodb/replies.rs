//! The fields of MongoDB responses that the reader uses. Responses are relaxed Extended JSON.

use super::capabilities::MongoCapability;
use crate::{
    model::request::{STATUS_OK, UtcTime},
    systems::response::ResponseParseError,
    util::text::truncate_line,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use std::collections::BTreeMap;

pub const UNAUTHORIZED: i32 = 13;
pub const AUTHENTICATION_FAILED: i32 = 18;
pub const COMMAND_NOT_FOUND: i32 = 59;
pub const SHUTDOWN_CODES: [i32; 2] = [91, 11600];
pub const NOT_INITIALIZED: i32 = 94;

#[derive(Clone, Debug, Deserialize)]
pub struct MongoCommandError {
    pub code: i32,
    #[serde(default)]
    pub errmsg: String,
}

#[derive(Debug, thiserror::Error)]
#[error("its reply could not be read ({})", truncate_line(&.0.to_string(), 80))]
pub struct MongoParseError(serde_json::Error);

impl ResponseParseError for MongoParseError {}

/// A command error is the inner `Err`, because the member did respond. The outer `Err` is a parse failure.
pub fn parse_reply<T: DeserializeOwned>(
    status_code: u16,
    body: &str,
) -> Result<Result<T, MongoCommandError>, MongoParseError> {
    let parse_result =
        if status_code == STATUS_OK { serde_json::from_str(body).map(Ok) } else { serde_json::from_str(body).map(Err) };
    parse_result.map_err(MongoParseError)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MongoTimestamp {
    #[serde(rename = "$timestamp")]
    pub parts: MongoTimestampParts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MongoTimestampParts {
    pub t: u32,
    pub i: u32,
}

impl MongoTimestamp {
    pub fn to_packed(self) -> u64 {
        u64::from(self.parts.t) << 32 | u64::from(self.parts.i)
    }

    pub fn from_packed(packed_timestamp: u64) -> Self {
        Self { parts: MongoTimestampParts { t: (packed_timestamp >> 32) as u32, i: packed_timestamp as u32 } }
    }
}

impl std::fmt::Display for MongoTimestamp {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Timestamp({}, {})", self.parts.t, self.parts.i)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
pub struct MongoOpTime {
    pub ts: MongoTimestamp,
    pub t: i64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct MongoDate {
    #[serde(rename = "$date")]
    pub time: UtcTime,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MongoObjectId {
    #[serde(rename = "$oid")]
    pub hex: String,
}

/// A field has a default only if the server omits it when it is false or empty.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoHello {
    #[serde(alias = "ismaster")]
    pub is_writable_primary: bool,
    #[serde(default)]
    pub secondary: bool,
    #[serde(default)]
    pub arbiter_only: bool,
    #[serde(default)]
    pub passive: bool,
    #[serde(default)]
    pub hidden: bool,
    /// True if the member has no config, or its config does not list it.
    #[serde(default)]
    pub isreplicaset: bool,
    pub set_name: Option<String>,
    pub me: Option<String>,
    pub primary: Option<String>,
    #[serde(default)]
    pub hosts: Vec<String>,
    #[serde(default)]
    pub passives: Vec<String>,
    #[serde(default)]
    pub arbiters: Vec<String>,
    pub election_id: Option<MongoObjectId>,
    pub last_write: Option<MongoLastWrite>,
    pub local_time: Option<MongoDate>,
    pub topology_version: Option<MongoTopologyVersion>,
    pub max_wire_version: i32,
    #[serde(default)]
    pub msg: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoLastWrite {
    pub op_time: MongoOpTime,
    pub majority_op_time: Option<MongoOpTime>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoTopologyVersion {
    pub process_id: MongoObjectId,
}

impl MongoHello {
    pub fn has_capability(&self, capability: MongoCapability) -> bool {
        capability.is_in_wire_version(self.max_wire_version)
    }

    /// Checks `isreplicaset` too, because before 4.4 a removed member still reports `setName`.
    pub fn is_in_config(&self) -> bool {
        self.set_name.is_some() && !self.isreplicaset
    }

    pub fn is_router(&self) -> bool {
        self.msg == "isdbgrid"
    }

    pub fn is_standalone(&self) -> bool {
        self.set_name.is_none() && !self.isreplicaset && !self.is_router()
    }

    pub fn list_hosts(&self) -> impl Iterator<Item = &String> + Clone {
        self.hosts.iter().chain(&self.passives).chain(&self.arbiters)
    }

    /// Extracts the term from the last 8 bytes of the primary's `electionId`.
    pub fn get_election_term(&self) -> Option<u64> {
        u64::from_str_radix(self.election_id.as_ref()?.hex.strip_prefix("7fffffff")?, 16).ok()
    }

    pub fn get_applied_optime(&self) -> Option<MongoOpTime> {
        Some(self.last_write.as_ref()?.op_time)
    }

    /// Returns `None` if the member has not learned of a commit since it started.
    pub fn get_commit_point(&self) -> Option<MongoTimestamp> {
        Some(self.last_write.as_ref()?.majority_op_time?.ts).filter(|timestamp| timestamp.parts.t > 0)
    }
}

#[derive(Deserialize)]
pub struct MongoBuildInfo {
    pub version: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoSetStatus {
    pub date: MongoDate,
    pub term: i64,
    pub heartbeat_interval_millis: i64,
    pub members: Vec<MongoMemberStatus>,
    pub election_candidate_metrics: Option<MongoElectionMetrics>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoElectionMetrics {
    pub last_election_reason: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoMemberStatus {
    pub name: String,
    pub health: f64,
    pub state_str: String,
    pub uptime: Option<u64>,
    #[serde(default, rename = "self")]
    pub is_self: bool,
    pub election_time: Option<MongoTimestamp>,
    pub last_heartbeat: Option<MongoDate>,
    #[serde(default)]
    pub last_heartbeat_message: String,
}

impl MongoSetStatus {
    pub fn get_local_status(&self) -> Option<&MongoMemberStatus> {
        self.members.iter().find(|peer| peer.is_self)
    }

    /// Checks the heartbeat age too, because `health` stays 1 for ten seconds after a network partition starts.
    pub fn can_reach_peer(&self, peer: &MongoMemberStatus) -> bool {
        let is_arbiter = self.get_local_status().is_some_and(|local_status| local_status.state_str == "ARBITER");
        let age_ms = peer.last_heartbeat.map_or(0, |heartbeat| (self.date.time - heartbeat.time).num_milliseconds());
        peer.health > 0.0 && (is_arbiter || age_ms <= self.heartbeat_interval_millis.saturating_mul(3).max(6000))
    }
}

#[derive(Deserialize)]
pub struct MongoConfigReply {
    pub config: MongoConfig,
}

/// Retains unknown fields, so that a modified config can be sent to `replSetReconfig`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MongoConfig {
    #[serde(rename = "_id")]
    pub name: String,
    pub version: i64,
    /// Absent from a forced config, and from every config before 4.4.
    #[serde(skip_serializing)]
    pub term: Option<i64>,
    pub members: Vec<MongoMemberConfig>,
    #[serde(flatten)]
    pub other_fields: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoMemberConfig {
    #[serde(rename = "_id")]
    pub id: i64,
    pub host: String,
    #[serde(default)]
    pub arbiter_only: bool,
    pub priority: f64,
    pub votes: u8,
    #[serde(flatten)]
    pub other_fields: Map<String, Value>,
}

impl MongoConfig {
    pub fn get_set_id(&self) -> Option<&str> {
        self.other_fields.get("settings")?.get("replicaSetId")?.get("$oid")?.as_str()
    }

    pub fn find_member(&self, host: &str) -> Option<&MongoMemberConfig> {
        self.members.iter().find(|member| member.host.eq_ignore_ascii_case(host))
    }

    pub fn list_voters(&self) -> impl Iterator<Item = &MongoMemberConfig> + Clone {
        self.members.iter().filter(|member| member.votes > 0)
    }
}

impl MongoMemberConfig {
    pub fn get_delay_seconds(&self) -> u64 {
        ["secondaryDelaySecs", "slaveDelay"].iter().find_map(|key| self.other_fields.get(*key)?.as_u64()).unwrap_or(0)
    }

    /// Lists the name and `host:port` of each split horizon.
    pub fn list_horizons(&self) -> impl Iterator<Item = (&str, &str)> {
        let horizons = self.other_fields.get("horizons").and_then(Value::as_object).into_iter().flatten();
        horizons.filter_map(|(name, address)| Some((name.as_str(), address.as_str()?)))
    }

    pub fn get_zone(&self) -> Option<&str> {
        let tags = self.other_fields.get("tags")?;
        ["zone", "availabilityZone", "az", "dc", "region"].iter().find_map(|key| tags.get(key)?.as_str())
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct MongoServerStatus {
    pub repl: MongoReplStatus,
    pub metrics: Value,
    pub transactions: Option<MongoTransactionStats>,
    #[serde(rename = "defaultRWConcern")]
    pub concern_defaults: MongoConcernDefaults,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoConcernDefaults {
    pub default_write_concern: Option<Value>,
    /// `implicit` or `global`. Absent before 5.0, and on a shard.
    pub default_write_concern_source: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MongoReplStatus {
    pub rbid: Option<u64>,
    pub user_write_block_mode: u8,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoTransactionStats {
    pub current_open: Option<u64>,
}

impl MongoServerStatus {
    pub fn is_write_concern_implicit(&self) -> bool {
        self.concern_defaults.default_write_concern_source.as_deref() == Some("implicit")
    }

    /// Returns the `w` of a write that specifies none. The server omits an implicit `w: 1`.
    pub fn get_default_write_concern(&self) -> Option<Value> {
        let reported_value = self.concern_defaults.default_write_concern.as_ref().and_then(|concern| concern.get("w"));
        reported_value.cloned().or_else(|| self.is_write_concern_implicit().then(|| 1.into()))
    }

    pub fn is_last_transition_rollback(&self) -> bool {
        self.metrics
            .pointer("/repl/stateTransition/lastStateTransition")
            .is_some_and(|transition| transition == "rollback")
    }

    pub fn is_blocking_user_writes(&self) -> bool {
        self.repl.user_write_block_mode == 2
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MongoCurrentOp {
    pub fsync_lock: bool,
}

#[derive(Deserialize)]
pub struct MongoCommandLine {
    pub parsed: Value,
}

#[derive(Deserialize)]
pub struct MongoFindReply<T> {
    pub cursor: MongoCursorBatch<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoCursorBatch<T> {
    pub first_batch: Vec<T>,
}

/// The fields of an oplog entry that remain after the transport strips user data.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct MongoOplogEntry {
    pub ts: MongoTimestamp,
    pub t: Option<i64>,
    pub op: String,
    pub hash: String,
}

#[derive(Deserialize)]
pub struct MongoStartupRecord {
    #[serde(rename = "_id")]
    pub id: String,
}

#[derive(Deserialize)]
pub struct MongoDatabaseList {
    pub databases: Vec<MongoDatabaseEntry>,
}

#[derive(Deserialize)]
pub struct MongoDatabaseEntry {
    pub name: String,
}

pub fn is_user_database(name: &str) -> bool {
    !["admin", "config", "local"].contains(&name)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MongoDatabaseStats {
    pub objects: f64,
    pub data_size: f64,
}

#[derive(Deserialize)]
pub struct MongoDatabaseHash {
    pub md5: String,
    pub collections: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct MongoLogReply {
    pub log: Vec<String>,
}

#[derive(Deserialize)]
pub struct MongoShardList {
    pub shards: Vec<MongoShard>,
}

#[derive(Deserialize)]
pub struct MongoShard {
    /// For example, `rs0/a:27018,b:27018`.
    pub host: String,
}
