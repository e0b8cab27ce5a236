//! The result of a salvage. It is also stored in the journal, so it contains counts and no records.

use super::{BackupSnapshot, ClusterIdentity, DatasetFilter, DifferenceCause, RecordSource};
use crate::{model::request::UtcTime, util::text::format_count};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DifferenceCounts {
    #[serde(rename = "only_on_loser")]
    pub loser_only_count: u64,
    #[serde(rename = "only_on_winner")]
    pub winner_only_count: u64,
    #[serde(rename = "conflicts")]
    pub conflict_count: u64,
    /// The number of records that are proven to be new on the loser and are safe to restore.
    #[serde(rename = "restorable")]
    pub restorable_count: u64,
    /// The number of the loser's other writes, plus the differences whose cause is undecided.
    #[serde(rename = "to_review")]
    pub review_count: u64,
    #[serde(rename = "causes")]
    pub counts_by_cause: BTreeMap<DifferenceCause, u64>,
    /// The number of differing catalog objects. Of the other counts, only `to_review` includes them.
    #[serde(rename = "catalog_differences", default)]
    pub catalog_difference_count: u64,
}

impl DifferenceCounts {
    pub fn count_differences(&self) -> u64 {
        self.loser_only_count + self.winner_only_count + self.conflict_count + self.catalog_difference_count
    }

    /// Counts the records whose latest write is lost if the loser (`is_loser`) or the winner is discarded.
    pub fn count_affected_records(&self, is_loser: bool) -> u64 {
        let involves_side =
            |cause: DifferenceCause| if is_loser { cause.involves_loser() } else { cause.involves_winner() };
        self.counts_by_cause.iter().filter(|(cause, _)| involves_side(**cause)).map(|(_, count)| count).sum()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SalvageSummary {
    /// The name of the salvage's directory under `salvage/`.
    #[serde(rename = "folder")]
    pub directory_name: String,
    #[serde(rename = "at")]
    pub started_at: UtcTime,
    pub loser: RecordSource,
    pub winner: RecordSource,
    #[serde(rename = "only")]
    pub filter: DatasetFilter,
    /// The number of records read on the loser and on the winner.
    #[serde(rename = "read")]
    pub read_counts: [u64; 2],
    pub counts: DifferenceCounts,
    /// Empty if the salvage is complete.
    #[serde(rename = "gaps")]
    pub incomplete_reasons: Vec<String>,
    /// Whether the files contain all data matching `filter` that exists only on the loser.
    #[serde(rename = "loser_is_saved")]
    pub is_loser_fully_salvaged: bool,
    pub notes: Vec<String>,
    /// The winner's latest snapshots.
    pub snapshots: Vec<BackupSnapshot>,
    /// A fingerprint of both sides' data, which changes with every write.
    pub fingerprint: String,
    /// `None` if the identity could not be read, or the salvage has no `checksums`.
    #[serde(default)]
    pub winner_identity: Option<ClusterIdentity>,
    /// The SHA-256 of each file that restore reads. A salvage without them is verified by `counts`.
    #[serde(default)]
    pub checksums: BTreeMap<String, String>,
}

impl SalvageSummary {
    /// `record_noun` is the system's plural term for records, such as "documents".
    pub fn format_summary(&self, record_noun: &str) -> String {
        let (counts, loser_name, winner_name) = (&self.counts, &self.loser.name, &self.winner.name);
        let mut counts_text = format!(
            "{} only on {loser_name}, {} in conflict, {} only on {winner_name}",
            format_count(counts.loser_only_count as usize, record_noun.trim_end_matches('s'), record_noun),
            counts.conflict_count,
            counts.winner_only_count
        );
        if counts.catalog_difference_count > 0 {
            counts_text += &format!(
                "; {}",
                format_count(
                    counts.catalog_difference_count as usize,
                    "catalog object differs",
                    "catalog objects differ"
                )
            );
        }
        match (self.incomplete_reasons.first(), counts.count_differences()) {
            (Some(reason), _) if self.is_loser_fully_salvaged => {
                format!("{counts_text}. INCOMPLETE, though all of {loser_name} was read: {reason}")
            }
            (Some(reason), 0) => format!("INCOMPLETE: {reason}"),
            (Some(reason), _) => format!("{counts_text}. INCOMPLETE: {reason}"),
            (None, 0) => format!("{loser_name} and {winner_name} hold the same {} {record_noun}", self.read_counts[0]),
            (None, _) => counts_text,
        }
    }
}
