//! Renders a drill's banner (clock, key hints and latest inject) and its debrief.

use super::frame_layout::format_key_hints;
use crate::{
    app::drill::Debrief,
    ui::tui::{
        drill_controls::DrillControls,
        keymap::{self, KeyAction, KeyContext},
        theme,
        wrap::{WrappedText, fit_text_to_width},
    },
    util::text::format_duration,
};
use ratatui::text::{Line, Span};

pub fn render_drill_banner(controls: &DrillControls, content: &mut WrappedText) {
    let elapsed_label = format_duration(std::time::Duration::from_secs(controls.drill_session.get_elapsed_seconds()));
    let speed_label = format!("{}×{}", if controls.is_paused { "‖ " } else { "" }, controls.speed_factor);
    let mut line = Line::from(vec![
        Span::styled(" DRILL ", theme::ACCENT_STYLE.patch(theme::SELECTED_STYLE)),
        Span::raw(format!(" {}", fit_text_to_width(&format!("{elapsed_label} {speed_label}"), 12))),
    ]);
    let pause_label = controls.is_paused.then_some((KeyAction::TogglePause, "resume"));
    line.extend(format_key_hints(&keymap::list_hints(KeyContext::Drill, pause_label.as_slice())));
    content.lines.push(line);
    if let Some((notification, _)) = &controls.notification {
        content.push_item(Span::styled(" » ", theme::WARNING_STYLE.bold()), notification, theme::BOLD_STYLE);
    }
}

pub fn render_debrief(debrief: &Debrief, content: &mut WrappedText) {
    content.push_text(&debrief.format_summary(), theme::BOLD_STYLE);
    for (metric_name, metric_value, is_failure) in debrief.list_metrics() {
        let (symbol, style) = if is_failure { ("✗", theme::ERROR_STYLE) } else { (" ", theme::PLAIN_STYLE) };
        content.push_item(
            Span::styled(
                format!("{symbol} {}", fit_text_to_width(metric_name, 19)),
                if is_failure { style } else { theme::MUTED_STYLE },
            ),
            &metric_value,
            style,
        );
    }
    for mistake in &debrief.mistakes {
        content.push_blank_line();
        content.push_marked_text("✗ ", theme::ERROR_STYLE, &format!("{}. {}", mistake.description, mistake.impact));
        content.push_item(Span::raw("  "), &format!("Better: {}", mistake.recommended_action), theme::ACCENT_STYLE);
    }
    if debrief.outcome.is_none() {
        return;
    }
    content.push_blank_line();
    content.push_text(&debrief.answer, theme::PLAIN_STYLE);
    content.push_blank_line();
    debrief.review_questions.iter().for_each(|question| content.push_marked_text("? ", theme::KEY_STYLE, question));
}
