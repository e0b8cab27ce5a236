//! Collects the responses of one poll, and schedules the next requests.

use super::{
    CLIENT_PORT, PEER_PORT, SCHEME,
    capabilities::EtcdCapability,
    cluster::EtcdCluster,
    facts::EtcdFacts,
    gateway::{ALL_KEYS, HASH_PATH, RANGE_PATH, STATUS_PATH, TXN_PATH, build_post_request},
    histories,
    messages::HashKvResponse,
    metrics::{self, EtcdHeaderResponse, EtcdRaftMetrics},
    replies::{
        self, EtcdCountResponse, EtcdFlags, EtcdId, EtcdMemberConfig, EtcdMemberList, EtcdMemberStatus, EtcdParseError,
    },
};
use crate::{
    engine::poll::{ClusterReader, ScheduledRequest},
    model::{
        address::{Address, Endpoint},
        capture::{Exchange, PollContext},
        request::{HttpMethod, HttpRequest, TransportRequest},
        view::{ClusterView, NodeId, NodeStatus},
    },
    systems::{
        endpoint_table::{CONFIRMATION_DELAY, EndpointEntry, EndpointTable, IDENTITY_PROBE_COUNT, RequestQueue},
        response::{
            ParsedResponse, ResponseState, get_error, get_response, get_value, limit_member_list, parse_exchange,
        },
    },
};
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// Short timeout for the peer port, which a firewall often blocks.
const PEER_TIMEOUT: Duration = Duration::from_millis(600);
/// Delay between two reads of peer traffic. A follower responds to each heartbeat, by default every 100 ms.
const TRAFFIC_SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
const STATUS_TOPICS: [&str; 3] = ["", "again", "confirming"];

#[derive(Default)]
pub struct EtcdResponses {
    /// Two initial reads, and a confirmation read if the revisions suggest a divergence.
    pub status_samples: [ResponseState<EtcdMemberStatus>; 3],
    pub members: ResponseState<EtcdMemberList>,
    /// The member list from the peer port. Requested only if `members` was denied.
    pub peer_port_members: ResponseState<Vec<EtcdMemberConfig>>,
    /// Requested only if the status was denied.
    pub raft_metrics: ResponseState<EtcdRaftMetrics>,
    pub flags: ResponseState<EtcdFlags>,
    pub key_count: ResponseState<EtcdCountResponse>,
    /// Two samples of the bytes received from each peer.
    pub received_bytes: [ResponseState<BTreeMap<NodeId, f64>>; 2],
    /// Process start time. Requested only if another address responds with the same cluster id and member id.
    pub start_time: ResponseState<String>,
    /// Keyed by revision.
    pub hashes: BTreeMap<u64, ResponseState<HashKvResponse>>,
    /// The ids of all members that have responded at this address.
    pub responding_ids: BTreeSet<EtcdId>,
    pub latency_ms: Option<u64>,
}

impl EtcdResponses {
    /// Replaces the denied status of a member without a leader with one from its metrics and `response`.
    fn ingest_header(&mut self, response: ParsedResponse<EtcdHeaderResponse>) {
        let Some(raft_metrics) = get_value(&self.raft_metrics) else { return };
        let ParsedResponse { value: EtcdHeaderResponse { header }, exchange_index, sent_at, received_at } = response;
        self.responding_ids.extend([raft_metrics.member_id, header.store_header.member_id]);
        if let Some(value) = raft_metrics.build_leaderless_status(&header) {
            self.status_samples[0] = Some(Ok(ParsedResponse { value, exchange_index, sent_at, received_at }));
        }
    }

    /// Keeps the first list that has this member's id at the address that responded, which may have been a guess.
    fn ingest_peer_port_members(&mut self, exchange_index: usize, exchange: &Exchange) {
        let member_id = get_value(&self.status_samples[0]).map(|status| status.header.member_id);
        let is_local_config = |config: &EtcdMemberConfig| {
            Some(config.id) == member_id
                && config.list_peer_endpoints().any(|peer| peer.address == exchange.probe_request.endpoint.address)
        };
        let parse_members = |status, body: &str| {
            let configs: Vec<EtcdMemberConfig> = replies::parse_response(status, body)?;
            configs.iter().any(is_local_config).then_some(configs).ok_or(EtcdParseError::WrongPeerPort)
        };
        if get_value(&self.peer_port_members).is_none() {
            self.peer_port_members = Some(parse_exchange(exchange_index, exchange, parse_members));
        }
    }
}

fn is_denied<T>(response_state: &ResponseState<T>) -> bool {
    get_error(response_state).is_some_and(|error| error.status == NodeStatus::Denied)
}

pub type EtcdMember = EndpointEntry<EtcdResponses>;

pub struct EtcdReader {
    pub endpoints: EndpointTable<EtcdResponses>,
    queue: RequestQueue,
}

impl EtcdReader {
    pub fn new(context: &PollContext) -> Self {
        Self { endpoints: EndpointTable::new(context), queue: RequestQueue::default() }
    }
}

struct EtcdRequestScheduler<'a> {
    queue: &'a mut RequestQueue,
    member: &'a EtcdMember,
}

