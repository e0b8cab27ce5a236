//! The variables available to templates and conditions: the diagnosis, the incident, and the job's subject.

use super::{FenceState, IncidentEvaluator, NodeRecoveryState};
use crate::{
    engine::{
        poll::PollResult,
        runbook::{Runbook, SubjectGroup},
        system::SystemAdapter,
    },
    model::{
        address::Address,
        connection_options::PASSWORD_ENV,
        diagnosis::{Diagnosis, NodeReport, Verdict},
        event::{JobSubject, RetainedArtifact},
        records::{BackupSnapshot, SalvageDirectory, SalvageSummary},
        view::NodeStatus,
    },
    util::text::format_duration,
};
use minijinja::{
    Value, context,
    value::{Object, Serde, merge_maps},
};
use serde::Serialize;
use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, OnceLock},
};

#[derive(Default, Serialize)]
struct IncidentContext {
    id: String,
    path: Option<Verdict>,
    answers: BTreeMap<String, String>,
    winners: Vec<String>,
    losers: Vec<String>,
    survivor: Option<String>,
    #[serde(rename = "survivor_doubt")]
    survivor_uncertainty: Option<String>,
    followers: Vec<String>,
    #[serde(rename = "winner_has_quorum")]
    has_winner_quorum: bool,
    /// The majority size among confirmed voters only, because too high a quorum would cause an outage.
    #[serde(rename = "majority")]
    majority_size: usize,
    /// The majority size among all possible voters, because too low a quorum would allow a split brain.
    #[serde(rename = "safe_majority")]
    safe_majority_size: usize,
    #[serde(rename = "data_proven")]
    is_data_verified: bool,
    #[serde(rename = "kept")]
    artifacts: Vec<RetainedArtifact>,
    salvages: Vec<SalvageContext>,
    /// The count of records that are proven new and not yet restored.
    #[serde(rename = "restorable")]
    restorable_count: u64,
    /// Whether the record count is low enough to read every record quickly.
    #[serde(rename = "little_data")]
    is_small_dataset: bool,
    /// The winner's latest snapshots, as listed by the last salvage.
    snapshots: Vec<SnapshotContext>,
}

#[derive(Default, Serialize)]
struct SalvageContext {
    #[serde(rename = "headline")]
    summary: String,
    #[serde(rename = "folder")]
    directory: String,
    #[serde(rename = "complete")]
    is_complete: bool,
    #[serde(rename = "to_review")]
    review_count: u64,
}

#[derive(Default, Serialize)]
struct SnapshotContext {
    repository: String,
    name: String,
    age: String,
}

#[derive(Serialize)]
struct NodeContext<'a> {
    #[serde(flatten)]
    report: &'a NodeReport,
    #[serde(flatten)]
    recovery_state: NodeRecoveryState,
    url: String,
    /// The codes of the findings that refer to this node.
    #[serde(rename = "findings")]
    finding_codes: Vec<&'static str>,
    /// The summary of this node's latest salvage.
    #[serde(rename = "salvage")]
    salvage_summary: Option<String>,
    /// Whether that salvage contains every record that only this node had.
    #[serde(rename = "salvaged")]
    is_salvaged: bool,
}

/// The current state of the nodes that formed a side when the task was planned.
#[derive(Default, Serialize)]
struct SideContext {
    id: String,
    nodes: Vec<Address>,
    #[serde(rename = "names")]
    node_names: Vec<String>,
    has_quorum: bool,
    #[serde(rename = "writes_blocked")]
    is_write_blocked: bool,
    /// Whether a confirmed fence blocks clients from every node of the side.
    #[serde(rename = "fenced")]
    is_fenced: bool,
    #[serde(rename = "primaries")]
    primary_count: usize,
}

#[derive(Default, Serialize)]
struct TaskContext<'a> {
    incident: IncidentContext,
    leader: Option<NodeContext<'a>>,
    #[serde(rename = "curl")]
    curl_prefix: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    side: Option<SideContext>,
    #[serde(flatten)]
    node_scope: Option<NodeScopeContext<'a>>,
}

#[derive(Serialize)]
struct NodeScopeContext<'a> {
    node: NodeContext<'a>,
    name: String,
    host: String,
    #[serde(rename = "vars")]
    variables: BTreeMap<String, String>,
    /// The count of this loser's units (`record_counts` keys) that have no replica on a responding winner.
    #[serde(rename = "sole_copies")]
    unreplicated_count: usize,
}

/// A map with the one key `preflight`, whose audit runs on the first lookup for each poll.
struct LazyPreflight {
    system: &'static SystemAdapter,
    poll: Arc<PollResult>,
    findings: Arc<OnceLock<Value>>,
}

impl fmt::Debug for LazyPreflight {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("LazyPreflight")
    }
}

impl Object for LazyPreflight {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let run_audit = || Serde(crate::engine::preflight::list_follow_up_findings(self.system, &self.poll)).into();
        (key.as_str() == Some("preflight")).then(|| self.findings.get_or_init(run_audit).clone())
    }
}

