//! Detects keys that are new on the loser, but equal under a collation to a key that the winner has or deleted.

use super::{DivergentLog, LogInspector, RecordWrite, RecordWriteSorter, build_full_key};
use crate::salvage::{RecordKey, RecordStore, StoreDataset};
use anyhow::Result;
use std::collections::HashSet;

const LOOKUP_BATCH_SIZE: usize = 1000;

/// Adds a write to `winner_writes` for each key in `loser_log` that may equal another key on the winner. Only the
/// server can compare keys, so in `datasets_with_deletes` every collatable key is a possible match.
pub async fn mark_equivalent_keys(
    (winner, inspector): (&dyn RecordStore, &dyn LogInspector),
    loser_log: &DivergentLog,
    datasets_with_deletes: &HashSet<String>,
    winner_writes: &mut RecordWriteSorter,
) -> Result<()> {
    let mut dataset_names = Vec::from_iter(inspector.list_collated_datasets());
    dataset_names.sort();
    let mut loser_writes = loser_log.open_cursor()?;
    for name in dataset_names {
        let (prefix, dataset) = (build_full_key(&name, &[]), StoreDataset { name, ..StoreDataset::default() });
        loser_writes.seek_key(&prefix)?;
        loop {
            let mut keys: Vec<RecordKey> = Vec::new();
            while keys.len() < LOOKUP_BATCH_SIZE
                && !loser_writes.is_exhausted
                && let Some(key) = loser_writes.key.strip_prefix(prefix.as_slice())
            {
                keys.extend(Some(key.to_vec()).filter(|key| inspector.is_collatable(key)));
                loser_writes.read_next_entry()?;
            }
            if keys.is_empty() {
                break;
            }
            for (key, record) in keys.iter().zip(winner.fetch_records(&dataset, &keys).await?) {
                let is_possible_match = match record {
                    Some(record) => winner.get_format().extract_key(&record)? != *key,
                    None => datasets_with_deletes.contains(&dataset.name),
                };
                if is_possible_match {
                    let write = RecordWrite { transaction_id: 0, is_insert: 0 };
                    winner_writes.insert(build_full_key(&dataset.name, key), bytemuck::bytes_of(&write))?;
                }
            }
        }
    }
    Ok(())
}
