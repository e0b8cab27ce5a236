//! The command line.

mod bundles;
mod connection;
mod diagnose;
mod drill;
mod incident;
mod init;
mod preflight;
mod progress;
mod restore;
mod runbooks;
mod salvage;
mod signals;
mod text_output;

use crate::util::{
    error::{ErrorClass, mark_usage_error},
    text::sanitize_text,
};
use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use connection::ConnectionArgs;
use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

const DAMAGED_INPUT_EXIT_CODE: u8 = ErrorClass::DamagedInput.to_exit_code();

/// Takes you through a split-brain incident in Elasticsearch, OpenSearch, ZooKeeper, MongoDB or etcd.
///
/// At 3 a.m., start with `quorate run http://any-node:9200`. With no command, it opens a start screen.
#[derive(Parser)]
#[command(version)]
struct CliArgs {
    #[command(subcommand)]
    command: Option<CliCommand>,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Handle an incident step by step, from diagnosis to evidence archive
    Run(incident::RunArgs),
    /// Resume an incident after a quit, a crash or a handover
    Resume(incident::ResumeArgs),
    /// Practise on a simulated cluster
    Drill(drill::DrillArgs),
    /// Print the verdict and its reasons
    #[command(
        after_help = "Exit codes: 0 healthy; 1 partitioned, unsettled or degraded; 2 split-brain, diverged or no-quorum; 3 unknown"
    )]
    Diagnose(diagnose::DiagnoseArgs),
    /// Save every node's view, log and configuration as evidence, and nothing else
    Collect(incident::CollectArgs),
    /// Export the writes that only a losing side holds
    #[command(after_help = "Exit codes: 0 no differences; 1 differences were saved; 3 incomplete")]
    Salvage(salvage::SalvageArgs),
    /// Restore the salvaged records that are proven new, without overwriting any record
    Restore(restore::RestoreArgs),
    /// Write an incident's evidence archive
    Export(bundles::ExportArgs),
    /// Verify the integrity of a bundle or an archive, and list any damaged files
    Verify(bundles::VerifyArgs),
    /// Add logs, configuration or a colleague's archive to an incident
    Attach(bundles::AttachArgs),
    /// Write the postmortem draft
    Report(bundles::ReportArgs),
    /// Step through a recorded incident
    Replay {
        #[arg(value_name = "FILE|DIR")]
        path: PathBuf,
    },
    /// Check a cluster for risks that would make the next failure worse
    #[command(after_help = "Exit codes: 0 nothing to fix; 1 warnings; 2 a critical finding; 3 cannot tell")]
    Preflight(preflight::PreflightArgs),
    /// Write a cluster file from a healthy cluster
    Init(init::InitArgs),
    /// List, print and check runbooks
    #[command(subcommand)]
    Runbook(runbooks::RunbookCommand),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    Man {
        #[arg(id = "dir", value_name = "DIR")]
        output_directory: PathBuf,
    },
}

pub fn main() -> ExitCode {
    let arguments = match CliArgs::try_parse() {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() => {
            // The clap error quotes the argument, which may be a URL with a password.
            print_error(crate::util::redact::mask_secrets(&error.to_string()).trim_end());
            return ExitCode::from(ErrorClass::Usage.to_exit_code());
        }
        Err(help_output) => {
            return help_output
                .print()
                .map_or(ExitCode::from(ErrorClass::FileIo.to_exit_code()), |()| ExitCode::SUCCESS);
        }
    };
    raise_file_limit();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(dispatch_command(arguments.command));
        // A blocked DNS lookup cannot be cancelled, and must not delay the exit.
        runtime.shutdown_background();
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        print_error(&format!("quorate: {error:#}"));
        ErrorClass::from_error(&error).to_exit_code()
    }))
}

async fn dispatch_command(command: Option<CliCommand>) -> anyhow::Result<u8> {
    let Some(command) = command else { return drill::run_start_screen().await.map_err(mark_usage_error) };
    // The terminal interface handles signals itself.
    if !matches!(command, CliCommand::Run(_) | CliCommand::Resume(_) | CliCommand::Drill(_) | CliCommand::Replay { .. })
    {
        signals::install_cleanup_handlers()?;
    }
    // `mark_usage_error` applies to the commands that contact no server, or that report a server's failure as a
    // result: they return only typed errors, I/O errors and validation errors. The others classify their own.
    match command {
        CliCommand::Run(command) => command.run_command().await.map_err(mark_usage_error),
        CliCommand::Resume(command) => command.run_command().await.map_err(mark_usage_error),
        CliCommand::Drill(command) => command.run_command().await.map_err(mark_usage_error),
        CliCommand::Diagnose(command) => command.run_command().await.map_err(mark_usage_error),
        CliCommand::Collect(command) => command.run_command().await.map_err(mark_usage_error),
        CliCommand::Salvage(command) => command.run_command().await,
        CliCommand::Restore(command) => command.run_command().await,
        CliCommand::Export(command) => command.run_command().map_err(mark_usage_error),
        CliCommand::Verify(command) => command.run_command().map_err(mark_usage_error),
        CliCommand::Attach(command) => command.run_command().await.map_err(mark_usage_error),
        CliCommand::Report(command) => command.run_command().map_err(mark_usage_error),
        CliCommand::Replay { path } => bundles::replay_incident(&path).await.map_err(mark_usage_error),
        CliCommand::Preflight(command) => command.run_command().await.map_err(mark_usage_error),
        CliCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CliArgs::command(), "quorate", &mut script);
            print_raw_text(&String::from_utf8(script)?).map(|()| 0)
        }
        CliCommand::Man { output_directory } => {
            let write_man_pages = || {
                std::fs::create_dir_all(&output_directory)
                    .and_then(|()| clap_mangen::generate_to(CliArgs::command(), &output_directory))
            };
            write_man_pages().with_context(|| format!("cannot write to {}", output_directory.display())).map(|()| 0)
        }
        CliCommand::Init(command) => command.run_command().await,
        CliCommand::Runbook(command) => command.run_command().map_err(mark_usage_error),
    }
}

/// Raises the soft limit on open files, usually 1,024, to the hard limit: each node needs several connections.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let file_limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: file_limit.maximum, ..file_limit });
}

/// Prints `text` unsanitized. Ignores `BrokenPipe`, which only means that the reader has exited.
fn print_raw_text(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// `serde_json` escapes only the C0 controls. This also escapes the other controls, which a terminal interprets.
fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    let escape_char = |c: char| if c != '\n' && c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    let json = serde_json::to_string_pretty(value)?;
    print_raw_text(&if json.is_ascii() { json } else { json.chars().map(escape_char).collect() })
}

fn print_text(text: &str) -> anyhow::Result<()> {
    print_raw_text(&sanitize_text(text))
}

fn print_error(text: &str) {
    let _ = writeln!(io::stderr().lock(), "{}", sanitize_text(text));
}
