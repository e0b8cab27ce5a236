//! Compares the trees of the servers that follow one leader: by digest, by znode count at one zxid, and by each
//! server's `digest_mismatches_count`.

use super::{
    leader_map::ZkLeaderMap,
    reader::ZkServer,
    replies::{ZkStats, Zxid},
    server_index::{ZkServerIndex, get_node_id},
};
use crate::{
    model::{
        address::Address,
        diagnosis::Finding,
        view::{ClusterView, ReplicaGroup, ReplicaMismatch},
    },
    util::text::format_list,
};
use itertools::Itertools;
use std::collections::BTreeSet;

const TREE_LABEL: &str = "the tree";

/// Groups the responding servers by leader. Each group starts with its leader, if that responded.
fn group_servers_by_leader<'a>(servers: &ZkServerIndex<'a>, leader_map: &ZkLeaderMap<'a>) -> Vec<Vec<&'a ZkServer>> {
    let leaders = servers.list_responding_servers().filter_map(|server| leader_map.get_leader_id(server)).unique();
    let list_members = |leader| {
        leader_map.list_followers(servers, &leader).sorted_by_key(|server| get_node_id(server) != leader).collect()
    };
    leaders.map(list_members).collect()
}

/// Returns the stats of `server` if its first `sample_count` samples are identical.
fn get_stable_stats(server: &ZkServer, sample_count: usize) -> Option<&ZkStats> {
    (0..sample_count).map(|index| server.get_stats_sample(index)?.value.as_ref()).all_equal_value().ok()?
}

/// Returns the largest subset of `members` with stable stats at one zxid, each with its znode count.
fn list_samples_at_same_zxid<'a>(members: &[&'a ZkServer], sample_count: usize) -> Vec<(&'a ZkServer, u64)> {
    // Before an epoch's first transaction, every follower has the leader's data, whatever zxid it reports.
    let new_epoch_stats = members
        .first()
        .and_then(|leader| get_stable_stats(leader, sample_count))
        .filter(|stats| stats.is_leader() && stats.zxid.get_counter() == 0);
    let get_position = |stats: &ZkStats| match new_epoch_stats {
        Some(leader_stats) if stats.zxid < leader_stats.zxid => leader_stats.zxid,
        _ => stats.zxid,
    };
    let samples = members.iter().filter_map(|&server| {
        get_stable_stats(server, sample_count).map(|stats| (get_position(stats), (server, stats.znode_count)))
    });
    samples
        .into_group_map()
        .into_iter()
        .max_by_key(|(zxid, samples_at_zxid)| (samples_at_zxid.len(), *zxid))
        .map(|(_, samples_at_zxid)| samples_at_zxid)
        .unwrap_or_default()
}

/// Lists the servers whose znode counts differ at one zxid. A third sample must confirm the mismatch.
pub fn list_mismatch_candidates(servers: &ZkServerIndex, leader_map: &ZkLeaderMap) -> BTreeSet<Address> {
    let zxid_groups =
        group_servers_by_leader(servers, leader_map).into_iter().map(|members| list_samples_at_same_zxid(&members, 2));
    let mismatched_groups =
        zxid_groups.filter(|samples_at_zxid| !samples_at_zxid.iter().map(|(_, znode_count)| znode_count).all_equal());
    mismatched_groups.flatten().map(|(server, _)| server.get_address().clone()).collect()
}

