//! Listings: a shard's keys and digests, sorted on disk so that memory use does not grow with the data.

use super::{DatasetShard, ReadProgress, RecordStore, StoreDataset};
use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use grenad::{ChunkCreator, MergeFunction, Merger, MergerIter, Reader, Sorter, Writer};
use std::{
    borrow::Cow,
    cmp::Ordering,
    convert::Infallible,
    fs::File,
    io::{self, BufWriter},
    path::{Path, PathBuf},
    sync::Arc,
};
use xxhash_rust::xxh3::xxh3_128;

const SORT_MEMORY_BYTES: usize = 16 << 20;

/// Identifies a write by its `position` in the shard's history. `tag` distinguishes writes at the same position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct RecordVersion {
    /// From 1; 0 if it is not known.
    pub position: u64,
    pub tag: u64,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ListingEntry {
    /// Equal digests mean equal records; the reverse need not hold.
    pub digest: u64,
    pub created_version: RecordVersion,
    pub changed_version: RecordVersion,
    /// The server's count of writes to the record, from 1; 0 if it is not known.
    pub write_count: u64,
    /// The digest of writes that do not update `changed_version`, such as ZooKeeper's `setACL`; 0 if there were none.
    pub unversioned_digest: u64,
    pub byte_count: u32,
    pub shard_number: u32,
}

impl ListingEntry {
    /// Whether the record may have been written after the fork even if its versions precede the fork.
    pub(super) fn has_unversioned_change(&self, peer: Option<&Self>) -> bool {
        self.unversioned_digest != 0 && peer.is_none_or(|peer| peer.unversioned_digest != self.unversioned_digest)
    }
}

pub(super) struct LastValueMerger;

impl MergeFunction for LastValueMerger {
    type Error = Infallible;

    fn merge<'a>(&self, _: &[u8], values: &[Cow<'a, [u8]>]) -> Result<Cow<'a, [u8]>, Infallible> {
        Ok(values.last().cloned().unwrap_or_default())
    }
}

/// Creates the sorter's spill files in the given directory, because /tmp is often a tmpfs.
pub(super) struct SpillFileCreator(PathBuf);

impl ChunkCreator for SpillFileCreator {
    type Chunk = File;
    type Error = io::Error;

    fn create(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.0)
    }
}

pub(super) fn create_sorter<M: MergeFunction>(merge_function: M, work_directory: &Path) -> Sorter<M, SpillFileCreator> {
    let mut builder = Sorter::builder(merge_function).chunk_creator(SpillFileCreator(work_directory.into()));
    builder.dump_threshold(SORT_MEMORY_BYTES).max_nb_chunks(200);
    builder.build()
}

pub struct ListingBuilder {
    sorter: Sorter<LastValueMerger, SpillFileCreator>,
    progress: Arc<ReadProgress>,
    unreported_count: u64,
}

impl ListingBuilder {
    pub fn add_entry(&mut self, key: &[u8], entry: ListingEntry) -> Result<()> {
        self.unreported_count += 1;
        Ok(self.sorter.insert(key, bytemuck::bytes_of(&entry))?)
    }

    pub fn get_page_size(&self, requested_count: usize) -> usize {
        self.progress.get_page_size(requested_count)
    }

    /// Reports progress and applies the rate limit. Call it after each page.
    pub async fn throttle_reads(&mut self) {
        self.progress.add_records_and_throttle(std::mem::take(&mut self.unreported_count)).await;
    }
}

