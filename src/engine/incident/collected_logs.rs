//! The logs and host data collected from the nodes during an incident.

use super::timeline::{self, TimelineCategory};
use crate::{
    model::{
        address::Address,
        collected::{ClockOffset, CollectedItem, CollectionEntry},
        journal::BlobName,
        log::{LogEvent, LogEventKind},
        request::UtcTime,
    },
    util::text::format_list,
};
use itertools::Itertools;
use std::collections::{BTreeMap, BTreeSet, HashSet};

#[derive(Clone, Default)]
pub struct CollectedLogs {
    /// Each entry with its journal sequence number. Log events are moved to `events`.
    pub entries: Vec<(u64, CollectionEntry)>,
    clock_offsets: BTreeMap<Address, ClockOffset>,
    /// Sorted by time.
    pub events: Vec<NodeLogEvent>,
    /// Deduplicates `events`, because the same log is often collected twice.
    event_keys: HashSet<(Address, UtcTime, LogEventKind, Vec<Address>)>,
}

#[derive(Clone)]
pub struct NodeLogEvent {
    /// Converted to the local host's clock.
    pub timestamp: UtcTime,
    pub node: Address,
    pub node_name: String,
    pub log_file: Option<BlobName>,
    pub journal_seq: u64,
    pub event: LogEvent,
}

impl NodeLogEvent {
    pub fn format_description(&self) -> String {
        let peers = &self.event.peers;
        self.event.kind.describe_event(
            &self.node_name,
            (!peers.is_empty()).then(|| format_list(peers.iter().map(|peer| &peer.name))),
        )
    }
}

impl CollectedLogs {
    pub fn get_clock_offset(&self, node: &Address) -> Option<&ClockOffset> {
        self.clock_offsets.get(node)
    }

    pub fn has_node_log(&self, node: &Address) -> bool {
        self.entries.iter().any(|(_, collection_entry)| {
            collection_entry.node == *node && matches!(collection_entry.item, CollectedItem::Log(_))
        })
    }

    pub fn format_summary(&self) -> String {
        let logs =
            self.entries.iter().filter(|(_, collection_entry)| matches!(collection_entry.item, CollectedItem::Log(_)));
        match logs.map(|(_, collection_entry)| &collection_entry.name).unique().sorted().collect_vec().as_slice() {
            [] => "No log was collected: that requires a cluster file with `exec`, or `quorate attach`.".into(),
            names => format!("The evidence has the logs of {}.", format_list(names)),
        }
    }

    /// One message per cause of a collection failure, then the warnings about the collected items.
    pub fn list_failures(&self) -> Vec<String> {
        let mut causes = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
        for (_, CollectionEntry { name, item, .. }) in &self.entries {
            if let CollectedItem::Unavailable { item_name, reason } = item {
                let (item_names, nodes) = causes.entry(reason).or_default();
                item_names.insert(item_name);
                nodes.insert(name);
            }
        }
        let format_failure = |(reason, (item_names, nodes)): (_, (BTreeSet<&String>, BTreeSet<&String>))| {
            format!("No {} from {}: {reason}", item_names.iter().join(" or "), format_list(nodes))
        };
        let successful_entries = self.entries.iter().map(|(_, collection_entry)| collection_entry);
        let successful_entries = successful_entries
            .filter(|collection_entry| !matches!(collection_entry.item, CollectedItem::Unavailable { .. }));
        let warnings = successful_entries
            .filter_map(timeline::describe_collection_entry)
            .filter(|(category, _)| *category == TimelineCategory::Failed);
        causes.into_iter().map(format_failure).chain(warnings.map(|(_, text)| text)).collect()
    }

    /// Returns the log events in `collection_entry` that were not already recorded.
    pub(super) fn add_entry(&mut self, journal_seq: u64, mut collection_entry: CollectionEntry) -> Vec<NodeLogEvent> {
        let (node, mut new_events) = (&collection_entry.node, Vec::new());
        match &mut collection_entry.item {
            CollectedItem::ClockOffset(clock) => {
                let time_zone = clock.time_zone.clone().or_else(|| self.get_clock_offset(node)?.time_zone.clone());
                self.clock_offsets.insert(node.clone(), ClockOffset { time_zone, ..*clock });
            }
            CollectedItem::Log(log) => {
                let clock_offset = self
                    .get_clock_offset(node)
                    .filter(|clock| clock.is_skewed())
                    .and_then(|clock| chrono::Duration::try_milliseconds(clock.offset_ms));
                for event in std::mem::take(&mut log.events) {
                    let peers = event.peers.iter().map(|peer| peer.address.clone()).collect();
                    if self.event_keys.insert((node.clone(), event.timestamp, event.kind, peers)) {
                        let timestamp = event
                            .timestamp
                            .checked_sub_signed(clock_offset.unwrap_or_default())
                            .unwrap_or(event.timestamp);
                        new_events.push(NodeLogEvent {
                            timestamp,
                            node: node.clone(),
                            node_name: collection_entry.name.clone(),
                            log_file: collection_entry.file.clone(),
                            journal_seq,
                            event,
                        });
                    }
                }
            }
            _ => {}
        }
        self.entries.push((journal_seq, collection_entry));
        self.events.extend(new_events.iter().cloned());
        self.events.sort_by_key(|log_event| log_event.timestamp);
        new_events
    }
}
