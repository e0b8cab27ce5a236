//! Randomized recoveries on real servers, checked against the test's own log of acknowledged operations.
//!
//! `SEEDS`, `SEEDS_PER_INCIDENT` and `SPLIT` select the run; see "Tests" in docs/architecture.md.

mod check;
mod check_tests;
mod client;
mod generator;
mod incident;
mod operation;
mod split;
mod statement;

use crate::cluster::LabSystem;
use incident::{IncidentResult, OracleIncident};
use itertools::Itertools;
use std::{env, ops::Range, panic, time::Instant};

/// With more seeds, the shard count exceeds what the heap of a lab OpenSearch node can hold.
const MAX_DEFAULT_SEEDS_PER_INCIDENT: usize = 20;

/// Parses `SEEDS`, which is one seed or a half-open range such as `0..50`.
fn read_seed_range() -> Range<u32> {
    let text = env::var("SEEDS").unwrap_or("0".into());
    let parse_seed = |seed: &str| seed.parse().unwrap_or_else(|_| panic!("SEEDS={text} is not N or FIRST..END"));
    let seeds = match text.split_once("..") {
        Some((first_seed, end_seed)) => parse_seed(first_seed)..parse_seed(end_seed),
        None => parse_seed(&text)..parse_seed(&text) + 1,
    };
    assert!(!seeds.is_empty() && seeds.end <= 1_000_000, "SEEDS={text} is empty, or has a seed over 999999");
    seeds
}

/// Partitions the seeds into incidents, and assigns the split scenarios of `system` round-robin.
fn plan_incidents(system: LabSystem) -> Vec<OracleIncident> {
    let (seeds, mut splits) = (read_seed_range(), split::list_splits(system));
    splits.retain(|split| system.supports_scenario(split.name));
    if let Ok(split_name) = env::var("SPLIT") {
        let known_split_names = splits.iter().map(|split| split.name).join(", ");
        splits.retain(|split| split.name == split_name);
        assert!(!splits.is_empty(), "SPLIT={split_name} is not one of {known_split_names}");
    }
    let seeds_per_incident = match env::var("SEEDS_PER_INCIDENT") {
        Ok(text) => {
            text.parse().ok().filter(|&seed_count| seed_count > 0).expect("SEEDS_PER_INCIDENT must be an integer > 0")
        }
        Err(_) => seeds.len().div_ceil(splits.len()).min(MAX_DEFAULT_SEEDS_PER_INCIDENT),
    };
    let build_incident = |(first_seed, split): (u32, _)| {
        let end_seed = first_seed.saturating_add(seeds_per_incident as u32).min(seeds.end);
        OracleIncident { system, split, seeds: first_seed..end_seed }
    };
    seeds.clone().step_by(seeds_per_incident).zip(splits.into_iter().cycle()).map(build_incident).collect()
}

/// Runs every incident, even after a failure. Then panics with the replay commands of those that failed.
fn run_incidents(system: LabSystem) {
    let (started_at, mut total_result, mut replay_commands) = (Instant::now(), IncidentResult::default(), Vec::new());
    for incident in plan_incidents(system) {
        let result = panic::catch_unwind(|| incident.run_and_check_recovery()).unwrap_or_else(|_| IncidentResult {
            failures: vec![format!("seeds {:?}: the incident did not finish; see the panic above", incident.seeds)],
            ..IncidentResult::default()
        });
        for failure in &result.failures {
            println!("FAILED {} {}, {failure}", system.get_name(), incident.split.name);
        }
        if !result.failures.is_empty() {
            replay_commands.push(incident.format_replay_command());
        }
        total_result.add_result(result);
    }
    println!("{} in {:.0?}: {total_result}", system.get_name(), started_at.elapsed());
    assert!(total_result.failures.is_empty(), "{total_result}. To replay:\n{}", replay_commands.join("\n"));
}

#[test]
#[ignore = "needs the lab"]
fn opensearch_accounts_for_every_operation() {
    run_incidents(LabSystem::OpenSearch);
}

#[test]
#[ignore = "needs the lab"]
fn elasticsearch_accounts_for_every_operation() {
    run_incidents(LabSystem::Elasticsearch);
}

#[test]
#[ignore = "needs the lab"]
fn mongodb_accounts_for_every_operation() {
    run_incidents(LabSystem::MongoDb);
}

#[test]
#[ignore = "needs the lab"]
fn zookeeper_accounts_for_every_operation() {
    run_incidents(LabSystem::ZooKeeper);
}

#[test]
#[ignore = "needs the lab"]
fn etcd_accounts_for_every_operation() {
    run_incidents(LabSystem::Etcd);
}
