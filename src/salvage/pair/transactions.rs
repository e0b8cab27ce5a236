//! Groups the loser's new records by transaction, and finds the transactions that cannot be restored atomically.

use super::{classifier::DifferenceClassifier, differing_keys::DifferingKey};
use crate::salvage::{
    listing::{LastValueMerger, SortedCursor, create_sorter},
    log::{DivergentLog, build_full_key, decode_writes},
};
use anyhow::Result;
use itertools::Itertools;
use std::{collections::HashSet, iter::from_fn, ops::RangeInclusive};

const PARTIAL_TRANSACTION_REASON: &str = "it is part of a transaction that cannot be restored completely";
const HIDDEN_WRITE_REASON: &str =
    "its transaction may also have deleted or updated another record, or written outside --only";
const UNREADABLE_HISTORY_REASON: &str = "the records that its transaction may also have written could not be read";

#[derive(Default)]
pub struct LoserTransactions {
    /// The ids of the transactions with a write that cannot be restored.
    pub unrestorable_ids: HashSet<u64>,
    /// The ids that several records share. Set only if the ids come from versions, where every write has one.
    shared_ids: Option<HashSet<u64>>,
    /// The transaction ids that may have a write absent from every listing, as sorted and disjoint ranges.
    hidden_write_ranges: Vec<RangeInclusive<u64>>,
    is_history_unreadable: bool,
}

impl LoserTransactions {
    pub fn has_partial_transaction(&self, differing_key: &DifferingKey) -> bool {
        self.get_review_reason(differing_key).is_some()
    }

    /// Returns the reason why a transaction that wrote `differing_key` cannot be restored completely.
    pub fn get_review_reason(&self, differing_key: &DifferingKey) -> Option<&'static str> {
        let can_hide_write = |id: &u64| {
            let index = self.hidden_write_ranges.partition_point(|range| range.end() < id);
            self.hidden_write_ranges.get(index).is_some_and(|range| range.contains(id))
        };
        if differing_key.transaction_ids.iter().any(can_hide_write) {
            Some(HIDDEN_WRITE_REASON)
        } else if differing_key.transaction_ids.iter().any(|id| self.unrestorable_ids.contains(id)) {
            Some(PARTIAL_TRANSACTION_REASON)
        } else {
            self.is_history_unreadable.then_some(UNREADABLE_HISTORY_REASON)
        }
    }

    pub fn find_transaction_id(&self, differing_key: &DifferingKey) -> Option<u64> {
        differing_key
            .transaction_ids
            .iter()
            .copied()
            .find(|id| self.shared_ids.as_ref().is_none_or(|ids| ids.contains(id)))
    }
}

