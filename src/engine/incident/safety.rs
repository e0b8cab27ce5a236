//! The safety rules for each `ActionKind`. A runbook can add gates, but cannot remove these rules.

use super::IncidentEvaluator;
use crate::{
    model::{
        action::ActionKind,
        address::Address,
        diagnosis::{NodeReport, Verdict},
        event::{ActionTarget, Blocker},
        rule::SafetyRule,
    },
    util::text::{format_count, select_plural},
};

const REOPEN_STEP_HINT: &str = "Press b to go back.";
const MEMBERSHIP_HAZARD: &str = "A membership change now could give the wrong side a quorum";

fn build_blocker(rule: SafetyRule, text: String) -> Option<Blocker> {
    Some(Blocker { rule, text })
}

impl IncidentEvaluator<'_> {
    /// Evaluates the safety rules for an action against the current state.
    pub fn list_blockers(&self, ActionTarget { kind, nodes }: &ActionTarget) -> Vec<Blocker> {
        let is_loser = |node: &Address| self.incident.get_recovery_state(node).is_loser;
        let policy = &self.runbook.system.spec.recovery_policy;
        let blockers = match (kind, nodes.first()) {
            // Reconnecting replicas that diverged under one leader to their own cluster causes no further damage.
            (ActionKind::Heal, _) if self.has_only_replica_divergence() => Vec::new(),
            (ActionKind::Heal, _) => {
                vec![
                    self.check_no_competing_history(policy.heal_hazard),
                    self.check_unresponsive_nodes(nodes, "a heal"),
                ]
            }
            (ActionKind::Backup, _) => nodes.iter().map(|node| self.check_backup_is_possible(node)).collect(),
            (ActionKind::Stop, Some(node)) if is_loser(node) => {
                vec![self.check_winner_has_quorum(), self.check_vote_is_redundant(node)]
            }
            (ActionKind::Stop, Some(node)) if self.get_responding_node(node).is_none() => Vec::new(),
            (ActionKind::Stop | ActionKind::Start, Some(node)) if !is_loser(node) => {
                vec![self.check_no_competing_history("A restart now could hand the cluster to the wrong side")]
            }
            (ActionKind::Start, Some(node)) => vec![
                self.check_node_is_quarantined(node),
                self.check_no_competing_history("An empty node could join the wrong side"),
                self.check_winner_accepts_nodes(node),
                self.check_no_concurrent_rejoin(node),
            ],
            (ActionKind::StartWithData, _) => {
                vec![self.check_old_data_is_quarantined(nodes), self.check_histories_are_fenced(nodes)]
            }
            (ActionKind::ChangeMembership, _) => vec![
                self.check_no_competing_history(MEMBERSHIP_HAZARD),
                self.check_leader_has_quorum(),
                self.list_affected_losers(nodes).find_map(|loser| self.check_node_is_quarantined(loser)),
                nodes.first().and_then(|node| self.check_no_concurrent_rejoin(node)),
            ],
            (ActionKind::ChangeMembershipOffline, Some(node)) => vec![
                self.check_no_competing_history(MEMBERSHIP_HAZARD),
                self.check_node_is_stopped(node),
                self.check_node_is_saved(node),
                self.check_no_quorum_is_forced(),
            ],
            (ActionKind::Quarantine, Some(node)) => vec![
                self.check_node_is_loser(node),
                self.check_node_is_stopped(node)
                    .or_else(|| self.check_no_competing_history("All the losers stop before any data moves")),
                self.check_node_is_saved(node),
                self.check_winner_has_quorum(),
            ],
            (ActionKind::ForceQuorum, Some(node)) if policy.can_force_quorum_online => {
                let retained_nodes = self.incident.survivor.iter().flat_map(|survivor| &survivor.followers);
                let retained_nodes: Vec<&Address> = retained_nodes.chain([node]).collect();
                vec![
                    self.check_node_is_survivor(node),
                    self.check_voters_are_fenced(&retained_nodes),
                    self.check_voters_are_located(),
                ]
            }
            (ActionKind::ForceQuorum, Some(node)) => {
                vec![
                    self.check_node_is_survivor(node),
                    self.check_node_is_stopped(node),
                    self.check_voters_are_fenced(&[node]),
                    self.check_voters_are_located(),
                ]
            }
            (ActionKind::Decommission, Some(node)) => {
                vec![self.get_responding_node(node).and_then(|node| {
                    build_blocker(
                        SafetyRule::NodeResponding,
                        format!("{} responds, so it cannot be written off.", node.get_name()),
                    )
                })]
            }
            // Only an inferred kind or an unchecked runbook lacks a node; no per-node rule can then pass.
            (ActionKind::ForceQuorum | ActionKind::Quarantine | ActionKind::ChangeMembershipOffline, None) => {
                vec![build_blocker(
                    SafetyRule::NotStopped,
                    format!(
                        "This `{}` action has no `each`, so the state of its node cannot be checked.",
                        kind.as_str()
                    ),
                )]
            }
            (ActionKind::Stop | ActionKind::Start, None) => {
                vec![self.check_no_competing_history("A restart now could hand the cluster to the wrong side")]
            }
            _ => Vec::new(),
        };
        blockers.into_iter().flatten().collect()
    }

    fn has_only_replica_divergence(&self) -> bool {
        self.incident.path == Some(Verdict::Diverged) && !self.get_diagnosis().verdict.is_worse_than(Verdict::Diverged)
    }

    /// The losers that are not confirmed to be stopped or empty.
    fn list_running_losers(&self) -> impl Iterator<Item = &Address> {
        self.incident.list_losers().filter(|loser| {
            let recovery_state = self.get_recovery_state(loser);
            !(recovery_state.is_stopped
                || recovery_state.is_quarantined
                    && self
                        .get_responding_node(loser)
                        .map_or(recovery_state.is_started, |node| self.has_new_data_directory(node)))
        })
    }

    /// The losers among `nodes`; every loser if the action has no nodes, since it can then affect any.
    fn list_affected_losers(&self, nodes: &[Address]) -> impl Iterator<Item = &Address> {
        self.incident.list_losers().filter(move |loser| nodes.is_empty() || nodes.contains(loser))
    }

    fn check_old_data_is_quarantined(&self, nodes: &[Address]) -> Option<Blocker> {
        let is_in_forced_quorum = |node: &Address| {
            self.incident
                .survivor
                .as_ref()
                .is_some_and(|survivor| survivor.node == *node || survivor.followers.contains(node))
        };
        let excluded_nodes = nodes.iter().filter(|node| {
            let recovery_state = self.incident.get_recovery_state(node);
            recovery_state.is_decommissioned || self.incident.is_quorum_forced && !is_in_forced_quorum(node)
        });
        self.list_affected_losers(nodes).chain(excluded_nodes).find_map(|node| self.check_node_is_quarantined(node))
    }

    /// A node may start with existing data while a competing history runs only if a fence separates the two.
    fn check_histories_are_fenced(&self, nodes: &[Address]) -> Option<Blocker> {
        let diagnosis = self.get_diagnosis();
        let is_unfenced = |node: &&Address| !self.incident.get_recovery_state(node).is_separated;
        if self.has_only_replica_divergence() || !nodes.is_empty() && !nodes.iter().any(|node| is_unfenced(&node)) {
            return None;
        }
        // A node exits when it contacts a forced member that has removed it from the member list.
        let has_removed_node = |member: &&NodeReport| {
            let is_unlisted = |node| diagnosis.find_node(node).is_some_and(|node| !member.has_member(node));
            self.runbook.system.spec.recovery_policy.should_wipe_unlisted_nodes
                && self.incident.side_selection.is_none()
                && member.is_in_quorum
                && nodes.iter().any(is_unlisted)
        };
        let forced_nodes = diagnosis.nodes.iter().filter(has_removed_node).map(|member| &member.address);
        let mut competing_nodes: Vec<&Address> =
            self.list_running_losers().chain(forced_nodes).filter(is_unfenced).collect();
        let unfenced_sides = diagnosis.sides.iter().filter(|side| side.nodes.iter().any(|node| is_unfenced(&node)));
        let unfenced_sides: Vec<_> = unfenced_sides.collect();
        if competing_nodes.is_empty() && diagnosis.verdict == Verdict::SplitBrain && unfenced_sides.len() > 1 {
            competing_nodes.extend(unfenced_sides.iter().flat_map(|side| &side.nodes));
        }
        (!competing_nodes.is_empty()).then_some(())?;
        build_blocker(
            SafetyRule::CompetingHistoryRunning,
            format!(
                "A competing history may be running, and no fence separates {}. A node that starts now could join the wrong side.",
                self.format_node_names(competing_nodes)
            ),
        )
    }

    fn check_leader_has_quorum(&self) -> Option<Blocker> {
        self.find_quorum_winner().is_none().then_some(())?;
        build_blocker(
            SafetyRule::NoWinner,
            "No leader with a quorum responds, so a membership change cannot be committed.".into(),
        )
    }

    /// Without a chosen side, editing a stopped node's member list is part of forcing a quorum.
    fn check_no_quorum_is_forced(&self) -> Option<Blocker> {
        (self.incident.side_selection.is_none() && self.find_quorum_winner().is_none()).then_some(())?;
        let remaining_nodes =
            self.incident.survivor.iter().flat_map(|survivor| survivor.followers.iter().chain([&survivor.node]));
        self.check_voters_are_fenced(&remaining_nodes.collect::<Vec<_>>())
    }

    fn check_no_competing_history(&self, consequence: &str) -> Option<Blocker> {
        let running_losers: Vec<&Address> = self.list_running_losers().collect();
        let reason = if !running_losers.is_empty() {
            format!(
                "{} lost and {} not confirmed to be stopped",
                self.format_node_names(running_losers.iter().copied()),
                select_plural(running_losers.len(), "is", "are")
            )
        } else if self.get_diagnosis().verdict == Verdict::SplitBrain {
            let is_after_choice = self.incident.side_selection.is_some();
            if is_after_choice {
                "A competing history is running that the choice did not cover: press b, and choose again"
            } else {
                "A competing history is running"
            }
            .into()
        } else if self.has_competing_histories() && self.incident.side_selection.is_none() {
            "No side has been chosen".into()
        } else {
            return None;
        };
        build_blocker(SafetyRule::CompetingHistoryRunning, format!("{reason}. {consequence}."))
    }

    /// The nodes that are neither stopped nor fenced. Nodes in `assumed_unfenced_nodes` count as unfenced.
    fn list_unfenced_nodes(&self, assumed_unfenced_nodes: &[Address]) -> impl Iterator<Item = &NodeReport> {
        self.get_diagnosis().nodes.iter().filter(move |node| {
            let recovery_state = self.get_recovery_state(&node.address);
            !(recovery_state.is_stopped
                || recovery_state.is_separated && !assumed_unfenced_nodes.contains(&node.address))
        })
    }

    fn check_unresponsive_nodes(&self, unfenced_nodes: &[Address], operation: &str) -> Option<Blocker> {
        let is_unobserved = |node: &&NodeReport| {
            node.status.is_unresponsive()
                && !node.is_reachable_by_peers
                && !self.incident.get_recovery_state(&node.address).is_loser
        };
        let unresponsive_nodes: Vec<&Address> =
            self.list_unfenced_nodes(unfenced_nodes).filter(is_unobserved).map(|node| &node.address).collect();
        (self.has_competing_histories() && !unresponsive_nodes.is_empty()).then_some(())?;
        build_blocker(
            SafetyRule::UnresponsiveNode,
            format!(
                "No response from {}, which may be running a competing history and must be stopped or fenced before {operation}. {REOPEN_STEP_HINT}",
                self.format_node_names(unresponsive_nodes)
            ),
        )
    }

    fn check_backup_is_possible(&self, node: &Address) -> Option<Blocker> {
        let is_readable = self
            .get_responding_node(node)
            .is_some_and(|node| node.view.as_ref().is_some_and(|view| view.data_stats.is_some()));
        (!is_readable && !self.get_recovery_state(node).is_stopped).then_some(())?;
        build_blocker(
            SafetyRule::BackupImpossible,
            format!(
                "The data on {} cannot be read and the node is not stopped, so a backup could not be trusted.",
                self.format_node_names([node])
            ),
        )
    }

    fn check_winner_has_quorum(&self) -> Option<Blocker> {
        (self.incident.side_selection.as_ref()?.has_quorum && self.find_quorum_winner().is_none()).then_some(())?;
        build_blocker(
            SafetyRule::QuorumLost,
            "The winning side has lost its quorum. Find the cause before stopping nodes or moving data.".into(),
        )
    }

    /// Whether the cluster of `member` would keep its quorum without `stopped_nodes`.
    pub(super) fn has_quorum_without(&self, member: &NodeReport, stopped_nodes: &[Address]) -> bool {
        let remaining_voters =
            self.get_diagnosis().nodes.iter().filter(|node| {
                !stopped_nodes.contains(&node.address) && (node.is_in_quorum || node.is_reachable_by_peers)
            });
        let remaining_voters: Vec<_> = remaining_voters.filter_map(|node| node.profile.id.as_ref()).collect();
        member
            .view
            .as_ref()
            .and_then(|view| view.quorum.as_ref())
            .is_none_or(|rule| rule.is_satisfied(|id| remaining_voters.contains(&id), 0))
    }

    /// If `loser` still follows the winner's leader, the quorum may depend on its vote.
    fn check_vote_is_redundant(&self, loser: &Address) -> Option<Blocker> {
        let (winner, node) = (self.find_quorum_winner()?, self.get_responding_node(loser)?);
        let is_following_winner =
            node.view.as_ref()?.leader == winner.view.as_ref()?.leader && node.identity == winner.identity;
        (is_following_winner && !self.has_quorum_without(winner, std::slice::from_ref(loser))).then_some(())?;
        build_blocker(
            SafetyRule::LastVote,
            format!(
                "Without {} the cluster has no quorum, and an empty node cannot restore it. Bring back or add a voter first.",
                node.get_name()
            ),
        )
    }

    /// Whether `empty_node` can only vote for the winning side: every winner is running, and
    /// the empty nodes are too few to elect a leader among themselves.
    pub(super) fn can_vote_while_empty(&self, empty_node: &Address) -> bool {
        let is_voter = |node: &&NodeReport| node.is_possible_voter();
        let list_voters = || self.get_diagnosis().nodes.iter().filter(is_voter);
        let is_empty = |node: &&NodeReport| {
            let recovery_state = self.incident.get_recovery_state(&node.address);
            node.address == *empty_node || recovery_state.is_loser && recovery_state.is_started
        };
        let mut winners = self.incident.side_selection.iter().flat_map(|selection| &selection.winners);
        self.runbook.system.spec.recovery_policy.can_empty_nodes_vote
            && winners.all(|winner| self.get_responding_node(winner).is_some())
            && list_voters().filter(is_empty).count() * 2 <= list_voters().count()
    }

    fn check_winner_accepts_nodes(&self, empty_node: &Address) -> Option<Blocker> {
        (!self.can_vote_while_empty(empty_node)).then_some(())?;
        (self.incident.side_selection.as_ref()?.is_side_choice && self.find_quorum_winner().is_none()).then_some(())?;
        build_blocker(
            SafetyRule::NoWinner,
            "The winning side has no leader with a quorum. Empty nodes could outvote it.".into(),
        )
    }

    fn check_no_concurrent_rejoin(&self, node: &Address) -> Option<Blocker> {
        let other_node = self
            .incident
            .list_losers()
            .find(|other_node| *other_node != node && self.incident.get_recovery_state(other_node).is_started)?;
        build_blocker(
            SafetyRule::ConcurrentRejoin,
            format!(
                "{} was started and its rejoin is not verified yet. Nodes rejoin one at a time.",
                self.format_node_names([other_node])
            ),
        )
    }

    fn check_node_is_quarantined(&self, node: &Address) -> Option<Blocker> {
        (!self.get_recovery_state(node).is_quarantined).then_some(())?;
        build_blocker(
            SafetyRule::StaleData,
            format!(
                "{} has its old data, so it can appear healthy while diverged. Stop it and set the data aside. {REOPEN_STEP_HINT}",
                self.format_node_names([node])
            ),
        )
    }

    fn check_node_is_loser(&self, node: &Address) -> Option<Blocker> {
        self.incident.list_losers().all(|loser| loser != node).then_some(())?;
        build_blocker(
            SafetyRule::NotALoser,
            format!("{} is not on a losing side, so its data may be authoritative.", self.format_node_names([node])),
        )
    }

    fn check_node_is_stopped(&self, node: &Address) -> Option<Blocker> {
        (!self.get_recovery_state(node).is_stopped).then_some(())?;
        build_blocker(
            SafetyRule::NotStopped,
            format!("{} is not confirmed to be stopped. {REOPEN_STEP_HINT}", self.format_node_names([node])),
        )
    }

    fn check_node_is_saved(&self, node: &Address) -> Option<Blocker> {
        (!self.get_recovery_state(node).is_saved).then_some(())?;
        build_blocker(
            SafetyRule::NoBackup,
            format!(
                "{} may hold the only copy of acknowledged writes, and is not saved.{} {REOPEN_STEP_HINT}",
                self.format_node_names([node]),
                self.find_latest_salvage(node)
                    .map(|summary| format!(
                        " The salvage found {}.",
                        summary.format_summary(self.get_diagnosis().product.record_label)
                    ))
                    .unwrap_or_default()
            ),
        )
    }

    fn check_node_is_survivor(&self, node: &Address) -> Option<Blocker> {
        let text = match &self.incident.survivor {
            None => "No recorded decision has selected a survivor.".into(),
            Some(survivor) if survivor.node != *node => {
                format!(
                    "{} has the latest state, not {}.",
                    self.format_node_names([&survivor.node]),
                    self.format_node_names([node])
                )
            }
            Some(survivor) => survivor.uncertainty.clone()?,
        };
        build_blocker(SafetyRule::Survivor, text)
    }

    fn check_voters_are_located(&self) -> Option<Blocker> {
        let unlocated_count =
            Some(self.incident.survivor.as_ref()?.unlocated_count).filter(|&unlocated_count| unlocated_count > 0)?;
        build_blocker(
            SafetyRule::VotersUnlocated,
            format!(
                "No address is known for {}, which may be running as the rest of the cluster.",
                format_count(unlocated_count, "voter", "voters")
            ),
        )
    }

    fn check_voters_are_fenced(&self, retained_nodes: &[&Address]) -> Option<Blocker> {
        let voters: Vec<&Address> = self
            .list_unfenced_nodes(&[])
            .filter(|node| node.is_possible_voter() && !retained_nodes.contains(&&node.address))
            .map(|node| &node.address)
            .collect();
        (!voters.is_empty()).then_some(())?;
        build_blocker(
            SafetyRule::VotersUnfenced,
            format!(
                "Every other voter must be stopped or fenced first, or this causes a split brain: {}.",
                self.format_node_names(voters)
            ),
        )
    }
}
