//! Discovers the HTTP endpoints of other cluster members from the responding nodes.
//!
//! After a network partition, each side removes the other side's nodes from its member list, so the seed hosts are also
//! used. Both sources give transport ports. The HTTP port is read from the nodes info API, or else inferred and then
//! verified against the id of the node that responds there.

use super::{
    capabilities::EsCapability,
    endpoint_responses::EndpointResponses,
    reader::{EsReader, is_hosted_service},
    replies::EsNodeInfo,
};
use crate::model::{
    address::{Address, Endpoint},
    view::NodeId,
};
use itertools::Itertools;
use std::collections::{BTreeMap, HashMap, HashSet};

const DEFAULT_TRANSPORT_PORT: u16 = 9300;

/// A discovered HTTP endpoint that may belong to a cluster member.
pub struct CandidateEndpoint {
    pub endpoint: Endpoint,
    /// The member expected at `endpoint`; `None` for a seed host that is in no member list.
    pub member: Option<EsDiscoveredMember>,
    /// Whether the expected node has responded, at this or another address.
    pub has_responded: bool,
}

#[derive(Clone)]
pub struct EsDiscoveredMember {
    pub id: NodeId,
    pub name: String,
    pub is_master_eligible: Option<bool>,
}

#[derive(Default)]
pub struct EsDiscoveryResult {
    pub candidates: BTreeMap<Address, CandidateEndpoint>,
    /// The address and cluster state key of each node to query for its members' HTTP addresses.
    pub address_requests: Vec<(Address, String)>,
}

impl EsDiscoveryResult {
    fn add_candidate(
        &mut self,
        source_endpoint: &EndpointResponses,
        address: Address,
        member: Option<(&NodeId, &EsNodeInfo)>,
        has_responded: bool,
    ) {
        if source_endpoint.get_address().allows_advertised_address(&address)
            && !is_hosted_service(source_endpoint.get_address())
        {
            let member = member.map(|(id, node_info)| EsDiscoveredMember {
                id: id.clone(),
                name: node_info.name.clone(),
                is_master_eligible: node_info.is_master_eligible(),
            });
            let endpoint = Endpoint { scheme: source_endpoint.target.endpoint.scheme, address: address.clone() };
            self.candidates.entry(address).or_insert(CandidateEndpoint { endpoint, member, has_responded });
        }
    }
}

pub fn list_seeds(node_info: &EsNodeInfo) -> Vec<Address> {
    let port = node_info
        .settings
        .get_value("transport.port")
        .and_then(|port| port.parse().ok())
        .unwrap_or(DEFAULT_TRANSPORT_PORT);
    let hosts = node_info.settings.list_values(&["discovery.seed_hosts", "discovery.zen.ping.unicast.hosts"]);
    hosts.iter().filter_map(|host| Address::with_default_port(host, port).ok()).collect()
}

/// Infers a peer's HTTP address, assuming the same offset between HTTP and transport port as on `source_node_info`.
pub fn infer_http_address(source_node_info: &EsNodeInfo, transport_address: &Address) -> Option<Address> {
    let local_transport_port =
        source_node_info.list_transport_addresses().first().map_or(DEFAULT_TRANSPORT_PORT, |address| address.port);
    let local_http_port = source_node_info.list_http_addresses().first()?.port;
    let port = i32::from(local_http_port) + i32::from(transport_address.port) - i32::from(local_transport_port);
    Some(transport_address.with_port(port.try_into().ok()?))
}

pub fn discover_endpoints(reader: &EsReader) -> EsDiscoveryResult {
    let mut discovery_result = EsDiscoveryResult::default();
    let cluster_name = reader.get_cluster_name();
    let sources: Vec<(&EndpointResponses, &EsNodeInfo)> = (reader.endpoints.iter())
        .filter_map(|endpoint| Some((endpoint, endpoint.get_identity()?)))
        .filter(|(_, identity)| identity.cluster_name.as_ref() == cluster_name)
        .map(|(endpoint, identity)| (endpoint, &identity.node_info))
        .collect();
    let list_unshared_sources = || sources.iter().filter(|(endpoint, _)| !endpoint.is_shared_endpoint());
    let responding_ids: HashSet<&NodeId> =
        list_unshared_sources().flat_map(|(endpoint, _)| endpoint.list_node_ids()).collect();
    let responding_transport_addresses: HashSet<Address> =
        list_unshared_sources().flat_map(|(_, node_info)| node_info.list_transport_addresses()).collect();
    let Some((first_source, _)) = sources.first() else { return discovery_result };

    // Add published addresses first, so that they take precedence over inferred ones.
    let backend_nodes = sources
        .iter()
        .filter(|(endpoint, _)| endpoint.is_shared_endpoint())
        .flat_map(|(endpoint, _)| &endpoint.responding_nodes);
    let mut published_ids = HashSet::new();
    for (id, node_info) in
        reader.addresses.list_values().flat_map(|nodes_response| &nodes_response.nodes).chain(backend_nodes)
    {
        if let Some(address) = node_info.list_http_addresses().into_iter().next() {
            published_ids.insert(id);
            discovery_result.add_candidate(first_source, address, Some((id, node_info)), responding_ids.contains(id));
        }
    }

    let mut members_by_transport: HashMap<Address, (&NodeId, &EsNodeInfo)> = HashMap::new();
    for response in sources
        .iter()
        .filter_map(|(endpoint, _)| endpoint.get_state_response())
        .unique_by(|response| response.get_state_key())
    {
        let state_key = response.get_state_key();
        let Some(members) = reader.members.get_response(&state_key).map(|parsed| &parsed.value.nodes) else { continue };
        let can_list_addresses = response.has_capability(EsCapability::NodesInfoTimeout);
        if can_list_addresses && members.keys().any(|id| !responding_ids.contains(id)) {
            discovery_result.address_requests.push((response.endpoint.get_address().clone(), state_key.clone()));
        }
        for (id, node_info) in members {
            let transport_addresses = node_info.list_transport_addresses();
            members_by_transport.extend(
                transport_addresses.iter().map(|transport_address| (transport_address.clone(), (id, node_info))),
            );
            let should_infer_address =
                !published_ids.contains(id) && (!can_list_addresses || reader.addresses.has_result(&state_key));
            if should_infer_address
                && let Some(address) = transport_addresses
                    .first()
                    .and_then(|transport_address| infer_http_address(response.node_info, transport_address))
            {
                discovery_result.add_candidate(
                    response.endpoint,
                    address,
                    Some((id, node_info)),
                    responding_ids.contains(id),
                );
            }
        }
    }

    let seed_lists = sources.iter().map(|(endpoint, node_info)| (endpoint, node_info, list_seeds(node_info)));
    for (endpoint, node_info, seeds) in seed_lists.unique_by(|(_, _, seeds)| seeds.clone()) {
        for seed in seeds {
            let member = members_by_transport.get(&seed);
            let has_responded = responding_transport_addresses.contains(&seed)
                || member.is_some_and(|(id, _)| published_ids.contains(id));
            if let Some(address) = infer_http_address(node_info, &seed) {
                discovery_result.add_candidate(endpoint, address, member.copied(), has_responded);
            }
        }
    }
    discovery_result
}
