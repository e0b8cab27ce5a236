//! Reads the oplog of one member. A forward read from a `ts` is a seek on the server; a backward one is a scan.

use super::{
    MongoStore,
    catalog::MongoCollectionInfo,
    commands::{iterate_documents, run_operation},
    effects::{get_transaction_id, visit_operations},
    keys::{encode_key, is_collatable_key},
    namespaces::{INTERNAL_NAMESPACES, ROUTING_CACHE_PREFIX},
};
use crate::{
    model::records::DatasetFilter,
    salvage::{LogCoordinate, LogInspector, OperationLogEntry, RecordKey},
    transport::mongo,
};
use anyhow::{Result, ensure};
use async_trait::async_trait;
use bson::{Bson, Document, RawDocument, Timestamp, doc};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use mongodb::Client;
use std::collections::HashSet;
use xxhash_rust::xxh3::xxh3_64;

const PAGE_BYTES: usize = 2 << 20;
const FIRST_PAGE_ENTRIES: usize = 4;
/// One day, as a difference of positions. An idle set logs 8,640 no-ops in that time.
const MAX_IDLE_SCAN_DISTANCE: u64 = 86_400 << 32;

pub fn pack_timestamp(timestamp: Timestamp) -> u64 {
    u64::from(timestamp.time) << 32 | u64::from(timestamp.increment)
}

fn unpack_timestamp(position: u64) -> Timestamp {
    Timestamp { time: (position >> 32) as u32, increment: position as u32 }
}

/// Sets `oplogReplay`, without which a server before 4.4 scans the oplog instead of seeking to `start_position`.
fn build_seek_command(start_position: u64, limit: i64) -> Document {
    doc! {
        "find": "oplog.rs", "filter": { "ts": { "$gte": unpack_timestamp(start_position) } }, "oplogReplay": true,
        "limit": limit, "batchSize": limit,
    }
}

struct OplogPageRequest {
    start_position: u64,
    /// Whether the entry at `start_position` ended the previous page.
    is_continuation: bool,
    entry_count: usize,
}

/// Entry sizes range from one field to 1,000 documents, so the next page's `entry_count` is estimated from this page.
async fn read_page(
    client: &Client,
    request: OplogPageRequest,
) -> Result<Option<(Vec<OperationLogEntry>, OplogPageRequest)>> {
    let (database, limit) = (client.database("local"), i64::try_from(request.entry_count + 1)?);
    let find_command = database.run_cursor_command(build_seek_command(request.start_position, limit));
    let mut cursor = run_operation(find_command.selection_criteria(mongo::build_selection_criteria()).batch()).await?;
    let (mut page, mut byte_count) = (Vec::new(), 0);
    while (page.len() < 2 || byte_count < PAGE_BYTES)
        && let Some(batch) = run_operation(cursor.try_next()).await?
    {
        for entry in iterate_documents(&batch)? {
            let entry = entry?;
            byte_count += entry.as_bytes().len();
            page.push(OperationLogEntry {
                position: pack_timestamp(entry.get_timestamp("ts")?),
                bytes: entry.as_bytes().into(),
            });
        }
    }
    let entry_count = (page.len() * PAGE_BYTES / byte_count.max(1)).clamp(1, request.entry_count * 4);
    if request.is_continuation {
        ensure!(
            page.first().is_some_and(|first_entry| first_entry.position == request.start_position),
            "the oplog was truncated or rolled back while it was being read"
        );
        page.remove(0);
    }
    let next_request = page.last().map(|last_entry| OplogPageRequest {
        start_position: last_entry.position,
        is_continuation: true,
        entry_count,
    });
    Ok(next_request.map(|next_request| (page, next_request)))
}

