//! Reads the keys of one member with serializable requests, which need no leader.

use super::{
    catalog,
    client::EtcdClient,
    keys::{DATASET_NAME, EtcdKeyFormat, build_listing_entry, serialize_record},
    messages::{EtcdKeyValue, EtcdRangeRequest, EtcdTxnRequest, HashKvRequest},
    replies::EtcdId,
    revision_log,
};
use crate::{
    model::records::{DatasetFilter, RecordSource},
    salvage::{
        CatalogObject, DatasetCatalog, DatasetShard, ListingBuilder, OperationLogEntry, RawRecord, RecordFormat,
        RecordKey, RecordStore, ShardPosition, StoreDataset,
    },
    transport::{LoginConfig, grpc::GrpcStatus},
};
use anyhow::{Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use itertools::Itertools;
use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};
use tokio::sync::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Target page size. The server builds each page in memory, and scans the index of the whole remaining range for it, so
/// pages start small and grow to this size.
const PAGE_BYTES: usize = 8 << 20;
const INITIAL_PAGE_SIZE: usize = 64;
const MAX_PAGE_SIZE: usize = 50_000;
const PAGE_GROWTH_FACTOR: usize = 8;
const MAX_CONCURRENT_READS: usize = 8;

pub struct EtcdStore {
    pub(super) client: Arc<EtcdClient>,
    /// The disjoint key prefixes to read. The empty prefix selects every key.
    prefixes: OnceLock<Vec<String>>,
    /// The revision of the last listing; 0 if there was none.
    listed_revision: AtomicU64,
    /// The revision and key count last read for each prefix. Cached because a count scans the prefix's whole index.
    key_counts: Mutex<HashMap<String, (u64, u64)>>,
}

fn parse_prefixes(filter: &DatasetFilter) -> Result<Vec<String>> {
    let prefixes = filter.0.iter().map(|prefix| prefix.trim_end_matches('*').to_owned()).sorted().collect_vec();
    ensure!(!prefixes.iter().any(|prefix| prefix.contains('*')), "--only expects a key prefix, with * only at the end");
    let prefixes =
        prefixes.into_iter().dedup_by(|previous_prefix, next_prefix| next_prefix.starts_with(previous_prefix.as_str()));
    Ok(prefixes.pad_using(1, |_| String::new()).collect())
}

fn get_successor_key(key: &[u8]) -> Bytes {
    [key, &[0]].concat().into()
}

impl EtcdStore {
    pub fn new(source: &RecordSource, login: &LoginConfig) -> Self {
        Self {
            client: Arc::new(EtcdClient::new(&source.endpoint, login)),
            prefixes: OnceLock::new(),
            listed_revision: AtomicU64::new(0),
            key_counts: Mutex::default(),
        }
    }

    fn get_prefixes(&self) -> &[String] {
        const ALL_KEYS_PREFIXES: &[String] = &[String::new()];
        self.prefixes.get().map_or(ALL_KEYS_PREFIXES, Vec::as_slice)
    }

    async fn count_range_keys(&self, range: EtcdRangeRequest) -> Result<u64> {
        Ok(self.client.send_request(&range.into_count_request()).await?.count)
    }

    /// Counts keys in the server's index, whereas a listing reads the backend. `revision` 0 means the current revision.
    async fn count_prefix_keys(&self, prefix: &str, revision: u64) -> Result<u64> {
        let mut key_counts = self.key_counts.lock().await;
        if let Some(&(cached_revision, key_count)) = key_counts.get(prefix)
            && cached_revision == revision
            && revision > 0
        {
            return Ok(key_count);
        }
        let key_count =
            self.count_range_keys(EtcdRangeRequest { revision, ..EtcdRangeRequest::from_prefix(prefix) }).await?;
        key_counts.insert(prefix.into(), (revision, key_count));
        Ok(key_count)
    }

    async fn count_keys(&self, revision: u64) -> Result<u64> {
        let mut key_count = 0_u64;
        for prefix in self.get_prefixes() {
            key_count = key_count.saturating_add(self.count_prefix_keys(prefix, revision).await?);
        }
        Ok(key_count)
    }

