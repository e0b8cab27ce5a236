//! Tests random clusters, faults and action orders against the simulation's ground truth.
//!
//! `CASES=10000` runs the full number, and `FIRST=N CASES=1` repeats one.

use crate::{
    random_scenarios::generate_scenario,
    support::drill_runner::{DrillRunner, block_on, run_deep_diagnosis},
};
use fastrand::Rng;
use itertools::Itertools;
use quorate::{
    model::diagnosis::Verdict,
    simulator::{DrillScenario, HostState},
};
use std::collections::BTreeMap;

const DEFAULT_CASE_COUNT: u64 = 100;

fn has_eligible_leader(runner: &DrillRunner) -> bool {
    let (nodes, hosts) =
        (&runner.driver.session.get_diagnosis().unwrap().nodes, runner.clone_simulation().hosts.machines);
    let mut remaining_hosts = hosts.iter().filter(|host| host.state != HostState::Destroyed);
    remaining_hosts.any(|host| nodes.iter().all(|node| node.address != host.address || node.profile.can_lead))
}

/// Runs the case for `seed`. Returns a summary of its outcome, or a description of the failure.
async fn run_case(seed: u64) -> anyhow::Result<String> {
    let mut rng = Rng::with_seed(seed);
    let scenario_yaml = generate_scenario(seed, &mut rng);
    let format_failure = |reason: String| anyhow::anyhow!("case {seed}: {reason}\n{scenario_yaml}");
    let mut runner =
        DrillRunner::start_drill(&DrillScenario::parse_yaml("random", "random", &scenario_yaml).unwrap(), seed, None)
            .await;
    let (simulation, initial_verdict) = (runner.clone_simulation(), runner.get_verdict());
    let (ground_truth, is_fully_responsive) =
        (simulation.get_ground_truth(), simulation.hosts.machines.iter().all(|host| host.state == HostState::Running));
    let is_unknown_verdict_allowed =
        |verdict| verdict == Verdict::Unknown && (ground_truth.is_unobservable || !is_fully_responsive);
    // Only a content difference may require `--deep` for the correct verdict.
    let should_compare_content = initial_verdict != ground_truth.verdict
        && !is_unknown_verdict_allowed(initial_verdict)
        && ground_truth.verdict.has_competing_histories();
    let verdict = if should_compare_content {
        run_deep_diagnosis(runner.drill.script.system, &simulation).await.verdict
    } else {
        initial_verdict
    };
    let classification = match verdict {
        _ if verdict == ground_truth.verdict && should_compare_content => "right with --deep".to_owned(),
        _ if verdict == ground_truth.verdict => format!("right, {verdict}"),
        _ if is_unknown_verdict_allowed(verdict) => "cannot tell".into(),
        _ if ground_truth.observable_verdict == Some(verdict) => "a history that no request shows".into(),
        _ => String::new(),
    };
    if classification.is_empty() && (is_fully_responsive || verdict == Verdict::Healthy) {
        return Err(format_failure(format!(
            "the verdict is {verdict}, but the ground truth is {ground_truth:?}\n{}",
            runner.format_timeline()
        )));
    }
    runner.choice_rng = Some(rng);
    let run_result = runner.run_to_completion().await;
    let debrief = runner.build_debrief();
    if debrief.write_outcomes.lost_count > debrief.initial_lost_count {
        return Err(format_failure(format!(
            "writes were lost during the recovery\n{}\n{}",
            runner.format_timeline(),
            debrief.format_report()
        )));
    }
    let has_destroyed_host = simulation.hosts.machines.iter().any(|host| host.state == HostState::Destroyed);
    let outcome = match run_result {
        Ok(()) if debrief.actual_verdict.is_single_cluster() => "finished",
        Ok(()) => {
            return Err(format_failure(format!(
                "the incident closed with the actual verdict {}\n{}",
                debrief.actual_verdict,
                runner.format_timeline()
            )));
        }
        // A divergent replica on a voter that the quorum needs can be repaired only by adding a host.
        Err(_)
            if has_destroyed_host
                && runner
                    .get_current_job()
                    .blockers
                    .iter()
                    .any(|blocker| blocker.rule == quorate::model::rule::SafetyRule::LastVote) =>
        {
            "not recoverable"
        }
        Err(_) if has_destroyed_host && !has_eligible_leader(&runner) => "not recoverable",
        Err(timeline) => return Err(format_failure(timeline.to_string())),
    };
    let system = runner.drill.script.system.spec.name;
    Ok(format!("{system}, {}: {outcome}", if is_fully_responsive { classification } else { "some silent".into() }))
}

#[test]
fn reports_correct_verdict_and_recovers_without_data_loss() {
    let read_env_number = |variable_name, default_value| {
        std::env::var(variable_name).map_or(default_value, |variable_value| variable_value.parse().unwrap())
    };
    let (first_seed, case_count) = (read_env_number("FIRST", 0), read_env_number("CASES", DEFAULT_CASE_COUNT));
    let results: Vec<anyhow::Result<String>> = std::thread::scope(|scope| {
        let spawn_worker = |worker_index| {
            scope.spawn(move || {
                (first_seed..first_seed + case_count)
                    .filter(|seed| seed / 4 % 2 == worker_index)
                    .map(|seed| block_on(run_case(seed)))
                    .collect_vec()
            })
        };
        [spawn_worker(0), spawn_worker(1)].into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let (outcomes, failures): (Vec<String>, Vec<String>) =
        results.into_iter().map(|result| result.map_err(|error| error.to_string())).partition_result();
    println!("{:#?}", outcomes.iter().counts().into_iter().collect::<BTreeMap<_, _>>());
    let summaries = failures.iter().map(|failure| failure.lines().next().unwrap()).join("\n");
    assert!(
        failures.is_empty(),
        "{} of {case_count} failed:\n{summaries}\n\n{}",
        failures.len(),
        failures.join("\n=====\n")
    );
}
