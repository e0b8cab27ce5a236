//! The content of `inventory.json`: the coverage of each dataset and catalog object that either server lists.

use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct InventoryEntry {
    /// `dataset`, or the kind of a catalog object.
    pub kind: String,
    pub name: String,
    #[serde(flatten)]
    pub coverage: InventoryCoverage,
    #[serde(rename = "loser", skip_serializing_if = "Option::is_none")]
    pub loser_counts: Option<RecordCounts>,
    #[serde(rename = "winner", skip_serializing_if = "Option::is_none")]
    pub winner_counts: Option<RecordCounts>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "coverage", content = "reason", rename_all = "kebab-case")]
pub enum InventoryCoverage {
    Compared,
    /// Exists on one side only, and was written to the salvage files.
    Exported,
    NotCovered(String),
    /// Server-internal data, with the reason for its exclusion.
    Excluded(String),
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct RecordCounts {
    #[serde(rename = "listed")]
    pub listed_count: u64,
    /// `None` if the server keeps no count.
    #[serde(rename = "counted_by_server")]
    pub server_count: Option<u64>,
}

impl InventoryCoverage {
    pub fn from_presence<T>(sides: &[Option<T>; 2]) -> Self {
        if sides.iter().all(Option::is_some) { Self::Compared } else { Self::Exported }
    }
}

impl InventoryEntry {
    pub fn new(kind: &str, name: &str, coverage: InventoryCoverage) -> Self {
        Self { kind: kind.into(), name: name.into(), coverage, loser_counts: None, winner_counts: None }
    }
}
