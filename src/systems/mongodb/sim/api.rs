//! The responses of a simulated member, in the format of real responses after user data is stripped.

use super::{
    MongoSimulatedMemberConfig, MongoSimulatedOplogEntry, MongoSimulatedProcess, MongoSimulation, MongoTimestamp,
    START_TIME_SECONDS, reconfig::count_voters,
};
use crate::{
    model::request::{FailureStage, RequestOutcome, STATUS_OK, STATUS_REJECTED, TransportRequest, UtcTime},
    simulator::{SimulatedApi, SimulatedHosts, count_records, disk_operations::SimulatedDisk},
    systems::mongodb::capabilities::find_wire_version,
};
use itertools::Itertools;
use serde_json::{Value, json};

pub type MongoSimulatedReply = Result<Value, MongoSimulatedError>;

const DOCUMENT_BYTES: usize = 200;

#[derive(Debug, thiserror::Error)]
pub enum MongoSimulatedError {
    #[error("this command is not simulated")]
    NotSimulated,
    #[error("Quorum check failed because not enough voting nodes responded")]
    QuorumCheckFailed,
    #[error("Our replica set config is invalid or we are not a member of it")]
    NotMember,
    #[error("no replset config has been received")]
    NoConfig,
    #[error("cannot freeze node when primary")]
    FreezeOnPrimary,
    #[error("the new config is invalid")]
    InvalidConfig,
    #[error("the new version must be greater")]
    StaleVersion,
    #[error("a reconfig without force can add or remove only one voter")]
    MultipleVoterChanges,
    #[error("the secondary of a PSA set cannot be electable while the old config has one writable voter")]
    ElectableSecondary,
    #[error("the config would change the implicit default write concern; run setDefaultRWConcern first")]
    ImplicitWriteConcernChange,
    #[error("not primary")]
    NotPrimary,
    #[error("node is not in primary or recovering state")]
    NotReadable,
}

impl MongoSimulatedError {
    fn get_code(&self) -> i32 {
        match self {
            Self::NotSimulated => 59,
            Self::QuorumCheckFailed => 74,
            Self::NotMember | Self::MultipleVoterChanges => 93,
            Self::NoConfig => 94,
            Self::FreezeOnPrimary => 95,
            Self::InvalidConfig | Self::StaleVersion | Self::ElectableSecondary | Self::ImplicitWriteConcernChange => {
                103
            }
            Self::NotPrimary => 10107,
            Self::NotReadable => 13436,
        }
    }
}

fn encode_date(seconds: u64) -> Value {
    json!({ "$date": UtcTime::from_timestamp((START_TIME_SECONDS + seconds).cast_signed(), 0) })
}

fn encode_optime(entry: Option<&MongoSimulatedOplogEntry>) -> Value {
    entry.map_or(
        json!({ "ts": MongoTimestamp::default(), "t": -1 }),
        |entry| json!({ "ts": entry.timestamp, "t": entry.term }),
    )
}

fn build_find_reply(documents: Vec<Value>) -> Value {
    json!({ "cursor": { "firstBatch": documents } })
}

impl SimulatedApi for MongoSimulation {
    fn handle_api_request(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        request: &TransportRequest,
    ) -> RequestOutcome {
        let (TransportRequest::Mongo(request), Some(process)) = (request, self.get_process(node_index).cloned()) else {
            return RequestOutcome::new_failure(FailureStage::Refused, "connection refused");
        };
        let command: Value = serde_json::from_str(&request.command).unwrap_or_default();
        let command_name = command.as_object().and_then(|command| command.keys().next()).map_or("", String::as_str);
        let (status, body) = match self
            .run_read_command(hosts, node_index, &process, command_name, &command)
            .or_else(|| self.apply_command(hosts, node_index, command_name, &command))
        {
            Some(Ok(mut reply)) => {
                reply["ok"] = 1.into();
                (STATUS_OK, reply)
            }
            failure => {
                let error = failure.and_then(Result::err).unwrap_or(MongoSimulatedError::NotSimulated);
                (STATUS_REJECTED, json!({ "ok": 0, "code": error.get_code(), "errmsg": error.to_string() }))
            }
        };
        RequestOutcome::Response { status, body: body.to_string().into() }
    }
}

