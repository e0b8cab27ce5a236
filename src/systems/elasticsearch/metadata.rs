//! Index metadata from a node's local cluster state, which is readable without a master.

use super::{
    capabilities::{EsCapability, EsVersion},
    client::{EsRestClient, encode_component},
    replies::EsBlocks,
};
use crate::model::{records::DatasetFilter, request::UtcTime};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use wildmatch::WildMatch;

/// Indices and data streams in which the server or its dashboard records its own activity. They change constantly on
/// every side of a partition, and contain no application data or configuration.
const TELEMETRY_PATTERNS: [&str; 22] = [
    ".tasks",
    ".async-search",
    ".geoip_databases",
    ".monitoring-*",
    ".marvel-es-*",
    ".watcher-history-*",
    ".watch_history-*",
    ".triggered_watches",
    "ilm-history-?",
    "ilm-history-?-*",
    ".slm-history-*",
    ".logs-deprecation.*",
    ".logs-elasticsearch.deprecation-*",
    ".ml-notifications",
    ".ml-notifications-*",
    ".transform-notifications-*",
    ".kibana-event-log-*",
    ".kibana_locks-*",
    ".kibana_usage_counters_*",
    ".opendistro-job-scheduler-lock",
    ".opendistro-ism-managed-index-history-*",
    "top_queries-????.??.??-*",
];
const VECTOR_TYPES: [&str; 4] = ["dense_vector", "sparse_vector", "rank_vectors", "semantic_text"];
pub const NO_PIPELINE: &str = "_none";

/// Whether `name` is a telemetry index or data stream that `filter` does not name exactly.
pub fn is_excluded_telemetry(name: &str, filter: &DatasetFilter) -> bool {
    let stream_name = name.strip_prefix(".ds-").unwrap_or(name);
    !filter.0.iter().any(|pattern| pattern == name)
        && TELEMETRY_PATTERNS.iter().any(|pattern| WildMatch::new(pattern).matches(stream_name))
}

