//! Each safety rule, in a state where it blocks and in one where it does not.

use crate::{
    runbooks::{CHOOSE_SIDE_TASK, format_runbook},
    support::drill_runner::{DrillRunner, block_on},
};
use quorate::{
    engine::{
        incident::{JobKind, UserCommand},
        runbook::Runbook,
    },
    model::{
        event::{CompletionEffect, JobCompletion, JobId, JournalEvent, OperatorDecision, Survivor as SurvivorChoice},
        rule::SafetyRule::{self, *},
    },
    simulator::{DrillOperation, DrillScenario},
    systems,
};

const CHOOSE_SURVIVOR_TASK: &str =
    "### Gone?\n```choice\nname: voters\noptions: { gone: gone, returning: returning }\n```\n";
/// In `forced-node`, node 0 is the loser, and nodes 1 and 2 are the winner's quorum.
const QUORUM_LOSS_OPERATIONS: &[DrillOperation] = &[DrillOperation::Stop(2), DrillOperation::Wait(10)];

/// Returns an action task. `fields` holds additional YAML keys in flow style.
fn format_action(title: &str, kind: &str, node_group: &str, fields: &str) -> String {
    let node_group = if node_group.is_empty() { String::new() } else { format!("each: {node_group}, ") };
    format!("### {title}\n```action\n{{ kind: {kind}, {node_group}until: [{{ attest: Done }}], {fields} }}\n```\n")
}

/// Returns one action task for each of `kinds`, on the node group `each`.
fn format_actions(node_group: &str, kinds: &[&str]) -> String {
    kinds.iter().map(|kind| format_action("Step", kind, node_group, "local: echo")).collect()
}

#[derive(Clone)]
struct SafetyCase {
    scenario: &'static str,
    preceding_tasks: String,
    operations: &'static [DrillOperation],
}

impl SafetyCase {
    fn new(scenario: &'static str, preceding_tasks: &str) -> Self {
        Self { scenario, preceding_tasks: preceding_tasks.into(), operations: &[] }
    }

    /// Creates a split-brain case that selects a side, then runs each action of `kinds` on the losers.
    fn from_loser_actions(kinds: &[&str]) -> Self {
        Self::new("forced-node", &format!("{CHOOSE_SIDE_TASK}{}", format_actions("losers", kinds)))
    }

    fn with_operations(&self, operations: &'static [DrillOperation]) -> Self {
        Self { operations, ..self.clone() }
    }

    /// Runs `preceding_tasks`, applies `operations`, and stops at `task`, whose title must be "Guarded".
    async fn run_until_task(&self, task: &str) -> DrillRunner {
        let scenario = match self.scenario.contains('\n') {
            true => DrillScenario::parse_yaml("inline", "inline", self.scenario).unwrap(),
            false => DrillScenario::load_scenario(self.scenario).unwrap(),
        };
        let system = ["etcd", "zk", "mongo"].iter().position(|prefix| self.scenario.starts_with(prefix));
        let system = system.map_or("elasticsearch", |index| ["etcd", "zookeeper", "mongodb"][index]);
        let source = format_runbook(&format!("{}### Inject\nText.\n\n{task}", self.preceding_tasks));
        let runbook = Runbook::parse_unchecked_source(
            "test.md",
            &source.replace("elasticsearch", system),
            &systems::list_adapters(),
        )
        .unwrap();
        let mut runner = DrillRunner::start_drill(&scenario, 1, Some(runbook)).await;
        runner.run_until(|job| job.title == "Inject").await.unwrap();
        runner.apply_manual_operations(self.operations).await;
        runner.run_until(|job| job.title == "Guarded").await.unwrap();
        runner
    }

    #[track_caller]
    fn assert_task_rules(&self, task: &str, expected_rules: &[SafetyRule]) {
        let runner = block_on(self.run_until_task(task));
        let job = runner.get_current_job();
        assert_eq!(list_rules(&runner), expected_rules, "{task}\n{}", runner.format_timeline());
        match &job.kind {
            JobKind::Paste(text) => assert_eq!(text.is_empty(), !expected_rules.is_empty()),
            _ => assert_eq!(
                (job.get_command().is_some(), job.can_run()),
                (expected_rules.is_empty(), expected_rules.is_empty())
            ),
        }
    }

    #[track_caller]
    fn assert_rules(&self, kind: &str, node_group: &str, expected_rules: &[SafetyRule]) {
        self.assert_task_rules(&format_action("Guarded", kind, node_group, "local: echo"), expected_rules);
    }
}

