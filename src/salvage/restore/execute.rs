//! Sends a batch to the target, and determines the outcome of each record.

use super::{
    RestoreJob,
    outcomes::{OutcomeLog, RecordOutcome, RecordResult},
    plan::{PlannedRecord, RestoreBatch},
};
use crate::{
    model::records::{DatasetFilter, SalvageSummary},
    salvage::{BatchAtomicity, CatalogObject, DatasetState, RawRecord, RecordDifference, StoreDataset, WriteOutcome},
    util::redact,
};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::{Value, value::RawValue};
use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

/// The records of one failed read share its error.
type RecordReadResult = Result<Option<RawRecord>, Arc<anyhow::Error>>;
use tokio::sync::OnceCell;

const INITIAL_BACKOFF: Duration = Duration::from_millis(100);
/// The maximum number of consecutive retries that write nothing. Their backoff totals 51 s.
const MAX_RETRIES: u32 = 9;
const MAX_REASON_LENGTH: usize = 300;

/// The cached state of one dataset on the target.
#[derive(Clone, Default)]
struct DatasetStatus {
    is_missing: bool,
    /// If set, no write to the dataset is sent, and each gets this outcome.
    blocking_outcome: Option<WriteOutcome>,
    is_prepared_for_writes: bool,
}

pub struct RestoreExecutor<'a> {
    job: &'a RestoreJob<'a>,
    definitions: HashMap<String, StoreDataset>,
    statuses: Mutex<HashMap<String, DatasetStatus>>,
    filter: DatasetFilter,
    catalog_objects: OnceCell<Vec<CatalogObject>>,
}

impl<'a> RestoreExecutor<'a> {
    pub fn new(job: &'a RestoreJob<'a>, summary: &SalvageSummary) -> Result<Self> {
        let definitions = job.directory.read_definitions()?.into_iter().map(|dataset| (dataset.name.clone(), dataset));
        Ok(Self {
            job,
            definitions: definitions.collect(),
            statuses: Mutex::default(),
            filter: summary.filter.clone(),
            catalog_objects: OnceCell::new(),
        })
    }

    fn lock_statuses(&self) -> std::sync::MutexGuard<'_, HashMap<String, DatasetStatus>> {
        self.statuses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get_status(&self, dataset_name: &str) -> DatasetStatus {
        self.lock_statuses().get(dataset_name).cloned().unwrap_or_default()
    }

    fn get_definition(&self, dataset_name: &str) -> Result<&StoreDataset> {
        self.definitions.get(dataset_name).with_context(|| format!("definitions.json has no dataset {dataset_name}"))
    }

    /// Checks each dataset that `batch` writes to, once, and creates a missing one.
    pub async fn prepare_datasets(&self, batch: &RestoreBatch, outcome_log: &mut OutcomeLog) -> Result<()> {
        let records = batch.records.iter().filter(|record| record.review_reason.is_none());
        let dataset_names: BTreeSet<&String> = records.map(|record| &record.difference.dataset).collect();
        for dataset_name in dataset_names {
            if self.get_status(dataset_name).is_prepared_for_writes {
                continue;
            }
            let dataset = self.get_definition(dataset_name)?;
            let state =
                self.job.store.check_dataset(dataset).await.with_context(|| format!("cannot check {dataset_name}"))?;
            let mut is_missing = state == DatasetState::Missing;
            let is_already_created = outcome_log.list_created_datasets().contains(dataset_name);
            let blocking_outcome = match state {
                DatasetState::NeedsReview(reason) => Some(WriteOutcome::NeedsReview(reason)),
                DatasetState::Missing if dataset.is_on_winner => {
                    Some(WriteOutcome::NeedsReview("the winner dropped its dataset after the salvage".into()))
                }
                DatasetState::Writable if !is_already_created => None,
                _ => {
                    outcome_log.record_dataset_creation(dataset_name)?;
                    let blocking_outcome = self.create_dataset(dataset).await?;
                    is_missing &= self.job.is_dry_run || blocking_outcome.is_some();
                    blocking_outcome
                }
            };
            self.lock_statuses().insert(
                dataset_name.clone(),
                DatasetStatus { is_missing, blocking_outcome, is_prepared_for_writes: true },
            );
        }
        Ok(())
    }

    /// Returns the outcome that blocks writes to `dataset` if the server does not create it.
    async fn create_dataset(&self, dataset: &StoreDataset) -> Result<Option<WriteOutcome>> {
        if self.job.is_dry_run {
            return Ok(None);
        }
        let outcome = self.job.store.create_dataset(dataset).await;
        Ok(match outcome.with_context(|| format!("cannot create {}", dataset.name))? {
            WriteOutcome::Created | WriteOutcome::Exists => None,
            WriteOutcome::NeedsReview(reason) => Some(WriteOutcome::NeedsReview(reason)),
            WriteOutcome::Rejected(reason) | WriteOutcome::Overloaded(reason) => {
                Some(WriteOutcome::Rejected(format!("its dataset could not be created: {reason}")))
            }
        })
    }

