//! Renders the candidates of a choice: sides as table columns, other candidates as a list.

use crate::{
    app::tables,
    ui::tui::{
        app::TuiApp,
        theme,
        wrap::{WrappedText, fit_text_to_width},
    },
};
use ratatui::text::{Line, Span};

const LABEL_WIDTH: usize = 16;
const MIN_COLUMN_WIDTH: usize = 19;
const MAX_COLUMN_WIDTH: usize = 34;

pub fn render_side_table(tui_app: &TuiApp, content: &mut WrappedText) {
    let Some(diagnosis) = tui_app.get_session().get_diagnosis() else { return };
    if diagnosis.sides.is_empty() {
        return content
            .push_text(&format!("There is no side to keep now. {}", diagnosis.summary), theme::WARNING_STYLE);
    }
    let (available_width, selected_index) = (content.width.saturating_sub(LABEL_WIDTH), tui_app.get_selected_index());
    let visible_count = (available_width / MIN_COLUMN_WIDTH).max(1).min(diagnosis.sides.len());
    let first_index = (selected_index.unwrap_or(0) + 1).saturating_sub(visible_count);
    let column_width = (available_width / visible_count.max(1)).min(MAX_COLUMN_WIDTH);
    let sides = &diagnosis.sides[first_index..first_index + visible_count];
    let affected_counts: Vec<_> =
        sides.iter().map(|side| tui_app.get_session().get_evaluator()?.count_affected_records(&side.nodes)).collect();
    let format_affected_count = |affected_count: &Option<(u64, bool)>| match affected_count {
        Some((record_count, is_exact)) => {
            format!("{}{record_count} {}", if *is_exact { "" } else { "about " }, diagnosis.product.record_label)
        }
        None => "?".into(),
    };
    let mut rows = tables::build_side_table(diagnosis, sides);
    rows.extend(affected_counts.iter().any(Option::is_some).then(|| {
        std::iter::once("divergent data".into()).chain(affected_counts.iter().map(format_affected_count)).collect()
    }));
    for (row_index, row) in rows.iter().enumerate() {
        let mut line = Line::from(Span::styled(fit_text_to_width(&row[0], LABEL_WIDTH), theme::MUTED_STYLE));
        for (index, cell_text) in (first_index..).zip(&row[1..]) {
            let (marker, style) = match (Some(index) == selected_index, row_index) {
                (true, 0) => ("▶ ", theme::SELECTED_STYLE),
                (true, _) | (_, 0) => ("  ", theme::BOLD_STYLE),
                _ => ("  ", theme::PLAIN_STYLE),
            };
            line.push_span(Span::styled(
                format!("{marker}{}", fit_text_to_width(cell_text, column_width.saturating_sub(2))),
                style,
            ));
        }
        content.lines.push(line);
    }
    if visible_count < diagnosis.sides.len() {
        content.push_text(
            &format!("There are {} sides; ←→ shows the others.", diagnosis.sides.len()),
            theme::WARNING_STYLE,
        );
    }
    match &diagnosis.recommendation {
        Some(recommendation) => content.push_text(
            &format!("Why {}: {}", recommendation.side_id, recommendation.reasons.join(" ")),
            theme::PLAIN_STYLE,
        ),
        None => {
            let reason_finding = diagnosis.findings.iter().find(|finding| finding.code == "no-recommendation");
            content
                .push_text(reason_finding.map_or(&diagnosis.summary, |finding| &finding.message), theme::WARNING_STYLE);
        }
    }
    content.push_blank_line();
}

/// Renders the selected side's label. `content` must be the status area, which does not scroll with the table.
pub fn render_selected_candidate(tui_app: &TuiApp, content: &mut WrappedText) {
    if let Some(candidate) =
        tui_app.get_selected_index().and_then(|index| tui_app.list_candidates().get(index).cloned())
    {
        content.push_item(Span::styled("▶ ", theme::KEY_STYLE), &candidate.label, theme::SELECTED_STYLE);
    }
}

/// Returns the index in `content` of the first line of the selected candidate, or 0 if none is selected.
pub fn render_candidate_list(tui_app: &TuiApp, content: &mut WrappedText) -> usize {
    let mut selected_line_index = 0;
    for (index, candidate) in tui_app.list_candidates().iter().enumerate() {
        let (marker, style) = if Some(index) == tui_app.get_selected_index() {
            selected_line_index = content.lines.len();
            ("▶ ", theme::SELECTED_STYLE)
        } else {
            ("○ ", theme::PLAIN_STYLE)
        };
        content.push_item(Span::styled(marker, theme::KEY_STYLE), &candidate.label, style);
    }
    selected_line_index
}
