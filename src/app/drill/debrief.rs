//! Scores a drill from the simulation's ground truth, not from the nodes' responses.

use super::DrillSession;
use crate::{
    engine::incident::Incident,
    model::{diagnosis::Verdict, event::IncidentOutcome},
    simulator::{DrillOperation, Simulation, WriteOutcomes},
    util::text::{format_count, format_duration},
};
use std::time::Duration;

/// Exceeds the duration of every timeout and election that an operation can trigger.
const SETTLE_SECONDS: u64 = 180;

#[derive(Clone, Debug)]
pub struct DrillMistake {
    pub description: String,
    pub impact: String,
    pub recommended_action: String,
}

pub struct Debrief {
    pub outcome: Option<IncidentOutcome>,
    pub actual_verdict: Verdict,
    pub elapsed_seconds: u64,
    pub write_outcomes: WriteOutcomes,
    pub initial_lost_count: usize,
    pub split_brain_seconds: u64,
    pub unwritable_seconds: u64,
    pub diagnosis_seconds: Option<u64>,
    /// Unsafe actions, a wrong choice of winner, and overridden gates.
    pub mistakes: Vec<DrillMistake>,
    pub hint_count: usize,
    pub rewind_count: usize,
    pub answer: String,
    pub review_questions: Vec<String>,
}

fn format_seconds(seconds: u64) -> String {
    format_duration(Duration::from_secs(seconds))
}

fn format_write_count(write_count: usize) -> String {
    format_count(write_count, "acknowledged write", "acknowledged writes")
}

impl DrillMistake {
    /// Evaluates a manual `operation` by simulating `SETTLE_SECONDS` with and without it. `None` if it is harmless.
    pub(super) fn from_operation(simulation: &Simulation, operation: &DrillOperation) -> Option<Self> {
        let (mut modified_simulation, mut baseline_simulation) = (simulation.clone(), simulation.clone());
        modified_simulation.apply_operation(operation);
        modified_simulation.apply_operation(&DrillOperation::Wait(SETTLE_SECONDS));
        baseline_simulation.apply_operation(&DrillOperation::Wait(SETTLE_SECONDS));
        let lost_count = modified_simulation
            .count_write_outcomes()
            .lost_count
            .saturating_sub(baseline_simulation.count_write_outcomes().lost_count);
        let split_brain_seconds =
            modified_simulation.split_brain_seconds.saturating_sub(baseline_simulation.split_brain_seconds);
        let unwritable_seconds =
            modified_simulation.unwritable_seconds.saturating_sub(baseline_simulation.unwritable_seconds);
        let (verdict_before, verdict_after) =
            (simulation.get_ground_truth().verdict, modified_simulation.get_ground_truth().verdict);
        let displaced_count = {
            let (baseline_writes, modified_writes) =
                (baseline_simulation.list_writes_in_service(), modified_simulation.list_writes_in_service());
            // If no side is serving, the writes are temporarily unavailable, not displaced.
            if modified_writes.is_empty() {
                0
            } else {
                simulation
                    .list_writes_in_service()
                    .intersection(&baseline_writes)
                    .filter(|write_id| !modified_writes.contains(write_id))
                    .count()
            }
        };
        let impacts = [
            (lost_count > 0).then(|| format!("It destroyed {}.", format_write_count(lost_count))),
            (displaced_count > lost_count)
                .then(|| format!("It took {} out of service.", format_write_count(displaced_count - lost_count))),
            (split_brain_seconds > 0).then(|| "It let two sides take writes.".to_owned()),
            (unwritable_seconds > 0)
                .then(|| format!("It stopped all writes for {}.", format_seconds(unwritable_seconds))),
            (verdict_after != baseline_simulation.get_ground_truth().verdict && verdict_after.is_serious())
                .then(|| format!("It left the cluster {verdict_after}.")),
        ];
        let impacts: Vec<String> = impacts.into_iter().flatten().collect();
        let recommended_action = match operation {
            DrillOperation::NodeOperation(operation_name, _) => {
                simulation.find_node_operation(operation_name)?.recommended_action
            }
            DrillOperation::Heal if verdict_before.has_competing_histories() => {
                "Keep the sides apart until one is chosen and the other is saved and stopped."
            }
            DrillOperation::Heal if lost_count > 0 => {
                "Salvage the writes that only the partitioned nodes have, and then repair the link."
            }
            _ if verdict_before.has_competing_histories() => {
                "Restart nothing while histories compete: the side that stays up wins, right or wrong."
            }
            _ if !impacts.is_empty() => {
                "Count the voters that are up before taking one away, and let an election finish."
            }
            _ => return None,
        };
        let impact = if impacts.is_empty() {
            "It caused no damage, but left no margin for another mistake.".into()
        } else {
            impacts.join(" ")
        };
        Some(Self {
            description: format!("Your action \"{}\"", simulation.describe_operation(operation)),
            impact,
            recommended_action: recommended_action.into(),
        })
    }
}

