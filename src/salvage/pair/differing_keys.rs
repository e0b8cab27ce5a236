//! Iterates over the differing keys, each with the changes derived from record versions and operation logs.

use super::{classifier::DifferenceClassifier, listing_diff::ListingEntryPair};
use crate::{
    model::records::DifferenceCause,
    salvage::{
        DifferenceKind, ListingEntry, RecordKey,
        difference::ChangeSinceFork,
        listing::{LastValueMerger, SortedCursor},
        log::{FirstWriteMerger, decode_writes},
    },
};
use anyhow::{Context, Result};
use itertools::Itertools;

/// A differing key, with the metadata that is available before its records are fetched.
pub struct DifferingKey {
    pub dataset: String,
    pub key: RecordKey,
    pub entries: [Option<ListingEntry>; 2],
    pub changes: [ChangeSinceFork; 2],
    /// The ids of the loser's transactions that wrote the key. The first may have created the record.
    pub transaction_ids: Vec<u64>,
    pub is_created_in_sole_transaction: bool,
}

impl DifferingKey {
    pub fn count_bytes(&self) -> u64 {
        self.entries.iter().flatten().map(|entry| u64::from(entry.byte_count)).sum()
    }

    pub fn is_created_on_loser(&self) -> bool {
        get_difference_kind(&self.entries)
            .is_some_and(|kind| DifferenceCause::from_changes(kind, self.changes) == DifferenceCause::CreatedOnLoser)
    }
}

pub struct DifferingKeyCursor<'a> {
    classifier: &'a DifferenceClassifier<'a>,
    diff_cursor: SortedCursor,
    write_cursors: Option<[SortedCursor<FirstWriteMerger>; 2]>,
}

impl DifferingKeyCursor<'_> {
    pub fn read_next_key(&mut self) -> Result<Option<DifferingKey>> {
        if self.diff_cursor.is_exhausted {
            return Ok(None);
        }
        let full_key = &self.diff_cursor.key;
        let (dataset, key) = full_key
            .split_at(full_key.iter().position(|&byte| byte == 0).context("a listing key has no dataset prefix")?);
        let (dataset, key) = (String::from_utf8(dataset.into())?, key[1..].to_vec());
        let entries = bytemuck::try_pod_read_unaligned::<ListingEntryPair>(&self.diff_cursor.value)
            .ok()
            .context("a listing entry has an invalid size")?
            .get_entries();
        let changes = self.classifier.derive_changes_from_versions(&dataset, &entries);
        let mut differing_key = DifferingKey {
            dataset,
            key,
            entries,
            changes,
            transaction_ids: Vec::new(),
            is_created_in_sole_transaction: false,
        };
        if let Some(entry) = entries[0].filter(|_| self.classifier.sides[0].catalog.has_transaction_versions) {
            differing_key.transaction_ids =
                [entry.created_version.position, entry.changed_version.position].into_iter().dedup().collect();
        }
        if let Some((cursors, divergence)) = self.write_cursors.as_mut().zip(self.classifier.divergence) {
            let mut first_writes = [None; 2];
            for (side_index, cursor) in cursors.iter_mut().enumerate() {
                let writes = decode_writes(cursor.seek_key(full_key)?.unwrap_or_default());
                first_writes[side_index] = writes.clone().next();
                if side_index == 0 {
                    differing_key.transaction_ids =
                        writes.map(|write| write.transaction_id).filter(|&id| id != 0).collect();
                }
            }
            differing_key.is_created_in_sole_transaction = first_writes[0]
                .is_some_and(|first_write| differing_key.transaction_ids == [first_write.transaction_id]);
            differing_key.changes = self.classifier.derive_changes_from_logs(divergence, &differing_key, first_writes);
        }
        self.diff_cursor.read_next_entry()?;
        Ok(Some(differing_key))
    }
}

pub fn get_difference_kind<T>(sides: &[Option<T>; 2]) -> Option<DifferenceKind> {
    match sides {
        [Some(_), Some(_)] => Some(DifferenceKind::Conflict),
        [Some(_), None] => Some(DifferenceKind::OnlyOnLoser),
        [None, Some(_)] => Some(DifferenceKind::OnlyOnWinner),
        [None, None] => None,
    }
}

impl<'a> DifferenceClassifier<'a> {
    pub fn open_key_cursor(&'a self) -> Result<DifferingKeyCursor<'a>> {
        let write_cursors = self
            .divergence
            .map(|divergence| {
                anyhow::Ok([divergence.divergent_logs[0].open_cursor()?, divergence.divergent_logs[1].open_cursor()?])
            })
            .transpose()?;
        Ok(DifferingKeyCursor {
            classifier: self,
            diff_cursor: SortedCursor::from_files([&self.listing_diff.diff_path], LastValueMerger)?,
            write_cursors,
        })
    }
}
