//! Compares the content of one cluster's replicas during concurrent writes.
//!
//! Listings taken at different times differ. A key is therefore a mismatch only if, in two consecutive rounds, the
//! reference replica's record is stable and the peer replica has another value after catching up.

use crate::{
    model::{
        address::Address,
        records::{ContentComparison, DatasetFilter, RecordSource, ReplicaSelection},
    },
    salvage::{
        DatasetCatalog, DatasetShard, RawRecord, ReadProgress, RecordKey, RecordStore, StoreDataset, StoreProvider,
        fork,
        listing::{self, has_different_digests, join_listings},
    },
    transport::Transport,
    util::{
        private::{self, TempDirectory},
        redact,
        text::format_count,
    },
};
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::{
    collections::HashSet,
    io::BufWriter,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use xxhash_rust::xxh3::xxh3_64;

const RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_REPLICATION_POLLS: usize = 50;
/// After this many rounds, a record that is neither equal nor a confirmed mismatch is reported as unstable.
const MAX_CONFIRMATION_ROUNDS: usize = 12;
/// The maximum number of consecutive reads of both replicas in search of a common version of a changing record.
const MAX_REREADS: usize = 100;
const BATCH_SIZE: usize = 200;

struct ComparedNode<'a> {
    source: &'a RecordSource,
    store: Arc<dyn RecordStore>,
    catalog: DatasetCatalog,
    is_in_quorum: bool,
}

/// One node's replica of one shard.
#[derive(Clone, Copy)]
struct ShardReplica<'a> {
    node: &'a ComparedNode<'a>,
    dataset: &'a StoreDataset,
    shard: &'a DatasetShard,
    is_present: bool,
}

struct ContentComparator<'a> {
    clock: &'a dyn Transport,
    work_directory: &'a Path,
    progress: &'a Arc<ReadProgress>,
    comparison: ContentComparison,
}

/// Compares the content of `replicas`. `work_directory` is an empty directory for the listings.
pub async fn compare_content(
    store_provider: &dyn StoreProvider,
    clock: &dyn Transport,
    replicas: &ReplicaSelection,
    work_directory: &Path,
    progress: &Arc<ReadProgress>,
) -> ContentComparison {
    let (mut comparator, mut open_stores, mut nodes) = (
        ContentComparator { clock, work_directory, progress, comparison: ContentComparison::default() },
        Vec::new(),
        Vec::new(),
    );
    for name in &replicas.unobserved_names {
        comparator.report_unchecked_subject(name, "its state could not be read");
    }
    for (index, source) in replicas.quorum_nodes.iter().chain(&replicas.non_quorum_nodes).enumerate() {
        let open_future = async {
            let store = store_provider.open_store(source).await?;
            open_stores.push(store.clone());
            anyhow::Ok(ComparedNode {
                source,
                catalog: store.read_catalog(&DatasetFilter::default()).await?,
                store,
                is_in_quorum: index < replicas.quorum_nodes.len(),
            })
        };
        match open_future.await {
            Ok(node) if node.catalog.incomplete_reasons.is_empty() => nodes.push(node),
            Ok(node) => {
                comparator.report_unchecked_subject(&source.name, &node.catalog.incomplete_reasons.join("; "));
                nodes.extend((!node.catalog.datasets.is_empty()).then_some(node));
            }
            Err(error) => comparator.report_unchecked_subject(&source.name, &format!("{error:#}")),
        }
    }
    comparator.comparison.nodes = nodes.iter().map(|node| node.source.endpoint.address.clone()).collect();
    progress.begin_stage("Listing", nodes.iter().map(|node| node.catalog.count_records()).sum());
    let datasets = nodes
        .iter()
        .filter(|node| node.is_in_quorum)
        .flat_map(|node| &node.catalog.datasets)
        .unique_by(|dataset| &dataset.name);
    for (dataset, shard) in
        datasets.flat_map(|dataset| dataset.shards.iter().map(move |shard| (dataset, shard))).collect_vec()
    {
        let replicas = nodes
            .iter()
            .filter_map(|node| node.find_replica(dataset, shard))
            .sorted_by_key(|replica| (!replica.node.is_in_quorum, !replica.shard.is_primary))
            .collect_vec();
        if dataset.is_closed {
            comparator.compare_closed_shard(dataset, shard, &replicas);
            continue;
        }
        let presence_check = check_replica_presence(&nodes, &replicas);
        let equal_count = comparator.comparison.equal_count;
        if let Err(error) = comparator.compare_shard(&replicas).await.and(presence_check) {
            comparator.comparison.equal_count = equal_count;
            comparator.report_unchecked_subject(&dataset.format_shard_label(shard), &format!("{error:#}"));
        }
    }
    for store in open_stores {
        store.close_store().await;
    }
    comparator.comparison
}

