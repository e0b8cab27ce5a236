//! Resolves each follower's leader. Only the AdminServer reports it; otherwise it is inferred from lists and zxids.

use super::{
    reader::ZkServer,
    replies::{ZkMode, ZkStats},
    server_index::{ZkServerIndex, get_node_id},
};
use crate::model::{address::Address, view::NodeId};
use itertools::Itertools;
use std::collections::{BTreeMap, BTreeSet};

pub enum ZkResolvedLeader<'a> {
    Server(&'a ZkServer),
    /// The leader is unresponsive and could be any of several servers.
    Unobserved(NodeId),
    /// More than one server could be the leader.
    Ambiguous,
}

pub struct ZkLeaderMap<'a> {
    resolved_leaders: BTreeMap<&'a Address, ZkResolvedLeader<'a>>,
    /// The followers whose inferred leader is uncertain enough to justify an AdminServer request.
    uncertain_followers: BTreeSet<&'a Address>,
}

fn get_synced_follower_count(leader: &ZkServer) -> Option<usize> {
    leader.get_monitor()?.synced_followers
}

impl<'a> ZkLeaderMap<'a> {
    pub fn new(servers: &ZkServerIndex<'a>) -> Self {
        let list_serving_servers =
            || servers.list_responding_servers().filter_map(|server| Some((server, server.get_stats()?)));
        let leaders = list_serving_servers().filter(|(_, stats)| stats.mode == ZkMode::Leader).collect_vec();
        let mut leader_map = Self { resolved_leaders: BTreeMap::new(), uncertain_followers: BTreeSet::new() };
        leader_map.resolved_leaders.extend(
            list_serving_servers()
                .filter(|(_, stats)| stats.is_leader())
                .map(|(server, _)| (server.get_address(), ZkResolvedLeader::Server(server))),
        );
        let mut unresolved_followers = Vec::new();
        for (server, stats) in list_serving_servers().filter(|(_, stats)| stats.is_following()) {
            let reported_leader =
                server.get_leader_id().and_then(|id| *servers.get_listed_members(server)?.get(&id)?);
            let is_leader_listed =
                |(leader, _): &&(&ZkServer, &ZkStats)| servers.is_listed_by(server, leader) != Some(false);
            let find_leader_by_id = || {
                leaders
                    .iter()
                    .filter(is_leader_listed)
                    .map(|(leader, _)| *leader)
                    .filter(|leader| leader.get_id().is_some() && leader.get_id() == server.get_leader_id())
                    .exactly_one()
                    .ok()
            };
            match reported_leader.or_else(find_leader_by_id) {
                Some(leader) => {
                    drop(leader_map.resolved_leaders.insert(server.get_address(), ZkResolvedLeader::Server(leader)))
                }
                None => unresolved_followers.push((
                    server,
                    stats,
                    leaders.iter().filter(is_leader_listed).copied().collect_vec(),
                )),
            }
        }
        // Resolve the followers with one candidate first, so that they count against that leader's `synced_followers`.
        let is_epoch_compatible = |stats: &ZkStats, (_, leader_stats): &(&ZkServer, &ZkStats)| {
            // A follower reports the previous epoch until the new leader's first transaction.
            stats.zxid.get_epoch() == leader_stats.zxid.get_epoch()
                || stats.zxid < leader_stats.zxid && leader_stats.zxid.get_counter() == 0
        };
        unresolved_followers.sort_by_key(|(_, stats, leaders)| {
            leaders.iter().filter(|leader| is_epoch_compatible(stats, leader)).count().wrapping_sub(1)
        });
        for (server, stats, leaders) in unresolved_followers {
            let has_unmatched_follower = |(leader, _): &(&ZkServer, &ZkStats)| {
                stats.mode == ZkMode::Observer
                    || get_synced_follower_count(leader)
                        .is_none_or(|synced_count| leader_map.count_followers(leader) < synced_count)
            };
            let candidates = leaders.iter().filter(|leader| is_epoch_compatible(stats, leader)).collect_vec();
            let select_unique_leader = |predicate: &dyn Fn(&(&ZkServer, &ZkStats)) -> bool| {
                candidates.iter().filter(|leader| predicate(leader)).exactly_one().ok().map(|(leader, _)| *leader)
            };
            let matched_leader = select_unique_leader(&|_| true)
                .or_else(|| select_unique_leader(&|(leader, _)| servers.is_listed_by(leader, server) != Some(false)))
                .or_else(|| select_unique_leader(&has_unmatched_follower))
                .or_else(|| {
                    select_unique_leader(&|(_, leader_stats)| {
                        leader_stats.zxid.get_counter() > 0
                            && (leader_stats.zxid, leader_stats.znode_count) == (stats.zxid, stats.znode_count)
                    })
                });
            // If the only leader counts fewer followers than responded, one at an old epoch may follow another leader.
            let is_leader_uncertain = |leader: &ZkServer| {
                let follower_count = list_serving_servers().filter(|(_, stats)| stats.mode == ZkMode::Follower).count();
                matches!(leaders.as_slice(), [(_, leader_stats)] if leader_stats.zxid.get_epoch() != stats.zxid.get_epoch())
                    && get_synced_follower_count(leader).is_some_and(|synced_count| synced_count < follower_count)
                    && servers.distinct_servers.iter().any(|other| !other.has_responded())
            };
            let resolved_leader = match matched_leader {
                Some(leader) if is_leader_uncertain(leader) => ZkResolvedLeader::Ambiguous,
                Some(leader) => ZkResolvedLeader::Server(leader),
                None if !candidates.is_empty() => ZkResolvedLeader::Ambiguous,
                None => resolve_epoch_mismatch(
                    servers,
                    server,
                    stats,
                    leaders.iter().find(|leader| stats.zxid < leader.1.zxid && has_unmatched_follower(leader)),
                ),
            };
            let is_leader_unambiguous = matches!(resolved_leader, ZkResolvedLeader::Server(leader) if leader.has_responded())
                && candidates.len() == 1;
            leader_map.uncertain_followers.extend((!is_leader_unambiguous).then_some(server.get_address()));
            leader_map.resolved_leaders.insert(server.get_address(), resolved_leader);
        }
        leader_map
    }

