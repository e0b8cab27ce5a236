//! Audits the connection stages from this host to each electable member.

use super::PreflightReport;
use crate::model::{
    address::Address,
    diagnosis::{Diagnosis, Finding, Severity},
};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct ConnectivityResult {
    pub address: Address,
    /// Each completed stage, with its time in milliseconds.
    pub stages: Vec<(&'static str, u64)>,
    #[serde(rename = "problem")]
    pub error: Option<String>,
}

pub(super) fn audit_connectivity(diagnosis: &Diagnosis, report: &mut PreflightReport) {
    for ConnectivityResult { address, error, .. } in &report.connectivity_results {
        let Some(error) = error else { continue };
        let message = format!(
            "This machine cannot reach {address}, which can become primary: {error}. If it does, every write from this machine fails."
        );
        let finding = Finding::new(Severity::Critical, "unreachable-electable", message);
        let evidence = diagnosis.find_node(address).into_iter().flat_map(|node| node.exchange_indices.clone());
        report.findings.push(
            finding
                .with_advice("Allow connections to that exact hostname and port, or give the member priority 0.")
                .with_addresses([address])
                .with_evidence(evidence),
        );
    }
}
