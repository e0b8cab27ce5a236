//! Collects the responses of one poll.

use super::{
    endpoint_responses::{EndpointResponses, NodeStateResponse, parse_response},
    facts::EsFacts,
    planner::{MAX_NODE_COUNT, PlannerState},
    replies::{EsClusterHealth, EsClusterSettings, EsClusterState, EsDanglingResponse, EsNodeInfo, EsNodesResponse},
    requests::EsProbe,
};
use crate::{
    engine::poll::{ClusterReader, ScheduledRequest},
    model::{
        address::{Address, Endpoint},
        capture::{Exchange, PollContext, PollTarget},
        view::ClusterView,
    },
    systems::{
        common::get_known_cluster_name,
        response::{ParsedResponse, ResponseError, reject_oversized_response},
    },
};
use itertools::Itertools;
use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

/// Responses that are identical on all nodes with the same state or leader term key, stored by that key. One request
/// per key keeps the transferred bytes linear in the cluster size.
pub struct EsSharedResponses<T>(BTreeMap<String, Result<ParsedResponse<T>, ResponseError>>);

impl<T> Default for EsSharedResponses<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> EsSharedResponses<T> {
    pub fn get_response(&self, key: &str) -> Option<&ParsedResponse<T>> {
        self.0.get(key)?.as_ref().ok()
    }

    pub fn get_value(&self, key: &str) -> Option<&T> {
        self.get_response(key).map(|parsed_response| &parsed_response.value)
    }

    pub fn get_error(&self, key: &str) -> Option<&ResponseError> {
        self.0.get(key)?.as_ref().err()
    }

    pub fn has_result(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn list_values(&self) -> impl Iterator<Item = &T> {
        self.0.values().flatten().map(|parsed_response| &parsed_response.value)
    }
}

impl<T: serde::de::DeserializeOwned> EsSharedResponses<T> {
    fn ingest_exchange(&mut self, exchange_index: usize, exchange: &Exchange) {
        self.0.insert(exchange.probe_request.request_key.clone(), parse_response(exchange_index, exchange, Ok));
    }
}

/// Whether `address` is a hosted service. Its proxy may always select the same node, so probes cannot detect it.
pub fn is_hosted_service(address: &Address) -> bool {
    const HOSTED_DOMAINS: [&str; 6] =
        [".es.amazonaws.com", ".aoss.amazonaws.com", ".on.aws", ".found.io", ".cloud.es.io", ".elastic-cloud.com"];
    HOSTED_DOMAINS.iter().any(|domain| address.format_host().ends_with(domain))
}

#[derive(Default)]
pub struct EsReader {
    pub timeout: Duration,
    known_cluster_name: Option<String>,
    pub endpoints: Vec<EndpointResponses>,
    index_by_address: HashMap<Address, usize>,
    pub members: EsSharedResponses<EsClusterState>,
    pub settings: EsSharedResponses<EsClusterSettings>,
    pub indices: EsSharedResponses<EsClusterState>,
    pub health: EsSharedResponses<EsClusterHealth>,
    pub dangling_indices: EsSharedResponses<EsDanglingResponse>,
    pub addresses: EsSharedResponses<EsNodesResponse<EsNodeInfo>>,
    /// Exchange indices of the responses that were rejected for listing too many members.
    pub oversized_exchange_indices: Vec<usize>,
    pub planner_state: PlannerState,
}

impl EsReader {
    pub fn new(context: &PollContext) -> Self {
        let known_cluster_name = get_known_cluster_name(context);
        let mut reader = Self { timeout: context.get_timeout(), known_cluster_name, ..Self::default() };
        for target in &context.targets {
            let endpoint_index = reader.get_or_insert_endpoint(&target.endpoint);
            reader.endpoints[endpoint_index].target = PollTarget {
                is_load_balancer: target.is_load_balancer || is_hosted_service(&target.endpoint.address),
                ..target.clone()
            };
        }
        reader
    }

    /// Returns the index of `endpoint` in `self.endpoints`, and inserts it if it is new.
    pub fn get_or_insert_endpoint(&mut self, endpoint: &Endpoint) -> usize {
        *self.index_by_address.entry(endpoint.address.clone()).or_insert_with(|| {
            self.endpoints.push(EndpointResponses::new(PollTarget::new(endpoint.clone(), false)));
            self.endpoints.len() - 1
        })
    }

