//! Writes `differences.jsonl`, and the loser's records in the import format of the system's native tools.

use crate::{
    model::records::{DIFFERENCES_FILE, SalvageDirectory, encode_file_name},
    salvage::{DifferenceKind, RecordDifference, RecordFormat, StoreDataset},
    util::text::{format_count, format_list, truncate_line},
};
use anyhow::Result;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{BufWriter, Write},
};

pub(super) struct DifferenceWriter<'a> {
    directory: &'a SalvageDirectory,
    differences_file: BufWriter<File>,
    /// The open files of `dataset_name`, in the order of `OUTPUT_DIRECTORIES`.
    import_files: [Option<BufWriter<File>>; 3],
    dataset_name: String,
    unimportable_count: u64,
    /// The number of new records that need review, by reason.
    review_reason_counts: BTreeMap<String, u64>,
    /// The kind and name of each catalog object that needs a decision.
    catalog_labels: Vec<String>,
    restore_warnings: BTreeSet<&'static str>,
}

const BUFFER_BYTES: usize = 256 << 10;
const OUTPUT_DIRECTORIES: [&str; 3] = ["created", "review", "conflicts"];

impl<'a> DifferenceWriter<'a> {
    pub fn create_files(directory: &'a SalvageDirectory) -> Result<Self> {
        // Remove the output of an interrupted run or a previous pass.
        for output_directory in OUTPUT_DIRECTORIES
            .map(|output_directory| directory.0.join(output_directory))
            .iter()
            .filter(|output_directory| output_directory.exists())
        {
            fs::remove_dir_all(output_directory)?;
        }
        let differences_file = BufWriter::with_capacity(
            BUFFER_BYTES,
            crate::util::private::create_file(&directory.0.join(DIFFERENCES_FILE))?,
        );
        Ok(Self {
            directory,
            differences_file,
            import_files: Default::default(),
            dataset_name: String::new(),
            unimportable_count: 0,
            review_reason_counts: BTreeMap::new(),
            catalog_labels: Vec::new(),
            restore_warnings: BTreeSet::new(),
        })
    }

    pub fn write_line(&mut self, difference: &RecordDifference) -> Result<()> {
        match (difference.get_catalog_kind(), &difference.review_reason) {
            (Some(kind), _) if difference.needs_review() => {
                self.catalog_labels.push(format!("{kind} {}", truncate_line(&difference.key, 80)))
            }
            (None, Some(reason)) => *self.review_reason_counts.entry(reason.clone()).or_default() += 1,
            _ => {}
        }
        serde_json::to_writer(&mut self.differences_file, difference)?;
        Ok(self.differences_file.write_all(b"\n")?)
    }

    pub fn write_difference(
        &mut self,
        difference: &RecordDifference,
        dataset: &StoreDataset,
        format: &dyn RecordFormat,
    ) -> Result<()> {
        self.write_line(difference)?;
        let Some(record) = difference.loser_record.as_ref().filter(|_| difference.cause.involves_loser()) else {
            return Ok(());
        };
        self.restore_warnings.extend(difference.should_restore.then(|| format.get_restore_warning(record)).flatten());
        let is_conflict = difference.kind == DifferenceKind::Conflict;
        let text = match &difference.winner_record {
            Some(winner_record) => format.format_replacement_record(dataset, record, winner_record),
            None => format.format_import_record(dataset, record, false),
        };
        let Some(text) = text else {
            self.unimportable_count += 1;
            return Ok(());
        };
        if self.dataset_name != dataset.name {
            self.close_dataset_files()?;
            self.dataset_name.clone_from(&dataset.name);
        }
        let index = if is_conflict { 2 } else { usize::from(!difference.should_restore) };
        let file = match &mut self.import_files[index] {
            Some(file) => file,
            unopened_file => {
                let directory = self.directory.0.join(OUTPUT_DIRECTORIES[index]);
                crate::util::private::create_directory(&directory)?;
                let path =
                    directory.join(format!("{}.{}", encode_file_name(&dataset.name), format.get_import_spec().0));
                let file = crate::util::private::create_open_options().create(true).append(true).open(path)?;
                unopened_file.insert(BufWriter::with_capacity(BUFFER_BYTES, file))
            }
        };
        Ok(writeln!(file, "{text}")?)
    }

    /// Returns the notes for `SalvageSummary` about the differences written so far.
    pub fn list_notes(&self) -> Vec<String> {
        let format_record_count = |record_count: u64| format_count(record_count as usize, "record", "records");
        let review_notes = self
            .review_reason_counts
            .iter()
            .map(|(reason, record_count)| format!("Held back, {}: {reason}.", format_record_count(*record_count)));
        let catalog_note = (!self.catalog_labels.is_empty())
            .then(|| format!("Catalog objects to review: {}.", format_list(&self.catalog_labels)));
        let unimportable_note = (self.unimportable_count > 0).then(|| {
            format!(
                "Only differences.jsonl has {}, which the system's own tools cannot load.",
                format_record_count(self.unimportable_count)
            )
        });
        review_notes
            .chain(catalog_note)
            .chain(unimportable_note)
            .chain(self.restore_warnings.iter().map(ToString::to_string))
            .collect()
    }

    fn close_dataset_files(&mut self) -> Result<()> {
        std::mem::take(&mut self.import_files)
            .into_iter()
            .flatten()
            .try_for_each(|file| Ok(file.into_inner()?.sync_all()?))
    }

    pub fn close_files(mut self) -> Result<()> {
        self.close_dataset_files()?;
        Ok(self.differences_file.into_inner()?.sync_all()?)
    }
}
