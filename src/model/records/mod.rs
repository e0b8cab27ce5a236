//! Operations on user records, and their results.

mod content;
mod paths;
mod sources;
mod summary;

pub use content::{ContentComparison, NoSingleLeaderError, ReplicaSelection};
pub use paths::{
    DIFFERENCES_FILE, OUTSTANDING_FILE, SALVAGE_DIRECTORY, SUMMARY_FILE, SalvageDirectory, encode_file_name,
};
pub use sources::{RecordSource, list_loser_sources, list_unreadable_nodes, select_baseline_side};
pub use summary::{DifferenceCounts, SalvageSummary};

use super::request::UtcTime;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use wildmatch::WildMatch;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "errand", rename_all = "kebab-case")]
pub enum RecordOperation {
    Salvage {
        loser: RecordSource,
        winner: RecordSource,
    },
    Compare(ReplicaSelection),
    Restore {
        #[serde(rename = "folders")]
        directory_names: Vec<String>,
        #[serde(rename = "to")]
        target: RecordSource,
        #[serde(default)]
        accepted_identity: Option<String>,
    },
}

impl RecordOperation {
    pub fn is_read_only(&self) -> bool {
        !matches!(self, Self::Restore { .. })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RecordOperationResult {
    Salvaged(Box<SalvageSummary>),
    Compared(ContentComparison),
    Restored {
        #[serde(rename = "folder")]
        directory_name: String,
        #[serde(rename = "outcome")]
        totals: RestoreTotals,
    },
}

/// Dataset name patterns, with `*` as a wildcard. An empty list matches every dataset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DatasetFilter(pub Vec<String>);

impl DatasetFilter {
    pub fn matches_name(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| WildMatch::new(pattern).matches(name))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackupSnapshot {
    pub repository: String,
    pub name: String,
    #[serde(rename = "taken")]
    pub finished_at: UtcTime,
}

/// Distinguishes a cluster from another cluster at the same address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterIdentity {
    /// The cluster id. A system without one supplies several stable markers, of which at least one must match.
    pub ids: Vec<String>,
    /// The position of the newest write, in the unit of `RecordStore::stream_log` if there is a log; 0 if there is no
    /// cluster-wide position. A decrease means that the cluster was rebuilt or rolled back.
    pub position: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DifferenceCause {
    CreatedOnLoser,
    ChangedOnLoser,
    DeletedOnLoser,
    /// Both sides wrote the record, or one wrote it and the other deleted it.
    ChangedOnBoth,
    Undecided,
    CreatedOnWinner,
    ChangedOnWinner,
    DeletedOnWinner,
}

impl DifferenceCause {
    pub fn get_label(self) -> String {
        self.format_label("the loser", "the winner")
    }

    pub fn format_label(self, loser_name: &str, winner_name: &str) -> String {
        match self {
            Self::CreatedOnLoser => format!("created on {loser_name}"),
            Self::ChangedOnLoser => format!("changed on {loser_name}"),
            Self::DeletedOnLoser => format!("deleted on {loser_name}"),
            Self::ChangedOnBoth => "changed on both".into(),
            Self::Undecided => "cause unknown".into(),
            Self::CreatedOnWinner => format!("created on {winner_name}"),
            Self::ChangedOnWinner => format!("changed on {winner_name}"),
            Self::DeletedOnWinner => format!("deleted on {winner_name}"),
        }
    }

    /// Whether a write on the loser caused, or may have caused, the difference.
    pub fn involves_loser(self) -> bool {
        self <= Self::Undecided
    }

    pub fn involves_winner(self) -> bool {
        self >= Self::ChangedOnBoth
    }
}

/// The content of `restored.json`: the totals of all runs against one target. Also stored in the journal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RestoreTotals {
    #[serde(rename = "restored")]
    pub restored_count: u64,
    /// The number of records marked `restore` that are not on the cluster. `not-restored.jsonl` lists them.
    #[serde(rename = "left")]
    pub unrestored_count: u64,
    pub is_finished: bool,
    /// The number of records for which the cluster already had the loser's version.
    #[serde(rename = "already_present", default)]
    pub already_present_count: u64,
    #[serde(rename = "rejected", default)]
    pub rejected_count: u64,
    /// The number of the loser's writes that need a decision. `None` if the run stored no per-record outcomes.
    #[serde(rename = "waiting", default)]
    pub pending_review_count: Option<u64>,
    /// The target's id, if it is not the recorded winner.
    #[serde(rename = "other_target", default, skip_serializing_if = "Option::is_none")]
    pub other_target_id: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub created_datasets: BTreeSet<String>,
}

impl RestoreTotals {
    pub fn format_summary(&self) -> String {
        let pending_review_count = self.pending_review_count.unwrap_or(self.unrestored_count);
        let counts = [
            (self.already_present_count, "already present"),
            (pending_review_count, "waiting for a decision"),
            (self.rejected_count, "rejected by the server"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, label)| format!("{count} {label}"));
        let interruption_note = (!self.is_finished).then(|| "not finished".into());
        [format!("{} restored", self.restored_count)].into_iter().chain(counts).chain(interruption_note).join(", ")
    }
}
