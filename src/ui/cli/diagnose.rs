//! `quorate diagnose`

use super::{ConnectionArgs, print_error, print_json, print_text, progress::run_with_progress_bar, text_output};
use crate::{
    app::{connection::ClusterConnection, session::RecordedIncident},
    engine::merge,
    model::{
        diagnosis::{Diagnosis, Finding, Verdict},
        event::Observation,
        records::{ContentComparison, ReplicaSelection},
        request::UtcTime,
    },
    salvage::compare_content,
    util::{private::TempDirectory, text::format_list},
};
use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use itertools::Itertools;
use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct DiagnoseArgs {
    /// Nodes (http://es1:9200, zk://zk1, mongodb://db1), or one bundle or archive per side of a network partition
    #[arg(value_name = "SOURCE")]
    sources: Vec<String>,
    #[command(flatten)]
    connection_args: ConnectionArgs,
    /// Print JSON
    #[arg(long = "json")]
    should_print_json: bool,
    /// Poll for this long, to distinguish an election from an outage
    #[arg(long = "for", value_name = "TIME", value_parser = humantime::parse_duration)]
    watch_duration: Option<Duration>,
    /// Also compare the content of every replica, which reads all the data
    #[arg(long = "deep")]
    should_compare_content: bool,
    /// The capture to read from a bundle: first, last, its number, or a UTC time (the last capture up to then)
    #[arg(long = "at", value_name = "WHEN")]
    capture_selector: Option<String>,
}

fn is_path(source: &str) -> bool {
    let has_path_syntax = source.contains('/') || source.ends_with(".gz") || source.ends_with(".tgz");
    !source.contains("://") && (Path::new(source).exists() || has_path_syntax && !source.contains(':'))
}

impl DiagnoseArgs {
    pub async fn run_command(self) -> anyhow::Result<u8> {
        let diagnosis = match self.sources.as_slice() {
            sources @ [first_source, remaining_sources @ ..] if sources.iter().all(|source| is_path(source)) => {
                ensure!(
                    self.watch_duration.is_none()
                        && !self.should_compare_content
                        && self.connection_args.cluster_file_path.is_none(),
                    "--for, --deep and --cluster are for live nodes, not for a bundle"
                );
                if remaining_sources.is_empty() {
                    diagnose_recording(Path::new(first_source), self.capture_selector.as_deref().unwrap_or("first"))?
                } else {
                    diagnose_merged_archives(sources, self.capture_selector.as_deref())?
                }
            }
            sources if sources.iter().any(|source| is_path(source)) => {
                bail!("give live nodes, or bundles and archives, and not both")
            }
            _ => self.diagnose_live_nodes().await?,
        };
        if self.should_print_json {
            print_json(&diagnosis)?;
        } else {
            print_text(&text_output::format_diagnosis(&diagnosis))?;
        }
        Ok(diagnosis.verdict.get_exit_code())
    }

    async fn diagnose_live_nodes(&self) -> anyhow::Result<Diagnosis> {
        ensure!(self.capture_selector.is_none(), "--at is for a bundle or an archive, not for live nodes");
        let connection = self.connection_args.connect_to_cluster(&self.sources).await?;
        let mut poller = connection.create_poller(self.connection_args.timeout);
        if self.should_compare_content {
            let content_comparison =
                compare_replicas(&connection.cluster_connection, &poller.poll_cluster().await.diagnosis).await?;
            poller.set_content_comparison(Some(content_comparison));
        }
        let (started_at, mut last_verdict) = (Instant::now(), None);
        loop {
            let diagnosis = poller.poll_cluster().await.diagnosis;
            let Some(watch_duration) = self.watch_duration else { return Ok(diagnosis) };
            if last_verdict.replace(diagnosis.verdict) != Some(diagnosis.verdict) {
                print_error(&format!("{} {}", diagnosis.polled_at.format("%TZ"), diagnosis.verdict));
            }
            let Some(remaining_time) = watch_duration.checked_sub(started_at.elapsed()) else { return Ok(diagnosis) };
            tokio::time::sleep(remaining_time.min(POLL_INTERVAL)).await;
        }
    }
}

async fn compare_replicas(connection: &ClusterConnection, diagnosis: &Diagnosis) -> anyhow::Result<ContentComparison> {
    let replica_selection = match ReplicaSelection::from_diagnosis(diagnosis) {
        Ok(replica_selection) => replica_selection,
        Err(reason) => {
            return Ok(ContentComparison {
                unchecked_reasons: vec![reason.to_string()],
                ..ContentComparison::default()
            });
        }
    };
    print_error(&replica_selection.describe_cost(diagnosis));
    let (work_directory, progress) = (TempDirectory::new()?, Arc::default());
    let ClusterConnection { store_provider, transport } = connection;
    let comparison =
        compare_content(&**store_provider, &**transport, &replica_selection, work_directory.as_path(), &progress);
    Ok(run_with_progress_bar(&progress, comparison).await)
}

