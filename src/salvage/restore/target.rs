//! Verifies that the target cluster is the winner recorded in a salvage.

use crate::{
    model::records::{ClusterIdentity, RecordSource, SalvageSummary},
    util::{error::UsageError, text::quote_shell_word},
};

/// Returns `None` for the recorded winner, and `accepted_id` for another cluster that has that id.
pub fn check_target(
    summary: &SalvageSummary,
    target: &RecordSource,
    identity: &ClusterIdentity,
    accepted_id: Option<&str>,
) -> Result<Option<String>, UsageError> {
    let Some(detail) = describe_mismatch(summary, target, identity) else { return Ok(None) };
    let fallback_id = [target.endpoint.address.to_string()];
    let actual_ids = if identity.ids.is_empty() { &fallback_id } else { identity.ids.as_slice() };
    if let Some(accepted_id) = accepted_id.filter(|accepted_id| actual_ids.iter().any(|id| id == accepted_id)) {
        return Ok(Some(accepted_id.into()));
    }
    Err(UsageError(format!(
        "{} was salvaged for the cluster of {}, and {} is not in it: {detail}. Nothing was restored. \
         To restore into this cluster anyway, add --accept-identity {}",
        summary.directory_name,
        summary.winner.name,
        target.name,
        quote_shell_word(&actual_ids[0])
    )))
}

fn describe_mismatch(
    summary: &SalvageSummary,
    target: &RecordSource,
    actual_identity: &ClusterIdentity,
) -> Option<String> {
    let format_id = |identity: &ClusterIdentity| identity.ids.first().map_or("unknown".into(), String::clone);
    match &summary.winner_identity {
        Some(expected_identity)
            if !expected_identity.ids.is_empty()
                && !expected_identity.ids.iter().any(|id| actual_identity.ids.contains(id)) =>
        {
            return Some(format!(
                "its cluster id is {}, not {}",
                format_id(actual_identity),
                format_id(expected_identity)
            ));
        }
        Some(expected_identity) if actual_identity.position < expected_identity.position => {
            return Some(format!(
                "its newest write is at position {}, and the winner had reached {}",
                actual_identity.position, expected_identity.position
            ));
        }
        None if !summary.checksums.is_empty() => {
            return Some("the salvage could not read the winner's cluster id".into());
        }
        _ => {}
    }
    // Prefer node ids: a forced loser keeps the cluster id, and an address can be reused.
    let winner = &summary.winner;
    let has_shared_node = if winner.node_ids.is_empty() || target.node_ids.is_empty() {
        winner.has_common_node(&target.nodes)
    } else {
        winner.node_ids.iter().any(|id| target.node_ids.contains(id))
    };
    (!has_shared_node).then(|| "it has none of the winner's nodes".into())
}
