//! The identifiers of the safety rules.

use serde::{Deserialize, Serialize};

/// The serialized names are part of the journal format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SafetyRule {
    #[serde(rename = "rival-running")]
    CompetingHistoryRunning,
    #[serde(rename = "silence")]
    UnresponsiveNode,
    #[serde(rename = "unsaveable")]
    BackupImpossible,
    QuorumLost,
    LastVote,
    NoWinner,
    #[serde(rename = "one-at-a-time")]
    ConcurrentRejoin,
    #[serde(rename = "old-data")]
    StaleData,
    NotALoser,
    NotStopped,
    #[serde(rename = "not-saved")]
    NoBackup,
    Survivor,
    VotersUnlocated,
    #[serde(rename = "voters-at-large")]
    VotersUnfenced,
    #[serde(rename = "alive")]
    NodeResponding,
    Forbidden,
    Recheck,
    /// Only deserialized, never produced: anonymized archives of earlier releases have a pseudonym as the rule id.
    #[serde(other)]
    Unrecognized,
}
