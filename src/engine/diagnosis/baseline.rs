//! Applies the membership and recommendation recorded during a network partition to later polls. A heal can destroy
//! the evidence for both: a forced member list replaces the original, and the recommended side loses its quorum.

use super::{groups::LeaderGroups, recommend::RecommendationError};
use crate::{
    model::{
        address::Address,
        diagnosis::{
            Baseline, ClusterSide, Diagnosis, Finding, Membership, MembershipSource, Recommendation, RecommendedSide,
            Severity, SideOrigin, Verdict,
        },
    },
    util::text::format_list,
};
use itertools::Itertools;

/// A recommendation, or the reason that there is none.
type RecommendationResult = Result<Recommendation, Option<RecommendationError>>;

impl Baseline {
    pub fn from_diagnosis(diagnosis: &Diagnosis) -> Option<Self> {
        let Diagnosis { verdict, membership, .. } = diagnosis;
        let is_partitioned = matches!(verdict, Verdict::SplitBrain | Verdict::Partitioned | Verdict::NoQuorum);
        let recommended_side =
            diagnosis.sides.iter().find(|side| *verdict == Verdict::SplitBrain && diagnosis.is_recommended(side));
        (is_partitioned && membership.voter_count > 0).then(|| Self {
            voters: membership.voters.clone(),
            voter_count: membership.voter_count,
            recommended_side: recommended_side
                .map(|side| RecommendedSide { nodes: side.nodes.clone(), identity: side.identity.clone() }),
        })
    }

    /// Keeps `self` unless `newer_baseline` has an additional voter. If `self` has no recommendation, takes that of
    /// `newer_baseline`.
    pub fn merge_baseline(self, newer_baseline: Self) -> Self {
        let has_new_voter =
            !newer_baseline.voters.is_subset(&self.voters) || newer_baseline.voter_count > self.voter_count;
        if has_new_voter {
            newer_baseline
        } else {
            Self { recommended_side: self.recommended_side.or(newer_baseline.recommended_side), ..self }
        }
    }

    /// Whether the baseline applies to this poll. A voter missing from `self.voters` means the baseline is partial.
    pub(super) fn is_applicable(
        &self,
        verdict: Verdict,
        leader_groups: &LeaderGroups,
        current_membership: &Membership,
    ) -> bool {
        let responding_nodes = leader_groups.responding_nodes.iter().map(|responder| responder.node);
        let mut voters = responding_nodes.filter(|node| node.profile.can_vote == Some(true));
        (verdict == Verdict::SplitBrain || self.recommended_side.is_some())
            && current_membership.voters.is_subset(&self.voters)
            && current_membership.voter_count <= self.voter_count
            && (current_membership.voter_count > 0 || voters.all(|node| self.voters.contains(&node.address)))
    }

    pub(super) fn restore_membership(&self, current_membership: Membership) -> Membership {
        if current_membership.source == MembershipSource::Declared
            || (&current_membership.voters, current_membership.voter_count) == (&self.voters, self.voter_count)
        {
            return current_membership;
        }
        Membership {
            source: MembershipSource::Inferred,
            voters: self.voters.clone(),
            voter_count: self.voter_count,
            source_description: "the voter list seen earlier in this incident",
            unlocated_count: current_membership.unlocated_count,
        }
    }

    /// Keeps `self.recommended` while that side exists, and never recommends a competing side. Returns a finding
    /// whenever `self.recommended` differs from `current_recommendation`.
    pub(super) fn restore_recommendation(
        &self,
        current_recommendation: RecommendationResult,
        verdict: Verdict,
        sides: &[ClusterSide],
        leader_groups: &LeaderGroups,
    ) -> (RecommendationResult, Option<Finding>) {
        let Some(previous_side) = &self.recommended_side else { return (current_recommendation, None) };
        let is_member = |node: &Address| previous_side.nodes.contains(node);
        let list_members = || leader_groups.nodes.iter().filter(|node| is_member(&node.address));
        // Members that follow the other side's leader have adopted that side's history.
        let is_same_history = |side: &ClusterSide| {
            let mut leaders = leader_groups
                .nodes
                .iter()
                .filter(|node| node.is_self_reported_leader() && side.nodes.contains(&node.address));
            side.identity == previous_side.identity
                && side.nodes.iter().any(is_member)
                && (verdict != Verdict::SplitBrain || leaders.all(|leader| is_member(&leader.address)))
        };
        let current_side = current_recommendation
            .as_ref()
            .ok()
            .and_then(|current_recommendation| sides.iter().find(|side| side.id == current_recommendation.side_id));
        if current_side.is_some_and(is_same_history) {
            return (current_recommendation, None);
        }
        let statement = format!(
            "Earlier in this incident, the side of {} held {} of the {} intended votes and was recommended.",
            format_list(list_members().map(|node| node.get_name())),
            previous_side.nodes.iter().filter(|node| self.voters.contains(node)).count(),
            self.voter_count
        );
        let is_intact = |side: &&ClusterSide| {
            verdict == Verdict::SplitBrain
                && side.identity == previous_side.identity
                && side.nodes.iter().all(is_member)
                && !matches!(side.origin, SideOrigin::Forced | SideOrigin::CreatedLater)
                && (side.record_count != Some(0) || sides.iter().all(|other_side| other_side.record_count <= Some(0)))
        };
        // If that side has broken into parts, its leader has its newest writes. Equal parts cannot be ranked.
        let get_rank = |side: &&ClusterSide| (side.has_quorum, side.leader_name.is_some(), side.nodes.len());
        let result = match sides.iter().filter(is_intact).max_set_by_key(get_rank)[..] {
            [side] => Ok(Recommendation { side_id: side.id.clone(), reasons: vec![statement.clone()] }),
            _ => current_recommendation.and(Err(Some(RecommendationError::PreviousSideMissing))),
        };
        (result, Some(Finding::new(Severity::Warning, "earlier-recommendation", statement).with_nodes(list_members())))
    }
}
