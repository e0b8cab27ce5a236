//! Charts each node's state over time: from its log before the first poll, and from the polls afterwards.

use super::ReportInput;
use crate::model::{
    address::Address,
    diagnosis::{NodeReport, NodeRole},
    log::LogEventKind,
    request::UtcTime,
};
use itertools::Itertools;
use serde::Serialize;
use std::collections::HashMap;

const MAX_TIMELINES: usize = 16;
/// Limits polls times nodes. Each poll is replayed from its capture, so a long recording is sampled.
const MAX_NODE_SAMPLES: usize = 3000;
const COLUMN_COUNT: usize = 60;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum TimelineNodeState {
    Leader,
    Follower,
    Leaderless,
    #[serde(rename = "silent")]
    Unresponsive,
    Unknown,
}

#[derive(Serialize)]
pub struct NodeTimelineChart {
    #[serde(rename = "from")]
    start_label: String,
    #[serde(rename = "to")]
    end_label: String,
    /// The position of the first poll on the time axis.
    #[serde(rename = "first_look")]
    first_poll_percent: f32,
    #[serde(rename = "lanes")]
    timelines: Vec<NodeTimeline>,
    #[serde(rename = "more")]
    omitted_count: usize,
}

#[derive(Serialize)]
struct NodeTimeline {
    name: String,
    /// `(state, start_percent, width_percent, start_time)` for each segment.
    #[serde(rename = "stretches")]
    segments: Vec<(TimelineNodeState, f32, f32, String)>,
    /// `segments` as `COLUMN_COUNT` characters, for the Markdown report.
    #[serde(rename = "drawn")]
    ascii_chart: String,
}

fn get_observed_state(node: &NodeReport) -> TimelineNodeState {
    match node.role {
        Some(NodeRole::Leader | NodeRole::StaleLeader) => TimelineNodeState::Leader,
        Some(NodeRole::Follower) => TimelineNodeState::Follower,
        Some(NodeRole::NoLeader) => TimelineNodeState::Leaderless,
        None => TimelineNodeState::Unresponsive,
    }
}

fn get_logged_state(kind: LogEventKind) -> Option<TimelineNodeState> {
    use LogEventKind::*;
    Some(match kind {
        Elected => TimelineNodeState::Leader,
        FollowedLeader => TimelineNodeState::Follower,
        Started | SteppedDown | Leaderless | Removed => TimelineNodeState::Leaderless,
        Stopped => TimelineNodeState::Unresponsive,
        _ => return None,
    })
}

impl ReportInput<'_> {
    fn list_state_changes(&self, first_poll_at: UtcTime) -> HashMap<Address, Vec<(UtcTime, TimelineNodeState)>> {
        let events =
            self.recording.incident.collected_logs.events.iter().filter(|event| event.timestamp < first_poll_at);
        let mut state_changes = events
            .filter_map(|event| Some((event.node.clone(), (event.timestamp, get_logged_state(event.event.kind)?))))
            .collect_vec();
        let observations = self
            .recording
            .list_observations()
            .enumerate()
            .filter(|(index, (_, observation))| *index == 0 || !observation.changes.is_empty())
            .collect_vec();
        let sampling_step = (observations.len() * self.get_diagnosis().nodes.len()).div_ceil(MAX_NODE_SAMPLES).max(1);
        for (_, (entry, observation)) in observations.into_iter().step_by(sampling_step) {
            let nodes =
                self.recording.replay_poll(&observation.capture).into_iter().flat_map(|poll| poll.diagnosis.nodes);
            state_changes
                .extend(nodes.map(|node| (node.address.clone(), (entry.timestamp, get_observed_state(&node)))));
        }
        state_changes.into_iter().into_group_map()
    }

    pub(super) fn build_timeline_chart(&self) -> NodeTimelineChart {
        let first_poll_at =
            self.recording.list_observations().next().map_or(self.worst_poll.0.timestamp, |(entry, _)| entry.timestamp);
        let ended_at = self.recording.entries.last().map_or(first_poll_at, |entry| entry.timestamp);
        let started_at = self.find_first_loss_time().unwrap_or(first_poll_at).min(first_poll_at);
        let time_margin = ((ended_at - started_at) / 12).max(chrono::Duration::seconds(1));
        let (chart_start, chart_end) = (
            started_at.checked_sub_signed(time_margin).unwrap_or(started_at),
            ended_at.checked_add_signed(time_margin / 2).unwrap_or(ended_at),
        );
        let to_percent = |time: UtcTime| {
            (100.0 * (time - chart_start).as_seconds_f32() / (chart_end - chart_start).as_seconds_f32().max(1.0))
                .clamp(0.0, 100.0)
        };
        let (state_changes, nodes) = (self.list_state_changes(first_poll_at), &self.get_diagnosis().nodes);
        let build_timeline = |node: &NodeReport| {
            let transitions = [(chart_start, TimelineNodeState::Unknown)]
                .into_iter()
                .chain(state_changes.get(&node.address).into_iter().flatten().copied());
            let transitions = transitions
                .dedup_by(|a, b| a.1 == b.1)
                .chain([(chart_end, TimelineNodeState::Unknown)])
                .tuple_windows();
            let segments = transitions.map(|((start_time, state), (end_time, _))| {
                (
                    state,
                    to_percent(start_time),
                    to_percent(end_time) - to_percent(start_time),
                    self.format_time(start_time),
                )
            });
            let segments = segments.filter(|segment| segment.2 > 0.0).collect_vec();
            let get_symbol = |column_index: usize| {
                let center_percent = (column_index as f32 + 0.5) * 100.0 / COLUMN_COUNT as f32;
                ['L', '=', '!', 'x', '.'][segments
                    .iter()
                    .rfind(|segment| segment.1 <= center_percent)
                    .map_or(TimelineNodeState::Unknown, |segment| segment.0)
                    as usize]
            };
            NodeTimeline {
                name: node.get_name().into(),
                ascii_chart: (0..COLUMN_COUNT).map(get_symbol).collect(),
                segments,
            }
        };
        let visible_nodes = nodes
            .iter()
            .sorted_by_key(|node| (!node.is_self_reported_leader(), node.profile.can_vote == Some(false)))
            .take(MAX_TIMELINES);
        NodeTimelineChart {
            start_label: self.format_time(chart_start),
            end_label: self.format_time(chart_end),
            first_poll_percent: to_percent(first_poll_at),
            timelines: visible_nodes.sorted_by_key(|node| &node.address).map(build_timeline).collect(),
            omitted_count: nodes.len().saturating_sub(MAX_TIMELINES),
        }
    }
}
