//! Reads documents by scroll and `_mget`, from one replica of each shard on the source's nodes.

mod delete_proof;

use super::{
    capabilities::EsCapability,
    catalog::{self, is_user_index_setting},
    client::{EsRestClient, encode_component, format_reason},
    documents::{EsDocument, EsDocumentFormat, INTERNAL_INDEX_REASON},
    endpoint_responses::EsShardId,
    graveyard,
    metadata::{EsIndexMetadata, is_excluded_telemetry},
    refresh::refresh_replicas,
    search::ShardSearch,
    shard_stats::{EsReplica, EsReplicaMap, convert_to_position},
};
use crate::{
    model::{
        records::{BackupSnapshot, DatasetFilter, RecordSource},
        request::{HttpMethod, UtcTime},
    },
    salvage::{
        CatalogObject, DatasetCatalog, DatasetShard, ListingBuilder, ListingEntry, RawRecord, RecordFormat, RecordKey,
        RecordStore, RecordVersion, ShardPosition, StoreDataset,
    },
    transport::LoginConfig,
};
use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use delete_proof::{SideReplicas, check_no_deletes};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use std::{
    any::Any,
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::sync::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const SNAPSHOT_LIST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LISTED_SNAPSHOTS: usize = 5;
/// Omitted from index definitions: a lifecycle policy could roll over, block or delete a recreated index, and a create
/// request rejects `frozen`.
const LIFECYCLE_SETTINGS: [&str; 3] = ["lifecycle", "plugins", "frozen"];
const NO_SEQ_NO_NOTE: &str = "An index whose search results have no sequence numbers (any before Elasticsearch 6.7) does \
    not show the fork. Its conflicts are undecided, and so are its new documents unless the winner provably deleted none.";
const NO_GRAVEYARD_NOTE: &str = "Elasticsearch 2.x keeps no record of deleted indices, so the documents of an index that \
    the winner lacks, or has under another UUID, are undecided.";

pub struct EsStore {
    pub(super) client: EsRestClient,
    read_plan: Mutex<Arc<EsReadPlan>>,
    /// The lowest listed position with the given term or a later one, keyed by index UUID, shard number and term.
    exact_counter_positions: Mutex<HashMap<(String, u32, u64), u64>>,
}

/// The indices and replicas that the last `read_catalog` call selected.
#[derive(Default)]
struct EsReadPlan {
    indices: BTreeMap<String, EsIndexMetadata>,
    replicas: EsReplicaMap,
    /// The replicas whose statistics were the same before and after a successful refresh.
    refreshed_replicas: EsReplicaMap,
    /// The cached results of `check_no_deletes`, by index name.
    delete_proofs: Mutex<HashMap<String, bool>>,
}

impl EsReadPlan {
    fn is_refreshed(&self, shard_id: &EsShardId, index: &EsIndexMetadata, replica: &EsReplica) -> bool {
        let is_same_index =
            |cached_entry: &EsIndexMetadata| cached_entry.get_setting("uuid") == index.get_setting("uuid");
        self.indices.get(&shard_id.0).is_some_and(is_same_index)
            && self.refreshed_replicas.get(shard_id).is_some_and(|cached_entry| {
                cached_entry.node_id == replica.node_id && replica.stats.is_unchanged_since(&cached_entry.stats)
            })
    }

    fn build_search<'a>(
        &'a self,
        client: &'a EsRestClient,
        dataset: &'a StoreDataset,
        shard: &DatasetShard,
    ) -> Result<ShardSearch<'a>> {
        let index = self.indices.get(&dataset.name).context("the index no longer exists")?;
        let replica = self.replicas.get(&(dataset.name.clone(), shard.number));
        let replica = replica.context("the shard has no started replica")?;
        Ok(ShardSearch {
            client,
            index_name: &dataset.name,
            index_metadata: index,
            shard_number: shard.number,
            replica,
        })
    }
}

impl EsStore {
    pub fn new(source: &RecordSource, login: &LoginConfig) -> Self {
        Self {
            client: EsRestClient::new(source, login),
            read_plan: Mutex::default(),
            exact_counter_positions: Mutex::default(),
        }
    }

    async fn get_read_plan(&self) -> Arc<EsReadPlan> {
        self.read_plan.lock().await.clone()
    }

