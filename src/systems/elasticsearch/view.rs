//! Builds the `ClusterView` from the responses of one poll, with one node per process.

use super::{
    capabilities::{self, EsCapability},
    discovery::{self, CandidateEndpoint},
    endpoint_responses::{EndpointResponses, NodeStateResponse},
    facts::EsFacts,
    findings,
    reader::{EsReader, is_hosted_service},
    replicas,
    view_builder::EsViewBuilder,
};
use crate::{
    model::view::{ClusterNode, ClusterView, NodeId, NodeProfile, NodeStatus, NodeView, ProductInfo, SystemFacts as _},
    systems::{common::format_product_title, response::get_exchange_index},
    util::text::truncate_line,
};
use itertools::Itertools;
use std::collections::{BTreeSet, HashMap};

pub const MAX_NAME_LENGTH: usize = 100;

pub fn build_cluster_view(reader: &EsReader) -> ClusterView {
    let responses = reader.list_responses();
    let comparison = replicas::compare_replicas(reader, &responses);
    let mut nodes: Vec<ClusterNode> =
        responses.iter().map(|&response| build_responding_node(reader, response)).collect();
    let unresolved_seeds = add_remaining_nodes(reader, &responses, &mut nodes);
    let mut view_builder = EsViewBuilder::new(reader, &responses, &nodes);
    for (node, &response) in nodes.iter_mut().zip(&responses) {
        let is_forked = comparison.forked_replicas.iter().any(|fork| fork.node_address == node.address);
        node.view = Some(NodeView { is_forked, ..view_builder.build_view(response, &node.profile) });
    }
    let node_versions =
        nodes.iter().zip(&responses).filter_map(|(node, response)| Some((node, response.parse_version()?)));
    let version_findings = capabilities::report_untested_versions(&node_versions.collect_vec());
    nodes.sort_by(|a, b| a.address.cmp(&b.address));
    let mut view = ClusterView {
        product: detect_product(&nodes),
        cluster_name: reader.get_cluster_name().cloned(),
        nodes,
        ..ClusterView::default()
    };
    if !unresolved_seeds.is_empty() {
        let seeds = crate::util::text::format_list(unresolved_seeds);
        view.unchecked_reasons
            .push(format!("the seed hosts {seeds}: they are unresponsive, and assumed to be aliases of known nodes"));
    }
    findings::add_findings(reader, &responses, comparison, &mut view);
    view.findings.extend(version_findings);
    view
}

fn detect_product(nodes: &[ClusterNode]) -> ProductInfo {
    let node_facts = nodes
        .iter()
        .map(|node| EsFacts::from_map(&node.profile.facts))
        .filter(|facts| !facts.program_name.is_empty())
        .collect_vec();
    let (system_name, title) = match node_facts.first().map(|facts| facts.program_name.as_str()) {
        Some("opensearch") => ("opensearch", "OpenSearch"),
        Some(_) => ("elasticsearch", "Elasticsearch"),
        None => ("elasticsearch", "Elasticsearch or OpenSearch"),
    };
    let versions = node_facts.iter().map(|facts| truncate_line(&facts.version, 20));
    ProductInfo {
        system_name,
        title: format_product_title(title, versions),
        record_label: "documents",
        term_label: "term",
    }
}

fn build_base_node(endpoint: &EndpointResponses, profile: NodeProfile, status: NodeStatus) -> ClusterNode {
    ClusterNode {
        is_user_supplied: endpoint.target.is_user_supplied,
        is_confirmed_down: endpoint.target.is_confirmed_down,
        exchange_indices: [get_exchange_index(&endpoint.cluster_state), get_exchange_index(&endpoint.node_identity)]
            .into_iter()
            .flatten()
            .collect(),
        ..ClusterNode::new(endpoint.get_address().clone(), endpoint.target.endpoint.scheme, profile, status)
    }
}

