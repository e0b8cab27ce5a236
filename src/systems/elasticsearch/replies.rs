//! Response types for all supported versions. A field that some version omits is optional.

use crate::model::{address::Address, view::NodeId};
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::Value;
use std::collections::BTreeMap;

/// The placeholder that a node reports for an unknown UUID. It must not count as a distinct cluster identity.
const UNKNOWN_UUID: &str = "_na_";

pub fn get_known_uuid(uuid: &Option<String>) -> Option<&String> {
    uuid.as_ref().filter(|uuid| *uuid != UNKNOWN_UUID)
}

#[derive(Debug, Deserialize)]
pub struct EsRootResponse {
    pub name: Option<String>,
    pub cluster_uuid: Option<String>,
    pub version: EsRootVersion,
    #[serde(default)]
    pub tagline: String,
}

impl EsRootResponse {
    pub fn is_opensearch(&self) -> bool {
        self.version.distribution.as_deref() == Some("opensearch") || self.tagline.contains("OpenSearch")
    }
}

#[derive(Debug, Deserialize)]
pub struct EsRootVersion {
    pub number: String,
    pub distribution: Option<String>,
}

/// The response of any `_nodes` API.
#[derive(Debug, Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
pub struct EsNodesResponse<T> {
    pub cluster_name: Option<String>,
    #[serde(default, rename = "_nodes")]
    pub header: EsNodesHeader,
    #[serde(default)]
    pub nodes: BTreeMap<NodeId, T>,
}

#[derive(Debug, Default, Deserialize)]
pub struct EsNodesHeader {
    #[serde(default)]
    pub failures: Vec<EsNodeFailure>,
}

#[derive(Debug, Deserialize)]
pub struct EsNodeFailure {
    pub node_id: Option<NodeId>,
    /// "Failed node [id]". Before 6.x, `node_id` is absent and only this text has the id.
    #[serde(default)]
    pub reason: String,
    pub caused_by: Option<EsFailureCause>,
}

#[derive(Debug, Deserialize)]
pub struct EsFailureCause {
    #[serde(rename = "type")]
    pub error_type: String,
}

impl EsNodeFailure {
    /// Returns the peer's id after a timeout or connection error. Any other error means that the peer was reached.
    pub fn get_unreachable_node(&self) -> Option<NodeId> {
        let error_type = &self.caused_by.as_ref()?.error_type;
        let parse_id_from_reason = || Some(NodeId(self.reason.split_once('[')?.1.strip_suffix(']')?.into()));
        (error_type.contains("timeout") || error_type.contains("connect"))
            .then(|| self.node_id.clone().or_else(parse_id_from_reason))?
    }
}

/// A node entry from the nodes info API or from the cluster state.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EsNodeInfo {
    pub name: String,
    pub transport_address: Option<String>,
    pub version: Option<String>,
    pub build_type: Option<String>,
    pub roles: Option<Vec<String>>,
    pub attributes: BTreeMap<String, String>,
    pub settings: EsSettings,
    pub http: EsHttpInfo,
    pub jvm: EsJvmInfo,
}

#[derive(Debug, Default, Deserialize)]
pub struct EsHttpInfo {
    pub publish_address: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EsJvmInfo {
    pub pid: Option<u32>,
    pub start_time_in_millis: Option<u64>,
    pub input_arguments: Vec<String>,
}

impl EsNodeInfo {
    /// `None` if the response has no role information, as in the cluster state before 7.13.
    pub fn is_master_eligible(&self) -> Option<bool> {
        let get_flag = |name| self.attributes.get(name).map(|value| value == "true");
        match &self.roles {
            Some(roles) => Some(roles.iter().any(|role| role == "master" || role == "cluster_manager")),
            None => get_flag("master").or(get_flag("client").filter(|&is_client| is_client).map(|_| false)),
        }
    }

    pub fn is_voting_only(&self) -> bool {
        self.roles.iter().flatten().any(|role| role == "voting_only")
    }

    pub fn is_data_node(&self) -> bool {
        let has_attribute = |name, value: &str| self.attributes.get(name).is_some_and(|text| text == value);
        match &self.roles {
            Some(roles) => roles.iter().any(|role| role.starts_with("data")),
            None => !has_attribute("data", "false") && !has_attribute("client", "true"),
        }
    }

    pub fn list_http_addresses(&self) -> Vec<Address> {
        parse_publish_address(&self.http.publish_address)
    }

