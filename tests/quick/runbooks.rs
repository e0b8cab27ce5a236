//! Tests `runbook check`, and that no runbook can disable the safety rules.

use crate::support::{
    create_temp_directory,
    drill_runner::{DrillRunner, block_on},
    join_path, run_quorate,
};
use quorate::{
    engine::{
        incident::{Job, JobKind, UserCommand, timeline::TimelineCategory},
        runbook::Runbook,
    },
    model::{diagnosis::Verdict, event::IncidentOutcome},
    simulator::{DrillOperation, DrillScenario},
    systems,
};
use strum::VariantArray;

/// Returns a runbook in which the path for every verdict is a single step that contains `tasks`.
pub fn format_runbook(tasks: &str) -> String {
    let paths: String = Verdict::VARIANTS.iter().map(|verdict| format!("  {verdict}: [Only]\n")).collect();
    format!(
        "---\nname: mine\nsystem: elasticsearch\npaths:\n{paths}---\n\n## The only step\n\n```step\nlabel: Only\n```\n\n{tasks}"
    )
}

pub const CHOOSE_SIDE_TASK: &str = "### Choose\n```choice\nof: sides\n```\n";
const STOP_LOSERS_TASK: &str =
    "### Stop {{ node.name }}\n```action\nkind: stop\neach: losers\nrun: kill {{ node.facts.pid }}\n```\n";

fn format_unsafe_action(kind: &str, node_group: &str) -> String {
    let node_group = if node_group.is_empty() { String::new() } else { format!("each: {node_group}\n") };
    format!("### Reckless\n```action\nkind: {kind}\n{node_group}local: echo\nuntil:\n  - attest: Done\n```\n")
}

#[test]
fn accepts_built_in_runbook_and_documented_example() {
    let (temp_directory, manual_text) = (create_temp_directory(), include_str!("../../docs/runbooks.md"));
    let runbook_path = join_path(&temp_directory, "mine.md");
    let example = manual_text.split("````markdown\n").nth(1).unwrap().split("````").next().unwrap();
    for text in [
        run_quorate(&["runbook", "show", "elasticsearch"]).stdout,
        format!("\u{feff}{}", example.replace('\n', "\r\n")),
    ] {
        std::fs::write(&runbook_path, text).unwrap();
        run_quorate(&["runbook", "check", &runbook_path]).expect_output(0, "is fine");
    }
}

#[test]
fn reports_each_error_with_file_line_and_hint() {
    let (temp_directory, valid_source) =
        (create_temp_directory(), format_runbook(&format!("{CHOOSE_SIDE_TASK}{STOP_LOSERS_TASK}")));
    for (original_text, replacement_text, expected_hint) in [
        ("kind: stop", "kind: stpo", "did you mean `stop`?"),
        ("each: losers", "eahc: losers", "did you mean `each`?"),
        ("```action", "```acton", "did you mean `action`?"),
        ("node.facts.pid", "node.facts.pdi", "did you mean `pid`?"),
        ("{{ node.name }}", "{{ node.name | uper }}", "unknown filter"),
        ("{{ node.name }}", "{{ node.name }", "syntax error"),
        ("kill {{ node.facts.pid }}", "rm -rf {{ node.facts.data_dirs }}", "only ever moved"),
        ("kill {{ node.facts.pid }}", "echo \"{{ node.name }}\"", "remove the quotes"),
        ("kill {{ node.facts.pid }}", "{{ node.facts.home }}/stop", "put quotes around"),
        ("healthy: [Only]", "healthy: [Olny]", "did you mean `Only`?"),
        ("system: elasticsearch", "system: elasticserch", "did you mean `elasticsearch`?"),
    ] {
        let (runbook_path, line_number) = (
            join_path(&temp_directory, "mine.md"),
            valid_source.lines().position(|line| line.contains(original_text)).unwrap() + 1,
        );
        std::fs::write(&runbook_path, valid_source.replace(original_text, replacement_text)).unwrap();
        run_quorate(&["runbook", "check", &runbook_path])
            .expect_output(65, &format!("{runbook_path}:{line_number}:"))
            .expect_output(65, expected_hint);
    }
}

