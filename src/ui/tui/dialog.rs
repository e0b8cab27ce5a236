//! Modal dialogs: their state and input handling. Most confirm a command before it is written to the journal.

use super::{
    app::{TerminalRequest, TuiApp},
    keymap::{self, KeyAction, KeyContext},
};
use crate::{
    engine::incident::{CheckView, ChoiceValue, UserCommand},
    model::{
        diagnosis::Verdict,
        event::{JobId, OutstandingItem},
    },
    simulator::DrillOperation,
};
use crossterm::event::Event;
use itertools::Itertools;
use tui_input::Input;

pub enum Dialog {
    Help {
        scroll_position: usize,
    },
    Attest {
        job_id: JobId,
        checks: Vec<CheckView>,
    },
    TextInput(Box<TextInputDialog>),
    Menu {
        title: &'static str,
        items: Vec<(String, MenuAction)>,
        selected_index: usize,
    },
    ConfirmQuit,
    ConfirmSkip(JobId),
    /// A drill's briefing or hint.
    Message {
        title: String,
        text: String,
        should_pause_clock: bool,
    },
    Debrief {
        scroll_position: usize,
    },
}

impl Dialog {
    pub fn get_key_context(&self) -> KeyContext {
        match self {
            Self::Help { .. } | Self::Debrief { .. } => KeyContext::ScrollDialog,
            Self::Attest { .. } => KeyContext::AttestDialog,
            Self::TextInput(_) => KeyContext::InputDialog,
            Self::Menu { .. } => KeyContext::MenuDialog,
            Self::ConfirmQuit => KeyContext::QuitDialog,
            Self::ConfirmSkip(_) => KeyContext::SkipDialog,
            Self::Message { .. } => KeyContext::MessageDialog,
        }
    }
}

pub struct TextInputDialog {
    pub kind: InputKind,
    pub title: String,
    pub description: String,
    pub command: Option<String>,
    pub prompt: String,
    pub input: Input,
    pub error: Option<String>,
}

pub enum MenuAction {
    /// Opens a text input dialog for the reason, which then submits the command.
    PromptForReason(InputKind),
    ManualOperation(DrillOperation),
}

/// The purpose of a text input dialog, which determines the command that it submits.
#[derive(Clone)]
pub enum InputKind {
    Note,
    Attach,
    Run(JobId),
    Override(JobId),
    StopWaiting(JobId),
    Choose(JobId, ChoiceValue),
    Answer(JobId),
    AcceptData(JobId, OutstandingItem),
    SelectPath(Verdict),
    ReopenStep(usize),
}

impl InputKind {
    fn to_user_command(&self, text: String) -> Option<UserCommand> {
        Some(match self.clone() {
            Self::Attach => return None,
            Self::Note => UserCommand::Note(text),
            Self::Run(job_id) => UserCommand::Run { job: job_id, user_input: text },
            Self::Override(job_id) => UserCommand::Override { job: job_id, reason: text },
            Self::StopWaiting(job_id) => UserCommand::StopWaiting { job: job_id, reason: text },
            Self::Choose(job_id, choice) => UserCommand::Choose { job: job_id, value: choice, reason: text },
            Self::Answer(job_id) => UserCommand::Answer { job: job_id, text },
            Self::AcceptData(job_id, item) => UserCommand::AcceptData { job: job_id, item, reason: text },
            Self::SelectPath(path) => UserCommand::SelectPath { path, reason: text },
            Self::ReopenStep(step_index) => UserCommand::ReopenStep { step_index, reason: text },
        })
    }
}

pub const REASON_PROMPT: &str = "Your reason, for the record:";

impl TextInputDialog {
    pub fn new(
        kind: InputKind,
        title: impl Into<String>,
        description: impl Into<String>,
        prompt: impl Into<String>,
    ) -> Self {
        Self {
            kind,
            title: title.into(),
            description: description.into(),
            command: None,
            prompt: prompt.into(),
            input: Input::default(),
            error: None,
        }
    }
}