fn list_rules(runner: &DrillRunner) -> Vec<SafetyRule> {
    runner.get_current_job().blockers.iter().map(|blocker| blocker.rule).collect()
}

#[test]
fn blocks_actions_while_competing_history_is_running() {
    let (running_case, stopped_case) = (SafetyCase::from_loser_actions(&[]), SafetyCase::from_loser_actions(&["stop"]));
    for (kind, node_group) in [
        ("heal", ""),
        ("stop", "winners"),
        ("start", "winners"),
        ("start", ""),
        ("start-existing", "winners"),
        ("change-membership", "winners"),
    ] {
        running_case.assert_rules(kind, node_group, &[CompetingHistoryRunning]);
        stopped_case.assert_rules(kind, node_group, &[]);
    }
    running_case.with_operations(QUORUM_LOSS_OPERATIONS).assert_rules("stop", "silent", &[]);
}

#[test]
fn allows_heal_of_diverged_replicas() {
    let scenario = "title: t\nsystem: elasticsearch\nversion: opensearch 2.19.1\nbriefing: b\nanswer: a\n\
        nodes: [{ id: a }, { id: b }, { id: c }]\n\
        fault: [cut a / b c, wait 70s, force a, clients a, wait 4m, heal, detach a, wait 40s]\n";
    SafetyCase::new(scenario, "").assert_rules("heal", "", &[]);
}

#[test]
fn blocks_start_with_data_until_sides_are_fenced() {
    SafetyCase::new("forced-node", "").assert_rules("start-existing", "nodes", &[CompetingHistoryRunning]);
    SafetyCase::from_loser_actions(&["separate"]).assert_rules("start-existing", "winners", &[]);
    // After the heal only the forced member is running, so the diagnosis has no second side.
    let scenario = "etcd-forced";
    let task = format_action("Guarded", "start-existing", "silent", "local: echo");
    let operations = &[DrillOperation::Heal, DrillOperation::Wait(30)];
    SafetyCase::new(scenario, "").with_operations(operations).assert_task_rules(&task, &[CompetingHistoryRunning]);
    SafetyCase::new(scenario, "")
        .with_operations(operations)
        .assert_task_rules(&format!("{}{task}", format_actions("nodes", &["separate"])), &[]);
}

#[test]
fn blocks_heal_while_unresponsive_node_is_unfenced() {
    let case = SafetyCase::from_loser_actions(&["stop"]).with_operations(QUORUM_LOSS_OPERATIONS);
    case.assert_rules("heal", "", &[UnresponsiveNode]);
    let heal_task = format_action("Guarded", "heal", "", "local: echo");
    let fence_task = format_action("Step", "separate", "silent", "local: echo, when: not node.loser");
    case.assert_task_rules(&format!("{fence_task}{heal_task}"), &[]);
}

#[test]
fn blocks_save_of_unresponsive_node() {
    let case = SafetyCase::from_loser_actions(&[]);
    case.with_operations(&[DrillOperation::Pause(0)]).assert_rules("save", "losers", &[BackupImpossible]);
    case.assert_rules("save", "losers", &[]);
}

#[test]
fn blocks_stop_and_quarantine_after_quorum_loss() {
    for (completed_kinds, kind) in [(&[][..], "stop"), (&["stop", "save"], "set-aside")] {
        let case = SafetyCase::from_loser_actions(completed_kinds);
        case.with_operations(QUORUM_LOSS_OPERATIONS).assert_rules(kind, "losers", &[QuorumLost]);
        case.assert_rules(kind, "losers", &[]);
    }
}

#[test]
fn blocks_stopping_voter_required_for_quorum() {
    let create_case = |candidate_filter| {
        SafetyCase::new("firewall", &format!("### Pick\n```choice\nof: nodes\namong: {candidate_filter}\n```\n"))
    };
    create_case("node.in_quorum").assert_rules("stop", "losers", &[LastVote]);
    create_case("not node.in_quorum").assert_rules("stop", "losers", &[]);
}

#[test]
fn blocks_rejoin_and_membership_change_without_winner() {
    let case = SafetyCase::from_loser_actions(&["stop", "save", "set-aside"]);
    for kind in ["start", "change-membership"] {
        case.with_operations(QUORUM_LOSS_OPERATIONS).assert_rules(kind, "losers", &[NoWinner]);
        case.assert_rules(kind, "losers", &[]);
    }
}

