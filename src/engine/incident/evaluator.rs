//! Combines the state of an incident with the latest poll and check results.

use super::{HostCommands, Incident, NodeRecoveryState};
use crate::{
    engine::{
        poll::PollResult,
        runbook::{Runbook, SubjectGroup},
    },
    model::{
        address::Address,
        connection_options::{ConnectionOptions, TokenKind},
        diagnosis::{ClusterSide, Diagnosis, NodeReport, Verdict},
        event::{JobId, JobSubject},
        request::{RequestOutcome, SystemOptions, UtcTime},
        view::NodeStatus,
    },
    util::text::format_list,
};
use std::{
    collections::HashMap,
    path::Path,
    sync::{Arc, OnceLock},
};

/// The parts of this process's configuration that the engine reads. It holds no secret.
#[derive(Clone, Copy)]
pub struct EngineSettings<'a> {
    pub host_commands: Option<&'a dyn HostCommands>,
    pub can_execute: bool,
    pub user: Option<&'a str>,
    pub token_kind: Option<TokenKind>,
    pub system_options: &'a SystemOptions,
    pub connection_options: &'a ConnectionOptions,
    pub simulated_checks: Option<&'a [&'static str]>,
}

/// A poll result and `journal_seq`, the sequence number of the last journal entry when the poll started.
pub struct SequencedPoll {
    pub poll: Arc<PollResult>,
    pub journal_seq: u64,
    /// The diagnosis, serialized for templates.
    pub(super) template_value: minijinja::Value,
    /// Computed on the first lookup by a template.
    pub(super) preflight_findings: Arc<OnceLock<minijinja::Value>>,
}

impl SequencedPoll {
    pub fn new(poll: PollResult, journal_seq: u64) -> Self {
        Self {
            template_value: minijinja::value::Serde(&poll.diagnosis).into(),
            poll: Arc::new(poll),
            journal_seq,
            preflight_findings: Arc::default(),
        }
    }
}

/// A job id and the index of one of the job's checks.
pub type ProbeKey = (JobId, usize);

/// The outcome of the request sent for one check.
pub struct ProbeResult {
    pub journal_seq: u64,
    pub outcome: RequestOutcome,
}

#[derive(Clone, Copy)]
pub struct IncidentEvaluator<'a> {
    pub incident: &'a Incident,
    pub runbook: &'a Runbook,
    pub settings: EngineSettings<'a>,
    pub latest_poll: &'a SequencedPoll,
    pub probe_results: &'a HashMap<ProbeKey, ProbeResult>,
    pub now: UtcTime,
    /// The incident's directory.
    pub incident_directory: &'a Path,
}

