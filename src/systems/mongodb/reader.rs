//! Stores the responses of one poll and schedules the follow-up requests.

use super::{
    DEFAULT_PORT,
    capabilities::MongoCapability,
    horizons::{self, HorizonAlias},
    oplogs,
    replica_set::MongoReplicaSet,
    replicas,
    replies::*,
};
use crate::{
    engine::poll::{ClusterReader, ScheduledRequest},
    model::{
        address::Address,
        capture::{Exchange, PollContext},
        request::{MongoRequest, TransportRequest},
        view::ClusterView,
    },
    systems::{
        common::get_known_cluster_name,
        endpoint_table::{self, CONFIRMATION_DELAY, EndpointTable, RequestQueue},
        response::{ResponseState, get_value, limit_member_list, parse_exchange},
    },
};
use serde_json::{Value, json};
use std::{collections::BTreeMap, time::Duration};

/// The number of oplog entries in one compared range.
pub const OPLOG_WINDOW_ENTRIES: usize = 100;
/// Documents are not counted on a member with more databases than this.
const MAX_DATABASES: usize = 32;
const COUNT_CACHE_TTL: Duration = Duration::from_secs(10);

pub type MongoNodeResponse<T> = ResponseState<Result<T, MongoCommandError>>;

pub fn get_reply<T>(response_state: &MongoNodeResponse<T>) -> Option<&T> {
    get_value(response_state)?.as_ref().ok()
}

pub fn get_command_error<T>(response_state: &MongoNodeResponse<T>) -> Option<&MongoCommandError> {
    get_value(response_state)?.as_ref().err()
}

#[derive(Default)]
pub struct MongoResponses {
    pub hello: MongoNodeResponse<MongoHello>,
    pub build_info: MongoNodeResponse<MongoBuildInfo>,
    pub status: MongoNodeResponse<MongoSetStatus>,
    pub config: MongoNodeResponse<MongoConfigReply>,
    pub server_status: MongoNodeResponse<MongoServerStatus>,
    pub current_op: MongoNodeResponse<MongoCurrentOp>,
    pub command_line: MongoNodeResponse<MongoCommandLine>,
    pub first_startup: MongoNodeResponse<MongoFindReply<MongoStartupRecord>>,
    pub oldest_entries: MongoNodeResponse<MongoFindReply<MongoOplogEntry>>,
    /// Newest first.
    pub newest_entries: MongoNodeResponse<MongoFindReply<MongoOplogEntry>>,
    pub last_write: MongoNodeResponse<MongoFindReply<MongoOplogEntry>>,
    /// Oplog ranges, keyed by start timestamp.
    pub oplog_ranges: BTreeMap<MongoTimestamp, MongoNodeResponse<MongoFindReply<MongoOplogEntry>>>,
    pub databases: MongoNodeResponse<MongoDatabaseList>,
    pub database_stats: BTreeMap<String, MongoNodeResponse<MongoDatabaseStats>>,
    /// `dbHash` responses by database: the initial round, and a second round that confirms a mismatch.
    pub database_hashes: [BTreeMap<String, MongoNodeResponse<MongoDatabaseHash>>; 2],
    pub post_hash_hellos: [MongoNodeResponse<MongoHello>; 2],
    pub log: MongoNodeResponse<MongoLogReply>,
    pub shards: MongoNodeResponse<MongoShardList>,
    pub latency_ms: Option<u64>,
    /// Set if this machine reaches the member through a split horizon.
    pub horizon_alias: Option<HorizonAlias>,
}

pub type MongoMember = endpoint_table::EndpointEntry<MongoResponses>;

pub struct MongoReader {
    pub endpoints: EndpointTable<MongoResponses>,
    pub known_set_name: Option<String>,
    /// The server-side time limit of a query (`maxTimeMS`).
    timeout_ms: u64,
    queue: RequestQueue,
}

impl MongoReader {
    pub fn new(context: &PollContext) -> Self {
        let known_set_name = get_known_cluster_name(context);
        Self {
            endpoints: EndpointTable::new(context),
            known_set_name,
            timeout_ms: context.timeout_ms / 4,
            queue: RequestQueue::default(),
        }
    }
}

/// Builds an oplog query filter that excludes no-ops and the server's internal writes.
pub fn build_user_write_filter() -> serde_json::Map<String, Value> {
    let internal_pattern =
        json!({ "$regularExpression": { "pattern": r"^(config\.|admin\.system\.keys)", "options": "" } });
    [("op".into(), json!({ "$ne": "n" })), ("ns".into(), json!({ "$not": internal_pattern }))].into_iter().collect()
}

struct MongoRequestScheduler<'a> {
    queue: &'a mut RequestQueue,
    member: &'a MongoMember,
    timeout_ms: u64,
}

