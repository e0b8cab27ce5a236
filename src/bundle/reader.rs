//! Reads a bundle, from its directory or from an archive.

use super::{
    HEAD_FILE, IntegrityError, JOURNAL_FILE,
    archive::{self, MAX_IN_MEMORY_BYTES},
    bag::{BAG_DECLARATION_FILE, PAYLOAD_DIRECTORY},
    journal::{Journal, split_lines},
};
use crate::{
    model::journal::{BlobName, JournalEntry},
    util::{error::DamagedInputError, hashing::hash_bytes, private::TempDirectory},
};
use anyhow::{Context, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

pub struct Bundle {
    pub(super) directory: PathBuf,
    /// The root of the enclosing BagIt bag, if the bundle came from an archive.
    pub(super) bag_directory: Option<PathBuf>,
    _temp_directory: Option<TempDirectory>,
    path: PathBuf,
    pub(super) journal: Journal,
}

pub(super) fn format_missing_journal_error(path: &Path) -> String {
    format!(
        "{} is not a bundle: it has no {JOURNAL_FILE}. Give an incident's directory, or an archive from `quorate export`",
        path.display()
    )
}

impl Bundle {
    /// Opens the bundle at `path` without failing on journal integrity errors.
    pub(super) fn open_unverified_bundle(path: &Path, should_include_logs: bool) -> anyhow::Result<Self> {
        let display_path = path.display();
        let is_file = !std::fs::metadata(path).with_context(|| format!("cannot open {display_path}"))?.is_dir();
        let temp_directory = is_file.then(|| archive::unpack_archive(path, should_include_logs)).transpose()?;
        let root_directory = temp_directory.as_ref().map_or(path, TempDirectory::as_path);
        let is_bag = |directory: &PathBuf| {
            directory.join(BAG_DECLARATION_FILE).exists()
                || directory.join(PAYLOAD_DIRECTORY).join(JOURNAL_FILE).exists()
        };
        let child_paths = std::fs::read_dir(root_directory)?.flatten().map(|entry| entry.path()).filter(|_| is_file);
        let bag_directory = std::iter::once(root_directory.to_path_buf()).chain(child_paths).find(is_bag);
        let directory =
            bag_directory.as_ref().map_or(root_directory.into(), |bag_directory| bag_directory.join(PAYLOAD_DIRECTORY));
        if bag_directory.is_none() && !directory.join(JOURNAL_FILE).exists() && !directory.join(HEAD_FILE).exists() {
            bail!(format_missing_journal_error(path));
        }
        Ok(Self {
            journal: Journal::from_directory(&directory)?,
            directory,
            bag_directory,
            _temp_directory: temp_directory,
            path: path.into(),
        })
    }

    /// Opens the bundle at `path`. If `path` is an archive, its logs and configuration files are not unpacked.
    pub fn open_bundle_without_logs(path: &Path) -> anyhow::Result<Self> {
        Self::open_unverified_bundle(path, false)?.ensure_integrity()
    }

    pub fn open_bundle_with_logs(path: &Path) -> anyhow::Result<Self> {
        Self::open_unverified_bundle(path, true)?.ensure_integrity()
    }

    fn ensure_integrity(self) -> anyhow::Result<Self> {
        match self.journal.integrity_errors.first() {
            Some(integrity_error) => Err(self.build_integrity_error(integrity_error)),
            None => Ok(self),
        }
    }

    pub(super) fn build_integrity_error(&self, integrity_error: &IntegrityError) -> anyhow::Error {
        let path = self.path.display();
        anyhow!(DamagedInputError(format!(
            "{path} is damaged: {integrity_error}. `quorate verify {path}` lists all errors"
        )))
    }

    pub fn get_directory(&self) -> &Path {
        &self.directory
    }

    /// Opens the blob `name`. Rejects a symlink or a device, which an untrusted bundle could contain.
    pub fn open_file(&self, name: &BlobName) -> anyhow::Result<File> {
        let (path, describe_failure) =
            (self.directory.join(name.as_str()), || format!("cannot read {}", name.as_str()));
        ensure!(
            path.symlink_metadata().with_context(describe_failure)?.is_file(),
            "{} is not a regular file",
            name.as_str()
        );
        File::open(path).with_context(describe_failure)
    }

    pub fn parse_entries<E: DeserializeOwned>(&self) -> anyhow::Result<Vec<JournalEntry<E>>> {
        let parse_line = |(line_number, line): (usize, _)| {
            serde_json::from_slice(line).with_context(|| format!("cannot read line {line_number} of {JOURNAL_FILE}"))
        };
        (1..).zip(split_lines(&self.journal.bytes)).map(parse_line).collect()
    }

    /// Reads the blob `name`, and verifies its content against the SHA-256 in `name`.
    pub fn read_verified_file(&self, name: &BlobName) -> anyhow::Result<String> {
        let text = std::io::read_to_string(self.open_file(name)?.take(MAX_IN_MEMORY_BYTES))
            .with_context(|| format!("cannot read {}", name.as_str()))?;
        ensure!(
            hash_bytes(text.as_bytes()) == name.get_hash(),
            DamagedInputError(format!("{} was changed after it was recorded", name.as_str()))
        );
        Ok(text)
    }
}