impl<'a> IncidentEvaluator<'a> {
    pub fn get_diagnosis(&self) -> &'a Diagnosis {
        &self.latest_poll.poll.diagnosis
    }

    /// Whether the latest poll started after the last action.
    pub(super) fn is_poll_fresh(&self) -> bool {
        self.latest_poll.journal_seq >= self.incident.last_action_seq
    }

    pub(super) fn format_node_names<'b>(&self, nodes: impl IntoIterator<Item = &'b Address>) -> String {
        format_list(nodes.into_iter().map(|node| self.get_diagnosis().get_node_name(node)))
    }

    pub(super) fn get_responding_node(&self, node: &Address) -> Option<&'a NodeReport> {
        self.get_diagnosis().find_node(node).filter(|node| node.status == NodeStatus::Responded)
    }

    /// The recorded state of `node`, with `is_stopped` cleared if the node returned any response, even an error.
    pub fn get_recovery_state(&self, node: &Address) -> NodeRecoveryState {
        let recovery_state = self.incident.get_recovery_state(node);
        let is_running = self.get_diagnosis().find_node(node).is_some_and(|node| {
            matches!(
                node.status,
                NodeStatus::Responded | NodeStatus::Denied | NodeStatus::Foreign | NodeStatus::Unreadable
            )
        });
        NodeRecoveryState { is_stopped: recovery_state.is_stopped && !is_running, ..recovery_state }
    }

    /// The responding winners. Before a side is chosen, every node counts as a winner.
    pub(super) fn list_responding_winners(&self) -> impl Iterator<Item = &'a NodeReport> + Clone + use<'a> {
        let incident = self.incident;
        let is_winner = move |node: &&NodeReport| {
            incident.side_selection.as_ref().is_none_or(|selection| selection.winners.contains(&node.address))
        };
        self.get_diagnosis().nodes.iter().filter(|node| node.status == NodeStatus::Responded).filter(is_winner)
    }

    /// A responding winner that is in a quorum, preferably the leader.
    pub(super) fn find_quorum_winner(&self) -> Option<&'a NodeReport> {
        self.list_responding_winners()
            .filter(|node| node.is_in_quorum)
            .min_by_key(|node| !node.is_self_reported_leader())
    }

    /// Whether the loser `node` has neither its old data id nor an identity that differs from the winners'.
    pub(super) fn has_new_data_directory(&self, node: &NodeReport) -> bool {
        let old_data_id = self.incident.get_recovery_state(&node.address).old_data_id;
        let is_foreign = node.identity.is_some()
            && self
                .list_responding_winners()
                .any(|winner| winner.identity.is_some() && winner.identity != node.identity);
        !is_foreign && (old_data_id.is_none() || old_data_id != node.profile.data_directory_id)
    }

    pub(super) fn has_competing_histories(&self) -> bool {
        self.incident.path.is_some_and(Verdict::has_competing_histories)
            || self.get_diagnosis().verdict.has_competing_histories()
    }

    /// Whether `side` is another fragment of the recommended side, which a heal has split.
    fn is_previously_recommended(&self, side: &ClusterSide) -> bool {
        let diagnosis = self.get_diagnosis();
        let previous_side = self.incident.baseline.as_ref().and_then(|baseline| baseline.recommended_side.as_ref());
        let is_fragment = |side: &ClusterSide| {
            !side.has_quorum
                && previous_side
                    .is_some_and(|previous_side| side.nodes.iter().all(|node| previous_side.nodes.contains(node)))
        };
        diagnosis.verdict == Verdict::SplitBrain
            && is_fragment(side)
            && diagnosis.sides.iter().any(|other_side| diagnosis.is_recommended(other_side) && is_fragment(other_side))
    }

    pub(super) fn list_subjects(&self, group: SubjectGroup) -> Vec<JobSubject> {
        let (diagnosis, incident) = (self.get_diagnosis(), self.incident);
        let filter_nodes = |predicate: &dyn Fn(&NodeReport) -> bool| {
            diagnosis.nodes.iter().filter(|node| predicate(node)).map(|node| node.address.clone()).collect()
        };
        let (survivor, followers) = (
            incident.survivor.iter().map(|survivor| survivor.node.clone()),
            incident.survivor.iter().flat_map(|survivor| survivor.followers.clone()),
        );
        let non_authoritative_sides = diagnosis.sides.iter().filter(|side| match incident.list_losers().next() {
            Some(_) => {
                incident.list_losers().any(|loser| side.nodes.contains(loser))
                    && !self.list_responding_winners().any(|winner| side.nodes.contains(&winner.address))
            }
            None => {
                diagnosis.sides.len() > 1 && !diagnosis.is_recommended(side) && !self.is_previously_recommended(side)
            }
        });
        let addresses: Vec<Address> = match group {
            SubjectGroup::NonAuthoritativeSides => {
                return non_authoritative_sides
                    .map(|side| JobSubject::Side { id: side.id.clone(), nodes: side.nodes.clone() })
                    .collect();
            }
            SubjectGroup::ComparisonSources => return self.list_comparison_subjects(),
            SubjectGroup::NonAuthoritative => non_authoritative_sides.flat_map(|side| side.nodes.clone()).collect(),
            SubjectGroup::Nodes => filter_nodes(&|node| node.status == NodeStatus::Responded),
            SubjectGroup::Unresponsive => {
                filter_nodes(&|node| node.status.is_unresponsive() && !node.is_reachable_by_peers)
            }
            SubjectGroup::NonQuorum => filter_nodes(&|node| node.status == NodeStatus::Responded && !node.is_in_quorum),
            SubjectGroup::Unavailable => {
                return [self.list_subjects(SubjectGroup::Unresponsive), self.list_subjects(SubjectGroup::NonQuorum)]
                    .concat();
            }
            SubjectGroup::Losers => incident.list_losers().cloned().collect(),
            SubjectGroup::Winners => {
                incident.side_selection.iter().flat_map(|selection| selection.winners.clone()).collect()
            }
            SubjectGroup::Survivor => survivor.collect(),
            SubjectGroup::Followers => followers.collect(),
            SubjectGroup::SurvivorAndFollowers => followers.chain(survivor).collect(),
        };
        addresses.into_iter().map(JobSubject::Node).collect()
    }
}
