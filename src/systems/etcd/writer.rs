//! Restores keys with create-only transactions, which never overwrite an existing key.

use super::{
    keys::{LEASE_REVIEW_REASON, parse_record},
    messages::{EtcdKeyValue, EtcdRangeRequest, EtcdTxnRequest},
    store::EtcdStore,
};
use crate::{
    model::records::ClusterIdentity,
    salvage::{BatchAtomicity, RecordWriter, StoreDataset, WriteLimits, WriteOutcome},
    transport::grpc::GrpcStatus,
};
use anyhow::{Result, ensure};
use async_trait::async_trait;
use itertools::Itertools;
use serde_json::value::RawValue;

/// Maps a rejection of the request's content, or a transient error, to an outcome. Returns `Err` for authentication and
/// cluster errors, such as an expired token or the NOSPACE alarm.
fn classify_error(error: anyhow::Error) -> Result<WriteOutcome> {
    let Some(GrpcStatus { code, message }) = error.downcast_ref().cloned() else { return Err(error) };
    let has_text = |substrings: &[&str]| substrings.iter().any(|substring| message.contains(substring));
    Ok(match code {
        GrpcStatus::INVALID_ARGUMENT if !has_text(&["auth", "user name"]) => WriteOutcome::Rejected(message),
        GrpcStatus::PERMISSION_DENIED => WriteOutcome::Rejected(message),
        GrpcStatus::RESOURCE_EXHAUSTED if has_text(&["larger than max"]) => WriteOutcome::Rejected(message),
        GrpcStatus::RESOURCE_EXHAUSTED if has_text(&["too many requests"]) => WriteOutcome::Overloaded(message),
        // The write may still commit after a timeout; its retry then finds the key.
        GrpcStatus::UNAVAILABLE => WriteOutcome::Overloaded(message),
        _ => return Err(error),
    })
}

impl EtcdStore {
    async fn create_records_atomically(&self, records: &[EtcdKeyValue]) -> Result<WriteOutcome> {
        if records.iter().any(|record| record.lease != 0) {
            return Ok(WriteOutcome::NeedsReview(LEASE_REVIEW_REASON.into()));
        }
        match self.client.send_request(&EtcdTxnRequest::from_new_records(records)).await {
            Ok(response) if response.succeeded => Ok(WriteOutcome::Created),
            Ok(_) => Ok(WriteOutcome::Exists),
            Err(error) => classify_error(error),
        }
    }

    /// Sends flat transactions. A nested one per key would need no retry, but the server omits nested puts
    /// from its quota check.
    async fn create_records_independently(&self, records: &[EtcdKeyValue]) -> Result<Vec<WriteOutcome>> {
        // Only the records with a lease keep this outcome.
        let mut outcomes = vec![WriteOutcome::NeedsReview(LEASE_REVIEW_REASON.into()); records.len()];
        let mut batches = vec![records.iter().positions(|record| record.lease == 0).collect_vec()];
        while let Some(mut indices) = batches.pop() {
            match indices[..] {
                [] => continue,
                [index] => {
                    outcomes[index] = self.create_records_atomically(&records[index..=index]).await?;
                    continue;
                }
                _ => {}
            }
            let batch = indices.iter().map(|&index| &records[index]);
            let build_count_request =
                |record: &EtcdKeyValue| EtcdRangeRequest::from_key(record.key.clone()).into_count_request().into();
            let request = EtcdTxnRequest {
                failure: batch.clone().map(build_count_request).collect(),
                ..EtcdTxnRequest::from_new_records(batch)
            };
            let outcome = match self.client.send_request(&request).await {
                Ok(response) if response.succeeded => WriteOutcome::Created,
                Ok(response) => {
                    let ranges = response.into_ranges(indices.len())?;
                    let absent_indices = indices.iter().zip(ranges).filter(|(_, range)| range.count == 0);
                    let absent_indices = absent_indices.map(|(&index, _)| index).collect_vec();
                    ensure!(
                        absent_indices.len() < indices.len(),
                        "a create-only transaction failed, though none of its keys exists"
                    );
                    // The retry overwrites the outcomes of the absent keys.
                    batches.push(absent_indices);
                    WriteOutcome::Exists
                }
                Err(error) => classify_error(error)?,
            };
            if matches!(outcome, WriteOutcome::Rejected(_)) {
                let second_half = indices.split_off(indices.len() / 2);
                batches.extend([second_half, indices]);
            } else {
                indices.into_iter().for_each(|index| outcomes[index] = outcome.clone());
            }
        }
        Ok(outcomes)
    }
}

#[async_trait]
impl RecordWriter for EtcdStore {
    async fn read_identity(&self) -> Result<ClusterIdentity> {
        let status = self.client.read_status().await?;
        let mut position = status.header.revision;
        // A linearizable read keeps a lagging member from appearing rolled back. The local revision is the fallback.
        let linearizable_read = EtcdRangeRequest { serializable: false, ..EtcdRangeRequest::from_key(vec![0]) };
        if status.get_leader().is_some()
            && let Ok(header) = self.client.read_header(linearizable_read).await
        {
            position = header.revision;
        }
        Ok(ClusterIdentity { ids: vec![status.header.cluster_id.to_node_id().0], position })
    }

    async fn create_records(
        &self,
        records: &[(&StoreDataset, &RawValue)],
        atomicity: BatchAtomicity,
    ) -> Result<Vec<WriteOutcome>> {
        let records: Vec<EtcdKeyValue> = records.iter().map(|(_, record)| parse_record(record)).try_collect()?;
        match atomicity {
            BatchAtomicity::Atomic => Ok(vec![self.create_records_atomically(&records).await?; records.len()]),
            BatchAtomicity::Independent => self.create_records_independently(&records).await,
        }
    }

    fn get_write_limits(&self) -> WriteLimits {
        // The default of `--max-request-bytes` is 1.5 MiB.
        WriteLimits { max_batch_records: EtcdTxnRequest::MAX_OPERATIONS, max_batch_bytes: 1 << 20, concurrency: 8 }
    }
}
