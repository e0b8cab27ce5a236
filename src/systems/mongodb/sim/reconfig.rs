//! Simulates `replSetReconfig`, and the checks with which a real server refuses a config.

use super::{
    MongoSimulatedMemberConfig, MongoSimulation,
    api::{MongoSimulatedError, MongoSimulatedReply},
};
use crate::{simulator::SimulatedHosts, systems::mongodb::reconfig::VoterCounts};
use itertools::Itertools;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

type MemberConfigs = BTreeMap<usize, MongoSimulatedMemberConfig>;

pub fn count_voters(member_configs: &MemberConfigs) -> VoterCounts {
    VoterCounts {
        data_voter_count: member_configs.values().filter(|member| member.is_voter && !member.is_arbiter).count(),
        arbiter_count: member_configs.values().filter(|member| member.is_arbiter).count(),
    }
}

impl MongoSimulation {
    fn validate_reconfig(
        &self,
        node_index: usize,
        new_members: &MemberConfigs,
        is_forced: bool,
    ) -> Result<(), MongoSimulatedError> {
        let old_members = &self.get_config(node_index).ok_or(MongoSimulatedError::NoConfig)?.member_configs;
        let (old_counts, new_counts) = (count_voters(old_members), count_voters(new_members));
        let list_voter_ids = |members: &MemberConfigs| -> BTreeSet<u64> {
            members.values().filter(|member| member.is_voter).map(|member| member.id).collect()
        };
        let is_electable_psa = new_members.len() == 3
            && new_counts.arbiter_count == 1
            && new_members.values().filter(|member| member.can_lead).count() > 1;
        if !is_forced && list_voter_ids(old_members).symmetric_difference(&list_voter_ids(new_members)).count() > 1 {
            Err(MongoSimulatedError::MultipleVoterChanges)
        } else if old_counts.has_too_few_data_voters() && is_electable_psa {
            Err(MongoSimulatedError::ElectableSecondary)
        } else if self.cluster_write_concern.is_none()
            && old_counts.is_majority_implicit() != new_counts.is_majority_implicit()
        {
            Err(MongoSimulatedError::ImplicitWriteConcernChange)
        } else {
            Ok(())
        }
    }

    pub(super) fn apply_reconfig(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        config: &Value,
        is_forced: bool,
    ) -> MongoSimulatedReply {
        let parse_member = |member: &Value| {
            let peer_index = hosts.machines.iter().position(|host| member["host"] == host.address.to_string())?;
            let (is_voter, can_lead) = (member["votes"].as_f64()? > 0.0, member["priority"].as_f64()? > 0.0);
            Some((
                peer_index,
                MongoSimulatedMemberConfig {
                    id: member["_id"].as_u64()?,
                    is_voter,
                    can_lead,
                    is_arbiter: member["arbiterOnly"] == true,
                },
            ))
        };
        let member_configs: Option<MemberConfigs> =
            config["members"].as_array().and_then(|members| members.iter().map(parse_member).collect());
        let member_configs = member_configs
            .filter(|member_configs| member_configs.values().map(|member| member.id).all_unique())
            .ok_or(MongoSimulatedError::InvalidConfig)?;
        self.validate_reconfig(node_index, &member_configs, is_forced)?;
        if is_forced {
            self.force_config(node_index, member_configs);
            return Ok(json!({}));
        }
        let (term, is_primary) = (self.nodes[node_index].disk.term, self.is_primary(node_index));
        let voters = member_configs
            .iter()
            .filter(|(_, member)| member.is_voter)
            .map(|(peer_index, _)| *peer_index)
            .collect_vec();
        if voters.iter().filter(|&&peer_index| self.can_exchange_heartbeats(hosts, node_index, peer_index)).count() * 2
            <= voters.len()
        {
            return Err(MongoSimulatedError::QuorumCheckFailed);
        }
        let local_config = self.nodes[node_index]
            .disk
            .config
            .as_mut()
            .filter(|_| is_primary)
            .ok_or(MongoSimulatedError::NotPrimary)?;
        let version = config["version"]
            .as_u64()
            .filter(|&version| version > local_config.version)
            .ok_or(MongoSimulatedError::StaleVersion)?;
        (local_config.version, local_config.term, local_config.member_configs) = (version, Some(term), member_configs);
        self.append_entry(node_index, hosts.clock_seconds, None);
        Ok(json!({}))
    }
}
