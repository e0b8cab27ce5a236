//! A recorded incident, read from a bundle or archive. Reading runs no command and opens no connection.

use crate::{
    bundle::Bundle,
    engine::{
        incident::{self, Incident},
        merge,
        poll::PollResult,
        system::SystemAdapter,
    },
    model::{
        event::{JournalEvent, Observation},
        journal::{BlobName, JournalEntry},
        request::UtcTime,
    },
    systems,
};
use anyhow::Context;
use itertools::Itertools;
use std::path::Path;

pub struct RecordedIncident {
    pub bundle: Bundle,
    pub entries: Vec<JournalEntry<JournalEvent>>,
    pub incident: Incident,
    pub system: &'static SystemAdapter,
}

impl RecordedIncident {
    pub fn from_path(path: &Path) -> anyhow::Result<Self> {
        Self::from_bundle(Bundle::open_bundle_without_logs(path)?)
    }

    pub fn from_bundle(bundle: Bundle) -> anyhow::Result<Self> {
        let entries = bundle.parse_entries()?;
        let incident = Incident::from_entries(&entries)?;
        let system_name = &incident.header.system_name;
        let system = systems::find_system(system_name)
            .with_context(|| format!("this release cannot read {system_name}; upgrade quorate"))?;
        Ok(Self { bundle, entries, incident, system: &system.adapter })
    }

    pub fn list_effective_entries(&self) -> impl DoubleEndedIterator<Item = &JournalEntry<JournalEvent>> + Clone {
        incident::list_effective_entries(&self.entries).into_iter()
    }

    /// Lists the local observations in journal order, without imported ones.
    pub fn list_observations(
        &self,
    ) -> impl DoubleEndedIterator<Item = (&JournalEntry<JournalEvent>, &Observation)> + Clone {
        self.entries.iter().filter_map(|entry| match &entry.event {
            JournalEvent::Observed(observation) => Some((entry, observation)),
            _ => None,
        })
    }

    pub fn replay_poll(&self, capture_name: &BlobName) -> anyhow::Result<PollResult> {
        Ok(PollResult::replay_capture(self.system, self.bundle.load_capture(capture_name)?))
    }

    pub fn find_nearest_observation(&self, timestamp: UtcTime) -> Option<(&JournalEntry<JournalEvent>, &Observation)> {
        self.list_observations().min_by_key(|(entry, _)| (entry.timestamp - timestamp).abs())
    }

    /// Selects one poll per incident: the closest in time or, if `should_prefer_latest`, the last that can be merged.
    pub fn select_concurrent_polls(incidents: &[&Self], should_prefer_latest: bool) -> anyhow::Result<Vec<PollResult>> {
        let timestamps = incidents
            .iter()
            .flat_map(|incident| incident.list_observations())
            .map(|(entry, _)| entry.timestamp)
            .sorted();
        let find_nearest_observations = |timestamp| {
            incidents.iter().map(|incident| incident.find_nearest_observation(timestamp)).collect::<Option<Vec<_>>>()
        };
        let get_time_range = |selection: &Vec<(&JournalEntry<JournalEvent>, &Observation)>| {
            selection
                .iter()
                .map(|(entry, _)| entry.timestamp)
                .minmax()
                .into_option()
                .map(|(earliest_time, latest_time)| latest_time - earliest_time)
        };
        // Rank spreads in 30-second buckets, because smaller differences do not matter.
        let get_rank = |selection: &Vec<_>| {
            let is_within_limit = |time_range| should_prefer_latest && time_range <= merge::MAX_CAPTURE_INTERVAL;
            get_time_range(selection).map(|time_range| {
                (
                    time_range > merge::MAX_CAPTURE_INTERVAL,
                    if is_within_limit(time_range) { 0 } else { time_range.num_seconds() / 30 },
                )
            })
        };
        let mut candidates = timestamps.filter_map(find_nearest_observations).collect_vec();
        if should_prefer_latest {
            candidates.reverse();
        }
        let selection = candidates.into_iter().min_by_key(get_rank).context("a bundle holds no capture")?;
        incidents
            .iter()
            .zip(selection)
            .map(|(incident, (_, observation))| incident.replay_poll(&observation.capture))
            .collect()
    }
}
