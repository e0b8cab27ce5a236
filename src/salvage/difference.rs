//! A record that differs between the sides, and the cause of the difference.

use super::RawRecord;
use crate::model::records::DifferenceCause;
use serde::{Deserialize, Serialize};

/// The change that one side made to a record since the fork.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChangeSinceFork {
    Unchanged,
    Created,
    /// `is_preexisting` is true if the record is known to have existed before the fork.
    Changed {
        is_preexisting: bool,
    },
    Deleted,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DifferenceKind {
    OnlyOnLoser,
    OnlyOnWinner,
    Conflict,
}

impl DifferenceCause {
    pub(super) fn from_changes(kind: DifferenceKind, [loser_change, winner_change]: [ChangeSinceFork; 2]) -> Self {
        use ChangeSinceFork::*;
        let classify_one_sided_record = |present_side_change, absent_side_change, created_cause, deleted_cause| match (
            present_side_change,
            absent_side_change,
        ) {
            // The record differs but neither history has a write to it, so a write bypassed the logs.
            (Unchanged, Unchanged) => Self::Undecided,
            (Unchanged, _) => deleted_cause,
            (Created | Changed { .. }, Deleted) | (Changed { is_preexisting: true }, Unknown) => Self::ChangedOnBoth,
            (Created, _) => created_cause,
            _ => Self::Undecided,
        };
        match (kind, loser_change, winner_change) {
            (DifferenceKind::OnlyOnLoser, ..) => {
                classify_one_sided_record(loser_change, winner_change, Self::CreatedOnLoser, Self::DeletedOnWinner)
            }
            (DifferenceKind::OnlyOnWinner, ..) => {
                classify_one_sided_record(winner_change, loser_change, Self::CreatedOnWinner, Self::DeletedOnLoser)
            }
            (_, Unchanged, Unchanged) => Self::Undecided,
            (_, _, Unchanged) => Self::ChangedOnLoser,
            (_, Unchanged, _) => Self::ChangedOnWinner,
            (_, Unknown, _) | (_, _, Unknown) => Self::Undecided,
            _ => Self::ChangedOnBoth,
        }
    }
}

/// One line of `differences.jsonl`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordDifference {
    pub dataset: String,
    pub key: String,
    pub kind: DifferenceKind,
    pub cause: DifferenceCause,
    /// Whether `quorate restore` creates the record on the target.
    #[serde(rename = "restore")]
    pub should_restore: bool,
    /// The reason why `should_restore` is false although the record is new on the loser.
    #[serde(rename = "held", default, skip_serializing_if = "Option::is_none")]
    pub review_reason: Option<String>,
    /// The transaction id. Records with the same id are restored atomically.
    #[serde(rename = "transaction", default, skip_serializing_if = "Option::is_none")]
    pub transaction_id: Option<String>,
    /// The number of lines with this `transaction`; restore writes none of them if one is missing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transaction_size: Option<u32>,
    #[serde(rename = "loser")]
    pub loser_record: Option<RawRecord>,
    #[serde(rename = "winner")]
    pub winner_record: Option<RawRecord>,
}

impl RecordDifference {
    pub fn get_catalog_kind(&self) -> Option<&str> {
        self.dataset.strip_prefix(super::catalog_object::CATALOG_PREFIX)
    }

    /// Whether the difference involves the loser and needs an operator's decision.
    pub fn needs_review(&self) -> bool {
        self.cause.involves_loser() && !self.should_restore
    }
}