    pub fn list_transport_addresses(&self) -> Vec<Address> {
        parse_publish_address(&self.transport_address)
    }
}

/// Parses `ip:port` or `name/ip:port`. The latter gives two addresses, hostname first, since certificates name it.
fn parse_publish_address(text: &Option<String>) -> Vec<Address> {
    let text = text.as_deref().unwrap_or_default();
    let text = text.strip_prefix("inet[").and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    let (hostname, socket_address) = text.split_once('/').unwrap_or(("", text));
    let Ok(socket_address) = socket_address.parse::<Address>() else { return Vec::new() };
    Address::new(hostname, socket_address.port).into_iter().chain([socket_address]).collect()
}

/// Settings by dotted key, normalized from flat responses, nested responses and the `key.0` lists of 5.x.
#[derive(Debug, Default)]
pub struct EsSettings(BTreeMap<String, Vec<String>>);

impl EsSettings {
    pub fn get_value(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.first().map(String::as_str)
    }

    pub fn list_keys(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    /// Lists the values of all `keys`, and splits comma-separated strings.
    pub fn list_values(&self, keys: &[&str]) -> Vec<String> {
        let values = keys.iter().filter_map(|key| self.0.get(*key)).flatten();
        values
            .flat_map(|value| value.split(','))
            .map(str::trim)
            .filter(|value| !value.is_empty())
            .map(Into::into)
            .collect()
    }

    fn insert_flattened_value(&mut self, key: &str, value: Value) {
        match value {
            Value::Object(map) => {
                map.into_iter().for_each(|(key_segment, value)| {
                    self.insert_flattened_value(format!("{key}.{key_segment}").trim_start_matches('.'), value)
                });
            }
            Value::Array(items) => items.into_iter().for_each(|item| self.insert_flattened_value(key, item)),
            Value::Null => {}
            scalar => {
                let indexed_key = key.rsplit_once('.').filter(|(_, index)| index.parse::<u32>().is_ok());
                let text = scalar.as_str().map_or_else(|| scalar.to_string(), Into::into);
                self.0.entry(indexed_key.map_or(key, |(indexed_key, _)| indexed_key).into()).or_default().push(text);
            }
        }
    }
}

impl<'de> Deserialize<'de> for EsSettings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut settings = Self::default();
        settings.insert_flattened_value("", Value::deserialize(deserializer)?);
        Ok(settings)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EsClusterSettings {
    pub persistent: EsSettings,
    transient: EsSettings,
}

impl EsClusterSettings {
    pub fn get_value(&self, key: &str) -> Option<&str> {
        self.transient.get_value(key).or_else(|| self.persistent.get_value(key))
    }
}

/// A `_cluster/state` response, filtered to any subset of its sections.
#[derive(Debug, Deserialize)]
pub struct EsClusterState {
    pub cluster_name: String,
    pub cluster_uuid: Option<String>,
    pub version: Option<i64>,
    pub state_uuid: Option<String>,
    master_node: Option<NodeId>,
    cluster_manager_node: Option<NodeId>,
    #[serde(default)]
    pub blocks: EsBlocks,
    #[serde(default)]
    pub nodes: BTreeMap<NodeId, EsNodeInfo>,
    #[serde(default)]
    pub metadata: EsClusterMetadata,
}

impl EsClusterState {
    pub fn get_master(&self) -> Option<&NodeId> {
        self.master_node.as_ref().or(self.cluster_manager_node.as_ref())
    }

    pub fn get_cluster_uuid(&self) -> Option<&String> {
        get_known_uuid(&self.cluster_uuid).or(get_known_uuid(&self.metadata.cluster_uuid))
    }

    /// Blocks 6 and 13 are `cluster.blocks.read_only` and `read_only_allow_delete`.
    pub fn is_read_only(&self) -> bool {
        ["6", "13"].iter().any(|block_id| self.blocks.global.contains_key(*block_id))
    }

