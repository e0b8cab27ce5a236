//! Errors in a user-written file, each with a line number and a hint.

use crate::util::text::{format_count, get_paste_hint, sanitize_text, suggest_name, truncate_line};
use std::fmt;

#[derive(Debug)]
pub struct Diagnostic {
    pub line_number: usize,
    pub message: String,
    pub hint: String,
}

impl Diagnostic {
    pub fn new(line_number: usize, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { line_number, message: message.into(), hint: hint.into() }
    }

    /// `fallback_line_number` is the lowest line to report, and is used if `error` has no location.
    pub fn from_yaml(error: &serde_saphyr::Error, source: &str, fallback_line_number: usize) -> Self {
        let line_number = error
            .location()
            .map_or(fallback_line_number, |location| location.line() as usize)
            .max(fallback_line_number);
        let full_message = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let message = full_message.rsplit_once(" at line ").map_or(full_message.as_str(), |(message, _)| message);
        let line_text = get_source_line(source, line_number);
        if let Some((error_prefix, known_keys)) = message.split_once(", expected one of ") {
            let unknown_key = error_prefix.split('`').nth(1).unwrap_or_default();
            return Self::new(
                line_number,
                error_prefix,
                suggest_name(unknown_key, known_keys.split(", ").map(|name| name.trim_matches('`'))),
            );
        }
        let hint = if message.starts_with("missing field") {
            "add that key"
        } else if message.contains("expected mapping") {
            "this needs keys and values, such as `id: a`"
        } else if let Some(hint) = get_paste_hint(line_text) {
            hint
        } else if line_text.trim_start_matches(' ').starts_with('\t') {
            "indent with spaces; YAML allows no tabs"
        } else if line_text.contains(": {{") || line_text.contains(": {%") || line_text.matches(": ").count() > 1 {
            "put quotes around a value that starts with `{` or contains `: `"
        } else {
            "this is YAML: one `key: value` a line, with lists and their items indented alike"
        };
        Self::new(line_number, message, hint)
    }
}

#[derive(Debug)]
pub struct DiagnosticList {
    file_name: String,
    /// Each diagnostic with the text of its source line.
    pub entries: Vec<(Diagnostic, String)>,
}

impl DiagnosticList {
    pub fn new(file_name: &str, source: &str, mut diagnostics: Vec<Diagnostic>) -> Self {
        diagnostics.sort_by_key(|diagnostic| diagnostic.line_number);
        diagnostics.dedup_by(|a, b| (a.line_number, &a.message) == (b.line_number, &b.message));
        let add_line_text = |diagnostic: Diagnostic| {
            let line_text = truncate_line(get_source_line(source, diagnostic.line_number), 100);
            (diagnostic, line_text)
        };
        Self { file_name: file_name.into(), entries: diagnostics.into_iter().map(add_line_text).collect() }
    }
}

fn get_source_line(source: &str, line_number: usize) -> &str {
    source.lines().nth(line_number.saturating_sub(1)).unwrap_or_default()
}

impl fmt::Display for DiagnosticList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} has {}", self.file_name, format_count(self.entries.len(), "error", "errors"))?;
        for (Diagnostic { line_number, message, hint }, text) in &self.entries {
            write!(
                f,
                "\n\n{}:{line_number}: {}\n    | {text}\n    hint: {hint}",
                self.file_name,
                sanitize_text(message)
            )?;
        }
        Ok(())
    }
}

impl std::error::Error for DiagnosticList {}
