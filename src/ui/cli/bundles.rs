//! The commands that work on a recorded incident: `export`, `verify`, `report`, `replay` and `attach`.

use super::{DAMAGED_INPUT_EXIT_CODE, print_json, print_text};
use crate::{
    app::{
        collect::Attachment,
        connection::{ClusterConnection, IncidentConfig},
        export,
        report::{Postmortem, ReportFormat},
        session::{IncidentSession, RecordedIncident},
    },
    bundle,
    engine::{incident::DataStatement, logs::LogTimeZone, runbook::Runbook},
    model::event::IncidentOutcome,
    ui::tui,
    util::text::format_count,
};
use anyhow::{Context, bail, ensure};
use clap::Args;
use itertools::Itertools;
use std::path::{Path, PathBuf};

#[derive(Args)]
pub struct ExportArgs {
    /// The incident's directory
    #[arg(id = "dir", value_name = "DIR")]
    incident_directory: PathBuf,
    /// The archive to write
    #[arg(short = 'o', long = "output", value_name = "FILE.tar.gz")]
    output_path: PathBuf,
    /// Include the salvaged records, which are customer data
    #[arg(long = "with-salvage", conflicts_with = "should_anonymize")]
    should_include_salvage: bool,
    /// Replace names and addresses, and leave out logs, notes and command output
    #[arg(long = "anonymize")]
    should_anonymize: bool,
    /// Sign the archive with this SSH key
    #[arg(long = "sign", value_name = "KEY")]
    signing_key_path: Option<PathBuf>,
}

impl ExportArgs {
    pub fn run_command(self) -> anyhow::Result<u8> {
        export::ExportOptions {
            should_include_salvage: self.should_include_salvage,
            should_anonymize: self.should_anonymize,
            signing_key_path: self.signing_key_path.as_deref(),
        }
        .export_bundle(&self.incident_directory, &self.output_path)?;
        print_text(&format!("Wrote {}", self.output_path.display()))?;
        if self.should_anonymize {
            print_text(&format!(
                "The real names are in {}. Do not send that.",
                export::get_key_file_path(&self.output_path).display()
            ))?;
        }
        Ok(0)
    }
}

#[derive(Args)]
pub struct VerifyArgs {
    #[arg(value_name = "FILE|DIR")]
    path: PathBuf,
    /// Require a signature by a key in this file, which is in ssh-keygen's format
    #[arg(long = "allowed-signers", value_name = "FILE")]
    allowed_signers_path: Option<PathBuf>,
}

impl VerifyArgs {
    pub fn run_command(self) -> anyhow::Result<u8> {
        let (verification, display_path) = (bundle::verify_bundle(&self.path)?, self.path.display());
        if !verification.integrity_errors.is_empty() {
            print_text(&format!(
                "{display_path} is NOT intact:\n{}",
                verification.integrity_errors.iter().map(|integrity_error| format!("  {integrity_error}")).join("\n")
            ))?;
            return Ok(DAMAGED_INPUT_EXIT_CODE);
        }
        let (exit_code, signature_status) = match (&verification.signature, &self.allowed_signers_path) {
            (None, None) => (0, "It is unsigned: hashes detect corruption, but not forgery.".into()),
            (None, Some(_)) => (DAMAGED_INPUT_EXIT_CODE, "It is NOT to be trusted: it is unsigned.".into()),
            (Some(_), None) => (0, "It has a signature, which was not checked; give --allowed-signers FILE.".into()),
            (Some(signature), Some(signers_path)) => match signature.verify_signer(signers_path)? {
                Ok(signer) => (0, format!("It is signed by {signer}.")),
                Err(reason) => (DAMAGED_INPUT_EXIT_CODE, format!("It is NOT to be trusted: {reason}.")),
            },
        };
        let entry_count_text = format_count(verification.entry_count as usize, "journal entry", "journal entries");
        let open_recording_note = if verification.is_open {
            "\nThe recording process is still running, or was killed; no acknowledged entry is missing."
        } else {
            ""
        };
        print_text(&format!(
            "{display_path} is intact: {entry_count_text}, {} files.{open_recording_note}\n{signature_status}",
            verification.file_count
        ))?;
        Ok(exit_code)
    }
}

