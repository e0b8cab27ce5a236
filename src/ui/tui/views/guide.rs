//! The guide view: the runbook's steps and the current task.

use super::{choice, create_panel, lists, render_scrollable_text};
use crate::{
    engine::incident::{CheckState, CheckView, Job, JobKind, JobPhase, StepState},
    model::event::IncidentOutcome,
    salvage::ReadProgress,
    ui::tui::{
        app::TuiApp,
        markdown, theme,
        wrap::{WrappedText, fit_text_to_width},
    },
    util::text::{format_count, format_list},
};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Margin, Rect},
    text::{Line, Span},
    widgets::Paragraph,
};

const WIDE_LAYOUT_WIDTH: u16 = 140;
const TALL_LAYOUT_HEIGHT: u16 = 30;
/// The rows kept for a command below long text: its location, its first two lines, and the count of the rest.
const PINNED_COMMAND_HEIGHT: usize = 4;

/// The content area of `panel_area`, with one line of top padding if the panel is tall enough.
fn get_inner_area(panel_area: Rect, margin: u16) -> Rect {
    let (area, padding) =
        (panel_area.inner(Margin::new(margin, 1)), u16::from(panel_area.height >= TALL_LAYOUT_HEIGHT * 2 / 3));
    Rect { y: area.y + padding, height: area.height - padding, ..area }
}

pub fn render_guide(tui_app: &mut TuiApp, frame: &mut Frame, area: Rect) {
    let (steps_width, findings_width) =
        if area.width >= WIDE_LAYOUT_WIDTH { (26, area.width * 3 / 10) } else { (19, 0) };
    let [steps_area, remaining_area] =
        Layout::horizontal([Constraint::Length(steps_width), Constraint::Fill(1)]).spacing(-1).areas(area);
    let [job_area, findings_area] = Layout::horizontal([Constraint::Fill(1), Constraint::Length(findings_width)])
        .spacing(-i16::from(findings_width > 0))
        .areas(remaining_area);
    frame.render_widget(create_panel(), steps_area);
    render_steps(tui_app, frame, get_inner_area(steps_area, 1));
    if findings_width > 0 {
        frame.render_widget(create_panel(), findings_area);
        lists::render_findings_summary(tui_app, frame, get_inner_area(findings_area, 2));
    }

    let timeline_height = if area.height >= TALL_LAYOUT_HEIGHT { area.height / 3 } else { 0 };
    let [job_area, timeline_area] = Layout::vertical([Constraint::Fill(1), Constraint::Length(timeline_height)])
        .spacing(-i16::from(timeline_height > 0))
        .areas(job_area);
    if timeline_height > 0 {
        frame.render_widget(create_panel().title(Span::styled(" Latest ", theme::PLAIN_STYLE)), timeline_area);
        lists::render_timeline(tui_app.get_session(), frame, timeline_area.inner(Margin::new(2, 1)), &mut {
            usize::MAX
        });
    }

    let area = get_inner_area(job_area, 2);
    let (mut content, mut status_content) = (WrappedText::new(area.width), WrappedText::new(area.width));
    let (mut selected_line_index, mut command_line_index) = (0, None);
    match (&tui_app.get_session().current_job, tui_app.get_session().incident.outcome) {
        (_, Some(outcome)) => render_closed_incident(tui_app, outcome, &mut content),
        (Some(job), None) => {
            command_line_index = render_task(tui_app, job, &mut content);
            if tui_app.is_list_selection_active() {
                selected_line_index = choice::render_candidate_list(tui_app, &mut status_content);
            } else {
                choice::render_selected_candidate(tui_app, &mut status_content);
                render_task_status(job, tui_app.get_session().read_progress.as_deref(), &mut status_content);
            }
        }
        (None, None) if tui_app.get_session().latest_poll.is_none() => content.push_text(
            &format!("Polling {}…", format_list(&tui_app.get_session().incident.header.targets)),
            theme::MUTED_STYLE,
        ),
        (None, None) if tui_app.get_session().is_replay() => {
            content.push_text("No task was displayed at this point.", theme::MUTED_STYLE)
        }
        (None, None) => content.push_text("Polling the cluster again…", theme::MUTED_STYLE),
    }
    // `status` (checks or candidates) has a separate area, so it stays visible while `content` scrolls.
    let status_height = (status_content.lines.len() as u16).min(area.height * 2 / 3);
    let content_height = (content.lines.len() as u16).min(area.height - status_height);
    let [content_area, status_area] =
        Layout::vertical([Constraint::Length(content_height), Constraint::Fill(1)]).areas(area);
    render_task_content(frame, content_area, content, command_line_index, &mut tui_app.scroll_position);
    render_scrollable_text(
        frame,
        status_area,
        status_content,
        &mut (selected_line_index + 3).saturating_sub(status_area.height.into()),
    );
}

