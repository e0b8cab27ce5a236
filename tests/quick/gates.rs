//! Tests that checks and conditions fail closed, and that action and fence states are reported accurately.

use crate::{
    mock::{MockPort, start_three_nodes},
    runbooks::format_runbook,
    screen::{spawn_quorate, start_split_cluster},
    support::{create_temp_directory, join_path},
};
use quorate::{
    app::{
        cluster_file::ClusterFile,
        connection::{ClusterConnection, IncidentConfig},
        session::{IncidentSession, SessionDriver, SessionOptions},
    },
    engine::{
        incident::{CheckState, FenceState, Job, JobKind, JobPhase, UserCommand},
        runbook::Runbook,
    },
    model::request::UtcTime,
    systems,
    transport::LiveTransport,
};
use std::{fs, sync::Arc, time::Duration};

/// An incident on mock nodes. Its commands run as real local processes.
struct GateFixture {
    driver: SessionDriver,
    temp_directory: tempfile::TempDir,
    _ports: [MockPort; 3],
}

impl GateFixture {
    /// `commands` is the body of the cluster file's `[commands]` table.
    fn new(tasks: &str, commands: &str) -> Self {
        Self::from_ports(start_split_cluster(), tasks, commands)
    }

    fn from_ports(ports: [MockPort; 3], tasks: &str, commands: &str) -> Self {
        let temp_directory = create_temp_directory();
        let cluster_path = temp_directory.path().join("quorate.toml");
        let cluster_toml = format!("[commands]\n{commands}\n[[nodes]]\nname = 'a'\nurl = '{}'", ports[0].get_url());
        fs::write(&cluster_path, cluster_toml).unwrap();
        let config = IncidentConfig {
            cluster_file: Some(ClusterFile::read_from_path(&cluster_path).unwrap()),
            can_execute: true,
            ..IncidentConfig::default()
        };
        let connection = ClusterConnection {
            transport: Arc::new(LiveTransport::new(Default::default())),
            ..ClusterConnection::from_replay_time(UtcTime::default())
        };
        let options = SessionOptions {
            targets: Vec::new(),
            cluster_file_path: None,
            poll_timeout: Duration::from_secs(20),
            drill_metadata: None,
        };
        let runbook =
            Runbook::parse_unchecked_source("test.md", &format_runbook(tasks), &systems::list_adapters()).unwrap();
        let session = IncidentSession::create_incident(
            &temp_directory.path().join("bundle"),
            options,
            runbook,
            config,
            connection,
        )
        .unwrap();
        Self { driver: SessionDriver::new(session), temp_directory, _ports: ports }
    }

    async fn wait_until(&mut self, predicate: impl Fn(&Job) -> bool) -> Job {
        for _ in 0..500 {
            if let Some(job) = self.driver.session.current_job.as_ref().filter(|job| predicate(job)) {
                return job.clone();
            }
            self.driver.process_next_result().await;
        }
        panic!("no job matched the predicate in 500 results; last job: {:?}", self.driver.session.current_job);
    }

    async fn wait_for_check_results(&mut self) -> Job {
        self.wait_until(|job| job.checks.iter().all(|check| check.state != CheckState::Pending)).await
    }

    fn read_journal(&self) -> String {
        fs::read_to_string(self.temp_directory.path().join("bundle/journal.jsonl")).unwrap()
    }
}

fn format_host_gate(timeout: &str) -> String {
    format!(
        "### Gate\n```gate\neach: nodes\nchecks: [{{ name: probe, prints: '0', says: Zero, timeout: {timeout} }}]\n```\n"
    )
}

#[tokio::test]
async fn requires_zero_exit_status_and_expected_output_for_host_check() {
    for (script, expected_prefix) in [
        ("echo 0", "Observed"),
        ("echo 1", "Unmet(\"1\")"),
        ("echo 0; exit 1", "CheckFailed(\"exit status 1: 0"),
        ("no-such-tool -S | grep -c QUORATE", "CheckFailed(\"exit status 1: sh: "),
        ("/dev/null", "CheckFailed(\"exit status 126"),
        ("echo systemctl start node; echo 0", "CheckFailed(\"its command starts a node"),
    ] {
        let mut fixture = GateFixture::new(&format_host_gate("1m"), &format!("probe = {{ local = '{script}' }}"));
        let job = fixture.wait_for_check_results().await;
        let state = format!("{:?}", job.checks[0].state);
        assert!(state.starts_with(expected_prefix), "{script}: {state}");
        assert_eq!(
            fixture.driver.handle_command(&UserCommand::Confirm(job.id)).is_ok(),
            script == "echo 0",
            "{script}"
        );
    }
}

