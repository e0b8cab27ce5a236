//! Tests the runbook's reconfigs on simulated sets that have an arbiter and no cluster-wide default write concern.

use crate::support::drill_runner::{DrillRunner, block_on};
use quorate::{
    engine::incident::{ChoiceValue, JobKind, UserCommand},
    simulator::DrillScenario,
};
use serde_json::{Value, json};

async fn start_incident(nodes: &str, fault_steps: &str) -> DrillRunner {
    let yaml = format!(
        "title: t\nsystem: mongodb\nversion: 8.0.4\nbriefing: b\nanswer: a\nnodes: [{nodes}]\n\
         settings: {{ default_write_concern: implicit }}\nfault: [{fault_steps}, wait 50s]\n"
    );
    DrillRunner::start_drill(&DrillScenario::parse_yaml("arbiter", "arbiter", &yaml).unwrap(), 1, None).await
}

/// Follows the runbook to the choice with `title`, and selects the candidate for which `predicate` holds.
async fn select_candidate(runner: &mut DrillRunner, title: &str, predicate: impl Fn(&ChoiceValue, bool) -> bool) {
    runner.run_until(|job| job.title == title).await.unwrap();
    let job = runner.get_current_job();
    let JobKind::Choice { candidates, .. } = job.kind else { panic!("{}", runner.format_timeline()) };
    let candidate = candidates.into_iter().find(|candidate| predicate(&candidate.value, candidate.is_recommended));
    let command = UserCommand::Choose { job: job.id, value: candidate.unwrap().value, reason: "test".into() };
    runner.submit_command(command).await.unwrap();
}

async fn declare_voters_gone(runner: &mut DrillRunner) {
    select_candidate(runner, "Can the voters come back?", |value, _| *value == ChoiceValue::Option("gone".into()))
        .await;
}

/// Completes the incident. Returns the primary's `[votes, priority]` for each member by id, and its default `w`.
async fn finish_incident(runner: &mut DrillRunner) -> (Value, Value) {
    runner.run_to_completion().await.unwrap();
    let debrief = runner.build_debrief();
    assert_eq!(debrief.write_outcomes.lost_count, debrief.initial_lost_count, "{}", runner.format_timeline());
    let nodes = &runner.driver.session.get_diagnosis().unwrap().nodes;
    let facts = &nodes.iter().find(|node| node.is_self_reported_leader()).unwrap().profile.facts;
    let mut members = facts["config"]["members"].as_array().unwrap().clone();
    members.sort_by_key(|member| member["_id"].as_i64());
    (
        members.iter().map(|member| json!([member["votes"], member["priority"]])).collect(),
        facts["default_write_concern"].clone(),
    )
}

#[test]
fn forces_config_with_reachable_arbiter_and_restores_priority_after_vote() {
    block_on(async {
        let nodes = "{ id: a }, { id: b }, { id: c }, { id: d, role: arbiter }";
        let mut runner = start_incident(nodes, "cut b / a c d, wait 30s, destroy c").await;
        declare_voters_gone(&mut runner).await;
        assert_eq!(finish_incident(&mut runner).await, (json!([[1, 1.0], [1, 1.0], [1, 0.0]]), json!(1)));
        let timeline = runner.format_timeline();
        assert!(timeline.contains("its priority back") && !timeline.contains("cluster-wide"), "{timeline}");
    });
}

#[test]
fn asks_for_replacement_if_survivor_reaches_no_arbiter() {
    block_on(async {
        let mut runner = start_incident("{ id: a }, { id: b }, { id: c, role: arbiter }", "destroy b, destroy c").await;
        declare_voters_gone(&mut runner).await;
        runner.run_until(|job| job.title == "Start a replacement arbiter").await.unwrap();
        let command = UserCommand::Answer { job: runner.get_current_job().id, text: "spare:27018".into() };
        runner.submit_command(command).await.unwrap();
        let job_description = format!("{:?}", runner.get_current_job()).replace(['\\', '"', ' '], "");
        assert!(job_description.contains("{_id:3,host:spare:27018,arbiterOnly:true"), "{job_description}");
    });
}

#[test]
fn sets_default_write_concern_before_readmitting_arbiter() {
    block_on(async {
        let nodes = "{ id: a }, { id: b }, { id: c, role: arbiter }";
        let mut runner = start_incident(nodes, "cut a / b c, wait 50s, initiate a").await;
        select_candidate(&mut runner, "Which side is kept?", |_, is_recommended| !is_recommended).await;
        assert_eq!(finish_incident(&mut runner).await, (json!([[1, 1.0], [1, 1.0], [1, 0.0]]), json!(1)));
    });
}
