//! `quorate restore`.

use super::{ConnectionArgs, print_error, print_json, print_text, progress::run_with_progress_bar, text_output};
use crate::{
    model::records::{RecordSource, SalvageDirectory},
    salvage::{self, ReadProgress, RecordStore, RestoreJob, RestoreReport},
    util::{error::mark_usage_error, text::truncate_line},
};
use anyhow::Context;
use clap::Args;
use itertools::Itertools;
use serde::Serialize;
use std::path::PathBuf;

const UNRESTORED_EXIT_CODE: u8 = 1;

#[derive(Args)]
pub struct RestoreArgs {
    /// A salvage directory, as printed by `quorate salvage`
    #[arg(value_name = "DIRECTORY", required = true)]
    directories: Vec<PathBuf>,
    /// Any node of the winning cluster
    #[arg(long = "to", value_name = "TARGET")]
    targets: Vec<String>,
    /// Print the plan, and write nothing
    #[arg(long = "dry-run")]
    is_dry_run: bool,
    /// Restore into the cluster with this id, although it is not the recorded winner
    #[arg(long = "accept-identity", value_name = "ID")]
    accepted_identity: Option<String>,
    /// Print JSON
    #[arg(long = "json")]
    should_print_json: bool,
    #[command(flatten)]
    connection_args: ConnectionArgs,
}

#[derive(Serialize)]
struct RestoreOutput {
    #[serde(rename = "schema")]
    schema_version: u32,
    #[serde(rename = "dry_run")]
    is_dry_run: bool,
    restores: Vec<SalvageRestoreResult>,
}

#[derive(Serialize)]
struct SalvageRestoreResult {
    directory: String,
    #[serde(rename = "gaps")]
    incomplete_reasons: Vec<String>,
    #[serde(flatten)]
    report: RestoreReport,
}

impl RestoreArgs {
    pub async fn run_command(self) -> anyhow::Result<u8> {
        let directories = self.directories.iter().cloned().map(SalvageDirectory).collect_vec();
        for directory in &directories {
            directory
                .read_summary()
                .context("give the directory that `quorate salvage` printed, under salvage/")
                .map_err(mark_usage_error)?;
        }
        let connection = self.connection_args.connect_to_cluster(&self.targets).await?;
        let diagnosis = connection.diagnose_cluster(self.connection_args.timeout).await;
        let Some(target) = RecordSource::find_writable_cluster(&diagnosis) else {
            if self.should_print_json {
                print_json(&RestoreOutput { schema_version: 1, is_dry_run: self.is_dry_run, restores: Vec::new() })?;
            } else {
                print_text(&text_output::format_diagnosis(&diagnosis))?;
            }
            print_error(&format!(
                "\nquorate: nothing was restored: the verdict is {}, and a restore requires one responding cluster with a leader",
                diagnosis.verdict
            ));
            return Ok(diagnosis.verdict.get_exit_code());
        };
        let store = connection.cluster_connection.store_provider.open_store(&target).await?;
        let restores = self.restore_directories(&*store, &target, &directories).await;
        store.close_store().await;
        let output = RestoreOutput { schema_version: 1, is_dry_run: self.is_dry_run, restores: restores? };
        if self.should_print_json {
            print_json(&output)?;
        }
        Ok(if output.restores.iter().any(|result| result.report.totals.unrestored_count > 0) {
            UNRESTORED_EXIT_CODE
        } else {
            0
        })
    }

    async fn restore_directories(
        &self,
        store: &dyn RecordStore,
        target: &RecordSource,
        directories: &[SalvageDirectory],
    ) -> anyhow::Result<Vec<SalvageRestoreResult>> {
        let (progress, accepted_identity) = (&ReadProgress::default(), self.accepted_identity.as_deref());
        let create_job = |directory| RestoreJob {
            store,
            target,
            directory,
            accepted_identity,
            is_dry_run: self.is_dry_run,
            progress,
        };
        // `run_restore` verifies only its own directory, so verify the later ones before the first write.
        for directory in &directories[1..] {
            create_job(directory).verify_inputs().await?;
        }
        let mut results = Vec::new();
        for directory in directories {
            let report = run_with_progress_bar(progress, salvage::run_restore(&create_job(directory))).await?;
            let result = SalvageRestoreResult {
                directory: directory.0.display().to_string(),
                incomplete_reasons: directory.read_summary()?.incomplete_reasons,
                report,
            };
            if !self.should_print_json {
                print_text(&self.format_result(directory, &result))?;
            }
            results.push(result);
        }
        Ok(results)
    }

    fn format_result(
        &self,
        directory: &SalvageDirectory,
        SalvageRestoreResult { report, incomplete_reasons, .. }: &SalvageRestoreResult,
    ) -> String {
        let (totals, directory_name) = (&report.totals, directory.get_name());
        let planned_count: u64 = report.datasets.values().map(|outcomes| outcomes.restored_count).sum();
        let mut lines = vec![match self.is_dry_run {
            true => format!("{directory_name}: the plan is to create {planned_count}. Nothing was written."),
            false => format!("{directory_name}: {}.", totals.format_summary()),
        }];
        lines.extend((report.previously_completed_count > 0).then(|| {
            format!(
                "An earlier run restored or found {} on this cluster; those are not written again.",
                report.previously_completed_count
            )
        }));
        for (dataset_name, outcomes) in &report.datasets {
            let counts = [
                (outcomes.restored_count, if self.is_dry_run { "to create" } else { "restored" }),
                (outcomes.already_present_count, "already present"),
                (outcomes.pending_review_count, "waiting for a decision"),
                (outcomes.rejected_count, "rejected by the server"),
            ];
            let mut counts = counts
                .iter()
                .filter(|(record_count, _)| *record_count > 0)
                .map(|(record_count, label)| format!("{record_count} {label}"));
            let creation_note =
                if totals.created_datasets.contains(dataset_name) { " (created by the restore)" } else { "" };
            lines.push(format!("  {}{creation_note}: {}", truncate_line(dataset_name, 100), counts.join(", ")));
            lines.extend(outcomes.reasons.iter().map(|reason| {
                let omitted_suffix = if reason.record_count > 1 {
                    format!(" and {} more", reason.record_count - 1)
                } else {
                    String::new()
                };
                text_output::wrap_text(
                    "    ",
                    &format!("{}{omitted_suffix}: {}", truncate_line(&reason.first_key, 100), reason.reason),
                )
            }));
        }
        if !self.is_dry_run && totals.pending_review_count.unwrap_or(0) + totals.rejected_count > 0 {
            let path = directory.get_outstanding_path(Some(totals));
            lines.push(format!("The unrestored records are listed in {}", path.display()));
            lines.push("Run this again to retry rejected records, and to check those that you loaded yourself.".into());
        }
        lines.extend(
            incomplete_reasons
                .iter()
                .map(|incomplete_reason| text_output::wrap_text("INCOMPLETE salvage  ", incomplete_reason)),
        );
        lines.join("\n")
    }
}
