//! Compares the two sides' catalog objects.

use super::{IncompleteReasons, classifier::DifferenceClassifier, differing_keys::get_difference_kind};
use crate::{
    model::records::DifferenceCause,
    salvage::{
        CatalogContent, CatalogObject, DifferenceKind, RecordDifference,
        inventory::{InventoryCoverage, InventoryEntry},
    },
};
use anyhow::Result;
use serde_json::value::to_raw_value;
use std::collections::BTreeMap;

const CATALOG_REVIEW_REASON: &str = "it is a catalog object, which restore checks and does not write";

/// The loser's and the winner's version of one catalog object.
pub type CatalogObjectPair<'a> = [Option<&'a CatalogObject>; 2];

/// Adds every object to `inventory`, and returns those that differ.
pub fn compare_catalog_objects<'a>(
    sides: &[super::SalvageSide<'_>; 2],
    catalog_objects: &'a [Vec<CatalogObject>; 2],
    inventory: &mut Vec<InventoryEntry>,
    incomplete_reasons: &mut IncompleteReasons,
) -> Vec<CatalogObjectPair<'a>> {
    let mut pairs = BTreeMap::<_, CatalogObjectPair>::new();
    for (index, objects) in catalog_objects.iter().enumerate() {
        for object in objects {
            pairs.entry((&object.kind, &object.name)).or_default()[index] = Some(object);
        }
    }
    let uncovered_loser_objects: Vec<_> =
        catalog_objects[0].iter().filter(|object| object.get_definition().is_none()).collect();
    let mut differing_pairs = Vec::new();
    for ((kind, name), pair) in pairs {
        let mut coverage = InventoryCoverage::from_presence(&pair);
        for (index, object) in pair.iter().enumerate() {
            match object.map(|object| &object.content) {
                Some(CatalogContent::NotCovered(reason)) => {
                    let reason = format!("on {}, {kind} {name} is not covered: {reason}", sides[index].source.name);
                    coverage = InventoryCoverage::NotCovered(reason.clone());
                    incomplete_reasons.add_reason(reason, index == 0);
                }
                Some(CatalogContent::Excluded(reason)) if !matches!(coverage, InventoryCoverage::NotCovered(_)) => {
                    coverage = InventoryCoverage::Excluded(reason.clone());
                }
                _ => {}
            }
        }
        // A definition that the loser has is exported even if the winner's cannot be read.
        let pair = pair.map(|object| object.filter(|object| object.get_definition().is_some()));
        let is_loser_unread =
            pair[0].is_none() && uncovered_loser_objects.iter().any(|object| object.can_hide_object(kind, name));
        let [loser_definition, winner_definition] = pair.map(|object| object.and_then(CatalogObject::get_definition));
        differing_pairs.extend((loser_definition != winner_definition && !is_loser_unread).then_some(pair));
        inventory.push(InventoryEntry::new(kind, name, coverage));
    }
    differing_pairs
}

impl DifferenceClassifier<'_> {
    pub fn describe_catalog_difference(&self, pair: CatalogObjectPair) -> Result<Option<RecordDifference>> {
        let Some((kind, object)) = get_difference_kind(&pair).zip(pair[0].or(pair[1])) else { return Ok(None) };
        let cause = self.classify_catalog_difference(kind, object);
        let [loser_definition, winner_definition] = pair.map(|object| object?.get_definition().map(to_raw_value));
        Ok(Some(RecordDifference {
            dataset: object.get_dataset_label(),
            key: object.name.clone(),
            kind,
            cause,
            should_restore: false,
            review_reason: (kind != DifferenceKind::OnlyOnWinner && cause.involves_loser())
                .then(|| CATALOG_REVIEW_REASON.into()),
            transaction_id: None,
            transaction_size: None,
            loser_record: loser_definition.transpose()?,
            winner_record: winner_definition.transpose()?,
        }))
    }

    fn classify_catalog_difference(&self, kind: DifferenceKind, object: &CatalogObject) -> DifferenceCause {
        let is_unchanged = [0, 1].map(|side| {
            self.sides[side].catalog.has_catalog_change_log
                && self.divergence.is_some_and(|divergence| {
                    divergence.common_position.is_some() && !divergence.divergent_logs[side].has_catalog_change
                })
        });
        match (kind, is_unchanged) {
            (DifferenceKind::OnlyOnWinner, [true, false]) => DifferenceCause::CreatedOnWinner,
            (DifferenceKind::OnlyOnWinner, [false, true]) => DifferenceCause::DeletedOnLoser,
            (DifferenceKind::OnlyOnWinner, _) if self.excludes_removal_on_loser(object) => {
                DifferenceCause::CreatedOnWinner
            }
            (DifferenceKind::OnlyOnLoser, [true, false]) => DifferenceCause::DeletedOnWinner,
            (DifferenceKind::OnlyOnLoser, [false, true]) => DifferenceCause::CreatedOnLoser,
            (DifferenceKind::Conflict, [true, false]) => DifferenceCause::ChangedOnWinner,
            (DifferenceKind::Conflict, [false, true]) => DifferenceCause::ChangedOnLoser,
            _ => DifferenceCause::Undecided,
        }
    }

    /// Whether the loser cannot have removed an object that only the winner has.
    fn excludes_removal_on_loser(&self, object: &CatalogObject) -> bool {
        let Some(dataset_name) = &object.dataset else {
            return !object.is_deletable
                || self.are_different_clusters() && self.listing_diff.overlapping_datasets.is_empty();
        };
        let [loser_dataset_id, winner_dataset_id] =
            self.sides.each_ref().map(|side| side.catalog.find_dataset(dataset_name).map(|dataset| &dataset.id));
        let is_dropped_in_log = self
            .divergence
            .filter(|divergence| divergence.common_position.is_some() || self.has_complete_log[0])
            .map(|divergence| {
                divergence.divergent_logs[0].replaced_datasets.iter().any(|filter| filter.matches_name(dataset_name))
            });
        match loser_dataset_id {
            Some(_) if loser_dataset_id == winner_dataset_id => !object.is_deletable,
            Some(_) => !object.is_deletable || !self.is_common_ancestry_possible(dataset_name),
            None => {
                self.undeleted_datasets[0].contains(dataset_name)
                    || is_dropped_in_log == Some(false)
                    || !self.is_common_ancestry_possible(dataset_name)
            }
        }
    }
}