/// Renders `content`. Until scrolling reaches the command at `command_line_index`, its start stays in the last rows.
fn render_task_content(
    frame: &mut Frame,
    mut area: Rect,
    mut content: WrappedText,
    command_line_index: Option<usize>,
    scroll_position: &mut usize,
) {
    if let Some(line_index) = command_line_index {
        let height = usize::from(area.height);
        // The last line of `content` is blank. The text above the command keeps two rows: its title and a line count.
        let command_height =
            (content.lines.len() - 1 - line_index).min(PINNED_COMMAND_HEIGHT).min(height.saturating_sub(2));
        if line_index + command_height > scroll_position.saturating_add(height) {
            let command_area;
            [area, command_area] =
                Layout::vertical([Constraint::Fill(1), Constraint::Length(command_height as u16)]).areas(area);
            let command = WrappedText { width: content.width, lines: content.lines.split_off(line_index) };
            render_scrollable_text(frame, command_area, command, &mut 0);
        }
    }
    render_scrollable_text(frame, area, content, scroll_position);
}

fn render_steps(tui_app: &TuiApp, frame: &mut Frame, area: Rect) {
    let (session, width) = (tui_app.get_session(), usize::from(area.width));
    let steps = session.get_evaluator().map(|evaluator| evaluator.list_steps()).unwrap_or_default();
    let mut lines: Vec<Line> = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let (symbol, symbol_style, style) = match step.state {
            StepState::Done if step.has_failed_action => ("!", theme::WARNING_STYLE, theme::PLAIN_STYLE),
            StepState::Done => ("✓", theme::SUCCESS_STYLE, theme::PLAIN_STYLE),
            StepState::Current => ("▶", theme::KEY_STYLE, theme::BOLD_STYLE),
            StepState::Pending => (" ", theme::PLAIN_STYLE, theme::MUTED_STYLE),
        };
        let label = fit_text_to_width(&format!("{} {}", index + 1, step.label), width.saturating_sub(3));
        lines.push(Line::from(vec![Span::styled(format!(" {symbol} "), symbol_style), Span::styled(label, style)]));
    }
    lines.push(Line::default());
    let incident = &session.incident;
    let loser_count = incident.recovery_states.values().filter(|recovery_state| recovery_state.is_loser).count();
    let rejoin_progress =
        (loser_count > 0).then(|| format!("{}/{loser_count} rejoined", loser_count - incident.list_losers().count()));
    lines.extend(rejoin_progress.map(|text| Line::styled(format!(" {text}"), theme::PLAIN_STYLE)));
    let override_count = incident.overrides.len();
    let override_label = (override_count > 0).then(|| format_count(override_count, "override", "overrides"));
    let warnings = incident.format_fence_counts().into_iter().chain(override_label);
    lines.extend(warnings.map(|text| Line::styled(format!(" {text}"), theme::WARNING_STYLE)));
    frame.render_widget(Paragraph::new(lines), area);
}

/// Appends `job` to `content`. Returns the index of the first line of its command, if it has one.
fn render_task(tui_app: &TuiApp, job: &Job, content: &mut WrappedText) -> Option<usize> {
    let mut title_spans = vec![Span::styled(job.title.clone(), theme::BOLD_STYLE)];
    title_spans.extend((job.subject_position.1 > 1).then(|| {
        Span::styled(format!("  {} of {}", job.subject_position.0, job.subject_position.1), theme::MUTED_STYLE)
    }));
    title_spans.extend(job.is_optional.then(|| Span::styled("  optional", theme::MUTED_STYLE)));
    content.push_spans(Span::raw(""), &title_spans);
    for error in &job.condition_errors {
        content.push_text(
            &format!("This task may not apply: its condition failed, because {error}."),
            theme::WARNING_STYLE,
        );
    }
    if matches!(job.kind, JobKind::Choice { is_side_choice: true, .. }) {
        choice::render_side_table(tui_app, content);
        markdown::render_markdown(content, &job.body_markdown);
        return None;
    }
    for blocker in &job.blockers {
        content.push_blank_line();
        content.push_item(Span::styled("BLOCKED ", theme::ERROR_STYLE.bold()), &blocker.text, theme::ERROR_STYLE);
    }
    content.push_blank_line();
    if let JobKind::Close(statement) = &job.kind {
        super::data_statement::render_data_statement(content, statement);
        if !statement.list_unaccepted_items().is_empty() {
            let advice = format!(
                "Closing now records \"{}\". To resolve the records first, apply them and run `quorate restore` again. To accept their loss, press a.",
                IncidentOutcome::DataOutstanding.get_label()
            );
            content.push_text(&advice, theme::WARNING_STYLE);
        }
        content.push_blank_line();
    }
    markdown::render_markdown(content, &job.body_markdown);
    let command_line_index = content.lines.len();
    match (&job.kind, job.get_command()) {
        (JobKind::Paste(text), _) => content.push_code(text),
        (JobKind::Gate, _) => job.checks.iter().for_each(|check| render_manual_check(content, check)),
        (_, Some(Ok(command))) if command.text.is_empty() => {}
        (_, Some(Ok(command))) if command.location_label.is_empty() => {
            content.push_text(&command.text, theme::PLAIN_STYLE)
        }
        (_, Some(Ok(command))) => {
            content.push_text(&format!("Run {}:", command.location_label), theme::ACCENT_STYLE);
            content.push_code(&command.text);
        }
        (_, Some(Err(reason))) => content.push_text(
            &format!(
                "No command can be given, because {reason}. Do this by hand, or put the command in the cluster file."
            ),
            theme::WARNING_STYLE,
        ),
        (_, None) => {}
    }
    if matches!(job.kind, JobKind::Action(_))
        && matches!(job.phase, JobPhase::Finished { .. } | JobPhase::OutcomeUnknown)
    {
        let failed_checks = job.checks.iter().filter(|check| matches!(check.state, CheckState::CheckFailed(_)));
        for check in failed_checks {
            content.push_blank_line();
            render_manual_check(content, check);
        }
    }
    content.push_blank_line();
    (content.lines.len() > command_line_index + 1).then_some(command_line_index)
}

