//! Elasticsearch 2.x to 9.x and OpenSearch 1.x to 3.x.
//!
//! `requests` defines the probes and `replies` the response types. `reader` collects the responses, `planner` and
//! `discovery` schedule the next requests, and `view` builds the `ClusterView`. `store` reads records for a salvage,
//! `catalog` lists the other objects, and `writer` restores records.

mod audit;
mod capabilities;
mod catalog;
mod client;
mod discovery;
mod documents;
mod endpoint_responses;
mod facts;
mod findings;
mod graveyard;
mod logs;
mod metadata;
mod planner;
mod reader;
mod refresh;
mod replicas;
mod replies;
mod requests;
mod search;
mod shard_stats;
mod sim;
mod store;
mod view;
mod view_builder;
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
    transport::{LoginConfig, TargetResolver},
};
use std::sync::Arc;

const RECOVERY_POLICY: RecoveryPolicy = RecoveryPolicy {
    heal_hazard: "A heal now could let the wrong side take over, or drop its writes",
    can_empty_nodes_vote: false,
    can_force_quorum_online: false,
    should_wipe_unlisted_nodes: false,
};

const BOOTSTRAP_REASON: &str = "it restores the bootstrap setting, with which a node can form another cluster";

pub static REGISTRATION: SystemRegistration = SystemRegistration {
    adapter: SystemAdapter {
        spec: SystemSpec {
            name: "elasticsearch",
            schemes: &[
                SchemeSpec { scheme: Scheme::HTTP, default_port: 80, well_known_ports: Some(9200..=9299) },
                SchemeSpec { scheme: Scheme::HTTPS, default_port: 443, well_known_ports: None },
            ],
            recovery_policy: RECOVERY_POLICY,
            runbook_source: include_str!("../../../runbooks/elasticsearch.md"),
            forbidden_commands: &[
                ("translog", "it touches a translog, which holds acknowledged writes"),
                ("cluster.name", "it touches cluster.name, which hides a split instead of ending it"),
                ("initial_master_nodes:", BOOTSTRAP_REASON),
                ("initial_master_nodes=", BOOTSTRAP_REASON),
                ("initial_cluster_manager_nodes:", BOOTSTRAP_REASON),
                ("initial_cluster_manager_nodes=", BOOTSTRAP_REASON),
            ],
            protocol_keywords: include_str!("words.txt"),
            create_default_facts: || facts::EsFacts::default().into_map(),
        },
        poll_protocol: &Elasticsearch,
        admin_command_builder: None,
        log_parser: &logs::EsLogParser,
        auditor: &audit::EsAuditor,
    },
    target_resolver: &Elasticsearch,
    store_factory: &Elasticsearch,
    simulation_factory: |spec| Ok(Box::new(sim::EsSimulation::new(spec)?)),
};

struct Elasticsearch;

impl TargetResolver for Elasticsearch {
    fn get_client_port(&self, peer_port: u16) -> Option<u16> {
        (9300..=9399).contains(&peer_port).then(|| peer_port - 100)
    }

    fn parse_options(&self, _path: &str, options: SystemOptions) -> anyhow::Result<SystemOptions> {
        anyhow::ensure!(options.is_empty(), "elasticsearch takes no options");
        Ok(options)
    }
}

impl PollProtocol for Elasticsearch {
    fn create_reader(&self, context: &PollContext) -> Box<dyn ClusterReader> {
        Box::new(reader::EsReader::new(context))
    }

    fn is_shared_probe(&self, probe: &str) -> bool {
        use requests::EsProbe::{self, *};
        matches!(EsProbe::from_name(probe), Some(Members | Settings | Indices | Health | Dangling | Addresses))
    }
}

#[async_trait::async_trait]
impl StoreFactory for Elasticsearch {
    async fn open_store(&self, source: &RecordSource, login: &LoginConfig) -> anyhow::Result<Arc<dyn RecordStore>> {
        Ok(Arc::new(store::EsStore::new(source, login)))
    }
}
