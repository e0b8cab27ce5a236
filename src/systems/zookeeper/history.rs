//! Infers deleted znodes and overwritten updates from the `ZnodeStat` values of two trees.
//!
//! A delete changes only the parent's `cversion` and `pzxid`, and a `setData` overwrites the previous `mzxid`.

use super::{
    client::{ROOT_PATH, SYSTEM_ROOT, ZkClient, ZkTreeWalk, is_in_subtree, split_path},
    wire::ZnodeStat,
};
use crate::salvage::ReadProgress;
use anyhow::Result;
use itertools::Itertools;
use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
    sync::Arc,
};

/// The names of all children deleted from a parent since the shared zxid; `None` if unknown.
type ZkDeletedNames = Option<Arc<HashSet<String>>>;

/// Keyed by parent path, `pzxid` and shared zxid. Caches only the results that required listing children.
pub type ZkDeletedNamesCache = tokio::sync::Mutex<HashMap<(String, u64, u64), ZkDeletedNames>>;

/// The history of `local` after `shared_zxid`, the last zxid that it shares with `peer`.
#[derive(Clone, Copy)]
pub struct ZkHistory<'a> {
    pub local: &'a ZkClient,
    pub peer: &'a ZkClient,
    pub shared_zxid: u64,
    pub cache: &'a ZkDeletedNamesCache,
}

/// The number of children deleted in the znode's lifetime; `None` if `cversion` has overflowed.
fn count_deleted_children(path: &str, stat: &ZnodeStat) -> Option<u64> {
    // `cversion` = 2 * creates - `child_count`, and built-in children are not counted as creates.
    let built_in_count = match path {
        ROOT_PATH => 1,
        SYSTEM_ROOT => 2,
        _ => 0,
    };
    let doubled_count = i64::from(stat.cversion) - i64::from(stat.child_count) + 2 * built_in_count;
    u64::try_from(doubled_count)
        .ok()
        .filter(|doubled_count| doubled_count.is_multiple_of(2))
        .map(|doubled_count| doubled_count / 2)
}

fn is_same_creation(stat: &ZnodeStat, peer_stat: &ZnodeStat) -> bool {
    (stat.czxid, stat.ctime) == (peer_stat.czxid, peer_stat.ctime)
}

/// The state of a parent znode on one side.
enum ZkParentState {
    Absent,
    Present { deleted_names: ZkDeletedNames, is_pre_fork: bool },
}

