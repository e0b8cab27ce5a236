//! The states that the lab builds, each with its expected diagnosis.

use itertools::Itertools;
use serde_json::Value;

pub struct ExpectedState {
    pub name: &'static str,
    pub node_count: usize,
    verdict: &'static str,
    /// The numbers of the nodes on the recommended side, as concatenated digits.
    recommended_nodes: &'static str,
    /// The code of a required finding. If empty, every finding must have the severity `info`.
    finding_code: &'static str,
    /// A prefix of the diagnosis's `product`, with the expected diagnosis on versions that report other facts.
    version_override: Option<(&'static str, &'static ExpectedState)>,
}

const fn define_state(
    name: &'static str,
    node_count: usize,
    verdict: &'static str,
    recommended_nodes: &'static str,
    finding_code: &'static str,
) -> ExpectedState {
    ExpectedState { name, node_count, verdict, recommended_nodes, finding_code, version_override: None }
}

/// ZooKeeper 3.4 reports no server list, so the quorum of a leader without a majority of the servers is unknown.
const UNLISTED_LEADER: (&str, &ExpectedState) =
    ("ZooKeeper 3.4.", &define_state("", 0, "unknown", "", "unlisted-leader"));
const UNCLEAR_LEADER: (&str, &ExpectedState) =
    ("ZooKeeper 3.4.", &define_state("", 0, "unknown", "", "unclear-leader"));
const UNLISTED_SIDES: (&str, &ExpectedState) =
    ("ZooKeeper 3.4.", &define_state("", 0, "split-brain", "", "no-recommendation"));

/// From 8.7, a node that restarted without a quorum reports its stored cluster UUID.
const STORED_UUID: (&str, &ExpectedState) =
    ("Elasticsearch 8.", &define_state("", 0, "no-quorum", "", "state-not-loaded"));

/// Also for Elasticsearch from 7.0.
pub const OPENSEARCH_STATES: &[ExpectedState] = &[
    define_state("healthy", 3, "healthy", "123", "bootstrap-setting"),
    define_state("just-cut", 3, "unsettled", "", "link-down"),
    define_state("minority-isolated", 3, "partitioned", "23", "cut-off"),
    define_state("no-quorum", 3, "no-quorum", "", "no-quorum"),
    define_state("restarted-without-quorum", 3, "no-quorum", "", "unknown-identity").with_override(STORED_UUID),
    define_state("stale-master", 3, "partitioned", "23", "stale-leader"),
    define_state("two-clusters", 3, "split-brain", "12", "different-identities"),
    define_state("rejoined-dangling", 3, "degraded", "123", "dangling-indices"),
    define_state("unsafe-bootstrap", 3, "split-brain", "23", "forced-quorum"),
    define_state("diverged-replica", 3, "diverged", "23", "copies-differ"),
    define_state("frozen-node", 3, "degraded", "12", "timed-out"),
    define_state("never-bootstrapped", 3, "no-quorum", "", "unknown-identity"),
];

/// For Elasticsearch before 7.0.
pub const ZEN_STATES: &[ExpectedState] = &[
    define_state("healthy", 3, "healthy", "123", ""),
    define_state("just-cut", 3, "unsettled", "", "link-down"),
    define_state("minority-isolated", 3, "partitioned", "23", "cut-off"),
    define_state("no-quorum", 3, "no-quorum", "", "no-quorum"),
    define_state("restarted-without-quorum", 3, "no-quorum", "", "unknown-identity"),
    define_state("stale-master", 3, "partitioned", "23", "stale-leader"),
    define_state("two-clusters", 3, "split-brain", "12", "different-identities"),
    define_state("frozen-node", 3, "degraded", "12", "timed-out"),
    define_state("zen-quorum-too-high", 3, "no-quorum", "", "quorum-too-high"),
    define_state("zen-two-masters", 3, "split-brain", "23", "rival-leaders"),
    define_state("zen-two-masters-healed", 3, "split-brain", "23", "rival-leaders"),
    define_state("zen-paused-master", 3, "split-brain", "23", "rival-leaders"),
    define_state("zen-asymmetric", 3, "split-brain", "23", "rival-leaders"),
];

