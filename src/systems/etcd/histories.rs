//! Detects divergent member histories, by comparing key hashes and revisions relative to the applied index.

use super::{cluster::EtcdCluster, reader::EtcdMember};
use crate::{
    model::view::{DataCheck, ReplicaGroup, ReplicaMismatch},
    systems::response::{get_exchange_index, get_value},
};
use itertools::Itertools;

/// Hashing reads the whole database, so a larger one is hashed only if the two members report different leaders.
const MAX_DEFAULT_HASH_BYTES: u64 = 128 << 20;

/// Pairs a leader with each member, followers of an unresponsive leader, and leaderless members with different voters.
fn list_comparable_pairs<'a>(cluster: &EtcdCluster<'a>) -> Vec<[&'a EtcdMember; 2]> {
    let is_comparable = |[a, b]: &[&EtcdMember; 2]| {
        a.get_cluster_id() == b.get_cluster_id()
            && (a.is_leader()
                || b.is_leader()
                || a.get_leader().is_some() && a.get_leader() == b.get_leader() && cluster.find_leader(a).is_none()
                || a.get_leader().is_none() && b.get_leader().is_none() && a.list_voters() != b.list_voters())
    };
    cluster.members.iter().copied().array_combinations().filter(is_comparable).collect()
}

pub fn list_hash_targets<'a>(cluster: &EtcdCluster<'a>) -> Vec<(&'a EtcdMember, u64)> {
    let select_targets = |pair: [&'a EtcdMember; 2]| {
        let [a, b] = pair.map(|member| get_value(&member.responses.status_samples[0]));
        let (a, b) = a.zip(b)?;
        let has_same_leader = a.get_leader() == b.get_leader();
        let revision = a.header.revision.min(b.header.revision);
        (!has_same_leader || a.db_size.max(b.db_size) <= MAX_DEFAULT_HASH_BYTES)
            .then(|| pair.map(|member| (member, revision)))
    };
    list_comparable_pairs(cluster).into_iter().filter_map(select_targets).flatten().collect()
}

/// `None` if `a` and `b` have no hashes with the same revision and compact revision.
pub fn has_equal_hashes(a: &EtcdMember, b: &EtcdMember) -> Option<bool> {
    let comparisons = a.responses.hashes.iter().filter_map(|(revision, local_hash)| {
        let (local_hash, peer_hash) = (get_value(local_hash)?, get_value(b.responses.hashes.get(revision)?)?);
        (local_hash.get_compact_revision() == peer_hash.get_compact_revision())
            .then_some(local_hash.hash? == peer_hash.hash?)
    });
    comparisons.min()
}

/// Whether `a`'s revision exceeds `b`'s by more than their applied indices allow (one revision per entry). A status is
/// not atomic, so each value comes from whichever of the two samples minimizes the difference.
fn is_revision_ahead(a: &EtcdMember, b: &EtcdMember, first_sample_index: usize) -> bool {
    let get_samples = |member: &EtcdMember| {
        let [first_sample, second_sample] = [first_sample_index, first_sample_index + 1].map(|sample_index| {
            get_value(&member.responses.status_samples[sample_index])
                .map(|status| (status.header.revision, status.raft_applied_index))
        });
        first_sample.zip(second_sample)
    };
    get_samples(a).zip(get_samples(b)).is_some_and(
        |(((revision, _), (_, applied_index)), ((_, peer_applied_index), (peer_revision, _)))| {
            revision > peer_revision.saturating_add(applied_index.saturating_sub(peer_applied_index))
        },
    )
}

fn has_revision_mismatch(a: &EtcdMember, b: &EtcdMember, first_sample_index: usize) -> bool {
    is_revision_ahead(a, b, first_sample_index) || is_revision_ahead(b, a, first_sample_index)
}

/// Lists the members that need a delayed confirmation read, because their revisions suggest a divergence.
pub fn list_candidate_members<'a>(cluster: &EtcdCluster<'a>) -> Vec<&'a EtcdMember> {
    let pairs = cluster.members.iter().copied().array_combinations();
    pairs
        .filter(|[a, b]| a.get_leader().is_some() && a.get_leader() == b.get_leader() && has_revision_mismatch(a, b, 0))
        .flatten()
        .collect()
}

fn has_different_history(a: &EtcdMember, b: &EtcdMember) -> bool {
    has_equal_hashes(a, b) == Some(false) || has_revision_mismatch(a, b, 0) && has_revision_mismatch(a, b, 1)
}

fn get_revision(member: &EtcdMember) -> u64 {
    member.get_status().map_or(0, |status| status.header.revision)
}

/// Whether `member` has committed writes that `other_member` lacks. A member applies only committed entries.
pub fn has_forked_from(member: &EtcdMember, other_member: &EtcdMember) -> bool {
    has_equal_hashes(member, other_member) == Some(false)
        || other_member.is_forced_from(member) && get_revision(member) > get_revision(other_member)
}

pub fn list_evidence(member: &EtcdMember) -> impl Iterator<Item = usize> {
    let statuses = member.responses.status_samples.iter().filter_map(get_exchange_index);
    member.responses.hashes.values().filter_map(get_exchange_index).chain(statuses)
}

pub fn compare_histories(cluster: &EtcdCluster) -> DataCheck {
    let mut data_check = DataCheck::default();
    // If the leader is unresponsive, its first follower is the reference member.
    let find_reference = |member: &EtcdMember| {
        let has_same_leader = |other_member: &&EtcdMember| {
            (other_member.get_cluster_id(), other_member.get_leader()) == (member.get_cluster_id(), member.get_leader())
        };
        cluster.find_leader(member).or_else(|| cluster.members.iter().copied().find(has_same_leader))
    };
    let list_followers =
        || cluster.members.iter().copied().filter(|member| member.get_leader().is_some() && !member.is_leader());
    for leader in cluster
        .list_leaders()
        .chain(list_followers().filter_map(find_reference))
        .unique_by(|leader| leader.get_address())
    {
        let followers = list_followers()
            .filter(|member| member.get_address() != leader.get_address())
            .filter(|member| {
                find_reference(member)
                    .is_some_and(|reference_member| reference_member.get_address() == leader.get_address())
            })
            .collect_vec();
        let mut groups = vec![vec![leader]];
        for &follower in &followers {
            match groups.iter_mut().find(|group| !group.iter().any(|member| has_different_history(member, follower))) {
                Some(group) => group.push(follower),
                None => groups.push(vec![follower]),
            }
        }
        let build_group = |group: &Vec<&EtcdMember>| {
            let hash = group[0]
                .responses
                .hashes
                .values()
                .rev()
                .find_map(|response| get_value(response)?.hash)
                .map(|hash| format!(" and hash {hash}"));
            ReplicaGroup {
                nodes: group.iter().map(|member| member.get_address().clone()).collect(),
                description: format!("revision {}{}", get_revision(group[0]), hash.unwrap_or_default()),
            }
        };
        if groups.len() > 1 {
            let evidence = groups.iter().flat_map(|group| list_evidence(group[0])).collect();
            data_check.mismatches.push(ReplicaMismatch {
                shard_label: "the keys".into(),
                groups: groups.iter().map(build_group).collect(),
                is_from_cached_stats: false,
                exchange_indices: evidence,
            });
        } else if followers.iter().all(|follower| has_equal_hashes(leader, follower) == Some(true)) {
            (data_check.equal_count, data_check.is_content_verified) =
                (data_check.equal_count + usize::from(!followers.is_empty()), leader.is_leader());
        } else {
            data_check.unchecked_count += 1;
        }
    }
    data_check
}
