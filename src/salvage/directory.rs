//! Reads and writes a salvage's files. A finished salvage is never overwritten: the loser's data may no longer exist.

use super::{DifferenceKind, RecordDifference, StoreDataset, inventory::InventoryEntry};
use crate::{
    model::records::{
        DIFFERENCES_FILE, DifferenceCounts, SALVAGE_DIRECTORY, SUMMARY_FILE, SalvageDirectory, SalvageSummary,
        encode_file_name,
    },
    util::error::DamagedInputError,
};
use anyhow::{Context, Result, bail};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
};

const DEFINITIONS_FILE: &str = "definitions.json";
const INVENTORY_FILE: &str = "inventory.json";
const RESTORE_INPUTS: [&str; 2] = [DIFFERENCES_FILE, DEFINITIONS_FILE];

impl SalvageDirectory {
    /// Yields the unbounded sequence of directory paths for `loser_name` and `winner_name`, oldest first. They need not
    /// exist.
    pub(super) fn list_numbered_directories(
        base_directory: &Path,
        loser_name: &str,
        winner_name: &str,
    ) -> impl Iterator<Item = Self> + use<> {
        let (root_directory, name) = (
            base_directory.join(SALVAGE_DIRECTORY),
            format!("{}-vs-{}", encode_file_name(loser_name), encode_file_name(winner_name)),
        );
        (1..).map(move |sequence_number| {
            Self(root_directory.join(if sequence_number == 1 {
                name.clone()
            } else {
                format!("{name}-{sequence_number}")
            }))
        })
    }

    pub(super) fn get_work_directory(&self) -> PathBuf {
        self.0.join("work")
    }

    /// Creates the directory if needed, and locks it until the returned file is dropped.
    pub(super) fn acquire_lock(&self) -> Result<File> {
        let display_path = self.0.display();
        crate::util::private::create_directory(&self.0).with_context(|| format!("cannot write to {display_path}"))?;
        let lock = File::open(&self.0)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("cannot lock {display_path}: another process holds the lock"),
            lock_result => Ok(lock_result.map(|()| lock).map_err(std::io::Error::from)?),
        }
    }

    pub(super) fn read_json<T: DeserializeOwned>(&self, file_name: &str) -> Result<T> {
        let path = self.0.join(file_name);
        let parse_file = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        parse_file().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(super) fn write_json(&self, file_name: &str, value: &impl Serialize) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(&serde_json::to_vec_pretty(value)?)?;
        file.as_file().sync_all()?;
        file.persist(self.0.join(file_name))?;
        Ok(File::open(&self.0)?.sync_all()?)
    }

    pub fn is_finished(&self) -> bool {
        self.0.join(SUMMARY_FILE).exists()
    }

    pub fn read_summary(&self) -> Result<SalvageSummary> {
        self.read_json(SUMMARY_FILE)
    }

    pub(super) fn read_definitions(&self) -> Result<Vec<StoreDataset>> {
        self.read_json(DEFINITIONS_FILE)
    }

    pub fn read_differences(&self) -> Result<impl Iterator<Item = Result<RecordDifference>> + Send + use<>> {
        let path = self.0.join(DIFFERENCES_FILE);
        let lines =
            BufReader::new(File::open(&path).with_context(|| format!("cannot read {}", path.display()))?).lines();
        Ok(lines.zip(1..).map(move |(line, line_number)| {
            serde_json::from_str(&line?)
                .with_context(|| format!("cannot read line {line_number} of {}", path.display()))
        }))
    }

    /// Writes `definitions` and `inventory`, and returns the checksums of `RESTORE_INPUTS` for the summary.
    pub(super) fn write_metadata(
        &self,
        definitions: &[StoreDataset],
        inventory: &[InventoryEntry],
    ) -> Result<BTreeMap<String, String>> {
        self.write_json(DEFINITIONS_FILE, &definitions)?;
        self.write_json(INVENTORY_FILE, &inventory)?;
        RESTORE_INPUTS.into_iter().map(|file_name| Ok((file_name.into(), self.compute_checksum(file_name)?))).collect()
    }

    pub(super) fn commit_summary(&self, summary: &SalvageSummary) -> Result<()> {
        self.write_json(SUMMARY_FILE, summary)?;
        Ok(fs::remove_dir_all(self.get_work_directory())?)
    }

    fn compute_checksum(&self, file_name: &str) -> std::io::Result<String> {
        let file = File::open(self.0.join(file_name))?;
        crate::util::hashing::compute_sha256(&file, file.metadata()?.len())
    }

    /// Checks the files that restore reads against the checksums in `summary`, or its counts if it has none.
    pub(super) fn verify_files(&self, summary: &SalvageSummary) -> Result<(), DamagedInputError> {
        let build_error = |file_name: &str, detail: String| {
            DamagedInputError(format!(
                "{} was changed after the salvage: {detail}. Nothing was restored; copy the file again, or salvage again",
                self.0.join(file_name).display()
            ))
        };
        if summary.checksums.is_empty() {
            let counts =
                self.count_differences().map_err(|error| build_error(DIFFERENCES_FILE, format!("{error:#}")))?;
            let detail = format!(
                "it has {} records, {} of them restorable, and {SUMMARY_FILE} counts {} and {}",
                counts.count_differences(),
                counts.restorable_count,
                summary.counts.count_differences(),
                summary.counts.restorable_count
            );
            return if counts == summary.counts { Ok(()) } else { Err(build_error(DIFFERENCES_FILE, detail)) };
        }
        RESTORE_INPUTS.into_iter().try_for_each(|file_name| {
            let actual_checksum =
                self.compute_checksum(file_name).map_err(|error| build_error(file_name, error.to_string()))?;
            match summary.checksums.get(file_name).map_or("none", String::as_str) {
                expected_checksum if expected_checksum == actual_checksum => Ok(()),
                expected_checksum => Err(build_error(
                    file_name,
                    format!("its SHA-256 is {actual_checksum}, and {SUMMARY_FILE} has {expected_checksum}"),
                )),
            }
        })
    }

    fn count_differences(&self) -> Result<DifferenceCounts> {
        let mut counts = DifferenceCounts::default();
        for difference in self.read_differences()? {
            counts.add_difference(&difference?);
        }
        Ok(counts)
    }
}

impl DifferenceCounts {
    pub(super) fn add_difference(&mut self, difference: &RecordDifference) {
        self.review_count += u64::from(difference.needs_review());
        if difference.get_catalog_kind().is_some() {
            self.catalog_difference_count += 1;
            return;
        }
        *match difference.kind {
            DifferenceKind::OnlyOnLoser => &mut self.loser_only_count,
            DifferenceKind::OnlyOnWinner => &mut self.winner_only_count,
            DifferenceKind::Conflict => &mut self.conflict_count,
        } += 1;
        self.restorable_count += u64::from(difference.should_restore);
        *self.counts_by_cause.entry(difference.cause).or_default() += 1;
    }
}
