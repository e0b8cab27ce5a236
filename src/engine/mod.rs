//! Computes the diagnosis, the next task and its blockers from captures and journal events. It never does I/O,
//! reads a clock, or refers to a system or a runbook step by name.

pub mod diagnosis;
pub mod incident;
pub mod logs;
pub mod merge;
pub mod poll;
pub mod preflight;
pub mod runbook;
pub mod system;
