//! Schedules the next requests of a poll from the responses received so far.

use super::{
    capabilities::EsCapability,
    discovery,
    endpoint_responses::{EndpointResponses, NodeStateResponse},
    reader::{EsReader, is_hosted_service},
    replicas,
    requests::EsProbe,
};
use crate::{
    engine::poll::ScheduledRequest,
    model::{address::Address, capture::ProbeRequest, request::TransportRequest},
    systems::{endpoint_table::IDENTITY_PROBE_COUNT, response::get_response},
};
use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

/// Limit on the endpoints of one poll. It exceeds the size of the largest real clusters.
pub const MAX_NODE_COUNT: usize = 5_000;
/// The link check fans out to every member, so it runs only on masters and on this many nodes per side.
const MAX_LINK_CHECKERS_PER_SIDE: usize = 9;
/// Delay between the two confirmation reads, in which a refresh or failover in progress can finish.
const CONFIRMATION_DELAY: Duration = Duration::from_millis(300);
const STATE_CACHE_TTL: Duration = Duration::from_secs(60);
/// Index and dangling index lists can change within a term, but are the most expensive reads for an overloaded node.
const INDEX_LIST_CACHE_TTL: Duration = Duration::from_secs(15);

/// Scheduling state. It must not affect the `ClusterView`.
#[derive(Default)]
pub struct PlannerState {
    /// The endpoint index (`None` for a cluster-wide probe), probe and topic of each request.
    sent_requests: HashSet<(Option<usize>, EsProbe, String)>,
    probed_endpoint_count: usize,
    changed_endpoints: BTreeSet<usize>,
    should_run_discovery: bool,
    link_checker_counts: HashMap<String, usize>,
    pending_shard_read_count: usize,
    has_shard_updates: bool,
    /// Discovered addresses of nodes that have since responded at another address.
    pub redundant_addresses: HashSet<Address>,
    queued_requests: Vec<ScheduledRequest>,
}

impl PlannerState {
    pub fn record_response(&mut self, probe: EsProbe, endpoint_index: Option<usize>) {
        self.changed_endpoints.extend(endpoint_index);
        match probe {
            EsProbe::Shards => {
                self.pending_shard_read_count = self.pending_shard_read_count.saturating_sub(1);
                self.has_shard_updates = true;
            }
            EsProbe::Indices => self.has_shard_updates = true,
            EsProbe::Root
            | EsProbe::Info
            | EsProbe::State
            | EsProbe::Identity
            | EsProbe::Members
            | EsProbe::Addresses => self.should_run_discovery = true,
            _ => {}
        }
    }
}

/// Queues requests to one endpoint, each at most once.
struct EsRequestScheduler<'a> {
    state: &'a mut PlannerState,
    endpoint_index: usize,
    responses: &'a EndpointResponses,
    timeout: Duration,
}

