//! Runs a session's asynchronous tasks: one poll at a time, check requests, actions and collection.

use super::IncidentSession;
use crate::{
    app::{collect::CollectedFile, poller::Poller},
    engine::incident::{CheckRequest, Job, ProbeKey, ProbeResult, SequencedPoll, UserCommand},
    model::{
        diagnosis::Verdict,
        event::JobId,
        records::RecordOperationResult,
        request::{FailureStage, RequestOutcome, STATUS_REJECTED, TransportRequest},
    },
};
use std::{collections::HashSet, sync::Arc, time::Duration};
use tokio::task::{AbortHandle, JoinSet};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const HEALTHY_POLL_INTERVAL: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const NODE_ACTION_TIMEOUT: Duration = Duration::from_secs(60);
/// Copying a large data directory takes hours.
const HOST_ACTION_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

enum TaskResult {
    PollCompleted(Box<(Poller, SequencedPoll)>),
    FilesCollected(Vec<CollectedFile>),
    PollDelayElapsed(u64),
    ProbeCompleted(ProbeKey, ProbeResult),
    ActionFinished(JobId, TransportRequest, RequestOutcome),
    RecordOperationFinished(JobId, anyhow::Result<Vec<RecordOperationResult>>),
}

pub struct SessionDriver {
    pub session: IncidentSession,
    /// `None` while a poll task owns the poller, so polls never overlap.
    poller: Option<Poller>,
    tasks: JoinSet<TaskResult>,
    /// The task of the running action. Aborting it does not signal a child process.
    running_action: Option<AbortHandle>,
    poll_count: u64,
    is_poll_due: bool,
    /// The checks with a request in flight, and the checks completed since the last poll or user command.
    pending_probes: HashSet<ProbeKey>,
    completed_probes: HashSet<ProbeKey>,
    /// The number of nodes whose collection task is still running.
    pub pending_collection_count: usize,
}

impl SessionDriver {
    pub fn new(session: IncidentSession) -> Self {
        let poller = create_poller(&session);
        Self {
            session,
            poller: Some(poller),
            tasks: JoinSet::new(),
            running_action: None,
            poll_count: 0,
            is_poll_due: true,
            pending_probes: HashSet::new(),
            completed_probes: HashSet::new(),
            pending_collection_count: 0,
        }
    }

    pub fn handle_command(&mut self, command: &UserCommand) -> anyhow::Result<()> {
        self.completed_probes.clear();
        self.session.handle_command(command)?;
        if let Some(abort_handle) = self.running_action.take_if(|_| matches!(command, UserCommand::StopWaiting { .. }))
        {
            abort_handle.abort();
            self.session.read_progress = None;
        }
        Ok(())
    }

    /// Starts collecting logs, configuration and clock offsets. Runs host commands only if `can_run_commands`.
    pub fn start_collection(&mut self, can_run_commands: bool) {
        let Some(collector) = self
            .session
            .create_collector(can_run_commands)
            .filter(|_| self.pending_collection_count == 0)
            .map(Arc::new)
        else {
            return;
        };
        for node_address in collector.list_target_addresses() {
            let collector = collector.clone();
            self.tasks
                .spawn(async move { TaskResult::FilesCollected(collector.collect_node_files(&node_address).await) });
            self.pending_collection_count += 1;
        }
    }

    /// Rewinds a drill to just after journal entry `target_seq`, and aborts all running tasks.
    pub fn rewind_journal(&mut self, target_seq: u64) -> anyhow::Result<()> {
        self.session.rewind_journal(target_seq)?;
        (self.poller, self.tasks, self.is_poll_due) = (Some(create_poller(&self.session)), JoinSet::new(), true);
        self.pending_probes.clear();
        self.completed_probes.clear();
        Ok(())
    }

    /// Waits for one task to finish and applies its result. Cancel-safe.
    pub async fn process_next_result(&mut self) {
        self.dispatch_tasks();
        match self.tasks.join_next().await {
            Some(Ok(TaskResult::PollCompleted(poll_result))) => {
                let (poller, sequenced_poll) = *poll_result;
                // Delay the next poll by the duration of this one, to limit the load on a slow cluster.
                let poll_duration = (self.session.get_current_time() - sequenced_poll.poll.capture.context.started_at)
                    .to_std()
                    .unwrap_or_default();
                let is_healthy = sequenced_poll.poll.diagnosis.verdict == Verdict::Healthy;
                let min_delay = if is_healthy { HEALTHY_POLL_INTERVAL } else { POLL_INTERVAL };
                self.session.apply_poll(sequenced_poll);
                (self.poller, self.is_poll_due) = (Some(poller), false);
                self.completed_probes.clear();
                self.poll_count += 1;
                let (poll_delay, poll_count) = (
                    self.session.connection.transport.sleep_for(poll_duration.clamp(min_delay, 10 * POLL_INTERVAL)),
                    self.poll_count,
                );
                self.tasks.spawn(async move {
                    poll_delay.await;
                    TaskResult::PollDelayElapsed(poll_count)
                });
            }
            Some(Ok(TaskResult::FilesCollected(collected_files))) => {
                self.pending_collection_count -= 1;
                self.session.record_collected_files(collected_files);
            }
            Some(Ok(TaskResult::PollDelayElapsed(poll_count))) => self.is_poll_due |= poll_count == self.poll_count,
            Some(Ok(TaskResult::ProbeCompleted(probe_key, probe_result))) => {
                self.pending_probes.remove(&probe_key);
                if probe_result.journal_seq >= self.session.incident.last_action_seq {
                    self.completed_probes.insert(probe_key);
                }
                self.session.apply_probe_result(probe_key, probe_result);
            }
            // The action finished as `StopWaiting` was handled; the journal already records an unknown outcome.
            Some(Ok(TaskResult::ActionFinished(..))) if self.running_action.is_none() => {}
            Some(Ok(TaskResult::ActionFinished(job_id, request, outcome))) => {
                self.session.apply_action_outcome(job_id, &request, &outcome)
            }
            Some(Ok(TaskResult::RecordOperationFinished(job_id, reports))) => {
                self.session.apply_reports(job_id, reports)
            }
            Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Some(Err(_)) | None => {}
        }
        self.dispatch_tasks();
    }