impl Simulation {
    pub(super) fn build_debrief(&self, drill: &DrillSession, incident: &Incident) -> Debrief {
        let (script, write_outcomes) = (&drill.script, self.count_write_outcomes());
        let wrong_winner = script.expected_winner.filter(|_| drill.is_winner_correct(incident) == Some(false)).map(
            |expected_winner| DrillMistake {
                description: "Kept the wrong side".into(),
                impact: format!(
                    "The correct history was discarded; {} out of service.",
                    format_count(
                        write_outcomes.saved_count + write_outcomes.unreplicated_count,
                        "acknowledged write is",
                        "acknowledged writes are"
                    )
                ),
                recommended_action: format!(
                    "Keep the side of {}, by its votes and identity, not by its newer or larger data.",
                    self.hosts.machines[expected_winner].name
                ),
            },
        );
        let overrides = incident.overrides.iter().map(|gate_override| DrillMistake {
            description: format!("Overrode \"{}\"", gate_override.title),
            impact: gate_override.description.clone(),
            recommended_action: "Make the check pass, or go back a step. Override only on something that you know and the app cannot see.".into(),
        });
        Debrief {
            outcome: incident.outcome,
            actual_verdict: self.get_ground_truth().verdict,
            elapsed_seconds: self.get_elapsed_seconds(),
            write_outcomes,
            initial_lost_count: script.initial_lost_count,
            split_brain_seconds: self.split_brain_seconds,
            unwritable_seconds: self.unwritable_seconds,
            diagnosis_seconds: drill.progress.diagnosis_seconds,
            mistakes: drill.progress.mistakes.iter().cloned().chain(wrong_winner).chain(overrides).collect(),
            hint_count: drill.hint_count,
            rewind_count: drill.rewind_count,
            answer: script.answer.clone(),
            review_questions: script.review_questions.clone(),
        }
    }
}

impl Debrief {
    pub fn format_summary(&self) -> String {
        let lost_count = self.write_outcomes.lost_count.saturating_sub(self.initial_lost_count);
        let impact =
            if lost_count > 0 { format!(", with {} lost", format_write_count(lost_count)) } else { String::new() };
        format!(
            "Debrief: {} after {}{impact}",
            self.outcome.map_or("not finished", IncidentOutcome::get_label),
            format_seconds(self.elapsed_seconds)
        )
    }

    /// Returns `(name, value, is_failure)` for each metric. `value` can have several lines.
    pub fn list_metrics(&self) -> Vec<(&'static str, String, bool)> {
        let WriteOutcomes { acknowledged_count, in_service_count, saved_count, unreplicated_count, lost_count } =
            self.write_outcomes;
        let initial_loss_note = if self.initial_lost_count > 0 {
            format!(" ({} before you began)", self.initial_lost_count)
        } else {
            String::new()
        };
        // `saved_count` counts every update of a record, so it can exceed the data statement's record count.
        let unit_note = if saved_count > 0 { "\n(writes, not records: one record can have many writes)" } else { "" };
        vec![
            (
                "writes lost",
                format!("{lost_count} of {acknowledged_count} acknowledged{initial_loss_note}"),
                lost_count > self.initial_lost_count,
            ),
            (
                "unaccounted for",
                format!("{unreplicated_count} (on a disk, not saved, not in service)"),
                unreplicated_count > 0,
            ),
            (
                "other writes",
                format!("{in_service_count} in service, {saved_count} only in a backup or salvage{unit_note}"),
                false,
            ),
            ("two writable sides", format_seconds(self.split_brain_seconds), false),
            ("no writable side", format_seconds(self.unwritable_seconds), false),
            (
                "correct diagnosis",
                self.diagnosis_seconds
                    .map_or("not reached".into(), |seconds| format!("after {}", format_seconds(seconds))),
                self.diagnosis_seconds.is_none(),
            ),
            ("unsafe actions", self.mistakes.len().to_string(), !self.mistakes.is_empty()),
            (
                "help",
                format!(
                    "{}, {}",
                    format_count(self.hint_count, "hint", "hints"),
                    format_count(self.rewind_count, "rewind", "rewinds")
                ),
                false,
            ),
        ]
    }

    pub fn format_report(&self) -> String {
        let metrics = self
            .list_metrics()
            .into_iter()
            .map(|(name, value, _)| format!("  {name:<20}{}", value.replace('\n', &format!("\n{:22}", ""))));
        let mistakes = self.mistakes.iter().map(|mistake| {
            format!("\n{}. {}\n  Better: {}", mistake.description, mistake.impact, mistake.recommended_action)
        });
        std::iter::once(self.format_summary()).chain(metrics).chain(mistakes).collect::<Vec<_>>().join("\n")
    }
}
