//! A mock ZooKeeper server on loopback. It updates each znode's `Stat` fields as the real server does.

use crate::zookeeper_verdicts::format_srvr_reply;
use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
};

pub const NO_AUTH: i32 = -102;
pub const QUOTA_EXCEEDED: i32 = -125;
pub const THROTTLED: i32 = -127;
const NO_NODE: i32 = -101;
const NODE_EXISTS: i32 = -110;
const NOT_EMPTY: i32 = -111;
const MAX_REQUEST_BYTES: usize = 0xf_ffff;

/// Permissions, scheme and id.
pub type Acl = (i32, String, String);

#[derive(Clone, Debug)]
pub enum ZnodeOperation {
    Create(String, Option<Vec<u8>>, Acl),
    Update(String, Vec<u8>),
    Delete(String),
    SetAcl(String, Acl),
}

impl ZnodeOperation {
    pub fn get_path(&self) -> &str {
        let (Self::Create(path, ..) | Self::Update(path, _) | Self::Delete(path) | Self::SetAcl(path, _)) = self;
        path
    }
}

pub fn build_world_acl(permissions: i32) -> Acl {
    (permissions, "world".into(), "anyone".into())
}

#[derive(Clone, Debug, Default)]
pub struct Znode {
    pub data: Option<Vec<u8>>,
    pub acl: Acl,
    pub czxid: u64,
    pub mzxid: u64,
    pzxid: u64,
    ctime: u64,
    mtime: u64,
    version: i32,
    aversion: i32,
    child_create_count: i32,
    children: BTreeSet<String>,
}

#[derive(Clone)]
pub struct DataTree {
    pub znodes: BTreeMap<String, Znode>,
    pub zxid: u64,
    pub current_time_ms: u64,
    pub version: &'static str,
    /// For each path, the error code that every create of it returns.
    pub create_errors: BTreeMap<String, i32>,
    pub unreadable_paths: BTreeSet<String>,
}

pub fn split_path(path: &str) -> (&str, &str) {
    let (parent, name) = path.rsplit_once('/').unwrap();
    (if parent.is_empty() { "/" } else { parent }, name)
}

impl DataTree {
    pub fn new(version: &'static str) -> Self {
        let mut znodes = BTreeMap::<String, Znode>::new();
        let paths = ["/", "/zookeeper", "/zookeeper/quota", "/zookeeper/config"];
        for path in paths.into_iter().take(if version.starts_with("3.4") { 3 } else { 4 }) {
            let (parent, name) = split_path(path);
            if let Some(parent) = znodes.get_mut(parent) {
                parent.children.insert(name.into());
            }
            znodes.insert(path.into(), Znode { data: Some(vec![]), acl: build_world_acl(31), ..Znode::default() });
        }
        let (create_errors, unreadable_paths) = Default::default();
        Self { znodes, zxid: 1 << 32, current_time_ms: 1000, version, create_errors, unreadable_paths }
    }

    /// Applies `operations` atomically. An error holds the index and error code of the operation that failed.
    pub fn commit_transaction(&mut self, operations: &[ZnodeOperation]) -> Result<(), (usize, i32)> {
        (self.zxid, self.current_time_ms) = (self.zxid + 1, self.current_time_ms + 1);
        let original_znodes = (operations.len() > 1).then(|| self.znodes.clone());
        let result = (0..).zip(operations).try_for_each(|(index, operation)| {
            self.apply_operation(operation).map_err(|error_code| (index, error_code))
        });
        if let Some(original_znodes) = original_znodes.filter(|_| result.is_err()) {
            self.znodes = original_znodes;
        }
        result
    }

