//! Preflight checks for ZooKeeper settings that would make a failure worse.

use super::{
    capabilities::ZkCapability,
    facts::ZkFacts,
    replies::{ZkMode, ZkStats},
};
use crate::{
    engine::preflight::{self, AuditInput, SystemAuditor},
    model::{
        address::Endpoint,
        diagnosis::{NodeReport, Severity::*},
        request::TransportRequest,
    },
    systems::common::AuditedNodes,
    util::text::format_list,
};
use itertools::Itertools;

pub struct ZkAuditor;

/// True if the version is unknown, so that the check runs or is listed as skipped.
fn may_have_capability(facts: &ZkFacts, capability: ZkCapability) -> bool {
    !facts.version.as_ref().is_some_and(|version| capability.is_absent_from(version))
}

fn is_standalone_disabled(config: &str) -> bool {
    let settings = config.lines().filter_map(|line| line.split_once('='));
    settings
        .rev()
        .find(|(name, _)| name.trim() == "standaloneEnabled")
        .is_some_and(|(_, value)| value.trim().eq_ignore_ascii_case("false"))
}

impl SystemAuditor for ZkAuditor {
    fn audit_cluster(
        &self,
        AuditInput { diagnosis, preflight_data }: &AuditInput,
        audit: &mut preflight::PreflightReport,
    ) {
        let servers = AuditedNodes::<ZkFacts>::new(diagnosis);
        let get_member_ids = |facts: &ZkFacts| {
            (!facts.server_lines.is_empty()).then(|| {
                (facts.parse_server_list().list_voters(), facts.parse_server_list().servers.into_keys().collect_vec())
            })
        };
        let majority_ids = servers
            .0
            .iter()
            .filter_map(|(_, facts)| get_member_ids(facts))
            .counts()
            .into_iter()
            .max_by_key(|(member_ids, server_count)| (*server_count, member_ids.1.len()))
            .map(|(member_ids, _)| member_ids);
        let divergent_nodes = servers
            .filter_nodes(|_, facts| get_member_ids(facts).is_some_and(|local_ids| Some(local_ids) != majority_ids));
        audit.add_node_finding(
            Critical,
            "lists-differ",
            divergent_nodes,
            "The server list on {} differs from the others, so two groups can each form a quorum.",
            "Give every zoo.cfg the same server.N lines, and restart one server at a time, followers first.",
        );

        let restricted_nodes = diagnosis
            .findings
            .iter()
            .filter(|finding| finding.code == "whitelist")
            .flat_map(|finding| &finding.nodes)
            .filter_map(|node| diagnosis.find_node(node));
        audit.add_node_finding(Warning, "whitelist", restricted_nodes, "The whitelist on {} hides the server list and the digests, so the next diagnosis could not count votes or see differing trees.", "Set 4lw.commands.whitelist=srvr,conf,mntr,envi,hash in zoo.cfg, or open the AdminServer.");

        let get_config = |node: &NodeReport| {
            preflight_data.and_then(|preflight_data| preflight_data.config_by_address.get(&node.address))
        };
        let standalone_capable_nodes = servers.filter_nodes(|node, facts| {
            may_have_capability(facts, ZkCapability::StandaloneSetting)
                && (facts.is_standalone && diagnosis.nodes.len() > 1
                    || get_config(node).is_some_and(|config| !is_standalone_disabled(config)))
        });
        audit.add_node_finding(
            Warning,
            "standalone-enabled",
            standalone_capable_nodes,
            "{} would start standalone and accept writes if its server list were lost.",
            "Set standaloneEnabled=false in zoo.cfg.",
        );
        let unchecked_nodes = servers.filter_nodes(|node, facts| {
            may_have_capability(facts, ZkCapability::StandaloneSetting) && get_config(node).is_none()
        });
        if !unchecked_nodes.is_empty() {
            audit.skipped_checks.push(format!(
                "standaloneEnabled on {}: only zoo.cfg shows it, which requires a cluster file with `exec`",
                format_list(unchecked_nodes.iter().map(|node| node.get_name()))
            ));
        }
        let unlisted_nodes = servers.filter_nodes(|_, facts| facts.server_lines.is_empty() && !facts.is_standalone);
        if !unlisted_nodes.is_empty() {
            audit.skipped_checks.push(format!(
                "the server list on {}: no response shows it, so compare the server.N lines of each zoo.cfg",
                format_list(unlisted_nodes.iter().map(|node| node.get_name()))
            ));
        }
        // Most correctly configured ensembles use one network, so the severity is only `Info`.
        let single_address_nodes = servers.filter_nodes(|_, facts| {
            may_have_capability(facts, ZkCapability::MultipleAddresses)
                && facts.parse_server_list().servers.values().any(|server| server.peer_addresses.len() == 1)
        });
        audit.add_node_finding(Info, "single-address", single_address_nodes, "{} know each peer by one address, so one network failure partitions them.", "With a second network, write server.N=a:2888:3888|b:2888:3888 and start with -Dzookeeper.multiAddress.enabled=true.");
    }

    fn build_readiness_probe(&self, node: &Endpoint) -> (TransportRequest, fn(&str) -> Option<bool>) {
        let request = TransportRequest::FourLetterCommand { address: node.address.clone(), command: "srvr".into() };
        (request, |reply| {
            Some(ZkStats::from_four_letter(reply).ok()?.is_some_and(|stats| stats.mode != ZkMode::ReadOnly))
        })
    }

    fn needs_config_file(&self) -> bool {
        true
    }
}
