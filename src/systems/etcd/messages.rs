//! The fields of etcd's KV and watch messages that are used here, in protobuf and in the gateway's JSON.

use super::replies::deserialize_number;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use prost::Message;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use std::borrow::Cow;

pub trait EtcdRpcRequest: Message + Serialize {
    type Response: Message + Default + DeserializeOwned;
    const GRPC_METHOD: &str;
    const GATEWAY_PATH: &str;
    const HAS_STREAMING_RESPONSE: bool = false;
}

mod base64_bytes {
    use super::*;

    pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        #[derive(Deserialize)]
        struct Base64Text<'a>(#[serde(borrow)] Cow<'a, str>);
        let Base64Text(text) = Base64Text::deserialize(deserializer)?;
        BASE64_STANDARD.decode(&*text).map(Bytes::from).map_err(serde::de::Error::custom)
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Serializes `lease` as a string, because many JSON parsers lose precision on 64-bit integers.
fn serialize_lease<S: Serializer>(lease: &i64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(lease)
}

#[derive(Clone, Copy, PartialEq, Message, Deserialize)]
#[serde(default)]
pub struct EtcdResponseHeader {
    #[prost(uint64, tag = "1")]
    #[serde(deserialize_with = "deserialize_number")]
    pub cluster_id: u64,
    #[prost(uint64, tag = "3")]
    #[serde(deserialize_with = "deserialize_number")]
    pub revision: u64,
}

/// The JSON form of this message is also the record format of the salvage files.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct EtcdKeyValue {
    #[prost(bytes = "bytes", tag = "1")]
    #[serde(with = "base64_bytes")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    #[serde(with = "base64_bytes")]
    pub value: Bytes,
    #[prost(uint64, tag = "2")]
    #[serde(deserialize_with = "deserialize_number")]
    pub create_revision: u64,
    #[prost(uint64, tag = "3")]
    #[serde(deserialize_with = "deserialize_number")]
    pub mod_revision: u64,
    #[prost(uint64, tag = "4")]
    #[serde(deserialize_with = "deserialize_number")]
    pub version: u64,
    #[prost(int64, tag = "6")]
    #[serde(
        deserialize_with = "deserialize_number",
        serialize_with = "serialize_lease",
        skip_serializing_if = "is_default"
    )]
    pub lease: i64,
}

#[derive(Clone, PartialEq, Message, Serialize)]
pub struct EtcdRangeRequest {
    #[prost(bytes = "bytes", tag = "1")]
    #[serde(with = "base64_bytes")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    #[serde(with = "base64_bytes", skip_serializing_if = "is_default")]
    pub range_end: Bytes,
    #[prost(uint64, tag = "3")]
    pub limit: u64,
    #[prost(uint64, tag = "4")]
    pub revision: u64,
    #[prost(bool, tag = "7")]
    pub serializable: bool,
    #[prost(bool, tag = "9")]
    pub count_only: bool,
}

impl EtcdRangeRequest {
    /// Builds a serializable read of `key`, which the member serves locally without a leader.
    pub fn from_key(key: impl Into<Bytes>) -> Self {
        Self { key: key.into(), serializable: true, ..Self::default() }
    }

    pub fn from_prefix(prefix: &str) -> Self {
        let mut range_end = prefix.as_bytes().to_vec();
        // A zero byte as both `key` and `range_end` selects every key.
        let Some(last_byte) = range_end.last_mut() else {
            return Self { range_end: vec![0].into(), ..Self::from_key(vec![0]) };
        };
        // Cannot overflow: UTF-8 never contains the byte 255.
        *last_byte += 1;
        Self { range_end: range_end.into(), ..Self::from_key(prefix.to_owned()) }
    }

    pub fn into_count_request(self) -> Self {
        Self { count_only: true, ..self }
    }
}

impl EtcdRpcRequest for EtcdRangeRequest {
    type Response = EtcdRangeResponse;
    const GRPC_METHOD: &str = "/etcdserverpb.KV/Range";
    const GATEWAY_PATH: &str = super::gateway::RANGE_PATH;
}

