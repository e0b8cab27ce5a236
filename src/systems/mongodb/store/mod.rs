//! Reads and restores the documents of one member.

mod catalog;
mod commands;
mod documents;
mod effects;
mod extended_json;
mod keys;
mod namespaces;
mod oplog;
mod writer;

use crate::{
    model::records::{DatasetFilter, RecordSource},
    salvage::{
        CatalogObject, DatasetCatalog, DatasetShard, ListingBuilder, ListingEntry, LogInspector, OperationLogEntry,
        RawRecord, RecordFormat, RecordKey, RecordStore, ShardPosition, StoreDataset,
    },
    transport::{LoginConfig, mongo},
};
use anyhow::{Result, ensure};
use async_trait::async_trait;
use bson::{Document, RawArrayBuf, RawDocumentBuf, doc, rawdoc};
use catalog::{CATALOG_CONCURRENCY, MongoCollectionInfo};
use commands::{COMMAND_TIMEOUT, apply_timeout, get_error_code, iterate_documents, run_operation, shorten_error};
use documents::{MongoDocumentFormat, encode_record};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use itertools::Itertools;
use keys::{decode_key, encode_key, is_collatable_key};
use mongodb::{
    Client,
    options::{Acknowledgment, Hint, ReadConcern, WriteConcern},
};
use namespaces::split_namespace;
use serde_json::Value;
use std::{
    collections::{HashMap, HashSet},
    sync::{Mutex, OnceLock, PoisonError},
    time::Duration,
};
use tokio::sync::OnceCell;
use xxhash_rust::xxh3::xxh3_64;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The server also ends a batch at 16 MB.
const MAX_PAGE_RECORDS: usize = 50_000;
const MAX_QUERY_BYTES: usize = 4 << 20;
const NO_REPLICATION_ENABLED: i32 = 76;
const NOT_READABLE_MESSAGE: &str =
    "no document can be read while it is neither primary nor secondary; only its oplog is exported";

pub struct MongoStore {
    client: Client,
    idle_scan_bound: OnceLock<u64>,
    /// The collections with a default collation, as of the last `read_catalog` call.
    collated_datasets: Mutex<HashSet<String>>,
    /// The namespaces that `is_collection` has confirmed.
    confirmed_collections: Mutex<HashSet<String>>,
    sharding_restriction: OnceCell<Option<&'static str>>,
    has_timestamp_bypass: OnceCell<bool>,
}

struct MongoMemberState {
    is_readable: bool,
    applied_position: u64,
}

impl MongoStore {
    pub async fn open_store(source: &RecordSource, login: &LoginConfig) -> Result<Self> {
        let mut options = mongo::build_client_options(&source.endpoint.address, login).map_err(shorten_error)?;
        options.server_selection_timeout = Some(CONNECT_TIMEOUT);
        // A majority read would omit exactly the writes to salvage.
        options.read_concern = Some(ReadConcern::local());
        options.write_concern =
            Some(WriteConcern::builder().w(Acknowledgment::Majority).w_timeout(COMMAND_TIMEOUT / 2).build());
        let store = Self {
            client: Client::with_options(options).map_err(shorten_error)?,
            idle_scan_bound: OnceLock::new(),
            collated_datasets: Mutex::default(),
            confirmed_collections: Mutex::default(),
            sharding_restriction: OnceCell::new(),
            has_timestamp_bypass: OnceCell::new(),
        };
        store.run_admin_command(doc! { "ping": 1 }).await?.map_err(shorten_error)?;
        Ok(store)
    }

    fn get_collection(&self, namespace: &str) -> mongodb::Collection<RawDocumentBuf> {
        let (database, name) = split_namespace(namespace);
        self.client.database(database).collection(name)
    }

    async fn read_member_state(&self) -> Result<MongoMemberState> {
        let hello = self.run_admin_command(doc! { "isMaster": 1 }).await?.map_err(shorten_error)?;
        let applied_time = hello
            .get_document("lastWrite")
            .and_then(|last_write| last_write.get_document("opTime")?.get_timestamp("ts"));
        let is_readable = ["ismaster", "secondary"].iter().any(|role| hello.get_bool(role).unwrap_or(false));
        // Only a standalone server, or a member that serves no reads, has no position.
        ensure!(
            applied_time.is_ok() || !is_readable || !hello.contains_key("setName"),
            "the `isMaster` response has no `lastWrite.opTime.ts`"
        );
        Ok(MongoMemberState { is_readable, applied_position: applied_time.map_or(0, oplog::pack_timestamp) })
    }

    /// `None` for a standalone server.
    async fn read_set_id(&self) -> Result<Option<String>> {
        let response = match self.run_admin_command(doc! { "replSetGetConfig": 1 }).await? {
            Err(error) if get_error_code(&error) == Some(NO_REPLICATION_ENABLED) => return Ok(None),
            response => response.map_err(shorten_error)?,
        };
        Ok(Some(response.get_document("config")?.get_document("settings")?.get_object_id("replicaSetId")?.to_hex()))
    }

