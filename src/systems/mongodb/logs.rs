//! Locates and parses the server log, which is JSON from 4.4 and plain text in earlier versions.

use super::{
    facts::MongoFacts,
    replies::{MongoHello, MongoLogReply},
};
use crate::{
    engine::logs::{LogParser, NodeQuery, TAIL_COMMAND},
    model::{
        address::{Address, Endpoint},
        log::LogEventKind::{self, *},
        request::{MongoRequest, TransportRequest, UtcTime},
        view::{NodeProfile, SystemFacts as _},
    },
    transport::mongo::is_safe_log_line,
};

pub struct MongoLogParser;

const LOG_PATTERNS: &[(LogEventKind, &str)] = &[
    (Started, r"MongoDB starting"),
    (Stopped, r#""id":23138,|shutting down with code"#),
    (Elected, r"[Tt]ransition to primary complete"),
    (SteppedDown, r#""oldState":"PRIMARY"|transition to \w+ from PRIMARY"#),
    (FollowedLeader, r#""id":21215,.*"hostAndPort":"(?<peer>[^"]*)","newState":"PRIMARY""#),
    (FollowedLeader, r"Member (?<peer>\S+) is now in state PRIMARY"),
    (PeerResponded, r#""id":21215,.*"hostAndPort":"(?<peer>[^"]*)""#),
    (PeerResponded, r"Member (?<peer>\S+) is now in state (?:SECONDARY|ARBITER|STARTUP|RECOVERING|ROLLBACK)"),
    (ContactLost, r#""id":(?:21216|23974),.*?"(?:hostAndPort|target)":"(?<peer>[^"]*)""#),
    (ContactLost, r"Member (?<peer>\S+) is now in state (?:RS_)?DOWN"),
    (ContactLost, r"(?:Error in heartbeat \(requestId: \d+\)|Heartbeat) to (?<peer>[^ ,]+)(?:,| failed after)"),
    (Leaderless, r"[Cc]an't see a majority of the set|seen no PRIMARY in"),
    // A forced config has no `term` field after `version`.
    (MembershipForced, r#""id":21392,.*"version":\d{5,},"members""#),
    (Removed, r"This node is not a member of the config"),
    (RefusedJoin, r"replica set IDs do not match"),
    (Rollback, r"Rollback common point|rollback common point"),
    (Diverged, r"commonPointOpTime.getTimestamp\(\) >= lastCommittedOpTime"),
    (Paused, r"serverStatus was very slow"),
    (Snapshot, r"client metadata.*mongodump"),
];

pub fn build_admin_request(node: &Endpoint, command: &str, is_anonymous: bool) -> TransportRequest {
    TransportRequest::Mongo(MongoRequest {
        address: node.address.clone(),
        database: "admin".into(),
        command: command.into(),
        is_anonymous,
    })
}

impl LogParser for MongoLogParser {
    fn build_log_script(&self) -> String {
        format!("{TAIL_COMMAND} {{{{ node.facts.log_file }}}}")
    }

    fn build_config_script(&self) -> String {
        format!("{{% if node.facts.config_file %}}{TAIL_COMMAND} {{{{ node.facts.config_file }}}}{{% endif %}}")
    }

    fn get_event_patterns(&self) -> &'static [(LogEventKind, &'static str)] {
        LOG_PATTERNS
    }

    fn list_peer_addresses(&self, profile: &NodeProfile) -> Vec<Address> {
        let member_config = MongoFacts::from_map(&profile.facts).member_config;
        member_config
            .and_then(|member_config| Address::with_default_port(&member_config.host, super::DEFAULT_PORT).ok())
            .into_iter()
            .collect()
    }

    fn should_store_line(&self, line: &str) -> bool {
        line.starts_with("==> ") || is_safe_log_line(line)
    }

    fn build_log_query(&self, node: &Endpoint) -> Option<NodeQuery<String>> {
        Some(NodeQuery(build_admin_request(node, r#"{"getLog":"global"}"#, false), |reply| {
            Some(serde_json::from_str::<MongoLogReply>(reply).ok()?.log.join("\n"))
        }))
    }

    fn build_clock_query(&self, node: &Endpoint) -> Option<NodeQuery<UtcTime>> {
        Some(NodeQuery(build_admin_request(node, r#"{"isMaster":1}"#, true), |reply| {
            Some(serde_json::from_str::<MongoHello>(reply).ok()?.local_time?.time)
        }))
    }
}
