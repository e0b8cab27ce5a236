//! Compares two diagnoses. Counts and version numbers change constantly, so they are ignored.

use crate::model::diagnosis::{Diagnosis, NodeReport, NodeRole};
use itertools::Itertools;

const MAX_CHANGES: usize = 20;

pub fn has_changes(previous: &Diagnosis, current: &Diagnosis) -> bool {
    let list_codes = |diagnosis: &Diagnosis| diagnosis.findings.iter().map(|finding| finding.code).collect_vec();
    let is_unchanged = |(previous, current): (&NodeReport, &NodeReport)| {
        previous.profile == current.profile
            && describe_node(previous) == describe_node(current)
            && previous.identity == current.identity
    };
    previous.verdict != current.verdict
        || list_codes(previous) != list_codes(current)
        || previous.nodes.len() != current.nodes.len()
        || !previous.nodes.iter().zip(&current.nodes).all(is_unchanged)
}

pub fn list_changes(previous: &Diagnosis, current: &Diagnosis) -> Vec<String> {
    let describe_change = |node: &NodeReport| {
        let (old_state, new_state) = (previous.find_node(&node.address).map(describe_node), describe_node(node));
        (old_state.as_ref() != Some(&new_state))
            .then(|| format!("{}: {new_state} (was {})", node.get_name(), old_state.as_deref().unwrap_or("not known")))
    };
    let mut changes = current.nodes.iter().filter_map(describe_change).collect_vec();
    if changes.len() > MAX_CHANGES {
        let omitted_count = changes.split_off(MAX_CHANGES).len();
        changes.push(format!("{omitted_count} more nodes changed"));
    }
    changes
}

fn describe_node(node: &NodeReport) -> String {
    let role = match (node.role, &node.leader_name) {
        (Some(NodeRole::Follower), Some(leader)) => format!("follows {leader}"),
        _ => node.get_state_label().into(),
    };
    let term = node.term.map(|term| format!(", {} {term}", node.term_label)).unwrap_or_default();
    format!("{role}{term}{}", if node.is_write_blocked { ", writes blocked" } else { "" })
}