    /// Returns the reason that direct writes are unsafe, if this member is part of a sharded cluster.
    async fn read_sharding_restriction(&self) -> Result<Option<&'static str>> {
        let read_role = || async {
            let response = self.run_admin_command(doc! { "getCmdLineOpts": 1 }).await?.map_err(shorten_error)?;
            let sharding_options = response.get_document("parsed")?.get_document("sharding");
            let is_sharded = sharding_options.is_ok_and(|options| {
                ["clusterRole", "_shardsvr", "_configsvr"].iter().any(|name| options.contains_key(name))
            });
            anyhow::Ok(is_sharded.then_some(
                "the set is part of a sharded cluster, where a direct write could create an orphan; load it through a mongos",
            ))
        };
        self.sharding_restriction.get_or_try_init(read_role).await.copied()
    }

    async fn find_records(&self, namespace: &str, keys: &[&RecordKey]) -> Result<HashMap<RecordKey, RawRecord>> {
        let ((database, name), mut records) = (split_namespace(namespace), HashMap::with_capacity(keys.len()));
        let ids: RawArrayBuf = keys.iter().map(|key| decode_key(key)).try_collect()?;
        // With `batchSize` above the key count, the server closes the cursor in the first response.
        let command = rawdoc! {
            "find": name, "filter": { "_id": { "$in": ids } }, "batchSize": i64::try_from(keys.len() + 1)?,
            "readConcern": { "level": "local" },
        };
        let database = self.client.database(database);
        let mut cursor = run_operation(
            database.run_raw_cursor_command(command).selection_criteria(mongo::build_selection_criteria()).batch(),
        )
        .await?;
        while let Some(batch) = run_operation(cursor.try_next()).await? {
            for document in iterate_documents(&batch)? {
                let document = document?;
                records.insert(encode_key(document)?, encode_record(document)?);
            }
        }
        Ok(records)
    }

    async fn is_collection(&self, namespace: &str) -> Result<bool> {
        if self.confirmed_collections.lock().unwrap_or_else(PoisonError::into_inner).contains(namespace) {
            return Ok(true);
        }
        let collection_info = self.find_collection(namespace).await?;
        let is_collection =
            collection_info.is_some_and(|collection_info| collection_info.collection_type == "collection");
        if is_collection {
            self.confirmed_collections.lock().unwrap_or_else(PoisonError::into_inner).insert(namespace.into());
        }
        Ok(is_collection)
    }

    /// Under a collation, a record's `_id` can differ from the key that matched it, such as "A" and "a".
    async fn find_documents(&self, namespace: &str, keys: &[RecordKey]) -> Result<Vec<Option<RawRecord>>> {
        let (mut records_by_key, max_key_length) = (HashMap::new(), keys.iter().map(Vec::len).max().unwrap_or(0));
        for chunk in keys.iter().collect_vec().chunks((MAX_QUERY_BYTES / (max_key_length + 8)).max(1)) {
            records_by_key.extend(self.find_records(namespace, chunk).await?);
        }
        // If `namespace` is a view, the documents belong to another collection.
        if !records_by_key.is_empty() && !self.is_collection(namespace).await? {
            records_by_key.clear();
        }
        let mut records = keys.iter().map(|key| records_by_key.remove(key)).collect_vec();
        if !records_by_key.is_empty() {
            for (key, record) in keys.iter().zip(&mut records) {
                if record.is_none() && is_collatable_key(key) {
                    *record = self.find_records(namespace, &[key]).await?.into_values().next();
                }
            }
        }
        Ok(records)
    }

    async fn describe_dataset(&self, collection: &MongoCollectionInfo, change_token: &str) -> Result<StoreDataset> {
        // The count is only for the progress display, and `list_records` reports an unreadable collection.
        let record_count =
            apply_timeout(self.get_collection(&collection.namespace).estimated_document_count()).await?.unwrap_or(0);
        Ok(StoreDataset {
            name: collection.namespace.clone(),
            id: collection.uuid.clone(),
            review_reason: collection.get_review_reason(),
            shards: vec![DatasetShard {
                change_token: Some(change_token.into()),
                record_count,
                ..DatasetShard::default()
            }],
            ..StoreDataset::default()
        })
    }
}

