//! Maps the polled addresses to etcd members, and detects aliases and cloned members.

use super::{
    CLIENT_PORT, PEER_PORT,
    reader::{EtcdMember, EtcdResponses},
    replies::{EtcdFlags, EtcdId, EtcdMemberConfig, EtcdMemberStatus},
};
use crate::{
    model::{
        address::{Address, Endpoint},
        view::NodeId,
    },
    systems::{
        endpoint_table::EndpointTable,
        response::{get_exchange_index, get_value},
    },
    util::text::truncate_line,
};
use itertools::Itertools;

/// A longer member list is ignored as invalid. Real clusters are far smaller.
const MAX_MEMBER_COUNT: usize = 255;

impl EtcdMember {
    /// Returns the later successful one of the two initial status reads.
    pub fn get_status(&self) -> Option<&EtcdMemberStatus> {
        get_value(&self.responses.status_samples[1]).or(get_value(&self.responses.status_samples[0]))
    }

    pub fn get_id(&self) -> Option<EtcdId> {
        Some(self.get_status()?.header.member_id)
    }

    pub fn get_cluster_id(&self) -> Option<EtcdId> {
        Some(self.get_status()?.header.cluster_id)
    }

    pub fn get_leader(&self) -> Option<EtcdId> {
        self.get_status()?.get_leader()
    }

    pub fn is_leader(&self) -> bool {
        self.get_leader().is_some() && self.get_leader() == self.get_id()
    }

    /// Returns the member list. `None` if it is missing, as on a learner, which rejects the request.
    pub fn get_member_configs(&self) -> Option<&[EtcdMemberConfig]> {
        let configs = get_value(&self.responses.members).map(|member_list| &member_list.members);
        Some(configs.or(get_value(&self.responses.peer_port_members))?.as_slice())
            .filter(|configs| configs.len() <= MAX_MEMBER_COUNT)
    }

    pub fn has_member(&self, other: &Self) -> Option<bool> {
        Some(self.get_member_configs()?.iter().any(|config| Some(config.id) == other.get_id()))
    }

    pub fn list_voters(&self) -> Vec<EtcdId> {
        self.get_member_configs()
            .unwrap_or_default()
            .iter()
            .filter(|config| !config.is_learner)
            .map(|config| config.id)
            .sorted()
            .collect()
    }

    pub fn get_flags(&self) -> Option<&EtcdFlags> {
        get_value(&self.responses.flags)
    }

    pub fn is_shared_endpoint(&self) -> bool {
        self.target.is_load_balancer || self.responses.responding_ids.len() > 1
    }

    fn get_local_config(&self) -> Option<&EtcdMemberConfig> {
        self.get_member_configs()?.iter().find(|config| Some(config.id) == self.get_id())
    }

    /// Whether the polled address is one of the member's advertised client URLs.
    pub fn is_direct_endpoint(&self) -> bool {
        self.get_local_config().is_some_and(|config| config.list_client_addresses().contains(self.get_address()))
    }

    /// Whether `self` has removed `other`, which still lists `self`, and retains at most half of `other`'s voters.
    pub fn is_forced_from(&self, other: &Self) -> bool {
        let (local_voters, peer_voters) = (self.list_voters(), other.list_voters());
        let is_asymmetric = self.has_member(other) == Some(false) && other.has_member(self) == Some(true);
        self.get_cluster_id() == other.get_cluster_id()
            && is_asymmetric
            && peer_voters.iter().filter(|id| local_voters.contains(id)).count() * 2 <= peer_voters.len()
    }

    /// Whether a voter returned no member list, so that a removal is indistinguishable from `--force-new-cluster`.
    pub fn is_member_list_missing(&self) -> bool {
        self.get_member_configs().is_none() && self.get_status().is_some_and(|status| !status.is_learner)
    }

