//! Finds the last byte-identical entry of two operation logs, and indexes each side's writes after it.

mod collation;
mod inspector;
mod search;

pub use inspector::{LogCoordinate, LogInspector};

use super::{
    LogEntryEffect, OperationLogEntry, ReadProgress, RecordStore,
    listing::{SortedCursor, SpillFileCreator, create_sorter},
};
use crate::model::records::DatasetFilter;
use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use futures_util::{StreamExt, TryStreamExt, future, stream::BoxStream};
use grenad::{MergeFunction, Sorter, Writer};
use itertools::Itertools;
use std::{
    borrow::Cow,
    collections::HashSet,
    convert::Infallible,
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

/// One operation on one record.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RecordWrite {
    /// 0 outside a transaction.
    pub transaction_id: u64,
    pub is_insert: u64,
}

pub(super) fn decode_writes(bytes: &[u8]) -> impl Iterator<Item = RecordWrite> + Clone + '_ {
    bytes.as_chunks::<{ size_of::<RecordWrite>() }>().0.iter().map(|chunk| bytemuck::pod_read_unaligned(chunk))
}

/// Keeps a record's first write, and of its later writes only those that transaction analysis needs.
pub(super) struct FirstWriteMerger;

impl MergeFunction for FirstWriteMerger {
    type Error = Infallible;

    fn merge<'a>(&self, _: &[u8], values: &[Cow<'a, [u8]>]) -> Result<Cow<'a, [u8]>, Infallible> {
        let mut writes = values.iter().flat_map(|value| decode_writes(value));
        let first_write = writes.next();
        let transactional_writes =
            writes.filter(|write| write.transaction_id != 0).unique_by(|write| write.transaction_id * write.is_insert);
        Ok(bytemuck::cast_slice(&first_write.into_iter().chain(transactional_writes).collect_vec()).to_vec().into())
    }
}

type RecordWriteSorter = Sorter<FirstWriteMerger, SpillFileCreator>;

pub(super) struct DivergentLog {
    /// A file of `RecordWrite` values, sorted by `build_full_key`.
    writes_path: PathBuf,
    /// The datasets that were dropped, renamed or replaced.
    pub replaced_datasets: Vec<DatasetFilter>,
    /// The ids of transactions that have a write other than an insert, or that began before `first_position`.
    pub mixed_transactions: HashSet<u64>,
    pub entry_count: u64,
    /// The position of the oldest entry.
    pub first_position: Option<u64>,
    pub has_catalog_change: bool,
}

impl DivergentLog {
    pub fn open_cursor(&self) -> Result<SortedCursor<FirstWriteMerger>> {
        SortedCursor::from_files([&self.writes_path], FirstWriteMerger)
    }
}

pub(super) struct LogDivergence {
    /// The position of the last common entry; `None` if the retained logs have none.
    pub common_position: Option<u64>,
    pub divergent_logs: [DivergentLog; 2],
}

pub(super) fn build_full_key(dataset: &str, key: &[u8]) -> Vec<u8> {
    [dataset.as_bytes(), &[0], key].concat()
}

struct OperationLogReader {
    pages: BoxStream<'static, Result<Vec<OperationLogEntry>>>,
    page: std::vec::IntoIter<OperationLogEntry>,
    /// `None` at the end of the log.
    current_entry: Option<OperationLogEntry>,
}

impl OperationLogReader {
    async fn open_log_at_position(
        store: &dyn RecordStore,
        start_position: u64,
        progress: &ReadProgress,
    ) -> Result<Option<Self>> {
        let Some(pages) = store.stream_log(start_position).await? else { return Ok(None) };
        let mut reader = Self { pages: pages.fuse().boxed(), page: Vec::new().into_iter(), current_entry: None };
        reader.read_next_entry(progress).await?;
        Ok(Some(reader))
    }

    async fn read_next_entry(&mut self, progress: &ReadProgress) -> Result<()> {
        self.current_entry = self.page.next();
        while self.current_entry.is_none()
            && let Some(page) = self.pages.try_next().await?
        {
            progress.add_records_and_throttle(page.len() as u64).await;
            self.page = page.into_iter();
            self.current_entry = self.page.next();
        }
        Ok(())
    }

    fn get_position(&self) -> Option<u64> {
        self.current_entry.as_ref().map(|entry| entry.position)
    }

