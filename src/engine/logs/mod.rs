//! Extracts cluster events from node logs. Each system supplies its patterns through `LogParser`.

mod scanner;
mod timestamp;

pub use scanner::{LogScanner, NodeAliasIndex};
pub use timestamp::LogTimeZone;

use crate::model::{
    address::{Address, Endpoint},
    log::LogEventKind,
    request::{TransportRequest, UtcTime},
    view::NodeProfile,
};

pub trait LogParser: Sync {
    /// A shell template that prints a node's log; `build_config_script` prints its configuration.
    fn build_log_script(&self) -> String;
    fn build_config_script(&self) -> String;
    /// The capture group `peer` matches the names, ids or addresses of the other nodes that a line refers to.
    fn get_event_patterns(&self) -> &'static [(LogEventKind, &'static str)];
    /// The addresses at which peers connect to the node with `profile`.
    fn list_peer_addresses(&self, profile: &NodeProfile) -> Vec<Address>;
    /// An identifier of the node in logs, other than its name, id and addresses.
    fn get_node_alias(&self, _profile: &NodeProfile) -> Option<String> {
        None
    }
    /// Whether `line` may be stored. A line that quotes user records must not be.
    fn should_store_line(&self, _line: &str) -> bool {
        true
    }
    /// A request for the latest log lines, if the node serves its log over its API.
    fn build_log_query(&self, _node: &Endpoint) -> Option<NodeQuery<String>> {
        None
    }
    fn build_clock_query(&self, _node: &Endpoint) -> Option<NodeQuery<UtcTime>> {
        None
    }
    /// Whether the system's record store lists snapshots and can be opened without side effects.
    fn can_list_snapshots(&self) -> bool {
        false
    }
}

/// A request, and the parser for its response.
pub struct NodeQuery<T>(pub TransportRequest, pub fn(&str) -> Option<T>);

pub const TAIL_COMMAND: &str = "tail -v -n 40000";

/// Sets `$pid` to the process that listens on `port_expression`, a template expression.
pub fn build_pid_lookup_script(port_expression: &str) -> String {
    format!(r"pid=$(ss -Hltnp sport = :{{{{ {port_expression} }}}} | grep -oP -m1 'pid=\K\d+')")
}

/// For a server that does not report its log path: prints its open log files, or else its systemd journal.
pub fn build_process_log_script(port_expression: &str, systemd_unit: &str) -> String {
    format!(
        r"{}; set -- $(readlink /proc/$pid/fd/* | grep -E '[.](log|out)$' | grep -v audit | sort -u)
        if [ $# != 0 ]; then {TAIL_COMMAND} $@; else journalctl -q -o short-iso-precise -n 40000 -u '{systemd_unit}*'; fi",
        build_pid_lookup_script(port_expression)
    )
}
