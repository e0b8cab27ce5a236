//! The effects of a job's command, result and completion on the nodes' recovery states, the fences and the salvages.

use super::{GateOverride, Incident, NodeRecoveryState};
use crate::model::{
    action::ActionKind,
    address::Address,
    event::{
        ActionTarget, CompletionEffect, Fence, JobCompletion, JobId, OperatorDecision, ShownCommand, VerificationMethod,
    },
    records::{RecordOperationResult, SalvageSummary},
};
use itertools::Itertools;

impl Incident {
    fn update_recovery_states(&mut self, nodes: &[Address], update_state: impl Fn(&Address, &mut NodeRecoveryState)) {
        nodes.iter().for_each(|node| update_state(node, self.recovery_states.entry(node.clone()).or_default()));
    }

    pub(super) fn apply_operation_result(&mut self, job: Option<&JobId>, operation_result: &RecordOperationResult) {
        let job_state = job.map(|job| self.get_job_mut(job));
        let fingerprints = job_state.and_then(|job_state| {
            job_state.operation_result = Some(operation_result.clone());
            Some(job_state.shown_command.as_ref()?.fingerprints.clone())
        });
        match operation_result {
            RecordOperationResult::Salvaged(summary) => {
                // Keep a complete salvage when a partial one follows: its new records still have to be restored.
                let should_retain_salvage = |earlier_salvage: &SalvageSummary| {
                    earlier_salvage.winner == summary.winner
                        && (earlier_salvage.incomplete_reasons.is_empty() && !summary.incomplete_reasons.is_empty()
                            || earlier_salvage.is_loser_fully_salvaged && !summary.is_loser_fully_salvaged)
                };
                self.salvages.retain(|earlier_salvage| {
                    earlier_salvage.loser.nodes != summary.loser.nodes || should_retain_salvage(earlier_salvage)
                });
                self.salvages.push((**summary).clone());
                // A node counts as saved only if it has a fingerprint with which to detect later writes.
                for (address, fingerprint) in
                    fingerprints.into_iter().flatten().filter(|_| summary.is_loser_fully_salvaged)
                {
                    if let Some(node) = self
                        .recovery_states
                        .get_mut(&address)
                        .filter(|node| node.is_loser && summary.loser.nodes.contains(&address))
                    {
                        (node.is_saved, node.saved_fingerprint) = (true, Some(fingerprint));
                    }
                }
            }
            RecordOperationResult::Compared(comparison) => self.content_comparison = Some(comparison.clone()),
            RecordOperationResult::Restored { directory_name, totals: outcome } => {
                self.restores.insert(directory_name.clone(), outcome.clone());
            }
        }
    }

    pub(super) fn apply_shown_command(&mut self, shown_command: &ShownCommand) {
        self.get_job_mut(&shown_command.job).shown_command = Some(shown_command.clone());
        self.fences.extend(shown_command.fence.clone());
        match shown_command.target.kind {
            ActionKind::Stop => {
                self.update_recovery_states(&shown_command.target.nodes, |_, node| node.has_planned_downtime = true)
            }
            ActionKind::Start => self.update_recovery_states(&shown_command.target.nodes, |_, node| {
                (node.is_stopped, node.is_started) = (false, true)
            }),
            // A loser whose data is set aside is safe even if running; any other node may be running from now on.
            ActionKind::StartWithData => self
                .update_recovery_states(&shown_command.target.nodes, |_, node| node.is_stopped &= node.is_quarantined),
            ActionKind::Quarantine | ActionKind::ForceQuorum => {
                (self.is_data_moved, self.is_choice_final, self.baseline) = (true, true, None)
            }
            _ => {}
        }
    }