fn build_responding_node(reader: &EsReader, response: NodeStateResponse) -> ClusterNode {
    let facts = reader.build_facts(response);
    // 2.x reports no roles; a node is master-eligible unless its attributes disable that.
    let is_eligible = response.node_info.is_master_eligible().unwrap_or(true);
    let zone_name = ["zone", "availability_zone", "aws_availability_zone", "rack_id"]
        .iter()
        .find_map(|key| response.node_info.attributes.get(*key));
    let profile = NodeProfile {
        name: truncate_line(&response.node_info.name, MAX_NAME_LENGTH),
        id: Some(response.id.clone()),
        data_directory_id: response.has_capability(EsCapability::PersistentNodeId).then(|| response.id.0.clone()),
        can_vote: Some(is_eligible),
        can_lead: is_eligible && !response.node_info.is_voting_only(),
        zone: zone_name
            .map(|zone_name| truncate_line(zone_name, MAX_NAME_LENGTH))
            .or_else(|| response.endpoint.target.cached_profile.as_ref()?.zone.clone()),
        facts: facts.into_map(),
    };
    ClusterNode {
        latency_ms: response.endpoint.latency_ms,
        ..build_base_node(response.endpoint, profile, NodeStatus::Responded)
    }
}

/// Adds each remaining endpoint to `nodes` as an alias or as a node without a view, and discards wrongly inferred
/// addresses. Returns the seed hosts that could be neither matched to a node nor excluded.
fn add_remaining_nodes(
    reader: &EsReader,
    responses: &[NodeStateResponse],
    nodes: &mut Vec<ClusterNode>,
) -> Vec<String> {
    let candidates = discovery::discover_endpoints(reader).candidates;
    let index_by_process: HashMap<_, usize> =
        responses.iter().enumerate().map(|(node_index, response)| (response.get_process_key(), node_index)).collect();
    let mut indices_by_id: HashMap<NodeId, Vec<usize>> =
        responses.iter().enumerate().map(|(node_index, response)| (response.id.clone(), node_index)).into_group_map();
    let mut hostname_seeds = Vec::new();
    let is_published_address = |endpoint: &EndpointResponses| {
        let profile = endpoint.target.cached_profile.as_ref();
        profile.is_some_and(|profile| {
            EsFacts::from_map(&profile.facts).http_address.as_ref() == Some(endpoint.get_address())
        })
    };
    let sorted_endpoints = reader.endpoints.iter().sorted_by_cached_key(|endpoint| {
        (!is_published_address(endpoint), !endpoint.target.is_user_supplied, endpoint.get_address())
    });
    for endpoint in sorted_endpoints {
        let address = endpoint.get_address();
        let candidate = candidates.get(address);
        if let Some(&node_index) =
            endpoint.get_state_response().and_then(|response| index_by_process.get(&response.get_process_key()))
        {
            if nodes[node_index].address != *address {
                nodes[node_index].aliases.push(address.clone());
                nodes[node_index].is_user_supplied |= endpoint.target.is_user_supplied;
            }
            continue;
        }
        let Some(node) = build_node_without_view(endpoint, candidate) else { continue };
        // Cloned nodes share an id, so a cached node is a duplicate only if its transport address also matches.
        let get_transport_address = |node: &ClusterNode| {
            let facts = EsFacts::from_map(&node.profile.facts);
            facts.transport_host.zip(facts.transport_port)
        };
        let same_id_indices = node.profile.id.as_ref().and_then(|id| indices_by_id.get(id)).into_iter().flatten();
        let duplicate_index = same_id_indices.copied().find(|&other_index| {
            get_transport_address(&node).is_none()
                || get_transport_address(&node) == get_transport_address(&nodes[other_index])
        });
        let is_discovered_only = !endpoint.target.is_user_supplied && endpoint.target.cached_profile.is_none();
        match duplicate_index {
            Some(duplicate_index) if !is_discovered_only => nodes[duplicate_index].aliases.push(address.clone()),
            Some(_) => {}
            None if is_discovered_only
                && node.status.is_unresponsive()
                && candidate.is_none_or(|candidate| candidate.has_responded) => {}
            None if is_discovered_only
                && node.status.is_unresponsive()
                && node.profile.id.is_none()
                && !address.is_ip() =>
            {
                hostname_seeds.push(node)
            }
            None => {
                node.profile.id.iter().for_each(|id| indices_by_id.entry(id.clone()).or_default().push(nodes.len()));
                nodes.push(node);
            }
        }
    }
    // An unresponsive seed hostname may be an alias of a responding node. A member is certainly missing only if there
    // are more seeds than possible voters.
    let seed_count =
        responses.iter().map(|response| discovery::list_seeds(response.node_info).len()).max().unwrap_or(0);
    let missing_voter_count = seed_count.saturating_sub(nodes.iter().filter(|node| node.is_possible_voter()).count());
    let known_names: BTreeSet<String> = nodes.iter().map(|node| node.get_name().to_lowercase()).collect();
    hostname_seeds
        .retain(|seed| !known_names.contains(seed.address.format_host().split('.').next().unwrap_or_default()));
    let unresolved_seeds = hostname_seeds.split_off(missing_voter_count.min(hostname_seeds.len()));
    nodes.append(&mut hostname_seeds);
    unresolved_seeds.iter().map(|seed| seed.address.format_host()).collect()
}

