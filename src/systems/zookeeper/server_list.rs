//! A server list: the `server.N`, `group.N` and `weight.N` lines of a configuration.

use crate::model::{
    address::Address,
    view::{NodeId, QuorumClause, QuorumRule, VoterWeights},
};
use itertools::Itertools;
use std::collections::{BTreeMap, BTreeSet};

pub type ZkServerId = u64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ZkServerList {
    pub servers: BTreeMap<ZkServerId, ZkServerEntry>,
    groups: BTreeMap<u64, Vec<ZkServerId>>,
    weights: BTreeMap<ZkServerId, u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ZkServerEntry {
    /// Each host with its quorum port and its election port; from 3.6 there can be several.
    pub peer_addresses: Vec<(Address, u16)>,
    pub is_observer: bool,
    pub client_address: Option<Address>,
}

impl ZkServerEntry {
    /// `host:2888:3888|other:2888:3888:observer;0.0.0.0:2181`
    pub fn parse_entry(text: &str) -> Option<Self> {
        let (peer_addresses, client_address) = text.split_once(';').unwrap_or((text, ""));
        let is_observer = peer_addresses.ends_with(":observer");
        let peer_addresses = peer_addresses.trim_end_matches(":observer").trim_end_matches(":participant");
        let parse_peer = |text: &str| {
            let (quorum_address, election_port) = text.rsplit_once(':')?;
            Some((quorum_address.parse().ok()?, election_port.parse().ok()?))
        };
        let peer_addresses = peer_addresses.split('|').map(parse_peer).collect::<Option<_>>()?;
        let client_address =
            client_address.parse().ok().or_else(|| Address::new("0.0.0.0", client_address.parse().ok()?).ok());
        Some(Self { peer_addresses, is_observer, client_address })
    }

    pub fn is_on_host(&self, address: &Address) -> bool {
        self.list_hosts().any(|peer| peer.format_host() == address.format_host())
    }

    /// Omits wildcard bind addresses, which a server may use in its own entry and which identify no host.
    pub fn list_hosts(&self) -> impl Iterator<Item = &Address> {
        self.peer_addresses
            .iter()
            .map(|(peer, _)| peer)
            .filter(|peer| !["0.0.0.0", "::"].contains(&peer.format_host().as_str()))
    }

    pub fn format_line(&self, id: ZkServerId) -> String {
        let peer_addresses = self
            .peer_addresses
            .iter()
            .map(|(quorum_address, election_port)| format!("{quorum_address}:{election_port}"))
            .join("|");
        let client_address =
            self.client_address.as_ref().map(|client_address| format!(";{client_address}")).unwrap_or_default();
        format!("server.{id}={peer_addresses}{}{client_address}", if self.is_observer { ":observer" } else { "" })
    }
}

impl ZkServerList {
    /// Ignores every line that is not a valid `server.N`, `group.N` or `weight.N` setting.
    pub fn from_lines<'a>(lines: impl IntoIterator<Item = &'a str>) -> Self {
        let mut server_list = Self::default();
        for line in lines {
            let Some((kind, id, value)) = line.split_once('=').and_then(|(key, value)| {
                let (kind, id) = key.split_once('.')?;
                Some((kind, id.parse().ok()?, value.trim()))
            }) else {
                continue;
            };
            match kind {
                "server" => server_list.servers.extend(ZkServerEntry::parse_entry(value).map(|server| (id, server))),
                "group" => drop(server_list.groups.insert(id, value.split(':').flat_map(str::parse).collect())),
                "weight" => server_list.weights.extend(value.parse().map(|weight| (id, weight))),
                _ => {}
            }
        }
        server_list
    }

    pub fn format_lines(&self) -> Vec<String> {
        let servers = self.servers.iter().map(|(id, server)| server.format_line(*id));
        let groups = self.groups.iter().map(|(id, servers)| format!("group.{id}={}", servers.iter().join(":")));
        servers.chain(groups).chain(self.weights.iter().map(|(id, weight)| format!("weight.{id}={weight}"))).collect()
    }

    pub fn list_voters(&self) -> BTreeSet<ZkServerId> {
        self.servers.iter().filter(|(_, server)| !server.is_observer).map(|(id, _)| *id).collect()
    }

    pub fn build_quorum(&self, to_node_id: impl Fn(ZkServerId) -> NodeId) -> QuorumRule {
        let voters = self.list_voters();
        if self.groups.is_empty() {
            return QuorumClause::from_majority(voters.into_iter().map(to_node_id).collect()).into();
        }
        let get_weights = |group: &Vec<ZkServerId>| -> VoterWeights {
            let members = group.iter().filter(|id| voters.contains(id));
            members.map(|id| (to_node_id(*id), self.weights.get(id).copied().unwrap_or(1))).collect()
        };
        QuorumClause::from_weights(self.groups.values().map(get_weights).collect()).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_trips_every_server_line_format() {
        let lines = [
            "server.1=a:2888:3888",
            "server.2=[::2]:2888:3888:observer;0.0.0.0:2182",
            "server.3=c:2888:3888|d:2889:3889",
            "group.1=1:3",
            "weight.1=2",
        ];
        assert_eq!(ZkServerList::from_lines(lines).format_lines(), lines);
        let server_list =
            ZkServerList::from_lines(["server.1=a:2888:3888:participant;2181", "server.x=a", "version=0"]);
        assert_eq!(server_list.format_lines(), ["server.1=a:2888:3888;0.0.0.0:2181"]);
    }
}
