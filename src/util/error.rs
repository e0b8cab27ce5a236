//! Error types that select the process exit code. Each works as a root cause or as `anyhow` context.

use std::io::{self, ErrorKind};

/// An argument, or a file that an argument names, is invalid.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

/// A stored file fails its checksum or integrity check.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DamagedInputError(pub String);

/// A valid command failed, for example on a lock or a server error. Untyped errors have this class by default; the type
/// keeps `mark_usage_error` from reclassifying one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RuntimeError(pub String);

/// The discriminants are exit codes from sysexits.h; 0 to 3 are reserved for verdicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorClass {
    Usage = 64,
    DamagedInput = 65,
    Runtime = 69,
    FileIo = 74,
}

impl ErrorClass {
    pub fn from_error(error: &anyhow::Error) -> Self {
        find_explicit_class(error).unwrap_or_else(|| match find_io_error_kind(error) {
            Some(kind) if !is_network_error(error, kind) => Self::FileIo,
            _ => Self::Runtime,
        })
    }

    pub const fn to_exit_code(self) -> u8 {
        self as u8
    }
}

/// Classifies the failure of a step that validates input as a `UsageError`. An `error` that already has a class is
/// returned unchanged, as is an I/O failure other than a wrong path.
pub fn mark_usage_error(error: anyhow::Error) -> anyhow::Error {
    let is_invalid_input =
        find_io_error_kind(&error).is_none_or(|kind| matches!(kind, ErrorKind::NotFound | ErrorKind::AlreadyExists));
    if is_invalid_input && find_explicit_class(&error).is_none() {
        UsageError(format!("{error:#}")).into()
    } else {
        error
    }
}

/// Classifies `error` as a `RuntimeError`, unless it already has a class.
pub fn mark_runtime_error(error: anyhow::Error) -> anyhow::Error {
    match find_explicit_class(&error) {
        Some(_) => error,
        None => RuntimeError(format!("{error:#}")).into(),
    }
}

fn find_explicit_class(error: &anyhow::Error) -> Option<ErrorClass> {
    if error.is::<DamagedInputError>() || error.is::<InvalidArchiveError>() {
        Some(ErrorClass::DamagedInput)
    } else if error.is::<UsageError>() {
        Some(ErrorClass::Usage)
    } else {
        error.is::<RuntimeError>().then_some(ErrorClass::Runtime)
    }
}

fn find_io_error_kind(error: &anyhow::Error) -> Option<ErrorKind> {
    error.chain().find_map(|cause| cause.downcast_ref().map(io::Error::kind))
}

fn is_network_error(error: &anyhow::Error, kind: ErrorKind) -> bool {
    error.chain().any(|cause| cause.is::<reqwest::Error>() || cause.is::<mongodb::error::Error>())
        || matches!(
            kind,
            ErrorKind::ConnectionRefused
                | ErrorKind::ConnectionReset
                | ErrorKind::ConnectionAborted
                | ErrorKind::NotConnected
                | ErrorKind::HostUnreachable
                | ErrorKind::NetworkUnreachable
                | ErrorKind::TimedOut
        )
}

#[derive(Debug, thiserror::Error)]
#[error("{} is not a valid .tar.gz archive from `quorate export`", .0.display())]
pub struct InvalidArchiveError(pub std::path::PathBuf);

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::anyhow;

    #[test]
    fn selects_exit_code_by_error_type() {
        let create_io_error = |kind| anyhow!(io::Error::from(kind));
        let cases = [
            (anyhow!("the server rejected the request"), 69, 64),
            (anyhow!(RuntimeError("locked".into())), 69, 69),
            (anyhow!(UsageError("no such node".into())), 64, 64),
            (anyhow!("checksum mismatch").context(DamagedInputError("damaged".into())), 65, 65),
            (create_io_error(ErrorKind::NotFound), 74, 64),
            (create_io_error(ErrorKind::StorageFull), 74, 74),
            (create_io_error(ErrorKind::ConnectionReset), 69, 69),
        ];
        for (error, expected_code, expected_marked_code) in cases {
            let error = error.context("outer context");
            let message = format!("{error:#}");
            assert_eq!(ErrorClass::from_error(&error).to_exit_code(), expected_code, "{message}");
            let marked_error = mark_usage_error(error);
            assert_eq!(ErrorClass::from_error(&marked_error).to_exit_code(), expected_marked_code, "{message}");
            assert_eq!(format!("{marked_error:#}"), message);
        }
    }
}
