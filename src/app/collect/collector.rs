//! Collects the log, configuration, clock offset, port checks and snapshot list of each node.

use super::hosts::{self, HostCommandBuilder};
use crate::{
    app::{
        cluster_file::{CONFIG_COMMAND, ClusterFile, LOGS_COMMAND},
        connection::ClusterConnection,
    },
    engine::{
        logs::{LogScanner, LogTimeZone, NodeAliasIndex, NodeQuery},
        system::SystemAdapter,
    },
    model::{
        address::Address,
        collected::{ClockOffset, CollectedItem, CollectionEntry, PortCheck, PortState},
        diagnosis::{Diagnosis, NodeReport},
        records::RecordSource,
        request::{RequestOutcome, STATUS_OK, TransportRequest, UtcTime},
    },
    transport::MAX_OUTPUT_BYTES,
    util::{redact, text::truncate_line},
};
use anyhow::anyhow;
use futures_util::future::join4;
use itertools::Itertools;
use std::time::Duration;
use tokio::sync::Semaphore;

/// Elections involve few nodes, and logging in to every host of a large cluster would add harmful load.
const MAX_NODES: usize = 30;
const MAX_PEERS: usize = 9;
const MAX_CONCURRENCY: usize = 6;
const HOST_TIMEOUT: Duration = Duration::from_secs(30);
const NODE_TIMEOUT: Duration = Duration::from_secs(3);
const EXEC_SOURCE: &str = "exec";
const NODE_SOURCE: &str = "the node";

/// A journal entry, and the file content to store with it, if any.
pub type CollectedFile = (CollectionEntry, Option<String>);

pub struct Collector {
    connection: ClusterConnection,
    system: &'static SystemAdapter,
    diagnosis: Diagnosis,
    /// `None` disables host commands.
    cluster_file: Option<ClusterFile>,
    alias_index: NodeAliasIndex,
    semaphore: Semaphore,
}

impl Collector {
    pub fn new(
        connection: ClusterConnection,
        system: &'static SystemAdapter,
        diagnosis: Diagnosis,
        cluster_file: Option<ClusterFile>,
    ) -> Self {
        let alias_index = NodeAliasIndex::new(system.log_parser, &diagnosis);
        Self { connection, system, diagnosis, cluster_file, alias_index, semaphore: Semaphore::new(MAX_CONCURRENCY) }
    }

    /// Lists the members in collection order: leaders, other voters, then non-voters.
    fn list_nodes_by_priority(&self) -> impl Iterator<Item = &NodeReport> {
        let members = self.diagnosis.nodes.iter().filter(|node| node.view.is_some() || node.status.is_unresponsive());
        members.sorted_by_key(|node| {
            (!node.is_self_reported_leader(), node.profile.can_vote == Some(false), node.is_in_quorum)
        })
    }

    pub fn list_target_addresses(&self) -> Vec<Address> {
        self.list_nodes_by_priority().take(MAX_NODES).map(|node| node.address.clone()).collect()
    }

    fn create_node_collector<'a>(&'a self, address: &Address) -> Option<NodeCollector<'a>> {
        let node = self.diagnosis.find_node(address)?;
        Some(NodeCollector {
            collector: self,
            node,
            command_builder: self
                .cluster_file
                .as_ref()
                .and_then(|cluster_file| HostCommandBuilder::from_node(cluster_file, &self.diagnosis, node)),
        })
    }

    pub async fn collect_node_files(&self, address: &Address) -> Vec<CollectedFile> {
        let (_permit, Some(node_collector)) = (self.semaphore.acquire().await, self.create_node_collector(address))
        else {
            return Vec::new();
        };
        // Measure the clock first, because concurrent requests would inflate the round-trip time.
        let (clock_file, time_zone) = node_collector.collect_clock().await;
        let (log_files, config_file, ports_file, snapshots_file) = join4(
            node_collector.collect_log(time_zone.as_ref()),
            node_collector.collect_config(),
            node_collector.check_ports(),
            node_collector.collect_snapshots(),
        )
        .await;
        itertools::chain!(clock_file, log_files, config_file, ports_file, snapshots_file).collect()
    }

    pub async fn fetch_config(&self, address: &Address) -> Option<String> {
        self.create_node_collector(address)?.collect_config().await?.1
    }

    pub async fn fetch_snapshots(&self, address: &Address) -> Option<CollectedItem> {
        Some(self.create_node_collector(address)?.collect_snapshots().await?.0.item)
    }
}

