//! Compares oplogs by the hash of each whole entry. After a forced reconfig two sides can share a term,
//! so equal optimes can identify different writes.

use super::{
    reader::{MongoMember, MongoNodeResponse, get_reply},
    replica_set::MongoReplicaSet,
    replies::{MongoFindReply, MongoOplogEntry, MongoTimestamp},
};
use crate::systems::response::get_response;
use itertools::Itertools;

/// Without a primary, oplog tails are compared pairwise, so this bounds the quadratic cost.
const MAX_COMPARED_TAILS: usize = 7;

fn get_entries(response_state: &MongoNodeResponse<MongoFindReply<MongoOplogEntry>>) -> Option<&[MongoOplogEntry]> {
    get_reply(response_state).map(|reply| reply.cursor.first_batch.as_slice())
}

/// A contiguous range of one oplog: every entry from `start_timestamp` through the last element of `entries`.
pub struct OplogRange<'a> {
    start_timestamp: MongoTimestamp,
    entries: Vec<&'a MongoOplogEntry>,
    pub exchange_index: usize,
}

impl MongoMember {
    pub fn get_last_entry(&self) -> Option<&MongoOplogEntry> {
        get_entries(&self.responses.newest_entries)?.first()
    }

    pub fn get_last_write(&self) -> Option<Option<&MongoOplogEntry>> {
        get_entries(&self.responses.last_write).map(<[MongoOplogEntry]>::first)
    }

    fn get_oplog_tail(&self) -> Option<OplogRange<'_>> {
        let entries = get_entries(&self.responses.newest_entries)?.iter().rev().collect_vec();
        Some(OplogRange {
            start_timestamp: entries.first()?.ts,
            entries,
            exchange_index: get_response(&self.responses.newest_entries)?.exchange_index,
        })
    }

    fn get_oplog_range(&self, start_timestamp: MongoTimestamp) -> Option<OplogRange<'_>> {
        let (response_state, oldest_entry) =
            (self.responses.oplog_ranges.get(&start_timestamp)?, get_entries(&self.responses.oldest_entries)?.first()?);
        let entries = get_entries(response_state)?.iter().collect_vec();
        // If the oplog was truncated past `start_timestamp`, it may have been truncated further between the two reads.
        let start_timestamp = if oldest_entry.ts > start_timestamp {
            entries.first().unwrap_or(&oldest_entry).ts
        } else {
            start_timestamp
        };
        Some(OplogRange { start_timestamp, entries, exchange_index: get_response(response_state)?.exchange_index })
    }

    fn get_election_time(&self) -> Option<MongoTimestamp> {
        self.get_status()?.members.iter().find(|peer| peer.state_str == "PRIMARY")?.election_time
    }

    pub fn can_reach_majority(&self) -> bool {
        let (Some(status), voters) = (self.get_status(), self.list_voters()) else { return false };
        let reachable_members = status.members.iter().filter(|peer| peer.is_self || peer.health > 0.0);
        reachable_members.filter(|peer| voters.contains(&super::replica_set::to_node_id(&peer.name))).count() * 2
            > voters.len()
    }
}

/// Lists the primaries that reach a majority and are not superseded by a primary with a higher term.
fn list_committing_leaders<'a>(replica_set: &MongoReplicaSet<'a>) -> Vec<&'a MongoMember> {
    let list_leaders = || replica_set.members.iter().copied().filter(|member| member.is_leader());
    let has_higher_term = |newer_leader: &MongoMember, older_leader: &MongoMember| {
        let has_same_voter_set = newer_leader.list_voters() == older_leader.list_voters()
            || [newer_leader, older_leader].iter().all(|leader| leader.is_config_forced() == Some(false));
        has_same_voter_set && newer_leader.get_term() > older_leader.get_term()
    };
    list_leaders()
        .filter(|leader| leader.can_reach_majority() && !list_leaders().any(|other| has_higher_term(other, leader)))
        .collect()
}

