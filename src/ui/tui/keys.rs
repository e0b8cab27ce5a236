//! Dispatches key events, and handles the actions that are available in every view.

use super::{
    app::{TerminalRequest, TuiApp, ViewKind},
    dialog::{Dialog, InputKind, MenuAction, TextInputDialog},
    evidence_keys::ATTACH_HELP_TEXT,
    keymap::{self, KeyAction, KeyContext},
};
use crate::{
    engine::incident::{Job, JobKind, StepState},
    model::diagnosis::Verdict,
};
use crossterm::event::{Event, KeyModifiers};
use itertools::Itertools;
use strum::VariantArray;

impl TuiApp {
    /// The key contexts that are active when no dialog is open, in order of precedence.
    pub(super) fn list_key_contexts(&self) -> Vec<KeyContext> {
        let mode_contexts: &[_] = match self.view {
            _ if self.drill_controls.is_some() => &[KeyContext::Drill],
            _ if self.replay_cursor.is_none() => &[],
            ViewKind::Evidence | ViewKind::Salvage => &[KeyContext::Replay],
            _ => &[KeyContext::ReplayArrows, KeyContext::Replay],
        };
        [mode_contexts, &[KeyContext::View(self.view), KeyContext::Global]].concat()
    }

    pub fn handle_event(&mut self, event: &Event) -> Option<TerminalRequest> {
        let (key_event, is_interrupt) = (event.as_key_press_event(), keymap::is_interrupt(event));
        if self.is_plain_text_mode {
            self.is_plain_text_mode = key_event.is_none();
            return key_event.map(|_| TerminalRequest::ExitPlainText);
        }
        match self.dialog.take() {
            Some(Dialog::ConfirmQuit) if is_interrupt => return Some(TerminalRequest::Quit),
            Some(_) if is_interrupt => return None,
            Some(dialog) => return self.handle_dialog_event(dialog, event),
            None if is_interrupt => return self.request_quit(),
            None => {}
        }
        key_event.filter(|key_event| !key_event.modifiers.intersects(KeyModifiers::CONTROL | KeyModifiers::ALT))?;
        self.notice = None;
        let action = keymap::resolve_action(&self.list_key_contexts(), event)
            .filter(|action| self.replay_cursor.is_none() || action.is_read_only())?;
        if self.handle_drill_action(action) {
            return None;
        }
        match action {
            KeyAction::Quit => return self.request_quit(),
            KeyAction::CopyText | KeyAction::ShowPlainText => {
                return self.copy_to_clipboard(self.get_clipboard_text(), action == KeyAction::ShowPlainText);
            }
            KeyAction::ShowHelp => self.dialog = Some(Dialog::Help { scroll_position: 0 }),
            KeyAction::AddNote => {
                self.dialog = Some(TextInputDialog::new(InputKind::Note, "Note", "", "Note for the timeline:").into())
            }
            KeyAction::ExportArchive => self.export_archive(),
            KeyAction::CopyStatus => return self.copy_status(),
            KeyAction::CollectLogs => self.start_collection(),
            KeyAction::AttachFile => {
                self.dialog =
                    Some(TextInputDialog::new(InputKind::Attach, "Attach", ATTACH_HELP_TEXT, "File path:").into())
            }
            KeyAction::ReopenStep => self.open_step_menu(),
            KeyAction::SelectPath => self.open_path_menu(),
            KeyAction::ShowEvidence => self.open_evidence(),
            KeyAction::ShowView(view) => self.show_view(view),
            KeyAction::CycleView(offset) => {
                let view_index = (self.view as isize + offset).rem_euclid(ViewKind::VARIANTS.len() as isize);
                self.show_view(ViewKind::VARIANTS[view_index as usize])
            }
            KeyAction::Cancel => {
                (self.view, self.scroll_position) =
                    self.response_viewer.take().map_or((ViewKind::Guide, 0), |viewer| viewer.previous_view)
            }
            KeyAction::MoveHorizontally(offset) => self.move_selection(offset),
            KeyAction::MoveVertically(offset) if self.is_list_selection_active() => self.move_selection(offset),
            KeyAction::MoveVertically(offset) | KeyAction::ScrollLines(offset) => self.scroll_lines(offset),
            KeyAction::ScrollToStart => self.scroll_position = 0,
            KeyAction::ScrollToEnd => self.scroll_position = usize::MAX,
            KeyAction::ShowNextSalvage => self.salvage_offset += 1,
            _ => self.handle_job_action(action),
        }
        None
    }

