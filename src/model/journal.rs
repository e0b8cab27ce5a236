//! A journal entry, and the names of the files that it references.

use super::request::UtcTime;
use crate::util::hashing::hash_bytes;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JournalEntry<E> {
    /// The line number in the journal, from 1.
    #[serde(rename = "seq")]
    pub sequence_number: u64,
    #[serde(rename = "at")]
    pub timestamp: UtcTime,
    /// The SHA-256 of the previous line without its line feed; empty for the first entry.
    #[serde(rename = "prev")]
    pub previous_hash: String,
    /// The files that this entry adds to the bundle.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<BlobName>,
    #[serde(flatten)]
    pub event: E,
}

#[derive(Clone, Copy, VariantArray)]
pub enum BlobCategory {
    Responses,
    Captures,
    Runbook,
    /// Logs and configuration.
    Files,
}

impl BlobCategory {
    pub(crate) fn get_directory_and_extension(self) -> (&'static str, &'static str) {
        match self {
            Self::Responses => ("replies", "txt"),
            Self::Captures => ("captures", "json"),
            Self::Runbook => ("runbook", "md"),
            Self::Files => ("files", "txt"),
        }
    }
}

/// A path of the form `DIRECTORY/SHA256.EXTENSION`. Other forms are rejected, which prevents path traversal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct BlobName(String);

impl BlobName {
    pub fn from_response_body(body: &str) -> Self {
        Self::new(BlobCategory::Responses, &hash_bytes(body.as_bytes()))
    }

    pub(crate) fn new(category: BlobCategory, hash: &str) -> Self {
        let (directory, extension) = category.get_directory_and_extension();
        Self(format!("{directory}/{hash}.{extension}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn get_hash(&self) -> &str {
        self.0.split(['/', '.']).nth(1).unwrap_or_default()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a blob name; expected DIRECTORY/SHA256.EXTENSION")]
pub struct InvalidBlobNameError(String);

impl TryFrom<String> for BlobName {
    type Error = InvalidBlobNameError;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let match_category = |category: &BlobCategory| {
            let (directory, extension) = category.get_directory_and_extension();
            let hash = name.strip_prefix(directory)?.strip_prefix('/')?.strip_suffix(extension)?.strip_suffix('.')?;
            (hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(())
        };
        match BlobCategory::VARIANTS.iter().find_map(match_category) {
            Some(()) => Ok(Self(name)),
            None => Err(InvalidBlobNameError(name)),
        }
    }
}
