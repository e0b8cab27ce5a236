//! The items collected from a node, as the journal stores them.

use super::{address::Address, journal::BlobName, log::ParsedLog, records::BackupSnapshot};
use crate::util::text::format_duration;
use serde::{Deserialize, Serialize};

/// The journal record of one item collected from `node`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CollectionEntry {
    pub node: Address,
    pub name: String,
    /// The origin of the item: "exec", "the node", or the name of an attached file.
    pub source: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<BlobName>,
    #[serde(rename = "found")]
    pub item: CollectedItem,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "of", rename_all = "kebab-case")]
pub enum CollectedItem {
    Log(ParsedLog),
    Config,
    #[serde(rename = "clock")]
    ClockOffset(ClockOffset),
    Ports {
        ports: Vec<PortCheck>,
    },
    Snapshots {
        snapshots: Vec<BackupSnapshot>,
    },
    #[serde(rename = "nothing")]
    Unavailable {
        #[serde(rename = "wanted")]
        item_name: String,
        #[serde(rename = "why")]
        reason: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClockOffset {
    /// The node's clock minus the local clock, accurate to within `error_ms`.
    #[serde(rename = "ahead_ms")]
    pub offset_ms: i64,
    pub error_ms: i64,
    /// The time zone of the node's host.
    #[serde(rename = "zone")]
    pub time_zone: Option<String>,
}

impl ClockOffset {
    const TOLERANCE_MS: i64 = 1000;

    pub fn is_skewed(&self) -> bool {
        self.offset_ms.saturating_abs().saturating_sub(self.error_ms) > Self::TOLERANCE_MS
    }

    pub fn describe_offset(&self, node_name: &str) -> String {
        let offset_text =
            format_duration(std::time::Duration::from_millis(self.offset_ms.unsigned_abs().saturating_add(500)));
        match (self.is_skewed(), self.offset_ms > 0) {
            (false, _) => format!(
                "The clock of {node_name} agrees with this machine's: {:+} ms ± {} ms",
                self.offset_ms, self.error_ms
            ),
            (true, is_ahead) => format!(
                "The clock of {node_name} is {offset_text} {} this machine's; its log times are corrected",
                if is_ahead { "ahead of" } else { "behind" }
            ),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortCheck {
    pub name: String,
    pub address: Address,
    #[serde(rename = "reach")]
    pub state: PortState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PortState {
    Open,
    /// The connection was refused: no process listens on the port, or a firewall rejects it.
    Refused,
    #[serde(rename = "silent")]
    Unresponsive,
}