/// Writes the listing of `shard` and returns its path. Reuses a cached one if `store_id` and the shard are unchanged.
pub(super) async fn write_listing(
    store: &dyn RecordStore,
    store_id: &str,
    dataset: &StoreDataset,
    shard: &DatasetShard,
    work_directory: &Path,
    progress: &Arc<ReadProgress>,
) -> Result<PathBuf> {
    // The entry size is part of the key, so a listing with another `ListingEntry` layout is not reused.
    let cache_key = format!("{store_id}\0{}\0{}", dataset.compute_fingerprint(shard), size_of::<ListingEntry>());
    let path = work_directory.join(format!("{:032x}", xxh3_128(cache_key.as_bytes())));
    if path.exists() {
        progress.add_completed_records(shard.record_count);
        return Ok(path);
    }
    let mut listing = ListingBuilder {
        sorter: create_sorter(LastValueMerger, work_directory),
        progress: progress.clone(),
        unreported_count: 0,
    };
    store.list_records(dataset, shard, &mut listing).await?;
    let file = tempfile::NamedTempFile::new_in(work_directory)?;
    let mut writer = Writer::new(BufWriter::new(file.as_file()));
    listing.sorter.write_into_stream_writer(&mut writer)?;
    writer.finish()?;
    file.as_file().sync_data()?;
    file.persist(&path)?;
    Ok(path)
}

/// A cursor over sorted key-value pairs. `key` and `value` are the current pair unless `is_exhausted`.
pub(super) struct SortedCursor<M = LastValueMerger> {
    iterator: MergerIter<File, M>,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub is_exhausted: bool,
}

impl<M: MergeFunction<Error = Infallible>> SortedCursor<M> {
    pub fn new(iterator: MergerIter<File, M>) -> Result<Self> {
        let mut cursor = Self { iterator, key: Vec::new(), value: Vec::new(), is_exhausted: false };
        cursor.read_next_entry()?;
        Ok(cursor)
    }

    pub fn from_files(paths: impl IntoIterator<Item = impl AsRef<Path>>, merge_function: M) -> Result<Self> {
        let mut merger = Merger::builder(merge_function);
        for path in paths {
            merger.push(Reader::new(File::open(path)?)?.into_cursor()?);
        }
        Self::new(merger.build().into_stream_merger_iter()?)
    }

    pub fn read_next_entry(&mut self) -> Result<()> {
        match self.iterator.next()? {
            Some((key, value)) => {
                key.clone_into(&mut self.key);
                value.clone_into(&mut self.value);
            }
            None => self.is_exhausted = true,
        }
        Ok(())
    }

    /// Advances to the first key not less than `key`, and returns the value if the keys are equal.
    pub fn seek_key(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        while !self.is_exhausted && self.key.as_slice() < key {
            self.read_next_entry()?;
        }
        Ok((!self.is_exhausted && self.key == key).then_some(&self.value))
    }
}

/// Merge-joins the two `listings`, and calls `visit_key` with both sides' entries in key order.
pub(super) fn join_listings(
    listings: [&[PathBuf]; 2],
    mut visit_key: impl FnMut(&[u8], [Option<ListingEntry>; 2]) -> Result<()>,
) -> Result<()> {
    let (mut left, mut right) = (
        SortedCursor::from_files(listings[0], LastValueMerger)?,
        SortedCursor::from_files(listings[1], LastValueMerger)?,
    );
    loop {
        let order = match (left.is_exhausted, right.is_exhausted) {
            (true, true) => return Ok(()),
            (false, true) => Ordering::Less,
            (true, false) => Ordering::Greater,
            (false, false) => left.key.cmp(&right.key),
        };
        let decode_entry = |cursor: &SortedCursor, is_at_key: bool| {
            is_at_key.then(|| bytemuck::try_pod_read_unaligned(&cursor.value).ok()).flatten()
        };
        visit_key(
            if order.is_le() { &left.key } else { &right.key },
            [decode_entry(&left, order.is_le()), decode_entry(&right, order.is_ge())],
        )?;
        if order.is_le() {
            left.read_next_entry()?;
        }
        if order.is_ge() {
            right.read_next_entry()?;
        }
    }
}

pub(super) fn has_different_digests(entries: &[Option<ListingEntry>; 2]) -> bool {
    entries[0].map(|entry| entry.digest) != entries[1].map(|entry| entry.digest)
}
