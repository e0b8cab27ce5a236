//! Lists both sides, and keeps the keys whose digests differ.

use super::{IncompleteReasons, SalvageSide};
use crate::salvage::{
    DatasetShard, ListingEntry, ReadProgress, StoreDataset,
    fork::{self, ForkBounds},
    inventory::{InventoryCoverage, InventoryEntry, RecordCounts},
    listing::{self, has_different_digests, join_listings},
    log::build_full_key,
};
use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use futures_util::future;
use grenad::Writer;
use itertools::Itertools;
use std::{
    collections::{BTreeMap, BTreeSet},
    io::BufWriter,
    path::{Path, PathBuf},
    sync::Arc,
};
use tokio::task::JoinSet;

const DATASET_KIND: &str = "dataset";

/// A key's entries on both sides.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ListingEntryPair {
    entries: [ListingEntry; 2],
    is_present: [u64; 2],
}

impl ListingEntryPair {
    pub fn get_entries(&self) -> [Option<ListingEntry>; 2] {
        [0, 1].map(|side| (self.is_present[side] != 0).then_some(self.entries[side]))
    }
}

pub struct ListingDiff {
    /// A file of `ListingEntryPair` values, sorted by `build_full_key`.
    pub diff_path: PathBuf,
    pub differing_count: u64,
    pub read_counts: [u64; 2],
    /// The names of the datasets with a difference.
    pub differing_datasets: Vec<String>,
    /// The datasets in which the sides have an identical record.
    pub overlapping_datasets: BTreeSet<String>,
    /// Per side, a message for each dataset whose listed record count does not match the server's count.
    pub count_mismatches: [Vec<String>; 2],
    /// The fork bounds of each differing dataset, by dataset name and shard number.
    pub forks: BTreeMap<String, BTreeMap<u32, ForkBounds>>,
}

impl ListingDiff {
    /// The highest position at which both sides have the same version; 0 if there is none.
    pub fn get_shared_position(&self) -> u64 {
        self.forks.values().flat_map(|forks| forks.values()).map(|fork| fork.shared_position).max().unwrap_or(0)
    }
}

/// Selects the shards to read on each side. A shard without a replica on one side is excluded on both sides, because
/// all its records would be reported as differences.
fn select_readable_shards(
    sides: &[SalvageSide; 2],
    datasets: [Option<&StoreDataset>; 2],
    incomplete_reasons: &mut IncompleteReasons,
) -> [Vec<DatasetShard>; 2] {
    let list_absent_shards = |side: usize| {
        datasets[side].into_iter().flat_map(|dataset| &dataset.shards).filter(|shard| shard.change_token.is_none())
    };
    let has_same_shards = datasets[0]
        .zip(datasets[1])
        .is_some_and(|(loser, winner)| loser.id == winner.id && loser.shards.len() == winner.shards.len());
    for (side, dataset) in datasets.iter().enumerate().filter_map(|(side, dataset)| Some((side, (*dataset)?))) {
        for shard in list_absent_shards(side) {
            let is_on_loser = datasets[0].is_some()
                && (!has_same_shards || list_absent_shards(0).all(|loser| loser.number != shard.number));
            if sides[side].source.is_cluster || side == 1 && is_on_loser {
                incomplete_reasons.add_reason(
                    format!("{} has no replica on {}", dataset.format_shard_label(shard), sides[side].source.name),
                    side == 0 || is_on_loser,
                );
            }
        }
    }
    let is_excluded = |side: usize, shard: &DatasetShard| match has_same_shards {
        true => {
            list_absent_shards(0).chain(list_absent_shards(1)).any(|absent_shard| absent_shard.number == shard.number)
        }
        false => shard.change_token.is_none() || side == 0 && list_absent_shards(1).next().is_some(),
    };
    [0, 1].map(|side| {
        datasets[side]
            .into_iter()
            .flat_map(|dataset| &dataset.shards)
            .filter(|shard| !is_excluded(side, shard))
            .cloned()
            .collect()
    })
}

async fn write_listings(
    side: &SalvageSide<'_>,
    dataset: Option<&StoreDataset>,
    shards: Vec<DatasetShard>,
    work_directory: &Path,
    progress: &Arc<ReadProgress>,
) -> Result<Vec<PathBuf>> {
    let Some(dataset) = dataset.cloned() else { return Ok(Vec::new()) };
    let (store, store_id, work_directory, progress) =
        (side.store.clone(), side.source.nodes.iter().join(" "), work_directory.to_owned(), progress.clone());
    // A separate task lets both sides hash and sort in parallel. Dropping the `JoinSet` aborts it.
    let mut join_set = JoinSet::new();
    join_set.spawn(async move {
        let mut listing_paths = Vec::new();
        for shard in &shards {
            listing_paths
                .push(listing::write_listing(&*store, &store_id, &dataset, shard, &work_directory, &progress).await?);
        }
        anyhow::Ok(listing_paths)
    });
    join_set.join_next().await.transpose()?.unwrap_or(Ok(Vec::new()))
}

/// Compares `listed_count` with the server's record count, and describes any mismatch.
async fn reconcile_record_count(
    side: &SalvageSide<'_>,
    dataset: Option<&StoreDataset>,
    shards: &[DatasetShard],
    listed_count: u64,
) -> (Option<RecordCounts>, Option<String>) {
    let Some(dataset) = dataset.filter(|_| !shards.is_empty()) else { return (None, None) };
    let (dataset_name, node_name) = (&dataset.name, &side.source.name);
    let (server_count, mismatch) = match side.store.count_records(dataset, shards, listed_count).await {
        Ok(Some(record_count)) if record_count != listed_count => (
            Some(record_count),
            Some(format!(
                "{node_name} counts {record_count} records in {dataset_name}, but {listed_count} were listed"
            )),
        ),
        Ok(record_count) => (record_count, None),
        Err(error) => (None, Some(format!("{node_name} could not count the records in {dataset_name}: {error:#}"))),
    };
    (Some(RecordCounts { listed_count, server_count }), mismatch)
}