#[test]
fn rejects_runbook_that_cannot_be_executed() {
    for (source, expected_message) in [
        (format_runbook(STOP_LOSERS_TASK), "there are no losers yet"),
        (format_runbook("### Hidden\n- first\n  ```action\n  kind: heal\n  ```\n"), "inside a list"),
        (format_runbook(&format_unsafe_action("fence", "")), "this fence has no undo"),
        (format_runbook(&format_unsafe_action("set-aside", "")), "needs nodes to act on"),
        (format_runbook("### T\n```action\nkind: heal\nlocal: echo\n```\n"), "this action has no completion check"),
        (format_runbook(CHOOSE_SIDE_TASK).replace("  diverged: [Only]\n", ""), "there is no path for `diverged`"),
        ("# Just prose".into(), "there is no front matter"),
    ] {
        let error =
            Runbook::parse_checked_source("mine.md", &source, &systems::list_adapters()).err().unwrap().to_string();
        assert!(error.contains(expected_message), "{error}");
    }
}

async fn run_until_unsafe_action(scenario_name: &str, tasks: &str) -> DrillRunner {
    let runbook =
        Runbook::parse_unchecked_source("mine.md", &format_runbook(tasks), &systems::list_adapters()).unwrap();
    let mut runner =
        DrillRunner::start_drill(&DrillScenario::load_scenario(scenario_name).unwrap(), 1, Some(runbook)).await;
    runner.run_until(|job| job.title == "Reckless").await.unwrap();
    runner
}

fn list_blocker_rules(job: &Job) -> Vec<serde_json::Value> {
    job.blockers.iter().map(|blocker| serde_json::to_value(blocker.rule).unwrap()).collect()
}

#[test]
fn blocks_unsafe_runbook_actions() {
    let voters_choice_task = "### Gone?\n```choice\nname: voters\noptions: { gone: gone, returning: returning }\n```\n";
    for (scenario_name, tasks, expected_rules) in [
        ("forced-node", format_unsafe_action("heal", ""), vec!["rival-running"]),
        ("forced-node", format!("{CHOOSE_SIDE_TASK}{}", format_unsafe_action("heal", "")), vec!["rival-running"]),
        ("forced-node", format_unsafe_action("stop", "nodes"), vec!["rival-running"]),
        (
            "forced-node",
            format!("{CHOOSE_SIDE_TASK}{}", format_unsafe_action("set-aside", "losers")),
            vec!["not-stopped", "not-saved"],
        ),
        (
            "forced-node",
            format!("{CHOOSE_SIDE_TASK}{STOP_LOSERS_TASK}{}", format_unsafe_action("set-aside", "losers")),
            vec!["not-saved"],
        ),
        (
            "forced-node",
            format!("{CHOOSE_SIDE_TASK}{STOP_LOSERS_TASK}{}", format_unsafe_action("start", "losers")),
            vec!["old-data"],
        ),
        ("firewall", format_unsafe_action("set-aside", "outsiders"), vec!["not-a-loser", "not-stopped", "not-saved"]),
        (
            "firewall",
            format!("{voters_choice_task}{}", format_unsafe_action("force-quorum", "outsiders")),
            vec!["survivor", "not-stopped", "voters-at-large"],
        ),
    ] {
        block_on(async {
            let mut runner = run_until_unsafe_action(scenario_name, &tasks).await;
            let job = runner.get_current_job();
            assert_eq!(list_blocker_rules(&job), expected_rules, "{tasks}");
            assert!(job.get_command().is_none());
            assert!(runner.submit_command(UserCommand::Confirm(job.id)).await.is_err());
            assert!(
                runner
                    .submit_command(UserCommand::Run { job: job.id, user_input: job.confirmation_text })
                    .await
                    .is_err()
            );
        });
    }
}