impl EsRequestScheduler<'_> {
    fn schedule_node_probe(&mut self, probe: EsProbe, topic: &str) -> Option<&mut ScheduledRequest> {
        self.enqueue_request(Some(self.endpoint_index), probe, topic.into())
    }

    fn schedule_shared_probe(&mut self, probe: EsProbe, key: String, cache_ttl: Option<Duration>) {
        if let Some(scheduled_request) = self.enqueue_request(None, probe, key) {
            scheduled_request.cache_ttl = cache_ttl;
        }
    }

    fn enqueue_request(
        &mut self,
        endpoint_index: Option<usize>,
        probe: EsProbe,
        topic: String,
    ) -> Option<&mut ScheduledRequest> {
        if !self.state.sent_requests.insert((endpoint_index, probe, topic.clone())) {
            return None;
        }
        self.state.pending_shard_read_count += usize::from(probe == EsProbe::Shards);
        let endpoint = self.responses.target.endpoint.clone();
        let request = TransportRequest::new_http_get(&endpoint, probe.format_path(self.timeout));
        let probe_request = ProbeRequest { endpoint, probe_name: probe.get_name().into(), request_key: topic, request };
        self.state.queued_requests.push(probe_request.into());
        self.state.queued_requests.last_mut()
    }

    fn schedule_dependent_probes(&mut self, cluster_name: Option<&String>) {
        let endpoint = self.responses;
        if endpoint.get_identity().is_some() && !endpoint.is_direct_endpoint() {
            for attempt_number in 1..=IDENTITY_PROBE_COUNT {
                self.schedule_node_probe(EsProbe::Identity, &attempt_number.to_string());
            }
        }
        if endpoint.is_shared_endpoint()
            && endpoint.get_identity().is_some()
            && !is_hosted_service(endpoint.get_address())
        {
            self.schedule_shared_probe(EsProbe::Addresses, endpoint.get_address().to_string(), None);
        }
        if let Some(response) =
            endpoint.get_state_response().filter(|response| Some(&response.state.cluster_name) == cluster_name)
        {
            self.schedule_state_probes(response);
            self.schedule_link_probes(response);
            self.schedule_shard_probes(response);
        }
    }

    fn schedule_state_probes(&mut self, response: NodeStateResponse) {
        self.schedule_shared_probe(EsProbe::Members, response.get_state_key(), Some(STATE_CACHE_TTL));
        self.schedule_shared_probe(EsProbe::Settings, response.get_state_key(), Some(STATE_CACHE_TTL));
        self.schedule_shared_probe(EsProbe::Indices, response.get_leader_term_key(), Some(INDEX_LIST_CACHE_TTL));
        if response.state.get_master().is_some() {
            self.schedule_shared_probe(EsProbe::Health, response.get_leader_term_key(), None);
        }
        // `_dangling` fans out without a timeout, so it is sent only to a node that just reached every member. On a
        // node that has not loaded its state, it lists the indices on that node's own disk.
        let is_fully_connected =
            response.endpoint.get_links().is_some_and(|links| links.value.values().all(|&is_reachable| is_reachable));
        if response.has_capability(EsCapability::DanglingIndicesApi)
            && is_fully_connected
            && (response.state.get_master().is_some() || !response.is_state_loaded())
        {
            self.schedule_shared_probe(EsProbe::Dangling, response.get_leader_term_key(), Some(INDEX_LIST_CACHE_TTL));
        }
    }

    fn schedule_link_probes(&mut self, response: NodeStateResponse) {
        // Without a failure list, no failed link is known that could trigger a retry, so start with its longer timeout.
        let probe =
            if response.has_capability(EsCapability::NodeFailureList) { EsProbe::Links } else { EsProbe::LinksRetry };
        let checker_count = self.state.link_checker_counts.get(&response.get_leader_term_key()).copied().unwrap_or(0);
        let should_probe =
            checker_count < MAX_LINK_CHECKERS_PER_SIDE || response.state.get_master() == Some(response.id);
        if should_probe && self.schedule_node_probe(probe, "").is_some() {
            self.state.link_checker_counts.insert(response.get_leader_term_key(), checker_count + 1);
        }
        // Retry, so that one slow response does not give a healthy cluster the verdict `unsettled`.
        let has_failed_link = get_response(&response.endpoint.links)
            .is_some_and(|links| links.value.values().any(|&is_reachable| !is_reachable));
        if has_failed_link && response.state.get_master().is_some() {
            self.schedule_node_probe(EsProbe::LinksRetry, "");
        }
    }

    fn schedule_shard_probes(&mut self, response: NodeStateResponse) {
        if response.node_info.is_data_node() {
            self.schedule_node_probe(EsProbe::Shards, "1");
        }
        if get_response(&response.endpoint.shard_samples[0]).is_some_and(|first_sample| !first_sample.value.is_empty())
        {
            self.schedule_node_probe(EsProbe::Shards, "2");
        }
        if get_response(&response.endpoint.shard_samples[2]).is_some()
            && let Some(scheduled_request) = self.schedule_node_probe(EsProbe::ShardsConfirmation, "2")
        {
            scheduled_request.delay = CONFIRMATION_DELAY;
        }
    }
}

impl EsReader {
    pub fn schedule_requests(&mut self) -> Vec<ScheduledRequest> {
        let mut state = std::mem::take(&mut self.planner_state);
        let cluster_name = self.get_cluster_name().cloned();
        for endpoint_index in std::mem::take(&mut state.changed_endpoints) {
            self.create_scheduler(&mut state, endpoint_index).schedule_dependent_probes(cluster_name.as_ref());
        }
        if std::mem::take(&mut state.should_run_discovery) {
            self.run_discovery(&mut state);
        }
        if state.pending_shard_read_count == 0 && std::mem::take(&mut state.has_shard_updates) {
            for endpoint_index in
                replicas::list_candidate_nodes(self).iter().filter_map(|address| self.find_endpoint_index(address))
            {
                self.create_scheduler(&mut state, endpoint_index).schedule_node_probe(EsProbe::ShardsConfirmation, "1");
            }
        }
        for endpoint_index in
            std::mem::replace(&mut state.probed_endpoint_count, self.endpoints.len())..self.endpoints.len()
        {
            let mut scheduler = self.create_scheduler(&mut state, endpoint_index);
            for probe in [EsProbe::State, EsProbe::Info, EsProbe::Root] {
                scheduler.schedule_node_probe(probe, "");
            }
        }
        let queued_requests = std::mem::take(&mut state.queued_requests);
        self.planner_state = state;
        queued_requests
    }

    fn create_scheduler<'a>(&'a self, state: &'a mut PlannerState, endpoint_index: usize) -> EsRequestScheduler<'a> {
        EsRequestScheduler { state, endpoint_index, responses: &self.endpoints[endpoint_index], timeout: self.timeout }
    }

    fn run_discovery(&mut self, state: &mut PlannerState) {
        let discovery_result = discovery::discover_endpoints(self);
        for (address, state_key) in discovery_result.address_requests {
            if let Some(endpoint_index) = self.find_endpoint_index(&address) {
                self.create_scheduler(state, endpoint_index).schedule_shared_probe(EsProbe::Addresses, state_key, None);
            }
        }
        state.redundant_addresses.clear();
        for (address, candidate) in discovery_result.candidates {
            match self.find_endpoint_index(&address).map(|endpoint_index| &self.endpoints[endpoint_index]) {
                Some(endpoint)
                    if candidate.has_responded
                        && !endpoint.target.is_user_supplied
                        && endpoint.get_identity().is_none() =>
                {
                    state.redundant_addresses.insert(address);
                }
                None if !candidate.has_responded && self.endpoints.len() < MAX_NODE_COUNT => {
                    self.get_or_insert_endpoint(&candidate.endpoint);
                }
                _ => {}
            }
        }
    }
}
