//! The read interface that each system implements for record comparison.

use super::{CatalogObject, ListingBuilder, ReadProgress, RecordWriter};
use crate::{
    model::{
        records::{BackupSnapshot, DatasetFilter, RecordSource},
        request::UtcTime,
    },
    transport::LoginConfig,
};
use anyhow::Result;
use async_trait::async_trait;
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use std::{any::Any, ops::RangeInclusive, path::Path, sync::Arc};

/// A record's key within its dataset, in the store's encoding.
pub type RecordKey = Vec<u8>;
/// A complete record as JSON, with no loss of precision.
pub type RawRecord = Box<RawValue>;

#[async_trait]
pub trait StoreProvider: Send + Sync {
    async fn open_store(&self, source: &RecordSource) -> Result<Arc<dyn RecordStore>>;
    /// Called with the directory of each salvage after all its files are written.
    fn notify_salvage_completion(&self, _directory: &Path) {}
}

#[async_trait]
pub trait StoreFactory: Sync {
    async fn open_store(&self, source: &RecordSource, login: &LoginConfig) -> Result<Arc<dyn RecordStore>>;
}

pub struct LiveStoreProvider {
    pub factory: &'static dyn StoreFactory,
    pub login: LoginConfig,
}

#[async_trait]
impl StoreProvider for LiveStoreProvider {
    async fn open_store(&self, source: &RecordSource) -> Result<Arc<dyn RecordStore>> {
        self.factory.open_store(source, &self.login).await
    }
}

/// Access to the records of one side or one node. Only the methods of `RecordWriter` write.
#[async_trait]
pub trait RecordStore: RecordWriter + Any {
    async fn read_catalog(&self, filter: &DatasetFilter) -> Result<DatasetCatalog>;
    /// Returns every catalog object that matches `filter`, including each dataset's options. An unreadable object, or
    /// one of an unknown kind, is returned as `NotCovered`. Must be read-only, because a dry run calls it.
    async fn read_catalog_objects(&self, filter: &DatasetFilter) -> Result<Vec<CatalogObject>>;
    /// Returns the server's count of the records in `shards`, obtained independently of `list_records` if possible;
    /// `None` if the server has none. A cheap estimate that equals `listed_count` makes an exact count unnecessary.
    async fn count_records(
        &self,
        _dataset: &StoreDataset,
        _shards: &[DatasetShard],
        _listed_count: u64,
    ) -> Result<Option<u64>> {
        Ok(None)
    }
    /// Adds every record of `shard` to `listing`, in any order. Fails if a record may have been missed.
    async fn list_records(
        &self,
        dataset: &StoreDataset,
        shard: &DatasetShard,
        listing: &mut ListingBuilder,
    ) -> Result<()>;
    async fn fetch_records(&self, dataset: &StoreDataset, keys: &[RecordKey]) -> Result<Vec<Option<RawRecord>>>;
    async fn read_position(&self, dataset: &StoreDataset, shard: &DatasetShard) -> Result<ShardPosition>;
    /// Returns the definition needed to create the dataset on another cluster.
    async fn read_definition(&self, _dataset: &StoreDataset) -> Result<Value> {
        Ok(Value::Null)
    }
    fn get_format(&self) -> &'static dyn RecordFormat;

