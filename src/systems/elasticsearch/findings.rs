//! Findings that are specific to Elasticsearch and OpenSearch.

use super::{
    capabilities::EsCapability,
    endpoint_responses::NodeStateResponse,
    planner::MAX_NODE_COUNT,
    reader::{EsReader, is_hosted_service},
    replicas::{EsDivergentReplica, EsReplicaComparison},
    replies::{EsDanglingIndex, is_user_index},
};
use crate::{
    model::{
        address::Address,
        diagnosis::{Finding, Severity, Verdict},
        view::{ClusterView, NodeStatus},
    },
    systems::response::get_exchange_index,
    util::text::{format_count, format_list, select_plural, truncate_line},
};
use itertools::Itertools;
use std::collections::BTreeSet;

pub fn add_findings(
    reader: &EsReader,
    responses: &[NodeStateResponse],
    comparison: EsReplicaComparison,
    view: &mut ClusterView,
) {
    report_unreplicated_writes(&comparison, view);
    view.data_check = comparison.data_check;
    view.unchecked_reasons.extend(comparison.unchecked_reasons);
    let representatives: Vec<NodeStateResponse> = responses
        .iter()
        .copied()
        .filter(|response| response.state.get_master().is_some())
        .unique_by(NodeStateResponse::get_leader_term_key)
        .collect();
    for &representative in &representatives {
        // Until the state is loaded, the server reports every index as dangling and the cluster as red.
        if !representative.state.blocks.is_state_loaded() {
            view.data_check.missing_count += 1;
            continue;
        }
        report_shard_health(reader, representative, representatives.len() > 1, view);
        report_dangling_indices(reader, representative, responses, view);
    }
    for &response in responses
        .iter()
        .filter(|response| response.get_cluster_uuid().is_none() && response.state.get_master().is_none())
    {
        view.findings.push(build_unknown_identity_finding(reader, response, &representatives));
    }
    let is_state_unloaded = |response: &&NodeStateResponse| {
        !response.state.blocks.is_state_loaded()
            && (response.get_cluster_uuid().is_some() || response.state.get_master().is_some())
    };
    for &response in responses.iter().filter(is_state_unloaded) {
        view.findings.push(build_unloaded_state_finding(reader, response));
    }
    report_configuration(reader, responses, view);
    if let Some(node) = view.nodes.iter().find(|node| is_hosted_service(&node.address)) {
        let message = format!(
            "{} is a hosted service. Its proxy selects the responding node, so per-node views are unavailable.",
            node.address.format_host()
        );
        let finding = Finding::from_verdict(Verdict::Unknown, "hosted", message);
        view.findings.push(
            finding
                .with_advice("Only the provider can diagnose and repair a split brain there. Send it this bundle.")
                .with_nodes([node]),
        );
    }
    if responses.iter().any(|response| reader.is_cluster_forced(*response).is_none() && response.is_state_loaded()) {
        view.unchecked_reasons
            .push("the cluster settings, and so the unsafe-bootstrap marker: the request failed".into());
    }
    if !responses.is_empty() && responses.iter().all(|response| response.endpoint.get_links().is_none()) {
        view.unchecked_reasons.push("node-to-node links: no node responded to the check in time".into());
    }
    if reader.endpoints.len() >= MAX_NODE_COUNT || !reader.oversized_exchange_indices.is_empty() {
        let message = format!("The nodes list more than {MAX_NODE_COUNT} members; the others were not polled.");
        view.findings.push(
            Finding::from_verdict(Verdict::Unknown, "too-many-members", message)
                .with_evidence(reader.oversized_exchange_indices.iter().copied()),
        );
    }
}

fn format_node_name(response: &NodeStateResponse) -> String {
    truncate_line(&response.node_info.name, 100)
}

