//! The TUI. `app` holds the UI state, `keymap` binds keys, `keys` and `dialog` handle them, and `views` renders.

mod app;
mod clipboard;
mod dialog;
mod drill_controls;
mod evidence_keys;
mod hints;
mod job_keys;
mod keymap;
mod keys;
mod markdown;
mod replay;
mod start;
mod terminal;
mod theme;
mod views;
mod wrap;

pub use app::TuiApp;
pub use replay::run_replay;
pub use start::{StartAction, show_start_menu};
pub use terminal::require_terminal;

use app::TerminalRequest;
use std::time::{Duration, Instant};
use terminal::TerminalScreen;

/// The maximum time between redraws, so that the clock and the displayed ages stay current.
const TICK_INTERVAL: Duration = Duration::from_millis(500);

/// Runs until the user quits, the terminal closes or a termination signal arrives. Returns the final state of
/// `tui_app`.
pub async fn run_event_loop(mut tui_app: TuiApp) -> anyhow::Result<TuiApp> {
    let mut screen = TerminalScreen::enter_raw_mode()?;
    let mut last_tick_at = Instant::now();
    loop {
        tui_app.advance_drill_clock(std::mem::replace(&mut last_tick_at, Instant::now()).elapsed());
        tui_app.sync_session_state();
        screen.draw_frame(|frame| tui_app.render_frame(frame))?;
        let event = tokio::select! {
            // Handle input first, so that a key applies to the drawn frame and not to a newer poll result.
            biased;
            event = screen.read_event() => event,
            () = tui_app.driver.process_next_result() => continue,
            () = tokio::time::sleep(TICK_INTERVAL) => continue,
        };
        if !screen.handle_request(event.map_or(Some(TerminalRequest::Quit), |event| tui_app.handle_event(&event)))? {
            tui_app.export_pending_archive();
            return Ok(tui_app);
        }
    }
}
