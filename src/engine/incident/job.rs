//! Builds the current job: one task for one subject, with its command, checks and blockers.

use super::{
    CheckRequest, CheckState, CheckView, ChoiceCandidate, DataStatement, IncidentEvaluator,
    commands::{RenderError, RenderResult, RenderedCommand},
    progress::NextWorkItem,
    state::{JobState, RunState},
};
use crate::{
    engine::runbook::{RunbookAction, TaskBody, find_forbidden_reason, list_undeclared_kinds, template::EscapeMode},
    model::{
        action::ActionKind,
        event::{ActionTarget, Blocker, Fence, JobId, JobSubject},
        records::RecordOperationResult,
        request::{SimulatedAction, TransportRequest},
        rule::SafetyRule,
    },
};

#[derive(Clone, Debug)]
pub struct Job {
    pub id: JobId,
    pub title: String,
    pub body_markdown: String,
    /// The 1-based index of this job among the task's subjects, and the subject count.
    pub subject_position: (usize, usize),
    pub is_optional: bool,
    /// The errors from evaluating `when` and `required_when`. If there are any, the job may not apply.
    pub condition_errors: Vec<String>,
    /// Whether the job's salvage found differing records that can be browsed.
    pub has_differences: bool,
    pub kind: JobKind,
    pub phase: JobPhase,
    pub(super) command: RenderResult,
    pub checks: Vec<CheckView>,
    /// The blockers that were not overridden.
    pub blockers: Vec<Blocker>,
    /// The text that the operator must type before quorate executes the command.
    pub confirmation_text: String,
    /// The check requests whose outcomes are required to proceed.
    pub pending_requests: Vec<CheckRequest>,
    pub retry_duration: std::time::Duration,
    /// Whether every earlier gate that requires a recheck has been rechecked.
    pub(super) is_rechecked: bool,
    pub(super) can_execute: bool,
}