impl EtcdRequestScheduler<'_> {
    fn schedule_post_request(
        &mut self,
        probe: &str,
        topic: &str,
        path: &str,
        body: Value,
    ) -> Option<&mut ScheduledRequest> {
        let endpoint = &self.member.target.endpoint;
        self.queue.enqueue_request(endpoint, probe, topic, || {
            TransportRequest::Http(build_post_request(endpoint, path, &body))
        })
    }

    fn schedule_status_request(&mut self, probe: &str, topic: &str) -> Option<&mut ScheduledRequest> {
        self.schedule_post_request(probe, topic, STATUS_PATH, json!({}))
    }

    fn schedule_get_request(&mut self, probe: &str, path: &str) -> Option<&mut ScheduledRequest> {
        let endpoint = &self.member.target.endpoint;
        self.queue.enqueue_request(endpoint, probe, "", || TransportRequest::new_http_get(endpoint, path))
    }

    /// Schedules a GET request to `peer_endpoint`, which never receives the credentials.
    fn schedule_peer_request(
        &mut self,
        peer_endpoint: &Endpoint,
        probe: &str,
        topic: &str,
        path: &str,
        body: Option<String>,
    ) -> Option<&mut ScheduledRequest> {
        let request = HttpRequest::new(peer_endpoint, HttpMethod::Get, path, body);
        let topic = format!("{} {topic}", self.member.get_address());
        self.queue.enqueue_request(peer_endpoint, probe, &topic, || {
            TransportRequest::Http(HttpRequest { is_anonymous: true, ..request })
        })
    }

    /// Newer releases require a login for the status and the member list, and a login requires a leader.
    fn schedule_anonymous_probes(&mut self, cluster: &EtcdCluster) {
        let (endpoint, responses) = (&self.member.target.endpoint, &self.member.responses);
        if is_denied(&responses.status_samples[0]) {
            self.schedule_get_request("raft-metrics", "/metrics");
        }
        if get_value(&responses.raft_metrics).is_some_and(|raft_metrics| !raft_metrics.has_leader) {
            // A transaction without operations is a local read of no key, so it needs no permission.
            self.queue.enqueue_request(endpoint, "header", "", || {
                TransportRequest::Http(HttpRequest {
                    is_anonymous: true,
                    ..build_post_request(endpoint, TXN_PATH, &json!({}))
                })
            });
        }
        if is_denied(&responses.members) && responses.flags.is_some() && responses.peer_port_members.is_none() {
            let peer_urls = EtcdFacts::from_member(self.member, cluster).peer_urls;
            let mut known_endpoints = peer_urls.iter().filter_map(|url| replies::parse_endpoint(url));
            let guess_endpoint = || {
                let port = endpoint.address.port.checked_add(PEER_PORT - CLIENT_PORT)?;
                Some(Endpoint { scheme: endpoint.scheme, address: endpoint.address.with_port(port) })
            };
            let known_endpoint = known_endpoints.find(|peer| endpoint.address.allows_advertised_address(&peer.address));
            if let Some(peer_endpoint) = known_endpoint.or_else(guess_endpoint) {
                self.schedule_peer_request(&peer_endpoint, "peer-members", "", "/members", None);
            }
        }
    }

    fn schedule_initial_probes(&mut self, cluster: &EtcdCluster) {
        let member = self.member;
        self.schedule_status_request("status", STATUS_TOPICS[0]);
        self.schedule_anonymous_probes(cluster);
        if member.get_status().is_none() {
            return;
        }
        self.schedule_post_request("members", "", "/v3/cluster/member/list", json!({}));
        self.schedule_status_request("status", STATUS_TOPICS[1]);
        self.schedule_post_request(
            "count",
            "",
            RANGE_PATH,
            json!({ "key": ALL_KEYS, "range_end": ALL_KEYS, "count_only": true, "serializable": true }),
        );
        self.schedule_get_request("flags", "/debug/vars");
        if member.get_member_configs().is_some() && !member.is_direct_endpoint() {
            for attempt_number in 1..=IDENTITY_PROBE_COUNT {
                self.schedule_status_request("who", &attempt_number.to_string());
            }
        }
        // `/metrics` is large, so request it only to check for traffic from peers that have not responded yet.
        if member.is_leader() && member.responses.key_count.is_some() && cluster.has_unresponsive_peer(member) {
            self.schedule_get_request("peers", "/metrics");
            if get_response(&member.responses.received_bytes[0]).is_some()
                && let Some(scheduled_request) = self.schedule_get_request("peers-again", "/metrics")
            {
                scheduled_request.delay = TRAFFIC_SAMPLE_INTERVAL;
            }
        }
    }

    /// Requests the key hash at `revision` from the client port, or else from the peer port.
    fn schedule_hash_probe(&mut self, revision: u64, cluster: &EtcdCluster) {
        let (member, topic, body) = (self.member, revision.to_string(), json!({ "revision": revision }));
        let has_gateway_hash =
            member.get_status().and_then(|status| EtcdCapability::GatewayHash.check_version(&status.version));
        if has_gateway_hash != Some(false) && member.responses.hashes.get(&revision).and_then(get_error).is_none() {
            self.schedule_post_request("hash", &topic, HASH_PATH, body);
            return;
        }
        let mut peer_endpoints =
            cluster.find_member_config(member).into_iter().flat_map(EtcdMemberConfig::list_peer_endpoints);
        if let Some(peer_endpoint) =
            peer_endpoints.find(|peer| member.get_address().allows_advertised_address(&peer.address))
            && let Some(scheduled_request) = self.schedule_peer_request(
                &peer_endpoint,
                "peer-hash",
                &topic,
                "/members/hashkv",
                Some(body.to_string()),
            )
        {
            scheduled_request.max_wait = PEER_TIMEOUT;
        }
    }
}

