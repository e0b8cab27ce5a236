//! Reads the tree of one server. Opening a session is itself a transaction, and the only one made.

use super::{
    catalog,
    client::{ROOT_PATH, WINDOW_BYTES, ZkClient, ZkTreeWalk, is_access_denied},
    history::{ZkDeletedNamesCache, ZkHistory},
    replies::ZkStats,
    session::{CONNECT_TIMEOUT, ZkSession},
    wire::{ZkAclEntry, ZnodeStat},
    znodes::{Znode, ZnodeContent, ZnodeFormat, is_masked_id},
};
use crate::{
    model::{
        address::Address,
        records::{DatasetFilter, RecordSource},
        request::RequestOutcome,
    },
    salvage::{
        CatalogObject, DatasetCatalog, DatasetShard, ListingBuilder, ListingEntry, RawRecord, ReadProgress,
        RecordFormat, RecordKey, RecordStore, RecordVersion, ShardPosition, StoreDataset,
    },
    transport::{Connector, LoginConfig, four_letter_command},
};
use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use itertools::Itertools;
use std::{any::Any, ops::RangeInclusive, sync::OnceLock};
use tokio::sync::OnceCell;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub struct ZkStore {
    pub(super) address: Address,
    pub(super) connector: Connector,
    pub(super) client: ZkClient,
    pub(super) hard_quota_paths: OnceCell<Vec<String>>,
    is_cluster: bool,
    deleted_names_cache: ZkDeletedNamesCache,
    /// The first listed znode with a changed and masked ACL, in which a difference may be undetectable.
    masked_acl_path: OnceLock<String>,
}

fn decode_paths(keys: &[RecordKey]) -> Result<Vec<&str>> {
    Ok(keys.iter().map(|key| str::from_utf8(key)).try_collect()?)
}

async fn read_server_stats(connector: &Connector, address: &Address) -> Result<ZkStats> {
    let outcome =
        tokio::time::timeout(CONNECT_TIMEOUT, four_letter_command::send_command(connector, address, "srvr")).await;
    match outcome.context("the `srvr` command timed out")? {
        RequestOutcome::Response { body, .. } => ZkStats::from_four_letter(&body)?.context("the server has no leader"),
        RequestOutcome::Failed(failure) => bail!(failure.detail),
    }
}

impl ZkStore {
    pub async fn open_store(source: &RecordSource, login: &LoginConfig) -> Result<Self> {
        let (address, connector) = (source.endpoint.address.clone(), Connector::new(login.clone()));
        let session = ZkSession::open_session(&connector, &address).await?;
        let server_version = read_server_stats(&connector, &address).await?.version;
        Ok(Self {
            address,
            connector,
            client: ZkClient { session, server_version },
            hard_quota_paths: OnceCell::new(),
            is_cluster: source.is_cluster,
            deleted_names_cache: ZkDeletedNamesCache::default(),
            masked_acl_path: OnceLock::new(),
        })
    }

    fn get_history<'a>(&'a self, peer: &'a Self, shared_position: u64) -> ZkHistory<'a> {
        // Replicas within one ensemble share writes from after their fork too.
        let shared_zxid = if self.is_cluster || peer.is_cluster { shared_position } else { 0 };
        ZkHistory { local: &self.client, peer: &peer.client, shared_zxid, cache: &self.deleted_names_cache }
    }
}

fn downcast_peer(peer: &dyn RecordStore) -> Result<&ZkStore> {
    (peer as &dyn Any).downcast_ref().context("the other side is not a ZooKeeper server")
}

/// `changed_acl` is `None` for an ACL unchanged since creation, which the digest covers through `czxid` and `ctime`.
fn build_listing_entry(data: Option<&[u8]>, stat: &ZnodeStat, changed_acl: Option<&[ZkAclEntry]>) -> ListingEntry {
    let build_version =
        |position: u64, timestamp_ms: i64| RecordVersion { position, tag: timestamp_ms.cast_unsigned() };
    let unversioned_digest = changed_acl.map_or(0, |acl| xxh3_64(format!("{} {acl:?}", stat.aversion).as_bytes()));
    let metadata =
        [stat.czxid, stat.ctime.cast_unsigned(), stat.ephemeral_owner, unversioned_digest, data.is_none().into()];
    ListingEntry {
        digest: xxh3_64_with_seed(data.unwrap_or_default(), xxh3_64(bytemuck::bytes_of(&metadata))),
        created_version: build_version(stat.czxid, stat.ctime),
        changed_version: build_version(stat.mzxid, stat.mtime),
        unversioned_digest,
        byte_count: stat.data_length,
        ..ListingEntry::default()
    }
}

#[async_trait]
impl RecordStore for ZkStore {
    async fn read_catalog(&self, filter: &DatasetFilter) -> Result<DatasetCatalog> {
        ensure!(
            filter.0.iter().all(|path| path.starts_with('/') && !path.contains('*')),
            "a znode path must start with / and must not contain *"
        );
        let stats = read_server_stats(&self.connector, &self.address).await?;
        let roots = filter
            .0
            .iter()
            .map(|path| path.trim_end_matches('/'))
            .chain(filter.0.is_empty().then_some(""))
            .unique()
            .collect_vec();
        let is_outermost_root = |root: &&&str| !roots.iter().any(|other| root.starts_with(&format!("{other}/")));
        let mut catalog =
            DatasetCatalog { is_fully_replicated: true, has_transaction_versions: true, ..DatasetCatalog::default() };
        for root in roots.iter().filter(is_outermost_root).map(|root| if root.is_empty() { "/" } else { root }) {
            let zxid = stats.zxid.0;
            let shard = DatasetShard {
                change_token: Some(zxid.to_string()),
                record_count: if root == "/" { stats.znode_count } else { 0 },
                position: Some(ShardPosition { newest_position: zxid, applied_position: zxid, committed_position: 0 }),
                ..DatasetShard::default()
            };
            catalog.datasets.push(StoreDataset { name: root.into(), shards: vec![shard], ..StoreDataset::default() });
        }
        let matched_patterns = catalog.matched_patterns.insert(Vec::new());
        for path in &filter.0 {
            let stat = self.client.get_stat(&format!("/{}", path.trim_matches('/'))).await?;
            matched_patterns.extend(stat.map(|_| path.clone()));
        }
        catalog.incomplete_reasons.extend(
            self.masked_acl_path
                .get()
                .map(|path| format!("the ACL of {path} was changed and is masked; give a user that administers it")),
        );
        Ok(catalog)
    }

