//! Domain-independent helpers: text, redaction, hashing, private files and error classes. This module imports no other
//! module of the crate, and never refers to a node or an incident.

pub mod error;
pub mod hashing;
pub(crate) mod private;
pub mod redact;
pub mod text;
