//! The journal's event types. Their serialized names are the storage format: add names, and never change one.

use super::{
    action::ActionKind,
    address::{Address, Endpoint},
    collected::CollectionEntry,
    connection_options::{ConnectionOptions, TokenKind},
    diagnosis::{Baseline, Verdict},
    journal::BlobName,
    records::RecordOperationResult,
    request::{SystemOptions, UtcTime},
    rule::SafetyRule,
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, path::PathBuf};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum JournalEvent {
    Opened(IncidentHeader),
    /// A process attached to the incident.
    Attached {
        operator: String,
        #[serde(rename = "execute")]
        should_execute: bool,
    },
    Observed(Observation),
    #[serde(rename = "noted")]
    NoteAdded {
        text: String,
    },
    /// `reason` is the operator's justification; `None` if the verdict selected the path.
    #[serde(rename = "path-taken")]
    PathSelected {
        #[serde(rename = "path")]
        recovery_path: Verdict,
        verdict: Verdict,
        reason: Option<String>,
        #[serde(rename = "keeps_steps")]
        retained_step_indices: Vec<usize>,
    },
    #[serde(rename = "went-back")]
    StepReopened {
        #[serde(rename = "to")]
        step_label: String,
        #[serde(rename = "steps")]
        step_indices: Vec<usize>,
        reason: String,
    },
    /// A step or task was reached and its `subjects` were resolved. With no `subjects`, it is skipped.
    Planned {
        #[serde(rename = "slot")]
        position: TaskPosition,
        subjects: Vec<JobSubject>,
    },
    /// Safety rules or earlier gates block `job`. Empty `blockers` means that `job` is unblocked.
    #[serde(rename = "held")]
    Blocked {
        job: JobId,
        title: String,
        blockers: Vec<Blocker>,
    },
    Overridden {
        job: JobId,
        title: String,
        blockers: Vec<Blocker>,
        reason: String,
    },
    /// A job's command was displayed, so the operator may have run it at any later time.
    #[serde(rename = "released")]
    CommandShown(ShownCommand),
    RunRequested {
        job: JobId,
    },
    ActionStarted {
        job: JobId,
        title: String,
        command: String,
    },
    ActionFinished {
        job: JobId,
        title: String,
        #[serde(rename = "ok")]
        is_success: bool,
        summary: String,
        output: Option<BlobName>,
    },
    /// The operator stopped waiting for a running action, or it timed out. It may still take effect.
    OutcomeUnknown {
        job: JobId,
        title: String,
        reason: String,
    },
    Completed(JobCompletion),
    Skipped {
        job: JobId,
        title: String,
    },
    /// A stopped node responds again.
    #[serde(rename = "came-back")]
    NodeRestarted {
        node: Address,
        name: String,
        #[serde(rename = "with_old_data")]
        has_old_data: bool,
    },
    /// A node accepted writes after its backup.
    #[serde(rename = "unsaved")]
    BackupInvalidated {
        node: Address,
        name: String,
    },
    /// A node outside the winning cluster changed its data after its latest salvage.
    SalvageOutdated {
        node: Address,
        name: String,
    },
    /// The operator accepts that the data in `item` is not on the cluster.
    DataAccepted {
        item: OutstandingItem,
        operator: String,
        reason: String,
    },
    /// The result of a salvage, comparison or restore. `job` is `None` if another process ran the operation.
    #[serde(rename = "reported")]
    RecordOperationFinished {
        job: Option<JobId>,
        report: RecordOperationResult,
    },
    Collected(Box<CollectionEntry>),
    Imported(ImportedCapture),
    #[serde(rename = "data-proven")]
    DataVerified {
        #[serde(rename = "equal")]
        equal_count: usize,
    },
    Drill {
        kind: DrillNoteKind,
        text: String,
    },
    /// A drill was rewound to just after entry `target_seq`. The entries in between remain, but have no effect.
    Rewound {
        #[serde(rename = "to")]
        target_seq: u64,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IncidentHeader {
    #[serde(rename = "format")]
    pub format_version: u32,
    #[serde(rename = "tool")]
    pub tool_version: String,
    pub id: String,
    #[serde(rename = "system")]
    pub system_name: String,
    pub targets: Vec<Endpoint>,
    /// The login user name for `resume`. The password is never stored.
    pub user: Option<String>,
    #[serde(rename = "token", default, skip_serializing_if = "Option::is_none")]
    pub token_kind: Option<TokenKind>,
    #[serde(rename = "route", default, skip_serializing_if = "ConnectionOptions::is_default")]
    pub connection_options: ConnectionOptions,
    #[serde(default, skip_serializing_if = "SystemOptions::is_empty")]
    pub options: SystemOptions,
    pub cluster_file: Option<PathBuf>,
    #[serde(rename = "deadline_ms")]
    pub timeout_ms: u64,
    pub runbook: BlobName,
    /// Set if the copy in `runbook` has masked secrets, and so cannot supply the commands.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub masked_runbook: Option<MaskedRunbook>,
    /// Set if the cluster was simulated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drill: Option<DrillMetadata>,
    /// Whether names were replaced with pseudonyms and free text was removed.
    #[serde(rename = "anonymized", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_anonymized: bool,
}

/// The location of a runbook's secrets. It has no hash of the file, with which a secret could be guessed offline.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MaskedRunbook {
    /// The absolute path of the user's file.
    pub path: PathBuf,
    /// The 1-based numbers of the lines that masking changed.
    #[serde(rename = "lines")]
    pub line_numbers: Vec<usize>,
}

/// A capture that another operator took on another side of the network partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportedCapture {
    pub source: String,
    #[serde(rename = "theirs")]
    pub peer_observation: Observation,
    /// `peer_observation` merged with the nearest local capture in time; `None` if they are too far apart.
    #[serde(rename = "joined")]
    pub merged_observation: Option<Observation>,
    /// The start time of the imported poll.
    #[serde(rename = "seen_at", default)]
    pub observed_at: Option<UtcTime>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DrillMetadata {
    pub name: String,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DrillNoteKind {
    Briefing,
    Inject,
    Hint,
    #[serde(rename = "off-script")]
    ManualOperation,
    Debrief,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observation {
    pub capture: BlobName,
    pub verdict: Verdict,
    pub summary: String,
    /// The changes in node state since the previous capture.
    pub changes: Vec<String>,
    /// The sides, when there is more than one history.
    #[serde(rename = "rivals", default, skip_serializing_if = "Vec::is_empty")]
    pub competing_histories: Vec<CompetingHistory>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CompetingHistory {
    pub nodes: Vec<Address>,
    pub identity: Option<String>,
    pub term: Option<u64>,
    pub has_quorum: bool,
    #[serde(rename = "writes_blocked", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_write_blocked: bool,
}

/// A step, or one task in one pass through a step. All fields are zero-based indices for the bundle's runbook.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskPosition {
    #[serde(rename = "step")]
    pub step_index: usize,
    #[serde(rename = "pass")]
    pub pass_index: usize,
    #[serde(rename = "task")]
    pub task_index: Option<usize>,
}

/// Identifies one task for one subject. `item` is the index of the subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId {
    #[serde(rename = "step")]
    pub step_index: usize,
    #[serde(rename = "pass")]
    pub pass_index: usize,
    #[serde(rename = "task")]
    pub task_index: usize,
    #[serde(rename = "item")]
    pub subject_index: usize,
}

impl JobId {
    pub fn get_position(self) -> TaskPosition {
        TaskPosition { step_index: self.step_index, pass_index: self.pass_index, task_index: Some(self.task_index) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobSubject {
    Cluster,
    Node(Address),
    Side {
        id: String,
        nodes: Vec<Address>,
    },
    /// The index into all fences of the incident, including lifted ones.
    Fence(usize),
}

impl JobSubject {
    pub fn get_nodes(&self) -> &[Address] {
        match self {
            Self::Node(node) => std::slice::from_ref(node),
            Self::Side { nodes, .. } => nodes,
            Self::Cluster | Self::Fence(_) => &[],
        }
    }
}

/// A reason that blocks an action. An override applies only to a blocker with exactly this `text`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocker {
    pub rule: SafetyRule,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActionTarget {
    pub kind: ActionKind,
    pub nodes: Vec<Address>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShownCommand {
    pub job: JobId,
    pub title: String,
    #[serde(rename = "act")]
    pub target: ActionTarget,
    pub command: Option<String>,
    pub fence: Option<Fence>,
    /// The index of the open fence that this action raises again, in which case `fence` is `None`.
    #[serde(rename = "existing_fence", default, skip_serializing_if = "Option::is_none")]
    pub existing_fence_index: Option<usize>,
    /// For a backup action, the data fingerprint of each running node before the backup.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub fingerprints: BTreeMap<Address, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fence {
    pub name: String,
    pub title: String,
    #[serde(rename = "raised_by")]
    pub source_job: JobId,
    pub subject: JobSubject,
    #[serde(rename = "stamp")]
    pub job_timestamp: String,
    #[serde(rename = "separates")]
    pub is_partition: bool,
    #[serde(rename = "undo")]
    pub undo_command: String,
    #[serde(rename = "expires")]
    pub expires_at: Option<UtcTime>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobCompletion {
    pub job: JobId,
    pub title: String,
    pub checks: Vec<CheckRecord>,
    /// The operator's text for an override, a choice or a question.
    pub reason: Option<String>,
    pub effect: CompletionEffect,
    #[serde(rename = "kept")]
    pub artifact: Option<RetainedArtifact>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckRecord {
    #[serde(rename = "says")]
    pub description: String,
    #[serde(rename = "how")]
    pub method: VerificationMethod,
    /// A prefix of the response body, if the check sent its own request.
    #[serde(rename = "reply", default, skip_serializing_if = "Option::is_none")]
    pub response_prefix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VerificationMethod {
    Observed,
    Attested,
    Overridden,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "of", rename_all = "kebab-case")]
pub enum CompletionEffect {
    #[serde(rename = "nothing")]
    NoChange,
    Action(ActionTarget),
    #[serde(rename = "lift")]
    Unfence {
        #[serde(rename = "fence")]
        fence_index: usize,
    },
    Choice(OperatorDecision),
    Answer {
        name: String,
    },
    Close {
        outcome: IncidentOutcome,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IncidentOutcome {
    Recovered,
    /// Some data is not on the cluster, and the operator has not accepted that `OutstandingItem`.
    DataOutstanding,
    #[serde(rename = "stood-down")]
    NoRecoveryNeeded,
    /// Closed by an override.
    #[serde(rename = "unproven")]
    Unverified,
}

impl IncidentOutcome {
    pub fn get_label(self) -> &'static str {
        match self {
            Self::Recovered => "recovered",
            Self::DataOutstanding => "service restored, data outstanding",
            Self::NoRecoveryNeeded => "no recovery needed",
            Self::Unverified => "closed without proof",
        }
    }
}

/// Data of the losing side that is not on the recovered cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum OutstandingItem {
    #[serde(rename = "waiting")]
    PendingReview {
        #[serde(rename = "count")]
        record_count: u64,
    },
    Rejected {
        #[serde(rename = "count")]
        record_count: u64,
    },
    Unsalvaged {
        node: Address,
        name: String,
    },
}

/// An output of an action, such as a backup directory, whose location the operator needs later.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RetainedArtifact {
    /// The action's name.
    pub name: String,
    pub text: String,
    pub nodes: Vec<Address>,
    #[serde(rename = "stamp")]
    pub job_timestamp: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OperatorDecision {
    pub label: String,
    /// For a choice among options, the name of the choice and the selected option.
    #[serde(rename = "answer")]
    pub selected_option: Option<(String, String)>,
    #[serde(rename = "parties")]
    pub side_selection: Option<SideSelection>,
    pub survivor: Option<Survivor>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SideSelection {
    pub winners: Vec<Address>,
    /// Maps each loser to the id of its data directory, which detects a restart on the old data.
    pub losers: BTreeMap<Address, Option<String>>,
    #[serde(rename = "had_quorum")]
    pub has_quorum: bool,
    /// Whether the choice was between competing histories. If so, empty nodes need a winner with a quorum to join.
    #[serde(rename = "between_sides")]
    pub is_side_choice: bool,
    #[serde(rename = "followed_recommendation")]
    pub is_recommended: Option<bool>,
}

/// The node on which to force a quorum, if that becomes necessary.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survivor {
    pub node: Address,
    pub followers: Vec<Address>,
    #[serde(rename = "doubt")]
    pub uncertainty: Option<String>,
    /// The number of voters with no known address, which therefore cannot be verified as stopped.
    #[serde(rename = "unlocated")]
    pub unlocated_count: usize,
}
