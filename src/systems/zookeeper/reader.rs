//! Stores the responses of one poll and schedules the follow-up requests.

use super::{
    ADMIN_OPTION, ADMIN_PORT, ORACLE_OPTION, SCHEME,
    capabilities::ZkCapability,
    leader_map::ZkLeaderMap,
    replicas,
    replies::{self, ZkConf, ZkDigests, ZkLeaderReply, ZkMonitor, ZkParseResult, ZkStats},
    server_index::ZkServerIndex,
    server_list::{ZkServerId, ZkServerList},
};
use crate::{
    engine::poll::{ClusterReader, ScheduledRequest},
    model::{
        address::{Address, Endpoint, Scheme},
        capture::{Exchange, PollContext},
        request::{HttpMethod, HttpRequest, TransportRequest},
        view::{ClusterView, NodeStatus},
    },
    systems::{
        endpoint_table::{CONFIRMATION_DELAY, EndpointEntry, EndpointTable, IDENTITY_PROBE_COUNT, RequestQueue},
        response::{
            ParsedResponse, ResponseState, get_error, get_response, get_value, limit_member_list, parse_exchange,
        },
    },
};
use std::collections::BTreeSet;

const ADMIN_PREFIX: &str = "admin-";
const CONFIRMATION_TOPIC: &str = "confirming";

/// The inner `None` means that the server is in leader election.
type ZkNodeResponse<T> = ResponseState<Option<T>>;

/// The responses from one interface: the client port or the AdminServer.
#[derive(Default)]
struct InterfaceResponses {
    /// Two initial samples, and a third that confirms a mismatch.
    stats: [ZkNodeResponse<ZkStats>; 3],
    conf: ZkNodeResponse<ZkConf>,
    monitor: ZkNodeResponse<ZkMonitor>,
    digests: ZkNodeResponse<ZkDigests>,
}

#[derive(Default)]
pub struct ZkResponses {
    four_letter_responses: InterfaceResponses,
    admin_responses: InterfaceResponses,
    host_name: ZkNodeResponse<String>,
    leader: ZkNodeResponse<ZkLeaderReply>,
    voter_list: ZkNodeResponse<ZkServerList>,
    /// The id of every server that has responded at this address.
    reported_ids: BTreeSet<ZkServerId>,
    pub exchange_indices: Vec<usize>,
    pub latency_ms: Option<u64>,
}

pub type ZkServer = EndpointEntry<ZkResponses>;

fn get_reply<T>(response_state: &ZkNodeResponse<T>) -> Option<&T> {
    get_value(response_state)?.as_ref()
}

fn is_denied<T>(response_state: &ZkNodeResponse<T>) -> bool {
    get_error(response_state).is_some_and(|error| error.status == NodeStatus::Denied)
}

impl ZkServer {
    /// Returns `None` unless the AdminServer belongs to this server: servers on one host cannot share its port.
    fn get_admin_responses(&self) -> Option<&InterfaceResponses> {
        let ZkResponses { four_letter_responses, admin_responses, .. } = &self.responses;
        let is_same_server = match (get_reply(&admin_responses.conf), get_reply(&four_letter_responses.conf)) {
            (Some(admin_conf), Some(client_port_conf)) => {
                (admin_conf.server_id, &admin_conf.data_dir) == (client_port_conf.server_id, &client_port_conf.data_dir)
            }
            (Some(admin_conf), None) => admin_conf.client_port == i64::from(self.get_address().port),
            (None, _) => {
                get_response(&admin_responses.conf).is_some() && get_response(&four_letter_responses.stats[0]).is_none()
            }
        };
        is_same_server.then_some(admin_responses)
    }

