//! Compares the members that follow one primary: by oplog, and by `dbHash` where that is cheap.

use super::{
    oplogs,
    reader::{MongoMember, get_reply},
    replica_set::MongoReplicaSet,
    replies::{MongoOpTime, MongoTimestamp},
};
use crate::{
    model::view::{DataCheck, ReplicaGroup, ReplicaMismatch},
    systems::response::get_exchange_index,
};
use itertools::Itertools;

/// `dbHash` blocks writers while it reads, so it runs only on an idle member with at most this much data.
const MAX_HASHED_BYTES: f64 = (4 << 20) as f64;
const IDLE_SECONDS: i64 = 2;

/// Lists the readable, non-delayed members of `side`, which should have the same data as the primary.
fn list_current_replicas<'a>(side: &[&'a MongoMember]) -> Vec<&'a MongoMember> {
    let is_current_replica = |member: &&MongoMember| {
        member.is_readable()
            && member.get_member_config().is_none_or(|member_config| member_config.get_delay_seconds() == 0)
    };
    side.iter().copied().filter(is_current_replica).collect()
}

fn is_cheap_to_hash(member: &MongoMember) -> Option<bool> {
    let (hello, responses) = (member.get_hello()?, &member.responses);
    let is_idle =
        hello.local_time?.time.timestamp() - i64::from(hello.get_applied_optime()?.ts.parts.t) >= IDLE_SECONDS;
    let database_sizes = member
        .list_databases()?
        .into_iter()
        .map(|name| Some(get_reply(responses.database_stats.get(name)?)?.data_size));
    Some(
        is_idle
            && get_reply(&responses.server_status)?.transactions.as_ref()?.current_open? == 0
            && database_sizes.sum::<Option<f64>>()? <= MAX_HASHED_BYTES,
    )
}

/// Returns the optime and per-database hashes of `member`, or `None` if the optime changed during round `round_index`.
fn get_stable_hashes(member: &MongoMember, round_index: usize) -> Option<(MongoOpTime, Vec<(&String, &String)>)> {
    let (optime_before, optime_after) = (
        member.get_hello()?.get_applied_optime()?,
        get_reply(&member.responses.post_hash_hellos[round_index])?.get_applied_optime()?,
    );
    let hashes = member.responses.database_hashes[round_index]
        .iter()
        .map(|(name, response_state)| Some((name, get_reply(response_state)?)));
    // An empty database is listed by some members and not by others.
    let hashes = hashes.collect::<Option<Vec<_>>>()?.into_iter().filter(|(_, hash)| !hash.collections.is_empty());
    (optime_before == optime_after).then(|| (optime_before, hashes.map(|(name, hash)| (name, &hash.md5)).collect()))
}

/// Takes the largest subset of `replicas` at one optime, and groups it by database hashes.
fn group_by_hash<'a>(replicas: &[&'a MongoMember], round_index: usize) -> Vec<Vec<&'a MongoMember>> {
    let samples = replicas.iter().filter_map(|&member| {
        get_stable_hashes(member, round_index).map(|(optime, hashes)| (optime, (member, hashes)))
    });
    let samples_at_optime = samples
        .into_group_map()
        .into_iter()
        .max_by_key(|(optime, samples_at_optime)| (samples_at_optime.len(), optime.ts))
        .map(|(_, samples_at_optime)| samples_at_optime);
    let samples_at_optime = samples_at_optime.unwrap_or_default();
    let filter_members = |expected_hashes| {
        samples_at_optime.iter().filter(|(_, hashes)| hashes == expected_hashes).map(|(member, _)| *member).collect()
    };
    samples_at_optime.iter().map(|(_, hashes)| hashes).unique().map(filter_members).collect()
}

/// Lists the members to run `dbHash` on, each with its round index.
pub fn list_hash_requests<'a>(replica_set: &MongoReplicaSet<'a>) -> Vec<(&'a MongoMember, usize)> {
    let mut requests = Vec::new();
    for replicas in
        replica_set.list_sides().iter().map(|side| list_current_replicas(side)).filter(|replicas| replicas.len() > 1)
    {
        requests
            .extend(replicas.iter().filter(|member| is_cheap_to_hash(member) == Some(true)).map(|member| (*member, 0)));
        let groups = group_by_hash(&replicas, 0);
        requests.extend(groups.iter().filter(|_| groups.len() > 1).flatten().map(|member| (*member, 1)));
    }
    requests
}