fn build_node_context<'a>(
    diagnosis: &Diagnosis,
    report: &'a NodeReport,
    recovery_state: NodeRecoveryState,
) -> NodeContext<'a> {
    let finding_codes = diagnosis
        .findings
        .iter()
        .filter(|finding| finding.nodes.contains(&report.address))
        .map(|finding| finding.code)
        .collect();
    NodeContext {
        url: report.get_endpoint().to_string(),
        report,
        recovery_state,
        finding_codes,
        salvage_summary: None,
        is_salvaged: false,
    }
}

fn has_small_dataset(diagnosis: &Diagnosis) -> bool {
    const MAX_RECORD_COUNT: u64 = 1_000_000;
    let data_stats = diagnosis.nodes.iter().filter_map(|node| node.get_data_stats());
    let record_counts = data_stats.map(|data_stats| {
        if data_stats.is_uncounted {
            MAX_RECORD_COUNT
        } else {
            data_stats.record_counts.values().fold(0, |sum, record_count| record_count.saturating_add(sum))
        }
    });
    record_counts.fold(0, u64::saturating_add) < MAX_RECORD_COUNT
}

fn merge_contexts(diagnosis: Value, task_context: &TaskContext, job_timestamp: &str) -> Value {
    merge_maps([diagnosis, Serde(task_context).into(), context! { job => context! { stamp => job_timestamp } }])
}

