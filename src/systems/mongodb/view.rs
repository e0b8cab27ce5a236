//! Builds the `ClusterView`, with one node per process, from the responses of one poll.

use super::{
    facts::{self, MongoFacts},
    findings,
    oplogs::{self, OplogComparison},
    reader::{MongoMember, MongoReader, get_command_error, get_reply},
    replica_set::{MongoReplicaSet, to_node_id},
    replicas,
    replies::{MongoHello, SHUTDOWN_CODES},
};
use crate::{
    model::view::{
        ClusterNode, ClusterView, DatasetDescriptor, NodeDataStats, NodeProfile, NodeStatus, NodeView, ProductInfo,
        QuorumClause, SystemFacts as _,
    },
    systems::{common::format_product_title, response::get_error},
    util::text::truncate_line,
};
use itertools::Itertools;
use std::{collections::BTreeMap, sync::Arc};

const MAX_NAME_LENGTH: usize = 100;

pub fn build_cluster_view(reader: &MongoReader) -> ClusterView {
    let replica_set = MongoReplicaSet::new(reader);
    let comparison = oplogs::compare_oplogs(&replica_set);
    let members_without_view = replica_set
        .other_endpoints
        .iter()
        .copied()
        .filter(|member| member.responses.hello.is_some() && !replica_set.is_redundant_address(member));
    let all_members = replica_set.members.iter().copied().chain(members_without_view).collect_vec();
    let facts = facts::collect_facts(&all_members, &replica_set);
    let title = format_product_title("MongoDB", facts.iter().filter_map(|facts| facts.version.as_ref()));
    let build_node = |(index, (member, facts)): (usize, (&&MongoMember, MongoFacts))| {
        let profile = build_profile(member, facts, &replica_set);
        if index < replica_set.members.len() {
            build_responding_node(member, profile, &replica_set, &comparison)
        } else {
            build_node_without_view(member, profile)
        }
    };
    let mut cluster_view = ClusterView {
        product: ProductInfo { system_name: "mongodb", title, record_label: "documents", term_label: "term" },
        cluster_name: replica_set.name.map(|name| truncate_line(name, MAX_NAME_LENGTH)),
        nodes: all_members
            .iter()
            .zip(facts)
            .enumerate()
            .map(build_node)
            .sorted_by_key(|node| node.address.clone())
            .collect(),
        data_check: replicas::compare_replicas(&replica_set),
        ..ClusterView::default()
    };
    findings::add_findings(&replica_set, &comparison, &mut cluster_view);
    cluster_view
}

fn build_profile(member: &MongoMember, facts: MongoFacts, replica_set: &MongoReplicaSet) -> NodeProfile {
    let (member_config, cached_profile) =
        (member.get_member_config().or(replica_set.find_member_config(member)), member.target.cached_profile.as_ref());
    let infer_vote =
        || replica_set.members.iter().any(|other| other.list_voters().contains(&member.get_id())).then_some(true);
    let can_lead = |hello: &MongoHello| !(hello.passive || hello.arbiter_only || hello.hidden);
    let first_startup = get_reply(&member.responses.first_startup).and_then(|reply| reply.cursor.first_batch.first());
    let cached_data_id =
        cached_profile.filter(|_| member.get_hello().is_none()).and_then(|profile| profile.data_directory_id.clone());
    NodeProfile {
        name: member.get_label(),
        id: Some(member.get_id()),
        data_directory_id: first_startup.map(|startup| truncate_line(&startup.id, 300)).or(cached_data_id),
        can_vote: member_config
            .map(|member_config| member_config.votes > 0)
            .or_else(infer_vote)
            .or(cached_profile.and_then(|profile| profile.can_vote)),
        can_lead: member_config
            .or(facts.member_config.as_ref().filter(|_| member.is_removed()))
            .map_or(member.get_hello().is_none_or(can_lead), |member_config| {
                member_config.priority > 0.0 && !member_config.arbiter_only
            }),
        zone: member_config
            .and_then(|member_config| member_config.get_zone())
            .map(|zone| truncate_line(zone, MAX_NAME_LENGTH))
            .or(cached_profile.and_then(|profile| profile.zone.clone())),
        facts: facts.into_map(),
    }
}

