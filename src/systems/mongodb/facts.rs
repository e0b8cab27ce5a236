//! The per-member template variables (`node.facts`) that runbook commands use.

use super::{
    reader::{MongoMember, get_reply},
    reconfig::{ReconfigStep, VoterCounts, find_required_write_concern, plan_next_step},
    replica_set::{MongoReplicaSet, to_node_id},
    replies::{MongoConfig, MongoMemberConfig, MongoServerStatus},
};
use crate::{
    model::{address::Address, view::SystemFacts},
    util::{redact::MASK, text::truncate_line},
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The endings of the option names whose value is a path, such as `security.keyFile` and `systemLog.path`.
const PATH_OPTION_SUFFIXES: [&str; 6] = ["File", "Path", "path", "pathPrefix", "config", "timeZoneInfo"];

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MongoFacts {
    pub version: Option<String>,
    /// PRIMARY, SECONDARY, REMOVED and so on; `None` while the member is unresponsive.
    pub state: Option<String>,
    pub port: Option<u16>,
    pub db_path: Option<String>,
    pub config_file: Option<String>,
    pub log_file: Option<String>,
    /// Every file and directory that the member's options name.
    pub option_paths: Vec<String>,
    /// The hostname that peers use to connect to this member.
    pub peer_host: Option<String>,
    /// The `host:port` that the set advertises to this machine, if a config lists the member.
    pub client_host: Option<String>,
    /// This member's entry in `config.members`: the current one, unless the cached one has a vote or priority it lacks.
    #[serde(rename = "seat")]
    pub member_config: Option<MongoMemberConfig>,
    /// The replica set config that this member reports.
    pub config: Option<MongoConfig>,
    /// The primary's config with this member added as a non-voter; `None` if that config already lists the member.
    #[serde(rename = "admit")]
    pub config_with_member: Option<MongoConfig>,
    /// The primary's config with this member's vote restored, and its priority if that is safe; `None` if the member already has its vote.
    #[serde(rename = "enfranchise")]
    pub config_with_vote: Option<MongoConfig>,
    /// The primary's config with this voter's priority restored; `None` if the member already has its priority.
    pub config_with_priority: Option<MongoConfig>,
    /// Whether the primary's config omits this member, and has horizons for which its addresses are unknown.
    pub needs_horizons: bool,
    /// The `w` of a write that specifies none.
    pub default_write_concern: Option<Value>,
    /// On the primary, the `w` to set as the cluster-wide default before the server accepts the pending reconfigs.
    pub required_write_concern: Option<Value>,
    /// Whether this member refuses a config without an arbiter, which would change the implicit default write concern.
    pub needs_arbiter: bool,
    /// The entry of an arbiter that can vote for this member.
    pub available_arbiter: Option<MongoMemberConfig>,
}

impl SystemFacts for MongoFacts {}

impl MongoFacts {
    /// Falls back to the cached facts for the version, port, paths and membership entry.
    fn from_member(member: &MongoMember, replica_set: &MongoReplicaSet) -> Self {
        let cached_facts: Self = member.parse_cached_facts();
        let options = get_reply(&member.responses.command_line).map(|command_line| &command_line.parsed);
        let get_path = |json_pointer| {
            options?
                .pointer(json_pointer)?
                .as_str()
                .filter(|path| path.starts_with('/'))
                .map(|path| path.trim_end_matches('/').to_owned())
        };
        let advertised_address = Address::with_default_port(&member.get_host(), super::DEFAULT_PORT).ok();
        let configured_port = options.and_then(|options| options.pointer("/net/port")?.as_u64()?.try_into().ok());
        let member_config = replica_set.find_member_config(member).cloned();
        let default_path =
            options.filter(|options| options.pointer("/storage/dbPath").is_none()).map(|_| "/data/db".into());
        Self {
            version: get_reply(&member.responses.build_info)
                .map(|build_info| truncate_line(&build_info.version, 20))
                .or(cached_facts.version),
            state: get_member_state(member),
            port: configured_port.or(cached_facts.port).or(advertised_address.as_ref().map(|address| address.port)),
            db_path: get_path("/storage/dbPath").or(default_path).or(cached_facts.db_path),
            config_file: get_path("/config").or(cached_facts.config_file),
            log_file: get_path("/systemLog/path").or(cached_facts.log_file),
            option_paths: options.map_or(cached_facts.option_paths, list_option_paths),
            client_host: member_config.as_ref().map(|entry| replica_set.get_client_host(&entry.host)),
            peer_host: advertised_address.map(|address| address.format_host()),
            // A rejoining member temporarily has no vote or priority, so retain the entry with the values to restore.
            member_config: [cached_facts.member_config, member_config]
                .into_iter()
                .flatten()
                .max_by_key(|member_config| (member_config.votes, member_config.priority > 0.0)),
            config: member.get_config().filter(|config| is_unredacted(config)).cloned(),
            default_write_concern: get_reply(&member.responses.server_status)
                .and_then(MongoServerStatus::get_default_write_concern),
            needs_arbiter: is_write_concern_implicit(member)
                && member
                    .get_config()
                    .is_some_and(|config| !VoterCounts::from_members(&config.members).is_majority_implicit()),
            available_arbiter: find_available_arbiter(member, replica_set).cloned(),
            ..Self::default()
        }
    }
}

/// A config with a redacted value must not be sent to `replSetReconfig`.
fn is_unredacted(config: &MongoConfig) -> bool {
    serde_json::to_string(config).is_ok_and(|json| !json.contains(MASK))
}

pub fn get_member_state(member: &MongoMember) -> Option<String> {
    let hello = member.get_hello()?;
    let hello_states = [
        (hello.is_standalone(), "STANDALONE"),
        (member.is_removed(), "REMOVED"),
        (hello.is_writable_primary, "PRIMARY"),
        (hello.secondary, "SECONDARY"),
        (hello.arbiter_only, "ARBITER"),
        (member.is_uninitialized(), "STARTUP"),
    ];
    let get_status_state = || Some(truncate_line(&member.get_status()?.get_local_status()?.state_str, 20));
    hello_states.into_iter().find(|(is_match, _)| *is_match).map(|(_, state)| state.into()).or_else(get_status_state)
}

/// Lists the values of the options in `options` that name a file or a directory, at any depth.
fn list_option_paths(options: &Value) -> Vec<String> {
    let is_path_option = |name: &str| PATH_OPTION_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
    let list_paths = |(name, value): (&String, &Value)| match value {
        Value::String(path) if is_path_option(name) => vec![path.clone()],
        _ => list_option_paths(value),
    };
    options.as_object().into_iter().flatten().flat_map(list_paths).collect()
}

fn is_write_concern_implicit(member: &MongoMember) -> bool {
    get_reply(&member.responses.server_status).is_some_and(MongoServerStatus::is_write_concern_implicit)
}

/// Returns the entry of an arbiter that `member` reaches, and that follows no other primary.
fn find_available_arbiter<'a>(member: &'a MongoMember, replica_set: &MongoReplicaSet) -> Option<&'a MongoMemberConfig> {
    let status = member.get_status()?;
    member.get_config()?.members.iter().filter(|entry| entry.arbiter_only).find(|entry| {
        status.members.iter().any(|peer| peer.name == entry.host && status.can_reach_peer(peer))
            && replica_set
                .find_member(&to_node_id(&entry.host))
                .is_some_and(|arbiter| arbiter.get_leader_id().is_none_or(|leader_id| leader_id == member.get_id()))
    })
}

