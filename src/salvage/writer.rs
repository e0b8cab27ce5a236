//! The write interface that each system implements for restore.

use super::StoreDataset;
use crate::model::records::ClusterIdentity;
use anyhow::Result;
use async_trait::async_trait;
use serde_json::value::RawValue;

/// An `Err` from any method aborts the restore, so it is reserved for connection and cluster failures. A rejection of
/// one dataset or record is returned in `Ok`.
#[async_trait]
pub trait RecordWriter: Send + Sync {
    async fn read_identity(&self) -> Result<ClusterIdentity>;

    /// Must be read-only, because a dry run calls it.
    async fn check_dataset(&self, _dataset: &StoreDataset) -> Result<DatasetState> {
        Ok(DatasetState::Writable)
    }

    /// Creates a missing dataset from `dataset.definition`. After an interruption it is called again.
    async fn create_dataset(&self, _dataset: &StoreDataset) -> Result<WriteOutcome> {
        Ok(WriteOutcome::Exists)
    }

    /// Called after the last write to a dataset, and again in any later run. `is_created_by_restore` is true if this
    /// run or an interrupted run called `create_dataset` for that dataset.
    async fn finish_dataset(&self, _dataset: &StoreDataset, _is_created_by_restore: bool) -> Result<()> {
        Ok(())
    }

    /// Creates the records that do not exist, and never overwrites one. Returns one outcome per record, in
    /// order. An `Independent` batch is in one dataset. In an `Atomic` one, either all are `Created` or none is.
    async fn create_records(
        &self,
        records: &[(&StoreDataset, &RawValue)],
        atomicity: BatchAtomicity,
    ) -> Result<Vec<WriteOutcome>>;

    fn get_write_limits(&self) -> WriteLimits {
        WriteLimits { max_batch_records: 500, max_batch_bytes: 4 << 20, concurrency: 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchAtomicity {
    Independent,
    Atomic,
}

#[derive(Clone, Copy, Debug)]
pub struct WriteLimits {
    pub max_batch_records: usize,
    /// Measured on the records' JSON.
    pub max_batch_bytes: usize,
    /// The maximum number of concurrent `create_records` calls. Must be 1 if a record depends on an earlier one.
    pub concurrency: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DatasetState {
    Writable,
    Missing,
    /// The reason why a write would alter or misroute the records. They need an operator's decision.
    NeedsReview(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WriteOutcome {
    /// The server acknowledged the record, durably and unaltered. It is not read back.
    Created,
    /// The key, or another key of its transaction, exists. The record is read back and compared.
    Exists,
    /// A permanent server error.
    Rejected(String),
    /// The reason why the record was not sent. It needs an operator's decision.
    NeedsReview(String),
    /// A transient server error. The record is retried after a backoff.
    Overloaded(String),
}