    /// Streams the operation log from `start_position`, oldest first; `None` if the system has no log.
    async fn stream_log(
        &self,
        _start_position: u64,
    ) -> Result<Option<BoxStream<'static, Result<Vec<OperationLogEntry>>>>> {
        Ok(None)
    }
    /// Whether `stream_log(0)` starts with the cluster's first entry, so that a key absent from it was never written.
    async fn is_log_complete(&self) -> Result<bool> {
        Ok(false)
    }
    /// A digest of the whole retained log up to `position`, if the server can compute one without sending the log.
    async fn compute_log_digest(&self, _position: u64) -> Option<u64> {
        None
    }
    /// If `None`, the logs are compared by a forward scan.
    fn get_log_inspector(&self) -> Option<&dyn super::LogInspector> {
        None
    }
    /// For each of the absent `keys`, whether it provably did not exist in this store at or since the fork. Both sides
    /// have the history up to `shared_position`, which is 0 if they share none. `peer` is the other side.
    async fn check_keys_never_existed(
        &self,
        _dataset: &StoreDataset,
        keys: &[RecordKey],
        _shared_position: u64,
        _peer: &dyn RecordStore,
    ) -> Result<Vec<bool>> {
        Ok(vec![false; keys.len()])
    }
    /// Whether this side provably never dropped a dataset of that name that could be `peer_dataset` or its origin.
    /// Called only if this side has no dataset with the id of `peer_dataset`.
    async fn check_dataset_never_dropped(&self, _peer_dataset: &StoreDataset) -> Result<bool> {
        Ok(false)
    }
    /// Returns the positions after `shared_position` whose transaction may have a write that no version in `datasets`
    /// shows, such as a delete or an overwritten update. Called only if `has_transaction_versions` is set.
    async fn find_hidden_writes(
        &self,
        _datasets: &[StoreDataset],
        _shared_position: u64,
        _peer: &dyn RecordStore,
        _progress: &ReadProgress,
    ) -> Result<Vec<RangeInclusive<u64>>> {
        Ok(Vec::new())
    }
    /// Returns the latest snapshots; `None` if they cannot be listed.
    async fn list_snapshots(&self) -> Option<Vec<BackupSnapshot>> {
        None
    }
    async fn close_store(&self) {}
}

/// The system-specific encoding of records and log entries.
pub trait RecordFormat: Send + Sync {
    /// Returns the extension of an import file for the system's native tools, and the import instructions.
    fn get_import_spec(&self) -> (&'static str, &'static str);
    fn extract_key(&self, record: &RawValue) -> Result<RecordKey>;
    /// Formats `key` as an operator would type it.
    fn format_key(&self, key: &[u8]) -> String;
    /// Whether `left` and `right` have the same content, ignoring versions and timestamps.
    fn is_content_equal(&self, left: &RawValue, right: &RawValue) -> bool;
    /// Formats `record` for the system's native import tools; `None` if they cannot import it.
    fn format_import_record(&self, dataset: &StoreDataset, record: &RawValue, should_overwrite: bool)
    -> Option<String>;
    /// Formats `record` for the native import tools, so that it overwrites `_replaced_record`, the winner's version.
    fn format_replacement_record(
        &self,
        dataset: &StoreDataset,
        record: &RawValue,
        _replaced_record: &RawValue,
    ) -> Option<String> {
        self.format_import_record(dataset, record, true)
    }
    /// Returns the reason why `record` must not be restored automatically, even if it is proven to be new.
    fn get_review_reason(&self, _dataset: &StoreDataset, _record: &RawValue) -> Option<&'static str> {
        None
    }
    /// Returns a warning about restoring `record`. The summary shows each distinct warning once.
    fn get_restore_warning(&self, _record: &RawValue) -> Option<&'static str> {
        None
    }
    /// Returns the sort key of `record` by creation, if a record can depend on an earlier record.
    fn get_creation_order(&self, _record: &RawValue) -> Option<u64> {
        None
    }
    fn parse_effects(&self, _entry: &OperationLogEntry) -> Result<Vec<LogEntryEffect>> {
        Ok(Vec::new())
    }
    /// Formats `entry` as one line of JSON.
    fn format_log_entry(&self, _entry: &OperationLogEntry) -> Result<String> {
        Ok(String::new())
    }
}

#[derive(Clone, Debug, Default)]
pub struct DatasetCatalog {
    pub datasets: Vec<StoreDataset>,
    /// Differs between clusters that never shared a history; `None` if the system exposes no such id.
    pub lineage_id: Option<String>,
    /// The ids of the datasets that this side dropped.
    pub dropped_ids: Vec<String>,
    /// Whether every node should have all the data, so that an absent dataset is a mismatch.
    pub is_fully_replicated: bool,
    /// Whether all records that one transaction wrote have the same `RecordVersion` position.
    pub has_transaction_versions: bool,
    /// Whether each position is one operation on one record, so that counting versions can exclude a delete.
    pub is_one_record_per_position: bool,
    /// Whether every change to a catalog object appears in the log as `LogEntryEffect::CatalogChange`.
    pub has_catalog_change_log: bool,
    /// The filter patterns that match a record, for systems in which patterns select keys and not datasets.
    pub matched_patterns: Option<Vec<String>>,
    /// The evidence that this server version lacks. The summary shows it if a difference is undecided.
    pub proof_limits: Vec<&'static str>,
    /// One message for each part of the store that cannot be read.
    pub incomplete_reasons: Vec<String>,
}