    /// Selects and refreshes a replica of each shard. Also returns the shards that could not be refreshed.
    async fn build_read_plan(
        &self,
        indices: BTreeMap<String, EsIndexMetadata>,
    ) -> Result<(EsReadPlan, Vec<EsShardId>)> {
        let (previous_plan, mut replicas) = (self.get_read_plan().await, self.client.read_replicas().await?);
        replicas.retain(|(index_name, _), _| indices.contains_key(index_name));
        let (mut refreshed_replicas, pending_replicas): (EsReplicaMap, EsReplicaMap) =
            replicas.clone().into_iter().partition(|(shard_id, replica)| {
                let index = &indices[&shard_id.0];
                index.is_closed() || index.is_immutable() || previous_plan.is_refreshed(shard_id, index, replica)
            });
        let mut stale_shards = Vec::new();
        if !pending_replicas.is_empty() {
            let mut refresh_result = refresh_replicas(&self.client, &indices, &pending_replicas).await?;
            stale_shards = refresh_result.stale_shards;
            for (shard_id, initial_replica) in pending_replicas {
                // After a concurrent write, keep the `initial_replica` sample, so that the next change token differs.
                if let Some(current_replica) = refresh_result.replicas.remove(&shard_id)
                    && current_replica.node_id == initial_replica.node_id
                    && current_replica.stats.is_unchanged_since(&initial_replica.stats)
                    && !stale_shards.contains(&shard_id)
                {
                    replicas.insert(shard_id.clone(), current_replica.clone());
                    refreshed_replicas.insert(shard_id, current_replica);
                }
            }
        }
        Ok((EsReadPlan { indices, replicas, refreshed_replicas, delete_proofs: Mutex::default() }, stale_shards))
    }

    async fn build_dataset(
        &self,
        plan: &EsReadPlan,
        index_name: &str,
        index: &EsIndexMetadata,
    ) -> Result<StoreDataset> {
        let index_uuid = index.get_setting("uuid").unwrap_or_default().to_owned();
        let incomplete_source_reason = index.find_incomplete_source_reason(self.client.get_version().await?);
        let exact_positions = self.exact_counter_positions.lock().await;
        let build_shard = |shard_number: u32| {
            let shard_id = (index_name.to_owned(), shard_number);
            let Some(replica) = plan.replicas.get(&shard_id) else {
                return DatasetShard { number: shard_number, ..DatasetShard::default() };
            };
            let exact_position = replica.stats.get_first_exact_term(index, shard_number).and_then(|term| match term {
                0 | 1 => Some(0),
                _ => exact_positions.get(&(index_uuid.clone(), shard_number, term)).copied(),
            });
            // The counters and the sequence numbers are not sampled atomically.
            let write_counters = exact_position
                .filter(|_| plan.refreshed_replicas.contains_key(&shard_id))
                .and_then(|position| replica.stats.get_write_counters(position));
            DatasetShard { write_counters, ..replica.stats.build_shard(shard_number) }
        };
        Ok(StoreDataset {
            name: index_name.into(),
            shards: (0..index.get_shard_count()?).map(build_shard).collect(),
            id: index_uuid,
            created_at: index.get_creation_time(),
            is_closed: index.is_closed(),
            review_reason: incomplete_source_reason.or(index.is_internal().then_some(INTERNAL_INDEX_REASON)),
            ..StoreDataset::default()
        })
    }

    /// A realtime get is current on any started replica, except under segment replication.
    async fn format_get_preference(&self, index_name: &str) -> String {
        let plan = self.get_read_plan().await;
        let shard_range = (index_name.to_owned(), 0)..=(index_name.to_owned(), u32::MAX);
        let replicas = plan.replicas.range(shard_range).map(|(_, replica)| replica).collect_vec();
        if replicas.is_empty() {
            format!("_only_nodes:{}", self.client.format_node_ids())
        } else if plan.indices.get(index_name).is_some_and(EsIndexMetadata::is_segment_replicated)
            && replicas.iter().all(|replica| replica.stats.routing.primary)
        {
            "_primary".into()
        } else {
            let node_ids = replicas.iter().map(|replica| encode_component(&replica.node_id.0));
            format!("_only_nodes:{}", node_ids.unique().join(","))
        }
    }
}

/// Returns the position of the document's last write.
fn add_document(document: &EsDocument, shard: &DatasetShard, listing: &mut ListingBuilder) -> Result<u64> {
    let (source, digest) =
        document.source.zip(document.compute_digest()).context("the index does not store _source")?;
    let key = document.get_key();
    let position = document.seq_no.map_or(0, convert_to_position);
    let last_version =
        RecordVersion { position, tag: xxh3_64_with_seed(&key, digest ^ document.primary_term.unwrap_or(0)) };
    let creation_version = if document.version == Some(1) { last_version } else { RecordVersion::default() };
    let (byte_count, write_count) = (source.get().len().try_into()?, document.version.unwrap_or(0));
    listing.add_entry(
        &key,
        ListingEntry {
            digest,
            created_version: creation_version,
            changed_version: last_version,
            byte_count,
            shard_number: shard.number,
            write_count,
            ..ListingEntry::default()
        },
    )?;
    Ok(position)
}

