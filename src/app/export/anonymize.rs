//! Writes an anonymized bundle: names are replaced with pseudonyms, and free text is omitted.

use super::pseudonyms::PseudonymTable;
use crate::{
    app::session::{RecordedIncident, store_observation},
    bundle::BundleRecorder,
    engine::poll::PollResult,
    model::{
        capture::{Capture, Exchange},
        collected::{CollectedItem, CollectionEntry},
        connection_options::ConnectionOptions,
        diagnosis::Diagnosis,
        event::{ImportedCapture, IncidentHeader, JournalEvent, Observation},
        journal::{BlobCategory, BlobName},
        request::{RequestOutcome, TransportFailure},
    },
    util::error::RuntimeError,
};
use anyhow::{Context, ensure};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

const OMITTED_PLACEHOLDER: &str = "(left out)";
/// Serialized fields whose values are enum variants, and so contain no user data.
const ENUM_FIELDS: [&str; 15] = [
    "type",
    "rule",
    "of",
    "verdict",
    "path",
    "kind",
    "how",
    "outcome",
    "scheme",
    "system",
    "happening",
    "reach",
    "method",
    "subject",
    "subjects",
];
const FREE_TEXT_FIELDS: [&str; 13] = [
    "reason",
    "command",
    "undo",
    "reply",
    "operator",
    "summary",
    "why",
    "gaps",
    "notes",
    "unchecked",
    "source",
    "zone",
    "text",
];
const GENERATED_TEXT_FIELDS: [&str; 6] = ["title", "says", "label", "to", "doubt", "wanted"];
/// Serialized maps whose keys are user data, not field names.
const NAME_KEYED_FIELDS: [&str; 3] = ["losers", "fingerprints", "options"];
/// The words allowed in generated text in addition to the runbook's: those of the engine's titles, check descriptions,
/// labels and blockers, and those that earlier releases and their runbooks used.
const ENGINE_VOCABULARY: &str = include_str!("words.txt");

struct BundleAnonymizer<'a> {
    recording: &'a RecordedIncident,
    recorder: BundleRecorder,
    pseudonyms: PseudonymTable,
    allowed_words: HashSet<String>,
    previous_diagnosis: Option<Diagnosis>,
}

/// Writes the anonymized bundle to `output_directory`. Returns the map from pseudonym to real name.
pub fn anonymize_bundle(
    recording: &RecordedIncident,
    output_directory: &Path,
) -> anyhow::Result<BTreeMap<String, String>> {
    let pseudonyms = PseudonymTable::new(recording.system.spec.protocol_keywords)?;
    let allowed_words = pseudonyms.extract_words(&format!("{} {ENGINE_VOCABULARY}", recording.system.expand_runbook()));
    let mut anonymizer = BundleAnonymizer {
        recording,
        recorder: BundleRecorder::create_bundle(output_directory)?,
        pseudonyms,
        allowed_words,
        previous_diagnosis: None,
    };
    if let Some((_, first_observation)) = recording.list_observations().next() {
        anonymizer.register_pseudonyms(&recording.replay_poll(&first_observation.capture)?.diagnosis);
    }
    for entry in &recording.entries {
        let event = anonymizer
            .anonymize_event(entry.event.clone())
            .with_context(|| format!("entry {} cannot be anonymized", entry.sequence_number))?;
        anonymizer.recorder.append_entry(entry.timestamp, event)?;
    }
    Ok(anonymizer.pseudonyms.into_reverse_map())
}

