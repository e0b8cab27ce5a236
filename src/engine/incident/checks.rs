//! The checks that must be observed or attested before a job is complete.

use super::{IncidentEvaluator, ProbeKey, RenderError, RenderedCommand};
use crate::{
    engine::runbook::{
        CheckSpec, CommandTemplate, DEFAULT_CHECK_TIMEOUT, STOP_CHECK_NAME, TaskBody, TemplateSource, classify_command,
        template::{EscapeMode, TemplateError},
    },
    model::{
        action::ActionKind,
        diagnosis::{NodeReport, Verdict},
        event::{JobId, JobSubject},
        request::{RequestOutcome, SimulatedAction, TransportRequest},
        view::NodeStatus,
    },
    util::text::truncate_line,
};
use minijinja::{
    Value, context,
    value::{Serde, merge_maps},
};
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct CheckView {
    pub description: String,
    pub state: CheckState,
    /// The request that evaluates the check; `None` once the check has passed.
    pub pending_request: Option<CheckRequest>,
    /// For an attestation or `CheckFailed`: a command to run manually, and its expected output.
    pub manual_check: Option<(RenderedCommand, String)>,
    /// The error from rendering the check's command.
    pub command_error: Option<RenderError>,
    pub response_prefix: Option<String>,
}

#[derive(Clone, Debug)]
pub struct CheckRequest {
    pub key: ProbeKey,
    pub request: TransportRequest,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckState {
    Observed,
    /// No observation has been made since the last action.
    Pending,
    /// The condition was observed to be false. The string is an optional detail.
    Unmet(String),
    /// Evaluation failed with this error. It implies nothing about the node, and never counts as a pass.
    CheckFailed(String),
    /// The condition cannot be observed from this host, so the operator must attest it.
    AwaitingAttestation,
}

impl CheckView {
    pub(super) fn new(description: String, state: CheckState) -> Self {
        Self {
            description,
            state,
            pending_request: None,
            manual_check: None,
            command_error: None,
            response_prefix: None,
        }
    }
}

impl IncidentEvaluator<'_> {
    /// The checks of `job`, in a fixed order: the engine's built-in checks, then the runbook's.
    pub(super) fn list_checks(&self, job: JobId) -> Vec<CheckView> {
        let Some((task, (subject, job_timestamp))) = self.get_task(job).zip(self.get_subject(job)) else {
            return Vec::new();
        };
        let (kind, declared_checks, subject, job_timestamp) = match (&task.body, subject) {
            (TaskBody::Action(action), _) => {
                (Some(action.kind), action.completion_checks.as_slice(), subject, job_timestamp)
            }
            (TaskBody::Gate(checks), _) => (None, checks.as_slice(), subject, job_timestamp),
            (TaskBody::Close, _) => return self.list_closing_checks(),
            (TaskBody::Unfence(_), JobSubject::Fence(index)) => match self.get_fence(*index) {
                Some((fence, action)) if !action.unfence_checks.is_empty() => {
                    (None, action.unfence_checks.as_slice(), &fence.subject, fence.job_timestamp.clone())
                }
                _ => {
                    return vec![CheckView::new(
                        format!(
                            "This is undone: {}",
                            self.incident.fences.get(*index).map_or("", |fence| &fence.title)
                        ),
                        CheckState::AwaitingAttestation,
                    )];
                }
            },
            _ => return Vec::new(),
        };
        let (node, context) = (self.find_subject_node(subject), self.build_context(subject, &job_timestamp));
        let mut views = match (kind, node) {
            (Some(ActionKind::Stop), Some(node)) => self.list_stop_checks(job, node, &context),
            (Some(ActionKind::Start), Some(node)) => vec![self.build_start_check(node)],
            _ => task
                .body
                .get_built_in_task()
                .map(|built_in_task| self.build_operation_check(built_in_task, job))
                .into_iter()
                .collect(),
        };
        for check in declared_checks {
            views.push(self.evaluate_check((job, views.len()), check, node, &context));
        }
        views
    }

    fn build_observed_check(&self, description: String, is_met: bool, detail: &str) -> CheckView {
        let state = match (self.is_poll_fresh(), is_met) {
            (false, _) => CheckState::Pending,
            (true, true) => CheckState::Observed,
            (true, false) => CheckState::Unmet(detail.into()),
        };
        CheckView::new(description, state)
    }

    /// Neither a timeout nor a refused connection proves that the process has stopped.
    fn list_stop_checks(&self, job: JobId, node: &NodeReport, context: &Value) -> Vec<CheckView> {
        let detail = if node.status == NodeStatus::Responded { "" } else { node.status.get_label() };
        let to_template_source = |text: &str| Some(TemplateSource::from(text));
        let process_check = CheckSpec {
            command_name: Some(STOP_CHECK_NAME.into()),
            expected_output: to_template_source("stopped"),
            description: to_template_source("Its process has exited"),
            ..CheckSpec::default()
        };
        vec![
            self.build_observed_check(
                format!("The port of {} is closed", node.get_name()),
                node.status == NodeStatus::Refused,
                detail,
            ),
            self.evaluate_check((job, 1), &process_check, Some(node), context),
            CheckView::new(
                format!("Nothing will restart {} by itself", node.get_name()),
                CheckState::AwaitingAttestation,
            ),
        ]
    }

