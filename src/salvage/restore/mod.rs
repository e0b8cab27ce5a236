//! Restores the records that a salvage proved to be new on a loser, and accounts for the loser's other writes.
//!
//! `target` checks the cluster, `plan` turns `differences.jsonl` into batches, `execute` sends them, and `outcomes`
//! stores the result for each record.

mod execute;
mod later_writes;
mod outcomes;
mod plan;
mod report;
mod target;

pub use report::{DatasetOutcomes, RestoreReport};

use super::{ReadProgress, RecordStore};
use crate::model::records::{RecordSource, SalvageDirectory};
use anyhow::{Context, Result};
use execute::RestoreExecutor;
use futures_util::{StreamExt, stream::FuturesUnordered};
use outcomes::OutcomeLog;
use plan::RestorePlanner;

pub struct RestoreJob<'a> {
    pub store: &'a dyn RecordStore,
    /// The nodes that `store` connects to.
    pub target: &'a RecordSource,
    pub directory: &'a SalvageDirectory,
    /// The id of a cluster other than the recorded winner that the operator has named as the target.
    pub accepted_identity: Option<&'a str>,
    /// If true, nothing is written to the cluster or to `directory`.
    pub is_dry_run: bool,
    pub progress: &'a ReadProgress,
}

impl RestoreJob<'_> {
    /// Checks the salvage files and the target's identity. Returns the target's id if it is not the recorded winner.
    pub async fn verify_inputs(&self) -> Result<Option<String>> {
        let summary = self.directory.read_summary()?;
        self.directory.verify_files(&summary)?;
        let identity = self.store.read_identity().await.context("cannot read the target's identity")?;
        Ok(target::check_target(&summary, self.target, &identity, self.accepted_identity)?)
    }
}

/// Runs or resumes `job`. A record that an earlier run restored into this target is never written again, so a later
/// delete is preserved. All other records are retried or rechecked.
pub async fn run_restore(job: &RestoreJob<'_>) -> Result<RestoreReport> {
    let summary = job.directory.read_summary()?;
    let _lock = (!job.is_dry_run).then(|| job.directory.acquire_lock()).transpose()?;
    job.progress.begin_stage("Verifying the salvage", 0);
    let other_target_id = job.verify_inputs().await?;
    let mut outcome_log = OutcomeLog::from_job(job, other_target_id)?;
    let total_count = summary.counts.restorable_count + summary.counts.review_count;
    let modified_keys = if outcome_log.count_completed_records() < total_count && summary.counts.restorable_count > 0 {
        later_writes::read_modified_keys(job, &summary).await?
    } else {
        None
    };
    job.progress.begin_stage(if job.is_dry_run { "Planning" } else { "Restoring" }, total_count);
    job.progress.add_completed_records(outcome_log.count_completed_records());
    let mut planner = RestorePlanner::new(job, outcome_log.copy_completed_lines(), modified_keys)?;
    let executor = RestoreExecutor::new(job, &summary)?;
    let result = execute_plan(job, &executor, &mut planner, &mut outcome_log).await;
    let result = match result {
        Ok(()) => executor.finish_datasets(outcome_log.list_created_datasets()).await,
        error => error,
    };
    let report = outcome_log.finalize_report(result.is_ok());
    result.context("the restore is incomplete; run the same command to resume it").and(report)
}

/// Executes the batches of `planner`. After an error, it awaits the batches in flight and records their outcomes.
async fn execute_plan(
    job: &RestoreJob<'_>,
    executor: &RestoreExecutor<'_>,
    planner: &mut RestorePlanner<'_>,
    outcome_log: &mut OutcomeLog,
) -> Result<()> {
    let (concurrency, mut in_flight_batches) =
        (job.store.get_write_limits().concurrency.max(1), FuturesUnordered::new());
    let mut result = Ok(());
    loop {
        while result.is_ok() && in_flight_batches.len() < concurrency {
            match planner.read_next_batch() {
                Ok(Some(batch)) => {
                    result = executor.prepare_datasets(&batch, outcome_log).await;
                    in_flight_batches.extend(result.is_ok().then(|| executor.execute_batch(batch)));
                }
                Ok(None) => break,
                Err(error) => result = Err(error),
            }
        }
        let Some(outcomes) = in_flight_batches.next().await else { return result };
        result = result.and(outcomes.and_then(|outcomes| {
            job.progress.add_completed_records(outcomes.len() as u64);
            outcome_log.record_outcomes(outcomes)
        }));
    }
}
