//! Computes how many voter failures the cluster tolerates, and the effect of losing each node or zone.

use super::PreflightReport;
use crate::{
    model::{
        diagnosis::{Diagnosis, NodeReport, Severity},
        view::{NodeId, QuorumRule},
    },
    util::text::{format_count, format_list},
};
use itertools::Itertools;
use serde::Serialize;

/// Above this voter count, enumerating every combination of failures is too slow.
const MAX_VOTERS: usize = 16;

#[derive(Serialize)]
pub struct FaultTolerance {
    #[serde(rename = "voters")]
    pub voter_count: usize,
    #[serde(rename = "votes_needed")]
    pub quorum_size: usize,
    /// The count of voter failures tolerated in the worst case.
    #[serde(rename = "failures_tolerated")]
    pub tolerated_failure_count: usize,
    #[serde(rename = "losses")]
    pub scenarios: Vec<FailureScenario>,
}

#[derive(Serialize)]
pub struct FailureScenario {
    /// "node" or "zone"
    pub kind: &'static str,
    pub name: String,
    #[serde(rename = "votes_lost")]
    pub lost_vote_count: usize,
    #[serde(rename = "votes_left")]
    pub remaining_vote_count: usize,
    #[serde(rename = "keeps_a_leader")]
    pub can_elect_leader: bool,
}

struct AuditedVoters<'a> {
    quorum_rule: &'a QuorumRule,
    nodes: Vec<&'a NodeReport>,
}

impl AuditedVoters<'_> {
    /// Whether a quorum that includes an electable node remains without `failed_ids`.
    fn can_tolerate_failure(&self, failed_ids: &[&NodeId]) -> bool {
        let is_remaining_voter = |id: &NodeId| !failed_ids.contains(&id);
        let can_lead = |node: &&NodeReport| {
            (node.profile.can_lead || node.view.is_none()) && node.profile.id.as_ref().is_some_and(is_remaining_voter)
        };
        self.quorum_rule.is_satisfied(is_remaining_voter, 0)
            && (self.nodes.iter().any(can_lead) || self.nodes.len() < self.quorum_rule.list_voters().len())
    }

    fn evaluate_failure(&self, kind: &'static str, name: &str, nodes: &[&NodeReport]) -> FailureScenario {
        let failed_ids = nodes.iter().filter_map(|node| node.profile.id.as_ref()).collect_vec();
        FailureScenario {
            kind,
            name: name.into(),
            lost_vote_count: failed_ids.len(),
            remaining_vote_count: self.quorum_rule.list_voters().len().saturating_sub(failed_ids.len()),
            can_elect_leader: self.can_tolerate_failure(&failed_ids),
        }
    }
}

