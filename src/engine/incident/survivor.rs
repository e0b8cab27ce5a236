//! Selects the survivor: the node on which a quorum is forced.

use super::{ChoiceCandidate, ChoiceValue, IncidentEvaluator};
use crate::model::{
    address::Address,
    diagnosis::NodeReport,
    event::{OperatorDecision, Survivor},
    view::NodeStatus,
};
use itertools::Itertools;

/// Whether `node` does not report the term and version that are on its disk.
fn is_unranked(node: &NodeReport) -> bool {
    node.identity.is_none() || node.view.as_ref().is_some_and(|view| view.is_state_unloaded)
}

impl IncidentEvaluator<'_> {
    /// The highest-ranked node, and the nodes whose term and version are available only in their logs.
    pub(super) fn list_survivor_choices(&self) -> Vec<ChoiceCandidate> {
        let Some(selected_survivor) = &self.incident.survivor else { return Vec::new() };
        let list_retained_nodes = || std::iter::once(&selected_survivor.node).chain(&selected_survivor.followers);
        let build_candidate = |node: &NodeReport| {
            let state_text = match (&node.identity, node.term, node.version) {
                (Some(_), term, Some(version)) => format!("term {}, version {version}", term.unwrap_or(0)),
                _ => "its term and version are only in its log".into(),
            };
            let label = format!("{}: {state_text}", node.get_name());
            let followers =
                list_retained_nodes().filter(|other_node| **other_node != node.address).cloned().collect_vec();
            let (choice_value, losers) = (ChoiceValue::Node(node.address.clone()), followers.clone());
            let survivor =
                Some(Survivor { node: node.address.clone(), followers, uncertainty: None, ..*selected_survivor });
            if self.runbook.system.spec.recovery_policy.should_wipe_unlisted_nodes {
                let single_winner_candidate =
                    self.build_candidate(choice_value, label, vec![node.address.clone()], &losers, None);
                return ChoiceCandidate {
                    decision: OperatorDecision { survivor, ..single_winner_candidate.decision },
                    ..single_winner_candidate
                };
            }
            let decision =
                OperatorDecision { label: label.clone(), selected_option: None, side_selection: None, survivor };
            ChoiceCandidate {
                value: choice_value,
                label,
                is_recommended: false,
                consequence: Ok(String::new()),
                decision,
            }
        };
        let is_eligible =
            |node: &&NodeReport| node.address == selected_survivor.node || node.profile.can_lead && is_unranked(node);
        list_retained_nodes()
            .filter_map(|node| self.get_diagnosis().find_node(node))
            .filter(is_eligible)
            .map(build_candidate)
            .collect()
    }

    /// The winners, plus nodes of their history that were unresponsive at side selection and may have newer state.
    pub(super) fn list_survivor_candidates(&self) -> impl Iterator<Item = &NodeReport> + Clone {
        let is_candidate = |node: &&NodeReport| {
            let is_listed_by_winner = |winner: &NodeReport| winner.identity == node.identity && winner.has_member(node);
            let can_share_history = node.identity.is_some()
                && !self.incident.get_recovery_state(&node.address).is_loser
                && node.view.as_ref().is_some_and(|view| !view.is_forked && !view.is_history_unknown);
            self.list_responding_winners()
                .any(|winner| winner.address == node.address || can_share_history && is_listed_by_winner(winner))
        };
        self.get_diagnosis().nodes.iter().filter(|node| node.status == NodeStatus::Responded).filter(is_candidate)
    }

    /// Selects the node with the highest term, then version. `nodes` must share one history.
    pub(super) fn select_survivor<'b>(&self, nodes: impl Iterator<Item = &'b NodeReport> + Clone) -> Option<Survivor> {
        let get_rank = |node: &NodeReport| (node.term, node.version);
        let highest_ranked_node = nodes
            .clone()
            .filter(|node| node.profile.can_lead)
            .max_by_key(|node| (get_rank(node), std::cmp::Reverse(&node.address)))?;
        let voters = nodes.clone().filter(|node| node.profile.can_vote == Some(true));
        let unranked_nodes: Vec<&Address> =
            voters.clone().filter(|node| is_unranked(node)).map(|node| &node.address).collect();
        let newer_nodes: Vec<&Address> = voters
            .clone()
            .filter(|node| get_rank(node) > get_rank(highest_ranked_node))
            .map(|node| &node.address)
            .collect();
        let uncertainty = if !unranked_nodes.is_empty() && voters.count() > 1 {
            Some(format!(
                "The term and version of {} are not reported. Read them from the logs, and compare.",
                self.format_node_names(unranked_nodes)
            ))
        } else {
            (!newer_nodes.is_empty()).then(|| {
                format!(
                    "A later state is on {}, which cannot lead. Forcing loses it.",
                    self.format_node_names(newer_nodes)
                )
            })
        };
        Some(Survivor {
            node: highest_ranked_node.address.clone(),
            followers: nodes
                .map(|node| node.address.clone())
                .filter(|node| *node != highest_ranked_node.address)
                .collect(),
            uncertainty,
            unlocated_count: self.get_diagnosis().membership.unlocated_count,
        })
    }
}
