//! The constants that describe one system.

use super::{address::Scheme, view::FactMap};
use std::ops::RangeInclusive;

/// A URL scheme that addresses a node of a system.
pub struct SchemeSpec {
    pub scheme: Scheme,
    pub default_port: u16,
    /// The ports for which a `host:port` without a scheme implies `scheme`.
    pub well_known_ports: Option<RangeInclusive<u16>>,
}

/// The system-specific behavior that the safety rules depend on.
pub struct RecoveryPolicy {
    /// Describes the damage that a heal causes while a competing history is running.
    pub heal_hazard: &'static str,
    /// Whether a node keeps its vote with an empty data directory, and so can give the winner a quorum.
    pub can_empty_nodes_vote: bool,
    /// Whether a quorum is forced on a running node, for that node and its followers.
    pub can_force_quorum_online: bool,
    /// Whether a node outside the winner's membership must rejoin empty. If so, a forced quorum has one member.
    pub should_wipe_unlisted_nodes: bool,
}

pub struct SystemSpec {
    /// The identifier of this system in bundles and runbooks.
    pub name: &'static str,
    /// The supported schemes, with the default first.
    pub schemes: &'static [SchemeSpec],
    pub recovery_policy: RecoveryPolicy,
    /// The built-in runbook's Markdown, before its includes are expanded.
    pub runbook_source: &'static str,
    /// Pairs of a substring that no command may contain and the reason.
    pub forbidden_commands: &'static [(&'static str, &'static str)],
    /// The whitespace-separated words that anonymization preserves in a response.
    pub protocol_keywords: &'static str,
    /// Returns every key of `node.facts`, each with its default value.
    pub create_default_facts: fn() -> FactMap,
}
