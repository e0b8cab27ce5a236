//! Derives the journal events that follow from a poll without user input.

use super::{IncidentEvaluator, Job, JobKind, JobPhase, progress::NextWorkItem, state::RunState};
use crate::{
    engine::runbook::{BuiltInTask, TaskBody},
    model::{
        action::ActionKind,
        diagnosis::Verdict,
        event::{ActionTarget, Fence, JournalEvent, ShownCommand},
    },
    util::redact,
};

impl IncidentEvaluator<'_> {
    /// Returns the next event to record. Call it again after recording each event, until it returns `None`.
    pub fn derive_next_event(&self) -> Option<JournalEvent> {
        if self.incident.outcome.is_some() || !self.is_poll_fresh() {
            return None;
        }
        self.detect_path_change()
            .or_else(|| self.detect_node_change())
            .or_else(|| self.find_outdated_salvage())
            .or_else(|| self.detect_verified_data())
            .or_else(|| match self.find_next_work()? {
                NextWorkItem::Plan(position, parent_subject) => {
                    Some(JournalEvent::Planned { position, subjects: self.plan_subjects(position, &parent_subject) })
                }
                NextWorkItem::Job(_) => self.advance_job(self.get_current_job()?),
            })
    }

    pub(super) fn select_path(&self, path: Verdict, reason: Option<String>) -> JournalEvent {
        let common_steps = self
            .get_path()
            .iter()
            .zip(self.runbook.get_path(path))
            .take_while(|(old_step, new_step)| old_step == new_step);
        // Only the first step is guaranteed to have the same meaning on both paths.
        JournalEvent::PathSelected {
            recovery_path: path,
            verdict: self.get_diagnosis().verdict,
            reason,
            retained_step_indices: common_steps.map(|(&step_index, _)| step_index).take(1).collect(),
        }
    }

    /// A worse verdict changes the path immediately; a better verdict requires an operator decision.
    fn detect_path_change(&self) -> Option<JournalEvent> {
        let (incident, verdict) = (self.incident, self.get_diagnosis().verdict);
        // Of the merged verdicts, only one with competing histories stays in effect after its poll.
        let merged_verdicts = incident
            .merged_observation
            .iter()
            .map(|(_, merged)| merged.verdict)
            .filter(|merged| merged.has_competing_histories() && incident.side_selection.is_none());
        let verdict = merged_verdicts.fold(verdict, Verdict::min);
        let mut known_verdicts = incident.path.iter().chain(&incident.accepted_verdict);
        let is_planned_downtime = verdict == Verdict::Unknown
            && incident.recovery_states.values().any(|recovery_state| recovery_state.has_planned_downtime);
        (known_verdicts.all(|&known_verdict| verdict.is_worse_than(known_verdict))
            && !is_planned_downtime
            && !incident.is_action_running())
        .then(|| self.select_path(verdict, None))
    }

    /// The path for the current verdict, unless that verdict is an expected effect of following the current path.
    pub fn suggest_path(&self) -> Option<Verdict> {
        let (incident, verdict) = (self.incident, self.get_diagnosis().verdict);
        let has_recurring_split = verdict.has_competing_histories() && incident.side_selection.is_some();
        let is_improvement = |path: &Verdict| path.is_worse_than(verdict) && path.is_serious();
        let path =
            incident.path.filter(|path| (is_improvement(path) || has_recurring_split) && incident.outcome.is_none())?;
        let is_in_progress = incident.list_losers().next().is_some()
            || incident.recovery_states.values().any(|recovery_state| recovery_state.has_planned_downtime);
        let has_started_recovery =
            incident.side_selection.is_some() || incident.merged_observation.is_some() || !incident.fences.is_empty();
        let should_suggest_path =
            if verdict.is_serious() { !is_in_progress } else { !has_started_recovery && path != Verdict::Unknown };
        should_suggest_path.then_some(verdict)
    }

    fn detect_node_change(&self) -> Option<JournalEvent> {
        self.incident.recovery_states.iter().filter(|(_, recovery_state)| !recovery_state.is_rejoined).find_map(
            |(address, recovery_state)| {
                let node = self.get_responding_node(address)?;
                let (address, name) = (address.clone(), node.get_name().to_owned());
                let has_old_data = !recovery_state.is_quarantined || !self.has_new_data_directory(node);
                let fingerprint = node.get_data_stats().map(|data_stats| &data_stats.fingerprint);
                if recovery_state.is_stopped || recovery_state.is_quarantined && has_old_data {
                    Some(JournalEvent::NodeRestarted { node: address, name, has_old_data })
                } else if recovery_state.is_saved
                    && !recovery_state.is_quarantined
                    && recovery_state.saved_fingerprint.as_ref().zip(fingerprint).is_some_and(
                        |(saved_fingerprint, current_fingerprint)| saved_fingerprint != current_fingerprint,
                    )
                {
                    Some(JournalEvent::BackupInvalidated { node: address, name })
                } else {
                    None
                }
            },
        )
    }

    /// Nodes that follow the winner's leader receive its writes, so only other nodes' fingerprints are compared.
    fn find_outdated_salvage(&self) -> Option<JournalEvent> {
        let is_single_cluster = self.get_diagnosis().sides.iter().filter(|side| side.has_quorum).count() == 1
            || self.get_diagnosis().verdict == Verdict::Diverged;
        let tracker = &self.incident.data_tracker;
        tracker.watched_fingerprints.iter().find_map(|(address, fingerprint)| {
            let node = self.get_responding_node(address)?;
            let can_accept_writes = node.is_self_reported_leader() || !tracker.resyncing_nodes.contains(address);
            let is_outside_winner_quorum =
                !(node.is_in_quorum && is_single_cluster && self.find_quorum_winner().is_some());
            (is_outside_winner_quorum && can_accept_writes && node.get_data_stats()?.fingerprint != *fingerprint)
                .then(|| JournalEvent::SalvageOutdated { node: address.clone(), name: node.get_name().into() })
        })
    }

    fn detect_verified_data(&self) -> Option<JournalEvent> {
        let is_verification_due = !self.incident.is_data_verified
            && self.is_recovery_required()
            && self.incident.list_losers().next().is_none();
        (is_verification_due && self.get_diagnosis().has_verified_equal_data())
            .then(|| JournalEvent::DataVerified { equal_count: self.get_diagnosis().data_check.equal_count })
    }

    fn advance_job(&self, job: Job) -> Option<JournalEvent> {
        let JobKind::Action(target) = &job.kind else { return None };
        let job_state = self.incident.jobs.get(&job.id).cloned().unwrap_or_default();
        let is_run_requested = job_state.run_state == RunState::Requested;
        if job.phase == JobPhase::Running || !job.is_rechecked && job.blockers.is_empty() {
            None
        } else if job.blockers != job_state.active_blockers || is_run_requested && !job.blockers.is_empty() {
            Some(JournalEvent::Blocked { job: job.id, title: job.title, blockers: job.blockers })
        } else if !job.blockers.is_empty() {
            None
        } else if job_state.shown_command.is_none() {
            Some(JournalEvent::CommandShown(self.build_shown_command(&job, target)?))
        } else if is_run_requested {
            let command =
                job.command.ok().flatten().map(|command| redact::mask_free_text(&command.text)).unwrap_or_default();
            Some(JournalEvent::ActionStarted { job: job.id, title: job.title, command })
        } else {
            None
        }
    }

    fn build_shown_command(&self, job: &Job, target: &ActionTarget) -> Option<ShownCommand> {
        let (subject, job_timestamp) = self.get_subject(job.id)?;
        let fence = match &self.get_task(job.id)?.body {
            TaskBody::Action(action) if target.kind.is_fence() => Some(Fence {
                name: action.get_name(),
                title: job.title.clone(),
                source_job: job.id,
                subject: subject.clone(),
                is_partition: target.kind == ActionKind::PartitionFence,
                undo_command: self.render_undo_command(action, subject, &job_timestamp).map_or_else(
                    |error| error.to_string(),
                    |undo_command| {
                        undo_command.map(|undo_command| redact::mask_free_text(&undo_command.text)).unwrap_or_default()
                    },
                ),
                expires_at: action
                    .expires_after
                    .and_then(|duration| self.now.checked_add_signed(chrono::Duration::from_std(duration).ok()?)),
                job_timestamp,
            }),
            _ => None,
        };
        let existing_fence = fence.as_ref().and_then(|new_fence| {
            let is_same_fence = |open_fence: &Fence| {
                open_fence.name == new_fence.name && open_fence.subject.get_nodes() == new_fence.subject.get_nodes()
            };
            self.incident.list_open_fences().find(|(_, open_fence)| is_same_fence(open_fence)).map(|(index, _)| index)
        });
        let get_fingerprint = |node: &_| {
            Some((Clone::clone(node), self.get_responding_node(node)?.get_data_stats()?.fingerprint.clone()))
        };
        let is_salvage = self.get_task(job.id)?.body.get_built_in_task() == Some(BuiltInTask::Salvage);
        Some(ShownCommand {
            job: job.id,
            title: job.title.clone(),
            target: target.clone(),
            command: job.command.iter().flatten().map(|command| redact::mask_free_text(&command.text)).next(),
            fence: fence.filter(|_| existing_fence.is_none()),
            existing_fence_index: existing_fence,
            fingerprints: target
                .nodes
                .iter()
                .filter(|_| target.kind == ActionKind::Backup || is_salvage)
                .filter_map(get_fingerprint)
                .collect(),
        })
    }
}
