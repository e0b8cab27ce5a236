//! The default directory for incidents, used when `--dir` is absent.

use super::RecordedIncident;
use crate::{engine::incident::Incident, model::request::UtcTime};
use anyhow::Context;
use etcetera::BaseStrategy;
use std::path::PathBuf;

pub struct StoredIncident {
    pub directory: PathBuf,
    pub incident: Incident,
}

fn get_state_directory() -> anyhow::Result<PathBuf> {
    let base_strategy =
        etcetera::choose_base_strategy().context("there is no home directory to keep incidents in; give --dir")?;
    Ok(base_strategy.state_dir().unwrap_or_else(|| base_strategy.data_dir()).join("quorate"))
}

pub fn build_incident_path(now: UtcTime, label: &str) -> anyhow::Result<PathBuf> {
    Ok(get_state_directory()?.join(format!("{}-{}", now.format("%Y%m%d-%H%M%S"), label.replace([':', '/'], "-"))))
}

/// Lists the open incidents, without drills, newest first.
pub fn list_open_incidents() -> anyhow::Result<Vec<StoredIncident>> {
    let directories =
        std::fs::read_dir(get_state_directory()?).into_iter().flatten().flatten().map(|entry| entry.path());
    let read_open_incident = |directory: PathBuf| {
        let incident = RecordedIncident::from_path(&directory).ok()?.incident;
        (incident.outcome.is_none() && incident.header.drill.is_none())
            .then_some(StoredIncident { directory, incident })
    };
    let mut incidents: Vec<_> = directories.filter(|path| path.is_dir()).filter_map(read_open_incident).collect();
    incidents.sort_by_key(|stored_incident| std::cmp::Reverse(stored_incident.incident.opened_at));
    Ok(incidents)
}
