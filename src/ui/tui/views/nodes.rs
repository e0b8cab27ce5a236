//! The node panel below the main view, and the nodes view.

use super::{create_panel, render_selectable_list};
use crate::{
    app::{session::IncidentSession, tables},
    model::{
        diagnosis::{NodeReport, NodeRole},
        view::NodeStatus,
    },
    ui::tui::{
        app::TuiApp,
        theme,
        wrap::{WrappedText, fit_text_to_width},
    },
    util::text::format_list,
};
use itertools::Itertools;
use ratatui::{
    Frame,
    layout::{Margin, Rect},
    style::Style,
    text::{Line, Span},
    widgets::Paragraph,
};
use unicode_width::UnicodeWidthStr;

pub fn measure_name_width<'a>(nodes: impl IntoIterator<Item = &'a NodeReport>, available_width: usize) -> usize {
    nodes.into_iter().map(|node| node.get_name().width()).max().unwrap_or(0).min(available_width)
}

fn get_role_style(node: &NodeReport) -> Style {
    match node.role {
        Some(NodeRole::Leader) => theme::BOLD_STYLE,
        Some(NodeRole::Follower) => theme::PLAIN_STYLE,
        Some(NodeRole::StaleLeader | NodeRole::NoLeader) => theme::WARNING_STYLE,
        None => theme::ERROR_STYLE,
    }
}

fn format_node_columns(node: &NodeReport, name_width: usize) -> Vec<Span<'static>> {
    vec![
        Span::styled(fit_text_to_width(node.side_id.as_deref().unwrap_or("-"), 2), theme::KEY_STYLE),
        Span::raw(format!("{}  ", fit_text_to_width(node.get_name(), name_width))),
        Span::styled(fit_text_to_width(node.get_state_label(), 14), get_role_style(node)),
        Span::raw(fit_text_to_width(&tables::format_term(node), 9)),
    ]
}

/// The recovery state of `node`, or its peer connectivity if no recovery label applies.
fn format_node_note(session: &IncidentSession, node: &NodeReport) -> Span<'static> {
    let recovery_state =
        session.get_evaluator().map(|evaluator| evaluator.get_recovery_state(&node.address)).unwrap_or_default();
    let labels = [
        (recovery_state.is_loser && !recovery_state.is_rejoined && recovery_state.is_started, "rejoining"),
        (recovery_state.is_stopped && recovery_state.is_quarantined, "stopped, data aside"),
        (recovery_state.is_stopped, "stopped"),
        (node.is_write_blocked, "writes blocked"),
        (recovery_state.is_decommissioned && node.view.is_none(), "written off"),
        (recovery_state.is_separated && node.view.is_none(), "fenced"),
    ];
    match labels.into_iter().find(|(is_applicable, _)| *is_applicable) {
        Some((_, label)) => Span::styled(label, theme::ACCENT_STYLE),
        None => Span::styled(
            tables::format_links(node),
            if node.unreachable_peers.is_empty() { theme::PLAIN_STYLE } else { theme::WARNING_STYLE },
        ),
    }
}

