//! The requests and replies of the client protocol, in ZooKeeper's Jute encoding.
//!
//! The `zookeeper-client` crate is not used because it reads null data as empty, and cannot write it.

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy)]
#[repr(i32)]
enum ZkOpCode {
    Create = 1,
    Exists = 3,
    GetData = 4,
    GetAcl = 6,
    GetChildren = 8,
    Sync = 9,
    Ping = 11,
    Multi = 14,
    MultiRead = 22,
    Auth = 100,
    GetAllChildrenNumber = 104,
    CloseSession = -11,
}

/// The operation type of a failed result in a `multi` reply.
const ERROR_RESULT: i32 = -1;
const PING_XID: i32 = -2;
const AUTH_XID: i32 = -4;

/// A `KeeperException` code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ZkErrorCode(pub i32);

impl ZkErrorCode {
    /// What a `multi` reports for the operations after the one that failed.
    const RUNTIME_INCONSISTENCY: Self = Self(-2);
    pub const BAD_ARGUMENTS: Self = Self(-8);
    pub const NO_NODE: Self = Self(-101);
    pub const NO_AUTH: Self = Self(-102);
    pub const NO_CHILDREN_FOR_EPHEMERALS: Self = Self(-108);
    pub const NODE_EXISTS: Self = Self(-110);
    pub const INVALID_ACL: Self = Self(-114);
    pub const QUOTA_EXCEEDED: Self = Self(-125);
    pub const THROTTLED: Self = Self(-127);
}

impl std::fmt::Display for ZkErrorCode {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let name = match *self {
            Self::BAD_ARGUMENTS => "BadArguments",
            Self::NO_NODE => "NoNode",
            Self::NO_AUTH => "NoAuth",
            Self::NO_CHILDREN_FOR_EPHEMERALS => "NoChildrenForEphemerals",
            Self::NODE_EXISTS => "NodeExists",
            Self::INVALID_ACL => "InvalidACL",
            Self::QUOTA_EXCEEDED => "QuotaExceeded",
            Self::THROTTLED => "Throttled",
            Self(-112) => "SessionExpired",
            Self(-115) => "AuthFailed",
            Self(-119) => "NotReadOnly",
            Self(-124) => "SessionClosedRequireAuth",
            _ => "server error",
        };
        write!(f, "{name} ({})", self.0)
    }
}

impl std::error::Error for ZkErrorCode {}

#[derive(Clone, Copy, Debug)]
pub struct ZnodeStat {
    pub czxid: u64,
    pub mzxid: u64,
    pub ctime: i64,
    pub mtime: i64,
    pub version: i32,
    pub cversion: i32,
    pub aversion: i32,
    /// 0 also for a container or TTL znode: the server masks their type.
    pub ephemeral_owner: u64,
    pub data_length: u32,
    pub child_count: i32,
    /// The zxid of the last create or delete of a child.
    pub pzxid: u64,
}

#[derive(Clone, Debug)]
pub struct ZkAclEntry {
    pub permissions: i32,
    pub scheme: String,
    pub id: String,
}

pub struct ZkCreateOperation {
    pub path: String,
    pub data: Option<Vec<u8>>,
    pub acl: Vec<ZkAclEntry>,
}

impl ZkCreateOperation {
    pub fn get_encoded_size(&self) -> usize {
        let acl_size: usize = self.acl.iter().map(|entry| 12 + entry.scheme.len() + entry.id.len()).sum();
        25 + self.path.len() + self.data.as_ref().map_or(0, Vec::len) + acl_size
    }
}

/// One frame without its length prefix. Replies arrive in request order, so every xid is the same.
pub struct ZkRequest(pub Vec<u8>);

impl ZkRequest {
    fn new(op_code: ZkOpCode) -> Self {
        let xid = match op_code {
            ZkOpCode::Ping => PING_XID,
            ZkOpCode::Auth => AUTH_XID,
            _ => 1,
        };
        Self(Vec::with_capacity(64)).with_int(xid).with_int(op_code as i32)
    }

    fn with_raw_bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn with_int(self, value: i32) -> Self {
        self.with_raw_bytes(&value.to_be_bytes())
    }

