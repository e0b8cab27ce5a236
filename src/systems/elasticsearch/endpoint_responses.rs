//! The parsed responses from one HTTP endpoint during a poll.

use super::{
    capabilities::{EsCapability, EsVersion},
    replies::{
        EsClusterState, EsErrorDetail, EsErrorResponse, EsNodeInfo, EsNodeShards, EsNodesResponse, EsRootResponse,
        EsShardSample, get_known_uuid,
    },
    requests::EsProbe,
};
use crate::{
    model::{
        address::Address,
        capture::{Exchange, PollTarget},
        view::{NodeId, NodeStatus},
    },
    systems::{
        endpoint_table::IDENTITY_PROBE_COUNT,
        response::{
            ParsedResponse, ResponseError, ResponseParseError, ResponseState, get_error, get_response, get_value,
            parse_exchange,
        },
    },
    util::text::truncate_line,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use std::collections::{BTreeMap, BTreeSet};

/// An index name and a shard number.
pub type EsShardId = (String, u32);
pub type EsShardSamples = BTreeMap<EsShardId, EsShardSample>;
pub type EsTransportLinks = BTreeMap<NodeId, bool>;

pub struct EsNodeIdentity {
    pub id: NodeId,
    pub cluster_name: Option<String>,
    pub node_info: EsNodeInfo,
}

pub struct EndpointResponses {
    pub target: PollTarget,
    pub root: ResponseState<EsRootResponse>,
    pub node_identity: ResponseState<EsNodeIdentity>,
    pub cluster_state: ResponseState<EsClusterState>,
    pub links: ResponseState<EsTransportLinks>,
    pub links_retry: ResponseState<EsTransportLinks>,
    /// Two initial reads, then two confirmation reads if the replicas appear to differ.
    pub shard_samples: [ResponseState<EsShardSamples>; 4],
    /// Every node that has responded at this endpoint, with its published address.
    pub responding_nodes: BTreeMap<NodeId, EsNodeInfo>,
    pub identity_exchange_indices: Vec<usize>,
    pub latency_ms: Option<u64>,
}

impl EndpointResponses {
    pub fn new(target: PollTarget) -> Self {
        let (
            root,
            node_identity,
            cluster_state,
            links,
            links_retry,
            shard_samples,
            responding_nodes,
            identity_exchange_indices,
            latency_ms,
        ) = Default::default();
        Self {
            target,
            root,
            node_identity,
            cluster_state,
            links,
            links_retry,
            shard_samples,
            responding_nodes,
            identity_exchange_indices,
            latency_ms,
        }
    }

    pub fn get_address(&self) -> &Address {
        &self.target.endpoint.address
    }

    pub fn ingest_exchange(&mut self, probe: EsProbe, exchange_index: usize, exchange: &Exchange) {
        let sample_index = usize::from(exchange.probe_request.request_key == "2");
        match probe {
            EsProbe::Root => self.root = Some(parse_response(exchange_index, exchange, Ok)),
            EsProbe::Info => {
                self.node_identity =
                    Some(parse_response(exchange_index, exchange, |mut response: EsNodesResponse<EsNodeInfo>| {
                        let (id, node_info) = response.nodes.pop_first().ok_or(EsParseError::MissingNode)?;
                        Ok(EsNodeIdentity { id, cluster_name: response.cluster_name, node_info })
                    }));
            }
            EsProbe::Identity => {
                self.identity_exchange_indices.push(exchange_index);
                let list_nodes = |response: EsNodesResponse<EsNodeInfo>| Ok(response.nodes);
                if let Ok(parsed_response) = parse_response(exchange_index, exchange, list_nodes) {
                    self.responding_nodes.extend(parsed_response.value);
                }
            }
            EsProbe::State => {
                self.latency_ms = Some(exchange.latency_ms);
                // A response without `version` is incomplete, and would be misread as "no master".
                let require_version =
                    |state: EsClusterState| state.version.map(|_| state).ok_or(EsParseError::MissingStateVersion);
                self.cluster_state = Some(parse_response(exchange_index, exchange, require_version));
            }
            EsProbe::Links => self.links = Some(parse_response(exchange_index, exchange, parse_links)),
            EsProbe::LinksRetry => self.links_retry = Some(parse_response(exchange_index, exchange, parse_links)),
            EsProbe::Shards => {
                self.shard_samples[sample_index] = Some(self.parse_local_shards(exchange_index, exchange))
            }
            EsProbe::ShardsConfirmation => {
                self.shard_samples[2 + sample_index] = Some(self.parse_local_shards(exchange_index, exchange))
            }
            _ => {}
        }
    }

    fn parse_local_shards(
        &mut self,
        exchange_index: usize,
        exchange: &Exchange,
    ) -> Result<ParsedResponse<EsShardSamples>, ResponseError> {
        parse_response(exchange_index, exchange, |mut response: EsNodesResponse<EsNodeShards>| {
            let (id, node_shards) = response.nodes.pop_first().ok_or(EsParseError::MissingNode)?;
            self.responding_nodes.entry(id).or_default();
            let shards_by_index = node_shards.indices.shards.into_iter();
            Ok(shards_by_index
                .flat_map(|(index_name, shards)| {
                    shards
                        .into_iter()
                        .flatten()
                        .map(move |(shard_number, shard)| ((index_name.clone(), shard_number), shard))
                })
                .collect())
        })
    }

    pub fn get_identity(&self) -> Option<&EsNodeIdentity> {
        get_value(&self.node_identity)
    }

    /// Lists the ids of all nodes that have responded at this endpoint.
    pub fn list_node_ids(&self) -> BTreeSet<&NodeId> {
        self.responding_nodes.keys().chain(self.get_identity().map(|identity| &identity.id)).collect()
    }

    /// Whether several nodes respond at this endpoint, so that its responses must not be merged into one view.
    pub fn is_shared_endpoint(&self) -> bool {
        let Some(identity) = self.get_identity() else { return self.target.is_load_balancer };
        let root_name = get_response(&self.root).and_then(|root| root.value.name.as_ref());
        self.target.is_load_balancer
            || root_name.is_some_and(|name| *name != identity.node_info.name)
            || self.responding_nodes.keys().any(|id| *id != identity.id)
    }

    /// Whether this endpoint is an HTTP address that the responding node publishes.
    pub fn is_direct_endpoint(&self) -> bool {
        self.get_identity()
            .is_some_and(|identity| identity.node_info.list_http_addresses().contains(self.get_address()))
    }

    /// Returns the node's identity and cluster state, or `None` if the two may come from different nodes.
    pub fn get_state_response(&self) -> Option<NodeStateResponse<'_>> {
        let (identity, state) = (self.get_identity()?, &get_response(&self.cluster_state)?.value);
        let is_verified = self.root.is_some()
            && (self.is_direct_endpoint() || self.identity_exchange_indices.len() >= IDENTITY_PROBE_COUNT);
        (is_verified && !self.is_shared_endpoint()).then_some(NodeStateResponse {
            endpoint: self,
            id: &identity.id,
            node_info: &identity.node_info,
            state,
        })
    }

    /// Returns the latest successful transport link check.
    pub fn get_links(&self) -> Option<&ParsedResponse<EsTransportLinks>> {
        get_response(&self.links_retry).or(get_response(&self.links))
    }

    /// Returns the info or state error. Prefers a `GET /` error of the same status, which best identifies the server.
    pub fn get_error(&self) -> Option<&ResponseError> {
        match (get_error(&self.node_identity), get_error(&self.cluster_state)) {
            (Some(info_error), _) => {
                get_error(&self.root).filter(|root_error| root_error.status == info_error.status).or(Some(info_error))
            }
            (None, state_error) => state_error,
        }
    }
}

