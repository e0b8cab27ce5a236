//! An in-memory `RecordStore` with per-record versions and fault injection.

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures_util::{StreamExt, stream::BoxStream};
use quorate::{
    model::records::{ClusterIdentity, DatasetFilter, RecordSource},
    salvage::{
        BatchAtomicity, CatalogObject, DatasetCatalog, DatasetShard, DatasetState, ListingBuilder, ListingEntry,
        LogEntryEffect, OperationLogEntry, RawRecord, RecordFormat, RecordKey, RecordStore, RecordVersion,
        RecordWriter, ShardPosition, StoreDataset, StoreProvider, WriteLimits, WriteOutcome,
    },
};
use serde_json::value::{RawValue, to_raw_value};
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

type LoggedOperation = (u64, String, bool, Option<u64>);

#[derive(Clone, Default)]
pub struct MemoryDataset {
    /// Each key's value, with the versions of its first and last writes.
    pub records: BTreeMap<String, (u64, [RecordVersion; 2])>,
    position: u64,
    pub id: &'static str,
    has_transaction: bool,
    /// Each operation as (position, key, is_insert, value).
    log: Vec<LoggedOperation>,
}

impl MemoryDataset {
    /// Commits `changes` as one transaction with the unique `transaction_id`. A `None` value is a delete.
    pub fn commit_transaction(&mut self, transaction_id: u64, changes: &[(&str, Option<u64>)]) {
        self.position += 1;
        let version = RecordVersion { position: self.position, tag: transaction_id };
        self.has_transaction |= changes.len() > 1;
        for &(key, value) in changes {
            self.log.push((self.position, key.into(), value.is_some() && !self.records.contains_key(key), value));
            let created_version = self.records.remove(key).map_or(version, |(_, [created_version, _])| created_version);
            self.records.extend(value.map(|value| (key.into(), (value, [created_version, version]))));
        }
    }

    pub fn get_value(&self, key: &str) -> Option<u64> {
        self.records.get(key).map(|(value, _)| *value)
    }
}

#[derive(Clone, Default)]
pub struct MemoryStoreState {
    pub datasets: BTreeMap<String, MemoryDataset>,
    /// Listing `failing_dataset` returns an error. `mutating_dataset` receives a write while it is listed.
    pub failing_dataset: Option<&'static str>,
    pub mutating_dataset: Option<&'static str>,
    /// Listing this dataset blocks forever.
    pub blocking_dataset: Option<&'static str>,
    pub listed_datasets: Vec<String>,
    pub cluster_id: Option<&'static str>,
    pub catalog_objects: Vec<CatalogObject>,
    /// A key that `list_records` omits but `count_records` includes.
    pub unlisted_key: Option<&'static str>,
    /// If set, dataset `a` has a log, from which the entries before this position are compacted.
    pub log_start_position: Option<u64>,
    /// For each key, a stack of outcomes that its next writes return.
    pub queued_outcomes: BTreeMap<String, Vec<WriteOutcome>>,
    /// The number of `create_records` calls that succeed before the connection fails.
    pub remaining_batch_count: Option<usize>,
    pub batch_sizes: Vec<usize>,
}

#[derive(Default)]
pub struct MemoryStore(Mutex<MemoryStoreState>);

impl MemoryStore {
    pub fn lock_state(&self) -> MutexGuard<'_, MemoryStoreState> {
        self.0.lock().unwrap()
    }
}

/// The loser and the winner.
pub struct StorePair(pub [Arc<MemoryStore>; 2]);

impl StorePair {
    pub fn from_datasets(datasets: [BTreeMap<String, MemoryDataset>; 2]) -> Self {
        Self(datasets.map(|datasets| {
            Arc::new(MemoryStore(Mutex::new(MemoryStoreState { datasets, ..MemoryStoreState::default() })))
        }))
    }

    pub fn build_sources() -> [RecordSource; 2] {
        ["loser", "winner"].map(|name| {
            let endpoint = serde_json::json!({ "scheme": "http", "address": format!("{name}:1") });
            let fields = serde_json::json!({ "entry": endpoint, "name": name, "nodes": [format!("{name}:1")], "ids": [], "is_cluster": true });
            serde_json::from_value(fields).unwrap()
        })
    }
}

