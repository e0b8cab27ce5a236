//! The simulated nodes' records, for salvage and content comparison.
//!
//! Each write either inserts a new record or updates the shared record `SHARED_RECORD_ID`.

use super::{SimulatedTransport, Simulation, WriteId};
use crate::{
    model::records::{ClusterIdentity, DatasetFilter, RecordSource, SalvageDirectory},
    salvage::{
        BatchAtomicity, CatalogObject, DatasetCatalog, DatasetShard, ListingBuilder, ListingEntry, RawRecord,
        RecordFormat, RecordKey, RecordStore, RecordVersion, RecordWriter, ShardPosition, StoreDataset, StoreProvider,
        WriteOutcome,
    },
};
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::{path::Path, sync::Arc};

const SHARED_RECORD_ID: &str = "stock";

fn is_update(write_id: WriteId) -> bool {
    write_id % 7 == 6
}

/// Returns the number of records that exist after `writes`.
pub fn count_records(writes: impl IntoIterator<Item = WriteId>) -> usize {
    let (updates, inserts): (Vec<WriteId>, Vec<WriteId>) =
        writes.into_iter().partition(|&write_id| is_update(write_id));
    inserts.len() + usize::from(!updates.is_empty())
}

/// One node's replica of one dataset.
#[derive(Default)]
pub struct SimulatedReplica {
    pub dataset_name: String,
    pub dataset_id: String,
    /// Each write with its 1-based position in the history. `None` if the node stores no replica of the dataset.
    pub writes: Option<Vec<(u64, WriteId)>>,
    pub newest_position: u64,
    pub committed_position: u64,
    pub is_primary: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct OrderRecord {
    id: String,
    #[serde(rename = "write")]
    write_id: WriteId,
    amount: u32,
}

impl OrderRecord {
    fn from_write_id(write_id: WriteId) -> Self {
        let id = if is_update(write_id) { SHARED_RECORD_ID.into() } else { format!("order-{write_id:05}") };
        Self { id, write_id, amount: write_id.wrapping_mul(37) % 500 + 5 }
    }

    fn parse_json(record: &RawValue) -> Result<Self> {
        Ok(serde_json::from_str(record.get())?)
    }
}

pub struct SimulatedStoreProvider(pub Arc<SimulatedTransport>);

struct SimulatedStore {
    transport: Arc<SimulatedTransport>,
    source: RecordSource,
}

#[async_trait]
impl StoreProvider for SimulatedStoreProvider {
    async fn open_store(&self, source: &RecordSource) -> Result<Arc<dyn RecordStore>> {
        Ok(Arc::new(SimulatedStore { transport: self.0.clone(), source: source.clone() }))
    }

    /// Marks as saved only the writes found in the salvage files in `directory`.
    fn notify_salvage_completion(&self, directory: &Path) {
        let differences = SalvageDirectory(directory.into()).read_differences().into_iter().flatten().flatten();
        let records = differences.flat_map(|difference| [difference.loser_record, difference.winner_record]).flatten();
        let writes =
            records.flat_map(|record| OrderRecord::parse_json(&record)).map(|order| order.write_id).collect_vec();
        self.0.with_simulation(|simulation| simulation.exported_writes.extend(writes));
    }
}

impl SimulatedStore {
    fn list_host_indices(&self, simulation: &Simulation) -> Vec<usize> {
        simulation
            .hosts
            .list_host_indices()
            .filter(|&host_index| self.source.nodes.contains(&simulation.hosts.machines[host_index].address))
            .collect()
    }

    /// Lists one replica per dataset, preferring the primary if `source` includes it.
    fn list_replicas(&self) -> Result<Vec<SimulatedReplica>> {
        self.transport.with_simulation(|simulation| {
            let host_indices = self.list_host_indices(simulation);
            ensure!(
                host_indices.iter().all(|&host_index| simulation.hosts.is_running(host_index)),
                "connection refused"
            );
            let host_replicas = host_indices
                .iter()
                .map(|&host_index| simulation.system.list_node_replicas(host_index))
                .collect::<Option<Vec<_>>>()
                .context("the node serves no reads")?;
            let ranked_replicas = host_replicas
                .into_iter()
                .flatten()
                .sorted_by_key(|replica| (replica.writes.is_none(), !replica.is_primary));
            Ok(ranked_replicas.unique_by(|replica| replica.dataset_name.clone()).collect())
        })
    }

