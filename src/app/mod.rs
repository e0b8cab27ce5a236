//! Runs each use case by connecting the engine to transports, stores and bundles: session, poller, collection,
//! report, export and drill. It never prints, reads a key, or imports `clap` or `ratatui`.

pub mod cluster_file;
pub mod collect;
pub mod connection;
pub mod connectivity;
pub mod drill;
pub mod export;
pub mod poller;
pub mod report;
mod runbook_file;
pub mod session;
pub mod tables;
pub mod target;