pub async fn diff_listings(
    sides: &[SalvageSide<'_>; 2],
    work_directory: &Path,
    progress: &Arc<ReadProgress>,
    inventory: &mut Vec<InventoryEntry>,
    incomplete_reasons: &mut IncompleteReasons,
) -> Result<ListingDiff> {
    let mut diff = ListingDiff {
        diff_path: work_directory.join("pending"),
        differing_count: 0,
        read_counts: [0; 2],
        differing_datasets: Vec::new(),
        overlapping_datasets: BTreeSet::new(),
        count_mismatches: Default::default(),
        forks: BTreeMap::new(),
    };
    let mut diff_writer = Writer::new(BufWriter::new(crate::util::private::create_file(&diff.diff_path)?));
    progress.begin_stage("Listing", sides.iter().map(|side| side.catalog.count_records()).sum());
    // If a side's catalog is incomplete, only the datasets in that catalog can be compared.
    let is_comparable = |dataset_name: &String| {
        sides
            .iter()
            .all(|side| side.catalog.incomplete_reasons.is_empty() || side.catalog.find_dataset(dataset_name).is_some())
    };
    let dataset_names = sides.iter().flat_map(|side| &side.catalog.datasets).map(|dataset| &dataset.name);
    for dataset_name in dataset_names.sorted().dedup().collect_vec() {
        let datasets = sides.each_ref().map(|side| side.catalog.find_dataset(dataset_name));
        if !is_comparable(dataset_name) {
            let reason = "the other side's list of datasets is incomplete".into();
            inventory.push(InventoryEntry::new(DATASET_KIND, dataset_name, InventoryCoverage::NotCovered(reason)));
            continue;
        }
        let reason_count = incomplete_reasons.reasons.len();
        let describe_coverage = |incomplete_reasons: &IncompleteReasons| {
            incomplete_reasons
                .reasons
                .get(reason_count)
                .cloned()
                .map_or(InventoryCoverage::from_presence(&datasets), InventoryCoverage::NotCovered)
        };
        let shards = select_readable_shards(sides, datasets, incomplete_reasons);
        let listings = future::join(
            write_listings(&sides[0], datasets[0], shards[0].clone(), work_directory, progress),
            write_listings(&sides[1], datasets[1], shards[1].clone(), work_directory, progress),
        );
        let (loser_listing, winner_listing) = match listings.await {
            (Ok(loser_listing), Ok(winner_listing)) => (loser_listing, winner_listing),
            (loser_listing, winner_listing) => {
                for (side, error) in sides
                    .iter()
                    .zip([loser_listing, winner_listing])
                    .filter_map(|(side, listings)| Some((side, listings.err()?)))
                {
                    incomplete_reasons.add_reason(
                        format!("{dataset_name} could not be read on {}: {error:#}", side.source.name),
                        datasets[0].is_some(),
                    );
                }
                inventory.push(InventoryEntry::new(DATASET_KIND, dataset_name, describe_coverage(incomplete_reasons)));
                continue;
            }
        };
        let (previous_differing_count, mut has_versions, mut read_counts, mut identical_count) =
            (diff.differing_count, false, [0; 2], 0);
        join_listings([&loser_listing, &winner_listing], |key, entries| {
            (0..2).for_each(|side| read_counts[side] += u64::from(entries[side].is_some()));
            identical_count += u64::from(!has_different_digests(&entries));
            if has_different_digests(&entries) {
                diff.differing_count += 1;
                has_versions |= entries.iter().flatten().any(|entry| entry.changed_version.position > 0);
                let entry_pair = ListingEntryPair {
                    entries: entries.map(Option::unwrap_or_default),
                    is_present: entries.map(|entry| entry.is_some().into()),
                };
                diff_writer.insert(build_full_key(dataset_name, key), bytemuck::bytes_of(&entry_pair))?;
            }
            Ok(())
        })?;
        (0..2).for_each(|side| diff.read_counts[side] += read_counts[side]);
        diff.overlapping_datasets.extend((identical_count > 0).then(|| dataset_name.clone()));
        let mut entry = InventoryEntry::new(DATASET_KIND, dataset_name, describe_coverage(incomplete_reasons));
        let reconcile_side =
            |side: usize| reconcile_record_count(&sides[side], datasets[side], &shards[side], read_counts[side]);
        let reconciliations: [_; 2] = future::join(reconcile_side(0), reconcile_side(1)).await.into();
        for (side, (counts, mismatch)) in reconciliations.into_iter().enumerate() {
            *[&mut entry.loser_counts, &mut entry.winner_counts][side] = counts;
            if let Some(mismatch) = mismatch {
                entry.coverage = InventoryCoverage::NotCovered(mismatch.clone());
                diff.count_mismatches[side].push(mismatch);
            }
        }
        inventory.push(entry);
        diff.differing_datasets.extend((diff.differing_count > previous_differing_count).then(|| dataset_name.clone()));
        if diff.differing_count > previous_differing_count && has_versions {
            diff.forks
                .insert(dataset_name.clone(), fork::find_forks([&loser_listing, &winner_listing], work_directory)?);
        }
    }
    diff_writer.finish()?;
    Ok(diff)
}
