//! Pipelined reads of znodes, and the traversal of a subtree.

use super::{
    capabilities::ZkCapability,
    session::ZkSession,
    wire::{JuteDecoder, ZkAclEntry, ZkErrorCode, ZkRequest, ZnodeStat},
};
use anyhow::{Result, anyhow};
use itertools::Itertools;

pub const ROOT_PATH: &str = "/";
pub const SYSTEM_ROOT: &str = "/zookeeper";
/// The maximum number of in-flight requests whose replies contain no znode data.
const MAX_PIPELINED_REQUESTS: usize = 1000;
/// The target amount of znode data per round trip.
pub const WINDOW_BYTES: usize = 4 << 20;
/// A server builds a whole `multi` reply on its heap, and a znode of unknown size can hold a megabyte.
const READS_PER_MULTI: usize = 16;
const MAX_WINDOW_ZNODES: usize = 512;

pub struct ZkClient {
    pub session: ZkSession,
    pub server_version: String,
}

pub struct ZnodeData {
    pub data: Option<Vec<u8>>,
    pub stat: ZnodeStat,
}

pub fn join_path(parent: &str, name: &str) -> String {
    [parent.trim_end_matches('/'), "/", name].concat()
}

/// The parent's path and the znode's name; `None` for the root.
pub fn split_path(path: &str) -> Option<(&str, &str)> {
    let (parent, name) = path.rsplit_once('/').filter(|(_, name)| !name.is_empty())?;
    Some((if parent.is_empty() { ROOT_PATH } else { parent }, name))
}

/// Whether `path` is `root` or one of its descendants.
pub fn is_in_subtree(path: &str, root: &str) -> bool {
    path.strip_prefix(root.trim_end_matches('/')).is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('/'))
}

pub fn is_access_denied(error: &anyhow::Error) -> bool {
    error.downcast_ref() == Some(&ZkErrorCode::NO_AUTH)
}

/// A znode that is deleted during a read is not an error.
fn allow_missing_znode<T>(result: Result<T, ZkErrorCode>, path: &str) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(ZkErrorCode::NO_NODE) => Ok(None),
        Err(code @ ZkErrorCode::NO_AUTH) => {
            Err(anyhow!(code)
                .context(format!("the ACL of {path} denies the read; give a digest user as zk://USER@host")))
        }
        Err(code) => Err(anyhow!(code).context(path.to_owned())),
    }
}

fn decode_znode_data(decoder: &mut JuteDecoder) -> Result<ZnodeData> {
    Ok(ZnodeData { data: decoder.read_buffer()?.map(Vec::from), stat: decoder.read_stat()? })
}

impl ZkClient {
    pub fn has_batch_reads(&self) -> bool {
        ZkCapability::BatchReads.is_present_in(&self.server_version)
    }

    /// One result for each of `paths`; `None` where the znode does not exist.
    async fn read_paths<T>(
        &self,
        paths: &[impl AsRef<str>],
        build_request: fn(&str) -> ZkRequest,
        decode_body: fn(&mut JuteDecoder) -> Result<T>,
    ) -> Result<Vec<Option<T>>> {
        let mut results = Vec::with_capacity(paths.len());
        for paths in paths.chunks(MAX_PIPELINED_REQUESTS) {
            let requests = paths.iter().map(|path| build_request(path.as_ref())).collect();
            let replies = self.session.send_requests(requests).await?;
            for (path, reply) in paths.iter().zip(replies) {
                let body = allow_missing_znode(reply.get_body(), path.as_ref())?;
                results.push(body.map(|mut body| decode_body(&mut body)).transpose()?);
            }
        }
        Ok(results)
    }

    pub async fn get_stats(&self, paths: &[impl AsRef<str>]) -> Result<Vec<Option<ZnodeStat>>> {
        self.read_paths(paths, ZkRequest::build_exists_request, |body| body.read_stat()).await
    }

    pub async fn get_stat(&self, path: &str) -> Result<Option<ZnodeStat>> {
        Ok(self.get_stats(&[path]).await?.pop().flatten())
    }