#[test]
fn blocks_second_concurrent_rejoin() {
    block_on(async {
        let tasks = format!("{CHOOSE_SIDE_TASK}{}", format_actions("losers", &["stop", "save", "set-aside"]));
        let start_task = format_action("Guarded", "start", "losers", "local: echo, optional: true");
        let mut runner = SafetyCase::new("zk-two-ensembles", &tasks).run_until_task(&start_task).await;
        assert_eq!(list_rules(&runner), []);
        runner.submit_command(UserCommand::Skip(runner.get_current_job().id)).await.unwrap();
        assert_eq!(list_rules(&runner), [ConcurrentRejoin]);
    });
}

#[test]
fn blocks_loser_start_until_data_is_quarantined() {
    let (stopped_case, quarantined_case) =
        (SafetyCase::from_loser_actions(&["stop"]), SafetyCase::from_loser_actions(&["stop", "save", "set-aside"]));
    for (kind, node_group) in
        [("start", "losers"), ("start-existing", "losers"), ("start-existing", ""), ("change-membership", "losers")]
    {
        stopped_case.assert_rules(kind, node_group, &[StaleData]);
        quarantined_case.assert_rules(kind, node_group, &[]);
    }
}

#[test]
fn blocks_start_of_decommissioned_node() {
    SafetyCase::new("lost-zone", &format_actions("silent", &["write-off"])).assert_rules(
        "start-existing",
        "silent",
        &[StaleData],
    );
    SafetyCase::new("lost-zone", "").assert_rules("start-existing", "silent", &[]);
}

#[test]
fn blocks_data_directory_change_until_stopped_and_saved() {
    for kind in ["set-aside", "change-membership-offline"] {
        SafetyCase::from_loser_actions(&["stop"]).assert_rules(kind, "losers", &[NoBackup]);
        SafetyCase::from_loser_actions(&["stop", "save"]).assert_rules(kind, "losers", &[]);
        SafetyCase::from_loser_actions(&["stop", "save"]).assert_rules(kind, "", &[NotStopped]);
    }
    SafetyCase::from_loser_actions(&[]).assert_rules("set-aside", "losers", &[NotStopped, NoBackup]);
    SafetyCase::from_loser_actions(&[]).assert_rules(
        "change-membership-offline",
        "losers",
        &[CompetingHistoryRunning, NotStopped, NoBackup],
    );
}

#[test]
fn blocks_quarantine_of_non_loser_data() {
    SafetyCase::new("firewall", "").assert_rules("set-aside", "outsiders", &[NotALoser, NotStopped, NoBackup]);
}

#[test]
fn blocks_forced_quorum_on_non_survivor_or_with_unfenced_voters() {
    let (fence_tasks, stop_tasks) =
        (format_actions("silent", &["separate"]), format_actions("remaining", &["stop", "save"]));
    let unfenced_case = SafetyCase::new("lost-zone", &format!("{CHOOSE_SURVIVOR_TASK}{stop_tasks}"));
    let fenced_case = SafetyCase::new("lost-zone", &format!("{CHOOSE_SURVIVOR_TASK}{fence_tasks}{stop_tasks}"));
    unfenced_case.assert_rules("force-quorum", "survivor", &[VotersUnfenced]);
    unfenced_case.assert_rules("change-membership-offline", "followers", &[VotersUnfenced]);
    fenced_case.assert_rules("force-quorum", "followers", &[Survivor]);
    fenced_case.assert_rules("force-quorum", "survivor", &[]);
    fenced_case.assert_rules("change-membership-offline", "followers", &[]);
}

#[test]
fn allows_forced_quorum_on_running_mongodb_survivor() {
    let fence_task = format_actions("silent", &["separate"]);
    let force_task = format_action("Guarded", "force-quorum", "survivor", "local: echo");
    let case = SafetyCase::new("mongo-cut-primary", "").with_operations(&[
        DrillOperation::Destroy(1),
        DrillOperation::Destroy(2),
        DrillOperation::Wait(30),
    ]);
    case.assert_task_rules(&format!("{CHOOSE_SURVIVOR_TASK}{force_task}"), &[VotersUnfenced]);
    case.assert_task_rules(&format!("{CHOOSE_SURVIVOR_TASK}{fence_task}{force_task}"), &[]);
}