impl BundleAnonymizer<'_> {
    fn register_pseudonyms(&mut self, diagnosis: &Diagnosis) {
        diagnosis.cluster_name.iter().for_each(|name| self.pseudonyms.register_pseudonym("cluster", name));
        for node in &diagnosis.nodes {
            self.pseudonyms.register_pseudonym("node", node.get_name());
            self.pseudonyms.register_pseudonym("host", &node.address.format_host());
            self.pseudonyms.anonymize_text(&node.address.format_host());
            let datasets = node.view.iter().flat_map(|view| &view.datasets).flat_map(|datasets| datasets.values());
            datasets
                .filter(|_| node.is_self_reported_leader())
                .for_each(|dataset| self.pseudonyms.register_pseudonym("data", &dataset.name));
        }
    }

    fn anonymize_event(&mut self, event: JournalEvent) -> anyhow::Result<JournalEvent> {
        Ok(match event {
            JournalEvent::Opened(header) => {
                let built_in_runbook = self.recording.system.expand_runbook();
                let runbook = if self.recording.bundle.read_verified_file(&header.runbook)? == built_in_runbook {
                    &built_in_runbook
                } else {
                    ""
                };
                JournalEvent::Opened(IncidentHeader {
                    targets: self.anonymize_value(&header.targets)?,
                    runbook: self.recorder.store_blob(BlobCategory::Runbook, runbook.as_bytes())?,
                    connection_options: ConnectionOptions {
                        is_insecure: header.connection_options.is_insecure,
                        ..ConnectionOptions::default()
                    },
                    drill: self.anonymize_value(&header.drill)?,
                    user: None,
                    token_kind: None,
                    options: Default::default(),
                    cluster_file: None,
                    masked_runbook: None,
                    is_anonymized: true,
                    format_version: header.format_version,
                    tool_version: header.tool_version,
                    id: header.id,
                    system_name: header.system_name,
                    timeout_ms: header.timeout_ms,
                })
            }
            JournalEvent::Observed(original_observation) => {
                let poll = self.anonymize_poll(&original_observation.capture)?;
                let anonymized_observation =
                    store_observation(&mut self.recorder, &poll, self.previous_diagnosis.as_ref())?;
                self.previous_diagnosis = Some(poll.diagnosis);
                JournalEvent::Observed(Observation { verdict: original_observation.verdict, ..anonymized_observation })
            }
            JournalEvent::Imported(ImportedCapture { peer_observation, merged_observation, observed_at, .. }) => {
                let mut anonymize_observation = |original_observation: Observation| {
                    let poll = self.anonymize_poll(&original_observation.capture)?;
                    anyhow::Ok(store_observation(&mut self.recorder, &poll, None)?)
                };
                JournalEvent::Imported(ImportedCapture {
                    observed_at,
                    source: "a colleague's archive".into(),
                    peer_observation: anonymize_observation(peer_observation)?,
                    merged_observation: merged_observation.map(anonymize_observation).transpose()?,
                })
            }
            JournalEvent::Collected(collection_entry) => {
                let mut collection_entry: CollectionEntry =
                    self.anonymize_value(&CollectionEntry { file: None, ..*collection_entry })?;
                if let CollectedItem::Log(log) = &mut collection_entry.item {
                    log.events.iter_mut().for_each(|event| event.text.clear());
                }
                JournalEvent::Collected(collection_entry.into())
            }
            JournalEvent::ActionFinished { job, title, is_success, summary, .. } => {
                self.anonymize_value(&JournalEvent::ActionFinished { job, title, is_success, summary, output: None })?
            }
            event => self.anonymize_value(&event)?,
        })
    }

    fn anonymize_poll(&mut self, capture_name: &BlobName) -> anyhow::Result<PollResult> {
        let PollResult { capture: Capture { mut context, exchanges }, diagnosis } =
            self.recording.replay_poll(capture_name)?;
        self.register_pseudonyms(&diagnosis);
        context.connection_options =
            ConnectionOptions { is_insecure: context.connection_options.is_insecure, ..ConnectionOptions::default() };
        let context = self.anonymize_value(&context)?;
        let anonymize_exchange = |mut exchange: Exchange| {
            let request = &mut exchange.probe_request;
            (request.endpoint, request.request_key) =
                (self.anonymize_value(&request.endpoint)?, self.pseudonyms.anonymize_text(&request.request_key));
            request.request = self.anonymize_value(&request.request)?;
            exchange.outcome = match exchange.outcome {
                RequestOutcome::Response { status, body } => {
                    RequestOutcome::Response { status, body: self.pseudonyms.anonymize_response(&body).into() }
                }
                RequestOutcome::Failed(TransportFailure { stage, .. }) => {
                    RequestOutcome::new_failure(stage, serde_json::from_value::<String>(serde_json::to_value(stage)?)?)
                }
            };
            anyhow::Ok(exchange)
        };
        let exchanges = exchanges.into_iter().map(anonymize_exchange).collect::<anyhow::Result<_>>()?;
        let poll = PollResult::replay_capture(self.recording.system, Capture { context, exchanges });
        let (original_verdict, anonymized_verdict) = (diagnosis.verdict, poll.diagnosis.verdict);
        ensure!(
            original_verdict == anonymized_verdict,
            RuntimeError(format!(
                "anonymization would change the verdict from {original_verdict} to {anonymized_verdict}"
            ))
        );
        Ok(poll)
    }

    fn anonymize_value<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> anyhow::Result<T> {
        Ok(serde_json::from_value(self.anonymize_field("", serde_json::to_value(value)?))?)
    }

    /// Anonymizes `value` according to the field `field_name`. Unlisted fields get pseudonyms, so a new field cannot
    /// leak.
    fn anonymize_field(&mut self, field_name: &str, value: Value) -> Value {
        match value {
            Value::Object(_) if field_name == "facts" => self.pseudonyms.anonymize_json(value),
            Value::Object(json_object) => {
                let is_request = json_object.contains_key("method") || json_object.contains_key("database");
                let anonymize_entry = |(key, value): (String, Value)| match key.as_str() {
                    _ if NAME_KEYED_FIELDS.contains(&field_name) => {
                        (self.pseudonyms.anonymize_text(&key), self.pseudonyms.anonymize_json(value))
                    }
                    "path" | "command" if is_request => (key, self.pseudonyms.anonymize_json(value)),
                    "text" if field_name == "blockers" => (key, self.anonymize_field("says", value)),
                    _ => (key.clone(), self.anonymize_field(&key, value)),
                };
                json_object.into_iter().map(anonymize_entry).collect()
            }
            Value::Array(items) => items.into_iter().map(|item| self.anonymize_field(field_name, item)).collect(),
            Value::String(_) if ENUM_FIELDS.contains(&field_name) => value,
            Value::String(_) if FREE_TEXT_FIELDS.contains(&field_name) => OMITTED_PLACEHOLDER.into(),
            Value::String(text) if GENERATED_TEXT_FIELDS.contains(&field_name) => self
                .pseudonyms
                .anonymize_generated_text(&text, &self.allowed_words)
                .unwrap_or(OMITTED_PLACEHOLDER.into())
                .into(),
            other_value => self.pseudonyms.anonymize_json(other_value),
        }
    }
}