    async fn read_catalog_objects(&self, filter: &DatasetFilter) -> Result<Vec<CatalogObject>> {
        Ok(catalog::read_catalog_objects(&self.client, filter).await)
    }

    /// The server's count comes from its znode table, so it includes orphans that no parent lists.
    async fn count_records(&self, dataset: &StoreDataset, _: &[DatasetShard], _: u64) -> Result<Option<u64>> {
        if dataset.name == ROOT_PATH {
            let system_znodes = catalog::list_system_znodes(&self.client).await?;
            let custom_znode_count = system_znodes.iter().filter(|znode| !znode.is_built_in()).count() as u64;
            let stats = read_server_stats(&self.connector, &self.address).await?;
            Ok(Some(stats.znode_count.saturating_sub(custom_znode_count)))
        } else if self.client.has_batch_reads() {
            Ok(Some(
                self.client.count_descendants(&dataset.name).await?.map_or(0, |descendant_count| descendant_count + 1),
            ))
        } else {
            Ok(None)
        }
    }

    async fn list_records(&self, dataset: &StoreDataset, _: &DatasetShard, listing: &mut ListingBuilder) -> Result<()> {
        let mut tree_walk = ZkTreeWalk::new(&self.client, &dataset.name);
        while let Some(mut page) = tree_walk.read_page(listing.get_page_size(usize::MAX)).await? {
            page.retain(|(path, _)| path != ROOT_PATH);
            let acl_paths = page.iter().filter(|(_, znode)| znode.stat.aversion != 0).map(|(path, _)| path);
            let acl_paths = acl_paths.collect_vec();
            let mut acls = self.client.get_acls(&acl_paths).await?.into_iter();
            for (path, znode) in &page {
                let acl = if znode.stat.aversion == 0 { None } else { acls.next().flatten().map(|(acl, _)| acl) };
                if acl.iter().flatten().any(|entry| is_masked_id(&entry.scheme, &entry.id)) {
                    self.masked_acl_path.get_or_init(|| path.clone());
                }
                listing.add_entry(
                    path.as_bytes(),
                    build_listing_entry(znode.data.as_deref(), &znode.stat, acl.as_deref()),
                )?;
            }
            listing.throttle_reads().await;
        }
        Ok(())
    }

    async fn fetch_records(&self, _: &StoreDataset, keys: &[RecordKey]) -> Result<Vec<Option<RawRecord>>> {
        let paths = decode_paths(keys)?;
        let acls = self.client.get_acls(&paths).await?;
        let mut records = Vec::with_capacity(paths.len());
        while records.len() < paths.len() {
            let (start_index, mut window_bytes) = (records.len(), 0);
            let window = acls[start_index..].iter().take_while_inclusive(|acl| {
                window_bytes += acl.as_ref().map_or(0, |(_, stat)| stat.data_length as usize);
                window_bytes < WINDOW_BYTES
            });
            let paths = &paths[start_index..start_index + window.count()];
            for (path, znode, acl) in
                itertools::izip!(paths, self.client.get_znode_data(paths).await?, &acls[start_index..])
            {
                let znode = znode
                    .zip(acl.as_ref())
                    .map(|(znode, (acl, _))| Znode::new(path, ZnodeContent::new(znode.data, acl), &znode.stat));
                records.push(znode.as_ref().map(serde_json::value::to_raw_value).transpose()?);
            }
        }
        Ok(records)
    }

    async fn read_position(&self, _: &StoreDataset, _: &DatasetShard) -> Result<ShardPosition> {
        let zxid = read_server_stats(&self.connector, &self.address).await?.zxid.0;
        Ok(ShardPosition { newest_position: zxid, applied_position: zxid, committed_position: 0 })
    }

    fn get_format(&self) -> &'static dyn RecordFormat {
        &ZnodeFormat
    }

    async fn check_keys_never_existed(
        &self,
        _: &StoreDataset,
        keys: &[RecordKey],
        shared_position: u64,
        peer: &dyn RecordStore,
    ) -> Result<Vec<bool>> {
        let history = self.get_history(downcast_peer(peer)?, shared_position);
        match history.check_paths_never_deleted(&decode_paths(keys)?).await {
            Err(error) if is_access_denied(&error) => Ok(vec![false; keys.len()]),
            results => results,
        }
    }

    async fn find_hidden_writes(
        &self,
        datasets: &[StoreDataset],
        shared_position: u64,
        peer: &dyn RecordStore,
        progress: &ReadProgress,
    ) -> Result<Vec<RangeInclusive<u64>>> {
        let peer = downcast_peer(peer)?;
        let (history, peer_history) =
            (self.get_history(peer, shared_position), peer.get_history(self, shared_position));
        let listed_roots = datasets.iter().map(|dataset| dataset.name.as_str()).collect_vec();
        history.find_hidden_writes(&peer_history, &listed_roots, progress).await
    }

    async fn close_store(&self) {
        self.client.session.close_session().await;
    }
}
