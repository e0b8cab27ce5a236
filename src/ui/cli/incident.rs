//! `quorate run`, `resume` and `collect`.

use super::{ConnectionArgs, connection::LoginArgs, print_text, text_output};
use crate::{
    app::{
        cluster_file::ClusterFile,
        connection::{ClusterConnection, IncidentConfig, ResolvedConnection},
        session::{IncidentSession, RecordedIncident, SessionDriver, SessionOptions, store},
    },
    engine::runbook::Runbook,
    model::event::DrillMetadata,
    transport::{LoginConfig, ParsedTargets, auth::AuthOptions},
    ui::tui,
    util::text::quote_shell_word,
};
use anyhow::{Context, bail, ensure};
use clap::Args;
use std::{io, path::PathBuf};

#[derive(Args, Default)]
pub struct RunArgs {
    /// Any node, such as http://es1:9200; the others are discovered
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    #[command(flatten)]
    connection_args: ConnectionArgs,
    /// The directory for the evidence [default: a new directory under ~/.local/state/quorate]
    #[arg(long = "dir", value_name = "DIR")]
    incident_directory: Option<PathBuf>,
    /// Your own runbook, instead of the built-in one
    #[arg(long = "runbook", value_name = "FILE")]
    runbook_path: Option<PathBuf>,
    /// Let the app run each command, after you type the node's name
    #[arg(long = "execute")]
    can_execute: bool,
}

#[derive(Args, Default)]
pub struct ResumeArgs {
    /// The incident's directory [default: the latest open incident]
    #[arg(id = "dir", value_name = "DIR")]
    incident_directory: Option<PathBuf>,
    /// A cluster file [default: the one that the incident began with]
    #[arg(long = "cluster", value_name = "FILE")]
    cluster_file_path: Option<PathBuf>,
    /// Your runbook, if the incident's copy has masked secrets [default: the file that the incident began with]
    #[arg(long = "runbook", value_name = "FILE")]
    runbook_path: Option<PathBuf>,
    /// Let the app run each command, after you type the node's name
    #[arg(long = "execute")]
    can_execute: bool,
    #[command(flatten)]
    login_args: LoginArgs,
}

#[derive(Args)]
pub struct CollectArgs {
    /// Any node, such as http://es1:9200; the others are discovered
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    #[command(flatten)]
    connection_args: ConnectionArgs,
    /// A new directory for the evidence
    #[arg(long = "dir", value_name = "DIR")]
    incident_directory: PathBuf,
}

async fn create_session(
    connection: ResolvedConnection,
    connection_args: &ConnectionArgs,
    directory: Option<PathBuf>,
    runbook_path: Option<PathBuf>,
    can_execute: bool,
) -> anyhow::Result<IncidentSession> {
    let ResolvedConnection { targets, system, config, cluster_connection } = &connection;
    let runbook = Runbook::load_runbook(system, runbook_path.as_deref())?;
    config.cluster_file.iter().try_for_each(|cluster_file| cluster_file.validate_against_runbook(&runbook))?;
    let label = targets.endpoints.first().map(|target| target.address.format_host()).unwrap_or_default();
    let directory = directory
        .map_or_else(|| store::build_incident_path(cluster_connection.transport.get_current_time(), &label), Ok)?;
    let options = SessionOptions {
        targets: targets.endpoints.clone(),
        cluster_file_path: connection_args.cluster_file_path.as_deref().map(std::path::absolute).transpose()?,
        poll_timeout: connection_args.timeout,
        drill_metadata: None,
    };
    match IncidentSession::create_incident(
        &std::path::absolute(directory)?,
        options,
        runbook,
        IncidentConfig { can_execute, ..config.clone() },
        cluster_connection.clone(),
    ) {
        // If the bundle cannot be created, still print the diagnosis.
        Err(error)
            if error.root_cause().downcast_ref::<io::Error>().is_some_and(|cause| cause.raw_os_error().is_some()) =>
        {
            let diagnosis = connection.diagnose_cluster(connection_args.timeout).await;
            print_text(&format!("{}\n", text_output::format_diagnosis(&diagnosis)))?;
            Err(error.context("none of this was recorded; give a --dir that can be written"))
        }
        session => session,
    }
}

async fn run_interactive_session(session: IncidentSession) -> anyhow::Result<u8> {
    let directory = quote_shell_word(&session.get_directory().to_string_lossy());
    let tui_app = tui::run_event_loop(tui::TuiApp::new(SessionDriver::new(session)))
        .await
        .with_context(|| format!("the terminal failed; continue with `quorate resume {directory}`"))?;
    let session = tui_app.get_session();
    let mut lines = vec![match session.incident.outcome {
        Some(outcome) => format!("The incident is over: {}. The evidence is in {directory}", outcome.get_label()),
        None => format!(
            "Everything is saved. To resume: quorate resume {directory}{}",
            if session.config.can_execute { " --execute" } else { "" }
        ),
    }];
    if let Some(write_error) = &session.write_error {
        lines[0] = format!("The latest polls were not saved: {write_error}\nTo resume: quorate resume {directory}");
    }
    let closed_evaluator = session.get_evaluator().filter(|evaluator| evaluator.incident.outcome.is_some());
    let data_statement = closed_evaluator
        .map(|evaluator| evaluator.build_data_statement())
        .filter(|data_statement| !data_statement.is_empty());
    lines.extend(data_statement.iter().flat_map(|data_statement| data_statement.format_lines()).map(|(text, _)| text));
    lines.extend(tui_app.archive_path.iter().map(|archive_path| format!("Archive: {}", archive_path.display())));
    lines.extend(session.incident.list_open_fences().map(|(fence_index, fence)| {
        let state_label = session.incident.get_fence_state(fence_index).get_label();
        let undo_command = session.get_fence_undo_command(fence_index, fence).unwrap_or_else(|error| error.to_string());
        format!("Fence {state_label}: {}\n  Undo: {undo_command}", fence.title)
    }));
    // Ignore a print error: the terminal may have closed, and the session did not fail.
    let _ = print_text(&lines.join("\n"));
    Ok(0)
}

