//! Polls all nodes concurrently with the requests that a `ClusterReader` plans, and caches state between polls.

use super::{cluster_file::ClusterFile, connection::IncidentConfig};
use crate::{
    engine::{
        poll::{ClusterReader, PollResult, ScheduledRequest},
        system::SystemAdapter,
    },
    model::{
        address::{Address, Endpoint},
        capture::{Capture, Exchange, PollContext, PollHistory, PollTarget, ProbeRequest, REFERENCE_PROBE},
        diagnosis::{Baseline, Diagnosis},
        records::ContentComparison,
        request::{RequestOutcome, TransportRequest},
        view::NodeStatus,
    },
    transport::Transport,
};
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};
use tokio::task::JoinSet;

pub const DEFAULT_POLL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Poller {
    transport: Arc<dyn Transport>,
    system: &'static SystemAdapter,
    context: PollContext,
    /// Responses about cluster-wide state, keyed by probe and topic, that later polls can reuse.
    response_cache: HashMap<(String, String), Exchange>,
    /// The latest timed-out exchanges of each unresponsive node. Later polls reuse them instead of waiting.
    cached_timeouts: HashMap<Address, Vec<Exchange>>,
    /// One in-flight request per unresponsive node, to detect its recovery.
    liveness_probes: JoinSet<Exchange>,
    probed_addresses: HashSet<Address>,
}

impl Poller {
    pub fn new(
        transport: Arc<dyn Transport>,
        system: &'static SystemAdapter,
        targets: &[Endpoint],
        config: &IncidentConfig,
        poll_timeout: Duration,
    ) -> Self {
        let cluster_file = config.cluster_file.as_ref();
        let context = PollContext {
            system_name: system.spec.name.into(),
            started_at: transport.get_current_time(),
            timeout_ms: poll_timeout.as_millis().try_into().unwrap_or(u64::MAX),
            targets: PollTarget::merge_targets(
                cluster_file.map(ClusterFile::list_poll_targets).unwrap_or_default(),
                targets,
            ),
            declared_membership: cluster_file.map(ClusterFile::get_declared_membership),
            options: config.options.clone(),
            cluster_name: None,
            history: PollHistory::default(),
            content_comparison: None,
            baseline: None,
            connection_options: config.connection_options.clone(),
            sources: Vec::new(),
        };
        let (response_cache, cached_timeouts, liveness_probes, probed_addresses) = Default::default();
        Self { transport, system, context, response_cache, cached_timeouts, liveness_probes, probed_addresses }
    }

    pub async fn poll_cluster(&mut self) -> PollResult {
        self.context.started_at = self.transport.get_current_time();
        self.collect_liveness_probes();
        let mut reader = self.system.poll_protocol.create_reader(&self.context);
        let reference_probe = self.probe_reference();
        let mut exchanges = self.collect_exchanges(reader.as_mut()).await;
        // The reference probe only explains failed requests, so await it only if a request failed.
        if let Some(mut reference_probe) = reference_probe.filter(|_| !exchanges.iter().all(Exchange::is_response)) {
            exchanges.extend(reference_probe.join_next().await.into_iter().flatten());
        }
        let poll = PollResult::from_reader(reader.as_ref(), Capture { context: self.context.clone(), exchanges });
        self.cache_timeouts(&poll);
        self.cache_nodes(&poll.diagnosis);
        self.context.history.observed_since.get_or_insert(self.context.started_at);
        if poll.diagnosis.nodes.iter().any(|node| node.is_in_quorum) {
            self.context.history.leader_observed_at = Some(self.context.started_at);
        }
        poll
    }

    fn probe_reference(&self) -> Option<JoinSet<Exchange>> {
        let address = self.context.connection_options.reference_address.clone()?;
        let endpoint = Endpoint { scheme: self.system.spec.schemes[0].scheme, address: address.clone() };
        let probe_request = ProbeRequest {
            endpoint,
            probe_name: REFERENCE_PROBE.into(),
            request_key: String::new(),
            request: TransportRequest::Connect { address },
        };
        Some(
            [send_request(self.transport.clone(), probe_request, Duration::ZERO, self.context.get_timeout())]
                .into_iter()
                .collect(),
        )
    }

