//! Compares a loser with the winner. In every two-element array, index 0 is the loser and index 1 is the winner.

mod catalog;
mod changes;
mod classifier;
mod differing_keys;
mod listing_diff;
mod output;
mod transactions;

use super::{CatalogObject, DatasetCatalog, ReadProgress, RecordStore, StoreDataset, StoreProvider, log};
use crate::{
    model::{
        records::{DatasetFilter, RecordSource, SalvageDirectory, SalvageSummary},
        request::UtcTime,
    },
    util::redact,
};
use anyhow::{Context, Result};
use futures_util::future;
use itertools::Itertools;
use output::DifferenceWriter;
use std::{collections::BTreeSet, path::Path, sync::Arc};

pub struct SalvageJob<'a> {
    pub store_provider: &'a dyn StoreProvider,
    pub sources: [&'a RecordSource; 2],
    pub filter: &'a DatasetFilter,
    /// The output is written to the `salvage` subdirectory of this directory.
    pub base_directory: &'a Path,
    pub now: UtcTime,
    pub progress: &'a Arc<ReadProgress>,
}

/// One side's open store, and its catalog at the start of the salvage.
struct SalvageSide<'a> {
    source: &'a RecordSource,
    store: Arc<dyn RecordStore>,
    catalog: DatasetCatalog,
}

async fn read_catalog_objects(sides: &[SalvageSide<'_>; 2], filter: &DatasetFilter) -> [Vec<CatalogObject>; 2] {
    let read_side = async |side: &SalvageSide<'_>| {
        side.store.read_catalog_objects(filter).await.unwrap_or_else(|error| {
            vec![CatalogObject::create_uncovered_object("*", "*", format!("the catalog could not be read: {error:#}"))]
        })
    };
    future::join(read_side(&sides[0]), read_side(&sides[1])).await.into()
}