impl RunArgs {
    pub fn from_targets(targets: Vec<String>) -> Self {
        Self { targets, ..Self::default() }
    }

    pub async fn run_command(self) -> anyhow::Result<u8> {
        // Report an invalid target before a missing terminal.
        let connection = self.connection_args.connect_to_cluster(&self.targets).await?;
        tui::require_terminal()?;
        let Self { connection_args, incident_directory, runbook_path, can_execute, .. } = self;
        let session =
            create_session(connection, &connection_args, incident_directory, runbook_path, can_execute).await?;
        run_interactive_session(session).await
    }
}

impl ResumeArgs {
    pub fn from_directory(incident_directory: PathBuf) -> Self {
        Self { incident_directory: Some(incident_directory), ..Self::default() }
    }

    pub async fn run_command(self) -> anyhow::Result<u8> {
        tui::require_terminal()?;
        let incident_directory = match self.incident_directory.clone() {
            Some(incident_directory) => incident_directory,
            None => store::list_open_incidents()?
                .into_iter()
                .next()
                .map(|incident| incident.directory)
                .context("there is no open incident in the default directory; give its directory")?,
        };
        ensure!(
            !incident_directory.is_file(),
            "{} is a file; only an incident's own directory can be resumed. `quorate diagnose` reads an archive",
            incident_directory.display()
        );
        let load_inputs = async |recording: &RecordedIncident| self.load_session_inputs(recording).await;
        let session = IncidentSession::resume_incident(&std::path::absolute(incident_directory)?, load_inputs).await?;
        run_interactive_session(session).await
    }

    async fn load_session_inputs(
        &self,
        recording: &RecordedIncident,
    ) -> anyhow::Result<(Runbook, IncidentConfig, ClusterConnection)> {
        let header = &recording.incident.header;
        if let Some(DrillMetadata { name, seed }) = &header.drill {
            bail!("this was a drill, and its cluster is gone. To play it again: quorate drill {name} --seed {seed}");
        }
        let runbook = recording.load_original_runbook(self.runbook_path.as_deref())?;
        let cluster_file_path = self.cluster_file_path.as_deref().or(header.cluster_file.as_deref());
        let hint = "if the cluster file has moved, name it with --cluster";
        let cluster_file = cluster_file_path.map(ClusterFile::read_from_path).transpose().context(hint)?;
        cluster_file.iter().try_for_each(|cluster_file| cluster_file.validate_against_runbook(&runbook))?;
        // An explicit `--cluster` file overrides the recorded settings; otherwise the file only supplies defaults.
        let explicit_file = cluster_file.clone().filter(|_| self.cluster_file_path.is_some()).unwrap_or_default();
        let recorded_auth =
            AuthOptions { user: header.user.clone(), token_kind: header.token_kind, ..AuthOptions::default() };
        let fallback_auth = if explicit_file.auth.is_empty() { &recorded_auth } else { &explicit_file.auth };
        let auth_options = self.login_args.to_auth_options().with_fallback(fallback_auth);
        let connection_options = self
            .login_args
            .to_connection_options()
            .with_fallback(&explicit_file.connection_options)
            .with_fallback(&header.connection_options);
        let login = LoginConfig { options: header.options.clone(), ..LoginConfig::default() };
        let targets = ParsedTargets { endpoints: header.targets.clone(), login, ..ParsedTargets::default() };
        let ResolvedConnection { config, cluster_connection, .. } =
            ResolvedConnection::new(targets, cluster_file, auth_options, connection_options).await?;
        Ok((runbook, IncidentConfig { can_execute: self.can_execute, ..config }, cluster_connection))
    }
}

impl CollectArgs {
    pub async fn run_command(self) -> anyhow::Result<u8> {
        let connection = self.connection_args.connect_to_cluster(&self.targets).await?;
        let mut driver = SessionDriver::new(
            create_session(connection, &self.connection_args, Some(self.incident_directory.clone()), None, false)
                .await?,
        );
        let diagnosis = &loop {
            driver.process_next_result().await;
            if let Some(diagnosis) = driver.session.get_diagnosis() {
                break diagnosis.clone();
            }
        };
        print_text(&text_output::format_diagnosis(diagnosis))?;
        driver.start_collection(true);
        while driver.pending_collection_count > 0 {
            driver.process_next_result().await;
        }
        print_text(&format!("\n{}", driver.session.incident.collected_logs.format_summary()))?;
        for failure in driver.session.incident.collected_logs.list_failures() {
            print_text(&text_output::wrap_text("! ", &failure))?;
        }
        if let Some(write_error) = &driver.session.write_error {
            bail!(io::Error::new(io::ErrorKind::StorageFull, write_error.clone()));
        }
        let incident_directory = quote_shell_word(&self.incident_directory.to_string_lossy());
        print_text(&format!(
            "\nSaved in {incident_directory}. Next: `quorate resume {incident_directory}`, or `quorate export {incident_directory} -o FILE.tar.gz`."
        ))?;
        Ok(if diagnosis.nodes.iter().any(|node| node.view.is_some()) { 0 } else { diagnosis.verdict.get_exit_code() })
    }
}
