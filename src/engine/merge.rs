//! Merges captures that were taken on different sides of a network partition.

use super::{poll::PollResult, system::SystemAdapter};
use crate::{
    model::{
        address::Address,
        capture::{Capture, CaptureSource, REFERENCE_PROBE},
    },
    util::text::format_duration,
};
use anyhow::{Context, ensure};
use itertools::Itertools;
use std::collections::HashMap;

/// Long enough for two operators to run one command each. Over a longer gap, the cluster state may have changed.
pub const MAX_CAPTURE_INTERVAL: chrono::Duration = chrono::Duration::minutes(5);

pub fn ensure_single_cluster(polls: &[PollResult]) -> anyhow::Result<()> {
    let cluster_names = polls.iter().filter_map(|poll| poll.diagnosis.cluster_name.as_ref()).unique().collect_vec();
    ensure!(
        cluster_names.len() < 2,
        "the captures are from different clusters: {}",
        cluster_names.iter().join(" and ")
    );
    Ok(())
}

/// Takes each node's exchanges from one capture only: the latest in which the node returned its view.
pub fn merge_polls(system: &SystemAdapter, mut polls: Vec<PollResult>) -> anyhow::Result<PollResult> {
    polls.sort_by_key(|poll| poll.capture.context.started_at);
    let (first_poll, last_poll) = polls.first().zip(polls.last()).context("there is no capture")?;
    let capture_interval = last_poll.capture.context.started_at - first_poll.capture.context.started_at;
    ensure!(
        capture_interval <= MAX_CAPTURE_INTERVAL,
        "the captures were taken {} apart; the limit for merging is {} minutes. Collect again, at the same time",
        format_duration(capture_interval.to_std().unwrap_or_default()),
        MAX_CAPTURE_INTERVAL.num_minutes()
    );
    ensure_single_cluster(&polls)?;
    let mut best_capture_by_address: HashMap<&Address, ((bool, bool), usize)> = HashMap::new();
    for (index, poll) in polls.iter().enumerate() {
        for exchange in &poll.capture.exchanges {
            let address = &exchange.probe_request.endpoint.address;
            let has_view = poll.diagnosis.find_node(address).is_some_and(|node| node.view.is_some());
            let rank = ((has_view, !exchange.outcome.is_timeout()), index);
            best_capture_by_address
                .entry(address)
                .and_modify(|best_rank| *best_rank = rank.max(*best_rank))
                .or_insert(rank);
        }
    }
    let mut context = last_poll.capture.context.clone();
    let mut exchanges = Vec::new();
    for (index, poll) in polls.iter().enumerate() {
        let is_selected =
            |address: &Address| best_capture_by_address.get(address).is_some_and(|(_, best_rank)| *best_rank == index);
        let poll_context = &poll.capture.context;
        exchanges.extend(
            poll.capture
                .exchanges
                .iter()
                .filter(|exchange| {
                    let probe_request = &exchange.probe_request;
                    if system.poll_protocol.is_shared_probe(&probe_request.probe_name) {
                        exchange.is_response()
                    } else {
                        probe_request.probe_name != REFERENCE_PROBE && is_selected(&probe_request.endpoint.address)
                    }
                })
                .cloned(),
        );
        let has_changed_state = |node: &&crate::model::diagnosis::NodeReport| {
            let newer_nodes = polls[index + 1..].iter().filter_map(|newer| newer.diagnosis.find_node(&node.address));
            newer_nodes.filter(|newer| node.view.is_some() && newer.view.is_some()).any(|newer| {
                (&newer.profile.id, &newer.identity, newer.role) != (&node.profile.id, &node.identity, node.role)
                    || newer.term.zip(node.term).is_some_and(|(newer_term, older_term)| newer_term != older_term)
            })
        };
        context.sources.push(CaptureSource {
            started_at: poll_context.started_at,
            addresses: best_capture_by_address
                .keys()
                .copied()
                .filter(|address| is_selected(address))
                .cloned()
                .collect(),
            changed_nodes: poll
                .diagnosis
                .nodes
                .iter()
                .filter(has_changed_state)
                .map(|node| node.address.clone())
                .collect(),
        });
        context.targets.extend(poll_context.targets.iter().cloned());
        context.declared_membership = context.declared_membership.or(poll_context.declared_membership.clone());
        context.connection_options.is_insecure |= poll_context.connection_options.is_insecure;
    }
    context.targets = context.targets.into_iter().unique_by(|target| target.endpoint.address.clone()).collect();
    Ok(PollResult::replay_capture(system, Capture { context, exchanges }))
}
