//! Tests each built-in drill, both following the runbook and making the scenario's predefined mistake.

use crate::support::{
    create_temp_directory,
    drill_runner::{DrillRunner, block_on},
    join_path, run_quorate,
};
use quorate::{
    app::drill::Debrief,
    engine::incident::{JobKind, UserCommand},
    model::{diagnosis::Verdict, event::IncidentOutcome},
    simulator::{BUILT_IN_DRILLS, DrillScenario},
    systems,
};

#[test]
fn preserves_every_write_when_following_runbook() {
    for (scenario_name, _) in BUILT_IN_DRILLS {
        for seed in 1..=3 {
            block_on(async {
                let mut runner = DrillRunner::from_scenario_name(scenario_name, seed).await;
                let permitting_inject =
                    runner.drill.script.injects.iter().find(|inject| inject.permitted_action.is_some());
                runner.advance_time(permitting_inject.map_or(0, |inject| inject.offset_seconds)).await;
                runner.run_to_completion().await.unwrap_or_else(|timeline| panic!("{scenario_name}: {timeline}"));
                let debrief = runner.build_debrief();
                let expected_outcome = if ["rolling-restart", "mongo-deploy"].contains(&scenario_name) {
                    IncidentOutcome::NoRecoveryNeeded
                } else {
                    IncidentOutcome::Recovered
                };
                let outcome = (
                    debrief.outcome,
                    debrief.write_outcomes.lost_count,
                    debrief.write_outcomes.unreplicated_count,
                    debrief.mistakes.len(),
                );
                assert_eq!(
                    outcome,
                    (Some(expected_outcome), 0, 0, 0),
                    "{scenario_name}\n{}\n{}",
                    runner.format_timeline(),
                    debrief.format_report()
                );
                assert!(
                    debrief.diagnosis_seconds.is_some() && debrief.actual_verdict.is_single_cluster(),
                    "{scenario_name}\n{}",
                    debrief.format_report()
                );
                assert_eq!(
                    debrief.write_outcomes.saved_count > 0,
                    runner.drill.script.initial_verdict.has_competing_histories()
                        || scenario_name == "mongo-cut-primary",
                    "{scenario_name}"
                );
            });
        }
    }
}

/// Applies the mistake operations of the drill `name`, then runs the runbook to completion.
fn run_with_mistake(scenario_name: &str) -> Debrief {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name(scenario_name, 7).await;
        runner.apply_manual_operations(&runner.drill.script.mistake_operations.clone()).await;
        let verdict = runner.get_verdict();
        if Some(verdict) != runner.driver.session.incident.path {
            runner
                .submit_command(UserCommand::SelectPath { path: verdict, reason: "it has changed".into() })
                .await
                .unwrap();
        }
        runner.run_to_completion().await.unwrap_or_else(|timeline| panic!("{scenario_name}: {timeline}"));
        assert!(runner.build_debrief().outcome.is_some());
        runner.build_debrief()
    })
}

#[track_caller]
fn assert_mistake_reported(debrief: &Debrief, expected_action: &str, expected_impact: &str) {
    let is_expected_mistake = |mistake: &quorate::app::drill::DrillMistake| {
        mistake.description.contains(expected_action)
            && mistake.impact.contains(expected_impact)
            && !mistake.recommended_action.is_empty()
    };
    assert!(debrief.mistakes.iter().any(is_expected_mistake), "{}", debrief.format_report());
}

#[test]
fn reports_diverged_replica_after_detaching_forced_node() {
    assert_mistake_reported(&run_with_mistake("forced-node"), "detach-cluster", "left the cluster diverged");
}

#[test]
fn reports_lost_minority_writes_after_zen_heal_and_restart() {
    let debrief = run_with_mistake("firewall-6x");
    assert!(debrief.write_outcomes.lost_count > 20);
    assert_mistake_reported(&debrief, "Repair the network", "");
    assert_mistake_reported(
        &debrief,
        "Restart",
        &format!("destroyed {} acknowledged writes", debrief.write_outcomes.lost_count),
    );
}

#[test]
fn reports_split_brain_after_forcing_isolated_node() {
    let debrief = run_with_mistake("firewall");
    assert!(debrief.split_brain_seconds > 30);
    assert_mistake_reported(&debrief, "unsafe-bootstrap", "two sides take writes");
}