pub fn render_node_panel(tui_app: &TuiApp, frame: &mut Frame, area: Rect) {
    let session = tui_app.get_session();
    let nodes = session.get_diagnosis().map_or(&[][..], |diagnosis| &diagnosis.nodes);
    let inner_area = area.inner(Margin::new(2, 1));
    let (available_width, height) = (usize::from(inner_area.width), usize::from(inner_area.height));
    // If the panel is too short, omit confirmed-down nodes first, then healthy followers.
    let get_priority_key = |node: &&NodeReport| {
        (
            node.is_confirmed_down && node.view.is_none(),
            node.role == Some(NodeRole::Follower) && node.is_in_quorum && node.unreachable_peers.is_empty(),
            node.view.is_none(),
            !node.is_self_reported_leader(),
        )
    };
    let visible_nodes: Vec<&NodeReport> = nodes
        .iter()
        .sorted_by_key(get_priority_key)
        .take(height)
        .sorted_by_key(|node| (node.side_id.is_none(), &node.side_id, &node.address))
        .collect();
    let title = if visible_nodes.len() < nodes.len() {
        format!(" Nodes: {} of {}, press 3 for all ", visible_nodes.len(), nodes.len())
    } else {
        " Nodes ".into()
    };
    frame.render_widget(create_panel().title(Span::styled(title, theme::PLAIN_STYLE)), area);
    let name_width = measure_name_width(visible_nodes.iter().copied(), available_width / 4);
    let (address_width, history_length) = if available_width >= 120 { (24, 30) } else { (0, 8) };
    let note_width = available_width.saturating_sub(27 + name_width + address_width + 9 + history_length).min(40);
    let format_row = |node: &NodeReport| {
        let (mut line, note) = (Line::from(format_node_columns(node, name_width)), format_node_note(session, node));
        line.push_span(Span::styled(fit_text_to_width(&note.content, note_width), note.style));
        line.extend(
            (address_width > 0)
                .then(|| Span::styled(fit_text_to_width(&node.address.to_string(), address_width), theme::MUTED_STYLE)),
        );
        line.push_span(Span::styled(format!("{:>8} ", tables::format_latency(node)), theme::MUTED_STYLE));
        let status_history =
            session.status_history.get(&node.address).into_iter().flatten().rev().take(history_length).collect_vec();
        line.extend(status_history.into_iter().rev().map(|status| {
            if *status == NodeStatus::Responded {
                Span::styled("▁", theme::SUCCESS_STYLE)
            } else {
                Span::styled("×", theme::ERROR_STYLE)
            }
        }));
        line
    };
    frame.render_widget(Paragraph::new(visible_nodes.into_iter().map(format_row).collect_vec()), inner_area);
}

pub fn render_node_table(tui_app: &mut TuiApp, frame: &mut Frame, area: Rect) {
    let Some(diagnosis) = tui_app.driver.session.get_diagnosis() else { return };
    let name_width = measure_name_width(&diagnosis.nodes, usize::from(area.width) / 4);
    let render_entry = |content: &mut WrappedText, index: usize, marker: Span<'static>| {
        let (node, is_selected) = (&diagnosis.nodes[index], !marker.content.trim().is_empty());
        let trailing_spans = [
            Span::raw(fit_text_to_width(&tables::format_identity(node), 10)),
            Span::styled(node.address.to_string(), theme::MUTED_STYLE),
        ];
        content
            .lines
            .push([marker].into_iter().chain(format_node_columns(node, name_width)).chain(trailing_spans).collect());
        if is_selected {
            render_node_details(content, node);
        }
    };
    render_selectable_list(frame, area, diagnosis.nodes.len(), &mut tui_app.scroll_position, render_entry, |_| ());
}

fn render_node_details(content: &mut WrappedText, node: &NodeReport) {
    let member_list_text = node
        .view
        .as_ref()
        .filter(|view| !view.members.is_empty())
        .map(|view| format_list(view.members.values().sorted()));
    let format_optional_names = |names: &[String]| (!names.is_empty()).then(|| format_list(names));
    let rows = [
        ("problem", node.error_message.clone()),
        ("follows", node.leader_name.clone().filter(|_| !node.is_self_reported_leader())),
        ("cluster id", node.identity.clone()),
        ("node id", node.profile.id.as_ref().map(|id| id.0.clone())),
        ("may vote", node.profile.can_vote.map(|can_vote| if can_vote { "yes" } else { "no" }.into())),
        ("version", node.version.map(|version| format!("{version} of the cluster's state"))),
        ("members", member_list_text),
        ("reachable", format_optional_names(&node.reachable_peers)),
        ("unreachable", format_optional_names(&node.unreachable_peers)),
        ("zone", node.profile.zone.clone()),
        ("aliases", (!node.aliases.is_empty()).then(|| format_list(&node.aliases))),
    ];
    for (label, detail_text) in rows.into_iter().filter_map(|(label, detail_text)| Some((label, detail_text?))) {
        content.push_marked_text(format!("    {label:<12}"), theme::MUTED_STYLE, &detail_text);
    }
    content.push_blank_line();
}