fn report_unreplicated_writes(comparison: &EsReplicaComparison, view: &mut ClusterView) {
    let mut add_finding = |replicas: &[EsDivergentReplica], build_finding: &dyn Fn(String, String) -> Finding| {
        let affected_nodes: BTreeSet<&Address> = replicas.iter().map(|replica| &replica.node_address).collect();
        let node_names = format_list(
            view.nodes.iter().filter(|node| affected_nodes.contains(&node.address)).map(|node| node.get_name()),
        );
        let shard_names = format_list(replicas.iter().map(|replica| truncate_line(&replica.shard_name, 100)).unique());
        let evidence = replicas.iter().flat_map(|replica| replica.evidence.clone());
        view.findings
            .extend((!replicas.is_empty()).then(|| {
                build_finding(shard_names, node_names).with_addresses(affected_nodes).with_evidence(evidence)
            }));
    };
    add_finding(&comparison.forked_replicas, &|shard_names, node_names| {
        let message = format!(
            "Two histories were committed: acknowledged writes to {shard_names} are on {node_names} and not on the cluster's primary."
        );
        Finding::from_verdict(Verdict::SplitBrain, "forked-shard", message)
            .with_advice("A stale or empty primary was allocated. A rejoin overwrites those writes.")
    });
    add_finding(&comparison.unconfirmed_forks, &|shard_names, node_names| {
        let message = format!(
            "Acknowledged writes to {shard_names} seem to be on {node_names} and not on the cluster's primary. The confirmation reads failed or timed out."
        );
        Finding::from_verdict(Verdict::Unknown, "unconfirmed-fork", message)
            .with_advice("Do not heal yet. Diagnose again, with a longer --timeout.")
    });
    add_finding(&comparison.unconfirmed_differences, &|shard_names, node_names| {
        let message = format!(
            "The replica of {shard_names} on {node_names} stayed at another sequence number than its primary. The reads that would confirm a divergence failed or timed out."
        );
        Finding::from_verdict(Verdict::Unknown, "unconfirmed-difference", message)
            .with_advice("Diagnose again, with a longer --timeout.")
    });
    add_finding(&comparison.unreplicated_writes, &|shard_names, node_names| {
        let message = format!(
            "Acknowledged writes to {shard_names} are on {node_names} and missing from replicas that should have them."
        );
        Finding::new(Severity::Critical, "unshared-writes", message)
            .with_advice("The next leader may overwrite them. Back up the data directory first.")
    });
    add_finding(&comparison.uncommitted_writes, &|shard_names, node_names| {
        let message =
            format!("Writes to {shard_names} on {node_names} never reached every replica; a rejoin may discard them.");
        Finding::new(Severity::Warning, "doomed-writes", message)
            .with_advice("They were not acknowledged. To keep them, back up the data directory.")
    });
}

fn report_shard_health(
    reader: &EsReader,
    representative: NodeStateResponse,
    has_competing_leaders: bool,
    view: &mut ClusterView,
) {
    let Some(parsed_response) = reader.health.get_response(&representative.get_leader_term_key()) else {
        view.data_check.unchecked_count += 1;
        return view.unchecked_reasons.push("shard allocation: the health request failed".into());
    };
    let health = &parsed_response.value;
    let recovering_count = health.initializing_shards.saturating_add(health.relocating_shards);
    // Just after a node joins, replicas are unassigned while the master computes their allocation.
    let is_allocating =
        health.unassigned_shards > 0 && (health.number_of_in_flight_fetch > 0 || health.number_of_pending_tasks > 0);
    let rebuilding_count =
        recovering_count.saturating_add(health.delayed_unassigned_shards).max(usize::from(is_allocating));
    view.data_check.rebuilding_count =
        view.data_check.rebuilding_count.saturating_add(rebuilding_count).min(u32::MAX as usize);
    let unassigned_text = format_count(health.unassigned_shards, "shard is", "shards are");
    let mut finding = if health.status == "red" {
        view.data_check.missing_count += 1;
        let message = format!("{unassigned_text} unassigned, primaries among them, so some data is unavailable.");
        Finding::from_verdict(Verdict::Degraded, "missing-primary", message)
            .with_advice("GET _cluster/allocation/explain says why. Wipe no node that may hold the only replica.")
    } else if health.delayed_unassigned_shards > 0 {
        Finding::from_verdict(
            Verdict::Degraded,
            "node-left",
            format!("A node left recently: {unassigned_text} waiting for it."),
        )
    } else if health.unassigned_shards > 0 {
        Finding::new(
            Severity::Info,
            "missing-replica",
            format!("{} unassigned.", format_count(health.unassigned_shards, "replica is", "replicas are")),
        )
    } else {
        return;
    };
    let master_nodes = view
        .nodes
        .iter()
        .filter(|node| node.is_self_reported_leader() && node.profile.id.as_ref() == representative.state.get_master());
    if has_competing_leaders {
        finding.message = format!("On the side of {}: {}", format_node_name(&representative), finding.message);
    }
    let finding =
        finding.with_addresses(master_nodes.map(|node| &node.address)).with_evidence([parsed_response.exchange_index]);
    view.findings.push(finding);
}

