//! Converts documents to salvage records. `_source` is kept as raw JSON, so numbers keep their exact text.

use crate::salvage::{RawRecord, RecordFormat, RecordKey, StoreDataset, fields};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use std::borrow::Cow;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub const INTERNAL_INDEX_REASON: &str =
    "it is in a data stream, or in a system or hidden index, whose owner decides how documents are written";
/// The only mapping type of a typeless index. A key omits it.
const DEFAULT_MAPPING_TYPE: &str = "_doc";
/// For a document without a `_seq_no`, a higher `_version` is assumed to be external, such as a timestamp.
const MAX_PLAUSIBLE_WRITE_COUNT: u64 = 1_000_000;

#[derive(Serialize, Deserialize)]
pub struct EsDocument<'a> {
    #[serde(rename = "_id", borrow)]
    id: Cow<'a, str>,
    #[serde(rename = "_routing", default, skip_serializing_if = "Option::is_none")]
    routing: Option<String>,
    #[serde(rename = "_type", default, skip_serializing_if = "Option::is_none")]
    mapping_type: Option<String>,
    /// Only in an index that was created before 6.0.
    #[serde(rename = "_parent", default, skip_serializing_if = "Option::is_none")]
    parent_id: Option<String>,
    /// Only in an index that was created before 5.0.
    #[serde(rename = "_timestamp", default, skip_serializing_if = "Option::is_none")]
    timestamp_ms: Option<i64>,
    /// The remaining time to live. Only in an index that was created before 5.0.
    #[serde(rename = "_ttl", default, skip_serializing_if = "Option::is_none")]
    ttl_ms: Option<i64>,
    /// Added by the store if the document is in a backing index.
    #[serde(rename = "_data_stream", default, skip_serializing_if = "Option::is_none")]
    pub data_stream_name: Option<String>,
    #[serde(rename = "_version")]
    pub version: Option<u64>,
    #[serde(rename = "_seq_no")]
    pub seq_no: Option<i64>,
    #[serde(rename = "_primary_term")]
    pub primary_term: Option<u64>,
    #[serde(rename = "_source", borrow)]
    pub source: Option<&'a RawValue>,
    #[serde(default, skip_serializing)]
    pub found: bool,
    #[serde(default, skip_serializing)]
    pub error: Option<Value>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum EsBulkAction<'a> {
    Create(EsBulkTarget<'a>),
    Index(EsBulkTarget<'a>),
}

#[derive(Default, Serialize)]
struct EsBulkTarget<'a> {
    #[serde(rename = "_id")]
    id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    routing: Option<&'a str>,
    #[serde(rename = "_type", skip_serializing_if = "Option::is_none")]
    mapping_type: Option<&'a str>,
    #[serde(rename = "_index", skip_serializing_if = "Option::is_none")]
    index: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version_type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<&'a str>,
    /// The server accepts this only as a string.
    #[serde(skip_serializing_if = "Option::is_none")]
    timestamp: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    if_seq_no: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    if_primary_term: Option<u64>,
}

impl EsDocument<'_> {
    /// Joins the id, routing and mapping type with 0xff, a byte that never occurs in UTF-8.
    pub fn get_key(&self) -> RecordKey {
        let mapping_type = self.mapping_type.as_deref().filter(|name| *name != DEFAULT_MAPPING_TYPE);
        [self.id.as_ref(), self.routing.as_deref().unwrap_or_default(), mapping_type.unwrap_or_default()]
            .map(str::as_bytes)
            .join(&0xff)
    }

    /// Hashes the content that `is_content_equal` compares.
    pub fn compute_digest(&self) -> Option<u64> {
        let seed = self.parent_id.as_ref().map_or(0, |parent_id| xxh3_64(parent_id.as_bytes()));
        Some(xxh3_64_with_seed(self.source?.get().as_bytes(), seed))
    }

    /// A bulk item needs a mapping type before 7.0, and must not have one from 8.0.
    pub fn normalize_mapping_type(&mut self, is_typeless: bool) {
        if is_typeless {
            self.mapping_type.take_if(|name| name == DEFAULT_MAPPING_TYPE);
        } else {
            self.mapping_type.get_or_insert_with(|| DEFAULT_MAPPING_TYPE.into());
        }
    }

    /// An internal `_version` counts the writes to one document, so it cannot exceed the shard's count, `_seq_no + 1`.
    fn has_external_version(&self) -> bool {
        let seq_no = self.seq_no.and_then(|seq_no| u64::try_from(seq_no).ok());
        let max_write_count = seq_no.map_or(MAX_PLAUSIBLE_WRITE_COUNT, |seq_no| seq_no + 1);
        self.version.is_some_and(|version| version == 0 || version > max_write_count)
    }

    /// `index_name` is `None` if the request URL names the index.
    fn build_bulk_target<'a>(&'a self, index_name: Option<&'a str>) -> EsBulkTarget<'a> {
        EsBulkTarget {
            id: &self.id,
            routing: self.routing.as_deref(),
            mapping_type: self.mapping_type.as_deref(),
            index: index_name,
            parent: self.parent_id.as_deref(),
            timestamp: self.timestamp_ms.map(|timestamp_ms| timestamp_ms.to_string()),
            // The server rejects a negative value, which an expired document has until it is purged.
            ttl: self.ttl_ms.map(|ttl_ms| ttl_ms.max(1)),
            ..EsBulkTarget::default()
        }
    }

    fn append_bulk_lines(&self, body: &mut Vec<u8>, action: &EsBulkAction) -> Result<()> {
        let source = self.source.context("the record has no _source")?;
        serde_json::to_writer(&mut *body, action)?;
        body.push(b'\n');
        body.extend_from_slice(source.get().as_bytes());
        Ok(())
    }

    /// Appends a `create` action and the source to `body`, for a `_bulk` request whose URL names the index.
    pub fn append_create_lines(&self, body: &mut Vec<u8>) -> Result<()> {
        self.append_bulk_lines(body, &EsBulkAction::Create(self.build_bulk_target(None)))
    }

    fn format_bulk_lines(&self, action: &EsBulkAction) -> Option<String> {
        let mut lines = Vec::new();
        self.append_bulk_lines(&mut lines, action).ok()?;
        String::from_utf8(lines).ok()
    }

    /// Serializes the document on one line. A raw line break in JSON is always whitespace, so it can be replaced.
    pub fn to_record(&self) -> Result<RawRecord> {
        Ok(RawValue::from_string(serde_json::to_string(self)?.replace(['\n', '\r'], " "))?)
    }
}

