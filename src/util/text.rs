//! Helpers to read, sanitize and format human-readable text.

use anyhow::{Context, ensure};
use chrono::{DateTime, Utc};
use itertools::Itertools;
use std::{fmt::Display, path::Path, time::Duration};

/// Reads the user-edited text file at `path`. Handles a byte-order mark, and normalizes line endings to LF.
pub fn read_user_file(path: &Path) -> anyhow::Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed && !text.contains('\0'), "{} is not UTF-8 text; save it as UTF-8", path.display());
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Returns a hint if `line` has a copy-and-paste artifact that can cause a parse error.
pub fn get_paste_hint(line: &str) -> Option<&'static str> {
    if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        Some("this line has a no-break space; type its spaces again")
    } else if line.contains(['“', '”', '‘', '’']) {
        Some("this line has curly quotes; use straight ones")
    } else {
        line.starts_with("```").then_some("remove the pasted ``` lines")
    }
}

/// Replaces the control and bidirectional characters in `text`, which could move the cursor or reorder output.
pub fn sanitize_text(text: &str) -> String {
    let sanitize_char = |c| match c {
        '\n' => c,
        '\t' | '\r' => ' ',
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => char::REPLACEMENT_CHARACTER,
        _ if c.is_control() => char::REPLACEMENT_CHARACTER,
        _ => c,
    };
    text.chars().map(sanitize_char).collect()
}

/// Sanitizes `text`, collapses its whitespace, and replaces anything after `max_chars` characters with "…".
pub fn truncate_line(text: &str, max_chars: usize) -> String {
    let line = sanitize_text(&text.split_whitespace().take(max_chars).join(" "));
    match line.char_indices().nth(max_chars) {
        Some((end_offset, _)) => format!("{}…", &line[..end_offset]),
        None => line,
    }
}

/// Formats `items` as "a", "a and b" or "a, b and c". A list over `MAX_ITEMS` ends in the omitted count.
pub fn format_list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const MAX_ITEMS: usize = 6;
    let items: Vec<T> = items.into_iter().collect();
    match items.as_slice() {
        [] => "none".into(),
        [single_item] => single_item.to_string(),
        [leading_items @ .., last_item] if items.len() <= MAX_ITEMS => {
            format!("{} and {last_item}", leading_items.iter().join(", "))
        }
        _ => format!("{} and {} more", items[..MAX_ITEMS - 1].iter().join(", "), items.len() - MAX_ITEMS + 1),
    }
}

pub fn select_plural<'a>(count: usize, singular: &'a str, plural: &'a str) -> &'a str {
    if count == 1 { singular } else { plural }
}

/// Formats `count` with its noun: "1 shard", "3 shards".
pub fn format_count(count: usize, singular: &str, plural: &str) -> String {
    format!("{count} {}", select_plural(count, singular, plural))
}

/// Formats `duration` as "42s", "4m12s", "3h05m" or "2d03h".
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86400 => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d{:02}h", seconds / 86400, seconds % 86400 / 3600),
    }
}

/// Formats the time from `start_time` to `end_time` like `format_duration`. A negative interval is "0s".
pub fn format_interval(start_time: DateTime<Utc>, end_time: DateTime<Utc>) -> String {
    format_duration((end_time - start_time).to_std().unwrap_or_default())
}

/// Returns a hint for `unknown_name`: the closest of `known_names` by edit distance, or else all of them.
pub fn suggest_name<T: AsRef<str>>(unknown_name: &str, known_names: impl IntoIterator<Item = T>) -> String {
    let known_names: Vec<T> = known_names.into_iter().collect();
    let distances = known_names.iter().map(|name| {
        (strsim::damerau_levenshtein(&unknown_name.to_lowercase(), &name.as_ref().to_lowercase()), name.as_ref())
    });
    match distances.min() {
        Some((distance, name)) if distance <= (unknown_name.chars().count() / 2).min(2) => {
            format!("did you mean `{name}`?")
        }
        Some(_) => format!("use one of: {}", known_names.iter().map(AsRef::as_ref).join(", ")),
        None => "there is nothing to choose from".into(),
    }
}

/// Quotes `text` as one shell word. Single quotes keep JSON readable; `shlex` handles text that contains one.
pub fn quote_shell_word(text: &str) -> String {
    let is_shell_safe_char = |c: char| c.is_ascii_alphanumeric() || "/._-:@%+,".contains(c);
    match text {
        _ if !text.is_empty() && text.chars().all(is_shell_safe_char) => text.into(),
        _ if !text.contains('\'') => format!("'{text}'"),
        _ => shlex::try_quote(text).map(Into::into).unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaces_control_and_bidi_characters() {
        assert_eq!(sanitize_text("a\x1b[2Jb\u{9b}\u{202e}\nc"), "a�[2Jb��\nc");
    }

    #[test]
    fn truncates_line_at_char_boundary() {
        assert_eq!(truncate_line("ノード\n一番", 4), "ノード …");
    }

    #[test]
    fn truncates_long_lists_with_omitted_count() {
        assert_eq!(format_list(1..=3), "1, 2 and 3");
        assert_eq!(format_list(1..=9), "1, 2, 3, 4, 5 and 4 more");
    }
}