/// Pairs each member outside the quorum with each reference member whose oplog it must be compared with.
fn list_comparison_pairs<'a>(replica_set: &MongoReplicaSet<'a>) -> Vec<(&'a MongoMember, &'a MongoMember)> {
    let committing_leaders = list_committing_leaders(replica_set);
    let is_in_quorum = |member: &&MongoMember| {
        // A member counts as in the quorum if its primary is unreachable only from this machine.
        member.get_leader_id().is_some_and(|leader| {
            replica_set.find_member(&leader).is_none()
                || committing_leaders.iter().any(|committing_leader| committing_leader.get_id() == leader)
        })
    };
    let list_readable_members =
        || replica_set.members.iter().copied().filter(|member| member.get_last_entry().is_some());
    let has_no_committing_leader = |member: &&MongoMember| {
        committing_leaders
            .iter()
            .all(|committing_leader| replica_set.get_set_id(committing_leader) != replica_set.get_set_id(member))
    };
    let distinct_tails = list_readable_members()
        .filter(has_no_committing_leader)
        .unique_by(|member| member.get_last_entry())
        .take(MAX_COMPARED_TAILS);
    let reference_members = distinct_tails.chain(committing_leaders.iter().copied()).collect_vec();
    let pairs = list_readable_members().filter(|member| !is_in_quorum(member)).cartesian_product(reference_members);
    pairs
        .filter(|(local, peer)| {
            local.get_address() != peer.get_address() && replica_set.get_set_id(local) == replica_set.get_set_id(peer)
        })
        .collect()
}

/// Returns the most advanced removed member whose oplog has `member`'s last entry. Removed members may have diverged.
pub fn find_most_advanced_removed_member<'a>(
    replica_set: &MongoReplicaSet<'a>,
    member: &MongoMember,
) -> Option<&'a MongoMember> {
    let last_entry = member.get_last_entry()?;
    let has_last_entry = |other: &&MongoMember| {
        get_entries(&other.responses.newest_entries).is_some_and(|tail| tail.contains(last_entry))
    };
    let removed_members = replica_set.members.iter().copied().filter(|other| other.is_removed());
    removed_members.filter(has_last_entry).max_by_key(|other| other.get_last_entry().map(|entry| entry.ts))
}

/// Lists the member and start timestamp of each oplog range to read in addition to the tails.
pub fn list_required_ranges<'a>(replica_set: &MongoReplicaSet<'a>) -> Vec<(&'a MongoMember, MongoTimestamp)> {
    let non_quorum_ranges = list_comparison_pairs(replica_set)
        .into_iter()
        .filter_map(|(local, peer)| Some((peer, local.get_oplog_tail()?.start_timestamp)));
    let election_ranges = replica_set.list_sides().into_iter().filter(|side| side.len() > 1).flat_map(|side| {
        let election_time = side[0].get_election_time();
        side.into_iter()
            .filter(|member| member.get_last_entry().is_some())
            .filter_map(move |member| Some((member, election_time?)))
    });
    non_quorum_ranges.chain(election_ranges).collect()
}

/// The oplog entries that `source`, a member outside the quorum, has and `peer` lacks.
pub struct UnreplicatedEntries<'a> {
    pub source: &'a MongoMember,
    pub peer: &'a MongoMember,
    /// The number of entries that are not no-ops; a lower bound if `common_point` is `None`.
    pub write_count: usize,
    pub common_point: Option<MongoTimestamp>,
    pub is_committed: bool,
    /// Whether `peer` has a forced config that omits `source`, so that these entries will never be rolled back.
    is_excluded: bool,
    pub evidence_indices: [usize; 2],
}

fn find_unreplicated_entries<'a>(
    local: &'a MongoMember,
    peer: &'a MongoMember,
) -> Option<Option<UnreplicatedEntries<'a>>> {
    let tail = local.get_oplog_tail()?;
    let peer_range = peer.get_oplog_range(tail.start_timestamp)?;
    let comparable_entries = tail.entries.iter().filter(|entry| entry.ts >= peer_range.start_timestamp).collect_vec();
    comparable_entries.first()?;
    let shared_count = comparable_entries.iter().zip(&peer_range.entries).take_while(|(a, b)| **a == *b).count();
    let (shared_entries, extra_entries) = comparable_entries.split_at(shared_count);
    let Some(first_extra_entry) = extra_entries.first() else { return Some(None) };
    // A term has one primary, so different first entries in the same term prove a fork.
    let has_fork_in_term = peer_range.entries.get(shared_count).is_some_and(|peer_entry| {
        peer_entry.t == first_extra_entry.t
            && shared_count > 0
            && shared_entries.last().is_some_and(|last_entry| last_entry.t != first_extra_entry.t)
    });
    let is_committed = match local.get_hello()?.get_commit_point() {
        Some(commit_point) => first_extra_entry.ts <= commit_point,
        None => has_fork_in_term || local.is_config_forced() == Some(true) && !local.has_member_in_config(peer),
    };
    let is_excluded = peer.is_config_forced() == Some(true) && !peer.has_member_in_config(local);
    let write_count = extra_entries.iter().filter(|entry| entry.op != "n").count();
    Some(Some(UnreplicatedEntries {
        source: local,
        peer,
        write_count,
        common_point: shared_entries.last().map(|entry| entry.ts),
        is_committed,
        is_excluded,
        evidence_indices: [tail.exchange_index, peer_range.exchange_index],
    }))
}