    pub(super) fn apply_completion(&mut self, completion: &JobCompletion) {
        self.get_job_mut(&completion.job).is_completed = true;
        self.artifacts.extend(completion.artifact.clone());
        let unverified_checks = completion
            .checks
            .iter()
            .filter(|check| check.method == VerificationMethod::Overridden)
            .map(|check| &check.description)
            .join("; ");
        if !unverified_checks.is_empty() {
            self.overrides.push(GateOverride {
                title: completion.title.clone(),
                description: format!("Not proven: {unverified_checks}."),
            });
        } else {
            let fence_index = self.find_job_fence(&completion.job);
            self.confirmed_fence_indices.extend(fence_index);
        }
        if !matches!(completion.effect, CompletionEffect::NoChange | CompletionEffect::Answer { .. }) {
            self.passed_checks.clear();
        }
        let observed_checks =
            completion.checks.iter().enumerate().filter(|(_, check)| check.method == VerificationMethod::Observed);
        self.passed_checks.push((completion.job, observed_checks.map(|(index, _)| index).collect()));
        match &completion.effect {
            CompletionEffect::NoChange => {}
            CompletionEffect::Action(target) => self.apply_action(&completion.job, target),
            CompletionEffect::Unfence { fence_index: fence } => {
                self.removed_fence_indices.insert(*fence);
                let partitioned_nodes = self
                    .fences
                    .get(*fence)
                    .filter(|fence| fence.is_partition)
                    .map(|fence| fence.subject.get_nodes().to_vec());
                self.update_recovery_states(&partitioned_nodes.unwrap_or_default(), |_, node| {
                    node.is_separated = false
                });
            }
            CompletionEffect::Choice(decision) => self.apply_decision(decision),
            CompletionEffect::Answer { name } => {
                drop(self.answers.insert(name.clone(), completion.reason.clone().unwrap_or_default()))
            }
            CompletionEffect::Close { outcome } => self.outcome = Some(*outcome),
        }
    }

    fn find_job_fence(&self, job: &JobId) -> Option<usize> {
        let shown_command =
            self.jobs.get(job)?.shown_command.as_ref().filter(|shown_command| shown_command.target.kind.is_fence())?;
        shown_command.existing_fence_index.or_else(|| self.fences.iter().rposition(|fence| fence.source_job == *job))
    }

    fn apply_action(&mut self, job: &JobId, ActionTarget { kind, nodes }: &ActionTarget) {
        let fingerprints = self
            .get_job_mut(job)
            .shown_command
            .as_ref()
            .map(|shown_command| shown_command.fingerprints.clone())
            .unwrap_or_default();
        self.is_quorum_forced |= *kind == ActionKind::ForceQuorum;
        self.is_data_verified &= !matches!(
            kind,
            ActionKind::Stop
                | ActionKind::Start
                | ActionKind::StartWithData
                | ActionKind::Heal
                | ActionKind::ForceQuorum
        );
        self.content_comparison.take_if(|_| {
            matches!(
                kind,
                ActionKind::Quarantine | ActionKind::Start | ActionKind::StartWithData | ActionKind::ForceQuorum
            )
        });
        let is_decommissioned_fence = |fence: &Fence| {
            *kind == ActionKind::Decommission && fence.is_partition && fence.subject.get_nodes() == nodes
        };
        self.removed_fence_indices.extend(self.fences.iter().positions(is_decommissioned_fence));
        self.update_recovery_states(nodes, |address, node| match kind {
            ActionKind::PartitionFence => node.is_separated = true,
            ActionKind::Decommission => (node.is_separated, node.is_decommissioned) = (true, true),
            ActionKind::Backup => (node.is_saved, node.saved_fingerprint) = (true, fingerprints.get(address).cloned()),
            ActionKind::Stop => (node.is_stopped, node.is_started) = (true, false),
            ActionKind::Quarantine => node.is_quarantined = true,
            ActionKind::Start => (node.is_rejoined, node.has_planned_downtime) = (node.is_loser, false),
            ActionKind::StartWithData => {
                node.is_restarted = true;
                node.has_planned_downtime &= node.is_loser;
            }
            ActionKind::Fence
            | ActionKind::Heal
            | ActionKind::ChangeMembership
            | ActionKind::ChangeMembershipOffline
            | ActionKind::ForceQuorum
            | ActionKind::Other => {}
        });
    }

    fn apply_decision(&mut self, decision: &OperatorDecision) {
        self.answers.extend(decision.selected_option.clone());
        // If every node is stopped, a repeated decision cannot rank the nodes, so the earlier survivor is kept.
        self.survivor = decision.survivor.clone().or(self.survivor.take());
        let Some(side_selection) = &decision.side_selection else { return };
        self.update_recovery_states(&side_selection.winners, |_, node| {
            node.is_loser &= node.is_quarantined;
            node.has_planned_downtime &= node.is_stopped;
        });
        for (address, data_id) in &side_selection.losers {
            let node = self.recovery_states.entry(address.clone()).or_default();
            if !node.is_loser || node.is_rejoined {
                *node = NodeRecoveryState {
                    is_loser: true,
                    old_data_id: data_id.clone(),
                    is_separated: node.is_separated,
                    ..NodeRecoveryState::default()
                };
            }
        }
        self.side_selection = Some(side_selection.clone());
    }
}
