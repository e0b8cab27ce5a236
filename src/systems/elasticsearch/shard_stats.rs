//! Reads node statistics, and selects the replica of each shard that a salvage reads.

use super::{
    client::EsRestClient,
    endpoint_responses::EsShardId,
    metadata::EsIndexMetadata,
    replies::{EsNodesResponse, EsSeqNoStats, EsShardRouting},
};
use crate::{
    model::view::NodeId,
    salvage::{DatasetShard, ShardPosition, WriteCounters},
};
use anyhow::{Result, ensure};
use serde::Deserialize;
use std::collections::BTreeMap;

const STATS_FIELDS: [&str; 8] = [
    "routing",
    "docs",
    "store.size_in_bytes",
    "seq_no",
    "refresh.total",
    "refresh.external_total",
    "indexing.index_total",
    "indexing.delete_total",
];

pub type EsReplicaMap = BTreeMap<EsShardId, EsReplica>;

#[derive(Clone)]
pub struct EsReplica {
    pub node_id: NodeId,
    pub stats: EsShardStats,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EsNodeStats {
    indices: EsIndicesStats,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EsIndicesStats {
    shards: BTreeMap<String, Vec<BTreeMap<u32, EsShardStats>>>,
}

#[derive(Clone, Deserialize)]
pub struct EsShardStats {
    pub routing: EsShardRouting,
    docs: Option<EsDocumentStats>,
    store: Option<EsStoreStats>,
    refresh: Option<EsRefreshStats>,
    indexing: Option<EsIndexingStats>,
    pub seq_no: Option<EsSeqNoStats>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct EsDocumentStats {
    count: u64,
    deleted: u64,
}

#[derive(Clone, Copy, Deserialize)]
struct EsStoreStats {
    size_in_bytes: u64,
}

#[derive(Clone, Copy, Deserialize)]
struct EsRefreshStats {
    total: u64,
    external_total: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
struct EsIndexingStats {
    index_total: u64,
    delete_total: u64,
}

pub fn convert_to_position(seq_no: i64) -> u64 {
    seq_no.saturating_add(1).try_into().unwrap_or(0)
}

impl EsShardStats {
    /// Returns the Lucene document count, in which each nested object is a separate document.
    pub fn get_document_count(&self) -> Option<u64> {
        self.docs.map(|docs| docs.count)
    }

    /// Returns the refresh count of the external reader, which searches use. A flush refreshes only the internal one.
    pub fn get_refresh_count(&self) -> Option<u64> {
        self.refresh.map(|refresh| refresh.external_total.unwrap_or(refresh.total))
    }

    /// Returns the number of deletes since the node opened this replica.
    pub fn get_delete_count(&self) -> Option<u64> {
        self.indexing.map(|indexing| indexing.delete_total)
    }

    /// Returns a token that changes with every write to the shard.
    pub fn format_change_token(&self) -> String {
        let (docs, indexing) = (self.docs.unwrap_or_default(), self.indexing.unwrap_or_default());
        match self.seq_no {
            Some(seq_no) if seq_no.local_checkpoint == seq_no.max_seq_no => seq_no.max_seq_no.to_string(),
            Some(seq_no) => format!("{}/{}", seq_no.max_seq_no, seq_no.local_checkpoint),
            None => {
                format!("{}/{}/{}/{}", docs.count, docs.deleted, indexing.index_total, indexing.delete_total)
            }
        }
    }

    /// Whether no write arrived between the `previous_stats` sample and this one.
    pub fn is_unchanged_since(&self, previous_stats: &Self) -> bool {
        self.indexing == previous_stats.indexing
            && (self.seq_no.is_none() || self.format_change_token() == previous_stats.format_change_token())
    }

    /// Returns the primary term from which the indexing counters count each operation once. A replica counts operations
    /// again when it replays them after a failover, unless that failover promotes it.
    pub fn get_first_exact_term(&self, index: &EsIndexMetadata, shard_number: u32) -> Option<u64> {
        let current_term = index.primary_terms.get(&shard_number).filter(|_| !index.is_segment_replicated())?;
        Some(current_term.saturating_sub(self.routing.primary.into()))
    }

    /// Returns counters that cover only positions after `exact_after_position`, and never undercount deletes.
    pub fn get_write_counters(&self, exact_after_position: u64) -> Option<WriteCounters> {
        let seq_no = self.seq_no.filter(|seq_no| seq_no.local_checkpoint == seq_no.max_seq_no)?;
        let EsIndexingStats { index_total, delete_total } = self.indexing?;
        let exact_operation_count = convert_to_position(seq_no.max_seq_no).checked_sub(exact_after_position)?;
        let index_count = index_total.min(exact_operation_count.checked_sub(delete_total)?);
        Some(WriteCounters { index_count, delete_count: delete_total })
    }

    pub fn get_position(&self) -> Option<ShardPosition> {
        self.seq_no.map(|seq_no| ShardPosition {
            newest_position: convert_to_position(seq_no.max_seq_no),
            applied_position: convert_to_position(seq_no.local_checkpoint),
            committed_position: convert_to_position(seq_no.global_checkpoint),
        })
    }

    pub fn build_shard(&self, shard_number: u32) -> DatasetShard {
        DatasetShard {
            number: shard_number,
            change_token: Some(self.format_change_token()),
            is_primary: self.routing.primary,
            record_count: self.get_document_count().unwrap_or(0),
            byte_count: self.store.map_or(0, |store| store.size_in_bytes),
            position: self.get_position(),
            write_counters: None,
        }
    }
}

impl EsRestClient {
    /// Selects one active replica of each shard on the source's nodes, preferring the primary.
    pub async fn read_replicas(&self) -> Result<EsReplicaMap> {
        let filter_path = STATS_FIELDS.map(|field| format!("nodes.*.indices.shards.*.*.{field}")).join(",");
        let path = format!(
            "/_nodes/{}/stats/indices/docs,store,refresh,indexing?level=shards&timeout=30s\
            &filter_path=nodes.*.name,{filter_path}",
            self.format_node_ids()
        );
        let response: EsNodesResponse<EsNodeStats> = self.get_json(&path).await?;
        ensure!(response.nodes.len() == self.source.node_ids.len(), "not all of its nodes returned shard statistics");
        let mut replicas = EsReplicaMap::new();
        for (node_id, node) in response.nodes {
            for (index_name, shards) in node.indices.shards {
                for (shard_number, stats) in shards.into_iter().flatten().filter(|(_, stats)| stats.routing.is_active())
                {
                    let shard_id = (index_name.clone(), shard_number);
                    if stats.routing.primary || !replicas.contains_key(&shard_id) {
                        replicas.insert(shard_id, EsReplica { node_id: node_id.clone(), stats });
                    }
                }
            }
        }
        Ok(replicas)
    }
}