    fn with_buffer(self, bytes: impl AsRef<[u8]>) -> Self {
        self.with_int(bytes.as_ref().len() as i32).with_raw_bytes(bytes.as_ref())
    }

    fn with_unwatched_path(self, path: &str) -> Self {
        self.with_buffer(path).with_raw_bytes(&[0])
    }

    fn with_multi_header(self, operation_type: i32, is_last: bool) -> Self {
        self.with_int(operation_type).with_raw_bytes(&[is_last.into()]).with_int(-1)
    }

    fn with_create_operation(self, operation: &ZkCreateOperation) -> Self {
        let request = self.with_buffer(&operation.path);
        let request = match &operation.data {
            Some(data) => request.with_buffer(data),
            None => request.with_int(-1),
        };
        let add_entry = |request: Self, entry: &ZkAclEntry| {
            request.with_int(entry.permissions).with_buffer(&entry.scheme).with_buffer(&entry.id)
        };
        let persistent_flags = 0;
        let request = operation.acl.iter().fold(request.with_int(operation.acl.len() as i32), add_entry);
        request.with_int(persistent_flags)
    }

    /// Starts a new session, and accepts a read-only server.
    pub fn build_connect_request(timeout_ms: i32) -> Self {
        let (protocol_version, last_zxid, session_id, password) = (0, [0; 8], [0; 8], [0; 16]);
        let request = Self(Vec::new()).with_int(protocol_version).with_raw_bytes(&last_zxid).with_int(timeout_ms);
        request.with_raw_bytes(&session_id).with_buffer(password).with_raw_bytes(&[1])
    }

    pub fn build_auth_request(user: &str, password: &str) -> Self {
        Self::new(ZkOpCode::Auth).with_int(0).with_buffer("digest").with_buffer(format!("{user}:{password}"))
    }

    pub fn build_ping_request() -> Self {
        Self::new(ZkOpCode::Ping)
    }

    pub fn build_close_request() -> Self {
        Self::new(ZkOpCode::CloseSession)
    }

    pub fn build_sync_request() -> Self {
        Self::new(ZkOpCode::Sync).with_buffer("/")
    }

    pub fn build_exists_request(path: &str) -> Self {
        Self::new(ZkOpCode::Exists).with_unwatched_path(path)
    }

    pub fn build_data_request(path: &str) -> Self {
        Self::new(ZkOpCode::GetData).with_unwatched_path(path)
    }

    pub fn build_acl_request(path: &str) -> Self {
        Self::new(ZkOpCode::GetAcl).with_buffer(path)
    }

    pub fn build_children_request(path: &str) -> Self {
        Self::new(ZkOpCode::GetChildren).with_unwatched_path(path)
    }

    /// Requires ZooKeeper 3.6 or later.
    pub fn build_descendant_count_request(path: &str) -> Self {
        Self::new(ZkOpCode::GetAllChildrenNumber).with_buffer(path)
    }

    /// Requires ZooKeeper 3.6 or later.
    pub fn build_multi_read_request(paths: &[impl AsRef<str>]) -> Self {
        let add_read_operation = |request: Self, path: &str| {
            request.with_multi_header(ZkOpCode::GetData as i32, false).with_unwatched_path(path)
        };
        let request = paths.iter().map(AsRef::as_ref).fold(Self::new(ZkOpCode::MultiRead), add_read_operation);
        request.with_multi_header(-1, true)
    }

    pub fn build_create_request(operation: &ZkCreateOperation) -> Self {
        Self::new(ZkOpCode::Create).with_create_operation(operation)
    }

    pub fn build_multi_create_request<'a>(operations: impl IntoIterator<Item = &'a ZkCreateOperation>) -> Self {
        let add_create_operation = |request: Self, operation| {
            request.with_multi_header(ZkOpCode::Create as i32, false).with_create_operation(operation)
        };
        operations.into_iter().fold(Self::new(ZkOpCode::Multi), add_create_operation).with_multi_header(-1, true)
    }
}

pub struct ZkReply {
    /// The last zxid that the server had applied.
    pub zxid: u64,
    error_code: i32,
    frame: Vec<u8>,
}

