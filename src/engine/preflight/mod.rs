//! Audits a cluster for risks that would worsen the next failure. The rules are pure; the caller sends the requests.

pub mod connectivity;
mod drift;
mod fault_tolerance;

pub use fault_tolerance::{FailureScenario, FaultTolerance};

use super::poll::PollResult;
use crate::{
    engine::system::SystemAdapter,
    model::{
        address::{Address, Endpoint},
        diagnosis::{Diagnosis, Finding, NodeReport, Severity, Verdict},
        records::BackupSnapshot,
        request::{SystemOptions, TransportRequest, UtcTime},
    },
    util::text::format_list,
};
use serde::Serialize;
use std::{collections::BTreeMap, time::Duration};

/// The system-specific rules of `preflight`.
pub trait SystemAuditor: Sync {
    fn audit_cluster(&self, input: &AuditInput, report: &mut PreflightReport);
    /// The single request that shows whether `node` has a leader, and the parser for its response.
    fn build_readiness_probe(&self, node: &Endpoint) -> (TransportRequest, fn(&str) -> Option<bool>);
    /// The advertised address of each electable member, for systems whose clients connect to members directly.
    fn list_client_endpoints(&self, _diagnosis: &Diagnosis) -> Vec<Endpoint> {
        Vec::new()
    }
    /// Whether a rule needs a setting that is available only in the configuration file.
    fn needs_config_file(&self) -> bool {
        false
    }
}

/// The input of the audit rules.
pub struct AuditInput<'a> {
    pub diagnosis: &'a Diagnosis,
    /// `None` in a runbook or a report, where only a poll result is available.
    pub preflight_data: Option<&'a PreflightData>,
}

#[derive(Default)]
pub struct PreflightData {
    pub snapshots: Option<Vec<BackupSnapshot>>,
    pub config_by_address: BTreeMap<Address, String>,
    /// The connection string's hosts and options, if one was given.
    pub connection_string: Option<(Vec<Endpoint>, SystemOptions)>,
    pub startup_timeout: Option<Duration>,
    pub java_options: Option<String>,
    pub connectivity_results: Vec<connectivity::ConnectivityResult>,
}

/// Serializes to the output of `preflight --json`.
#[derive(Default, Serialize)]
pub struct PreflightReport {
    #[serde(rename = "schema")]
    pub schema_version: u32,
    #[serde(rename = "system")]
    pub system_name: &'static str,
    #[serde(rename = "cluster")]
    pub cluster_name: Option<String>,
    #[serde(rename = "at")]
    pub polled_at: UtcTime,
    pub verdict: Option<Verdict>,
    #[serde(rename = "design")]
    pub fault_tolerance: Option<FaultTolerance>,
    #[serde(rename = "dialled")]
    pub connectivity_results: Vec<connectivity::ConnectivityResult>,
    pub findings: Vec<Finding>,
    #[serde(rename = "unchecked")]
    pub skipped_checks: Vec<String>,
}

impl PreflightReport {
    pub fn from_poll(system: &SystemAdapter, poll: &PollResult, preflight_data: Option<&PreflightData>) -> Self {
        let diagnosis = &poll.diagnosis;
        let mut report = Self {
            schema_version: 1,
            system_name: diagnosis.product.system_name,
            cluster_name: diagnosis.cluster_name.clone(),
            polled_at: diagnosis.polled_at,
            verdict: Some(diagnosis.verdict),
            connectivity_results: preflight_data
                .map(|preflight_data| preflight_data.connectivity_results.clone())
                .unwrap_or_default(),
            ..Self::default()
        };
        connectivity::audit_connectivity(diagnosis, &mut report);
        if diagnosis.verdict != Verdict::Healthy && preflight_data.is_some() {
            let severity = if diagnosis.verdict.is_serious() { Severity::Critical } else { Severity::Warning };
            let message = format!("The cluster is {} now. {}", diagnosis.verdict, diagnosis.summary);
            report.findings.push(
                Finding::new(severity, "not-healthy", message)
                    .with_advice("Run `quorate diagnose`, and fix that first."),
            );
        }
        report.findings.extend(diagnosis.findings.iter().filter(|finding| finding.code == "unverified-tls").cloned());
        fault_tolerance::audit_fault_tolerance(diagnosis, &mut report);
        poll.capture
            .context
            .declared_membership
            .iter()
            .for_each(|declared_membership| drift::audit_drift(poll, declared_membership, &mut report));
        system.auditor.audit_cluster(&AuditInput { diagnosis, preflight_data }, &mut report);
        report.findings.iter_mut().for_each(|finding| finding.resolve_evidence(&poll.capture));
        report.findings.sort_by_key(|finding| finding.severity);
        report
    }

    /// Adds a finding about `nodes`, unless it is empty. `{}` in `message` is replaced by the node names.
    pub fn add_node_finding<'a>(
        &mut self,
        severity: Severity,
        code: &'static str,
        nodes: impl IntoIterator<Item = &'a NodeReport>,
        message: &str,
        advice: &str,
    ) {
        let nodes: Vec<&NodeReport> = nodes.into_iter().collect();
        if !nodes.is_empty() {
            let message = message.replacen("{}", &format_list(nodes.iter().map(|node| node.get_name())), 1);
            self.findings.push(
                Finding::new(severity, code, message)
                    .with_advice(advice)
                    .with_nodes(nodes.iter().map(|node| &node.node)),
            );
        }
    }

    pub fn add_finding(
        &mut self,
        severity: Severity,
        code: &'static str,
        message: impl Into<String>,
        advice: impl Into<String>,
    ) {
        self.findings.push(Finding::new(severity, code, message).with_advice(advice));
    }

    pub fn get_exit_code(&self) -> u8 {
        match self.findings.iter().map(|finding| finding.severity).min() {
            _ if self.verdict == Some(Verdict::Unknown) => 3,
            Some(Severity::Critical) => 2,
            Some(Severity::Warning) => 1,
            _ => 0,
        }
    }
}

/// The preflight warnings and critical findings not in the diagnosis; empty until there is a single cluster.
pub fn list_follow_up_findings(system: &SystemAdapter, poll: &PollResult) -> Vec<Finding> {
    let findings = if poll.diagnosis.verdict.is_single_cluster() {
        PreflightReport::from_poll(system, poll, None).findings
    } else {
        Vec::new()
    };
    let is_new_finding = |finding: &Finding| {
        poll.diagnosis.findings.iter().all(|existing_finding| {
            existing_finding.code != finding.code || existing_finding.severity == Severity::Info
        })
    };
    findings.into_iter().filter(|finding| finding.severity != Severity::Info && is_new_finding(finding)).collect()
}
