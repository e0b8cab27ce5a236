use serde::{Deserialize, Serialize};

/// Ordered from worst to best. The first variant that applies is the verdict.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    SplitBrain,
    Diverged,
    Unknown,
    NoQuorum,
    Partitioned,
    Unsettled,
    Degraded,
    Healthy,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    pub fn get_description(self) -> &'static str {
        match self {
            Self::SplitBrain => "two histories; one must be chosen",
            Self::Diverged => "one cluster, whose replicas differ",
            Self::Unknown => "too few responses for a verdict",
            Self::NoQuorum => "no side can commit",
            Self::Partitioned => "one side commits, others are isolated",
            Self::Unsettled => "an election, or a new partition",
            Self::Degraded => "a leader, and something missing",
            Self::Healthy => "nothing to recover",
        }
    }

    pub fn format_title(self) -> String {
        self.as_str().replace('-', " ").to_uppercase()
    }

    pub fn get_exit_code(self) -> u8 {
        match self {
            Self::Healthy => 0,
            Self::Partitioned | Self::Unsettled | Self::Degraded => 1,
            Self::SplitBrain | Self::Diverged | Self::NoQuorum => 2,
            Self::Unknown => 3,
        }
    }

    pub fn is_worse_than(self, other: Self) -> bool {
        self < other
    }

    /// Whether the verdict requires operator action and not only monitoring.
    pub fn is_serious(self) -> bool {
        self.is_worse_than(Self::Unsettled)
    }

    /// Whether more than one history exists, so that a side must be chosen.
    pub fn has_competing_histories(self) -> bool {
        matches!(self, Self::SplitBrain | Self::Diverged)
    }

    /// Whether every responding node follows one leader that has a quorum.
    pub fn is_single_cluster(self) -> bool {
        matches!(self, Self::Degraded | Self::Healthy)
    }
}
