//! Parses the fenced YAML code blocks that define a task's behavior.

use super::{
    BuiltInTask, CheckSpec, ChoiceSpec, CommandTemplate, Diagnostic, RunbookAction, RunbookTask, SubjectGroup,
    TaskBody, TaskScope, TemplateSource, UnfenceTarget,
};
use crate::{model::action::ActionKind, util::text::suggest_name};
use serde::{Deserialize, de::DeserializeOwned};
use std::collections::BTreeMap;

pub const BLOCK_LANGUAGES: [&str; 8] = ["step", "action", "gate", "choice", "lift", "paste", "ask", "commands"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ActionBlock {
    kind: ActionKind,
    name: Option<String>,
    #[serde(rename = "each")]
    subject_group: Option<SubjectGroup>,
    #[serde(rename = "when")]
    condition: Option<TemplateSource>,
    #[serde(rename = "optional", default)]
    is_optional: bool,
    #[serde(rename = "required_when")]
    required_condition: Option<TemplateSource>,
    #[serde(rename = "run")]
    node_script: Option<TemplateSource>,
    #[serde(rename = "local")]
    local_script: Option<TemplateSource>,
    #[serde(rename = "http")]
    http_request: Option<TemplateSource>,
    #[serde(rename = "body")]
    request_body: Option<TemplateSource>,
    #[serde(rename = "admin")]
    admin_command: Option<TemplateSource>,
    #[serde(rename = "to_leader", default)]
    should_target_leader: bool,
    #[serde(rename = "retry")]
    retry_duration: Option<TemplateSource>,
    #[serde(rename = "app")]
    built_in_task: Option<BuiltInTask>,
    #[serde(rename = "until", default)]
    completion_checks: Vec<CheckSpec>,
    #[serde(rename = "keeps")]
    artifact_template: Option<TemplateSource>,
    #[serde(rename = "undo", default)]
    undo_command: CommandTemplate,
    #[serde(rename = "lifted", default)]
    unfence_checks: Vec<CheckSpec>,
    #[serde(rename = "expires")]
    expires_after: Option<TemplateSource>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GateBlock {
    #[serde(rename = "each")]
    subject_group: Option<SubjectGroup>,
    #[serde(rename = "when")]
    condition: Option<TemplateSource>,
    #[serde(rename = "optional", default)]
    is_optional: bool,
    checks: Vec<CheckSpec>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ChoiceBlock {
    #[serde(rename = "when")]
    condition: Option<TemplateSource>,
    #[serde(rename = "of")]
    subject: Option<ChoiceSubject>,
    #[serde(rename = "among")]
    filter: Option<TemplateSource>,
    name: Option<String>,
    options: Option<BTreeMap<String, TemplateSource>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ChoiceSubject {
    Sides,
    Nodes,
    Survivor,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UnfenceBlock {
    #[serde(rename = "of")]
    target: UnfenceTarget,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PasteBlock {
    #[serde(rename = "when")]
    condition: Option<TemplateSource>,
    text: Option<TemplateSource>,
    commands: Option<TemplateSource>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TextInputBlock {
    #[serde(rename = "when")]
    condition: Option<TemplateSource>,
    name: String,
}

/// Parses `text`, which starts after `line_number` of `source`, so that error locations are line numbers in `source`.
pub fn parse_yaml<T: DeserializeOwned>(source: &str, line_number: usize, text: &str) -> Result<T, Diagnostic> {
    serde_saphyr::from_str(&format!("{}{text}\n", "\n".repeat(line_number)))
        .map_err(|error| Diagnostic::from_yaml(&error, source, line_number))
}

pub fn parse_task_block(
    task: &mut RunbookTask,
    language: &str,
    source: &str,
    line_number: usize,
    text: &str,
) -> Result<(), Diagnostic> {
    task.body = match language {
        "action" => {
            let block: ActionBlock = parse_yaml(source, line_number, text)?;
            task.scope = TaskScope { subject_group: block.subject_group, condition: block.condition };
            (task.is_optional, task.required_condition) = (block.is_optional, block.required_condition);
            let parse_duration = |duration_source: TemplateSource| {
                humantime::parse_duration(&duration_source.text).map_err(|error| {
                    let message = format!("`{}` is not a duration: {error}", duration_source.text);
                    Diagnostic::new(duration_source.line_number, message, "write a duration such as `1h`")
                })
            };
            TaskBody::Action(Box::new(RunbookAction {
                kind: block.kind,
                name: block.name,
                command: CommandTemplate {
                    node_script: block.node_script,
                    local_script: block.local_script,
                    http_request: block.http_request,
                    request_body: block.request_body,
                    admin_command: block.admin_command,
                    should_target_leader: block.should_target_leader,
                    manual_instructions: None,
                },
                built_in_task: block.built_in_task,
                completion_checks: block.completion_checks,
                artifact_template: block.artifact_template,
                undo_command: block.undo_command,
                unfence_checks: block.unfence_checks,
                retry_duration: block.retry_duration.map(parse_duration).transpose()?.unwrap_or_default(),
                expires_after: block.expires_after.map(parse_duration).transpose()?,
            }))
        }
        "gate" => {
            let GateBlock { subject_group, condition, is_optional, checks } = parse_yaml(source, line_number, text)?;
            (task.scope, task.is_optional) = (TaskScope { subject_group, condition }, is_optional);
            TaskBody::Gate(checks)
        }
        "choice" => {
            let ChoiceBlock { condition, subject, filter, name, options } = parse_yaml(source, line_number, text)?;
            task.scope.condition = condition;
            TaskBody::Choice(match (subject, name, options) {
                (Some(ChoiceSubject::Sides), None, None) if filter.is_none() => ChoiceSpec::Side,
                (Some(ChoiceSubject::Survivor), None, None) if filter.is_none() => ChoiceSpec::Survivor,
                (Some(ChoiceSubject::Nodes), None, None) => ChoiceSpec::Node { filter },
                (None, Some(name), Some(options)) if options.len() > 1 && filter.is_none() => {
                    let mut options: Vec<(String, TemplateSource)> = options.into_iter().collect();
                    options.sort_by_key(|(_, text)| text.line_number);
                    ChoiceSpec::Options { name, options }
                }
                _ => {
                    return Err(Diagnostic::new(
                        line_number,
                        "this `choice` has an invalid combination of keys",
                        "give `of: sides` or `of: survivor`, or `of: nodes` with `among`, or a `name` and two or more `options`",
                    ));
                }
            })
        }
        "lift" => TaskBody::Unfence(parse_yaml::<UnfenceBlock>(source, line_number, text)?.target),
        "paste" => {
            let PasteBlock { condition, text, commands } = parse_yaml(source, line_number, text)?;
            task.scope.condition = condition;
            match (text, commands) {
                (Some(text), None) => TaskBody::Paste { text, is_shell_script: false },
                (None, Some(text)) => TaskBody::Paste { text, is_shell_script: true },
                _ => {
                    return Err(Diagnostic::new(
                        line_number,
                        "this `paste` has both or neither of `text` and `commands`",
                        "give either `text` or `commands`",
                    ));
                }
            }
        }
        "ask" => {
            let TextInputBlock { condition, name } = parse_yaml(source, line_number, text)?;
            task.scope.condition = condition;
            TaskBody::TextInput(name)
        }
        _ => {
            return Err(Diagnostic::new(
                line_number,
                format!("unknown code block `{language}`"),
                suggest_name(language, BLOCK_LANGUAGES),
            ));
        }
    };
    Ok(())
}