    /// Exports and indexes the remaining entries. `loser_log` is `Some` if `self` reads the winner's log.
    async fn into_divergent_log(
        mut self,
        store: &dyn RecordStore,
        loser_log: Option<&DivergentLog>,
        writes_path: PathBuf,
        export_file: &Path,
        progress: &ReadProgress,
    ) -> Result<DivergentLog> {
        let (format, mut export_file) =
            (store.get_format(), BufWriter::with_capacity(256 << 10, crate::util::private::create_file(export_file)?));
        let mut write_sorter = create_sorter(FirstWriteMerger, writes_path.parent().unwrap_or(&writes_path));
        let mut divergent_log = DivergentLog {
            writes_path,
            replaced_datasets: Vec::new(),
            mixed_transactions: HashSet::new(),
            entry_count: 0,
            first_position: self.get_position(),
            has_catalog_change: false,
        };
        let inspector = store.get_log_inspector();
        let collation_inspector =
            inspector.filter(|inspector| loser_log.is_some() && !inspector.list_collated_datasets().is_empty());
        let mut datasets_with_deletes = HashSet::new();
        while let Some(entry) = &self.current_entry {
            if let Some(inspector) = inspector
                && let Some((transaction_id, previous_position)) = inspector.get_transaction_predecessor(entry)?
                && Some(previous_position) < divergent_log.first_position
            {
                divergent_log.mixed_transactions.insert(transaction_id);
            }
            if let Some(inspector) = collation_inspector {
                datasets_with_deletes.extend(inspector.list_collatable_deletes(entry)?);
            }
            writeln!(export_file, "{}", format.format_log_entry(entry)?)?;
            for effect in format.parse_effects(entry)? {
                match effect {
                    LogEntryEffect::DatasetsReplaced(filter) => divergent_log.replaced_datasets.push(filter),
                    LogEntryEffect::CatalogChange => divergent_log.has_catalog_change = true,
                    LogEntryEffect::Write { dataset, key, is_insert, transaction_id } => {
                        divergent_log.mixed_transactions.extend(transaction_id.filter(|_| !is_insert));
                        let write =
                            RecordWrite { transaction_id: transaction_id.unwrap_or(0), is_insert: is_insert.into() };
                        write_sorter.insert(build_full_key(&dataset, &key), bytemuck::bytes_of(&write))?;
                    }
                }
            }
            divergent_log.entry_count += 1;
            self.read_next_entry(progress).await?;
        }
        if let Some((inspector, loser_log)) = collation_inspector.zip(loser_log) {
            collation::mark_equivalent_keys((store, inspector), loser_log, &datasets_with_deletes, &mut write_sorter)
                .await?;
        }
        export_file.into_inner()?.sync_all()?;
        let mut writer = Writer::new(BufWriter::new(crate::util::private::create_file(&divergent_log.writes_path)?));
        write_sorter.write_into_stream_writer(&mut writer)?;
        writer.finish()?;
        Ok(divergent_log)
    }
}

async fn has_equal_prefix([loser, winner]: [&dyn RecordStore; 2], position: u64) -> bool {
    if position == 0 {
        return false;
    }
    let digests = future::join(loser.compute_log_digest(position), winner.compute_log_digest(position)).await;
    digests.0.is_some() && digests.0 == digests.1
}

/// Writes each side's entries after the common point to `export_paths`. Returns `None` if the system has no log.
///
/// The common point precedes the first difference: after a faulty rejoin, later entries agree again.
/// `shared_position` is an estimate of it, or 0; the entries before it are skipped if their digests are equal.
pub(super) async fn read_divergent_logs(
    stores: [&dyn RecordStore; 2],
    shared_position: u64,
    export_paths: [PathBuf; 2],
    work_directory: &Path,
    progress: &ReadProgress,
) -> Result<Option<LogDivergence>> {
    progress.begin_stage("Reading the operation logs", 0);
    let start_position = if has_equal_prefix(stores, shared_position).await { shared_position } else { 0 };
    let open_log =
        |side_index: usize| OperationLogReader::open_log_at_position(stores[side_index], start_position, progress);
    let (Some(mut loser_reader), Some(mut winner_reader)) = future::try_join(open_log(0), open_log(1)).await? else {
        return Ok(None);
    };
    if let Some((loser_position, winner_position)) = loser_reader
        .get_position()
        .zip(winner_reader.get_position())
        .filter(|(loser_position, winner_position)| loser_position != winner_position)
    {
        let (older_reader, store) = if loser_position < winner_position {
            (&mut loser_reader, stores[0])
        } else {
            (&mut winner_reader, stores[1])
        };
        // If the older log ends before the other log begins, keep all its entries.
        if let Some(aligned_reader) =
            OperationLogReader::open_log_at_position(store, loser_position.max(winner_position), progress)
                .await?
                .filter(|aligned_reader| aligned_reader.current_entry.is_some())
        {
            *older_reader = aligned_reader;
        }
    }
    if let [Some(loser), Some(winner)] =
        stores.map(|store| Some(search::StoreLog { store, inspector: store.get_log_inspector()? }))
        && let Some((start_entry, _)) = loser_reader
            .current_entry
            .as_ref()
            .zip(winner_reader.current_entry.as_ref())
            .filter(|(left, right)| left.bytes == right.bytes)
    {
        let position = search::skip_common_prefix(&[loser, winner], start_entry.position).await?;
        for (reader, store) in [&mut loser_reader, &mut winner_reader].into_iter().zip(stores) {
            let resumed_reader = OperationLogReader::open_log_at_position(store, position, progress).await?;
            *reader = resumed_reader
                .filter(|resumed_reader| resumed_reader.get_position() == Some(position))
                .context("the log was truncated or rolled back while it was being searched")?;
        }
    }
    let mut common_position = None;
    while let Some((loser_entry, winner_entry)) =
        loser_reader.current_entry.as_ref().zip(winner_reader.current_entry.as_ref())
        && loser_entry.bytes == winner_entry.bytes
    {
        common_position = Some(loser_entry.position);
        loser_reader.read_next_entry(progress).await?;
        winner_reader.read_next_entry(progress).await?;
    }
    // With no common point, any entry may be from after the fork.
    for (reader, store) in
        [&mut loser_reader, &mut winner_reader].into_iter().zip(stores).filter(|_| common_position.is_none())
    {
        if let Some(full_reader) = OperationLogReader::open_log_at_position(store, 0, progress).await? {
            *reader = full_reader;
        }
    }
    let loser_log = loser_reader
        .into_divergent_log(stores[0], None, work_directory.join("loser-touched"), &export_paths[0], progress)
        .await?;
    let winner_log = winner_reader
        .into_divergent_log(
            stores[1],
            Some(&loser_log),
            work_directory.join("winner-touched"),
            &export_paths[1],
            progress,
        )
        .await?;
    Ok(Some(LogDivergence { common_position, divergent_logs: [loser_log, winner_log] }))
}
