//! Mock Elasticsearch nodes on loopback ports. They share no code with the simulator.

use serde_json::{Value, json};
use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

#[derive(Clone, Debug)]
pub struct MockRequest {
    pub method: String,
    pub path: String,
    pub body: String,
}

pub fn format_response((status, body): (u16, String)) -> Vec<u8> {
    format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into()
}

/// A listening port. `requests` records the request line and headers of each request.
pub struct MockPort {
    pub listener: TcpListener,
    pub requests: Arc<Mutex<Vec<String>>>,
    connection_count: Arc<AtomicUsize>,
}

impl MockPort {
    pub fn new() -> Self {
        Self {
            listener: TcpListener::bind("127.0.0.1:0").unwrap(),
            requests: Arc::default(),
            connection_count: Arc::default(),
        }
    }

    /// Returns ports in ascending order. quorate sorts nodes by address, so this makes the node order deterministic.
    pub fn create_sorted_ports<const N: usize>() -> [Self; N] {
        let mut ports = [(); N].map(|()| Self::new());
        ports.sort_by_key(Self::get_port_number);
        ports
    }

    pub fn get_port_number(&self) -> u16 {
        self.listener.local_addr().unwrap().port()
    }

    pub fn get_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.get_port_number())
    }

    /// Returns the accepted connection count of a serving port. An uncounted probe connection drains the backlog.
    pub fn count_connections(&self) -> usize {
        let mut probe_stream = TcpStream::connect(self.listener.local_addr().unwrap()).unwrap();
        probe_stream
            .write_all(b"GET / HTTP/1.1\r\n\r\n")
            .and_then(|()| probe_stream.read_to_end(&mut Vec::new()))
            .unwrap();
        self.connection_count.fetch_sub(1, Ordering::SeqCst) - 1
    }

    /// Responds with the bytes from `handler(path)`. Without a handler, a port accepts connections but never responds.
    pub fn serve_bytes(&self, handler: impl Fn(&str) -> Vec<u8> + Send + Sync + 'static) -> &Self {
        self.serve_requests(move |request| handler(&request.path))
    }

    pub fn serve_requests(&self, handler: impl Fn(&MockRequest) -> Vec<u8> + Send + Sync + 'static) -> &Self {
        let (listener, handler, requests) =
            (self.listener.try_clone().unwrap(), Arc::new(handler), self.requests.clone());
        let connection_count = self.connection_count.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                connection_count.fetch_add(1, Ordering::SeqCst);
                let (handler, requests) = (handler.clone(), requests.clone());
                std::thread::spawn(move || {
                    let mut reader = BufReader::new(&stream);
                    let lines: Vec<String> =
                        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                    // Closing the socket with an unread body would reset the connection.
                    let content_length =
                        lines.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                    let mut body = vec![0; content_length.unwrap_or(0)];
                    let _ = reader.read_exact(&mut body);
                    // A client may open a spare connection and never use it.
                    requests.lock().unwrap().extend((!lines.is_empty()).then(|| lines.join("\n")));
                    let mut request_parts = lines.first().into_iter().flat_map(|line| line.split(' '));
                    let [method, path] = [(); 2].map(|()| request_parts.next().unwrap_or_default().to_owned());
                    let body = String::from_utf8_lossy(&body).into();
                    let _ = stream.write_all(&handler(&MockRequest { method, path, body }));
                });
            }
        });
        self
    }

    pub fn serve_http(&self, handler: impl Fn(&str) -> (u16, String) + Send + Sync + 'static) -> &Self {
        self.serve_bytes(move |path| format_response(handler(path)))
    }

    /// Acts as a round-robin load balancer for `nodes`.
    pub fn serve_round_robin(&self, nodes: &[&MockNode]) -> &Self {
        let (nodes, next_index): (Vec<MockNode>, _) =
            (nodes.iter().map(|&node| node.clone()).collect(), AtomicUsize::new(0));
        self.serve_http(move |path| {
            nodes[next_index.fetch_add(1, Ordering::Relaxed) % nodes.len()].handle_request(path)
        })
    }
}

/// Returns a port with no listener. It is privileged, so it is never assigned to another test as an ephemeral port.
pub fn get_closed_port(index: u16) -> u16 {
    1 + index
}

#[derive(Clone)]
pub struct MockPeer {
    pub id: String,
    pub name: String,
    pub port: u16,
    pub roles: Vec<&'static str>,
}

impl MockPeer {
    pub fn new(name: &str, port: u16) -> Self {
        Self { id: format!("id-{name}"), name: name.into(), port, roles: vec!["master", "data"] }
    }

