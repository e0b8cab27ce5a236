//! Renders templates. Each value is escaped for its `EscapeMode`, so that text from a node cannot inject syntax.

use super::CommandTemplate;
use crate::util::{
    redact::mask_free_text,
    text::{format_list, quote_shell_word, sanitize_text},
};
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior, Value, value::ValueKind};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::collections::{BTreeMap, HashSet};

/// Terminates a template with an infinite loop before it can block the UI.
const MAX_INSTRUCTIONS: u64 = 2_000_000;
const PATH_SEGMENT_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const MARKDOWN_SYNTAX: &str = "\\`*_[]<>&#!|~";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EscapeMode {
    Text,
    Markdown,
    Shell,
    Url,
    Json,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error("`{0}` is not defined")]
    UndefinedName(String),
    #[error("`{0}` is not known")]
    UnknownValue(String),
    #[error("{kind}: {detail}")]
    Detailed { kind: ErrorKind, detail: String },
    #[error("{0}")]
    Other(ErrorKind),
}

/// One environment for each `EscapeMode`, and one for conditions in which any undefined value is an error.
pub struct TemplateEngine([Environment<'static>; 5], Environment<'static>);

impl TemplateEngine {
    /// A shell template can `{% include "name" %}` any of `commands`.
    pub fn new(commands: &BTreeMap<String, CommandTemplate>) -> Self {
        let mut environments =
            [EscapeMode::Text, EscapeMode::Markdown, EscapeMode::Shell, EscapeMode::Url, EscapeMode::Json]
                .map(build_environment);
        let scripts: BTreeMap<String, String> = commands
            .iter()
            .filter_map(|(name, command)| Some((name.clone(), command.node_script.as_ref()?.text.clone())))
            .collect();
        environments[EscapeMode::Shell as usize].set_loader(move |name| Ok(scripts.get(name).cloned()));
        let mut strict_environment = build_environment(EscapeMode::Text);
        strict_environment.set_undefined_behavior(UndefinedBehavior::Strict);
        Self(environments, strict_environment)
    }

    pub fn render_template(
        &self,
        escape_mode: EscapeMode,
        source: &str,
        context: &Value,
    ) -> Result<String, TemplateError> {
        let rendered_text = self.0[escape_mode as usize]
            .render_str(source, context.clone())
            .map_err(|error| convert_error(&error, source))?;
        Ok(sanitize_text(rendered_text.trim()))
    }

    /// Renders `source`, or else its error message, as plain text. Secrets are masked, because the journal stores it.
    pub fn render_text_or_error(&self, source: &str, context: &Value) -> String {
        mask_free_text(
            &self.render_template(EscapeMode::Text, source, context).unwrap_or_else(|error| error.to_string()),
        )
    }

    pub(super) fn evaluate_strict_condition(&self, condition: &str, context: &Value) -> Result<bool, TemplateError> {
        match self.1.compile_expression(condition).and_then(|expression| expression.eval(context.clone())) {
            Ok(value) if value.is_undefined() => Err(TemplateError::UndefinedName(condition.into())),
            Ok(value) => Ok(value.is_true()),
            Err(error) => Err(convert_error(&error, condition)),
        }
    }

    pub(super) fn evaluate_condition(&self, condition: &str, context: &Value) -> Result<bool, TemplateError> {
        let value = self.0[EscapeMode::Text as usize]
            .compile_expression(condition)
            .and_then(|expression| expression.eval(context.clone()));
        value.map(|value| value.is_true()).map_err(|error| convert_error(&error, condition))
    }

    /// The dotted names that `source` reads, or the 0-based line and its syntax error.
    pub fn list_variables(&self, source: &str) -> Result<HashSet<String>, (usize, TemplateError)> {
        let template = self.0[EscapeMode::Text as usize].template_from_str(source);
        template
            .map(|template| template.undeclared_variables(true))
            .map_err(|error| (error.line().unwrap_or(1) - 1, convert_error(&error, "")))
    }

    /// An error that does not depend on the data: an unknown filter, test, function, method or include.
    pub fn find_unknown_name(&self, escape_mode: EscapeMode, source: &str, context: &Value) -> Option<String> {
        let error = self.0[escape_mode as usize].render_str(source, context.clone()).err()?;
        let static_error_kinds = [
            ErrorKind::UnknownFilter,
            ErrorKind::UnknownTest,
            ErrorKind::UnknownFunction,
            ErrorKind::UnknownMethod,
            ErrorKind::TemplateNotFound,
        ];
        static_error_kinds.contains(&error.kind()).then(|| convert_error(&error, "").to_string())
    }
}

fn build_environment(escape_mode: EscapeMode) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_debug(true);
    environment.set_undefined_behavior(UndefinedBehavior::Chainable);
    environment.add_filter("listed", |items: Vec<Value>| format_list(items));
    environment.set_formatter(move |output, _, value| Ok(output.write_str(&escape_value(escape_mode, value)?)?));
    environment
}

