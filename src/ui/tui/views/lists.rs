//! The findings, timeline and fences views.

use super::{render_scrollable_text, render_selectable_list};
use crate::{
    app::session::IncidentSession,
    engine::incident::{FenceState, timeline::TimelineCategory},
    ui::tui::{app::TuiApp, theme, wrap::WrappedText},
    util::text::format_duration,
};
use ratatui::{Frame, layout::Rect, text::Span};

pub fn render_findings(tui_app: &mut TuiApp, frame: &mut Frame, area: Rect) {
    let Some(diagnosis) = tui_app.driver.session.get_diagnosis() else { return };
    let render_entry = |content: &mut WrappedText, index: usize, marker: Span<'static>| {
        let finding = &diagnosis.findings[index];
        let (symbol, style) = theme::get_severity_marker(finding.severity);
        let first_line_index = content.lines.len();
        content.push_item(Span::raw("     "), &finding.message, theme::PLAIN_STYLE);
        if let Some(line) = content.lines.get_mut(first_line_index) {
            line.spans.splice(..1, [marker, Span::styled(format!("{symbol} "), style.bold())]);
        }
        finding.advice.iter().for_each(|advice| content.push_item(Span::raw("     "), advice, theme::ACCENT_STYLE));
        content.push_blank_line();
    };
    let render_footer = |content: &mut WrappedText| {
        if diagnosis.findings.is_empty() {
            content.push_text(&diagnosis.summary, theme::SUCCESS_STYLE);
            content.push_blank_line();
        }
        diagnosis.unchecked_reasons.iter().for_each(|reason| {
            content.push_item(Span::styled("Not checked: ", theme::MUTED_STYLE), reason, theme::MUTED_STYLE)
        });
    };
    render_selectable_list(
        frame,
        area,
        diagnosis.findings.len(),
        &mut tui_app.scroll_position,
        render_entry,
        render_footer,
    );
}

pub fn render_findings_summary(tui_app: &TuiApp, frame: &mut Frame, area: Rect) {
    let Some(diagnosis) = tui_app.get_session().get_diagnosis() else { return };
    let mut content = WrappedText::new(area.width);
    content.push_text("Current findings", theme::BOLD_STYLE);
    content.push_blank_line();
    if diagnosis.findings.is_empty() {
        content.push_text(&diagnosis.summary, theme::PLAIN_STYLE);
    }
    for finding in diagnosis.findings.iter().take(area.height.into()) {
        let (symbol, style) = theme::get_severity_marker(finding.severity);
        content.push_marked_text(format!("{symbol} "), style.bold(), &finding.message);
        content.push_blank_line();
    }
    render_scrollable_text(frame, area, content, &mut 0);
}

pub fn render_timeline(session: &IncidentSession, frame: &mut Frame, area: Rect, scroll_position: &mut usize) {
    let (entries, height) = (&session.incident.timeline, usize::from(area.height));
    // `scroll_position` is the index of the last visible entry, or `usize::MAX` to follow new entries.
    let mut content = WrappedText::new(area.width);
    let last_index = (*scroll_position).min(entries.len().saturating_sub(1));
    for entry in entries.iter().take(last_index + 1).skip(last_index.saturating_sub(height)) {
        let style = match entry.category {
            TimelineCategory::Observed => theme::SUCCESS_STYLE,
            TimelineCategory::Attested | TimelineCategory::Overridden => theme::WARNING_STYLE,
            TimelineCategory::Failed => theme::ERROR_STYLE,
            TimelineCategory::Verdict | TimelineCategory::Decision => theme::BOLD_STYLE,
            TimelineCategory::Note | TimelineCategory::Action | TimelineCategory::Drill => theme::ACCENT_STYLE,
            TimelineCategory::App | TimelineCategory::Cluster | TimelineCategory::Log => theme::MUTED_STYLE,
        };
        content.push_marked_text(
            format!("{} {:<11}", entry.timestamp.format("%TZ"), entry.category.get_label()),
            style,
            &entry.text,
        );
    }
    if last_index + 1 < entries.len() {
        content.push_text(&format!("↓ {} later", entries.len() - last_index - 1), theme::KEY_STYLE);
    }
    *scroll_position = if last_index + 1 >= entries.len() { usize::MAX } else { last_index };
    render_scrollable_text(frame, area, content, &mut { usize::MAX });
}

pub fn render_fences(tui_app: &mut TuiApp, frame: &mut Frame, area: Rect) {
    let session = tui_app.get_session();
    let fences: Vec<_> = session.incident.list_open_fences().collect();
    let render_entry = |content: &mut WrappedText, index: usize, marker: Span<'static>| {
        let (fence_index, fence) = fences[index];
        let state = session.incident.get_fence_state(fence_index);
        let state_style = if state == FenceState::Confirmed { theme::PLAIN_STYLE } else { theme::WARNING_STYLE };
        let state = Span::styled(format!("  {}", state.get_label()), state_style);
        let expiry_span = match fence.expires_at.map(|expires_at| (expires_at - session.get_current_time()).to_std()) {
            None => Span::styled("  until lifted", theme::MUTED_STYLE),
            Some(Ok(remaining_time)) => {
                Span::styled(format!("  expires in {}", format_duration(remaining_time)), theme::WARNING_STYLE)
            }
            Some(Err(_)) => Span::styled("  EXPIRED", theme::ERROR_STYLE),
        };
        content.push_spans(marker, &[Span::styled(fence.title.clone(), theme::BOLD_STYLE), state, expiry_span]);
        match session.get_fence_undo_command(fence_index, fence) {
            Ok(undo_command) => content.push_code(&undo_command),
            Err(error) => content.push_text(&error.to_string(), theme::WARNING_STYLE),
        }
        content.push_blank_line();
    };
    let render_footer = |content: &mut WrappedText| {
        if fences.is_empty() {
            content.push_text(
                "No fence is up. Each one is listed here, with its undo command, until it is lifted.",
                theme::MUTED_STYLE,
            );
            content.push_blank_line();
        }
        render_retained_artifacts(tui_app, content);
    };
    let mut scroll_position = tui_app.scroll_position;
    render_selectable_list(frame, area, fences.len(), &mut scroll_position, render_entry, render_footer);
    tui_app.scroll_position = scroll_position;
}

pub fn render_retained_artifacts(tui_app: &TuiApp, content: &mut WrappedText) {
    let artifacts = &tui_app.get_session().incident.artifacts;
    if !artifacts.is_empty() {
        content.push_text("Retained. Do not delete these while any data is outstanding:", theme::BOLD_STYLE);
    }
    for artifact in artifacts {
        // A runbook's `keeps` value can be a bare path, which is labelled with the name of its action.
        let is_bare_path = artifact.text.starts_with(['/', '~']);
        let label = if is_bare_path { format!("Output of {}: ", artifact.name) } else { String::new() };
        content.push_marked_text("• ", theme::MUTED_STYLE, &format!("{label}{}", artifact.text));
    }
}
