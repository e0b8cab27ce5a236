//! Proves without sequence numbers that a side deleted no document since the fork.
//!
//! A replica's delete counter starts at zero when a node opens the replica. It starts before the fork if the replica is
//! the shard's first primary, or if one side's replica was recovered from the other side's and both have stayed open.

use super::EsReadPlan;
use crate::model::view::NodeId;
use crate::systems::elasticsearch::{
    client::{EsRestClient, encode_component},
    endpoint_responses::EsShardId,
    replies::EsNodesResponse,
};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::{collections::BTreeMap, time::Duration};

/// `_recovery` has no timeout parameter, and waits for every node that the side lists.
const PROOF_TIMEOUT: Duration = Duration::from_secs(20);
/// Covers the delay between two clock reads. A fork, a delete and a reopening of the replica take longer than this.
const CLOCK_TOLERANCE_MS: i64 = 2000;

#[derive(Deserialize)]
struct EsIndexRecoveries {
    shards: Vec<EsRecovery>,
}

/// The recovery that opened a replica. Its times are from the clock of `target`.
#[derive(Deserialize)]
struct EsRecovery {
    #[serde(rename = "id")]
    shard_number: u32,
    #[serde(rename = "type")]
    recovery_type: String,
    stage: String,
    start_time_in_millis: i64,
    stop_time_in_millis: Option<i64>,
    #[serde(default)]
    source: EsRecoveryNode,
    target: EsRecoveryNode,
}

#[derive(Default, Deserialize)]
struct EsRecoveryNode {
    id: Option<NodeId>,
}

#[derive(Deserialize)]
struct EsNodeClock {
    timestamp: i64,
}

/// One side's client, and the replicas that a salvage reads on it.
#[derive(Clone, Copy)]
pub(super) struct SideReplicas<'a> {
    pub client: &'a EsRestClient,
    pub plan: &'a EsReadPlan,
}

#[derive(Clone, Copy)]
struct OpenReplica<'a> {
    client: &'a EsRestClient,
    node_id: &'a NodeId,
    recovery: &'a EsRecovery,
}

impl SideReplicas<'_> {
    async fn read_recoveries(&self, index_name: &str) -> Result<Vec<EsRecovery>> {
        let path = format!("/{}/_recovery", encode_component(index_name));
        let mut indices: BTreeMap<String, EsIndexRecoveries> = self.client.get_json(&path).await?;
        Ok(indices.remove(index_name).context("the response lacks the index")?.shards)
    }

    fn find_open_replica<'a>(&'a self, recoveries: &'a [EsRecovery], shard_id: &EsShardId) -> Result<OpenReplica<'a>> {
        let node_id = &self.plan.replicas.get(shard_id).context("the shard has no started replica")?.node_id;
        let is_match = |recovery: &&EsRecovery| {
            recovery.shard_number == shard_id.1
                && recovery.target.id.as_ref() == Some(node_id)
                && recovery.stage == "DONE"
        };
        let recovery = recoveries.iter().find(is_match).context("a replica has no finished recovery")?;
        Ok(OpenReplica { client: self.client, node_id, recovery })
    }
}

impl OpenReplica<'_> {
    /// Returns the milliseconds since `time_ms` on this node's clock. Unlike times, ages do not depend on clock skew.
    async fn read_age(&self, time_ms: i64) -> Result<i64> {
        let node_id = encode_component(&self.node_id.0);
        let path = format!("/_nodes/{node_id}/stats/process?filter_path=nodes.*.timestamp");
        let response: EsNodesResponse<EsNodeClock> = self.client.get_json(&path).await?;
        let clock = response.nodes.get(self.node_id).context("the node does not report its time")?;
        Ok(clock.timestamp.saturating_sub(time_ms))
    }

    /// Whether this replica was recovered from `source`, which has not been reopened since.
    async fn is_recovered_from(&self, source: OpenReplica<'_>) -> Result<bool> {
        let is_source = self.recovery.source.id.as_ref() == Some(source.node_id) && self.node_id != source.node_id;
        let Some(stop_time_ms) = self.recovery.stop_time_in_millis.filter(|_| is_source) else { return Ok(false) };
        // In this order, a slow response can only make the check fail.
        let source_age_ms = source.read_age(source.recovery.start_time_in_millis).await?;
        Ok(self.read_age(stop_time_ms).await? <= source_age_ms.saturating_add(CLOCK_TOLERANCE_MS))
    }
}

/// Whether `local` provably deleted no document that `peer` could have from `index_name`. Call it after the listing.
pub(super) async fn check_no_deletes(index_name: &str, local: SideReplicas<'_>, peer: SideReplicas<'_>) -> bool {
    let proof_future = async {
        // Read the counters first: a replica that is reopened afterwards has another recovery.
        let current_replicas = local.client.read_replicas().await?;
        let (local_recoveries, peer_recoveries) =
            tokio::try_join!(local.read_recoveries(index_name), peer.read_recoveries(index_name))?;
        let index = local.plan.indices.get(index_name).context("the index no longer exists")?;
        let peer_uuid = peer.plan.indices.get(index_name).and_then(|peer_index| peer_index.get_setting("uuid"));
        let is_same_index = peer_uuid.is_some() && peer_uuid == index.get_setting("uuid");
        // A shadow replica applies no operation, so it counts none.
        ensure!(index.get_setting("shadow_replicas").is_none_or(|value| value == "false"));
        let mut is_proven = false;
        for shard_number in 0..index.get_shard_count()? {
            let shard_id = (index_name.to_owned(), shard_number);
            // A salvage skips a shard that one side lacks. An index with another UUID may route a key to any shard.
            if is_same_index && [local, peer].iter().any(|side| !side.plan.replicas.contains_key(&shard_id)) {
                continue;
            }
            let local_replica = local.find_open_replica(&local_recoveries, &shard_id)?;
            let has_no_deletes = current_replicas.get(&shard_id).is_some_and(|replica| {
                replica.node_id == *local_replica.node_id && replica.stats.get_delete_count() == Some(0)
            });
            // A forced allocation of an empty primary has the same recovery type, but increments the term.
            let is_first_primary = local_replica.recovery.recovery_type == "EMPTY_STORE"
                && index.primary_terms.get(&shard_number) == Some(&1);
            is_proven = has_no_deletes
                && (is_first_primary
                    || is_same_index && {
                        let peer_replica = peer.find_open_replica(&peer_recoveries, &shard_id)?;
                        local_replica.is_recovered_from(peer_replica).await?
                            || peer_replica.is_recovered_from(local_replica).await?
                    });
            if !is_proven {
                break;
            }
        }
        anyhow::Ok(is_proven)
    };
    matches!(tokio::time::timeout(PROOF_TIMEOUT, proof_future).await, Ok(Ok(true)))
}
