//! Handles the key actions that apply to the current job in the guide view.

use super::{
    app::TuiApp,
    dialog::{Dialog, InputKind, MenuAction, REASON_PROMPT, TextInputDialog},
    keymap::KeyAction,
};
use crate::engine::incident::{
    CheckState, ChoiceCandidate, ChoiceValue, Job, JobKind, JobPhase, UserCommand, UserCommandError,
};
use itertools::Itertools;

/// The effect of the Enter key on a job in its current state.
#[derive(Clone, Copy, PartialEq)]
pub enum EnterAction {
    Continue,
    Attest,
    Run,
    Choose,
    Answer,
    Wait,
}

pub fn get_enter_action(job: &Job) -> EnterAction {
    let has_run = matches!(job.phase, JobPhase::Finished { .. } | JobPhase::OutcomeUnknown);
    match job.kind {
        JobKind::Choice { .. } => EnterAction::Choose,
        JobKind::TextInput => EnterAction::Answer,
        _ if job.can_run() && !has_run && !job.is_observed() => EnterAction::Run,
        _ if !job.can_confirm() => EnterAction::Wait,
        _ if job.list_checks_to_attest().next().is_some() => EnterAction::Attest,
        _ => EnterAction::Continue,
    }
}

impl TuiApp {
    pub(super) fn handle_job_action(&mut self, action: KeyAction) {
        let Some(job) = self.get_session().current_job.clone() else { return };
        if action == KeyAction::Attest
            && let Some(menu) = build_acceptance_menu(&job)
        {
            return self.dialog = Some(menu);
        }
        let enter_action = match action {
            KeyAction::Submit => get_enter_action(&job),
            KeyAction::RunCommand if job.can_run() => EnterAction::Run,
            KeyAction::RunCommand if !self.get_session().config.can_execute => {
                return self.show_error(
                    "This session is read-only. To run commands, quit and use `quorate resume --execute`.",
                );
            }
            KeyAction::RunCommand => {
                return self.show_error("This task has no command that the app can run now.");
            }
            KeyAction::Attest if job.can_confirm() && job.list_checks_to_attest().next().is_some() => {
                EnterAction::Attest
            }
            KeyAction::Attest => {
                return self.show_error("There is nothing to attest until the automatic checks have passed.");
            }
            KeyAction::SkipTask if is_manual_fence_possible(&job) => {
                return self.dialog = Some(Dialog::ConfirmSkip(job.id));
            }
            KeyAction::SkipTask => return self.submit_command(&UserCommand::Skip(job.id)),
            KeyAction::Override if job.phase == JobPhase::Running => {
                return self.open_input_dialog(InputKind::StopWaiting(job.id));
            }
            KeyAction::Override => return self.open_input_dialog(InputKind::Override(job.id)),
            _ => return,
        };
        self.dialog = match enter_action {
            EnterAction::Continue => return self.submit_command(&UserCommand::Confirm(job.id)),
            EnterAction::Wait if !job.blockers.is_empty() => {
                return self.show_error("A safety rule blocks this task. Press o to override it, with a reason.");
            }
            EnterAction::Wait if job.checks.iter().any(|check| matches!(check.state, CheckState::CheckFailed(_))) => {
                return self.show_error("A check could not run. Fix the cause, or check manually and press o.");
            }
            EnterAction::Wait => {
                return self.show_error("The checks have not passed yet. Polling continues.");
            }
            EnterAction::Attest => {
                Some(Dialog::Attest { job_id: job.id, checks: job.list_checks_to_attest().cloned().collect() })
            }
            EnterAction::Answer => {
                Some(TextInputDialog::new(InputKind::Answer(job.id), &job.title, "", "Your answer:").into())
            }
            EnterAction::Run if job.confirmation_text.is_empty() => {
                return self.submit_command(&UserCommand::Run { job: job.id, user_input: String::new() });
            }
            EnterAction::Run => return self.open_input_dialog(InputKind::Run(job.id)),
            EnterAction::Choose => match self.get_selected_index() {
                Some(index) => {
                    return self
                        .open_input_dialog(InputKind::Choose(job.id, self.list_candidates()[index].value.clone()));
                }
                None => return self.show_error("Select an option first, with the arrow keys."),
            },
        };
    }