    /// Whether bytes arrived from `peer_id` between two reads. The stream can stay "active" for minutes after a
    /// partition.
    pub fn has_traffic_from(&self, peer_id: &NodeId) -> bool {
        let [initial_bytes, current_bytes] =
            self.responses.received_bytes.each_ref().map(|sample| get_value(sample)?.get(peer_id));
        initial_bytes.zip(current_bytes).is_some_and(|(initial_bytes, current_bytes)| current_bytes > initial_bytes)
    }

    /// Cluster and member ids derive from the peer URLs and the cluster token, so they are equal for clones, and for
    /// single-member clusters that were started with the default flags.
    fn has_same_ids(&self, other: &Self) -> bool {
        self.get_id().is_some() && (self.get_cluster_id(), self.get_id()) == (other.get_cluster_id(), other.get_id())
    }

    /// False if any response distinguishes `self` from `other`. Two processes can start within one clock tick, so the
    /// role, voters and flags are compared as well as the start time.
    fn can_be_same_process(&self, other: &Self) -> bool {
        let start_times = get_value(&self.responses.start_time).zip(get_value(&other.responses.start_time));
        self.has_same_ids(other)
            && (self.is_leader(), self.list_voters()) == (other.is_leader(), other.list_voters())
            && start_times.is_none_or(|(local_value, peer_value)| local_value == peer_value)
            && self.get_flags().zip(other.get_flags()).is_none_or(|(local_value, peer_value)| local_value == peer_value)
    }

    pub fn list_evidence(&self) -> Vec<usize> {
        let responses = &self.responses;
        [
            get_exchange_index(&responses.status_samples[0]),
            get_exchange_index(&responses.members),
            get_exchange_index(&responses.raft_metrics),
            get_exchange_index(&responses.peer_port_members),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}

pub struct EtcdCluster<'a> {
    /// One entry per process that returned its status.
    pub members: Vec<&'a EtcdMember>,
    /// Pairs of an entry of `members` and the entry of another address at which the same process responded.
    pub aliases: Vec<(&'a EtcdMember, &'a EtcdMember)>,
    pub unidentified_endpoints: Vec<&'a EtcdMember>,
}

impl<'a> EtcdCluster<'a> {
    pub fn new(endpoints: &'a EndpointTable<EtcdResponses>) -> Self {
        let (responding_members, unidentified_endpoints): (Vec<_>, Vec<_>) =
            endpoints.iter_entries().partition(|member| member.get_status().is_some() && !member.is_shared_endpoint());
        let mut cluster = Self { members: Vec::new(), aliases: Vec::new(), unidentified_endpoints };
        for member in responding_members
            .into_iter()
            .sorted_by_key(|member| (!member.is_direct_endpoint(), !member.target.is_user_supplied))
        {
            match cluster.members.iter().find(|existing_member| existing_member.can_be_same_process(member)) {
                Some(existing_member) => cluster.aliases.push((existing_member, member)),
                None => cluster.members.push(member),
            }
        }
        cluster.members.sort_by_key(|member| member.get_address());
        cluster
    }

    /// Whether another address responds with the cluster id and member id of `member`.
    pub fn has_duplicate_identity(&self, member: &EtcdMember) -> bool {
        let mut responding_members = self.members.iter().chain(self.aliases.iter().map(|(_, alias)| alias));
        responding_members.any(|other| other.get_address() != member.get_address() && other.has_same_ids(member))
    }

    pub fn list_leaders(&self) -> impl Iterator<Item = &'a EtcdMember> + Clone + '_ {
        self.members.iter().copied().filter(|member| member.is_leader())
    }

    pub fn find_leader(&self, member: &EtcdMember) -> Option<&'a EtcdMember> {
        // If several cloned leaders match, prefer `member` itself.
        self.list_leaders()
            .filter(|leader| {
                leader.get_id() == member.get_leader() && leader.get_cluster_id() == member.get_cluster_id()
            })
            .min_by_key(|leader| leader.get_address() != member.get_address())
    }