pub struct EsDocumentFormat {
    /// Whether the server has `EsCapability::DefaultPipeline`.
    pub has_default_pipelines: bool,
}

impl EsDocumentFormat {
    /// Builds the `_mget` request entry (`_id`, `routing`, `_type`) for `key`.
    pub fn build_get_target(key: &[u8]) -> Value {
        let key_parts = ["_id", "routing", "_type"].into_iter().zip(key.split(|&byte| byte == 0xff));
        key_parts
            .filter(|(_, part)| !part.is_empty())
            .map(|(field_name, part)| (field_name, String::from_utf8_lossy(part)))
            .collect()
    }
}

pub fn parse_document(record: &RawValue) -> Result<EsDocument<'_>> {
    Ok(serde_json::from_str(record.get())?)
}

impl RecordFormat for EsDocumentFormat {
    fn get_import_spec(&self) -> (&'static str, &'static str) {
        let command = if self.has_default_pipelines {
            "curl -H Content-Type:application/x-ndjson --data-binary @FILE 'URL/_bulk?pipeline=_none'"
        } else {
            "curl -H Content-Type:application/x-ndjson --data-binary @FILE URL/_bulk"
        };
        ("bulk", command)
    }

    fn extract_key(&self, record: &RawValue) -> Result<RecordKey> {
        Ok(parse_document(record)?.get_key())
    }

    fn format_key(&self, key: &[u8]) -> String {
        let target = Self::build_get_target(key);
        let routing = target["routing"].as_str().map(|routing| format!("?routing={routing}"));
        let type_prefix = target["_type"].as_str().map(|mapping_type| format!("{mapping_type}/")).unwrap_or_default();
        format!("{type_prefix}{}{}", target["_id"].as_str().unwrap_or_default(), routing.unwrap_or_default())
    }

    fn is_content_equal(&self, a: &RawValue, b: &RawValue) -> bool {
        let (Ok(a), Ok(b)) = (parse_document(a), parse_document(b)) else { return false };
        a.parent_id == b.parent_id && a.source.zip(b.source).is_some_and(|(a, b)| fields::is_json_equal(a, b))
    }

    fn format_import_record(
        &self,
        dataset: &StoreDataset,
        record: &RawValue,
        should_overwrite: bool,
    ) -> Option<String> {
        let document = parse_document(record).ok()?;
        let target = document.build_bulk_target(Some(&dataset.name));
        let action = match &document.data_stream_name {
            // A backing index rejects a `create`, which must name the data stream.
            Some(name) if !should_overwrite => EsBulkAction::Create(EsBulkTarget { index: Some(name), ..target }),
            // The `create` action does not accept an external version.
            _ if document.has_external_version() => {
                let version_type = Some(if should_overwrite { "external_gte" } else { "external" });
                EsBulkAction::Index(EsBulkTarget { version: document.version, version_type, ..target })
            }
            _ if should_overwrite => EsBulkAction::Index(target),
            _ => EsBulkAction::Create(target),
        };
        document.format_bulk_lines(&action)
    }

    fn format_replacement_record(
        &self,
        dataset: &StoreDataset,
        record: &RawValue,
        replaced_record: &RawValue,
    ) -> Option<String> {
        let replaced_document = parse_document(replaced_record).ok()?;
        if replaced_document.data_stream_name.is_none() {
            return self.format_import_record(dataset, record, true);
        }
        // A backing index accepts only a conditional overwrite.
        let document = parse_document(record).ok()?;
        document.format_bulk_lines(&EsBulkAction::Index(EsBulkTarget {
            if_seq_no: Some(replaced_document.seq_no?),
            if_primary_term: Some(replaced_document.primary_term?),
            ..document.build_bulk_target(Some(&dataset.name))
        }))
    }

    fn get_review_reason(&self, dataset: &StoreDataset, record: &RawValue) -> Option<&'static str> {
        find_review_reason(dataset, &parse_document(record).ok()?)
    }

    fn get_restore_warning(&self, record: &RawValue) -> Option<&'static str> {
        (parse_document(record).ok()?.version? > 1).then_some(
            "Restore writes every document with _version 1, and some had a higher one. If the application uses \
            version_type=external, a replayed older write can overwrite them: differences.jsonl has their versions.",
        )
    }
}

pub fn find_review_reason(dataset: &StoreDataset, document: &EsDocument) -> Option<&'static str> {
    if dataset.name.starts_with('.') || document.data_stream_name.is_some() {
        Some(INTERNAL_INDEX_REASON)
    } else if document.ttl_ms.is_some() {
        Some("it has a _ttl, so it may have expired on the winner, and a restore would delay its expiry")
    } else {
        document.has_external_version().then_some(
            "it has an external version, which a create resets to 1, so that a replayed older write would overwrite it",
        )
    }
}