    /// Nothing connects to this address, but quorate infers a peer's HTTP port from it.
    pub fn get_transport_address(&self) -> String {
        format!("127.0.0.1:{}", self.port + 1)
    }
}

/// One replica of the only shard of `orders`.
#[derive(Clone, Copy)]
pub struct MockShard {
    pub is_primary: bool,
    pub document_count: u64,
    pub seq_no: i64,
    pub buffered_bytes: u64,
}

#[derive(Clone)]
pub struct MockNode {
    pub local_peer: MockPeer,
    pub version: &'static str,
    pub cluster_name: &'static str,
    pub cluster_uuid: &'static str,
    pub master_id: Option<String>,
    pub term: u64,
    pub state_version: u64,
    pub members: Vec<MockPeer>,
    /// The names of the members that this node cannot reach.
    pub unreachable_names: Vec<&'static str>,
    pub voter_ids: Vec<String>,
    pub settings: Value,
    pub cluster_settings: Value,
    /// The UUID and creation date of the index `orders`, if it is in the cluster state.
    pub index_identity: Option<(&'static str, u64)>,
    pub shard: Option<MockShard>,
    /// The UUID of a dangling `orders` index: on this node's disk, but not in its cluster state.
    pub dangling_uuid: Option<&'static str>,
    pub is_state_loaded: bool,
    /// (path substring, HTTP status): matching requests return that status with an error body.
    pub injected_failure: Option<(&'static str, u16)>,
}

impl MockNode {
    /// Creates a member of a healthy cluster whose master is `members[0]`.
    pub fn new(version: &'static str, local_peer: &MockPeer, members: &[&MockPeer]) -> Self {
        Self {
            local_peer: local_peer.clone(),
            version,
            cluster_name: "shop",
            cluster_uuid: "uuid-a",
            master_id: members.first().map(|master| master.id.clone()),
            term: 1,
            state_version: 10,
            members: members.iter().map(|&member| member.clone()).collect(),
            unreachable_names: Vec::new(),
            voter_ids: members
                .iter()
                .filter(|member| member.roles.contains(&"master"))
                .map(|member| member.id.clone())
                .collect(),
            settings: json!({}),
            cluster_settings: json!({}),
            index_identity: Some(("orders-a", 1000)),
            shard: local_peer.roles.contains(&"data").then(|| MockShard {
                is_primary: members.first().is_some_and(|first_member| first_member.name == local_peer.name),
                document_count: 100,
                seq_no: 99,
                buffered_bytes: 0,
            }),
            dangling_uuid: None,
            is_state_loaded: true,
            injected_failure: None,
        }
    }

    pub fn serve_on_port(self, port: &MockPort) {
        port.serve_http(move |path| self.handle_request(path));
    }

    fn get_major_version(&self) -> u32 {
        self.version.split('.').next().unwrap().parse().unwrap()
    }

    fn describe_peer(&self, peer: &MockPeer) -> Value {
        let mut node = json!({ "name": peer.name, "transport_address": peer.get_transport_address(), "http": { "publish_address": format!("127.0.0.1:{}", peer.port) } });
        if self.get_major_version() >= 5 {
            node["roles"] = json!(peer.roles);
        } else {
            node["attributes"] = json!({ "master": peer.roles.contains(&"master").to_string() });
        }
        node
    }

    fn build_cluster_state(&self) -> Value {
        let members = self.members.iter().map(|peer| {
            (peer.id.clone(), json!({ "name": peer.name, "transport_address": peer.get_transport_address() }))
        });
        let members: serde_json::Map<_, _> = members.collect();
        let state_uuid = format!(
            "{}-{}-{:?}-{}",
            self.cluster_uuid,
            self.state_version,
            members.keys().collect::<Vec<_>>(),
            self.cluster_settings
        );
        let mut state = json!({ "cluster_name": self.cluster_name, "version": self.state_version, "state_uuid": state_uuid, "master_node": self.master_id, "nodes": members, "metadata": { "cluster_uuid": self.cluster_uuid } });
        if self.get_major_version() >= 7 {
            state["metadata"]["cluster_coordination"] = json!({ "term": self.term, "last_committed_config": self.voter_ids, "last_accepted_config": self.voter_ids });
        }
        if !self.is_state_loaded {
            state["blocks"]["global"]["1"] = json!({ "description": "state not recovered / initialized" });
        }
        if let Some((uuid, created_at)) = self.index_identity {
            state["metadata"]["indices"]["orders"] =
                json!({ "settings": { "index": { "uuid": uuid, "creation_date": created_at.to_string() } } });
        }
        state
    }

    fn build_shard_stats(&self) -> Value {
        let mut node_stats = json!({ "name": self.local_peer.name });
        if let Some(MockShard { is_primary, document_count, seq_no, buffered_bytes }) = self.shard {
            let mut replica = json!({ "routing": { "state": "STARTED", "primary": is_primary }, "docs": { "count": document_count }, "segments": { "index_writer_memory_in_bytes": buffered_bytes } });
            if self.get_major_version() >= 6 {
                replica["seq_no"] =
                    json!({ "max_seq_no": seq_no, "local_checkpoint": seq_no, "global_checkpoint": seq_no });
            }
            node_stats["indices"]["shards"]["orders"] = json!([{ "0": replica }]);
        }
        json!({ "nodes": { &self.local_peer.id: node_stats } })
    }

    pub fn handle_request(&self, path: &str) -> (u16, String) {
        if let Some((_, status)) = self.injected_failure.filter(|(path_substring, _)| path.contains(path_substring)) {
            return (status, json!({ "error": "injected failure" }).to_string());
        }
        let has_prefix = |prefix: &str| path.starts_with(prefix);
        let body = if path == "/" {
            let root_response = json!({ "name": self.local_peer.name, "cluster_name": self.cluster_name, "version": { "number": self.version }, "tagline": "You Know, for Search" });
            return (
                if self.master_id.is_none() && self.get_major_version() < 7 { 503 } else { 200 },
                root_response.to_string(),
            );
        } else if has_prefix("/_nodes/_local/stats") {
            self.build_shard_stats()
        } else if has_prefix("/_nodes/_local") {
            let mut node_info = self.describe_peer(&self.local_peer);
            (node_info["version"], node_info["settings"], node_info["jvm"]) =
                (json!(self.version), self.settings.clone(), json!({ "pid": self.local_peer.port }));
            json!({ "cluster_name": self.cluster_name, "nodes": { &self.local_peer.id: node_info } })
        } else if has_prefix("/_nodes") {
            let (unreachable_peers, reachable_peers): (Vec<&MockPeer>, Vec<&MockPeer>) =
                self.members.iter().partition(|peer| self.unreachable_names.contains(&peer.name.as_str()));
            let describe_failure = |peer: &&MockPeer| json!({ "reason": format!("Failed node [{}]", peer.id), "caused_by": { "type": "node_not_connected_exception" } });
            let reachable_peers: serde_json::Map<_, _> =
                reachable_peers.iter().map(|peer| (peer.id.clone(), self.describe_peer(peer))).collect();
            let listed_failures = unreachable_peers.iter().filter(|_| self.get_major_version() >= 5);
            json!({ "_nodes": { "failures": listed_failures.map(describe_failure).collect::<Value>() }, "nodes": reachable_peers })
        } else if has_prefix("/_cluster/state") {
            self.build_cluster_state()
        } else if has_prefix("/_cluster/settings") {
            json!({ "persistent": self.cluster_settings, "transient": {} })
        } else if has_prefix("/_cluster/health") {
            json!({ "status": "green" })
        } else if has_prefix("/_dangling") {
            json!({ "dangling_indices": self.dangling_uuid.iter().map(|uuid| json!({ "index_name": "orders", "index_uuid": uuid })).collect::<Value>() })
        } else {
            return (400, json!({ "error": "no handler" }).to_string());
        };
        (200, body.to_string())
    }
}

/// Creates a port and a peer for each of `names`. The ports have no handler yet.
pub fn create_hosts<const N: usize>(names: [&str; N]) -> ([MockPort; N], [MockPeer; N]) {
    let ports: [MockPort; N] = MockPort::create_sorted_ports();
    let peers = std::array::from_fn(|index| MockPeer::new(names[index], ports[index].get_port_number()));
    (ports, peers)
}

/// Starts a healthy three-node cluster, after calling `configure` with each node's index and state.
pub fn start_three_nodes(version: &'static str, configure_node: impl Fn(usize, &mut MockNode)) -> [MockPort; 3] {
    let (ports, [a, b, c]) = create_hosts(["a", "b", "c"]);
    for (index, peer) in [&a, &b, &c].into_iter().enumerate() {
        let mut node = MockNode::new(version, peer, &[&a, &b, &c]);
        configure_node(index, &mut node);
        node.serve_on_port(&ports[index]);
    }
    ports
}
