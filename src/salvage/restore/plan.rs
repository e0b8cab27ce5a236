//! Turns `differences.jsonl` into batches, holding one batch or one transaction in memory.

use super::{RestoreJob, outcomes::LineNumberSet};
use crate::salvage::{
    BatchAtomicity, RecordDifference, RecordFormat, WriteLimits,
    listing::{LastValueMerger, SortedCursor, SpillFileCreator, create_sorter},
    log::build_full_key,
};
use anyhow::Result;
use grenad::Sorter;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

const MODIFIED_AFTER_SALVAGE_REASON: &str = "the winner changed or deleted a record with this key after the salvage";
const PARTIAL_TRANSACTION_REASON: &str = "it is part of a transaction that cannot be restored completely";

#[derive(Serialize, Deserialize)]
pub struct PlannedRecord {
    /// The record's line number in `differences.jsonl`, from 1.
    #[serde(rename = "line")]
    pub line_number: u64,
    pub difference: RecordDifference,
    /// The reason why the record is only compared with the target; `None` if it is to be created.
    pub review_reason: Option<String>,
}

/// Records of one dataset, or of one transaction. Either all have a `review_reason` or none has.
pub struct RestoreBatch {
    pub records: Vec<PlannedRecord>,
    pub atomicity: BatchAtomicity,
}

type DifferenceLines = Box<dyn Iterator<Item = (u64, Result<RecordDifference>)> + Send>;

/// Yields the independent records in file order, then the dependent ones by creation order and transaction.
pub struct RestorePlanner<'a> {
    format: &'a dyn RecordFormat,
    limits: WriteLimits,
    lines: DifferenceLines,
    completed_lines: LineNumberSet,
    modified_keys: Option<SortedCursor>,
    /// Collects the dependent records until `lines` is exhausted, and is then converted to `sorted_records`.
    sorter: Option<Sorter<LastValueMerger, SpillFileCreator>>,
    sorted_records: Option<SortedCursor>,
    /// The open batches of records to create and to review, each with its size in bytes.
    buffers: [(Vec<PlannedRecord>, usize); 2],
    lookahead_record: Option<PlannedRecord>,
}

/// A dry run must work on a read-only directory, so it uses `$TMPDIR`. Spill files are anonymous.
pub fn get_spill_directory(job: &RestoreJob) -> PathBuf {
    if job.is_dry_run { std::env::temp_dir() } else { job.directory.0.clone() }
}

impl<'a> RestorePlanner<'a> {
    pub fn new(
        job: &RestoreJob<'a>,
        completed_lines: LineNumberSet,
        modified_keys: Option<SortedCursor>,
    ) -> Result<Self> {
        Ok(Self {
            format: job.store.get_format(),
            limits: job.store.get_write_limits(),
            lines: Box::new((1..).zip(job.directory.read_differences()?)),
            completed_lines,
            modified_keys,
            sorter: Some(create_sorter(LastValueMerger, &get_spill_directory(job))),
            sorted_records: None,
            buffers: Default::default(),
            lookahead_record: None,
        })
    }

    pub fn read_next_batch(&mut self) -> Result<Option<RestoreBatch>> {
        while let Some(record) = self.read_next_record()? {
            let is_atomic = record.difference.should_restore && record.difference.transaction_id.is_some();
            let index = usize::from(record.review_reason.is_some() && !is_atomic);
            let (records, byte_count) = &mut self.buffers[index];
            let should_flush = records.first().is_some_and(|first_record| {
                is_atomic
                    || first_record.difference.dataset != record.difference.dataset
                    || records.len() >= self.limits.max_batch_records
                    || *byte_count >= self.limits.max_batch_bytes
            });
            if should_flush {
                self.lookahead_record = Some(record);
                return Ok(self.flush_buffer(index));
            }
            if is_atomic {
                return self.collect_transaction(record).map(Some);
            }
            let versions = [&record.difference.loser_record, &record.difference.winner_record];
            *byte_count += versions.into_iter().flatten().map(|version| version.get().len()).sum::<usize>();
            records.push(record);
        }
        Ok(self.flush_buffer(0).or_else(|| self.flush_buffer(1)))
    }

