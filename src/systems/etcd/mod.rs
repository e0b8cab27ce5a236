//! etcd 3.4 and later. Polls use the JSON gateway; salvage and restore use gRPC.
//!
//! `reader` schedules requests and collects responses, `replies` parses them, and `cluster` maps addresses to members.
//! `histories` compares the members' data, and `view` builds the `ClusterView`.

mod audit;
mod capabilities;
mod catalog;
mod client;
mod cluster;
mod facts;
mod findings;
mod gateway;
mod histories;
mod keys;
mod login;
mod logs;
mod messages;
mod metrics;
mod reader;
mod replies;
mod revision_log;
mod sim;
mod store;
mod view;
mod writer;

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
    transport::{LoginConfig, ParsedTargets, TargetResolver},
};
use std::sync::Arc;

const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;
const SCHEME: Scheme = Scheme("etcd");

const RECOVERY_POLICY: RecoveryPolicy = RecoveryPolicy {
    heal_hazard: "If the sides reconnect, the forced member tells the others that they were removed. They exit, and their logs say to delete their data",
    can_empty_nodes_vote: false,
    can_force_quorum_online: false,
    should_wipe_unlisted_nodes: true,
};

pub static REGISTRATION: SystemRegistration = SystemRegistration {
    adapter: SystemAdapter {
        spec: SystemSpec {
            name: "etcd",
            schemes: &[SchemeSpec {
                scheme: SCHEME,
                default_port: CLIENT_PORT,
                well_known_ports: Some(CLIENT_PORT..=CLIENT_PORT),
            }],
            recovery_policy: RECOVERY_POLICY,
            runbook_source: include_str!("../../../runbooks/etcd.md"),
            forbidden_commands: &[
                ("initial-cluster-state=new", "it lets an empty member bootstrap another cluster"),
                ("etcdctl del", "it deletes keys, and data is only ever moved"),
                ("etcdctl compact", "it discards the history that shows where the sides diverged"),
            ],
            protocol_keywords: include_str!("words.txt"),
            create_default_facts: || facts::EtcdFacts::default().into_map(),
        },
        poll_protocol: &Etcd,
        admin_command_builder: Some(&Etcd),
        log_parser: &logs::EtcdLogParser,
        auditor: &audit::EtcdAuditor,
    },
    target_resolver: &Etcd,
    store_factory: &Etcd,
    simulation_factory: |spec| Ok(Box::new(sim::EtcdSimulation::new(spec)?)),
};

struct Etcd;

#[async_trait::async_trait]
impl TargetResolver for Etcd {
    fn get_client_port(&self, peer_port: u16) -> Option<u16> {
        (peer_port == PEER_PORT).then_some(CLIENT_PORT)
    }

    fn parse_options(&self, _prefix: &str, options: SystemOptions) -> anyhow::Result<SystemOptions> {
        let is_tls_option = |(name, value): (&String, &String)| name == "tls" && value.parse::<bool>().is_ok();
        anyhow::ensure!(
            options.iter().all(is_tls_option),
            "the only option is tls=true; certificates go in --ca, --cert and --key"
        );
        Ok(options)
    }

    async fn resolve_targets(&self, targets: ParsedTargets) -> anyhow::Result<ParsedTargets> {
        login::authenticate_user(targets).await
    }
}

impl PollProtocol for Etcd {
    fn create_reader(&self, context: &PollContext) -> Box<dyn ClusterReader> {
        Box::new(reader::EtcdReader::new(context))
    }
}

#[async_trait::async_trait]
impl StoreFactory for Etcd {
    async fn open_store(&self, source: &RecordSource, login: &LoginConfig) -> anyhow::Result<Arc<dyn RecordStore>> {
        Ok(Arc::new(store::EtcdStore::new(source, login)))
    }
}
