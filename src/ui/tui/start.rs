//! The start screen: resume an incident, start one, or pick a drill.

use super::{
    keymap::{self, KeyAction, KeyContext},
    terminal::TerminalScreen,
    theme,
    views::{create_panel, format_key_hints, render_scrollable_text},
    wrap::{WrappedText, fit_text_to_width},
};
use crate::{
    app::{session::store::StoredIncident, target},
    util::text::format_list,
};
use crossterm::event::Event;
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Margin},
    text::{Line, Span},
};
use std::path::PathBuf;
use tui_input::{Input, InputRequest, backend::crossterm::EventHandler};

#[derive(Clone)]
pub enum StartAction {
    Incident(Vec<String>),
    Resume(PathBuf),
    Drill(String),
}

struct StartMenuItem {
    heading: &'static str,
    label: String,
    detail: String,
    /// `None` for the input field for a new incident's targets.
    action: Option<StartAction>,
}

struct StartMenu {
    items: Vec<StartMenuItem>,
    selected_index: usize,
    input: Input,
    error: Option<String>,
}

/// Lists only `drills`, as `(name, title)` pairs, if `open_incidents` is `None`. Returns `None` if the user quits.
pub async fn show_start_menu(
    open_incidents: Option<Vec<StoredIncident>>,
    drills: Vec<(String, String)>,
) -> anyhow::Result<Option<StartAction>> {
    let new_incident_item = open_incidents.as_ref().map(|_| StartMenuItem {
        heading: "Start an incident",
        label: String::new(),
        detail: String::new(),
        action: None,
    });
    let resume_items =
        open_incidents.into_iter().flatten().map(|StoredIncident { directory: incident_directory, incident }| {
            StartMenuItem {
                heading: "Resume",
                label: incident.opened_at.format("%F %H:%MZ").to_string(),
                detail: format!(
                    "{} on {}",
                    incident.verdict.map_or("no verdict", |(verdict, _)| verdict.as_str()),
                    format_list(incident.header.targets.iter().map(|target| &target.address))
                ),
                action: Some(StartAction::Resume(incident_directory)),
            }
        });
    let drills = drills.into_iter().map(|(name, title)| StartMenuItem {
        heading: "Practise on a simulated cluster",
        label: name.clone(),
        detail: title,
        action: Some(StartAction::Drill(name)),
    });
    let mut menu = StartMenu {
        items: new_incident_item.into_iter().chain(resume_items).chain(drills).collect(),
        selected_index: 0,
        input: Input::default(),
        error: None,
    };
    let mut screen = TerminalScreen::enter_raw_mode()?;
    loop {
        screen.draw_frame(|frame| menu.render_frame(frame))?;
        let Some(event) = screen.read_event().await else { return Ok(None) };
        if let Some(selection) = menu.handle_event(&event) {
            return Ok(selection);
        }
    }
}

impl StartMenu {
    fn is_input_focused(&self) -> bool {
        self.items.get(self.selected_index).is_some_and(|item| item.action.is_none())
    }

    /// Returns `None` to keep the menu open, `Some(None)` to quit, or the selected action.
    fn handle_event(&mut self, event: &Event) -> Option<Option<StartAction>> {
        match keymap::resolve_action(&[KeyContext::StartScreen], event) {
            _ if keymap::is_interrupt(event) => return Some(None),
            Some(KeyAction::Cancel) => return Some(None),
            Some(KeyAction::MoveVertically(offset)) => {
                self.selected_index =
                    self.selected_index.saturating_add_signed(offset).min(self.items.len().saturating_sub(1))
            }
            Some(KeyAction::Submit) if self.is_input_focused() => {
                let targets: Vec<String> = self.input.value().split_whitespace().map(Into::into).collect();
                match target::parse_targets(&targets) {
                    Ok(_) => return Some(Some(StartAction::Incident(targets))),
                    Err(error) => self.error = Some(format!("{error:#}")),
                }
            }
            Some(KeyAction::Submit) => return Some(self.items.get(self.selected_index)?.action.clone()),
            _ if self.is_input_focused() => {
                self.error = None;
                apply_input_event(&mut self.input, event);
            }
            Some(KeyAction::Quit) => return Some(None),
            _ => {}
        }
        None
    }

    fn render_frame(&self, frame: &mut Frame) {
        let [header_area, body_area, footer_area] =
            Layout::vertical([Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        frame.render_widget(
            Line::from(vec![
                Span::styled(" quorate ", theme::ACCENT_STYLE.patch(theme::SELECTED_STYLE)),
                Span::raw("  A split-brain incident, one verified step at a time"),
            ]),
            header_area,
        );
        frame.render_widget(create_panel(), body_area);
        let area = body_area.inner(Margin::new(2, 1));
        let (mut content, mut heading, mut selected_line_index) = (WrappedText::new(area.width), "", 0);
        for (index, item) in self.items.iter().enumerate() {
            if std::mem::replace(&mut heading, item.heading) != item.heading {
                content.push_blank_line();
                content.push_text(item.heading, theme::BOLD_STYLE);
            }
            let is_selected = index == self.selected_index;
            selected_line_index = if is_selected { content.lines.len() } else { selected_line_index };
            let marker = Span::styled(if is_selected { "▶ " } else { "  " }, theme::KEY_STYLE);
            if item.action.is_some() {
                let label = Span::styled(
                    fit_text_to_width(&item.label, 18),
                    if is_selected { theme::SELECTED_STYLE } else { theme::PLAIN_STYLE },
                );
                content.push_spans(
                    marker,
                    &[
                        label,
                        Span::styled(
                            format!(" {}", item.detail),
                            if is_selected { theme::PLAIN_STYLE } else { theme::MUTED_STYLE },
                        ),
                    ],
                );
                continue;
            }
            // Mask passwords in the typed URLs, so that they are never displayed.
            let masked_input = self.input.value().split(' ').map(target::mask_password).collect::<Vec<_>>().join(" ");
            let placeholder = Span::styled(
                if masked_input.is_empty() { " type any node's address, such as http://es1:9200" } else { "" },
                theme::MUTED_STYLE,
            );
            content.push_spans(
                marker,
                &[
                    Span::raw(masked_input),
                    Span::styled(if is_selected { "▏" } else { "" }, theme::KEY_STYLE),
                    placeholder,
                ],
            );
            self.error.iter().for_each(|error| content.push_item(Span::raw("  "), error, theme::ERROR_STYLE));
        }
        render_scrollable_text(frame, area, content, &mut (selected_line_index + 3).saturating_sub(area.height.into()));
        frame.render_widget(format_key_hints(&keymap::list_hints(KeyContext::StartScreen, &[])), footer_area);
    }
}

/// Applies a key or paste `event` to the single-line `input`. Pasted control characters become spaces.
pub(super) fn apply_input_event(input: &mut Input, event: &Event) {
    let pasted_text = event.as_paste_event().unwrap_or_default().trim();
    for c in pasted_text.chars().map(|c| if c.is_control() { ' ' } else { c }) {
        input.handle(InputRequest::InsertChar(c));
    }
    input.handle_event(event);
}
