//! `quorate salvage`.

use super::{ConnectionArgs, print_json, print_text, progress::run_with_progress_bar, text_output};
use crate::{
    model::{
        address::Address,
        diagnosis::{Diagnosis, NodeReport},
        records::{self, DatasetFilter, RecordSource, SalvageDirectory, SalvageSummary},
    },
    salvage::{self, ReadProgress},
    util::text::{format_interval, format_list, quote_shell_word, suggest_name},
};
use anyhow::{Context, bail, ensure};
use clap::Args;
use itertools::Itertools;
use std::{num::NonZeroU64, path::PathBuf, sync::Arc};

const DIFFERENCES_EXIT_CODE: u8 = 1;
const INCOMPLETE_EXIT_CODE: u8 = 3;

#[derive(Args)]
pub struct SalvageArgs {
    /// Nodes of every side; the others are discovered
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    #[command(flatten)]
    connection_args: ConnectionArgs,
    /// The output directory; files go under salvage/. Reuse a directory to resume
    #[arg(long = "dir", value_name = "DIR")]
    output_directory: PathBuf,
    /// A node of the side that wins, by name or address [default: the recommended side]
    #[arg(long = "keep", value_name = "NODE")]
    winner_node: Option<String>,
    /// Only these indices, databases, collections (db.name) or paths; * matches any text in a name
    #[arg(long = "only", value_name = "NAME", value_delimiter = ',')]
    dataset_patterns: Vec<String>,
    /// Read at most this many records per second
    #[arg(long = "rate", value_name = "N")]
    max_records_per_second: Option<NonZeroU64>,
    /// Print JSON
    #[arg(long = "json")]
    should_print_json: bool,
}

fn select_winner_nodes(diagnosis: &Diagnosis, winner_name: Option<&str>) -> anyhow::Result<Vec<Address>> {
    let format_sides =
        || diagnosis.sides.iter().map(|side| format!("{} ({})", side.id, format_list(&side.node_names))).join(", ");
    let Some(winner_name) = winner_name else {
        let recommended_side = diagnosis.sides.iter().find(|side| diagnosis.is_recommended(side));
        return recommended_side.map(|side| side.nodes.clone()).with_context(|| {
            format!(
                "no side is recommended, so name a node of the winner with --keep. The sides are {}",
                format_sides()
            )
        });
    };
    let is_match = |node: &&NodeReport| {
        [node.get_name(), &node.address.to_string(), &node.host, &node.get_endpoint().to_string()]
            .contains(&winner_name)
    };
    let nodes = diagnosis.nodes.iter().filter(is_match).collect_vec();
    ensure!(
        !nodes.is_empty(),
        "there is no node `{winner_name}`; {}",
        suggest_name(winner_name, diagnosis.nodes.iter().map(|node| node.get_name()))
    );
    let mut sides = diagnosis.sides.iter().filter(|side| nodes.iter().any(|node| side.nodes.contains(&node.address)));
    match (sides.next(), sides.next()) {
        // With one side, only the named node wins. Comparing it with its peers finds divergent replicas.
        (Some(_), None) if diagnosis.sides.len() == 1 => match nodes.as_slice() {
            [node] => Ok(vec![node.address.clone()]),
            _ => bail!("`{winner_name}` matches more than one node; give its address and port"),
        },
        (Some(side), None) => Ok(side.nodes.clone()),
        (None, _) => {
            bail!("{winner_name} is unresponsive; name another node of its side. The sides are {}", format_sides())
        }
        _ => bail!("`{winner_name}` is on more than one side; give its address and port"),
    }
}