pub fn audit_fault_tolerance(diagnosis: &Diagnosis, report: &mut PreflightReport) {
    let views = diagnosis
        .nodes
        .iter()
        .sorted_by_key(|node| !node.is_self_reported_leader())
        .filter_map(|node| node.view.as_ref());
    let Some(quorum_rule) = views.filter(|view| !view.is_quorum_assumed).find_map(|view| view.quorum.as_ref()) else {
        return report.skipped_checks.push("fault tolerance: no node reports the voter list".into());
    };
    let voter_ids = quorum_rule.list_voters();
    let voters = AuditedVoters {
        quorum_rule,
        nodes: diagnosis
            .nodes
            .iter()
            .filter(|node| node.profile.id.as_ref().is_some_and(|id| voter_ids.contains(id)))
            .collect(),
    };
    let (voter_count, quorum_size) = (voter_ids.len(), quorum_rule.get_required_count());
    let can_tolerate_failures = |failure_count: &usize| {
        voter_ids
            .iter()
            .copied()
            .combinations(*failure_count)
            .all(|failed_ids| voters.can_tolerate_failure(&failed_ids))
    };
    let tolerated_failure_count = if voter_count > MAX_VOTERS {
        voter_count.saturating_sub(quorum_size)
    } else {
        (1..voter_count).take_while(can_tolerate_failures).count()
    };
    let nodes_by_zone =
        voters.nodes.iter().filter_map(|node| Some((node.profile.zone.as_deref()?, *node))).into_group_map();
    let node_scenarios =
        voters.nodes.iter().take(MAX_VOTERS).map(|node| voters.evaluate_failure("node", node.get_name(), &[node]));
    let scenarios = node_scenarios
        .chain(
            nodes_by_zone
                .iter()
                .sorted_by_key(|(zone, _)| **zone)
                .map(|(zone, nodes)| voters.evaluate_failure("zone", zone, nodes)),
        )
        .collect_vec();

    let eligible_voter_count =
        diagnosis.nodes.iter().filter(|node| node.profile.can_vote == Some(true)).count().max(voter_count);
    let is_unweighted = !quorum_rule.clauses.iter().any(|clause| clause.is_weighted());
    match eligible_voter_count {
        1 => report.add_finding(Severity::Warning, "one-voter", "There is one voter, so any failure is an outage, and a lost disk is lost data.", "Run three voters."),
        2 => report.add_finding(Severity::Critical, "two-voters", "Two voters tolerate no failure, and forcing a quorum after one fails can cause a split brain.", "Add a third voter, in a third zone."),
        _ if tolerated_failure_count == 0 => {
            let critical_nodes = voters.nodes.iter().zip(&scenarios).filter(|(_, scenario)| !scenario.can_elect_leader).map(|(node, _)| *node);
            report.add_node_finding(Severity::Critical, "single-point", critical_nodes, "The loss of {} alone leaves no leader.", "Make at least two voters electable, and make sure that the quorum depends on no single voter.");
        }
        _ if voter_count.is_multiple_of(2) && is_unweighted => report.add_finding(
            Severity::Warning,
            "even-voters",
            format!("{voter_count} voters tolerate no more failures than {}, and a split of {half}:{half} leaves neither side a leader.", voter_count - 1, half = voter_count / 2),
            "Add a voter, or make one a non-voter.",
        ),
        _ => {}
    }
    let critical_nodes =
        scenarios.iter().filter(|scenario| scenario.kind == "zone" && !scenario.can_elect_leader).collect_vec();
    if !critical_nodes.is_empty() && eligible_voter_count > 2 {
        let (vote_distribution, zone_names) = (
            scenarios
                .iter()
                .filter(|scenario| scenario.kind == "zone")
                .map(|scenario| scenario.lost_vote_count)
                .join(":"),
            critical_nodes.iter().map(|scenario| &scenario.name),
        );
        let message = format!(
            "The votes are distributed {vote_distribution} over {}, so the loss of {} leaves no leader.",
            format_count(nodes_by_zone.len(), "zone", "zones"),
            format_list(zone_names).replace(" and ", " or ")
        );
        report.add_finding(
            Severity::Warning,
            "zone-loss",
            message,
            "Spread the voters over three zones, so that none holds half of them.",
        );
    }
    let nodes_without_zone =
        voters.nodes.iter().filter(|node| node.profile.zone.is_none()).map(|node| node.get_name()).collect_vec();
    if !nodes_without_zone.is_empty() {
        report.skipped_checks.push(format!(
            "the loss of a zone: none is known for {}; give each a `zone` in the cluster file",
            format_list(nodes_without_zone)
        ));
    }
    let voting_only_nodes = voters.nodes.iter().copied().filter(|node| node.view.is_some() && !node.profile.can_lead);
    report.add_node_finding(
        Severity::Info,
        "votes-only",
        voting_only_nodes,
        "{} can vote but never lead.",
        "An election also needs a node that may lead, with the latest state.",
    );
    report.fault_tolerance = Some(FaultTolerance { voter_count, quorum_size, tolerated_failure_count, scenarios });
}
