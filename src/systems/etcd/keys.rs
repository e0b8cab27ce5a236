//! Converts key-value pairs to salvage records, and revisions to operation log entries.

use super::messages::{EtcdEvent, EtcdEventType, EtcdKeyValue, EtcdRevisionEvents, EtcdTxnRequest};
use crate::salvage::{
    ListingEntry, LogEntryEffect, OperationLogEntry, RawRecord, RecordFormat, RecordKey, RecordVersion, StoreDataset,
};
use anyhow::Result;
use bytes::Bytes;
use prost::Message;
use serde::Serialize;
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub const DATASET_NAME: &str = "keys";
pub const LEASE_REVIEW_REASON: &str = "it has a lease, so it must expire with the client that holds that lease";

pub fn parse_record(record: &RawValue) -> Result<EtcdKeyValue> {
    Ok(serde_json::from_str(record.get())?)
}

pub fn serialize_record(key_value: &EtcdKeyValue) -> Result<RawRecord> {
    #[derive(Serialize)]
    struct EtcdReadableRecord<'a> {
        #[serde(flatten)]
        key_value: &'a EtcdKeyValue,
        /// The value as text, if it is valid UTF-8.
        #[serde(rename = "text", skip_serializing_if = "Option::is_none")]
        value_text: Option<&'a str>,
    }
    Ok(serde_json::value::to_raw_value(&EtcdReadableRecord {
        key_value,
        value_text: str::from_utf8(&key_value.value).ok(),
    })?)
}

pub fn format_key(key: &[u8]) -> String {
    str::from_utf8(key).map_or_else(|_| key.escape_ascii().to_string(), Into::into)
}

pub fn build_listing_entry(record: &EtcdKeyValue) -> Result<ListingEntry> {
    let digest = xxh3_64_with_seed(&record.value, record.lease.cast_unsigned());
    // After a fork both sides assign the same revisions, so only the content distinguishes writes at one revision.
    let write_digest = xxh3_64_with_seed(bytemuck::bytes_of(&[record.create_revision, record.version]), digest);
    let last_version =
        RecordVersion { position: record.mod_revision, tag: xxh3_64_with_seed(&record.key, write_digest) };
    Ok(ListingEntry {
        digest,
        // The first value of an overwritten key is unknown. A tag of the key alone would match where both
        // sides created it independently.
        created_version: if record.create_revision == record.mod_revision {
            last_version
        } else {
            RecordVersion::default()
        },
        changed_version: last_version,
        write_count: record.version,
        byte_count: (record.key.len() + record.value.len()).try_into()?,
        shard_number: 0,
        ..ListingEntry::default()
    })
}

fn decode_events(entry: &OperationLogEntry) -> Result<Vec<EtcdEvent>> {
    // Decoding from `Bytes` lets the keys and values share one allocation.
    Ok(EtcdRevisionEvents::decode(Bytes::copy_from_slice(&entry.bytes))?.events)
}

pub struct EtcdKeyFormat;

impl RecordFormat for EtcdKeyFormat {
    fn get_import_spec(&self) -> (&'static str, &'static str) {
        ("txn", r"xargs -d '\n' -n 1 curl URL/v3/kv/txn -d < FILE")
    }

    fn extract_key(&self, record: &RawValue) -> Result<RecordKey> {
        Ok(parse_record(record)?.key.into())
    }

    fn format_key(&self, key: &[u8]) -> String {
        format_key(key)
    }

    fn is_content_equal(&self, a: &RawValue, b: &RawValue) -> bool {
        let parse_content = |record| parse_record(record).ok().map(|record| (record.value, record.lease));
        parse_content(a).is_some_and(|a| Some(a) == parse_content(b))
    }

    fn format_import_record(&self, _: &StoreDataset, record: &RawValue, should_overwrite: bool) -> Option<String> {
        let record = parse_record(record).ok().filter(|record| record.lease == 0)?;
        let mut transaction = EtcdTxnRequest::from_new_records([&record]);
        if should_overwrite {
            transaction.compare.clear();
        }
        serde_json::to_string(&transaction).ok()
    }

    fn get_review_reason(&self, _: &StoreDataset, record: &RawValue) -> Option<&'static str> {
        let record = parse_record(record).ok()?;
        let is_kubernetes_object = record.key.starts_with(b"/registry/");
        (record.lease != 0)
            .then_some(LEASE_REVIEW_REASON)
            .or(is_kubernetes_object.then_some("it is a Kubernetes object, which only its API server should create"))
    }

    fn parse_effects(&self, entry: &OperationLogEntry) -> Result<Vec<LogEntryEffect>> {
        let events = decode_events(entry)?;
        let build_effect = |event: &EtcdEvent| LogEntryEffect::Write {
            dataset: DATASET_NAME.into(),
            key: event.kv.key.to_vec(),
            is_insert: event.event_type == EtcdEventType::Put as i32 && event.kv.version == 1,
            transaction_id: (events.len() > 1).then_some(entry.position),
        };
        Ok(events.iter().map(build_effect).collect())
    }

    fn format_log_entry(&self, entry: &OperationLogEntry) -> Result<String> {
        #[derive(Serialize)]
        struct EtcdLogLine {
            revision: u64,
            events: Vec<EtcdEvent>,
        }
        Ok(serde_json::to_string(&EtcdLogLine { revision: entry.position, events: decode_events(entry)? })?)
    }
}
