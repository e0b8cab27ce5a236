//! Applies each journal entry to the incident's state.

use super::{GateOverride, Incident, JobState, RunState, TaskPlan};
use crate::{
    engine::incident::timeline,
    model::{
        diagnosis::{Baseline, Verdict},
        event::{ImportedCapture, JobId, JournalEvent, Observation},
        journal::JournalEntry,
        request::UtcTime,
    },
};
use itertools::Itertools;

impl Incident {
    pub fn apply_entry(&mut self, entry: &JournalEntry<JournalEvent>) {
        self.timeline.extend(timeline::describe_entry(entry, self.verdict.map(|(verdict, _)| verdict)));
        self.last_seq = entry.sequence_number;
        if !matches!(
            entry.event,
            JournalEvent::Observed(_)
                | JournalEvent::NoteAdded { .. }
                | JournalEvent::Blocked { .. }
                | JournalEvent::Planned { .. }
                | JournalEvent::DataVerified { .. }
                | JournalEvent::Collected(_)
        ) {
            self.last_action_seq = entry.sequence_number;
        }
        let shown_command = match &entry.event {
            JournalEvent::RecordOperationFinished { job: Some(job), .. } => {
                self.jobs.get(job).and_then(|job| job.shown_command.as_ref())
            }
            _ => None,
        };
        self.data_tracker.apply_event(&entry.event, shown_command.map(|shown_command| &shown_command.fingerprints));
        match &entry.event {
            JournalEvent::SalvageOutdated { .. }
            | JournalEvent::DataAccepted { .. }
            | JournalEvent::Opened(_)
            | JournalEvent::NoteAdded { .. }
            | JournalEvent::Drill { .. } => {}
            JournalEvent::Attached { .. } | JournalEvent::Rewound { .. } => {
                self.jobs.values_mut().for_each(JobState::abandon_run)
            }
            JournalEvent::Observed(observation) => self.apply_observation(observation, entry.timestamp),
            JournalEvent::PathSelected {
                recovery_path: path,
                verdict,
                reason,
                retained_step_indices: retained_steps,
            } => {
                (self.path, self.accepted_verdict) = (Some(*path), reason.as_ref().map(|_| *verdict));
                self.merged_observation.take_if(|_| reason.is_some());
                self.reset_steps(|step_index| !retained_steps.contains(&step_index));
                self.answers.clear();
                // Once every loser has rejoined, a new path starts with no side selection.
                if self.list_losers().next().is_none() {
                    (self.side_selection, self.survivor, self.is_choice_final) = (None, None, false);
                    self.is_quorum_forced = false;
                    self.recovery_states.retain(|_, recovery_state| !recovery_state.is_rejoined);
                }
            }
            JournalEvent::StepReopened { step_indices, .. } => {
                self.reset_steps(|step_index| step_indices.contains(&step_index))
            }
            JournalEvent::Planned { position, subjects } => {
                drop(self.plans.insert(*position, TaskPlan { subjects: subjects.clone(), planned_at: entry.timestamp }))
            }
            JournalEvent::Blocked { job, blockers, .. } => {
                let job = self.get_job_mut(job);
                job.active_blockers = blockers.clone();
                if job.run_state == RunState::Requested && !blockers.is_empty() {
                    job.run_state = RunState::NotRequested;
                }
            }
            JournalEvent::Overridden { job, blockers, title, .. } => {
                let overridden_blockers = blockers.iter().map(|blocker| &blocker.text).join(" ");
                self.overrides.push(GateOverride { title: title.clone(), description: overridden_blockers });
                self.get_job_mut(job).overridden_blockers.extend(blockers.iter().cloned());
            }
            JournalEvent::CommandShown(shown_command) => self.apply_shown_command(shown_command),
            JournalEvent::RunRequested { job } => self.get_job_mut(job).run_state = RunState::Requested,
            JournalEvent::ActionStarted { job, .. } => {
                (self.get_job_mut(job).run_state, self.get_job_mut(job).has_run) = (RunState::Running, true)
            }
            JournalEvent::ActionFinished { job, is_success, summary, .. } => {
                self.get_job_mut(job).run_state =
                    RunState::Finished { is_success: *is_success, summary: summary.clone() }
            }
            JournalEvent::OutcomeUnknown { job, .. } => self.get_job_mut(job).abandon_run(),
            JournalEvent::Completed(completion) => self.apply_completion(completion),
            JournalEvent::Skipped { job, .. } => {
                self.get_job_mut(job).is_completed = true;
                // A fence command that quorate executed may be partly applied, so that fence stays open.
                if !self.get_job_mut(job).has_run
                    && self
                        .get_job_mut(job)
                        .shown_command
                        .as_ref()
                        .is_some_and(|shown_command| shown_command.fence.is_some())
                {
                    self.removed_fence_indices.extend(self.fences.iter().rposition(|fence| fence.source_job == *job));
                }
            }
            JournalEvent::NodeRestarted { node, has_old_data, .. } => {
                let recovery_state = self.recovery_states.entry(node.clone()).or_default();
                (recovery_state.is_stopped, recovery_state.has_planned_downtime) = (false, false);
                if *has_old_data {
                    (recovery_state.is_saved, recovery_state.is_quarantined, recovery_state.is_started) =
                        (false, false, false);
                }
            }
            JournalEvent::BackupInvalidated { node, .. } => {
                self.recovery_states.entry(node.clone()).or_default().is_saved = false
            }
            JournalEvent::RecordOperationFinished { job, report: operation_result } => {
                self.apply_operation_result(job.as_ref(), operation_result)
            }
            JournalEvent::Collected(collection_entry) => {
                for timeline_entry in self
                    .collected_logs
                    .add_entry(entry.sequence_number, (**collection_entry).clone())
                    .iter()
                    .filter_map(timeline::describe_log_event)
                {
                    let index = self
                        .timeline
                        .partition_point(|earlier_entry| earlier_entry.timestamp <= timeline_entry.timestamp);
                    self.timeline.insert(index, timeline_entry);
                }
            }
            JournalEvent::Imported(ImportedCapture { merged_observation, observed_at, .. }) => {
                if let Some(merged_observation) = merged_observation {
                    self.update_baseline(merged_observation);
                    self.merged_observation =
                        Some((observed_at.unwrap_or(entry.timestamp), merged_observation.clone()));
                    if !merged_observation.competing_histories.is_empty() {
                        self.competing_histories = merged_observation.competing_histories.clone();
                    }
                }
            }
            JournalEvent::DataVerified { .. } => self.is_data_verified = true,
        }
    }

