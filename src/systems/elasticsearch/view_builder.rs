//! Builds the `NodeView` of one node from its responses.

use super::{
    capabilities::EsCapability, discovery, endpoint_responses::NodeStateResponse, facts::EsFacts, reader::EsReader,
    replies::is_user_index, view::MAX_NAME_LENGTH,
};
use crate::{
    model::{
        address::Address,
        view::{
            ClusterNode, DatasetDescriptor, NodeDataStats, NodeId, NodeProfile, NodeStatus, NodeView, QuorumClause,
            QuorumRule, SystemFacts as _,
        },
    },
    systems::response::get_response,
    util::text::truncate_line,
};
use itertools::Itertools;
use sha2::{Digest, Sha256};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

/// Builds node views, and shares the member and dataset maps between nodes with the same cluster state.
pub struct EsViewBuilder<'a> {
    reader: &'a EsReader,
    non_voter_ids: BTreeSet<NodeId>,
    /// Maps every HTTP and transport address of a node to its canonical address and whether it may vote.
    nodes_by_address: HashMap<Address, (Address, bool)>,
    members: HashMap<String, Arc<BTreeMap<NodeId, String>>>,
    datasets: HashMap<String, Option<Arc<BTreeMap<String, DatasetDescriptor>>>>,
}

impl<'a> EsViewBuilder<'a> {
    pub fn new(reader: &'a EsReader, responses: &[NodeStateResponse], nodes: &[ClusterNode]) -> Self {
        let mut nodes_by_address = HashMap::new();
        for (node_index, node) in nodes.iter().enumerate().filter(|(_, node)| node.status != NodeStatus::Shared) {
            let transport_addresses = responses
                .get(node_index)
                .into_iter()
                .flat_map(|response| response.node_info.list_transport_addresses());
            let addresses = node.aliases.iter().cloned().chain([node.address.clone()]).chain(transport_addresses);
            nodes_by_address
                .extend(addresses.map(|address| (address, (node.address.clone(), node.is_possible_voter()))));
        }
        let non_voter_ids = nodes
            .iter()
            .filter(|node| node.profile.can_vote == Some(false))
            .filter_map(|node| node.profile.id.clone())
            .collect();
        Self { reader, non_voter_ids, nodes_by_address, members: HashMap::new(), datasets: HashMap::new() }
    }

    pub fn build_view(&mut self, response: NodeStateResponse, profile: &NodeProfile) -> NodeView {
        let (reader, state_key, leader_term_key) =
            (self.reader, response.get_state_key(), response.get_leader_term_key());
        let is_forced = reader.is_cluster_forced(response);
        let members = self.members.entry(state_key).or_insert_with_key(|key| {
            let listed_members =
                reader.members.get_response(key).into_iter().flat_map(|parsed_response| &parsed_response.value.nodes);
            Arc::new(
                listed_members
                    .map(|(id, node_info)| (id.clone(), truncate_line(&node_info.name, MAX_NAME_LENGTH)))
                    .collect(),
            )
        });
        let members = members.clone();
        let datasets = self.datasets.entry(leader_term_key).or_insert_with_key(|key| {
            response.is_state_loaded().then_some(())?;
            let indices =
                reader.indices.get_response(key)?.value.metadata.indices.iter().filter(|(name, _)| is_user_index(name));
            let build_dataset = |name: &String, created_at_ms| DatasetDescriptor {
                name: truncate_line(name, MAX_NAME_LENGTH),
                created_at_ms,
            };
            Some(Arc::new(
                indices
                    .map(|(name, index)| {
                        (index.get_uuid().unwrap_or(name).into(), build_dataset(name, index.get_creation_ms()))
                    })
                    .collect(),
            ))
        });
        let datasets = datasets.clone();
        let (links, facts) = (response.endpoint.get_links(), EsFacts::from_map(&profile.facts));
        // Without a master, a node with an unloaded state reports 0 instead of its stored term and version.
        let is_state_unloaded = response.get_cluster_uuid().is_some() && !response.is_state_loaded();
        let has_version = !is_state_unloaded || response.state.get_master().is_some();
        // A response without a failure list omits the members that did not respond.
        let omitted_ids =
            members.keys().filter(|_| links.is_some() && !response.has_capability(EsCapability::NodeFailureList));
        let peer_reachability = omitted_ids
            .map(|id| (id.clone(), false))
            .chain(links.iter().flat_map(|links| links.value.clone()))
            .filter(|(id, _)| id != response.id)
            .collect();
        NodeView {
            identity: response.get_cluster_uuid().cloned(),
            leader: response.state.get_master().cloned(),
            term: response.state.get_term().filter(|_| has_version),
            version: response.state.version.filter(|_| has_version).and_then(|version| version.try_into().ok()),
            quorum: self.build_quorum(response, &facts, &members),
            members,
            configured_voters: Arc::new(self.list_configured_voters(response, profile).unwrap_or_default()),
            peer_reachability,
            link_exchange_indices: links.iter().map(|links| links.exchange_index).collect(),
            is_forced,
            expected_voter_count: facts.bootstrap_nodes.len().max(facts.minimum_master_nodes.unwrap_or(0)),
            is_write_blocked: response.state.is_read_only(),
            has_missing_data: reader
                .health
                .get_value(&response.get_leader_term_key())
                .is_some_and(|health| health.status == "red"),
            datasets,
            data_stats: compute_data_stats(response)
                .filter(|_| !is_state_unloaded || !response.node_info.is_data_node()),
            is_state_unloaded,
            ..NodeView::default()
        }
    }