    /// Adds one page to `listing`, and advances `range` past it. Returns the mean record size if more follow.
    async fn list_page(&self, range: &mut EtcdRangeRequest, listing: &mut ListingBuilder) -> Result<Option<usize>> {
        let mut response = self.client.open_stream(range).await?;
        let (mut record_count, mut page_bytes, mut has_more_records, mut has_header) = (0, 0, false, false);
        while let Some(part) = response.read_part().await? {
            let page = part.content;
            for record in &page.kvs {
                ensure!(record.key >= range.key, "the range response has a key before the requested start");
                listing.add_entry(&record.key, build_listing_entry(record)?)?;
                page_bytes += record.key.len() + record.value.len();
            }
            if let Some(last_record) = page.kvs.last() {
                range.key = get_successor_key(&last_record.key);
            }
            record_count += page.kvs.len();
            has_more_records |= page.more;
            has_header |= page.header.is_some();
        }
        ensure!(has_header && (record_count > 0 || !has_more_records), "the range response is empty");
        listing.throttle_reads().await;
        Ok(has_more_records.then(|| page_bytes / record_count))
    }

    /// Reads the range that spans `keys`, which costs the server far less than a lookup of each. Returns
    /// `None` if other keys lie between them.
    async fn fetch_adjacent_keys(&self, keys: &[RecordKey]) -> Result<Option<Vec<Option<EtcdKeyValue>>>> {
        let Some((first_key, last_key)) = keys.iter().minmax().into_option() else {
            return Ok(Some(Vec::new()));
        };
        let range = EtcdRangeRequest {
            range_end: get_successor_key(last_key),
            ..EtcdRangeRequest::from_key(first_key.clone())
        };
        if self.count_range_keys(range.clone()).await? > keys.len() as u64 {
            return Ok(None);
        }
        let records = self.client.send_request(&range).await?.kvs;
        let find_record = |key: &RecordKey| {
            let index = records.binary_search_by(|record| record.key[..].cmp(key)).ok()?;
            Some(records[index].clone())
        };
        Ok(Some(keys.iter().map(find_record).collect()))
    }

    async fn fetch_nonadjacent_keys(&self, keys: &[RecordKey]) -> Result<Vec<Option<EtcdKeyValue>>> {
        let range_requests = keys.iter().map(|key| EtcdRangeRequest::from_key(key.clone())).collect_vec();
        let transaction = EtcdTxnRequest {
            success: range_requests.iter().cloned().map(Into::into).collect(),
            ..EtcdTxnRequest::default()
        };
        let ranges = match self.client.send_request(&transaction).await {
            Ok(response) => response.into_ranges(keys.len())?,
            // A learner refuses every transaction, and `--max-txn-ops` may be below its default.
            Err(error) if error.is::<GrpcStatus>() => {
                let responses = stream::iter(range_requests)
                    .map(|range_request| async move { self.client.send_request(&range_request).await });
                responses.buffered(MAX_CONCURRENT_READS).try_collect().await?
            }
            Err(error) => return Err(error),
        };
        Ok(ranges.into_iter().map(|mut range| range.kvs.pop()).collect())
    }
}

#[async_trait]
impl RecordStore for EtcdStore {
    async fn read_catalog(&self, filter: &DatasetFilter) -> Result<DatasetCatalog> {
        let prefixes = parse_prefixes(filter)?;
        let header = self.client.read_header(EtcdRangeRequest::from_prefix(&prefixes[0])).await?;
        self.prefixes.get_or_init(|| prefixes);
        let mut matched_patterns = Vec::new();
        for pattern in &filter.0 {
            let key_count = self.count_prefix_keys(pattern.trim_end_matches('*'), header.revision).await?;
            matched_patterns.extend((key_count > 0).then(|| pattern.clone()));
        }
        let cluster_id = EtcdId(header.cluster_id).to_node_id().0;
        let shard = DatasetShard {
            change_token: Some(format!("{cluster_id} {} {:?}", header.revision, filter.0)),
            record_count: self.count_keys(header.revision).await?,
            ..DatasetShard::default()
        };
        // The id is constant: the keyspace cannot be dropped, and a snapshot carries it to another cluster id.
        let dataset = StoreDataset {
            name: DATASET_NAME.into(),
            id: DATASET_NAME.into(),
            shards: vec![shard],
            ..StoreDataset::default()
        };
        Ok(DatasetCatalog {
            datasets: vec![dataset],
            lineage_id: Some(cluster_id),
            matched_patterns: Some(matched_patterns),
            is_fully_replicated: true,
            ..DatasetCatalog::default()
        })
    }

