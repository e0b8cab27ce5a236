use super::Verdict;
use crate::model::{address::Address, capture::Capture, view::ClusterNode};
use itertools::Itertools;
use serde::Serialize;

/// The maximum number of exchanges cited per finding. A large cluster has thousands, and more add no information.
const MAX_EVIDENCE_COUNT: usize = 24;

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub code: &'static str,
    pub severity: Severity,
    pub message: String,
    /// The recommended action, or the check that would resolve the uncertainty.
    pub advice: Option<String>,
    pub nodes: Vec<Address>,
    pub evidence: Vec<FindingEvidence>,
    /// The verdict of the diagnosis is the worst `implied_verdict` of its findings.
    #[serde(skip)]
    pub implied_verdict: Option<Verdict>,
    /// Whether a content comparison that proves equality removes this finding.
    #[serde(skip)]
    pub is_cleared_by_comparison: bool,
    /// Whether this finding explains the other findings with the same `implied_verdict`.
    #[serde(skip)]
    pub is_root_cause: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Critical,
    Warning,
    Info,
}

/// A reference to an exchange that supports a finding.
#[derive(Clone, Debug, Default, Serialize)]
pub struct FindingEvidence {
    /// The index into `Capture::exchanges`.
    #[serde(rename = "exchange")]
    pub exchange_index: usize,
    pub node: Option<Address>,
    pub request: String,
}

impl Finding {
    pub fn new(severity: Severity, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            code,
            severity,
            message: message.into(),
            advice: None,
            nodes: Vec::new(),
            evidence: Vec::new(),
            implied_verdict: None,
            is_cleared_by_comparison: false,
            is_root_cause: false,
        }
    }

    pub fn from_verdict(verdict: Verdict, code: &'static str, message: impl Into<String>) -> Self {
        let severity = if verdict.is_serious() { Severity::Critical } else { Severity::Warning };
        Self { implied_verdict: Some(verdict), ..Self::new(severity, code, message) }
    }

    pub fn new_pending_comparison(code: &'static str, message: impl Into<String>) -> Self {
        let finding = Self::from_verdict(Verdict::Unknown, code, message);
        Self { is_cleared_by_comparison: true, ..finding.with_advice("Run `quorate diagnose --deep`.") }
    }

    pub fn into_root_cause(self) -> Self {
        Self { is_root_cause: true, ..self }
    }

    pub fn with_advice(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }

    pub fn with_addresses<'a>(mut self, addresses: impl IntoIterator<Item = &'a Address>) -> Self {
        self.nodes.extend(addresses.into_iter().cloned());
        self
    }

    pub fn with_evidence(mut self, exchange_indices: impl IntoIterator<Item = usize>) -> Self {
        self.evidence.extend(
            exchange_indices
                .into_iter()
                .map(|exchange_index| FindingEvidence { exchange_index, ..FindingEvidence::default() }),
        );
        self
    }

    /// Adds the address of each of `nodes`, and its exchanges as evidence.
    pub fn with_nodes<'a>(self, nodes: impl IntoIterator<Item = &'a ClusterNode>) -> Self {
        nodes.into_iter().fold(self, |finding, node| {
            finding.with_addresses([&node.address]).with_evidence(node.exchange_indices.iter().copied())
        })
    }

    pub fn resolve_evidence(&mut self, capture: &Capture) {
        let exchange_indices =
            self.evidence.iter().map(|evidence| evidence.exchange_index).unique().take(MAX_EVIDENCE_COUNT);
        let resolve_exchange = |exchange_index: usize| {
            let probe_request = &capture.exchanges.get(exchange_index)?.probe_request;
            Some(FindingEvidence {
                exchange_index,
                node: Some(probe_request.endpoint.address.clone()),
                request: probe_request.request.to_string(),
            })
        };
        self.evidence = exchange_indices.filter_map(resolve_exchange).collect();
    }
}
