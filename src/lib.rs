//! Diagnoses split-brain incidents and guides their recovery. `docs/architecture.md` describes the modules.

#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used))]

pub mod app;
pub mod bundle;
pub mod engine;
pub mod model;
pub mod salvage;
pub mod simulator;
pub mod systems;
pub mod transport;
pub mod ui;
pub mod util;