    pub async fn finish_datasets(&self, created_datasets: &BTreeSet<String>) -> Result<()> {
        for (dataset_name, dataset) in self.definitions.iter().filter(|_| !self.job.is_dry_run) {
            let (status, is_created) = (self.get_status(dataset_name), created_datasets.contains(dataset_name));
            let is_written = status.is_prepared_for_writes && status.blocking_outcome.is_none();
            if is_written || is_created && self.job.store.check_dataset(dataset).await? != DatasetState::Missing {
                let result = self.job.store.finish_dataset(dataset, is_created).await;
                result.with_context(|| format!("cannot finish the restore of {dataset_name}"))?;
            }
        }
        Ok(())
    }

    pub async fn execute_batch(&self, batch: RestoreBatch) -> Result<Vec<RecordResult>> {
        let write_outcomes = self.write_records(&batch).await?;
        let (mut results, mut unwritten_records) = (Vec::with_capacity(batch.records.len()), Vec::new());
        for (record, outcome) in batch.records.into_iter().zip(write_outcomes) {
            match outcome {
                WriteOutcome::Created => results.push(RecordResult::new(record, RecordOutcome::Restored, None)),
                outcome => unwritten_records.push((record, outcome)),
            }
        }
        let current_versions =
            self.read_current_versions(unwritten_records.iter().map(|(record, _)| record).collect()).await;
        for ((record, outcome), current_record) in unwritten_records.into_iter().zip(current_versions) {
            results.push(self.classify_unwritten_record(record, outcome, current_record));
        }
        Ok(results)
    }

    fn classify_unwritten_record(
        &self,
        mut record: PlannedRecord,
        outcome: WriteOutcome,
        current_record: RecordReadResult,
    ) -> RecordResult {
        if current_record
            .as_ref()
            .is_ok_and(|current_record| self.matches_loser_record(&record.difference, current_record.as_deref()))
        {
            return RecordResult::new(record, RecordOutcome::AlreadyPresent, None);
        }
        let (outcome, reason) = match (outcome, &current_record) {
            (WriteOutcome::Rejected(reason) | WriteOutcome::Overloaded(reason), _) => (RecordOutcome::Rejected, reason),
            (WriteOutcome::NeedsReview(reason), _) => (RecordOutcome::PendingReview, reason),
            (_, Ok(Some(_))) => (RecordOutcome::PendingReview, "the cluster has another record with this key".into()),
            (_, Ok(None)) => {
                (RecordOutcome::PendingReview, "it conflicts with another record, or its transaction does".into())
            }
            (_, Err(error)) => {
                (RecordOutcome::PendingReview, format!("the key exists, and could not be read: {error:#}"))
            }
        };
        record.difference.winner_record = current_record.unwrap_or_default();
        RecordResult::new(record, outcome, Some(redact::mask_and_truncate_text(&reason, MAX_REASON_LENGTH)))
    }

    fn matches_loser_record(&self, difference: &RecordDifference, current_record: Option<&RawValue>) -> bool {
        let parse_definition = |json: &RawValue| serde_json::from_str::<Value>(json.get()).ok();
        match (difference.loser_record.as_deref(), current_record) {
            (Some(loser_record), Some(current_record)) if difference.get_catalog_kind().is_some() => {
                parse_definition(loser_record)
                    .is_some_and(|loser_record| Some(loser_record) == parse_definition(current_record))
            }
            (Some(loser_record), Some(current_record)) => {
                self.job.store.get_format().is_content_equal(loser_record, current_record)
            }
            (loser_record, current_record) => loser_record.is_none() && current_record.is_none(),
        }
    }

    /// Returns one outcome per record. A batch that needs review or is blocked is not sent.
    async fn write_records(&self, batch: &RestoreBatch) -> Result<Vec<WriteOutcome>> {
        let review_reasons: Option<Vec<_>> = batch.records.iter().map(|record| record.review_reason.clone()).collect();
        if let Some(reasons) = review_reasons {
            return Ok(reasons.into_iter().map(WriteOutcome::NeedsReview).collect());
        }
        let dataset_names = batch.records.iter().map(|record| &record.difference.dataset).dedup().collect_vec();
        if let Some(blocking_outcome) =
            dataset_names.iter().find_map(|dataset_name| self.get_status(dataset_name).blocking_outcome)
        {
            return Ok(vec![blocking_outcome; batch.records.len()]);
        }
        if self.job.is_dry_run {
            return self.predict_outcomes(batch).await;
        }
        let outcomes = self.create_records_with_backoff(batch).await?;
        // Persistent `Overloaded` usually means a write block. Block the dataset, so later batches skip the backoff.
        if let Some(blocking_outcome) = outcomes.iter().find(|outcome| matches!(outcome, WriteOutcome::Overloaded(_))) {
            for dataset_name in dataset_names {
                self.lock_statuses().entry(dataset_name.clone()).or_default().blocking_outcome =
                    Some(blocking_outcome.clone());
            }
        }
        Ok(outcomes)
    }