    /// Lists all membership entries, starting with the leaders' lists, which are the most recent.
    fn list_member_configs(&self) -> impl Iterator<Item = &'a EtcdMemberConfig> + '_ {
        self.list_leaders().chain(self.members.iter().copied()).filter_map(EtcdMember::get_member_configs).flatten()
    }

    pub fn find_member_config(&self, member: &'a EtcdMember) -> Option<&'a EtcdMemberConfig> {
        match member.get_id().filter(|_| !member.is_shared_endpoint()) {
            Some(id) => member.get_local_config().or_else(|| self.list_member_configs().find(|config| config.id == id)),
            None => {
                self.list_member_configs().find(|config| config.list_client_addresses().contains(member.get_address()))
            }
        }
    }

    pub fn get_display_name(&self, member: &'a EtcdMember) -> String {
        let is_clone = |other: &&EtcdMember| other.get_address() != member.get_address() && other.has_same_ids(member);
        let name = self.get_configured_name(member);
        // Commands and salvage directories select a node by its name.
        if self.members.iter().copied().filter(is_clone).any(|other| self.get_configured_name(other) == name) {
            return member.get_name(CLIENT_PORT);
        }
        name
    }

    pub fn get_configured_name(&self, member: &'a EtcdMember) -> String {
        let listed_name = self
            .find_member_config(member)
            .map(|config| truncate_line(&config.name, 100))
            .filter(|name| !name.is_empty());
        listed_name
            .or_else(|| Some(truncate_line(member.get_flags()?.get_value("name")?, 100)))
            .unwrap_or_else(|| member.get_name(CLIENT_PORT))
    }

    fn is_member_responding(&self, id: EtcdId) -> bool {
        self.members.iter().any(|member| member.get_id() == Some(id))
    }

    pub fn has_unresponsive_peer(&self, leader: &EtcdMember) -> bool {
        leader.get_member_configs().unwrap_or_default().iter().any(|config| !self.is_member_responding(config.id))
    }

    /// Whether `member` is a discovered address of a member that responded at another one, such as a port-forward.
    pub fn is_redundant_endpoint(&self, member: &'a EtcdMember) -> bool {
        !member.target.is_user_supplied
            && member.get_status().is_none()
            && self.find_member_config(member).is_some_and(|config| self.is_member_responding(config.id))
    }

    /// Includes the peers in `--initial-cluster`, because after `--force-new-cluster` a member lists only itself.
    pub fn list_undiscovered_endpoints(&self) -> Vec<(Endpoint, Address)> {
        let candidates = self.members.iter().chain(&self.unidentified_endpoints).flat_map(|member| {
            let is_allowed_address = |address: &Address| member.get_address().allows_advertised_address(address);
            let listed_members = member
                .get_member_configs()
                .unwrap_or_default()
                .iter()
                .filter(|config| !self.is_member_responding(config.id));
            let listed_members =
                listed_members.filter_map(move |config| config.list_client_addresses().find(is_allowed_address));
            let local_peer_urls = member.get_local_config().map(|config| &config.peer_urls);
            let initial_peers = member
                .get_flags()
                .filter(|_| member.list_voters().len() == 1)
                .map(EtcdFlags::list_initial_peers)
                .unwrap_or_default();
            let initial_peers = initial_peers.into_iter().filter(move |peer| {
                let url = peer.to_string();
                !local_peer_urls.is_some_and(|local_urls| local_urls.contains(&url))
                    && self.list_member_configs().all(|config| !config.peer_urls.contains(&url))
            });
            let inferred_addresses = initial_peers.filter_map(|peer| {
                Some(peer.address.with_port(peer.address.port.checked_sub(PEER_PORT - CLIENT_PORT)?))
            });
            listed_members.chain(inferred_addresses).map(|address| (member.target.endpoint.clone(), address))
        });
        candidates.collect()
    }
}