#[derive(Default)]
pub struct OplogComparison<'a> {
    /// Entries that were committed or whose member was excluded, and that a peer with a competing history lacks.
    pub forks: Vec<UnreplicatedEntries<'a>>,
    /// Entries that were never committed, so a heal may roll them back.
    pub uncommitted_entries: Vec<UnreplicatedEntries<'a>>,
    /// Members outside the quorum whose oplog could not be compared with a peer's.
    pub uncompared_members: Vec<&'a MongoMember>,
}

pub fn compare_oplogs<'a>(replica_set: &MongoReplicaSet<'a>) -> OplogComparison<'a> {
    let (mut comparison, mut candidates) = (OplogComparison::default(), Vec::new());
    for (local, peer) in list_comparison_pairs(replica_set) {
        match find_unreplicated_entries(local, peer) {
            Some(unreplicated_entries) => candidates.extend(unreplicated_entries),
            None => comparison.uncompared_members.push(local),
        }
    }
    // A peer that lacks committed entries and is not primary is only lagging, unless it also has divergent entries.
    let peer_advanced_flags = candidates.iter().map(|unreplicated_entries| {
        let is_mutual = |reverse_entries: &UnreplicatedEntries| {
            (reverse_entries.is_committed
                || reverse_entries.is_excluded
                    && reverse_entries.source.get_hello().is_some_and(|hello| hello.get_commit_point().is_none()))
                && reverse_entries.source.get_last_entry() == unreplicated_entries.peer.get_last_entry()
                && reverse_entries.peer.get_last_entry() == unreplicated_entries.source.get_last_entry()
        };
        unreplicated_entries.peer.is_leader() && unreplicated_entries.peer.can_reach_majority()
            || candidates.iter().any(is_mutual)
    });
    for (has_peer_advanced, unreplicated_entries) in peer_advanced_flags.collect_vec().into_iter().zip(candidates) {
        if has_peer_advanced && (unreplicated_entries.is_committed || unreplicated_entries.is_excluded) {
            comparison.forks.push(unreplicated_entries);
        } else if !unreplicated_entries.is_committed && unreplicated_entries.write_count > 0 {
            comparison.uncommitted_entries.push(unreplicated_entries);
        }
    }
    for entry_groups in [&mut comparison.forks, &mut comparison.uncommitted_entries] {
        entry_groups.sort_by_key(|unreplicated_entries| {
            (unreplicated_entries.source.get_address(), unreplicated_entries.write_count)
        });
        entry_groups.dedup_by_key(|unreplicated_entries| unreplicated_entries.source.get_address());
    }
    comparison
}

/// Returns the first timestamp at which the oplogs differ, `Some(None)` if they match, or `None` if not comparable.
pub fn find_first_difference(
    left_member: &MongoMember,
    right_member: &MongoMember,
    election_time: Option<MongoTimestamp>,
) -> Option<Option<MongoTimestamp>> {
    // Past the commit point, a primary's oplog can have holes and a member may be about to roll back.
    let commit_point = left_member.get_hello()?.get_commit_point()?.min(right_member.get_hello()?.get_commit_point()?);
    let mut has_compared_entries = false;
    let election_ranges = election_time.and_then(|election_time| {
        left_member.get_oplog_range(election_time).zip(right_member.get_oplog_range(election_time))
    });
    for (local, peer) in
        election_ranges.into_iter().chain(left_member.get_oplog_tail().zip(right_member.get_oplog_tail()))
    {
        let range_end =
            local.entries.last().zip(peer.entries.last()).map(|(left, right)| left.ts.min(right.ts).min(commit_point));
        let is_in_range = |entry: &&&MongoOplogEntry| {
            entry.ts >= local.start_timestamp.max(peer.start_timestamp) && Some(entry.ts) <= range_end
        };
        for pair in local.entries.iter().filter(is_in_range).zip_longest(peer.entries.iter().filter(is_in_range)) {
            if pair.both().is_none_or(|(local, peer)| local != peer) {
                return Some(Some(pair.reduce(|local, peer| if local.ts < peer.ts { local } else { peer }).ts));
            }
            has_compared_entries = true;
        }
    }
    has_compared_entries.then_some(None)
}

pub fn get_election_time(side: &[&MongoMember]) -> Option<MongoTimestamp> {
    side.first()?.get_election_time()
}

pub fn list_oplog_evidence(member: &MongoMember) -> impl Iterator<Item = usize> {
    member
        .responses
        .oplog_ranges
        .values()
        .chain([&member.responses.newest_entries])
        .filter_map(get_response)
        .map(|response| response.exchange_index)
}
