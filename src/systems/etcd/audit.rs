//! Preflight audit of `--force-new-cluster`, corruption checks and versions with known data inconsistency.

use super::{
    capabilities::EtcdCapability,
    facts::EtcdFacts,
    gateway::{STATUS_PATH, build_post_request},
    replies::EtcdMemberStatus,
};
use crate::{
    engine::preflight::{self, AuditInput, SystemAuditor},
    model::{address::Endpoint, diagnosis::Severity::*, request::TransportRequest},
    systems::common::AuditedNodes,
};

pub struct EtcdAuditor;

impl SystemAuditor for EtcdAuditor {
    fn audit_cluster(&self, AuditInput { diagnosis, .. }: &AuditInput, audit: &mut preflight::PreflightReport) {
        let members = AuditedNodes::<EtcdFacts>::new(diagnosis);
        let message = "{} runs with --force-new-cluster. If that is in its configuration, its next start drops every other member.";
        audit.add_node_finding(
            Critical,
            "force-flag",
            members.filter_nodes(|_, facts| facts.has_force_flag),
            message,
            "Remove the flag from its unit or manifest, and restart it.",
        );
        let message = "{} runs a version in which a crash can leave one member with divergent data, under one leader.";
        audit.add_node_finding(
            Critical,
            "inconsistent-version",
            members.filter_nodes(|_, facts| facts.check_capability(EtcdCapability::CrashConsistency) == Some(false)),
            message,
            "Upgrade to the latest 3.5, and compare `etcdctl endpoint hashkv --cluster`.",
        );
        let has_feature_gates =
            members.0.iter().all(|(_, facts)| facts.check_capability(EtcdCapability::FeatureGates) != Some(false));
        let remediation = if has_feature_gates {
            "Add --feature-gates=InitialCorruptCheck=true and --corrupt-check-time=3h."
        } else {
            "Add --experimental-initial-corrupt-check and --experimental-corrupt-check-time=3h."
        };
        audit.add_node_finding(
            Info,
            "no-corruption-check",
            members.filter_nodes(|_, facts| facts.has_corruption_check == Some(false)),
            "{} run without a corruption check, so a divergent replica is not detected.",
            remediation,
        );
        audit.skipped_checks.push("backups: etcd keeps no record of `etcdctl snapshot save`".into());
    }

    fn build_readiness_probe(&self, endpoint: &Endpoint) -> (TransportRequest, fn(&str) -> Option<bool>) {
        let request = TransportRequest::Http(build_post_request(endpoint, STATUS_PATH, &serde_json::json!({})));
        (request, |response_body| {
            Some(serde_json::from_str::<EtcdMemberStatus>(response_body).ok()?.get_leader().is_some())
        })
    }
}
