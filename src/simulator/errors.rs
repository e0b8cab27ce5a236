//! The errors of building a simulation and of running a simulated host command.

use crate::model::address::InvalidAddressError;

/// The reason why a `SimulationSpec` cannot be simulated.
#[derive(Debug, thiserror::Error)]
pub enum SimulationSpecError {
    #[error("`{version}` cannot be simulated; {hint}")]
    UnsupportedVersion { version: String, hint: &'static str },
    #[error("`{key}` is not simulated; {hint}")]
    UnsupportedSetting { key: String, hint: &'static str },
    #[error("this version has no setting `{0}`")]
    SettingNotInVersion(String),
    #[error("`{key}` must be from 1 to {max_value}")]
    SettingOutOfRange { key: &'static str, max_value: usize },
    #[error("there is no role `{0}`")]
    UnknownRole(String),
    #[error("this version has no role `{0}`")]
    RoleNotInVersion(String),
    #[error("under `nodes`, the first must be able to lead")]
    FirstNodeCannotLead,
    #[error("in `nodes`, the first node must be able to lead, and one must be a data node")]
    MissingLeaderOrDataNode,
    #[error(transparent)]
    InvalidAddress(#[from] InvalidAddressError),
}

impl SimulationSpecError {
    /// Returns the key or value that locates the error in a drill file.
    pub(super) fn get_source_token(&self) -> Option<&str> {
        match self {
            Self::UnsupportedVersion { version, .. } => Some(version),
            Self::UnsupportedSetting { key, .. } | Self::SettingNotInVersion(key) => Some(key),
            Self::SettingOutOfRange { key, .. } => Some(key),
            Self::UnknownRole(role) | Self::RoleNotInVersion(role) => Some(role),
            Self::FirstNodeCannotLead | Self::MissingLeaderOrDataNode => Some("nodes"),
            Self::InvalidAddress(_) => None,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum HostCommandError {
    #[error("ssh: connect to host {0}: No route to host")]
    HostUnreachable(String),
    #[error("failed to lock the node's directory; is it still running?")]
    DirectoryLocked,
    #[error("there is no master, or no data node")]
    MissingMasterOrDataNode,
    #[error("this is not a master-eligible node that has joined a cluster")]
    NotMasterEligible,
}

/// The output or the error of a host command, or `None` if the command is not simulated.
pub type HostCommandResult = Option<Result<String, HostCommandError>>;
