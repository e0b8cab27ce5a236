//! MongoDB replica sets, 4.2 to 8.x.
//!
//! `reader` sends requests, `replies` parses the responses, and `replica_set` maps addresses to members.
//! `oplogs` and `replicas` compare histories and data, and `view` builds the `ClusterView` from the results.

mod audit;
mod capabilities;
mod client_audit;
mod connection;
mod facts;
mod findings;
mod horizons;
mod logs;
mod oplogs;
mod reader;
mod reconfig;
mod replica_set;
mod replicas;
mod replies;
mod sim;
mod store;
mod view;

use super::SystemRegistration;
use crate::{
    engine::{
        poll::{ClusterReader, PollProtocol},
        system::SystemAdapter,
    },
    model::{
        address::Scheme,
        capture::PollContext,
        connection_options::ConnectionOptions,
        records::RecordSource,
        request::SystemOptions,
        system::{RecoveryPolicy, SchemeSpec, SystemSpec},
        view::SystemFacts as _,
    },
    salvage::{RecordStore, StoreFactory},
    transport::{LoginConfig, ParsedTargets, TargetResolver},
};
use std::sync::Arc;

const SCHEME: Scheme = Scheme("mongodb");
const SRV_SCHEME: Scheme = Scheme("mongodb+srv");
const DEFAULT_PORT: u16 = 27017;

const RECOVERY_POLICY: RecoveryPolicy = RecoveryPolicy {
    heal_hazard: "If the sides reconnect, the forced config wins within seconds, whichever side is correct: the other members become REMOVED, and their acknowledged writes are no longer served",
    can_empty_nodes_vote: false,
    can_force_quorum_online: true,
    should_wipe_unlisted_nodes: false,
};

const INITIATE_REASON: &str = "it creates another replica set";

pub static REGISTRATION: SystemRegistration = SystemRegistration {
    adapter: SystemAdapter {
        spec: SystemSpec {
            name: "mongodb",
            schemes: &[
                SchemeSpec { scheme: SCHEME, default_port: DEFAULT_PORT, well_known_ports: Some(27017..=27029) },
                SchemeSpec { scheme: SRV_SCHEME, default_port: DEFAULT_PORT, well_known_ports: None },
            ],
            recovery_policy: RECOVERY_POLICY,
            runbook_source: include_str!("../../../runbooks/mongodb.md"),
            forbidden_commands: &[
                ("replSetInitiate", INITIATE_REASON),
                ("rs.initiate", INITIATE_REASON),
                ("dropDatabase", "it deletes data, and data is only ever moved"),
                ("--repair", "it discards whatever it cannot read"),
            ],
            protocol_keywords: include_str!("words.txt"),
            create_default_facts: || facts::MongoFacts::default().into_map(),
        },
        poll_protocol: &MongoDb,
        admin_command_builder: Some(&MongoDb),
        log_parser: &logs::MongoLogParser,
        auditor: &audit::MongoAuditor,
    },
    target_resolver: &MongoDb,
    store_factory: &MongoDb,
    simulation_factory: |spec| Ok(Box::new(sim::MongoSimulation::new(spec)?)),
};

struct MongoDb;

#[async_trait::async_trait]
impl TargetResolver for MongoDb {
    fn get_client_port(&self, _: u16) -> Option<u16> {
        None
    }

    fn parse_options(&self, path: &str, user_options: SystemOptions) -> anyhow::Result<SystemOptions> {
        connection::filter_options(path, user_options)
    }

    fn extract_connection_options(&self, options: &mut SystemOptions) -> ConnectionOptions {
        connection::take_connection_options(options)
    }

    async fn resolve_targets(&self, targets: ParsedTargets) -> anyhow::Result<ParsedTargets> {
        connection::resolve_srv_targets(targets).await
    }
}

impl PollProtocol for MongoDb {
    fn create_reader(&self, context: &PollContext) -> Box<dyn ClusterReader> {
        Box::new(reader::MongoReader::new(context))
    }
}

#[async_trait::async_trait]
impl StoreFactory for MongoDb {
    async fn open_store(&self, source: &RecordSource, login: &LoginConfig) -> anyhow::Result<Arc<dyn RecordStore>> {
        Ok(Arc::new(store::MongoStore::open_store(source, login).await?))
    }
}
