//! An incident's state: a fold over its journal.

mod events;
mod job_effects;

use super::{CollectedLogs, data_statement::DataTracker, timeline::TimelineEntry};
use crate::model::{
    address::Address,
    diagnosis::{Baseline, Verdict},
    event::*,
    journal::{BlobName, JournalEntry},
    records::{ContentComparison, RecordOperationResult, RestoreTotals, SalvageSummary},
    request::UtcTime,
};
use anyhow::bail;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone)]
pub struct Incident {
    pub header: IncidentHeader,
    pub opened_at: UtcTime,
    pub last_seq: u64,
    /// The `seq` of the last entry after which the cluster may have been modified. Earlier polls are stale.
    pub last_action_seq: u64,
    /// The latest recorded verdict, and the time of the observation that changed to it.
    pub verdict: Option<(Verdict, UtcTime)>,
    pub last_capture: Option<BlobName>,
    pub path: Option<Verdict>,
    /// The verdict at the time that the operator selected the path.
    pub(super) accepted_verdict: Option<Verdict>,
    pub(super) plans: BTreeMap<TaskPosition, TaskPlan>,
    pub(super) jobs: BTreeMap<JobId, JobState>,
    /// The job and check indices of the gates passed since the last action, to be rechecked before the next.
    pub(super) passed_checks: Vec<(JobId, Vec<usize>)>,
    pub(super) competing_histories: Vec<CompetingHistory>,
    /// The intended membership and the recommendation, kept until data is set aside or a quorum is forced.
    pub baseline: Option<Baseline>,
    pub side_selection: Option<SideSelection>,
    pub(super) survivor: Option<Survivor>,
    pub(super) is_data_moved: bool,
    pub(super) is_choice_final: bool,
    pub(super) is_quorum_forced: bool,
    pub(super) is_data_verified: bool,
    pub answers: BTreeMap<String, String>,
    pub recovery_states: BTreeMap<Address, NodeRecoveryState>,
    /// Every fence created in this incident. `removed_fence_indices` and `confirmed_fence_indices` are indices into it.
    pub(super) fences: Vec<Fence>,
    removed_fence_indices: BTreeSet<usize>,
    pub(super) confirmed_fence_indices: BTreeSet<usize>,
    pub artifacts: Vec<RetainedArtifact>,
    /// The latest salvage of each loser. `restores` has the latest totals of each restore, by directory name.
    pub salvages: Vec<SalvageSummary>,
    pub restores: BTreeMap<String, RestoreTotals>,
    pub(super) data_tracker: DataTracker,
    pub content_comparison: Option<ContentComparison>,
    pub overrides: Vec<GateOverride>,
    pub outcome: Option<IncidentOutcome>,
    pub collected_logs: CollectedLogs,
    /// The time and result of the latest diagnosis that merged captures from both sides of a network partition.
    pub merged_observation: Option<(UtcTime, Observation)>,
    pub timeline: Vec<TimelineEntry>,
}

#[derive(Clone)]
pub struct GateOverride {
    pub title: String,
    pub description: String,
}

#[derive(Clone)]
pub(super) struct TaskPlan {
    pub subjects: Vec<JobSubject>,
    pub planned_at: UtcTime,
}

#[derive(Clone, Default)]
pub(super) struct JobState {
    pub active_blockers: Vec<Blocker>,
    pub overridden_blockers: Vec<Blocker>,
    pub shown_command: Option<ShownCommand>,
    pub run_state: RunState,
    pub has_run: bool,
    pub operation_result: Option<RecordOperationResult>,
    pub is_completed: bool,
}

#[derive(Clone, Default, PartialEq)]
pub(super) enum RunState {
    #[default]
    NotRequested,
    Requested,
    Running,
    Finished {
        is_success: bool,
        summary: String,
    },
    /// quorate exited or stopped waiting while the command was running.
    OutcomeUnknown,
}