    fn open_step_menu(&mut self) {
        let steps = self.get_session().get_evaluator().map(|evaluator| evaluator.list_steps()).unwrap_or_default();
        let reached_steps = steps.into_iter().enumerate().filter(|(_, step)| step.state != StepState::Pending);
        let items: Vec<_> = reached_steps
            .map(|(index, step)| {
                (
                    format!("{} {}", index + 1, step.title),
                    MenuAction::PromptForReason(InputKind::ReopenStep(step.index)),
                )
            })
            .collect();
        self.dialog = items.len().checked_sub(1).map(|selected_index| Dialog::Menu {
            title: "Go back to the start of a step",
            items,
            selected_index,
        });
    }

    fn open_path_menu(&mut self) {
        let Some(verdict) = self.get_session().get_diagnosis().map(|diagnosis| diagnosis.verdict) else { return };
        let format_label = |path: Verdict| {
            let suffixes =
                [(path == verdict, " (verdict)"), (Some(path) == self.get_session().incident.path, " (current)")];
            format!(
                "{:<12} {}{}",
                path.as_str(),
                path.get_description(),
                suffixes.iter().filter(|(is_applicable, _)| *is_applicable).map(|(_, suffix)| suffix).join("")
            )
        };
        let items = Verdict::VARIANTS
            .iter()
            .map(|&path| (format_label(path), MenuAction::PromptForReason(InputKind::SelectPath(path))))
            .collect();
        self.dialog = Some(Dialog::Menu { title: "Take another path", items, selected_index: verdict as usize });
    }

    /// Shows the raw responses for the selected finding or node, or for the first finding in the guide.
    /// Shows every response of the latest poll if the selection has none.
    fn open_evidence(&mut self) {
        let Some(diagnosis) = self.get_session().get_diagnosis() else { return };
        let get_finding_evidence = |index| {
            diagnosis.findings.get(index).map(|finding: &crate::model::diagnosis::Finding| {
                (
                    format!("Evidence for finding {}", finding.code),
                    finding.evidence.iter().map(|evidence| evidence.exchange_index).collect::<Vec<_>>(),
                )
            })
        };
        let selection = match self.view {
            ViewKind::Findings => get_finding_evidence(self.scroll_position),
            ViewKind::Nodes => {
                diagnosis.nodes.get(self.scroll_position).zip(self.get_session().latest_poll.as_ref()).map(
                    |(node, poll)| {
                        let node_exchange_indices = poll
                            .poll
                            .capture
                            .exchanges
                            .iter()
                            .positions(|exchange| node.has_address(&exchange.probe_request.endpoint.address));
                        (
                            format!("From {}", node.get_name()),
                            node_exchange_indices.chain(node.exchange_indices.iter().copied()).unique().collect(),
                        )
                    },
                )
            }
            ViewKind::Guide => get_finding_evidence(0).filter(|_| diagnosis.verdict != Verdict::Healthy),
            _ => None,
        };
        match selection.filter(|(_, exchange_indices)| !exchange_indices.is_empty()) {
            Some((title, exchange_indices)) => self.open_response_viewer(title, Some(exchange_indices)),
            None => self.show_view(ViewKind::Evidence),
        }
    }

    fn scroll_lines(&mut self, offset: isize) {
        // `scroll_position` is `usize::MAX` while the timeline follows new entries, so clamp it first.
        let last_index = if self.view == ViewKind::Timeline {
            self.get_session().incident.timeline.len().saturating_sub(1)
        } else {
            usize::MAX
        };
        self.scroll_position = self.scroll_position.min(last_index).saturating_add_signed(offset);
    }

    pub(super) fn is_list_selection_active(&self) -> bool {
        self.view == ViewKind::Guide
            && matches!(
                self.get_session().current_job,
                Some(Job { kind: JobKind::Choice { is_side_choice: false, .. }, .. })
            )
    }

    fn move_selection(&mut self, offset: isize) {
        let shift_index = |start_index: usize, item_count: usize| {
            start_index.saturating_add_signed(offset).min(item_count.saturating_sub(1))
        };
        if let Some(viewer) = &mut self.response_viewer {
            (viewer.selected_index, viewer.lines, self.scroll_position) =
                (shift_index(viewer.selected_index, viewer.exchanges.len()), None, 0);
        } else if let Some(browser) = self.difference_browser.as_mut().filter(|_| self.view == ViewKind::Salvage) {
            (browser.selected_index, self.scroll_position) =
                (shift_index(browser.selected_index, browser.count_differences()), 0);
        } else if self.view == ViewKind::Guide {
            let index = self.get_selected_index().map_or(0, |index| shift_index(index, self.list_candidates().len()));
            self.selected_choice = self.list_candidates().get(index).map(|candidate| candidate.value.clone());
        }
    }

    fn request_quit(&mut self) -> Option<TerminalRequest> {
        self.dialog = (self.get_session().incident.is_action_running() && self.replay_cursor.is_none())
            .then_some(Dialog::ConfirmQuit);
        self.dialog.is_none().then_some(TerminalRequest::Quit)
    }
}