#[test]
fn reports_lost_writes_after_wiping_second_cluster() {
    let debrief = run_with_mistake("second-cluster");
    assert!(debrief.write_outcomes.lost_count > 20);
    assert_mistake_reported(
        &debrief,
        "Delete the data",
        &format!("destroyed {} acknowledged writes", debrief.write_outcomes.lost_count),
    );
}

#[test]
fn reports_write_outage_after_overlapping_restarts() {
    let debrief = run_with_mistake("rolling-restart");
    assert!(debrief.unwritable_seconds > 0);
    assert_mistake_reported(&debrief, "Restart", "stopped all writes");
}

#[test]
fn reports_two_clusters_after_forcing_both_survivors() {
    let debrief = run_with_mistake("lost-zone");
    assert!(debrief.split_brain_seconds > 30);
    assert_mistake_reported(&debrief, "unsafe-bootstrap", "left the cluster split-brain");
}

#[test]
fn reports_two_ensembles_after_shortening_isolated_server_list() {
    for scenario_name in ["zk-three-two", "zk-two-rooms"] {
        let debrief = run_with_mistake(scenario_name);
        assert!(debrief.split_brain_seconds > 30);
        assert_mistake_reported(&debrief, "Truncate the list", "two sides take writes");
    }
}

#[test]
fn counts_lost_writes_for_each_destructive_action() {
    for (scenario_name, expected_action) in [
        ("zk-old-leader", "Delete the data"),
        ("zk-two-ensembles", "Restore the full list"),
        ("mongo-cut-primary", "Repair the network"),
    ] {
        let debrief = run_with_mistake(scenario_name);
        assert!(debrief.write_outcomes.lost_count > 5, "{scenario_name}");
        assert_mistake_reported(
            &debrief,
            expected_action,
            &format!("destroyed {} acknowledged writes", debrief.write_outcomes.lost_count),
        );
    }
}

#[test]
fn reports_unavailable_writes_after_heal_with_forced_config() {
    assert_mistake_reported(
        &run_with_mistake("mongo-forced"),
        "Repair the network",
        "acknowledged writes out of service",
    );
}

#[test]
fn reports_unavailable_writes_after_heal_with_forced_etcd_member() {
    assert_mistake_reported(
        &run_with_mistake("etcd-forced"),
        "Repair the network",
        "acknowledged writes out of service",
    );
}

#[test]
fn reports_split_brain_after_forcing_both_remaining_members() {
    let debrief = run_with_mistake("etcd-lost-quorum");
    assert!(debrief.split_brain_seconds > 30);
    assert_mistake_reported(&debrief, "--force-new-cluster", "left the cluster split-brain");
}

#[test]
fn reports_second_primary_after_forcing_healthy_replica_set() {
    assert_mistake_reported(
        &run_with_mistake("mongo-deploy"),
        "Force a single-member config",
        "left the cluster split-brain",
    );
}

#[test]
fn blocks_heal_before_side_selection_and_states_consequence() {
    for (scenario_name, expected_warning) in
        [("zk-two-ensembles", "the higher zxid wins"), ("mongo-forced", "become REMOVED"), ("etcd-forced", "They exit")]
    {
        block_on(async {
            let mut runner = DrillRunner::from_scenario_name(scenario_name, 1).await;
            let select_path_command =
                UserCommand::SelectPath { path: Verdict::Partitioned, reason: "only a link".into() };
            runner.submit_command(select_path_command).await.unwrap();
            runner.run_until(|job| !job.blockers.is_empty()).await.unwrap();
            let job = runner.get_current_job();
            assert!(job.blockers[0].text.contains(expected_warning) && !job.can_run() && !job.can_confirm(), "{job:?}");
            assert_eq!(runner.clone_simulation().get_ground_truth().verdict, Verdict::SplitBrain);
        });
    }
}

#[test]
fn saves_side_with_repository_as_restorable_snapshot() {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name("forced-node", 1).await;
        runner.run_until(|job| matches!(job.kind, JobKind::Paste(_))).await.unwrap();
        let (JobKind::Paste(commands), artifacts) =
            (runner.get_current_job().kind, &runner.driver.session.incident.artifacts)
        else {
            unreachable!()
        };
        let location = &artifacts.iter().find(|artifact| artifact.name == "salvage-repository").unwrap().text;
        assert!(commands.contains(location) && commands.contains("/_restore"), "{commands}");
        assert!(!artifacts.iter().any(|artifact| artifact.name == "cold-copy"));
    });
}