#[async_trait]
impl StoreProvider for StorePair {
    async fn open_store(&self, source: &RecordSource) -> Result<Arc<dyn RecordStore>> {
        Ok(self.0[usize::from(source.name == "winner")].clone())
    }
}

fn parse_record(record: &RawValue) -> Result<(String, u64)> {
    Ok(serde_json::from_str(record.get())?)
}

#[async_trait]
impl RecordStore for MemoryStore {
    async fn read_catalog(&self, filter: &DatasetFilter) -> Result<DatasetCatalog> {
        let build_dataset = |(name, memory_dataset): (&String, &MemoryDataset)| {
            let position = ShardPosition {
                newest_position: memory_dataset.position,
                applied_position: memory_dataset.position,
                committed_position: 0,
            };
            let shard = DatasetShard {
                change_token: Some(memory_dataset.position.to_string()),
                position: Some(position),
                ..DatasetShard::default()
            };
            StoreDataset {
                name: name.clone(),
                id: memory_dataset.id.into(),
                shards: vec![shard],
                ..StoreDataset::default()
            }
        };
        let datasets = self
            .lock_state()
            .datasets
            .iter()
            .filter(|(name, _)| filter.matches_name(name))
            .map(build_dataset)
            .collect();
        let state = self.lock_state();
        let has_transaction = state.datasets.values().any(|memory_dataset| memory_dataset.has_transaction);
        Ok(DatasetCatalog {
            datasets,
            lineage_id: state.cluster_id.map(Into::into),
            has_transaction_versions: has_transaction && state.log_start_position.is_none(),
            is_one_record_per_position: !has_transaction && state.log_start_position.is_none(),
            ..DatasetCatalog::default()
        })
    }

    async fn read_catalog_objects(&self, _: &DatasetFilter) -> Result<Vec<CatalogObject>> {
        Ok(self.lock_state().catalog_objects.clone())
    }

    async fn count_records(&self, dataset: &StoreDataset, _: &[DatasetShard], _: u64) -> Result<Option<u64>> {
        Ok(self.lock_state().datasets.get(&dataset.name).map(|memory_dataset| memory_dataset.records.len() as u64))
    }

    async fn is_log_complete(&self) -> Result<bool> {
        Ok(self.lock_state().log_start_position == Some(0))
    }

    async fn stream_log(
        &self,
        start_position: u64,
    ) -> Result<Option<BoxStream<'static, Result<Vec<OperationLogEntry>>>>> {
        let state = self.lock_state();
        let Some(log_start_position) = state.log_start_position else { return Ok(None) };
        let transactions = state.datasets["a"].log.chunk_by(|a, b| a.0 == b.0);
        let entries = transactions.filter(|operations| operations[0].0 >= start_position.max(log_start_position)).map(
            |operations| OperationLogEntry {
                position: operations[0].0,
                bytes: serde_json::to_vec(operations).unwrap(),
            },
        );
        Ok(Some(futures_util::stream::iter([Ok(entries.collect())]).boxed()))
    }

    async fn list_records(&self, dataset: &StoreDataset, _: &DatasetShard, listing: &mut ListingBuilder) -> Result<()> {
        if self.lock_state().blocking_dataset == Some(&dataset.name) {
            std::future::pending::<()>().await;
        }
        let mut state = self.lock_state();
        state.listed_datasets.push(dataset.name.clone());
        ensure!(state.failing_dataset != Some(&dataset.name), "the cursor expired");
        let should_mutate_dataset = state.mutating_dataset == Some(&dataset.name);
        let unlisted_key = state.unlisted_key;
        let memory_dataset = state.datasets.get_mut(&dataset.name).context("it is gone")?;
        for (key, &(digest, [created_version, changed_version])) in
            memory_dataset.records.iter().filter(|(key, _)| Some(key.as_str()) != unlisted_key)
        {
            listing.add_entry(
                key.as_bytes(),
                ListingEntry { digest, created_version, changed_version, ..ListingEntry::default() },
            )?;
        }
        if should_mutate_dataset {
            memory_dataset.commit_transaction(0, &[("late", Some(0))]);
        }
        Ok(())
    }

    async fn fetch_records(&self, dataset: &StoreDataset, keys: &[RecordKey]) -> Result<Vec<Option<RawRecord>>> {
        let memory_dataset = self.lock_state().datasets.get(&dataset.name).cloned().unwrap_or_default();
        let build_record = |key: String| Some(to_raw_value(&(&key, memory_dataset.get_value(&key)?)).unwrap());
        Ok(keys.iter().map(|key| build_record(TupleFormat.format_key(key))).collect())
    }

    async fn read_position(&self, _: &StoreDataset, _: &DatasetShard) -> Result<ShardPosition> {
        Ok(ShardPosition::default())
    }

    fn get_format(&self) -> &'static dyn RecordFormat {
        &TupleFormat
    }
}

