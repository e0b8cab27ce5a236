//! A runbook is Markdown: headings are steps and tasks, and fenced YAML code blocks define each task's behavior.

mod check;
mod classify;
mod code_blocks;
pub mod compose;
mod condition;
mod diagnostic;
mod forbidden;
mod lint;
mod parse;
pub mod template;

pub use check::check_command;
pub use classify::{classify_command, list_undeclared_kinds};
pub use diagnostic::{Diagnostic, DiagnosticList};
pub use forbidden::find_forbidden_reason;

use crate::{
    engine::system::SystemAdapter,
    model::{action::ActionKind, diagnosis::Verdict},
};
use serde::Deserialize;
use std::{collections::BTreeMap, path::PathBuf, time::Duration};

pub struct Runbook {
    pub name: String,
    pub title: String,
    pub system: &'static SystemAdapter,
    /// The step indices of each verdict's path. Every path ends with the built-in closing step.
    pub paths: BTreeMap<Verdict, Vec<usize>>,
    pub steps: Vec<RunbookStep>,
    pub commands: BTreeMap<String, CommandTemplate>,
    pub source: String,
    /// The absolute path of the user's file; `None` for a built-in runbook or a bundle's copy.
    pub file_path: Option<PathBuf>,
    pub templates: template::TemplateEngine,
    /// Every name that a condition can use, built on first use.
    schema: std::sync::OnceLock<minijinja::Value>,
}

