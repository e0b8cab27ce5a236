//! Locates and parses the server log.

use super::facts::ZkFacts;
use crate::{
    engine::logs::{LogParser, TAIL_COMMAND, build_pid_lookup_script, build_process_log_script},
    model::{
        address::Address,
        log::LogEventKind::{self, *},
        view::{NodeProfile, SystemFacts as _},
    },
};

pub struct ZkLogParser;

const PORT_EXPRESSION: &str = "node.facts.client_port or 2181";

const LOG_PATTERNS: &[(LogEventKind, &str)] = &[
    (Started, r"Reading configuration from: "),
    (MembershipForced, r"running +in standalone mode"),
    (Elected, r"Have quorum of supporters|running +in standalone mode"),
    (Joined, r"Have quorum of supporters, sids: (?<peer>[^;]*)"),
    (Joined, r"Follower sid: (?<peer>\d+)"),
    (FollowedLeader, r"Successfully connected to leader, using address: (?<peer>\S+)"),
    (FollowedLeader, r"FOLLOWING - LEADER ELECTION TOOK - \d+$"),
    (PeerResponded, r"Notification: my state:\w+; n\.sid:(?<peer>\d+)"),
    (PeerResponded, r"Notification: .* (?<peer>\d+) \(n\.sid\)"),
    (ContactLost, r"Cannot open channel to (?<peer>\d+)"),
    (ContactLost, r"Disconnected from leader \(with address: (?<peer>[^)]*)"),
    (PeerLeft, r"GOODBYE (?:sid:\S+ )?(?<peer>\S+)"),
    (SteppedDown, r"Not sufficient followers synced|Only \d+ followers, need"),
    (Leaderless, r"Peer state changed: looking|Exception when (?:following|observing) the leader|[-\]] LOOKING$"),
    (RefusedJoin, r"is less than accepted epoch|Invalid server id: "),
    (Rollback, r"Truncating log to get in sync|Cannot send TRUNC to peer"),
    (Diverged, r"Digests are not matching|First digest mismatch on txn"),
    (Paused, r"Detected pause in JVM|fsync-ing the write ahead log in \S+ took"),
    (Snapshot, r"Snapshotting: 0x"),
];

impl LogParser for ZkLogParser {
    fn build_log_script(&self) -> String {
        build_process_log_script(PORT_EXPRESSION, "zookeeper")
    }

    /// The config file is the process's last argument. Its `dynamicConfigFile` may name a file with the server list.
    fn build_config_script(&self) -> String {
        format!(
            r#"{} && cd /proc/$pid/cwd && config=$(tr '\0' '\n' < /proc/$pid/cmdline | tail -1) && {TAIL_COMMAND} "$config" $(sed -n 's/^dynamicConfigFile *= *//p' "$config") && tr '\0' '\n' < /proc/$pid/cmdline | sed -n '/^-D/p'"#,
            build_pid_lookup_script(PORT_EXPRESSION)
        )
    }

    fn get_event_patterns(&self) -> &'static [(LogEventKind, &'static str)] {
        LOG_PATTERNS
    }

    fn list_peer_addresses(&self, profile: &NodeProfile) -> Vec<Address> {
        let facts = ZkFacts::from_map(&profile.facts);
        itertools::iproduct!(&facts.peer_hosts, &facts.peer_ports)
            .flat_map(|(host, port)| Address::new(host, *port))
            .collect()
    }

    fn get_node_alias(&self, profile: &NodeProfile) -> Option<String> {
        let facts = ZkFacts::from_map(&profile.facts);
        facts.id.or(facts.full_list_id).map(|id| id.to_string())
    }
}
