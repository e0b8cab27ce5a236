//! Extracts events from a log, line by line.

use super::{LogParser, LogTimeZone, timestamp};
use crate::{
    model::{
        address::Address,
        diagnosis::Diagnosis,
        log::{LogEvent, LogEventKind, LogPeer, ParsedLog},
    },
    util::text::truncate_line,
};
use itertools::Itertools;
use regex::Regex;
use std::{
    borrow::Cow,
    collections::{HashMap, HashSet, VecDeque},
};

const MAX_EVENTS: usize = 1000;
const MAX_EXCERPT_LENGTH: usize = 300;
/// Identical events within this interval are merged, because one event is often logged on several lines.
const DEDUP_WINDOW: chrono::Duration = chrono::Duration::seconds(1);

/// Maps each name, id and address that a log may use to its node. An alias shared by two nodes is omitted.
pub struct NodeAliasIndex(HashMap<String, LogPeer>);

impl NodeAliasIndex {
    pub fn new(log_parser: &dyn LogParser, diagnosis: &Diagnosis) -> Self {
        let entries = diagnosis.nodes.iter().flat_map(|node| {
            let addresses = log_parser
                .list_peer_addresses(&node.profile)
                .into_iter()
                .chain([node.address.clone()])
                .chain(node.aliases.clone());
            let aliases = addresses.flat_map(|address| [address.to_string(), address.format_host()]);
            let node_names = [
                Some(node.get_name().into()),
                node.profile.id.clone().map(|id| id.0),
                log_parser.get_node_alias(&node.profile),
            ];
            let aliases = aliases.chain(node_names.into_iter().flatten()).map(|alias| alias.to_lowercase()).unique();
            aliases.map(|alias| (alias, LogPeer { address: node.address.clone(), name: node.get_name().into() }))
        });
        let unique_entries = entries
            .into_group_map()
            .into_iter()
            .filter_map(|(alias, peers)| Some((alias, peers.into_iter().exactly_one().ok()?)));
        Self(unique_entries.collect())
    }

    pub fn find_node(&self, alias: &str) -> Option<&LogPeer> {
        let alias = alias.to_lowercase();
        self.0.get(&alias).or_else(|| self.0.get(alias.rsplit_once(':')?.0))
    }

    fn find_mentioned_nodes(&self, text: &str) -> Vec<LogPeer> {
        let tokens = text.split(|c: char| !c.is_alphanumeric() && !"-_.:".contains(c));
        [text].into_iter().chain(tokens).filter_map(|token| self.find_node(token)).unique().cloned().collect()
    }
}

pub struct LogScanner<'a> {
    combined_pattern: Regex,
    patterns: Vec<(LogEventKind, Regex)>,
    timestamp_pattern: Regex,
    node_index: &'a NodeAliasIndex,
    node: &'a Address,
    time_zone: Option<&'a LogTimeZone>,
    line_number: u64,
    events: VecDeque<LogEvent>,
    /// The failures logged since the last recovery event. Servers repeat them, so only the first is recorded.
    reported_failures: HashSet<(LogEventKind, Vec<LogPeer>)>,
    parsed_log: ParsedLog,
}

impl<'a> LogScanner<'a> {
    pub fn new(
        log_parser: &dyn LogParser,
        node_index: &'a NodeAliasIndex,
        node: &'a Address,
        time_zone: Option<&'a LogTimeZone>,
    ) -> Result<Self, regex::Error> {
        let patterns = log_parser.get_event_patterns().iter();
        // Unicode classes would make the patterns slow to compile, and the matched parts of a log are ASCII.
        let compile_pattern = |pattern: &str| Regex::new(&pattern.replace(r"\d", "[0-9]").replace(r"\w", "[[:word:]]"));
        Ok(Self {
            combined_pattern: compile_pattern(
                &patterns.clone().map(|(_, pattern)| pattern.replace("?<peer>", "?:")).join("|"),
            )?,
            patterns: patterns.map(|(kind, pattern)| Ok((*kind, compile_pattern(pattern)?))).try_collect()?,
            timestamp_pattern: compile_pattern(timestamp::TIMESTAMP_PATTERN)?,
            node_index,
            node,
            time_zone,
            line_number: 0,
            events: VecDeque::new(),
            reported_failures: HashSet::new(),
            parsed_log: ParsedLog::default(),
        })
    }

