//! Quorum rules: the sets of voters that can commit a write.

use super::NodeId;
use itertools::Itertools;
use std::collections::{BTreeMap, BTreeSet};

/// A rule for committing: every clause must be met.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuorumRule {
    pub clauses: Vec<QuorumClause>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuorumClause {
    pub voters: BTreeSet<NodeId>,
    /// The minimum number of voters that can satisfy this clause.
    pub required_count: usize,
    /// If not empty, the clause requires a majority of the weight in each of a majority of these groups.
    groups: Vec<VoterWeights>,
}

pub type VoterWeights = BTreeMap<NodeId, u32>;

impl QuorumClause {
    pub fn from_threshold(required_count: usize, voters: BTreeSet<NodeId>) -> Self {
        Self { required_count, voters, groups: Vec::new() }
    }

    pub fn from_majority(voters: BTreeSet<NodeId>) -> Self {
        Self::from_threshold(voters.len() / 2 + 1, voters)
    }

    pub fn from_weights(mut groups: Vec<VoterWeights>) -> Self {
        let voters = groups.iter().flat_map(|group| group.keys().cloned()).collect();
        groups.retain(|group| group.values().any(|&weight| weight > 0));
        let clause = Self { voters, required_count: 1, groups };
        Self { required_count: clause.count_missing_votes(|_| false), ..clause }
    }

    pub fn is_weighted(&self) -> bool {
        !self.groups.is_empty()
    }

    /// Returns the minimum number of voters needed in addition to those for which `is_present` is true.
    fn count_missing_votes(&self, is_present: impl Fn(&NodeId) -> bool) -> usize {
        if !self.is_weighted() {
            return self.required_count.saturating_sub(self.voters.iter().filter(|id| is_present(id)).count());
        }
        let count_group_deficit = |group: &VoterWeights| {
            let total_weight: u64 = group.values().map(|&weight| u64::from(weight)).sum();
            let absent_weights = group.iter().filter(|(id, _)| !is_present(id)).map(|(_, &weight)| u64::from(weight));
            let mut missing_weight: u64 = absent_weights.clone().sum();
            absent_weights
                .sorted()
                .rev()
                .take_while(|weight| {
                    let is_insufficient = missing_weight * 2 >= total_weight;
                    missing_weight -= weight;
                    is_insufficient
                })
                .count()
        };
        self.groups.iter().map(count_group_deficit).k_smallest(self.groups.len() / 2 + 1).sum()
    }
}

impl From<QuorumClause> for QuorumRule {
    fn from(clause: QuorumClause) -> Self {
        Self { clauses: vec![clause] }
    }
}

impl QuorumRule {
    /// Whether the `is_present` voters form a quorum, if `unlisted_count` further nodes can each be any voter.
    pub fn is_satisfied(&self, is_present: impl Fn(&NodeId) -> bool, unlisted_count: usize) -> bool {
        self.clauses.iter().all(|clause| clause.count_missing_votes(&is_present) <= unlisted_count)
    }

    pub fn list_voters(&self) -> BTreeSet<&NodeId> {
        self.clauses.iter().flat_map(|clause| &clause.voters).collect()
    }

    pub fn get_required_count(&self) -> usize {
        self.clauses.iter().map(|clause| clause.required_count).max().unwrap_or(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_rule(groups: &[&[(&str, u32)]]) -> QuorumRule {
        let to_weights =
            |group: &&[(&str, u32)]| group.iter().map(|(id, weight)| (NodeId((*id).into()), *weight)).collect();
        QuorumClause::from_weights(groups.iter().map(to_weights).collect()).into()
    }

    fn can_commit(rule: &QuorumRule, voter_ids: &str) -> bool {
        rule.is_satisfied(|id| voter_ids.contains(&id.0), 0)
    }

    #[test]
    fn requires_majority_of_groups_not_of_voters() {
        let rule = build_rule(&[
            &[("1", 1), ("2", 1), ("3", 1)],
            &[("4", 1), ("5", 1), ("6", 1)],
            &[("7", 1), ("8", 1), ("9", 1)],
        ]);
        assert!(can_commit(&rule, "1245") && !can_commit(&rule, "12347"));
        assert_eq!(rule.get_required_count(), 4);
    }

    #[test]
    fn counts_weights_and_ignores_zero_weight_groups() {
        let rule = build_rule(&[&[("1", 3), ("2", 1), ("3", 1)], &[("4", 0)]]);
        assert!(can_commit(&rule, "1") && !can_commit(&rule, "234"));
    }
}