    fn select_response<'a, T>(
        &'a self,
        get_state: impl Fn(&'a InterfaceResponses) -> &'a ZkNodeResponse<T>,
    ) -> Option<&'a ParsedResponse<Option<T>>> {
        get_response(get_state(&self.responses.four_letter_responses))
            .or_else(|| get_response(get_state(self.get_admin_responses()?)))
    }

    pub fn has_responded(&self) -> bool {
        self.get_stats_sample(0).is_some()
    }

    pub fn get_error(&self) -> Option<&crate::systems::response::ResponseError> {
        get_error(&self.responses.four_letter_responses.stats[0])
    }

    pub fn get_stats_sample(&self, sample_index: usize) -> Option<&ParsedResponse<Option<ZkStats>>> {
        self.select_response(|interface| &interface.stats[sample_index])
    }

    /// Returns `None` while the server is in leader election.
    pub fn get_stats(&self) -> Option<&ZkStats> {
        self.get_stats_sample(1).or(self.get_stats_sample(0))?.value.as_ref()
    }

    /// False if the version is unknown.
    pub fn lacks_capability(&self, capability: ZkCapability) -> bool {
        self.get_stats().is_some_and(|stats| capability.is_absent_from(&stats.version))
    }

    /// Whether the server committed a transaction between its first two stats samples.
    pub fn has_advanced_zxid(&self) -> bool {
        let get_zxid = |sample_index| Some(self.get_stats_sample(sample_index)?.value.as_ref()?.zxid);
        get_zxid(0).zip(get_zxid(1)).is_some_and(|(first_zxid, second_zxid)| {
            first_zxid < second_zxid && first_zxid.get_epoch() == second_zxid.get_epoch()
        })
    }

    pub fn get_conf(&self) -> Option<&ZkConf> {
        self.select_response(|interface| &interface.conf)?.value.as_ref()
    }

    pub fn get_monitor(&self) -> Option<&ZkMonitor> {
        self.select_response(|interface| &interface.monitor)?.value.as_ref()
    }

    pub fn get_digests(&self) -> Option<&ZkDigests> {
        self.select_response(|interface| &interface.digests)?.value.as_ref()
    }

    pub fn get_server_list(&self) -> Option<&ZkServerList> {
        self.get_conf()?
            .server_list
            .as_ref()
            .or_else(|| self.get_admin_responses().and(get_reply(&self.responses.voter_list)))
    }

    /// Whether the list came from `conf`. The AdminServer's list omits observers, groups and weights.
    pub fn has_complete_list(&self) -> bool {
        self.get_conf().is_some_and(|conf| conf.server_list.is_some())
    }

    pub fn get_id(&self) -> Option<ZkServerId> {
        self.get_conf().map(|conf| conf.server_id).filter(|&id| id > 0 || self.get_server_list().is_some())
    }

    pub fn get_leader_id(&self) -> Option<ZkServerId> {
        self.get_admin_responses().and(get_reply(&self.responses.leader)).map(|leader| leader.leader_id)
    }

    pub fn is_shared_address(&self) -> bool {
        self.target.is_load_balancer || self.responses.reported_ids.len() > 1
    }

    /// Returns a key that is equal for two addresses of the same process.
    pub fn get_process_key(&self) -> Option<(&String, ZkServerId, &String, i64)> {
        let conf = self.get_conf()?;
        Some((get_reply(&self.responses.host_name)?, conf.server_id, &conf.data_dir, conf.client_port))
    }

    pub fn list_denied_commands(&self) -> Vec<&'static str> {
        let four_letter_responses = &self.responses.four_letter_responses;
        let denied_flags = [
            ("conf", is_denied(&four_letter_responses.conf) && self.get_conf().is_none()),
            ("mntr", is_denied(&four_letter_responses.monitor) && self.get_monitor().is_none()),
        ];
        denied_flags.into_iter().filter(|(_, is_denied)| *is_denied).map(|(command, _)| command).collect()
    }

    fn is_direct_address(&self) -> bool {
        let local_entry =
            self.get_server_list().zip(self.get_id()).and_then(|(server_list, id)| server_list.servers.get(&id));
        local_entry.is_none_or(|local_entry| local_entry.is_on_host(self.get_address()))
    }
}

pub struct ZkReader {
    pub endpoints: EndpointTable<ZkResponses>,
    pub is_membership_declared: bool,
    pub has_oracle: Option<bool>,
    admin_port: Option<u16>,
    queue: RequestQueue,
}

impl ZkReader {
    pub fn new(context: &PollContext) -> Self {
        let admin_port = context.options.get(ADMIN_OPTION).map_or(Some(ADMIN_PORT), |port| port.parse().ok());
        Self {
            endpoints: EndpointTable::new(context),
            is_membership_declared: context.declared_membership.is_some(),
            has_oracle: context.options.get(ORACLE_OPTION).and_then(|value| value.parse().ok()),
            admin_port,
            queue: RequestQueue::default(),
        }
    }
}

