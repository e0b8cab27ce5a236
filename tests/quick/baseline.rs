//! Tests that the intended membership and the recommendation persist across a heal during an incident.

use crate::support::drill_runner::{DrillRunner, block_on};
use quorate::{
    app::{
        connection::{ClusterConnection, IncidentConfig},
        session::{IncidentSession, RecordedIncident, SessionDriver},
    },
    engine::{diagnosis::diagnose_cluster, incident::JobKind},
    model::{
        address::{Address, Scheme},
        capture::Capture,
        diagnosis::{Baseline, Diagnosis, RecommendedSide, Verdict},
        event::IncidentOutcome,
        view::{ClusterNode, ClusterView, NodeId, NodeProfile, NodeStatus, NodeView, QuorumClause, QuorumRule},
    },
    simulator::{DrillOperation, SimulatedStoreProvider},
};
use std::sync::Arc;

fn get_diagnosis(runner: &DrillRunner) -> Diagnosis {
    runner.driver.session.get_diagnosis().unwrap().clone()
}

fn list_recommended_nodes(diagnosis: &Diagnosis) -> Vec<Address> {
    diagnosis.sides.iter().filter(|side| diagnosis.is_recommended(side)).flat_map(|side| side.nodes.clone()).collect()
}

/// Ends the session and resumes it from its bundle.
async fn resume_session(DrillRunner { drill, driver, temp_directory, choice_rng }: DrillRunner) -> DrillRunner {
    let (bundle_path, config): (_, IncidentConfig) =
        (driver.session.get_directory().to_owned(), driver.session.config.clone());
    drop(driver);
    let connection = ClusterConnection {
        transport: drill.transport.clone(),
        store_provider: Arc::new(SimulatedStoreProvider(drill.transport.clone())),
    };
    let load_inputs =
        async |recording: &RecordedIncident| Ok((recording.load_original_runbook(None)?, config, connection));
    let session = IncidentSession::resume_incident(&bundle_path, load_inputs).await.unwrap();
    let mut resumed_runner = DrillRunner { drill, driver: SessionDriver::new(session), temp_directory, choice_rng };
    resumed_runner.advance_time(1).await;
    resumed_runner
}

#[test]
fn preserves_membership_and_recommendation_across_heal() {
    for scenario_name in ["mongo-forced", "etcd-forced", "forced-node", "zk-two-ensembles"] {
        block_on(async {
            let mut runner = DrillRunner::from_scenario_name(scenario_name, 1).await;
            let initial_diagnosis = get_diagnosis(&runner);
            let expected_nodes = list_recommended_nodes(&initial_diagnosis);
            assert!(!expected_nodes.is_empty(), "{scenario_name}");
            runner.apply_manual_operations(&[DrillOperation::Heal, DrillOperation::Wait(40)]).await;
            for diagnosis in [get_diagnosis(&runner), get_diagnosis(&resume_session(runner).await)] {
                let details = format!(
                    "{scenario_name}: {} {:?} {:?}",
                    diagnosis.verdict, diagnosis.recommendation, diagnosis.sides
                );
                assert_eq!(diagnosis.membership.voters, initial_diagnosis.membership.voters, "{details}");
                assert_eq!(diagnosis.membership.voter_count, initial_diagnosis.membership.voter_count, "{details}");
                let recommended_nodes = list_recommended_nodes(&diagnosis);
                assert!(recommended_nodes.iter().all(|node| expected_nodes.contains(node)), "{details}");
                let has_explanation = diagnosis.findings.iter().any(|finding| finding.code == "earlier-recommendation");
                assert!(!recommended_nodes.is_empty() || has_explanation, "{details}");
            }
        });
    }
}

#[test]
fn drains_only_forced_mongodb_side_after_heal_and_resume() {
    block_on(async {
        let mut runner = DrillRunner::from_scenario_name("mongo-forced", 1).await;
        let expected_winners = list_recommended_nodes(&get_diagnosis(&runner));
        runner.apply_manual_operations(&[DrillOperation::Heal, DrillOperation::Wait(40)]).await;
        let mut runner = resume_session(runner).await;
        runner.run_until(|job| matches!(job.kind, JobKind::Choice { .. })).await.unwrap();
        let incident = &runner.driver.session.incident;
        let fenced_nodes: Vec<_> =
            incident.list_open_fences().flat_map(|(_, fence)| fence.subject.get_nodes()).collect();
        assert!(!fenced_nodes.is_empty());
        assert!(fenced_nodes.iter().all(|node| !expected_winners.contains(node)), "{}", runner.format_timeline());
        runner.run_to_completion().await.unwrap();
        let debrief = runner.build_debrief();
        assert_eq!(
            (debrief.outcome, debrief.write_outcomes.lost_count),
            (Some(IncidentOutcome::Recovered), 0),
            "{}",
            runner.format_timeline()
        );
        assert_eq!(runner.driver.session.incident.side_selection.as_ref().unwrap().winners, expected_winners);
        assert!(runner.driver.session.incident.overrides.is_empty());
    });
}