    pub fn find_endpoint_index(&self, address: &Address) -> Option<usize> {
        self.index_by_address.get(address).copied()
    }

    pub fn build_facts(&self, response: NodeStateResponse) -> EsFacts {
        EsFacts::from_response(response, self.settings.get_value(&response.get_state_key()))
    }

    pub fn is_cluster_forced(&self, response: NodeStateResponse) -> Option<bool> {
        self.settings
            .get_response(&response.get_state_key())
            .filter(|_| response.get_cluster_uuid().is_none() || response.is_state_loaded())
            .map(|parsed_response| parsed_response.value.get_value("cluster.metadata.unsafe-bootstrap") == Some("true"))
    }

    /// Returns the declared or cached cluster name, or else the first reported one, preferring user-supplied nodes.
    pub fn get_cluster_name(&self) -> Option<&String> {
        let sorted_endpoints = self.endpoints.iter().sorted_by_key(|endpoint| !endpoint.target.is_user_supplied);
        self.known_cluster_name.as_ref().or_else(|| {
            sorted_endpoints
                .filter_map(EndpointResponses::get_identity)
                .find_map(|identity| identity.cluster_name.as_ref())
        })
    }

    /// Lists one response per process of this cluster, sorted by address. If a process responds at two addresses, its
    /// published address is kept, since the other may be a proxy.
    pub fn list_responses(&self) -> Vec<NodeStateResponse<'_>> {
        let cluster_name = self.get_cluster_name();
        let cluster_responses = self
            .endpoints
            .iter()
            .filter_map(EndpointResponses::get_state_response)
            .filter(|response| Some(&response.state.cluster_name) == cluster_name);
        let sorted_responses = cluster_responses.sorted_by_key(|response| {
            (
                !response.endpoint.is_direct_endpoint(),
                !response.endpoint.target.is_user_supplied,
                response.endpoint.get_address(),
            )
        });
        sorted_responses
            .unique_by(NodeStateResponse::get_process_key)
            .sorted_by_key(|response| response.endpoint.get_address())
            .collect()
    }
}

impl ClusterReader for EsReader {
    fn plan_requests(&mut self) -> Vec<ScheduledRequest> {
        self.schedule_requests()
    }

    fn ingest_exchange(&mut self, exchange_index: usize, exchange: &Exchange) {
        let Some(probe) = EsProbe::from_name(&exchange.probe_request.probe_name) else { return };
        let is_member_list = !matches!(
            probe,
            EsProbe::Indices | EsProbe::Settings | EsProbe::Dangling | EsProbe::Shards | EsProbe::ShardsConfirmation
        );
        let rejection = reject_oversized_response(exchange, MAX_NODE_COUNT * 40).filter(|_| is_member_list);
        self.oversized_exchange_indices.extend(rejection.as_ref().map(|_| exchange_index));
        let exchange = rejection.as_ref().unwrap_or(exchange);
        match probe {
            EsProbe::Members => self.members.ingest_exchange(exchange_index, exchange),
            EsProbe::Settings => self.settings.ingest_exchange(exchange_index, exchange),
            EsProbe::Indices => self.indices.ingest_exchange(exchange_index, exchange),
            EsProbe::Health => self.health.ingest_exchange(exchange_index, exchange),
            EsProbe::Dangling => self.dangling_indices.ingest_exchange(exchange_index, exchange),
            EsProbe::Addresses => self.addresses.ingest_exchange(exchange_index, exchange),
            _ => {
                let endpoint_index = self.get_or_insert_endpoint(&exchange.probe_request.endpoint);
                self.endpoints[endpoint_index].ingest_exchange(probe, exchange_index, exchange);
            }
        }
        self.planner_state.record_response(probe, self.find_endpoint_index(&exchange.probe_request.endpoint.address));
    }

    fn is_response_pending(&self, address: &Address) -> bool {
        !self.planner_state.redundant_addresses.contains(address)
    }

    fn build_view(&self) -> ClusterView {
        super::view::build_cluster_view(self)
    }
}
