//! The files in which a restore stores each record's outcome, one set per target.
//!
//! `outcomes.jsonl` is append-only and lists the records with a final outcome: restored or already present. Each
//! finished run rewrites `outstanding.jsonl` and `not-restored.jsonl` with the remaining records.

use super::{
    RestoreJob, RestoreReport,
    plan::{PlannedRecord, RestorePlanner},
};
use crate::{
    model::records::{OUTSTANDING_FILE, RestoreTotals, SalvageDirectory},
    salvage::RecordDifference,
};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{
    borrow::Cow,
    collections::{BTreeSet, HashSet},
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Write},
    path::PathBuf,
    time::{Duration, Instant},
};

/// A sync after every small batch would take as long as the server's write.
const SYNC_INTERVAL: Duration = Duration::from_millis(200);
const TOTALS_FILE: &str = "restored.json";
const OUTCOMES_FILE: &str = "outcomes.jsonl";
const NOT_RESTORED_FILE: &str = "not-restored.jsonl";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RecordOutcome {
    Restored,
    AlreadyPresent,
    #[serde(rename = "waiting")]
    PendingReview,
    Rejected,
}

pub struct RecordResult {
    record: PlannedRecord,
    outcome: RecordOutcome,
    reason: Option<String>,
}

impl RecordResult {
    pub fn new(record: PlannedRecord, outcome: RecordOutcome, reason: Option<String>) -> Self {
        Self { record, outcome, reason }
    }
}

#[derive(Serialize, Deserialize)]
struct OutcomeLine<'a> {
    #[serde(rename = "line")]
    line_number: u64,
    #[serde(borrow)]
    dataset: Cow<'a, str>,
    #[serde(borrow)]
    key: Cow<'a, str>,
    outcome: RecordOutcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reason: Option<Cow<'a, str>>,
}

/// A bitset of line numbers.
#[derive(Clone, Default)]
pub struct LineNumberSet(Vec<u64>);

impl LineNumberSet {
    pub fn contains_line(&self, line_number: u64) -> bool {
        self.0.get((line_number / 64) as usize).is_some_and(|word| word >> (line_number % 64) & 1 == 1)
    }

    fn insert_line(&mut self, line_number: u64) {
        let index = (line_number / 64) as usize;
        self.0.resize(self.0.len().max(index + 1), 0);
        self.0[index] |= 1 << (line_number % 64);
    }
}

impl SalvageDirectory {
    /// `None` until a restore into `other_target_id`, or else into the recorded winner, has begun.
    pub fn read_restore_totals(&self, other_target_id: Option<&str>) -> Result<Option<RestoreTotals>> {
        let directory = self.get_target_directory(other_target_id);
        directory.0.join(TOTALS_FILE).exists().then(|| directory.read_json(TOTALS_FILE)).transpose()
    }
}

struct OutcomeFiles {
    completed_file: BufWriter<File>,
    outstanding_file: BufWriter<File>,
    unrestored_file: BufWriter<File>,
    synced_at: Instant,
}

impl OutcomeFiles {
    fn sync_completed_file(&mut self) -> Result<()> {
        self.completed_file.flush()?;
        self.synced_at = Instant::now();
        Ok(self.completed_file.get_ref().sync_data()?)
    }
}

pub struct OutcomeLog {
    directory: SalvageDirectory,
    /// `None` in a dry run.
    files: Option<OutcomeFiles>,
    completed_lines: LineNumberSet,
    report: RestoreReport,
}

fn write_json_line(writer: &mut impl Write, value: &impl Serialize) -> Result<()> {
    serde_json::to_writer(&mut *writer, value)?;
    Ok(writer.write_all(b"\n")?)
}

