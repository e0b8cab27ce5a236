//! Tracks the position of an incident on its runbook path.

use super::{IncidentEvaluator, state::RunState};
use crate::{
    engine::runbook::{RunbookTask, TaskBody, TaskScope, UnfenceTarget},
    model::event::{JobId, JobSubject, TaskPosition},
};

/// The first incomplete item on the path.
pub(super) enum NextWorkItem {
    /// A step or task whose subjects are not planned yet, and the parent subject.
    Plan(TaskPosition, JobSubject),
    Job(JobId),
}

#[derive(Clone, Debug)]
pub struct StepView {
    pub index: usize,
    pub label: String,
    pub title: String,
    pub state: StepState,
    /// Whether the last run of one of its actions failed or has an unknown outcome.
    pub has_failed_action: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepState {
    Done,
    Current,
    Pending,
}

impl<'a> IncidentEvaluator<'a> {
    pub(super) fn get_path(&self) -> &'a [usize] {
        self.incident.path.map_or(&[], |path| self.runbook.get_path(path))
    }

    fn get_planned_subjects(&self, position: TaskPosition) -> Option<&'a [JobSubject]> {
        self.incident.plans.get(&position).map(|plan| plan.subjects.as_slice())
    }

    fn find_next_step_work(&self, step_index: usize) -> Option<NextWorkItem> {
        let position = TaskPosition { step_index, pass_index: 0, task_index: None };
        let Some(pass_subjects) = self.get_planned_subjects(position) else {
            return Some(NextWorkItem::Plan(position, JobSubject::Cluster));
        };
        for (pass_index, parent_subject) in pass_subjects.iter().enumerate() {
            for task_index in 0..self.runbook.steps[step_index].tasks.len() {
                let position = TaskPosition { step_index, pass_index, task_index: Some(task_index) };
                let Some(subjects) = self.get_planned_subjects(position) else {
                    return Some(NextWorkItem::Plan(position, parent_subject.clone()));
                };
                let mut jobs = (0..subjects.len()).map(|item_index| JobId {
                    step_index,
                    pass_index,
                    task_index,
                    subject_index: item_index,
                });
                if let Some(job) = jobs.find(|job| !self.incident.jobs.get(job).is_some_and(|state| state.is_completed))
                {
                    return Some(NextWorkItem::Job(job));
                }
            }
        }
        None
    }

    pub(super) fn find_next_work(&self) -> Option<NextWorkItem> {
        self.get_path()
            .iter()
            .find_map(|&step_index| self.find_next_step_work(step_index))
            .filter(|_| self.incident.outcome.is_none())
    }

    pub(super) fn get_task(&self, job: JobId) -> Option<&'a RunbookTask> {
        self.runbook.steps.get(job.step_index)?.tasks.get(job.task_index)
    }

    /// The subject of `job`, and a timestamp that is unique to this attempt.
    pub(super) fn get_subject(&self, job: JobId) -> Option<(&'a JobSubject, String)> {
        let plan = self.incident.plans.get(&job.get_position())?;
        Some((plan.subjects.get(job.subject_index)?, plan.planned_at.format("%Y%m%d-%H%M%S").to_string()))
    }

    fn list_scope_subjects(&self, scope: &TaskScope, parent_subject: &JobSubject) -> Vec<JobSubject> {
        let mut subjects =
            scope.subject_group.map_or_else(|| vec![parent_subject.clone()], |group| self.list_subjects(group));
        // If `condition` fails to evaluate, show the task: the operator can dismiss it, but would not notice a skip.
        let is_applicable = |subject: &JobSubject, condition: &str| {
            self.runbook.evaluate_condition(condition, &self.build_context(subject, "")).unwrap_or(true)
        };
        subjects
            .retain(|subject| scope.condition.as_ref().is_none_or(|condition| is_applicable(subject, &condition.text)));
        subjects
    }

    /// The subjects of the step or task at `position`, computed from the current state.
    pub(super) fn plan_subjects(&self, position: TaskPosition, parent_subject: &JobSubject) -> Vec<JobSubject> {
        let step = &self.runbook.steps[position.step_index];
        let Some(task) = position.task_index.map(|task| &step.tasks[task]) else {
            return self.list_scope_subjects(&step.scope, parent_subject);
        };
        let TaskBody::Unfence(unfence_target) = task.body else {
            return self.list_scope_subjects(&task.scope, parent_subject);
        };
        let selection = self.incident.side_selection.as_ref();
        let is_winner = |node| selection.is_some_and(|selection| selection.winners.contains(node));
        let fences = self.incident.list_open_fences().filter(|(_, fence)| {
            let nodes = fence.subject.get_nodes();
            match unfence_target {
                UnfenceTarget::Winners => !fence.is_partition && !nodes.is_empty() && nodes.iter().all(is_winner),
                UnfenceTarget::Partition => {
                    fence.is_partition
                        && nodes.iter().all(|node| {
                            self.get_responding_node(node).is_some() || self.get_recovery_state(node).is_stopped
                        })
                }
                UnfenceTarget::All => true,
            }
        });
        // Lift fences in reverse order of creation, so that automation resumes last.
        fences.map(|(index, _)| JobSubject::Fence(index)).collect::<Vec<_>>().into_iter().rev().collect()
    }

    pub fn is_past_first_step(&self) -> bool {
        self.get_path().first().is_some_and(|&first_step| self.find_next_step_work(first_step).is_none())
    }

    /// The steps to display: those on the path that applied when planned, or that would apply now.
    pub fn list_steps(&self) -> Vec<StepView> {
        let mut state = StepState::Done;
        let mut views = Vec::new();
        for &index in self.get_path() {
            let step = &self.runbook.steps[index];
            state = match state {
                StepState::Done if self.incident.outcome.is_some() || self.find_next_step_work(index).is_none() => {
                    StepState::Done
                }
                StepState::Done => StepState::Current,
                _ => StepState::Pending,
            };
            let is_applicable =
                match self.get_planned_subjects(TaskPosition { step_index: index, pass_index: 0, task_index: None }) {
                    Some(pass_subjects) => !pass_subjects.is_empty(),
                    None => {
                        step.scope.subject_group.is_some()
                            || !self.list_scope_subjects(&step.scope, &JobSubject::Cluster).is_empty()
                    }
                };
            if !step.label.is_empty() && is_applicable {
                let has_failed_action = self.incident.jobs.iter().any(|(id, job)| {
                    id.step_index == index
                        && matches!(
                            job.run_state,
                            RunState::Finished { is_success: false, .. } | RunState::OutcomeUnknown
                        )
                });
                views.push(StepView {
                    index,
                    label: step.label.clone(),
                    title: step.title.clone(),
                    state,
                    has_failed_action,
                });
            } else if let Some(last_view) =
                views.last_mut().filter(|_| step.label.is_empty() && state == StepState::Current)
            {
                // The built-in closing tasks are displayed as part of the runbook's last step.
                last_view.state = StepState::Current;
            }
        }
        views
    }
}