impl From<TextInputDialog> for Dialog {
    fn from(input_dialog: TextInputDialog) -> Self {
        Self::TextInput(Box::new(input_dialog))
    }
}

impl TuiApp {
    /// Polling continues while a dialog is open, so this rejects the input if the description or command is outdated.
    fn submit_input(&mut self, input_dialog: &mut TextInputDialog) -> anyhow::Result<()> {
        if let Some(current_dialog) = self.build_input_dialog(&input_dialog.kind).transpose()?
            && (&current_dialog.description, &current_dialog.command)
                != (&input_dialog.description, &input_dialog.command)
        {
            (input_dialog.description, input_dialog.command) = (current_dialog.description, current_dialog.command);
            anyhow::bail!("This has changed meanwhile. Read it again.");
        }
        let user_input = input_dialog.input.value();
        match input_dialog.kind.to_user_command(user_input.into()) {
            Some(command) => self.try_submit_command(&command),
            None => self.attach_file(user_input),
        }
    }

    pub(super) fn handle_dialog_event(&mut self, mut dialog: Dialog, event: &Event) -> Option<TerminalRequest> {
        let action = keymap::resolve_action(&[dialog.get_key_context()], event);
        let mut request = None;
        match (&mut dialog, action) {
            (_, Some(KeyAction::Cancel)) => return None,
            (Dialog::TextInput(input_dialog), Some(KeyAction::Submit)) => {
                match self.submit_input(input_dialog) {
                    Ok(()) if matches!(input_dialog.kind, InputKind::Note) => {
                        self.show_notice("Noted.");
                        return None;
                    }
                    Ok(()) => return None,
                    // Keep the dialog open, so that the user's input is not lost.
                    Err(error) => input_dialog.error = Some(format!("{error:#}")),
                }
            }
            (Dialog::TextInput(input_dialog), _) => {
                input_dialog.error = None;
                super::start::apply_input_event(&mut input_dialog.input, event);
            }
            (Dialog::Attest { job_id, .. }, Some(KeyAction::Attest)) => {
                self.submit_command(&UserCommand::Confirm(*job_id));
                return None;
            }
            (Dialog::Attest { checks, .. }, Some(KeyAction::CopyText | KeyAction::ShowPlainText)) => {
                let commands =
                    checks.iter().filter_map(|check| Some(check.manual_check.as_ref()?.0.text.as_str())).join("\n");
                request = self.copy_to_clipboard(Some(commands), action == Some(KeyAction::ShowPlainText));
            }
            (Dialog::Menu { selected_index, items, .. }, Some(KeyAction::MoveVertically(offset))) => {
                *selected_index = selected_index.saturating_add_signed(offset).min(items.len().saturating_sub(1))
            }
            (Dialog::Menu { title, items, selected_index }, Some(KeyAction::Submit)) => {
                match items.get(*selected_index)? {
                    (label, MenuAction::PromptForReason(kind)) => {
                        dialog = TextInputDialog::new(kind.clone(), *title, label, REASON_PROMPT).into()
                    }
                    (_, MenuAction::ManualOperation(operation)) => {
                        self.apply_manual_operation(operation);
                        return None;
                    }
                }
            }
            (
                Dialog::Help { scroll_position } | Dialog::Debrief { scroll_position },
                Some(KeyAction::MoveVertically(offset) | KeyAction::ScrollLines(offset)),
            ) => *scroll_position = scroll_position.saturating_add_signed(offset),
            (Dialog::ConfirmSkip(job_id), Some(KeyAction::SkipTask)) => {
                self.submit_command(&UserCommand::Skip(*job_id));
                return None;
            }
            (Dialog::ConfirmQuit, Some(KeyAction::Quit)) => return Some(TerminalRequest::Quit),
            (Dialog::Help { .. } | Dialog::Debrief { .. } | Dialog::Message { .. } | Dialog::ConfirmQuit, _)
                if event.is_key_press() =>
            {
                return None;
            }
            _ => {}
        }
        self.dialog = Some(dialog);
        request
    }
}
