//! The data statement, which gives the location of every write of the losers. It is derived from the journal alone.

use super::Incident;
use crate::{
    model::{
        action::ActionKind,
        address::Address,
        diagnosis::Diagnosis,
        event::{CompletionEffect, JournalEvent, OutstandingItem, RetainedArtifact},
        records::{RecordOperationResult, RestoreTotals, SalvageDirectory, SalvageSummary},
    },
    util::text::format_count,
};
use itertools::Itertools;
use serde::Serialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

/// The commands that back up a node's data. Outside `kind: save`, the runbook has no other backup of that data.
const BACKUP_COMMANDS: [&str; 3] = ["cold-copy", "dump-oplog", "save"];

/// The journaled state of each node's data, in addition to `Incident::salvages`. A path change does not reset it.
#[derive(Clone, Default)]
pub struct DataTracker {
    /// The nodes whose data was taken out of service.
    out_of_service_nodes: BTreeSet<Address>,
    decommissioned_nodes: BTreeSet<Address>,
    /// Each node's fingerprint before its latest salvage, kept while a change would imply an unsalvaged write.
    pub(super) watched_fingerprints: BTreeMap<Address, String>,
    /// The watched nodes that may be resyncing or starting empty: a change implies a client write only on a leader.
    pub(super) resyncing_nodes: BTreeSet<Address>,
    /// The nodes whose latest salvage may lack later writes, with the reason.
    outdated_nodes: BTreeMap<Address, &'static str>,
    backups: Vec<RetainedArtifact>,
    acceptances: Vec<DataAcceptance>,
    pub(super) operator: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct DataAcceptance {
    #[serde(flatten)]
    pub item: OutstandingItem,
    pub operator: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct DataStatement {
    #[serde(flatten)]
    pub totals: RecordTotals,
    pub salvages: Vec<SalvageTotals>,
    #[serde(rename = "unsalvaged")]
    pub unsalvaged_nodes: Vec<UnsalvagedNode>,
    /// Only the acceptances that match a currently outstanding item.
    #[serde(rename = "accepted")]
    pub acceptances: Vec<DataAcceptance>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct RecordTotals {
    #[serde(rename = "restored")]
    pub restored_count: u64,
    #[serde(rename = "already_present")]
    pub already_present_count: u64,
    #[serde(rename = "waiting")]
    pub pending_count: u64,
    #[serde(rename = "rejected")]
    pub rejected_count: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct SalvageTotals {
    #[serde(rename = "loser")]
    pub loser_name: String,
    pub directory: String,
    /// The path of the file that lists each waiting or rejected record.
    pub records_file: String,
    #[serde(flatten)]
    pub totals: RecordTotals,
}

/// A node that may hold an unknown number of acknowledged writes that are in no salvage.
#[derive(Clone, Debug, Serialize)]
pub struct UnsalvagedNode {
    #[serde(rename = "node")]
    pub node_name: String,
    pub address: Address,
    pub reason: String,
    /// The locations where the node's data was set aside or backed up.
    pub locations: Vec<String>,
}

/// Whether `event` invalidates accepted record counts: afterwards, the same count can refer to other records.
fn can_change_outstanding_records(event: &JournalEvent) -> bool {
    match event {
        JournalEvent::RecordOperationFinished { report: operation_result, .. } => {
            matches!(operation_result, RecordOperationResult::Salvaged(_) | RecordOperationResult::Restored { .. })
        }
        JournalEvent::Completed(completion) => matches!(completion.effect, CompletionEffect::Choice(_)),
        _ => false,
    }
}

impl DataTracker {
    /// `fingerprints` are those of the job that `event` reports on.
    pub(super) fn apply_event(&mut self, event: &JournalEvent, fingerprints: Option<&BTreeMap<Address, String>>) {
        if can_change_outstanding_records(event) {
            self.acceptances.retain(|acceptance| matches!(acceptance.item, OutstandingItem::Unsalvaged { .. }));
        }
        match event {
            JournalEvent::Attached { operator, .. } => self.operator = operator.clone(),
            JournalEvent::DataAccepted { item, operator, reason } => self.acceptances.push(DataAcceptance {
                item: item.clone(),
                operator: operator.clone(),
                reason: reason.clone(),
            }),
            JournalEvent::RecordOperationFinished { report: RecordOperationResult::Salvaged(summary), .. } => {
                for node in &summary.loser.nodes {
                    self.outdated_nodes.remove(node);
                    self.resyncing_nodes.remove(node);
                    match fingerprints.and_then(|fingerprints| fingerprints.get(node)) {
                        Some(fingerprint) => drop(self.watched_fingerprints.insert(node.clone(), fingerprint.clone())),
                        None => {
                            self.mark_salvage_outdated(node, "it could not be monitored for writes after its salvage")
                        }
                    }
                }
            }
            JournalEvent::SalvageOutdated { node, .. } | JournalEvent::BackupInvalidated { node, .. }
                if self.watched_fingerprints.contains_key(node) =>
            {
                self.mark_salvage_outdated(node, "its data changed after its salvage")
            }
            // The command has only been displayed, but the operator may run it at any later time.
            JournalEvent::CommandShown(shown_command) if shown_command.target.kind == ActionKind::Heal => {
                self.resyncing_nodes.extend(self.watched_fingerprints.keys().cloned())
            }
            JournalEvent::CommandShown(shown_command) if shown_command.target.kind == ActionKind::Quarantine => {
                self.resyncing_nodes.extend(shown_command.target.nodes.iter().cloned());
                self.out_of_service_nodes.extend(shown_command.target.nodes.iter().cloned());
            }
            JournalEvent::Completed(completion) => {
                let CompletionEffect::Action(target) = &completion.effect else { return };
                self.watched_fingerprints
                    .retain(|node, _| target.kind != ActionKind::Quarantine || !target.nodes.contains(node));
                self.decommissioned_nodes
                    .extend(target.nodes.iter().filter(|_| target.kind == ActionKind::Decommission).cloned());
                let is_backup = matches!(target.kind, ActionKind::Backup | ActionKind::Quarantine);
                let backups = completion
                    .artifact
                    .iter()
                    .filter(|artifact| is_backup || BACKUP_COMMANDS.contains(&artifact.name.as_str()));
                for artifact in backups {
                    self.out_of_service_nodes.extend(artifact.nodes.iter().filter(|_| !is_backup).cloned());
                    self.backups.push(artifact.clone());
                }
            }
            _ => {}
        }
    }

    fn mark_salvage_outdated(&mut self, node: &Address, reason: &'static str) {
        self.watched_fingerprints.remove(node);
        self.outdated_nodes.insert(node.clone(), reason);
    }
}

impl RecordTotals {
    fn from_salvage(summary: &SalvageSummary, restore_totals: Option<&RestoreTotals>) -> Self {
        let RestoreTotals { restored_count, already_present_count, rejected_count, .. } =
            restore_totals.cloned().unwrap_or_default();
        // `pending_count` is the remainder, so the four fields always add up to `total_count`.
        let total_count = summary.counts.restorable_count.saturating_add(summary.counts.review_count);
        let pending_count =
            [restored_count, already_present_count, rejected_count].into_iter().fold(total_count, u64::saturating_sub);
        Self { restored_count, already_present_count, pending_count, rejected_count }
    }

    pub fn count_outstanding_records(&self) -> u64 {
        self.pending_count.saturating_add(self.rejected_count)
    }
}

/// A later salvage that has all of the same loser's data also lists the records of the earlier one, so the earlier
/// keeps only the count of those that it restored. The later one finds these already present.
fn remove_double_counts(salvages: &[&SalvageSummary], salvage_totals: &mut [SalvageTotals]) {
    for (index, earlier) in salvages.iter().enumerate() {
        let is_superseding = |later: &&SalvageSummary| {
            later.is_loser_fully_salvaged
                && (&later.loser.nodes, &later.filter) == (&earlier.loser.nodes, &earlier.filter)
        };
        let Some(later_index) = salvages.iter().rposition(is_superseding).filter(|later_index| *later_index > index)
        else {
            continue;
        };
        let restored_count = salvage_totals[index].totals.restored_count;
        salvage_totals[index].totals = RecordTotals { restored_count, ..RecordTotals::default() };
        let already_present_count = &mut salvage_totals[later_index].totals.already_present_count;
        *already_present_count = already_present_count.saturating_sub(restored_count);
    }
}

impl Incident {
    /// `directory` is the incident directory, and `diagnosis` provides the node names.
    pub fn build_data_statement(&self, incident_directory: &Path, diagnosis: &Diagnosis) -> DataStatement {
        let salvages = self.list_loser_salvages();
        let build_salvage_totals = |summary: &&SalvageSummary| {
            let (salvage_directory, restore_totals) = (
                SalvageDirectory::from_name(incident_directory, &summary.directory_name),
                self.restores.get(&summary.directory_name),
            );
            SalvageTotals {
                loser_name: summary.loser.name.clone(),
                directory: salvage_directory.0.display().to_string(),
                records_file: salvage_directory.get_outstanding_path(restore_totals).display().to_string(),
                totals: RecordTotals::from_salvage(summary, restore_totals),
            }
        };
        let mut salvage_totals = salvages.iter().map(build_salvage_totals).collect_vec();
        remove_double_counts(&salvages, &mut salvage_totals);
        let sum_counts = |get_count: fn(&RecordTotals) -> u64| {
            salvage_totals.iter().map(|salvage| get_count(&salvage.totals)).fold(0, u64::saturating_add)
        };
        let totals = RecordTotals {
            restored_count: sum_counts(|totals| totals.restored_count),
            already_present_count: sum_counts(|totals| totals.already_present_count),
            pending_count: sum_counts(|totals| totals.pending_count),
            rejected_count: sum_counts(|totals| totals.rejected_count),
        };
        let unsalvaged_nodes = self.list_unsalvaged_nodes(&salvages, diagnosis);
        let mut statement =
            DataStatement { totals, salvages: salvage_totals, unsalvaged_nodes, acceptances: Vec::new() };
        let find_acceptance = |item: &OutstandingItem| {
            self.data_tracker.acceptances.iter().rev().find(|acceptance| acceptance.item.is_same_item(item)).cloned()
        };
        statement.acceptances = statement.list_items().iter().filter_map(find_acceptance).collect();
        statement
    }

    fn list_unsalvaged_nodes(&self, salvages: &[&SalvageSummary], diagnosis: &Diagnosis) -> Vec<UnsalvagedNode> {
        let tracker = &self.data_tracker;
        let is_winner =
            |node: &&Address| self.side_selection.as_ref().is_some_and(|selection| selection.winners.contains(node));
        let salvaged_nodes = salvages.iter().flat_map(|summary| &summary.loser.nodes).filter(|node| !is_winner(node));
        let nodes = tracker.out_of_service_nodes.iter().chain(&tracker.decommissioned_nodes).chain(salvaged_nodes);
        let describe_node = |node: &Address| {
            let reason = match salvages.iter().rev().find(|summary| summary.loser.nodes.contains(node)) {
                None if tracker.decommissioned_nodes.contains(node) => {
                    "it was written off, and its data was never read".into()
                }
                None => "its data was not compared with the cluster's".into(),
                Some(summary) if !summary.is_loser_fully_salvaged => {
                    format!("its salvage is incomplete: {}", summary.incomplete_reasons.iter().take(3).join("; "))
                }
                Some(_) => tracker.outdated_nodes.get(node)?.to_string(),
            };
            let backups = tracker.backups.iter().filter(|artifact| artifact.nodes.contains(node));
            Some(UnsalvagedNode {
                node_name: diagnosis.get_node_name(node),
                address: node.clone(),
                reason,
                locations: backups.map(|artifact| artifact.text.clone()).collect(),
            })
        };
        nodes.sorted().dedup().filter_map(describe_node).collect()
    }
}

impl OutstandingItem {
    /// A node's name can change between polls, so its address identifies it.
    fn is_same_item(&self, item: &Self) -> bool {
        match (self, item) {
            (Self::Unsalvaged { node: accepted_node, .. }, Self::Unsalvaged { node, .. }) => node == accepted_node,
            _ => self == item,
        }
    }

    pub fn format_description(&self) -> String {
        let format_count = |record_count: &u64| format_count(*record_count as usize, "record", "records");
        match self {
            Self::PendingReview { record_count } => format!("{} waiting for a decision", format_count(record_count)),
            Self::Rejected { record_count } => format!("{} rejected by the server", format_count(record_count)),
            Self::Unsalvaged { name, .. } => format!("any writes that only {name} had"),
        }
    }
}

impl DataStatement {
    /// Every item that is not on the cluster, whether or not it was accepted.
    fn list_items(&self) -> Vec<OutstandingItem> {
        let RecordTotals { pending_count, rejected_count, .. } = self.totals;
        let records = [
            (pending_count > 0).then_some(OutstandingItem::PendingReview { record_count: pending_count }),
            (rejected_count > 0).then_some(OutstandingItem::Rejected { record_count: rejected_count }),
        ];
        let nodes = self.unsalvaged_nodes.iter().map(UnsalvagedNode::to_item);
        records.into_iter().flatten().chain(nodes).collect()
    }

    pub fn find_acceptance(&self, item: &OutstandingItem) -> Option<&DataAcceptance> {
        self.acceptances.iter().find(|acceptance| acceptance.item.is_same_item(item))
    }

    /// The items that prevent `IncidentOutcome::Recovered`.
    pub fn list_unaccepted_items(&self) -> Vec<OutstandingItem> {
        self.list_items().into_iter().filter(|item| self.find_acceptance(item).is_none()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.salvages.is_empty() && self.unsalvaged_nodes.is_empty()
    }

    /// The statement as sentences, each with a flag that is true if it reports outstanding, unaccepted data.
    pub fn format_lines(&self) -> Vec<(String, bool)> {
        if self.is_empty() {
            return vec![("No records were compared, and no node's data was set aside.".into(), false)];
        }
        let RecordTotals { restored_count, already_present_count, pending_count, rejected_count } = self.totals;
        let is_unaccepted = |item: &OutstandingItem| self.list_unaccepted_items().contains(item);
        let has_unaccepted_records = is_unaccepted(&OutstandingItem::PendingReview { record_count: pending_count })
            || is_unaccepted(&OutstandingItem::Rejected { record_count: rejected_count });
        let totals_line = (!self.salvages.is_empty()).then(|| {
            let counts_text =
                format!("{restored_count} restored, {already_present_count} already present, {pending_count} waiting for a decision");
            (format!("Records: {counts_text}, {rejected_count} rejected by the server."), has_unaccepted_records)
        });
        let file_lines =
            self.salvages.iter().filter(|salvage| salvage.totals.count_outstanding_records() > 0).map(|salvage| {
                let record_count = salvage.totals.count_outstanding_records();
                (
                    format!("{record_count} from {}, not on the cluster: {}", salvage.loser_name, salvage.records_file),
                    has_unaccepted_records,
                )
            });
        let node_lines = self.unsalvaged_nodes.iter().map(|node| {
            let location = match node.locations.as_slice() {
                [] => "No backup of its data is recorded.".into(),
                locations => format!("They are only here: {}.", locations.join("; ")),
            };
            let text = format!("{} may have had other writes, since {}. {location}", node.node_name, node.reason);
            (text, is_unaccepted(&node.to_item()))
        });
        let acceptance_lines = self.acceptances.iter().map(|DataAcceptance { item, operator, reason }| {
            (format!("{operator} accepted {}: {reason}", item.format_description()), false)
        });
        totals_line.into_iter().chain(file_lines).chain(node_lines).chain(acceptance_lines).collect()
    }

    /// Advises how long to keep `artifact`. It never advises removing what may be the only backup of a write.
    pub fn format_retention_advice(&self, artifact: &RetainedArtifact) -> String {
        match self.unsalvaged_nodes.iter().any(|node| node.locations.contains(&artifact.text)) {
            true => format!("Do not remove, since it may hold the only copy of some writes: {}", artifact.text),
            false => format!("Keep until the application's owners have checked their data: {}", artifact.text),
        }
    }
}

impl UnsalvagedNode {
    fn to_item(&self) -> OutstandingItem {
        OutstandingItem::Unsalvaged { node: self.address.clone(), name: self.node_name.clone() }
    }
}