/// Returns one `MongoFacts` for each of `members`, in the same order.
pub fn collect_facts(members: &[&MongoMember], replica_set: &MongoReplicaSet) -> Vec<MongoFacts> {
    let mut member_facts = members.iter().map(|member| MongoFacts::from_member(member, replica_set)).collect_vec();
    let configs = replica_set.members.iter().filter_map(|member| member.get_config());
    let member_configs = member_facts
        .iter()
        .filter_map(|facts| facts.member_config.as_ref())
        .chain(configs.flat_map(|config| &config.members));
    let mut last_member_id = member_configs.clone().map(|member_config| member_config.id).max().unwrap_or(-1);
    let leader = replica_set.members.iter().filter(|member| member.is_leader()).exactly_one().ok();
    let leader_config = leader.and_then(|leader| leader.get_config()).filter(|config| is_unredacted(config));
    let intended_entries = member_configs.unique_by(|member_config| to_node_id(&member_config.host)).collect_vec();
    let required_write_concern = leader_config
        .filter(|_| leader.is_some_and(|leader| is_write_concern_implicit(leader)))
        .and_then(|config| find_required_write_concern(config, &intended_entries));
    for (member, facts) in members.iter().zip(&mut member_facts) {
        let member_config = facts.member_config.get_or_insert_with(|| {
            last_member_id = last_member_id.saturating_add(1);
            MongoMemberConfig {
                id: last_member_id,
                host: member.get_host(),
                priority: 1.0,
                votes: 1,
                ..MongoMemberConfig::default()
            }
        });
        match leader_config.and_then(|config| plan_next_step(config, &member.get_host(), member_config)) {
            Some(ReconfigStep::AddMember(config)) => facts.config_with_member = Some(config),
            Some(ReconfigStep::AddMemberManually) => facts.needs_horizons = true,
            Some(ReconfigStep::RestoreVote(config)) => facts.config_with_vote = Some(config),
            Some(ReconfigStep::RestorePriority(config)) => facts.config_with_priority = Some(config),
            None => {}
        }
        facts.required_write_concern = required_write_concern.clone().filter(|_| member.is_leader());
    }
    member_facts
}