    pub fn get_term(&self) -> Option<u64> {
        self.metadata.cluster_coordination.as_ref().map(|coordination| coordination.term)
    }
}

#[derive(Debug, Default, Deserialize)]
pub struct EsBlocks {
    #[serde(default)]
    global: BTreeMap<String, IgnoredAny>,
}

impl EsBlocks {
    /// False under block 1, "state not recovered", when the node reports none of the indices and settings on its disk.
    pub fn is_state_loaded(&self) -> bool {
        !self.global.contains_key("1")
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EsClusterMetadata {
    pub cluster_uuid: Option<String>,
    /// Absent under Zen discovery, up to 6.8.
    pub cluster_coordination: Option<EsCoordination>,
    pub indices: BTreeMap<String, EsIndexSummary>,
}

#[derive(Debug, Deserialize)]
pub struct EsCoordination {
    pub term: u64,
    #[serde(default)]
    pub last_committed_config: Vec<NodeId>,
    #[serde(default)]
    pub last_accepted_config: Vec<NodeId>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EsIndexSummary {
    settings: EsSettings,
}

impl EsIndexSummary {
    pub fn get_uuid(&self) -> Option<&str> {
        self.settings.get_value("index.uuid")
    }

    pub fn get_creation_ms(&self) -> Option<u64> {
        self.settings.get_value("index.creation_date")?.parse().ok()
    }

    /// Under segment replication, a replica's document count lags behind its sequence numbers by design.
    pub fn is_segment_replicated(&self) -> bool {
        self.settings.get_value("index.replication.type") == Some("SEGMENT")
    }
}

/// Dot-prefixed indices belong to the system, except the backing indices of data streams.
pub fn is_user_index(name: &str) -> bool {
    !name.starts_with('.') || name.starts_with(".ds-") && !name.starts_with(".ds-.") && !name.contains("ilm-history")
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EsNodeShards {
    pub indices: EsShardsByIndex,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EsShardsByIndex {
    pub shards: BTreeMap<String, Vec<BTreeMap<u32, EsShardSample>>>,
}

#[derive(Debug, Deserialize)]
pub struct EsShardSample {
    pub routing: EsShardRouting,
    pub docs: Option<EsDocumentCount>,
    /// Absent before 6.0.
    pub seq_no: Option<EsSeqNoStats>,
    pub segments: Option<EsSegmentStats>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct EsShardRouting {
    pub state: String,
    pub primary: bool,
}

impl EsShardRouting {
    pub fn is_active(&self) -> bool {
        matches!(self.state.as_str(), "STARTED" | "RELOCATING")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct EsDocumentCount {
    pub count: u64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct EsSeqNoStats {
    pub max_seq_no: i64,
    pub local_checkpoint: i64,
    pub global_checkpoint: i64,
}

#[derive(Debug, Deserialize)]
pub struct EsSegmentStats {
    pub index_writer_memory_in_bytes: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct EsClusterHealth {
    pub status: String,
    pub active_shards: Option<usize>,
    #[serde(default)]
    pub initializing_shards: usize,
    #[serde(default)]
    pub relocating_shards: usize,
    #[serde(default)]
    pub unassigned_shards: usize,
    #[serde(default)]
    pub delayed_unassigned_shards: usize,
    #[serde(default)]
    pub number_of_in_flight_fetch: usize,
    #[serde(default)]
    pub number_of_pending_tasks: usize,
}

#[derive(Debug, Deserialize)]
pub struct EsDanglingResponse {
    pub dangling_indices: Vec<EsDanglingIndex>,
}

#[derive(Debug, Deserialize)]
pub struct EsDanglingIndex {
    pub index_name: String,
    pub index_uuid: String,
    #[serde(default)]
    pub node_ids: Vec<NodeId>,
}

#[derive(Debug, Deserialize)]
pub struct EsErrorResponse {
    pub error: EsErrorDetail,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub enum EsErrorDetail {
    Plain(String),
    Typed { reason: String },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_list_settings_in_every_version_format() {
        for json in [
            r#"{"discovery":{"seed_hosts":["a","b"]}}"#,
            r#"{"discovery.seed_hosts":"a, b"}"#,
            r#"{"discovery.seed_hosts.0":"a","discovery.seed_hosts.1":"b"}"#,
        ] {
            let settings: EsSettings = serde_json::from_str(json).unwrap();
            assert_eq!(settings.list_values(&["discovery.seed_hosts"]), ["a", "b"], "{json}");
        }
    }

    #[test]
    fn parses_every_publish_address_format() {
        let parse_addresses =
            |text: &str| parse_publish_address(&Some(text.into())).iter().map(Address::to_string).collect::<Vec<_>>();
        assert_eq!(parse_addresses("es1/127.0.0.5:9200"), ["es1:9200", "127.0.0.5:9200"]);
        assert_eq!(parse_addresses("inet[/127.0.0.5:9300]"), ["127.0.0.5:9300"]);
        assert_eq!(parse_addresses("[::1]:9200"), ["[::1]:9200"]);
        assert!(parse_addresses("local[1]").is_empty());
    }
}
