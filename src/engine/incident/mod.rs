//! The runbook engine. It does no I/O, reads no clock, and refers to no system or step by name.
//!
//! An [`Incident`] is a fold over the journal's `JournalEvent`s. An [`IncidentEvaluator`] adds the latest poll and
//! derives the current [`Job`], the automatic events (module `advance`), and the events that result from a
//! [`UserCommand`] (module `decide`).

mod advance;
mod checks;
mod choice;
mod collected_logs;
mod commands;
pub mod context;
mod data_statement;
mod decide;
mod evaluator;
mod fences;
mod job;
mod progress;
mod record_operations;
mod safety;
mod state;
mod survivor;
pub mod timeline;

pub use checks::{CheckRequest, CheckState, CheckView};
pub use choice::{ChoiceCandidate, ChoiceError, ChoiceValue};
pub use collected_logs::{CollectedLogs, NodeLogEvent};
pub use commands::{HostCommands, HostVariables, RenderError, RenderedCommand};
pub use data_statement::{DataStatement, RecordTotals};
pub use decide::{UserCommand, UserCommandError, sanitize_user_input};
pub use evaluator::{EngineSettings, IncidentEvaluator, ProbeKey, ProbeResult, SequencedPoll};
pub use fences::FenceState;
pub use job::{Job, JobKind, JobPhase};
pub use progress::{StepState, StepView};
pub use state::{Incident, NodeRecoveryState, list_effective_entries};