/// Selects the digests at one zxid, preferring a zxid with a mismatch, then the most servers, then the newest.
fn select_digests<'a>(members: &[&'a ZkServer]) -> Option<(Zxid, Vec<(&'a ZkServer, i64)>)> {
    let samples = members.iter().flat_map(|&server| {
        server.get_digests().into_iter().flatten().map(move |(zxid, digest)| (*zxid, (server, *digest)))
    });
    samples.into_group_map().into_iter().filter(|(_, zxid_digests)| zxid_digests.len() > 1).max_by_key(
        |(zxid, zxid_digests)| (!zxid_digests.iter().map(|(_, digest)| digest).all_equal(), zxid_digests.len(), *zxid),
    )
}

fn find_mismatch<T: Eq + std::hash::Hash + Copy>(
    samples: &[(&ZkServer, T)],
    describe_value: impl Fn(T) -> String,
) -> Option<ReplicaMismatch> {
    let build_group = |value: T| ReplicaGroup {
        nodes: samples
            .iter()
            .filter(|(_, actual_value)| *actual_value == value)
            .map(|(server, _)| server.get_address().clone())
            .collect(),
        description: describe_value(value),
    };
    let groups = samples.iter().map(|(_, value)| *value).unique().map(build_group).collect_vec();
    let evidence = samples.iter().flat_map(|(server, _)| server.responses.exchange_indices.clone()).collect();
    (groups.len() > 1).then(|| ReplicaMismatch {
        shard_label: TREE_LABEL.into(),
        groups,
        exchange_indices: evidence,
        is_from_cached_stats: false,
    })
}

pub fn compare_replicas(servers: &ZkServerIndex, leader_map: &ZkLeaderMap, view: &mut ClusterView) {
    for members in group_servers_by_leader(servers, leader_map).into_iter().filter(|members| members.len() > 1) {
        let digests = select_digests(&members);
        let digest_mismatch = digests
            .as_ref()
            .and_then(|(zxid, samples)| find_mismatch(samples, |digest| format!("digest {digest} at zxid {zxid}")));
        let confirmed_samples = list_samples_at_same_zxid(&members, 3);
        let size_mismatch = confirmed_samples.first().and_then(|(server, _)| server.get_stats()).and_then(|stats| {
            find_mismatch(&confirmed_samples, |znode_count| format!("{znode_count} znodes at zxid {}", stats.zxid))
        });
        // Servers retain only every 128th digest, so equal digests may predate a fork and do not prove equal trees.
        let has_equal_digests =
            digest_mismatch.is_none() && digests.is_some_and(|(_, samples)| samples.len() == members.len());
        let mismatch_flags = members
            .iter()
            .filter_map(|&server| Some((server, server.get_monitor()?.digest_mismatches_count? > 0)))
            .collect_vec();
        // The counter may refer to an earlier leader, and resets only on a restart.
        let has_leader_mismatches = mismatch_flags.first().is_some_and(|(_, has_mismatches)| *has_mismatches);
        let counter_mismatch = find_mismatch(&mismatch_flags, |has_mismatches| {
            if has_mismatches { "digest mismatches" } else { "the leader's digest" }.into()
        })
        .filter(|_| !has_equal_digests && !has_leader_mismatches)
        .map(|mismatch| ReplicaMismatch { is_from_cached_stats: true, ..mismatch });
        let mismatches = [digest_mismatch, size_mismatch, counter_mismatch].into_iter().flatten();
        // Report the mismatch that covers the most servers. On a tie, the first is the strongest evidence.
        let count_nodes =
            |mismatch: &ReplicaMismatch| mismatch.groups.iter().map(|group| group.nodes.len()).sum::<usize>();
        let samples_at_zxid = list_samples_at_same_zxid(&members, 2);
        if let Some(mismatch) = mismatches.min_by_key(|mismatch| std::cmp::Reverse(count_nodes(mismatch))) {
            view.data_check.mismatches.push(mismatch);
        } else if mismatch_flags.iter().any(|(_, has_mismatches)| *has_mismatches) {
            view.findings.push(build_past_mismatch_finding(&mismatch_flags));
            view.data_check.unchecked_count += 1;
        } else if has_equal_digests
            || samples_at_zxid.len() == members.len()
                && samples_at_zxid.iter().map(|(_, znode_count)| znode_count).all_equal()
        {
            view.data_check.equal_count += 1;
        } else {
            view.data_check.unchecked_count += 1;
        }
    }
}

fn build_past_mismatch_finding(mismatch_flags: &[(&ZkServer, bool)]) -> Finding {
    let servers = mismatch_flags.iter().filter(|(_, has_mismatches)| *has_mismatches).map(|(server, _)| *server);
    let message = format!(
        "{} counted digest mismatches, perhaps under an earlier leader, and it is unknown whether the trees differ now.",
        format_list(servers.clone().map(|server| server.get_name(super::CLIENT_PORT)))
    );
    Finding::new_pending_comparison("digest-mismatches", message)
        .with_addresses(servers.clone().map(ZkServer::get_address))
        .with_evidence(servers.flat_map(|server| server.responses.exchange_indices.clone()))
}
