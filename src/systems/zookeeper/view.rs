//! Builds the `ClusterView`, with one node per server, from the responses of one poll.

use super::{
    CLIENT_PORT,
    facts::{self, ZkFacts},
    findings,
    leader_map::{ZkLeaderMap, ZkResolvedLeader},
    oracle::{ZkOracleQuorum, assess_oracle_quorum},
    reader::{ZkReader, ZkServer},
    replicas,
    replies::{ZkMode, ZkStats},
    server_index::{ZkServerIndex, get_node_id},
};
use crate::{
    model::view::{
        ClusterNode, ClusterView, DatasetDescriptor, EMPTY_IDENTITY, NodeDataStats, NodeId, NodeProfile, NodeStatus,
        NodeView, ProductInfo, QuorumClause, QuorumRule, SystemFacts as _,
    },
    systems::common::format_product_title,
};
use itertools::Itertools;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub fn build_cluster_view(reader: &ZkReader) -> ClusterView {
    let servers = ZkServerIndex::new(&reader.endpoints);
    let leader_map = ZkLeaderMap::new(&servers);
    let builder = ZkViewBuilder { servers: &servers, leader_map: &leader_map, has_oracle: reader.has_oracle };
    let facts = facts::collect_facts(&servers);
    let title = format_product_title("ZooKeeper", facts.iter().filter_map(|facts| facts.version.as_ref()));
    let server_nodes =
        servers.distinct_servers.iter().zip(facts).filter_map(|(server, facts)| builder.build_node(server, facts));
    let mut cluster_view = ClusterView {
        product: ProductInfo { system_name: "zookeeper", title, record_label: "znodes", term_label: "epoch" },
        nodes: server_nodes
            .chain(servers.shared_endpoints.iter().map(|server| build_balancer_node(server)))
            .sorted_by_key(|node| node.address.clone())
            .collect(),
        ..ClusterView::default()
    };
    replicas::compare_replicas(&servers, &leader_map, &mut cluster_view);
    findings::add_findings(reader, &servers, &leader_map, &mut cluster_view);
    cluster_view
}

fn build_balancer_node(server: &ZkServer) -> ClusterNode {
    ClusterNode {
        exchange_indices: server.responses.exchange_indices.clone(),
        ..server.build_shared_node::<ZkFacts>("more than one server responds at this address")
    }
}

pub struct ZkViewBuilder<'a, 'b> {
    pub servers: &'b ZkServerIndex<'a>,
    pub leader_map: &'b ZkLeaderMap<'a>,
    pub has_oracle: Option<bool>,
}

