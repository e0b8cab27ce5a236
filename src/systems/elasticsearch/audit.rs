//! Preflight audit of quorum, bootstrap, seed host, node role and snapshot configuration.

use super::{
    capabilities::{EsCapability, EsVersion},
    facts::EsFacts,
    replies::EsClusterState,
    requests::EsProbe,
};
use crate::{
    engine::preflight::{self, AuditInput, SystemAuditor},
    model::{
        address::{Address, Endpoint},
        diagnosis::{NodeReport, Severity::*},
        request::TransportRequest,
        view::NodeStatus,
    },
    systems::common::AuditedNodes,
    util::text::{format_duration, format_list},
};
use itertools::Itertools;
use std::time::Duration;

/// Cluster size from which masters should be dedicated: query load on a data node can pause a master.
const LARGE_CLUSTER_NODE_COUNT: usize = 10;
/// The interval of a daily snapshot, plus a margin of one hour.
const MAX_SNAPSHOT_AGE: Duration = Duration::from_secs(25 * 3600);

pub struct EsAuditor;

type EsAuditedNodes<'a> = AuditedNodes<'a, EsFacts>;

fn is_master_eligible(node: &NodeReport) -> bool {
    node.profile.can_vote == Some(true)
}

impl SystemAuditor for EsAuditor {
    fn audit_cluster(
        &self,
        AuditInput { diagnosis, preflight_data }: &AuditInput,
        audit: &mut preflight::PreflightReport,
    ) {
        let nodes = EsAuditedNodes::new(diagnosis);
        let Some((_, first_facts)) = nodes.0.first() else { return };
        let (config_file, eligible_node_count) = (
            format!("{}.yml", first_facts.program_name),
            diagnosis.nodes.iter().filter(|node| is_master_eligible(node)).count(),
        );
        audit_zen_settings(&nodes, eligible_node_count, &config_file, audit);
        audit_bootstrap_setting(&nodes, first_facts, &config_file, audit);
        audit_seed_hosts(&nodes, first_facts, eligible_node_count, audit);
        let foreign_nodes = diagnosis.nodes.iter().filter(|node| node.status == NodeStatus::Foreign);
        audit.add_node_finding(Critical, "cluster-names-differ", foreign_nodes, "{} is among the seeds or targets but has another cluster name, so it never joins, and may run a cluster of its own.", "If it is meant to be a member, stop it, move its data aside, and correct its configuration. If not, remove it from the seeds.");
        let role_settings = if first_facts.is_zen {
            "node.master: true and node.data: false"
        } else if EsVersion::parse(&first_facts.version, first_facts.program_name == "opensearch")
            .is_some_and(|version| version.has_capability(EsCapability::ClusterManagerRole))
        {
            "node.roles: [cluster_manager]"
        } else {
            "node.roles: [master]"
        };
        let non_dedicated_masters = nodes.filter_nodes(|node, facts| {
            diagnosis.nodes.len() >= LARGE_CLUSTER_NODE_COUNT && node.profile.can_lead && facts.is_data_node
        });
        audit.add_node_finding(Warning, "masters-not-dedicated", non_dedicated_masters, "{} can be master and also hold data. In a cluster of this size, a heavy query can pause the master long enough for an election.", &format!("Run three nodes with {role_settings}, and remove the role from the other nodes."));
        let Some(preflight_data) = preflight_data else { return };
        let snapshot_scheduler = if first_facts.program_name == "opensearch" {
            "_plugins/_sm/policies"
        } else if first_facts.is_zen {
            "Curator"
        } else {
            "_slm/policy"
        };
        let remediation =
            format!("Register a repository with PUT _snapshot/NAME, and take one daily with {snapshot_scheduler}.");
        match preflight_data.snapshots.as_ref().map(|snapshots| {
            snapshots
                .iter()
                .map(|snapshot| (diagnosis.polled_at - snapshot.finished_at).to_std().unwrap_or_default())
                .min()
        }) {
            None => audit
                .skipped_checks
                .push("snapshots: they could not be listed; the user needs `monitor_snapshot`".into()),
            Some(None) => audit.add_finding(
                Warning,
                "no-snapshot",
                "There is no snapshot, so data lost in a split brain cannot be restored.",
                remediation,
            ),
            Some(Some(snapshot_age)) if snapshot_age > MAX_SNAPSHOT_AGE => audit.add_finding(
                Warning,
                "no-snapshot",
                format!(
                    "The last snapshot is {} old, and a restore loses all later writes.",
                    format_duration(snapshot_age)
                ),
                remediation,
            ),
            Some(_) => {}
        }
    }

    fn build_readiness_probe(&self, endpoint: &Endpoint) -> (TransportRequest, fn(&str) -> Option<bool>) {
        (TransportRequest::new_http_get(endpoint, EsProbe::State.format_path(Duration::ZERO)), |response_body| {
            Some(serde_json::from_str::<EsClusterState>(response_body).ok()?.get_master().is_some())
        })
    }
}

