//! `quorate preflight`

use super::{ConnectionArgs, connection::parse_timeout, print_error, print_json, print_text, text_output};
use crate::{
    app::{collect::Collector, connection::ResolvedConnection, connectivity::ConnectivityProber},
    engine::{
        poll::PollResult,
        preflight::{PreflightData, PreflightReport},
    },
    model::{
        collected::CollectedItem,
        request::{RequestOutcome, STATUS_OK},
    },
    transport::Connector,
    util::text::{format_list, truncate_line},
};
use anyhow::bail;
use clap::Args;
use futures_util::future::{join_all, join3};
use std::time::Duration;

const UNKNOWN_EXIT_CODE: u8 = 3;

#[derive(Args)]
pub struct PreflightArgs {
    /// Any node; for MongoDB, the application's own connection string
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Check only whether this node has a leader, for a readiness probe
    #[arg(long = "node", value_name = "TARGET", conflicts_with = "targets")]
    node_target: Option<String>,
    /// Print JSON
    #[arg(long = "json")]
    should_print_json: bool,
    /// How long the application may take to start before it is killed
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    startup_budget: Option<Duration>,
    /// The time limit for the whole command
    #[arg(long, default_value = "10s", value_name = "TIME", value_parser = parse_timeout)]
    deadline: Duration,
    #[command(flatten)]
    connection_args: ConnectionArgs,
}

impl PreflightArgs {
    pub async fn run_command(self) -> anyhow::Result<u8> {
        let checks_future = async {
            match &self.node_target {
                Some(node_target) => {
                    self.check_readiness(
                        self.connection_args.connect_to_cluster(std::slice::from_ref(node_target)).await?,
                    )
                    .await
                }
                None => self.run_audit(self.connection_args.connect_to_cluster(&self.targets).await?).await,
            }
        };
        tokio::time::timeout(self.deadline, checks_future).await.unwrap_or_else(|_| {
            let message = "the deadline passed before the checks were done";
            print_error(&format!("quorate: {message}"));
            if self.should_print_json {
                print_json(&serde_json::json!({ "schema": 1, "message": message }))?;
            }
            Ok(UNKNOWN_EXIT_CODE)
        })
    }

    /// Capped at 30% of `deadline`: the poll can take two timeouts, and the checks after it a third.
    fn get_request_timeout(&self) -> Duration {
        self.connection_args.timeout.min(self.deadline * 3 / 10)
    }

    async fn check_readiness(&self, connection: ResolvedConnection) -> anyhow::Result<u8> {
        let endpoints = &connection.targets.endpoints;
        let [endpoint] = &endpoints[..] else {
            bail!("--node takes one node's own address, and was given {}", format_list(endpoints))
        };
        let (request, has_leader) = connection.system.auditor.build_readiness_probe(endpoint);
        let (exit_code, description) = match connection
            .cluster_connection
            .transport
            .send_request(request, self.connection_args.timeout.min(self.deadline * 9 / 10))
            .await
        {
            RequestOutcome::Failed(failure) => (UNKNOWN_EXIT_CODE, format!("did not respond: {failure}")),
            RequestOutcome::Response { status, body } => match has_leader(&body).filter(|_| status == STATUS_OK) {
                Some(true) => (0, "has a leader".into()),
                Some(false) => (2, "has no leader".into()),
                None => (
                    UNKNOWN_EXIT_CODE,
                    format!("did not report whether it has a leader: {status} {}", truncate_line(&body, 200)),
                ),
            },
        };
        let message = format!("{} {description}", endpoint.address);
        if self.should_print_json {
            print_json(&serde_json::json!({ "schema": 1, "ready": exit_code == 0, "message": message }))
        } else {
            print_text(&message)
        }?;
        Ok(exit_code)
    }

    async fn run_audit(&self, connection: ResolvedConnection) -> anyhow::Result<u8> {
        let poll = connection.create_poller(self.get_request_timeout()).poll_cluster().await;
        let audit_report = PreflightReport::from_poll(
            connection.system,
            &poll,
            Some(&self.collect_audit_inputs(&connection, &poll).await),
        );
        if self.should_print_json {
            print_json(&audit_report)
        } else {
            print_text(&text_output::format_audit(&audit_report, &poll.diagnosis))
        }?;
        Ok(audit_report.get_exit_code())
    }

    async fn collect_audit_inputs(
        &self,
        ResolvedConnection { targets, system, config, cluster_connection: connection }: &ResolvedConnection,
        poll: &PollResult,
    ) -> PreflightData {
        let (auditor, diagnosis, timeout) = (system.auditor, &poll.diagnosis, self.get_request_timeout());
        let collector = Collector::new(connection.clone(), system, diagnosis.clone(), config.cluster_file.clone());
        let prober = ConnectivityProber {
            poll_result: poll,
            connector: &Connector::new(targets.login.clone()),
            transport: &*connection.transport,
            timeout,
        };
        let members = auditor.list_client_endpoints(diagnosis);
        let connectivity =
            members.iter().map(|member| prober.probe_member(member, auditor.build_readiness_probe(member).0));
        let configurable_nodes =
            diagnosis.nodes.iter().filter(|node| auditor.needs_config_file() && node.view.is_some());
        let configs = configurable_nodes.map(async |node| {
            Some((
                node.address.clone(),
                tokio::time::timeout(timeout, collector.fetch_config(&node.address)).await.ok()??,
            ))
        });
        let snapshots = async {
            let leader = diagnosis.nodes.iter().find(|node| node.is_self_reported_leader())?;
            match tokio::time::timeout(timeout, collector.fetch_snapshots(&leader.address)).await.ok()?? {
                CollectedItem::Snapshots { snapshots } => Some(snapshots),
                _ => None,
            }
        };
        let (connectivity, configs, snapshots) = join3(join_all(connectivity), join_all(configs), snapshots).await;
        PreflightData {
            snapshots,
            config_by_address: configs.into_iter().flatten().collect(),
            connection_string: targets.connection_string.clone(),
            startup_timeout: self.startup_budget,
            java_options: std::env::var("JAVA_TOOL_OPTIONS").ok(),
            connectivity_results: connectivity,
        }
    }
}
