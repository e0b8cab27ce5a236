//! The simulated clock and the key actions of a drill.

use super::{
    app::TuiApp,
    dialog::{Dialog, MenuAction},
    keymap::KeyAction,
};
use crate::{
    app::drill::{Debrief, DrillSession},
    model::event::DrillNoteKind,
    simulator::DrillOperation,
};
use std::time::Duration;

const NOTIFICATION_DURATION: Duration = Duration::from_secs(25);
const SPEED_FACTORS: [u32; 3] = [1, 4, 16];

pub struct DrillControls {
    pub drill_session: DrillSession,
    pub(super) is_paused: bool,
    pub(super) speed_factor: u32,
    /// The latest inject's message and its remaining display time.
    pub(super) notification: Option<(String, Duration)>,
    /// Simulated time below one second that is carried over to the next tick.
    pending_time: Duration,
}

impl DrillControls {
    pub fn new(drill: DrillSession) -> Self {
        Self {
            drill_session: drill,
            is_paused: false,
            speed_factor: 1,
            notification: None,
            pending_time: Duration::ZERO,
        }
    }

    pub(super) fn build_briefing_dialog(&self) -> Dialog {
        let script = &self.drill_session.script;
        let instructions = "Nothing here is real. Follow the guide. Its keys are on the bottom line, the drill's keys are on the second line, and ? shows help.";
        Dialog::Message {
            title: format!("Drill: {}", script.title),
            text: format!("{}\n\n{instructions}", script.briefing),
            should_pause_clock: true,
        }
    }
}

impl TuiApp {
    pub fn build_debrief(&self) -> Option<Debrief> {
        Some(self.drill_controls.as_ref()?.drill_session.build_debrief(&self.get_session().incident))
    }

    /// Advances the simulated clock by `elapsed_time` wall-clock time multiplied by `speed_factor`, unless the drill is
    /// paused.
    pub fn advance_drill_clock(&mut self, elapsed_time: Duration) {
        let is_paused_by_dialog =
            matches!(self.dialog, Some(Dialog::Message { should_pause_clock: true, .. } | Dialog::Debrief { .. }));
        let is_closed = self.get_session().incident.outcome.is_some();
        let Some(controls) =
            self.drill_controls.as_mut().filter(|controls| !controls.is_paused && !is_paused_by_dialog && !is_closed)
        else {
            return;
        };
        // Cap `elapsed_time`, so that a system suspend does not advance the simulation.
        controls.pending_time += elapsed_time.min(Duration::from_secs(1)) * controls.speed_factor;
        let simulated_seconds = controls.pending_time.as_secs();
        controls.pending_time -= Duration::from_secs(simulated_seconds);
        let previous_notification = controls
            .notification
            .take()
            .and_then(|(notification, remaining_time)| Some((notification, remaining_time.checked_sub(elapsed_time)?)));
        controls.notification = controls
            .drill_session
            .advance_clock(&mut self.driver, simulated_seconds)
            .pop()
            .map(|notification| (notification, NOTIFICATION_DURATION))
            .or(previous_notification);
    }

    /// Returns whether a drill is running and has consumed `action`.
    pub(super) fn handle_drill_action(&mut self, action: KeyAction) -> bool {
        let Some(controls) = &mut self.drill_controls else { return false };
        let is_closed = self.driver.session.incident.outcome.is_some();
        match action {
            KeyAction::ShowDebrief => self.dialog = Some(Dialog::Debrief { scroll_position: 0 }),
            KeyAction::ShowBriefing => self.dialog = Some(controls.build_briefing_dialog()),
            KeyAction::Rewind => {
                let rewind_result = controls.drill_session.rewind_to_checkpoint(&mut self.driver);
                controls.notification.take_if(|_| rewind_result.is_ok());
                self.last_synced_path = self.driver.session.incident.path;
                match rewind_result {
                    Ok(()) => self.show_notice("Rewound to just before the last decision."),
                    Err(error) => self.show_error(error),
                }
            }
            KeyAction::TogglePause
            | KeyAction::CycleSpeed
            | KeyAction::FireInject
            | KeyAction::ShowHint
            | KeyAction::ShowManualOperations
                if is_closed =>
            {
                self.show_error("The drill is over. Press r to rewind it.")
            }
            KeyAction::TogglePause => controls.is_paused = !controls.is_paused,
            KeyAction::CycleSpeed => {
                controls.speed_factor =
                    SPEED_FACTORS.into_iter().find(|&speed_factor| speed_factor > controls.speed_factor).unwrap_or(1)
            }
            KeyAction::FireInject => match controls.drill_session.fire_inject(&mut self.driver) {
                Some(message) if message.is_empty() => {
                    self.show_notice("The next inject was fired. It has no message.")
                }
                Some(message) => controls.notification = Some((message, NOTIFICATION_DURATION)),
                None => self.show_error("There are no more injects."),
            },
            KeyAction::ShowHint => {
                let (hint_number, text) = controls
                    .drill_session
                    .show_next_hint(&mut self.driver)
                    .unwrap_or((0, "This drill has no hints.".into()));
                let title = format!("Hint {hint_number} of {}", controls.drill_session.script.hints.len());
                self.dialog = Some(Dialog::Message { title, text, should_pause_clock: false });
            }
            KeyAction::ShowManualOperations => {
                let items = controls.drill_session.transport.with_simulation(|simulation| {
                    simulation
                        .list_manual_operations()
                        .into_iter()
                        .map(|operation| {
                            (simulation.describe_operation(&operation), MenuAction::ManualOperation(operation))
                        })
                        .collect()
                });
                self.dialog = Some(Dialog::Menu {
                    title: "Run an operation that is not in the runbook",
                    items,
                    selected_index: 0,
                });
            }
            KeyAction::Cancel if controls.notification.is_some() && self.response_viewer.is_none() => {
                controls.notification = None
            }
            _ => return false,
        }
        true
    }

    pub(super) fn apply_manual_operation(&mut self, operation: &DrillOperation) {
        if let Some(controls) = &mut self.drill_controls {
            let label = controls.drill_session.apply_manual_operation(&mut self.driver, operation);
            self.show_notice(format!("Done: {label}. Watch the nodes; D shows the impact, r rewinds."));
        }
    }

    pub fn record_debrief(&mut self) {
        self.drill_controls.iter_mut().for_each(|controls| controls.notification = None);
        if let Some(debrief) = self.build_debrief() {
            self.driver.session.record_drill_note(DrillNoteKind::Debrief, &debrief.format_report());
        }
    }
}