fn escape_value(escape_mode: EscapeMode, value: &Value) -> Result<String, Error> {
    let build_undefined_error = || Error::new(ErrorKind::UndefinedError, "is not known");
    if value.is_none() || value.is_undefined() {
        // A command with a missing value could act on the wrong target, so rendering fails.
        return if matches!(escape_mode, EscapeMode::Text | EscapeMode::Markdown) {
            Ok("?".into())
        } else {
            Err(build_undefined_error())
        };
    }
    let format_text = || sanitize_text(&value.to_string()).replace('\n', " ");
    Ok(match escape_mode {
        EscapeMode::Text => format_text(),
        EscapeMode::Markdown => escape_markdown(&format_text()),
        EscapeMode::Shell if value.kind() == ValueKind::Seq => {
            let arguments =
                value.try_iter()?.map(|item| escape_value(escape_mode, &item)).collect::<Result<Vec<_>, _>>()?;
            Some(arguments.join(" ")).filter(|arguments| !arguments.is_empty()).ok_or_else(build_undefined_error)?
        }
        EscapeMode::Shell => quote_shell_word(&format_text()),
        EscapeMode::Url => utf8_percent_encode(&format_text(), PATH_SEGMENT_ENCODE_SET).to_string(),
        EscapeMode::Json => {
            serde_json::to_string(value).map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()))?
        }
    })
}

pub fn escape_markdown(text: &str) -> String {
    text.chars().flat_map(|c| MARKDOWN_SYNTAX.contains(c).then_some('\\').into_iter().chain([c])).collect()
}

/// Undoes the Markdown escaping inside code, where a backslash is not an escape.
pub fn unescape_code(code: &str) -> String {
    MARKDOWN_SYNTAX.chars().rev().fold(code.into(), |code: String, c| code.replace(&format!("\\{c}"), &c.to_string()))
}

fn convert_error(error: &Error, source: &str) -> TemplateError {
    let failed_expression =
        error.range().and_then(|range| source.get(range)).filter(|_| error.kind() == ErrorKind::UndefinedError);
    match (failed_expression, error.detail()) {
        (Some(failed_expression), _) => TemplateError::UnknownValue(failed_expression.trim_start_matches('.').into()),
        (None, Some(detail)) => TemplateError::Detailed { kind: error.kind(), detail: detail.into() },
        (None, None) => TemplateError::Other(error.kind()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render_template(escape_mode: EscapeMode, name: &str) -> String {
        TemplateEngine::new(&BTreeMap::new())
            .render_template(escape_mode, "{{ name }}", &minijinja::context! { name })
            .unwrap()
    }

    #[test]
    fn quotes_shell_metacharacters_as_one_argument() {
        for name in ["a b", "$(reboot)", "it's; `id`", "*", "", "~root", "a=b"] {
            let script = format!("printf '[%s]' {}", render_template(EscapeMode::Shell, name));
            let stdout = std::process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
            assert_eq!(String::from_utf8(stdout).unwrap(), format!("[{name}]"));
        }
    }

    #[test]
    fn escapes_values_for_each_escape_mode() {
        assert_eq!(render_template(EscapeMode::Url, "a/b?c"), "a%2Fb%3Fc");
        assert_eq!(render_template(EscapeMode::Json, "a\"b"), r#""a\"b""#);
        assert_eq!(render_template(EscapeMode::Markdown, "*a*\n# b"), r"\*a\* \# b");
    }

    #[test]
    fn rejects_command_with_undefined_value() {
        let context = minijinja::context! { pid => (), dirs => Vec::<String>::new() };
        let templates = TemplateEngine::new(&BTreeMap::new());
        assert!(
            templates
                .render_template(EscapeMode::Shell, "kill {{ pid }}", &context)
                .unwrap_err()
                .to_string()
                .contains("not known")
        );
        assert!(templates.render_template(EscapeMode::Shell, "du {{ dirs }}", &context).is_err());
    }
}
