//! Adds collected files, user-supplied files and imported bundles to a session.

use super::{IncidentSession, RecordedIncident, store_observation};
use crate::{
    app::collect::{Attachment, CollectedFile, Collector},
    bundle::Bundle,
    engine::merge,
    model::{
        collected::CollectionEntry,
        event::{ImportedCapture, JournalEvent},
        journal::BlobCategory,
    },
    util::text::truncate_line,
};
use anyhow::{Context, ensure};
use std::path::Path;

impl IncidentSession {
    /// Returns `None` until the first poll completes.
    pub(super) fn create_collector(&self, can_run_commands: bool) -> Option<Collector> {
        let cluster_file = self.config.cluster_file.clone().filter(|_| can_run_commands);
        Some(Collector::new(self.connection.clone(), self.runbook.system, self.get_diagnosis()?.clone(), cluster_file))
    }

    pub(super) fn record_collected_files(&mut self, collected_files: Vec<CollectedFile>) {
        let write_result = collected_files.into_iter().try_for_each(|(collection_entry, text)| {
            let blob_name =
                text.map(|text| self.get_recorder()?.store_blob(BlobCategory::Files, text.as_bytes())).transpose()?;
            self.record_event(JournalEvent::Collected(CollectionEntry { file: blob_name, ..collection_entry }.into()))
        });
        self.flush_events(write_result);
    }

    /// Adds a log, a configuration file, or another bundle or archive. Returns a message that describes the result.
    pub fn attach_file(&mut self, attachment: &Attachment) -> anyhow::Result<String> {
        let (path, previous_seq) = (attachment.path, self.incident.last_seq);
        let is_bundle =
            path.is_dir() || [".tar.gz", ".tgz"].iter().any(|extension| path.to_string_lossy().ends_with(extension));
        if is_bundle { self.import_bundle(path) } else { self.attach_text(attachment) }
            .with_context(|| format!("cannot attach {}", path.display()))?;
        let latest_entry = self
            .incident
            .timeline
            .iter()
            .rev()
            .find(|entry| entry.journal_seq > previous_seq && entry.line_number.is_none());
        let message = latest_entry.map_or_else(|| format!("Kept {}", path.display()), |entry| entry.text.clone());
        self.flush_events(Ok(()));
        Ok(message)
    }

    fn attach_text(&mut self, attachment: &Attachment) -> anyhow::Result<()> {
        let diagnosis =
            self.get_diagnosis().or(self.recorded_diagnosis.as_ref()).context("no node has been polled yet")?.clone();
        let recorder = self.recorder.as_mut().context("this is a replay")?;
        let collection_entry =
            attachment.store_redacted_file(recorder, self.runbook.system.log_parser, &diagnosis, &self.incident)?;
        Ok(self.record_event(JournalEvent::Collected(collection_entry.into()))?)
    }

    fn import_bundle(&mut self, path: &Path) -> anyhow::Result<()> {
        self.record_poll()?;
        let (local_incident, peer_incident) = (
            RecordedIncident::from_path(self.get_directory())?,
            RecordedIncident::from_bundle(Bundle::open_bundle_with_logs(path)?)?,
        );
        let header = &peer_incident.incident.header;
        ensure!(
            header.system_name == local_incident.incident.header.system_name,
            "the bundle's system, {}, differs from this incident's",
            header.system_name
        );
        ensure!(header.drill.is_none() && !header.is_anonymized, "the bundle is from a drill, or is anonymized");
        let polls = RecordedIncident::select_concurrent_polls(&[&local_incident, &peer_incident], true)?;
        merge::ensure_single_cluster(&polls)?;
        let time_difference = (polls[0].capture.context.started_at - polls[1].capture.context.started_at).abs();
        let merged_poll = (time_difference <= merge::MAX_CAPTURE_INTERVAL)
            .then(|| merge::merge_polls(local_incident.system, polls.clone()))
            .transpose()?;
        for entry in &peer_incident.entries {
            let JournalEvent::Collected(collection_entry) = &entry.event else { continue };
            if let Some(blob_name) = &collection_entry.file {
                let (stored_name, _) = self.get_recorder()?.store_stream(|output| {
                    Ok(std::io::copy(&mut peer_incident.bundle.open_file(blob_name)?, output)?)
                })?;
                ensure!(
                    stored_name == *blob_name,
                    "{} in the bundle was changed after it was recorded",
                    blob_name.as_str()
                );
            }
            self.record_event(entry.event.clone())?;
        }
        let recorder = self.get_recorder()?;
        let imported_capture = ImportedCapture {
            observed_at: Some(polls[1].capture.context.started_at),
            source: truncate_line(&path.file_name().unwrap_or_default().to_string_lossy(), 100),
            peer_observation: store_observation(recorder, &polls[1], None)?,
            merged_observation: merged_poll.map(|poll| store_observation(recorder, &poll, None)).transpose()?,
        };
        Ok(self.record_event(JournalEvent::Imported(imported_capture))?)
    }
}
