//! Builds the sections of the postmortem.

use super::{CitedStatement, ReportBlock, ReportInput, ReportSection, build_statement};
use crate::{
    app::tables,
    engine::{
        incident::{
            DataStatement,
            timeline::{TimelineCategory, TimelineEntry},
        },
        poll::PollResult,
        preflight,
    },
    model::{
        collected::CollectedItem,
        diagnosis::{Finding, Severity},
        event::{CompletionEffect, JournalEvent, VerificationMethod},
        journal::JournalEntry,
        records::RecordOperationResult,
    },
    util::text::{format_count, format_interval, format_list},
};
use itertools::Itertools;
use serde::Serialize;
use std::{collections::HashMap, path::Path};

const MAX_SIDES: usize = 6;
const MAX_STATEMENT_CITATIONS: usize = 5;
const MAX_TIMELINE_ROWS: usize = 1000;
/// Logs can span weeks, so the timeline omits log events earlier than this before the first contact loss.
const LOG_LOOKBACK: chrono::Duration = chrono::Duration::minutes(15);

const REVIEW_QUESTIONS: [&str; 6] = [
    "Did alerts fire before users noticed?",
    "What did users see, and for how long?",
    "What changed just before: a deploy, a firewall rule, maintenance?",
    "Who decided that the side which was kept held the data that matters, and did they know enough?",
    "Which writes were acknowledged to users and are now gone or in conflict, and who tells them?",
    "What made the recovery slower or riskier than it had to be?",
];

#[derive(Serialize)]
pub struct SideSummary {
    title: String,
    #[serde(rename = "was_kept")]
    is_winner: bool,
    /// `(name, is_leader)` for each node.
    nodes: Vec<(String, bool)>,
    #[serde(rename = "facts")]
    attributes: Vec<(String, String)>,
    #[serde(rename = "cites")]
    citation_numbers: Vec<usize>,
}

fn build_list_block(statements: Vec<CitedStatement>, empty_text: &str) -> ReportBlock {
    if statements.is_empty() {
        ReportBlock::Text(build_statement(empty_text, []))
    } else {
        ReportBlock::List(statements)
    }
}

