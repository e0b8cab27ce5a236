//! Accessors for one member's responses, and the mapping from addresses to replica set members.

use super::{
    capabilities::MongoCapability,
    reader::{MongoMember, MongoReader, get_command_error, get_reply},
    replies::*,
};
use crate::{
    model::{
        address::{Address, Endpoint},
        view::{EMPTY_IDENTITY, NodeId},
    },
    systems::response::get_exchange_index,
};
use itertools::Itertools;

/// A forced reconfig increases the version by at least this much. Before 4.4 there is no other indicator.
const FORCED_VERSION_INCREMENT: i64 = 10_000;

pub fn to_node_id(host: &str) -> NodeId {
    NodeId(host.to_lowercase())
}

impl MongoMember {
    pub fn get_hello(&self) -> Option<&MongoHello> {
        get_reply(&self.responses.hello)
    }

    pub fn get_status(&self) -> Option<&MongoSetStatus> {
        get_reply(&self.responses.status)
    }

    pub fn get_config(&self) -> Option<&MongoConfig> {
        get_reply(&self.responses.config).map(|reply| &reply.config)
    }

    pub fn get_auth_error(&self) -> Option<&MongoCommandError> {
        get_command_error(&self.responses.config)
            .filter(|error| [UNAUTHORIZED, AUTHENTICATION_FAILED].contains(&error.code))
    }

    pub fn get_label(&self) -> String {
        self.get_name(super::DEFAULT_PORT)
    }

    /// Returns the `host:port` that identifies this member in a replica set config.
    pub fn get_host(&self) -> String {
        let get_cached_host = || Some(self.target.cached_profile.as_ref()?.id.as_ref()?.0.clone());
        let reported_host = self.get_hello().and_then(|hello| hello.me.clone());
        let get_aliased_host = || Some(self.responses.horizon_alias.as_ref()?.member_host.clone());
        reported_host
            .or_else(get_aliased_host)
            .or_else(get_cached_host)
            .unwrap_or_else(|| self.get_address().to_string())
    }

    pub fn get_id(&self) -> NodeId {
        to_node_id(&self.get_host())
    }

    pub fn get_process_id(&self) -> Option<&str> {
        Some(&self.get_hello()?.topology_version.as_ref()?.process_id.hex)
    }

    /// Whether connections to this address reached different members, as through a load balancer.
    pub fn is_shared_address(&self) -> bool {
        let status_name =
            self.get_status().and_then(MongoSetStatus::get_local_status).map(|local_status| &local_status.name);
        self.target.is_load_balancer
            || self.get_hello().and_then(|hello| hello.me.as_ref()).zip(status_name).is_some_and(|(a, b)| a != b)
    }

    pub fn get_leader_id(&self) -> Option<NodeId> {
        self.get_hello()?.primary.as_deref().map(to_node_id)
    }

    pub fn is_leader(&self) -> bool {
        self.get_leader_id().is_some_and(|leader| leader == self.get_id())
    }

    pub fn is_readable(&self) -> bool {
        self.get_hello().is_some_and(|hello| hello.set_name.is_some() && (hello.is_writable_primary || hello.secondary))
    }

    pub fn is_removed(&self) -> bool {
        self.get_config().is_some() && self.get_hello().is_some_and(|hello| hello.isreplicaset)
    }

    pub fn is_uninitialized(&self) -> bool {
        get_command_error(&self.responses.config).is_some_and(|error| error.code == NOT_INITIALIZED)
    }

    pub fn get_set_name(&self) -> Option<&String> {
        self.get_hello()?.set_name.as_ref().or(self.get_config().map(|config| &config.name))
    }

    pub fn is_config_forced(&self) -> Option<bool> {
        let config = self.get_config()?;
        let has_terms = self.get_hello()?.has_capability(MongoCapability::ConfigTerms);
        Some(config.version > FORCED_VERSION_INCREMENT && (!has_terms || config.term.is_none_or(|term| term < 0)))
    }

    /// If the config is unavailable, assumes that every host in `hello` votes.
    pub fn list_voters(&self) -> Vec<NodeId> {
        match (self.get_config(), self.get_hello()) {
            (Some(config), _) => {
                config.list_voters().map(|member_config| to_node_id(&member_config.host)).sorted().collect()
            }
            (None, hello) => {
                hello.into_iter().flat_map(MongoHello::list_hosts).map(|host| to_node_id(host)).sorted().collect()
            }
        }
    }

    pub fn has_member_in_config(&self, other: &Self) -> bool {
        self.get_config().is_some_and(|config| config.find_member(&other.get_host()).is_some())
    }

    pub fn get_member_config(&self) -> Option<&MongoMemberConfig> {
        self.get_config()?.find_member(&self.get_host())
    }

    pub fn get_rollback_id(&self) -> Option<u64> {
        get_reply(&self.responses.server_status)?.repl.rbid
    }

    pub fn get_term(&self) -> Option<u64> {
        self.get_hello()?.get_election_term().or_else(|| self.get_status()?.term.try_into().ok())
    }

    pub fn list_databases(&self) -> Option<Vec<&str>> {
        let names = get_reply(&self.responses.databases)?.databases.iter().map(|database| database.name.as_str());
        Some(names.filter(|name| is_user_database(name)).collect())
    }

    pub fn list_evidence(&self) -> Vec<usize> {
        let responses = &self.responses;
        let exchange_indices = [
            get_exchange_index(&responses.hello),
            get_exchange_index(&responses.status),
            get_exchange_index(&responses.config),
        ];
        exchange_indices.into_iter().flatten().collect()
    }
}