    fn dispatch_tasks(&mut self) {
        let session = &mut self.session;
        let journal_seq = session.incident.last_seq;
        let is_poll_outdated = session
            .latest_poll
            .as_ref()
            .is_some_and(|sequenced_poll| sequenced_poll.journal_seq < session.incident.last_action_seq);
        if let Some(mut poller) = self.poller.take_if(|_| self.is_poll_due || is_poll_outdated) {
            let down_nodes = session
                .incident
                .recovery_states
                .iter()
                .filter(|(_, recovery_state)| recovery_state.has_planned_downtime || recovery_state.is_separated);
            poller.mark_endpoints_down(
                down_nodes
                    .filter_map(|(node_address, _)| {
                        Some(
                            session
                                .get_diagnosis()
                                .or(session.recorded_diagnosis.as_ref())?
                                .find_node(node_address)?
                                .get_endpoint(),
                        )
                    })
                    .collect(),
            );
            poller.set_baseline(session.incident.baseline.clone());
            poller.set_content_comparison(session.incident.content_comparison.clone());
            self.tasks.spawn(async move {
                let poll = poller.poll_cluster().await;
                TaskResult::PollCompleted(Box::new((poller, SequencedPoll::new(poll, journal_seq))))
            });
        }
        for CheckRequest { key: probe_key, request, timeout } in
            session.current_job.iter().flat_map(|job| job.pending_requests.clone())
        {
            if !self.completed_probes.contains(&probe_key) && self.pending_probes.insert(probe_key) {
                let outcome = session.connection.transport.send_request(request, timeout);
                self.tasks.spawn(async move {
                    TaskResult::ProbeCompleted(probe_key, ProbeResult { journal_seq, outcome: outcome.await })
                });
            }
        }
        match session.pending_action.take() {
            Some((job_id, TransportRequest::RecordOperation(operation))) => {
                let (connection, directory) = (session.connection.clone(), session.get_directory().to_owned());
                let progress = session.read_progress.insert(Default::default()).clone();
                self.running_action = Some(self.tasks.spawn(async move {
                    TaskResult::RecordOperationFinished(
                        job_id,
                        operation
                            .run_operation(&*connection.store_provider, &*connection.transport, &directory, &progress)
                            .await,
                    )
                }));
            }
            Some((job_id, request)) => {
                let transport = session.connection.transport.clone();
                let retry_requests = session.current_job.as_ref().map(|job| list_retry_requests(job, &request));
                let first_outcome = transport.send_request(request.clone(), get_action_timeout(&request));
                self.running_action = Some(self.tasks.spawn(async move {
                    let (mut request, mut outcome) = (request, first_outcome.await);
                    for retry_request in retry_requests.into_iter().flatten() {
                        if !is_retryable(&outcome) {
                            break;
                        }
                        transport.sleep_for(RETRY_INTERVAL).await;
                        request = retry_request;
                        outcome = transport.send_request(request.clone(), get_action_timeout(&request)).await;
                    }
                    TaskResult::ActionFinished(job_id, request, outcome)
                }));
            }
            None => {}
        }
    }
}

fn create_poller(session: &IncidentSession) -> Poller {
    let header = &session.incident.header;
    let (system, poll_timeout) = (session.runbook.system, Duration::from_millis(header.timeout_ms));
    let mut poller =
        Poller::new(session.connection.transport.clone(), system, &header.targets, &session.config, poll_timeout);
    session.recorded_diagnosis.iter().for_each(|diagnosis| poller.cache_nodes(diagnosis));
    poller
}

/// The request of each retry. A node can reject a request for a reason that is local to it and persists, so the retries
/// cycle through the alternatives to `request`.
fn list_retry_requests(job: &Job, request: &TransportRequest) -> impl Iterator<Item = TransportRequest> + use<> {
    let retry_count =
        if request.get_address().is_some() { job.retry_duration.as_secs() / RETRY_INTERVAL.as_secs() } else { 0 };
    job.list_alternative_requests().into_iter().chain([request.clone()]).cycle().take(retry_count as usize)
}

/// Whether the request was rejected or never sent. A request that timed out may still be executing.
fn is_retryable(outcome: &RequestOutcome) -> bool {
    match outcome {
        RequestOutcome::Response { status, .. } => *status >= STATUS_REJECTED,
        RequestOutcome::Failed(failure) => matches!(failure.stage, FailureStage::Refused | FailureStage::Unreachable),
    }
}

fn get_action_timeout(request: &TransportRequest) -> Duration {
    if request.get_address().is_some() { NODE_ACTION_TIMEOUT } else { HOST_ACTION_TIMEOUT }
}