/// The identity and local cluster state of one node.
#[derive(Clone, Copy)]
pub struct NodeStateResponse<'a> {
    pub endpoint: &'a EndpointResponses,
    pub id: &'a NodeId,
    pub node_info: &'a EsNodeInfo,
    pub state: &'a EsClusterState,
}

impl<'a> NodeStateResponse<'a> {
    /// Before 6.4, a cluster state that is filtered by index has no UUID, so `GET /` is the fallback.
    pub fn get_cluster_uuid(&self) -> Option<&'a String> {
        self.state.get_cluster_uuid().or_else(|| get_known_uuid(&get_response(&self.endpoint.root)?.value.cluster_uuid))
    }

    /// A node that waits for a quorum or for `gateway.recover_after_*` can report its UUID and no indices.
    pub fn is_state_loaded(&self) -> bool {
        self.get_cluster_uuid().is_some() && self.state.blocks.is_state_loaded()
    }

    /// Nodes with the same key have the same member list and cluster settings.
    pub fn get_state_key(&self) -> String {
        let master_id = self.state.get_master().map_or("", |id| &id.0);
        get_known_uuid(&self.state.state_uuid)
            .map_or_else(|| self.endpoint.get_address().to_string(), |uuid| format!("{uuid}/{master_id}"))
    }

    /// Nodes with the same key follow one master in one term.
    pub fn get_leader_term_key(&self) -> String {
        let Some(master_id) = self.state.get_master() else { return self.get_state_key() };
        format!(
            "{}/{}/{}",
            self.get_cluster_uuid().map_or("", String::as_str),
            master_id.0,
            self.state.get_term().unwrap_or(0)
        )
    }

    /// Distinguishes processes that share a node id, and is equal for two addresses of one process.
    pub fn get_process_key(&self) -> (&'a NodeId, Option<&'a String>, Option<u32>, Option<u64>) {
        (
            self.id,
            self.node_info.transport_address.as_ref(),
            self.node_info.jvm.pid,
            self.node_info.jvm.start_time_in_millis,
        )
    }

    pub fn is_opensearch(&self) -> bool {
        match get_response(&self.endpoint.root) {
            Some(root) => root.value.is_opensearch(),
            None => self.node_info.jvm.input_arguments.iter().any(|argument| argument.starts_with("-Dopensearch.")),
        }
    }

    pub fn get_version(&self) -> &'a str {
        let get_root_version = || get_response(&self.endpoint.root).map(|root| root.value.version.number.as_str());
        self.node_info.version.as_deref().or_else(get_root_version).unwrap_or_default()
    }

    pub fn parse_version(&self) -> Option<EsVersion> {
        EsVersion::parse(self.get_version(), self.is_opensearch())
    }

    /// Whether the node is known to have `capability`. It is false for an unknown version.
    pub fn has_capability(&self, capability: EsCapability) -> bool {
        self.parse_version().is_some_and(|version| version.has_capability(capability))
    }
}