    fn flush_buffer(&mut self, index: usize) -> Option<RestoreBatch> {
        let (records, _) = std::mem::take(&mut self.buffers[index]);
        (!records.is_empty()).then_some(RestoreBatch { records, atomicity: BatchAtomicity::Independent })
    }

    fn collect_transaction(&mut self, first_record: PlannedRecord) -> Result<RestoreBatch> {
        let (transaction_id, transaction_size) =
            (first_record.difference.transaction_id.clone(), first_record.difference.transaction_size);
        let mut records = vec![first_record];
        while let Some(record) = self.read_next_record()? {
            if record.difference.transaction_id != transaction_id {
                self.lookahead_record = Some(record);
                break;
            }
            records.push(record);
        }
        let is_partial = transaction_size.is_some_and(|transaction_size| transaction_size as usize != records.len());
        if is_partial || records.iter().any(|record| record.review_reason.is_some()) {
            for record in &mut records {
                record.review_reason.get_or_insert_with(|| PARTIAL_TRANSACTION_REASON.into());
            }
        }
        Ok(RestoreBatch { records, atomicity: BatchAtomicity::Atomic })
    }

    /// Returns the next record that involves the loser and has no final outcome from an earlier run.
    pub fn read_next_record(&mut self) -> Result<Option<PlannedRecord>> {
        if let Some(record) = self.lookahead_record.take() {
            return Ok(Some(record));
        }
        while let Some((line_number, difference)) = self.lines.next() {
            let difference = difference?;
            if !difference.cause.involves_loser() || self.completed_lines.contains_line(line_number) {
                continue;
            }
            let record =
                PlannedRecord { line_number, review_reason: self.find_review_reason(&difference)?, difference };
            match self.build_sort_key(&record).zip(self.sorter.as_mut()) {
                Some((key, sorter)) => sorter.insert(key, serde_json::to_vec(&record)?)?,
                None => return Ok(Some(record)),
            }
        }
        if let Some(sorter) = self.sorter.take() {
            self.sorted_records = Some(SortedCursor::new(sorter.into_stream_merger_iter()?)?);
        }
        let Some(cursor) = self.sorted_records.as_mut().filter(|cursor| !cursor.is_exhausted) else { return Ok(None) };
        let record = serde_json::from_slice(&cursor.value)?;
        cursor.read_next_entry()?;
        Ok(Some(record))
    }

    fn find_review_reason(&mut self, difference: &RecordDifference) -> Result<Option<String>> {
        let Some(record) = difference.loser_record.as_ref().filter(|_| difference.should_restore) else {
            return Ok(Some(difference.review_reason.clone().unwrap_or_else(|| difference.cause.get_label())));
        };
        let Some(modified_keys) = self.modified_keys.as_mut().filter(|cursor| !cursor.is_exhausted) else {
            return Ok(None);
        };
        // `differences.jsonl` has the same key order as `modified_keys`, so a forward seek suffices.
        let key = build_full_key(&difference.dataset, &self.format.extract_key(record)?);
        Ok(modified_keys.seek_key(&key)?.map(|_| MODIFIED_AFTER_SALVAGE_REASON.into()))
    }

    /// `None` for a record that can be written in any order.
    fn build_sort_key(&self, PlannedRecord { line_number, difference, .. }: &PlannedRecord) -> Option<Vec<u8>> {
        let creation_order =
            self.format.get_creation_order(difference.loser_record.as_ref().filter(|_| difference.should_restore)?);
        (creation_order.is_some() || difference.transaction_id.is_some()).then(|| {
            let transaction_id = difference.transaction_id.as_deref().unwrap_or_default().as_bytes();
            [&creation_order.unwrap_or(0).to_be_bytes(), transaction_id, &[0], &line_number.to_be_bytes()].concat()
        })
    }
}