pub fn render_manual_check(content: &mut WrappedText, check: &CheckView) {
    if let Some((command, expected_output)) = &check.manual_check {
        content.push_text(
            &format!(
                "To check, run this {}. It must print \"{expected_output}\" and exit with status 0.",
                command.location_label
            ),
            theme::ACCENT_STYLE,
        );
        content.push_code(&command.text);
    }
    if let Some(reason) = &check.command_error {
        content.push_text(&format!("No command can check this, because {reason}."), theme::WARNING_STYLE);
    }
}

fn render_task_status(job: &Job, progress: Option<&ReadProgress>, content: &mut WrappedText) {
    let mut push_status = |symbol: &'static str, style, text: &str| content.push_marked_text(symbol, style, text);
    match &job.phase {
        JobPhase::Checking if job.blockers.is_empty() => {
            return push_status("… ", theme::MUTED_STYLE, "Checking the safety rules against a new poll");
        }
        JobPhase::Checking => return,
        JobPhase::Ready => {}
        JobPhase::Running => push_status(
            "… running  ",
            theme::KEY_STYLE,
            &progress.map_or("The command has not finished".into(), ReadProgress::format_status),
        ),
        JobPhase::Finished { is_success: true, summary } if job.confirmation_text.is_empty() || summary.is_empty() => {}
        JobPhase::Finished { is_success: true, summary } => {
            push_status("· ran      ", theme::MUTED_STYLE, &crate::util::text::truncate_line(summary, 85))
        }
        JobPhase::Finished { is_success: false, summary } => push_status("✗ failed   ", theme::ERROR_STYLE, summary),
        JobPhase::OutcomeUnknown => push_status(
            "! unknown  ",
            theme::WARNING_STYLE,
            "Its outcome was not seen, and it may still be running. It is not retried automatically.",
        ),
    }
    // Checks are expected to fail before the action has run, so their failure details are hidden until then.
    let should_show_failures = job.phase != JobPhase::Ready || !job.can_run();
    let has_action_failed =
        matches!(job.phase, JobPhase::Finished { is_success: false, .. } | JobPhase::OutcomeUnknown);
    for check in &job.checks {
        match &check.state {
            CheckState::Observed if has_action_failed => {
                push_status("· observed ", theme::MUTED_STYLE, &check.description)
            }
            CheckState::CheckFailed(cause) if should_show_failures => push_status(
                "! unknown  ",
                theme::WARNING_STYLE,
                &format!("{} (could not check: {cause})", check.description),
            ),
            CheckState::Observed => push_status("✓ observed ", theme::SUCCESS_STYLE, &check.description),
            CheckState::AwaitingAttestation => push_status("? attest   ", theme::WARNING_STYLE, &check.description),
            CheckState::Unmet(detail) if should_show_failures && !detail.is_empty() => {
                push_status("○ not yet  ", theme::MUTED_STYLE, &format!("{} ({detail})", check.description))
            }
            CheckState::Unmet(_) | CheckState::CheckFailed(_) | CheckState::Pending => {
                push_status("○ not yet  ", theme::MUTED_STYLE, &check.description)
            }
        }
    }
}

fn render_closed_incident(tui_app: &TuiApp, outcome: IncidentOutcome, content: &mut WrappedText) {
    if let Some(debrief) = tui_app.build_debrief() {
        return super::drill::render_debrief(&debrief, content);
    }
    let session = tui_app.get_session();
    let style = if matches!(outcome, IncidentOutcome::Unverified | IncidentOutcome::DataOutstanding) {
        theme::WARNING_STYLE
    } else {
        theme::SUCCESS_STYLE
    };
    content.push_text(&format!("The incident is over: {}", outcome.get_label()), style.bold());
    content.push_blank_line();
    match &tui_app.archive_path {
        Some(archive_path) => {
            content.push_text(&format!("Evidence archive: {}", archive_path.display()), theme::PLAIN_STYLE)
        }
        None => content.push_text(
            &format!("The evidence is in {}. Press w to write an archive.", session.get_directory().display()),
            theme::PLAIN_STYLE,
        ),
    }
    content.push_blank_line();
    if let Some(evaluator) = session.get_evaluator() {
        super::data_statement::render_data_statement(content, &evaluator.build_data_statement());
        content.push_blank_line();
    }
    lists::render_retained_artifacts(tui_app, content);
}
