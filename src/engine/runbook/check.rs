//! Validates a runbook, to report errors that would otherwise occur during an incident.

use super::{
    BuiltInTask, CheckSpec, ChoiceSpec, CommandTemplate, Diagnostic, Runbook, RunbookAction, RunbookStep, RunbookTask,
    SubjectGroup, TaskBody, TemplateSource, condition::find_unknown_segment, find_forbidden_reason,
    template::EscapeMode,
};
use crate::{
    engine::incident::context,
    model::{action::ActionKind, request::HttpMethod},
    util::text::suggest_name,
};
use minijinja::Value;

pub fn check_runbook(runbook: &Runbook, diagnostics: &mut Vec<Diagnostic>) {
    let mut checker = RunbookChecker::new(runbook, diagnostics);
    runbook.commands.values().for_each(|command| checker.check_command(command));
    for (index, step) in runbook.steps.iter().enumerate().filter(|(_, step)| !step.label.is_empty()) {
        checker.check_step(step);
        if !runbook.paths.values().any(|path| path.contains(&index)) {
            checker.report_error(
                step.line_number,
                format!("no path includes `{}`", step.label),
                "add it to a path in the front matter",
            );
        }
    }
    for (verdict, path) in &runbook.paths {
        let tasks = path
            .iter()
            .flat_map(|&step| runbook.steps[step].tasks.iter().map(move |task| (&runbook.steps[step], task)));
        let mut tasks_before_choice = tasks.take_while(|(_, task)| match task.body {
            TaskBody::Choice(ChoiceSpec::Side | ChoiceSpec::Node { .. }) => false,
            TaskBody::Choice(ChoiceSpec::Survivor) => !runbook.system.spec.recovery_policy.should_wipe_unlisted_nodes,
            _ => true,
        });
        if let Some((_, task)) = tasks_before_choice
            .find(|(step, task)| step.scope.subject_group.or(task.scope.subject_group) == Some(SubjectGroup::Losers))
        {
            checker.report_error(
                task.title.line_number,
                format!("on the path for `{verdict}` there are no losers yet"),
                "put a `choice` with `of: sides` before this task",
            );
        }
    }
}

/// Validates a `command` that is defined outside the runbook, such as in a cluster file.
pub fn check_command(runbook: &Runbook, command: &CommandTemplate) -> Vec<Diagnostic> {
    let mut diagnostics = Vec::new();
    RunbookChecker::new(runbook, &mut diagnostics).check_command(command);
    diagnostics
}

struct RunbookChecker<'a> {
    runbook: &'a Runbook,
    diagnostics: &'a mut Vec<Diagnostic>,
    /// Every variable that is in scope for the template being validated.
    context: Value,
}

impl<'a> RunbookChecker<'a> {
    fn new(runbook: &'a Runbook, diagnostics: &'a mut Vec<Diagnostic>) -> Self {
        Self { runbook, diagnostics, context: runbook.get_schema().clone() }
    }

    fn report_error(&mut self, line_number: usize, message: impl Into<String>, hint: impl Into<String>) {
        self.diagnostics.push(Diagnostic::new(line_number, message, hint));
    }

    fn check_step(&mut self, step: &RunbookStep) {
        self.context = context::build_sample_context(self.runbook, step.scope.subject_group);
        self.check_conditions([&step.scope.condition]);
        self.check_template(&step.intro_markdown, EscapeMode::Markdown);
        if step.tasks.is_empty() {
            self.report_error(step.line_number, "this step has no tasks", "add a `###` heading for each");
        }
        for task in &step.tasks {
            if step.scope.subject_group.is_some() && task.scope.subject_group.is_some() {
                self.report_error(
                    task.title.line_number,
                    "both this task and its step have `each`",
                    "keep one of them",
                );
            }
            self.check_task(task, task.scope.subject_group.or(step.scope.subject_group));
        }
    }

    fn check_task(&mut self, task: &RunbookTask, subject_group: Option<SubjectGroup>) {
        self.context = context::build_sample_context(self.runbook, subject_group);
        self.check_conditions([&task.scope.condition, &task.required_condition]);
        self.check_template(&task.title, EscapeMode::Text);
        self.check_template(&task.body_markdown, EscapeMode::Markdown);
        let line_number = task.title.line_number;
        task.body.list_checks().for_each(|check| self.check_gate_condition(check, line_number, subject_group));
        match &task.body {
            TaskBody::Action(action) => self.check_action(action, line_number, subject_group),
            TaskBody::Gate(checks) if checks.is_empty() => {
                self.report_error(line_number, "this gate has no checks", "add a `see` or an `attest` under `checks`")
            }
            TaskBody::Choice(ChoiceSpec::Node { filter }) => {
                self.context = context::build_sample_context(self.runbook, Some(SubjectGroup::Nodes));
                self.check_conditions([filter]);
            }
            TaskBody::Choice(ChoiceSpec::Options { options, .. }) => {
                options.iter().for_each(|(_, text)| self.check_template(text, EscapeMode::Text))
            }
            TaskBody::Paste { text, is_shell_script: true } => self.check_shell_script(text),
            TaskBody::Paste { text, .. } => self.check_template(text, EscapeMode::Text),
            _ => {}
        }
    }