fn build_node_without_view(endpoint: &EndpointResponses, candidate: Option<&CandidateEndpoint>) -> Option<ClusterNode> {
    let build_profile =
        |name: String| NodeProfile { name, facts: EsFacts::default().into_map(), ..NodeProfile::default() };
    let address = endpoint.get_address().to_string();
    let is_failed_hosted_endpoint = is_hosted_service(endpoint.get_address())
        && endpoint.get_identity().is_none()
        && endpoint.get_error().is_some();
    if endpoint.is_shared_endpoint() && !is_failed_hosted_endpoint {
        let mut node = build_base_node(
            endpoint,
            NodeProfile { can_vote: Some(false), ..build_profile(address) },
            NodeStatus::Shared,
        );
        node.backend_node_ids = endpoint.list_node_ids().into_iter().cloned().collect();
        node.exchange_indices.extend(&endpoint.identity_exchange_indices);
        node.error_message = Some("more than one node responds at this address".into());
        return Some(node);
    }
    if let Some(response) = endpoint.get_state_response() {
        let profile = NodeProfile {
            can_vote: Some(false),
            ..build_profile(truncate_line(&response.node_info.name, MAX_NAME_LENGTH))
        };
        let error =
            format!("it belongs to the cluster `{}`", truncate_line(&response.state.cluster_name, MAX_NAME_LENGTH));
        return Some(ClusterNode {
            error_message: Some(error),
            ..build_base_node(endpoint, profile, NodeStatus::Foreign)
        });
    }
    let error = endpoint.get_error()?;
    let mut profile = endpoint.target.cached_profile.clone().unwrap_or_else(|| build_profile(address));
    let self_reported_identity = endpoint
        .get_identity()
        .map(|identity| (&identity.id, &identity.node_info.name, identity.node_info.is_master_eligible()));
    let peer_reported_identity = candidate
        .and_then(|candidate| candidate.member.as_ref())
        .map(|member| (&member.id, &member.name, member.is_master_eligible));
    if let Some((id, name, is_eligible)) =
        self_reported_identity.or(peer_reported_identity.filter(|_| profile.id.is_none()))
    {
        (profile.id, profile.name, profile.can_vote) =
            (Some(id.clone()), truncate_line(name, MAX_NAME_LENGTH), is_eligible.or(profile.can_vote));
    }
    if profile.facts.is_empty() {
        profile.facts = EsFacts::default().into_map();
    }
    Some(ClusterNode {
        error_message: Some(error.message.clone()),
        exchange_indices: vec![error.exchange_index],
        ..build_base_node(endpoint, profile, error.status)
    })
}
