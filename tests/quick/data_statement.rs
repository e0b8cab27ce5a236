//! The data statement and the outcome that follows from it, in drills.

use crate::support::{
    drill_runner::{DrillRunner, block_on},
    join_path, run_quorate,
};
use quorate::{
    engine::{
        incident::{DataStatement, Job, JobKind, UserCommand},
        runbook::Runbook,
    },
    model::{
        action::ActionKind,
        address::Address,
        event::{IncidentOutcome, JournalEvent, OutstandingItem},
        records::{RecordOperationResult, RestoreTotals, SalvageSummary},
    },
    simulator::{DrillOperation, DrillScenario},
};
use serde_json::Value;
use std::fs;

fn is_closing_task(job: &Job) -> bool {
    matches!(job.kind, JobKind::Close(_))
}

fn build_statement(runner: &DrillRunner) -> DataStatement {
    runner.driver.session.get_evaluator().unwrap().build_data_statement()
}

/// Routes the clients to the first loser for 10 seconds, and returns its address.
async fn write_to_loser(runner: &mut DrillRunner) -> Address {
    let loser_address = runner.driver.session.incident.list_losers().next().unwrap().clone();
    runner.drill.transport.with_simulation(|simulation| {
        let host_index = simulation
            .hosts
            .list_host_indices()
            .find(|&host_index| simulation.hosts.machines[host_index].address == loser_address)
            .unwrap();
        simulation.hosts.machines[host_index].is_drained = false;
        simulation.apply_operation(&DrillOperation::RouteClients(vec![host_index]));
    });
    runner.advance_time(10).await;
    loser_address
}

async fn run_until_closing_task(scenario_name: &str) -> (DrillRunner, DataStatement) {
    let mut runner = DrillRunner::from_scenario_name(scenario_name, 1).await;
    let permitting_inject = runner.drill.script.injects.iter().find(|inject| inject.permitted_action.is_some());
    runner.advance_time(permitting_inject.map_or(0, |inject| inject.offset_seconds)).await;
    runner.run_until(is_closing_task).await.unwrap();
    let statement = build_statement(&runner);
    (runner, statement)
}

/// Closes the incident, and returns its JSON report and its Markdown report.
async fn close_incident(mut runner: DrillRunner) -> (Value, String) {
    runner.submit_command(UserCommand::Confirm(runner.get_current_job().id)).await.unwrap();
    let (drill_directory, report_path) =
        (join_path(&runner.temp_directory, "drill"), join_path(&runner.temp_directory, "report.md"));
    run_quorate(&["report", &drill_directory, "-o", &report_path]).expect_output(0, "Wrote");
    let json_report = run_quorate(&["report", &drill_directory, "--json"]).parse_json();
    for salvage in json_report["data_statement"]["salvages"].as_array().unwrap() {
        let records = fs::read_to_string(salvage["records_file"].as_str().unwrap()).unwrap();
        assert!(records.lines().count() as u64 >= salvage["waiting"].as_u64().unwrap());
    }
    (json_report, fs::read_to_string(report_path).unwrap())
}

#[test]
fn closes_as_data_outstanding_with_unaccepted_conflict() {
    block_on(async {
        let (runner, statement) = run_until_closing_task("forced-node").await;
        let counts = &runner.driver.session.incident.salvages[0].counts;
        assert_eq!(
            (statement.totals.restored_count, statement.totals.pending_count),
            (counts.restorable_count, counts.review_count)
        );
        assert_eq!(statement.list_unaccepted_items(), [OutstandingItem::PendingReview { record_count: 2 }]);
        let (json_report, report) = close_incident(runner).await;
        assert_eq!(json_report["outcome"], "data-outstanding");
        assert_eq!(json_report["data_statement"]["waiting"], 2);
        assert!(report.contains("**Outcome:** service restored, data outstanding"), "{report}");
        assert!(report.contains("Do not remove salvage/") && !report.contains("Remove when"), "{report}");
    });
}

#[test]
fn requires_reason_and_exact_item_for_acceptance_and_records_operator() {
    block_on(async {
        let (mut runner, _) = run_until_closing_task("forced-node").await;
        let job_id = runner.get_current_job().id;
        let build_command = |record_count, reason: &str| UserCommand::AcceptData {
            job: job_id,
            item: OutstandingItem::PendingReview { record_count },
            reason: reason.into(),
        };
        assert!(runner.submit_command(build_command(2, " ")).await.is_err());
        assert!(runner.submit_command(build_command(1000, "everything")).await.is_err());
        runner.submit_command(build_command(2, "stock is recounted nightly")).await.unwrap();
        let (json_report, report) = close_incident(runner).await;
        let acceptance = &json_report["data_statement"]["accepted"][0];
        assert_eq!(json_report["outcome"], "recovered");
        assert_eq!(acceptance["reason"], "stock is recounted nightly");
        assert!(!acceptance["operator"].as_str().unwrap().is_empty());
        assert!(report.contains("accepted 2 records waiting for a decision: stock is recounted"), "{report}");
    });
}