struct ZkRequestScheduler<'a> {
    queue: &'a mut RequestQueue,
    server: &'a ZkServer,
    admin_port: Option<u16>,
}

impl ZkRequestScheduler<'_> {
    fn enqueue_four_letter_command(&mut self, command: &str, repeat_label: &str) -> Option<&mut ScheduledRequest> {
        let build_request = || TransportRequest::FourLetterCommand {
            address: self.server.get_address().clone(),
            command: command.into(),
        };
        self.queue.enqueue_request(&self.server.target.endpoint, command, repeat_label, build_request)
    }

    /// Uses the AdminServer's endpoint, so that a slow AdminServer does not count against the client port.
    fn enqueue_admin_command(&mut self, command: &str, repeat_label: &str) -> Option<&mut ScheduledRequest> {
        let endpoint =
            Endpoint { scheme: Scheme::HTTP, address: self.server.get_address().with_port(self.admin_port?) };
        let http_request = HttpRequest::new(&endpoint, HttpMethod::Get, format!("/commands/{command}"), None);
        let topic = format!("{} {repeat_label}", self.server.target.endpoint.address);
        self.queue.enqueue_request(&endpoint, &format!("{ADMIN_PREFIX}{command}"), &topic, || {
            TransportRequest::Http(HttpRequest { is_anonymous: true, ..http_request })
        })
    }

    fn enqueue_stats_request(&mut self, repeat_label: &str) -> Option<&mut ScheduledRequest> {
        match get_response(&self.server.responses.four_letter_responses.stats[0]) {
            Some(_) => self.enqueue_four_letter_command("srvr", repeat_label),
            None => self.enqueue_admin_command("srvr", repeat_label),
        }
    }

    fn enqueue_initial_reads(&mut self) {
        let (server, four_letter_responses) = (self.server, &self.server.responses.four_letter_responses);
        self.enqueue_four_letter_command("srvr", "");
        self.enqueue_four_letter_command("conf", "");
        let is_srvr_unavailable =
            server.get_error().is_some_and(|error| matches!(error.status, NodeStatus::Denied | NodeStatus::Unreadable));
        if is_srvr_unavailable {
            self.enqueue_admin_command("srvr", "");
        }
        let is_list_missing = get_response(&four_letter_responses.conf).is_some()
            && server.get_server_list().is_none()
            && server.get_stats().is_some_and(ZkStats::is_following);
        if is_srvr_unavailable || is_denied(&four_letter_responses.conf) || is_list_missing {
            self.enqueue_admin_command("conf", "");
            self.enqueue_admin_command("voting_view", "");
        }
        if server.get_stats().is_none() {
            return;
        }
        self.enqueue_stats_request("again");
        for (four_letter_command, admin_command) in [("mntr", "monitor"), ("hash", "hash")] {
            if four_letter_command == "hash" && server.lacks_capability(ZkCapability::TreeDigests) {
                continue;
            }
            if !is_srvr_unavailable {
                self.enqueue_four_letter_command(four_letter_command, "");
            }
            let is_denied = if four_letter_command == "mntr" {
                is_denied(&four_letter_responses.monitor)
            } else {
                is_denied(&four_letter_responses.digests)
            };
            if is_srvr_unavailable || is_denied {
                self.enqueue_admin_command("conf", "");
                self.enqueue_admin_command(admin_command, "");
            }
        }
        if get_response(&four_letter_responses.conf).is_some() {
            self.enqueue_four_letter_command("envi", "");
            for attempt in (1..=IDENTITY_PROBE_COUNT).filter(|_| !server.is_direct_address()) {
                self.enqueue_four_letter_command("conf", &attempt.to_string());
            }
        }
    }
}

impl ClusterReader for ZkReader {
    fn plan_requests(&mut self) -> Vec<ScheduledRequest> {
        for (advertiser, address) in ZkServerIndex::new(&self.endpoints).list_undiscovered_addresses() {
            self.endpoints.add_discovered_address(&advertiser, address);
        }
        let servers = ZkServerIndex::new(&self.endpoints);
        let leader_map = ZkLeaderMap::new(&servers);
        let mismatch_candidates = replicas::list_mismatch_candidates(&servers, &leader_map);
        for server in self.endpoints.iter_entries() {
            let admin_port = self.admin_port.filter(|_| !server.lacks_capability(ZkCapability::AdminServer));
            let mut scheduler = ZkRequestScheduler { queue: &mut self.queue, server, admin_port };
            scheduler.enqueue_initial_reads();
            if leader_map.is_leader_uncertain(server.get_address()) {
                scheduler.enqueue_admin_command("conf", "");
                scheduler.enqueue_admin_command("leader", "");
            }
            if mismatch_candidates.contains(server.get_address())
                && let Some(request) = scheduler.enqueue_stats_request(CONFIRMATION_TOPIC)
            {
                request.delay = CONFIRMATION_DELAY;
            }
        }
        self.queue.take_pending_requests()
    }