fn report_dangling_indices(
    reader: &EsReader,
    representative: NodeStateResponse,
    responses: &[NodeStateResponse],
    view: &mut ClusterView,
) {
    let Some(parsed_response) = reader.dangling_indices.get_response(&representative.get_leader_term_key()) else {
        return view
            .unchecked_reasons
            .push(format!("dangling indices: {}", explain_missing_dangling_list(reader, representative)));
    };
    let dangling_indices = &parsed_response.value.dangling_indices;
    if dangling_indices.is_empty() {
        return;
    }
    let affected_nodes: Vec<&NodeStateResponse> = responses
        .iter()
        .filter(|response| dangling_indices.iter().any(|index| index.node_ids.contains(response.id)))
        .collect();
    let message = format!(
        "{} on the disk of {} and in no live index: {}.",
        format_count(dangling_indices.len(), "dangling index is", "dangling indices are"),
        if affected_nodes.is_empty() {
            "a member".into()
        } else {
            format_list(affected_nodes.iter().map(|response| format_node_name(response)))
        },
        format_list(dangling_indices.iter().map(|index| truncate_line(&index.index_name, 100)).sorted()),
    );
    let finding = Finding::from_verdict(Verdict::Degraded, "dangling-indices", message)
        .with_advice("Import or delete each one. If its name is in use, an import returns 202 and does nothing.");
    view.findings.push(
        finding
            .with_addresses(affected_nodes.iter().map(|response| response.endpoint.get_address()))
            .with_evidence([parsed_response.exchange_index]),
    );
}

/// Returns the reason why the node's `_dangling` response is missing.
fn explain_missing_dangling_list(reader: &EsReader, response: NodeStateResponse) -> String {
    match reader.dangling_indices.get_error(&response.get_leader_term_key()) {
        Some(error) if error.status == NodeStatus::Denied => {
            "the request was denied; the user needs `cluster:admin/indices/dangling/list`".into()
        }
        Some(error) => format!("the request failed ({})", error.message),
        None if response.has_capability(EsCapability::DanglingIndicesApi) => {
            "the request needs every member to respond".into()
        }
        None => "the request needs version 7.9 or later".into(),
    }
}

/// Lists the user indices on the disk of a node with an unloaded state; `None` without a `_dangling` response.
fn list_disk_indices<'a>(reader: &'a EsReader, response: NodeStateResponse) -> Option<Vec<&'a EsDanglingIndex>> {
    let indices = &reader.dangling_indices.get_response(&response.get_leader_term_key())?.value.dangling_indices;
    Some(indices.iter().filter(|index| is_user_index(&index.index_name)).collect())
}

fn describe_disk(reader: &EsReader, response: NodeStateResponse) -> String {
    match list_disk_indices(reader, response) {
        Some(indices) if indices.is_empty() => "It reports no index on its disk".into(),
        Some(indices) => format!(
            "Its disk holds {}",
            format_list(indices.iter().map(|index| truncate_line(&index.index_name, 100)).sorted())
        ),
        None => format!(
            "Its disk may hold all its data (`_dangling` was not read: {})",
            explain_missing_dangling_list(reader, response)
        ),
    }
}

fn build_unloaded_state_finding(reader: &EsReader, response: NodeStateResponse) -> Finding {
    let message = format!("{} has not loaded its cluster state, so it lists no indices", format_node_name(&response));
    let finding = match response.state.get_master() {
        Some(_) => Finding::from_verdict(Verdict::Degraded, "state-not-loaded", format!("{message}."))
            .with_advice("Wipe nothing. The master waits for the nodes that gateway.recover_after_* requires."),
        None => Finding::new(
            Severity::Warning,
            "state-not-loaded",
            format!("{message}, term and version. {}.", describe_disk(reader, response)),
        )
        .with_advice("Do not wipe or bootstrap it on this evidence: its log has its term and version."),
    };
    attach_node_state(finding, reader, response)
}

/// Adds the node of `response` to `finding`, with its cluster state and `_dangling` responses as evidence.
fn attach_node_state(finding: Finding, reader: &EsReader, response: NodeStateResponse) -> Finding {
    let dangling_response = reader.dangling_indices.get_response(&response.get_leader_term_key());
    finding
        .with_addresses([response.endpoint.get_address()])
        .with_evidence(get_exchange_index(&response.endpoint.cluster_state))
        .with_evidence(dangling_response.map(|parsed_response| parsed_response.exchange_index))
}