impl MongoRequestScheduler<'_> {
    fn enqueue_command(
        &mut self,
        probe: &str,
        topic: &str,
        database: &str,
        build_command: impl FnOnce() -> Value,
    ) -> Option<&mut ScheduledRequest> {
        let endpoint = &self.member.target.endpoint;
        let is_anonymous = ["hello", "after-hashes"].contains(&probe)
            || probe == "build" && !self.has_capability(MongoCapability::AuthenticatedBuildInfo);
        self.queue.enqueue_request(endpoint, probe, topic, || {
            let (address, command) = (endpoint.address.clone(), build_command().to_string());
            TransportRequest::Mongo(MongoRequest { address, database: database.into(), command, is_anonymous })
        })
    }

    fn enqueue_admin_command(&mut self, probe: &str, command_name: &str) {
        self.enqueue_command(probe, "", "admin", || json!({ command_name: 1 }));
    }

    fn enqueue_find(&mut self, probe: &str, topic: &str, collection: &str, query: Value) {
        let mut command = json!({ "find": collection, "singleBatch": true, "maxTimeMS": self.timeout_ms });
        for (key, value) in query.as_object().into_iter().flatten() {
            command[key] = value.clone();
        }
        if collection == "oplog.rs" {
            // A bulk insert is one entry with up to 1,000 documents. The first three and the timestamp identify it.
            command["projection"] = json!({ "o.applyOps": { "$slice": 3 } });
        }
        self.enqueue_command(probe, topic, "local", || command);
    }

    fn has_capability(&self, capability: MongoCapability) -> bool {
        self.member.get_hello().is_some_and(|hello| hello.has_capability(capability))
    }

    fn enqueue_initial_reads(&mut self) {
        let (member, responses) = (self.member, &self.member.responses);
        self.enqueue_admin_command("hello", "hello");
        if get_command_error(&responses.hello).is_some_and(|error| error.code == COMMAND_NOT_FOUND) {
            self.enqueue_command("hello", "before 4.2.10", "admin", || json!({ "isMaster": 1 }));
        }
        let Some(hello) = member.get_hello() else { return };
        self.enqueue_admin_command("build", "buildInfo");
        if hello.is_router() {
            return self.enqueue_admin_command("shards", "listShards");
        }
        self.enqueue_admin_command("config", "replSetGetConfig");
        if get_value(&responses.config).is_none() || member.get_auth_error().is_some() {
            return;
        }
        self.enqueue_admin_command("status", "replSetGetStatus");
        self.enqueue_admin_command("command-line", "getCmdLineOpts");
        self.enqueue_command("server", "", "admin", || {
            let excluded_sections = [
                "wiredTiger",
                "tcmalloc",
                "locks",
                "network",
                "opLatencies",
                "logicalSessionRecordCache",
                "electionMetrics",
            ];
            std::iter::once(("serverStatus", 1)).chain(excluded_sections.map(|section| (section, 0))).collect()
        });
        self.enqueue_find("first-start", "", "startup_log", json!({ "projection": { "_id": 1 }, "limit": 1 }));
        if member.get_rollback_id() > Some(1) {
            self.enqueue_command("log", "", "admin", || json!({ "getLog": "global" }));
        }
        if member.get_config().is_some() && !hello.arbiter_only {
            self.enqueue_data_reads();
        }
    }

    fn enqueue_data_reads(&mut self) {
        let member = self.member;
        self.enqueue_command("operations", "", "admin", || json!({ "currentOp": 1, "opid": -1 }));
        self.enqueue_find("oldest", "", "oplog.rs", json!({ "limit": 1 }));
        self.enqueue_find(
            "newest",
            "",
            "oplog.rs",
            json!({ "sort": { "$natural": -1 }, "limit": OPLOG_WINDOW_ENTRIES }),
        );
        self.enqueue_find(
            "last-write",
            "",
            "oplog.rs",
            json!({ "filter": build_user_write_filter(), "sort": { "$natural": -1 }, "limit": 1 }),
        );
        if !member.is_readable() {
            return;
        }
        self.enqueue_command("databases", "", "admin", || json!({ "listDatabases": 1, "nameOnly": true }));
        // The topic includes the process id, so a cached count is not reused after a restart.
        let process_id = member.get_process_id().unwrap_or_default();
        for database_name in
            member.list_databases().filter(|database_names| database_names.len() <= MAX_DATABASES).into_iter().flatten()
        {
            let topic = format!("{database_name} {} {process_id}", member.get_address());
            if let Some(request) = self.enqueue_command("stats", &topic, database_name, || json!({ "dbStats": 1 })) {
                request.cache_ttl = (!process_id.is_empty()).then_some(COUNT_CACHE_TTL);
            }
        }
    }

    fn enqueue_oplog_range(&mut self, start_timestamp: MongoTimestamp) {
        let mut query = json!({ "filter": { "ts": { "$gte": start_timestamp } }, "limit": OPLOG_WINDOW_ENTRIES });
        if !self.has_capability(MongoCapability::AutomaticOplogSeek) {
            query["oplogReplay"] = true.into();
        }
        self.enqueue_find("since", &start_timestamp.to_packed().to_string(), "oplog.rs", query);
    }

    fn enqueue_hash_requests(&mut self, round_index: usize) {
        let (member, timeout_ms) = (self.member, self.timeout_ms);
        let hello_command = if self.has_capability(MongoCapability::HelloCommand) { "hello" } else { "isMaster" };
        let database_names = member.list_databases().unwrap_or_default();
        for database_name in &database_names {
            let build_command = || json!({ "dbHash": 1, "maxTimeMS": timeout_ms });
            if let Some(request) =
                self.enqueue_command("hash", &format!("{database_name} {round_index}"), database_name, build_command)
            {
                request.delay = CONFIRMATION_DELAY * u32::from(round_index > 0);
            }
        }
        if member.responses.database_hashes[round_index].len() == database_names.len() {
            self.enqueue_command("after-hashes", &format!(" {round_index}"), "admin", || json!({ hello_command: 1 }));
        }
    }
}

