//! Plans the reconfigs that return a member to the set, in steps that the server accepts.

use super::replies::{MongoConfig, MongoMemberConfig};
use itertools::Itertools;
use serde_json::Value;

#[derive(Clone, Copy)]
pub struct VoterCounts {
    pub data_voter_count: usize,
    pub arbiter_count: usize,
}

impl VoterCounts {
    pub fn from_members<'a>(members: impl IntoIterator<Item = &'a MongoMemberConfig>) -> Self {
        let voters = members.into_iter().filter(|member| member.votes > 0);
        let (arbiters, data_voters): (Vec<_>, Vec<_>) = voters.partition(|member| member.arbiter_only);
        Self { data_voter_count: data_voters.len(), arbiter_count: arbiters.len() }
    }

    fn get_majority_count(self) -> usize {
        (self.data_voter_count + self.arbiter_count) / 2 + 1
    }

    /// Whether the implicit default write concern is `majority` rather than `w: 1`.
    pub fn is_majority_implicit(self) -> bool {
        self.arbiter_count == 0 || self.data_voter_count > self.get_majority_count()
    }

    /// Whether the data-bearing voters are fewer than a majority, so that an election may include none that has a
    /// committed write.
    pub fn has_too_few_data_voters(self) -> bool {
        self.data_voter_count < self.get_majority_count()
    }
}

/// The next reconfig for one member.
pub enum ReconfigStep {
    AddMember(MongoConfig),
    /// The config's members have horizons that this member's entry lacks, so only the operator can write the entry.
    AddMemberManually,
    RestoreVote(MongoConfig),
    RestorePriority(MongoConfig),
}

/// Returns the next change to the primary's `config` that gives the member `host` its `intended_entry`.
pub fn plan_next_step(config: &MongoConfig, host: &str, intended_entry: &MongoMemberConfig) -> Option<ReconfigStep> {
    let build_config = |entry: MongoMemberConfig| {
        let other_members = config.members.iter().filter(|other| !other.host.eq_ignore_ascii_case(&entry.host));
        let members = other_members.cloned().chain([entry.clone()]).collect();
        MongoConfig { version: config.version.saturating_add(1), members, ..config.clone() }
    };
    let Some(current_entry) = config.find_member(host) else {
        let list_horizon_names =
            |entry: &MongoMemberConfig| entry.list_horizons().map(|(name, _)| name.to_owned()).sorted().collect_vec();
        let (mut entry, horizon_names) = (intended_entry.clone(), list_horizon_names(config.members.first()?));
        if horizon_names.is_empty() {
            entry.other_fields.shift_remove("horizons");
        } else if horizon_names != list_horizon_names(&entry) {
            return Some(ReconfigStep::AddMemberManually);
        }
        if config.members.iter().any(|other| other.id == entry.id) {
            entry.id = config.members.iter().map(|other| other.id).max()?.saturating_add(1);
        }
        // A voter that is down could cost the primary its majority. An arbiter must vote.
        if !entry.arbiter_only {
            (entry.votes, entry.priority) = (0, 0.0);
        }
        return Some(ReconfigStep::AddMember(build_config(entry)));
    };
    let restored_entry =
        MongoMemberConfig { votes: intended_entry.votes, priority: intended_entry.priority, ..current_entry.clone() };
    if current_entry.votes < restored_entry.votes {
        // An arbiter could elect the new voter before it has the committed writes, so its priority follows separately.
        let should_defer_priority = VoterCounts::from_members(&config.members).has_too_few_data_voters();
        let priority = if should_defer_priority { 0.0 } else { restored_entry.priority };
        return Some(ReconfigStep::RestoreVote(build_config(MongoMemberConfig { priority, ..restored_entry })));
    }
    (current_entry.priority == 0.0 && restored_entry.priority > 0.0 && !current_entry.arbiter_only)
        .then(|| ReconfigStep::RestorePriority(build_config(restored_entry)))
}

/// Returns the `w` to set as the cluster-wide default, if a reconfig between `config` and `intended_entries` can change
/// the implicit default. It is the implicit default of `intended_entries`, which the applications had before.
pub fn find_required_write_concern(config: &MongoConfig, intended_entries: &[&MongoMemberConfig]) -> Option<Value> {
    let current_counts = VoterCounts::from_members(&config.members);
    let intended_counts = VoterCounts::from_members(intended_entries.iter().copied());
    let mut reachable_counts = (current_counts.data_voter_count..=intended_counts.data_voter_count)
        .cartesian_product(current_counts.arbiter_count..=intended_counts.arbiter_count)
        .map(|(data_voter_count, arbiter_count)| VoterCounts { data_voter_count, arbiter_count });
    reachable_counts
        .any(|counts| counts.is_majority_implicit() != current_counts.is_majority_implicit())
        .then(|| if intended_counts.is_majority_implicit() { "majority".into() } else { 1.into() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    /// `roles` has a letter per member: `S` for a data-bearing voter, `A` for an arbiter, `n` for a non-voter.
    fn create_config(roles: &str) -> MongoConfig {
        let create_entry = |(id, role): (i64, char)| MongoMemberConfig {
            id,
            host: format!("db{id}:27017"),
            arbiter_only: role == 'A',
            priority: f64::from(role == 'S'),
            votes: u8::from(role != 'n'),
            ..MongoMemberConfig::default()
        };
        MongoConfig { members: (0..).zip(roles.chars()).map(create_entry).collect(), ..MongoConfig::default() }
    }

    /// Applies every step for the last member of `intended_roles`. Returns its votes and priority after each.
    fn list_steps(current_roles: &str, intended_roles: &str) -> Vec<(u8, f64)> {
        let (mut config, entry) = (create_config(current_roles), create_config(intended_roles).members.pop().unwrap());
        let apply_step = || {
            use ReconfigStep::*;
            config = match plan_next_step(&config, &entry.host, &entry)? {
                AddMember(next_config) | RestoreVote(next_config) | RestorePriority(next_config) => next_config,
                AddMemberManually => return None,
            };
            config.find_member(&entry.host).map(|current_entry| (current_entry.votes, current_entry.priority))
        };
        std::iter::from_fn(apply_step).take(9).collect()
    }

    #[test]
    fn defers_priority_only_if_data_voters_are_a_minority() {
        assert_eq!(list_steps("SA", "SAS"), [(0, 0.0), (1, 0.0), (1, 1.0)]);
        assert_eq!(list_steps("SS", "SSS"), [(0, 0.0), (1, 1.0)]);
        assert_eq!(list_steps("SS", "SSA"), [(1, 0.0)]);
        assert_eq!(list_steps("SSn", "SSn"), []);
    }

    #[test]
    fn requires_default_write_concern_only_if_implicit_one_can_change() {
        for (current_roles, intended_roles, expected) in [
            ("S", "SSA", Some(json!(1))),
            ("Snnn", "SSSSA", Some(json!("majority"))),
            ("SAn", "SAS", None),
            ("S", "SSS", None),
            ("SSSSA", "SSSSA", None),
        ] {
            let intended_config = create_config(intended_roles);
            let intended_entries = intended_config.members.iter().collect_vec();
            let actual = find_required_write_concern(&create_config(current_roles), &intended_entries);
            assert_eq!(actual, expected, "{current_roles} to {intended_roles}");
        }
    }
}
