//! The CLI and the TUI: parses arguments and keys, renders output, and selects the exit code. It never decides a
//! safety rule.

pub mod cli;
pub mod tui;
