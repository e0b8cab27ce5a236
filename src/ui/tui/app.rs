//! The UI state: the current view, selection, dialog and notice. The session holds the incident state.

use super::{
    dialog::Dialog, drill_controls::DrillControls, evidence_keys::CollectionState, replay::ReplayCursor, views,
};
use crate::{
    app::{
        drill::DrillSession,
        session::{IncidentSession, SessionDriver},
    },
    engine::incident::{ChoiceCandidate, ChoiceValue, JobKind, UserCommand},
    model::{capture::Exchange, event::JobId, request::UtcTime},
};
use ratatui::Frame;
use std::{fmt::Display, path::PathBuf};

const NOTICE_DURATION: chrono::Duration = chrono::Duration::seconds(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
pub enum ViewKind {
    Guide,
    Findings,
    Nodes,
    Links,
    Timeline,
    Fences,
    Evidence,
    Salvage,
}

/// An operation that `TuiApp` delegates to `TerminalScreen`, which owns the terminal.
pub enum TerminalRequest {
    Quit,
    Copy(String),
    ShowPlainText(String),
    ExitPlainText,
}

/// A snapshot of raw responses, which stays unchanged while polling continues.
pub struct ResponseViewer {
    pub title: String,
    pub exchanges: Vec<Exchange>,
    pub selected_index: usize,
    /// The cached formatted lines of the selected response.
    pub lines: Option<Vec<String>>,
    /// The view and `TuiApp::position` to restore when the viewer closes.
    pub previous_view: (ViewKind, usize),
}

pub struct Notice {
    pub text: String,
    pub is_error: bool,
    created_at: UtcTime,
}

pub struct TuiApp {
    pub driver: SessionDriver,
    /// The path of the most recently exported archive.
    pub archive_path: Option<PathBuf>,
    pub drill_controls: Option<DrillControls>,
    pub(super) replay_cursor: Option<ReplayCursor>,
    pub(super) collection_state: CollectionState,
    pub(super) view: ViewKind,
    /// The scroll offset, or the index of the selected row in a list. Rendering clamps it to the valid range.
    pub(super) scroll_position: usize,
    pub(super) selected_choice: Option<ChoiceValue>,
    pub(super) response_viewer: Option<ResponseViewer>,
    pub(super) difference_browser: Option<views::DifferenceBrowser>,
    /// The offset of the displayed salvage from the most recent one, modulo the salvage count.
    pub(super) salvage_offset: usize,
    pub(super) dialog: Option<Dialog>,
    pub(super) notice: Option<Notice>,
    pub(super) is_plain_text_mode: bool,
    last_synced_job_id: Option<JobId>,
    pub(super) last_synced_path: Option<crate::model::diagnosis::Verdict>,
    is_close_handled: bool,
}

impl TuiApp {
    pub fn new(driver: SessionDriver) -> Self {
        let incident = &driver.session.incident;
        let is_close_handled = incident.outcome.is_some();
        Self {
            archive_path: None,
            drill_controls: None,
            replay_cursor: None,
            collection_state: if is_close_handled { CollectionState::Done } else { CollectionState::AfterFirstPoll },
            view: ViewKind::Guide,
            scroll_position: 0,
            selected_choice: None,
            response_viewer: None,
            difference_browser: None,
            salvage_offset: 0,
            dialog: None,
            notice: None,
            is_plain_text_mode: false,
            last_synced_job_id: None,
            last_synced_path: incident.path,
            is_close_handled,
            driver,
        }
    }

    pub fn from_drill(driver: SessionDriver, drill: DrillSession) -> Self {
        let drill_controls = DrillControls::new(drill);
        Self {
            dialog: Some(drill_controls.build_briefing_dialog()),
            drill_controls: Some(drill_controls),
            ..Self::new(driver)
        }
    }

    pub fn get_session(&self) -> &IncidentSession {
        &self.driver.session
    }

    pub fn render_frame(&mut self, frame: &mut Frame) {
        views::render_frame(self, frame);
    }

    /// Updates the UI state for changes to the session's job, path and outcome since the previous frame.
    pub fn sync_session_state(&mut self) {
        let session = &self.driver.session;
        let (job_id, path, is_closed) =
            (session.current_job.as_ref().map(|job| job.id), session.incident.path, session.incident.outcome.is_some());
        self.notice.take_if(|notice| session.get_current_time() - notice.created_at > NOTICE_DURATION);
        if std::mem::replace(&mut self.last_synced_job_id, job_id) != job_id {
            self.selected_choice = self
                .list_candidates()
                .iter()
                .find(|candidate| candidate.is_recommended)
                .map(|candidate| candidate.value.clone());
            self.scroll_position = if self.view == ViewKind::Guide { 0 } else { self.scroll_position };
        }
        if let (Some(previous_path), Some(current_path)) = (std::mem::replace(&mut self.last_synced_path, path), path)
            && previous_path != current_path
        {
            self.show_view(ViewKind::Guide);
            self.show_error(format!("The path has changed, from {previous_path} to {current_path}."));
        }
        let is_newly_closed = !std::mem::replace(&mut self.is_close_handled, is_closed) && is_closed;
        if is_newly_closed {
            self.record_debrief();
        }
        self.collect_logs_if_due(is_newly_closed);
    }

    pub(super) fn list_candidates(&self) -> &[ChoiceCandidate] {
        match self.get_session().current_job.as_ref().map(|job| &job.kind) {
            Some(JobKind::Choice { candidates, .. }) => candidates,
            _ => &[],
        }
    }

    pub(super) fn get_selected_index(&self) -> Option<usize> {
        self.list_candidates().iter().position(|candidate| Some(&candidate.value) == self.selected_choice.as_ref())
    }

    pub(super) fn show_view(&mut self, view: ViewKind) {
        if view == ViewKind::Evidence {
            return self.open_response_viewer("Latest poll".into(), None);
        }
        // The timeline opens at its last entry.
        (self.view, self.scroll_position, self.response_viewer) =
            (view, if view == ViewKind::Timeline { usize::MAX } else { 0 }, None);
    }

    /// Shows the latest poll's exchanges at `exchange_indices`, or all its exchanges if `exchange_indices` is `None`.
    pub(super) fn open_response_viewer(&mut self, title: String, exchange_indices: Option<Vec<usize>>) {
        let all_exchanges =
            self.get_session().latest_poll.as_ref().map_or(&[][..], |poll| &poll.poll.capture.exchanges);
        let exchanges = match exchange_indices {
            Some(exchange_indices) => {
                exchange_indices.iter().filter_map(|&index| all_exchanges.get(index)).cloned().collect()
            }
            None => {
                let mut all_exchanges = all_exchanges.to_vec();
                all_exchanges.sort_by(|a, b| {
                    (&a.probe_request.endpoint.address, a.sent_at).cmp(&(&b.probe_request.endpoint.address, b.sent_at))
                });
                all_exchanges
            }
        };
        let previous_view = self
            .response_viewer
            .as_ref()
            .map_or((self.view, self.scroll_position), |response_viewer| response_viewer.previous_view);
        (self.response_viewer, self.view, self.scroll_position) = (
            Some(ResponseViewer { title, exchanges, selected_index: 0, lines: None, previous_view }),
            ViewKind::Evidence,
            0,
        );
    }

    pub(super) fn show_notice(&mut self, text: impl Into<String>) {
        self.notice =
            Some(Notice { text: text.into(), is_error: false, created_at: self.get_session().get_current_time() });
    }

    pub(super) fn show_error(&mut self, error: impl Display) {
        let created_at = self.get_session().get_current_time();
        self.notice = Some(Notice { text: format!("{error:#}"), is_error: true, created_at });
    }

    pub(super) fn try_submit_command(&mut self, command: &UserCommand) -> anyhow::Result<()> {
        match &mut self.drill_controls {
            Some(drill_controls) => drill_controls.drill_session.submit_command(&mut self.driver, command),
            None => self.driver.handle_command(command),
        }
    }

    pub(super) fn submit_command(&mut self, command: &UserCommand) {
        if let Err(reason) = self.try_submit_command(command) {
            self.show_error(reason);
        }
    }
}