/// One group of nodes, each named by a letter: its members, its leader, and the voters of its quorum rule.
type NodeGroup = (&'static str, Option<char>, &'static str);

fn get_address(name: char) -> Address {
    format!("{name}:2379").parse().unwrap()
}

fn build_nodes((members, leader, voters): NodeGroup, identity: &str) -> Vec<ClusterNode> {
    let get_id = |name: char| NodeId(name.into());
    let view = NodeView {
        identity: Some(identity.into()),
        leader: leader.map(get_id),
        term: Some(2),
        quorum: Some(QuorumRule { clauses: vec![QuorumClause::from_majority(voters.chars().map(get_id).collect())] }),
        partition_key: Some(members.into()),
        is_forced: Some(false),
        ..NodeView::default()
    };
    let build_node = |name: char| {
        let profile =
            NodeProfile { name: name.into(), id: Some(get_id(name)), can_vote: Some(true), ..NodeProfile::default() };
        let node = ClusterNode::new(get_address(name), Scheme::HTTP, profile, NodeStatus::Responded);
        ClusterNode { view: Some(view.clone()), ..node }
    };
    members.chars().map(build_node).collect()
}

#[test]
fn ranks_parts_of_recommended_side_by_quorum_then_leader_then_size() {
    const ALL_VOTERS: &str = "abcdefghi";
    let runner = block_on(DrillRunner::from_scenario_name("etcd-forced", 1));
    let mut context = runner.driver.session.latest_poll.as_ref().unwrap().poll.capture.context.clone();
    context.baseline = Some(Baseline {
        voters: ALL_VOTERS.chars().map(get_address).collect(),
        voter_count: ALL_VOTERS.len(),
        recommended_side: Some(RecommendedSide {
            nodes: "abcdef".chars().map(get_address).collect(),
            identity: Some("original".into()),
        }),
    });
    let capture = Capture { context, exchanges: Vec::new() };
    // No part has a majority of the intended voters, so only the baseline can recommend one.
    let cases: [(&[NodeGroup], &str); 5] = [
        (&[("abcd", Some('a'), ALL_VOTERS), ("ef", Some('e'), "def")], "ef"),
        (&[("abcd", None, ALL_VOTERS), ("ef", Some('e'), ALL_VOTERS)], "ef"),
        (&[("ab", None, ALL_VOTERS), ("cdef", None, ALL_VOTERS)], "cdef"),
        (&[("abc", None, ALL_VOTERS), ("def", None, ALL_VOTERS)], ""),
        // A part that includes a node of the other side is not the side that was recommended.
        (&[("abcg", Some('a'), ALL_VOTERS), ("def", None, ALL_VOTERS)], "def"),
    ];
    for (groups, expected_names) in cases {
        let original_nodes = groups.iter().flat_map(|&group| build_nodes(group, "original"));
        let nodes = original_nodes.chain(build_nodes(("hi", Some('h'), "hi"), "competing")).collect();
        let diagnosis = diagnose_cluster(ClusterView { nodes, ..ClusterView::default() }, &capture);
        let details = format!("{groups:?}: {:?} {:?}", diagnosis.recommendation, diagnosis.sides);
        assert_eq!(diagnosis.verdict, Verdict::SplitBrain, "{details}");
        let expected_nodes: Vec<_> = expected_names.chars().map(get_address).collect();
        assert_eq!(list_recommended_nodes(&diagnosis), expected_nodes, "{details}");
        let has_finding = |code: &str| diagnosis.findings.iter().any(|finding| finding.code == code);
        assert!(has_finding("earlier-recommendation"), "{details}");
        assert_eq!(has_finding("no-recommendation"), expected_names.is_empty(), "{details}");
    }
}
