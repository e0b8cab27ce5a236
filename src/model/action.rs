//! The kinds of runbook action.

use serde::{Deserialize, Serialize};

/// The effect of an action. Safety rules check this kind and not the action's command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ActionKind {
    Fence,
    /// A fence between nodes. Lifting it counts as a heal.
    #[serde(rename = "separate")]
    #[strum(serialize = "separate")]
    PartitionFence,
    #[serde(rename = "save")]
    #[strum(serialize = "save")]
    Backup,
    Stop,
    #[serde(rename = "set-aside")]
    #[strum(serialize = "set-aside")]
    Quarantine,
    Heal,
    Start,
    /// Starts a node on its existing data directory. Completion does not prove that the node rejoined.
    #[serde(rename = "start-existing")]
    #[strum(serialize = "start-existing")]
    StartWithData,
    /// Adds, removes or promotes a member through a leader with a quorum.
    ChangeMembership,
    /// Edits the member list or the cluster identity of a stopped node.
    ChangeMembershipOffline,
    ForceQuorum,
    /// Declares that a fenced node will never return with its data, so its fence need not be lifted.
    #[serde(rename = "write-off")]
    #[strum(serialize = "write-off")]
    Decommission,
    Other,
}

impl ActionKind {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    pub fn is_fence(self) -> bool {
        matches!(self, Self::Fence | Self::PartitionFence)
    }

    pub fn requires_single_node(self) -> bool {
        matches!(
            self,
            Self::Stop
                | Self::Quarantine
                | Self::Start
                | Self::StartWithData
                | Self::ChangeMembershipOffline
                | Self::ForceQuorum
                | Self::Decommission
        )
    }
}