fn audit_zen_settings(
    nodes: &EsAuditedNodes,
    eligible_node_count: usize,
    config_file: &str,
    audit: &mut preflight::PreflightReport,
) {
    let majority_count = eligible_node_count / 2 + 1;
    let remediation = format!(
        "Set discovery.zen.minimum_master_nodes: {majority_count} in every {config_file}, which applies from the next restart, and now with PUT _cluster/settings."
    );
    let filter_nodes_by_quorum = |is_misconfigured: fn(usize, usize) -> bool| {
        // A correct cluster setting does not cover the first election after a restart, which uses the file's value.
        nodes.filter_nodes(|node, facts| {
            let mut quorum_sizes = [facts.minimum_master_nodes, facts.file_quorum].into_iter().flatten();
            is_master_eligible(node) && quorum_sizes.any(|quorum_size| is_misconfigured(quorum_size, majority_count))
        })
    };
    audit.add_node_finding(Critical, "quorum-too-low", filter_nodes_by_quorum(|quorum_size, majority_count| quorum_size < majority_count), &format!("minimum_master_nodes on {{}} is below a majority of {eligible_node_count}, so both sides of a network partition can elect a master."), &remediation);
    audit.add_node_finding(Warning, "quorum-too-high", filter_nodes_by_quorum(|quorum_size, majority_count| quorum_size > majority_count), &format!("minimum_master_nodes on {{}} is above a majority of {eligible_node_count}, so the cluster tolerates fewer node failures."), &remediation);
    let obsolete_settings =
        nodes.0.iter().filter(|(_, facts)| !facts.is_zen).flat_map(|(_, facts)| &facts.zen_settings).unique();
    let remediation = format!(
        "Remove {} from {config_file}. Seeds are discovery.seed_hosts, and the quorum is automatic.",
        format_list(obsolete_settings)
    );
    audit.add_node_finding(
        Warning,
        "zen-settings",
        nodes.filter_nodes(|_, facts| !facts.is_zen && !facts.zen_settings.is_empty()),
        "Zen settings remain on {}. They have no effect, and the next major version rejects them.",
        &remediation,
    );
}

fn audit_bootstrap_setting(
    nodes: &EsAuditedNodes,
    first_facts: &EsFacts,
    config_file: &str,
    audit: &mut preflight::PreflightReport,
) {
    let opensearch_suffix =
        if first_facts.program_name == "opensearch" { " and cluster.initial_cluster_manager_nodes" } else { "" };
    let remediation = format!(
        "Remove cluster.initial_master_nodes{opensearch_suffix} from {config_file} and the environment. This clears at the node's next restart."
    );
    let affected_nodes = nodes.filter_nodes(|node, facts| node.identity.is_some() && !facts.bootstrap_nodes.is_empty());
    audit.add_node_finding(Warning, "bootstrap-setting", affected_nodes, "The bootstrap setting was still set when {} started. With it, a node that loses its disk can bootstrap a second cluster.", &remediation);
    let is_known_node_name = |name: &String| {
        let has_matching_host = |facts: &EsFacts| {
            facts.transport_host.as_ref().is_some_and(|host| name == host || name.starts_with(&format!("{host}:")))
        };
        nodes
            .0
            .iter()
            .any(|(node, facts)| is_master_eligible(node) && (node.get_name() == name || has_matching_host(facts)))
    };
    let unknown_names = nodes
        .0
        .iter()
        .flat_map(|(_, facts)| &facts.bootstrap_nodes)
        .unique()
        .filter(|name| !is_known_node_name(name))
        .collect_vec();
    let message = format!(
        "The bootstrap setting on {{}} names {}, which matches no master-eligible node, so a new cluster would not form, or form without it.",
        format_list(&unknown_names)
    );
    audit.add_node_finding(Warning, "bootstrap-names", nodes.filter_nodes(|_, facts| facts.bootstrap_nodes.iter().any(|name| unknown_names.contains(&name))), &message, "Each entry must equal a node.name exactly, including any domain suffix. Once the cluster has formed, remove the setting.");
}

fn audit_seed_hosts(
    nodes: &EsAuditedNodes,
    first_facts: &EsFacts,
    eligible_node_count: usize,
    audit: &mut preflight::PreflightReport,
) {
    let setting_name = if first_facts.is_zen { "discovery.zen.ping.unicast.hosts" } else { "discovery.seed_hosts" };
    // A node's seed list may omit the node's own address.
    let list_peer_seeds = |node: &NodeReport, facts: &EsFacts| {
        let is_local_seed = |seed: &&Address| {
            Some(seed.port) == facts.transport_port
                && [Some(&node.host), facts.transport_host.as_ref(), Some(&node.profile.name)]
                    .contains(&Some(&seed.format_host()))
        };
        facts.seeds.iter().filter(|seed| !is_local_seed(seed)).cloned().collect_vec()
    };
    let seed_count = nodes.0.iter().flat_map(|(_, facts)| &facts.seeds).unique().count();
    let has_missing_seeds = |node: &NodeReport, facts: &EsFacts| {
        let implicit_seed_count =
            usize::from(is_master_eligible(node) && list_peer_seeds(node, facts).len() == facts.seeds.len());
        !facts.has_seed_provider
            && eligible_node_count > 1
            && (facts.seeds.is_empty() || facts.seeds.len() + implicit_seed_count < seed_count.min(eligible_node_count))
    };
    audit.add_node_finding(
        Warning,
        "seeds-differ",
        nodes.filter_nodes(has_missing_seeds),
        "The seeds of {} omit masters that other nodes list, so after a restart it may not find the cluster.",
        &format!("List every master-eligible node in {setting_name}, the same on all nodes."),
    );
}