#[async_trait]
impl RecordWriter for MemoryStore {
    async fn read_identity(&self) -> Result<ClusterIdentity> {
        let state = self.lock_state();
        let position = state.datasets.get("a").map_or(0, |memory_dataset| memory_dataset.position);
        Ok(ClusterIdentity { ids: vec![state.cluster_id.unwrap_or("shop").into()], position })
    }

    async fn check_dataset(&self, dataset: &StoreDataset) -> Result<DatasetState> {
        let is_present = self.lock_state().datasets.contains_key(&dataset.name);
        Ok(if is_present { DatasetState::Writable } else { DatasetState::Missing })
    }

    async fn create_records(
        &self,
        records: &[(&StoreDataset, &RawValue)],
        atomicity: BatchAtomicity,
    ) -> Result<Vec<WriteOutcome>> {
        let mut state = self.lock_state();
        if let Some(remaining_count) = &mut state.remaining_batch_count {
            *remaining_count = remaining_count.checked_sub(1).context("connection reset")?;
        }
        state.batch_sizes.push(records.len());
        let (mut outcomes, mut writes) = (Vec::new(), Vec::new());
        for (dataset, record) in records {
            let (key, value) = parse_record(record)?;
            let is_present = state.datasets.entry(dataset.name.clone()).or_default().get_value(&key).is_some();
            let failure_outcome =
                state.queued_outcomes.get_mut(&key).and_then(Vec::pop).or(is_present.then_some(WriteOutcome::Exists));
            match failure_outcome {
                Some(failure_outcome) if atomicity == BatchAtomicity::Atomic => {
                    return Ok(vec![failure_outcome; records.len()]);
                }
                Some(failure_outcome) => outcomes.push(failure_outcome),
                None => {
                    outcomes.push(WriteOutcome::Created);
                    writes.push((&dataset.name, key, value));
                }
            }
        }
        for (name, key, value) in writes {
            state.datasets.entry(name.clone()).or_default().commit_transaction(0, &[(&key, Some(value))]);
        }
        Ok(outcomes)
    }

    fn get_write_limits(&self) -> WriteLimits {
        WriteLimits { max_batch_records: 4, max_batch_bytes: 1 << 20, concurrency: 2 }
    }
}

struct TupleFormat;

impl RecordFormat for TupleFormat {
    fn get_import_spec(&self) -> (&'static str, &'static str) {
        ("json", "")
    }

    fn extract_key(&self, record: &RawValue) -> Result<RecordKey> {
        Ok(parse_record(record)?.0.into())
    }

    fn format_key(&self, key: &[u8]) -> String {
        String::from_utf8_lossy(key).into()
    }

    fn is_content_equal(&self, a: &RawValue, b: &RawValue) -> bool {
        a.get() == b.get()
    }

    fn get_review_reason(&self, _: &StoreDataset, record: &RawValue) -> Option<&'static str> {
        record.get().contains("lock").then_some("it is a lock")
    }

    fn parse_effects(&self, entry: &OperationLogEntry) -> Result<Vec<LogEntryEffect>> {
        let operations: Vec<LoggedOperation> = serde_json::from_slice(&entry.bytes)?;
        let transaction = (operations.len() > 1).then_some(entry.position);
        let create_effect = |(_, key, is_insert, _): LoggedOperation| LogEntryEffect::Write {
            dataset: "a".into(),
            key: key.into(),
            is_insert,
            transaction_id: transaction,
        };
        Ok(operations.into_iter().map(create_effect).collect())
    }

    fn format_import_record(&self, _: &StoreDataset, record: &RawValue, _: bool) -> Option<String> {
        Some(record.get().into())
    }
}
