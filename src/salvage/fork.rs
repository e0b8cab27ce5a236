//! Locates the fork of two histories from the versions of the surviving records.
//!
//! A version that both sides have precedes the fork. Two different versions at one position follow the fork, as does a
//! version beyond the other side's newest position. Positions between these bounds are undecided.

use super::{
    DatasetShard, ListingEntry,
    difference::ChangeSinceFork,
    listing::{LastValueMerger, SortedCursor, create_sorter, join_listings},
};
use anyhow::Result;
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ForkBounds {
    /// Both sides have the same history up to and including this position.
    pub shared_position: u64,
    /// The first position at which the sides are observed to have different versions.
    pub collision_position: Option<u64>,
    /// Per side, the number of operations after `shared_position` that are visible as a record version.
    visible_write_counts: [u64; 2],
    /// Per side, the number of absent records that the other side has unchanged since `shared_position`.
    known_delete_counts: [u64; 2],
}

/// Returns the fork bounds of the two `listings`, by shard number.
pub(super) fn find_forks(listings: [&[PathBuf]; 2], work_directory: &Path) -> Result<BTreeMap<u32, ForkBounds>> {
    let mut version_sorter = create_sorter(LastValueMerger, work_directory);
    join_listings(listings, |_, entries| {
        let version_keys =
            entries.map(|entry| entry.map(|entry| (entry.shard_number, entry.created_version, entry.changed_version)));
        // Most records have the same versions on both sides, and are inserted once with owner 2 (both sides).
        let owners: &[(usize, u8)] = if version_keys[0] == version_keys[1] { &[(0, 2)] } else { &[(0, 0), (1, 1)] };
        let is_one_sided = entries.iter().any(Option::is_none);
        for (entry, owner) in owners.iter().filter_map(|&(side, owner)| Some((entries[side]?, owner))) {
            let created_version =
                Some(entry.created_version).filter(|created_version| *created_version != entry.changed_version);
            for version in
                created_version.into_iter().chain([entry.changed_version]).filter(|version| version.position > 0)
            {
                let mut key = [owner; 13];
                key[..4].copy_from_slice(&entry.shard_number.to_be_bytes());
                key[4..12].copy_from_slice(&version.position.to_be_bytes());
                let mut value = [u8::from(is_one_sided && version == entry.changed_version); 9];
                value[..8].copy_from_slice(&version.tag.to_be_bytes());
                version_sorter.insert(key, value)?;
            }
        }
        Ok(())
    })?;
    let (mut cursor, mut forks) =
        (SortedCursor::new(version_sorter.into_stream_merger_iter()?)?, BTreeMap::<u32, ForkBounds>::new());
    let mut previous_version: Option<(u32, u64, u64)> = None;
    // By shard and side, the number of absent records among those whose latest version has been visited.
    let mut absent_counts = BTreeMap::<u32, [u64; 2]>::new();
    while !cursor.is_exhausted {
        let (shard_number, position) =
            (u32::from_be_bytes(cursor.key[..4].try_into()?), u64::from_be_bytes(cursor.key[4..12].try_into()?));
        let (tag, is_one_sided) = (u64::from_be_bytes(cursor.value[..8].try_into()?), cursor.value[8] != 0);
        let (fork, side_absent_counts) =
            (forks.entry(shard_number).or_default(), absent_counts.entry(shard_number).or_default());
        let previous_tag = previous_version
            .as_ref()
            .filter(|(previous_shard, previous_position, _)| {
                (*previous_shard, *previous_position) == (shard_number, position)
            })
            .map(|(.., tag)| tag);
        match previous_tag {
            _ if fork.collision_position.is_some() => {}
            Some(previous_tag) if *previous_tag != tag => fork.collision_position = Some(position),
            Some(_) => fork.shared_position = position,
            None if cursor.key[12] == 2 => fork.shared_position = position,
            None => {}
        }
        if fork.shared_position == position {
            fork.known_delete_counts = *side_absent_counts;
        } else if is_one_sided {
            side_absent_counts[usize::from(cursor.key[12] == 0)] += 1;
        }
        for (side, write_count) in (0..).zip(&mut fork.visible_write_counts) {
            *write_count = if fork.shared_position == position {
                0
            } else {
                *write_count + u64::from([side, 2].contains(&cursor.key[12]))
            };
        }
        previous_version = (cursor.key[12] != 2).then_some((shard_number, position, tag));
        cursor.read_next_entry()?;
    }
    Ok(forks)
}

impl ForkBounds {
    /// Whether `side`, whose replica is `shard`, provably deleted no record since the fork, apart from those that the
    /// other side still has unchanged. A delete leaves no version, so every operation must be accounted for.
    ///
    /// `ListingEntry::write_count` is not evidence: one write with external version 3 and one delete leave the same
    /// records and positions as two internal updates.
    pub fn excludes_hidden_deletes(&self, side: usize, shard: &DatasetShard) -> bool {
        let operation_count =
            shard.position.and_then(|position| position.newest_position.checked_sub(self.shared_position));
        let known_delete_count = self.known_delete_counts[side];
        operation_count.is_some_and(|operation_count| {
            // The counters cover only the replica's latest operations, so they must extend back to `shared_position`.
            self.visible_write_counts[side] + known_delete_count == operation_count
                || shard.write_counters.is_some_and(|counters| {
                    counters.delete_count == known_delete_count
                        && counters.index_count.saturating_add(counters.delete_count) >= operation_count
                })
        })
    }

    /// Classifies `entry` relative to the fork. `peer_end_position` is the newest position on the other side.
    pub fn classify_change(&self, entry: &ListingEntry, peer_end_position: Option<u64>) -> ChangeSinceFork {
        let is_after_fork = |position: u64| {
            position > 0
                && (self.collision_position.is_some_and(|collision_position| position >= collision_position)
                    || peer_end_position.is_some_and(|end_position| position > end_position))
        };
        let is_before_fork = |position: u64| (1..=self.shared_position).contains(&position);
        match (entry.created_version.position, entry.changed_version.position) {
            (_, changed_position) if is_before_fork(changed_position) => ChangeSinceFork::Unchanged,
            (created_position, _) if is_after_fork(created_position) => ChangeSinceFork::Created,
            (created_position, changed_position) if is_after_fork(changed_position) => {
                ChangeSinceFork::Changed { is_preexisting: is_before_fork(created_position) }
            }
            _ => ChangeSinceFork::Unknown,
        }
    }
}

#[cfg(test)]
mod tests;
