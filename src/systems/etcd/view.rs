//! Builds the `ClusterView` from the responses of one poll, with one node per member.

use super::{
    cluster::EtcdCluster, facts::EtcdFacts, findings, histories, keys::DATASET_NAME, reader::EtcdMember,
    replies::EtcdMemberStatus,
};
use crate::{
    model::view::{
        ClusterNode, ClusterView, DatasetDescriptor, NodeDataStats, NodeProfile, NodeStatus, NodeView, ProductInfo,
        QuorumClause, SystemFacts as _,
    },
    systems::{
        common::format_product_title,
        response::{get_error, get_exchange_index, get_value},
    },
    util::text::truncate_line,
};
use itertools::Itertools;
use std::sync::Arc;

pub fn build_cluster_view(cluster: &EtcdCluster) -> ClusterView {
    let responding_nodes = cluster.members.iter().map(|member| build_responding_node(member, cluster));
    let remaining_nodes = cluster
        .unidentified_endpoints
        .iter()
        .filter(|member| !cluster.is_redundant_endpoint(member))
        .filter_map(|member| build_node_without_view(member, cluster));
    let versions = cluster
        .members
        .iter()
        .filter_map(|member| member.get_status())
        .map(|status| truncate_line(&status.version, 20));
    let title = format_product_title("etcd", versions);
    let mut view = ClusterView {
        product: ProductInfo { system_name: "etcd", title, record_label: "keys", term_label: "term" },
        nodes: responding_nodes.chain(remaining_nodes).sorted_by_key(|node| node.address.clone()).collect(),
        data_check: histories::compare_histories(cluster),
        ..ClusterView::default()
    };
    findings::add_findings(cluster, &mut view);
    view
}

fn build_profile<'a>(member: &'a EtcdMember, cluster: &EtcdCluster<'a>) -> NodeProfile {
    let (config, cached_profile) =
        (cluster.find_member_config(member), member.target.cached_profile.clone().unwrap_or_default());
    let id = member.get_id().or(config.map(|config| config.id)).map(|id| id.to_node_id()).or(cached_profile.id);
    let can_vote = member
        .get_status()
        .map(|status| !status.is_learner)
        .or(config.map(|config| !config.is_learner))
        .or(cached_profile.can_vote);
    NodeProfile {
        name: cluster.get_display_name(member),
        // A member that rejoins empty gets a new id.
        data_directory_id: id.clone().map(|id| id.0),
        id,
        can_vote,
        can_lead: can_vote != Some(false),
        zone: cached_profile.zone,
        facts: EtcdFacts::from_member(member, cluster).into_map(),
    }
}

fn build_node_without_view<'a>(member: &'a EtcdMember, cluster: &EtcdCluster<'a>) -> Option<ClusterNode> {
    if !member.is_shared_endpoint() {
        return Some(
            member.build_unresponsive_node(
                build_profile(member, cluster),
                get_error(&member.responses.status_samples[0])?,
            ),
        );
    }
    Some(ClusterNode {
        backend_node_ids: member.responses.responding_ids.iter().map(|id| id.to_node_id()).collect(),
        exchange_indices: member.list_evidence(),
        ..member.build_shared_node::<EtcdFacts>("more than one member responds at this address")
    })
}

fn build_responding_node<'a>(member: &'a EtcdMember, cluster: &EtcdCluster<'a>) -> ClusterNode {
    let aliases = cluster.aliases.iter().filter(|(canonical, _)| canonical.get_address() == member.get_address());
    ClusterNode {
        aliases: aliases.map(|(_, alias)| alias.get_address().clone()).collect(),
        latency_ms: member.responses.latency_ms,
        exchange_indices: member.list_evidence(),
        view: member.get_status().map(|status| build_node_view(member, status, cluster)),
        ..member.build_node(build_profile(member, cluster), NodeStatus::Responded)
    }
}

fn build_node_view<'a>(member: &'a EtcdMember, status: &EtcdMemberStatus, cluster: &EtcdCluster<'a>) -> NodeView {
    let cluster_id = status.header.cluster_id.to_node_id().0;
    let membership_source = Some(member)
        .filter(|member| member.get_member_configs().is_some())
        .or(cluster.find_leader(member))
        .unwrap_or(member);
    let voters = membership_source.list_voters().into_iter().map(|id| id.to_node_id()).collect_vec();
    let voter_set_id = voters.iter().map(|id| &id.0).join(" ");
    let is_unresponsive = |id: &_| {
        !cluster
            .members
            .iter()
            .any(|other_member| other_member.get_id().is_some_and(|member_id| member_id.to_node_id() == *id))
    };
    let links = voters.iter().filter(|id| is_unresponsive(id) && member.has_traffic_from(id));
    let links = links.map(|id| (id.clone(), true)).collect_vec();
    let key_count = get_value(&member.responses.key_count).map(|response| response.count);
    let list_cluster_leaders = || {
        cluster
            .list_leaders()
            .filter(|leader| leader.get_cluster_id() == member.get_cluster_id() && status.get_leader().is_none())
    };
    let dataset = (cluster_id.clone(), DatasetDescriptor { name: DATASET_NAME.into(), created_at_ms: None });
    NodeView {
        leader: status.get_leader().map(|id| id.to_node_id()),
        term: Some(status.raft_term),
        // Without a leader, members are ranked by their committed Raft index.
        version: status.get_leader().is_none().then_some(status.raft_index),
        members: Arc::new(
            membership_source
                .get_member_configs()
                .unwrap_or_default()
                .iter()
                .map(|config| (config.id.to_node_id(), truncate_line(&config.name, 100)))
                .collect(),
        ),
        link_exchange_indices: member
            .responses
            .received_bytes
            .iter()
            .filter_map(get_exchange_index)
            .filter(|_| !links.is_empty())
            .collect(),
        peer_reachability: links.into_iter().collect(),
        quorum: (!voters.is_empty()).then(|| QuorumClause::from_majority(voters.into_iter().collect()).into()),
        is_forced: (!member.is_member_list_missing())
            .then(|| cluster.members.iter().any(|other_member| member.is_forced_from(other_member))),
        is_forked: list_cluster_leaders().next().is_some()
            && list_cluster_leaders().all(|leader| histories::has_forked_from(member, leader)),
        is_removed: !member.is_member_list_missing()
            && list_cluster_leaders().next().is_some()
            && list_cluster_leaders().all(|leader| leader.has_member(member) == Some(false)),
        partition_key: Some(voter_set_id.clone()),
        voter_set_id: Some(voter_set_id),
        is_write_blocked: status.has_alarm("NOSPACE") || status.has_alarm("CORRUPT"),
        datasets: Some(Arc::new((status.header.revision > 1).then_some(dataset).into_iter().collect())),
        data_stats: Some(NodeDataStats {
            record_counts: key_count.map(|key_count| (DATASET_NAME.into(), key_count)).into_iter().collect(),
            is_uncounted: key_count.is_none(),
            primary_count: 0,
            fingerprint: status.header.revision.to_string(),
        }),
        identity: Some(cluster_id),
        ..NodeView::default()
    }
}
