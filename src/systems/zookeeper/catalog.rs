//! The parts of a tree that are not records: the root znode and everything under `/zookeeper`.

use super::{
    client::{ROOT_PATH, SYSTEM_ROOT, ZkClient, ZkTreeWalk, is_in_subtree, split_path},
    znodes::ZnodeContent,
};
use crate::{model::records::DatasetFilter, salvage::CatalogObject};
use anyhow::Result;

const QUOTA_ROOT: &str = "/zookeeper/quota";
/// The server list, which the diagnosis compares.
const CONFIG_PATH: &str = "/zookeeper/config";
const QUOTA_LIMITS_NAME: &str = "zookeeper_limits";
/// The usage, which the server derives from the tree.
const QUOTA_USAGE_NAME: &str = "zookeeper_stats";

pub struct SystemZnode {
    path: String,
    data: Option<Vec<u8>>,
}

impl SystemZnode {
    pub fn is_built_in(&self) -> bool {
        [SYSTEM_ROOT, QUOTA_ROOT, CONFIG_PATH].contains(&self.path.as_str())
    }

    /// Returns the root of the subtree that the quota applies to, if this znode stores quota limits.
    fn get_quota_path(&self) -> Option<&str> {
        let (parent, name) = split_path(&self.path)?;
        parent.strip_prefix(QUOTA_ROOT).filter(|path| path.starts_with('/') && name == QUOTA_LIMITS_NAME)
    }

    /// Like `get_quota_path`, but only for a hard limit, above which the server rejects writes.
    pub fn get_hard_quota_path(&self) -> Option<&str> {
        let limits = String::from_utf8_lossy(self.data.as_deref()?);
        self.get_quota_path().filter(|_| limits.contains("HardLimit"))
    }

    /// Whether this znode stores a quota's usage, or is an empty ancestor of a quota znode.
    fn is_quota_metadata(&self) -> bool {
        let is_usage_znode = split_path(&self.path).is_some_and(|(_, name)| name == QUOTA_USAGE_NAME);
        is_in_subtree(&self.path, QUOTA_ROOT) && (is_usage_znode || self.data.as_ref().is_none_or(Vec::is_empty))
    }
}

pub async fn list_system_znodes(client: &ZkClient) -> Result<Vec<SystemZnode>> {
    let (mut tree_walk, mut znodes) = (ZkTreeWalk::new(client, SYSTEM_ROOT), Vec::new());
    while let Some(page) = tree_walk.read_page(usize::MAX).await? {
        znodes.extend(page.into_iter().map(|(path, znode)| SystemZnode { path, data: znode.data }));
    }
    Ok(znodes)
}

/// A non-empty `filter` selects only the quotas that overlap its paths, unless it includes the root.
pub async fn read_catalog_objects(client: &ZkClient, filter: &DatasetFilter) -> Vec<CatalogObject> {
    let is_whole_tree = filter.0.is_empty() || filter.0.iter().any(|root| is_in_subtree(ROOT_PATH, root));
    let mut objects = Vec::new();
    if is_whole_tree {
        objects.push(CatalogObject {
            is_deletable: false,
            ..read_object(client, "root-znode", ROOT_PATH, ROOT_PATH).await
        });
    }
    let znodes = match list_system_znodes(client).await {
        Ok(znodes) => znodes,
        Err(error) => {
            objects.push(CatalogObject::create_uncovered_object("system-znode", "*", format!("{error:#}")));
            return objects;
        }
    };
    for znode in &znodes {
        let path = znode.path.as_str();
        if let Some(quota_path) = znode.get_quota_path() {
            let is_overlapping_root =
                |root: &String| is_in_subtree(quota_path, root) || is_in_subtree(root, quota_path);
            if is_whole_tree || filter.0.iter().any(is_overlapping_root) {
                objects.push(read_object(client, "quota", quota_path, path).await);
            }
        } else if is_whole_tree && [SYSTEM_ROOT, QUOTA_ROOT].contains(&path) {
            let object = read_object(client, "system-znode", path, path).await;
            objects.push(CatalogObject { is_deletable: false, ..object });
        } else if is_whole_tree && !znode.is_built_in() && !znode.is_quota_metadata() {
            objects.push(read_object(client, "system-znode", path, path).await);
        }
    }
    objects
}

async fn read_object(client: &ZkClient, kind: &str, name: &str, path: &str) -> CatalogObject {
    let definition_future = async {
        let (znode, acl) = (client.get_znode_data(&[path]).await?.pop(), client.get_acls(&[path]).await?.pop());
        let Some((znode, (acl, _))) = znode.flatten().zip(acl.flatten()) else {
            anyhow::bail!("{path} was deleted during the read");
        };
        let content = ZnodeContent::new(znode.data, &acl);
        anyhow::ensure!(!content.has_masked_acl(), "the ACL of {path} is masked; give a user that administers it");
        Ok(serde_json::to_value(content)?)
    };
    match definition_future.await {
        Ok(definition) => CatalogObject::new(kind, name, definition),
        Err(error) => CatalogObject::create_uncovered_object(kind, name, format!("{error:#}")),
    }
}
