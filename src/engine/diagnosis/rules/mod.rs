//! The diagnosis rules. Each rule adds findings, and a finding may imply a verdict.

pub mod capture_source;
mod histories;
mod leadership;
mod unresponsiveness;

pub use unresponsiveness::count_max_unlocated_voters;

use super::groups::LeaderGroups;
use crate::{
    model::{
        capture::PollContext,
        diagnosis::Finding,
        view::{ClusterNode, ClusterView},
    },
    util::text::format_list,
};

pub fn apply_rules(cluster_view: &ClusterView, leader_groups: &LeaderGroups, context: &PollContext) -> Vec<Finding> {
    let mut findings = Vec::new();
    histories::check_identities(leader_groups, context, &mut findings);
    histories::check_competing_leaders(leader_groups, &mut findings);
    histories::report_divergent_replicas(cluster_view, &mut findings);
    unresponsiveness::check_addresses(cluster_view, leader_groups, &mut findings);
    unresponsiveness::check_unobserved_quorum(leader_groups, &mut findings);
    unresponsiveness::check_partial_view(leader_groups, context, &mut findings);
    histories::check_former_leaders(leader_groups, &mut findings);
    leadership::check_missing_leader(leader_groups, context, &mut findings);
    leadership::report_non_quorum_nodes(leader_groups, cluster_view.product.term_label, &mut findings);
    leadership::report_undetected_failures(leader_groups, &mut findings);
    unresponsiveness::report_unresponsive_nodes(leader_groups, &mut findings);
    leadership::report_lagging_nodes(leader_groups, &mut findings);
    histories::check_duplicate_node_ids(leader_groups, &mut findings);
    histories::report_state_flags(leader_groups, &mut findings);
    findings
}

fn format_node_names<'a>(nodes: impl IntoIterator<Item = &'a ClusterNode>) -> String {
    format_list(nodes.into_iter().map(ClusterNode::get_name))
}