    /// Adds the nodes of `diagnosis` to the poll targets, and caches their profiles for when they are unresponsive.
    pub fn cache_nodes(&mut self, diagnosis: &Diagnosis) {
        self.context.cluster_name = self.context.cluster_name.take().or(diagnosis.cluster_name.clone());
        let targets = &mut self.context.targets;
        let index_by_address: HashMap<Address, usize> =
            targets.iter().enumerate().map(|(index, target)| (target.endpoint.address.clone(), index)).collect();
        for node in diagnosis.nodes.iter().filter(|node| node.status != NodeStatus::Foreign) {
            let index = match index_by_address.get(&node.address) {
                Some(&index) => index,
                // An inferred address that never responded may be wrong. If it is valid, discovery finds it again.
                None if node.status != NodeStatus::Responded => continue,
                None => {
                    targets.push(PollTarget::new(node.get_endpoint(), false));
                    targets.len() - 1
                }
            };
            targets[index].is_load_balancer |= node.status == NodeStatus::Shared;
            let aliases = node.aliases.iter().filter_map(|alias| index_by_address.get(alias).copied());
            for index in aliases.chain([index]) {
                targets[index].cached_profile = Some(node.profile.clone());
            }
        }
    }

    pub fn set_content_comparison(&mut self, content_comparison: Option<ContentComparison>) {
        self.context.content_comparison = content_comparison;
    }

    pub fn set_baseline(&mut self, baseline: Option<Baseline>) {
        self.context.baseline = baseline;
    }

    /// Marks exactly `endpoints` as confirmed stopped or fenced in later polls.
    pub fn mark_endpoints_down(&mut self, endpoints: Vec<Endpoint>) {
        let targets = &mut self.context.targets;
        targets.iter_mut().for_each(|target| target.is_confirmed_down = endpoints.contains(&target.endpoint));
        let new_targets =
            endpoints.into_iter().filter(|endpoint| !targets.iter().any(|target| target.endpoint == *endpoint));
        let new_targets: Vec<PollTarget> = new_targets
            .map(|endpoint| PollTarget { is_confirmed_down: true, ..PollTarget::new(endpoint, true) })
            .collect();
        targets.extend(new_targets);
    }

    async fn collect_exchanges(&mut self, reader: &mut dyn ClusterReader) -> Vec<Exchange> {
        let mut exchanges = Vec::new();
        let mut in_flight_requests = JoinSet::new();
        let mut pending_counts: HashMap<Address, usize> = HashMap::new();
        let mut first_request_times: HashMap<Address, tokio::time::Instant> = HashMap::new();
        let mut response_cache = HashMap::new();
        let started_at = tokio::time::Instant::now();
        let poll_timeout = self.context.get_timeout();
        loop {
            let (mut completed_exchanges, now) = (Vec::new(), tokio::time::Instant::now());
            for scheduled_request in reader.plan_requests() {
                if let Some(cached_exchange) = self.find_cached_exchange(&scheduled_request) {
                    completed_exchanges.push((cached_exchange, scheduled_request.cache_ttl.is_some()));
                    continue;
                }
                // All requests to a node share one `poll_timeout`. With discovery, a poll takes at most twice that.
                let address = scheduled_request.probe_request.endpoint.address.clone();
                let first_requested_at =
                    *first_request_times.entry(address.clone()).or_insert(now.min(started_at + poll_timeout));
                let timeout = (first_requested_at + poll_timeout)
                    .saturating_duration_since(now + scheduled_request.delay)
                    .min(scheduled_request.max_wait);
                *pending_counts.entry(address).or_default() += 1;
                let should_cache = scheduled_request.cache_ttl.is_some();
                let exchange = send_request(
                    self.transport.clone(),
                    scheduled_request.probe_request,
                    scheduled_request.delay,
                    timeout,
                );
                in_flight_requests.spawn(async move { (exchange.await, should_cache) });
            }
            if completed_exchanges.is_empty() {
                if !pending_counts
                    .iter()
                    .any(|(address, &pending_count)| pending_count > 0 && reader.is_response_pending(address))
                {
                    break;
                }
                let Some(first_result) = in_flight_requests.join_next().await else { break };
                let finished_results =
                    std::iter::once(first_result).chain(std::iter::from_fn(|| in_flight_requests.try_join_next()));
                completed_exchanges.extend(finished_results.flatten());
                for (exchange, _) in &completed_exchanges {
                    pending_counts
                        .entry(exchange.probe_request.endpoint.address.clone())
                        .and_modify(|pending_count| *pending_count -= 1);
                }
            }
            for (exchange, should_cache) in completed_exchanges {
                reader.ingest_exchange(exchanges.len(), &exchange);
                if should_cache && matches!(exchange.outcome, RequestOutcome::Response { status: 200, .. }) {
                    response_cache.insert(get_cache_key(&exchange.probe_request), exchange.clone());
                }
                exchanges.push(exchange);
            }
        }
        self.response_cache = response_cache;
        exchanges
    }

