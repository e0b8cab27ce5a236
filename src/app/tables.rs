//! Formats the side table and the node columns that the TUI and `diagnose` share.

use crate::model::diagnosis::{ClusterSide, Diagnosis, MembershipSource, NodeReport};
use itertools::Itertools;

const UNKNOWN_CELL: &str = "?";

fn format_optional_cell(value: Option<impl ToString>) -> String {
    value.map_or(UNKNOWN_CELL.into(), |value| value.to_string())
}

fn format_truncated_names(names: impl ExactSizeIterator<Item = String>) -> String {
    const MAX_NAMES: usize = 4;
    let omitted_suffix = Some(names.len().saturating_sub(MAX_NAMES))
        .filter(|&omitted_count| omitted_count > 0)
        .map(|omitted_count| format!("+{omitted_count}"));
    names.take(MAX_NAMES).chain(omitted_suffix).join(" ")
}

/// Returns one row per attribute: its label, then its value for each of `sides`. The first row is the header.
pub fn build_side_table(diagnosis: &Diagnosis, sides: &[ClusterSide]) -> Vec<Vec<String>> {
    let build_row = |label: &str, format_cell: &dyn Fn(&ClusterSide) -> String| {
        std::iter::once(label.into()).chain(sides.iter().map(format_cell)).collect()
    };
    let membership = &diagnosis.membership;
    let mut rows = vec![
        build_row("", &|side| {
            if diagnosis.is_recommended(side) { format!("{} (recommended)", side.id) } else { side.id.clone() }
        }),
        build_row("nodes (*leader)", &|side| {
            format_truncated_names(
                side.node_names.iter().sorted_by_key(|name| side.leader_name.as_ref() != Some(name)).map(|name| {
                    if side.leader_name.as_ref() == Some(name) { format!("{name}*") } else { name.clone() }
                }),
            )
        }),
        build_row("intended votes", &|side| match side.vote_count {
            Some(vote_count) if membership.source != MembershipSource::Disputed => {
                format!("{vote_count} of {}", membership.voter_count)
            }
            _ => "disputed".into(),
        }),
        build_row("can commit", &|side| if side.has_quorum { "yes" } else { "no" }.into()),
        build_row("identity", &|side| side.origin.get_label().into()),
    ];
    if sides.iter().any(|side| side.record_count.is_some()) {
        rows.push(build_row(diagnosis.product.record_label, &|side| {
            format!(
                "{}{}",
                format_optional_cell(side.record_count),
                if side.has_missing_data { ", some missing" } else { "" }
            )
        }));
    }
    // Two clusters can have different datasets with the same name.
    let has_duplicate_name = |side: &ClusterSide, name: &String| {
        diagnosis
            .sides
            .iter()
            .any(|other_side| other_side.id != side.id && other_side.exclusive_datasets.contains(name))
    };
    for (label, is_duplicate_expected) in [("only here", false), ("same name only", true)] {
        let list_names = |side: &ClusterSide| {
            side.exclusive_datasets
                .iter()
                .filter(|name| has_duplicate_name(side, name) == is_duplicate_expected)
                .cloned()
                .collect_vec()
        };
        if sides.iter().any(|side| !list_names(side).is_empty()) {
            rows.push(build_row(label, &|side| {
                if list_names(side).is_empty() {
                    "-".into()
                } else {
                    format_truncated_names(list_names(side).into_iter())
                }
            }));
        }
    }
    rows
}

/// Summarizes which of its listed members `node` can reach.
pub fn format_links(node: &NodeReport) -> String {
    match (node.reachable_peers.len(), node.unreachable_peers.len()) {
        _ if node.view.is_none() && node.is_reachable_by_peers => "peers see it".into(),
        _ if node.view.as_ref().is_none_or(|view| view.link_exchange_indices.is_empty()) => String::new(),
        (0, 0) => "alone".into(),
        (reachable_count @ 3.., 0) => format!("sees {reachable_count} peers"),
        (_, 0) => format!("sees {}", node.reachable_peers.join(" ")),
        (0, _) => "sees no one".into(),
        (_, unreachable_count @ 3..) => format!("lost {unreachable_count} peers"),
        _ => format!("lost {}", node.unreachable_peers.join(" ")),
    }
}

pub fn format_term(node: &NodeReport) -> String {
    node.term.map(|term| format!("{} {term}", node.term_label)).unwrap_or_default()
}

pub fn format_latency(node: &NodeReport) -> String {
    node.latency_ms.map(|latency_ms| format!("{latency_ms} ms")).unwrap_or_default()
}

/// Returns the first 8 characters of the node's cluster identity, enough to distinguish two clusters.
pub fn format_identity(node: &NodeReport) -> String {
    match (&node.identity, &node.view) {
        (Some(identity), _) => identity.chars().take(8).collect(),
        (None, Some(view)) if !view.is_history_unknown => UNKNOWN_CELL.into(),
        (None, _) => String::new(),
    }
}
