//! An open incident: the engine state, the bundle that records it, and the latest poll.

mod attachments;
mod changes;
mod driver;
mod outcomes;
mod recorded_incident;
mod replay;
pub mod store;

pub use driver::SessionDriver;
pub use recorded_incident::RecordedIncident;

use super::connection::{ClusterConnection, IncidentConfig};
use crate::{
    bundle::{self, BundleRecorder},
    engine::{
        incident::{
            Incident, IncidentEvaluator, Job, ProbeKey, ProbeResult, SequencedPoll, UserCommand, sanitize_user_input,
        },
        poll::PollResult,
        runbook::Runbook,
    },
    model::{
        address::{Address, Endpoint},
        diagnosis::{Baseline, Diagnosis},
        event::{
            CompetingHistory, DrillMetadata, DrillNoteKind, Fence, IncidentHeader, JobId, JournalEvent, Observation,
        },
        journal::{BlobCategory, JournalEntry},
        request::{TransportRequest, UtcTime},
        view::NodeStatus,
    },
    salvage::ReadProgress,
    util::{redact, text::truncate_line},
};
use anyhow::{Context, anyhow, bail};
use std::{
    collections::{HashMap, VecDeque},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

/// A poll is recorded at this interval even without changes, as evidence that polling continued.
const HEARTBEAT_INTERVAL: chrono::Duration = chrono::Duration::minutes(10);
const HISTORY_LENGTH: usize = 30;

/// The parameters of a new incident.
pub struct SessionOptions {
    pub targets: Vec<Endpoint>,
    pub cluster_file_path: Option<PathBuf>,
    pub poll_timeout: std::time::Duration,
    pub drill_metadata: Option<DrillMetadata>,
}

pub struct IncidentSession {
    pub incident: Incident,
    pub runbook: Runbook,
    pub config: IncidentConfig,
    pub latest_poll: Option<SequencedPoll>,
    /// The current job, recomputed after every change.
    pub current_job: Option<Job>,
    /// Each node's status in the last `HISTORY_LENGTH` polls, oldest first.
    pub status_history: HashMap<Address, VecDeque<NodeStatus>>,
    /// The last error from writing the bundle. Cleared when a write succeeds.
    pub write_error: Option<String>,
    /// The progress of the running record operation (salvage, restore or comparison), if any.
    pub read_progress: Option<Arc<ReadProgress>>,
    connection: ClusterConnection,
    directory: PathBuf,
    /// `None` in a replay.
    recorder: Option<BundleRecorder>,
    probe_results: HashMap<ProbeKey, ProbeResult>,
    /// The last diagnosis in the journal, and whether `latest_poll` is in the journal.
    recorded_diagnosis: Option<Diagnosis>,
    is_poll_recorded: bool,
    /// An action whose start is in the journal, and that the driver has yet to send.
    pending_action: Option<(JobId, TransportRequest)>,
    /// Events not yet written to the journal. They stay queued after a write error.
    pending_events: VecDeque<JournalEvent>,
}

impl IncidentSession {
    pub fn create_incident(
        directory: &Path,
        session_options: SessionOptions,
        runbook: Runbook,
        config: IncidentConfig,
        connection: ClusterConnection,
    ) -> anyhow::Result<Self> {
        let mut recorder = BundleRecorder::create_bundle(directory)?;
        let now = connection.transport.get_current_time();
        let (runbook_source, masked_runbook) = runbook.mask_source();
        let write_header = |recorder: &mut BundleRecorder| {
            let header = IncidentHeader {
                format_version: bundle::FORMAT_VERSION,
                tool_version: concat!("quorate ", env!("CARGO_PKG_VERSION")).into(),
                id: now.format("%Y%m%d-%H%M%S").to_string(),
                system_name: runbook.system.spec.name.into(),
                targets: session_options.targets,
                user: config.auth_options.user.clone(),
                token_kind: config.auth_options.token_kind,
                connection_options: config.connection_options.clone(),
                options: config.options.clone(),
                cluster_file: session_options.cluster_file_path,
                drill: session_options.drill_metadata,
                is_anonymized: false,
                timeout_ms: session_options.poll_timeout.as_millis().try_into().unwrap_or(u64::MAX),
                runbook: recorder.store_blob(BlobCategory::Runbook, runbook_source.as_bytes())?,
                masked_runbook,
            };
            recorder.append_entry(now, JournalEvent::Opened(header))
        };
        let first_entry =
            write_header(&mut recorder).with_context(|| format!("cannot write to {}", directory.display()))?;
        Self::attach_recorder(recorder, Incident::from_entries(&[first_entry])?, runbook, config, connection)
    }

    /// Reopens the incident in `directory`. `load_inputs` builds the session's inputs from the recording.
    pub async fn resume_incident(
        directory: &Path,
        load_inputs: impl AsyncFnOnce(&RecordedIncident) -> anyhow::Result<(Runbook, IncidentConfig, ClusterConnection)>,
    ) -> anyhow::Result<Self> {
        let recorder = BundleRecorder::resume_bundle(directory)?;
        let recording = RecordedIncident::from_path(directory)?;
        let (runbook, config, connection) = load_inputs(&recording).await?;
        let last_poll = recording.incident.last_capture.as_ref().map(|name| recording.replay_poll(name)).transpose()?;
        let session = Self::attach_recorder(recorder, recording.incident, runbook, config, connection)?;
        Ok(Self { recorded_diagnosis: last_poll.map(|poll| poll.diagnosis), ..session })
    }

    fn attach_recorder(
        recorder: BundleRecorder,
        incident: Incident,
        runbook: Runbook,
        config: IncidentConfig,
        connection: ClusterConnection,
    ) -> anyhow::Result<Self> {
        let operator = ["SUDO_USER", "USER"]
            .iter()
            .find_map(|variable_name| std::env::var(variable_name).ok())
            .unwrap_or_else(|| "An engineer".into());
        let attach_event =
            JournalEvent::Attached { operator: truncate_line(&operator, 64), should_execute: config.can_execute };
        let directory = recorder.get_directory().into();
        let mut session =
            Self { recorder: Some(recorder), ..Self::new(directory, incident, runbook, config, connection) };
        session
            .record_event(attach_event)
            .with_context(|| format!("cannot write to {}", session.get_directory().display()))?;
        Ok(session)
    }

    fn new(
        directory: PathBuf,
        incident: Incident,
        runbook: Runbook,
        config: IncidentConfig,
        connection: ClusterConnection,
    ) -> Self {
        Self {
            incident,
            runbook,
            config,
            latest_poll: None,
            current_job: None,
            status_history: HashMap::new(),
            write_error: None,
            read_progress: None,
            connection,
            directory,
            recorder: None,
            probe_results: HashMap::new(),
            recorded_diagnosis: None,
            is_poll_recorded: false,
            pending_action: None,
            pending_events: VecDeque::new(),
        }
    }

    pub fn get_directory(&self) -> &Path {
        &self.directory
    }

    /// Returns the undo command of the fence at `fence_index`. If the journal's text has masked secrets, renders the
    /// command again.
    pub fn get_fence_undo_command(&self, fence_index: usize, fence: &Fence) -> anyhow::Result<String> {
        if !fence.is_undo_masked() {
            return Ok(fence.undo_command.clone());
        }
        let evaluator = self.get_evaluator().filter(|_| !self.is_replay());
        evaluator.and_then(|evaluator| evaluator.render_fence_undo(fence_index)).with_context(|| {
            format!(
                "The undo of `{}` was masked in the journal; take it from the cluster file or the runbook.",
                fence.name
            )
        })
    }

    pub fn is_replay(&self) -> bool {
        self.recorder.is_none()
    }

    fn get_recorder(&mut self) -> io::Result<&mut BundleRecorder> {
        self.recorder.as_mut().ok_or_else(|| io::Error::other("this is a replay"))
    }

    pub fn get_current_time(&self) -> UtcTime {
        self.connection.transport.get_current_time()
    }

    pub fn get_diagnosis(&self) -> Option<&Diagnosis> {
        self.latest_poll.as_ref().map(|latest_poll| &latest_poll.poll.diagnosis)
    }

    /// Returns `None` until the first poll completes.
    pub fn get_evaluator(&self) -> Option<IncidentEvaluator<'_>> {
        Some(IncidentEvaluator {
            incident: &self.incident,
            runbook: &self.runbook,
            settings: self.config.get_engine_settings(),
            latest_poll: self.latest_poll.as_ref()?,
            probe_results: &self.probe_results,
            now: self.get_current_time(),
            incident_directory: self.get_directory(),
        })
    }

    /// Records `command` in the journal. On `Ok`, the entry is on disk.
    pub fn handle_command(&mut self, command: &UserCommand) -> anyhow::Result<()> {
        let event = match (command, self.get_evaluator()) {
            (UserCommand::Note(text), _) => JournalEvent::NoteAdded { text: sanitize_user_input(text)? },
            (_, Some(evaluator)) => evaluator.handle_command(command)?,
            (_, None) => bail!("No node has been polled yet."),
        };
        // Record the poll on which the command is based before the command.
        let write_result = self.record_poll().and_then(|()| self.record_event(event));
        let result = write_result.as_ref().map(|_| ()).map_err(|error| anyhow!("Not recorded: {error}."));
        self.flush_events(write_result);
        result
    }

    /// Records an informational `event`, such as a drill inject.
    pub fn record_annotation(&mut self, event: JournalEvent) {
        let write_result = self.record_event(event);
        self.flush_events(write_result);
    }

    /// Records `text`, which may come from a user's drill file, with its secrets masked.
    pub fn record_drill_note(&mut self, kind: DrillNoteKind, text: &str) {
        self.record_annotation(JournalEvent::Drill { kind, text: redact::mask_free_text(text) });
    }

    fn rewind_journal(&mut self, target_seq: u64) -> anyhow::Result<()> {
        self.record_event(JournalEvent::Rewound { target_seq })?;
        self.incident = RecordedIncident::from_path(self.get_directory())?.incident;
        (self.latest_poll, self.current_job, self.recorded_diagnosis, self.pending_action, self.pending_events) =
            Default::default();
        self.probe_results.clear();
        self.read_progress = None;
        Ok(())
    }

    pub fn apply_poll(&mut self, latest_poll: SequencedPoll) {
        let poll = &latest_poll.poll;
        for node in &poll.diagnosis.nodes {
            let status_history = self.status_history.entry(node.address.clone()).or_default();
            status_history.drain(..(status_history.len() + 1).saturating_sub(HISTORY_LENGTH));
            status_history.push_back(node.status);
        }
        let should_record_poll = self.recorded_diagnosis.as_ref().is_none_or(|recorded| {
            poll.diagnosis.polled_at - recorded.polled_at >= HEARTBEAT_INTERVAL
                || changes::has_changes(recorded, &poll.diagnosis)
        });
        (self.latest_poll, self.is_poll_recorded) = (Some(latest_poll), false);
        self.detect_external_restores();
        let write_result = if self.write_error.is_some() || should_record_poll && self.incident.outcome.is_none() {
            self.record_poll()
        } else {
            Ok(())
        };
        self.flush_events(write_result);
    }

    /// Records pending and derived events if `write_result` is `Ok`, then updates `write_error` and `current_job`.
    fn flush_events(&mut self, write_result: io::Result<()>) {
        let previous_seq = self.incident.last_seq;
        match write_result.and_then(|()| self.record_derived_events()) {
            Err(error) => {
                self.write_error =
                    Some(format!("evidence cannot be written to {}: {error}", self.get_directory().display()))
            }
            Ok(()) if self.is_poll_recorded || self.incident.last_seq > previous_seq => self.write_error = None,
            Ok(()) => {}
        }
        self.current_job = self.get_evaluator().and_then(|evaluator| evaluator.get_current_job());
    }

    fn record_derived_events(&mut self) -> io::Result<()> {
        while let Some(event) = self.pending_events.front().cloned() {
            self.record_event(event)?;
            self.pending_events.pop_front();
        }
        while let Some(event) = self.get_evaluator().and_then(|evaluator| evaluator.derive_next_event()) {
            let pending_action = match &event {
                JournalEvent::ActionStarted { job: job_id, title, .. } => Some((
                    *job_id,
                    title.clone(),
                    self.get_evaluator().and_then(|evaluator| evaluator.get_current_job()?.into_request()),
                )),
                _ => None,
            };
            if !matches!(event, JournalEvent::Planned { .. }) {
                self.record_poll()?;
            }
            self.record_event(event)?;
            match pending_action {
                Some((job_id, _, Some(request))) => self.pending_action = Some((job_id, request)),
                Some((job_id, title, None)) => self.record_event(JournalEvent::ActionFinished {
                    job: job_id,
                    title,
                    is_success: false,
                    summary: "nothing was run: the cluster has just changed".into(),
                    output: None,
                })?,
                None => {}
            }
        }
        Ok(())
    }

    fn record_poll(&mut self) -> io::Result<()> {
        let (Some(SequencedPoll { poll, .. }), Some(recorder), false) =
            (&self.latest_poll, &mut self.recorder, self.is_poll_recorded)
        else {
            return Ok(());
        };
        let (observation, diagnosis) =
            (store_observation(recorder, poll, self.recorded_diagnosis.as_ref())?, poll.diagnosis.clone());
        self.record_event(JournalEvent::Observed(observation))?;
        (self.recorded_diagnosis, self.is_poll_recorded) = (Some(diagnosis), true);
        Ok(())
    }

    fn record_event(&mut self, event: JournalEvent) -> io::Result<()> {
        let now = self.get_current_time();
        let entry: JournalEntry<JournalEvent> = self.get_recorder()?.append_entry(now, event)?;
        self.incident.apply_entry(&entry);
        Ok(())
    }
}

/// Stores the poll's capture in the bundle. Returns the observation for the caller to append to the journal.
pub fn store_observation(
    recorder: &mut BundleRecorder,
    PollResult { capture, diagnosis }: &PollResult,
    previous_diagnosis: Option<&Diagnosis>,
) -> io::Result<Observation> {
    Ok(Observation {
        capture: recorder.store_capture(capture)?,
        verdict: diagnosis.verdict,
        summary: diagnosis.summary.clone(),
        changes: previous_diagnosis
            .map(|previous_diagnosis| changes::list_changes(previous_diagnosis, diagnosis))
            .unwrap_or_default(),
        competing_histories: diagnosis
            .sides
            .iter()
            .filter(|_| diagnosis.verdict.has_competing_histories())
            .map(CompetingHistory::from)
            .collect(),
        baseline: Baseline::from_diagnosis(diagnosis),
    })
}
