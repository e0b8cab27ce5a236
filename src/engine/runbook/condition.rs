//! Evaluates conditions. A name that does not exist is an error; a name whose value is null is not.

use super::{ChoiceSpec, Runbook, SubjectGroup, TaskBody, template::TemplateError};
use crate::{engine::incident::context, util::text::suggest_name};
use itertools::Itertools;
use minijinja::{Value, value::ValueKind};
use regex::Regex;
use std::sync::LazyLock;

/// Maps whose keys are defined by the runbook, the cluster file or the server.
const SCHEMALESS_MAPS: [&str; 3] = ["answers", "vars", "reply"];
const BUILT_IN_NAMES: [&str; 4] = ["range", "dict", "namespace", "loop"];

/// An attribute of a list item, which the template compiler does not report as a variable.
#[allow(clippy::expect_used, reason = "the pattern is a constant, and tested")]
static ITEM_ATTRIBUTE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?:(?:(?:select|reject)attr\(|attribute\s*=)\s*["']|\]\.)([A-Za-z_][\w.]*)"#)
        .expect("a valid pattern")
});

pub struct UndefinedName {
    pub name: String,
    pub hint: String,
}

impl Runbook {
    pub fn evaluate_condition(&self, condition: &str, context: &Value) -> Result<bool, TemplateError> {
        let variables = self.list_variables(condition);
        let root_names = variables.iter().filter_map(|variable| variable.split('.').next()).collect_vec();
        let undefined_root = root_names.iter().find(|root| {
            !BUILT_IN_NAMES.contains(root) && !context.get_attr(root).is_ok_and(|value| !value.is_undefined())
        });
        let undefined_name = undefined_root.map(|root| (*root).to_owned()).or_else(|| {
            self.find_undefined_name(condition, &variables).map(|undefined_variable| undefined_variable.name)
        });
        match undefined_name {
            Some(name) => Err(TemplateError::UndefinedName(name)),
            None if has_external_data(&variables) => self.templates.evaluate_strict_condition(condition, context),
            None => self.templates.evaluate_condition(condition, context),
        }
    }

    pub(super) fn get_schema(&self) -> &Value {
        self.schema.get_or_init(|| context::build_sample_context(self, Some(SubjectGroup::NonAuthoritativeSides)))
    }

    /// The dotted names that `condition` reads, sorted; none if it has a syntax error.
    pub(super) fn list_variables(&self, condition: &str) -> Vec<String> {
        let variables = self.templates.list_variables(&format!("{{% if {condition} %}}{{% endif %}}"));
        variables.into_iter().flatten().sorted().collect()
    }

    /// Validates against the schema and not against live data, which omits the facts of an unresponsive node.
    pub(super) fn find_undefined_name(&self, condition: &str, variables: &[String]) -> Option<UndefinedName> {
        let schema = self.get_schema();
        let undefined_variable = variables.iter().find_map(|name| {
            let hint = find_unknown_segment(schema, name).or_else(|| self.find_unknown_answer(name))?;
            Some(UndefinedName { name: name.clone(), hint })
        });
        if undefined_variable.is_some() || has_external_data(variables) {
            return undefined_variable;
        }
        ITEM_ATTRIBUTE.captures_iter(condition).find_map(|captures| {
            let (_, [name]) = captures.extract();
            let mut items = Vec::new();
            collect_list_items(schema, &mut items);
            let hints: Option<Vec<String>> = items.iter().map(|item| find_unknown_segment(item, name)).collect();
            hints.map(|_| UndefinedName { name: name.into(), hint: "no list item has this attribute".into() })
        })
    }

    /// A hint, if `variable` reads an answer that no task records.
    fn find_unknown_answer(&self, variable: &str) -> Option<String> {
        let answer = variable.strip_prefix("incident.answers.")?;
        let mut answer_names = self.list_tasks().filter_map(|task| match &task.body {
            TaskBody::TextInput(name) | TaskBody::Choice(ChoiceSpec::Options { name, .. }) => Some(name),
            _ => None,
        });
        (!answer_names.contains(&answer.to_owned())).then(|| "no `ask` or `choice` has this `name`".into())
    }
}

/// Whether `variables` include schemaless data, in which a missing key is detectable only at run time.
fn has_external_data(variables: &[String]) -> bool {
    variables.iter().any(|variable| matches!(variable.split('.').next(), Some("reply" | "vars")))
}

/// Adds to `items` every map that is an item of a list anywhere in `value`.
fn collect_list_items(value: &Value, items: &mut Vec<Value>) {
    let is_map = value.kind() == ValueKind::Map;
    if !is_map && value.kind() != ValueKind::Seq {
        return;
    }
    for element in value.try_iter().into_iter().flatten() {
        let child = if is_map { value.get_item(&element).unwrap_or_default() } else { element };
        collect_list_items(&child, items);
        if !is_map && child.kind() == ValueKind::Map {
            items.push(child);
        }
    }
}

/// A hint, if a segment of the dotted name `variable` is not in `context`.
pub(super) fn find_unknown_segment(context: &Value, variable: &str) -> Option<String> {
    let mut value = context.clone();
    for segment in variable
        .split('.')
        .take_while(|segment| !SCHEMALESS_MAPS.contains(segment) && !BUILT_IN_NAMES.contains(segment))
    {
        if value.kind() != ValueKind::Map {
            return None;
        }
        let child = value.get_attr(segment).ok().filter(|child| !child.is_undefined());
        value = match (child, segment) {
            (Some(child), _) => child,
            (None, "node") => return Some("add `each` to say which nodes this is for".into()),
            (None, "side") => return Some("add `each: doubtful-sides`".into()),
            (None, _) => return Some(suggest_name(segment, value.try_iter().ok()?.map(|key| key.to_string()))),
        };
    }
    None
}