impl ReportInput<'_> {
    pub(super) fn list_summary_fields(&self) -> Vec<(&'static str, String)> {
        let (incident, entries) = (&self.recording.incident, &self.recording.entries);
        let header = &incident.header;
        let operators = entries.iter().filter_map(|entry| match &entry.event {
            JournalEvent::Attached { operator, .. } => Some(operator),
            _ => None,
        });
        let ended_at = entries.last().map_or(incident.opened_at, |last_entry| last_entry.timestamp);
        let is_unverified = header.connection_options.is_insecure
            || [&self.worst_poll, &self.last_poll]
                .iter()
                .any(|(_, poll)| poll.capture.context.connection_options.is_insecure);
        let warnings = [
            (header.drill.is_some(), "Drill", "The cluster was simulated."),
            (header.is_anonymized, "Anonymous", "Names are pseudonyms. Notes, reasons and raw logs are omitted."),
            (is_unverified, "TLS", "Certificates were not verified."),
        ];
        let summary_fields = [
            ("System", self.get_diagnosis().product.title.clone()),
            ("Opened", incident.opened_at.format("%F %TZ").to_string()),
            ("Recorded for", format_interval(incident.opened_at, ended_at)),
            ("Outcome", incident.outcome.map_or("still open", |outcome| outcome.get_label()).into()),
            ("Handled by", format_list(operators.unique())),
        ];
        summary_fields
            .into_iter()
            .chain(warnings.into_iter().filter(|warning| warning.0).map(|(_, label, text)| (label, text.into())))
            .collect()
    }

    pub(super) fn build_sections(&self) -> Vec<ReportSection> {
        let questions = [
            ("Who lost contact first?", self.describe_contact_loss()),
            ("Who led before?", self.describe_previous_leader()),
            ("For how long could two sides take writes?", self.describe_split_duration()),
            ("How old was the last snapshot?", self.describe_last_snapshot()),
        ];
        let sections = [
            ("Summary", self.build_summary_blocks()),
            (
                "What happened",
                questions
                    .into_iter()
                    .flat_map(|(question, statements)| [ReportBlock::Heading(question), ReportBlock::List(statements)])
                    .collect(),
            ),
            ("The sides", self.build_side_blocks()),
            (
                "Each node over time",
                vec![
                    ReportBlock::NodeTimelines(self.build_timeline_chart()),
                    build_list_block(
                        self.describe_clock_offsets(),
                        "No clock was measured, so times in logs are as each node wrote them.",
                    ),
                ],
            ),
            ("Decisions", self.build_category_blocks(TimelineCategory::Decision, "None was recorded.")),
            ("Overrides", self.build_category_blocks(TimelineCategory::Overridden, "No gate was overridden.")),
            ("Data statement", vec![ReportBlock::List(self.cite_data_statement())]),
            ("Salvage", vec![build_list_block(self.describe_salvages(), "No records were compared.")]),
            ("Final checks", vec![ReportBlock::List(self.describe_final_checks())]),
            ("Follow-ups", vec![build_list_block(self.describe_follow_ups(), "The findings call for none.")]),
            (
                "Questions that only people can answer",
                vec![ReportBlock::List(REVIEW_QUESTIONS.map(|question| build_statement(question, [])).into())],
            ),
            ("Timeline", self.build_timeline_blocks()),
        ];
        sections.into_iter().map(|(title, blocks)| ReportSection { title, blocks }).collect()
    }

    fn describe_verdict(&self, (entry, poll): &(&JournalEntry<JournalEvent>, PollResult)) -> CitedStatement {
        // Use the recorded verdict, because this release may diagnose the same responses differently.
        let observation = Self::list_observations(self.recording)
            .find(|(candidate_entry, _)| candidate_entry.sequence_number == entry.sequence_number)
            .map(|(_, observation)| observation);
        let text = observation.map(|observation| {
            format!(
                "At {} the verdict was {}. {}",
                self.format_time(entry.timestamp),
                observation.verdict,
                observation.summary
            )
        });
        let response_citations =
            poll.diagnosis.findings.first().map(|finding| self.citations.cite_finding(poll, finding));
        build_statement(
            text.unwrap_or_default(),
            [self.citations.cite_journal_entry(entry.sequence_number)]
                .into_iter()
                .chain(response_citations.unwrap_or_default()),
        )
    }

    fn build_summary_blocks(&self) -> Vec<ReportBlock> {
        let outcomes = self.recording.list_effective_entries().filter_map(|entry| {
            let JournalEvent::Completed(completion) = &entry.event else { return None };
            let reason = completion.reason.as_deref().unwrap_or_default();
            let text = match &completion.effect {
                CompletionEffect::Choice(decision) if decision.side_selection.is_some() => {
                    let advice = match decision.side_selection.as_ref()?.is_recommended {
                        Some(true) => ", as recommended",
                        Some(false) => ", against the recommendation",
                        None => "",
                    };
                    format!(
                        "The decision at {}{advice}: {}. The reason given: {reason}",
                        self.format_time(entry.timestamp),
                        decision.label
                    )
                }
                CompletionEffect::Answer { .. } => format!("{} {reason}", completion.title),
                CompletionEffect::Close { outcome } => {
                    format!("At {} the incident was over: {}.", self.format_time(entry.timestamp), outcome.get_label())
                }
                _ => return None,
            };
            Some(self.cite_journal_entry(text, entry.sequence_number))
        });
        [self.describe_verdict(&self.worst_poll)].into_iter().chain(outcomes).map(ReportBlock::Text).collect()
    }

    fn build_side_blocks(&self) -> Vec<ReportBlock> {
        let (diagnosis, poll) = (self.get_diagnosis(), &self.worst_poll.1);
        let sides = &diagnosis.sides[..diagnosis.sides.len().min(MAX_SIDES)];
        let (rows, side_selection) =
            (tables::build_side_table(diagnosis, sides), self.recording.incident.side_selection.as_ref());
        let summaries = sides.iter().zip(1..).map(|(side, column_index): (_, usize)| SideSummary {
            title: format!("Side {}", rows[0][column_index]),
            is_winner: side_selection
                .is_some_and(|selection| side.nodes.iter().any(|node| selection.winners.contains(node)))
                && side.has_quorum,
            nodes: side
                .node_names
                .iter()
                .map(|name| (name.clone(), side.leader_name.as_ref() == Some(name)))
                .sorted_by_key(|node| !node.1)
                .take(12)
                .collect(),
            attributes: rows[2..].iter().map(|row| (row[0].clone(), row[column_index].clone())).collect(),
            citation_numbers: self.citations.cite_responses(
                poll,
                side.nodes.iter().filter_map(|node| diagnosis.find_node(node)?.exchange_indices.first().copied()),
            ),
        });
        let findings = diagnosis.findings.iter().filter(|finding| finding.severity != Severity::Info);
        let findings =
            findings.map(|finding| build_statement(&finding.message, self.citations.cite_finding(poll, finding)));
        let reasons = diagnosis.recommendation.iter().filter(|_| sides.len() > 1);
        let reasons = reasons.map(|recommendation| {
            self.cite_journal_entry(
                format!("Side {} was recommended. {}", recommendation.side_id, recommendation.reasons.join(" ")),
                self.worst_poll.0.sequence_number,
            )
        });
        vec![
            ReportBlock::Text(self.cite_journal_entry(
                format!("As seen at {}.", self.format_time(self.worst_poll.0.timestamp)),
                self.worst_poll.0.sequence_number,
            )),
            ReportBlock::Sides(summaries.collect()),
            ReportBlock::List(reasons.chain(findings).collect()),
        ]
    }

    fn describe_clock_offsets(&self) -> Vec<CitedStatement> {
        let clocks = self.recording.incident.collected_logs.entries.iter().filter_map(|(seq, collection_entry)| {
            match &collection_entry.item {
                CollectedItem::ClockOffset(clock) => Some((*seq, &collection_entry.name, clock)),
                _ => None,
            }
        });
        let (skewed_clocks, synchronized_clocks): (Vec<_>, Vec<_>) =
            clocks.unique_by(|(_, name, clock)| (*name, clock.is_skewed())).partition(|(.., clock)| clock.is_skewed());
        let max_offset_ms = synchronized_clocks
            .iter()
            .map(|(.., clock)| clock.offset_ms.saturating_abs().saturating_add(clock.error_ms))
            .max();
        let synchronized_statement = max_offset_ms.map(|max_offset_ms| {
            let text = format!(
                "The clocks of {} were within {max_offset_ms} ms of the engineer's.",
                format_list(synchronized_clocks.iter().map(|(_, name, _)| name))
            );
            build_statement(
                text,
                synchronized_clocks.iter().take(5).map(|(seq, ..)| self.citations.cite_journal_entry(*seq)),
            )
        });
        skewed_clocks
            .iter()
            .map(|(seq, name, clock)| self.cite_journal_entry(format!("{}.", clock.describe_offset(name)), *seq))
            .chain(synchronized_statement)
            .collect()
    }

    fn build_category_blocks(&self, category: TimelineCategory, empty_text: &str) -> Vec<ReportBlock> {
        let cite_entry = |entry: &TimelineEntry| {
            self.cite_journal_entry(format!("{}: {}", self.format_time(entry.timestamp), entry.text), entry.journal_seq)
        };
        let timeline_entries = self.recording.incident.timeline.iter().filter(|entry| entry.category == category);
        vec![build_list_block(timeline_entries.map(cite_entry).collect(), empty_text)]
    }

    fn describe_salvages(&self) -> Vec<CitedStatement> {
        let reports = self.recording.list_effective_entries().rev().filter_map(|entry| match &entry.event {
            JournalEvent::RecordOperationFinished { report: RecordOperationResult::Salvaged(summary), .. } => {
                let counts = &summary.counts;
                let text = format!(
                    "{}. Proven new: {}. Left for manual review: {}.",
                    summary.format_summary(self.get_diagnosis().product.record_label),
                    counts.restorable_count,
                    counts.review_count
                );
                Some((summary.loser.name.clone(), self.cite_journal_entry(text, entry.sequence_number)))
            }
            JournalEvent::RecordOperationFinished {
                report: RecordOperationResult::Restored { directory_name, totals },
                ..
            } => Some((
                directory_name.clone(),
                self.cite_journal_entry(format!("Restore: {}.", totals.format_summary()), entry.sequence_number),
            )),
            _ => None,
        });
        reports
            .unique_by(|(dedup_key, _)| dedup_key.clone())
            .map(|(_, statement)| statement)
            .collect_vec()
            .into_iter()
            .rev()
            .collect()
    }

    fn build_data_statement(&self) -> DataStatement {
        self.recording.incident.build_data_statement(Path::new(""), self.get_diagnosis())
    }

    fn cite_data_statement(&self) -> Vec<CitedStatement> {
        let is_source_entry = |entry: &&JournalEntry<JournalEvent>| {
            matches!(
                entry.event,
                JournalEvent::RecordOperationFinished {
                    report: RecordOperationResult::Salvaged(_) | RecordOperationResult::Restored { .. },
                    ..
                } | JournalEvent::SalvageOutdated { .. }
                    | JournalEvent::DataAccepted { .. }
            )
        };
        let source_entries = self
            .recording
            .list_effective_entries()
            .rev()
            .filter(is_source_entry)
            .take(MAX_STATEMENT_CITATIONS)
            .collect_vec();
        let source_entries = if source_entries.is_empty() { vec![self.last_poll.0] } else { source_entries };
        let lines = self.build_data_statement().format_lines().into_iter();
        lines
            .map(|(text, _)| {
                build_statement(
                    text,
                    source_entries.iter().rev().map(|entry| self.citations.cite_journal_entry(entry.sequence_number)),
                )
            })
            .collect()
    }

    fn describe_final_checks(&self) -> Vec<CitedStatement> {
        let list_entries = || self.recording.list_effective_entries().rev();
        let comparison_statement = list_entries().find_map(|entry| match &entry.event {
            JournalEvent::RecordOperationFinished { report: RecordOperationResult::Compared(comparison), .. } => Some(
                self.cite_journal_entry(format!("By content, {}.", comparison.format_summary()), entry.sequence_number),
            ),
            _ => None,
        });
        let closing_entry = list_entries().find_map(|entry| match &entry.event {
            JournalEvent::Completed(completion) if matches!(completion.effect, CompletionEffect::Close { .. }) => {
                Some((entry, &completion.checks))
            }
            _ => None,
        });
        let checks = closing_entry.into_iter().flat_map(|(entry, checks)| {
            checks.iter().map(|check| {
                let method_label = match check.method {
                    VerificationMethod::Observed => "Observed",
                    VerificationMethod::Attested => "Attested",
                    VerificationMethod::Overridden => "NOT PROVEN",
                };
                self.cite_journal_entry(format!("{method_label}: {}.", check.description), entry.sequence_number)
            })
        });
        let unchecked_statements =
            self.last_poll.1.diagnosis.unchecked_reasons.iter().map(|detail| {
                self.cite_journal_entry(format!("Not checked: {detail}."), self.last_poll.0.sequence_number)
            });
        [self.describe_verdict(&self.last_poll)]
            .into_iter()
            .chain(comparison_statement)
            .chain(checks)
            .chain(unchecked_statements)
            .collect()
    }

    fn describe_follow_ups(&self) -> Vec<CitedStatement> {
        let (incident, (entry, poll)) = (&self.recording.incident, &self.last_poll);
        let audit_findings = preflight::list_follow_up_findings(self.recording.system, poll);
        let is_actionable = |finding: &&Finding| finding.severity != Severity::Info && finding.advice.is_some();
        let findings = poll
            .diagnosis
            .findings
            .iter()
            .chain(&audit_findings)
            .filter(is_actionable)
            .unique_by(|finding| finding.code)
            .map(|finding| {
                build_statement(
                    &finding.message,
                    Some(self.citations.cite_finding(poll, finding))
                        .filter(|citation_numbers| !citation_numbers.is_empty())
                        .unwrap_or_else(|| vec![self.citations.cite_journal_entry(entry.sequence_number)]),
                )
                .with_advice(finding.advice.as_deref().unwrap_or_default())
            });
        let data_statement = self.build_data_statement();
        let journal_statements = self.recording.list_effective_entries().filter_map(|entry| {
            let text = match &entry.event {
                JournalEvent::CommandShown(displayed_command) => {
                    let (fence_index, _) =
                        incident.list_open_fences().find(|(_, fence)| fence.source_job == displayed_command.job)?;
                    format!(
                        "This fence is not lifted ({}): {}.",
                        incident.get_fence_state(fence_index).get_label(),
                        displayed_command.title
                    )
                }
                JournalEvent::Completed(completion) => {
                    data_statement.format_retention_advice(completion.artifact.as_ref()?)
                }
                JournalEvent::RecordOperationFinished { report: RecordOperationResult::Salvaged(summary), .. } => {
                    let is_same_directory = |directory: &str| Path::new(directory).ends_with(&summary.directory_name);
                    let salvage_result = data_statement
                        .salvages
                        .iter()
                        .find(|salvage_result| is_same_directory(&salvage_result.directory))?;
                    (salvage_result.totals.count_outstanding_records() > 0).then(|| {
                        format!(
                            "Do not remove {}: it has records that are not on the cluster, and an archive omits it.",
                            salvage_result.directory
                        )
                    })?
                }
                _ => return None,
            };
            Some(self.cite_journal_entry(text, entry.sequence_number))
        });
        findings.chain(journal_statements).collect()
    }

    fn build_timeline_blocks(&self) -> Vec<ReportBlock> {
        let incident = &self.recording.incident;
        let started_at = self.find_first_loss_time().unwrap_or(incident.opened_at);
        let log_entries_by_line: HashMap<_, _> = incident
            .collected_logs
            .events
            .iter()
            .map(|log_entry| ((log_entry.journal_seq, log_entry.event.line_number), log_entry))
            .collect();
        let build_row = |timeline_entry: &TimelineEntry| {
            let log_entry = timeline_entry
                .line_number
                .and_then(|line_number| log_entries_by_line.get(&(timeline_entry.journal_seq, line_number)));
            let citation_number = log_entry.map_or_else(
                || self.citations.cite_journal_entry(timeline_entry.journal_seq),
                |log_entry| self.citations.cite_log_entry(log_entry),
            );
            (
                self.format_time(timeline_entry.timestamp),
                timeline_entry.category.get_label(),
                build_statement(&timeline_entry.text, [citation_number]),
            )
        };
        let rows = incident
            .timeline
            .iter()
            .filter(|timeline_entry| {
                timeline_entry.category != TimelineCategory::Log
                    || started_at - timeline_entry.timestamp <= LOG_LOOKBACK
            })
            .take(MAX_TIMELINE_ROWS)
            .map(build_row)
            .collect_vec();
        let omitted_count = Some(incident.timeline.len() - rows.len()).filter(|&entry_count| entry_count > 0);
        let note = omitted_count.map(|entry_count| {
            let text = format!("{} omitted here;", format_count(entry_count, "entry is", "entries are"));
            ReportBlock::Text(build_statement(text, []).with_advice("`quorate replay` shows all."))
        });
        [ReportBlock::Timeline(rows)].into_iter().chain(note).collect()
    }
}
