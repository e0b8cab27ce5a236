//! Log locations and event patterns, for JSON logs and the plain text logs of 3.4.

use super::facts::EtcdFacts;
use crate::{
    engine::logs::{LogParser, build_pid_lookup_script, build_process_log_script},
    model::{
        address::Address,
        log::LogEventKind::{self, *},
        view::{NodeProfile, SystemFacts as _},
    },
};

pub struct EtcdLogParser;

const PORT_EXPRESSION: &str = "node.facts.client_port or 2379";

const LOG_PATTERNS: &[(LogEventKind, &str)] = &[
    (Started, r"starting an etcd server|etcd Version: "),
    (
        Stopped,
        r"received signal; shutting down|received terminated signal|data-dir used by this member must be removed",
    ),
    (Elected, r"became leader at term"),
    (FollowedLeader, r"(?:elected leader|changed leader from \w+ to) (?<peer>\w+) at term"),
    (ContactLost, r"lost leader (?<peer>\w+) at term"),
    (Leaderless, r"lost leader \w+ at term"),
    (SteppedDown, r"stepped down to follower since quorum is not active"),
    (ContactLost, r#"peer became inactive.*?"peer-id":"(?<peer>\w+)"#),
    (ContactLost, r"peer (?<peer>\w+) became inactive"),
    (PeerResponded, r#"peer became active","peer-id":"(?<peer>\w+)"#),
    (PeerResponded, r"peer (?<peer>\w+) became active"),
    (MembershipForced, r"forcing restart (?:of )?member"),
    (
        RefusedJoin,
        r"rejected (?:the )?stream from (?:remote )?peer.* was removed|cluster ID mismatch|is out of range \[lastIndex",
    ),
    (Removed, r"the member has been permanently removed from the cluster"),
    (Diverged, r"found different hash|mismatched hash"),
    (Paused, r"failed to send out heartbeat on time|slow fdatasync|wal: sync duration"),
    (Snapshot, r"successfully sent database snapshot to client"),
];

impl LogParser for EtcdLogParser {
    fn build_log_script(&self) -> String {
        build_process_log_script(PORT_EXPRESSION, "etcd")
    }

    fn build_config_script(&self) -> String {
        format!(
            r"{} && tr '\0' '\n' < /proc/$pid/cmdline && tr '\0' '\n' < /proc/$pid/environ | sed -n '/^ETCD_/p'",
            build_pid_lookup_script(PORT_EXPRESSION)
        )
    }

    fn get_event_patterns(&self) -> &'static [(LogEventKind, &'static str)] {
        LOG_PATTERNS
    }

    fn list_peer_addresses(&self, profile: &NodeProfile) -> Vec<Address> {
        EtcdFacts::from_map(&profile.facts).list_peer_addresses().collect()
    }

    /// Drops the lines for slow or failed requests, which contain user keys.
    fn should_store_line(&self, line: &str) -> bool {
        !["key:", "range_begin", r#""request":"#, "request content"].iter().any(|marker| line.contains(marker))
    }
}