fn build_node_without_view(member: &MongoMember, profile: NodeProfile) -> ClusterNode {
    if let Some(error) = get_error(&member.responses.hello) {
        return member.build_unresponsive_node(profile, error);
    }
    let (status, error) = match (member.get_hello(), get_command_error(&member.responses.hello)) {
        (_, Some(command_error)) if SHUTDOWN_CODES.contains(&command_error.code) => {
            (NodeStatus::Unreadable, "it is shutting down".into())
        }
        (_, Some(command_error)) => (NodeStatus::Unreadable, truncate_line(&command_error.errmsg, 120)),
        _ if member.is_shared_address() => (NodeStatus::Shared, "more than one member responds at this address".into()),
        (Some(hello), _) if hello.is_router() => (NodeStatus::Unreadable, describe_router(member)),
        _ => match member.get_set_name() {
            Some(name) => (
                NodeStatus::Foreign,
                format!("it belongs to the replica set `{}`", truncate_line(name, MAX_NAME_LENGTH)),
            ),
            None => (NodeStatus::Unreadable, "it runs standalone, and is not a member of a replica set".into()),
        },
    };
    let can_vote = if status.is_unresponsive() { profile.can_vote } else { Some(false) };
    ClusterNode {
        error_message: Some(error),
        exchange_indices: member.list_evidence(),
        ..member.build_node(NodeProfile { can_vote, ..profile }, status)
    }
}

fn describe_router(member: &MongoMember) -> String {
    let shards = get_reply(&member.responses.shards).into_iter().flat_map(|reply| &reply.shards);
    let shard_uris = shards
        .map(|shard| format!("mongodb://{}", truncate_line(shard.host.rsplit('/').next().unwrap_or_default(), 400)))
        .join(" or ");
    match shard_uris.is_empty() {
        true => {
            "this is a mongos. Point at one shard's members; with a clusterMonitor user, they are listed here".into()
        }
        false => format!("this is a mongos. Point at one shard at a time: {shard_uris}"),
    }
}

fn build_responding_node(
    member: &MongoMember,
    profile: NodeProfile,
    replica_set: &MongoReplicaSet,
    comparison: &OplogComparison,
) -> ClusterNode {
    let aliases = replica_set.aliases.iter().filter(|(owner, _)| owner.get_address() == member.get_address());
    let has_forked_history = comparison.forks.iter().any(|fork| fork.source.get_address() == member.get_address());
    ClusterNode {
        aliases: aliases.map(|(_, alias)| (*alias).clone()).collect(),
        latency_ms: member.responses.latency_ms,
        exchange_indices: member.list_evidence(),
        view: member
            .get_hello()
            .map(|hello| NodeView { is_forked: has_forked_history, ..build_node_view(member, hello, replica_set) }),
        ..member.build_node(profile, NodeStatus::Responded)
    }
}

