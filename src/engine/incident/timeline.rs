//! Formats journal entries as timeline text.

use super::NodeLogEvent;
use crate::{
    model::{
        collected::{CollectedItem, CollectionEntry, PortState},
        diagnosis::Verdict,
        event::{CompletionEffect, DrillNoteKind, ImportedCapture, JobCompletion, JournalEvent, VerificationMethod},
        journal::JournalEntry,
        log::LogEventKind,
        records::RecordOperationResult,
        request::UtcTime,
    },
    util::text::format_list,
};
use itertools::Itertools;

#[derive(Clone, Debug)]
pub struct TimelineEntry {
    pub timestamp: UtcTime,
    pub category: TimelineCategory,
    pub text: String,
    /// The sequence number of the source journal entry. For a log event, `line_number` is its line number in the log.
    pub journal_seq: u64,
    pub line_number: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum TimelineCategory {
    App,
    Drill,
    Verdict,
    Cluster,
    Log,
    Note,
    Decision,
    Action,
    Observed,
    Attested,
    Failed,
    Overridden,
}

impl TimelineCategory {
    pub fn get_label(self) -> &'static str {
        self.into()
    }
}

pub(super) fn describe_entry(
    entry: &JournalEntry<JournalEvent>,
    previous_verdict: Option<Verdict>,
) -> Vec<TimelineEntry> {
    let build_single_line = |category, text: String| vec![(category, text)];
    let lines = match &entry.event {
        JournalEvent::Opened(header) => {
            build_single_line(TimelineCategory::App, format!("Opened on {}", format_list(&header.targets)))
        }
        JournalEvent::Attached { operator, should_execute: can_execute } => build_single_line(
            TimelineCategory::App,
            format!("{operator} attached, {}", if *can_execute { "able to run commands" } else { "read-only" }),
        ),
        JournalEvent::Observed(observation) => {
            let verdict = (previous_verdict != Some(observation.verdict))
                .then(|| (TimelineCategory::Verdict, format!("{}: {}", observation.verdict, observation.summary)));
            observation
                .changes
                .iter()
                .map(|change| (TimelineCategory::Cluster, change.clone()))
                .chain(verdict)
                .collect()
        }
        JournalEvent::NoteAdded { text } => build_single_line(TimelineCategory::Note, text.clone()),
        JournalEvent::PathSelected { recovery_path: path, reason: Some(reason), .. } => {
            build_single_line(TimelineCategory::Decision, format!("Took the path for {path}: {reason}"))
        }
        JournalEvent::PathSelected { recovery_path: path, .. } => {
            build_single_line(TimelineCategory::App, format!("Following the path for {path}"))
        }
        JournalEvent::StepReopened { step_label, reason, .. } => {
            build_single_line(TimelineCategory::Decision, format!("Went back to {step_label}: {reason}"))
        }
        JournalEvent::Blocked { title, blockers, .. } => blockers
            .iter()
            .map(|blocker| (TimelineCategory::Failed, format!("{title} is blocked: {}", blocker.text)))
            .collect(),
        JournalEvent::Overridden { title, blockers, reason, .. } => build_single_line(
            TimelineCategory::Overridden,
            format!("{title}, overriding: {} Reason: {reason}", blockers.iter().map(|blocker| &blocker.text).join(" ")),
        ),
        JournalEvent::ActionStarted { title, .. } => {
            build_single_line(TimelineCategory::Action, format!("Ran: {title}"))
        }
        JournalEvent::ActionFinished { is_success: false, title, summary, .. } => {
            build_single_line(TimelineCategory::Failed, format!("{title}: {summary}"))
        }
        JournalEvent::OutcomeUnknown { title, reason, .. } => build_single_line(
            TimelineCategory::Failed,
            format!("{title}: stopped waiting, outcome unknown. Reason: {reason}"),
        ),
        JournalEvent::Completed(completion) => describe_completion(completion),
        JournalEvent::Skipped { title, .. } => {
            build_single_line(TimelineCategory::Decision, format!("Skipped: {title}"))
        }
        JournalEvent::NodeRestarted { name, has_old_data, .. } => build_single_line(
            TimelineCategory::Failed,
            format!("{name} is running again{}", if *has_old_data { ", with its old data" } else { "" }),
        ),
        JournalEvent::BackupInvalidated { name, .. } => {
            build_single_line(TimelineCategory::Failed, format!("The data on {name} changed after it was saved"))
        }
        JournalEvent::SalvageOutdated { name, .. } => {
            build_single_line(TimelineCategory::Failed, format!("The data on {name} changed after its salvage"))
        }
        JournalEvent::DataAccepted { item, operator, reason } => build_single_line(
            TimelineCategory::Decision,
            format!("{operator} accepted {}: {reason}", item.format_description()),
        ),
        JournalEvent::Drill { kind: DrillNoteKind::ManualOperation, text } => {
            build_single_line(TimelineCategory::Action, format!("Outside the runbook: {text}"))
        }
        JournalEvent::Drill { text, .. } => build_single_line(TimelineCategory::Drill, text.clone()),
        JournalEvent::Rewound { .. } => {
            build_single_line(TimelineCategory::Drill, "Rewound to just before the last decision".into())
        }
        JournalEvent::RecordOperationFinished { report: RecordOperationResult::Salvaged(summary), .. } => {
            build_single_line(
                if summary.incomplete_reasons.is_empty() {
                    TimelineCategory::Observed
                } else {
                    TimelineCategory::Failed
                },
                format!("Salvage {}: {}", summary.directory_name, summary.format_summary("records")),
            )
        }
        JournalEvent::RecordOperationFinished { report: RecordOperationResult::Compared(comparison), .. } => {
            build_single_line(
                if comparison.is_equality_proven() { TimelineCategory::Observed } else { TimelineCategory::Failed },
                format!("By content, {}", comparison.format_summary()),
            )
        }
        JournalEvent::RecordOperationFinished {
            report: RecordOperationResult::Restored { directory_name, totals: outcome },
            ..
        } => {
            let category = if outcome.is_finished && outcome.unrestored_count == 0 {
                TimelineCategory::Action
            } else {
                TimelineCategory::Failed
            };
            build_single_line(category, format!("From {directory_name}, {}", outcome.format_summary()))
        }
        JournalEvent::Collected(collection_entry) => describe_collection_entry(collection_entry).into_iter().collect(),
        JournalEvent::Imported(ImportedCapture { source, merged_observation: Some(merged_observation), .. }) => {
            build_single_line(
                TimelineCategory::Verdict,
                format!("Together with {source}, {}: {}", merged_observation.verdict, merged_observation.summary),
            )
        }
        JournalEvent::Imported(ImportedCapture { source, peer_observation, .. }) => build_single_line(
            TimelineCategory::Failed,
            format!(
                "{source} is too far apart in time to be merged. Alone, it reports {}: {}",
                peer_observation.verdict, peer_observation.summary
            ),
        ),
        JournalEvent::DataVerified { equal_count } => {
            build_single_line(TimelineCategory::Observed, format!("All replicas match ({equal_count} groups compared)"))
        }
        JournalEvent::Planned { .. }
        | JournalEvent::CommandShown(_)
        | JournalEvent::RunRequested { .. }
        | JournalEvent::ActionFinished { .. } => Vec::new(),
    };
    lines
        .into_iter()
        .map(|(category, text)| TimelineEntry {
            timestamp: entry.timestamp,
            category,
            text,
            journal_seq: entry.sequence_number,
            line_number: None,
        })
        .collect()
}