    fn apply_operation(&mut self, operation: &ZnodeOperation) -> Result<(), i32> {
        let (path, zxid, timestamp_ms) = (operation.get_path(), self.zxid, self.current_time_ms);
        let (parent, name) = split_path(path);
        match operation {
            ZnodeOperation::Create(_, data, acl) => {
                self.create_errors.get(path).map_or(Ok(()), |error_code| Err(*error_code))?;
                let parent = self.znodes.get_mut(parent).ok_or(NO_NODE)?;
                parent.children.insert(name.into()).then_some(()).ok_or(NODE_EXISTS)?;
                (parent.child_create_count, parent.pzxid) = (parent.child_create_count + 1, zxid);
                let znode = Znode {
                    data: data.clone(),
                    acl: acl.clone(),
                    ctime: timestamp_ms,
                    mtime: timestamp_ms,
                    ..Znode::default()
                };
                self.znodes.insert(path.into(), Znode { czxid: zxid, mzxid: zxid, pzxid: zxid, ..znode });
            }
            ZnodeOperation::Update(_, data) => {
                let znode = self.znodes.get_mut(path).ok_or(NO_NODE)?;
                (znode.data, znode.mzxid, znode.mtime) = (Some(data.clone()), zxid, timestamp_ms);
                znode.version += 1;
            }
            ZnodeOperation::SetAcl(_, acl) => {
                let znode = self.znodes.get_mut(path).ok_or(NO_NODE)?;
                (znode.acl, znode.aversion) = (acl.clone(), znode.aversion + 1);
            }
            ZnodeOperation::Delete(_) => {
                self.znodes.get(path).ok_or(NO_NODE)?.children.is_empty().then_some(()).ok_or(NOT_EMPTY)?;
                self.znodes.remove(path);
                let parent = self.znodes.get_mut(parent).unwrap();
                parent.children.remove(name);
                parent.pzxid = zxid;
            }
        }
        Ok(())
    }

    /// Returns the response body for the read operation `op_code` on `path`.
    fn read_znode(&self, op_code: i32, path: &str) -> Result<Vec<u8>, i32> {
        let znode = self.znodes.get(path).ok_or(NO_NODE)?;
        if self.unreadable_paths.contains(path) {
            return Err(NO_AUTH);
        }
        let child_count = znode.children.len() as i32;
        let stat = [
            [znode.czxid, znode.mzxid, znode.ctime, znode.mtime].map(u64::to_be_bytes).concat(),
            encode_ints(&[znode.version, 2 * znode.child_create_count - child_count, znode.aversion, 0, 0]),
            encode_ints(&[znode.data.as_ref().map_or(0, Vec::len) as i32, child_count]),
            znode.pzxid.to_be_bytes().into(),
        ]
        .concat();
        let (permissions, scheme, id) = &znode.acl;
        Ok(match op_code {
            3 => stat,
            4 => [znode.data.as_ref().map_or(encode_ints(&[-1]), encode_buffer), stat].concat(),
            6 => [encode_ints(&[1, *permissions]), encode_buffer(scheme), encode_buffer(id), stat].concat(),
            8 => [encode_ints(&[child_count]), znode.children.iter().flat_map(encode_buffer).collect()].concat(),
            _ => encode_ints(&[self.znodes.keys().filter(|key| key.starts_with(&format!("{path}/"))).count() as i32]),
        })
    }

    /// Returns `None` if this server version closes the connection on `op_code`.
    fn handle_request(&mut self, op_code: i32, input: &mut &[u8]) -> Option<Result<Vec<u8>, i32>> {
        let mut output = Vec::new();
        match op_code {
            22 | 104 if self.version.starts_with("3.4") => return None,
            1 => {
                return Some(
                    self.commit_transaction(&[read_create_operation(input)])
                        .map(|()| output)
                        .map_err(|(_, error_code)| error_code),
                );
            }
            3 | 4 | 6 | 8 | 104 => return Some(self.read_znode(op_code, &read_string(input))),
            22 => {
                while has_next_operation(input) {
                    let (path, _watch_flag) = (read_string(input), input.split_off_first());
                    output.extend(encode_result(4, self.read_znode(4, &path)));
                }
            }
            14 => {
                let operations: Vec<_> =
                    std::iter::from_fn(|| has_next_operation(input).then(|| read_create_operation(input))).collect();
                let result = self.commit_transaction(&operations);
                for (index, operation) in operations.iter().enumerate() {
                    let get_error_code = |(failed_index, error_code): (usize, i32)| match index.cmp(&failed_index) {
                        std::cmp::Ordering::Less => 0,
                        std::cmp::Ordering::Equal => error_code,
                        std::cmp::Ordering::Greater => -2,
                    };
                    let result = result.map(|()| encode_buffer(operation.get_path())).map_err(get_error_code);
                    output.extend(encode_result(1, result));
                }
            }
            _ => return Some(Ok(output)),
        }
        Some(Ok([output, encode_ints(&[-1]), vec![1], encode_ints(&[-1])].concat()))
    }
}

