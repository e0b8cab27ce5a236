//! Makes every write on the replicas that a salvage reads visible to searches, and verifies the result.
//!
//! `_refresh` goes through the primary to every replica, so it hangs on a partitioned node, and it returns 200 even if
//! it skipped a replica. A non-realtime `_mget` with `refresh=true` refreshes only the replica that serves it. With
//! either request, only an increase of that replica's refresh counter confirms the refresh.

use super::{
    client::{EsRestClient, encode_component},
    endpoint_responses::EsShardId,
    metadata::EsIndexMetadata,
    search::ShardSearch,
    shard_stats::{EsReplica, EsReplicaMap},
};
use crate::model::request::HttpMethod;
use anyhow::Result;
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use serde_json::json;
use std::{collections::BTreeMap, time::Duration};

const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);
const REFRESH_CONCURRENCY: usize = 4;
/// The server hashes each routing value to a shard. With this many values per shard, a given shard is missed with a
/// probability of e^-16.
const ROUTING_VALUES_PER_SHARD: u32 = 16;

pub struct EsRefreshResult {
    /// The statistics after the refresh.
    pub replicas: EsReplicaMap,
    /// The shards on which a search may miss a write.
    pub stale_shards: Vec<EsShardId>,
}

/// Refreshes `initial_replicas`, each of which must belong to one of `indices`.
pub async fn refresh_replicas(
    client: &EsRestClient,
    indices: &BTreeMap<String, EsIndexMetadata>,
    initial_replicas: &EsReplicaMap,
) -> Result<EsRefreshResult> {
    let list_unrefreshed_replicas = |current_replicas: &EsReplicaMap| {
        let is_refreshed = |shard_id: &EsShardId, initial_replica: &EsReplica| {
            let current_replica = current_replicas
                .get(shard_id)
                .filter(|current_replica| current_replica.node_id == initial_replica.node_id);
            current_replica.is_some_and(|current_replica| {
                current_replica.stats.get_refresh_count() > initial_replica.stats.get_refresh_count()
            })
        };
        initial_replicas
            .iter()
            .filter(|(shard_id, initial_replica)| !is_refreshed(shard_id, initial_replica))
            .collect_vec()
    };
    let mut requests = Vec::new();
    for (index_name, node_id) in
        initial_replicas.iter().map(|((index_name, _), replica)| (index_name, &replica.node_id)).unique()
    {
        let routing_values = 0..indices[index_name].get_shard_count()? * ROUTING_VALUES_PER_SHARD;
        let documents =
            routing_values.map(|routing_value| json!({ "_id": "quorate", "routing": routing_value.to_string() }));
        let path = format!(
            "/{}/_mget?refresh=true&realtime=false&_source=false&filter_path=error&preference=_only_nodes:{}",
            encode_component(index_name),
            encode_component(&node_id.0)
        );
        requests.push((path, Some(json!({ "docs": documents.collect_vec() }).to_string())));
    }
    send_refresh_requests(client, requests).await;
    let mut replicas = client.read_replicas().await?;

    // Fall back to `_refresh`: some indices reject the `_mget`, such as those that derive routing from the document.
    let index_names = list_unrefreshed_replicas(&replicas).into_iter().map(|((index_name, _), _)| index_name).dedup();
    let requests =
        index_names.map(|index_name| (format!("/{}/_refresh", encode_component(index_name)), None)).collect_vec();
    if !requests.is_empty() {
        send_refresh_requests(client, requests).await;
        replicas = client.read_replicas().await?;
    }

    let mut stale_shards = Vec::new();
    for (shard_id @ (index_name, shard_number), replica) in list_unrefreshed_replicas(&replicas) {
        let search = ShardSearch {
            client,
            index_name,
            index_metadata: &indices[index_name],
            shard_number: *shard_number,
            replica,
        };
        if !is_last_write_searchable(search).await {
            stale_shards.push(shard_id.clone());
        }
    }
    Ok(EsRefreshResult { replicas, stale_shards })
}

/// Ignores the responses, because a success status does not confirm a refresh.
async fn send_refresh_requests(client: &EsRestClient, requests: Vec<(String, Option<String>)>) {
    let send_request = |(path, body): (String, Option<String>)| async move {
        let _ = tokio::time::timeout(REFRESH_TIMEOUT, client.send_request_once(HttpMethod::Post, &path, body)).await;
    };
    stream::iter(requests).for_each_concurrent(REFRESH_CONCURRENCY, send_request).await;
}

/// Compares the document count and `max_seq_no`, because an update leaves the count unchanged.
async fn is_last_write_searchable(search: ShardSearch<'_>) -> bool {
    let (stats, Ok(searchable_state)) = (&search.replica.stats, search.read_searchable_state().await) else {
        return false;
    };
    stats.get_document_count() == searchable_state.document_count.checked_add(searchable_state.nested_count)
        && stats.seq_no.is_some_and(|seq_no| seq_no.max_seq_no == searchable_state.max_seq_no.unwrap_or(-1))
}