    fn check_action(&mut self, action: &RunbookAction, line_number: usize, subject_group: Option<SubjectGroup>) {
        let (kind, find_command) = (action.kind.as_str(), |name: String| self.runbook.commands.get(&name));
        let (shared_command, shared_undo_command) =
            (find_command(action.get_name()), find_command(action.get_undo_name()));
        for command in [Some(&action.command), Some(&action.undo_command), shared_command, shared_undo_command]
            .into_iter()
            .flatten()
        {
            self.check_command(command);
            if let Some(node_script) = command.node_script.as_ref().filter(|_| subject_group.is_none()) {
                self.report_error(
                    node_script.line_number,
                    "there is no node to run this on",
                    "add `each`, or use `local` for a command on this machine",
                );
            }
        }
        action.artifact_template.iter().for_each(|template| self.check_template(template, EscapeMode::Text));
        let has_subject = if action.kind.requires_single_node() {
            subject_group.is_some_and(|subject_group| !subject_group.is_side_group())
        } else {
            subject_group.is_some()
        };
        if !has_subject
            && (action.kind.requires_single_node()
                || matches!(action.kind, ActionKind::Backup | ActionKind::PartitionFence))
        {
            self.report_error(
                line_number,
                format!("a `{kind}` action needs nodes to act on"),
                "add `each: losers`, or another group of nodes",
            );
        }
        if action.built_in_task.is_some() && (!action.command.is_empty() || action.kind != ActionKind::Other) {
            self.report_error(
                line_number,
                "an action with `app` must have `kind: other` and no command",
                "remove `app`, or remove the command and set `kind: other`",
            );
        }
        if action.built_in_task == Some(BuiltInTask::Salvage) && subject_group != Some(SubjectGroup::ComparisonSources)
        {
            self.report_error(line_number, "`app: salvage` has no sources to compare", "add `each: others`");
        }
        if action.completion_checks.is_empty()
            && action.built_in_task.is_none()
            && !matches!(action.kind, ActionKind::Stop | ActionKind::Start)
        {
            self.report_error(
                line_number,
                "this action has no completion check",
                "add a `see` or an `attest` under `until`; an exit code is not proof",
            );
        }
        match (action.kind.is_fence(), action.undo_command.is_empty()) {
            (true, true) if shared_undo_command.is_none() => {
                self.report_error(line_number, "this fence has no undo", "add `undo` with `run`, `http` or `by_hand`")
            }
            (false, false) => self.report_error(
                line_number,
                format!("a `{kind}` action cannot have `undo`"),
                "use `kind: fence` for something that must be lifted",
            ),
            _ => {}
        }
    }

    fn check_command(&mut self, command: &CommandTemplate) {
        if let Some(second_variant) = command.list_variants().nth(1) {
            self.report_error(
                second_variant.line_number,
                "there are two commands here",
                "give one of `run`, `local`, `http`, `admin` and `by_hand`",
            );
        }
        for script in [&command.node_script, &command.local_script].into_iter().flatten() {
            self.check_shell_script(script);
        }
        command.http_request.iter().for_each(|http_request| self.check_http_request(http_request));
        command.manual_instructions.iter().for_each(|text| self.check_template(text, EscapeMode::Text));
        for body in [&command.request_body, &command.admin_command].into_iter().flatten() {
            self.check_template(body, EscapeMode::Json);
            let rendered_sample = self.runbook.templates.render_template(EscapeMode::Json, &body.text, &self.context);
            if let Ok(Err(error)) = rendered_sample.map(|json| serde_json::from_str::<serde::de::IgnoredAny>(&json)) {
                self.report_error(
                    body.line_number,
                    format!("this is not JSON: {error}"),
                    "check its braces and commas; a `{{ value }}` is quoted automatically",
                );
            }
        }
    }

