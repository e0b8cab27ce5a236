//! The evidence bundle: a hash-chained journal and content-addressed files, as specified in `docs/evidence.md`. This
//! module never connects to a node or computes a verdict.

mod archive;
mod bag;
mod captures;
mod journal;
mod reader;
mod recorder;
mod signature;
mod verify;

pub use bag::ArchiveWriter;
pub use reader::Bundle;
pub use recorder::BundleRecorder;
pub use signature::SshSignature;
pub use verify::{IntegrityError, VerificationReport, verify_bundle};

pub const FORMAT_VERSION: u32 = 1;

const JOURNAL_FILE: &str = "journal.jsonl";
const HEAD_FILE: &str = "head.json";
/// Each file is written under this name and then renamed.
const TEMP_FILE: &str = "incoming.tmp";
