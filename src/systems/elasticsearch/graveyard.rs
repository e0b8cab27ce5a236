//! Proves from the index graveyard that a cluster never deleted an index.

use super::{
    client::EsRestClient,
    metadata::EsIndexList,
    replies::{EsNodeInfo, EsNodesResponse},
};
use crate::salvage::StoreDataset;
use anyhow::Result;

/// The default of `cluster.indices.tombstones.size`.
const DEFAULT_GRAVEYARD_CAPACITY: usize = 500;
/// A tombstone and a creation date can come from different clocks.
const MAX_CLOCK_SKEW_MS: i64 = 24 * 60 * 60 * 1000;

pub async fn check_index_never_dropped(client: &EsRestClient, peer_dataset: &StoreDataset) -> Result<bool> {
    let index_list: EsIndexList = client.read_metadata("", "metadata.index-graveyard").await?;
    let Some(graveyard) = index_list.graveyard else { return Ok(false) };
    // Also match by name: `peer_dataset` can be a copy of the deleted index with another UUID.
    let mut deleted_indices = graveyard.tombstones.iter().map(|tombstone| &tombstone.index);
    if deleted_indices.any(|index| index.index_name == peer_dataset.name || index.index_uuid == peer_dataset.id) {
        return Ok(false);
    }
    if graveyard.tombstones.len() < read_capacity(client).await? {
        return Ok(true);
    }
    // A full graveyard has evicted its oldest tombstones, so it covers only indices created after `oldest_deletion_ms`.
    let oldest_deletion_ms = graveyard.tombstones.iter().map(|tombstone| tombstone.delete_date_in_millis).min();
    Ok(oldest_deletion_ms.zip(peer_dataset.created_at).is_some_and(|(oldest_deletion_ms, created_at)| {
        oldest_deletion_ms.saturating_add(MAX_CLOCK_SKEW_MS) < created_at.timestamp_millis()
    }))
}

/// Returns the lowest graveyard capacity among the source's nodes, since the elected master applies its own setting.
async fn read_capacity(client: &EsRestClient) -> Result<usize> {
    let path = format!(
        "/_nodes/{}/settings?timeout=30s&filter_path=nodes.*.name,nodes.*.settings.cluster",
        client.format_node_ids()
    );
    let response: EsNodesResponse<EsNodeInfo> = client.get_json(&path).await?;
    let get_capacity = |node: Option<&EsNodeInfo>| match node?.settings.get_value("cluster.indices.tombstones.size") {
        Some(size_setting) => size_setting.parse().ok(),
        None => Some(DEFAULT_GRAVEYARD_CAPACITY),
    };
    let capacities = client.source.node_ids.iter().map(|id| get_capacity(response.nodes.get(id)).unwrap_or(0));
    Ok(capacities.min().unwrap_or(0).min(DEFAULT_GRAVEYARD_CAPACITY))
}
