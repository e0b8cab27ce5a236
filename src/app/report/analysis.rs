//! Derives the first contact loss, previous leader, split duration and last snapshot, or names the missing evidence.

use super::{CitedStatement, ReportInput, build_statement};
use crate::{
    engine::incident::NodeLogEvent,
    model::{
        action::ActionKind,
        address::Address,
        collected::{CollectedItem, PortState},
        diagnosis::Verdict,
        event::{CompetingHistory, CompletionEffect, JournalEvent, Observation},
        log::LogEventKind,
        request::UtcTime,
    },
    util::text::{format_interval, format_list},
};
use itertools::Itertools;
use std::{collections::HashMap, ops::RangeInclusive};

const ATTACH_LOGS_ADVICE: &str = "Add the nodes' logs with `quorate attach`.";

fn list_writable_histories(observation: &Observation) -> impl Iterator<Item = &CompetingHistory> {
    observation.competing_histories.iter().filter(|competing_history| {
        observation.verdict == Verdict::SplitBrain
            && competing_history.has_quorum
            && !competing_history.is_write_blocked
    })
}

impl<'a> ReportInput<'a> {
    fn get_log_events(&self) -> &'a [NodeLogEvent] {
        &self.recording.incident.collected_logs.events
    }

    fn get_detection_time(&self) -> UtcTime {
        let first_unhealthy_observation =
            Self::list_observations(self.recording).find(|(_, observation)| observation.verdict != Verdict::Healthy);
        first_unhealthy_observation.map_or(self.worst_poll.0.timestamp, |(entry, _)| entry.timestamp)
    }

    /// Lists the contact losses still unresolved at `cutoff_time`, oldest first. Indirect contact also resolves a loss.
    fn list_unresolved_losses(&self, cutoff_time: UtcTime) -> Vec<&'a NodeLogEvent> {
        let (mut group_by_node, mut unresolved_losses): (HashMap<&Address, &Address>, _) = Default::default();
        for log_entry in self.get_log_events().iter().rev().filter(|log_entry| log_entry.timestamp <= cutoff_time) {
            for peer in &log_entry.event.peers {
                let [local_group, peer_group] =
                    [&log_entry.node, &peer.address].map(|node| *group_by_node.entry(node).or_insert(node));
                if log_entry.event.kind.is_contact() {
                    group_by_node
                        .values_mut()
                        .filter(|group| **group == peer_group)
                        .for_each(|group| *group = local_group);
                } else if log_entry.event.kind.is_contact_loss() && local_group != peer_group {
                    Vec::insert(&mut unresolved_losses, 0, log_entry);
                }
            }
        }
        unresolved_losses
    }

    /// Returns this incident's contact losses, and whether they were resolved before the incident was detected.
    fn list_contact_losses(&self) -> (Vec<&'a NodeLogEvent>, bool) {
        let detected_at = self.get_detection_time().max(self.worst_poll.0.timestamp);
        let unresolved_losses = self.list_unresolved_losses(detected_at);
        let latest_loss = self
            .get_log_events()
            .iter()
            .rfind(|log_entry| log_entry.timestamp <= detected_at && log_entry.event.kind.is_contact_loss());
        match latest_loss.filter(|_| unresolved_losses.is_empty()) {
            Some(latest_loss) => (self.list_unresolved_losses(latest_loss.timestamp), true),
            None => (unresolved_losses, false),
        }
    }

    fn format_log_event(&self, log_entry: &NodeLogEvent) -> String {
        format!("{}, {}", self.format_time(log_entry.timestamp), log_entry.format_description())
    }

    /// Returns the time of this incident's first contact loss, if a log shows one.
    pub(super) fn find_first_loss_time(&self) -> Option<UtcTime> {
        self.list_contact_losses().0.first().map(|first_loss| first_loss.timestamp)
    }

    fn describe_missing_logs(&self) -> Option<CitedStatement> {
        let collected_logs = &self.recording.incident.collected_logs;
        let voters = self.get_diagnosis().nodes.iter().filter(|node| node.is_possible_voter());
        let nodes_without_log = voters
            .filter(|node| !collected_logs.has_node_log(&node.address))
            .map(|node| node.get_name())
            .sorted()
            .collect_vec();
        (!nodes_without_log.is_empty()).then(|| {
            build_statement(format!("There is no log from {}.", format_list(nodes_without_log)), [])
                .with_advice(ATTACH_LOGS_ADVICE)
        })
    }

    pub(super) fn describe_contact_loss(&self) -> Vec<CitedStatement> {
        let (contact_losses, is_resolved) = self.list_contact_losses();
        let mut statements = match contact_losses.first() {
            Some(first_loss) => {
                let resolution_note =
                    if is_resolved { " That ended before the first poll, and may be unrelated." } else { "" };
                let text = format!(
                    "At {}. The link failed before that: detection takes a timeout.{resolution_note}",
                    self.format_log_event(first_loss)
                );
                let later_losses = contact_losses.iter().unique_by(|log_entry| &log_entry.node).skip(1).take(5);
                let later_statements = later_losses.map(|log_entry| {
                    self.cite_log_entry(
                        format!(
                            "{:.1} s later, {}.",
                            (log_entry.timestamp - first_loss.timestamp).as_seconds_f32(),
                            log_entry.format_description()
                        ),
                        log_entry,
                    )
                });
                [self.cite_log_entry(text, first_loss)].into_iter().chain(later_statements).collect()
            }
            None => {
                vec![build_statement("Cannot tell: no log shows a contact loss before the incident was seen.", [])]
            }
        };
        let collection_entries = self.recording.incident.collected_logs.entries.iter();
        let port_checks = collection_entries.filter_map(|(seq, collection_entry)| match &collection_entry.item {
            CollectedItem::Ports { ports } => Some((seq, &collection_entry.name, ports)),
            _ => None,
        });
        for (seq, name, ports) in port_checks.unique_by(|(_, name, _)| *name) {
            let unresponsive_peers = ports
                .iter()
                .filter(|port| port.state == PortState::Unresponsive)
                .map(|port| &port.name)
                .unique()
                .collect_vec();
            let text = (!unresponsive_peers.is_empty()).then(|| {
                format!("Port check: the host of {name} got no response from {}.", format_list(unresponsive_peers))
            });
            statements.extend(text.map(|text| self.cite_journal_entry(text, *seq)));
        }
        statements.extend(self.describe_missing_logs());
        statements
    }

    /// Finds the election of a node other than `successor_name` that was still leader at `started_at`.
    fn find_stale_leader_election(&self, successor_name: &str, started_at: UtcTime) -> Option<&'a NodeLogEvent> {
        use LogEventKind::*;
        let role_changes = self.get_log_events().iter().filter(|log_entry| {
            log_entry.node_name != successor_name
                && matches!(
                    log_entry.event.kind,
                    Elected | SteppedDown | Leaderless | FollowedLeader | Started | Stopped
                )
        });
        let changes_by_node = role_changes.into_group_map_by(|log_entry| &log_entry.node).into_values();
        let elections = changes_by_node.filter_map(|role_changes| {
            let (earlier_changes, later_changes) =
                role_changes.split_at(role_changes.partition_point(|log_entry| log_entry.timestamp < started_at));
            let has_ended = matches!(later_changes.first()?.event.kind, SteppedDown | Leaderless | FollowedLeader);
            earlier_changes.last().copied().filter(|last_change| last_change.event.kind == Elected && has_ended)
        });
        elections.min_by_key(|election| election.timestamp)
    }

    pub(super) fn describe_previous_leader(&self) -> Vec<CitedStatement> {
        let started_at = self.find_first_loss_time();
        let earlier_entries = self
            .get_log_events()
            .iter()
            .rev()
            .filter(|log_entry| started_at.is_some_and(|started_at| log_entry.timestamp < started_at));
        let leader_mentions =
            earlier_entries.filter_map(|log_entry| match (log_entry.event.kind, log_entry.event.peers.as_slice()) {
                (LogEventKind::Elected, _) => Some((&log_entry.node_name, log_entry)),
                (LogEventKind::FollowedLeader, [leader]) => Some((&leader.name, log_entry)),
                _ => None,
            });
        let mut leader_mentions = leader_mentions.peekable();
        if let Some(&(leader, latest_mention)) = leader_mentions.peek() {
            let latest_election = leader_mentions
                .take_while(|(name, _)| *name == leader)
                .find(|(_, log_entry)| log_entry.event.kind == LogEventKind::Elected);
            let log_entry = latest_election.map_or(latest_mention, |(_, election)| election);
            let cite_leadership = |prefix: String, log_entry: &NodeLogEvent| {
                self.cite_log_entry(format!("{prefix} At {}.", self.format_log_event(log_entry)), log_entry)
            };
            return match started_at
                .and_then(|started_at| self.find_stale_leader_election(leader, started_at))
                .filter(|stale_election| stale_election.timestamp < log_entry.timestamp)
            {
                Some(stale_election) => vec![
                    cite_leadership(format!("{} led before.", stale_election.node_name), stale_election),
                    cite_leadership(
                        format!(
                            "{leader} took over unknown to {}, so the link had failed by then.",
                            stale_election.node_name
                        ),
                        log_entry,
                    ),
                ],
                None => vec![cite_leadership(format!("{leader} led before."), log_entry)],
            };
        }
        let last_single_cluster_observation = self
            .recording
            .list_observations()
            .take_while(|(_, observation)| observation.verdict.is_single_cluster())
            .last();
        let observed_leader = last_single_cluster_observation.and_then(|(entry, observation)| {
            Some((
                entry,
                self.recording.replay_poll(&observation.capture).ok()?.diagnosis.sides.first()?.leader_name.clone()?,
            ))
        });
        vec![match observed_leader {
            Some((entry, leader)) => self.cite_journal_entry(
                format!("{leader} led at {}, in the last poll before the incident.", self.format_time(entry.timestamp)),
                entry.sequence_number,
            ),
            None => build_statement(
                "Cannot tell: the incident began before the first poll, and no log shows an earlier leader.",
                [],
            )
            .with_advice(ATTACH_LOGS_ADVICE),
        }]
    }

    pub(super) fn describe_split_duration(&self) -> Vec<CitedStatement> {
        let has_two_writable_sides = |observation: &Observation| list_writable_histories(observation).count() > 1;
        let observations = Self::list_observations(self.recording);
        let (Some((first_entry, first_observation)), Some((last_entry, _))) = (
            observations.clone().find(|(_, observation)| has_two_writable_sides(observation)),
            observations.clone().rfind(|(_, observation)| has_two_writable_sides(observation)),
        ) else {
            return self.describe_leader_overlaps();
        };
        let find_election = |competing_history: &CompetingHistory| {
            let is_side_election = |log_entry: &&NodeLogEvent| {
                log_entry.event.kind == LogEventKind::Elected && competing_history.nodes.contains(&log_entry.node)
            };
            self.get_log_events()
                .iter()
                .rfind(|log_entry| log_entry.timestamp <= first_entry.timestamp && is_side_election(log_entry))
        };
        let elections: Option<Vec<&NodeLogEvent>> =
            list_writable_histories(first_observation).map(find_election).collect();
        let second_election =
            elections.and_then(|elections| elections.into_iter().sorted_by_key(|log_entry| log_entry.timestamp).nth(1));
        let (started_at, start_statement) = match second_election {
            Some(log_entry) => (
                log_entry.timestamp,
                self.cite_log_entry(
                    format!(
                        "It began by {}, when {} while another node was leader.",
                        self.format_time(log_entry.timestamp),
                        log_entry.format_description()
                    ),
                    log_entry,
                ),
            ),
            None => {
                let text = format!(
                    "A poll first showed two writable sides at {}. The start time is unknown.",
                    self.format_time(first_entry.timestamp)
                );
                let statement = self.cite_journal_entry(text, first_entry.sequence_number);
                (first_entry.timestamp, statement.with_advice(ATTACH_LOGS_ADVICE))
            }
        };
        let next_observation = observations.clone().find(|(entry, _)| {
            entry.sequence_number > last_entry.sequence_number && matches!(last_entry.event, JournalEvent::Observed(_))
        });
        // An `Unknown` verdict means that a side is unobserved, not that the split has ended.
        let (end_entry, end_prefix) =
            match next_observation.filter(|(_, observation)| observation.verdict != Verdict::Unknown) {
                Some((entry, _)) => (entry, "It was seen to be over"),
                None => (last_entry, "Both sides were writable when last polled,"),
            };
        let ended_at = end_entry.timestamp;
        let end_text = format!("{end_prefix} at {}.", self.format_time(ended_at));
        let end_statement = self.cite_journal_entry(end_text, end_entry.sequence_number);
        let has_known_bounds = second_election.is_some() && ended_at != last_entry.timestamp;
        let duration_text = format!(
            "For {} {}.",
            if has_known_bounds { "about" } else { "at least" },
            format_interval(started_at, ended_at)
        );
        let citation_numbers = start_statement.citation_numbers.iter().chain(&end_statement.citation_numbers).copied();
        let duration_statement = build_statement(duration_text, citation_numbers);
        let fence_statement = self.describe_first_fence(first_entry.timestamp..=ended_at);
        [duration_statement, start_statement].into_iter().chain(fence_statement).chain([end_statement]).collect()
    }

    /// Describes the first fence on nodes that was confirmed within `time_range`.
    fn describe_first_fence(&self, time_range: RangeInclusive<UtcTime>) -> Option<CitedStatement> {
        let mut entries = self.recording.list_effective_entries().filter(|entry| time_range.contains(&entry.timestamp));
        entries.find_map(|entry| {
            let JournalEvent::Completed(completion) = &entry.event else { return None };
            let CompletionEffect::Action(target) = &completion.effect else { return None };
            let text = format!("From {} a fence was up: {}.", self.format_time(entry.timestamp), completion.title);
            (target.kind == ActionKind::Fence && !target.nodes.is_empty())
                .then(|| self.cite_journal_entry(text, entry.sequence_number))
        })
    }

    /// Reports overlapping leader terms from the logs. Used if no poll shows two writable sides.
    fn describe_leader_overlaps(&self) -> Vec<CitedStatement> {
        use LogEventKind::*;
        let started_at = self.find_first_loss_time().unwrap_or_else(|| self.get_detection_time());
        let (mut leaders, mut overlaps): (Vec<&NodeLogEvent>, Vec<_>) = Default::default();
        for log_entry in self.get_log_events() {
            if matches!(
                log_entry.event.kind,
                Elected | SteppedDown | Leaderless | FollowedLeader | Started | Stopped | Removed
            ) && let Some(index) = leaders.iter().position(|leader| leader.node == log_entry.node)
            {
                let former_leader = leaders.remove(index);
                // A killed process logs nothing until it restarts, so `Started` does not date the end of a term.
                let competing_leader =
                    leaders.first().filter(|_| log_entry.timestamp >= started_at && log_entry.event.kind != Started);
                overlaps.extend(competing_leader.map(|competing_leader| {
                    (
                        former_leader.timestamp.max(competing_leader.timestamp),
                        former_leader,
                        *competing_leader,
                        log_entry,
                    )
                }));
            }
            leaders.extend((log_entry.event.kind == Elected).then_some(log_entry));
        }
        let has_competing_histories = self.get_diagnosis().verdict.has_competing_histories();
        let conclusion = match (has_competing_histories, self.get_diagnosis().verdict) {
            (true, _) => {
                "Cannot tell for sure: the data differed, but no poll showed two sides that could both commit."
            }
            (_, Verdict::Unknown) => "Cannot tell: too few nodes responded.",
            _ => "No poll showed two sides that could both commit.",
        };
        let overlaps = overlaps.into_iter().take(3).map(|(overlap_start, former_leader, competing_leader, end_event)| {
            let text = format!("By their logs, {} and {} both claimed to lead for {}, until {}. A claim without a quorum commits nothing.", former_leader.node_name, competing_leader.node_name, format_interval(overlap_start, end_event.timestamp), self.format_time(end_event.timestamp));
            build_statement(text, [former_leader, competing_leader, end_event].map(|log_entry| self.citations.cite_log_entry(log_entry)))
        });
        [self.cite_journal_entry(conclusion, self.worst_poll.0.sequence_number)].into_iter().chain(overlaps).collect()
    }

    pub(super) fn describe_last_snapshot(&self) -> Vec<CitedStatement> {
        let (contact_losses, is_resolved) = self.list_contact_losses();
        let (started_at, time_label) = match contact_losses.first().filter(|_| !is_resolved) {
            Some(first_loss) => (first_loss.timestamp, "when contact was lost"),
            None => (self.get_detection_time(), "when the incident was detected"),
        };
        let snapshot_lists = self.recording.list_effective_entries().filter_map(|entry| match &entry.event {
            JournalEvent::Collected(collection_entry) => match &collection_entry.item {
                CollectedItem::Snapshots { snapshots } => Some((entry.sequence_number, snapshots)),
                _ => None,
            },
            _ => None,
        });
        let all_snapshots =
            snapshot_lists.clone().flat_map(|(seq, snapshots)| snapshots.iter().map(move |snapshot| (seq, snapshot)));
        if let Some((seq, snapshot)) = all_snapshots
            .clone()
            .filter(|(_, snapshot)| snapshot.finished_at <= started_at)
            .max_by_key(|(_, snapshot)| snapshot.finished_at)
        {
            let text = format!(
                "{} old {time_label}: {}/{}, finished at {}.",
                format_interval(snapshot.finished_at, started_at),
                snapshot.repository,
                snapshot.name,
                self.format_time(snapshot.finished_at)
            );
            return vec![self.cite_journal_entry(text, seq)];
        }
        let log_entry = self
            .get_log_events()
            .iter()
            .rfind(|log_entry| log_entry.timestamp <= started_at && log_entry.event.kind == LogEventKind::Snapshot);
        vec![match (log_entry, snapshot_lists.map(|(seq, _)| seq).next()) {
            (Some(log_entry), _) => {
                let text = format!(
                    "{} old {time_label}: at {}. The log does not show whether it was kept.",
                    format_interval(log_entry.timestamp, started_at),
                    self.format_log_event(log_entry)
                );
                self.cite_log_entry(text, log_entry)
            }
            (None, Some(seq)) if all_snapshots.count() > 0 => self.cite_journal_entry(
                "Cannot tell: only the latest snapshots were listed, and all of those came after the incident began.",
                seq,
            ),
            (None, Some(seq)) => self.cite_journal_entry("The cluster listed none.", seq),
            (None, None) => {
                build_statement("Cannot tell: no log that was kept shows one. Ask whoever runs the backups.", [])
            }
        }]
    }
}