#[derive(Args)]
pub struct ReportArgs {
    #[arg(value_name = "FILE|DIR")]
    path: PathBuf,
    /// The file to write, ending in .md or .html
    #[arg(short = 'o', long = "output", value_name = "OUT", required_unless_present = "should_print_json")]
    output_path: Option<PathBuf>,
    /// Print the outcome and the data statement as JSON, instead of writing the draft
    #[arg(long = "json", conflicts_with = "output_path")]
    should_print_json: bool,
}

#[derive(serde::Serialize)]
struct DataStatementOutput {
    #[serde(rename = "schema")]
    schema_version: u32,
    outcome: Option<IncidentOutcome>,
    data_statement: DataStatement,
}

impl ReportArgs {
    pub fn run_command(self) -> anyhow::Result<u8> {
        let Some(output_path) = &self.output_path else { return self.print_data_statement() };
        let display_path = output_path.display();
        let output_format =
            match output_path.extension().map(|extension| extension.to_string_lossy().to_lowercase()).as_deref() {
                Some("md" | "markdown") => ReportFormat::Markdown,
                Some("html" | "htm") => ReportFormat::Html,
                _ => bail!("{display_path} must end in .md or .html"),
            };
        let recording = RecordedIncident::from_path(&self.path)?;
        // Never overwrite an existing draft, which may have been edited.
        bundle::ArchiveWriter::check_output_path(&recording.bundle, output_path)?;
        let text = Postmortem::from_recorded_incident(&recording)?.render_report(output_format)?;
        crate::util::private::write_new_file(output_path, text.as_bytes())
            .with_context(|| format!("cannot write {display_path}"))?;
        print_text(&format!("Wrote {display_path}"))?;
        Ok(0)
    }

    fn print_data_statement(&self) -> anyhow::Result<u8> {
        let recording = RecordedIncident::from_path(&self.path)?;
        let directory = if self.path.is_dir() { self.path.as_path() } else { Path::new("") };
        let diagnosis = recording.replay_poll(&recording.find_worst_observation()?.1.capture)?.diagnosis;
        let data_statement = recording.incident.build_data_statement(directory, &diagnosis);
        print_json(&DataStatementOutput { schema_version: 1, outcome: recording.incident.outcome, data_statement })?;
        Ok(0)
    }
}

pub async fn replay_incident(path: &Path) -> anyhow::Result<u8> {
    let recording = RecordedIncident::from_path(path)?;
    tui::require_terminal()?;
    tui::run_replay(&recording).await?;
    Ok(0)
}

#[derive(Args)]
pub struct AttachArgs {
    /// The incident's directory
    #[arg(id = "dir", value_name = "DIR")]
    incident_directory: PathBuf,
    /// Logs (plain, JSON or .gz), configuration files, or a colleague's archive
    #[arg(id = "files", value_name = "FILE", required = true)]
    file_paths: Vec<PathBuf>,
    /// The node that the files are from [default: the node name in each path]
    #[arg(long = "node", value_name = "NODE")]
    node_name: Option<String>,
    /// The time zone of timestamps without one, such as UTC, +02:00 or Europe/Berlin [default: the host's, if known]
    #[arg(long = "zone", allow_hyphen_values = true, value_name = "ZONE")]
    time_zone: Option<LogTimeZone>,
}

impl AttachArgs {
    pub async fn run_command(self) -> anyhow::Result<u8> {
        ensure!(
            !self.incident_directory.is_file(),
            "{} is a file; give the incident's directory first",
            self.incident_directory.display()
        );
        let load_offline_inputs = async |recording: &RecordedIncident| {
            // Without a poll the session evaluates no task, so it needs only the runbook's system.
            let runbook = Runbook::load_built_in_runbook(recording.system)?;
            Ok((runbook, IncidentConfig::default(), ClusterConnection::from_replay_time(chrono::Utc::now())))
        };
        let mut session = IncidentSession::resume_incident(&self.incident_directory, load_offline_inputs).await?;
        for path in &self.file_paths {
            print_text(&session.attach_file(&Attachment {
                path,
                node_name: self.node_name.as_deref(),
                time_zone: self.time_zone.clone(),
            })?)?;
        }
        Ok(0)
    }
}
