//! Mid-tone colours on the terminal's default background, so that dark and light themes both work.
//! Colour is never the only indicator: a word or a symbol carries the same information.

use crate::model::diagnosis::{Severity, Verdict};
use ratatui::style::{Color, Modifier, Style};

pub const PLAIN_STYLE: Style = Style::new();
pub const BOLD_STYLE: Style = PLAIN_STYLE.add_modifier(Modifier::BOLD);
pub const SELECTED_STYLE: Style = BOLD_STYLE.add_modifier(Modifier::REVERSED);
pub const MUTED_STYLE: Style = PLAIN_STYLE.fg(Color::Indexed(244));
pub const ACCENT_STYLE: Style = PLAIN_STYLE.fg(Color::Indexed(32));
pub const SUCCESS_STYLE: Style = PLAIN_STYLE.fg(Color::Indexed(34));
pub const WARNING_STYLE: Style = PLAIN_STYLE.fg(Color::Indexed(166));
pub const ERROR_STYLE: Style = PLAIN_STYLE.fg(Color::Indexed(196));
pub const KEY_STYLE: Style = ACCENT_STYLE.add_modifier(Modifier::BOLD);

pub fn get_verdict_style(verdict: Verdict) -> Style {
    match verdict.get_exit_code() {
        0 => SUCCESS_STYLE,
        2 => ERROR_STYLE,
        _ => WARNING_STYLE,
    }
}

pub fn get_severity_marker(severity: Severity) -> (&'static str, Style) {
    match severity {
        Severity::Critical => ("!!", ERROR_STYLE),
        Severity::Warning => (" !", WARNING_STYLE),
        Severity::Info => (" i", MUTED_STYLE),
    }
}
