//! Expands the includes in a built-in runbook. Users' runbook files do not pass through this module.
//!
//! A line `@include NAME` is replaced by the fragment `runbooks/common/NAME.*`, which can include others.
//! The lines after it are its arguments: `key: value`, indented by two spaces, with continuation lines
//! indented by four. Values are literal text, not YAML. A fragment has these placeholders:
//!
//! | Placeholder | If the argument is absent |
//! |---|---|
//! | `@{key}` | Expansion fails |
//! | `@{key=default}` | The default is used |
//! | `@{key?}` | The whole line is omitted |

use std::collections::{BTreeMap, BTreeSet};

macro_rules! embed_fragments {
    ($($directory:literal, $extension:literal: [$($name:literal),* $(,)?];)*) => {
        &[$($((
            concat!($directory, "/", $name),
            include_str!(concat!("../../../runbooks/common/", $directory, "/", $name, ".", $extension)),
        ),)*)*]
    };
}

/// The name and text of every file in `runbooks/common/`.
const FRAGMENTS: &[(&str, &str)] = embed_fragments! {
    "steps", "md": [
        "bring-back", "choose", "close", "drain", "force-quorum", "hold", "isolate", "preserve", "rejoin",
        "repair", "salvage", "stop-losers", "verify", "without-recovery",
    ];
    "tasks", "md": [
        "ask-about-voters", "back-up-absent", "check-disk-space", "check-source-of-truth",
        "choose-survivor", "cold-copy", "compare", "drain-side", "fence-lost-voter", "fence-unresponsive",
        "keep-logs", "lift-winner-fences", "reconnect-survivors", "reconnect", "record-cause",
        "restart-clients", "restore-members", "restore", "salvage", "separate", "set-aside", "start-voters",
        "start", "stop", "verify-cluster",
    ];
    "commands", "yaml": [
        "cold-copy", "find-supervisor", "firewall", "note-process", "set-aside-contents", "stop-and-start",
        "stop-check",
    ];
    "elasticsearch", "md": ["block-writes", "register-repository"];
    "etcd", "md": ["check-force-setting", "remove-member", "start-existing"];
    "mongodb", "md": ["add-with-horizons", "demote-primary", "set-write-concern"];
    "zookeeper", "md": ["write-server-list"];
};

#[derive(Debug, thiserror::Error)]
#[error("@include {fragment_name}: {kind}")]
pub struct IncludeError {
    fragment_name: String,
    kind: IncludeErrorKind,
}

#[derive(Debug, thiserror::Error)]
enum IncludeErrorKind {
    #[error("the fragment is not listed in `FRAGMENTS`")]
    UnknownFragment,
    #[error("expected `  key: value`, found `{0}`")]
    MalformedArgument(String),
    #[error("the argument `{0}` is given twice")]
    DuplicateArgument(String),
    #[error("the argument `{0}` is required")]
    MissingArgument(String),
    #[error("the fragment has no placeholder `{0}`")]
    UnknownArgument(String),
    #[error("unclosed placeholder in `{0}`")]
    UnclosedPlaceholder(String),
}

type IncludeArguments<'a> = BTreeMap<&'a str, Vec<&'a str>>;

/// Returns `source` as one complete page, with every `@include` expanded.
pub fn expand_includes(source: &str) -> Result<String, IncludeError> {
    let mut expanded_text = String::new();
    append_expansion(&mut expanded_text, source, FRAGMENTS)?;
    Ok(expanded_text)
}

/// Appends `source` to `expanded_text`. Consecutive blank lines become one, and a fragment that starts with a
/// heading gets a blank line before it.
fn append_expansion(expanded_text: &mut String, source: &str, fragments: &[(&str, &str)]) -> Result<(), IncludeError> {
    let mut lines = source.lines().peekable();
    while let Some(line) = lines.next() {
        let Some(name) = line.strip_prefix("@include ") else {
            append_line(expanded_text, line);
            continue;
        };
        let argument_lines = std::iter::from_fn(|| lines.next_if(|line| line.starts_with(' ')));
        let text = fragments
            .iter()
            .find(|(fragment_name, _)| *fragment_name == name)
            .ok_or(IncludeErrorKind::UnknownFragment)
            .and_then(|(_, fragment)| fill_placeholders(fragment, &parse_arguments(argument_lines)?))
            .map_err(|kind| IncludeError { fragment_name: name.into(), kind })?;
        if text.starts_with('#') {
            append_line(expanded_text, "");
        }
        append_expansion(expanded_text, &text, fragments)?;
    }
    Ok(())
}

fn append_line(expanded_text: &mut String, line: &str) {
    if !line.is_empty() || !(expanded_text.is_empty() || expanded_text.ends_with("\n\n")) {
        expanded_text.extend([line, "\n"]);
    }
}

fn parse_arguments<'a>(lines: impl Iterator<Item = &'a str>) -> Result<IncludeArguments<'a>, IncludeErrorKind> {
    let (mut arguments, mut lines) = (IncludeArguments::new(), lines.peekable());
    while let Some(line) = lines.next() {
        let (key, first_line) = line
            .strip_prefix("  ")
            .and_then(|argument| argument.split_once(": "))
            .ok_or_else(|| IncludeErrorKind::MalformedArgument(line.into()))?;
        let mut value_lines = vec![first_line];
        value_lines.extend(std::iter::from_fn(|| lines.next_if(|line| line.starts_with("    "))?.get(4..)));
        if arguments.insert(key, value_lines).is_some() {
            return Err(IncludeErrorKind::DuplicateArgument(key.into()));
        }
    }
    Ok(arguments)
}