impl OutcomeLog {
    pub fn from_job(job: &RestoreJob, other_target_id: Option<String>) -> Result<Self> {
        let directory = job.directory.get_target_directory(other_target_id.as_deref());
        let previous_totals = job.directory.read_restore_totals(other_target_id.as_deref())?;
        let created_datasets = previous_totals.iter().flat_map(|totals| totals.created_datasets.clone()).collect();
        let totals = RestoreTotals {
            pending_review_count: Some(0),
            other_target_id,
            created_datasets,
            ..RestoreTotals::default()
        };
        let report = RestoreReport { totals, ..RestoreReport::default() };
        let mut log = Self { directory, files: None, completed_lines: LineNumberSet::default(), report };
        let path = log.directory.0.join(OUTCOMES_FILE);
        let line_count = job.directory.read_summary()?.counts.count_differences();
        let valid_length =
            log.load_completed_lines(line_count).with_context(|| format!("cannot read {}", path.display()))?;
        if !job.is_dry_run {
            log.open_files(valid_length).with_context(|| format!("cannot write {}", path.display()))?;
        }
        match previous_totals {
            Some(previous_totals) if previous_totals.pending_review_count.is_none() => {
                log.migrate_legacy_totals(job, &previous_totals)?
            }
            Some(previous_totals) => ensure!(
                log.count_completed_records() >= previous_totals.restored_count + previous_totals.already_present_count,
                "{} lists {} records, and {TOTALS_FILE} counts {}; nothing was restored, because a record deleted since could be recreated",
                path.display(),
                log.count_completed_records(),
                previous_totals.restored_count + previous_totals.already_present_count
            ),
            None => {}
        }
        log.report.previously_completed_count = log.count_completed_records();
        log.report.datasets.clear();
        log.write_totals()?;
        Ok(log)
    }

