//! Reads the catalog objects of a member: leases, users, roles, and whether authentication is enabled.

use super::{
    client::EtcdClient,
    gateway::{ALL_KEYS, RANGE_PATH},
    keys::format_key,
    replies::{EtcdCountResponse, deserialize_number},
};
use crate::salvage::CatalogObject;
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, TryStreamExt, future, stream};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::json;

const MAX_CONCURRENT_REQUESTS: usize = 16;

pub async fn read_catalog_objects(client: &EtcdClient) -> Result<Vec<CatalogObject>> {
    let mut objects = convert_result_to_objects("auth", read_auth_setting(client).await);
    if client.read_status().await?.get_leader().is_none() {
        // Each of these requests would wait for a leader until the server's timeout.
        let reason = "the member has no leader, and etcd reads these through the leader";
        objects.extend(["lease", "user", "role"].map(|kind| CatalogObject::create_uncovered_object(kind, "*", reason)));
        return Ok(objects);
    }
    let (leases, users, roles) = future::join3(read_leases(client), read_users(client), read_roles(client)).await;
    let results_by_kind = [("lease", leases), ("user", users), ("role", roles)];
    objects.extend(results_by_kind.into_iter().flat_map(|(kind, result)| convert_result_to_objects(kind, result)));
    Ok(objects)
}

fn convert_result_to_objects(kind: &str, result: Result<Vec<CatalogObject>>) -> Vec<CatalogObject> {
    result.unwrap_or_else(|error| vec![CatalogObject::create_uncovered_object(kind, "*", format!("{error:#}"))])
}

/// 3.4 has no auth status API. An anonymous serializable read needs no leader, and is rejected only if auth is enabled.
async fn read_auth_setting(client: &EtcdClient) -> Result<Vec<CatalogObject>> {
    let request = json!({ "key": ALL_KEYS, "count_only": true, "serializable": true });
    let is_enabled = match client.post_json_anonymously::<EtcdCountResponse>(RANGE_PATH, request).await {
        Ok(_) => false,
        Err(error) if error.to_string().contains("user name is empty") => true,
        Err(error) => return Err(error),
    };
    let object = CatalogObject::new("auth", "authentication", json!({ "enabled": is_enabled }));
    Ok(vec![CatalogObject { is_deletable: false, ..object }])
}

async fn read_leases(client: &EtcdClient) -> Result<Vec<CatalogObject>> {
    #[derive(Deserialize)]
    struct EtcdLeaseList {
        #[serde(default)]
        leases: Vec<EtcdLease>,
    }
    #[derive(Deserialize)]
    struct EtcdLease {
        #[serde(rename = "ID", deserialize_with = "deserialize_number")]
        id: i64,
        /// 0 if the lease has expired since it was listed.
        #[serde(rename = "grantedTTL", default, deserialize_with = "deserialize_number")]
        granted_ttl: i64,
    }
    let response: EtcdLeaseList = client.post_json("/v3/lease/leases", json!({})).await?;
    let leases: Vec<EtcdLease> = stream::iter(response.leases)
        .map(|lease| client.post_json("/v3/lease/timetolive", json!({ "ID": lease.id.to_string() })))
        .buffered(MAX_CONCURRENT_REQUESTS)
        .try_collect()
        .await?;
    let build_object = |EtcdLease { id, granted_ttl }| {
        CatalogObject::new("lease", format!("{id:016x}"), json!({ "granted_ttl": granted_ttl }))
    };
    Ok(leases.into_iter().filter(|lease| lease.granted_ttl > 0).map(build_object).collect())
}

#[derive(Deserialize)]
struct EtcdRoleNames {
    #[serde(default)]
    roles: Vec<String>,
}

async fn read_users(client: &EtcdClient) -> Result<Vec<CatalogObject>> {
    #[derive(Deserialize)]
    struct EtcdUserNames {
        #[serde(default)]
        users: Vec<String>,
    }
    let response: EtcdUserNames = client.post_json("/v3/auth/user/list", json!({})).await?;
    let read_user = |name: String| async move {
        let user_roles: EtcdRoleNames = client.post_json("/v3/auth/user/get", json!({ "name": name })).await?;
        anyhow::Ok(CatalogObject::new("user", name, json!({ "roles": user_roles.roles.iter().sorted().collect_vec() })))
    };
    let mut objects: Vec<_> =
        stream::iter(response.users).map(read_user).buffered(MAX_CONCURRENT_REQUESTS).try_collect().await?;
    if !objects.is_empty() {
        let reason = "etcd returns no password hashes, so a changed password cannot be detected";
        objects.push(CatalogObject::create_uncovered_object("password", "*", reason));
    }
    Ok(objects)
}

async fn read_roles(client: &EtcdClient) -> Result<Vec<CatalogObject>> {
    #[derive(Deserialize)]
    struct EtcdRole {
        #[serde(default)]
        perm: Vec<EtcdPermission>,
    }
    #[derive(Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
    #[serde(default)]
    struct EtcdPermission {
        key: String,
        range_end: String,
        /// The gateway omits the default, which is READ.
        #[serde(rename = "permType")]
        access: Option<String>,
    }
    let describe_permission = |EtcdPermission { key, range_end, access }| {
        // Keep the Base64 `key` too, because the text form of a binary key is ambiguous.
        let key_text = format_key(&BASE64_STANDARD.decode(&key)?);
        let access = access.as_deref().unwrap_or("READ");
        anyhow::Ok(json!({ "access": access, "key": key, "range_end": range_end, "key_text": key_text }))
    };
    let read_role = |name: String| async move {
        let role: EtcdRole = client.post_json("/v3/auth/role/get", json!({ "role": name })).await?;
        let permissions: Vec<_> = role.perm.into_iter().sorted().map(describe_permission).try_collect()?;
        anyhow::Ok(CatalogObject::new("role", name, json!({ "permissions": permissions })))
    };
    let response: EtcdRoleNames = client.post_json("/v3/auth/role/list", json!({})).await?;
    stream::iter(response.roles).map(read_role).buffered(MAX_CONCURRENT_REQUESTS).try_collect().await
}
