//! The counts that a restore reports.

use super::outcomes::RecordOutcome;
use crate::model::records::RestoreTotals;
use serde::Serialize;
use std::collections::BTreeMap;

/// Server messages can name the record, so a dataset may have as many reasons as records.
const MAX_REASON_COUNT: usize = 10;

/// The result of one restore run. In a dry run, `restored` counts the records that would be created.
#[derive(Clone, Debug, Default, Serialize)]
pub struct RestoreReport {
    #[serde(flatten)]
    pub totals: RestoreTotals,
    /// The part of `restored` and `already_present` that earlier runs completed. `datasets` omits these records.
    #[serde(rename = "settled_earlier")]
    pub previously_completed_count: u64,
    pub datasets: BTreeMap<String, DatasetOutcomes>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct DatasetOutcomes {
    #[serde(rename = "restored")]
    pub restored_count: u64,
    #[serde(rename = "already_present")]
    pub already_present_count: u64,
    #[serde(rename = "waiting")]
    pub pending_review_count: u64,
    #[serde(rename = "rejected")]
    pub rejected_count: u64,
    /// The first `MAX_REASON_COUNT` distinct reasons for each of the outcomes waiting and rejected.
    pub reasons: Vec<ReasonCount>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ReasonCount {
    pub outcome: RecordOutcome,
    pub reason: String,
    #[serde(rename = "count")]
    pub record_count: u64,
    pub first_key: String,
}

impl DatasetOutcomes {
    pub(super) fn add_outcome(&mut self, key: &str, outcome: RecordOutcome, reason: Option<&str>) {
        *match outcome {
            RecordOutcome::Restored => &mut self.restored_count,
            RecordOutcome::AlreadyPresent => &mut self.already_present_count,
            RecordOutcome::PendingReview => &mut self.pending_review_count,
            RecordOutcome::Rejected => &mut self.rejected_count,
        } += 1;
        let Some(reason) = reason else { return };
        let same_outcome_count =
            self.reasons.iter().filter(|existing_reason| existing_reason.outcome == outcome).count();
        if let Some(existing_reason) = self
            .reasons
            .iter_mut()
            .find(|existing_reason| existing_reason.outcome == outcome && existing_reason.reason == reason)
        {
            existing_reason.record_count += 1;
        } else if same_outcome_count < MAX_REASON_COUNT {
            self.reasons.push(ReasonCount { outcome, reason: reason.into(), record_count: 1, first_key: key.into() });
        }
    }
}
