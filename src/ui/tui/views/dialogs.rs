//! Renders the open dialog, centred over the current view.

use super::{
    frame_layout::{format_key_hints, render_notice},
    guide::render_manual_check,
    render_scrollable_text,
};
use crate::ui::tui::{
    app::{TuiApp, ViewKind},
    dialog::{Dialog, InputKind, TextInputDialog},
    keymap::{self, KeyAction, KeyContext},
    theme,
    wrap::{WrappedText, fit_text_to_width},
};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Margin, Rect},
    style::Modifier,
    text::Span,
    widgets::{Block, BorderType, Clear, Paragraph},
};

/// The terms and symbols that the help screen explains after the keys.
const HELP_LEGEND: [(&str, &str); 8] = [
    ("observed", "Verified by a poll that started after the action"),
    ("attest", "The app cannot verify it; your confirmation is recorded"),
    ("BLOCKED", "A safety rule forbids the command for now"),
    ("A  B", "Sides: nodes that report the same leader, which is marked *"),
    ("votes", "Counted over the cluster's intended voters"),
    ("term", "Increases at each election. Not comparable across clusters"),
    ("fence", "Anything blocked or paused that must be lifted later"),
    ("▁×", "A node's recent polls, oldest first: ▁ responded, × did not"),
];

/// Centres the dialog in `panel_area`, the rows between the main panel's borders. A taller dialog replaces the
/// content of `parent_area`, so that it never overwrites part of a border.
pub fn render_dialog(tui_app: &mut TuiApp, frame: &mut Frame, parent_area: Rect, panel_area: Rect) {
    let bundle_directory = tui_app.get_session().get_directory().display().to_string();
    let debrief = matches!(tui_app.dialog, Some(Dialog::Debrief { .. })).then(|| tui_app.build_debrief()).flatten();
    // The help screen lists the guide's keys in every view.
    let help_contexts = tui_app.list_key_contexts().into_iter().map(|context| match context {
        KeyContext::View(_) => KeyContext::View(ViewKind::Guide),
        other_context => other_context,
    });
    let Some(dialog) = &mut tui_app.dialog else { return };
    frame.buffer_mut().set_style(parent_area, theme::MUTED_STYLE.remove_modifier(Modifier::all()));
    let dialog_width = parent_area.width.saturating_sub(4).min(100);
    let mut content = WrappedText::new(dialog_width - 4);
    let (mut default_scroll_position, mut input_dialog) = (0, None);
    let mut scroll_position = &mut default_scroll_position;
    let key_context = dialog.get_key_context();
    let (title, label_overrides): (&str, &[_]) = match dialog {
        Dialog::Help { scroll_position: dialog_state } => {
            scroll_position = dialog_state;
            let push_row = |content: &mut WrappedText, label: &str, text: &str| {
                content.push_marked_text(fit_text_to_width(label, 10), theme::KEY_STYLE, text)
            };
            for (keys, description) in keymap::list_help_rows(&help_contexts.collect::<Vec<_>>()) {
                push_row(&mut content, &keys.join(" "), &description.replace('`', ""));
            }
            content.push_blank_line();
            HELP_LEGEND.iter().for_each(|(legend_term, text)| push_row(&mut content, legend_term, text));
            content.push_blank_line();
            push_row(&mut content, "evidence", &bundle_directory);
            ("Help", &[])
        }
        Dialog::Attest { checks, .. } => {
            content.push_text("The app cannot verify this. Your confirmation is recorded.", theme::MUTED_STYLE);
            for check in checks.iter() {
                content.push_blank_line();
                content.push_item(Span::styled("? ", theme::WARNING_STYLE), &check.description, theme::BOLD_STYLE);
                render_manual_check(&mut content, check);
            }
            let can_copy_command = checks.iter().any(|check| check.manual_check.is_some());
            (
                "Attest",
                if can_copy_command { &[] } else { &[(KeyAction::CopyText, ""), (KeyAction::ShowPlainText, "")] },
            )
        }
        Dialog::Menu { title, items, selected_index } => {
            *scroll_position = (*selected_index + 4).saturating_sub(parent_area.height.into());
            for (index, (label, _)) in items.iter().enumerate() {
                let (marker, style) =
                    if index == *selected_index { ("▶ ", theme::SELECTED_STYLE) } else { ("  ", theme::PLAIN_STYLE) };
                content.push_item(Span::styled(marker, theme::KEY_STYLE), label, style);
            }
            (title, &[])
        }
        Dialog::Message { title, text, .. } => {
            content.push_text(text, theme::PLAIN_STYLE);
            (title, &[])
        }
        Dialog::Debrief { scroll_position: dialog_state } => {
            scroll_position = dialog_state;
            debrief.iter().for_each(|debrief| super::drill::render_debrief(debrief, &mut content));
            ("Debrief so far", &[])
        }
        Dialog::ConfirmSkip(_) => {
            content.push_text(
                "Skip this only if you have not done it, even in part. Otherwise go back and confirm it, or nothing will remind you to undo it.",
                theme::WARNING_STYLE,
            );
            ("Skip this fence?", &[])
        }
        Dialog::ConfirmQuit => {
            content.push_text(
                "Something is still running. If you quit, a command keeps running, and its outcome is not recorded. A salvage, comparison or restore stops, and must be run again.",
                theme::WARNING_STYLE,
            );
            ("Quit?", &[])
        }
        Dialog::TextInput(dialog_state) => {
            let dialog_state: &TextInputDialog = dialog_state;
            if !dialog_state.description.is_empty() {
                content.push_text(&dialog_state.description, theme::PLAIN_STYLE);
            }
            dialog_state.command.iter().for_each(|command| content.push_code(command));
            content.push_blank_line();
            input_dialog = Some(dialog_state);
            let is_run_dialog = matches!(dialog_state.kind, InputKind::Run(_));
            (&dialog_state.title, if is_run_dialog { &[(KeyAction::Submit, "run")] } else { &[] })
        }
    };
    let field_height = if input_dialog.is_some() { 3 } else { 0 };
    let height = content.lines.len() as u16 + field_height + 2;
    let container_area = if height <= panel_area.height {
        panel_area
    } else {
        frame.render_widget(Clear, parent_area);
        tui_app.notice.iter().for_each(|notice| render_notice(notice, frame, parent_area));
        parent_area
    };
    let area = container_area.centered(Constraint::Length(dialog_width), Constraint::Length(height));
    let title = Span::styled(
        format!(" {} ", crate::util::text::truncate_line(title, usize::from(dialog_width) - 6)),
        theme::BOLD_STYLE,
    );
    frame.render_widget(Clear, area);
    frame.render_widget(
        Block::bordered()
            .border_type(BorderType::Thick)
            .border_style(theme::ACCENT_STYLE)
            .title(title)
            .title_bottom(format_key_hints(&keymap::list_hints(key_context, label_overrides))),
        area,
    );
    let [text_area, field_area] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(field_height)]).areas(area.inner(Margin::new(2, 1)));
    render_scrollable_text(frame, text_area, content, scroll_position);
    input_dialog.into_iter().for_each(|input_dialog| render_input_field(input_dialog, frame, field_area));
}

fn render_input_field(input_dialog: &TextInputDialog, frame: &mut Frame, area: Rect) {
    let [prompt_area, line_area, error_area] = Layout::vertical([Constraint::Length(1); 3]).areas(area);
    let [marker_area, line_area] = Layout::horizontal([Constraint::Length(2), Constraint::Fill(1)]).areas(line_area);
    let scroll_offset = input_dialog.input.visual_scroll(usize::from(line_area.width.saturating_sub(1)));
    frame.render_widget(Span::styled(&input_dialog.prompt, theme::BOLD_STYLE), prompt_area);
    frame.render_widget(Span::styled("> ", theme::KEY_STYLE), marker_area);
    frame.render_widget(Paragraph::new(input_dialog.input.value()).scroll((0, scroll_offset as u16)), line_area);
    frame
        .render_widget(Span::styled(input_dialog.error.as_deref().unwrap_or_default(), theme::ERROR_STYLE), error_area);
    frame.set_cursor_position((
        line_area.x.saturating_add(input_dialog.input.visual_cursor().saturating_sub(scroll_offset) as u16),
        line_area.y,
    ));
}
