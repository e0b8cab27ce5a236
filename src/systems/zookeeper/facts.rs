//! The per-server template variables (`node.facts`) that runbook commands use.

use super::{
    reader::ZkServer,
    replies::ZkMode,
    server_index::ZkServerIndex,
    server_list::{self, ZkServerId, ZkServerList},
};
use crate::model::view::SystemFacts;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

const QUORUM_PORT: u16 = 2888;
const ELECTION_PORT: u16 = 3888;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ZkFacts {
    pub version: Option<String>,
    /// The server's `myid`.
    pub id: Option<ZkServerId>,
    pub client_port: Option<u16>,
    /// The `version-2` directories: one for snapshots, and one for transaction logs if `dataLogDir` differs.
    #[serde(rename = "data_dirs")]
    pub data_directories: Vec<String>,
    #[serde(rename = "standalone")]
    pub is_standalone: bool,
    /// The lines of this server's server list; empty if it has never reported one.
    #[serde(rename = "servers")]
    pub server_lines: Vec<String>,
    /// The list that all servers should share; empty if incomplete. `full_list_id` is this server's id in that list.
    pub full_list: Vec<String>,
    pub full_list_id: Option<ZkServerId>,
    /// Whether the server is known to run standalone or with a list other than `full_list`.
    #[serde(rename = "needs_full_list")]
    pub is_full_list_required: bool,
    #[serde(rename = "observer")]
    pub is_observer: bool,
    pub peer_hosts: Vec<String>,
    pub peer_ports: Vec<u16>,
}

impl SystemFacts for ZkFacts {}

impl ZkFacts {
    /// Starts from the cached facts, because a server in leader election reports none.
    fn from_server(server: &ZkServer) -> Self {
        let mut facts: Self = server.parse_cached_facts();
        facts.client_port.get_or_insert(server.get_address().port);
        if let Some(stats) = server.get_stats() {
            (facts.version, facts.is_standalone) = (Some(stats.version.clone()), stats.mode == ZkMode::Standalone);
            facts.server_lines.retain(|_| !facts.is_standalone);
        }
        if let Some(conf) = server.get_conf() {
            facts.id = server.get_id().or(facts.id);
            facts.client_port = conf.client_port.try_into().ok().or(facts.client_port);
            let directories = [&conf.data_dir, &conf.data_log_dir]
                .into_iter()
                .filter(|directory| directory.starts_with('/') && directory.ends_with("/version-2"));
            facts.data_directories = directories.unique().cloned().collect();
        }
        if let Some(server_list) = server.get_server_list().filter(|_| server.has_complete_list()) {
            let mut server_list = server_list.clone();
            let wildcard_entries = server_list.servers.values_mut().filter(|entry| entry.list_hosts().next().is_none());
            wildcard_entries
                .flat_map(|entry| &mut entry.peer_addresses)
                .for_each(|(peer, _)| *peer = server.get_address().with_port(peer.port));
            facts.server_lines = server_list.format_lines();
        }
        facts
    }

    pub fn parse_server_list(&self) -> ZkServerList {
        ZkServerList::from_lines(self.server_lines.iter().map(String::as_str))
    }
}

/// Returns one `ZkFacts` per server process, in the order of `servers`.
pub fn collect_facts(servers: &ZkServerIndex) -> Vec<ZkFacts> {
    let mut server_facts = servers.distinct_servers.iter().map(|server| ZkFacts::from_server(server)).collect_vec();
    // Include the cached `full_list`, because the server that reported the longest list may now be stopped.
    let cached_full_lists =
        server_facts.iter().map(|facts| ZkServerList::from_lines(facts.full_list.iter().map(String::as_str)));
    let server_lists = server_facts.iter().map(ZkFacts::parse_server_list).chain(cached_full_lists).collect_vec();
    let mut full_list =
        server_lists.into_iter().rev().max_by_key(|server_list| server_list.servers.len()).unwrap_or_default();
    let is_list_known = !full_list.servers.is_empty() || server_facts.iter().all(|facts| facts.is_standalone);
    let (mut assigned_ids, mut is_list_incomplete) = (Vec::new(), !is_list_known);
    for (server, facts) in servers.distinct_servers.iter().zip(&mut server_facts).filter(|_| is_list_known) {
        let local_entry = facts.id.and_then(|id| facts.parse_server_list().servers.remove(&id));
        let id = find_server_id(&full_list, servers, server, facts, local_entry.as_ref())
            .filter(|id| !assigned_ids.contains(id))
            .unwrap_or_else(|| {
                let id =
                    facts.id.into_iter().chain(1..).find(|id| !full_list.servers.contains_key(id)).unwrap_or_default();
                is_list_incomplete |= local_entry.is_none() && !facts.is_standalone;
                let peers = vec![(server.get_address().with_port(QUORUM_PORT), ELECTION_PORT)];
                full_list.servers.insert(
                    id,
                    local_entry.unwrap_or(server_list::ZkServerEntry {
                        peer_addresses: peers,
                        is_observer: false,
                        client_address: None,
                    }),
                );
                id
            });
        assigned_ids.push(id);
        facts.full_list_id = Some(id);
    }
    for facts in &mut server_facts {
        let entry = facts.full_list_id.and_then(|id| full_list.servers.get(&id));
        let peers = entry.iter().flat_map(|entry| &entry.peer_addresses);
        facts.peer_hosts = peers.clone().map(|(peer, _)| peer.format_host()).collect();
        facts.peer_ports = peers.flat_map(|(peer, election_port)| [peer.port, *election_port]).unique().collect();
        facts.is_observer = entry.is_some_and(|entry| entry.is_observer) && !is_list_incomplete;
        let local_list = facts.parse_server_list();
        facts.is_full_list_required = facts.is_standalone
            || !local_list.servers.is_empty() && !local_list.servers.keys().eq(full_list.servers.keys());
        facts.full_list = if is_list_incomplete { Vec::new() } else { full_list.format_lines() };
    }
    server_facts
}

fn find_server_id(
    full_list: &ZkServerList,
    servers: &ZkServerIndex,
    server: &ZkServer,
    facts: &ZkFacts,
    local_entry: Option<&server_list::ZkServerEntry>,
) -> Option<ZkServerId> {
    let listed_entries = servers
        .distinct_servers
        .iter()
        .filter_map(|owner| Some((owner.get_server_list()?, servers.get_listed_members(owner)?)))
        .flat_map(|(server_list, listed_members)| {
            let matching_entries = listed_members
                .iter()
                .filter(|(_, member)| member.is_some_and(|member| member.get_address() == server.get_address()));
            matching_entries.filter(|(id, _)| {
                server_list
                    .servers
                    .get(id)
                    .zip(full_list.servers.get(id))
                    .is_some_and(|(a, b)| a.peer_addresses == b.peer_addresses || a.list_hosts().next().is_none())
            })
        });
    let find_entry_by_peers = || {
        full_list.servers.iter().find(|(_, entry)| {
            local_entry.is_some_and(|local_entry| local_entry.peer_addresses == entry.peer_addresses)
        })
    };
    let find_entry_by_host =
        || full_list.servers.iter().filter(|(_, entry)| entry.is_on_host(server.get_address())).exactly_one().ok();
    let matched_id = find_entry_by_peers()
        .or_else(find_entry_by_host)
        .map(|(id, _)| *id)
        .or_else(|| listed_entries.map(|(id, _)| *id).next());
    matched_id.or(facts.full_list_id.filter(|id| full_list.servers.contains_key(id)))
}