impl ClusterReader for EtcdReader {
    fn plan_requests(&mut self) -> Vec<ScheduledRequest> {
        for (source_endpoint, address) in EtcdCluster::new(&self.endpoints).list_undiscovered_endpoints() {
            self.endpoints.add_discovered_address(&source_endpoint, address);
        }
        let (cluster, queue) = (EtcdCluster::new(&self.endpoints), &mut self.queue);
        self.endpoints
            .iter_entries()
            .for_each(|member| EtcdRequestScheduler { queue, member }.schedule_initial_probes(&cluster));
        for member in self.endpoints.iter_entries().filter(|member| cluster.has_duplicate_identity(member)) {
            EtcdRequestScheduler { queue, member }.schedule_get_request("start-time", "/metrics");
        }
        for (member, revision) in histories::list_hash_targets(&cluster) {
            EtcdRequestScheduler { queue, member }.schedule_hash_probe(revision, &cluster);
        }
        for member in histories::list_candidate_members(&cluster) {
            if let Some(scheduled_request) =
                (EtcdRequestScheduler { queue, member }).schedule_status_request("status", STATUS_TOPICS[2])
            {
                scheduled_request.delay = CONFIRMATION_DELAY;
            }
        }
        self.queue.take_pending_requests()
    }

    fn ingest_exchange(&mut self, exchange_index: usize, exchange: &Exchange) {
        fn parse_json_exchange<T: serde::de::DeserializeOwned>(
            exchange_index: usize,
            exchange: &Exchange,
        ) -> ResponseState<T> {
            Some(parse_exchange(exchange_index, exchange, replies::parse_response))
        }
        let exchange = &*limit_member_list(exchange, &["members", "peer-members"]);
        let probe_request = &exchange.probe_request;
        let Some((responses, topic)) = self.endpoints.get_owner_responses(probe_request, SCHEME) else { return };
        match probe_request.probe_name.as_str() {
            "status" | "who" => {
                let status: ResponseState<EtcdMemberStatus> = parse_json_exchange(exchange_index, exchange);
                responses.responding_ids.extend(get_value(&status).map(|status| status.header.member_id));
                responses.latency_ms.get_or_insert(exchange.latency_ms);
                if let Some(sample_index) = STATUS_TOPICS.iter().position(|status_topic| *status_topic == topic) {
                    responses.status_samples[sample_index] = status;
                }
            }
            "members" => {
                responses.members = parse_json_exchange(exchange_index, exchange);
                responses
                    .responding_ids
                    .extend(get_value(&responses.members).map(|member_list| member_list.header.member_id));
            }
            "peer-members" => responses.ingest_peer_port_members(exchange_index, exchange),
            "raft-metrics" => {
                responses.raft_metrics = Some(parse_exchange(exchange_index, exchange, EtcdRaftMetrics::parse_text))
            }
            "header" => {
                if let Some(Ok(response)) = parse_json_exchange(exchange_index, exchange) {
                    responses.ingest_header(response);
                }
            }
            "count" => {
                responses.key_count = parse_json_exchange(exchange_index, exchange);
                responses
                    .responding_ids
                    .extend(get_value(&responses.key_count).map(|count_response| count_response.header.member_id));
            }
            "start-time" => {
                responses.start_time = Some(parse_exchange(exchange_index, exchange, metrics::parse_start_time))
            }
            "flags" => responses.flags = parse_json_exchange(exchange_index, exchange),
            probe @ ("peers" | "peers-again") => {
                responses.received_bytes[usize::from(probe != "peers")] =
                    Some(parse_exchange(exchange_index, exchange, |_, body| {
                        Ok::<_, EtcdParseError>(metrics::parse_received_bytes(body))
                    }))
            }
            "hash" | "peer-hash" => responses
                .hashes
                .extend(topic.parse().map(|revision| (revision, parse_json_exchange(exchange_index, exchange)))),
            _ => {}
        }
    }

    fn is_response_pending(&self, address: &Address) -> bool {
        self.endpoints
            .get_entry(address)
            .is_none_or(|member| !EtcdCluster::new(&self.endpoints).is_redundant_endpoint(member))
    }

    fn build_view(&self) -> ClusterView {
        super::view::build_cluster_view(&EtcdCluster::new(&self.endpoints))
    }
}