#[test]
fn cancels_acceptance_when_restore_runs_again() {
    block_on(async {
        let (mut runner, _) = run_until_closing_task("forced-node").await;
        let (job_id, item) = (runner.get_current_job().id, OutstandingItem::PendingReview { record_count: 2 });
        runner
            .submit_command(UserCommand::AcceptData { job: job_id, item: item.clone(), reason: "known".into() })
            .await
            .unwrap();
        assert_eq!(build_statement(&runner).list_unaccepted_items(), []);
        let session = &mut runner.driver.session;
        let (directory_name, outcome) = session.incident.restores.clone().into_iter().next().unwrap();
        let report = RecordOperationResult::Restored { directory_name, totals: outcome };
        session.record_annotation(JournalEvent::RecordOperationFinished { job: None, report });
        assert_eq!(build_statement(&runner).list_unaccepted_items(), [item]);
    });
}

#[test]
fn counts_each_record_once_when_loser_is_salvaged_twice() {
    block_on(async {
        let (mut runner, statement) = run_until_closing_task("forced-node").await;
        let session = &mut runner.driver.session;
        let summary = SalvageSummary {
            directory_name: "second".into(),
            incomplete_reasons: vec!["the winner accepted writes".into()],
            ..session.incident.salvages[0].clone()
        };
        let totals = RestoreTotals { already_present_count: summary.counts.restorable_count, ..Default::default() };
        for report in [
            RecordOperationResult::Salvaged(summary.into()),
            RecordOperationResult::Restored { directory_name: "second".into(), totals },
        ] {
            session.record_annotation(JournalEvent::RecordOperationFinished { job: None, report });
        }
        let later_statement = build_statement(&runner);
        assert_eq!((later_statement.salvages.len(), later_statement.totals), (2, statement.totals));
    });
}

#[test]
fn reports_writes_to_leading_loser_while_heal_is_only_displayed() {
    block_on(async {
        let system = &quorate::systems::find_system("etcd").unwrap().adapter;
        let heal_task = "### Heal\n\n```action\nkind: heal\nuntil:\n  - attest: Done\n```\n\n";
        let source = system.expand_runbook();
        let step_offset = source.find("## Stop the losers").unwrap();
        let insert_offset = step_offset + source[step_offset..].find("### ").unwrap();
        let source = [&source[..insert_offset], heal_task, &source[insert_offset..]].concat();
        let runbook = Runbook::parse_unchecked_source("early-heal", &source, &[system]).unwrap();
        let scenario = DrillScenario::load_scenario("etcd-forced").unwrap();
        let mut runner = DrillRunner::start_drill(&scenario, 1, Some(runbook)).await;
        runner.run_until(|job| job.title == "Heal").await.unwrap();
        let job = runner.get_current_job().id;
        runner.submit_command(UserCommand::Override { job, reason: "the link is needed".into() }).await.unwrap();
        assert!(runner.get_current_job().blockers.is_empty() && build_statement(&runner).unsalvaged_nodes.is_empty());
        let loser_address = write_to_loser(&mut runner).await;
        let statement = build_statement(&runner);
        assert!(matches!(&statement.unsalvaged_nodes[..], [node] if node.address == loser_address), "{statement:?}");
    });
}

#[test]
fn reports_writes_after_salvage_with_quarantine_directory() {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name("etcd-forced", 1).await;
        runner
            .run_until(|job| matches!(&job.kind, JobKind::Action(target) if target.kind == ActionKind::Stop))
            .await
            .unwrap();
        assert!(build_statement(&runner).unsalvaged_nodes.is_empty());
        let loser_address = write_to_loser(&mut runner).await;
        runner.run_until(is_closing_task).await.unwrap();
        let statement = build_statement(&runner);
        let [node] = statement.unsalvaged_nodes.as_slice() else { panic!("{statement:?}") };
        assert_eq!((&node.address, node.reason.as_str()), (&loser_address, "its data changed after its salvage"));
        assert!(node.locations.iter().any(|location| location.contains("quorate-aside-")), "{node:?}");
        let (json_report, report) = close_incident(runner).await;
        assert_eq!(json_report["outcome"], "data-outstanding");
        assert_eq!(report.matches("Do not remove, since it may hold the only copy").count(), node.locations.len());
    });
}

#[test]
fn keeps_restarted_etcd_member_that_had_no_quorum() {
    block_on(async {
        let (runner, statement) = run_until_closing_task("etcd-forced").await;
        let timeline = runner.format_timeline();
        assert!(timeline.contains("again, with its data") && !timeline.contains("Write off"), "{timeline}");
        assert!(statement.unsalvaged_nodes.is_empty(), "{statement:?}");
    });
}

#[test]
fn reports_decommissioned_node_as_outstanding() {
    block_on(async {
        let (mut runner, statement) = run_until_closing_task("lost-zone").await;
        assert!(statement.unsalvaged_nodes.iter().any(|node| node.reason.contains("written off")), "{statement:?}");
        runner.submit_command(UserCommand::Confirm(runner.get_current_job().id)).await.unwrap();
        assert_eq!(runner.build_debrief().outcome, Some(IncidentOutcome::DataOutstanding));
    });
}
