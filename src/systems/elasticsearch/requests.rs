//! The probes of a poll. The receiving node serves each one itself, with or without a master, and filters the response
//! to the fields that the diagnosis reads.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum EsProbe {
    Root,
    /// The id and configuration of the responding node.
    Info,
    /// The id of the responding node, requested repeatedly to detect a load balancer.
    #[strum(serialize = "who")]
    Identity,
    /// A small subset of the node's local cluster state: cluster UUID, master, term and voters.
    State,
    Members,
    Settings,
    Indices,
    Health,
    Dangling,
    /// The HTTP addresses of the members that the node can reach.
    Addresses,
    /// Which members the node reaches over the transport port.
    Links,
    /// `Links` with a longer timeout, to confirm a link failure.
    #[strum(serialize = "links-again")]
    LinksRetry,
    Shards,
    /// `Shards` plus the indexing buffer sizes, to confirm a difference between replicas.
    #[strum(serialize = "shards-again")]
    ShardsConfirmation,
}

const SHARD_FIELDS: &str = "nodes.*.name,nodes.*.indices.shards.*.*.routing.state,\
    nodes.*.indices.shards.*.*.routing.primary,nodes.*.indices.shards.*.*.docs.count,nodes.*.indices.shards.*.*.seq_no";

impl EsProbe {
    pub fn get_name(self) -> &'static str {
        self.into()
    }

    pub fn from_name(name: &str) -> Option<Self> {
        name.parse().ok()
    }

    pub fn format_path(self, timeout: Duration) -> String {
        // Fan-out timeouts must be well below `timeout`, or one unresponsive peer makes the whole request time out.
        let (short_timeout_ms, long_timeout_ms) = (timeout.as_millis() * 15 / 100, timeout.as_millis() / 2);
        let format_links_path =
            |timeout_ms| format!("/_nodes/stats/process?timeout={timeout_ms}ms&filter_path=_nodes,nodes.*.name");
        match self {
            Self::Root => "/".into(),
            Self::Info => "/_nodes/_local/settings,http,jvm?flat_settings=true&filter_path=cluster_name,nodes.*.name,\
                nodes.*.transport_address,nodes.*.version,nodes.*.build_type,nodes.*.roles,nodes.*.attributes,\
                nodes.*.settings,nodes.*.http.publish_address,nodes.*.jvm.pid,nodes.*.jvm.start_time_in_millis,\
                nodes.*.jvm.input_arguments"
                .into(),
            Self::Identity => "/_nodes/_local/http?filter_path=nodes.*.name,nodes.*.http.publish_address".into(),
            // The index pattern matches nothing, so the node does not serialize any mappings. Without `blocks`, newer
            // versions reject the request until the state is recovered.
            Self::State => "/_cluster/state/version,master_node,cluster_manager_node,blocks,metadata/quorate-none*\
                ?local=true&filter_path=cluster_name,cluster_uuid,version,state_uuid,master_node,\
                cluster_manager_node,blocks.global,metadata.cluster_uuid,metadata.cluster_coordination"
                .into(),
            Self::Members => "/_cluster/state/nodes,blocks?local=true&filter_path=cluster_name,nodes.*.name,\
                nodes.*.ephemeral_id,nodes.*.transport_address,nodes.*.roles,nodes.*.attributes.master,\
                nodes.*.attributes.client"
                .into(),
            Self::Settings => "/_cluster/settings?local=true&flat_settings=true".into(),
            Self::Indices => {
                "/_cluster/state/metadata,blocks?local=true&filter_path=cluster_name,metadata.cluster_uuid,\
                metadata.indices.*.settings.index.uuid,metadata.indices.*.settings.index.creation_date,\
                metadata.indices.*.settings.index.replication"
                    .into()
            }
            Self::Health => "/_cluster/health?local=true".into(),
            Self::Dangling => "/_dangling".into(),
            Self::Addresses => format!(
                "/_nodes/_all/http?timeout={short_timeout_ms}ms&filter_path=nodes.*.name,nodes.*.roles,nodes.*.http.publish_address"
            ),
            Self::Links => format_links_path(short_timeout_ms),
            Self::LinksRetry => format_links_path(long_timeout_ms),
            Self::Shards => format!("/_nodes/_local/stats/indices/docs?level=shards&filter_path={SHARD_FIELDS}"),
            Self::ShardsConfirmation => format!(
                "/_nodes/_local/stats/indices/docs,segments?level=shards&filter_path={SHARD_FIELDS},\
                nodes.*.indices.shards.*.*.segments.index_writer_memory_in_bytes"
            ),
        }
    }
}