impl ZkReply {
    const HEADER_SIZE: usize = 16;

    pub fn from_frame(frame: Vec<u8>) -> Result<Self> {
        let mut decoder = JuteDecoder(&frame);
        let (_xid, zxid, error_code) = (decoder.read_int()?, decoder.read_long()?, decoder.read_int()?);
        Ok(Self { zxid, error_code, frame })
    }

    pub fn get_body(&self) -> Result<JuteDecoder<'_>, ZkErrorCode> {
        match self.error_code {
            0 => Ok(JuteDecoder(&self.frame[Self::HEADER_SIZE..])),
            code => Err(ZkErrorCode(code)),
        }
    }

    /// The index and code of the operation that failed a `multi`. A refused request counts as its first operation.
    pub fn find_multi_failure(&self) -> Result<Option<(usize, ZkErrorCode)>> {
        let mut body = match self.get_body() {
            Ok(body) => body,
            Err(code) => return Ok(Some((0, code))),
        };
        let mut index = 0;
        loop {
            match body.read_multi_header()? {
                Ok(()) if index == 0 => return Ok(None),
                Ok(()) | Err(ZkErrorCode(0) | ZkErrorCode::RUNTIME_INCONSISTENCY) => index += 1,
                Err(code) => return Ok(Some((index, code))),
            }
        }
    }
}

pub struct JuteDecoder<'a>(pub &'a [u8]);

const TRUNCATED_REPLY_MESSAGE: &str = "the server's reply is truncated";

impl<'a> JuteDecoder<'a> {
    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, remaining_bytes) = self.0.split_first_chunk().context(TRUNCATED_REPLY_MESSAGE)?;
        self.0 = remaining_bytes;
        Ok(*array)
    }

    pub fn read_int(&mut self) -> Result<i32> {
        self.read_array().map(i32::from_be_bytes)
    }

    pub fn read_long(&mut self) -> Result<u64> {
        self.read_array().map(u64::from_be_bytes)
    }

    /// A negative length is null.
    pub fn read_buffer(&mut self) -> Result<Option<&'a [u8]>> {
        let Ok(length) = usize::try_from(self.read_int()?) else { return Ok(None) };
        self.0.split_off(..length).context(TRUNCATED_REPLY_MESSAGE).map(Some)
    }

    fn read_string(&mut self) -> Result<String> {
        Ok(str::from_utf8(self.read_buffer()?.unwrap_or_default())?.into())
    }

    pub fn read_strings(&mut self) -> Result<Vec<String>> {
        (0..self.read_int()?).map(|_| self.read_string()).collect()
    }

    pub fn read_acl(&mut self) -> Result<Vec<ZkAclEntry>> {
        let read_entry = |decoder: &mut Self| {
            let (permissions, scheme, id) = (decoder.read_int()?, decoder.read_string()?, decoder.read_string()?);
            Ok(ZkAclEntry { permissions, scheme, id })
        };
        (0..self.read_int()?).map(|_| read_entry(self)).collect()
    }

    pub fn read_stat(&mut self) -> Result<ZnodeStat> {
        Ok(ZnodeStat {
            czxid: self.read_long()?,
            mzxid: self.read_long()?,
            ctime: self.read_long()?.cast_signed(),
            mtime: self.read_long()?.cast_signed(),
            version: self.read_int()?,
            cversion: self.read_int()?,
            aversion: self.read_int()?,
            ephemeral_owner: self.read_long()?,
            data_length: self.read_int()?.cast_unsigned(),
            child_count: self.read_int()?,
            pzxid: self.read_long()?,
        })
    }

    /// The status of the next result in a `multi` reply. On success, the result follows.
    pub fn read_multi_header(&mut self) -> Result<Result<(), ZkErrorCode>> {
        let (result_type, [is_last], _) = (self.read_int()?, self.read_array()?, self.read_int()?);
        ensure!(is_last == 0, "the server's `multi` reply has too few results");
        Ok(if result_type == ERROR_RESULT { Err(ZkErrorCode(self.read_int()?)) } else { Ok(()) })
    }
}
