//! Builds the postmortem draft as statements with citations, and renders it as Markdown or HTML.

mod analysis;
mod citations;
mod node_timelines;
mod sections;
mod status;

pub use status::format_status_update;

use super::session::RecordedIncident;
use crate::{
    engine::{incident::NodeLogEvent, poll::PollResult, runbook::template::escape_markdown},
    model::{
        diagnosis::{Diagnosis, Verdict},
        event::{JournalEvent, Observation},
        journal::JournalEntry,
        request::UtcTime,
    },
    util::text::sanitize_text,
};
use anyhow::Context;
use citations::{Citation, CitationRegistry};
use itertools::Itertools;
use minijinja::{Environment, value::Serde};
use serde::Serialize;
use std::collections::HashMap;

/// The code spans that advice can contain. A finding's advice can interpolate node names, so any other is escaped.
const ADVICE_CODE_SPANS: [&str; 11] = [
    "`quorate attach`",
    "`quorate diagnose`",
    "`quorate diagnose --deep`",
    "`quorate init`",
    "`quorate replay`",
    "`diagnose --deep`",
    "`etcdctl alarm disarm`",
    "`etcdctl alarm list`",
    "`etcdctl endpoint hashkv --cluster`",
    "`cluster UUID [`",
    "`hello`",
];

