//! The endpoints of one poll, their responses, and the queue of requests to send.

use super::response::ResponseError;
use crate::{
    engine::poll::ScheduledRequest,
    model::{
        address::{Address, Endpoint, Scheme},
        capture::{PollContext, PollTarget, ProbeRequest},
        request::TransportRequest,
        view::{ClusterNode, NodeProfile, NodeStatus, SystemFacts},
    },
};
use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

/// Far above the size of any fully replicated cluster.
const MAX_NODES: usize = 255;
/// The maximum number of items or lines in a response that lists members.
pub const MAX_LIST_LENGTH: usize = MAX_NODES * 40;
/// The delay before a confirmation read, long enough for an in-flight write to be applied.
pub const CONFIRMATION_DELAY: Duration = Duration::from_millis(300);
/// The number of identity requests that detect a load balancer at an address that the node does not advertise.
pub const IDENTITY_PROBE_COUNT: usize = 6;

pub struct EndpointEntry<T> {
    pub target: PollTarget,
    pub responses: T,
}

impl<T> EndpointEntry<T> {
    pub fn get_address(&self) -> &Address {
        &self.target.endpoint.address
    }

    pub fn build_node(&self, profile: NodeProfile, status: NodeStatus) -> ClusterNode {
        ClusterNode {
            is_user_supplied: self.target.is_user_supplied,
            is_confirmed_down: self.target.is_confirmed_down,
            ..ClusterNode::new(self.get_address().clone(), self.target.endpoint.scheme, profile, status)
        }
    }

    pub fn build_unresponsive_node(&self, profile: NodeProfile, error: &ResponseError) -> ClusterNode {
        ClusterNode {
            error_message: Some(error.message.clone()),
            exchange_indices: vec![error.exchange_index],
            ..self.build_node(profile, error.status)
        }
    }

    /// Builds the node for a load balancer's address. It has no vote, and blank facts of type `F`.
    pub fn build_shared_node<F: SystemFacts>(&self, error_message: &str) -> ClusterNode {
        let profile = NodeProfile {
            name: self.get_address().to_string(),
            can_vote: Some(false),
            facts: F::default().into_map(),
            ..NodeProfile::default()
        };
        ClusterNode { error_message: Some(error_message.into()), ..self.build_node(profile, NodeStatus::Shared) }
    }

    pub fn parse_cached_facts<F: SystemFacts>(&self) -> F {
        self.target.cached_profile.as_ref().map(|profile| F::from_map(&profile.facts)).unwrap_or_default()
    }

    /// Returns the name from the cluster file, or else the host, with the port unless it is `default_port`.
    pub fn get_name(&self, default_port: u16) -> String {
        let address = self.get_address();
        let format_address = || if address.port == default_port { address.format_host() } else { address.to_string() };
        self.target.cached_profile.as_ref().map_or_else(format_address, |profile| profile.name.clone())
    }
}

pub struct EndpointTable<T>(BTreeMap<Address, EndpointEntry<T>>);

impl<T: Default> EndpointTable<T> {
    pub fn new(context: &PollContext) -> Self {
        let create_entry = |target: &PollTarget| EndpointEntry { target: target.clone(), responses: T::default() };
        Self(context.targets.iter().map(|target| (target.endpoint.address.clone(), create_entry(target))).collect())
    }

    /// Returns the responses of `endpoint`, inserting an empty entry if it is new.
    pub fn get_or_insert_responses(&mut self, endpoint: &Endpoint) -> &mut T {
        let create_entry =
            || EndpointEntry { target: PollTarget::new(endpoint.clone(), false), responses: T::default() };
        &mut self.0.entry(endpoint.address.clone()).or_insert_with(create_entry).responses
    }

    /// Returns the responses of the node that `request` concerns, and the rest of its topic. A request to another
    /// port of a node has the topic `ADDRESS REST`, where `ADDRESS` is the node's client address.
    pub fn get_owner_responses<'a>(&mut self, request: &'a ProbeRequest, scheme: Scheme) -> Option<(&mut T, &'a str)> {
        let (address, topic) = match request.request_key.split_once(' ') {
            Some((owner, topic)) => (owner.parse().ok()?, topic),
            None => (request.endpoint.address.clone(), request.request_key.as_str()),
        };
        Some((self.get_or_insert_responses(&Endpoint { scheme, address }), topic))
    }

    /// Adds `address` if `advertiser` is allowed to advertise it and the table has fewer than `MAX_NODES` entries.
    pub fn add_discovered_address(&mut self, advertiser: &Endpoint, address: Address) {
        if self.0.len() < MAX_NODES && advertiser.address.allows_advertised_address(&address) {
            self.get_or_insert_responses(&Endpoint { scheme: advertiser.scheme, address });
        }
    }

    pub fn get_entry(&self, address: &Address) -> Option<&EndpointEntry<T>> {
        self.0.get(address)
    }

    /// Iterates in address order.
    pub fn iter_entries(&self) -> impl Iterator<Item = &EndpointEntry<T>> + Clone {
        self.0.values()
    }
}

/// Queues each request at most once.
#[derive(Default)]
pub struct RequestQueue {
    queued_keys: HashSet<(Address, String, String)>,
    pending_requests: Vec<ScheduledRequest>,
}

impl RequestQueue {
    pub fn enqueue_request(
        &mut self,
        endpoint: &Endpoint,
        probe: &str,
        topic: &str,
        build_request: impl FnOnce() -> TransportRequest,
    ) -> Option<&mut ScheduledRequest> {
        if !self.queued_keys.insert((endpoint.address.clone(), probe.into(), topic.into())) {
            return None;
        }
        let probe_request = ProbeRequest {
            endpoint: endpoint.clone(),
            probe_name: probe.into(),
            request_key: topic.into(),
            request: build_request(),
        };
        self.pending_requests.push(probe_request.into());
        self.pending_requests.last_mut()
    }

    pub fn take_pending_requests(&mut self) -> Vec<ScheduledRequest> {
        std::mem::take(&mut self.pending_requests)
    }
}
