//! The candidates of a `choice` task, and the consequence of each.

use super::IncidentEvaluator;
use crate::{
    engine::runbook::ChoiceSpec,
    model::{
        address::Address,
        diagnosis::{ClusterSide, NodeReport, SideOrigin, Verdict},
        event::{CompetingHistory, JobSubject, OperatorDecision, SideSelection},
        view::NodeStatus,
    },
    util::text::{format_list, select_plural},
};
use itertools::{Either, Itertools};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChoiceValue {
    /// Identified by node addresses, because side ids can change between display and selection.
    Side(Vec<Address>),
    Node(Address),
    Option(String),
}

#[derive(Clone, Debug)]
pub struct ChoiceCandidate {
    pub value: ChoiceValue,
    pub label: String,
    pub is_recommended: bool,
    /// The effect of choosing this candidate, or the reason that it cannot be chosen.
    pub consequence: Result<String, ChoiceError>,
    pub(super) decision: OperatorDecision,
}

/// The reason that a side cannot be kept.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ChoiceError {
    #[error("Data has moved since the first choice, so the winner cannot change any more.")]
    WinnerIsFinal,
    #[error("This side reports no cluster identity, so its data is unknown.")]
    NoIdentity,
    #[error(
        "No node of this side can lead. Bring back the disk of one of its voters, or keep another side: this one's data is then saved, and can be imported."
    )]
    NoElectableNode,
    #[error(
        "Stopping the others would leave this side without a quorum. Keep the other side: this one's replica is then saved, and can be merged."
    )]
    NoQuorum,
}

impl From<&ClusterSide> for CompetingHistory {
    fn from(side: &ClusterSide) -> Self {
        Self {
            nodes: side.nodes.clone(),
            identity: side.identity.clone(),
            term: side.term,
            has_quorum: side.has_quorum,
            is_write_blocked: side.is_write_blocked,
        }
    }
}

