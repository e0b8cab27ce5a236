//! Converts a `UserCommand` to a journal event, or returns the reason that the command is rejected.

use super::{CheckState, ChoiceError, ChoiceValue, IncidentEvaluator, Job, JobKind, JobPhase, StepState};
use crate::{
    engine::runbook::TaskBody,
    model::{
        diagnosis::Verdict,
        event::{
            CheckRecord, CompletionEffect, IncidentOutcome, JobCompletion, JobId, JobSubject, JournalEvent,
            OutstandingItem, RetainedArtifact, VerificationMethod,
        },
    },
    util::{redact, text::sanitize_text},
};

/// `job` identifies the job that was on screen, so that a key press cannot apply to the next job.
#[derive(Clone, Debug)]
pub enum UserCommand {
    /// Completes the job, attesting every check that cannot be observed.
    Confirm(JobId),
    Run {
        job: JobId,
        user_input: String,
    },
    /// Records the outcome of a running action as unknown, without terminating its process.
    StopWaiting {
        job: JobId,
        reason: String,
    },
    Skip(JobId),
    Override {
        job: JobId,
        reason: String,
    },
    Choose {
        job: JobId,
        value: ChoiceValue,
        reason: String,
    },
    Answer {
        job: JobId,
        text: String,
    },
    AcceptData {
        job: JobId,
        item: OutstandingItem,
        reason: String,
    },
    Note(String),
    SelectPath {
        path: Verdict,
        reason: String,
    },
    ReopenStep {
        step_index: usize,
        reason: String,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum UserCommandError {
    #[error("The text must not be empty.")]
    EmptyText,
    #[error("The incident is closed.")]
    IncidentClosed,
    #[error("The incident state has changed. Review the current task.")]
    StaleJob,
    #[error("Wait for the command to finish, or press o to stop waiting.")]
    ActionRunning,
    #[error("Not every check has passed.")]
    ChecksNotPassed,
    #[error("The app cannot run this now.")]
    NotRunnable,
    #[error("This task is not optional. It can be overridden, with a reason.")]
    NotOptional,
    #[error("The rules are still being checked. Try again in a moment.")]
    RulesPending,
    #[error("There is nothing to override here.")]
    NothingToOverride,
    #[error("Type {expected_text} exactly.")]
    WrongConfirmation { expected_text: String },
    #[error(transparent)]
    Choice(#[from] ChoiceError),
}

/// Masks secrets and control characters in `text` so that it can be journaled. Fails if the result is empty.
pub fn sanitize_user_input(text: &str) -> Result<String, UserCommandError> {
    let text = sanitize_text(redact::mask_free_text(text).trim());
    if text.is_empty() { Err(UserCommandError::EmptyText) } else { Ok(text) }
}

impl IncidentEvaluator<'_> {
    pub fn handle_command(&self, command: &UserCommand) -> Result<JournalEvent, UserCommandError> {
        let get_idle_job = |job_id: &JobId| match self.get_current_job().filter(|job| job.id == *job_id) {
            Some(job) if job.phase == JobPhase::Running => Err(UserCommandError::ActionRunning),
            job => job.ok_or(UserCommandError::StaleJob),
        };
        match command {
            UserCommand::Note(text) => Ok(JournalEvent::NoteAdded { text: sanitize_user_input(text)? }),
            _ if self.incident.outcome.is_some() => Err(UserCommandError::IncidentClosed),
            UserCommand::Confirm(job_id) => match get_idle_job(job_id)? {
                job if job.can_confirm() => self.complete_job(&job, None, None),
                _ => Err(UserCommandError::ChecksNotPassed),
            },
            UserCommand::Run { job, user_input } => match get_idle_job(job)? {
                job if !job.can_run() => Err(UserCommandError::NotRunnable),
                job if user_input.trim() != job.confirmation_text => {
                    Err(UserCommandError::WrongConfirmation { expected_text: job.confirmation_text })
                }
                job => Ok(JournalEvent::RunRequested { job: job.id }),
            },
            UserCommand::StopWaiting { job: job_id, reason } => match self.get_current_job() {
                Some(job) if job.id == *job_id && job.phase == JobPhase::Running => Ok(JournalEvent::OutcomeUnknown {
                    job: job.id,
                    title: job.title,
                    reason: sanitize_user_input(reason)?,
                }),
                _ => Err(UserCommandError::StaleJob),
            },
            UserCommand::Skip(job_id) => match get_idle_job(job_id)? {
                job if job.is_optional => Ok(JournalEvent::Skipped { job: job.id, title: job.title }),
                _ => Err(UserCommandError::NotOptional),
            },
            UserCommand::Override { job, reason } => {
                self.override_gate(get_idle_job(job)?, sanitize_user_input(reason)?)
            }
            UserCommand::Choose { job, value, reason } => {
                let job = get_idle_job(job)?;
                let JobKind::Choice { candidates, .. } = &job.kind else { return Err(UserCommandError::StaleJob) };
                let candidate =
                    candidates.iter().find(|candidate| candidate.value == *value).ok_or(UserCommandError::StaleJob)?;
                candidate.consequence.clone()?;
                self.complete_job(
                    &job,
                    Some(sanitize_user_input(reason)?),
                    Some(CompletionEffect::Choice(candidate.decision.clone())),
                )
            }
            UserCommand::Answer { job, text } => match get_idle_job(job)? {
                job if matches!(job.kind, JobKind::TextInput) => {
                    self.complete_job(&job, Some(sanitize_user_input(text)?), None)
                }
                _ => Err(UserCommandError::StaleJob),
            },
            UserCommand::AcceptData { job, item, reason } => match get_idle_job(job)?.kind {
                JobKind::Close(statement) if statement.list_unaccepted_items().contains(item) => {
                    Ok(JournalEvent::DataAccepted {
                        item: item.clone(),
                        operator: self.incident.data_tracker.operator.clone(),
                        reason: sanitize_user_input(reason)?,
                    })
                }
                _ => Err(UserCommandError::StaleJob),
            },
            UserCommand::SelectPath { .. } | UserCommand::ReopenStep { .. } if self.incident.is_action_running() => {
                Err(UserCommandError::ActionRunning)
            }
            UserCommand::SelectPath { path, reason } => Ok(self.select_path(*path, Some(sanitize_user_input(reason)?))),
            UserCommand::ReopenStep { step_index, reason } => {
                let view = self
                    .list_steps()
                    .into_iter()
                    .find(|view| view.index == *step_index && view.state != StepState::Pending)
                    .ok_or(UserCommandError::StaleJob)?;
                let step_indices = self.get_path().iter().copied().skip_while(|index| index != step_index).collect();
                Ok(JournalEvent::StepReopened {
                    step_label: view.label,
                    step_indices,
                    reason: sanitize_user_input(reason)?,
                })
            }
        }
    }

    /// Overrides the blockers of `job` if it has any, otherwise its unpassed checks. Each needs a separate override.
    fn override_gate(&self, job: Job, reason: String) -> Result<JournalEvent, UserCommandError> {
        match &job.kind {
            _ if !job.blockers.is_empty() => {
                Ok(JournalEvent::Overridden { job: job.id, title: job.title, blockers: job.blockers, reason })
            }
            _ if job.phase == JobPhase::Checking => Err(UserCommandError::RulesPending),
            JobKind::Action(_) | JobKind::Gate | JobKind::Close(_) => {
                self.complete_job_with_method(&job, VerificationMethod::Overridden, Some(reason), None)
            }
            _ => Err(UserCommandError::NothingToOverride),
        }
    }

    fn complete_job(
        &self,
        job: &Job,
        reason: Option<String>,
        effect: Option<CompletionEffect>,
    ) -> Result<JournalEvent, UserCommandError> {
        self.complete_job_with_method(job, VerificationMethod::Attested, reason, effect)
    }

    /// `fallback_method` is recorded for each check that was not observed.
    fn complete_job_with_method(
        &self,
        job: &Job,
        fallback_method: VerificationMethod,
        reason: Option<String>,
        effect: Option<CompletionEffect>,
    ) -> Result<JournalEvent, UserCommandError> {
        let (task, (subject, job_timestamp)) =
            self.get_task(job.id).zip(self.get_subject(job.id)).ok_or(UserCommandError::StaleJob)?;
        let get_method = |state: &CheckState| {
            if *state == CheckState::Observed { VerificationMethod::Observed } else { fallback_method }
        };
        let checks: Vec<CheckRecord> = job
            .checks
            .iter()
            .map(|check| CheckRecord {
                description: check.description.clone(),
                method: get_method(&check.state),
                response_prefix: check.response_prefix.clone(),
            })
            .collect();
        let effect = effect.unwrap_or_else(|| match (&task.body, subject, &job.kind) {
            (_, JobSubject::Fence(fence_index), _) => CompletionEffect::Unfence { fence_index: *fence_index },
            (_, _, JobKind::Action(target)) => CompletionEffect::Action(target.clone()),
            (TaskBody::TextInput(name), ..) => CompletionEffect::Answer { name: name.clone() },
            (TaskBody::Close, ..) if checks.iter().any(|check| check.method != VerificationMethod::Observed) => {
                CompletionEffect::Close { outcome: IncidentOutcome::Unverified }
            }
            (.., JobKind::Close(statement)) if !statement.list_unaccepted_items().is_empty() => {
                CompletionEffect::Close { outcome: IncidentOutcome::DataOutstanding }
            }
            (TaskBody::Close, ..) => CompletionEffect::Close {
                outcome: if self.is_recovery_required() {
                    IncidentOutcome::Recovered
                } else {
                    IncidentOutcome::NoRecoveryNeeded
                },
            },
            _ => CompletionEffect::NoChange,
        });
        let artifact = match &task.body {
            TaskBody::Action(action) => action.artifact_template.as_ref().map(|template| {
                // An overridden command may write to another location than the one in the runbook's template.
                let has_command_override = self
                    .settings
                    .host_commands
                    .is_some_and(|host_commands| host_commands.get_command_override(&action.get_name()).is_some());
                let text = match job.command.iter().flatten().next() {
                    Some(command) if has_command_override => {
                        format!("{}: {}", job.title, redact::mask_free_text(&command.text))
                    }
                    _ => self
                        .runbook
                        .templates
                        .render_text_or_error(&template.text, &self.build_context(subject, &job_timestamp)),
                };
                RetainedArtifact {
                    name: action.get_name(),
                    text,
                    nodes: subject.get_nodes().to_vec(),
                    job_timestamp: job_timestamp.clone(),
                }
            }),
            _ => None,
        };
        Ok(JournalEvent::Completed(JobCompletion {
            job: job.id,
            title: job.title.clone(),
            checks,
            reason,
            effect,
            artifact,
        }))
    }
}