#[derive(Clone, PartialEq, Message, Deserialize)]
#[serde(default)]
pub struct EtcdRangeResponse {
    #[prost(message, optional, tag = "1")]
    pub header: Option<EtcdResponseHeader>,
    #[prost(message, repeated, tag = "2")]
    pub kvs: Vec<EtcdKeyValue>,
    #[prost(bool, tag = "3")]
    pub more: bool,
    #[prost(uint64, tag = "4")]
    #[serde(deserialize_with = "deserialize_number")]
    pub count: u64,
}

#[derive(Clone, PartialEq, Message, Serialize)]
pub struct EtcdPutRequest {
    #[prost(bytes = "bytes", tag = "1")]
    #[serde(with = "base64_bytes")]
    key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    #[serde(with = "base64_bytes")]
    value: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EtcdCompareTarget {
    Version = 0,
    Create = 1,
}

fn serialize_compare_target<S: Serializer>(target: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    EtcdCompareTarget::try_from(*target).map_err(serde::ser::Error::custom)?.serialize(serializer)
}

#[derive(Clone, PartialEq, Message, Serialize)]
pub struct EtcdCompare {
    #[prost(bytes = "bytes", tag = "3")]
    #[serde(with = "base64_bytes")]
    key: Bytes,
    #[prost(enumeration = "EtcdCompareTarget", tag = "2")]
    #[serde(serialize_with = "serialize_compare_target")]
    target: i32,
    #[prost(uint64, optional, tag = "5")]
    create_revision: Option<u64>,
}

/// Exactly one field is set.
#[derive(Clone, PartialEq, Message, Serialize)]
pub struct EtcdRequestOp {
    #[prost(message, optional, tag = "1")]
    #[serde(skip_serializing_if = "Option::is_none")]
    request_range: Option<EtcdRangeRequest>,
    #[prost(message, optional, tag = "2")]
    #[serde(skip_serializing_if = "Option::is_none")]
    request_put: Option<EtcdPutRequest>,
}

impl From<EtcdRangeRequest> for EtcdRequestOp {
    fn from(request: EtcdRangeRequest) -> Self {
        Self { request_range: Some(request), request_put: None }
    }
}

#[derive(Clone, PartialEq, Message, Serialize)]
pub struct EtcdTxnRequest {
    #[prost(message, repeated, tag = "1")]
    pub compare: Vec<EtcdCompare>,
    #[prost(message, repeated, tag = "2")]
    pub success: Vec<EtcdRequestOp>,
    #[prost(message, repeated, tag = "3")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failure: Vec<EtcdRequestOp>,
}

impl EtcdTxnRequest {
    /// The default of `--max-txn-ops`.
    pub const MAX_OPERATIONS: usize = 128;

    /// Builds a transaction that puts all `records`, or none if any of their keys exists.
    pub fn from_new_records<'a>(records: impl IntoIterator<Item = &'a EtcdKeyValue>) -> Self {
        let build_operations = |EtcdKeyValue { key, value, .. }: &EtcdKeyValue| {
            let target = EtcdCompareTarget::Create.into();
            let put_request = EtcdPutRequest { key: key.clone(), value: value.clone() };
            (
                EtcdCompare { key: key.clone(), target, create_revision: Some(0) },
                EtcdRequestOp { request_range: None, request_put: Some(put_request) },
            )
        };
        let (comparisons, put_operations) = records.into_iter().map(build_operations).unzip();
        Self { compare: comparisons, success: put_operations, failure: Vec::new() }
    }
}

impl EtcdRpcRequest for EtcdTxnRequest {
    type Response = EtcdTxnResponse;
    const GRPC_METHOD: &str = "/etcdserverpb.KV/Txn";
    const GATEWAY_PATH: &str = super::gateway::TXN_PATH;
}

#[derive(Clone, PartialEq, Message, Deserialize)]
#[serde(default)]
pub struct EtcdResponseOp {
    #[prost(message, optional, tag = "1")]
    response_range: Option<EtcdRangeResponse>,
}

#[derive(Clone, PartialEq, Message, Deserialize)]
#[serde(default)]
pub struct EtcdTxnResponse {
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    responses: Vec<EtcdResponseOp>,
}

impl EtcdTxnResponse {
    pub fn into_ranges(self, expected_count: usize) -> anyhow::Result<Vec<EtcdRangeResponse>> {
        let ranges: Vec<_> = self.responses.into_iter().filter_map(|response| response.response_range).collect();
        let range_count = ranges.len();
        anyhow::ensure!(range_count == expected_count, "expected {expected_count} range responses, got {range_count}");
        Ok(ranges)
    }
}

