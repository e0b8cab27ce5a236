//! Compares one node's state after the incident with the acknowledged operations of one seed.

use super::{
    generator::{is_appended_record, is_elasticsearch_before},
    operation::{ChangeAction, ObjectChange, ObjectId, ObjectState, OperationKind, OperationLog, WorkloadDataset},
    statement::DataStatement,
};
use crate::cluster::LabSystem;
use itertools::Itertools;
use std::collections::BTreeSet;

pub struct LoserHistory {
    pub node_numbers: &'static [usize],
    pub log: OperationLog,
    /// The side's state at the start of the incident, if the server had already overwritten some of its writes.
    pub surviving_state: Option<ObjectState>,
}

pub struct SeedHistory {
    pub seed: u32,
    pub base_log: OperationLog,
    pub winner_log: OperationLog,
    pub losers: Vec<LoserHistory>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    /// The winner's last acknowledged value is changed or missing.
    WinnerOverwritten,
    /// An object that the winner deleted exists.
    DeleteUndone,
    /// An object's value is not the final value of any side.
    UnexpectedValue,
    /// A loser's net effect is neither on the cluster nor in the data statement.
    Unaccounted,
    /// One write of a loser's transaction was restored, and another was not.
    PartialTransaction,
    /// An insert that is provably new was not restored.
    InsertNotRestored,
}

/// Counts the losers' net effects by outcome.
#[derive(Default)]
pub struct EffectAccounting {
    pub restored_count: usize,
    /// Not on the cluster, and in a salvage's `records_file`.
    pub listed_count: usize,
    /// Not on the cluster, and covered by the line for their dataset or by an `unsalvaged` entry.
    pub summarized_count: usize,
    pub violations: BTreeSet<(Violation, ObjectId)>,
}

pub struct SeedChecker<'a> {
    pub system: LabSystem,
    pub history: &'a SeedHistory,
    pub statement: &'a DataStatement,
    pub cluster_state: &'a ObjectState,
    /// Whether the servers still hold the evidence for the point at which the sides diverged.
    pub has_provable_fork: bool,
}

impl LoserHistory {
    /// Whether the side's last write to `object` changed it, and still existed when the incident started.
    fn has_recoverable_effect(&self, object: &ObjectId) -> bool {
        self.log.has_net_effect(object)
            && self.surviving_state.as_ref().is_none_or(|state| state.get(object) == self.log.final_state.get(object))
    }
}

impl SeedHistory {
    fn list_logs(&self) -> impl Iterator<Item = (String, &OperationLog)> {
        let losers = self.losers.iter().map(|loser| (format!("loser {:?}", loser.node_numbers), &loser.log));
        [("before the split".into(), &self.base_log), ("winner".into(), &self.winner_log)].into_iter().chain(losers)
    }

    pub fn count_operations(&self) -> usize {
        self.list_logs().map(|(_, log)| log.operations.len()).sum()
    }

    /// Lists each operation that changed `object`, one a line. A transaction shows all of its changes.
    pub fn format_operations(&self, object: &ObjectId) -> String {
        let format_log = |(phase_label, log): (String, &OperationLog)| {
            let format_change = |(index, change): (usize, &ObjectChange)| {
                let operation = &log.operations[index];
                let changes = match operation.kind {
                    OperationKind::Transaction => operation.changes.iter().join("; "),
                    _ => change.to_string(),
                };
                format!("    {phase_label} #{index} {:?}: {changes}", operation.kind)
            };
            log.list_changes(object).map(format_change).collect_vec()
        };
        self.list_logs().flat_map(format_log).join("\n")
    }
}