/// For a node with cluster UUID `_na_`, which is reported both by a new node and by one restarted with all its data.
fn build_unknown_identity_finding(
    reader: &EsReader,
    response: NodeStateResponse,
    representatives: &[NodeStateResponse],
) -> Finding {
    let node_name = format_node_name(&response);
    let disk_indices = list_disk_indices(reader, response);
    let is_voter_of = |representative: &NodeStateResponse| {
        representative
            .state
            .metadata
            .cluster_coordination
            .iter()
            .any(|coordination| coordination.last_committed_config.contains(response.id))
    };
    let is_unrelated_to = |representative: &NodeStateResponse| {
        let indices = reader
            .indices
            .get_response(&representative.get_leader_term_key())
            .map(|parsed_response| &parsed_response.value.metadata.indices);
        let has_index = |uuid: &str| indices.into_iter().flatten().any(|(_, index)| index.get_uuid() == Some(uuid));
        !is_voter_of(representative)
            && match &disk_indices {
                Some(local_indices) => {
                    !local_indices.is_empty() && !local_indices.iter().any(|index| has_index(&index.index_uuid))
                }
                None => response.node_info.is_data_node(),
            }
    };
    // `unsafe-bootstrap` keeps index UUIDs, so they cannot show whether this node predates the forced cluster.
    let is_possibly_older_than = |representative: &NodeStateResponse| {
        reader.is_cluster_forced(*representative) != Some(false)
            && !is_voter_of(representative)
            && disk_indices.as_ref().is_none_or(|local_indices| !local_indices.is_empty())
    };
    let disk_description = describe_disk(reader, response);
    let finding = if !representatives.is_empty()
        && representatives
            .iter()
            .all(|representative| is_unrelated_to(representative) || is_possibly_older_than(representative))
    {
        let message = format!(
            "{node_name} may belong to an earlier cluster. {disk_description}, and the cluster that has a leader was bootstrapped or forced without it."
        );
        Finding::from_verdict(Verdict::Unknown, "stranded-data", message)
            .with_advice("Keep its disk. Compare the `cluster UUID [` line in its start-up log with the leader's UUID.")
    } else {
        let message = format!(
            "{node_name} has joined no cluster since it started, so it reports no UUID or term. {disk_description}."
        );
        Finding::new(Severity::Warning, "unknown-identity", message)
            .with_advice("Do not wipe or bootstrap it on this evidence: its log says whether it ever joined a cluster.")
    };
    attach_node_state(finding, reader, response)
}

fn report_configuration(reader: &EsReader, responses: &[NodeStateResponse], view: &mut ClusterView) {
    let possible_voter_count = view.nodes.iter().filter(|node| node.is_possible_voter()).count();
    let mut add_finding = |severity,
                           code,
                           predicate: &dyn Fn(&NodeStateResponse) -> bool,
                           format_message: &dyn Fn(String, usize) -> String,
                           advice: &str| {
        let nodes: Vec<&NodeStateResponse> = responses.iter().filter(|response| predicate(response)).collect();
        if !nodes.is_empty() {
            let finding = Finding::new(
                severity,
                code,
                format_message(format_list(nodes.iter().map(|response| format_node_name(response))), nodes.len()),
            );
            let evidence = nodes.iter().filter_map(|response| get_exchange_index(&response.endpoint.node_identity));
            view.findings.push(
                finding
                    .with_advice(advice)
                    .with_addresses(nodes.iter().map(|response| response.endpoint.get_address()))
                    .with_evidence(evidence),
            );
        }
    };
    let eligible_node_count = view.nodes.iter().filter(|node| node.profile.can_vote == Some(true)).count();
    let majority_count = eligible_node_count / 2 + 1;
    add_finding(
        Severity::Critical,
        "quorum-too-low",
        &|response| {
            response.node_info.is_master_eligible() != Some(false)
                && reader
                    .build_facts(*response)
                    .minimum_master_nodes
                    .is_some_and(|quorum_size| quorum_size < majority_count)
        },
        &|nodes, _| {
            format!(
                "minimum_master_nodes is below a majority of {eligible_node_count} on {nodes}, so any unreachable node may also be a master."
            )
        },
        &format!("Set discovery.zen.minimum_master_nodes to {majority_count} on every node."),
    );
    let responding_voter_count =
        responses.iter().filter(|response| response.node_info.is_master_eligible() != Some(false)).count();
    let has_master = responses.iter().any(|response| response.state.get_master().is_some());
    add_finding(
        Severity::Critical,
        "quorum-too-high",
        &|response| {
            let is_unattainable = |quorum_size| quorum_size > responding_voter_count;
            !has_master
                && responding_voter_count > possible_voter_count / 2
                && reader.build_facts(*response).minimum_master_nodes.is_some_and(is_unattainable)
        },
        &|nodes, _| {
            format!(
                "{responding_voter_count} of the {possible_voter_count} known master-eligible nodes respond, which is a majority, but minimum_master_nodes on {nodes} requires more."
            )
        },
        &format!(
            "If there is no other master-eligible node, set discovery.zen.minimum_master_nodes to {} in each file and restart. If there is, that could cause a split brain.",
            possible_voter_count / 2 + 1
        ),
    );
    add_finding(
        Severity::Warning,
        "bootstrap-setting",
        &|response| response.get_cluster_uuid().is_some() && !reader.build_facts(*response).bootstrap_nodes.is_empty(),
        &|nodes, node_count| {
            format!(
                "{nodes} {} started with cluster.initial_master_nodes set.",
                select_plural(node_count, "was", "were")
            )
        },
        "Remove it from the configuration, if it is still there: with it, a node that loses its disk can bootstrap a new cluster.",
    );
    add_finding(
        Severity::Info,
        "voting-only",
        &|response| response.node_info.is_voting_only(),
        &|nodes, _| format!("Voting only: {nodes} can vote but never lead."),
        "An election also needs a full master-eligible node with the latest state.",
    );
}