pub const ZOOKEEPER_STATES: &[ExpectedState] = &[
    define_state("healthy", 5, "healthy", "12345", ""),
    define_state("split-3-2", 5, "partitioned", "123", "cut-off"),
    define_state("stale-leader", 5, "partitioned", "123", "stale-leader").with_override(UNLISTED_LEADER),
    define_state("stale-leader-unwritten", 5, "partitioned", "123", "stale-leader").with_override(UNCLEAR_LEADER),
    define_state("split-3-3", 6, "no-quorum", "", "no-quorum"),
    define_state("two-ensembles", 5, "split-brain", "123", "lists-differ").with_override(UNLISTED_SIDES),
    define_state("rejoined-diverged", 5, "diverged", "123", "copies-differ"),
    define_state("default-whitelist", 5, "healthy", "12345", "whitelist"),
    define_state("read-only", 5, "partitioned", "123", "read-only"),
    define_state("with-observers", 5, "partitioned", "12", "cut-off").with_override(UNLISTED_LEADER),
    define_state("weighted", 5, "partitioned", "12", "cut-off").with_override(UNLISTED_LEADER),
    define_state("admin-only", 5, "split-brain", "123", "rival-leaders"),
    define_state("blind-two-ensembles", 5, "split-brain", "", "no-recommendation"),
    define_state("standalone", 3, "split-brain", "", "standalone"),
    define_state("replacements", 6, "split-brain", "", "no-recommendation"),
];

pub const MONGODB_STATES: &[ExpectedState] = &[
    define_state("healthy", 3, "healthy", "123", ""),
    define_state("minority-isolated", 3, "partitioned", "23", "doomed-writes"),
    define_state("stale-primary", 3, "partitioned", "23", "stale-leader"),
    define_state("no-quorum", 3, "no-quorum", "", "doomed-writes"),
    define_state("forced-reconfig", 3, "split-brain", "23", "config-would-spread"),
    define_state("forced-reconfig-healed", 3, "split-brain", "", "forked-history"),
    define_state("silent-divergence", 3, "diverged", "23", "copies-differ"),
    define_state("psa-secondary-down", 3, "degraded", "13", "commit-stalled"),
    define_state("maintenance", 3, "degraded", "23", "maintenance"),
    define_state("primary-unreachable", 3, "degraded", "12", "seen-by-peers"),
    define_state("auth-enabled", 3, "healthy", "123", "hello-only"),
    define_state("rolled-back", 3, "degraded", "123", "rolled-back"),
    define_state("crashed", 3, "healthy", "123", ""),
    define_state("second-set", 3, "split-brain", "23", "different-identities"),
    define_state("hidden-member", 3, "healthy", "123", ""),
];

pub const ETCD_STATES: &[ExpectedState] = &[
    define_state("healthy", 5, "healthy", "12345", ""),
    define_state("minority-isolated", 5, "partitioned", "123", "cut-off"),
    define_state("no-quorum", 5, "no-quorum", "", "no-quorum"),
    define_state("force-new-cluster", 5, "split-brain", "123", "forced-alone"),
    define_state("force-new-cluster-healed", 5, "unknown", "", "forced-alone"),
    define_state("edited-offline", 5, "diverged", "1345", "copies-differ"),
    define_state("with-learner", 5, "healthy", "12345", "learner"),
    define_state("full", 5, "degraded", "12345", "no-space"),
    define_state("member-unreachable", 5, "degraded", "1345", "seen-by-peers"),
];

pub const STATES_BY_SYSTEM: [(&str, &[ExpectedState]); 4] = [
    ("opensearch", OPENSEARCH_STATES),
    ("zookeeper", ZOOKEEPER_STATES),
    ("mongodb", MONGODB_STATES),
    ("etcd", ETCD_STATES),
];

impl ExpectedState {
    const fn with_override(self, version_override: (&'static str, &'static Self)) -> Self {
        Self { version_override: Some(version_override), ..self }
    }

    pub fn assert_diagnosis(&self, diagnosis: &Value) {
        if let Some((product_prefix, expected_state)) = self.version_override
            && diagnosis["product"].as_str().is_some_and(|product| product.starts_with(product_prefix))
        {
            return Self { name: self.name, ..*expected_state }.assert_diagnosis(diagnosis);
        }
        let extract_array = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let side =
            extract_array(&diagnosis["sides"]).into_iter().find(|side| side["id"] == diagnosis["recommended"]["side"]);
        let nodes = extract_array(&side.unwrap_or_default()["nodes"]);
        let node_numbers =
            nodes.iter().map(|address| address.as_str().unwrap().split(['.', ':']).nth(3).unwrap()).join("");
        let findings = extract_array(&diagnosis["findings"]);
        let has_expected_finding = match self.finding_code {
            "" => findings.iter().all(|finding| finding["severity"] == "info"),
            code => findings.iter().any(|finding| finding["code"] == code),
        };
        let has_evidence = findings.iter().all(|finding| finding["evidence"][0]["request"].is_string());
        let actual =
            (diagnosis["verdict"].as_str().unwrap(), node_numbers.as_str(), has_expected_finding, has_evidence);
        assert_eq!(
            actual,
            (self.verdict, self.recommended_nodes, true, true),
            "{}: {:#}",
            self.name,
            diagnosis["findings"]
        );
    }
}