    fn ingest_exchange(&mut self, exchange_index: usize, exchange: &Exchange) {
        fn parse_response<T>(
            exchange_index: usize,
            exchange: &Exchange,
            parse_body: fn(&str) -> ZkParseResult<Option<T>>,
        ) -> ZkNodeResponse<T> {
            Some(parse_exchange(exchange_index, exchange, |_, body| parse_body(body)))
        }
        let exchange = &*limit_member_list(exchange, &["conf", "admin-voting_view"]);
        let request = &exchange.probe_request;
        let Some((responses, repeat_label)) = self.endpoints.get_owner_responses(request, SCHEME) else { return };
        let sample_index =
            ["", "again", CONFIRMATION_TOPIC].iter().position(|label| *label == repeat_label).unwrap_or(0);
        match request.probe_name.as_str() {
            "srvr" => {
                responses.latency_ms.get_or_insert(exchange.latency_ms);
                responses.four_letter_responses.stats[sample_index] =
                    parse_response(exchange_index, exchange, ZkStats::from_four_letter);
            }
            "conf" => {
                let conf = parse_response(exchange_index, exchange, ZkConf::from_four_letter);
                responses.reported_ids.extend(get_reply(&conf).map(|conf| conf.server_id));
                if repeat_label.is_empty() {
                    responses.four_letter_responses.conf = conf;
                }
            }
            "mntr" => {
                responses.four_letter_responses.monitor =
                    parse_response(exchange_index, exchange, ZkMonitor::from_four_letter)
            }
            "hash" => {
                responses.four_letter_responses.digests =
                    parse_response(exchange_index, exchange, replies::parse_hash_reply)
            }
            "envi" => responses.host_name = parse_response(exchange_index, exchange, replies::parse_host_name),
            "admin-srvr" => {
                responses.admin_responses.stats[sample_index] =
                    parse_response(exchange_index, exchange, ZkStats::from_admin)
            }
            "admin-conf" => {
                responses.admin_responses.conf = parse_response(exchange_index, exchange, replies::parse_admin_reply)
            }
            "admin-monitor" => {
                responses.admin_responses.monitor = parse_response(exchange_index, exchange, replies::parse_admin_reply)
            }
            "admin-hash" => {
                responses.admin_responses.digests =
                    parse_response(exchange_index, exchange, replies::parse_admin_digests)
            }
            "admin-leader" => responses.leader = parse_response(exchange_index, exchange, replies::parse_admin_reply),
            "admin-voting_view" => {
                responses.voter_list = parse_response(exchange_index, exchange, replies::parse_admin_voters)
            }
            _ => return,
        }
        if request.probe_name != "envi" {
            responses.exchange_indices.push(exchange_index);
        }
    }

    /// The poll waits for an AdminServer only while a server on its host has missing data or an uncertain leader.
    fn is_response_pending(&self, address: &Address) -> bool {
        let servers = ZkServerIndex::new(&self.endpoints);
        let has_missing_data = |server: &ZkServer| {
            let is_hash_denied = is_denied(&server.responses.four_letter_responses.digests);
            server.get_error().is_some()
                || server.get_server_list().is_none()
                || !server.list_denied_commands().is_empty()
                || is_hash_denied
        };
        let leader_map = ZkLeaderMap::new(&servers);
        self.endpoints.get_entry(address).is_some()
            || self.endpoints.iter_entries().any(|server| {
                server.get_address().format_host() == address.format_host()
                    && !server.lacks_capability(ZkCapability::AdminServer)
                    && (has_missing_data(server) || leader_map.is_leader_uncertain(server.get_address()))
            })
    }

    fn build_view(&self) -> ClusterView {
        super::view::build_cluster_view(self)
    }
}