    pub(super) fn get_job_mut(&mut self, id: &JobId) -> &mut JobState {
        self.jobs.entry(*id).or_default()
    }

    /// Resets the progress of the steps that match `should_reset_step`. Node recovery states and fences are kept.
    fn reset_steps(&mut self, should_reset_step: impl Fn(usize) -> bool) {
        self.plans.retain(|position, _| !should_reset_step(position.step_index));
        self.jobs.retain(|job, _| !should_reset_step(job.step_index));
        self.passed_checks.clear();
    }

    fn apply_observation(&mut self, observation: &Observation, observed_at: UtcTime) {
        let verdict = observation.verdict;
        self.last_capture = Some(observation.capture.clone());
        if self.verdict.is_none_or(|(previous_verdict, _)| previous_verdict != verdict) {
            self.verdict = Some((verdict, observed_at));
        }
        self.accepted_verdict =
            self.accepted_verdict.filter(|accepted_verdict| !accepted_verdict.is_worse_than(verdict));
        self.is_data_verified &= verdict.is_single_cluster();
        if !observation.competing_histories.is_empty() {
            self.competing_histories = observation.competing_histories.clone();
        }
        // After a partition without a split brain, a healthy cluster may change its membership intentionally.
        self.baseline.take_if(|baseline| verdict == Verdict::Healthy && baseline.recommended_side.is_none());
        self.update_baseline(observation);
    }

    fn update_baseline(&mut self, observation: &Observation) {
        let latest_baseline = observation.baseline.clone().filter(|_| !self.is_choice_final);
        self.baseline = self.baseline.take().into_iter().chain(latest_baseline).reduce(Baseline::merge_baseline);
    }
}

impl JobState {
    fn abandon_run(&mut self) {
        match self.run_state {
            RunState::Requested => self.run_state = RunState::NotRequested,
            RunState::Running => self.run_state = RunState::OutcomeUnknown,
            _ => {}
        }
    }
}