    fn build_quorum(
        &self,
        response: NodeStateResponse,
        facts: &EsFacts,
        members: &BTreeMap<NodeId, String>,
    ) -> Option<QuorumRule> {
        let clauses: Vec<QuorumClause> = match &response.state.metadata.cluster_coordination {
            // During a reconfiguration, a commit needs a majority of both the old and the new voters.
            Some(coordination) => [&coordination.last_committed_config, &coordination.last_accepted_config]
                .into_iter()
                .filter(|config| !config.is_empty())
                .map(|config| QuorumClause::from_majority(config.iter().cloned().collect()))
                .dedup()
                .collect(),
            None => {
                let voters = members
                    .keys()
                    .chain([response.id])
                    .filter(|id| !self.non_voter_ids.contains(id))
                    .cloned()
                    .collect();
                vec![QuorumClause::from_threshold(facts.minimum_master_nodes?, voters)]
            }
        };
        (!clauses.is_empty()).then_some(QuorumRule { clauses })
    }

    fn list_configured_voters(&self, response: NodeStateResponse, profile: &NodeProfile) -> Option<BTreeSet<Address>> {
        let resolve_seed = |seed: &Address| {
            self.nodes_by_address
                .get(seed)
                .or_else(|| self.nodes_by_address.get(&discovery::infer_http_address(response.node_info, seed)?))
        };
        let seeds: Vec<_> =
            discovery::list_seeds(response.node_info).iter().map(resolve_seed).collect::<Option<_>>()?;
        let local_address =
            (profile.can_vote == Some(true) && !seeds.is_empty()).then(|| response.endpoint.get_address().clone());
        Some(
            seeds
                .into_iter()
                .filter(|(_, can_vote)| *can_vote)
                .map(|(address, _)| address.clone())
                .chain(local_address)
                .collect(),
        )
    }
}

fn compute_data_stats(response: NodeStateResponse) -> Option<NodeDataStats> {
    if !response.node_info.is_data_node() {
        return Some(NodeDataStats::default());
    }
    let mut stats = NodeDataStats::default();
    let mut fingerprint = Sha256::new();
    for ((index_name, shard_number), shard) in
        &response.endpoint.shard_samples.iter().rev().find_map(get_response)?.value
    {
        let document_count = shard.docs.map_or(0, |docs| docs.count);
        // `document_count` also changes on a refresh, so it is only the fallback for a missing `seq_no`.
        let position = shard.seq_no.map_or(document_count.cast_signed(), |seq_stats| seq_stats.max_seq_no);
        fingerprint.update(format!("{index_name}/{shard_number}@{position}\n"));
        stats.primary_count += usize::from(shard.routing.primary);
        stats
            .record_counts
            .insert(format!("{index_name}/{shard_number}"), if is_user_index(index_name) { document_count } else { 0 });
    }
    Some(NodeDataStats { fingerprint: hex::encode(&fingerprint.finalize()[..8]), ..stats })
}
