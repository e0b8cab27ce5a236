//! Preflight checks of the replica set's topology and of the application's connection string.

use super::{
    DEFAULT_PORT, SCHEME, SRV_SCHEME,
    capabilities::MongoCapability,
    client_audit::{MongoConnectionString, audit_jvm_options},
    facts::MongoFacts,
    logs::build_admin_request,
    replies::MongoHello,
};
use crate::{
    engine::preflight::{self, AuditInput, SystemAuditor},
    model::{
        address::{Address, Endpoint},
        diagnosis::{Diagnosis, Severity::*},
        request::TransportRequest,
        view::SystemFacts as _,
    },
    systems::version::ServerVersion,
};
use itertools::Itertools;

pub struct MongoAuditor;

fn list_facts(diagnosis: &Diagnosis) -> impl Iterator<Item = MongoFacts> {
    diagnosis
        .nodes
        .iter()
        .sorted_by_key(|node| !node.is_self_reported_leader())
        .map(|node| MongoFacts::from_map(&node.profile.facts))
}

impl SystemAuditor for MongoAuditor {
    fn audit_cluster(
        &self,
        AuditInput { diagnosis, preflight_data }: &AuditInput,
        audit: &mut preflight::PreflightReport,
    ) {
        let config = list_facts(diagnosis).find_map(|facts| facts.config);
        let arbiters = diagnosis
            .nodes
            .iter()
            .filter(|node| MongoFacts::from_map(&node.profile.facts).state.as_deref() == Some("ARBITER"))
            .collect_vec();
        let message = "{} is an arbiter: it votes and stores no data. With a data member down, w:majority writes can hang, and w:1 writes can be rolled back.";
        audit.add_node_finding(
            Warning,
            "arbiter",
            arbiters.iter().copied(),
            message,
            "Replace it with a member that holds data: rs.add(HOST), then rs.remove(ARBITER).",
        );
        if list_facts(diagnosis).any(|facts| facts.needs_arbiter) {
            audit.add_finding(
                Warning,
                "implicit-write-concern",
                "No cluster-wide default write concern is set. The server then refuses a config without an arbiter, so a quorum cannot be forced until an arbiter runs.",
                "On the primary, run db.adminCommand({setDefaultRWConcern: 1, defaultWriteConcern: {w: 1}}), which keeps the current default.",
            );
        }
        let Some(preflight_data) = preflight_data else { return };
        preflight_data.java_options.iter().for_each(|options| audit_jvm_options(options, audit));
        let Some((seeds, options)) = &preflight_data.connection_string else {
            return audit.skipped_checks.push("the application's connection string: give it as the one target".into());
        };
        let oldest_version = list_facts(diagnosis).filter_map(|facts| ServerVersion::parse(&facts.version?)).min();
        let is_majority_default = match list_facts(diagnosis).find_map(|facts| facts.default_write_concern) {
            Some(write_concern) => write_concern.as_f64().is_none_or(|member_count| member_count > 1.0),
            None => {
                arbiters.is_empty()
                    && oldest_version
                        .is_some_and(|version| version.has_capability(MongoCapability::ImplicitWriteConcern))
            }
        };
        let connection_string = MongoConnectionString { options, is_majority_default };
        let is_single_seed =
            matches!(seeds.as_slice(), [seed] if seed.scheme != SRV_SCHEME) && diagnosis.nodes.len() > 1;
        if is_single_seed || connection_string.has_option_value("directConnection", "true") {
            let addresses = self.list_client_endpoints(diagnosis).iter().map(|member| &member.address).join(",");
            let advice = format!(
                "Write mongodb://{addresses}/?replicaSet={}, with no directConnection.",
                diagnosis.cluster_name.as_deref().unwrap_or("NAME")
            );
            audit.add_finding(
                Warning,
                "single-seed",
                "The connection string reaches only one member. While that member is down, no client can start.",
                advice,
            );
        }
        connection_string.audit_timeouts(config.as_ref(), preflight_data.startup_timeout, audit);
        connection_string.audit_consistency_options(audit);
    }

    fn build_readiness_probe(&self, node: &Endpoint) -> (TransportRequest, fn(&str) -> Option<bool>) {
        (build_admin_request(node, r#"{"isMaster":1}"#, true), |reply| {
            let hello: MongoHello = serde_json::from_str(reply).ok()?;
            Some(hello.primary.is_some() && (hello.is_writable_primary || hello.secondary || hello.arbiter_only))
        })
    }

    fn list_client_endpoints(&self, diagnosis: &Diagnosis) -> Vec<Endpoint> {
        let electable_nodes = diagnosis.nodes.iter().filter(|node| node.profile.can_lead && node.is_possible_voter());
        let advertised_addresses = electable_nodes.filter_map(|node| {
            let facts = MongoFacts::from_map(&node.profile.facts);
            let client_host = facts.client_host.or(facts.member_config.map(|entry| entry.host))?;
            let address = Address::with_default_port(&client_host, DEFAULT_PORT).ok()?;
            node.address.allows_advertised_address(&address).then_some(address)
        });
        advertised_addresses.unique().map(|address| Endpoint { scheme: SCHEME, address }).collect()
    }
}
