//! Finds the keys that the winner updated or deleted after the salvage, which invalidates their restore proofs.

use super::RestoreJob;
use crate::{
    model::records::SalvageSummary,
    salvage::{
        LogEntryEffect,
        listing::{LastValueMerger, SortedCursor, create_sorter},
        log::build_full_key,
    },
};
use anyhow::{Context, Result};
use futures_util::TryStreamExt;

/// Returns the keys in `build_full_key` order; `None` if the target has no log, or its log has no such key.
pub async fn read_modified_keys(job: &RestoreJob<'_>, summary: &SalvageSummary) -> Result<Option<SortedCursor>> {
    let Some(identity) = summary.winner_identity.as_ref().filter(|identity| identity.position > 0) else {
        return Ok(None);
    };
    job.progress.begin_stage("Reading the target's log since the salvage", 0);
    let log_future = async {
        let Some(mut pages) = job.store.stream_log(identity.position).await? else { return Ok(None) };
        let mut key_sorter = create_sorter(LastValueMerger, &super::plan::get_spill_directory(job));
        while let Some(page) = pages.try_next().await? {
            job.progress.add_completed_records(page.len() as u64);
            for entry in page.iter().filter(|entry| entry.position > identity.position) {
                for effect in job.store.get_format().parse_effects(entry)? {
                    if let LogEntryEffect::Write { dataset, key, is_insert: false, .. } = effect {
                        key_sorter.insert(build_full_key(&dataset, &key), [])?;
                    }
                }
            }
        }
        anyhow::Ok(
            Some(SortedCursor::new(key_sorter.into_stream_merger_iter()?)?).filter(|cursor| !cursor.is_exhausted),
        )
    };
    log_future.await.context("cannot read the target's operation log since the salvage")
}