#[derive(Clone, PartialEq, Message, Serialize)]
pub struct HashKvRequest {
    #[prost(uint64, tag = "1")]
    pub revision: u64,
}

impl EtcdRpcRequest for HashKvRequest {
    type Response = HashKvResponse;
    const GRPC_METHOD: &str = "/etcdserverpb.Maintenance/HashKV";
    const GATEWAY_PATH: &str = super::gateway::HASH_PATH;
}

/// A hash of all changes between the last compaction and the requested revision.
#[derive(Clone, PartialEq, Message, Deserialize)]
#[serde(default)]
pub struct HashKvResponse {
    /// Optional, so that two empty responses do not compare as equal histories.
    #[prost(uint32, optional, tag = "2")]
    pub hash: Option<u32>,
    #[prost(int64, tag = "3")]
    #[serde(deserialize_with = "deserialize_number")]
    compact_revision: i64,
}

impl HashKvResponse {
    /// Hashes are comparable only if this is equal. A member that was never compacted reports -1 or 0.
    pub fn get_compact_revision(&self) -> u64 {
        self.compact_revision.try_into().unwrap_or(0)
    }
}

#[derive(Clone, PartialEq, Message, Serialize)]
pub struct EtcdWatchCreateRequest {
    #[prost(bytes = "bytes", tag = "1")]
    #[serde(with = "base64_bytes")]
    key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    #[serde(with = "base64_bytes")]
    range_end: Bytes,
    #[prost(uint64, tag = "3")]
    start_revision: u64,
    #[prost(bool, tag = "8")]
    fragment: bool,
}

#[derive(Clone, PartialEq, Message, Serialize)]
pub struct EtcdWatchRequest {
    #[prost(message, optional, tag = "1")]
    create_request: Option<EtcdWatchCreateRequest>,
}

impl EtcdWatchRequest {
    /// Watches every key, so that each transaction is complete regardless of the prefix filter.
    pub fn new(start_revision: u64, should_fragment: bool) -> Self {
        let EtcdRangeRequest { key, range_end, .. } = EtcdRangeRequest::from_prefix("");
        Self {
            create_request: Some(EtcdWatchCreateRequest { key, range_end, start_revision, fragment: should_fragment }),
        }
    }
}

impl EtcdRpcRequest for EtcdWatchRequest {
    type Response = EtcdWatchResponse;
    const GRPC_METHOD: &str = "/etcdserverpb.Watch/Watch";
    const GATEWAY_PATH: &str = "/v3/watch";
    const HAS_STREAMING_RESPONSE: bool = true;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EtcdEventType {
    Put = 0,
    Delete = 1,
}

mod event_type {
    use super::*;

    pub fn serialize<S: Serializer>(event_type: &i32, serializer: S) -> Result<S::Ok, S::Error> {
        EtcdEventType::try_from(*event_type).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i32, D::Error> {
        EtcdEventType::deserialize(deserializer).map(Into::into)
    }
}

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct EtcdEvent {
    #[prost(enumeration = "EtcdEventType", tag = "1")]
    #[serde(rename = "type", with = "event_type", skip_serializing_if = "is_default")]
    pub event_type: i32,
    #[prost(message, required, tag = "2")]
    pub kv: EtcdKeyValue,
}

#[derive(Clone, PartialEq, Message, Deserialize)]
#[serde(default)]
pub struct EtcdWatchResponse {
    #[prost(bool, tag = "4")]
    pub canceled: bool,
    #[prost(uint64, tag = "5")]
    #[serde(deserialize_with = "deserialize_number")]
    pub compact_revision: u64,
    #[prost(string, tag = "6")]
    pub cancel_reason: String,
    #[prost(bool, tag = "7")]
    pub fragment: bool,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<EtcdEvent>,
}

/// The events of one revision, encoded as `OperationLogEntry::bytes`. Identical for gRPC and the JSON gateway.
#[derive(Clone, PartialEq, Message)]
pub struct EtcdRevisionEvents {
    #[prost(message, repeated, tag = "1")]
    pub events: Vec<EtcdEvent>,
}