impl<'a> ZkViewBuilder<'a, '_> {
    fn build_node(&self, server: &'a ZkServer, facts: ZkFacts) -> Option<ClusterNode> {
        let cached_profile = server.target.cached_profile.as_ref();
        let can_vote = match server.get_stats().map(|stats| stats.mode) {
            Some(ZkMode::Observer) => Some(false),
            Some(ZkMode::Leader | ZkMode::Follower | ZkMode::Standalone) => Some(true),
            _ if facts.full_list_id.is_some() => Some(!facts.is_observer),
            _ => cached_profile.and_then(|profile| profile.can_vote),
        };
        let profile = NodeProfile {
            name: server.get_name(CLIENT_PORT),
            id: Some(get_node_id(server)),
            data_directory_id: None,
            can_vote,
            // A standalone server that the full list declares an observer cannot lead once it has that list.
            can_lead: can_vote != Some(false) && !facts.is_observer,
            zone: cached_profile.and_then(|profile| profile.zone.clone()),
            facts: facts.into_map(),
        };
        if !server.has_responded() {
            return Some(server.build_unresponsive_node(profile, server.get_error()?));
        }
        let aliases = self.servers.aliases.iter().filter(|(owner, _)| owner.get_address() == server.get_address());
        Some(ClusterNode {
            aliases: aliases.map(|(_, alias)| (*alias).clone()).collect(),
            latency_ms: server.responses.latency_ms,
            exchange_indices: server.responses.exchange_indices.clone(),
            view: Some(
                server.get_stats().map_or_else(build_leaderless_view, |stats| self.build_node_view(server, stats)),
            ),
            ..server.build_node(profile, NodeStatus::Responded)
        })
    }

    fn build_node_view(&self, server: &'a ZkServer, stats: &ZkStats) -> NodeView {
        let leader = self.leader_map.get_leader_id(server);
        let leader_epoch = match self.leader_map.get_leader(server) {
            Some(ZkResolvedLeader::Server(leader)) => leader.get_stats().map(|stats| stats.zxid.get_epoch()),
            _ => None,
        };
        let quorum = self.build_quorum(server, stats);
        let is_quorum_assumed = stats.mode != ZkMode::Standalone && server.get_server_list().is_none();
        let root_dataset =
            (stats.znode_count > 0).then(|| ("/".into(), DatasetDescriptor { name: "/".into(), created_at_ms: None }));
        let data_size = server.get_monitor().and_then(|monitor| monitor.approximate_data_size).unwrap_or_default();
        let listed_members =
            self.servers.get_listed_members(server).filter(|_| server.has_complete_list()).into_iter().flatten();
        let get_name = |server_id, listed_server: &Option<&ZkServer>| {
            listed_server
                .map_or_else(|| format!("server.{server_id}"), |listed_server| listed_server.get_name(CLIENT_PORT))
        };
        NodeView {
            identity: Some(EMPTY_IDENTITY.into()),
            term: Some(leader_epoch.unwrap_or(stats.zxid.get_epoch())),
            voter_set_id: quorum.as_ref().map(|quorum_rule| quorum_rule.list_voters().iter().map(|id| &id.0).join(" ")),
            members: Arc::new(
                listed_members
                    .map(|(server_id, listed_server)| {
                        (self.servers.resolve_node_id(server, *server_id), get_name(server_id, listed_server))
                    })
                    .collect(),
            ),
            peer_reachability: leader
                .as_ref()
                .zip(quorum.as_ref())
                .map(|(leader, quorum_rule)| self.infer_links(server, leader, quorum_rule))
                .unwrap_or_default(),
            expected_voter_count: server
                .get_monitor()
                .and_then(|monitor| {
                    monitor.quorum_size.or(monitor.synced_followers.map(|count| count.saturating_add(1)))
                })
                .unwrap_or(0),
            // A majority of the polled voters is not the forced side, whatever its own list is.
            is_forced: (!is_quorum_assumed || leader.as_ref().is_some_and(|leader| self.can_have_majority(leader)))
                .then(|| self.has_truncated_list(server, stats)),
            partition_key: Some(if stats.mode == ZkMode::ReadOnly { "read-only" } else { "unplaced" }.into()),
            is_history_unknown: leader.is_none(),
            datasets: Some(Arc::new(root_dataset.into_iter().collect())),
            data_stats: Some(NodeDataStats {
                record_counts: [("/".into(), stats.znode_count)].into(),

                // Not the zxid, which also changes whenever a session opens or closes.
                fingerprint: format!("{}/{data_size}", stats.znode_count),
                ..NodeDataStats::default()
            }),
            leader,
            quorum,
            is_quorum_assumed,
            ..NodeView::default()
        }
    }

    /// Without a server list, assumes that the polled servers are the voters, if the leader can have a majority
    /// or may be stale. Any other leader is assumed to have a shorter list.
    pub fn build_quorum(&self, server: &ZkServer, stats: &ZkStats) -> Option<QuorumRule> {
        if stats.mode == ZkMode::Standalone || self.get_oracle_quorum(server) == Some(ZkOracleQuorum::Granted) {
            return Some(QuorumClause::from_majority([get_node_id(server)].into()).into());
        }
        if let Some(server_list) = server.get_server_list() {
            return Some(server_list.build_quorum(|server_id| self.servers.resolve_node_id(server, server_id)));
        }
        let leader = self.leader_map.get_leader_id(server)?;
        Some(if self.can_have_majority(&leader) || self.may_be_stale(server) {
            QuorumClause::from_majority(self.list_polled_voters()).into()
        } else {
            let followers = self.leader_map.list_followers(self.servers, &leader).map(get_node_id);
            QuorumClause::from_threshold(1, followers.collect()).into()
        })
    }

    /// Whether the followers of `leader` can be a majority of the polled voters. A server whose leader is unknown counts
    /// too, unless it is confirmed to be stopped or the known followers account for the leader's `synced_followers`.
    pub fn can_have_majority(&self, leader: &NodeId) -> bool {
        let followers = self.leader_map.list_followers(self.servers, leader).collect_vec();
        let is_unobserved = |server: &&&ZkServer| {
            !server.has_responded() && !server.target.is_confirmed_down
                || matches!(self.leader_map.get_leader(server), Some(ZkResolvedLeader::Ambiguous))
        };
        let unobserved_count = self.servers.distinct_servers.iter().filter(is_unobserved).count();
        let is_in_mode = |server: &ZkServer, mode| server.get_stats().is_some_and(|stats| stats.mode == mode);
        let responding_count = followers.iter().filter(|server| is_in_mode(server, ZkMode::Follower)).count();
        let unobserved_follower_count = followers
            .iter()
            .find(|server| is_in_mode(server, ZkMode::Leader))
            .and_then(|leader| leader.get_monitor()?.synced_followers)
            .map_or(unobserved_count, |synced_count| {
                synced_count.saturating_sub(responding_count).min(unobserved_count)
            });
        QuorumRule::from(QuorumClause::from_majority(self.list_polled_voters()))
            .is_satisfied(|id| followers.iter().any(|server| get_node_id(server) == *id), unobserved_follower_count)
    }

    /// Whether a majority may have replaced the leader of `server` in a later epoch, and that leader is not committing.
    fn may_be_stale(&self, server: &ZkServer) -> bool {
        let Some(ZkResolvedLeader::Server(leader)) = self.leader_map.get_leader(server) else { return false };
        let get_leader_epoch = |server: &ZkServer| {
            server.get_stats().filter(|stats| stats.mode == ZkMode::Leader).map(|stats| stats.zxid.get_epoch())
        };
        let is_successor = |other: &ZkServer| {
            get_leader_epoch(leader)
                .zip(get_leader_epoch(other))
                .is_some_and(|(epoch, other_epoch)| epoch < other_epoch)
                && self.can_have_majority(&get_node_id(other))
        };
        !leader.has_advanced_zxid() && self.servers.list_responding_servers().any(is_successor)
    }

    pub fn get_oracle_quorum(&self, server: &ZkServer) -> Option<ZkOracleQuorum> {
        assess_oracle_quorum(self.servers, self.leader_map, server, self.has_oracle)
    }

    pub fn list_polled_voters(&self) -> BTreeSet<NodeId> {
        let can_vote = |server: &&&ZkServer| match (server.get_stats(), &server.target.cached_profile) {
            (Some(stats), _) => stats.mode != ZkMode::Observer,
            (None, cached_profile) => cached_profile.as_ref().is_none_or(|profile| profile.can_vote != Some(false)),
        };
        self.servers.distinct_servers.iter().filter(can_vote).map(|server| get_node_id(server)).collect()
    }

    /// Infers links to unresponsive servers from each follower's leader and the leader's `synced_followers`. Both
    /// lag a network partition by `syncLimit`, so they apply only if the leader and responding followers are a quorum.
    fn infer_links(&self, server: &ZkServer, leader: &NodeId, quorum_rule: &QuorumRule) -> BTreeMap<NodeId, bool> {
        let followers = self.leader_map.list_followers(self.servers, leader).collect_vec();
        let is_follower = |id: &NodeId| id == leader || followers.iter().any(|server| get_node_id(server) == *id);
        let unresponsive_ids =
            self.servers.distinct_servers.iter().filter(|other| !other.has_responded()).map(|other| get_node_id(other));
        let unresponsive_ids = unresponsive_ids.filter(|id| quorum_rule.list_voters().contains(id)).collect_vec();
        if !quorum_rule.is_satisfied(is_follower, 0) {
            return BTreeMap::new();
        }
        if get_node_id(server) != *leader {
            return unresponsive_ids.into_iter().filter(|id| id == leader).map(|id| (id, true)).collect();
        }
        let responding_count = followers
            .iter()
            .filter(|other| other.get_stats().is_some_and(|stats| stats.mode == ZkMode::Follower))
            .count();
        match server.get_monitor().and_then(|monitor| monitor.synced_followers) {
            Some(synced_count) if synced_count == responding_count + unresponsive_ids.len() => {
                unresponsive_ids.into_iter().map(|id| (id, true)).collect()
            }
            _ => BTreeMap::new(),
        }
    }

    /// Whether `server` omits from its list a server that lists it and has a different leader.
    fn has_truncated_list(&self, server: &ZkServer, stats: &ZkStats) -> bool {
        let has_other_leader =
            |other: &&ZkServer| self.leader_map.get_leader_id(other) != self.leader_map.get_leader_id(server);
        let is_server_omitted = |other: &ZkServer| {
            stats.mode == ZkMode::Standalone
                || self.servers.is_listed_by(server, other) == Some(false) && server.has_complete_list()
        };
        self.servers
            .list_responding_servers()
            .filter(has_other_leader)
            .any(|other| self.servers.is_listed_by(other, server) == Some(true) && is_server_omitted(other))
    }
}

fn build_leaderless_view() -> NodeView {
    NodeView { partition_key: Some("looking".into()), is_history_unknown: true, ..NodeView::default() }
}