pub struct MongoReplicaSet<'a> {
    pub name: Option<&'a String>,
    /// One entry per process that responded as a member or possible member, sorted by address.
    pub members: Vec<&'a MongoMember>,
    pub aliases: Vec<(&'a MongoMember, &'a Address)>,
    /// The addresses that did not respond as a single member of this set.
    pub other_endpoints: Vec<&'a MongoMember>,
}

impl<'a> MongoReplicaSet<'a> {
    pub fn new(reader: &'a MongoReader) -> Self {
        let sorted_entries =
            reader.endpoints.iter_entries().sorted_by_key(|member| !member.target.is_user_supplied).collect_vec();
        let name =
            reader.known_set_name.as_ref().or_else(|| sorted_entries.iter().find_map(|member| member.get_set_name()));
        let mut replica_set = Self { name, members: Vec::new(), aliases: Vec::new(), other_endpoints: Vec::new() };
        for member in sorted_entries {
            let can_be_member = |hello: &MongoHello| !hello.is_router() && (name.is_some() || !hello.is_standalone());
            let is_in_set = member.get_hello().is_some_and(can_be_member)
                && member.get_set_name().is_none_or(|candidate| Some(candidate) == name);
            let is_same_process =
                |known_member: &&&MongoMember| match (known_member.get_process_id(), member.get_process_id()) {
                    (Some(known_id), Some(candidate_id)) => known_id == candidate_id,
                    _ => known_member
                        .get_hello()
                        .zip(member.get_hello())
                        .is_some_and(|(a, b)| a.me.is_some() && (&a.me, &a.hosts) == (&b.me, &b.hosts)),
                };
            match replica_set.members.iter().find(is_same_process) {
                _ if !is_in_set || member.is_shared_address() => replica_set.other_endpoints.push(member),
                Some(known_member) => replica_set.aliases.push((known_member, member.get_address())),
                None => replica_set.members.push(member),
            }
        }
        replica_set.members.sort_by_key(|member| member.get_address());
        replica_set
    }

    pub fn find_member(&self, id: &NodeId) -> Option<&'a MongoMember> {
        self.members.iter().copied().find(|member| member.get_id() == *id)
    }

    /// Returns the primary that `member` reports, if that node responded and also reports itself as primary.
    pub fn find_leader(&self, member: &MongoMember) -> Option<&'a MongoMember> {
        self.find_member(&member.get_leader_id()?).filter(|leader| leader.is_leader())
    }

    /// Returns the `replicaSetId` of `member`. If it is unreadable, as on an arbiter, uses the id of a peer that
    /// lists the same hosts.
    pub fn get_set_id(&self, member: &'a MongoMember) -> Option<&'a str> {
        let get_local_id = |member: &'a MongoMember| member.get_config()?.get_set_id();
        let hello = member.get_hello()?;
        let has_same_hosts = |peer: &&&MongoMember| {
            peer.get_hello().is_some_and(|peer_hello| peer_hello.list_hosts().sorted().eq(hello.list_hosts().sorted()))
        };
        let find_peer_id = || self.members.iter().filter(has_same_hosts).find_map(|peer| get_local_id(peer));
        get_local_id(member).or_else(|| hello.is_in_config().then(|| find_peer_id().unwrap_or(EMPTY_IDENTITY)))
    }

    /// Groups the members by reported primary and set id. Each group starts with its primary, if that responded.
    pub fn list_sides(&self) -> Vec<Vec<&'a MongoMember>> {
        let members_with_leader = self.members.iter().copied().filter(|member| member.get_leader_id().is_some());
        let sides = members_with_leader
            .sorted_by_key(|member| !member.is_leader())
            .into_group_map_by(|member| (member.get_leader_id(), self.get_set_id(member)));
        sides.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)).map(|(_, members)| members).collect()
    }

    /// Returns the entry for `member` from the largest config that lists it.
    pub fn find_member_config(&self, member: &'a MongoMember) -> Option<&'a MongoMemberConfig> {
        let configs = self
            .members
            .iter()
            .filter_map(|other| other.get_config())
            .sorted_by_key(|config| std::cmp::Reverse(config.members.len()));
        let host = member.get_host();
        configs.into_iter().find_map(|config| config.find_member(&host))
    }

    /// Whether `member` is an unresponsive discovered address of a member that responded at another address.
    pub fn is_redundant_address(&self, member: &MongoMember) -> bool {
        !member.target.is_user_supplied && member.get_hello().is_none() && self.find_member(&member.get_id()).is_some()
    }

    pub fn list_undiscovered_hosts(&self) -> Vec<(Endpoint, String)> {
        let advertisers =
            self.members.iter().chain(self.other_endpoints.iter().filter(|member| member.is_shared_address()));
        let advertised_hosts = advertisers.flat_map(|member| {
            let config_hosts = member
                .get_config()
                .into_iter()
                .flat_map(|config| &config.members)
                .map(|member_config| &member_config.host);
            let hello_hosts = member.get_hello().into_iter().flat_map(|hello| hello.list_hosts().chain(&hello.primary));
            config_hosts.chain(hello_hosts).map(|host| (&member.target.endpoint, host))
        });
        let is_known_host = |host: &str| {
            let has_responded = self.members.iter().any(|member| member.get_host().eq_ignore_ascii_case(host));
            has_responded
                || self.other_endpoints.iter().any(|member| {
                    member.target.cached_profile.is_some() && member.get_host().eq_ignore_ascii_case(host)
                })
        };
        advertised_hosts
            .unique_by(|(_, host)| *host)
            .filter(|(_, host)| !is_known_host(host))
            .map(|(advertiser, host)| (advertiser.clone(), self.get_client_host(host)))
            .collect()
    }
}