impl DatasetCatalog {
    pub fn find_dataset(&self, name: &str) -> Option<&StoreDataset> {
        self.datasets.iter().find(|dataset| dataset.name == name)
    }

    pub fn has_pattern_match(&self, pattern: &String) -> bool {
        let filter = DatasetFilter(vec![pattern.clone(), format!("{pattern}.*")]);
        let has_matching_dataset = || self.datasets.iter().any(|dataset| filter.matches_name(&dataset.name));
        self.matched_patterns.as_ref().map_or_else(has_matching_dataset, |patterns| patterns.contains(pattern))
    }

    pub fn count_records(&self) -> u64 {
        self.datasets.iter().flat_map(|dataset| &dataset.shards).map(|shard| shard.record_count).sum()
    }

    /// Changes with every write.
    pub fn compute_fingerprint(&self) -> String {
        let fingerprints = self
            .datasets
            .iter()
            .flat_map(|dataset| dataset.shards.iter().map(move |shard| dataset.compute_fingerprint(shard)));
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(fingerprints.collect::<String>().as_bytes()))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StoreDataset {
    pub name: String,
    /// Equal on two sides if their datasets originate from the same creation.
    pub id: String,
    /// In a salvage's files, the result of `RecordStore::read_definition`; otherwise null.
    pub definition: Value,
    /// In a salvage's files, whether the winner had a dataset of this name.
    #[serde(rename = "existed_on_winner", default)]
    pub is_on_winner: bool,
    #[serde(skip)]
    pub created_at: Option<UtcTime>,
    #[serde(skip)]
    pub shards: Vec<DatasetShard>,
    /// Whether the server has taken the dataset offline, so that its records cannot be read or written.
    #[serde(skip)]
    pub is_closed: bool,
    /// The reason why no record may be restored into this dataset automatically.
    #[serde(skip)]
    pub review_reason: Option<&'static str>,
}

impl StoreDataset {
    pub fn compute_fingerprint(&self, shard: &DatasetShard) -> String {
        format!("{}\0{}\0{}\0{:?}\0", self.name, self.id, shard.number, shard.change_token)
    }

    pub fn format_shard_label(&self, shard: &DatasetShard) -> String {
        let name = crate::util::text::truncate_line(&self.name, 100);
        if self.shards.len() > 1 { format!("{name}[{}]", shard.number) } else { name }
    }
}

/// The unit of replication, with its own sequence of positions: a shard, or else the whole dataset.
#[derive(Clone, Debug, Default)]
pub struct DatasetShard {
    pub number: u32,
    /// Changes with every write; `None` if this store has no replica of the shard.
    pub change_token: Option<String>,
    pub is_primary: bool,
    pub record_count: u64,
    pub byte_count: u64,
    /// `None` if record versions are unavailable.
    pub position: Option<ShardPosition>,
    pub write_counters: Option<WriteCounters>,
}

/// The operations that one replica has applied since its counters were reset.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriteCounters {
    pub index_count: u64,
    pub delete_count: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ShardPosition {
    /// The upper bound of the positions on this replica.
    pub newest_position: u64,
    /// The replica has every operation up to this position.
    pub applied_position: u64,
    /// Every operation up to this position was acknowledged, according to this replica.
    pub committed_position: u64,
}

pub struct OperationLogEntry {
    pub position: u64,
    pub bytes: Vec<u8>,
}

/// An effect of one operation log entry.
pub enum LogEntryEffect {
    Write {
        dataset: String,
        key: RecordKey,
        is_insert: bool,
        transaction_id: Option<u64>,
    },
    /// The datasets that match the filter were dropped, renamed or replaced.
    DatasetsReplaced(DatasetFilter),
    /// A catalog object may have been created, changed or removed. Used only if `has_catalog_change_log` is set.
    CatalogChange,
}