/// A node whose statistics timed out can report no replica, which must not pass as nothing to compare.
fn check_replica_presence(nodes: &[ComparedNode], replicas: &[ShardReplica]) -> Result<()> {
    ensure!(replicas.iter().any(|replica| replica.node.is_in_quorum), "no node reports a replica of it");
    for node in nodes.iter().filter(|node| node.is_in_quorum && node.catalog.is_fully_replicated) {
        let has_replica = replicas.iter().any(|replica| replica.node.source == node.source);
        ensure!(has_replica, "{} reports no replica of it", node.source.name);
    }
    Ok(())
}

impl<'a> ComparedNode<'a> {
    fn find_replica(
        &'a self,
        reference_dataset: &'a StoreDataset,
        shard: &'a DatasetShard,
    ) -> Option<ShardReplica<'a>> {
        let Some(dataset) = self.catalog.find_dataset(&reference_dataset.name) else {
            let is_replica_expected =
                self.is_in_quorum && self.catalog.is_fully_replicated && self.catalog.incomplete_reasons.is_empty();
            return is_replica_expected.then_some(ShardReplica {
                node: self,
                dataset: reference_dataset,
                shard,
                is_present: false,
            });
        };
        let shard = dataset
            .shards
            .iter()
            .find(|candidate| candidate.number == shard.number && candidate.change_token.is_some())?;
        (self.is_in_quorum || dataset.id == reference_dataset.id && shard.position.is_some()).then_some(ShardReplica {
            node: self,
            dataset,
            shard,
            is_present: true,
        })
    }
}

impl ShardReplica<'_> {
    async fn fetch_records(&self, keys: &[RecordKey]) -> Result<Vec<Option<RawRecord>>> {
        let records = self.node.store.fetch_records(self.dataset, keys).await?;
        let node_name = &self.node.source.name;
        ensure!(records.len() == keys.len(), "{node_name} returned {} results for {} keys", records.len(), keys.len());
        Ok(records)
    }

    fn get_address(&self) -> Address {
        self.node.source.endpoint.address.clone()
    }
}

fn get_record_json(record: &Option<RawRecord>) -> Option<&str> {
    record.as_deref().map(serde_json::value::RawValue::get)
}

/// Rereads `keys`, and returns those for which `reference` and `peer` never showed a common version.
async fn filter_mismatched_keys(
    reference: ShardReplica<'_>,
    peer: ShardReplica<'_>,
    keys: Vec<RecordKey>,
) -> Result<Vec<RecordKey>> {
    let mut pending_keys: Vec<(RecordKey, [HashSet<Option<u64>>; 2])> =
        keys.into_iter().map(|key| (key, Default::default())).collect();
    for attempt in 0..MAX_REREADS {
        let keys = pending_keys.iter().map(|(key, _)| key.clone()).collect_vec();
        let (reference_records, peer_records) =
            futures_util::future::try_join(reference.fetch_records(&keys), peer.fetch_records(&keys)).await?;
        for ((_, digests), records) in pending_keys.iter_mut().zip(reference_records.iter().zip(&peer_records)) {
            for (digests, record) in digests.iter_mut().zip(<[_; 2]>::from(records)) {
                digests.insert(get_record_json(record).map(|text| xxh3_64(text.as_bytes())));
            }
        }
        pending_keys.retain(|(_, [reference_digests, peer_digests])| reference_digests.is_disjoint(peer_digests));
        let is_changing =
            pending_keys.iter().any(|(_, digests)| digests.iter().any(|version_digests| version_digests.len() > 1));
        if pending_keys.is_empty() || attempt >= MAX_REREADS / 10 && !is_changing {
            break;
        }
    }
    Ok(pending_keys.into_iter().map(|(key, _)| key).collect())
}