    /// Returns the current records of `dataset`, each with the versions of its first and last writes.
    fn build_listing(&self, dataset: &StoreDataset) -> Result<Vec<(OrderRecord, [RecordVersion; 2])>> {
        let writes = self
            .list_replicas()?
            .into_iter()
            .find(|replica| replica.dataset_name == dataset.name)
            .and_then(|replica| replica.writes)
            .unwrap_or_default();
        let to_version = |&(position, write_id): &(u64, WriteId)| RecordVersion { position, tag: write_id.into() };
        let (updates, inserts): (Vec<_>, Vec<_>) = writes.into_iter().partition(|(_, write_id)| is_update(*write_id));
        // An overwritten update cannot be lost, so count it as saved.
        self.transport.with_simulation(|simulation| {
            simulation.exported_writes.extend(updates.iter().rev().skip(1).map(|(_, write_id)| write_id))
        });
        let shared_record = updates.first().zip(updates.last()).map(|(first_update, last_update)| {
            (OrderRecord::from_write_id(last_update.1), [to_version(first_update), to_version(last_update)])
        });
        Ok(inserts
            .iter()
            .map(|insert| (OrderRecord::from_write_id(insert.1), [to_version(insert); 2]))
            .chain(shared_record)
            .collect())
    }
}

#[async_trait]
impl RecordStore for SimulatedStore {
    async fn read_catalog(&self, _: &DatasetFilter) -> Result<DatasetCatalog> {
        let to_dataset = |replica: SimulatedReplica| {
            let writes = replica.writes.as_ref().map(|writes| writes.iter().map(|(_, write_id)| *write_id));
            let shard = DatasetShard {
                change_token: writes.clone().map(|mut writes| format!("{:?}", (writes.len(), writes.next_back()))),
                is_primary: replica.is_primary,
                record_count: writes.map_or(0, count_records) as u64,
                position: Some(ShardPosition {
                    newest_position: replica.newest_position,
                    applied_position: replica.newest_position,
                    committed_position: replica.committed_position,
                }),
                ..DatasetShard::default()
            };
            StoreDataset {
                name: replica.dataset_name,
                id: replica.dataset_id,
                shards: vec![shard],
                ..StoreDataset::default()
            }
        };
        Ok(match self.list_replicas() {
            Ok(replicas) => DatasetCatalog {
                datasets: replicas.into_iter().map(to_dataset).sorted_by(|a, b| a.name.cmp(&b.name)).collect(),
                is_one_record_per_position: true,
                ..DatasetCatalog::default()
            },
            Err(error) => DatasetCatalog { incomplete_reasons: vec![error.to_string()], ..DatasetCatalog::default() },
        })
    }

    async fn list_records(&self, dataset: &StoreDataset, _: &DatasetShard, listing: &mut ListingBuilder) -> Result<()> {
        for (order, [created_version, changed_version]) in self.build_listing(dataset)? {
            listing.add_entry(
                order.id.as_bytes(),
                ListingEntry {
                    digest: order.write_id.into(),
                    created_version,
                    changed_version,
                    ..ListingEntry::default()
                },
            )?;
        }
        listing.throttle_reads().await;
        Ok(())
    }

    async fn fetch_records(&self, dataset: &StoreDataset, keys: &[RecordKey]) -> Result<Vec<Option<RawRecord>>> {
        let records: std::collections::HashMap<RecordKey, OrderRecord> =
            self.build_listing(dataset)?.into_iter().map(|(order, _)| (order.id.clone().into(), order)).collect();
        Ok(keys.iter().map(|key| records.get(key).map(serde_json::value::to_raw_value).transpose()).try_collect()?)
    }

    async fn read_catalog_objects(&self, _: &DatasetFilter) -> Result<Vec<CatalogObject>> {
        Ok(Vec::new())
    }

    /// The simulated clients never delete.
    async fn check_keys_never_existed(
        &self,
        _: &StoreDataset,
        keys: &[RecordKey],
        _: u64,
        _: &dyn RecordStore,
    ) -> Result<Vec<bool>> {
        Ok(vec![true; keys.len()])
    }

    async fn check_dataset_never_dropped(&self, _: &StoreDataset) -> Result<bool> {
        Ok(true)
    }

    /// Simulated replication is instantaneous, so a replica never lags.
    async fn read_position(&self, _: &StoreDataset, _: &DatasetShard) -> Result<ShardPosition> {
        Ok(ShardPosition::default())
    }

    fn get_format(&self) -> &'static dyn RecordFormat {
        &OrderFormat
    }
}

#[async_trait]
impl RecordWriter for SimulatedStore {
    /// A drill has one cluster for each set of nodes, so the node ids identify the target.
    async fn read_identity(&self) -> Result<ClusterIdentity> {
        Ok(ClusterIdentity::default())
    }

    async fn create_records(
        &self,
        records: &[(&StoreDataset, &RawValue)],
        _: BatchAtomicity,
    ) -> Result<Vec<WriteOutcome>> {
        let mut outcomes = Vec::new();
        for dataset_records in records.chunk_by(|a, b| a.0.name == b.0.name) {
            let existing_records = self.build_listing(dataset_records[0].0)?;
            for (_, record) in dataset_records {
                let order = OrderRecord::parse_json(record)?;
                if existing_records.iter().any(|(existing_record, _)| existing_record.id == order.id) {
                    outcomes.push(WriteOutcome::Exists);
                    continue;
                }
                self.transport.with_simulation(|simulation| {
                    let mut host_indices = self.list_host_indices(simulation).into_iter();
                    let host_index = host_indices.find(|&host_index| {
                        simulation.system.find_accepting_leader(&simulation.hosts, host_index, order.write_id).is_some()
                    });
                    simulation.system.apply_client_write(
                        &simulation.hosts,
                        host_index.context("the cluster takes no writes")?,
                        order.write_id,
                    );
                    anyhow::Ok(())
                })?;
                outcomes.push(WriteOutcome::Created);
            }
        }
        Ok(outcomes)
    }
}

struct OrderFormat;

impl RecordFormat for OrderFormat {
    fn get_import_spec(&self) -> (&'static str, &'static str) {
        ("json", "these records are simulated, and no tool loads them")
    }

    fn extract_key(&self, record: &RawValue) -> Result<RecordKey> {
        Ok(OrderRecord::parse_json(record)?.id.into())
    }

    fn format_key(&self, key: &[u8]) -> String {
        String::from_utf8_lossy(key).into()
    }

    fn is_content_equal(&self, first_record: &RawValue, second_record: &RawValue) -> bool {
        first_record.get() == second_record.get()
    }

    fn format_import_record(&self, _: &StoreDataset, record: &RawValue, _: bool) -> Option<String> {
        Some(record.get().into())
    }
}