#[derive(Serialize)]
pub struct Postmortem {
    title: String,
    #[serde(rename = "facts")]
    summary_fields: Vec<(&'static str, String)>,
    sections: Vec<ReportSection>,
    #[serde(rename = "exhibits")]
    citations: Vec<Citation>,
}

#[derive(Serialize)]
struct ReportSection {
    title: &'static str,
    blocks: Vec<ReportBlock>,
}

#[derive(Serialize)]
#[serde(tag = "kind", content = "of", rename_all = "lowercase")]
enum ReportBlock {
    Heading(&'static str),
    Text(CitedStatement),
    List(Vec<CitedStatement>),
    /// Rows of `(time, category, statement)`.
    #[serde(rename = "moments")]
    Timeline(Vec<(String, &'static str, CitedStatement)>),
    Sides(Vec<sections::SideSummary>),
    #[serde(rename = "lanes")]
    NodeTimelines(node_timelines::NodeTimelineChart),
}

#[derive(Serialize)]
struct CitedStatement {
    text: String,
    /// 1-based indices into `Postmortem::citations`.
    #[serde(rename = "cites")]
    citation_numbers: Vec<usize>,
    /// The byte offset in `text` of the advice that `with_advice` appended.
    #[serde(skip)]
    advice_offset: Option<usize>,
}

impl CitedStatement {
    /// Appends `advice`, which must be the application's text. Markdown output preserves its code spans.
    fn with_advice(self, advice: &str) -> Self {
        Self { advice_offset: Some(self.text.len()), text: format!("{} {advice}", self.text), ..self }
    }

    /// Escapes `text`, except for `ADVICE_CODE_SPANS` in the advice. `None` if the statement has no advice.
    fn format_markdown(&self) -> Option<String> {
        let (prefix, advice) = self.text.split_at(self.advice_offset?);
        let advice =
            ADVICE_CODE_SPANS.iter().fold(escape_line(advice), |advice, span| advice.replace(&escape_line(span), span));
        Some(escape_line(prefix) + &advice)
    }
}

fn escape_line(text: &str) -> String {
    escape_markdown(&text.replace('\n', " "))
}

fn build_statement(text: impl Into<String>, citation_numbers: impl IntoIterator<Item = usize>) -> CitedStatement {
    CitedStatement {
        text: text.into(),
        citation_numbers: citation_numbers.into_iter().unique().collect(),
        advice_offset: None,
    }
}

/// The input from which the report sections are built.
struct ReportInput<'a> {
    recording: &'a RecordedIncident,
    /// The first poll with the worst verdict.
    worst_poll: (&'a JournalEntry<JournalEvent>, PollResult),
    last_poll: (&'a JournalEntry<JournalEvent>, PollResult),
    citations: CitationRegistry<'a>,
}

impl<'a> ReportInput<'a> {
    /// Lists the local observations, and those merged with an imported capture.
    fn list_observations(
        recording: &'a RecordedIncident,
    ) -> impl DoubleEndedIterator<Item = (&'a JournalEntry<JournalEvent>, &'a Observation)> + Clone {
        recording.list_effective_entries().filter_map(|entry| match &entry.event {
            JournalEvent::Observed(observation) => Some((entry, observation)),
            JournalEvent::Imported(imported_capture) => Some((entry, imported_capture.merged_observation.as_ref()?)),
            _ => None,
        })
    }

    fn get_diagnosis(&self) -> &Diagnosis {
        &self.worst_poll.1.diagnosis
    }

    fn cite_journal_entry(&self, text: impl Into<String>, journal_seq: u64) -> CitedStatement {
        build_statement(text, [self.citations.cite_journal_entry(journal_seq)])
    }

    fn cite_log_entry(&self, text: String, log_entry: &NodeLogEvent) -> CitedStatement {
        build_statement(text, [self.citations.cite_log_entry(log_entry)])
    }

    /// Formats `time`, with the date only if it differs from the date on which the incident was opened.
    fn format_time(&self, time: UtcTime) -> String {
        let is_same_day = time.date_naive() == self.recording.incident.opened_at.date_naive();
        time.format(if is_same_day { "%TZ" } else { "%F %TZ" }).to_string()
    }
}

#[derive(Clone, Copy)]
pub enum ReportFormat {
    Markdown,
    Html,
}

impl RecordedIncident {
    /// Returns the first observation with the worst verdict.
    pub fn find_worst_observation(&self) -> anyhow::Result<(&JournalEntry<JournalEvent>, &Observation)> {
        // `Unknown` is uninformative, so it ranks after the other verdicts of equal seriousness.
        let is_unknown = |observation: &Observation| observation.verdict == Verdict::Unknown;
        ReportInput::list_observations(self)
            .min_by_key(|(_, observation)| {
                (!observation.verdict.is_serious(), is_unknown(observation), observation.verdict)
            })
            .context("the bundle holds no capture")
    }
}

impl Postmortem {
    pub fn from_recorded_incident(recording: &RecordedIncident) -> anyhow::Result<Self> {
        let worst_observation = recording.find_worst_observation()?;
        let last_observation = recording.list_observations().next_back().context("the bundle holds no capture")?;
        let report_input = ReportInput {
            recording,
            worst_poll: (worst_observation.0, recording.replay_poll(&worst_observation.1.capture)?),
            last_poll: (last_observation.0, recording.replay_poll(&last_observation.1.capture)?),
            citations: CitationRegistry::new(recording),
        };
        let diagnosis = report_input.get_diagnosis();
        let cluster_label = diagnosis.cluster_name.as_ref().unwrap_or(&diagnosis.product.title);
        Ok(Self {
            title: format!(
                "{cluster_label}: {}, {}",
                worst_observation.1.verdict.as_str().replace('-', " "),
                recording.incident.opened_at.date_naive()
            ),
            summary_fields: report_input.list_summary_fields(),
            sections: report_input.build_sections(),
            citations: report_input.citations.into_citations(),
        })
    }

    /// Maps the full text of each statement that has advice to its Markdown.
    fn format_statements_with_advice(&self) -> HashMap<String, String> {
        let statements = self.sections.iter().flat_map(|section| &section.blocks).flat_map(|block| match block {
            ReportBlock::Text(statement) => std::slice::from_ref(statement),
            ReportBlock::List(statements) => statements.as_slice(),
            _ => &[],
        });
        statements.filter_map(|statement| Some((statement.text.clone(), statement.format_markdown()?))).collect()
    }

    pub fn render_report(&self, format: ReportFormat) -> anyhow::Result<String> {
        let mut environment = Environment::new();
        environment.set_syntax(
            minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build()?,
        );
        let (template_name, template) = match format {
            ReportFormat::Html => ("report.html", include_str!("../../../assets/report.html")),
            ReportFormat::Markdown => {
                let markdown_by_text = self.format_statements_with_advice();
                environment.add_filter("text", move |text: String| {
                    markdown_by_text.get(&text).cloned().unwrap_or_else(|| escape_line(&text))
                });
                ("report.md", include_str!("../../../assets/report.md"))
            }
        };
        Ok(sanitize_text(&environment.render_named_str(template_name, template, Serde(self))?))
    }
}