/// The recovery progress of one node.
#[derive(Clone, Debug, Default, Serialize)]
pub struct NodeRecoveryState {
    #[serde(rename = "loser")]
    pub is_loser: bool,
    #[serde(rename = "stopped")]
    pub is_stopped: bool,
    #[serde(rename = "separated")]
    pub is_separated: bool,
    #[serde(rename = "written_off")]
    pub is_decommissioned: bool,
    #[serde(rename = "saved")]
    pub is_saved: bool,
    #[serde(rename = "set_aside")]
    pub is_quarantined: bool,
    #[serde(rename = "started")]
    pub is_started: bool,
    /// Whether this incident has started the node on its existing data.
    #[serde(rename = "restarted")]
    pub is_restarted: bool,
    #[serde(rename = "rejoined")]
    pub is_rejoined: bool,
    /// True from the display of the stop command until the start is verified: unresponsiveness is expected.
    #[serde(skip)]
    pub has_planned_downtime: bool,
    #[serde(skip)]
    pub old_data_id: Option<String>,
    /// The node's data fingerprint at the time of a backup taken while it was running.
    #[serde(skip)]
    pub saved_fingerprint: Option<String>,
}

/// The `entries` that no `Rewound` event of a drill has reverted.
pub fn list_effective_entries(entries: &[JournalEntry<JournalEvent>]) -> Vec<&JournalEntry<JournalEvent>> {
    let mut effective_entries: Vec<&JournalEntry<JournalEvent>> = Vec::new();
    for entry in entries {
        if let JournalEvent::Rewound { target_seq } = entry.event {
            effective_entries.retain(|earlier_entry| earlier_entry.sequence_number <= target_seq);
        }
        effective_entries.push(entry);
    }
    effective_entries
}

impl Incident {
    pub fn from_entries(entries: &[JournalEntry<JournalEvent>]) -> anyhow::Result<Self> {
        let Some(JournalEntry { timestamp, event: JournalEvent::Opened(header), .. }) = entries.first() else {
            bail!("nothing was recorded in this bundle; start again with `quorate run`");
        };
        let mut incident = Self {
            header: header.clone(),
            opened_at: *timestamp,
            last_seq: 0,
            last_action_seq: 0,
            verdict: None,
            last_capture: None,
            path: None,
            accepted_verdict: None,
            plans: BTreeMap::new(),
            jobs: BTreeMap::new(),
            passed_checks: Vec::new(),
            competing_histories: Vec::new(),
            baseline: None,
            side_selection: None,
            survivor: None,
            is_data_moved: false,
            is_choice_final: false,
            is_quorum_forced: false,
            is_data_verified: false,
            answers: BTreeMap::new(),
            recovery_states: BTreeMap::new(),
            fences: Vec::new(),
            removed_fence_indices: BTreeSet::new(),
            confirmed_fence_indices: BTreeSet::new(),
            artifacts: Vec::new(),
            salvages: Vec::new(),
            restores: BTreeMap::new(),
            data_tracker: DataTracker::default(),
            content_comparison: None,
            overrides: Vec::new(),
            outcome: None,
            collected_logs: CollectedLogs::default(),
            merged_observation: None,
            timeline: Vec::new(),
        };
        list_effective_entries(entries).into_iter().for_each(|entry| incident.apply_entry(entry));
        Ok(incident)
    }

    pub fn get_recovery_state(&self, node: &Address) -> NodeRecoveryState {
        self.recovery_states.get(node).cloned().unwrap_or_default()
    }

    /// The losers whose rejoin is not yet verified.
    pub fn list_losers(&self) -> impl Iterator<Item = &Address> {
        self.recovery_states
            .iter()
            .filter(|(_, recovery_state)| recovery_state.is_loser && !recovery_state.is_rejoined)
            .map(|(node, _)| node)
    }

    pub fn list_open_fences(&self) -> impl Iterator<Item = (usize, &Fence)> {
        self.fences.iter().enumerate().filter(|(index, _)| !self.removed_fence_indices.contains(index))
    }

    pub fn is_action_running(&self) -> bool {
        self.jobs.values().any(|job| job.run_state == RunState::Running)
    }
}
