//! Selects the text that each view copies to the clipboard.

use super::{
    app::{TerminalRequest, TuiApp, ViewKind},
    views,
};
use crate::engine::incident::{Job, JobKind};
use itertools::Itertools;

impl TuiApp {
    pub(super) fn get_clipboard_text(&self) -> Option<String> {
        let session = self.get_session();
        match self.view {
            ViewKind::Guide => match session.current_job.as_ref()? {
                Job { kind: JobKind::Paste(text), .. } => Some(text.clone()),
                job => match job.get_command() {
                    Some(command) => command
                        .ok()
                        .filter(|command| !command.location_label.is_empty())
                        .map(|command| command.text.clone()),
                    None => matches!(job.kind, JobKind::Gate).then(|| {
                        job.checks.iter().filter_map(|check| Some(&check.manual_check.as_ref()?.0.text)).join("\n")
                    }),
                },
            },
            ViewKind::Findings => {
                session.get_diagnosis()?.findings.get(self.scroll_position).map(|finding| finding.message.clone())
            }
            ViewKind::Fences => {
                let (fence_index, fence) = session.incident.list_open_fences().nth(self.scroll_position)?;
                session.get_fence_undo_command(fence_index, fence).ok()
            }
            ViewKind::Timeline => Some(
                session
                    .incident
                    .timeline
                    .iter()
                    .map(|entry| {
                        format!("{} {} {}", entry.timestamp.format("%FT%TZ"), entry.category.get_label(), entry.text)
                    })
                    .join("\n"),
            ),
            ViewKind::Evidence => self
                .response_viewer
                .as_ref()
                .and_then(|viewer| viewer.exchanges.get(viewer.selected_index))
                .map(views::format_response),
            ViewKind::Salvage => {
                serde_json::to_string(self.difference_browser.as_ref()?.get_selected_difference()?).ok()
            }
            ViewKind::Nodes | ViewKind::Links => Some(session.get_diagnosis()?.summary.clone()),
        }
    }

    pub(super) fn copy_to_clipboard(
        &mut self,
        text: Option<String>,
        should_show_plain_text: bool,
    ) -> Option<TerminalRequest> {
        let Some(text) = text.filter(|text| !text.is_empty()).map(|text| crate::util::text::sanitize_text(&text))
        else {
            self.show_error("There is nothing to copy here.");
            return None;
        };
        self.is_plain_text_mode = should_show_plain_text;
        if !should_show_plain_text {
            self.show_notice("Sent to the terminal's clipboard. If it is not there, press v and select it.");
        }
        Some(if should_show_plain_text { TerminalRequest::ShowPlainText(text) } else { TerminalRequest::Copy(text) })
    }
}
