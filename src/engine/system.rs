//! The interface that each system implements for the engine.

use super::{logs::LogParser, poll::PollProtocol, preflight::SystemAuditor};
use crate::model::{
    address::Endpoint,
    connection_options::ConnectionOptions,
    request::{SystemOptions, TransportRequest},
    system::SystemSpec,
};

/// The constants and the pure traits of one system.
pub struct SystemAdapter {
    pub spec: SystemSpec,
    pub poll_protocol: &'static dyn PollProtocol,
    /// `None` if the system has no admin commands.
    pub admin_command_builder: Option<&'static dyn AdminCommandBuilder>,
    pub log_parser: &'static dyn LogParser,
    pub auditor: &'static dyn SystemAuditor,
}

impl SystemAdapter {
    /// The built-in runbook, with its includes expanded.
    #[expect(clippy::expect_used, reason = "the source is embedded, and a unit test expands each one")]
    pub fn expand_runbook(&self) -> String {
        super::runbook::compose::expand_includes(self.spec.runbook_source).expect("invalid include")
    }
}

pub trait AdminCommandBuilder: Sync {
    /// Converts a runbook's `admin` command to a request, and to the equivalent shell arguments.
    fn build_admin_request(&self, call: AdminCall) -> Result<(TransportRequest, Vec<String>), AdminCommandError>;

    /// Whether every voter forwards an admin command to its leader, so that a retry can go to any of them.
    fn can_voters_forward_commands(&self) -> bool {
        false
    }
}

#[derive(Debug, thiserror::Error)]
pub enum AdminCommandError {
    #[error("the command is not a JSON object: {0}")]
    NotJsonObject(serde_json::Error),
    #[error("expected {expected}: {error}")]
    UnknownCommand { expected: &'static str, error: serde_json::Error },
    #[error("`{0}` is not a hexadecimal member id")]
    InvalidMemberId(String),
}

pub struct AdminCall<'a> {
    pub endpoint: Endpoint,
    /// The admin command, as JSON.
    pub command: &'a str,
    pub user: Option<&'a str>,
    pub system_options: &'a SystemOptions,
    pub connection_options: &'a ConnectionOptions,
}