/// Changes with every write to a record or a catalog object.
fn compute_fingerprint(sides: &[SalvageSide<'_>; 2], catalog_objects: &[Vec<CatalogObject>; 2]) -> String {
    let format_side = |(side, objects): (&SalvageSide, &Vec<CatalogObject>)| {
        let objects = objects.iter().map(|object| format!("{object:?}")).sorted().join("\0");
        format!("{}-{:016x}", side.catalog.compute_fingerprint(), xxhash_rust::xxh3::xxh3_64(objects.as_bytes()))
    };
    sides.iter().zip(catalog_objects).map(format_side).join("/")
}

#[derive(Default)]
struct IncompleteReasons {
    reasons: Vec<String>,
    /// Whether data that exists only on the loser may be missing from the salvage files.
    is_loser_affected: bool,
}

impl IncompleteReasons {
    fn add_reason(&mut self, reason: String, is_loser_affected: bool) {
        self.reasons.push(redact::mask_and_truncate_text(&reason, 300));
        self.is_loser_affected |= is_loser_affected;
    }
}

/// Returns `Err` if nothing could be read or written. A partial read is reported in `incomplete_reasons`.
pub async fn run_salvage(job: &SalvageJob<'_>) -> Result<SalvageSummary> {
    let open_store = async |source: &RecordSource| {
        job.store_provider.open_store(source).await.with_context(|| format!("cannot read from {}", source.name))
    };
    let stores: [_; 2] = future::try_join(open_store(job.sources[0]), open_store(job.sources[1])).await?.into();
    let summary = compare_sides(job, &stores).await;
    for store in stores {
        store.close_store().await;
    }
    summary
}

async fn compare_sides(job: &SalvageJob<'_>, stores: &[Arc<dyn RecordStore>; 2]) -> Result<SalvageSummary> {
    let read_side = async |index: usize| {
        let (source, store) = (job.sources[index], stores[index].clone());
        let catalog =
            store.read_catalog(job.filter).await.with_context(|| format!("cannot read from {}", source.name))?;
        anyhow::Ok(SalvageSide { source, store, catalog })
    };
    // If both fail, the loser's error is reported, whichever came first: its data is the one at risk.
    let (loser, winner) = future::join(read_side(0), read_side(1)).await;
    let sides = [loser?, winner?];
    let mut directories =
        SalvageDirectory::list_numbered_directories(job.base_directory, &job.sources[0].name, &job.sources[1].name)
            .peekable();
    let latest_salvage = directories.peeking_take_while(SalvageDirectory::is_finished).last();
    let latest_salvage = latest_salvage.and_then(|directory| Some((directory.read_summary().ok()?, directory)));
    let is_current = |(summary, directory): &(SalvageSummary, SalvageDirectory)| {
        summary.incomplete_reasons.is_empty()
            && summary.filter == *job.filter
            && [&summary.loser, &summary.winner] == job.sources
            && directory.verify_files(summary).is_ok()
    };
    if let Some((summary, _)) = latest_salvage.filter(is_current)
        && summary.fingerprint == compute_fingerprint(&sides, &read_catalog_objects(&sides, job.filter).await)
    {
        return Ok(summary);
    }
    let directory = directories.next().context("no unused salvage directory name remains")?;
    let _lock = directory.acquire_lock()?;
    let summary = write_salvage(job, &sides, &directory)
        .await
        .with_context(|| format!("cannot write to {}", directory.0.display()))?;
    job.store_provider.notify_salvage_completion(&directory.0);
    Ok(summary)
}

async fn write_salvage(
    job: &SalvageJob<'_>,
    sides: &[SalvageSide<'_>; 2],
    directory: &SalvageDirectory,
) -> Result<SalvageSummary> {
    let (work_directory, mut incomplete_reasons, mut notes) =
        (directory.get_work_directory(), IncompleteReasons::default(), Vec::new());
    crate::util::private::create_directory(&work_directory)?;
    for side in sides {
        side.catalog
            .incomplete_reasons
            .iter()
            .for_each(|reason| incomplete_reasons.add_reason(format!("on {}, {reason}", side.source.name), true));
    }
    for pattern in job.filter.0.iter().filter(|_| incomplete_reasons.reasons.is_empty()).collect_vec() {
        if !sides.iter().any(|side| side.catalog.has_pattern_match(pattern)) {
            incomplete_reasons.add_reason(format!("nothing on either side matches `{pattern}`"), false);
        }
    }
    // Read before the listing, so that restore finds every later write after its position.
    let winner_identity = sides[1].store.read_identity().await;
    let mut inventory = Vec::new();
    let listing_diff =
        listing_diff::diff_listings(sides, &work_directory, job.progress, &mut inventory, &mut incomplete_reasons)
            .await?;
    // Read after the listing, during which a store can discover unreadable objects.
    let catalog_objects = read_catalog_objects(sides, job.filter).await;
    let differing_objects =
        catalog::compare_catalog_objects(sides, &catalog_objects, &mut inventory, &mut incomplete_reasons);
    let winner_identity = winner_identity
        .map_err(|error| {
            incomplete_reasons.add_reason(format!("the winner's identity could not be read: {error:#}"), false)
        })
        .ok();
    let (divergence, has_complete_log) = if listing_diff.differing_count > 0
        || !differing_objects.is_empty()
        || !incomplete_reasons.reasons.is_empty()
    {
        read_log_divergence(job, sides, &listing_diff, directory, &mut incomplete_reasons).await
    } else {
        Default::default()
    };
    notes.extend(divergence.iter().filter(|divergence| divergence.common_position.is_some()).map(|divergence| {
        let [loser_count, winner_count] = divergence.divergent_logs.each_ref().map(|divergent_log| divergent_log.entry_count);
        format!("After their last common entry, the loser logged {loser_count} and the winner {winner_count}: see log-of-loser.jsonl and log-of-winner.jsonl.")
    }));
    let reread_catalog = |side: usize| sides[side].store.read_catalog(job.filter);
    let final_catalogs: [_; 2] = future::join(reread_catalog(0), reread_catalog(1)).await.into();
    for (index, catalog) in final_catalogs.iter().enumerate() {
        // The listing may have discovered more unreadable data.
        let reread_reasons = catalog.iter().flat_map(|catalog| &catalog.incomplete_reasons);
        for reason in reread_reasons.filter(|reason| !sides[index].catalog.incomplete_reasons.contains(reason)) {
            incomplete_reasons.add_reason(format!("on {}, {reason}", sides[index].source.name), true);
        }
        // Ignore the count mismatches of a side that accepted writes: `check_catalog_unchanged` already reports that
        // side.
        if check_catalog_unchanged(&sides[index], catalog, index == 0, &mut incomplete_reasons) {
            listing_diff.count_mismatches[index]
                .iter()
                .for_each(|mismatch| incomplete_reasons.add_reason(mismatch.clone(), index == 0));
        }
    }
    let classifier = classifier::DifferenceClassifier {
        sides,
        final_catalogs: &final_catalogs.map(Result::unwrap_or_default),
        listing_diff: &listing_diff,
        divergence: divergence.as_ref(),
        has_complete_log,
        undeleted_datasets: [list_undeleted_datasets(sides, 0).await, list_undeleted_datasets(sides, 1).await],
        progress: job.progress,
        work_directory: &work_directory,
    };
    let (mut difference_writer, mut counts) = classifier.write_differences(directory, &mut incomplete_reasons).await?;
    for pair in differing_objects {
        if let Some(difference) = classifier.describe_catalog_difference(pair)? {
            counts.add_difference(&difference);
            difference_writer.write_line(&difference)?;
        }
    }
    let has_undecided = counts.counts_by_cause.contains_key(&crate::model::records::DifferenceCause::Undecided);
    let proof_limits = sides.iter().flat_map(|side| &side.catalog.proof_limits).filter(|_| has_undecided);
    notes.extend(proof_limits.unique().map(ToString::to_string));
    notes.extend((classifier.are_different_clusters() && has_undecided).then(|| {
        "The sides are different clusters, and one may be a copy of the other's earlier data. A record is restored only if the winner provably never had it.".into()
    }));
    let mut definitions = Vec::new();
    for dataset in listing_diff.differing_datasets.iter().filter_map(|name| sides[0].catalog.find_dataset(name)) {
        let definition = sides[0].store.read_definition(dataset).await;
        let definition = definition.map_err(|error| {
            incomplete_reasons
                .add_reason(format!("the definition of {} could not be read: {error:#}", dataset.name), true)
        });
        let is_on_winner = sides[1].catalog.find_dataset(&dataset.name).is_some();
        definitions.push(StoreDataset { definition: definition.unwrap_or_default(), is_on_winner, ..dataset.clone() });
    }
    // The loser must also have been unchanged while its records were fetched.
    if !incomplete_reasons.is_loser_affected {
        check_catalog_unchanged(
            &sides[0],
            &sides[0].store.read_catalog(job.filter).await,
            true,
            &mut incomplete_reasons,
        );
    }
    notes.extend(difference_writer.list_notes());
    notes.extend(
        (counts.count_affected_records(true) > 0)
            .then(|| format!("To import a file manually: {}", sides[0].store.get_format().get_import_spec().1)),
    );
    difference_writer.close_files()?;
    let checksums = directory.write_metadata(&definitions, &inventory)?;
    let summary = SalvageSummary {
        directory_name: directory.get_name(),
        started_at: job.now,
        loser: job.sources[0].clone(),
        winner: job.sources[1].clone(),
        filter: job.filter.clone(),
        read_counts: listing_diff.read_counts,
        counts,
        is_loser_fully_salvaged: !incomplete_reasons.is_loser_affected,
        incomplete_reasons: incomplete_reasons.reasons,
        notes,
        snapshots: sides[1].store.list_snapshots().await.unwrap_or_default(),
        fingerprint: compute_fingerprint(sides, &catalog_objects),
        winner_identity,
        checksums,
    };
    directory.commit_summary(&summary)?;
    Ok(summary)
}

/// Returns the divergence of the operation logs, if the system has them. If the logs have no common entry, also returns
/// whether each log starts with its cluster's first entry.
async fn read_log_divergence(
    job: &SalvageJob<'_>,
    sides: &[SalvageSide<'_>; 2],
    listing_diff: &listing_diff::ListingDiff,
    directory: &SalvageDirectory,
    incomplete_reasons: &mut IncompleteReasons,
) -> (Option<log::LogDivergence>, [bool; 2]) {
    let stores = sides.each_ref().map(|side| &*side.store);
    let is_log_complete = async |side: usize| stores[side].is_log_complete().await.unwrap_or(false);
    let shared_position = listing_diff.get_shared_position();
    let is_related = shared_position > 0 || !are_different_clusters(sides);
    // The winner's log may be many gigabytes, and would prove nothing.
    if !is_related && !is_log_complete(1).await {
        return Default::default();
    }
    let export_paths = ["loser", "winner"].map(|side| directory.0.join(format!("log-of-{side}.jsonl")));
    let divergence =
        log::read_divergent_logs(stores, shared_position, export_paths, &directory.get_work_directory(), job.progress)
            .await
            .unwrap_or_else(|error| {
                incomplete_reasons.add_reason(format!("the operation logs could not be read: {error:#}"), false);
                None
            });
    if divergence.as_ref().is_none_or(|divergence| divergence.common_position.is_some()) {
        return (divergence, [false; 2]);
    }
    if is_related {
        incomplete_reasons.add_reason("the operation logs do not reach back to a common point".into(), false);
    }
    (divergence, [is_log_complete(0).await, !is_related || is_log_complete(1).await])
}

fn are_different_clusters(sides: &[SalvageSide<'_>; 2]) -> bool {
    let [loser_lineage_id, winner_lineage_id] = sides.each_ref().map(|side| side.catalog.lineage_id.as_ref());
    loser_lineage_id
        .zip(winner_lineage_id)
        .is_some_and(|(loser_lineage_id, winner_lineage_id)| loser_lineage_id != winner_lineage_id)
}

/// The other side's datasets that the side at `index` lacks or has under another id, and provably never dropped.
async fn list_undeleted_datasets(sides: &[SalvageSide<'_>; 2], index: usize) -> BTreeSet<String> {
    let (side, mut dataset_names) = (&sides[index], BTreeSet::new());
    for peer_dataset in &sides[1 - index].catalog.datasets {
        let is_shared =
            side.catalog.find_dataset(&peer_dataset.name).is_some_and(|dataset| dataset.id == peer_dataset.id);
        if !is_shared && side.store.check_dataset_never_dropped(peer_dataset).await.unwrap_or(false) {
            dataset_names.insert(peer_dataset.name.clone());
        }
    }
    dataset_names
}

/// Whether `reread_catalog` shows no write since `side` was opened. If false, adds to `incomplete_reasons`.
fn check_catalog_unchanged(
    side: &SalvageSide<'_>,
    reread_catalog: &Result<DatasetCatalog>,
    is_loser: bool,
    incomplete_reasons: &mut IncompleteReasons,
) -> bool {
    let node_name = &side.source.name;
    match reread_catalog {
        Ok(catalog) if catalog.compute_fingerprint() == side.catalog.compute_fingerprint() => return true,
        Ok(_) => incomplete_reasons.add_reason(format!("{node_name} took writes while it was read"), is_loser),
        Err(error) => incomplete_reasons.add_reason(format!("{node_name} stopped responding: {error:#}"), is_loser),
    }
    false
}
