//! Detects a two-voter leader that commits alone, which `oraclePath` allows from 3.8. No response reports that setting.

use super::{
    capabilities::ZkCapability,
    leader_map::ZkLeaderMap,
    reader::ZkServer,
    replies::ZkMode,
    server_index::{ZkServerIndex, get_node_id},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZkOracleQuorum {
    /// The leader commits without the other voter.
    Granted,
    /// The leader either commits alone or is about to step down.
    Possible,
}

/// Returns `None` if the normal majority rule applies. `has_oracle` is the value of the `oracle` URL option.
pub fn assess_oracle_quorum<'a>(
    servers: &ZkServerIndex<'a>,
    leader_map: &ZkLeaderMap<'a>,
    leader: &ZkServer,
    has_oracle: Option<bool>,
) -> Option<ZkOracleQuorum> {
    let stats = leader
        .get_stats()
        .filter(|stats| stats.mode == ZkMode::Leader && !leader.lacks_capability(ZkCapability::OracleQuorum))?;
    let voter_ids = leader.get_server_list()?.list_voters();
    if voter_ids.len() != 2 {
        return None;
    }
    let peer = servers
        .get_listed_members(leader)?
        .iter()
        .filter(|(id, _)| voter_ids.contains(id))
        .filter_map(|(_, server)| *server)
        .find(|server| server.get_address() != leader.get_address() && server.has_responded());
    let synced_follower_count = leader.get_monitor().and_then(|monitor| monitor.synced_followers);
    let is_isolated = match peer {
        Some(peer) => leader_map.get_leader_id(peer) != Some(get_node_id(leader)),
        None => synced_follower_count == Some(0),
    };
    if !is_isolated {
        return None;
    }
    // A majority of two would have needed the vote of the peer, which still leads an earlier epoch.
    let is_elected_without_peer = peer
        .filter(|peer| peer.get_server_list() == leader.get_server_list())
        .and_then(ZkServer::get_stats)
        .is_some_and(|peer_stats| {
            peer_stats.mode == ZkMode::Leader && peer_stats.zxid.get_epoch() < stats.zxid.get_epoch()
        });
    // A leader with no synced follower steps down within a tick unless its oracle grants the quorum.
    let is_oracle_declared =
        has_oracle == Some(true) && synced_follower_count.is_none_or(|follower_count| follower_count == 0);
    if leader.has_advanced_zxid() || is_elected_without_peer || is_oracle_declared {
        Some(ZkOracleQuorum::Granted)
    } else {
        (has_oracle != Some(false)).then_some(ZkOracleQuorum::Possible)
    }
}