impl MongoSimulation {
    fn run_read_command(
        &self,
        hosts: &SimulatedHosts,
        node_index: usize,
        process: &MongoSimulatedProcess,
        command_name: &str,
        command: &Value,
    ) -> Option<MongoSimulatedReply> {
        let disk = &self.nodes[node_index].disk;
        let require_readable_node =
            |reply: Value| if self.is_readable(node_index) { Ok(reply) } else { Err(MongoSimulatedError::NotReadable) };
        Some(match command_name {
            "hello" => Ok(self.build_hello(hosts, node_index, process)),
            "buildInfo" => Ok(json!({ "version": self.nodes[node_index].version.to_string() })),
            "replSetGetConfig" => self.build_config_reply(hosts, node_index),
            "replSetGetStatus" => self.build_status_reply(hosts, node_index, process),
            "getCmdLineOpts" => {
                Ok(json!({ "parsed": { "config": "/etc/mongod.conf", "storage": { "dbPath": "/var/lib/mongodb" } } }))
            }
            "serverStatus" => {
                let last_transition = if process.has_rolled_back { "rollback" } else { "" };
                Ok(json!({
                    "repl": { "rbid": disk.rollback_count + 1 }, "transactions": { "currentOpen": 0 }, "defaultRWConcern": self.build_concern_defaults(node_index),
                    "metrics": { "repl": { "stateTransition": { "lastStateTransition": last_transition } } },
                }))
            }
            "getLog" => Ok(json!({ "log": [] })),
            "currentOp" => Ok(json!({ "inprog": [] })),
            "find" if command["find"] == "startup_log" => {
                Ok(build_find_reply(vec![json!({ "_id": disk.first_startup_id })]))
            }
            "find" => Ok(self.query_oplog(node_index, command)),
            "listDatabases" => {
                require_readable_node(json!({ "databases": [{ "name": "admin" }, { "name": self.set_name }] }))
            }
            "dbStats" => {
                let object_count = count_records(disk.list_write_ids());
                require_readable_node(json!({ "objects": object_count, "dataSize": object_count * DOCUMENT_BYTES }))
            }
            "dbHash" => {
                let hash =
                    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(bytemuck::cast_slice(&disk.list_write_ids())));
                require_readable_node(json!({ "md5": hash, "collections": { "orders": hash } }))
            }
            _ => return None,
        })
    }

    fn build_concern_defaults(&self, node_index: usize) -> Value {
        let is_majority_implicit = self
            .get_config(node_index)
            .is_none_or(|config| count_voters(&config.member_configs).is_majority_implicit());
        let (source, write_concern) = match &self.cluster_write_concern {
            Some(write_concern) => ("global", write_concern.clone()),
            None => ("implicit", if is_majority_implicit { json!("majority") } else { json!(1) }),
        };
        json!({ "defaultWriteConcern": { "w": write_concern }, "defaultWriteConcernSource": source })
    }

    fn build_hello(&self, hosts: &SimulatedHosts, node_index: usize, process: &MongoSimulatedProcess) -> Value {
        let (disk, is_primary) = (&self.nodes[node_index].disk, self.is_primary(node_index));
        let mut hello = json!({
            "topologyVersion": { "processId": { "$oid": format!("{:024x}", process.id) } }, "localTime": encode_date(hosts.clock_seconds), "maxWireVersion": find_wire_version(self.nodes[node_index].version),
            "isWritablePrimary": is_primary, "secondary": self.is_readable(node_index) && !is_primary,
        });
        let (Some(config), Some(member_config)) = (self.get_config(node_index), self.get_member_config(node_index))
        else {
            hello["isreplicaset"] = true.into();
            return hello;
        };
        let filter_hosts = |predicate: fn(&MongoSimulatedMemberConfig) -> bool| {
            config
                .member_configs
                .iter()
                .filter(|(_, member_config)| predicate(member_config))
                .map(|(peer_index, _)| json!(hosts.machines[*peer_index].address))
                .collect()
        };
        (hello["hosts"], hello["arbiters"]) = (
            filter_hosts(|member_config| member_config.can_lead),
            filter_hosts(|member_config| member_config.is_arbiter),
        );
        (hello["passives"], hello["arbiterOnly"]) = (
            filter_hosts(|member_config| !member_config.can_lead && !member_config.is_arbiter),
            member_config.is_arbiter.into(),
        );
        (hello["setName"], hello["me"]) = (json!(self.set_name), json!(hosts.machines[node_index].address));
        hello["primary"] = json!(process.primary.map(|primary_index| &hosts.machines[primary_index].address));
        if is_primary {
            hello["electionId"] = json!({ "$oid": format!("7fffffff{:016x}", disk.term) });
        }
        if self.is_readable(node_index) {
            hello["lastWrite"] = json!({ "opTime": encode_optime(disk.oplog.last()), "majorityOpTime": encode_optime(disk.oplog[..process.committed_count].last()) });
        } else if let Some(commit_point) = &process.learned_commit_point {
            // An arbiter has no oplog, and reports the commit point as its last write.
            let optime = encode_optime(Some(commit_point));
            hello["lastWrite"] = json!({ "opTime": optime, "majorityOpTime": optime });
        }
        hello
    }

    fn build_config_reply(&self, hosts: &SimulatedHosts, node_index: usize) -> MongoSimulatedReply {
        let config = self.get_config(node_index).ok_or(MongoSimulatedError::NoConfig)?;
        let encode_member = |(peer_index, member_config): (&usize, &MongoSimulatedMemberConfig)| json!({ "_id": member_config.id, "host": hosts.machines[*peer_index].address, "arbiterOnly": member_config.is_arbiter, "priority": u8::from(member_config.can_lead), "votes": u8::from(member_config.is_voter) });
        let mut reply = json!({ "_id": self.set_name, "version": config.version, "members": config.member_configs.iter().map(encode_member).collect_vec(), "settings": { "replicaSetId": { "$oid": config.set_id } } });
        if let Some(term) = config.term {
            reply["term"] = term.into();
        }
        Ok(json!({ "config": reply }))
    }

    fn build_status_reply(
        &self,
        hosts: &SimulatedHosts,
        node_index: usize,
        process: &MongoSimulatedProcess,
    ) -> MongoSimulatedReply {
        let config = self.get_config(node_index).ok_or(MongoSimulatedError::NoConfig)?;
        self.get_member_config(node_index).ok_or(MongoSimulatedError::NotMember)?;
        let encode_member = |(&peer_index, member_config): (&usize, &MongoSimulatedMemberConfig)| {
            let (is_healthy, heartbeat_age) = (
                self.is_healthy(node_index, peer_index),
                process.heartbeat_ages.get(&peer_index).copied().unwrap_or(0),
            );
            let state = match () {
                () if !is_healthy => "(not reachable/healthy)",
                () if process.primary == Some(peer_index) => "PRIMARY",
                () if member_config.is_arbiter => "ARBITER",
                () if self.nodes[peer_index].disk.oplog.is_empty() => "STARTUP2",
                () => "SECONDARY",
            };
            let peer_process = self.get_process(peer_index).filter(|_| is_healthy);
            json!({
                "name": hosts.machines[peer_index].address, "health": u8::from(is_healthy), "stateStr": state, "self": peer_index == node_index,
                "uptime": peer_process.map_or(0, |peer_process| hosts.clock_seconds - peer_process.started_at), "electionTime": peer_process.and_then(|peer_process| peer_process.elected_at),
                "lastHeartbeat": encode_date(hosts.clock_seconds.saturating_sub(heartbeat_age)),
                "lastHeartbeatMessage": if hosts.is_connection_refused(node_index, peer_index) { "Connection refused" } else { "" },
            })
        };
        let reason = if process.has_stepped_up { "stepUpRequestSkipDryRun" } else { "electionTimeout" };
        Ok(json!({
            "date": encode_date(hosts.clock_seconds), "term": self.nodes[node_index].disk.term, "heartbeatIntervalMillis": 2000,
            "members": config.member_configs.iter().map(encode_member).collect_vec(), "electionCandidateMetrics": process.elected_at.map(|_| json!({ "lastElectionReason": reason })),
        }))
    }

    fn query_oplog(&self, node_index: usize, command: &Value) -> Value {
        let (oplog, filter) = (&self.nodes[node_index].disk.oplog, &command["filter"]);
        let start_timestamp: MongoTimestamp = serde_json::from_value(filter["ts"]["$gte"].clone()).unwrap_or_default();
        let matching_entries = oplog[oplog.partition_point(|entry| entry.timestamp < start_timestamp)..]
            .iter()
            .filter(|entry| entry.write_id.is_some() || filter["op"].is_null());
        let limit = command["limit"].as_u64().unwrap_or(0) as usize;
        let entries = if command["sort"].is_null() {
            matching_entries.take(limit).collect_vec()
        } else {
            matching_entries.rev().take(limit).collect()
        };
        let encode_entry = |entry: &MongoSimulatedOplogEntry| json!({ "ts": entry.timestamp, "t": entry.term, "op": if entry.write_id.is_some() { "i" } else { "n" }, "hash": format!("{:016x}", entry.id) });
        build_find_reply(entries.into_iter().map(encode_entry).collect())
    }

    fn apply_command(
        &mut self,
        hosts: &SimulatedHosts,
        node_index: usize,
        command_name: &str,
        command: &Value,
    ) -> Option<MongoSimulatedReply> {
        let frozen_until = hosts.clock_seconds + command[command_name].as_u64().unwrap_or(0);
        match command_name {
            "replSetStepDown" | "setDefaultRWConcern" if !self.is_primary(node_index) => {
                return Some(Err(MongoSimulatedError::NotPrimary));
            }
            "replSetFreeze" if self.is_primary(node_index) => {
                return Some(Err(MongoSimulatedError::FreezeOnPrimary));
            }
            "replSetStepDown" | "replSetFreeze" => {
                self.step_down(node_index);
                self.update_process(node_index, |process| process.frozen_until = frozen_until);
            }
            "setDefaultRWConcern" => self.cluster_write_concern = Some(command["defaultWriteConcern"]["w"].clone()),
            "replSetReconfig" => {
                return Some(self.apply_reconfig(hosts, node_index, &command[command_name], command["force"] == true));
            }
            _ => return None,
        }
        Some(Ok(json!({})))
    }
}
