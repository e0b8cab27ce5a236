//! ZooKeeper 3.4 to 3.10.
//!
//! `reader` sends requests, `replies` and `server_list` parse responses, and `server_index` maps list entries to
//! addresses. `leader_map` resolves each follower's leader, and `view` builds the `ClusterView`.
//! `store` and `writer` read and create znodes through `client`, `session` and `wire`.

mod audit;
mod capabilities;
mod catalog;
mod client;
mod facts;
mod findings;
mod history;
mod leader_map;
mod logs;
mod oracle;
mod reader;
mod replicas;
mod replies;
mod server_index;
mod server_list;
mod session;
mod sim;
mod store;
mod view;
mod wire;
mod writer;
mod znodes;

use super::SystemRegistration;
use crate::{
    engine::{
        poll::{ClusterReader, PollProtocol},
        system::SystemAdapter,
    },
    model::{
        address::Scheme,
        capture::PollContext,
        records::RecordSource,
        request::SystemOptions,
        system::{RecoveryPolicy, SchemeSpec, SystemSpec},
        view::SystemFacts as _,
    },
    salvage::{RecordStore, StoreFactory},
    transport::{LoginConfig, TargetResolver},
    util::text::suggest_name,
};
use std::sync::Arc;

const SCHEME: Scheme = Scheme("zk");
const CLIENT_PORT: u16 = 2181;
const ADMIN_PORT: u16 = 8080;
/// The URL option that sets the AdminServer's port, or disables AdminServer requests with `off`.
const ADMIN_OPTION: &str = "admin";
/// The option that declares whether an ensemble of two voters sets `oraclePath`.
const ORACLE_OPTION: &str = "oracle";

const RECOVERY_POLICY: RecoveryPolicy = RecoveryPolicy {
    heal_hazard: "If the sides reconnect, the higher zxid wins, whichever side is correct, and the other servers keep a mixture of both trees while appearing healthy",
    can_empty_nodes_vote: true,
    can_force_quorum_online: false,
    should_wipe_unlisted_nodes: false,
};

pub static REGISTRATION: SystemRegistration = SystemRegistration {
    adapter: SystemAdapter {
        spec: SystemSpec {
            name: "zookeeper",
            schemes: &[SchemeSpec { scheme: SCHEME, default_port: CLIENT_PORT, well_known_ports: Some(2181..=2189) }],
            recovery_policy: RECOVERY_POLICY,
            runbook_source: include_str!("../../../runbooks/zookeeper.md"),
            forbidden_commands: &[
                ("zkCleanup", "it purges transaction logs, which hold acknowledged writes"),
                ("PurgeTxnLog", "it purges transaction logs, which hold acknowledged writes"),
            ],
            protocol_keywords: include_str!("words.txt"),
            create_default_facts: || facts::ZkFacts::default().into_map(),
        },
        poll_protocol: &ZooKeeper,
        admin_command_builder: None,
        log_parser: &logs::ZkLogParser,
        auditor: &audit::ZkAuditor,
    },
    target_resolver: &ZooKeeper,
    store_factory: &ZooKeeper,
    simulation_factory: |spec| Ok(Box::new(sim::ZkSimulation::new(spec)?)),
};

struct ZooKeeper;

impl TargetResolver for ZooKeeper {
    fn get_client_port(&self, peer_port: u16) -> Option<u16> {
        [2888, 3888].contains(&peer_port).then_some(CLIENT_PORT)
    }

    /// Ignores `_chroot`, the application's path prefix, because the diagnosis covers the whole ensemble.
    fn parse_options(&self, _chroot: &str, user_options: SystemOptions) -> anyhow::Result<SystemOptions> {
        for (name, value) in &user_options {
            match name.as_str() {
                ADMIN_OPTION => {
                    anyhow::ensure!(value == "off" || value.parse::<u16>().is_ok(), "`{name}` must be a port or `off`")
                }
                "tls" | ORACLE_OPTION => {
                    anyhow::ensure!(value.parse::<bool>().is_ok(), "`{name}` must be true or false")
                }
                _ => anyhow::bail!(
                    "unknown option `{name}`; {}",
                    suggest_name(name, [ADMIN_OPTION, ORACLE_OPTION, "tls"])
                ),
            }
        }
        Ok(user_options)
    }
}

impl PollProtocol for ZooKeeper {
    fn create_reader(&self, context: &PollContext) -> Box<dyn ClusterReader> {
        Box::new(reader::ZkReader::new(context))
    }
}

#[async_trait::async_trait]
impl StoreFactory for ZooKeeper {
    async fn open_store(&self, source: &RecordSource, login: &LoginConfig) -> anyhow::Result<Arc<dyn RecordStore>> {
        Ok(Arc::new(store::ZkStore::open_store(source, login).await?))
    }
}
