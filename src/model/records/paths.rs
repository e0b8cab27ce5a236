//! The paths of one salvage's files. The `salvage` module reads and writes the files.

use super::RestoreTotals;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::path::{Path, PathBuf};

/// The subdirectory that contains the salvages, under an incident directory or another base directory.
pub const SALVAGE_DIRECTORY: &str = "salvage";
pub const SUMMARY_FILE: &str = "summary.json";
pub const DIFFERENCES_FILE: &str = "differences.jsonl";
pub const OUTSTANDING_FILE: &str = "outstanding.jsonl";
const OTHER_TARGETS_DIRECTORY: &str = "targets";
const ESCAPED_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct SalvageDirectory(pub PathBuf);

/// Percent-encodes `text` as one path component. A long name, or one that starts with `.`, gets a hash prefix.
pub fn encode_file_name(text: &str) -> String {
    let name = utf8_percent_encode(text, ESCAPED_CHARACTERS).to_string();
    match name.len() > 100 || name.starts_with('.') {
        true => {
            format!("{:016x}-{}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()), &name[..name.len().min(80)])
        }
        false => name,
    }
}

impl SalvageDirectory {
    pub fn from_name(base_directory: &Path, name: &str) -> Self {
        Self(base_directory.join(SALVAGE_DIRECTORY).join(Path::new(name).file_name().unwrap_or_default()))
    }

    pub fn get_name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// The directory of the restore results for `other_target_id`; `self` for the recorded winner (`None`).
    pub fn get_target_directory(&self, other_target_id: Option<&str>) -> Self {
        Self(
            other_target_id
                .map_or(self.0.clone(), |id| self.0.join(OTHER_TARGETS_DIRECTORY).join(encode_file_name(id))),
        )
    }

    /// The file that lists the loser's writes that are not on the cluster after the restore with `totals`.
    pub fn get_outstanding_path(&self, totals: Option<&RestoreTotals>) -> PathBuf {
        match totals.filter(|totals| totals.is_finished && totals.pending_review_count.is_some()) {
            Some(totals) => self.get_target_directory(totals.other_target_id.as_deref()).0.join(OUTSTANDING_FILE),
            None => self.0.join(DIFFERENCES_FILE),
        }
    }
}