fn encode_ints(values: &[i32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_be_bytes()).collect()
}

fn encode_buffer(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&encode_ints(&[bytes.as_ref().len() as i32]), bytes.as_ref()].concat()
}

fn encode_result(op_code: i32, result: Result<Vec<u8>, i32>) -> Vec<u8> {
    match result {
        Ok(body) => [encode_ints(&[op_code]), vec![0], encode_ints(&[0]), body].concat(),
        Err(error_code) => [encode_ints(&[-1]), vec![0], encode_ints(&[error_code, error_code])].concat(),
    }
}

fn read_int(input: &mut &[u8]) -> i32 {
    i32::from_be_bytes(input.split_off(..4).unwrap().try_into().unwrap())
}

fn read_buffer(input: &mut &[u8]) -> Option<Vec<u8>> {
    usize::try_from(read_int(input)).ok().map(|byte_count| input.split_off(..byte_count).unwrap().into())
}

fn read_string(input: &mut &[u8]) -> String {
    String::from_utf8(read_buffer(input).unwrap()).unwrap()
}

fn has_next_operation(input: &mut &[u8]) -> bool {
    input.split_off(..9).unwrap()[4] == 0
}

fn read_create_operation(input: &mut &[u8]) -> ZnodeOperation {
    let (path, data, acl_count) = (read_string(input), read_buffer(input), read_int(input));
    let (acl, flags) = ((read_int(input), read_string(input), read_string(input)), read_int(input));
    assert_eq!((acl_count, flags), (1, 0));
    ZnodeOperation::Create(path, data, acl)
}

pub struct MockZkServer {
    pub address: String,
    tree: Arc<Mutex<DataTree>>,
}

impl MockZkServer {
    pub fn start_server(tree: DataTree) -> Self {
        let (listener, tree) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(tree)));
        let server = Self { address: listener.local_addr().unwrap().to_string(), tree: tree.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let tree = tree.clone();
                std::thread::spawn(move || serve_connection(&stream, &tree));
            }
        });
        server
    }

    pub fn lock_tree(&self) -> MutexGuard<'_, DataTree> {
        self.tree.lock().unwrap()
    }
}

fn serve_connection(mut stream: &TcpStream, tree: &Mutex<DataTree>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut reader, mut has_session) = (BufReader::new(stream), false);
    loop {
        let mut length_prefix = [0; 4];
        reader.read_exact(&mut length_prefix)?;
        if &length_prefix == b"srvr" {
            let tree = tree.lock().unwrap();
            let reply = format_srvr_reply(tree.version, "standalone", tree.zxid, tree.znodes.len() as u64 + 1);
            return stream.write_all(reply.as_bytes());
        }
        let byte_count = u32::from_be_bytes(length_prefix) as usize;
        if byte_count > MAX_REQUEST_BYTES {
            return Ok(());
        }
        let mut frame = vec![0; byte_count];
        reader.read_exact(&mut frame)?;
        let (mut input, mut tree) = (frame.as_slice(), tree.lock().unwrap());
        let reply = if std::mem::replace(&mut has_session, true) {
            let (xid, op_code) = (read_int(&mut input), read_int(&mut input));
            let Some(result) = tree.handle_request(op_code, &mut input) else { return Ok(()) };
            let error_code = result.as_ref().err().copied().unwrap_or(0);
            [
                encode_ints(&[xid]),
                tree.zxid.to_be_bytes().into(),
                encode_ints(&[error_code]),
                result.unwrap_or_default(),
            ]
            .concat()
        } else {
            tree.zxid += 1;
            [encode_ints(&[0, 30_000, 0, 1]), encode_buffer([0; 16])].concat()
        };
        drop(tree);
        stream.write_all(&encode_buffer(reply))?;
    }
}