fn parse_links(response: EsNodesResponse<IgnoredAny>) -> Result<EsTransportLinks, EsParseError> {
    let unreachable_nodes =
        response.header.failures.iter().filter_map(|failure| Some((failure.get_unreachable_node()?, false)));
    Ok(unreachable_nodes.chain(response.nodes.into_keys().map(|id| (id, true))).collect())
}

/// Part of the plain text with which OpenSearch rejects a login before it has loaded the security index.
const SECURITY_UNAVAILABLE_TEXT: &str = "Security not initialized";

#[derive(Debug, thiserror::Error)]
pub enum EsParseError {
    #[error("the response lists no node")]
    MissingNode,
    #[error("the cluster state has no version")]
    MissingStateVersion,
    #[error("the response is truncated")]
    Truncated,
    #[error("{}", format_http_error(*.status, .body))]
    UnexpectedResponse { status: u16, body: String },
}

impl ResponseParseError for EsParseError {
    fn get_node_status(&self) -> NodeStatus {
        match self {
            Self::UnexpectedResponse { status: 401 | 403, .. } => NodeStatus::Denied,
            Self::UnexpectedResponse { status: 503, body } if body.contains(SECURITY_UNAVAILABLE_TEXT) => {
                NodeStatus::Denied
            }
            _ => NodeStatus::Unreadable,
        }
    }
}

pub fn parse_response<R: DeserializeOwned, T>(
    exchange_index: usize,
    exchange: &Exchange,
    convert_response: impl FnOnce(R) -> Result<T, EsParseError>,
) -> Result<ParsedResponse<T>, ResponseError> {
    parse_exchange(exchange_index, exchange, |status, body| {
        // Up to 6.8, a node without a master returns its normal `GET /` body with status 503.
        let is_parseable =
            status == 200 || status == 503 && exchange.probe_request.probe_name == EsProbe::Root.get_name();
        match is_parseable.then(|| serde_json::from_str(body)) {
            Some(Ok(response)) => convert_response(response),
            Some(Err(error)) if error.is_eof() && body.starts_with('{') => Err(EsParseError::Truncated),
            _ => Err(EsParseError::UnexpectedResponse { status, body: body.into() }),
        }
    })
}

fn format_http_error(status: u16, body: &str) -> String {
    let reason = serde_json::from_str(body).ok().map(|EsErrorResponse { error }| match error {
        EsErrorDetail::Plain(reason) | EsErrorDetail::Typed { reason } => truncate_line(&reason, 120),
    });
    let reason_suffix = reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    match status {
        401 => format!(
            "authentication: HTTP 401{reason_suffix}; check the user and the password, key or token. A node with no master can reject valid credentials, since they are stored in an index: use a file-realm user"
        ),
        403 => format!("authentication: HTTP 403{reason_suffix}; the user needs the `monitor` privilege"),
        400 if body.contains("SSL certificate") => {
            "TLS: the server requires a trusted client certificate; check --cert and --key".into()
        }
        400 if body.contains("HTTPS port") => "TLS: this port requires https://".into(),
        300..=399 => format!("HTTP {status}, a redirect, which is not followed; give the node's own address"),
        503 if body.contains(SECURITY_UNAVAILABLE_TEXT) => {
            "authentication: the security plugin has not loaded its index, which needs a quorum, so it accepts only \
             an admin certificate; give one with --cert and --key"
                .into()
        }
        _ if reason.is_some() => format!("HTTP {status}{reason_suffix}"),
        _ if body.contains("not an HTTP port") => {
            "this is the node-to-node port; use the HTTP port, usually 9200".into()
        }
        _ if body.trim_start().starts_with('<') => {
            format!(
                "HTTP {status} with an HTML page, so a proxy or another program responds here; give the node's own address and port"
            )
        }
        _ => format!(
            "HTTP {status} with `{}`, which is not Elasticsearch or OpenSearch; check the port",
            truncate_line(body, 40)
        ),
    }
}