impl<'a> IncidentEvaluator<'a> {
    /// The target node of the commands for `subject`. For a side, the leader is preferred, then a responding node.
    pub(super) fn find_subject_node(&self, subject: &JobSubject) -> Option<&'a NodeReport> {
        let nodes = subject.get_nodes().iter().filter_map(|node| self.get_diagnosis().find_node(node));
        nodes.min_by_key(|node| (!node.is_self_reported_leader(), node.status != NodeStatus::Responded))
    }

    fn count_unreplicated_units(&self, node: &NodeReport) -> usize {
        let get_units = |node: &'a NodeReport| node.get_data_stats().map(|data_stats| &data_stats.record_counts);
        let Some(local_units) = self
            .get_responding_node(&node.address)
            .filter(|_| self.incident.list_losers().any(|loser| *loser == node.address))
            .and_then(get_units)
        else {
            return 0;
        };
        local_units
            .keys()
            .filter(|unit| {
                !self.list_responding_winners().filter_map(get_units).any(|peer_units| peer_units.contains_key(*unit))
            })
            .count()
    }

    /// The leading arguments of a `curl` command. They never contain the password: `curl` prompts for it.
    pub(super) fn build_curl_prefix(&self) -> Vec<String> {
        let token_wrapper = self.settings.token_kind.map(|kind| {
            let script = format!(
                r#"printf "%s: {} %s" Authorization "${PASSWORD_ENV}" | curl -H @- "$@""#,
                kind.get_auth_scheme()
            );
            ["sh".into(), "-c".into(), script]
        });
        let login_arguments = self.settings.user.into_iter().flat_map(|user| ["-u", user]);
        let base_arguments = ["curl", "-sS"]
            .into_iter()
            .chain(login_arguments)
            .chain(["-H", "Content-Type:application/json"])
            .map(Into::into);
        let connection_arguments = self.settings.connection_options.to_cli_arguments([
            "--cacert",
            "--cert",
            "--key",
            "-k",
            "--socks5-hostname",
        ]);
        token_wrapper.into_iter().flatten().chain(base_arguments).chain(connection_arguments).collect()
    }

    pub(super) fn build_context(&self, subject: &JobSubject, job_timestamp: &str) -> Value {
        let (incident, diagnosis) = (self.incident, self.get_diagnosis());
        let get_node_names =
            |nodes: &mut dyn Iterator<Item = &Address>| nodes.map(|node| diagnosis.get_node_name(node)).collect();
        let node_scope = self.find_subject_node(subject).map(|node| {
            let host_variables =
                self.settings.host_commands.and_then(|host_commands| host_commands.find_host_variables(node));
            NodeScopeContext {
                node: NodeContext {
                    salvage_summary: self
                        .find_latest_salvage(&node.address)
                        .map(|summary| summary.format_summary(diagnosis.product.record_label)),
                    is_salvaged: self
                        .find_latest_salvage(&node.address)
                        .is_some_and(|summary| summary.is_loser_fully_salvaged),
                    ..build_node_context(diagnosis, node, self.get_recovery_state(&node.address))
                },
                name: host_variables.map_or(node.get_name(), |host_variables| host_variables.name).into(),
                host: host_variables
                    .and_then(|host_variables| host_variables.host.clone())
                    .unwrap_or_else(|| node.host.clone()),
                unreplicated_count: self.count_unreplicated_units(node),
                variables: host_variables.map(|host_variables| host_variables.variables.clone()).unwrap_or_default(),
            }
        });
        let side = match subject {
            JobSubject::Side { id, nodes } => {
                let responding_nodes: Vec<&NodeReport> =
                    nodes.iter().filter_map(|node| self.get_responding_node(node)).collect();
                Some(SideContext {
                    id: id.clone(),
                    nodes: nodes.clone(),
                    node_names: get_node_names(&mut nodes.iter()),
                    has_quorum: responding_nodes.iter().any(|node| node.is_in_quorum),
                    is_write_blocked: !responding_nodes.is_empty()
                        && responding_nodes.iter().all(|node| node.is_write_blocked),
                    is_fenced: nodes.iter().all(|node| {
                        incident
                            .list_fences_by_state(FenceState::Confirmed)
                            .any(|fence| !fence.is_partition && fence.subject.get_nodes().contains(node))
                    }),
                    primary_count: responding_nodes
                        .iter()
                        .filter_map(|node| node.get_data_stats())
                        .map(|data_stats| data_stats.primary_count)
                        .sum(),
                })
            }
            _ => None,
        };
        let build_salvage_context = |summary: &SalvageSummary| SalvageContext {
            summary: summary.format_summary(diagnosis.product.record_label),
            directory: SalvageDirectory::from_name(self.incident_directory, &summary.directory_name)
                .0
                .display()
                .to_string(),
            is_complete: summary.incomplete_reasons.is_empty(),
            review_count: summary.counts.review_count,
        };
        let build_snapshot_context = |snapshot: &BackupSnapshot| SnapshotContext {
            repository: snapshot.repository.clone(),
            name: snapshot.name.clone(),
            age: format_duration((self.now - snapshot.finished_at).to_std().unwrap_or_default()),
        };
        let incident = IncidentContext {
            id: incident.header.id.clone(),
            path: incident.path,
            answers: incident.answers.clone(),
            winners: get_node_names(&mut incident.side_selection.iter().flat_map(|selection| &selection.winners)),
            losers: get_node_names(
                &mut incident
                    .recovery_states
                    .iter()
                    .filter(|(_, recovery_state)| recovery_state.is_loser)
                    .map(|(node, _)| node),
            ),
            survivor: incident.survivor.as_ref().map(|survivor| diagnosis.get_node_name(&survivor.node)),
            survivor_uncertainty: incident.survivor.as_ref().and_then(|survivor| survivor.uncertainty.clone()),
            followers: get_node_names(&mut incident.survivor.iter().flat_map(|survivor| &survivor.followers)),
            has_winner_quorum: self.find_quorum_winner().is_some(),
            majority_size: diagnosis.nodes.iter().filter(|node| node.profile.can_vote == Some(true)).count() / 2 + 1,
            safe_majority_size: diagnosis.nodes.iter().filter(|node| node.is_possible_voter()).count() / 2 + 1,
            is_data_verified: incident.is_data_verified,
            artifacts: incident.artifacts.clone(),
            salvages: incident.salvages.iter().map(build_salvage_context).collect(),
            is_small_dataset: has_small_dataset(diagnosis),
            restorable_count: self.list_pending_restores().iter().map(|summary| summary.counts.restorable_count).sum(),
            snapshots: incident
                .salvages
                .last()
                .into_iter()
                .flat_map(|summary| &summary.snapshots)
                .map(build_snapshot_context)
                .collect(),
        };
        let leader = self
            .find_quorum_winner()
            .map(|node| build_node_context(diagnosis, node, self.get_recovery_state(&node.address)));
        let preflight = Value::from_object(LazyPreflight {
            system: self.runbook.system,
            poll: self.latest_poll.poll.clone(),
            findings: self.latest_poll.preflight_findings.clone(),
        });
        let shared_context = merge_maps([preflight, self.latest_poll.template_value.clone()]);
        merge_contexts(
            shared_context,
            &TaskContext { incident, leader, curl_prefix: self.build_curl_prefix(), side, node_scope },
            job_timestamp,
        )
    }
}

/// A context with every variable available to a task for `subject_group`, used by `runbook check`.
pub fn build_sample_context(runbook: &Runbook, subject_group: Option<SubjectGroup>) -> Value {
    let diagnosis = Diagnosis::build_sample((runbook.system.spec.create_default_facts)());
    let build_sample_node =
        || diagnosis.nodes.first().map(|node| build_node_context(&diagnosis, node, NodeRecoveryState::default()));
    let node_scope = build_sample_node().filter(|_| subject_group.is_some()).map(|node| NodeScopeContext {
        node,
        name: String::new(),
        host: String::new(),
        variables: BTreeMap::new(),
        unreplicated_count: 0,
    });
    let side = subject_group.is_some_and(SubjectGroup::is_side_group).then(SideContext::default);
    let incident = IncidentContext {
        artifacts: vec![RetainedArtifact::default()],
        salvages: vec![SalvageContext::default()],
        snapshots: vec![SnapshotContext::default()],
        ..IncidentContext::default()
    };
    let base_context = merge_contexts(
        Serde(&diagnosis).into(),
        &TaskContext { incident, leader: build_sample_node(), side, node_scope, ..TaskContext::default() },
        "",
    );
    merge_maps([base_context, context! { preflight => Value::from(Serde(&diagnosis.findings)) }])
}
