//! Converts between znodes and salvage records.

use super::wire::{ZkAclEntry, ZkCreateOperation, ZnodeStat};
use crate::{
    model::request::UtcTime,
    salvage::{RecordFormat, RecordKey, StoreDataset},
};
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const PERMISSION_BITS: [(char, i32); 5] = [('c', 4), ('d', 8), ('r', 1), ('w', 2), ('a', 16)];
const SEQUENCE_DIGITS: usize = 10;
const OPEN_ACL: &str = "world:anyone:cdrwa";

#[derive(Serialize, Deserialize)]
pub struct Znode {
    path: String,
    #[serde(flatten)]
    content: ZnodeContent,
    #[serde(rename = "ephemeral")]
    is_ephemeral: bool,
    version: i32,
    #[serde(default)]
    aversion: i32,
    czxid: String,
    mzxid: String,
    mtime: Option<UtcTime>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct ZnodeContent {
    #[serde(flatten)]
    data: ZnodePayload,
    /// Whether the data is null, and not merely empty.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_null: bool,
    acl: Vec<ZnodeAcl>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ZnodePayload {
    Text(String),
    Base64(String),
}

#[derive(PartialEq, Serialize, Deserialize)]
struct ZnodeAcl {
    scheme: String,
    id: String,
    #[serde(rename = "perms")]
    permissions: String,
}

/// Without the admin permission, a digest's hash reads as `x`.
pub fn is_masked_id(scheme: &str, id: &str) -> bool {
    scheme == "digest" && id.ends_with(":x")
}

impl ZnodeContent {
    pub fn new(data: Option<Vec<u8>>, acl: &[ZkAclEntry]) -> Self {
        let convert_entry = |entry: &ZkAclEntry| ZnodeAcl {
            scheme: entry.scheme.clone(),
            id: entry.id.clone(),
            permissions: PERMISSION_BITS
                .iter()
                .filter(|(_, bit)| entry.permissions & bit != 0)
                .map(|(letter, _)| letter)
                .collect(),
        };
        Self {
            is_null: data.is_none(),
            data: String::from_utf8(data.unwrap_or_default()).map_or_else(
                |error| ZnodePayload::Base64(BASE64_STANDARD.encode(error.as_bytes())),
                ZnodePayload::Text,
            ),
            acl: acl.iter().map(convert_entry).collect(),
        }
    }

    pub fn has_masked_acl(&self) -> bool {
        self.acl.iter().any(|acl| is_masked_id(&acl.scheme, &acl.id))
    }
}

impl Znode {
    pub fn new(path: &str, content: ZnodeContent, stat: &ZnodeStat) -> Self {
        Self {
            path: path.into(),
            content,
            is_ephemeral: stat.ephemeral_owner != 0,
            version: stat.version,
            aversion: stat.aversion,
            czxid: format!("{:#x}", stat.czxid),
            mzxid: format!("{:#x}", stat.mzxid),
            mtime: UtcTime::from_timestamp_millis(stat.mtime),
        }
    }

    pub fn into_create_operation(self) -> Result<ZkCreateOperation> {
        let ZnodeContent { data, is_null, acl } = self.content;
        let data = match data {
            ZnodePayload::Text(text) => text.into(),
            ZnodePayload::Base64(base64_text) => BASE64_STANDARD.decode(base64_text)?,
        };
        let convert_entry = |ZnodeAcl { scheme, id, permissions: perms }| {
            let granted_bits = PERMISSION_BITS.iter().filter(|(letter, _)| perms.contains(*letter));
            ZkAclEntry { permissions: granted_bits.map(|(_, bit)| bit).sum(), scheme, id }
        };
        let acl = acl.into_iter().map(convert_entry).collect();
        Ok(ZkCreateOperation { path: self.path, data: (!is_null).then_some(data), acl })
    }
}

pub fn parse_znode(record: &RawValue) -> Result<Znode> {
    Ok(serde_json::from_str(record.get())?)
}

/// The fields that identify and order a record, which parse without a copy of its data.
#[derive(Deserialize)]
struct ZnodeHeader<'a> {
    path: String,
    czxid: &'a str,
}

/// `zkCli` supports quotes but no escapes, reads the platform's charset, and parses a leading `-` as an option.
fn quote_argument(text: &str) -> Option<String> {
    let quote = ['\'', '"'].into_iter().find(|quote| !text.contains(*quote))?;
    (text.chars().all(|c| c.is_ascii_graphic() || c == ' ') && !text.starts_with('-'))
        .then(|| format!("{quote}{text}{quote}"))
}

pub struct ZnodeFormat;

impl RecordFormat for ZnodeFormat {
    fn get_import_spec(&self) -> (&'static str, &'static str) {
        ("zkcli", "zkCli.sh -server HOST < FILE")
    }

