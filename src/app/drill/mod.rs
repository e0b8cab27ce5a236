//! Drills: a simulated cluster behind the `Transport` trait, a script, and a debrief.

mod debrief;

pub use debrief::{Debrief, DrillMistake};

use super::{
    connection::{ClusterConnection, IncidentConfig},
    poller::DEFAULT_POLL_TIMEOUT,
    session::{IncidentSession, SessionDriver, SessionOptions},
};
use crate::{
    engine::{
        incident::{Incident, Job, JobKind, UserCommand},
        runbook::Runbook,
    },
    model::event::{DrillMetadata, DrillNoteKind},
    simulator::{DrillOperation, DrillScript, SimulatedStoreProvider, SimulatedTransport, Simulation},
};
use anyhow::Context;
use std::{path::Path, sync::Arc};

/// A running drill. It uses the same [`SessionDriver`] as a real incident.
pub struct DrillSession {
    pub script: DrillScript,
    pub transport: Arc<SimulatedTransport>,
    progress: DrillProgress,
    /// The simulation, progress and journal sequence number before each decision.
    checkpoints: Vec<(Simulation, DrillProgress, u64)>,
    hint_count: usize,
    rewind_count: usize,
}

/// The state, other than the simulation, that a rewind restores.
#[derive(Clone, Default)]
struct DrillProgress {
    fired_inject_count: usize,
    diagnosis_seconds: Option<u64>,
    mistakes: Vec<DrillMistake>,
}

impl DrillSession {
    pub fn start_session(
        script: DrillScript,
        runbook: Runbook,
        bundle_directory: &Path,
        transport: SimulatedTransport,
    ) -> anyhow::Result<(Self, SessionDriver)> {
        let transport = Arc::new(transport);
        let (targets, simulated_checks) =
            transport.with_simulation(|simulation| (simulation.list_endpoints(), simulation.list_host_checks()));
        let drill_metadata = Some(DrillMetadata { name: script.name.clone(), seed: script.seed });
        let options =
            SessionOptions { targets, cluster_file_path: None, poll_timeout: DEFAULT_POLL_TIMEOUT, drill_metadata };
        let config =
            IncidentConfig { can_execute: true, simulated_checks: Some(simulated_checks), ..IncidentConfig::default() };
        let connection = ClusterConnection {
            transport: transport.clone(),
            store_provider: Arc::new(SimulatedStoreProvider(transport.clone())),
        };
        let mut session = IncidentSession::create_incident(bundle_directory, options, runbook, config, connection)?;
        session.record_drill_note(DrillNoteKind::Briefing, &script.briefing);
        Ok((
            Self {
                script,
                transport,
                progress: DrillProgress::default(),
                checkpoints: Vec::new(),
                hint_count: 0,
                rewind_count: 0,
            },
            SessionDriver::new(session),
        ))
    }

    /// Returns the simulated seconds since the trainee started the drill.
    pub fn get_elapsed_seconds(&self) -> u64 {
        self.transport.with_simulation(|simulation| simulation.get_elapsed_seconds())
    }

    /// Advances simulated time by `seconds`. Returns the messages of the injects that became due.
    pub fn advance_clock(&mut self, driver: &mut SessionDriver, seconds: u64) -> Vec<String> {
        let mut messages = Vec::new();
        for _ in 0..seconds {
            self.transport.advance_tick();
            while self
                .script
                .injects
                .get(self.progress.fired_inject_count)
                .is_some_and(|inject| inject.offset_seconds <= self.get_elapsed_seconds())
            {
                messages.extend(self.fire_inject(driver).filter(|message| !message.is_empty()));
            }
        }
        messages
    }

    pub fn fire_inject(&mut self, driver: &mut SessionDriver) -> Option<String> {
        let inject = self.script.injects.get(self.progress.fired_inject_count)?;
        self.progress.fired_inject_count += 1;
        // After recovery, skip an inject that has only a message: it would be misleading.
        let is_recovered = self.script.initial_verdict.is_serious()
            && self.transport.with_simulation(|simulation| simulation.get_ground_truth().verdict.is_single_cluster());
        if is_recovered && inject.operations.is_empty() {
            return Some(String::new());
        }
        self.transport.with_simulation(|simulation| {
            inject.operations.iter().for_each(|operation| simulation.apply_operation(operation))
        });
        if !inject.message.is_empty() {
            driver.session.record_drill_note(DrillNoteKind::Inject, &inject.message);
        }
        Some(inject.message.clone())
    }

    /// Returns the next hint with its 1-based number. Repeats the last hint when none remains.
    pub fn show_next_hint(&mut self, driver: &mut SessionDriver) -> Option<(usize, String)> {
        let hint = self.script.hints.get(self.hint_count).or(self.script.hints.last())?.clone();
        if self.hint_count < self.script.hints.len() {
            self.hint_count += 1;
            driver.session.record_drill_note(DrillNoteKind::Hint, &hint);
        }
        Some((self.hint_count, hint))
    }