    pub fn get_leader(&self, server: &ZkServer) -> Option<&ZkResolvedLeader<'a>> {
        self.resolved_leaders.get(server.get_address())
    }

    pub fn get_leader_id(&self, server: &ZkServer) -> Option<NodeId> {
        match self.get_leader(server)? {
            ZkResolvedLeader::Server(leader) => Some(get_node_id(leader)),
            ZkResolvedLeader::Unobserved(id) => Some(id.clone()),
            ZkResolvedLeader::Ambiguous => None,
        }
    }

    pub fn is_leader_uncertain(&self, address: &Address) -> bool {
        self.uncertain_followers.contains(address)
    }

    /// Lists the responding servers whose leader is `leader`, including the leader itself.
    pub fn list_followers<'b>(
        &'b self,
        servers: &'b ZkServerIndex<'a>,
        leader: &'b NodeId,
    ) -> impl Iterator<Item = &'a ZkServer> + Clone + 'b {
        servers.list_responding_servers().filter(move |server| self.get_leader_id(server).as_ref() == Some(leader))
    }

    fn count_followers(&self, leader: &ZkServer) -> usize {
        let is_follower = |(address, leader_entry): &(&&Address, &ZkResolvedLeader)| matches!(leader_entry, ZkResolvedLeader::Server(resolved_leader) if resolved_leader.get_address() == leader.get_address() && **address != leader.get_address());
        self.resolved_leaders.iter().filter(is_follower).count()
    }
}

/// Handles a follower whose epoch matches no responding leader: its leader is unresponsive, or it lags a newer leader.
fn resolve_epoch_mismatch<'a>(
    servers: &ZkServerIndex<'a>,
    server: &ZkServer,
    stats: &ZkStats,
    newer_leader: Option<&(&'a ZkServer, &ZkStats)>,
) -> ZkResolvedLeader<'a> {
    let unresponsive_servers = servers
        .distinct_servers
        .iter()
        .filter(|other| !other.has_responded() && servers.is_listed_by(server, other) != Some(false));
    match (unresponsive_servers.at_most_one(), newer_leader) {
        (Ok(Some(leader)), _) => ZkResolvedLeader::Server(leader),
        (Ok(None), Some((leader, _))) => ZkResolvedLeader::Server(leader),
        _ => ZkResolvedLeader::Unobserved(NodeId(format!("that leads epoch {}", stats.zxid.get_epoch()))),
    }
}