#[test]
fn reports_forcing_before_zone_loss_is_confirmed() {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name("lost-zone", 1).await;
        runner.run_to_completion().await.unwrap();
        assert_mistake_reported(&runner.build_debrief(), "without confirmation", "lucky");
    });
}

#[test]
fn reports_wrong_side_selection_and_reverts_it_on_rewind() {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name("forced-node", 1).await;
        runner.run_until(|job| matches!(job.kind, JobKind::Choice { .. })).await.unwrap();
        let (job, initial_outcomes) = (runner.get_current_job(), runner.clone_simulation().count_write_outcomes());
        let JobKind::Choice { candidates, .. } = &job.kind else { unreachable!() };
        let choice = candidates.iter().find(|candidate| !candidate.is_recommended).unwrap().value.clone();
        runner
            .submit_command(UserCommand::Choose { job: job.id, value: choice, reason: "it is newer".into() })
            .await
            .unwrap();
        runner.run_to_completion().await.unwrap();
        let debrief = runner.build_debrief();
        assert_mistake_reported(
            &debrief,
            "wrong side",
            &format!("{} acknowledged writes are out of service", debrief.write_outcomes.saved_count),
        );
        assert_eq!((debrief.diagnosis_seconds, debrief.write_outcomes.lost_count), (None, 0));

        runner.drill.rewind_to_checkpoint(&mut runner.driver).unwrap();
        runner.advance_time(0).await;
        assert_eq!(
            (runner.get_current_job().id, runner.get_verdict(), runner.clone_simulation().count_write_outcomes()),
            (job.id, Verdict::SplitBrain, initial_outcomes)
        );
        runner.run_to_completion().await.unwrap();
        assert!(runner.build_debrief().mistakes.is_empty());

        let bundle_path = join_path(&runner.temp_directory, "drill");
        run_quorate(&["verify", &bundle_path]).expect_output(0, "is intact");
        run_quorate(&["diagnose", &bundle_path]).expect_output(2, "from a drill");
    });
}

#[test]
fn generates_drill_deterministically_from_seed() {
    let build_drill = |seed| {
        let (script, simulation) = DrillScenario::load_scenario("forced-node")
            .unwrap()
            .instantiate_drill(seed, &systems::list_simulated_systems())
            .unwrap();
        (
            script.briefing,
            simulation.hosts.machines[0].address.clone(),
            simulation.count_write_outcomes().acknowledged_count,
        )
    };
    assert_eq!(build_drill(1), build_drill(1));
    let other_drills: Vec<_> = (2..8).map(build_drill).collect();
    assert!(
        other_drills.iter().any(|drill| drill.0 != build_drill(1).0)
            && other_drills.iter().any(|drill| drill.1 != build_drill(1).1)
            && other_drills.iter().any(|drill| drill.2 != build_drill(1).2)
    );
}

#[test]
fn prints_answer_and_injects_in_guide() {
    let guide_output = run_quorate(&["drill", "firewall-6x", "--guide", "--seed", "3"])
        .expect_output(0, "The initial verdict is `split-brain`");
    assert!(
        guide_output.stdout.contains("1m00s: Network team")
            && guide_output.stdout.contains("--seed 3")
            && !guide_output.stdout.contains("{{")
    );
}

#[test]
fn reports_scenario_error_with_line_number() {
    let (temp_directory, source) = (create_temp_directory(), BUILT_IN_DRILLS[0].1);
    for (original_text, replacement_text, expected_hint) in [
        ("force a", "forse a", "did you mean `force`?"),
        ("cut a / b c", "cut a / b x", "there is no node `x`"),
        ("wait 4m", "wait soon", "write `90s` or `4m`"),
        ("hints:", "hint:", "did you mean `hints`?"),
        ("opensearch 2.19.1", "opensearch 9", "cannot be simulated"),
        ("keep: b", "keep: z", "there is no node `z`"),
        ("{{ a }} has the newest", "{{ q }} has the newest", "there is no `q`"),
    ] {
        let (scenario_path, line_number) = (
            join_path(&temp_directory, "mine.yaml"),
            source.lines().position(|line| line.contains(original_text)).unwrap() + 1,
        );
        std::fs::write(&scenario_path, source.replace(original_text, replacement_text)).unwrap();
        run_quorate(&["drill", &scenario_path, "--guide"])
            .expect_output(64, &format!("{scenario_path}:{line_number}:"))
            .expect_output(64, expected_hint);
    }
}