    fn open_input_dialog(&mut self, kind: InputKind) {
        match self.build_input_dialog(&kind) {
            Some(Ok(dialog)) => self.dialog = Some(dialog.into()),
            Some(Err(reason)) => self.show_error(reason),
            None => {}
        }
    }

    /// Builds the dialog for `kind` from the current job's state. `None` if `kind` does not refer to the current job.
    pub(super) fn build_input_dialog(&self, kind: &InputKind) -> Option<Result<TextInputDialog, UserCommandError>> {
        let job = self.get_session().current_job.as_ref()?;
        Some(match kind {
            InputKind::Run(job_id) if *job_id == job.id => build_run_dialog(job),
            InputKind::Override(job_id) if *job_id == job.id => build_override_dialog(job),
            InputKind::StopWaiting(job_id) if *job_id == job.id => Ok(TextInputDialog::new(
                kind.clone(),
                "Stop waiting",
                "The outcome is recorded as unknown. A command that has started is not killed, and may still take effect.",
                REASON_PROMPT,
            )),
            InputKind::Choose(job_id, choice) if *job_id == job.id => {
                build_choice_dialog(job, self.list_candidates(), choice)?
            }
            _ => return None,
        })
    }
}

/// Builds a menu of the closing task's unaccepted data items. `None` for another job, or if no item remains.
pub fn build_acceptance_menu(job: &Job) -> Option<Dialog> {
    let JobKind::Close(statement) = &job.kind else { return None };
    let items = statement.list_unaccepted_items().into_iter().map(|item| {
        (
            format!("Accept the loss of {}", item.format_description()),
            MenuAction::PromptForReason(InputKind::AcceptData(job.id, item)),
        )
    });
    let items = items.collect_vec();
    (!items.is_empty()).then_some(Dialog::Menu { title: "Accept outstanding data", items, selected_index: 0 })
}

/// Whether the user may have applied this optional fence manually, in which case skipping would leave it untracked.
fn is_manual_fence_possible(job: &Job) -> bool {
    let is_fence = matches!(&job.kind, JobKind::Action(target) if target.kind.is_fence());
    job.is_optional && is_fence && job.phase == JobPhase::Ready && (!job.can_run() || job.is_observed())
}

fn build_run_dialog(job: &Job) -> Result<TextInputDialog, UserCommandError> {
    let command = job.get_command().and_then(Result::ok).ok_or(UserCommandError::NotRunnable)?;
    let repeat_warning =
        if job.phase == JobPhase::Ready { "" } else { " It was started before; be sure that it is safe to repeat." };
    let (description, prompt) = (
        format!("This runs {}.{repeat_warning}", command.location_label),
        format!("Type {} to run it:", job.confirmation_text),
    );
    Ok(TextInputDialog {
        command: Some(command.text.clone()),
        ..TextInputDialog::new(InputKind::Run(job.id), &job.title, description, prompt)
    })
}

fn build_choice_dialog(
    job: &Job,
    candidates: &[ChoiceCandidate],
    choice: &ChoiceValue,
) -> Option<Result<TextInputDialog, UserCommandError>> {
    let candidate = candidates.iter().find(|candidate| candidate.value == *choice)?;
    let is_against_recommendation =
        !candidate.is_recommended && candidates.iter().any(|other_candidate| other_candidate.is_recommended);
    let warning = if is_against_recommendation { "\nThis is not the recommended side." } else { "" };
    Some(candidate.consequence.clone().map_err(Into::into).map(|consequence| {
        let description = format!("{}. {consequence}{warning}", candidate.label);
        TextInputDialog::new(InputKind::Choose(job.id, choice.clone()), &job.title, description, REASON_PROMPT)
    }))
}

fn build_override_dialog(job: &Job) -> Result<TextInputDialog, UserCommandError> {
    let unverified_checks = job
        .checks
        .iter()
        .filter(|check| check.state != CheckState::Observed)
        .map(|check| &check.description)
        .join("; ");
    let description = match job.blockers.iter().map(|blocker| &blocker.text).join("\n") {
        blockers if !blockers.is_empty() => {
            format!("The command will be offered despite these blockers:\n{blockers}")
        }
        _ if !unverified_checks.is_empty() => {
            format!("The task will count as done without proof of: {unverified_checks}.")
        }
        _ => return Err(UserCommandError::NothingToOverride),
    };
    Ok(TextInputDialog::new(InputKind::Override(job.id), "Override", description, REASON_PROMPT))
}