impl MongoStore {
    pub(super) fn stream_oplog(&self, start_position: u64) -> BoxStream<'static, Result<Vec<OperationLogEntry>>> {
        let request = OplogPageRequest { start_position, is_continuation: false, entry_count: FIRST_PAGE_ENTRIES };
        futures_util::stream::try_unfold((self.client.clone(), request), async |(client, request)| {
            Ok(read_page(&client, request).await?.map(|(page, next_request)| (page, (client, next_request))))
        })
        .boxed()
    }

    /// Returns a token that changes with every client write, but not with no-ops or session records.
    /// The backward scan ends at the last client write, or at `idle_scan_bound`, which is fixed per connection.
    pub(super) async fn read_change_token(&self, applied_position: u64) -> String {
        let scan_bound = *self.idle_scan_bound.get_or_init(|| applied_position.saturating_sub(MAX_IDLE_SCAN_DISTANCE));
        let routing_cache_filter = doc! { "ns": { "$regex": format!("^{}", regex::escape(ROUTING_CACHE_PREFIX)) } };
        let internal_namespace_filter = doc! { "ns": { "$in": INTERNAL_NAMESPACES.to_vec() } };
        let internal_batch_filter = doc! {
            "op": "c", "o.applyOps.0": { "$exists": true },
            "o.applyOps": { "$not": { "$elemMatch": { "$nor": [&internal_namespace_filter, &routing_cache_filter] } } },
        };
        let internal_command_filter = doc! { "ns": "config.$cmd", "o.applyOps": { "$exists": false } };
        let client_write_filter = doc! { "$nor": [{ "op": "n" }, internal_namespace_filter, routing_cache_filter, internal_command_filter, internal_batch_filter] };
        let command = doc! {
            "find": "oplog.rs", "filter": { "$or": [client_write_filter, { "ts": { "$lt": unpack_timestamp(scan_bound) } }] },
            "sort": { "$natural": -1 }, "projection": { "ts": 1, "t": 1, "wall": 1 }, "limit": 1, "singleBatch": true,
        };
        match self.collect_cursor("local", command).await {
            Ok(entries) => xxh3_64(Bson::from(entries).to_string().as_bytes()).to_string(),
            // The applied position changes more often than necessary, which is safe.
            Err(_) => applied_position.to_string(),
        }
    }

    /// Whether the oplog starts at `replSetInitiate` and has the creation of every collection. A set can be
    /// initiated on existing data, from which earlier deletes left no entry. This scans the oplog on the server.
    pub(super) async fn is_oplog_complete(&self) -> Result<bool> {
        let first_entries = self.collect_cursor("local", build_seek_command(0, 1)).await?;
        let is_initiation = |entry: &Document| {
            entry.get_str("op").is_ok_and(|kind| kind == "n")
                && entry
                    .get_document("o")
                    .and_then(|body| body.get_str("msg"))
                    .is_ok_and(|text| text == "initiating set")
        };
        if !first_entries.first().is_some_and(is_initiation) {
            return Ok(false);
        }
        let inventory = self.list_collections(&DatasetFilter::default()).await?;
        let pipeline = vec![
            doc! { "$match": { "op": "c", "$or": [{ "o.create": { "$exists": true } }, { "o.applyOps.o.create": { "$exists": true } }] } },
            doc! { "$project": { "operation": { "$ifNull": ["$o.applyOps", ["$$ROOT"]] } } },
            doc! { "$unwind": "$operation" },
            doc! { "$match": { "operation.op": "c", "operation.o.create": { "$exists": true } } },
            doc! { "$project": { "ui": "$operation.ui" } },
        ];
        let creation_entries =
            self.collect_cursor("local", doc! { "aggregate": "oplog.rs", "pipeline": pipeline, "cursor": {} }).await?;
        let created_uuids: HashSet<String> =
            creation_entries.iter().filter_map(|entry| entry.get("ui")).map(Bson::to_string).collect();
        let has_create_entry =
            |collection: &MongoCollectionInfo| !collection.has_records() || created_uuids.contains(&collection.uuid);
        Ok(inventory.unreadable_databases.is_empty() && inventory.collections.iter().all(has_create_entry))
    }
}

#[async_trait]
impl LogInspector for MongoStore {
    async fn seek_entry(&self, start_position: u64) -> Result<Option<LogCoordinate>> {
        let mut command = build_seek_command(start_position, 1);
        command.extend(doc! { "projection": { "ts": 1, "t": 1 }, "singleBatch": true });
        let Some(entry) = self.collect_cursor("local", command).await?.pop() else { return Ok(None) };
        Ok(Some(LogCoordinate { position: pack_timestamp(entry.get_timestamp("ts")?), term: entry.get_i64("t").ok() }))
    }

    fn get_transaction_predecessor(&self, entry: &OperationLogEntry) -> Result<Option<(u64, u64)>> {
        let entry = RawDocument::from_bytes(&entry.bytes)?;
        let previous_timestamp = entry.get_document("prevOpTime").and_then(|optime| optime.get_timestamp("ts"));
        match previous_timestamp.map_or(0, pack_timestamp) {
            0 => Ok(None),
            position => Ok(get_transaction_id(entry)?.map(|id| (id, position))),
        }
    }

    fn list_collated_datasets(&self) -> HashSet<String> {
        self.collated_datasets.lock().unwrap_or_else(std::sync::PoisonError::into_inner).clone()
    }

    fn list_collatable_deletes(&self, entry: &OperationLogEntry) -> Result<Vec<String>> {
        let mut datasets = Vec::new();
        visit_operations(RawDocument::from_bytes(&entry.bytes)?, &mut |operation| {
            if operation.kind == "d"
                && encode_key(operation.document.get_document("o")?).is_ok_and(|key| is_collatable_key(&key))
            {
                datasets.push(operation.namespace.to_owned());
            }
            Ok(())
        })?;
        Ok(datasets)
    }

    fn is_collatable(&self, key: &RecordKey) -> bool {
        is_collatable_key(key)
    }
}
