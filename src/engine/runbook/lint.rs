//! Problems that `runbook check` reports but that do not prevent a run, because the engine fails closed
//! on them: a runbook written for an earlier release must still open during an incident.

use super::{
    CheckSpec, ChoiceSpec, CommandTemplate, Diagnostic, Runbook, RunbookTask, TaskBody, TemplateSource,
    classify_command, list_undeclared_kinds,
};
use crate::model::action::ActionKind;
use itertools::Itertools;

/// Bounds the expansion of includes, which can be cyclic.
const MAX_INCLUDE_DEPTH: usize = 4;

pub fn lint_runbook(runbook: &Runbook) -> Vec<Diagnostic> {
    runbook
        .list_tasks()
        .flat_map(|task| {
            let checks = task.body.list_checks().filter_map(|check| lint_host_check(runbook, task, check));
            lint_kind(runbook, task).into_iter().chain(checks)
        })
        .chain(list_conditions(runbook).filter_map(|condition| lint_condition(runbook, condition)))
        .collect()
}

fn list_conditions(runbook: &Runbook) -> impl Iterator<Item = &TemplateSource> {
    let task_conditions = runbook.list_tasks().flat_map(|task| {
        let filter = if let TaskBody::Choice(ChoiceSpec::Node { filter }) = &task.body { filter } else { &None };
        [&task.scope.condition, &task.required_condition, filter]
            .into_iter()
            .chain(task.body.list_checks().map(|check| &check.condition))
    });
    runbook.steps.iter().map(|step| &step.scope.condition).chain(task_conditions).flatten()
}

fn lint_condition(runbook: &Runbook, condition: &TemplateSource) -> Option<Diagnostic> {
    let undefined_name = runbook.find_undefined_name(&condition.text, &runbook.list_variables(&condition.text))?;
    Some(Diagnostic::new(
        condition.line_number,
        format!("there is no `{}` here", undefined_name.name),
        undefined_name.hint,
    ))
}

/// `source`, preceded by the source of each command that it includes.
fn expand_includes(runbook: &Runbook, source: &str, depth: usize) -> String {
    let is_included = |name: &str| depth < MAX_INCLUDE_DEPTH && source.contains(&format!("include \"{name}\""));
    let included_commands = runbook.commands.iter().filter(|(name, _)| is_included(name));
    included_commands
        .filter_map(|(_, command)| Some(expand_includes(runbook, &command.node_script.as_ref()?.text, depth + 1)))
        .chain([source.to_owned()])
        .join("\n")
}

fn get_command_source(runbook: &Runbook, name: &str, inline_command: &CommandTemplate) -> String {
    let command = runbook.commands.get(name).filter(|_| inline_command.is_empty()).unwrap_or(inline_command);
    let variants = [&command.node_script, &command.local_script, &command.http_request, &command.admin_command];
    variants.into_iter().flatten().map(|template| expand_includes(runbook, &template.text, 0)).join("\n")
}

fn lint_kind(runbook: &Runbook, task: &RunbookTask) -> Option<Diagnostic> {
    let (kinds, declaration) = match &task.body {
        TaskBody::Action(action) if action.kind == ActionKind::Other => {
            let source = get_command_source(runbook, &action.get_name(), &action.command);
            (list_undeclared_kinds(action.kind, &action.get_name(), &source), "has `kind: other`")
        }
        TaskBody::Paste { text, is_shell_script: true } => {
            (classify_command(&expand_includes(runbook, &text.text, 0)), "is in a `paste`")
        }
        _ => return None,
    };
    let kind = kinds.first()?.as_str();
    Some(Diagnostic::new(
        task.title.line_number,
        format!("this command falls under the safety rules of `{kind}`, but {declaration}"),
        format!("use an action with `kind: {kind}`; the engine applies those rules either way"),
    ))
}

fn lint_host_check(runbook: &Runbook, task: &RunbookTask, check: &CheckSpec) -> Option<Diagnostic> {
    let expected_output = check.expected_output.as_ref()?;
    let inline_command = CommandTemplate { node_script: check.host_script.clone(), ..CommandTemplate::default() };
    let source = get_command_source(runbook, check.command_name.as_deref().unwrap_or_default(), &inline_command);
    if let Some(kind) = classify_command(&source).first() {
        let message = format!("a check must be read-only, and this one is a `{}` action", kind.as_str());
        return Some(Diagnostic::new(task.title.line_number, message, "move the command into an action"));
    }
    let last_command = source.trim_end().rsplit(['|', ';', '&', '\n']).next().unwrap_or_default();
    let is_grep_count = source.trim_end().lines().next_back().is_some_and(|line| !line.contains("||"))
        && last_command.trim_start().starts_with("grep -c");
    (expected_output.text == "0" && is_grep_count).then(|| {
        Diagnostic::new(
            expected_output.line_number,
            "this check cannot pass: `grep -c` exits 1 when it prints 0, and a check must exit 0",
            "count with `awk '/PATTERN/ {n++} END {print n+0}'`, and fail if its input cannot be read",
        )
    })
}