#[derive(Clone, Debug)]
pub enum JobKind {
    Read,
    Action(ActionTarget),
    Gate,
    Choice { candidates: Vec<ChoiceCandidate>, is_side_choice: bool },
    Paste(String),
    TextInput,
    Close(Box<DataStatement>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobPhase {
    /// The safety rules are being evaluated against a new poll; the command is not displayed or run yet.
    Checking,
    Ready,
    Running,
    Finished {
        is_success: bool,
        summary: String,
    },
    /// quorate exited or stopped waiting while the command was running.
    OutcomeUnknown,
}

impl Job {
    /// The command, or `None` while the safety rules are being evaluated or block it.
    pub fn get_command(&self) -> Option<Result<&RenderedCommand, &RenderError>> {
        let is_visible = self.phase != JobPhase::Checking && self.blockers.is_empty();
        self.command.as_ref().map(Option::as_ref).transpose().filter(|_| is_visible)
    }

    /// The request that executes the command.
    pub fn into_request(self) -> Option<TransportRequest> {
        self.command.ok()??.request
    }

    /// The requests that a retry can send instead of the command's own.
    pub fn list_alternative_requests(&self) -> Vec<TransportRequest> {
        self.command.iter().flatten().flat_map(|command| command.alternative_requests.clone()).collect()
    }

    pub fn can_run(&self) -> bool {
        self.can_execute
            && self.phase != JobPhase::Running
            && self.get_command().is_some_and(|command| command.is_ok_and(|command| command.request.is_some()))
    }

    pub fn list_checks_to_attest(&self) -> impl Iterator<Item = &CheckView> {
        self.checks.iter().filter(|check| check.state == CheckState::AwaitingAttestation)
    }

    /// Whether the job has at least one observable check, and all of those passed.
    pub fn is_observed(&self) -> bool {
        let mut observable_checks =
            self.checks.iter().filter(|check| check.state != CheckState::AwaitingAttestation).peekable();
        observable_checks.peek().is_some() && observable_checks.all(|check| check.state == CheckState::Observed)
    }

    /// Whether only the operator's confirmation is still required.
    pub fn can_confirm(&self) -> bool {
        let is_attestation_only = self.checks.iter().all(|check| check.state == CheckState::AwaitingAttestation);
        let is_confirmable_kind = !matches!(self.phase, JobPhase::Checking | JobPhase::Running)
            && !matches!(self.kind, JobKind::Choice { .. } | JobKind::TextInput);
        is_confirmable_kind && (self.is_observed() || is_attestation_only && self.blockers.is_empty())
    }
}

fn build_simulated_action(action: &RunbookAction, subject: &JobSubject, is_undo: bool) -> SimulatedAction {
    SimulatedAction { name: action.get_name(), kind: Some(action.kind), is_undo, nodes: subject.get_nodes().to_vec() }
}

impl<'a> IncidentEvaluator<'a> {
    pub fn get_current_job(&self) -> Option<Job> {
        match self.find_next_work()? {
            NextWorkItem::Job(id) => self.build_job(id),
            NextWorkItem::Plan(..) => None,
        }
    }

    pub fn build_data_statement(&self) -> DataStatement {
        self.incident.build_data_statement(self.incident_directory, self.get_diagnosis())
    }

    /// The fence at `index`, and the action that created it.
    pub(super) fn get_fence(&self, index: usize) -> Option<(&'a Fence, &'a RunbookAction)> {
        let fence = self.incident.fences.get(index)?;
        match &self.get_task(fence.source_job)?.body {
            TaskBody::Action(action) => Some((fence, action)),
            _ => None,
        }
    }

    pub(super) fn render_undo_command(
        &self,
        action: &RunbookAction,
        subject: &JobSubject,
        job_timestamp: &str,
    ) -> RenderResult {
        self.render_named_command(
            &action.get_undo_name(),
            &action.undo_command,
            self.find_subject_node(subject),
            &self.build_context(subject, job_timestamp),
        )
    }

    fn render_title(&self, id: JobId) -> Option<String> {
        let (subject, job_timestamp) = self.get_subject(id)?;
        match subject {
            JobSubject::Fence(index) => Some(format!("Undo: {}", self.get_fence(*index)?.0.title)),
            _ => Some(
                self.runbook
                    .templates
                    .render_text_or_error(&self.get_task(id)?.title.text, &self.build_context(subject, &job_timestamp)),
            ),
        }
    }

    fn build_job(&self, id: JobId) -> Option<Job> {
        let (task, (mut subject, job_timestamp)) = self.get_task(id).zip(self.get_subject(id))?;
        let context = self.build_context(subject, &job_timestamp);
        let conditions =
            [&self.runbook.steps[id.step_index].scope.condition, &task.scope.condition, &task.required_condition];
        let condition_errors = conditions
            .into_iter()
            .flatten()
            .filter_map(|condition| self.runbook.evaluate_condition(&condition.text, &context).err())
            .map(|error| error.to_string())
            .collect();
        let render_text = |escape_mode, text: &str| {
            self.runbook
                .templates
                .render_template(escape_mode, text, &context)
                .unwrap_or_else(|error| format!("(Cannot render this template: {error}.)"))
        };
        let (job_kind, command) = match (&task.body, subject) {
            (TaskBody::Action(action), _) => {
                let prepare_command = || {
                    self.render_named_command(
                        &action.get_name(),
                        &action.command,
                        self.find_subject_node(subject),
                        &context,
                    )
                };
                let command = match action.built_in_task {
                    Some(task) => self.render_record_operation(task, subject),
                    None => self.simulate_action(prepare_command(), build_simulated_action(action, subject, false)),
                };
                (JobKind::Action(ActionTarget { kind: action.kind, nodes: subject.get_nodes().to_vec() }), command)
            }
            (TaskBody::Unfence(_), JobSubject::Fence(index)) => {
                let (fence, action) = self.get_fence(*index)?;
                subject = &fence.subject;
                let kind = if fence.is_partition { ActionKind::Heal } else { ActionKind::Other };
                (
                    JobKind::Action(ActionTarget { kind, nodes: subject.get_nodes().to_vec() }),
                    self.simulate_action(
                        self.render_undo_command(action, subject, &fence.job_timestamp),
                        build_simulated_action(action, subject, true),
                    ),
                )
            }
            (TaskBody::Gate(_), _) => (JobKind::Gate, Ok(None)),
            (TaskBody::Choice(choice), _) => {
                let is_side_choice = matches!(choice, crate::engine::runbook::ChoiceSpec::Side);
                (JobKind::Choice { candidates: self.list_candidates(choice), is_side_choice }, Ok(None))
            }
            (TaskBody::Paste { text, is_shell_script }, _) => (
                JobKind::Paste(render_text(
                    if *is_shell_script { EscapeMode::Shell } else { EscapeMode::Text },
                    &text.text,
                )),
                Ok(None),
            ),
            (TaskBody::TextInput(_), _) => (JobKind::TextInput, Ok(None)),
            (TaskBody::Close, _) => (JobKind::Close(self.build_data_statement().into()), Ok(None)),
            (TaskBody::Read | TaskBody::Unfence(_), _) => (JobKind::Read, Ok(None)),
        };
        let is_first_in_step = !self
            .incident
            .jobs
            .iter()
            .any(|(other_id, job_state)| other_id.step_index == id.step_index && job_state.is_completed);
        let intro_markdown =
            if is_first_in_step { self.runbook.steps[id.step_index].intro_markdown.text.as_str() } else { "" };
        let checks = self.list_checks(id);
        let is_read_only = matches!(&command, Ok(Some(RenderedCommand { request: Some(TransportRequest::RecordOperation(operation)), .. })) if operation.is_read_only());
        let mut job = Job {
            id,
            title: self.render_title(id)?,
            body_markdown: render_text(EscapeMode::Markdown, &format!("{intro_markdown}{}", task.body_markdown.text)),
            subject_position: (id.subject_index + 1, self.incident.plans.get(&id.get_position())?.subjects.len()),
            is_optional: task.is_optional
                && task.required_condition.as_ref().is_none_or(|required_condition| {
                    self.runbook.evaluate_condition(&required_condition.text, &context) == Ok(false)
                }),
            has_differences: matches!(self.incident.jobs.get(&id), Some(JobState { operation_result: Some(RecordOperationResult::Salvaged(summary)), .. }) if summary.counts.count_differences() > 0),
            condition_errors,
            phase: JobPhase::Ready,
            pending_requests: checks.iter().filter_map(|check| check.pending_request.clone()).collect(),
            blockers: Vec::new(),
            confirmation_text: self
                .find_subject_node(subject)
                .map(|node| node.get_name())
                .or(self.get_diagnosis().cluster_name.as_deref())
                .unwrap_or("yes")
                .into(),
            retry_duration: if let TaskBody::Action(action) = &task.body {
                action.retry_duration
            } else {
                Default::default()
            },
            is_rechecked: true,
            can_execute: self.settings.can_execute || is_read_only,
            kind: job_kind,
            command,
            checks,
        };
        // Read-only operations, and manual actions simulated in a drill, have no command to confirm.
        if job.command.iter().flatten().any(|command| command.location_label.is_empty()) {
            job.confirmation_text.clear();
        }
        self.apply_rules(&mut job, &self.incident.jobs.get(&id).cloned().unwrap_or_default());
        Some(job)
    }

    /// The blockers of the action kinds inferred from `name` and `script`, other than `target.kind`.
    fn list_inferred_blockers(&self, target: &ActionTarget, name: &str, script: &str) -> Vec<Blocker> {
        let is_running =
            !target.nodes.is_empty() && target.nodes.iter().all(|node| self.get_responding_node(node).is_some());
        let has_stop_command = ["restart", "stop", "kill", "delete"].iter().any(|verb| script.contains(verb));
        list_undeclared_kinds(target.kind, name, script)
            .into_iter()
            // On a running node, a start without a stop can only refer to another service, such as a proxy.
            .filter(|&kind| {
                !(kind == ActionKind::StartWithData && is_running && !has_stop_command && !script.is_empty())
            })
            .flat_map(|kind| self.list_blockers(&ActionTarget { kind, nodes: target.nodes.clone() }))
            .collect()
    }

    fn apply_rules(&self, job: &mut Job, job_state: &JobState) {
        let body = self.get_task(job.id).map(|task| &task.body);
        if let (JobKind::Paste(script), Some(TaskBody::Paste { is_shell_script: true, .. })) = (&mut job.kind, body) {
            let nodes = self.get_subject(job.id).map(|(subject, _)| subject.get_nodes().to_vec()).unwrap_or_default();
            job.blockers = self.list_inferred_blockers(&ActionTarget { kind: ActionKind::Other, nodes }, "", script);
            job.blockers.retain(|blocker| !job_state.overridden_blockers.contains(blocker));
            if !job.blockers.is_empty() {
                script.clear();
            }
        }
        let JobKind::Action(target) = &job.kind else { return };
        job.phase = match &job_state.run_state {
            RunState::NotRequested if job_state.shown_command.is_some() => JobPhase::Ready,
            RunState::NotRequested | RunState::Requested => JobPhase::Checking,
            RunState::Running => JobPhase::Running,
            RunState::Finished { is_success, summary } => {
                JobPhase::Finished { is_success: *is_success, summary: summary.clone() }
            }
            RunState::OutcomeUnknown => JobPhase::OutcomeUnknown,
        };
        job.blockers = self.list_blockers(target);
        let script = job
            .command
            .iter()
            .flatten()
            .filter(|command| !command.location_label.is_empty())
            .map(|command| command.text.as_str())
            .next();
        let name = if let Some(TaskBody::Action(action)) = body { action.get_name() } else { String::new() };
        for blocker in self.list_inferred_blockers(target, &name, script.unwrap_or_default()) {
            if !job.blockers.contains(&blocker) {
                job.blockers.push(blocker);
            }
        }
        if let Some(reason) =
            script.and_then(|script| find_forbidden_reason(self.runbook.system.spec.forbidden_commands, script))
        {
            job.blockers
                .push(Blocker { rule: SafetyRule::Forbidden, text: format!("This command is not allowed: {reason}.") });
        }
        if matches!(job.phase, JobPhase::Checking | JobPhase::Running) {
            job.pending_requests.clear();
        }
        // Once the action may have started, the action itself can invalidate the results of earlier gates.
        if job.phase == JobPhase::Checking && !job_state.has_run {
            self.recheck_gates(job, job_state.run_state == RunState::Requested);
        }
        job.blockers.retain(|blocker| !job_state.overridden_blockers.contains(blocker));
    }

    fn recheck_gates(&self, job: &mut Job, is_run_requested: bool) {
        for (earlier_job, observed_indices) in
            self.incident.passed_checks.iter().filter(|(_, observed_indices)| !observed_indices.is_empty())
        {
            let checks = self.list_checks(*earlier_job);
            for check in observed_indices.iter().filter_map(|&index| checks.get(index)) {
                // A host check can read a whole disk, so it is repeated only when a run is requested.
                if !is_run_requested
                    && matches!(
                        check.pending_request,
                        Some(CheckRequest { request: TransportRequest::Command { .. }, .. })
                    )
                {
                    continue;
                }
                job.pending_requests.extend(check.pending_request.clone());
                let failure_text = match &check.state {
                    CheckState::Unmet(_) => "no longer holds".into(),
                    CheckState::CheckFailed(cause) => format!("could not be checked again ({cause})"),
                    CheckState::Pending => {
                        job.is_rechecked = false;
                        continue;
                    }
                    CheckState::Observed | CheckState::AwaitingAttestation => continue,
                };
                let title = self.render_title(*earlier_job).unwrap_or_default();
                let text = format!("The earlier check \"{title}\" {failure_text}. Press b to go back.");
                job.blockers.push(Blocker { rule: SafetyRule::Recheck, text });
                break;
            }
        }
    }
}
