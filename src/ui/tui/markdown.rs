//! Renders a runbook's Markdown as wrapped, styled lines.

use super::{theme, wrap::WrappedText};
use crate::engine::runbook::template::unescape_code;
use pulldown_cmark::{Event, Parser, Tag, TagEnd};
use ratatui::text::Span;

pub fn render_markdown(content: &mut WrappedText, markdown: &str) {
    let mut spans: Vec<Span> = Vec::new();
    let (mut style, mut marker, mut is_in_code_block) = (theme::PLAIN_STYLE, "", false);
    let flush_spans = |content: &mut WrappedText, spans: &mut Vec<Span>, marker: &mut &'static str| {
        if !spans.is_empty() {
            content.push_spans(Span::styled(std::mem::take(marker), theme::MUTED_STYLE), &std::mem::take(spans));
        }
    };
    for event in Parser::new(markdown) {
        match event {
            Event::Text(text) if is_in_code_block => content.push_code(&unescape_code(&text)),
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                spans.push(Span::styled(text.into_string(), style))
            }
            Event::Code(text) => spans.push(Span::styled(unescape_code(&text), theme::ACCENT_STYLE)),
            Event::SoftBreak => spans.push(Span::raw(" ")),
            Event::HardBreak => spans.push(Span::raw("\n")),
            Event::Start(Tag::Strong | Tag::Emphasis | Tag::Heading { .. }) => style = theme::BOLD_STYLE,
            Event::End(TagEnd::Strong | TagEnd::Emphasis) => style = theme::PLAIN_STYLE,
            Event::Start(Tag::CodeBlock(_)) => is_in_code_block = true,
            Event::Start(Tag::Item) => {
                flush_spans(content, &mut spans, &mut marker);
                marker = "• ";
            }
            Event::End(TagEnd::Item) => flush_spans(content, &mut spans, &mut marker),
            Event::End(
                TagEnd::Paragraph | TagEnd::CodeBlock | TagEnd::List(_) | TagEnd::Heading(_) | TagEnd::HtmlBlock,
            ) => {
                flush_spans(content, &mut spans, &mut marker);
                (style, is_in_code_block) = (theme::PLAIN_STYLE, false);
                content.push_blank_line();
            }
            _ => {}
        }
    }
}
