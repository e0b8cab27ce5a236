//! Per-member values that runbook templates read as `node.facts` to render commands.

use super::{
    capabilities::EtcdCapability,
    cluster::EtcdCluster,
    reader::EtcdMember,
    replies::{EtcdMemberConfig, parse_endpoint},
};
use crate::{
    model::{address::Address, view::SystemFacts},
    util::text::truncate_line,
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EtcdFacts {
    pub version: Option<String>,
    pub client_port: Option<u16>,
    pub peer_urls: Vec<String>,
    pub peer_host: Option<String>,
    pub peer_port: Option<u16>,
    /// Whether any poll has observed the member as a voter.
    pub was_voter: bool,
    /// Whether the member's command line has `--force-new-cluster`.
    pub has_force_flag: bool,
    /// Whether the command line enables a corruption check; `None` if the member is configured by file or environment.
    #[serde(rename = "checks_for_corruption")]
    pub has_corruption_check: Option<bool>,
    /// Whether the release has no known defect in `--force-new-cluster`; `None` if the version is unknown.
    pub has_reliable_force: Option<bool>,
    /// The length of the member's own member list; `None` if this poll did not receive it.
    pub member_count: Option<usize>,
    /// The id of the entry in the sole leader's member list that has this member's peer URLs.
    #[serde(rename = "seat")]
    pub listed_member_id: Option<String>,
    #[serde(rename = "seat_is_new")]
    pub is_unstarted_member: bool,
    /// The `--initial-cluster` value with which the member joins as `listed_member_id`.
    pub initial_cluster: Option<String>,
}

impl SystemFacts for EtcdFacts {}

impl EtcdFacts {
    /// Builds the facts of `member`. A value that this poll lacks is taken from the cached profile.
    pub fn from_member<'a>(member: &'a EtcdMember, cluster: &EtcdCluster<'a>) -> Self {
        let mut facts: Self = member.parse_cached_facts();
        facts.version = member.get_status().map(|status| truncate_line(&status.version, 20)).or(facts.version);
        facts.has_reliable_force = facts.check_capability(EtcdCapability::ReliableForce);
        facts.member_count = member.get_member_configs().map(<[_]>::len);
        if let Some(config) = cluster.find_member_config(member) {
            (facts.peer_urls, facts.was_voter) = (config.peer_urls.clone(), facts.was_voter || !config.is_learner);
            facts.client_port = config.list_client_addresses().next().map(|address| address.port).or(facts.client_port);
        }
        // A learner returns no member list, and the list of a forced member omits it.
        if facts.peer_urls.is_empty() {
            let advertised_urls = member.get_flags().and_then(|flags| flags.get_value("initial-advertise-peer-urls"));
            facts.peer_urls = advertised_urls.iter().flat_map(|urls| urls.split(',')).map(Into::into).collect();
        }
        facts.client_port.get_or_insert(member.get_address().port);
        let peer_address = facts.list_peer_addresses().next();
        (facts.peer_host, facts.peer_port) =
            peer_address.map(|peer_address| (peer_address.format_host(), peer_address.port)).unzip();
        if let Some(flags) = member.get_flags() {
            facts.has_force_flag = flags.is_flag_enabled("force-new-cluster");
            let has_check_flag =
                ["experimental-initial-corrupt-check", "experimental-corrupt-check-time", "corrupt-check-time"]
                    .iter()
                    .any(|name| flags.is_flag_enabled(name));
            facts.has_corruption_check = flags.get_value("data-dir").map(|_| {
                has_check_flag
                    || flags
                        .get_value("feature-gates")
                        .is_some_and(|feature_gates| feature_gates.contains("CorruptCheck=true"))
            });
        }
        let member_configs =
            cluster.list_leaders().exactly_one().ok().and_then(EtcdMember::get_member_configs).unwrap_or_default();
        let config =
            member_configs.iter().find(|config| config.peer_urls.iter().any(|url| facts.peer_urls.contains(url)));
        let format_entries = |other_config: &EtcdMemberConfig| {
            let name = if Some(other_config.id) == config.map(|config| config.id) {
                cluster.get_configured_name(member)
            } else {
                other_config.name.clone()
            };
            other_config.peer_urls.iter().map(|url| format!("{name}={url}")).join(",")
        };
        Self {
            listed_member_id: config.map(|config| config.id.to_node_id().0),
            is_unstarted_member: config.is_some_and(|config| config.name.is_empty()),
            initial_cluster: config.map(|_| member_configs.iter().map(format_entries).join(",")),
            ..facts
        }
    }

    /// `None` if the version is unknown.
    pub fn check_capability(&self, capability: EtcdCapability) -> Option<bool> {
        capability.check_version(self.version.as_deref()?)
    }

    pub fn list_peer_addresses(&self) -> impl Iterator<Item = Address> + use<> {
        self.peer_urls.clone().into_iter().filter_map(|url| Some(parse_endpoint(&url)?.address))
    }
}