impl DifferenceClassifier<'_> {
    pub async fn analyze_transactions(&self) -> Result<LoserTransactions> {
        match self.divergence {
            Some(divergence) => self.derive_transactions_from_log(&divergence.divergent_logs[0]),
            None if self.sides[0].catalog.has_transaction_versions => self.infer_transactions().await,
            None => Ok(LoserTransactions::default()),
        }
    }

    fn derive_transactions_from_log(&self, loser_log: &DivergentLog) -> Result<LoserTransactions> {
        let (mut unrestorable_ids, mut write_cursor, mut key_cursor) =
            (loser_log.mixed_transactions.clone(), loser_log.open_cursor()?, self.open_key_cursor()?);
        let mut differing_key = key_cursor.read_next_key()?;
        let build_sort_key = |differing_key: &DifferingKey| build_full_key(&differing_key.dataset, &differing_key.key);
        while !write_cursor.is_exhausted {
            let ids: Vec<u64> =
                decode_writes(&write_cursor.value).map(|write| write.transaction_id).filter(|&id| id != 0).collect();
            if !ids.is_empty() {
                while differing_key
                    .as_ref()
                    .is_some_and(|differing_key| build_sort_key(differing_key) < write_cursor.key)
                {
                    differing_key = key_cursor.read_next_key()?;
                }
                if !differing_key.as_ref().is_some_and(|differing_key| {
                    build_sort_key(differing_key) == write_cursor.key
                        && differing_key.is_created_on_loser()
                        && differing_key.is_created_in_sole_transaction
                }) {
                    unrestorable_ids.extend(ids);
                }
            }
            write_cursor.read_next_entry()?;
        }
        Ok(LoserTransactions { unrestorable_ids, ..LoserTransactions::default() })
    }

    /// Infers the transactions without a log, from record versions and `RecordStore::find_hidden_writes`.
    async fn infer_transactions(&self) -> Result<LoserTransactions> {
        let mut transactions = self.derive_transactions_from_versions()?;
        let is_loser_only = |differing_key: &DifferingKey| differing_key.entries[1].is_none();
        let mut key_cursor = self.open_key_cursor()?;
        if from_fn(|| key_cursor.read_next_key().transpose()).filter_ok(is_loser_only).next().transpose()?.is_none() {
            return Ok(transactions);
        }
        let [loser, winner] = self.sides;
        let shared_position = self.listing_diff.get_shared_position();
        let datasets = &loser.catalog.datasets;
        match loser.store.find_hidden_writes(datasets, shared_position, &*winner.store, self.progress).await {
            Ok(ranges) => transactions.hidden_write_ranges = merge_ranges(ranges),
            Err(_) => transactions.is_history_unreadable = true,
        }
        if transactions.shared_ids.as_ref().is_some_and(|ids| !ids.is_empty()) {
            // A record that a later transaction makes unrestorable also leaves its creating transaction incomplete.
            let mut key_cursor = self.open_key_cursor()?;
            while let Some(differing_key) = key_cursor.read_next_key()? {
                if transactions.has_partial_transaction(&differing_key) {
                    transactions.unrestorable_ids.extend(transactions.find_transaction_id(&differing_key));
                }
            }
        }
        Ok(transactions)
    }

    /// Treats the records with the same version position as one transaction.
    fn derive_transactions_from_versions(&self) -> Result<LoserTransactions> {
        let (mut member_sorter, mut key_cursor, mut sequence_number) =
            (create_sorter(LastValueMerger, self.work_directory), self.open_key_cursor()?, 0_u64);
        while let Some(differing_key) = key_cursor.read_next_key()? {
            for (index, id) in differing_key.transaction_ids.iter().enumerate() {
                sequence_number += 1;
                let is_restorable = index == 0 && differing_key.is_created_on_loser();
                member_sorter
                    .insert([id.to_be_bytes(), sequence_number.to_be_bytes()].concat(), [is_restorable.into()])?;
            }
        }
        let (mut unrestorable_ids, mut shared_ids, mut previous_member) = (HashSet::new(), HashSet::new(), None);
        let mut cursor = SortedCursor::new(member_sorter.into_stream_merger_iter()?)?;
        while !cursor.is_exhausted {
            let (id, is_restorable) = (u64::from_be_bytes(cursor.key[..8].try_into()?), cursor.value == [1]);
            if let Some((_, is_previous_restorable)) = previous_member.filter(|(previous_id, _)| *previous_id == id) {
                shared_ids.insert(id);
                unrestorable_ids.extend((!(is_restorable && is_previous_restorable)).then_some(id));
            }
            previous_member = Some((id, is_restorable));
            cursor.read_next_entry()?;
        }
        Ok(LoserTransactions { unrestorable_ids, shared_ids: Some(shared_ids), ..LoserTransactions::default() })
    }
}

fn merge_ranges(mut ranges: Vec<RangeInclusive<u64>>) -> Vec<RangeInclusive<u64>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| *range.start());
    let merge_adjacent_ranges = |left: RangeInclusive<u64>, right: RangeInclusive<u64>| {
        if *right.start() <= left.end().saturating_add(1) {
            Ok(*left.start()..=*left.end().max(right.end()))
        } else {
            Err((left, right))
        }
    };
    ranges.into_iter().coalesce(merge_adjacent_ranges).collect()
}
