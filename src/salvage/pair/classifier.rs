//! Fetches the differing records, and determines the cause of each difference.

use super::{
    DifferenceWriter, IncompleteReasons, SalvageSide,
    differing_keys::{DifferingKey, get_difference_kind},
    listing_diff::ListingDiff,
    transactions::LoserTransactions,
};
use crate::{
    model::records::{DifferenceCause, DifferenceCounts, SalvageDirectory},
    salvage::{
        DatasetCatalog, RawRecord, ReadProgress, RecordDifference, RecordKey, StoreDataset,
        difference::ChangeSinceFork, log::LogDivergence,
    },
};
use anyhow::{Context, Result};
use futures_util::{StreamExt, future, stream::FuturesOrdered};
use itertools::Itertools;
use std::{
    collections::{BTreeSet, HashMap},
    iter::{Peekable, from_fn},
    path::Path,
};

const MAX_BATCH_RECORDS: usize = 1000;
const MAX_BATCH_BYTES: u64 = 4 << 20;
/// Lets the server read the next batches while one batch is written to disk.
const CONCURRENT_BATCHES: usize = 3;
const WINNER_DELETE_REASON: &str = "the winner may have had a record with this key, and deleted it";

/// The loser's transactions, and the number of records in each.
struct TransactionIndex {
    transactions: LoserTransactions,
    sizes: HashMap<u64, u32>,
}

#[derive(Default)]
struct PassResult {
    counts: DifferenceCounts,
    /// The number of restorable records, by transaction id.
    restorable_counts: HashMap<u64, u32>,
    fetch_errors: Vec<String>,
}

pub struct DifferenceClassifier<'a> {
    pub sides: &'a [SalvageSide<'a>; 2],
    /// Each side's catalog, reread after the listing.
    pub final_catalogs: &'a [DatasetCatalog; 2],
    pub listing_diff: &'a ListingDiff,
    pub divergence: Option<&'a LogDivergence>,
    pub has_complete_log: [bool; 2],
    /// Per side, the datasets that the side lacks or has under another id, and provably never dropped.
    pub undeleted_datasets: [BTreeSet<String>; 2],
    pub progress: &'a ReadProgress,
    pub work_directory: &'a Path,
}