    async fn read_catalog_objects(&self, filter: &DatasetFilter) -> Result<Vec<CatalogObject>> {
        // No catalog object belongs to a key prefix.
        if parse_prefixes(filter)? != [""] {
            return Ok(Vec::new());
        }
        catalog::read_catalog_objects(&self.client).await
    }

    async fn count_records(&self, _: &StoreDataset, _: &[DatasetShard], _: u64) -> Result<Option<u64>> {
        Ok(Some(self.count_keys(self.listed_revision.load(Ordering::Relaxed)).await?))
    }

    async fn list_records(&self, _: &StoreDataset, _: &DatasetShard, listing: &mut ListingBuilder) -> Result<()> {
        let (mut revision, mut page_size) = (0, INITIAL_PAGE_SIZE);
        for prefix in self.get_prefixes() {
            let mut range = EtcdRangeRequest::from_prefix(prefix);
            if revision == 0 {
                revision = self.client.read_header(range.clone()).await?.revision;
            }
            range.revision = revision;
            loop {
                range.limit = listing.get_page_size(page_size) as u64;
                page_size = match self.list_page(&mut range, listing).await {
                    Ok(None) => break,
                    Ok(Some(record_bytes)) => {
                        (PAGE_BYTES / record_bytes.max(1)).clamp(1, MAX_PAGE_SIZE.min(page_size * PAGE_GROWTH_FACTOR))
                    }
                    Err(error) if page_size > 1 && GrpcStatus::has_code(&error, GrpcStatus::RESOURCE_EXHAUSTED) => {
                        page_size.div_ceil(PAGE_GROWTH_FACTOR)
                    }
                    Err(error) => return Err(error),
                };
            }
        }
        self.listed_revision.store(revision, Ordering::Relaxed);
        Ok(())
    }

    async fn fetch_records(&self, _: &StoreDataset, keys: &[RecordKey]) -> Result<Vec<Option<RawRecord>>> {
        let records = match self.fetch_adjacent_keys(keys).await {
            Ok(Some(records)) => records,
            // The user may have permission to read each key, but not the range that spans them.
            Err(error) if !error.is::<GrpcStatus>() => return Err(error),
            Ok(None) | Err(_) => {
                let reads = keys.chunks(EtcdTxnRequest::MAX_OPERATIONS).map(|keys| self.fetch_nonadjacent_keys(keys));
                stream::iter(reads.collect_vec()).buffered(MAX_CONCURRENT_READS).try_concat().await?
            }
        };
        records.iter().map(|record| record.as_ref().map(serialize_record).transpose()).collect()
    }

    async fn read_position(&self, _: &StoreDataset, _: &DatasetShard) -> Result<ShardPosition> {
        // Use Raft indices: the revision of a member that has lost a write never reaches that of its peers.
        let status = self.client.read_status().await?;
        Ok(ShardPosition {
            newest_position: status.raft_index,
            applied_position: status.raft_applied_index,
            committed_position: 0,
        })
    }

    fn get_format(&self) -> &'static dyn RecordFormat {
        &EtcdKeyFormat
    }

    async fn stream_log(
        &self,
        start_revision: u64,
    ) -> Result<Option<BoxStream<'static, Result<Vec<OperationLogEntry>>>>> {
        Ok(Some(revision_log::read_log(self.client.clone(), start_revision).await?))
    }

    async fn compute_log_digest(&self, revision: u64) -> Option<u64> {
        let response = self.client.send_request(&HashKvRequest { revision }).await.ok()?;
        Some(xxh3_64_with_seed(&response.hash?.to_be_bytes(), response.get_compact_revision()))
    }

    async fn is_log_complete(&self) -> Result<bool> {
        Ok(!revision_log::is_log_compacted(&self.client).await?)
    }
}