impl Runbook {
    /// Parses and checks a runbook; `file_name` names it in error messages, and it must be for one of `systems`.
    pub fn parse_checked_source(
        file_name: &str,
        source: &str,
        systems: &[&'static SystemAdapter],
    ) -> Result<Self, DiagnosticList> {
        Self::parse_unchecked_source(file_name, source, systems)?.validate_runbook(file_name, Vec::new())
    }

    /// Like `parse_checked_source`, but also reports the problems that the engine tolerates at run time.
    pub fn parse_linted_source(
        file_name: &str,
        source: &str,
        systems: &[&'static SystemAdapter],
    ) -> Result<Self, DiagnosticList> {
        let runbook = Self::parse_unchecked_source(file_name, source, systems)?;
        let lint_diagnostics = lint::lint_runbook(&runbook);
        runbook.validate_runbook(file_name, lint_diagnostics)
    }

    /// Fails with `diagnostics` and the errors of `check_runbook`, if there are any.
    fn validate_runbook(self, file_name: &str, mut diagnostics: Vec<Diagnostic>) -> Result<Self, DiagnosticList> {
        check::check_runbook(&self, &mut diagnostics);
        if diagnostics.is_empty() { Ok(self) } else { Err(DiagnosticList::new(file_name, &self.source, diagnostics)) }
    }

    /// Parses without validation, for a runbook that was validated when its incident was opened.
    /// A release with stricter validation must still be able to resume that incident.
    pub fn parse_unchecked_source(
        file_name: &str,
        source: &str,
        systems: &[&'static SystemAdapter],
    ) -> Result<Self, DiagnosticList> {
        let mut diagnostics = Vec::new();
        parse::parse_runbook(source, systems, &mut diagnostics)
            .filter(|_| diagnostics.is_empty())
            .ok_or_else(|| DiagnosticList::new(file_name, source, diagnostics))
    }

    pub fn load_built_in_runbook(system: &'static SystemAdapter) -> Result<Self, DiagnosticList> {
        Self::parse_unchecked_source(system.spec.name, &system.expand_runbook(), &[system])
    }

    pub fn get_path(&self, verdict: Verdict) -> &[usize] {
        self.paths.get(&verdict).map_or(&[], Vec::as_slice)
    }

    fn list_tasks(&self) -> impl Iterator<Item = &RunbookTask> {
        self.steps.iter().flat_map(|step| &step.tasks)
    }

    /// Every name under which a cluster file can replace a command.
    pub fn list_command_names(&self) -> Vec<String> {
        let mut names: Vec<String> = self.commands.keys().cloned().collect();
        for task in self.list_tasks() {
            names.extend(task.body.list_checks().filter_map(|check| check.command_name.clone()));
            if let TaskBody::Action(action) = &task.body {
                names.extend(action.built_in_task.is_none().then(|| action.get_name()));
                names.extend(action.kind.is_fence().then(|| action.get_undo_name()));
                names.extend((action.kind == ActionKind::Stop).then(|| STOP_CHECK_NAME.into()));
            }
        }
        names.sort();
        names.dedup();
        names
    }
}

/// The name of the command that prints `stopped` once a node's process has exited.
pub const STOP_CHECK_NAME: &str = "stop-check";

#[derive(Default)]
pub struct RunbookStep {
    /// The short name used in paths and on screen; empty for the built-in closing step.
    pub label: String,
    pub title: String,
    pub line_number: usize,
    pub intro_markdown: TemplateSource,
    /// With `each`, all tasks of the step run for one subject before the next subject starts.
    pub scope: TaskScope,
    pub tasks: Vec<RunbookTask>,
}

#[derive(Default)]
pub struct RunbookTask {
    pub title: TemplateSource,
    pub body_markdown: TemplateSource,
    pub scope: TaskScope,
    pub is_optional: bool,
    /// While this condition is true, an optional task cannot be skipped.
    pub required_condition: Option<TemplateSource>,
    pub body: TaskBody,
}

/// The subjects (`each`) and the condition (`when`) of a step or task. Both are evaluated once, when it is reached.
#[derive(Default)]
pub struct TaskScope {
    pub subject_group: Option<SubjectGroup>,
    pub condition: Option<TemplateSource>,
}

/// A template or a condition, with the line on which it starts.
#[derive(Clone, Debug, Default)]
pub struct TemplateSource {
    pub text: String,
    pub line_number: usize,
}

impl From<&str> for TemplateSource {
    fn from(text: &str) -> Self {
        Self { text: text.into(), line_number: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SubjectGroup {
    /// The responding nodes.
    Nodes,
    /// The nodes that neither respond nor are reachable by their peers.
    #[serde(rename = "silent")]
    Unresponsive,
    /// The responding nodes that have no leader with a quorum.
    #[serde(rename = "outsiders")]
    NonQuorum,
    /// `Unresponsive` and `NonQuorum` combined.
    #[serde(rename = "absent")]
    Unavailable,
    /// Before side selection, every side except the recommended one; afterwards, the losing sides.
    #[serde(rename = "doubtful-sides")]
    NonAuthoritativeSides,
    #[serde(rename = "doubtful")]
    NonAuthoritative,
    /// The sources to compare with the chosen side: another cluster as a whole, or else each node.
    #[serde(rename = "others")]
    ComparisonSources,
    /// The losers that have not rejoined.
    Losers,
    /// The nodes of the chosen side.
    Winners,
    /// The voter with the latest state, for a forced quorum.
    Survivor,
    /// The other nodes of the survivor's history.
    Followers,
    /// The survivor and its followers.
    #[serde(rename = "remaining")]
    SurvivorAndFollowers,
}

impl SubjectGroup {
    pub fn is_side_group(self) -> bool {
        matches!(self, Self::NonAuthoritativeSides | Self::ComparisonSources)
    }
}

#[derive(Default)]
pub enum TaskBody {
    #[default]
    Read,
    Action(Box<RunbookAction>),
    Gate(Vec<CheckSpec>),
    Choice(ChoiceSpec),
    Unfence(UnfenceTarget),
    /// Text to copy. If `is_shell_script` is true, substituted values are shell-quoted.
    Paste {
        text: TemplateSource,
        is_shell_script: bool,
    },
    /// A free-text answer, stored in `incident.answers` under this key.
    TextInput(String),
    Close,
}

impl TaskBody {
    pub fn get_built_in_task(&self) -> Option<BuiltInTask> {
        match self {
            Self::Action(action) => action.built_in_task,
            _ => None,
        }
    }

    pub fn list_checks(&self) -> impl Iterator<Item = &CheckSpec> {
        let (completion_checks, unfence_checks): (&[CheckSpec], &[CheckSpec]) = match self {
            Self::Action(action) => (&action.completion_checks, &action.unfence_checks),
            Self::Gate(checks) => (checks, &[]),
            _ => (&[], &[]),
        };
        completion_checks.iter().chain(unfence_checks)
    }
}

pub struct RunbookAction {
    pub kind: ActionKind,
    pub name: Option<String>,
    pub command: CommandTemplate,
    /// A built-in record operation that runs instead of a command.
    pub built_in_task: Option<BuiltInTask>,
    pub completion_checks: Vec<CheckSpec>,
    /// Describes the location of an artifact that the action creates, such as a backup.
    pub artifact_template: Option<TemplateSource>,
    pub undo_command: CommandTemplate,
    pub unfence_checks: Vec<CheckSpec>,
    /// How long a request is retried while the node rejects it.
    pub retry_duration: Duration,
    pub expires_after: Option<Duration>,
}

impl RunbookAction {
    pub fn get_name(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.kind.as_str().into())
    }

    pub fn get_undo_name(&self) -> String {
        format!("{}-undo", self.get_name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BuiltInTask {
    Salvage,
    /// Compares the content of every replica.
    Compare,
    Restore,
}

/// At most one of `run`, `local`, `http`, `admin` and `by_hand` is set.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommandTemplate {
    /// A shell command to run on the node.
    #[serde(rename = "run")]
    pub node_script: Option<TemplateSource>,
    /// A shell command to run on the local host.
    #[serde(rename = "local")]
    pub local_script: Option<TemplateSource>,
    /// "METHOD /path"
    #[serde(rename = "http")]
    pub http_request: Option<TemplateSource>,
    #[serde(rename = "body")]
    pub request_body: Option<TemplateSource>,
    /// A system-specific admin command, as JSON.
    #[serde(rename = "admin")]
    pub admin_command: Option<TemplateSource>,
    /// Sends `http` or `admin` to the winner's leader instead of the subject node.
    #[serde(rename = "to_leader", default)]
    pub should_target_leader: bool,
    #[serde(rename = "by_hand")]
    pub manual_instructions: Option<TemplateSource>,
}

impl CommandTemplate {
    pub fn list_variants(&self) -> impl Iterator<Item = &TemplateSource> {
        [&self.node_script, &self.local_script, &self.http_request, &self.admin_command, &self.manual_instructions]
            .into_iter()
            .flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.list_variants().next().is_none()
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CheckSpec {
    #[serde(rename = "says")]
    pub description: Option<TemplateSource>,
    /// A condition on the diagnosis, and on `reply` if there is an `http` request.
    #[serde(rename = "see")]
    pub condition: Option<TemplateSource>,
    #[serde(rename = "http")]
    pub http_request: Option<TemplateSource>,
    /// A read-only shell command. The last line of its output must equal `expected_output`.
    #[serde(rename = "host")]
    pub host_script: Option<TemplateSource>,
    #[serde(rename = "name")]
    pub command_name: Option<String>,
    #[serde(rename = "prints")]
    pub expected_output: Option<TemplateSource>,
    #[serde(rename = "attest")]
    pub attestation: Option<TemplateSource>,
    /// Replaces `DEFAULT_CHECK_TIMEOUT` for a `host` or `http` check.
    #[serde(default, deserialize_with = "deserialize_timeout")]
    pub timeout: Option<Duration>,
}

pub const DEFAULT_CHECK_TIMEOUT: Duration = Duration::from_secs(30);

fn deserialize_timeout<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let text = String::deserialize(deserializer)?;
    match humantime::parse_duration(&text) {
        Ok(timeout) if !timeout.is_zero() => Ok(Some(timeout)),
        _ => Err(serde::de::Error::custom(format!("`timeout` is `{text}`; expected a duration such as `10m`"))),
    }
}

pub enum ChoiceSpec {
    /// Selects the winning side.
    Side,
    /// Selects the node on which to force a quorum, when the reported terms and versions are inconclusive.
    Survivor,
    /// Selects a single losing node.
    Node {
        filter: Option<TemplateSource>,
    },
    Options {
        name: String,
        options: Vec<(String, TemplateSource)>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UnfenceTarget {
    /// Fences that block clients from the winning nodes.
    Winners,
    /// Fences between the sides.
    Partition,
    All,
}
