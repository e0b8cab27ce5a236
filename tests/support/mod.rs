//! Shared by the quick tests and the lab tests.

#![allow(dead_code, reason = "each test binary uses a subset")]

pub mod drill_runner;
pub mod states;
pub mod terminal;

use std::process::{Command, Output};

pub const QUORATE: &str = env!("CARGO_BIN_EXE_quorate");

pub struct CommandOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub fn parse_json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {}{}", self.stdout, self.stderr))
    }

    #[track_caller]
    pub fn expect_output(self, expected_code: i32, expected_text: &str) -> Self {
        // Normalize whitespace, because the output is line-wrapped.
        let combined_output =
            format!("{} {}", self.stdout, self.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(
            self.exit_code == expected_code && combined_output.contains(expected_text),
            "expected exit code {expected_code} and output {expected_text:?}, got exit code {}:\n{}{}",
            self.exit_code,
            self.stdout,
            self.stderr
        );
        self
    }
}

pub fn run_command(command: &mut Command) -> CommandOutput {
    let Output { status, stdout, stderr } = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    CommandOutput {
        exit_code: status.code().unwrap_or(-1),
        stdout: String::from_utf8(stdout).unwrap(),
        stderr: String::from_utf8(stderr).unwrap(),
    }
}

pub fn run_quorate(arguments: &[&str]) -> CommandOutput {
    run_command(Command::new(QUORATE).args(add_default_timeout(arguments)))
}

/// Adds `--timeout 10s` to a network command that has no `--timeout`, so that it passes on a loaded machine.
pub fn add_default_timeout<'a>(arguments: &[&'a str]) -> Vec<&'a str> {
    let is_network_command =
        ["diagnose", "collect", "salvage", "restore"].iter().any(|command| arguments.first() == Some(command));
    let mut arguments = arguments.to_vec();
    if is_network_command && !arguments.contains(&"--timeout") {
        arguments.splice(1..1, ["--timeout", "10s"]);
    }
    arguments
}

/// Creates a temporary directory, in /dev/shm if available, because the journal calls fsync for every entry.
pub fn create_temp_directory() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

pub fn join_path(directory: &tempfile::TempDir, name: &str) -> String {
    directory.path().join(name).to_str().unwrap().into()
}