    fn check_gate_condition(
        &mut self,
        check: &CheckSpec,
        task_line_number: usize,
        subject_group: Option<SubjectGroup>,
    ) {
        let templates = [
            &check.description,
            &check.condition,
            &check.http_request,
            &check.host_script,
            &check.expected_output,
            &check.attestation,
        ];
        let line_number =
            templates.into_iter().flatten().map(|template| template.line_number).min().unwrap_or(task_line_number);
        let is_host_check = check.host_script.is_some() || check.command_name.is_some();
        let is_complete = match (check.attestation.is_some(), check.condition.is_some(), is_host_check) {
            (true, false, false) => check.http_request.is_none(),
            (false, true, false) => check.description.is_some(),
            (false, false, true) => {
                check.description.is_some() && check.expected_output.is_some() && check.http_request.is_none()
            }
            _ => false,
        };
        if !is_complete {
            self.report_error(
                line_number,
                "this check is incomplete, or combines two check types",
                "give `attest`; or `see` and `says`, perhaps with `http`; or `host`, `prints` and `says`",
            );
        }
        if is_host_check && subject_group.is_none() {
            self.report_error(line_number, "there is no node to run this check on", "add `each`");
        }
        if let Some(name) = check
            .command_name
            .as_ref()
            .filter(|name| check.host_script.is_none() && !self.runbook.commands.contains_key(*name))
        {
            self.report_error(
                line_number,
                format!("there is no command `{name}`"),
                suggest_name(name, self.runbook.commands.keys()),
            );
        }
        self.check_conditions([&check.condition]);
        check.host_script.iter().for_each(|script| self.check_shell_script(script));
        check.http_request.iter().for_each(|http_request| self.check_http_request(http_request));
        if let Some(http_request) =
            check.http_request.as_ref().filter(|http_request| !http_request.text.starts_with("GET "))
        {
            self.report_error(http_request.line_number, "a check must be read-only", "use GET");
        }
        [&check.description, &check.expected_output, &check.attestation]
            .into_iter()
            .flatten()
            .for_each(|text| self.check_template(text, EscapeMode::Text));
    }

    fn check_http_request(&mut self, template: &TemplateSource) {
        self.check_template(template, EscapeMode::Url);
        if HttpMethod::parse_request_line(&template.text).is_none() {
            self.report_error(
                template.line_number,
                "this is not an HTTP request",
                "write GET, PUT, POST or DELETE, then a path that starts with /",
            );
        }
    }

    fn check_shell_script(&mut self, template: &TemplateSource) {
        self.check_template(template, EscapeMode::Shell);
        if let Some(reason) = find_forbidden_reason(self.runbook.system.spec.forbidden_commands, &template.text) {
            self.report_error(
                template.line_number,
                format!("this command is not allowed: {reason}"),
                "see the safety rules in the manual",
            );
        }
        if let Some(offset) = find_quoted_placeholder(&template.text) {
            let line_number = template.line_number + template.text[..offset].matches('\n').count();
            self.report_error(
                line_number,
                "a value is substituted inside quotes, where a node's text could run as a command",
                "remove the quotes; each value is quoted automatically",
            );
        }
    }

    fn check_conditions<const N: usize>(&mut self, conditions: [&Option<TemplateSource>; N]) {
        for TemplateSource { text, line_number } in conditions.into_iter().flatten() {
            self.check_template(
                &TemplateSource { text: format!("{{% if {text} %}}{{% endif %}}"), line_number: *line_number },
                EscapeMode::Text,
            );
        }
    }

    fn check_template(&mut self, template: &TemplateSource, escape_mode: EscapeMode) {
        let templates = &self.runbook.templates;
        let variables = match templates.list_variables(&template.text) {
            Ok(variables) => variables,
            Err((line_offset, error)) => {
                return self.report_error(
                    template.line_number + line_offset,
                    error.to_string(),
                    "a value is `{{ name }}`, and a condition is written without braces",
                );
            }
        };
        if let Some(message) = templates.find_unknown_name(escape_mode, &template.text, &self.context) {
            self.report_error(template.line_number, message, "check its spelling");
        }
        for variable in variables {
            if let Some(hint) = find_unknown_segment(&self.context, &variable) {
                let line_offset =
                    template.text.find(&variable).map_or(0, |index| template.text[..index].matches('\n').count());
                self.report_error(template.line_number + line_offset, format!("there is no `{variable}` here"), hint);
            }
        }
    }
}

/// The byte offset of the first `{{ value }}` inside shell quotes. As in a shell, `$(` opens an unquoted context.
fn find_quoted_placeholder(script: &str) -> Option<usize> {
    let mut open_delimiters: Vec<char> = Vec::new();
    let mut remainder = script;
    while let Some(next_char) = remainder.chars().next() {
        let quote = open_delimiters.last().copied().filter(|&c| c != '(');
        let mut token_length = next_char.len_utf8();
        match (next_char, quote) {
            ('{', Some(_)) if remainder.starts_with("{{") => return Some(script.len() - remainder.len()),
            ('{', _) if remainder.starts_with("{{") || remainder.starts_with("{%") => {
                token_length = remainder
                    .find(if remainder.starts_with("{{") { "}}" } else { "%}" })
                    .map_or(remainder.len(), |end_index| end_index + 2);
            }
            ('\\', None | Some('"')) => token_length += remainder[1..].chars().next().map_or(0, char::len_utf8),
            ('\'' | '"', None) => open_delimiters.push(next_char),
            ('$', None | Some('"')) if remainder.starts_with("$(") => open_delimiters.push('('),
            (')', None) => drop(open_delimiters.pop()),
            _ if Some(next_char) == quote => drop(open_delimiters.pop()),
            _ => {}
        }
        remainder = &remainder[token_length..];
    }
    None
}