pub(super) fn describe_log_event(log_event: &NodeLogEvent) -> Option<TimelineEntry> {
    let build_entry = || TimelineEntry {
        timestamp: log_event.timestamp,
        category: TimelineCategory::Log,
        text: log_event.format_description(),
        journal_seq: log_event.journal_seq,
        line_number: Some(log_event.event.line_number),
    };
    (log_event.event.kind != LogEventKind::PeerResponded).then(build_entry)
}

pub(super) fn describe_collection_entry(
    CollectionEntry { name, item, source, .. }: &CollectionEntry,
) -> Option<(TimelineCategory, String)> {
    Some(match item {
        CollectedItem::Log(log) if log.unknown_time_count > 0 => (
            TimelineCategory::Failed,
            format!(
                "Kept the log of {name}, but omitted {} of its events: unknown time zone. Attach it with --zone",
                log.unknown_time_count
            ),
        ),
        CollectedItem::Log(_) => (TimelineCategory::App, format!("Kept the log of {name}, from {source}")),
        CollectedItem::ClockOffset(clock_offset) if clock_offset.is_skewed() => {
            (TimelineCategory::Failed, clock_offset.describe_offset(name))
        }
        CollectedItem::Ports { ports } => {
            let unresponsive_ports = ports.iter().filter(|port| port.state == PortState::Unresponsive).collect_vec();
            let ports = unresponsive_ports.iter().map(|port| format!("{} on port {}", port.name, port.address.port));
            (!unresponsive_ports.is_empty()).then(|| {
                (TimelineCategory::Cluster, format!("The host of {name} gets no response from {}", format_list(ports)))
            })?
        }
        CollectedItem::Unavailable { item_name, reason } => {
            (TimelineCategory::Failed, format!("No {item_name} from {name}: {reason}"))
        }
        CollectedItem::Config | CollectedItem::ClockOffset(_) | CollectedItem::Snapshots { .. } => return None,
    })
}

fn describe_completion(
    JobCompletion { title, checks, reason, effect, artifact, .. }: &JobCompletion,
) -> Vec<(TimelineCategory, String)> {
    let reason = reason.as_deref().unwrap_or_default();
    let checks = checks.iter().map(|check| match check.method {
        VerificationMethod::Observed => (TimelineCategory::Observed, check.description.clone()),
        VerificationMethod::Attested => (TimelineCategory::Attested, check.description.clone()),
        VerificationMethod::Overridden => {
            (TimelineCategory::Overridden, format!("Not proven: {}. Reason: {reason}", check.description))
        }
    });
    let outcome = match effect {
        CompletionEffect::NoChange => None,
        CompletionEffect::Action(_) | CompletionEffect::Unfence { .. } => {
            Some((TimelineCategory::Action, format!("Done: {title}")))
        }
        CompletionEffect::Choice(decision) => {
            Some((TimelineCategory::Decision, format!("{title} {}. Reason: {reason}", decision.label)))
        }
        CompletionEffect::Answer { .. } => Some((TimelineCategory::Note, format!("{title} {reason}"))),
        CompletionEffect::Close { outcome } => {
            Some((TimelineCategory::Decision, format!("The incident is over: {}", outcome.get_label())))
        }
    };
    checks
        .chain(outcome)
        .chain(artifact.iter().map(|artifact| (TimelineCategory::Action, format!("Kept: {}", artifact.text))))
        .collect()
}