impl ClusterReader for MongoReader {
    fn plan_requests(&mut self) -> Vec<ScheduledRequest> {
        for (advertiser, host) in MongoReplicaSet::new(self).list_undiscovered_hosts() {
            if let Ok(address) = Address::with_default_port(&host, DEFAULT_PORT) {
                self.endpoints.add_discovered_address(&advertiser, address);
            }
        }
        let mut queue = std::mem::take(&mut self.queue);
        let (replica_set, timeout_ms) = (MongoReplicaSet::new(self), self.timeout_ms);
        for member in self.endpoints.iter_entries() {
            MongoRequestScheduler { queue: &mut queue, member, timeout_ms }.enqueue_initial_reads();
        }
        for (member, start_timestamp) in oplogs::list_required_ranges(&replica_set) {
            MongoRequestScheduler { queue: &mut queue, member, timeout_ms }.enqueue_oplog_range(start_timestamp);
        }
        for (member, round_index) in replicas::list_hash_requests(&replica_set) {
            MongoRequestScheduler { queue: &mut queue, member, timeout_ms }.enqueue_hash_requests(round_index);
        }
        self.queue = queue;
        self.queue.take_pending_requests()
    }

    fn ingest_exchange(&mut self, exchange_index: usize, exchange: &Exchange) {
        fn parse_response<T: serde::de::DeserializeOwned>(
            exchange_index: usize,
            exchange: &Exchange,
        ) -> MongoNodeResponse<T> {
            Some(parse_exchange(exchange_index, exchange, parse_reply))
        }
        let exchange = &*limit_member_list(exchange, &["hello", "config", "status"]);
        let (request, responses) =
            (&exchange.probe_request, self.endpoints.get_or_insert_responses(&exchange.probe_request.endpoint));
        let (database, topic_suffix) = request.request_key.split_once(' ').unwrap_or_default();
        let round_index = usize::from(topic_suffix == "1");
        match request.probe_name.as_str() {
            "hello" => {
                (responses.hello, responses.latency_ms) =
                    (parse_response(exchange_index, exchange), Some(exchange.latency_ms))
            }
            "build" => responses.build_info = parse_response(exchange_index, exchange),
            "status" => responses.status = parse_response(exchange_index, exchange),
            "config" => responses.config = parse_response(exchange_index, exchange),
            "server" => responses.server_status = parse_response(exchange_index, exchange),
            "operations" => responses.current_op = parse_response(exchange_index, exchange),
            "command-line" => responses.command_line = parse_response(exchange_index, exchange),
            "first-start" => responses.first_startup = parse_response(exchange_index, exchange),
            "oldest" => responses.oldest_entries = parse_response(exchange_index, exchange),
            "newest" => responses.newest_entries = parse_response(exchange_index, exchange),
            "last-write" => responses.last_write = parse_response(exchange_index, exchange),
            "since" => responses.oplog_ranges.extend(request.request_key.parse().map(|start_timestamp| {
                (MongoTimestamp::from_packed(start_timestamp), parse_response(exchange_index, exchange))
            })),
            "databases" => responses.databases = parse_response(exchange_index, exchange),
            "stats" => drop(responses.database_stats.insert(database.into(), parse_response(exchange_index, exchange))),
            "hash" => drop(
                responses.database_hashes[round_index]
                    .insert(database.into(), parse_response(exchange_index, exchange)),
            ),
            "after-hashes" => responses.post_hash_hellos[round_index] = parse_response(exchange_index, exchange),
            "log" => responses.log = parse_response(exchange_index, exchange),
            "shards" => responses.shards = parse_response(exchange_index, exchange),
            _ => {}
        }
        if ["hello", "config"].contains(&request.probe_name.as_str()) {
            horizons::resolve_horizons(&mut self.endpoints);
        }
    }

    fn is_response_pending(&self, address: &Address) -> bool {
        self.endpoints.get_entry(address).is_none_or(|member| !MongoReplicaSet::new(self).is_redundant_address(member))
    }

    fn build_view(&self) -> ClusterView {
        super::view::build_cluster_view(self)
    }
}