    fn build_start_check(&self, node: &NodeReport) -> CheckView {
        if !self.incident.get_recovery_state(&node.address).is_loser {
            return self.build_observed_check(
                format!("{} responds", node.get_name()),
                node.status == NodeStatus::Responded,
                "",
            );
        }
        let voters = self.get_diagnosis().nodes.iter().filter(|node| node.is_possible_voter());
        let running_voters =
            voters.clone().filter(|voter| voter.status == NodeStatus::Responded || voter.address == node.address);
        if self.can_vote_while_empty(&node.address)
            && running_voters.count() * 2 <= voters.count()
            && self.find_quorum_winner().is_none()
        {
            let description = format!("{} responds; too few voters are running to elect a leader", node.get_name());
            return self.build_observed_check(description, node.status == NodeStatus::Responded, "");
        }
        let get_leader_key =
            |node: &NodeReport| node.view.as_ref().map(|view| (view.identity.clone(), view.leader.clone()));
        let is_following_winner = node.is_in_quorum
            && self.find_quorum_winner().is_some_and(|winner| get_leader_key(winner) == get_leader_key(node));
        let has_old_data = node.status == NodeStatus::Responded && !self.has_new_data_directory(node);
        let has_data_id = self.incident.get_recovery_state(&node.address).old_data_id.is_some();
        let description = format!(
            "{} follows the winner's leader{}",
            node.get_name(),
            if has_data_id { ", on a new data directory" } else { "" }
        );
        self.build_observed_check(
            description,
            is_following_winner && !has_old_data,
            if has_old_data { "it has its old data, or a cluster of its own" } else { "" },
        )
    }

    fn list_closing_checks(&self) -> Vec<CheckView> {
        let incident = self.incident;
        let mut checks = vec![self.build_observed_check(
            "Every fence is lifted".into(),
            incident.list_open_fences().next().is_none(),
            "",
        )];
        if incident.side_selection.is_some() {
            checks.push(self.build_observed_check(
                "Every loser has rejoined".into(),
                incident.list_losers().next().is_none(),
                &self.format_node_names(incident.list_losers()),
            ));
        }
        let verdict = self.get_diagnosis().verdict;
        checks.push(self.build_observed_check(
            "There is one cluster, with a leader".into(),
            verdict.is_single_cluster(),
            verdict.as_str(),
        ));
        if self.is_recovery_required() {
            checks.push(self.build_observed_check(
                "Every replica was verified to hold equal data".into(),
                incident.is_data_verified,
                "",
            ));
        }
        checks
    }

    pub(super) fn is_recovery_required(&self) -> bool {
        let is_serious_path = |path: Verdict| path.is_serious() && path != Verdict::Unknown;
        self.incident.path.is_some_and(is_serious_path)
            || self.incident.side_selection.is_some()
            || self.incident.is_data_moved
    }

