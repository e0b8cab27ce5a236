//! Compares and restores user records through `RecordStore`, separately from the requests stored as evidence.
//!
//! `listing` sorts each side's keys and digests on disk, so that only differing records are fetched. `fork` and `log`
//! determine the cause of each difference, `pair` compares two sides, `comparator` compares the replicas of one
//! cluster, and `restore` writes records to the winner. No submodule writes the journal or selects the sides.

mod catalog_object;
mod comparator;
mod difference;
mod directory;
pub mod fields;
mod fork;
mod inventory;
mod listing;
mod log;
mod operation;
mod pair;
mod progress;
mod restore;
mod store;
mod writer;

pub use catalog_object::{CatalogContent, CatalogObject};
pub use comparator::compare_content;
pub use difference::{DifferenceKind, RecordDifference};
pub use listing::{ListingBuilder, ListingEntry, RecordVersion};
pub use log::{LogCoordinate, LogInspector};
pub use pair::{SalvageJob, run_salvage};
pub use progress::ReadProgress;
pub use restore::{DatasetOutcomes, RestoreJob, RestoreReport, run_restore};
pub use store::*;
pub use writer::*;
