//! The evidence view: shows one raw response at a time.

use super::{render_fixed_header, render_scrollable_text};
use crate::{
    model::{capture::Exchange, request::RequestOutcome},
    ui::tui::{app::TuiApp, theme, wrap::WrappedText},
    util::text::{format_interval, truncate_line},
};
use ratatui::{Frame, layout::Rect, text::Span};

pub fn format_response(exchange: &Exchange) -> String {
    match &exchange.outcome {
        RequestOutcome::Failed(failure) => failure.detail.clone(),
        RequestOutcome::Response { body, .. } => {
            let json =
                serde_json::from_str::<serde_json::Value>(body).and_then(|json| serde_json::to_string_pretty(&json));
            json.unwrap_or_else(|_| body.to_string())
        }
    }
}

pub fn render_evidence(tui_app: &mut TuiApp, frame: &mut Frame, area: Rect) {
    let session = &tui_app.driver.session;
    let Some(viewer) = &mut tui_app.response_viewer else { return };
    let Some(exchange) = viewer.exchanges.get(viewer.selected_index) else { return };
    let address = &exchange.probe_request.endpoint.address;
    let node_name =
        session.get_diagnosis().and_then(|diagnosis| diagnosis.find_node(address)).map_or("", |node| node.get_name());
    let outcome_span = match &exchange.outcome {
        RequestOutcome::Response { status, .. } => {
            Span::styled(format!("{status}"), if *status == 200 { theme::SUCCESS_STYLE } else { theme::WARNING_STYLE })
        }
        RequestOutcome::Failed(_) => Span::styled("no reply", theme::ERROR_STYLE),
    };
    let age_label = format_interval(exchange.sent_at, session.get_current_time());
    let mut header = WrappedText::new(area.width);
    header.push_spans(
        Span::raw(""),
        &[
            Span::styled(viewer.title.clone(), theme::BOLD_STYLE),
            Span::raw(format!(": reply {} of {}", viewer.selected_index + 1, viewer.exchanges.len())),
        ],
    );
    let timing_label = format!(" in {} ms, {} ({age_label} ago)", exchange.latency_ms, exchange.sent_at.format("%TZ"));
    header.push_spans(
        Span::raw(""),
        &[
            Span::styled(format!("{node_name} "), theme::KEY_STYLE),
            Span::raw(format!("{address}  ")),
            outcome_span,
            Span::styled(timing_label, theme::MUTED_STYLE),
        ],
    );
    header.push_text(
        &truncate_line(&exchange.probe_request.request.to_string(), usize::from(area.width) - 2),
        theme::MUTED_STYLE,
    );
    header.push_blank_line();
    let body_area = render_fixed_header(frame, area, header);

    // Wrap only the visible lines, because a response can have a million lines.
    let lines = viewer.lines.get_or_insert_with(|| format_response(exchange).lines().map(Into::into).collect());
    let body_height = usize::from(body_area.height);
    tui_app.scroll_position = tui_app.scroll_position.min(lines.len().saturating_sub(body_height / 2));
    let mut content = WrappedText::new(area.width);
    for line in lines.iter().skip(tui_app.scroll_position).take(body_height) {
        let text: String = line.trim_start().chars().take(4000).collect();
        content.push_item(
            Span::raw(" ".repeat((line.len() - line.trim_start().len()).min(30))),
            &text,
            theme::PLAIN_STYLE,
        );
    }
    if content.lines.len() > body_height || tui_app.scroll_position + body_height < lines.len() {
        content.lines.truncate(body_height.saturating_sub(1));
        content.push_text(&format!("↓ from line {} of {}", tui_app.scroll_position + 1, lines.len()), theme::KEY_STYLE);
    }
    render_scrollable_text(frame, body_area, content, &mut 0);
}