    fn evaluate_check(
        &self,
        key: ProbeKey,
        check: &CheckSpec,
        node: Option<&NodeReport>,
        context: &Value,
    ) -> CheckView {
        let templates = &self.runbook.templates;
        let render_text = |source: &Option<TemplateSource>| {
            source.as_ref().map(|source| templates.render_text_or_error(&source.text, context))
        };
        if let Some(statement) = render_text(&check.attestation) {
            return CheckView::new(statement, CheckState::AwaitingAttestation);
        }
        let description = render_text(&check.description).unwrap_or_default();
        let evaluate_condition = |context: &Value| {
            check
                .condition
                .as_ref()
                .map_or(Ok(false), |condition| self.runbook.evaluate_condition(&condition.text, context))
        };
        let timeout = check.timeout.unwrap_or(DEFAULT_CHECK_TIMEOUT);
        if check.http_request.is_some() {
            let rendered_command = self.render_command(
                &CommandTemplate { http_request: check.http_request.clone(), ..CommandTemplate::default() },
                node,
                context,
            );
            return match rendered_command
                .map(|rendered_command| rendered_command.and_then(|rendered_command| rendered_command.request))
            {
                Ok(Some(request)) => {
                    self.build_probe_check(description, CheckRequest { key, request, timeout }, |status, body| {
                        evaluate_http_reply(status, body, |reply| {
                            evaluate_condition(&merge_maps([context.clone(), context! { reply => Serde(reply) }]))
                        })
                    })
                }
                render_result => CheckView::new(
                    description,
                    CheckState::CheckFailed(render_result.err().map(|error| error.to_string()).unwrap_or_default()),
                ),
            };
        }
        let Some(expected_source) = &check.expected_output else {
            return match evaluate_condition(context) {
                Ok(is_met) => self.build_observed_check(description, is_met, ""),
                Err(error) => CheckView::new(description, CheckState::CheckFailed(error.to_string())),
            };
        };
        // Not masked, because any two masked values are equal.
        let expected_output = templates
            .render_template(EscapeMode::Text, &expected_source.text, context)
            .unwrap_or_else(|error| error.to_string());
        let inline_command = CommandTemplate { node_script: check.host_script.clone(), ..CommandTemplate::default() };
        let name = check.command_name.clone().unwrap_or_default();
        let rendered_command = self.render_named_command(&name, &inline_command, node, context);
        // Checks run without confirmation and outside the safety rules.
        if rendered_command
            .iter()
            .flatten()
            .any(|rendered_command| !classify_command(&rendered_command.text).is_empty())
        {
            let cause = "its command starts a node or changes membership, and a check must be read-only";
            return CheckView::new(description, CheckState::CheckFailed(cause.into()));
        }
        let simulated_action = SimulatedAction {
            name,
            kind: None,
            is_undo: false,
            nodes: node.iter().map(|node| node.address.clone()).collect(),
        };
        let rendered_command = self.simulate_action(rendered_command, simulated_action);
        let (command_error, rendered_command) =
            (rendered_command.as_ref().err().cloned(), rendered_command.ok().flatten());
        let view = match rendered_command
            .as_ref()
            .and_then(|rendered_command| rendered_command.request.clone())
            .filter(|_| self.settings.can_execute)
        {
            Some(request) => {
                self.build_probe_check(description, CheckRequest { key, request, timeout }, |status, output| {
                    evaluate_host_output(status, output, &expected_output)
                })
            }
            None => CheckView::new(description, CheckState::AwaitingAttestation),
        };
        let is_manual_check_required =
            matches!(view.state, CheckState::AwaitingAttestation | CheckState::CheckFailed(_));
        let manual_check = rendered_command
            .filter(|_| is_manual_check_required)
            .map(|rendered_command| (rendered_command, expected_output));
        CheckView { manual_check, command_error, ..view }
    }

    fn build_probe_check(
        &self,
        description: String,
        check_request: CheckRequest,
        evaluate_reply: impl Fn(u16, &str) -> CheckState,
    ) -> CheckView {
        let outcome = self
            .probe_results
            .get(&check_request.key)
            .filter(|probe_result| probe_result.journal_seq >= self.incident.last_action_seq)
            .map(|probe_result| &probe_result.outcome);
        let (state, response_prefix) = match outcome {
            None => (CheckState::Pending, None),
            Some(RequestOutcome::Failed(failure)) => (CheckState::CheckFailed(failure.detail.clone()), None),
            Some(RequestOutcome::Response { status, body }) => {
                (evaluate_reply(*status, body), Some(truncate_line(body, 2000)))
            }
        };
        CheckView {
            pending_request: (state != CheckState::Observed).then_some(check_request),
            response_prefix,
            ..CheckView::new(description, state)
        }
    }
}

fn evaluate_host_output(exit_status: u16, output: &str, expected_output: &str) -> CheckState {
    let last_line = output.lines().map(str::trim).rfind(|line| !line.is_empty()).unwrap_or_default();
    match exit_status {
        0 if last_line == expected_output => CheckState::Observed,
        0 => CheckState::Unmet(truncate_line(last_line, 200)),
        _ if output.trim().is_empty() => CheckState::CheckFailed(format!("exit status {exit_status}, no output")),
        // The tool's error message precedes the output of the rest of a pipeline.
        _ => {
            let mut lines: Vec<&str> = output.lines().rev().filter(|line| !line.trim().is_empty()).take(2).collect();
            lines.reverse();
            CheckState::CheckFailed(format!("exit status {exit_status}: {}", truncate_line(&lines.join("; "), 200)))
        }
    }
}

fn evaluate_http_reply(
    status_code: u16,
    body: &str,
    evaluate_json: impl Fn(&serde_json::Value) -> Result<bool, TemplateError>,
) -> CheckState {
    let result = match (status_code, serde_json::from_str(body)) {
        (200, Ok(reply)) => evaluate_json(&reply),
        (200, Err(_)) => return CheckState::CheckFailed("the response is not JSON".into()),
        // The resource does not exist until the action has run.
        (404, _) => Ok(false),
        _ => return CheckState::CheckFailed(format!("HTTP {status_code}")),
    };
    match result {
        Ok(true) => CheckState::Observed,
        Ok(false) => CheckState::Unmet(String::new()),
        Err(error) => CheckState::CheckFailed(error.to_string()),
    }
}
