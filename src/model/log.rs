//! The events parsed from a node's log.

use super::{address::Address, request::UtcTime};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LogEventKind {
    Started,
    Stopped,
    Elected,
    #[serde(rename = "follows")]
    FollowedLeader,
    SteppedDown,
    Leaderless,
    /// The node received a message from a peer. Too frequent to display, but it ends a loss of contact.
    #[serde(rename = "heard")]
    PeerResponded,
    Joined,
    #[serde(rename = "lost")]
    ContactLost,
    #[serde(rename = "left")]
    PeerLeft,
    RefusedJoin,
    Removed,
    #[serde(rename = "founded")]
    Bootstrapped,
    #[serde(rename = "forced")]
    MembershipForced,
    #[serde(rename = "rival")]
    CompetingLeader,
    Rollback,
    Diverged,
    Paused,
    Snapshot,
}

impl LogEventKind {
    pub fn is_contact(self) -> bool {
        matches!(self, Self::PeerResponded | Self::Joined | Self::FollowedLeader)
    }

    pub fn is_contact_loss(self) -> bool {
        matches!(self, Self::ContactLost | Self::PeerLeft)
    }

    pub fn describe_event(self, node_name: &str, peer_names: Option<String>) -> String {
        let format_peers = |fallback: &str| peer_names.clone().unwrap_or(fallback.into());
        let description = match self {
            Self::Started => "started".into(),
            Self::Stopped => "stopped".into(),
            Self::Elected => "became leader".into(),
            Self::FollowedLeader => format!("followed {}", format_peers("a leader")),
            Self::SteppedDown => "stepped down".into(),
            Self::Leaderless => "had no leader".into(),
            Self::PeerResponded => format!("heard from {}", format_peers("a peer")),
            Self::Joined => format!("was joined by {}", format_peers("a peer")),
            Self::ContactLost => format!("lost contact with {}", format_peers("a peer")),
            Self::PeerLeft => format!("saw {} leave", format_peers("a peer")),
            Self::RefusedJoin => "logged a refused join".into(),
            Self::Removed => "found that it was removed from the membership".into(),
            Self::Bootstrapped => "bootstrapped a cluster".into(),
            Self::MembershipForced => "ran with a forced membership".into(),
            Self::CompetingLeader => "detected another leader".into(),
            Self::Rollback => "rolled back writes".into(),
            Self::Diverged => "found that its data differs from its leader's".into(),
            Self::Paused => "was paused, or very slow".into(),
            Self::Snapshot => "took a snapshot".into(),
        };
        format!("{node_name} {description}")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogEvent {
    /// The timestamp according to the node's clock.
    #[serde(rename = "at")]
    pub timestamp: UtcTime,
    #[serde(rename = "happening")]
    pub kind: LogEventKind,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<LogPeer>,
    /// The line number in the stored log file, from 1.
    #[serde(rename = "line")]
    pub line_number: u64,
    /// A prefix of the log line.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LogPeer {
    pub address: Address,
    pub name: String,
}

/// The result of parsing one log file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ParsedLog {
    pub events: Vec<LogEvent>,
    /// The time zone that was assumed for timestamps without one.
    #[serde(rename = "zone")]
    pub time_zone: Option<String>,
    /// The number of events omitted because the time zone is unknown or a DST change makes the time ambiguous.
    #[serde(rename = "unplaced")]
    pub unknown_time_count: u64,
    /// The number of older events omitted to limit the size of `events`.
    #[serde(rename = "dropped")]
    pub dropped_count: u64,
}
