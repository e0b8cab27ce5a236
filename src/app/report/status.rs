//! Formats a short status update for the incident chat channel.

use crate::{
    engine::incident::{FenceState, IncidentEvaluator, StepState},
    util::text::{format_count, format_list},
};
use itertools::Itertools;

pub fn format_status_update(evaluator: &IncidentEvaluator) -> String {
    let (incident, diagnosis) = (evaluator.incident, evaluator.get_diagnosis());
    let cluster_label = diagnosis.cluster_name.iter().chain([&diagnosis.product.title]).join(", ");
    let drill_prefix = if incident.header.drill.is_some() { "DRILL. " } else { "" };
    let mut lines = vec![
        format!(
            "{drill_prefix}{} {cluster_label}: {}",
            diagnosis.polled_at.format("%H:%MZ"),
            diagnosis.verdict.format_title()
        ),
        diagnosis.summary.clone(),
    ];
    lines.extend(incident.side_selection.iter().map(|selection| {
        let (winner_names, pending_loser_count) =
            (selection.winners.iter().map(|node| diagnosis.get_node_name(node)), incident.list_losers().count());
        format!(
            "Kept: {}. Rejoined: {} of {}.",
            format_list(winner_names),
            selection.losers.len().saturating_sub(pending_loser_count),
            selection.losers.len()
        )
    }));
    lines.extend(
        incident
            .salvages
            .iter()
            .map(|summary| format!("Saved: {}.", summary.format_summary(diagnosis.product.record_label))),
    );
    let outstanding_items = evaluator.build_data_statement().list_unaccepted_items();
    lines.extend((incident.outcome.is_some() && !outstanding_items.is_empty()).then(|| {
        format!("Not on the cluster: {}.", outstanding_items.iter().map(|item| item.format_description()).join("; "))
    }));
    let steps = evaluator.list_steps();
    let current_step = steps.iter().find_position(|step| step.state == StepState::Current);
    lines.extend(match incident.outcome {
        Some(outcome) => Some(format!("The incident is over: {}.", outcome.get_label())),
        None => current_step
            .map(|(step_index, step)| format!("Now at step {} of {}: {}.", step_index + 1, steps.len(), step.title)),
    });
    let fence_counts = [FenceState::Confirmed, FenceState::Unconfirmed].into_iter().filter_map(|state| {
        let fence_count = incident.list_fences_by_state(state).count();
        (fence_count > 0)
            .then(|| format!("{} {}. ", format_count(fence_count, "fence is", "fences are"), state.get_label()))
    });
    let fence_counts: String = fence_counts.collect();
    if !fence_counts.is_empty() {
        lines.push(format!("{fence_counts}Do not restart, deploy or repair the network without asking here."));
    }
    lines.join("\n")
}
