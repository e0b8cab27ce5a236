//! The evidence that report statements cite: journal entries, log lines and raw responses.

use crate::{
    app::session::RecordedIncident,
    engine::{incident::NodeLogEvent, poll::PollResult},
    model::{diagnosis::Finding, journal::BlobName, request::RequestOutcome},
    util::text::truncate_line,
};
use serde::Serialize;
use std::{cell::RefCell, collections::HashMap};

const MAX_ENTRY_LENGTH: usize = 600;
const MAX_RESPONSE_LENGTH: usize = 1500;
const MAX_RESPONSES_PER_FINDING: usize = 3;

#[derive(Serialize)]
pub struct Citation {
    title: String,
    /// The location of the full text in the bundle.
    #[serde(rename = "place")]
    location_label: String,
    excerpt: String,
}

pub struct CitationRegistry<'a> {
    recording: &'a RecordedIncident,
    citations: RefCell<(Vec<Citation>, HashMap<String, usize>)>,
}

impl<'a> CitationRegistry<'a> {
    pub fn new(recording: &'a RecordedIncident) -> Self {
        Self { recording, citations: RefCell::default() }
    }

    fn add_citation(&self, title: String, location_label: String, build_excerpt: impl FnOnce() -> String) -> usize {
        let (citations, numbers_by_key) = &mut *self.citations.borrow_mut();
        *numbers_by_key.entry(format!("{title}{location_label}")).or_insert_with(|| {
            citations.push(Citation { title, location_label, excerpt: build_excerpt() });
            citations.len()
        })
    }

    pub fn cite_journal_entry(&self, seq: u64) -> usize {
        self.add_citation(format!("Journal entry {seq}"), format!("journal.jsonl, line {seq}"), || {
            let entry = usize::try_from(seq).ok().and_then(|seq| self.recording.entries.get(seq.checked_sub(1)?));
            let text = entry.and_then(|entry| {
                Some(format!("{} {}", entry.timestamp.to_rfc3339(), serde_json::to_string(&entry.event).ok()?))
            });
            truncate_line(&text.unwrap_or_default(), MAX_ENTRY_LENGTH)
        })
    }

    pub fn cite_log_entry(&self, log_entry: &NodeLogEvent) -> usize {
        let Some(blob_name) = &log_entry.log_file else { return self.cite_journal_entry(log_entry.journal_seq) };
        let location_label = format!("{}, line {}", blob_name.as_str(), log_entry.event.line_number);
        self.add_citation(format!("The log of {}", log_entry.node_name), location_label, || {
            truncate_line(&log_entry.event.text, MAX_ENTRY_LENGTH)
        })
    }

    pub fn cite_responses(&self, poll: &PollResult, exchange_indices: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let cite_exchange = |exchange: &crate::model::capture::Exchange| {
            let (node_name, request_text) = (
                poll.diagnosis.get_node_name(&exchange.probe_request.endpoint.address),
                exchange.probe_request.request.to_string(),
            );
            let title =
                format!("{node_name} at {}: {}", exchange.sent_at.format("%TZ"), truncate_line(&request_text, 80));
            match &exchange.outcome {
                RequestOutcome::Response { body, .. } => {
                    self.add_citation(title, BlobName::from_response_body(body).as_str().into(), || {
                        truncate_line(body, MAX_RESPONSE_LENGTH)
                    })
                }
                RequestOutcome::Failed(failure) => self.add_citation(title, "no response".into(), || {
                    truncate_line(&failure.to_string(), MAX_RESPONSE_LENGTH)
                }),
            }
        };
        exchange_indices
            .into_iter()
            .take(MAX_RESPONSES_PER_FINDING)
            .filter_map(|index| poll.capture.exchanges.get(index))
            .map(cite_exchange)
            .collect()
    }

    pub fn cite_finding(&self, poll: &PollResult, finding: &Finding) -> Vec<usize> {
        let unique_evidence = itertools::Itertools::unique_by(finding.evidence.iter(), |evidence| &evidence.node);
        self.cite_responses(poll, unique_evidence.map(|evidence| evidence.exchange_index))
    }

    pub fn into_citations(self) -> Vec<Citation> {
        self.citations.into_inner().0
    }
}
