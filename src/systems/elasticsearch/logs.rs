//! Log locations and event patterns for all versions since Zen discovery, in plain text or JSON.

use super::facts::EsFacts;
use crate::{
    engine::logs::{LogParser, NodeQuery, TAIL_COMMAND},
    model::{
        address::{Address, Endpoint},
        log::LogEventKind::{self, *},
        request::{TransportRequest, UtcTime},
        view::{NodeProfile, SystemFacts as _},
    },
};

pub struct EsLogParser;

const LOG_PATTERNS: &[(LogEventKind, &str)] = &[
    (Started, r#"(?:\] |"message": ?")starting \.\.\."#),
    (Stopped, r#"(?:\] |"message": ?")stopping \.\.\."#),
    // Match only applied changes: the master also logs changes that it then fails to commit.
    (
        FollowedLeader,
        r#"(?:\] |"message": ?")(?:master|cluster-manager) node changed \{previous \[.*?\], current \[\{(?<peer>[^}]*)"#,
    ),
    (Leaderless, r"node changed \{previous \[.*?\], current \[\]"),
    (Joined, r#"(?:\] |"message": ?"|\]\}, |\}, )added \{(?<peer>.*)"#),
    (Joined, r"node-join: \[\{(?<peer>[^}]*)"),
    (PeerLeft, r"node-left:? ?\[\{(?<peer>[^}]*)"),
    (
        ContactLost,
        r"(?:master|cluster-manager) node \[\{(?<peer>[^}]*)\}.* (?:failed|disconnected), restarting discovery",
    ),
    (ContactLost, r"consecutive checks of the master node \[\{(?<peer>[^}]*)"),
    (
        ContactLost,
        r"FollowerChecker\{discoveryNode=\{(?<peer>[^}]*)\}.* (?:failed|disconnected|marking node as faulty)",
    ),
    (SteppedDown, r"non-failed nodes do not form a quorum"),
    (Leaderless, r"(?:master|cluster-manager) not discovered|not enough master nodes"),
    (Bootstrapped, r"setting initial configuration to"),
    (
        RefusedJoin,
        r"with a different cluster uuid|failed to validate incoming join request|previously joined a cluster with UUID|with the same id but is a different node instance|failed to send join request",
    ),
    (FollowedLeader, r"(?:new_master|detected_master) [{\[](?<peer>[^}\]]*)"),
    (ContactLost, r"master_left \[[{\[](?<peer>[^}\]]*)"),
    (Leaderless, r"master left \(reason"),
    (PeerLeft, r"zen-disco-node[-_](?:left|failed)\([{\[](?<peer>[^}\]]*)"),
    (
        CompetingLeader,
        r"also master but with an older cluster_state|discovered another master|cluster state from a different master",
    ),
    (
        Paused,
        r"\[gc\]\[\d+\] overhead, spent \[[0-9.]+[sm]\]|\[gc\]\[[^\]]*\]\[\d+\]\[\d+\] duration \[[0-9.]+[sm]\]|timer thread slept for",
    ),
    (Snapshot, r"snapshot \[[^\]]*\] completed with state \[SUCCESS\]"),
];

impl LogParser for EsLogParser {
    /// Prefers the JSON log, because the timestamps in the plain log have no time zone.
    fn build_log_script(&self) -> String {
        format!(
            r#"cd {{{{ node.facts.log_dir }}}} && log={{{{ cluster }}}} && if [ -s "$log"_server.json ]; then {TAIL_COMMAND} -- "$log"_server.json; else {TAIL_COMMAND} -- "$log".log; fi"#
        )
    }

    fn build_config_script(&self) -> String {
        // If no response names the directory, the environment of the process does, or else it is the default.
        let directory = "{% if node.facts.config_dir %}{{ node.facts.config_dir }}{% else %}\
            \"$(tr '\\0' '\\n' < /proc/{{ node.facts.pid }}/environ | sed -n 's/^ES_PATH_CONF=//p' | grep . || \
            echo {{ node.facts.home }}/config)\"{% endif %}";
        format!(
            "cd {directory} && {TAIL_COMMAND} {{{{ node.facts.program }}}}.yml $(ls jvm.options jvm.options.d/*.options 2>/dev/null)"
        )
    }

    fn get_event_patterns(&self) -> &'static [(LogEventKind, &'static str)] {
        LOG_PATTERNS
    }

    fn list_peer_addresses(&self, profile: &NodeProfile) -> Vec<Address> {
        let facts = EsFacts::from_map(&profile.facts);
        facts
            .transport_host
            .zip(facts.transport_port)
            .and_then(|(host, port)| Address::new(&host, port).ok())
            .into_iter()
            .collect()
    }

    /// Drops slow log and failed write lines, which contain documents and queries.
    fn should_store_line(&self, line: &str) -> bool {
        !["source[", "slowlog", "Preview of field's value"].iter().any(|marker| line.contains(marker))
    }

    fn build_clock_query(&self, endpoint: &Endpoint) -> Option<NodeQuery<UtcTime>> {
        Some(NodeQuery(
            TransportRequest::new_http_get(endpoint, "/_nodes/_local/stats/process?filter_path=nodes.*.timestamp"),
            |response| {
                let response: serde_json::Value = serde_json::from_str(response).ok()?;
                UtcTime::from_timestamp_millis(response["nodes"].as_object()?.values().next()?["timestamp"].as_i64()?)
            },
        ))
    }

    fn can_list_snapshots(&self) -> bool {
        true
    }
}