#[tokio::test]
async fn kills_process_group_of_timed_out_check_and_allows_override() {
    let temp_directory = create_temp_directory();
    let lock_path = join_path(&temp_directory, "lock");
    // A grandchild process holds the lock until it exits.
    let commands = format!("probe = {{ local = 'flock {lock_path} sleep 600 & wait' }}");
    let mut fixture = GateFixture::new(&format_host_gate("2s"), &commands);
    let job = fixture.wait_for_check_results().await;
    assert_eq!(job.checks[0].state, CheckState::CheckFailed("timed out after 2.0 s".into()));
    assert!(job.checks[0].manual_check.is_some());
    assert!(std::process::Command::new("flock").args(["-w", "60", &lock_path, "true"]).status().unwrap().success());
    fixture.driver.handle_command(&UserCommand::Override { job: job.id, reason: "checked by hand".into() }).unwrap();
}

#[tokio::test]
async fn allows_operator_to_stop_waiting_for_action() {
    let temp_directory = create_temp_directory();
    let directory_path = temp_directory.path().display();
    let task = format!(
        "### Hang\n```action\nkind: other\nlocal: while [ -d {directory_path} ]; do sleep 0.1; done\nuntil: [{{ attest: Done }}]\n```\n"
    );
    let mut fixture = GateFixture::new(&task, "");
    let job = fixture.wait_until(Job::can_run).await;
    fixture.driver.handle_command(&UserCommand::Run { job: job.id, user_input: job.confirmation_text }).unwrap();
    fixture.wait_until(|job| job.phase == JobPhase::Running).await;
    assert!(fixture.driver.handle_command(&UserCommand::Confirm(job.id)).is_err());
    fixture.driver.handle_command(&UserCommand::StopWaiting { job: job.id, reason: "it hangs".into() }).unwrap();
    assert_eq!(fixture.driver.session.current_job.as_ref().unwrap().phase, JobPhase::OutcomeUnknown);
    assert!(fixture.read_journal().contains("outcome-unknown"));
    fixture.driver.handle_command(&UserCommand::Confirm(job.id)).unwrap();
}

const FENCE_TASKS: &str =
    "### Fence\n```action\nkind: fence\nname: pause\nkeeps: x\nuntil: [{ attest: Done }]\n```\n### Next\nText.\n";

#[tokio::test]
async fn confirms_fence_only_when_checks_pass() {
    for (is_overridden, expected_state) in [(false, FenceState::Confirmed), (true, FenceState::Unconfirmed)] {
        let mut fixture =
            GateFixture::new(FENCE_TASKS, "pause = { local = 'echo up' }\npause-undo = { local = 'echo down' }");
        let job_id = fixture.wait_until(Job::can_run).await.id;
        assert_eq!(fixture.driver.session.incident.format_fence_counts(), ["1 may be up"]);
        let command = if is_overridden {
            UserCommand::Override { job: job_id, reason: "unsure".into() }
        } else {
            UserCommand::Confirm(job_id)
        };
        fixture.driver.handle_command(&command).unwrap();
        let fences = fixture.driver.session.incident.list_fences_by_state(expected_state);
        assert_eq!(fences.map(|fence| fence.undo_command.as_str()).collect::<Vec<_>>(), ["echo down"]);
    }
}

#[tokio::test]
async fn displays_commands_unmasked_and_journals_them_masked() {
    let command = "true --tags Key=maintenance,Value=on --key=/etc/client.key --token $TOKEN --password hunter2";
    let mut fixture = GateFixture::new(
        FENCE_TASKS,
        &format!("pause = {{ local = '{command}' }}\npause-undo = {{ local = '{command}' }}"),
    );
    let job = fixture.wait_until(Job::can_run).await;
    assert_eq!(job.get_command().unwrap().unwrap().text, command);
    fixture.driver.handle_command(&UserCommand::Run { job: job.id, user_input: job.confirmation_text }).unwrap();
    fixture.wait_until(|job| matches!(job.phase, JobPhase::Finished { .. })).await;
    fixture.driver.handle_command(&UserCommand::Confirm(job.id)).unwrap();
    let session = &fixture.driver.session;
    let (fence_index, fence) = session.incident.list_open_fences().next().unwrap();
    assert_eq!(session.get_fence_undo_command(fence_index, fence).unwrap(), command);
    let journal = fixture.read_journal();
    assert!(journal.contains("--password") && !journal.contains("hunter2"), "{journal}");
}

