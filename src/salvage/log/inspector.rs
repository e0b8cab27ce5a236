//! Optional queries on a store's operation log, in addition to `RecordFormat::parse_effects`.

use crate::salvage::{OperationLogEntry, RecordKey};
use anyhow::Result;
use async_trait::async_trait;
use std::collections::HashSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogCoordinate {
    pub position: u64,
    /// The term of the leader that wrote the entry. It never decreases within one log.
    pub term: Option<i64>,
}

#[async_trait]
pub trait LogInspector: Send + Sync {
    /// Returns the first entry at or after `start_position`, without a scan.
    async fn seek_entry(&self, start_position: u64) -> Result<Option<LogCoordinate>>;
    /// If `entry` continues a transaction, returns its id and the position of its previous entry.
    fn get_transaction_predecessor(&self, entry: &OperationLogEntry) -> Result<Option<(u64, u64)>>;
    /// The datasets in which keys with different bytes can be equal. `RecordStore::fetch_records` uses that equality.
    fn list_collated_datasets(&self) -> HashSet<String>;
    /// Whether a collation can make `key` equal to another key.
    fn is_collatable(&self, key: &RecordKey) -> bool;
    /// The datasets from which `entry` deleted a collatable key.
    fn list_collatable_deletes(&self, entry: &OperationLogEntry) -> Result<Vec<String>>;
}