#[async_trait]
impl RecordStore for EsStore {
    async fn read_catalog(&self, filter: &DatasetFilter) -> Result<DatasetCatalog> {
        let mut index_list = self.client.read_index_list().await?;
        index_list
            .indices
            .retain(|index_name, _| filter.matches_name(index_name) && !is_excluded_telemetry(index_name, filter));
        let (plan, stale_shards) = self.build_read_plan(index_list.indices).await?;
        let mut datasets = Vec::new();
        for (index_name, index) in &plan.indices {
            datasets.push(self.build_dataset(&plan, index_name, index).await?);
        }
        let version = self.client.get_version().await?;
        let lacks_seq_nos = !version.has_capability(EsCapability::SeqNoInHits)
            || plan.indices.values().any(|index| index.get_setting("disable_sequence_numbers") == Some("true"));
        let proof_limits = [
            lacks_seq_nos.then_some(NO_SEQ_NO_NOTE),
            (!version.has_capability(EsCapability::IndexGraveyard)).then_some(NO_GRAVEYARD_NOTE),
        ];
        *self.read_plan.lock().await = Arc::new(plan);
        let format_incomplete_reason = |(index_name, shard_number): EsShardId| {
            format!("{index_name}[{shard_number}] could not be refreshed, so a search may miss acknowledged writes")
        };
        let tombstones = index_list.graveyard.unwrap_or_default().tombstones;
        Ok(DatasetCatalog {
            datasets,
            dropped_ids: tombstones.into_iter().map(|tombstone| tombstone.index.index_uuid).collect(),
            is_one_record_per_position: true,
            proof_limits: proof_limits.into_iter().flatten().collect(),
            incomplete_reasons: stale_shards.into_iter().map(format_incomplete_reason).collect(),
            ..DatasetCatalog::default()
        })
    }

    async fn read_catalog_objects(&self, filter: &DatasetFilter) -> Result<Vec<CatalogObject>> {
        catalog::read_catalog_objects(&self.client, filter).await
    }

    /// Counts from the shard statistics, which search pipelines and document-level security do not filter.
    async fn count_records(
        &self,
        dataset: &StoreDataset,
        shards: &[DatasetShard],
        listed_record_count: u64,
    ) -> Result<Option<u64>> {
        let (plan, mut record_count) = (self.get_read_plan().await, 0u64);
        let searches: Vec<ShardSearch> =
            shards.iter().map(|shard| plan.build_search(&self.client, dataset, shard)).try_collect()?;
        for search in &searches {
            let document_count = search.replica.stats.get_document_count();
            record_count = record_count.saturating_add(document_count.context("a shard reports no count")?);
        }
        if record_count != listed_record_count {
            for search in &searches {
                record_count = record_count.saturating_sub(search.read_searchable_state().await?.nested_count);
            }
        }
        Ok(Some(record_count))
    }

    async fn list_records(
        &self,
        dataset: &StoreDataset,
        shard: &DatasetShard,
        listing: &mut ListingBuilder,
    ) -> Result<()> {
        let plan = self.get_read_plan().await;
        let search = plan.build_search(&self.client, dataset, shard)?;
        let exact_term = search.replica.stats.get_first_exact_term(search.index_metadata, shard.number);
        let mut exact_position = u64::MAX;
        let visit_document = |document: &EsDocument, listing: &mut ListingBuilder| {
            let position = add_document(document, shard, listing)?;
            if position > 0 && document.primary_term >= exact_term {
                exact_position = exact_position.min(position);
            }
            Ok(())
        };
        search.scroll_documents(listing, visit_document).await?;
        if let Some(term) = exact_term {
            let key = (dataset.id.clone(), shard.number, term);
            self.exact_counter_positions.lock().await.insert(key, exact_position);
        }
        Ok(())
    }