    pub async fn get_acls(&self, paths: &[impl AsRef<str>]) -> Result<Vec<Option<(Vec<ZkAclEntry>, ZnodeStat)>>> {
        self.read_paths(paths, ZkRequest::build_acl_request, |body| Ok((body.read_acl()?, body.read_stat()?))).await
    }

    /// The paths of the children of all `parents`, without `/zookeeper`.
    pub async fn list_children(&self, parents: &[impl AsRef<str>]) -> Result<Vec<String>> {
        let names = self.read_paths(parents, ZkRequest::build_children_request, |body| body.read_strings()).await?;
        let paths = parents
            .iter()
            .zip(names)
            .flat_map(|(parent, names)| names.into_iter().flatten().map(|name| join_path(parent.as_ref(), &name)));
        Ok(paths.filter(|path| path != SYSTEM_ROOT).collect())
    }

    pub async fn count_descendants(&self, path: &str) -> Result<Option<u64>> {
        let decode_body = |body: &mut JuteDecoder| Ok(u64::try_from(body.read_int()?)?);
        Ok(self.read_paths(&[path], ZkRequest::build_descendant_count_request, decode_body).await?.pop().flatten())
    }

    /// All replies are in memory at once, so the caller bounds `paths` by size.
    pub async fn get_znode_data(&self, paths: &[impl AsRef<str>]) -> Result<Vec<Option<ZnodeData>>> {
        if !self.has_batch_reads() {
            return self.read_paths(paths, ZkRequest::build_data_request, decode_znode_data).await;
        }
        let requests = paths.chunks(READS_PER_MULTI).map(ZkRequest::build_multi_read_request).collect();
        let replies = self.session.send_requests(requests).await?;
        let mut znodes = Vec::with_capacity(paths.len());
        for (paths, reply) in paths.chunks(READS_PER_MULTI).zip(replies) {
            let mut body = reply.get_body()?;
            for path in paths {
                let status = allow_missing_znode(body.read_multi_header()?, path.as_ref())?;
                znodes.push(status.map(|()| decode_znode_data(&mut body)).transpose()?);
            }
        }
        Ok(znodes)
    }
}

/// Reads a subtree in pages. It enters `/zookeeper` only if it starts there.
pub struct ZkTreeWalk<'a> {
    client: &'a ZkClient,
    pending_paths: Vec<String>,
    /// The page size. Znode sizes are unknown before a read, so it is derived from the previous page's largest znode.
    window_size: usize,
}

impl<'a> ZkTreeWalk<'a> {
    pub fn new(client: &'a ZkClient, root: &str) -> Self {
        Self { client, pending_paths: vec![root.into()], window_size: 4 }
    }

    /// Returns at most `max_znodes` znodes with their paths, or `None` when the traversal is complete.
    pub async fn read_page(&mut self, max_znodes: usize) -> Result<Option<Vec<(String, ZnodeData)>>> {
        if self.pending_paths.is_empty() {
            return Ok(None);
        }
        let page_start = self.pending_paths.len().saturating_sub(self.window_size.min(max_znodes));
        let paths = self.pending_paths.split_off(page_start);
        let znodes = self.client.get_znode_data(&paths).await?;
        let page = paths.into_iter().zip(znodes).filter_map(|(path, znode)| Some((path, znode?))).collect_vec();
        let max_data_length = page.iter().map(|(_, znode)| znode.stat.data_length as usize).max().unwrap_or(0);
        let max_window_size = (page.len() * 4).max(self.window_size).min(MAX_WINDOW_ZNODES);
        self.window_size = (WINDOW_BYTES / max_data_length.max(1)).clamp(1, max_window_size);
        let parents = page.iter().filter(|(_, znode)| znode.stat.child_count > 0).map(|(path, _)| path);
        let parents = parents.collect_vec();
        self.pending_paths.extend(self.client.list_children(&parents).await?);
        Ok(Some(page))
    }
}
