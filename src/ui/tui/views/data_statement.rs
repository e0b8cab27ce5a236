//! Renders the data statement, on the closing task and for a closed incident.

use crate::{
    engine::incident::DataStatement,
    ui::tui::{theme, wrap::WrappedText},
};
use ratatui::text::Span;

pub fn render_data_statement(content: &mut WrappedText, statement: &DataStatement) {
    content.push_text("Data statement", theme::BOLD_STYLE);
    for (text, is_outstanding) in statement.format_lines() {
        let marker = if is_outstanding {
            Span::styled("! ", theme::WARNING_STYLE)
        } else {
            Span::styled("• ", theme::MUTED_STYLE)
        };
        content.push_item(marker, &text, theme::PLAIN_STYLE);
    }
}