impl ZkHistory<'_> {
    /// Returns, per path, whether `local` provably deleted no znode at it. If so, an absent znode never existed.
    pub async fn check_paths_never_deleted(&self, paths: &[&str]) -> Result<Vec<bool>> {
        let ancestor_states = self.read_ancestor_states(paths).await?;
        let is_path_never_deleted = |mut path| {
            while let Some((parent, name)) = split_path(path) {
                match &ancestor_states[parent] {
                    ZkParentState::Present { deleted_names, is_pre_fork } => {
                        let is_child_never_deleted = deleted_names.as_ref().is_some_and(|names| !names.contains(name));
                        // A parent created after the fork may replace one that was deleted with all its children.
                        if !is_child_never_deleted || *is_pre_fork {
                            return is_child_never_deleted;
                        }
                    }
                    ZkParentState::Absent => {}
                }
                path = parent;
            }
            false
        };
        Ok(paths.iter().copied().map(is_path_never_deleted).collect())
    }

    /// Reads each ancestor of `paths` once.
    async fn read_ancestor_states<'p>(&self, paths: &[&'p str]) -> Result<HashMap<&'p str, ZkParentState>> {
        let get_parent = |path: &&'p str| Some(split_path(path)?.0);
        let ancestors = paths.iter().flat_map(|path| std::iter::successors(get_parent(path), get_parent));
        let ancestors = ancestors.unique().collect_vec();
        let (stats, peer_stats) = (self.local.get_stats(&ancestors).await?, self.peer.get_stats(&ancestors).await?);
        let mut ancestor_states = HashMap::with_capacity(ancestors.len());
        for (path, stat, peer_stat) in itertools::izip!(ancestors, stats, peer_stats) {
            let state = match stat {
                None => ZkParentState::Absent,
                Some(stat) => ZkParentState::Present {
                    deleted_names: self.find_deleted_names(path, &stat).await?,
                    is_pre_fork: stat.czxid <= self.shared_zxid
                        || peer_stat.is_some_and(|peer_stat| is_same_creation(&stat, &peer_stat)),
                },
            };
            ancestor_states.insert(path, state);
        }
        Ok(ancestor_states)
    }

    /// Equal delete counts on both sides prove nothing: each may have deleted the same child after the fork.
    async fn find_deleted_names(&self, path: &str, stat: &ZnodeStat) -> Result<ZkDeletedNames> {
        let Some(delete_count) = count_deleted_children(path, stat) else { return Ok(None) };
        if delete_count == 0 || stat.pzxid <= self.shared_zxid {
            return Ok(Some(Arc::default()));
        }
        if stat.czxid > self.shared_zxid {
            return Ok(None);
        }
        let (mut cache, cache_key) = (self.cache.lock().await, (path.to_owned(), stat.pzxid, self.shared_zxid));
        if let Some(names) = cache.get(&cache_key) {
            return Ok(names.clone());
        }
        let names = self.list_visibly_deleted_children(path).await?;
        // If the peer's children are unchanged since the fork, its delete count is the pre-fork delete count.
        let peer_stat = self.peer.get_stat(path).await?;
        let shared_delete_count = peer_stat
            .filter(|peer_stat| is_same_creation(stat, peer_stat) && peer_stat.pzxid <= self.shared_zxid)
            .and_then(|peer_stat| count_deleted_children(path, &peer_stat))
            .unwrap_or(0);
        let names = (shared_delete_count + names.len() as u64 == delete_count).then(|| Arc::new(names));
        cache.insert(cache_key, names.clone());
        Ok(names)
    }

    /// Lists the children of `path` that predate the fork, exist on `peer`, and were deleted on `local`.
    async fn list_visibly_deleted_children(&self, path: &str) -> Result<HashSet<String>> {
        let mut names = HashSet::new();
        for paths in self.peer.list_children(&[path]).await?.chunks(1000) {
            let (stats, peer_stats) = (self.local.get_stats(paths).await?, self.peer.get_stats(paths).await?);
            for (path, stat, peer_stat) in itertools::izip!(paths, stats, peer_stats) {
                let is_pre_fork_child = peer_stat.is_some_and(|peer_stat| peer_stat.czxid <= self.shared_zxid);
                if is_pre_fork_child && stat.is_none_or(|stat| stat.czxid > self.shared_zxid) {
                    names.extend(split_path(path).map(|(_, name)| name.to_owned()));
                }
            }
        }
        Ok(names)
    }

    /// Returns the zxid ranges in which `local` may have writes that a listing of `listed_roots` does not show.
    /// `peer_history` is `self` with `local` and `peer` swapped.
    pub async fn find_hidden_writes(
        &self,
        peer_history: &ZkHistory<'_>,
        listed_roots: &[&str],
        progress: &ReadProgress,
    ) -> Result<Vec<RangeInclusive<u64>>> {
        let mut ranges = Vec::new();
        for root in [ROOT_PATH, SYSTEM_ROOT] {
            let mut tree_walk = ZkTreeWalk::new(self.local, root);
            while let Some(page) = tree_walk.read_page(progress.get_page_size(usize::MAX)).await? {
                let (mut overwritten_znodes, mut parents) = (Vec::new(), Vec::new());
                for (path, znode) in &page {
                    let (path, stat) = (path.as_str(), znode.stat);
                    let is_path_listed = root == ROOT_PATH
                        && path != ROOT_PATH
                        && listed_roots.iter().any(|listed_root| is_in_subtree(path, listed_root));
                    let zxids = [stat.czxid, stat.mzxid].into_iter().dedup();
                    ranges.extend(
                        zxids.filter(|&zxid| !is_path_listed && zxid > self.shared_zxid).map(|zxid| zxid..=zxid),
                    );
                    if stat.mzxid > self.shared_zxid && !(0..=1).contains(&stat.version) {
                        overwritten_znodes.push((path, stat));
                    }
                    if stat.pzxid > self.shared_zxid && count_deleted_children(path, &stat) != Some(0) {
                        parents.push((path, stat));
                    }
                }
                ranges.extend(self.find_overwritten_updates(&overwritten_znodes).await?);
                ranges.extend(self.find_conflicting_deletes(peer_history, &parents).await?);
                progress.add_records_and_throttle(page.len() as u64).await;
            }
        }
        Ok(ranges)
    }

    /// Returns the zxid ranges in which each of `znodes` may have had a `setData` before its last one.
    async fn find_overwritten_updates(&self, znodes: &[(&str, ZnodeStat)]) -> Result<Vec<RangeInclusive<u64>>> {
        let peer_stats = self.peer.get_stats(&znodes.iter().map(|(path, _)| path).collect_vec()).await?;
        let find_range = |((_, stat), peer_stat): (&(&str, ZnodeStat), Option<ZnodeStat>)| {
            let is_updated_once = peer_stat.is_some_and(|peer_stat| {
                is_same_creation(stat, &peer_stat)
                    && peer_stat.mzxid <= self.shared_zxid
                    && stat.version.wrapping_sub(peer_stat.version) == 1
            });
            (!is_updated_once).then(|| stat.czxid.max(self.shared_zxid).saturating_add(1)..=stat.mzxid - 1)
        };
        Ok(znodes.iter().zip(peer_stats).filter_map(find_range).collect())
    }

    /// Returns the zxid ranges in which each of `parents` may have had a child deleted that `peer` also had. That
    /// child may have been updated earlier, so a range starts at the fork even if the zxid of the delete is known.
    async fn find_conflicting_deletes(
        &self,
        peer_history: &ZkHistory<'_>,
        parents: &[(&str, ZnodeStat)],
    ) -> Result<Vec<RangeInclusive<u64>>> {
        let paths = parents.iter().map(|(path, _)| *path).collect_vec();
        let peer_stats = self.peer.get_stats(&paths).await?;
        let peer_never_deleted_flags = peer_history.check_paths_never_deleted(&paths).await?;
        let mut ranges = Vec::new();
        for ((path, stat), peer_stat, is_path_never_deleted) in
            itertools::izip!(parents, peer_stats, peer_never_deleted_flags)
        {
            // A znode that was created and deleted only on `local` has no effect to restore.
            let has_only_local_deletes = match peer_stat {
                None => is_path_never_deleted,
                Some(peer_stat) => {
                    is_same_creation(stat, &peer_stat)
                        && peer_stat.pzxid <= self.shared_zxid
                        && self.list_visibly_deleted_children(path).await?.is_empty()
                }
            };
            if !has_only_local_deletes {
                ranges.push(stat.czxid.max(self.shared_zxid + 1)..=stat.pzxid);
            }
        }
        Ok(ranges)
    }
}