#[async_trait]
impl RecordStore for MongoStore {
    async fn read_catalog(&self, filter: &DatasetFilter) -> Result<DatasetCatalog> {
        let member_state = self.read_member_state().await?;
        let change_token = self.read_change_token(member_state.applied_position).await;
        let mut catalog = DatasetCatalog {
            lineage_id: self.read_set_id().await.unwrap_or_default(),
            is_fully_replicated: true,
            has_catalog_change_log: true,
            ..DatasetCatalog::default()
        };
        if !member_state.is_readable {
            catalog.incomplete_reasons.push(NOT_READABLE_MESSAGE.into());
            return Ok(catalog);
        }
        let inventory = self.list_collections(filter).await?;
        // The catalog objects report an unreadable `config` or `local`, which must not stop the comparison of records.
        let unreadable_databases =
            inventory.unreadable_databases.iter().filter(|(name, _)| name != "config" && name != "local");
        catalog.incomplete_reasons.extend(
            unreadable_databases
                .map(|(name, reason)| format!("the collections of {name} could not be listed: {reason}")),
        );
        let collections = inventory.collections.iter().filter(|collection| collection.has_records()).collect_vec();
        let collated_collections = collections.iter().filter(|collection| collection.options.contains_key("collation"));
        *self.collated_datasets.lock().unwrap_or_else(PoisonError::into_inner) =
            collated_collections.map(|collection| collection.namespace.clone()).collect();
        let requests =
            collections.iter().map(|collection| self.describe_dataset(collection, &change_token)).collect_vec();
        catalog.datasets = stream::iter(requests).buffered(CATALOG_CONCURRENCY).try_collect().await?;
        // If the sharding role cannot be read, `check_dataset` marks the records for review.
        if let Ok(Some(reason)) = self.read_sharding_restriction().await {
            catalog.datasets.iter_mut().for_each(|dataset| dataset.review_reason = Some(reason));
        }
        Ok(catalog)
    }

    async fn read_catalog_objects(&self, filter: &DatasetFilter) -> Result<Vec<CatalogObject>> {
        if !self.read_member_state().await?.is_readable {
            return Ok(vec![CatalogObject::create_uncovered_object("*", "*", NOT_READABLE_MESSAGE)]);
        }
        self.list_catalog_objects(filter).await
    }

    /// The estimate can be wrong after an unclean shutdown, so a mismatch is rechecked by scanning the `_id` index.
    async fn count_records(
        &self,
        dataset: &StoreDataset,
        _: &[DatasetShard],
        listed_count: u64,
    ) -> Result<Option<u64>> {
        let collection = self.get_collection(&dataset.name);
        if run_operation(collection.estimated_document_count()).await? == listed_count {
            return Ok(Some(listed_count));
        }
        match apply_timeout(collection.count_documents(Document::new()).hint(Hint::Name("_id_".into()))).await? {
            Ok(record_count) => Ok(Some(record_count)),
            // A clustered collection has no separate `_id` index.
            Err(_) => run_operation(collection.count_documents(Document::new())).await.map(Some),
        }
    }

    async fn list_records(&self, dataset: &StoreDataset, _: &DatasetShard, listing: &mut ListingBuilder) -> Result<()> {
        let (collection, batch_size) =
            (self.get_collection(&dataset.name), listing.get_page_size(MAX_PAGE_RECORDS).try_into()?);
        let mut cursor = run_operation(collection.find(doc! {}).batch_size(batch_size).batch()).await?;
        while let Some(batch) = run_operation(cursor.try_next()).await? {
            for document in iterate_documents(&batch)? {
                let document = document?;
                let bytes = document.as_bytes();
                listing.add_entry(
                    &encode_key(document)?,
                    ListingEntry {
                        digest: xxh3_64(bytes),
                        byte_count: bytes.len().try_into()?,
                        ..ListingEntry::default()
                    },
                )?;
            }
            drop(batch);
            listing.throttle_reads().await;
        }
        Ok(())
    }

    async fn fetch_records(&self, dataset: &StoreDataset, keys: &[RecordKey]) -> Result<Vec<Option<RawRecord>>> {
        self.find_documents(&dataset.name, keys).await
    }

    async fn read_position(&self, _: &StoreDataset, _: &DatasetShard) -> Result<ShardPosition> {
        let applied_position = self.read_member_state().await?.applied_position;
        Ok(ShardPosition { newest_position: applied_position, applied_position, committed_position: 0 })
    }

    async fn read_definition(&self, dataset: &StoreDataset) -> Result<Value> {
        self.read_collection_definition(&dataset.name).await
    }

    fn get_format(&self) -> &'static dyn RecordFormat {
        &MongoDocumentFormat
    }

    async fn stream_log(
        &self,
        start_position: u64,
    ) -> Result<Option<BoxStream<'static, Result<Vec<OperationLogEntry>>>>> {
        Ok(Some(self.stream_oplog(start_position)))
    }

    async fn is_log_complete(&self) -> Result<bool> {
        Ok(self.read_member_state().await?.is_readable && self.is_oplog_complete().await?)
    }

    fn get_log_inspector(&self) -> Option<&dyn LogInspector> {
        Some(self)
    }

    async fn close_store(&self) {
        let _ = tokio::time::timeout(Duration::from_secs(1), self.client.clone().shutdown().into_future()).await;
    }
}