    /// Loads `outcomes.jsonl`. Returns its length in bytes, excluding a partial last line from a crash.
    fn load_completed_lines(&mut self, line_count: u64) -> Result<u64> {
        let mut reader = match File::open(self.directory.0.join(OUTCOMES_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
            file => BufReader::new(file?),
        };
        let (mut buffer, mut valid_length) = (Vec::new(), 0);
        while reader.read_until(b'\n', &mut buffer)? > 0 && buffer.ends_with(b"\n") {
            let OutcomeLine { line_number, outcome, .. } = serde_json::from_slice(&buffer)?;
            ensure!(line_number <= line_count, "line number {line_number} exceeds the difference count {line_count}");
            if !self.completed_lines.contains_line(line_number) {
                self.count_outcome(line_number, outcome);
            }
            valid_length += buffer.len() as u64;
            buffer.clear();
        }
        Ok(valid_length)
    }

    fn open_files(&mut self, valid_length: u64) -> io::Result<()> {
        let path = &self.directory.0;
        crate::util::private::create_directory(path)?;
        let completed_file =
            crate::util::private::create_open_options().create(true).append(true).open(path.join(OUTCOMES_FILE))?;
        completed_file.set_len(valid_length)?;
        self.files = Some(OutcomeFiles {
            synced_at: Instant::now(),
            completed_file: BufWriter::with_capacity(1 << 16, completed_file),
            outstanding_file: BufWriter::new(crate::util::private::create_file(
                &self.get_partial_path(OUTSTANDING_FILE),
            )?),
            unrestored_file: BufWriter::new(crate::util::private::create_file(
                &self.get_partial_path(NOT_RESTORED_FILE),
            )?),
        });
        Ok(())
    }

    /// The name is deterministic, so that the next run overwrites the file of a killed run.
    fn get_partial_path(&self, file_name: &str) -> PathBuf {
        self.directory.0.join(format!("{file_name}.partial"))
    }

    /// Migrates a `restored.json` that has only counts: they cover the first restorable records in plan order.
    fn migrate_legacy_totals(&mut self, job: &RestoreJob, previous_totals: &RestoreTotals) -> Result<()> {
        let mut unrestored_keys = HashSet::new();
        if previous_totals.unrestored_count > 0 {
            let path = self.directory.0.join(NOT_RESTORED_FILE);
            let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            for difference in
                serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter::<RecordDifference>()
            {
                unrestored_keys.insert(difference.map(|difference| (difference.dataset, difference.key))?);
            }
        }
        let (mut planner, mut remaining_count) = (
            RestorePlanner::new(job, LineNumberSet::default(), None)?,
            previous_totals.restored_count + previous_totals.unrestored_count,
        );
        while remaining_count > 0
            && let Some(record) = planner.read_next_record()?
        {
            let RecordDifference { dataset, key, should_restore, .. } = &record.difference;
            remaining_count -= u64::from(*should_restore);
            if *should_restore
                && !unrestored_keys.contains(&(dataset.clone(), key.clone()))
                && !self.completed_lines.contains_line(record.line_number)
            {
                self.append_outcome(RecordResult::new(record, RecordOutcome::Restored, None))?;
            }
        }
        self.record_outcomes(Vec::new())
    }

    pub fn count_completed_records(&self) -> u64 {
        self.report.totals.restored_count + self.report.totals.already_present_count
    }

    pub fn copy_completed_lines(&self) -> LineNumberSet {
        self.completed_lines.clone()
    }

    pub fn list_created_datasets(&self) -> &BTreeSet<String> {
        &self.report.totals.created_datasets
    }

    /// Called before the dataset is created, so that an interrupted creation is completed by the next run.
    pub fn record_dataset_creation(&mut self, dataset_name: &str) -> Result<()> {
        self.report.totals.created_datasets.insert(dataset_name.into());
        self.write_totals()
    }

    /// The totals must never count more records than `outcomes.jsonl` has on disk.
    fn write_totals(&mut self) -> Result<()> {
        let Some(files) = &mut self.files else { return Ok(()) };
        files.sync_completed_file()?;
        self.directory.write_json(TOTALS_FILE, &self.report.totals)
    }

    fn count_outcome(&mut self, line_number: u64, outcome: RecordOutcome) {
        let totals = &mut self.report.totals;
        *match outcome {
            RecordOutcome::Restored => &mut totals.restored_count,
            RecordOutcome::AlreadyPresent => &mut totals.already_present_count,
            RecordOutcome::PendingReview => totals.pending_review_count.get_or_insert_default(),
            RecordOutcome::Rejected => &mut totals.rejected_count,
        } += 1;
        if outcome.is_completed() {
            self.completed_lines.insert_line(line_number);
        }
    }

    /// Appends `results` and flushes the final outcomes, so they survive a kill. Syncs at most every `SYNC_INTERVAL`.
    pub fn record_outcomes(&mut self, results: Vec<RecordResult>) -> Result<()> {
        results.into_iter().try_for_each(|result| self.append_outcome(result))?;
        match &mut self.files {
            Some(files) if files.synced_at.elapsed() >= SYNC_INTERVAL => files.sync_completed_file(),
            Some(files) => Ok(files.completed_file.flush()?),
            None => Ok(()),
        }
    }

    fn append_outcome(&mut self, RecordResult { record, outcome, reason }: RecordResult) -> Result<()> {
        let PlannedRecord { line_number, difference, .. } = record;
        let is_unrestored = difference.should_restore && !outcome.is_completed();
        self.count_outcome(line_number, outcome);
        self.report.totals.unrestored_count += u64::from(is_unrestored);
        let RecordDifference { dataset, key, .. } = &difference;
        self.report.datasets.entry(dataset.clone()).or_default().add_outcome(key, outcome, reason.as_deref());
        let Some(files) = &mut self.files else { return Ok(()) };
        let entry = OutcomeLine {
            line_number,
            dataset: dataset.into(),
            key: key.into(),
            outcome,
            reason: reason.as_deref().map(Into::into),
        };
        if outcome.is_completed() {
            return write_json_line(&mut files.completed_file, &entry);
        }
        write_json_line(&mut files.outstanding_file, &entry)?;
        if is_unrestored {
            write_json_line(
                &mut files.unrestored_file,
                &RecordDifference { should_restore: false, review_reason: reason, ..difference },
            )?;
        }
        Ok(())
    }

    pub fn finalize_report(mut self, is_finished: bool) -> Result<RestoreReport> {
        self.report.totals.is_finished = is_finished;
        let Some(mut files) = self.files.take() else { return Ok(self.report) };
        files.sync_completed_file()?;
        let output_files = [(files.outstanding_file, OUTSTANDING_FILE), (files.unrestored_file, NOT_RESTORED_FILE)];
        for (writer, file_name) in output_files {
            let partial_path = self.get_partial_path(file_name);
            if is_finished {
                writer.into_inner()?.sync_all()?;
                std::fs::rename(partial_path, self.directory.0.join(file_name))?;
            } else {
                std::fs::remove_file(partial_path)?;
            }
        }
        self.directory.write_json(TOTALS_FILE, &self.report.totals)?;
        Ok(self.report)
    }
}

impl RecordOutcome {
    fn is_completed(self) -> bool {
        matches!(self, Self::Restored | Self::AlreadyPresent)
    }
}