    async fn create_records_with_backoff(&self, batch: &RestoreBatch) -> Result<Vec<WriteOutcome>> {
        let mut records = Vec::with_capacity(batch.records.len());
        for PlannedRecord { difference, .. } in &batch.records {
            let record = difference.loser_record.as_deref().context("a restorable record has no content")?;
            records.push((self.get_definition(&difference.dataset)?, record));
        }
        let mut outcomes = vec![WriteOutcome::Exists; records.len()];
        let (mut pending_indices, mut retry_count) = ((0..records.len()).collect_vec(), 0);
        loop {
            let request = pending_indices.iter().map(|&index| records[index]).collect_vec();
            let response = self.job.store.create_records(&request, batch.atomicity).await?;
            ensure!(
                response.len() == request.len(),
                "the server returned {} outcomes for {} records",
                response.len(),
                request.len()
            );
            pending_indices.iter().zip(response).for_each(|(&index, outcome)| outcomes[index] = outcome);
            let is_overloaded = |index: &usize| matches!(outcomes[*index], WriteOutcome::Overloaded(_));
            if batch.atomicity == BatchAtomicity::Independent || !pending_indices.iter().any(is_overloaded) {
                pending_indices.retain(is_overloaded);
            }
            if pending_indices.len() < request.len() {
                retry_count = 0;
            }
            if pending_indices.is_empty() || retry_count == MAX_RETRIES {
                return Ok(outcomes);
            }
            tokio::time::sleep(INITIAL_BACKOFF * 2_u32.pow(retry_count)).await;
            retry_count += 1;
        }
    }

    async fn predict_outcomes(&self, batch: &RestoreBatch) -> Result<Vec<WriteOutcome>> {
        let versions = self.read_current_versions(batch.records.iter().collect()).await;
        let versions: Vec<_> = versions.into_iter().try_collect().map_err(anyhow::Error::msg)?;
        let is_blocked = batch.atomicity == BatchAtomicity::Atomic && versions.iter().any(Option::is_some);
        let predict_outcome = |version: &Option<RawRecord>| {
            if is_blocked || version.is_some() { WriteOutcome::Exists } else { WriteOutcome::Created }
        };
        Ok(versions.iter().map(predict_outcome).collect())
    }

    /// Returns the target's current version of each of `records`, or the read error.
    async fn read_current_versions(&self, records: Vec<&PlannedRecord>) -> Vec<RecordReadResult> {
        let mut versions = Vec::with_capacity(records.len());
        for group in records.chunk_by(|first, second| first.difference.dataset == second.difference.dataset) {
            let differences = group.iter().map(|record| &record.difference).collect_vec();
            let group_versions = match differences[0].get_catalog_kind() {
                Some(kind) => self.read_definitions(kind, &differences).await,
                None => self.fetch_records(&differences).await,
            };
            match group_versions {
                Ok(group_versions) => versions.extend(group_versions.into_iter().map(Ok)),
                Err(error) => versions.extend(vec![Err(Arc::new(error)); group.len()]),
            }
        }
        versions
    }

    async fn fetch_records(&self, differences: &[&RecordDifference]) -> Result<Vec<Option<RawRecord>>> {
        let dataset_name = &differences[0].dataset;
        if self.get_status(dataset_name).is_missing {
            return Ok(vec![None; differences.len()]);
        }
        let extract_key = |difference: &&RecordDifference| {
            let record = difference.loser_record.as_ref().or(difference.winner_record.as_ref());
            self.job.store.get_format().extract_key(record.context("a difference has no record")?)
        };
        let keys: Vec<_> = differences.iter().map(extract_key).try_collect()?;
        // The loser has no definition of a dataset that it dropped.
        let fallback_dataset = StoreDataset { name: dataset_name.clone(), ..StoreDataset::default() };
        let records = self
            .job
            .store
            .fetch_records(self.definitions.get(dataset_name).unwrap_or(&fallback_dataset), &keys)
            .await?;
        ensure!(records.len() == keys.len(), "the server returned {} records for {} keys", records.len(), keys.len());
        Ok(records)
    }

    async fn read_definitions(&self, kind: &str, differences: &[&RecordDifference]) -> Result<Vec<Option<RawRecord>>> {
        let objects =
            self.catalog_objects.get_or_try_init(|| self.job.store.read_catalog_objects(&self.filter)).await?;
        let objects_by_name: HashMap<_, _> =
            objects.iter().filter(|object| object.kind == kind).map(|object| (&object.name, object)).collect();
        let uncovered_objects = objects.iter().filter(|object| object.get_definition().is_none()).collect_vec();
        let find_definition = |difference: &&RecordDifference| {
            ensure!(
                !uncovered_objects.iter().any(|object| object.can_hide_object(kind, &difference.key)),
                "it is not covered on the target"
            );
            let definition = objects_by_name.get(&difference.key).and_then(|object| object.get_definition());
            Ok(definition.map(serde_json::value::to_raw_value).transpose()?)
        };
        differences.iter().map(find_definition).collect()
    }
}
