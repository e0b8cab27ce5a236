//! Derives each side's change to a differing record since the fork, from record versions and operation logs.
//!
//! For the side that lacks the record, `ChangeSinceFork::Unchanged` means that the key is proven absent since the fork.

use super::{classifier::DifferenceClassifier, differing_keys::DifferingKey};
use crate::salvage::{
    ListingEntry, RecordKey,
    difference::ChangeSinceFork,
    fork::ForkBounds,
    log::{LogDivergence, RecordWrite},
};
use anyhow::Result;

impl DifferenceClassifier<'_> {
    pub fn are_different_clusters(&self) -> bool {
        super::are_different_clusters(self.sides)
    }

    /// False only if the datasets called `dataset_name` have different origins and share no version and no record.
    pub fn is_common_ancestry_possible(&self, dataset_name: &str) -> bool {
        let [loser_dataset_id, winner_dataset_id] =
            self.sides.each_ref().map(|side| side.catalog.find_dataset(dataset_name).map(|dataset| &dataset.id));
        match loser_dataset_id.zip(winner_dataset_id) {
            Some((loser_dataset_id, winner_dataset_id)) => {
                loser_dataset_id == winner_dataset_id
                    || self.listing_diff.overlapping_datasets.contains(dataset_name)
                    || self.list_forks(dataset_name).any(|fork| fork.shared_position > 0)
            }
            None => !self.are_different_clusters() || !self.listing_diff.overlapping_datasets.is_empty(),
        }
    }

    fn list_forks(&self, dataset_name: &str) -> impl Iterator<Item = &ForkBounds> {
        self.listing_diff.forks.get(dataset_name).into_iter().flat_map(|forks| forks.values())
    }

    fn get_shared_position(&self, dataset_name: &str) -> u64 {
        self.list_forks(dataset_name).map(|fork| fork.shared_position).min().unwrap_or(0)
    }

    /// `None` if the records of dataset `dataset_name` have no versions.
    fn get_fork(&self, dataset_name: &str, shard_number: u32) -> Option<ForkBounds> {
        Some(self.listing_diff.forks.get(dataset_name)?.get(&shard_number).cloned().unwrap_or_default())
    }

    fn has_same_dataset_id(&self, dataset_name: &str) -> bool {
        let [loser_dataset_id, winner_dataset_id] =
            self.sides.each_ref().map(|side| side.catalog.find_dataset(dataset_name).map(|dataset| &dataset.id));
        loser_dataset_id == winner_dataset_id
    }

    pub fn derive_changes_from_versions(
        &self,
        dataset_name: &str,
        entries: &[Option<ListingEntry>; 2],
    ) -> [ChangeSinceFork; 2] {
        let mut changes = [0, 1].map(|side| match (&entries[side], &entries[1 - side]) {
            (Some(entry), peer_entry) => {
                self.derive_present_side_change(dataset_name, side, entry, peer_entry.as_ref())
            }
            (None, Some(peer_entry)) => self.derive_absent_side_change(dataset_name, side, peer_entry),
            (None, None) => ChangeSinceFork::Unknown,
        });
        for side in (0..2).filter(|&side| entries[side].is_none()) {
            if changes[side] == ChangeSinceFork::Unchanged {
                record_absence_proof(&mut changes, side);
            }
        }
        changes
    }

    fn derive_present_side_change(
        &self,
        dataset_name: &str,
        side: usize,
        entry: &ListingEntry,
        peer_entry: Option<&ListingEntry>,
    ) -> ChangeSinceFork {
        let is_dropped_by_peer = self.sides[side]
            .catalog
            .find_dataset(dataset_name)
            .is_some_and(|dataset| self.sides[1 - side].catalog.dropped_ids.contains(&dataset.id));
        if is_dropped_by_peer {
            return ChangeSinceFork::Unknown;
        }
        if !self.is_common_ancestry_possible(dataset_name) {
            // The loser could be a clone whose records the winner has all since changed or deleted, so missing evidence
            // of shared ancestry never makes a record restorable.
            return if side == 1 || peer_entry.is_some() { ChangeSinceFork::Created } else { ChangeSinceFork::Unknown };
        }
        let Some(mut fork) = self.get_fork(dataset_name, entry.shard_number) else { return ChangeSinceFork::Unknown };
        // Without either flag, two versions at one position can be two records of one shared transaction.
        let catalog = &self.sides[side].catalog;
        fork.collision_position.take_if(|_| !catalog.is_one_record_per_position && !catalog.has_transaction_versions);
        let is_same_dataset = self.has_same_dataset_id(dataset_name);
        if !is_same_dataset && fork.shared_position == 0 {
            return ChangeSinceFork::Unknown;
        }
        let peer_dataset = self.final_catalogs[1 - side].find_dataset(dataset_name).filter(|_| is_same_dataset);
        let peer_end_position = peer_dataset
            .and_then(|dataset| dataset.shards.iter().find(|shard| shard.number == entry.shard_number)?.position)
            .map(|position| position.newest_position);
        match fork.classify_change(entry, peer_end_position) {
            // Replicas of one cluster keep replicating, so a shared version does not necessarily precede the fork.
            ChangeSinceFork::Unchanged if !self.sides[1].source.is_cluster => ChangeSinceFork::Unknown,
            ChangeSinceFork::Unchanged if entry.has_unversioned_change(peer_entry) => ChangeSinceFork::Unknown,
            change => change,
        }
    }

    fn derive_absent_side_change(&self, dataset_name: &str, side: usize, peer_entry: &ListingEntry) -> ChangeSinceFork {
        let catalog = &self.sides[side].catalog;
        let peer_dataset = self.sides[1 - side].catalog.find_dataset(dataset_name);
        if peer_dataset.is_some_and(|dataset| catalog.dropped_ids.contains(&dataset.id)) {
            return ChangeSinceFork::Deleted;
        }
        let is_same_dataset = self.has_same_dataset_id(dataset_name);
        if !is_same_dataset && !self.undeleted_datasets[side].contains(dataset_name) {
            return ChangeSinceFork::Unknown;
        }
        if catalog.find_dataset(dataset_name).is_none() {
            return ChangeSinceFork::Unchanged;
        }
        let is_after_fork = self
            .get_fork(dataset_name, peer_entry.shard_number)
            .is_some_and(|fork| peer_entry.changed_version.position > fork.shared_position);
        let has_no_hidden_deletes = self.final_catalogs[side].find_dataset(dataset_name).is_some_and(|dataset| {
            // Positions in datasets that were split or shrunk from one another do not correspond.
            let is_resharded = peer_dataset.is_some_and(|peer| peer.shards.len() != dataset.shards.len())
                && self.list_forks(dataset_name).any(|fork| fork.shared_position > 0);
            // A dataset with another id may route the key to any shard.
            let shards =
                dataset.shards.iter().filter(|shard| !is_same_dataset || shard.number == peer_entry.shard_number);
            !is_resharded
                && shards.into_iter().all(|shard| {
                    self.get_fork(dataset_name, shard.number)
                        .is_some_and(|fork| fork.excludes_hidden_deletes(side, shard))
                })
        });
        if catalog.is_one_record_per_position && is_after_fork && has_no_hidden_deletes {
            ChangeSinceFork::Unchanged
        } else {
            ChangeSinceFork::Unknown
        }
    }

    /// `first_writes` contains each side's first write to the record in its log in `divergence`.
    pub fn derive_changes_from_logs(
        &self,
        divergence: &LogDivergence,
        differing_key: &DifferingKey,
        first_writes: [Option<RecordWrite>; 2],
    ) -> [ChangeSinceFork; 2] {
        let logged_changes = [0, 1].map(|side| {
            let is_replaced = divergence.divergent_logs[side]
                .replaced_datasets
                .iter()
                .any(|filter| filter.matches_name(&differing_key.dataset));
            match (differing_key.entries[side], first_writes[side]) {
                (None, first_write) if is_replaced || first_write.is_some() => ChangeSinceFork::Deleted,
                (Some(_), None) if is_replaced => ChangeSinceFork::Unknown,
                (_, None) => ChangeSinceFork::Unchanged,
                (_, Some(first_write)) if first_write.is_insert != 0 && !is_replaced => ChangeSinceFork::Created,
                (_, Some(first_write)) => ChangeSinceFork::Changed { is_preexisting: first_write.is_insert == 0 },
            }
        });
        if divergence.common_position.is_some() {
            return logged_changes;
        }
        // Without a common entry a logged write may be from before the fork, so only its absence proves anything.
        let Some(absent_side) = differing_key.entries.iter().position(Option::is_none) else {
            return differing_key.changes;
        };
        let shared_position = self.get_shared_position(&differing_key.dataset);
        let is_fork_in_log = self.has_complete_log[absent_side]
            || shared_position > 0
                && divergence.divergent_logs[absent_side]
                    .first_position
                    .is_some_and(|first_position| first_position.saturating_sub(1) <= shared_position);
        match (
            is_fork_in_log && logged_changes[absent_side] == ChangeSinceFork::Unchanged,
            absent_side,
            logged_changes[0],
        ) {
            (false, ..) => differing_key.changes,
            (true, 0, _) => [ChangeSinceFork::Unchanged, ChangeSinceFork::Created],
            (true, _, ChangeSinceFork::Created) => [ChangeSinceFork::Created, ChangeSinceFork::Unchanged],
            // The loser's log lacks the insert, so the rest of its transaction is unknown.
            (true, ..) => [ChangeSinceFork::Unknown, ChangeSinceFork::Unchanged],
        }
    }

    /// Returns the changes for `batch`, refined by `check_keys_never_existed` on the side that lacks each record.
    pub async fn resolve_changes(
        &self,
        dataset_name: &str,
        batch: &[DifferingKey],
    ) -> Result<Vec<[ChangeSinceFork; 2]>> {
        let mut changes: Vec<[ChangeSinceFork; 2]> = batch.iter().map(|differing_key| differing_key.changes).collect();
        for (absent_side, present_side) in [(0, 1), (1, 0)] {
            let Some(dataset) = self.sides[absent_side].catalog.find_dataset(dataset_name) else { continue };
            let needs_proof = |differing_key: &DifferingKey| {
                differing_key.entries[absent_side].is_none()
                    && differing_key.changes[absent_side] == ChangeSinceFork::Unknown
                    && match differing_key.changes[present_side] {
                        ChangeSinceFork::Unknown | ChangeSinceFork::Changed { is_preexisting: false } => true,
                        ChangeSinceFork::Created => present_side == 0,
                        _ => false,
                    }
            };
            let (indices, keys): (Vec<usize>, Vec<RecordKey>) = (0..)
                .zip(batch)
                .filter(|(_, differing_key)| needs_proof(differing_key))
                .map(|(index, differing_key)| (index, differing_key.key.clone()))
                .unzip();
            if keys.is_empty()
                || !self.has_same_dataset_id(dataset_name)
                    && !self.undeleted_datasets[absent_side].contains(dataset_name)
            {
                continue;
            }
            let (store, peer) = (&self.sides[absent_side].store, &*self.sides[present_side].store);
            let proofs =
                store.check_keys_never_existed(dataset, &keys, self.get_shared_position(dataset_name), peer).await?;
            for (index, _) in indices.into_iter().zip(proofs).filter(|(_, is_proven)| *is_proven) {
                record_absence_proof(&mut changes[index], absent_side);
            }
        }
        Ok(changes)
    }
}

/// Records that `absent_side` has not had the key since the fork, which implies that the other side created it.
fn record_absence_proof(changes: &mut [ChangeSinceFork; 2], absent_side: usize) {
    changes[absent_side] = ChangeSinceFork::Unchanged;
    if matches!(changes[1 - absent_side], ChangeSinceFork::Unknown | ChangeSinceFork::Changed { is_preexisting: false })
    {
        changes[1 - absent_side] = ChangeSinceFork::Created;
    }
}
