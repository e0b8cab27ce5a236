//! Maps server list entries to the polled addresses.
//!
//! A server id is unique only within one list, so the `NodeId` is the server's address.

use super::{
    reader::{ZkResponses, ZkServer},
    server_list::{ZkServerId, ZkServerList},
};
use crate::{
    model::{
        address::{Address, Endpoint},
        view::NodeId,
    },
    systems::endpoint_table::EndpointTable,
};
use itertools::Itertools;
use std::collections::BTreeMap;

pub fn get_node_id(server: &ZkServer) -> NodeId {
    NodeId(server.get_address().to_string())
}

pub type ZkListedMembers<'a> = BTreeMap<ZkServerId, Option<&'a ZkServer>>;

pub struct ZkServerIndex<'a> {
    /// One entry per process, sorted by address.
    pub distinct_servers: Vec<&'a ZkServer>,
    /// Additional addresses of the same processes.
    pub aliases: Vec<(&'a ZkServer, &'a Address)>,
    pub shared_endpoints: Vec<&'a ZkServer>,
    listed_members: BTreeMap<&'a Address, ZkListedMembers<'a>>,
}

impl<'a> ZkServerIndex<'a> {
    pub fn new(endpoints: &'a EndpointTable<ZkResponses>) -> Self {
        let (shared_endpoints, direct_endpoints): (Vec<&ZkServer>, Vec<&ZkServer>) =
            endpoints.iter_entries().partition(|server| server.is_shared_address());
        let (mut distinct_servers, mut aliases) = (Vec::<&ZkServer>::new(), Vec::new());
        for server in direct_endpoints.into_iter().sorted_by_key(|server| !server.target.is_user_supplied) {
            // Cloned machines report the same hostname and path, so a server without a list needs more evidence.
            let is_same_process = |known_server: &&&ZkServer| {
                let has_hostname = !known_server.get_address().is_ip() || !server.get_address().is_ip();
                let can_be_same_process = server.get_server_list().is_some()
                    || has_hostname && known_server.get_stats() == server.get_stats();
                let get_mode = |server: &ZkServer| server.get_stats().map(|stats| stats.mode);
                can_be_same_process
                    && server.get_process_key().is_some()
                    && known_server.get_process_key() == server.get_process_key()
                    && get_mode(known_server) == get_mode(server)
                    && known_server.get_server_list() == server.get_server_list()
            };
            match distinct_servers.iter().find(is_same_process) {
                Some(known_server) => aliases.push((*known_server, server.get_address())),
                None => distinct_servers.push(server),
            }
        }
        distinct_servers.sort_by_key(|server| server.get_address());
        let mut servers = Self { distinct_servers, aliases, shared_endpoints, listed_members: BTreeMap::new() };
        servers.listed_members = servers
            .distinct_servers
            .iter()
            .filter_map(|owner| Some((owner.get_address(), servers.match_entries(owner, owner.get_server_list()?))))
            .collect();
        servers
    }

    pub fn list_responding_servers(&self) -> impl Iterator<Item = &'a ZkServer> + Clone + '_ {
        self.distinct_servers.iter().copied().filter(|server| server.has_responded())
    }