impl ContentComparator<'_> {
    fn report_unchecked_subject(&mut self, subject: &str, reason: &str) {
        self.comparison
            .unchecked_reasons
            .push(redact::mask_and_truncate_text(&format!("{subject} could not be compared: {reason}"), 300));
    }

    async fn write_replica_listing(&self, replica: ShardReplica<'_>, work_directory: &Path) -> Result<Vec<PathBuf>> {
        if !replica.is_present {
            return Ok(Vec::new());
        }
        Ok(vec![
            listing::write_listing(
                &*replica.node.store,
                &replica.get_address().to_string(),
                replica.dataset,
                replica.shard,
                work_directory,
                self.progress,
            )
            .await?,
        ])
    }

    /// A closed dataset serves no records. Its replicas, if it has any, must agree in record count and position.
    fn compare_closed_shard(&mut self, dataset: &StoreDataset, shard: &DatasetShard, replicas: &[ShardReplica<'_>]) {
        let shards = replicas.iter().filter(|replica| replica.node.is_in_quorum).map(|replica| replica.shard);
        if shards.map(|shard| (shard.record_count, shard.position.map(|position| position.newest_position))).all_equal()
        {
            self.comparison.closed_shards.push(dataset.format_shard_label(shard));
        } else {
            let reason = "it is closed, and its replicas differ in record count or position; open it to compare them";
            self.report_unchecked_subject(&dataset.format_shard_label(shard), reason);
        }
    }

    async fn compare_shard(&mut self, replicas: &[ShardReplica<'_>]) -> Result<()> {
        let Some((&reference, peers)) = replicas
            .split_first()
            .filter(|(first_replica, other_replicas)| first_replica.node.is_in_quorum && !other_replicas.is_empty())
        else {
            self.progress.add_completed_records(replicas.iter().map(|replica| replica.shard.record_count).sum());
            return Ok(());
        };
        let (work_directory, shard_label) =
            (TempDirectory::new_in(self.work_directory)?, reference.dataset.format_shard_label(reference.shard));
        let reference_listing = self.write_replica_listing(reference, work_directory.as_path()).await?;
        // Groups of equal replicas, each with its first record that differs from `reference`.
        let mut groups = vec![(None, vec![reference.get_address()])];
        let unchecked_count = self.comparison.unchecked_reasons.len();
        for &peer in peers {
            // Report an unreadable replica and continue, so that a mismatch on another replica is still found.
            let report_error = |comparator: &mut Self, error: anyhow::Error| {
                comparator.report_unchecked_subject(&shard_label, &format!("{error:#}"))
            };
            let peer_listing = match self.write_replica_listing(peer, work_directory.as_path()).await {
                Ok(peer_listing) => peer_listing,
                Err(error) => {
                    report_error(self, error);
                    continue;
                }
            };
            if !peer.node.is_in_quorum {
                let forks = fork::find_forks([&peer_listing, &reference_listing], work_directory.as_path())
                    .map_err(|error| report_error(self, error));
                let first_collision_position =
                    forks.unwrap_or_default().into_values().find_map(|fork| fork.collision_position);
                let is_forked = first_collision_position
                    .zip(peer.shard.position)
                    .is_some_and(|(collision_position, position)| collision_position <= position.committed_position);
                self.comparison.forks.extend(is_forked.then(|| (peer.get_address(), shard_label.clone())));
                continue;
            }
            let divergent_record = match self
                .find_first_difference(reference, peer, [&reference_listing, &peer_listing], work_directory.as_path())
                .await
            {
                Ok(divergent_record) => divergent_record,
                Err(error) => {
                    report_error(self, error);
                    continue;
                }
            };
            let format = reference.node.store.get_format();
            let is_same_group =
                |group_record: &Option<(RecordKey, Option<RawRecord>)>| match (group_record, &divergent_record) {
                    (Some((key, Some(reference_record))), Some((peer_key, Some(peer_record)))) => {
                        key == peer_key && format.is_content_equal(reference_record, peer_record)
                    }
                    _ => {
                        group_record.as_ref().map(|(key, record)| (key, get_record_json(record)))
                            == divergent_record.as_ref().map(|(key, record)| (key, get_record_json(record)))
                    }
                };
            match groups.iter_mut().find(|(group_record, _)| is_same_group(group_record)) {
                Some((_, nodes)) => nodes.push(peer.get_address()),
                None => groups.push((divergent_record, vec![peer.get_address()])),
            }
        }
        match groups.as_slice() {
            [(_, nodes)] => {
                self.comparison.equal_count +=
                    usize::from(nodes.len() > 1 && self.comparison.unchecked_reasons.len() == unchecked_count)
            }
            _ => self.comparison.mismatches.push((shard_label, groups.into_iter().map(|(_, nodes)| nodes).collect())),
        }
        Ok(())
    }

    async fn find_first_difference(
        &self,
        reference: ShardReplica<'_>,
        peer: ShardReplica<'_>,
        listings: [&[PathBuf]; 2],
        work_directory: &Path,
    ) -> Result<Option<(RecordKey, Option<RawRecord>)>> {
        let path = work_directory.join("suspects");
        let mut candidate_keys = grenad::Writer::new(BufWriter::new(private::create_file(&path)?));
        join_listings(listings, |key, entries| {
            if has_different_digests(&entries) { Ok(candidate_keys.insert(key, [])?) } else { Ok(()) }
        })?;
        candidate_keys.finish()?;
        let (mut cursor, mut unstable_count) =
            (listing::SortedCursor::from_files([&path], listing::LastValueMerger)?, 0);
        while !cursor.is_exhausted {
            let mut keys = Vec::new();
            while !cursor.is_exhausted && keys.len() < BATCH_SIZE {
                keys.push(cursor.key.clone());
                cursor.read_next_entry()?;
            }
            match self.confirm_difference(reference, peer, filter_mismatched_keys(reference, peer, keys).await?).await?
            {
                Ok(divergent_record) => return Ok(Some(divergent_record)),
                Err(batch_unstable_count) => unstable_count += batch_unstable_count,
            }
        }
        ensure!(unstable_count == 0, "{} changed on every read", format_count(unstable_count, "record", "records"));
        Ok(None)
    }

    /// The inner result is a persistently differing key with the record on `peer`, or else the undecided key count.
    async fn confirm_difference(
        &self,
        reference: ShardReplica<'_>,
        peer: ShardReplica<'_>,
        mut keys: Vec<RecordKey>,
    ) -> Result<Result<(RecordKey, Option<RawRecord>), usize>> {
        let format = reference.node.store.get_format();
        let is_same_record = |reference_record: &Option<RawRecord>, peer_record: &Option<RawRecord>| match (
            reference_record,
            peer_record,
        ) {
            (Some(reference_record), Some(peer_record)) => format.is_content_equal(reference_record, peer_record),
            _ => reference_record.is_none() && peer_record.is_none(),
        };
        // Per key, the records on `reference` and `peer` in the previous round, if `reference` was stable in it.
        let mut previous_mismatches: Vec<Option<(Option<RawRecord>, Option<RawRecord>)>> = vec![None; keys.len()];
        for _ in 0..MAX_CONFIRMATION_ROUNDS {
            if keys.is_empty() {
                break;
            }
            let reference_before = reference.fetch_records(&keys).await?;
            self.wait_for_replication(reference, peer).await?;
            let (peer_records, reference_after) =
                (peer.fetch_records(&keys).await?, reference.fetch_records(&keys).await?);
            let (mut pending_keys, mut pending_mismatches) = (Vec::new(), Vec::new());
            for (key, previous_mismatch, reference_before, peer_record, reference_after) in
                itertools::izip!(keys, previous_mismatches, reference_before, peer_records, reference_after)
            {
                let is_stable = get_record_json(&reference_before) == get_record_json(&reference_after);
                if is_same_record(&peer_record, &reference_before) || is_same_record(&peer_record, &reference_after) {
                    continue;
                } else if is_stable
                    && previous_mismatch.is_some_and(|(previous_reference_record, previous_peer_record)| {
                        (get_record_json(&previous_reference_record), get_record_json(&previous_peer_record))
                            == (get_record_json(&reference_after), get_record_json(&peer_record))
                    })
                {
                    return Ok(Ok((key, peer_record)));
                }
                pending_keys.push(key);
                pending_mismatches.push(is_stable.then_some((reference_after, peer_record)));
            }
            (keys, previous_mismatches) = (pending_keys, pending_mismatches);
            if !keys.is_empty() {
                self.clock.sleep_for(RETRY_DELAY).await;
            }
        }
        Ok(Err(keys.len()))
    }

    async fn wait_for_replication(&self, reference: ShardReplica<'_>, peer: ShardReplica<'_>) -> Result<()> {
        let target_position =
            reference.node.store.read_position(reference.dataset, reference.shard).await?.newest_position;
        for _ in 0..MAX_REPLICATION_POLLS {
            if peer.node.store.read_position(peer.dataset, peer.shard).await?.applied_position >= target_position {
                return Ok(());
            }
            self.clock.sleep_for(RETRY_DELAY).await;
        }
        anyhow::bail!("timed out waiting for {} to catch up with {}", peer.node.source.name, reference.node.source.name)
    }
}
