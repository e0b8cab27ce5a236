//! The parts of the frame that all views share: the header, the banner, the tabs and the footer.

use crate::{
    engine::incident::FenceState,
    ui::tui::{
        app::{Notice, TuiApp, ViewKind},
        keymap::{self, KeyAction, KeyHint},
        theme,
        wrap::WrappedText,
    },
    util::text::{format_interval, truncate_line},
};
use itertools::Itertools;
use ratatui::{
    Frame,
    layout::Rect,
    text::{Line, Span},
    widgets::{Clear, Paragraph},
};
use strum::VariantArray;
use unicode_width::UnicodeWidthStr;

/// The age at which a diagnosis is marked stale. It allows for the poll interval plus two request timeouts.
const STALE_THRESHOLD: chrono::Duration = chrono::Duration::seconds(8);
/// The width at which all tabs fit in the minimum terminal size.
const ABBREVIATED_TAB_WIDTH: usize = 4;

pub fn render_header(tui_app: &TuiApp, frame: &mut Frame, area: Rect) {
    let (session, now) = (tui_app.get_session(), tui_app.get_session().get_current_time());
    let mode_span = if let Some(cursor) = &tui_app.replay_cursor {
        Span::styled(format!("REPLAY {}/{}", cursor.stop_index + 1, cursor.stop_count), theme::KEY_STYLE)
    } else if tui_app.drill_controls.is_some() {
        Span::styled("simulated", theme::MUTED_STYLE)
    } else if session.config.can_execute {
        Span::styled("can execute", theme::WARNING_STYLE.bold())
    } else {
        Span::styled("read-only", theme::MUTED_STYLE)
    };
    let right_line = Line::from(vec![mode_span, Span::styled(now.format(" · %TZ ").to_string(), theme::MUTED_STYLE)]);
    let mut left_line = match session.get_diagnosis() {
        None => Line::from(Span::styled(" POLLING ", theme::SELECTED_STYLE)),
        Some(diagnosis) => {
            let verdict_span = Span::styled(
                format!(" {} ", diagnosis.verdict.format_title()),
                theme::get_verdict_style(diagnosis.verdict).patch(theme::SELECTED_STYLE),
            );
            let age_span = match session.incident.verdict {
                _ if now - diagnosis.polled_at > STALE_THRESHOLD
                    && tui_app.drill_controls.is_none()
                    && tui_app.replay_cursor.is_none() =>
                {
                    Span::styled(
                        format!(" as of {} ago", format_interval(diagnosis.polled_at, now)),
                        theme::WARNING_STYLE.bold(),
                    )
                }
                Some((verdict, timestamp)) if verdict == diagnosis.verdict => {
                    Span::styled(format!(" for {}", format_interval(timestamp, now)), theme::MUTED_STYLE)
                }
                _ => Span::raw(""),
            };
            let cluster_span =
                Span::styled(format!("  {}", diagnosis.cluster_name.as_deref().unwrap_or_default()), theme::BOLD_STYLE);
            Line::from(vec![
                verdict_span,
                age_span,
                cluster_span,
                Span::styled(format!(" {}", diagnosis.product.title), theme::MUTED_STYLE),
            ])
        }
    };
    while left_line.spans.len() > 2 && left_line.width() + right_line.width() >= usize::from(area.width) {
        left_line.spans.pop();
    }
    frame.render_widget(right_line.right_aligned(), area);
    frame.render_widget(left_line, area);
}

/// Builds the banner shown above every view: drill or replay status, and warnings.
pub fn build_banner(tui_app: &TuiApp, width: u16) -> WrappedText {
    let session = tui_app.get_session();
    let mut content = WrappedText::new(width);
    let push_warning = |content: &mut WrappedText, text: &str| {
        content.push_item(Span::styled(" ! ", theme::WARNING_STYLE), text, theme::WARNING_STYLE)
    };
    tui_app.drill_controls.iter().for_each(|controls| super::drill::render_drill_banner(controls, &mut content));
    if let Some(cursor) = &tui_app.replay_cursor {
        let (bar_width, available_width) = (usize::from(width / 5), usize::from(width - width / 5));
        let filled_width = cursor.stop_index * (bar_width - 1) / cursor.stop_count.saturating_sub(1).max(1);
        let progress_bar = format!(" {}●{} ", "━".repeat(filled_width), "─".repeat(bar_width - 1 - filled_width));
        content.lines.push(Line::from(vec![
            Span::styled(progress_bar, theme::KEY_STYLE),
            Span::raw(truncate_line(&cursor.notification, available_width - 4)),
        ]));
    }
    if let Some((timestamp, merged_observation)) = session
        .incident
        .merged_observation
        .as_ref()
        .filter(|_| session.incident.list_losers().next().is_none() && session.incident.outcome.is_none())
    {
        let text = format!(
            "Both sides together, at {}: {}. This machine reaches only one side.",
            timestamp.format("%TZ"),
            merged_observation.verdict.format_title()
        );
        push_warning(&mut content, &text);
    }
    if session.config.connection_options.is_insecure {
        push_warning(&mut content, "Certificates are not verified.");
    }
    if let Some(write_error) = &session.write_error {
        content.push_item(
            Span::styled(" !! ", theme::ERROR_STYLE),
            &format!("Nothing is being recorded: {write_error}"),
            theme::ERROR_STYLE.bold(),
        );
    }
    if let Some((path, suggested_path)) = session
        .incident
        .path
        .zip(session.get_evaluator().and_then(|evaluator| evaluator.suggest_path()))
        .filter(|_| tui_app.replay_cursor.is_none())
    {
        let text = if path == suggested_path {
            format!("The verdict is still {path}. Press p to take its path again.")
        } else {
            format!("This is the path for {path}. Press p to take the one for {suggested_path}.")
        };
        push_warning(&mut content, &text);
    }
    content.lines.truncate(4);
    content
}

