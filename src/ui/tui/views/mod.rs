//! Renders a frame: the header, the current view, the node panel and the key hints.

mod choice;
mod data_statement;
mod dialogs;
mod drill;
mod evidence;
mod frame_layout;
mod guide;
mod links;
mod lists;
mod nodes;
mod salvage;

pub use evidence::format_response;
pub use frame_layout::format_key_hints;
pub use salvage::DifferenceBrowser;

use super::{
    app::{TuiApp, ViewKind},
    theme,
    wrap::WrappedText,
};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Margin, Rect},
    symbols::merge::MergeStrategy,
    text::{Line, Span},
    widgets::{Block, BorderType, Paragraph, Wrap},
};

const MIN_TERMINAL_SIZE: (u16, u16) = (50, 14);

pub fn render_frame(tui_app: &mut TuiApp, frame: &mut Frame) {
    let area = frame.area();
    if area.width < MIN_TERMINAL_SIZE.0 || area.height < MIN_TERMINAL_SIZE.1 {
        let verdict_title =
            tui_app.get_session().get_diagnosis().map(|diagnosis| diagnosis.verdict.format_title()).unwrap_or_default();
        let text = format!(
            "{verdict_title}\nThe window is too small: this needs {}x{}, and 80x24 is better.",
            MIN_TERMINAL_SIZE.0, MIN_TERMINAL_SIZE.1
        );
        return frame.render_widget(Paragraph::new(text).wrap(Wrap { trim: true }), area);
    }
    let banner = frame_layout::build_banner(tui_app, area.width);
    let row_constraints = [1, banner.lines.len() as u16]
        .map(Constraint::Length)
        .into_iter()
        .chain([Constraint::Fill(1), Constraint::Length(1)]);
    let [header_area, banner_area, body_area, footer_area] = Layout::vertical(row_constraints).areas(area);
    frame_layout::render_header(tui_app, frame, header_area);
    frame.render_widget(Paragraph::new(banner.lines), banner_area);

    let node_count = tui_app.get_session().get_diagnosis().map_or(1, |diagnosis| diagnosis.nodes.len().max(1));
    let node_panel_height = if matches!(tui_app.view, ViewKind::Nodes | ViewKind::Evidence | ViewKind::Salvage) {
        0
    } else {
        node_count.min(usize::from(body_area.height) / 4) as u16 + 2
    };
    let [main_area, node_panel_area] = Layout::vertical([Constraint::Fill(1), Constraint::Length(node_panel_height)])
        .spacing(-i16::from(node_panel_height > 0))
        .areas(body_area);
    frame.render_widget(create_panel(), main_area);
    if node_panel_height > 0 {
        nodes::render_node_panel(tui_app, frame, node_panel_area);
    }
    let inner_area = main_area.inner(Margin::new(2, 1));
    match tui_app.view {
        ViewKind::Guide => guide::render_guide(tui_app, frame, main_area),
        ViewKind::Findings => lists::render_findings(tui_app, frame, inner_area),
        ViewKind::Nodes => nodes::render_node_table(tui_app, frame, inner_area),
        ViewKind::Links => links::render_link_matrix(tui_app, frame, inner_area),
        ViewKind::Timeline => {
            lists::render_timeline(&tui_app.driver.session, frame, inner_area, &mut tui_app.scroll_position)
        }
        ViewKind::Fences => lists::render_fences(tui_app, frame, inner_area),
        ViewKind::Evidence => evidence::render_evidence(tui_app, frame, inner_area),
        ViewKind::Salvage => salvage::render_salvage(tui_app, frame, inner_area),
    }
    frame_layout::render_tabs(tui_app, frame, Rect { height: 1, ..main_area }.inner(Margin::new(1, 0)));
    tui_app.notice.iter().for_each(|notice| frame_layout::render_notice(notice, frame, body_area));
    frame_layout::render_footer(tui_app, frame, footer_area);
    dialogs::render_dialog(tui_app, frame, body_area, main_area.inner(Margin::new(0, 1)));
}

pub fn create_panel() -> Block<'static> {
    Block::bordered()
        .border_type(BorderType::Plain)
        .border_style(theme::MUTED_STYLE)
        .merge_borders(MergeStrategy::Exact)
}

/// Renders `content` from line `scroll_position`, which is clamped to the valid range. Shows a count of the lines
/// below.
pub fn render_scrollable_text(frame: &mut Frame, area: Rect, content: WrappedText, scroll_position: &mut usize) {
    let mut lines = content.lines;
    while lines.last().is_some_and(|line| line.width() == 0) {
        lines.pop();
    }
    let (line_count, height) = (lines.len(), usize::from(area.height));
    *scroll_position = (*scroll_position).min(line_count.saturating_sub(height));
    let mut visible_lines: Vec<Line> = lines.into_iter().skip(*scroll_position).take(height).collect();
    if let Some(last_line) = visible_lines.last_mut().filter(|_| *scroll_position + height < line_count && height > 1) {
        *last_line =
            Span::styled(format!("↓ {} more lines", line_count - *scroll_position - height + 1), theme::KEY_STYLE)
                .into();
    }
    frame.render_widget(Paragraph::new(visible_lines), area);
}

/// Renders `header` at its full height, and returns the rest of `area`.
fn render_fixed_header(frame: &mut Frame, area: Rect, header: WrappedText) -> Rect {
    let [header_area, body_area] =
        Layout::vertical([Constraint::Length(header.lines.len() as u16), Constraint::Fill(1)]).areas(area);
    render_scrollable_text(frame, header_area, header, &mut 0);
    body_area
}

/// Renders `item_count` entries of variable height, scrolled so that the entry at `selected_index` is visible.
fn render_selectable_list(
    frame: &mut Frame,
    area: Rect,
    item_count: usize,
    selected_index: &mut usize,
    mut render_entry: impl FnMut(&mut WrappedText, usize, Span<'static>),
    render_footer: impl FnOnce(&mut WrappedText),
) {
    *selected_index = (*selected_index).min(item_count.saturating_sub(1));
    let (mut content, mut selection_end_index) = (WrappedText::new(area.width), 0);
    // Entries more than `viewport_height` from the selection cannot be visible, so they are not rendered.
    let viewport_height = usize::from(area.height);
    for index in selected_index.saturating_sub(viewport_height)..item_count.min(*selected_index + viewport_height) {
        render_entry(
            &mut content,
            index,
            if index == *selected_index { Span::styled("▶ ", theme::KEY_STYLE) } else { Span::raw("  ") },
        );
        if index == *selected_index {
            selection_end_index = content.lines.len();
        }
    }
    render_footer(&mut content);
    let selection_end_index = if *selected_index + 1 >= item_count && *selected_index > 0 {
        content.lines.len().min(selection_end_index + viewport_height / 2)
    } else {
        selection_end_index
    };
    render_scrollable_text(frame, area, content, &mut (selection_end_index + 1).saturating_sub(viewport_height));
}