    fn extract_key(&self, record: &RawValue) -> Result<RecordKey> {
        Ok(serde_json::from_str::<ZnodeHeader>(record.get())?.path.into())
    }

    fn get_creation_order(&self, record: &RawValue) -> Option<u64> {
        let header: ZnodeHeader = serde_json::from_str(record.get()).ok()?;
        u64::from_str_radix(header.czxid.strip_prefix("0x")?, 16).ok()
    }

    fn format_key(&self, key: &[u8]) -> String {
        String::from_utf8_lossy(key).into()
    }

    fn is_content_equal(&self, first_record: &RawValue, second_record: &RawValue) -> bool {
        let (Ok(first_znode), Ok(second_znode)) = (parse_znode(first_record), parse_znode(second_record)) else {
            return false;
        };
        // Different hashes are masked identically, so masked ACLs are equal only if `czxid` and `aversion` match.
        let is_acl_proven_equal = !first_znode.content.has_masked_acl()
            || (&first_znode.czxid, first_znode.aversion) == (&second_znode.czxid, second_znode.aversion);
        first_znode.content == second_znode.content
            && first_znode.is_ephemeral == second_znode.is_ephemeral
            && is_acl_proven_equal
    }

    fn format_import_record(&self, _: &StoreDataset, record: &RawValue, should_overwrite: bool) -> Option<String> {
        let znode = parse_znode(record).ok().filter(|znode| !znode.is_ephemeral && !znode.content.has_masked_acl())?;
        let ZnodeContent { data: ZnodePayload::Text(text), is_null, acl } = &znode.content else { return None };
        let (path, data) = (quote_argument(&znode.path)?, quote_argument(text)?);
        let acl = acl.iter().map(|acl| format!("{}:{}:{}", acl.scheme, acl.id, acl.permissions)).join(",");
        match (is_null, should_overwrite) {
            // `zkCli` writes null only in a `create` with neither data nor ACL.
            (true, _) => (!should_overwrite && acl == OPEN_ACL).then(|| format!("create {path}")),
            (false, true) => Some(format!("set {path} {data}")),
            (false, false) => Some(format!("create {path} {data} {}", quote_argument(&acl)?)),
        }
    }

    fn get_restore_warning(&self, _: &RawValue) -> Option<&'static str> {
        Some("A server does not show that a znode is a container or has a TTL, so each is restored as persistent.")
    }

    fn get_review_reason(&self, _: &StoreDataset, record: &RawValue) -> Option<&'static str> {
        let znode = parse_znode(record).ok()?;
        let has_sequence_suffix = znode.path.bytes().rev().take_while(u8::is_ascii_digit).count() >= SEQUENCE_DIGITS;
        match (znode.is_ephemeral, has_sequence_suffix) {
            (true, _) => Some("it is ephemeral, and its session is gone"),
            (_, true) => {
                Some("it may be sequential, and would then block the winner's sequence counter at that number")
            }
            _ => znode
                .content
                .has_masked_acl()
                .then_some("its ACL is masked; salvage again as a user that administers it"),
        }
    }
}
