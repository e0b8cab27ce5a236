//! The connectivity matrix: each row shows one node's reported link to the node of each column.

use super::{nodes::measure_name_width, render_scrollable_text};
use crate::{
    model::diagnosis::NodeReport,
    ui::tui::{
        app::TuiApp,
        theme,
        wrap::{WrappedText, fit_text_to_width},
    },
};
use itertools::Itertools;
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    text::{Line, Span},
};

const CELL_WIDTH: usize = 4;

fn format_cell(source_node: &NodeReport, target_node: &NodeReport) -> Span<'static> {
    let (symbol, style) = match (&source_node.view, &target_node.profile.id) {
        (None, _) => ("?", theme::MUTED_STYLE),
        _ if source_node.address == target_node.address => ("=", theme::MUTED_STYLE),
        (Some(_), None) => ("?", theme::MUTED_STYLE),
        (Some(view), Some(node_id)) => match view.peer_reachability.get(node_id) {
            Some(true) => ("✓", theme::SUCCESS_STYLE),
            Some(false) => ("✗", theme::ERROR_STYLE),
            None if view.members.contains_key(node_id) => ("○", theme::PLAIN_STYLE),
            None => ("·", theme::MUTED_STYLE),
        },
    };
    let is_leader =
        source_node.view.as_ref().is_some_and(|view| view.leader.is_some() && view.leader == target_node.profile.id);
    Span::styled(format!("{symbol:>3}{}", if is_leader { "*" } else { " " }), style)
}

pub fn render_link_matrix(tui_app: &mut TuiApp, frame: &mut Frame, area: Rect) {
    let Some(diagnosis) = tui_app.driver.session.get_diagnosis() else { return };
    let name_width = measure_name_width(&diagnosis.nodes, usize::from(area.width) / 4);
    let max_column_count = usize::from(area.width).saturating_sub(name_width + 7) / CELL_WIDTH;
    // If there are more than `max_column_count` nodes, prefer voters, then nodes that a peer reports as unreachable.
    let unreachable_names: Vec<&String> = diagnosis.nodes.iter().flat_map(|node| &node.unreachable_peers).collect();
    let get_priority_key =
        |node: &&NodeReport| (node.profile.can_vote == Some(false), !unreachable_names.contains(&&node.profile.name));
    let nodes: Vec<&NodeReport> = diagnosis
        .nodes
        .iter()
        .sorted_by_cached_key(get_priority_key)
        .take(max_column_count)
        .sorted_by_key(|node| (node.side_id.is_none(), &node.side_id))
        .collect();

    let mut content = WrappedText::new(area.width);
    let column_header = (1..=nodes.len()).map(|column_number| format!("{column_number:>3} ")).join("");
    content.lines.push(Line::styled(format!("{}{column_header}", " ".repeat(name_width + 7)), theme::MUTED_STYLE));
    for (index, source_node) in nodes.iter().enumerate() {
        let label_spans = [
            Span::styled(format!("{:>3} ", index + 1), theme::MUTED_STYLE),
            Span::styled(fit_text_to_width(source_node.side_id.as_deref().unwrap_or("-"), 2), theme::KEY_STYLE),
            Span::raw(format!("{} ", fit_text_to_width(source_node.get_name(), name_width))),
        ];
        content.lines.push(
            label_spans
                .into_iter()
                .chain(nodes.iter().map(|target_node| format_cell(source_node, target_node)))
                .collect(),
        );
    }
    content.push_blank_line();
    let mut legend = WrappedText::new(area.width);
    if nodes.len() < diagnosis.nodes.len() {
        legend.push_text(
            &format!("{} of {} nodes fit: voters and unreachable nodes first.", nodes.len(), diagnosis.nodes.len()),
            theme::WARNING_STYLE,
        );
    }
    legend.push_text("Each row shows the links that node reports, on the node-to-node port.", theme::PLAIN_STYLE);
    legend.push_text("✓ reached just now   ✗ listed, but not reached   ○ listed, not tried", theme::MUTED_STYLE);
    legend.push_text("· not listed         ? no view                   * its leader", theme::MUTED_STYLE);
    let matrix_height = (content.lines.len() as u16).min(area.height.saturating_sub(legend.lines.len() as u16));
    let [matrix_area, legend_area] =
        Layout::vertical([Constraint::Length(matrix_height), Constraint::Fill(1)]).areas(area);
    render_scrollable_text(frame, matrix_area, content, &mut tui_app.scroll_position);
    render_scrollable_text(frame, legend_area, legend, &mut 0);
}