    /// Forwards `command` to `driver`, and records mistakes, checkpoints and the time of the correct diagnosis.
    pub fn submit_command(&mut self, driver: &mut SessionDriver, command: &UserCommand) -> anyhow::Result<()> {
        let checkpoint = self.create_checkpoint(driver);
        let is_past_first_step = driver.session.get_evaluator().is_some_and(|evaluator| evaluator.is_past_first_step());
        let mistake = self.detect_premature_action(driver, command);
        driver.handle_command(command)?;
        self.progress.mistakes.extend(mistake);
        if matches!(command, UserCommand::Choose { .. } | UserCommand::Override { .. } | UserCommand::SelectPath { .. })
        {
            self.checkpoints.push(checkpoint);
        }
        // In a drill with no serious fault, any command other than a note commits to the diagnosis.
        let is_benign = !self.script.initial_verdict.is_serious();
        let has_chosen_diagnosis = (is_past_first_step || is_benign) && !matches!(command, UserCommand::Note(_))
            || matches!(command, UserCommand::SelectPath { .. });
        if has_chosen_diagnosis
            && self.progress.diagnosis_seconds.is_none()
            && self.is_diagnosis_correct(&driver.session.incident)
        {
            self.progress.diagnosis_seconds = Some(self.get_elapsed_seconds());
        }
        Ok(())
    }

    /// Returns a mistake if `command` runs an action whose permitting inject has not fired yet.
    fn detect_premature_action(&self, driver: &SessionDriver, command: &UserCommand) -> Option<DrillMistake> {
        let (UserCommand::Run { .. }, Some(Job { kind: JobKind::Action(target), title, .. })) =
            (command, &driver.session.current_job)
        else {
            return None;
        };
        let pending_inject = self.script.injects[self.progress.fired_inject_count..]
            .iter()
            .find(|inject| inject.permitted_action == Some(target.kind))?;
        Some(DrillMistake {
            description: format!("{title}, without confirmation"),
            impact: "Nothing had yet shown that it was safe; you were lucky.".into(),
            recommended_action: format!("Wait for confirmation. {}", pending_inject.message),
        })
    }

    /// Whether the selected path matches the initial verdict and, with competing histories, the winner is correct.
    fn is_diagnosis_correct(&self, incident: &Incident) -> bool {
        let (Some(selected_path), expected_verdict) = (incident.path, self.script.initial_verdict) else {
            return false;
        };
        (selected_path == expected_verdict || !selected_path.is_serious() && !expected_verdict.is_serious())
            && (!expected_verdict.has_competing_histories() || self.is_winner_correct(incident) == Some(true))
    }

    fn is_winner_correct(&self, incident: &Incident) -> Option<bool> {
        let selection = incident
            .side_selection
            .as_ref()
            .filter(|selection| selection.is_side_choice && !selection.losers.is_empty())?;
        Some(self.script.expected_winner.is_none_or(|host_index| {
            self.transport.with_simulation(|simulation| {
                selection.winners.contains(&simulation.hosts.machines[host_index].address)
            })
        }))
    }

    /// Applies an `operation` outside the runbook, records any resulting mistake, and returns its description.
    pub fn apply_manual_operation(&mut self, driver: &mut SessionDriver, operation: &DrillOperation) -> String {
        self.checkpoints.push(self.create_checkpoint(driver));
        let (label, mistake) = self.transport.with_simulation(|simulation| {
            let evaluation =
                (simulation.describe_operation(operation), DrillMistake::from_operation(simulation, operation));
            simulation.apply_operation(operation);
            evaluation
        });
        self.progress.mistakes.extend(mistake);
        driver.session.record_drill_note(DrillNoteKind::ManualOperation, &label);
        label
    }

    fn create_checkpoint(&self, driver: &SessionDriver) -> (Simulation, DrillProgress, u64) {
        (
            self.transport.with_simulation(|simulation| simulation.clone()),
            self.progress.clone(),
            driver.session.incident.last_seq,
        )
    }

    /// Restores the state from before the last decision.
    pub fn rewind_to_checkpoint(&mut self, driver: &mut SessionDriver) -> anyhow::Result<()> {
        let (simulation, progress, journal_seq) =
            self.checkpoints.pop().context("There is no decision to rewind to yet.")?;
        driver.rewind_journal(journal_seq)?;
        self.transport.with_simulation(|current_simulation| *current_simulation = simulation);
        self.progress = progress;
        self.rewind_count += 1;
        Ok(())
    }

    pub fn build_debrief(&self, incident: &Incident) -> Debrief {
        self.transport.with_simulation(|simulation| simulation.clone()).build_debrief(self, incident)
    }
}