#[derive(Deserialize)]
struct EsMetadataResponse<T> {
    /// Required, so that an empty object is not read as a cluster without indices.
    #[serde(rename = "cluster_name")]
    _cluster_name: String,
    #[serde(default)]
    blocks: EsBlocks,
    #[serde(default)]
    metadata: T,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct EsIndexList {
    pub indices: BTreeMap<String, EsIndexMetadata>,
    /// Absent before 5.0.
    #[serde(rename = "index-graveyard")]
    pub graveyard: Option<EsGraveyard>,
    #[serde(rename = "data_stream")]
    data_stream_section: EsDataStreamSection,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EsDataStreamSection {
    #[serde(rename = "data_stream")]
    data_streams: BTreeMap<String, EsDataStream>,
}

#[derive(Deserialize)]
struct EsDataStream {
    indices: Vec<EsIndexReference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct EsGraveyard {
    pub tombstones: Vec<EsTombstone>,
}

#[derive(Deserialize)]
pub struct EsTombstone {
    pub index: EsIndexReference,
    pub delete_date_in_millis: i64,
}

#[derive(Deserialize)]
pub struct EsIndexReference {
    pub index_name: String,
    pub index_uuid: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct EsIndexMetadata {
    pub state: String,
    pub system: bool,
    /// Keyed by dotted setting name.
    pub settings: Map<String, Value>,
    /// Keyed by mapping type.
    pub mappings: BTreeMap<String, Map<String, Value>>,
    pub aliases: Vec<String>,
    pub primary_terms: BTreeMap<u32, u64>,
    /// The data stream that this index backs. Only `read_index_list` sets it.
    #[serde(skip)]
    pub data_stream_name: Option<String>,
}

/// One field of a mapping, with its subfields removed from `options`.
pub struct MappingField {
    pub path: String,
    pub options: Map<String, Value>,
}

impl MappingField {
    pub fn get_type(&self) -> &str {
        self.options.get("type").and_then(Value::as_str).unwrap_or("object")
    }
}

/// Every field, subfield and multi-field under `parent_mapping`.
pub fn list_mapping_fields(parent_mapping: &Map<String, Value>, path_prefix: &str) -> Vec<MappingField> {
    const CHILD_KEYS: [&str; 2] = ["properties", "fields"];
    let mut fields = Vec::new();
    for (name, field) in CHILD_KEYS.iter().filter_map(|key| parent_mapping.get(*key)?.as_object()).flatten() {
        let (path, Some(field)) = (format!("{path_prefix}{name}"), field.as_object()) else { continue };
        fields.extend(list_mapping_fields(field, &format!("{path}.")));
        // The server prints `type: object` only while the object has no properties.
        let options = field
            .iter()
            .filter(|(key, value)| !CHILD_KEYS.contains(&key.as_str()) && !(*key == "type" && *value == "object"));
        let options = options.map(|(key, value)| (key.clone(), value.clone())).collect();
        fields.push(MappingField { path, options });
    }
    fields
}

impl EsIndexMetadata {
    /// `key` has no `index.` prefix.
    pub fn get_setting(&self, key: &str) -> Option<&str> {
        self.settings.get(&format!("index.{key}"))?.as_str()
    }

    pub fn get_shard_count(&self) -> Result<u32> {
        let shard_count = self.get_setting("number_of_shards").and_then(|count_text| count_text.parse::<u16>().ok());
        shard_count.map(u32::from).context("an index has no valid index.number_of_shards")
    }

    pub fn get_creation_time(&self) -> Option<UtcTime> {
        UtcTime::from_timestamp_millis(self.get_setting("creation_date")?.parse().ok()?)
    }

    pub fn get_final_pipeline(&self) -> Option<&str> {
        self.get_setting("final_pipeline").filter(|name| *name != NO_PIPELINE)
    }

    pub fn is_closed(&self) -> bool {
        self.state == "close"
    }

    pub fn is_frozen(&self) -> bool {
        self.get_setting("frozen") == Some("true")
    }

    /// Whether the index is frozen or mounted from a snapshot, and so has no index writer to refresh.
    pub fn is_immutable(&self) -> bool {
        self.is_frozen() || matches!(self.get_setting("store.type"), Some("snapshot" | "remote_snapshot"))
    }

    pub fn is_segment_replicated(&self) -> bool {
        self.get_setting("replication.type") == Some("SEGMENT")
    }

    pub fn is_internal(&self) -> bool {
        self.system || self.get_setting("hidden") == Some("true")
    }

    pub fn list_fields(&self) -> impl Iterator<Item = MappingField> {
        self.mappings.values().flat_map(|mapping| list_mapping_fields(mapping, ""))
    }

    /// Returns the reason why `_source` omits part of a document, or `None` if `_source` is complete.
    pub fn find_incomplete_source_reason(&self, version: EsVersion) -> Option<&'static str> {
        let mut source_options = self.mappings.values().filter_map(|mapping| mapping.get("_source"));
        let is_disabled = |source: &Value| source["enabled"] == false || source["mode"] == "disabled";
        let is_filtered = |source: &Value| ["includes", "excludes"].iter().any(|key| source[key][0].is_string());
        let source_mode = self.get_setting("mapping.source.mode").unwrap_or_default();
        if source_mode.eq_ignore_ascii_case("disabled") || source_options.clone().any(is_disabled) {
            Some("the index does not store _source")
        } else if source_options.any(is_filtered) {
            Some("the mapping of the index removes fields from _source")
        } else if version.has_capability(EsCapability::SourceExcludesVectors)
            && self.get_setting("mapping.exclude_source_vectors") != Some("false")
            && self.list_fields().any(|field| VECTOR_TYPES.contains(&field.get_type()))
        {
            // An `_mget` entry rejects `_source.exclude_vectors`, so the vectors are not requested.
            Some("the server omits the vector fields of the index from _source")
        } else {
            None
        }
    }
}

impl EsRestClient {
    /// Reads the metadata that `filter_path` selects. `index_path` is empty or `/INDEX`.
    pub async fn read_metadata<T: DeserializeOwned + Default>(&self, index_path: &str, filter_path: &str) -> Result<T> {
        let path = format!(
            "/_cluster/state/metadata,blocks{index_path}?local=true&flat_settings=true\
            &filter_path=cluster_name,blocks.global,{filter_path}"
        );
        let response: EsMetadataResponse<T> = self.get_json(&path).await?;
        ensure!(response.blocks.is_state_loaded(), "the node has not loaded its cluster state");
        Ok(response.metadata)
    }

    /// Every index, without aliases and with only the part of its mapping that `find_incomplete_source_reason` reads.
    /// Whole mappings can exceed the response limit.
    pub async fn read_index_list(&self) -> Result<EsIndexList> {
        let mut metadata_keys = vec!["state", "system", "settings", "primary_terms", "mappings.*._source"];
        metadata_keys
            .extend(self.has_capability(EsCapability::SourceExcludesVectors).await?.then_some("mappings.**.type"));
        let index_filter: String = metadata_keys.iter().map(|key| format!(",metadata.indices.*.{key}")).collect();
        let filter_path = format!("metadata.index-graveyard,metadata.data_stream.data_stream.*.indices{index_filter}");
        let mut index_list: EsIndexList = self.read_metadata("", &filter_path).await?;
        for (stream_name, data_stream) in &index_list.data_stream_section.data_streams {
            for backing_index in &data_stream.indices {
                if let Some(index) = index_list.indices.get_mut(&backing_index.index_name) {
                    index.data_stream_name = Some(stream_name.clone());
                }
            }
        }
        Ok(index_list)
    }

    /// Resolves `name`, which can be an index, an alias or a data stream, to concrete indices.
    pub async fn resolve_indices(&self, name: &str) -> Result<BTreeMap<String, EsIndexMetadata>> {
        let index_path = format!("/{}", encode_component(name));
        Ok(self.read_metadata::<EsIndexList>(&index_path, "metadata.indices").await?.indices)
    }

    pub async fn read_index(&self, name: &str) -> Result<EsIndexMetadata> {
        self.resolve_indices(name).await?.remove(name).with_context(|| format!("index {name} does not exist"))
    }
}
