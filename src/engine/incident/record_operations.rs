//! The built-in record operations: salvage, restore and content comparison.

use super::{
    CheckState, CheckView, Incident, IncidentEvaluator,
    commands::{RenderError, RenderResult, RenderedCommand},
};
use crate::{
    engine::runbook::BuiltInTask,
    model::{
        address::Address,
        event::{JobId, JobSubject},
        records::{
            self, RecordOperation, RecordOperationResult, RecordSource, ReplicaSelection, SalvageDirectory,
            SalvageSummary,
        },
        request::TransportRequest,
    },
    util::text::quote_shell_word,
};
use itertools::Itertools;

impl Incident {
    /// The salvages that compared a loser with the chosen side; all salvages before a side is chosen.
    pub fn list_loser_salvages(&self) -> Vec<&SalvageSummary> {
        let is_compared_with_winner = |summary: &&SalvageSummary| {
            self.side_selection.as_ref().is_none_or(|selection| summary.winner.has_common_node(&selection.winners))
        };
        self.salvages.iter().filter(is_compared_with_winner).collect()
    }
}

impl<'a> IncidentEvaluator<'a> {
    /// The reference nodes of a comparison: the winners or, before a side is chosen, the most likely winning side.
    fn get_reference_nodes(&self) -> &'a [Address] {
        match &self.incident.side_selection {
            Some(selection) => &selection.winners,
            None => records::select_baseline_side(self.get_diagnosis()).map_or(&[], |side| &side.nodes),
        }
    }

    pub(super) fn list_comparison_subjects(&self) -> Vec<JobSubject> {
        let is_comparison_due = |source: &RecordSource| {
            self.incident.side_selection.is_none()
                || self.incident.list_losers().any(|loser| source.nodes.contains(loser))
        };
        let sources = records::list_loser_sources(self.get_diagnosis(), self.get_reference_nodes())
            .into_iter()
            .filter(|(_, source)| is_comparison_due(source));
        sources.map(|(side, source)| JobSubject::Side { id: side.id.clone(), nodes: source.nodes }).collect()
    }

    /// The latest salvage in which `node` was the loser.
    pub fn find_latest_salvage(&self, node: &Address) -> Option<&'a SalvageSummary> {
        self.incident.salvages.iter().rev().find(|summary| summary.loser.nodes.contains(node))
    }

    /// Counts the compared records whose latest write is lost if `nodes` lose. The flag means a complete salvage.
    pub fn count_affected_records(&self, nodes: &[Address]) -> Option<(u64, bool)> {
        let loser_salvage = self.incident.salvages.iter().rev().find(|summary| summary.loser.has_common_node(nodes));
        let find_winner_salvage =
            || self.incident.salvages.iter().rev().find(|summary| summary.winner.has_common_node(nodes));
        let (summary, is_loser) =
            loser_salvage.map(|summary| (summary, true)).or_else(|| Some((find_winner_salvage()?, false)))?;
        Some((summary.counts.count_affected_records(is_loser), summary.incomplete_reasons.is_empty()))
    }

    /// The salvages against the chosen side that have restorable records and no finished restore.
    pub fn list_pending_restores(&self) -> Vec<&'a SalvageSummary> {
        let mut salvages = self.incident.list_loser_salvages();
        salvages.retain(|summary| {
            summary.counts.restorable_count > 0
                && !self.incident.restores.get(&summary.directory_name).is_some_and(|totals| totals.is_finished)
        });
        salvages
    }

    /// The identity of `target`, if it changed because this incident forced a quorum on one of its nodes.
    pub fn find_forced_identity(&self, target: &RecordSource) -> Option<String> {
        let is_forced = self.incident.survivor.as_ref().is_some_and(|survivor| target.nodes.contains(&survivor.node));
        let has_changed_identity =
            self.incident.salvages.iter().any(|summary| summary.winner.identity != target.identity);
        target.identity.clone().filter(|_| is_forced && self.incident.is_quorum_forced && has_changed_identity)
    }

    fn format_target_arguments(&self, source: &RecordSource) -> String {
        let user = self
            .settings
            .user
            .map(|user| format!("{}@", url::form_urlencoded::byte_serialize(user.as_bytes()).collect::<String>()));
        let options =
            url::form_urlencoded::Serializer::new(String::new()).extend_pairs(self.settings.system_options).finish();
        let options = if options.is_empty() { options } else { format!("/?{options}") };
        let url =
            format!("{}://{}{}{options}", source.endpoint.scheme.0, user.unwrap_or_default(), source.endpoint.address);
        let token_arguments =
            self.settings.token_kind.into_iter().flat_map(|kind| ["--token", kind.into()]).map(String::from);
        let connection_arguments =
            self.settings.connection_options.to_cli_arguments(["--ca", "--cert", "--key", "--insecure", "--proxy"]);
        [url]
            .into_iter()
            .chain(connection_arguments)
            .chain(token_arguments)
            .map(|argument| quote_shell_word(&argument))
            .join(" ")
    }

    pub(super) fn render_record_operation(&self, task: BuiltInTask, subject: &JobSubject) -> RenderResult {
        let diagnosis = self.get_diagnosis();
        let (text, location_label, operation) = match task {
            BuiltInTask::Salvage => {
                let loser =
                    RecordSource::from_nodes(diagnosis, subject.get_nodes()).ok_or(RenderError::UnresponsiveLoser)?;
                let winner = RecordSource::from_nodes(diagnosis, self.get_reference_nodes())
                    .ok_or(RenderError::UnresponsiveWinner)?;
                let text =
                    format!("The app reads {} and {} record by record, and changes neither.", loser.name, winner.name);
                (text, "", RecordOperation::Salvage { loser, winner })
            }
            BuiltInTask::Compare => {
                let replicas = ReplicaSelection::from_diagnosis(diagnosis)?;
                (replicas.describe_cost(diagnosis), "", RecordOperation::Compare(replicas))
            }
            BuiltInTask::Restore => {
                let target = RecordSource::find_writable_cluster(diagnosis).ok_or(RenderError::NoWritableCluster)?;
                let directory_names =
                    self.list_pending_restores().iter().map(|summary| summary.directory_name.clone()).collect_vec();
                let paths = directory_names
                    .iter()
                    .map(|name| {
                        quote_shell_word(
                            &SalvageDirectory::from_name(self.incident_directory, name).0.to_string_lossy(),
                        )
                    })
                    .join(" ");
                if directory_names.is_empty() {
                    return Ok(None);
                }
                let accepted_identity = self.find_forced_identity(&target);
                let identity_flag =
                    accepted_identity.iter().map(|id| format!(" --accept-identity {}", quote_shell_word(id))).join("");
                (
                    format!("quorate restore {paths} --to {}{identity_flag}", self.format_target_arguments(&target)),
                    "from this machine",
                    RecordOperation::Restore { directory_names, target, accepted_identity },
                )
            }
        };
        Ok(Some(RenderedCommand {
            text,
            location_label: location_label.into(),
            request: Some(TransportRequest::RecordOperation(operation.into())),
            ..RenderedCommand::default()
        }))
    }

    /// The result of a record operation counts as an observation, and is always newer than the start of `job`.
    pub(super) fn build_operation_check(&self, task: BuiltInTask, job: JobId) -> CheckView {
        let operation_result = self.incident.jobs.get(&job).and_then(|state| state.operation_result.as_ref());
        let to_unmet_state = |detail: String| CheckState::Unmet(detail);
        let (description, state) = match (task, operation_result) {
            (BuiltInTask::Salvage, Some(RecordOperationResult::Salvaged(summary))) => {
                let summary_text = summary.format_summary(self.get_diagnosis().product.record_label);
                match summary.incomplete_reasons.is_empty() {
                    true => (summary_text, CheckState::Observed),
                    false => (format!("Continue with this result: {summary_text}"), CheckState::AwaitingAttestation),
                }
            }
            (BuiltInTask::Salvage, _) => {
                ("The sides are compared, and what differs is saved".into(), to_unmet_state(String::new()))
            }
            (BuiltInTask::Compare, Some(RecordOperationResult::Compared(comparison)))
                if comparison.is_equality_proven() =>
            {
                (comparison.format_summary(), CheckState::Observed)
            }
            (BuiltInTask::Compare, Some(RecordOperationResult::Compared(comparison))) => {
                ("Every replica holds the same records".into(), to_unmet_state(comparison.format_summary()))
            }
            (BuiltInTask::Compare, _) => ("Every replica holds the same records".into(), to_unmet_state(String::new())),
            (BuiltInTask::Restore, _) if self.list_pending_restores().is_empty() => self.describe_finished_restores(),
            (BuiltInTask::Restore, _) => ("The restore has finished".into(), to_unmet_state(String::new())),
        };
        CheckView::new(description, state)
    }

    /// A restore with unrestored records does not pass automatically: the operator must decide to continue.
    fn describe_finished_restores(&self) -> (String, CheckState) {
        let salvages = self.incident.list_loser_salvages();
        let restores =
            salvages.iter().filter_map(|summary| Some((summary, self.incident.restores.get(&summary.directory_name)?)));
        let unrestored_count: u64 =
            restores.clone().map(|(_, totals)| totals.unrestored_count).fold(0, u64::saturating_add);
        let text = restores
            .map(|(summary, totals)| format!("From {}: {}", summary.loser.name, totals.format_summary()))
            .join(". ");
        match unrestored_count {
            0 if text.is_empty() => ("No record is proven to be new".into(), CheckState::Observed),
            0 => (text, CheckState::Observed),
            _ => (
                format!("Continue although {unrestored_count} could not be restored. {text}"),
                CheckState::AwaitingAttestation,
            ),
        }
    }
}