impl DifferenceClassifier<'_> {
    /// Reads the next `differing_keys` of one dataset, up to `MAX_BATCH_RECORDS` and `MAX_BATCH_BYTES`.
    fn read_batch(
        &self,
        differing_keys: &mut Peekable<impl Iterator<Item = Result<DifferingKey>>>,
    ) -> Result<Option<(&StoreDataset, Vec<DifferingKey>)>> {
        let Some(first_key) = differing_keys.next().transpose()? else { return Ok(None) };
        let dataset = self.sides.iter().find_map(|side| side.catalog.find_dataset(&first_key.dataset));
        let dataset = dataset.context("a differing key's dataset is in neither side's catalog")?;
        let (mut byte_count, mut batch) = (first_key.count_bytes(), vec![first_key]);
        while batch.len() < self.progress.get_page_size(MAX_BATCH_RECORDS)
            && byte_count < MAX_BATCH_BYTES
            && let Some(Ok(differing_key)) = differing_keys.next_if(|differing_key| {
                differing_key.as_ref().is_ok_and(|differing_key| differing_key.dataset == dataset.name)
            })
        {
            byte_count += differing_key.count_bytes();
            batch.push(differing_key);
        }
        Ok(Some((dataset, batch)))
    }

    fn get_review_reason(
        &self,
        dataset: &StoreDataset,
        record: &RawRecord,
        winner_change: ChangeSinceFork,
    ) -> Option<&'static str> {
        let mut dataset_reasons =
            self.sides.iter().filter_map(|side| side.catalog.find_dataset(&dataset.name)?.review_reason);
        self.sides[0]
            .store
            .get_format()
            .get_review_reason(dataset, record)
            .or(dataset_reasons.next())
            .or((winner_change != ChangeSinceFork::Unchanged).then_some(WINNER_DELETE_REASON))
    }

    async fn build_transaction_index(&self) -> Result<TransactionIndex> {
        let (transactions, mut sizes) = (self.analyze_transactions().await?, HashMap::new());
        let mut differing_keys = self.open_key_cursor()?;
        while let Some(differing_key) = differing_keys.read_next_key()? {
            if let Some(id) = transactions.find_transaction_id(&differing_key) {
                *sizes.entry(id).or_default() += 1;
            }
        }
        Ok(TransactionIndex { transactions, sizes })
    }

    /// Writes every differing record to a new `DifferenceWriter` in `directory`.
    ///
    /// A record that needs review makes its whole transaction unrestorable, which is known only after the fetch. That
    /// case is rare and repeats the pass; otherwise each record is fetched once.
    pub async fn write_differences<'a>(
        &self,
        directory: &'a SalvageDirectory,
        incomplete_reasons: &mut IncompleteReasons,
    ) -> Result<(DifferenceWriter<'a>, DifferenceCounts)> {
        let mut transaction_index = self.build_transaction_index().await?;
        loop {
            let mut difference_writer = DifferenceWriter::create_files(directory)?;
            let PassResult { counts, restorable_counts, fetch_errors } =
                self.run_pass(&transaction_index, &mut difference_writer).await?;
            let is_partial_transaction =
                |(id, restorable_count): &(u64, u32)| transaction_index.sizes.get(id) != Some(restorable_count);
            let partial_ids =
                restorable_counts.into_iter().filter(is_partial_transaction).map(|(id, _)| id).collect_vec();
            if partial_ids.is_empty() {
                fetch_errors.into_iter().for_each(|error| incomplete_reasons.add_reason(error, true));
                return Ok((difference_writer, counts));
            }
            transaction_index.transactions.unrestorable_ids.extend(partial_ids);
        }
    }

    async fn run_pass(
        &self,
        transaction_index: &TransactionIndex,
        difference_writer: &mut DifferenceWriter<'_>,
    ) -> Result<PassResult> {
        self.progress.begin_stage("Fetching differing records", self.listing_diff.differing_count);
        let mut differing_keys = self.open_key_cursor()?;
        let mut differing_keys = from_fn(|| differing_keys.read_next_key().transpose()).peekable();
        let (mut result, mut in_flight_batches) = (PassResult::default(), FuturesOrdered::new());
        let mut failed_dataset = None;
        loop {
            while in_flight_batches.len() < CONCURRENT_BATCHES
                && let Some((dataset, batch)) = self.read_batch(&mut differing_keys)?
            {
                if failed_dataset != Some(&dataset.name) {
                    self.progress.add_records_and_throttle(batch.len() as u64).await;
                    in_flight_batches.push_back(async move {
                        (dataset, self.classify_batch(dataset, &batch, transaction_index).await)
                    });
                }
            }
            match in_flight_batches.next().await {
                None => return Ok(result),
                Some((dataset, _)) if failed_dataset == Some(&dataset.name) => {}
                Some((dataset, Ok(differences))) => {
                    for (transaction_id, difference) in differences {
                        if let Some(id) = transaction_id.filter(|_| difference.should_restore) {
                            *result.restorable_counts.entry(id).or_default() += 1;
                        }
                        result.counts.add_difference(&difference);
                        difference_writer.write_difference(&difference, dataset, self.sides[0].store.get_format())?;
                    }
                }
                Some((StoreDataset { name: dataset_name, .. }, Err(error))) => {
                    result.fetch_errors.push(format!("records of {dataset_name} could not be fetched: {error:#}"));
                    failed_dataset = Some(dataset_name);
                }
            }
        }
    }

    /// Returns one result per key in `batch`. Only the keys in the listing of `side` are requested.
    async fn fetch_records(
        &self,
        side: usize,
        dataset_name: &str,
        batch: &[DifferingKey],
    ) -> Result<Vec<Option<RawRecord>>> {
        let keys: Vec<RecordKey> = batch
            .iter()
            .filter(|differing_key| differing_key.entries[side].is_some())
            .map(|differing_key| differing_key.key.clone())
            .collect();
        let mut fetched_records = match self.sides[side].catalog.find_dataset(dataset_name).filter(|_| !keys.is_empty())
        {
            Some(dataset) => self.sides[side].store.fetch_records(dataset, &keys).await?.into_iter(),
            None => Vec::new().into_iter(),
        };
        Ok(batch
            .iter()
            .map(|differing_key| differing_key.entries[side].and_then(|_| fetched_records.next()?))
            .collect())
    }

    async fn classify_batch(
        &self,
        dataset: &StoreDataset,
        batch: &[DifferingKey],
        TransactionIndex { transactions, sizes }: &TransactionIndex,
    ) -> Result<Vec<(Option<u64>, RecordDifference)>> {
        let dataset_name = &dataset.name;
        let (loser_records, winner_records, changes) = future::try_join3(
            self.fetch_records(0, dataset_name, batch),
            self.fetch_records(1, dataset_name, batch),
            self.resolve_changes(dataset_name, batch),
        )
        .await?;
        let format = self.sides[0].store.get_format();
        let build_difference = |differing_key: &DifferingKey,
                                changes: [ChangeSinceFork; 2],
                                records: [Option<RawRecord>; 2]| {
            let kind = get_difference_kind(&records).filter(
                    |_| !matches!(&records, [Some(loser_record), Some(winner_record)] if format.is_content_equal(loser_record, winner_record)),
                )?;
            // If the record was deleted after the listing, `changes` no longer applies to it.
            let cause = if Some(kind) == self::get_difference_kind(&differing_key.entries) {
                DifferenceCause::from_changes(kind, changes)
            } else {
                DifferenceCause::Undecided
            };
            let [loser_record, winner_record] = records;
            let review_reason = loser_record
                .as_ref()
                .and_then(|record| self.get_review_reason(dataset, record, changes[1]))
                .or(transactions.get_review_reason(differing_key));
            let review_reason = review_reason.filter(|_| cause == DifferenceCause::CreatedOnLoser);
            let transaction_id = transactions.find_transaction_id(differing_key);
            let difference = RecordDifference {
                dataset: dataset_name.clone(),
                key: format.format_key(&differing_key.key),
                kind,
                cause,
                should_restore: cause == DifferenceCause::CreatedOnLoser && review_reason.is_none(),
                review_reason: review_reason.map(Into::into),
                transaction_id: transaction_id.map(|id| format!("{id:016x}")),
                transaction_size: transaction_id.and_then(|id| sizes.get(&id).copied()),
                loser_record,
                winner_record,
            };
            Some((transaction_id, difference))
        };
        Ok(itertools::izip!(batch, changes, loser_records, winner_records)
            .filter_map(|(differing_key, changes, loser_record, winner_record)| {
                build_difference(differing_key, changes, [loser_record, winner_record])
            })
            .collect())
    }
}