    async fn fetch_records(&self, dataset: &StoreDataset, keys: &[RecordKey]) -> Result<Vec<Option<RawRecord>>> {
        #[derive(Deserialize)]
        struct EsMultiGetResponse<'a> {
            #[serde(borrow)]
            docs: Vec<EsDocument<'a>>,
        }
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let request = json!({ "docs": keys.iter().map(|key| EsDocumentFormat::build_get_target(key)).collect_vec() });
        let preference = self.format_get_preference(&dataset.name).await;
        let path = format!("/{}/_mget?preference={preference}", encode_component(&dataset.name));
        let body = self.client.send_request(HttpMethod::Post, &path, Some(&request)).await?.into_body()?;
        let EsMultiGetResponse { docs } = serde_json::from_slice(&body)?;
        ensure!(docs.len() == keys.len(), "the _mget response has {} documents for {} keys", docs.len(), keys.len());
        let (plan, is_typeless) =
            (self.get_read_plan().await, self.client.has_capability(EsCapability::TypelessApi).await?);
        let data_stream_name = plan.indices.get(&dataset.name).and_then(|index| index.data_stream_name.as_ref());
        let build_record = |(mut document, key): (EsDocument, &RecordKey)| match (&document.error, document.source) {
            (Some(error), _) => bail!(format_reason(error)),
            (None, None) if document.found => bail!("the index does not store _source"),
            // The same id with a different routing value is a different document.
            (None, Some(_)) if document.get_key() == *key => {
                document.normalize_mapping_type(is_typeless);
                document.data_stream_name = data_stream_name.cloned();
                document.to_record().map(Some)
            }
            _ => Ok(None),
        };
        docs.into_iter().zip(keys).map(build_record).collect()
    }

    async fn read_position(&self, dataset: &StoreDataset, shard: &DatasetShard) -> Result<ShardPosition> {
        let replica = self.client.read_replicas().await?.remove(&(dataset.name.clone(), shard.number));
        Ok(replica.context("the shard has no started replica")?.stats.get_position().unwrap_or_default())
    }

    async fn read_definition(&self, dataset: &StoreDataset) -> Result<Value> {
        let path = format!("/{}?local=true", encode_component(&dataset.name));
        let response: Value = self.client.get_json(&path).await?;
        let index = response.get(&dataset.name).context("the index no longer exists")?;
        let mut settings = index["settings"]["index"].as_object().context("the index has no settings")?.clone();
        settings.retain(|key, _| is_user_index_setting(key) && !LIFECYCLE_SETTINGS.contains(&key.as_str()));
        // Freezing also sets this private setting.
        settings.get_mut("search").and_then(Value::as_object_mut).map(|search| search.remove("throttled"));
        Ok(json!({ "settings": { "index": settings }, "mappings": index["mappings"], "aliases": index["aliases"] }))
    }

    fn get_format(&self) -> &'static dyn RecordFormat {
        match self.client.get_cached_version() {
            Some(version) if !version.has_capability(EsCapability::DefaultPipeline) => {
                &EsDocumentFormat { has_default_pipelines: false }
            }
            _ => &EsDocumentFormat { has_default_pipelines: true },
        }
    }

    /// With sequence numbers, the listings contain a stronger proof.
    async fn check_keys_never_existed(
        &self,
        dataset: &StoreDataset,
        keys: &[RecordKey],
        _shared_position: u64,
        peer: &dyn RecordStore,
    ) -> Result<Vec<bool>> {
        if self.client.has_capability(EsCapability::SeqNoInHits).await? {
            return Ok(vec![false; keys.len()]);
        }
        let peer: &Self = (peer as &dyn Any).downcast_ref().context("the other side is another kind of system")?;
        let (plan, peer_plan) = (self.get_read_plan().await, peer.get_read_plan().await);
        let mut delete_proofs = plan.delete_proofs.lock().await;
        if !delete_proofs.contains_key(&dataset.name) {
            let local = SideReplicas { client: &self.client, plan: &plan };
            let peer = SideReplicas { client: &peer.client, plan: &peer_plan };
            delete_proofs.insert(dataset.name.clone(), check_no_deletes(&dataset.name, local, peer).await);
        }
        Ok(vec![delete_proofs[&dataset.name]; keys.len()])
    }

    async fn check_dataset_never_dropped(&self, peer_dataset: &StoreDataset) -> Result<bool> {
        graveyard::check_index_never_dropped(&self.client, peer_dataset).await
    }

    async fn list_snapshots(&self) -> Option<Vec<BackupSnapshot>> {
        let snapshots_future = async {
            let mut snapshots = Vec::new();
            for repository in
                self.client.get_json::<BTreeMap<String, Value>>("/_snapshot?local=true").await.ok()?.into_keys()
            {
                let rows: Vec<Value> = self
                    .client
                    .get_json(&format!(
                        "/_cat/snapshots/{}?format=json&h=id,status,end_epoch",
                        encode_component(&repository)
                    ))
                    .await
                    .ok()?;
                snapshots.extend(rows.iter().filter(|row| row["status"] == "SUCCESS").filter_map(|row| {
                    let finished_at = UtcTime::from_timestamp(row["end_epoch"].as_str()?.parse().ok()?, 0)?;
                    Some(BackupSnapshot {
                        repository: repository.clone(),
                        name: row["id"].as_str()?.into(),
                        finished_at,
                    })
                }));
            }
            Some(
                snapshots
                    .into_iter()
                    .sorted_by_key(|snapshot| snapshot.finished_at)
                    .rev()
                    .take(MAX_LISTED_SNAPSHOTS)
                    .collect(),
            )
        };
        // Without a master, a request to list a repository's snapshots hangs.
        if self.client.source.is_cluster {
            tokio::time::timeout(SNAPSHOT_LIST_TIMEOUT, snapshots_future).await.ok()?
        } else {
            None
        }
    }
}