fn fill_placeholders(fragment: &str, arguments: &IncludeArguments) -> Result<String, IncludeErrorKind> {
    let (mut text, mut used_keys) = (String::new(), BTreeSet::new());
    for line in fragment.lines() {
        // As in YAML, the continuation lines of a value are indented further than its key.
        let content = line.trim_start();
        let indent_width = line.len() - content.len() + if content.starts_with("@{") { 0 } else { 2 };
        let separator = format!("\n{:indent_width$}", "");
        let (mut filled_line, mut remainder, mut is_omitted) = (String::new(), line, false);
        while let Some((prefix, suffix)) = remainder.split_once("@{") {
            let end_index =
                find_closing_brace(suffix).ok_or_else(|| IncludeErrorKind::UnclosedPlaceholder(line.into()))?;
            let (key, modifier) =
                suffix[..end_index].split_at(suffix[..end_index].find(['=', '?']).unwrap_or(end_index));
            used_keys.insert(key);
            filled_line.push_str(prefix);
            match (arguments.get(key), modifier.strip_prefix('=')) {
                (Some(value_lines), _) => filled_line.push_str(&value_lines.join(&separator)),
                (None, Some(default_value)) => filled_line.push_str(default_value),
                (None, None) if modifier == "?" => is_omitted = true,
                (None, None) => return Err(IncludeErrorKind::MissingArgument(key.into())),
            }
            remainder = &suffix[end_index + 1..];
        }
        if !is_omitted {
            text.extend([&filled_line, remainder, "\n"]);
        }
    }
    match arguments.keys().find(|key| !used_keys.contains(*key)) {
        Some(key) => Err(IncludeErrorKind::UnknownArgument(key.to_string())),
        None => Ok(text),
    }
}

/// Returns the byte index of the first unmatched `}`, so that a default can contain `{{ node.name }}`.
fn find_closing_brace(text: &str) -> Option<usize> {
    let mut depth = 1;
    text.bytes().position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        depth == 0
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEST_FRAGMENTS: &[(&str, &str)] = &[
        ("task", "### @{title=Stop {{ node.name }}}\n\n@{note?}\n\neach: @{each}\nwhen: @{when?}\n"),
        ("step", "## Step\n\n@include task\n  each: losers\n  note: @{note?}\n"),
        ("command", "stop:\n  run: |\n    @{script}\n"),
        ("unclosed", "@{key\n"),
    ];
    const BUILT_IN_SOURCES: [&str; 4] = [
        include_str!("../../../runbooks/elasticsearch.md"),
        include_str!("../../../runbooks/etcd.md"),
        include_str!("../../../runbooks/mongodb.md"),
        include_str!("../../../runbooks/zookeeper.md"),
    ];

    fn expand_source(source: &str) -> anyhow::Result<String> {
        let mut expanded_text = String::new();
        append_expansion(&mut expanded_text, source, TEST_FRAGMENTS)?;
        Ok(expanded_text)
    }

    #[test]
    fn preserves_text_without_includes() {
        let source = "# Title\n\n  {% include \"stop\" %} \"$@\" @{key}\n";
        assert_eq!(expand_source(source).unwrap(), source);
    }

    #[test]
    fn uses_defaults_and_omits_lines_of_absent_optional_arguments() {
        let expanded_text = expand_source("Text\n@include task\n  each: losers\n").unwrap();
        assert_eq!(expanded_text, "Text\n\n### Stop {{ node.name }}\n\neach: losers\n");
    }

    #[test]
    fn substitutes_arguments_literally() {
        let expanded_text = expand_source("@include task\n  title: T\n  each: @{when}\n  when: 'a: b'\n").unwrap();
        assert_eq!(expanded_text, "### T\n\neach: @{when}\nwhen: 'a: b'\n");
    }

    #[test]
    fn indents_continuation_lines_like_the_placeholder() {
        let expanded_text = expand_source("@include command\n  script: a\n      b\nstart:\n").unwrap();
        assert_eq!(expanded_text, "stop:\n  run: |\n    a\n      b\nstart:\n");
    }

    #[test]
    fn passes_multiline_arguments_to_nested_includes() {
        let expanded_text = expand_source("@include step\n  note: a\n    b: c\n").unwrap();
        assert_eq!(expanded_text, "## Step\n\n### Stop {{ node.name }}\n\na\nb: c\n\neach: losers\n");
    }

    #[test]
    fn reports_invalid_includes() {
        for (include, expected) in [
            ("absent", "absent: the fragment is not listed in `FRAGMENTS`"),
            ("task", "task: the argument `each` is required"),
            ("task\n  each", "task: expected `  key: value`, found `  each`"),
            ("task\n  each: a\n  each: b", "task: the argument `each` is given twice"),
            ("task\n  each: a\n  wehn: b", "task: the fragment has no placeholder `wehn`"),
            ("unclosed", "unclosed: unclosed placeholder in `@{key`"),
        ] {
            assert_eq!(
                expand_source(&format!("@include {include}")).unwrap_err().to_string(),
                format!("@include {expected}")
            );
        }
    }

    #[test]
    fn expands_built_in_runbooks_completely() {
        for source in BUILT_IN_SOURCES {
            let expanded_text = expand_includes(source).unwrap();
            assert!(!expanded_text.contains("@include") && !expanded_text.contains("@{"), "{expanded_text}");
        }
    }

    #[test]
    fn includes_every_fragment() {
        let sources = [BUILT_IN_SOURCES.to_vec(), FRAGMENTS.iter().map(|(_, text)| *text).collect()].concat();
        for (name, _) in FRAGMENTS {
            let directive = format!("@include {name}");
            assert!(sources.iter().flat_map(|source| source.lines()).any(|line| line == directive), "{name}");
        }
    }
}