    /// Returns a cached response or timeout for `scheduled_request`, with its original timestamp.
    fn find_cached_exchange(&mut self, scheduled_request: &ScheduledRequest) -> Option<Exchange> {
        let probe_request = &scheduled_request.probe_request;
        if let Some(max_age) = scheduled_request.cache_ttl {
            let cached_exchange = self.response_cache.remove(&get_cache_key(probe_request))?;
            return (self.context.started_at - cached_exchange.sent_at)
                .to_std()
                .is_ok_and(|age| age < max_age)
                .then_some(cached_exchange);
        }
        let timed_out_exchanges = self.cached_timeouts.get(&probe_request.endpoint.address)?;
        let cached_exchange = timed_out_exchanges
            .iter()
            .find(|exchange| exchange.probe_request.probe_name == probe_request.probe_name)?
            .clone();
        if self.probed_addresses.insert(probe_request.endpoint.address.clone()) {
            self.liveness_probes.spawn(send_request(
                self.transport.clone(),
                probe_request.clone(),
                Duration::ZERO,
                self.context.get_timeout(),
            ));
        }
        Some(cached_exchange)
    }

    fn collect_liveness_probes(&mut self) {
        for probe_exchange in std::iter::from_fn(|| self.liveness_probes.try_join_next()).flatten() {
            let address = probe_exchange.probe_request.endpoint.address.clone();
            self.probed_addresses.remove(&address);
            if !probe_exchange.outcome.is_timeout() {
                self.cached_timeouts.remove(&address);
            } else if let Some(timed_out_exchanges) = self.cached_timeouts.get_mut(&address) {
                timed_out_exchanges.retain(|cached_exchange| {
                    cached_exchange.probe_request.probe_name != probe_exchange.probe_request.probe_name
                });
                timed_out_exchanges.push(probe_exchange);
            }
        }
    }

    fn cache_timeouts(&mut self, poll: &PollResult) {
        self.cached_timeouts.clear();
        let exchanges = &poll.capture.exchanges;
        for exchange in exchanges.iter().filter(|exchange| exchange.outcome.is_timeout()) {
            self.cached_timeouts
                .entry(exchange.probe_request.endpoint.address.clone())
                .or_default()
                .push(exchange.clone());
        }
        for exchange in exchanges
            .iter()
            .filter(|exchange| !exchange.outcome.is_timeout() && exchange.sent_at >= self.context.started_at)
        {
            self.cached_timeouts.remove(&exchange.probe_request.endpoint.address);
        }
    }
}

fn get_cache_key(probe_request: &ProbeRequest) -> (String, String) {
    (probe_request.probe_name.clone(), probe_request.request_key.clone())
}

fn send_request(
    transport: Arc<dyn Transport>,
    probe_request: ProbeRequest,
    delay: Duration,
    timeout: Duration,
) -> impl Future<Output = Exchange> {
    // Opening thousands of connections delays this task, so the queueing time is deducted from `timeout`.
    let queued_at = tokio::time::Instant::now();
    async move {
        let timeout = timeout.saturating_sub(queued_at.elapsed().min(timeout / 4));
        if !delay.is_zero() {
            transport.sleep_for(delay).await;
        }
        let sent_at = transport.get_current_time();
        let outcome = transport.send_request(probe_request.request.clone(), timeout).await;
        let latency_ms = (transport.get_current_time() - sent_at).num_milliseconds().try_into().unwrap_or(0);
        Exchange { probe_request, sent_at, latency_ms, outcome }
    }
}