    /// Returns the polled server, if any, for each entry in the server list of `owner`.
    pub fn get_listed_members(&self, owner: &ZkServer) -> Option<&ZkListedMembers<'a>> {
        self.listed_members.get(owner.get_address())
    }

    pub fn is_listed_by(&self, owner: &ZkServer, other: &ZkServer) -> Option<bool> {
        Some(
            self.get_listed_members(owner)?
                .values()
                .flatten()
                .any(|listed_server| listed_server.get_address() == other.get_address()),
        )
    }

    pub fn resolve_node_id(&self, owner: &ZkServer, server_id: ZkServerId) -> NodeId {
        let listed_server =
            self.get_listed_members(owner).and_then(|listed_members| *listed_members.get(&server_id)?);
        listed_server.map_or_else(|| NodeId(format!("server.{server_id}")), get_node_id)
    }

    fn match_entries(&self, owner: &'a ZkServer, server_list: &ZkServerList) -> ZkListedMembers<'a> {
        let find_server = |server_id: ZkServerId, entry: &super::server_list::ZkServerEntry| {
            let list_addresses = |server: &'a ZkServer| {
                let aliases = self
                    .aliases
                    .iter()
                    .filter(move |(aliased_server, _)| aliased_server.get_address() == server.get_address());
                aliases.map(|(_, alias)| *alias).chain([server.get_address()])
            };
            let is_on_host = |server: &&'a ZkServer| list_addresses(server).any(|address| entry.is_on_host(address));
            // A server reached by another hostname or a port-forward still shares list entries with `owner`.
            let has_common_entry = |server: &&'a ZkServer| {
                let peer_entries = server.get_server_list().into_iter().flat_map(|server_list| &server_list.servers);
                let is_common_entry = |(id, peer_entry): (&ZkServerId, &super::server_list::ZkServerEntry)| {
                    server_list.servers.get(id).is_some_and(|local_entry| {
                        local_entry.peer_addresses == peer_entry.peer_addresses
                            && local_entry.list_hosts().next().is_some()
                    })
                };
                peer_entries.into_iter().any(is_common_entry)
            };
            let list_servers = || self.distinct_servers.iter().copied();
            let server_with_id = list_servers().filter(|server| server.get_id() == Some(server_id));
            let server_with_id = server_with_id
                .filter(|server| is_on_host(server) || has_common_entry(server))
                .min_by_key(|server| !is_on_host(server));
            let find_server_by_host = || {
                let unidentified_servers = list_servers().filter(|server| server.get_id().is_none()).filter(is_on_host);
                let is_host_shared = server_list
                    .servers
                    .values()
                    .filter(|other| other.list_hosts().any(|host| entry.is_on_host(host)))
                    .count()
                    > 1;
                let has_port = |server: &&ZkServer| {
                    entry.client_address.as_ref().is_some_and(|client| client.port == server.get_address().port)
                };
                unidentified_servers.filter(|server| !is_host_shared || has_port(server)).exactly_one().ok()
            };
            (owner.get_id() == Some(server_id)).then_some(owner).or(server_with_id).or_else(find_server_by_host)
        };
        let mut listed_members: ZkListedMembers =
            server_list.servers.iter().map(|(&server_id, entry)| (server_id, find_server(server_id, entry))).collect();
        // Assign the remaining entries to servers that report no id and whose hostnames are not in the list.
        let is_server_matched = |server: &ZkServer, listed_members: &ZkListedMembers| {
            listed_members.values().flatten().any(|listed_server| listed_server.get_address() == server.get_address())
        };
        let unmatched_servers = self.distinct_servers.iter().copied().filter(|server| {
            server.get_id().is_none()
                && server.get_stats().is_none_or(|stats| !stats.is_leader())
                && !is_server_matched(server, &listed_members)
        });
        let unmatched_servers = unmatched_servers.filter(|server| server.target.is_user_supplied).collect_vec();
        let has_other_hostnames =
            owner.get_id().and_then(|id| server_list.servers.get(&id)).is_some_and(|local_entry| {
                local_entry.list_hosts().next().is_some() && !local_entry.is_on_host(owner.get_address())
                    || server_list.servers.values().filter(|other| other.is_on_host(owner.get_address())).count() > 1
            });
        if has_other_hostnames {
            listed_members
                .values_mut()
                .filter(|member| member.is_none())
                .zip(unmatched_servers)
                .for_each(|(member, server)| *member = Some(server));
        }
        listed_members
    }

    /// Lists the client addresses of listed servers that are not yet polled, each with the endpoint that listed it.
    pub fn list_undiscovered_addresses(&self) -> Vec<(Endpoint, Address)> {
        let mut addresses = Vec::new();
        for owner in self.list_responding_servers() {
            let (Some(server_list), Some(listed_members)) = (owner.get_server_list(), self.get_listed_members(owner))
            else {
                continue;
            };
            for entry in listed_members
                .iter()
                .filter(|(_, listed_server)| listed_server.is_none())
                .filter_map(|(server_id, _)| server_list.servers.get(server_id))
            {
                let owner_port = owner.get_conf().and_then(|conf| conf.client_port.try_into().ok());
                let port = entry
                    .client_address
                    .as_ref()
                    .map(|client| client.port)
                    .or(owner_port)
                    .unwrap_or(owner.get_address().port);
                addresses.extend(
                    entry.list_hosts().next().map(|host| (owner.target.endpoint.clone(), host.with_port(port))),
                );
            }
        }
        // A list read through a load balancer also contains the servers' direct addresses.
        for (balancer, server_list) in
            self.shared_endpoints.iter().filter_map(|server| Some((server, server.get_server_list()?)))
        {
            let port =
                balancer.get_conf().and_then(|conf| conf.client_port.try_into().ok()).unwrap_or(super::CLIENT_PORT);
            let hosts = server_list.servers.values().filter_map(|entry| entry.list_hosts().next());
            addresses.extend(hosts.map(|host| (balancer.target.endpoint.clone(), host.with_port(port))));
        }
        addresses
    }
}