#[tokio::test]
async fn shows_task_and_fails_gate_on_undefined_name() {
    for condition in [
        "misspelt",
        "node.facts.misspelt",
        "incident.answers.misspelt",
        "nodes | selectattr('misspelt') | list",
        "nodes[0].misspelt",
        "vars.misspelt",
    ] {
        let task = format!(
            "### Gate\n```gate\neach: nodes\nwhen: \"{condition}\"\nchecks: [{{ see: \"not ({condition})\", says: X }}]\n```\n"
        );
        let job = GateFixture::new(&task, "").wait_for_check_results().await;
        assert_eq!((job.title.as_str(), job.condition_errors.len()), ("Gate", 1), "{condition}");
        assert!(matches!(job.checks[0].state, CheckState::CheckFailed(_)) && !job.can_confirm(), "{condition}");
        // The keys of `vars` come from the cluster file, which `runbook check` does not read.
        let diagnostics = Runbook::parse_linted_source("test.md", &format_runbook(&task), &systems::list_adapters())
            .err()
            .map(|diagnostics| diagnostics.to_string());
        assert_eq!(
            diagnostics.is_some_and(|text| text.contains("misspelt` here")),
            !condition.starts_with("vars"),
            "{condition}"
        );
    }
}

#[tokio::test]
async fn defines_null_values_unanswered_questions_and_preflight() {
    let condition = "not node.facts.repo_dir and incident.answers.cause != 'x' and preflight is sequence and vars.pod is not defined";
    let checks =
        condition.split(" and ").map(|clause| format!("  - {{ see: \"{clause}\", says: X }}\n")).collect::<String>();
    let tasks = format!("### Gate\n```gate\neach: nodes\nchecks:\n{checks}```\n### Why?\n```ask\nname: cause\n```\n");
    let job = GateFixture::new(&tasks, "").wait_for_check_results().await;
    assert!(job.title == "Gate" && job.is_observed(), "{:?}", job.checks);
}

#[test]
fn shows_failed_action_without_check_mark() {
    let (temp_directory, ports) = (create_temp_directory(), start_split_cluster());
    let (runbook_path, bundle_path) = (join_path(&temp_directory, "test.md"), join_path(&temp_directory, "bundle"));
    let task = "### Fail\n```action\nkind: other\nlocal: exit 3\nuntil: [{ see: nodes, says: Listed }]\n```\n";
    fs::write(&runbook_path, format_runbook(task)).unwrap();
    let mut terminal =
        spawn_quorate(&["run", &ports[0].get_url(), "--runbook", &runbook_path, "--dir", &bundle_path, "--execute"]);
    terminal.wait_for_text("✓ observed");
    terminal.send_keys("x");
    let confirmation_text = terminal
        .wait_until("the prompt", |screen| Some(screen.split_once("Type ")?.1.split_once(" to run")?.0.to_owned()));
    terminal.send_keys(&format!("{confirmation_text}\r"));
    assert!(!terminal.wait_for_text("✗ failed").wait_for_text("· observed").read_screen().contains('✓'));
}

#[tokio::test]
async fn reports_uncertain_survivor_when_a_voter_has_not_loaded_its_state() {
    for is_state_loaded in [true, false] {
        let ports = start_three_nodes("8.19.3", |fence_index, node| {
            node.master_id = None;
            if fence_index == 2 && !is_state_loaded {
                (node.term, node.state_version, node.voter_ids, node.is_state_loaded) = (0, 0, Vec::new(), false);
                (node.index_identity, node.shard, node.dangling_uuid) = (None, None, Some("orders-a"));
            }
        });
        let task = "### Voters\n```choice\nname: voters\noptions: { returning: Back, gone: Gone }\n```\n\
            ### {{ incident.survivor_doubt or 'Certain' }}\n```gate\nchecks: [{ attest: Read }]\n```\n";
        let mut fixture = GateFixture::from_ports(ports, task, "");
        let job = fixture.wait_until(|job| job.title == "Voters").await;
        let JobKind::Choice { candidates, .. } = &job.kind else { panic!("expected a choice: {job:?}") };
        let command = UserCommand::Choose { job: job.id, value: candidates[1].value.clone(), reason: "gone".into() };
        fixture.driver.handle_command(&command).unwrap();
        let title = fixture.wait_until(|job| job.title != "Voters").await.title;
        let uncertainty = "The term and version of c are not reported. Read them from the logs, and compare.";
        assert_eq!(title, if is_state_loaded { "Certain" } else { uncertainty });
    }
}