impl SalvageArgs {
    pub async fn run_command(self) -> anyhow::Result<u8> {
        let connection = self.connection_args.connect_to_cluster(&self.targets).await?;
        let diagnosis = connection.diagnose_cluster(self.connection_args.timeout).await;
        if diagnosis.sides.is_empty() {
            return self.report_results(&diagnosis, &[], &[format!("nothing was saved. {}", diagnosis.summary)]);
        }
        let winner_nodes = select_winner_nodes(&diagnosis, self.winner_node.as_deref())
            .map_err(crate::util::error::mark_usage_error)?;
        let losers =
            records::list_loser_sources(&diagnosis, &winner_nodes).into_iter().map(|(_, source)| source).collect_vec();
        let winner = RecordSource::from_nodes(&diagnosis, &winner_nodes).context("the winner is unresponsive")?;
        let mut incomplete_reasons = records::list_unreadable_nodes(&diagnosis, &winner_nodes, &losers)
            .iter()
            .map(|node| {
                format!("{} could not be read ({}); copy its data directory", node.get_name(), node.get_state_label())
            })
            .collect_vec();
        let (dataset_filter, progress, mut summaries) = (
            DatasetFilter(self.dataset_patterns.clone()),
            Arc::new(ReadProgress::with_rate_limit(self.max_records_per_second)),
            Vec::new(),
        );
        for loser in &losers {
            let job = salvage::SalvageJob {
                store_provider: &*connection.cluster_connection.store_provider,
                sources: [loser, &winner],
                filter: &dataset_filter,
                base_directory: &self.output_directory,
                now: diagnosis.polled_at,
                progress: &progress,
            };
            match run_with_progress_bar(&progress, salvage::run_salvage(&job)).await {
                Ok(summary) => summaries.push(summary),
                Err(error) if error.is::<std::io::Error>() => return Err(error),
                Err(error) => incomplete_reasons.push(format!("{error:#}")),
            }
        }
        self.report_results(&diagnosis, &summaries, &incomplete_reasons)
    }

    fn report_results(
        &self,
        diagnosis: &Diagnosis,
        summaries: &[SalvageSummary],
        incomplete_reasons: &[String],
    ) -> anyhow::Result<u8> {
        let is_complete =
            incomplete_reasons.is_empty() && summaries.iter().all(|summary| summary.incomplete_reasons.is_empty());
        if self.should_print_json {
            print_json(
                &serde_json::json!({ "schema": 1, "complete": is_complete, "gaps": incomplete_reasons, "salvages": summaries }),
            )?;
        } else {
            let empty_message = (summaries.is_empty() && incomplete_reasons.is_empty()).then(|| {
                format!(
                    "There is no other side: the cluster is {}. `quorate diagnose --deep` compares its replicas.",
                    diagnosis.verdict
                )
            });
            let descriptions = summaries.iter().map(|summary| self.format_summary(summary, diagnosis));
            print_text(
                &descriptions
                    .chain(incomplete_reasons.iter().map(|reason| text_output::wrap_text("INCOMPLETE  ", reason)))
                    .chain(empty_message)
                    .join("\n\n"),
            )?;
        }
        Ok(match summaries.iter().any(|summary| summary.counts.count_differences() > 0) {
            _ if !is_complete => INCOMPLETE_EXIT_CODE,
            true => DIFFERENCES_EXIT_CODE,
            false => 0,
        })
    }

    fn format_summary(&self, summary: &SalvageSummary, diagnosis: &Diagnosis) -> String {
        let (counts, directory) = (
            &summary.counts,
            quote_shell_word(
                &SalvageDirectory::from_name(&self.output_directory, &summary.directory_name).0.to_string_lossy(),
            ),
        );
        let mut lines =
            vec![text_output::wrap_text("", &format!("{}.", summary.format_summary(diagnosis.product.record_label)))];
        lines.extend(
            counts
                .counts_by_cause
                .iter()
                .map(|(cause, difference_count)| format!("{difference_count:>10}  {}", cause.get_label())),
        );
        lines.extend(
            summary.incomplete_reasons.iter().skip(1).map(|reason| text_output::wrap_text("INCOMPLETE  ", reason)),
        );
        lines.push(format!("The records are in {directory}"));
        lines.extend(summary.notes.iter().map(|note| text_output::wrap_text("", note)));
        lines.extend((counts.review_count > 0).then(|| {
            format!("{} left for manual review: see review/, conflicts/ and differences.jsonl.", counts.review_count)
        }));
        lines.extend((counts.restorable_count > 0).then(|| {
            format!(
                "{} proven new. Once there is one cluster again (add --dry-run to see the plan):\n  quorate restore {directory} --to {}",
                counts.restorable_count, summary.winner.endpoint
            )
        }));
        lines.extend(summary.snapshots.iter().map(|snapshot| {
            let snapshot_age = format_interval(snapshot.finished_at, summary.started_at);
            format!("Snapshot on the winner, {snapshot_age} old: {}/{}", snapshot.repository, snapshot.name)
        }));
        lines.join("\n")
    }
}