fn diagnose_recording(path: &Path, capture_selector: &str) -> anyhow::Result<Diagnosis> {
    let recording = RecordedIncident::from_path(path)?;
    if recording.incident.header.drill.is_some() {
        print_error("This bundle is from a drill: its cluster was simulated.");
    }
    let captures: Vec<(UtcTime, &Observation)> =
        recording.list_observations().map(|(entry, observation)| (entry.timestamp, observation)).collect();
    let observation = captures[select_capture_index(&captures, capture_selector)?].1;
    let diagnosis = recording.replay_poll(&observation.capture)?.diagnosis;
    if diagnosis.verdict != observation.verdict {
        print_error(&format!(
            "At the time, the verdict was {}: {}\nThis release diagnoses the same responses differently.",
            observation.verdict, observation.summary
        ));
    }
    Ok(diagnosis)
}

fn diagnose_merged_archives(paths: &[String], capture_selector: Option<&str>) -> anyhow::Result<Diagnosis> {
    ensure!(matches!(capture_selector, None | Some("first" | "last")), "with several archives, --at is first or last");
    let recordings: Vec<RecordedIncident> =
        paths.iter().map(|path| RecordedIncident::from_path(path.as_ref())).try_collect()?;
    let systems = recordings.iter().map(|recording| recording.system).unique_by(|system| system.spec.name);
    let system = systems.exactly_one().map_err(|systems| {
        anyhow!("the archives are of different systems: {}", format_list(systems.map(|system| system.spec.name)))
    })?;
    let is_synthetic = |recording: &RecordedIncident| {
        recording.incident.header.is_anonymized || recording.incident.header.drill.is_some()
    };
    ensure!(
        !recordings.iter().any(is_synthetic),
        "an archive that is anonymized, or from a drill, cannot be merged with another"
    );
    let polls =
        RecordedIncident::select_concurrent_polls(&recordings.iter().collect_vec(), capture_selector == Some("last"))?;
    let mut latest_diagnosis = polls
        .iter()
        .map(|poll| &poll.diagnosis)
        .max_by_key(|diagnosis| diagnosis.polled_at)
        .context("there is no archive")?
        .clone();
    let individual_verdicts = paths
        .iter()
        .zip(&polls)
        .map(|(path, poll)| {
            format!("{path}, at {}, says {}", poll.diagnosis.polled_at.format("%FT%TZ"), poll.diagnosis.verdict)
        })
        .join("; ");
    Ok(merge::merge_polls(system, polls).map(|poll| poll.diagnosis).unwrap_or_else(|reason| {
        let message = format!(
            "The archives were not merged: {reason}. Each alone: {individual_verdicts}. The nodes below are the latest one's."
        );
        (latest_diagnosis.verdict, latest_diagnosis.summary, latest_diagnosis.recommendation) = (Verdict::Unknown, message.clone(), None);
        latest_diagnosis.findings.insert(0, Finding::from_verdict(Verdict::Unknown, "not-joined", message));
        latest_diagnosis
    }))
}

fn select_capture_index(captures: &[(UtcTime, &Observation)], capture_selector: &str) -> anyhow::Result<usize> {
    let (Some((first_time, _)), Some((last_time, _))) = (captures.first(), captures.last()) else {
        bail!("the bundle holds no capture")
    };
    let parse_time_of_day = || {
        let time = first_time.date_naive().and_time(capture_selector.trim_end_matches('Z').parse().ok()?).and_utc();
        // An incident can run past midnight.
        let next_day = time + chrono::Duration::days(1);
        Some(if time < *first_time && next_day.date_naive() <= last_time.date_naive() { next_day } else { time })
    };
    let index = match capture_selector {
        "first" => Some(0),
        "last" => Some(captures.len() - 1),
        _ => match (
            capture_selector.parse::<usize>(),
            capture_selector.parse::<UtcTime>().ok().or_else(parse_time_of_day),
        ) {
            (Ok(capture_number), _) => capture_number.checked_sub(1).filter(|&index| index < captures.len()),
            (_, Some(time)) => {
                captures.iter().rposition(|(captured_at, _)| captured_at.timestamp() <= time.timestamp())
            }
            _ => None,
        },
    };
    index.with_context(|| {
        let (first_time, last_time) = (first_time.format("%FT%TZ"), last_time.format("%FT%TZ"));
        format!("there is no capture at `{capture_selector}`; give first, last, a number from 1 to {}, or a time from {first_time} to {last_time}", captures.len())
    })
}