#[test]
fn requires_override_reason_and_never_closes_split_as_recovered() {
    block_on(async {
        let mut runner = run_until_unsafe_action("forced-node", &format_unsafe_action("heal", "")).await;
        let job = runner.get_current_job().id;
        assert!(runner.submit_command(UserCommand::Override { job, reason: " ".into() }).await.is_err());
        runner.submit_command(UserCommand::Override { job, reason: "I know better".into() }).await.unwrap();
        runner.run_until(|job| matches!(job.kind, JobKind::Close(_))).await.unwrap();
        let job = runner.get_current_job().id;
        assert!(runner.submit_command(UserCommand::Confirm(job)).await.is_err());
        runner.submit_command(UserCommand::Override { job, reason: "tired".into() }).await.unwrap();
        let incident = &runner.driver.session.incident;
        assert!(
            incident
                .timeline
                .iter()
                .any(|entry| entry.category == TimelineCategory::Overridden && entry.text.contains("I know better"))
        );
        assert_eq!((incident.outcome, runner.build_debrief().mistakes.len()), (Some(IncidentOutcome::Unverified), 2));
    });
}

#[test]
fn blocks_progress_when_supervisor_restarts_loser() {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name("forced-node", 1).await;
        runner.run_until(|job| job.title.starts_with("Set the data")).await.unwrap();
        assert!(runner.get_current_job().can_run());
        runner.apply_manual_operations(&[DrillOperation::Start(0), DrillOperation::Wait(15)]).await;
        assert_eq!(list_blocker_rules(&runner.get_current_job()), ["not-stopped", "not-saved"]);
    });
}

#[test]
fn blocks_rejoin_on_unplanned_quorum_loss() {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name("forced-node", 1).await;
        runner.run_until(|job| job.title.starts_with("Start ") && job.title.ends_with("empty")).await.unwrap();
        runner.apply_manual_operations(&[DrillOperation::Stop(2), DrillOperation::Wait(10)]).await;
        assert_eq!(list_blocker_rules(&runner.get_current_job()), ["no-winner"]);
    });
}

#[test]
fn switches_path_only_on_more_severe_verdict() {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name("firewall", 1).await;
        runner.apply_manual_operations(&[DrillOperation::Heal, DrillOperation::Wait(20)]).await;
        assert_eq!(
            (runner.get_verdict(), runner.driver.session.incident.path),
            (Verdict::Healthy, Some(Verdict::Partitioned))
        );
        runner.apply_manual_operations(&[DrillOperation::NodeOperation("force", 0), DrillOperation::Wait(20)]).await;
        assert_eq!(runner.driver.session.incident.path, Some(Verdict::SplitBrain));
    });
}

#[test]
fn accepts_all_built_in_runbooks() {
    for system in systems::list_adapters() {
        run_quorate(&["runbook", "check", system.spec.name]).expect_output(0, "is fine");
    }
}

#[test]
fn reports_in_strict_check_what_run_tolerates() {
    let format_task = |fields: &str| format!("### T\n```action\nkind: other\neach: nodes\n{fields}\n```\n");
    for (fields, expected_message) in [
        ("name: start\nuntil: [{ attest: Done }]", "kind: start-existing"),
        ("run: systemctl start es\nuntil: [{ attest: Done }]", "kind: start-existing"),
        ("http: POST /_cluster/voting_config_exclusions\nuntil: [{ attest: Done }]", "kind: change-membership"),
        ("name: detach\nuntil: [{ attest: Done }]", "kind: change-membership-offline"),
        ("until: [{ host: iptables -S | grep -c X, prints: '0', says: Gone }]", "`grep -c` exits 1"),
    ] {
        let source = format_runbook(&format_task(fields));
        assert!(Runbook::parse_checked_source("mine.md", &source, &systems::list_adapters()).is_ok(), "{fields}");
        let diagnostics =
            Runbook::parse_linted_source("mine.md", &source, &systems::list_adapters()).err().unwrap().to_string();
        assert!(diagnostics.contains(expected_message), "{diagnostics}");
    }
}
