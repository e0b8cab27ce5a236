//! Loads the journal, and verifies its hash chain against `head.json`.

use super::{FORMAT_VERSION, HEAD_FILE, JOURNAL_FILE, verify::IntegrityError};
use crate::{model::journal::BlobName, util::hashing::hash_bytes};
use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use std::path::Path;

/// The fields of a journal entry that the integrity check needs.
#[derive(Deserialize)]
struct HashChainEntry {
    #[serde(rename = "seq")]
    sequence_number: u64,
    #[serde(rename = "prev")]
    previous_hash: String,
    #[serde(default)]
    files: Vec<BlobName>,
}

/// The content of `head.json`. The hash chain alone cannot detect the removal of the last entries.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JournalHead {
    #[serde(rename = "format")]
    pub format_version: u32,
    #[serde(rename = "entries")]
    pub entry_count: u64,
    #[serde(rename = "last")]
    pub last_hash: String,
    /// Whether a writer has the bundle open, or crashed. If so, the journal may be one entry ahead of this head.
    #[serde(rename = "open")]
    pub is_open: bool,
}

/// The raw journal file and the result of its verification.
pub struct Journal {
    /// The complete lines.
    pub bytes: Vec<u8>,
    /// A trailing line without a line feed, from a write that was never acknowledged.
    pub partial_line: Vec<u8>,
    /// The head computed from `bytes`.
    pub head: JournalHead,
    pub files: Vec<BlobName>,
    pub integrity_errors: Vec<IntegrityError>,
}

impl Journal {
    pub fn from_directory(directory: &Path) -> anyhow::Result<Self> {
        // Read the head first: a concurrent writer may append between the reads, but never truncates the journal.
        let head = std::fs::read(directory.join(HEAD_FILE)).ok();
        let bytes = match std::fs::read(directory.join(JOURNAL_FILE)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
            result => Some(result.with_context(|| format!("cannot read {}", directory.join(JOURNAL_FILE).display()))?),
        };
        Self::from_bytes(head, bytes)
    }

    pub fn from_bytes(head: Option<Vec<u8>>, bytes: Option<Vec<u8>>) -> anyhow::Result<Self> {
        let stored_head = head.and_then(|bytes| serde_json::from_slice::<JournalHead>(&bytes).ok());
        if let Some(JournalHead { format_version, .. }) = stored_head {
            ensure!(
                format_version <= FORMAT_VERSION,
                "this bundle has format {format_version}; upgrade quorate, which reads up to {FORMAT_VERSION}"
            );
        }
        let integrity_errors =
            bytes.is_none().then(|| IntegrityError::new(JOURNAL_FILE, "is missing")).into_iter().collect();
        let mut bytes = bytes.unwrap_or_default();
        let partial_line = bytes.split_off(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        let head = JournalHead {
            format_version: FORMAT_VERSION,
            is_open: stored_head.as_ref().is_some_and(|head| head.is_open),
            ..JournalHead::default()
        };
        let mut journal = Self { bytes: Vec::new(), partial_line, head, files: Vec::new(), integrity_errors };
        journal.verify_chain(&bytes, stored_head);
        Ok(Self { bytes, ..journal })
    }

    fn verify_chain(&mut self, bytes: &[u8], stored_head: Option<JournalHead>) {
        let mut report_error = |detail: String| self.integrity_errors.push(IntegrityError::new(JOURNAL_FILE, detail));
        for (line_number, line) in (1..).zip(split_lines(bytes)) {
            let expected_sequence_number = self.head.entry_count.saturating_add(1);
            match serde_json::from_slice::<HashChainEntry>(line) {
                Ok(entry) => {
                    if entry.sequence_number > expected_sequence_number {
                        report_error(format!("lacks entry {expected_sequence_number}, before line {line_number}"));
                    } else if entry.sequence_number < expected_sequence_number {
                        report_error(format!(
                            "has entry {} out of order, on line {line_number}",
                            entry.sequence_number
                        ));
                    } else if entry.previous_hash != self.head.last_hash {
                        report_error(format!("was changed on line {} or {line_number}", line_number - 1));
                    }
                    self.files.extend(entry.files);
                    self.head.entry_count = entry.sequence_number;
                }
                Err(error) => {
                    report_error(format!("has an invalid entry on line {line_number}: {error}"));
                    self.head.entry_count = expected_sequence_number;
                }
            }
            self.head.last_hash = hash_bytes(line);
            if stored_head.as_ref().is_some_and(|stored_head| {
                stored_head.entry_count == self.head.entry_count && stored_head.last_hash != self.head.last_hash
            }) {
                report_error(format!("was changed on line {line_number}"));
            }
        }
        match stored_head {
            Some(stored_head) if stored_head.entry_count > self.head.entry_count => {
                report_error(format!("lacks entry {}, at its end", self.head.entry_count + 1))
            }
            Some(stored_head)
                if !stored_head.is_open
                    && (stored_head.entry_count < self.head.entry_count || !self.partial_line.is_empty()) =>
            {
                report_error(format!("has unexpected data after its last entry, number {}", stored_head.entry_count));
            }
            Some(_) => {}
            None => self.integrity_errors.push(IntegrityError::new(HEAD_FILE, "is missing or unreadable")),
        }
    }
}

pub fn split_lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\n").unwrap_or(line))
}
