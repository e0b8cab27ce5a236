//! Rebuilds a session at one journal entry. The session has no recorder and no network access.

use super::{IncidentSession, RecordedIncident};
use crate::{
    app::connection::{ClusterConnection, IncidentConfig},
    engine::{
        incident::{Incident, SequencedPoll},
        runbook::Runbook,
    },
    model::{
        event::JournalEvent,
        records::RecordSource,
        request::{FailureStage, RequestOutcome, TransportRequest, UtcTime},
    },
    salvage::{RecordStore, StoreProvider},
    transport::Transport,
};
use futures_util::{FutureExt, future::BoxFuture};
use std::{sync::Arc, time::Duration};

const REPLAY_ERROR: &str = "a replay cannot send requests to nodes";

struct ReplayTransport(UtcTime);

impl Transport for ReplayTransport {
    fn send_request(&self, _: TransportRequest, _: Duration) -> BoxFuture<'static, RequestOutcome> {
        std::future::ready(RequestOutcome::new_failure(FailureStage::Local, REPLAY_ERROR)).boxed()
    }

    fn get_current_time(&self) -> UtcTime {
        self.0
    }

    fn sleep_for(&self, _: Duration) -> BoxFuture<'static, ()> {
        std::future::pending().boxed()
    }
}

#[async_trait::async_trait]
impl StoreProvider for ReplayTransport {
    async fn open_store(&self, _: &RecordSource) -> anyhow::Result<Arc<dyn RecordStore>> {
        anyhow::bail!(REPLAY_ERROR)
    }
}

impl ClusterConnection {
    pub fn from_replay_time(replay_time: UtcTime) -> Self {
        Self {
            transport: Arc::new(ReplayTransport(replay_time)),
            store_provider: Arc::new(ReplayTransport(replay_time)),
        }
    }
}

impl RecordedIncident {
    /// Lists the indices into `entries` at which a replay stops: the first poll, and each later timeline entry.
    pub fn list_replay_indices(&self) -> Vec<usize> {
        let timeline_seqs: std::collections::HashSet<u64> =
            self.incident.timeline.iter().map(|timeline_entry| timeline_entry.journal_seq).collect();
        let first_index =
            self.entries.iter().position(|entry| matches!(entry.event, JournalEvent::Observed(_))).unwrap_or(0);
        let indices = (first_index..self.entries.len())
            .filter(|&index| timeline_seqs.contains(&self.entries[index].sequence_number) || index == first_index);
        // Include the entries that the engine derived from the entry at `index` in the same replay step.
        let skip_derived_entries = |index: usize| {
            index
                + self.entries[index + 1..]
                    .iter()
                    .take_while(|entry| {
                        matches!(entry.event, JournalEvent::Planned { .. } | JournalEvent::CommandShown(_))
                    })
                    .count()
        };
        indices.map(skip_derived_entries).collect()
    }

    pub fn rebuild_session(&self, entry_index: usize) -> anyhow::Result<IncidentSession> {
        let entries = &self.entries[..=entry_index];
        let incident = Incident::from_entries(entries)?;
        let header = &incident.header;
        let stored_runbook = self.load_stored_runbook()?;
        let can_show_task = stored_runbook.is_some();
        let runbook = stored_runbook.map_or_else(|| Runbook::load_built_in_runbook(self.system), Ok)?;
        let config = IncidentConfig {
            options: header.options.clone(),
            connection_options: header.connection_options.clone(),
            ..IncidentConfig::default()
        };
        let latest_poll = incident
            .last_capture
            .as_ref()
            .map(|capture_name| self.replay_poll(capture_name))
            .transpose()?
            .map(|poll| SequencedPoll::new(poll, incident.last_seq));
        let connection = ClusterConnection::from_replay_time(entries[entry_index].timestamp);
        let mut session = IncidentSession {
            latest_poll,
            ..IncidentSession::new(self.bundle.get_directory().into(), incident, runbook, config, connection)
        };
        session.current_job =
            session.get_evaluator().and_then(|evaluator| evaluator.get_current_job()).filter(|_| can_show_task);
        Ok(session)
    }
}
