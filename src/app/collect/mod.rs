//! Collects supplementary evidence: logs, configuration, clock offsets, port checks between hosts, and snapshots.

mod attach;
mod collector;
mod hosts;

pub use attach::{Attachment, MissingAttachOption};
pub use collector::{CollectedFile, Collector};