    pub fn scan_line(&mut self, line: &str) {
        self.line_number += 1;
        // A log pasted through a chat client or a terminal can contain no-break spaces and carriage returns.
        let line = if line.is_ascii() { Cow::from(line) } else { line.replace('\u{a0}', " ").into() };
        line.split('\r').for_each(|record| self.scan_record(record));
    }

    fn scan_record(&mut self, line: &str) {
        // A line without a timestamp is part of a stack trace.
        let Some(timestamp_match) =
            self.combined_pattern.is_match(line).then(|| self.timestamp_pattern.captures(line)).flatten()
        else {
            return;
        };
        let timestamp_match = timestamp_match.extract().1;
        let Some(timestamp) = timestamp::parse_timestamp(timestamp_match, self.time_zone) else {
            return self.parsed_log.unknown_time_count += 1;
        };
        if timestamp_match[1].is_empty() {
            self.parsed_log.time_zone = self.time_zone.map(LogTimeZone::to_string);
        }
        let matched_events = self.patterns.iter().filter_map(|(kind, pattern)| {
            let mut peers = pattern
                .captures(line)?
                .name("peer")
                .map(|text| self.node_index.find_mentioned_nodes(text.as_str()))
                .unwrap_or_default();
            let is_local_node = matches!(peers.as_slice(), [single_peer] if single_peer.address == *self.node);
            peers.retain(|peer| peer.address != *self.node);
            match kind {
                LogEventKind::FollowedLeader if is_local_node => Some((LogEventKind::Elected, peers)),
                LogEventKind::ContactLost if is_local_node => Some((LogEventKind::SteppedDown, peers)),
                _ => (!is_local_node).then_some((*kind, peers)),
            }
        });
        for (kind, peers) in matched_events.collect_vec() {
            let text = if kind == LogEventKind::PeerResponded {
                String::new()
            } else {
                truncate_line(line, MAX_EXCERPT_LENGTH)
            };
            self.add_event(LogEvent { timestamp, kind, peers, line_number: self.line_number, text });
        }
    }

    fn add_event(&mut self, event: LogEvent) {
        use LogEventKind::*;
        let mut recent_events = self
            .events
            .iter()
            .rev()
            .take(20)
            .take_while(|previous_event| (event.timestamp - previous_event.timestamp).abs() < DEDUP_WINDOW)
            .take_while(|previous_event| previous_event.kind.is_contact_loss() == event.kind.is_contact_loss());
        if recent_events.any(|previous_event| previous_event.kind == event.kind && previous_event.peers == event.peers)
        {
            return;
        }
        match event.kind {
            ContactLost | PeerLeft | Leaderless | RefusedJoin | Diverged | CompetingLeader
                if !self.reported_failures.insert((event.kind, event.peers.clone())) =>
            {
                return;
            }
            Started | Elected | FollowedLeader => self.reported_failures.clear(),
            PeerResponded | Joined => {
                self.reported_failures.retain(|(_, peers)| !peers.iter().any(|peer| event.peers.contains(peer)))
            }
            _ => {}
        }
        self.events.push_back(event);
        if self.events.len() > MAX_EVENTS {
            // Evict `Paused` and `PeerResponded` events first: thousands of them must not displace election events.
            let evicted_index =
                self.events.iter().take(MAX_EVENTS / 2).position(|event| matches!(event.kind, Paused | PeerResponded));
            self.events.remove(evicted_index.unwrap_or(0));
            self.parsed_log.dropped_count += 1;
        }
    }

    pub fn into_log(self) -> ParsedLog {
        ParsedLog { events: self.events.into(), ..self.parsed_log }
    }
}