struct NodeCollector<'a> {
    collector: &'a Collector,
    node: &'a NodeReport,
    command_builder: Option<HostCommandBuilder<'a>>,
}

impl NodeCollector<'_> {
    fn build_file(&self, source: &str, item: CollectedItem, text: Option<String>) -> CollectedFile {
        let (node, name) = (self.node.address.clone(), self.node.get_name().into());
        (CollectionEntry { node, name, source: source.into(), file: None, item }, text)
    }

    fn build_failure(&self, item_name: &str, reason: &str) -> CollectedFile {
        let item = CollectedItem::Unavailable { item_name: item_name.into(), reason: truncate_line(reason, 200) };
        self.build_file(EXEC_SOURCE, item, None)
    }

    async fn send_request(&self, request: TransportRequest) -> anyhow::Result<String> {
        let (timeout, success_status) =
            if request.get_address().is_some() { (NODE_TIMEOUT, STATUS_OK) } else { (HOST_TIMEOUT, 0) };
        match self.collector.connection.transport.send_request(request, timeout).await {
            RequestOutcome::Response { status, body } if status == success_status => Ok(body.to_string()),
            RequestOutcome::Response { status, body } => {
                let reason = body.lines().next_back().unwrap_or("nothing was found; is the server running?");
                Err(anyhow!("failed with status {status}: {reason}"))
            }
            RequestOutcome::Failed(failure) => Err(anyhow!(failure)),
        }
    }

    /// Runs the host command `command_name`, or `default_script`. Returns `None` without a command or a way to run it.
    async fn run_command(&self, command_name: &str, default_script: &str) -> Option<anyhow::Result<String>> {
        Some(match self.command_builder.as_ref()?.build_request(command_name, default_script).transpose()? {
            Ok(request) => self.send_request(request).await,
            Err(reason) => Err(anyhow!("{reason}; give a `{command_name}` command in the cluster file")),
        })
    }

    async fn run_query<T>(&self, query: Option<NodeQuery<T>>) -> Option<T> {
        let NodeQuery(request, parse_response) = query.filter(|_| self.node.view.is_some())?;
        parse_response(&self.send_request(request).await.ok()?)
    }

    async fn measure_clock_offset<T>(
        &self,
        clock_request: impl Future<Output = Option<(UtcTime, T)>>,
    ) -> Option<(ClockOffset, T)> {
        let started_at = self.collector.connection.transport.get_current_time();
        let (remote_time, clock_metadata) = clock_request.await?;
        let half_round_trip = (self.collector.connection.transport.get_current_time() - started_at) / 2;
        let offset_ms = (remote_time - (started_at + half_round_trip)).num_milliseconds();
        let error_ms = half_round_trip.num_milliseconds() + 1;
        Some((ClockOffset { offset_ms, error_ms, time_zone: None }, clock_metadata))
    }

    async fn collect_clock(&self) -> (Option<CollectedFile>, Option<LogTimeZone>) {
        let query = self.collector.system.log_parser.build_clock_query(&self.node.get_endpoint());
        let node_clock = self.measure_clock_offset(async { Some((self.run_query(query).await?, ())) }).await;
        let host_clock = self
            .measure_clock_offset(async {
                hosts::parse_clock_output(&self.run_command("", hosts::CLOCK_SCRIPT).await?.ok()?)
            })
            .await;
        let time_zone = host_clock.as_ref().and_then(|(_, time_zone)| time_zone.clone());
        let preferred_clock =
            node_clock.map(|(clock, ())| (clock, NODE_SOURCE)).or(host_clock.map(|(clock, _)| (clock, EXEC_SOURCE)));
        let build_clock_file = |(clock, source): (ClockOffset, _)| {
            let time_zone = time_zone.as_ref().map(LogTimeZone::to_string);
            self.build_file(source, CollectedItem::ClockOffset(ClockOffset { time_zone, ..clock }), None)
        };
        (preferred_clock.map(build_clock_file), time_zone)
    }

    async fn collect_log(&self, time_zone: Option<&LogTimeZone>) -> Vec<CollectedFile> {
        let log_parser = self.collector.system.log_parser;
        let scan_log = |source, text: &str| {
            let Ok(mut scanner) =
                LogScanner::new(log_parser, &self.collector.alias_index, &self.node.address, time_zone)
            else {
                return self.build_failure("log", "the log parser's patterns are invalid");
            };
            let filtered_text = text
                .lines()
                .filter(|line| log_parser.should_store_line(line))
                .inspect(|line| scanner.scan_line(line))
                .join("\n");
            self.build_file(source, CollectedItem::Log(scanner.into_log()), Some(filtered_text))
        };
        let mut files = match self.run_command(LOGS_COMMAND, &log_parser.build_log_script()).await {
            Some(Ok(text)) if text.trim().is_empty() => {
                vec![self.build_failure("log", "none was found; give a `logs` command in the cluster file")]
            }
            Some(Ok(text)) => {
                let truncation_failure = (text.len() as u64 >= MAX_OUTPUT_BYTES - (1 << 20))
                    .then(|| self.build_failure("end of the log", "the output is too long; attach the file"));
                return [scan_log(EXEC_SOURCE, &text)].into_iter().chain(truncation_failure).collect();
            }
            Some(Err(reason)) => vec![self.build_failure("log", &reason.to_string())],
            None => Vec::new(),
        };
        files.extend(
            self.run_query(log_parser.build_log_query(&self.node.get_endpoint()))
                .await
                .map(|text| scan_log(NODE_SOURCE, &redact::mask_free_text(&text))),
        );
        files
    }

    async fn collect_config(&self) -> Option<CollectedFile> {
        Some(match self.run_command(CONFIG_COMMAND, &self.collector.system.log_parser.build_config_script()).await? {
            Ok(text) => self.build_file(EXEC_SOURCE, CollectedItem::Config, Some(text)),
            Err(reason) => self.build_failure("configuration", &reason.to_string()),
        })
    }

    async fn check_ports(&self) -> Option<CollectedFile> {
        let peers =
            self.collector.list_nodes_by_priority().filter(|peer| peer.address != self.node.address).take(MAX_PEERS);
        let port_checks = peers.flat_map(|peer| {
            let addresses = self.collector.system.log_parser.list_peer_addresses(&peer.profile).into_iter();
            addresses.filter(|address| peer.address.allows_advertised_address(address)).map(|address| PortCheck {
                name: peer.get_name().into(),
                address,
                state: PortState::Unresponsive,
            })
        });
        let port_checks = Some(port_checks.collect_vec()).filter(|port_checks| !port_checks.is_empty())?;
        let script_output = self.run_command("", &hosts::build_port_check_script(&port_checks)).await?;
        Some(match script_output.map(|output| hosts::parse_port_check_output(&port_checks, &output)) {
            Ok(ports) if ports.is_empty() => self.build_failure("port check", "the host lacks bash or timeout"),
            Ok(ports) => self.build_file(EXEC_SOURCE, CollectedItem::Ports { ports }, None),
            Err(reason) => self.build_failure("port check", &reason.to_string()),
        })
    }

    async fn collect_snapshots(&self) -> Option<CollectedFile> {
        let can_list_snapshots = self.collector.system.log_parser.can_list_snapshots()
            && self.node.is_self_reported_leader()
            && self.node.is_in_quorum;
        let source =
            can_list_snapshots.then(|| RecordSource { is_cluster: true, ..RecordSource::from_node(self.node) })?;
        let snapshots_future =
            async { self.collector.connection.store_provider.open_store(&source).await.ok()?.list_snapshots().await };
        let snapshots = tokio::time::timeout(NODE_TIMEOUT, snapshots_future).await.ok()??;
        Some(self.build_file(NODE_SOURCE, CollectedItem::Snapshots { snapshots }, None))
    }
}
