//! Builds wrapped, styled lines, so that a view can measure its height before rendering.

use super::theme;
use crate::util::text::sanitize_text;
use ratatui::{
    style::Style,
    text::{Line, Span},
};
use std::borrow::Cow;
use textwrap::{Options, WordSeparator, WordSplitter};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The maximum width of prose in columns, for readability on wide terminals.
const MAX_TEXT_WIDTH: usize = 100;

pub struct WrappedText {
    pub width: usize,
    pub lines: Vec<Line<'static>>,
}

impl WrappedText {
    pub fn new(width: u16) -> Self {
        Self { width: width.into(), lines: Vec::new() }
    }

    pub fn push_text(&mut self, text: &str, style: Style) {
        self.push_item(Span::raw(""), text, style);
    }

    /// Appends `text` after `marker`, with continuation lines indented by the width of `marker`.
    pub fn push_item(&mut self, marker: Span<'static>, text: &str, style: Style) {
        self.push_spans(marker, &[Span::styled(sanitize_text(text), style)]);
    }

    /// Appends `text` in the plain style, after a `marker` in `marker_style`.
    pub fn push_marked_text(&mut self, marker: impl Into<Cow<'static, str>>, marker_style: Style, text: &str) {
        self.push_item(Span::styled(marker, marker_style), text, theme::PLAIN_STYLE);
    }

    pub fn push_spans(&mut self, marker: Span<'static>, spans: &[Span]) {
        let indent = Span::raw(" ".repeat(marker.width()));
        let width = self.width.min(MAX_TEXT_WIDTH + marker.width()).saturating_sub(marker.width());
        self.push_wrapped_spans(marker, &indent, spans, width);
    }

    /// Appends `text` as a code block: each line has a `┃` prefix, and continuation lines are indented.
    pub fn push_code(&mut self, text: &str) {
        for line in sanitize_text(text).lines() {
            let (first_prefix, continuation_prefix) =
                (Span::styled("┃ ", theme::ACCENT_STYLE), Span::styled("┃   ", theme::ACCENT_STYLE));
            self.push_wrapped_spans(
                first_prefix,
                &continuation_prefix,
                &[Span::raw(line)],
                self.width.saturating_sub(4),
            );
        }
    }

    pub fn push_blank_line(&mut self) {
        if self.lines.last().is_some_and(|line| line.width() > 0) {
            self.lines.push(Line::default());
        }
    }

    fn push_wrapped_spans(
        &mut self,
        first_prefix: Span<'static>,
        continuation_prefix: &Span<'static>,
        spans: &[Span],
        width: usize,
    ) {
        let text: String = spans.iter().map(|span| span.content.as_ref()).collect();
        // Break at spaces to keep paths and flags intact. CJK text has no spaces, so it needs Unicode line breaking.
        let has_wide_characters = text.chars().any(|c| c.width() == Some(2));
        let separator =
            if has_wide_characters { WordSeparator::UnicodeBreakProperties } else { WordSeparator::AsciiSpace };
        let options = Options::new(width.max(1))
            .word_separator(separator)
            .word_splitter(WordSplitter::NoHyphenation)
            .wrap_algorithm(textwrap::WrapAlgorithm::FirstFit);
        let (mut segment_end, mut prefix) = (0, first_prefix);
        for segment in textwrap::wrap(&text, options) {
            let segment_start = segment_end + text[segment_end..].find(segment.as_ref()).unwrap_or(0);
            segment_end = (segment_start + segment.len()).min(text.len());
            let mut line = vec![std::mem::replace(&mut prefix, continuation_prefix.clone())];
            let mut span_offset = 0;
            for span in spans {
                let (slice_start, slice_end) =
                    (segment_start.max(span_offset), segment_end.min(span_offset + span.content.len()));
                line.extend(
                    text.get(slice_start..slice_end)
                        .filter(|text_slice| !text_slice.is_empty())
                        .map(|text_slice| Span::styled(text_slice.to_owned(), span.style)),
                );
                span_offset += span.content.len();
            }
            self.lines.push(line.into());
        }
    }
}

/// Pads or truncates `text` to `width` columns. Truncates in the middle, because names often differ in their suffix.
pub fn fit_text_to_width(text: &str, width: usize) -> String {
    let text = sanitize_text(text).replace('\n', " ");
    let take_chars = |chars: &mut dyn Iterator<Item = char>, mut available_width: usize| -> Vec<char> {
        chars
            .take_while(|c| {
                available_width
                    .checked_sub(c.width().unwrap_or(0))
                    .map(|remaining_width| available_width = remaining_width)
                    .is_some()
            })
            .collect()
    };
    let text = if text.width() > width && width > 0 {
        let suffix = take_chars(&mut text.chars().rev(), (width - 1) / 2);
        take_chars(&mut text.chars(), width / 2).into_iter().chain(['…']).chain(suffix.into_iter().rev()).collect()
    } else {
        text
    };
    format!("{text}{}", " ".repeat(width.saturating_sub(text.width())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wraps_wide_characters_within_width_without_loss() {
        let sample_text = "ノード一番はマスターではありません。узел отключён от сети";
        let mut content = WrappedText::new(14);
        content.push_item(Span::raw("- "), sample_text, theme::PLAIN_STYLE);
        assert!(content.lines.iter().all(|line| line.width() <= 14));
        let display_text: String =
            content.lines.iter().flat_map(|line| &line.spans[1..]).map(|span| span.content.as_ref()).collect();
        assert_eq!(display_text.replace(' ', ""), sample_text.replace(' ', ""));
    }

    #[test]
    fn preserves_suffix_when_truncating() {
        assert_eq!(fit_text_to_width("elasticsearch-master-12", 10), "elast…r-12");
        assert_eq!(fit_text_to_width("ノード一番", 6).width(), 6);
    }
}