fn build_node_view(member: &MongoMember, hello: &MongoHello, replica_set: &MongoReplicaSet) -> NodeView {
    let (set_id, voters, is_in_config) = (replica_set.get_set_id(member), member.list_voters(), hello.is_in_config());
    let last_optime = member
        .get_last_entry()
        .map(|entry| (entry.t, entry.ts))
        .or(hello.get_applied_optime().map(|optime| (Some(optime.t), optime.ts)));
    let last_term = last_optime.and_then(|(term, _)| term?.try_into().ok());
    let hosts = match member.get_config() {
        Some(config) => config.members.iter().map(|member_config| &member_config.host).collect_vec(),
        None => hello.list_hosts().chain(&hello.me).collect(),
    };
    let get_name = |host: &String| {
        replica_set
            .find_member(&to_node_id(host))
            .map_or_else(|| truncate_line(host, MAX_NAME_LENGTH), MongoMember::get_label)
    };
    let peer_links = member.get_status().into_iter().flat_map(|status| {
        status
            .members
            .iter()
            .filter(|peer| !peer.is_self)
            .map(|peer| (to_node_id(&peer.name), status.can_reach_peer(peer)))
    });
    let is_fsync_locked = get_reply(&member.responses.current_op).is_some_and(|current_op| current_op.fsync_lock);
    NodeView {
        identity: set_id.map(Into::into),
        leader: member.get_leader_id(),
        // A member without a primary is ranked by the term of its last oplog entry.
        term: match member.get_leader_id() {
            Some(_) => {
                replica_set.find_leader(member).and_then(MongoMember::get_term).or(member.get_term()).or(last_term)
            }
            None => last_term.or(member.get_term()).or(set_id.map(|_| 0)),
        },
        version: last_optime.filter(|_| member.get_leader_id().is_none()).map(|(_, timestamp)| timestamp.to_packed()),
        voter_set_id: (member.is_config_forced() != Some(false)).then(|| voters.iter().map(|id| &id.0).join(" ")),
        // Requires the config: `hello` omits hidden members, which would then appear to have been removed.
        members: Arc::new(
            hosts
                .into_iter()
                .filter(|_| is_in_config && member.get_config().is_some())
                .map(|host| (to_node_id(host), get_name(host)))
                .collect(),
        ),
        quorum: (is_in_config && !voters.is_empty())
            .then(|| QuorumClause::from_majority(voters.into_iter().collect()).into()),
        peer_reachability: peer_links.collect(),
        link_exchange_indices: member.get_status().and(member.list_evidence().get(1).copied()).into_iter().collect(),
        is_forced: member.is_config_forced().map(|is_forced| is_forced && is_in_config),
        partition_key: member.is_removed().then(|| {
            oplogs::find_most_advanced_removed_member(replica_set, member)
                .map(MongoMember::get_label)
                .unwrap_or_default()
        }),
        is_removed: member.is_removed() || hello.is_standalone(),
        // Without an optime, a member that may hold data cannot be ranked as a survivor.
        is_state_unloaded: is_in_config
            && !hello.arbiter_only
            && last_optime.is_none()
            && get_reply(&member.responses.newest_entries).is_none(),
        is_history_unknown: set_id.is_none() && !member.is_uninitialized(),
        is_delayed_replica: member
            .get_member_config()
            .is_some_and(|member_config| member_config.get_delay_seconds() > 0),
        is_write_blocked: is_fsync_locked
            || get_reply(&member.responses.server_status)
                .is_some_and(|server_status| server_status.is_blocking_user_writes()),
        datasets: list_datasets(member, set_id),
        data_stats: if hello.arbiter_only || member.is_uninitialized() {
            Some(NodeDataStats::default())
        } else {
            build_data_stats(member)
        },
        ..NodeView::default()
    }
}

/// A database has no creation time, so `created_ms` is a lower bound: the timestamp in the `set_id` ObjectId.
fn list_datasets(member: &MongoMember, set_id: Option<&str>) -> Option<Arc<BTreeMap<String, DatasetDescriptor>>> {
    let set_id = set_id?;
    let created_ms =
        set_id.get(..8).and_then(|seconds| u64::from_str_radix(seconds, 16).ok()).map(|seconds| seconds * 1000);
    let build_dataset = |name: &str| {
        (
            format!("{set_id}/{name}"),
            DatasetDescriptor { name: truncate_line(name, MAX_NAME_LENGTH), created_at_ms: created_ms },
        )
    };
    Some(Arc::new(member.list_databases()?.into_iter().map(build_dataset).collect()))
}

fn build_data_stats(member: &MongoMember) -> Option<NodeDataStats> {
    let count_records =
        |name: &str| Some((name.to_owned(), get_reply(member.responses.database_stats.get(name)?)?.objects as u64));
    let record_counts: Option<_> =
        member.list_databases().and_then(|names| names.into_iter().map(count_records).collect());
    Some(NodeDataStats {
        fingerprint: member.get_last_write()?.map(|entry| entry.hash.clone()).unwrap_or_default(),
        is_uncounted: record_counts.is_none(),
        record_counts: record_counts.unwrap_or_default(),
        primary_count: 0,
    })
}
