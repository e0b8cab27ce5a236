//! Applies the results of checks, actions and record operations to a session.

use super::IncidentSession;
use crate::{
    engine::incident::{ProbeKey, ProbeResult},
    model::{
        event::{JobId, JournalEvent},
        journal::{BlobCategory, BlobName},
        records::{RecordOperationResult, RecordSource, SalvageDirectory},
        request::{RequestOutcome, STATUS_OK, TransportRequest},
    },
    util::{redact, text::truncate_line},
};

impl IncidentSession {
    pub(super) fn apply_probe_result(&mut self, probe_key: ProbeKey, probe_result: ProbeResult) {
        self.probe_results.insert(probe_key, probe_result);
        self.flush_events(Ok(()));
    }

    pub(super) fn apply_action_outcome(&mut self, job_id: JobId, request: &TransportRequest, outcome: &RequestOutcome) {
        if let (true, RequestOutcome::Failed(failure)) = (outcome.is_timeout(), outcome) {
            let title = self.current_job.as_ref().map(|job| job.title.clone()).unwrap_or_default();
            self.pending_events.push_back(JournalEvent::OutcomeUnknown {
                job: job_id,
                title,
                reason: failure.detail.clone(),
            });
            return self.flush_events(Ok(()));
        }
        let (is_success, summary, output) = match (outcome, request) {
            (RequestOutcome::Failed(failure), _) => (false, failure.to_string(), ""),
            (RequestOutcome::Response { status, body }, TransportRequest::Http(_)) => {
                ((200..300).contains(status), format!("HTTP {status} {}", truncate_line(body, 300)), &**body)
            }
            (RequestOutcome::Response { status, body }, _) if request.get_address().is_some() => {
                (*status == STATUS_OK, truncate_line(body, 300), &**body)
            }
            (RequestOutcome::Response { status, body }, _) => {
                let last_line = body.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default();
                (*status == 0, format!("exit {status} {}", truncate_line(last_line, 300)), &**body)
            }
        };
        let output: Option<BlobName> = Some(output)
            .filter(|text| !text.is_empty())
            .and_then(|text| self.get_recorder().ok()?.store_blob(BlobCategory::Responses, text.as_bytes()).ok());
        self.finish_action(job_id, is_success, &summary, output);
    }

    pub(super) fn apply_reports(&mut self, job_id: JobId, reports: anyhow::Result<Vec<RecordOperationResult>>) {
        self.read_progress = None;
        let failure_message =
            reports.as_ref().err().map(|error| redact::mask_and_truncate_text(&format!("{error:#}"), 300));
        self.pending_events.extend(
            reports
                .into_iter()
                .flatten()
                .map(|report| JournalEvent::RecordOperationFinished { job: Some(job_id), report }),
        );
        self.finish_action(job_id, failure_message.is_none(), &failure_message.unwrap_or_default(), None);
    }

    fn finish_action(&mut self, job_id: JobId, is_success: bool, summary: &str, output: Option<BlobName>) {
        let title = self.current_job.as_ref().map(|job| job.title.clone()).unwrap_or_default();
        self.pending_events.push_back(JournalEvent::ActionFinished {
            job: job_id,
            title,
            is_success,
            summary: summary.trim_end().into(),
            output,
        });
        self.flush_events(Ok(()));
    }

    /// Queues the results of `quorate restore` runs in another process, including reruns after a manual import.
    pub(super) fn detect_external_restores(&mut self) {
        let Some(evaluator) =
            self.get_evaluator().filter(|_| self.read_progress.is_none() && self.pending_events.is_empty())
        else {
            return;
        };
        let forced_identity = RecordSource::find_writable_cluster(evaluator.get_diagnosis())
            .and_then(|target| evaluator.find_forced_identity(&target));
        let events = self.incident.list_loser_salvages().into_iter().filter_map(|summary| {
            let directory = SalvageDirectory::from_name(self.get_directory(), &summary.directory_name);
            let read_totals = |target| directory.read_restore_totals(target).ok().flatten();
            let outcome = read_totals(forced_identity.as_deref()).or_else(|| read_totals(None))?;
            let is_new_outcome = self.incident.restores.get(&summary.directory_name) != Some(&outcome);
            is_new_outcome.then(|| JournalEvent::RecordOperationFinished {
                job: None,
                report: RecordOperationResult::Restored {
                    directory_name: summary.directory_name.clone(),
                    totals: outcome,
                },
            })
        });
        let events: Vec<_> = events.collect();
        self.pending_events.extend(events);
    }
}