impl SeedChecker<'_> {
    pub fn check_seed(&self) -> EffectAccounting {
        let mut accounting = EffectAccounting::default();
        let states = self.history.list_logs().map(|(_, log)| &log.final_state).chain([self.cluster_state]);
        for object in states.flat_map(ObjectState::keys).collect::<BTreeSet<_>>() {
            accounting.violations.extend(self.check_stored_value(object).map(|violation| (violation, object.clone())));
            for loser in self.history.losers.iter().filter(|loser| loser.has_recoverable_effect(object)) {
                self.account_for_effect(loser, object, &mut accounting);
            }
        }
        for loser in &self.history.losers {
            let restored_records = self.list_partially_restored_records(loser);
            accounting
                .violations
                .extend(restored_records.map(|object| (Violation::PartialTransaction, object.clone())));
        }
        accounting
    }

    fn check_stored_value(&self, object: &ObjectId) -> Option<Violation> {
        let SeedHistory { winner_log, losers, .. } = self.history;
        let stored_value = self.cluster_state.get(object);
        if stored_value == winner_log.final_state.get(object) {
            None
        } else if winner_log.final_state.contains_key(object) {
            Some(Violation::WinnerOverwritten)
        } else if winner_log.has_action(object, ChangeAction::Delete) {
            Some(Violation::DeleteUndone)
        } else if losers.iter().any(|loser| loser.log.final_state.get(object) == stored_value) {
            None
        } else {
            Some(Violation::UnexpectedValue)
        }
    }

    /// Returns whether the cluster has the loser's final value. A delete is also satisfied if the winner deleted or
    /// re-created `object`, because the version that the loser deleted then no longer exists.
    fn is_effect_satisfied(&self, loser: &LoserHistory, object: &ObjectId) -> bool {
        let (loser_value, winner_log) = (loser.log.final_state.get(object), &self.history.winner_log);
        self.cluster_state.get(object) == loser_value
            || loser_value.is_none()
                && (winner_log.has_action(object, ChangeAction::Delete)
                    || winner_log.has_action(object, ChangeAction::Create))
    }

    fn account_for_effect(&self, loser: &LoserHistory, object: &ObjectId, accounting: &mut EffectAccounting) {
        if self.is_effect_satisfied(loser, object) {
            accounting.restored_count +=
                usize::from(matches!(object, ObjectId::Record { .. }) && self.is_object_restored(object));
            return;
        }
        if self.is_object_listed(loser, object) {
            accounting.listed_count += 1;
        } else if self.is_dataset_listed(loser, object) || self.statement.is_side_unsalvaged(loser.node_numbers) {
            accounting.summarized_count += 1;
        } else {
            accounting.violations.insert((Violation::Unaccounted, object.clone()));
        }
        if self.is_provably_new_insert(loser, object) {
            accounting.violations.insert((Violation::InsertNotRestored, object.clone()));
        }
    }

    fn is_object_restored(&self, object: &ObjectId) -> bool {
        self.cluster_state.contains_key(object) && !self.history.winner_log.final_state.contains_key(object)
    }

    fn is_object_listed(&self, loser: &LoserHistory, object: &ObjectId) -> bool {
        let mut records = self.statement.list_records(loser.node_numbers);
        records.any(|record| record.matches_object(self.system, self.history.seed, object))
    }

    /// An entry for a dataset that the loser dropped covers the deletes of that dataset's records.
    fn is_dataset_listed(&self, loser: &LoserHistory, object: &ObjectId) -> bool {
        let &ObjectId::Record { dataset, .. } = object else { return false };
        let last_operation = loser.log.list_changes(object).last().map(|(index, _)| &loser.log.operations[index]);
        last_operation.is_some_and(|operation| operation.kind == OperationKind::DropDataset)
            && self.is_object_listed(loser, &ObjectId::Container { dataset })
    }

    /// Returns whether `object` is a single insert under a key that no other side used, with no delete on the winner.
    fn is_provably_new_insert(&self, loser: &LoserHistory, object: &ObjectId) -> bool {
        let is_plain_insert = loser.log.list_changes(object).exactly_one().is_ok_and(|(index, change)| {
            change.action == ChangeAction::Create && loser.log.operations[index].kind == OperationKind::Write
        });
        let writer_count =
            self.history.list_logs().filter(|(_, log)| log.list_changes(object).next().is_some()).count();
        // In ZooKeeper, a later delete or update on the loser may have shared a `multi` with an insert into `Main`.
        // Without sequence numbers, Elasticsearch cannot show that a delete in `Main` preceded the split.
        let is_in_eligible_dataset = is_appended_record(object)
            || matches!(object, ObjectId::Record { dataset: WorkloadDataset::Main, .. })
                && !self.history.winner_log.has_deletes()
                && self.system != LabSystem::ZooKeeper
                && !is_elasticsearch_before(self.system, 6);
        self.has_provable_fork && is_plain_insert && writer_count == 1 && is_in_eligible_dataset
    }

    /// Lists the restored records of each transaction that also has a write which is not on the cluster.
    fn list_partially_restored_records<'a>(&'a self, loser: &'a LoserHistory) -> impl Iterator<Item = &'a ObjectId> {
        let operations = loser.log.operations.iter().enumerate();
        operations.filter(|(_, operation)| operation.kind == OperationKind::Transaction).flat_map(
            move |(index, operation)| {
                let list_later_changes = move |object| {
                    loser
                        .log
                        .list_changes(object)
                        .filter(move |(later_index, _)| *later_index >= index)
                        .map(|(_, change)| change)
                };
                let objects = operation.changes.iter().map(|change| &change.object);
                let is_transaction_incomplete = objects.clone().any(|object| {
                    loser.has_recoverable_effect(object)
                        && !self.is_effect_satisfied(loser, object)
                        && list_later_changes(object)
                            .all(|change| change.value.as_ref() != self.cluster_state.get(object))
                });
                // A record that was deleted and re-created after the transaction no longer carries its write.
                objects.filter(move |object| {
                    is_transaction_incomplete
                        && self.is_object_restored(object)
                        && self.cluster_state.get(object) == loser.log.final_state.get(object)
                        && list_later_changes(object).all(|change| change.action != ChangeAction::Delete)
                })
            },
        )
    }
}