#[test]
fn blocks_forced_quorum_with_unlocated_voters() {
    block_on(async {
        let tasks = [
            CHOOSE_SURVIVOR_TASK.into(),
            format_actions("silent", &["separate"]),
            format_actions("remaining", &["stop"]),
        ];
        let force_task = format_action("Guarded", "force-quorum", "survivor", "local: echo");
        let mut runner = SafetyCase::new("lost-zone", &tasks.concat()).run_until_task(&force_task).await;
        assert_eq!(list_rules(&runner), []);
        // A drill has every node's address, so record the decision again with `unlocated_count: 1`.
        let JobKind::Action(target) = runner.get_current_job().kind else { panic!("expected an action") };
        let survivor = SurvivorChoice {
            node: target.nodes[0].clone(),
            followers: Vec::new(),
            uncertainty: None,
            unlocated_count: 1,
        };
        runner.driver.session.record_annotation(JournalEvent::Completed(JobCompletion {
            job: JobId { step_index: 0, pass_index: 0, task_index: 0, subject_index: 0 },
            title: String::new(),
            checks: Vec::new(),
            reason: None,
            effect: CompletionEffect::Choice(OperatorDecision {
                label: String::new(),
                selected_option: None,
                side_selection: None,
                survivor: Some(survivor),
            }),
            artifact: None,
        }));
        assert_eq!(list_rules(&runner), [VotersUnlocated]);
    });
}

#[test]
fn blocks_decommission_of_responding_node() {
    SafetyCase::new("lost-zone", "").assert_rules("write-off", "nodes", &[NodeResponding]);
    SafetyCase::new("lost-zone", "").assert_rules("write-off", "silent", &[]);
}

#[test]
fn blocks_command_that_deletes_files() {
    let case = SafetyCase::new("firewall", "");
    case.assert_task_rules(&format_action("Guarded", "other", "", "local: rm old"), &[Forbidden]);
    case.assert_task_rules(&format_action("Guarded", "other", "", "local: mv old new"), &[]);
}

#[test]
fn blocks_action_when_earlier_gate_fails_recheck() {
    let case = SafetyCase::new(
        "forced-node",
        "### Gate\n```gate\nchecks: [{ see: sides | length == 2, says: Two sides }]\n```\n",
    );
    case.with_operations(&[DrillOperation::Stop(0), DrillOperation::Wait(10)]).assert_rules("other", "", &[Recheck]);
    case.assert_rules("other", "", &[]);
}

#[test]
fn guards_start_and_membership_change_regardless_of_kind() {
    let (stopped_case, quarantined_case) =
        (SafetyCase::from_loser_actions(&["stop"]), SafetyCase::from_loser_actions(&["stop", "save", "set-aside"]));
    for task in [
        format_action("Guarded", "other", "losers", "name: start, local: echo"),
        format_action("Guarded", "other", "losers", "name: member-add, local: echo"),
        format_action("Guarded", "other", "losers", "run: systemctl start opensearch"),
        format_action("Guarded", "save", "losers", "run: cp -a data copy && systemctl start opensearch"),
        format_action("Guarded", "other", "", "http: POST /_cluster/voting_config_exclusions"),
        "### Guarded\n```paste\ncommands: docker start node-1\n```\n".into(),
    ] {
        stopped_case.assert_task_rules(&task, &[StaleData]);
        quarantined_case.assert_task_rules(&task, &[]);
    }
    let running_case = SafetyCase::from_loser_actions(&[]);
    running_case.assert_task_rules(&format_action("Guarded", "other", "winners", "run: systemctl start haproxy"), &[]);
    running_case.assert_task_rules(
        &format_action("Guarded", "other", "winners", "run: systemctl restart node"),
        &[CompetingHistoryRunning],
    );
}

#[test]
fn preserves_serialized_rule_ids() {
    let rules = [
        CompetingHistoryRunning,
        UnresponsiveNode,
        BackupImpossible,
        QuorumLost,
        LastVote,
        NoWinner,
        ConcurrentRejoin,
        StaleData,
        NotALoser,
        NotStopped,
        NoBackup,
        Survivor,
        VotersUnlocated,
        VotersUnfenced,
        NodeResponding,
        Forbidden,
        Recheck,
    ];
    let expected_ids = "rival-running silence unsaveable quorum-lost last-vote no-winner one-at-a-time old-data \
        not-a-loser not-stopped not-saved survivor voters-unlocated voters-at-large alive forbidden recheck";
    assert_eq!(serde_json::json!(rules), serde_json::json!(expected_ids.split(' ').collect::<Vec<_>>()));
    assert_eq!(serde_json::from_str::<SafetyRule>("\"word1-word2\"").unwrap(), Unrecognized);
}
