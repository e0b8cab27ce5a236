//! Replays a recorded incident in the TUI, by rebuilding the session at each selected journal entry.

use super::{
    TuiApp,
    app::ViewKind,
    keymap::{self, KeyAction},
    terminal::TerminalScreen,
};
use crate::app::session::{RecordedIncident, SessionDriver};
use itertools::Itertools;

/// The position of a replay: `stop_index` among `stop_count` journal entries at which it can stop.
pub struct ReplayCursor {
    pub stop_index: usize,
    pub stop_count: usize,
    /// The latest timeline entry since the previous stop, excluding log lines.
    pub notification: String,
}

fn build_replay_app(
    recording: &RecordedIncident,
    stop_indices: &[usize],
    stop_index: usize,
    previous_tui_app: Option<&TuiApp>,
) -> anyhow::Result<TuiApp> {
    let mut tui_app = TuiApp::new(SessionDriver::new(recording.rebuild_session(stop_indices[stop_index])?));
    let previous_seq = stop_index
        .checked_sub(1)
        .map_or(0, |previous_index| recording.entries[stop_indices[previous_index]].sequence_number);
    let notification = tui_app
        .get_session()
        .incident
        .timeline
        .iter()
        .rfind(|entry| entry.journal_seq > previous_seq && entry.line_number.is_none());
    tui_app.replay_cursor = Some(ReplayCursor {
        stop_index,
        stop_count: stop_indices.len(),
        notification: notification
            .map(|entry| format!("{}: {}", entry.category.get_label(), entry.text))
            .unwrap_or_default(),
    });
    tui_app.show_view(previous_tui_app.map_or(ViewKind::Guide, |previous_tui_app| previous_tui_app.view));
    tui_app.sync_session_state();
    Ok(tui_app)
}

pub async fn run_replay(recording: &RecordedIncident) -> anyhow::Result<()> {
    let stop_indices = recording.list_replay_indices().into_iter().dedup().collect_vec();
    let (mut tui_app, mut stop_index, mut screen) =
        (build_replay_app(recording, &stop_indices, 0, None)?, 0_usize, TerminalScreen::enter_raw_mode()?);
    loop {
        screen.draw_frame(|frame| tui_app.render_frame(frame))?;
        let Some(event) = screen.read_event().await else { return Ok(()) };
        let action = keymap::resolve_action(&tui_app.list_key_contexts(), &event);
        if let Some(KeyAction::Seek(offset)) =
            action.filter(|_| tui_app.dialog.is_none() && !tui_app.is_plain_text_mode)
        {
            stop_index = stop_index.saturating_add_signed(offset).min(stop_indices.len() - 1);
            tui_app = build_replay_app(recording, &stop_indices, stop_index, Some(&tui_app))?;
        } else if !screen.handle_request(tui_app.handle_event(&event))? {
            return Ok(());
        }
    }
}