fn find_hash_mismatch(groups: &[Vec<&MongoMember>]) -> Option<ReplicaMismatch> {
    let [first_hashes, second_hashes] = [groups.first()?, groups.get(1)?].map(|group| {
        let databases = group[0].responses.database_hashes[1]
            .iter()
            .filter_map(|(name, response_state)| Some((name, get_reply(response_state)?)));
        databases
            .flat_map(|(name, hash)| {
                hash.collections.iter().map(move |(collection, hash)| (format!("{name}.{collection}"), hash))
            })
            .collect_vec()
    });
    let differing_entries = first_hashes
        .iter()
        .chain(&second_hashes)
        .filter(|entry| !first_hashes.contains(entry) || !second_hashes.contains(entry));
    let namespaces =
        Some(differing_entries.map(|(name, _)| name).unique().collect_vec()).filter(|names| !names.is_empty());
    let build_group = |(index, members): (usize, &Vec<&MongoMember>)| ReplicaGroup {
        nodes: members.iter().map(|member| member.get_address().clone()).collect(),
        description: if index == 0 { "one dbHash" } else { "another at the same optime" }.into(),
    };
    let evidence = groups
        .iter()
        .flatten()
        .flat_map(|member| member.responses.database_hashes[1].values().filter_map(get_exchange_index));
    Some(ReplicaMismatch {
        shard_label: namespaces.map_or("a database".into(), crate::util::text::format_list),
        is_from_cached_stats: false,
        groups: groups.iter().enumerate().map(build_group).collect(),
        exchange_indices: evidence.collect(),
    })
}

/// Groups `side` by matching oplog. Each group has the timestamp at which it diverges from the first group.
fn group_by_oplog<'a>(side: &[&'a MongoMember]) -> Vec<(Vec<&'a MongoMember>, Option<MongoTimestamp>)> {
    let (election_time, mut groups) = (oplogs::get_election_time(side), Vec::<(Vec<&MongoMember>, _)>::new());
    for &member in side.iter().filter(|member| member.get_last_entry().is_some()) {
        let differences = groups
            .iter()
            .map(|(members, _)| oplogs::find_first_difference(members[0], member, election_time))
            .collect_vec();
        match (differences.iter().position(|difference| *difference == Some(None)), differences.first()) {
            (Some(index), _) => groups[index].0.push(member),
            (None, None) => groups.push((vec![member], None)),
            (None, Some(Some(divergence_point))) => groups.push((vec![member], *divergence_point)),
            (None, Some(None)) => {}
        }
    }
    groups
}

fn find_oplog_mismatch(groups: &[(Vec<&MongoMember>, Option<MongoTimestamp>)]) -> Option<ReplicaMismatch> {
    let build_group = |(members, divergence_point): &(Vec<&MongoMember>, Option<MongoTimestamp>)| ReplicaGroup {
        nodes: members.iter().map(|member| member.get_address().clone()).collect(),
        description: divergence_point
            .map_or("one history".into(), |divergence_point| format!("other entries from {divergence_point}")),
    };
    let evidence =
        groups.iter().flat_map(|(members, _)| members).flat_map(|member| oplogs::list_oplog_evidence(member)).collect();
    (groups.len() > 1).then(|| ReplicaMismatch {
        shard_label: "the oplog".into(),
        groups: groups.iter().map(build_group).collect(),
        exchange_indices: evidence,
        is_from_cached_stats: false,
    })
}

pub fn compare_replicas(replica_set: &MongoReplicaSet) -> DataCheck {
    let mut data_check = DataCheck::default();
    for side in replica_set.list_sides() {
        let replicas = list_current_replicas(&side);
        let is_data_bearing = |member: &&&MongoMember| member.get_hello().is_some_and(|hello| !hello.arbiter_only);
        data_check.rebuilding_count +=
            side.iter().filter(is_data_bearing).filter(|member| !member.is_readable()).count();
        let (oplog_groups, hash_groups) = (group_by_oplog(&side), group_by_hash(&replicas, 0));
        let has_all_replicas = |group: &[&MongoMember]| {
            replicas.iter().all(|replica| group.iter().any(|member| member.get_address() == replica.get_address()))
        };
        if let Some(mismatch) =
            find_oplog_mismatch(&oplog_groups).or_else(|| find_hash_mismatch(&group_by_hash(&replicas, 1)))
        {
            data_check.mismatches.push(mismatch);
        } else if replicas.len() > 1 {
            let has_equal_hashes = hash_groups.first().is_some_and(|group| has_all_replicas(group));
            // One side that is equal by its oplogs alone keeps the whole check from being by content.
            data_check.is_content_verified =
                has_equal_hashes && (data_check.is_content_verified || data_check.equal_count == 0);
            let has_equal_oplogs =
                hash_groups.len() < 2 && oplog_groups.first().is_some_and(|(group, _)| has_all_replicas(group));
            *if has_equal_hashes || has_equal_oplogs {
                &mut data_check.equal_count
            } else {
                &mut data_check.unchecked_count
            } += 1;
        }
    }
    data_check
}