/// A tab bar format. The variants are ordered from widest to narrowest.
#[derive(Clone, Copy, PartialEq, PartialOrd, VariantArray)]
enum TabFormat {
    Padded,
    /// Adjacent tabs share one space.
    Compact,
    WithoutCounts,
    /// The names of inactive tabs are truncated to `ABBREVIATED_TAB_WIDTH`.
    Abbreviated,
}

/// The count in the tab of `view`, or `None` if it has no count or the count is 0. `?` marks unconfirmed fences.
fn format_tab_count(tui_app: &TuiApp, view: ViewKind) -> Option<String> {
    let session = tui_app.get_session();
    let count_fences = |state| session.incident.list_fences_by_state(state).count();
    let counts = match view {
        ViewKind::Findings => [session.get_diagnosis()?.findings.len(), 0],
        ViewKind::Fences => [FenceState::Confirmed, FenceState::Unconfirmed].map(count_fences),
        _ => return None,
    };
    match counts {
        [0, 0] => None,
        [item_count, 0] => Some(item_count.to_string()),
        [0, unconfirmed_count] => Some(format!("{unconfirmed_count}?")),
        [confirmed_count, unconfirmed_count] => Some(format!("{confirmed_count}+{unconfirmed_count}?")),
    }
}

fn build_tab_bar(tui_app: &TuiApp, tab_format: TabFormat) -> Line<'static> {
    let (padding, separator) = if tab_format == TabFormat::Padded { (" ", "") } else { ("", " ") };
    let mut tabs = Line::from(Span::styled(separator, theme::PLAIN_STYLE));
    for &view in ViewKind::VARIANTS {
        let mut label = view.to_string();
        if tab_format == TabFormat::Abbreviated && view != tui_app.view {
            label.truncate(ABBREVIATED_TAB_WIDTH);
        }
        if tab_format < TabFormat::WithoutCounts {
            label.extend(format_tab_count(tui_app, view).map(|item_count| format!(" ({item_count})")));
        }
        let style = if view == tui_app.view { theme::SELECTED_STYLE } else { theme::PLAIN_STYLE };
        tabs.push_span(Span::styled(format!("{padding}{label}{padding}"), style));
        tabs.push_span(Span::styled(separator, theme::PLAIN_STYLE));
    }
    tabs
}

/// Renders every tab, in the widest `TabFormat` that fits in `area`.
pub fn render_tabs(tui_app: &TuiApp, frame: &mut Frame, area: Rect) {
    let tabs = TabFormat::VARIANTS
        .iter()
        .map(|&tab_format| build_tab_bar(tui_app, tab_format))
        .find_or_last(|tabs| tabs.width() <= usize::from(area.width))
        .unwrap_or_default();
    frame.render_widget(Clear, Rect { width: (tabs.width() as u16).min(area.width), ..area });
    frame.render_widget(tabs, area);
}

/// Renders `notice` over the last rows of `body_area`.
pub fn render_notice(notice: &Notice, frame: &mut Frame, body_area: Rect) {
    let mut content = WrappedText::new(body_area.width);
    let style = if notice.is_error { theme::WARNING_STYLE } else { theme::SUCCESS_STYLE };
    content.push_item(Span::styled(if notice.is_error { " ! " } else { " ✓ " }, style), &notice.text, style.bold());
    let height = (content.lines.len() as u16).min(3);
    let area = Rect { y: body_area.bottom().saturating_sub(height), height, ..body_area };
    frame.render_widget(Clear, area);
    frame.render_widget(Paragraph::new(content.lines), area);
}

pub fn render_footer(tui_app: &TuiApp, frame: &mut Frame, area: Rect) {
    if tui_app.dialog.is_some() {
        return;
    }
    let (mut hints, global_hints) =
        (tui_app.list_key_hints(), keymap::list_global_hints(&[KeyAction::ShowHelp, KeyAction::Quit]));
    let measure_width = |hints: &[KeyHint]| {
        hints.iter().chain(&global_hints).map(|(key, label)| key.width() + label.width() + 3).sum::<usize>()
    };
    while measure_width(&hints) > usize::from(area.width) && hints.pop().is_some() {}
    hints.extend(global_hints);
    frame.render_widget(format_key_hints(&hints), area);
}

pub fn format_key_hints(hints: &[KeyHint]) -> Line<'static> {
    hints
        .iter()
        .flat_map(|(key, label)| {
            [Span::styled(format!(" {key}"), theme::KEY_STYLE), Span::styled(format!(" {label} "), theme::PLAIN_STYLE)]
        })
        .collect()
}