impl IncidentEvaluator<'_> {
    pub(super) fn list_candidates(&self, choice: &ChoiceSpec) -> Vec<ChoiceCandidate> {
        let (diagnosis, templates) = (self.get_diagnosis(), &self.runbook.templates);
        match choice {
            ChoiceSpec::Side => diagnosis.sides.iter().map(|side| self.build_side_candidate(side)).collect(),
            ChoiceSpec::Survivor => self.list_survivor_choices(),
            ChoiceSpec::Node { filter } => {
                let is_eligible = |node: &&NodeReport| {
                    let context = self.build_context(&JobSubject::Node(node.address.clone()), "");
                    node.status == NodeStatus::Responded
                        && filter
                            .as_ref()
                            .is_none_or(|filter| self.runbook.evaluate_condition(&filter.text, &context) != Ok(false))
                };
                diagnosis.nodes.iter().filter(is_eligible).map(|node| self.build_loser_candidate(node)).collect()
            }
            ChoiceSpec::Options { name, options } => {
                let (context, survivor) = (
                    self.build_context(&JobSubject::Cluster, ""),
                    self.select_survivor(self.list_survivor_candidates()),
                );
                let build_option = |(option, text): &(String, crate::engine::runbook::TemplateSource)| {
                    let label = templates.render_text_or_error(&text.text, &context);
                    let answer = Some((name.clone(), option.clone()));
                    let decision = OperatorDecision {
                        label: label.clone(),
                        selected_option: answer,
                        side_selection: None,
                        survivor: survivor.clone(),
                    };
                    ChoiceCandidate {
                        value: ChoiceValue::Option(option.clone()),
                        label,
                        is_recommended: false,
                        consequence: Ok(String::new()),
                        decision,
                    }
                };
                options.iter().map(build_option).collect()
            }
        }
    }

    /// Returns `(losers, winners)` for the case that `side` is kept.
    fn split_losers_and_winners(&self, side: &ClusterSide) -> (Vec<Address>, Vec<Address>) {
        let diagnosis = self.get_diagnosis();
        // A competing history still counts after its nodes become unresponsive.
        let get_unresponsive_subset = |history: &CompetingHistory| CompetingHistory {
            nodes: history.nodes.iter().filter(|node| self.get_responding_node(node).is_none()).cloned().collect(),
            ..history.clone()
        };
        let cached_histories = self
            .incident
            .competing_histories
            .iter()
            .filter(|history| !history.nodes.iter().any(|node| side.nodes.contains(node)))
            .map(get_unresponsive_subset);
        let other_histories: Vec<CompetingHistory> = diagnosis
            .sides
            .iter()
            .filter(|other_history| other_history.id != side.id)
            .map(CompetingHistory::from)
            .chain(cached_histories)
            .collect();
        let quorum_rule =
            side.nodes.iter().find_map(|node| self.get_responding_node(node)?.view.as_ref()?.quorum.as_ref());
        let is_side_voter = |node: &Address| {
            quorum_rule
                .zip(diagnosis.find_node(node).and_then(|node| node.profile.id.as_ref()))
                .is_some_and(|(quorum_rule, id)| quorum_rule.list_voters().contains(id))
        };
        let is_unlisted = |node: &Address| {
            let has_listed_node =
                |member: &NodeReport| diagnosis.find_node(node).is_some_and(|node| member.has_member(node));
            self.runbook.system.spec.recovery_policy.should_wipe_unlisted_nodes
                && !side.nodes.iter().filter_map(|node| self.get_responding_node(node)).any(has_listed_node)
        };
        // Partitioned nodes with the winner's history keep their data. In a system without terms, the history
        // that a partitioned node last followed cannot be determined.
        let has_separate_history = |other_history: &CompetingHistory, node: &Address| match &other_history.identity {
            _ if is_unlisted(node) => true,
            _ if self.get_recovery_state(node).is_quarantined && self.incident.list_losers().contains(node) => true,
            _ if self
                .get_responding_node(node)
                .and_then(|node| node.view.as_ref())
                .is_some_and(|view| view.is_forked || view.is_history_unknown) =>
            {
                true
            }
            None => {
                side.term.is_none()
                    || !matches!(side.origin, SideOrigin::Original | SideOrigin::Shared) && !is_side_voter(node)
            }
            identity => {
                *identity != side.identity
                    || other_history.has_quorum
                    || other_history.term.is_none()
                    || diagnosis.verdict == Verdict::Diverged
            }
        };
        let classified_nodes = other_histories.iter().flat_map(|other_history| {
            other_history.nodes.iter().map(move |node| (node.clone(), has_separate_history(other_history, node)))
        });
        let (mut losers, mut same_history_nodes): (Vec<_>, Vec<_>) = classified_nodes
            .partition_map(|(node, is_loser)| if is_loser { Either::Left(node) } else { Either::Right(node) });
        // The operator asserts that a competing history exists, so it must be on `same_history_nodes`.
        if losers.is_empty() && self.incident.list_losers().next().is_none() {
            std::mem::swap(&mut losers, &mut same_history_nodes);
        }
        // Divergent replicas that the quorum still needs are deferred to the next run of the path.
        if let Some(member) = side
            .nodes
            .first()
            .and_then(|node| self.get_responding_node(node))
            .filter(|_| diagnosis.verdict == Verdict::Diverged)
        {
            while losers.len() > 1 && !self.has_quorum_without(member, &losers) {
                same_history_nodes.extend(losers.pop());
            }
        }
        (losers, side.nodes.iter().cloned().chain(same_history_nodes).unique().collect())
    }

    fn build_side_candidate(&self, side: &ClusterSide) -> ChoiceCandidate {
        let diagnosis = self.get_diagnosis();
        let (losers, winners) = self.split_losers_and_winners(side);
        let can_lead = winners.iter().filter_map(|node| diagnosis.find_node(node)).any(|node| node.profile.can_lead);
        let is_new_winner = self
            .incident
            .side_selection
            .as_ref()
            .is_some_and(|selection| !selection.winners.iter().any(|node| side.nodes.contains(node)));
        let rejection_reason = if self.incident.is_choice_final && is_new_winner {
            Some(ChoiceError::WinnerIsFinal)
        } else if side.identity.is_none() {
            Some(ChoiceError::NoIdentity)
        } else if !can_lead {
            Some(ChoiceError::NoElectableNode)
        } else if diagnosis.verdict == Verdict::Diverged
            && !side.has_quorum
            && diagnosis.sides.iter().any(|other_side| other_side.has_quorum)
        {
            Some(ChoiceError::NoQuorum)
        } else {
            None
        };
        let is_recommended = diagnosis.recommendation.as_ref().map(|_| diagnosis.is_recommended(side));
        let label = format!("Keep side {}: {}", side.id, format_list(&side.node_names));
        let candidate =
            self.build_candidate(ChoiceValue::Side(side.nodes.clone()), label, winners, &losers, is_recommended);
        ChoiceCandidate { consequence: rejection_reason.map_or(candidate.consequence.clone(), Err), ..candidate }
    }

    fn build_loser_candidate(&self, loser: &NodeReport) -> ChoiceCandidate {
        let other_nodes = self
            .get_diagnosis()
            .nodes
            .iter()
            .filter(|node| node.status == NodeStatus::Responded && node.address != loser.address);
        let label = format!("{} at {} ({})", loser.get_name(), loser.address, loser.get_state_label());
        self.build_candidate(
            ChoiceValue::Node(loser.address.clone()),
            label,
            other_nodes.map(|node| node.address.clone()).collect(),
            std::slice::from_ref(&loser.address),
            None,
        )
    }

    pub(super) fn build_candidate(
        &self,
        value: ChoiceValue,
        label: String,
        winners: Vec<Address>,
        losers: &[Address],
        is_recommended: Option<bool>,
    ) -> ChoiceCandidate {
        let get_data_id = |node: &Address| {
            self.get_diagnosis().find_node(node).and_then(|node| node.profile.data_directory_id.clone())
        };
        let responding_winners = winners.iter().filter_map(|node| self.get_responding_node(node));
        let selection = SideSelection {
            has_quorum: responding_winners.clone().any(|node| node.is_in_quorum),
            losers: losers.iter().map(|node| (node.clone(), get_data_id(node))).collect(),
            is_side_choice: matches!(value, ChoiceValue::Side(_)),
            is_recommended,
            winners: winners.clone(),
        };
        let consequence = match selection.losers.len() {
            0 => "No other node has a separate history.".into(),
            loser_count => format!(
                "{} will be saved and stopped, and {} empty.",
                self.format_node_names(selection.losers.keys()),
                select_plural(loser_count, "rejoins", "rejoin")
            ),
        };
        let decision = OperatorDecision {
            label: label.clone(),
            selected_option: None,
            side_selection: Some(selection),
            survivor: self.select_survivor(responding_winners),
        };
        ChoiceCandidate {
            value,
            label,
            is_recommended: is_recommended == Some(true),
            consequence: Ok(consequence),
            decision,
        }
    }
}
